"""Know a log again after it has grown, been renamed or been compressed."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import google_crc32c as crc

from streamlda.errors import InputError
from streamlda.rows.receipt import Receipt
from streamlda.sources.files import File, short_hash
from streamlda.sources.incremental.receipts import receipt_for
from streamlda.sources.text.blocks import Position, TextBlock
from streamlda.sources.text.reader import Reader
from streamlda.sources.text.streams import Readable, Replay
from streamlda.stats.spelling import spell

HEAD_BYTES, LONGEST_START, _STEP = 4096, 1 << 16, 1 << 20

_LINE_END = re.compile(rb"\r\n|\r|\n")


def opening_receipt(file: File, text: Readable, start: Position) -> Receipt:
    """Return the receipt for a file read up to its first row."""
    taken = text.read(start.offset + HEAD_BYTES)
    end = _LINE_END.search(taken, start.offset)
    return replace(
        receipt_for(file, start.offset, str(crc.value(taken[: start.offset]))),
        first=short_hash(taken[: end.start() if end else None]),
        head=short_hash(taken) if len(taken) == start.offset + HEAD_BYTES else "",
        line=start.line,
    )


def unfinished_start(text: Readable) -> bytes | None:
    """Return a text that is at most a piece of a header or of a JSON object, or else None."""
    taken = text.read(LONGEST_START)
    if len(taken) == LONGEST_START or _LINE_END.search(taken):
        return None
    try:
        return None if isinstance(json.loads(taken), dict) else taken
    except ValueError:
        return taken


class RunningChecksum:
    """Extends a receipt over the blocks that pass through it."""

    def __init__(self, receipt: Receipt) -> None:
        self.receipt = receipt

    def follow(self, blocks: Iterable[TextBlock]) -> Iterator[TextBlock]:
        for block in blocks:
            self.receipt = replace(
                self.receipt,
                length=block.stop.offset,
                digest=str(crc.extend(int(self.receipt.digest), block.data)),
                line=block.stop.line,
                unended=unended_length(block),
            )
            yield block


def unended_length(block: TextBlock) -> int:
    if block.terminated:
        return 0
    data = block.data.to_pybytes()
    return len(data) - max(data.rfind(b"\n"), data.rfind(b"\r")) - 1


def known_starts(
    opening: Receipt, text: Readable, candidates: Sequence[Receipt]
) -> list[tuple[Receipt, Receipt]]:
    """Return the receipts that `text` starts with, longest last, each with one to go on from.

    The two differ after a last line with no line end. If the line turns out to have been whole,
    the second skips its end. If it has gone on, the second is from before that line.
    """
    marks: dict[int, tuple[int, bytes]] = {}
    offset = checksum = 0
    ahead = b""
    for stop in sorted({at for c in candidates for at in (c.length - c.unended, c.length)}):
        rest = Replay(ahead, text)
        while offset < stop and (data := rest.read(min(_STEP, stop - offset))):
            offset, checksum = offset + len(data), crc.extend(checksum, data)
        if offset < stop:
            break
        ahead = rest.read(2)
        marks[stop] = checksum, ahead
    found = []
    for known in sorted(candidates, key=lambda receipt: receipt.length):
        checksum, after = marks.get(known.length, (-1, b""))
        if str(checksum) != known.digest:
            continue
        length, line = known.length, known.line
        if known.unended and (end := _LINE_END.match(after)):
            length, checksum = length + end.end(), crc.extend(checksum, end[0])
        elif known.unended and after:
            length, line = length - known.unended, line - 1
            checksum = marks[length][0]
        unended = 0 if after else known.unended
        resumed = replace(opening, length=length, digest=str(checksum), line=line, unended=unended)
        found.append((known, resumed))
    return found


def finished_lines(
    blocks: Iterable[TextBlock], reader: Reader, labels: Collection[str], warnings: list[str]
) -> Iterator[TextBlock]:
    """Leave a last line that is plainly still being written for the next update."""
    for block in blocks:
        if block.terminated or _may_be_whole(block, reader, labels):
            yield block
            continue
        where = f"{reader.file.name}, line {block.stop.line - 1}"
        warnings.append(f"{where}: this last line is unfinished, and waits for the next update.")
        if length := block.data.size - unended_length(block):
            yield replace(block, data=block.data.slice(0, length), n_lines=block.n_lines - 1)


def _may_be_whole(block: TextBlock, reader: Reader, labels: Collection[str]) -> bool:
    try:
        batch = reader.parse(block)
    except InputError:
        return False
    lines = batch.origin.positions(len(batch.X)) + batch.origin.base
    if block.simple and block.stop.line - 1 not in lines[-1:]:
        return False
    cut = next((label for label, _ in batch.log.cut_labels), None)
    if cut is None or spell(cut) in labels:
        return True
    return batch.X[reader.scan.label].to_pylist().count(cut) > 1
