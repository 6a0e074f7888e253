"""The statistics of several labels from one pass, with the products of the rows made once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from streamlda.engine.accumulate import Accumulation, completed
from streamlda.engine.accumulator import Accumulator
from streamlda.engine.class_stats import ClassStats
from streamlda.engine.collect import collected
from streamlda.engine.execution import Execution, results_held
from streamlda.engine.passes import Batches, Finished, Reducer, run
from streamlda.features.encoder import Encoder
from streamlda.features.options import Features
from streamlda.rows.batch import Batch
from streamlda.sources.partitions import Plan
from streamlda.sources.scan import Use
from streamlda.sources.source import Source
from streamlda.stats.moments import Floats, Keeps
from streamlda.stats.statistics import Statistics


@dataclass(frozen=True)
class _AccumulationByLabel(Reducer[list[Accumulator]]):
    """Does what `each` does, for every one of a batch's `count` labels."""

    each: Accumulation
    count: int

    def sized(self, source: Source, execution: Execution) -> Self:
        each = self.each.sized(source, execution)
        size = self.count * each.result_bytes
        advice = "Fit fewer labels at a time, or allow more memory."
        execution.require(results_held(1) * size, f"Statistics of {self.count:,} labels", advice)
        return replace(self, each=replace(each, result_bytes=size))

    def plan(self, source: Source, execution: Execution) -> Plan:
        return self.each.plan(source, execution)

    def reduce(self, batches: Batches) -> list[Accumulator]:
        totals = [self.each.empty] * self.count
        for batch in batches:
            # Labels share products only if the same rows lack them.
            alike = defaultdict(list)
            for at, label in enumerate(batch.labels):
                alike[None if label.missing is None else label.missing.tobytes()].append(at)
            for group in alike.values():
                for at, own in zip(group, self._accumulated(batch, group), strict=True):
                    totals[at] = self.each.merge(totals[at], own)
        return totals

    def _accumulated(self, batch: Batch, group: list[int]) -> Iterator[Accumulator]:
        empty, execution = self.each.empty, self.each.execution
        labelled = batch.labelled_by(batch.labels[group[0]])
        # This also checks the rows, and names any bad cell.
        yield (first := empty.add(labelled, execution).settled())
        if len(group) == 1:
            return
        (rows, design), total = empty.encoder.encode(labelled), _total_scatter(first.reduced)
        for at in group[1:]:
            if design is not None and total is not None:
                own = replace(design, labels=rows.labels[at].coded(rows.origin))
                statistics = own.reduce("diagonal").refilled()
                if (moments := statistics.moments.pooled_from(total)) is not None:
                    yield first.holding(replace(statistics, moments=moments))
                    continue
            yield empty.add(batch.labelled_by(batch.labels[at]), execution).settled()

    def merge(self, first: list[Accumulator], second: list[Accumulator]) -> list[Accumulator]:
        return list(map(self.each.merge, first, second))


def _total_scatter(statistics: Statistics | None) -> Floats | None:
    """Return what every label of the same rows has in common, if only a pooled scatter is kept."""
    if statistics is None or statistics.moments.keeps != "pooled" or statistics.moments.kept:
        return None
    between = statistics.moments.between_factor()
    return statistics.moments.scatter() + between.T @ between


def collect_each(
    together: Source,
    apart: Sequence[Source],
    keeps: Keeps,
    features: Features,
    execution: Execution,
) -> Iterator[ClassStats]:
    """Yield what `collect` would for each source in `apart`, having read only `together`.

    The batches of `together` are those sources' rows, with their labels in `Batch.labels`.
    """
    use, empty = Use(features, learning=True), Accumulator(keeps, Encoder(features))
    each = Accumulation(empty, execution.on_worker, use=use)
    totals, log = run(together, _AccumulationByLabel(each, len(apart), use=use), execution)
    # What the log says of labels is about the one that the format was told of.
    of_others = replace(log, cut_labels=(), bad_labels={})
    for at, (source, total) in enumerate(zip(apart, totals, strict=True)):
        own = log if at == together.last_label else of_others
        yield collected(source, Finished(completed(total, own, source), own), execution)
