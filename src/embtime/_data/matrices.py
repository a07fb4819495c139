"""Building, viewing and stacking CSR blocks without SciPy's copies."""

from copy import copy
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from embtime._numerics.jit import compile_kernel

BLOCK_ROWS = 2048  # fixed, so that sums are accumulated in one order for any storage

_KERNEL_VALUE_DTYPES = (np.int32, np.float32, np.float64)  # each costs one more compilation
_KERNEL_INDEX_DTYPES = (np.int32, np.int64)


def assemble_csr(parts: tuple[np.ndarray, ...], width: int) -> sparse.csr_array:
    """Wrap ``(data, indices, indptr)`` in a matrix; the constructor would copy views."""
    block = copy(_create_empty_csr(len(parts[2]) - 1, width))
    block.data, block.indices, block.indptr = parts
    return block


@lru_cache(maxsize=64)
def _create_empty_csr(row_count: int, width: int) -> sparse.csr_array:
    """Return a template; copying it is many times faster than the constructor, under the GIL."""
    template = sparse.csr_array((row_count, width))
    template.indptr = template.indices  # so that the cache holds no array of `row_count` entries
    return template


def view_as_csr(block: Any) -> sparse.csr_array:
    """Return a dense or CSR block as CSR, without a copy where its dtypes allow.

    The result may share the user's arrays, so it must not be modified. Its entries may be unsorted
    or zero, and are int32, float32 or float64: convert them before arithmetic that can overflow.
    """
    block = block if sparse.issparse(block) else compress_dense(np.asarray(block))
    data, indices = block.data, block.indices
    if data.dtype not in _KERNEL_VALUE_DTYPES:
        data = data.astype(np.int32 if np.can_cast(data.dtype, np.int32) else np.float64)
    if indices.dtype not in _KERNEL_INDEX_DTYPES or len(indices) >= 2**31:
        indices = indices.astype(_choose_index_dtype(max(len(indices), block.shape[1])), copy=False)
    # With an `indptr` of another dtype, SciPy would convert the indices before each operation.
    indptr = block.indptr.astype(indices.dtype, copy=False)
    return assemble_csr((data, indices, indptr), block.shape[1])


def slice_csr_parts(parts: tuple[Any, ...], rows: slice) -> tuple[np.ndarray, ...]:
    """Return some rows of ``(data, indices, indptr)``, which may be arrays on disk."""
    data, indices, indptr = parts
    offsets = np.asarray(indptr[rows.start : rows.stop + 1], np.int64)
    entries = slice(int(offsets[0]), int(offsets[-1]))
    return data[entries], indices[entries], offsets - offsets[0]


def view_rows(matrix: sparse.csr_array, rows: slice) -> sparse.csr_array:
    """Return consecutive rows that share the matrix's entries."""
    data, indices, indptr = slice_csr_parts((matrix.data, matrix.indices, matrix.indptr), rows)
    return assemble_csr((data, indices, indptr.astype(matrix.indptr.dtype)), matrix.shape[1])


def copy_as_canonical(
    block: Any, genes: np.ndarray | None = None, precision: type = np.float64
) -> sparse.csr_array:
    """Copy a block, or distinct columns of it, to sorted CSR without zeros or duplicates."""
    block = view_as_csr(block)
    genes = np.arange(block.shape[1]) if genes is None else genes
    column_map = np.full(block.shape[1], -1, np.int32)
    column_map[genes] = np.arange(len(genes))
    buffer_size = len(block.data) + 1
    parts: tuple[np.ndarray, ...] = (
        np.empty(buffer_size, precision),
        np.empty(buffer_size, np.int32),
        np.zeros(len(block.indptr), np.int32),
    )
    entry_count = _copy_columns(block.indptr, block.indices, block.data, column_map, *parts)
    for buffer in parts[:2]:
        buffer.resize(entry_count, refcheck=False)
    block = assemble_csr(parts, len(genes))
    if not block.has_canonical_format:
        block.sum_duplicates()
        block.eliminate_zeros()
    return block


def replace_values(block: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
    """Return a matrix with the sparsity structure of `block`, which it shares, and new values."""
    return assemble_csr((values, block.indices, block.indptr), block.shape[1])


def return_block(block: sparse.csr_array) -> sparse.csr_array:
    """Return the block: the picklable identity function, for iterating with `Counts.map`."""
    return block


def stack_blocks(blocks: list[sparse.csr_array]) -> sparse.csr_array:
    """Stack blocks and empty their list as it goes; `sparse.vstack` needs twice the memory."""
    row_sizes = np.concatenate([[0], *(np.diff(block.indptr) for block in blocks)])
    stop, width = row_sizes.sum(), blocks[0].shape[1]
    index_dtype = _choose_index_dtype(stop)
    data = np.empty(stop, np.result_type(*{block.dtype for block in blocks}))
    indices = np.empty(stop, index_dtype)
    while blocks:
        block = blocks.pop()
        entries = slice(stop - block.nnz, stop)
        data[entries], indices[entries], stop = block.data, block.indices, entries.start
    return assemble_csr((data, indices, row_sizes.cumsum().astype(index_dtype)), width)


def compress_dense(dense: np.ndarray) -> sparse.csr_array:
    """Convert a dense matrix to CSR, several times faster than SciPy's conversion through COO."""
    flat_indices = np.flatnonzero(dense != 0)
    indptr = np.searchsorted(flat_indices, np.arange(len(dense) + 1) * dense.shape[1])
    index_dtype = _choose_index_dtype(dense.size)
    indices = flat_indices.astype(index_dtype) % dense.shape[1]
    parts = (dense.ravel()[flat_indices], indices, indptr.astype(index_dtype))
    return assemble_csr(parts, dense.shape[1])


def add_rows(
    sums: np.ndarray, block: sparse.csr_array, codes: np.ndarray, weights: np.ndarray | None = None
) -> None:
    """Add each row, times its weight, to the row of `sums` at its code; skip negative codes."""
    weights = np.ones(len(codes)) if weights is None else weights
    # Rows of one group are added consecutively, while its sums are in the CPU cache.
    rows = np.argsort(codes, kind="stable")[np.count_nonzero(codes < 0) :]
    _add_rows(block.indptr, block.indices, block.data, rows, codes.astype(np.int64), weights, sums)


def _choose_index_dtype(max_value: int) -> Any:
    return np.int32 if max_value < 2**31 else np.int64


@compile_kernel
def _copy_columns(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    column_map: np.ndarray,
    new_data: np.ndarray,
    new_indices: np.ndarray,
    new_indptr: np.ndarray,
) -> int:
    entry_count = 0
    for row in range(len(indptr) - 1):
        for entry in range(np.uint32(indptr[row]), np.uint32(indptr[row + 1])):
            # An excluded entry is overwritten by the next, which is faster than branching.
            column, target = column_map[np.uint32(indices[entry])], np.uint32(entry_count)
            new_data[target], new_indices[target] = data[entry], column
            entry_count += (column >= 0) & (data[entry] != 0)
        new_indptr[row + 1] = entry_count
    return entry_count


@compile_kernel
def _add_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    rows: np.ndarray,
    codes: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    for row in rows:
        group_sums, weight = sums[codes[row]], weights[row]
        for entry in range(np.uint32(indptr[row]), np.uint32(indptr[row + 1])):
            group_sums[np.uint32(indices[entry])] += weight * data[entry]
