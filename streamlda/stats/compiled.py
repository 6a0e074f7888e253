"""The inner loops, compiled by Numba on first use and cached on disk.

Importing this module takes a third of a second, so only code that is about to run it does.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from streamlda.stats.moments import Floats

Function = TypeVar("Function", bound=Callable[..., Any])

# The columns of a table of columns. A column's type is its index in `columns.TYPES`.
ADDRESS, STRIDE, TYPE = range(3)
# Rows that are multiplied at once, and the features whose share of them stays in cache.
BLOCK, PANEL = 256, 192
LANES = 8

# Callers leave out an intrinsic's first argument, which its annotations cannot say.
_intrinsic: Callable[[Any], Any] = intrinsic


def compiled(function: Function) -> Function:
    # Sums may be regrouped into vector lanes, but NaN and infinity keep their meaning.
    options: Any = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # No folder can be written to.
        return cast(Function, numba.njit(**options)(function))


@_intrinsic
def _load(typing: Any, address: Any, kind: Any) -> Any:
    """Return the number of type `kind` at `address`, so that one loop serves every array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = context.get_data_type(kind.instance_type).as_pointer()
        return builder.load(builder.inttoptr(arguments[0], pointer), align=1)

    return kind.instance_type(types.int64, kind), emit


@_intrinsic
def _add_lanes(typing: Any, target: Any, source: Any, factor: Any) -> Any:
    """Add `factor` times the LANES numbers at `source` to those at `target`, as one vector."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.DoubleType(), LANES)
        to, of = (builder.inttoptr(address, vector.as_pointer()) for address in arguments[:2])
        scale = vector(ir.Undefined)
        for lane in range(LANES):
            scale = builder.insert_element(scale, arguments[2], ir.IntType(32)(lane))
        product = builder.fmul(builder.load(of, align=8), scale)
        builder.store(builder.fadd(builder.load(to, align=8), product), to, align=8)

    return types.none(types.int64, types.int64, types.float64), emit


@compiled
def _gather(address: int, stride: int, kind: int, rows: NDArray, out: Floats) -> None:
    """Write one column's values at `rows` as float64."""
    if kind == 0:
        for r in range(len(rows)):
            out[r] = _load(address + stride * rows[r], np.float64)
    elif kind == 1:
        for r in range(len(rows)):
            out[r] = _load(address + stride * rows[r], np.float32)
    elif kind == 2:
        for r in range(len(rows)):
            out[r] = _load(address + stride * rows[r], np.int64)
    elif kind == 3:
        for r in range(len(rows)):
            out[r] = _load(address + stride * rows[r], np.int32)
    elif kind == 4:
        for r in range(len(rows)):
            out[r] = _load(address + stride * rows[r], np.int16)
    elif kind == 5:
        for r in range(len(rows)):
            out[r] = _load(address + stride * rows[r], np.int8)
    else:
        for r in range(len(rows)):
            out[r] = _load(address + stride * rows[r], np.uint8)


