import json
import tracemalloc
from functools import reduce
from operator import add

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from sklearn import metrics

import streamlda as sl
from streamlda.analysis.roc import QUANTILES, Ranking, Sketch
from tests.support import as_table, blobs, budget, reference


def imbalanced(n=4000, seed=0):
    rng = np.random.default_rng(seed)
    y = np.where(rng.random(n) < 0.15, "late", "fine")
    return rng.normal(size=(n, 2)) + 0.4 * (y == "late")[:, None], y


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "model", [sl.LDA(), sl.QDA(), sl.SparseLDA(max_features=2), sl.KernelLDA(n_basis=16)], ids=str
)
@pytest.mark.parametrize("k", [2, 5])
def test_measures_equal_scikit_learns(k, model, weighted):
    X, y = blobs(900, 3, k)
    weights = np.random.default_rng(1).choice([0, 0.5, 1, 3.25], 900) if weighted else None
    found = sl.evaluate(model.fit(X[:300], y[:300]), X, y, weights)
    predicted, proba, w = model.predict(X), model.predict_proba(X), {"sample_weight": weights}
    precision, recall, _, support = metrics.precision_recall_fscore_support(
        y, predicted, average=None, **w
    )
    np.testing.assert_allclose(found.confusion, metrics.confusion_matrix(y, predicted, **w))
    np.testing.assert_allclose([found.precision, found.recall], [precision, recall])
    assert found.accuracy == pytest.approx(metrics.accuracy_score(y, predicted, **w))
    assert found.baseline == pytest.approx(support.max() / support.sum())
    assert found.balanced_accuracy == pytest.approx(
        metrics.balanced_accuracy_score(y, predicted, **w)
    )
    assert found.log_loss == pytest.approx(metrics.log_loss(y, proba, **w))
    if k == 2:
        false, true, _ = metrics.roc_curve(y, model.decision_function(X), **w)
        assert (found.auc, found.ks) == pytest.approx((metrics.auc(false, true), max(true - false)))
    else:
        assert found.auc is found.ks is found.roc is found.thresholds is None


def test_thresholds_and_roc_points_are_those_of_the_probabilities():
    X, y = imbalanced()
    model = sl.LDA(priors="uniform").fit(X, y)
    found, proba, late = sl.evaluate(model, X, y), model.predict_proba(X)[:, 1], y == "late"
    for threshold, *rates in found.thresholds.rows:
        called = proba >= threshold
        precision = metrics.precision_score(late, called, zero_division=0)
        expected = called.mean(), precision, called[late].mean(), called[~late].mean()
        assert rates == pytest.approx([*expected, (called == late).mean()])
    called = model.decision_function(X) >= found.roc.log_odds[:, None] - 1e-12
    np.testing.assert_allclose(found.roc.true_positive_rate, called[:, late].mean(axis=1))
    np.testing.assert_allclose(found.roc.false_positive_rate, called[:, ~late].mean(axis=1))
    assert found.roc.true_positive_rate[[0, -1]].tolist() == [0, 1]
    called = proba >= found.ks_threshold - 1e-12
    assert called[late].mean() - called[~late].mean() == pytest.approx(found.ks)


SCALES = {
    "huge": lambda s: s * 1e200,
    "narrow and offset": lambda s: s * 1e-9 - 4.6,
    "two narrow clusters": lambda s: s * 1e-7 + 1e3 * np.sign(s),
    "half tied": lambda s: s.clip(0),
    "infinite tails": lambda s: np.where(abs(s) > 2, s * np.inf, s),
}


@pytest.mark.parametrize("scale", SCALES)
def test_auc_and_ks_hold_at_any_scale_even_for_sorted_scores(scale):
    rng = np.random.default_rng(0)
    y = rng.random(400_000) < 0.4
    scores = SCALES[scale](rng.normal(size=len(y)) + 0.8 * y)
    sides = [np.sort(scores[y == label]) for label in (False, True)]
    sketches = [reduce(add, (Sketch.of(p, None) for p in np.array_split(s, 37))) for s in sides]
    found = Ranking.of(*sketches)
    assert found.auc == pytest.approx(
        metrics.roc_auc_score(y, scores.clip(-1e300, 1e300)), abs=1e-4
    )
    assert found.ks == pytest.approx(ks_2samp(*sides).statistic, abs=1e-4)


def test_a_sketch_holds_a_few_runs_of_bounded_size():
    rng = np.random.default_rng(0)
    sketch = reduce(add, (Sketch.of(rng.random(70_000), None) for _ in range(31)))
    assert sum(len(run.scores) for run in sketch.runs) <= 5 * QUANTILES


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans(), st.floats(0.01, 50)), max_size=30))
def test_tied_and_weighted_scores_rank_as_in_scikit_learn(rows):
    scores, y, weights = map(np.array, zip((0.0, False, 1.0), (1.0, True, 1.0), *rows, strict=True))
    found = Ranking.of(*(Sketch.of(scores[y == k], weights[y == k]) for k in (False, True)))
    assert found.auc == pytest.approx(metrics.roc_auc_score(y, scores, sample_weight=weights))


