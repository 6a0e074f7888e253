"""Parquet columns that mean something other than the type in which they are stored."""

import datetime as dt
from contextlib import suppress

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamlda as sl
from streamlda.sources.formats.registry import open_table
from streamlda.sources.listing import list_files
from streamlda.sources.partitions import Plan
from streamlda.sources.scan import ReadOptions, Scan
from streamlda.sources.text.options import TextOptions

Y = np.arange(120) % 2
X = np.random.default_rng(0).normal(size=120)
HOSTS = np.array(["alpha", "beta", "gämma"])[np.arange(120) % 3]


@pytest.fixture
def saved(tmp_path):
    def save(columns, name="t.parquet", **options):
        pq.write_table(pa.table(columns), tmp_path / name, **options)
        return tmp_path / name

    return save


def stats_of(path, features=None, **options):
    return sl.accumulate(sl.read(path, **{"label": "y"} | options), features=features)


def test_a_category_of_integers_gives_levels_as_in_the_frame(tmp_path):
    port = np.array([22, 80, 138])[np.arange(120) % 3]
    frame = pd.DataFrame({"port": pd.Categorical(port), "y": port == 80})
    frame.to_parquet(tmp_path / "t.parquet")
    stats = stats_of(tmp_path / "t.parquet")
    assert stats.feature_names == ["port=22", "port=80", "port=138"]
    np.testing.assert_allclose(stats.means, [[0.5, 0, 0.5], [0, 1, 0]])
    assert stats_of(tmp_path / "t.parquet", where="port > 22").n_rows == 80


def test_a_model_that_knows_a_number_reads_a_category_of_it_as_a_number(tmp_path):
    frame = pd.DataFrame({"port": 10 * Y + np.arange(120) % 3, "y": Y})
    frame.astype({"port": "category"}).to_parquet(tmp_path / "t.parquet")
    assert sl.LDA().fit(frame, "y").score(sl.read(tmp_path / "t.parquet", label="y")) == 1


SPARK = {"use_deprecated_int96_timestamps": True, "store_schema": False}


def test_int96_times_do_not_wrap(saved):
    ends = [dt.datetime(9999, 12, 31)] * 100 + [dt.datetime(2020, 1, 1)] * 20
    stats = stats_of(saved({"x": X, "end": ends, "y": Y}, **SPARK), where="end > '2025-01-01'")
    assert stats.n_rows == 100
    assert stats_of(saved({"end": ends, "y": Y}, **SPARK)).feature_names[1:] == [
        "end.weekday=Fri",
        "end.weekday=Wed",
    ]


def test_int96_times_are_in_utc(saved):
    path = saved({"t": [dt.datetime(2024, 1, 1, 3)] * 120, "y": Y}, **SPARK)
    stats = stats_of(path, sl.Features(timezone="America/New_York"))
    assert stats.feature_names == ["t.hour=22", "t.weekday=Sun"]


def test_int96_times_join_a_fit_on_text_in_its_zone(saved, tmp_path):
    (tmp_path / "t.csv").write_text("t,y\n" + "2024-01-01T03:00:00Z,0\n" * 5)
    stats = stats_of(tmp_path / "t.csv", sl.Features(timezone="America/New_York"))
    path = saved({"t": [dt.datetime(2024, 1, 1, 3)] * 120, "y": Y}, **SPARK)
    stats.partial_fit(sl.read(path, label="y"))
    assert stats.feature_names == ["t.hour=22", "t.weekday=Sun"]


def test_int96_hours_of_the_first_release_merge_only_with_their_like(saved):
    times = [dt.datetime(2024, 1, 1, 3)] * 120
    first, second = (saved({"t": times, "y": Y + n}, f"{n}.parquet", **SPARK) for n in (0, 1))
    old = stats_of(first, sl.Features(timezone="America/New_York", spelling=1))
    new = stats_of(second, sl.Features(timezone="America/New_York"))
    for one, other in ((old, new), (new, old)):
        with pytest.raises(sl.InputError, match=r'hours of "t" may not line up.*--like'):
            one.merge(other)
    assert (old + stats_of(second, old.features)).feature_names == ["t.hour=3", "t.weekday=Mon"]


