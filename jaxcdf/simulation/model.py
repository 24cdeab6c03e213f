"""What a simulation needs to know about a joint distribution of (X, Y)."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcdf.core.api.docstrings import public
from jaxcdf.core.numerics.types import Numbers
from jaxcdf.core.sample import Marks
from jaxcdf.core.tracing import trace_and_compile
from jaxcdf.core.user_functions import HostFunction, accepts_keyword
from jaxcdf.core.validation import read_marks
from jaxcdf.inputs.scales import Continuous

from .docstrings import with_simulation_docs

if TYPE_CHECKING:
    from jaxcdf.frontend.fit import Fit

_CENSORING_STREAM = 2**31 - 1  # which no sampler is likely to fold into its key
# The built-in models, which read nothing that a user can change.
IMMUTABLE_MODELS: set["Model"] = set()
_FUNCTIONS = "sample", "cdf", "quantile", "mean", "density", "cluster", "censoring"


def _bind(function: Callable[..., Any], params: dict[str, Any]) -> Callable[..., Any]:
    """The function, given those of the parameters that it has a keyword for."""
    keywords = {name: value for name, value in params.items() if accepts_keyword(function, name)}
    return functools.partial(function, **keywords) if keywords else function


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _call_built_in(
    function: Callable[..., Any], model: "Model", static_args: tuple[Hashable, ...], *args: Any
) -> Any:
    return function(model, *static_args, *args)


def _draw_sample(model: "Model", n: int, key: Array) -> tuple[Array, ...]:
    return tuple(model.sample(key, n))


def _observe_sample(model: "Model", n: int, key: Array) -> tuple[Array, Array, Marks]:
    return model.observe(key, n)


class ModelOptions(TypedDict, total=False):
    """The fields of a `Model` that each of its constructors takes."""

    density: Annotated[Callable[[Array], Array] | None, None]
    x: Annotated[tuple[Numbers, ...], ()]
    cluster: Annotated[Callable[..., Array] | None, None]
    serial: Annotated[bool, False]
    censoring: Annotated[Callable[..., Array] | None, None]
    horizon: Annotated[float | None, None]


@with_simulation_docs
@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A sampler with its exact conditional CDF, quantiles and mean, all written in JAX.

    Each function is also given those of an experiment's `params` that it has keywords for.

    Parameters
    ----------
    {name}
    sample : callable
        `sample(key, n)` gives x and y, and draws only with `jax.random` from that key.
    {truth}
    quantile : callable, optional
        The exact `quantile(x, q)`, for one point x and a vector of q.
    {options}

    Examples
    --------
    >>> import jax
    >>> import jaxcdf
    >>> def sample(key, n):
    ...     x, noise = jax.random.normal(key, (2, n))
    ...     return x, 2 * x + noise
    >>> jaxcdf.Model("line", sample, mean=lambda x: 2 * x).mean(1.5)
    3.0
    """

    name: str
    sample: Callable[[Array, int], tuple[Array, Array]]
    cdf: Callable[[Array, Array], Array] | None = None
    quantile: Callable[[Array, Array], Array] | None = None
    mean: Callable[[Array], Array] | None = None
    density: Callable[[Array], Array] | None = None
    x: tuple[Numbers, ...] = ()
    cluster: Callable[[Array, int], Array] | None = None
    serial: bool = False
    censoring: Callable[[Array, Array], Array] | None = None
    horizon: float | None = None
    _parts: tuple[Callable[..., Any], ...] = ()  # the user's functions, where these wrap them
    _origin: tuple["Model", dict[str, Any]] | None = None  # before its parameters were given

    @property
    def is_numpy(self) -> bool:
        """Whether its sampler runs on the host."""
        return isinstance((self._origin[0] if self._origin else self).sample, HostFunction)

    def has_parameter(self, name: str) -> bool:
        """Whether any of its functions has that keyword."""
        others = _FUNCTIONS[-3:] if self._parts else _FUNCTIONS
        functions = *self._parts, *(getattr(self, field) for field in others)
        return any(accepts_keyword(function, name) for function in functions if function)

    def with_parameters(self, **params: Any) -> "Model":
        """With those values of its parameters."""
        functions = {field: getattr(self, field) for field in _FUNCTIONS}
        bound: Any = {field: _bind(f, params) for field, f in functions.items() if f}
        return dataclasses.replace(self, **bound, _origin=(self, params))

    def compile(
        self, function: Callable[..., Any], *args: Any, static_args: tuple[Hashable, ...] = ()
    ) -> Callable[..., Any]:
        """Compile `function(model, *static_args, *args)`, tracing numeric `params` if possible."""
        model, params = self._origin or (self, {})
        if model in IMMUTABLE_MODELS and not params:
            return functools.partial(_call_built_in, function, model, static_args)

        def compile_with(traced: dict[str, Any]) -> Callable[..., Any]:
            def call(traced: dict[str, Any], *args: Any) -> Any:
                return function(model.with_parameters(**params | traced), *static_args, *args)

            return functools.partial(trace_and_compile(model, call, traced, *args), traced)

        numeric = {name: v for name, v in params.items() if isinstance(v, numbers.Real)}
        try:
            return compile_with(numeric)
        except TypeError:  # one may set a shape, or be tested by an `if`
            if not numeric:
                raise
            return compile_with({})

    def evaluate(
        self, function: Callable[..., Any], *args: Any, static_args: tuple[Hashable, ...] = ()
    ) -> Any:
        """Return `function(model, *static_args, *args)` on the host."""
        if self.is_numpy:
            return function(self, *static_args, *args)
        return jax.device_get(self.compile(function, *args, static_args=static_args)(*args))

    def evaluate_truth(self, name: str, points: Array, *values: Array) -> Any:
        """One of its functions at each point, which for one covariate is a scalar."""
        function, points = getattr(self, name), points[:, 0] if points.shape[1] == 1 else points
        if self.is_numpy:
            return np.array([function(point, *values) for point in points], points.dtype)
        return jax.vmap(lambda point: jnp.asarray(function(point, *values), points.dtype))(points)

    def observe(self, key: Array, n: int) -> tuple[Array, Array, Marks]:
        """A sample as it is recorded: with its marks, and with y cut short where it is censored."""
        xp = np if self.is_numpy else jnp
        x, y = map(xp.asarray, self.sample(key, n))
        labels = None if self.cluster is None else self.cluster(key, n)
        marks = read_marks(np.ones(n), labels, self.serial, None)
        if self.censoring is None:
            return x, y, marks
        times = self.censoring(jax.random.fold_in(key, _CENSORING_STREAM), x)
        return x, xp.minimum(y, times), marks._replace(event=y <= times)

    def numpy_sample(self, key: Array, n: int) -> tuple[np.ndarray, np.ndarray]:
        """One sample, drawn by a compiled `sample` and brought to the host."""
        try:
            x, y = map(np.asarray, self.evaluate(_draw_sample, key, static_args=(n,)))
        except TypeError as error:
            if self.is_numpy:
                raise
            raise ValueError(
                f"model {self.name!r}: sample(key, n) must be written in JAX, and draw with "
                f"jax.random from its key; for NumPy, use Model.from_numpy. For n = {n} it raised: "
                f"{str(error).splitlines()[0]}"
            ) from error
        if y.shape != (n,) or x.shape[:1] != y.shape or x.ndim > 2:
            raise ValueError(f"model {self.name!r}: sample(key, n) must return x and y with n rows")
        return x, y

    def draw_numpy_rows(self, key: Array, n: int) -> tuple[np.ndarray, np.ndarray, Marks]:
        """One sample of `observe`, on the host."""
        return self.evaluate(_observe_sample, key, static_args=(n,))

    @property
    def is_marked(self) -> bool:
        """Whether its rows are dependent or censored."""
        return self.serial or self.cluster is not None or self.censoring is not None

    def draw_trial_sample(self, key: Array, rows: int, n: int) -> tuple[np.ndarray, np.ndarray]:
        """A sample of `rows` rows, or of n if the model has a fixed design of that length."""
        try:
            return self.numpy_sample(key, rows)
        except (ValueError, AssertionError):
            return self.numpy_sample(key, n)

    @classmethod
    @public
    @with_simulation_docs
    def from_quantile(
        cls,
        name: str,
        design: Callable[[Array, int], Array],
        quantile: Callable[[Array, Array], Array],
        *,
        cdf: Callable[..., Array] | None = None,
        mean: Callable[..., Array] | None = None,
        **options: Unpack[ModelOptions],
    ) -> "Model":
        """The model that draws X from a design, and Y by inverting a uniform number.

        Parameters
        ----------
        {name, design}
        quantile : callable
            The exact `quantile(x, q)`, for one point x and a vector of q.
        {truth, options}

        Returns
        -------
        Model
            Its sampler follows from the two functions.

        Examples
        --------
        >>> import jax
        >>> import jaxcdf
        >>> def uniform(key, n):
        ...     return jax.random.uniform(key, (n,))
        >>> model = jaxcdf.Model.from_quantile("wedge", uniform, lambda x, q: x * q)
        >>> x, y = model.sample(jax.random.key(0), 100)
        >>> bool((y <= x).all())
        True
        """

        def sample(key: Array, n: int, **params: Any) -> tuple[Array, Array]:
            design_key, noise_key = jax.random.split(key)
            x = _bind(design, params)(design_key, n)
            inverse = _bind(quantile, params)
            u = jax.random.uniform(noise_key, (n,), minval=jnp.finfo(float).eps)
            return x, jax.vmap(lambda point, q: inverse(point, q[None])[0])(x, u)

        return cls(name, sample, cdf, quantile, mean, _parts=(design, quantile), **options)

    @classmethod
    @public
    @with_simulation_docs
    def from_numpy(
        cls,
        name: str,
        sample: Callable[..., Any],
        *,
        cdf: Callable[..., Any] | None = None,
        quantile: Callable[..., Any] | None = None,
        mean: Callable[..., Any] | None = None,
        **options: Unpack[ModelOptions],
    ) -> "Model":
        """A model that is written in NumPy or SciPy.

        Parameters
        ----------
        {name}
        sample : callable
            `sample(rng, n)` gives x and y, and draws only from that NumPy generator.
        {truth}
        quantile : callable, optional
            The exact `quantile(x, q)`, for one point x and a vector of q.
        {options}

        Returns
        -------
        Model
            Its replicates are drawn one at a time on the host.

        Examples
        --------
        >>> import jaxcdf
        >>> def sample(rng, n):
        ...     x = rng.uniform(size=n)
        ...     return x, rng.poisson(3 * x)
        >>> jaxcdf.Model.from_numpy("counts", sample, mean=lambda x: 3 * x).mean(0.5)
        1.5
        """
        model = cls(name, HostFunction(sample), cdf, quantile, mean, **options)
        cluster, censoring = (f and HostFunction(f) for f in (model.cluster, model.censoring))
        return dataclasses.replace(model, cluster=cluster, censoring=censoring)

    @classmethod
    @public
    @with_simulation_docs
    def from_fit(cls, fit: "Fit", name: str = "fit") -> "Model":
        """The model that draws x from a fit's rows, and y from its fitted distribution there.

        Parameters
        ----------
        fit : Fit
            A fit with numeric covariates and no censoring.
        {name}

        Returns
        -------
        Model
            Its truth is the fit.

        Examples
        --------
        >>> import jaxcdf
        >>> fit = jaxcdf.fit("income", "foodexp", data=jaxcdf.datasets.engel())
        >>> round(float(jaxcdf.Model.from_fit(fit).mean(1000.0)))
        648
        """
        return cls.from_numpy(name, **_make_model_fields(fit))

    @classmethod
    @public
    @with_simulation_docs
    def location_scale(
        cls,
        name: str,
        design: Callable[[Array, int], Array],
        location: Callable[[Array], Array | float],
        scale: Callable[[Array], Array | float] = lambda x: 1.0,
        noise: "Noise | None" = None,
        **options: Unpack[ModelOptions],
    ) -> "Model":
        """The model Y = location(X) + scale(X) · noise.

        Parameters
        ----------
        {name, design}
        location, scale : callable
            Functions of one point x. The scale is 1 by default.
        noise : Noise, optional
            By default it is standard normal.
        {options}

        Returns
        -------
        Model
            With its CDF, quantiles and mean.

        Examples
        --------
        >>> import jax
        >>> import jaxcdf
        >>> def uniform(key, n):
        ...     return jax.random.uniform(key, (n,))
        >>> model = jaxcdf.Model.location_scale("line", uniform, lambda x: 2 * x)
        >>> float(model.cdf(0.5, 1.0))
        0.5
        """
        distribution = noise or NORMAL

        def shifted(x: Array, noise: Any, params: dict[str, Any]) -> Array:
            return _bind(location, params)(x) + _bind(scale, params)(x) * noise + jnp.zeros(())

        def cdf(x: Array, t: Array, **params: Any) -> Array:
            return distribution.cdf((t - _bind(location, params)(x)) / _bind(scale, params)(x))

        model = cls.from_quantile(
            name,
            design,
            lambda x, q, **params: shifted(x, distribution.quantile(q), params),
            cdf=cdf,
            mean=lambda x, **params: shifted(x, distribution.mean, params),
            **options,
        )
        return dataclasses.replace(model, _parts=(design, location, scale))


