import errno
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import jaxcdf
from jaxcdf.simulation import MODELS, config, store
from jaxcdf.simulation.randomness import check_sampler_randomness
from jaxcdf.simulation.replicate import make_replicate_key

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "data" / "format-1"
SMALL = {
    "model": "sine",
    "n": [64],
    "replicates": 24,
    "x": [0.0, 0.7],
    "bandwidth": 0.25,
    "bands": [{"method": "envelope", "resamples": 5}],
}


def simulate(out=None, **changes):
    return jaxcdf.simulate(SMALL | changes, out, quiet=True)


def run_python(script, *cli_arguments, **environment):
    prelude = f"import sys, jax, jaxcdf; SMALL = {SMALL!r}\n"
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    return subprocess.Popen(
        [sys.executable, "-c", prelude + script, *map(str, cli_arguments)], env=environment
    )


def read_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def uninterrupted():
    return simulate().coverage


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", MODELS)
def test_each_model_agrees_with_its_own_truth(name):
    model, q = MODELS[name], jnp.array([0.1, 0.5, 0.85])

    @jax.jit
    def measure(key):
        x, y = model.sample(key, 4000)
        at = jax.vmap(lambda point, value: model.cdf(point, value + jnp.array([-1e-9, 0])))(x, y)
        quantiles = model.quantile(x[0], q)
        around = model.cdf(x[0], quantiles - 1e-7), model.cdf(x[0], quantiles + 1e-7)
        return at, y - jax.vmap(model.mean)(x), around

    at, noise, (below, above) = jax.device_get(measure(jax.random.key(0)))
    randomised = np.random.default_rng(0).uniform(at[:, 0], at[:, 1])
    assert stats.kstest(randomised, "uniform").pvalue > 1e-3
    assert abs(noise.mean()) < 4 * stats.sem(noise)
    assert (below < q).all() and (q <= above).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxcdf.JaxcdfWarning")
def test_experiment_measures_what_fit_returns():
    grid = np.linspace(-3, 3, 61).tolist()
    results = simulate(bandwidth="cv", bands=[{"level": 0.3}], targets=["cdf", "mean"], t=grid)
    model, covered, chosen = MODELS["sine"], [], []
    with jax.enable_x64(True):
        for index in range(24):
            key = jax.random.split(make_replicate_key(np.uint32(0), 64, index))[0]
            x, y = map(np.asarray, model.sample(key, 64))
            fit, t = jaxcdf.fit(x, y, bandwidth="cv"), np.r_[y, grid]
            cdf, mean = fit.cdf_band([0, 0.7], t, level=0.3), fit.mean_band([0, 0.7], level=0.3)
            truths = np.array([model.cdf(a, t) for a in (0, 0.7)]), 2 * np.sin(np.pi * mean.x)
            pairs = zip((cdf, mean), truths, strict=True)
            covered.append(
                [np.all((b.lower <= f + 1e-9) & (f - 1e-9 <= b.upper)) for b, f in pairs]
            )
            chosen.append(fit.bandwidth)
    joint = results.coverage[results.coverage.x.isna()]
    assert joint.coverage.max() < 1
    assert_allclose(joint.coverage, np.mean(covered, axis=0))
    assert_allclose(results.bandwidths["mean"], np.mean(chosen))


def test_failures_are_counted():
    table = simulate(x=[0.0, 5.0]).coverage
    assert table.failures.tolist() == [0, 24, 24] and set(table.replicates) == {24}


@pytest.mark.slow
def test_chunks_and_added_replicates_change_nothing(uninterrupted, tmp_path):
    simulate(tmp_path, replicates=8, chunk=8)
    first = read_directory(tmp_path / "chunks")
    assert_frame_equal(simulate(tmp_path, chunk=8).coverage, uninterrupted, rtol=1e-14)
    assert first.items() < read_directory(tmp_path / "chunks").items()
    assert r"\toprule" in (tmp_path / "coverage.tex").read_text()
    assert pd.read_csv(tmp_path / "coverage.csv").x.isna().tolist() == [False, False, True]
    assert (
        json.loads((tmp_path / "record.json").read_text())["environments"][0]["dtype"] == "float64"
    )


