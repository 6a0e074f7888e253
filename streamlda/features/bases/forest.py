"""Shallow trees on coded variables, applied without walking them.

A tree's leaves are numbered from left to right, and each is a bit. A row that goes right at a split
rules out the leaves on its left, so each code has a mask, and the row's leaf is the lowest bit left
in the AND of its codes' masks: the QuickScorer of Lucchese and others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from streamlda.stats.moments import Floats, Indices

# A mask is a word of LEAVES bits, and the masks of GROUP trees are one vector of as many WORDS.
LEAVES = GROUP = 32

SPLIT = np.dtype(
    [(name, "<i4") for name in ("tree", "ordering", "low", "middle", "high", "missing_left")]
    + [("threshold", "<f8")]
)


@dataclass(frozen=True, eq=False, repr=False)
class Forest:
    """Trees whose leaves add to the score of one class each.

    Attributes
    ----------
    variables, ranks : each ordering's variable, and its rank of each code. NaN is "missing".
    splits : `SPLIT` records. A rank up to the threshold leads to the leaves from `low` up to
        `middle`, and a greater one to those from there up to `high`.
    targets : (T,) the class of each tree.
    values, counts : (T, LEAVES) what each leaf adds, and how many rows it was grown on.
    """

    variables: Indices
    ranks: list[Floats]
    splits: NDArray
    targets: Indices
    values: Floats
    counts: Floats

    def __len__(self) -> int:
        return len(self.targets)

    @classmethod
    def of(cls, forests: Sequence["Forest"]) -> "Forest":
        """Return one forest of all the trees."""
        none, leaves = np.zeros(0, np.int64), np.zeros((0, LEAVES))
        whole = cls(none, [], np.zeros(0, SPLIT), none, leaves, leaves)
        for forest in forests:
            splits = forest.splits.copy()
            splits["tree"] += len(whole)
            splits["ordering"] += len(whole.ranks)
            whole = cls(
                np.concatenate([whole.variables, forest.variables]),
                whole.ranks + forest.ranks,
                np.concatenate([whole.splits, splits]),
                np.concatenate([whole.targets, forest.targets]),
                np.concatenate([whole.values, forest.values]),
                np.concatenate([whole.counts, forest.counts]),
            )
        return whole

    def scaled(self, factor: float) -> "Forest":
        return replace(self, values=self.values * factor) if factor else Forest.of([])

    def leaves(self, codes: NDArray[np.uint32]) -> NDArray[np.uint8]:
        """Return, for codes (variables, n), the leaf of tree t at [t // GROUP, :, t % GROUP]."""
        from streamlda.features.lookup_loops import RUN, find_leaves

        leaves = np.empty((-(-len(self) // GROUP), codes.shape[1], GROUP), np.uint8)
        if len(self):
            find_leaves(codes, self._tables, np.empty((RUN, GROUP), np.uint32), leaves)
        return leaves

    def scores(self, leaves: NDArray[np.uint8], n_classes: int) -> Floats:
        """Return the sum of each class's trees, (K, n)."""
        from streamlda.features.lookup_loops import add_leaf_values

        scores = np.zeros((n_classes, leaves.shape[1]))
        add_leaf_values(leaves, self.values, self.targets, scores)
        return scores

    def credit(self, tree: int, values: Floats) -> tuple[Indices, Floats]:
        """Share out a tree's leaf values (LEAVES, m) among the variables that it splits on.

        Return those, and (LEAVES, variables, m): each split on the way to a leaf is credited with
        the change that it makes to the mean value. A leaf's credits add up to its value less the
        tree's mean.
        """
        splits = self._splits_by_tree[tree]
        variables, owners = np.unique(self.variables[splits["ordering"]], return_inverse=True)
        leaf = np.arange(LEAVES)
        low, middle, high = (splits[name][:, None] <= leaf for name in ("low", "middle", "high"))
        sides = np.stack([low & ~middle, middle & ~high])
        counts = sides * self.counts[tree]
        sums, sizes = counts @ values, counts.sum(axis=2, keepdims=True)
        changes = sums / sizes - sums.sum(axis=0) / sizes.sum(axis=0)
        credit = np.zeros((len(variables), LEAVES, values.shape[1]))
        np.add.at(credit, owners, np.einsum("bsl,bsm->slm", sides, changes))
        return variables, credit.swapaxes(0, 1)

    def add_credits(self, leaves: NDArray[np.uint8], weights: Floats, shares: Floats) -> None:
        """Add to shares (variables, n) each tree's `credit`, times its class's weight (n, K)."""
        from streamlda.features.lookup_loops import add_leaf_credits

        if len(self):
            add_leaf_credits(leaves, self.targets, self._credits, weights.copy(), shares)

    @cached_property
    def _credits(self) -> tuple[Indices, Indices, Floats]:
        """The `credit` of each tree's own values, as a CSR matrix of all leaves by variables."""
        counts, variables, values = [], [], []
        for tree, own in enumerate(self.values):
            used, credit = self.credit(tree, own[:, None])
            leaves, at, _ = np.nonzero(credit)
            counts.append(np.bincount(leaves, minlength=LEAVES))
            variables.append(used[at])
            values.append(credit[leaves, at, 0])
        return np.append(0, np.cumsum(counts)), np.concatenate(variables), np.concatenate(values)

    @cached_property
    def _splits_by_tree(self) -> list[NDArray]:
        return np.split(self.splits, np.searchsorted(self.splits["tree"], range(1, len(self))))

    @cached_property
    def _tables(self) -> tuple[NDArray, ...]:
        """A table of masks for each group of trees and each variable that it splits on.

        Codes that follow each other and go the same way share a row, so a group's fit in cache.
        """
        splits = self.splits
        left = (1 << splits["middle"].astype(np.int64)) - (1 << splits["low"].astype(np.int64))
        keys = np.stack([splits["tree"] // GROUP, self.variables[splits["ordering"]]], axis=1)
        pairs, owners = np.unique(keys, axis=0, return_inverse=True)
        mask_rows, masks, held = [], [], 0
        for table in range(len(pairs)):
            own = owners == table
            ranks = np.stack([self.ranks[ordering] for ordering in splits["ordering"][own]])
            right = ranks > splits["threshold"][own, None]
            right |= np.isnan(ranks) & (splits["missing_left"][own, None] == 0)
            is_new = np.append(True, (right[:, 1:] != right[:, :-1]).any(axis=0))
            ruled_out = np.zeros((GROUP, is_new.sum()), np.int64)
            lanes = splits["tree"][own] % GROUP
            np.bitwise_or.at(ruled_out, lanes, right[:, is_new] * left[own, None])
            mask_rows.append(held + np.cumsum(is_new) - 1)
            masks.append(~ruled_out.T.astype(np.uint32))
            held += len(masks[-1])
        return (
            np.searchsorted(pairs[:, 0], np.arange(-(-len(self) // GROUP) + 1)),
            pairs[:, 1].copy(),
            np.cumsum([0, *map(len, mask_rows)]),
            np.concatenate(mask_rows).astype(np.uint32),
            np.ascontiguousarray(np.concatenate(masks)),
        )

    def __getstate__(self) -> dict[str, object]:
        return {part.name: getattr(self, part.name) for part in fields(self)}
