"""The text of command-line options as Python values."""

import csv
import json
from argparse import ArgumentTypeError
from contextlib import suppress
from typing import Any


def names(text: str) -> list[str]:
    """Split `a,b,"c, d"` at its commas."""
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True), []) if name]


def number_or_word(text: str) -> int | float | str:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"expected numbers with commas between, not {text!r}") from None


def by_class(text: str) -> Any:
    """Read `uniform`, `0.3,0.7` or `ok=0.3,slow=0.7`."""
    if "=" not in text:
        return text if text.isalpha() else numbers(text)
    pairs = [part.rpartition("=")[::2] for part in names(text)]
    with suppress(ValueError):
        if len(found := {label: float(value) for label, value in pairs}) == len(pairs):
            return found
    raise ArgumentTypeError(f"expected class=number, once for each class, not {text!r}")


def matrix(text: str) -> list[list[float]]:
    return [numbers(row) for row in text.split(";")]


def blocks(text: str) -> int | list[list[str]]:
    return int(text) if text.isdecimal() else [names(block) for block in text.split(";")]


def quantiles(text: str) -> Any:
    values = numbers(text)
    return values[0] if len(values) == 1 else tuple(values)


def buckets(text: str) -> list[tuple[str, int | None]]:
    """Read `user,url:1024`."""
    pairs = ((name, *name.rpartition(":")[::2]) for name in names(text))
    return [(a, int(b)) if a and b.isdecimal() else (name, None) for name, a, b in pairs]


def json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    # The text may hold a secret, so it is not repeated.
    raise ArgumentTypeError("expected a JSON object, such as '{\"anon\": true}'")
