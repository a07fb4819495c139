"""The default costs: log odds of a random walk on the graph that is directed by time."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra, laplacian
from scipy.sparse.linalg import cg

from embtime._atlas.settings import ManifoldSettings
from embtime._numerics.kernels import build_smoothing_kernel
from embtime._numerics.statistics import divide_safely, normalize_sum
from embtime.manifold._geometry import NodeGeometry
from embtime.manifold._markov import compute_transition_costs, uniformize_rates

# All empirical, on one amphioxus sample and the tuning simulations.
_LENGTH_EXPONENT = 7  # a rate is 1 / (_RATE_OFFSET + relative length ** _LENGTH_EXPONENT)
_RATE_OFFSET = 0.5
_MAX_RELATIVE_LENGTH = 3.5  # longer edges span gaps in the sampling, and remain passable
_LOCAL_SCALE_EXPONENT = 0.25  # of the mean edge length at each end, by which a length is divided
_BACKWARD_PENALTY = 30.0  # log rate, per typical standard deviation of a state's times
_AGE_BANDWIDTH = 0.7  # squared spacings
_AGE_SMOOTHING = 0.375  # weight of an edge, over the variance of true age differences
_MIN_AGE_VARIANCE = 0.05  # squared groups within a state; also of true differences, over noise
_DURATION_FACTOR = 2.0  # the walk's duration, over that in which it advances by a mean step
_MAX_ADVANCE_FRACTION = 0.9  # of the farthest that the walk advances; longer only blurs the costs
_MIN_JUMP_COUNT, _MAX_JUMP_COUNT = 3.0, 250
_MAX_LOG_ODDS = 18.0  # against the most probable target
_MAX_TARGET_COUNT = 400  # per source
_PACE_COST_SCALE, _PACE_WEIGHT = 24.0, 0.2  # the cost is scale · log(1 + weight · deviation²)
_PACE_STD_EXPONENT = 0.7  # a deviation is divided by this power of the states' age spread

_MIN_RATE = 1e-200  # keeps every edge stored
_CHI_SQUARED_MEDIAN = 0.455  # with one degree of freedom
_ROUNDING_VARIANCE = 1 / 12  # of a time that is rounded to its group
_MAX_COST = 1 + _MAX_LOG_ODDS


def compute_timed_costs(
    lengths: sparse.csr_array, geometry: NodeGeometry, settings: ManifoldSettings
) -> sparse.csr_array:
    """Return 1 + log(max_k P[i, k] / P[i, j]) for a walk P that advances with the embryos.

    Rates fall with an edge's length, and steeply where it leads to an earlier state. Transitions
    that gain much more or much less age than the embryos do in a step cost extra.
    """
    edges = lengths.tocoo()
    relative_lengths = np.minimum(_compute_relative_lengths(edges), _MAX_RELATIVE_LENGTH)
    ages, age_std = _estimate_ages(edges, relative_lengths, geometry)
    reversals = np.maximum(ages[edges.row] - ages[edges.col], 0) / age_std
    rates = np.exp(-_BACKWARD_PENALTY * reversals) / (
        _RATE_OFFSET + relative_lengths**_LENGTH_EXPONENT
    )
    rates = sparse.csr_array((np.maximum(rates, _MIN_RATE), edges.coords), edges.shape)
    duration = _compute_step_duration(rates, geometry.fractions, ages)
    duration *= _DURATION_FACTOR * settings.diffusion_time
    costs = compute_transition_costs(rates, duration, _convert_to_log_odds)
    costs = _connect_isolated_nodes(costs, lengths, geometry.cell_counts > 0)
    return _add_pace_costs(costs, geometry.fractions, ages, age_std)


def _add_pace_costs(
    costs: sparse.csr_array, fractions: np.ndarray, ages: np.ndarray, age_std: float
) -> sparse.csr_array:
    """Add a cost that is convex in a transition's gain of age, near the mean gain of a step.

    Log odds add up along a path, so they cannot distinguish two cells that each advance by one
    state from one cell that overtakes a resting one. A convex cost preserves the cells' order.
    """
    arcs = costs.tocoo()
    mean_gain = (fractions[:, -1] - fractions[:, 0]) @ ages / (fractions.shape[1] - 1)
    deviations = (ages[arcs.col] - ages[arcs.row] - mean_gain) / age_std**_PACE_STD_EXPONENT
    arcs.data = arcs.data + _PACE_COST_SCALE * np.log1p(_PACE_WEIGHT * deviations**2)
    return arcs.tocsr()


def _compute_relative_lengths(edges: sparse.coo_array) -> np.ndarray:
    """Return lengths over the median, partly corrected for the local density of metacells."""
    if not edges.nnz:
        return edges.data
    degrees = np.bincount(edges.row)
    scales = divide_safely(np.bincount(edges.row, edges.data), degrees)
    scales /= np.median(scales[degrees > 0])
    correction = (scales[edges.row] * scales[edges.col]) ** _LOCAL_SCALE_EXPONENT
    return edges.data / np.median(edges.data) / correction


def _estimate_ages(
    edges: sparse.coo_array, relative_lengths: np.ndarray, geometry: NodeGeometry
) -> tuple[np.ndarray, float]:
    """Return each state's mean group index, and the typical standard deviation around it.

    A state is a metacell with those that coincide with it once the shared shift is removed. Ages
    are shrunk along the edges as far as their differences are sampling noise, which would
    otherwise act as barriers within a uniform population.
    """
    kernel = build_smoothing_kernel(geometry.centroids, _AGE_BANDWIDTH)
    distributions = normalize_sum(kernel @ geometry.fractions)
    groups = np.arange(distributions.shape[1])
    ages = distributions @ groups
    variances = np.maximum(distributions @ groups**2 - ages**2, 0)
    age_std = float(np.median(np.sqrt(variances + _ROUNDING_VARIANCE)))
    if not edges.nnz:
        return ages, age_std
    precisions = np.maximum(geometry.cell_counts.sum(axis=1), 1) / (variances + _MIN_AGE_VARIANCE)
    noise = 1 / precisions[edges.row] + 1 / precisions[edges.col]
    excess = np.median((ages[edges.row] - ages[edges.col]) ** 2 / noise) / _CHI_SQUARED_MEDIAN - 1
    signal = max(excess, _MIN_AGE_VARIANCE) * np.median(noise)
    weights = _AGE_SMOOTHING / signal / (_RATE_OFFSET + relative_lengths**2)
    system = laplacian(sparse.csr_array((weights, edges.coords), edges.shape))
    system = (system + sparse.diags_array(precisions)).tocsr()
    preconditioner = sparse.diags_array(1 / system.diagonal())
    return cg(system, precisions * ages, ages, rtol=1e-10, M=preconditioner)[0], age_std


def _compute_step_duration(
    rates: sparse.csr_array, fractions: np.ndarray, ages: np.ndarray
) -> float:
    """Return the time in which the walk's mean age rises by that of a mean step."""
    jump_matrix, jump_rate = uniformize_rates(rates)
    source_mass, expected_ages, advances = fractions[:, :-1].sum(axis=1), ages, [0.0]
    for _ in range(_MAX_JUMP_COUNT):
        expected_ages = jump_matrix @ expected_ages
        advances.append(source_mass @ (expected_ages - ages))
    advance = min(
        (fractions[:, -1] - fractions[:, 0]) @ ages, _MAX_ADVANCE_FRACTION * max(advances)
    )
    jump_count = np.interp(advance, np.maximum.accumulate(advances), np.arange(len(advances)))
    return max(float(jump_count) if advance > 0 else 0, _MIN_JUMP_COUNT) / jump_rate


