"""Growth and capture bias, estimated from the data and divided out of the observed fractions."""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from embtime._numerics.statistics import build_indicator, divide_safely, normalize_sum
from embtime.flow._displacement import (
    add_displacement_costs,
    compute_displacement_weights,
    normalize_coordinates,
)
from embtime.flow._problem import FlowProblem, replace_masses
from embtime.flow._relaxation import (
    RelaxedStep,
    compute_mass_factors,
    compute_minima,
    compute_rewards,
    solve_relaxed_steps,
)
from embtime.flow._turnover import Turnover

_UNSAMPLED_SCALE = 1e-6  # of a node without cells, so that stored flows still pass through it

# All empirical, on one amphioxus sample and the tuning simulations.
MIN_GROWTH_PENALTY, _MAX_GROWTH_PENALTY = 0.2, 500.0  # cost per unit of log growth
_MAX_VANISHING_GROWTH = -1.0  # a node has no sampled descendants if its apparent growth is less ...
# ... and its cheapest arc costs more than this, at differentiation scores of 0 and 1, ...
_MAX_CONTINUATION_COSTS = (35.0, 8.0)
_TYPICAL_COST_FACTOR = 2.0  # ... plus this multiple of its target's cheapest, or the mean one's
_MIN_MISSING_FRACTION = 0.02  # of a group; fewer such nodes are sampling noise


def label_tissues(cost: sparse.csr_array) -> np.ndarray:
    """Label the sets of metacells between which no transition is allowed."""
    return np.asarray(connected_components(cost, directed=False)[1])


