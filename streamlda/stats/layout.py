"""What each feature stands for, and how the features of two shards line up by name."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse

from streamlda.errors import InputError, MixedColumnError, listing, quoted, unknown_name
from streamlda.stats.moments import Indices


class Family(StrEnum):
    """What a table column holds. `features.kinds` says what each family becomes."""

    NUMBER = "number"
    BOOLEAN = "boolean"
    LIST = "list"
    TEXT = "text"
    HASHED = "hashed"
    WORDS = "words"
    TIMESTAMP = "timestamp"
    DATE = "date"
    TIME = "time"
    # These give no features: no values, too many levels, a level for each row, or no encoding.
    EMPTY = "empty"
    CROWDED = "crowded"
    UNIQUE = "unique"
    OTHER = "other"


class Kind(NamedTuple):
    """A column's family, with the `width` of a list or the `zone` of a timestamp where known."""

    family: Family
    width: int = 0
    zone: str | None = None

    def __str__(self) -> str:
        """Return the form that messages show and files hold, such as "list:8"."""
        detail = self.width or self.zone
        return f"{self.family}:{detail}" if detail else str(self.family)

    @classmethod
    def from_json(cls, saved: str) -> "Kind":
        name, _, detail = saved.partition(":")
        if name == Family.LIST:
            return cls(Family.LIST, int(detail or 0))
        return cls(Family(name), zone=detail or None)

    @property
    def is_used(self) -> bool:
        """Whether a column of this kind gives any features."""
        return self not in (EMPTY, CROWDED, UNIQUE, OTHER)


NUMBER, BOOLEAN, TEXT = Kind(Family.NUMBER), Kind(Family.BOOLEAN), Kind(Family.TEXT)
WORDS, EMPTY, OTHER = Kind(Family.WORDS), Kind(Family.EMPTY), Kind(Family.OTHER)
CROWDED, UNIQUE = Kind(Family.CROWDED), Kind(Family.UNIQUE)


class Variable(NamedTuple):
    """A number, a category or a text made from a column.

    A category has `levels`, where None is the level of missing values. A text has its words as
    `levels`. A number that had missing values has a `fill`, and a flag feature of its own.
    """

    name: str
    column: str
    levels: tuple[str | None, ...] | None = None
    fill: float | None = None


class Feature(NamedTuple):
    variable: str
    role: Literal["value", "flag", "word", "level"]
    level: str | None = None

    def __str__(self) -> str:
        if self.role == "value":
            return self.variable
        if self.role == "word":
            return f"{self.variable} has {self.level}"
        return f"{self.variable} is missing" if self.level is None else f"{self[0]}={self.level}"


def sorted_levels(levels: Iterable[str | None]) -> tuple[str | None, ...]:
    """Return distinct levels: whole numbers by value, then text, then the missing level."""
    distinct = frozenset(levels)
    # The cache would keep many batches of long text alive.
    is_short = sum(map(len, filter(None, distinct))) < 1 << 14
    return _sorted_levels(distinct) if is_short else _sorted_levels.__wrapped__(distinct)


@lru_cache(maxsize=256)
def _sorted_levels(levels: frozenset[str | None]) -> tuple[str | None, ...]:
    def key(level: str | None) -> tuple[int, int, str]:
        if level is None:
            return 2, 0, ""
        return (0, len(level), level) if level.isdecimal() else (1, 0, level)

    return tuple(sorted(levels, key=key))


