"""Measurements, their verdicts, and how they are printed and saved."""

import json
import platform
import re
from dataclasses import asdict, dataclass, fields
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean

from benchmarks.measuring import CORES

# Work done within this multiple of the limit's time meets its target whatever the peer does.
NEAR_LIMIT = 1.25

_LINE = "{:<44} {:>9}  {:<30} {:>9} {:>9} {:>13} {:>7}  {:<6} {}"
_PACKAGES = ("numpy", "numba", "scipy", "pyarrow", "zarr", "dask", "scikit-learn", "pandas")


@dataclass(frozen=True)
class Result:
    """One comparison. `faster` is a floor on theirs / ours; `at_most` and `at_least` bound
    ours / theirs.
    """

    work: str
    ours: float
    against: str = ""
    theirs: float | None = None
    faster: float | None = None
    at_most: float | None = None
    limit: float | None = None
    unit: str = "s"
    note: str = ""
    at_least: float | None = None

    @property
    def verdict(self):
        if self.at_most is not None:
            return "met" if self.ours <= self.at_most * self.theirs else "missed"
        if self.at_least is not None:
            return "met" if self.ours >= self.at_least * self.theirs else "missed"
        if self.faster is None:
            return ""
        if self.theirs >= self.faster * self.ours:
            return "met"
        near_limit = self.limit is not None and self.ours <= NEAR_LIMIT * self.limit
        return "met, at the limit" if near_limit else "missed"

    def line(self, judged=True):
        ratio = target = ""
        if self.at_most is not None:
            target = f"≤ {self.at_most:g}×"
        elif least := self.at_least or self.faster:
            target = f"≥ {least:g}×"
        if self.theirs is not None:
            is_speed = self.unit == "s" and self.at_most is None and self.at_least is None
            share = self.ours / self.theirs
            ratio = f"{1 / share:.2f}× speed" if is_speed else f"{share:.2f}× of it"
        ours, theirs, limit = map(self._amount, (self.ours, self.theirs, self.limit))
        verdict = self.verdict if judged else ""
        cells = (self.work, ours, self.against, theirs, limit, ratio, target, verdict, self.note)
        return _LINE.format(*cells).rstrip()

    def _amount(self, value):
        if value is None:
            return ""
        if not self.unit:
            return f"{value:.3f}"
        if self.unit != "s":
            return f"{value:,.0f} {self.unit}"
        return f"{value:.2f} s" if value >= 0.1 else f"{value * 1000:.3g} ms"


def heading(group):
    titles = (f"[{group}]", "streamlda", "against", "peer", "limit", "ratio", "target", "", "")
    return "\n" + _LINE.format(*titles).rstrip()


def overall(work, parts, faster):
    """Return the geometric mean of comparisons with one peer."""
    ours, theirs, limits = zip(*((p.ours, p.theirs, p.limit) for p in parts), strict=True)
    return Result(
        f"{work}, geometric mean",
        geometric_mean(ours),
        parts[0].against,
        geometric_mean(theirs),
        faster,
        limit=geometric_mean(limits) if all(limits) else None,
    )


def describe_machine():
    cpu = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpu.read_text()) if cpu.exists() else None
    packages = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    processor = model[1] if model else platform.machine()
    return f"{CORES} cores of {processor}; Python {platform.python_version()}, {packages}"


@dataclass(frozen=True)
class Run:
    machine: str
    quick: bool
    results: list[Result]
    failed: list[str]

    def summary(self):
        if self.quick:
            lines = [f"{len(self.results)} measurements ran. Quick mode's figures mean nothing."]
        else:
            judged = [result for result in self.results if result.verdict]
            missed = [result.line() for result in judged if result.verdict == "missed"]
            lines = [f"{len(judged) - len(missed)} of {len(judged)} targets met.", *missed]
        return "\n".join(lines + [f"FAILED: {name}" for name in self.failed])

    def save(self, path):
        rows = [asdict(r) | {"verdict": "" if self.quick else r.verdict} for r in self.results]
        path.write_text(json.dumps(asdict(self) | {"results": rows}, indent=1) + "\n")

    @classmethod
    def load(cls, path):
        saved = json.loads(path.read_text())
        names = {field.name for field in fields(Result)}
        rows = [Result(**{k: row[k] for k in names & row.keys()}) for row in saved["results"]]
        return cls(**saved | {"results": rows})