def test_many_partitions_give_the_measures_of_one():
    X, y = blobs(600_000, 2, 2)
    model = sl.LDA().fit(X, y)
    found = sl.evaluate(model, X, y, memory=budget(10))
    assert found.auc == pytest.approx(
        metrics.roc_auc_score(y, model.decision_function(X)), abs=1e-4
    )
    assert found.confusion.tolist() == metrics.confusion_matrix(y, model.predict(X)).tolist()


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_unseen_labels_are_errors():
    X, y = blobs(600, 3, 4)
    model = sl.LDA().fit(X[y < 2], y[y < 2])
    found, predicted = sl.evaluate(model, X, y), model.predict(X)
    assert found.accuracy == pytest.approx((predicted == y).mean())
    assert found.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(y, predicted))
    assert found.precision[0] == pytest.approx((y[predicted == 0] == 0).mean())
    assert found.log_loss == pytest.approx(
        metrics.log_loss(y, np.pad(model.predict_proba(X), [(0, 0), (0, 2)]))
    )
    assert found.unseen == {2: 150, 3: 150}
    assert "never saw the labels 2, 3" in found.advice[0]


def test_one_class_alone_has_no_auc():
    X, y = blobs(200, 3, 2)
    found = sl.evaluate(sl.LDA().fit(X, y), X[y == 1], y[y == 1])
    assert (found.auc, found.baseline, found.advice) == (None, 1, ())
    assert json.loads(json.dumps(found.to_json(), allow_nan=False))["support"] == [0, 100]


def test_costs_decide_the_predictions():
    X, y = imbalanced()
    model = sl.LDA(costs=[[0, 1], [9, 0]]).fit(X, y)
    found = sl.evaluate(model, X, y)
    assert found.confusion.tolist() == metrics.confusion_matrix(y, model.predict(X)).tolist()
    assert not found.advice


def test_a_model_no_better_than_the_baseline_is_pointed_out():
    X, y = imbalanced()
    assert "--priors uniform" in sl.evaluate(sl.LDA().fit(X, y), X, y).advice[0]
    assert not sl.evaluate(sl.LDA(priors="uniform").fit(X, y), X, y).advice
    noise = np.arange(len(y)) % 2
    assert "other columns" in sl.evaluate(sl.LDA().fit(X, noise), X, noise).advice[0]


def test_vowels_are_best_told_apart_in_two_dimensions():
    train, test = reference("vowel_train")[:2], reference("vowel_test")[:2]
    results = (sl.evaluate(sl.LDA(reduced_rank=r).fit(*train), *test) for r in range(1, 11))
    errors = [462 - found.confusion.trace() for found in results]
    assert errors[1] == 227 < min(errors[:1] + errors[2:])


def test_a_holdout_of_a_file_scores_the_rows_that_the_fit_left_out(tmp_path):
    pq.write_table(as_table(*blobs(1000, 3, 3)), tmp_path / "rows.parquet")
    train, test = sl.read(tmp_path / "rows.parquet", label="label").split(0.2)
    model = sl.LDA().fit(train)
    found = sl.evaluate(model, test)
    assert found.n_rows + model.stats_.n_rows == 1000
    assert found.accuracy == pytest.approx(model.score(test))


def test_very_many_classes_need_no_square_matrix():
    X, y = blobs(40_000, 4, 20_000)
    model = sl.LDA().fit(X, y)
    tracemalloc.start()
    found = sl.evaluate(model, X[:1500], y[:1500])
    text, saved = repr(found), found.to_json()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6
    assert found.accuracy == pytest.approx((model.predict(X[:1500]) == y[:1500]).mean())
    assert len(text.splitlines()) < 70 and saved["confusion"] is None


def test_bad_input_is_refused():
    X, y = blobs(50, 2, 2)
    model = sl.LDA().fit(X, y)
    for arguments, message in [
        ((model, X), "requires y"),
        ((model, X, y, np.zeros(50)), "no rows to evaluate"),
        ((model, X[:, :1], y), "1 features"),
        ((model.stats_, X, y), "takes a streamlda model"),
    ]:
        with pytest.raises(sl.InputError, match=message):
            sl.evaluate(*arguments)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_log_loss_of_many_rows_is_scikit_learns(n_classes):
    rng = np.random.default_rng(0)
    y = rng.integers(0, n_classes, 40_000)
    X = rng.normal(size=(len(y), 2)) + y[:, None]
    model = sl.LDA().fit(X, y)
    expected = metrics.log_loss(y, model.predict_proba(X))
    assert sl.evaluate(model, X, y, n_jobs=1).log_loss == pytest.approx(expected, rel=1e-12)


def test_a_holdout_that_no_group_fell_in_says_so():
    X, y = imbalanced(200)
    table = pd.DataFrame({"x": X[:, 0], "y": y, "donor": "a"})
    train, test = sl.read(table, label="y", group="donor").split(0.001)
    with pytest.raises(sl.InputError, match="No row or group fell in the holdout"):
        sl.evaluate(sl.LDA().fit(train), test)
