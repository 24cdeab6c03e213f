"""Applying a bandwidth rule to a sample."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcdf.core.dependence.design_effects import Dependence
from jaxcdf.core.numerics.arrays import pad_edge, round_up_size
from jaxcdf.core.numerics.backend import dispatch, numpy_if_concrete, stop_gradient
from jaxcdf.core.numerics.control_flow import get_parallel_loop_count
from jaxcdf.core.numerics.device import get_device_config
from jaxcdf.core.numerics.types import PyTreeDataclass, RowValues, Scalar, static_field
from jaxcdf.core.results import Selection
from jaxcdf.core.sample import Sample, space_ranks
from jaxcdf.core.smoothing.local_polynomial import Smoother
from jaxcdf.core.validation import check_condition, check_kernel_sample
from jaxcdf.diagnostics import make_progress_bar

from .criterion import (
    DEFAULT_TRIM,
    choose_algorithm,
    compute_scores,
    weight_all_terms,
    weight_terms,
)
from .refinement import DEFAULT_STEPS, Optimizer, descend, intern_optimizer
from .search import SEARCH, Scorer, accept_descent, make_selection, search_bandwidths
from .sketch import sketch_criterion

MAX_GRID_SIZE = 100_000


class Rule(PyTreeDataclass):
    """The bandwidths are `h`, or else those that minimise the criterion, times `factor`."""

    h: Any = None
    grid: Any = None  # of shape (bandwidths, columns); None for the default search
    trim: Scalar = DEFAULT_TRIM
    refine: bool = static_field(default=False)
    optimizer: Optimizer = static_field(default=None)
    factor: Any = None


def _run_search(
    sample: Sample, smoother: Smoother, rule: Rule, term_weights: RowValues, scorer: Scorer
) -> Selection:
    if rule.grid is None:
        selection = search_bandwidths(sample, smoother, term_weights, scorer)
    elif len(rule.grid) > MAX_GRID_SIZE:
        raise ValueError(f"bandwidth has {len(rule.grid):,} points; the limit is {MAX_GRID_SIZE:,}")
    else:
        selection = make_selection(rule.grid, scorer.score(rule.grid))
    if not rule.refine:
        return selection
    smoother, optimizer = smoother.replace(h=selection.bandwidth), intern_optimizer(rule.optimizer)
    steps = DEFAULT_STEPS * (3 if optimizer else 1)
    descent = descend(sample, smoother, term_weights, optimizer, steps, scorer.on_step)
    return accept_descent(selection, descent)


def get_round_size(sample: Sample, smoother: Smoother, is_sketched: bool = False) -> int:
    """Return how many bandwidths the default search scores at once."""
    algorithm = choose_algorithm(sample.size, smoother, sample.marks.is_iid)
    if algorithm == "direct":
        return 1
    size = get_parallel_loop_count(1, 3 if is_sketched else SEARCH.grid_size)
    is_vectorized = algorithm == "sweep" and sample.size <= 5120  # eight then fit a CPU's cache
    return max(size, 8 if is_vectorized else 1)


def _select_staged(sample: Sample, smoother: Smoother, rule: Rule) -> Selection:
    sample, term_weights = jax.tree.map(jnp.asarray, weight_all_terms(sample, smoother, rule.trim))

    def score(h: Array) -> Array:
        return compute_scores(sample, smoother.replace(h=h), term_weights)

    scorer = Scorer(score, get_round_size(sample, smoother))
    return _run_search(sample, smoother, rule, term_weights, scorer)


def _subsample_terms(sample: Sample, smoother: Smoother, trim: Scalar) -> tuple[Sample, RowValues]:
    """Keep terms evenly spaced in x, so that the sweep takes under twice the time of rank sums."""
    sample, weights = weight_terms(sample, smoother, trim)
    rows, count = sample.x_order[weights[sample.x_order] > 0], get_device_config().max_non_iid_terms
    count = count if sample.marks.event is None else count * 4 // 7  # a censored term costs more
    mask = np.isin(np.arange(sample.size), rows[space_ranks((weights > 0).sum(), count)[0]])
    return sample, weights * mask * (weights.sum() / weights[mask].sum())


def _make_chunked_score(
    sample: Sample, smoother: Smoother, term_weights: RowValues, size: int, on_progress: Callable
) -> Callable[[np.ndarray], np.ndarray]:
    """Score `size` bandwidths, and in quadratic time a chunk of the rows, per compiled call."""
    algorithm = choose_algorithm(sample.size, smoother, sample.marks.is_iid)
    max_pairs = get_device_config().pairs_per_call * (4 if algorithm == "sweep" else 1)
    rows = np.arange(sample.size, dtype=np.int32)
    if not sample.marks.is_iid:  # many terms then have weight zero
        rows = np.argsort(term_weights == 0, kind="stable").astype(np.int32)
        rows = rows[: round_up_size(int(np.count_nonzero(term_weights)), 4, 64)]
    pair_count = len(rows) * sample.size * -(-size // 8)
    length = -(-len(rows) // (1 if algorithm == "rank_sums" else -(-pair_count // max_pairs)))
    chunks = [rows[start : start + length] for start in range(0, len(rows), length)]

    def score_chunk(h: np.ndarray, chunk: Any) -> Array:
        chunk = None if len(chunk) == sample.size else chunk
        scores = compute_scores(sample, smoother.replace(h=pad_edge(h, size)), term_weights, chunk)
        on_progress(len(h) / len(chunks))
        return scores[: len(h)]

    def score(grid: np.ndarray) -> np.ndarray:
        batches = (grid[start : start + size] for start in range(0, len(grid), size))
        return np.concatenate([sum(score_chunk(h, chunk) for chunk in chunks) for h in batches])

    return score


@numpy_if_concrete
def _select_concrete(sample: Sample, smoother: Smoother, rule: Rule) -> Selection:
    """Score in interruptible chunks, and shorten the search of a large sample."""
    is_iid, grid = sample.marks.is_iid, rule.grid
    is_exact = is_iid or rule.refine or choose_algorithm(sample.size, smoother) != "rank_sums"
    get_terms = weight_all_terms if is_exact else _subsample_terms
    sample, term_weights = get_terms(sample, smoother, rule.trim)
    is_sketched = is_iid and sample.size > SEARCH.min_sketched_rows
    is_sketched &= type(smoother) is Smoother and smoother.neighbours is None
    sketch = functools.partial(sketch_criterion, sample, smoother, term_weights)
    size = get_round_size(sample, smoother, is_sketched)
    if grid is not None and size > 1:  # a fixed grid has no decisions between rounds
        size = round_up_size(min(len(grid), 32), 1, min(size, 8))
    total = None if grid is None or rule.refine else len(grid)
    with make_progress_bar("Cross-validating", "bandwidths", total, unit_scale=True) as bar:
        score = _make_chunked_score(sample, smoother, term_weights, size, bar.update)
        scorer = Scorer(score, size, sketch if is_sketched else None, bar.update)
        return _run_search(sample, smoother, rule, term_weights, scorer)


def select_bandwidths(sample: Sample, smoother: Smoother, rule: Rule) -> Selection:
    """Minimise the criterion."""
    check_kernel_sample(sample, "The paper's bandwidth")
    if rule.grid is None and sample.size > 1:
        is_constant = (sample.x == sample.x[:, :1]).all()
        check_condition(~is_constant, "x is constant, so no bandwidth can be selected")
    return dispatch(staged=_select_staged, concrete=_select_concrete)(sample, smoother, rule)


@dataclasses.dataclass(frozen=True, eq=False)
class Tuning:
    """The paper's bandwidths for a sample, as an `Estimator` is given them.

    Attributes
    ----------
    sample : Sample
        The rows.
    form : Smoother
        The form of the local fit, without bandwidths.
    rule : object
        How the bandwidths are chosen.
    dependence : object or None
        The estimated `correlations` of clustered or serial rows.

    Examples
    --------
    >>> from jaxcdf import core
    >>> tuning = core.fit([1.0, 2.0, 3.0], [6.0, 4.0, 5.0], 1.5, degree=0).pipeline.tuning
    >>> tuning.form.degree, tuning.dependence
    (0, None)
    """

    sample: Sample
    form: Smoother
    rule: Rule
    dependence: Dependence | None = None
    _get_selection: Callable[[], Selection | None] | None = None  # replaces the search

    @property
    def held_out_form(self) -> Smoother:
        """`form`, set to leave out a row's neighbours in time together with it."""
        if self.sample.marks.time is None or self.dependence is None:
            return self.form
        return self.form.replace(max_lag=self.dependence.max_lag)

    @property
    def selection(self) -> Selection | None:
        """The result of the search, or None if the bandwidths are fixed. It has no derivative."""
        if self._get_selection is not None:
            return self._get_selection()
        if self.rule.h is not None:
            return None
        return select_bandwidths(*stop_gradient((self.sample, self.held_out_form, self.rule)))

    @property
    def smoother(self) -> Smoother:
        """`form` with its bandwidths `h`. Reading it runs any search that is still needed."""
        selection, factor = self.selection, self.rule.factor
        h = self.rule.h if selection is None else selection.bandwidth
        return self.held_out_form.replace(h=h if factor is None else h * factor)
