"""Files on a local disk or behind an fsspec URL."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from streamlda.errors import InputError, printable

STANDARD_INPUT = "-"


@dataclass(frozen=True)
class Location:
    """One file. `name` is safe to show and to save; `path` and the options may hold secrets."""

    path: str = field(repr=False)
    size: int | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    @property
    def is_stream(self) -> bool:
        """Whether this is standard input or a pipe, which can be read only once."""
        return self.size is None

    @property
    def name(self) -> str:
        return "standard input" if self.path == STANDARD_INPUT else printable(self.path, 500)

    def open(self) -> pa.NativeFile:
        """Open the stored bytes. The result can seek unless this is a stream."""
        if self.is_stream:
            source = os.dup(0) if self.path == STANDARD_INPUT else self.path
            return pa.PythonFile(open(source, "rb"), mode="r")  # noqa: SIM115
        return pa.OSFile(self.path)

    @contextmanager
    def reading(self, kind: str) -> Iterator[None]:
        """Turn a failure to read or decode this file into an error that names it."""
        try:
            yield
        except (OSError, EOFError, pa.ArrowException) as error:
            cause = printable(str(error).strip(), 300)
            raise InputError(f"{self.name}: cannot be read as {kind}: {cause}") from error
