import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.feature_selection import f_classif
from statsmodels.multivariate.cancorr import CanCorr
from statsmodels.multivariate.manova import MANOVA
from statsmodels.stats.multivariate import test_cov_oneway as cov_oneway

import streamlda as sl
from tests.support import REFERENCE_SETS, blobs, naive_statistics, reference

TESTS = {"Wilks": "wilks", "Pillai": "pillai", "Hotelling-Lawley": "hotelling_lawley", "Roy": "roy"}


def with_category(n=400):
    """Return a table with redundant columns, the same as a full-rank array, and the labels."""
    X, y = blobs(n, 3, 3)
    level = np.random.default_rng(1).integers(0, 3 + (y == 0)) % 3
    table = pd.DataFrame(X, columns=list("abc")).assign(
        same=0.1, total=X.sum(axis=1), colour=np.array(["red", "green", "blue"])[level]
    )
    return table, np.column_stack([X, level == 1, level == 2]), y


@pytest.mark.parametrize("name", REFERENCE_SETS)
def test_results_equal_rs(name):
    X, y, expected = reference(name)
    stats = sl.accumulate(X, y)
    manova, anova = sl.manova(stats), sl.anova(stats)
    for title, attribute in TESTS.items():
        test, known = getattr(manova, attribute), expected["manova"][title]
        assert_allclose(
            [test.statistic, test.F, test.num_df, test.den_df],
            [known[key] for key in ("statistic", "approx_F", "num_df", "den_df")],
            rtol=1e-8,
        )
        assert_allclose(test.p, known["p"], rtol=1e-8, atol=1e-300)
    correlations = sl.canonical_correlations(stats).correlations
    assert_allclose(correlations, expected["canonical_correlations"], rtol=1e-8)
    assert_allclose(anova.F, expected["anova"]["F"], rtol=1e-8)
    assert_allclose(anova.p, expected["anova"]["p"], rtol=1e-8, atol=1e-300)


def test_each_dimension_is_tested_as_in_statsmodels():
    # Its degrees of freedom depend on the order of the two sides, unless they are equally wide.
    X, y = blobs(60, 3, 4)
    known = CanCorr(np.eye(4)[y][:, 1:], X).corr_test().stats.to_numpy(float)
    found = sl.canonical_correlations(sl.LDA().fit(X, y))
    columns = found.correlations, found.wilks, found.num_df, found.den_df, found.F, found.p
    assert_allclose(np.column_stack(columns), known, rtol=1e-8)


def test_the_last_dimension_has_the_exact_f_of_a_regression():
    X, y = blobs(60, 5, 3)
    found = sl.canonical_correlations(sl.accumulate(X, y))
    squared = CanCorr(X, np.eye(3)[y][:, 1:]).cancorr[1] ** 2
    assert (found.num_df[1], found.den_df[1]) == (4, 54)
    assert found.F[1] == pytest.approx(squared / 4 / ((1 - squared) / 54))


def test_constant_and_dependent_columns_count_as_absent():
    table, X, y = with_category()
    stats = sl.accumulate(table, y, per_class=True)
    design = np.column_stack([np.ones(len(y)), y == 1, y == 2])
    known = MANOVA(X, design).mv_test([("class", np.eye(3)[1:])])["class"]["stat"].to_numpy(float)
    found = sl.manova(stats)
    for test, row in ((found.wilks, 0), (found.pillai, 1), (found.roy, 3)):
        assert_allclose([test.statistic, test.num_df, test.den_df, test.F, test.p], known[row])
    box = sl.box_m(stats)
    known = cov_oneway([np.cov(X[y == k].T) for k in range(3)], np.bincount(y))
    assert_allclose(
        [box.statistic, box.chi2, box.df, box.p],
        [known.statistic_base, known.statistic_chi2, known.df_chi2, known.pvalue_chi2],
    )
    assert box.left_out == ["same", "total"]
    assert (sl.anova(stats).F[3], sl.anova(stats).p[3]) == (0, 1)
    assert np.isfinite(sl.coefficients(stats).structure).all()


