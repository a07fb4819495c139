"""Small statistics that several methods share."""

import numpy as np
from scipy import sparse


def compute_qvalues(pvalues: np.ndarray) -> np.ndarray:
    """Adjust p-values by the Benjamini-Hochberg procedure; NaN values stay NaN."""
    from scipy.stats import false_discovery_control

    pvalues = np.asarray(pvalues, float)
    is_tested = np.isfinite(pvalues)
    adjusted = np.full(pvalues.shape, np.nan)
    if is_tested.any():
        adjusted[is_tested] = false_discovery_control(pvalues[is_tested])
    return adjusted


def build_indicator(codes: np.ndarray, n_groups: int) -> sparse.csr_array:
    """Return the groups × items indicator matrix, which sums by group; skip negative codes."""
    members = np.flatnonzero(codes >= 0)
    entries = (np.ones(len(members)), (codes[members], members))
    return sparse.csr_array(entries, shape=(n_groups, len(codes)))


def count_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Count the items with each pair of codes; skip negative codes."""
    is_valid = (rows >= 0) & (columns >= 0)
    flat_indices = rows[is_valid].astype(np.int64) * shape[1] + columns[is_valid]
    return np.bincount(flat_indices, minlength=shape[0] * shape[1]).reshape(shape)


def divide_safely(
    numerator: np.ndarray | float, denominator: np.ndarray | float, default: float = 0.0
) -> np.ndarray:
    """Divide, returning `default` where the denominator is zero."""
    out = np.full(np.broadcast(numerator, denominator).shape, default, dtype=float)
    return np.divide(numerator, denominator, out=out, where=np.asarray(denominator) != 0)


def normalize_sum(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Scale to sum to one along an axis; an all-zero slice stays zero."""
    totals = values.sum(axis, keepdims=True)
    return np.divide(values, np.where(totals == 0, np.inf, totals), dtype=float)


def normalize_rows(points: np.ndarray) -> np.ndarray:
    """Scale rows to unit length, so that Euclidean neighbors are cosine neighbors."""
    lengths = np.linalg.norm(points, axis=1, keepdims=True)
    return points / np.where(lengths > 0, lengths, 1)


def standardize_rows(values: np.ndarray) -> np.ndarray:
    """Center rows and scale them to unit length, so that their dot products are correlations."""
    return normalize_rows(values - values.mean(axis=1, keepdims=True))
