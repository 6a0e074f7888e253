"""The logs whose lines follow a fixed pattern: access logs, load balancers, syslog, the user's."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamlda.errors import InputError, quoted
from streamlda.sources.text.cells import dates
from streamlda.sources.text.cells.conversion import Converted, Style, convert
from streamlda.sources.text.line_format import RowFilter
from streamlda.sources.text.logs.syntax import (
    CLOCK,
    IN_QUOTES,
    NUMBER,
    TEXT,
    TIME,
    WHOLE,
    Cells,
    FieldType,
    Syntax,
    bounds_of,
    cut,
    next_of,
    placed,
    unescaped,
    unescaped_quotes,
    without,
)
from streamlda.sources.text.records import SPACE, Bytes, as_mask, matches
from streamlda.stats.moments import Indices

_MONTHS = list(map(str.title, dates.MONTHS))
_MONTH = f"(?:{'|'.join(_MONTHS)})"
_ISO_TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[-+]\d\d:?\d\d)"
_TIME_WIDTH = len("01/Mar/2024:13:55:36 -0700")
_REQUEST = r"[A-Z_-]+ [^ ]+(?: (?:[A-Z]+/[\d.]+|- ?))?"
# Apache writes a quote as \" and nginx as \x22. Other bytes stay as they are written.
_ESCAPE = r'\\(?:["\\]|x22|x5[Cc])'


@dataclass(frozen=True)
class Pattern(Syntax):
    """Lines that match a regular expression, whose named groups are the fields.

    Attributes
    ----------
    declared : the fields' types, where the format fixes them.
    finish : turns the groups into the columns.
    """

    name: str
    pattern: str
    declared: Mapping[str, FieldType] = field(default_factory=dict, compare=False)
    finish: Callable[[Cells], Cells] = dict

    @property
    def types(self) -> Mapping[str, FieldType]:
        return self.declared

    def share(self, lines: list[str]) -> float:
        return sum(bool(re.match(self.pattern, line)) for line in lines) / len(lines)

    def split(self, lines: pa.Array, heading: bytes | None, row_filter: RowFilter) -> Cells:
        return self.finish(self._groups(lines, np.arange(len(lines)), row_filter))

    def _groups(self, lines: pa.Array, records: Indices, row_filter: RowFilter) -> Cells:
        found = pc.extract_regex(lines, self.pattern)

        def describe(record: int) -> tuple[None, str]:
            line = quoted(lines[int(np.searchsorted(records, record))].as_py())
            return None, f"{line} does not match {self._title}."

        row_filter.reject(records[as_mask(found.is_null())], describe)
        return dict(zip(found.type.names, found.flatten(), strict=True))

    @property
    def _title(self) -> str:
        return f"the {self.name} format (--format and --pattern choose another)"


class UserPattern(Pattern):
    """The user's expression, which only RE2 runs, so that no line can take long."""

    @classmethod
    def of(cls, pattern: str) -> "UserPattern":
        def named_only(token: re.Match[str]) -> str:
            return {"(": "(?:", "(?<": "(?P<"}.get(token[0], token[0])

        tokens = r"(?s)\\Q.*?(?:\\E|$)|\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]|\(\?<(?=\w)|\(\??"
        pattern = re.sub(tokens, named_only, pattern)
        try:
            names = pc.extract_regex(pa.array([""]), pattern).type.names
        except pa.ArrowInvalid as error:
            raise InputError(
                f"The pattern cannot be used. {error}. It is in the syntax of RE2, which has no"
                " lookaround and no backreference."
            ) from None
        if not names or len(set(names)) < len(names):
            raise InputError(
                r"The pattern needs a group for each column, each with its own name, as in"
                r" '(?P<level>\w+) (?P<message>.*)'."
            )
        return cls("pattern", pattern)

    def share(self, lines: list[str]) -> float:
        return float(as_mask(pc.match_substring_regex(pa.array(lines), self.pattern)).mean())

    def detected(self) -> dict[str, Any]:
        return {}

    @property
    def _title(self) -> str:
        return "the pattern"


