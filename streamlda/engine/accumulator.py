"""The state of a running accumulation: statistics, and small batches that wait to join them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamlda.engine.checkpoint import Packed
from streamlda.engine.execution import Execution, interruptible, results_held
from streamlda.errors import InputError, listing
from streamlda.features.encoder import Encoder, require_few_words
from streamlda.features.numbers import LARGEST, check_numbers, surely_usable
from streamlda.features.options import Features
from streamlda.rows.batch import Batch, ReadLog
from streamlda.rows.names import match_names
from streamlda.rows.targets import check_classes
from streamlda.sources.incremental.ledger import BLANK, Ledger
from streamlda.sources.scan import Use
from streamlda.stats.design import Design, concatenate
from streamlda.stats.kernel.column_views import Columns
from streamlda.stats.labels import Classes, classes_from_json, classes_to_json
from streamlda.stats.layout import CROWDED, EMPTY, TEXT, UNIQUE, Layout, arranged
from streamlda.stats.moments import DETAIL, WIDE, Keeps, KeptRows, Moments
from streamlda.stats.statistics import Statistics
from streamlda.stats.subtraction import subtract

# Every batch costs a merge, so batches wait until they fill this much, or rival the statistics.
WAITING_BYTES, WAITING_BATCHES = 6 << 20, 512
# Large statistics need room beside them to read rows that are as wide.
WIDE_BATCH_BYTES = 32 << 20
# A row's words take far more room than the code of its text, so long batches go in pieces.
TEXT_ROWS = 1 << 15

# The options of `read` that decide which columns are features.
_ROLES = ("label", "columns", "exclude", "weight", "group", "keep")
# Among this many values or more, a column whose values hardly ever repeat is an ID.
_ID_ROWS, _ID_SHARE = 50, 0.98

_NO_CLASSES = Classes(np.zeros(0))
_ALWAYS = ("rows", "weights", "means", "residues", "squares")
_KEPT = ("deviations", "owners", "weights")


class _NotFinite(Exception):
    """Columns that were taken on trust need a closer look."""


@dataclass(frozen=True)
class Tally:
    """Counts of rows `skipped` by reason and of values `missing` by column."""

    skipped: Mapping[str, int] = field(default_factory=dict)
    missing: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, batch: Batch, design: Design | None = None) -> "Tally":
        if not (batch.log.skipped or (design is not None and design.layout.named)):
            return NOTHING
        missing: Counter[str] = Counter()
        if design is not None and design.layout.named:
            layout = design.layout
            missing.update({c: len(design) for c, kind in layout.kinds.items() if kind == EMPTY})
            # A crowded column has no codes to count in.
            if crowded := [column for column, kind in layout.kinds.items() if kind == CROWDED]:
                found = match_names(crowded, batch.X.column_names)
                missing.update({c: batch.X[spelled].null_count for c, spelled in found.items()})
            for variable, rows in zip(layout.flagged, design.holes, strict=True):
                missing[variable.column] = max(missing[variable.column], len(rows))
            for variable, codes in zip(layout.categories, design.codes, strict=True):
                if variable.levels and variable.levels[-1] is None:
                    missing[variable.column] = int(
                        np.count_nonzero(codes == len(variable.levels) - 1)
                    )
        skipped = {str(why): int(count) for why, count in batch.log.skipped.items()}
        return cls(skipped, dict(+missing)) if skipped or missing else NOTHING

    def __add__(self, other: "Tally") -> "Tally":
        if other is NOTHING:
            return self
        return Tally(
            dict(Counter(self.skipped) + Counter(other.skipped)),
            dict(Counter(self.missing) + Counter(other.missing)),
        )

    def __sub__(self, other: "Tally") -> "Tally":
        return Tally(
            dict(Counter(self.skipped) - Counter(other.skipped)),
            dict(Counter(self.missing) - Counter(other.missing)),
        )

    def to_json(self) -> dict[str, Any]:
        return {"skipped": dict(self.skipped), "missing": dict(self.missing)}


NOTHING = Tally()


def statistics_bytes(keeps: Keeps, n_classes: int, n_features: int, n_rows: int | None) -> int:
    """Return the size of one copy of the statistics. `n_rows` is None if there are many."""
    if n_rows is not None and n_rows <= n_features >= WIDE:
        products = n_rows
    else:
        products = n_features * (n_classes if keeps == "per_class" else 1)
    return 8 * n_features * (3 * n_classes + products * (keeps != "diagonal"))


def require_memory(
    execution: Execution, keeps: Keeps, n_classes: int, n_features: int, n_rows: int | None
) -> int:
    """Refuse statistics that cannot fit, or return their size."""
    size = statistics_bytes(keeps, n_classes, n_features, n_rows)
    needed = results_held(1) * size + min(size // 2, WIDE_BATCH_BYTES)
    if needed > execution.budget:
        options = ["allow more memory", "use fewer columns, categories or words"]
        options += ['choose covariance="diagonal"'] * (keeps != "diagonal")
        options += ["pool the classes' covariances with LDA"] * (keeps == "per_class")
        options += ["check that the label holds classes"] * (n_classes > 1000)
        classes = f" and {n_classes:,} classes" if n_classes > 2 else ""
        what = f"Statistics of {n_features:,} features{classes}"
        execution.require(needed, what, f"You can {', or '.join(options)}.")
    return size


@dataclass(frozen=True)
class Accumulator:
    """A value: adding rows returns a new one, so a rejected batch changes nothing.

    `labels`, `layout` and `n_rows` cover the `waiting` rows as well as the `reduced` ones.
    `peaks` is what `subtract` remembers, and `has_many_rows` says that more rows than features
    are coming, so that none should be kept.
    """

    keeps: Keeps
    encoder: Encoder
    reduced: Statistics | None = None
    waiting: tuple[Design, ...] = ()
    waiting_bytes: int = 0
    labels: Classes = field(default_factory=lambda: _NO_CLASSES)
    layout: Layout | None = None
    n_rows: int = 0
    tally: Tally = NOTHING
    ledger: Ledger = BLANK
    peaks: Mapping[str, float] = field(default_factory=dict)
    has_many_rows: bool = False

    @property
    def classes(self) -> NDArray:
        return self.labels.values

    @property
    def learning_use(self) -> Use:
        """How further rows must be read: with the same columns, and as these rows were."""
        kinds = self.layout.kinds if self.layout else None
        return Use(self.encoder.features, kinds or None, learning=True, reading=self.ledger.reading)

    @cached_property
    def usable_layout(self) -> Layout | None:
        """The layout less its IDs. Their sums are still kept, as later rows may repeat a value."""
        layout, features = self.layout, self.encoder.features
        # A model of the first edition was solved with them.
        if layout is None or layout.chosen is not None or features.is_first_edition:
            return layout
        identifiers = {}
        for _, column, levels, _ in layout.categories:
            filled = self.n_rows - self.tally.missing.get(column, 0)
            distinct = len(levels or ()) - (None in (levels or ())[-1:])
            if layout.kinds[column] == TEXT and distinct >= max(_ID_ROWS, _ID_SHARE * filled):
                identifiers[column] = UNIQUE
        for column in match_names(features.categorical, list(identifiers)).values():
            del identifiers[column]
        return (
            arranged({**layout.kinds, **identifiers}, layout.variables) if identifiers else layout
        )

    @cached_property
    def usable(self) -> Statistics | None:
        """The statistics of `usable_layout`, once no rows are waiting."""
        whole, layout = self.reduced, self.usable_layout
        if whole is None or layout is None or layout is self.layout:
            return whole
        return replace(whole, layout=layout, moments=whole.aligned(whole.classes, layout))

    @property
    def nbytes(self) -> int:
        width = 0 if self.layout is None else self.layout.n_features
        return statistics_bytes(self.keeps, len(self.classes), width, self.n_rows)

    def __sizeof__(self) -> int:
        """Dask would count a result as a few bytes, and pile them up."""
        return self.nbytes

    def logged(self, log: ReadLog) -> "Accumulator":
        """Return the accumulation with the skipped rows and the receipts of a pass's log."""
        skipped = Tally({str(why): int(count) for why, count in log.skipped.items()})
        return replace(self, tally=self.tally + skipped, ledger=self.ledger + Ledger(log.receipts))

    def holding(self, statistics: Statistics) -> "Accumulator":
        """Return an accumulator with these statistics in place of its own."""
        return replace(
            self,
            keeps=statistics.moments.keeps,
            reduced=statistics,
            waiting=(),
            waiting_bytes=0,
            labels=statistics.labels,
            layout=statistics.layout,
            n_rows=int(statistics.moments.rows.sum()),
        )

    def add(self, batch: Batch, execution: Execution, borrowed: bool = False) -> "Accumulator":
        """Take in a batch. If `borrowed`, its owner may change its arrays afterwards."""
        if self.encoder.features.text and len(batch) > TEXT_ROWS:
            total = self.logged(ReadLog(batch.log.skipped))
            for rows in np.array_split(np.arange(len(batch)), -(-len(batch) // TEXT_ROWS)):
                total = total.add(replace(batch.take(rows), log=ReadLog()), execution)
            return total
        trusting = self.encoder.may_trust and isinstance(batch.X, pa.Table)
        try:
            return self._with(batch, execution, borrowed, trusting)
        except _NotFinite:
            self.encoder.may_trust = False
            return self._with(batch, execution, borrowed, trusting=False)

    def _with(
        self, batch: Batch, execution: Execution, borrowed: bool, trusting: bool
    ) -> "Accumulator":
        batch, design = self.encoder.encode(batch, trusting)
        if design is not None and (names := self._spellings(design.layout)):
            design = replace(design, layout=design.layout.renamed(names))
        tally = self.tally + Tally.of(batch, design)
        if design is None:
            return replace(self, tally=tally)
        n_rows = self.n_rows + len(design)
        labels, layout = self._grown(design.labels.classes, design.layout, batch.origin.name)
        few = None if self.has_many_rows else n_rows
        size = require_memory(execution, self.keeps, len(labels.values), layout.n_features, few)
        # Long columns would wait only to be stacked, which takes longer than a small merge.
        least = WAITING_BYTES // 4 if isinstance(design.numbers, Columns) else WAITING_BYTES
        enough = max(least, min(2 * size, execution.budget // 16))
        unchecked = trusting and isinstance(design.numbers, Columns)
        reduced: Statistics | None
        if 2 * (nbytes := design.nbytes) >= enough:
            reduced = self._merged(self.reduced, self._reduce(design, batch, unchecked))
            waiting, waiting_bytes = self.waiting, self.waiting_bytes
        else:
            if unchecked and not all(map(surely_usable, design.numbers.filled())):
                raise _NotFinite
            # Copied first, as the check is then of numbers in the cache.
            design = _copied(design) if borrowed else design
            if not design.layout.named or batch.columns:
                check_numbers(design.numbers, batch.origin, batch.columns)
            base = self if not self.waiting or self.waiting[0].joins(design) else self.settled()
            reduced, waiting_bytes = base.reduced, base.waiting_bytes + nbytes
            waiting = (*base.waiting, design)
        grown = Accumulator(
            self.keeps,
            self.encoder,
            reduced,
            waiting,
            waiting_bytes,
            labels,
            layout,
            n_rows,
            tally,
            self.ledger,
            self.peaks,
            self.has_many_rows,
        )
        is_full = waiting_bytes >= enough or (len(waiting) >= WAITING_BATCHES)
        return grown.settled() if is_full else grown

    def settled(self) -> "Accumulator":
        """Return the same accumulation with no rows waiting."""
        if not self.waiting:
            return self
        design = concatenate(self.waiting, self.encoder.features.max_categories)
        return self.holding(self._merged(self.reduced, self._reduce(design, None)))

    def merge(self, other: "Accumulator", execution: Execution) -> "Accumulator":
        ours, theirs = self.settled(), self._respelled(other.settled())
        merged = ours if ours.reduced is not None else replace(theirs, encoder=ours.encoder)
        if ours.reduced is not None and theirs.reduced is not None:
            total = ours.n_rows + theirs.n_rows
            labels, layout = ours._grown(theirs.labels, theirs.reduced.layout, "")
            keeps = min(ours.keeps, theirs.keeps, key=DETAIL.index)
            n_rows = None if ours.has_many_rows else total
            require_memory(execution, keeps, len(labels.values), layout.n_features, n_rows)
            merged = ours.holding(ours._merged(ours.reduced, theirs.reduced))
        peaks = {
            n: max(ours.peaks.get(n, 0), theirs.peaks.get(n, 0))
            for n in {*ours.peaks, *theirs.peaks}
        }
        tally, ledger = ours.tally + theirs.tally, ours.ledger + theirs.ledger
        return replace(merged, tally=tally, ledger=ledger, peaks=peaks)

    def without(self, other: "Accumulator", execution: Execution) -> "Accumulator":
        """Return the accumulation less the rows of `other`. The ledger stays as it is."""
        ours, theirs = self.settled(), self._respelled(other.settled())
        if theirs.reduced is None:
            return replace(ours, tally=ours.tally - theirs.tally)
        if ours.reduced is None:
            raise InputError("There are no rows to subtract from.")
        width, limit = ours.reduced.layout.n_features, self.encoder.features.max_categories
        require_memory(execution, ours.keeps, len(ours.classes), width, None)
        rest, peaks = subtract(ours.reduced, theirs.reduced, ours.peaks, limit)
        left = Accumulator(ours.keeps, ours.encoder) if rest is None else ours.holding(rest)
        return replace(left, tally=ours.tally - theirs.tally, ledger=ours.ledger, peaks=peaks)

    def absent_columns(self, other: "Accumulator") -> list[str]:
        """Return the columns of `other` that our files lack, if both chose their columns alike."""
        ours, theirs = self.layout, other.layout
        if not (ours and theirs and self.ledger.receipts and other.ledger.receipts):
            return []
        if any(self.ledger.reading.get(role) != other.ledger.reading.get(role) for role in _ROLES):
            return []
        shared = match_names(list(theirs.kinds), list(ours.kinds))
        return [column for column in theirs.kinds if column not in shared] if shared else []

    def with_empty(self, columns: list[str]) -> "Accumulator":
        """Return the accumulation with more columns, which are missing in all its rows."""
        if not columns or (reduced := (ours := self.settled()).reduced) is None:
            return self
        kinds = {**reduced.layout.kinds, **dict.fromkeys(columns, EMPTY)}
        wider = ours.holding(replace(reduced, layout=replace(reduced.layout, kinds=kinds)))
        return replace(wider, tally=ours.tally + Tally(missing=dict.fromkeys(columns, ours.n_rows)))

    def _spellings(self, layout: Layout) -> dict[str, str] | None:
        """Return our names for its columns, if they are ours in another letter case."""
        if self.layout is None or layout.kinds.keys() == self.layout.kinds.keys():
            return None
        names = match_names(list(layout.kinds), list(self.layout.kinds))
        return names if len(set(names.values())) == len(layout.kinds) else None

    def _respelled(self, other: "Accumulator") -> "Accumulator":
        if other.reduced is None or not (names := self._spellings(other.reduced.layout)):
            return other
        statistics = replace(other.reduced, layout=other.reduced.layout.renamed(names))
        missing = {names.get(column, column): n for column, n in other.tally.missing.items()}
        features = zip(other.reduced.layout.names, statistics.layout.names, strict=True)
        peaks = {new: other.peaks[old] for old, new in features if old in other.peaks}
        tally = replace(other.tally, missing=missing)
        return replace(other.holding(statistics), tally=tally, peaks=peaks)

    def _grown(self, labels: Classes, layout: Layout, where: str) -> tuple[Classes, Layout]:
        features = self.encoder.features
        if self.layout is not None:
            try:
                layout = self.layout.union(layout, features.max_categories)
            except InputError as error:
                if where not in ("", "X"):
                    error.args = (f"{where}: {error}",)
                raise
        if texts := layout.texts:
            require_few_words({text.name: len(text.levels or ()) for text in texts}, features)
        if layout.flagged and features.on_missing != "flag":
            raise InputError(
                f"{listing(v.name for v in layout.flagged)}: no value at all in a run of rows. "
                'Leave the column out, or choose "flag" for missing values.'
            )
        labels = self.labels.union(labels)
        if labels.values is not self.classes:
            check_classes(labels.values, where or "y")
        return labels, layout

    def _reduce(self, design: Design, batch: Batch | None, unchecked: bool = False) -> Statistics:
        # The first call compiles the kernel, and small batches get here with no pass.
        with interruptible():
            statistics = design.reduce(self.keeps, may_keep_rows=not self.has_many_rows)
        moments = statistics.moments
        if not (
            np.isfinite(moments.squares.sum()) and abs(moments.means).max(initial=0) <= LARGEST
        ):
            if unchecked:
                raise _NotFinite
            if batch is not None:
                check_numbers(design.numbers, batch.origin, batch.columns)
            raise InputError("The weighted sums of squares overflow. Rescale the weights.")
        return statistics

    def _merged(self, first: Statistics | None, second: Statistics) -> Statistics:
        limit = self.encoder.features.max_categories
        return second.refilled() if first is None else first.merge(second, limit)


def _copied(design: Design) -> Design:
    weights = None if design.weights is None else design.weights.copy()
    numbers = design.numbers
    numbers = np.array(numbers) if isinstance(numbers, np.ndarray | Columns) else numbers.copy()
    # `replace` takes as long as the copy of a small batch.
    return Design(
        design.layout, numbers, design.labels, weights, design.holes, design.codes, design.words
    )


def pack(accumulator: Accumulator) -> Packed:
    accumulator = accumulator.settled()
    header = {
        "keeps": accumulator.keeps,
        "features": accumulator.encoder.features.to_json(),
        "tally": accumulator.tally.to_json(),
        "inputs": accumulator.ledger.to_json(),
        "peaks": dict(sorted(accumulator.peaks.items())),
    }
    if (statistics := accumulator.reduced) is None:
        return header, {}
    header |= {
        "classes": classes_to_json(statistics.labels),
        "layout": statistics.layout.to_json(),
    }
    moments = statistics.moments
    arrays = {name: getattr(moments, name) for name in _ALWAYS}
    if moments.products is not None:
        arrays["products"] = moments.products
    if moments.kept is not None:
        arrays |= {f"kept_{name}": getattr(moments.kept, name) for name in _KEPT}
    return header, arrays


def unpack(header: dict[str, Any], arrays: dict[str, NDArray]) -> Accumulator:
    empty = Accumulator(header["keeps"], Encoder(Features.from_json(header["features"])))
    ledger = Ledger.from_json(header["inputs"])
    empty = replace(empty, tally=Tally(**header["tally"]), ledger=ledger, peaks=header["peaks"])
    if "classes" not in header:
        return empty
    kept = (
        KeptRows(*(arrays[f"kept_{name}"] for name in _KEPT)) if "kept_owners" in arrays else None
    )
    fields = {name: arrays[name] for name in _ALWAYS}
    moments = Moments(header["keeps"], **fields, products=arrays.get("products"), kept=kept)
    classes, layout = classes_from_json(header["classes"]), Layout.from_json(header["layout"])
    return empty.holding(Statistics(classes.values, layout, moments, classes.decimals))
