"""`Features`: the user's choices for turning table columns into numbers."""

import zoneinfo
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Any, Literal

import numpy as np

from streamlda import archive
from streamlda.errors import InputError, listing, quoted, warn
from streamlda.features.words import is_word
from streamlda.rows.names import match_names, require_names
from streamlda.rows.values import SPELLING
from streamlda.stats.layout import Layout
from streamlda.stats.spelling import first_edition, spell

DEFAULT_BUCKETS, MOST_BUCKETS = 256, 1 << 20
DEFAULT_WORDS, _SHOWN_WORDS = 4096, 12


@dataclass(frozen=True, kw_only=True, repr=False)
class Features:
    """How table columns become features. The choices are saved with the model.

    Parameters
    ----------
    categorical : str or list of str, optional
        Columns of numeric codes, to be one-hot encoded like text.
    hashed : str, list of str or dict, optional
        Columns to keep however many levels they have, hashed into 256 buckets, or a dict from
        column to its number of buckets.
    frequent : dict, optional
        From a hashed column to the levels that keep their names, and so are in no bucket.
    text : str, list of str or dict, optional
        Columns of messages, paths or other free text, with a feature for each word. Where there
        are more than `max_words`, `fit` keeps those that most rows have. Those words then stand
        here as a dict from column to words, which may also be given directly.
    log : str or list of str, optional
        Columns to pass through sign(x) · log(1 + |x|).
    clip : float, (float, float) or dict, optional
        Quantiles `(low, high)` at which to limit every numeric column, or one number q for
        `(q, 1 − q)`. The limits are fixed once from a sample, and then stand here as a dict from
        column to `(low, high)`, which may also be given directly.
    missing : {"flag", "drop", "error"}, optional
        "flag" fills a missing number with the training mean and adds a flag feature, "drop" skips
        its row, and "error" stops. By default a table's gaps are flagged, and NaN in an array is
        an error.
    timezone : str, optional
        The zone for hour and weekday, such as "Europe/Paris". By default, the column's own zone
        or the time as written. Times that carry no zone are always taken as written.
    max_categories : int, default 256
        A column with more levels than this is left out.
    max_words : int, optional
        The most words that become features, over all the `text` columns. By default 4,096, or
        16,384 in `FlexibleLDA`, which keeps no covariance of them.
    spelling : int, optional
        The edition of the rules that spell levels. A saved model brings its own; leave it unset.

    Examples
    --------
    >>> Features(categorical="zip", hashed={"url": 1024})
    Features(categorical=('zip',), hashed={'url': 1024})
    """

    categorical: Sequence[str] = ()
    hashed: Any = None
    frequent: Mapping[str, Sequence[str]] | None = None
    text: Any = ()
    log: Sequence[str] = ()
    clip: Any = None
    missing: Literal["flag", "drop", "error"] | None = None
    timezone: str | None = None
    max_categories: int = 256
    max_words: int | None = None
    spelling: int = field(default=SPELLING, compare=False)

    def __post_init__(self) -> None:
        hashed = self.hashed
        if not isinstance(hashed, Mapping):
            hashed = dict.fromkeys(_names(hashed), DEFAULT_BUCKETS)
        tidy = {
            "categorical": _names(self.categorical),
            "log": _names(self.log),
            "hashed": {str(c): _buckets(n) for c, n in hashed.items()} or None,
            "frequent": _frequent(self.frequent, hashed),
            "text": _text(self.text),
            "clip": _clip(self.clip),
            "max_words": None if self.max_words is None else _count("max_words", self.max_words, 1),
            "max_categories": _count("max_categories", self.max_categories, 1),
        }
        for name, value in tidy.items():
            object.__setattr__(self, name, value)
        if both := {*self.text} & {*self.categorical, *self.buckets}:
            raise InputError(
                f"{listing(sorted(both))}: a column of text cannot also be categorical or hashed."
            )
        if self.missing not in (None, "flag", "drop", "error"):
            raise InputError(f'missing must be "flag", "drop" or "error", not {self.missing!r}.')
        if self.timezone is not None:
            try:
                zoneinfo.ZoneInfo(self.timezone)
            except (KeyError, ValueError, OSError, TypeError):
                raise InputError(
                    f'There is no time zone {quoted(self.timezone)}. Use a name such as "UTC" or '
                    '"America/New_York".'
                ) from None

    def __repr__(self) -> str:
        changed = (f.name for f in fields(self) if f.compare and getattr(self, f.name) != f.default)
        shown = {name: repr(getattr(self, name)) for name in changed}
        if any(len(words) > _SHOWN_WORDS for words in self.vocabulary.values()):
            sizes = (f"{name!r}: <{len(words):,} words>" for name, words in self.text.items())
            shown["text"] = f"{{{', '.join(sizes)}}}"
        return f"Features({', '.join(f'{name}={value}' for name, value in shown.items())})"

    def __hash__(self) -> int:
        return hash((self.categorical, self.log, self.missing, self.timezone))

    @property
    def needs_sample(self) -> bool:
        """Whether `clip` still holds quantiles, which a sample must turn into limits."""
        return isinstance(self.clip, tuple)

    @property
    def is_first_edition(self) -> bool:
        """Whether these come from a model of the first release, which reads columns as it did."""
        return self.spelling != SPELLING

    @property
    def on_missing(self) -> Literal["flag", "drop", "error"]:
        """What a missing number in a table leads to."""
        return self.missing or "flag"

    @property
    def limits(self) -> Mapping[str, tuple[float, float]]:
        return self.clip if isinstance(self.clip, dict) else {}

    @property
    def buckets(self) -> Mapping[str, int]:
        return self.hashed or {}

    @property
    def vocabulary(self) -> Mapping[str, Sequence[str]]:
        """The words of each text column, if they are fixed."""
        return self.text if isinstance(self.text, dict) else {}

    @property
    def most_words(self) -> int:
        return self.max_words or DEFAULT_WORDS

    @property
    def takes_every_word(self) -> bool:
        """Whether the words are whichever the rows have, up to `max_words`."""
        return bool(self.text) and not self.vocabulary

    @property
    def columns(self) -> list[str]:
        """The columns that the choices name."""
        return [*self.categorical, *self.buckets, *self.text, *self.log, *self.limits]

    @property
    def changes_numbers(self) -> bool:
        """Whether an array must be treated as a table with columns x0, x1, ..."""
        is_encoded = self.categorical or self.hashed or self.text or self.missing == "flag"
        return bool(is_encoded or self.log or self.clip is not None)

    def check_joins(self, other: "Features", layouts: Iterable[Layout]) -> None:
        """Refuse to merge the statistics that these two made, unless their features line up."""
        if {*self.text} == {*other.text} and self.vocabulary != other.vocabulary:
            raise InputError(
                f"The two sides chose different words for {listing(self.text)}. Give every shard "
                "the `features` of one whose words are fixed (--like on the command line)."
            )
        if replace(self, missing=self.on_missing) != replace(other, missing=other.on_missing):
            raise InputError(
                f"The two sides encode their columns differently: {self} and {other}. "
                "Give every shard the first one's `features`."
            )
        if self.spelling == other.spelling:
            return
        cause = "One side comes from a release that spelled some numbers differently"
        remedy = "Give the new shards its `features` (--like on the command line)."
        levels = (level for side in layouts for v in side.categories for level in v.levels or ())
        if apart := [v for v in levels if v and not v == spell(v) == first_edition(v, True)]:
            raise InputError(f"{cause}, such as the level {quoted(apart[0])}. {remedy}")
        if self.hashed:
            warn(f"{cause}, so hashed IDs that were stored as floats may not line up. {remedy}")

    def naming(self, columns: Sequence[str], strict: bool = False) -> "Features":
        """Return the same choices, with column names spelled as `columns` spells them."""
        wanted = self.columns
        found = (
            require_names(wanted, columns, "Features") if strict else match_names(wanted, columns)
        )
        if all(name == spelled for name, spelled in found.items()):
            return self
        return replace(
            self,
            categorical=[found.get(name, name) for name in self.categorical],
            hashed={found.get(name, name): size for name, size in self.buckets.items()},
            frequent={found.get(name, name): own for name, own in (self.frequent or {}).items()},
            text={found.get(name, name): words for name, words in self.vocabulary.items()}
            or [found.get(name, name) for name in self.text],
            log=[found.get(name, name) for name in self.log],
            clip={found.get(name, name): pair for name, pair in self.limits.items()} or self.clip,
        )

    def to_json(self) -> dict[str, Any]:
        return archive.to_fields(self)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Features":
        return archive.from_fields(cls, saved)


