"""Saved fits: round trips, files of earlier releases, what a file holds, and bad files."""

import io
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from saved_fits import KINDS, compute_results, make_fit, make_table

import jaxcdf
from jaxcdf.frontend.saving import STRUCTURES

TESTS = Path(__file__).parent.parent
STORED = TESTS / "data" / "fit-format-1"
SCRIPT = """
import sys, numpy as np, jaxcdf, saved_fits
for kind in saved_fits.KINDS:
    results = saved_fits.compute_results(jaxcdf.load_fit(f"{sys.argv[1]}/{kind}"), kind)
    np.save(f"{sys.argv[1]}/{kind}.npy", np.concatenate(results))
"""


@pytest.mark.slow
def test_round_trips_are_exact_in_a_new_process(tmp_path):
    fits = {kind: make_fit(kind) for kind in KINDS}
    for kind, fit in fits.items():
        fit.save(tmp_path / kind, include_data=KINDS[kind][3])
        assert jaxcdf.load_fit(tmp_path / kind).summary() == fit.summary()
    expected = {kind: np.concatenate(compute_results(fit, kind)) for kind, fit in fits.items()}
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], check=True, cwd=TESTS)
    for kind in KINDS:
        assert_allclose(np.load(tmp_path / f"{kind}.npy"), expected[kind], 1e-12, err_msg=kind)
    assert_array_equal(jaxcdf.load_fit(tmp_path / "rows").z_score(), fits["rows"].z_score())
    assert jaxcdf.load_fit(tmp_path / "paper").cv.score == fits["paper"].cv.score


def test_files_of_format_1_give_their_estimates_and_cover_every_structure():
    documents = ""
    for kind in KINDS:
        estimates, edges = compute_results(jaxcdf.load_fit(STORED / f"{kind}.jaxcdf"), kind)
        tolerance = 1e-5 if kind == "corrected" else 1e-9  # which is in float32
        assert_allclose(
            estimates, np.load(STORED / f"{kind}.npy"), tolerance, tolerance, err_msg=kind
        )
        assert np.isfinite(edges).mean() > 0.7 and (edges[:7] <= edges[7:]).all()
        with zipfile.ZipFile(STORED / f"{kind}.jaxcdf") as archive:
            documents += archive.read("fit.json").decode()
    assert [name for name in STRUCTURES if f'{{"{name}"' not in documents] == []


def read_numbers(path):
    """Return every float in the file, and the lengths of its arrays' axes."""
    numbers, lengths = [], set()
    with zipfile.ZipFile(path) as archive:
        json.loads(archive.read("fit.json"), parse_float=lambda text: numbers.append([float(text)]))
        for name in archive.namelist()[1:]:
            array = np.load(io.BytesIO(archive.read(name)))
            numbers += [array.ravel()] * (array.dtype.kind == "f")
            lengths.update(array.shape)
    return np.concatenate(numbers), lengths


@pytest.mark.parametrize("kind", ["weights", "censored", "missing", "table"])
def test_file_holds_no_training_value_but_the_extremes(kind, tmp_path):
    def count_matches(path, column):
        """Mantissas are compared, since the fit's units are powers of two."""
        stored, values = read_numbers(path)[0], np.sort(column.dropna())[1:-1]
        return np.isin(np.frexp(values)[0], abs(np.frexp(stored)[0])).sum()

    table, fit = make_table(1101), make_fit(kind, 1101)
    fit.save(tmp_path / "shared")
    fit.save(tmp_path / "private", include_data=True)
    x, y, *_ = KINDS[kind]
    for name in (y, *(["incomplete", "hour"] if kind == "table" else [x])):
        assert count_matches(tmp_path / "shared", table[name]) == 0, name
        assert count_matches(tmp_path / "private", table[name]) == table[name].count() - 2
    assert not read_numbers(tmp_path / "shared")[1] & set(range(1101, 1300))


def test_no_kernel_is_centred_on_a_row():
    x = np.random.default_rng(0).random((100, 2))
    pipeline = jaxcdf.fit(x, x.sum(axis=1) + np.sin(np.arange(100)) / 9)._pipeline
    predictor, columns = pipeline.fitted.pilot.predictor, pipeline.fitted.pilot.predictor.columns
    rows = np.array(columns.make_features(columns.locate(pipeline.sample.x)).coordinates)
    distances = np.linalg.norm(rows[:, None] - predictor.inducing.coordinates, axis=2)
    assert np.median(distances.min(axis=1)) > 0.01


