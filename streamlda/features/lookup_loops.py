"""The inner loops that look up bins, leaves and levels, compiled by Numba on first use."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from streamlda.stats.kernel.simd import address, compiled, intrinsic
from streamlda.stats.moments import Floats

# Trees are applied WORDS at a time, to RUN rows at a time.
WORDS, RUN = 32, 256

_WORDS = ir.VectorType(ir.IntType(32), WORDS)


def _words_at(builder: Any, at: Any) -> Any:
    return builder.load(builder.inttoptr(at, _WORDS.as_pointer()), align=1)


@intrinsic
def and_words(typing: Any, at: Any, other: Any) -> Any:
    """AND the WORDS 32-bit words at one address with those at another."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        words = builder.and_(*(_words_at(builder, at) for at in arguments))
        builder.store(words, builder.inttoptr(arguments[0], _WORDS.as_pointer()), align=1)

    return types.none(types.int64, types.int64), emit


@intrinsic
def store_lowest_bits(typing: Any, at: Any, words: Any) -> Any:
    """Write as a byte the place of the lowest set bit in each of WORDS words, none of them 0."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        words = _words_at(builder, arguments[1])
        # A power of two, as a float, holds its logarithm in the exponent.
        lowest = builder.and_(words, builder.sub(_WORDS(0), words))
        floats = builder.sitofp(lowest, ir.VectorType(ir.FloatType(), WORDS))
        places = builder.sub(builder.lshr(builder.bitcast(floats, _WORDS), _WORDS(23)), _WORDS(127))
        small = builder.trunc(places, ir.VectorType(ir.IntType(8), WORDS))
        builder.store(small, builder.inttoptr(arguments[0], small.type.as_pointer()), align=1)

    return types.none(types.int64, types.int64), emit


@compiled
def find_bins(values: Floats, edges: Floats, missing: NDArray, bins: NDArray) -> None:
    """Write how many of its 255 sorted edges each value is above, or `missing` for a NaN."""
    for j in range(len(values)):
        column, own, out = values[j], edges[j], bins[j]
        for first in range(0, len(column), RUN):
            rows = range(np.uint64(first), np.uint64(min(first + RUN, len(column))))
            for r in rows:
                out[r] = 0
            # One step for every row and then the next, so that no comparison waits for its last.
            for shift in range(7, -1, -1):
                step = np.uint32(1 << shift)
                for r in rows:
                    out[r] += step * np.uint32(column[r] > own[np.uint32(out[r] + step - 1)])
            for r in rows:
                out[r] = out[r] if column[r] == column[r] else missing[j]


@compiled
def find_leaves(
    codes: NDArray, tables: tuple[NDArray, ...], reachable: NDArray, leaves: NDArray
) -> None:
    """Write the leaf of each group, row and tree: the first that no variable's code rules out."""
    edges, variables, starts, mask_rows, masks = tables
    count = codes.shape[1]
    for group in range(len(edges) - 1):
        for first in range(0, count, RUN):
            size = min(RUN, count - first)
            for r in range(np.uint64(size)):
                for lane in range(WORDS):
                    reachable[r, lane] = 0xFFFFFFFF
            for table in range(edges[group], edges[group + 1]):
                own, lookup = codes[variables[table], first:], mask_rows[starts[table] :]
                for r in range(np.uint64(size)):
                    and_words(address(reachable, (r, 0)), address(masks, (lookup[own[r]], 0)))
            for r in range(np.uint64(size)):
                row = np.uint64(first) + r
                store_lowest_bits(address(leaves, (group, row, 0)), address(reachable, (r, 0)))


@compiled
def add_leaf_values(leaves: NDArray, values: Floats, targets: NDArray, scores: Floats) -> None:
    """Add the value of each row's leaf in each tree to the scores (K, n) of that tree's class."""
    count = leaves.shape[1]
    for first in range(0, count, RUN):
        for tree in range(len(values)):
            group, lane = divmod(np.uint64(tree), np.uint64(WORDS))
            own, out = values[tree], scores[targets[tree]]
            for r in range(np.uint64(first), np.uint64(min(first + RUN, count))):
                out[r] += own[leaves[group, r, lane]]


@compiled
def add_leaf_credits(
    leaves: NDArray, targets: NDArray, credits: tuple[NDArray, ...], weights: Floats, shares: Floats
) -> None:
    """Add to shares (variables, n) the CSR row of each leaf, times its class's weight (n, K)."""
    (edges, variables, values), count = credits, leaves.shape[1]
    for first in range(0, count, RUN):
        for tree in range(len(targets)):
            group, lane = divmod(np.uint64(tree), np.uint64(WORDS))
            own, k = edges[tree * WORDS :], np.uint64(targets[tree])
            for r in range(np.uint64(first), np.uint64(min(first + RUN, count))):
                leaf, weight = leaves[group, r, lane], weights[r, k]
                for e in range(np.uint64(own[leaf]), np.uint64(own[leaf + 1] if weight else 0)):
                    shares[np.uint64(variables[e]), r] += weight * values[e]


@compiled
def add_level_values(codes: NDArray, starts: NDArray, values: Floats, scores: Floats) -> None:
    """Add to scores (K, n) the values (K, d) of each row's levels, which are starts + codes."""
    count = codes.shape[1]
    for first in range(0, count, RUN):
        for k in range(len(scores)):
            for category in range(len(codes)):
                own, table, out = codes[category], values[k, starts[category] :], scores[k]
                for r in range(np.uint64(first), np.uint64(min(first + RUN, count))):
                    out[r] += table[own[r]]


@compiled
def sum_by_level(codes: NDArray, starts: NDArray, values: Floats, sums: Floats) -> None:
    """Add each row's values (K, n) to the sums (K, d) of its levels."""
    for k in range(len(sums)):
        out = sums[k]
        for r in range(np.uint64(codes.shape[1])):
            value = values[k, r]
            for category in range(len(codes)):
                out[np.uint64(starts[category]) + codes[category, r]] += value
