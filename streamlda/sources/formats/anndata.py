"""AnnData: `obs` as a table, and beside it the matrix of cells by genes."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from streamlda.errors import InputError, listing, quoted, require_extra
from streamlda.rows.batch import ReadLog
from streamlda.rows.origin import RowOrigin
from streamlda.sources.files import File
from streamlda.sources.formats.arrow_tables import decoded_partition, is_instance, narrowed
from streamlda.sources.formats.base import FileTable, Table, ending_with
from streamlda.sources.formats.frames import FrameTable
from streamlda.sources.formats.stored import StoredArray, row_ranges
from streamlda.sources.partitions import Partition, Plan
from streamlda.sources.scan import ReadOptions, Scan, Use

# Columns that every AnnData's table has beside those of `obs`.
NAMES, POSITION = "obs_names", "obs_position"

Opener = Callable[[], AbstractContextManager[Any]]


def holds_anndata(group: Any) -> bool:
    """Whether a Zarr or HDF5 group is AnnData. Before version 0.8 it did not say so."""
    return group.attrs.get("encoding-type") == "anndata" or all(
        key in group and "_index" in group[key].attrs for key in ("obs", "var")
    )


def is_backed_sparse(value: object) -> bool:
    return any(is_instance(value, "anndata.abc", name) for name in ("CSRDataset", "CSCDataset"))


class AnnDataMatrix(StoredArray):
    """A dense or CSR matrix, in memory or backed, that `opened` gives for each read."""

    def __init__(self, opened: Opener, name: str) -> None:
        self._opened = opened
        with opened() as matrix:
            self.shape, self.dtype = matrix.shape, matrix.dtype
            if sparse.issparse(matrix):
                self.nnz = matrix.nnz
            elif is_backed_sparse(matrix):
                self.nnz = matrix.group["data"].shape[0]
                if matrix.format != "csr":
                    raise InputError(
                        f"{name}: the matrix is stored by columns (CSC), so its cells cannot be "
                        "read in bands. Load the file and pass that, or save it after "
                        "adata.X = adata.X.tocsr()."
                    )
            elif is_instance(matrix, "dask.array", "Array"):
                self.chunks = matrix.chunksize
            elif not isinstance(matrix, np.ndarray):
                self.chunks = matrix.chunks or (1,)

    def read(self, rows: slice) -> Any:
        with self._opened() as matrix:
            band = matrix[rows]
        return band.compute() if is_instance(band, "dask.array", "Array") else band


class AnnDataTable(Table):
    """The `obs` of an AnnData, cut where its matrix is best cut.

    `beside` are arrays that were passed with it, which become further columns.
    """

    name = "the AnnData"

    def __init__(
        self, adata: Any, layer: str | None, beside: Mapping[str, Any] | None = None
    ) -> None:
        self._adata, self._layer, self._beside = adata, layer, beside or {}

    @classmethod
    def wrap(cls, value: Any, options: ReadOptions) -> Table | None:
        return cls(value, options.layer) if is_instance(value, "anndata", "AnnData") else None

    def prepared(self, use: Use) -> "AnnDataTable":
        """A model reads the layer that it was fitted on, unless another is named."""
        if self._layer is not None or use.reading.get("layer") is None:
            return self
        table = copy(self)
        table._layer = use.reading["layer"]
        vars(table).pop("matrix", None)
        return table

    def _frame(self, name: str) -> Any:
        frame = self._adata.obs if name == "obs" else self._adata.var
        return frame if is_instance(frame, "pandas", "DataFrame") else frame.to_memory()

    @cached_property
    def obs(self) -> Any:
        obs = self._frame("obs")
        added = {NAMES: obs.index, POSITION: np.arange(len(obs))}
        for name, values in self._beside.items():
            added[name] = values if isinstance(values, np.ndarray) else values.to_pandas().array
        return obs.assign(**added).reset_index(drop=True)

    @cached_property
    def genes(self) -> tuple[str, ...]:
        from anndata.utils import make_index_unique

        return tuple(map(str, make_index_unique(self._frame("var").index.astype(str))))

    @cached_property
    def matrix(self) -> AnnDataMatrix:
        adata = self._adata
        # Since anndata 0.13, X is also the layer called None.
        layers = [name for name in adata.layers if name is not None]
        # Each look at a view's X copies it.
        X = None if self._layer in layers else adata.X
        layer = self._checked_layer(layers, X is not None)
        X = X if layer is None else adata.layers[layer]
        X = sparse.csr_array(X) if sparse.issparse(X) else X
        return AnnDataMatrix(partial(nullcontext, X), self.name)

    def _checked_layer(self, layers: Collection[str], has_X: bool) -> str | None:
        """Return the layer to read, or None for X."""
        if self._layer in layers:
            return self._layer
        if self._layer in (None, "X") and has_X:
            return None
        raise InputError(
            f"{self.name} has no layer {quoted(self._layer or 'X')}. Choose one with --layer "
            f"(layer= in Python): {listing(['X'] * has_X + list(layers))}."
        )

    @property
    def n_rows(self) -> int:
        return len(self.obs)

    @property
    def size(self) -> int:
        return self.n_rows * self.matrix.row_bytes

    def schema(self) -> pa.Schema:
        return FrameTable(self.obs).schema()

    def _scanned(self, scan: Scan) -> Any:
        return narrowed(self.obs, scan, self.name)

    def partitions(self, scan: Scan) -> Iterator[Partition]:
        obs, matrix = self._scanned(scan), self.matrix
        # The matrix is read for each batch, so a batch must not end inside a chunk.
        for start, stop in row_ranges(matrix, scan.plan):
            origin, size = RowOrigin(self.name, start), (stop - start) * matrix.row_bytes
            yield decoded_partition(obs.iloc[start:stop], origin, size, stop - start)

    def signature(self) -> Any:
        checksum = zlib.crc32(repr(self.genes).encode())
        for start, stop in row_ranges(self.matrix, Plan()):
            band = self.matrix[start:stop]
            for part in (band.data, band.indices, band.indptr) if sparse.issparse(band) else [band]:
                checksum = zlib.crc32(part.tobytes(), checksum)
        return [FrameTable(self.obs).signature(), checksum]


class StoredAnnData(AnnDataTable, FileTable):
    """AnnData in the Zarr or HDF5 group that `opened` gives.

    `lost` returns the warnings about the arrays under a path of that group.
    """

    def __init__(
        self,
        file: File,
        options: ReadOptions,
        opened: Opener,
        lost: Callable[[str], tuple[str, ...]] | None = None,
    ) -> None:
        require_extra("anndata", "anndata", f"{file.name} holds AnnData")
        # Arrow looks for pandas only once unless it is made to, and the command hid it that time.
        pa.array([]).to_pandas()
        FileTable.__init__(self, file)
        AnnDataTable.__init__(self, None, options.layer)
        self._opened, self._lost = opened, lost
        self._held: dict[str, Any] = {}

    def _frame(self, name: str) -> Any:
        from anndata.io import read_elem

        with self._opened() as group:
            return read_elem(group[name])

    def _column(self, name: str) -> Any:
        """Read one column of `obs`, of which an atlas has many that no pass needs."""
        import pandas as pd
        from anndata.io import read_elem

        if name == POSITION:
            return pd.Series(np.arange(self.n_rows))
        with self._opened() as group:
            obs = group["obs"]
            # Before version 0.8, a column's categories were stored apart from it.
            if obs.attrs.get("encoding-version") != "0.1.0":
                return pd.Series(read_elem(obs[obs.attrs["_index"] if name == NAMES else name]))
        return self.obs[name]

    @cached_property
    def _schema(self) -> pa.Schema:
        import pandas as pd

        with self._opened() as group:
            names = [n for n in group["obs"].attrs["column-order"] if n not in (NAMES, POSITION)]
        own = (FrameTable(pd.DataFrame({n: self._column(n)})).schema().field(0) for n in names)
        return pa.schema([*own, (NAMES, pa.string()), (POSITION, pa.int64())])

    def schema(self) -> pa.Schema:
        return self._schema

    @property
    def n_rows(self) -> int:
        return self.matrix.shape[0]

    def _scanned(self, scan: Scan) -> Any:
        import pandas as pd

        found = scan.match(self._schema.names, self.name)
        for name in set(found.values()) - self._held.keys():
            self._held[name] = self._column(name)
        return pd.DataFrame({new: self._held[name] for new, name in found.items()}, copy=False)

    def _matrix_path(self) -> str:
        with self._opened() as group:
            layers = list(group["layers"].keys()) if "layers" in group else []
            layer = self._checked_layer(layers, "X" in group)
        return "X" if layer is None else f"layers/{layer}"

    @cached_property
    def matrix(self) -> AnnDataMatrix:
        return AnnDataMatrix(partial(_matrix_in, self._opened, self._matrix_path()), self.name)

    def partitions(self, scan: Scan) -> Iterator[Partition]:
        if (lost := self._lost) is None:
            return super().partitions(scan)
        used = set(scan.match(self._schema.names, self.name).values())
        paths = [self._matrix_path(), *(f"obs/{name}" for name in sorted(used - {NAMES, POSITION}))]
        log = ReadLog(warnings=tuple(text for path in paths for text in lost(path)))
        return ending_with(super().partitions(scan), lambda: log, scan)

    def signature(self) -> Any:
        return FileTable.signature(self)


@contextmanager
def _matrix_in(opened: Opener, path: str) -> Iterator[Any]:
    from anndata.io import sparse_dataset

    with opened() as group:
        element = group[path]
        is_sparse = element.attrs.get("encoding-type") in ("csr_matrix", "csc_matrix")
        yield sparse_dataset(element, should_cache_indptr=False) if is_sparse else element
