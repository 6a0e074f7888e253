"""How a source is cut up: the budget of a pass, and the shares of rows that workers read."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from streamlda.rows.batch import Batch

Step = Callable[[Batch], Batch]

BATCH_ROWS = 1 << 17
# A worker holds a batch as stored, decoded, stacked and ordered, and the next one waits for it.
BATCH_COPIES = 8


@dataclass(frozen=True)
class Plan:
    """How the engine wants a source cut up.

    Attributes
    ----------
    batch_bytes : the size to aim for in one decoded batch.
    portable : the partitions go to other processes, so they hold places to read, never data.
    workers : how many partitions are worked on at once.
    memory : the bytes that one worker may hold, where a format cannot be read in batches.
    one_batch : each partition's results are held whole, so keep it to about one batch.
    views : the work on a batch reads it where it lies, so it may be longer, and its numbers
        may be of any type.
    heavy : the work on a batch takes far longer than decoding it, so one reader feeds all workers.
    hashes : the pass calls `Batch.hashes`, so rows of different files must be told apart.
    splits : a holdout takes those hashes, so a file's must be the same alone and among others.
    receipts : the log of each file's last partition holds its receipt.
    """

    batch_bytes: int = 16 << 20
    portable: bool = False
    workers: int = 1
    memory: int = 1 << 30
    one_batch: bool = False
    views: bool = False
    heavy: bool = False
    hashes: bool = False
    splits: bool = False
    receipts: bool = False

    @property
    def band_bytes(self) -> int:
        """The most to hold of an array whose chunks are taller than a batch."""
        return min(self.memory, 1 << 30)

    def widened(self, columns: int, outputs: int) -> "Plan":
        """Return the plan for rows of `columns` numbers that each give rise to `outputs` more."""
        share = min(1, (columns + 8) / (2 * outputs + 1))
        return replace(self, batch_bytes=max(int(self.batch_bytes * share), 1 << 14), views=False)


def batch_rows(plan: Plan, row_bytes: float, most: int = BATCH_ROWS) -> int:
    """Return a batch's length. An odd one keeps its columns from sharing cache lines' slots."""
    return int(min(max(plan.batch_bytes / (row_bytes + 16), 1), most)) // 48 * 48 + 47


@dataclass(frozen=True)
class Partition:
    """A share of a source's rows that one worker reads. It can be pickled.

    Attributes
    ----------
    read : yields the batches, as the format decodes them.
    size : this share of the source's `size`.
    held_bytes : the rows that `read` itself holds, as text or decoded. It may far exceed `size`.
    steps : what is done to each batch, in order.
    is_awaited : the next one may be long in coming, so this one's result must not wait for it.
    """

    read: Callable[[], Iterable[Batch]]
    size: int = 0
    held_bytes: int = 0
    steps: tuple[Step, ...] = ()
    is_awaited: bool = False

    def batches(self) -> Iterator[Batch]:
        batches = iter(self.read())
        for step in self.steps:
            batches = map(step, batches)
        return batches

    def map(self, step: Step) -> "Partition":
        return replace(self, steps=(*self.steps, step))


def bundled(
    partitions: Iterable[Partition], enough: int, most: int, most_held: int
) -> Iterator[Partition]:
    """Join partitions, as each costs a merge: up to a size, a count, or the bytes they hold."""
    run: list[Partition] = []
    size = held = 0
    for partition in partitions:
        run.append(partition)
        size, held = size + partition.size, held + partition.held_bytes
        del partition
        if size >= enough or len(run) >= most or held >= most_held:
            yield _joined(run)
            run, size, held = [], 0, 0
    if run:
        yield _joined(run)


def _joined(run: list[Partition]) -> Partition:
    if len(run) == 1:
        return run[0]
    size, held = sum(part.size for part in run), sum(part.held_bytes for part in run)
    return Partition(partial(_in_turn, run), size, held)


def _in_turn(run: list[Partition]) -> Iterator[Batch]:
    return chain.from_iterable(map(Partition.batches, run))
