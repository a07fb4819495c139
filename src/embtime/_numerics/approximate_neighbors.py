"""Approximate k-nearest-neighbor search with an inverted file (IVF) index."""

import numpy as np

from embtime._numerics.clusters import cluster_kmeans, compute_centroids
from embtime._numerics.neighbors import find_neighbors
from embtime._numerics.parallel import run_tasks

# All values are empirical, chosen for a recall above 99% that includes rare states.
_MAX_EXACT_SIZE = 25_000  # reference points up to which exact search is no slower
_CANDIDATE_COUNT = 12_000  # reference points that each query is compared with
_POINTS_PER_CLUSTER = 400
_PROBE_COUNT = 16  # nearest clusters for which each query votes
_MIN_PROBE_COUNT = 2  # nearest clusters that are searched for each query in any case
_KMEANS_ROUNDS = 3
# A coarse search has fewer candidates, and fits its clusters to every eighth reference point.
_COARSE_CANDIDATE_COUNT, _COARSE_STRIDE = 3000, 8
# The farthest 1/50 of the points get 1/5 as many clusters again.
_OUTLYING_POINT_DIVISOR, _OUTLYING_CLUSTER_DIVISOR = 50, 5


def find_approximate_neighbors(
    query: np.ndarray, reference: np.ndarray, k: int, *, coarse: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Find neighbors as `find_neighbors` does, in float32, and approximately in large sets.

    The reference is clustered by k-means. The query rows of one cluster are compared with the
    clusters that are nearest to them, which always include that one. A `coarse` search is
    about three times faster, and returns slightly farther neighbors; it suits smooth averages.
    """
    query, reference = np.asarray(query, np.float32), np.asarray(reference, np.float32)
    if len(reference) <= _MAX_EXACT_SIZE or len(query) <= _CANDIDATE_COUNT // 2:
        return find_neighbors(query, reference, k)
    candidate_count = _COARSE_CANDIDATE_COUNT if coarse else _CANDIDATE_COUNT
    stride = _COARSE_STRIDE if coarse else 1
    centers = _fit_centers(reference[::stride], len(reference) // _POINTS_PER_CLUSTER)
    members = _list_members(find_neighbors(reference, centers, 1)[0][:, 0], len(centers))
    sizes = np.array([len(cluster_members) for cluster_members in members])
    probe_indices = find_neighbors(query, centers, _PROBE_COUNT)[0]
    indices, distances = np.empty((len(query), k), np.int32), np.empty((len(query), k), np.float32)

    def search_rows(rows: np.ndarray) -> None:
        weights = np.tile(1 / np.arange(1, probe_indices.shape[1] + 1), len(rows))
        cluster_scores = np.bincount(probe_indices[rows].ravel(), weights, len(centers))
        # Rank every query's _MIN_PROBE_COUNT nearest clusters first, for recall in rare states.
        cluster_scores[probe_indices[rows, :_MIN_PROBE_COUNT]] += cluster_scores.sum()
        centroid_distances = ((centers - query[rows].mean(axis=0)) ** 2).sum(axis=1)
        order = np.lexsort((centroid_distances, -cluster_scores))
        cluster_count = np.searchsorted(sizes[order].cumsum(), max(candidate_count, k)) + 1
        candidates = np.sort(np.concatenate([members[i] for i in order[:cluster_count]]))
        candidate_indices, distances[rows] = find_neighbors(query[rows], reference[candidates], k)
        indices[rows] = candidates[candidate_indices]

    tasks = [rows for rows in _list_members(probe_indices[:, 0], len(centers)) if len(rows)]
    list(run_tasks(search_rows, tasks, label="Finding neighbors"))
    return indices, distances


def _fit_centers(points: np.ndarray, cluster_count: int) -> np.ndarray:
    """Fit k-means centers, then more among the farthest points, so that no rare state is split."""
    rng = np.random.default_rng(0)

    def fit_kmeans(subset: np.ndarray, k: int) -> np.ndarray:
        labels = cluster_kmeans(subset, k, rng, n_rounds=_KMEANS_ROUNDS)
        return compute_centroids(subset, labels, labels.max() + 1)

    centers = fit_kmeans(points, cluster_count)
    order = np.argsort(find_neighbors(points, centers, 1)[1][:, 0])
    outlying = points[order[-len(points) // _OUTLYING_POINT_DIVISOR :]]
    return np.vstack([centers, fit_kmeans(outlying, cluster_count // _OUTLYING_CLUSTER_DIVISOR)])


def _list_members(labels: np.ndarray, group_count: int) -> list[np.ndarray]:
    ends = np.bincount(labels, minlength=group_count).cumsum()
    return np.split(np.argsort(labels, kind="stable"), ends[:-1])