@dataclass(frozen=True)
class Spaced(Pattern):
    """Fields parted by spaces, some in quotes, and a time in brackets, as its `template` shows.

    RE2 tells whether a line matches eight times as fast as it finds the groups. So a line that
    matches `usual`, where no field holds the mark that ends it, is cut at those marks.
    """

    template: str = ""
    usual: str = ""

    @classmethod
    def of(
        cls,
        name: str,
        template: str,
        types: Mapping[str, FieldType],
        usual: Mapping[str, str],
        rare: Mapping[str, str],
    ) -> "Spaced":
        """`usual` and `rare` give what a field may hold. Those after a | may be absent."""

        def expression(contents: Mapping[str, str], group: str) -> str:
            required, _, optional = template.partition(" | ")
            written = [
                [
                    re.escape(opening)
                    + ("(?:" if key == "_" else group.format(key))
                    + contents.get(key, IN_QUOTES if closing else "[^ ]+")
                    + f"){re.escape(closing)}"
                    for opening, key, closing in _fields(part)
                ]
                for part in (required, optional)
            ]
            tail = "".join(f"(?: {one}" for one in [*written[1], ".*"])
            return f"^{' '.join(written[0])}{tail}{')?' * (len(written[1]) + 1)}$"

        whole = expression({**usual, **rare}, "(?P<{}>")
        return cls(name, whole, types, _web_columns, template, expression(usual, "(?:"))

    def share(self, lines: list[str]) -> float:
        spaces = self.template.partition(" | ")[0].count(" ")
        long_enough = (line for line in lines if line.count(" ") >= spaces)
        return sum(bool(re.match(self.usual, line)) for line in long_enough) / len(lines)

    def split(self, lines: pa.Array, heading: bytes | None, row_filter: RowFilter) -> Cells:
        is_usual = as_mask(pc.match_substring_regex(lines.view(pa.binary()), self.usual))
        usual, rare = np.flatnonzero(is_usual), np.flatnonzero(~is_usual)
        codes, starts, stops = bounds_of(lines)
        spans = self._spans(codes, starts[usual], stops[usual])
        cells = {key: cut(codes, *span) for key, *span in spans if key != "_"}
        pieces: list[tuple[Indices, Cells]] = [(usual, cells)]
        if len(rare):
            pieces.append((rare, self._groups(lines.take(rare), rare, row_filter)))
        return self.finish(placed(pieces, len(lines)))

    def _spans(
        self, codes: Bytes, at: Indices, stops: Indices
    ) -> Iterator[tuple[str, Indices, Indices]]:
        """Yield where each field starts and stops in some usual lines."""
        found = {"": np.flatnonzero(codes == SPACE), '"': unescaped_quotes(codes)}
        marks = {closing: np.append(places, len(codes)) for closing, places in found.items()}
        ranks, previous = at, None
        for opening, key, closing in _fields(self.template):
            at = np.minimum(at + len(opening), stops)
            if closing == "]":
                end = at + _TIME_WIDTH
            else:
                # Neighbours of one kind end at neighbouring marks, which saves a search.
                is_next = closing == previous
                ranks = ranks + 1 + len(opening) if is_next else marks[closing].searchsorted(at)
                end = np.minimum(marks[closing].take(ranks, mode="clip"), stops)
            yield key, at, end
            at, previous = end + len(closing) + 1, closing


def _fields(template: str) -> Iterator[tuple[str, str, str]]:
    """Yield each field's opening mark, name and closing mark."""
    yield from re.findall(r'(["\[]?)(\w+)(["\]]?)', template)


