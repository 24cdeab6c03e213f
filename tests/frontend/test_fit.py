"""`fit` with the paper's estimator."""

import dataclasses
import functools
import pickle

import jax
import numpy as np
import optax
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxcdf
from jaxcdf.core.numerics import device
from jaxcdf.simulation import MODELS

AT, T = np.array([0.2, 0.5, 0.8]), np.array([-0.5, 0.0, 0.7])
seeds = st.integers(0, 10**6)


def make_wave_data(seed=0, n=120):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=n)
    return x, np.sin(6 * x) + 0.4 * rng.normal(size=n)


X, Y = make_wave_data()
paper = functools.partial(jaxcdf.fit, estimator="local_polynomial")


def assert_fits_equal(actual_fit, expected_fit, at=AT, t=T):
    assert_allclose(expected_fit.cdf(at, t), actual_fit.cdf(AT, T), atol=1e-9)
    assert_allclose(expected_fit.cdf_band(at, t).upper, actual_fit.cdf_band(AT, T).upper, atol=1e-4)


def test_matches_loops_with_ties_gaps_and_weights():
    x, y, weight = oracle.make_edge_case_data(7)
    grid = [0.9, 0.21, 0.43]
    fit = paper(x, y, bandwidth=grid, sample_weight=weight)
    scores = [oracle.cv_score(x, y, h, 0.025, weight) for h in grid]
    assert_array_equal(fit.cv.bandwidths, grid)
    assert_allclose(fit.cv.scores, scores, rtol=1e-9)
    assert fit.bandwidth == grid[np.argmin(scores)]
    w = oracle.weights(x, fit.bandwidth, 0.0, sample_weight=weight)
    assert_allclose(fit.weights(0.0), w, atol=1e-9)
    assert_allclose(fit.cdf(0.0, T, raw=True), oracle.raw_cdf(w, y, T), atol=1e-9)
    assert_allclose(fit.sf(0.0, T), 1 - oracle.proper_cdf(w, y, T), atol=1e-9)
    assert_allclose(fit.quantile(0.0, AT), oracle.quantile(w, y, AT))
    assert_allclose(fit.mean(0.0), w @ y, atol=1e-9)


def test_shapes():
    fit = paper(X, Y)
    assert fit.cdf(0.5, 0).shape == fit.mean(0.5).shape == ()
    assert fit.cdf(np.full((2, 3), 0.5), np.zeros((4, 1))).shape == (2, 3, 4, 1)
    assert fit.cdf().shape == (50, 100)
    assert fit.cdf([], T).shape == fit.cdf_band([], T).lower.shape == (0, 3)
    assert fit.cdf(0.5, [-np.inf, np.inf]).tolist() == [0, 1]
    assert list(fit.quantile_band().to_frame()) == ["x", "q", "estimate", "lower", "upper"]


@pytest.mark.slow
@given(seeds)
def test_row_order_and_scale_of_weights_do_not_matter(seed):
    (x, y), rng = make_wave_data(seed), np.random.default_rng(seed)
    weight, order = rng.integers(0, 4, len(x)), rng.permutation(len(x))
    selected = order[weight[order] > 0]
    assert_fits_equal(
        paper(x, y, sample_weight=weight),
        paper(x[selected], y[selected], sample_weight=weight[selected] * 1e-7),
    )


@pytest.mark.slow
@given(seeds, st.sampled_from([1e-200, 1e-9, -3.7, 1e12, 1e200]), st.floats(-100, 100))
def test_units_and_offset_of_x_do_not_matter(seed, scale, offset):
    x, y = make_wave_data(seed)
    baseline, moved = paper(x, y), paper((x + offset) * scale, y)
    assert_allclose(moved.bandwidth, baseline.bandwidth * abs(scale), rtol=1e-9)
    assert_fits_equal(baseline, moved, (AT + offset) * scale)


@pytest.mark.slow
@given(seeds)
def test_estimates_are_equivariant_to_increasing_transforms(seed):
    x, y = make_wave_data(seed)
    baseline, transformed = paper(x, y), paper(x, np.exp(3 * y))
    assert transformed.bandwidth == baseline.bandwidth
    assert_allclose(transformed.cdf(AT, np.exp(3 * T)), baseline.cdf(AT, T), atol=1e-12)
    assert_allclose(transformed.quantile(AT), np.exp(3 * baseline.quantile(AT)))


