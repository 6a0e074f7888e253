"""The columns of a source of tables, and which of them play which part in a pass."""

import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from streamlda.errors import InputError
from streamlda.features.kinds import kind_of, read_as
from streamlda.rows.arrow_columns import CATEGORY, holds_text, is_list, is_number, is_text, whole
from streamlda.rows.names import folded_name, match_names, require_names
from streamlda.sources.formats.arrow_tables import columns_aside, set_aside, vector_columns
from streamlda.sources.formats.base import Table
from streamlda.sources.partitions import Plan
from streamlda.sources.scan import ReadOptions, Scan, Use, lacking
from streamlda.sources.text.cells.inference import (
    holds_codes,
    infer_columns,
    is_quoted,
    may_be_amounts,
)
from streamlda.sources.text.options import LOG_ADVICE, MAX_COLUMNS, TextOptions
from streamlda.sources.where.parser import Condition, parse_condition
from streamlda.stats.layout import EMPTY, Family, columns_differ

# Column types are settled from this many files, spread over the source in order of name.
SAMPLED_FILES = 8
_PEEK_BYTES, _SEARCH_BYTES = 1 << 16, 1 << 22

# What pandas and R call the row numbers that they write to a CSV file, each time it is saved.
_ROW_NUMBERS = re.compile(r"|Unnamed[:.][ .]0(\.\d+)*|__index_level_\d+__")
# What DuckDB, Spark and readr call them, and what they call a second column with no name.
_UNNAMED = {"column0": "column1", "column00": "column01", "_c0": "_c1", "...1": "...2"}
_LOOKS_LIKE_A_CONDITION = re.compile(r"[<>=~]|\s(in|is|i?like|matches)\b", re.IGNORECASE)
_TOO_LONG_FOR_A_FLOAT = re.compile(r"\d{16}")


