"""How `fit` and its scores interpret their arguments."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxcdf
from jaxcdf import core

RNG = np.random.default_rng(0)
X = RNG.uniform(size=200)
Y = np.sin(6 * X) + RNG.normal(0, 0.3, 200)


def test_refine_selects_the_papers_estimator_only_when_on():
    assert jaxcdf.fit(X, Y, refine=False).estimator == "auto"
    assert jaxcdf.fit(X, Y, refine=True).estimator == "local_polynomial"


@pytest.mark.parametrize("labels", [["low", "high"], [False, True]])
@pytest.mark.parametrize("container", [np.array, list, pd.Series])
def test_single_column_of_labels_equals_a_categorical(labels, container):
    column = [labels[int(x > 0.5)] for x in X]
    expected = jaxcdf.fit(pd.Categorical(column), Y).quantile(labels)
    assert_allclose(jaxcdf.fit(container(column), Y).quantile(labels), expected)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pd.date_range("2024-01-01", periods=20).astype(str).repeat(10), "dates as text"),
        (np.repeat(np.arange(20).astype(str), 10), "numbers as text"),
        ([f"{x:.3f} kg" for x in X], "distinct texts in 200 rows, such as '0.637 kg'"),
        ([1, 2, 3, "n/a"] * 50, "must hold numbers; got 'n/a'"),
    ],
)
def test_single_column_of_other_text_is_rejected(column, message):
    with pytest.raises(ValueError, match=message):
        jaxcdf.fit(column, Y)


@pytest.mark.slow
@pytest.mark.parametrize("score", ["pit", "z_score", "crps", "pinball"])
def test_scores_broadcast_x_against_y(score):
    function = getattr(jaxcdf.fit(X, Y), score)
    x, y = np.array([[0.2], [0.6]]), np.array([-0.5, 0, 0.5])
    expected = function(*np.broadcast_arrays(x, y))
    assert_allclose(function(x, y), expected)
    assert_allclose(function(0.2, y), expected[0])
    assert_allclose(function(x[:, 0], 0), expected[:, 1])
    with pytest.raises(ValueError, match=r"x has shape \(2,\) and y has shape \(3,\)"):
        function(x[:, 0], y)


@pytest.mark.parametrize("score", [core.pit, core.crps, core.pinball])
def test_core_scores_broadcast_at_against_t(score):
    t = np.array([-0.5, 0, 0.5])
    assert_allclose(score(X, Y, 0.2, 0.4, t), score(X, Y, 0.2, np.full(3, 0.4), t))


@pytest.mark.parametrize(("value", "count"), [(-30.0, 3), (-999.0, 60)])
def test_negative_durations_are_reported(value, count):
    days = np.where(np.arange(200) < count, value, 100 * np.exp(Y))
    with pytest.warns(jaxcdf.NegativeDurationWarning, match=f"negative in {count} of 200 rows"):
        jaxcdf.fit(X, days, event=np.arange(200) % 4 > 0)


def test_log_durations_are_not_reported(recwarn):
    jaxcdf.fit(X, Y, event=np.arange(200) % 4 > 0)
    assert not [w for w in recwarn if issubclass(w.category, jaxcdf.JaxcdfWarning)]
