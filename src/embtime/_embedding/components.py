"""Principal components of the feature genes, weighted so that distances reflect cell state."""

from functools import partial, reduce
from operator import iadd

import numpy as np
from scipy import sparse

from embtime._atlas.metacells import Projection
from embtime._data.counts import Counts
from embtime._data.matrices import copy_as_canonical
from embtime._numerics.clusters import cluster_kmeans
from embtime._numerics.decomposition import compute_leading_axes
from embtime._numerics.normalization import log_normalize
from embtime._numerics.random import derive_rng
from embtime._numerics.statistics import divide_safely

# All values are empirical, from the simulated tuning scenarios and amphioxus.
_MAX_SAMPLE_SIZE = 20_000  # cells from which the loadings are estimated
_MAX_TARGET_DEPTH = 20_000  # UMIs; above it, a dropout is the largest difference between cells
_MIN_COMPONENT_COUNT = 5
_GENES_PER_COMPONENT, _CELLS_PER_COMPONENT = 2, 4  # bound the number of components
_SUBSPACE_ITERATIONS = 5
_VARIANCE_OFFSET = 0.01  # keeps standardization from inflating rarely detected genes
_COMMUNALITY_RANGE = (1e-3, 0.5)  # of a gene's variance; its weight saturates outside this range
_COMMUNALITY_EXPONENT = 0.25
_MIN_RELIABILITY = 0.15  # the fraction of a component's variance that is not noise
_NOISE_EDGE_FRACTION = 0.9  # of the last computed eigenvalue: a lower bound on the noise edge

_DAMPING_SAMPLE_SIZE = 10_000  # cells
_DAMPING_ROUNDS = 3
_MIN_DAMPING_STATES, _MAX_DAMPING_STATES = 4, 12
_CELLS_PER_DIMENSION = 8  # below this, a state's covariance is mostly noise
# Directions are damped if their precision is below this quantile by more than this factor.
_DAMPING_QUANTILE, _DAMPING_MARGIN = 0.3, 1.5


def fit_components(
    counts: Counts,
    features: np.ndarray,
    n_components: int,
    seed: int,
    is_training: np.ndarray | None = None,
) -> tuple[np.ndarray, Projection]:
    """Embed cells on the principal components whose variance exceeds noise.

    Only the cells of the mask `is_training`, by default all, determine the components.
    """
    rng = derive_rng(seed, "components")
    training = counts if is_training is None else counts.subset(is_training)
    depth = choose_target_depth(training)
    sample = training.subset(rng.permutation(training.n_cells) < _MAX_SAMPLE_SIZE)
    mean, covariance = compute_covariance(sample, features, depth)
    loadings = _compute_loadings(covariance, sample.n_cells, n_components, rng).astype(np.float32)
    offset = (mean @ loadings).astype(np.float32)
    points = apply_projection(Projection(features, depth, loadings, offset), counts)
    training_points = points if is_training is None else points[is_training]
    damping = _compute_damping(training_points, rng).astype(np.float32)
    return points @ damping, Projection(features, depth, loadings @ damping, offset @ damping)


def apply_projection(projection: Projection, counts: Counts) -> np.ndarray:
    """Return the coordinates of cells, before any batch correction."""
    project = partial(_project_block, projection)
    blocks = counts.map(project, counts.totals, label="Embedding cells", copy=False)
    return np.concatenate(list(blocks))


def choose_target_depth(counts: Counts) -> float | None:
    """Return the total to which cells are scaled, or ``None`` for values on a log scale."""
    if counts.scale == "log":
        return None
    return float(np.clip(counts.effective_depth, 1, _MAX_TARGET_DEPTH))


