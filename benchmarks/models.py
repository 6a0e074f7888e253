"""The rest of the family, wide data and cross-validation.

These models differ from their peers by design, so held-out accuracy is what must match.
"""

from functools import partial

import numpy as np
import scipy.sparse
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import streamlda as sl
from benchmarks.measuring import require_as_accurate, require_close
from benchmarks.results import Result
from benchmarks.workloads import FASHION, fashion_mnist, gaussians


def _scored(workloads, model, train, test):
    seconds, fitted = workloads.time(partial(model.fit, *train))
    return seconds, fitted.score(*test)


def _compared(work, ours, against, theirs, allowance, faster=None):
    note = require_as_accurate(ours[1], theirs[1], allowance)
    return Result(work, ours[0], against, theirs[0], faster, note=note)


def sparse(workloads):
    yield _genes(workloads)
    yield _documents(workloads)


def fashion(workloads):
    if not FASHION.exists():
        print("Fashion-MNIST (Debian: dataset-fashion-mnist) is absent, so its rows are left out.")
        return
    train = fashion_mnist("train", workloads.pick(60_000, 2000))
    test = fashion_mnist("t10k", workloads.pick(10_000, 1000))
    score = partial(_scored, workloads, train=train, test=test)
    size, gamma = workloads.pick(2048, 128), 1 / (784 * float(train[0].var()))
    pipeline = make_pipeline(
        Nystroem(gamma=gamma, n_components=size, random_state=0),
        LinearDiscriminantAnalysis(solver="lsqr"),
    )
    yield _compared(
        f"KernelLDA, Fashion-MNIST, basis of {size:,}",
        score(sl.KernelLDA(n_basis=size, random_state=0)),
        "scikit-learn Nystroem and LDA",
        score(pipeline),
        allowance=workloads.pick(0.005, 0.03),
        faster=2,
    )
    patches = np.arange(784).reshape(4, 7, 4, 7).swapaxes(1, 2).reshape(16, 49).tolist()
    yield _compared(
        "HierarchicalLDA, Fashion-MNIST, 16 patches",
        score(sl.HierarchicalLDA(blocks=patches)),
        "scikit-learn LDA",
        score(LinearDiscriminantAnalysis(solver="lsqr")),
        allowance=0.03,
    )


def _genes(workloads):
    features = workloads.pick(20_000, 500)
    y = np.arange(600) % 2
    X = np.random.default_rng(0).standard_normal((600, features))
    X[:, :50] += y[:, None]
    score = partial(_scored, workloads, train=(X[:200], y[:200]), test=(X[200:], y[200:]))
    ours, theirs = score(sl.SparseLDA(max_features=200)), score(LinearDiscriminantAnalysis())
    return _compared(f"SparseLDA, 200 × {features:,}", ours, "scikit-learn LDA", theirs, 0.01)


def _documents(workloads):
    rows, words, length = *workloads.pick((200_000, 30_000), (2000, 300)), 60
    generator, total = np.random.default_rng(0), rows + 2000
    y = generator.integers(10, size=total)
    # Zipf's law, with a tenth of the words shifted to ones typical of the class.
    tokens = (words ** generator.random((total, length))).astype(np.int32)
    shifts = (y[:, None] + 1) * (words // 11)
    tokens = (tokens + (generator.random(tokens.shape) < 0.1) * shifts) % words
    owners = np.repeat(np.arange(total), length)
    counts = scipy.sparse.csr_matrix(
        (np.ones(tokens.size), (owners, tokens.ravel())), (total, words)
    )
    X = TfidfTransformer().fit_transform(counts)
    score = partial(_scored, workloads, train=(X[:rows], y[:rows]), test=(X[rows:], y[rows:]))
    work = f"LDA, sparse TF-IDF {rows:,} × {words:,}"
    return _compared(
        work, score(sl.LDA()), "scikit-learn RidgeClassifier", score(RidgeClassifier()), 0.03
    )


def wide(workloads):
    rows, features, classes = shape = workloads.pick((5000, 4096, 500), (300, 256, 30))
    train, test = gaussians(*shape), gaussians(2000, features, classes, seed=1)
    for X, y in (train, test):
        # Ten rows a class need a clearer signal than the other workloads have.
        X += np.random.default_rng(1).normal(0, 10 / features**0.5, (classes, features))[y]
    # The targets were set where scikit-learn takes 29 s, on float64. It solves float32 in float32.
    for kind, targets in (("float64", (3, 10)), ("float32", (None, None))):
        score = partial(_scored, workloads, train=(train[0].astype(kind), train[1]), test=test)
        theirs = score(LinearDiscriminantAnalysis())
        work = f"fit {rows:,} × {features:,} {kind}, {classes} classes"
        yield _compared(work, score(sl.LDA()), "scikit-learn", theirs, 0, faster=targets[0])
        ours = score(sl.LDA(shrinkage=0.5))
        yield _compared(f"{work}, γ = 0.5", ours, "scikit-learn", theirs, 0, faster=targets[1])


def cross_validation(workloads):
    X, y = gaussians(workloads.rows(1_000_000), 64, 10)
    values = np.linspace(0, 0.95, 20).tolist()
    model, grid = sl.LDA(shrinkage_target="identity"), {"shrinkage": values}
    ours, found = workloads.time(partial(sl.cross_validate, model, X, y, folds=5, grid=grid))
    # Every value costs the peer the same, so one of them stands for all twenty.
    peer = LinearDiscriminantAnalysis(solver="lsqr")
    search = GridSearchCV(peer, {"shrinkage": values[10:11]}, cv=5, refit=False)
    theirs, _ = workloads.time(partial(search.fit, X, y))
    # The two draw different folds.
    require_close("accuracies", found.accuracy, search.best_score_, 1 / len(X) ** 0.5)
    note = "the peer's time is 20 × that of 5 of its 100 fits"
    yield Result("5 folds × 20 shrinkage values", ours, "GridSearchCV", theirs * 20, 100, note=note)
