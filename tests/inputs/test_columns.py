import datetime
import functools
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcdf

paper = functools.partial(jaxcdf.fit, estimator="local_polynomial")
RNG = np.random.default_rng(0)
X = RNG.integers(0, 120, 100)
Y = (40 * np.sin(X / 20) + RNG.normal(0, 15, 100)).astype(int)
AT, T = np.array([20, 60, 100]), [-20, 0, 30]

CONTAINERS = {
    "list": lambda v: v.tolist(),
    "int8": lambda v: v.astype("int8"),
    "float32": lambda v: v.astype("float32"),
    "column": lambda v: v[:, None],
    "jax": jnp.asarray,
    "decimal": lambda v: [Decimal(int(k)) for k in v],
    "pandas": lambda v: pd.Series(v, index=RNG.permutation(len(v)) // 2),
    "index": pd.Index,
    "nullable": lambda v: pd.Series(v, dtype="Int64"),
    "extension": lambda v: pd.array(v, dtype="Float32"),
    "object": lambda v: pd.Series(v, dtype=object),
    "arrow_backed": lambda v: pd.Series(v, dtype="int32[pyarrow]"),
    "polars": pl.Series,
    "polars_decimal": lambda v: pl.Series(v).cast(pl.Decimal(9, 2)),
    "arrow": pa.array,
    "chunked": lambda v: pa.chunked_array([v[:2], v[2:]]),
}


@pytest.fixture(scope="module")
def baseline():
    return paper(X.astype(float), Y.astype(float))


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_fit(baseline, name):
    convert = CONTAINERS[name]
    fit = paper(convert(X), convert(Y))
    assert fit.bandwidth == baseline.bandwidth
    assert_array_equal(fit.cdf(convert(AT), T).reshape(3, 3), baseline.cdf(AT, T))


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_with_missing_values(baseline, make):
    frame = make(
        {
            "a": [None, 1, 2, *X.tolist()],
            "b": [1, None, 2, *Y.tolist()],
            "w": [1.0, 1.0, np.nan] + [2.0] * 100,
        }
    )
    with pytest.warns(jaxcdf.MissingDataWarning, match="3 of 103") as caught:
        fit = paper("a", "b", data=frame, sample_weight="w")
    assert len(caught) == 1 and "3 dropped" in fit.summary() and "b given a" in fit.summary()
    assert_array_equal(fit.cdf(AT, T), baseline.cdf(AT, T))
    assert_array_equal(fit.pit(), np.r_[[np.nan] * 3, baseline.pit()])
    paired = fit.pit(frame["a"], frame["b"])
    assert np.isnan(paired[:2]).all()
    assert_allclose(paired[3:], baseline.pit(X, Y), atol=1e-12)


def test_masked_values_are_missing(baseline):
    with pytest.warns(jaxcdf.MissingDataWarning):
        fit = paper(np.ma.masked_equal(np.r_[-999, X], -999), np.r_[0, Y])
    assert fit.bandwidth == baseline.bandwidth


DAY0, NANO0 = np.datetime64("2026-01-01"), np.datetime64("2026-01-01T00:00:00.000000001")
DAY = np.timedelta64(1, "D")
TIMES = {
    "days": lambda v: DAY0 + v * DAY,
    "nanoseconds": lambda v: NANO0 + v * np.timedelta64(1, "ns"),
    "dates": lambda v: [datetime.date(2026, 1, 1) + datetime.timedelta(int(k)) for k in v],
    "zoned": lambda v: pd.Series(DAY0 + v * DAY).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
    "polars": lambda v: pl.Series(DAY0 + v * DAY),
    "durations": lambda v: pd.Series(pd.to_timedelta(v, unit="h")),
    "integer_nanoseconds": lambda v: 1_800_000_000_000_000_001 + v,
    "near_1e12": lambda v: 1e12 + v,
}


@pytest.mark.parametrize("name", TIMES)
def test_times_and_large_offsets(baseline, name):
    fit = paper(TIMES[name](X), Y)
    band = fit.mean_band(TIMES[name](AT))
    tolerance = 1e-3 if name == "near_1e12" else 1e-5  # where the nodes are rounded to 1e-4
    assert_allclose(band.upper, baseline.mean_band(AT).upper, rtol=tolerance)
    assert band.to_frame().x.tolist()[0] in (
        pd.Series(TIMES[name](AT))[0],
        pd.Timestamp("2026-01-21"),
    )
    assert np.isfinite(fit.mean()).all()
    assert fit.plot().lines and fit.cv.plot().lines


def test_dates_keep_their_units(baseline):
    fit = paper(DAY0 + X * DAY, Y)
    assert_allclose(fit.bandwidth / np.timedelta64(1, "D"), baseline.bandwidth)
    assert_allclose(fit.mean("2026-01-21"), baseline.mean(20))
    assert_allclose(fit.slope("2026-01-21"), baseline.slope(20))
    fixed = paper(DAY0 + X * DAY, Y, bandwidth=pd.Timedelta(days=20))
    assert_allclose(fixed.mean(DAY0 + AT * DAY), paper(X, Y, bandwidth=20).mean(AT))
    with pytest.raises(ValueError, match="duration"):
        paper(DAY0 + X * DAY, Y, bandwidth=20)
    with pytest.raises(ValueError, match="must hold dates"):
        fit.mean(20)


ATOMS = np.array([0.1, 0.3, 0.7])  # float32 rounds the first two up and the last down
CODES = RNG.integers(0, 3, 100)
NARROW = {
    "numpy": np.float32,
    "half": np.float16,
    "bfloat16": lambda v: jnp.asarray(v, jnp.bfloat16),
    "nullable": lambda v: pd.Series(v, dtype="Float32"),
    "polars": lambda v: pl.Series(v, dtype=pl.Float32),
    "arrow": lambda v: pa.array(np.float32(v)),
    "objects": lambda v: np.array(list(np.float32(v)), object),
}


@pytest.mark.parametrize("name", NARROW)
def test_atoms_are_compared_at_the_lesser_precision(name):
    narrow, form = NARROW[name], {"bandwidth": 999, "degree": 0, "kernel": "uniform"}
    fractions = np.bincount(CODES).cumsum() / 100
    double, single = (paper(X, convert(ATOMS[CODES]), **form) for convert in (np.array, narrow))
    for fit, t in ((single, ATOMS), (double, narrow(ATOMS)), (single, narrow(ATOMS))):
        assert_allclose(fit.cdf(60, t), fractions)
        assert_allclose(fit.pit(AT, t), fractions)
        assert_allclose(fit.z_score(AT, t), double.z_score(AT, ATOMS))
        assert_allclose(fit.cdf_band(60, t).estimate, fractions)
    assert_allclose(jaxcdf.difference_band(single, double, 60).estimate, 0, atol=1e-12)


@pytest.mark.usefixtures("float64")
def test_core_compares_at_the_lesser_precision_too():
    fractions, form = np.bincount(CODES).cumsum() / 100, {"degree": 0, "kernel": "uniform"}
    cdf = jax.jit(lambda y, t: jaxcdf.core.cdf(1.0 * X, y, 999, 60, t, **form))
    assert_allclose(cdf(np.float32(ATOMS[CODES]), ATOMS), fractions)
    assert_allclose(cdf(ATOMS[CODES], np.float32(ATOMS)), fractions)
    ranks, tenths = np.arange(10.0), np.arange(1, 10, dtype="float32") / 10
    assert_array_equal(jaxcdf.core.quantile(ranks, ranks, 99, 4, tenths, **form), ranks[:9])
    assert_array_equal(paper(ranks, ranks, bandwidth=99, **form).quantile(4, tenths), ranks[:9])


def test_equal_instants_give_equal_estimates():
    hours = pd.date_range("2026-10-30", periods=100, freq="h", tz="America/New_York")
    fit = paper(hours, np.arange(100.0), bandwidth=np.timedelta64(5, "h"))
    noon = hours[12]
    spellings = [
        *(noon, noon.tz_convert("Asia/Tokyo"), noon.tz_localize(None), noon.to_pydatetime()),
        *(str(noon), "2026-10-30 12:00", "2026-10-30T12", "2026-10-30T16:00Z"),
        "2026-10-30 18:00 UTC+02:00",
    ]
    assert_allclose([fit.mean(time) for time in spellings], 12)
    assert_allclose(fit.mean(spellings), 12)
    assert_allclose(fit.mean(spellings[:4]), 12)
    assert_allclose(fit.mean(["2026-11-01 01:00-04:00", "2026-11-01 01:00-05:00"]), [49, 50])
    for time in ("2026-11-01 01:30", np.datetime64("2026-03-08T02:30")):
        with pytest.raises(ValueError, match="clock change in America/New_York"):
            fit.mean(time)
    with pytest.raises(ValueError, match="'EDT'"):
        fit.mean("2026-10-30 12:00 EDT")
    with pytest.raises(ValueError, match="the data have none"):
        paper(DAY0 + X * DAY, Y).mean("2026-01-21T00:00+09:00")
    with pytest.raises(ValueError, match="only some have a time zone"):
        paper(spellings[:4], [1, 2, 3, 4])


GRADES = ["low", "mid", "high"]


def make_dictionary_array(categories, ordered=True):
    return pa.DictionaryArray.from_arrays(pa.array(CODES, pa.uint8()), categories, ordered=ordered)


ORDERED = {
    "bare": lambda: pd.Categorical.from_codes(CODES, GRADES, True),
    "index": lambda: pd.CategoricalIndex(pd.Categorical.from_codes(CODES, GRADES, True)),
    "enum": lambda: pl.Series(np.array(GRADES)[CODES], dtype=pl.Enum(GRADES)),
    "arrow": lambda: make_dictionary_array(pa.array(GRADES)),
    "views": lambda: make_dictionary_array(pa.array(GRADES, pa.string_view())),
    "chunks": lambda: pa.chunked_array([(a := make_dictionary_array(pa.array(GRADES)))[:9], a[9:]]),
    "arrow_backed": lambda: pd.Series(
        pd.arrays.ArrowExtensionArray(make_dictionary_array(pa.array(GRADES)))
    ),
}
UNORDERED = {
    "numbers": lambda: pd.Categorical.from_codes(CODES, [10, 2, 30]),
    "float32": lambda: pd.Categorical.from_codes(CODES, np.float32(ATOMS)),
    "dates": lambda: pd.Categorical.from_codes(CODES, pd.date_range("2026", periods=3, unit="ns")),
    "intervals": lambda: pd.cut(CODES, 3, ordered=True).as_unordered(),
    "polars": lambda: pl.Series(np.array(GRADES)[CODES], dtype=pl.Categorical),
    "arrow": lambda: make_dictionary_array(pa.array([10, 2, 30]), ordered=False),
    "views": lambda: pa.array(np.array(GRADES)[CODES].tolist(), pa.string_view()),
}


@pytest.mark.parametrize(
    ("make", "ordered"),
    [
        pytest.param(make, table is ORDERED, id=name)
        for table in (ORDERED, UNORDERED)
        for name, make in table.items()
    ],
)
def test_categories_keep_their_type_and_order(make, ordered):
    steps = abs(CODES[:, None] - CODES)
    kernel = 0.5 ** (steps if ordered else steps > 0)
    fit = paper(["g"], "y", data={"g": make(), "y": Y}, bandwidth=0.5)
    assert_allclose(fit.mean({"g": make()}), kernel @ Y / kernel.sum(axis=1))
    assert len(fit.mean(fit.x_grid())) == 3
    assert not ordered or fit.x_grid().tolist() == GRADES
    with pytest.raises(ValueError, match="no category 15"):
        fit.mean({"g": [15]})


def test_bare_categorical_is_one_covariate_of_labels():
    fit = paper(pd.Categorical.from_codes(CODES, np.float32([0.7, 0.1, 0.3])), Y, bandwidth=0)
    assert fit.x_grid().tolist() == [0.7, 0.1, 0.3]
    assert_allclose(fit.mean(0.1), Y[CODES == 1].mean())


@pytest.mark.parametrize("convert", [np.array, np.float64, pd.Series, TIMES["days"]])
def test_results_share_no_memory_with_the_callers_arrays(convert):
    x, y, at, t = convert(X.copy()), Y.copy(), convert(AT.copy()), np.array(T)
    fit = paper(x, y)
    band = fit.cdf_band(at, t)
    before = band.to_frame()
    for array in (x, y, at, t):
        array[:] = array[1]
    pd.testing.assert_frame_equal(band.to_frame(), before)
    assert_array_equal(fit.cdf(convert(AT), T), band.estimate)
