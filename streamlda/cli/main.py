"""The entry point: run one command, and turn every failure into one clear line."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from streamlda.cli.arguments import build_parser
from streamlda.errors import InputError, printable

_MODULES = {
    "fit": "fitting",
    "merge": "fitting",
    "predict": "predicting",
    "transform": "predicting",
    "evaluate": "inspecting",
    "show": "inspecting",
    "report": "inspecting",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    is_main = threading.current_thread() is threading.main_thread()
    # Like Ctrl-C, a polite kill saves the checkpoint and leaves no temporary file.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            module = import_module(f"streamlda.cli.{_MODULES[arguments.command]}")
            getattr(module, arguments.command)(arguments)
        sys.stdout.flush()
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
