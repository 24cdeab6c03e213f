"""Wide, mixed and incomplete tables."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxcdf
from jaxcdf import core

pytestmark = pytest.mark.filterwarnings("ignore::jaxcdf.ExtrapolationWarning")


def get_error(actual, expected):
    return np.sqrt(np.mean((actual - expected) ** 2))


def compute_checkerboard(x):
    return 3.0 * ((np.floor(3 * x[:, 0]) + np.floor(4 * x[:, 1])) % 2)


def test_sharp_structure_is_followed_and_intervals_hold_their_level():
    rng = np.random.default_rng(0)
    x, at = rng.random((2000, 3)), rng.random((2000, 3))
    fit = jaxcdf.fit(x, compute_checkerboard(x) + 0.3 * rng.normal(size=2000))
    low, median, high = (fit.quantile(at, [0.1, 0.5, 0.9]) - compute_checkerboard(at)[:, None]).T
    assert np.mean(abs(median)) < 0.2
    assert abs(np.mean(stats.norm.cdf(high / 0.3) - stats.norm.cdf(low / 0.3)) - 0.8) < 0.05
    assert "trees" in fit.summary()


def test_smooth_surface_stays_smooth():
    rng = np.random.default_rng(0)
    x = rng.random((800, 2))
    fit = jaxcdf.fit(x, np.sin(3 * x[:, 0]) + x[:, 1] + 0.3 * rng.normal(size=800))
    line = np.c_[np.full(200, 0.5), np.linspace(0.1, 0.9, 200)]
    assert (np.diff(fit.mean(line)) > 0).all()


@pytest.mark.slow
def test_slope_is_that_of_the_smooth_surface_where_trees_are_used():
    rng = np.random.default_rng(0)
    x = rng.random((1500, 3))
    fit = jaxcdf.fit(x, compute_checkerboard(x) + 5 * x[:, 2] + 0.3 * rng.normal(size=1500))
    assert "trees" in fit.summary()
    assert_allclose(fit.slope(x[:16])[:, 2].mean(), 5, rtol=0.1)


def test_summary_ranks_the_relevant_columns_of_a_wide_table():
    rng = np.random.default_rng(0)
    x, at = rng.normal(size=(600, 60)), rng.normal(size=(300, 60))
    y = 3 * x[:, 41] + x[:, 7] + np.exp(0.5 * x[:, 55]) * rng.normal(size=600)
    fit = jaxcdf.fit(x, y)
    ranking = fit.summary().split("log score: ")[1].split(", ")
    assert ranking[0].startswith("x41 ")
    assert {entry.split()[0] for entry in ranking[1:3]} == {"x7", "x55"}
    assert get_error(fit.mean(at), 3 * at[:, 41] + at[:, 7]) < 0.3


def test_spread_has_opposite_trends_in_two_groups():
    rng = np.random.default_rng(0)
    x, sign = rng.uniform(-1, 1, 2000), rng.choice([-1, 1], 2000)
    fit = jaxcdf.fit({"x": x, "is_up": sign > 0}, np.exp(sign * x) * rng.normal(size=2000))
    at = {"x": [-0.9, 0.9, -0.9, 0.9], "is_up": [True, True, False, False]}
    spreads = np.diff(fit.quantile(at, stats.norm.cdf([-1, 1]))).ravel() / 2
    assert_allclose(np.log(spreads), [-0.9, 0.9, 0.9, -0.9], atol=0.15)


def test_column_limits():
    x = np.random.default_rng(0).random((20, 201))
    with pytest.raises(ValueError, match="201 columns; the limit is 200"):
        jaxcdf.fit(x, x[:, 0])
    with pytest.raises(ValueError, match="9 columns; the limit is 8"):
        jaxcdf.fit(x[:, :9], x[:, 0], estimator="local_polynomial")


def test_constant_duplicate_and_collinear_columns_do_no_harm():
    def widen(x):
        return np.c_[np.ones(len(x)), x, x[:, 0], x.sum(axis=1), np.full(len(x), np.nan)]

    rng = np.random.default_rng(0)
    x, at = rng.random((500, 2)), rng.random((300, 2))
    y, expected = np.sin(4 * x[:, 0]) + x[:, 1], np.sin(4 * at[:, 0]) + at[:, 1]
    y += 0.3 * rng.normal(size=500)
    plain, wide = jaxcdf.fit(x, y), jaxcdf.fit(widen(x), y)
    assert get_error(wide.mean(widen(at)), expected) < 1.25 * get_error(plain.mean(at), expected)
    assert wide.plot().get_xlabel() == "x1"


def test_unseen_level_is_a_new_member_of_the_pool():
    rng = np.random.default_rng(0)
    effects, sites, x = 2 * rng.normal(size=200), rng.integers(0, 200, 3000), rng.random(3000)
    table = {"x": x, "site": np.char.mod("s%d", sites)}
    fit = jaxcdf.fit(table, 4 * x + effects[sites] + rng.normal(size=3000))
    with pytest.warns(jaxcdf.UnseenLevelWarning, match="no category 'new' in 'site'"):
        actual = fit.quantile({"x": 0.5, "site": "new"}, [0.1, 0.5, 0.9])
    expected = stats.norm.ppf([0.1, 0.5, 0.9], 2 + effects.mean(), np.hypot(effects.std(), 1))
    assert_allclose(actual, expected, atol=0.4)
    assert np.ptp(fit.quantile({"x": 0.5, "site": "s3"}, [0.1, 0.9])) < 3


def draw_incomplete_table(row_count=900):
    """Where a is missing, y is 5 higher. Where the group is missing, it is 3 lower."""
    rng = np.random.default_rng(0)
    a, b = rng.random((2, row_count))
    table = pd.DataFrame({"a": a, "b": b, "group": rng.choice(["p", "q", None], row_count)})
    table.loc[rng.random(row_count) < 0.2, "a"] = np.nan
    mean = (2 * table.a).fillna(5) + 2 * b - 3 * table.group.isna()
    return table, mean.to_numpy(), mean + 0.3 * rng.normal(size=row_count)


def test_missing_covariate_is_a_value_of_its_own():
    table, mean, y = draw_incomplete_table()
    fit = jaxcdf.fit(table, y)
    assert (fit.n, fit.dropped) == (900, 0)
    assert get_error(fit.mean(table), mean) < 0.08
    assert_allclose(fit.z_score().std(), 1, atol=0.08)
    with pytest.warns(jaxcdf.UnseenLevelWarning, match="lacks 'b'"):
        actual = fit.mean({"a": 0.5, "b": np.nan, "group": "p"})
    assert_allclose(actual, 2, atol=0.2)


@pytest.mark.slow
def test_band_and_bandwidth_use_the_complete_rows():
    table, _, y = draw_incomplete_table(300)
    fit, mask = jaxcdf.fit(table, y), table.notna().all(axis=1)
    assert_allclose(fit.bandwidth, jaxcdf.fit(table[mask], y[mask]).bandwidth, rtol=1e-3)
    band = fit.mean_band({"a": [0.5], "b": 0.5, "group": "p"})
    assert 1.5 < band.lower[0] < 2 < band.upper[0] < 2.5


def test_paper_estimator_drops_incomplete_rows():
    table, _, y = draw_incomplete_table(100)
    with pytest.warns(jaxcdf.MissingDataWarning):
        assert jaxcdf.fit(table.a, y, bandwidth=0.3).dropped == table.a.isna().sum()


def test_single_covariate_keeps_its_curve_when_some_rows_lack_it():
    table, _, y = draw_incomplete_table()
    fit, mask, at = jaxcdf.fit(table.a, y), table.a.notna(), [0.2, 0.7]
    complete = jaxcdf.fit(table.a[mask], y[mask])
    assert fit.n == 900
    assert_allclose(fit.quantile(at), complete.quantile(at), atol=1e-6)
    assert_allclose(
        fit.quantile_band(at, 0.5).lower, complete.quantile_band(at, 0.5).lower, atol=0.02
    )
    assert_allclose(fit.mean([np.nan]), y[~mask].mean(), atol=0.15)
    assert np.isfinite(fit.z_score()).all()


def test_core_takes_missing_values_and_any_level_codes():
    table, mean, y = draw_incomplete_table()
    x = np.c_[table.a, table.b, table.group.map({"p": -7.5, "q": 4000})].astype(float)
    fitted = core.fit(x, y.to_numpy(), estimator="auto", kinds=("continuous",) * 2 + ("unordered",))
    assert get_error(fitted.mean(x), mean) < 0.08


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
def test_trees_and_missing_values_are_the_same_under_jit():
    rng = np.random.default_rng(0)
    x = rng.random((600, 2))
    y = compute_checkerboard(x) + 0.3 * rng.normal(size=600)
    x[:40, 0] = np.nan

    def estimate(x, y):
        return core.fit(x, y, estimator="auto").quantile(x[30:60], 0.5)

    assert "trees" in jaxcdf.fit(x, y).summary()
    assert np.median(abs(jax.jit(estimate)(x, y) - estimate(x, y))) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("column_count", [1, 3, 10])
def test_intervals_from_thirty_rows_are_not_too_narrow(column_count):
    levels = []
    for rng in map(np.random.default_rng, range(15)):
        x, at = rng.normal(size=(30, column_count)), rng.normal(size=(200, column_count))
        edges = jaxcdf.fit(x, rng.normal(size=30)).quantile(at, [0.05, 0.95])
        levels.append(np.diff(stats.norm.cdf(edges)).mean())
    assert min(levels) > 0.7
    assert 0.88 < np.mean(levels) < 0.98


def test_rare_atom_has_no_mass_far_from_it():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(800, 2))
    fit = jaxcdf.fit(x, np.minimum(x.sum(axis=1) + 0.2 * rng.normal(size=800), 2.1))
    at = np.linspace(-1, 0.5, 20).repeat(2).reshape(-1, 2)
    assert fit.sf(at, 2.09).max() < 0.005
    assert fit.sf([[1.4, 1.4]], 2.09) > 0.9


def draw_heights():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"sex": rng.choice(["f", "$m$"], 400), "age": rng.uniform(2, 18, 400)})
    return table, 75 + 6 * table.age + 20 * (table.sex == "f") + rng.normal(0, 5, 400)


def test_chart_and_band_show_each_level():
    fit = jaxcdf.fit(*draw_heights())
    for ax in (fit.plot(q=0.5, by="sex"), fit.quantile_band(fit.x_grid(by="sex"), q=0.5).plot()):
        assert [text.get_text() for text in ax.get_legend().texts[:2]] == ["sex = $m$", "sex = f"]
        assert ax.get_xlabel() == "age"
        male, female = (np.interp(10, *line.get_data()) for line in ax.lines[:2])
        assert_allclose([male, female], [135, 155], atol=2)
    with pytest.raises(ValueError, match="by='age' is the covariate"):
        fit.x_grid(along="age", by="age")
