"""The default estimator, against known distributions. Fits of 256 rows share one program."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxcdf
from jaxcdf import core

N, AT, Q = 256, np.linspace(0.1, 0.9, 9), np.array([0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97])


def draw_sample(distribution, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=N)
    return x, distribution(x).ppf(rng.uniform(size=N))


def wave(x):
    return stats.norm(np.sin(6 * x), 0.1 + 0.3 * x)


def growth(x):
    return stats.lognorm(0.5, scale=np.exp(3 * x))


class Modes:
    def __init__(self, x):
        self.lower = 1 / (1 + np.exp(5 * x - 2.5))

    def cdf(self, t):
        return self.lower * stats.norm.cdf(t, -2, 0.3) + (1 - self.lower) * stats.norm.cdf(
            t, 2, 0.3
        )

    def ppf(self, q):
        below, above = q / self.lower, (q - self.lower) / (1 - self.lower)
        return np.where(below < 1, stats.norm.ppf(below, -2, 0.3), stats.norm.ppf(above, 2, 0.3))


X, Y = draw_sample(wave)


@pytest.fixture(scope="module")
def fit():
    return jaxcdf.fit(X, Y)


@pytest.mark.parametrize(
    ("distribution", "max_ratio"),
    [
        (wave, 0.5),
        (growth, 0.6),
        (lambda x: stats.expon(x * x, 0.5 + x), 0.7),
        (lambda x: stats.norm(2 * (x > 0.53), 0.3), 0.6),
        (lambda x: stats.poisson(np.exp(3 + 2 * x)), 0.6),
        (lambda x: stats.bernoulli(x), 1.05),
        (Modes, 1.05),
    ],
)
def test_default_centile_mse_is_below_local_polynomial(distribution, max_ratio):
    errors = []
    for x, y in (draw_sample(distribution, seed) for seed in range(4)):
        t = np.quantile(y, np.linspace(0.03, 0.97, 30), method="lower")
        fits = jaxcdf.fit(x, y), jaxcdf.fit(x, y, neighbours=2)
        errors.append(
            [np.mean((f.cdf(AT, t) - distribution(AT[:, None]).cdf(t)) ** 2) for f in fits]
        )
    assert np.divide(*np.mean(errors, axis=0)) < max_ratio


@pytest.mark.parametrize("distribution", [wave, growth, Modes, lambda x: stats.beta(1 + 5 * x, 1)])
def test_all_queries_describe_one_distribution(distribution):
    fit = jaxcdf.fit(*draw_sample(distribution))
    q = stats.norm.cdf(np.linspace(-5, 5, 512))
    t = fit.quantile(0.4, q)
    assert (np.diff(t) > 0).all()
    assert_allclose(fit.cdf(0.4, t), q, rtol=1e-6)
    assert_allclose(fit.z_score(np.full(512, 0.4), t), stats.norm.ppf(q), atol=1e-5)
    assert_allclose(fit.mean(0.4), np.trapezoid(t, q), atol=0.02 * fit.draw(0.4, 512).std())
    even = np.linspace(t[100], t[-100], 512)
    assert_allclose(np.trapezoid(fit.density(0.4, even), even), q[-100] - q[100], atol=0.01)
    assert_allclose(
        fit.slope(0.4), np.diff(fit.mean([0.4 - 1e-6, 0.4 + 1e-6]))[0] / 2e-6, rtol=1e-4
    )
    assert_allclose(
        fit.crps(0.4, t[300]), 2 * np.trapezoid((t[300] - t) * (q - (t > t[300])), q), rtol=0.01
    )
    assert stats.kstest(fit.draw(0.4, 512), lambda v: fit.cdf(0.4, v)).pvalue > 1e-3


def test_centiles_are_smooth_and_tails_extrapolate(fit):
    slopes = np.sign(np.diff(fit.quantile(np.linspace(0.02, 0.98, 256), Q), axis=0))
    assert (np.count_nonzero(np.diff(slopes, axis=0), axis=0) == 2).all()
    z = fit.z_score(np.full(4, 0.5), np.sin(3) - 0.25 * np.array([3, 6, 30, 1e6]))
    assert -4 < z[0] < -2.3 and (np.diff(z) < -1).all() and np.isfinite(z).all()
    assert_allclose(fit.quantile(0.5, 0.001), wave(0.5).ppf(0.001), atol=0.2)


def test_left_out_rows_are_scored_as_new_ones_would_be(fit):
    rows = np.argsort(X)[[1, 40, 128, 254]]
    refits = [jaxcdf.fit(np.delete(X, k), np.delete(Y, k)).z_score(X[k], Y[k]) for k in rows]
    assert_allclose(fit.z_score()[rows], refits, atol=0.25)


def test_units_order_and_the_scale_of_weights_do_not_matter(fit):
    order = np.random.default_rng(0).permutation(N)
    moved = jaxcdf.fit(7 - 3.7 * X[order], 1e-9 * Y[order] - 1e-9, sample_weight=np.full(N, 0.2))
    assert_allclose(moved.quantile(7 - 3.7 * AT) * 1e9 + 1, fit.quantile(AT), atol=1e-5)


def test_sample_weights_affect_the_fit():
    shifted = np.arange(N) % 2
    actual = jaxcdf.fit(X, Y + shifted, sample_weight=np.where(shifted, 1e-3, 1)).quantile(AT, 0.5)
    assert_allclose(actual, np.sin(6 * AT), atol=0.2)


@pytest.mark.parametrize("outlier", [9999, -1e300])
def test_default_is_robust_to_one_outlier(fit, outlier):
    contaminated = jaxcdf.fit(X, np.r_[outlier, Y[1:]])
    assert_allclose(contaminated.quantile(AT, Q[1:-1]), fit.quantile(AT, Q[1:-1]), atol=0.08)
    assert_allclose(contaminated.mean(AT), fit.mean(AT), atol=0.05)


def test_duplicate_rows_and_tied_x_are_not_overfitted():
    with pytest.warns(jaxcdf.DuplicateRowsWarning):
        stacked = jaxcdf.fit(np.tile(X[:64], 4), np.tile(Y[:64], 4))
    assert abs(stacked.mean(AT) - np.sin(6 * AT)).max() < 0.3 and "4.0 count as one" in repr(
        stacked
    )
    rng = np.random.default_rng(0)
    x, school = np.repeat(rng.uniform(size=32), 8), np.repeat(rng.normal(size=32), 8)
    assert np.std(jaxcdf.fit(x, x + school + 0.5 * rng.normal(size=N)).mean(x) - x) < 0.35


def test_few_values_of_x_have_separate_means():
    x = np.arange(N) % 5
    assert_allclose(jaxcdf.fit(x, 3 * (x % 2) + Y / 2).mean([0, 1, 2]), [0, 3, 0], atol=0.2)


def test_gaps_are_interpolated_and_extrapolation_warns():
    x = np.resize([0, 90, 365, 730], N) + 20 * X
    fit = jaxcdf.fit(x, 3 * x / (x + 200) + np.random.default_rng(1).normal(0, 0.4, N))
    assert abs(fit.mean(np.linspace(5, 745, 200)) - 1.2).max() < 1.8
    with pytest.warns(jaxcdf.ExtrapolationWarning, match="2 of 3"):
        inside, near, far = fit.mean([740, 800, 1e12])
    assert abs(near - inside) < 0.2 and abs(far - inside) < 0.5


def test_estimates_respect_bounds():
    positive = jaxcdf.fit(*draw_sample(lambda x: stats.gamma(0.3 + 5 * x)))
    assert (positive.quantile(AT, 1e-6) > 0).all() and (positive.cdf(AT, 0) == 0).all()
    fraction = jaxcdf.fit(*draw_sample(lambda x: stats.beta(0.5 + 5 * x, 5.5 - 5 * x))).quantile(
        AT, [1e-6, 1 - 1e-6]
    )
    assert fraction.min() >= 0 and fraction.max() <= 1


def test_atoms_stay_exact_and_rounded_values_do_not():
    floored = jaxcdf.fit(X, np.maximum(Y, 0))
    assert (floored.cdf(AT, -1e-300) == 0).all() and floored.quantile(0.8, 0.9) == 0
    assert floored.cdf(0.25, 0) < 0.03 and floored.cdf(0.8, 0) > 0.9
    for rate in (1, 4):
        counts = jaxcdf.fit(
            *draw_sample(lambda x, rate=rate: stats.poisson(np.exp(rate * x + 0.5)))
        )
        k = counts.quantile(0.5, Q)
        assert (k == k.round()).all() and (counts.cdf(0.5, k) == counts.cdf(0.5, k + 0.99)).all()
        assert (counts.cdf(0.5, k - 1) < Q).all() and (counts.cdf(0.5, k) >= Q).all()
    t = np.array([0.1, 0.15, 0.2])
    assert_allclose(jaxcdf.fit(X, Y.round(1)).density(0.5, t), wave(0.5).pdf(t), rtol=0.2)


@pytest.mark.parametrize(("y", "expected"), [(2 * X, 1), (0 * X + 5, 5), (1.0 * (X > 0.3), 1)])
def test_y_without_noise(y, expected):
    assert_allclose(jaxcdf.fit(X, y).quantile(0.5, [0.1, 0.9]), expected, atol=1e-4)


def test_local_polynomial_is_selected_by_its_options(fit):
    paper = jaxcdf.fit(X, Y, degree=1)
    assert (fit.estimator, paper.estimator) == ("auto", "local_polynomial")
    assert "bandwidth" not in fit.summary() and fit.bandwidth == paper.bandwidth
    assert_array_equal(fit.cdf(AT, 0, raw=True), paper.cdf(AT, 0, raw=True))
    assert_array_equal(*(f.mean_band(AT, method="certainty").upper for f in (fit, paper)))


def test_preadjusted_is_the_default_without_the_unadjusted_component(fit):
    assert_allclose(jaxcdf.fit(X, Y, estimator="preadjusted").mean(AT), fit.mean(AT))
    for estimator, is_plain in (("auto", True), ("preadjusted", False)):
        assert (
            "y as it is" in repr(jaxcdf.fit(*draw_sample(Modes), estimator=estimator))
        ) == is_plain


@pytest.mark.usefixtures("float64")
@pytest.mark.slow
def test_core_has_a_gradient_in_the_point_and_rejects_one_in_the_data():
    x, y = draw_sample(lambda x: stats.gamma(30 + 9 * x))  # for which two parts are blended
    fitted = jaxcdf.fit(x, y)
    assert ";" in fitted.summary()
    slope = jax.grad(lambda at: core.quantile(x, y, None, at, 0.9, estimator="auto"))(0.4)
    assert_allclose(
        slope, np.diff(fitted.quantile([0.4 - 1e-5, 0.4 + 1e-5], 0.9))[0] / 2e-5, rtol=1e-3
    )
    with pytest.raises(ValueError, match="none in the data"):
        jax.grad(lambda y: core.mean(x, y, None, 0.4, estimator="auto"))(y)


def test_chart_spans_the_data_and_names_each_curve(fit):
    ax = pickle.loads(pickle.dumps(fit)).plot(q=[0.01, 0.025, 0.5, 0.93])
    assert_allclose(ax.lines[0].get_xdata()[[0, -1]], [X.min(), X.max()])
    assert [text.get_text() for text in ax.texts] == ["1st", "2.5th", "50th", "93rd"]


def test_several_covariates():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {"x": X, "spread": rng.uniform(size=N), "group": rng.choice(["a", "b"], N)}
    )
    distribution = stats.norm(np.sin(6 * X) + (frame.group == "b"), 0.1 + 0.5 * frame.spread)
    fit = jaxcdf.fit(frame, distribution.rvs(random_state=rng))
    assert np.mean((fit.quantile(frame, Q) - distribution.ppf(Q[:, None]).T) ** 2) < 0.02
    assert stats.kstest(fit.pit(), "uniform").pvalue > 0.05
    assert np.ptp(jaxcdf.fit(frame, rng.normal(size=N)).mean(frame)) < 0.3
    probability = 1 / (1 + np.exp(3 - 4 * X - 2 * (frame.group == "b")))
    assert np.std(jaxcdf.fit(frame, rng.random(N) < probability).mean(frame) - probability) < 0.08
