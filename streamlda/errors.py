"""The library's errors and warnings, and the wording they share."""

import difflib
import os
import warnings
from collections.abc import Iterable
from importlib import import_module
from types import FrameType, ModuleType

_PACKAGE = os.path.dirname(__file__) + os.sep


class InputError(ValueError):
    """Data, a file or an option that cannot be used. The message says where, what and why."""


class MemoryLimitError(InputError):
    """A job that needs more memory than it may use."""


class MixedColumnError(InputError):
    """A column that is of one kind in some rows and of another in others."""

    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


class VocabularyError(InputError):
    """Text with more words than may be features, which a first pass must choose among."""


class StreamLDAWarning(UserWarning):
    """Something about the data or the model that deserves a look."""


def warn(message: str) -> None:
    """Issue a `StreamLDAWarning` that points at the caller's own code."""
    import inspect

    level = 1
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, StreamLDAWarning, stacklevel=level)


def printable(value: object, limit: int = 80) -> str:
    """Return a user's text with control characters escaped, cut to `limit` characters."""
    text = str(value)
    if len(text) <= limit and text.isprintable():
        return text
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[: limit + 1])
    return shown if len(shown) <= limit else shown[: limit - 1] + "…"


def quoted(value: object) -> str:
    return f'"{printable(value)}"'


def listing(values: Iterable[object], limit: int = 8, width: int = 80) -> str:
    """Return "a, b, c and 12 more"."""
    items = list(values)
    shown = ", ".join(printable(item, width) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def unknown_name(kind: str, name: object, known: Iterable[object], where: str = "") -> InputError:
    """Return the error for a column, class or array that does not exist, with the nearest name."""
    names = {str(item).casefold(): item for item in known}
    nearest = difflib.get_close_matches(str(name).casefold(), list(names), n=1)
    hint = (
        f"Did you mean {quoted(names[nearest[0]])}?"
        if nearest
        else f"Choose from: {listing(names.values(), 20)}."
    )
    return InputError(f"{where + ': ' if where else ''}there is no {kind} {quoted(name)}. {hint}")


def require_extra(module: str, extra: str, why: str) -> ModuleType:
    """Import the library that an input needs, or refuse the input and name the extra."""
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f'{why}. Run: pip install "streamlda[{extra}]"') from None


def size_text(size: float) -> str:
    """Return a number of bytes as "1.5 GB"."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
