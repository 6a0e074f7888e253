"""What every model offers once it is fitted: predictions and attributes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from streamlda.engine.applying import apply
from streamlda.engine.class_stats import ClassStats
from streamlda.engine.execution import Execution
from streamlda.engine.maps import Axis
from streamlda.features.bases.basis import Basis
from streamlda.models.framework import diagnostics
from streamlda.models.framework.further_passes import accuracy
from streamlda.models.framework.learner import Learner
from streamlda.models.framework.state import fitted
from streamlda.rows.values import UnusualValueError
from streamlda.solve.covariance_options import is_count
from streamlda.sources.read import as_source
from streamlda.stats.layout import Layout
from streamlda.stats.moments import WIDE, Floats

if TYPE_CHECKING:
    from streamlda.features.single_row import RowEncoder


# To try when tuning. A model that is slow to try, or has another parameter to tune, takes the few.
SHRINKAGES = [0.0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9, 0.99]
FEW_SHRINKAGES = [0.0, 0.01, 0.1, 0.5]


class Discriminant(Learner):
    """The base of every model's core: a `Learner` that answers for rows and describes itself."""

    # Whether `analysis` can work out exactly what leaving out one row would give.
    leaves_one_out: ClassVar[bool] = False

    def predict(self, X: Any) -> NDArray:
        """Give the most probable class of each row, or with `costs` the cheapest.

        Parameters
        ----------
        X : Source, array or table
            Any input that `fit` takes. The results keep the order of its rows, and for a Dask
            array are a lazy Dask array.

        Returns
        -------
        ndarray of shape (n,)
            The labels.
        """
        return self._apply(X, self._predictor.choose, labels=self._predictor.classes)

    def predict_proba(self, X: Any) -> Floats:
        """Give the posterior probability of each class.

        Parameters
        ----------
        X : Source, array or table
            The rows, as in `predict`.

        Returns
        -------
        ndarray of shape (n, K)
            A column for each of `classes_`.
        """
        return self._apply(X, self._predictor.proba)

    def predict_one(self, row: Mapping[str, Any]) -> Any:
        """Give the class of one row, as `predict` would, without the cost of a frame.

        Parameters
        ----------
        row : dict
            From column to value. None, NaN and an absent key are missing values, and other keys
            are ignored. The columns of a model that was fitted on an array are x0, x1, ...

        Returns
        -------
        str, int, float or bool
            The label.

        Examples
        --------
        >>> from streamlda import LDA
        >>> model = LDA().fit([[1.0], [3.0], [4.0], [6.0]], list("aabb"))
        >>> model.predict_one({"x0": 5.0})
        'b'
        """
        return self._apply_to_one(row, self._predictor.labels)

    def predict_proba_one(self, row: Mapping[str, Any]) -> dict[Any, float]:
        """Give the posterior probability of each class for one row.

        Parameters
        ----------
        row : dict
            As in `predict_one`.

        Returns
        -------
        dict
            From each of `classes_` to its probability.
        """
        predictor = self._predictor
        proba = self._apply_to_one(row, predictor.proba)
        return dict(zip(predictor.classes.tolist(), proba, strict=True))

    def to_sql(self, table: str | Sequence[str], keep: str | Sequence[str] = ()) -> str:
        """Write the model as one SELECT for DuckDB or PostgreSQL.

        `QDA` and `KernelLDA` are refused.

        Parameters
        ----------
        table : str or list of str
            The table or view that has the model's columns. A dot parts a schema from a name; give
            a list of the parts if one of them has a dot. Every name is quoted.
        keep : str or list of str, optional
            Columns to copy to the result, such as a key.

        Returns
        -------
        str
            A query that gives the kept columns, `prediction`, and `proba_<class>` for each class.

        Examples
        --------
        >>> import duckdb
        >>> from streamlda import LDA
        >>> model = LDA().fit([[1.0], [3.0], [4.0], [6.0]], list("aabb"))
        >>> database = duckdb.connect().execute("CREATE TABLE new AS SELECT 5.0 AS x0")
        >>> database.execute(model.to_sql("new")).fetchone()[0]
        'b'
        """
        from streamlda.models.answers.sql import select

        return select(self._predictor, self.name, table, [keep] if isinstance(keep, str) else keep)

    def predict_log_proba(self, X: Any) -> Floats:
        """Give the log posteriors, which stay exact where the posteriors underflow.

        Parameters
        ----------
        X : Source, array or table
            The rows, as in `predict`.

        Returns
        -------
        ndarray of shape (n, K)
            A column for each of `classes_`.
        """
        return self._apply(X, self._predictor.log_proba)

    def decision_function(self, X: Any) -> Floats:
        """Give the score of each class.

        Parameters
        ----------
        X : Source, array or table
            The rows, as in `predict`.

        Returns
        -------
        ndarray of shape (n, K) or (n,)
            Log posteriors up to a constant for each row. For two classes, the second's log odds.
        """
        return self._apply(X, self._predictor.decision)

    def predict_top(self, X: Any, k: int) -> tuple[NDArray, Floats]:
        """Give each row's k most probable classes, without holding a score for every class.

        Parameters
        ----------
        X : Source, array or table
            The rows, as in `predict`.
        k : int
            How many classes to give, at most K. `costs` play no part.

        Returns
        -------
        classes, probabilities : ndarray of shape (n, k)
            The best first.

        Examples
        --------
        >>> from streamlda import LDA
        >>> model = LDA().fit([[1.0], [3.0], [4.0], [6.0], [7.0], [9.0]], list("aabbcc"))
        >>> classes, probabilities = model.predict_top([[6.0]], 2)
        >>> classes.tolist(), probabilities.round(2).tolist()
        ([['b', 'c']], [[0.82, 0.18]])
        """
        # `top` refuses any other k.
        ranks = Axis("rank", range(1, k + 1) if is_count(k) else ())
        found = self._apply(X, partial(self._predictor.top, k=k), axis=ranks)
        return found["label"].copy(), found["proba"].copy()

    def mahalanobis(self, X: Any, nearest: bool = False) -> Floats:
        """Give the squared Mahalanobis distance of each row from each class mean.

        Parameters
        ----------
        X : Source, array or table
            The rows, as in `predict`.
        nearest : bool
            Whether to give only each row's least distance, without holding the others. A row that
            is far from every class is unlike the training rows, however sure its prediction.

        Returns
        -------
        ndarray of shape (n, K) or (n,)
            A column for each of `classes_`, or the least of them.
        """
        predictor = self._predictor
        answer = predictor.nearest if nearest else predictor.mahalanobis
        return self._apply(X, answer, len(self._solution.centre))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Measure the accuracy, in one pass and flat memory.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        float
            The weighted share of rows predicted right. A label never seen counts as wrong.
        """
        predictor = self._predictor
        return accuracy(as_source(X, y, sample_weight), predictor, Execution(self.n_jobs))

    @property
    def mapping(self) -> Basis | None:
        """The map from the input's features to those of the statistics, if they differ."""
        return self._fitted_state().learnt.basis

    @property
    def linear(self) -> Any:
        """The same model if it is a `LinearDiscriminant`, which has directions, or else None."""
        return None

    @fitted
    def selection(self) -> NDArray[np.bool_] | None:
        """(d,) whether each feature is in use, for a model that selects features."""
        return None

    def regularisation(self) -> dict[str, Any]:
        """Return what made the solved model other than the textbook one, by name."""
        options, amount = self._covariance_options(), self.shrinkage_
        method = "auto" if self.shrinkage is None and amount else self.shrinkage
        return {
            "shrinkage": amount,
            "chosen by": method if isinstance(method, str) else None,
            "shrinkage target": options.shrinkage_target if amount else None,
            "ridge": options.ridge or None,
            "covariance": "diagonal" if options.diagonal else None,
            "n_pca": options.n_pca,
        }

    def default_grid(self, n_features: int | None = None) -> dict[str, list[Any]]:
        """Return the values worth trying for the parameters that are not set."""
        options = self._covariance_options()
        # Shrinking a diagonal covariance toward its own diagonal does nothing.
        is_idle = options.diagonal and options.shrinkage_target == "diagonal"
        if self.shrinkage is not None or is_idle:
            return {}
        # Little shrinkage is slow on very many features, and none may need too much memory.
        least = 0.01 if (n_features or 0) >= WIDE else 0
        return {"shrinkage": [amount for amount in self._shrinkages() if amount >= least]}

    def _shrinkages(self) -> list[float]:
        return SHRINKAGES

    @property
    def _input_layout(self) -> Layout:
        basis = self.mapping
        return self._state.stats.layout if basis is None else basis.encoding.layout

    @property
    def stats_(self) -> ClassStats:
        """A copy of the accumulated statistics, before any class weights."""
        return self._fitted_state().stats.copy()

    @property
    def n_features_in_(self) -> int:
        """The number of input columns."""
        layout = self._input_layout
        return len(layout.kinds) if layout.named else layout.n_features

    @property
    def feature_names_in_(self) -> NDArray:
        """The names of the input columns, if they had names."""
        layout = self._input_layout
        if not layout.named:
            raise AttributeError("This model was fitted on columns with no names.")
        return np.array(list(layout.kinds), dtype=object)

    @fitted
    def means_(self) -> Floats:
        """(K, d) the class means."""
        return self._statistics.moments.means.copy()

    @fitted
    def shrinkage_(self) -> float:
        """The shrinkage in use."""
        return self._solution.shrinkage.amount

    @fitted
    def rank_(self) -> int:
        """The number of independent directions in use."""
        return self._solution.findings.rank

    @fitted
    def dropped_features_(self) -> list[str]:
        """The features that are constant, or linear combinations of earlier ones."""
        return diagnostics.dropped_names(self._statistics.layout, self._solution.findings.dropped)

    @fitted
    def leaking_features_(self) -> list[str]:
        """The features that separate classes and never vary inside one."""
        return diagnostics.feature_names(self._statistics.layout, self._solution.findings.leaks)

    def _apply(
        self,
        X: Any,
        answer: Callable[[Any], NDArray],
        width: int = 0,
        axis: Axis | None = None,
        labels: NDArray | None = None,
    ) -> Any:
        """In a cube, an answer of several numbers lies along `axis`: by default, the classes."""
        predictor, execution = self._predictor, Execution(self.n_jobs)
        axis = axis or Axis("class", predictor.classes)
        width = max(width, predictor.width)
        return apply(X, predictor.encoding, answer, execution, width, axis, labels)

    @fitted
    def _row_encoder(self) -> "RowEncoder":
        from streamlda.features.single_row import RowEncoder

        return RowEncoder(self._predictor.encoding)

    def _apply_to_one(self, row: Mapping[str, Any], answer: Callable[[Any], NDArray]) -> Any:
        encoder = self._row_encoder
        row = encoder.completed(row)
        try:
            return answer(encoder.block(row)).tolist()[0]
        except UnusualValueError:
            pass
        return self._apply(encoder.as_table(row), answer).tolist()[0]