class UnifiedSchema:
    """The columns of some tables, with one type each. Every pass over a source shares it.

    It starts from a sample of the tables, and learns more when a pass needs it to.

    Attributes
    ----------
    aside : columns that are features only when named, such as a pandas index.
    text_types : columns that every file stores as text, not as something written out as text.
    units : by folded name, the sign or unit of stored text that has been found to be amounts.
    is_complete : every table has been seen.
    is_open : lines name their own fields, and those after a file's start have not been seen.
    revision : rises whenever `types` changes.
    """

    def __init__(self, tables: Sequence[Table]) -> None:
        ordered = sorted(tables, key=lambda table: table.name)
        self._tables = [table for table in ordered if table.size != 0] or ordered
        self.is_complete = len(self._tables) <= SAMPLED_FILES
        self._sample = self._tables
        if not self.is_complete:
            picks = np.linspace(0, len(self._tables) - 1, SAMPLED_FILES).astype(int)
            self._sample = [self._tables[at] for at in picks]
        self.types: dict[str, pa.DataType] = {}
        self.aside: set[str] = set()
        self.text_types: set[str] = set()
        self.revision = 0
        self.units: dict[str, str] = {}
        self._ragged: dict[str, bool] = {}
        self._looked_at: set[str] = set()
        self._add((table, _with_keys(table)) for table in self._sample)
        self.is_open = any(table.is_open for table in self._sample)

    def complete(self) -> None:
        """Add the columns that only tables outside the sample have."""
        if not self.is_complete:
            with ThreadPoolExecutor(SAMPLED_FILES) as pool:
                self._add(zip(self._tables, pool.map(_with_keys, self._tables), strict=True))
            self.is_complete = True

    def read_on(self, until: Sequence[str] = ()) -> None:
        """Add the fields that only later lines have: all, or enough to include those `until`."""
        self.complete()
        if not (self.is_open and all(table.rereadable for table in self._tables)):
            return
        scan = Scan({}, Plan(_SEARCH_BYTES))
        for batch in (b for table in self._tables if table.is_open for b in table.batches(scan)):
            self.admit(batch.log.late_columns)
            if until and not lacking(until, list(self.types)):
                return
            if len(self.types) > MAX_COLUMNS:
                break
        self.is_open = False
        self.revision += 1

    def admit(self, names: Sequence[str]) -> None:
        """Add the columns that are new. Their values will settle their types."""
        new = {folded_name(name): name for name in lacking(names, list(self.types))}
        for name in new.values():
            self.retype(name, pa.null())

    def _add(self, schemas: Iterable[tuple[Table, pa.Schema]]) -> None:
        found = dict(self.types)
        parsed, codes = set[str](), set[str]()
        for table, schema in schemas:
            names = schema.names
            spelled = match_names(names, list(found))
            self.aside.update(columns_aside(schema), filter(_ROW_NUMBERS.fullmatch, names))
            if names and _UNNAMED.get(names[0], names[0]) not in names:
                self.aside.update(names[:1] if types.is_integer(schema.types[0]) else ())
            quoted = set() if table.typed else {c.name for c in schema if is_quoted(c)}
            for name, kind in zip(names, schema.types, strict=True):
                is_stored_text = holds_text(kind) if table.typed else name in quoted
                name = spelled.get(name, name)
                found[name] = max(found[name], kind, key=_precedence) if name in found else kind
                if not is_stored_text:
                    parsed.add(name)
            if not table.typed:
                codes.update(spelled.get(c.name, c.name) for c in schema if holds_codes(c))
        found |= {name: pa.string() for name in codes if types.is_integer(found[name])}
        self.text_types |= found.keys() - self.types.keys() - parsed
        self.types = found | self.types
        self.revision += 1

    def retype(self, name: str, kind: pa.DataType) -> None:
        self.types[name] = kind
        self.revision += 1

    def ragged(self, names: Sequence[str]) -> list[str]:
        """Return the columns among `names` whose lists differ in length in their first rows."""
        lists = [name for name in names if _is_free_list(self.types[name])]
        if unknown := [name for name in lists if name not in self._ragged]:
            lengths: dict[str, set[int]] = {name: set() for name in unknown}
            for rows in self._first_rows(unknown, self._sample):
                for name in rows.column_names:
                    if is_list(rows[name].type):
                        lengths[name].update(pc.list_value_length(rows[name]).unique().to_pylist())
            self._ragged |= {name: len(seen - {None}) > 1 for name, seen in lengths.items()}
        return [name for name in lists if self._ragged[name]]

    def find_amounts(self, names: Sequence[str]) -> None:
        """Note the columns among `names` whose stored text starts with amounts, such as $12."""
        stored = self.text_types - self._looked_at
        texts = [name for name in names if name in stored and is_text(self.types[name])]
        self._looked_at.update(texts)
        first = self._sample[0]
        # A query would have to run once more.
        if not (texts and first.typed and first.rereadable and (first.file or first.n_rows)):
            return
        for rows in self._first_rows(texts, [first]):
            for name in rows.column_names:
                cells = rows[name].drop_null()
                if not may_be_amounts(map(str, cells[:2].to_pylist())):
                    continue
                [column] = infer_columns([whole(cells).cast(pa.string())], TextOptions())
                if column.style.unit:
                    self.units[folded_name(name)] = column.style.unit

    def _first_rows(self, names: Sequence[str], tables: Sequence[Table]) -> Iterator[pa.Table]:
        for table in tables:
            if table.rereadable and (own := match_names(names, table.schema().names)):
                scan = Scan({n: self.types[n] for n in own}, Plan(_PEEK_BYTES, one_batch=True))
                if (batch := next(table.batches(scan), None)) is not None:
                    yield batch.X


def _with_keys(table: Table) -> pa.Schema:
    """Return a table's columns, and those that its `name=value` folders add."""
    schema, file = table.schema(), table.file
    if file is None or not file.keys:
        return schema
    keys = [pa.field(name, key.type) for name, key in file.keys.items() if name not in schema.names]
    columns = (set_aside(c) if c.name in file.shared_keys else c for c in (*schema, *keys))
    return pa.schema(columns, schema.metadata)


