"""A seeded generator of conditional distributions, each with its exact CDF.

A truth is a mixture of location-scale components of a latent variable. A monotone map then records
that variable, and may bound it, round it or give it an atom.
"""

import numpy as np
from scipy import special, stats

DESIGNS = ("uniform", "even", "skewed", "clumped")
CURVES = ("line", "wave", "cycle", "peaks", "steps")
NOISES = {
    "normal": stats.norm(),
    "heavy": stats.t(3, scale=0.7),
    "skewed": stats.gamma(2, -1.4, 0.7),
    "uniform": stats.uniform(-1.7, 3.4),
}
RECORDS = ("continuous", "positive", "percentage", "lattice", "floor", "heap")
WEIGHTS = ("none", "random", "regional")


def make_curve(rng, kind):
    """Return a function on [0, 1], whose values are of order one."""
    if kind == "line":
        slope = rng.normal(0, 2)
        return lambda u: slope * (u - 0.5)
    if kind in ("wave", "cycle"):
        cycles = rng.uniform(0.5, 3) if kind == "wave" else rng.uniform(8, 45)
        phase = rng.uniform()
        return lambda u: np.sin(2 * np.pi * (cycles * u + phase))
    count = rng.integers(2, 7)
    centres, heights, width = rng.random(count), rng.normal(size=count), rng.uniform(0.006, 0.04)
    if kind == "steps":
        return lambda u: (u[:, None] > centres) @ heights
    return lambda u: np.exp(-np.square((u[:, None] - centres) / width) / 2) @ (2 * heights)


class Component:
    def __init__(self, rng, curve, level_count, offset):
        self.curve, self.amplitude = make_curve(rng, curve), rng.choice([0.5, 1.5, 4])
        self.offsets = offset + rng.choice([0.3, 2]) * rng.normal(size=level_count)
        self.log_scales = rng.choice([0, 0.5]) * rng.normal(size=level_count)
        self.scale_slope, self.odds_slope = rng.choice([0, 1], 2) * rng.normal(0, (1, 3))
        self.signs = rng.choice([-1, 1], level_count)
        self.noise_name = rng.choice(list(NOISES))

    def get_parameters(self, u, level):
        location = self.amplitude * self.curve(u) + self.offsets[level]
        return location, np.exp(self.log_scales[level] + self.scale_slope * (u - 0.5))

    def draw(self, rng, u, level):
        location, scale = self.get_parameters(u, level)
        return location + scale * self.signs[level] * NOISES[self.noise_name].rvs(len(u), rng)

    def cdf(self, u, level, t):
        (location, scale), sign = self.get_parameters(u, level), self.signs[level][:, None]
        below = NOISES[self.noise_name].cdf(sign * (t - location[:, None]) / scale[:, None])
        return np.where(sign > 0, below, 1 - below)


class Truth:
    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.design, self.curve = rng.choice(DESIGNS), rng.choice(CURVES)
        self.record_kind = rng.choice(RECORDS, p=[0.35, 0.13, 0.13, 0.15, 0.12, 0.12])
        self.weights = rng.choice(WEIGHTS, p=[0.8, 0.1, 0.1])
        self.level_count = rng.choice([1, 2, 5, 16], p=[0.76, 0.08, 0.08, 0.08])
        curves = [self.curve, *rng.choice(CURVES[:2], rng.choice(3, p=[0.7, 0.2, 0.1]))]
        self.components = [
            Component(rng, curve, self.level_count, 4 * k) for k, curve in enumerate(curves)
        ]
        self.step, self.origin = rng.uniform(0.4, 1.5), rng.normal(0, 10)
        self.heap = np.quantile(self._draw_latent(rng, 2000)[2], [0.3, rng.uniform(0.36, 0.6)])

    def __str__(self):
        noises = "+".join(component.noise_name for component in self.components)
        parts = self.design, self.curve, noises, self.record_kind, self.weights
        return f"{', '.join(parts)}, {self.level_count} levels"

    def _get_probabilities(self, u):
        slopes = np.array([component.odds_slope for component in self.components])
        return special.softmax(np.outer(u - 0.5, slopes), axis=1)

    def _draw_latent(self, rng, row_count):
        u = (np.arange(row_count) + 0.5) / row_count
        u = u if self.design == "even" else rng.random(row_count)
        level = rng.integers(0, self.level_count, row_count)
        choices = (rng.random((row_count, 1)) > self._get_probabilities(u).cumsum(axis=1)).sum(1)
        return u, level, np.choose(choices, [c.draw(rng, u, level) for c in self.components])

    def make_covariates(self, u, level):
        maps = {"skewed": np.exp(1.5 * special.ndtri(u)), "clumped": u + 10 * np.floor(3 * u) ** 2}
        x = maps.get(self.design, u)
        return x if self.level_count == 1 else {"x": x, "level": np.char.mod("c%02d", level)}

    def record(self, latent):
        """Return the recorded value, and the largest latent value that is recorded as that."""
        low, high = self.heap
        if self.record_kind == "lattice":
            index = np.floor(latent / self.step)
            return self.origin + index / 10, (index + 1) * self.step
        if self.record_kind == "floor":
            return np.maximum(latent - low, 0), np.maximum(latent, low)
        if self.record_kind == "heap":
            heap_mask = (latent > low) & (latent < high)
            return np.where(heap_mask, (low + high) / 2, latent), np.where(heap_mask, high, latent)
        maps = {"positive": np.exp(latent / 2), "percentage": 100 * special.expit(latent - low)}
        return maps.get(self.record_kind, latent), latent

    def draw(self, rng, row_count):
        """Return x, y and the sample weights."""
        u, level, latent = self._draw_latent(rng, row_count)
        weights = {"random": rng.lognormal(0, 0.7, row_count), "regional": 1 + 99 * (u < 0.2)}
        return self.make_covariates(u, level), self.record(latent)[0], weights.get(self.weights)

    def compute_cdf(self, u, level, latent):
        cdfs = np.array([component.cdf(u, level, latent) for component in self.components])
        return np.einsum("pk,kpt->pt", self._get_probabilities(u), cdfs)

    def draw_test_set(self, rng, point_count=300, value_count=40):
        """Return new x, new values of y as thresholds, and the true CDF at each combination."""
        u, level = rng.uniform(0.02, 0.98, point_count), rng.choice(self.level_count, point_count)
        t, latent = self.record(self._draw_latent(rng, value_count)[2])
        return self.make_covariates(u, level), t, self.compute_cdf(u, level, latent)
