"""What an estimator must provide. docs/architecture.md has an example."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from jaxtyping import PyTree

from jaxcdf.core.cross_validation.tuning import Tuning
from jaxcdf.core.numerics.arrays import blocked_cumsum
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import map_batches
from jaxcdf.core.numerics.types import Point, Points, PyTreeDataclass
from jaxcdf.core.sample import Sample
from jaxcdf.core.smoothing.local_polynomial import Smoother
from jaxcdf.core.validation import MAX_COLUMNS

_TAIL_METHODS = "cdf", "sf", "raw", "raw_sf", "z_score"
QUERY_METHODS = *_TAIL_METHODS, "quantile", "mean", "density", "log_density", "crps", "atoms"
COST_PER_VALUE = 8  # the array elements that one t or q takes in a batch
_QUADRATURE_NODES = 512


class Distribution(PyTreeDataclass):
    """The estimated distribution of Y at one point. A subclass is a frozen dataclass and a pytree.

    It needs `cdf`, `quantile` and `mean`. The other methods follow from those for a continuous Y.

    Examples
    --------
    >>> import jax.scipy.special as special
    >>> from jaxcdf import core
    >>> class Normal(core.Distribution):
    ...     centre: float
    ...     def cdf(self, t):
    ...         return special.ndtr(t - self.centre)
    >>> float(Normal(1.0).raw(1.0))
    0.5
    """

    def cdf(self, t: Array) -> Array:
        """P(Y ≤ t), of the shape of t."""
        raise NotImplementedError

    def sf(self, t: Array) -> Array:
        """P(Y > t). Override it to keep relative precision where `cdf` rounds to one."""
        return 1 - self.cdf(t)

    def quantile(self, q: Array) -> Array:
        """The smallest t at which `cdf` reaches q, of the shape of q."""
        raise NotImplementedError

    def mean(self) -> Array:
        """The mean of Y."""
        raise NotImplementedError

    def exists(self) -> Array:
        """False where there are no data, as in an empty window. Every statistic is then NaN."""
        return jnp.asarray(True)

    def end(self) -> Array:
        """The greatest value up to which it is known."""
        return jnp.asarray(jnp.inf)

    def or_nan(self, value: Array) -> Array:
        """The value if the distribution `exists`, and otherwise NaN."""
        return xp.where(self.exists(), value, np.nan)

    def up_to_end(self, t: Array, value: Array) -> Array:
        """The value where t is known, and NaN past that."""
        return xp.where(t <= self.end(), value, np.nan)

    def raw(self, t: Array) -> Array:
        """The CDF before it is made monotone."""
        return self.cdf(t)

    def raw_sf(self, t: Array) -> Array:
        """One minus `raw`, with the precision of `sf`."""
        return self.sf(t) + (self.cdf(t) - self.raw(t))

    def density(self, t: Array) -> Array:
        """The derivative of `cdf` at t."""
        return jax.jvp(self.cdf, (t,), (jnp.ones_like(t),))[1]

    def log_density(self, t: Array) -> Array:
        """The logarithm of `density`. Override it to stay finite where that underflows."""
        return jnp.log(self.density(t))

    def z_score(self, y: Array) -> Array:
        """The normal quantile of `cdf` at y."""
        epsilon = jnp.finfo(y.dtype).eps
        return ndtri(jnp.clip(self.cdf(y), epsilon, 1 - epsilon))

    def atoms(self) -> tuple[Array, Array]:
        """Sorted values and their masses, which make up the distribution or come close to it."""
        # The nodes are dense in the tails, where the quantile function is steep.
        angle = jnp.linspace(0, jnp.pi / 2, 2 * _QUADRATURE_NODES + 1, dtype=self.mean().dtype)
        level = jnp.square(jnp.sin(angle))
        return self.quantile(level[1::2]), jnp.diff(level[::2])

    def raw_atoms(self) -> tuple[Array, Array]:
        """Those of `raw`, whose masses may be negative."""
        return self.atoms()

    def crps(self, y: Array) -> Array:
        """The continuous ranked probability score of one response y."""
        values, masses = self.atoms()
        # In this form the gradient where y ties with an atom is the mean of the one-sided ones.
        distances = jnp.where(jnp.isinf(y), 0, values - y)
        slopes = jnp.sign(distances) + 1 - 2 * blocked_cumsum(masses) + masses
        return jnp.where(jnp.isinf(y), jnp.inf, (masses * slopes * distances).sum())


class Fitted(PyTreeDataclass):
    """The result of an estimator. A subclass is a frozen dataclass and a pytree.

    It needs only `at`.

    Examples
    --------
    >>> import jax.scipy.special as special
    >>> from jaxcdf import core
    >>> class Normal(core.Distribution):
    ...     centre: float
    ...     def cdf(self, t):
    ...         return special.ndtr(t - self.centre)
    >>> class Line(core.Fitted):
    ...     rise: float
    ...     def at(self, point, leave_out=None):
    ...         return Normal(self.rise * point[0])
    >>> float(Line(2.0).at([0.5]).cdf(1.0))
    0.5
    """

    def at(self, point: Point, leave_out: Array | None = None) -> Distribution:
        """The distribution at a point, without the input row `leave_out` if one is given."""
        raise NotImplementedError

    def slope(self, point: Point) -> Point:
        """The derivative of the mean along each column."""
        return jax.jacfwd(lambda point: self.at(point).mean())(point)

    def end(self, point: Point) -> Array:
        """The greatest t up to which the distribution at a point is known."""
        return self.at(point).end()

    def without_rows(self) -> "Fitted":
        """Drop what only `leave_out` needs, so that samples of any size share their programs."""
        return self

    def near(self, points: Points) -> "Fitted":
        """A fit with the same distributions at these concrete points, which may be faster."""
        return self

    def describe(self) -> dict[str, str]:
        """What was chosen, as headed lines for the summary."""
        return {}

    @property
    def column_gains(self) -> Array | None:
        """What each column adds to the mean held-out log score, if that is known."""
        return None

    @property
    def is_stepped(self) -> bool:
        """Whether its CDF is a step function."""
        return False

    @property
    def broadcasts(self) -> bool:
        """Whether NumPy can run `at`, on points that have a further last axis."""
        return False

    @property
    def cost(self) -> int:
        """The array elements that one point takes, which sets the batch size."""
        return max((jnp.size(leaf) for leaf in jax.tree.leaves(self)), default=1)

    def map(self, function: Callable[[Any], PyTree], items: PyTree, readings: int = 0) -> PyTree:
        """Apply a function of one point, which evaluates `readings` values, to many points."""
        return map_batches(function, items, self.cost + readings * COST_PER_VALUE)


@dataclasses.dataclass(frozen=True)
class Estimator:
    """The base of estimators. A subclass needs only `fit`, and is passed as `estimator=`.

    Attributes
    ----------
    name : str
        Its label.
    version : int
        Increment it whenever the results change, so that stored replicates are never mixed.
    most_columns : int
        The number of covariates above which `fit` rejects it.
    takes_events : bool
        Whether it reads `sample.marks.event`, and so can fit censored rows.
    takes_missing : bool
        Whether it reads `sample.marks.missing`, and so can fit rows with missing covariates. It is
        then also given constant and collinear columns, and queries at unseen levels.

    Examples
    --------
    >>> import jaxcdf
    >>> class Papers(jaxcdf.core.Estimator):
    ...     name = "mine"
    ...     def fit(self, sample, tuning):
    ...         return jaxcdf.core.Pipeline(sample, self, tuning.form, tuning.rule).kernel_estimate
    >>> jaxcdf.fit("income", "foodexp", data=jaxcdf.datasets.engel(), estimator=Papers()).estimator
    'mine'
    """

    name: ClassVar[str] = "custom"
    version: ClassVar[int] = 1
    most_columns: ClassVar[int] = MAX_COLUMNS
    takes_events: ClassVar[bool] = False
    takes_missing: ClassVar[bool] = False

    def fit(self, sample: Sample, tuning: Tuning) -> Fitted:
        """The `Fitted` of a sample. `tuning.smoother` runs the paper's search when first read."""
        raise NotImplementedError

    def form(self, smoother: Smoother) -> Smoother:
        """The smoother whose bandwidths `tuning` is to select."""
        return smoother

    def check(self, rows: int, kinds: tuple[str, ...]) -> None:
        """Raise an error for a job that exceeds its limits."""
