import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from threadpoolctl import threadpool_info, threadpool_limits

import streamlda as sl
from streamlda.engine import execution
from streamlda.engine.execution import Execution, parse_size
from streamlda.engine.passes import Sum, run
from streamlda.engine.sampling import sample
from streamlda.sources.arrays import ArraySource
from streamlda.sources.read import as_source
from tests.support import blobs, budget, needs_posix


@pytest.mark.parametrize(
    ("text", "size"), [("512MB", 512e6), ("1.5 gb", 1.5e9), ("2GiB", 2 << 30), ("1G", 1e9), (7, 7)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_a_budget_that_cannot_work_is_refused_before_reading():
    unreadable = np.broadcast_to(np.nan, (10_000, 4000)), np.arange(10_000) % 2
    with pytest.raises(ValueError, match="but 100 MB is allowed"):
        sl.accumulate(*unreadable, memory="100MB")
    with pytest.raises(ValueError, match=r"4,000 features would need about \d+ MB.*400 MB is"):
        sl.accumulate(*unreadable, memory="400MB")
    with pytest.raises(ValueError, match='such as "512MB"'):
        sl.accumulate(*unreadable, memory="lots")


def test_memory_is_checked_again_as_classes_grow():
    X, y = blobs(3000, 200, 1000)
    with pytest.raises(ValueError, match=r"200 features and [\d,]+ classes would need"):
        sl.accumulate(X, y, per_class=True, memory="500MB")


@pytest.mark.parametrize(
    "files",
    [
        {
            "self": "0::/pod/app",
            "pod/memory.max": "900000000",
            "pod/app/memory.max": "max",
            "pod/app/cpu.max": "50000 100000",
        },
        {
            "self": "4:memory:/pod\n3:cpu,cpuacct:/pod",
            "memory/memory.limit_in_bytes": "900000000",
            "cpu/pod/cpu.cfs_quota_us": "100000",
            "cpu/pod/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_defaults_follow_the_container(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(execution, "CGROUPS", tmp_path)
    monkeypatch.setattr(execution, "MEMBERSHIP", tmp_path / "self")
    assert execution.available_memory.__wrapped__() == 900_000_000
    assert execution.available_cores.__wrapped__() == 1


def test_physical_memory_is_what_the_system_reports():
    assert execution.physical_memory() == psutil.virtual_memory().total


def test_threads_fit_and_predict_at_once_and_leave_blas_as_it_was():
    X, y = blobs(200_000, 8, 3)
    expected = sl.LDA().fit(X, y).predict(X)
    shared = sl.LDA(n_jobs=2).partial_fit(X, y)
    jobs = [lambda: shared.predict(X), lambda: sl.LDA(n_jobs=2).fit(X, y).predict(X)] * 4
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(8) as pool:
        before = threadpool_info()
        for predictions in pool.map(lambda job: job(), jobs):
            np.testing.assert_array_equal(predictions, expected)
        assert threadpool_info() == before


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_memory_mapped_array_is_not_copied(tmp_path, order):
    shape, fortran = (1_500_000, 32), order == "F"
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.float32, shape, fortran)
    X[:1000] = blobs(1000, 32, 2)[0]
    y = np.arange(len(X), dtype=np.uint8) % 2
    tracemalloc.start()
    try:
        sl.LDA(n_jobs=2).fit(X, y).predict(X)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < X.nbytes / 3


@pytest.mark.parametrize("picking", ["folds", "holdout", "zero weights"])
def test_picking_rows_of_a_wide_array_does_not_copy_it_whole(picking):
    X = np.random.default_rng(0).integers(256, size=(131_000, 500), dtype="u1")
    y, model = np.arange(len(X)) % 2, sl.LDA(covariance="diagonal", n_jobs=1)
    fit = {
        "folds": lambda X, y: sl.cross_validate(model, X, y, folds=2),
        "holdout": lambda X, y: model.fit(as_source(X, y).split(0.1)[0]),
        "zero weights": lambda X, y: model.fit(X, y, X[:, 0], memory="400MB"),
    }[picking]
    fit(X[:2000], y[:2000])
    tracemalloc.start()
    try:
        fit(X, y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < X.nbytes / 2


PEAK = """
import sys
from streamlda.cli.main import run
assert run() == 0
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_one_giant_row_group_stays_within_the_budget(tmp_path):
    rng = np.random.default_rng(0)
    column = rng.normal(size=3_000_000)
    table = pa.table({f"f{j}": np.roll(column, j) for j in range(12)} | {"label": column > 0.5})
    plain = {"compression": "none", "use_dictionary": False, "row_group_size": len(table)}
    pq.write_table(table, tmp_path / "t.parquet", **plain)
    for command in ("fit t.parquet --label label -o m.npz", "predict m.npz t.parquet -o p.parquet"):
        words = [sys.executable, "-c", PEAK, *command.split(), "--memory", str(budget(130))]
        output = subprocess.run(words, cwd=tmp_path, check=True, capture_output=True).stdout
        assert int(output.split()[-1]) * 1024 < budget(130)


def test_a_sample_is_spread_over_sorted_rows_and_can_keep_rare_classes():
    X, y = np.arange(400_000.0)[:, None], np.repeat([0, 1, 2], [200_000, 199_995, 5])
    source = as_source(X, y)
    one, two = (sample(source, 2000, Execution(jobs)) for jobs in (1, 3))
    np.testing.assert_array_equal(one.X, two.X)
    assert np.histogram(one.X, 4, (0, len(y)))[0].min() > 430
    even = sample(source, 50, Execution(2), per_class=True)
    assert np.bincount(even.y.decoded()).tolist() == [50, 50, 5]
    np.testing.assert_array_equal(y[even.X[:, 0].astype(int)], even.y.decoded())


def test_only_one_partition_waits_for_a_thread():
    made, finished, held = [], [], []

    class Counted(ArraySource):
        def partitions(self, plan):
            for partition in super().partitions(replace(plan, batch_bytes=1 << 12)):
                made.append(partition)
                held.append(len(made) - len(finished))
                yield partition

    def slowly(batches):
        count = sum(map(len, batches))
        time.sleep(0.002)
        finished.append(count)
        return count

    total = run(Counted(*blobs(5000, 8, 2)), Sum(slowly), Execution(2)).result
    assert total == 5000
    assert len(made) > 10
    assert max(held) <= 3


@needs_posix("pthread_kill")
def test_ctrl_c_does_not_wait_for_a_slow_batch():
    release, finished = threading.Event(), []

    def stall(batch):
        if not batch.origin.rows:
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            finished.append(release.wait(10))
        return batch

    source = as_source(*blobs(400_000, 8, 2)).map(stall)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sl.accumulate(source, n_jobs=2, memory=budget(70))
        assert not finished
    finally:
        signal.signal(signal.SIGINT, previous)
        release.set()


def test_a_zarr_chunk_that_the_budget_cannot_decode_is_refused():
    X = zarr.create_array({}, data=np.ones((2_000_000, 4)), chunks=(2_000_000, 4))
    with pytest.raises(ValueError, match="decodes a whole chunk of 64 MB"):
        sl.accumulate(X, np.arange(2_000_000) % 2, memory=budget(100))


def test_partial_fit_keeps_to_the_models_n_jobs(tmp_path):
    threads = set()

    def noted(batch):
        threads.add(threading.current_thread())
        return batch

    for part in range(3):
        (tmp_path / f"{part}.csv").write_text(f"x,y\n{part},0\n{part + 5},1\n")
    sl.LDA(n_jobs=1).partial_fit(sl.read(tmp_path, label="y").map(noted))
    assert threads == {threading.current_thread()}
