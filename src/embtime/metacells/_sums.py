"""The sums over all genes that describe metacells and embryos, from one pass over raw counts."""

from dataclasses import dataclass, replace
from functools import partial
from threading import Lock

import numpy as np
import pandas as pd
from scipy import sparse

from embtime._data.annotations import Annotations
from embtime._data.cell_counts import count_distinct_rows
from embtime._data.counts import Counts
from embtime._data.matrices import assemble_csr, stack_blocks
from embtime._numerics.jit import compile_kernel
from embtime._numerics.parallel import run_tasks, split_range
from embtime.metacells._scores import GeneSets, find_builtin_gene_sets

_MAX_PSEUDOBULK_ENTRIES = 2**27  # of the dense table of groups × genes that one pass fills
_ROWS_PER_TASK = 128
_LOG_TABLE = np.log1p(np.arange(1024, dtype=np.float32))  # of small counts
# Threads share the tables. Row i is written under lock i modulo their number.
_ROW_LOCKS = tuple(Lock() for _ in range(8))


@dataclass(frozen=True)
class CellSums:
    """Sums of the values by metacell, by embryo and by gene set."""

    #: Metacells × genes.
    values: np.ndarray
    #: The same for ``log1p`` of the values; ``None`` if they are on a log scale.
    logs: np.ndarray | None = None
    #: Cells × built-in gene sets; ``None`` on a log scale.
    gene_sets: pd.DataFrame | None = None
    #: Groups of one embryo, condition and type, and their raw counts.
    pseudobulk: tuple[pd.DataFrame, sparse.csr_array] | None = None


