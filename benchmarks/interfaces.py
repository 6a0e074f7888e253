"""Each feature through Python, the command and a Dask cluster, beside a plain fit of its input."""

from functools import partial

import numpy as np
import pyarrow as pa

import streamlda as sl
from benchmarks.access_log import log_lines
from benchmarks.measuring import run_streamlda
from benchmarks.processes import local_cluster
from benchmarks.results import Result
from benchmarks.workloads import LABEL, chunks, write_parquet

_NOTES = ("gift wrap", "leave at door", "call first", "box was damaged", "wrong size", "urgent")
_IS_ERROR = "status >= 500"


def orders_chunk(rows, seed):
    """Return nine numbers, three categories, a time and a note, and four classes."""
    rng = np.random.default_rng([11, seed])
    y = rng.choice(4, rows, p=[0.7, 0.15, 0.1, 0.05])
    columns = {f"amount{j}": rng.lognormal(j + 0.2 * y * (j % 2), 1).round(2) for j in range(6)}
    for j in range(3):
        columns[f"items{j}"] = pa.array(rng.poisson(2 + y * j), mask=rng.random(rows) < 0.03)
    for name, count in (("channel", 4), ("country", 45), ("depot", 130)):
        columns[name] = pa.array([f"{name}{n}" for n in range(count + 3)]).take(
            rng.integers(count, size=rows) + y
        )
    columns["placed"] = np.datetime64("2025-01-01", "s") + rng.integers(3 * 10**7, size=rows)
    notes = pa.array([f"{note}, ticket {n}" for note in _NOTES for n in range(300)])
    columns["note"] = notes.take(rng.integers(900, size=rows) + 300 * y)
    return pa.table(columns | {LABEL: pa.array(["kept", "returned", "lost", "fraud"]).take(y)})


def _write_cube(path, side):
    import xarray as xr

    rng = np.random.default_rng(12)
    cover = rng.integers(1, 7, (side, side), np.uint8)
    bands = rng.integers(0, 2000, (3, 5, side, side), np.int16) + 200 * cover.astype(np.int16)
    cube = xr.Dataset({"bands": (["time", "band", "y", "x"], bands), LABEL: (["y", "x"], cover)})
    cube.chunk(time=1, y=300, x=400).to_zarr(path, consolidated=False)


def _jobs(workloads, rows):
    """Yield an input's name and its jobs, each as a call and as a command. The first is plain."""
    lda, flexible, out = (workloads.scratch / name for name in ("lda.npz", "flex.npz", "out"))
    table = workloads.file(
        f"{rows}-orders.parquet", partial(write_parquet, chunks(orders_chunk, rows))
    )
    plain, worded = sl.read(table, label=LABEL, exclude="note"), sl.read(table, label=LABEL)
    fit = "fit", table, "--label", LABEL, "-o", out.with_suffix(".npz")
    numbers, answers = (*fit, "--exclude", "note"), (table, "-o", out.with_suffix(".parquet"))
    (model := sl.LDA().fit(plain)).save(lda)
    (accurate := sl.FlexibleLDA().fit(worded)).save(flexible)
    two = sl.read(table, exclude="note")
    words = sl.LDA(features=sl.Features(text="note"))
    yield (
        "orders",
        {
            "fit": (partial(sl.LDA().fit, plain), numbers),
            "calibrate": (partial(sl.LDA(calibrate=True).fit, plain), (*numbers, "--calibrate")),
            "words": (partial(words.fit, worded), (*fit, "--text", "note")),
            "two labels": (
                partial(sl.fit_each, sl.LDA(), two, labels=[LABEL, "channel"]),
                (*numbers, "--label", "channel", "-o", f"{out}-{{label}}.npz"),
            ),
            "tune": (
                partial(sl.cross_validate, sl.LDA(), plain, grid="default"),
                (*numbers, "--tune"),
            ),
            "evaluate": (partial(sl.evaluate, model, plain), ("evaluate", lda, table)),
            "probabilities": (
                partial(model.predict_proba, plain),
                ("predict", lda, *answers, "--proba"),
            ),
            "reasons": (
                partial(model.explain, plain),
                ("predict", lda, *answers, "--explain", "3"),
            ),
            "flexible": (partial(sl.FlexibleLDA().fit, worded), (*fit, "--model", "flexible")),
            "its evaluation": (
                partial(sl.evaluate, accurate, worded),
                ("evaluate", flexible, table),
            ),
            "its reasons": (
                partial(accurate.explain, worded),
                ("predict", flexible, *answers, "--explain", "3"),
            ),
        },
    )

    log = workloads.file(f"{rows}.log", lambda path: path.write_bytes(log_lines(rows // 2, 0)[0]))
    lines, fit = sl.read(log, label=_IS_ERROR), ("fit", log, "--label", _IS_ERROR, *fit[-2:])
    yield (
        "access log",
        {
            "fit": (partial(sl.LDA().fit, lines), fit),
            "flexible": (partial(sl.FlexibleLDA().fit, lines), (*fit, "--model", "flexible")),
        },
    )

    cube = workloads.file(f"{rows}-cube.zarr", partial(_write_cube, side=int((4 * rows) ** 0.5)))
    pixels = sl.read(cube, label=LABEL)
    (model := sl.LDA().fit(pixels)).save(lda)
    yield (
        "cube",
        {
            "fit": (partial(sl.LDA().fit, pixels), ("fit", cube, "--label", LABEL, *fit[-2:])),
            "map": (
                lambda: model.predict(cube).compute(),
                ("predict", lda, cube, "-o", f"{out}.zarr"),
            ),
        },
    )


def interfaces(workloads):
    with local_cluster(workloads) as client:
        scheduler = "--scheduler", client.scheduler.address
        for rows in workloads.pick((3000, 1_500_000), (1000,)):
            for name, jobs in _jobs(workloads, rows):
                plain = {}
                for job, (call, command) in jobs.items():
                    ways = {
                        "Python": call,
                        "command": partial(run_streamlda, *command),
                        "Dask": partial(run_streamlda, *command, *scheduler),
                    }
                    for way, run in list(ways.items())[: workloads.pick(3, 1)]:
                        seconds, usage = workloads.time(run, 2)
                        note = "" if run is call else f"{usage.megabytes:.0f} MB"
                        work, fit = (
                            f"{job}, {name} ({rows:,}), {way}",
                            plain.setdefault(way, seconds),
                        )
                        yield Result(work, seconds, "a plain fit", fit, note=note)
