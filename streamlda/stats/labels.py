"""Class labels as small integer codes, and how two sets of classes line up."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlda.errors import InputError, listing
from streamlda.stats.kernel.column_views import codes_in_use, recoded
from streamlda.stats.moments import Indices
from streamlda.stats.spelling import in_utc, loosely, parse_value, shortest, spell

# Up to this many fractional values pass as classes, such as ratings of 0.5 to 5.
MOST_FRACTIONAL_CLASSES = 20
_DATE = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_FIXED_POINT = re.compile(r"-?(?:0|[1-9]\d{0,8})\.(\d{2,5})", re.ASCII)


class Classes(NamedTuple):
    """Labels, with what is needed to tell the number written 3.10 from the one written 3.1.

    Attributes
    ----------
    decimals : for numbers read from text, how many decimals each was padded to, or 0 if none was.
        Padded ones may be held as their text.
        None for labels that were stored with their type, and so equal any spelling of their value.
    """

    values: NDArray
    decimals: int | None = None

    @classmethod
    def parse(cls, texts: list[str]) -> "Classes":
        """Read the labels of a text file. Padded numbers have a value if padded alike."""
        values = typed_labels(texts)
        if values.dtype != object:
            return cls(values, 0)
        widths = {(fixed := _FIXED_POINT.fullmatch(text)) and len(fixed[1]) for text in texts}
        if len(widths) > 1 or not (decimals := widths.pop()):
            return cls(values)
        return cls(_whole_if_possible(np.array(texts, float)), decimals)._shown()

    def _shown(self) -> "Classes":
        """Keep 3.10 as text, as it may be a version. Halves and quarters are surely numbers."""
        if not self.decimals or not (self.values % 0.25).any():
            return self
        is_measurement = np.count_nonzero(self.values % 1) > MOST_FRACTIONAL_CLASSES
        return self if is_measurement else Classes(self.written(), self.decimals)

    def _valued(self) -> "Classes":
        """Return the labels that are padded alike as numbers."""
        if self.decimals and _is_text(self.values):
            return Classes(_whole_if_possible(self.values.astype(float)), self.decimals)
        return self

    def written(self) -> NDArray:
        """Return the labels as text."""
        if self.decimals and not _is_text(self.values):
            return objects(f"{value + 0:.{self.decimals}f}" for value in self.values.tolist())
        return self.values if _is_text(self.values) else _spelled(self.values)

    def union(self, other: "Classes") -> "Classes":
        """Return the sorted classes of both sides, just as if they had been read together."""
        if self.decimals == other.decimals and _same(self.values, other.values):
            return self
        if not (len(self.values) and len(other.values)):
            return self if len(self.values) else other
        both = self._valued()._united(other._valued())
        return Classes(np.unique(both.values), both.decimals) if both.decimals else both

    def _united(self, other: "Classes") -> "Classes":
        known = {self.decimals, other.decimals} - {None}
        has_text = _is_text(self.values) or _is_text(other.values)
        if any(known) and (has_text or len(known) > 1):
            texts = unite(self.written(), other.written())
            both = Classes(texts) if has_text else Classes.parse(texts.tolist())
            return Classes(np.unique(both.values), both.decimals)
        values = unite(self.values, other.values)
        decimals = known.pop() if known and values.dtype != object else None
        is_padded_alike = not decimals or (values.round(decimals) == values).all()
        return Classes(values, decimals if is_padded_alike else None)._shown()

    def positions_in(self, classes: NDArray, decimals: int | None = None) -> Indices:
        """Return the index of each label in `classes`, which have those `decimals`, or −1."""
        if not (len(classes) and len(self.values)):
            return np.full(len(self.values), -1)
        is_written = self.decimals is not None or _is_text(self.values)
        if decimals is not None and is_written and (decimals or self.decimals):
            return locate(self.written(), Classes(classes, decimals).written())
        if not _is_text(classes):
            return locate(self._valued().values, classes)
        found = locate(self.written() if self.decimals else self.values, classes)
        if not is_written and (absent := np.flatnonzero(found < 0)).size:
            found[absent] = _by_value(self.values[absent], classes)
        return found


@dataclass(frozen=True)
class Coded:
    """Labels as indices into `values`, which are distinct, sorted and all in use.

    `decimals` is as in `Classes`.
    """

    codes: Indices
    values: NDArray
    decimals: int | None = None

    @classmethod
    def from_dictionary(cls, codes: Indices, values: NDArray) -> "Coded":
        """Code labels whose `values` may be unsorted, repeated or unused."""
        used = codes_in_use(codes, len(values))
        in_order = np.count_nonzero(values[1:] > values[:-1]) == len(values) - 1
        if in_order and np.count_nonzero(used) == len(values):
            return cls(codes.astype(np.uint32), values)
        distinct, ranks = values[used], np.arange(np.count_nonzero(used))
        if not in_order:
            distinct, ranks = np.unique(distinct, return_inverse=True)
        return cls(recoded(codes, used, ranks), distinct)

    @classmethod
    def concatenate(cls, parts: "list[Coded]") -> "Coded":
        classes = reduce(Classes.union, (part.classes for part in parts))
        values = classes.values
        codes = [p.codes if _same(p.values, values) else p.positions_in(values) for p in parts]
        return cls(np.concatenate(codes, dtype=np.uint32, casting="unsafe"), *classes)

    @property
    def classes(self) -> Classes:
        return Classes(self.values, self.decimals)

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, index: Indices | slice) -> "Coded":
        part = Coded.from_dictionary(self.codes[index], self.values)
        return Coded(part.codes, part.values, self.decimals)

    def decoded(self) -> NDArray:
        return self.values.take(self.codes)

    def positions_in(self, classes: NDArray, decimals: int | None = None) -> Indices:
        """Return each row's index into `classes`, or −1 where its label is not there."""
        if decimals in (None, self.decimals) and _same(self.values, classes):
            return self.codes.astype(np.intp)
        return self.classes.positions_in(classes, decimals).take(self.codes)


