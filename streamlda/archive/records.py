"""The names under which records are saved, and records as JSON and arrays, without pickle."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from streamlda.errors import InputError

T = TypeVar("T")


class Record:
    """The saved name of a dataclass, and of each of its fields.

    `fields` lists the saved names. Where the code's name for one differs, `attributes` gives it:
    ``Record("Receipt", "name place", place="path_hash")``.
    """

    def __init__(self, name: str, fields: str, /, **attributes: str) -> None:
        self.name = name
        self.attributes = {saved: attributes.get(saved, saved) for saved in fields.split()}


_LINEAR = "centre whitened_means coefficients whitening shrinkage findings"
_BASIS = "features layout_json average"

# Keyed by the name of the class in the code, which is free to change. The strings inside each
# `Record` are the file format: to change one, add a step to `migrations`.
RECORDS = {
    # How rows were read.
    "ReadOptions": Record(
        "ReadOptions",
        "label columns exclude weight where group keep keep_as_written timezone unlabelled layer",
    ),
    "TextOptions": Record(
        "TextOptions",
        "encoding names delimiter decimal date_order on_bad_rows na_values quote escape format"
        " pattern remembered",
    ),
    "Plan": Record(
        "Plan", "batch_bytes portable workers memory one_batch views heavy hashes splits receipts"
    ),
    "Receipt": Record(
        "Receipt",
        "name place stamp length digest keys first head line unended rows forgotten checksum delta"
        " deleted",
    ),
    # How they became features.
    "Features": Record(
        "Features",
        "categorical hashed frequent text log clip missing timezone max_categories max_words "
        "spelling",
    ),
    "Kernel": Record("Kernel", "name gamma degree coef0 standardise"),
    "KernelBasis": Record("KernelBasis", f"{_BASIS} kernel origin scale centres"),
    "BlockBasis": Record(
        "BlockBasis", f"{_BASIS} members directions leaks dropped patterns deviations"
    ),
    "Binning": Record("Binning", "clocks periods edges limits origin scale"),
    "ScoredLevels": Record("ScoredLevels", "categories scores groups"),
    "Forest": Record("Forest", "variables ranks splits targets values counts"),
    "FlexibleBasis": Record(
        "FlexibleBasis",
        f"{_BASIS} binning binned bins forest crossed classes weights offsets rates declined "
        "word_weights scored_levels tree_curves interactions",
    ),
    # What a model found.
    "Calibration": Record("Calibration", "shares knots rises mixing offsets"),
    "Learnt": Record("Learnt", "declared basis iterative rows_left_out calibration"),
    "Shrinkage": Record("Shrinkage", "amount by_default distinct_rows"),
    "Findings": Record("Findings", "rank dropped leaks"),
    "Whitening": Record("Whitening", "scale basis directions mixing factor"),
    "LinearSolution": Record("LinearSolution", _LINEAR),
    "SparseSolution": Record("SparseSolution", f"{_LINEAR} alpha support strengths path"),
    "FlexibleSolution": Record("FlexibleSolution", f"{_LINEAR} weights offsets"),
    "QuadraticSolution": Record(
        "QuadraticSolution",
        "centre front metric log_determinants pooling unstable shrinkage findings shared",
    ),
    "DiagonalMetric": Record("DiagonalMetric", "means scales"),
    "FullMetric": Record("FullMetric", "means inverses"),
    "RowSpaceMetric": Record("RowSpaceMetric", "means scales axes corrections conditions"),
}


def record_of(kind: type) -> Record:
    """Return the table's row for a dataclass, which must account for exactly its fields."""
    record = RECORDS[kind.__name__]
    if set(record.attributes.values()) != {field.name for field in fields(kind) if field.init}:
        raise AssertionError(f"The fields of {kind.__name__} differ from its row of RECORDS.")
    return record


def to_fields(value: object) -> dict[str, Any]:
    """Return the fields of a record by their saved names."""
    attributes = record_of(type(value)).attributes
    return {saved: getattr(value, attribute) for saved, attribute in attributes.items()}


def from_fields(kind: type[T], saved: Mapping[str, Any]) -> T:
    """Return the record with these saved fields. One that the file lacks takes its default."""
    attributes = record_of(kind).attributes
    return kind(**{attributes[name]: value for name, value in saved.items()})


def encode(value: Any, name: str, arrays: dict[str, NDArray]) -> Any:
    """Return `value` as JSON, and move its arrays into `arrays` under names that extend `name`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        arrays[name] = value
        return {"array": name}
    if is_dataclass(value) and type(value).__name__ in RECORDS:
        saved = {k: encode(v, f"{name}.{k}", arrays) for k, v in to_fields(value).items()}
        return {"type": record_of(type(value)).name, "fields": saved}
    if isinstance(value, Mapping) or (hasattr(value, "keys") and np.ndim(value) == 1):
        # JSON would turn keys into text, and class labels need not be.
        return {"pairs": encode([list(pair) for pair in dict(value).items()], name, arrays)}
    if isinstance(value, list | tuple | range | np.ndarray):
        items = [encode(item, f"{name}.{j}", arrays) for j, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    if hasattr(value, "__array__"):
        return encode(np.asarray(value), name, arrays)
    raise InputError(
        f"{name} is a {type(value).__name__}, which cannot be saved. "
        "Use numbers, text, lists or dicts."
    )


def decode(encoded: Any, arrays: Mapping[str, NDArray], kinds: Iterable[type]) -> Any:
    """Return the value that `encode` was given. Only records of the types in `kinds` are made."""
    by_name = {record_of(kind).name: kind for kind in kinds}

    def value_of(item: Any) -> Any:
        if isinstance(item, list):
            return [value_of(inner) for inner in item]
        if not isinstance(item, dict):
            return item
        if "array" in item:
            return arrays[item["array"]]
        if "pairs" in item:
            return dict(value_of(item["pairs"]))
        if "tuple" in item:
            return tuple(value_of(item["tuple"]))
        saved = {name: value_of(inner) for name, inner in item["fields"].items()}
        return from_fields(by_name[item["type"]], saved)

    return value_of(encoded)


def fingerprint(value: Any) -> str:
    """Return a short hash of all that `value` would save, which no name in the code affects."""
    arrays: dict[str, NDArray] = {}
    digest = hashlib.sha256(json.dumps(encode(value, "", arrays)).encode())
    for array in arrays.values():
        digest.update(json.dumps(array.shape).encode() + array.tobytes())
    return digest.hexdigest()[:16]
