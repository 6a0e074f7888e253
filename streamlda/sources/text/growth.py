"""Know a log again after it has grown, been renamed or been compressed."""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from streamlda.features.receipt import Receipt
from streamlda.sources.location import Location
from streamlda.sources.receipts import short_hash, whereabouts
from streamlda.sources.text.blocks import Block, Position
from streamlda.sources.text.streams import Readable, Replay

HEAD_BYTES, _STEP = 4096, 1 << 20

_LINE_END = re.compile(rb"\r\n|\r|\n")


def opening_receipt(location: Location, text: Readable, start: Position) -> tuple[Receipt, bytes]:
    """Return the receipt for a file read up to its first row, and the bytes taken from `text`."""
    taken = text.read(start.offset + HEAD_BYTES)
    end = _LINE_END.search(taken, start.offset)
    receipt = Receipt(
        *whereabouts(location),
        length=start.offset,
        digest=str(zlib.crc32(taken[: start.offset])),
        first=short_hash(taken[: end.start() if end else None]),
        head=short_hash(taken) if len(taken) == start.offset + HEAD_BYTES else "",
        line=start.line,
    )
    return receipt, taken


class Follower:
    """Extends a receipt over the blocks that pass through it."""

    def __init__(self, receipt: Receipt) -> None:
        self.receipt = receipt

    def follow(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            self.receipt = replace(
                self.receipt,
                length=block.stop.offset,
                digest=str(zlib.crc32(block.data, int(self.receipt.digest))),
                line=block.stop.line,
                unended=unended_length(block),
            )
            yield block


def unended_length(block: Block) -> int:
    if block.terminated:
        return 0
    data = block.data.to_pybytes()
    return len(data) - max(data.rfind(b"\n"), data.rfind(b"\r")) - 1


def longest_known_start(
    opening: Receipt, taken: bytes, rest: Readable, candidates: Sequence[Receipt]
) -> tuple[Receipt, Receipt] | None:
    """Return the longest earlier receipt that this text starts with, and the one to go on from.

    Those differ after a last line with no line end. If the line turns out to have been whole, the
    second skips its end. If it has gone on, the second is from before that line, and keeps its
    `unended`, as what was read of the line must be taken back.
    """
    text, found = Replay(taken, rest), None
    marks = {0: 0}
    offset = checksum = 0
    following = {}
    stops = {at for c in candidates for at in (c.length - c.unended, c.length)}
    for stop in sorted(stops):
        while offset < stop and (data := text.read(min(_STEP, stop - offset))):
            offset, checksum = offset + len(data), zlib.crc32(data, checksum)
        if offset == stop:
            marks[stop], following[stop] = checksum, text.read(2)
            text = Replay(following[stop], text)
    for known in sorted(candidates, key=lambda receipt: receipt.length):
        found = known if str(marks.get(known.length)) == known.digest else found
    if found is None:
        return None
    resumed = replace(opening, length=found.length, digest=found.digest, line=found.line)
    after = following[found.length]
    if not found.unended or not after:
        return found, replace(resumed, unended=found.unended)
    if end := _LINE_END.match(after):
        digest = str(zlib.crc32(end[0], int(found.digest)))
        return found, replace(resumed, length=found.length + end.end(), digest=digest)
    start = found.length - found.unended
    return found, replace(
        resumed, length=start, digest=str(marks[start]), line=found.line - 1, unended=found.unended
    )
