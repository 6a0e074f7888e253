"""LDA and SparseLDA on very many sparse columns."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone

import streamlda as sl
from streamlda.solve.iterative import conjugate_gradients
from tests.support import budget

pytestmark = pytest.mark.filterwarnings("ignore:.*too few to estimate")


def documents(n, words, k=4, length=40):
    """Zipf's law, with a fifth of the words shifted to ones typical of the class."""
    rng = np.random.default_rng(0)
    y = rng.integers(k, size=n)
    tokens = (words ** rng.random((n, length))).astype(int)
    tokens += (rng.random(tokens.shape) < 0.2) * (y[:, None] + 1) * (words // (k + 1))
    cells = np.repeat(np.arange(n), length), tokens.ravel() % words
    return sparse.csr_array((rng.uniform(0.5, 1, tokens.size), cells), (n, words)), y


X, y = documents(300, 2100)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 10_000), st.integers(1, 40), st.integers(1, 5), st.booleans())
def test_block_iterations_solve_dependent_and_zero_columns(seed, d, k, warm):
    rng = np.random.default_rng(seed)
    factor, targets = rng.normal(size=(10, d)), rng.normal(size=(d, k))
    matrix = factor.T @ factor + 0.05 * np.eye(d)
    targets = np.column_stack([targets, -targets.sum(axis=1), np.zeros(d)])
    guess = rng.normal(size=targets.shape) if warm else None
    found = conjugate_gradients(matrix.__matmul__, targets, guess, 1e-10)
    assert_allclose(found, np.linalg.solve(matrix, targets), atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"shrinkage": 0.3},
        {"shrinkage": 1},
        {"shrinkage": 0.1, "shrinkage_target": "identity", "ddof": 1},
        {"ridge": 0.05, "class_weight": {0: 4}, "priors": "uniform", "reduced_rank": 2},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Likely leak")
def test_equals_the_dense_solve(options):
    rows = sparse.hstack([X, (y == 1)[:, None] * 2.0], "csr")
    weights = np.random.default_rng(1).integers(4, size=300)
    found, expected = (sl.LDA(**options).fit(R, y, weights) for R in (rows, rows.toarray()))
    assert (found.stats_.keeps, expected.stats_.moments.kept is None) == ("diagonal", False)
    for name in ("coef_", "intercept_", "scalings_", "eigenvalues_"):
        ours, theirs = getattr(found, name), getattr(expected, name)
        assert_allclose(ours, theirs, rtol=1e-6, atol=1e-6 * np.median(abs(theirs[theirs != 0])))


def test_the_memory_budget_chooses_the_route_for_many_rows():
    rows, labels = documents(3000, 2100)
    found, expected = (
        sl.LDA(shrinkage=0.2).fit(rows, labels, memory=m) for m in (budget(80), "2GB")
    )
    assert (found.stats_.keeps, expected.stats_.keeps) == ("diagonal", "pooled")
    assert_allclose(found.predict_proba(rows), expected.predict_proba(rows), atol=1e-6)


def test_hashed_columns_of_a_table_take_the_same_route():
    rng = np.random.default_rng(0)
    users, labels = rng.integers(3000, size=4000), rng.integers(2, size=4000)
    delay = pa.array(rng.normal(size=4000) + labels, mask=users % 9 == 0)
    table = pa.table({"user": users.astype(str), "delay": delay})
    options = {"features": sl.Features(hashed={"user": 2100})}
    found = sl.LDA(**options).fit(table, labels, memory=budget(80))
    expected = sl.LDA(shrinkage=found.shrinkage_, **options).fit(table, labels)
    assert (found.stats_.keeps, expected.stats_.keeps) == ("diagonal", "pooled")
    assert_allclose(found.predict_proba(table), expected.predict_proba(table), atol=1e-6)


def test_held_out_rows_find_the_small_shrinkage_that_a_close_correlation_needs():
    rng = np.random.default_rng(0)
    labels, common = rng.integers(2, size=6000), rng.normal(size=6000) * 10
    pair = np.column_stack([common + labels + rng.normal(size=6000) / 4, common])
    rows = sparse.hstack([pair, sparse.csr_array((6000, 9000))], "csr")
    model = sl.LDA().fit(rows[:5000], labels[:5000])
    assert model.shrinkage_ < 0.02
    assert model.score(rows[5000:], labels[5000:]) > 0.95


