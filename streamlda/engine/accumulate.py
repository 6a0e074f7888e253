"""The passes that reduce a source to statistics, and what the user should hear of the result."""

import unicodedata
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streamlda.engine.accumulator import (
    Accumulator,
    Tally,
    pack,
    require_memory,
    unpack,
)
from streamlda.engine.checkpoint import Packed, Resumable, as_checkpoint
from streamlda.engine.execution import Execution, release_freed_memory
from streamlda.engine.passes import Batches, Finished, Reducer, require_labels, run
from streamlda.errors import InputError, listing, quoted
from streamlda.features.options import Features
from streamlda.rows.batch import ReadLog, Skip
from streamlda.rows.names import folded_name
from streamlda.rows.targets import IdLabelError, labels_repeat, require_repeats
from streamlda.sources.arrays import ArraySource
from streamlda.sources.incremental.ledger import BLANK
from streamlda.sources.partitions import Plan
from streamlda.sources.source import Source
from streamlda.stats.labels import Classes
from streamlda.stats.layout import CROWDED, OTHER, TEXT, UNIQUE, Layout
from streamlda.stats.spelling import loosely, parse_value, spell

_LABEL_SEARCH_BYTES = 1 << 20
# Matrices of this size leave holes in each thread's heap, and their batches take long enough to
# pay for fresh pages.
_LARGE_RESULT = 4 << 20


@dataclass(frozen=True)
class Accumulation(Reducer[Accumulator], Resumable[Accumulator]):
    """Reduces rows to statistics of the kind that `empty` keeps. If it `doubts`, an ID stops it."""

    empty: Accumulator
    execution: Execution
    doubts: bool = False

    def sized(self, source: Source, execution: Execution) -> Self:
        width, n_rows = source.n_features, source.n_rows or 0
        size = require_memory(execution, self.empty.keeps, 2, width, n_rows)
        empty = replace(self.empty, has_many_rows=n_rows > width)
        return replace(self, empty=empty, result_bytes=size)

    def plan(self, source: Source, execution: Execution) -> Plan:
        views = not self.use.features.changes_numbers
        return execution.plan(self.result_bytes, views=views, receipts=True)

    def reduce(self, batches: Batches) -> Accumulator:
        total = self.empty
        for batch in batches:
            total = self._checked(total.add(batch, self.execution))
            del batch
            if self.result_bytes >= _LARGE_RESULT:
                release_freed_memory()
        return total.settled()

    def merge(self, first: Accumulator, second: Accumulator) -> Accumulator:
        return self._checked(first.merge(second, self.execution))

    def _checked(self, total: Accumulator) -> Accumulator:
        if self.doubts:
            require_repeats(len(total.classes), total.n_rows)
        return total

    def job(self) -> dict[str, Any]:
        features = self.empty.encoder.features.to_json()
        if not features["text"]:
            del features["text"], features["max_words"]
        return features | {"kind of statistics": self.empty.keeps}

    def pack(self, result: Accumulator, log: ReadLog) -> Packed:
        statistics, arrays = pack(result.logged(log))
        header = {"statistics": statistics, "notes": log.warnings, "cut_labels": log.cut_labels}
        return header | {"bad_labels": dict(log.bad_labels)}, arrays

    def unpack(
        self, header: dict[str, Any], arrays: dict[str, NDArray]
    ) -> tuple[Accumulator, ReadLog]:
        total = unpack(header["statistics"], arrays)
        log = ReadLog(
            skipped={Skip(why): count for why, count in total.tally.skipped.items()},
            warnings=tuple(header["notes"]),
            receipts=total.ledger.receipts,
            cut_labels=tuple(map(tuple, header["cut_labels"])),
            bad_labels=header["bad_labels"],
        )
        tally, has_many_rows = Tally(missing=total.tally.missing), self.empty.has_many_rows
        return replace(total, tally=tally, ledger=BLANK, has_many_rows=has_many_rows), log


