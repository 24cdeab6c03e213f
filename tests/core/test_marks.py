"""Clustered, serial and censored rows in the core, against loops and statsmodels."""

import jax
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from statsmodels.duration.survfunc import SurvfuncRight

from jaxcdf import core
from jaxcdf.core.api.model import read_model
from jaxcdf.core.bands.paper import draw_resample_counts
from jaxcdf.core.cross_validation.criterion import compute_scores, weight_terms
from jaxcdf.core.dependence.correlation import estimate_dependence
from jaxcdf.core.dependence.design_effects import MEAN, make_pairs
from jaxcdf.core.numerics.backend import use_numpy

pytestmark = pytest.mark.usefixtures("float64")
X, Y, WEIGHT = oracle.make_edge_case_data(0)
RNG = np.random.default_rng(0)
CLUSTER, EVENT = RNG.integers(0, 9, 60), RNG.random(60) < 0.7
T = np.unique(Y)[:-8]


def test_infinite_window_gives_kaplan_meier_with_ties_and_weights():
    for weight in (np.ones(60), np.ceil(WEIGHT)):
        reference_values = SurvfuncRight(*(np.repeat(v, weight.astype(int)) for v in (Y, EVENT)))
        call_options = {"event": EVENT, "kernel": "uniform", "sample_weight": weight}
        actual_values = core.sf(X, Y, np.inf, [0.5], reference_values.surv_times, **call_options)[0]
        assert_allclose(actual_values, reference_values.surv_prob, atol=1e-12)


@pytest.mark.parametrize("degree", [0, 1])
def test_window_gives_berans_formula_and_its_area(degree):
    call_options = {"event": EVENT, "sample_weight": WEIGHT, "degree": degree}
    w, t = oracle.weights(X, 1.5, 1.0, degree, sample_weight=WEIGHT), T[T <= 0.5]
    exact = oracle.beran(w, Y, EVENT, t)
    assert_allclose(core.cdf(X, Y, 1.5, 1.0, t, **call_options), exact, atol=1e-12)
    if degree == 0:
        area = t[-1] - exact[:-1] @ np.diff(t)
        assert_allclose(core.mean(X, Y, 1.5, 1.0, horizon=t[-1], **call_options), area, atol=1e-12)


def test_estimates_are_nan_past_the_follow_up_of_a_window():
    x, y, event = [0, 0, 0, 0, 5, 5], [1, 2, 3, 4, 8, 9], [1, 1, 0, 0, 1, 1]
    assert_allclose(core.cdf(x, y, 1, 0, [2, 4, 4.5], event=event), [0.5, 0.5, np.nan])
    assert_allclose(core.quantile(x, y, 1, 0, [0.5, 0.6], event=event), [2, np.nan])
    assert_allclose(core.mean(x, y, 1, [0, 5], horizon=8.5, event=event), [np.nan, 8.25])


def score_by_both_algorithms(h, x=X, y=Y, **options):
    tuning = read_model(x, y, **options).pipeline.tuning
    form = tuning.held_out_form.replace(h=np.array([[h]]))
    sample, weights = weight_terms(tuning.sample, form, 0.0)
    return [
        compute_scores(sample, form, weights, algorithm=a)[0] for a in ("sweep", "direct")
    ], form


def test_criterion_leaves_out_a_cluster_or_a_stretch_of_time():
    actual, _ = score_by_both_algorithms(0.45, cluster=CLUSTER, sample_weight=WEIGHT)
    related = np.equal.outer(CLUSTER, CLUSTER)
    assert_allclose(actual, oracle.cv_score_without(X, Y, 0.45, related, WEIGHT), rtol=1e-9)
    y = Y + 2 * np.sin(np.arange(60) / 4)
    actual, form = score_by_both_algorithms(0.45, y=y, serial=True, sample_weight=WEIGHT)
    related = abs(np.subtract.outer(np.arange(60), np.arange(60))) <= form.max_lag
    assert form.max_lag >= 2
    assert_allclose(actual, oracle.cv_score_without(X, y, 0.45, related, WEIGHT), rtol=1e-9)


