"""The scikit-learn estimator."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxcdf
from jaxcdf.sklearn import DistributionRegressor

EXPECTED_FAILURES = {
    f"check_sample_weight_equivalence_on_{kind}_data": "weights are not frequencies"
    for kind in ("dense", "sparse")
}
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"one": 1.0, "age": RNG.uniform(size=200), "dose": RNG.uniform(size=200)})
Y = pd.Series(np.sin(6 * FRAME.age) + RNG.normal(0, 0.3, 200), name="response")


@pytest.mark.slow
@parametrize_with_checks(
    [DistributionRegressor()], expected_failed_checks=lambda _: EXPECTED_FAILURES
)
def test_scikit_learn_estimator_checks_pass(estimator, check):
    check(estimator)


@pytest.mark.parametrize("options", [{}, {"bandwidth": 300}])
def test_regressor_predictions_match_fit(options):
    x, y = jaxcdf.datasets.engel().to_numpy().T
    model, fit = DistributionRegressor(**options).fit(x[:, None], y), jaxcdf.fit(x, y, **options)
    at = np.array([[600.0], [1200]])
    assert_allclose(model.predict(at), fit.mean(at[:, 0]))
    assert_allclose(model.predict_cdf(at, [400, 800]), fit.cdf(at[:, 0], [400, 800]))
    assert_allclose(model.predict_interval(at, 0.8), fit.quantile(at[:, 0], [0.1, 0.9]))
    assert model.predict_quantiles(at, 0.5).shape == (2,)
    with pytest.raises(ValueError, match="level"):
        model.predict_interval(at, 90)


def test_pipeline_with_many_collinear_columns_comes_close_to_the_truth():
    rng = np.random.default_rng(0)
    code = rng.integers(0, 12, 600)
    rows = pd.DataFrame({"group": code.astype(str), "x": rng.uniform(size=600), "one": 1.0})
    truth = np.sin(6 * rows.x) + code % 3
    y = truth + rng.normal(0, 0.3, 600)
    columns = make_column_transformer((OneHotEncoder(), ["group"]), remainder="passthrough")
    assert sparse.issparse(columns.fit_transform(rows))
    model = make_pipeline(columns, DistributionRegressor())
    assert cross_val_score(model, rows, y, cv=2).min() > 1 - 1.35 * 0.3**2 / y.var()

    model.fit(rows, y)
    low, high = model[-1].predict_interval(model[0].transform(rows)).T
    assert abs((truth + rng.normal(0, 0.3, 600)).between(low, high).mean() - 0.9) < 0.04


@pytest.mark.parametrize(
    "bandwidth",
    [[9.0, 0.2, 0.5], [[9.0, 0.2, 0.5]], {"dose": 0.5, "one": 9.0, "age": 0.2}],
    ids=str,
)
def test_bandwidths_follow_their_features_when_a_column_is_dropped(bandwidth):
    model = DistributionRegressor(bandwidth=bandwidth).fit(FRAME, Y)
    assert_allclose(model.distribution_.bandwidth, [0.2, 0.5])


def test_bandwidth_needs_an_entry_for_each_feature():
    model = DistributionRegressor(bandwidth=[9.0, 0.2]).fit(FRAME[["one", "age"]].to_numpy(), Y)
    assert model.distribution_.bandwidth == 0.2
    with pytest.raises(ValueError, match=r"shape \(2,\), but X has 3 features"):
        model.fit(FRAME, Y)


def test_distribution_keeps_feature_names():
    model = DistributionRegressor().fit(FRAME, Y)
    assert model.distribution_.summary().startswith("Distribution of response given age, dose")
    assert_allclose(model.distribution_.mean(FRAME[:3]), model.predict(FRAME[:3]))


def test_sample_weight_is_passed_to_fit_and_zero_removes_a_row():
    weights = RNG.uniform(0.5, 3, 200) * (np.arange(200) > 0)
    frame = FRAME[["one", "age"]].assign(one=np.r_[5.0, np.ones(199)])
    model = DistributionRegressor().fit(frame, Y, sample_weight=weights)
    expected = jaxcdf.fit(FRAME.age, Y, sample_weight=weights).mean(FRAME.age[1:4])
    assert_allclose(model.predict(frame[1:4]), expected)


def test_default_takes_missing_features():
    frame = FRAME.assign(dose=FRAME.dose.where(np.arange(200) % 4 > 0))
    model = DistributionRegressor().fit(frame, Y)
    assert model.distribution_.n == 200
    assert np.isfinite(model.predict(frame)).all()


def test_wide_sparse_input_is_rejected_without_densifying():
    rows = sparse.eye_array(100_000, format="csr")
    with pytest.raises(ValueError, match="more than 200 usable columns"):
        DistributionRegressor().fit(rows, np.arange(100_000))


@pytest.mark.slow
def test_scikit_learn_is_imported_only_when_asked_for():
    code = "import sys, jaxcdf; assert 'sklearn' not in sys.modules; jaxcdf.sklearn"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
