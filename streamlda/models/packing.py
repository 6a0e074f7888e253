"""Parameters and solutions as JSON and named arrays, and back, without pickle."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamlda.errors import InputError


def pack(value: Any, name: str, arrays: dict[str, NDArray], parts: Iterable[type]) -> Any:
    """Return `value` as JSON, moving its arrays into `arrays` under names that start with `name`.

    `parts` are the dataclasses that may appear in it.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        arrays[name] = value
        return {"array": name}
    if is_dataclass(value) and type(value) in parts:
        names = [field.name for field in fields(value) if field.init]
        packed = {key: pack(getattr(value, key), f"{name}.{key}", arrays, parts) for key in names}
        return {"type": type(value).__name__, "fields": packed}
    if isinstance(value, Mapping) or (hasattr(value, "keys") and np.ndim(value) == 1):
        # JSON would turn keys into text, and class labels need not be.
        return {"pairs": pack([list(pair) for pair in dict(value).items()], name, arrays, parts)}
    if isinstance(value, list | tuple | range | np.ndarray):
        items = [pack(item, f"{name}.{j}", arrays, parts) for j, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    if hasattr(value, "__array__"):
        return pack(np.asarray(value), name, arrays, parts)
    raise InputError(
        f"{name} is a {type(value).__name__}, which cannot be saved. "
        "Use numbers, text, lists or dicts."
    )


def unpack(packed: Any, arrays: Mapping[str, NDArray], parts: Iterable[type]) -> Any:
    """Return the value that `pack` was given. Only the types in `parts` can be made."""
    if isinstance(packed, list):
        return [unpack(item, arrays, parts) for item in packed]
    if not isinstance(packed, dict):
        return packed
    if "array" in packed:
        return arrays[packed["array"]]
    if "pairs" in packed:
        return dict(unpack(packed["pairs"], arrays, parts))
    if "tuple" in packed:
        return tuple(unpack(packed["tuple"], arrays, parts))
    made = {part.__name__: part for part in parts}[packed["type"]]
    return made(**{key: unpack(item, arrays, parts) for key, item in packed["fields"].items()})
