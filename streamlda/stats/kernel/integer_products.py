"""Products of 8-bit and 16-bit data in 32-bit integers, which are exact over short runs of rows.

One instruction multiplies sixteen pairs of 16-bit numbers and adds neighbouring products, four
times the work of one in float64. So rows are held two at a time, feature by feature.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from streamlda.stats.kernel.buffers import aligned_zeros
from streamlda.stats.kernel.simd import LANES, address, compiled, intrinsic, prefetch
from streamlda.stats.moments import Floats, Indices

_PANEL = 16
# A tile's sums fill eight registers of either width, so no sum waits for its last product.
_TILE = LANES
# A run must pay for adding its sums to the float64 ones, and a panel of it must fit in cache.
_SHORTEST_RUN, _LONGEST_RUN = 64, 512


def exact_run(X: NDArray) -> int:
    """Return how many rows' products about any mean fit in 32 bits, or 0 if too few do."""
    span = 255 if X.itemsize == 1 else max(int(X.max()) - int(X.min()), 1)
    run = min((2**31 - 1) // span**2, _LONGEST_RUN) // 2 * 2
    return run if run >= _SHORTEST_RUN else 0


def integer_sums(X: NDArray, codes: Indices, counts: Indices) -> tuple[Floats, Floats, Floats]:
    """Return the whole numbers nearest to each class's means, and Σ r and Σ r² about those."""
    sums, squares = np.zeros((2, len(counts), X.shape[1]), np.int64)
    _add_powers(_read_only(X), _by_class(codes), codes, sums, squares)
    origins = np.rint(sums / counts[:, None]).astype(np.int64)
    left = sums - origins * counts[:, None]
    squares -= origins * (sums + left)
    return origins.astype(float), left.astype(float), squares.astype(float)


def _by_class(codes: Indices) -> Indices:
    # NumPy sorts 16-bit numbers by counting.
    return np.argsort(codes.astype(np.uint16) if codes.max() < 1 << 16 else codes, kind="stable")


def _read_only(X: NDArray) -> NDArray:
    """Return the one kind of array that the loops are compiled for."""
    rows = np.ascontiguousarray(X).view()
    rows.setflags(write=False)
    return rows


@compiled
def _add_powers(
    X: NDArray, order: Indices, codes: Indices, sums: NDArray, squares: NDArray
) -> None:
    r = 0
    while r < len(order):
        k = codes[order[r]]
        # Four rows of a class at a time, as reading and writing the sums is most of the work.
        count = 4 if r + 3 < len(order) and codes[order[r + 3]] == k else 1
        for later in range(r + 8, min(r + 8 + count, len(order))):
            for offset in range(0, X.strides[0], 64):
                prefetch(address(X, (order[later], 0)) + offset)
        first, second, row = sums[k], squares[k], X[order[r]]
        if count == 4:
            row1, row2, row3 = X[order[r + 1]], X[order[r + 2]], X[order[r + 3]]
            for j in range(np.uint64(len(row))):
                a, b, c, d = (
                    np.int64(row[j]),
                    np.int64(row1[j]),
                    np.int64(row2[j]),
                    np.int64(row3[j]),
                )
                first[j] += a + b + c + d
                second[j] += a * a + b * b + c * c + d * d
        else:
            for j in range(np.uint64(len(row))):
                first[j] += np.int64(row[j])
                second[j] += np.int64(row[j]) * np.int64(row[j])
        r += count


def integer_products(
    X: NDArray, codes: Indices, origins: Floats, per_class: bool, run: int
) -> Floats:
    """Return Σ r rᵀ on and above the diagonal, where r = x − origins[code] is whole.

    The result is one matrix or one for each class, padded on both sides.
    """
    panels, origins = -(-X.shape[1] // _PANEL), origins.astype(np.int32)
    groups = [np.arange(len(X))]
    if per_class:
        groups = np.split(_by_class(codes), np.bincount(codes).cumsum()[:-1])
    upper = aligned_zeros(len(groups), panels * _PANEL, panels * _PANEL + 8)
    # One spare pair keeps the panels from sharing slots in the cache.
    pairs = aligned_zeros(panels, run // 2 + 1, _PANEL // 2).view(np.int32)
    rows = _read_only(X)
    for picked, sums in zip(groups, upper, strict=True):
        _add_runs(rows, picked, codes, origins, pairs, np.zeros(panels * _PANEL, np.int32), sums)
    return upper


@compiled
def _add_runs(
    X: NDArray,
    picked: Indices,
    codes: Indices,
    origins: NDArray,
    pairs: NDArray,
    pair: NDArray,
    sums: Floats,
) -> None:
    run = 2 * (pairs.shape[1] - 1)
    for first in range(0, len(picked), run):
        count = min(run, len(picked) - first)
        for r in range(count):
            row, origin = X[picked[first + r]], origins[codes[picked[first + r]]]
            if r % 2 == 0:
                for j in range(np.uint64(len(row))):
                    pair[j] = (np.int32(row[j]) - origin[j]) & 0xFFFF
            else:
                for j in range(np.uint64(len(row))):
                    pair[j] |= (np.int32(row[j]) - origin[j]) << 16
            if r % 2 or r == count - 1:
                for panel in range(np.uint64(len(pairs))):
                    for lane in range(np.uint64(_PANEL)):
                        pairs[panel, np.uint64(r // 2), lane] = pair[
                            panel * np.uint64(_PANEL) + lane
                        ]
        for top in range(len(pairs)):
            for left in range(top, len(pairs)):
                for i in range(0, _PANEL, _TILE):
                    a, b = address(pairs, (top, 0, i)), address(pairs, (left, 0, 0))
                    out = address(sums, (top * _PANEL + i, left * _PANEL))
                    _add_tile(a, b, (count + 1) // 2, out, sums.strides[0])


@intrinsic
def _add_tile(typing: Any, a: Any, b: Any, count: Any, out: Any, step: Any) -> Any:
    """Add AᵀB to a tile of `out`, for `count` pairs of _TILE features at a and a panel at b."""
    word, number = ir.IntType(64), ir.IntType(32)
    lanes, wide = ir.VectorType(number, _PANEL), ir.VectorType(number, 2 * _PANEL)
    halves, floats = (
        ir.VectorType(ir.IntType(16), 2 * _PANEL),
        ir.VectorType(ir.DoubleType(), _PANEL),
    )

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        a, b, count, out, step = arguments

        def at(start: Any, offset: Any, kind: Any) -> Any:
            return builder.inttoptr(builder.add(start, offset), kind.as_pointer())

        def picked(values: Any, order: range | list[int]) -> Any:
            return builder.shuffle_vector(values, values, lanes(list(order)))

        totals = [cgutils.alloca_once_value(builder, lanes(None)) for _ in range(_TILE)]
        with cgutils.for_range(builder, count) as loop:
            offset = builder.mul(loop.index, word(4 * _PANEL))
            panel = builder.sext(builder.load(at(b, offset, halves), align=1), wide)
            for i, total in enumerate(totals):
                pair = builder.load(at(a, builder.add(offset, word(4 * i)), number))
                pair = picked(builder.insert_element(lanes(None), pair, number(0)), [0] * _PANEL)
                both = builder.mul(builder.sext(builder.bitcast(pair, halves), wide), panel)
                even, odd = (picked(both, range(side, 2 * _PANEL, 2)) for side in (0, 1))
                builder.store(builder.add(builder.load(total), builder.add(even, odd)), total)
        for i, total in enumerate(totals):
            row = at(out, builder.mul(step, word(i)), floats)
            added = builder.sitofp(builder.load(total), floats)
            builder.store(builder.fadd(builder.load(row, align=1), added), row, align=1)

    return types.none(*[types.int64] * 5), emit
