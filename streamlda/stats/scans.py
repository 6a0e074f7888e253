"""Compiled loops over codes and bits, which NumPy would first copy to a wider type."""

import numpy as np
from numpy.typing import NDArray

from streamlda.stats.lanes import address, compiled, read, trailing_zeros


@compiled
def mark_used(codes: NDArray, used: NDArray) -> None:
    for code in codes:
        if not 0 <= code < len(used):
            raise IndexError("A code is outside its dictionary.")
        used[np.uint64(code)] = True


@compiled
def look_up(codes: NDArray, table: NDArray, out: NDArray) -> None:
    for r in range(len(codes)):
        out[r] = table[np.uint64(codes[r])]


@compiled
def zero_bits(bits: NDArray, first: int, count: int) -> NDArray:
    """Return which of the `count` bits from `first` are 0, counting from each byte's lowest."""
    found, n_found, start, stop = np.empty(count, np.int64), 0, address(bits, (0,)), first + count
    at = first // 8 * 8
    while at < stop:
        step, word = 8, ~np.int64(bits[at // 8]) & 255
        if at + 64 <= stop:
            step, word = 64, ~read(start + at // 8, np.int64)
        while word:
            bit = at + trailing_zeros(word)
            if first <= bit < stop:
                found[n_found] = bit - first
                n_found += 1
            word &= word - 1
        at += step
    return found[:n_found].copy()