@pytest.mark.slow
def test_killed_run_resumes_to_the_same_result(uninterrupted, tmp_path):
    process = run_python("jaxcdf.simulate(SMALL, sys.argv[1], replicates=10**6, chunk=1)", tmp_path)
    try:
        deadline = time.monotonic() + 120
        while len(list(tmp_path.glob("chunks/*/*.npz"))) < 3 and time.monotonic() < deadline:
            time.sleep(0.001)
        with pytest.raises(filelock.Timeout):
            filelock.FileLock(tmp_path / ".lock").acquire(blocking=False)
    finally:
        process.kill()
        process.wait()
    assert_frame_equal(simulate(tmp_path).coverage, uninterrupted, rtol=1e-14)


@pytest.mark.slow
def test_format_1_opens_and_foreign_directories_are_unchanged(tmp_path):
    directory = Path(shutil.copytree(STORED, tmp_path / "run"))
    expected = pd.read_csv(directory / "coverage.csv")
    with filelock.FileLock(directory / ".lock"):
        before = read_directory(directory)
        with pytest.raises(ValueError, match="Another run"):
            simulate(directory)
        with pytest.raises(ValueError, match="differs in seed"):
            simulate(directory, seed=1)
        with pytest.raises(ValueError, match="definition of model 'sine'"):
            simulate(
                directory, model=jaxcdf.Model("sine", MODELS["bump"].sample, MODELS["bump"].cdf)
            )
        assert read_directory(directory) == before
    stored = read_directory(directory / "chunks")
    simulate(directory)
    assert_frame_equal(pd.read_csv(directory / "coverage.csv")[list(expected)], expected)
    assert read_directory(directory / "chunks") == stored

    (directory / "record.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="format version 99"):
        simulate(directory)
    (directory / "record.json").unlink()
    with pytest.raises(ValueError, match="from elsewhere"):
        simulate(directory)


SAVE = """
results = jaxcdf.simulate(SMALL, quiet=True)
if results is not None:
    assert jax.device_count() == int(sys.argv[2])
    results.coverage.to_pickle(sys.argv[1])
"""


@pytest.mark.slow
def test_several_devices_match_one(uninterrupted, tmp_path):
    assert run_python(SAVE, tmp_path / "t.pkl", 5, JAX_NUM_CPU_DEVICES="5").wait(200) == 0
    assert_frame_equal(pd.read_pickle(tmp_path / "t.pkl"), uninterrupted, rtol=1e-14)


@pytest.mark.slow
def test_two_processes_match_one(uninterrupted, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = f"""
jax.distributed.initialize({address!r}, 2, int(sys.argv[2]), coordinator_bind_address={address!r},
                           cluster_detection_method="deactivate")
jaxcdf.simulate(SMALL, sys.argv[1], quiet=True, replicates=12)
jaxcdf.simulate(SMALL, sys.argv[1], quiet=True)
"""
    processes = [run_python(script, tmp_path, rank) for rank in (0, 1)]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    figures = ["coverage", "width", "ise"]
    assert_frame_equal(
        pd.read_csv(tmp_path / "coverage.csv")[figures], uninterrupted[figures], rtol=1e-14
    )
    assert json.loads((tmp_path / "record.json").read_text())["environments"][0]["processes"] == 2


@pytest.mark.slow
def test_custom_model_named_in_a_config_file(tmp_path):
    (tmp_path / "own_models.py").write_text(
        "import jax, jaxcdf\n"
        "design = lambda key, n: jax.random.uniform(key, (n,))\n"
        "line = jaxcdf.Model.location_scale('50% _line', design, lambda x: x)"
    )
    (tmp_path / "own.toml").write_text(
        'model = "own_models:line"\nn = 50\nreplicates = 20\nx = [0.5]\ntargets = ["mean"]\n'
        'dtype = "float32"\nbandwidth = "2*cv"\n[[bands]]\nmethod = "certainty"'
    )
    results = jaxcdf.simulate(tmp_path / "own.toml", quiet=True)
    assert results.coverage.coverage.tolist() == [1, 1]
    assert r"50\% \_line" in results.to_latex()


@pytest.mark.slow
def test_theorems_suprema_are_near_their_limit():
    results = jaxcdf.simulate(
        ROOT / "configs/theorem.toml", n=3000, replicates=5, bandwidth="0.8*n^-0.3", quiet=True
    )
    assert results.supremum["median"].between(0.8, 1.8).all()
    assert "supremum" in results.figures()


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.name)
def test_shipped_configs_load(path):
    assert config.load_config(path)[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"replicate": 3}, "'replicate'. Did you mean 'replicates'"),
        ({"bands": [{"resample": 3}]}, "Did you mean 'resamples'"),
        ({"bands": [{"method": "envelope", "level": 0.9}]}, "level does not apply"),
        ({"bands": [{"level": 95}]}, "Did you mean 0.95"),
        ({"n": ["many"]}, r"\$\.n"),
        ({"replicates": 0}, "replicates"),
        ({"model": "sin"}, "Did you mean 'sine'"),
        ({"model": "nowhere:model"}, "cannot be loaded"),
        ({"bandwidth": "cv/2"}, "bandwidth must be"),
        ({"x": [[0, 1]]}, "x must list"),
        ({"estimator": "auto"}, "one covariate"),
        ({"bands": [{"method": "certainty", "x_unit": 0.1}]}, "x_unit must exceed"),
        ({"targets": ["slope"]}, "targets"),
    ],
)
def test_invalid_config_is_rejected_before_any_work(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        simulate(tmp_path / "out", **changes)
    assert not (tmp_path / "out").exists()


def uniform(key, n):
    return jax.random.uniform(key, (n,))


def noise(key, n):
    return jax.random.normal(jax.random.fold_in(key, 1), (n,))


def make_linear_model(design, error, **options):
    def sample(key, n):
        x = design(key, n)
        return x, 2 * x + error(key, n)

    truth = jaxcdf.Model.location_scale("line", uniform, lambda x: 2 * x)
    model = jaxcdf.Model("line", sample, truth.cdf, truth.quantile, truth.mean)
    return simulate(**{"model": model, "x": [0.5], "targets": ["mean"]} | options)


STATEFUL = np.random.default_rng(0)


def seeded(key, n):
    return np.random.default_rng(1).normal(size=n)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("design", "error", "target"),
    [
        (uniform, lambda key, n: STATEFUL.normal(size=n), "mean"),
        (uniform, lambda key, n: noise(key, n) + stats.norm.rvs(), "mean"),
        (lambda key, n: STATEFUL.uniform(size=n), noise, "mean"),
        (lambda key, n: np.linspace(0, 1, n), seeded, "mean"),
        (uniform, lambda key, n: noise(jax.random.key(0), n), "quantile"),
        (uniform, lambda key, n: 0.95 * noise(key, n) + 0.3 * seeded(key, n), "cdf"),
        (uniform, lambda key, n: np.random.default_rng(key).normal(size=n), "mean"),
    ],
)
def test_draws_that_do_not_come_from_the_key_are_rejected(design, error, target):
    with pytest.raises(ValueError, match=r"jax\.random from"):
        make_linear_model(design, error, targets=[target])


