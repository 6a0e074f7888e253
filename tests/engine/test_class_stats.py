import operator
import pickle
from functools import reduce

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import streamlda as sl
from tests.support import as_table, assert_same_statistics, blobs, naive_statistics


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    n=st.integers(5, 400),
    d=st.integers(1, 9),
    k=st.integers(1, 5),
    cuts=st.lists(st.floats(0, 1), max_size=5),
    offset=st.sampled_from([0, 1e3, 1.7e9]),
    weighted=st.booleans(),
    by_class=st.booleans(),
)
def test_any_chunking_equals_the_definition(n, d, k, cuts, offset, weighted, by_class):
    X, y = blobs(n, d, k, seed=n)
    order = np.argsort(y) if by_class else np.arange(n)
    X, y = X[order] + offset, y[order]
    w = np.random.default_rng(n).uniform(0.1, 3, n) if weighted else np.ones(n)
    parts = np.split(np.arange(n), sorted(int(cut * n) for cut in cuts))
    expected = naive_statistics(X, y, w)

    streamed = sl.ClassStats()
    for part in parts:
        streamed.partial_fit(X[part], y[part], w[part])
    shards = [sl.accumulate(X[part], y[part], w[part], per_class=True) for part in parts]
    merged = reduce(operator.add, shards)

    assert_same_statistics(streamed, expected)
    assert_same_statistics(merged, expected)
    np.testing.assert_allclose(merged.class_scatter, expected.class_scatter, atol=1e-9)


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "u1", "i2", "i8", "?", ">f8"])
@pytest.mark.parametrize("layout", ["C", "F", "strided", "reversed"])
def test_every_type_and_memory_order(dtype, layout):
    X, y = blobs(3000, 6, 4)
    X = (X > 0 if dtype == "?" else abs(X) * 20).astype(dtype)
    X = {"C": X, "F": np.asfortranarray(X), "strided": X.repeat(2, 1)[:, ::2], "reversed": X[::-1]}[
        layout
    ]
    before = X.copy()
    assert_same_statistics(sl.accumulate(X, y, n_jobs=2), naive_statistics(X.astype(float), y))
    np.testing.assert_array_equal(X, before)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("k", [2, 3000])
def test_large_arrays_on_several_threads(k, order):
    X, y = blobs(150_000, 5, k)
    X, w = np.asarray(X, order=order), np.random.default_rng(1).uniform(0, 2, len(y))
    first, again = (sl.accumulate(X, y, w, n_jobs=3) for _ in range(2))
    assert_same_statistics(first, naive_statistics(X, y, w))
    np.testing.assert_array_equal(first.scatter, again.scatter)
    np.testing.assert_allclose(first.moments.squares.sum(axis=0), np.diag(first.scatter), 1e-12)


def test_integer_weights_equal_repeated_rows():
    X, y = blobs(200, 3, 3)
    w = np.random.default_rng(0).integers(0, 4, 200) * (y != 2)
    weighted = sl.accumulate(X, y, w)
    assert_same_statistics(weighted, naive_statistics(X.repeat(w, 0), y.repeat(w)))
    assert weighted.n_rows == np.count_nonzero(w)


def test_a_column_constant_within_classes_has_no_scatter_at_all():
    X, y = blobs(999, 3, 3)
    X[:, 0], X[:, 1] = 0.1, np.array([0.1, 0.7, 1e9 / 3])[y]
    w = np.random.default_rng(0).random(999)
    stats = sum(sl.accumulate(X[at::7], y[at::7], w[at::7]) for at in range(7))
    assert not stats.scatter[:2].any()
    assert (stats.means[:, 0] == 0.1).all()


def test_an_outlier_in_the_first_row_costs_no_digits():
    X, y = blobs(50_000, 2, 1)
    w = np.ones(len(y))
    X[0], w[0] = 1e9, 1e-20
    expected = naive_statistics(X[::-1], y, w[::-1])
    assert_same_statistics(sl.accumulate(X, y, w), expected, tolerance=1e-12)


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["b", "a", "é"]),
        np.array(["b", "a", "c"], dtype=object),
        np.array([b"x", b"yy", b"z"]),
        np.array([-1, 2**62, 2**62 + 1]),
        np.array([0.5, 1.0, 4.5]),
        np.array([True, False, True]),
        np.array(["2024-01-01", "2023-05-06", "2020-01-01"], dtype="datetime64[D]"),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_labels_of_any_type_survive_saving(classes, tmp_path):
    X, y = blobs(6000, 2, 3)
    sl.accumulate(X, classes[y]).save(tmp_path / "stats.npz")
    assert_same_statistics(sl.load(tmp_path / "stats.npz"), naive_statistics(X, classes[y]))


def test_one_written_three_ways_is_one_class():
    shards = [sl.accumulate([[1.0], [5.0]], y) for y in ([1, 2], [1.0, 2.0], ["1", "2"])]
    assert sum(shards).classes.tolist() == [1, 2]
    assert sum(shards).counts.tolist() == [3, 3]
    assert sl.accumulate([[1.0], [5.0]], ["1", "2"]).classes.tolist() == ["1", "2"]


@pytest.mark.parametrize("per_class", [False, True])
def test_sparse_rows_equal_dense_rows(per_class):
    rng = np.random.default_rng(0)
    X = sparse.random_array((900, 30), density=0.03, rng=rng).toarray()
    X[:, 4] = 1.7e9 + rng.normal(size=900)
    y, w = rng.integers(0, 3, 900), rng.random(900)
    found = sl.accumulate(sparse.csc_matrix(X), y, w, per_class=per_class)
    assert_same_statistics(found, naive_statistics(X, y, w))


