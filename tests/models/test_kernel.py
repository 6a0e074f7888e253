import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.linalg import eigh
from scipy.spatial.distance import cdist
from sklearn.datasets import make_circles
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.preprocessing import PolynomialFeatures

import streamlda as sl
from tests.support import blobs

FASHION = Path("/usr/share/datasets/fashion-mnist")

X, y = make_circles(600, noise=0.08, factor=0.5, random_state=0)


@pytest.mark.parametrize(
    "kernel",
    [{"kernel": "rbf", "gamma": 0.3}, {"kernel": "poly", "gamma": 0.2, "degree": 3, "coef0": 2}],
    ids=str,
)
def test_the_rows_as_a_basis_give_textbook_kernel_fisher_analysis(kernel):
    rows, labels = blobs(70, 7, 3)
    (rows, new), labels, ridge = np.split(rows, [50]), labels[:50], 0.01
    options = {key: value for key, value in kernel.items() if key != "kernel"}
    K, across = (pairwise_kernels(part, rows, kernel["kernel"], **options) for part in (rows, new))
    means = np.array([K[labels == k].mean(axis=0) for k in range(3)])[labels]
    within, between = (M.T @ M / 50 for M in (K - means, means - K.mean(axis=0)))
    values, vectors = eigh(between, within + ridge * K)
    expected = (across - K.mean(axis=0)) @ vectors[:, :-3:-1]
    model = sl.KernelLDA(**kernel, basis=rows, ridge=ridge).fit(rows, labels)
    assert_allclose(model.eigenvalues_, values[:-3:-1], rtol=1e-7)
    found = model.transform(new)
    assert_allclose(found, expected * np.sign(found[0] * expected[0]), atol=1e-6)


def test_a_quadratic_kernel_with_no_penalty_is_lda_on_the_products():
    model = sl.KernelLDA(kernel="poly", degree=2, shrinkage=0).fit(X, y)
    products = PolynomialFeatures(2, include_bias=False).fit_transform(X)
    expected = LinearDiscriminantAnalysis().fit(products, y).decision_function(products)
    assert model.basis_.size == 6
    assert_allclose(model.decision_function(X), expected, atol=1e-6)


@pytest.mark.parametrize("kernel", ["rbf", "poly"])
def test_rings_are_told_apart_in_any_units(kernel):
    rescaled = X * [1e-4, 1e5] + [3, 1e9]
    found, expected = (sl.KernelLDA(kernel=kernel).fit(R[:400], y[:400]) for R in (rescaled, X))
    assert found.score(rescaled[400:], y[400:]) > 0.98
    assert_allclose(found.predict_proba(rescaled), expected.predict_proba(X), atol=1e-6)


def test_input_sorted_by_class_gives_every_class_its_share_of_centres():
    labels = np.repeat(np.arange(4), 10_000)
    rows = np.random.default_rng(0).normal(size=(40_000, 5)) + 12 * np.eye(5)[labels]
    basis = sl.KernelLDA(n_basis=200).fit(rows, labels).basis_
    owners = (basis.centres / basis.scale + basis.origin).argmax(axis=1)
    assert np.bincount(owners, minlength=4).min() > 30


def test_a_column_that_varies_only_in_a_very_rare_class_is_used():
    rows, labels = blobs(200_000, 3, 2)
    labels[-5:] = 2
    rows = np.column_stack([rows, labels == 2])
    model = sl.KernelLDA(n_basis=32).fit(rows, labels)
    assert model.dropped_features_ == []
    assert model.predict(rows[-5:]).tolist() == [2] * 5


@pytest.mark.parametrize("n", [12, 100, 600])
def test_no_centre_is_a_training_row(n):
    rows, labels = blobs(n, 8, 2)
    rows, labels = np.tile(rows, (2, 1)), np.tile(labels, 2)
    basis = sl.KernelLDA().fit(rows, labels).basis_
    assert cdist(basis.centres / basis.scale + basis.origin, rows).min() > 0.1


def test_the_seed_fixes_the_basis():
    first, again, other = (sl.KernelLDA(n_basis=9, random_state=s).fit(X, y) for s in (1, 1, 2))
    assert first.basis_ == again.basis_ != other.basis_


def test_the_first_chunk_gives_the_basis_only_if_it_covers_the_classes():
    model = sl.KernelLDA(n_basis=30)
    with pytest.raises(sl.InputError, match=r"no basis yet.*Call fit on a sample"):
        model.partial_fit(X, y)
    with pytest.raises(sl.InputError, match="no rows of 1"):
        model.partial_fit(X[y == 0], y[y == 0], classes=[0, 1])
    with pytest.warns(sl.StreamLDAWarning, match="too few for n_basis"):
        sl.KernelLDA().partial_fit(X[:50], y[:50], classes=[0, 1])
    model.partial_fit(X[:200], y[:200], classes=[0, 1]).partial_fit(X[200:], y[200:])
    expected = sl.KernelLDA(basis=model.basis_).fit(X, y)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-7)


