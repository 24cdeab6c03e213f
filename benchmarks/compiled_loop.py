"""The yardstick: the local linear Epanechnikov criterion as a parallel, vectorised numba loop."""

import numba
import numpy as np

TILE = 128  # rows scored together, so that the inner loops are SIMD and stay in cache


@numba.njit(parallel=True, fastmath=True, error_model="numpy")
def _scores(x, mass, last, anchor, scored, grid):
    n = x.size
    tiles = (n + TILE - 1) // TILE
    totals = np.zeros((grid.size, tiles))
    for job in numba.prange(grid.size * tiles):
        bandwidth_index, tile = job // tiles, job % tiles
        inverse = 1.0 / grid[bandwidth_index]
        start = tile * TILE
        size = min(TILE, n - start)
        tile_x = x[start : start + size].copy()
        own_last = last[start : start + size].copy()
        a, b, flat = np.zeros(size), np.zeros(size), np.zeros(size)
        for i in range(size):
            s0 = s1 = s2 = 0.0
            centre, row = anchor[start + i], start + i
            for k in range(n):
                u = (x[k] - tile_x[i]) * inverse
                weight = max(1.0 - u * u, 0.0) * (k != row)
                d = x[k] - centre
                s0 += weight
                s1 += weight * d
                s2 += weight * d * d
            offset, det = tile_x[i] - centre, s0 * s2 - s1 * s1
            if s0 == 0.0:
                flat[i] = 1.0 / (n - 1)
            elif det > 1e-12 * s0 * (s2 - 2 * offset * s1 + offset * offset * s0):
                b[i] = (s0 * offset - s1) / det
                a[i] = (s2 - s1 * offset) / det + b[i] * offset
            else:
                a[i] = 1.0 / s0
        residual, squares = np.zeros(size), np.zeros(size)
        for k in range(n):
            if start <= k < start + size:
                residual[k - start] -= 1.0 + a[k - start] + flat[k - start]
            x_k, mass_k = x[k], mass[k]
            for i in range(size):
                d = x_k - tile_x[i]
                u = d * inverse
                r = residual[i] + max(1.0 - u * u, 0.0) * (a[i] + b[i] * d) + flat[i]
                residual[i] = r
                squares[i] += (mass_k - (own_last[i] == k)) * r * r
        totals[bandwidth_index, tile] = np.sum(squares * scored[start : start + size])
    return totals.sum(axis=1) / (scored.sum() * (n - 1))


def cv_scores(x, y, grid, trim=0.0):
    """The exact leave-one-out criterion at each bandwidth of `grid`."""
    order = np.argsort(y)
    x, y, n = x[order], y[order], len(x)
    last = np.searchsorted(y, y, side="right") - 1
    by_x = np.argsort(x)
    ordered = x[by_x]
    before, after = np.r_[-np.inf, ordered[:-1]], np.r_[ordered[1:], np.inf]
    anchor = np.empty(n)
    anchor[by_x] = np.where(ordered - before <= after - ordered, before, after)
    k = int(trim * n)
    scored = ((x >= ordered[k]) & (x <= ordered[n - 1 - k])).astype(float)
    mass = np.bincount(last, minlength=n).astype(float)
    return _scores(x, mass, last, anchor, scored, np.atleast_1d(np.asarray(grid, float)))
