"""Two levels of LDA: one for each block of columns, then one over their outputs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from streamlda.engine.accumulate import column_warnings
from streamlda.engine.accumulator import (
    Accumulator,
    statistics_bytes,
)
from streamlda.engine.class_stats import ClassStats
from streamlda.engine.execution import Execution, results_held, single_blas_thread
from streamlda.engine.first_passes import after_first_passes
from streamlda.engine.passes import Batches, Reducer, run
from streamlda.errors import InputError, warn
from streamlda.features.bases.basis import encoding_fields
from streamlda.features.bases.column_groups import (
    BlockBasis,
    Members,
    check_blocks,
    resolve_blocks,
    split_design,
)
from streamlda.features.encoder import Encoder
from streamlda.features.encoding import Encoding
from streamlda.features.options import Features, as_features
from streamlda.models.framework import diagnostics
from streamlda.models.framework.discriminant import FEW_SHRINKAGES
from streamlda.models.framework.mapped import MappedDiscriminant
from streamlda.models.framework.state import fitted
from streamlda.solve.covariance_options import check_count
from streamlda.solve.decisions import class_factors
from streamlda.solve.linear import LinearSolution, solve_linear
from streamlda.solve.shrinkage import Shrinkage
from streamlda.solve.whitening import Findings
from streamlda.sources.partitions import Plan
from streamlda.sources.scan import Use
from streamlda.sources.source import Source
from streamlda.stats.layout import Layout
from streamlda.stats.moments import Floats, Indices, Keeps
from streamlda.stats.statistics import Statistics

# By default the blocks give no more outputs than this in all, however many classes there are.
MOST_OUTPUTS = 2048


class NoSharedBasis(InputError, AttributeError):
    """More rows would change the first level. To `hasattr`, the method that adds them is absent."""

    def __init__(self) -> None:
        super().__init__(
            "HierarchicalLDA cannot add rows, as they would change its first level, which takes a "
            "pass of its own. Fit again on all the rows, or fix the first level: "
            "HierarchicalLDA(basis=model.basis_), or --like on the command line."
        )


@dataclass(eq=False, repr=False, kw_only=True)
class HierarchicalLDACore(MappedDiscriminant):
    """LDA on the discriminants of blocks of columns, such as the patches of an image.

    One pass gives every block's statistics, and a second those of their outputs. The d × d matrix
    of all the columns is never formed.

    Parameters
    ----------
    blocks : list of lists, or int, optional
        The names or positions of each block's columns. Blocks may overlap, and a column in none
        is not used. A number gives runs of that many columns; the default is max(64, 2√d).
    block_components : int, optional
        The most outputs of a block. By default all K − 1, or fewer to keep to 2,048 in all.
    basis : basis, optional
        The `basis_` of a fitted model, to use as the first level. The fit then takes one pass,
        `partial_fit` is available, and models with the same basis merge.
    shrinkage : float, "auto" or "oas", optional
        As in `LDA`, at both levels.
    n_components, priors, prior_smoothing, class_weight, costs, ddof, reduced_rank, features, n_jobs
        As in `LDA`, as is `calibrate`.

    Attributes
    ----------
    basis_, blocks_
        The first level. The other attributes are those of `LDA` on its outputs.

    Examples
    --------
    >>> from streamlda import HierarchicalLDA
    >>> X = [[1, 5], [2, 3], [3, 5], [2, 6], [7, 4], [8, 2], [9, 4], [8, 5]]
    >>> model = HierarchicalLDA(blocks=[[0], [1]]).fit(X, list("aaaabbbb"))
    >>> model.predict([[3, 4], [7, 4]]).tolist()
    ['a', 'b']
    """

    kind: ClassVar = "HierarchicalLDA"
    _FIXED_BY_FIT: ClassVar = (
        *MappedDiscriminant._FIXED_BY_FIT,
        *("blocks", "block_components", "shrinkage", "class_weight", "ddof"),
    )
    _RECORDS: ClassVar = (*MappedDiscriminant._RECORDS, BlockBasis)

    blocks: int | Sequence[Sequence[str | int]] | None = None
    block_components: int | None = None

    @property
    def partial_fit(self) -> Callable[..., Self]:
        """Add rows to the final level, as `LDA.partial_fit` does. It needs `basis`."""
        if self.basis is None:
            raise NoSharedBasis
        return super().partial_fit

    def update(self, source: Source, **running: Any) -> Self:
        """Add the rows of a source's files that the model has not seen. It needs `basis`."""
        if self.basis is None and self._is_fitted:
            raise NoSharedBasis
        return super().update(source, **running)

    @property
    def blocks_(self) -> list[list[str]]:
        """The names of each block's features."""
        names = self.basis_.encoding.layout.names
        return [[names[j] for j in members] for members in self.basis_.members]

    @fitted
    def dropped_features_(self) -> list[str]:
        """The features that are constant, or combinations of earlier ones in their block."""
        return diagnostics.dropped_names(self.basis_.encoding.layout, self.basis_.dropped)

    @fitted
    def leaking_features_(self) -> list[str]:
        """The features of a block that separate classes and never vary inside one."""
        return diagnostics.feature_names(self.basis_.encoding.layout, self.basis_.leaks)

    def _shrinkages(self) -> list[float]:
        return FEW_SHRINKAGES

    def _check(self) -> None:
        super()._check()
        check_blocks(self.blocks)
        check_count("block_components", self.block_components)
        if self.shrinkage == "ledoit-wolf":
            raise InputError(
                'shrinkage="ledoit-wolf" would need another pass at each level of HierarchicalLDA. '
                'Use "oas" or "auto".'
            )
        if self.basis is not None:
            self._check_basis(BlockBasis)

    def _find_basis(self, source: Source, execution: Execution) -> BlockBasis:
        features = after_first_passes(as_features(self.features), source, execution)
        blocks, found = _collect_blocks(source, self.blocks, self.keeps(), features, execution)
        stats = ClassStats.of(found.whole)
        diagnostics.check_classes(stats)
        for message in column_warnings(stats.layout, features):
            warn(message)
        whole = self._weighted(stats.statistics)
        most = self.block_components or max(MOST_OUTPUTS // len(blocks), 1)
        members, directions, patterns, leaks, dropped = [], [], [], [], []
        for block, part in zip(blocks, found.parts, strict=True):
            kept = [j for j, f in enumerate(part.layout.features) if f in whole.layout.positions]
            if not kept:
                continue
            own = block.positions
            if whole.layout.named:
                part = part if len(kept) == part.layout.n_features else part.select(kept)
                own = np.array([whole.layout.positions[f] for f in part.layout.features])
            part = self._weighted(part)
            scalings, findings = self._directions(part, most)
            members.append(own)
            directions.append(scalings)
            patterns.append(_patterns(part, scalings))
            leaks.append(own[findings.leaks])
            dropped.append(own[findings.dropped])
        if not members:
            raise InputError(f"{source.name}: none of the columns in blocks gives a feature.")
        leaking = _united(leaks)
        diagnostics.report(whole, Shrinkage(0.0), Findings(1, leaking[:0], leaking))
        encoding = Encoding(features, whole.layout, whole.moments.centred_means()[0])
        named, deviations = (leaking, _united(dropped)), whole.moments.total_variances() ** 0.5
        return BlockBasis(
            *encoding_fields(encoding), members, directions, *named, patterns, deviations
        )

    def _weighted(self, statistics: Statistics) -> Statistics:
        if self.class_weight is None:
            return statistics
        weights = statistics.moments.weights
        return statistics.reweighted(class_factors(self.class_weight, statistics.classes, weights))

    def _word_weights(self) -> Floats:
        return self.basis_.matrix @ self._predictor.rule.weights

    def _directions(self, block: Statistics, most: int) -> tuple[Floats, Findings]:
        """Return a block's leading directions; one of zeros if all its features are constant."""
        weights = block.moments.weights
        with single_blas_thread():
            solution = solve_linear(block.moments, self._covariance_options())
            scalings = solution.directions(weights / weights.sum()).scalings[:, :most]
        if not scalings.size:
            scalings = np.zeros((block.layout.n_features, 1))
        return np.ascontiguousarray(scalings), solution.findings

    def _solve(self, execution: Execution, source: Source | None) -> LinearSolution:
        statistics = self._statistics
        solution = solve_linear(statistics.moments, self._covariance_options())
        # The outputs have no names that a user knows. The first level names the leaking columns.
        findings = replace(solution.findings, leaks=solution.findings.leaks[:0])
        diagnostics.report(statistics, solution.shrinkage, findings)
        return solution


class _BlockStatistics(NamedTuple):
    """The variances of all the features, and the covariances inside each block."""

    whole: Accumulator
    parts: list[Statistics]


@dataclass(frozen=True)
class _BlockAccumulation(Reducer[_BlockStatistics]):
    empty: Accumulator
    blocks: list[Members]
    keeps: Keeps
    execution: Execution

    def sized(self, source: Source, execution: Execution) -> Self:
        return replace(self, result_bytes=self.require_memory(2))

    def reduce(self, batches: Batches) -> _BlockStatistics:
        whole, parts = self.empty, list[Statistics]()
        for batch in batches:
            # This goes first, as it checks the rows and names any bad cell.
            whole = whole.add(batch, self.execution)
            design = whole.encoder.encode(batch)[1]
            if design is not None:
                self.require_memory(len(whole.classes))
                own = split_design(design, self.blocks)
                parts = self._merged(parts, (d.reduce(self.keeps, False) for d in own))
        return _BlockStatistics(whole.settled(), parts)

    def merge(self, first: _BlockStatistics, second: _BlockStatistics) -> _BlockStatistics:
        whole = first.whole.merge(second.whole, self.execution)
        parts = self._merged(first.parts, second.parts) if second.parts else first.parts
        return _BlockStatistics(whole, parts)

    def require_memory(self, n_classes: int) -> int:
        """Refuse blocks that cannot fit, or return their size."""
        widths = [len(block.positions) for block in self.blocks]
        size = sum(statistics_bytes(self.keeps, n_classes, width, None) for width in widths)
        what = f"Statistics of {len(widths):,} blocks of up to {max(widths):,} columns"
        advice = "Use smaller blocks, or allow more memory."
        self.execution.require(results_held(1) * size, what, advice)
        return size

    def _merged(self, ours: list[Statistics], theirs: Iterable[Statistics]) -> list[Statistics]:
        limit = self.empty.encoder.features.max_categories
        if not ours:
            return [part.refilled() for part in theirs]
        return [a.merge(b, limit) for a, b in zip(ours, theirs, strict=True)]


def _collect_blocks(
    source: Source, blocks: Any, keeps: Keeps, features: Features, execution: Execution
) -> tuple[list[Members], _BlockStatistics]:
    """Return the members and the statistics of the `blocks` that a user gave."""
    use, encoder = Use(features, learning=True), Encoder(features)
    members = resolve_blocks(blocks, _first_layout(source.prepared(use), encoder))
    empty = Accumulator("diagonal", encoder)
    reducer = _BlockAccumulation(empty, members, keeps, execution.on_worker, use=use)
    return members, run(source, reducer, execution).result


def _first_layout(source: Source, encoder: Encoder) -> Layout:
    """Read a few rows, as only rows tell the length of a list column."""
    for partition in source.partitions(Plan(batch_bytes=1 << 18)):
        for batch in partition.batches():
            if (design := encoder.encode(batch)[1]) is not None:
                return design.layout
    raise InputError(
        f"{source.name}: there are no rows to fit: 0 samples with a label and a weight above zero."
    )


def _patterns(block: Statistics, scalings: Floats) -> Floats:
    """Regress the class means on each output's, as those are uncorrelated between the classes."""
    gaps = block.moments.centred_means()[1]
    outputs = gaps @ scalings
    weighted = outputs * block.moments.weights[:, None]
    squares = (weighted * outputs).sum(axis=0)
    return gaps.T @ (weighted / np.where(squares > 0, squares, 1))


def _united(groups: list[Indices]) -> Indices:
    return np.unique(np.concatenate(groups))
