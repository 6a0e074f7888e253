"""`streamlda fit` and `streamlda merge`."""

import json
import re
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, cast

import streamlda as sl
from streamlda import storage
from streamlda.cli.arguments import COLUMNS, ESTIMATOR, FEATURES, FILES, KINDS, ROWS, TUNING, given
from streamlda.cli.context import (
    announce,
    as_json,
    check_destinations,
    configured,
    load_model,
    running,
)
from streamlda.cli.show import check_report_name, describe, evaluate_holdout, labelled_source
from streamlda.engine.checkpoint import Checkpoint
from streamlda.engine.execution import keep_heaps_small, release_freed_memory
from streamlda.errors import InputError, quoted, warn
from streamlda.features.options import DEFAULT_BUCKETS, Features
from streamlda.models.framework.discriminant import Discriminant
from streamlda.models.registry import core_class, load_core
from streamlda.output.locking import SavedFile, taking_turns
from streamlda.sources.incremental.updates import finished_rows
from streamlda.sources.scan import Use
from streamlda.sources.source import Source
from streamlda.sources.text.options import REMEMBERED
from streamlda.stats.spelling import spell


def fit(arguments: Namespace) -> None:
    labels = list(dict.fromkeys(arguments.labels or [None]))
    arguments.label = labels[0]
    if len(labels) > 1:
        return _fit_each(arguments, labels)
    output, options = arguments.output, arguments.storage_options
    inputs = [*arguments.inputs, *filter(None, [arguments.like])]
    check_destinations(inputs, output, arguments.report, arguments.checkpoint)
    check_report_name(arguments.report)
    if arguments.tune and (arguments.update or arguments.checkpoint):
        raise InputError("--tune reads every row twice, so it cannot --update or --checkpoint.")
    if not arguments.update:
        return _fit(arguments, lambda: None)
    with taking_turns(output):
        _fit(arguments, partial(SavedFile.at(output, options).require_unchanged, output, options))


def _fit(arguments: Namespace, before_saving: Callable[[], None]) -> None:
    output, options = arguments.output, arguments.storage_options
    is_update = arguments.update and storage.exists(output, options)
    model, reading = _starting_point(arguments, output if is_update else arguments.like, is_update)
    train, test = _sources(arguments, reading, is_update)
    before = model.stats_.n_rows if is_update else 0
    checkpoint = Checkpoint(arguments.checkpoint, options, lasting=True)
    tuning = evaluation = None
    if model.needs_rows(train):
        # Its stages leave holes of different sizes, and spend little of their time on fresh pages.
        keep_heaps_small()
    with running(arguments) as run:
        if arguments.tune:
            tuning = sl.cross_validate(model, train, **_search(arguments, model), **run)
            model = tuning.best_model
        elif arguments.update:
            model.update(train, checkpoint=checkpoint, **run)
        else:
            model.fit(train, checkpoint=checkpoint, **run)
        release_freed_memory()
        before_saving()
        model.set_params(n_jobs=None).save(output, storage_options=options)
        checkpoint.remove()
        run |= {"n_jobs": arguments.jobs, "positive": arguments.positive}
        try:
            if arguments.update and (test is not None or arguments.report):
                labels = [spell(label) for label in model.stats_.classes.tolist()]
                train, test = finished_rows(train, labels), test and finished_rows(test, labels)
            if test is not None:
                evaluation = evaluate_holdout(model, test, run)
            if arguments.report:
                rows = test or (train if train.rereadable else None)
                known = {"evaluation": evaluation, "tuning": tuning, "storage_options": options}
                sl.write_report(model, arguments.report, rows, **known, **run)
        except InputError as error:
            raise InputError(
                f"{error} The model is saved in {storage.safe_name(output)}."
            ) from None
    added = model.stats_.n_rows - before
    lines = (
        [f"Resumed from {storage.safe_name(arguments.checkpoint)}."] if checkpoint.resumed else []
    )
    lines += [f"Added {added:,} new rows."] * is_update
    lines += [f"Wrote {storage.safe_name(path)}." for path in (output, arguments.report) if path]
    facts = {"output": storage.safe_name(output), "rows_added": added}
    summary = describe(model, arguments, brief=True)
    announce(
        arguments, "\n".join(lines), facts, summary=summary, tuning=tuning, evaluation=evaluation
    )


