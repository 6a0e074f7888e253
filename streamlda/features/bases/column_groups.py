"""Blocks of columns, and the map that reduces each block to a few numbers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from streamlda.errors import InputError, unknown_name
from streamlda.features.bases.basis import Basis
from streamlda.features.blocks import Block, Contrast
from streamlda.features.kinds import item_names
from streamlda.rows.names import match_names
from streamlda.solve.covariance_options import bad_option, is_count
from streamlda.stats.design import Design
from streamlda.stats.layout import Layout
from streamlda.stats.moments import Floats, Indices

_BLOCKS = "a list of lists of column names or positions, or the number of columns in a block"


def check_blocks(blocks: Any) -> None:
    """Refuse what cannot be blocks of any columns."""
    if blocks is None or is_count(blocks):
        return
    if not (_is_list(blocks) and all(map(_is_list, blocks))):
        raise bad_option("blocks", blocks, _BLOCKS)
    for item in (item for block in blocks for item in block):
        if isinstance(item, bool) or not isinstance(item, str | Integral):
            raise bad_option("blocks", blocks, _BLOCKS)


def _is_list(value: Any) -> bool:
    is_sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return is_sized and not isinstance(value, str | Mapping) and len(value) > 0


class Members(NamedTuple):
    """One block: positions in an array, or for a table whole columns and items of list columns."""

    positions: Indices
    columns: tuple[str, ...] = ()
    items: frozenset[str] = frozenset()
    whole: frozenset[str] = frozenset()


def resolve_blocks(blocks: Any, layout: Layout) -> list[Members]:
    """Return the members of each block. Each item of a list column has a position of its own."""
    if layout.named:
        slots = [
            (column, item)
            for column, kind in layout.kinds.items()
            for item in item_names(column, kind)
        ]
    else:
        slots = [(name, name) for name in layout.names]
    chosen: list[Indices]
    if blocks is None or isinstance(blocks, Integral):
        # The blocks' matrices and the final one then all grow more slowly than d².
        size = int(blocks or max(64, 2 * math.isqrt(len(slots))))
        chosen = [np.arange(at, min(at + size, len(slots))) for at in range(0, len(slots), size)]
    else:
        known: dict[str, list[int]] = {}
        for at, names in enumerate(slots):
            for name in set(names):
                known.setdefault(name, []).append(at)
        chosen = [_positions(block, known, len(slots)) for block in blocks]
    if not layout.named:
        return [Members(positions) for positions in chosen]
    pairs = ([slots[at] for at in positions] for positions in chosen)
    return [
        Members(
            positions,
            tuple(dict.fromkeys(column for column, _ in block)),
            frozenset(item for _, item in block),
            frozenset(column for column, item in block if column == item),
        )
        for positions, block in zip(chosen, pairs, strict=True)
    ]


def _positions(block: Iterable[Any], known: Mapping[str, list[int]], count: int) -> Indices:
    found: list[int] = []
    for item in block:
        if isinstance(item, str):
            name = item if item in known else match_names([item], list(known)).get(item)
            if name is None:
                raise unknown_name("column", item, known, "blocks")
            found += known[name]
        elif -count <= item < count:
            found.append(int(item) % count)
        else:
            raise InputError(
                f"blocks: there is no column {item}, as the {count:,} columns count from 0."
            )
    return np.unique(found)


def split_design(design: Design, blocks: Sequence[Members]) -> Iterable[Design]:
    """Yield the rows of each block as a design of their own."""
    layout, numbers = design.layout, design.numbers
    numbers = numbers.tocsc() if sparse.issparse(numbers) else numbers
    if not layout.named:
        for block in blocks:
            own = _columns(numbers, block.positions)
            yield Design(Layout(width=own.shape[1]), own, design.labels, design.weights)
        return
    place = {variable.name: at for at, variable in enumerate(layout.numbers)}
    holes = dict(zip(layout.flagged, design.holes, strict=True))
    codes = dict(zip(layout.categories, design.codes, strict=True))
    words = dict(zip(layout.texts, design.words, strict=True))
    for block in blocks:
        inside = (v for v in layout.variables if v.name in block.items or v.column in block.whole)
        part = Layout({column: layout.kinds[column] for column in block.columns}, tuple(inside))
        yield Design(
            part,
            _columns(numbers, np.array([place[v.name] for v in part.numbers], np.intp)),
            design.labels,
            design.weights,
            tuple(holes[variable] for variable in part.flagged),
            tuple(codes[variable] for variable in part.categories),
            tuple(words[variable] for variable in part.texts),
        )


def _columns(matrix: Any, positions: Indices) -> Any:
    """Return some columns, as a view if they are a run."""
    if len(positions) and (np.diff(positions) == 1).all():
        return matrix[:, positions[0] : positions[-1] + 1]
    is_row_major = isinstance(matrix, np.ndarray) and matrix.flags.c_contiguous
    return matrix.take(positions, axis=1) if is_row_major else matrix[:, positions]


@dataclass(frozen=True, eq=False, repr=False)
class BlockBasis(Basis):
    """Each block's features, centred and projected onto that block's own directions.

    Attributes
    ----------
    members : the features of each block.
    directions : for each block, a row for each of its features and a column for each output.
    leaks : the features that separate classes and never vary inside one.
    dropped : the features that are constant, or combinations of others in their block.
    patterns : shaped like `directions`, how far each feature's class means move with each output.
    deviations : each feature's standard deviation. A basis of the first release lacks these two.
    """

    members: list[Indices]
    directions: list[Floats]
    leaks: Indices
    dropped: Indices
    patterns: list[Floats] | None = None
    deviations: Floats | None = None

    @cached_property
    def size(self) -> int:
        return sum(directions.shape[1] for directions in self.directions)

    @cached_property
    def matrix(self) -> Any:
        """The whole map as a sparse (d, size) matrix: the outputs are (x − average) @ matrix."""
        return self._stacked(self.directions)

    def input_gaps(self, gaps: Floats) -> Floats:
        """Return the (K, d) class means behind those of the outputs, as far as the blocks see."""
        assert self.patterns is not None
        repeats = np.bincount(np.concatenate(self.members), minlength=len(self.average))
        return gaps @ self._stacked(self.patterns).T / repeats.clip(1)

    def _stacked(self, parts: list[Floats]) -> Any:
        stacked = sparse.block_diag([sparse.coo_array(part) for part in parts], "coo")
        rows = np.concatenate(self.members)[stacked.row]
        return sparse.csr_array((stacked.data, (rows, stacked.col)), (len(self.average), self.size))

    @cached_property
    def _offsets(self) -> Floats:
        return self.average @ self.matrix

    def apply(self, block: Block) -> Floats:
        if sparse.issparse(block.numbers):
            return (block.numbers @ self.matrix).toarray() - self._offsets
        rows, pairs = block.centred(self.average), zip(self.members, self.directions, strict=True)
        return np.hstack([_columns(rows, members) @ directions for members, directions in pairs])

    def contributions(self, block: Block, contrast: Contrast, centre: Floats) -> Floats:
        own = contrast._replace(weights=contrast.weights @ self.matrix.T)
        return block.shares(self.average, own, self.encoding.layout.feature_columns)
