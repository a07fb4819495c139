"""Coordinates of the (metacell, time group) nodes, without the shift that all lineages share."""

from dataclasses import dataclass

import numpy as np

from embtime._atlas.metacells import Metacells
from embtime._atlas.times import TimeAssignment, count_node_cells
from embtime._data.annotations import get_codes
from embtime._numerics.neighbors import find_neighbors
from embtime._numerics.statistics import build_indicator, divide_safely, normalize_sum

# All empirical, on one amphioxus sample and the tuning simulations.
_PRIOR_CELL_COUNT = 2.0  # pseudo-cells that shrink a node toward its metacell
_SPACING_RANK = 4  # the neighbor whose median distance is the unit of length
_REGISTRATION_ITERATIONS = 8
_MAX_REGISTERED_NODES = 500  # per group; the largest nodes determine a translation well enough
_MIN_RESIDUAL = 0.15  # squared spacings; bounds the weight of a pair that coincides


@dataclass(frozen=True, eq=False)
class NodeGeometry:
    """The metacells in each time group, in units of the typical spacing between metacells."""

    #: Metacells × groups.
    cell_counts: np.ndarray
    #: Metacells × groups × dimensions. A node without cells has its metacell's centroid.
    coordinates: np.ndarray
    #: Metacells × dimensions.
    centroids: np.ndarray
    #: The unit of `coordinates` and `centroids`, as a distance in the embedding.
    spacing: float

    @property
    def fractions(self) -> np.ndarray:
        """Metacells × groups: the observed fraction of each group's cells."""
        return normalize_sum(self.cell_counts, axis=0)


def compute_node_geometry(metacells: Metacells, times: TimeAssignment) -> NodeGeometry:
    """Return the centroid of each node, after subtracting each group's shared expression shift."""
    cell_counts, table = count_node_cells(metacells, times), metacells.pools.table
    metacell, group = get_codes(table["metacell"]), times.get_groups(table)
    node = np.where((metacell >= 0) & (group >= 0), metacell * times.group_count + group, -1)
    weights = build_indicator(node, cell_counts.size) * table["n_cells"].to_numpy(float)
    sums = (weights.tocsr() @ metacells.pool_centroids).reshape(*cell_counts.shape, -1)
    return build_geometry(cell_counts, sums, np.asarray(metacells.centroids, float))


def build_geometry(
    cell_counts: np.ndarray, coordinate_sums: np.ndarray, centroids: np.ndarray
) -> NodeGeometry:
    """Return the geometry of nodes with these numbers of cells and summed cell coordinates."""
    counts, min_residual = cell_counts[..., None], _MIN_RESIDUAL * compute_spacing(centroids) ** 2
    means = divide_safely(coordinate_sums, counts)
    shifts = np.zeros(means.shape[1:])
    for step in range(len(shifts) - 1):
        pair = slice(step, step + 2)
        shifts[step + 1] = shifts[step] + _register_groups(
            means[:, pair], cell_counts[:, pair], min_residual
        )
    centroids = centroids - normalize_sum(cell_counts) @ shifts
    coordinates = (coordinate_sums - counts * shifts + _PRIOR_CELL_COUNT * centroids[:, None]) / (
        counts + _PRIOR_CELL_COUNT
    )
    spacing = compute_spacing(centroids)
    return NodeGeometry(
        cell_counts, (coordinates / spacing).astype(np.float32), centroids / spacing, spacing
    )


def compute_spacing(points: np.ndarray) -> float:
    """Return the median distance from a point to a near neighbor, or 1 if the points coincide."""
    rank = min(_SPACING_RANK, len(points) // 8 + 1)
    return float(np.median(find_neighbors(points, points, rank + 1)[1][:, -1])) or 1.0


def _register_groups(means: np.ndarray, cell_counts: np.ndarray, min_residual: float) -> np.ndarray:
    """Return the translation from the first of two groups to the second.

    This is iterative closest point matching with a geometric median. Unlike a difference of means,
    it is zero where states keep their expression and only their proportions change.
    """
    points, weights = [], []
    for side, counts in enumerate(cell_counts.T):
        largest = np.argsort(-counts, kind="stable")[:_MAX_REGISTERED_NODES]
        largest = largest[counts[largest] > 0]
        points.append(means[largest, side])
        weights.append(normalize_sum(counts[largest]))
    sources, targets = points
    shift = weights[1] @ targets - weights[0] @ sources
    # Half of each squared distance, less the terms that are constant in a search; the shift adds
    # only a term per point.
    products, weight = sources @ targets.T, np.concatenate(weights)
    to_targets = (targets**2).sum(axis=1) / 2 - products
    to_sources = np.ascontiguousarray((sources**2).sum(axis=1) / 2 - products.T)
    for _ in range(_REGISTRATION_ITERATIONS):
        nearest_target = (to_targets - targets @ shift).argmin(axis=1)
        nearest_source = (to_sources + sources @ shift).argmin(axis=1)
        displacements = np.vstack(
            [targets[nearest_target] - sources, targets - sources[nearest_source]]
        )
        errors = displacements - shift
        residuals = np.sqrt(np.einsum("ij,ij->i", errors, errors) + min_residual)
        shift = normalize_sum(weight / residuals) @ displacements
    return shift