@given(seeds)
def test_cdf_is_proper_and_the_quantile_is_its_inverse(seed):
    x, y = make_wave_data(seed)
    fit, q = paper(x, y.round(1), bandwidth=0.15), np.linspace(0.05, 0.95, 7)
    atoms = np.unique(y.round(1))
    cdf = fit.cdf(x.min(), atoms)
    assert (np.diff(cdf) >= 0).all() and cdf[0] >= 0 and cdf[-1] == 1
    assert_array_equal(fit.quantile(x.min(), q), atoms[np.searchsorted(cdf, q)])


@pytest.mark.parametrize("column", [0, 1])
def test_estimates_are_robust_to_one_outlier(column):
    data = np.array(make_wave_data(n=400))
    baseline = paper(*data)
    data[column, data[column].argmax()] = 1e15
    contaminated = paper(*data)
    assert contaminated.cv.bandwidths[0] == baseline.cv.bandwidths[0]
    assert_allclose(contaminated.bandwidth, baseline.bandwidth, rtol=0.2)
    assert_allclose(contaminated.cdf(AT, T), baseline.cdf(AT, T), atol=0.03)


@pytest.mark.filterwarnings("ignore::jaxcdf.BandwidthWarning")
@pytest.mark.parametrize("counts", [(60, 60), (100, 10, 10), (117, 1, 2)])
def test_few_distinct_x_and_atoms_in_y(counts):
    x = np.repeat(np.arange(len(counts)), counts)
    y = np.maximum(Y + 4 * x, 0)
    fit = paper(x, y)
    assert np.isfinite(fit.cdf()).all()
    assert_allclose(fit.cdf(0, 0.0), np.mean(y[x == 0] == 0), atol=0.02)
    assert fit.cdf(0, -1e-300) == 0 and fit.sf(0, y.max()) == 0


@pytest.mark.filterwarnings("ignore::jaxcdf.BandwidthWarning")
def test_few_rows_of_noise_do_not_choose_empty_windows():
    fits = [paper(*np.random.default_rng(seed).uniform(size=(2, 9))) for seed in range(20)]
    assert min(fit.bandwidth / np.ptp(fit.x_grid()) for fit in fits) > 0.08


def test_equal_weights_reach_a_half_exactly():
    fit = paper(np.arange(10), np.arange(10), bandwidth=99, degree=0, kernel="uniform")
    assert fit.quantile(4, np.arange(1, 10) / 10).tolist() == list(range(9))


def test_empty_windows_warn_once_and_leave_other_queries_alone():
    fit = paper(X, Y)
    with pytest.warns(jaxcdf.EmptyWindowWarning, match="2 of 3") as caught:
        values = fit.cdf([0.5, 7, -1e300], T)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert np.isnan(values[1:]).all()
    assert_array_equal(values[0], fit.cdf(0.5, T))
    assert paper(X, Y, neighbours=15).window_rows(1.1) == 15


