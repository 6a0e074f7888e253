"""Reasons, the top classes, the nearest class and scores of pairs."""

import shlex
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.stats import multivariate_normal
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity

import streamlda as sl
from examples import faces
from streamlda.cli.main import main
from tests.support import blobs

pytestmark = pytest.mark.filterwarnings("ignore::streamlda.errors.StreamLDAWarning")

LINEAR = [
    sl.LDA(),
    sl.LDA(reduced_rank=1, priors="uniform", shrinkage=0.2),
    sl.SparseLDA(max_features=2),
    sl.KernelLDA(n_basis=20),
    sl.KernelLDA(kernel="poly", degree=3, n_basis=20),
    sl.HierarchicalLDA(blocks=2),
]
linear = pytest.mark.parametrize("estimator", LINEAR, ids=repr)


def flights(n_classes=2, n=600):
    """The class follows from `delay` and `carrier`. `noise` and `constant` say nothing."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "noise": rng.normal(size=n),
            "delay": rng.normal(size=n) * 10,
            "constant": 1.0,
            "carrier": rng.choice(["AA", "DL", "UA"], n),
        }
    )
    score = frame.delay / 5 + 1.5 * (frame.carrier == "UA") + rng.normal(size=n)
    frame.loc[::9, "delay"] = np.nan
    labels = ["early", "late"] if n_classes == 2 else ["early", "fine", "late"]
    return frame, pd.qcut(score, n_classes, labels).astype(str).to_numpy()


def test_a_columns_share_is_its_centred_features_times_scikit_learns_coefficients():
    frame, y = flights()
    frame = frame.fillna(0).drop(columns="constant")
    encoded = pd.get_dummies(frame, drop_first=True).astype(float)
    peer = LinearDiscriminantAnalysis().fit(encoded, y)
    shares = (encoded - encoded.mean()) * peer.coef_
    expected = [shares.filter(like=column).sum(axis=1) for column in frame]
    found = sl.LDA().fit(frame, y).explain(frame)
    assert found.columns == list(frame)
    assert_allclose(found.values, np.transpose(expected), atol=1e-9)
    assert_allclose(found.base, peer.decision_function(encoded).mean(), atol=1e-9)


@linear
def test_the_shares_add_up_to_the_log_odds_from_one_base(estimator):
    frame, y = flights()
    model = clone(estimator).fit(frame, y)
    frame.loc[0, "carrier"] = "never seen"
    found = model.explain(frame)
    assert found.columns == list(frame)
    assert_allclose(found.base + found.values.sum(axis=1), model.decision_function(frame))
    assert np.ptp(found.base) < 1e-6
    assert set(found.toward) == {"late"} and set(found.against) == {"early"}
    noise, delay, constant, carrier = np.abs(found.values).mean(axis=0)
    assert delay > carrier > noise >= constant == 0
    assert found.values[0, 3] == pytest.approx(0, abs=1e-12)


@linear
def test_of_more_classes_the_prediction_is_set_against_the_runner_up(estimator):
    X, y = blobs(200, 6, 4)
    model = clone(estimator).fit(X, y)
    found, scores = model.explain(X), np.sort(model.decision_function(X))
    assert_array_equal(found.toward, model.predict(X))
    assert_array_equal(found.against, model.predict_proba(X).argsort()[:, -2])
    assert_allclose(found.base + found.values.sum(axis=1), scores[:, -1] - scores[:, -2])
    for pair in set(zip(found.toward, found.against, strict=True)):
        assert np.ptp(found.base[(found.toward == pair[0]) & (found.against == pair[1])]) < 1e-6
    assert_allclose(model.explain(sparse.csr_array(X)).values, found.values, atol=1e-7)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("estimator", [sl.LDA(calibrate=True), sl.FlexibleLDA()], ids=repr)
def test_the_shares_add_up_to_calibrated_log_odds(estimator, n_classes):
    frame, y = flights(n_classes)
    model = clone(estimator).fit(frame, y)
    found, logs = model.explain(frame), model.predict_log_proba(frame)
    toward, against = (
        logs[np.arange(len(y)), model.classes_.searchsorted(side)]
        for side in (found.toward, found.against)
    )
    assert_allclose(found.base + found.values.sum(axis=1), toward - against, atol=1e-9)
    noise, delay, constant, carrier = np.abs(found.values).mean(axis=0)
    assert delay > carrier > noise >= constant
    if n_classes == 2:
        assert np.ptp(found.base) < 1e-6


def test_a_sparse_model_gives_no_share_to_what_it_did_not_select():
    X, y = blobs(200, 8, 2)
    model = sl.SparseLDA(max_features=2).fit(X, y)
    assert_allclose(model.explain(X).values, (X - X.mean(axis=0)) * model.coef_, atol=1e-10)


@pytest.mark.parametrize("n_classes", [4, 50])
@pytest.mark.parametrize("kind", [sl.LDA, sl.QDA])
def test_the_top_classes_and_the_nearest_agree_with_the_whole_matrices(kind, n_classes):
    X, codes = blobs(1000, 3, n_classes)
    model = kind().fit(X, np.char.add("c", codes.astype(str)))
    order = np.argsort(-model.predict_log_proba(X), kind="stable")[:, :3]
    classes, probabilities = model.predict_top(X, 3)
    assert_array_equal(classes, model.classes_[order])
    assert_allclose(probabilities, np.take_along_axis(model.predict_proba(X), order, 1))
    assert_array_equal(model.mahalanobis(X, nearest=True), model.mahalanobis(X).min(axis=1))
    for k in (0, 1.5, n_classes + 1):
        with pytest.raises(sl.InputError, match=f"1 to the model's {n_classes} classes"):
            model.predict_top(X, k)


def test_tied_classes_come_in_their_order():
    model = sl.LDA().fit(np.ones((100, 1)), np.arange(100) % 50)
    assert model.predict_top([[1.0]], 3)[0].tolist() == [[0, 1, 2]]


def test_many_classes_need_no_matrix_of_rows_by_classes():
    X, y = blobs(20_000, 4, 1000)
    model = sl.LDA(n_jobs=1).fit(X, y)
    tracemalloc.start()
    try:
        assert model.predict_top(X, 5)[0].shape == (20_000, 5)
        assert model.mahalanobis(X, nearest=True).shape == (20_000,)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20_000 * 1000 * 8 / 5


def test_answers_for_a_dask_array_stay_lazy():
    X, y = blobs(200, 4, 3)
    model, lazy = sl.LDA().fit(X, y), da.from_array(X, chunks=(70, 4))
    for answer in (
        lambda rows: model.predict_top(rows, 2)[0],
        lambda rows: model.predict_top(rows, 2)[1],
        lambda rows: model.explain(rows).values,
        lambda rows: model.score_pairs(rows, rows[::-1]),
    ):
        assert_allclose(answer(lazy).compute(), answer(X))


@pytest.mark.parametrize("n_classes", [3, 12])
def test_pair_scores_equal_the_two_covariance_formula(n_classes):
    X, y = blobs(300, 5, n_classes)
    means = np.array([X[y == k].mean(axis=0) for k in range(n_classes)])
    within, between = np.cov((X - means[y]).T, ddof=0), np.cov(means[y].T, ddof=0)
    total, centre = within + between, X.mean(axis=0)
    A, B = X[:40], X[40:80]
    one = multivariate_normal(np.tile(centre, 2), np.block([[total, between], [between, total]]))
    each = multivariate_normal(centre, total)
    expected = one.logpdf(np.hstack([A, B])) - each.logpdf(A) - each.logpdf(B)
    model = sl.LDA(n_components=1).fit(X, y)
    assert_allclose(model.score_pairs(A, B), expected, atol=1e-9)
    with pytest.raises(sl.InputError, match="A has 40 rows and B has 1"):
        model.score_pairs(A, B[:1])


def test_pair_scores_beat_cosine_on_people_left_out_of_training():
    X, person = faces.photographs(40, range(1, 11))
    model = sl.LDA(n_pca=40).fit(X[person <= 30], person[person <= 30])
    X, person = X[person > 30], person[person > 30]
    a, b = np.triu_indices(len(X), 1)
    a, b = (side[(person[a] == person[b]) | (np.arange(len(a)) % 4 == 0)] for side in (a, b))
    same = person[a] == person[b]
    cosines = [cosine_similarity(X - centre)[a, b] for centre in (0, model.xbar_)]
    best = max(roc_auc_score(same, scores) for scores in cosines)
    assert roc_auc_score(same, model.score_pairs(X[a], X[b])) > best


@pytest.fixture
def predicted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def predict(model, options, source="rows.csv", output="out.parquet"):
        model.save("model.npz")
        assert main(shlex.split(f"predict model.npz {source} -o {output} {options}")) == 0
        return pd.read_parquet(output) if output.endswith("parquet") else pd.read_csv(output)

    return predict


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_command_writes_scores_distances_top_classes_and_reasons(predicted, n_classes, output):
    frame, y = flights(n_classes)
    frame.rename(columns=str.upper).to_csv("rows.csv", index=False)
    model = sl.LDA().fit(frame, y)
    found = predicted(model, "--proba --scores --distance --top 2 --explain 9", output=output)
    assert_array_equal(found.prediction, model.predict(frame))
    assert_allclose(found.filter(regex="^proba_"), model.predict_proba(frame))
    assert_allclose(found.filter(regex="^score").squeeze(), model.decision_function(frame))
    assert_allclose(found.distance, model.mahalanobis(frame).min(axis=1))
    classes, probabilities = model.predict_top(frame, 2)
    assert_array_equal(found[["top1", "top2"]], classes)
    assert_allclose(found[["top1_proba", "top2_proba"]], probabilities)
    reasons = model.explain(frame)
    for at, row in found.head(40).iterrows():
        for rank, j in enumerate(np.argsort(-np.abs(reasons.values[at]))[:3], 1):
            name, value, effect, toward = row.filter(like=f"reason{rank}")
            assert (name, effect) == (frame.columns[j], pytest.approx(reasons.values[at, j]))
            assert toward == (reasons.toward if effect > 0 else reasons.against)[at]
            cell = frame.iloc[at, j]
            value = value if name == "carrier" else pytest.approx(np.float64(value), nan_ok=True)
            assert cell == value
    assert found.reason4.isna().all() and found.reason4_toward.isna().all()
    assert "reason5" not in found


def test_the_command_gives_reasons_for_an_array_and_for_no_rows(predicted):
    X, y = blobs(50, 4, 2)
    np.save("rows.npy", X)
    model = sl.LDA().fit(X, y)
    strongest = np.abs(model.explain(X).values).argmax(axis=1)
    found = predicted(model, "--explain 1", "rows.npy")
    assert found.reason1.tolist() == [f"x{j}" for j in strongest]
    assert_allclose(found.reason1_value.astype(float), X[np.arange(50), strongest])
    pd.DataFrame(X).add_prefix("x").to_csv("rows.csv", index=False)
    empty = predicted(model, "--explain 1 --where 'x0 > 1e9'")
    assert not len(empty) and list(empty) == list(found)


def test_the_command_refuses_what_a_model_cannot_give(predicted, capsys):
    sl.QDA().fit(*blobs(50, 2, 2)).save("model.npz")
    for option, message in (("--explain 1", "no --explain"), ("--top 3", "only 2 classes")):
        assert main(shlex.split(f"predict model.npz rows.csv -o out.csv {option}")) == 1
        assert message in capsys.readouterr().err
