"""`File`: one input on a disk or behind a URL, and how it is told from every other.

A file has a `place`, which is where it is, and a `version`, which changes whenever it does.
Listing, checkpoints and updates all go by these two, and `open` gives no other version's bytes.
"""

import hashlib
import os
import platform
import re
import shutil
import stat
import sys
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyarrow as pa

from streamlda import storage
from streamlda.errors import InputError

STANDARD_INPUT = "-"
REMOTE_BLOCK = 4 << 20
# A log is taken to have only grown if it still starts with this many of the bytes it had.
START_BYTES = 1 << 14

_HOST = platform.node()
_NO_KEYS: Mapping[str, pa.Scalar] = {}
_STAMPS = ("ETag", "mtime", "LastModified", "Last-Modified", "created")
# Parts of a URL's query that grant access, and say nothing of what it names.
_SIGNING = re.compile(
    r"(x-(amz|goog)-.*|.*(signature|token|key|keyid|accessid)|sig|expires|policy|key-pair-id"
    r"|s[etpvr]|spr|srt|ss|sk[a-z]+)=.*",
    re.IGNORECASE,
)
_LITTER = re.compile(r"(^|/)(\.DS_Store|\._[^/]*|Thumbs\.db|desktop\.ini)$")
# Hidden files, Spark's markers, notes and models lie beside data, and are never data.
_NEVER_DATA = re.compile(
    r"\..*|_[^=]*|(README|LICEN[CS]E)[-_.A-Z0-9]*?(\.txt)?(?<!\.CSV)"
    r"|(?i:(readme|licen[cs]e)(\.(txt|rst))?|.*\.(npz|md|html|crc|tmp))"
)


def short_hash(*pieces: str | bytes) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece.encode(errors="replace") if isinstance(piece, str) else piece)
    return digest.hexdigest()[:20]


def is_never_data(name: str) -> bool:
    """Return whether the name of a file or a folder marks it as something other than data."""
    return _NEVER_DATA.fullmatch(name.rstrip("/").rpartition("/")[2]) is not None


class Inode(NamedTuple):
    """A local file's number on its disk, which a renamed file keeps. It holds on `host` only."""

    host: str
    number: int


class DeltaMember(NamedTuple):
    """Where a file belongs in a Delta table: the table's address and id, and the path in it."""

    root: str
    table_id: str
    path: str


