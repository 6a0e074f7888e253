"""The cores and memory that this process may use, and the limit on BLAS threads."""

import ctypes
import math
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import scipy.linalg  # noqa: F401  Loaded first, so that the limit reaches SciPy's BLAS as well.
from threadpoolctl import ThreadpoolController

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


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


@cache
def available_memory() -> int:
    # Windows has no sysconf; `memory=` sets the budget there.
    has_count = hasattr(os, "sysconf")
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if has_count else 8 << 30
    files = (*_cgroup_values("", "memory.max"), *_cgroup_values("memory", "memory.limit_in_bytes"))
    return min([total, *(int(words[0]) for words in files if words[0].isdigit())])


@cache
def return_freed_memory() -> None:
    """Make glibc give large freed blocks back: each thread would keep up to 64 MB of them."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 8 << 20)


class _BlasLimit:
    """Holds BLAS to one thread while any pass runs. It is process-wide, hence the count."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._controller: Any = None
        self._limit: Any = None

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._controller = self._controller or ThreadpoolController()
                self._limit = self._controller.limit(limits=1, user_api="blas")
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._limit.restore_original_limits()


_BLAS = _BlasLimit()


def single_blas_thread() -> Any:
    """Return a context in which BLAS uses one thread. Contexts in several threads may overlap."""
    return _BLAS.held()
