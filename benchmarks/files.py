"""Fitting from files, out of core."""

from functools import partial

import numpy as np
import pyarrow.parquet as pq
import zarr

import streamlda as sl
from benchmarks import peers
from benchmarks.measuring import require_close, require_same_posteriors, require_same_statistics
from benchmarks.results import Result
from benchmarks.workloads import FLAGS, LABEL


def fit_file(path, **options):
    return sl.LDA().fit(sl.read(path, label=LABEL), **options)


def parquet(workloads):
    for name, path in (("floats", workloads.floats_parquet()), ("log", workloads.log_parquet())):
        ours, model = workloads.time(partial(fit_file, path))
        limit = peers.parquet_limit(workloads, path)
        row = partial(Result, f"fit {name} Parquet", ours, limit=limit)
        theirs, expected = workloads.time(partial(peers.hand_loop_on_parquet, path))
        require_same_statistics(model, *expected)
        yield row("the hand loop", theirs, faster=5)
        if name == "floats":
            theirs, peer = workloads.time(partial(peers.scikit_learn_on_parquet, path))
            rows = next(pq.ParquetFile(path).iter_batches(500)).to_pandas().drop(columns=LABEL)
            require_same_posteriors(model, peer, rows)
            yield row("pandas and scikit-learn", theirs, faster=10)


def zarr_store(workloads):
    store = zarr.open_group(workloads.floats_zarr(), mode="r")
    X, y = store["X"], store["y"]
    ours, model = workloads.time(partial(sl.LDA().fit, X, y))
    theirs, expected = workloads.time(partial(peers.dask_idiom, X, y, classes=10))
    require_same_statistics(model, *expected)
    limit = peers.zarr_limit(workloads, X)
    yield Result("fit floats Zarr", ours, "the Dask idiom", theirs, faster=3, limit=limit)


def text(workloads):
    path = workloads.log_csv(8_000_000)
    ours, model = workloads.time(partial(fit_file, path))
    theirs, _ = workloads.time(lambda: sum(map(len, peers.csv_frames(path))))
    require_same_statistics(model, *peers.hand_loop(peers.csv_frames(path)))
    yield Result(
        "fit log CSV", ours, "pandas, only reading", theirs, faster=1.4, note=_rate(path, ours)
    )

    path = workloads.log_json_lines(2_000_000)
    ours, model = workloads.time(partial(fit_file, path))
    theirs, twin = workloads.time(partial(fit_file, workloads.log_csv(2_000_000)))
    require_same_statistics(model, twin.means_, twin.stats_.scatter)
    yield Result("fit log JSON Lines", ours, "the same rows as CSV", theirs, note=_rate(path, ours))


def _rate(path, seconds):
    megabytes = path.stat().st_size / 1e6
    return f"{megabytes:,.0f} MB at {megabytes / seconds:,.0f} MB/s"


def mixed(workloads):
    ours, model = workloads.time(partial(fit_file, workloads.mixed_parquet()))
    theirs, plain = workloads.time(partial(fit_file, workloads.log_parquet()))
    # The flags are the columns that the two logs have in common, with nothing missing.
    require_close("the flags' scatters", _flag_scatter(model), _flag_scatter(plain), 1e-9)
    note = f"{len(model.stats_.feature_names)} features"
    yield Result("fit mixed log Parquet", ours, "the plain log", theirs, at_most=3, note=note)


def _flag_scatter(model):
    flags = [list(model.stats_.feature_names).index(name) for name in FLAGS]
    return model.stats_.scatter[np.ix_(flags, flags)]
