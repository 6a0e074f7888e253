"""What every estimator promises. Add a new one to ESTIMATORS."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectFromModel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import streamlda as sl
from streamlda.models.registry import MODELS, core_class
from tests.support import as_table, blobs

pytestmark = pytest.mark.filterwarnings("ignore::streamlda.errors.StreamLDAWarning")

# Those whose partial_fit and merge are exact, then those that need more than one pass.
ONE_PASS = [
    sl.LDA(),
    sl.LDA(2, shrinkage="auto", class_weight="balanced", reduced_rank=1),
    sl.LDA(covariance="diagonal"),
    sl.LDA(n_pca=3, ddof=1),
    sl.QDA(),
    sl.QDA(pooling=0.3, shrinkage="oas", costs=1 - np.eye(3)),
    sl.QDA(covariance="diagonal"),
    sl.SparseLDA(max_features=4),
    sl.SparseLDA(alpha=0.1, shrinkage=0.2, class_weight="balanced"),
]
ESTIMATORS = [
    *ONE_PASS,
    sl.LDA(shrinkage="ledoit-wolf"),
    sl.KernelLDA(n_basis=20),
    sl.KernelLDA(kernel="poly", degree=2, n_basis=20, shrinkage="ledoit-wolf"),
    sl.FlexibleLDA(),
    sl.HierarchicalLDA(blocks=[[0, 1, 2], [2, 3, 5, 4]]),
]
CHECKED = [sl.LDA(), sl.QDA(), sl.LDA(covariance="diagonal")]
CHECKED += [sl.SparseLDA(), sl.KernelLDA(), sl.FlexibleLDA(), sl.HierarchicalLDA()]
PROJECTING = [estimator for estimator in ESTIMATORS if hasattr(estimator, "transform")]

X, codes = blobs(300, 6, 3)
y = np.array(["a", "b", "c"])[codes]


def each(estimators):
    return pytest.mark.parametrize("estimator", estimators, ids=lambda e: " ".join(repr(e).split()))


def assert_same_model(found, expected, rows=X):
    assert found.classes_.tolist() == expected.classes_.tolist()
    assert_allclose(found.predict_proba(rows), expected.predict_proba(X), rtol=0, atol=1e-10)
    if hasattr(expected, "transform"):
        assert_allclose(found.transform(rows), expected.transform(X), rtol=0, atol=1e-10)


@pytest.mark.parametrize("kind", MODELS)
def test_a_registered_model_is_its_core_with_every_parameter_documented(kind):
    estimator, core = getattr(sl, kind), core_class(kind)
    assert issubclass(estimator, core) and core.kind == kind
    assert any(type(checked) is estimator for checked in CHECKED)
    assert estimator().get_params() == core().get_params()
    documented = estimator.__doc__.partition("Parameters")[2].partition("Attributes")[0]
    assert set(core().get_params()) <= set(re.findall(r"\w+", documented))


@each(CHECKED)
def test_scikit_learns_estimator_checks_pass(estimator):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    assert len(results) > 40
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


@each(ESTIMATORS)
def test_the_ways_of_predicting_agree(estimator):
    model = clone(estimator).fit(X, y)
    proba, labels = model.predict_proba(X), model.predict(X)
    assert_allclose(proba.sum(axis=1), 1)
    assert_allclose(np.exp(model.predict_log_proba(X)), proba)
    assert_array_equal(model.classes_[proba.argmax(axis=1)], labels)
    assert_array_equal(model.classes_[model.decision_function(X).argmax(axis=1)], labels)
    assert model.score(X, y) == pytest.approx((labels == y).mean())
    assert model.score(X, y) > 0.7
    assert model.mahalanobis(X).shape == (300, 3)


@each(ESTIMATORS)
def test_works_in_a_pipeline_and_a_grid_search(estimator):
    pipeline = make_pipeline(StandardScaler(), clone(estimator))
    name = f"{pipeline.steps[-1][0]}__priors"
    search = GridSearchCV(pipeline, {name: [[1 - 2e-9, 1e-9, 1e-9], "uniform"]}, cv=2).fit(X, y)
    assert search.best_params_ == {name: "uniform"}


@each(PROJECTING)
def test_set_output_gives_named_columns_and_keeps_the_index(estimator):
    frame = pd.DataFrame(X, columns=list("pqrstu"), index=np.arange(300) + 7)
    projected = clone(estimator).set_output(transform="pandas").fit_transform(frame, y)
    assert projected.columns.tolist() == ["ld1", "ld2"]
    assert projected.index.equals(frame.index)


@each(ESTIMATORS)
def test_survives_pickling_and_saving(estimator, tmp_path):
    model = clone(estimator).fit(X, y)
    model.save(tmp_path / "model.npz")
    for restored in (pickle.loads(pickle.dumps(model)), sl.load(tmp_path / "model.npz")):
        assert repr(restored) == repr(model)
        assert_array_equal(restored.predict_proba(X), model.predict_proba(X))
        assert_allclose(restored.mahalanobis(X), model.mahalanobis(X))
    assert b"sklearn" not in pickle.dumps(model.predictor())


@each(ONE_PASS)
def test_chunks_sorted_by_class_equal_one_fit(estimator):
    model = clone(estimator)
    for rows in np.array_split(np.argsort(y)[::-1], 7):
        model.partial_fit(X[rows], y[rows])
    assert_same_model(model, clone(estimator).fit(X, y))


@each(ONE_PASS)
def test_merged_shards_equal_one_fit_and_stay_as_they_were(estimator):
    first = y == "b"
    left, right = (clone(estimator).partial_fit(X[part], y[part]) for part in (first, ~first))
    assert_same_model(left.merge(right), clone(estimator).fit(X, y))
    assert left.classes_.tolist() == ["b"] and right.classes_.tolist() == ["a", "c"]


@each(ONE_PASS)
def test_a_loaded_model_goes_on_learning(estimator, tmp_path):
    clone(estimator).fit(X[:200], y[:200]).save(tmp_path / "model.npz")
    model = sl.load(tmp_path / "model.npz").partial_fit(X[200:], y[200:])
    assert_same_model(model, clone(estimator).fit(X, y))


@each(ONE_PASS)
def test_statistics_give_the_same_model(estimator):
    model = clone(estimator).fit_stats(sl.accumulate(X, y, per_class=True))
    assert_same_model(model, clone(estimator).fit(X, y))


@each(ESTIMATORS)
@pytest.mark.parametrize("kind", ["parquet", "arrow", "pandas", "zarr", "dask", "memmap", "sparse"])
def test_every_kind_of_input_gives_the_same_model(estimator, kind, tmp_path):
    labels = y
    if kind == "parquet":
        pq.write_table(as_table(X, y), tmp_path / "rows.parquet", row_group_size=70)
        rows, labels = sl.read(tmp_path / "rows.parquet", label="label"), None
    elif kind == "memmap":
        np.save(tmp_path / "rows.npy", X)
        rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    else:
        rows = {
            "arrow": lambda: as_table(X),
            "pandas": lambda: as_table(X).to_pandas(),
            "zarr": lambda: zarr.array(X, chunks=(70, 4)),
            "dask": lambda: da.from_array(X, chunks=(70, 4)),
            "sparse": lambda: sparse.csr_array(X),
        }[kind]()
    model, expected = clone(estimator).fit(rows, labels), clone(estimator).fit(X, y)
    assert_same_model(model, expected, rows)
    assert model.score(rows, labels) == expected.score(X, y)
    assert isinstance(model.predict(rows), da.Array) == (kind == "dask")


@each(ESTIMATORS)
def test_priors_and_costs_change_after_the_fit(estimator):
    changes = {"priors": [0.7, 0.2, 0.1], "costs": [[0, 1, 1], [1, 0, 1], [40, 40, 0]]}
    model = clone(estimator).fit(X, y)
    before = model.predict(X)
    expected = clone(estimator).set_params(**changes).fit(X, y)
    assert_same_model(model.set_params(**changes), expected)
    assert_array_equal(model.predict(X), expected.predict(X))
    assert (model.predict(X) != before).any()


@each(ESTIMATORS)
def test_an_unfitted_model_says_so(estimator, tmp_path):
    model = clone(estimator)
    assert not hasattr(model, "classes_")
    for use in (model.predict, model.mahalanobis, model.merge):
        with pytest.raises(NotFittedError):
            use(X)
    with pytest.raises(NotFittedError):
        model.save(tmp_path / "model.npz")


@each(ONE_PASS)
def test_threads_share_one_solve(estimator):
    model = clone(estimator).partial_fit(X, y)
    with ThreadPoolExecutor(4) as pool:
        predictors = list(pool.map(lambda _: model.predictor(), range(8)))
    assert all(predictor is predictors[0] for predictor in predictors)


@pytest.mark.parametrize("model", [sl.LDA(), sl.SparseLDA()], ids=repr)
def test_a_selector_is_refused_coefficients_that_are_not_those_of_the_columns(model):
    noise, y = np.random.default_rng(0).normal(size=(2, 120)), np.arange(120) % 2
    frame = pd.DataFrame({"noise": noise[0], "signal": noise[1] + 3 * y})
    assert SelectFromModel(model).fit(frame, y).get_feature_names_out().tolist() == ["signal"]
    # One column gives no feature and one gives two, so even the counts agree.
    frame = frame.assign(id=[f"u{n}" for n in range(120)], side=list("llrr") * 30)
    with pytest.raises(sl.InputError, match="one coefficient for each column"):
        SelectFromModel(model).fit_transform(frame, y)