def test_minimum_at_an_end_extends_the_default_grid_or_is_reported():
    x = np.linspace(0, 1, 900)
    fit = paper(x, np.sin(150 * x) + 0.1 * make_wave_data(n=900)[1])
    assert fit.bandwidth < 0.15 * 0.9 * 900 ** (-1 / 3) * 0.8
    assert fit.cv.bandwidths.min() < fit.bandwidth
    with pytest.warns(jaxcdf.BandwidthWarning, match="largest"):
        paper(x, np.arange(900) % 2)
    assert paper(X, Y, bandwidth=[0.3, 0.5]).cv.status == jaxcdf.core.Status.AT_LOWER_END


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxcdf.BandwidthWarning")
@pytest.mark.parametrize("name", [name for name in MODELS if not name.startswith("plane")])
def test_coarse_to_fine_search_matches_the_full_grid(name):
    with jax.enable_x64(True):
        x, y = map(
            np.asarray, jax.jit(MODELS[name].sample, static_argnums=1)(jax.random.key(1), 900)
        )
    fit = paper(x, y)
    distinct = np.unique(x)  # the grid is built from its definition in docs/bandwidths.md
    outer = len(distinct) // 20 + 1
    spread = distinct[-1 - outer] - distinct[outer]
    lowest = max(0.15 * spread * 900 ** (-1 / 3), 1.001 * np.diff(distinct).min())
    full = np.geomspace(lowest, max(2 * spread, 8 * lowest), 32)
    assert np.isclose(fit.cv.bandwidths[:, None], full).any(axis=0).sum() >= 8
    assert fit.cv.score <= paper(x, y, bandwidth=full).cv.score * (1 + 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("refine", "kernel"),
    [(True, "epanechnikov"), (optax.adam(0.1), "uniform"), (optax.lars(0.1), "epanechnikov")],
)
def test_refinement_improves_the_exact_criterion(refine, kernel):
    coarse, fine = (
        paper(X, Y, bandwidth=[0.3, 1.0], refine=r, kernel=kernel) for r in (False, refine)
    )
    assert fine.cv.score < coarse.cv.score
    assert_allclose(
        fine.cv.score, oracle.cv_score(X, Y, fine.bandwidth, 0.025, kernel=kernel), rtol=1e-9
    )


@pytest.mark.slow
def test_similar_sizes_share_their_programs(compilations):
    def use(n):
        compilations.clear()
        paper(*make_wave_data(n, n)).cdf_band()
        return bool(compilations)

    use(1000)
    assert sum(use(n) for n in range(900, 1000, 10)) <= 2


def test_batched_search_gives_the_same_scores(monkeypatch):
    monkeypatch.setattr(device, "CPU", dataclasses.replace(device.CPU, pairs_per_call=1500))
    actual = paper(X, Y, bandwidth=[0.1, 0.3]).cv.scores
    assert_allclose(actual, [oracle.cv_score(X, Y, h, 0.025) for h in (0.1, 0.3)], rtol=1e-9)


def test_scores_of_new_and_left_out_rows():
    fit, (x, y) = paper(X, Y), make_wave_data(1, 5)
    h, atoms = fit.bandwidth, np.sort(Y)
    assert_allclose(fit.pit(x, y), np.diag(fit.cdf(x, y)), atol=1e-12)
    left_out = oracle.weights(X, h, X[3], sample_weight=1.0 * (np.arange(120) != 3))
    assert_allclose(fit.pit()[3], oracle.proper_cdf(left_out, Y, Y[3:4]), atol=1e-9)
    mass = np.diff(fit.cdf(x[0], atoms), prepend=0)
    for value in (y[0], 9.0):
        energy = mass @ abs(atoms - value) - mass @ abs(atoms - atoms[:, None]) @ mass / 2
        assert_allclose(fit.crps(x[0], value), energy, rtol=1e-9)
    residual = y - fit.quantile(x, 0.9)
    assert_allclose(fit.pinball(x, y, 0.9), np.where(residual > 0, 0.9 * residual, -0.1 * residual))
    assert fit.window_rows(0.5) == np.sum(abs(X - 0.5) < h)


@pytest.mark.slow
def test_z_scores_density_and_draws_against_a_known_distribution():
    fit, (x, y) = paper(*make_wave_data(n=4000), bandwidth=0.04), make_wave_data(1, 500)
    assert np.mean(abs(fit.z_score(x, y) - (y - np.sin(6 * x)) / 0.4)) < 0.15
    low, high = fit.z_score([0.5, 0.5], [-1e9, 1e9])
    assert -4 < low < -2.5 and 2.5 < high < 4
    t = np.linspace(-1, 3, 81)
    density = fit.density(0.25, t)
    assert abs(density - stats.norm.pdf(t, np.sin(1.5), 0.4)).max() < 0.2
    assert_allclose(np.trapezoid(density, t), 1, atol=1e-3)
    assert stats.kstest(fit.draw(0.25, 500), stats.norm(np.sin(1.5), 0.4).cdf).statistic < 0.12
    assert_allclose(fit.slope(0.5), 6 * np.cos(3), rtol=0.25)
    assert_allclose(fit.design_density(0.5), 1, rtol=0.15)


