"""Swept options of bands and fields of estimators, in the tables and in the record."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from custom_methods import LocalNormal, Margin
from numpy.testing import assert_allclose

import jaxcdf

CONFIG = {"model": "sine", "n": 30, "replicates": 4, "x": [0.0], "targets": ["mean"]}


def simulate(output_directory=None, **overrides):
    return jaxcdf.simulate(CONFIG | {"bandwidth": 0.5} | overrides, output_directory, quiet=True)


def select_joint_rows(table):
    return table[table.x.isna()]


@jaxcdf.on_host
def narrow(rng, x, y, h, at, *, level, half_width):
    return at, at - half_width, at + half_width


@jaxcdf.on_host
def wide(rng, x, y, h, at, *, level, half_width):
    return at, at - 2 * half_width, at + 2 * half_width


@pytest.fixture(scope="module")
def results():
    bands = [{"method": method, "half_width": [0.5, 1.5]} for method in (narrow, wide)]
    return simulate(n=[20, 30], bands=bands)


def test_band_option_is_a_column_of_every_table(results):
    for table in (results.coverage, results.pointwise, results.replicates):
        assert set(table.half_width) == {0.5, 1.5}
    assert results.record["options"]["bands"][3] == {"name": "wide", "options": {"half_width": 1.5}}
    differences = select_joint_rows(results.paired(1.5, 0.5, by="half_width"))
    assert differences[["method", "width"]].values.tolist() == [["narrow", 2], ["wide", 4]] * 2
    assert len(results.plot("half_width", "width").get_legend().get_texts()) == 4


def test_latex_table_by_a_band_option(results):
    lines = results.to_latex(["method", "n"], "half_width", "width", digits=0).splitlines()
    assert lines[2].startswith(r"method & n & half\_width = 0.5 & half\_width = 1.5 ")
    assert lines[4:6] == [rf"narrow & {n} & 1 (0) & 3 (0) \\" for n in (20, 30)]


def test_latex_table_nests_columns_and_values(results):
    table = results.to_latex("method", ["n", "half_width"], ["coverage", "width"], digits=0)
    lines = table.splitlines()
    assert lines[0].startswith(r"\begin{tabular}{lrrrrrrrr}")
    assert lines[2] == r" & \multicolumn{4}{c}{n = 20} & \multicolumn{4}{c}{n = 30} \\"
    assert lines[3].count(r"\multicolumn{2}{c}{half\_width = 1.5}") == 2
    assert lines[4].startswith("method" + " & coverage & width" * 4)
    assert lines[7] == "wide" + " & 1 (0) & 2 (0) & 1 (0) & 6 (0)" * 2 + r" \\"
    with pytest.raises(ValueError, match="settings must be different"):
        results.to_latex(["n", "method"], ["n"])


def test_fields_of_objects_are_columns_labels_and_record_entries(tmp_path):
    estimators = [LocalNormal(0.125), LocalNormal(np.float32(0.375))]
    results = simulate(tmp_path, estimator=estimators, bands=[Margin(0.25), Margin(0.5)])
    table = select_joint_rows(results.coverage)
    assert table.estimator_bandwidth.tolist() == [0.125, 0.125, 0.375, 0.375]
    assert table.estimator.iloc[-1] == "local_normal (bandwidth=0.375)"
    assert table.method.iloc[-1] == "margin (half_width=0.5)"
    assert_allclose(table.width, 2 * table.half_width)
    record = json.loads((tmp_path / "record.json").read_text())
    assert record["options"]["estimators"][1]["fields"] == {"bandwidth": 0.375, "noise_scale": 1}

    # noise_scale does not affect the mean, so only the record can show that it has changed.
    estimators[1] = LocalNormal(0.375, noise_scale=2.0)
    with pytest.raises(ValueError, match="the fields of an estimator"):
        simulate(tmp_path, estimator=estimators, bands=[Margin(0.25), Margin(0.5)])


def test_partial_keywords_and_swept_built_in_options_are_columns():
    def compute_band(key, x, y, h, at, *, level, q):
        return at, at, at + q

    bands = [functools.partial(compute_band, q=q) for q in (1, 2)]
    table = simulate(bands=[*bands, {"method": "certainty", "x_unit": [1, 2]}]).coverage
    actual = select_joint_rows(table)[["band_q", "x_unit"]]
    assert_allclose(actual, [[1, np.nan], [2, np.nan], [np.nan, 1], [np.nan, 2]])


def test_directory_of_format_2_without_options_opens_and_resumes(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data" / "format-2", tmp_path, dirs_exist_ok=True)
    expected = pd.read_csv(tmp_path / "coverage.csv")
    methods = {
        "estimator": [LocalNormal(0.125), LocalNormal(0.375)],
        "bands": [Margin(0.25), Margin(0.5)],
    }
    columns = ["coverage", "width", "ise", "bias", "variance"]
    assert_allclose(simulate(tmp_path, **methods).coverage[columns], expected[columns])
    resumed, fresh = (simulate(path, replicates=6, **methods) for path in (tmp_path, None))
    assert_allclose(resumed.coverage[columns], fresh.coverage[columns])
