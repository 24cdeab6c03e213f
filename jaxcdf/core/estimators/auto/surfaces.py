"""The location and the log scale at new values of several covariates."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PyTree

from jaxcdf.core.numerics.arrays import average, matmul, set_at, take
from jaxcdf.core.numerics.backend import stop_gradient, xp
from jaxcdf.core.numerics.control_flow import cond, sequential_map, tree_take
from jaxcdf.core.numerics.types import Point, RowValues, static_field

from .additive_scale import AdditiveScale
from .boosting import Codes, Ensemble
from .columns import UNKNOWN, Cells, Columns, Features
from .gaussian_process import GaussianProcess
from .level_effects import sum_level_effects
from .location_scale import Predictor, compute_laplace_score


class Surfaces(NamedTuple):
    process: GaussianProcess
    scale: AdditiveScale
    level_effects: Float[Array, "2 categories cells"]  # on the location and the log scale


class ColumnEffects(NamedTuple):
    """What the rows lose when one column's value is unknown."""

    shifts: Float[Array, "2 columns"]  # the mean change of the location and of the log scale
    variances: Float[Array, " columns"]  # of the change of the location
    score_gains: Float[Array, " columns"]  # in the mean held-out log score

    def apply(self, curves: Float[Array, "2 rows"], unknown_mask: Array) -> Array:
        """Predict each unknown value as a new draw from those of its column."""
        mask = unknown_mask.astype(curves.dtype)
        location, log_scale = curves + matmul(self.shifts, mask)
        added = matmul(self.variances, mask) * xp.exp(-2 * log_scale)
        return xp.stack([location, log_scale + xp.log1p(added) / 2])


class MultivariatePredictor(Predictor):
    columns: Columns
    inducing: Features
    ensembles: Ensemble  # stacked, for the location and the log scale
    refined_mask: Bool[Array, " models"]  # the models to which the ensembles apply
    bin_count: int = static_field()
    column_effects: ColumnEffects | None = None  # stacked over the models

    def _bind_cells(self, cells: Cells) -> Callable[[Surfaces, Array], Array]:
        features = self.columns.make_features(cells)
        codes = Codes.from_cells(cells, self.columns, self.bin_count)
        sums = sequential_map(lambda ensemble: ensemble.predict(codes), self.ensembles)
        sums = set_at(sums, 1, sums[1] + self.ensembles.log_error_ratio[0])
        levels = self.columns.get_level_codes(cells)

        def predict(curves: Surfaces, model: Array) -> Array:
            def finish(curve: int, smooth: RowValues) -> RowValues:
                smooth += sum_level_effects(curves.level_effects[curve], levels)
                # Trees are flat between their splits, so the slope is that of the smooth surface.
                refined = smooth + stop_gradient(
                    (self.ensembles.factor[curve] - 1) * smooth + sums[curve]
                )
                return xp.where(take(self.refined_mask, model), refined, smooth)

            location = finish(0, curves.process.predict(self.columns, features, self.inducing))
            return xp.stack(
                [location, finish(1, curves.scale.predict(self.columns, cells, location))]
            )

        return predict

    def bind(self, point: Point) -> Callable[[Surfaces, Array], Array]:
        cells = self.columns.locate(point.reshape(len(point), -1))
        predict_cells = self._bind_cells(cells)

        def predict(curves: Surfaces, model: Array) -> Array:
            effects = tree_take(self.column_effects, model)
            assert effects is not None
            values = effects.apply(predict_cells(curves, model), cells == UNKNOWN)
            return values.reshape(2, *point.shape[1:])

        return predict

    def accepts(self, point: Point) -> Array:
        return ~xp.isinf(point).any(axis=0)

    def get_positions(self, point: Point) -> Array:
        cells = self.columns.locate(point.reshape(len(point), -1))
        return self.columns.get_positions(cells).reshape(point.shape)

    @property
    def cost(self) -> int:
        return len(self.inducing.coordinates)

    def measure_columns(
        self, cells: Cells, weight: RowValues, curves: Surfaces, residuals: Array, model_mask: Array
    ) -> ColumnEffects:
        """Hide each column in turn at a few rows, whose held-out `residuals` are by model."""
        models = np.arange(len(model_mask), dtype="int32")
        zeros = xp.zeros((2, len(weight)), weight.dtype)

        def predict_models(hidden_column: Array) -> Array:
            is_hidden = np.arange(len(cells))[:, None] == hidden_column
            predict = self._bind_cells(xp.where(is_hidden, UNKNOWN, cells))

            def predict_model(curves: Surfaces, model: Array) -> Array:
                return cond(model_mask[model], lambda _: predict(curves, model), zeros)

            return sequential_map(predict_model, curves, models)

        def compute_score(residuals: Array, log_scale: Array) -> Array:
            return average(compute_laplace_score(residuals, log_scale), weight)

        def summarize(predictions: PyTree, residuals: RowValues) -> ColumnEffects:
            known, hidden = predictions[-1], predictions[:-1]
            shifts = average(known - hidden, weight)
            changes = known[0] - hidden[:, 0] - shifts[:, :1]
            variances = average(changes**2, weight)
            squares = xp.exp(2 * (hidden[:, 1] + shifts[:, 1:])) + variances[:, None]
            scores = compute_score(residuals + changes, xp.log(squares) / 2)
            return ColumnEffects(shifts.T, variances, compute_score(residuals, known[1]) - scores)

        predictions = sequential_map(predict_models, np.arange(len(cells) + 1))
        return sequential_map(summarize, predictions.swapaxes(0, 1), residuals)
