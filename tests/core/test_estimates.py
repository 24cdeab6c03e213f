from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from statsmodels.nonparametric.kernel_regression import KernelReg

import jaxcdf
from jaxcdf import core

pytestmark = pytest.mark.usefixtures("float64")
X, Y, WEIGHT = oracle.make_edge_case_data(0)
AT = np.array([-0.1, 0.0, 0.33, 1.0, 1.3, 1.75, 2.0, 3.0, 3.6, 4.1])
T = np.r_[-9, np.unique(Y)[::3], 0.05, 9]
Q = np.array([0.03, 0.25, 0.5, 0.9])


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


def test_engel_values_from_r_np():
    x, y = jaxcdf.datasets.engel().to_numpy().T
    reference = pd.read_csv(Path(__file__).parents[1] / "data" / "engel-values.csv")
    for (degree, kernel, h), rows in reference.groupby(["degree", "kernel", "h"]):
        values = core.pit(x, y, h, rows.x, rows.t, degree=degree, kernel=kernel)
        assert_allclose(values, rows.F, rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("kernel", "degree"), [(k, 1) for k in oracle.KERNELS] + [("epanechnikov", 0), ("biweight", 2)]
)
def test_weights_match_least_squares(kernel, degree):
    h = 0.6 if kernel == "gaussian" else 0.23
    options = {"degree": degree, "kernel": kernel, "sample_weight": WEIGHT}
    assert_close(
        core.weights(X, h, AT, **options), [oracle.weights(X, h, a, **options) for a in AT]
    )


@pytest.mark.parametrize("options", [{}, {"sample_weight": WEIGHT}, {"neighbours": 7}])
def test_estimates_match_loops(options):
    w = np.array([oracle.weights(X, 0.23, a, **options) for a in AT])
    proper = np.array([oracle.proper_cdf(row, Y, T) for row in w])
    assert_close(core.cdf(X, Y, 0.23, AT, T, **options), [oracle.raw_cdf(row, Y, T) for row in w])
    assert_close(core.cdf(X, Y, 0.23, AT, T, raw=False, **options), proper)
    assert_close(core.sf(X, Y, 0.23, AT, T, raw=False, **options), 1 - proper)
    assert_close(
        core.quantile(X, Y, 0.23, AT, Q, **options), [oracle.quantile(row, Y, Q) for row in w]
    )
    assert_close(core.mean(X, Y, 0.23, AT, **options), w @ Y)


def test_many_rows_and_points_in_batches():
    rng = np.random.default_rng(1)
    x, y, at = rng.uniform(size=5001), rng.normal(size=5001).round(2), np.linspace(0, 1, 117)
    w = [oracle.weights(x, 0.01, a) for a in at[::29]]
    assert_close(
        core.cdf(x, y, 0.01, at, T, raw=False)[::29], [oracle.proper_cdf(r, y, T) for r in w]
    )
    assert_close(core.quantile(x, y, 0.01, at, Q)[::29], [oracle.quantile(r, y, Q) for r in w])


def test_row_exactly_h_away_has_no_weight_unless_the_kernel_is_uniform():
    x = np.array([0.0, 49.0, 200.0])  # 49 * (1 / 49) < 1
    assert np.isnan(core.weights(x, 49.0, 98.0)).all()
    assert_close(core.weights(x, 49.0, 98.0, kernel="uniform"), [0, 1, 0])
    lattice, options = np.arange(30) / 10, {"kernel": "uniform", "degree": 0}
    assert_close(
        core.weights(lattice, 0.3, lattice, **options),
        [oracle.weights(lattice, 0.3, a, **options) for a in lattice],
    )


def test_design_density_and_slope():
    kernel = oracle.KERNELS["epanechnikov"]
    density = [WEIGHT @ kernel((X - a) / 0.3) / (0.3 * WEIGHT.sum()) for a in AT]
    assert_close(core.design_density(X, 0.3, AT, sample_weight=WEIGHT), density)
    slopes = [np.polyfit(X, Y, 1, w=np.sqrt(kernel((X - a) / 0.3)))[0] for a in (0.33, 2.0)]
    assert_close(core.slope(X, Y, 0.3, [0.33, 2.0, 4.1]), [*slopes, np.nan])


@pytest.mark.parametrize("name", oracle.KERNELS)
def test_kernel_constants(name):
    kernel, density = core.KERNELS[name], oracle.KERNELS[name]
    radius = 10 if name == "gaussian" else 1
    assert_close(kernel.roughness, 2 * quad(lambda u: density(u) ** 2, 0, radius)[0])
    assert_close(kernel.variance, 2 * quad(lambda u: u * u * density(u), 0, radius)[0])
    assert_close(kernel.shape(jnp.array(0.3)) / kernel.area, density(0.3))