@dataclass(frozen=True, slots=True)
class File:
    """A file or a Zarr store, as it was when it was listed.

    `name` is safe to show and to save; `path` and the options may hold secrets.

    Attributes
    ----------
    size : its bytes, 0 for a store, and None for standard input or a pipe.
    stamp : its time of modification, or its tag in an object store. Empty if it has neither.
    keys : the `name=value` folders above it, as columns of one value.
    shared_keys : those that lie above every input, so are features only if asked for.
    deleted : a bit for each row, set if its Delta table has deleted it. Empty if there are none.
    download : a web server's answer, if the server cannot send parts of it.
    working_folder : what `anchored` put before a relative path. The `name` leaves it out.
    """

    path: str = field(repr=False)
    size: int | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    stamp: str = ""
    inode: Inode | None = None
    is_zarr: bool = False
    keys: Mapping[str, pa.Scalar] = field(default_factory=lambda: _NO_KEYS)
    shared_keys: tuple[str, ...] = ()
    delta: DeltaMember | None = field(default=None, repr=False)
    deleted: bytes = field(default=b"", repr=False)
    download: "Download | None" = None
    working_folder: str = field(default="", repr=False)
    # Found on first use, and kept in slots since a source may list very many files.
    _place: str = field(default="", init=False, repr=False, compare=False)
    _start_hash: bytes = field(default=b"", init=False, repr=False, compare=False)

    @classmethod
    def from_entry(cls, path: str, entry: Mapping[str, Any], options: storage.Options) -> "File":
        """Return the file that an fsspec filesystem, or `local_entry`, describes."""
        stamp = next((str(entry[key]) for key in _STAMPS if key in entry), "")
        return cls(path, entry["size"], options, stamp, entry.get("inode"))

    def anchored(self) -> "File":
        """Return the file by a path that holds on a worker, or after a change of folder."""
        if self.is_remote or self.path == STANDARD_INPUT or os.path.isabs(self.path):
            return self
        here = sys.intern(os.path.join(os.getcwd(), ""))
        return replace(self, path=os.path.join(here, self.path), working_folder=here)

    @property
    def is_stream(self) -> bool:
        """Whether this is standard input or a pipe, which can be read only once."""
        return self.size is None

    @property
    def is_remote(self) -> bool:
        return storage.is_url(self.path)

    @property
    def name(self) -> str:
        """The path without secrets. A URL's query is shown as a short hash."""
        if self.path == STANDARD_INPUT:
            return "standard input"
        query = self.path.partition("?")[2] if self.is_remote else ""
        naming = sorted(part for part in query.split("&") if part and not _SIGNING.fullmatch(part))
        name = storage.safe_name(self.path.removeprefix(self.working_folder) or ".")
        return f"{name}?{short_hash('&'.join(naming))[:12]}" if naming else name

    @property
    def key_text(self) -> str:
        return "/".join(f"{name}={key}" for name, key in self.keys.items())

    @property
    def place(self) -> str:
        """A hash of where the file is, the same however its path is spelled."""
        if not self._place:
            where = self.name if self.is_remote else os.path.realpath(self.path)
            object.__setattr__(self, "_place", short_hash(where))
        return self._place

    def version(self) -> str:
        """Return text that changes when the file does. For a store, that takes a listing."""
        if not self.is_zarr:
            return f"{self.size} {self.stamp}"
        return short_hash(repr([(file.size, file.stamp) for file in self.members().values()]))

    def is_as_listed(self) -> bool:
        """Return whether `version` can be relied on: there is one, and it still holds."""
        if self.is_zarr or self.is_remote:
            return self.is_zarr or bool(self.stamp)
        with suppress(OSError):
            return self._has_version(os.stat(self.path))
        return False

    def has_moved(self) -> bool:
        """Return whether another file has taken this one's name on a local disk."""
        return self.inode is not None and not self._has_inode(os.stat(self.path))

    def members(self) -> dict[str, "File"]:
        """Return a folder's files by their names inside it, but for a file browser's own."""
        with storage.failing_clearly("read", self.path, self.storage_options):
            if self.is_remote:
                remote, key = storage.filesystem(self.path, self.storage_options)
                remote.invalidate_cache()
                top = len(key.rstrip("/")) + 1
                found = {name[top:]: entry for name, entry in remote.find(key, detail=True).items()}
            else:
                found = {
                    name: local_entry(os.path.join(self.path, name))
                    for name in storage.files_under(self.path)
                }
        return {
            name: File.from_entry(storage.join(self.path, name), found[name], self.storage_options)
            for name in sorted(found)
            if not _LITTER.search(name)
        }

    def first_bytes(self, count: int) -> bytes:
        with self.reading("data"), self.open(scattered=True, may_grow=True) as stored:
            return bytes(stored.read(count))

    @contextmanager
    def open(self, scattered: bool = False, may_grow: bool = False) -> Iterator[pa.NativeFile]:
        """Open the bytes that were listed, under the file's new name if it has been rotated.

        The result can seek unless this is a stream. A file that has changed, or that changes
        before it is closed, is an error, unless it `may_grow` and has only grown. For `scattered`
        reads, a remote file fetches nothing ahead.
        """
        if self.is_stream:
            source = os.dup(0) if self.path == STANDARD_INPUT else self.path
            with pa.PythonFile(open(source, "rb"), mode="r") as stream:
                yield stream
        elif self.download is not None:
            with pa.OSFile(self.download.local_path()) as stored:
                yield stored
        elif self.is_remote:
            with self._open_remote(scattered, may_grow) as stored:
                yield stored
        else:
            with self._open_local(may_grow) as stored:
                # A decompressor closes the file that it reads from.
                descriptor = os.dup(stored.fileno())
                try:
                    yield stored
                    if not self._is_held_by(descriptor, may_grow):
                        raise self._changed()
                finally:
                    os.close(descriptor)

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

    @contextmanager
    def _open_remote(self, scattered: bool, may_grow: bool) -> Iterator[pa.NativeFile]:
        from fsspec.spec import AbstractBufferedFile

        # An archive's filesystem closes its files once nothing refers to it.
        remote, key = storage.filesystem(self.path, self.storage_options)
        caching = {"cache_type": "none"} if scattered else {"block_size": REMOTE_BLOCK}
        stored = remote.open(key, "rb", **caching)
        if isinstance(stored, AbstractBufferedFile) and self.size:
            has_grown = may_grow and stored.size > self.size
            is_same = stored.size == self.size and stored.details.get("ETag") in (None, self.stamp)
            if not (is_same or has_grown):
                stored.close()
                raise self._changed()
        with pa.PythonFile(stored, mode="r") as native:
            yield native

    def _open_local(self, may_grow: bool) -> pa.NativeFile:
        if self.inode is None:
            return pa.OSFile(self.path)
        for path, must_have_inode in self._whereabouts():
            with suppress(FileNotFoundError):
                stored = pa.OSFile(path)
                has_inode = self._has_inode(os.fstat(stored.fileno()))
                if has_inode >= must_have_inode and self._is_held_by(stored.fileno(), may_grow):
                    return stored
                stored.close()
        raise self._changed()

    def _whereabouts(self) -> Iterator[tuple[str, bool]]:
        """Yield the paths to try, each with whether only this file's inode will do there."""
        yield self.path, True
        with os.scandir(os.path.dirname(os.path.realpath(self.path))) as entries:
            renamed = [entry.path for entry in entries if (_HOST, entry.inode()) == self.inode]
        yield from ((path, True) for path in renamed)
        # Some filesystems, such as FAT and FUSE, number their files anew at any time.
        yield self.path, False

    def _has_inode(self, status: os.stat_result) -> bool:
        return self.inode is None or self.inode.host != _HOST or self.inode.number == status.st_ino

    def _has_version(self, status: os.stat_result) -> bool:
        # Each machine of a cluster may have a copy of its own, made at another time.
        is_elsewhere = self.inode is not None and self.inode.host != _HOST
        return status.st_size == self.size and (
            is_elsewhere or str(status.st_mtime_ns) == self.stamp
        )

    def _is_untouched(self, status: os.stat_result) -> bool:
        version = f"{status.st_size} {status.st_mtime_ns}"
        return version == self.version() and self._has_inode(status)

    def _is_held_by(self, descriptor: int, may_grow: bool) -> bool:
        """Return whether an open file has this one's bytes, and perhaps more after them."""
        if self.inode is None:
            return True
        status = os.fstat(descriptor)
        if not may_grow:
            return self._has_version(status)
        if not self._has_version(status) and (
            status.st_size < (self.size or 0) or not self._has_inode(status)
        ):
            return False
        if self._start_hash and self._is_untouched(status):
            return True
        # An inode does not tell a log that grew from one that was emptied and filled again.
        os.lseek(descriptor, 0, os.SEEK_SET)
        start = hashlib.sha256(os.read(descriptor, min(self.size or 0, START_BYTES))).digest()
        os.lseek(descriptor, 0, os.SEEK_SET)
        if not self._start_hash:
            object.__setattr__(self, "_start_hash", start)
        return self._start_hash == start

    def _changed(self) -> InputError:
        return InputError(
            f"{self.name} has been changed or removed since it was listed, so its rows could be "
            "missed or counted twice. Run the command again, or call read() again."
        )


def local_entry(path: str) -> dict[str, Any]:
    """Describe a local path as an fsspec filesystem would."""
    status = os.stat(path)
    return {
        "name": path,
        "type": "directory" if stat.S_ISDIR(status.st_mode) else "file",
        "size": status.st_size if stat.S_ISREG(status.st_mode) else None,
        "mtime": status.st_mtime_ns,
        "inode": Inode(_HOST, status.st_ino),
    }


class Download:
    """A temporary copy of what a URL gives. Each process that needs one makes its own."""

    def __init__(self, url: str, options: storage.Options) -> None:
        self._url, self._options = url, options
        self._path: str | None = None

    def __reduce__(self) -> tuple[type["Download"], tuple[str, storage.Options]]:
        return Download, (self._url, self._options)

    def local_path(self) -> str:
        if self._path is None:
            remote, key = storage.filesystem(self._url, self._options)
            descriptor, path = tempfile.mkstemp(prefix="streamlda-")
            weakref.finalize(self, storage.remove, path)
            with open(descriptor, "wb") as copy, remote.open(key, "rb", block_size=0) as answer:
                shutil.copyfileobj(answer, copy)
            self._path = path
        return self._path
