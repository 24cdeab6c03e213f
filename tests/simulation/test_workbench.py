"""Users' own methods, models with parameters, and what the results offer."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import jaxcdf
from jaxcdf import core, on_host

SMALL = {"model": "sine", "n": 64, "replicates": 24, "x": [0.0, 0.7], "bandwidth": 0.25}
SHIFT = jaxcdf.Model.from_numpy(
    "shift",
    lambda rng, n, a: (rng.random(n), rng.normal(a, 1, n)),
    mean=lambda x, a: a,
    cdf=lambda x, t, a: stats.norm.cdf(t, a),
)
FLAT = {"model": SHIFT, "params": {"a": [0, 0.5]}, "n": 16, "x": [0.5], "targets": ["mean"]}


def simulate(out=None, **changes):
    return jaxcdf.simulate(SMALL | changes, out, quiet=True)


def select_joint_rows(table):
    return table[table.x.isna()]


@on_host
def z_band(rng, x, y, h, at, *, level, stretch=1.0):
    half = stretch * stats.norm.ppf((1 + level) / 2) / np.sqrt(len(y))
    return [np.full(len(at), y.mean() + side * half) for side in (0, -1, 1)]


def rejects(estimate, lower, upper, truth):
    return ((lower > 0) | (upper < 0)).any()


@pytest.fixture(scope="module")
def study():
    bands = [{"method": z_band, "name": "z"}, {"method": z_band, "name": "half", "stretch": 0.5}]
    return simulate(**FLAT, replicates=400, bands=bands, measures=[rejects])


def test_z_interval_has_its_analytic_coverage(study):
    table = select_joint_rows(study.coverage).set_index(["method", "a"])
    row = table.loc["z", 0.5]
    assert abs(row.coverage - 0.95) < 3 * row.mc_se and abs(row.bias) < 3 * row.bias_se
    assert abs(row.rejects - stats.norm.sf(1.96 - 2)) < 3 * row.rejects_se
    assert abs(row.variance - 1 / 16) < 3 * row.variance_se
    errors = [row.bias_se, row.variance_se, row.ise_se]
    assert_allclose(errors, np.array([1 / 4, 2**0.5 / 16, 2**0.5 / 16]) / 20, rtol=0.2)
    assert_allclose(table.width, [0.98, 0.49] * 2, rtol=1e-3)


def test_replicates_are_those_of_their_samples_and_add_up(study):
    frame = select_joint_rows(study.replicates)
    assert len(frame) == 1600
    means = frame.groupby(["a", "method"], sort=False)[["covered", "bias", "rejects"]].mean()
    assert_allclose(
        means, select_joint_rows(study.coverage)[["coverage", "bias", "rejects"]], atol=1e-9
    )
    replicate = frame.query("a == 0.5 and replicate == 7")
    assert_allclose(replicate.bias, study.sample(7, a=0.5).y.mean() - 0.5)
    with pytest.raises(ValueError, match="one value"):
        study.sample(7)
    assert_frame_equal(pickle.loads(pickle.dumps(study)).replicates, study.replicates)


def test_paired_differences_use_the_pairing(study):
    actual = select_joint_rows(study.paired("z", "half")).set_index("a").loc[0]
    both = (
        select_joint_rows(study.replicates)
        .query("a == 0")
        .pivot(index="replicate", columns="method")
    )
    changes = both.covered["z"].astype(float) - both.covered["half"]
    assert_allclose([actual.coverage, actual.coverage_se], [changes.mean(), changes.sem()])
    assert actual.bias == actual.bias_se == 0
    assert_allclose(select_joint_rows(study.paired(0.5, 0, by="a")).bias, 0, atol=1e-12)


def test_table_and_a_plot_by_any_settings(study):
    lines = study.to_latex(rows="method", columns="a", value="width", digits=2).splitlines()
    assert lines[2].startswith("method & a = 0 & a = 0.5 ")
    assert lines[4] == r"z & 0.98 (0.00) & 0.98 (0.00) \\"
    ax = study.plot("a", "rejects")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["z", "half"]
    assert_allclose(
        ax.lines[0].get_ydata().astype(float), select_joint_rows(study.coverage).rejects[::2]
    )
    with pytest.raises(ValueError, match="Did you mean 'width'"):
        study.plot("a", "widht")


def copy(key, x, y, h, at, *, t=None, q=None, level):
    return core.certainty_band(x, y, h, at, t, q=q)


@pytest.mark.slow
def test_copy_of_the_certainty_band_gives_its_results_replicate_by_replicate():
    frame = simulate(bands=["certainty", copy], targets=["cdf", "mean"], bandwidth=0.4).replicates
    actual_values, reference_values = (
        frame[frame.method == name].drop(columns=["method", "level"]).reset_index(drop=True)
        for name in ("certainty", "copy")
    )
    assert 0 < actual_values.covered.mean() < 1
    assert_frame_equal(actual_values, reference_values, rtol=1e-9)


def test_smooth_band_is_checked_on_both_sides_of_each_step_and_no_more():
    @on_host
    def near(rng, x, y, h, at, *, t, level, shift):
        cdf = stats.norm.cdf(t - shift)[None]
        return cdf, cdf - 1e-3, cdf + 1e-3

    call_options = FLAT | {"targets": ["cdf"], "params": {"a": 0}}
    table = select_joint_rows(
        simulate(**call_options, bands=[{"method": near, "shift": [0, 0.01]}]).coverage
    )
    assert table.method.tolist() == ["near (shift=0)", "near (shift=0.01)"]
    assert table.coverage.tolist() == [1, 0]


def test_failures_are_counted_with_their_first_message_and_the_run_goes_on():
    @on_host
    def raises(rng, x, y, h, at, *, level):
        if y[0] > 0:
            raise ArithmeticError(f"y starts at {y[0]:.6f}")
        return z_band(rng, x, y, h, at, level=level)

    def gives_nan(key, x, y, h, at, *, level):
        return at, at + jnp.sqrt(-y[0]) * 0 - 9, at + 9

    def cannot_trace(key, x, y, h, at, *, level):
        return np.asarray(y)

    call_options = FLAT | {"params": {"a": 0}, "bands": [raises, gives_nan, cannot_trace, z_band]}
    actual = simulate(**call_options)
    firsts = np.array([actual.sample(k).y[0] for k in range(24)])
    table, count = select_joint_rows(actual.coverage), (firsts > 0).sum()
    assert table.failures.tolist() == [count, count, 24, 0]
    assert_allclose(table.coverage.iloc[1], 1 - count / 24)
    assert table.message.iloc[0] == f"ArithmeticError: y starts at {firsts[firsts > 0][0]:.6f}"
    assert "NaN" in table.message.iloc[1] and "Tracer" in repr(actual)
    rules = [on_host(lambda x, y: 1 / 0), lambda x, y: -y[0]]
    table = select_joint_rows(
        simulate(**call_options | {"bands": [z_band], "bandwidth": rules}).coverage
    )
    assert "ZeroDivision" in table.message.iloc[0] and table.failures.tolist() == [24, count]


def test_custom_rules_and_kernels_match_the_built_in_ones():
    rules = [0.25, lambda x, y: 0.25 + 0 * x[0], on_host(lambda x, y: 0.25)]
    kernels = ["epanechnikov", lambda u: jnp.maximum(1 - u * u, 0)]
    table = simulate(
        bandwidth=rules, kernel=kernels, bands=["certainty"], targets=["mean"]
    ).coverage
    assert len(select_joint_rows(table).drop_duplicates(["bandwidth", "kernel"])) == 6
    assert_allclose(select_joint_rows(table).ise, select_joint_rows(table).ise.iloc[0])


def test_estimator_that_raises_is_a_failure():
    class Broken(core.Estimator):
        def fit(self, sample, tuning):
            raise KeyError("no luck")

    table = select_joint_rows(simulate(estimator=Broken(), targets=["mean"]).coverage)
    assert table.failures.item() == 24 and "no luck" in table.message.item()


@pytest.mark.slow
def test_numbers_change_without_a_new_program(compilations):
    def design(key, n):
        return jax.random.uniform(key, (n,))

    def margin(key, x, y, h, at, *, level):
        return at + y.mean(), at - level * h, at + level * h

    model = jaxcdf.Model.location_scale("line", design, lambda x, a: a * x)
    call_options = {"model": model, "targets": ["mean"]}
    simulate(**call_options, params={"a": 0.5}, bands=["certainty", margin])
    compilations.clear()
    bands = ["certainty", {"method": margin, "level": 0.5}]
    actual = simulate(
        **call_options, params={"a": [1.0, 3]}, bands=bands, bandwidth=0.4, replicates=700
    )
    assert not compilations
    table = select_joint_rows(actual.coverage).query("method == 'margin'")
    assert_allclose(table.width, 0.4)
    assert_allclose(table.bias, [0.35 + 0.15 * a for a in (1, 3)], atol=0.02)


def test_resuming_detects_a_changed_method_or_statistic(tmp_path):
    stretch, limit = [1.0], [0.0]

    @on_host
    def band(rng, x, y, h, at, *, level):
        return z_band(rng, x, y, h, at, level=level, stretch=stretch[0] + rng.random())

    call_options = FLAT | {"bands": [band], "measures": {"above": lambda e, *_: e[0] > limit[0]}}
    simulate(tmp_path, **call_options, replicates=10)
    assert_frame_equal(
        simulate(tmp_path, **call_options).replicates, simulate(**call_options).replicates
    )
    for setting in (stretch, limit):
        setting[0] += 1
        with pytest.raises(ValueError, match="definition of a band"):
            simulate(tmp_path, **call_options)
        setting[0] -= 1


def test_config_file_names_functions(tmp_path):
    (tmp_path / "my_methods.py").write_text(
        "import jaxcdf\n"
        "rule = jaxcdf.on_host(lambda x, y: 0.125)\n"
        "band = jaxcdf.on_host(lambda rng, x, y, h, at, level, k: (at, at - k * h, at + k * h))"
    )
    (tmp_path / "own.toml").write_text(
        'model = "sine"\nn = 64\nreplicates = 3\nx = [0.0, 0.7]\ntargets = ["mean"]\n'
        'bandwidth = "my_methods:rule"\n[[bands]]\nmethod = "my_methods:band"\nk = 4'
    )
    jaxcdf.simulate(tmp_path / "own.toml", tmp_path / "out", quiet=True)
    table = pd.read_csv(tmp_path / "out" / "coverage.csv")
    assert table[["bandwidth", "method", "width"]].values.tolist() == [["rule", "band", 1]] * 3


def test_model_needs_no_points_or_target_and_a_level_may_go_to_scipy():
    def band(key, x, y, h, at, *, level):
        return at, at, at + stats.norm.ppf(level)

    model = jaxcdf.Model.from_numpy("m", lambda rng, n: rng.random((2, n)), mean=lambda x: 0.5)
    config = {"model": model, "n": 16, "replicates": 2, "bands": [band], "bandwidth": 1.0}
    table = jaxcdf.simulate(config, quiet=True).coverage
    assert_allclose(table.x[:-1], np.arange(1, 10) / 10, atol=0.03)
    assert_allclose(table.width, stats.norm.ppf(0.95))


def test_fit_can_be_the_truth():
    fit = jaxcdf.fit("income", "foodexp", data=jaxcdf.datasets.engel())
    model = jaxcdf.Model.from_fit(fit)
    x, y = model.numpy_sample(jax.random.key(0), 2000)
    assert stats.kstest(fit.pit(x, y), "uniform").pvalue > 0.01
    assert_allclose(model.quantile(model.x[2], [0.3]), fit.quantile(model.x[2], [0.3]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"params": {"b": [1]}}, "no function of model 'sine' takes it"),
        ({"params": {"level": [1]}}, "a column of the results"),
        ({"bands": [{"method": z_band, "strech": 2}]}, "strech is no keyword"),
        ({"bands": [z_band, z_band]}, "same band twice"),
        ({"bandwidth": "math:pi"}, "must be a function"),
        ({"estimator": z_band}, "given as a band's method"),
        ({"degree": [1, 5]}, "Unknown degree"),
        (
            FLAT
            | {
                "model": jaxcdf.Model.from_numpy(
                    "m", lambda _, n, a: np.random.rand(2, n), mean=abs
                )
            },
            "from the generator that it is given",
        ),
    ],
)
def test_invalid_study_is_rejected(changes, message):
    with pytest.raises(ValueError, match=message):
        simulate(**changes)


def test_custom_code_is_traced_again_in_each_run(tmp_path):
    path = str(tmp_path / "width.txt")
    table = np.zeros(10_000)  # large enough that JAX could pass it outside the program's text

    def read_file(key, x, y, h, at, *, level):
        return at, at, at + np.genfromtxt(path)

    @jax.jit
    def read_table(key, x, y, h, at, *, level):
        return at, at, at + jnp.asarray(table)[(abs(y[0]) * 100).astype(int)]

    def read_in_loop(key, x, y, h, at, *, level):
        terms = jax.lax.map(lambda k: jnp.take(table, k), jax.random.randint(fixed_key, (2,), 0, 9))
        return at, at, at + terms.mean()

    fixed_key = jax.random.key(0)
    for width in (1.0, 2.0):
        np.savetxt(path, [width])
        table = np.full(10_000, width)
        results = simulate(bands=[read_file, read_table, read_in_loop], targets=["mean"])
        assert_allclose(results.coverage.width, width)
