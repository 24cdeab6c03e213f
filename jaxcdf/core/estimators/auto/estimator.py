"""The default estimator: a pilot, and its correction."""

import dataclasses
import functools
from typing import Any, NoReturn, Self

import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxcdf.core.cross_validation.tuning import Tuning
from jaxcdf.core.dependence.design_effects import MEAN, SIZE
from jaxcdf.core.dependence.signal import find_signal
from jaxcdf.core.estimators.base import Distribution, Estimator, Fitted
from jaxcdf.core.estimators.follow_up import CensoredFit
from jaxcdf.core.numerics.arrays import invert_permutation
from jaxcdf.core.numerics.backend import call_in_numpy, dispatch, xp
from jaxcdf.core.numerics.compilation import jit, jit_methods
from jaxcdf.core.numerics.control_flow import custom_jvp, map_batches, sequential_vmap
from jaxcdf.core.numerics.device import get_device_config
from jaxcdf.core.numerics.types import Point, RowIndices, RowValues
from jaxcdf.core.sample import Sample, drop_incomplete_rows, replace_rows
from jaxcdf.core.smoothing.local_polynomial import Smoother
from jaxcdf.core.validation import check_column_count, count_rows

from .columns import Columns
from .config import DEFAULT_CONFIG, PREADJUSTED_CONFIG, AutoConfig
from .corrected import CorrectedMixture
from .correction import Correction, fit_correction
from .description import describe_fit, get_column_gains
from .imputation import impute_censored
from .missing import SplitFit
from .multivariate import MultivariateDesign
from .pilot import IDENTITY, Pilot
from .pilot_fit import fit_pilot
from .spline import UnivariateDesign
from .support import compute_golden_sequence
from .weights import normalize_weights

MAX_MULTIVARIATE_ROWS = 1_000_000
_ELEMENTS_PER_SCORE = 24


@jit_methods("at")
class AutoFit(Fitted):
    pilot: Pilot
    correction: Correction
    sample_indices: RowIndices  # of the input's rows
    scores: RowValues  # each row's held-out normal score

    def at(self, point: Point, leave_out: Array | None = None) -> Distribution:
        row = None if leave_out is None else xp.asarray(self.sample_indices)[leave_out]
        mixture, stage_mask = self.pilot.at(point, row), self.correction.stages.shrinkage > 0
        if not len(stage_mask):
            return mixture
        values = self.correction.compute_knot_values(point, self.pilot.predictor, row)
        return CorrectedMixture(mixture, values, stage_mask)

    def without_rows(self) -> "AutoFit":
        parts = self.pilot.without_rows(), self.correction.without_rows()
        return AutoFit(*parts, self.sample_indices[:0], self.scores[:0])

    @property
    def broadcasts(self) -> bool:
        return True

    @property
    def is_stepped(self) -> bool:
        return self.pilot.is_stepped

    @property
    def cost(self) -> int:
        return self.pilot.predictor.cost

    @property
    def column_gains(self) -> Array | None:
        return get_column_gains(self.pilot)

    def describe(self) -> dict[str, str]:
        return describe_fit(self.pilot, self.correction)


def _compute_held_out_scores(
    pilot: Pilot, sample: Sample, jittered: RowValues, weight: RowValues
) -> RowValues:
    def compute_score(row: PyTree) -> Array:
        point, index, *responses = row
        return pilot.at(point, index).compute_randomized_score(*responses)

    uniform = compute_golden_sequence(xp.cumsum(weight > 0), weight.dtype)
    rows = sample.x[:1].T, xp.arange(sample.size), sample.y, jittered, uniform
    return xp.nan_to_num(map_batches(compute_score, rows, _ELEMENTS_PER_SCORE))