@dataclass(frozen=True)
class Layout:
    """The features in order: numbers, missing flags, each text's words, each category's levels.

    Attributes
    ----------
    kinds : each table column's kind. Empty for arrays.
    variables : what the columns became.
    width : the number of columns of an array, which has no variables.
    chosen : the features kept by `select`, if those are not whole columns.
    """

    kinds: Mapping[str, Kind] = field(default_factory=dict)
    variables: tuple[Variable, ...] = ()
    width: int = 0
    chosen: tuple[int, ...] | None = None

    @property
    def named(self) -> bool:
        return bool(self.kinds)

    @cached_property
    def numbers(self) -> list[Variable]:
        return [variable for variable in self.variables if variable.levels is None]

    @cached_property
    def flagged(self) -> list[Variable]:
        return [variable for variable in self.numbers if variable.fill is not None]

    @cached_property
    def categories(self) -> list[Variable]:
        return [v for v in self.variables if v.levels is not None and self.kinds[v.column] != WORDS]

    @cached_property
    def texts(self) -> list[Variable]:
        return [variable for variable in self.variables if self.kinds[variable.column] == WORDS]

    @cached_property
    def words(self) -> tuple[int, ...]:
        """The features that stand for words."""
        features = self.features if self.texts else ()
        return tuple(j for j, feature in enumerate(features) if feature.role == "word")

    @cached_property
    def _expanded(self) -> tuple[list[Feature], dict[Feature, int]]:
        numbers, flags = (tuple(v.name for v in part) for part in (self.numbers, self.flagged))
        if not self.named:
            numbers = tuple(f"x{j}" for j in range(self.width))
        texts, categories = (
            tuple((v.name, v.levels or ()) for v in part) for part in (self.texts, self.categories)
        )
        return _expand(numbers, flags, texts, categories, self.chosen)

    @property
    def features(self) -> list[Feature]:
        return self._expanded[0]

    @property
    def positions(self) -> dict[Feature, int]:
        return self._expanded[1]

    @property
    def n_features(self) -> int:
        return len(self.features) if self.named else self.width

    @property
    def names(self) -> list[str]:
        return [str(feature) for feature in self.features]

    @property
    def is_plain(self) -> bool:
        """Whether the features are the input's numbers as they stand, so an array can stand in."""
        return not self.named or (
            self.chosen is None
            and not (self.categories or self.texts or self.flagged)
            and all(kind.is_used for kind in self.kinds.values())
        )

    def groups(self) -> dict[str, Indices]:
        """Return the features of each variable: its levels or words, or a number and its flag."""
        groups: dict[str, list[int]] = {}
        for j, feature in enumerate(self.features):
            groups.setdefault(feature.variable, []).append(j)
        return {name: np.array(members) for name, members in groups.items()}

    @cached_property
    def columns(self) -> list[str]:
        """The input columns, also those that give no feature."""
        return list(self.kinds) if self.named else self.names

    @cached_property
    def feature_columns(self) -> sparse.csr_array:
        """(d, columns) a one for the column that each feature is made from."""
        size = self.n_features
        owners = np.arange(size)
        if self.named:
            position = {column: at for at, column in enumerate(self.columns)}
            owner = {variable.name: position[variable.column] for variable in self.variables}
            owners = np.array([owner[feature.variable] for feature in self.features], np.intp)
        shape = size, len(self.columns)
        return sparse.csr_array((np.ones(size), owners, np.arange(size + 1)), shape)

    def columns_of(self, features: Iterable[int]) -> list[str]:
        """Return the input columns that the given features are made from."""
        column = {variable.name: variable.column for variable in self.variables}
        names = (self.features[j].variable for j in features)
        return list(dict.fromkeys(column.get(name, name) for name in names))

    def find(self, features: Iterable[Any]) -> list[int]:
        """Return the features that a user gave by position, name or mask, each once."""
        chosen: list[Any] = [features] if isinstance(features, str) else list(features)
        if chosen and all(isinstance(item, bool | np.bool_) for item in chosen):
            if len(chosen) != self.n_features:
                raise InputError(
                    f"The mask has {len(chosen)} entries for {self.n_features} features."
                )
            chosen = np.flatnonzero(chosen).tolist()
        named: dict[Any, list[int]] = {}
        if any(isinstance(item, str) for item in chosen):
            column = {variable.name: variable.column for variable in self.variables}
            for at, feature in enumerate(self.features):
                own = column.get(feature.variable, str(feature))
                for name in {str(feature), feature.variable, own}:
                    named.setdefault(name, []).append(at)
        index: list[int] = []
        for item in chosen:
            if isinstance(item, str):
                if item not in named:
                    raise unknown_name("feature", item, named)
                index += named[item]
            elif isinstance(item, int | np.integer) and abs(item + 0.5) < self.n_features:
                index.append(int(item) % self.n_features)
            else:
                raise InputError(f"There is no feature {item!r} among {self.n_features}.")
        if not index:
            raise InputError("Select at least one feature.")
        return list(dict.fromkeys(index))

    def select(self, features: Iterable[int]) -> "Layout":
        features = list(features)
        if not self.named:
            return Layout(width=len(features))
        whole = arranged({c: self.kinds[c] for c in self.columns_of(features)}, self.variables)
        chosen = tuple(whole.positions[self.features[j]] for j in features)
        return whole if chosen == tuple(range(whole.n_features)) else replace(whole, chosen=chosen)

    def renamed(self, names: Mapping[str, str]) -> "Layout":
        """Return the layout with every column under its entry in `names`."""
        variables = (
            v._replace(name=names[v.column] + v.name[len(v.column) :], column=names[v.column])
            for v in self.variables
        )
        kinds = {names[column]: kind for column, kind in self.kinds.items()}
        return replace(self, kinds=kinds, variables=tuple(variables))

    def with_fills(self, fills: Mapping[str, float]) -> "Layout":
        variables = (
            v._replace(fill=fills[v.name]) if v.name in fills else v for v in self.variables
        )
        return replace(self, variables=tuple(variables))

    def union(self, other: "Layout", max_categories: int | None = None) -> "Layout":
        """Return a layout that holds the features of both. Its fills are placeholders."""
        if self is other or self == other:
            return self
        if not (self.named and other.named):
            if self.is_plain and other.is_plain and self.n_features == other.n_features:
                return self if self.named else other
            raise InputError(
                f"X has {other.n_features} features, but streamlda is expecting {self.n_features} "
                "features as input, as in the earlier rows."
                if self.n_features != other.n_features
                else "Rows from an array cannot join a table with categories or missing values."
            )
        if self.chosen is not None or other.chosen is not None:
            raise InputError(
                "Statistics cut down to part of a column cannot take in other rows. "
                "Merge first, then select."
            )
        if self.kinds.keys() != other.kinds.keys():
            # A resumed pass may have yet to find a late field that its checkpoint knows.
            column = min(self.kinds.keys() ^ other.kinds.keys())
            raise MixedColumnError(str(columns_differ(self.kinds, other.kinds)), column)
        kinds = {c: _common_kind(c, kind, other.kinds[c]) for c, kind in self.kinds.items()}
        ours, theirs = ({v.name: v for v in side.variables} for side in (self, other))
        variables = [_united(ours.get(name), theirs.get(name), kinds) for name in ours | theirs]
        # A list's items keep their order even where one side had no values for some.
        variables.sort(key=_item_number)
        for variable in variables:
            if kinds[variable.column] == TEXT and is_crowded(variable.levels, max_categories):
                kinds[variable.column] = CROWDED
        return arranged(kinds, variables)

    def to_json(self) -> dict[str, Any]:
        return {
            "kinds": [(column, str(kind)) for column, kind in self.kinds.items()],
            "variables": self.variables,
            "width": self.width,
            "chosen": self.chosen,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Layout":
        variables = tuple(
            Variable(name, column, None if levels is None else tuple(levels), fill)
            for name, column, levels, fill in saved["variables"]
        )
        chosen = None if saved["chosen"] is None else tuple(saved["chosen"])
        kinds = {column: Kind.from_json(kind) for column, kind in saved["kinds"]}
        return cls(kinds, variables, saved["width"], chosen)


# Batch after batch has the same features, with only the fills changed.
@lru_cache(maxsize=16)
def _expand(
    numbers: tuple[str, ...],
    flags: tuple[str, ...],
    texts: tuple[tuple[str, tuple[str | None, ...]], ...],
    categories: tuple[tuple[str, tuple[str | None, ...]], ...],
    chosen: tuple[int, ...] | None,
) -> tuple[list[Feature], dict[Feature, int]]:
    features = [Feature(name, "value") for name in numbers]
    features += [Feature(name, "flag") for name in flags]
    features += [Feature(name, "word", word) for name, words in texts for word in words]
    features += [Feature(name, "level", level) for name, levels in categories for level in levels]
    features = features if chosen is None else [features[j] for j in chosen]
    return features, {feature: j for j, feature in enumerate(features)}


def is_crowded(levels: tuple[str | None, ...] | None, limit: int | None) -> bool:
    """Whether there are more than `limit` levels, not counting the missing one."""
    return levels is not None and limit is not None and len(levels) - (None in levels[-1:]) > limit


def columns_differ(earlier: Iterable[str], later: Iterable[str], where: str = "") -> InputError:
    before, after = dict.fromkeys(earlier), dict.fromkeys(later)
    changes = {
        "Missing": [name for name in before if name not in after],
        "New": [name for name in after if name not in before],
    }
    found = " ".join(f"{what}: {listing(names)}." for what, names in changes.items() if names)
    return InputError(
        f"{where + ': the' if where else 'The'} columns differ from those of the other rows. "
        f"{found} Name the ones to use with --columns (columns= in Python)."
    )


def arranged(kinds: Mapping[str, Kind], variables: Iterable[Variable]) -> Layout:
    """Return the layout with its variables in column order, less those that are left out."""
    order = {column: j for j, column in enumerate(kinds) if kinds[column] not in (CROWDED, UNIQUE)}
    kept = (variable for variable in variables if variable.column in order)
    return Layout(kinds, tuple(sorted(kept, key=lambda variable: order[variable.column])))


def _item_number(variable: Variable) -> int:
    suffix = variable.name[len(variable.column) :]
    return int(suffix[1:-1]) if suffix.startswith("[") else 0


def _common_kind(column: str, ours: Kind, theirs: Kind) -> Kind:
    if ours == theirs or theirs == EMPTY:
        return ours
    if ours == EMPTY:
        return theirs
    if {ours, theirs} <= {TEXT, CROWDED, UNIQUE}:
        return CROWDED
    if {ours, theirs} == {NUMBER, BOOLEAN}:
        return NUMBER
    if ours.family == theirs.family == Family.TIMESTAMP:
        if not (ours.zone and theirs.zone):
            return ours if ours.zone else theirs
        raise InputError(
            f"Column {quoted(column)} has times in more than one zone. "
            "Choose one with --timezone (Features(timezone=...) in Python)."
        )
    raise MixedColumnError(
        f"Column {quoted(column)} is of kind {ours} in some rows and {theirs} in others. Give it "
        "one type, or mark it as categorical if it holds codes.",
        column,
    )


def _united(ours: Variable | None, theirs: Variable | None, kinds: Mapping[str, Kind]) -> Variable:
    """Combine a variable's two sides. Where one side lacks it, it was missing in every row."""
    sides = [side for side in (ours, theirs) if side is not None]
    first, absent = sides[0], len(sides) == 1
    if first.levels is not None:
        if not absent and first.levels == sides[1].levels:
            return first
        levels = [level for side in sides for level in side.levels or ()]
        has_gaps = absent and kinds[first.column] != WORDS
        return first._replace(levels=sorted_levels([*levels, *[None] * has_gaps]))
    if first.fill is None and (absent or sides[1].fill is not None):
        return first._replace(fill=0.0)
    return first
