"""Reassigning cells between neighboring metacells by the likelihood of their feature genes.

Principal components miss variation that only a few cells share, so in the embedding a rare type
is mixed with its neighbors. Its genes still separate it.
"""

from dataclasses import dataclass
from functools import reduce
from operator import iadd

import numpy as np
from scipy import sparse

from embtime._data.counts import Counts
from embtime._data.matrices import add_rows
from embtime._embedding.components import normalize_genes
from embtime._numerics.clusters import compact_labels, compute_centroids
from embtime._numerics.jit import compile_kernel
from embtime._numerics.neighbors import find_neighbors
from embtime._numerics.statistics import build_indicator
from embtime.metacells._partition import MIN_METACELL_SIZE

# All values are empirical, from the simulated tuning scenarios.
_ROUND_COUNT = 2
_CANDIDATE_COUNT = 5  # nearest metacells to which a cell may move
_BURST_SIZE = 4.0  # UMIs; larger counts are damped logarithmically, as transcription is bursty
_PRIOR_CELL_COUNT = 10.0  # cells of the neighboring metacells that are added to each profile
_PROFILE_PSEUDOCOUNT = 0.3  # damped counts per gene in that prior
_BATCH_PSEUDOCOUNT = 10.0  # damped counts of a gene in a batch that show no batch effect
_EMBEDDING_WEIGHT = 0.3  # below 1, since the embedding contains much of the same evidence
_MOVE_PENALTY = 1.0  # nats; without it, similar metacells would exchange cells indefinitely
_MIN_HELD_OUT_SUM = np.float32(1e-6)  # rounding can make a difference negative


@dataclass(frozen=True)
class _DampedCounts:
    """The transform ``log1p(count · depth / total / _BURST_SIZE)`` of the feature genes."""

    features: np.ndarray
    depth: float

    def transform_block(self, block: sparse.csr_array, totals: np.ndarray) -> sparse.csr_array:
        return normalize_genes(self.features, self.depth / _BURST_SIZE, block, totals)

    def add_block(
        self, sums: np.ndarray, block: sparse.csr_array, totals: np.ndarray, *groupings: np.ndarray
    ) -> None:
        values = self.transform_block(block, totals)
        for codes in groupings:
            add_rows(sums, values, codes)


@dataclass(frozen=True)
class _MultinomialProfiles:
    damping: _DampedCounts
    #: Metacells × features: damped counts, including the prior's.
    sums: np.ndarray
    metacell_totals: np.ndarray
    log_proportions: np.ndarray
    #: Batches × features: the inverse of each batch's bias within the same metacells.
    batch_corrections: np.ndarray

    def assign_block(
        self,
        block: sparse.csr_array,
        totals: np.ndarray,
        batches: np.ndarray,
        labels: np.ndarray,
        candidates: np.ndarray,
        log_priors: np.ndarray,
    ) -> np.ndarray:
        """Return each cell's most probable candidate; its current one is scored without it."""
        values = self.damping.transform_block(block, totals)
        scores = _score_candidates(
            (values.indptr, values.indices, values.data),
            batches.astype(np.int64),
            labels.astype(np.int64),
            candidates,
            self.sums,
            self.metacell_totals,
            self.log_proportions,
            self.batch_corrections,
        )
        is_current = candidates == labels[:, None]
        scores *= _BURST_SIZE * np.minimum(totals / self.damping.depth, 1)[:, None]
        scores = scores + log_priors + _MOVE_PENALTY * is_current
        return candidates[np.arange(len(labels)), scores.argmax(axis=1)]