def hold_tissues_constant(
    observed: np.ndarray, tissue: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return masses in which each tissue has a constant fraction, and observed over those.

    Where a tissue was not sampled it keeps the composition of its nearest sampled group, with a
    scale of zero before its first appearance.
    """
    totals = build_indicator(tissue, tissue.max() + 1) @ observed
    is_sampled, groups = totals > 0, np.arange(observed.shape[1])
    level = normalize_sum(divide_safely(totals.sum(axis=1), is_sampled.sum(axis=1)))
    latest = np.maximum.accumulate(np.where(is_sampled, groups, -1), axis=1)
    nearest = np.where(latest >= 0, latest, is_sampled.argmax(axis=1)[:, None])
    composition = np.take_along_axis(divide_safely(observed, totals[tissue]), nearest[tissue], 1)
    scale = divide_safely(totals, level[:, None])
    scale = np.where(is_sampled, scale, _UNSAMPLED_SCALE * (latest >= 0))
    return composition * level[tissue, None], scale[tissue]


def label_late_tissues(
    graph: sparse.csr_array, observed: np.ndarray, is_late: np.ndarray
) -> np.ndarray:
    """Label each component that is mostly of late types from 1, and all others together as 0."""
    component = connected_components(graph, directed=False)[1]
    mass = observed.sum(axis=1)
    is_late_component = np.bincount(component, mass * is_late) > np.bincount(component, mass) / 2
    return (np.cumsum(is_late_component) * is_late_component)[component]


def remove_growth(
    problem: FlowProblem, tissue: np.ndarray, turnover: Turnover, threshold: float
) -> FlowProblem:
    """Divide growth and capture bias out of the observed masses; set `scale` and `rewards`."""
    problem, steps = relax_problem(problem, tissue, turnover, threshold)
    factors, indicator = compute_mass_factors(steps), build_indicator(tissue, tissue.max() + 1)
    totals = indicator @ problem.mass
    factors *= divide_safely(totals, indicator @ (problem.mass * factors), 1.0)[tissue]
    return replace_masses(
        problem,
        mass=problem.mass * factors,
        scale=problem.scale / factors,
        rewards=compute_rewards(steps),
    )


def relax_problem(
    problem: FlowProblem, tissue: np.ndarray, turnover: Turnover, threshold: float
) -> tuple[FlowProblem, list[RelaxedStep]]:
    """Return the problem with each tissue's total held constant, and its unbalanced steps.

    Within a tissue, growth is cheap or expensive as its turnover is below or above `threshold`.
    """
    mass, scale = hold_tissues_constant(problem.mass, tissue)
    is_vanishing = turnover.log_growth < _MAX_VANISHING_GROWTH
    scores, coordinates = turnover.score_differentiation(threshold), problem.coordinates
    differentiation = mass.mean(axis=1) @ scores[tissue]
    mass, scale = _impute_missing_lineages(
        problem, mass, scale, tissue, is_vanishing, differentiation
    )
    if coordinates is not None:  # after the imputation, or a missing lineage would move the center
        coordinates = normalize_coordinates(coordinates, mass, differentiation)
    problem = replace(problem, mass=mass, scale=scale, coordinates=coordinates)
    penalties = MIN_GROWTH_PENALTY * (_MAX_GROWTH_PENALTY / MIN_GROWTH_PENALTY) ** scores
    return problem, solve_relaxed_steps(problem, tissue, penalties)


def _impute_missing_lineages(
    problem: FlowProblem,
    mass: np.ndarray,
    scale: np.ndarray,
    tissue: np.ndarray,
    is_vanishing: np.ndarray,
    differentiation: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Let a lineage that the next sample lacks persist unobserved, instead of becoming another."""
    mass, scale, indicator = mass.copy(), scale.copy(), build_indicator(tissue, tissue.max() + 1)
    for step in range(problem.n_steps):
        is_open, target_mass = mass[:, step : step + 2] > 0, mass[:, step + 1]
        is_unsampled = problem.mass[:, step] == 0
        is_missing = is_open[:, 0] & ~is_open[:, 1] & (is_vanishing[:, step] | is_unsampled)
        if mass[is_missing, step].sum() > _MIN_MISSING_FRACTION:
            excess = _compute_excess_costs(problem, step, mass[:, step : step + 2], differentiation)
            is_missing &= excess > np.interp(differentiation, (0, 1), _MAX_CONTINUATION_COSTS)
        if mass[is_missing, step].sum() > _MIN_MISSING_FRACTION:
            totals, missing = indicator @ target_mass, indicator @ (mass[:, step] * is_missing)
            factors = divide_safely(totals, totals + missing, 1.0)[tissue]
            target_mass[is_missing] = mass[is_missing, step]
            target_mass *= factors
            scale[:, step + 1] = np.where(
                is_missing, _UNSAMPLED_SCALE, scale[:, step + 1] / factors
            )
    return mass, scale


def _compute_excess_costs(
    problem: FlowProblem, step: int, mass: np.ndarray, differentiation: float
) -> np.ndarray:
    """Return each source's cheapest arc's cost, less a multiple of its target's cheapest.

    A lineage that has only moved far has targets that no other source explains better.
    """
    cost, is_open = problem.cost, mass > 0
    if problem.coordinates is not None:
        points = problem.coordinates[:, step : step + 2]
        weight = compute_displacement_weights(points, normalize_sum(mass, axis=0), 0.0, 0.0)[0]
        # Both groups are normalized as if every source had persisted.
        points = normalize_coordinates(points, mass[:, [0, 0]], differentiation)
        cost = add_displacement_costs(cost, points, weight, problem.displacement_scale, is_open)
    arcs = cost.tocoo()
    is_used = is_open[arcs.row, 0] & is_open[arcs.col, 1]
    row, column, values = arcs.row[is_used], arcs.col[is_used], arcs.data[is_used]
    target_costs = compute_minima(column, values, len(mass))
    has_source = np.isfinite(target_costs)
    typical_cost = normalize_sum(mass[has_source, 1]) @ target_costs[has_source]
    allowances = _TYPICAL_COST_FACTOR * np.maximum(target_costs[column], typical_cost)
    return compute_minima(row, values - allowances, len(mass))
