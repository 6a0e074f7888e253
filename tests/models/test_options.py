import numpy as np
import pandas as pd
import pytest
from imblearn.over_sampling import RandomOverSampler
from imblearn.pipeline import make_pipeline
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.covariance import ledoit_wolf_shrinkage
from sklearn.decomposition import PCA
from sklearn.naive_bayes import GaussianNB
from sklearn.utils.class_weight import compute_sample_weight

import streamlda as sl
from tests.solve.naive import residuals
from tests.support import blobs

both = pytest.mark.parametrize("kind", [sl.LDA, sl.QDA])
X, y = blobs(900, 4, 3)
keep = np.random.default_rng(0).random(900) < np.array([1, 0.3, 0.1])[y]
X, y = X[keep], y[keep]


def assert_same_posteriors(found, expected, rows=X):
    assert_allclose(found.predict_proba(rows), expected.predict_proba(rows), rtol=0, atol=1e-10)


@both
@pytest.mark.parametrize("ddof", [0, 1])
def test_integer_weights_equal_repeated_rows(kind, ddof):
    counts = np.arange(len(y)) % 4
    repeated = kind(ddof=ddof).fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_same_posteriors(kind(ddof=ddof).fit(X, y, counts), repeated)


@both
@pytest.mark.parametrize("shrinkage", [None, "auto", "oas", "ledoit-wolf"])
def test_rescaling_the_weights_changes_nothing(kind, shrinkage):
    weights = 1 + np.arange(len(y)) % 3
    models = (kind(shrinkage=shrinkage).fit(X, y, weights * factor) for factor in (1, 1e-6))
    assert_same_posteriors(*models)


@both
@pytest.mark.parametrize("shrinkage", [None, "ledoit-wolf"])
@pytest.mark.parametrize("class_weight", ["balanced", "sqrt", {2: 5.0}])
def test_class_weights_equal_the_matching_sample_weights(kind, class_weight, shrinkage):
    frame = pd.DataFrame(X, columns=list("abcd"), copy=True)
    frame.loc[::5, "b"] = np.nan
    weights = (
        np.bincount(y)[y] ** -0.5
        if class_weight == "sqrt"
        else compute_sample_weight(class_weight, y)
    )
    weighted = kind(class_weight=class_weight, shrinkage=shrinkage).fit(frame, y)
    assert_same_posteriors(weighted, kind(shrinkage=shrinkage).fit(frame, y, weights), frame)


def test_priors_leave_the_covariance_and_move_the_directions():
    plain, uniform = sl.LDA().fit(X, y), sl.LDA(priors="uniform").fit(X, y)
    assert_array_equal(uniform.covariance_, plain.covariance_)
    assert_allclose(uniform.xbar_, plain.means_.mean(axis=0))
    assert_allclose(uniform.transform(X), (X - uniform.xbar_) @ uniform.scalings_, atol=1e-12)
    assert_allclose(uniform.eigenvalues_, uniform.transform(plain.means_).var(axis=0))


@both
def test_costs_choose_the_class_of_least_expected_cost(kind):
    costs = np.array([[0, 1, 1], [3, 0, 3], [50, 20, 0]])
    model = kind(costs=costs).fit(X, y)
    assert_array_equal(model.predict(X), (kind().fit(X, y).predict_proba(X) @ costs).argmin(axis=1))


@both
def test_oversampling_in_an_imbalanced_learn_pipeline_evens_the_priors(kind):
    pipeline = make_pipeline(RandomOverSampler(random_state=0), kind()).fit(X, y)
    assert_allclose(pipeline[-1].priors_, 1 / 3)
    assert (pipeline.predict(X) == 2).sum() > (kind().fit(X, y).predict(X) == 2).sum()


@pytest.mark.parametrize("n_pca", [None, 3])
@pytest.mark.parametrize("target", ["diagonal", "identity"])
def test_ledoit_wolf_is_exact_on_the_pooled_residuals(target, n_pca):
    gaps = residuals(X if n_pca is None else PCA(n_pca).fit_transform(X), y)
    gaps /= gaps.std(axis=0) if target == "diagonal" else 1
    model = sl.LDA(shrinkage="ledoit-wolf", shrinkage_target=target, n_pca=n_pca, ddof=1).fit(X, y)
    assert model.shrinkage_ == pytest.approx(ledoit_wolf_shrinkage(gaps, True), rel=1e-10)


