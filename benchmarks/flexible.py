"""`FlexibleLDA` on long tables: speed beside LightGBM's, memory, and what all the rows add."""

from functools import partial
from itertools import repeat

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.metrics import log_loss

import streamlda as sl
from benchmarks.measuring import WrongAnswer, require_close, run_streamlda
from benchmarks.quality import flights, with_categories
from benchmarks.results import Result
from benchmarks.workloads import LABEL, write_parquet
from streamlda.rows.batch import Batch

ALLOWED_MEGABYTES, RARE_LEVELS = 768, 5000


def _lightgbm(path):
    from lightgbm import LGBMClassifier

    table = with_categories(pd.read_parquet(path))
    y = table.pop(LABEL).astype(bool)
    return LGBMClassifier(n_estimators=200, reg_lambda=1, verbose=-1).fit(table, y)


def _command(path, rows, work):
    """Return the command's peak memory as a result, and its model."""
    saved = path.with_suffix(".npz")
    usage = run_streamlda("fit", path, "--label", LABEL, "--model", "flexible", "-o", saved)
    model, note = sl.load(saved), f"{usage.seconds:.1f} s"
    require_close("row counts", model.stats_.n_rows, rows, 0)
    allowance = "the allowance", ALLOWED_MEGABYTES
    return Result(work, usage.megabytes, *allowance, at_most=1, unit="MB", note=note), model


def speed(workloads):
    table = flights()[:: workloads.pick(1, 200)]
    held = np.random.default_rng(0).random(len(table)) < 0.05
    X, y = with_categories(table.drop(columns=LABEL)), table[LABEL].to_numpy()
    copies, path = workloads.pick(20, 2), workloads.scratch / "flights.parquet"
    write_parquet(repeat(pa.Table.from_pandas(table[~held], preserve_index=False), copies), path)
    rows = copies * int((~held).sum())

    ours, model = workloads.time(lambda: sl.FlexibleLDA().fit(sl.read(path, label=LABEL)), 2)
    theirs, peer = workloads.time(partial(_lightgbm, path), 1)
    loss, peer_loss = (log_loss(y[held], each.predict_proba(X[held])) for each in (model, peer))
    if not (workloads.quick or loss < 1.05 * peer_loss):
        raise WrongAnswer(f"held-out log loss is {loss:.4f}, and the peer's is {peer_loss:.4f}")
    note = f"log loss {loss:.3f} against {peer_loss:.3f}"
    yield Result(f"FlexibleLDA, {rows:,} flights", ours, "LightGBM", theirs, faster=5, note=note)

    ours, theirs = (workloads.time(partial(each.predict_proba, X))[0] for each in (model, peer))
    yield Result(f"FlexibleLDA, predict {len(X):,}", ours, "LightGBM", theirs, faster=1)
    yield _command(path, rows, f"fit --model flexible, {rows:,} flights")[0]
    if not workloads.quick:
        work = "fit --model flexible, floats"
        yield _command(workloads.floats_parquet(), workloads.rows(8_000_000), work)[0]


def rare_levels_chunk(rows, seed):
    """Return requests whose risk of failing depends on two numbers, and on one of many hosts."""
    effects = np.random.default_rng(0).normal(0, 0.7, RARE_LEVELS)
    generator = np.random.default_rng(seed + 1)
    hosts = generator.integers(RARE_LEVELS, size=rows)
    size, load, noise = generator.normal(size=(3, rows))
    odds = effects[hosts] + np.sin(2 * size) + size * load / 2 - 2.5
    names = pa.array([f"host-{host}" for host in range(RARE_LEVELS)])
    columns = {"host": names.take(hosts), "bytes": np.exp(2 * size), "load": load, "noise": noise}
    return pa.table(columns | {LABEL: generator.logistic(size=rows) < odds})


def all_rows(workloads):
    count, step = workloads.pick((20, 1_000_000), (2, 5000))
    path, test = workloads.scratch / "hosts.parquet", rare_levels_chunk(step, count)
    write_parquet((rare_levels_chunk(step, seed) for seed in range(count)), path)
    require_close("row counts", pq.read_metadata(path).num_rows, count * step, 0)
    work = f"{count * step:,} rows, {RARE_LEVELS:,} levels"
    memory, model = _command(path, count * step, f"fit --model flexible, {work}")
    yield memory

    # The pilot is the model of the sample alone, and its probabilities are among the features.
    basis, y = model.basis_, test[LABEL].to_numpy()
    blocks = basis.encoding.blocks(Batch(test.drop_columns(LABEL)), basis.width)
    pilot = np.vstack([basis.with_pilot(rows).numbers[:, basis.parts.proba] for _, rows in blocks])
    ours, theirs = log_loss(y, model.predict_proba(test)), log_loss(y, pilot)
    yield Result(f"log loss, {work}", ours, "its sample alone", theirs, at_most=1, unit="")
