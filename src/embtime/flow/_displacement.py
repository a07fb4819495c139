"""The part of a step's costs that depends on where its source and target cells lie."""

from typing import Any

import numpy as np
from scipy import sparse

from embtime._numerics.jit import compile_kernel
from embtime._numerics.normalization import equalize_radii
from embtime._numerics.statistics import divide_safely
from embtime.errors import InputError

# All empirical, on the real courses and the tuning simulations.
DISPLACEMENT_SCALE = 150.0  # the cost is this times log(1 + weight · d²), which has heavy tails
# The weight is a scale over (1 + mean d²)², in squared spacings. The scale is:
_GROWTH_WEIGHT, _DIFFERENTIATION_WEIGHT = 3.5, 0.5  # at differentiation scores of 0 and 1
# At a score of 0; both fall to zero at a score of 1.
_RADIAL_EXPONENT = 0.9
_CENTERING = 0.75  # the fraction of a group's mean that is subtracted; the rest may be capture bias
# A step becomes fully stationary over either range.
_OVERLAP_RANGE = (0.5, 0.7)  # the fraction of its two groups in common metacells
_VARIANCE_RATIO_RANGE = (0.15, 0.3)  # its sources' variance over its targets'; downward
# The fraction of the weight that it then loses. With none left, the random walk mixes the lineages
# of shallow cells.
_STATIONARY_REDUCTION = 0.85


def normalize_coordinates(
    coordinates: np.ndarray, fractions: np.ndarray, differentiation: float
) -> np.ndarray:
    """Return node coordinates in which lineages that persist are compared by their direction."""
    persistence, normalized = 1 - differentiation, coordinates.copy()
    for group, weights in enumerate(fractions.T):
        offsets = coordinates[:, group] - persistence * _CENTERING * weights @ coordinates[:, group]
        normalized[:, group] = equalize_radii(offsets, persistence * _RADIAL_EXPONENT, weights)
    return normalized


def compute_displacement_weights(
    coordinates: np.ndarray,
    fractions: np.ndarray,
    differentiation: float,
    stationarity: np.ndarray | float,
) -> np.ndarray:
    """Return each step's weight of the squared distance d² between a source and a target.

    Where lineages persist and lie close together, a cell's descendants are its nearest neighbors.
    Where they differentiate or lie far apart, paths are long and curved, and the Markov costs are
    the better guide. So the weight falls with `differentiation` and with the step's mean d², and
    also with its `stationarity`.
    """
    scale = _GROWTH_WEIGHT * (_DIFFERENTIATION_WEIGHT / _GROWTH_WEIGHT) ** differentiation
    means = np.einsum("it,itd->td", fractions, coordinates)
    squared_norms = np.einsum("it,itd,itd->t", fractions, coordinates, coordinates)
    mean_squared = squared_norms[:-1] + squared_norms[1:] - 2 * (means[:-1] * means[1:]).sum(axis=1)
    return scale * (1 - _STATIONARY_REDUCTION * stationarity) / (1 + mean_squared) ** 2


def estimate_stationarity(centroids: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Score each step from 0 to 1 by how little a cell's nearest match says about its descendants.

    Two samples of the same states cannot show whether cells persist or turn over, and differences
    within one homogeneous population do not select among its diverse descendants.
    """
    overlaps = np.minimum(fractions[:, :-1], fractions[:, 1:]).sum(axis=0)
    points = np.asarray(centroids, float)
    variances = (fractions.T @ points**2 - (fractions.T @ points) ** 2).sum(axis=1)
    ratios = divide_safely(variances[:-1], variances[1:], 1.0)
    return np.maximum(
        np.interp(overlaps, _OVERLAP_RANGE, (0, 1)),
        np.interp(ratios, _VARIANCE_RATIO_RANGE, (1, 0)),
    )


def validate_coordinates(coordinates: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return the nodes' coordinates as a read-only array."""
    array = np.array(coordinates, np.float32, order="C")
    if array.shape[:-1] != shape or not np.isfinite(array).all():
        raise InputError(
            f"`coordinates` has shape {array.shape}, and `mass` has {shape}. Pass finite "
            "metacells × groups × dimensions, or None."
        )
    array.flags.writeable = False
    return array


def add_displacement_costs(
    cost: sparse.csr_array,
    coordinates: np.ndarray,
    weight: float,
    scale: float,
    is_open: np.ndarray,
) -> sparse.csr_array:
    """Return one step's costs; `coordinates` and `is_open` cover its two groups."""
    sources, targets = (np.array(coordinates[:, side], order="C") for side in (0, 1))
    source_mask, target_mask = np.array(is_open.T, order="C")
    values = cost.data.copy()
    indptr, indices = cost.indptr.astype(np.int64), cost.indices.astype(np.int32, copy=False)
    nodes = (sources, targets, source_mask, target_mask)
    _add_log_distances(indptr, indices, *nodes, weight, scale, values)
    return sparse.csr_array((values, cost.indices, cost.indptr), cost.shape)


@compile_kernel
def _add_log_distances(
    indptr: np.ndarray,
    indices: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    source_mask: np.ndarray,
    target_mask: np.ndarray,
    weight: float,
    scale: float,
    values: np.ndarray,
) -> None:
    for row in range(len(sources)):
        if source_mask[row]:
            for entry in range(indptr[row], indptr[row + 1]):
                column, squared = indices[entry], 0.0
                if target_mask[column]:
                    for axis in range(sources.shape[1]):
                        squared += (sources[row, axis] - targets[column, axis]) ** 2
                    values[entry] += scale * np.log1p(weight * squared)
