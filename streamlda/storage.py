"""Read and atomically replace files, on a local disk or behind an fsspec URL."""

import errno
import glob
import io
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, TypeAlias, cast
from urllib.parse import unquote

from streamlda.errors import InputError, printable, require_extra

PathLike: TypeAlias = str | os.PathLike[str]
Options: TypeAlias = Mapping[str, Any] | None

WEB_SCHEMES = ("http://", "https://")
ZARR_MARKERS = frozenset({"zarr.json", ".zarray", ".zgroup"})

# Seconds to wait, each time, for a scanner or a reader to let go of a file. Only Windows needs to.
RENAME_WAITS = (0.01, 0.03, 0.1, 0.3, 0.6, 1.0, 2.0) if os.name == "nt" else ()

_SEPARATORS = re.compile(r"[\\/]" if os.name == "nt" else "/")
_URL = re.compile(r"([A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://")
# Up to the last "@" before the path, or failing that to the end of a password that holds a "/".
_LOGIN = re.compile(r"(?<=://)(?:[^/:]*:(?![0-9]+/)(?:(?!://).)*?@(?:[^/]*@)?|[^/]*@)")
_QUERY = re.compile(r"\?.*", re.DOTALL)
_SECRET_OPTION = re.compile("key|secret|token|pass|credential|auth|connection|sig", re.IGNORECASE)
_CLIENT_AND_EXTRA = {
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("http", "https"), ("aiohttp", "http")),
}
_ADVICE = {
    errno.ENOSPC: "the disk is full. Free some space or choose another place",
    errno.EDQUOT: "the disk quota is used up. Free some space or choose another place",
}


def is_url(path: PathLike) -> bool:
    """Return whether `path` is a URL such as ``s3://bucket/key``."""
    return _URL.match(os.fspath(path)) is not None


def safe_name(path: PathLike) -> str:
    """Return `path` fit to show or save: a URL loses its login and its query string."""
    text = os.fspath(path)
    if is_url(text):
        text = _QUERY.sub("", _LOGIN.sub("", text))
    return printable(text, 500)


def path_parts(path: str) -> list[str]:
    """Return the names of a path's folders and file. Of a URL, no login or query is among them."""
    if is_url(path):
        bare = _QUERY.sub("", _LOGIN.sub("", path))
        first_link = next(link for link in bare.split("::") if "://" in link)
        path = first_link.partition("://")[2]
    return [part for part in _SEPARATORS.split(path) if part] or [""]


def join(folder: str, name: str) -> str:
    """Return the path or URL of a relative `name`, written with slashes, in a folder."""
    if not is_url(folder):
        return os.path.join(folder, *name.split("/"))
    link, chain, rest = folder.partition("::")
    if chain and "://" in link:
        return f"{link.rstrip('/')}/{name}::{rest}"
    address, mark, query = folder.partition("?")
    return f"{address.rstrip('/')}/{name}{mark}{query}"


def safe_cause(error: BaseException, path: PathLike, storage_options: Options = None) -> str:
    """Return why an operation on `path` failed, without any credential that the error quotes."""
    text = os.fspath(path)
    if isinstance(error, OSError) and error.errno in _ADVICE:
        return _ADVICE[error.errno]
    if isinstance(error, FileNotFoundError):
        # fsspec reports any refusal by a web server, and a failure to reach it, as a missing file.
        if error.__cause__ and text.startswith(WEB_SCHEMES):
            return safe_cause(error.__cause__, path, storage_options)
        return "there is no such file or folder"
    cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    secrets = list(_secret_options(storage_options or {}))
    if is_url(text):
        for login in _LOGIN.findall(text):
            secrets += [login[:-1], *login[:-1].split(":", 1)]
        secrets += text.partition("?")[2].split("&")
    for secret in sorted({*secrets, *map(unquote, secrets)} - {""}, key=len, reverse=True):
        cause = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", cause)
    # A client may quote a URL of its own making, signed in its query string.
    cause = re.sub(r"\w+://[^\s'\"]+", lambda url: safe_name(url[0]), cause)
    return printable(cause, 300).rstrip(".")


