"""One pass: a reducer works on each partition in parallel, and the results merge in row order."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any, Generic, NamedTuple, Self, TypeVar

from streamlda.engine.checkpoint import Checkpoint, CutError, Progress, Resumable, as_checkpoint
from streamlda.engine.execution import (
    Execution,
    available_cores,
    interruptible,
    single_blas_thread,
)
from streamlda.errors import InputError, MemoryLimitError, MixedColumnError, printable
from streamlda.features.blocks import Block
from streamlda.features.encoding import Encoding
from streamlda.rows.batch import Batch, ReadLog
from streamlda.sources.partitions import Partition, Plan
from streamlda.sources.scan import Use
from streamlda.sources.source import Source

# A column earns a warning when this share of the rows have a level that the model never saw.
MANY_UNSEEN = 0.05

_NO_LOG = ReadLog()

T = TypeVar("T")


class Batches:
    """The batches of one partition, which may be empty. `log` takes over what each one carried."""

    def __init__(self, batches: Iterable[Batch], stop: threading.Event | None = None) -> None:
        self._batches, self._stop, self.log = batches, stop, _NO_LOG

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._batches:
            if self._stop is not None and self._stop.is_set():
                raise InterruptedError
            batch = self.logged(batch)
            yield batch
            del batch  # Or it would live on while the next one is made.

    def logged(self, batch: Batch) -> Batch:
        """Take over a batch's log. A reducer that skips more rows passes the rest through here."""
        if not batch.log:
            return batch
        self.log += batch.log
        return replace(batch, log=_NO_LOG)

    def blocks(
        self, encoding: Encoding, batch: Batch, width: int = 0
    ) -> Iterator[tuple[slice, Block]]:
        """Yield `encoding.blocks`, and log the rows with levels that it does not know."""
        has_levels = bool(encoding.layout.categories)
        for rows, block in encoding.blocks(batch, width):
            if has_levels:
                self.log += ReadLog(encoded_rows=len(block), unseen_levels=block.unseen_levels)
            yield rows, block


@dataclass(frozen=True, kw_only=True)
class Reducer(ABC, Generic[T]):
    """What a pass computes. It is sent to the workers, so it must pickle.

    Attributes
    ----------
    use : decides the columns that are read, and their types.
    result_bytes : the size of one result, if that is large.
    hashes, views : as in `Plan`.
    """

    use: Use = field(default_factory=Use)
    result_bytes: int = 0
    hashes: bool = False
    views: bool = False

    @abstractmethod
    def reduce(self, batches: Batches) -> T:
        """Return the result of one partition. With no batches, it is the result of no rows."""

    @abstractmethod
    def merge(self, first: T, second: T) -> T:
        """Return the result of two consecutive runs of rows. `first` may be reused."""

    def sized(self, source: Source, execution: Execution) -> Self:
        """Return the reducer for a source of this shape, or refuse one that cannot fit."""
        return self

    def plan(self, source: Source, execution: Execution) -> Plan:
        return execution.plan(self.result_bytes, hashes=self.hashes, views=self.views)


@dataclass(frozen=True)
class Sum(Reducer[T]):
    """Adds up `term` of each partition."""

    term: Callable[[Batches], T]

    def reduce(self, batches: Batches) -> T:
        return self.term(batches)

    def merge(self, first: Any, second: Any) -> T:
        return first + second


@dataclass(frozen=True)
class EachBatch(Reducer[list[T]]):
    """Lists `function` of each batch, which makes `width` numbers of a row."""

    function: Callable[[Batch, Batches], T]
    width: int = 0

    def reduce(self, batches: Batches) -> list[T]:
        return [self.function(batch, batches) for batch in batches]

    def merge(self, first: list[T], second: list[T]) -> list[T]:
        return first + second

    def plan(self, source: Source, execution: Execution) -> Plan:
        plan = execution.plan(one_batch=True, hashes=self.hashes)
        return plan.widened(source.n_features, self.width)


class Finished(NamedTuple, Generic[T]):
    result: T
    log: ReadLog


def use_of(encoding: Encoding | None, labelled: bool = True) -> Use:
    """Return how a fitted model reads a source: its own columns, with their saved types."""
    if encoding is None:
        return Use(labelled=labelled)
    return Use(
        encoding.features,
        encoding.kinds or None,
        labelled=labelled,
        reading=encoding.reading,
        width=encoding.layout.width,
    )


