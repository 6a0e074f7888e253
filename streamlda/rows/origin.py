"""Where a batch of rows came from, so that an error can name the row."""

from dataclasses import dataclass, replace

import numpy as np

from streamlda.errors import InputError, printable
from streamlda.stats.moments import Indices


@dataclass(frozen=True)
class RowOrigin:
    """The positions of some rows in their input.

    Attributes
    ----------
    name : the file or array.
    rows : each row's position from zero, or just the first one's if they are consecutive. In a
        text file it counts lines from the first line under the header.
    unit, base : a message calls position p "`unit` p + `base`".
    """

    name: str
    rows: int | Indices = 0
    unit: str = "row"
    base: int = 0

    def positions(self, count: int) -> Indices:
        rows = self.rows
        return rows[:count] if isinstance(rows, np.ndarray) else np.arange(rows, rows + count)

    def take(self, index: Indices) -> "RowOrigin":
        if isinstance(self.rows, np.ndarray):
            return replace(self, rows=self.rows[index])
        return replace(self, rows=np.add(index, self.rows, dtype=np.int64))

    def after(self, count: int) -> "RowOrigin":
        """Return the origin of the rows that follow the first `count`."""
        rows = self.rows[count:] if isinstance(self.rows, np.ndarray) else self.rows + count
        return RowOrigin(self.name, rows, self.unit, self.base)

    def error(self, index: int, column: object, problem: str) -> InputError:
        """Return the error for the row at `index` and, unless it is None, one column."""
        position = self.rows[index] if isinstance(self.rows, np.ndarray) else self.rows + index
        where = f"{self.name}, {self.unit} {position + self.base}"
        if column is not None:
            where += f", column {printable(column)}"
        return InputError(f"{where}: {problem}")
