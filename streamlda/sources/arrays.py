"""Features and labels given side by side: arrays, sparse matrices and stored arrays."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa
from scipy import sparse

from streamlda.errors import InputError
from streamlda.rows.arrow_columns import whole
from streamlda.rows.batch import Batch, ReadLog
from streamlda.rows.origin import RowOrigin
from streamlda.rows.receipt import Receipt
from streamlda.rows.targets import check_weights, code_labels
from streamlda.sources.dask_signature import dask_signature
from streamlda.sources.formats.anndata import AnnDataMatrix, is_backed_sparse
from streamlda.sources.formats.arrow_tables import is_instance, rows_of
from streamlda.sources.formats.hdf5 import Hdf5Array
from streamlda.sources.formats.stored import Sequential, StoredArray, packing_warnings, row_ranges
from streamlda.sources.formats.zarr import ZarrArray
from streamlda.sources.partitions import Partition, Plan, batch_rows
from streamlda.sources.scan import Use
from streamlda.sources.source import SMALL_BYTES, Source

_ARROW_VECTORS = (pa.Array, pa.ChunkedArray)


@runtime_checkable
class _ArrayLike(Protocol):
    def __array__(self) -> np.ndarray: ...


def is_dask_array(value: object) -> bool:
    is_plain = value is None or type(value) is np.ndarray
    return not is_plain and is_instance(value, "dask.array", "Array")


def _stored(values: Any, name: str) -> Any:
    """Return an array that is read by ranges, or None for one in memory."""
    if is_instance(values, "zarr", "Array"):
        return ZarrArray(values)
    if is_instance(values, "h5py", "Dataset"):
        return Hdf5Array(values, partial(nullcontext, values))
    if is_backed_sparse(values):
        return AnnDataMatrix(partial(nullcontext, values), name)
    return values if isinstance(values, StoredArray) or is_dask_array(values) else None


def unmasked(values: Any, name: str) -> np.ndarray:
    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        raise InputError(f"{name} has masked values. Fill them, or pass a table with nulls.")
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"{name} has rows of different lengths.") from None


def as_matrix(X: Any) -> Any:
    """Return X as a NumPy, CSR, Dask or stored array."""
    if type(X) is np.ndarray:
        return X
    if sparse.issparse(X) and X.ndim == 2:
        if X.dtype.kind == "c":
            raise InputError("X: Complex data not supported.")
        return canonical_rows(X)
    if is_instance(X, "xarray", "DataTree"):
        raise InputError('X cannot be a DataTree. Pass one node, as tree["name"].to_dataset().')
    if is_instance(X, "anndata", "Raw"):
        raise InputError("X cannot be a Raw, which has no obs. Pass adata.raw.to_adata().")
    if isinstance(X, dict):
        raise InputError(
            "X cannot be a dict. Score one row with predict_one or predict_proba_one, or make a "
            "data frame of the columns."
        )
    stored = _stored(X, "X")
    if stored is None and not (
        X is None or sparse.issparse(X) or np.isscalar(X) or isinstance(X, Sequence | _ArrayLike)
    ):
        raise InputError(
            f"X cannot be a {type(X).__name__}. Pass an array, a data frame, a path or an Arrow "
            "stream, or give partial_fit one batch of rows at a time."
        )
    return unmasked(X, "X") if stored is None else stored


def as_vector(values: Any, name: str, count: int = 0) -> Any:
    """Return a NumPy, Arrow, Dask or stored vector. One weight stands for each of `count` rows'."""
    if values is None or isinstance(values, _ARROW_VECTORS):
        return values
    if name == "sample_weight" and np.isscalar(values) and not isinstance(values, str):
        return np.full(count, values)
    if type(values) is not np.ndarray:
        if is_instance(values, "dask.dataframe", "Series"):
            values = values.to_dask_array(lengths=True)
        if is_instance(values, "polars", "Series"):
            return values.to_arrow()
        if is_instance(values, "pandas", "Series") and not isinstance(values.dtype, np.dtype):
            return pa.array(values)
        if sparse.issparse(values):
            raise InputError(f"{name} must be one value for each row, not a sparse matrix.")
        stored = _stored(values, name)
        if (
            stored is None
            and isinstance(values, list)
            and any(isinstance(v, str) for v in values[:1000])
        ):
            # NumPy would turn a NaN among strings into the class "nan".
            is_text = all(isinstance(value, str) for value in values)
            values = np.array(values, dtype=str if is_text else object)
        values = unmasked(values, name) if stored is None else stored
    if len(values.shape) == 2 and values.shape[1] == 1 and name == "y":
        values = values[:, 0] if is_dask_array(values) else values[:][:, 0]
    if len(values.shape) != 1:
        advice = " For several labels, use fit_each." * (name == "y" and len(values.shape) == 2)
        raise InputError(
            f"{name} should be a 1d array of one value a row, but has shape {values.shape}.{advice}"
        )
    return values


