import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import calibration_curve
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import streamlda as sl
from tests.support import blobs


@pytest.fixture(scope="module")
def trips():
    """Late at both ends of `load`, on one line, and on Sundays."""
    rng, n = np.random.default_rng(0), 4000
    table = pd.DataFrame(
        {
            "load": rng.uniform(-2, 2, n),
            "line": rng.choice(["$a$", "b", "c"], n),
            "at": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 8000, n), "h"),
        }
    )
    odds = 1.5 * table["load"] ** 2 + 2 * (table["line"] == "b")
    odds += 3 * (table["at"].dt.day_of_week == 6)
    return table, np.where(odds + rng.logistic(size=n) > 5, "late", "ok")


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_linear_effect_has_scikit_learns_slope(n_classes):
    X, y = blobs(600, 3, n_classes)
    model, peer = sl.LDA().fit(X, y), LinearDiscriminantAnalysis().fit(X, y)
    options = {"positive": 1} if n_classes == 2 else {}
    lines = sl.plot.effect(model, X, y, column="x1", **options).lines[:-1]
    assert len(lines) == len(peer.coef_)
    slopes = peer.coef_[:, 1] - (peer.priors_ @ peer.coef_[:, 1] if n_classes > 2 else 0)
    for line, slope in zip(lines, slopes, strict=True):
        across, up = line.get_data()
        np.testing.assert_allclose(up, slope * (across - X[:, 1].mean()), rtol=0.01)


def test_a_flexible_model_shows_the_curve_the_level_and_the_weekday(trips):
    model = sl.FlexibleLDA().fit(*trips)
    ax = sl.plot.effect(model, *trips)
    across, up = ax.lines[0].get_data()
    assert (ax.get_xlabel(), ax.get_ylabel().split()[-1]) == ("load", "late")
    assert np.corrcoef(across**2, up)[0, 1] > 0.95
    for column, strongest in {"line": "b", "at": "Sun"}.items():
        ax = sl.plot.effect(model, *trips, column=column)
        widths = [bar.get_width() for bar in ax.patches]
        assert ax.get_yticklabels()[np.argmax(widths)].get_text() == strongest


@pytest.mark.parametrize("model", [sl.LDA, sl.SparseLDA, sl.HierarchicalLDA, sl.FlexibleLDA])
def test_a_text_shows_the_mean_share_of_the_rows_with_each_word(model):
    rng, n = np.random.default_rng(0), 600
    verbs, nouns = rng.choice(["get", "put", "upload"], n), rng.choice(["cart", "user"], n)
    table = pd.DataFrame({"note": rng.choice(["red fox", "old dog"], n), "ms": rng.normal(size=n)})
    table["path"] = [f"/{verb}/{noun}" for verb, noun in zip(verbs, nouns, strict=True)]
    failed = rng.random(n) < np.where(verbs == "upload", 0.8, 0.1)
    fitted = model(features=sl.Features(text=["note", "path"])).fit(table, failed)
    ax = sl.plot.effect(fitted, table, failed)
    words, reasons = [label.get_text() for label in ax.get_yticklabels()], fitted.explain(table)
    shares = reasons.values[:, reasons.columns.index("path")]
    expected = [shares[table["path"].str.contains(word)].mean() for word in words]
    assert words[0] == "upload"
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], expected, atol=1e-9)


def test_a_model_without_reasons_and_an_unknown_column_are_refused():
    X, y = blobs(90, 2, 2)
    with pytest.raises(sl.InputError, match="QDA has no"):
        sl.plot.effect(sl.QDA().fit(X, y), X, y)
    with pytest.raises(sl.InputError, match="x7"):
        sl.plot.effect(sl.LDA().fit(X, y), X, y, column="x7")


def test_the_calibration_plot_is_scikit_learns_for_the_rarer_class(trips):
    model = sl.LDA().fit(*trips)
    observed, predicted = calibration_curve(
        trips[1] == "late", model.predict_proba(trips[0])[:, 0], n_bins=10, strategy="uniform"
    )
    line = sl.plot.calibration(model, *trips).lines[0]
    np.testing.assert_allclose(line.get_data(), (predicted, observed))