@compiled
def _add_products(block: Floats, start: int, stop: int, products: Floats) -> None:
    """Add B Bᵀ on and above the diagonal, for columns `start` to `stop` of the block B.

    Twelve sums at a time fill the vector registers. Both arrays have three spare rows for that.
    """
    width = len(block) - 3
    for panel in range(0, width, PANEL):
        end = min(panel + PANEL, width)
        for i in range(0, end, 4):
            for j in range(max(panel, i // 3 * 3), end, 3):
                s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = s30 = s31 = s32 = 0.0
                for r in range(start, stop):
                    b0, b1, b2 = block[j, r], block[j + 1, r], block[j + 2, r]
                    a0, a1, a2, a3 = block[i, r], block[i + 1, r], block[i + 2, r], block[i + 3, r]
                    s00, s01, s02 = s00 + a0 * b0, s01 + a0 * b1, s02 + a0 * b2
                    s10, s11, s12 = s10 + a1 * b0, s11 + a1 * b1, s12 + a1 * b2
                    s20, s21, s22 = s20 + a2 * b0, s21 + a2 * b1, s22 + a2 * b2
                    s30, s31, s32 = s30 + a3 * b0, s31 + a3 * b1, s32 + a3 * b2
                _add_three(products, i, j, s00, s01, s02)
                _add_three(products, i + 1, j, s10, s11, s12)
                _add_three(products, i + 2, j, s20, s21, s22)
                _add_three(products, i + 3, j, s30, s31, s32)


@compiled
def _add_three(products: Floats, i: int, j: int, a: float, b: float, c: float) -> None:
    products[i, j] += a
    products[i, j + 1] += b
    products[i, j + 2] += c


@compiled
def add_dense(
    columns: NDArray,
    codes: NDArray,
    weights: Floats,
    window: int,
    block: Floats,
    origins: Floats,
    rows: NDArray,
    totals: Floats,
    sums: Floats,
    squares: Floats,
    products: Floats,
) -> None:
    """Add up 1, w, w r, w r² and w r rᵀ for each class, where r = x − the class's origin.

    An origin that is NaN is taken from the class's first row. `weights` may be empty. `products`
    holds no matrix, one for all classes, or one for each.
    """
    order, edges = np.empty(window, np.int64), np.empty(len(rows) + 1, np.int64)
    runs, owners = np.empty(BLOCK + 1, np.uint64), np.empty(BLOCK, np.int64)
    roots = np.empty(BLOCK)
    for first in range(0, len(codes), window):
        count = min(window, len(codes) - first)
        _order_by_class(codes, first, count, edges, order)
        for start in range(0, count, BLOCK):
            picked = order[start : min(start + BLOCK, count)]
            n_runs = 0
            for r in range(len(picked)):
                k = codes[picked[r]]
                if not n_runs or k != owners[n_runs - 1]:
                    runs[n_runs], owners[n_runs] = r, k
                    n_runs += 1
            runs[n_runs] = len(picked)
            for run in range(n_runs):
                k, total = owners[run], float(runs[run + 1] - runs[run])
                rows[k] += int(total)
                if len(weights):
                    total = 0.0
                    for r in range(runs[run], runs[run + 1]):
                        total += weights[picked[r]]
                        roots[r] = np.sqrt(weights[picked[r]])
                totals[k] += total
            for j in range(len(columns)):
                _gather(columns[j, ADDRESS], columns[j, STRIDE], columns[j, TYPE], picked, block[j])
                for run in range(n_runs):
                    k, total, square = owners[run], 0.0, 0.0
                    if np.isnan(origins[j, k]):
                        origins[j, k] = block[j, runs[run]]
                    origin = origins[j, k]
                    if len(weights):
                        for r in range(runs[run], runs[run + 1]):
                            block[j, r] = value = (block[j, r] - origin) * roots[r]
                            total, square = total + value * roots[r], square + value * value
                    else:
                        for r in range(runs[run], runs[run + 1]):
                            block[j, r] = value = block[j, r] - origin
                            total, square = total + value, square + value * value
                    sums[j, k] += total
                    squares[j, k] += square
            for run in range(n_runs if len(products) > 1 else len(products)):
                if len(products) > 1:
                    _add_products(block, runs[run], runs[run + 1], products[owners[run]])
                else:
                    _add_products(block, runs[0], runs[n_runs], products[0])


@compiled
def _order_by_class(codes: NDArray, first: int, count: int, edges: NDArray, order: NDArray) -> None:
    """Write the indices of `count` rows from `first` in a stable order of their codes."""
    for k in range(len(edges)):
        edges[k] = 0
    for r in range(first, first + count):
        edges[codes[r] + 1] += 1
    for k in range(1, len(edges)):
        edges[k] += edges[k - 1]
    for r in range(first, first + count):
        order[edges[codes[r]]] = r
        edges[codes[r]] += 1


@compiled
def mirror_less(upper: Floats, out: Floats) -> None:
    """Replace the symmetric `out` by U − out, where U is symmetric and `upper` has its top half."""
    for top in range(0, len(out), 16):
        for j in range(top, len(out)):
            for i in range(top, min(top + 16, j + 1)):
                out[i, j] = out[j, i] = upper[i, j] - out[i, j]


@compiled
def add_thin(
    columns: NDArray,
    codes: NDArray,
    weights: Floats,
    means: Floats,
    levels: NDArray,
    edges: NDArray,
    indices: NDArray,
    entries: Floats,
    residuals: Floats,
    sums: Floats,
    squares: Floats,
    cross: Floats,
    gram: Floats,
) -> None:
    """Add up w t and (but for levels) w t² for each class, w t rᵀ, and w t tᵀ above the diagonal.

    t is a row of the CSR matrix (`edges`, `indices`, `entries`) with a one at each of its `levels`,
    and r is the dense row minus its class mean. `cross` and `gram` are like `add_dense`'s products.
    `residuals` is room for a block of r. Its rows and those of `cross` are padded to whole lanes.
    """
    width, padded = len(columns) if len(gram) else 0, cross.shape[2]
    column, picked = np.empty(BLOCK), np.empty(BLOCK, np.int64)
    at, value = np.empty(sums.shape[1], np.uint32), np.empty(sums.shape[1])
    for start in range(0, len(codes), len(residuals)):
        count = min(len(residuals), len(codes) - start)
        for r in range(count):
            picked[r] = start + r
        for j in range(width):
            _gather(
                columns[j, ADDRESS], columns[j, STRIDE], columns[j, TYPE], picked[:count], column
            )
            for r in range(count):
                residuals[r, j] = column[r] - means[codes[np.uint64(start + r)], j]
        for r in range(count):
            row = np.uint64(start + r)
            k, w, filled = codes[row], weights[row] if len(weights) else 1.0, 0
            for e in range(edges[row], edges[row + np.uint64(1)]):
                at[filled], value[filled] = indices[e], entries[e]
                sums[k, indices[e]] += w * entries[e]
                squares[k, indices[e]] += w * entries[e] * entries[e]
                filled += 1
            for c in range(len(levels)):
                sums[k, levels[c, row]] += w
            if not len(gram):
                continue
            g = k if len(gram) > 1 else np.uint32(0)
            source = np.int64(residuals.ctypes.data) + r * residuals.strides[0]
            base = np.int64(cross.ctypes.data) + g * cross.strides[0]
            # The levels have a loop of their own, whose fixed length the processor can predict.
            for c in range(len(levels)):
                own = levels[c, row]
                for other in range(c):
                    gram[g, levels[other, row], own] += w
                for j in range(0, 8 * padded, 8 * LANES):
                    _add_lanes(base + own * cross.strides[1] + j, source + j, w)
            for a in range(filled):
                own, factor = at[a], w * value[a]
                for b in range(np.uint64(a + 1), np.uint64(filled)):
                    gram[g, own, at[b]] += factor * value[b]
                for c in range(len(levels)):
                    gram[g, own, levels[c, row]] += factor
                for j in range(0, 8 * padded, 8 * LANES):
                    _add_lanes(base + own * cross.strides[1] + j, source + j, factor)


@compiled
def mark_used(codes: NDArray, used: NDArray) -> None:
    for code in codes:
        if not 0 <= code < len(used):
            raise IndexError("A code is outside its dictionary.")
        used[code] = True


@compiled
def look_up(codes: NDArray, table: NDArray, out: NDArray) -> None:
    for r in range(len(codes)):
        out[r] = table[codes[r]]
