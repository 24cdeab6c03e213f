"""Small weighted least squares systems, which drop the terms that their rows do not determine."""

import functools
import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from .arrays import safe_divide
from .backend import stop_gradient, xp
from .types import Matrix

SINGULAR_TOLERANCE = 1e-12


def list_monomials(coordinates: Sequence[Array], degree: int, one: Array) -> list[Array]:
    """Return 1, then each coordinate, then their products, up to `degree`."""
    return [
        math.prod(factors, start=one)
        for order in range(degree + 1)
        for factors in itertools.combinations_with_replacement(coordinates, order)
    ]


def make_hankel(moments: Sequence[Array]) -> list[list[Array]]:
    """Return the Gram matrix of 1, u, u², ... from the weighted sums of the powers of u."""
    term_count = len(moments) // 2 + 1
    return [list(moments[start : start + term_count]) for start in range(term_count)]


def solve(
    gram: Sequence[Sequence[Array]] | Matrix,
    target: Sequence[Array],
    max_terms: Array | None = None,
    about_origin: bool = True,
) -> tuple[list[Array], list[Array]]:
    """Return the solution of `gram @ c = target`, and the pivots, which are zero at dropped terms.

    A term is dropped if the earlier ones explain it to within `SINGULAR_TOLERANCE`, or if its index
    reaches `max_terms`. If `about_origin`, `target` is the basis at the query point, whose distance
    from the rows then counts in that test. Entries may be arrays of separate systems.
    """
    size = len(target)
    # Dividing by the total weight keeps the derivatives finite where that weight is tiny.
    scale = stop_gradient(safe_divide(1, gram[0][0]))
    tolerance = max(SINGULAR_TOLERANCE, 200 * float(jnp.finfo(scale.dtype).eps))
    min_pivots = [
        tolerance * gram[j][j] * scale + SINGULAR_TOLERANCE * about_origin * target[j] ** 2
        for j in range(size)
    ]

    def invert_pivot(j: int, pivot: Array) -> Array:
        is_used = (pivot > min_pivots[j]) & (True if max_terms is None else j < max_terms)
        return safe_divide(1, xp.where(is_used, pivot, 0))

    # Gauss-Jordan elimination; a dropped term's row is zeroed and so eliminates nothing.
    pivots = []
    if isinstance(gram, Sequence):  # few terms: scalars fuse into fewer kernels than matrices do
        rows = [[*(entry * scale for entry in gram[j]), target[j]] for j in range(size)]
        for j in range(size):
            inverse = invert_pivot(j, rows[j][j])
            pivots.append(xp.where(inverse > 0, rows[j][j] * gram[0][0], 0))
            pivot_row = [entry * inverse for entry in rows[j]]
            rows = [[a - row[j] * b for a, b in zip(row, pivot_row, strict=True)] for row in rows]
            rows[j] = pivot_row
        return [row[-1] * scale for row in rows], pivots
    matrix = jnp.column_stack([gram * scale, jnp.stack(target)])
    for j in range(size):
        inverse = invert_pivot(j, matrix[j, j])
        pivots.append(jnp.where(inverse > 0, matrix[j, j] * gram[0, 0], 0))
        scaled_row = matrix[j] * inverse
        matrix = (matrix - jnp.outer(matrix[:, j], scaled_row)).at[j].set(scaled_row)
    return list(matrix[:, -1] * scale), pivots


def evaluate(coefficients: Sequence[Array], u: Array) -> Array:
    """Evaluate a polynomial whose constant term comes first."""
    return functools.reduce(lambda value, c: value * u + c, reversed(coefficients))


def multiply(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
    """Return the coefficients of the product of two polynomials."""
    product = [jnp.zeros_like(left[0])] * (len(left) + len(right) - 1)
    for (i, a), (j, b) in itertools.product(enumerate(left), enumerate(right)):
        product[i + j] = product[i + j] + a * b
    return product
