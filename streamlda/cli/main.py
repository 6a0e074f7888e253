"""The entry point: run one command, and turn every failure into one clear line."""

import gc
import io
import os
import platform
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any

from streamlda.cli.arguments import parse
from streamlda.errors import InputError, printable

# Numba is imported later, when rows need it, and makes about this many objects that all last.
_ALLOCATIONS_PER_COLLECTION = 100_000

_MODULES = {
    "fit": "fit",
    "merge": "fit",
    "predict": "apply",
    "transform": "apply",
    "export": "apply",
    "evaluate": "show",
    "show": "show",
    "report": "show",
}


def run() -> int:
    """Run the command as a process of its own, whose allocator and collector it may set."""
    status = main(prepare=_loading_quickly)
    if status == 130:
        # Python would wait for a thread that is still compiling.
        os._exit(status)
    # Collecting every library's objects on the way out would take a fifth of a second.
    gc.freeze()
    return status


@contextmanager
def _loading_quickly() -> Iterator[None]:
    gc.disable()
    if sys.platform == "linux" and platform.machine() == "x86_64":
        # Arrow's default allocator holds on to over 100 MB more.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "jemalloc")
    _keep_arrow_from_importing_pandas()
    yield
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    gc.enable()


class _WithoutPandas:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def _keep_arrow_from_importing_pandas() -> None:
    """Arrow looks for pandas once, at its first conversion, and few commands need it to find it.

    That import would be a quarter of a small job. Afterwards anything can import pandas as usual,
    but a format that hands its objects to Arrow must first make Arrow look again, as AnnData does.
    """
    import pyarrow

    sys.meta_path.insert(0, finder := _WithoutPandas())
    try:
        pyarrow.array([])
    finally:
        sys.meta_path.remove(finder)


def main(argv: Sequence[str] | None = None, prepare: Callable[[], Any] = nullcontext) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    is_main = threading.current_thread() is threading.main_thread()
    # Like Ctrl-C, a polite kill saves the checkpoint and leaves no temporary file.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            with prepare():
                module = import_module(f"streamlda.cli.{_MODULES[arguments.command]}")
            getattr(module, arguments.command)(arguments)
        print(end="", flush=True)
    except (InputError, ImportError) as error:
        return _fail(f"error: {error}", 1)
    except MemoryError:
        return _fail("error: out of memory. Set a bound with --memory.", 1)
    except KeyboardInterrupt:
        resumable = getattr(arguments, "checkpoint", None)
        return _fail("stopped." + " Run the same command to go on." * bool(resumable), 130)
    except BrokenPipeError:
        # The reader, such as `head`, has all it wants. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return _fail(f"error: {printable(error, 300)}", 1)
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)
    return 0


def _fail(message: str, status: int) -> int:
    print(f"streamlda: {message}", file=sys.stderr)
    return status


def _show_warning(message: Any, *details: Any, **more: Any) -> None:
    from tqdm import tqdm

    tqdm.write(f"warning: {message}", file=sys.stderr)
