"""The logs that name their own fields: W3C, Zeek, VPC flow logs and logfmt."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamlda.errors import InputError, quoted
from streamlda.rows.batch import Skip
from streamlda.sources.text.line_format import RowFilter, TextSample
from streamlda.sources.text.logs.syntax import (
    CLOCK,
    EPOCH,
    IN_QUOTES,
    NUMBER,
    TEXT,
    WHOLE,
    Cells,
    FieldType,
    Syntax,
    bounds_of,
    cut,
    partition,
    placed,
    unescaped,
    unescaped_quotes,
    without,
)
from streamlda.sources.text.options import MAX_COLUMNS
from streamlda.sources.text.records import QUOTE, SPACE, TAB, Dialect, as_mask, holds, matches
from streamlda.stats.moments import Indices

_W3C_TYPES = (
    {"date": FieldType(pa.date32()), "time": CLOCK}
    | dict.fromkeys(["c-ip", "s-ip", "cs-username", "cs-uri-stem", "cs-uri-query"], TEXT)
    # CloudFront writes the status 000, which would pass for a code.
    | {"sc-status": WHOLE}
)
_ZEEK_TYPES = (
    {"time": EPOCH, "bool": FieldType(pa.bool_())}
    | dict.fromkeys(["interval", "double"], NUMBER)
    | dict.fromkeys(["count", "int", "port"], WHOLE)
)
_FLOW_FIELDS = {
    "version": WHOLE,
    **dict.fromkeys(["account-id", "interface-id", "srcaddr", "dstaddr"], TEXT),
    **dict.fromkeys(["srcport", "dstport", "protocol", "packets", "bytes"], WHOLE),
    **dict.fromkeys(["start", "end"], EPOCH),
    **dict.fromkeys(["action", "log-status"], TEXT),
}
_FLOW_ONLY = {"account-id", "interface-id", "log-status", "vpc-id", "pkt-srcaddr", "flow-direction"}
_FLOW_RECORD = r"2 (?:\d{12}|unknown|-) \S+(?: \S+){9} (?:ACCEPT|REJECT|-) (?:OK|NODATA|SKIPDATA)"


@dataclass(frozen=True)
class Headed(Syntax):
    """Delimited lines, whose `fields` hold until a `heading` line names others."""

    fields: tuple[str, ...] = ()
    absent: tuple[str, ...] = ("-",)

    def adapted(self, sample: TextSample) -> Self:
        if first := re.search(b"(?m)^%s[^\r\n]*" % self.heading, sample.text):
            sampled = self._names(first[0].decode())
            # Rows above the first heading, as in the tail of a log, may have had other fields.
            is_above = re.search(rb"(?m)^[^#\s]", sample.text[: first.start()])
            if not is_above:
                return replace(self, fields=sampled)
        if not (sample.options.names or first):
            raise InputError(
                f"{sample.name}: no {self.heading.decode()} line names the fields. Give them with"
                " --names (names= in Python)."
            )
        return replace(self, fields=sample.options.names or ())

    def detected(self) -> dict[str, Any]:
        return {"format": self.name} | ({"names": self.fields} if self.fields else {})

    def split(self, lines: pa.Array, heading: bytes | None, row_filter: RowFilter) -> Cells:
        directives = np.flatnonzero(as_mask(self._are_directives(lines)))
        row_filter.drop(directives, Skip.DIRECTIVE)
        texts = zip(directives.tolist(), lines.take(directives).to_pylist(), strict=True)
        changes = {-1: self._names(heading.decode(errors="replace")) if heading else self.fields}
        if start := self.heading.decode():
            changes |= {at: self._names(text) for at, text in texts if text.startswith(start)}
        rows = np.flatnonzero(row_filter.keep)
        layouts = {names: at for at, names in enumerate(dict.fromkeys(changes.values()))}
        in_force = np.array([layouts[names] for names in changes.values()])
        layout = in_force[np.searchsorted(list(changes), rows) - 1]
        pieces = [
            piece
            for names, at in layouts.items()
            for piece in self._pieces(lines, rows[layout == at], names, row_filter)
        ]
        cells = placed(pieces, len(lines))
        nothing = pa.nulls(len(lines), pa.string())
        names = dict.fromkeys(name for names in layouts for name in names)
        return {name: without(cells.get(name, nothing), *self.absent) for name in names}

    def _pieces(
        self, lines: pa.Array, rows: Indices, names: tuple[str, ...], row_filter: RowFilter
    ) -> list[tuple[Indices, Cells]]:
        values = self._values(lines if len(rows) == len(lines) else lines.take(rows), len(names))
        widths = pc.list_value_length(values).to_numpy()
        fits = widths == len(names)

        def describe(record: int) -> tuple[None, str]:
            if not names:
                return None, "no line above it names the fields, and neither does --names."
            found = widths[np.searchsorted(rows, record)]
            return None, f"there are {found:,} fields, and the log names {len(names):,}."

        row_filter.reject(rows[~fits], describe)
        firsts = values.offsets.to_numpy()[:-1][fits]
        return [(rows[fits], {n: values.values.take(firsts + at) for at, n in enumerate(names)})]

    def _names(self, heading: str) -> tuple[str, ...]:
        return tuple(heading[len(self.heading) :].split())

    def _are_directives(self, lines: pa.Array) -> pa.Array:
        return pc.starts_with(lines, "#")

    def _values(self, lines: pa.Array, width: int) -> pa.ListArray:
        return pc.split_pattern(lines, " ")

    def _top(self, lines: list[str]) -> list[str]:
        return list(takewhile(lambda line: line.startswith("#"), lines))


class W3c(Headed):
    """The W3C extended format. IIS parts its fields with spaces, and CloudFront with tabs."""

    name, heading = "w3c", b"#Fields:"
    has_fixed_columns = False

    @property
    def types(self) -> Mapping[str, FieldType]:
        return _W3C_TYPES

    def share(self, lines: list[str]) -> float:
        # Exchange writes CSV under such a line.
        return any(re.fullmatch("#Fields:[^,]+", line) for line in self._top(lines))

    def _values(self, lines: pa.Array, width: int) -> pa.ListArray:
        codes = bounds_of(lines)[0]
        delimiter = "\t" if holds(codes, TAB) else " "
        values = pc.split_pattern(pc.ascii_rtrim(lines, " "), delimiter)
        odd = pc.list_value_length(values).to_numpy() != width
        if holds(codes, QUOTE):
            odd |= matches(lines, r'(?:.*[ \t])?"[^"]*(?:""[^"]*)*"(?:[ \t].*)?')
        if not odd.any():
            return values
        again = [_w3c_values(line, width) for line in lines.filter(odd).to_pylist()]
        order = np.arange(len(lines))
        order[odd] = len(lines) + np.arange(len(again))
        return pa.concat_arrays([values, pa.array(again, values.type)]).take(order)


def _w3c_values(line: str, width: int) -> list[str]:
    """Split a line with strings in quotes. IIS quotes nothing, so its quotes are only text."""
    line = line.rstrip(" ")
    for delimiter in "\t ":
        for values in (Dialect(delimiter).fields(line), line.split(delimiter)):
            if len(values) == width:
                return values
    return line.split("\t" if "\t" in line else " ")


@dataclass(frozen=True)
class Zeek(Headed):
    """Zeek's tab-separated logs, whose header also gives the types."""

    name, heading = "zeek", b"#fields"
    has_fixed_columns = False

    separator: str = "\t"
    declared: tuple[tuple[str, FieldType], ...] = ()

    @property
    def types(self) -> Mapping[str, FieldType]:
        return dict(self.declared)

    def share(self, lines: list[str]) -> float:
        return any(line.startswith(("#separator ", "#fields\t")) for line in self._top(lines))

    def adapted(self, sample: TextSample) -> Self:
        def directives(name: str) -> list[str]:
            found = re.findall(b"(?m)^#%s.([^\r\n]*)" % name.encode(), sample.text)
            return [value.decode() for value in found]

        written = next(iter(directives("separator")), "\t")
        separator = re.sub(r"\\x([0-7][0-9a-fA-F])", lambda m: chr(int(m[1], 16)), written) or "\t"
        declared = {
            name: _ZEEK_TYPES.get(kind, TEXT)
            for names, kinds in zip(directives("fields"), directives("types"), strict=False)
            for name, kind in zip(names.split(separator), kinds.split(separator), strict=False)
        }
        absent = (*(directives("unset_field") or "-"), *(directives("empty_field") or ["(empty)"]))
        own = replace(
            self,
            separator=separator,
            declared=tuple((declared or {"ts": EPOCH}).items()),
            absent=tuple(dict.fromkeys(absent)),
        )
        return Headed.adapted(own, sample)

    def _names(self, heading: str) -> tuple[str, ...]:
        return tuple(heading.split(self.separator)[1:])

    def _values(self, lines: pa.Array, width: int) -> pa.ListArray:
        return pc.split_pattern(lines, self.separator)