def sum_cells(
    counts: Counts, annotations: Annotations, labels: np.ndarray, metacell_count: int
) -> CellSums:
    """Sum the cells. A cell with a negative label is in no metacell."""
    if counts.scale == "log":
        return CellSums(counts.sum_by(labels, metacell_count))
    gene_sets = find_builtin_gene_sets(counts.genes)
    if counts.scale == "linear":
        logs = counts.sum_by(labels, metacell_count, np.log1p, np.float32)
        return CellSums(counts.sum_by(labels, metacell_count), logs, gene_sets.sum_cells(counts))
    if annotations.embryos is None:
        return _sum_counts(counts, labels, metacell_count, gene_sets=gene_sets)[0]
    columns = [name for name in ("embryo", "condition", "cell_type") if name in annotations.cells]
    groups, codes = count_distinct_rows(annotations.cells[columns])
    step = max(1, _MAX_PSEUDOBULK_ENTRIES // counts.n_genes)
    first_codes = np.where(codes < step, codes, -1)
    sums, first_part = _sum_counts(counts, labels, metacell_count, first_codes, gene_sets)
    parts = [first_part]
    for start in range(step, len(groups), step):
        mask = (codes >= start) & (codes < start + step)
        no_labels = np.full(mask.sum(), -1)
        parts.append(_sum_counts(counts.subset(mask), no_labels, 0, codes[mask] - start)[1])
    return replace(sums, pseudobulk=(groups, stack_blocks(parts) if parts[1:] else first_part))


def subtract_cells(sums: CellSums, counts: Counts, labels: np.ndarray) -> None:
    """Remove the cells of `counts` from the sums of their metacells, in place."""
    if counts.n_cells:
        rows, codes = np.unique(labels, return_inverse=True)
        removed = _sum_counts(counts, codes, len(rows))[0]
        sums.values[rows] -= removed.values
        sums.logs[rows] -= removed.logs  # type: ignore[index]


def _sum_counts(
    counts: Counts,
    labels: np.ndarray,
    metacell_count: int,
    codes: np.ndarray | None = None,
    gene_sets: GeneSets | None = None,
) -> tuple[CellSums, sparse.csr_array]:
    """Return the sums by label and by gene set, and the sums by code.

    The order of the cells does not matter: counts are integers, and the float32 logarithms are
    multiples of 2⁻²⁴, which float64 adds exactly.
    """
    codes = np.full(len(labels), -1) if codes is None else codes
    gene_sets = gene_sets or GeneSets.from_indices({})
    max_sum = max(
        np.bincount(by[by >= 0], counts.totals[by >= 0], 1).max() for by in (labels, codes)
    )
    dtype, shape = np.int32 if max_sum < 2**31 else np.int64, (metacell_count, counts.n_genes)
    layouts = [(shape, dtype), (shape, np.float64), ((codes.max() + 1, counts.n_genes), dtype)]
    add = partial(_add_block, gene_sets)
    (values, logs, by_code), set_sums = counts.accumulate(add, layouts, labels, codes)
    return CellSums(values, logs, gene_sets.stack_sums(set_sums)), _compress_counts(by_code)


def _compress_counts(dense: np.ndarray) -> sparse.csr_array:
    """Convert to CSR on threads, without temporary arrays of the table's size."""
    tasks = split_range(len(dense), _ROWS_PER_TASK)
    indptr = np.zeros(len(dense) + 1, np.int32)

    def count_entries(rows: slice) -> None:
        indptr[1:][rows] = [np.count_nonzero(row) for row in dense[rows]]

    list(run_tasks(count_entries, tasks))
    np.cumsum(indptr, out=indptr)
    data, indices = np.empty(indptr[-1], dense.dtype), np.empty(indptr[-1], np.int32)

    def copy_entries(rows: slice) -> None:
        _copy_nonzeros(dense[rows], indptr[rows.start :], data, indices)

    list(run_tasks(copy_entries, tasks))
    return assemble_csr((data, indices, indptr), dense.shape[1])


def _add_block(
    gene_sets: GeneSets,
    tables: list[np.ndarray],
    block: sparse.csr_array,
    labels: np.ndarray,
    codes: np.ndarray,
) -> np.ndarray:
    values, logs, by_code = tables
    arrays = (block.indptr, block.indices, block.data)
    for by, sums, log_sums in ((labels, values, logs), (codes, by_code, logs[:0])):
        # Cells of one group are added consecutively, while its sums are in the CPU cache.
        rows = np.argsort(by, kind="stable")[np.count_nonzero(by < 0) :]
        targets = by[rows].astype(np.int64)
        for index, lock in enumerate(_ROW_LOCKS):
            is_locked = targets % len(_ROW_LOCKS) == index
            with lock:
                _add_counts(*arrays, rows[is_locked], targets[is_locked], sums, log_sums)
    return gene_sets.sum_block(block)


@compile_kernel
def _copy_nonzeros(
    dense: np.ndarray, indptr: np.ndarray, data: np.ndarray, indices: np.ndarray
) -> None:
    for row in range(len(dense)):
        entry, gene = np.int64(indptr[row]), 0
        while entry < indptr[row + 1]:
            # A zero is overwritten by the next value, which is faster than branching.
            data[np.uint32(entry)], indices[np.uint32(entry)] = dense[row, np.uint32(gene)], gene
            entry += dense[row, np.uint32(gene)] != 0
            gene += 1


@compile_kernel
def _add_counts(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    rows: np.ndarray,
    targets: np.ndarray,
    sums: np.ndarray,
    log_sums: np.ndarray,
) -> None:
    """Add rows to `sums`, and their ``log1p`` to `log_sums` unless it is empty."""
    for index, row in enumerate(rows):
        entries = range(np.uint32(indptr[row]), np.uint32(indptr[row + 1]))
        target_sums = sums[targets[index]]
        if not len(log_sums):
            for entry in entries:
                target_sums[np.uint32(indices[entry])] += np.int64(data[entry])
            continue
        target_logs = log_sums[targets[index]]
        for entry in entries:
            gene, count = np.uint32(indices[entry]), np.int64(data[entry])
            target_sums[gene] += count
            if count < len(_LOG_TABLE):
                target_logs[gene] += _LOG_TABLE[np.uint32(count)]
            else:
                target_logs[gene] += np.log1p(np.float32(count))