def test_box_m_leaves_out_a_column_that_is_constant_in_one_class():
    X, y = blobs(200, 3, 2)
    X[y == 0, 1] = 7
    found = sl.box_m(sl.accumulate(X, y, per_class=True))
    known = cov_oneway([np.cov(X[y == k][:, [0, 2]].T) for k in range(2)], [100, 100])
    assert (found.left_out, found.chi2) == (["x1"], pytest.approx(known.statistic_chi2))


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(0, 99), st.floats(-6, 6), st.floats(-1e4, 1e4), st.floats(0.01, 100))
def test_units_and_the_scale_of_the_weights_change_nothing(seed, power, offset, weight):
    X, y = blobs(60, 3, 3, seed)
    moved = (X + offset) * 10.0 ** (power * np.array([1, 0, -1]))
    plain = sl.accumulate(X, y, per_class=True)
    other = sl.accumulate(moved, y, np.full(60, weight), per_class=True)
    assert_allclose(sl.anova(other).F, f_classif(X, y)[0], rtol=1e-6)
    assert sl.manova(other).pillai.p == pytest.approx(sl.manova(plain).pillai.p, rel=1e-6)
    assert sl.box_m(other).p == pytest.approx(sl.box_m(plain).p, rel=1e-6)


def test_scatter_fisher_scores_and_the_criterion_follow_their_definitions():
    X, y = blobs(300, 4, 3)
    model, within = sl.LDA().fit(X, y), naive_statistics(X, y).scatter
    total, found = np.cov(X.T) * 299, sl.scatter_matrices(model)
    assert_allclose([found.within, found.between, found.total], [within, total - within, total])
    assert_allclose(sl.anova(model).fisher_scores, np.diag(total) / np.diag(within) - 1)
    v = np.array([1, -2, 0.5, 3])
    assert sl.fisher_criterion(model, v) == pytest.approx(v @ total @ v / (v @ within @ v) - 1)
    assert_allclose(sl.fisher_criterion(model, model.scalings_), model.eigenvalues_)


def test_the_criterion_is_zero_along_a_dependency_and_infinite_along_a_leak():
    X, y = blobs(100, 2, 2)
    stats = sl.accumulate(np.column_stack([X, X.sum(axis=1), y]), y)
    assert sl.fisher_criterion(stats, [1, 1, -1, 0]) == 0
    assert sl.fisher_criterion(stats, [0, 0, 0, 1]) == sl.anova(stats).F[3] == np.inf
    assert sl.manova(stats).wilks.p < 1e-50


@pytest.mark.parametrize(("n", "d", "shrinkage"), [(200, 4, 0), (200, 4, 0.5), (30, 2100, 0.5)])
def test_coefficients_are_those_of_the_scores(n, d, shrinkage):
    y = np.arange(n) % 3
    X = (np.random.default_rng(0).normal(size=(n, d)) + np.eye(3, d)[y]) * np.arange(1, d + 1)
    model = sl.LDA(shrinkage=shrinkage).fit(X, y)
    residuals = X - model.means_[y]
    scores, found = residuals @ model.scalings_, sl.coefficients(model)
    standard, unit = residuals / residuals.std(axis=0), scores / scores.std(axis=0)
    assert_allclose(found.structure, standard.T @ unit / n, atol=1e-10)
    assert_allclose(standard @ found.standardised, unit, atol=1e-10)


def test_what_cannot_be_tested_is_refused():
    X, y = blobs(12, 20, 3)
    wide, narrow = sl.accumulate(X, y, per_class=True), sl.accumulate(X[:, :2], y)
    for call, message in [
        (lambda: sl.manova(wide), "too few to test"),
        (lambda: sl.box_m(wide), "more rows in each class"),
        (lambda: sl.box_m(narrow), "per_class=True"),
        (lambda: sl.manova(sl.accumulate(X, y, diagonal=True)), "variances only"),
        (lambda: sl.manova(sl.accumulate(X * 0, y)), "constant"),
        (lambda: sl.anova(sl.accumulate(X, y * 0)), "only one class"),
        (lambda: sl.anova(X), "accumulate"),
        (lambda: sl.fisher_criterion(narrow, [1, 2, 3]), "each of the 2 features"),
        (lambda: sl.fisher_criterion(narrow, [0, 0]), "not all zero"),
    ]:
        with pytest.raises(sl.InputError, match=message):
            call()
