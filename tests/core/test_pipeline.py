"""One pipeline serves every interface, and takes estimators and bands from outside."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from custom_methods import Margin, Normal
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxcdf
from jaxcdf import core
from jaxcdf.core.sample import Marks, make_sample
from jaxcdf.simulation import MODELS
from jaxcdf.simulation.replicate import make_replicate_key

RNG = np.random.default_rng(0)
X = RNG.uniform(1000, 3000, 64)
Y = 40 + 0.02 * X + 5 * RNG.normal(size=64)
AT, Q = np.array([2500.0, 1400.0, 2000.0]), np.array([0.1, 0.5])


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("estimator", "method"),
    [
        ("local_polynomial", "certainty"),
        ("adjusted_nw", "certainty"),
        ("preadjusted", "calibrated"),
    ],
)
def test_core_front_end_and_runner_agree(estimator, method):
    model, at, form = MODELS["sine"], np.array([0.0, 0.4]), {"estimator": estimator}
    x, y = model.numpy_sample(jax.random.split(make_replicate_key(np.uint32(0), 64, 0))[0], 64)
    fit = jaxcdf.fit(x, y, bandwidth=0.45, **form)
    band = fit.mean_band(at, method=method)
    in_core = getattr(core, f"{method}_band")(x, y, 0.45, at, **form)
    assert_allclose([band.estimate, band.lower, band.upper], in_core.curves, atol=1e-9)
    config = {"model": "sine", "n": 64, "replicates": 1, "x": at, "targets": ["mean"]}
    table = jaxcdf.simulate(
        config, bandwidth=0.45, bands=[{"method": method}], quiet=True, **form
    ).coverage
    assert_allclose(table.ise[:2], (band.estimate - 2 * np.sin(np.pi * at)) ** 2, rtol=1e-6)
    assert_allclose(table.width[2], np.mean(band.upper - band.lower), rtol=1e-6)


def test_marks_follow_their_rows_through_sorting():
    sample = make_sample(X[None], Y, np.ones(64), Marks(cluster=X + Y, event=Y > 80))
    assert_array_equal(sample.marks.cluster, sample.x[0] + sample.y)
    assert_array_equal(sample.marks.event, sample.y > 80)


class Line(core.Fitted):
    coefficients: jax.Array
    spread: jax.Array

    def at(self, point, leave_out=None):
        return Normal(jnp.polyval(self.coefficients, point[0]), self.spread)


class LeastSquares(core.Estimator):
    name = "least squares"

    def fit(self, sample, tuning):
        line = jnp.polyfit(sample.x[0], sample.y, 1, w=jnp.sqrt(sample.weight))
        squares = jnp.square(sample.y - jnp.polyval(line, sample.x[0]))
        return Line(line, jnp.sqrt(jnp.average(squares, weights=sample.weight)))


def test_toy_estimator_works_through_fit():
    fit, line = jaxcdf.fit(X, Y, estimator=LeastSquares()), np.polyfit(X, Y, 1)
    spread = np.std(Y - np.polyval(line, X))
    distribution, z = stats.norm(np.polyval(line, 2000), spread), np.array([-1.0, 0.3])
    t = distribution.mean() + spread * z
    assert_allclose(fit.quantile(2000, Q), distribution.ppf(Q))
    assert_allclose(fit.cdf(2000, t), distribution.cdf(t))
    assert_allclose(fit.density(2000, t), distribution.pdf(t))
    assert_allclose(fit.slope(AT), line[0])
    assert_allclose(fit.z_score([2000, 2000], t), z)
    crps = z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5
    assert_allclose(fit.crps([2000, 2000], t), spread * crps, rtol=1e-4)
    assert "least squares" in fit.summary() and "bandwidth" not in fit.summary()
    assert_allclose(fit.mean_band(AT).estimate, np.polyval(line, AT))


@pytest.fixture(scope="module")
def fit():
    return jaxcdf.fit(X, Y, bandwidth=500)


def test_toy_band_works_through_fit(fit):
    band = fit.cdf_band(AT, [70, 80], method=Margin(0.25))
    assert_allclose(band.upper, fit.cdf(AT, [70, 80]) + 0.25)
    assert band.plot().figure.get_suptitle() == "margin band, no confidence level"
    with pytest.raises(ValueError, match="level does not apply to method='margin'"):
        fit.cdf_band(method=Margin(), level=0.9)


def test_strings_are_aliases_of_objects(fit):
    by_name = fit.mean_band(AT, method="envelope", resamples=7)
    assert_array_equal(fit.mean_band(AT, method=core.Envelope(resamples=7)).upper, by_name.upper)


@pytest.mark.slow
def test_function_gets_the_users_own_units_and_rows(fit):
    calls = []

    def mine(key, x, y, h, at, *, t=None, q=None, level):
        calls.append((np.array([x, y]), float(h), len(at), level))
        return core.envelope_band(key, x, y, h, at, t, q=q, resamples=7).curves

    for compute, values in (
        (fit.cdf_band, [[70, 80]]),
        (fit.quantile_band, [Q]),
        (fit.mean_band, []),
    ):
        band = compute(AT, *values, method=mine, level=0.8, seed=3)
        assert_allclose(
            band.lower, compute(AT, *values, method="envelope", resamples=7, seed=3).lower
        )
        assert_array_equal(calls[-1][0], [X, Y])
        assert calls[-1][1:] == (500, 3, 0.8) and band.claim == "80% band, mine"


def test_invalid_function_is_named(fit):
    def lopsided(key, x, y, h, at, **query):
        return at, at, at[1:]

    with pytest.raises(ValueError, match=r"'lopsided' returned the shape \(2,\), not \(3,\)"):
        fit.mean_band(AT, method=lopsided)
    with pytest.raises(ValueError, match="sample_weight"):
        jaxcdf.fit(X, Y, bandwidth=500, sample_weight=X).mean_band(AT, method=lopsided)
