"""The paper's experiment as a loop over replicates, each one vectorised in NumPy."""

import numpy as np

AT = np.array([0.0, 0.7])


def _local_linear(kernel, d):
    """Weights along the last axis, with a local constant where a line is not supported."""
    kd = kernel * d
    s0, s1, s2 = kernel.sum(-1), kd.sum(-1), np.einsum("...i,...i", kd, d)
    det = s0 * s2 - s1 * s1
    line = det > 1e-12 * s0 * s2
    with np.errstate(divide="ignore", invalid="ignore"):
        a = np.where(line, s2 / det, np.where(s0 > 0, 1 / s0, 0))
        b = np.where(line, s1 / det, 0)
    return a[..., None] * kernel - b[..., None] * kd, s0


def _triangular_cdf(e):
    return 0.5 + np.sign(e) * (1 - np.maximum(1 - abs(e), 0) ** 2) / 2


def replicate(rng, n=100, resamples=100):
    """Whether the envelope covers at each x, with h chosen among 32 by cross-validation."""
    x = rng.triangular(-1, 0, 1, n)
    y = 2 * np.sin(np.pi * x) + rng.triangular(-1, 0, 1, n)
    order = np.argsort(y)
    x, y = x[order], y[order]

    grid = np.ptp(np.quantile(x, [0.05, 0.95])) * np.geomspace(0.15 * n ** (-1 / 3), 2, 32)
    d, others = x - x[:, None], 1 - np.eye(n)
    weights, total = _local_linear(np.maximum(1 - (d / grid[:, None, None]) ** 2, 0) * others, d)
    empty = np.nonzero(total == 0)
    weights[empty] = others[empty[1]] / (n - 1)
    residual = np.cumsum(weights, axis=-1) - np.triu(np.ones((n, n)))
    h = grid[np.argmin(np.einsum("hij,hij,ij->h", residual, residual, others))]

    counts = rng.multinomial(n, np.full(n, 1 / n), resamples)[:, None]
    d = x - AT[:, None]
    weights, total = _local_linear(counts * 0.75 * np.maximum(1 - (d / h) ** 2, 0), d)
    cdf = np.maximum.accumulate(np.cumsum(weights, axis=-1), axis=-1).clip(0, 1)
    with np.errstate(divide="ignore"):
        half = np.sqrt(0.6 * np.log(1 / h) / (2 * total))[..., None]
    lower, upper = (cdf - half).min(axis=0), (cdf + half).max(axis=0)
    truth = _triangular_cdf(y - 2 * np.sin(np.pi * AT[:, None]))
    before = np.c_[half.max(axis=0), upper[:, :-1]]
    return ((lower <= truth) & (truth <= before)).all(axis=1)