def compute_covariance(
    counts: Counts, genes: np.ndarray, depth: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and covariance of the log-normalized `genes`."""
    shape = (len(genes) + 1, len(genes))
    moments = reduce(iadd, counts.fold(partial(_add_products, genes, depth), shape, counts.totals))
    moments /= counts.n_cells
    mean, covariance = moments[-1], moments[:-1]
    covariance -= np.outer(mean, mean)
    return mean, covariance


def normalize_genes(
    genes: np.ndarray, depth: float | None, block: sparse.csr_array, totals: np.ndarray
) -> sparse.csr_array:
    """Return `log_normalize` of some genes, with cells scaled to `depth`, in float32.

    ``depth=None`` marks values that are already on a log scale, which are only extracted.
    """
    values = copy_as_canonical(block, genes, np.float32)
    return values if depth is None else log_normalize(values, divide_safely(depth, totals))


def _project_block(
    projection: Projection, block: sparse.csr_array, totals: np.ndarray
) -> np.ndarray:
    values = normalize_genes(projection.features, projection.depth, block, totals).toarray()
    return values @ projection.loadings - projection.offset


def _add_products(
    genes: np.ndarray,
    depth: float | None,
    sums: np.ndarray,
    block: sparse.csr_array,
    totals: np.ndarray,
) -> None:
    values = normalize_genes(genes, depth, block, totals).toarray()
    sums[:-1] += values.T @ values
    sums[-1] += values.sum(axis=0, dtype=np.float64)


def _compute_loadings(
    covariance: np.ndarray, cell_count: int, max_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Standardize genes, weight them by their communality, and shrink noisy components."""
    scales = 1 / np.sqrt(np.maximum(np.diag(covariance), 0) + _VARIANCE_OFFSET)
    count = min(max_count, len(scales) // _GENES_PER_COMPONENT, cell_count // _CELLS_PER_COMPONENT)
    decompose = partial(_decompose_covariance, covariance, cell_count, max(1, count), rng)
    variances, axes, reliability = decompose(scales)
    communality = axes**2 @ (variances * reliability)
    scales = scales * np.clip(communality, *_COMMUNALITY_RANGE) ** _COMMUNALITY_EXPONENT
    _, axes, reliability = decompose(scales)
    count = max(_MIN_COMPONENT_COUNT, int((reliability > _MIN_RELIABILITY).sum()))
    weights = np.sqrt(np.maximum(reliability, _MIN_RELIABILITY))
    return (scales[:, None] * axes * weights)[:, :count]


def _decompose_covariance(
    covariance: np.ndarray,
    cell_count: int,
    count: int,
    rng: np.random.Generator,
    scales: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the leading variances and axes, and the fraction of each that is not noise."""
    scaled, gene_count = covariance.astype(np.float32), len(scales)
    scaled *= scales.astype(np.float32)
    scaled *= scales.astype(np.float32)[:, None]
    multiply = partial(np.matmul, scaled, dtype=np.float32)
    variances, axes = compute_leading_axes(multiply, gene_count, count, _SUBSPACE_ITERATIONS, rng)
    variances = np.maximum(variances.astype(float), 1e-12)
    # The Marchenko-Pastur edge is the largest variance that independent noise would produce.
    noise = max(np.trace(scaled) - variances.sum(), 0) / max(1, gene_count - count)
    edge = noise * (1 + np.sqrt(gene_count / cell_count)) ** 2
    edge = max(edge, _NOISE_EDGE_FRACTION * variances[-1])
    return variances, axes, np.maximum(1 - edge / variances, 0)


def _compute_damping(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a matrix that shrinks directions along which every state varies.

    These are cell cycle, stress, depth and litter. The harmonic mean of the states' covariances is
    large only where all of them are, so a direction that is specific to a few lineages is
    preserved. No gene has to be known by name.
    """
    identity = damping = np.eye(points.shape[1])
    min_size = _CELLS_PER_DIMENSION * points.shape[1]
    state_count = min(_MAX_DAMPING_STATES, len(points) // (2 * min_size))
    sample = points[rng.permutation(len(points))[:_DAMPING_SAMPLE_SIZE]].astype(np.float64)
    for _ in range(_DAMPING_ROUNDS if state_count >= _MIN_DAMPING_STATES else 0):
        states = cluster_kmeans(sample @ damping, state_count, rng)
        large_states = np.flatnonzero(np.bincount(states) >= min_size)
        covariances = [np.atleast_2d(np.cov(sample[states == state].T)) for state in large_states]
        ridge = 1e-6 * (np.trace(np.sum(covariances, axis=0)) + 1e-12) * identity
        precision = np.mean([np.linalg.inv(matrix + ridge) for matrix in covariances], axis=0)
        eigenvalues, axes = np.linalg.eigh(precision)
        threshold = np.quantile(eigenvalues, _DAMPING_QUANTILE) / _DAMPING_MARGIN
        damping = axes * np.minimum(1, eigenvalues / threshold) @ axes.T
    return damping
