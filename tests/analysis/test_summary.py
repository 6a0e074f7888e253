import json

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import streamlda as sl
from streamlda.output.tables import Section
from tests.support import REFERENCE_SETS, blobs, reference

pytestmark = pytest.mark.filterwarnings("ignore::streamlda.StreamLDAWarning")

MODELS = [
    sl.LDA(),
    sl.LDA(shrinkage=0.3, n_pca=3, priors="uniform"),
    sl.LDA(covariance="diagonal"),
    sl.QDA(),
    sl.QDA(covariance="diagonal", class_weight="balanced"),
    sl.SparseLDA(max_features=2),
    sl.SparseLDA(alpha=5),
    sl.KernelLDA(n_basis=10),
    sl.HierarchicalLDA(blocks=[["a", "b"], ["colour"]]),
]


def messy(n=600):
    X, y = blobs(n, 2, 3)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "colour": rng.choice(list("rgb"), n)})
    table = table.assign(same=1, twice=2 * table.a, id=[f"u{i}" for i in range(n)], label=y * 1.0)
    table.loc[:19, "b"] = table.loc[20:24, "label"] = np.nan
    return sl.read(table, label="label")


def as_json(result):
    saved = result.to_json()
    assert json.loads(json.dumps(saved, allow_nan=False)) == saved
    return saved


def test_rows_and_columns_are_accounted_for():
    found = sl.summary(sl.LDA().fit(messy()), brief=True)
    assert list(found) == ["data", "classes", "columns"]
    facts = dict(found["data"].rows)
    assert facts["rows used"] == 595
    assert [count for name, count in facts.items() if name.startswith("skipped")] == [5]
    assert found["columns"].rows == (
        ("a", "number", 1, 0),
        ("b", "number, missing flag", 2, 20),
        ("colour", "one-hot, 3 levels", 3, 0),
        ("same", "left out: constant", 0, 0),
        ("twice", "left out: a combination of earlier columns", 0, 0),
        ("id", "left out: more than 256 categories", 0, 0),
    )


def test_a_column_that_is_left_out_still_counts_its_missing_values():
    frame = pd.DataFrame({"id": [f"u{i}" if i % 3 else None for i in range(900)], "x": range(900)})
    with pytest.warns(sl.StreamLDAWarning, match="Left out"):
        stats = sl.accumulate(frame, np.arange(900) % 2)
    assert stats.tally.missing == {"id": 300}


def test_a_holdout_is_said_to_be_left_out():
    train, test = messy().split(0.25)
    model = sl.LDA().fit(train)
    evaluation = sl.evaluate(model, test)
    found = sl.summary(model, evaluation, brief=True)
    assert dict(found["data"].rows)["rows held out"] == evaluation.n_rows
    assert "left out" in found["data"].note
    assert dict(found["quality"].rows)["accuracy"] == evaluation.accuracy


def test_the_numbers_for_iris_are_rs():
    X, y, expected = reference("iris")
    found = sl.summary(sl.LDA().fit(X, y))
    _, _, shares, correlations, *_ = zip(*found["discriminants"].rows, strict=True)
    assert shares == pytest.approx(expected["lda"]["moment"]["proportion_of_trace"])
    assert correlations == pytest.approx(expected["canonical_correlations"])
    assert found["top_features"].rows[0][:2] == ("x2", pytest.approx(expected["anova"]["F"][2]))
    assert found["manova"].rows[0][1] == pytest.approx(expected["manova"]["Wilks"]["statistic"])
    assert "box_m" not in found and "box_m" in sl.summary(sl.QDA().fit(X, y))


def test_a_regularised_models_directions_stay_apart_from_the_tests():
    model = sl.LDA(shrinkage=0.5).fit(*blobs(200, 4, 3))
    found = sl.summary(model)
    assert [row[1] for row in found["discriminants"].rows] == model.eigenvalues_.tolist()
    assert "p" in found["canonical_correlations"].columns
    assert dict(found["regularisation"].rows)["shrinkage"] == 0.5


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_every_model_is_described_alike_after_loading(model, tmp_path):
    model.fit(messy()).save(tmp_path / "model.npz")
    found = sl.summary(model, sl.evaluate(model, messy()))
    assert {"data", "classes", "columns", "regularisation", "quality"} <= as_json(found).keys()
    assert repr(sl.summary(sl.load(tmp_path / "model.npz"))) == repr(sl.summary(model))


