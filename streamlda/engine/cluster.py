"""Passes on Dask: workers read their own partitions, and results are merged as a tree."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import nullcontext
from itertools import islice
from typing import Any, TypeVar
from uuid import uuid4

import dask
from dask.sizeof import sizeof

from streamlda.engine.execution import Execution
from streamlda.engine.machine import single_blas_thread
from streamlda.engine.passes import Done, Reduce, reduce_partition
from streamlda.sources.source import Opaque, Partition
from streamlda.sources.tables import Plan

T = TypeVar("T")

# Each tree covers this many partitions for every thread, so that progress can be shown and saved.
TREE_PARTITIONS = 4


@sizeof.register(Done)
def _size_of_result(done: Done[Any]) -> int:
    """Dask would count a result as a few bytes, and pile them up."""
    return int(getattr(done.result, "nbytes", None) or sizeof(done.result))


def _reduce(partition: Partition, reduce: Reduce[T]) -> Done[T]:
    with single_blas_thread():
        return reduce_partition(partition, reduce)


def _merge(first: Done[T], second: Done[T], merge: Callable[[T, T], T]) -> Done[T]:
    with single_blas_thread():
        result = merge(first.result, second.result)
    return Done(first.partitions + second.partitions, first.size + second.size, result)


def on_dask(
    partitions: Iterable[Any],
    reduce: Reduce[T],
    merge: Callable[[T, T], T] | None,
    execution: Execution,
    plan: Plan,
    is_lazy: bool,
) -> Generator[Done[T], None, None]:
    """Yield one result for each tree of partitions, or for each partition with no `merge`."""
    client, partitions = execution.client, iter(partitions)
    threads = plan.workers if client is None else max(sum(client.nthreads().values()), 1)
    size: int | None = 1 if merge is None else TREE_PARTITIONS * threads
    if merge is not None and is_lazy and execution.checkpoint is None:
        # One graph computes whatever the partitions share just once.
        size = None
    leaf = dask.delayed(Opaque(_reduce, (reduce,)), name="reduce", pure=False)
    branch = dask.delayed(Opaque(_merge, (merge,)), name="merge", pure=False)

    busy: set[Any] = set()

    def started(partition: Partition) -> Any:
        """Wait for a free thread first: Dask would queue a partition behind a slow one."""
        from distributed import as_completed

        while len(busy) >= threads + threads // 4:
            busy.remove(next(as_completed(busy, client.loop)))
        future = client.submit(Opaque(_reduce, (partition, reduce)), key=f"reduce-{uuid4().hex}")
        busy.add(future)
        return future

    def tree(parts: list[Any]) -> Any:
        level = list(map(leaf if is_lazy else started, parts))
        while len(level) > 1:
            pairs = [branch(*level[at : at + 2]) for at in range(0, len(level) - 1, 2)]
            level = pairs + level[2 * len(pairs) :]
        return level[0]

    trees = map(tree, iter(lambda: list(islice(partitions, size)), []))
    if client is None:
        for graph in trees:
            with single_blas_thread() if plan.workers > 1 else nullcontext():
                done = graph.compute(num_workers=plan.workers)
            yield done
        return
    running: deque[Any] = deque()
    try:
        for graph in trees:
            running.append(client.compute(graph, priority=-len(running)))
            if len(running) > (1 if merge else 2 * threads):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        for future in (*running, *busy):
            future.cancel()
