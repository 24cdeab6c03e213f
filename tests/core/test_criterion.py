import card
import jax
import numpy as np
import optax
import oracle
import pytest
from numpy.testing import assert_allclose

from jaxcdf import core
from jaxcdf.core.api.model import read_model
from jaxcdf.core.cross_validation import criterion

X, Y, WEIGHT = oracle.make_edge_case_data(3)
GRID = np.array([0.004, 0.033, 0.13, 0.47, 1.3, 9.0])


def score_with_algorithm(algorithm, x, y, h, trim=0.0, **options):
    tuning = read_model(x, y, **options).pipeline.tuning
    sample, weights = criterion.weight_terms(tuning.sample, tuning.form, trim)
    smoother = tuning.form.replace(h=sample.cast(h).reshape(-1, 1))
    return criterion.compute_scores(sample, smoother, weights, algorithm=algorithm)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("path", "options"),
    [("sweep", {"kernel": kernel}) for kernel in oracle.KERNELS]
    + [("sweep", {"degree": 0}), ("sweep", {"degree": 2}), ("sweep", {"neighbours": 6})]
    + [("direct", {}), ("rank_sums", {}), ("rank_sums", {"neighbours": 6, "degree": 0})]
    + [("rank_sums", {"kernel": "uniform", "degree": 2}), ("rank_sums", {"kernel": "triweight"})],
)
def test_each_algorithm_matches_loops(path, options):
    grid = GRID[3:] if options.get("kernel") == "gaussian" else GRID
    for extra_options in ({}, {"trim": 0.06, "sample_weight": WEIGHT}):
        expected = [oracle.cv_score(X, Y, h, **options, **extra_options) for h in grid]
        assert_allclose(
            score_with_algorithm(path, X, Y, grid, **options, **extra_options), expected, rtol=1e-9
        )


@pytest.mark.usefixtures("float64")
def test_adjusted_nadaraya_watson_has_its_own_criterion():
    expected = [oracle.cv_score(X, Y, h, weigh=oracle.adjusted_weights) for h in GRID]
    assert_allclose(core.cv_score(X, Y, GRID, estimator="adjusted_nw"), expected, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("path", ["sweep", "rank_sums"])
def test_gpu_block_sizes_match_loops(path):
    x, y, _ = oracle.make_edge_case_data(
        8, 77
    )  # enough for two lanes of the sweep, and three blocks
    with card.branches():
        actual = score_with_algorithm(path, x, y, GRID)
    assert_allclose(actual, [oracle.cv_score(x, y, h) for h in GRID], rtol=1e-9)


def make_large_sample(design, n=6000):
    rng = np.random.default_rng(4)
    x = {
        "uniform": rng.uniform(size=n),
        "clustered": rng.choice(rng.uniform(size=7), n) + rng.normal(0, 1e-4, n),
        "heavy_tailed": rng.standard_cauchy(n) / 10,
        "tied": rng.integers(0, 30, n) / 32,
    }[design]
    return x.astype("float32"), (np.sin(5 * x) + rng.normal(size=n)).round(2).astype("float32")


@pytest.mark.slow
@pytest.mark.parametrize("design", ["uniform", "clustered", "heavy_tailed", "tied"])
def test_rank_sums_match_the_sweep_in_both_precisions(design):
    (x, y), grid = make_large_sample(design), np.float32([0.002, 0.04, 0.3, 5])
    with jax.enable_x64(True):
        wide = x.astype(float), y.astype(float), grid.astype(float)
        expected = np.asarray(score_with_algorithm("sweep", *wide))
        assert_allclose(score_with_algorithm("rank_sums", *wide), expected, rtol=1e-9)
    single = core.cv_score(x, y, grid)
    assert single.dtype == "float32"
    assert_allclose(single, expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("path", "x64"), [("sweep", False), ("sweep", True), ("rank_sums", True)])
def test_gradient_matches_finite_differences(path, x64):
    with jax.enable_x64(x64):
        slope = jax.jit(jax.grad(lambda h: score_with_algorithm(path, X, Y, h)[0]))
        for h in GRID[1:5]:
            ends = [oracle.cv_score(X, Y, h * (1 + step)) for step in (-1e-6, 1e-6)]
            assert_allclose(
                slope(h), np.diff(ends)[0] / (2e-6 * h), rtol=1e-5 if x64 else 2e-3, atol=1e-7
            )


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
def test_gradient_in_the_sample_weights():
    direction = np.random.default_rng(0).normal(size=len(X))
    gradient = jax.grad(lambda v: core.cv_score(X, Y, 0.47, sample_weight=v))(WEIGHT + 1)
    ends = [oracle.cv_score(X, Y, 0.47, 0, WEIGHT + 1 + s * direction) for s in (-1e-6, 1e-6)]
    assert_allclose(gradient @ direction, np.diff(ends)[0] / 2e-6, rtol=1e-5)


def test_float32_sweep():
    for kernel, grid in (("epanechnikov", GRID), ("gaussian", GRID[3:])):
        expected = [oracle.cv_score(X, Y, h, kernel=kernel) for h in grid]
        assert_allclose(core.cv_score(X, Y, grid, kernel=kernel), expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("optimizer", [None, optax.adam(0.05), optax.lbfgs()])
def test_refinement_from_a_coarse_grid_reaches_a_fine_one(optimizer):
    rng = np.random.default_rng(5)
    x = rng.uniform(size=300)
    y = np.sin(6 * x) + 0.5 * rng.normal(size=300)
    coarse = core.select_bandwidth(x, y, np.geomspace(0.03, 2, 3))
    finest = core.select_bandwidth(x, y, np.geomspace(0.03, 2, 1000)).score
    h = core.refine_bandwidth(x, y, coarse.bandwidth, optimizer=optimizer, steps=80)
    assert coarse.score > finest * 1.01
    assert core.cv_score(x, y, h) <= finest * (1 + 1e-4)  # the kinks are of about this depth


@pytest.mark.usefixtures("float64")
def test_refinement_that_raises_the_score_is_discarded():
    assert core.refine_bandwidth(X, Y, 1.3, optimizer=optax.sgd(-1e-3), steps=3) == 1.3


def test_excessive_quadratic_work_is_rejected():
    x = np.arange(2_100_000, dtype="float32")
    with pytest.raises(ValueError, match=r"limited to .* rows.*epanechnikov"):
        core.cv_score(x, x, 5.0, kernel="gaussian")
