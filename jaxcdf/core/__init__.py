"""Pure JAX estimators. They compose with `jit`, `vmap` and `grad`, and follow their input's dtype.

Data, bandwidths, grids, levels and keys may be traced. The kernel, the degree and sizes are static.
`fit` returns a pytree that answers any number of queries; the other functions fit on every call.
Unlike `jaxcdf.fit`, these functions use the paper's estimator unless told otherwise.
"""

from .api.bands import (
    calibrated_band,
    certainty_band,
    compute_band,
    envelope_band,
    half_width,
    sigma_f,
)
from .api.bandwidths import cv_score, refine_bandwidth, select_bandwidth
from .api.estimates import (
    cdf,
    crps,
    density,
    design_density,
    draw,
    mean,
    pinball,
    pit,
    quantile,
    sf,
    slope,
    weights,
)
from .api.inference import (
    SignificanceResult,
    compute_cramer_von_mises,
    estimate_contrast,
    test_hypothesis,
)
from .api.model import ConditionalDistribution, Options, fit
from .bands.base import BandMethod, Request, Target
from .bands.paper import Certainty, Envelope
from .bands.posterior.method import Calibrated
from .cross_validation.tuning import Tuning
from .estimators.base import Distribution, Estimator, Fitted
from .inference.contrast import Contrast
from .inference.family import Family
from .pipeline import Pipeline
from .results import Edges, Selection, Status
from .sample import Marks, Sample
from .smoothing.kernels import KERNELS, Kernel, as_kernel
from .smoothing.local_polynomial import Smoother

__all__ = [
    "KERNELS",
    "BandMethod",
    "Calibrated",
    "Certainty",
    "ConditionalDistribution",
    "Contrast",
    "Distribution",
    "Edges",
    "Envelope",
    "Estimator",
    "Family",
    "Fitted",
    "Kernel",
    "Marks",
    "Options",
    "Pipeline",
    "Request",
    "Sample",
    "Selection",
    "SignificanceResult",
    "Smoother",
    "Status",
    "Target",
    "Tuning",
    "as_kernel",
    "calibrated_band",
    "cdf",
    "certainty_band",
    "compute_band",
    "compute_cramer_von_mises",
    "crps",
    "cv_score",
    "density",
    "design_density",
    "draw",
    "envelope_band",
    "estimate_contrast",
    "fit",
    "half_width",
    "mean",
    "pinball",
    "pit",
    "quantile",
    "refine_bandwidth",
    "select_bandwidth",
    "sf",
    "sigma_f",
    "slope",
    "test_hypothesis",
    "weights",
]
