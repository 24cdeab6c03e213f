"""Several covariates, or categories: smooth surfaces, level effects, and then boosted trees."""

import dataclasses
import functools
from typing import Self

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxcdf.core.grid import NODES
from jaxcdf.core.numerics.arrays import (
    average,
    hash_integers,
    invert_permutation,
    safe_divide,
    searchsorted,
    segment_sum,
    set_at,
    take,
)
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import cond, scan, tree_take
from jaxcdf.core.numerics.types import RowIndices, RowMask, RowValues, static_field
from jaxcdf.core.sample import Sample

from .additive_scale import AdditiveScale, fit_additive_scale
from .boosting import Codes, Ensemble, Training, fit_ensemble
from .columns import CELL_COUNT, UNKNOWN, Cells, Columns, Features
from .config import AutoConfig, BoostingConfig, GaussianProcessConfig, RoundConfig
from .gaussian_process import GaussianProcess, Rows, TuningData
from .level_effects import fit_level_effects, sum_level_effects
from .location_scale import (
    CurveFit,
    Design,
    LocationScale,
    Problem,
    Step,
    linearize,
    rank_groups,
    refit_curve,
)
from .surfaces import MultivariatePredictor, Surfaces


def _assign_folds(sample: Sample, group_ranks: RowIndices, config: BoostingConfig) -> RowIndices:
    """Keep a cluster, a stretch of time, or else the rows that share an x, within one fold."""
    labels, marks = group_ranks, sample.marks
    if marks.cluster is not None:
        labels = marks.cluster
    elif marks.time is not None:
        labels = marks.time // (
            xp.where(sample.weight > 0, marks.time + 1, 0).max() // config.time_block_count + 1
        )
    return (labels % config.fold_count).astype("int32")


def _shuffle(ranks: RowIndices, valid_mask: RowMask) -> RowIndices:
    """Return an order that depends only on the valid `ranks`, with the others last."""
    keys = xp.where(valid_mask, hash_integers(ranks) >> 1, np.uint32(2**31))
    return xp.argsort(keys, stable=True).astype("int32")


def _make_inducing_points(
    cells: Cells, row_counts: Array, columns: Columns, config: GaussianProcessConfig
) -> Features:
    """Replace each number of a rare x by another in its bin, so that the fit holds no row."""
    width, indices = (NODES - 1) / config.inducing_bins, np.arange(cells.size).reshape(cells.shape)
    bins = xp.minimum(xp.floor(cells / width), config.inducing_bins - 1)
    jittered = (bins + (hash_integers(indices) / 2**32).astype(cells.dtype)) * width
    is_label = columns.form.unordered_mask[:, None] | (cells >= UNKNOWN)
    is_exact = is_label | (row_counts >= config.min_shared_rows)
    return columns.make_features(xp.where(is_exact, cells, jittered))


