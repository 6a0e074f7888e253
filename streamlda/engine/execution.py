"""Where a pass runs: its options, and the cores and memory that the process may use."""

import _thread
import ctypes
import math
import os
import platform
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import pyarrow as pa

from streamlda.errors import InputError, MemoryLimitError, quoted, size_text, warn
from streamlda.sources.partitions import BATCH_COPIES, Plan

# Python with NumPy, SciPy, Arrow, pandas, Numba and scikit-learn loaded, before any data.
BASELINE = 320_000_000
LARGEST_BATCH, SMALLEST_BATCH = 22 << 20, 1 << 20
# Above this limit, the speed of reusing freed memory is worth more than the memory.
TIGHT = 2_000_000_000
CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


_ENCLOSING: ContextVar["Execution | None"] = ContextVar("execution", default=None)


def _warned_so_far() -> set[str]:
    enclosing = _ENCLOSING.get()
    return set() if enclosing is None else enclosing.warned


def parse_size(size: Any) -> int:
    """Return "512MB", "2 GiB" or a number as a count of bytes."""
    if isinstance(size, Real) and 0 < float(size) < 2**62:
        return int(float(size))
    if not isinstance(size, str) or not (match := _SIZE.fullmatch(size)):
        raise InputError(f'memory must be a size such as "512MB" or "2GB", not {size!r}.')
    power = " kmgt".index((match[2] or " ").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


@dataclass(frozen=True)
class Execution:
    """The options of one call that change how it runs and never what it gives."""

    n_jobs: int | None = None
    memory: int | str | None = None
    progress: bool = False
    checkpoint: Any = None
    client: Any = None
    warned: set[str] = field(default_factory=_warned_so_far, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.n_jobs is not None and (not isinstance(self.n_jobs, Integral) or self.n_jobs == 0):
            raise InputError(f"n_jobs must be a whole number other than 0, not {self.n_jobs!r}.")
        if self.client is not None and not hasattr(self.client, "nthreads"):
            raise InputError(f"client must be a distributed.Client, not {quoted(self.client)}.")
        if self.memory is not None:
            needed = BASELINE + BATCH_COPIES * SMALLEST_BATCH
            self.require(needed - BASELINE, "Python and its libraries, with one small batch,")

    @property
    def workers(self) -> int:
        jobs = -1 if self.n_jobs is None else int(self.n_jobs)
        return jobs if jobs > 0 else max(available_cores() + 1 + jobs, 1)

    @property
    def limit(self) -> int:
        return int(0.9 * available_memory()) if self.memory is None else parse_size(self.memory)

    @property
    def budget(self) -> int:
        """The bytes left for statistics and batches."""
        return self.limit - BASELINE

    @property
    def on_worker(self) -> "Execution":
        """The limits alone, which can be sent to another process."""
        return Execution(self.n_jobs, self.memory)

    def warn(self, messages: Iterable[str]) -> None:
        """Give each warning once, however many passes the call makes."""
        for message in messages:
            if message not in self.warned:
                self.warned.add(message)
                warn(message)

    @contextmanager
    def enclosing(self) -> Iterator[None]:
        """Count the calls made inside as parts of this one, so that they repeat no warning."""
        token = _ENCLOSING.set(self)
        try:
            yield
        finally:
            _ENCLOSING.reset(token)

    def require(self, size: float, what: str, advice: str = "") -> None:
        """Refuse a job whose arrays take more than the budget."""
        if size > self.budget:
            whose = "is available" if self.memory is None else "is allowed"
            raise MemoryLimitError(
                f"{what} would need about {size_text(size + BASELINE)} of memory, but "
                f"{size_text(self.limit)} {whose}. {advice or 'Allow more memory.'}"
            )

    def plan(self, result_bytes: int = 0, **options: bool) -> Plan:
        """Return the most workers, then the largest batches, that fit beside their results."""
        for workers in range(self.workers, 0, -1):
            spare = (self.budget - results_held(workers) * result_bytes) // workers
            if spare >= 4 * BATCH_COPIES * SMALLEST_BATCH:
                break
        batch = min(max(spare // BATCH_COPIES, SMALLEST_BATCH), LARGEST_BATCH)
        memory = max(spare // 2, batch)
        return Plan(batch, self.client is not None, workers, memory, **options)

    def threads_for(self, saved: Plan, result_bytes: int) -> int:
        """Return how many partitions of a checkpoint's plan this budget lets run at once."""
        own = self.plan(result_bytes)
        if saved.batch_bytes <= own.batch_bytes:
            return own.workers
        self.require(
            BATCH_COPIES * saved.batch_bytes + results_held(1) * result_bytes,
            "The checkpoint was made with larger batches, so resuming it",
            "Allow more memory, or delete the checkpoint to start again.",
        )
        return max(own.workers * own.batch_bytes // saved.batch_bytes, 1)


def results_held(workers: int) -> int:
    """How many copies of a result exist at once: in workers, waiting, and being merged."""
    return 4 if workers == 1 else 4 * workers + 3


def _cgroup_values(controller: str, name: str) -> Iterator[list[str]]:
    """Yield the words of a control file for this process's group and for each group above it."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    with suppress(OSError):
                        yield (CGROUPS / controller / group / name).read_text().split()


@cache
def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = list(_cgroup_values("", "cpu.max"))
    old = (_cgroup_values("cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    quotas += [quota + period for quota, period in zip(*old, strict=False)]
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return max(min([cores or 1, *limits]), 1)


def physical_memory() -> int:
    if sys.platform == "win32":
        # MEMORYSTATUSEX is 64 bytes: its own length, a load, and then ullTotalPhys.
        status = (ctypes.c_uint64 * 8)(64)
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            raise ctypes.WinError()
        return int(status[1])
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@cache
def available_memory() -> int:
    files = (*_cgroup_values("", "memory.max"), *_cgroup_values("memory", "memory.limit_in_bytes"))
    return min([physical_memory(), *(int(words[0]) for words in files if words[0].isdigit())])


def keep_heaps_small() -> None:
    """Make glibc give large freed blocks back at once.

    Each thread would keep up to 64 MB of them. The setting cannot be undone, so it is only for a
    program that owns its process.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 8 << 20)


def release_freed_memory() -> None:
    """Hand back what the allocators have kept, as the next stage of a job could not reuse it.

    NumPy cannot use what Arrow has freed, nor one thread what another has.
    """
    pa.default_memory_pool().release_unused()
    pa.system_memory_pool().release_unused()


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise Ctrl-C again if it lands where Python discards exceptions, as in LLVM's callbacks."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous, timers = sys.unraisablehook, list[threading.Timer]()

    def on_discarded(event: "sys.UnraisableHookArgs") -> None:
        if event.exc_type is not KeyboardInterrupt:
            previous(event)
            return
        # Raised at once, it would land in this hook and be discarded too.
        timers.append(timer := threading.Timer(0.02, _thread.interrupt_main))
        timer.start()

    sys.unraisablehook = on_discarded
    try:
        yield
    finally:
        sys.unraisablehook = previous
        for timer in timers:
            timer.cancel()
    if timers:
        raise KeyboardInterrupt


@cache
def _thread_pools() -> Any:
    import scipy.linalg  # noqa: F401  Loaded first, so that the limit reaches its BLAS as well.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


class _BlasLimit:
    """Holds BLAS to one thread while any pass runs. It is process-wide, hence the count."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._limit: Any = None

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._limit = _thread_pools().limit(limits=1, user_api="blas")
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._limit.restore_original_limits()


_BLAS = _BlasLimit()


def single_blas_thread() -> AbstractContextManager[None]:
    """Return a context in which BLAS uses one thread. Contexts in several threads may overlap."""
    return _BLAS.held()