@pytest.mark.parametrize("form", [np.array, pd.DataFrame, sparse.csr_array, np.ndarray.tolist])
def test_shards_given_the_same_rows_as_a_basis_merge_after_saving(form, tmp_path):
    rows = pd.DataFrame(X) if form is pd.DataFrame else X
    for k in (0, 1):
        shard = sl.KernelLDA(basis=form(X[:15])).partial_fit(rows[y == k], y[y == k])
        shard.save(tmp_path / f"{k}.npz")
    merged = sl.load(tmp_path / "0.npz").merge(sl.load(tmp_path / "1.npz"))
    expected = sl.KernelLDA(basis=X[:15]).fit(X, y)
    assert_allclose(merged.predict_proba(X), expected.predict_proba(X), atol=1e-8)


def test_a_basis_overrules_no_option_silently():
    basis = sl.KernelLDA(n_basis=9).fit(X, y).basis_
    with pytest.raises(sl.InputError, match="made with kernel='rbf'"):
        sl.KernelLDA(kernel="poly", basis=basis).fit(X, y)


def test_constant_columns_are_named_and_a_bad_cell_is_found():
    rows = np.column_stack([np.tile(X, (20, 1)), np.full(12_000, 0.1)])
    assert sl.KernelLDA(n_basis=9).fit(rows, np.tile(y, 20)).dropped_features_ == ["x2"]
    rows[9876, 1] = np.nan
    with pytest.raises(sl.InputError, match=r"9,?876.*NaN"):
        sl.KernelLDA(n_basis=9).fit(rows, np.tile(y, 20))


def test_a_basis_too_large_for_memory_is_refused():
    wide = sparse.eye_array(3000, 2_000_000, format="csr")
    with pytest.raises(sl.InputError, match="smaller n_basis"):
        sl.KernelLDA().fit(wide, np.arange(3000) % 2, memory="1GB")


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "sigmoid"},
        {"gamma": 0},
        {"gamma": "auto"},
        {"degree": 1.5},
        {"coef0": -1},
        {"n_basis": 0},
        {"standardise": "yes"},
        {"random_state": -1},
        {"basis": "rows"},
        {"degree": 400, "kernel": "poly", "gamma": 100},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(sl.InputError, match=next(iter(options))):
        sl.KernelLDA(**options).fit(X, y)


def test_beats_lda_on_fashion_mnist():
    if not FASHION.is_dir():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION / f"t10k-{name}-ubyte.gz").read_bytes()), np.uint8)
        for name in ("images-idx3", "labels-idx1")
    )
    images, labels = images[16:].reshape(-1, 784), labels[8:]
    kernel, linear = (
        model.fit(images[:6000], labels[:6000]).score(images[6000:], labels[6000:])
        for model in (sl.KernelLDA(n_basis=512), sl.LDA())
    )
    assert kernel > linear + 0.03


@pytest.mark.parametrize("n", [300, 9000])
def test_class_weights_give_the_model_of_the_matching_sample_weights(n):
    rows, labels = blobs(n, 4, 2)
    labels[:9] = 2
    weights = n / 3 / np.bincount(labels)[labels]
    found = sl.KernelLDA(n_basis=20, class_weight="balanced").fit(rows, labels)
    expected = sl.KernelLDA(n_basis=20).fit(rows, labels, weights)
    assert_allclose(found.predict_proba(rows), expected.predict_proba(rows), atol=1e-8)


def test_the_order_of_a_tables_columns_does_not_change_the_basis():
    rows, labels = blobs(300, 4, 3)
    frame = pd.DataFrame(rows, columns=list("pqrs")).assign(c=np.where(rows[:, 0] > 0, "a", "b"))
    found, expected = (
        sl.KernelLDA(n_basis=20).fit(frame[list(order)], labels) for order in ("rcspq", "pqrsc")
    )
    assert_allclose(found.predict_proba(frame), expected.predict_proba(frame), atol=1e-8)


@pytest.mark.parametrize("unit", [1e-60, 1e60])
def test_unstandardised_columns_may_be_beyond_the_range_of_float32(unit):
    found, expected = (sl.KernelLDA(n_basis=20, standardise=False).fit(R, y) for R in (X * unit, X))
    assert_allclose(found.predict_proba(X * unit), expected.predict_proba(X), atol=1e-8)


@pytest.mark.parametrize("outlier", [30, -1e3, 999_999_999])
def test_one_far_value_does_not_set_its_columns_unit(outlier):
    dirty = X.copy()
    dirty[0, 0] = outlier
    assert sl.KernelLDA().fit(dirty, y).score(X, y) >= sl.KernelLDA().fit(X, y).score(X, y) - 0.01
