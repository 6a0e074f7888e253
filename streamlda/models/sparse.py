"""Linear discriminant analysis that selects its own features."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from streamlda.engine.execution import Execution, single_blas_thread
from streamlda.errors import InputError, warn
from streamlda.features.encoding import SubsetEncoding
from streamlda.models.answers.predictors import LinearPredictor
from streamlda.models.framework import diagnostics
from streamlda.models.framework.linear import LinearDiscriminant
from streamlda.models.framework.state import fitted
from streamlda.models.lda import IterativeDiscriminant
from streamlda.solve.covariance_options import bad_option, check_count, is_number
from streamlda.solve.shrinkage import choose_shrinkage
from streamlda.solve.sparse import MOST_SELECTED, SparseSolution, solve_sparse, unpenalised
from streamlda.solve.variances import Variances
from streamlda.sources.source import Source
from streamlda.stats.moments import WIDE, Floats, Indices

_MOST_TRIED = min(512, MOST_SELECTED)


@dataclass(eq=False, repr=False, kw_only=True)
class SparseLDACore(IterativeDiscriminant):
    """LDA along directions that share a small set of features, by group-lasso optimal scoring.

    It needs the same statistics as `LDA`, and reads only the selected columns to predict.

    Parameters
    ----------
    alpha : float, optional
        The penalty, in standardised units. 0 is plain LDA, and 1 or more selects nothing.
    max_features : int, optional
        Use about the least penalty that selects no more than this. With neither option, the
        penalty falls to the level at which features would enter by chance.
    shrinkage : float, "auto", "oas" or "ledoit-wolf", optional
        As in `LDA`. It acts as an elastic net, so correlated features enter together.
    n_components, shrinkage_target, ridge, priors, prior_smoothing, class_weight, costs, calibrate
        As in `LDA`, as are `ddof`, `covariance`, `reduced_rank`, `features` and `n_jobs`.

    Attributes
    ----------
    support_, selected_features_, feature_importances_, alpha_, path_
        The selection. The other attributes are those of `LDA`, less `covariance_`.

    Examples
    --------
    >>> from streamlda import SparseLDA
    >>> X = [[1.0, 5.0], [2.0, 3.0], [3.0, 4.0], [7.0, 4.0], [8.0, 5.0], [9.0, 3.0]]
    >>> SparseLDA(max_features=1).fit(X, list("aaabbb")).support_.tolist()
    [True, False]
    """

    kind: ClassVar = "SparseLDA"
    _RECORDS: ClassVar = (*LinearDiscriminant._RECORDS, SparseSolution)

    alpha: float | None = None
    max_features: int | None = None

    @fitted
    def support_(self) -> NDArray[np.bool_]:
        """(d,) whether each feature is in use."""
        return self._solution.strengths > 0

    @fitted
    def selected_features_(self) -> list[str]:
        """The names of the features in use."""
        return diagnostics.feature_names(self._statistics.layout, np.flatnonzero(self.support_))

    @fitted
    def feature_importances_(self) -> Floats:
        """(d,) the length of each feature's standardised coefficients in the regression."""
        return self._solution.strengths.copy()

    @fitted
    def alpha_(self) -> float:
        """The penalty in use."""
        return self._solution.alpha

    @fitted
    def path_(self) -> Floats:
        """(steps, 2) each penalty that was solved, falling, and its number of features."""
        return self._solution.path.copy()

    @fitted
    def selection(self) -> NDArray[np.bool_]:
        return self.support_

    def regularisation(self) -> dict[str, Any]:
        return super().regularisation() | {"alpha": self.alpha_, "max_features": self.max_features}

    def default_grid(self, n_features: int | None = None) -> dict[str, list[Any]]:
        if self.alpha is not None or self.max_features is not None:
            return super().default_grid(n_features)
        most = min(n_features or _MOST_TRIED, _MOST_TRIED)
        return {"max_features": [2**j for j in range((most - 1).bit_length())] + [most]}

    def _check(self) -> None:
        super()._check()
        check_count("max_features", self.max_features)
        if self.alpha is not None and not is_number(self.alpha, 0):
            raise bad_option("alpha", self.alpha, "a number, 0 or more")
        if self.alpha is not None and self.max_features is not None:
            raise InputError("alpha and max_features both set the penalty. Give one or the other.")
        if (self.max_features or 0) > MOST_SELECTED:
            raise bad_option("max_features", self.max_features, f"at most {MOST_SELECTED:,}")

    def _is_penalised(self, n_features: int) -> bool:
        return self.alpha != 0 and (self.max_features or 0) < n_features

    def _has_many_sparse(self, source: Source) -> bool:
        # A pass takes the selected features out of a sparse matrix, which a table does not have.
        return self._is_sparse(source) and source.n_features >= WIDE

    def _obstacle(self, n_features: int) -> str | None:
        if self.shrinkage == 0 and self._is_penalised(n_features):
            return None
        return super()._obstacle(n_features)

    def _solve(self, execution: Execution, source: Source | None) -> SparseSolution:
        statistics = self._statistics
        variances = Variances.of(statistics.moments, self._solver_options)
        if not self._is_penalised(variances.moments.n_features):
            return unpenalised(variances, self._solve_plain(execution, source))
        rows = self._rows(execution, source) if self._is_iterative else None
        if rows is None:
            shrinkage = choose_shrinkage(variances, self._fourth_moment(execution, source))
        else:
            shrinkage = self._shrinkage_by_passes(variances, rows)[0]
        # The descent makes many small BLAS calls, which threads only slow down.
        with single_blas_thread():
            solution = solve_sparse(variances, shrinkage, self.alpha, self.max_features, rows)
        if len(solution.support):
            diagnostics.report(statistics, solution.shrinkage, solution.findings)
        else:
            advice = " Use a smaller alpha, or max_features." * (self.alpha is not None)
            warn(f"No feature is selected, so the model predicts from the priors alone.{advice}")
        return solution

    @property
    def _features_read(self) -> Indices:
        # Even a model that uses nothing must read something, to count the rows.
        support = self._solution.support
        return support if len(support) else np.zeros(1, np.intp)

    def _new_predictor(self) -> LinearPredictor:
        whole, features = super()._new_predictor(), self._features_read
        encoding = SubsetEncoding.of(whole.encoding, features)
        return replace(whole, encoding=encoding, solution=self._solution.on(features))

    def _widened(self, rows: Floats) -> Floats:
        whole = np.zeros((len(self._solution.centre), rows.shape[1]))
        whole[self._features_read] = rows
        return whole
