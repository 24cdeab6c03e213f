"""Adjusted contrasts and the expected shortfall, against classical estimates and known truths."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxcdf
from jaxcdf import core

T = np.array([0.3, 0.8, 1.5])


def draw_confounded(seed, n=800, strength=2.0):
    rng = np.random.default_rng(seed)
    age = rng.normal(size=n)
    treated = rng.random(n) < special.expit(strength * np.tanh(age))
    return {"age": age, "treated": treated}, 2 * age + treated + rng.normal(size=n)


def contains(band, expected):
    return ((band.lower <= expected) & (expected <= band.upper)).all()


@pytest.fixture(scope="module")
def confounded_fit():
    return jaxcdf.fit(*draw_confounded(0))


def test_contrast_removes_confounding(confounded_fit):
    x, y = draw_confounded(0)
    assert y[x["treated"]].mean() - y[~x["treated"]].mean() > 2.5
    mean = confounded_fit.estimate_contrast("treated", target="mean")
    assert contains(mean, 1) and mean.upper - mean.lower < 0.5
    quantiles = confounded_fit.estimate_contrast(
        "treated", reference=True, value=False, q=[0.5, 0.9]
    )
    assert contains(quantiles, -1) and (quantiles.upper - quantiles.lower < 1.3).all()
    cdf = confounded_fit.estimate_contrast("treated")
    value, reference = (stats.norm.cdf(cdf.t, shift, 5**0.5) for shift in (1, 0))
    assert contains(cdf, value - reference) and contains(cdf.value, value)
    assert contains(cdf.reference, reference) and (np.diff(cdf.value.estimate) >= 0).all()


def test_survival_contrast_is_the_complement_and_has_a_table_and_a_figure(confounded_fit):
    cdf, sf = (confounded_fit.estimate_contrast("treated", t=T, target=k) for k in ("cdf", "sf"))
    assert_array_equal([sf.estimate, sf.lower], [-cdf.estimate, -cdf.upper])
    assert_array_equal(sf.value.upper, 1 - cdf.value.lower)
    assert isinstance(sf, jaxcdf.Band) and list(sf.to_frame()) == [
        "t",
        "estimate",
        "lower",
        "upper",
    ]
    assert len(sf.plot().figure.axes) == 2


def test_without_other_columns_it_is_the_two_sample_comparison():
    rng = np.random.default_rng(1)
    group = rng.choice(list("abc"), 1500)
    y = rng.exponential(1 + (group == "c"))
    fit, first, second = jaxcdf.fit(group, y), y[group == "c"], y[group == "a"]
    mean = fit.estimate_contrast("x", "a", "c", target="mean")
    interval = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert_allclose([mean.lower, mean.upper], interval, atol=0.02)
    cdf = fit.estimate_contrast("x", "a", "c", T).estimate
    assert_allclose(
        cdf, np.mean(first[:, None] <= T, 0) - np.mean(second[:, None] <= T, 0), atol=2e-3
    )
    medians = fit.estimate_contrast("x", "a", "c", q=0.5)
    assert_allclose(medians.value.estimate, np.median(first), rtol=0.02)


def test_separated_groups_have_independent_means_and_tails():
    noise, group = np.random.default_rng(7).normal(size=1001), np.arange(1001) % 3 == 0
    fit = jaxcdf.fit(group, 100 * group + noise)
    mean = fit.estimate_contrast("x", target="mean").estimate
    assert_allclose(mean, 100 + noise[group].mean() - noise[~group].mean(), atol=0.005)
    band = fit.estimate_contrast("x", q=[0.001, 0.99]).reference
    assert (
        band.lower[0] == -np.inf and abs(band.estimate[1] - np.quantile(noise[~group], 0.99)) < 0.1
    )


def test_censored_trial_matches_kaplan_meier_and_ends_with_the_follow_up():
    rng = np.random.default_rng(2)
    arm = rng.integers(0, 2, 800)
    times, limits = rng.exponential(1 + arm / 2), rng.uniform(0.2, 2.5, 800)
    y, event = np.minimum(times, limits), times <= limits
    fit = jaxcdf.fit({"arm": arm, "noise": rng.random(800)}, y, event=event)
    band = fit.estimate_contrast("arm", t=T, target="sf", simultaneous="none")
    for side, mask in ((band.value, arm == 1), (band.reference, arm == 0)):
        curve = stats.ecdf(stats.CensoredData.right_censored(y[mask], ~event[mask])).sf
        assert_allclose(side.estimate, curve.evaluate(T), atol=0.006)
        low, high = (edge.evaluate(T) for edge in curve.confidence_interval())
        assert_allclose(side.upper - side.lower, high - low, rtol=0.12)
    restricted = fit.estimate_contrast("arm", target="mean", horizon=2)
    assert contains(restricted, 1.5 * -np.expm1(-2 / 1.5) + np.expm1(-2))
    with pytest.warns(jaxcdf.FollowUpWarning):
        beyond = fit.estimate_contrast("arm", q=[0.3, 0.99])
    assert np.isnan(beyond.estimate).tolist() == np.isinf(beyond.upper).tolist() == [False, True]


def test_clusters_widen_the_band_and_discrete_quantiles_stay_on_their_values():
    rng, labels = np.random.default_rng(3), np.arange(600) % 30
    y = rng.poisson(3 * rng.gamma(4, 0.25, 30)[labels])
    fits = [jaxcdf.fit(labels < 15, y, cluster=cluster) for cluster in (labels, None)]
    clustered, independent = (fit.estimate_contrast("x", target="mean") for fit in fits)
    means = np.bincount(labels, y) / 20
    expected = stats.ttest_ind(means[:15], means[15:]).confidence_interval()
    assert_allclose([clustered.lower, clustered.upper], expected, atol=0.1)
    assert independent.upper - independent.lower < 0.6 * (clustered.upper - clustered.lower)
    band = fits[1].estimate_contrast("x", q=[0.25, 0.5])
    assert not (np.array([band.estimate, band.lower, band.upper]) % 1).any()


def test_poor_overlap_warns_and_bad_arguments_name_their_cause(confounded_fit):
    with pytest.warns(jaxcdf.OverlapWarning, match="barely overlap"):
        jaxcdf.fit(*draw_confounded(1, 300, 30)).estimate_contrast("treated", q=0.5)
    for arguments, keywords, message in (
        (["age"], {}, "Give both reference and value"),
        (["age", 0, 1], {}, "one value that rows have"),
        (["treated", True, "yes"], {}, "no category 'yes'"),
        (["treated", True, True], {}, "must differ"),
        (["treated"], {"t": 0, "q": 0.5}, "Give one of"),
        (["treated"], {"q": 0.5, "horizon": 1}, "horizon applies"),
    ):
        with pytest.raises(ValueError, match=message):
            confounded_fit.estimate_contrast(*arguments, **keywords)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
def test_core_contrast_under_jit_matches_numpy():
    x, y = draw_confounded(4, 60)

    def estimate(x, y):
        fitted = core.fit(x, y, 0.1, kinds=("unordered",))
        return core.estimate_contrast(fitted, 0, 0, 1, q=np.array([0.3, 0.6])).difference.curves

    assert_allclose(jax.jit(estimate)(1.0 * x["treated"], y), estimate(1.0 * x["treated"], y))


def test_shortfall_matches_samples_of_the_fit_and_a_normal_tail():
    rng = np.random.default_rng(5)
    x = rng.random(5000)
    fit = jaxcdf.fit(x, 3 * x + rng.normal(size=5000))
    draws = np.sort(fit.draw(0.5, 200_000))
    assert_allclose(fit.compute_shortfall(0.5, 0.9), draws[180_000:].mean(), atol=0.015)
    assert_allclose(fit.compute_shortfall(0.5, 0.1, "lower"), draws[:20_000].mean(), atol=0.015)
    q = np.array([0.5, 0.95])
    expected = np.c_[[0.6, 2.4]] + stats.norm.pdf(stats.norm.ppf(q)) / (1 - q)
    assert_allclose(fit.compute_shortfall([0.2, 0.8], q), expected, atol=0.1)
    with pytest.raises(ValueError, match="Unknown tail"):
        fit.compute_shortfall(0.5, 0.9, "right")


@pytest.mark.parametrize("options", [{}, {"bandwidth": 0.3, "degree": 0}])
def test_the_two_shortfalls_of_a_discrete_y_make_up_its_mean(options):
    rng = np.random.default_rng(6)
    fit = jaxcdf.fit(rng.random(300), rng.poisson(2, 300), **options)
    lower, upper = (fit.compute_shortfall(0.5, 0.7, tail) for tail in ("lower", "upper"))
    assert_allclose(0.7 * lower + 0.3 * upper, fit.mean(0.5), rtol=1e-3)