def _is_free_list(kind: pa.DataType) -> bool:
    is_free = types.is_list(kind) or types.is_large_list(kind)
    return is_free and (is_number(kind.value_type) or types.is_boolean(kind.value_type))


def _precedence(kind: pa.DataType) -> int:
    """Anything beats text, so that one file's dirty cell is an error and not a category."""
    order = (
        types.is_null,
        is_text,
        types.is_dictionary,
        types.is_boolean,
        types.is_date,
        types.is_integer,
    )
    if types.is_dictionary(kind) and is_number(kind.value_type):
        return len(order) + 1  # Its writer has said that these numbers are levels.
    return next((rank for rank, check in enumerate(order) if check(kind)), len(order))


def resolve(options: ReadOptions, schema: UnifiedSchema, use: Use, where: str) -> Scan:
    """Match the user's options and a model's columns to those of a source, which `where` names."""
    rows = None if options.where is None else parse_condition(options.where)
    named = [*(options.columns or ()), *options.exclude, *options.keep, *(use.kinds or ())]
    named += [*use.features.columns, *(rows.columns if rows else ())]
    if not schema.is_complete and (
        lacking(named, list(schema.types)) or not (use.learning or use.kinds or options.columns)
    ):
        schema.complete()
    if schema.is_open:
        _find_late_columns(options, rows, schema, use)
    present = list(schema.types)
    if not present and not use.kinds:
        raise InputError(f"{where}: the input is empty, with no columns and no rows.")

    def spelled(*names: str | None) -> list[str]:
        wanted = [name for name in names if name is not None]
        return list(_required(wanted, present, where).values()) if wanted else []

    def matched(condition: Condition) -> Condition:
        return condition.renamed(_required(condition.columns, present, where))

    # A model that knows its columns can predict where the label and the weights are absent.
    knows_columns = bool(use.kinds) and not use.learning
    if knows_columns and not use.labelled:
        options = replace(options, label=None, weight=None)
    label, comparison = options.label, None
    if label and not match_names([label], present) and _LOOKS_LIKE_A_CONDITION.search(label):
        comparison, label = matched(parse_condition(label)), None
    label, weight, group = (
        next(iter(spelled(name)), None) for name in (label, options.weight, options.group)
    )
    compared = list(comparison.columns) if comparison else spelled(label)
    keep, rows = spelled(*options.keep), rows and matched(rows)
    known = {own: name for name, own in match_names(list(use.kinds or ()), present).items()}

    ragged: list[str] = []
    if knows_columns:
        names = list(use.kinds or ())
    else:
        taken = {*compared, weight, *spelled(*options.exclude)}
        if options.columns is None:
            taken |= {group, *keep, *(schema.aside - known.keys())}
            # A model that knows a vector by its stored parts goes on with those.
            taken |= {name for name in vector_columns(present) if f"{name}.values" in known}
            ragged = schema.ragged([n for n in present if n not in taken and n not in known])
        offered = present if options.columns is None else spelled(*options.columns)
        names = [known.get(name, name) for name in offered if name not in taken]
        ragged = ragged if len(ragged) < len(names) else []
        names = [name for name in names if name not in ragged]
        if not names:
            raise InputError(f"{where}: no columns are left to use as features.")
        if use.kinds and set(names) != set(use.kinds):
            raise columns_differ(use.kinds, names, where)

    features = use.features.naming(names, strict=not knows_columns)
    kinds = {name: (use.kinds or {}).get(name, EMPTY) for name in names}
    unknown = match_names([n for n in names if kinds[n] == EMPTY], present)
    as_text = {*features.categorical, *features.buckets, *features.text}
    schema.find_amounts([own for name, own in unknown.items() if name not in as_text])
    for name, own in unknown.items():
        is_amount = name not in as_text and folded_name(own) in schema.units
        kinds[name] = kind_of(name, pa.float64() if is_amount else schema.types[own], features)
    if not use.labelled:
        label, comparison, compared, weight = None, None, [], None

    # A column read for a feature serves its other parts under the model's spelling.
    spelling = {own: name for own, name in known.items() if name in kinds}

    def read_under(name: str) -> str:
        return spelling.get(name, name)

    in_conditions = [*compared, *(rows.columns if rows else ())]
    others = {name: _kept_type(schema.types[name], options.keep_as_written) for name in keep}
    others |= {name: _compared_type(schema.types[name]) for name in in_conditions}
    others |= {n: kind for n, kind in ((group, CATEGORY), (weight, pa.float64())) if n is not None}
    wanted = {name: read_as(kind) for name, kind in kinds.items()}
    wanted |= {
        name: CATEGORY for name in (*features.categorical, *features.buckets) if name in kinds
    }
    wanted |= {name: kind for name, kind in others.items() if read_under(name) not in kinds}
    wanted |= {} if label is None else {label: CATEGORY}
    exact = [] if options.keep_as_written else keep
    if _TOO_LONG_FOR_A_FLOAT.search(f"{options.label} {options.where}"):
        exact = [*exact, *in_conditions]
    for name in exact:
        if types.is_integer(schema.types[name]) and wanted[read_under(name)] == pa.float64():
            wanted[read_under(name)] = pa.int64()
    kept = {name: read_under(name) for name in keep}
    parsed = (n for n in kept.values() if not (is_text(wanted[n]) or is_list(wanted[n])))
    as_written = [*parsed] if options.keep_as_written else []
    for condition in filter(None, (rows, comparison)):
        as_written += [
            read_under(n) for n in condition.quoted_columns if _loses_text(wanted[read_under(n)])
        ]
    zones = {k.zone for k in (use.kinds or {}).values() if k.family == Family.TIMESTAMP and k.zone}
    needed = {*compared, weight, group}
    return Scan(
        wanted,
        label=label,
        where=rows and rows.renamed(spelling),
        timezone=features.timezone
        or options.timezone
        or (zones.pop() if len(zones) == 1 else None),
        kinds=kinds,
        label_condition=comparison and comparison.renamed(spelling),
        label_is_text=label in schema.text_types,
        weight=None if weight is None else read_under(weight),
        group=None if group is None else read_under(group),
        keep=kept,
        as_written=tuple(dict.fromkeys(as_written)),
        keep_as_written=options.keep_as_written,
        optional=frozenset(read_under(name) for name in present if name not in needed),
        every_row=knows_columns and not use.labelled,
        units={**schema.units, **use.reading.get("units", {})},
        ragged=tuple(ragged),
        unlabelled=options.unlabelled,
    )


