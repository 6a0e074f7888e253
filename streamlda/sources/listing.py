"""Paths, folders, globs and URLs as a list of files, in which no row is held twice."""

import datetime
import fnmatch
import glob
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from streamlda import storage
from streamlda.errors import InputError, listing, warn
from streamlda.sources import delta
from streamlda.sources.files import (
    STANDARD_INPUT,
    DeltaMember,
    Download,
    File,
    is_never_data,
    local_entry,
)
from streamlda.sources.formats.parquet import ParquetTable
from streamlda.sources.formats.registry import format_by_name
from streamlda.sources.text.options import TextOptions
from streamlda.sources.text.streams import decoding, open_stream
from streamlda.stats.labels import typed_labels
from streamlda.storage import ZARR_MARKERS

COMPRESSED = re.compile(r"\.(gz|zst|zstd|bz2|zip)$", re.IGNORECASE)

_ATTEMPTS = 3
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_HUDI_MARKERS = {".hoodie", ".hoodie_partition_metadata"}
_ROUTES = {
    "Iceberg": "read(table.scan().to_arrow_batch_reader(), ...) with a table from pyiceberg",
    "Hudi": "read(pyarrow.Table.from_batches(batches), ...) with a snapshot from the hudi package",
}

Entry = Mapping[str, Any]


class _Found(NamedTuple):
    """A file, and the parts of the folder that the user named to reach it."""

    file: File
    root: Sequence[str]


def list_files(paths: Sequence[str], options: storage.Options) -> list[File]:
    """Return the files in the order given, folders and globs in natural order, each file once."""
    found: dict[str, _Found] = {}
    logs: dict[str, delta.DeltaLog] = {}
    for path in paths:
        if path == STANDARD_INPUT:
            found[path] = _Found(File(path), ())
            continue
        with storage.failing_clearly("read", path, options):
            lister = _Lister(path, options, logs)
            for _ in range(_ATTEMPTS):
                files = list(lister.files(alone=len(paths) == 1))
                # A rotation in the middle of a listing would show one log twice and hide another.
                if not any(file.has_moved() for file in files):
                    break
        if not files and not lister.has_dead_files:
            raise InputError(f"{storage.safe_name(path)}: there are no data files here.")
        for file in files:
            found.setdefault(file.place, _Found(file, lister.root))
    if not found:
        raise InputError(f"{storage.safe_name(paths[0])}: its Delta table no longer holds this.")
    files = _without_compressed_twins(_with_keys(list(found.values())))
    return [file.anchored() for file in files]


class _Local:
    """The few calls of an fsspec filesystem that listing needs, without importing fsspec."""

    info = staticmethod(local_entry)
    exists = staticmethod(os.path.exists)

    @staticmethod
    def ls(path: str, detail: bool) -> list[Entry]:
        markers = ZARR_MARKERS | _HUDI_MARKERS
        names = (name for name in os.listdir(path) if name in markers or not name.startswith("."))
        return [local_entry(os.path.join(path, name)) for name in names]

    @staticmethod
    def glob(pattern: str) -> list[str]:
        return glob.glob(pattern, recursive=True)


