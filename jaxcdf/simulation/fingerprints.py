"""A few values of a model or a user's method, by which a change to its code is noticed."""

import itertools

import jax
import numpy as np

from .execution import Runner
from .metrics import apply_measure
from .scenarios import Scenario

_FINGERPRINT_ROWS, _SIGNATURE_REPLICATES = 64, 3
_MAX_VALUES = 256
_ULPS = 64  # how far another version of JAX, or another device, may round a value


def _list_model_arrays(scenario: Scenario) -> list[np.ndarray]:
    truth = scenario.truth
    sample = scenario.model.draw_trial_sample(jax.random.key(0), _FINGERPRINT_ROWS, scenario.n)
    parts = [*sample, truth.cdf, truth.quantile, truth.mean, truth.horizon]
    if scenario.model.is_marked:
        rows = scenario.model.draw_numpy_rows(jax.random.key(0), len(sample[1]))
        parts += jax.tree.leaves(rows[1:])
    return [np.nan_to_num(np.asarray(part, float)).ravel() for part in parts if part is not None]


def compute_fingerprint(scenario: Scenario) -> list[list[float]]:
    return [part[:: len(part) // _MAX_VALUES + 1].tolist() for part in _list_model_arrays(scenario)]


def compute_method_signature(scenario: Scenario, runner: Runner) -> list[float]:
    """Return the results of the first replicates, and the measures of synthetic bands."""
    parts = [v for k in range(_SIGNATURE_REPLICATES) for _, v in sorted(runner.run(k, 1).items())]
    rng, values = np.random.default_rng(0), [v for v in parts if v.dtype.kind == "f"]
    for target, measure in itertools.product(scenario.plan.targets, scenario.measures.values()):
        exact = getattr(scenario.truth, target)
        for size in np.geomspace(1e-3, 1e2, 32):
            centre = exact + size * rng.normal(size=exact.shape)
            edges = np.stack([centre, centre - 2 * size, centre + 2 * size])
            values.append(np.array(apply_measure(measure, edges, exact)[0]))
    return [
        float(v) for part in values for v in np.nan_to_num(part.ravel()[:: part.size // 32 + 1])
    ]


def match_signatures(stored: list[float], current: list[float], dtype: str) -> bool:
    tolerance = float(np.finfo(dtype).eps) ** 0.4
    atol = tolerance * np.median(np.abs([0, *stored]))
    return len(stored) == len(current) and np.allclose(stored, current, tolerance, atol)


def _measure_deviations(values: np.ndarray) -> np.ndarray:
    distance = np.abs(values - np.median(values))
    return distance + (np.median(distance) or distance.mean())


def match_fingerprints(stored: list[list[float]], current: list[list[float]], dtype: str) -> bool:
    """Return whether they differ only by rounding, at any scale and offset of the values."""
    if list(map(len, stored)) != list(map(len, current)):
        return False
    rounding = _ULPS * np.finfo(dtype).eps
    # An offset in x or y leaves fewer digits for what varies, in the truth too.
    offsets = [
        abs(np.median(part)) / (_measure_deviations(np.array(part)).min() or np.inf)
        for part in stored[:2]
    ]
    rtol = max(1e-7, 4 * rounding) + rounding * max(offsets)
    return all(
        (np.abs(old - new) <= rtol * _measure_deviations(old) + rounding * np.abs(old)).all()
        for old, new in zip(map(np.array, stored), map(np.array, current), strict=True)
    )


def match_format_1_fingerprint(stored: list[float], scenario: Scenario, dtype: str) -> bool:
    """Format 1 has each array's mean arctangent, and its mean cosine, which loses precision."""
    arrays, rounding = _list_model_arrays(scenario), _ULPS * np.finfo(dtype).eps
    current = [np.mean(f(array)) for array in arrays for f in (np.arctan, np.cos)]
    atol = 1e-5 + rounding * np.ravel([(0, np.abs(array).mean()) for array in arrays])
    return len(stored) == len(current) and np.allclose(stored, current, 0, atol)
