import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import streamlda as sl
from tests.support import as_table, blobs

X, y = blobs(500, 12, 3)
BLOCKS = [[0, 1, 2, 3], [3, 9, 5, 7], [10, -1]]


def by_hand(rows, blocks, components=None):
    first = LinearDiscriminantAnalysis(n_components=components)
    outputs = np.hstack([first.fit_transform(rows[:, block], y) for block in blocks])
    return LinearDiscriminantAnalysis().fit(outputs, y).predict_proba(outputs)


@pytest.mark.parametrize("components", [None, 1])
def test_equals_scikit_learns_lda_stacked_by_hand(components):
    model = sl.HierarchicalLDA(blocks=BLOCKS, block_components=components).fit(X, y)
    assert_allclose(model.predict_proba(X), by_hand(X, BLOCKS, components), atol=1e-10)
    outputs = (X - model.basis_.average) @ model.basis_.matrix
    assert_allclose(outputs @ model.coef_.T + model.intercept_, model.decision_function(X))


def test_a_number_gives_runs_of_columns():
    model = sl.HierarchicalLDA(blocks=5).fit(X, y)
    assert_allclose(model.predict_proba(X), by_hand(X, np.split(range(12), [5, 10])), atol=1e-10)


def test_blocks_may_name_columns_and_the_items_of_a_list():
    table = as_table(X[:, :4]).append_column("image", pa.array(X[:, 4:].tolist()))
    blocks = [["f0", "F1", "image[0]"], ["image"], [2, 3, 11]]
    model = sl.HierarchicalLDA(blocks=blocks).fit(table, y)
    assert model.blocks_[2] == ["f2", "f3", "image[7]"]
    expected = by_hand(X, [[0, 1, 4], range(4, 12), [2, 3, 11]])
    assert_allclose(model.predict_proba(table), expected, atol=1e-10)


def test_late_categories_and_missing_values_equal_their_encoded_columns(tmp_path):
    colour = np.where(X[:, 0] > 0, "red", np.where(np.arange(500) > 400, "green", "blue"))
    missing = np.arange(500) < 120
    table = as_table(X[:, :3], y, colour=colour, delay=pa.array(X[:, 3], mask=missing))
    for part in range(5):
        pq.write_table(table.slice(100 * part, 100), tmp_path / f"{part}.parquet")
    blocks = [["f0", "colour"], ["f1", "f2", "delay"]]
    model = sl.HierarchicalLDA(blocks=blocks).fit(sl.read(tmp_path, label="label"))
    filled = np.where(missing, X[~missing, 3].mean(), X[:, 3])
    encoded = np.column_stack(
        [X[:, 0], colour == "red", colour == "green", X[:, 1:3], filled, missing]
    )
    expected = by_hand(encoded, [[0, 1, 2], [3, 4, 5, 6]])
    assert_allclose(model.predict_proba(table), expected, atol=1e-9)


def test_constant_blocks_and_leaks_are_named():
    rows = np.column_stack([X[:, :4], np.ones((500, 2)), y])
    with pytest.warns(sl.StreamLDAWarning, match="leak of the label: x6"):
        model = sl.HierarchicalLDA(blocks=2).fit(rows, y)
    assert (model.dropped_features_, model.leaking_features_) == (["x4", "x5"], ["x6"])
    assert model.score(rows, y) == 1


def test_wide_sparse_rows_need_neither_the_full_matrix_nor_dense_rows():
    labels = np.arange(3000) % 2
    noise = sparse.random_array((3000, 6000), density=0.01, rng=np.random.default_rng(0))
    rows = sparse.hstack([noise, blobs(3000, 1, 2)[0] + 6 * labels[:, None]], "csr")
    tracemalloc.start()
    model = sl.HierarchicalLDA(n_jobs=1).fit(rows[:2500], labels[:2500])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6
    assert model.score(rows[2500:], labels[2500:]) > 0.7


def test_more_rows_are_refused_with_the_alternative():
    model = sl.HierarchicalLDA().fit(X, y)
    assert not hasattr(model, "partial_fit")
    with pytest.raises(sl.InputError, match=r"basis=model\.basis_"):
        model.partial_fit(X, y)


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([], "blocks must be"),
        ([0, 1], "blocks must be"),
        ([[0], []], "blocks must be"),
        ([[0.5]], "blocks must be"),
        (["f0", "f1"], "blocks must be"),
        ([[0, 12]], "no column 12"),
        ([["f00"]], 'Did you mean "f0"'),
    ],
)
def test_bad_blocks_are_named(blocks, message):
    with pytest.raises(sl.InputError, match=message):
        sl.HierarchicalLDA(blocks=blocks).fit(as_table(X), y)


def test_blocks_too_large_for_memory_are_refused():
    wide = sparse.eye_array(10, 40_000, format="csr")
    with pytest.raises(sl.InputError, match="smaller blocks"):
        sl.HierarchicalLDA(blocks=20_000).fit(wide, np.arange(10) % 2, memory="1GB")
