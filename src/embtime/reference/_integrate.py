"""Principal components that weight batches equally, and their integration by fastMNN."""

from functools import reduce
from operator import iadd

import numpy as np
from scipy import sparse

from embtime._numerics.approximate_neighbors import find_approximate_neighbors
from embtime._numerics.decomposition import compute_leading_axes
from embtime._numerics.statistics import build_indicator, normalize_sum
from embtime.reference._normalize import map_row_blocks, multiply_by_dense

_MNN_NEIGHBORS = 20  # Zhao et al. 2025
_MAX_PCA_CELLS = 50_000  # over all batches; bounds the time of the PCA
_MIN_PCA_CELLS_PER_BATCH = 200
_PCA_ITERATIONS = 8  # empirical, checked against a dense SVD
_TRICUBE_BANDWIDTH = 3  # median neighbor distances, as in fastMNN


def sample_pca_cells(
    batches: list[np.ndarray], rng: np.random.Generator, max_cell_count: int | None = None
) -> list[np.ndarray]:
    """Sample the cells that determine the components, up to an equal quota per batch."""
    quota = max((max_cell_count or _MAX_PCA_CELLS) // len(batches), _MIN_PCA_CELLS_PER_BATCH)
    return [
        cells if len(cells) <= quota else np.sort(rng.choice(cells, quota, replace=False))
        for cells in batches
    ]


def fit_balanced_pca(
    values: sparse.csr_array, batches: list[np.ndarray], n_pcs: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the center and the genes × components loadings, without a dense copy of `values`."""
    n_cells, n_genes = values.shape
    weights = np.empty((n_cells, 1), values.dtype)
    for cells in batches:
        weights[cells] = 1 / (len(cells) * len(batches))
    center = weights[:, 0].astype(float) @ values

    def multiply_by_covariance(axes: np.ndarray) -> np.ndarray:
        axes = np.ascontiguousarray(axes, values.dtype)
        origin = (center @ axes).astype(values.dtype)
        parts = map_row_blocks(
            lambda rows, row_weights: rows.T @ (row_weights * (rows @ axes - origin)),
            values,
            weights,
        )
        return reduce(iadd, parts).astype(float)

    n_pcs = max(1, min(n_pcs, n_cells - 1, n_genes - 1))
    loadings = compute_leading_axes(multiply_by_covariance, n_genes, n_pcs, _PCA_ITERATIONS, rng)[1]
    return center, loadings * np.sign(loadings[np.abs(loadings).argmax(axis=0), np.arange(n_pcs)])


def center_along_vectors(points: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Replace each point's component along each unit vector by the mean component, in turn."""
    for vector in vectors:
        component = points @ vector
        points = points - np.outer(component - component.mean(), vector)
    return points


def find_mutual_pairs(forward: np.ndarray, backward: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """List the pairs (i, j) with j in ``forward[i]`` and i in ``backward[j]``."""
    n_left, n_right = len(forward), len(backward)
    outward = np.arange(n_left)[:, None] * n_right + forward
    inward = backward.astype(np.int64) * n_right + np.arange(n_right)[:, None]
    return np.divmod(np.intersect1d(outward, inward, assume_unique=True), n_right)


def find_mutual_neighbors(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair the points of two sets that are among each other's nearest."""
    forward = find_approximate_neighbors(left, right, _MNN_NEIGHBORS)[0]
    candidates, candidate_codes = np.unique(
        forward, return_inverse=True
    )  # no other point can be in a pair
    moving_indices, fixed_indices = find_mutual_pairs(
        candidate_codes.reshape(forward.shape),
        find_approximate_neighbors(right[candidates], left, _MNN_NEIGHBORS)[0],
    )
    return moving_indices, candidates[fixed_indices]


def compute_pair_shifts(
    moving: np.ndarray, fixed: np.ndarray, moving_indices: np.ndarray, fixed_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the moving points that have partners, and the mean step from each to them."""
    paired, codes, n_partners = np.unique(moving_indices, return_inverse=True, return_counts=True)
    targets = build_indicator(codes, len(paired)) @ fixed[fixed_indices] / n_partners[:, None]
    return paired, targets - moving[paired]


def run_fast_mnn(points: np.ndarray, batches: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Merge batches in order. Returns corrected points, and the direction of each merge."""
    merged = points[batches[0]]
    vectors = np.empty((0, points.shape[1]))
    for cells in batches[1:]:
        merged = center_along_vectors(merged, vectors)
        added = center_along_vectors(points[cells], vectors)
        pairs = find_mutual_neighbors(added, merged)
        direction = compute_pair_shifts(added, merged, *pairs)[1].mean(axis=0, keepdims=True)
        direction /= max(np.linalg.norm(direction), 1e-12)
        vectors = np.vstack([vectors, direction])
        merged = center_along_vectors(merged, direction)
        added = center_along_vectors(added, direction)
        paired, shifts = compute_pair_shifts(added, merged, *pairs)
        merged = np.vstack([merged, added + _compute_tricube_mean(added, added[paired], shifts)])
    corrected = np.empty_like(points)
    corrected[np.concatenate(batches)] = merged
    return corrected, vectors


def _compute_tricube_mean(
    points: np.ndarray, anchors: np.ndarray, values: np.ndarray
) -> np.ndarray:
    neighbor_indices, distances = find_approximate_neighbors(points, anchors, _MNN_NEIGHBORS)
    width = np.maximum(
        _TRICUBE_BANDWIDTH * distances[:, [(neighbor_indices.shape[1] - 1) // 2]], 1e-8
    )
    weights = normalize_sum((1 - np.minimum(1, distances / width) ** 3) ** 3)
    return build_neighbor_matrix(neighbor_indices, weights, len(anchors)) @ values


def build_neighbor_matrix(
    neighbor_indices: np.ndarray, weights: np.ndarray, n_columns: int
) -> sparse.csr_array:
    """Return the sparse matrix with each row's `weights` in the columns of its neighbors."""
    indptr = np.arange(len(neighbor_indices) + 1) * neighbor_indices.shape[1]
    entries = np.broadcast_to(weights, neighbor_indices.shape).flatten()
    return sparse.csr_array(
        (entries, neighbor_indices.flatten(), indptr), shape=(len(neighbor_indices), n_columns)
    )


def compute_principal_components(
    values: sparse.csr_array,
    n_pcs: int,
    rng: np.random.Generator,
    max_cell_count: int | None = None,
) -> np.ndarray:
    """Return the coordinates of one batch in a PCA of up to `max_cell_count` of its cells."""
    if not values.nnz:
        return np.zeros((values.shape[0], 1))
    sample = values[sample_pca_cells([np.arange(values.shape[0])], rng, max_cell_count)[0]]
    center, loadings = fit_balanced_pca(sample, [np.arange(sample.shape[0])], n_pcs, rng)
    return multiply_by_dense(values, loadings) - center @ loadings


def remove_directions(points: np.ndarray, vectors: np.ndarray, merged: np.ndarray) -> np.ndarray:
    """Move each point, within the span of `vectors`, to the mean of the merged batches."""
    return points - (points - merged.mean(axis=0)) @ np.linalg.pinv(vectors) @ vectors
