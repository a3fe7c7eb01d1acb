"""Robust regression with several responses, by multiple-output composite quantile regression."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mcqr_dist.errors import ClusterError, InputError, MCQRError, MCQRWarning, SolverError, StorageError
from mcqr_dist.progress import Progress

if TYPE_CHECKING:
    from mcqr_dist import cluster
    from mcqr_dist.api.bootstrapping import bootstrap, merge
    from mcqr_dist.api.comparing import compare
    from mcqr_dist.api.converting import convert
    from mcqr_dist.api.estimator import MCQRRegressor
    from mcqr_dist.api.fitting import fit
    from mcqr_dist.api.grouping import fit_by
    from mcqr_dist.api.simulating import simulate
    from mcqr_dist.minimax.classifier import MinimaxRiskClassifier
    from mcqr_dist.results.by_group import GroupFits
    from mcqr_dist.results.comparison import Comparison
    from mcqr_dist.results.fit import Fit, load
    from mcqr_dist.results.side_by_side import table

__all__ = [
    "ClusterError",
    "Comparison",
    "Fit",
    "GroupFits",
    "InputError",
    "MCQRError",
    "MCQRRegressor",
    "MCQRWarning",
    "MinimaxRiskClassifier",
    "Progress",
    "SolverError",
    "StorageError",
    "bootstrap",
    "cluster",
    "compare",
    "convert",
    "fit",
    "fit_by",
    "load",
    "merge",
    "simulate",
    "table",
]

# The numerical libraries take seconds to import, so each name loads its module on first use.
_HOMES = {
    "bootstrap": "api.bootstrapping",
    "merge": "api.bootstrapping",
    "compare": "api.comparing",
    "Comparison": "results.comparison",
    "MCQRRegressor": "api.estimator",
    "convert": "api.converting",
    "fit": "api.fitting",
    "fit_by": "api.grouping",
    "GroupFits": "results.by_group",
    "simulate": "api.simulating",
    "MinimaxRiskClassifier": "minimax.classifier",
    "Fit": "results.fit",
    "load": "results.fit",
    "table": "results.side_by_side",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("mcqr-dist")
    if name == "cluster":
        return import_module(f"{__name__}.cluster")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
