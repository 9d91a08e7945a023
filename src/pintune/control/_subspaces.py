"""Numerical ranks, row spaces and kernels of matrices."""

import torch
from torch import Tensor

from pintune.control._checks import positive


def rank_tolerance(like: Tensor, rtol: float | None = None) -> float:
    """Return the share of the largest singular value below which others count as zero.

    The default, 4e-11 in float64 and 2e-5 in float32, is above the rounding that a flow gathers.
    """
    return torch.finfo(like.dtype).eps ** (2 / 3) if rtol is None else positive("rtol", rtol)


def rank(matrices: Tensor, rtol: float | None = None) -> Tensor:
    return torch.linalg.matrix_rank(matrices, rtol=rank_tolerance(matrices, rtol))


def onto_kernel(rows: Tensor, vectors: Tensor) -> Tensor:
    """Project a vector ``(p,)``, or each column of ``(p, k)``, on the kernel of ``rows``."""
    if not len(rows):
        return vectors
    tolerance = rank_tolerance(rows)
    a, v = rows.double(), vectors.double().reshape(len(vectors), -1)
    factor, failed = torch.linalg.cholesky_ex(a @ a.T)
    pivots = factor.diagonal()
    # The normal equations are several times as fast as an SVD, but square the condition number.
    # So they are solved twice, and trusted only if the first pass left little for the second.
    if not failed and pivots.min() > max(tolerance, 1e-6) * pivots.max():
        rough = v - a.T @ torch.cholesky_solve(a @ v, factor)
        rest = a.T @ torch.cholesky_solve(a @ rough, factor)
        if rest.norm() <= 1e-7 * v.norm():
            return (rough - rest).reshape(vectors.shape).to(vectors)
    directions, values, _ = torch.linalg.svd(a.T, full_matrices=False)
    taken = directions[:, values > tolerance * values[0]]
    return (v - taken @ (taken.T @ v)).reshape(vectors.shape).to(vectors)
