import json

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import metrics
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import GridSearchCV, PredefinedSplit

import streamlda as sl
from tests.support import as_table, assert_same_statistics, blobs

pytestmark = pytest.mark.filterwarnings("ignore::streamlda.StreamLDAWarning")


def assert_equals_refits(model, X, y, weights=None, **options):
    found = sl.cross_validate(model, X, y, weights, **options)
    folds = found.folds.assign(X, y, options.get("groups"))
    weights = np.ones(len(y)) if weights is None else weights
    for row in found.table:
        setting = model.get_params() | {name: row[name] for name in found.parameters}
        predicted, proba = np.empty_like(y), np.zeros((len(y), y.max() + 1))
        for held in (folds == fold for fold in range(found.folds.count)):
            refit = type(model)(**setting).fit(X[~held], y[~held], weights[~held])
            predicted[held] = refit.predict(X[held])
            proba[np.ix_(held, refit.classes_)] = refit.predict_proba(X[held])
        for name in {"accuracy", "balanced_accuracy", "log_loss"} & row.keys():
            measure = metrics.log_loss if name == "log_loss" else getattr(metrics, f"{name}_score")
            expected = measure(y, proba if name == "log_loss" else predicted, sample_weight=weights)
            assert row[name] == pytest.approx(expected, rel=1e-9), (name, row)
    whole = type(model)(**model.get_params() | found.best_params).fit(X, y, weights)
    assert_allclose(found.best_model.predict_proba(X), whole.predict_proba(X), atol=1e-7)
    return found


def test_a_shrinkage_grid_equals_scikit_learns_search_on_the_same_folds():
    X, y = blobs(3000, 12, 4)
    grid = {"shrinkage": [0.0, 0.3, 0.9]}
    found = sl.cross_validate(sl.LDA(shrinkage_target="identity"), X / 3, y, grid=grid)
    folds = found.folds.assign(X, y)
    peer = LinearDiscriminantAnalysis(solver="lsqr")
    search = GridSearchCV(peer, grid, cv=PredefinedSplit(folds)).fit(X / 3, y).cv_results_
    known = np.array([search[f"split{fold}_test_score"] for fold in range(5)])
    assert_allclose([row["accuracy"] for row in found.table], np.bincount(folds) @ known / 3000)
    assert_allclose([row["accuracy_std"] for row in found.table], search["std_test_score"])
    assert_allclose(found.fold_accuracy, known[:, found.best_index])
    assert found.accuracy == max(row["accuracy"] for row in found.table)


CASES = [
    (sl.LDA(), {"shrinkage": [None, "oas", 0.5], "reduced_rank": [1, None]}),
    (sl.LDA(), [{"n_pca": [2, 0.9]}, {"covariance": ["diagonal"]}, {"class_weight": ["sqrt"]}]),
    (sl.LDA(), {"priors": [[0, 0.5, 0.5], "uniform"], "costs": [None, 1 - np.eye(3) * [1, 2, 3]]}),
    (sl.LDA(), {"shrinkage": ["ledoit-wolf", 0.2]}),
    (sl.LDA(), {"features": [None, sl.Features(log=["x0"])]}),
    (sl.QDA(), {"pooling": [None, 0.5], "shrinkage": [0, 0.4]}),
    (sl.SparseLDA(), [{"alpha": [0.1, 2]}, {"max_features": [1, 3]}]),
    (sl.KernelLDA(n_basis=12), {"gamma": [0.05, 0.5], "shrinkage": [0.01, 0.9]}),
    (sl.HierarchicalLDA(blocks=[[0, 1], [2, 3, 4]]), {"shrinkage": [0.0, 0.9]}),
]


@pytest.mark.parametrize("scoring", ["accuracy", "log_loss"])
@pytest.mark.parametrize(("model", "grid"), CASES, ids=range(len(CASES)))
def test_every_grid_equals_explicit_refits(model, grid, scoring):
    X, y = blobs(240, 5, 3)
    found = assert_equals_refits(model, X + 10, y, grid=grid, scoring=scoring, folds=3)
    scores = [row[scoring] for row in found.table]
    best = min(scores) if scoring == "log_loss" else max(scores)
    assert scores[found.best_index] == pytest.approx(best)
    assert not hasattr(model, "classes_")
    assert json.loads(json.dumps(found.to_json(), allow_nan=False))["scoring"] == scoring


