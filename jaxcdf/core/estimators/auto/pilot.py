"""The fitted mixture of location-scale models, before its correction."""

from typing import Any

from jax import Array
from jaxtyping import Float

from jaxcdf.core.cycles import Cycles
from jaxcdf.core.numerics.arrays import get_nonzero_superset
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import tree_take, vmap
from jaxcdf.core.numerics.types import Point, PyTreeDataclass, static_field

from .link import Link
from .location_scale import LocationScale, Predictor
from .mixture import Mixture, MixtureComponent, TableRow
from .residual_distribution import Shape
from .support import Support

# The models: y with a location and a scale, the same for a power of y, y alone, and the atoms
# along their own location, or along the one covariate or else the location of y.
IDENTITY, POWER, UNADJUSTED, ATOMS, ATOMS_ALONG_X = range(5)


class Pilot(PyTreeDataclass):
    """The leading axes of `links`, `location_scales`, `shapes` and `weights` run over models."""

    predictor: Predictor
    support: Support
    links: Link
    location_scales: LocationScale
    shapes: Shape
    weights: Float[Array, " 3"]
    atom_model: Array  # ATOMS or ATOMS_ALONG_X
    optimism: Array  # added to the log scale at a new point
    cycles: Cycles
    cycle_column: int = static_field()

    def at(self, point: Point, row: Array | None) -> Mixture:
        """Return the distribution, without the sample's row `row` if given."""

        predict_curves = self.predictor.bind(point) if row is None else None

        def predict(model: Any) -> Array:
            if predict_curves is None:
                return tree_take(self.location_scales.held_out, model)[:, row]
            curves, cycles = tree_take((self.location_scales.curves, self.cycles), model)
            location, log_scale = predict_curves(curves, model)
            return xp.stack([location + cycles.evaluate(point[self.cycle_column]), log_scale])

        def get_table_row(model: Any, location: Array) -> TableRow:
            coordinate = self.predictor.get_shape_index(location, point)
            coordinate = xp.where(model == ATOMS, location, coordinate)
            return TableRow.from_shape(tree_take(self.shapes, model), coordinate)

        def make_component(model: Array) -> MixtureComponent:
            curves = predict(model)
            location, log_scale = xp.where(model == UNADJUSTED, 0, curves)
            log_scale += self.optimism * (row is None)
            link, weight, knots = tree_take((self.links, self.weights, self.shapes.knots), model)
            fields = (
                knots,
                get_table_row(model, curves[0]),
                self.support.continuous_bounds,
                0 * curves,
            )
            return MixtureComponent(link, weight, location, xp.exp(log_scale), *fields).truncate()

        components = vmap(make_component, get_nonzero_superset(self.weights))
        masses = get_table_row(self.atom_model, predict(self.atom_model)[0])
        is_finite = xp.isfinite(self.weights.sum()) & self.predictor.accepts(point)
        return Mixture(components, self.support, masses, is_finite)

    def without_rows(self) -> "Pilot":
        fits = self.location_scales._replace(held_out=self.location_scales.held_out[..., :0])
        return self.replace(location_scales=fits)

    @property
    def is_stepped(self) -> bool:
        return bool(self.support.is_discrete or self.support.lattice.step)