class FlowLog(Headed):
    """AWS VPC flow logs: any fields under a header, or the default ones with none."""

    name = "vpc"

    @property
    def types(self) -> Mapping[str, FieldType]:
        return _FLOW_FIELDS

    def share(self, lines: list[str]) -> float:
        if _is_flow_header(lines[0]) and _FLOW_ONLY.intersection(lines[0].split()):
            return 1
        return sum(bool(re.fullmatch(_FLOW_RECORD, line)) for line in lines) / len(lines)

    def adapted(self, sample: TextSample) -> Self:
        first = sample.text.lstrip().split(b"\n", 1)[0].decode().strip()
        names = first.split() if _is_flow_header(first) else sample.options.names or _FLOW_FIELDS
        return replace(self, fields=tuple(names))

    def _are_directives(self, lines: pa.Array) -> pa.Array:
        return pc.equal(lines, " ".join(self.fields))


def _is_flow_header(line: str) -> bool:
    return bool(re.fullmatch(r"[a-z][a-z-]*(?: [a-z][a-z-]*)+", line))


_KEY = r'[^\s="]+'
_VALUE = rf'(?:"{IN_QUOTES}"|[^\s"]*)'
_PAIRS = rf" *{_KEY}(?:={_VALUE})?(?: +{_KEY}(?:={_VALUE})?)* *"
_PLAIN_PAIRS = rf"[\w.@/-]+={_VALUE}(?: +[\w.@/-]+(?:={_VALUE})?)+ *"
# A stack trace or a banner may hold an equals sign, and each of its words would become a column.
_PROSE = rf"^\s*{_KEY} +{_KEY} "
_GO_ESCAPE = r'\\(?:["\\nrt]|u00[0-7][0-9a-fA-F])'