def label_text(label: Any) -> str:
    """Return a class's name: its own text, or the spelling of its value."""
    return label if isinstance(label, str) else spell(label)


def typed_labels(texts: list[str]) -> NDArray:
    """Return numbers or booleans if every text spells one, or else text, its numbers respelled."""
    parsed = [parse_value(text) for text in texts]
    if None not in parsed:
        values = np.array(parsed)
        if values.dtype.kind in "bi" or (
            values.dtype.kind == "f" and abs(values).max(initial=0) < 2**53
        ):
            return values
    return objects(
        t if value is None else spell(value) for t, value in zip(texts, parsed, strict=True)
    )


def _spelled(values: NDArray) -> NDArray:
    return objects(
        map(spell, (values.astype(str) if values.dtype.kind == "M" else values).tolist())
    )


def objects(values: Iterable[object]) -> NDArray:
    return np.fromiter(values, dtype=object)


def unite(ours: NDArray, theirs: NDArray) -> NDArray:
    """Return the sorted classes of both sides. Numbers meet text by their spelling."""
    if _same(ours, theirs) or not len(theirs):
        return ours
    if not len(ours):
        return theirs
    sides = _comparable(ours, theirs)
    for before, after in zip((ours, theirs), sides, strict=True):
        if after is not before and len(set(after.tolist())) < len(before):
            raise InputError(
                f"The labels {listing(before)} are text in one place and numbers in another, and "
                "some spell the same number. Write them one way."
            )
    return np.unique(np.concatenate(sides))


def locate(values: NDArray, classes: NDArray) -> Indices:
    """Return the index of each value in `classes`, or −1."""
    values, classes = _comparable(values, classes)
    if not len(classes):
        return np.full(len(values), -1)
    order = np.argsort(classes, kind="stable")
    found = order[np.searchsorted(classes, values, sorter=order).clip(max=len(classes) - 1)]
    return np.where(classes[found] == values, found, -1)


def _by_value(numbers: NDArray, classes: NDArray) -> list[int]:
    """Return the one text class, such as 3.10 or 007, that each number is the value of, or −1."""
    index: dict[str, int] = {}
    for at, value in enumerate(map(loosely, classes.tolist())):
        index[value] = -1 if value in index else at
    return [index.get(value, -1) for value in _spelled(numbers)]


def _same(a: NDArray, b: NDArray) -> bool:
    if a is b or a.dtype != b.dtype or a.shape != b.shape:
        return a is b
    return a.tobytes() == b.tobytes() if a.dtype.kind in "biu" else not np.count_nonzero(a != b)


