"""What a model is: parameters and a state, which is solved on first use and saved whole."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamlda import archive
from streamlda.engine.class_stats import ClassStats
from streamlda.engine.execution import Execution, single_blas_thread
from streamlda.errors import InputError, listing, warn
from streamlda.features.encoding import Encoding
from streamlda.features.options import Features
from streamlda.models.answers.predictors import Predictor
from streamlda.models.framework import diagnostics
from streamlda.models.framework.further_passes import LabelledRows
from streamlda.models.framework.state import FitState, Learnt, fitted
from streamlda.solve.calibration import Calibration
from streamlda.solve.covariance_options import CovarianceOptions, bad_option
from streamlda.solve.decisions import check_decisions, class_factors, class_priors, cost_matrix
from streamlda.solve.shrinkage import FourthMoment, Shrinkage
from streamlda.solve.whitening import Findings, Whitening
from streamlda.sources.source import Source
from streamlda.stats.labels import locate
from streamlda.stats.moments import DETAIL, Floats, Keeps
from streamlda.stats.statistics import Statistics
from streamlda.storage import Options, PathLike

_STATS = "stats."
# The numbers of features that are solved on one thread. Below them BLAS starts none anyway.
_ONE_THREAD = (16, 512)

_ADVICE = {
    "pooled": "covariances. Accumulate them again in full",
    "per_class": "scatter for each class. Accumulate them with per_class=True, or fit again",
}


@dataclass(eq=False, repr=False, kw_only=True)
class Model(ABC):
    """The root of every model's core. Its fields are the parameters that every model has.

    A subclass gives `keeps`, `_solve` and `_new_predictor`. Its solution is a frozen dataclass with
    `shrinkage` and `findings`.
    """

    # The model's name in `registry.MODELS`.
    kind: ClassVar[str]
    _NOT_FITTED: ClassVar[type[Exception]] = AttributeError
    # Parameters that leave the solution as it is, and those that only a new fit can change.
    _AFTER_SOLVING: ClassVar[tuple[str, ...]] = (
        "priors",
        "prior_smoothing",
        "costs",
        "calibrate",
        "n_jobs",
    )
    _FIXED_BY_FIT: ClassVar[tuple[str, ...]] = ("features",)
    # The dataclasses that a saved file of this model may hold.
    _RECORDS: ClassVar[tuple[type, ...]] = (
        Learnt,
        Calibration,
        Features,
        Shrinkage,
        Findings,
        Whitening,
    )

    shrinkage: float | str | None = None
    priors: str | ArrayLike | Mapping[Any, float] | None = None
    prior_smoothing: float = 0
    class_weight: str | Mapping[Any, float] | None = None
    costs: ArrayLike | None = None
    calibrate: bool = False
    ddof: int = 0
    features: Features | None = None
    n_jobs: int | None = None

    if TYPE_CHECKING:
        _state: FitState = field(init=False)

    @abstractmethod
    def keeps(self) -> Keeps:
        """Return the statistics this model needs: "diagonal", "pooled" or "per_class"."""

    @abstractmethod
    def _solve(self, execution: Execution, source: Source | None) -> Any:
        """Return the solution of `self._statistics`. `source` is there during `fit` only."""

    @abstractmethod
    def _new_predictor(self) -> Predictor:
        """Return the predictor of `self._solution`. `_decisions` gives its leading fields."""

    @property
    def name(self) -> str:
        """The name that a user knows the model by: its `kind`, or that of their own subclass."""
        return self.kind if self._is_built_in else type(self).__name__

    @property
    def _is_built_in(self) -> bool:
        return type(self).__module__.startswith("streamlda.")

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the arguments of the constructor by name."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **parameters: Any) -> Self:
        """Change parameters. A fitted model is solved again when next used, if they call for it."""
        for name, value in parameters.items():
            setattr(self, name, value)
        return self

    def unfitted(self, **changes: Any) -> Self:
        """Return a new model with these parameters, but for `changes`, and no rows."""
        return type(self)(**self.get_params(deep=False) | changes)

    def __setattr__(self, name: str, value: Any) -> None:
        own = self.__dict__
        if "_state" in own and name in own and not name.startswith("_"):
            state = own["_state"]
            stays = name in self._AFTER_SOLVING or _same(own[name], value)
            if not stays or (name == "reduced_rank" and own[name] != value):
                state = replace(state, learnt=replace(state.learnt, calibration=None))
            own["_state"] = replace(
                state, solution=state.solution if stays else None, takes_rows=False
            )
        super().__setattr__(name, value)

    def _check(self) -> None:
        """Refuse bad parameters, before any row is read."""
        self._covariance_options()
        check_decisions(self.priors, self.prior_smoothing, self.class_weight, self.costs)
        if not isinstance(self.calibrate, bool | np.bool_):
            raise bad_option("calibrate", self.calibrate, "True or False")

    def _covariance_options(self) -> CovarianceOptions:
        names = (option.name for option in fields(CovarianceOptions))
        return CovarianceOptions(
            **{name: getattr(self, name) for name in names if name in self.__dict__}
        )

    @property
    def _is_fitted(self) -> bool:
        return "_state" in self.__dict__

    def _fitted_state(self) -> FitState:
        if not self._is_fitted:
            raise self._NOT_FITTED(
                f"This {self.name} is not fitted yet. Call fit, partial_fit or fit_stats."
            )
        return self._state

    def _new_state(self, stats: ClassStats, learnt: Learnt | None = None) -> FitState:
        fixed = {name: getattr(self, name) for name in self._FIXED_BY_FIT}
        return FitState(stats, learnt or Learnt(), fixed)

    def _require_unchanged(self) -> None:
        for name, value in self._state.fixed.items():
            if value is not getattr(self, name) and not _same(value, getattr(self, name)):
                raise InputError(
                    f"{name} was changed after the rows were read. Fit again, or set it back."
                )

    def _require_detail(self, stats: ClassStats) -> None:
        if self._state.learnt.rows_left_out:
            raise InputError(
                "This model has more features than rows, so its rows are its statistics, and it "
                "was saved without them. It can predict, but not learn more, be solved again or "
                "give covariance_. Fit it again, and save it with keep_rows=True."
            )
        if DETAIL.index(stats.keeps) < DETAIL.index(self.keeps()):
            weighted = " with class_weight" if self.class_weight is not None else ""
            raise InputError(
                f"{self.name}{weighted} cannot use these statistics: they hold no "
                f"{_ADVICE[self.keeps()]}."
            )

    @property
    def classes_(self) -> NDArray:
        """The sorted labels that have rows."""
        return self._fitted_state().stats.classes

    def _empty_classes(self) -> NDArray:
        declared = np.array(self._state.learnt.declared)
        return (
            declared[locate(declared, self._state.stats.classes) < 0] if declared.size else declared
        )

    @fitted
    def _class_factors(self) -> Floats:
        stats = self._state.stats
        if self.class_weight is None:
            return np.ones(len(stats.classes))
        given = self.class_weight
        if isinstance(given, Mapping):
            waiting = self._empty_classes().tolist()
            given = {label: factor for label, factor in given.items() if label not in waiting}
        return class_factors(given, stats.classes, stats.moments.weights)

    @fitted
    def _statistics(self) -> Statistics:
        """The statistics that are solved: those accumulated, times the class weights."""
        diagnostics.check_classes(self._state.stats)
        statistics = self._state.stats.statistics
        if self.class_weight is None:
            return statistics
        return statistics.reweighted(self._class_factors)

    def weighted_statistics(self) -> tuple[Statistics, Floats]:
        """Return the statistics that are solved, and the class weights that are in them."""
        return self._statistics, self._class_factors

    @fitted
    def _encoding(self) -> Encoding:
        stats = self._state.stats
        if self.class_weight is None:
            return stats.encoding
        # Class weights move the averages that stand in for missing values.
        weighted = self._statistics
        return Encoding(stats.features, weighted.layout, weighted.moments.centred_means()[0])

    @fitted
    def _solution(self) -> Any:
        state = self._state
        if state.solution is None:
            state.solution = self._checked_solve(Execution(self.n_jobs), None)
        return state.solution

    def _checked_solve(self, execution: Execution, source: Source | None) -> Any:
        self._check()
        self._require_unchanged()
        self._require_detail(self._state.stats)
        # Threads cost a small solve more than they give, and far more on a busy machine.
        small = _ONE_THREAD[0] <= self._state.stats.n_features <= _ONE_THREAD[1]
        with single_blas_thread() if small or self.n_jobs == 1 else nullcontext():
            solution = self._solve(execution, source)
        if len(empty := self._empty_classes()):
            warn(f"The model leaves out declared classes that have no rows: {listing(empty)}.")
        return solution

    def _fourth_moment(self, execution: Execution, source: Source | None) -> FourthMoment | None:
        """Return the second pass that Ledoit-Wolf makes, if there is a source to make it on."""
        if source is None or self._covariance_options().shrinkage != "ledoit-wolf":
            return None
        known = self._statistics, self._class_factors, self._encoding
        return LabelledRows(source, *known, execution).fourth_moment

    @fitted
    def priors_(self) -> Floats:
        """(K,) the prior of each class."""
        return self._priors(self._statistics.moments.weights)

    def _priors(self, weights: Floats) -> Floats:
        self._check()
        priors: Any = self.priors
        statistics = self._statistics
        declared = self._state.learnt.declared
        if np.ndim(priors) == 1 and len(priors) == len(declared) != len(statistics.classes):
            priors = dict(zip(declared, priors, strict=True))
        return class_priors(priors, self.prior_smoothing, statistics.classes, weights)

    def _decisions(self) -> tuple[NDArray, Encoding, Floats, Floats | None]:
        """Return the classes, encoding, priors and costs."""
        costs: Any = self.costs
        priors, classes = self.priors_, self.classes_
        declared = np.array(self._state.learnt.declared)
        if costs is not None and len(costs) == len(declared) != len(classes):
            present = locate(classes, declared)
            costs = np.asarray(costs)[np.ix_(present, present)] if present.min() >= 0 else costs
        return classes, self._encoding, priors, cost_matrix(costs, classes)

    def predictor(self) -> Predictor:
        """Return the solved model as a frozen, picklable object that scores encoded blocks."""
        return self._predictor

    @fitted
    def _predictor(self) -> Predictor:
        self._require_unchanged()
        predictor, calibration = self._new_predictor(), self._state.learnt.calibration
        if reading := self._state.stats.reading:
            decimals = self._state.stats.statistics.decimals
            encoding = replace(predictor.encoding, reading=reading, decimals=decimals)
            predictor = replace(predictor, encoding=encoding)
        if not self.calibrate:
            return predictor
        if calibration is None:
            raise InputError(
                "calibrate=True needs the rows: it was set after the fit, or a parameter that "
                "shapes the scores was changed since. Fit again, or set calibrate=False."
            )
        if len(calibration.shares) != len(predictor.classes):
            warn("A class came after the calibration, so that is not used. Fit again to renew it.")
            return predictor
        return replace(predictor, calibration=calibration)

    def save(
        self, path: PathLike, keep_rows: bool = False, storage_options: Options = None
    ) -> None:
        """Write the parameters, statistics and solution to one file, atomically.

        A model that was loaded and then took rows is not saved over its file if another run has
        replaced that meanwhile, as the other run's rows would be lost.

        Parameters
        ----------
        path : str or path
            A local path or an fsspec URL. `load` reads it back.
        keep_rows : bool
            Whether a wide model, whose statistics are its rows, saves them. Without them it
            predicts but cannot go on learning.
        storage_options : dict, optional
            Passed to fsspec for a URL, and never saved.
        """
        state = self._fitted_state()
        self._require_unchanged()
        # A shard with one class has no solution yet, but is worth saving for a merge.
        solution = self._solution if diagnostics.is_solvable(state.stats) else None
        learnt = state.learnt
        if state.stats.n_rows and state.stats.moments.kept is not None and not keep_rows:
            solution, learnt = self._without_rows(solution), replace(learnt, rows_left_out=True)
        stats_header, stats_arrays = state.stats.pack(keep_rows=keep_rows)
        arrays = {_STATS + name: array for name, array in stats_arrays.items()}
        parameters = self._saved_parameters()
        subclass = {"module": type(self).__module__, "name": self.name}
        header = {
            "kind": self.kind,
            "subclass": None if self._is_built_in else subclass,
            "stats": stats_header,
            "parameters": {k: archive.encode(parameters[k], k, arrays) for k in sorted(parameters)},
            "learnt": archive.encode(learnt, "learnt", arrays),
            "solution": archive.encode(solution, "solution", arrays),
        }
        with state.stats.saving(path, storage_options):
            archive.write(path, header, arrays, storage_options)

    @classmethod
    def unpack(cls, header: Mapping[str, Any], arrays: Mapping[str, NDArray]) -> Self:
        """Return the model that `save` wrote as this header and these arrays."""
        decode = partial(archive.decode, arrays=arrays, kinds=cls._RECORDS)
        saved = {name: decode(value) for name, value in header["parameters"].items()}
        taken = inspect.signature(cls).parameters
        model = cls(**{name: value for name, value in saved.items() if name in taken})
        # A subclass's constructor need not take every parameter of the model beneath it.
        for name in ({own.name for own in fields(cls)} - taken.keys()) & saved.keys():
            setattr(model, name, saved[name])
        own = {k.removeprefix(_STATS): v for k, v in arrays.items() if k.startswith(_STATS)}
        stats = ClassStats.unpack(header["stats"], own)
        model._state = model._new_state(stats, decode(header["learnt"]))
        model._state.solution = decode(header["solution"])
        return model

    def _saved_parameters(self) -> dict[str, Any]:
        built_in = {own.name: getattr(self, own.name) for own in fields(self)}
        return built_in | self.get_params(deep=False)

    def _without_rows(self, solution: Any) -> Any:
        """Return the solution less any part that is made of training rows."""
        return solution


def _same(a: Any, b: Any) -> bool:
    """Whether two parameter values are surely equal. A dict may have been edited."""
    if a is b:
        return not isinstance(a, dict)
    return type(a) is type(b) and not isinstance(a, np.ndarray | dict) and (a == b) is True
