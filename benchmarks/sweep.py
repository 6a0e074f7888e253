"""Shapes that nothing was tuned for. Through no interface may one be slower than its peer."""

import gzip
import shutil
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import zarr
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import streamlda as sl
from benchmarks import peers
from benchmarks.files import fit_file
from benchmarks.measuring import (
    require_close,
    require_same_posteriors,
    require_same_predictions,
    run_python,
    run_streamlda,
)
from benchmarks.results import Result
from benchmarks.workloads import LABEL, as_table, gaussians, write_csv

# What a scikit-learn user runs in place of `streamlda fit`.
_SCRIPT = f"""
import sys
import pandas as pd
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
path, solver = sys.argv[1:]
frame = pd.read_parquet(path) if path.endswith(".parquet") else pd.read_csv(path)
y = frame.pop("{LABEL}")
LinearDiscriminantAnalysis(solver=solver).fit(frame, y)
"""


def sweep(workloads):
    X, y = gaussians(workloads.rows(500_000), 32, 10)
    yield from _shapes(workloads, X, y)
    yield from _layouts(workloads, X, y)
    yield from _weights(workloads, X, y)
    yield from _files(workloads, X, y)
    yield from _single_rows(workloads, X, y)


def _row(work, ours, theirs, against="scikit-learn", note=""):
    return Result(work, ours, against, theirs, faster=1, note=note)


def _tables(workloads, X, y):
    """Yield (name, X, y, scikit-learn's solvers worth trying) for data that a file can hold."""
    rows, usual = len(X), ("lsqr", "svd")
    yield "2 features", *gaussians(rows * 8, 2, 3), usual
    yield "2 classes", *gaussians(rows, 32, 2), usual
    # At this width the other two solvers take longer, and minutes between them.
    wide = workloads.pick((10_100, 5000, 5), (500, 200, 5))
    yield f"{wide[1]:,} features", *gaussians(*wide), ("eigen",)
    crowded = workloads.pick((100_000, 32, 20_000), (1500, 32, 300))
    yield f"{crowded[2]:,} classes", *gaussians(*crowded), usual
    order = np.argsort(y, kind="stable")
    yield "sorted by class", X[order], y[order], usual
    yield "one class of 99.9%", *gaussians(rows, 32, 3, shares=[0.999, 5e-4, 5e-4]), usual
    yield "string labels", X, np.array([f"class {k}" for k in range(10)])[y], usual
    yield "uint8", np.clip(X * 25 + 128, 0, 255).astype(np.uint8), y, usual
    yield "int16", (X * 1000).astype(np.int16), y, usual
    yield "float16", X.astype(np.float16), y, usual


def _shapes(workloads, X, y):
    for name, rows, labels, solvers in _tables(workloads, X, y):
        theirs, peer = peers.fastest_scikit_learn(workloads, rows, labels, solvers)
        ours, model = workloads.time(partial(sl.LDA().fit, rows, labels), repeats=3)
        require_same_posteriors(model, peer, rows)
        yield _row(f"{name}: Python", ours, theirs)

        step = len(rows) // 8 + 1
        lazy = da.from_array(rows, (step, -1), name=False), da.from_array(labels, step, name=False)
        ours, model = workloads.time(partial(sl.LDA().fit, *lazy), repeats=3)
        require_same_posteriors(model, peer, rows)
        yield _row(f"{name}: Dask", ours, theirs, "scikit-learn, in memory")

        # Processes start slowly, so quick mode tries the command on one shape.
        if not workloads.quick or name == "string labels":
            path = workloads.scratch / "sweep.parquet"
            pq.write_table(as_table(rows, labels), path, use_dictionary=[LABEL])
            yield _command(workloads, name, path, peer, rows, known_fit=theirs)


