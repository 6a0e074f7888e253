"""The part of a source that earlier receipts do not cover."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from streamlda.errors import InputError
from streamlda.features.receipt import Receipt
from streamlda.sources.receipts import whereabouts
from streamlda.sources.source import MappedSource, Source
from streamlda.sources.table_source import Input, TableSource
from streamlda.sources.text.opening import TextFile

# A rotated name, such as app.log.2.gz, is expected to hold something else each time.
_ROTATED = re.compile(r"\.\d{1,3}(\.(gz|zst|bz2))?$")


@dataclass(frozen=True)
class Unseen:
    """What an update must do.

    Attributes
    ----------
    fresh : the rows to add, or None.
    cut : last lines that were read before they were finished, to take back, or None.
    receipts : the earlier receipts that still stand, with the places where their files are now.
    """

    fresh: Source | None
    cut: Source | None
    receipts: tuple[Receipt, ...]


def unseen(source: Source, receipts: Sequence[Receipt], labels: Iterable[str]) -> Unseen:
    """Compare a source's files with `receipts`. `labels` are the classes known, as text."""
    if isinstance(source, MappedSource):
        inner = unseen(source.inner, receipts, labels)
        fresh, cut = (part and replace(source, inner=part) for part in (inner.fresh, inner.cut))
        return Unseen(fresh, cut, inner.receipts)
    members = source.inputs.members if isinstance(source, TableSource) else ()
    if not members or not source.rereadable or not all(m.location for m in members):
        raise InputError(
            f"An update knows its inputs by their content, so it needs table files or Zarr groups, "
            f"not {source.name}. Use partial_fit, or fit these rows and merge the models."
        )
    assert isinstance(source, TableSource)
    survey = _Survey(receipts, frozenset(labels))
    for member in members:
        survey.visit(member)
    survey.refuse_rewritten()
    fresh, cut = (source.with_members(part) if part else None for part in survey.to_read())
    return Unseen(fresh, cut, survey.standing())


class _Survey:
    def __init__(self, receipts: Sequence[Receipt], labels: frozenset[str]) -> None:
        self._receipts, self._labels = receipts, labels
        self._superseded: set[Receipt] = set()
        self._by_place: dict[str, list[Receipt]] = defaultdict(list)
        self._by_start: dict[tuple[str, str], list[Receipt]] = defaultdict(list)
        for receipt in receipts:
            self._by_place[receipt.place].append(receipt)
            self._by_start[receipt.keys, receipt.first or receipt.digest].append(receipt)
        self._found: dict[Receipt, Receipt] = {}
        # Files to read, by what they start with, each with the receipt that it goes on from.
        self._waiting: dict[object, list[tuple[Input, Receipt, Receipt | None]]] = defaultdict(list)

    def visit(self, member: Input) -> None:
        assert member.location is not None
        name, place, stamp = whereabouts(member.location)
        if same := [r for r in self._by_place[place] if r.stamp == stamp and member.location.size]:
            self._found.update({receipt: replace(receipt, name=name) for receipt in same})
            return
        table = member.table
        if not isinstance(table, TextFile):
            receipt = member.receipt()
            key = receipt.keys, receipt.digest
            self._found.update(
                {
                    old: replace(old, name=name, place=place, stamp=receipt.stamp)
                    for old in self._by_start[key]
                }
            )
            if not self._by_start[key]:
                self._waiting[key] = [(member, receipt, None)]
            return
        if (opening := table.opening_receipt()) is None:
            return
        opening = replace(opening, keys=member.key_text)
        key = opening.keys, opening.first
        # A first row that was cut short is no guide, so try the receipts of this place as well.
        matches = table.known_starts(opening, [*self._by_start[key], *self._by_place[place]])
        if (match := matches[-1] if matches else None) is None:
            self._waiting[key].append((member, opening, None))
        else:
            self._found[match[0]] = replace(match[0], name=name, place=place, stamp="")
            self._waiting[key].append((member, match[1], match[0]))

    def refuse_rewritten(self) -> None:
        for member, now, old in (entry for group in self._waiting.values() for entry in group):
            if old is not None:
                continue
            here = [r for r in self._by_place[now.place] if r not in self._found]
            if here and (not _ROTATED.search(now.name) or any(r.first == now.first for r in here)):
                raise InputError(
                    f"{now.name} has been rewritten since the model read it, so an update cannot "
                    "tell which rows are new. If it was rotated, give the rotated file too. If it "
                    "holds only new rows, give it a new name. Otherwise fit again without --update."
                )
            for copy in self._by_start[now.keys, now.first] if now.head else ():
                if copy.head == now.head:
                    raise InputError(
                        f"{member.table.name} starts like {copy.name}, which the model has read, "
                        "but is shorter or was edited. Leave it out, or fit again without --update."
                    )

    def to_read(self) -> tuple[list[Input], list[Input]]:
        fresh, cut = [], []
        for group in self._waiting.values():
            for member, start, old in _without_copies(group):
                if not isinstance(member.table, TextFile):
                    fresh.append(member)
                    continue
                fresh.append(replace(member, table=member.table.following(start, self._labels)))
                if old is not None and start.length < old.length:
                    cut.append(
                        replace(member, table=member.table.following(start, stop=old.length))
                    )
                if old is not None:
                    # The pass ends with a receipt for the whole of this file.
                    self._superseded.add(old)
        return fresh, cut

    def standing(self) -> tuple[Receipt, ...]:
        return tuple(self._found.get(r, r) for r in self._receipts if r not in self._superseded)


def _without_copies(
    group: list[tuple[Input, Receipt, Receipt | None]],
) -> list[tuple[Input, Receipt, Receipt | None]]:
    """Of logs that start alike, leave out each that another holds whole, as a copy would."""
    if len(group) < 2:
        return group
    files = [(entry, entry[0].table) for entry in group if isinstance(entry[0].table, TextFile)]
    whole = sorted(
        ((table.whole_receipt(entry[1]), entry, table) for entry, table in files),
        key=lambda f: -f[0].length,
    )
    kept, covered = [], set[object]()
    for at, (receipt, entry, table) in enumerate(whole):
        if receipt.content not in covered:
            kept.append(entry)
            shorter = [other for other, _, _ in whole[at + 1 :]]
            covered.update(other.content for other, _ in table.known_starts(receipt, shorter))
    return kept
