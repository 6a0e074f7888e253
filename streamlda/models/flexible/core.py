"""Flexible discriminant analysis: LDA on a basis that a sample suggests."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np

from streamlda.engine.accumulator import require_memory
from streamlda.engine.collect import collect
from streamlda.engine.execution import Execution, release_freed_memory, single_blas_thread
from streamlda.engine.first_passes import with_clip_limits
from streamlda.engine.sampling import balanced_sample, usable_rows
from streamlda.errors import listing, warn
from streamlda.features.bases.binning import Binning, ScoredLevels
from streamlda.features.bases.flexible import FlexibleBasis
from streamlda.features.bases.forest import Forest
from streamlda.features.options import as_features
from streamlda.models.flexible.column_scores import ColumnScores
from streamlda.models.flexible.free_text import with_free_text
from streamlda.models.flexible.many_levels import with_frequent_levels
from streamlda.models.flexible.pilot import learn_basis
from streamlda.models.framework import diagnostics
from streamlda.models.framework.mapped import MappedDiscriminant, require_every_class
from streamlda.models.framework.state import fitted
from streamlda.solve.covariance_options import CovarianceOptions, check_seed
from streamlda.solve.flexible import FlexibleSolution, correction, has_drifted
from streamlda.solve.linear import LinearSolution, solve_linear
from streamlda.sources.read import source_of
from streamlda.sources.scan import Use
from streamlda.sources.source import Source
from streamlda.stats.moments import Floats, Keeps
from streamlda.stats.statistics import Statistics

# The most rows in the sample, and the most values, which leaves wide tables fewer rows.
SAMPLE_ROWS, SAMPLE_VALUES, FEWEST_SAMPLE_ROWS = 100_000, 3_000_000, 2000
# Of the covariance behind `transform` and `mahalanobis`, as bins and leaves overlap.
SHRINKAGE = 0.1


@dataclass(eq=False, repr=False, kw_only=True)
class FlexibleLDACore(MappedDiscriminant):
    """LDA on bins, levels and trees' leaves, with calibrated probabilities. It needs no options.

    A quick pass draws up to 100,000 rows, with the whole of any rare class. They give the basis,
    and a pilot model on it that is tuned on rows held from it. The main pass accumulates every row
    in that basis, and a penalised discriminant of what the pilot missed corrects it.

    A column of free text, such as messages or paths, is used by its words with no need to name it.

    Parameters
    ----------
    n_components : int, optional
        The number of directions that `transform` gives. All of them by default.
    basis : optional
        The `basis_` of a fitted model. The fit then takes one pass, and models with the same basis
        merge.
    random_state : int, optional
        The seed of the sample and the trees. None is 0.
    class_weight : "balanced", "sqrt" or dict, optional
        Weights the classes in the default priors.
    priors, prior_smoothing, costs, calibrate, features, n_jobs
        As in `LDA`. The probabilities are calibrated already, so `calibrate` is seldom of use.

    Attributes
    ----------
    basis_
        The basis and the pilot. The other attributes are those of `LDA` on its features.

    Examples
    --------
    >>> import numpy as np
    >>> from streamlda import FlexibleLDA
    >>> X = np.random.default_rng(0).normal(size=(3000, 2))
    >>> y = np.where(X[:, 0] * X[:, 1] > 0, "same", "opposite")
    >>> FlexibleLDA().fit(X, y).predict([[1.0, 1.0], [-1.0, 1.0]]).tolist()
    ['same', 'opposite']
    """

    kind: ClassVar = "FlexibleLDA"
    _AFTER_SOLVING: ClassVar = (*MappedDiscriminant._AFTER_SOLVING, "class_weight")
    _FIXED_BY_FIT: ClassVar = (*MappedDiscriminant._FIXED_BY_FIT, "random_state")
    _RECORDS: ClassVar = (
        *MappedDiscriminant._RECORDS,
        Binning,
        Forest,
        ScoredLevels,
        FlexibleBasis,
        FlexibleSolution,
    )

    random_state: int | None = None
    # It chooses its own penalties, so it takes none of these.
    shrinkage: None = field(default=None, init=False)
    reduced_rank: None = field(default=None, init=False)
    ddof: int = field(default=0, init=False)

    def keeps(self) -> Keeps:
        return "pooled"

    def regularisation(self) -> dict[str, Any]:
        basis = self.basis_
        return {"binned numbers": len(basis.binned), "trees": len(basis.forest)}

    def default_grid(self, n_features: int | None = None) -> dict[str, list[Any]]:
        return {}

    @fitted
    def priors_(self) -> Floats:
        """(K,) the prior of each class."""
        return self._priors(self._statistics.moments.weights * self._class_factors)

    @fitted
    def dropped_features_(self) -> list[str]:
        """The numbers that were constant in the sample, and so are ignored."""
        basis = self.basis_
        return diagnostics.feature_names(basis.layout, np.flatnonzero(basis.binning.scale == 0))

    @fitted
    def leaking_features_(self) -> list[str]:
        """The input's columns that separate classes and never vary inside one."""
        return self._leaking_columns(self._solution)

    def _leaking_columns(self, solution: LinearSolution) -> list[str]:
        basis: FlexibleBasis = self.basis_
        return basis.input_names(np.intersect1d(solution.findings.leaks, basis.input_features))

    @fitted
    def _statistics(self) -> Statistics:
        # The scores are fitted as probabilities, so a class's weight is only a change of its prior.
        diagnostics.check_classes(self._state.stats)
        return self._state.stats.statistics

    def _check(self) -> None:
        super()._check()
        check_seed(self.random_state)
        if self.basis is not None:
            self._check_basis(FlexibleBasis)

    def _find_basis(self, source: Source, execution: Execution) -> FlexibleBasis:
        features = with_clip_limits(as_features(self.features), source, execution)
        use, seed = Use(features, learning=True), int(self.random_state or 0)
        width = max(source.prepared(use).n_features, 1)
        size = int(np.clip(SAMPLE_VALUES // width, FEWEST_SAMPLE_ROWS, SAMPLE_ROWS))
        require_memory(execution, self.keeps(), 2, width, None)
        needed = 40 * width * min(size, source.n_rows or size)
        execution.require(needed, f"A sample of {width:,} columns", "Allow more memory.")
        usable = source.map(partial(usable_rows, features))
        sample = balanced_sample(usable, size, use, execution, seed)
        # With no rows, this says why.
        rows, rooms = source, dict[str, int]()
        if sample is not None:
            rows = source_of(sample.rows)
            features = with_free_text(features, sample.rows)
            features, rooms = with_frequent_levels(features, sample.rows)
        stats = collect(rows, "diagonal", features, Execution(1, execution.memory))
        assert sample is not None
        diagnostics.check_classes(stats)
        layout, n_classes = stats.layout, len(stats.classes)
        width = layout.n_features - len(layout.words) + n_classes * len(layout.texts)
        for variable in (each for each in layout.categories if each.column in rooms):
            width += rooms[variable.column] + n_classes - len(variable.levels or ())
        require_memory(execution, self.keeps(), n_classes, width, None)
        with single_blas_thread():
            basis = learn_basis(sample, stats.encoding, rooms, seed, execution.workers)
        del sample, rows
        release_freed_memory()
        return basis

    def _first_basis(self, source: Source, classes: Any, execution: Execution) -> FlexibleBasis:
        self._require_shuffled(source, classes)
        basis = self._find_basis(source, execution)
        require_every_class(classes, basis.classes)
        return basis

    def _word_weights(self) -> Floats:
        weights = self._predictor.rule.weights
        return ColumnScores(self.basis_, self._statistics.moments, weights).word_weights()

    def _solve(self, execution: Execution, source: Source | None) -> LinearSolution:
        basis, statistics = self.basis_, self._statistics
        moments, parts, features = statistics.moments, basis.parts, np.arange(basis.size)
        # The pilot's probabilities are not linear in anything that `explain` could name.
        others = features.copy()
        others[parts.proba] = -1
        fisher = solve_linear(moments.select(others), CovarianceOptions(SHRINKAGE))
        diagnostics.warn_of_leaks(self._leaking_columns(fisher))
        known = statistics.labels.positions_in(np.array(basis.classes))
        if (known < 0).any():
            warn(
                f"The basis was learnt with no rows of {listing(statistics.classes[known < 0])}, "
                "so the model is plain LDA in that basis, and its probabilities are not "
                "calibrated. Fit again on all the rows."
            )
            return fisher
        expected = features[parts.proba][known]
        is_fresh = source is not None and self.basis is None
        if not is_fresh and has_drifted(moments, expected):
            warn(
                "The basis fits the added rows poorly: they have changed since it was learnt, or "
                "it was learnt from too few. The model makes up for only part of that, so fit a "
                "new one on all the rows (on the command line, with no --update or --like)."
            )
        weights, offsets = correction(
            moments,
            expected,
            basis.rates[known],
            basis.declined[:, known],
            features[parts.numbers],
            [features[levels] for levels in parts.levels],
        )
        pilot, shares = basis.weights[:, known], moments.weights / moments.weights.sum()
        offsets += basis.offsets[known] + moments.centred_means()[0] @ pilot - np.log(shares)
        return FlexibleSolution(**vars(fisher), weights=weights + pilot, offsets=offsets)
