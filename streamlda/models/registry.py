"""Every kind of model by name, and reading a saved file back as one.

`streamlda --help` imports this module, so it imports numerical libraries only when it loads a file.
"""

from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from streamlda.errors import InputError, printable, quoted, warn

if TYPE_CHECKING:
    from streamlda.engine.class_stats import ClassStats
    from streamlda.models.estimators import Estimator
    from streamlda.models.framework.discriminant import Discriminant

M = TypeVar("M", bound="Discriminant")


class Entry(NamedTuple):
    """A model's name after `--model`, and where under `streamlda.models` its core is."""

    flag: str
    core: str


# Keyed by the core's `kind`, which names the estimator and is written in saved files.
MODELS = {
    "LDA": Entry("lda", "lda:LDACore"),
    "QDA": Entry("qda", "qda:QDACore"),
    "SparseLDA": Entry("sparse", "sparse:SparseLDACore"),
    "KernelLDA": Entry("kernel", "kernel:KernelLDACore"),
    "FlexibleLDA": Entry("flexible", "flexible.core:FlexibleLDACore"),
    "HierarchicalLDA": Entry("hierarchical", "hierarchical:HierarchicalLDACore"),
}


def core_class(kind: str) -> "type[Discriminant]":
    return resolve_name(f"streamlda.models.{MODELS[kind].core}")


def estimator_class(kind: str) -> "type[Estimator]":
    return resolve_name(f"streamlda.models.estimators:{kind}")


def load(
    path: str | PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> "Estimator | ClassStats":
    """Read back a saved model or saved statistics.

    Nothing is unpickled, and nothing that the file names is imported. A model of your own subclass
    comes back as that subclass if it is already defined, and otherwise, with a warning, as the
    built-in model that it derives from.

    Parameters
    ----------
    path : str or path
        A local path or an fsspec URL.
    storage_options : dict, optional
        Passed to fsspec for a URL.

    Returns
    -------
    estimator or ClassStats
        What was saved. It can go on learning.

    Examples
    --------
    >>> import streamlda as sl
    >>> model = sl.LDA(ddof=1).fit([[1.0], [2.0], [8.0], [9.0]], list("aabb"))
    >>> model.save("memory://model.npz")
    >>> sl.load("memory://model.npz")
    LDA(ddof=1)
    """
    return _load(path, storage_options, estimator_class)


def load_core(
    path: str | PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> "Discriminant | ClassStats":
    """Do as `load`, but return a model as its core, which needs no scikit-learn."""
    return _load(path, storage_options, core_class)


def _load(
    path: str | PathLike[str],
    storage_options: Mapping[str, Any] | None,
    class_of: Callable[[str], type[M]],
) -> "M | ClassStats":
    from streamlda import archive, storage
    from streamlda.engine.class_stats import ClassStats
    from streamlda.output.locking import SavedFile

    file = SavedFile.at(path, storage_options)
    header, arrays = archive.read(path, storage_options)
    kind, name = str(header.get("kind")), storage.safe_name(path)
    if kind != "ClassStats" and kind not in MODELS:
        raise InputError(
            f"{name}: the file holds a {quoted(kind)}, not a model or statistics. "
            "Name one written by `streamlda fit` or by save()."
        )
    try:
        if kind == "ClassStats":
            stats = ClassStats.unpack(header, arrays)
            stats.loaded_from = file
            return stats
        built_in, saved = class_of(kind), header["subclass"]
        own = None if saved is None else _defined_subclass(built_in, saved)
        model = (own or built_in).unpack(header, arrays)
        model._state.stats.loaded_from = file
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise InputError(
            f"{name}: the file is not a whole {kind} ({printable(repr(error), 120)}). "
            "Save it again."
        ) from None
    if saved is not None and own is None:
        warn(
            f"{name} was saved by the subclass {quoted(saved['name'])}, which is not defined here, "
            f"so it is loaded as a plain {kind}. In Python, import that class before load."
        )
    return model


def _defined_subclass(base: type[M], saved: Mapping[str, Any]) -> type[M] | None:
    """Return the subclass of the saved name: the latest one, and from the same module if any is."""
    named = [own for own in _subclasses(base) if own.__name__ == saved["name"]]
    return max(reversed(named), key=lambda own: own.__module__ == saved["module"], default=None)


def _subclasses(base: type[M]) -> Iterator[type[M]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
