"""What the models share that solve LDA on a fixed map of the rows: the basis, and its rules."""

import copy
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamlda.engine.class_stats import ClassStats
from streamlda.engine.collect import collect
from streamlda.engine.execution import Execution
from streamlda.engine.passes import require_labels, use_of
from streamlda.errors import InputError, listing
from streamlda.features.bases.basis import Basis
from streamlda.features.options import Features, as_features
from streamlda.models.answers.predictors import MappedPredictor
from streamlda.models.framework.learner import Learner, finished_part
from streamlda.models.framework.linear import LinearDiscriminant
from streamlda.models.framework.state import FitState, Learnt
from streamlda.solve.shrinkage import FourthMoment
from streamlda.sources.expanded import ExpandedSource
from streamlda.sources.read import as_source
from streamlda.sources.source import Source
from streamlda.stats.labels import locate
from streamlda.stats.moments import Floats, Keeps

BASIS_ADVICE = "Call fit on a sample of all the data first, or give basis=."


@dataclass(eq=False, repr=False, kw_only=True)
class MappedDiscriminant(LinearDiscriminant):
    """The base of the models whose statistics are those of a basis's features.

    `means_`, `coef_`, `scalings_` and `stats_` are in those features too.
    """

    _FIXED_BY_FIT: ClassVar[tuple[str, ...]] = ("features", "basis")

    basis: Any = None

    @abstractmethod
    def _find_basis(self, source: Source, execution: Execution) -> Basis:
        """Return a basis made from the rows of a source that can be read again."""

    def _given_basis(self, execution: Execution) -> Basis:
        return self.basis

    def _first_basis(self, source: Source, classes: Any, execution: Execution) -> Basis:
        """Return a basis made from the first chunk of `partial_fit`."""
        raise InputError(
            f"{self.name} has no basis yet, and one chunk may not cover the data. {BASIS_ADVICE}"
        )

    def _require_shuffled(self, source: Source, classes: Any) -> None:
        if classes is None or not source.rereadable:
            raise InputError(
                f"{self.name} has no basis yet, and one chunk may not cover the data. "
                f"{BASIS_ADVICE} If the chunks are shuffled, pass classes= and the first one "
                "gives the basis."
            )

    def keeps(self) -> Keeps:
        return "pooled" if self.class_weight is None else "per_class"

    @property
    def basis_(self) -> Any:
        """The map from the columns to the features that are solved. Shards can share it."""
        return self.mapping

    def needs_rows(self, source: Source) -> bool:
        return True

    def _add(self, X: Any, y: Any, classes: Any, sample_weight: Any) -> Self:
        source = as_source(X, y, sample_weight)
        require_labels(source)
        from_chunk = partial(self._first_basis, source, classes)
        trial = self._started(from_chunk if self.basis is None else self._given_basis)
        mapped = _mapped(source, trial.basis_)
        self._state = Learner._add(trial, mapped, None, classes, None)._state
        return self

    def fit_stats(self, stats: ClassStats) -> NoReturn:
        """Refuse: statistics of the columns do not determine those of the basis's features."""
        raise InputError(
            f"{self.name} needs the rows, not their statistics. Call fit, or fit each "
            "shard with the same basis= and merge the models."
        )

    def merge(self, other: Learner | ClassStats) -> Self:
        """Return a new model of the rows of both sides, which must have the same basis."""
        basis = self.basis_
        if isinstance(other, ClassStats):
            self.fit_stats(other)
        if isinstance(other, type(self)) and other.basis_ != basis:
            raise InputError(
                f"These models have different bases ({basis.fingerprint} and "
                f"{other.basis_.fingerprint}), so their statistics do not add up. Fit one model "
                "first, and give every other shard basis=model.basis_ (--like on the command line)."
            )
        return super().merge(other)

    def update(self, source: Source, **running: Any) -> Self:
        """Add the rows of a source's files that the model has not seen, in its own basis."""
        if not self._is_fitted and (self.basis is None or self.calibrate):
            return self.fit(finished_part(source), **running)
        trial = self._started(self._given_basis)
        self._state = Learner.update(
            trial, _mapped(as_source(source), trial.basis_), **running
        )._state
        return self

    def _learn(self, source: Source, execution: Execution) -> FitState:
        require_labels(source)
        if self.basis is not None:
            basis = self._given_basis(execution)
        elif source.rereadable:
            basis = self._find_basis(source, replace(execution, checkpoint=None))
        else:
            raise InputError(
                f"{source.name} can be read only once, but {self.name} needs a first "
                "pass for its basis. Save it to a file, or take the basis of an earlier model "
                "with basis= (--like on the command line)."
            )
        stats = collect(_mapped(source, basis), self.keeps(), None, execution)
        return self._new_state(stats, Learnt(basis=basis))

    def _started(self, make_basis: Callable[[Execution], Basis]) -> Self:
        """Return a copy that has a basis, and so can take rows."""
        trial = copy.copy(self)
        if not self._is_fitted:
            self._check()
            empty = ClassStats.keeping(self.keeps())
            trial._state = self._new_state(empty, Learnt(basis=make_basis(Execution(self.n_jobs))))
        return trial

    def _shared_with_shards(self) -> dict[str, Any]:
        return super()._shared_with_shards() | {"basis": self.basis_}

    def _check_basis(self, kind: type[Basis]) -> None:
        if not isinstance(self.basis, kind):
            raise InputError(
                f"basis must be the basis_ of a fitted {self.name}, "
                f"not a {type(self.basis).__name__}."
            )
        features, known = as_features(self.features), self.basis.features
        # A basis may hash more columns than it was asked to.
        asked = {name: size for name, size in known.buckets.items() if name in features.buckets}
        # It may also have found text, and it has fixed the words.
        text = [name for name in known.text if name in features.text]
        words = {name: known.vocabulary[name] for name in text if name in features.vocabulary}
        same = Features(), known, replace(known, hashed=asked, frequent=None, text=words or text)
        if features not in same and not features.needs_sample:
            raise InputError(
                f"The basis was made with {known}, not {features}. Leave features out, as the "
                "basis brings its own."
            )

    def _new_predictor(self) -> MappedPredictor:
        own = {"encoding": self.basis_.encoding, "mapping": self.basis_}
        return MappedPredictor(**vars(super()._new_predictor()) | own)

    def _word_weights(self) -> Floats | None:
        """A word has no weight of its own in a basis that is not linear."""
        return None

    def _fourth_moment(self, execution: Execution, source: Source | None) -> FourthMoment | None:
        return super()._fourth_moment(execution, source and _mapped(source, self.basis_))


def require_every_class(classes: ArrayLike, found: NDArray) -> None:
    """Refuse a first chunk that lacks a class, as input sorted by class would."""
    declared = np.unique(classes)
    if len(absent := declared[locate(declared, found) < 0]):
        raise InputError(
            f"The first chunk has no rows of {listing(absent)} to draw a basis from. {BASIS_ADVICE}"
        )


def _mapped(source: Source, basis: Basis) -> Source:
    use, layout = use_of(basis.encoding), basis.encoding.layout
    columns = len(layout.variables) or layout.n_features
    sizes = basis.size, columns, basis.stored
    return ExpandedSource(source.prepared(use), basis.mapped, repr(basis), use, *sizes)
