"""Numeric columns where they already lie in memory, as the compiled loops read them."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamlda.stats.moments import Indices

# The types that are read in place.
_TYPES = {np.dtype(name) for name in ("f8", "f4", "i8", "i4", "i2", "i1", "u4", "u2", "u1")}

# For so few, NumPy is as quick, and a small prediction need not load Numba.
_FEW_CODES = 512

Holes = Mapping[int, tuple[Indices, Any]]


class Columns:
    """A matrix held as separate 1-D arrays, each of its own type. Indexing stacks them.

    `holes` gives, for some columns, rows whose stored values mean nothing and what stands there.
    """

    def __init__(self, arrays: Sequence[NDArray], holes: Holes | None = None) -> None:
        self.arrays, self.holes = list(arrays), holes or {}
        self.shape = len(self.arrays[0]), len(self.arrays)
        self.nbytes = sum(array.nbytes for array in self.arrays)

    def __len__(self) -> int:
        return self.shape[0]

    def filled(self) -> list[NDArray]:
        arrays = self.arrays.copy()
        for j, (rows, fill) in self.holes.items():
            arrays[j] = arrays[j].copy()
            arrays[j][rows] = fill
        return arrays

    @cached_property
    def _stacked(self) -> NDArray:
        return np.stack(self.filled()).T

    @property
    def T(self) -> NDArray:
        return self._stacked.T

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        return np.array(self._stacked, dtype, copy=copy)

    def __getitem__(self, index: Any) -> NDArray:
        return self._stacked[index]


def readable(X: Any) -> Any:
    """Return X with any column of a type that the loops cannot read as floats."""
    if isinstance(X, Columns):
        return Columns(list(map(_readable, X.arrays)), X.holes)
    return _readable(X)


def column_table(X: NDArray | Columns) -> tuple[NDArray[np.int64], int]:
    """Return the `columns` and `adjacent` of `Rows` for a `readable` X. They point into it."""
    from streamlda.stats.kernel.loops import copy_routine

    if isinstance(X, Columns):
        table = np.array(
            [(a.ctypes.data, a.strides[0], copy_routine(a.dtype).address) for a in X.arrays]
        )
        return table.T.copy(), 0
    table = np.empty((3, X.shape[1]), np.int64)
    table.T[:] = X.ctypes.data, X.strides[0], copy_routine(X.dtype).address
    table[0] += X.strides[1] * np.arange(X.shape[1])
    return table, X.shape[1] * (X.strides[1] == X.itemsize)


def _readable(array: NDArray) -> NDArray:
    if array.dtype == bool:
        return array.view(np.uint8)
    return array if array.dtype in _TYPES else array.astype("f4" if array.itemsize == 2 else "f8")


def codes_in_use(codes: Indices, size: int) -> NDArray[np.bool_]:
    """Return which of the codes 0 to `size` − 1 occur."""
    used = np.zeros(size, bool)
    if len(codes) < _FEW_CODES and codes.min(initial=0) >= 0:
        used[codes] = True
        return used
    from streamlda.stats.kernel.scans import mark_used

    mark_used(_signed(codes), used)
    return used


def recoded(codes: Indices, used: NDArray[np.bool_], new: Any) -> NDArray[np.uint32]:
    """Replace the codes that are `used`, from the lowest up, by those in `new`."""
    table = np.zeros(len(used), np.uint32)
    table[used] = new
    out = np.empty(len(codes), np.uint32)
    translate(codes, table, out)
    return out


def translate(codes: Indices, table: NDArray, out: NDArray, few: int = _FEW_CODES) -> None:
    """Write each code's 32-bit entry in the table. Under `few` codes, Numba is not loaded."""
    if len(codes) < few:
        table.take(codes, out=out, mode="clip")
        return
    from streamlda.stats.kernel.scans import look_up

    look_up(_signed(codes), table.view(np.uint32), out.view(np.uint32))


def stable_order(codes: Indices) -> Indices:
    """Return the positions of the codes from the lowest up, several times as fast as `argsort`."""
    size = int(codes.max(initial=0)) + 1
    if len(codes) < max(size, _FEW_CODES):
        return np.argsort(codes, kind="stable")
    from streamlda.stats.kernel.loops import counting_sort

    order = np.empty(len(codes), np.int32)
    counting_sort(plain(codes, np.uint32), np.empty(size + 1, np.uint64), order)
    return order


def _signed(codes: Indices) -> Indices:
    """Return read-only int32 or int64, as each other kind of array would be compiled for."""
    if codes.dtype == np.uint32:
        codes = codes.view(np.int32)
    view: NDArray = np.ascontiguousarray(codes, "i8" if codes.itemsize == 8 else "i4").view()
    view.setflags(write=False)
    return view


def plain(values: Any, dtype: Any) -> NDArray:
    """Return a writable contiguous array, the one kind that the kernels are compiled for."""
    return (
        np.zeros(0, dtype)
        if values is None
        else np.require(np.asarray(values), dtype, ["C", "W", "A"])
    )
