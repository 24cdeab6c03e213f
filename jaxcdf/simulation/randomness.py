"""Making sure that a sampler's randomness comes from its key, so that replicates differ."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .model import Model

_SAMPLES = 128
_LOG_ODDS = 20  # a correct sampler is rejected with a probability of about exp(-20)
_REMEDY = (
    "The sampler is compiled once, so anything from NumPy, SciPy or a fixed key is the same in "
    "every replicate. Draw with jax.random from the key that it is given. For a fixed design, make "
    "x once outside the sampler, and draw only the noise. For NumPy, use Model.from_numpy."
)


def _compute_residual(model: Model, target: str | None, x: Array, y: Array) -> Array:
    """A function of a row whose mean is the same at every x."""
    if target is None:  # without a truth, the noise cannot be told from the signal
        return 0 * y
    if target == "mean":
        assert model.mean is not None
        return y - jnp.asarray(model.mean(x)).reshape(())
    if target == "cdf":
        assert model.cdf is not None
        below = y - jnp.maximum(abs(y), 1e-9) * 4 * jnp.finfo(y.dtype).eps
        return jnp.asarray(model.cdf(x, jnp.stack([below, y]))).mean()
    assert model.quantile is not None
    return jnp.sign(y - model.quantile(x, (jnp.arange(32.0) + 0.5) / 32)).mean()


def _is_noise_repeated(x: np.ndarray, residuals: np.ndarray) -> bool:
    """An analysis of variance: does a row's noise persist from one sample to the next?

    It compares neighbours in x, so that a smooth error in the model's truth is not taken for noise.
    """
    order = np.lexsort(x.reshape(*residuals.shape, -1).mean(axis=0).T[::-1])
    pairs = order[: len(order) // 2 * 2].reshape(-1, 2)
    contrasts = np.nan_to_num(
        residuals[:, pairs[:, 0]] - residuals[:, pairs[:, 1]], posinf=0, neginf=0
    )
    contrasts /= np.abs(contrasts).max() or 1
    squares = np.square(contrasts).mean(axis=0)
    if not squares.any():
        return False
    ratio = len(contrasts) * np.square(contrasts.mean(axis=0)).sum() / squares.sum()
    deviation = _LOG_ODDS * np.square(squares).sum() / squares.sum() ** 2
    return bool(ratio > 1 + 2 * np.sqrt(deviation) + 2 * deviation)  # Laurent and Massart's bound


def _check_numpy_generator(model: Model, n: int) -> None:
    first, again, other = (model.numpy_sample(jax.random.key(k), n)[1] for k in (0, 0, 1))
    if not np.array_equal(first, again, equal_nan=True) or (
        (first == other).all() and np.ptp(first)
    ):
        raise ValueError(
            f"model {model.name!r} must draw from the generator that it is given, and from no "
            "other. For SciPy, pass it as random_state."
        )


def check_sampler_randomness(model: Model, n: int, target: str | None) -> None:
    def draw(model: Model, key: Array) -> tuple[Array, Array, Array]:
        x, y = (jnp.asarray(part, float) for part in model.sample(key, n))
        x = x.reshape(n) if x.size == n else x
        return x, y, jax.vmap(lambda *row: _compute_residual(model, target, *row))(x, y)

    def draw_all(model: Model, keys: Array) -> tuple[Array, Array, Array]:
        return jax.vmap(lambda key: draw(model, key))(keys)

    if model.is_numpy:
        return _check_numpy_generator(model, n)
    keys = jax.random.split(jax.random.key(0), _SAMPLES)
    (x, y, residuals), again = (model.evaluate(draw_all, keys) for _ in range(2))
    if not all(np.array_equal(*pair, equal_nan=True) for pair in zip((x, y), again, strict=False)):
        problem = "gives different samples for the same key"
    elif (y == y[0]).all() and np.ptp(y) > 0:
        problem = "gives the same y for every key"
    elif model.serial or model.cluster is not None:  # the next test takes rows as independent
        return
    elif _is_noise_repeated(x, residuals.astype(float)) and np.ptp(residuals) > 1e-5 * (
        target != "mean" or np.ptp(y)
    ):
        problem = f"has noise that repeats from key to key, or a {target} that is not its own"
    else:
        return
    raise ValueError(f"model {model.name!r} {problem}. {_REMEDY}")
