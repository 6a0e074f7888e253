import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn import metrics
from sklearn.calibration import calibration_curve

import streamlda as sl
from tests.support import blobs, budget


def flights(n=4000, shift=1.0):
    """The rarer class, late, sorts first."""
    rng = np.random.default_rng(0)
    y = np.where(rng.random(n) < 0.2, "late", "ok")
    return rng.normal(size=(n, 2)) + shift * (y == "late")[:, None], y


X, Y = flights()
MODEL = sl.LDA().fit(X, Y)
LATE, RISK = Y == "late", MODEL.predict_proba(X)[:, 0]


def test_printing_describes_the_rarer_class_and_the_attributes_the_second():
    found, hits = sl.evaluate(MODEL, X, Y), MODEL.predict(X) == "late"
    assert found.positive == "late"
    text = " ".join(str(found).split())
    assert f'of "late" ({(hits & LATE).sum()} of {LATE.sum()}), with {(hits & ~LATE).sum()}' in text
    assert f'always guessing "ok" gets {(~LATE).mean():.0%}' in text
    assert "--threshold late=" in text and "--threshold ok=" not in text
    false, true, cuts = metrics.roc_curve(~LATE, 1 - RISK)
    assert found.ks_threshold == pytest.approx(cuts[np.argmax(true - false)])
    assert found.thresholds.rows[7][3] == pytest.approx((RISK[~LATE] <= 0.5).mean())


def test_naming_a_class_turns_every_figure_to_it():
    found = sl.evaluate(MODEL, X, Y, positive="late")
    false, true, cuts = metrics.roc_curve(LATE, RISK)
    assert found.ks_threshold == pytest.approx(cuts[np.argmax(true - false)])
    assert found.auc == pytest.approx(metrics.auc(false, true))
    assert found.thresholds.rows[3][3] == pytest.approx((RISK[LATE] >= 0.1).mean())
    assert "--threshold ok=" in str(sl.evaluate(MODEL, X, Y, positive="ok"))


@pytest.mark.parametrize(
    ("options", "is_late"),
    [
        ({"threshold": 0.9}, RISK > 0.1),
        ({"threshold": 0.3, "positive": "late"}, RISK >= 0.3),
        ({"threshold": "late=0.3"}, RISK >= 0.3),
        ({"threshold": {"late": 0.3}, "positive": "ok"}, RISK >= 0.3),
    ],
)
def test_a_threshold_makes_the_predictions(options, is_late):
    expected = metrics.confusion_matrix(Y, np.where(is_late, "late", "ok"))
    assert sl.evaluate(MODEL, X, Y, **options).confusion.tolist() == expected.tolist()


@pytest.mark.parametrize("weighted", [False, True])
def test_threshold_for_is_the_best_that_meets_its_target(weighted):
    weights = np.random.default_rng(1).choice([0.5, 1, 3], len(Y)) if weighted else np.ones(len(Y))
    found = sl.evaluate(MODEL, X, Y, weights if weighted else None)
    false, true, _ = metrics.roc_curve(LATE, RISK, sample_weight=weights, drop_intermediate=False)
    precision, recall, _ = metrics.precision_recall_curve(LATE, RISK, sample_weight=weights)

    def rates(**target):
        hits = found.threshold_for(**target) <= RISK
        groups = ((hits, LATE), (hits, ~LATE), (LATE, hits))
        return [np.average(event[rows], weights=weights[rows]) for event, rows in groups]

    first = np.argmax(true >= 0.8)
    assert rates(recall=0.8)[:2] == pytest.approx([true[first], false[first]])
    assert rates(recall=1)[0] == 1
    reached, rate, _ = rates(false_positive_rate=0.05)
    assert rate <= 0.05 and reached == pytest.approx(true[false <= 0.05].max())
    reached, _, right = rates(precision=0.7)
    assert right >= 0.7 and reached == pytest.approx(recall[precision >= 0.7].max())


def test_targets_are_still_met_where_the_scores_are_sketched():
    X, y = flights(500_000)
    found, late = sl.evaluate(MODEL, X, y, memory=budget(60)), y == "late"
    risk = MODEL.predict_proba(X)[:, 0]
    for recall in (0.3, 0.8, 1):
        assert 0 <= (risk[late] >= found.threshold_for(recall=recall)).mean() - recall < 1e-4
    for rate in (0, 0.05):
        threshold = found.threshold_for(false_positive_rate=rate)
        assert 0 <= rate - (risk[~late] >= threshold).mean() < 1e-4
    error = int(found.recall_thresholds.note.split()[-1].strip("."))
    for _, hits, false_alarms, *_, flag in found.recall_thresholds.rows:
        flagged = risk >= float(flag.partition("=")[2])
        assert abs(flagged[late].sum() - hits) <= error < 20
        assert abs(flagged[~late].sum() - false_alarms) <= error


