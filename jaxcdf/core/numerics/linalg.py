"""Positive definite matrices. The Cholesky factor of any other matrix is NaN.

LAPACK is column-major, so it gets transposes and upper triangles, which need no copy. In JAX on a
CPU, a batched LAPACK call blocks a thread of XLA's pool until other threads finish its work. As
many such calls as threads deadlock, so they all go through `sequential_vmap`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # its submodule `linalg` loads on first access
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float, PyTree

from .arrays import matmul
from .backend import is_numpy_active, xp
from .control_flow import sequential_vmap
from .types import Matrix, Scalar


def _to_fortran(matrix: Any) -> tuple[np.ndarray, bool]:
    """Return a view that BLAS reads without a copy, and whether that view is transposed."""
    return (matrix, False) if matrix.flags.f_contiguous else (matrix.T, True)


def dense_matmul(left: Array, right: Array) -> Array:
    """Multiply vectors or matrices. Use it for large products between factorisations.

    NumPy and SciPy each bundle an OpenBLAS whose idle threads spin while the other works, which
    makes alternating calls up to five times slower. This uses only SciPy's.
    """
    if not is_numpy_active():
        return matmul(left, right)
    a, trans_a = _to_fortran(right.reshape(len(right), -1).T)
    b, trans_b = _to_fortran(left.reshape(-1, len(right)).T)
    product = scipy.linalg.blas.dgemm(1.0, a, b, trans_a=trans_a, trans_b=trans_b).T
    return product.reshape(left.shape[:-1] + right.shape[1:])


def _symmetrize_upper(upper: np.ndarray) -> Any:
    symmetric = upper.T + upper
    np.fill_diagonal(symmetric, np.diagonal(upper))
    return symmetric


def compute_gram(rows: Array) -> Matrix:
    """Return `rows @ rows.T`, for half of the work in NumPy."""
    if not is_numpy_active():
        return matmul(rows, rows.T)
    matrix, is_transposed = _to_fortran(rows)
    return _symmetrize_upper(scipy.linalg.blas.dsyrk(1.0, matrix, trans=is_transposed))


def cholesky(matrix: Matrix, shift: Scalar = 0, jitter: Scalar | None = None) -> Matrix:
    """Return the lower factor, after adding `shift` and a relative `jitter` to the diagonal."""
    jitter = xp.finfo(matrix.dtype).eps ** 0.6 if jitter is None else jitter
    added = shift + jitter * xp.diagonal(matrix)
    if not is_numpy_active():
        factorize = functools.partial(lax.linalg.cholesky, symmetrize_input=False)
        return sequential_vmap(factorize)(matrix + jnp.diag(added))
    shifted = np.array(matrix, order="C")
    shifted.ravel()[:: len(matrix) + 1] += added
    upper, error_code = scipy.linalg.lapack.dpotrf(shifted.T, overwrite_a=True)
    return upper.T * np.nan if error_code else upper.T


def solve_lower(factor: Matrix, target: Array, transposed: bool = False) -> Array:
    if not is_numpy_active():
        solve = functools.partial(solve_triangular, lower=True, trans=int(transposed))
        return sequential_vmap(solve)(factor, target)
    return scipy.linalg.lapack.dtrtrs(factor.T, target, trans=int(not transposed))[0]


def multiply_lower(lower: Matrix, right: Array) -> Array:
    """Multiply by a lower triangular matrix, for half of the work in NumPy."""
    if not is_numpy_active():
        return matmul(lower, right)
    return scipy.linalg.blas.dtrmm(1.0, lower.T, right, trans_a=True)


def invert_lower(factor: Matrix) -> Matrix:
    if not is_numpy_active():
        return solve_lower(factor, jnp.eye(len(factor), dtype=factor.dtype))
    return scipy.linalg.lapack.dtrtri(factor.T)[0].T


def invert_from_factor(factor: Matrix) -> Matrix:
    inverse = invert_lower(factor)
    if not is_numpy_active():
        return matmul(inverse.T, inverse)
    return _symmetrize_upper(scipy.linalg.lapack.dlauum(inverse.T, overwrite_c=True)[0])


def decompose_symmetric(matrix: Matrix) -> tuple[Array, Matrix]:
    """Return the eigenvalues in increasing order, and the eigenvectors as columns."""
    if is_numpy_active():
        return scipy.linalg.eigh(np.nan_to_num(matrix), driver="evd")
    return sequential_vmap(lambda a: tuple(jnp.linalg.eigh(a)))(matrix)


def solve_shifted(gram: Matrix, shifts: Float[Array, "shifts terms"], target: Array) -> PyTree:
    """For each row of `shifts` added to the diagonal, return the solution and the pivots."""
    if not is_numpy_active():

        def solve_one(shift: Array) -> tuple[Array, Array]:
            factor = cholesky(gram, shift, 0)
            return solve_lower(factor, solve_lower(factor, target), True), jnp.diagonal(factor)

        return jax.vmap(solve_one)(shifts)
    solutions, pivots = np.full((2, *shifts.shape), np.nan)
    buffer, solve = np.empty_like(gram, order="C"), scipy.linalg.lapack.dposv
    diagonal = buffer.ravel()[:: len(gram) + 1]
    for index, shift in enumerate(shifts):
        buffer[:] = gram
        diagonal += shift
        _, solution, error_code = solve(buffer.T, target, lower=True, overwrite_a=True)
        if not error_code:
            solutions[index], pivots[index] = solution, diagonal
    return solutions, pivots


def take_rprop_step(gradient: Array, state: tuple[Array, Array]) -> tuple[Array, PyTree]:
    """Return Rprop's descent step and its next state, which is the step sizes and the signs."""
    agreement = xp.sign(gradient) * state[1]
    size = xp.minimum(state[0] * xp.where(agreement < 0, 0.5, 1 + 0.4 * agreement), 2)
    return -size * xp.sign(gradient), (size, xp.where(agreement < 0, 0, xp.sign(gradient)))
