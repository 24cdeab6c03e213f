import functools
import itertools

import jax
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose

import jaxcdf
from jaxcdf import core
from jaxcdf.core.bands.paper import draw_resample_counts
from jaxcdf.core.sample import make_sample
from jaxcdf.simulation import MODELS

paper = functools.partial(jaxcdf.fit, estimator="local_polynomial")
AT, T, Q = np.linspace(-0.6, 0.6, 7), np.linspace(-3, 3, 41), np.array([0.25, 0.5, 0.75])


def make_sine_data(seed, n=200):
    rng = np.random.default_rng(seed)
    x = rng.triangular(-1, 0, 1, n)
    return x, 2 * np.sin(np.pi * x) + rng.triangular(-1, 0, 1, n)


X, Y = make_sine_data(0)


@pytest.fixture(scope="module")
def fit():
    return paper(X, Y)


def compute_all_bands(fit, x=AT, **options):
    return (
        fit.cdf_band(x, T, **options),
        fit.quantile_band(x, Q, **options),
        fit.mean_band(x, **options),
    )


@pytest.mark.parametrize("x_unit", [None, 1.0])
def test_certainty_bands_are_equations_10_to_12(fit, x_unit):
    h = fit.bandwidth
    cdf, quantile, mean = compute_all_bands(fit, method="certainty", x_unit=x_unit)
    half = np.array([oracle.half_width(X, h, a, x_unit) for a in AT])
    assert_allclose(cdf.upper, np.minimum(fit.cdf(AT, T) + half[:, None], 1), atol=1e-9)
    assert_allclose(cdf.lower, np.maximum(fit.cdf(AT, T) - half[:, None], 0), atol=1e-9)
    assert_allclose(mean.upper - mean.estimate, np.ptp(Y) * half, atol=1e-9)
    call_options = fit.mean_band(AT, method="certainty", x_unit=x_unit, y_range=(-3, 3))
    assert_allclose(call_options.estimate - call_options.lower, 6 * half, atol=1e-9)

    w = oracle.weights(X, h, AT[2], degree=0)
    spread = min(np.sqrt(w @ (Y - w @ Y) ** 2), np.ptp(oracle.quantile(w, Y, Q)) / 1.349)
    g = 0.9 * spread * (w @ w) ** 0.2
    density = oracle.KERNELS["gaussian"]((quantile.estimate[2][:, None] - Y) / g) @ w / g
    assert_allclose(quantile.upper[2] - quantile.estimate[2], 2 * half[2] / density, rtol=1e-9)


@pytest.mark.usefixtures("float64")
def test_envelope_is_the_hull_of_resampled_certainty_bands():
    key, h, order = jax.random.key(3), 0.3, np.argsort(Y)
    lowers = []
    for b in range(5):
        counts = draw_resample_counts(
            jax.random.fold_in(key, b), make_sample(X[None], Y, np.ones(200))
        )
        x, y = (np.repeat(v[order], np.asarray(counts, int)) for v in (X, Y))
        assert len(x) == 200
        lowers.append(
            [
                oracle.proper_cdf(oracle.weights(x, h, a), y, T) - oracle.half_width(x, h, a, 1)
                for a in AT
            ]
        )
    band = core.envelope_band(key, X, Y, h, AT, T, resamples=5, x_unit=1.0)
    assert_allclose(band.lower, np.clip(np.min(lowers, axis=0), 0, band.estimate), atol=1e-9)


def test_constants_of_the_theorem():
    density, cdf = np.array([0.3, 1.0]), np.array([[0.1, 0.5], [0.5, 0.9]])
    assert_allclose(core.sigma_f(density) ** 2, 0.6 / (2 * 0.3), rtol=1e-6)
    assert_allclose(core.sigma_f(density, cdf) ** 2, [1.2 * 0.3, 1.2 * 0.25 / 0.3], rtol=1e-6)


def test_scopes_and_levels_are_nested_and_edges_are_monotone(fit):
    claims = [(0.8, "none"), (0.8, "each_x"), (0.8, "all"), (0.99, "all")]
    for bands in zip(
        *(compute_all_bands(fit, level=p, simultaneous=s) for p, s in claims), strict=True
    ):
        for inner, outer in itertools.pairwise(bands):
            assert (outer.lower <= inner.lower).all() and (inner.upper <= outer.upper).all()
            assert (inner.lower <= inner.estimate).all() and (inner.estimate <= inner.upper).all()
        assert (bands[3].upper > bands[2].upper).any() and (bands[2].upper > bands[1].upper).any()
        if bands[0].target != "mean":
            for edge in (bands[2].lower, bands[2].upper):
                assert (edge[:, 1:] >= edge[:, :-1]).all()


def test_band_depends_on_the_set_of_x_not_on_their_order_or_on_t(fit):
    band, shuffled = fit.cdf_band(AT, T), fit.cdf_band(AT[[3, 0, 6, 1, 1, 5, 2, 4]], T[::4])
    assert_allclose(shuffled.upper[1], band.upper[0, ::4], atol=1e-12)


