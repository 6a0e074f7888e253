"""Linear discriminant analysis, and its route by passes for very many sparse columns."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from streamlda.engine.accumulator import statistics_bytes
from streamlda.engine.class_stats import ClassStats
from streamlda.engine.collect import collect
from streamlda.engine.execution import Execution, results_held
from streamlda.errors import InputError, warn
from streamlda.features.options import as_features
from streamlda.models.framework import diagnostics
from streamlda.models.framework.further_passes import LabelledRows
from streamlda.models.framework.linear import LinearDiscriminant
from streamlda.models.framework.state import FitState, Learnt, fitted
from streamlda.solve.covariance_options import CovarianceOptions
from streamlda.solve.iterative import COPIES, choose_on_held_out, solve_iteratively
from streamlda.solve.linear import LinearSolution, pooled_covariance, solve_linear
from streamlda.solve.shrinkage import Shrinkage
from streamlda.solve.variances import Variances
from streamlda.sources.source import Source
from streamlda.stats.labels import locate
from streamlda.stats.moments import WIDE, Floats, Keeps
from streamlda.stats.statistics import Statistics

# Past this many sparse features, passes are quicker than the d × d matrix even if it fits.
MOST_DIRECT = 8192
HELD_OUT, FALLBACK_SHRINKAGE = 0.2, 0.9
# Keeps these held-out rows independent of a user's own holdout or folds.
_SEED = 104_729

_NO_MATRIX = (
    "this model has too many sparse columns to keep their covariances, and was solved by passes "
    'over its rows. Call fit again on all the rows, or use covariance="diagonal", which merges.'
)


@dataclass(eq=False, repr=False, kw_only=True)
class IterativeDiscriminant(LinearDiscriminant):
    """Gives `fit` a route for sparse data that suits neither the d × d matrix nor kept rows."""

    shrinkage_target: str = "diagonal"
    ridge: float = 0
    covariance: str = "full"

    def keeps(self) -> Keeps:
        if self.covariance == "diagonal":
            return "diagonal"
        return "pooled" if self.class_weight is None else "per_class"

    @property
    def _is_iterative(self) -> bool:
        return self._state.learnt.iterative and self.keeps() != "diagonal"

    @property
    def _solver_options(self) -> CovarianceOptions:
        return replace(self._covariance_options(), words=self._statistics.layout.words)

    @property
    def _n_buckets(self) -> int:
        return sum(as_features(self.features).buckets.values())

    def _is_sparse(self, source: Source) -> bool:
        return source.is_sparse and not as_features(self.features).changes_numbers

    def _has_many_sparse(self, source: Source) -> bool:
        return self._n_buckets >= WIDE or (self._is_sparse(source) and source.n_features >= WIDE)

    def _may_iterate(self, source: Source) -> bool:
        """Whether the input is of the kind that `_learn` may choose to solve by passes."""
        return self.keeps() != "diagonal" and source.rereadable and self._has_many_sparse(source)

    def _solves_by_passes(self, source: Source) -> bool:
        return super()._solves_by_passes(source) or self._may_iterate(source)

    def _learn(self, source: Source, execution: Execution) -> FitState:
        if not self._may_iterate(source):
            return super()._learn(source, execution)
        width, n_rows = source.n_features + self._n_buckets, source.n_rows
        size = results_held(1) * statistics_bytes(self.keeps(), 2, width, n_rows)
        # Kept rows are dense, which a table's rows may become but a sparse matrix's should not.
        keeps_rows = n_rows is not None and n_rows <= width
        is_suited = not self._is_sparse(source) if keeps_rows else width <= MOST_DIRECT
        if is_suited and size <= execution.budget:
            return super()._learn(source, execution)
        if obstacle := self._obstacle(width):
            advice = 'With shrinkage above 0 or "auto", and no n_pca, sparse columns need little.'
            execution.require(size, f"{obstacle} on {width:,} features", advice)
            return super()._learn(source, execution)
        stats = collect(source, "diagonal", self.features, execution)
        return self._new_state(stats, Learnt(iterative=True))

    def _obstacle(self, n_features: int) -> str | None:
        """Return the option that needs the whole covariance, if there is one."""
        options = self._covariance_options()
        if options.n_pca is not None:
            return "n_pca"
        is_bare = options.shrinkage == 0 and not options.ridge
        needs_matrix = is_bare or options.shrinkage in ("oas", "ledoit-wolf")
        return f"shrinkage={options.shrinkage!r}" if needs_matrix else None

    def _open_state(self, action: str) -> FitState:
        if self._is_fitted and self._is_iterative:
            raise InputError(f"{action}, but {_NO_MATRIX}")
        return super()._open_state(action)

    def _require_detail(self, stats: ClassStats) -> None:
        if not self._is_iterative:
            super()._require_detail(stats)

    def _solve_plain(self, execution: Execution, source: Source | None) -> LinearSolution:
        """Return LDA's solution, by whichever route the statistics were gathered for."""
        statistics, options = self._statistics, self._solver_options
        if self._is_iterative:
            rows, variances = (
                self._rows(execution, source),
                Variances.of(statistics.moments, options),
            )
            shrinkage, start = self._shrinkage_by_passes(variances, rows)
            solution = solve_iteratively(variances, rows.scatter, shrinkage, start)
        else:
            second_pass = self._fourth_moment(execution, source)
            solution = solve_linear(statistics.moments, options, second_pass)
        diagnostics.report(statistics, solution.shrinkage, solution.findings)
        return solution

    def _rows(self, execution: Execution, source: Source | None) -> LabelledRows:
        if source is None:
            raise InputError(f"The change of parameters needs a new solve, but {_NO_MATRIX}")
        statistics = self._statistics
        moments, execution = statistics.moments, replace(execution, checkpoint=None)
        execution.require(
            (COPIES + results_held(1)) * moments.means.nbytes,
            f"A solve for {moments.n_features:,} features and {moments.n_classes:,} classes",
            'Use fewer columns or classes, or covariance="diagonal", or allow more memory.',
        )
        return LabelledRows(source, statistics, self._class_factors, self._encoding, execution)

    def _shrinkage_by_passes(
        self, variances: Variances, rows: LabelledRows
    ) -> tuple[Shrinkage, Floats | None]:
        """Return the shrinkage, and a guess at the coefficients if choosing it gave one."""
        asked = variances.options.shrinkage
        if asked != "auto" and (asked is not None or variances.options.ridge):
            return Shrinkage(float(asked or 0)), None
        amount, start = self._chosen_shrinkage(rows)
        few = variances.n_rows - variances.moments.n_classes < 2 * np.count_nonzero(variances.total)
        return Shrinkage(amount, by_default=bool(few) and asked is None), start

    def _chosen_shrinkage(self, rows: LabelledRows) -> tuple[float, Floats | None]:
        """Return the shrinkage that does best on held-out rows, and its coefficients."""
        whole, (train, test) = rows.statistics, rows.source.split(HELD_OUT, _SEED)
        stats = collect(train, "diagonal", rows.encoding.features, rows.execution, allow_empty=True)
        if not diagnostics.is_solvable(stats) or stats.n_rows == whole.moments.rows.sum():
            warn(
                "There are too few rows to choose the shrinkage on held-out ones, so it is "
                f"{FALLBACK_SHRINKAGE}. Pass shrinkage= to choose another."
            )
            return FALLBACK_SHRINKAGE, None
        factors = rows.factors[locate(stats.classes, whole.classes)]
        moments = stats.statistics.reweighted(factors).aligned(stats.classes, whole.layout)
        fitting = replace(
            rows,
            source=train,
            statistics=Statistics(stats.classes, whole.layout, moments),
            factors=factors,
        )
        variances = Variances.of(moments, replace(self._solver_options, ddof=0))
        best = choose_on_held_out(variances, fitting.scatter, replace(fitting, source=test).loss)
        return best.shrinkage.amount, best.coefficients


