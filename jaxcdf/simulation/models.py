"""The built-in models: the paper's, and others that each stress one assumption."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln, ndtr, ndtri

from .model import IMMUTABLE_MODELS, Model, Noise

TRIANGULAR = Noise(
    lambda e: 0.5 + jnp.sign(e) * (1 - jnp.maximum(1 - jnp.abs(e), 0) ** 2) / 2,
    lambda q: jnp.sign(q - 0.5) * (1 - jnp.sqrt(2 * jnp.minimum(q, 1 - q))),
)
EXPONENTIAL = Noise(lambda e: -jnp.expm1(-jnp.maximum(e, 0)), lambda q: -jnp.log1p(-q), 1.0)


def _make_lognormal(sigma: float) -> Noise:
    return Noise(
        lambda e: ndtr(jnp.log(jnp.maximum(e, 0)) / sigma),
        lambda q: jnp.exp(sigma * ndtri(q)),
        math.exp(sigma**2 / 2),
    )


def _invert_cdf(cdf: Callable[[Array], Array], q: Array, bound: float) -> Array:
    def halve(step: Array, t: Array) -> Array:
        return t + jnp.where(cdf(t) < q, 1, -1) * bound * 0.5 ** (step + 1.0).astype(t.dtype)

    return lax.fori_loop(0, 55, halve, jnp.zeros_like(q))


def _student3_in_angle(angle: Array) -> Array:
    return 0.5 + (angle + jnp.sin(2 * angle) / 2) / jnp.pi


STUDENT3 = Noise(
    lambda e: _student3_in_angle(jnp.arctan(e / math.sqrt(3))),
    lambda q: math.sqrt(3) * jnp.tan(_invert_cdf(_student3_in_angle, q, math.pi / 2)),
)


def draw_uniform_x(key: Array, n: int) -> Array:
    return jax.random.uniform(key, (n,), minval=-1, maxval=1)


def _draw_with_gap(key: Array, n: int) -> Array:
    x = draw_uniform_x(key, n)
    return 0.75 * x + 0.25 * jnp.sign(x)


def _make_points(low: float, high: float, count: int = 9) -> tuple[float, ...]:
    return tuple(np.linspace(low, high, count).round(12).tolist())


DEFAULT_X = _make_points(-0.8, 0.8)


def _make_bimodal_model() -> Model:
    def half_gap(x: Array) -> Array:
        return 1 + 0.5 * x

    def cdf(x: Array, t: Array) -> Array:
        return 0.6 * ndtr((t + half_gap(x)) / 0.3) + 0.4 * ndtr((t - half_gap(x)) / 0.3)

    def sample(key: Array, n: int) -> tuple[Array, Array]:
        keys = jax.random.split(key, 3)
        x, upper = draw_uniform_x(keys[0], n), jax.random.bernoulli(keys[1], 0.4, (n,))
        return x, jnp.where(upper, 1, -1) * half_gap(x) + 0.3 * jax.random.normal(keys[2], (n,))

    return Model(
        "bimodal",
        sample,
        cdf,
        lambda x, q: _invert_cdf(lambda t: cdf(x, t), q, 8.0),
        lambda x: -0.2 * half_gap(x),
        x=DEFAULT_X,
    )


def _make_modes_model() -> Model:
    """Two modes that stay put while their shares move."""

    def cdf(x: Array, t: Array) -> Array:
        upper = jax.nn.sigmoid(2.5 * x)
        return (1 - upper) * ndtr((t + 1.5) / 0.4) + upper * ndtr((t - 1.5) / 0.4)

    return Model.from_quantile(
        "modes",
        draw_uniform_x,
        lambda x, q: _invert_cdf(lambda t: cdf(x, t), q, 8.0),
        cdf=cdf,
        mean=lambda x: 3 * jax.nn.sigmoid(2.5 * x) - 1.5,
        x=DEFAULT_X,
    )


def _make_count_model(name: str, masses: Callable[[Array], Array]) -> Model:
    """Y on 0, 1, 2, ... with the given probabilities."""

    def values(x: Array) -> Array:
        return jnp.arange(len(masses(x)), dtype=x.dtype)

    return Model.from_quantile(
        name,
        draw_uniform_x,
        lambda x, q: (jnp.cumsum(masses(x))[:-1] < q[:, None]).sum(axis=1).astype(q.dtype),
        cdf=lambda x, t: ((values(x) <= t[:, None]) * masses(x)).sum(axis=1),
        mean=lambda x: (values(x) * masses(x)).sum(),
        x=DEFAULT_X,
    )


def _compute_poisson_masses(x: Array) -> Array:
    k = jnp.arange(40.0)  # the mass beyond is below 1e-16
    return jnp.exp(k * (1 + x) - jnp.exp(1 + x) - gammaln(k + 1))


def _make_plane_model(
    name: str,
    design: Callable[[Array, int], Array],
    location: Callable[[Array], Array | float],
    scale: Callable[[Array], Array | float],
    noise: Noise | None,
) -> Model:
    grid = tuple((a, b) for a in (-0.6, 0.0, 0.6) for b in (-0.6, 0.0, 0.6))
    return Model.location_scale(name, design, location, scale, noise, x=grid)


def _draw_correlated_normals(key: Array, n: int) -> Array:
    z = 0.6 * jax.random.normal(key, (n, 2))
    return z.at[:, 1].set(0.4 * z[:, 0] + math.sqrt(0.84) * z[:, 1])


_IID_MODELS = (
    Model.location_scale(
        "sine",
        lambda key, n: TRIANGULAR.quantile(jax.random.uniform(key, (n,))),
        lambda x: 2 * jnp.sin(jnp.pi * x),
        noise=TRIANGULAR,
        density=lambda x: jnp.maximum(1 - jnp.abs(x), 0),
        x=_make_points(-0.7, 0.7),
    ),
    Model.location_scale(
        "heteroscedastic",
        draw_uniform_x,
        lambda x: jnp.sin(2 * x),
        lambda x: 0.2 + 0.3 * (1 + x) ** 2,
        x=DEFAULT_X,
    ),
    Model.location_scale(
        "skewed",
        draw_uniform_x,
        lambda x: x * x,
        lambda x: 0.75 + 0.25 * x,
        EXPONENTIAL,
        x=DEFAULT_X,
    ),
    Model.location_scale(
        "heavy_tailed",
        lambda key, n: 0.5 * jax.random.normal(key, (n,)),
        lambda x: jnp.cos(2 * x) + x,
        lambda x: 0.4,
        STUDENT3,
        x=DEFAULT_X,
    ),
    _make_bimodal_model(),
    _make_count_model("poisson", _compute_poisson_masses),
    _make_count_model("binary", lambda x: jax.nn.sigmoid(jnp.array([-1, 1]) * (2.5 * x - 1))),
    Model.location_scale("independent", draw_uniform_x, lambda x: 0.0, x=DEFAULT_X),
    Model.location_scale(
        "tied_x",
        lambda key, n: jnp.floor(jax.random.uniform(key, (n,)) * 9) / 4 - 1,
        lambda x: jnp.sin(2.5 * x),
        lambda x: 0.5,
        x=_make_points(-1, 1),
    ),
    Model.location_scale(
        "boundary", draw_uniform_x, lambda x: jnp.exp(1.2 * x), lambda x: 0.4, x=_make_points(-1, 1)
    ),
    Model.location_scale(
        "income",
        lambda key, n: jnp.exp(0.6 * jax.random.normal(key, (n,))),
        lambda x: jnp.log(x),
        lambda x: 0.3 * jnp.sqrt(x),
        _make_lognormal(0.75),
        x=_make_points(0.4, 2.6),
    ),
    Model.location_scale(
        "bump", draw_uniform_x, lambda x: x + 1.5 * jnp.exp(-8 * x * x), lambda x: 0.4, x=DEFAULT_X
    ),
    Model.location_scale(
        "wiggly",
        draw_uniform_x,
        lambda x: jnp.sin(2 * jnp.pi * x),
        lambda x: 0.25,
        x=_make_points(-0.75, 0.85),
    ),
    Model.location_scale("steep", draw_uniform_x, lambda x: 5 * x * x, lambda x: 0.1, x=DEFAULT_X),
    Model.location_scale(
        "sparse",
        lambda key, n: jax.random.exponential(key, (n,)),
        lambda x: jnp.sin(3 * x),
        lambda x: 0.3,
        x=_make_points(0, 4),
    ),
    Model.location_scale(
        "weak_signal", draw_uniform_x, lambda x: 0.3 * jnp.sin(5 * x), x=_make_points(-0.95, 0.95)
    ),
    Model.location_scale(
        "lognormal", draw_uniform_x, lambda x: x, noise=_make_lognormal(1.0), x=_make_points(-1, 1)
    ),
    Model.location_scale(
        "gap", _draw_with_gap, lambda x: jnp.sin(3 * x), lambda x: 0.4, x=DEFAULT_X
    ),
    Model.location_scale(
        "kink", draw_uniform_x, lambda x: 2 * jnp.abs(x), lambda x: 0.5, x=DEFAULT_X
    ),
    Model.from_quantile(
        "censored",
        draw_uniform_x,
        lambda x, q: jnp.maximum(x + 0.7 * ndtri(q), 0),
        cdf=lambda x, t: jnp.where(t >= 0, ndtr((t - x) / 0.7), 0),
        mean=lambda x: x * ndtr(x / 0.7) + 0.7 * jax.scipy.stats.norm.pdf(x / 0.7),
        x=DEFAULT_X,
    ),
    Model.from_quantile(
        "changing_shape",
        draw_uniform_x,
        lambda x, q: (-jnp.log1p(-q)) ** (1 / (2.5 + 1.5 * x)),
        cdf=lambda x, t: -jnp.expm1(-(jnp.maximum(t, 0) ** (2.5 + 1.5 * x))),
        mean=lambda x: jnp.exp(gammaln(1 + 1 / (2.5 + 1.5 * x))),
        x=DEFAULT_X,
    ),
    Model.location_scale(
        "sigmoid",
        draw_uniform_x,
        lambda x: jnp.tanh(4 * x),
        lambda x: 1 + 0.4 * x,
        Noise(lambda e: jnp.clip(e + 0.5, 0, 1), lambda q: q - 0.5),
        x=_make_points(-0.9, 0.9),
    ),
    Model.location_scale(
        "growth",
        lambda key, n: jax.random.uniform(key, (n,)) ** 1.5,
        lambda x: 3 * jnp.sqrt(x + 0.05),
        lambda x: 0.15 + 0.3 * x,
        x=_make_points(0.02, 0.98),
    ),
    Model.location_scale(
        "height",
        lambda key, n: 10 + 8 * draw_uniform_x(key, n),
        lambda x: 55 + 27 * jnp.sqrt(x),
        lambda x: 2 + 0.3 * x,
        x=_make_points(3, 17),
    ),
    Model.location_scale(
        "engel",
        lambda key, n: jnp.exp(6.8 + 0.43 * jax.random.normal(key, (n,))),
        lambda x: 0.0,
        lambda x: 1.75 * x**0.856,
        _make_lognormal(0.14),
        x=_make_points(450, 1800),
    ),
    Model.location_scale(
        "heavy", draw_uniform_x, lambda x: jnp.cos(2 * x) + x, lambda x: 0.4, STUDENT3, x=DEFAULT_X
    ),
    _make_modes_model(),
    Model.location_scale(
        "jump",
        draw_uniform_x,
        lambda x: x / 2 + (x > 0.13),
        lambda x: 0.5,
        x=_make_points(-0.25, 0.55),
    ),
    Model.location_scale(
        "spike",
        draw_uniform_x,
        lambda x: 1.5 * jnp.exp(-((x / 0.08) ** 2)),
        lambda x: 0.5,
        x=_make_points(-0.32, 0.32),
    ),
    Model.location_scale(
        "long_tailed_x",
        lambda key, n: jnp.exp(1.5 * jax.random.normal(key, (n,))),
        jnp.log,
        lambda x: 0.5,
        x=(0.1, 0.2, 0.35, 0.6, 1.0, 1.7, 3.0, 6.0, 11.0),
    ),
    _make_plane_model(
        "plane_additive",
        lambda key, n: jax.random.uniform(key, (n, 2), minval=-1, maxval=1),
        lambda x: jnp.sin(2 * x[0]) + x[1] ** 2,
        lambda x: 0.5,
        None,
    ),
    _make_plane_model(
        "plane_interaction",
        _draw_correlated_normals,
        lambda x: x[0] * x[1] + x[0],
        lambda x: 0.6 * jnp.exp(0.3 * x[1]),
        EXPONENTIAL,
    ),
    Model.location_scale(
        "hinge",
        lambda key, n: 0.5 * jax.random.normal(key, (n,)),
        lambda x: 3 * jnp.maximum(x - 0.2, 0) - x / 2,
        lambda x: 0.4 * jnp.exp(0.2 * x),
        x=_make_points(-0.6, 1.0),
    ),
    Model.location_scale(
        "threshold",
        draw_uniform_x,
        lambda x: x * x - 0.8 * (x > -0.31),
        lambda x: 0.5,
        EXPONENTIAL,
        x=_make_points(-0.7, 0.1),
    ),
)
MODELS = {model.name: model for model in _IID_MODELS}


Draw = Callable[[Array, int], Array]  # (key, n) -> a value for each row


def _compute_location(x: Array) -> Array:
    return jnp.sin(2 * x)


def _compute_scale(x: Array) -> Array:
    return 0.6 + 0.2 * x


def _make_dependent_model(name: str, design: Draw, noise: Draw, **marks: Any) -> Model:
    """`noise` draws standard normal values, which may depend on each other."""

    def sample(key: Array, n: int) -> tuple[Array, Array]:
        x = design(key, n)
        return x, _compute_location(x) + _compute_scale(x) * noise(jax.random.fold_in(key, 1), n)

    truth = Model.location_scale(name, design, _compute_location, _compute_scale, x=DEFAULT_X)
    return dataclasses.replace(truth, sample=sample, **marks)


def make_clustered_model(name: str, clusters: int, correlation: float, x_varies: bool) -> Model:
    """Clusters of unequal sizes, the largest with some four times the rows of the smallest."""

    def labels(_: Array, n: int) -> Array:
        position = (jnp.arange(n) + 0.5) / n
        return (clusters * jnp.log1p(3 * position) / math.log(4)).astype(int)

    def design(key: Array, n: int) -> Array:
        return draw_uniform_x(key, n) if x_varies else draw_uniform_x(key, clusters)[labels(key, n)]

    def noise(key: Array, n: int) -> Array:
        shared, individual = jnp.split(jax.random.normal(key, (clusters + n,)), [clusters])
        return (
            math.sqrt(correlation) * shared[labels(key, n)]
            + math.sqrt(1 - correlation) * individual
        )

    return _make_dependent_model(name, design, noise, cluster=labels)


def _draw_time(_: Array, n: int) -> Array:
    return jnp.linspace(-1, 1, n)


def _draw_autoregressive(key: Array, n: int, coefficient: float) -> Array:
    def step(last: Array, shock: Array) -> tuple[Array, Array]:
        value = coefficient * last + math.sqrt(1 - coefficient**2) * shock
        return value, value

    shocks = jax.random.normal(key, (n + 1,))
    return lax.scan(step, shocks[0], shocks[1:])[1]


def make_autoregressive_model(name: str, coefficient: float) -> Model:
    return _make_dependent_model(
        name, _draw_time, lambda key, n: _draw_autoregressive(key, n, coefficient), serial=True
    )


def make_moving_average_model(name: str, shocks: int) -> Model:
    def noise(key: Array, n: int) -> Array:
        values = jax.random.normal(key, (n + shocks - 1,))
        return jnp.convolve(values, jnp.full(shocks, shocks**-0.5), "valid", precision="highest")

    return _make_dependent_model(name, _draw_time, noise, serial=True)


def _make_lagged_model() -> Model:
    """x is the value before y."""

    def sample(key: Array, n: int) -> tuple[Array, Array]:
        series = 0.6 * _draw_autoregressive(key, n + 1, 0.8)
        return series[:-1], series[1:]

    truth = Model.location_scale("yesterday", draw_uniform_x, lambda x: 0.8 * x, lambda x: 0.36)
    return dataclasses.replace(truth, sample=sample, serial=True, x=DEFAULT_X)


def make_survival_model(name: str, rate: float) -> Model:
    """Weibull times of a shape that changes with x, censored at a rate that grows with x."""

    def shape(x: Array) -> Array:
        return 1.6 + 0.3 * x

    def scale(x: Array) -> Array:
        return jnp.exp(-0.5 * _compute_location(x))

    def cdf(x: Array, t: Array) -> Array:
        return EXPONENTIAL.cdf((jnp.maximum(t, 0) / scale(x)) ** shape(x))

    def area(x: Array) -> Array:
        return 1 - cdf(x, (jnp.arange(2000) + 0.5) / 2000).mean()

    return Model.from_quantile(
        name,
        draw_uniform_x,
        lambda x, q: scale(x) * EXPONENTIAL.quantile(q) ** (1 / shape(x)),
        cdf=cdf,
        mean=area,
        x=DEFAULT_X,
        censoring=lambda key, x: jax.random.exponential(key, x.shape) / rate / jnp.exp(0.6 * x),
        horizon=1.0,
    )


_MARKED_MODELS = (
    make_clustered_model("clustered", 50, 0.2, x_varies=False),
    make_clustered_model("panel", 50, 0.6, x_varies=True),
    make_autoregressive_model("autoregressive", 0.7),
    make_moving_average_model("moving_average", 5),
    _make_lagged_model(),
    make_survival_model("survival", 0.42),
)
MARKED_MODELS = {model.name: model for model in _MARKED_MODELS}
BUILT_IN = MODELS | MARKED_MODELS
IMMUTABLE_MODELS.update(BUILT_IN.values())
