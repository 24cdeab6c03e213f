"""The paper's estimator and its variants: at each point, one vector of weights on the responses."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcdf.core.censoring import CENSORING, compute_product_limit
from jaxcdf.core.cross_validation.tuning import Tuning
from jaxcdf.core.numerics.arrays import (
    blocked_cumsum,
    invert_permutation,
    pad_edge,
    round_up_size,
    safe_divide,
    searchsorted,
    take,
)
from jaxcdf.core.numerics.backend import device_get, special
from jaxcdf.core.numerics.compilation import jit_methods
from jaxcdf.core.numerics.types import Point, Points, RowMask, RowValues
from jaxcdf.core.sample import Sample, make_sample
from jaxcdf.core.smoothing.local_polynomial import (
    WINDOW_MARGIN,
    LocalFit,
    Regression,
    Smoother,
    TiltedSmoother,
    Window,
    compute_kernel_mass,
    fit_locally,
    make_window,
)
from jaxcdf.core.smoothing.step_function import StepFunction

from .base import QUERY_METHODS, Distribution, Estimator, Fitted
from .follow_up import CensoredDistribution


@dataclasses.dataclass(frozen=True)
class LocalPolynomialConfig:
    # `fit` lowers the degree where the norm of the weights, which is the mean's standard error
    # over that of one row, exceeds this.
    max_weight_norm: float = 1.25
    min_extrapolation_rows: int = 10  # with this many, a query outside the data keeps the degree
    # `near` subsets the rows only for larger jobs, since a new shape must be compiled.
    min_subset_pairs: int = 2**24
    min_subset_rows: int = 4096


LOCAL_POLYNOMIAL = LocalPolynomialConfig()


def compute_weighted_mean(sample: Sample, weights: RowValues, total: float = 1) -> Array:
    """Return Σ w y for weights that sum to `total`, with no rounding error from an offset in y."""
    median = sample.get_order_statistic(sample.n // 2)
    return total * median + (weights * (sample.y - median)).sum()


@jit_methods(*QUERY_METHODS)
class StepDistribution(Distribution):
    steps: StepFunction
    local_fit: LocalFit
    weighted_mean: Array

    def exists(self) -> Array:
        return self.local_fit.is_nonempty

    def raw(self, t: Array) -> Array:
        return self.steps.raw_cdf(searchsorted(self.steps.support, t))

    def cdf(self, t: Array) -> Array:
        return self.steps.cdf(searchsorted(self.steps.support, t))

    def raw_sf(self, t: Array) -> Array:
        return self.steps.raw_sf(searchsorted(self.steps.support, t))

    def sf(self, t: Array) -> Array:
        return self.steps.sf(searchsorted(self.steps.support, t))

    def quantile(self, q: Array) -> Array:
        return self.steps.quantile(q)

    def mean(self) -> Array:
        return self.weighted_mean

    def atoms(self) -> tuple[Array, Array]:
        return self.steps.compute_atoms()

    def raw_atoms(self) -> tuple[Array, Array]:
        return self.steps.support, self.steps.masses

    def z_score(self, y: Array) -> Array:
        """Return the normal quantile of the mid-distribution value, at the window's resolution."""
        mid_cdf = (self.cdf(y) + self.steps.cdf(searchsorted(self.steps.support, y, "left"))) / 2
        effective_size = safe_divide(1, jnp.square(self.local_fit.weights).sum())
        min_tail = 0.5 / (jnp.maximum(effective_size, 1) + 1)
        return special.ndtri(jnp.clip(mid_cdf, min_tail, 1 - min_tail))


def _make_beran_distribution(sample: Sample, fit: LocalFit, event: RowMask) -> Distribution:
    """Return the product-limit estimate, with the surviving mass at a value past every row."""
    y, (survival, last) = sample.y, compute_product_limit(1 - blocked_cumsum(fit.weights), event)
    steps = StepFunction(
        jnp.append(y, y[-1] + 1e3 * (abs(y[-1]) + abs(y[0])) + 1),
        -jnp.diff(survival, prepend=1, append=0),
        jnp.append(1 - survival, 1),
        jnp.append(sample.tie_end == jnp.arange(sample.size), True),
    )
    is_incomplete = fit.is_nonempty & (take(survival, last) > CENSORING.negligible_survival)
    end = jnp.where(is_incomplete, take(y, last), sample.y_range[1])
    return CensoredDistribution(StepDistribution(steps, fit, jnp.full_like(end, jnp.nan)), end)


