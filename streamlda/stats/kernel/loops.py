"""The inner loops of a fit, compiled by Numba on first use and cached on disk.

Importing this module takes a third of a second, so only code that is about to run it does.

Rows are worked on BLOCK at a time, as float64 in an array of shape (panels, BLOCK, PANEL): feature
j of row r is at [j // PANEL, r, j % PANEL]. Two panels then fit in the fastest cache.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamlda.stats.kernel.buffers import (
    DenseSums,
    Rows,
    RowScratch,
    SparseRows,
    SparseSums,
    Workspace,
)
from streamlda.stats.kernel.simd import (
    LANES,
    PANEL,
    TILE,
    add_to,
    address,
    call,
    compiled,
    inner,
    load,
    load_across,
    load_as,
    prefetch,
    read,
    repeated,
    routine,
    store,
    store_turned,
    tile,
)
from streamlda.stats.moments import Floats

# The rows of a table of columns. COPY is the address of the `copy_routine` for its type.
ADDRESS, STRIDE, COPY = range(3)
BLOCK = 512 // LANES


@compiled
def add_rows(
    rows: Rows,
    sums: DenseSums,
    sparse: SparseRows,
    sparse_sums: SparseSums,
    in_order: bool,
    workspace: Workspace,
) -> None:
    """Add the rows to the sums, `in_order` or else by class within each run of the workspace."""
    codes, width = rows.codes, sums.centred.shape[1] * LANES
    order, block, scratch = workspace.order, workspace.block, workspace.scratch
    for first in range(0, len(codes), len(order)):
        count = min(len(order), len(codes) - first)
        if in_order:
            for r in range(count):
                order[r] = first + r
        else:
            _order_by_class(codes, first, count, workspace.edges, order)
        for start in range(0, count, BLOCK):
            picked = order[start : min(start + BLOCK, count)]
            _fill(rows, picked, in_order, block)
            listed = workspace.listed[: _list_entries(sparse, picked, workspace.listed)]
            if len(sparse.fills):
                _fill_holes(sparse, picked, listed, block)
            _centre(rows, picked, block, scratch, sums)
            _count_levels(sparse, picked, scratch, sparse_sums.sums)
            _add_entries(sparse, picked, listed, block, scratch, sparse_sums)
            low = 0
            while len(sums.products) and low < len(picked):
                high = low + 1 if len(sums.products) > 1 else len(picked)
                while high < len(picked) and scratch.classes[high] == scratch.classes[low]:
                    high += 1
                k = scratch.matrices[low]
                _add_products(block, low, high - low, width, sums.products, k)
                if len(scratch.levels):
                    _add_pairs(scratch, low, high, sparse_sums.gram[k])
                    _add_by_level(block, scratch, low, high, sparse_sums.cross[k])
                low = high


@compiled
def counting_sort(codes: NDArray, edges: NDArray, order: NDArray) -> None:
    """Write a stable order of the codes. `edges` has room for each code and one more."""
    _order_by_class(codes, 0, len(codes), edges, order)


@inner
def _order_by_class(codes: NDArray, first: int, count: int, edges: NDArray, order: NDArray) -> None:
    """Write the indices of `count` rows from `first` in a stable order of their codes."""
    for k in range(len(edges)):
        edges[k] = 0
    for r in range(np.uint64(first), np.uint64(first + count)):
        edges[codes[r] + np.uint32(1)] += np.uint64(1)
    for k in range(1, len(edges)):
        edges[k] += edges[k - 1]
    for r in range(np.uint64(first), np.uint64(first + count)):
        order[edges[codes[r]]] = r
        edges[codes[r]] += np.uint64(1)


@inner
def _fill(rows: Rows, picked: NDArray, in_order: bool, block: Floats) -> None:
    """Copy the rows into the block: adjacent columns, a vector of alike ones, or just one."""
    columns, j = rows.columns, 0
    while j < columns.shape[1]:
        count, copy = max(rows.adjacent // LANES * LANES - j, 1), columns[COPY, j]
        if count == 1 and j % LANES == 0 and j + LANES <= columns.shape[1]:
            count = LANES
            for other in range(j, j + LANES):
                if columns[COPY, other] != copy or columns[STRIDE, other] != columns[STRIDE, j]:
                    count = 1
        # Fetch only the next few columns. Arrow aligns all alike, so if a whole block were
        # fetched ahead, its columns would push each other out of the cache.
        later, ahead = (LANES, 0) if j + 2 * LANES <= columns.shape[1] else (-j, BLOCK)
        source = address(columns, (ADDRESS, j)), address(columns, (STRIDE, j)), count
        which = address(picked, (0,)), len(picked), np.int64(in_order)
        call(copy, (*source, *which, later, ahead, _cell(block, 0, j), block.strides[0]))
        j += count


@cache
def copy_routine(dtype: np.dtype) -> Any:
    """Return the routine that `_fill` calls for columns of a type. Each is compiled when needed."""
    kind, size = dtype.type, dtype.itemsize

    def copy(
        starts: int,
        strides: int,
        count: int,
        picked: int,
        n_rows: int,
        in_order: int,
        later: int,
        ahead: int,
        out: int,
        panel_bytes: int,
    ) -> None:
        start, stride = read(starts, np.int64), read(strides, np.int64)
        if count > LANES:
            for r in range(n_rows):
                at, to = start + stride * read(picked + 8 * r, np.int64), out + 8 * PANEL * r
                for left in range(count, 0, -PANEL):
                    for v in range(3):
                        if v * LANES < left:
                            prefetch(at + size * LANES * v + stride * BLOCK)
                            store(to + 8 * LANES * v, load_as(at + size * LANES * v, kind))
                    at, to = at + size * PANEL, to + panel_bytes
            return
        turned = 0
        if in_order and count == LANES and stride == size:
            first, turned = read(picked, np.int64), n_rows // LANES * LANES
            for r in range(0, turned, LANES):
                for other in range(later, later + LANES):
                    step = read(strides + 8 * other, np.int64)
                    prefetch(read(starts + 8 * other, np.int64) + step * (first + ahead + r))
                store_turned(out + 8 * PANEL * r, 8 * PANEL, starts, size * (first + r), kind)
        for other in range(count):
            at = read(starts + 8 * other, np.int64) + stride * BLOCK
            for r in range(turned, n_rows, 64 // size):
                prefetch(at + stride * read(picked + 8 * r, np.int64))
        for r in range(turned, n_rows):
            offset = stride * read(picked + 8 * r, np.int64)
            if count == 1:
                store(out + 8 * PANEL * r, read(start + offset, kind))
            else:
                store(out + 8 * PANEL * r, load_across(starts, offset, kind))

    return routine(copy, dtype.name)


@inner
def _cell(block: Floats, r: int, j: int) -> int:
    panel, lane = divmod(np.uint32(j), np.uint32(PANEL))
    return int(address(block, (panel, r, lane)))


@inner
def _list_entries(sparse: SparseRows, picked: NDArray, listed: NDArray) -> int:
    """List and count the block's rows that have entries, with no branch to guess wrong."""
    count = 0
    for r in range(len(picked) if len(sparse.entries) else 0):
        listed[count] = r
        count += sparse.edges[picked[r] + np.uint64(1)] > sparse.edges[picked[r]]
    return count


