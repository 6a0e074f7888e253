"""The peak memory of the sparse, iterative and kernel fits, each in a process of its own."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse

from benchmarks.measuring import run_python, run_streamlda
from benchmarks.results import Result
from benchmarks.workloads import FASHION, LABEL, fashion_mnist

_FIT = """
import sys, numpy as np, scipy.sparse, streamlda as sl
X = (scipy.sparse.load_npz if sys.argv[1].endswith("npz") else np.load)(sys.argv[1])
sl.{model}.fit(X, np.arange(X.shape[0]) % {classes})
"""


def memory(workloads):
    yield _genes(workloads)
    yield _documents(workloads)
    if FASHION.exists():
        yield _images(workloads)


def _within(work, usage, allowed):
    note = f"{usage.seconds:.1f} s"
    return Result(work, usage.megabytes, "the allowance", allowed, at_most=1, note=note, unit="MB")


def _genes(workloads):
    X = np.random.default_rng(0).standard_normal((200, workloads.pick(20_000, 500)))
    X[1::2, :50] += 1
    np.save(path := workloads.scratch / "genes.npy", X)
    usage = run_python("-c", _FIT.format(model="SparseLDA(max_features=200)", classes=2), path)
    return _within(f"SparseLDA, 200 × {X.shape[1]:,}", usage, 1000)


def _documents(workloads):
    rows, words = workloads.pick((200_000, 30_000), (2000, 3000))
    generator, y = np.random.default_rng(0), np.arange(rows) % 10
    tokens = (words ** generator.random((rows, 60))).astype(np.int32)
    tokens += (generator.random(tokens.shape) < 0.1) * (y[:, None] + 1) * (words // 11)
    cells = np.repeat(np.arange(rows, dtype=np.int32), 60), tokens.ravel() % words
    X = scipy.sparse.csr_array((generator.random(tokens.size), cells), (rows, words))
    scipy.sparse.save_npz(path := workloads.scratch / "documents.npz", X, compressed=False)
    usage = run_python("-c", _FIT.format(model="LDA()", classes=10), path)
    return _within(f"LDA, sparse {rows:,} × {words:,}", usage, 2000)


def _images(workloads):
    X, y = fashion_mnist("train", workloads.pick(60_000, 1000))
    pixels = pa.FixedSizeListArray.from_arrays(
        np.rint(X * 255).astype(np.uint8).ravel(), X.shape[1]
    )
    table, size = pa.table({"image": pixels, LABEL: y}), workloads.pick(2048, 64)
    usages = []
    for copies in (1, 3):
        path = workloads.scratch / f"images-{copies}.parquet"
        pq.write_table(pa.concat_tables([table] * copies), path, row_group_size=10_000)
        options = "--label", LABEL, "--model", "kernel", "--n-basis", str(size)
        usages.append(run_streamlda("fit", path, *options, "-o", workloads.scratch / "kernel.npz"))
    once, thrice = usages
    work, note = f"KernelLDA, basis of {size:,}, {3 * len(y):,} rows", f"{thrice.seconds:.1f} s"
    return Result(
        work,
        thrice.megabytes,
        "a third of the rows",
        once.megabytes,
        at_most=1.1,
        note=note,
        unit="MB",
    )
