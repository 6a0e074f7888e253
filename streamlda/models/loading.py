"""Reading back any saved file."""

from importlib import import_module
from typing import Any

from streamlda import archive
from streamlda.errors import InputError, printable, quoted
from streamlda.storage import safe_name

_KINDS = ("ClassStats", "LDA", "QDA", "SparseLDA", "KernelLDA", "HierarchicalLDA")


def load(path: Any, storage_options: Any = None) -> Any:
    """Return the model or `ClassStats` that was saved at `path`. Nothing is unpickled.

    Parameters
    ----------
    path : a local path or an fsspec URL.
    storage_options : passed to fsspec for a URL.
    """
    header, arrays = archive.read(path, storage_options)
    kind = str(header.get("kind"))
    if kind not in _KINDS:
        raise InputError(
            f"{safe_name(path)}: the file holds a {quoted(kind)}, not a model or statistics. "
            "Name one written by `streamlda fit` or by save()."
        )
    # Imported on demand, so that loading statistics does not wait for scikit-learn.
    saved = getattr(import_module("streamlda"), kind)
    try:
        return saved.unpack(header, arrays)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise InputError(
            f"{safe_name(path)}: the file is not a whole {kind} ({printable(repr(error), 120)}). "
            "Save it again."
        ) from None
