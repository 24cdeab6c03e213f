"""The search for a bandwidth: a log grid, scored from coarse to fine and extended at either end."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxcdf.core.numerics.arrays import set_at
from jaxcdf.core.numerics.backend import xp
from jaxcdf.core.numerics.control_flow import tree_where, while_loop
from jaxcdf.core.numerics.types import Point, RowValues
from jaxcdf.core.results import Selection, Status
from jaxcdf.core.sample import Sample, measure_spread
from jaxcdf.core.smoothing.local_polynomial import WINDOW_MARGIN, Smoother

from .refinement import Descent, descend


@dataclasses.dataclass(frozen=True)
class SearchConfig:
    grid_size: int = 32
    extension_below: int = 16  # further points with the same ratio, for a minimum at an end
    extension_above: int = 8
    coarse_stride: int = 4
    max_rows_for_full_grid: int = 500  # up to here the criterion is too noisy to skip points
    min_sketched_rows: int = 60_000  # with fewer, compiling the sketch costs more than it saves
    sketch_error_factor: float = 2.0  # skip a point that trails by this many of the sketch's errors


SEARCH = SearchConfig()


class Scorer(NamedTuple):
    """How a search evaluates the criterion."""

    score: Callable[[Any], Any]  # from bandwidths of shape (k, columns)
    batch_size: int  # of bandwidths in one round
    approximate: Callable[[Any], np.ndarray] | None = None  # the criterion on a whole grid
    on_step: Callable[[], object] = lambda: None  # called at each step of a descent


def make_default_grid(sample: Sample, smoother: Smoother) -> tuple[Array, Any]:
    """Return the default grid with its extensions, and a mask of the usable bandwidths."""
    (span, gap), width = measure_spread(sample), smoother.kernel.width
    # Below this most windows are empty, and their fallback would score well on pure noise.
    min_usable = xp.maximum(WINDOW_MARGIN * gap, 1.5 * span / sample.n) / width
    low = xp.maximum(0.15 * span * sample.n ** (-1 / 3) / width, min_usable)
    high = xp.maximum(2 * span / width, 8 * low)
    index = np.arange(-SEARCH.extension_below, SEARCH.grid_size + SEARCH.extension_above)
    grid = (low * (high / low) ** (index / (SEARCH.grid_size - 1))).astype(sample.y.dtype)
    return grid, (index >= 0) | (grid >= min_usable)


def _find_best(scores: Array) -> Array:
    """Return the index of the minimum score, or of the most central among tied minima."""
    size, tolerance = len(scores), 1e-12 if scores.dtype == np.float64 else 0
    scores = xp.where(xp.isnan(scores), xp.inf, scores)
    is_minimum = scores <= scores.min() * (1 + tolerance)
    return xp.argmin(xp.where(is_minimum, abs(np.arange(size) - size // 2), size))


def _choose_batch(
    scores: Array, unscored_mask: Array, row_count: Array, size: int, sketch: Any
) -> tuple[Array, Array]:
    """Return the indices of the next `size` grid points, and whether any of them is required."""
    index, scored_mask = np.arange(len(scores)) - SEARCH.extension_below, xp.isfinite(scores)
    default_mask, stride = (index >= 0) & (index < SEARCH.grid_size), SEARCH.coarse_stride
    is_small = row_count <= SEARCH.max_rows_for_full_grid
    first_mask = default_mask & ((index % stride == stride // 2) | is_small)
    use_scores = sketch is None or scored_mask.any()
    best = _find_best(scores if use_scores else xp.where(default_mask, sketch, np.inf))
    distance = abs(np.arange(len(scores)) - best)
    # Noise in the criterion is of order 1/n, so a score that close may have a better neighbour.
    close_mask = (scores <= scores[best] * (1 + 2 / row_count)) & scored_mask
    adjacent_mask = (close_mask & (abs(index[:, None] - index) <= stride // 2)).any(axis=1)
    required_mask = unscored_mask & (first_mask | (distance <= 2) | (default_mask & adjacent_mask))
    if sketch is not None:
        error = np.ptp((scores - sketch)[scored_mask]) if scored_mask.any() else 0
        is_worse = sketch > sketch[best] + SEARCH.sketch_error_factor * error
        required_mask, first_mask = required_mask & ((distance <= 1) | ~is_worse), distance == 0
    priority = xp.where(first_mask, 0, 1 + distance + xp.where(required_mask, 0, len(scores)))
    order = xp.argsort(xp.where(unscored_mask, priority, 4 * len(scores)), stable=True)
    return order[:size], required_mask.any()


def make_selection(grid: Array, scores: Array, usable_mask: Array | bool = True) -> Selection:
    """Select the best row of a scored grid, which has a column for each covariate."""
    scores = xp.where(usable_mask, scores, xp.inf)
    best = _find_best(scores)
    h, score = xp.asarray(grid)[best], scores[best]
    low, high = xp.where(usable_mask, grid[:, 0], xp.inf).min(), grid.max()
    at_ends = [(h[0] == end) & (grid.shape[1] == 1) & (low < high) for end in (low, high)]
    status = xp.select(
        [~xp.isfinite(score), *at_ends],
        [int(Status.NOT_FINITE), int(Status.AT_LOWER_END), int(Status.AT_UPPER_END)],
        int(Status.OK),
    )
    return Selection(xp.where(xp.isfinite(score), h, xp.nan), score, grid, scores, status)


def accept_if(is_accepted: Array, selection: Selection, h: Point, score: Array) -> Selection:
    h, score = tree_where(is_accepted, (h, score), (selection.bandwidth, selection.score))
    return selection._replace(bandwidth=h, score=score)


def accept_descent(selection: Selection, descent: Descent) -> Selection:
    is_better = descent.best_score < selection.score * (1 - 1e-13)
    return accept_if(is_better, selection, descent.best_h, descent.best_score)


def _search_univariate(sample: Sample, smoother: Smoother, scorer: Scorer) -> Selection:
    grid, usable_mask = make_default_grid(sample, smoother)
    sketch = scorer.approximate and scorer.approximate(grid)

    def make_state(scores: Array, unscored_mask: Array) -> PyTree:
        batch = _choose_batch(scores, unscored_mask, sample.n, scorer.batch_size, sketch)
        return scores, unscored_mask, *batch

    def score_batch(state: PyTree) -> PyTree:
        scores, unscored_mask, batch, _ = state
        batch_scores = xp.where(usable_mask[batch], scorer.score(grid[batch, None]), xp.inf)
        return make_state(set_at(scores, batch, batch_scores), set_at(unscored_mask, batch, False))

    initial = make_state(xp.full_like(grid, xp.inf), usable_mask)
    scores = while_loop(lambda state: state[-1], score_batch, initial)[0]
    return make_selection(grid[:, None], scores, usable_mask)


def _search_diagonal(sample: Sample, smoother: Smoother, scorer: Scorer) -> Selection:
    """Score a few common multiples of the columns' spreads."""
    # The smallest gives a typical window five rows for each term of the polynomial.
    exponent = 1 / max(1, len(smoother.continuous_columns))
    smallest = 0.6 * (5 * smoother.term_count / sample.n) ** exponent
    multiples = xp.maximum(smallest, 0.05) * 2.0 ** np.arange(5) / smoother.kernel.width
    columns = [
        multiples * xp.nan_to_num(measure_spread(sample, column)[0], posinf=1.0)
        if kind == "continuous"
        else np.full(len(multiples), 0.3)
        for column, kind in enumerate(smoother.kinds)
    ]
    grid = xp.stack(columns, axis=1).astype(sample.y.dtype)
    selection = make_selection(grid, scorer.score(grid))
    # The descent that follows is not confined to this grid, so its ends mean nothing.
    is_failure = selection.status == int(Status.NOT_FINITE)
    return selection._replace(status=xp.where(is_failure, selection.status, int(Status.OK)))


def search_bandwidths(
    sample: Sample, smoother: Smoother, term_weights: RowValues, scorer: Scorer
) -> Selection:
    """Run the default search."""
    if smoother.is_univariate:
        return _search_univariate(sample, smoother, scorer)
    selection = _search_diagonal(sample, smoother, scorer)
    smoother = smoother.replace(h=selection.bandwidth)
    descent = descend(sample, smoother, term_weights, on_step=scorer.on_step)
    selection = accept_descent(selection, descent)
    # Only an infinite bandwidth drops a column: in any finite window its slope adds variance.
    for column in smoother.continuous_columns:
        h = set_at(selection.bandwidth, column, np.inf)
        score = scorer.score(h[None])[0]
        selection = accept_if(score <= selection.score * (1 + 1 / sample.n), selection, h, score)
    return selection
