"""A source made of tables: it settles their columns, and gives each its part in a batch."""

import json
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from streamlda.archive import to_fields
from streamlda.errors import InputError, MixedColumnError, listing, quoted
from streamlda.rows.arrow_columns import is_number, require_single_values, whole
from streamlda.rows.batch import Batch, ReadLog, Skip
from streamlda.rows.hashing import Salt
from streamlda.rows.names import folded_name, match_names
from streamlda.rows.targets import LabelColumn, check_weights, unlabelled_rows, without_unlabelled
from streamlda.rows.values import MISSING_TEXT, NaValues, without_words
from streamlda.sources.formats.base import FileTable, Table, ending_with, logged
from streamlda.sources.incremental.matching import Copies, copies_among
from streamlda.sources.partitions import Partition, Plan, bundled
from streamlda.sources.scan import ReadOptions, Scan, Use, lacking
from streamlda.sources.schema import SAMPLED_FILES, UnifiedSchema, resolve
from streamlda.sources.source import ZONE_KEY, Source, computed, wrap_lazily
from streamlda.sources.splits import salt_of
from streamlda.sources.text.options import TextOptions
from streamlda.sources.text.reader import late_type
from streamlda.sources.text.text_file import TextTable
from streamlda.sources.text.typed_tables import with_text_parsed
from streamlda.sources.where.parser import Condition
from streamlda.stats.layout import Family

MOST_NAMED_COLUMNS = 8
_NO_OPTIONS = TextOptions()
# Small files are put together up to this size and number.
BUNDLE_BYTES, BUNDLE_PARTITIONS, BUNDLE_HELD_BYTES = 1 << 20, 64, 8 << 20


class _Findings:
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
    findings: _Findings
    use: Use = field(default_factory=Use)
    labels: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, tables: Sequence[Table], options: ReadOptions, text_options: TextOptions
    ) -> "TableSource":
        return cls(tables, options, text_options, _Findings(tables))

    @property
    def name(self) -> str:
        first, more = self.tables[0].name, len(self.tables) - 1
        return f"{first} and {more:,} more" if more else first

    @cached_property
    def rereadable(self) -> bool:
        return all(table.rereadable for table in self.tables)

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
        count = self.findings.n_rows if self.options.where is None else None
        return None if count and self._copies.pairs else count

    @property
    def _copies(self) -> Copies:
        """Rows with labels count once. Rows to predict each get their answer."""
        return self.findings.copies if self.has_labels else Copies()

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
        return self.findings.schema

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
            replace(resolve(own, self.schema, use, self.name), unlabelled=options.unlabelled)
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
        findings = self.findings if tables == list(self.tables) else _Findings(tables)
        return replace(self, tables=tables, findings=findings, **changes)

    def with_tables(self, tables: Sequence[Table]) -> "TableSource":
        """Return a source of other tables, with the column types that are settled for this one."""
        findings = _Findings(tables)
        findings.schema, findings.copies = self.schema, Copies()
        return replace(self, tables=tables, findings=findings)

    def keeping_text(self) -> "TableSource":
        """Return the source with the kept columns of text files just as they are written."""
        return replace(self, options=replace(self.options, keep_as_written=True))

    def reading(self) -> dict[str, Any]:
        given = to_fields(self.options) | self.text_options.saved()
        plain = to_fields(ReadOptions()) | TextOptions().saved()
        chosen = {option: value for option, value in given.items() if value != plain[option]}
        units = {**self.schema.units, **self.use.reading.get("units", {}), **self.findings.units}
        counts = Counter(option for option, _ in self.findings.detected)
        agreed = dict(sorted(pair for pair in self.findings.detected if counts[pair[0]] == 1))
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
        roles = partial(_Roles, scan, self.text_options, True, {})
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
            self.findings.detected.update(table.detected().items())
            self._require_one_unit(table, scan)
        is_salted = plan.splits or (plan.hashes and len(self.tables) > 1)
        salt = salt_of(table) if is_salted else Salt()
        roles = _Roles(scan, self.text_options, table.typed, keys, salt)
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
                expected = self.findings.units.setdefault(key, fitted.get(key, unit))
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


