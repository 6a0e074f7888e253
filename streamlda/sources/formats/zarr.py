"""Zarr arrays and groups. What xarray or AnnData wrote is left to that library to decode."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamlda import storage
from streamlda.errors import InputError, require_extra
from streamlda.sources.files import File
from streamlda.sources.formats.anndata import StoredAnnData, holds_anndata
from streamlda.sources.formats.base import FileTable
from streamlda.sources.formats.cubes import CubeTable, StoredCube
from streamlda.sources.formats.stored import GroupTable, StoredArray, zarr_file
from streamlda.sources.scan import ReadOptions, Use
from streamlda.sources.text.options import TextOptions
from streamlda.stats.layout import Family

# The attributes by which the CF conventions say that stored numbers stand for others.
CF_PACKING = frozenset({"scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"})


class ZarrArray(StoredArray):
    """A Zarr array as slicing it gives it, whose failures name it."""

    def __init__(self, array: Any, file: File | None = None) -> None:
        self.array, self.file = array, file or zarr_file(array)
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, array.chunks

    def read(self, rows: slice) -> NDArray:
        with self.file.reading("Zarr", (Exception,)):
            return self.array[rows]

    def unpacked(self) -> "ZarrArray":
        """Return the array with attributes such as `scale_factor` applied."""
        if CF_PACKING.isdisjoint(self.array.attrs):
            return self
        decoded = _decoded(_encoded(self.file, None, {"values": self.array}))
        return DecodedArray(self.array, self.file, decoded.variables["values"])

    def warnings(self) -> tuple[str, ...]:
        """Count the absent chunks, which read as the fill value whether lost or never written."""
        from zarr.core.sync import collect_aiterator

        array, folder = self.array, f"{self.array.path}/".lstrip("/")
        # Zarr's own `nchunks_initialized` takes time quadratic in the number of chunks.
        with self.file.reading("Zarr", (Exception,)):
            stored = set(collect_aiterator(array.store.list_prefix(folder)))
        sizes = zip(array.shape, array.shards or array.chunks, strict=True)
        grid = [math.ceil(length / max(size, 1)) for length, size in sizes]
        keys = map(array.metadata.encode_chunk_key, product(*map(range, grid)))
        if not (absent := sum(folder + key not in stored for key in keys)):
            return ()
        return (
            f"{self.file.name}: {absent:,} of {math.prod(grid):,} chunks are not stored and read "
            f"as {array.fill_value}. That is right only if they held no more.",
        )

    def signature(self) -> Any:
        return [self.file.name, self.file.version()] if self.file.is_zarr else None


class DecodedArray(ZarrArray):
    """A Zarr array as xarray gives it."""

    def __init__(self, array: Any, file: File, variable: Any) -> None:
        super().__init__(array, file)
        self._variable, self.dtype = variable, variable.dtype

    def read(self, rows: slice) -> NDArray:
        with self.file.reading("Zarr", (Exception,)):
            return self._variable[rows].compute(scheduler="synchronous").to_numpy()


class ZarrTable(GroupTable):
    """A Zarr group."""

    @classmethod
    def open(cls, file: File, options: ReadOptions, text: TextOptions) -> FileTable:
        if _array_at(file) is not None:
            raise InputError(f"{file.name}: a lone Zarr array cannot be read with other inputs.")
        with _opened(file) as group, _ignoring_other_files():
            if holds_anndata(group):
                return StoredAnnData(file, options, partial(_opened, file), partial(_lost, file))
            arrays = {name: ZarrArray(a, _member(file, name)) for name, a in group.arrays()}
            if not any(_is_from_xarray(stored.array) for stored in arrays.values()):
                return cls(file, arrays)
            encoded = _encoded(file, group, {name: a.array for name, a in arrays.items()})
            return ZarrCube(file, options, encoded, arrays)


class ZarrCube(StoredCube):
    """A group that xarray decodes."""

    def __init__(
        self, file: File, options: ReadOptions, encoded: Any, arrays: Mapping[str, ZarrArray]
    ) -> None:
        self._encoded, self._with_times = encoded, _decoded(encoded)
        lost = partial(_lost_values, arrays, self._with_times)
        super().__init__(file, options, self._with_times, lost)

    def prepared(self, use: Use) -> CubeTable:
        table, families = super().prepared(use), {k.family for k in (use.kinds or {}).values()}
        # A model of the first release knows such a store's times as the numbers that are stored.
        as_stored = use.features.is_first_edition and not families & {Family.TIMESTAMP, Family.DATE}
        table.dataset = _decoded(self._encoded, times=False) if as_stored else self._with_times
        return table


def lone_array(file: File) -> ZarrArray | None:
    """Return the array at a path, or None for a group."""
    if (array := _array_at(file)) is None:
        return None
    *_, name = storage.path_parts(file.path)
    parent = replace(file, path=file.path.rstrip("/\\").removesuffix(name) or ".")
    if _dimensions(array) and _is_group(parent):
        with _opened(parent) as group, _ignoring_other_files():
            return DecodedArray(
                array, file, _decoded(_encoded(file, group, {name: array})).variables[name]
            )
    return ZarrArray(array, file).unpacked()


def _options(file: File) -> dict[str, Any] | None:
    return dict(file.storage_options) if file.is_remote and file.storage_options else None


def _array_at(file: File) -> Any:
    import zarr

    with file.reading("Zarr", (Exception,)):
        node = zarr.open(file.path, mode="r", storage_options=_options(file))
    return node if isinstance(node, zarr.Array) else None


def _is_group(folder: File) -> bool:
    try:
        return _array_at(folder) is None
    except InputError:
        return False


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    """Yield a group by its arrays' own metadata, as a consolidated copy may be out of date."""
    import zarr

    with file.reading("Zarr", (Exception,)):
        options = _options(file)
        yield zarr.open_group(file.path, mode="r", storage_options=options, use_consolidated=False)