def _web_columns(fields: Cells) -> Cells:
    """Undo the escapes, and part the request line and each address:port."""
    columns: Cells = {}
    for name, cells in fields.items():
        cells = unescaped(cells, _ESCAPE, lambda m: '"' if m[0][-1] in '"2' else "\\")
        if name == "request":
            columns |= _request_columns(cells)
        elif name.endswith("_and_port"):
            host = name.removesuffix("_and_port")
            parts = pc.extract_regex(cells, r"^\[?(?P<host>.*?)\]?(?::(?P<port>\d+))?$")
            columns[host], columns[f"{host}_port"] = parts.flatten()
        else:
            columns[name] = without(cells, '""') if name == "user" else cells
    return {name: without(cells, "-") for name, cells in columns.items()}


def _request_columns(requests: pa.Array) -> Cells:
    """A malformed request has no method and no protocol, and all of its text is the path."""
    codes, starts, stops = bounds_of(requests)
    sound = matches(requests.view(pa.binary()), _REQUEST)
    spaces = np.append(np.flatnonzero(codes == SPACE), len(codes))
    ranks = spaces.searchsorted(starts)
    first, second, third = (
        np.minimum(spaces.take(ranks + n, mode="clip"), stops) for n in range(3)
    )
    first, second = np.where(sound, first, starts), np.where(sound, second, stops)
    mark = next_of(np.flatnonzero(codes == ord("?")), first)
    mark = np.where(sound, np.minimum(mark, second), stops)
    return {
        "method": cut(codes, starts, first),
        "path": cut(codes, first + sound, mark),
        "query": cut(codes, np.minimum(mark + 1, second), second),
        "protocol": cut(codes, np.minimum(second + 1, stops), np.where(sound, third, stops)),
    }


def _access_times(cells: pa.Array, timezone: str | None) -> Converted:
    """Read times such as 01/Mar/2024:13:55:36 -0700, by moving their bytes into ISO's order."""
    distinct = cells.dictionary_encode()
    written = bounds_of(distinct.dictionary)[0].reshape(-1, _TIME_WIDTH)
    iso = written.take([*range(7, 11), 2, 3, 4, 2, 0, 1, *range(11, 20), *range(21, 26)], axis=1)
    names = pc.utf8_slice_codeunits(distinct.dictionary, 3, 6)
    months = pc.index_in(names, pa.array(_MONTHS)).to_numpy() + 1
    iso[:, 5], iso[:, 6] = months // 10 + ord("0"), months % 10 + ord("0")
    iso[:, [4, 7, 10]] = list(b"--T")
    starts = np.arange(len(iso)) * iso.shape[1]
    texts = cut(iso.ravel(), starts, starts + (iso.shape[1] if timezone else 19))
    times = convert(texts, dates.TIMESTAMP, Style(), timezone).values.take(distinct.indices)
    return Converted(times, as_mask(pc.and_(times.is_null(), cells.is_valid())))


def _syslog_columns(fields: Cells) -> Cells:
    priority = without(fields.pop("priority")).cast(pa.int64())
    parts = {"facility": pc.shift_right(priority, 3), "severity": pc.bit_wise_and(priority, 7)}
    message = pc.utf8_ltrim(fields.pop("message"), "\ufeff")
    return (
        {name: part.cast(pa.string()) for name, part in parts.items()}
        | {name: without(cells, "-") for name, cells in fields.items()}
        | {"message": message}
    )


def _typed(kind: FieldType, names: str) -> dict[str, FieldType]:
    return dict.fromkeys(names.split(), kind)


_WEB_TEXT = _typed(TEXT, "client method path query protocol user_agent")


def _access(name: str, template: str) -> Spaced:
    types = _WEB_TEXT | _typed(TEXT, "host user referer") | _typed(WHOLE, "status bytes host_port")
    usual = {
        "host_and_port": r"[\w.-]+:\d+",
        "client": r"[\w.:%-]+",
        "time": rf"[0-9]{{2}}/{_MONTH}/\d{{4}}:\d\d:\d\d:\d\d [-+]\d{{4}}",
        "status": r"\d{3}|-",
        "bytes": r"\d+|-",
    }
    # A proxy may list several clients, and a user's name is whatever the client sent.
    rare = {"client": r"[^ ]+(?:, [^ ]+)*", "user": f"[^ ]+|{IN_QUOTES}"}
    types["time"] = FieldType(dates.TIMESTAMP, _access_times)
    return Spaced.of(name, template, types, usual, rare)


