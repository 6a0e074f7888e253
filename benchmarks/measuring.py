"""Time a call or a whole process, and check that an answer is right before its time counts."""

import gc
import os
import subprocess
import sys
import time
from typing import Any, NamedTuple

import numpy as np
from joblib import cpu_count

CORES = cpu_count()

# A child starts with its parent's peak memory as its own, so a tiny process stands in between.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""  # noqa: E501


class WrongAnswer(AssertionError):
    """streamlda and its peer disagree."""


class Timed(NamedTuple):
    seconds: float
    value: Any


class Usage(NamedTuple):
    seconds: float
    megabytes: float


def best_time(call, repeats, patience=6):
    """Return the best of up to `repeats` calls, stopping once `patience` seconds are spent.

    A first call also pays for memory that is new to the process, so a second is always allowed.
    """
    times = []
    while len(times) < repeats and (len(times) < 2 or sum(times) < patience):
        value = None
        gc.collect(0)
        start = time.perf_counter()
        value = call()
        times.append(time.perf_counter() - start)
    return Timed(min(times), value)


def run_python(*arguments):
    """Return the time and the peak resident memory of a new Python process."""
    command = [sys.executable, "-S", "-c", _LAUNCHER, sys.executable, *map(os.fspath, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise RuntimeError(f"python {' '.join(command[5:])} failed:\n{done.stderr}")
    seconds, peak = map(float, done.stdout.split())
    return Usage(seconds, peak / 1e6)


def run_streamlda(*arguments):
    return run_python("-m", "streamlda", *arguments)


def require_close(what, ours, theirs, tolerance):
    """Require the largest difference to be within `tolerance` of the peer's largest value."""
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    if ours.shape != theirs.shape:
        raise WrongAnswer(f"{what}: shape {ours.shape}, and the peer's is {theirs.shape}")
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    if not error <= tolerance:
        raise WrongAnswer(f"{what} differ by {error:.2g}; {tolerance:g} is allowed")


def require_same_posteriors(model, peer, X):
    rows = X[:: max(len(X) // 500, 1)]
    # scikit-learn keeps float32 input in float32, and its own rounding then sets the tolerance.
    tolerance = 1e-6 if peer.means_.dtype == np.float64 else 1e-2
    require_close("posteriors", model.predict_proba(rows), peer.predict_proba(rows), tolerance)


def require_same_statistics(model, means, scatter, tolerance=1e-7):
    require_close("class means", model.means_, means, tolerance)
    # In units of each column's spread, so that small columns count as much as large ones.
    units = np.sqrt(np.outer(np.diag(scatter), np.diag(scatter)))
    require_close("scatters", model.stats_.scatter / units, scatter / units, tolerance)


def require_same_predictions(ours, theirs):
    # A float32 peer may break a near tie the other way.
    if not (share := np.mean(np.asarray(ours) == np.asarray(theirs))) >= 0.998:
        raise WrongAnswer(f"only {share:.2%} of the predictions agree")


def require_as_accurate(ours, theirs, allowance):
    """Check models that differ by design, and return both accuracies as a note."""
    if not ours >= theirs - allowance:
        raise WrongAnswer(f"held-out accuracy is {ours:.4f}, and the peer's is {theirs:.4f}")
    return f"accuracy {ours:.4f} against {theirs:.4f}"
