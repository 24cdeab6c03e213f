"""The public criterion, search and refinement, as functions of plain arrays."""

from typing import Unpack

from jax import Array

from jaxcdf.core.cross_validation.criterion import compute_scores, weight_all_terms
from jaxcdf.core.cross_validation.refinement import (
    DEFAULT_STEPS,
    Optimizer,
    intern_optimizer,
    minimize_criterion,
)
from jaxcdf.core.cross_validation.tuning import Rule, select_bandwidths
from jaxcdf.core.numerics.types import Numbers, Scalar
from jaxcdf.core.results import Selection

from .docstrings import core_function
from .model import Options, read_kernel_model


@core_function
def cv_score(
    x: Numbers, y: Numbers, h: Numbers, *, trim: Scalar = 0.0, **options: Unpack[Options]
) -> Array:
    """The paper's leave-one-out criterion, computed exactly. It is differentiable in h.

    It is the mean, over pairs of rows i ≠ j, of (1{Yᵢ ≤ Yⱼ} − F₋ᵢ(Yⱼ|Xᵢ))². The estimate F₋ᵢ lacks
    row i, and the rest of its cluster or its neighbours in time. With `event`, the terms are
    weighted for censoring.

    Parameters
    ----------
    {x, y}
    h : array
        The bandwidths to score. For a matrix x, its last axis runs over the columns.
    {trim, options}

    Returns
    -------
    jax.Array
        One score for each bandwidth.

    References
    ----------
    {paper}

    Examples
    --------
    {sample}
    >>> result = core.cv_score(x, y, [0.1, 0.5, 2.0])
    >>> np.array(result, float).round(3)
    array([0.102, 0.095, 0.112])
    """
    model = read_kernel_model("cv_score", x, y, **options)
    form, (rows, shape) = model.pipeline.tuning.held_out_form, model._read_bandwidths(h, "h")
    sample, term_weights = weight_all_terms(model.pipeline.sample, form, trim)
    return compute_scores(sample, form.replace(h=rows), term_weights).reshape(shape)


@core_function
def select_bandwidth(
    x: Numbers,
    y: Numbers,
    grid: Numbers | None = None,
    *,
    trim: Scalar = 0.0,
    **options: Unpack[Options],
) -> Selection:
    """The bandwidth of least `cv_score`, by a search on a grid.

    Parameters
    ----------
    {x, y}
    grid : array, optional
        The bandwidths to score. By default the grid follows the spread of x, and is extended if the
        minimum is at one of its ends.
    {trim, options}

    Returns
    -------
    Selection
        The `bandwidth` and its `score`, with the `grid`, its `scores` and a `status`.

    References
    ----------
    {paper}

    Examples
    --------
    {sample}
    >>> result = core.select_bandwidth(x, y, [0.1, 0.5, 2.0])
    >>> float(result.bandwidth)
    0.5
    """
    model = read_kernel_model("select_bandwidth", x, y, **options)
    tuning, rows = model.pipeline.tuning, None
    if grid is not None:
        rows, _ = model._read_bandwidths(grid, "grid")
    selection = select_bandwidths(tuning.sample, tuning.held_out_form, Rule(grid=rows, trim=trim))
    bandwidth, grid = map(model._drop_column_axis, (selection.bandwidth, selection.grid))
    return selection._replace(bandwidth=bandwidth, grid=grid)


@core_function
def refine_bandwidth(
    x: Numbers,
    y: Numbers,
    h: Numbers,
    *,
    optimizer: Optimizer = None,
    steps: int | Array = DEFAULT_STEPS,
    trim: Scalar = 0.0,
    **options: Unpack[Options],
) -> Array:
    """Improve a bandwidth by gradient descent on `cv_score`, in log h.

    The result has the gradient of the criterion's minimum in the data, and none in h.

    Parameters
    ----------
    {x, y}
    h : float, or array of shape (columns,)
        The bandwidth to start from.
    optimizer : optax.GradientTransformation, optional
        By default Rprop, which needs no learning rate. An optimiser that is made anew with the same
        settings is not compiled again.
    steps : int
        The maximum number of steps.
    {trim, options}

    Returns
    -------
    jax.Array
        The refined bandwidth, or h if no step scores better.

    Examples
    --------
    {sample}
    >>> print(f"{core.refine_bandwidth(x, y, 1.0):.1f}")
    0.4
    """
    model = read_kernel_model("refine_bandwidth", x, y, **options)._with_bandwidth(h)
    smoother, optimizer = model.pipeline.tuning.smoother, intern_optimizer(optimizer)
    sample, term_weights = weight_all_terms(model.pipeline.sample, smoother, trim)
    refined = minimize_criterion(sample, smoother, term_weights, optimizer, steps)
    return model._drop_column_axis(refined)
