"""Kernel Fisher discriminant analysis through a Nyström basis."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from streamlda.engine.accumulator import require_memory
from streamlda.engine.class_stats import ClassStats
from streamlda.engine.collect import collect
from streamlda.engine.execution import Execution
from streamlda.engine.first_passes import with_clip_limits
from streamlda.engine.sampling import covering_sample
from streamlda.errors import InputError, warn
from streamlda.features.bases.basis import Basis
from streamlda.features.bases.nystrom import KERNELS, Kernel, KernelBasis, kernel_basis
from streamlda.features.options import as_features
from streamlda.models.framework import diagnostics
from streamlda.models.framework.mapped import BASIS_ADVICE, MappedDiscriminant, require_every_class
from streamlda.models.framework.state import fitted
from streamlda.rows.batch import Batch
from streamlda.solve.components import normalised
from streamlda.solve.covariance_options import (
    CovarianceOptions,
    bad_option,
    check_choice,
    check_seed,
    is_count,
    is_number,
)
from streamlda.solve.decisions import class_factors
from streamlda.solve.linear import LinearSolution, solve_along, solve_linear
from streamlda.solve.shrinkage import choose_shrinkage
from streamlda.solve.variances import Variances
from streamlda.sources.read import as_source, source_of
from streamlda.sources.scan import Use
from streamlda.sources.source import Source

# The sample has this many rows for each centre, and enough to settle the units of the columns.
ROWS_PER_CENTRE, LEAST_SAMPLE = 4, 4096
# With less, the weakest directions of a smooth kernel would carry the rounding of the statistics.
LEAST_SHRINKAGE = 1e-3


@dataclass(eq=False, repr=False, kw_only=True)
class KernelLDACore(MappedDiscriminant):
    """LDA in the space of a kernel, for classes that no plane separates.

    Two quick passes draw a sample, whose cluster centres are the basis. The main one sums the
    kernel values of every row against them, in memory that does not depend on the number of rows.

    Parameters
    ----------
    kernel : "rbf" or "poly"
        exp(−γ |u − v|²) or (γ u·v + coef0)^degree.
    gamma : float or "scale"
        "scale" is 1 / the sum of the features' variances.
    degree : int
        Of the polynomial kernel.
    coef0 : float
        Of the polynomial kernel.
    standardise : bool, optional
        Whether the kernel sees standardised columns. By default it does with gamma="scale", and a
        number for gamma is in the columns' own units, as in scikit-learn.
    n_basis : int
        The most centres to use.
    basis : basis or array, optional
        The `basis_` of a fitted model, which brings its own kernel, or rows to use as the centres.
        The fit then takes one pass, and models with the same basis merge. Without one,
        `partial_fit` takes the basis from its first chunk, which must hold all of `classes`.
    random_state : int, optional
        The seed of the sample and the clustering. None is 0.
    shrinkage, ridge
        As in `LDA`, toward the identity in the kernel's space. The default is "auto".
    n_components, priors, prior_smoothing, class_weight, costs, ddof, reduced_rank, features, n_jobs
        As in `LDA`, as is `calibrate`.

    Attributes
    ----------
    basis_, gamma_
        The basis and its γ. The other attributes are those of `LDA` on the kernel values.

    Examples
    --------
    >>> from streamlda import KernelLDA
    >>> X = [[-3.0], [-2.5], [-0.5], [0.0], [0.5], [2.5], [3.0]]
    >>> KernelLDA().fit(X, list("ooiiioo")).predict([[-2.8], [0.2], [2.8]]).tolist()
    ['o', 'i', 'o']
    """

    kind: ClassVar = "KernelLDA"
    _SHAPING: ClassVar = ("kernel", "gamma", "degree", "coef0", "standardise", "n_basis")
    _FIXED_BY_FIT: ClassVar = (
        *MappedDiscriminant._FIXED_BY_FIT,
        *_SHAPING,
        "random_state",
        "class_weight",
    )
    _RECORDS: ClassVar = (*MappedDiscriminant._RECORDS, Kernel, KernelBasis)

    kernel: str = "rbf"
    gamma: float | str = "scale"
    degree: int = 3
    coef0: float = 1
    standardise: bool | None = None
    n_basis: int = 1024
    random_state: int | None = None
    ridge: float = 0

    def _saved_parameters(self) -> dict[str, Any]:
        # A table or a sparse matrix has no saved form, but the basis made of it has.
        has_form = isinstance(self.basis, np.ndarray | list | Basis | None)
        return super()._saved_parameters() | ({} if has_form else {"basis": self.basis_})

    @property
    def gamma_(self) -> float:
        """The γ in use."""
        return self.basis_.kernel.gamma

    @fitted
    def dropped_features_(self) -> list[str]:
        """The features that were constant in the rows behind the basis, and so are ignored."""
        basis = self.basis_
        return diagnostics.dropped_names(basis.encoding.layout, np.flatnonzero(basis.scale == 0))

    @fitted
    def leaking_features_(self) -> list[str]:
        """Empty: a leak cannot be traced back through the kernel. Fit `LDA` to look for one."""
        return []

    def regularisation(self) -> dict[str, Any]:
        own = {"kernel": self.basis_.kernel.name, "gamma": self.gamma_, "n_basis": self.n_basis}
        return super().regularisation() | {"shrinkage target": None} | own

    def _check(self) -> None:
        super()._check()
        check_choice("kernel", self.kernel, KERNELS)
        is_scale = isinstance(self.gamma, str) and self.gamma == "scale"
        if not (is_scale or (is_number(self.gamma, 0) and self.gamma != 0)):
            raise bad_option("gamma", self.gamma, 'a positive number or "scale"')
        for name in ("degree", "n_basis"):
            if not is_count(getattr(self, name)):
                raise bad_option(name, getattr(self, name), "a whole number, 1 or more")
        if not is_number(self.coef0, 0):
            raise bad_option("coef0", self.coef0, "a number, 0 or more")
        if not isinstance(self.standardise, bool | np.bool_ | None):
            raise bad_option("standardise", self.standardise, "True, False or None")
        check_seed(self.random_state)
        if isinstance(self.basis, Basis):
            self._check_basis(KernelBasis)
            self._check_same_kernel()

    def _check_same_kernel(self) -> None:
        """Refuse a kernel option that was set, and that the basis would overrule."""
        known, plain = self.basis.kernel, KernelLDACore()
        for name, value in zip(self._SHAPING, vars(known).values(), strict=False):
            if getattr(self, name) not in (value, getattr(plain, name)):
                raise InputError(
                    f"The basis was made with {name}={value!r}, not {getattr(self, name)!r}. "
                    f"Leave {name} out, as the basis brings its own."
                )

    def _kernel(self) -> Kernel:
        gamma = None if isinstance(self.gamma, str) else float(self.gamma)
        standardise = gamma is None if self.standardise is None else bool(self.standardise)
        return Kernel(self.kernel, gamma, int(self.degree), float(self.coef0), standardise)

    def _covariance_options(self) -> CovarianceOptions:
        shrinkage = "auto" if self.shrinkage is None and not self.ridge else self.shrinkage
        return CovarianceOptions(shrinkage, "identity", self.ridge, self.ddof)

    def _find_basis(self, source: Source, execution: Execution) -> KernelBasis:
        return self._basis_of(*self._sample(source, self.n_basis, execution, self.class_weight))

    def _given_basis(self, execution: Execution) -> KernelBasis:
        if isinstance(self.basis, KernelBasis):
            return self.basis
        try:
            count = as_source(self.basis).n_rows
            if isinstance(self.basis, Source) or count is None:
                raise InputError("it is a lazy source")
            source = as_source(self.basis, np.zeros(count, int))
            rows, stats = self._sample(source, count, Execution(self.n_jobs, execution.memory))
        except (InputError, TypeError) as error:
            raise InputError(
                f"basis must be the basis_ of a fitted KernelLDA, or rows in memory: {error}"
            ) from None
        return self._basis_of(rows, stats, cluster=False)

    def _first_basis(self, source: Source, classes: Any, execution: Execution) -> KernelBasis:
        self._require_shuffled(source, classes)
        rows, stats = self._sample(source, self.n_basis, execution, self.class_weight)
        require_every_class(classes, stats.classes)
        if len(rows) < 2 * self.n_basis:
            warn(
                f"The basis comes from the first chunk, whose {len(rows):,} rows are too few for "
                f"n_basis={self.n_basis:,}. {BASIS_ADVICE}"
            )
        return self._basis_of(rows, stats)

    def _sample(
        self, source: Source, size: int, execution: Execution, class_weight: Any = None
    ) -> tuple[Batch, ClassStats]:
        """Return rows from all over the source for `size` centres, and their statistics."""
        features = with_clip_limits(as_features(self.features), source, execution)
        use = Use(features, learning=True)
        count = min(max(ROWS_PER_CENTRE * size, LEAST_SAMPLE), source.n_rows or 1 << 62)
        size = min(size, count)
        require_memory(execution, self.keeps(), 2, size, None)
        _require_room(execution, source.prepared(use).n_features, size, count, source.is_sparse)
        rows = covering_sample(source, count, use, execution, int(self.random_state or 0))
        assert rows.y is not None
        if class_weight is not None:
            # The sample favours rare classes and may miss some, so the totals come from every row.
            whole = collect(source, "diagonal", features, execution)
            factors = class_factors(class_weight, whole.classes, whole.moments.weights)
            weights = factors[rows.y.positions_in(whole.classes)]
            rows = replace(rows, weights=weights * (1 if rows.weights is None else rows.weights))
        drawn = source_of(rows)
        stats = collect(drawn, "diagonal", features, Execution(1, execution.memory))
        _require_room(execution, stats.n_features, size, count, source.is_sparse)
        return rows, stats

    def _basis_of(self, rows: Batch, stats: ClassStats, cluster: bool = True) -> KernelBasis:
        count, seed = self.n_basis if cluster else None, int(self.random_state or 0)
        return kernel_basis(self._kernel(), rows, stats.encoding, stats.moments, count, seed)

    def _solve(self, execution: Execution, source: Source | None) -> LinearSolution:
        moments, options = self._statistics.moments, self._covariance_options()
        if options.shrinkage == 0 and not options.ridge:
            # With no penalty the answer is the same in any coordinates, and these round least.
            return solve_linear(moments, options)
        variances = Variances.of(moments, options)
        normaliser, narrow = normalised(variances, self.basis_.gram())
        shrinkage = choose_shrinkage(narrow, self._fourth_moment(execution, source), normaliser)
        if isinstance(options.shrinkage, str):
            shrinkage = replace(shrinkage, amount=max(shrinkage.amount, LEAST_SHRINKAGE))
        return solve_along(variances, normaliser, narrow, shrinkage)


def _require_room(
    execution: Execution, n_features: int, size: int, n_rows: int, is_sparse: bool
) -> None:
    # The centres and the sample are each held in about three forms while the basis is made.
    needed = 24 * n_features * (size + n_rows * (not is_sparse))
    what = f"A basis of {size:,} centres of {n_features:,} features"
    execution.require(needed, what, "Use a smaller n_basis or fewer columns, or allow more memory.")
