"""Mostly zero features: sparse columns, missing flags and category levels.

They are never densified. A row costs the square of its entries, so the time follows the columns
and not their levels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise, product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from streamlda.stats.kernel.buffers import SparseRows, SparseSums
from streamlda.stats.kernel.column_views import Columns, plain
from streamlda.stats.moments import Floats, Indices, Moments

# A row costs the square of its categories, so small ones are joined into one of up to this size.
# All the joints together get twice as many slots, which keeps the sums near the features' size.
MOST_COMBINATIONS = 128

_TYPES = ("i8", "u8", "u4", "u4", "f8", "u4", "f8")
NO_ROWS = SparseRows(*(np.zeros(0, kind) for kind in _TYPES))


def flag_matrix(holes: Sequence[Indices], count: int) -> Any:
    """Return the sparse (count, len(holes)) matrix with ones at the given rows of each column."""
    edges = np.cumsum([0, *map(len, holes)], dtype=np.int32)
    entries = (np.ones(edges[-1]), np.concatenate(holes, dtype=np.int32), edges)
    return sparse.csc_array(entries, shape=(count, len(holes)))


@dataclass(frozen=True)
class SparseFeatures:
    """The columns of a sparse matrix, then the levels of categories with contiguous codes.

    Each of the `joints` lists categories that are summed as one, with a level for each of their
    combinations. Those levels have slots of their own in the sums, after the features.
    """

    loose: Any
    codes: tuple[NDArray[np.uint32], ...]
    sizes: list[int]
    joints: tuple[list[int], ...] = ()

    @property
    def edges(self) -> list[int]:
        """Where each category's levels start among the features, and where the last ones end."""
        return list(accumulate([self.loose.shape[1], *self.sizes]))

    @property
    def n_slots(self) -> int:
        return self._joint_edges[-1]

    @property
    def _joint_edges(self) -> list[int]:
        return list(accumulate([self.edges[-1], *map(self._combinations, self.joints)]))

    def _combinations(self, joint: list[int]) -> int:
        return math.prod(self.sizes[c] for c in joint)

    def with_joints(self, n_rows: int) -> "SparseFeatures":
        """Join small categories, as far as the rows in each matrix of sums pay for more slots."""
        most = min(math.isqrt(n_rows) // 2, MOST_COMBINATIONS)
        groups: list[list[int]] = []
        for c in np.argsort(self.sizes, kind="stable").tolist():
            if not groups or self._combinations([*groups[-1], c]) > most:
                groups.append([])
            groups[-1].append(c)
        joints = [group for group in groups if len(group) > 1]
        slots = np.cumsum([self._combinations(joint) for joint in joints])
        return replace(self, joints=tuple(joints[: np.count_nonzero(slots <= 2 * most)]))

    @cached_property
    def _summed(self) -> list[tuple[int, NDArray[np.uint32]]]:
        """The first slot and the codes of each joint, and of each category that is in none."""
        summed = []
        for (first, *others), offset in zip(self.joints, self._joint_edges, strict=False):
            code = self.codes[first].copy()
            for c in others:
                code *= self.sizes[c]
                code += self.codes[c]
            summed.append((offset, code))
        alone = sorted(set(range(len(self.codes))).difference(*self.joints))
        return summed + [(self.edges[c], self.codes[c]) for c in alone]

    def rows(self, beside: NDArray | Columns) -> SparseRows:
        """Return them for the compiled loop. The matrix flags any holes that `beside` has."""
        loose, holes = self.loose.tocsr(), beside.holes if isinstance(beside, Columns) else {}
        addresses = [code.ctypes.data for _, code in self._summed]
        offsets = [offset for offset, _ in self._summed]
        index = (np.asarray(a, np.int32).view(np.uint32) for a in (loose.indptr, loose.indices))
        parts = addresses, offsets, *index, loose.data
        return SparseRows(
            *map(plain, (*parts, [*holes], [fill for _, fill in holes.values()]), _TYPES)
        )

    def by_feature(self, found: SparseSums) -> SparseSums:
        """Add each combination's sums to those of its levels, in place, and drop its slot."""
        sums, squares, cross, gram = found
        edges, joint_edges = self.edges, self._joint_edges
        for joint, (low, high) in zip(self.joints, pairwise(joint_edges), strict=True):
            slots, sizes = np.arange(low, high), [self.sizes[c] for c in joint]
            levels = np.concatenate([np.arange(edges[c], edges[c + 1]) for c in joint])
            codes = np.array(list(product(*map(range, sizes)))).T
            members = np.hstack([np.eye(n)[code] for n, code in zip(sizes, codes, strict=True)])
            own = sums[:, low:high]
            sums[:, levels] += own @ members
            cross[:, :, levels] += members.T @ cross[:, :, low:high]
            # Half, since `gram` is added to its transpose.
            gram[:, slots, slots] = (own if len(gram) > 1 else own.sum(axis=0)) / 2
            gram[:, :, levels] += gram[:, :, low:high] @ members
            gram[:, levels] += members.T @ gram[:, low:high]
        kept = slice(edges[-1])
        return SparseSums(sums[:, kept], squares[:, kept], cross[:, :, kept], gram[:, kept, kept])

    def dense(self) -> Floats:
        full = np.pad(self.loose.toarray(), [(0, 0), (0, sum(self.sizes))])
        for code, offset in zip(self.codes, self.edges, strict=False):
            full[np.arange(len(full)), code + offset] = 1
        return full


def with_sparse(
    moments: Moments, shifts: Floats, sparse_part: SparseFeatures, found: SparseSums
) -> Moments:
    """Extend the moments of the dense features, whose means are `shifts` from their origins."""
    from streamlda.stats.kernel.loops import both_ways_less

    (sums, raw, cross, _), edges = sparse_part.by_feature(found), sparse_part.edges
    (matrices, panels, size, lanes), width = cross.shape, moments.n_features
    cross = cross.swapaxes(1, 2).reshape(matrices, size, panels * lanes)[:, :, :width]
    raw[:, edges[0] :] = sums[:, edges[0] :]
    means = sums / moments.weights[:, None]
    squares = raw - sums * means
    # Uncentred sums leave rounding where a feature is constant within a class.
    constant = np.isfinite(raw) & (squares <= 1e-12 * raw)
    squares[constant] = 0
    means[:, edges[0] :][constant[:, edges[0] :] & (sums[:, edges[0] :] > 0)] = 1

    products = None
    if moments.products is not None:
        products = np.empty((matrices, width + size, width + size))
        products[:, :width, :width] = moments.products
        for at, whole in enumerate(products):
            own = slice(at, at + 1) if moments.keeps == "per_class" else slice(None)
            cross[at] -= sums[own].T @ shifts[own]
            whole[width:, :width], whole[:width, width:] = cross[at], cross[at].T
            pull = sums[own] / np.sqrt(moments.weights[own])[:, None]
            # NumPy halves the arithmetic for an array times itself, but is slow to mirror it.
            np.matmul(pull.T, pull.copy(), out=whole[width:, width:])
            both_ways_less(found.gram[at], whole, width)
            _make_exact(whole, width, edges, sums[own].sum(axis=0), squares[own].sum(axis=0))
        products = products if moments.keeps == "per_class" else products[0]
    return replace(
        moments,
        means=np.hstack([moments.means, means]),
        residues=np.hstack([moments.residues, np.zeros_like(means)]),
        squares=np.hstack([moments.squares, squares]),
        products=products,
    )


def _make_exact(
    scatter: Floats, first: int, edges: list[int], sums: Floats, squares: Floats
) -> None:
    """Set the diagonal of the sparse features, from `first`, and what is known exactly."""
    np.fill_diagonal(scatter[first:, first:], squares)
    # A level that nearly every row has cancels to noise. Its products are minus the others'.
    for low, high in pairwise(edges):
        top, levels = first + low + sums[low:high].argmax(), slice(first + low, first + high)
        scatter[top] = scatter[:, top] = 0
        scatter[top] = scatter[:, top] = -scatter[levels].sum(axis=0)
        scatter[top, top] = -scatter[top, levels].sum()
    constant = first + np.flatnonzero(squares == 0)
    scatter[constant] = scatter[:, constant] = 0