def test_statistics_of_any_kind_are_described():
    X, y = blobs(100, 3, 2)
    assert list(sl.summary(sl.ClassStats())) == ["data"]
    assert list(sl.summary(sl.LDA().partial_fit(X, y * 0))) == ["data", "classes", "columns"]
    assert list(sl.summary(sl.accumulate(X, y, diagonal=True)))[3:] == ["top_features"]
    assert list(sl.summary(sl.accumulate(X, y, per_class=True)))[-2:] == ["manova", "box_m"]
    assert sl.summary(sl.LDA().fit(X * 0, y))["columns"].rows[0][1] == "left out: constant"


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_wide_model_stays_short(form, tmp_path):
    X, y = np.random.default_rng(0).poisson(0.1, (40, 4000)), np.arange(40) % 2
    model = sl.LDA().fit(form(X), y)
    model.save(tmp_path / "wide.npz")
    for found in map(sl.summary, (model, model.stats_, sl.load(tmp_path / "wide.npz"))):
        assert len(repr(found).splitlines()) < 90
        assert found["top_features"].omitted == 3980 and "manova" not in found


def test_very_many_classes_stay_short():
    model = sl.LDA().fit(*blobs(40_000, 4, 20_000))
    assert len(repr(sl.summary(model)).splitlines()) < 80
    assert len(sl.summary(model, brief=True, limit=None)["classes"].rows) == 20_000


def earned(kind, n=1000):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(n, 3)), np.arange(n) % 2
    if kind == "QDA":
        return X * np.where(y, 1, 3)[:, None], y
    if kind == "imbalanced":
        X, y = X[:330], (np.arange(330) < 30) * 1
    X[:, 0] += 2 * y
    if kind == "unstable":
        X[:, 2] = X[:, 1] + 1e-5 * X[:, 2]
    if kind == "leak":
        X[:, 2] = y + 1e-3 * X[:, 2]
    return X, y


@pytest.mark.parametrize("kind", ["QDA", "imbalanced", "unstable", "leak"])
def test_each_kind_of_advice_is_given_alone_where_earned(kind):
    (advice,) = sl.summary(sl.LDA().fit(*earned(kind)), brief=True).advice
    assert kind in advice
    assert ("x2" in advice) == (kind in ("unstable", "leak"))


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        ("QDA", sl.QDA()),
        ("imbalanced", sl.LDA(priors="uniform")),
        ("unstable", sl.LDA(shrinkage="auto")),
    ],
)
def test_advice_that_was_taken_is_not_given_again(kind, model):
    assert not sl.summary(model.fit(*earned(kind))).advice


def test_imbalance_is_no_concern_where_the_rare_class_is_found():
    X, y = earned("imbalanced")
    X[:, 0] += 3 * y
    model = sl.LDA().fit(X, y)
    assert sl.summary(model).advice
    assert not sl.summary(model, sl.evaluate(model, X, y)).advice


@pytest.mark.parametrize("label", [0, 5], ids=["only the common class", "only unseen labels"])
def test_an_evaluation_without_the_rare_class_leaves_imbalance_a_concern(label):
    X, y = earned("imbalanced")
    model = sl.LDA().fit(X, y)
    evaluation = sl.evaluate(model, X[y == 0], np.full(300, label))
    assert "imbalanced" in sl.summary(model, evaluation).advice[0]


def test_columns_of_noise_earn_other_columns_rather_than_a_threshold():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(8000, 3)), rng.random(8000) < 0.2
    (advice,) = sl.evaluate(sl.LDA().fit(X[:4000], y[:4000]), X[4000:], y[4000:]).advice
    assert "Try other columns" in advice


@pytest.mark.parametrize("calibrate", [False, True])
def test_a_calibrated_model_says_so(calibrate):
    model = sl.LDA(calibrate=calibrate).fit(*earned("plain"))
    assert ("calibrated" in str(sl.summary(model)["data"])) == calibrate


def test_opposite_correlations_earn_qda_where_class_scatter_is_kept():
    X, y = np.random.default_rng(0).normal(size=(1000, 2)), np.arange(1000) % 2
    X[:, 1] += X[:, 0] * (2 * y - 1)
    assert "QDA" in sl.summary(sl.accumulate(X, y, per_class=True)).advice[0]


def test_too_few_rows_and_a_flat_class_are_unstable():
    assert "too few" in sl.summary(sl.LDA(shrinkage=0).fit(*blobs(30, 20, 2))).advice[0]
    assert "unstable" in sl.summary(sl.QDA().fit(*earned("unstable"))).advice[0]