@dataclass(eq=False, repr=False, kw_only=True)
class LDACore(IterativeDiscriminant):
    """Linear discriminant analysis, fitted in one pass over data of any size.

    Parameters
    ----------
    n_components : int, optional
        The number of directions that `transform` gives. All of them by default.
    shrinkage : float, "auto", "oas" or "ledoit-wolf", optional
        γ in (1 − γ) S + γ · target. "auto" chooses it for classification, the other two for the
        covariance. The default is 0, or "auto" with a warning when n − K < 2d.
    shrinkage_target : "diagonal" or "identity"
        diag(S), which is free of units, or scikit-learn's mean variance times I.
    ridge : float
        Added to each variance.
    priors : "proportions", "uniform", list or dict, optional
        The class probabilities. They never change the covariance.
    prior_smoothing : float
        Added to each class's count when the priors are proportions.
    class_weight : "balanced", "sqrt" or dict, optional
        Weights each class's rows, in both scatters and in the default priors.
    costs : (K, K) array, optional
        ``costs[i][j]`` is the cost of predicting class j for a row of class i.
    calibrate : bool
        Whether to fit the probabilities to held-out rows, which takes further passes.
    ddof : 0 or 1
        Divide the scatter by n, as scikit-learn does, or by n − K, as R does.
    covariance : "full" or "diagonal"
        "diagonal" takes the features as independent within a class, in O(Kd) memory.
    n_pca : int or float, optional
        First project onto this many principal components, or this share of the variance.
    reduced_rank : int, optional
        Classify along this many of the leading directions only.
    features : Features, optional
        How table columns become numbers.
    n_jobs : int, optional
        The number of threads. Every core by default.

    Attributes
    ----------
    classes_, priors_, means_, covariance_, coef_, intercept_, scalings_, xbar_
        As in scikit-learn, as is `explained_variance_ratio_`.
    eigenvalues_, rank_, condition_number_, shrinkage_, dropped_features_, leaking_features_
        What the solver found.
    stats_ : ClassStats
        The accumulated statistics.

    Examples
    --------
    >>> from streamlda import LDA
    >>> model = LDA().fit([[1.0], [2.0], [3.0], [7.0], [8.0], [9.0]], list("aaabbb"))
    >>> model.predict([[4.0], [6.0]]).tolist()
    ['a', 'b']
    """

    kind: ClassVar = "LDA"
    leaves_one_out: ClassVar = True

    n_pca: float | None = None

    @fitted
    def covariance_(self) -> Floats:
        """The regularised pooled covariance: (d, d), (d,) if diagonal, (p, p) with `n_pca`."""
        if self._is_iterative:
            raise InputError(
                "This model has too many sparse columns to keep their covariances, so it has no "
                "covariance_. Fit it on fewer columns, or on a dense array."
            )
        self._require_detail(self._state.stats)
        return pooled_covariance(self._statistics.moments, self._solver_options, self.shrinkage_)

    def _solve(self, execution: Execution, source: Source | None) -> LinearSolution:
        return self._solve_plain(execution, source)