def test_censored_criterion_is_a_weighted_brier_score():
    x, y = np.random.default_rng(1).random((2, 60))
    actual, _ = score_by_both_algorithms(0.3, x=x, y=y, event=EVENT, degree=0)
    assert_allclose(actual, oracle.censored_cv_score(x, y, EVENT, 0.3), rtol=1e-9)


@pytest.mark.slow
def test_traced_marks_give_what_concrete_ones_do():
    def score(cluster, event):
        return core.cv_score(X, Y, 0.9, cluster=cluster, event=event, degree=0)

    assert_allclose(jax.jit(score)(7 * CLUSTER - 3, EVENT), score(CLUSTER.astype(str), EVENT))


def test_sums_over_pairs_match_loops():
    values, lag = RNG.normal(size=60), abs(np.subtract.outer(np.arange(60), np.arange(60)))
    same_cluster = np.equal.outer(CLUSTER, CLUSTER) & (lag > 0)
    classes = {
        "cluster": [same_cluster],
        "serial": [(lag == 1) | (lag == 2), (lag == 3) | (lag == 4)],
    }
    for name, call_options in (("cluster", CLUSTER), ("serial", True)):
        sample = read_model(X, Y, **{name: call_options}).pipeline.sample
        with use_numpy():
            actual = make_pairs(sample.marks).sum_products(values[sample.row][None])[0]
        assert_allclose(actual[: len(classes[name])], [values @ c @ values for c in classes[name]])


@pytest.mark.parametrize("x_varies", [False, True])
def test_intraclass_correlation_is_recovered_under_a_steep_trend(x_varies):
    actual, labels = [], np.arange(600) // 10
    for rng in map(np.random.default_rng, range(15)):
        x = rng.random(600) if x_varies else rng.random(60)[labels]
        y = 9 * np.sin(7 * x) + rng.normal(size=60)[labels] + rng.normal(size=600)
        sample = read_model(x, y, cluster=labels).pipeline.sample
        actual.append(estimate_dependence(sample)[0].correlations[MEAN, 0])
    assert np.mean(actual) == pytest.approx(0.5, abs=0.08)


def test_envelope_draws_whole_clusters_and_blocks():
    sample = read_model(X, Y, cluster=CLUSTER).pipeline.sample
    draw = jax.jit(jax.vmap(draw_resample_counts, (0, None, None)))
    keys = jax.random.split(jax.random.key(0), 400)
    counts = np.asarray(draw(keys, sample, None))
    of_cluster = counts[:, np.unique(sample.marks.cluster, return_index=True)[1]]
    assert (counts == of_cluster[:, sample.marks.cluster]).all()
    assert (of_cluster.sum(axis=1) == 9).all()
    assert_allclose(of_cluster.mean(axis=0), 1, atol=0.2)
    sample = read_model(X, Y, serial=True).pipeline.sample
    blocks = np.asarray(draw(keys, sample, 3))[:, np.argsort(sample.row)].reshape(400, 6, 10)
    assert not np.ptp(blocks, axis=2).any() and (blocks[..., 0].sum(axis=1) == 6).all()


@pytest.mark.parametrize(
    ("call_options", "message"),
    [
        ({"event": EVENT}, "Pass horizon="),
        ({"event": EVENT + 1}, "1 for an event, or 0 if censored; got 2"),
        ({"event": 0 * EVENT}, "0 in every row"),
        ({"cluster": CLUSTER, "serial": True}, "not both"),
        ({"cluster": CLUSTER[1:]}, "cluster has shape"),
        ({"cluster": np.where(EVENT, 1, np.nan)}, "missing label"),
        ({"serial": "yes"}, "True or False"),
        ({"horizon": [1, 2]}, "one number"),
    ],
)
def test_unsupported_combinations_are_rejected(call_options, message):
    with pytest.raises(ValueError, match=message):
        core.mean(X, Y, 1.0, 0.5, **call_options)
