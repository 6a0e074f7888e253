"""`streamlda predict`, `streamlda transform` and `streamlda export`."""

import signal
import sys
import threading
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

import pyarrow as pa

from streamlda import storage
from streamlda.cli.arguments import ANSWERS, COLUMNS, FILES, given
from streamlda.cli.context import announce, applied_model, load_model, running
from streamlda.engine.execution import Execution
from streamlda.engine.maps import Grid
from streamlda.engine.passes import MANY_UNSEEN, Batches, Stream, unseen_text
from streamlda.errors import InputError
from streamlda.models.answers.outputs import Output, Predictions, Projections, Reasons
from streamlda.models.framework.discriminant import Discriminant
from streamlda.output.destinations import STANDARD_OUTPUT, check_output, output_format
from streamlda.output.maps import write_map
from streamlda.output.writers import LateFractionError, with_floats, write_tables
from streamlda.rows.batch import Batch, ReadLog
from streamlda.rows.origin import RowOrigin
from streamlda.sources.read import read
from streamlda.sources.source import Source
from streamlda.sources.tables import TableSource


def predict(arguments: Namespace) -> None:
    model = _model(arguments)
    reasons = None
    if arguments.explain is not None:
        if model.linear is None:
            raise InputError(
                f"{model.name}'s score is not a sum over the columns, so it has no --explain. "
                "Fit another --model for reasons."
            )
        reasons = Reasons(model.linear.explainer(), arguments.explain)
    asked = given(arguments, ANSWERS)
    _write(model, Predictions(model.predictor(), **asked, reasons=reasons), arguments)


def transform(arguments: Namespace) -> None:
    model = _model(arguments)
    if model.linear is None:
        raise InputError(f"{model.kind} has no projection. Fit --model lda for one.")
    _write(model, Projections(model.predictor()), arguments)


def export(arguments: Namespace) -> None:
    query = load_model(arguments.model, arguments).to_sql(arguments.sql, arguments.keep or ())
    if arguments.json:
        announce(arguments, facts={"sql": query})
        return
    # A level in any other encoding, or with its line ends translated, would match no row.
    sys.stdout.flush()
    sys.stdout.buffer.write(f"{query}\n".encode())


def _model(arguments: Namespace) -> Discriminant:
    check_output(arguments.output, [arguments.model, *arguments.inputs], arguments.storage_options)
    return applied_model(arguments)


def _write(model: Discriminant, output: Output, arguments: Namespace) -> None:
    path, options = arguments.output, arguments.storage_options
    reading = given(arguments, FILES, COLUMNS)
    source = read(arguments.inputs, **reading, keep=arguments.keep, storage_options=options)
    kind = output_format(path, arguments.output_format)
    if isinstance(source, TableSource) and kind.startswith((".csv", ".tsv")):
        source = source.keeping_text()
    stop = threading.Event()
    with running(arguments) as run, _live(source, stop, path == STANDARD_OUTPUT) as source:
        execution, floats = Execution(arguments.jobs, **run), list[str]()
        while True:
            try:
                rows, log = _written(source, output, execution, floats, arguments)
                break
            except LateFractionError as late:
                if not source.rereadable:
                    raise
                floats.append(late.column)
    skipped = Counter(log.skipped)
    reasons = "".join(f" Skipped {count:,}: {why}." for why, count in skipped.items() if count)
    shares = log.unseen_shares
    # Larger shares have had their warning.
    if few := {column: share for column, share in shares.items() if share < MANY_UNSEEN}:
        reasons += f" {unseen_text(few)}"
    name = storage.safe_name(path)
    if path != STANDARD_OUTPUT:
        facts = {"output": name, "rows": rows, "skipped": +skipped, "unseen_levels": shares}
        announce(arguments, f"Wrote {rows:,} rows to {name}.{reasons}", facts)
    elif reasons:
        print(reasons.strip(), file=sys.stderr)
    if stop.is_set():
        raise KeyboardInterrupt


@contextmanager
def _live(source: Source, stop: threading.Event, is_prompt: bool) -> Iterator[Source]:
    """Yield the source with its pipes read as they are written, until SIGTERM sets `stop`."""
    if source.rereadable or not isinstance(source, TableSource):
        yield source
        return
    from streamlda.sources.live import as_live

    def on_signal(number: int, frame: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    # Ctrl-Break is the one request to stop that a Windows process can be sent.
    numbers = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGBREAK")]
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, on_signal) for number in numbers if is_main}
    try:
        yield as_live(source, stop, is_prompt)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _written(
    source: Source, output: Output, execution: Execution, floats: list[str], arguments: Namespace
) -> tuple[int, ReadLog]:
    """Write every answer, with the columns in `floats` as floats, and count the rows."""
    path, options, reducer = arguments.output, arguments.storage_options, output.reducer()
    # This also loads the compiled loops, for which the first line of a pipe should not wait.
    empty = output.empty(arguments.keep or [])
    stream = Stream(source, replace(reducer, function=_Placed(reducer.function)), execution)
    grid = Grid.of(source, reducer.use) if output_format(path) == ".zarr" else None
    with closing(iter(stream)) as results:
        answers = _at_least_one(results, empty)
        if grid is None:
            tables = (with_floats(table, floats) for _, table in answers)
            rows = write_tables(tables, path, options, arguments.output_format)
        else:
            placed = ((origin.positions(len(table)), table) for origin, table in answers)
            chunks = grid.chunks(execution, output.width)
            layout = grid.coordinates, grid.sizes, chunks, grid.attributes
            rows = write_map(placed, *layout, path, options)
    return rows, stream.log


@dataclass(frozen=True)
class _Placed:
    """Gives a batch's answers with where its rows came from."""

    answer: Callable[[Batch, Batches], pa.Table]

    def __call__(self, batch: Batch, batches: Batches) -> tuple[RowOrigin, pa.Table]:
        return batch.origin, self.answer(batch, batches)


def _at_least_one(
    answers: Iterable[tuple[RowOrigin, pa.Table]], empty: pa.Table
) -> Iterator[tuple[RowOrigin, pa.Table]]:
    """An output with no rows still has its columns."""
    last = None
    for last in answers:
        yield last
    if last is None:
        yield RowOrigin("X"), empty