def test_file_of_one_covariate_is_under_a_megabyte(tmp_path):
    make_fit("clusters", 70_000).save(tmp_path / "fit")
    assert (tmp_path / "fit").stat().st_size < 1e6


def test_loaded_fit_draws_the_same_curves_around_a_hole_and_names_what_needs_rows(tmp_path):
    table = make_table(700).query("not 1.8 < age < 8.2")
    fit = jaxcdf.fit(["age", "treated"], "y", data=table)
    fit.save(tmp_path / "fit")
    loaded = jaxcdf.load_fit(tmp_path / "fit")
    assert np.diff(fit.x_grid()["age"]).max() > 0.5
    for draw in (
        lambda fit: fit.plot(),
        lambda fit: fit.plot(by="treated"),
        lambda fit: fit.mean_band().plot(),
        lambda fit: fit.plot_survival(),
    ):
        expected, actual = draw(fit), draw(loaded)
        assert_array_equal(actual.lines[0].get_xydata(), expected.lines[0].get_xydata())
    assert not sum(len(dots.get_offsets()) for dots in loaded.plot().collections[:1])
    assert_array_equal(loaded.t_grid(20), fit.t_grid(20))
    assert loaded.plot_pit(table, table.y).has_data()
    for use in (
        loaded.pit,
        loaded.plot_pit,
        loaded.weights,
        lambda: loaded.bandwidth,
        lambda: loaded.cdf(raw=True),
        lambda: loaded.mean_band(method="certainty"),
        lambda: loaded.test_hypothesis("no_effect"),
        lambda: loaded.estimate_contrast("treated"),
        lambda: loaded.save(tmp_path / "copy", include_data=True),
    ):
        with pytest.raises(ValueError, match="needs the training rows"):
            use()
    loaded.save(tmp_path / "copy")
    assert_array_equal(jaxcdf.load_fit(tmp_path / "copy").mean_band().upper, fit.mean_band().upper)


def test_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    (path := tmp_path / "fit").write_text("earlier")
    with pytest.raises(ValueError, match="include_data=True"):
        make_fit("paper").save(path)
    custom = jaxcdf.fit(
        "age", "y", data=make_table(), kernel=lambda u: 2.0 ** -(u * u), bandwidth=1
    )
    with pytest.raises(ValueError, match="custom kernel"):
        custom.save(path, include_data=True)
    monkeypatch.setattr(np.lib.format, "write_array", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        make_fit("weights").save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def replace_member(name, edit):
    output = io.BytesIO()
    with (
        zipfile.ZipFile(STORED / "weights.jaxcdf") as source,
        zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as target,
    ):
        for member in source.namelist():
            content = source.read(member)
            target.writestr(member, edit(content) if member == name else content)
    return output.getvalue()


def make_pickled_array(_):
    np.save(output := io.BytesIO(), np.array([print], object))
    return output.getvalue()


def test_bad_files_name_their_cause(tmp_path):
    good = (STORED / "weights.jaxcdf").read_bytes()
    middle = len(good) // 2
    for content, message in (
        (b"", "damaged"),
        (good[:middle], "damaged"),
        (good[:middle] + bytes(8) + good[middle + 8 :], "damaged"),
        (replace_member("3.npy", make_pickled_array), "allow_pickle=False"),
        (replace_member("fit.json", lambda s: s.replace(b'"Pilot"', b'"os.system"')), "damaged"),
        (replace_member("fit.json", lambda s: s.replace(b'n": 1,', b'n": 2,', 1)), "version 2"),
        (replace_member("0.npy", lambda _: bytes(3 * 10**8)), "too large"),
    ):
        (tmp_path / "fit").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            jaxcdf.load_fit(tmp_path / "fit")


def test_pickle_warns_in_another_release(monkeypatch):
    fit = make_fit("weights")
    content = pickle.dumps(fit)
    assert pickle.loads(content).mean(3) == fit.mean(3)
    monkeypatch.setattr(jaxcdf, "__version__", "99.0")
    with pytest.warns(jaxcdf.VersionWarning, match="99.0"):
        pickle.loads(content)