@pytest.mark.parametrize("name", sorted(set(REFERENCE_SETS) - {"fgl"}))
def test_sound_data_earns_no_advice(name):
    assert not sl.summary(sl.LDA().fit(*reference(name)[:2])).advice


@pytest.mark.parametrize("seed", range(5))
def test_noise_earns_no_advice(seed):
    X = np.random.default_rng(seed).normal(size=(60, 5))
    assert not sl.summary(sl.accumulate(X, np.arange(60) % 3, per_class=True)).advice


def test_every_result_prints_safely_and_converts_to_json():
    X, y = blobs(120, 2, 3)
    names = ["\x1b[2Jclear", "two\nlines", "x" * 500]
    table, labels = pd.DataFrame(np.column_stack([X, y]), columns=names), np.array(names)[y]
    model, stats = sl.LDA().fit(table, labels), sl.accumulate(table, labels, per_class=True)
    tests = sl.anova, sl.manova, sl.box_m, sl.canonical_correlations, sl.stepwise
    for result in (
        *(test(stats) for test in (*tests, sl.coefficients, sl.scatter_matrices)),
        sl.summary(model, sl.evaluate(model, table, labels)),
        sl.cross_validate(model, table, labels, grid="default"),
    ):
        assert all(line.isprintable() and len(line) < 200 for line in repr(result).split("\n"))
        assert as_json(result)


def test_dates_as_labels_convert_to_json():
    X, y = blobs(60, 2, 2)
    y = np.array(["2020-01-01", "2020-01-02"], "datetime64[D]")[y]
    assert as_json(sl.evaluate(sl.LDA().fit(X, y), X, y))["classes"] == ["2020-01-01", "2020-01-02"]


def test_a_table_aligns_numbers_right_and_counts_wide_characters():
    table = Section.of("Fruit", {"name": ["梨", "apple", "fig"], "n": [1200, 0.5, 3]}, limit=2)
    assert repr(table).splitlines() == [
        "Fruit",
        "  name        n",
        "  梨      1,200",
        "  apple  0.5000",
        "  … and 1 more",
    ]


def test_columns_are_ranked_whole_and_say_which_class_they_push_toward():
    rng, n = np.random.default_rng(0), 4000
    frame = pd.DataFrame(rng.normal(size=(n, 3)), columns=["noise", "speed", "fixed"])
    frame = frame.assign(fixed=1.0, carrier=rng.choice(["AA", "DL", "UA", "WN"], n))
    is_late = 3 * (frame.carrier == "UA") - frame.speed + rng.normal(size=n) > 1
    table = sl.summary(sl.LDA().fit(frame, np.where(is_late, "late", "ok")))["top_columns"]
    names, shares, *pushes = zip(*table.rows, strict=True)
    assert names == ("carrier", "speed", "noise")
    assert list(zip(*pushes, strict=True))[:2] == [("carrier=UA", "late"), ("higher", "ok")]
    # Two-class LDA is a regression on the label, in which Pratt's shares are β · cov(x, y).
    encoded = pd.get_dummies(frame.drop(columns="fixed"), drop_first=True).astype(float)
    encoded -= encoded.mean()
    pratt = np.linalg.lstsq(encoded, is_late)[0] * (encoded.T @ is_late)
    expected = [pratt.filter(like=name).sum() / pratt.sum() for name in names]
    assert shares == pytest.approx(expected)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_hierarchical_model_ranks_its_input_columns(n_classes, tmp_path):
    X, y = blobs(500, 5, n_classes)
    sl.HierarchicalLDA(blocks=[[0, 1, 2], [3, 4]]).fit(X, y).save(tmp_path / "model.npz")
    model = sl.load(tmp_path / "model.npz")
    # The scores are linear, so a step along each column gives its weights.
    scores = model.predict_log_proba(X.mean(axis=0) + np.vstack([np.zeros(5), np.eye(5)]))
    weights = scores[1:] - scores[0]
    added = (weights[:, y].T * (X - X.mean(axis=0))).mean(axis=0)
    table = sl.summary(model).to_pandas("top_columns").sort_values("column")
    np.testing.assert_allclose(table["share"], added / added.sum(), atol=1e-8)
    assert table["pushes toward"].tolist() == weights.argmax(axis=1).astype(str).tolist()
