"""The default tolerance of each node's mass, from its sampling error."""

import numpy as np
import pandas as pd

from embtime._data.annotations import get_codes
from embtime._data.cell_counts import pivot_cell_counts
from embtime._numerics.statistics import divide_safely, normalize_sum

# Tolerances in standard errors; empirical, on the tuning simulations. Moving mass has a net cost
# only in the first and last groups, where a wide tolerance would delay every transition.
_END_TOLERANCE, _INNER_TOLERANCE = 0.7, 1.0


def estimate_tolerances(table: pd.DataFrame, group_count: int) -> np.ndarray:
    """Return metacells × groups relative tolerances, from a table of cell counts."""
    multiples = np.full(group_count, _INNER_TOLERANCE)
    multiples[[0, -1]] = _END_TOLERANCE
    return multiples * estimate_sampling_errors(table[table["time_group"] >= 0], group_count)


def estimate_sampling_errors(table: pd.DataFrame, group_count: int) -> np.ndarray:
    """Return metacells × groups relative standard errors, from counting and from replicates."""
    node_cells = pivot_cell_counts(table, "metacell", "time_group", group_count)
    variance = 1 / np.maximum(node_cells, 1)
    if "embryo" not in table:
        return np.sqrt(variance)
    embryo_cells = pivot_cell_counts(table, "metacell", "embryo")
    group = np.zeros(embryo_cells.shape[1], int)
    group[get_codes(table["embryo"])] = table["time_group"]
    sizes = embryo_cells.sum(axis=0)
    weight = divide_safely(sizes, node_cells.sum(axis=0)[group])  # of an embryo within its group
    expected = normalize_sum(node_cells, axis=0)[:, group] * sizes
    # Negative binomial dispersion by moments, shrunk toward that of all metacells.
    excess = ((embryo_cells - expected) ** 2 - expected * (1 - weight)).sum(axis=1)
    denominator = (expected**2 * (1 - weight)).sum(axis=1)
    prior_weight = np.median(denominator)
    pooled = divide_safely(excess.sum(), denominator.sum())
    dispersion = divide_safely(excess + prior_weight * pooled, denominator + prior_weight).clip(0)
    return np.sqrt(variance + np.outer(dispersion, np.bincount(group, weight**2, group_count)))