def _find_late_columns(
    options: ReadOptions, rows: Condition | None, schema: UnifiedSchema, use: Use
) -> None:
    """Look for named fields in later lines. Those that a model knows are taken on trust."""
    chosen = [*(options.columns or ()), *options.exclude, *use.features.columns]
    named = [*options.keep, *(rows.columns if rows else ()), *(() if use.kinds else chosen)]
    if use.kinds and use.learning:
        schema.admit([*use.kinds, *chosen])
    if absent := lacking(named, list(schema.types)):
        schema.read_on(absent)


def _required(wanted: Sequence[str], present: Sequence[str], where: str) -> dict[str, str]:
    try:
        return require_names(wanted, present, where)
    except InputError as error:
        # The first line of a log of no known kind passes for a header.
        if len(present) <= 3 and sum(name.count(" ") for name in present) > 2:
            raise InputError(f"{error} {LOG_ADVICE}") from None
        raise


def _loses_text(kind: pa.DataType) -> bool:
    """Whether parsing to this type gives one value for cells that quoted text tells apart."""
    return kind in (CATEGORY, pa.null()) or is_number(kind)


def _compared_type(kind: pa.DataType) -> pa.DataType:
    if is_number(kind):
        return pa.float64()
    return CATEGORY if is_text(kind) else pa.timestamp("us") if types.is_timestamp(kind) else kind


def _kept_type(kind: pa.DataType, as_written: bool) -> pa.DataType:
    plain = types.is_null(kind) or types.is_dictionary(kind) or (as_written and not is_list(kind))
    return pa.string() if plain else kind
