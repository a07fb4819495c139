"""Row scaling and log-normalization of sparse matrices."""

import math
from copy import copy

import numpy as np
from scipy import sparse

from embtime._numerics.jit import compile_kernel
from embtime._numerics.statistics import divide_safely

_TABLE_SIZE = 16  # counts below this; empirical, for speed only


def scale_rows(matrix: sparse.csr_array, scale_factors: np.ndarray) -> sparse.csr_array:
    """Multiply each row by its factor. The result shares the index arrays of `matrix`.

    The arithmetic is in float32 if `matrix` or `scale_factors` is, and otherwise in float64.
    """
    dtype = _choose_dtype(matrix, scale_factors)
    values: np.ndarray = np.repeat(scale_factors.astype(dtype), np.diff(matrix.indptr))
    scaled = copy(matrix)
    scaled.data = np.multiply(values, matrix.data, out=values, dtype=dtype)
    return scaled


def log_normalize(
    matrix: sparse.csr_array, scale_factors: np.ndarray, base: float = math.e
) -> sparse.csr_array:
    """Return ``log(1 + scale_factors[i] · matrix[i, j])``, with the dtype of `scale_rows`.

    `matrix` must have no duplicate entries, and is not modified.
    """
    scaled = copy(matrix)
    scaled.data = matrix.data.astype(_choose_dtype(matrix, scale_factors))
    _log_scale_rows(matrix.indptr.astype(np.int64), scaled.data, scale_factors.astype(np.float64))
    if base != math.e:
        scaled.data /= math.log(base)
    return scaled


def _choose_dtype(matrix: sparse.csr_array, scale_factors: np.ndarray) -> type:
    return np.float32 if np.float32 in (matrix.dtype, scale_factors.dtype) else np.float64


@compile_kernel
def _log_scale_rows(indptr: np.ndarray, data: np.ndarray, scale_factors: np.ndarray) -> None:
    """Transform `data` in place. Most entries are small counts, whose results are tabulated."""
    table = np.zeros(_TABLE_SIZE, data.dtype)
    for row, factor in enumerate(scale_factors):
        for count in range(1, _TABLE_SIZE):
            table[count] = count * factor  # rounds to the dtype, in which the logarithm is taken
            table[count] = np.log1p(table[count])
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            value = data[entry]
            if 0 <= value < _TABLE_SIZE and value == np.floor(value):
                data[entry] = table[np.uint32(value)]
            else:
                data[entry] = value * factor
                data[entry] = np.log1p(data[entry])


def equalize_radii(
    offsets: np.ndarray, exponent: float, weights: np.ndarray | None = None
) -> np.ndarray:
    """Scale each row of `offsets` toward the mean length, which an `exponent` of 1 reaches.

    Shallow or mixed cells shrink toward the center, so direction indicates lineage better than
    radius. `weights` are those of the rows in the mean.
    """
    radii = np.linalg.norm(offsets, axis=1)
    return offsets * divide_safely(np.average(radii, weights=weights), radii)[:, None] ** exponent