def as_features(features: object) -> Features:
    if features is None:
        return _DEFAULT
    if not isinstance(features, Features):
        raise InputError(f"features must be a streamlda.Features, not {type(features).__name__}.")
    return features


def _names(names: str | Iterable[object] | None) -> tuple[str, ...]:
    names = [names] if isinstance(names, str) else () if names is None else names
    return tuple(sorted(set(map(str, names))))


def _buckets(count: Any) -> int:
    if _count("hashed", count, 2) > MOST_BUCKETS:
        raise InputError(f"hashed takes at most {MOST_BUCKETS:,} buckets, not {count:,}.")
    return int(count)


def _frequent(frequent: Any, hashed: Mapping[Any, int]) -> dict[str, list[str]] | None:
    if not frequent:
        return None
    if not isinstance(frequent, Mapping) or not frequent.keys() <= hashed.keys():
        raise InputError(
            f"frequent must be a dict from hashed columns to levels, not {frequent!r}."
        )
    return {str(column): sorted(map(spell, _names(own))) for column, own in frequent.items()}


def _text(text: Any) -> tuple[str, ...] | dict[str, list[str]]:
    if not isinstance(text, Mapping) or not text:
        return _names(text)
    if not all(isinstance(words, Iterable) for words in text.values()):
        raise InputError(f"text must be columns, or a dict from column to words, not {text!r}.")
    vocabulary = {str(column): list(_names(words)) for column, words in text.items()}
    if odd := [word for words in vocabulary.values() for word in words if not is_word(word)]:
        raise InputError(
            f"No text has the word {quoted(odd[0])}. Words are in lower case, with no spaces or "
            'punctuation, and with "<n>" for digits.'
        )
    return vocabulary


def _count(option: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{option} needs a whole number of at least {least}, not {value!r}.")
    return int(value)


def _clip(clip: Any) -> Any:
    if clip is None:
        return None
    try:
        if isinstance(clip, Mapping):
            limits = {str(name): (float(low), float(high)) for name, (low, high) in clip.items()}
            if all(low <= high for low, high in limits.values()):
                return limits
        else:
            low, high = sorted((clip, 1 - clip)) if np.ndim(clip) == 0 else clip
            if 0 <= low < high <= 1:
                return float(low), float(high)
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"clip must be two quantiles such as (0.01, 0.99), or a dict from column to its lowest "
        f"and highest value, not {clip!r}."
    )


_DEFAULT = Features()