def require_labels(source: Source) -> None:
    if not source.has_labels:
        raise InputError(
            "This requires y to be passed, but the target y is None. "
            "Give the labels, or name their column with read(..., label=...)."
        )


def run(source: Source, reducer: Reducer[T], execution: Execution) -> Finished[T]:
    """Return a reducer's result for all the rows, and give the warnings that they deserve.

    A `Resumable` reducer uses the execution's checkpoint. If blocks disagree on a column that had
    no type yet, the column is settled and the pass starts again.
    """
    source = source.prepared(reducer.use)
    while True:
        try:
            finished = _attempt(source, reducer, execution)
        except MixedColumnError as mixed:
            if not source.settle(mixed.column):
                raise
        else:
            execution.warn(log_warnings(finished.log))
            return finished


class Stream(Generic[T]):
    """A pass whose results are too many to hold. It cannot start again, as they have been used."""

    def __init__(self, source: Source, reducer: EachBatch[T], execution: Execution) -> None:
        self._source, self._reducer = source.prepared(reducer.use), reducer
        self._execution, self.log = execution, _NO_LOG

    def __iter__(self) -> Generator[T, None, None]:
        """Yield the result of each batch in row order, and then give the warnings."""
        source, reducer, execution = self._source, self._reducer, self._execution
        plan = reducer.plan(source, execution)
        start: Progress[list[T]] = Progress([], _NO_LOG)
        with closing(_steps(source, reducer, execution, plan, start, plan.workers, False)) as steps:
            for step in steps:
                self.log += step.log
                yield from step.result
        execution.warn(log_warnings(self.log))


def log_warnings(log: ReadLog) -> list[str]:
    """Return what every verb says about the rows that it read."""
    many = {column: share for column, share in log.unseen_shares.items() if share >= MANY_UNSEEN}
    if not many:
        return list(log.warnings)
    return [
        *log.warnings,
        f"{unseen_text(many)} Such a level counts as the average one. Check that the column is "
        "written as it was for the fit, or fit afresh on rows that have these levels.",
    ]


def unseen_text(shares: dict[str, float], limit: int = 8) -> str:
    parts = [f"{printable(column)} in {100 * share:.3g}%" for column, share in shares.items()]
    more = f", and {len(parts) - limit:,} more columns" if len(parts) > limit else ""
    return f"Levels that the model never saw: {', '.join(parts[:limit])} of the rows{more}."


def _attempt(source: Source, reducer: Reducer[T], execution: Execution) -> Finished[T]:
    reducer = reducer.sized(source, execution)
    plan, fresh = reducer.plan(source, execution), Progress(reducer.reduce(Batches(())), _NO_LOG)
    checkpoint, threads = Checkpoint(None), plan.workers
    progress = fresh
    if isinstance(reducer, Resumable) and execution.checkpoint is not None:
        checkpoint = as_checkpoint(execution.checkpoint)
        # The saved plan cuts the source as before, whatever the cores and memory are now.
        plan, progress = checkpoint.open(source, reducer, plan, fresh)
        threads = execution.threads_for(plan, reducer.result_bytes)
    is_joining = False
    try:
        with closing(_steps(source, reducer, execution, plan, progress, threads, True)) as steps:
            for step in steps:
                is_joining = True
                # One assignment, so that Ctrl-C never finds the result and the count out of step.
                progress = _joined(reducer, progress, step) if progress.partitions else step
                is_joining = False
                del step
                checkpoint.save_if_due(progress)
    except BaseException as error:
        is_misfit = isinstance(error, InputError if is_joining else CutError)
        if checkpoint.is_inherited and is_misfit and not isinstance(error, MemoryLimitError):
            checkpoint.abandon()
            del progress
            return _attempt(source, reducer, execution)
        # Once a mixed column has one type, the rows so far have to be read again.
        checkpoint.stop(None if isinstance(error, MixedColumnError) else progress)
        raise
    checkpoint.finish(progress)
    return Finished(progress.result, progress.log)