@contextmanager
def _ignoring_other_files() -> Iterator[None]:
    """Listing a group would warn of a file browser's .DS_Store."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Object at .* is not recognized")
        yield


def _member(file: File, name: str) -> File:
    return replace(file, path=storage.join(file.path, name))


def _dimensions(array: Any) -> tuple[str, ...] | None:
    if array.metadata.zarr_format == 3:
        names = array.metadata.dimension_names
    else:
        names = array.attrs.get("_ARRAY_DIMENSIONS")
    return None if names is None or None in names else tuple(names)


def _is_from_xarray(array: Any) -> bool:
    return bool(_dimensions(array)) or not CF_PACKING.isdisjoint(array.attrs)


def _encoded(file: File, group: Any, arrays: Mapping[str, Any]) -> Any:
    """Return arrays as a lazy Dataset. One with no dimension names takes those of its shape."""
    xr = require_extra("xarray", "xarray", f"{file.name} holds values that xarray must decode")
    variables, attributes = {}, {}
    if group is not None:
        masks = group.metadata.zarr_format == 2
        store = xr.backends.ZarrStore(group, mode="r", use_zarr_fill_value_as_mask=masks)
        variables = {n: store.open_store_variable(n) for n, a in arrays.items() if _dimensions(a)}
        attributes = store.get_attrs()
    shapes = {variable.shape: variable.dims for variable in variables.values()}
    for name in arrays.keys() - variables.keys():
        import dask.array as da

        array = arrays[name]
        first = (dims[0] for shape, dims in shapes.items() if shape[:1] == array.shape[:1] != ())
        own = (next(first, "row"), *(f"{name}_{j}" for j in range(1, array.ndim)))[: array.ndim]
        dims = shapes.get(array.shape, own)
        variables[name] = xr.Variable(dims, da.from_zarr(array), dict(array.attrs))
    return xr.Dataset(dict(sorted(variables.items())), attrs=attributes)


def _decoded(encoded: Any, times: bool = True) -> Any:
    import xarray as xr

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Variable.s. referenced in")
        return xr.decode_cf(encoded, decode_times=times, decode_coords="all")


def _lost_values(arrays: Mapping[str, ZarrArray], dataset: Any, name: str) -> tuple[str, ...]:
    """Warn of a variable's absent chunks, unless they read as no data, which is then counted."""
    fill, encoding = arrays[name].array.fill_value, dataset[name].encoding
    blanks = (encoding.get(key) for key in ("_FillValue", "missing_value"))
    is_blank = fill != fill or any(b is not None and np.any(b == fill) for b in blanks)
    return () if is_blank else arrays[name].warnings()


def _lost(file: File, path: str) -> tuple[str, ...]:
    """Warn of the absent chunks under a path, but for those of masks, which are mostly empty."""
    import zarr

    with _opened(file) as group, _ignoring_other_files():
        node = group[path]
        arrays = [node] if isinstance(node, zarr.Array) else list(node.array_values())
    stored = (ZarrArray(a, _member(file, a.path)) for a in arrays if a.dtype.kind != "b")
    return tuple(text for array in stored for text in array.warnings())
