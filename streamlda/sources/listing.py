"""Paths, folders, globs and URLs as lists of files, with their hive partition keys."""

import datetime
import glob
import os
import posixpath
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from streamlda import storage
from streamlda.errors import InputError, listing, warn
from streamlda.sources.location import STANDARD_INPUT, Location
from streamlda.stats.labels import typed_labels

ZARR_MARKERS = {"zarr.json", ".zarray", ".zgroup"}
_FORMATS = {
    "parquet": "parquet|parq|pq",
    "arrow": "arrow|arrows|feather|ipc",
    "npy": "npy",
    "text": "csv|tsv|tab|psv|txt|log|dat|json|jsonl|ndjson|gz|zst|zstd|bz2|zip",
}
_MAGIC = {b"PAR1": "parquet", b"ARRO": "arrow", b"\xff\xff\xff\xff": "arrow", b"\x93NUM": "npy"}
# Files that lie beside data and are never data: hidden ones, Spark's markers, notes and models.
_NEVER_DATA = re.compile(r"[._].*|(readme|licen[cs]e)\b.*|.*\.(npz|md|html|crc|tmp)", re.IGNORECASE)
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Listed:
    """A file or Zarr store, and the folder that the user named to reach it, if any."""

    location: Location
    root: str | None = None
    is_zarr: bool = False

    def format(self) -> str:
        if self.is_zarr or self.location.is_stream:
            return "zarr" if self.is_zarr else "text"
        if named := format_by_name(self.location.path):
            return named
        with self.location.reading("data"), self.location.open() as file:
            return _MAGIC.get(file.read(4), "text")


def format_by_name(path: str) -> str | None:
    """A rotated log, such as app.log.1 or app.log-20240131, keeps its format."""
    ending = re.search(r"\.([a-z][a-z2]*)([.-][\d-]+)?$", storage.safe_name(path[-400:]).lower())
    return next(
        (f for f, ends in _FORMATS.items() if ending and ending[1] in ends.split("|")), None
    )


class _Local:
    """The few calls of an fsspec filesystem that listing needs, without importing fsspec."""

    @staticmethod
    def info(path: str) -> dict[str, Any]:
        found = os.stat(path)
        is_file = stat.S_ISREG(found.st_mode)
        kind = "directory" if stat.S_ISDIR(found.st_mode) else "file"
        size = found.st_size if is_file else None
        return {"name": path, "type": kind, "size": size, "mtime": found.st_mtime_ns}

    def ls(self, path: str, detail: bool) -> list[dict[str, Any]]:
        names = (n for n in os.listdir(path) if n in ZARR_MARKERS or not n.startswith("."))
        return [self.info(os.path.join(path, name)) for name in names]

    def find(self, path: str, detail: bool) -> dict[str, dict[str, Any]]:
        files = (os.path.join(at, name) for at, _, names in os.walk(path) for name in names)
        return {file: self.info(file) for file in files}

    exists = staticmethod(os.path.exists)

    @staticmethod
    def glob(pattern: str) -> list[str]:
        return glob.glob(pattern, recursive=True)


def list_inputs(paths: Sequence[str], options: Mapping[str, Any] | None) -> list[Listed]:
    """Return the files in the order given, folders and globs in natural order, each file once."""
    found: dict[str, Listed] = {}
    for path in paths:
        if path == STANDARD_INPUT:
            found[path] = Listed(Location(path))
            continue
        with storage.failing_clearly("read", path, options):
            files = list(_Lister(path, options).expand())
        if not files:
            raise InputError(f"{storage.safe_name(path)}: there are no data files here.")
        for file in files:
            at = file.location.path
            found.setdefault(at if storage.is_url(at) else os.path.realpath(at), file)
    return list(found.values())


def files_under(store: Location) -> dict[str, Location]:
    """Return every file of a Zarr store by its name inside it, in order of name."""
    with storage.failing_clearly("read", store.path, store.storage_options):
        return _Lister(store.path, store.storage_options).everything()


