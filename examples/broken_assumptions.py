"""Three ways in which LDA's assumptions break, each beside its remedy.

The data is generated. Writes broken_assumptions.png.
"""

import matplotlib.pyplot as plt
import numpy as np

import streamlda as sl

# Each case has its classes, as (rows, mean, standard deviations), and a remedy.
CASES = {
    "unequal covariances": ([(300, (0, 0), (0.4, 0.4)), (300, (1.5, 0), (2, 2))], sl.QDA()),
    "equal means": ([(300, (0, 0), (3, 0.4)), (300, (0, 0), (0.4, 3))], sl.QDA()),
    "300 against 30": ([(300, (0, 0), (1, 1)), (30, (1.5, 0), (1, 1))], sl.LDA(priors="uniform")),
}


def draw(classes, rng, times=1):
    parts = [rng.normal(mean, spread, (rows * times, 2)) for rows, mean, spread in classes]
    return np.vstack(parts), np.repeat(["a", "b"], [len(part) for part in parts])


def main():
    rng, results = np.random.default_rng(0), {}
    figure, axes = plt.subplots(2, 3, figsize=(13, 8), layout="constrained")
    for column, (case, (classes, remedy)) in zip(axes.T, CASES.items(), strict=True):
        train, test = draw(classes, rng), draw(classes, rng, times=20)
        results[case] = []
        for ax, model in zip(column, (sl.LDA(), remedy), strict=True):
            # Plain accuracy would reward ignoring the rare class.
            score = sl.evaluate(model.fit(*train), *test).balanced_accuracy
            results[case].append(score)
            print(f"{case:<20} {model!r:<22} balanced accuracy {score:.3f}")
            sl.plot.regions(model, *train, ax=ax).set_title(f"{case}: {model!r}, {score:.2f}")
    figure.savefig("broken_assumptions.png")
    return results


if __name__ == "__main__":
    main()
