"""What the linear models share: coefficients, Fisher's directions, projections and reasons."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from streamlda.engine.maps import Axis, paired
from streamlda.errors import InputError
from streamlda.models.answers.explanations import Explainer, Explanation
from streamlda.models.answers.predictors import LinearPredictor
from streamlda.models.framework.discriminant import Discriminant
from streamlda.models.framework.state import fitted
from streamlda.solve.covariance_options import check_count
from streamlda.solve.linear import LinearSolution, pair_log_ratios
from streamlda.sources.formats.cubes import is_cube
from streamlda.stats.moments import Floats


@dataclass(eq=False, repr=False)
class LinearDiscriminant(Discriminant):
    """The base of the models whose `_solve` gives a `LinearSolution`."""

    _AFTER_SOLVING: ClassVar = (*Discriminant._AFTER_SOLVING, "n_components", "reduced_rank")
    _RECORDS: ClassVar = (*Discriminant._RECORDS, LinearSolution)

    _predictor: ClassVar[fitted[LinearPredictor]]

    n_components: int | None = None
    _: KW_ONLY
    reduced_rank: int | None = None

    def transform(self, X: Any) -> Floats:
        """Project the rows along Fisher's directions.

        Parameters
        ----------
        X : Source, array or table
            The rows, as in `predict`.

        Returns
        -------
        ndarray of shape (n, n_components)
            Centred on `xbar_`, with unit variance within a class.
        """
        return self._apply(X, self._predictor.project, axis=Axis("direction"))

    def explain(self, X: Any) -> Explanation:
        """Split each row's log odds among the input columns.

        Parameters
        ----------
        X : Source, array or table
            The rows, as in `predict`.

        Returns
        -------
        Explanation
            `columns`, `values` (n, columns) and `base` (n,), and `words`. For two classes,
            ``base + values.sum(axis=1)`` is `decision_function`. For more, it is the log odds of
            the predicted class, `toward`, over the most probable other one, `against`.

        Examples
        --------
        >>> from streamlda import LDA
        >>> X = [[0.0, 0.0], [2.0, 2.0], [0.0, 2.0], [2.0, 0.0]]
        >>> model = LDA().fit(X + [[a + 4, b + 1] for a, b in X], list("aaaabbbb"))
        >>> reasons = model.explain([[4.0, 0.5]])
        >>> reasons.columns, reasons.values.round(1).tolist()
        (['x0', 'x1'], [[4.0, -1.0]])
        """
        explainer = self.explainer()
        found = self._apply(
            X, explainer.labelled, explainer.width, Axis("column", explainer.columns)
        )
        words = {}
        if explainer.texts:
            features = explainer.predictor.encoding.layout.features
            names = np.array([*(feature.level for feature in features), None], object)
            for j, at in enumerate(explainer.texts):
                words[explainer.columns[at]] = names[np.asarray(found["words"])[:, j]]
        parts = {part: found[part].copy() for part in ("values", "base", "toward", "against")}
        return Explanation(explainer.columns, **parts, words=words)

    def explainer(self) -> Explainer:
        """Return `explain` as a frozen, picklable object that takes encoded blocks."""
        has_words = bool(self._predictor.encoding.layout.words)
        word_weights = self._word_weights() if has_words else None
        return Explainer(self._predictor, self._input_layout.columns, word_weights)

    def _word_weights(self) -> Floats | None:
        """Return (d, K), in which each input feature that is a word has its push on each class."""
        return self._predictor.rule.weights

    def score_pairs(self, A: Any, B: Any) -> Floats:
        """Score whether pairs of rows share a class, which training need not have seen.

        This is two-covariance PLDA. Class centres are Gaussian about `xbar_`, with the covariance
        of the class means under `priors_`, and rows are Gaussian about their centre, with the
        model's regularised covariance. `reduced_rank` keeps only the leading directions.

        Parameters
        ----------
        A, B : Source, array or table
            Equally many rows, as in `predict`.

        Returns
        -------
        ndarray of shape (n,)
            The log likelihood ratio of one class over two, for row i of A and row i of B.
            For two cubes on one grid, it is a map.

        Examples
        --------
        >>> from streamlda import LDA
        >>> model = LDA().fit([[0.0], [2.0], [10.0], [12.0], [20.0], [22.0]], list("aabbcc"))
        >>> model.score_pairs([[5.0], [5.0]], [[6.0], [16.0]]).round(1).tolist()
        [1.7, -28.0]
        """
        predictor = self._pair_predictor
        first, second = (
            self._apply(rows, predictor.project, axis=Axis("direction")) for rows in (A, B)
        )
        count, values = predictor.n_components, self.eigenvalues_
        score = partial(pair_log_ratios, eigenvalues=np.pad(values, (0, count))[:count])
        if all(is_cube(rows) and rows.ndim > 2 for rows in (first, second)):
            return paired(score, first, second)
        first, second = (rows.data if is_cube(rows) else rows for rows in (first, second))
        if first.ndim != second.ndim:
            raise InputError("A cube's pixels can be paired only with those of another cube.")
        if abs(first.shape[0] - second.shape[0]) > 0:
            raise InputError(
                f"A has {first.shape[0]:,} rows and B has {second.shape[0]:,}. "
                "Row i of one is scored against row i of the other, so give equally many."
            )
        return score(first, second)

    @fitted
    def _pair_predictor(self) -> LinearPredictor:
        count = self.reduced_rank or max(len(self.eigenvalues_), 1)
        return replace(self._predictor, n_components=count)

    def get_feature_names_out(self, input_features: Any = None) -> NDArray:
        """Return the names of the columns of `transform`: ld1, ld2, ..."""
        count = self._predictor.n_components
        if input_features is not None:
            known = getattr(self, "feature_names_in_", None)
            if known is not None and not np.array_equal(known, input_features):
                raise InputError("input_features is not equal to feature_names_in_.")
            if len(input_features) != self.n_features_in_:
                raise InputError(
                    "input_features should have length equal to the number of features "
                    f"({self.n_features_in_}), not {len(input_features)}."
                )
        return np.array([f"ld{j + 1}" for j in range(count)], dtype=object)

    @fitted
    def coef_(self) -> Floats:
        """(K, d), or (1, d) for two classes: X @ coef_.T + intercept_ is `decision_function`."""
        weights = self._widened(self._predictor.rule.weights).T
        return np.diff(weights, axis=0) if len(weights) == 2 else np.ascontiguousarray(weights)

    @fitted
    def intercept_(self) -> Floats:
        """(K,), or (1,) for two classes."""
        offsets = self._predictor.rule.offsets
        offsets = np.diff(offsets) if len(offsets) == 2 else offsets
        return offsets - self.coef_ @ self._solution.centre

    @fitted
    def xbar_(self) -> Floats:
        """(d,) the mean of the class means, weighted by the priors."""
        return self._statistics.moments.centred_means(self.priors_)[0]

    @fitted
    def scalings_(self) -> Floats:
        """(d, m) all of Fisher's directions, strongest first."""
        return self._widened(self._predictor.directions.scalings)

    @fitted
    def eigenvalues_(self) -> Floats:
        """(m,) the between-class over the within-class variance along each direction."""
        return self._predictor.directions.eigenvalues.copy()

    @fitted
    def explained_variance_ratio_(self) -> Floats:
        """(n_components,) each direction's share of the sum of the eigenvalues."""
        values, count = self.eigenvalues_, self._predictor.n_components
        return np.pad(values / (values.sum() or 1), (0, count))[:count]

    @fitted
    def condition_number_(self) -> float:
        """Of the regularised covariance in standardised units; NaN if that is not held."""
        whitening = self._solution.whitening
        return np.nan if whitening is None else whitening.condition_number()

    @property
    def linear(self) -> Self:
        return self

    def regularisation(self) -> dict[str, Any]:
        return super().regularisation() | {"reduced_rank": self.reduced_rank}

    def _check(self) -> None:
        super()._check()
        check_count("n_components", self.n_components)
        check_count("reduced_rank", self.reduced_rank)

    def _widened(self, rows: Floats) -> Floats:
        """Return a copy of the predictor's rows, with zeros for the features it does not read."""
        return rows.copy()

    def _without_rows(self, solution: LinearSolution | None) -> LinearSolution | None:
        if solution is None or solution.whitening is None or not solution.whitening.holds_rows:
            return solution
        return replace(solution, whitening=None)

    def _new_predictor(self) -> LinearPredictor:
        solution, decisions = self._solution, self._decisions()
        n_classes, n_features = solution.coefficients.shape
        most = min(n_classes - 1, n_features)
        for name in ("n_components", "reduced_rank"):
            if (getattr(self, name) or 0) > most:
                raise InputError(
                    f"{name} is {getattr(self, name)}, but {n_classes:,} classes and "
                    f"{n_features:,} features give at most {most:,}."
                )
        count = self.n_components or max(solution.n_directions, 1)
        return LinearPredictor(*decisions, solution, count, self.reduced_rank)
