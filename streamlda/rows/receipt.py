"""The record that an input was read, by which it is known again under any name."""

from dataclasses import dataclass

# Files with no more rows than this are often alike by chance, as are text of fewer bytes and other
# files of no more cells.
TINY_ROWS, TINY_BYTES, TINY_CELLS = 4, 256, 64


@dataclass(frozen=True, slots=True)
class Receipt:
    """What was read of one file.

    Attributes
    ----------
    name : the file as it was last given.
    place, stamp : its `File.place` and its `File.version` then.
    length, digest : the bytes read, after decompression, and their hash.
    keys : the hive keys above it, which are part of its rows.
    first, head : for text, hashes up to the end of the first row and of the first few kilobytes,
        which stay the same as a log grows. `head` is empty while it is shorter than that.
    line : for text, the number of the next line.
    unended : for text, the length of a last line that had no line end.
    rows : the filter and the split that chose among its rows, if any.
    forgotten : its rows have been subtracted again.
    checksum : of every byte, if `digest` is only of samples and an update has taken one.
    delta : the id of the Delta table that holds it, a slash, and its path in the table.
    deleted : the CRC-32C of its deletion vector there.
    """

    name: str
    place: str
    stamp: str
    length: int
    digest: str
    keys: str = ""
    first: str = ""
    head: str = ""
    line: int = 0
    unended: int = 0
    rows: str = ""
    forgotten: bool = False
    checksum: str = ""
    delta: str = ""
    deleted: int = 0

    @property
    def content(self) -> tuple[str, str, int, str]:
        return self.keys, self.first, self.length, self.digest

    @property
    def is_text(self) -> bool:
        return bool(self.first)

    @property
    def is_tiny(self) -> bool:
        """Whether this is so little text that another file may hold the same by chance."""
        return self.is_text and (
            self.length < TINY_BYTES or (self.line <= TINY_ROWS + 2 and not self.head)
        )

    @property
    def is_copy(self) -> bool:
        return not (self.length or self.first)

    def as_copy(self) -> "Receipt":
        """Return the record that another file held all of this one. It lasts as the stamp does."""
        return Receipt(self.name, self.place, self.stamp, 0, f"{self.place} {self.stamp}")