@jit_methods("at")
class KernelFit(Fitted):
    sample: Sample
    smoother: Smoother

    def fit_locally(self, point: Point, leave_out: Array | None = None) -> LocalFit:
        return fit_locally(self.sample, self.smoother, point, leave_out)

    def at(self, point: Point, leave_out: Array | None = None) -> Distribution:
        sample, fit = self.sample, self.fit_locally(point, leave_out)
        if sample.marks.event is not None:
            return _make_beran_distribution(sample, fit, sample.marks.event)
        steps = StepFunction.from_weights(sample, fit.weights)
        return StepDistribution(steps, fit, compute_weighted_mean(sample, fit.weights))

    def near(self, points: Points) -> "KernelFit":
        """Keep only the rows in the points' windows, if that halves the work of a large query."""
        sample, smoother = self.sample, self.smoother
        is_simple = smoother.is_univariate and smoother.neighbours is None and sample.marks.is_iid
        is_large = len(points) * sample.size > LOCAL_POLYNOMIAL.min_subset_pairs
        if not (is_simple and smoother.kernel.is_compact and is_large):
            return self
        sample, radius = device_get(sample), WINDOW_MARGIN * float(smoother.h[0])
        low, high = np.searchsorted(sample.sorted_x, [points.min() - radius, points.max() + radius])
        size = round_up_size(int(high - low) + 3, 1, LOCAL_POLYNOMIAL.min_subset_rows)
        if 2 * size > sample.size or not np.isfinite(radius + points.sum()):
            return self
        last = sample.n - 1  # the first and the last row preserve the range of x
        rows = np.asarray(sample.x_order)[np.r_[0, max(low, 1) : min(high + 1, last), last]]
        weight, rows = np.pad(sample.weight[rows], (0, size - len(rows))), pad_edge(rows, size)
        subset = make_sample(sample.x[:, rows], sample.y[rows], weight)
        return self.replace(sample=subset._replace(row=sample.row[rows[subset.row]]))

    def slope(self, point: Point) -> Point:
        """Return the local polynomial's derivative."""
        window = make_window(self.sample, self.smoother, point)
        regression = Regression.from_window(window, max(self.smoother.degree, 1))
        slopes, origin = jnp.zeros_like(point), regression.origin
        for axis, column in enumerate(self.smoother.continuous_columns):
            direction = [jnp.full_like(u, k == axis) for k, u in enumerate(origin)]
            fit = regression.fit(jax.jvp(regression.evaluate_basis, [origin], [direction])[1])
            slope = compute_weighted_mean(self.sample, fit.weights, total=0) / window.h[column]
            is_identified = jnp.abs((fit.weights * window.u[axis]).sum() - 1) < 1e-3
            is_identified |= fit.is_nonempty & jnp.isinf(window.h[column])
            slopes = slopes.at[column].set(jnp.where(is_identified, slope, jnp.nan))
        return slopes

    def weights(self, point: Point) -> RowValues:
        """Return the weights of the rows, in the order of the input."""
        fit, order = self.fit_locally(point), invert_permutation(self.sample.row)
        return jnp.where(fit.is_nonempty, take(fit.weights, order), jnp.nan)

    def design_density(self, point: Point) -> Array:
        """Return the kernel estimate of the density of the continuous covariates."""
        mass, h = compute_kernel_mass(self.sample, self.smoother, point)
        volume = h[jnp.array(self.smoother.continuous_columns)].prod()
        return mass / self.sample.weight.sum() / volume

    def window_rows(self, point: Point) -> Array:
        return (make_window(self.sample, self.smoother, point).kernel > 0).sum()

    def describe(self) -> dict[str, str]:
        return {"estimator": self.smoother.describe()}

    @property
    def is_stepped(self) -> bool:
        return True

    @property
    def cost(self) -> int:
        return self.sample.size * max(1, self.smoother.term_count // 3)


class GuardedKernelFit(KernelFit):
    """Lowers the degree where a polynomial through a few nearly tied rows would extrapolate."""

    def _is_stable(self, fit: LocalFit, window: Window, point: Point) -> Array:
        size = safe_divide(jnp.square(window.kernel.sum()), jnp.square(window.kernel).sum())
        is_outside = (point < self.sample.x.min(axis=1)) | (point > self.sample.x.max(axis=1))
        is_requested = (is_outside & ~self.smoother.circular_mask).any() & (
            size >= LOCAL_POLYNOMIAL.min_extrapolation_rows
        )
        return (jnp.square(fit.weights).sum() <= LOCAL_POLYNOMIAL.max_weight_norm**2) | is_requested

    def fit_locally(self, point: Point, leave_out: Array | None = None) -> LocalFit:
        window = make_window(self.sample, self.smoother, point, leave_out)
        selected = Regression.from_window(window, 0).fit()
        for degree in range(1, self.smoother.degree + 1):
            fit = Regression.from_window(window, degree).fit()
            weights = jnp.where(self._is_stable(fit, window, point), fit.weights, selected.weights)
            selected = fit._replace(weights=weights)
        return selected

    def slope(self, point: Point) -> Point:
        window = make_window(self.sample, self.smoother, point)
        fit = Regression.from_window(window, max(self.smoother.degree, 1)).fit()
        return jnp.where(self._is_stable(fit, window, point), super().slope(point), jnp.nan)


class LocalPolynomial(Estimator):
    """Equation (2) of the paper, of any degree up to two."""

    name = "local_polynomial"
    takes_events = True

    def fit(self, sample: Sample, tuning: Tuning) -> Fitted:
        return KernelFit(sample, tuning.smoother)


class GuardedPolynomial(LocalPolynomial):
    """The paper's estimator as `jaxcdf.fit` uses it."""

    def fit(self, sample: Sample, tuning: Tuning) -> Fitted:
        return GuardedKernelFit(sample, tuning.smoother)


class AdjustedNW(LocalPolynomial):
    """Hall, Wolff and Yao (1999): positive weights, with the bias of a local linear fit."""

    name = "adjusted_nw"

    def form(self, smoother: Smoother) -> Smoother:
        return TiltedSmoother(
            None, smoother.neighbours, 0, smoother.kernel, smoother.kinds, periods=smoother.periods
        )