def read_statistics(
    source: Source, like: Accumulator, execution: Execution
) -> Finished[Accumulator]:
    """Return the accumulation of a source alone, reading columns as `like` has read them."""
    require_labels(source)
    use = like.learning_use
    source = source.prepared(use)
    reducer = Accumulation(Accumulator(like.keeps, like.encoder), execution.on_worker, use=use)
    try:
        total, log = run(source, replace(reducer, doubts=not like.n_rows), execution)
    except IdLabelError:
        # The first rows may hold each of many classes once, as a day's file of a panel does.
        partitions = source.partitions(Plan(_LABEL_SEARCH_BYTES)) if source.rereadable else ()
        if not labels_repeat(batch.y for part in partitions for batch in part.batches()):
            raise
        total, log = run(source, reducer, execution)
    return Finished(completed(total, log, source), log)


def completed(total: Accumulator, log: ReadLog, source: Source) -> Accumulator:
    """Return the result of a pass, with the record of what was read and how."""
    total = total.logged(log)
    return replace(total, ledger=total.ledger.read_as(source.reading()), has_many_rows=False)


def with_source(
    before: Accumulator, source: Source, execution: Execution
) -> tuple[Accumulator, list[str]]:
    """Return the accumulation with a source's rows, and the warnings that those deserve."""
    return with_read(before, read_statistics(source, before, execution), source, execution)


def with_read(
    before: Accumulator, added: Finished[Accumulator], source: Source, execution: Execution
) -> tuple[Accumulator, list[str]]:
    """Like `with_source`, once the pass over the source is done."""
    before.ledger.require_apart(added.result.ledger)
    return _joined(before, added, source, execution)


def _joined(
    before: Accumulator, added: Finished[Accumulator], source: Source, execution: Execution
) -> tuple[Accumulator, list[str]]:
    merged = before.merge(added.result, execution)
    after = without_cut_labels(merged, added.log, source.skips_bad_rows)
    old = label_warnings(before.classes, source)
    new = [text for text in label_warnings(after.classes, source) if text not in old]
    return after, new + skip_warnings(*added)


def with_unseen(
    before: Accumulator, source: Source, execution: Execution
) -> tuple[Accumulator, list[str]]:
    """Like `with_source`, for the rows that the ledger does not cover."""
    from streamlda.sources.incremental.updates import plan_update

    require_labels(source)
    as_checkpoint(execution.checkpoint).remove_if_within(before.ledger)
    source = source.prepared(before.learning_use)
    update = plan_update(source, before.ledger, map(spell, before.classes.tolist()))
    after, read, messages = before, BLANK, list[str]()
    if update.fresh is not None:
        added = read_statistics(update.fresh, before, execution)
        after, messages = _joined(before, added, update.fresh, execution)
        read = added.result.ledger
    if update.cut is not None:
        cut = read_statistics(update.cut, before, execution.on_worker).result
        after = after.without(cut, execution)
    after = replace(after, ledger=update.ledger(before.ledger, read))
    if before.usable_layout is not None and after.layout is not None:
        in_use = {variable.column for variable in before.usable_layout.variables}
        if lost := [c for c, kind in after.layout.kinds.items() if kind == CROWDED and c in in_use]:
            raise InputError(
                f"The new rows take {listing(lost)} past the limit of "
                f"{before.encoder.features.max_categories:,} categories. Fit again without "
                "--update, with a higher --max-categories or with the column --hashed."
            )
    return after, messages