def spark_vectors(rows, is_sparse):
    def vector(row, sparse):
        at = np.flatnonzero(row)
        if sparse:
            return {"type": 0, "size": len(row), "indices": at, "values": row[at]}
        return {"type": 1, "size": None, "indices": None, "values": row}

    fields = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32())}
    kind = pa.struct(fields | {"values": pa.list_(pa.float64())})
    return pa.array(list(map(vector, rows, is_sparse)), kind)


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_spark_vectors_are_read_whether_dense_or_sparse(saved, share):
    random = np.random.default_rng(1)
    rows = random.normal(size=(120, 5)) * (random.random((120, 5)) < 0.4)
    path = saved({"v": spark_vectors(rows, random.random(120) < share), "y": Y})
    for table in (path, pq.read_table(path), pd.read_parquet(path)):
        stats = stats_of(table)
        assert stats.feature_names == [f"v[{j}]" for j in range(5)]
        np.testing.assert_allclose(stats.means, [rows[k == Y].mean(0) for k in (0, 1)], atol=1e-15)


def test_a_sparse_vector_with_an_index_beyond_its_size_is_refused():
    vectors = spark_vectors(np.eye(2), [True, True]).to_pylist()
    vectors[0]["indices"] = [2]
    with pytest.raises(ValueError, match="indices do not fit"):
        stats_of(pa.table({"v": vectors, "y": [0, 1]}))


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_text_in_a_delta_encoding(saved, encoding):
    columns = {"host": HOSTS, "y": Y.astype(str)}
    stats = stats_of(saved(columns, use_dictionary=False, column_encoding=encoding))
    assert stats.feature_names == ["host=alpha", "host=beta", "host=gämma"]
    np.testing.assert_allclose(stats.means, 1 / 3)


def test_version_2_from_duckdb(tmp_path):
    table = pa.table({"name": [f"n{at % 100}" for at in range(120)], "x": X, "y": Y})
    duckdb.connect().register("t", table).sql(
        f"copy t to '{tmp_path / 't.parquet'}' (parquet_version v2)"
    )
    stats = stats_of(tmp_path / "t.parquet", sl.Features(categorical="name"))
    assert (stats.n_rows, stats.n_features) == (120, 101)


@pytest.mark.filterwarnings("ignore:Left out")
def test_text_with_no_annotation_is_text_and_other_bytes_are_not(saved):
    hosts, labels = (pa.array(text).cast(pa.binary()) for text in (HOSTS, np.where(Y, "a", "b")))
    blobs = [bytes([255, at]) for at in range(120)]
    path = saved({"host": hosts, "blob": blobs, "y": labels}, "t.parquet.gz", store_schema=False)
    stats = stats_of(path, where="host != 'beta'")
    assert stats.feature_names == ["host=alpha", "host=gämma"]
    assert (stats.classes.tolist(), stats.n_rows) == (["a", "b"], 80)


def test_statistics_that_python_cannot_hold_skip_no_rows(saved):
    times = pa.array([1_704_067_200 * 10**6] * 119 + [2**63 - 1], pa.timestamp("us"))
    path = saved({"x": X, "t": times, "y": Y})
    assert stats_of(path, columns="x", where="t >= '2024-01-01'").n_rows == 120


@pytest.mark.filterwarnings("ignore::streamlda.StreamLDAWarning")
def test_a_damaged_page_gives_a_message_and_no_other_error(saved):
    path = saved({"host": HOSTS, "y": HOSTS[::-1]}, compression="none")
    whole, refused = path.read_bytes(), 0
    for at in range(4, 230, 3):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        refused += 1
        with suppress(sl.InputError):
            stats_of(path)
            refused -= 1
    assert refused > 10


def test_a_batch_of_distinct_text_holds_only_its_own_values(saved):
    ids = pa.array(np.random.default_rng(0).integers(2**62, size=150_000)).cast(pa.string())
    [file] = list_files([str(saved({"id": ids}))], None)
    scan = Scan({"id": pa.dictionary(pa.int32(), pa.string())}, Plan(1 << 18))
    batches = list(open_table(file, ReadOptions(), TextOptions()).batches(scan))
    assert sum(map(len, batches)) == 150_000
    assert max(batch.X.nbytes for batch in batches) < 1 << 18