def test_line_is_not_extrapolated_from_nearly_tied_rows():
    x = np.r_[X[:100], 2.0, 2.001]
    y, at = np.r_[Y[:100], -1, 1], 2.1
    fit, line = paper(x, y, bandwidth=0.2), oracle.weights(x, 0.2, at)
    assert line @ y > 100
    assert_allclose(fit.mean(at), oracle.weights(x, 0.2, at, degree=0) @ y)
    assert_allclose(fit.cdf(at, T, raw=True), oracle.raw_cdf(line, y, T))
    assert_allclose(fit.weights(at), line, atol=1e-7)


def test_duplicate_rows_are_reported_but_coincidental_ties_are_not():
    with pytest.warns(jaxcdf.DuplicateRowsWarning, match="20 of 120 .* row 1?0?0 is of row 1?0?0 "):
        paper(np.r_[X[:100], X[:20]], np.r_[Y[:100], Y[:20]], bandwidth=0.2)
    assert paper(X.round(1), Y.round(1), bandwidth=0.2).n == 120


def test_fits_and_bands_pickle_and_describe_themselves():
    band = paper(X, Y, kernel="tricube").mean_band()
    restored = pickle.loads(pickle.dumps(band))
    assert_array_equal(restored.fit.mean_band().upper, band.upper)
    assert "95% band" in repr(restored) and "120 used" in repr(restored.fit)
    assert list(band.fit.to_frame()) == ["x", "q", "estimate"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": Y[1:]}, "y has shape"),
        ({"sample_weight": Y[1:]}, "sample_weight has shape"),
        ({"sample_weight": Y}, "sample_weight must be finite and not negative"),
        ({"x": np.r_[X[1:], np.inf]}, "x is infinite at position 119"),
        ({"y": np.r_[-np.inf, Y[1:]]}, "y is infinite at position 0"),
        ({"x": 0 * X}, "x is constant"),
        ({"x": [*X[1:], "abc"]}, "x must hold numbers; got 'abc' at position 119"),
        ({"x": [], "y": []}, "at least 3"),
        ({"bandwidth": 0}, "bandwidth must be positive"),
        ({"bandwidth": [0.1, -2]}, "bandwidth must be positive and finite; got -2"),
        ({"bandwidth": "CV"}, "Did you mean 'cv'"),
        ({"kernel": "gausian"}, "Did you mean 'gaussian'"),
        ({"degree": 3}, "degree"),
        ({"trim": 2.5}, "Did you mean 0.025"),
        ({"neighbours": 0.1}, "neighbours"),
        ({"x": "incom", "data": {"income": X}}, "Did you mean 'income'"),
        ({"x": np.arange(3e6), "y": np.arange(3e6), "kernel": "gaussian"}, "limited to"),
    ],
)
def test_invalid_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        paper(**{"x": X, "y": Y} | changes)


@pytest.mark.parametrize(
    ("q", "message"), [(50, "Did you mean 0.5"), (0, "q must"), (np.nan, "q must")]
)
def test_invalid_quantiles_are_named(q, message):
    with pytest.raises(ValueError, match=message):
        paper(X, Y, bandwidth=0.2).quantile(0.5, q)


@pytest.mark.parametrize(
    "optimiser", [optax.lookahead(optax.adam(0.1), 5, 0.5), optax.contrib.sophia(0.1)]
)
def test_invalid_optimiser_is_rejected(optimiser):
    with pytest.raises(ValueError, match="cannot refine"):
        paper(X, Y, bandwidth=[0.3, 1.0], refine=optimiser)


def test_batched_draws_follow_the_fitted_distribution():
    fit = paper(X, Y, bandwidth=0.2)
    draws = fit.draw(AT, 400_000)
    assert_allclose((draws[..., None] <= T).mean(axis=1), fit.cdf(AT, T), atol=0.003)


def test_kernel_follows_the_present_value_of_its_globals():
    power = [1]

    def kernel(u):
        return jax.numpy.maximum(1 - u * u, 0) ** power[0]

    for power[0], name in ((1, "epanechnikov"), (2, "biweight")):
        actual = paper(X, Y, bandwidth=0.2, kernel=kernel).mean(0.5)
        assert_allclose(actual, oracle.weights(X, 0.2, 0.5, kernel=name) @ Y)
