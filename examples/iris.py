"""Fit Fisher's irises, and see which measurements tell the species apart.

The flowers were measured by Edgar Anderson (1935) and published by R. A. Fisher (1936). The copy
is scikit-learn's. Writes iris.png and iris.html.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_iris

import streamlda as sl


def main():
    iris = load_iris(as_frame=True)
    X, y = iris.data, iris.target_names[iris.target]

    model = sl.LDA().fit(X, y)
    print(sl.summary(model))
    left_out = sl.cross_validate(model, X, y, folds="loo")
    print(f"\nLeave-one-out accuracy: {left_out.accuracy:.3f}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    sl.plot.projection(model, X, y, ax=left)
    sl.plot.loadings(model, ax=right)
    figure.savefig("iris.png")
    sl.write_report(model, "iris.html", X, y, title="Fisher's irises")
    return left_out.accuracy


if __name__ == "__main__":
    main()
