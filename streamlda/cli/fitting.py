"""`streamlda fit` and `streamlda merge`."""

import os
from argparse import Namespace
from dataclasses import replace
from functools import reduce
from typing import Any

import streamlda as sl
from streamlda import storage
from streamlda.cli.arguments import COLUMNS, ESTIMATOR, FEATURES, FILES, MODELS, ROWS, given
from streamlda.cli.context import announce, configured, load_model, running
from streamlda.engine.checkpoint import Checkpoint
from streamlda.errors import InputError
from streamlda.features.options import DEFAULT_BUCKETS, Features
from streamlda.sources.destinations import check_destination
from streamlda.sources.listing import format_by_name
from streamlda.sources.source import Source


def fit(arguments: Namespace) -> None:
    output, options = arguments.output, arguments.storage_options
    _check_destinations(arguments.inputs, output, arguments.report, arguments.checkpoint)
    if arguments.tune and (arguments.update or arguments.checkpoint):
        raise InputError("--tune reads every row twice, so it cannot --update or --checkpoint.")
    is_update = arguments.update and storage.exists(output, options)
    model, reading = _starting_point(arguments, output if is_update else arguments.like, is_update)
    train, test = _sources(arguments, reading)
    before = model.stats_.n_rows if is_update else 0
    checkpoint = Checkpoint(arguments.checkpoint, options, lasting=True)
    tuning = evaluation = None
    with running(arguments) as run:
        if arguments.tune:
            is_even = arguments.priors == "uniform" or arguments.class_weight == "balanced"
            scoring, folds = "balanced_accuracy" if is_even else "accuracy", arguments.folds or 5
            search = {
                "folds": folds,
                "grid": "default",
                "scoring": scoring,
                "n_jobs": arguments.jobs,
            }
            tuning = sl.cross_validate(model, train, **search, **run)
            model = tuning.best_model
        elif is_update or (arguments.update and arguments.model in (None, "lda", "qda", "sparse")):
            model.update(train, checkpoint=checkpoint, **run)
        else:
            model.fit(train, checkpoint=checkpoint, **run)
        model.set_params(n_jobs=None).save(output, storage_options=options)
        checkpoint.remove()
        run["n_jobs"] = arguments.jobs
        if test is not None:
            evaluation = sl.evaluate(model, test, **run)
        if arguments.report:
            rows = test or (train if train.rereadable else None)
            known = {"evaluation": evaluation, "tuning": tuning, "storage_options": options}
            sl.write_report(model, arguments.report, rows, **known, **run)
    added = model.stats_.n_rows - before
    lines = [f"Resumed from {storage.safe_name(arguments.checkpoint or '')}."] * bool(
        checkpoint.resumed
    )
    lines += [f"Added {added:,} new rows."] * is_update
    lines += ["The model left out the held-out rows that it is measured on."] * (test is not None)
    lines += [f"Wrote {storage.safe_name(path)}." for path in (output, arguments.report) if path]
    facts = {"output": storage.safe_name(output), "rows_added": added}
    summary = sl.summary(model, brief=True)
    announce(
        arguments, "\n".join(lines), facts, summary=summary, tuning=tuning, evaluation=evaluation
    )


def merge(arguments: Namespace) -> None:
    _check_destinations(arguments.inputs, arguments.output)

    def joined(total: Any, path: str) -> Any:
        part = sl.load(path, arguments.storage_options)
        try:
            return part if total is None else total.merge(part)
        except InputError as error:
            raise InputError(f"{storage.safe_name(path)}: {error}") from None

    merged = reduce(joined, arguments.inputs, None)
    merged.save(arguments.output, storage_options=arguments.storage_options)
    name = storage.safe_name(arguments.output)
    announce(arguments, f"Wrote {name}.", {"output": name}, summary=sl.summary(merged, brief=True))


def _check_destinations(inputs: list[str], *paths: str | None) -> None:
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


def _starting_point(
    arguments: Namespace, saved: str | None, is_update: bool
) -> tuple[Any, dict[str, Any]]:
    """Return the estimator, and the options of `read` that it remembers."""
    choices = given(arguments, FEATURES)
    if "hashed" in choices:
        choices["hashed"] = {name: n or DEFAULT_BUCKETS for name, n in choices["hashed"].items()}
    if saved is None:
        model = getattr(sl, MODELS[arguments.model or "lda"])(n_jobs=arguments.jobs)
        features = Features(**choices) if choices else None
        return configured(model, given(arguments, ESTIMATOR) | {"features": features}), {}
    model = load_model(saved, arguments)
    stats, name = model.stats_, storage.safe_name(saved)
    if arguments.model and MODELS[arguments.model] != type(model).__name__:
        raise InputError(
            f"{name} is a {type(model).__name__}, so --model cannot be {arguments.model}."
        )
    own = model.features or Features()
    if replace(own, **choices) != own:
        raise InputError(f"{name} was fitted with {own}. Its feature options cannot change.")
    reading = dict(stats.ledger.reading)
    if is_update:
        return model, reading
    shared = {"features": stats.features} | (
        {"basis": model.basis_} if hasattr(model, "basis_") else {}
    )
    return type(model)(**model.get_params(deep=False) | shared), reading | {"where": None}


def _sources(arguments: Namespace, remembered: dict[str, Any]) -> tuple[Source, Source | None]:
    """Return the rows to fit, and those held out."""
    reading = remembered | given(arguments, ROWS, COLUMNS, FILES)
    split = reading.pop("split", {})
    if "label" not in reading:
        raise InputError("Name the column of classes with --label.")
    source = sl.read(arguments.inputs, **reading, storage_options=arguments.storage_options)
    share = split.get("share") if arguments.holdout is None else arguments.holdout
    if share is None:
        return source, None
    if not source.rereadable:
        raise InputError(f"--holdout needs a second pass, and {source.name} can be read only once.")
    return source.split(share, split.get("seed", 0))
