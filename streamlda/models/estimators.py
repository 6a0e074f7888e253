"""The public estimators: each model's core, with what scikit-learn's tools expect of it."""

import copy
import sys
import warnings
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.exceptions import DataConversionWarning, NotFittedError
from sklearn.utils import Tags, estimator_html_repr

from streamlda.errors import InputError
from streamlda.models.flexible.core import FlexibleLDACore
from streamlda.models.framework.discriminant import Discriminant
from streamlda.models.framework.linear import LinearDiscriminant
from streamlda.models.framework.state import fitted
from streamlda.models.hierarchical import HierarchicalLDACore
from streamlda.models.kernel import KernelLDACore
from streamlda.models.lda import LDACore
from streamlda.models.qda import QDACore
from streamlda.models.sparse import SparseLDACore
from streamlda.sources.source import Source
from streamlda.stats.moments import Floats


class Estimator(Discriminant, ClassifierMixin, BaseEstimator):
    """Makes a core a scikit-learn classifier."""

    _NOT_FITTED: ClassVar[type[Exception]] = NotFittedError
    _is_on_display = False

    get_params = BaseEstimator.get_params
    set_params = BaseEstimator.set_params

    def _training_source(self, X: Any, y: Any, sample_weight: Any) -> Source:
        source = super()._training_source(X, y, sample_weight)
        if isinstance(y, np.ndarray) and y.shape[1:] == (1,):
            message = "A column-vector y was passed when a 1d array was expected. Use y.ravel()."
            warnings.warn(message, DataConversionWarning, stacklevel=3)
        return source

    def __sklearn_is_fitted__(self) -> bool:
        return self._is_fitted

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __dir__(self) -> list[str]:
        """List the attributes that the model has, without solving it."""

        def is_listed(name: str) -> bool:
            if isinstance(getattr(type(self), name, None), fitted):
                return self._is_fitted and (not self._is_on_display or name in self._state.results)
            return hasattr(self, name)

        return [name for name in object.__dir__(self) if is_listed(name)]

    # A notebook's diagram reads every attribute in `dir`, and the names of the outputs.
    def _on_display(self) -> Self:
        shown = copy.copy(self)
        shown._is_on_display = True
        if self._is_fitted and self._state.solution is None:
            shown.__dict__["get_feature_names_out"] = None
        return shown

    def _html_repr(self) -> str:
        return estimator_html_repr(self._on_display())

    def _get_fitted_attr_html(self, *args: Any, **kwargs: Any) -> Any:
        return BaseEstimator._get_fitted_attr_html(self._on_display(), *args, **kwargs)


class _Coefficients(fitted[Floats]):
    """`coef_`, which is kept from scikit-learn's selectors unless it has one for each column.

    They pair the two by position and ask the model nothing else, so only the caller shows them.
    """

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        coefficients = super().__get__(model, owner)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if model is None or not caller.startswith("sklearn.feature_selection"):
            return coefficients
        layout = model._input_layout
        if model.mapping is None and layout.is_plain and layout.n_features == len(layout.columns):
            return coefficients
        raise InputError(
            f"This selector needs one coefficient for each column, and {model.name} has made other "
            "features of the columns. Encode categories and fill gaps in an earlier step, or "
            "choose features with streamlda.stepwise or SparseLDA."
        )


class Transformer(LinearDiscriminant, TransformerMixin, Estimator):
    """Makes a core that projects a scikit-learn transformer too."""

    # `set_output` wraps only a method that is in the body of a class.
    transform = LinearDiscriminant.transform
    coef_ = _Coefficients(LinearDiscriminant.coef_.compute)


class LDA(LDACore, Transformer):
    __doc__ = LDACore.__doc__


class QDA(QDACore, Estimator):
    __doc__ = QDACore.__doc__


class SparseLDA(SparseLDACore, Transformer):
    __doc__ = SparseLDACore.__doc__


class KernelLDA(KernelLDACore, Transformer):
    __doc__ = KernelLDACore.__doc__


class FlexibleLDA(FlexibleLDACore, Transformer):
    __doc__ = FlexibleLDACore.__doc__


class HierarchicalLDA(HierarchicalLDACore, Transformer):
    __doc__ = HierarchicalLDACore.__doc__
