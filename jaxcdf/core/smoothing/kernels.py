"""Kernels: densities on [-1, 1], the standard normal density, or a user's own function."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcdf.core.user_functions import HostFunction, get_function_name
from jaxcdf.core.validation import check_choice


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A kernel K(u) = shape(u) / area, as `KERNELS` and `as_kernel` give it.

    Attributes
    ----------
    name : str
        Its label.
    shape : callable
        A function of u, in JAX.
    area, roughness, variance : float
        The integrals of the shape, of K² and of u² K.
    power : int or None
        The p for which the shape is (1 − u²)ᵖ on [−1, 1], if there is one.

    Examples
    --------
    >>> from jaxcdf import core
    >>> core.KERNELS["epanechnikov"].roughness
    0.6
    """

    name: str
    shape: Callable[[Array], Array] = dataclasses.field(repr=False)
    area: float
    roughness: float
    variance: float
    power: int | None = None

    @property
    def width(self) -> float:
        """The Epanechnikov bandwidth that smooths as much as this kernel does at h = 1."""
        return (self.roughness / self.variance**2 / 15) ** -0.2

    @property
    def is_compact(self) -> bool:
        """Whether it is known to vanish outside [-1, 1]."""
        return self in KERNELS.values() and self.shape is not _gaussian

    def standardiser(self, h: Array) -> Callable[[Array], Array]:
        """The map from a distance to u, exact in whether a row h away is in the window."""
        if self.power == 0:  # only which side of the edge matters, and a quotient could round
            return lambda distance: jnp.where(
                jnp.abs(distance) <= h, jnp.clip(distance / h, -1, 1), 2 * jnp.sign(distance)
            )
        # A product is faster. Rounded up, it gives a row at the edge a weight of zero.
        inverse = (1 + 2 * jnp.finfo(h.dtype).eps) / h
        return lambda distance: distance * inverse

    def relative(self, u: Array, nearest: Array) -> Array:
        """The shape up to a constant, which keeps a far Gaussian window from underflowing."""
        if self.shape is not _gaussian:
            return self.shape(u)
        excess = jnp.maximum((u - nearest) * (u + nearest), -60)  # an invalid row can be nearer
        return jnp.where(jnp.abs(nearest) < _GAUSSIAN_RADIUS, jnp.exp(-0.5 * excess), 0)


_GAUSSIAN_RADIUS = 37.5  # where the density underflows in float64


def _clip_negative(value: Array) -> Array:
    return jnp.where(value > 0, value, 0)


def _uniform(u: Array) -> Array:
    return (jnp.abs(u) <= 1).astype(u.dtype)


def _epanechnikov(u: Array) -> Array:
    return _clip_negative(1 - u * u)


def _biweight(u: Array) -> Array:
    return _epanechnikov(u) ** 2


def _triweight(u: Array) -> Array:
    return _epanechnikov(u) ** 3


def _triangular(u: Array) -> Array:
    return _clip_negative(1 - jnp.abs(u))


def _tricube(u: Array) -> Array:
    return _clip_negative(1 - jnp.abs(u) ** 3) ** 3


def _gaussian(u: Array) -> Array:
    return jnp.exp(-0.5 * u * u)


KERNELS = {
    kernel.name: kernel
    for kernel in (
        Kernel("epanechnikov", _epanechnikov, 4 / 3, 3 / 5, 1 / 5, power=1),
        Kernel("biweight", _biweight, 16 / 15, 5 / 7, 1 / 7, power=2),
        Kernel("triweight", _triweight, 32 / 35, 350 / 429, 1 / 9, power=3),
        Kernel("uniform", _uniform, 2.0, 1 / 2, 1 / 3, power=0),
        Kernel("triangular", _triangular, 1.0, 2 / 3, 1 / 6),
        Kernel("tricube", _tricube, 81 / 70, 175 / 247, 35 / 243),
        Kernel("gaussian", _gaussian, math.sqrt(2 * math.pi), 0.5 / math.sqrt(math.pi), 1.0),
    )
}
EPANECHNIKOV = KERNELS["epanechnikov"]
KernelLike = str | Kernel | Callable[[Array], Array]


def as_kernel(kernel: KernelLike) -> Kernel:
    """A kernel from its name or from a function.

    Parameters
    ----------
    kernel : str, callable or Kernel
        A name in `KERNELS`, or a function of u in JAX or through `on_host`. It need not integrate
        to one.

    Returns
    -------
    Kernel
        With its constants, which for a function are found by quadrature.

    Examples
    --------
    >>> from jaxcdf import core
    >>> round(core.as_kernel(lambda u: (1 - abs(u)).clip(0)).variance, 4)
    0.1667
    """
    if isinstance(kernel, Kernel):
        return kernel
    if isinstance(kernel, HostFunction):
        return _make_kernel(_tabulate(kernel))
    if callable(kernel):
        return _make_kernel(kernel)
    return KERNELS[check_choice("kernel", kernel, KERNELS)]


def _tabulate(kernel: HostFunction) -> Callable[[Array], Array]:
    """Return a JAX function that interpolates a NumPy kernel linearly."""
    # The nodes pair up around ±1, where a kernel may jump.
    half = np.r_[np.linspace(0, 1, 2**13 + 1), np.geomspace(1 + 1e-12, 40, 2**13)]
    nodes = np.r_[-half[:0:-1], half]
    values = np.asarray(kernel(nodes), float)

    def shape(u: Array) -> Array:
        return jnp.interp(u, nodes.astype(u.dtype), values.astype(u.dtype), 0, 0)

    shape.__name__ = get_function_name(kernel)
    return shape


def _make_kernel(shape: Callable[[Array], Array]) -> Kernel:
    """Integrate on every call, so that a function whose globals changed is another kernel."""
    # Gauss-Legendre panels of width 1/8: exact for piecewise polynomials with kinks at 0 and ±1.
    nodes, masses = np.polynomial.legendre.leggauss(10)
    u = np.arange(-40, 40, 1 / 8)[:, None] + (nodes + 1) / 16
    try:
        jax.eval_shape(shape, u)
        with jax.ensure_compile_time_eval():
            values = np.asarray(shape(jnp.asarray(u)), float)
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            "kernel must be written with jax.numpy, elementwise in u, or given to on_host"
        ) from error
    area = float(np.sum(values * masses) / 16)
    if values.shape != u.shape or not (0 < area < math.inf and values.min() >= 0):
        raise ValueError("kernel must map an array u to finite values >= 0, not all zero")
    mass = values * masses / 16 / area
    roughness, variance = float(np.sum(mass * values) / area), float(np.sum(mass * u * u))
    return Kernel(get_function_name(shape), shape, area, roughness, variance)
