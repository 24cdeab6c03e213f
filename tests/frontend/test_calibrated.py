"""What the calibrated bands promise, on data whose truth is known."""

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import signal, stats

import jaxcdf
from jaxcdf import core

pytestmark = pytest.mark.filterwarnings("ignore::jaxcdf.EmptyWindowWarning")
AT, Q = np.linspace(-0.8, 0.8, 16), np.array([0.1, 0.5, 0.9])
DISTRIBUTIONS = {
    "wave": lambda x: stats.norm(np.sin(5 * x), 0.3 + 0.1 * x),
    "hard edge": lambda x: stats.expon(3 * x * x, 0.5),
    "counts": lambda x: stats.poisson(np.exp(1 + x)),
}
BREAKS = {
    "kink": lambda x: stats.norm(2 * abs(x), 0.5),
    "jump": lambda x: stats.norm(x + (x > 0.02), 0.5),
    "jump in scale": lambda x: stats.norm(x, 0.3 + 0.6 * (x > 0.02)),
}


def draw(distribution, seed, n=500):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, n)
    return x, distribution(x).ppf(rng.uniform(size=n))


def holds(band, truth):
    return bool(((band.lower <= truth + 1e-9) & (truth - 1e-9 <= band.upper)).all())


def width(band):
    return np.median(band.upper - band.lower)


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_joint_bands_cover_and_are_not_much_too_wide(name):
    distribution, t, held = DISTRIBUTIONS[name], np.linspace(-2, 14, 128), []
    truths = (
        distribution(AT[:, None]).cdf(t),
        distribution(AT[:, None]).ppf(Q),
        distribution(AT).mean(),
    )
    for seed in range(40):
        fit, options = jaxcdf.fit(*draw(distribution, seed)), {"level": 0.7}
        bands = (
            fit.cdf_band(AT, t, **options),
            fit.quantile_band(AT, Q, **options),
            fit.mean_band(AT, **options),
        )
        held.append(list(map(holds, bands, truths)))
    assert np.mean(held, axis=0).min() >= 0.7
    assert np.mean(held) < 0.97


@pytest.mark.slow
@pytest.mark.parametrize("name", BREAKS)
def test_band_covers_at_a_break(name):
    distribution, fits = BREAKS[name], (jaxcdf.fit(*draw(BREAKS[name], seed)) for seed in range(30))
    bands = (fit.quantile_band(0.0, 0.9, simultaneous="none") for fit in fits)
    assert sum(holds(band, distribution(0.0).ppf(0.9)) for band in bands) >= 26


def test_band_at_replicated_doses_is_close_to_their_t_intervals():
    doses = 12.5 / 2.0 ** np.arange(8)
    x = doses.repeat(20)
    y = 2.4 * x / (x + 4.3) + np.random.default_rng(1).normal(0, 0.04, len(x))
    band = jaxcdf.fit(x, y).mean_band(doses, simultaneous="none")
    assert holds(band, 2.4 * doses / (doses + 4.3))
    assert (band.upper - band.lower).max() < 3 * 2 * stats.t.ppf(0.975, 19) * 0.04 / 20**0.5


@pytest.mark.slow
def test_band_covers_inside_a_gap():
    held = 0
    for seed in range(30):
        x, noise = draw(lambda x: stats.norm(0 * x, 0.4), seed, 2000)
        x = 0.75 * x + 0.25 * np.sign(x)
        fit = jaxcdf.fit(x, np.sin(3 * x) + noise, bandwidth=0.5)
        held += holds(fit.mean_band(0.1, level=0.8), np.sin(0.3))
    assert held >= 24


def test_steep_trend_and_a_long_tail_of_x_cost_little():
    x, noise = draw(lambda x: stats.norm(0 * x), 0, 1000)
    flat = width(jaxcdf.fit(x, noise).quantile_band(AT, 0.9))
    assert width(jaxcdf.fit(x, 50 * x * x + noise).quantile_band(AT, 0.9)) < 1.3 * flat
    band = jaxcdf.fit(np.exp(3 * x), 3 * x + noise).mean_band(np.exp(3 * AT))
    assert holds(band, 3 * AT) and width(band) < flat