@inner
def _fill_holes(sparse: SparseRows, picked: NDArray, listed: NDArray, block: Floats) -> None:
    for r in listed:
        for e in range(sparse.edges[picked[r]], sparse.edges[picked[r] + np.uint64(1)]):
            store(
                _cell(block, r, sparse.flagged[sparse.indices[e]]), sparse.fills[sparse.indices[e]]
            )


@inner
def _centre(
    rows: Rows, picked: NDArray, block: Floats, scratch: RowScratch, sums: DenseSums
) -> None:
    """Replace each row x by √w (x − origin), and add up all but the products."""
    codes, weights, vectors = rows.codes, rows.weights, sums.centred.shape[1]
    for r in range(len(picked)):
        k, weight = codes[picked[r]], 1.0
        scratch.classes[r] = k
        if len(weights):
            scratch.weights[r] = weight = weights[picked[r]]
            scratch.roots[r] = np.sqrt(weight)
        if not sums.rows[k] and vectors and np.isnan(sums.centred[k, 0, 0, 0]):
            for v in range(vectors):
                store(address(sums.centred, (k, v, 0, 0)), load(_cell(block, r, v * LANES)))
        sums.rows[k] += 1
        sums.totals[k] += weight
        root = repeated(scratch.roots[r])
        at, own = _cell(block, r, 0), address(sums.centred, (k, 0, 0, 0))
        for left in range(vectors, 0, -3):
            for v in range(3):
                if v < left:
                    cell, origin = at + 8 * LANES * v, own + 24 * LANES * v
                    value = (load(cell) - load(origin)) * root
                    store(cell, value)
                    add_to(origin + 8 * LANES, value * root)
                    add_to(origin + 16 * LANES, value * value)
            at, own = at + block.strides[0], own + 24 * PANEL