def test_seed_affects_only_the_envelope(fit):
    for method, same in (("calibrated", True), ("envelope", False)):
        first, repeated, reseeded = (
            fit.cdf_band(AT, T, method=method, seed=s).lower for s in (0, 0, 1)
        )
        assert np.array_equal(first, repeated) and np.array_equal(first, reseeded) == same


def test_median_alone_is_narrower_than_among_many_quantiles(fit):
    single, multiple = fit.quantile_band(AT, 0.5), fit.quantile_band(AT, np.arange(1, 8) / 8)
    assert (single.upper - single.lower).sum() < (multiple.upper - multiple.lower)[:, 3].sum()


def test_uneven_sample_weights_widen_the_band(fit):
    weighted = paper(X, Y, sample_weight=np.resize([1, 1, 1, 30], 200), bandwidth=fit.bandwidth)
    wide, narrow = weighted.cdf_band(0, T), fit.cdf_band(0, T)
    assert (wide.upper - wide.lower).mean() > 1.15 * (narrow.upper - narrow.lower).mean()


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
def test_coverage_holds_with_a_large_fixed_bandwidth():
    fits = [paper(*make_sine_data(seed), bandwidth=50) for seed in range(20)]
    truth = np.array([MODELS["sine"].cdf(a, T) for a in AT])
    bands = [fit.cdf_band(AT, T) for fit in fits]
    assert sum(((b.lower <= truth) & (truth <= b.upper)).all() for b in bands) >= 18


@pytest.mark.parametrize("method", ["calibrated", "certainty", "envelope"])
def test_empty_window_gives_the_widest_band_and_one_warning(fit, method):
    with pytest.warns(jaxcdf.EmptyWindowWarning) as caught:
        cdf, quantile, mean = compute_all_bands(fit, [0.0, 5.0], method=method)
    assert len(caught) == 3
    assert (
        np.isnan(cdf.estimate[1]).all() and (cdf.lower[1] == 0).all() and (cdf.upper[1] == 1).all()
    )
    for band in (quantile, mean):
        assert np.isneginf(band.lower[1]).all() and np.isposinf(band.upper[1]).all()
        assert np.isfinite(band.upper[0]).any()


@pytest.mark.filterwarnings("ignore::jaxcdf.JaxcdfWarning")
def test_band_is_unbounded_between_two_distinct_x():
    band = paper(np.arange(200) % 2, Y).cdf_band([0, 0.5], 0.0)
    assert band.upper[0] - band.lower[0] < 0.4
    assert (band.lower[1], band.upper[1]) == (0, 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxcdf.JaxcdfWarning")
@pytest.mark.parametrize("method", ["calibrated", "envelope"])
def test_nine_rows_give_a_wide_band(method):
    for band in compute_all_bands(paper(X[:9], Y[:9]), np.median(X[:9]), method=method):
        assert (band.lower <= band.estimate).all() and (band.estimate <= band.upper).all()
        assert (band.upper - band.lower).max() > 0.8


def test_upper_edge_is_positive_without_events_in_the_window():
    band = paper(X, (X > 0.5) * 1.0).mean_band(-0.3)
    assert band.estimate == 0 and band.upper > 0.05


def test_engel_median_is_bounded_over_the_central_incomes():
    band = paper("income", "foodexp", data=jaxcdf.datasets.engel()).quantile_band(q=0.5)
    assert np.isfinite(band.upper - band.lower).all()
    assert band.lower[30] > band.upper[0]


def test_difference_band_excludes_zero_only_with_a_shift(fit):
    x, y = make_sine_data(1)
    same, shifted = (jaxcdf.difference_band(fit, paper(x, y + d), AT, T) for d in (0, 3))
    assert ((same.lower <= 0) & (same.upper >= 0)).all()
    assert (shifted.lower > 0).any()
    assert_allclose(same.estimate, fit.cdf(AT, T) - paper(x, y).cdf(AT, T), atol=1e-12)


def test_exceedance_band(fit):
    band = fit.sf_band(AT, [0.0, 1.0])
    assert_allclose(band.estimate, fit.sf(AT, [0.0, 1.0]), atol=1e-12)
    assert_allclose(band.upper, 1 - fit.cdf_band(AT, [0.0, 1.0]).lower)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": 95}, "Did you mean 0.95"),
        ({"method": "envelope", "level": 0.9}, "no confidence level"),
        ({"method": "envelop"}, "Did you mean 'envelope'"),
        ({"simultaneous": "each"}, "Did you mean 'each_x'"),
        ({"levels": 0.9}, "Did you mean 'level'"),
        ({"resamples": 10}, "resamples does not apply"),
        ({"method": "envelope", "resamples": 0}, "resamples must be"),
        ({"method": "certainty", "x_unit": 0.01}, "x_unit must exceed"),
    ],
)
def test_invalid_options_are_named(fit, options, message):
    with pytest.raises(ValueError, match=message):
        fit.cdf_band(AT, T, **options)
