"""`write_report`: one HTML file about a model, which needs no network."""

import base64
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from pathlib import PurePath
from typing import Any

import jinja2
import numpy as np

from streamlda import __version__, storage
from streamlda.analysis.cross_validation.search import CrossValidation
from streamlda.analysis.evaluation import Evaluation, evaluation_of, outcome_counter, require_model
from streamlda.analysis.summary import summary
from streamlda.engine.class_stats import ClassStats
from streamlda.engine.execution import Execution
from streamlda.engine.passes import run
from streamlda.engine.sampling import AlsoSampled
from streamlda.errors import InputError, listing, printable, warn
from streamlda.output.destinations import check_destination
from streamlda.output.tables import Section, Verbatim, cell_text
from streamlda.report import figures
from streamlda.report.figures import Picture
from streamlda.report.plot.canvas import NO_MATPLOTLIB, counted, has_matplotlib, short
from streamlda.report.plot.plot_data import ClassSampler, PlotData, optional_source
from streamlda.report.plot.quality import require_tuning
from streamlda.report.slider import Slider
from streamlda.sources.source import Source

_DATA = ("classes", "columns", "data")
_QUALITY = ("quality", "quality_by_class", "thresholds")
_MOST_MISTAKES = 10

# In characters: a cell that wraps, one that is cut, and a table that takes the page's width.
_LONG, _LONGEST, _HALF_PAGE = 28, 80, 66


def write_report(
    model: Any,
    path: storage.PathLike,
    X: Any = None,
    y: Any = None,
    *,
    evaluation: Evaluation | None = None,
    tuning: CrossValidation | None = None,
    positive: Any = None,
    threshold: float | str | Mapping[Any, float] | None = None,
    title: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    n_jobs: int | None = None,
    memory: int | str | None = None,
    progress: bool = False,
    client: Any = None,
) -> None:
    """Write one self-contained HTML file with a model's data, quality, plots and top features.

    Parameters
    ----------
    model : estimator
        Any fitted model.
    path : str or path
        A local path or an fsspec URL. The file appears whole or not at all.
    X, y : array, table or Source, optional
        Labelled rows. They are scored, and a sample of them is drawn and so becomes part of the
        file. Without them the report holds no rows.
    evaluation : Evaluation, optional
        The result of `evaluate`, to show in place of scoring X.
    tuning : CrossValidation, optional
        The result of `cross_validate`, to add its table and curve.
    positive, threshold : optional
        As for `evaluate`, when X is scored here.
    title : str, optional
        The heading of the page. By default it names the label and the file.
    storage_options : dict, optional
        Passed to fsspec for a URL.
    n_jobs, memory, progress, client : optional
        As for `evaluate`.

    Examples
    --------
    >>> import streamlda as sl
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> sl.write_report(sl.LDA().fit(X, y), "memory://iris.html", X, y, title="Iris")
    """
    require_model(model, "write_report")
    data, source = PlotData.of(model), optional_source(X, y)
    _check_results(data, evaluation, tuning)
    check_destination(path, [] if source is None else [source.name])
    execution = Execution(
        model.n_jobs if n_jobs is None else n_jobs, memory, progress, None, client
    )
    name, is_scored = _name(source), source is not None and evaluation is None
    if source is not None and is_scored:
        counter, shown = outcome_counter(model, positive, threshold)
        sampler = ClassSampler.of(data.predictor, data.palette.shown, source, execution)
        (outcomes, drawn), log = run(source, AlsoSampled.of(counter, sampler), execution)
        evaluation = evaluation_of(model, source, counter, outcomes, log, shown)
        data = replace(data, sample=sampler.sample(drawn))
    elif source is not None:
        data = data.with_rows(source, execution)
    if not has_matplotlib():
        warn(f"The report has no plots. {NO_MATPLOTLIB}")
    described = summary(model, evaluation)
    page = _render(
        data=data,
        title=_title(data, name) if title is None else title,
        evaluation=evaluation,
        tuning=tuning,
        scored_name=(name or "the data given") if is_scored else None,
        is_like_training=evaluation is not None and _has_training_counts(data.stats, evaluation),
        advice=described.advice,
        parts=_parts(data, described.sections(), evaluation, tuning),
        slider=Slider.of(data),
    )
    with storage.replacing(path, storage_options) as file:
        file.write(page.encode())


def _name(source: Source | None) -> str | None:
    """Return the name of a file without its folders. Rows in memory have none."""
    if source is None or not source.is_from_files:
        return None
    path = PurePath(source.name)
    return "/".join(path.parts[-2:]) if "*" in path.name else path.name


