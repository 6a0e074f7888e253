"""How every model takes in rows: all at once, in chunks, as updates or from another model."""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from streamlda.engine.checkpoint import Checkpoint, as_checkpoint
from streamlda.engine.class_stats import ClassStats
from streamlda.engine.collect import collect
from streamlda.engine.execution import Execution
from streamlda.engine.first_passes import after_first_passes
from streamlda.errors import InputError
from streamlda.models.answers.predictors import Predictor
from streamlda.models.framework import diagnostics
from streamlda.models.framework.calibration import held_out_calibration
from streamlda.models.framework.model import Model
from streamlda.models.framework.state import FitState, Learnt
from streamlda.solve.calibration import Calibration
from streamlda.sources.read import as_source
from streamlda.sources.source import Source
from streamlda.stats.labels import unite
from streamlda.stats.moments import DETAIL
from streamlda.storage import PathLike

if TYPE_CHECKING:
    from distributed import Client


class Learner(Model):
    """A model that takes in rows.

    One that reads them more than once gives `_extra_pass`, and `_learn` if such a pass shapes the
    statistics.
    """

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        memory: int | str | None = None,
        progress: bool = False,
        checkpoint: PathLike | Checkpoint | None = None,
        client: "Client | None" = None,
    ) -> Self:
        """Learn from all the rows, forgetting any earlier ones, and solve.

        Parameters
        ----------
        X : Source, array or table
            A `Source` from `read`, or an array, sparse matrix, DataFrame, Arrow table, Zarr array
            or Dask array.
        y : array or str, optional
            The labels or the name of their column, unless the source has them.
        sample_weight : array, optional
            A non-negative weight for each row, unless the source has them.
        memory : int or str, optional
            The most memory to use, in bytes or as "1GB".
        progress : bool
            Whether to show a progress bar.
        checkpoint : str or path, optional
            A file that lets an interrupted pass resume.
        client : distributed.Client, optional
            A cluster to do the reading.

        Returns
        -------
        self
            The fitted model. If the fit fails, the model stays as it was.
        """
        self._check()
        execution = Execution(self.n_jobs, memory, progress, checkpoint, client)
        return self._fit(self._training_source(X, y, sample_weight), execution)

    def _fit(self, source: Source, execution: Execution) -> Self:
        if not source.rereadable:
            self._require_one_pass("This input can be read only once")
        self._require_rereadable(source)
        trial = copy.copy(self)
        trial._state = self._learn(source, execution)
        trial._calibrate(source, execution)
        return self._adopt(trial, execution, source)

    def fit_stats(self, stats: ClassStats) -> Self:
        """Solve from accumulated statistics, reading no rows.

        Parameters
        ----------
        stats : ClassStats
            From `accumulate`, with at least the detail that `keeps` names. They are copied.

        Returns
        -------
        self
            The fitted model.
        """
        self._check()
        if not isinstance(stats, ClassStats):
            raise InputError(
                f"fit_stats takes a ClassStats from accumulate, not a {type(stats).__name__}."
            )
        if self.calibrate:
            raise InputError("calibrate=True needs the rows, not their statistics. Call fit.")
        trial = copy.copy(self)
        trial._state = self._new_state(stats.copy())
        return self._adopt(trial, Execution(self.n_jobs), None)

    def partial_fit(
        self, X: Any, y: Any = None, classes: Any = None, sample_weight: Any = None
    ) -> Self:
        """Add rows to those seen so far. The model is solved when it is next used.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.
        classes : array, optional
            Never needed, as a class may first appear in any chunk. A declared class that has no
            rows yet is left out of the model, with a warning.

        Returns
        -------
        self
            The model with the rows added. A rejected chunk changes nothing.
        """
        if self._is_fitted or not self.calibrate:
            return self._add(X, y, classes, sample_weight)
        source = as_source(X, y, sample_weight)
        self._require_rereadable(source)
        trial = copy.copy(self)._add(source, None, classes, None)
        trial._calibrate(source, Execution(self.n_jobs))
        self._state = trial._state
        return self

    def _add(self, X: Any, y: Any, classes: Any, sample_weight: Any) -> Self:
        is_checked = self._is_fitted and self._state.takes_rows
        state = self._state if is_checked else self._open_state("partial_fit sees each row once")
        stats = state.stats.copy()
        stats.partial_fit(X, y, sample_weight, execution=Execution(self.n_jobs))
        learnt = state.learnt if classes is None else _declaring(state.learnt, classes)
        self._state = FitState(stats, learnt, state.fixed, takes_rows=True)
        return self

    def update(
        self,
        source: Source,
        *,
        memory: int | str | None = None,
        progress: bool = False,
        checkpoint: PathLike | Checkpoint | None = None,
        client: "Client | None" = None,
    ) -> Self:
        """Add the rows of a source's files that the model has not seen. See `ClassStats.update`.

        Parameters
        ----------
        source : Source
            Files from `read`, which may include those already seen.
        memory, progress, checkpoint, client
            As in `fit`.

        Returns
        -------
        self
            The model with the rows added. It is solved when it is next used.
        """
        state = self._open_state("An update reads only the new rows")
        execution = Execution(self.n_jobs, memory, progress, checkpoint, client)
        if self.calibrate and not self._is_fitted:
            return self._fit(finished_part(source), execution)
        stats = state.stats
        is_open = stats.features.needs_sample or stats.features.takes_every_word
        if not self._is_fitted or (is_open and not stats.n_rows):
            features = as_checkpoint(checkpoint).continuing(stats.features)
            if is_open:
                features = after_first_passes(features, finished_part(source), execution)
            stats = ClassStats.keeping(stats.keeps, features)
        self._state = FitState(
            stats.copy().update(source, execution=execution), state.learnt, state.fixed
        )
        return self

    def merge(self, other: "Learner | ClassStats") -> Self:
        """Combine the rows of two sides, changing neither.

        Parameters
        ----------
        other : model or ClassStats
            A fitted model of the same class, or statistics.

        Returns
        -------
        model
            A new model of all the rows, with this one's parameters.
        """
        self._fitted_state()
        state = self._open_state("Merging reads no rows")
        learnt = state.learnt
        if type(other) is type(self):
            assert isinstance(other, Learner)
            other._fitted_state()
            theirs = other._open_state("Merging reads no rows")
            other = theirs.stats
            if theirs.learnt.declared:
                learnt = _declaring(learnt, theirs.learnt.declared)
        elif not isinstance(other, ClassStats):
            theirs_name = other.name if isinstance(other, Learner) else type(other).__name__
            raise InputError(
                f"{self.name} cannot merge with {theirs_name}. "
                "Fit the same kind of model on every shard."
            )
        merged = copy.copy(self)
        merged._state = FitState(state.stats.merge(other), learnt, state.fixed)
        merged._require_detail(merged._state.stats)
        return merged

    def for_shard(self) -> Self:
        """Return an unfitted copy that shares what a first pass fixed, so that the two merge."""
        return self.unfitted(**self._shared_with_shards())

    def _shared_with_shards(self) -> dict[str, Any]:
        return {"features": self._fitted_state().stats.features}

    def needs_rows(self, source: Source) -> bool:
        """Return whether `fit` may need more of this source than `fit_stats` would be given."""
        return self.calibrate or self._solves_by_passes(source)

    def _solves_by_passes(self, source: Source) -> bool:
        return self._extra_pass() is not None

    def can_become(self, other: "Learner", source: Source) -> bool:
        """Return whether taking `other`'s parameters equals fitting it to the same source."""
        return (
            not other.calibrate
            and not (self._solves_by_passes(source) or other._solves_by_passes(source))
            and DETAIL.index(self._state.stats.keeps) >= DETAIL.index(other.keeps())
            and all(getattr(self, name) is getattr(other, name) for name in self._FIXED_BY_FIT)
        )

    def _training_source(self, X: Any, y: Any, sample_weight: Any) -> Source:
        return as_source(X, y, sample_weight)

    def _extra_pass(self) -> tuple[str, str] | None:
        """Return the option that needs another pass and what to do instead, if there is one."""
        if self._covariance_options().shrinkage == "ledoit-wolf":
            return 'shrinkage="ledoit-wolf"', 'Use shrinkage="oas" or "auto", or call fit on files.'
        return None

    def _learn(self, source: Source, execution: Execution) -> FitState:
        return self._new_state(collect(source, self.keeps(), self.features, execution))

    def _open_state(self, action: str) -> FitState:
        """Return the state, or an empty one, once it is clear that it can take more rows."""
        self._check()
        self._require_one_pass(action)
        if not self._is_fitted:
            return self._new_state(ClassStats.keeping(self.keeps(), self.features))
        self._require_unchanged()
        self._require_detail(self._state.stats)
        return self._state

    def _adopt(self, trial: "Learner", execution: Execution, source: Source | None) -> Self:
        """Solve on a copy and then take its state, so that a failed fit changes nothing."""
        trial._state.solution = trial._checked_solve(execution, source)
        trial.predictor()
        self._state = trial._state
        return self

    def _calibrate(self, source: Source, execution: Execution) -> None:
        if self.calibrate:
            learnt = replace(self._state.learnt, calibration=self._calibration(source, execution))
            self._state = replace(self._state, learnt=learnt)

    def _calibration(self, source: Source, execution: Execution) -> Calibration:
        stats, execution = self._state.stats, replace(execution, checkpoint=None)
        diagnostics.check_classes(stats)
        model = copy.copy(self)
        del model._state
        model.calibrate, model.costs, model.priors = False, None, "uniform"

        def fit(rows: Source) -> Predictor:
            return model._fit(rows, execution).predictor()

        return held_out_calibration(fit, source, stats.statistics, execution)

    def _require_rereadable(self, source: Source) -> None:
        if self.calibrate and not source.rereadable:
            raise InputError(
                f"{source.name} can be read only once, but calibrate=True (--calibrate) reads the "
                "rows again. Save it to a file."
            )

    def _require_one_pass(self, action: str) -> None:
        if (extra := self._extra_pass()) is not None:
            raise InputError(f"{action}, but {extra[0]} needs another pass. {extra[1]}")


def _declaring(learnt: Learnt, classes: ArrayLike) -> Learnt:
    return replace(learnt, declared=unite(np.array(learnt.declared), np.unique(classes)).tolist())


def finished_part(source: Source) -> Source:
    """Return the rows for a first update, less any last line that is still being written."""
    from streamlda.sources.incremental.updates import finished_rows

    return finished_rows(as_source(source), ())