def test_small_exceedance_is_bounded_closely_and_the_edges_are_smooth():
    fit = jaxcdf.fit(*draw(DISTRIBUTIONS["wave"], 0, 2000))
    band = fit.sf_band(0.0, [1.5, 0.0])
    far, middle = band.upper - band.lower
    assert 0 < far < middle / 10
    band = fit.quantile_band(np.linspace(-0.8, 0.8, 500), 0.9)
    assert abs(np.diff([band.lower, band.upper], 2)).max() < width(band) / 30


def test_detail_finer_than_any_window_widens_the_band():
    x, y = draw(lambda x: stats.norm(np.sin(400 * x), 0.2), 0, 3000)
    assert holds(jaxcdf.fit(x, y).mean_band(AT), np.sin(400 * AT))


def test_quantile_band_is_robust_to_one_outlier():
    x, y = draw(DISTRIBUTIONS["wave"], 0)
    baseline, with_outlier = (
        jaxcdf.fit(x, np.r_[y[1:], last]).quantile_band(AT, 0.5) for last in (y[0], 1e12)
    )
    assert width(with_outlier) < 1.2 * width(baseline)


@pytest.mark.parametrize(
    ("y", "limits"),
    [
        (np.zeros(500), (0, 1)),
        (np.ones(500), (0, 1)),
        (np.arange(500) % 90 == 0, (0, 1)),
        (3.0 * (np.arange(500) == 400), (0, np.inf)),
    ],
)
def test_band_of_fractions_or_counts_is_in_range_with_positive_width(y, limits):
    for bandwidth in (None, 0.25):
        fit = jaxcdf.fit(np.linspace(-1, 1, 500), y, bandwidth=bandwidth)
        mean, quantile = fit.mean_band(AT), fit.quantile_band(AT, [0.001, 0.999])
        assert (mean.upper - mean.lower).min() > 0.01 and width(mean) < 0.4
        for band in (mean, quantile):
            assert band.lower.min() >= limits[0] and band.upper.max() <= limits[1]


def test_event_makes_one_test_and_not_one_for_every_t():
    fit = jaxcdf.fit(*draw(lambda x: stats.bernoulli(0.5 + 0.2 * x), 0))
    every, one = (fit.cdf_band(AT, 0.0, simultaneous=scope) for scope in ("each_x", "none"))
    assert_allclose(every.upper, one.upper)


def test_irrelevant_covariate_costs_little_and_a_relevant_one_is_covered():
    x, y = draw(DISTRIBUTIONS["wave"], 0)
    other = np.random.default_rng(1).uniform(-1, 1, len(x))
    points, rows = np.c_[AT, np.resize([-0.6, 0.6], len(AT))], np.c_[x, other]
    alone = jaxcdf.fit(x, y).quantile_band(AT, 0.5)
    beside = jaxcdf.fit(rows, y).quantile_band(points, 0.5)
    assert width(alone) < width(beside) < 1.4 * width(alone)
    for added, effect in ((other, points[:, 1]), (x * other, AT * points[:, 1])):
        band = jaxcdf.fit(rows, y + added).quantile_band(points, 0.9)
        assert holds(band, DISTRIBUTIONS["wave"](AT).ppf(0.9) + effect)


def test_rare_level_gets_a_wider_band_and_an_unseen_one_gets_none():
    x, y = draw(DISTRIBUTIONS["wave"], 0, 600)
    group = np.r_[2, 2, 2, np.arange(len(x) - 3) % 2]
    fit = jaxcdf.fit({"group": pd.Categorical(group), "x": x}, y + 2 * group)
    with pytest.warns(jaxcdf.JaxcdfWarning):
        band = fit.mean_band({"group": [1, 2, 7], "x": [0.3] * 3})
    common, rare, unseen = band.upper - band.lower
    assert 2 * common < rare < unseen == np.inf
    assert holds(band, np.sin(1.5) + np.array([2, 4, 0]))


def test_band_covers_where_a_covariate_is_missing():
    x, y = draw(DISTRIBUTIONS["wave"], 0)
    other = np.where(np.arange(len(x)) % 4, np.random.default_rng(1).uniform(size=len(x)), np.nan)
    band = jaxcdf.fit(np.c_[x, other], y + np.isnan(other)).mean_band([[0.3, np.nan], [0.3, 0.5]])
    assert holds(band, np.sin(1.5) + np.array([1, 0])) and width(band) < 0.8
    alone = jaxcdf.fit(x + 0 * other, y).mean_band([np.nan, 0.3])
    assert np.isinf(alone.upper[0]) and alone.lower[1] < np.sin(1.5) < alone.upper[1] < 1.3


