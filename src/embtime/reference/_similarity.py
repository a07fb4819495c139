"""Spearman correlations between cells, and the depth-dependent cutoff for them."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import sparse

from embtime._data.counts import Counts
from embtime._data.matrices import replace_values
from embtime._numerics.clusters import cluster_kmeans
from embtime._numerics.jit import compile_kernel
from embtime._numerics.neighbors import find_neighbors
from embtime._numerics.parallel import run_tasks, split_range
from embtime._numerics.statistics import divide_safely, normalize_rows

TOP_CORRELATION_COUNT = 20  # Zhao et al. 2025
_DENSE_ROWS = 1024
_LANDMARK_COUNT = 1000  # reference cells that a query cell is compared with; empirical
# Of a large query, each cluster is compared with only some of the landmarks; empirical.
_MIN_SCREENED_ROWS, _SCREEN_CLUSTER_COUNT, _SCREENED_COUNT = 20_000, 60, 250
_PROBE_COUNT = 60  # cells of each half of the reference that are thinned; empirical
_THINNING_FRACTIONS = 0.4 ** np.arange(8)  # of the counts, down to 0.16%
_NULL_DEVIATIONS = 3  # standard deviations of the correlation of unrelated cells


def rank_rows(values: sparse.csr_array) -> sparse.csr_array:
    """Rank each row's positive values, less the rank of its zeros, which keeps it sparse."""
    # The bits of positive floats sort as the floats do, and the low bits store each value's index.
    keys = values.data.astype(np.float32).view(np.int32).astype(np.int64) << 32
    keys |= np.arange(len(keys))
    for start, stop in pairwise(values.indptr.tolist()):
        keys[start:stop].sort()
    ranks = np.empty(len(keys))
    _compute_mean_ranks(values.indptr.astype(np.int64), keys, values.shape[1], ranks)
    return replace_values(values, ranks)


@compile_kernel
def _compute_mean_ranks(
    indptr: np.ndarray, keys: np.ndarray, width: int, ranks: np.ndarray
) -> None:
    for row in range(len(indptr) - 1):
        first, stop = indptr[row], indptr[row + 1]
        above_zeros = (width - (stop - first)) / 2 - first
        while first < stop:
            last = first + 1
            while last < stop and keys[last] >> 32 == keys[first] >> 32:
                last += 1
            for entry in range(first, last):
                ranks[keys[entry] & 0xFFFFFFFF] = above_zeros + (first + last) / 2
            first = last


def _standardize_ranks(values: sparse.csr_array) -> np.ndarray:
    ranks = rank_rows(values)
    mean = ranks.sum(axis=1) / ranks.shape[1]
    squares = replace_values(ranks, ranks.data**2).sum(axis=1) - ranks.shape[1] * mean**2
    dense = _convert_to_dense(ranks)
    dense -= mean.astype(np.float32)[:, None]
    dense *= divide_safely(np.ones(1), np.sqrt(np.maximum(squares, 0))).astype(np.float32)[:, None]
    return dense


def _convert_to_dense(values: sparse.csr_array) -> np.ndarray:
    return values.astype(np.float32).toarray()


def find_nearest_rows(
    query: sparse.csr_array,
    reference: sparse.csr_array,
    k: int,
    densify: Callable[[sparse.csr_array], np.ndarray] = _convert_to_dense,
) -> tuple[np.ndarray, np.ndarray]:
    """Find nearest neighbors among sparse rows, of which only a few blocks are dense at once."""
    blocks = split_range(query.shape[0], _DENSE_ROWS)

    def search_cells(cells: slice) -> tuple[np.ndarray, np.ndarray]:
        dense = densify(reference[cells])
        parts = run_tasks(lambda rows: find_neighbors(densify(query[rows]), dense, k), blocks)
        neighbor_indices, distances = map(np.vstack, zip(*parts, strict=True))
        return neighbor_indices + cells.start, distances

    first, *others = split_range(reference.shape[0], 2 * _DENSE_ROWS)
    nearest = search_cells(first)
    for cells in others:
        neighbor_indices, distances = map(np.hstack, zip(nearest, search_cells(cells), strict=True))
        order = np.argsort(distances, axis=1, kind="stable")[:, :k]
        nearest = (
            np.take_along_axis(neighbor_indices, order, 1),
            np.take_along_axis(distances, order, 1),
        )
    return nearest


def compute_similarity(query: sparse.csr_array, reference: sparse.csr_array) -> np.ndarray:
    """Average each query row's 20 highest Spearman correlations with reference rows."""
    reference = reference[np.diff(reference.indptr) > 0]
    distances = find_nearest_rows(query, reference, TOP_CORRELATION_COUNT, _standardize_ranks)[
        1
    ].astype(float)
    return np.where(np.diff(query.indptr) > 0, 1 - (distances**2).mean(axis=1) / 2, 0)


