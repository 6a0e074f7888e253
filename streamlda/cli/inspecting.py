"""`streamlda show`, `streamlda evaluate` and `streamlda report`."""

from argparse import Namespace
from typing import Any

import streamlda as sl
from streamlda import storage
from streamlda.cli.arguments import FILES, ROWS, given
from streamlda.cli.context import announce, load_model, running
from streamlda.errors import InputError
from streamlda.sources.destinations import check_destination
from streamlda.sources.source import Source


def show(arguments: Namespace) -> None:
    announce(arguments, summary=sl.summary(sl.load(arguments.model, arguments.storage_options)))


def evaluate(arguments: Namespace) -> None:
    model = load_model(arguments.model, arguments)
    source = _labelled_rows(model, arguments)
    with running(arguments) as run:
        announce(arguments, evaluation=sl.evaluate(model, source, n_jobs=arguments.jobs, **run))


def report(arguments: Namespace) -> None:
    path, options = arguments.output, arguments.storage_options
    check_destination(path, [arguments.model, *arguments.inputs])
    model = load_model(arguments.model, arguments)
    source = _labelled_rows(model, arguments) if arguments.inputs else None
    with running(arguments) as run:
        sl.write_report(model, path, source, storage_options=options, n_jobs=arguments.jobs, **run)
    name = storage.safe_name(path)
    announce(arguments, f"Wrote {name}.", {"output": name})


def _labelled_rows(model: Any, arguments: Namespace) -> Source:
    remembered = model.stats_.ledger.reading
    reading = {name: remembered[name] for name in (*ROWS, "date_order") if name in remembered}
    if arguments.holdout is None:
        reading.pop("group", None)
    reading |= given(arguments, ROWS, FILES)
    if "label" not in reading:
        raise InputError("Name the column of classes with --label.")
    source = sl.read(arguments.inputs, **reading, storage_options=arguments.storage_options)
    return source if arguments.holdout is None else source.split(arguments.holdout)[1]
