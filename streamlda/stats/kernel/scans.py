"""Compiled loops over codes and bits, which NumPy would first copy to a wider type."""

import numpy as np
from numpy.typing import NDArray

from streamlda.stats.kernel.simd import address, compiled, read, trailing_zeros


@compiled
def mark_used(codes: NDArray, used: NDArray) -> None:
    top = np.uint64(0)
    for r in range(len(codes)):
        top = max(top, np.uint64(codes[r]))
    if len(codes) and top >= len(used):
        raise IndexError("A code is outside its dictionary.")
    unseen = np.int64(top) + 1
    for r in range(len(codes)):
        if not used[np.uint64(codes[r])]:
            used[np.uint64(codes[r])] = True
            unseen -= 1
            if not unseen:
                return


@compiled
def look_up(codes: NDArray, table: NDArray, out: NDArray) -> None:
    last = np.uint64(len(table) - 1)
    for r in range(len(codes)):
        out[r] = table[min(np.uint64(codes[r]), last)]


@compiled
def zero_bits(bits: NDArray, first: int, count: int, found: NDArray) -> None:
    """Write which of the `count` bits from `first` are 0, as many as `found` has room for."""
    n_found, start, stop = 0, address(bits, (0,)), first + count
    at = first // 8 * 8
    while at < stop:
        step, word = 8, ~np.int64(bits[at // 8]) & 255
        if at + 64 <= stop:
            step, word = 64, ~read(start + at // 8, np.int64)
        while word:
            bit = at + trailing_zeros(word)
            if first <= bit < stop and n_found < len(found):
                found[n_found] = bit - first
                n_found += 1
            word &= word - 1
        at += step