class MultivariateDesign(Design):
    predictor: MultivariatePredictor
    cells: Cells
    representatives: RowIndices  # one row of each group
    shuffled_groups: RowIndices  # the first give the inducing points, and tune the process
    group_count: Array
    shuffled_rows: RowIndices
    folds: RowIndices
    is_final: bool = static_field(default=False)  # whether this is the last round of the best model

    @classmethod
    def from_sample(cls, sample: Sample, columns: Columns, config: AutoConfig) -> Self:
        config = dataclasses.replace(config, boosting=config.boosting.for_rows(sample.size))
        cells, valid_mask = columns.locate(sample.recorded_x), sample.weight > 0
        keys, indices = xp.where(valid_mask, cells, xp.inf), xp.arange(sample.size, dtype="int32")
        # Categories are the major keys, so adjacent groups differ in an ordered column.
        order = xp.lexsort(keys[np.argsort(~columns.form.unordered_mask, kind="stable")[::-1]])
        groups = rank_groups(keys, order)
        group_count = xp.where(valid_mask, groups, 0).max() + 1
        representatives = take(order, searchsorted(take(groups, order), indices) - 1)
        shuffled_groups = _shuffle(indices, indices < group_count)
        sizes = config.gaussian_process
        count = sizes.final_round.max_inducing_points
        if sample.size > sizes.large_sample_rows:
            count = sizes.large_sample_inducing_points
        row_counts = take(segment_sum(xp.sign(sample.weight), groups, sample.size), shuffled_groups)
        selected = cells[:, take(representatives, shuffled_groups[:count])]
        inducing = _make_inducing_points(selected, row_counts[:count], columns, sizes)
        unused = Ensemble.make_unused(len(cells), cells.dtype, config.boosting)
        ensembles = jax.tree.map(lambda leaf: xp.stack([leaf, leaf]), unused)
        predictor = MultivariatePredictor(
            columns, inducing, ensembles, xp.zeros(0, bool), config.boosting.trees.bin_count
        )
        shuffled_rows = take(order, _shuffle(indices, indices < sample.n)).astype("int32")
        folds = _assign_folds(
            sample, take(invert_permutation(shuffled_groups), groups), config.boosting
        )
        by_group = representatives, shuffled_groups, group_count
        return cls(config, predictor, groups, cells, *by_group, shuffled_rows, folds)

    @property
    def max_leverage(self) -> float:
        return self.config.gaussian_process.max_leverage

    @property
    def round_count(self) -> int:
        """The last round is left to `refine`."""
        return len(self.config.location_scale.min_scales) - 1

    @property
    def _round(self) -> RoundConfig:
        config = self.config.gaussian_process
        return config.final_round if self.is_final else config.early_round

    @property
    def positions(self) -> Cells:
        return self.predictor.columns.get_positions(self.cells)

    def find_interior_groups(self, count: int) -> Array:
        rows = take(self.representatives, xp.minimum(xp.arange(count + 2), len(self.groups) - 1))
        codes = self.predictor.columns.get_level_codes(self.cells)[:, rows]
        return (codes[:, 2:] == codes[:, :-2]).all(axis=0)

    def make_constant_curves(self, log_scale: Array) -> Surfaces:
        columns, dtype, config = self.predictor.columns, log_scale.dtype, self.config
        return Surfaces(
            GaussianProcess.make_prior(len(self.predictor.inducing.terms), len(self.cells), dtype),
            AdditiveScale.make_constant(log_scale, len(self.cells), config),
            xp.zeros((2, columns.form.unordered_mask.sum(), CELL_COUNT), dtype),
        )

    def estimate_initial_location(self, y: RowValues, weight: RowValues) -> RowValues:
        """Later steps keep the mean of the residuals, so it must start near zero."""
        return xp.full_like(y, average(xp.clip(y, -4, 4), weight))

    def smooth(self, curves: Surfaces, y: RowValues, precision: RowValues, step: Step) -> CurveFit:
        """Backfit the smooth part, and then the effects of the levels that it leaves."""
        codes, curve = self.predictor.columns.get_level_codes(self.cells), 1 - step.is_location
        adjusted = y - sum_level_effects(curves.level_effects[curve], codes)
        curves, values, variance = self._smooth_surface(curves, adjusted, precision, step)
        precision = precision * (step.is_location | ~step.is_first)
        effects, added = fit_level_effects(
            curves.level_effects[curve], codes, adjusted - values, precision
        )
        curves = curves._replace(level_effects=set_at(curves.level_effects, curve, effects))
        return CurveFit(curves, values + sum_level_effects(effects, codes), variance + added)

    def _summarize_tuning_groups(self, y: RowValues, precision: RowValues) -> TuningData:
        groups = self.shuffled_groups[: self._round.tuning_rows]
        terms = xp.stack([precision, precision * y], axis=1)
        totals, sums = take(segment_sum(terms, self.groups, len(y)), groups).T
        features = self.predictor.columns.make_features(
            self.cells[:, take(self.representatives, groups)]
        )
        return TuningData(features, safe_divide(sums, totals), totals)

    def _smooth_surface(
        self, curves: Surfaces, y: RowValues, precision: Array, step: Step
    ) -> CurveFit:
        columns, config = self.predictor.columns, self.config

        def fit_location(_: CurveFit) -> CurveFit:
            mean, sizes = average(y, precision), config.gaussian_process
            data = self._summarize_tuning_groups(y - mean, precision)
            process = curves.process.tune(columns, data, step.is_first, self._round, sizes)
            rows = Rows(self.cells, y - mean, precision)
            count = xp.minimum(self.group_count, self._round.max_inducing_points)
            arguments = self.predictor.inducing, count, rows, sizes
            process, values, variance = process.fit(columns, *arguments)
            process = process._replace(intercept=mean)
            return CurveFit(curves._replace(process=process), mean + values, variance)

        def fit_scale(_: CurveFit) -> CurveFit:
            arguments = columns, self.cells, step.location, y, precision, config
            scale, values, variance = fit_additive_scale(curves.scale, *arguments)
            return CurveFit(curves._replace(scale=scale), values, variance)

        # Before there is a location, the spread of y does not measure the noise.
        fit = CurveFit(curves, xp.full_like(y, curves.scale.coefficients[-1]), xp.zeros_like(y))
        fit = cond(~step.is_location & ~step.is_first, fit_scale, fit)
        return cond(step.is_location, fit_location, fit)

    def refine(self, fit: LocationScale, problem: Problem) -> tuple[LocationScale, Ensemble]:
        """Refit and then boost the location, and do the same for the scale of its residuals."""
        order, config, final = self.shuffled_rows, self.config, self.replace(is_final=True)
        codes = Codes.from_cells(
            self.cells[:, order], self.predictor.columns, self.predictor.bin_count
        )
        data = Training(codes, *tree_take((self.folds, problem.weight), order))
        min_scale = problem.get_min_scales(config.location_scale)[-1]

        def boost(curve: Array, state: PyTree) -> tuple[LocationScale, Ensemble]:
            fit = refit_curve(final, problem, 2 * self.round_count - 1 + curve, state[0])
            step = Step(xp.array(False), xp.array(False), fit.held_out[0])
            working = linearize(problem, fit.held_out, step, min_scale, config.location_scale)
            y = xp.where(curve == 0, problem.y, working.values)
            arrays = tree_take((y, fit.held_out[curve]), order)
            ensemble, values = fit_ensemble(
                data, *arrays, fit.design_effects[curve], config.boosting
            )
            held_out = set_at(fit.held_out, curve, take(values, invert_permutation(order)))
            return fit._replace(held_out=held_out), ensemble

        def refine_curve(fit: LocationScale, curve: Array) -> tuple[LocationScale, Ensemble]:
            state = fit, tree_take(self.predictor.ensembles, 0)
            return cond((curve == 0) | ~problem.is_discrete, functools.partial(boost, curve), state)

        return scan(refine_curve, fit, np.arange(2, dtype="int32"))

    def make_predictor(
        self,
        curves: Surfaces,
        ensembles: Ensemble,
        refined_mask: Array,
        residuals: Array,
        weight: RowValues,
        model_mask: Array,
    ) -> MultivariatePredictor:
        predictor = self.predictor.replace(ensembles=ensembles, refined_mask=refined_mask)
        low, high = self.config.boosting.measured_rows
        rows = self.shuffled_rows[: max(low, high // len(self.cells))]
        arguments = self.cells[:, rows], take(weight, rows), curves, residuals[:, rows], model_mask
        return predictor.replace(column_effects=predictor.measure_columns(*arguments))