def test_wide_statistics_hold_rows_until_there_are_too_many():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2100, 2048)), rng.integers(0, 3, 2100)
    few = sl.accumulate(X[:20], y[:20]) + sl.accumulate(X[20:50], y[20:50])
    many = few + sl.accumulate(X[50:1000], y[50:1000]) + sl.accumulate(X[1000:], y[1000:])
    assert few.nbytes < 2e6
    for stats, n in ((few, 50), (many, 2100)):
        centred = X[:n] - pd.DataFrame(X[:n]).groupby(y[:n]).transform("mean").to_numpy()
        np.testing.assert_allclose(stats.scatter, centred.T @ centred, atol=1e-9)


def test_derived_sums_and_outer_products():
    X, y = blobs(100, 3, 2)
    stats = sl.accumulate(X, y)
    np.testing.assert_allclose(stats.sums, [X[y == k].sum(axis=0) for k in (0, 1)])
    np.testing.assert_allclose(stats.outer_products, X.T @ X)
    each = sl.accumulate(X, y, per_class=True).outer_products
    np.testing.assert_allclose(each[1], X[y == 1].T @ X[y == 1])


def test_select_by_name_index_or_mask():
    X, y = blobs(100, 4, 2)
    stats = sl.accumulate(as_table(X), y)
    for choice in (["f3", "f1"], [3, 1], [-1, "f1"]):
        assert stats.select(choice).feature_names == ["f3", "f1"]
        assert_same_statistics(stats.select(choice), naive_statistics(X[:, [3, 1]], y))
    assert stats.select([True, False, False, True]).feature_names == ["f0", "f3"]
    with pytest.raises(ValueError, match='Did you mean "f3"'):
        stats.select(["f33"])


@pytest.mark.parametrize("n", [20, 300_000])
@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e200, "too large")]
)
def test_a_bad_number_is_named_and_changes_nothing(n, value, message):
    X, y = blobs(n, 3, 2)
    stats = sl.ClassStats().partial_fit(X[:10], y[:10])
    bad = X.copy()
    bad[n - 3, 2] = value
    with pytest.raises(ValueError, match=f"row {n - 3}, column 2: .*{message}"):
        stats.partial_fit(bad, y + 5)
    assert_same_statistics(stats, naive_statistics(X[:10], y[:10]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": np.ones((50, 4))}, "4 features.*expecting 3"),
        ({"y": np.ones(49)}, "50 rows, but y has 49"),
        ({"y": np.linspace(0, 1, 50)}, "looks continuous"),
        ({"y": ["a"] * 49 + [None]}, "row 49.*missing"),
        ({"y": ["a"] * 49 + [np.nan]}, "row 49.*missing"),
        ({"sample_weight": -np.arange(50)}, "row 1.*not negative"),
        ({"X": np.ones(50)}, "Reshape"),
        ({"X": np.full((50, 3), "a")}, "pass a table"),
    ],
)
def test_a_rejected_chunk_changes_nothing(change, message):
    X, y = blobs(50, 3, 2)
    stats = sl.ClassStats().partial_fit(X, y)
    with pytest.raises(ValueError, match=message):
        stats.partial_fit(**({"X": X, "y": y} | change))
    assert_same_statistics(stats, naive_statistics(X, y))


def test_a_loop_may_reuse_its_buffers_and_a_pickle_holds_no_rows():
    X, y = blobs(600, 3, 2)
    stats, buffer, labels = sl.ClassStats(), np.empty((1, 3)), np.empty(1, np.uint8)
    for row, label in zip(X, y, strict=True):
        buffer[0], labels[0] = row, label
        stats.partial_fit(buffer, labels)
    pickled = pickle.dumps(stats)
    assert X[-1].tobytes() not in pickled
    assert_same_statistics(pickle.loads(pickled), naive_statistics(X, y))


def test_merging_leaves_both_sides_as_they_were():
    X, y = blobs(100, 3, 2)
    first, second = sl.accumulate(X[:50], y[:50]), sl.accumulate(X[50:], y[50:])
    (first + second).partial_fit(X, y)
    assert_same_statistics(first, naive_statistics(X[:50], y[:50]))
    with pytest.raises(ValueError, match="read-only"):
        first.means[0] = 0


def test_statistics_too_large_are_refused_before_reading():
    X = np.broadcast_to(np.float32(np.nan), (10**6, 200_000))
    with pytest.raises(ValueError, match=r"200,000 features would need about 1\.3 TB"):
        sl.accumulate(X, np.zeros(10**6))


@pytest.mark.parametrize("kind", [np.dtypes.StringDType(), bytes])
def test_every_kind_of_text_is_saved_and_meets_the_others(tmp_path, kind):
    rows, labels = np.arange(6.0)[:, None], np.array(list("ababab"))
    sl.accumulate(rows, labels.astype(kind)).save(tmp_path / "stats.npz")
    for first in (sl.load(tmp_path / "stats.npz"), sl.accumulate(rows, labels.astype(kind))):
        both = first + sl.accumulate(rows, labels)
        assert (both.classes.tolist(), both.counts.tolist()) == (["a", "b"], [6, 6])


@pytest.mark.parametrize("factor", [1e-200, 1e200])
def test_scaling_out_of_range_is_refused(factor):
    scaled = sl.accumulate([[0.0], [1.0], [5.0]], [0, 0, 1]) * factor
    with pytest.raises(ValueError, match="out of the range of float64"):
        scaled * factor
