"""A fixed map from encoded rows to new features, which a first pass finds and shards can share."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from streamlda import archive
from streamlda.features.blocks import Block, Contrast
from streamlda.features.encoder import counted_rows
from streamlda.features.encoding import Encoding
from streamlda.features.options import Features
from streamlda.rows.batch import Batch
from streamlda.stats.layout import Layout
from streamlda.stats.moments import Floats


def encoding_fields(encoding: Encoding) -> tuple[Features, str, Floats]:
    """Return the leading fields of a `Basis` that reads rows through `encoding`."""
    return encoding.features, json.dumps(encoding.layout.to_json()), encoding.centre


@dataclass(frozen=True, eq=False, repr=False)
class Basis(ABC):
    """The encoding of the input, in a form that can be saved, and a map of the encoded rows.

    Two bases are equal when every number in them is.
    """

    features: Features
    layout_json: str
    average: Floats

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of new features."""

    @property
    def width(self) -> int:
        """The most numbers that `apply` holds for one row."""
        return max(self.size, len(self.average))

    @property
    def stored(self) -> int:
        """The numbers that `mapped` gives for one row."""
        return self.size

    def block(self, block: Block) -> Block:
        """Return the features that predictions use, as a block, which need not be dense."""
        return Block(self.apply(block))

    @abstractmethod
    def apply(self, block: Block) -> Floats:
        """Return the new features of a block, (n, size)."""

    @abstractmethod
    def contributions(self, block: Block, contrast: Contrast, centre: Floats) -> Floats:
        """Return each input column's share of the row sums of (apply(block) − centre) * weights.

        The result is (n, columns). The shares leave out what the average input row gets.
        """

    def overshoot(self, block: Block) -> Floats | float:
        """Return the part of each row's squared distance that the map clips away."""
        return 0.0

    @cached_property
    def encoding(self) -> Encoding:
        return Encoding(self.features, Layout.from_json(json.loads(self.layout_json)), self.average)

    @cached_property
    def fingerprint(self) -> str:
        return archive.fingerprint(self)

    def mapped(self, batch: Batch) -> Batch:
        """Return a batch of training rows with the new features in place of its own."""
        batch = counted_rows(batch, self.features)
        values = np.empty((len(batch), self.size))
        for rows, block in self.encoding.blocks(batch, self.width):
            values[rows] = self.apply(block)
        return replace(batch, X=values, columns=None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Basis) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __getstate__(self) -> dict[str, object]:
        return {part.name: getattr(self, part.name) for part in fields(self)}

    def __repr__(self) -> str:
        sizes = f"{len(self.average):,} features to {self.size:,}"
        return f"<{type(self).__name__} {self.fingerprint}: {sizes}>"
