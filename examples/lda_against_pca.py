"""Two long, thin Gaussian classes side by side: PCA keeps their length, and LDA the gap.

The data is generated. Writes lda_against_pca.png.
"""

import matplotlib.pyplot as plt
import numpy as np

import streamlda as sl


def two_classes(rows, rng):
    y = rng.integers(2, size=rows)
    noise = rng.multivariate_normal([0, 0], [[5, 4.7], [4.7, 5]], rows)
    return noise + np.outer(y, [1.5, -1.5]), y


def main(rows=2_000):
    rng = np.random.default_rng(0)
    (X, y), (X_test, y_test) = two_classes(rows, rng), two_classes(rows, rng)

    fisher = sl.LDA().fit(X, y)
    first_component = sl.LDA(n_pca=1).fit(X, y)
    accuracy = {"LDA": fisher.score(X_test, y_test), "PCA": first_component.score(X_test, y_test)}
    for name, value in accuracy.items():
        print(f"Accuracy along the one direction that {name} keeps: {value:.3f}")

    figure, axes = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")
    sl.plot.regions(fisher, X, y, ax=axes[0])
    sl.plot.lda_and_pca(fisher, X, y, ax=axes[1:])
    figure.savefig("lda_against_pca.png")
    return accuracy


if __name__ == "__main__":
    main()
