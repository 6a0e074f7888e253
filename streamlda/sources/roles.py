"""From the columns that a table gives to a batch: its filter, features, labels and weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from streamlda.errors import InputError, MixedColumnError, quoted
from streamlda.rows.arrow_columns import require_single_values, whole
from streamlda.rows.batch import Batch, ReadLog, Skip
from streamlda.rows.hashing import Salt
from streamlda.rows.targets import LabelColumn, check_weights, unlabelled_rows, without_unlabelled
from streamlda.rows.values import MISSING_TEXT, NaValues, without_words
from streamlda.sources.scan import Scan
from streamlda.sources.source import ZONE_KEY
from streamlda.sources.text.options import TextOptions
from streamlda.sources.text.typed_tables import with_text_parsed
from streamlda.sources.where.parser import Condition
from streamlda.stats.layout import Family

MOST_NAMED_COLUMNS = 8


@dataclass(frozen=True)
class Roles:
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
