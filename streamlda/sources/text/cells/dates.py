"""Dates and times as people and programs write them, read as wall-clock times."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamlda.rows.arrow_columns import wall_clock
from streamlda.sources.text.records import Mask, as_mask, matches
from streamlda.stats.moments import Indices

TIMESTAMP, TIME_OF_DAY = pa.timestamp("us"), pa.time64("us")

MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = rf"(?:{'|'.join(MONTHS)})[a-z]{{0,6}}\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
_DAY = "|".join(
    [
        r"\d{4}[-/.]\d\d?[-/.]\d\d?",
        r"\d\d?[-/.]\d\d?[-/.]\d{4}",
        r"\d\d?/\d\d?/\d\d",
        rf"\d\d?\.?[-/ ]{_MONTH}[-/ ](?:\d\d)?\d\d",
        rf"{_MONTH} +\d\d?,? \d{{4}}",
    ]
)
_TIME = (
    r"(?:[t:]|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d+))?)?"
    r" ?(?P<half>[ap]m)? ?(?P<zone>z|utc|gmt)?"
    r"(?:(?P<sign>[-+])(?P<zone_hour>[01]\d):?(?P<zone_minute>[0-5]\d)?)?(?: utc)?"
)
DATE = rf"(?i){_WEEKDAY}(?:{_DAY})"
DATE_AND_TIME = DATE + _TIME
_SECONDS = r":[0-5]\d(?:[.,]\d+)?"
# 03:30 may as well be minutes and seconds, and 00:09:30 a duration.
CLOCK = (
    rf"(?i)(?:0?[1-9]|1\d|2[0-3]):[0-5]\d{_SECONDS}|(?:0?[6-9]|1\d|2[0-3]):[0-5]\d"
    rf"|(?:0?\d|1[0-2]):[0-5]\d(?:{_SECONDS})? ?[ap]m"
)
EARLY_CLOCK = rf"00?:[0-5]\d{_SECONDS}|0?[0-5]:[0-5]\d"
_FIELDS = (
    rf"^{_WEEKDAY}(?P<first>\d+|[a-z]+)[-/. ]+(?P<middle>\d+|[a-z]+)[-/., ]+(?P<last>\d+)"
    rf"(?:{_TIME})?$"
)


def iso_times(cells: pa.Array, timezone: str | None) -> pa.Array:
    """Parse ISO 8601 times that all have a zone or all lack one, or raise ArrowInvalid."""
    first = cells.drop_null()[:1]
    if not matches(first, r".{13,}(?:Z|[-+]\d\d:?\d\d)").any():
        return cells.cast(TIMESTAMP)
    instants = cells.cast(pa.timestamp("us", "UTC"))
    if timezone:
        return wall_clock(instants, timezone)
    if pc.all(pc.ends_with(cells, "Z")).as_py():
        return instants.cast(TIMESTAMP)
    return pc.replace_substring_regex(cells, r"(?:Z|[-+]\d\d:?\d\d)$", "").cast(TIMESTAMP)


def order_votes(cells: pa.Array) -> tuple[Mask, Mask]:
    """Mark the dates that can only be day first, and those that can only be month first."""
    over_twelve = r"(?:1[3-9]|2\d|3[01])"
    return (
        matches(cells, rf"(?i){_WEEKDAY}{over_twelve}[-/.]\d\d?[-/.].*"),
        matches(cells, rf"(?i){_WEEKDAY}\d\d?[-/.]{over_twelve}[-/.].*"),
    )


def spelled_times(
    cells: pa.Array, order: str | None, timezone: str | None
) -> tuple[pa.Array, Mask]:
    """Parse trimmed cells, giving null for a non-date, and mark those with two readings."""
    distinct = cells.dictionary_encode()
    texts = pc.ascii_lower(distinct.dictionary)
    valid = matches(texts, f"{DATE}(?:{_TIME})?")
    fields = pc.extract_regex(pc.if_else(valid, texts, "1970-01-01"), _FIELDS)
    days, real_day, unclear = _days(fields, order)
    clock, real_clock = _clock(fields)
    valid &= real_day & real_clock
    micros = days * 86_400_000_000 + clock
    times = pa.array(micros, TIMESTAMP, mask=~valid)
    if timezone:
        zoned = (_lengths(fields, "zone") > 0) | (_lengths(fields, "sign") > 0)
        minutes = _integers(fields, "zone_hour") * 60 + _integers(fields, "zone_minute")
        offsets = np.where(_equal(fields, "sign", "-"), -minutes, minutes) * 60_000_000
        instants = pa.array(micros - offsets, pa.timestamp("us", "UTC"), mask=~valid)
        times = pc.if_else(zoned, wall_clock(instants, timezone), times)
    return times.take(distinct.indices), as_mask(pa.array(unclear).take(distinct.indices))


def _days(fields: pa.StructArray, order: str | None) -> tuple[Indices, Mask, Mask]:
    """Return days since 1970, which of them exist, and which depend on an unknown order."""
    first, middle, last = (_integers(fields, name) for name in ("first", "middle", "last"))
    first_name, middle_name = _month_numbers(fields, "first"), _month_numbers(fields, "middle")
    year_first = (_lengths(fields, "first") == 4) & (first_name == 0)
    open_order = ~year_first & (first_name == 0) & (middle_name == 0)
    month_first = (first_name > 0) | (open_order & (order == "mdy" if order else middle > 12))
    unclear = open_order & (order is None) & (first != middle)
    unclear &= (np.minimum(first, middle) >= 1) & (np.maximum(first, middle) <= 12)

    year = np.where(year_first, first, last)
    short = ~year_first & (_lengths(fields, "last") == 2)
    year = year + short * np.where(year < 69, 2000, 1900)
    month = np.where(month_first, first + first_name, middle + middle_name)
    day = np.where(year_first, last, np.where(month_first, middle, first))
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    dates = months.astype("datetime64[D]") + (day - 1)
    real = (month >= 1) & (month <= 12) & (dates.astype("datetime64[M]") == months)
    return dates.astype(np.int64), real, unclear


def _clock(fields: pa.StructArray) -> tuple[Indices, Mask]:
    """Return microseconds since midnight, and which times exist."""
    hour, minute, second = (_integers(fields, name) for name in ("hour", "minute", "second"))
    twelve_hour = _lengths(fields, "half") > 0
    real = (hour <= np.where(twelve_hour, 12, 23)) & (minute < 60) & (second <= 60)
    hour = np.where(twelve_hour, hour % 12 + 12 * _equal(fields, "half", "pm"), hour)
    digits = pc.utf8_rpad(pc.utf8_slice_codeunits(fields.field("part"), 0, 6), 6, "0")
    # A leap second stays in its own minute.
    seconds = (hour * 60 + minute) * 60 + np.minimum(second, 59)
    return seconds * 1_000_000 + digits.cast(pa.int64()).to_numpy(), real


def _integers(fields: pa.StructArray, name: str) -> Indices:
    text = fields.field(name)
    return pc.if_else(pc.ascii_is_decimal(text), text, "0").cast(pa.int64()).to_numpy()


def _month_numbers(fields: pa.StructArray, name: str) -> Indices:
    """Return 1 to 12 for the name of a month, and 0 for anything else."""
    start = pc.utf8_slice_codeunits(fields.field(name), 0, 3)
    return pc.index_in(start, pa.array(MONTHS)).fill_null(-1).to_numpy() + 1


def _lengths(fields: pa.StructArray, name: str) -> Indices:
    return pc.binary_length(fields.field(name)).to_numpy()


def _equal(fields: pa.StructArray, name: str, text: str) -> Mask:
    return as_mask(pc.equal(fields.field(name), text))