@dataclass(frozen=True)
class Logfmt(Syntax):
    """Pairs such as `level=info msg="link up"`. A key with no value is true."""

    name = "logfmt"
    has_fixed_columns = False

    def share(self, lines: list[str]) -> float:
        paired = (line for line in lines if line.count("=") > 1)
        return sum(bool(re.fullmatch(_PLAIN_PAIRS, line)) for line in paired) / len(lines)

    def split(self, lines: pa.Array, heading: bytes | None, row_filter: RowFilter) -> Cells:
        sound = matches(lines, _PAIRS) & as_mask(pc.match_substring(lines, "="))
        sound &= ~as_mask(pc.match_substring_regex(lines, _PROSE))
        row_filter.reject(
            np.flatnonzero(~sound),
            lambda at: (None, f"{quoted(lines[at].as_py())} is not a line of key=value pairs."),
        )
        rows = np.flatnonzero(sound)
        pairs, owners = _pairs(lines.take(rows))
        keys, values = partition(pairs, "=")
        is_quoted = pc.starts_with(values, '"')
        inside = pc.binary_slice(values.filter(is_quoted).view(pa.binary()), 1, -1)
        inside = unescaped(inside.view(pa.string()), _GO_ESCAPE, _go_character)
        values = pc.replace_with_mask(values, is_quoted, inside)
        values = pc.if_else(pc.equal(keys, pairs), "true", values)
        coded = keys.dictionary_encode()
        if len(coded.dictionary) * len(lines) > max(8 * lines.nbytes, MAX_COLUMNS):
            raise row_filter.origin.error(
                0,
                None,
                f"the lines from here on have {len(coded.dictionary):,} keys and each has only a"
                " few, so the keys look like data. Choose the fields with --pattern.",
            )
        # Where a line repeats a key, the last value holds.
        where = np.full((len(coded.dictionary), len(lines)), -1, np.int32)
        np.maximum.at(where, (coded.indices.to_numpy(), rows[owners]), np.arange(len(pairs)))
        return {
            key: without(values.take(pa.array(at, mask=at < 0)))
            for key, at in zip(coded.dictionary.to_pylist(), where, strict=True)
        }


def _pairs(lines: pa.Array) -> tuple[pa.Array, Indices]:
    """Cut lines at the spaces outside quotes. Return the pieces, and the line of each."""
    codes, starts, stops = bounds_of(lines)
    spaces = np.flatnonzero(codes == SPACE)
    spaces = spaces[np.searchsorted(unescaped_quotes(codes), spaces) % 2 == 0]
    firsts = np.sort(np.concatenate([starts, spaces + 1]), kind="stable")
    lasts = np.sort(np.concatenate([stops, spaces]), kind="stable")
    firsts, lasts = firsts[firsts < lasts], lasts[firsts < lasts]
    return cut(codes, firsts, lasts), np.searchsorted(starts, firsts, "right") - 1


def _go_character(escape: re.Match[str]) -> str:
    return escape[0].encode().decode("unicode_escape")


NAMED_FIELDS = (Zeek(), W3c(), FlowLog(), Logfmt())
