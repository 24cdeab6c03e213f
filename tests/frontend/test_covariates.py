"""Several covariates."""

import functools

import numpy as np
import oracle
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcdf

paper = functools.partial(jaxcdf.fit, estimator="local_polynomial")


@pytest.fixture(scope="module")
def people():
    rng, n = np.random.default_rng(0), 400
    frame = pd.DataFrame({"age": rng.uniform(2, 18, n), "noise": rng.normal(size=n)})
    frame["sex"] = rng.choice(["=f", "m"], n)
    frame["grade"] = pd.Categorical.from_codes(rng.integers(0, 3, n), ["low", "mid", "high"], True)
    trend = 2 * np.sin(frame.age / 2) + 2 * (frame.sex == "m") + 0.3 * frame.grade.cat.codes
    return frame.assign(y=trend + 0.5 * rng.normal(size=n))


NAMES = ["age", "noise", "sex", "grade"]


@pytest.fixture(scope="module")
def fit(people):
    return paper(NAMES, "y", data=people)


@pytest.mark.slow
def test_search_smooths_away_what_is_irrelevant(fit):
    age, noise, sex, _ = fit.bandwidth
    assert age < 3 and noise == np.inf and sex < 0.05
    assert fit.cv.score < fit.cv.scores.min()


def test_columns_are_typed_from_the_frame(people, fit):
    x = np.c_[people.age, people.noise, people.sex == "m", people.grade.cat.codes]
    kinds = ("continuous", "continuous", "unordered", "ordered")
    assert fit.slope(people[:1])[0, 1] == 0
    expected = [oracle.mixed_weights(x, fit.bandwidth, row, kinds) @ people.y for row in x[:3]]
    assert_allclose(fit.mean(people[:3]), expected, atol=1e-8)
    assert_allclose(fit.mean(people[NAMES].to_numpy()[:3]), expected, atol=1e-8)
    in_polars = pl.from_pandas(people).with_columns(
        pl.col("grade").cast(pl.String).cast(pl.Enum(["low", "mid", "high"]))
    )
    repeated = paper(NAMES, "y", data=in_polars, bandwidth=fit.bandwidth)
    assert_array_equal(repeated.mean(in_polars[:3]), fit.mean(people[:3]))


def test_bands_and_figures_along_one_covariate(fit, tmp_path):
    line = fit.x_grid(12, along="age", at={"sex": "=f", "grade": "mid"})
    band = fit.quantile_band(line, 0.5)
    truth = 2 * np.sin(line["age"] / 2) + 0.3
    assert ((band.lower <= truth) & (truth <= band.upper)).all()
    assert band.plot().get_xlabel() == "age"
    assert fit.plot(fit.x_grid(along="sex")).get_xticklabels()[0].get_text() == "=f"
    band.to_csv(tmp_path / "band.csv")
    assert set(pd.read_csv(tmp_path / "band.csv").sex) == {"'=f"}


def test_array_of_covariates_recovers_a_plane():
    x = np.random.default_rng(0).uniform(size=(200, 2))
    fit = paper(x, x @ [2, -300], bandwidth=[0.3, 0.4], neighbours=60)
    assert_allclose(fit.mean([[0.5, 0.5], [2, 2]]), [-149, -596])
    assert_allclose(fit.slope([0.5, 0.5]), [2, -300])


def test_pure_noise_in_many_columns_does_not_end_in_empty_windows():
    noise = np.random.default_rng(0).uniform(size=(120, 7))
    assert abs(paper(noise[:, 1:], noise[:, 0]).mean(np.full(6, 0.5)) - 0.5) < 0.15


def test_dates_among_several_covariates(people):
    dated = people.assign(age=pd.Timestamp("2026-01-01") + pd.to_timedelta(people.age, "D"))
    fit = paper(["age", "sex"], "y", data=dated)
    assert fit.bandwidth[0] < np.timedelta64(3, "D") and "days" in fit.cv.plot().get_xlabel()
    repeated = paper(["age", "sex"], "y", data=dated, bandwidth=fit.bandwidth)
    assert_allclose(repeated.mean(dated[:3]), fit.mean(dated[:3]))


def test_invalid_covariates_are_named(people, fit):
    with pytest.raises(ValueError, match=r"no category 'M' in 'sex'. Did you mean 'm'"):
        fit.mean(people[:2].assign(sex="M"))
    with pytest.raises(ValueError, match="no column is named 'grade'"):
        fit.mean(people[NAMES[:3]])
    with pytest.raises(ValueError, match="defined for one covariate"):
        fit.mean_band(method="envelope")
    with pytest.raises(ValueError, match="collinear columns: 'age', 'months'"):
        paper(["age", "noise", "months"], "y", data=people.assign(months=12 * people.age + 1))
    with pytest.raises(ValueError, match="9 columns; the limit is 8"):
        paper(np.eye(9), np.arange(9))
    with pytest.raises(ValueError, match="numbers as text"):
        paper(["age", "noise"], "y", data=people.astype({"noise": str}))
