"""Fisher discriminant analysis on data too large for memory."""

from importlib import import_module
from typing import Any

from streamlda.models.registry import MODELS

__version__ = "0.1.0"

# Names load on first use, so that `streamlda --help` imports no numerical library.
_HOMES = {
    "read": "sources.read",
    "Source": "sources.source",
    "Features": "features.options",
    "ClassStats": "engine.class_stats",
    "accumulate": "engine.collect",
    **dict.fromkeys(MODELS, "models.estimators"),
    "fit_each": "models.several_labels",
    "load": "models.registry",
    "evaluate": "analysis.evaluation",
    "summary": "analysis.summary",
    "anova": "analysis.significance",
    "manova": "analysis.significance",
    "box_m": "analysis.significance",
    "canonical_correlations": "analysis.significance",
    "coefficients": "analysis.loadings",
    "scatter_matrices": "analysis.scatter",
    "fisher_criterion": "analysis.scatter",
    "write_report": "report.page",
    "cross_validate": "analysis.cross_validation.search",
    "default_grid": "analysis.cross_validation.grids",
    "leave_one_out_proba": "analysis.cross_validation.leave_one_out",
    "stepwise": "analysis.stepwise",
    "InputError": "errors",
    "StreamLDAWarning": "errors",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("streamlda.report.plot")
    if name not in _HOMES:
        raise AttributeError(f"module 'streamlda' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"streamlda.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "plot"]