def compute_screened_similarity(
    query: sparse.csr_array, reference: sparse.csr_array, points: np.ndarray, cutoffs: np.ndarray
) -> np.ndarray:
    """Approximate `compute_similarity` from below, but exactly where that is under `cutoffs`.

    Query rows with similar `points` are compared only with the reference rows that correlate most
    with their mean.
    """
    reference = reference[np.diff(reference.indptr) > 0]
    if len(points) < _MIN_SCREENED_ROWS or reference.shape[0] <= _SCREENED_COUNT:
        return compute_similarity(query, reference)
    clusters = cluster_kmeans(
        normalize_rows(points).astype(np.float32), _SCREEN_CLUSTER_COUNT, np.random.default_rng(0)
    )
    order = np.argsort(clusters, kind="stable")
    tasks = [
        members[rows]
        for members in np.split(order, np.bincount(clusters).cumsum()[:-1])
        for rows in split_range(len(members), _DENSE_ROWS)
    ]
    standardized = _standardize_ranks(reference)

    def compare_rows(rows: np.ndarray) -> np.ndarray:
        dense = _standardize_ranks(query[rows])
        candidates = np.argsort(standardized @ dense.sum(axis=0))[-_SCREENED_COUNT:]
        correlations = np.sort(dense @ standardized[candidates].T, axis=1)
        return np.asarray(correlations[:, -TOP_CORRELATION_COUNT:].mean(axis=1, dtype=float))

    similarity = np.empty(len(points))
    similarity[np.concatenate(tasks)] = np.concatenate(list(run_tasks(compare_rows, tasks)))
    if len(rows := np.flatnonzero(similarity < cutoffs)):
        similarity[rows] = compute_similarity(query[rows], reference)
    return similarity


def compute_pair_correlations(
    query: sparse.csr_array, reference: sparse.csr_array, units: np.ndarray, cells: np.ndarray
) -> np.ndarray:
    """Return the Spearman correlation of each listed pair of rows."""
    n_genes = query.shape[1]
    left, right = rank_rows(query), rank_rows(reference)
    products = np.zeros(len(units))
    for pairs in split_range(len(units), 4 * _DENSE_ROWS):
        products[pairs] = left[units[pairs]].multiply(right[cells[pairs]]).sum(axis=1)
    sums = [ranks.sum(axis=1) for ranks in (left, right)]
    squares = [
        ranks.multiply(ranks).sum(axis=1) - total**2 / n_genes
        for ranks, total in zip((left, right), sums, strict=True)
    ]
    covariance = products - sums[0][units] * sums[1][cells] / n_genes
    return divide_safely(covariance, np.sqrt(squares[0][units] * squares[1][cells]))


def select_landmarks(codes: np.ndarray, n_cells: int = _LANDMARK_COUNT) -> np.ndarray:
    """Select about `n_cells` evenly spaced cells, up to an equal quota per label."""
    members = [np.flatnonzero(codes == code) for code in np.unique(codes)]
    quota = max(2 * TOP_CORRELATION_COUNT, n_cells // len(members))
    selections = [
        cells[np.linspace(0, len(cells) - 1, min(quota, len(cells)), dtype=int)]
        for cells in members
    ]
    return np.sort(np.concatenate(selections))


def measure_similarity_by_depth(
    counts: Counts,
    genes: np.ndarray,
    codes: np.ndarray,
    batches: list[np.ndarray],
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Measure the similarity of reference cells to other batches, as their counts are thinned.

    Returns the median similarity by the median fraction of genes detected, ascending.
    """

    def read_cells(cells: np.ndarray) -> sparse.csr_array:
        return counts.subset(np.isin(np.arange(counts.n_cells), cells)).take(genes)

    parts = batches if len(batches) > 1 else np.array_split(rng.permutation(batches[0]), 2)
    halves = np.concatenate(parts[::2]), np.concatenate(parts[1::2])
    detected, similarities = [], []
    for probe_cells, other_cells in (halves, halves[::-1]):
        probes = read_cells(rng.permutation(probe_cells)[:_PROBE_COUNT])
        integer_counts = probes.data.astype(np.int64)
        levels = [
            replace_values(probes, rng.binomial(integer_counts, fraction))
            for fraction in _THINNING_FRACTIONS[::-1]
        ]
        thinned = sparse.vstack(levels, format="csr")
        thinned.eliminate_zeros()
        landmark_counts = read_cells(other_cells[select_landmarks(codes[other_cells])])
        similarities.append(compute_similarity(thinned, landmark_counts).reshape(len(levels), -1))
        detected.append(compute_detected_fraction(thinned).reshape(len(levels), -1))
    return pd.DataFrame(
        {
            "detected": np.maximum.accumulate(np.median(np.hstack(detected), axis=1)),
            "similarity": np.median(np.hstack(similarities), axis=1),
        }
    )


def compute_detected_fraction(values: sparse.csr_array) -> np.ndarray:
    """Return the fraction of genes that are detected in each row."""
    return np.diff(values.indptr) / values.shape[1]


def compute_depth_cutoffs(query: sparse.csr_array, by_depth: pd.DataFrame) -> np.ndarray:
    """Return half the similarity of an equally deep reference cell, or at least the null level."""
    expected = np.interp(
        compute_detected_fraction(query), by_depth["detected"], by_depth["similarity"]
    )
    return np.maximum(expected / 2, _NULL_DEVIATIONS / np.sqrt(query.shape[1]))
