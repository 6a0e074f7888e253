"""The basis of `FlexibleLDA`: tamed numbers, bins, levels, leaves, and a pilot model's answers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlda.features.bases.basis import Basis
from streamlda.features.bases.binning import Binning, ScoredLevels, Variables, is_weekly
from streamlda.features.bases.forest import GROUP, LEAVES, Forest
from streamlda.features.blocks import Block, CodedBlock, Contrast
from streamlda.features.encoder import counted_rows
from streamlda.rows.batch import Batch
from streamlda.solve.softmax import softmax
from streamlda.stats.layout import NUMBER, Family, Kind, Layout, Variable
from streamlda.stats.moments import Floats, Indices

OTHER_LEVEL = "(other)"


class Parts(NamedTuple):
    """Where each part of the basis is among its features. `levels` has one slice per category."""

    numbers: slice
    trees: slice
    proba: slice
    levels: list[slice]


@dataclass(frozen=True, eq=False, repr=False)
class FlexibleBasis(Basis):
    """The features that `FlexibleLDA` learnt from a sample, and the pilot model fitted to it.

    In order they are: the numbers of `binning`; for each class the sum of its trees, and then the
    pilot's probability; the bins of some numbers; each category's levels; some trees' leaves.

    Attributes
    ----------
    binned, bins : the numbers that have bins, and for each the bin of every fine bin.
    crossed : the trees whose leaves are features.
    classes : the labels of the sample.
    weights, offsets : features @ weights + offsets are the pilot's scores, (n, K).
    rates : each class's typical probability in the rows where it is in doubt.
    declined : (size, K) the sums over the sample of each centred feature times the residuals.
    word_weights : for each text, (words, S) what each word adds to the text's scores. Those follow
        the input's numbers in `binning`. There is one for each class, or for the second of two.
    scored_levels : the scores of these follow those of the texts.
    tree_curves : (size, K) weights on the numbers, bins and levels that mimic the trees' sums.
    interactions : each column's share of what the rest of those sums adds to the separation.
    """

    binning: Binning
    binned: Indices
    bins: list[Indices]
    forest: Forest
    crossed: Indices
    classes: NDArray
    weights: Floats
    offsets: Floats
    rates: Floats
    declined: Floats
    word_weights: list[Floats]
    scored_levels: ScoredLevels
    tree_curves: Floats
    interactions: Floats

    @property
    def size(self) -> int:
        return self.layout.n_features

    @property
    def width(self) -> int:
        return self.stored + len(self.binning.edges) + len(self.forest) // 8

    @cached_property
    def parts(self) -> Parts:
        lengths = [len(self.binning.edges), len(self.classes), len(self.classes), *self._sizes]
        edges = pairwise(accumulate(lengths, initial=0))
        numbers, trees, proba, *levels = (slice(low, high) for low, high in edges)
        return Parts(numbers, trees, proba, levels)

    @property
    def stored(self) -> int:
        return self.parts.proba.stop + len(self.parts.levels) // 2

    @property
    def n_input_numbers(self) -> int:
        """How many of the numbers are the input's own. They come first."""
        return self._variables.n_numbers

    @property
    def input_features(self) -> Indices:
        """The features that are the input's own numbers and levels."""
        levels = self.parts.levels[len(self.binned) : len(self.coded_variables)]
        return np.r_[(self.parts.numbers, *levels)]

    def apply(self, block: Block) -> Floats:
        return self.with_pilot(block).centred(np.zeros(self.size))

    def block(self, block: Block) -> CodedBlock:
        """Return the features with zeros for the pilot's probabilities, which no rule weighs."""
        return self.coded(*self.fine_codes(block))[0]

    def with_pilot(self, block: Block) -> CodedBlock:
        """Return all the features."""
        found = self.block(block)
        scores = found.times(self.weights).T + self.offsets[:, None]
        found.numbers.T[self.parts.proba] = softmax(scores)
        return found

    def mapped(self, batch: Batch) -> Batch:
        batch = counted_rows(batch, self.features)
        numbers = np.empty((self.parts.proba.stop, len(batch)))
        codes = np.empty((len(self._sizes), len(batch)), np.uint32)
        for rows, block in self.encoding.blocks(batch, self.width):
            found = self.with_pilot(block)
            numbers[:, rows], codes[:, rows] = found.numbers.T, found.codes
        return replace(batch, X=CodedBlock(numbers.T, codes, self.layout), columns=None)

    def contributions(self, block: Block, contrast: Contrast, centre: Floats) -> Floats:
        """Return each input column's share of ((features − centre) × weights).sum(1): (n, columns).

        A tree's score goes to the columns that it splits on, by what each split changes.
        """
        found, leaves = self.coded(*self.fine_codes(block))
        parts, weights, count = self.parts, contrast.weights, len(self.binning.edges)
        shares = np.zeros((count + len(self._level_counts), len(found)))
        shares[:count] = (
            (found.numbers[:, :count] - centre[:count]) * contrast.at(parts.numbers)
        ).T
        for variable, at, codes in zip(
            self.coded_variables, parts.levels, found.codes, strict=False
        ):
            shares[variable] += contrast.each(at.start + codes)
            shares[variable] -= contrast.of(weights[:, at] @ centre[at])
        by_class = np.broadcast_to(contrast.at(parts.trees), (len(found), len(self.classes)))
        self.forest.add_credits(leaves, by_class, shares)
        for tree, at in zip(self.crossed, parts.levels[len(self.coded_variables) :], strict=True):
            variables, credit = self.forest.credit(tree, weights[:, at].T)
            own = leaves[tree // GROUP, :, tree % GROUP]
            shares[variables] += (
                credit[own, :, contrast.toward] - credit[own, :, contrast.against]
            ).T
        result = np.zeros((len(self.encoding.layout.columns), len(found)))
        for column, share in zip(self.owners, shares, strict=True):
            result[column] += share
        return result.T

    def overshoot(self, block: Block) -> Floats:
        binning, count = self.binning, self.n_input_numbers
        numbers = self._variables.of(block)[0][:count]
        beyond = numbers - numbers.clip(*binning.limits[:, :count, None])
        with np.errstate(over="ignore"):
            return np.nansum((beyond * binning.scale[:count, None]) ** 2, axis=0)

    def input_names(self, features: Indices) -> list[str]:
        """Return the input columns behind some of the numbers, bins and levels."""
        columns, owners = (
            self.encoding.layout.columns,
            self.owners[self.feature_variables[features]],
        )
        return [columns[at] for at in np.unique(owners)]

    def fine_codes(self, block: Block) -> tuple[Floats, NDArray[np.uint32]]:
        """Return the dense features (m, n) with only the numbers filled in, and what trees see.

        That is each number's fine bin and then each category's level.
        """
        return self.binned_variables(*self.scored_levels.apply(*self._variables.of(block)))

    def binned_variables(
        self, numbers: Floats, levels: NDArray[np.uint32]
    ) -> tuple[Floats, NDArray[np.uint32]]:
        """Return `fine_codes` of what `Variables.of` and then `ScoredLevels.apply` give."""
        count, n_rows = len(self.binning.edges), numbers.shape[1]
        dense = np.zeros((self.parts.proba.stop, n_rows))
        codes = np.empty((count + len(levels), n_rows), np.uint32)
        self.binning.apply(numbers, codes[:count], dense[:count])
        codes[count:] = levels
        return dense, codes

    def coded(self, dense: Floats, fine: NDArray[np.uint32]) -> tuple[CodedBlock, NDArray]:
        """Return the features but for the pilot's probabilities, and the leaves of every tree."""
        leaves = self.forest.leaves(fine)
        dense[self.parts.trees] = self.forest.scores(leaves, len(self.classes))
        codes = np.empty((len(self._sizes), fine.shape[1]), np.uint32)
        for out, number, bins in zip(codes, self.binned, self.bins, strict=False):
            bins.take(fine[number], out=out, mode="clip")
        codes[len(self.binned) : len(self.coded_variables)] = fine[len(self.binning.edges) :]
        codes[len(self.coded_variables) :] = leaves[self.crossed // GROUP, :, self.crossed % GROUP]
        return CodedBlock(dense.T, codes, self.layout), leaves

    @cached_property
    def _variables(self) -> Variables:
        return Variables(self.encoding.layout, self.word_weights)

    @cached_property
    def _level_counts(self) -> Indices:
        return self.scored_levels.sizes(self._variables.sizes)

    @property
    def _scored_categories(self) -> list[Variable]:
        return [self.encoding.layout.categories[at] for at in self.scored_levels.categories]

    @cached_property
    def _sizes(self) -> list[int]:
        """The number of levels of each coded variable."""
        binned = [int(bins.max()) + 1 for bins in self.bins]
        return binned + (self._level_counts + 1).tolist() + [LEAVES] * len(self.crossed)

    @cached_property
    def coded_variables(self) -> Indices:
        """The variables whose bins or levels are features, as rows of `fine_codes`."""
        categories = len(self.binning.edges) + np.arange(len(self._level_counts))
        return np.append(self.binned, categories)

    @cached_property
    def feature_variables(self) -> Indices:
        """The row of `fine_codes` behind each feature, or −1 if it has several."""
        variables = np.full(self.size, -1)
        variables[self.parts.numbers] = np.arange(len(self.binning.edges))
        for variable, at in zip(self.coded_variables, self.parts.levels, strict=False):
            variables[at] = variable
        return variables

    @cached_property
    def owners(self) -> Indices:
        """The input column of each row of `fine_codes`."""
        layout = self.encoding.layout
        if not layout.named:
            return self.binning.sources
        position = {column: j for j, column in enumerate(layout.kinds)}
        scored = layout.texts + self._scored_categories
        numbers = layout.numbers + [each for each in scored for _ in self._scored_classes]
        variables = [numbers[j] for j in self.binning.sources] + layout.categories
        return np.array([position[variable.column] for variable in variables], np.intp)

    @property
    def _scored_classes(self) -> NDArray:
        return self.classes[1:] if len(self.classes) == 2 else self.classes

    @cached_property
    def layout(self) -> Layout:
        """The features by name. Each variable is a column of its own."""
        variables: dict[str, Variable] = {}
        for name, levels in self._named():
            while name in variables:
                name += "'"
            variables[name] = Variable(name, name, levels)
        # Unlike text, a hashed column may have any number of levels.
        kinds = {name: Kind(Family.HASHED) if v.levels else NUMBER for name, v in variables.items()}
        return Layout(kinds, tuple(variables.values()))

    def cuts(self, number: int) -> Floats:
        """Return the values between the bins of one of the `binned` numbers."""
        bins = self.bins[np.searchsorted(self.binned, number)]
        return self.binning.edges[number][np.flatnonzero(np.diff(bins[:-1]))]

    def _named(self) -> Iterator[tuple[str, tuple[str | None, ...] | None]]:
        inputs, binning = self.encoding.layout, self.binning
        scores = [f"{v.name} words for {k}" for v in inputs.texts for k in self._scored_classes]
        scores += [
            f"{v.name} level for {k}" for v in self._scored_categories for k in self._scored_classes
        ]
        names = inputs.names[: len(binning.edges) - len(binning.clocks) - len(scores)] + scores
        for clock, period in zip(binning.clocks, binning.periods, strict=True):
            names.append(f"{names[clock]} time of {'week' if is_weekly(period) else 'day'}")
        names += [
            f"{part} {label}" for part in ("trees for", "pilot for") for label in self.classes
        ]
        yield from ((name, None) for name in names)
        for number, bins in zip(self.binned, self.bins, strict=True):
            cuts = ["-inf", *cut_texts(self.cuts(number)), "inf"]
            ranges = (f"({low}, {high}]" for low, high in pairwise(cuts))
            yield f"{names[number]} bin", (*ranges, *[None] * int(bins[-1] > bins[-2]))
        groups = dict(zip(self.scored_levels.categories, self.scored_levels.groups, strict=True))
        for at, (name, _, levels, _) in enumerate(inputs.categories):
            if at in groups:
                levels = _group_names(levels or (), groups[at][:-1])
            other = OTHER_LEVEL
            while other in (levels or ()):
                other += "'"
            yield name, (*(levels or ()), other)
        for tree in self.crossed:
            yield f"tree {tree + 1} leaf", tuple(str(leaf + 1) for leaf in range(LEAVES))


def _group_names(levels: tuple[str | None, ...], groups: NDArray) -> tuple[str | None, ...]:
    """Return the name of a level of each group, with the count of any others."""
    _, members, sizes = np.unique(groups, return_index=True, return_counts=True)
    return tuple(
        levels[at] if size == 1 else f"{levels[at]} and {size - 1:,} more"
        for at, size in zip(members, sizes, strict=True)
    )


def cut_texts(cuts: Floats) -> list[str]:
    """Return the cuts with as few digits as tell them apart."""
    for digits in range(6, 18):
        texts = [repr(float(f"{cut:.{digits}g}")).removesuffix(".0") for cut in cuts]
        if len(set(texts)) == len(texts):
            break
    return texts
