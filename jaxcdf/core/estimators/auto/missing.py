"""One covariate that is missing in some rows: a fit along it, and another for those rows."""

import functools

from jax import Array
from jaxtyping import PyTree

from jaxcdf.core.estimators.base import QUERY_METHODS, Distribution, Fitted
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.compilation import jit_methods
from jaxcdf.core.numerics.control_flow import tree_where
from jaxcdf.core.numerics.types import Point


@jit_methods(*QUERY_METHODS)
class _SplitDistribution(Distribution):
    present: Distribution
    missing: Distribution
    is_missing: Array

    def _select(self, name: str, *args: Array) -> PyTree:
        missing, present = (getattr(part, name)(*args) for part in (self.missing, self.present))
        return tree_where(self.is_missing, missing, present)

    exists = functools.partialmethod(_select, "exists")
    end = functools.partialmethod(_select, "end")
    cdf = functools.partialmethod(_select, "cdf")
    sf = raw_sf = functools.partialmethod(_select, "sf")
    quantile = functools.partialmethod(_select, "quantile")
    mean = functools.partialmethod(_select, "mean")
    density = functools.partialmethod(_select, "density")
    log_density = functools.partialmethod(_select, "log_density")
    z_score = functools.partialmethod(_select, "z_score")
    atoms = functools.partialmethod(_select, "atoms")


@jit_methods("at")
class SplitFit(Fitted):
    present: Fitted  # of the rows that have x
    by_presence: Fitted  # of all rows, on a category that is one where x is missing

    def at(self, point: Point, leave_out: Array | None = None) -> Distribution:
        is_missing = xp.isnan(point[0])
        present = self.present.at(xp.where(is_missing, 0, point), leave_out)
        return _SplitDistribution(
            present, self.by_presence.at(xp.ones_like(point), leave_out), is_missing
        )

    def without_rows(self) -> "SplitFit":
        return SplitFit(self.present.without_rows(), self.by_presence.without_rows())

    def describe(self) -> dict[str, str]:
        return self.present.describe()

    @property
    def is_stepped(self) -> bool:
        return self.present.is_stepped

    @property
    def broadcasts(self) -> bool:
        return True

    @property
    def cost(self) -> int:
        return self.present.cost + self.by_presence.cost
