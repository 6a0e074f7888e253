import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import streamlda as sl
from streamlda.solve.screening import LinearScreen, leaders
from tests.solve.naive import linear
from tests.support import blobs


def test_ties_near_ties_and_overflows_are_doubtful():
    scores = np.array([[0, 5, 1, np.nan, np.inf], [3, 5, 1.05, 0, np.inf], [-np.inf, 0, 0, 0, 0]])
    chosen, doubtful = leaders(scores, 0.1)
    assert chosen[0] == 1 and doubtful.tolist() == [1, 2, 3, 4]


def test_single_precision_settles_most_ordinary_rows_and_declines_distant_ones():
    X, y = blobs(2000, 20, 4)
    solution = linear(X, y)
    rule = solution.rule(np.full(4, 0.25))
    assert len(LinearScreen(rule, solution, np.float32)(X)[1]) < 20
    assert LinearScreen(rule, linear(X + 1e6, y), np.float32)(X + 1e6) is None


@pytest.mark.filterwarnings("ignore::streamlda.errors.StreamLDAWarning")
@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    d=st.sampled_from([1, 5, 40, 130]),
    dtype=st.sampled_from(["f4", "f8"]),
    offset=st.sampled_from([0, 10, 1e4]),
    scale=st.sampled_from([1e-30, 1, 1e30]),
)
def test_rows_on_a_boundary_get_the_class_that_float64_gives(d, dtype, offset, scale):
    X, y = blobs(1500, d, 3)
    X = (X + offset) * scale
    model = sl.LDA().fit(X, y)
    # Bisect between rows of two classes, ending closer to the boundary than float32 can see.
    low, high = X[y == 0], X[y == 1]
    start = model.decision_function(low).argmax(axis=1)
    for _ in range(25):
        middle = (low + high) / 2
        same = (model.decision_function(middle).argmax(axis=1) == start)[:, None]
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    rows = np.vstack([low, high, X]).astype(dtype)
    assert_array_equal(model.predict(rows), model.decision_function(rows).argmax(axis=1))