def test_edges_lie_on_the_lattice_and_cover_log_linear_counts():
    covered_count = 0
    for seed in range(5):
        x, y = draw(lambda x: stats.poisson(np.exp(1.5 + 1.5 * x)), seed, 2000)
        band = jaxcdf.fit(x, y).quantile_band(AT, Q)
        assert (np.array([band.lower, band.upper]) % 1 == 0).all()
        covered_count += holds(band, stats.poisson(np.exp(1.5 + 1.5 * AT[:, None])).ppf(Q))
    assert covered_count == 5


@pytest.mark.slow
def test_far_quantile_is_finite_and_only_a_stated_bound_clips_it():
    distribution, covered_count = stats.gamma(2, scale=0.13), 0
    for seed in range(15):
        x, y = draw(lambda x: distribution, seed, 100)
        band = jaxcdf.fit(x, y).quantile_band(0.0, 0.999)
        covered_count += holds(band, distribution.ppf(0.999)) and np.isfinite(band.upper)
    assert covered_count >= 14
    assert jaxcdf.fit(x, y, bounds=(0, 1.3)).quantile_band(0.0, 0.999).upper == 1.3 < band.upper


def test_another_estimator_has_the_defaults_band_stretched_to_its_estimate():
    x, y = draw(DISTRIBUTIONS["wave"], 0)
    default, other = jaxcdf.fit(x, y).mean_band(AT), jaxcdf.fit(x, y, bandwidth=0.6).mean_band(AT)
    assert (other.estimate > default.upper).any()
    assert_allclose(other.upper, np.maximum(default.upper, other.estimate))
    assert_allclose(other.lower, np.minimum(default.lower, other.estimate))


@pytest.mark.slow
def test_slope_band_covers_in_the_users_units_and_shows_where_the_mean_rises():
    x, y = draw(DISTRIBUTIONS["wave"], 0, 2000)
    fit = jaxcdf.fit(100 * x, 7 * y)
    band, expected = fit.slope_band(100 * AT), 0.35 * np.cos(5 * AT)
    assert holds(band, expected) and (band.lower[expected > 0.2] > 0).all()
    assert_allclose(band.estimate, fit.slope(100 * AT))
    assert list(band.to_frame()) == ["x", "estimate", "lower", "upper"]
    assert band.plot().get_ylabel() == "slope of mean y"
    with pytest.raises(ValueError, match="needs a continuous covariate"):
        jaxcdf.fit(x > 0, y).slope_band()


@pytest.mark.slow
@pytest.mark.parametrize("is_clustered", [False, True])
def test_band_covers_for_several_series_on_the_same_dates(is_clustered):
    days, expected = pd.date_range("2022-01-01", periods=300), np.sin(np.arange(300) / 90)
    options, covered_count = {"cluster": np.arange(8).repeat(300)} if is_clustered else {}, 0
    for seed in range(8):
        shocks = np.random.default_rng(seed).normal(size=(8, 400))
        y = expected + signal.lfilter([0.7], [1, -0.7], shocks)[:, 100:]
        fit = jaxcdf.fit(np.tile(days, 8), y.ravel(), **options)
        covered_count += holds(fit.mean_band(days[5::10]), expected[5::10])
    assert covered_count >= 7


def test_band_widens_where_two_covariates_leave_their_data():
    x, y = draw(DISTRIBUTIONS["wave"], 0)
    twin = x + np.random.default_rng(1).normal(0, 0.01, len(x))
    band = jaxcdf.fit(np.c_[x, twin], y, bandwidth=[9, 9]).mean_band([[0.5, 0.5], [0.5, -0.5]])
    assert band.upper[1] - band.lower[1] > 3 * (band.upper[0] - band.lower[0])