def _is_held(values: Any) -> bool:
    return values is None or type(values) is np.ndarray or not isinstance(values, StoredArray)


def _rows(values: Any, start: int, stop: int) -> Any:
    if values is None or (start == 0 and stop >= _length(values) and _is_held(values)):
        return values
    return values[start:stop]


def _length(values: Any) -> int:
    return len(values) if isinstance(values, _ARROW_VECTORS) else values.shape[0]


def canonical_rows(X: Any) -> Any:
    """Return a sparse matrix as CSR with no entry repeated, leaving the caller's as it is."""
    X = sparse.csr_array(X)
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def numeric_block(X: Any) -> Any:
    """Return a block of an array in a type that the kernels take."""
    if type(X) is not np.ndarray:
        if sparse.issparse(X):
            return X if X.dtype.kind == "f" else X.astype(float)
        X = unmasked(X, "X")
    if X.dtype.kind == "c":
        raise InputError("X: Complex data not supported.")
    if X.dtype.kind in "biuf" and X.dtype.isnative and X.dtype.itemsize <= 8:
        return X
    try:
        return X.astype(float)
    except ValueError as error:
        raise InputError(
            f"X: {error}. For text columns, pass a table such as a DataFrame."
        ) from None


@dataclass(frozen=True)
class ArrayRows:
    """Rows `start` to `stop`. Each of `arrays` is either whole and stored, or just those rows."""

    arrays: tuple[Any, Any, Any, Any]
    name: str
    start: int
    stop: int
    step: int
    log: ReadLog

    def batches(self) -> Iterator[Batch]:
        held = [a if _is_held(a) else a[self.start : self.stop] for a in self.arrays]
        if not _is_held(self.arrays[0]) and sparse.issparse(held[0]):
            held[0] = canonical_rows(held[0])
        count = _length(held[0])
        for at in range(0, count, self.step):
            X, y, weights, groups = (_rows(a, at, at + self.step) for a in held)
            batch = _batch(X, y, weights, groups, RowOrigin(self.name, self.start + at))
            yield batch if at else batch.logged(self.log)


def _batch(X: Any, y: Any, weights: Any, groups: Any, origin: RowOrigin) -> Batch:
    return Batch(
        numeric_block(X),
        None if y is None else code_labels(y, RowOrigin("y", origin.rows)),
        None
        if weights is None
        else check_weights(weights, RowOrigin("sample_weight", origin.rows)),
        origin,
        groups=None if groups is None else _as_arrow(groups),
    )


def _as_arrow(values: Any) -> pa.Array:
    return pa.array(values, from_pandas=True) if isinstance(values, np.ndarray) else whole(values)