def column_warnings(layout: Layout | None, features: Features) -> list[str]:
    if layout is None or not layout.named:
        return []
    found = []
    if crowded := [name for name, kind in layout.kinds.items() if kind == CROWDED]:
        found.append(
            f"Left out, with more than {features.max_categories:,} categories: {listing(crowded)}. "
            "To keep such a column, use its words (--text), hash it (--hashed) or raise "
            "--max-categories."
        )
    if unique := [name for name, kind in layout.kinds.items() if kind == UNIQUE]:
        found.append(
            f"Left out, as each row has a value of its own: {listing(unique)}. "
            "To keep such a column, name it in --categorical, or in --text for its words."
        )
    if other := [name for name, kind in layout.kinds.items() if kind == OTHER]:
        found.append(f"Left out, as their type has no encoding: {listing(other)}.")
    marked = features.naming(list(layout.kinds)).categorical
    for variable in layout.categories:
        levels = [level for level in variable.levels or () if level is not None]
        odd = [level for level in levels if parse_value(loosely(level)) is None]
        is_text = layout.kinds[variable.column] == TEXT and variable.column not in marked
        if is_text and odd and len(levels) >= 3 * len(odd):
            found.append(
                f"Column {quoted(variable.column)} is text, so it is one-hot encoded, but its "
                f"values are numbers except for {listing(map(quoted, odd))}. Convert it, or "
                "mark it as categorical."
            )
        known = set(levels)
        if twins := [v for v in levels if (seen := _as_seen(v)) != v and seen in known]:
            found.append(
                f"Column {quoted(variable.column)} has levels that differ from others only in "
                f"spaces or the form of a letter, and stay distinct: {listing(twins)}."
            )
    return found


def _as_seen(text: str) -> str:
    """Return text without the differences that a reader would miss, such as a no-break space."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def label_warnings(classes: NDArray, source: Source) -> list[str]:
    if isinstance(source, ArraySource):
        return []
    spellings = defaultdict(list)
    for label in classes.tolist():
        if isinstance(label, str):
            spellings[loosely(folded_name(_as_seen(label)))].append(quoted(label))
    alike = [" and ".join(group) for group in spellings.values() if len(group) > 1]
    message = (
        "These labels differ only in letter case, padding or zeros, and stay distinct: "
        f"{listing(alike)}."
    )
    return [message] if alike else []


def skip_warnings(kept: Accumulator, log: ReadLog) -> list[str]:
    """Point out a class that has most of the rows skipped for a bad cell, well beyond its share."""
    if not log.bad_labels or (statistics := kept.reduced) is None:
        return []
    label, count = max(sorted(log.bad_labels.items()), key=lambda pair: pair[1])
    skipped, rows = sum(log.bad_labels.values()), statistics.moments.rows
    at = Classes.parse([label]).positions_in(statistics.classes)[0]
    own = count + (int(rows[at]) if at >= 0 else 0)
    others = skipped + int(rows.sum()) - own
    is_lopsided = 2 * count > skipped and count * others > 3 * (skipped - count) * own
    if not is_lopsided or count < max(3, 0.01 * own):
        return []
    return [
        f"{count:,} of the {skipped:,} rows skipped for a bad cell have the label {quoted(label)}, "
        f"which loses {count / own:.0%} of its rows, so the model may be biased. To keep them, "
        'pass --on-bad-rows missing (on_bad_rows="missing" in Python).'
    ]


def without_cut_labels(total: Accumulator, log: ReadLog, skip: bool) -> Accumulator:
    """Deal with a class whose one row is a last line with no line end: it may be half a label."""
    for text, name in log.cut_labels:
        if (statistics := total.reduced) is None:
            break
        at = Classes.parse([text]).positions_in(statistics.classes)[0]
        if at < 0 or statistics.moments.rows[at] > 1:
            continue
        if not skip:
            raise InputError(
                f"{name}: the label {quoted(text)} is seen only on the last line, which has no "
                "line end, so the file may be cut short. End the line if it is whole, or pass "
                "--on-bad-rows skip."
            )
        others = np.delete(np.arange(len(statistics.classes)), at)
        moments = statistics.moments.with_classes(others)
        rest = replace(statistics, classes=statistics.classes[others], moments=moments).refilled()
        total = replace(total.holding(rest), tally=total.tally + Tally({Skip.BAD_ROW.value: 1}))
    return total
