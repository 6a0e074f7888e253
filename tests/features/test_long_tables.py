"""Long tables are scored where their columns lie. The answers are those of a naive formula."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import confusion_matrix, log_loss, roc_auc_score

import streamlda as sl
from streamlda.features.blocks import Block
from streamlda.stats.kernel.column_views import Columns, stable_order

ROWS = 70_001


def table(n_classes, rows=ROWS):
    rng = np.random.default_rng(n_classes)
    y = rng.integers(n_classes, size=rows)
    columns = {
        "epoch": 1_700_000_000 + rng.integers(10**6, size=rows) + 50_000 * y,
        "count": pa.array(rng.poisson(3 + y), mask=rng.random(rows) < 0.05 + 0.02 * y),
        "wait": rng.gamma(2, 1 + y).astype("f4"),
        "small": rng.integers(-100, 100, rows, "i1"),
        "flag": rng.random(rows) < 0.3 + 0.1 * y,
        "host": pa.array([*"abcdefghij"]).take(rng.integers(5, size=rows) + y),
    }
    return pa.table(columns), y


def by_hand(X, fill):
    frame = X.to_pandas()
    frame["gap"] = frame["count"].isna()
    frame["epoch"] = (frame["epoch"] - 1_700_000_000) / 1e5
    return pd.get_dummies(frame.fillna({"count": fill}), drop_first=True).to_numpy(float)


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "i8", "i4", "i2", "i1", "u8", "u4", "u1"])
@pytest.mark.parametrize("outputs", [1, 4, 7])
def test_columns_of_any_type_project_as_a_matrix_does(dtype, outputs):
    rng = np.random.default_rng(outputs)
    X = rng.integers(0 if dtype[0] == "u" else -100, 100, (1001, 5)).astype(dtype)
    centre, matrix = rng.normal(size=5), rng.normal(size=(5, outputs))
    block = Block(Columns(list(X.T.copy())))
    np.testing.assert_allclose(block.project(centre, matrix), (X - centre) @ matrix, atol=1e-11)
    np.testing.assert_array_equal(block.centred(centre), X - centre)


@pytest.mark.parametrize("n_classes", [2, 5])
def test_answers_and_their_evaluation_match_scikit_learn(n_classes):
    X, y = table(n_classes)
    model, dense = sl.LDA(shrinkage=0).fit(X, y), by_hand(X, X["count"].to_pandas().mean())
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(dense, y).predict_proba(dense)
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-8)
    np.testing.assert_array_equal(model.predict(X), expected.argmax(axis=1))
    found = sl.evaluate(model, X, y)
    np.testing.assert_array_equal(found.confusion, confusion_matrix(y, expected.argmax(axis=1)))
    assert found.log_loss == pytest.approx(log_loss(y, expected), rel=1e-8)
    if n_classes == 2:
        assert found.auc == pytest.approx(roc_auc_score(y, expected[:, 1]), abs=1e-5)


@pytest.mark.parametrize("model", [sl.LDA(), sl.QDA(), sl.KernelLDA(n_basis=8), sl.FlexibleLDA()])
def test_a_row_gets_the_same_answer_in_a_long_table_as_in_a_short_one(model):
    X, y = table(3)
    model.fit(X[:500], y[:500])
    X = X.set_column(5, "host", pa.array(["new", None, *X["host"][2:].to_pylist()]))
    X = X.set_column(3, "small", pa.array([None, *X["small"][1:].to_pylist()], pa.int8()))
    for method in (model.predict_log_proba, model.mahalanobis):
        np.testing.assert_allclose(method(X[1:])[:300], method(X[1:301]), atol=1e-8)
        np.testing.assert_allclose(method(X)[:300], method(X[:300]), atol=1e-8)


def test_a_bad_number_in_a_long_table_is_named():
    X, y = table(2)
    wait = X["wait"].to_numpy().copy()
    wait[-1] = np.inf
    with pytest.raises(sl.InputError, match=r"wait.*infinity"):
        sl.LDA().fit(X, y).predict(X.set_column(2, "wait", pa.array(wait)))
    whole = sl.LDA(features=sl.Features(missing="error")).fit(
        X.drop_null(), y[X["count"].is_valid()]
    )
    with pytest.raises(sl.InputError, match=r"count.*missing"):
        whole.predict(X)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_folds_of_a_long_table_score_as_models_fitted_without_them(n_classes):
    X, y = table(n_classes)
    grid = {"shrinkage": [0.0, 0.5]}
    result = sl.cross_validate(sl.LDA(), X, y, folds=3, grid=grid)
    folds = result.folds.assign(X, y)
    for row in result.table:
        right = 0
        for held in (folds == fold for fold in range(3)):
            model = sl.LDA(shrinkage=row["shrinkage"]).fit(X.filter(~held), y[~held])
            right += np.sum(model.predict(X.filter(held)) == y[held])
        assert row["accuracy"] == right / ROWS


@pytest.mark.parametrize("size", [1, 7, 10**6])
def test_stable_order_is_that_of_a_stable_sort(size):
    codes = np.random.default_rng(0).integers(size, size=5000)
    np.testing.assert_array_equal(stable_order(codes), np.argsort(codes, kind="stable"))


@pytest.mark.parametrize("n_classes", [2, 4])
def test_explanations_are_the_centred_features_times_the_rivals_weights(n_classes):
    X, y = table(n_classes, 600)
    model = sl.LDA().fit(X, y)
    X = X.set_column(5, "host", pa.array(["new", *X["host"][1:].to_pylist()]))
    frame, mean = X.to_pandas(), model.priors_ @ model.means_
    hosts = pd.get_dummies(frame["host"][1:]).reindex(frame.index).to_numpy(float)
    found, names = model.explain(X), model.stats_.feature_names
    coef = np.vstack([0 * model.coef_, model.coef_])[-n_classes:]
    weights = coef[found.toward] - coef[found.against]
    at = [j for j, name in enumerate(names) if name.startswith("host")]
    expected = np.nansum((hosts - mean[at]) * weights[:, at], axis=1)
    np.testing.assert_allclose(found.values[:, found.columns.index("host")], expected, atol=1e-9)