def test_a_table_with_weights_gaps_and_rare_levels_equals_refits():
    X, y = blobs(280, 2, 3)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(X, columns=["a", "b"]).mask(rng.random(X.shape) < 0.1)
    table["level"] = ["once", *rng.choice(list("xyz"), 279)]
    table["crowded only when whole"] = np.arange(280).astype(str)
    table["one row"] = np.eye(280)[3] * 0.1 + 0.1
    y[5], weights = 3, rng.choice([0, 1, 2.5], 280, p=[0.02, 0.5, 0.48])
    found = assert_equals_refits(sl.LDA(), table, y, weights, grid={"shrinkage": [0.1, 0.5]})
    assert found.best_model.stats_.tally == sl.accumulate(table, y, weights).tally


@settings(derandomize=True, deadline=None, max_examples=12)
@given(
    st.integers(0, 99),
    st.sampled_from([1e-50, 1e-41, 1e-6, 1, 1e50]),
    st.sampled_from([0, 1e3, 1e9]),
    st.sampled_from([1e-3, 1]),
)
def test_single_precision_changes_no_verdict(seed, scale, offset, closeness):
    X, y = blobs(300, 3, 3, seed)
    X[:, 1] = X[:, 0] + closeness * X[:, 1]
    assert_equals_refits(sl.LDA(), (X + offset) * scale, y, grid={"shrinkage": [0, 0.5]}, folds=2)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_wide_data_equals_refits(form):
    y = np.arange(48) % 2
    X = np.random.default_rng(0).poisson(0.05 + 0.02 * y[:, None], (48, 2100))
    assert_equals_refits(sl.LDA(), form(X), y, grid={"shrinkage": [0.5, 0.9]}, folds=2)


@pytest.fixture
def folder(tmp_path):
    X, y = blobs(900, 3, 3)
    for part in range(3):
        rows = slice(300 * part, 300 * part + 300)
        table = as_table(X[rows], y[rows], user=np.arange(900)[rows] % 97)
        pq.write_table(table, tmp_path / f"{part}.parquet", row_group_size=100)
    return tmp_path


@pytest.mark.parametrize("folds", [4, "loo"])
def test_the_source_is_read_twice(folder, folds):
    sizes = []
    source = sl.read(folder, label="label").map(lambda batch: sizes.append(len(batch)) or batch)
    found = sl.cross_validate(sl.QDA(), source, folds=folds, grid="default")
    assert sum(sizes) == 2 * 900 and len(found.table) == 24
    assert_same_statistics(found.best_model.stats_, sl.accumulate(source))


@pytest.mark.parametrize("group", [None, "user"])
def test_the_folds_of_files_can_be_refitted(folder, group):
    source = sl.read(folder, label="label", group=group).split(0.2)[0]
    found = sl.cross_validate(sl.LDA(), source)
    splits = [found.folds.split(source, fold) for fold in range(5)]
    assert_allclose(found.fold_accuracy, [sl.LDA().fit(a).score(b) for a, b in splits])
    assert found.best_model.stats_.tally == sl.accumulate(source).tally


def test_the_best_model_knows_its_files(folder):
    source = sl.read(folder, label="label")
    assert sl.cross_validate(sl.LDA(), source).best_model.update(source).stats_.n_rows == 900


def test_a_holdout_takes_evenly_from_every_fold():
    train = sl.read(as_table(*blobs(20_000, 2, 2)), label="label").split(0.15)[0]
    sizes = np.bincount(sl.cross_validate(sl.LDA(), train).folds.assign(train))
    assert_allclose(sizes, 3400, rtol=0.06)


@pytest.mark.parametrize("n_groups", [2, 5, 12, 200])
def test_groups_stay_together_and_fill_every_fold_they_can(n_groups):
    X, y = blobs(600, 3, 2)
    groups = np.arange(600) % n_groups
    found = assert_equals_refits(sl.LDA(), X, y, groups=groups)
    folds = found.folds.assign(X, y, groups)
    assert len(set(zip(groups, folds, strict=True))) == n_groups
    assert len(set(folds)) == found.folds.count == min(n_groups, 5)