def _convert_to_log_odds(probabilities: np.ndarray) -> np.ndarray:
    log_odds = np.log(probabilities.max(axis=1, keepdims=True)) - np.log(probabilities + 1e-300)
    max_log_odds = np.full((len(log_odds), 1), _MAX_LOG_ODDS)
    if log_odds.shape[1] > _MAX_TARGET_COUNT:
        cutoffs = np.partition(log_odds, _MAX_TARGET_COUNT)[:, [_MAX_TARGET_COUNT]]
        max_log_odds = np.minimum(max_log_odds, cutoffs)
    return np.where(log_odds <= max_log_odds, 1 + log_odds, 0)


def _connect_isolated_nodes(
    costs: sparse.csr_array, lengths: sparse.csr_array, is_occupied: np.ndarray
) -> sparse.csr_array:
    """Allow every metacell to persist, and each node to reach the adjacent groups, at a cost."""
    costs = costs.maximum(sparse.diags_array((costs.diagonal() == 0) * _MAX_COST))
    for step in range(is_occupied.shape[1] - 1):
        for group, adjacent in ((step, step + 1), (step + 1, step)):
            directed = costs if group < adjacent else costs.T
            is_isolated = is_occupied[:, group] & (directed @ is_occupied[:, adjacent] == 0)
            if is_isolated.any():
                indices = np.flatnonzero(is_occupied[:, adjacent])
                *_, nearest = dijkstra(
                    lengths, indices=indices, min_only=True, return_predecessors=True
                )
                rows = np.flatnonzero(is_isolated & (nearest >= 0))
                entries = (np.full(len(rows), _MAX_COST), (rows, nearest[rows]))
                arcs = sparse.csr_array(entries, costs.shape)
                costs = costs + (arcs if group < adjacent else arcs.T)
    return sparse.csr_array(costs)