@inner
def _add_products(
    block: Floats, low: int, count: int, width: int, products: Floats, k: int
) -> None:
    """Add BᵀB on and above the diagonal, for `count` rows of the block B from `low`."""
    step = products.strides[1]
    for top in range(0, width, PANEL):
        for left in range(top, width, PANEL):
            right = min(left + PANEL, width)
            for i in range(top, min(top + PANEL, width), TILE):
                j = max(left, i // LANES * LANES)
                a, b, out = _cell(block, low, i), _cell(block, low, j), address(products, (k, i, j))
                # A constant lets the compiler drop the vectors that are not needed.
                if right - j == PANEL:
                    _add_tile(a, b, count, 3, out, step)
                elif right - j == 2 * LANES:
                    _add_tile(a, b, count, 2, out, step)
                else:
                    _add_tile(a, b, count, 1, out, step)


@inner
def _add_tile(a: int, b: int, count: int, vectors: int, out: int, step: int) -> None:
    for i in range(TILE):
        prefetch(out + i * step + 8 * PANEL)
        prefetch(out + i * step + 8 * PANEL + 64)
    for row in tile(a, 8 * PANEL, b, count, vectors):
        add_to(out, row[0])
        if vectors > 1:
            add_to(out + 8 * LANES, row[1])
        if vectors > 2:
            add_to(out + 16 * LANES, row[2])
        out += step


@inner
def _count_levels(sparse: SparseRows, picked: NDArray, scratch: RowScratch, sums: Floats) -> None:
    levels = scratch.levels
    for c in range(len(levels)):
        start, offset = sparse.codes[c], sparse.offsets[c]
        for r in range(len(picked)):
            levels[c, r] = offset + read(start + 4 * np.int64(picked[r]), np.uint32)
    for r in range(len(picked) if len(levels) else 0):
        weight, own = scratch.weights[r], address(sums, (scratch.classes[r], 0))
        for c in range(len(levels)):
            _add_one(own + 8 * levels[c, r], weight)


@inner
def _add_by_level(block: Floats, scratch: RowScratch, low: int, high: int, cross: Floats) -> None:
    levels, roots = scratch.levels, scratch.roots
    for panel in range(len(block)):
        own = address(cross, (panel, 0, 0))
        for r in range(np.uint64(low), np.uint64(high)):
            values = _panel_row(block, panel, r, roots[r])
            for c in range(len(levels)):
                _add_panel_row(own + 8 * PANEL * levels[c, r], values)


@inner
def _add_pairs(scratch: RowScratch, low: int, high: int, gram: Floats) -> None:
    """Three pairs of categories at a time: few tables are in use, and no sum waits for its last."""
    levels, weights, size = scratch.levels, scratch.weights, len(scratch.levels)
    start, step = address(gram, (0, 0)), gram.strides[0]
    for c in range(size - 1):
        for later in range(c + 1, size, 3):
            second, third = np.uint64(min(later + 1, size - 1)), np.uint64(min(later + 2, size - 1))
            for r in range(np.uint64(low), np.uint64(high)):
                row, weight = start + step * levels[np.uint64(c), r], weights[r]
                cells = levels[np.uint64(later), r], levels[second, r], levels[third, r]
                _add_one(row + 8 * cells[0], weight)
                if later + 1 < size:
                    _add_one(row + 8 * cells[1], weight)
                if later + 2 < size:
                    _add_one(row + 8 * cells[2], weight)


@inner
def _add_one(at: int, value: float) -> None:
    store(at, read(at, np.float64) + value)


@inner
def _add_entries(
    sparse: SparseRows,
    picked: NDArray,
    listed: NDArray,
    block: Floats,
    scratch: RowScratch,
    sums: SparseSums,
) -> None:
    levels, classes, matrices, weights, roots = scratch
    indices, entries = sparse.indices, sparse.entries
    for r in listed:
        k, g, stop = classes[r], matrices[r], sparse.edges[picked[r] + np.uint64(1)]
        for e in range(sparse.edges[picked[r]], stop):
            own, factor = indices[e], weights[r] * entries[e]
            sums.sums[k, own] += factor
            sums.squares[k, own] += factor * entries[e]
            if not len(sums.gram):
                continue
            for later in range(e + np.uint64(1), stop):
                sums.gram[g, own, indices[later]] += factor * entries[later]
            for c in range(len(levels)):
                sums.gram[g, own, levels[c, r]] += factor
            for panel in range(len(block)):
                at = address(sums.cross, (g, panel, own, 0))
                _add_panel_row(at, _panel_row(block, panel, r, roots[r] * entries[e]))


@inner
def _panel_row(block: Floats, panel: int, r: int, factor: float) -> Any:
    at, times = address(block, (panel, r, 0)), repeated(factor)
    return load(at) * times, load(at + 8 * LANES) * times, load(at + 16 * LANES) * times


@inner
def _add_panel_row(at: int, values: Any) -> None:
    add_to(at, values[0])
    add_to(at + 8 * LANES, values[1])
    add_to(at + 16 * LANES, values[2])


@compiled
def mirror_less(upper: Floats, out: Floats) -> None:
    """Replace the symmetric `out` by U − out. `upper` has U's top half, and is overwritten."""
    size, band = len(out), 32
    for top in range(0, size, band):
        for i in range(top, min(top + band, size)):
            for j in range(np.uint64(i), np.uint64(size)):
                out[i, j] = upper[i, j] = upper[i, j] - out[i, j]
        # Down the columns of `upper`, whose padded rows do not compete for slots in the cache.
        for j in range(top, size):
            for i in range(np.uint64(top), np.uint64(min(top + band, j))):
                out[j, i] = upper[i, j]


@compiled
def both_ways_less(pairs: Floats, out: Floats, first: int) -> None:
    """Replace the symmetric block S = out[first:, first:] by P + Pᵀ − S, where P starts `pairs`."""
    size, band = len(out) - first, 16
    for top in range(0, size, band):
        for j in range(np.uint64(top), np.uint64(size)):
            for i in range(np.uint64(top), min(np.uint64(top + band), j + np.uint64(1))):
                row, column = np.uint64(first) + i, np.uint64(first) + j
                out[row, column] = out[column, row] = pairs[i, j] + pairs[j, i] - out[column, row]