def _balancer(name: str, template: str) -> Spaced:
    """`template` has {} for the fields that both kinds of balancer start with."""
    peer = "target" if name == "alb" else "backend"
    times = f"request_processing_time {peer}_processing_time response_processing_time"
    counts = f"elb_status_code {peer}_status_code received_bytes sent_bytes"
    template = template.format(f"time elb client_and_port {peer}_and_port {times} {counts}")
    types = (
        {key: TEXT for _, key, _ in _fields(template)}
        | _WEB_TEXT
        | {peer: TEXT}
        | _typed(NUMBER, times)
        | _typed(WHOLE, f"{counts} client_port {peer}_port matched_rule_priority")
        | _typed(TIME, "time request_creation_time")
    )
    usual = {"time": _ISO_TIME, "type": "[a-z0-9]+"} | dict.fromkeys(times.split(), r"[-\d.]+")
    return Spaced.of(name, template, types, usual, {"request": ".*?"})


def _syslog(pattern: str, time: FieldType) -> Pattern:
    types = _typed(TEXT, "host program message_id structured_data message") | {"time": time}
    types |= _typed(WHOLE, "facility severity") | _typed(
        FieldType(pa.string(), aside=True), "date pid"
    )
    return Pattern("syslog", pattern, types, _syslog_columns)


_COMMON = 'client _ user [time] "request" status bytes'
_COMBINED = f'{_COMMON} "referer" "user_agent"'
_PRIORITY = r"<(?P<priority>\d{1,3})>"
# A local sender may write no host. A word that ends in one colon is then its tag.
_BSD_MESSAGE = (
    r"(?: (?P<host>[^ ]*(?:[^ :]|::)))?"
    r"(?: (?:(?P<program>[^ :\[]+)(?:\[(?P<pid>[^\]]*)\])?:(?: |$))?|$)"
    r"(?P<message>.*)$"
)

# Where two fit a file equally well, the earlier reads it.
PATTERNS = (
    _access("combined", _COMBINED),
    _access("common", _COMMON),
    _access("vhost_combined", f"host_and_port {_COMBINED}"),
    _balancer(
        "alb",
        'type {} "request" "user_agent" ssl_cipher ssl_protocol target_group_arn | "trace_id"'
        ' "domain_name" "chosen_cert_arn" matched_rule_priority request_creation_time'
        ' "actions_executed" "redirect_url" "error_reason" "target_port_list"'
        ' "target_status_code_list" "classification" "classification_reason" conn_trace_id',
    ),
    _balancer("elb", '{} "request" | "user_agent" ssl_cipher ssl_protocol'),
    # RFC 5424.
    _syslog(
        rf"^{_PRIORITY}1 (?P<time>{_ISO_TIME}|-) (?P<host>[^ ]+) (?P<program>[^ ]+) (?P<pid>[^ ]+)"
        rf' (?P<message_id>[^ ]+) (?P<structured_data>-|(?:\[(?:[^\]"]|"{IN_QUOTES}")*\])+)'
        r"(?: (?P<message>.*))?$",
        TIME,
    ),
    # RFC 3164 has no year, and so no weekday.
    _syslog(
        rf"^(?:{_PRIORITY})?(?P<date>{_MONTH} [ \d]?\d) (?P<time>\d\d:\d\d:\d\d(?:\.\d+)?)"
        + _BSD_MESSAGE,
        CLOCK,
    ),
    # The same with a full time, as rsyslog and `journalctl -o short-iso` write it.
    _syslog(rf"^(?:{_PRIORITY})?(?P<time>{_ISO_TIME}){_BSD_MESSAGE}", TIME),
)