def _secret_options(options: Mapping[str, Any], secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        hidden = secret or _SECRET_OPTION.search(str(name)) is not None
        if isinstance(value, Mapping):
            yield from _secret_options(value, hidden)
        elif hidden and isinstance(value, str):
            yield value


@contextmanager
def failing_clearly(action: str, path: PathLike, storage_options: Options = None) -> Iterator[None]:
    """Turn a storage failure into an `InputError` that names `path` and holds no credential."""
    # Remote clients raise classes of their own, with no common base.
    failures = Exception if is_url(path) else OSError
    try:
        yield
    except (InputError, BrokenPipeError):
        raise
    except failures as error:
        cause = safe_cause(error, path, storage_options)
        message = f"{safe_name(path)}: cannot be {action}: {cause}."
        raise InputError(message) from (None if is_url(path) else error)


def filesystem(url: PathLike, storage_options: Options = None, **extra: Any) -> tuple[Any, str]:
    """Return the fsspec filesystem of a URL, and the path inside it."""
    import fsspec

    scheme = os.fspath(url).partition("://")[0]
    if scheme in _CLIENT_AND_EXTRA:
        client, name = _CLIENT_AND_EXTRA[scheme]
        require_extra(client, name, f"{safe_name(url)} needs {client}")
    with failing_clearly("opened", url, storage_options):
        return fsspec.core.url_to_fs(os.fspath(url), **{**(storage_options or {}), **extra})


def local_path(path: PathLike) -> str | None:
    """Return the place on this machine that `path` names, or None for a remote URL."""
    text = os.fspath(path)
    if text.startswith("file://"):
        from urllib.request import url2pathname

        text = url2pathname(re.sub("^file://(localhost(?=/))?", "", text))
    return None if is_url(text) else os.path.expanduser(text)


def matches(pattern: str) -> list[str]:
    """Return the local paths that a glob matches. Anything else is returned as it is."""
    local = local_path(pattern)
    if local is None or os.path.exists(local):
        return [pattern]
    return sorted(glob.glob(local, recursive=True)) or [pattern]


@contextmanager
def opening(path: PathLike, storage_options: Options = None) -> Iterator[BinaryIO]:
    """Open a file to read. A storage failure, then or later, raises `InputError`."""
    with failing_clearly("read", path, storage_options):
        local = local_path(path)
        if local is None:
            remote, key = filesystem(path, storage_options)
            # Another process may have replaced the object since it was last listed.
            remote.invalidate_cache()
        with remote.open(key, "rb") if local is None else open(local, "rb") as file:
            yield file


@contextmanager
def replacing(path: PathLike, storage_options: Options = None) -> Iterator[BinaryIO]:
    """Yield a binary file whose content appears at `path` only once the block has finished.

    After any failure, Ctrl-C included, whatever was at `path` is untouched and nothing is left
    behind. A symbolic link is followed, and a replaced file's permissions are kept. Failures of
    the storage itself raise `InputError`. The file may be unable to seek.
    """
    local = local_path(path)
    if local is None:
        with _uploading(path, storage_options) as file:
            yield file
    else:
        with failing_clearly("written", local), _replacing_local(local) as file:
            yield file


def require_folder(path: str) -> None:
    """Refuse a local destination whose folder does not exist."""
    if not path:
        raise InputError("The output path is empty. Name a file to write.")
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder):
        raise InputError(
            f"{safe_name(path)}: the folder {safe_name(folder)} does not exist. "
            "Create it, or choose another place."
        )


def _temporary_name(target: str) -> str:
    """Return a name beside `target` that is hidden, so that readers of the folder pass it by."""
    name = path_parts(target)[-1]
    return f"{target.removesuffix(name)}.{name[:40]}.{os.urandom(6).hex()}.tmp"


def _rename(source: str, target: str) -> None:
    for wait in RENAME_WAITS:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(wait)
    return os.replace(source, target)


@contextmanager
def _replacing_local(path: str) -> Iterator[BinaryIO]:
    require_folder(path)
    old = os.stat(path) if os.path.exists(path) else None
    if path.endswith(("/", os.sep)) or (old and stat.S_ISDIR(old.st_mode)):
        # Windows would call it a matter of permissions.
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    if old and not stat.S_ISREG(old.st_mode):
        # A pipe or a device has no content to protect and must not be replaced.
        with open(path, "wb") as stream:
            yield stream
        return
    if old and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "the file is read-only")
    target = os.path.realpath(path)
    temporary = _temporary_name(target)
    mode = 0o600 if old else 0o666
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        _flush(temporary)
        if old:
            os.chmod(temporary, stat.S_IMODE(old.st_mode))
        _rename(temporary, target)
    finally:
        with suppress(OSError):
            os.unlink(temporary)
    with suppress(OSError):  # Some filesystems cannot flush a folder.
        _flush(os.path.dirname(target))