def _reduced(
    reducer: Reducer[T], partition: Partition, stop: threading.Event | None = None
) -> Progress[T]:
    batches = Batches(partition.batches(), stop)
    result = reducer.reduce(batches)
    return Progress(result, batches.log, 1, partition.size)


def _joined(reducer: Reducer[T], first: Progress[T], second: Progress[T]) -> Progress[T]:
    return Progress(
        reducer.merge(first.result, second.result),
        first.log + second.log,
        first.partitions + second.partitions,
        first.size + second.size,
    )


def _steps(
    source: Source,
    reducer: Reducer[T],
    execution: Execution,
    plan: Plan,
    start: Progress[T],
    threads: int,
    may_merge: bool,
) -> Generator[Progress[T], None, None]:
    """Yield the results of the partitions after `start`, in order."""
    skip, skipped_size = start.partitions, start.size
    del start
    if execution.client is not None and not source.rereadable:
        raise InputError(f"Workers on a cluster cannot read {source.name}. Save it to a file.")
    lazy = source.lazy_partitions(plan) if may_merge or execution.client else None
    pending: Iterator[Any]
    if lazy is None:
        pending = _after(source.partitions(plan), skip, skipped_size)
    else:
        pending = islice(lazy, skip, None)
    reduce = partial(_reduced, reducer)
    if lazy is None and execution.client is None:
        steps = _on_threads(pending, reduce, threads, execution)
    else:
        from streamlda.engine.cluster import on_dask

        merge = partial(_joined, reducer) if may_merge else None
        steps = on_dask(pending, reduce, merge, execution, threads, is_lazy=lazy is not None)
    with interruptible(), closing(steps), _bar(source, execution, skipped_size) as bar:
        for step in steps:
            if bar is not None:
                bar.update(step.size)
            yield step
            del step


def _after(partitions: Iterable[Partition], skip: int, size: int) -> Iterator[Partition]:
    partitions = iter(partitions)
    if sum(partition.size for partition in islice(partitions, skip)) != size:
        raise CutError(
            "The checkpoint was made by a version that cut this input differently. "
            "Resume with that version, or delete the checkpoint to start again."
        )
    yield from partitions


def _bar(source: Source, execution: Execution, initial: int) -> Any:
    if not execution.progress:
        return nullcontext()
    from tqdm import tqdm

    return tqdm(total=source.size, initial=initial, unit="B", unit_scale=True, leave=False)


def _on_threads(
    partitions: Iterable[Partition], reduce: Callable[..., T], threads: int, execution: Execution
) -> Generator[T, None, None]:
    partitions = iter(partitions)
    first = deque(islice(partitions, 1))
    is_live = any(partition.is_awaited for partition in first)
    first.extend(islice(partitions, 0 if is_live else 1))
    alone = (len(first) < 2 and not is_live) or threads == 1
    partitions = chain((first.popleft() for _ in range(len(first))), partitions)
    # With no threads of ours at work, BLAS may have the cores that the user allows.
    allowed_cores = single_blas_thread() if execution.workers < available_cores() else nullcontext()
    if alone:
        with allowed_cores:
            for partition in partitions:
                yield reduce(partition)
        return
    stop = threading.Event()
    running: deque[Future[T]] = deque()
    pool, patient = ThreadPoolExecutor(threads, "streamlda"), True
    with single_blas_thread():
        try:
            for partition in partitions:
                running.append(pool.submit(reduce, partition, stop))
                while partition.is_awaited and running:
                    yield running.popleft().result()
                del partition
                _wait_for_room(running, threads)
                while len(running) > 1 and (len(running) > 2 * threads or running[0].done()):
                    yield running.popleft().result()
            while len(running) > 1:
                yield running.popleft().result()
            wait(running)
        except KeyboardInterrupt:
            # A thread may be seconds from the end of a batch, if it is compiling or downloading.
            patient = False
            raise
        finally:
            stop.set()
            pool.shutdown(patient, cancel_futures=True)
    # The threads are done, so the last merge can have every core.
    with allowed_cores:
        if running:
            yield running.popleft().result()


def _wait_for_room(running: Iterable[Future[T]], threads: int) -> None:
    """A partition may hold its rows, so only one waits for a thread."""
    if len(unfinished := [task for task in running if not task.done()]) > threads:
        wait(unfinished, return_when=FIRST_COMPLETED)
