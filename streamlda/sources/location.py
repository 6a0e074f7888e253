"""Files on a local disk or behind an fsspec URL."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from streamlda import storage
from streamlda.errors import InputError

STANDARD_INPUT = "-"
REMOTE_BLOCK = 4 << 20


@dataclass(frozen=True)
class Location:
    """One file. `name` is safe to show and to save; `path` and the options may hold secrets.

    `stamp` changes when the file does: its time of modification, or its version in a store.
    """

    path: str = field(repr=False)
    size: int | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    stamp: str = ""

    @property
    def is_stream(self) -> bool:
        """Whether this is standard input or a pipe, which can be read only once."""
        return self.size is None

    @property
    def name(self) -> str:
        return "standard input" if self.path == STANDARD_INPUT else storage.safe_name(self.path)

    @property
    def is_remote(self) -> bool:
        return storage.is_url(self.path)

    @property
    def full_name(self) -> str:
        return self.name if self.is_remote else os.path.realpath(self.path)

    def open(self, scattered: bool = False) -> pa.NativeFile:
        """Open the stored bytes. The result can seek unless this is a stream.

        For `scattered` reads, a remote file fetches nothing ahead.
        """
        if self.is_stream:
            source = os.dup(0) if self.path == STANDARD_INPUT else self.path
            return pa.PythonFile(open(source, "rb"), mode="r")
        if self.is_remote:
            remote, key = storage.filesystem(self.path, self.storage_options)
            caching = {"cache_type": "none"} if scattered else {"block_size": REMOTE_BLOCK}
            return pa.PythonFile(remote.open(key, "rb", **caching), mode="r")
        return pa.OSFile(self.path)

    @contextmanager
    def reading(self, kind: str, also: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        """Turn a failure to read or decode this file into an error that names it."""
        # Remote clients raise classes of their own, with no common base.
        remote = self.is_remote
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            if not (remote or isinstance(error, (OSError, EOFError, pa.ArrowException, *also))):
                raise
            cause = storage.safe_cause(error, self.path, self.storage_options)
            message = f"{self.name}: cannot be read as {kind}: {cause}."
            raise InputError(message) from (None if remote else error)
