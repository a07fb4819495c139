"""Costs that are informed by clone barcodes.

Each cost is lowered by the log enrichment of sisters between its two states, in consecutive groups,
over unrelated cells. Sisters share a lineage but not a pace, so the flows are not fitted to them
directly. The term's weight is that with which the flows best predict held-out clones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from embtime._atlas.metacells import Metacells
from embtime._atlas.times import TimeAssignment
from embtime._data.annotations import get_codes
from embtime._numerics.kernels import build_smoothing_kernel
from embtime._numerics.normalization import scale_rows
from embtime._numerics.statistics import build_indicator, divide_safely, normalize_sum

_WEIGHTS = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0)  # candidate factors of the log enrichment
_FOLD_COUNT = 3
# All empirical, on the tuning simulation with clones.
_WEIGHT_FACTOR = 2.0  # the solver's marginal constraints cancel about half of a change in cost
_PRIOR_PAIR_COUNT = 3.0  # pairs of sisters, added to the observed and to the expected
_BANDWIDTH = 1.2  # squared spacings over which transition counts are pooled
_MIN_PROBABILITY = 1e-4  # of a held-out cell's metacell; bounds the influence of a wrong barcode


class _CloneStep(NamedTuple):
    """The clones that have cells on both sides of a step."""

    #: Metacells × metacells, row-stochastic.
    transitions: sparse.csr_array
    #: Clones × metacells: the earlier cells' fractions, and the later cells' counts.
    sources: sparse.csr_array
    targets: sparse.csr_array

    def select_clones(self, mask: np.ndarray) -> "_CloneStep":
        """Return the step with the clones in `mask` only."""
        return _CloneStep(self.transitions, self.sources[mask], self.targets[mask])


def count_clone_cells(metacells: Metacells, times: TimeAssignment) -> list[sparse.csr_array] | None:
    """Return clones × metacells cell counts for each group, or ``None`` without barcodes."""
    pools = metacells.pools
    if pools.clone_counts is None:
        return None
    metacell, groups = get_codes(pools.table["metacell"]), times.get_groups(pools.table)
    indicators = (
        build_indicator(np.where(groups == group, metacell, -1), len(metacells.obs))
        for group in range(times.group_count)
    )
    return [(indicator @ pools.clone_counts).T.tocsr() for indicator in indicators]


def estimate_clone_enrichment(
    cost: sparse.csr_array,
    plans: Sequence[sparse.csr_array],
    clone_counts: Sequence[sparse.csr_array],
    centroids: np.ndarray,
) -> np.ndarray:
    """Return the log enrichment of each stored entry of `cost`.

    It is scaled in proportion to the weight that best predicts held-out clones.
    """
    steps = [
        _CloneStep(_normalize_rows(plan), _normalize_rows(sources), targets)
        for plan, sources, targets in zip(plans, clone_counts, clone_counts[1:], strict=False)
    ]
    kernel = build_smoothing_kernel(centroids, _BANDWIDTH)
    folds = np.arange(clone_counts[0].shape[0]) % _FOLD_COUNT
    scores = np.zeros(len(_WEIGHTS))
    for fold in range(_FOLD_COUNT):
        train, test = (
            [step.select_clones((folds == fold) == is_test) for step in steps]
            for is_test in (False, True)
        )
        ratios = _compute_ratios(cost, train, kernel)
        for index, weight in enumerate(_WEIGHTS):
            factors = sparse.csr_array((ratios**weight, cost.indices, cost.indptr), cost.shape)
            scores[index] += sum(_compute_log_likelihood(step, factors) for step in test)
    weight = _WEIGHT_FACTOR * _WEIGHTS[int(scores.argmax())]
    return weight * np.log(_compute_ratios(cost, steps, kernel))


def _compute_ratios(
    cost: sparse.csr_array, steps: Sequence[_CloneStep], kernel: sparse.csr_array
) -> np.ndarray:
    """Return pairs of sisters over the pairs expected by chance, smoothed and shrunk toward 1."""
    row, column = cost.tocoo().coords
    observed, expected = np.zeros((2, cost.nnz))
    for _, sources, targets in steps:
        pairs = kernel @ (sources.T @ targets)
        source_counts, target_counts = pairs.sum(axis=1), kernel @ normalize_sum(pairs.sum(axis=0))
        observed += (pairs @ kernel.T)[row, column]
        expected += source_counts[row] * target_counts[column]
    return (observed + _PRIOR_PAIR_COUNT) / (expected + _PRIOR_PAIR_COUNT)


def _compute_log_likelihood(step: _CloneStep, factors: sparse.csr_array) -> float:
    """Return the log-likelihood of the later cells, with the transitions scaled by `factors`."""
    predicted = step.sources @ _normalize_rows(sparse.csr_array(step.transitions.multiply(factors)))
    # The terms of cells without any predicted probability are constant, and are omitted.
    predicted.data = np.log1p(predicted.data / _MIN_PROBABILITY)
    return float(predicted.multiply(step.targets).sum())


def _normalize_rows(matrix: sparse.csr_array) -> sparse.csr_array:
    return scale_rows(matrix.astype(float), divide_safely(1.0, matrix.sum(axis=1)))