class _Lister:
    """Finds the files of one path. A key is a path as its filesystem spells it."""

    def __init__(
        self, path: str, options: storage.Options, logs: dict[str, delta.DeltaLog]
    ) -> None:
        self._path, self._options, self._logs = path, options, logs
        local = storage.local_path(path)
        self._is_remote, self._is_web = local is None, path.startswith(storage.WEB_SCHEMES)
        self._files: Any = _Local
        self._key = local or ""
        if local is None:
            self._files, self._key = storage.filesystem(path, options)
            self._files.invalidate_cache()
        self._tables: dict[str, str | None] = {}
        self.root: Sequence[str] = ()
        self.has_dead_files = False

    def files(self, alone: bool) -> Iterator[File]:
        """Yield the files. One that is named `alone` is read whatever table it is part of."""
        pattern = self._key.partition("?")[0] if self._is_web else self._key
        if glob.has_magic(pattern) and not self._files.exists(self._key):
            entries = list(self._matches())
            self.root = list(
                takewhile(lambda part: not glob.has_magic(part), self._parts(self._key))
            )
        else:
            entries = [self._files.info(self._key)]
            is_folder = entries[0]["type"] == "directory"
            self.root = self._parts(self._key)[: None if is_folder else -1]
            if alone and not is_folder:
                yield self._file(entries[0])
                return
        for entry in entries:
            yield from self._walk(entry)

    def _parts(self, key: str) -> list[str]:
        return storage.path_parts(key.partition("?")[0] if self._is_web else key)

    def _matches(self) -> Iterator[Entry]:
        """Yield what a glob matches, but for what reading its folders would pass over."""
        pattern = self._parts(self._key)
        fixed = len(list(takewhile(lambda part: not glob.has_magic(part), pattern)))
        named = [p for p in pattern[fixed:] if p.startswith(("_", ".")) or not glob.has_magic(p)]
        # "**" matches what is inside a folder as well as the folder.
        taken: set[tuple[str, ...]] = set()
        for key in sorted(self._files.glob(self._key), key=_natural):
            parts = tuple(self._parts(key))
            if any(parts[:depth] in taken for depth in range(fixed, len(parts))):
                continue
            passed = [part for part in parts[fixed:] if is_never_data(part)]
            if all(any(fnmatch.fnmatch(part, own) for own in named) for part in passed):
                taken.add(parts)
                yield self._files.info(key)

    def _walk(self, entry: Entry) -> Iterator[File]:
        key = entry["name"]
        if entry["type"] != "directory":
            yield from self._if_live(entry)
            return
        children = self._children(key)
        if ZARR_MARKERS & children.keys():
            yield replace(self._file({**entry, "size": 0}), is_zarr=True)
            return
        if delta.LOG_FOLDER in children:
            yield from self._delta_table(key)
            return
        if _HUDI_MARKERS & children.keys() or "metadata" in children:
            self._refuse_other_tables(key)
        if "dataset_dict.json" in children:
            splits = sorted(name for name, own in children.items() if own["type"] == "directory")
            raise InputError(
                f"{storage.safe_name(self._address(key))} holds the splits of a Hugging Face "
                f"dataset. Give the folder of the one to read: {listing(splits)}."
            )
        if {"state.json", "dataset_info.json"} <= children.keys():
            yield from self._saved_dataset(children)
            return
        passed = []
        for name in sorted(children, key=_natural):
            if is_never_data(name):
                continue
            is_folder = children[name]["type"] == "directory"
            if is_folder or format_by_name(name) or not re.search(r"\.\D+$", name):
                yield from self._walk(children[name])
            else:
                passed.append(name)
        if passed:
            where = storage.safe_name(self._address(key))
            warn(f"{where}: not read, as their names are not those of data: {listing(passed)}.")

    def _children(self, key: str) -> dict[str, Entry]:
        own = self._parts(key)
        entries = ((self._parts(e["name"]), e) for e in self._files.ls(key, detail=True))
        return {parts[-1]: entry for parts, entry in entries if parts != own}

    def _saved_dataset(self, children: Mapping[str, Entry]) -> list[File]:
        """Return a Hugging Face dataset's shards. Its caches and older shards repeat their rows."""
        state = self._file(children["state.json"])
        with (
            state.reading("a Hugging Face dataset", (KeyError, TypeError, ValueError)),
            state.open() as stored,
        ):
            shards = json.loads(stored.read())["_data_files"]
            return [self._file(children[shard["filename"]]) for shard in shards]

    def _delta_table(self, key: str) -> Iterator[File]:
        log = self._delta_log(key)
        stored = File(self._address(key), 0, self._options).members()
        for path in sorted(log.live, key=_natural):
            if path not in stored:
                raise InputError(
                    f"{storage.safe_name(self._address(key))}: the Delta table lists "
                    f"{storage.safe_name(path)}, which is not in its folder."
                )
            yield self._in_delta_table(stored[path], key, path)

    def _delta_log(self, key: str) -> delta.DeltaLog:
        root = self._address(key)
        if root not in self._logs:
            with delta.opened_log(root, self._options) as log:
                self._logs[root] = log
        return self._logs[root]

    def _in_delta_table(self, file: File, key: str, path: str) -> File:
        log = self._delta_log(key)
        member = DeltaMember(self._address(key), log.table_id, path)
        return replace(file, keys=log.live[path].keys, delta=member, deleted=log.live[path].deleted)

    def _if_live(self, entry: Entry) -> Iterator[File]:
        """Yield a file unless it is one that the table above it has dropped."""
        key, table = entry["name"], None
        if format_by_name(key) is ParquetTable and not self._is_web:
            depth = len(self._parts(key)) - len(self.root) - 1
            key = key if self._is_remote else os.path.abspath(key)
            table = self._delta_table_above(os.path.dirname(key), depth)
        if table is None:
            yield self._file(entry)
        elif (path := "/".join(self._parts(key[len(table) + 1 :]))) in self._delta_log(table).live:
            yield self._in_delta_table(self._file(entry), table, path)
        else:
            self.has_dead_files = True

    def _delta_table_above(self, folder: str, depth: int) -> str | None:
        """Return the Delta table that `folder` is, or is a part of. Refuse other tables.

        Some writers spread files over folders with random names, so every folder is asked up to
        the one that the user named, which is `depth` levels above.
        """
        if folder not in self._tables:
            parent, name = os.path.split(folder)
            if "=" in name or depth > 0:
                self._tables[folder] = self._delta_table_above(parent, depth - 1)
            if self._tables.setdefault(folder) is None and "=" not in name:
                self._refuse_other_tables(parent if name == "data" and parent else folder)
                if self._files.exists(f"{folder}/{delta.LOG_FOLDER}"):
                    self._tables[folder] = folder
        return self._tables[folder]

    def _refuse_other_tables(self, folder: str) -> None:
        metadata = f"{folder.rstrip('/')}/metadata"
        if any(self._files.exists(f"{folder.rstrip('/')}/{name}") for name in _HUDI_MARKERS):
            kind = "Hudi"
        elif self._files.glob(f"{glob.escape(metadata)}/*.metadata.json"):
            kind = "Iceberg"
        else:
            return
        raise InputError(
            f"{storage.safe_name(self._address(folder))} is an Apache {kind} table, whose files "
            f"also hold deleted and replaced rows. In Python, use {_ROUTES[kind]}. Or export the "
            "table to plain Parquet."
        )

    def _address(self, key: str) -> str:
        """Return the path or URL of a key, with the login and the chain that the user gave."""
        if not self._is_remote:
            return key
        if key == self._key:
            return self._path
        link, chain, rest = self._path.partition("::")
        if chain and "://" in link:
            return f"{link.partition('://')[0]}://{key}::{rest}"
        at = self._path.rfind(self._key.rstrip("/"))
        return self._path[:at] + key if at > 0 else str(self._files.unstrip_protocol(key))

    def _file(self, entry: Entry) -> File:
        if self._is_web and entry["name"] != self._key:
            # A page of links gives no sizes.
            entry = {**self._files.info(entry["name"]), "type": entry["type"]}
        file = File.from_entry(self._address(entry["name"]), entry, self._options)
        if self._is_web and entry["type"] == "file" and not self._sends_parts(entry):
            download = Download(file.path, self._options)
            return replace(file, size=os.path.getsize(download.local_path()), download=download)
        return file

    def _sends_parts(self, entry: Entry) -> bool:
        if entry["size"]:
            # fsspec refuses an answer that is not the part it asked for.
            with suppress(ValueError), self._files.open(entry["name"], cache_type="none") as file:
                file.seek(1)
                return len(file.read(1)) == 1
        return False


