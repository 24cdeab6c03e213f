"""Smoothing splines and their evidence in time linear in the nodes, for many penalties at once.

A spline of order m is the posterior mean of a curve whose m-th derivative is white noise (Wahba,
1978). The state is a value, a slope and a curvature, and the backward pass is de Jong's (1989).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxcdf.core.numerics.compilation import jit
from jaxcdf.core.numerics.control_flow import pack_pairs, scan, unpack_pairs

Triple = tuple[Array, Array, Array]


class StateSpaceModel(NamedTuple):
    """Candidates along the last axis. The first three fields have nodes along their first."""

    step: Array  # the distance to the next node
    jump: Array  # the variance of a jump before it
    rate: Array  # of the noise
    is_cubic: Array  # 1 if the noise drives the slope
    is_quintic: Array  # 1 if it drives the curvature
    initial_variances: Triple  # of the first state


def _filter_forward(model: StateSpaceModel, y: Array, precision: Array) -> tuple[Array, PyTree]:
    """Return the sum of the squared standardised innovations, and the packed predictions.

    A prediction has a node's value given those before it, and its covariances with the state.
    """
    inflation = 1 + 4 * jnp.finfo(y.dtype).eps  # keeps the covariance positive despite rounding

    def filter_node(state: PyTree, node: tuple[Array, ...]) -> tuple[PyTree, PyTree]:
        f, p00, p01, p02, g, c, p11, p12, p22, squares = unpack_pairs(state)
        (y, precision, d, jump, rate), prediction = node, pack_pairs(f, p00, p01, p02)
        retained = 1 / (1 + precision * p00)
        gain, innovation = precision * retained, y - f
        squares += abs(gain) * innovation * innovation
        f, g, c = (
            a + p * gain * innovation for a, p in zip((f, g, c), (p00, p01, p02), strict=True)
        )
        p11, p22 = inflation * p11 - p01 * p01 * gain, inflation * p22 - p02 * p02 * gain
        p12 -= p01 * p02 * gain
        p00, p01, p02, e = p00 * retained, p01 * retained, p02 * retained, d * d / 2
        r2, r3 = rate * d * model.is_cubic, rate * d * model.is_quintic
        a0, a1, a2 = p00 + d * p01 + e * p02, p01 + d * p11 + e * p12, p02 + d * p12 + e * p22
        return pack_pairs(
            f + d * g + e * c,
            a0 + d * a1 + e * a2 + jump + e * (r2 * (2 / 3) + r3 * e * (1 / 5)),
            a1 + d * a2 + d * (r2 / 2 + r3 * e / 4),
            a2 + r3 * e * (1 / 3),
            g + d * c,
            c,
            p11 + 2 * (d * p12 + e * p22) + r2 + r3 * e * (2 / 3),
            p12 + d * p22 + r3 * d / 2,
            p22 + r3,
            squares,
        ), prediction

    (v0, v1, v2), zero = model.initial_variances, jnp.zeros_like(model.initial_variances[0])
    initial = pack_pairs(zero, v0, zero, zero, zero, zero, v1, zero, v2, zero)
    nodes = y, precision, model.step, model.jump, model.rate
    state, predictions = scan(filter_node, initial, nodes)
    return unpack_pairs(state)[-1], predictions


def _smooth_backward(step: Array, y: Array, precision: Array, predictions: PyTree) -> list[Array]:
    def smooth_node(state: PyTree, node: PyTree) -> tuple[PyTree, PyTree]:
        r0, r1, r2, n00, n01, n02, n11, n12, n22 = unpack_pairs(state)
        (d, y, precision), (f, *p) = node[:3], unpack_pairs(node[3])
        e, retained = d * d / 2, 1 / (1 + precision * p[0])
        r1, r2 = d * r0 + r1, e * r0 + d * r1 + r2
        b0, b1, b2 = e * n00 + d * n01 + n02, e * n01 + d * n11 + n12, e * n02 + d * n12 + n22
        n01, n11 = d * n00 + n01, 2 * (e * n00 + d * n01) + n11
        n02, n12, n22 = b0, d * b0 + b1, e * b0 + d * b1 + b2
        rows = (n00, n01, n02), (n01, n11, n12), (n02, n12, n22)
        m = [row[0] * p[0] + row[1] * p[1] + row[2] * p[2] for row in rows]
        quadratic_form, gain = m[0] * p[0] + m[1] * p[1] + m[2] * p[2], precision * retained
        mean = f + p[0] * r0 + p[1] * r1 + p[2] * r2
        residual = gain * (y - mean)
        n00 += gain * (1 - 2 * m[0] + gain * quadratic_form)
        n01, n02 = n01 - gain * m[1], n02 - gain * m[2]
        smoothed = pack_pairs(mean + p[0] * residual, retained * (p[0] - retained * quadratic_form))
        return pack_pairs(r0 + residual, r1, r2, n00, n01, n02, n11, n12, n22), smoothed

    initial = pack_pairs(*[jnp.zeros_like(step[0])] * 9)
    nodes = step, y, precision, predictions
    return unpack_pairs(scan(smooth_node, initial, nodes, reverse=True)[1])


@jit()
def run_kalman_smoother(model: StateSpaceModel, y: Array, precision: Array) -> Triple:
    """Return each candidate's log evidence, and its posterior mean and variance at each node.

    This is the only part of the default estimator that a fit in NumPy compiles.
    """
    squares, predictions = _filter_forward(model, y, precision)
    mean, variance = _smooth_backward(model.step, y, precision, predictions)
    log_variance_ratios = jnp.log1p(precision[:, None] * abs(unpack_pairs(predictions)[1]))
    return -(log_variance_ratios.sum(axis=0) + squares) / 2, mean, variance
