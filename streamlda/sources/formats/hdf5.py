"""HDF5 files, through h5py. One that AnnData wrote is left to that library to decode."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from numpy.typing import NDArray

from streamlda.errors import InputError, quoted, require_extra
from streamlda.sources.files import File
from streamlda.sources.formats.anndata import StoredAnnData, holds_anndata
from streamlda.sources.formats.base import FileTable
from streamlda.sources.formats.stored import GroupTable, StoredArray, packing_warnings
from streamlda.sources.formats.zarr import CF_PACKING
from streamlda.sources.scan import ReadOptions
from streamlda.sources.text.options import TextOptions


class Hdf5Array(StoredArray):
    """A dataset that `opened` gives for each read, so that no open file goes to a worker."""

    def __init__(self, dataset: Any, opened: Callable[[], AbstractContextManager[Any]]) -> None:
        self.shape, self.dtype, self._opened = dataset.shape or (), dataset.dtype, opened
        self.chunks = dataset.chunks or (1,)
        self._packing = packing_warnings(dataset, f"The HDF5 dataset {quoted(dataset.name)}")

    def warnings(self) -> tuple[str, ...]:
        return self._packing

    def read(self, rows: slice) -> NDArray:
        import h5py

        with self._opened() as dataset:
            is_text = h5py.check_string_dtype(self.dtype) is not None
            return (dataset.asstr("utf-8", "replace") if is_text else dataset)[rows]


class Hdf5Table(GroupTable):
    """The datasets at the top of an HDF5 file."""

    suffixes = ("h5", "hdf5", "h5ad")
    magic = (b"\x89HDF\r\n\x1a\n",)

    @classmethod
    def open(cls, file: File, options: ReadOptions, text: TextOptions) -> FileTable:
        extra = "anndata" if file.name.endswith(".h5ad") else "hdf5"
        h5py = require_extra("h5py", extra, f"{file.name} is an HDF5 file")
        with _opened(file) as group:
            if holds_anndata(group):
                return StoredAnnData(file, options, partial(_opened, file))
            datasets = {name: d for name, d in group.items() if isinstance(d, h5py.Dataset)}
            if "_NCProperties" in group.attrs or any(
                "DIMENSION_LIST" in d.attrs or CF_PACKING & d.attrs.keys()
                for d in datasets.values()
            ):
                raise InputError(
                    f"{file.name}: this file follows netCDF's conventions, so xarray must decode "
                    "it. In Python, pass xarray.open_dataset(path, chunks={}), or save it as Zarr."
                )
            arrays = {n: Hdf5Array(d, partial(_opened, file, n)) for n, d in datasets.items()}
        return cls(file, arrays)


@contextmanager
def _opened(file: File, path: str = "/") -> Iterator[Any]:
    import h5py

    with (
        file.reading("HDF5", (KeyError, RuntimeError)),
        file.open(scattered=True) as stored,
        h5py.File(stored if file.is_remote else file.path, "r") as root,
    ):
        yield root[path]
