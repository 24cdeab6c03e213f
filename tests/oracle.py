"""The definitions as plain NumPy loops, sharing no code with the package."""

import itertools

import numpy as np
from scipy.optimize import brentq

KERNELS = {
    "epanechnikov": lambda u: 0.75 * (1 - u**2) * (abs(u) <= 1),
    "biweight": lambda u: 15 / 16 * (1 - u**2) ** 2 * (abs(u) <= 1),
    "triweight": lambda u: 35 / 32 * (1 - u**2) ** 3 * (abs(u) <= 1),
    "triangular": lambda u: (1 - abs(u)) * (abs(u) <= 1),
    "tricube": lambda u: 70 / 81 * (1 - abs(u) ** 3) ** 3 * (abs(u) <= 1),
    "uniform": lambda u: 0.5 * (abs(u) <= 1),
    "gaussian": lambda u: np.exp(-(u**2) / 2) / np.sqrt(2 * np.pi),
}


def make_edge_case_data(seed, n=60):
    """Ties in x and y, a gap, two isolated rows, and sample weights of which some are zero."""
    rng = np.random.default_rng(seed)
    x = np.r_[rng.uniform(0, 1, n // 2), rng.uniform(1.6, 2.4, n - n // 2 - 2).round(1), 3.07, 4.1]
    y = (np.sin(3 * x) + 0.4 * rng.normal(size=n)).round(1)
    weight = rng.choice([0, 0.5, 1, 3], n, p=[0.1, 0.3, 0.3, 0.3])
    order = rng.permutation(n)
    return x[order], y[order], weight


def _least_squares(k, design):
    root = np.sqrt(k)
    return np.linalg.pinv(design * root[:, None], rcond=1e-14) * root


def weights(x, h, at, degree=1, kernel="epanechnikov", sample_weight=None, neighbours=None):
    v = np.ones(len(x)) if sample_weight is None else sample_weight
    if neighbours:
        h = max(h, 1.001 * np.sort(abs(x - at)[v > 0])[neighbours - 1])
    u = (x - at) / h
    k = KERNELS[kernel](u) * v
    if not k.any():
        return np.full(len(x), np.nan)
    degree = min(degree, len(np.unique(x[k > 0])) - 1)
    return _least_squares(k, np.vander(u, degree + 1, increasing=True))[0]


def adjusted_weights(x, h, at, sample_weight=None):
    v = np.ones(len(x)) if sample_weight is None else sample_weight
    k = KERNELS["epanechnikov"]((x - at) / h)
    z = (x - at) * k * (v > 0)
    if z.min() < 0 < z.max():
        low, high = -(1 - 1e-13) / z.max(), -(1 - 1e-13) / z.min()
        k = k / (1 + z * brentq(lambda m: np.sum(v * z / (1 + m * z)), low, high, xtol=1e-14))
    return v * k / np.sum(v * k) if (v * k).any() else np.full(len(x), np.nan)


def mixed_weights(x, h, at, kinds, degree=1, sample_weight=None):
    k = np.ones(len(x)) if sample_weight is None else sample_weight.copy()
    coordinates = []
    for column, width, value, kind in zip(x.T, h, at, kinds, strict=True):
        if kind == "continuous":
            coordinates.append((column - value) / width)
            k *= KERNELS["epanechnikov"](coordinates[-1])
        else:
            k *= width ** (abs(column - value) if kind == "ordered" else column != value)
    terms = [np.ones(len(x))] + [
        np.prod(factors, axis=0)
        for order in range(1, degree + 1)
        for factors in itertools.combinations_with_replacement(coordinates, order)
    ]
    return _least_squares(k, np.column_stack(terms))[0]


def raw_cdf(w, y, t):
    return np.array([w @ (y <= value) for value in t])


def proper_cdf(w, y, t):
    jumps = np.unique(y)
    raw = raw_cdf(w, y, jumps)
    return np.array([np.clip(raw[jumps <= value].max(initial=0 * w[0]), 0, 1) for value in t])


def quantile(w, y, q):
    if np.isnan(w).any():
        return np.full(len(q), np.nan)
    jumps = np.unique(y)
    raw = raw_cdf(w, y, jumps)
    return np.array([jumps[raw >= level - 1e-13][0] for level in q])


def cv_score(x, y, h, trim=0.0, sample_weight=None, weigh=weights, **options):
    v = np.ones(len(y)) if sample_weight is None else sample_weight
    x, y, v = x[v > 0], y[v > 0], v[v > 0]
    n, k = len(y), int(trim * len(y))
    total = pairs = 0.0
    for i in range(n):
        if k and not np.sort(x)[k] <= x[i] <= np.sort(x)[n - 1 - k]:
            continue
        others = np.where(np.arange(n) == i, 0, v)
        w = weigh(x, h, x[i], sample_weight=others, **options)
        if np.isnan(w).any():
            w = others / others.sum()
        total += v[i] * others @ ((y[i] <= y) - (y <= y[:, None]) @ w) ** 2
        pairs += v[i] * others.sum()
    return total / pairs


def half_width(x, h, at, x_unit=None):
    density = KERNELS["epanechnikov"]((x - at) / h).sum() / (len(x) * h)
    log = np.log(x_unit / h) if x_unit else max(1, np.log(np.ptp(x) / 2 / h))
    return np.sqrt(0.6 * log / (2 * len(x) * h * density))


def beran(w, y, event, t):
    """The CDF by the product-limit formula."""
    times = np.unique(y[event])
    factors = [1 - w[event & (y == s)].sum() / (w[y >= s].sum() or 1) for s in times]
    return np.array([1 - np.prod(np.array(factors)[times <= value]) for value in t])


def cv_score_without(x, y, h, related, sample_weight):
    """The criterion when row i is predicted without the rows `related[i]`."""
    total = pairs = 0.0
    for i in np.flatnonzero(sample_weight):
        others = np.where(np.arange(len(y)) == i, 0, sample_weight)
        w = weights(x, h, x[i], sample_weight=sample_weight * ~related[i])
        w = others / others.sum() if np.isnan(w).any() else w
        total += sample_weight[i] * others @ ((y[i] <= y) - (y <= y[:, None]) @ w) ** 2
        pairs += sample_weight[i] * others.sum()
    return total / pairs


def censored_cv_score(x, y, event, h):
    """Of a local constant on rows without ties, which are few enough to make one stratum."""
    n, total = len(y), 0.0
    follow_up_probability = 1 - beran(np.ones(n), y, ~event, y)
    horizon = np.min(y[follow_up_probability < 0.15], initial=y.max())
    for i in np.flatnonzero(event | (y >= horizon)):
        others = np.arange(n) != i
        w, t = weights(x, h, x[i], 0, sample_weight=1.0 * others), y[others & (y < horizon)]
        probability = np.min(follow_up_probability[y < min(y[i], horizon)], initial=1)
        total += np.sum(((y[i] <= t) - beran(w, y, event, t)) ** 2) / probability
    return total / (n * (n - 1))