@dataclasses.dataclass(frozen=True)
class Noise:
    """The distribution of the noise in `Model.location_scale`.

    Parameters
    ----------
    cdf, quantile : callable
        Its distribution function and the inverse, in JAX.
    mean : float
        Its mean.

    Examples
    --------
    >>> import jax
    >>> from jaxcdf.simulation import Noise
    >>> logistic = Noise(jax.scipy.special.expit, jax.scipy.special.logit)
    >>> float(logistic.cdf(0.0))
    0.5
    """

    cdf: Callable[[Array], Array]
    quantile: Callable[[Array], Array]
    mean: float = 0.0


NORMAL = Noise(jax.scipy.special.ndtr, jax.scipy.special.ndtri)


_POINT_COUNT = 9


def _make_model_fields(fit: "Fit") -> dict[str, Any]:
    """Return the fields of a NumPy `Model` whose truth is `fit`."""
    data = fit._data
    if not all(isinstance(a, Continuous) and not a.is_temporal for a in data.covariates.axes):
        raise ValueError("Model.from_fit needs covariates that are numbers")
    data.check_rows("Model.from_fit")
    if data.is_censored:
        raise ValueError("Model.from_fit needs a whole distribution, which censoring hides")
    if data.sample.marks.missing is not None:
        raise ValueError("Model.from_fit needs rows with no missing covariate; drop the others")
    units, weight = data.units, np.asarray(data.sample.weight)[: data.n]

    def decode(points: np.ndarray) -> np.ndarray:
        points = points * units.x_scale + units.x_origin
        return points[:, 0] if points.shape[1] == 1 else points

    rows = decode(data.get_rows()[0])

    def sample(rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
        x = rng.choice(rows, n, p=weight / weight.sum())
        return x, fit.draw(x, seed=int(rng.integers(2**63)))[:, 0]

    def bind_point(method: Any) -> Any:
        return lambda x, *values: method(np.asarray(x)[None], *values)[0]

    truth = {name: bind_point(getattr(fit, name)) for name in ("cdf", "quantile", "mean")}
    points = decode(data.read_query(data.make_x_grid(_POINT_COUNT)).points)
    return truth | {"sample": sample, "x": tuple(points.tolist())}