def test_fixed_design_is_allowed_even_of_one_length():
    fixed = np.random.default_rng(0).uniform(size=64)
    actual = make_linear_model(
        lambda key, n: fixed, noise, replicates=200, bands=[{"method": "certainty"}]
    )
    weights = oracle.weights(fixed, 0.25, 0.5)  # frozen noise would leave no variance
    assert actual.coverage.variance[0] == pytest.approx(weights @ weights, rel=0.3)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", ["binary", "poisson", "heavy_tailed", "plane_interaction"])
def test_valid_models_pass_the_randomness_check(name):
    for target in ("cdf", "quantile", "mean"):
        assert check_sampler_randomness(MODELS[name], 50, target) is None


@pytest.mark.slow
def test_samples_follow_the_present_value_of_a_global():
    slope = [2.0]
    sample = jax.jit(
        lambda key, n: (x := uniform(key, n), slope[0] * x + noise(key, n)), static_argnums=1
    )
    model = jaxcdf.Model("line", sample, mean=lambda x: slope[0] * x)
    errors = []
    for slope[0] in (2.0, 60.0):
        errors.append(simulate(model=model, x=[0.5], targets=["mean"]).coverage.ise[0])
    assert_allclose(errors[0], errors[1], rtol=1e-6)  # a local line is exact at any slope


