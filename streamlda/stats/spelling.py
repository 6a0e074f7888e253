"""The one spelling of a value, by which labels, levels, groups and hashed values are known.

Whatever programs write for one number is one value: 1, 1.0, +1 and 1.000000000000000000e+00. Zeros
that may belong to a code are kept: 02134 is not 2134, 3.10 is not 3.1 and 250.00 is not 250.0.
"""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime, time
from functools import lru_cache
from typing import Any

import numpy as np

_DECIMAL = re.compile(r"[+-]?(0|[1-9]\d{0,399}|(?=\.\d))(?:\.(\d{0,400}))?", re.ASCII)
# Programs write a point or a sign here. Without either, as in 1e3 or 12E4, it is a code.
_SCIENTIFIC = re.compile(r"[+-]?\d(?:\.\d{1,400}[eE][+-]?|[eE][+-])\d{1,3}", re.ASCII)
_MOMENT = re.compile(
    r"(?:(\d{4}-\d\d-\d\d)[T ]\d\d:\d\d(?::\d\d)?|\d\d:\d\d:\d\d)"
    r"(?:[.,]\d{1,6}0*)?(?:Z|[+-]\d\d(?::?\d\d)?)?",
    re.ASCII,
)
# `spell` leaves alone any text that this does not match, such as a whole number or an IP address.
MAY_BE_RESPELLED = r"(?i)^(?:true|false|[+-][\d.].*|\d*\.\d*|[\d.]+e.*|\d\d(?::|\d\d-).*)$"
_BOOLEANS = {"true": True, "false": False}
_FIRST_CHARACTERS = frozenset("0123456789+-.tTfF")
# C's %f writes this many decimals, and no code has as many.
_PRINTF_DECIMALS = 6


def spell(value: Any) -> str:
    """Return the spelling of a value, or of the value that a text stands for.

    >>> [spell(value) for value in (1.0, "1.0", "1.2345678901e+10", "TRUE", "3.10", "02134")]
    ['1', '1', '12345678901', 'true', '3.10', '02134']
    """
    if isinstance(value, str):
        is_plain = value.isdigit() or value[:1] not in _FIRST_CHARACTERS
        return value if is_plain else _spell_text(value)
    if isinstance(value, int):
        return str(value).lower()
    if isinstance(value, float):
        return str(int(value) if value.is_integer() else shortest(value))
    if isinstance(value, bytes):
        return spell(value.decode(errors="backslashreplace"))
    return spell(str(value))


@lru_cache(maxsize=4096)
def _spell_text(text: str) -> str:
    if (value := parse_value(text)) is not None:
        return spell(value)
    if moment := _MOMENT.fullmatch(text):
        with suppress(ValueError):
            parsed = (datetime if moment[1] else time).fromisoformat(text)
            return str(parsed).removesuffix(" 00:00:00")
    return text


def in_utc(spelling: str) -> str:
    """Return a time with an offset as a typed column's label spells it: in UTC, with no zone."""
    with suppress(ValueError, OverflowError):
        if _MOMENT.fullmatch(spelling) and (moment := datetime.fromisoformat(spelling)).tzinfo:
            return spell(moment.astimezone(UTC).replace(tzinfo=None))
    return spelling


def parse_value(text: str) -> bool | int | float | None:
    """Return the number or boolean for which a program would write `text`, or None."""
    if written := _DECIMAL.fullmatch(text):
        decimals = written[2] or ""
        if 1 < len(decimals) < _PRINTF_DECIMALS and decimals.endswith("0"):
            return None
        if not decimals.strip("0"):
            return int(text.partition(".")[0]) if written[1] else 0
    elif not _SCIENTIFIC.fullmatch(text):
        return _BOOLEANS.get(text.lower())
    value = float(text)
    if not math.isfinite(value) or (len(text) > 16 and not _holds(value, text)):
        return None
    return int(value) if value.is_integer() else shortest(value)


def _holds(value: float, text: str) -> bool:
    """Whether a float gives back every digit of the text that it was parsed from."""
    if text == repr(value):
        return True
    digits = text.lower().partition("e")[0].lstrip("+-0.").replace(".", "").rstrip("0")
    if len(digits) <= 15:
        return True
    forms = f"{abs(value):.{len(digits) - 1}e}", np.format_float_scientific(abs(value))
    return digits in (form.partition("e")[0].replace(".", "") for form in forms)


def shortest(value: float) -> float:
    """Return 0.1 for 0.10000000149011612, which is what float32's 0.1 widens to."""
    if not abs(value) < 2**24 or float(narrow := np.float32(value)) != value:
        return value
    short = float(str(narrow))
    return short if len(repr(float(value))) - len(repr(short)) > 4 else value


def loosely(spelling: str) -> str:
    """Return what is left of a spelling once a frame has parsed it, as 02134, 3.10 or 09:30."""
    if re.fullmatch(r"\d\d:\d\d", spelling):
        return f"{spelling}:00"
    if padded := re.fullmatch(r"([+-]?)0*(\d+|(?=\.\d))(?:\.(\d*?)0*)?", spelling[:800], re.ASCII):
        return spell(f"{padded[1]}{padded[2] or 0}.{padded[3] or ''}")
    return spell(spelling)


def first_edition(text: str, keeps_fractions: bool) -> str:
    """Return a code's spelling by the rules that made the levels and hashes of old models."""
    if re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d|\d\d:\d\d:\d\d", text):
        with suppress(ValueError):
            parsed = (time if text[2] == ":" else datetime).fromisoformat(text)
            return str(parsed).removesuffix(" 00:00:00")
    if not re.fullmatch(r"[+-]?(0|[1-9]\d{0,18})(\.\d*)?", text, re.ASCII):
        return text.lower() if text.lower() in _BOOLEANS else text
    whole, _, fraction = text.partition(".")
    if fraction.strip("0"):
        return text if keeps_fractions else str(float(text))
    return str(int(whole)) if abs(int(whole)) < 2**63 else text