def test_custom_kernel_need_not_integrate_to_one():
    def own(u):
        return 7 * jnp.maximum(1 - u**2, 0)

    assert_close(
        core.half_width(X, 0.3, AT[:3], kernel=own), [oracle.half_width(X, 0.3, a) for a in AT[:3]]
    )
    assert_close(core.cv_score(X, Y, 0.33, kernel=own), oracle.cv_score(X, Y, 0.33))
    with pytest.raises(ValueError, match="kernel"):
        core.mean(X, Y, 0.3, AT, kernel=lambda u: u)


def test_adjusted_nadaraya_watson():
    options = {"sample_weight": WEIGHT, "estimator": "adjusted_nw"}
    expected = [oracle.adjusted_weights(X, 0.23, a, WEIGHT) for a in AT]
    assert_close(core.weights(X, 0.23, AT, **options), expected)
    slope = jax.grad(lambda h: core.mean(X, Y, h, 0.33, **options))(0.23)
    ends = [oracle.adjusted_weights(X, h, 0.33, WEIGHT) @ Y for h in (0.23 - 1e-6, 0.23 + 1e-6)]
    assert_allclose(slope, np.diff(ends)[0] / 2e-6, rtol=1e-5)


def test_fit_and_the_core_select_and_estimate_alike_with_tilted_weights():
    fit = jaxcdf.fit(X, Y, estimator="adjusted_nw")
    h = core.select_bandwidth(X, Y, trim=0.025, estimator="adjusted_nw").bandwidth
    assert_close(fit.cdf(0.33, T), oracle.raw_cdf(oracle.adjusted_weights(X, float(h), 0.33), Y, T))


def make_mixed_data(n=80):
    rng = np.random.default_rng(2)
    x = np.c_[rng.uniform(size=(n, 2)), rng.integers(0, 3, n), rng.integers(0, 4, n)]
    return x, (x @ [1, -1, 0.3, 0.2] + rng.normal(0, 0.3, n)).round(1)


KINDS = ("continuous", "continuous", "unordered", "ordered")
H = np.array([0.7, 0.9, 0.2, 0.4])


@pytest.mark.parametrize("degree", [1, 2])
def test_mixed_covariates_match_loops(degree):
    x, y = make_mixed_data()
    options = {"kinds": KINDS, "degree": degree}
    assert_close(
        core.weights(x, H, x[:5], **options),
        [oracle.mixed_weights(x, H, a, **options) for a in x[:5]],
    )
    expected = oracle.cv_score(x, y, H, weigh=oracle.mixed_weights, **options)
    assert_close(core.cv_score(x, y, H, **options), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("degree", "columns"), [(0, 4), (1, 2)])
def test_mixed_covariates_match_statsmodels(degree, columns):
    # Its local linear fit is linear in category codes too, so degree 1 is compared without them.
    x, y = make_mixed_data()
    x, h = x[:, :columns], H[:columns] / 2
    li_racine = {"ukertype": "aitchison_aitken_reg", "okertype": "wangryzin_reg"}
    peer = KernelReg((y <= 0.5) * 1.0, x, "ccuo"[:columns], ["lc", "ll"][degree], h, **li_racine)
    actual_values = core.cdf(
        x, y, h, x[:9], 0.5, kernel="gaussian", degree=degree, kinds=KINDS[:columns]
    )
    assert_allclose(actual_values, peer.fit(x[:9])[0], rtol=0, atol=1e-8)


def test_density_is_the_smoothed_proper_cdf():
    jumps = np.unique(Y)
    masses = np.diff(oracle.proper_cdf(oracle.weights(X, 0.4, 0.0), Y, jumps), prepend=0)
    expected = oracle.KERNELS["gaussian"]((T[:, None] - jumps) / 0.2) @ masses / 0.2
    assert_close(core.density(X, Y, 0.4, 0.0, T, y_bandwidth=0.2, raw=False), expected)


def test_draws_follow_the_fitted_distribution():
    draws = np.asarray(core.draw(jax.random.key(0), X, Y, 0.4, 0.5, 4000))
    expected = oracle.proper_cdf(oracle.weights(X, 0.4, 0.5), Y, T)
    assert abs((draws[:, None] <= T).mean(axis=0) - expected).max() < 0.03
