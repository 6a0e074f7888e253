"""A linear discriminant confined to given combinations of the features."""

from dataclasses import replace

from streamlda.solve.linear import LinearSolution
from streamlda.solve.shrinkage import Shrinkage
from streamlda.solve.spread import Spread
from streamlda.solve.whitening import whiten
from streamlda.stats.moments import Floats


def solve_along(
    spread: Spread, basis: Floats, narrow: Spread, shrinkage: Shrinkage
) -> LinearSolution:
    """Return the discriminant of `narrow`, the spread of rows @ basis, as one of the rows."""
    whitening, findings = whiten(narrow, shrinkage.amount)
    whitening = replace(whitening, basis=basis)
    whitened = whitening.apply(spread.centred_means)
    coefficients = whitening.pull_back(whitened)
    findings = findings.in_features_of(spread)
    return LinearSolution(spread.centre, whitened, coefficients, whitening, shrinkage, findings)