def _title(data: PlotData, name: str | None) -> str:
    subject = " in ".join(str(part) for part in (data.stats.reading.get("label"), name) if part)
    return f"{subject}: {data.model.name}" if subject else f"{data.model.name} report"


def _check_results(data: PlotData, evaluation: object, tuning: object) -> None:
    if tuning is not None:
        require_tuning(tuning)
    if evaluation is None:
        return
    if not isinstance(evaluation, Evaluation):
        raise InputError(f"evaluation must come from evaluate, not be {type(evaluation).__name__}.")
    if evaluation.classes.tolist() != data.palette.labels:
        raise InputError(
            f"The evaluation is of a model with the classes {listing(evaluation.classes)}, but "
            f"this one has {listing(data.palette.labels)}. Evaluate this model."
        )


def _has_training_counts(stats: ClassStats, evaluation: Evaluation) -> bool:
    return any(np.allclose(evaluation.support, c, 1e-9) for c in (stats.counts, stats.moments.rows))


@dataclass(frozen=True)
class Part:
    """The pictures and tables under one heading of the page."""

    pictures: list[Picture]
    tables: list[Section]

    @classmethod
    def of(cls, pictures: Iterable[Picture], tables: Iterable[Section] = ()) -> "Part":
        return cls(list(pictures) if has_matplotlib() else [], [t for t in tables if t.rows])

    def __bool__(self) -> bool:
        return bool(self.pictures or self.tables)


def _parts(
    data: PlotData,
    sections: Iterable[Section],
    evaluation: Evaluation | None,
    tuning: CrossValidation | None,
) -> dict[str, Part | None]:
    """Share out the summary's tables. Those that no other part takes go under the model."""
    tables = {section.key: section for section in sections}

    def taken(*keys: str) -> list[Section]:
        return [tables.pop(key) for key in keys if key in tables]

    taken("advice", "commonest_mistakes", *["confusion"] * has_matplotlib())
    ranked = [row[0] for row in tables["top_columns"].rows] if "top_columns" in tables else []
    features = taken("top_columns", "top_features")
    if data.basis is not None and not features:
        features = _input_ranking(data)
    quality = None
    if evaluation is not None:
        found = [*taken(*_QUALITY, "confusion"), evaluation.mistakes(_MOST_MISTAKES)]
        quality = Part.of(figures.of_quality(evaluation), found)
    return {
        "separation": Part.of(figures.of_separation(data, evaluation)),
        "quality": quality,
        "effects": Part.of(figures.of_effects(data, evaluation, ranked)),
        "tuning": Part.of(figures.of_tuning(tuning), tuning.sections()) if tuning else None,
        "features": Part.of(figures.of_directions(data), features),
        "data": Part.of((), taken(*_DATA)),
        "model": Part.of((), tables.values()),
    }


def _input_ranking(data: PlotData) -> list[Section]:
    """The statistics of a model with a basis say nothing of its input, so rank that by the rows."""
    if not data.knows_features:
        return []
    scores = data.fisher_scores
    columns = {"feature": data.names, "Fisher score": scores}
    remark = "Between-class over within-class scatter of each feature alone, in the sample."
    return [Section.of("Top features", columns, order=np.argsort(-scores), note=remark)]


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("streamlda.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":")}
    templates.filters |= {
        "cell": _cell,
        "counted": counted,
        "percent": _percent,
        "printable": printable,
        "short": short,
    }
    templates.tests |= {"wide": _is_wide, "long": lambda text: len(text) > _LONG}
    return templates


def _render(**values: object) -> str:
    style, script = (
        files("streamlda.report").joinpath("templates", name).read_text("utf-8")
        for name in ("page.css", "slider.js")
    )
    return (
        _templates()
        .get_template("page.html")
        .render(
            values,
            style=style,
            script=script,
            script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            no_matplotlib=None if has_matplotlib() else NO_MATPLOTLIB,
            version=__version__,
        )
    )


def _percent(share: float) -> str:
    """Return a percentage that shows 100% only when nothing is wrong."""
    return f"{min(share, 0.9999):.2%}" if 0.999 < share < 1 else f"{share:.1%}"


def _cell(value: object) -> str:
    is_name = value and isinstance(value, str) and not isinstance(value, Verbatim)
    return short(value, _LONGEST) if is_name else cell_text(value)


def _is_wide(table: Section) -> bool:
    """Whether a table needs more than half the page, once its headings and long cells wrap."""
    words = [max(heading.split(), key=len, default="") for heading in table.columns]
    columns = zip(*[words] * bool(words), *table.rows, strict=True)
    widths = (min(max(len(cell_text(value)) for value in column), _LONG) for column in columns)
    return sum(width + 2 for width in widths) > _HALF_PAGE
