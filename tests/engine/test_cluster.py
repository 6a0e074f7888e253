import gzip
import logging
import os
import time
import warnings
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow.csv as csv
import pyarrow.parquet as pq
import pytest
import zarr
from distributed import Client, LocalCluster

import streamlda as sl
from benchmarks.access_log import log_lines
from streamlda.cli.main import main
from tests.features.test_words import assert_same, messages
from tests.sources.text.logs.test_log_file import changing
from tests.support import as_table, assert_same_statistics, blobs, budget, naive_statistics

X, Y = blobs(60_000, 3, 3)
EXPECTED = naive_statistics(X, Y)


def local_cluster(**options):
    return LocalCluster(
        host="127.0.0.1",
        threads_per_worker=1,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        **options,
    )


@pytest.fixture(scope="module")
def client():
    with local_cluster(n_workers=2) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("cluster"), as_table(X, Y)
    pq.write_table(table, folder / "t.parquet", row_group_size=2000)
    csv.write_csv(table, folder / "t.csv")
    (folder / "t.csv.gz").write_bytes(gzip.compress((folder / "t.csv").read_bytes(), 1))
    table.to_pandas().to_json(folder / "t.jsonl", orient="records", lines=True, double_precision=15)
    group = zarr.create_group(folder / "t.zarr")
    group.create_array("X", data=X, chunks=(7000, 2))
    group.create_array("label", data=Y, chunks=(9000,))
    return folder


@pytest.mark.parametrize("name", ["t.parquet", "t.csv", "t.csv.gz", "t.jsonl", "t.zarr"])
def test_workers_read_every_format(client, folder, name):
    here = os.getpid()

    def elsewhere(batch):
        assert os.getpid() != here
        return batch

    source = sl.read(folder / name, label="label")
    stats = sl.accumulate(source.map(elsewhere), client=client, memory=budget(9))
    assert_same_statistics(stats, EXPECTED)
    assert stats.ledger == sl.accumulate(source).ledger


@pytest.mark.parametrize("name", ["t.parquet", "t.csv", "t.csv.gz", "t.zarr"])
def test_a_relative_path_is_from_the_clients_folder(client, folder, name, monkeypatch):
    monkeypatch.chdir(folder)
    source = sl.read(name, label="label")
    monkeypatch.chdir(folder.parent)
    stats = sl.accumulate(source, client=client)
    assert_same_statistics(stats, EXPECTED)
    assert source.name == name and str(folder) not in str(stats.ledger.to_json())


def test_workers_choose_the_words_that_one_process_does(client, tmp_path):
    table, y = messages(900, n_words=200)
    for part in range(3):
        table.assign(y=y)[part::3].to_parquet(tmp_path / f"{part}.parquet", index=False)
    few = sl.Features(text="message", max_words=40)
    stats = sl.accumulate(sl.read(tmp_path, label="y"), features=few, client=client)
    assert_same(stats, sl.accumulate(table, y, features=few))


def test_workers_read_rotated_logs_for_a_flexible_model(client, tmp_path):
    (tmp_path / "access.log").write_bytes(log_lines(2500, 1)[0])
    (tmp_path / "access.log.1.gz").write_bytes(gzip.compress(log_lines(500, 2)[0]))
    source = sl.read(f"{tmp_path}/access.log*", label="status >= 500", exclude="client")
    model, alone = sl.FlexibleLDA().fit(source, client=client), sl.FlexibleLDA().fit(source)
    assert model.stats_.ledger == alone.stats_.ledger
    np.testing.assert_allclose(model.predict_proba(source), alone.predict_proba(source), atol=1e-9)


def test_workers_follow_the_changing_fields_of_a_log(client, tmp_path):
    (tmp_path / "u.log").write_text(changing(range(220_000)))
    source = sl.read(tmp_path / "u.log", label="y")
    stats, n = sl.accumulate(source, client=client, memory=budget(9)), np.arange(220_000.0)
    assert_same_statistics(stats, naive_statistics(np.column_stack([n, n * n]), n % 3 == 0))


def test_arrays_on_a_cluster(client, folder):
    stored = zarr.open_array(folder / "t.zarr/X", mode="r")
    for features in (stored, da.from_zarr(stored)):
        assert_same_statistics(sl.accumulate(features, Y, client=client), EXPECTED)


def test_the_commands_use_a_scheduler(client, folder, tmp_path, capsys):
    data, model, out = folder / "t.parquet", tmp_path / "m.npz", tmp_path / "p.parquet"
    cluster = ["--scheduler", client.scheduler.address]
    fit = ["fit", data, "--label", "label", "--holdout", "0.2", "--tune", "-o", model]
    assert main([*map(str, fit), *cluster]) == 0
    assert main([*map(str, ["predict", model, data, "--explain", "1", "-o", out]), *cluster]) == 0
    train = sl.read(data, label="label").split(0.2)[0]
    assert_same_statistics(sl.load(model).stats_, sl.accumulate(train))
    np.testing.assert_array_equal(pd.read_parquet(out)["prediction"], sl.load(model).predict(X))
    strongest = np.abs(sl.load(model).explain(X).values).max(axis=1)
    np.testing.assert_allclose(pd.read_parquet(out)["reason1_effect"].abs(), strongest)
    assert logging.root.manager.disable == logging.NOTSET


