"""Custom estimators and bands get the same data through `fit` and through the core."""

import pickle

import numpy as np
import pytest
from custom_methods import LocalNormal, LocalNormalFit, Margin, Normal
from numpy.testing import assert_allclose
from scipy import stats

import jaxcdf
from jaxcdf import core

pytestmark = pytest.mark.usefixtures("float64")
RNG = np.random.default_rng(0)
X = RNG.uniform(0, 500, 50)
Y = 300 * np.sin(X / 80) + 40 * RNG.normal(size=50)
ESTIMATOR = LocalNormal(bandwidth=30.0, noise_scale=40.0)


def compute_local_mean(point, row_mask=True):
    return np.average(Y, weights=np.exp(-0.5 * ((X - point) / 30) ** 2) * row_mask)


def test_estimator_fields_are_in_the_units_of_the_data():
    expected = stats.norm.ppf(0.9, compute_local_mean(200), 40)
    assert_allclose(jaxcdf.fit(X, Y, estimator=ESTIMATOR).quantile(200, 0.9), expected)
    assert_allclose(core.quantile(X, Y, 1.0, 200, 0.9, estimator=ESTIMATOR), expected)


@pytest.mark.parametrize(
    "options", [{}, {"bandwidth": 60}, {"degree": 0}, {"estimator": ESTIMATOR}]
)
def test_band_fields_are_in_the_units_of_the_data(options):
    fit = jaxcdf.fit(X, Y, **options)
    band = fit.mean_band([100, 300], method=Margin(7.0))
    assert_allclose(band.upper, fit.mean([100, 300]) + 7)
    assert_allclose(band.x, [100, 300])


@pytest.mark.slow
@pytest.mark.parametrize("cluster", [None, np.arange(50) % 10])
def test_scores_are_held_out_when_the_estimator_ignores_leave_out(cluster):
    labels = np.arange(50) if cluster is None else cluster
    means = [compute_local_mean(x, labels != label) for x, label in zip(X, labels, strict=True)]
    expected = stats.norm.cdf(Y, means, 40)
    fit = jaxcdf.fit(X, Y, estimator=ESTIMATOR, cluster=cluster)
    assert_allclose(fit.pit(), expected)
    assert_allclose(pickle.loads(pickle.dumps(fit)).z_score(), stats.norm.ppf(expected))
    assert_allclose(core.pit(X, Y, 1.0, estimator=ESTIMATOR, cluster=cluster), expected)
    assert_allclose(fit.pit(X[0], Y[0]), stats.norm.cdf(Y[0], compute_local_mean(X[0]), 40))


def test_untraceable_estimator_must_use_leave_out_to_be_scored():
    class NumpyEstimator(core.Estimator):
        def fit(self, sample, tuning):
            return LocalNormalFit(sample.x[0], np.asarray(sample.y), sample.weight, 30.0, 40.0)

    class RowDependentFit(core.Fitted):
        scale: float

        def at(self, point, leave_out=None):
            return Normal(point[0] * 0 + (0 if leave_out is None else leave_out), self.scale)

    class RowDependentEstimator(core.Estimator):
        def fit(self, sample, tuning):
            return RowDependentFit(float(np.max(sample.weight)) * 500)

    with pytest.raises(ValueError, match="ignores leave_out"):
        jaxcdf.fit(X, Y, estimator=NumpyEstimator()).pit()
    actual = jaxcdf.fit(X, Y, estimator=RowDependentEstimator()).pit()
    assert_allclose(actual, stats.norm.cdf(Y, np.arange(50), 500))


@pytest.mark.parametrize("estimator", ["auto", "preadjusted", ESTIMATOR])
@pytest.mark.parametrize(
    ("function", "args"),
    [
        (core.cv_score, (X, Y, 50)),
        (core.select_bandwidth, (X, Y)),
        (core.refine_bandwidth, (X, Y, 50)),
        (core.weights, (X, 50, 100)),
        (core.half_width, (X, 50, 100)),
        (core.design_density, (X, 50, 100)),
    ],
)
def test_kernel_functions_reject_other_estimators(function, args, estimator):
    with pytest.raises(ValueError, match=f"{function.__name__} is defined for estimator="):
        function(*args, estimator=estimator)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"bandwidth": 90}, {"event": np.arange(50) % 5 > 0}], ids=str
)
def test_band_method_can_query_the_fit_with_plain_numbers(options):
    fit, distributions = jaxcdf.fit(X, Y + 500, **options), []

    class Recorder(Margin):
        def edges(self, pipeline, request):
            distributions.append(pipeline.fitted.at([250]))
            return super().edges(pipeline, request)

    fit.quantile_band(250, 0.5, method=Recorder())
    assert_allclose(distributions[0].quantile([0.1, 0.5]), fit.quantile(250, [0.1, 0.5]))
    assert_allclose(distributions[0].cdf(500), fit.cdf(250, 500))
    assert_allclose(distributions[0].sf(t=np.array(500.0)), fit.sf(250, 500))