def test_impossible_requests_are_refused():
    found, three = sl.evaluate(MODEL, X, Y), blobs(90, 2, 3)
    tied = sl.evaluate(MODEL, X * 0, Y)
    for call, message in [
        (found.threshold_for, "Give one of"),
        (lambda: found.threshold_for(recall=0.5, precision=0.5), "Give one of"),
        (lambda: found.threshold_for(recall=80), "from 0 to 1"),
        (lambda: tied.threshold_for(precision=0.9), "The best is 0.2"),
        (lambda: sl.evaluate(MODEL, X[LATE], Y[LATE]).threshold_for(recall=1), "both classes"),
        (lambda: sl.evaluate(MODEL, X, Y, positive="early"), 'no class "early"'),
        (lambda: sl.evaluate(sl.LDA().fit(*three), *three, positive=1), "two classes"),
        (lambda: sl.cross_validate(sl.LDA(), *three, scoring="auc"), "two classes"),
    ]:
        with pytest.raises(sl.InputError, match=message):
            call()


def test_log_loss_of_a_constant_and_calibration_of_two_classes():
    found = sl.evaluate(MODEL, X, Y)
    constant = metrics.log_loss(LATE, np.full(len(Y), LATE.mean()))
    assert found.baseline_log_loss == pytest.approx(constant)
    observed, predicted = calibration_curve(LATE, RISK, n_bins=10, strategy="uniform")
    np.testing.assert_allclose(found.calibration.observed, observed)
    np.testing.assert_allclose(found.calibration.predicted, predicted)
    shares = np.histogram(RISK, 10, (0, 1))[0] / len(Y)
    assert found.calibration_error == pytest.approx(shares @ abs(observed - predicted))
    json.dumps(found.to_json(), allow_nan=False)


@pytest.mark.parametrize("costs", [None, 1 + np.arange(9).reshape(3, 3) - 9 * np.eye(3)])
def test_calibration_of_more_classes_is_that_of_the_most_probable(costs):
    X, y = blobs(900, 2, 3)
    model = sl.LDA(costs=costs).fit(X, y)
    proba = softmax(model.decision_function(X), axis=1)
    observed, predicted = calibration_curve(
        proba.argmax(1) == y, proba.max(1), n_bins=10, strategy="uniform"
    )
    found = sl.evaluate(model, X, y).calibration
    np.testing.assert_allclose([found.observed, found.predicted], [observed, predicted])


def test_overconfidence_earns_advice_and_true_probabilities_do_not():
    rng = np.random.default_rng(0)
    paths = rng.integers(0, 200, 20_000)
    y = rng.random(len(paths)) < np.where(paths < 3, 0.7, 0.008)
    rows = pd.DataFrame({"path": [f"/p{path}" for path in paths]})
    found = sl.evaluate(sl.LDA().fit(rows[:10_000], y[:10_000]), rows[10_000:], y[10_000:])
    assert found.log_loss > found.baseline_log_loss
    assert any("--calibrate" in text and "--model flexible" in text for text in found.advice)
    for model in (MODEL, sl.LDA(priors="uniform").fit(X, Y)):
        assert not sl.evaluate(model, X, Y).advice


@pytest.mark.parametrize("model", [sl.LDA(), sl.QDA()], ids=str)
@pytest.mark.parametrize("folds", [3, "loo"])
def test_scoring_by_auc_ranks_the_held_out_scores(model, folds):
    X, y = flights(600)
    X = np.column_stack(
        [X, X[:, 0] + 0.3 * np.random.default_rng(1).normal(size=600) + (y == "ok")]
    )
    grid = {"shrinkage": [0.9, 0]}
    result = sl.cross_validate(model, X, y, folds=folds, grid=grid, scoring="auc")
    for row in result.table:
        fresh, scores = type(model)(shrinkage=row["shrinkage"]), np.empty(len(y))
        if folds == "loo":
            scores = np.log(sl.leave_one_out_proba(fresh.fit(X, y), X, y)) @ [-1, 1]
        else:
            for held in result.folds.assign(X, y) == np.arange(folds)[:, None]:
                scores[held] = fresh.fit(X[~held], y[~held]).decision_function(X[held])
        assert row["auc"] == pytest.approx(metrics.roc_auc_score(y, scores))
    assert result.best_params == {"shrinkage": 0}


def test_the_plots_and_the_report_describe_the_rarer_class(tmp_path):
    ax = sl.plot.roc(MODEL, X, Y)
    hits = MODEL.predict(X) == "late"
    assert ax.get_ylabel() == "recall of late"
    assert ax.lines[2].get_xydata()[0] == pytest.approx([hits[~LATE].mean(), hits[LATE].mean()])
    threshold = sl.evaluate(MODEL, X, Y).threshold_for(recall=0.8)
    ax = sl.plot.histograms(MODEL, threshold=threshold)
    assert ax.get_xlabel() == "log odds of late"
    assert ax.lines[-1].get_xdata()[0] == pytest.approx(np.log(threshold / (1 - threshold)))
    sl.write_report(MODEL, tmp_path / "report.html", X, Y, threshold=threshold)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Finds 80% of" in page and threshold.flag in page