class _Lister:
    def __init__(self, path: str, options: Mapping[str, Any] | None) -> None:
        self.options, local = options, storage.local_path(path)
        self.files: Any = _Local()
        self.path, self.key = path, os.path.expanduser(local or "")
        if local is None:
            self.files, self.key = storage.filesystem(path, options)
            self.files.invalidate_cache()
        self.is_remote = local is None

    def expand(self) -> Iterator[Listed]:
        if glob.has_magic(self.key) and not self.files.exists(self.key):
            root = posixpath.dirname(re.split(r"[*?[]", self.key)[0])
            names = sorted(self.files.glob(self.key), key=_natural)
            # "**" matches what is inside a store as well as the store.
            inside: tuple[str, ...] = ()
            for name in names:
                if not name.startswith(inside) and not is_never_data(name):
                    entry = self.files.info(name)
                    inside += (f"{name.rstrip('/')}/",) * (entry["type"] == "directory")
                    yield from self._entry(entry, root)
        else:
            entry = self.files.info(self.key)
            yield from self._entry(entry, self.key if entry["type"] == "directory" else None)

    def everything(self) -> dict[str, Location]:
        entries, top = self.files.find(self.key, detail=True), len(self.key.rstrip("/")) + 1
        return {name[top:]: self._listed(entries[name], None).location for name in sorted(entries)}

    def _entry(self, entry: dict[str, Any], root: str | None) -> Iterator[Listed]:
        if entry["type"] != "directory":
            yield self._listed(entry, root)
            return
        children = {
            posixpath.basename(child["name"].rstrip("/")): child
            for child in self.files.ls(entry["name"], detail=True)
            if child["name"].rstrip("/") != entry["name"].rstrip("/")
        }
        if ZARR_MARKERS & children.keys():
            yield self._listed(entry | {"size": 0}, root, is_zarr=True)
            return
        passed = []
        for name in sorted(children, key=_natural):
            child = children[name]
            if is_never_data(name):
                continue
            if (
                child["type"] == "directory"
                or format_by_name(name)
                or not re.search(r"\.\D+$", name)
            ):
                yield from self._entry(child, root)
            else:
                passed.append(name)
        if passed:
            where = storage.safe_name(self._address(entry["name"]))
            warn(f"{where}: not read, as their names are not those of data: {listing(passed)}.")

    def _address(self, key: str) -> str:
        if not self.is_remote:
            return key
        if key == self.key:
            return self.path
        at = self.path.rfind(self.key.rstrip("/"))
        return self.path[:at] + key if at > 0 else str(self.files.unstrip_protocol(key))

    def _listed(self, entry: dict[str, Any], root: str | None, is_zarr: bool = False) -> Listed:
        stamp = next(
            (entry[k] for k in ("ETag", "mtime", "LastModified", "created") if k in entry), ""
        )
        location = Location(self._address(entry["name"]), entry["size"], self.options, str(stamp))
        return Listed(location, None if root is None else self._address(root), is_zarr)


def is_never_data(path: str) -> bool:
    name = posixpath.basename(path.rstrip("/"))
    return "=" not in name and _NEVER_DATA.fullmatch(name) is not None


def _natural(name: str) -> list[Any]:
    """Sort part-2 before part-10."""
    return [(len(p), p) if at % 2 else p for at, p in enumerate(re.split(r"(\d+)", name))]


def hive_keys(files: Sequence[Listed]) -> tuple[list[dict[str, pa.Scalar]], list[str]]:
    """Return each file's `name=value` folders as typed values, and the names above every root.

    Those are the same for the whole input, so they are not features unless asked for.
    """
    texts = [_keys_in(posixpath.dirname(file.location.path)) for file in files]
    roots = [(file.root or posixpath.dirname(file.location.path)).split("/") for file in files]
    levels = takewhile(lambda parts: len(set(parts)) == 1, zip(*roots, strict=False))
    shared = "/".join(parts[0] for parts in levels)
    names = dict.fromkeys(name for keys in texts for name in keys)
    typed = {name: _typed({keys[name] for keys in texts if name in keys}) for name in names}
    keys = [{name: typed[name][text] for name, text in keys.items()} for keys in texts]
    return keys, list(_keys_in(shared))


def _keys_in(folder: str) -> dict[str, str]:
    pairs = (part.partition("=") for part in folder.split("://")[-1].split("/"))
    return {unquote(name): unquote(text) for name, equals, text in pairs if name and equals}


def _typed(texts: set[str]) -> dict[str, pa.Scalar]:
    """Numbers only if no two spellings would fall together, as 01 and 1 would."""
    present = sorted(texts - {_HIVE_NULL})
    values: Any = typed_labels(present)
    if values.dtype == object or len(set(values)) < len(present):
        try:
            values = [datetime.datetime.strptime(text, "%Y-%m-%d").date() for text in present]
        except ValueError:
            values = present
    column = pa.array(values)
    return dict(zip(present, column, strict=True)) | {_HIVE_NULL: pa.scalar(None, column.type)}