def test_jaxs_default_generator_changes_nothing(uninterrupted):
    with jax.default_prng_impl("rbg"), jax.threefry_partitionable(False):
        assert_frame_equal(simulate(chunk=8).coverage, uninterrupted, rtol=1e-14)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "offset"), [(1e12, 0), (1, 1e9), (1e-9, 0)])
def test_rounding_resumes_and_a_change_does_not_at_any_size(tmp_path, size, offset):
    def run(stretch=1.0, shift=0.0):
        model = jaxcdf.Model.location_scale(
            "big",
            uniform,
            lambda x: (offset + size * (x + shift)) * stretch,
            lambda x: size * stretch,
        )
        return simulate(tmp_path, model=model, x=[0.5], targets=["mean"]).coverage

    assert_frame_equal(run(), run(stretch=1 + 4e-16))
    with pytest.raises(ValueError, match="definition of model"):
        run(shift=0.01)


@pytest.mark.skipif(os.name != "posix", reason="it takes flock away")
def test_without_flock_only_a_stale_lock_expires(tmp_path, monkeypatch):
    def unsupported(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    monkeypatch.setattr(store, "LEASE_SECONDS", 1.0)
    with store.lock_directory(tmp_path):
        left_by_another_host = (
            (tmp_path / ".lease").read_text().replace(socket.gethostname(), "gone")
        )
        with ThreadPoolExecutor() as executor, pytest.raises(ValueError, match="Another run"):
            executor.submit(store.lock_directory(tmp_path).__enter__).result()
    (tmp_path / ".lease").write_text(left_by_another_host)
    with store.lock_directory(tmp_path):
        assert (tmp_path / ".lease").read_text() != left_by_another_host


def test_configs_are_compared_by_meaning(uninterrupted, tmp_path):
    directory = Path(shutil.copytree(STORED, tmp_path / "run"))
    record = json.loads((directory / "record.json").read_text())
    del record["config"]["neighbours"], record["config"]["bands"][0]["y_range"]  # as if added later
    (directory / "record.json").write_text(json.dumps(record))
    stored = read_directory(directory / "chunks")
    equivalent = simulate(
        directory, bandwidth="0.25*n^0", x={"start": 0.7, "stop": 0, "points": 2}, n=64
    )
    assert_allclose(equivalent.coverage.width, uninterrupted.width)
    assert read_directory(directory / "chunks") == stored


def test_replicates_of_two_versions_are_never_mixed(uninterrupted, tmp_path, monkeypatch):
    directory = Path(shutil.copytree(STORED, tmp_path / "run"))
    stored, record = read_directory(directory / "chunks"), (directory / "record.json").read_bytes()
    monkeypatch.setattr(jaxcdf.core.Envelope, "version", 2)
    results = simulate(directory)
    since = ["bias", "bias_se", "variance", "variance_se"]  # which format 1 did not record
    assert_frame_equal(results.coverage.drop(columns=since), uninterrupted.drop(columns=since))
    assert results.replicates.covered.mean() == pytest.approx(uninterrupted.coverage.mean())
    assert "version 1 of 'envelope'" in repr(results)
    with pytest.raises(ValueError, match=r"version 1 of 'envelope'.*never mixed"):
        simulate(directory, replicates=30)
    assert (read_directory(directory / "chunks"), (directory / "record.json").read_bytes()) == (
        stored,
        record,
    )
    max(stored).unlink()
    with pytest.warns(jaxcdf.JaxcdfWarning, match="unfinished"):
        assert set(simulate(directory).coverage.replicates) == {12}