def _command(workloads, name, path, peer, X, known_fit=0.0):
    """Time whole processes. A slow fit that is already timed stands for the peer's whole script."""
    saved = workloads.scratch / "sweep.npz"
    ours = run_streamlda("fit", path, "--label", LABEL, "-o", saved)
    rows = X[:: max(len(X) // 2000, 1)]
    predicted = sl.load(saved).predict(pd.DataFrame(rows).add_prefix("x"))
    require_same_predictions(predicted, peer.predict(rows))
    work, note = f"{name}: command", f"{ours.megabytes:,.0f} MB"
    if known_fit > 10:
        return _row(work, ours.seconds, known_fit, "scikit-learn, in memory", note)
    theirs = run_python("-c", _SCRIPT, path, peer.solver)
    note += f" against {theirs.megabytes:,.0f} MB"
    return _row(work, ours.seconds, theirs.seconds, "pandas and scikit-learn script", note)


def _layouts(workloads, X, y):
    layouts = {
        "Fortran order": np.asfortranarray(X),
        "strided view": np.repeat(X, 2, axis=1)[:, ::2],
        "DataFrame": pd.DataFrame(X).add_prefix("x"),
    }
    for name, rows in layouts.items():
        theirs, peer = peers.fastest_scikit_learn(workloads, rows, y)
        ours, model = workloads.time(partial(sl.LDA().fit, rows, y), repeats=3)
        require_same_posteriors(model, peer, rows)
        yield _row(f"{name}: Python", ours, theirs)


def _weights(workloads, X, y):
    weights = np.random.default_rng(0).integers(1, 3, len(X))
    repeated = LinearDiscriminantAnalysis().fit(X.repeat(weights, axis=0), y.repeat(weights))
    theirs, _ = peers.fastest_scikit_learn(workloads, X, y)
    lazy = [da.from_array(part, {0: len(X) // 8 + 1}, name=False) for part in (X, y, weights)]
    for interface, (rows, labels, each) in {"Python": (X, y, weights), "Dask": lazy}.items():
        ours, model = workloads.time(partial(sl.LDA().fit, rows, labels, sample_weight=each))
        require_same_posteriors(model, repeated, X)
        yield _row(f"weights: {interface}", ours, theirs, "scikit-learn, with no weights")


def _files(workloads, X, y):
    table, folder = as_table(X, y), workloads.scratch
    names = ("tiny.parquet", "giant.parquet", "plain.csv", "packed.csv.gz", "small.csv")
    tiny, giant, plain, packed, small = (folder / name for name in names)
    pq.write_table(table, tiny, row_group_size=500)
    pq.write_table(table, giant, row_group_size=len(X))
    write_csv([table], plain)
    with open(plain, "rb") as source, gzip.open(packed, "wb", compresslevel=1) as target:
        shutil.copyfileobj(source, target)

    def load_and_fit(read, path):
        frame = read(path)
        labels = frame.pop(LABEL)
        return LinearDiscriminantAnalysis(solver="lsqr").fit(frame, labels)

    peer = LinearDiscriminantAnalysis(solver="lsqr").fit(X, y)
    for name, path in {"500-row groups": tiny, "one row group": giant, "gzip CSV": packed}.items():
        read = pd.read_csv if path is packed else pd.read_parquet
        theirs, loaded = workloads.time(partial(load_and_fit, read, path), repeats=3)
        ours, model = workloads.time(partial(fit_file, path), repeats=3)
        require_same_posteriors(model, loaded, table[:500].drop_columns(LABEL).to_pandas())
        yield _row(f"{name}: Python", ours, theirs, "pandas and scikit-learn")
        if not workloads.quick:
            yield _command(workloads, name, path, peer, X)

    store = zarr.create_array(folder / "columns.zarr", data=X, chunks=(len(X) // 2, 4))
    theirs, _ = workloads.time(lambda: peer.fit(store[:], y), repeats=3)
    for interface, rows in {"Python": store, "Dask": da.from_zarr(store)}.items():
        ours, model = workloads.time(partial(sl.LDA().fit, rows, y), repeats=3)
        require_same_posteriors(model, peer, X)
        yield _row(f"Zarr chunked along features: {interface}", ours, theirs)

    write_csv([table[:200]], small)
    yield _command(workloads, "start-up, 200 rows", small, peer.fit(X[:200], y[:200]), X)


def _single_rows(workloads, X, y):
    known, count = 1000, workloads.pick(500, 20)
    model = sl.LDA().fit(X[:known], y[:known])
    peer = LinearDiscriminantAnalysis(solver="lsqr").fit(X[:known], y[:known])
    steps = [slice(row, row + 1) for row in range(known, known + count)]
    ours, predicted = workloads.time(lambda: [model.predict(X[step]) for step in steps])
    theirs, expected = workloads.time(lambda: [peer.predict(X[step]) for step in steps])
    require_same_predictions(predicted, expected)
    yield _row("one-row prediction: Python", ours / count, theirs / count)

    def update():
        for step in steps:
            model.partial_fit(X[step], y[step])
        return model.means_

    ours, means = workloads.time(update, repeats=1)
    theirs, _ = workloads.time(partial(peer.fit, X[: known + count], y[: known + count]))
    require_close("class means", means, peer.means_, 1e-5)
    note = f"it has no update, so it refits {known + count:,} rows"
    yield _row("one-row update: Python", ours / count, theirs, note=note)