def _fit(sample: Sample, effects: Array, form: Smoother, config: AutoConfig) -> Fitted:
    weight = normalize_weights(sample, config.weights)
    design = (
        UnivariateDesign.from_sample(sample, config)
        if form.is_univariate
        else MultivariateDesign.from_sample(sample, Columns.from_sample(sample, form), config)
    )
    if sample.marks.time is not None:
        design = design.replace(feature_mask=find_signal(sample).feature_mask)
    if sample.marks.event is not None:
        complete = impute_censored(sample, design, weight, effects)
        # An imputed tail is no evidence for an upper bound.
        support_config = dataclasses.replace(config.support, upper_bounds=())
        config = dataclasses.replace(config, support=support_config)
        return CensoredFit.from_sample(_fit(complete, effects, form, config), sample, form.periods)
    cycle_column = next((k for k in form.continuous_columns if not form.circular_mask[k]), None)
    pilot, y = fit_pilot(sample, design, weight, effects, cycle_column)
    scores = _compute_held_out_scores(pilot, sample, y, weight)
    effect = pilot.location_scales.design_effects[IDENTITY].max()
    rows = scores, weight, effect, config.correction
    correction, scores = fit_correction(design.positions, form, *rows)
    return AutoFit(pilot, correction.drop_unused_stages(), invert_permutation(sample.row), scores)


def _reject_derivative(*_: PyTree) -> NoReturn:
    raise ValueError(
        'The estimators "auto" and "preadjusted" and the calibrated band have derivatives in at, t '
        'and q, but none in the data. Use "local_polynomial" and its own bands for those.'
    )


@jit("config")
def _fit_staged(sample: Sample, effects: Array, **static: Any) -> Fitted:
    # Under `vmap` no branch is skipped, which costs a CPU more than one sample at a time does.
    fit = sequential_vmap(functools.partial(_fit, **static))
    return custom_jvp(_reject_derivative)(fit)(sample, effects)


def _fit_concrete(sample: Sample, effects: Array, **static: Any) -> Fitted:
    if sample.x.size > get_device_config().max_numpy_elements:
        return _fit_staged(sample, effects, **static)
    return call_in_numpy(functools.partial(_fit, **static), sample, effects, dtype=sample.y.dtype)


@dataclasses.dataclass(frozen=True)
class Auto(Estimator):
    """It chooses its own smoothness, and needs no bandwidth."""

    config: AutoConfig = DEFAULT_CONFIG

    name = "auto"
    version = 4
    most_columns = 200
    takes_events = True
    takes_missing = True

    def fit(self, sample: Sample, tuning: Tuning) -> Fitted:
        form = Smoother(kinds=tuning.form.kinds, periods=tuning.form.periods)
        effects = sample.cast([1, 1])
        self.check(count_rows(sample), form.kinds)
        if tuning.dependence is not None:
            effects = tuning.dependence.local_effects.max(axis=0)[np.array([MEAN, SIZE])]
        fit = dispatch(staged=_fit_staged, concrete=_fit_concrete)
        fit = functools.partial(fit, effects=sample.cast(effects), config=self.config)
        if not form.is_univariate or sample.marks.missing is None:
            return fit(sample, form=form)
        indicator, marks = sample.cast(sample.marks.missing.T), sample.marks._replace(missing=None)
        by_presence = fit(
            replace_rows(sample, x=indicator, marks=marks), form=Smoother(kinds=("unordered",))
        )
        return SplitFit(fit(drop_incomplete_rows(sample), form=form), by_presence)

    def with_support(self, bounds: tuple[float, float] | None, discrete: bool | None) -> Self:
        support = dataclasses.replace(self.config.support, bounds=bounds, discrete=discrete)
        return dataclasses.replace(self, config=dataclasses.replace(self.config, support=support))

    def check(self, rows: int, kinds: tuple[str, ...]) -> None:
        check_column_count(len(kinds), self.most_columns)
        if kinds != ("continuous",) and rows > MAX_MULTIVARIATE_ROWS:
            raise ValueError(
                f"With several covariates, estimator {self.name!r} is limited to "
                f"{MAX_MULTIVARIATE_ROWS:,} rows; got {rows:,}. Fit a subsample."
            )


@dataclasses.dataclass(frozen=True)
class Preadjusted(Auto):
    """The same without the unadjusted component."""

    config: AutoConfig = PREADJUSTED_CONFIG

    name = "preadjusted"
