import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.utils.class_weight import compute_class_weight

from streamlda.errors import InputError, StreamLDAWarning
from streamlda.solve.decisions import class_factors, class_priors, log_posteriors
from streamlda.solve.screening import first_largest

CLASSES, COUNTS = np.array([1, 2, 5]), np.array([6.0, 3.0, 1.0])


@pytest.mark.parametrize(
    ("priors", "smoothing", "expected"),
    [
        (None, 0, [0.6, 0.3, 0.1]),
        ("proportions", 1, [7 / 13, 4 / 13, 2 / 13]),
        ("uniform", 0, [1 / 3] * 3),
        ([0.2, 0.8, 0], 5, [0.2, 0.8, 0]),
        ({5: 0.5, "1": 0.2, 2.0: 0.3}, 0, [0.2, 0.3, 0.5]),
        ({1: 0.1, 2: 0.1, 5: 0.3, 9: 0.5}, 0, [0.2, 0.2, 0.6]),
    ],
)
def test_priors_come_out_in_class_order(priors, smoothing, expected):
    assert_allclose(class_priors(priors, smoothing, CLASSES, COUNTS), expected)


def test_priors_that_do_not_add_up_are_scaled_with_a_warning():
    with pytest.warns(StreamLDAWarning, match="add up to 4"):
        assert_allclose(class_priors([1, 1, 2], 0, CLASSES, COUNTS), [0.25, 0.25, 0.5])


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ([0.5, 0.5], "for 2 classes, but the data has 3"),
        ({1: 0.5, 2: 0.5}, "no entry for 5"),
        ({1: 0.5, 2: 0.25, 55: 0.25}, 'no class "55"'),
    ],
)
def test_priors_that_do_not_fit_the_classes_are_refused(priors, message):
    with pytest.raises(InputError, match=message):
        class_priors(priors, 0, CLASSES, COUNTS)


def test_class_weights_follow_their_rules():
    y = np.repeat(CLASSES, [6, 3, 1])
    balanced = compute_class_weight("balanced", classes=CLASSES, y=y)
    assert_allclose(class_factors("balanced", CLASSES, COUNTS), balanced)
    roots = class_factors("sqrt", CLASSES, COUNTS)
    assert_allclose(roots / roots[2], COUNTS**-0.5)
    assert roots @ COUNTS == pytest.approx(10)
    assert class_factors({5: 4}, CLASSES, COUNTS).tolist() == [1, 1, 4]


def test_log_posteriors_are_exact_at_both_ends():
    found = log_posteriors(np.array([[0.0, -50.0, -5000.0]]) + 1024)
    assert_allclose(found, [[-np.exp(-50), -50, -5000]], rtol=1e-14)


def test_the_first_of_the_largest_scores_wins_in_either_memory_order():
    for n_classes in (2, 3, 16, 17):
        scores = np.log(np.random.default_rng(0).integers(1, 4, (5000, n_classes)))
        scores[scores == 0] = -np.inf
        for given in (scores, np.asfortranarray(scores)):
            np.testing.assert_array_equal(first_largest(given), scores.argmax(axis=1))
