"""What the commands share: the cluster, the saved model, checks on outputs, and printing."""

import json
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from streamlda import storage
from streamlda.cli.arguments import ESTIMATOR, given
from streamlda.engine.class_stats import ClassStats
from streamlda.engine.execution import SMALLEST_BATCH, TIGHT, Execution, keep_heaps_small
from streamlda.errors import InputError, require_extra
from streamlda.models.framework.discriminant import Discriminant
from streamlda.models.registry import load_core
from streamlda.output.destinations import check_destination
from streamlda.sources.formats.registry import format_by_name
from streamlda.sources.partitions import BATCH_COPIES

CONNECT_SECONDS = 10


@contextmanager
def running(arguments: Namespace) -> Iterator[dict[str, Any]]:
    """Yield the `memory`, `progress` and `client` options of a pass."""
    if Execution(memory=arguments.memory).limit < TIGHT:
        keep_heaps_small()
    progress = sys.stderr.isatty() if arguments.progress is None else arguments.progress
    options = {"memory": arguments.memory, "progress": progress, "client": None}
    if arguments.scheduler is None:
        yield options
        return
    distributed = require_extra("distributed", "distributed", "--scheduler needs Dask's client")
    with _without_logging():
        try:
            client = distributed.Client(
                arguments.scheduler, timeout=CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError) as error:
            name, cause = storage.safe_name(arguments.scheduler), storage.safe_cause(error, "")
            raise InputError(f"No Dask scheduler answers at {name}: {cause}.") from None
        with client:
            yield options | {"client": client}


@contextmanager
def _without_logging() -> Iterator[None]:
    """Dask and asyncio would log tracebacks of what becomes one clear error here."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


def load_model(path: str, arguments: Namespace) -> Discriminant:
    """Return a saved model, with the priors, costs and threads of this command."""
    model = load_core(path, arguments.storage_options)
    if isinstance(model, ClassStats):
        raise InputError(
            f"{storage.safe_name(path)} holds statistics, not a model. "
            "Make one in Python with LDA().fit_stats(...)."
        )
    return configured(model, given(arguments, ESTIMATOR) | {"n_jobs": arguments.jobs})


def applied_model(arguments: Namespace) -> Discriminant:
    """Return the model that a command applies to rows, and take its size out of --memory."""
    if arguments.memory is not None:
        with storage.opening(arguments.model, arguments.storage_options) as file:
            # A model's arrays are held as saved, and again in the form that scores rows.
            size = 2 * file.seek(0, os.SEEK_END)
        execution = Execution(memory=arguments.memory)
        name = storage.safe_name(arguments.model)
        execution.require(size + BATCH_COPIES * SMALLEST_BATCH, f"The model in {name}")
        arguments.memory = execution.limit - size
    return load_model(arguments.model, arguments)


def configured(model: Discriminant, options: Mapping[str, Any]) -> Discriminant:
    if foreign := [name for name in options if name not in model.get_params()]:
        flag = foreign[0].replace("_", "-")
        raise InputError(f"--{flag} is not an option of {model.kind}. See --model.")
    return model.set_params(**options)


def check_destinations(inputs: list[str], *paths: str | None) -> None:
    """Refuse to write a model, a checkpoint or a report over an input, data or one another."""
    named = [path for path in paths if path is not None]
    for path in named:
        check_destination(path, inputs)
        if path == "-" or format_by_name(path):
            raise InputError(
                f"{storage.safe_name(path)} is a name for data. Use .npz for a model or a "
                "checkpoint, and .html for a report."
            )
    if len({os.path.realpath(path) for path in named}) < len(named):
        raise InputError("The model, the report and the checkpoint each need a file of their own.")


def announce(arguments: Namespace, closing: str = "", facts: Any = None, **results: Any) -> None:
    """Print results as tables with a closing line, or as one JSON object with `facts`."""
    found = {name: result for name, result in results.items() if result is not None}
    if not arguments.json:
        print("\n\n".join(filter(None, [*map(str, found.values()), closing])))
        return
    print(json.dumps(as_json(facts or {}, found), indent=2))


def as_json(facts: dict[str, Any], results: dict[str, Any]) -> dict[str, Any]:
    """Return the first result's fields at the top level, and the others under their names."""
    parts = [(name, result.to_json()) for name, result in results.items()]
    return (parts[0][1] if parts else {}) | dict(parts[1:]) | facts