def test_differences_of_quantiles_and_means_are_in_the_users_units():
    (x, y), (other_x, other_y) = (draw(DISTRIBUTIONS["wave"], seed) for seed in (0, 1))
    first, second = jaxcdf.fit(x, y), jaxcdf.fit(other_x, 8 * other_y + 3)
    distribution = DISTRIBUTIONS["wave"](AT[:, None])
    quantiles = jaxcdf.difference_band(first, second, AT, q=Q)
    mean = jaxcdf.difference_band(first, second, AT, target="mean")
    assert holds(quantiles, -7 * distribution.ppf(Q) - 3) and holds(
        mean, -7 * distribution.mean()[:, 0] - 3
    )
    assert_allclose(quantiles.estimate, first.quantile(AT, Q) - second.quantile(AT, Q))
    assert 0.9 < width(mean) / np.hypot(*(width(f.mean_band(AT)) for f in (first, second))) < 1.1
    assert list(quantiles.to_frame())[:2] == ["x", "q"] and quantiles.t is None
    assert mean.plot().get_ylabel() == "difference in mean y"
    with pytest.raises(ValueError, match="Give one of t"):
        jaxcdf.difference_band(first, second, AT, q=Q, target="mean")
    with pytest.warns(jaxcdf.ExtrapolationWarning):
        assert np.isinf(jaxcdf.difference_band(first, second, 3.0, q=0.5).upper)


def test_difference_of_cdfs_that_lie_apart_reaches_one():
    x, y = draw(DISTRIBUTIONS["wave"], 0)
    band = jaxcdf.difference_band(jaxcdf.fit(x, y), jaxcdf.fit(x, y[::-1] + 20), AT, 10.0)
    assert (band.upper == 1).all() and (band.lower > 0.5).all()


def test_bands_that_would_overlap_get_panels_unless_axes_are_given():
    x, y = draw(DISTRIBUTIONS["wave"], 0)
    fit = jaxcdf.fit(pd.Series(x, name="$x$"), y)
    apart = fit.quantile_band(AT, [0.1, 0.9])
    close = fit.quantile_band(AT, [0.4, 0.45, 0.5, 0.55, 0.6])
    assert len(apart.plot().figure.axes) == 1
    figure = close.plot(Figure()).figure
    assert [ax.get_title() for ax in figure.axes] == [f"q = {q}" for q in close.q]
    assert len(close.plot(Figure().add_subplot()).figure.axes) == 1
    slices = fit.cdf_band([0.3, 0.31]).plot().figure
    assert [ax.get_title() for ax in slices.axes] == ["$x$ = 0.3", "$x$ = 0.31"]


def test_many_points_give_the_band_that_a_few_do():
    fit, many = jaxcdf.fit(*draw(DISTRIBUTIONS["wave"], 0)), np.linspace(-0.9, 0.9, 4201)
    few, every = (fit.mean_band(x, simultaneous="none") for x in (many[::300], many))
    assert_allclose(every.upper[::300], few.upper, rtol=1e-9)


@pytest.mark.slow
def test_band_has_a_gradient_in_its_points_and_rejects_one_in_the_data():
    x, y = np.float32(draw(DISTRIBUTIONS["wave"], 0, 60))
    fitted = core.fit(x, y, estimator="auto")

    def compute_upper(at):
        return core.compute_band(fitted, at).upper

    expected = float(compute_upper(0.101) - compute_upper(0.099)) / 0.002
    assert float(jax.jit(jax.grad(compute_upper))(0.1)) == pytest.approx(expected, rel=0.03)
    with pytest.raises(ValueError, match="none in the data"):
        jax.grad(lambda y: core.calibrated_band(x, y, 0.4, 0.1).upper)(y)


@pytest.mark.slow
def test_band_follows_modes_whose_masses_move():
    q, held = np.array([0.1, 0.25, 0.5, 0.75, 0.9]), []
    at, t = np.linspace(-0.8, 0.8, 17), np.linspace(-4, 4, 4001)
    upper = stats.logistic.cdf(2.5 * at)[:, None]
    cdf = (1 - upper) * stats.norm.cdf(t, -1.5, 0.4) + upper * stats.norm.cdf(t, 1.5, 0.4)
    truth = np.array([np.interp(q, row, t) for row in cdf])
    for rng in map(np.random.default_rng, range(20)):
        x = rng.uniform(-1, 1, 100)
        y = rng.normal(np.where(rng.logistic(size=100) < 2.5 * x, 1.5, -1.5), 0.4)
        held.append(holds(jaxcdf.fit(x, y).quantile_band(at, q), truth))
    assert np.mean(held) >= 0.9
