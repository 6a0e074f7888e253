"""A source whose rows grow into many more numbers, such as kernel values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from streamlda.sources.partitions import Partition, Plan, bundled
from streamlda.sources.source import MappedSource

# Statistics of fewer features than this are quick to merge, however short the partitions are.
_COSTLY = 256
_MOST_IN_A_BUNDLE = 16
# The accumulator copies batches together until they outweigh its statistics. One of this many times
# their size is reduced where it lies, and pays for the merge that follows. Codes are so much
# shorter than the features they stand for that fewer bytes of them do so.
_MATRICES_IN_A_BATCH, _MATRICES_OF_CODES = 5, 2.5


@dataclass(frozen=True, repr=False)
class ExpandedSource(MappedSource):
    """Rows of `columns` numbers, each changed into `width` features, held in full or as `stored`.

    Short batches keep the memory flat. They come in long partitions, since each partition costs a
    merge of width² numbers.
    """

    columns: int = 1
    stored: int | None = None

    def _inner_plan(self, plan: Plan) -> Plan:
        columns, inner = self.columns, self.inner
        if inner.is_sparse and inner.n_rows and inner.size:
            # A sparse batch is measured by what it stores.
            columns = min(columns, inner.size // inner.n_rows // 4)
        if plan.views:
            is_coded = self.stored is not None and self.stored < self.n_features
            matrices = _MATRICES_OF_CODES if is_coded else _MATRICES_IN_A_BATCH
            size = min(int(matrices * 8 * self.n_features**2), plan.memory // 4)
            plan = replace(plan, batch_bytes=max(plan.batch_bytes, size))
        plan = replace(plan, heavy=self.n_features >= _COSTLY)
        return plan.widened(columns, self.stored or self.n_features)

    def partitions(self, plan: Plan) -> Iterator[Partition]:
        most = _MOST_IN_A_BUNDLE if self.n_features >= _COSTLY and not plan.one_batch else 1
        enough = 4 * self._inner_plan(plan).batch_bytes
        if self.size:
            # Equal shares, so that no worker is left with the last bundle alone. The slack lets a
            # partition that is a little short of a share count as one.
            rounds = math.ceil(self.size / (enough * plan.workers))
            enough = int(0.9 * self.size / (rounds * plan.workers))
        # Each worker has a bundle in hand, and as many again may be waiting.
        return bundled(super().partitions(plan), enough, most, plan.batch_bytes // 2)
