"""Conditional distributions, quantiles and means on JAX, with bands that cover.

Start with `fit`, which takes columns in your own units. `core` has the same estimators as pure JAX
functions, `simulate` runs coverage experiments, and `jaxcdf.sklearn` has a scikit-learn estimator.
"""

import importlib
from typing import TYPE_CHECKING

from . import core, datasets
from .core.user_functions import on_host
from .diagnostics import (
    BandwidthWarning,
    DuplicateRowsWarning,
    EmptyWindowWarning,
    ExtrapolationWarning,
    FollowUpWarning,
    JaxcdfWarning,
    MissingDataWarning,
    NegativeDurationWarning,
    OverlapWarning,
    UnseenLevelWarning,
    VersionWarning,
)
from .frontend.band import Band
from .frontend.build import fit
from .frontend.contrast import AveragedBand
from .frontend.cross_validation import CrossValidation
from .frontend.difference import difference_band
from .frontend.fit import Fit
from .frontend.hypothesis import HypothesisTest
from .frontend.loading import load_fit

if TYPE_CHECKING:
    from .simulation import Model, simulate

__version__ = "0.3.0"
__all__ = [
    "AveragedBand",
    "Band",
    "BandwidthWarning",
    "CrossValidation",
    "DuplicateRowsWarning",
    "EmptyWindowWarning",
    "ExtrapolationWarning",
    "Fit",
    "FollowUpWarning",
    "HypothesisTest",
    "JaxcdfWarning",
    "MissingDataWarning",
    "Model",
    "NegativeDurationWarning",
    "OverlapWarning",
    "UnseenLevelWarning",
    "VersionWarning",
    "core",
    "datasets",
    "difference_band",
    "fit",
    "load_fit",
    "on_host",
    "simulate",
]


def __getattr__(name: str) -> object:
    # These are deferred, since they import pandas and scikit-learn.
    if name in ("simulation", "sklearn"):
        return importlib.import_module(f"jaxcdf.{name}")
    if name in ("Model", "simulate"):
        return getattr(importlib.import_module("jaxcdf.simulation"), name)
    raise AttributeError(f"module 'jaxcdf' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