def reassign_cells(
    counts: Counts,
    features: np.ndarray,
    depth: float,
    points: np.ndarray,
    labels: np.ndarray,
    batches: np.ndarray | None,
) -> np.ndarray:
    """Assign each cell to the most probable of its nearest metacells."""
    metacell_count, min_size = labels.max() + 1, min(MIN_METACELL_SIZE, np.bincount(labels).min())
    batches = np.zeros(len(labels), np.int64) if batches is None else batches
    centroids = compute_centroids(points, labels, metacell_count)
    candidates, distances = find_neighbors(points, centroids, _CANDIDATE_COUNT)
    variance = max(float(np.mean(distances[:, 0] ** 2)) / points.shape[1], 1e-12)
    log_priors = -_EMBEDDING_WEIGHT * distances**2 / (2 * variance)
    neighbors = find_neighbors(centroids, centroids, _CANDIDATE_COUNT + 1)[0]
    labels = candidates[:, 0]
    for _ in range(_ROUND_COUNT):
        profiles = _fit_profiles(counts, _DampedCounts(features, depth), labels, batches, neighbors)
        per_cell = (counts.totals, batches, labels, candidates, log_priors)
        blocks = counts.map(profiles.assign_block, *per_cell, label="Reassigning cells", copy=False)
        labels = np.concatenate(list(blocks))
    viable = np.flatnonzero(np.bincount(labels, minlength=metacell_count) >= min_size)
    is_unassigned = ~np.isin(labels, viable)
    nearest = find_neighbors(points[is_unassigned], centroids[viable], 1)[0][:, 0]
    labels[is_unassigned] = viable[nearest]
    return compact_labels(labels)


def _fit_profiles(
    counts: Counts,
    damping: _DampedCounts,
    labels: np.ndarray,
    batches: np.ndarray,
    neighbors: np.ndarray,
) -> _MultinomialProfiles:
    metacell_count, batch_count = len(neighbors), batches.max() + 1
    shape = (metacell_count + batch_count, len(damping.features))
    parts = counts.fold(damping.add_block, shape, counts.totals, labels, metacell_count + batches)
    sums, batch_sums = np.split(reduce(iadd, parts), [metacell_count])
    sizes = np.bincount(labels, minlength=metacell_count)
    cell_counts = build_indicator(batches, batch_count) @ build_indicator(labels, metacell_count).T
    expected = cell_counts @ (sums / np.maximum(sizes, 1)[:, None])
    corrections = (expected + _BATCH_PSEUDOCOUNT) / (batch_sums + _BATCH_PSEUDOCOUNT)
    prior_sums = sum(sums[neighbor] for neighbor in neighbors.T) + _PROFILE_PSEUDOCOUNT
    sums += _PRIOR_CELL_COUNT * prior_sums / np.maximum(sizes[neighbors].sum(axis=1), 1)[:, None]
    totals = sums.sum(axis=1)
    arrays = (sums, totals, np.log(sums / totals[:, None]), corrections)
    return _MultinomialProfiles(damping, *(array.astype(np.float32) for array in arrays))


@compile_kernel
def _score_candidates(
    values: tuple[np.ndarray, np.ndarray, np.ndarray],
    batches: np.ndarray,
    labels: np.ndarray,
    candidates: np.ndarray,
    sums: np.ndarray,
    metacell_totals: np.ndarray,
    log_proportions: np.ndarray,
    batch_corrections: np.ndarray,
) -> np.ndarray:
    """Return the multinomial log-likelihood of each CSR row under each of its candidates."""
    indptr, indices, data = values
    scores, weights = np.zeros(candidates.shape), np.empty(sums.shape[1], np.float32)
    for cell, label in enumerate(labels):
        genes, counts = indices[indptr[cell] : indptr[cell + 1]], data[indptr[cell] :]
        corrections, count_sum, weight_sum = batch_corrections[batches[cell]], 0.0, 0.0
        for index in range(len(genes)):
            weights[index] = counts[index] * corrections[np.uint32(genes[index])]
            count_sum += counts[index]
            weight_sum += weights[index]
        for rank, metacell in enumerate(candidates[cell]):
            score = 0.0
            if metacell == label:
                for index in range(len(genes)):
                    held_out = sums[label][np.uint32(genes[index])] - counts[index]
                    score += weights[index] * np.log(max(held_out, _MIN_HELD_OUT_SUM))
                score -= weight_sum * np.log(metacell_totals[label] - count_sum)
            else:
                profile = log_proportions[metacell]
                for index in range(len(genes)):
                    score += weights[index] * profile[np.uint32(genes[index])]
            scores[cell, rank] = score
    return scores
