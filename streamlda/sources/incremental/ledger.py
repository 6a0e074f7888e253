"""Which inputs are in a set of statistics, and how they were read."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from streamlda import archive
from streamlda.errors import InputError, quoted
from streamlda.rows.receipt import Receipt
from streamlda.sources.where.parser import parse_condition

# `Receipt.rows` is a filter and then a split's fields, either of which may be absent.
_SPLIT = re.compile(r" ?(\{'\w+': [^{]*\}|)$")
_REQUIRED = ("name", "place", "stamp", "length", "digest")


@dataclass(frozen=True)
class Ledger:
    """A receipt for each file read, and the options of `read` that the last pass used."""

    receipts: tuple[Receipt, ...] = ()
    reading: Mapping[str, Any] = field(default_factory=dict)

    def __add__(self, other: "Ledger") -> "Ledger":
        if other is BLANK:
            return self
        return Ledger(self.receipts + other.receipts, other.reading or self.reading)

    def read_as(self, reading: Mapping[str, Any]) -> "Ledger":
        """Return the ledger of a finished pass, whose receipts say which rows it chose."""
        rows = " ".join(str(reading[key]) for key in ("where", "split") if reading.get(key))
        receipts = (own if own.rows == rows else replace(own, rows=rows) for own in self.receipts)
        return Ledger(tuple(receipts), reading)

    def require_apart(self, other: "Ledger") -> None:
        """Refuse to count an input twice. Disjoint filters of one input may be merged."""
        for ours, theirs in self._shared(other):
            if ours.forgotten or theirs.forgotten:
                continue
            if ours.rows == theirs.rows or not (ours.rows and theirs.rows):
                also = "" if ours.name == theirs.name else f" (as {ours.name})"
                raise InputError(
                    f"{theirs.name} is already in the statistics{also}, so its rows would count "
                    "twice. Leave it out, or read only what is new with --update."
                )
            if _overlap(ours.rows, theirs.rows):
                raise InputError(
                    f"{theirs.name} was read under {quoted(ours.rows)} and {quoted(theirs.rows)}. "
                    "A row can pass both, and would count twice. Add `and not (...)`, with the "
                    "first filter, to the second --where."
                )

    def without(self, other: "Ledger") -> "Ledger":
        """Mark the inputs of `other` as forgotten. They stay listed, so no update rereads them."""
        pairs = [
            (a, b) for a, b in self._shared(other) if (a.content, a.rows) == (b.content, b.rows)
        ]
        gone = {ours for ours, _ in pairs if not ours.forgotten}
        present = {receipt.content for receipt in gone}
        for ours, _ in pairs:
            if ours.content not in present:
                raise InputError(f"{ours.name} has already been subtracted from these statistics.")
        receipts = (replace(r, forgotten=True) if r in gone else r for r in self.receipts)
        return replace(self, receipts=tuple(receipts))

    def _shared(self, other: "Ledger") -> Iterator[tuple[Receipt, Receipt]]:
        """Yield the pairs that are the same content, or one log at two lengths."""
        if not other.receipts:
            return
        index = defaultdict(list)
        for receipt in self.receipts:
            for key in _identities(receipt):
                index[key].append(receipt)
        for theirs in other.receipts:
            matches = (ours for key in _identities(theirs) for ours in index.get(key, ()))
            yield from ((r, theirs) for r in dict.fromkeys(matches) if not _differ(r, theirs))

    def to_json(self) -> dict[str, Any]:
        return {"receipts": list(map(_saved, self.receipts)), "reading": dict(self.reading)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Ledger":
        receipts = (archive.from_fields(Receipt, fields) for fields in saved["receipts"])
        return cls(tuple(receipts), saved["reading"])


def _saved(receipt: Receipt) -> dict[str, Any]:
    """Leave out the optional fields that are empty, as there may be very many receipts."""
    fields = archive.to_fields(receipt).items()
    return {name: value for name, value in fields if value or name in _REQUIRED}


def _identities(receipt: Receipt) -> Iterator[tuple[Any, ...]]:
    if not receipt.is_tiny:
        yield receipt.content
    if receipt.head:
        yield receipt.keys, receipt.head
    if receipt.first:
        yield receipt.keys, receipt.first, receipt.place


@lru_cache(1024)
def _overlap(ours: str, theirs: str) -> bool:
    """Return whether two values of `Receipt.rows` can choose the same row."""
    (one, split), (other, other_split) = (_SPLIT.split(rows)[:2] for rows in (ours, theirs))
    if split and other_split and split != other_split:
        return False
    return not (one and other) or parse_condition(one).overlaps(parse_condition(other))


def _differ(ours: Receipt, theirs: Receipt) -> bool:
    """Return whether two files that look alike are known to hold rows of their own."""
    pairs = (ours.checksum, theirs.checksum), (ours.delta, theirs.delta)
    return any(one and other and one != other for one, other in pairs)


BLANK = Ledger()
