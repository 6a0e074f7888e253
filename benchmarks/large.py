"""Jobs at the far end of each size, through the command. Their data is deleted afterwards."""

import io
import os
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import zarr

import streamlda as sl
from benchmarks.measuring import require_as_accurate, require_close, run_streamlda
from benchmarks.results import Result
from benchmarks.workloads import LABEL, gaussians, log_chunk

_megabytes = partial(Result, unit="MB")


def _fit(path, rows):
    """Return what the command took and the model, once it is clear that every row was counted."""
    saved = path.with_name("model.npz")
    usage = run_streamlda("fit", path, "--label", LABEL, "-o", saved)
    model = sl.load(saved)
    require_close("row counts", model.stats_.n_rows, rows, 0)
    return usage, model


def _csv_text(table, header=True):
    text = io.BytesIO()
    pa.csv.write_csv(table, text, pa.csv.WriteOptions(include_header=header, quoting_style="none"))
    return text.getvalue()


def long_log(workloads):
    rows = workloads.rows(1_140_000)
    pieces = cycle([_csv_text(log_chunk(rows, seed), header=False) for seed in range(5)])
    usages, sizes = [], []
    with TemporaryDirectory(dir=workloads.scratch) as folder:
        path = Path(folder, "log.csv")
        path.write_bytes(_csv_text(log_chunk(0, 0)))
        for before, after in ((0, 10), (10, workloads.pick(100, 20))):
            with open(path, "ab") as file:
                file.writelines(islice(pieces, after - before))
                os.fsync(file)
            usages.append(_fit(path, rows * after)[0])
            sizes.append(path.stat().st_size / 1e9)
    (small, large), work = usages, f"streamlda fit, {sizes[1]:.1f} GB of CSV"
    note = f"{small.megabytes:,.0f} MB at {sizes[0]:.1f} GB"
    yield _megabytes(work, large.megabytes, "the allowance", 512, at_most=1, note=note)
    scaled, against = small.seconds * sizes[1] / sizes[0], f"{sizes[0]:.1f} GB, scaled up"
    yield Result(work, large.seconds, against, scaled, at_most=1.1)


def many_files(workloads):
    table, (few, many) = log_chunk(1_000_000, 0), workloads.pick((1000, 10_000), (5, 10))
    writers = {"csv": pa.csv.write_csv, "parquet": pq.write_table}
    for suffix in workloads.pick(writers, ["csv"]):
        usages = []
        with TemporaryDirectory(dir=workloads.scratch) as folder:
            (path := Path(folder, "logs")).mkdir()
            for before, after in ((0, few), (few, many)):
                for at in range(before, after):
                    writers[suffix](table.slice(100 * at, 100), path / f"{at}.{suffix}")
                usages.append(_fit(path, 100 * after)[0])
        small, large = usages
        note = f"{(large.seconds - small.seconds) / (many - few) * 1000:.1f} ms a file"
        work, against = f"streamlda fit, {many:,} {suffix} files", f"{few:,} files"
        yield _megabytes(work, large.megabytes, against, small.megabytes, at_most=1.1, note=note)


def many_features(workloads):
    step, features = workloads.pick((2500, 10_000), (300, 100))
    with TemporaryDirectory(dir=workloads.scratch) as folder:
        store = zarr.open_group(path := Path(folder, "wide.zarr"), mode="w")
        X = store.create_array("X", shape=(0, features), chunks=(step, features), dtype="f4")
        y = store.create_array(LABEL, shape=(0,), chunks=(step,), dtype="i8")
        for seed in range(12):
            for array, values in zip((X, y), _separated(step, features, seed), strict=True):
                array.append(values)
        usage, model = _fit(path, 12 * step)
    rows, labels = _separated(500, features, 12)
    column = pa.FixedSizeListArray.from_arrays(rows.ravel(), features)
    # The classes are about 10 standard deviations apart, so the best rule makes no errors.
    require_as_accurate(model.score(pa.table({"X": column}), labels), 1, 0.01)
    work = f"streamlda fit, {12 * step:,} × {features:,} Zarr"
    yield Result(work, usage.seconds, note=f"{usage.megabytes:,.0f} MB")


def _separated(rows, features, seed):
    X, y = gaussians(rows, features, 10, seed=seed)
    X[np.arange(rows), y] += 7
    return X, y
