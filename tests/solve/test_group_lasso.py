import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import MultiTaskLasso

from streamlda.solve.group_lasso import descend


def test_equals_scikit_learns_multi_task_lasso():
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(60, 25)), rng.normal(size=(60, 3))
    expected = MultiTaskLasso(0.2, fit_intercept=False, tol=1e-13).fit(X, Y).coef_.T
    found = descend(X.T @ X / 60, X.T @ Y / 60, 0.2, np.zeros((25, 3)), 1e-12)
    assert 0 < found.any(axis=1).sum() < 25
    assert_allclose(found, expected, atol=1e-9)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.integers(0, 10_000),
    st.integers(3, 60),
    st.integers(1, 40),
    st.integers(1, 4),
    st.sampled_from([0, 3, 100]),
    st.sampled_from([0.9, 0.3, 0.02, 0.001]),
)
def test_optimality_holds_on_correlated_repeated_and_wide_columns(seed, n, d, k, common, share):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) + common * rng.normal(size=(n, 1))
    X = np.hstack([X, -X[:, :1], X[:, :3].sum(axis=1, keepdims=True)])
    X /= np.linalg.norm(X, axis=0)
    Y = rng.normal(size=(n, k))
    alpha = share * np.linalg.norm(X.T @ Y, axis=1).max()
    B = descend(X.T @ X, X.T @ Y, alpha, np.zeros((d + 2, k)), 1e-10)
    pull, lengths = X.T @ (Y - X @ B), np.linalg.norm(B, axis=1)
    used = lengths > 0
    assert_allclose(pull[used], alpha * B[used] / lengths[used, None], rtol=0, atol=1e-9)
    assert (np.linalg.norm(pull[~used], axis=1) <= alpha + 1e-9).all()
