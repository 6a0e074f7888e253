"""What the commands that read labelled rows or describe a model share."""

from argparse import Namespace
from typing import Any

import streamlda as sl
from streamlda import storage
from streamlda.analysis.evaluation import Evaluation
from streamlda.analysis.summary import Summary
from streamlda.analysis.tables import ROWS
from streamlda.errors import InputError, warn
from streamlda.sources.source import Source


def labelled_source(arguments: Namespace, reading: dict[str, Any]) -> Source:
    if "label" not in reading:
        raise InputError("Name the column of classes with --label.")
    reading = reading | {"weight": reading.get("weight") or None}
    return sl.read(arguments.inputs, **reading, storage_options=arguments.storage_options)


def evaluate_holdout(model: Any, test: Source, run: dict[str, Any]) -> Evaluation:
    """Measure a model on one side of a split, and warn unless the fit left out just those rows."""
    evaluation = sl.evaluate(model, test, **run)
    if not evaluation.is_held_out_from(model.stats_):
        warn(
            f"The fit held out {model.stats_.tally.skipped.get('held out', 0):,} rows, but this "
            f"holdout has {evaluation.n_rows:,}. If the model was fitted on some of them, new rows "
            "are likely to score lower."
        )
    return evaluation


def describe(model: Any, arguments: Namespace, brief: bool = False) -> Summary:
    """Return the summary, whose tables are cut short only for a person to read."""
    is_whole = arguments.json or getattr(arguments, "all", False)
    return sl.summary(model, brief=brief, limit=None if is_whole else ROWS)


def check_report_name(path: str | None) -> None:
    if path is not None and path.lower().endswith(".npz"):
        raise InputError(
            f"{storage.safe_name(path)} is a name for a model. Use .html for a report."
        )
