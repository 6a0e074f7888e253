"""Whole processes: the command's start-up and peak memory, and a cluster's scaling."""

import logging
import os
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pyarrow.parquet as pq

import streamlda as sl
from benchmarks.files import fit_file
from benchmarks.measuring import require_close, require_same_statistics, run_python, run_streamlda
from benchmarks.results import Result
from benchmarks.workloads import LABEL, mixed_chunk, write_csv


def start_up(workloads):
    with TemporaryDirectory(dir=workloads.scratch) as folder:
        rows, model, output = (Path(folder, name) for name in ("in.csv", "model.npz", "out.csv"))
        write_csv([mixed_chunk(100, 0)], rows)
        runs = {
            "imports": partial(run_python, "-c", "import numpy, pyarrow, scipy.linalg"),
            "fit": partial(run_streamlda, "fit", rows, "--label", LABEL, "-o", model),
            "predict": partial(run_streamlda, "predict", model, rows, "-o", output),
        }
        # Taking turns spreads a busy spell over all three.
        rounds = [[run().seconds for run in runs.values()] for _ in range(workloads.pick(7, 1))]
        require_close("row counts", len(output.read_text().splitlines()), 101, 0)
        firsts = [_with_nothing_compiled(runs["fit"]) for _ in range(workloads.pick(3, 1))]
    bare, fit, predict = map(min, zip(*rounds, strict=True))
    against = "importing its libraries"
    yield Result("streamlda predict, 100 rows", predict, against, bare, at_most=1.6)
    yield Result("streamlda fit, 100 rows", fit, against, bare, at_most=2.4)
    yield Result("the first fit after an install", min(firsts), "the allowance", 5.8, at_most=1)


def _with_nothing_compiled(run):
    with TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        return run().seconds


def memory(workloads):
    cases = [("log", workloads.log_parquet, 512), ("floats", workloads.floats_parquet, 768)]
    for name, make, allowed in workloads.pick(cases, cases[:1]):
        path = make()
        once, tenfold = _peaks(path, 1), _peaks(path, 10)
        for command, usage in once.items():
            row = partial(Result, unit="MB")
            work, larger = f"streamlda {command}, {name}", tenfold[command]
            note = f"{usage.seconds:.1f} s"
            yield row(work, usage.megabytes, "the allowance", allowed, at_most=1, note=note)
            work, note = f"{work}, 10× the rows", f"{larger.seconds:.1f} s"
            yield row(
                work, larger.megabytes, "1× the rows", usage.megabytes, at_most=1.1, note=note
            )


def _peaks(path, copies):
    """Fit and predict on a folder of hard links to `path`, which take no more disk or cache.

    A plain copy would count once, so each link is a hive partition whose key is not a feature.
    """
    with TemporaryDirectory(dir=path.parent) as folder:
        inputs, model, output = (Path(folder, name) for name in ("in", "model.npz", "out.parquet"))
        for number in range(copies):
            (inputs / f"copy={number}").mkdir(parents=True)
            os.link(path, inputs / f"copy={number}" / "0.parquet")
        usage = {
            "fit": run_streamlda("fit", inputs, "--label", LABEL, "--exclude", "copy", "-o", model),
            "predict": run_streamlda("predict", model, inputs, "-o", output),
        }
        handled = [sl.load(model).stats_.counts.sum(), pq.read_metadata(output).num_rows]
        require_close("row counts", handled, [copies * pq.read_metadata(path).num_rows] * 2, 0)
    return usage


@contextmanager
def local_cluster(workloads):
    """Yield a client of two workers with one thread each."""
    from distributed import Client, LocalCluster

    logging.getLogger("distributed").setLevel(logging.WARNING)
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            local_directory=workloads.scratch,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        ) as workers,
        Client(workers) as client,
    ):
        yield client


def cluster(workloads):
    path = workloads.floats_parquet()
    with local_cluster(workloads) as client:
        fit = partial(fit_file, path, client=client)
        fit()  # Workers import the library during their first task.
        two, model = workloads.time(fit)
        client.retire_workers(n=1, close_workers=True)
        require_close("worker counts", len(client.nthreads()), 1, 0)
        one, twin = workloads.time(fit)
    require_same_statistics(model, twin.means_, twin.stats_.scatter)
    yield Result("fit floats Parquet, two Dask workers", two, "one worker", one, faster=1.7)