def _is_text(values: NDArray) -> bool:
    return values.dtype.kind in "UT" or (values.dtype == object and isinstance(values[0], str))


def _comparable(a: NDArray, b: NDArray) -> tuple[NDArray, NDArray]:
    """Return both sides in types that compare exactly."""
    if not len(a) or not len(b):
        return a, b
    if _is_text(a) and _is_text(b):
        if a.dtype.kind != b.dtype.kind:
            a, b = a.astype(object, copy=False), b.astype(object, copy=False)
        return _one_calendar(a, b)
    if a.dtype.kind == b.dtype.kind:
        return _one_precision(a, b)
    a_typed, b_typed = (typed_labels(v.tolist()) if _is_text(v) else v for v in (a, b))
    if a_typed.dtype.kind in "biuf" and b_typed.dtype.kind in "biuf":
        sides = _whole_if_possible(a_typed), _whole_if_possible(b_typed)
        has_fractions = "f" in (side.dtype.kind for side in sides)
        if not (
            has_fractions and any(s.dtype.kind in "iu" and abs(s).max() >= 2**53 for s in sides)
        ):
            return _one_precision(*sides)
    if "M" in (a.dtype.kind, b.dtype.kind):
        return _spellings_of_times(a, b)[-1]
    a_text, b_text = (v if _is_text(v) else _spelled(v) for v in (a_typed, b_typed))
    return a_text, b_text


def _one_calendar(a: NDArray, b: NDArray) -> tuple[NDArray, NDArray]:
    """Return dates in their one spelling, where two programs have written them differently."""
    if not (_DATE.match(a[0]) and _DATE.match(b[0])):
        return a, b
    ways = [(a, b), *filter(lambda sides: _stay_apart(sides, a, b), _spellings_of_times(a, b))]
    return min(ways, key=lambda sides: len({*sides[0], *sides[1]}))


def _spellings_of_times(a: NDArray, b: NDArray) -> list[tuple[NDArray, NDArray]]:
    """Return both sides spelled, and then in UTC unless that would join two classes of one."""
    spelled = _spelled(a), _spelled(b)
    instants = objects(map(in_utc, spelled[0])), objects(map(in_utc, spelled[1]))
    return [spelled, instants] if _stay_apart(instants, a, b) else [spelled]


def _stay_apart(sides: tuple[NDArray, NDArray], a: NDArray, b: NDArray) -> bool:
    return len(set(sides[0])) == len(set(a)) and len(set(sides[1])) == len(set(b))


def _one_precision(a: NDArray, b: NDArray) -> tuple[NDArray, NDArray]:
    """Return float32's 0.1 as 0.1, where the other side holds it as that."""
    if not a.dtype.kind == b.dtype.kind == "f":
        return a, b
    short = a.astype(float), b.astype(float)
    for values in short:
        fractions = np.flatnonzero(values % 1)
        values[fractions] = [shortest(value) for value in values[fractions].tolist()]
    if a.dtype == b.dtype and len(np.intersect1d(*short)) <= len(np.intersect1d(a, b)):
        return a, b
    return short


def _whole_if_possible(values: NDArray) -> NDArray:
    # NumPy would compare int64 with floats or uint64 as float64, which merges large labels.
    if values.dtype.kind in "uf" and (values % 1 == 0).all() and abs(values).max() < 2**63:
        return values.astype(np.int64)
    return values


def classes_to_json(labels: Classes) -> dict[str, Any]:
    classes = labels.values.astype(object) if labels.values.dtype.kind == "T" else labels.values
    if classes.dtype.kind in "mM":
        values = classes.astype(np.int64).tolist()
    elif classes.dtype.kind == "S":
        values = [value.decode("latin-1") for value in classes.tolist()]
    else:
        values = classes.tolist()
    if not all(isinstance(value, str | int | float) for value in values):
        raise InputError(
            f"Labels of type {type(values[0]).__name__} cannot be saved. "
            "Use text, numbers, booleans or dates."
        )
    return {"dtype": classes.dtype.str, "values": values, "decimals": labels.decimals}


def classes_from_json(saved: dict[str, Any]) -> Classes:
    dtype, values = np.dtype(saved["dtype"]), saved["values"]
    values = [value.encode("latin-1") for value in values] if dtype.kind == "S" else values
    return Classes(np.array(values, dtype), saved["decimals"])