def test_the_second_pass_leaves_out_the_rows_that_the_first_dropped():
    frame = pd.DataFrame(X, columns=list("abcd"), copy=True)
    frame.loc[::5, "b"] = np.nan
    whole = frame["b"].notna().to_numpy()
    model = sl.LDA(shrinkage="ledoit-wolf", features=sl.Features(missing="drop")).fit(frame, y)
    expected = sl.LDA(shrinkage="ledoit-wolf").fit(X[whole], y[whole])
    assert model.shrinkage_ == pytest.approx(expected.shrinkage_, rel=1e-10)


def test_ledoit_wolf_refuses_what_cannot_be_read_again():
    model = sl.LDA(shrinkage="ledoit-wolf").fit(X, y)
    uses = (
        lambda: model.partial_fit(X, y),
        lambda: model.merge(model),
        lambda: model.fit_stats(model.stats_),
    )
    for use in uses:
        with pytest.raises(sl.InputError, match=r'pass.*"oas"'):
            use()


def test_full_pooling_is_lda_and_diagonal_qda_is_naive_bayes():
    assert_same_posteriors(sl.QDA(pooling=1).fit(X, y), sl.LDA().fit(X, y))
    naive_bayes = GaussianNB(var_smoothing=0).fit(X, y)
    assert_same_posteriors(sl.QDA(covariance="diagonal").fit(X, y), naive_bayes)


def test_the_full_reduced_rank_is_plain_lda():
    assert_same_posteriors(sl.LDA(reduced_rank=2).fit(X, y), sl.LDA().fit(X, y))


def test_few_rows_get_auto_shrinkage_with_one_warning():
    rows, labels = blobs(30, 20, 2)
    with pytest.warns(sl.StreamLDAWarning, match="shrinkage=0 for the textbook") as caught:
        model = sl.LDA().fit(rows, labels)
        model.set_params(priors="uniform").predict(rows)
    assert len(caught) == 1
    assert model.shrinkage_ == sl.LDA(shrinkage="auto").fit(rows, labels).shrinkage_ > 0


@pytest.mark.parametrize(
    "model",
    [
        sl.LDA(0),
        sl.LDA(3),
        sl.LDA(reduced_rank=3),
        sl.LDA(shrinkage=1.5),
        sl.LDA(shrinkage="best"),
        sl.LDA(shrinkage_target="zero"),
        sl.LDA(ridge=np.nan),
        sl.LDA(ddof=2),
        sl.LDA(covariance="tied"),
        sl.LDA(n_pca=5),
        sl.LDA(n_pca=2.5),
        sl.LDA(priors="equal"),
        sl.LDA(priors=[0.5, 0.5]),
        sl.LDA(prior_smoothing=-1),
        sl.LDA(class_weight={7: 2}),
        sl.LDA(class_weight={0: -1}),
        sl.LDA(costs=[[0, 1], [1, 0]]),
        sl.LDA(costs=[1, 2, 3]),
        sl.LDA(features="all"),
        sl.QDA(pooling=2),
    ],
    ids=repr,
)
def test_a_bad_option_is_named(model):
    name = repr(model)[4:].partition("=")[0]
    with pytest.raises(sl.InputError, match=name):
        model.fit(X, y)


def test_a_frame_of_costs_in_another_order_is_refused():
    rows, codes = blobs(90, 3, 3)
    labels = np.array(list("abc"))[codes]
    costs = pd.DataFrame([[0, 50, 50], [1, 0, 1], [1, 1, 0]], list("cab"), list("cab"))
    with pytest.raises(sl.InputError, match="Sort its rows and columns"):
        sl.LDA(costs=costs).fit(rows, labels)
    model = sl.LDA(costs=costs.sort_index().sort_index(axis=1)).fit(rows, labels)
    assert model.predictor().costs[2].tolist() == [50, 50, 0]


def test_a_declared_class_may_have_a_weight_before_it_has_rows():
    rows, codes = blobs(90, 3, 2)
    model = sl.LDA(class_weight={2: 5, 1: 3}).partial_fit(rows, codes, classes=[0, 1, 2])
    with pytest.warns(sl.StreamLDAWarning, match="no rows"):
        model.predictor()
    assert_allclose(model.priors_, [0.25, 0.75])


@pytest.mark.parametrize("kind", [sl.LDA, sl.QDA])
def test_a_column_whose_variance_underflows_is_dropped(kind):
    rows, codes = blobs(90, 3, 2)
    model = kind().fit(rows * [1, 1, 1e-155], codes)
    assert model.dropped_features_ == ["x2"]
    expected = kind().fit(rows[:, :2], codes).predict_proba(rows[:, :2])
    assert_allclose(model.predict_proba(rows * [1, 1, 1e-155]), expected, atol=1e-12)
