"""The default estimator where its location-scale models do not hold."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxcdf
from jaxcdf import core

Q = np.array([0.025, 0.5, 0.975])
AT = {"age": [30.0, 60.0], "group": ["left", "right"]}


def make_skewed_groups(row_count=4000, seed=1):
    """Two groups have the same mean and variance, and opposite skewness."""
    rng = np.random.default_rng(seed)
    age, is_right = rng.uniform(20, 80, row_count), rng.random(row_count) < 0.5
    y = age / 20 + np.where(is_right, 1, -1) * (rng.gamma(2, size=row_count) - 2)
    return pd.DataFrame({"age": age, "group": np.where(is_right, "right", "left")}), y


@pytest.fixture(scope="module")
def fit():
    return jaxcdf.fit(*make_skewed_groups())


def test_centiles_are_calibrated_within_each_group(fit):
    x, y = make_skewed_groups(40_000, seed=2)
    rates = pd.DataFrame(y[:, None] <= fit.quantile(x, Q)).groupby(x.group).mean()
    assert (abs(rates - Q) < [0.012, 0.04, 0.012]).all(axis=None)
    assert "correction used" in fit.summary()


def test_sharp_edge_of_one_group_is_not_blurred():
    rng = np.random.default_rng(4)
    x = pd.DataFrame({"a": rng.random(5000), "group": rng.random(5000) < 0.5})
    y = x.a + np.where(x.group, rng.exponential(size=5000) - 0.7, rng.normal(0, 0.8, 5000))
    is_below = y < jaxcdf.fit(x, y).quantile(x, 0.025)
    assert is_below[x.group].mean() == pytest.approx(0.025, abs=0.012)


@pytest.mark.slow
def test_all_queries_describe_the_corrected_distribution(fit):
    t = np.linspace(-16, 20, 3601)
    cdf, density = fit.cdf(AT, t), fit.density(AT, t)
    assert (np.diff(cdf) >= 0).all()
    assert_allclose(cdf + fit.sf(AT, t), 1, atol=1e-9)
    assert_allclose(np.gradient(cdf, t, axis=1), density, atol=0.02)
    assert_allclose(np.diff(cdf) @ (t[1:] + t[:-1]) / 2, fit.mean(AT), atol=5e-3)
    for k, level in enumerate(Q):
        y = fit.quantile(AT, Q)[:, k]
        assert_allclose(fit.pit(AT, y), level, atol=1e-8)
        assert_allclose(fit.z_score(AT, y), stats.norm.ppf(level), atol=1e-6)
    crps = np.trapezoid(np.square(cdf - (t >= 2.005)), t)
    assert_allclose(fit.crps(AT, [2.005, 2.005]), crps, rtol=0.01)


@pytest.mark.slow
def test_held_out_scores_are_slightly_worse_than_in_sample_ones(fit):
    x, y = make_skewed_groups()
    in_sample, held_out = fit.crps(x[:500], y[:500]).mean(), fit.crps()[:500].mean()
    assert in_sample < held_out < 1.02 * in_sample


def test_corrected_mean_of_a_discrete_response_is_its_sum_over_atoms():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"a": rng.random(4000), "group": rng.random(4000) < 0.5})
    y = np.where(x.group, 2 * (rng.random(4000) < x.a), rng.binomial(2, x.a))
    fit, at = jaxcdf.fit(x, y), {"a": 0.5, "group": [False, True]}
    assert_allclose(fit.cdf(at, [0, 1]), [[0.25, 0.75], [0.5, 0.5]], atol=0.08)  # pooled: 0.125
    assert_allclose(fit.mean(at), fit.sf(at, [0, 1]).sum(axis=1), atol=1e-4)


def test_correction_is_unused_where_the_model_holds():
    for rng in map(np.random.default_rng, range(10)):
        x = rng.random(400)
        y = np.sin(5 * x) + (0.2 + x) * rng.normal(size=400)
        assert "correction" not in jaxcdf.fit(x, y).summary()


def test_shared_noise_of_clusters_is_not_corrected():
    rng = np.random.default_rng(0)
    labels = np.arange(3000) // 50
    x = rng.random(60)[labels] + 0.002 * rng.normal(size=3000)
    y = x + rng.normal(size=60)[labels] + rng.normal(size=3000)
    assert "correction" not in jaxcdf.fit(x, y, cluster=labels).summary()


def test_error_of_crossing_branches_falls_with_the_row_count():
    at, t, errors = np.linspace(0.05, 0.95, 10), np.linspace(-3, 3, 200), []
    expected = np.mean([stats.norm.cdf(t, m[:, None], 0.1) for m in (at**2, 2 - 4 * at)], axis=0)
    for row_count in (1000, 50_000):
        rng = np.random.default_rng(0)
        x = rng.random(row_count)
        y = np.where(rng.random(row_count) < 0.5, x**2, 2 - 4 * x) + rng.normal(0, 0.1, row_count)
        errors.append(np.mean((jaxcdf.fit(x, y).cdf(at, t) - expected) ** 2))
    assert errors[1] < errors[0] / 10


@pytest.mark.slow
def test_correction_under_jit_matches_numpy(float64):
    x, y = make_skewed_groups(1200)
    matrix, at = np.c_[x.age, x.group == "right"], np.array([[30.0, 0], [60, 1]])

    def query(matrix, y):
        fitted = core.fit(matrix, y, estimator="auto", kinds=("continuous", "unordered"))
        shrinkage = fitted.pipeline.fitted.correction.stages.shrinkage
        return shrinkage.sum(), fitted.quantile(at, Q), fitted.mean(at), fitted.pit()

    expected = query(matrix, y)
    assert expected[0] > 0
    for actual, values in zip(jax.jit(query)(matrix, y), expected, strict=True):
        assert_allclose(actual, values, atol=1e-5)


@pytest.mark.parametrize("level_count", [14, 400])
def test_each_level_has_its_own_location_and_scale(level_count):
    rng = np.random.default_rng(0)
    codes = np.arange(60 * level_count + 2000) % level_count
    locations, scales = rng.normal(0, 3, level_count), np.exp(rng.normal(0, 0.6, level_count))
    y = locations[codes] + scales[codes] * rng.normal(size=len(codes))
    fit = jaxcdf.fit(pd.Categorical(codes), y)
    bounds = fit.quantile(np.arange(level_count), [0.05, 0.95])
    coverage = np.diff(stats.norm.cdf(bounds, locations[:, None], scales[:, None]))
    assert np.quantile(coverage, 0.05) > 0.8 and abs(coverage.mean() - 0.9) < 0.02


def test_heavy_weights_act_only_near_their_rows():
    rng = np.random.default_rng(0)
    x, at = rng.random(1500), np.linspace(0.05, 0.6, 12)
    y, weights = np.sin(10 * x) + rng.normal(0, 0.3, 1500), np.where(x == x.max(), 1e5, 1)
    assert_allclose(jaxcdf.fit(x, y, sample_weight=weights).mean(at), np.sin(10 * at), atol=0.12)


def test_weights_that_depend_on_y_are_honoured():
    rng = np.random.default_rng(0)
    x, noise = rng.random(20_000), rng.normal(size=20_000)
    weights = np.where(noise > 0, 8, 1)
    mask = rng.random(20_000) < 1 / weights
    fit = jaxcdf.fit(x[mask], (x + noise)[mask], sample_weight=weights[mask])
    assert fit.cdf(0.5, 0.5) == pytest.approx(0.5, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("by", ["age", "group"])
def test_calibration_plot_shows_the_fraction_below_each_centile(fit, by):
    x, y = make_skewed_groups(20_000, seed=3)
    for pairs, shift in (((), 0), ((x, y), 0), ((x, y + 100), 1)):
        ax = fit.plot_pit(*pairs, by=by)
        fractions = np.array([bars.lines[0].get_ydata() for bars in ax.containers], float)
        assert ax.get_xlabel() == by and fractions.shape == (3, 12 if by == "age" else 2)
        assert abs(fractions - np.c_[[0.1, 0.5, 0.9]] * (1 - shift)).max() < 0.09
    with pytest.raises(ValueError, match="Unknown by 'sex'"):
        fit.plot_pit(by="sex")


def test_query_far_from_every_row_warns_and_default_grids_do_not():
    rng = np.random.default_rng(0)
    a = rng.random(400)
    x = pd.DataFrame({"a": a, "b": a + rng.normal(0, 0.04, 400)})
    fit = jaxcdf.fit(x, a + rng.normal(size=400))
    with pytest.warns(jaxcdf.ExtrapolationWarning, match="1 of 2 x lie far from every row"):
        fit.mean({"a": 0.1, "b": [0.1, 0.9]})
    grid = fit.x_grid(whole=True)
    assert len(np.unique(grid["a"])) == 50 and abs(grid["a"] - grid["b"]).max() < 0.45
    assert np.isfinite(fit.mean(x)).all() and fit.plot().lines