@dataclass(frozen=True, repr=False)
class ArraySource(Source):
    X: Any
    y: Any = None
    weights: Any = None
    groups: Any = None
    name: str = "X"
    receipt: Callable[[], Receipt] | None = None

    @property
    def is_sparse(self) -> bool:
        if type(self.X) is np.ndarray:
            return False
        return bool(sparse.issparse(self.X)) if _is_held(self.X) else self.X.nnz is not None

    @property
    def is_from_files(self) -> bool:
        return self.receipt is not None

    @property
    def has_labels(self) -> bool:
        return self.y is not None

    @property
    def n_rows(self) -> int | None:
        return int(self.X.shape[0])

    @property
    def n_features(self) -> int:
        return int(self.X.shape[1])

    @property
    def _row_bytes(self) -> int:
        if self.is_sparse:
            return int(12 * self.X.nnz // max(self.X.shape[0], 1) + 8)
        return self.n_features * max(int(self.X.dtype.itemsize), 4)

    @property
    def size(self) -> int | None:
        return int(self.X.shape[0]) * self._row_bytes

    @property
    def _arrays(self) -> tuple[Any, Any, Any, Any]:
        return self.X, self.y, self.weights, self.groups

    @property
    def is_small(self) -> bool:
        if not all(map(_is_held, self._arrays)):
            return False
        return bool(self.X.shape[0] * (self._row_bytes + 64) <= SMALL_BYTES)

    def warnings(self) -> tuple[str, ...]:
        found = [text for a in self._arrays if not _is_held(a) for text in a.warnings()]
        for name, given in (("X", self.X), ("y", self.y)):
            if type(given) is ZarrArray:
                found += packing_warnings(given.array, name)
        return tuple(found)

    def only_batch(self) -> Batch:
        return _batch(*self._arrays, RowOrigin(self.name))

    def prepared(self, use: Use) -> "ArraySource":
        source = self
        if use.features.is_first_edition and type(self.X) is ZarrArray:
            # The first release unpacked an open array too, so its models expect that.
            source = replace(self, X=self.X.unpacked())
        return source if use.labelled or self.y is None else replace(source, y=None, weights=None)

    def partitions(self, plan: Plan) -> Iterator[Partition]:
        count, row_bytes = self.X.shape[0], self._row_bytes
        step = batch_rows(plan, row_bytes)
        if not _is_held(self.X):
            ranges = row_ranges(self.X, plan)
            step = step if plan.one_batch else 2 * step
        else:
            # Rows are hashed to be picked for a side or a fold, which copies them.
            stay_in_place = plan.views and not plan.hashes
            if isinstance(self.X, np.ndarray) and self.X.flags.c_contiguous and stay_in_place:
                # These batches are views, and long ones pay for the merge that follows each.
                # Dropping a row copies one, so there must be room for that.
                step = max(step, min(1 << 17, int(plan.memory // max(row_bytes, 1))))
            ranges = _even_ranges(count, step, self.n_features, plan)
            step = (
                step if count <= step else math.ceil(ranges[0][1] / math.ceil(ranges[0][1] / step))
            )
        readers = [
            None if a is self.X or _is_held(a) or plan.portable else Sequential(a)
            for a in self._arrays
        ]
        for start, stop in ranges:
            X, y, weights, groups = (
                reader.read(start, stop) if reader else _rows(a, start, stop) if _is_held(a) else a
                for a, reader in zip(self._arrays, readers, strict=True)
            )
            size = (stop - start) * row_bytes
            log = ReadLog(warnings=self.warnings()) if start == 0 else ReadLog()
            if self.receipt and stop == count:
                log += ReadLog(receipts=(self.receipt(),))
            arrays = X, y, weights, groups
            yield Partition(ArrayRows(arrays, self.name, start, stop, step, log).batches, size)

    def signature(self) -> dict[str, Any]:
        return {"input": [None if a is None else content_signature(a) for a in self._arrays]}


def _even_ranges(count: int, step: int, width: int, plan: Plan) -> list[tuple[int, int]]:
    """Cut rows in memory so that every worker gets the same share, if there is enough to share."""
    if count * (width + 16) < 1 << 19 and count <= step:
        return [(0, count)]
    pieces = math.ceil(count / (step if plan.one_batch else 4 * step))
    pieces = math.ceil(pieces / plan.workers) * plan.workers
    size = math.ceil(count / pieces)
    return list(pairwise([*range(0, count, size), count]))


def content_signature(values: Any) -> Any:
    """Return something that changes when an array does."""
    if not _is_held(values) and (stored := values.signature()) is not None:
        return stored
    if is_dask_array(values):
        return dask_signature(values)
    checksum = 0
    for start in range(0, _length(values), 1 << 13):
        checksum = zlib.crc32(_plain_bytes(_rows(values, start, start + (1 << 13))), checksum)
    return [_length(values), checksum]


def _plain_bytes(values: Any) -> Any:
    if sparse.issparse(values):
        return b"".join(part.tobytes() for part in (values.data, values.indices, values.indptr))
    if isinstance(values, np.ndarray):
        return repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes()
    table = pa.table([values], ["y"])
    table = rows_of(table, 0, len(table), RowOrigin("X"))
    return b"".join(batch.serialize().to_pybytes() for batch in table.to_batches())


def check_lengths(X: Any, y: Any, weights: Any, groups: Any) -> None:
    for name, values in (("y", y), ("sample_weight", weights), ("groups", groups)):
        if values is None:
            continue
        found, expected = _length(values), X.shape[0]
        if found != expected and not math.isnan(found + expected):
            raise InputError(f"X has {expected:,} rows, but {name} has {found:,}.")