def _flush(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY if os.path.isdir(path) else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Upload(io.RawIOBase):
    """A remote file whose failures are told apart from those of the code that fills it."""

    def __init__(self, file: Any, url: PathLike, storage_options: Options) -> None:
        self._file, self._url, self._options = file, url, storage_options
        self._position = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        with failing_clearly("written", self._url, self._options):
            self._file.write(data)
        size = memoryview(data).nbytes
        self._position += size
        return size


@contextmanager
def _uploading(url: PathLike, storage_options: Options) -> Iterator[BinaryIO]:
    # A transaction belongs to a filesystem object, so this one must not be shared.
    remote, key = filesystem(url, storage_options, skip_instance_cache=True)
    with failing_clearly("written", url, storage_options):
        remote.start_transaction()
        file = remote.open(key, "wb")
    try:
        yield cast(BinaryIO, _Upload(file, url, storage_options))
        with failing_clearly("written", url, storage_options):
            file.close()
            file.commit()
    except BaseException:
        with suppress(Exception):
            file.discard()
        with suppress(AttributeError):
            file.closed = True  # Or it would try to finish the upload when it is collected.
        raise


@contextmanager
def replacing_folder(path: PathLike, storage_options: Options = None) -> Iterator[str]:
    """Yield an empty local folder that takes the place of `path` once the block has finished.

    Whatever is at `path` is then deleted, so the caller must first check that it may be.
    """
    local = local_path(path)
    if local is None:
        with (
            failing_clearly("written", tempfile.gettempdir()),
            tempfile.TemporaryDirectory() as new,
        ):
            yield new
            with failing_clearly("written", path, storage_options):
                _upload_folder(new, path, storage_options)
        return
    require_folder(local)
    target = os.path.realpath(local)
    new, old = _temporary_name(target), _temporary_name(target)
    with failing_clearly("written", local):
        try:
            os.mkdir(new)
            yield new
            for name in files_under(new):
                _flush(os.path.join(new, name))
            if os.path.exists(target):
                shutil.copymode(target, new)
                _rename(target, old)
            _rename(new, target)
        finally:
            if os.path.exists(old) and not os.path.exists(target):
                _rename(old, target)
            shutil.rmtree(new, ignore_errors=True)
            shutil.rmtree(old, ignore_errors=True)


def files_under(folder: str) -> list[str]:
    """Return relative names, with slashes. The top level, which marks a store, comes last."""
    found = []
    for at, _, names in os.walk(folder, topdown=False):
        inside = [part for part in os.path.relpath(at, folder).split(os.sep) if part != "."]
        found += ["/".join([*inside, name]) for name in names]
    return found


def _upload_folder(folder: str, url: PathLike, storage_options: Options) -> None:
    """Object stores cannot rename a folder, so both versions are kept until one is in place."""
    remote, key = filesystem(url, storage_options)
    key = key.rstrip("/")
    new, old, names = _temporary_name(key), _temporary_name(key), files_under(folder)

    def copy(source: str, target: str, names: list[str], send: Any = remote.cp_file) -> None:
        for name in names:
            remote.makedirs(f"{target}/{name}".rpartition("/")[0], exist_ok=True)
            send(f"{source}/{name}", f"{target}/{name}")

    def put_in_place(source: str, names: list[str]) -> None:
        remote.invalidate_cache()
        if remote.exists(key):
            # Without its top level, what is left cannot be taken for a whole store.
            for entry in remote.ls(key, detail=True):
                if entry["type"] == "file":
                    remote.rm_file(entry["name"])
            with suppress(FileNotFoundError):
                remote.rm(key, recursive=True)
        copy(source, key, names)

    spare = [new, old]
    try:
        copy(folder, new, names, remote.put_file)
        earlier = [name[len(key) + 1 :] for name in remote.find(key)]
        earlier.sort(key=lambda name: "/" not in name)
        copy(key, old, earlier)
        spare = []
        try:
            put_in_place(new, names)
        except BaseException as error:
            try:
                put_in_place(old, earlier)
            except Exception:
                raise InputError(
                    f"{safe_name(url)}: cannot be written, and is now incomplete: "
                    f"{safe_cause(error, url, storage_options)}. Delete it. The new output is "
                    f"whole in {printable(new, 500)}, and any earlier one in {printable(old, 500)}."
                ) from None
            spare = [new, old]
            raise
        spare = [new, old]
    finally:
        for copy_key in spare:
            with suppress(Exception):
                remote.rm(copy_key, recursive=True)


def exists(path: PathLike, storage_options: Options = None) -> bool:
    if (local := local_path(path)) is not None:
        return os.path.exists(local)
    remote, key = filesystem(path, storage_options)
    with failing_clearly("read", path, storage_options):
        remote.invalidate_cache()
        return bool(remote.exists(key))


def remove(path: PathLike, storage_options: Options = None) -> None:
    """Delete a file, if it is there."""
    with failing_clearly("deleted", path, storage_options), suppress(FileNotFoundError):
        if (local := local_path(path)) is not None:
            os.unlink(local)
        else:
            remote, key = filesystem(path, storage_options)
            remote.rm_file(key)
