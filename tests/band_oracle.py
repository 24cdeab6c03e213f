"""The pointwise calibrated band of docs/method.md, row by row and with general solvers.

It reads only the default fit. That must have one covariate and the identity link, and no atom,
correction, cycle or plausible break.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

CENTRES = np.array([-1.5, -0.75, 0, 0.75, 1.5])


def compute_influence(z, is_location):
    """Return ψ(z) and the information, by numerical derivatives."""

    def make_features(z):
        first = 4 * np.tanh(z / 4) if is_location else 3 * np.log(6 + z * z)
        return np.column_stack([first, np.tanh(2 * (z[:, None] - CENTRES)) / 2])

    features, step = make_features(z), 1e-6 * (1 if is_location else z)
    slopes = (make_features(z + step) - make_features(z - step)).mean(axis=0) / 2e-6
    covariance = np.cov(features.T, bias=True)
    ridge = np.diag([0] + [(12 if is_location else 30) / len(z)] * 5)
    beta = np.linalg.solve(covariance + ridge, slopes)
    influence = (features - features.mean(axis=0)) @ beta / (beta @ slopes)
    return influence, 1 / influence.var()


def linearize(y, held_out, is_location):
    """Return the working residuals and their precisions."""
    z = (y - held_out[0]) / np.exp(held_out[1])
    factor = 1.27 * np.minimum(abs(z), 10 * stats.gmean(abs(z))).mean()
    influence, information = compute_influence(z / factor, is_location)
    if not is_location:
        return np.log(factor) + influence, np.full(len(y), information)
    scale = factor * np.exp(held_out[1])
    return scale * influence, information / scale**2


def list_priors(count, window, total):
    """Yield the standard deviations of the terms under each prior."""
    windows = np.geomspace(2 * window, 0.3 / count, 12)
    candidates = [(order, b, window) for order in (2, 3) for b in windows]
    candidates += [(2, b, b) for b in np.geomspace(window, 0.015, 5)[1:]]
    for order, b, rank_window in candidates:
        penalised = [0, 0, b**-order / (order * (order - 1))]
        penalised += [2**0.5 / (np.pi * k * b) ** order for k in range(1, count + 1)]
        penalised += [2**0.5 / (np.pi * k * rank_window) ** 2 for k in range(1, 21)]
        yield np.array(penalised) / total**0.5 + 10 * (np.arange(len(penalised)) < order)


def merge_priors(terms, y, precision, priors):
    """The evidence is the density of y under its marginal covariance."""
    information, log_weights = precision @ terms**2, []
    for prior in priors:
        signal = terms * prior**2 @ terms.T
        covariance = signal + np.diag(1 / precision)
        evidence = -(y @ np.linalg.solve(covariance, y) + np.linalg.slogdet(covariance)[1]) / 2
        pivots = np.diag(np.linalg.cholesky(terms.T * precision @ terms + np.diag(prior**-2.0)))
        log_weights.append(evidence + np.log(np.sum(1 - (pivots * prior) ** -2.0)))
    weights = np.exp(log_weights - np.max(log_weights))[:, None] / (1 + priors**2 * information)
    return (weights * priors**2).sum(axis=0) / weights.sum(axis=0)


class Curve(NamedTuple):
    deviation: np.ndarray
    shift: np.ndarray
    misfit: np.ndarray
    degrees_of_freedom: float


def fit_curve(fit, x, at, curve, response, precision, final):
    pilot, (count, window) = fit.pilot, ((48, 0.13), (20, 0.3))[curve]
    grid, curves = pilot.predictor.grid, pilot.location_scales.curves
    warp, fitted = pilot.predictor.warps[curves.warp[0, curve]], curves.values[0, curve]
    nodes = np.arange(256)

    def make_terms(position):
        u = np.interp(position, nodes, warp)
        cosines = [np.cos(np.pi * k * u) for k in range(1, count + 1)]
        cosines += [np.cos(np.pi * k * position / 255) for k in range(1, 21)]
        return np.column_stack([u**0, u - 0.5, (u - 0.5) ** 2, *cosines])

    rows, points = (np.interp(grid.direction * values, grid.nodes, nodes) for values in (x, at))
    terms, at_points = make_terms(rows.round()), make_terms(points)
    response = response + np.interp(rows.round(), nodes, fitted) - np.interp(rows, nodes, fitted)
    priors = np.array(list(list_priors(count, window, precision.sum())))
    variances = merge_priors(terms, response, precision, priors)
    covariance = np.linalg.inv(terms.T * precision @ terms + np.diag(1 / variances))
    smoother, z = at_points @ covariance @ terms.T * precision, np.clip(fit.scores, -3, 3)
    residuals = final, (z**3 - 3 * z) / 6**0.5, (z**4 - 6 * z**2) / 24**0.5
    shift, skew, kurtosis = (smoother @ (r - np.average(r, weights=precision)) for r in residuals)
    variance = np.diag(at_points @ covariance @ at_points.T) + 0.1 * shift**2
    degrees_of_freedom = np.trace(covariance @ (terms.T * precision) @ terms)
    return Curve(variance**0.5, 0.8 * shift, 0.35 * (skew**2 + kurtosis**2), degrees_of_freedom)


def compute_edges(model, at, q, level):
    """Return the lower and upper edges for the mean, and for the q quantile."""
    sample, fit = model.pipeline.sample, model.pipeline.fitted_with_rows
    pilot, x, n = fit.pilot, sample.x[0], sample.size
    held_out, unit = pilot.location_scales.held_out[0], pilot.links.scale[0]
    y = (sample.y - pilot.links.centre[0]) / unit
    standard = np.interp(fit.scores, pilot.shapes.table[0].mean(axis=0)[:-1], pilot.shapes.knots[0])
    equivalent = held_out[0] + np.exp(held_out[1]) * standard
    residuals, precisions = np.transpose([linearize(y, held_out, k) for k in (1, 0)], (1, 0, 2))
    scores = residuals * precisions**0.5
    correlation = scores[0] @ scores[1] / np.linalg.norm(scores, axis=1).prod()
    informations = np.array([np.mean(precisions[0] * np.exp(2 * held_out[1])), precisions[1, 0]])
    pivot = correlation * (informations[1] / informations[0]) ** 0.5
    responses = held_out + np.clip(scores, -3, 3) / precisions**0.5
    informations[1] = (n * informations[1] * (1 - correlation**2) + 20 * 1.8) / (n + 20)
    precisions[1] = informations[1]
    finals = (linearize(equivalent, held_out, k)[0] for k in (1, 0))
    location, scale = map(
        lambda *args: fit_curve(fit, x, at, *args), (0, 1), responses, precisions, finals
    )

    grid, values = pilot.predictor.grid, pilot.location_scales.curves.values[0]
    centre, log_scale = (np.interp(grid.direction * at, grid.nodes, curve) for curve in values)
    centre, s = pilot.links.centre[0] + unit * centre, unit * np.exp(log_scale)
    leverage = informations[0] * (unit * location.deviation / s) ** 2
    shape_variance = (
        1 / n + leverage * pilot.shapes.degrees_of_freedom[0, 1] / location.degrees_of_freedom
    )
    excess = np.maximum(leverage - location.degrees_of_freedom / n, 0) ** 2
    inflation = 1 + 600 / (location.degrees_of_freedom + 10) * excess / (1 + excess)
    deviation = unit * location.deviation * inflation**0.5
    lower_scale = np.c_[[1, 0]] * 2 * np.log1p((deviation / s) ** 2)
    z, sides = stats.t.ppf((1 + level) / 2, 1 / (scale.deviation**2 + 1e-3)), np.c_[[-1, 1]]

    draws, mean = model.quantile(at, (np.arange(2 * n) + 0.5) / (2 * n)), model.mean(at)
    arm = mean - centre - pivot * s
    unexplained = np.maximum(
        draws.var(axis=1) - s**2 / informations[0] - arm**2 / informations[1], 0
    )
    variance = (
        deviation**2 + (arm * scale.deviation) ** 2 + unexplained * (shape_variance + scale.misfit)
    )
    skew = sides * stats.moment(draws, 3, axis=1) / draws.var(axis=1)
    skew = z * z * np.maximum(skew, 0) * shape_variance / 3
    margins = np.hypot(1.08 * z * variance**0.5, skew) + skew
    margins += abs(arm) * np.where(arm > 0, lower_scale, lower_scale[::-1])
    mean_edges = mean + unit * location.shift + arm * scale.shift + sides * margins

    quantile = model.quantile(at, q)
    density = 0.02 / (model.quantile(at, q + 0.01) - model.quantile(at, q - 0.01))
    arm = quantile - centre - pivot * s
    explained = density**2 * (s**2 / informations[0] + arm**2 / informations[1]) / (q * (1 - q))
    level_variance = np.maximum(1 - explained, 0.15) * shape_variance + scale.misfit
    parts = np.array(
        [deviation, arm * scale.deviation, (level_variance * q * (1 - q)) ** 0.5 / density]
    )
    shares = z * parts / np.linalg.norm(parts, axis=0)
    reach = shares[2] * level_variance**0.5
    levels = q + sides * reach * (q * (1 - q)) ** 0.5 + (1 - 2 * q) * reach**2 / 6
    edges = np.array([np.diag(model.quantile(at, row)) for row in levels])
    edges += unit * location.shift + sides * shares[0] * deviation
    log_factor = scale.shift + sides * shares[1] * scale.deviation
    log_factor -= np.where(arm > 0, lower_scale, lower_scale[::-1])
    return mean_edges, edges + arm * np.expm1(log_factor)