def test_a_workers_error_arrives_as_it_is(client, folder, tmp_path):
    (tmp_path / "bad.csv").write_text((folder / "t.csv").read_text() + "1,oops,3,0\n")
    with pytest.raises(sl.InputError, match=r"bad\.csv, line 60002, column f1"):
        sl.accumulate(sl.read(tmp_path / "bad.csv", label="label"), client=client, memory=budget(9))


def test_a_bad_cell_leaves_the_users_own_futures_alone(client, tmp_path):
    for k in range(4):
        rows = "".join(f"{i % 7 + k},{i % 2}\n" for i in range(100))
        (tmp_path / f"{k}.csv").write_text("x,y\n" + rows + "12 ms,1\n" * (k == 0))
    (own,) = client.scatter([b"the user's data"], hash=False)
    for _ in range(12):
        with pytest.raises(sl.InputError, match=r"0\.csv, line 102, column x"):
            sl.LDA().fit(sl.read(tmp_path, label="y"), client=client)
    assert client.submit(len, own).result() == 15


def test_workers_report_unseen_levels(client, tmp_path):
    rows = pd.DataFrame({"x": X[:, 0], "kind": np.where(Y == 0, "a", "b"), "label": Y})
    model = sl.LDA().fit(rows.assign(kind=np.roll(rows.kind, 1)), "label")
    for start in range(0, len(rows), 10_000):
        part = rows[start : start + 10_000]
        part.assign(kind=part.kind if start else "new").to_parquet(tmp_path / f"{start}.parquet")
    with pytest.warns(sl.StreamLDAWarning, match=r"kind in 16\.7% of the rows"):
        sl.evaluate(model, sl.read(tmp_path, label="label"), client=client)


def test_a_late_column_starts_the_pass_again_on_the_workers(client, tmp_path, monkeypatch):
    monkeypatch.setattr("streamlda.sources.text.reader.SAMPLE_BYTES", 1024)
    late = np.where(np.arange(len(Y)) < 50_000, None, "timeout")
    late[1000] = "404"
    pd.DataFrame({"x": X[:, 0], "late": late, "y": Y}).to_csv(tmp_path / "t.csv", index=False)
    source = sl.read(tmp_path / "t.csv", label="y")
    stats = sl.accumulate(source, client=client, memory=budget(9))
    levels = [late == level for level in ("404", "timeout", None)]
    assert_same_statistics(stats, naive_statistics(np.column_stack([X[:, 0], *levels]), Y))


def test_killing_a_worker_changes_nothing(client, folder, tmp_path):
    marker = str(tmp_path / "killed")

    def die_once(batch):
        if batch.origin.rows > 30_000 and not Path(marker).exists():
            Path(marker).touch()
            os._exit(9)
        return batch

    source = sl.read(folder / "t.csv", label="label")
    calm = sl.accumulate(source, client=client, memory=budget(9))
    stats = sl.accumulate(source.map(die_once), client=client, memory=budget(9))
    assert Path(marker).exists()
    assert_same_statistics(stats, EXPECTED)
    np.testing.assert_array_equal(stats.scatter, calm.scatter)
    client.wait_for_workers(2)


AT_WORK, CROWDS = [], []


def count_company(batch):
    AT_WORK.append(batch)
    time.sleep(0.02)
    CROWDS.append(len(AT_WORK))
    AT_WORK.pop()
    return batch


def test_workers_that_join_after_the_start_share_the_work(tmp_path):
    table = as_table(X, Y)
    for start in range(0, len(Y), 3000):
        pq.write_table(table.slice(start, 3000), tmp_path / f"{start}.parquet")
    source = sl.read(tmp_path, label="label").map(count_company)
    with (
        local_cluster(n_workers=0, processes=False, protocol="tcp") as cluster,
        Client(cluster, set_as_default=False) as client,
        warnings.catch_warnings(action="always"),
    ):
        heard = []
        warnings.showwarning = lambda message, *_: (heard.append(str(message)), cluster.scale(2))
        assert_same_statistics(sl.accumulate(source, client=client), EXPECTED)
    assert "no workers yet" in heard[0]
    assert max(CROWDS) == 2


def test_a_partition_that_kills_every_worker_is_a_clear_error(client, folder):
    source = sl.read(folder / "t.csv.gz", label="label").map(lambda batch: os._exit(1))
    client.cluster.scheduler.allowed_failures = 0
    with pytest.raises(sl.InputError, match="died, perhaps for lack of memory"):
        sl.accumulate(source, client=client)


def test_workers_follow_the_reading_options_and_the_model_remembers_them(client, tmp_path):
    regions, x = np.array(["NA", "it's", "a;b"])[Y], np.where(X[:, 0] > 2, np.nan, X[:, 0])
    cells = zip(np.nan_to_num(x, nan=-999), np.char.replace(regions, "'", "\\'"), strict=True)
    lines = (f"{v};'{region}';{int(v > 0)}\n" for v, region in cells)
    (path := tmp_path / "a.csv").write_text("".join(lines))
    options = {"names": ["x", "region", "y"], "quote": "'", "escape": "\\", "na_values": ["-999"]}
    model = sl.LDA().fit(sl.read(path, label="y", delimiter=";", **options), client=client)
    levels = pd.get_dummies(regions)
    encoded = np.column_stack([np.nan_to_num(x, nan=np.nanmean(x)), np.isnan(x), levels])
    assert_same_statistics(model.stats_, naive_statistics(encoded, (x > 0) * 1))
    scored = sl.evaluate(model, sl.read(path, label="y"), client=client)
    assert scored.accuracy == model.score(pd.DataFrame({"x": x, "region": regions}), (x > 0) * 1)