@pytest.mark.parametrize("n_groups", [7, 60])
def test_chunks_change_nothing(n_groups):
    X, y = blobs(600, 3, 3)
    groups = np.arange(600) * n_groups // 600
    whole = sl.cross_validate(sl.LDA(), X, y, groups=groups)
    lazy = (da.from_array(values, chunks=50) for values in (X, y, groups))
    chunked = sl.cross_validate(sl.LDA(), next(lazy), next(lazy), groups=next(lazy))
    assert (chunked.folds, chunked.table) == (whole.folds, whole.table)


def test_tiny_data_is_dealt_class_by_class():
    X, y = blobs(15, 1, 3)
    folds = assert_equals_refits(sl.LDA(), X, y).folds.assign(X, y)
    assert len(set(zip(folds, y, strict=True))) == 15
    with pytest.warns(sl.StreamLDAWarning, match="only 15 of the 20 folds"):
        sl.cross_validate(sl.LDA(), X, y, folds=20)


def test_a_column_that_is_left_out_as_an_id_is_named_as_in_a_fit():
    X, y = blobs(120, 1, 2)
    frame = pd.DataFrame({"x": X[:, 0], "order": [f"o{n}" for n in range(120)]})
    with pytest.warns(sl.StreamLDAWarning, match="each row has a value of its own: order"):
        sl.cross_validate(sl.LDA(), frame, y)


def test_the_seed_changes_the_folds():
    X, y = blobs(500, 2, 2)
    first, second = (sl.cross_validate(sl.LDA(), X, y, seed=s).folds.assign(X) for s in (0, 1))
    assert (first == second).mean() < 0.3


def test_a_setting_that_cannot_be_fitted_scores_nan():
    X, y = blobs(90, 4, 3)
    with pytest.warns(sl.StreamLDAWarning, match="1 of the 2 settings cannot be fitted"):
        found = sl.cross_validate(sl.LDA(), X, y, grid={"reduced_rank": [3, 2]})
    assert np.isnan(found.table[0]["accuracy"]) and found.best_params == {"reduced_rank": 2}


def test_n_components_is_said_to_change_no_prediction():
    with pytest.warns(sl.StreamLDAWarning, match="put reduced_rank in the grid"):
        sl.cross_validate(sl.LDA(), *blobs(90, 4, 3), grid={"n_components": [1, 2]})


def test_default_grids_leave_given_options_alone():
    assert list(sl.default_grid(sl.LDA())) == ["shrinkage"]
    assert list(sl.default_grid(sl.QDA(shrinkage=0.1))) == ["pooling"]
    assert sl.default_grid(sl.LDA(covariance="diagonal")) == {}
    found = sl.cross_validate(sl.SparseLDA(), *blobs(200, 6, 3), grid="default")
    assert [row["max_features"] for row in found.table] == [1, 2, 4, 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "folds must be"),
        ({"seed": -1}, "seed must be"),
        ({"scoring": "f1"}, "scoring must be"),
        ({"grid": {"shrinkge": [0]}}, 'Did you mean "shrinkage"'),
        ({"grid": {"shrinkage": 0.5}}, "list of values"),
        ({"grid": {"shrinkage": [2]}}, "shrinkage must be"),
        ({"grid": "all"}, "grid must be"),
        ({"grid": {"ridge": range(200), "prior_smoothing": range(200)}}, "the limit is"),
        ({"groups": np.zeros(60)}, "one group"),
        ({"groups": np.arange(60) % 2}, "only one class"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(sl.InputError, match=message):
        sl.cross_validate(sl.LDA(), blobs(60, 2, 2)[0], np.arange(60) % 2, **options)


def test_folds_that_cannot_fit_in_memory_are_refused_before_reading():
    X = np.broadcast_to(np.nan, (10_000, 1000))
    with pytest.raises(sl.InputError, match="50 folds would need"):
        sl.cross_validate(sl.LDA(), X, np.arange(10_000) % 2, folds=50, memory="1GB")


def test_a_cluster_gives_the_same_results(folder):
    from distributed import Client

    source, grid = sl.read(folder, label="label"), {"shrinkage": [0, 0.5]}
    options = {"processes": False, "n_workers": 1, "dashboard_address": None}
    with Client(**options) as client:
        for folds in (3, "loo"):
            found = sl.cross_validate(sl.LDA(), source, grid=grid, folds=folds, client=client)
            assert found.table == sl.cross_validate(sl.LDA(), source, grid=grid, folds=folds).table
        evaluation = sl.evaluate(found.best_model, source, client=client)
    assert evaluation.accuracy == found.best_model.score(source)
