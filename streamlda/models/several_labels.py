"""`fit_each`: one model for each of several labels."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamlda.engine.execution import Execution
from streamlda.engine.several_labels import collect_each
from streamlda.errors import InputError, quoted
from streamlda.features.options import as_features
from streamlda.models.framework.discriminant import Discriminant
from streamlda.rows.arrow_columns import whole
from streamlda.rows.batch import Batch, Skip
from streamlda.rows.origin import RowOrigin
from streamlda.rows.targets import LabelColumn
from streamlda.sources.arrays import as_vector
from streamlda.sources.formats.arrow_tables import as_frame, is_instance, rows_of
from streamlda.sources.formats.cubes import is_cube, is_matrix
from streamlda.sources.read import as_source
from streamlda.sources.source import Source

if TYPE_CHECKING:
    from distributed import Client

M = TypeVar("M", bound=Discriminant)


def fit_each(
    model: M,
    X: Any,
    Y: Any = None,
    sample_weight: Any = None,
    *,
    labels: Sequence[str] | None = None,
    memory: int | str | None = None,
    progress: bool = False,
    client: "Client | None" = None,
) -> dict[Hashable, M]:
    """Fit a copy of a model to each of several labels, reading the rows once.

    Each copy equals a fit to that label alone. A row that lacks a label is skipped for that label
    only. A model that needs more than one pass, such as `FlexibleLDA`, is fitted to each in turn.

    Parameters
    ----------
    model : estimator
        Gives the parameters. It is not changed.
    X : Source, array or table
        The rows, as in `fit`.
    Y : array of shape (n, labels), table or dict, optional
        A column for each label, beside an array or a table in memory. NaN, None and masked values
        mean no label.
    sample_weight : array or str, optional
        As in `fit`.
    labels : list of str, optional
        In place of Y, columns of X or comparisons such as "delay > 15". No model takes a column
        of any label as a feature.
    memory, progress, client
        As in `fit`.

    Returns
    -------
    dict
        The fitted models, by the label's name or else its position.

    Examples
    --------
    >>> from streamlda import LDA
    >>> X = [[0.0], [1.0], [2.0], [7.0], [8.0], [9.0]]
    >>> models = fit_each(LDA(), X, [[0, 5], [0, 5], [0, 6], [1, 6], [1, 6], [1, 6]])
    >>> models[1].means_.tolist()
    [[0.5], [6.5]]
    """
    if not isinstance(model, Discriminant):
        raise InputError(f"fit_each takes a model such as LDA(), not a {type(model).__name__}.")
    if (Y is None) == (labels is None):
        raise InputError("Give fit_each either Y, with a column for each label, or labels=[...].")

    if labels is None:
        together, apart = _beside(X, Y, sample_weight)
    else:
        together, apart = _named(as_source(X, None, sample_weight), labels)
    models = {name: model.unfitted() for name in apart}
    features, first = as_features(model.features), next(iter(apart.values()))
    if model.needs_rows(first) or features.needs_sample or features.takes_every_word:
        if not together.rereadable:
            raise InputError(
                f"{together.name} can be read only once, but with these options each label takes "
                "passes of its own. Save it to a file."
            )
        for name, source in apart.items():
            with _naming(name):
                models[name].fit(source, memory=memory, progress=progress, client=client)
        return models
    execution = Execution(model.n_jobs, memory, progress, None, client)
    statistics = collect_each(together, list(apart.values()), model.keeps(), features, execution)
    for name, own in models.items():
        with _naming(name):
            own.fit_stats(next(statistics))
    return models


@contextmanager
def _naming(label: Hashable) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (f"Label {quoted(label)}: {error}",)
        raise


def _named(source: Source, labels: Sequence[str]) -> tuple[Source, dict[Hashable, Source]]:
    """Return the source with all its labels, and with each alone."""
    names = tuple(dict.fromkeys([labels] if isinstance(labels, str) else map(str, labels)))
    if not names:
        raise InputError("labels must name at least one column.")
    return source.with_labels(names), {name: source.with_label(name, names) for name in names}


def _beside(X: Any, Y: Any, sample_weight: Any) -> tuple[Source, dict[Hashable, Source]]:
    """Like `_named`, for labels that are given apart from the rows."""
    if is_instance(X, "dask.dataframe", "DataFrame"):
        raise InputError("Put the labels in the Dask frame, and name them with labels=[...].")
    if is_instance(Y, "xarray", "Dataset") or (is_cube(X) and not is_matrix(X, {"Y": Y})):
        raise InputError(
            "Make the labels coordinates of the cube, as with assign_coords, and name them with "
            "labels=[...]."
        )
    if not (columns := _label_columns(Y)):
        raise InputError("Y has no columns.")
    X = X.data if is_cube(X) else X
    apart = {name: _with_label(X, column, sample_weight) for name, column in columns.items()}
    return as_source(X, None, sample_weight).map(partial(_attach, [*columns.values()])), apart


def _label_columns(Y: Any) -> dict[Hashable, LabelColumn]:
    if (frame := as_frame(Y)) is not None:
        table = rows_of(frame, 0, len(frame), RowOrigin("Y"))
        names = Y.columns if is_instance(Y, "pandas", "DataFrame") else table.column_names
        pairs = zip(names, table.columns, strict=True)
        return {name: LabelColumn.of(whole(column)) for name, column in pairs}
    if isinstance(Y, Mapping):
        return {name: _label_column(own, f"Y[{quoted(name)}]") for name, own in Y.items()}
    # In one array, a list's numbers and NaN would become text beside a column of text.
    matrix = np.array(Y, object) if isinstance(Y, list | tuple) else np.asanyarray(Y)
    if matrix.ndim != 2:
        raise InputError(f"Y must have a column for each label, but its shape is {matrix.shape}.")
    columns = matrix.T.tolist() if isinstance(Y, list | tuple) else matrix.T.copy()
    return {at: _label_column(own, "Y") for at, own in enumerate(columns)}


def _label_column(values: Any, name: str) -> LabelColumn:
    if isinstance(values, np.ma.MaskedArray):
        return LabelColumn.of(pa.array(values))
    vector = as_vector(values, name)
    is_arrow = isinstance(vector, pa.Array | pa.ChunkedArray)
    return LabelColumn.of(whole(vector) if is_arrow else np.asarray(vector[:]))


def _with_label(X: Any, label: LabelColumn, sample_weight: Any) -> Source:
    if label.missing is None or as_frame(X) is not None:
        return as_source(X, label.values, sample_weight)
    # An array must have a label in every row, so those that lack one borrow one until they go.
    rows = np.where(label.missing, label.missing.argmin(), np.arange(len(label.missing)))
    source = as_source(X, label.take(rows).values, sample_weight)
    return source.map(partial(_only_labelled, ~label.missing))


def _only_labelled(has_label: NDArray[np.bool_], batch: Batch) -> Batch:
    return batch.where(has_label[batch.origin.positions(len(batch))], Skip.NO_LABEL)


def _attach(columns: list[LabelColumn], batch: Batch) -> Batch:
    rows = batch.origin.positions(len(batch))
    return replace(batch, labels=tuple(column.take(rows) for column in columns))
