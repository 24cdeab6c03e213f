"""What a saved fit holds. A change to any of `STRUCTURES` needs a new format and a migration."""

import os
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree

import jaxcdf
from jaxcdf.core import cycles, grid, results, sample
from jaxcdf.core.bands.posterior import (
    fit_posterior,
    regression,
    residuals,
    spline_basis,
    surface_bases,
)
from jaxcdf.core.bands.posterior.method import get_posterior, store_posterior
from jaxcdf.core.cross_validation.tuning import Rule
from jaxcdf.core.dependence.design_effects import Dependence
from jaxcdf.core.estimators import follow_up, local_polynomial
from jaxcdf.core.estimators.auto import (
    additive_scale,
    boosting,
    columns,
    correction,
    gaussian_process,
    link,
    location_scale,
    missing,
    pilot,
    residual_distribution,
    spline,
    support,
    surfaces,
)
from jaxcdf.core.estimators.auto.estimator import Auto, AutoFit
from jaxcdf.core.numerics.types import is_custom
from jaxcdf.core.pipeline import Pipeline, as_estimator
from jaxcdf.core.smoothing.local_polynomial import Smoother, TiltedSmoother
from jaxcdf.inputs.covariates import Covariates
from jaxcdf.inputs.scales import Categorical, Continuous
from jaxcdf.storage.archive import write_archive
from jaxcdf.storage.codec import encode_tree

from .dataset import Dataset, Overview
from .execution import call_core
from .marginals import Marginal
from .methods.base import FitBase


class SavedFit(NamedTuple):
    estimator: str
    bounds: tuple[float, float] | None
    discrete: bool | None
    data: Dataset
    form: Smoother
    rule: Rule
    fit: PyTree
    dependence: Dependence | None
    posterior: fit_posterior.Posterior | None  # unless the rows are saved
    selection: results.Selection | None  # if they are
    summary: str
    horizon: float | None

    def make_pipeline(self) -> Pipeline:
        estimator, rows = as_estimator(self.estimator), self.data.sample
        if isinstance(estimator, Auto):
            estimator = estimator.with_support(self.bounds, self.discrete)
        elif type(estimator) is local_polynomial.LocalPolynomial:
            estimator = local_polynomial.GuardedPolynomial()
        stages = {"fit": self.fit, "dependence": self.dependence, "all_rows": rows}
        stages |= (
            {} if self.selection is None and self.rule.h is None else {"selection": self.selection}
        )
        pipeline = Pipeline(rows, estimator, self.form, self.rule, stages)
        if self.posterior is not None:
            return store_posterior(pipeline, self.posterior)
        return pipeline.replace(sample=call_core(sample.drop_incomplete_rows, rows))


STRUCTURES: dict[str, type] = {
    "SavedFit": SavedFit,
    # The columns, in the user's units.
    "Dataset": Dataset,
    "Covariates": Covariates,
    "Continuous": Continuous,
    "Categorical": Categorical,
    "Overview": Overview,
    "Marginal": Marginal,
    "Sample": sample.Sample,
    "Marks": sample.Marks,
    "Dependence": Dependence,
    # The paper's estimator.
    "Smoother": Smoother,
    "TiltedSmoother": TiltedSmoother,
    "Rule": Rule,
    "Selection": results.Selection,
    "KernelFit": local_polynomial.KernelFit,
    "GuardedKernelFit": local_polynomial.GuardedKernelFit,
    # The default estimator.
    "AutoFit": AutoFit,
    "CensoredFit": follow_up.CensoredFit,
    "SplitFit": missing.SplitFit,
    "Pilot": pilot.Pilot,
    "Support": support.Support,
    "Lattice": support.Lattice,
    "Link": link.Link,
    "LocationScale": location_scale.LocationScale,
    "Shape": residual_distribution.Shape,
    "Cycles": cycles.Cycles,
    "Correction": correction.Correction,
    "Stage": correction.Stage,
    "Grid": grid.Grid,
    "UnivariatePredictor": spline.UnivariatePredictor,
    "Spline": spline.Spline,
    "MultivariatePredictor": surfaces.MultivariatePredictor,
    "Surfaces": surfaces.Surfaces,
    "ColumnEffects": surfaces.ColumnEffects,
    "Columns": columns.Columns,
    "Features": columns.Features,
    "GaussianProcess": gaussian_process.GaussianProcess,
    "Hyperparameters": gaussian_process.Hyperparameters,
    "AdditiveScale": additive_scale.AdditiveScale,
    "Ensemble": boosting.Ensemble,
    "Trees": boosting.Trees,
    # Its band.
    "Posterior": fit_posterior.Posterior,
    "Component": residuals.Component,
    "CurvePosterior": regression.CurvePosterior,
    "SplineBasis": spline_basis.SplineBasis,
    "ProcessBasis": surface_bases.ProcessBasis,
    "AdditiveBasis": surface_bases.AdditiveBasis,
}


def write_fit(fit: FitBase, summary: str, path: str | os.PathLike[str], include_data: bool) -> None:
    data, estimator = fit._data, fit._pipeline.estimator
    if not isinstance(include_data, bool | np.bool_):
        raise ValueError(f"include_data must be True or False; got {include_data!r}")
    if is_custom(estimator):
        raise ValueError(f"The custom estimator {estimator.name!r} is code, so it cannot be saved")
    if include_data:
        data.check_rows("include_data=True")
    elif not isinstance(estimator, Auto):
        raise ValueError(
            f"Estimator {estimator.name!r} is a weighted sum of its rows, so it can be saved only "
            "with include_data=True."
        )
    pipeline = fit._pipeline
    stated = (estimator if isinstance(estimator, Auto) else Auto()).config.support
    saved = SavedFit(
        estimator.name,
        stated.bounds,
        stated.discrete,
        data if include_data else data.drop_rows(),
        pipeline.form,
        pipeline.rule if include_data else Rule(),
        pipeline.stages["fit"] if include_data else pipeline.fitted,
        pipeline.stages.get("dependence"),
        None if include_data else call_core(get_posterior, pipeline),
        pipeline.stages.get("selection") if include_data else None,
        summary,
        fit.horizon,
    )
    tree, arrays = encode_tree(saved, STRUCTURES)
    document = {"release": jaxcdf.__version__, "has_rows": bool(include_data), "contents": tree}
    write_archive(path, document, arrays)
