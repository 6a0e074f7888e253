"""Grids of parameters: listing their settings, and fitting them with shared work."""

import copy
import math
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from streamlda.analysis.cross_validation.scoring import Scorer, StackedScorer, stacked
from streamlda.analysis.evaluation import require_model
from streamlda.engine.execution import Execution
from streamlda.errors import InputError, StreamLDAWarning, printable, unknown_name
from streamlda.models.framework.discriminant import Discriminant
from streamlda.sources.source import Source

MOST_SETTINGS = 10_000
Fit = Callable[[Discriminant], Discriminant]


def default_grid(model: Discriminant, n_features: int | None = None) -> dict[str, list[Any]]:
    """List the values worth trying for the parameters of a model that are not set.

    Parameters
    ----------
    model : estimator
        It need not be fitted.
    n_features : int, optional
        If known, it rules out values that would be pointless or slow.

    Returns
    -------
    dict of str to list
        A grid for `cross_validate`.

    Examples
    --------
    >>> import streamlda as sl
    >>> sl.default_grid(sl.QDA(pooling=0.5)).keys()
    dict_keys(['shrinkage'])
    """
    require_model(model, "default_grid")
    return model.default_grid(n_features)


def settings_of(grid: Any, model: Discriminant) -> list[dict[str, Any]]:
    """Return every combination of a dict of lists, or of each of several, the last name fastest."""
    grids = [grid or {}] if grid is None or isinstance(grid, Mapping) else grid
    if not (
        isinstance(grids, list | tuple) and grids and all(isinstance(g, Mapping) for g in grids)
    ):
        raise InputError(
            'grid must be a dict of lists such as {"shrinkage": [0, 0.1]}, a list of those, or '
            f'"default", not {printable(repr(grid))}.'
        )
    known = model.get_params(deep=False)
    lists = [{name: _values(name, given, known) for name, given in g.items()} for g in grids]
    count = sum(math.prod(map(len, each.values())) for each in lists)
    if count > MOST_SETTINGS:
        raise InputError(f"The grid has {count:,} settings, and the limit is {MOST_SETTINGS:,}.")
    return [dict(zip(g, values, strict=True)) for g in lists for values in product(*g.values())]


def _values(name: str, given: Any, known: Mapping[str, Any]) -> list[Any]:
    if name not in known:
        raise unknown_name("parameter", name, known, where="grid")
    is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    values = [v.item() if isinstance(v, np.generic) else v for v in given] if is_list else []
    if not values:
        raise InputError(
            f"grid: {name} must have a list of values to try, not {printable(repr(given))}."
        )
    return values


def needs_rows(models: list[Discriminant], source: Source) -> bool:
    """Whether one set of statistics may not be enough to solve all the models."""
    return any(m.needs_rows(source) or m.features is not models[0].features for m in models)


@dataclass
class Refitting:
    """Turns unfitted `models` into scorers. `failures` holds the settings that cannot be fitted."""

    models: list[Discriminant]
    source: Source
    execution: Execution
    failures: dict[int, InputError] = field(default_factory=dict)
    held: int = 0

    def scorers(self, fit: Fit, scorer: Callable[[int, Discriminant], Scorer]) -> list[Scorer]:
        # The final fit gives the warnings that matter, once.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", StreamLDAWarning)
            return stacked(list(self._each(fit, scorer)))

    def _each(self, fit: Fit, scorer: Callable[[int, Discriminant], Scorer]) -> Iterator[Scorer]:
        fitted = None
        for setting, model in enumerate(self.models):
            if setting in self.failures:
                continue
            try:
                if fitted is None or not fitted.can_become(model, self.source):
                    fitted = fit(copy.copy(model))
                else:
                    _become(fitted, model)
                found = scorer(setting, fitted)
            except InputError as error:
                self.failures[setting] = error
                continue
            self._count(found)
            yield found

    def _count(self, scorer: Scorer) -> None:
        # A stack is held in float64, again while it is stacked, and in float32.
        self.held += (
            2 * scorer.weights.nbytes if isinstance(scorer, StackedScorer) else 2 * _size(scorer)
        )
        what = "The models of every fold and setting"
        self.execution.require(self.held, what, "Use a smaller grid or fewer folds.")


def _size(value: object) -> int:
    """Return the bytes of the arrays inside a value, without copying them."""
    buffers: list[pickle.PickleBuffer] = []
    pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return sum(memoryview(buffer).nbytes for buffer in buffers)


def _become(fitted: Discriminant, model: Discriminant) -> None:
    """Change only what differs, so that a new rank or new priors keep the solution."""
    for name, value in vars(model).items():
        if getattr(fitted, name) is not value:
            setattr(fitted, name, value)