@pytest.mark.parametrize("model", [sl.LDA(), sl.SparseLDA(max_features=40, shrinkage=0.5)], ids=str)
@pytest.mark.parametrize(("n", "words"), [(20_000, 30_000), (500, 100_000)])
def test_neither_the_rows_nor_the_covariance_are_made_dense(model, n, words):
    rows, labels = documents(n + 500, words)
    tracemalloc.start()
    model = clone(model).set_params(n_jobs=1).fit(rows[:n], labels[:n])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 120e6
    assert model.score(rows[n:], labels[n:]) > 0.7


def test_saves_and_takes_new_priors_but_refuses_what_needs_the_rows(tmp_path):
    model = sl.LDA().fit(X, y)
    model.save(tmp_path / "model.npz")
    loaded = sl.load(tmp_path / "model.npz").set_params(priors="uniform")
    assert_allclose(loaded.transform(X), sl.LDA(priors="uniform").fit(X, y).transform(X))
    for use in (
        lambda: model.partial_fit(X, y),
        lambda: model.merge(loaded),
        lambda: loaded.set_params(shrinkage=0.5).predict(X),
    ):
        with pytest.raises(sl.InputError, match="Call fit again on all the rows"):
            use()


@pytest.mark.filterwarnings("ignore:Likely leak")
def test_too_few_rows_to_hold_out_get_a_stated_shrinkage():
    with pytest.warns(sl.StreamLDAWarning, match="too few rows to choose"):
        model = sl.LDA().fit(X[:3], [0, 0, 1])
    assert model.predict(X[:3]).tolist() == [0, 0, 1]


@pytest.mark.parametrize("options", [{"shrinkage": 0}, {"shrinkage": "oas"}, {"n_pca": 5}], ids=str)
def test_options_that_need_the_matrix_are_refused_with_the_alternative(options):
    rows = sparse.eye_array(60_000, 50_000, format="csr")
    with pytest.raises(sl.InputError, match='shrinkage above 0 or "auto"'):
        sl.LDA(**options).fit(rows, np.arange(60_000) % 2, memory="1GB")


def test_a_solve_that_does_not_converge_is_an_error(monkeypatch):
    monkeypatch.setattr("streamlda.solve.iterative.MOST_PASSES", 2)
    with pytest.raises(sl.InputError, match="more shrinkage"):
        sl.LDA(shrinkage=0.01).fit(X, y)


@pytest.mark.parametrize(
    "options",
    [
        {"max_features": 25, "shrinkage": 0.3},
        {"alpha": 0.2, "shrinkage": 0, "ddof": 1},
        {"ridge": 0.01, "class_weight": {0: 4}},
        {"alpha": 0, "shrinkage": 0.3},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Likely leak")
def test_sparse_lda_by_passes_equals_the_dense_solve(options):
    far = 1e4 + y + np.random.default_rng(2).normal(size=300)
    rows = sparse.hstack([X, far[:, None]], "csr")
    weights = np.random.default_rng(1).integers(4, size=300)
    found, expected = (sl.SparseLDA(**options).fit(R, y, weights) for R in (rows, rows.toarray()))
    assert (found.stats_.keeps, expected.stats_.moments.kept is None) == ("diagonal", False)
    assert found.selected_features_ == expected.selected_features_
    assert_allclose(found.predict_proba(rows), expected.predict_proba(rows), atol=1e-6)


@pytest.mark.parametrize("kind", [sl.LDA, sl.SparseLDA])
def test_a_change_that_needs_the_rows_is_refused(kind):
    model = kind(shrinkage=0.9).fit(X, y)
    with pytest.raises(sl.InputError, match="Call fit again on all the rows"):
        model.set_params(ddof=1).predict(X)


def test_what_needs_the_covariance_says_why_it_is_missing():
    model = sl.LDA(shrinkage=0.9).fit(X, y)
    for use in (lambda: model.covariance_, lambda: model.mahalanobis(X)):
        with pytest.raises(sl.InputError, match="many sparse columns"):
            use()