@dataclass(frozen=True)
class _Roles:
    """The step that parts one table's columns into features, labels, weights and the rest.

    `keys` are the wanted columns that the table's `name=value` folders supply.
    """

    scan: Scan
    text_options: TextOptions
    typed: bool
    keys: Mapping[str, pa.Scalar]
    salt: Salt

    @property
    def _na_values(self) -> NaValues:
        given = self.text_options.na_values
        return MISSING_TEXT if given is None else given

    def __call__(self, read: Batch) -> Batch:
        scan, rows = self.scan, self._with_every_column(read)
        if scan.where is not None and len(rows):
            passed = whole(self._evaluated(scan.where, rows)).fill_null(False)
            rows = rows.where(passed.to_numpy(zero_copy_only=False), Skip.FILTERED)
        if scan.labels:
            rows = replace(rows, labels=tuple(self._label(rows, own) for own in scan.labels))
        elif scan.label_columns:
            rows = rows.labelled_by(self._label(rows, scan))
        table, origin, log = rows.X, rows.origin, rows.log
        if log.cut_labels and not (
            len(rows) and origin.positions(len(rows))[-1] == read.origin.positions(len(read))[-1]
        ):
            log = replace(log, cut_labels=())
        if scan.group and len(table):
            require_single_values(table[scan.group], scan.group, origin)
        X = table.select(list(scan.kinds))
        if not self.typed and any(
            kind.family == Family.TIMESTAMP and not kind.zone for kind in scan.kinds.values()
        ):
            X = X.replace_schema_metadata({ZONE_KEY: scan.timezone or "as written"})
        weight = scan.weight
        batch = replace(
            rows,
            X=X,
            weights=None if weight is None else check_weights(table[weight], origin, weight),
            extra=_kept(rows, scan) if scan.keep else None,
            groups=whole(table[scan.group]) if scan.group else None,
            log=log,
            salt=self.salt,
            na_values=self._na_values,
        )
        return with_text_parsed(batch, scan, self.text_options) if self.typed else batch

    def _with_every_column(self, batch: Batch) -> Batch:
        table, types = batch.X, self.scan.types
        if not self.keys and table.num_columns == len(types):
            return batch
        present = set(table.column_names)
        absent = [name for name in types if name not in present and name not in self.keys]
        for name, key in self.keys.items():
            table = table.append_column(name, pa.repeat(key, len(table)))
        for name in absent:
            table = table.append_column(name, pa.nulls(len(table), types[name]))
        warnings = tuple(
            f"some files have no column {quoted(name)}, so it is missing in their rows"
            for name in absent[:MOST_NAMED_COLUMNS]
        )
        return replace(batch, X=table, log=batch.log + ReadLog(warnings=warnings))

    def _label(self, rows: Batch, scan: Scan) -> LabelColumn:
        if not len(rows):
            labels = pa.array([], pa.bool_())
        elif scan.label_condition is not None:
            labels = whole(self._evaluated(scan.label_condition, rows, as_label=True))
            if scan.unlabelled:
                labels = without_unlabelled(labels, rows.X, scan.label_columns, scan.unlabelled)
        elif words := self.text_options.na_values:
            labels = without_words(whole(rows.X[scan.label]), words)
        else:
            labels = whole(rows.X[scan.label])
        missing = unlabelled_rows(labels, scan.unlabelled) if len(rows) else None
        return LabelColumn(labels, missing, parse=not scan.label_is_text)

    def _evaluated(self, condition: Condition, rows: Batch, as_label: bool = False) -> Any:
        table, zone = rows.X.select(list(condition.columns)), self.scan.timezone
        for at, column in enumerate(table.schema):
            if zone and pa.types.is_timestamp(column.type) and column.type.tz:
                # A text file's times have been moved to this zone, and every format must agree.
                moved = table[at].cast(pa.timestamp(column.type.unit, zone))
                table = table.set_column(at, column.name, moved)
        try:
            return condition.evaluate(table, rows.extra, self._na_values, as_label)
        except InputError as error:
            message, types = f"{rows.origin.name}: {error}", self.scan.types
            unsettled = [name for name in condition.columns if types.get(name) == pa.null()]
            raise (
                MixedColumnError(message, unsettled[0]) if unsettled else InputError(message)
            ) from None


def _kept(rows: Batch, scan: Scan) -> pa.Table:
    written = rows.extra if scan.keep_as_written and rows.extra is not None else pa.table({})
    return pa.table(
        {
            kept: (written if read in written.column_names else rows.X)[read]
            for kept, read in scan.keep.items()
        }
    )
