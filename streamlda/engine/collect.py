"""`accumulate`: the statistics of a whole source, after any first pass that they need."""

from typing import TYPE_CHECKING, Any

from streamlda.engine.accumulate import column_warnings, with_read
from streamlda.engine.accumulator import Accumulator
from streamlda.engine.checkpoint import Checkpoint, as_checkpoint
from streamlda.engine.class_stats import ClassStats
from streamlda.engine.execution import Execution
from streamlda.engine.first_passes import with_clip_limits, with_vocabulary
from streamlda.engine.passes import Finished, require_labels
from streamlda.errors import InputError, VocabularyError, warn
from streamlda.features.options import Features, as_features
from streamlda.rows.batch import Skip
from streamlda.sources.read import as_source
from streamlda.sources.source import Source
from streamlda.stats.moments import Keeps
from streamlda.storage import PathLike

if TYPE_CHECKING:
    from distributed import Client


def accumulate(
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    per_class: bool = False,
    diagonal: bool = False,
    features: Features | None = None,
    n_jobs: int | None = None,
    memory: int | str | None = None,
    progress: bool = False,
    checkpoint: PathLike | Checkpoint | None = None,
    client: "Client | None" = None,
) -> ClassStats:
    """Reduce a source, or X and y, to per-class statistics in one pass.

    Parameters
    ----------
    X : Source, array or table
        A source from `read`, a table, or a NumPy, SciPy sparse, Zarr or Dask array.
    y, sample_weight : array-like or str, optional
        The labels and the weights, unless the source has them. Beside a table, a column's name.
    per_class, diagonal, features
        As in `ClassStats`.
    n_jobs : int, optional
        The number of threads. By default, every core that the process may use.
    memory : int or str, optional
        A bound on the whole process, such as "2GB".
    progress : bool
        Show a bar on standard error.
    checkpoint : str or path, optional
        A file in which to save progress. The same call resumes from it.
    client : distributed.Client, optional
        Its workers read the partitions.

    Returns
    -------
    ClassStats
        The statistics, for `fit_stats` or to merge with others.

    Examples
    --------
    >>> accumulate([[0.0], [2.0], [7.0]], ["a", "a", "b"]).means.tolist()
    [[1.0], [7.0]]
    """
    keeps = ClassStats(per_class, diagonal=diagonal).keeps
    execution = Execution(n_jobs, memory, progress, checkpoint, client)
    return collect(as_source(X, y, sample_weight), keeps, features, execution, allow_empty=True)


def collect(
    source: Source,
    keeps: Keeps,
    features: Features | None,
    execution: Execution,
    allow_empty: bool = False,
) -> ClassStats:
    """Return a source's statistics, after a first pass if `clip` or `text` needs one."""
    require_labels(source)
    checkpoint = as_checkpoint(execution.checkpoint)
    features = with_clip_limits(checkpoint.continuing(as_features(features)), source, execution)
    # Few words need no first pass, and many soon show. But a checkpoint is of one job only.
    if checkpoint.path is not None:
        features = with_vocabulary(features, source, execution)
    try:
        stats = ClassStats.keeping(keeps, features).partial_fit(source, execution=execution)
    except VocabularyError:
        if not source.rereadable:
            raise
        features = with_vocabulary(features, source, execution)
        stats = ClassStats.keeping(keeps, features).partial_fit(source, execution=execution)
    return _reviewed(stats, source, allow_empty)


def _reviewed(stats: ClassStats, source: Source, allow_empty: bool = False) -> ClassStats:
    """Return the statistics of all a source's rows, having warned of or refused what they lack."""
    features = stats.features
    if not stats.n_rows and not allow_empty:
        reasons = ", ".join(f"{why}: {count:,}" for why, count in stats.tally.skipped.items())
        if Skip.ZERO_WEIGHT in stats.tally.skipped:
            reasons += "; the weights must not all be zero"
        if Skip.BAD_ROW in stats.tally.skipped:
            reasons += "; to see what is wrong with them, do not skip bad rows"
        raise InputError(f"{source.name}: there are no rows to fit ({reasons or '0 samples'}).")
    # Not after each chunk: only with all the rows is it known that no value repeats.
    given = column_warnings(stats.accumulator.layout, features)
    for message in column_warnings(stats.accumulator.usable_layout, features):
        if message not in given:
            warn(message)
    if not stats.n_features and not allow_empty:
        raise InputError(f"{source.name}: none of the columns gives a feature.")
    return stats


def collected(source: Source, read: Finished[Accumulator], execution: Execution) -> ClassStats:
    """Return what `collect` would, given the result of a pass that others shared."""
    empty = Accumulator(read.result.keeps, read.result.encoder)
    total, messages = with_read(empty, read, source, execution)
    for message in messages + column_warnings(total.layout, total.encoder.features):
        warn(message)
    return _reviewed(ClassStats.of(total), source)
