"""Outliers: cells that express some gene far above the rest of their metacell."""

from functools import partial

import numpy as np
from scipy import sparse

from embtime._atlas.settings import MetacellSettings
from embtime._data.counts import Counts
from embtime._numerics.jit import compile_kernel
from embtime._numerics.statistics import divide_safely
from embtime.errors import InputError

_MIN_OUTLIER_COUNT = 6  # UMIs; a lower count cannot be eightfold above 1 + expected
# The adaptive threshold is this many times as far above the median as this quantile; empirical.
_TAIL_MULTIPLIER, _TAIL_QUANTILE = 4, 0.9
_MAX_OUTLIER_FRACTION = 0.5


def find_outliers(
    counts: Counts, labels: np.ndarray, sums: np.ndarray, settings: MetacellSettings
) -> np.ndarray:
    """Mark the cells whose largest fold change exceeds the threshold of `settings`."""
    folds, threshold = compute_max_folds(counts, labels, sums), settings.outlier_fold
    if settings.adapt_outliers:
        median, tail = np.quantile(folds, [0.5, _TAIL_QUANTILE])
        threshold = max(threshold, median + _TAIL_MULTIPLIER * (tail - median))
    is_outlier = folds > threshold
    if is_outlier.mean() > _MAX_OUTLIER_FRACTION:
        raise InputError(
            f"{is_outlier.mean():.0%} of the cells are outliers at `outlier_fold="
            f"{settings.outlier_fold}`. Raise it, or use the default preset, which adapts it."
        )
    return is_outlier


def compute_max_folds(counts: Counts, labels: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Return each cell's largest log2((1 + count) / (1 + expected)), from its metacell's sums."""
    compute = partial(_compute_block_folds, sums, divide_safely(1, sums.sum(axis=1)))
    blocks = counts.map(compute, labels, counts.totals, label="Finding outliers", copy=False)
    return np.concatenate(list(blocks))


def _compute_block_folds(
    sums: np.ndarray,
    inverse_totals: np.ndarray,
    block: sparse.csr_array,
    labels: np.ndarray,
    totals: np.ndarray,
) -> np.ndarray:
    ratios, labels = np.ones(len(labels)), labels.astype(np.int64)
    fractions = totals * inverse_totals[labels]
    _find_max_ratios(block.indptr, block.indices, block.data, labels, fractions, sums, ratios)
    return np.log2(ratios)


@compile_kernel
def _find_max_ratios(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    labels: np.ndarray,
    fractions: np.ndarray,
    sums: np.ndarray,
    ratios: np.ndarray,
) -> None:
    """Fill `ratios`. A cell expects its fraction of its metacell's sums."""
    entries = np.empty(np.diff(indptr).max() + 1, np.uint32)
    for cell, metacell in enumerate(labels):
        if metacell >= 0:
            entry_count = 0
            for entry in range(np.uint32(indptr[cell]), np.uint32(indptr[cell + 1])):
                # A small count is overwritten by the next, which is faster than branching.
                entries[np.uint32(entry_count)] = entry
                entry_count += data[entry] >= _MIN_OUTLIER_COUNT
            profile, max_ratio = sums[metacell], 1.0
            for entry in entries[:entry_count]:
                expected = profile[np.uint32(indices[entry])] * fractions[cell]
                max_ratio = max(max_ratio, (1 + np.float64(data[entry])) / (1 + expected))
            ratios[cell] = max_ratio