def _fit_each(arguments: Namespace, labels: list[str]) -> None:
    for name in ("tune", "update", "checkpoint", "report"):
        if getattr(arguments, name):
            raise InputError(f"--{name} takes one --label. Run the command for each label.")
    outputs = {label: _output_for(label, arguments.output) for label in labels}
    if len({output.casefold() for output in outputs.values()}) < len(outputs):
        outputs = {
            label: _output_for(str(at), arguments.output) for at, label in enumerate(labels, 1)
        }
    check_destinations([*arguments.inputs, *filter(None, [arguments.like])], *outputs.values())
    template, reading = _starting_point(arguments, arguments.like, is_update=False)
    train, test = _sources(arguments, reading, is_update=False)
    found: dict[str, dict[str, Any]] = {}
    with running(arguments) as run:
        models = sl.fit_each(template, train, labels=labels, **run)
        for label, output in outputs.items():
            model = models[label].set_params(n_jobs=None)
            model.save(output, storage_options=arguments.storage_options)
            found[label] = {"summary": describe(model, arguments, brief=True)}
        run |= {"n_jobs": arguments.jobs, "positive": arguments.positive}
        for label in labels if test is not None else ():
            rows = cast(Source, test).with_label(label, labels)
            found[label]["evaluation"] = evaluate_holdout(models[label], rows, run)
    names = {label: storage.safe_name(output) for label, output in outputs.items()}
    if arguments.json:
        each = {label: as_json({"output": names[label]}, found[label]) for label in labels}
        return print(json.dumps(each, indent=2))
    for label in labels:
        announce(arguments, f"Wrote {names[label]}, for {quoted(label)}.\n", **found[label])


def _output_for(label: str, output: str) -> str:
    """Return model-status_500.npz for "status >= 500" and model.npz."""
    name = "_".join(re.findall(r"\w+", label))[:60]
    return re.sub(r"(\.\w+)?$", lambda ending: f"-{name}{ending[0]}", output, count=1)


def merge(arguments: Namespace) -> None:
    # The shells of Windows leave wildcards to the program.
    paths = [path for pattern in arguments.inputs for path in storage.matches(pattern)]
    check_destinations(paths, arguments.output)

    def joined(total: Any, path: str) -> Any:
        part = load_core(path, arguments.storage_options)
        try:
            return part if total is None else total.merge(part)
        except InputError as error:
            raise InputError(f"{storage.safe_name(path)}: {error}") from None

    merged = reduce(joined, paths, None)
    merged.save(arguments.output, storage_options=arguments.storage_options)
    name = storage.safe_name(arguments.output)
    summary = describe(merged, arguments, brief=True)
    announce(arguments, f"Wrote {name}.", {"output": name}, summary=summary)


def _search(arguments: Namespace, model: Discriminant) -> dict[str, Any]:
    """Return the options of `cross_validate` for --tune."""
    if not sl.default_grid(model):
        warn("The options leave --tune nothing to choose, so it only measures this one setting.")
    is_even = str(model.priors) == "uniform" or model.class_weight == "balanced"
    scoring = "balanced_accuracy" if is_even else "accuracy"
    search = {"grid": "default", "scoring": scoring, "n_jobs": arguments.jobs}
    return search | given(arguments, TUNING)


def _starting_point(
    arguments: Namespace, saved: str | None, is_update: bool
) -> tuple[Discriminant, dict[str, Any]]:
    """Return the model, and the options of `read` that it remembers."""
    choices = given(arguments, FEATURES)
    if "hashed" in choices:
        choices["hashed"] = {
            name: DEFAULT_BUCKETS if n is None else n for name, n in choices["hashed"]
        }
    if saved is None:
        model = core_class(KINDS[arguments.model or "lda"])(n_jobs=arguments.jobs)
        features = Features(**choices) if choices else None
        return configured(model, given(arguments, ESTIMATOR) | {"features": features}), {}
    model = load_model(saved, arguments)
    stats, name = model.stats_, storage.safe_name(saved)
    if arguments.model and KINDS[arguments.model] != model.kind:
        raise InputError(f"{name} is a {model.kind}, so --model cannot be {arguments.model}.")
    own = model.features or Features()
    if replace(own, **choices) != own:
        raise InputError(f"{name} was fitted with {own}. Its feature options cannot change.")
    reading = stats.reading
    if is_update:
        return model, reading
    return model.for_shard(), reading | {"where": None}


def _sources(
    arguments: Namespace, remembered: dict[str, Any], is_update: bool
) -> tuple[Source, Source | None]:
    """Return the rows to fit, and those held out."""
    # How the files were written is not forced on new ones: `Use.reading` yields to what they show.
    reading = {
        name: value for name, value in remembered.items() if name not in (*REMEMBERED, "units")
    }
    reading |= given(arguments, ROWS, COLUMNS, FILES)
    split = reading.pop("split", {})
    share = split.get("share") if arguments.holdout is None else arguments.holdout
    if is_update and share != split.get("share"):
        was = f"--holdout {split['share']}" if split else "no --holdout"
        raise InputError(f"The model was fitted with {was}, which --update cannot change.")
    source = labelled_source(arguments, reading).prepared(Use(reading=remembered))
    if share is None:
        return source, None
    if not source.rereadable:
        raise InputError(f"--holdout needs a second pass, and {source.name} can be read only once.")
    return source.split(share, split.get("seed", 0))