def _natural(name: str) -> list[Any]:
    """Sort part-2 before part-10."""
    return [(len(p), p) if at % 2 else p for at, p in enumerate(re.split(r"(\d+)", name))]


def _with_keys(found: Sequence[_Found]) -> list[File]:
    """Return the files with their `name=value` folders as typed values."""
    texts = [_keys_in(storage.path_parts(file.path)[:-1]) for file, _ in found]
    levels = zip(*(root for _, root in found), strict=False)
    above = takewhile(lambda parts: len(set(parts)) == 1, levels)
    shared = tuple(_keys_in([parts[0] for parts in above]))
    names = dict.fromkeys(name for keys in texts for name in keys)
    typed = {name: _typed({keys[name] for keys in texts if name in keys}) for name in names}
    return [
        replace(
            file,
            keys={**{name: typed[name][text] for name, text in keys.items()}, **file.keys},
            shared_keys=shared,
        )
        if keys or shared
        else file
        for (file, _), keys in zip(found, texts, strict=True)
    ]


def _keys_in(folders: Sequence[str]) -> dict[str, str]:
    pairs = (folder.partition("=") for folder in folders)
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


def _without_compressed_twins(files: list[File]) -> list[File]:
    """Of a.csv and a.csv.gz, keep only one if it starts with all that the other holds."""
    kept: dict[str, File] = {}
    twins: set[str] = set()
    for file in files:
        other = kept.setdefault(COMPRESSED.sub("", file.path), file)
        if other is not file and (twin := _held_by_the_other(other, file)) is not None:
            whole = kept[COMPRESSED.sub("", file.path)] = other if twin is file else file
            warn(f"{twin.name} is not read, as {whole.name} holds the same rows.")
            twins.add(twin.path)
    return [file for file in files if file.path not in twins]


def _held_by_the_other(first: File, second: File) -> File | None:
    if first.is_stream or second.is_stream or first.is_zarr or second.is_zarr:
        return None
    options = TextOptions()
    with open_stream(first, options) as one, open_stream(second, options) as other:
        while True:
            with decoding(first, options):
                ours = one.text.read(1 << 20)
            with decoding(second, options):
                theirs = other.text.read(1 << 20)
            if ours != theirs or not ours:
                break
    return second if ours.startswith(theirs) else first if theirs.startswith(ours) else None
