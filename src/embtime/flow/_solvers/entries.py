"""Matching the stored entries of two sparse matrices."""

import numpy as np
from scipy import sparse

from embtime._numerics.jit import compile_kernel


def get_layout(matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return the row pointers and the columns as unsigned integers, which kernels index fastest."""
    return matrix.indptr.astype(np.uint32), matrix.indices.astype(np.uint32)


def locate_entries(flow: sparse.csr_array, cost: sparse.csr_array) -> np.ndarray:
    """Return the index in ``cost.data`` of each stored entry of `flow`, or −1 if it has none."""
    indices = np.empty(flow.nnz, np.int64)
    _fill_indices(*get_layout(flow), *get_layout(cost), np.full(cost.shape[1], -1), indices)
    return indices


@compile_kernel
def _fill_indices(
    indptr: np.ndarray,
    columns: np.ndarray,
    cost_indptr: np.ndarray,
    cost_columns: np.ndarray,
    latest: np.ndarray,
    indices: np.ndarray,
) -> None:
    for row in range(len(indptr) - 1):
        if indptr[row] < indptr[row + 1]:
            for entry in range(cost_indptr[row], cost_indptr[row + 1]):
                latest[cost_columns[entry]] = entry
            for entry in range(indptr[row], indptr[row + 1]):
                index = latest[columns[entry]]
                indices[entry] = index if index >= cost_indptr[row] else -1
