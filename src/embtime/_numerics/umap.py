"""Fitting a UMAP, and projecting new points onto it from its stored coordinates."""

import warnings
from typing import Any

import numpy as np

from embtime._numerics.approximate_neighbors import find_approximate_neighbors
from embtime._numerics.parallel import run_tasks, split_range
from embtime._numerics.statistics import normalize_rows, normalize_sum

_NEIGHBOR_COUNT = 30
_MAX_FITTED_POINTS = 12_000  # more points add time, and no detail that a figure shows
_MAX_COARSE_POINTS = 3 * _MAX_FITTED_POINTS
_BISECTION_STEPS = 24  # resolves a bandwidth to float32 precision
_ATTRACTION_STEPS = 10
_POINTS_PER_TASK = 2048


def fit_umap(
    points: np.ndarray,
    rng: np.random.Generator,
    *,
    n_dimensions: int = 2,
    n_neighbors: int = _NEIGHBOR_COUNT,
    min_dist: float = 0.3,
) -> np.ndarray:
    """Embed points by cosine distance. In a large set, fit a sample and project the rest."""
    seed = int(rng.integers(2**31))
    is_sampled = rng.permutation(len(points)) < _MAX_FITTED_POINTS
    sample = points[is_sampled]
    indices, distances = _find_cosine_neighbors(sample, sample, n_neighbors)
    distances[:, 0] = 0
    sample_embedding = run_umap(
        sample,
        seed,
        n_components=min(n_dimensions, len(sample) - 2),
        n_neighbors=indices.shape[1],
        min_dist=min_dist,
        metric="cosine",
        precomputed_knn=(indices, distances),
    )
    embedding = np.empty((len(points), sample_embedding.shape[1]), sample_embedding.dtype)
    embedding[is_sampled] = sample_embedding
    if not is_sampled.all():
        embedding[~is_sampled] = project_onto_umap(points[~is_sampled], sample, sample_embedding)
    return embedding


def run_umap(data: np.ndarray, seed: int, **options: Any) -> np.ndarray:
    """Run umap-learn on one thread, which makes it reproducible."""
    from umap.umap_ import UMAP

    with warnings.catch_warnings():
        # These concern `UMAP.transform` and future layouts; stored coordinates use neither.
        notices = "precomputed_knn|using precomputed metric|compatibility_layout"
        warnings.filterwarnings("ignore", notices)
        return UMAP(random_state=seed % 2**32, n_jobs=1, **options).fit_transform(data)


def project_onto_umap(
    points: np.ndarray, fitted: np.ndarray, embedding: np.ndarray, *, coarse: bool = False
) -> np.ndarray:
    """Project points to the equilibrium of UMAP's attraction to their neighbors in `fitted`.

    Repulsion is omitted, so a point's coordinates are deterministic and independent of the other
    new points. If `coarse`, the neighbors come from a coarse search of a bounded sample.
    """
    if coarse and len(fitted) > _MAX_COARSE_POINTS:
        sample = np.random.default_rng(0).permutation(len(fitted))[:_MAX_COARSE_POINTS]
        fitted, embedding = fitted[sample], embedding[sample]
    indices, distances = _find_cosine_neighbors(points, fitted, _NEIGHBOR_COUNT, coarse)

    def project_rows(rows: slice) -> np.ndarray:
        memberships = _compute_memberships(distances[rows])
        neighbors = np.ascontiguousarray(embedding[indices[rows]].transpose(2, 0, 1), float)
        coordinates = np.vecdot(normalize_sum(memberships), neighbors)
        for _ in range(_ATTRACTION_STEPS):
            weights = memberships / (1 + ((neighbors - coordinates[..., None]) ** 2).sum(axis=0))
            coordinates = np.vecdot(weights, neighbors) / weights.sum(axis=1)
        return coordinates.T

    return np.vstack(list(run_tasks(project_rows, split_range(len(points), _POINTS_PER_TASK))))


def _find_cosine_neighbors(
    points: np.ndarray, fitted: np.ndarray, k: int, coarse: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    indices, distances = find_approximate_neighbors(
        normalize_rows(points), normalize_rows(fitted), min(k, len(fitted) - 1), coarse=coarse
    )
    return indices, distances**2 / 2


def _compute_memberships(distances: np.ndarray) -> np.ndarray:
    """Return UMAP's edge weights, which decay from 1 at the nearest neighbor and sum to log2(k)."""
    excess = distances - distances[:, :1]
    low, high = np.zeros_like(excess[:, :1]), excess[:, -1:] + 1e-12
    for _ in range(_BISECTION_STEPS):
        bandwidth = (low + high) / 2
        weights = np.exp(-excess / bandwidth)
        is_too_wide = weights.sum(axis=1, keepdims=True) > np.log2(excess.shape[1])
        low, high = np.where(is_too_wide, low, bandwidth), np.where(is_too_wide, bandwidth, high)
    return weights
