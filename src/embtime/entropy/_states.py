"""Scaling genes to [0, 1], filtering them, and converting each to its minority state."""

from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import iadd

import numpy as np
from scipy import sparse

from embtime._data.counts import Counts
from embtime._data.matrices import BLOCK_ROWS, return_block
from embtime._data.messages import check_range
from embtime._numerics.jit import compile_kernel
from embtime._numerics.parallel import run_tasks, split_range
from embtime.errors import InputError, LimitError

DEFAULT_MIN_MASS = 10.0  # cells; Radley et al. 2024
_MAX_MATRIX_ENTRIES = 5 * 10**10  # the top 2.5% are buffered to find the ceilings
_MASS_DECIMALS = 9  # a mass that ties with a threshold must not depend on the order of cells
_CLIP_QUANTILE = 0.975  # Radley et al. 2024
_GENES_PER_TASK = 128


@dataclass(frozen=True)
class MinorityStates:
    """The genes that pass the filter, and how each is read as its minority state.

    Attributes
    ----------
    counts
        The input, which is read again whenever values are needed.
    genes
        The index of each gene in the input.
    ceiling
        The value at which a gene is clipped, and by which it is divided.
    flipped
        Whether the minority state is low expression: one minus the scaled value.
    mass
        The sum of the minority state, at most half the cells.
    n_stored
        The number of cells in which it may be above zero.
    is_integer
        Whether the gene's values and its ceiling are all integers.
    """

    counts: Counts
    genes: np.ndarray
    ceiling: np.ndarray
    flipped: np.ndarray
    mass: np.ndarray
    n_stored: np.ndarray
    is_integer: np.ndarray

    @property
    def n_cells(self) -> int:
        """The number of cells."""
        return self.counts.n_cells

    def subset_genes(self, rows: np.ndarray) -> "MinorityStates":
        """Return the genes at `rows`, in that order."""
        by_gene = {name: value[rows] for name, value in vars(self).items() if name != "counts"}
        return replace(self, **by_gene)

    def sum_by(self, codes: np.ndarray) -> np.ndarray:
        """Sum the minority states within each group of cells, groups × genes."""
        sums = _sum_scaled_values(self.counts, self.genes, self.ceiling, codes)[:-2]
        return np.where(self.flipped, np.bincount(codes)[:, None] - sums, sums)


def compute_minority_states(
    counts: Counts, genes: np.ndarray | None = None, *, min_mass: float, keep_rare: bool
) -> MinorityStates:
    """Scale, filter and flip the genes at the indices `genes`, or all genes."""
    n_cells = counts.n_cells
    genes = np.arange(counts.n_genes) if genes is None else genes
    check_range("min_mass", min_mass, 0)
    if n_cells <= 2 * min_mass:
        raise InputError(
            f"With {n_cells} cells, no gene can be both on and off in `min_mass={min_mass:g}` of "
            f"them. Pass more cells, or set `min_mass` below {n_cells / 2:g}."
        )
    if n_cells * len(genes) > _MAX_MATRIX_ENTRIES:
        raise LimitError(
            f"{n_cells:,} cells × {len(genes):,} genes is more than the {_MAX_MATRIX_ENTRIES:,} "
            "values that entropy sorting accepts. Pass a random sample of the cells."
        )
    ceiling = compute_ceilings(counts, genes, bool(keep_rare))
    codes = np.zeros(n_cells, np.int64)
    totals, n_fractional, n_detected = _sum_scaled_values(counts, genes, ceiling, codes)
    rounded_totals = totals.round(_MASS_DECIMALS)
    passing_indices = np.flatnonzero(
        (rounded_totals > 0) & (rounded_totals >= min_mass) & (rounded_totals < n_cells - min_mass)
    )
    if len(passing_indices) == 0:
        raise InputError(
            f"No gene of {counts.name} is both on and off in at least `min_mass={min_mass:g}` "
            "cells. Decrease `min_mass`, set `keep_rare=True`, or pass genes that vary."
        )
    flipped = rounded_totals >= n_cells / 2
    mass = np.where(flipped, n_cells - totals, totals)
    n_stored = np.where(flipped, n_cells, n_detected).astype(np.int64)
    is_integer = (n_fractional == 0) & (ceiling % 1 == 0)
    states = MinorityStates(counts, genes, ceiling, flipped, mass, n_stored, is_integer)
    return states.subset_genes(passing_indices)


