"""A source made of tables: it settles their columns, and cuts them into partitions."""

import json
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from streamlda.archive import to_fields
from streamlda.errors import InputError, listing, quoted
from streamlda.rows.arrow_columns import is_number
from streamlda.rows.batch import ReadLog
from streamlda.rows.hashing import Salt
from streamlda.rows.names import folded_name, match_names
from streamlda.sources.formats.base import FileTable, Table, ending_with, logged
from streamlda.sources.incremental.matching import Copies, copies_among
from streamlda.sources.partitions import Partition, Plan, bundled
from streamlda.sources.roles import MOST_NAMED_COLUMNS, Roles
from streamlda.sources.scan import ReadOptions, Scan, Use, lacking
from streamlda.sources.schema import SAMPLED_FILES, UnifiedSchema, resolve
from streamlda.sources.source import Source, computed, wrap_lazily
from streamlda.sources.splits import salt_of
from streamlda.sources.text.options import TextOptions
from streamlda.sources.text.reader import late_type
from streamlda.sources.text.text_file import TextTable

_NO_OPTIONS = TextOptions()
# Small files are put together up to this size and number.
BUNDLE_BYTES, BUNDLE_PARTITIONS, BUNDLE_HELD_BYTES = 1 << 20, 64, 8 << 20


class _Survey:
    """What is learnt about some tables once for every pass, when a pass first needs it."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        # What the text files read so far have shown: their columns' units, and their options.
        self.units: dict[str, str] = {}
        self.detected: set[tuple[str, str]] = set()

    @cached_property
    def schema(self) -> UnifiedSchema:
        return UnifiedSchema(self._tables)

    @cached_property
    def copies(self) -> Copies:
        return copies_among(self._tables) if len(self._tables) > 1 else Copies()

    @cached_property
    def n_rows(self) -> int | None:
        if len(self._tables) > SAMPLED_FILES:
            return None
        counts = [table.n_rows for table in self._tables]
        return None if None in counts else sum(count or 0 for count in counts)


@dataclass(frozen=True, repr=False)
class TableSource(Source):
    """Tables that are read one after another, under the user's options."""

    tables: Sequence[Table]
    options: ReadOptions
    text_options: TextOptions
    survey: _Survey
    use: Use = field(default_factory=Use)
    labels: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, tables: Sequence[Table], options: ReadOptions, text_options: TextOptions
    ) -> "TableSource":
        return cls(tables, options, text_options, _Survey(tables))

    @property
    def name(self) -> str:
        first, more = self.tables[0].name, len(self.tables) - 1
        return f"{first} and {more:,} more" if more else first

    @cached_property
    def rereadable(self) -> bool:
        return all(table.rereadable for table in self.tables)

    @property
    def is_from_files(self) -> bool:
        return self.tables[0].file is not None

    @property
    def skips_bad_rows(self) -> bool:
        return self.text_options.on_bad_rows != "error"

    @property
    def is_small(self) -> bool:
        # Only a pass weighs the rows that it skips, and has a model remember the options.
        is_plain = self.text_options == _NO_OPTIONS and not self.options.unlabelled
        return is_plain and len(self.tables) == 1 and self.tables[0].is_small

    @property
    def has_labels(self) -> bool:
        return self.options.label is not None

    @property
    def n_rows(self) -> int | None:
        count = self.survey.n_rows if self.options.where is None else None
        return None if count and self._copies.pairs else count

    @property
    def _copies(self) -> Copies:
        """Rows with labels count once. Rows to predict each get their answer."""
        return self.survey.copies if self.has_labels else Copies()

    @property
    def _originals(self) -> Sequence[Table]:
        places = {copy.place for copy in self._copies.receipts}
        return [t for t in self.tables if not (places and t.file and t.file.place in places)]

    @property
    def n_features(self) -> int:
        stored = (self.schema.types.get(name) for name in self.scan.kinds)
        return sum(k.list_size if isinstance(k, pa.FixedSizeListType) else 1 for k in stored)

    @property
    def size(self) -> int | None:
        sizes = [table.size for table in self._originals]
        return None if None in sizes else sum(size or 0 for size in sizes)

    @property
    def schema(self) -> UnifiedSchema:
        return self.survey.schema

    @property
    def scan(self) -> Scan:
        """The options resolved, as the schema stands: it may have learnt more since last time."""
        if self.schema.revision not in self._scans:
            scan = self._fresh_scan()
            self._scans[self.schema.revision] = scan
        return self._scans[self.schema.revision]

    @cached_property
    def _scans(self) -> dict[int, Scan]:
        return {}

    def _fresh_scan(self) -> Scan:
        options, expanded = self.options, self.tables[0].expanded
        columns = options.columns and expanded(options.columns)
        return self._resolved(
            replace(options, columns=columns, exclude=expanded(options.exclude)), self.use
        )

    def _resolved(self, options: ReadOptions, use: Use) -> Scan:
        scans = [
            resolve(own, self.schema, use, self.name)
            for own in [replace(options, label=label) for label in self.labels] or [options]
        ]
        return Scan.of_several(scans, self.last_label) if self.labels else scans[0]

    def with_label(self, label: str, among: Sequence[str]) -> "TableSource":
        own, others = self._under(label=label), dict.fromkeys([*among, self.options.label])
        scans = (self._under(label=other).scan for other in others if other is not None)
        taken = {column for scan in scans for column in scan.label_columns}
        exclude = (*self.options.exclude, *(name for name in own.scan.kinds if name in taken))
        return self._under(label=label, exclude=exclude)

    def with_labels(self, labels: Sequence[str]) -> "TableSource":
        exclude = (name for one in labels for name in self.with_label(one, labels).options.exclude)
        together = self._under(label=labels[0], exclude=tuple(dict.fromkeys(exclude)))
        return replace(together, labels=tuple(labels))

    @property
    def last_label(self) -> int | None:
        present = list(self.schema.types)
        columns = match_names(self.labels, present)
        if not columns or all(table.typed for table in self.tables):
            return None
        return self.labels.index(max(columns, key=lambda label: present.index(columns[label])))

    def _under(self, **changes: Any) -> "TableSource":
        options = replace(self.options, **changes)
        return self._of([table.under(options) for table in self.tables], options=options)

    def _of(self, tables: list[Table], **changes: Any) -> "TableSource":
        survey = self.survey if tables == list(self.tables) else _Survey(tables)
        return replace(self, tables=tables, survey=survey, **changes)

    def with_tables(self, tables: Sequence[Table]) -> "TableSource":
        """Return a source of other tables, with the column types that are settled for this one."""
        survey = _Survey(tables)
        survey.schema, survey.copies = self.schema, Copies()
        return replace(self, tables=tables, survey=survey)

    def keeping_text(self) -> "TableSource":
        """Return the source with the kept columns of text files just as they are written."""
        return replace(self, options=replace(self.options, keep_as_written=True))

    def reading(self) -> dict[str, Any]:
        given = to_fields(self.options) | self.text_options.saved()
        plain = to_fields(ReadOptions()) | TextOptions().saved()
        chosen = {option: value for option, value in given.items() if value != plain[option]}
        units = {**self.schema.units, **self.use.reading.get("units", {}), **self.survey.units}
        counts = Counter(option for option, _ in self.survey.detected)
        agreed = dict(sorted(pair for pair in self.survey.detected if counts[pair[0]] == 1))
        return json.loads(json.dumps(agreed | chosen | ({"units": units} if units else {})))

    def signature(self) -> dict[str, Any]:
        # A resumed pass never sees the files before it, so cannot find their columns on the way.
        if self.options.columns is None:
            self.schema.complete()
        files = {f"input {quoted(table.name)}": table.signature() for table in self._originals}
        order = {"list of inputs": zlib.crc32(repr(list(files)).encode())}
        return files | order | to_fields(self.options) | self.text_options.saved()

    def prepared(self, use: Use) -> "TableSource":
        tables, reading = [table.prepared(use) for table in self.tables], use.reading
        options, text_options = self.options.like(reading), self.text_options.like(reading)
        return self._of(tables, options=options, text_options=text_options, use=use)

    def settle(self, column: str) -> bool:
        schema = self.schema
        if not self.rereadable:
            return False
        if (own := match_names([column], list(schema.types)).get(column)) is None:
            before = schema.revision
            schema.complete()
            if lacking([column], list(schema.types)):
                schema.read_on()
            return schema.revision != before
        if schema.types[own] != pa.null():
            return False
        texts = (t for t in self.tables if isinstance(t, TextTable) and t.may_hold(own))
        schema.retype(own, late_type(texts, own, self.text_options))
        return bool(schema.types[own] != pa.null())

    def partitions(self, plan: Plan) -> Iterator[Partition]:
        if (lazy := self.lazy_partitions(plan)) is not None:
            return computed(lazy, plan)
        scan = self._planned(plan)
        partitions: Iterator[Partition] = (
            part for table in self._originals for part in self._partitions_of(table, scan)
        )
        if (copies := self._copies).pairs:
            log = ReadLog(warnings=copies.warnings, receipts=copies.receipts * plan.receipts)
            partitions = ending_with(partitions, lambda: log, scan)
        are_many = len(self.tables) > 2 * plan.workers and not plan.one_batch
        if not are_many:
            return partitions
        return bundled(partitions, BUNDLE_BYTES, BUNDLE_PARTITIONS, BUNDLE_HELD_BYTES)

    def lazy_partitions(self, plan: Plan) -> list[Any] | None:
        if not self.tables[0].is_lazy:
            return None
        scan = self._planned(plan)
        roles = partial(Roles, scan, self.text_options, True, {})
        partitions = enumerate(self.tables[0].lazy_partitions(scan))
        return [
            wrap_lazily([part], Partition.map, roles(Salt((), (at,), at)))[0]
            for at, part in partitions
        ]

    def _planned(self, plan: Plan) -> Scan:
        scan, may_restart = self.scan, self.use.learning and self.rereadable
        is_known = self.schema.is_complete and not self.schema.is_open
        may_grow = may_restart and not (self.use.kinds or self.options.columns or is_known)
        expected = list(self.schema.types) if may_grow else None
        return replace(scan, plan=plan, learning=self.use.learning, expected=expected)

    def _partitions_of(self, table: Table, scan: Scan) -> Iterator[Partition]:
        plan, folders = scan.plan, table.file.keys if table.file else {}
        found = match_names(list(scan.types), list(folders)) if folders else {}
        keys = {name: folders[spelled] for name, spelled in found.items()}
        own = scan
        if keys:
            types = {name: kind for name, kind in scan.types.items() if name not in keys}
            # Something must be read to know how many rows there are.
            types = types or {table.schema().names[0]: pa.string()}
            as_written = tuple(name for name in scan.as_written if name in types)
            own = replace(scan, types=types, as_written=as_written)
        if isinstance(table, TextTable):
            self.survey.detected.update(table.detected().items())
            self._require_one_unit(table, scan)
        is_salted = plan.splits or (plan.hashes and len(self.tables) > 1)
        salt = salt_of(table) if is_salted else Salt()
        roles = Roles(scan, self.text_options, table.typed, keys, salt)
        log, partitions = ReadLog(warnings=self._warnings(table, scan)), table.partitions(own)
        if plan.receipts and isinstance(table, FileTable) and table.typed:
            partitions = ending_with(partitions, lambda: ReadLog(receipts=(table.receipt(),)), own)
        for partition in partitions:
            yield (logged(partition, log, own) if log else partition).map(roles)
            log = ReadLog()
            del partition

    def _require_one_unit(self, table: TextTable, scan: Scan) -> None:
        """Refuse a file with seconds or euros where others, or the fit, had ms or dollars."""
        units, fitted = table.units(), self.use.reading.get("units", {})
        for name, kind in scan.types.items() if units else ():
            if is_number(kind) and (unit := units.get(key := folded_name(name))):
                expected = self.survey.units.setdefault(key, fitted.get(key, unit))
                if unit != expected:
                    raise InputError(
                        f"{table.name}: the column {quoted(name)} is in {unit}, where earlier rows "
                        f"are in {expected}. Convert one of them, or fit without it (--exclude)."
                    )

    def _warnings(self, table: Table, scan: Scan) -> tuple[str, ...]:
        """Name the columns that are left out, and a model's columns that no file shows."""
        warnings = [
            f"the column {quoted(name)} is left out, as its lists differ in length"
            for name in scan.ragged
        ]
        if table.size == 0:
            return tuple(warnings)
        if self.use.kinds and not self.use.learning:
            if not table.typed and (absent := lacking(list(scan.kinds), list(self.schema.types))):
                warnings.append(
                    f"the start of the input has no {listing(absent)}, which the model uses; "
                    "an absent field counts as a missing value"
                )
        elif not (self.options.columns or self.schema.is_complete or scan.expected):
            warnings += [
                f"the column {quoted(name)} is new to the model, so it is left out"
                for name in lacking(table.schema().names, list(self.schema.types))
            ][:MOST_NAMED_COLUMNS]
        return tuple(warnings)
