"""The scores of a `FlexibleLDA` split among its input columns, on all the rows of its statistics.

Statistics hold the sum of the trees, which belongs to no one column. So the sample is used to split
that sum into a curve for each variable, which any rows can weigh, and a rest of interactions.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from streamlda.features.bases.flexible import FlexibleBasis
from streamlda.stats.moments import Floats, Indices, Moments


def additive_part(
    basis: FlexibleBasis, dense: Floats, fine: NDArray[np.uint32], labels: Indices, weights: Floats
) -> tuple[Floats, Floats]:
    """Return the basis's `tree_curves` and `interactions`, from rows that `fine_codes` gave."""
    (found, leaves), n_classes = basis.coded(dense, fine), len(basis.classes)
    weights, parts = weights / weights.sum(), basis.parts
    curves, rests = np.zeros((basis.size, n_classes)), np.zeros(len(fine))
    plain = np.setdiff1d(np.arange(len(basis.binning.edges)), basis.binned)
    values = dense[plain] - (dense[plain] @ weights)[:, None]
    variances = (values**2 @ weights).clip(1e-300)
    for k in np.unique(basis.forest.targets):
        credits = np.zeros(fine.shape)
        basis.forest.add_credits(leaves, np.eye(n_classes)[np.full(len(labels), k)], credits)
        credits -= (credits @ weights)[:, None]
        curves[plain, k] = (values * credits[plain]) @ weights / variances
        credits[plain] -= curves[plain, k, None] * values
        for at, own, codes in zip(parts.levels, basis.coded_variables, found.codes, strict=False):
            size = at.stop - at.start
            totals = np.bincount(codes, weights, size).clip(1e-300)
            curves[at, k] = np.bincount(codes, weights * credits[own], size) / totals
            credits[own] -= curves[at, k][codes]
        rests += credits @ (weights * (labels == k))
    interactions = np.zeros(len(basis.encoding.layout.columns))
    np.add.at(interactions, basis.owners, rests)
    interactions = interactions.clip(0)
    return curves, interactions / (interactions.sum() or 1)


@dataclass(frozen=True)
class ColumnScores:
    """What each column adds to the scores that `weights`, (size, K), give the basis's features."""

    basis: FlexibleBasis
    moments: Moments
    weights: Floats

    @cached_property
    def shares(self) -> Floats:
        """Each class's share of the rows."""
        return self.moments.weights / self.moments.weights.sum()

    def separations(self) -> Floats:
        """Return what each column adds on average to the score of a row's own class."""
        basis, trees = self.basis, self.basis.parts.trees
        pull = self._gaps.T * self.shares
        rest = np.vdot(pull[trees] - basis.tree_curves.T @ pull, self.weights[trees])
        parts = map(self._part, range(len(basis.interactions)))
        return rest * basis.interactions + [np.vdot(pull[at], own) for at, own in parts]

    def covariances(self, features: Indices) -> Floats:
        """Return those of some features of one column with what it adds to each score: (m, K)."""
        at, own = self._part(self._owners[features[0]])
        return self._covariance(features, at) @ own

    def word_weights(self) -> Floats:
        """Return (input features, K): each word's push, by the mean slope of its text's scores."""
        basis, first, pushes = self.basis, self.basis.n_input_numbers, []
        for matrix in basis.word_weights:
            scores = first + np.arange(matrix.shape[1])
            slopes = np.linalg.lstsq(
                self._covariance(scores, scores), self.covariances(scores), 1e-6
            )
            pushes.append(matrix * basis.binning.scale[scores] @ slopes[0])
            first += len(scores)
        weights = np.zeros((len(basis.average), len(self.shares)))
        weights[list(basis.encoding.layout.words)] = np.vstack(pushes)
        return weights

    def _part(self, column: int) -> tuple[Indices, Floats]:
        """Return the features through which a column acts, and its part of their weights."""
        basis, own = self.basis, np.flatnonzero(self._owners == column)
        features: list[Indices] = [own]
        weights = [self.weights[own] + basis.tree_curves[own] @ self.weights[basis.parts.trees]]
        for leaves, columns, credit in self._crossed:
            features.append(leaves)
            weights.append(credit[:, columns == column].sum(axis=1))
        stacked = np.vstack(weights)
        return np.concatenate(features), stacked - (stacked @ self.shares)[:, None]

    def _covariance(self, rows: Indices, columns: Indices) -> Floats:
        within = self._scatter[np.ix_(rows, columns)] / self.moments.weights.sum()
        return within + self._gaps[:, rows].T * self.shares @ self._gaps[:, columns]

    @cached_property
    def _scatter(self) -> Floats:
        """Statistics of few wide rows work it out anew at each call."""
        return self.moments.scatter()

    @cached_property
    def _gaps(self) -> Floats:
        return self.moments.centred_means()[1] * (self.moments.total_variances() > 0)

    @cached_property
    def _owners(self) -> Indices:
        """The input column of each feature, or −1."""
        variables = self.basis.feature_variables
        return np.where(variables < 0, -1, self.basis.owners[variables])

    @cached_property
    def _crossed(self) -> list[tuple[Indices, Indices, Floats]]:
        """For each tree whose leaves are features: those, its columns and their credit."""
        basis, found = self.basis, []
        for tree, at in zip(
            basis.crossed, basis.parts.levels[len(basis.coded_variables) :], strict=True
        ):
            variables, credit = basis.forest.credit(tree, self.weights[at])
            found.append((np.r_[at], basis.owners[variables], credit))
        return found