def _sum_scaled_values(
    counts: Counts, genes: np.ndarray, ceiling: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    """Sum scaled values by group. Two more rows count the fractional and the positive values."""
    all_ceilings = np.zeros(counts.n_genes)
    all_ceilings[genes] = ceiling
    shape = (int(codes.max()) + 3, counts.n_genes)
    sums = reduce(
        iadd, counts.fold(partial(_add_scaled_block, all_ceilings), shape, codes.astype(np.int64))
    )
    return sums[:, genes]


def _add_scaled_block(
    ceiling: np.ndarray, sums: np.ndarray, block: sparse.csr_array, codes: np.ndarray
) -> None:
    _add_scaled(block.indptr, block.indices, block.data, ceiling, codes, sums)


@compile_kernel
def scale_value(value: float, ceiling: float) -> float:
    """Clip a value at its gene's ceiling, and divide by that."""
    return min(value, ceiling) / ceiling if ceiling > 0 else 0.0


@compile_kernel
def _add_scaled(
    indptr: np.ndarray,
    genes: np.ndarray,
    data: np.ndarray,
    ceiling: np.ndarray,
    codes: np.ndarray,
    sums: np.ndarray,
) -> None:
    for cell, code in enumerate(codes):
        group_sums, fractional_counts, detection_counts = sums[code], sums[-2], sums[-1]
        for entry in range(np.uint32(indptr[cell]), np.uint32(indptr[cell + 1])):
            gene = np.uint32(genes[entry])
            group_sums[gene] += scale_value(data[entry], ceiling[gene])
            detection_counts[gene] += data[entry] > 0
            if data[entry] != np.floor(data[entry]):
                fractional_counts[gene] += 1


def compute_ceilings(counts: Counts, genes: np.ndarray, keep_rare: bool) -> np.ndarray:
    """Return each gene's 97.5th percentile, or with `keep_rare` its maximum where that is zero."""
    quantile_rank = _CLIP_QUANTILE * (counts.n_cells - 1)
    n_top = counts.n_cells - int(quantile_rank)
    # Each gene buffers the values above its threshold, which rises when the buffer is pruned.
    prune_count = n_top + n_top // 2
    buffer_size = min(prune_count + BLOCK_ROWS, counts.n_cells)
    values, value_counts = np.zeros((len(genes), buffer_size)), np.zeros(len(genes), np.int64)
    rows, thresholds = np.zeros(counts.n_genes, np.int64), np.full(counts.n_genes, np.inf)
    rows[genes], thresholds[genes] = np.arange(len(genes)), 0

    def keep_top_values(buffer_rows: np.ndarray, part: slice) -> None:
        task_rows = buffer_rows[part]
        width = max(n_top, value_counts[task_rows].max())
        top = np.sort(values[task_rows, :width])[:, -n_top:]
        values[task_rows, :n_top], values[task_rows, n_top:width] = top, 0
        value_counts[task_rows], thresholds[genes[task_rows]] = n_top, top[:, 0]

    def prune_buffers(buffer_rows: np.ndarray) -> None:
        list(
            run_tasks(
                partial(keep_top_values, buffer_rows),
                split_range(len(buffer_rows), _GENES_PER_TASK),
            )
        )

    for block in counts.map(return_block, label="Scaling genes", copy=False):
        prune_buffers(np.flatnonzero(value_counts > prune_count))
        _collect_values(block.indices, block.data, rows, thresholds, values, value_counts)
    prune_buffers(np.argsort(value_counts))
    lower, upper = values[:, 0], values[:, min(1, n_top - 1)]
    quantiles = lower + (upper - lower) * (quantile_rank - int(quantile_rank))
    return np.where((quantiles == 0) & keep_rare, values[:, n_top - 1], quantiles)


@compile_kernel
def _collect_values(
    genes: np.ndarray,
    data: np.ndarray,
    rows: np.ndarray,
    thresholds: np.ndarray,
    values: np.ndarray,
    value_counts: np.ndarray,
) -> None:
    for entry in range(len(data)):
        gene = np.uint32(genes[entry])
        if data[entry] > thresholds[gene]:
            row = rows[gene]
            values[row, value_counts[row]] = data[entry]
            value_counts[row] += 1
