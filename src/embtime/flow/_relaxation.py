"""Unbalanced entropic transport for each step, which the flow problem's parameters derive from."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from embtime._numerics.jit import compile_kernel
from embtime._numerics.kernels import build_smoothing_kernel
from embtime._numerics.parallel import run_tasks
from embtime._numerics.statistics import divide_safely
from embtime.flow._problem import FlowProblem
from embtime.flow._solvers.entries import get_layout

# All empirical, on the real courses and the tuning simulations.
_ENTROPY_WEIGHT = 1.0  # in units of cost
# Log growth is smoothed over one spacing with this many sources, and over more in proportion.
# Otherwise a finely divided lineage would be renewed from its most advanced nodes, and the others
# would end in its few stragglers.
_UNIT_SOURCE_COUNT = 60
_MAX_GROWTH_BANDWIDTH = 4.0  # squared spacings
_GROWTH_RANGE = (0.007, 3.0)  # per step; a lineage can shrink far more than it can outgrow others
_REWARD_FRACTION = 0.8  # of a path's predicted cost
_SINKHORN_ITERATIONS = 60
_BACKFITTING_ITERATIONS = 5

_MAX_LOG_KERNEL = 150.0  # keeps products of kernel entries and scalings within double precision


class RelaxedStep(NamedTuple):
    """A step's transport in which the sources may grow, and the targets keep their mass."""

    log_growth: np.ndarray
    #: Sources × targets.
    plan: sparse.csr_array
    #: The plan times the costs.
    plan_costs: sparse.csr_array


def solve_relaxed_steps(
    problem: FlowProblem, tissue: np.ndarray, penalties: np.ndarray
) -> list[RelaxedStep]:
    """Solve each step as entropic transport with a Kullback-Leibler penalty on the source mass."""
    costs = problem.costs

    def solve_step(step: int) -> RelaxedStep:
        supply, demand = problem.mass.T[step : step + 2]
        smoother = _build_smoother(problem, step, tissue)
        return _solve_relaxed_step(costs[step], supply, demand, smoother, tissue, penalties)

    return list(run_tasks(solve_step, range(problem.n_steps)))


def compute_minima(indices: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Return the minimum of `values` for each index below `count`, or infinity if it has none."""
    minima = np.full(count, np.inf)
    np.minimum.at(minima, indices, values)
    return minima


def _build_smoother(problem: FlowProblem, step: int, tissue: np.ndarray) -> sparse.csr_array:
    """Return a metacells × metacells Gaussian kernel between a step's sources of one tissue."""
    if problem.coordinates is None:
        return sparse.eye_array(len(tissue), format="csr")
    sources = np.flatnonzero(problem.mass[:, step])
    bandwidth = min((len(sources) / _UNIT_SOURCE_COUNT) ** 2, _MAX_GROWTH_BANDWIDTH)
    kernel = build_smoothing_kernel(problem.coordinates[sources, step], bandwidth)
    sizes, columns = np.diff(kernel.indptr), sources[kernel.indices]
    values = kernel.data * (np.repeat(tissue[sources], sizes) == tissue[columns])
    indptr = kernel.indptr[sources.searchsorted(np.arange(len(tissue) + 1))]
    return sparse.csr_array((values, columns, indptr), (len(tissue),) * 2)


def _solve_relaxed_step(
    cost: sparse.csr_array,
    supply: np.ndarray,
    demand: np.ndarray,
    smoother: sparse.csr_array,
    tissue: np.ndarray,
    penalties: np.ndarray,
) -> RelaxedStep:
    """Run the scaling algorithm of unbalanced transport, with each tissue's total held fixed."""
    is_used = np.repeat(supply > 0, np.diff(cost.indptr)) & (demand > 0).take(cost.indices)
    entries = np.flatnonzero(is_used)
    indptr, column = entries.searchsorted(cost.indptr), cost.indices.take(entries).astype(np.intp)
    row, values = np.repeat(np.arange(len(supply)), np.diff(indptr)), cost.data.take(entries)
    # Costs are relative to each source's cheapest arc, or a peripheral source would vanish.
    centered = values - compute_minima(row, values, len(supply))[row]
    centered -= compute_minima(column, centered, len(demand))[column]
    kernel = np.exp(-np.minimum(centered / _ENTROPY_WEIGHT, _MAX_LOG_KERNEL))
    plan = sparse.csr_array((kernel, column, indptr), cost.shape)
    supply = supply * (np.diff(indptr) > 0)
    exponents = (_ENTROPY_WEIGHT / (_ENTROPY_WEIGHT + penalties))[tissue]
    growth, row_scale, column_scale = scalings = np.array([np.ones(len(supply)), supply, demand])
    _run_sinkhorn(
        (*get_layout(plan), kernel),
        (*get_layout(smoother), smoother.data),
        np.array([supply, demand, divide_safely(exponents, smoother @ supply)]),
        tissue.astype(np.uint32),
        np.bincount(tissue, supply),
        scalings,
        np.zeros((3, len(supply))),
    )
    plan.data = row_scale[row] * kernel * column_scale[column]
    plan_costs = sparse.csr_array((plan.data * values, column, indptr), cost.shape)
    return RelaxedStep(np.log(growth), plan, plan_costs)


@compile_kernel
def _run_sinkhorn(
    kernel: tuple[np.ndarray, ...],
    smoother: tuple[np.ndarray, ...],
    inputs: np.ndarray,
    tissue: np.ndarray,
    totals: np.ndarray,
    scalings: np.ndarray,
    work_arrays: np.ndarray,
) -> None:
    """Update `scalings`: the growth, and the factors of the rows and the columns of `kernel`.

    Log growth is the `smoother`'s sum of supply × log row sum, times a weight per source.
    """
    supply, demand, weights = inputs[0], inputs[1], inputs[2]
    growth, row_scale, column_scale = scalings[0], scalings[1], scalings[2]
    row_sums, log_terms, grown_totals = work_arrays[0], work_arrays[1], work_arrays[2]
    indptr, columns, values = kernel
    for _ in range(_SINKHORN_ITERATIONS):
        for i in range(len(supply)):
            grown_totals[i] = 0.0
            if supply[i] > 0:
                row_sums[i] = _multiply_row(kernel, i, column_scale)
                log_terms[i] = supply[i] * np.log(row_sums[i])
        for i in range(len(supply)):
            column_scale[i] = 0.0
            if supply[i] > 0:
                growth[i] = np.exp(weights[i] * _multiply_row(smoother, i, log_terms))
                grown_totals[tissue[i]] += supply[i] * growth[i]
        for i in range(len(supply)):
            if supply[i] > 0:
                factor = growth[i] * totals[tissue[i]] / grown_totals[tissue[i]]
                growth[i] = min(max(factor, _GROWTH_RANGE[0]), _GROWTH_RANGE[1])
                row_scale[i] = scale = supply[i] * growth[i] / row_sums[i]
                for entry in range(indptr[i], indptr[i + 1]):
                    column_scale[columns[entry]] += values[entry] * scale
        for j in range(len(demand)):
            if column_scale[j] > 0:
                column_scale[j] = demand[j] / column_scale[j]


@compile_kernel
def _multiply_row(matrix: tuple[np.ndarray, ...], row: int, vector: np.ndarray) -> float:
    indptr, columns, values = matrix
    product = 0.0
    for entry in range(indptr[row], indptr[row + 1]):
        product += values[entry] * vector[columns[entry]]
    return product


def compute_mass_factors(steps: list[RelaxedStep]) -> np.ndarray:
    """Return metacells × groups factors that make the masses consistent with the steps' plans.

    Each path through the plans is weighted by the geometric mean of its abundance in all groups,
    so that no one sample's capture bias decides the proportions at a branching.
    """
    step_count = len(steps)
    forward, backward = np.ones((2, step_count + 1, len(steps[0].log_growth)))
    later_fractions = np.arange(step_count, 0, -1) / (step_count + 1)
    for step, (log_growth, plan, _) in enumerate(steps):
        weights = forward[step] * np.exp((later_fractions[step] - 1) * log_growth)
        forward[step + 1] = divide_safely(weights @ plan, plan.sum(axis=0), 1.0)
    for step, (log_growth, plan, _) in reversed(list(enumerate(steps))):
        expected = divide_safely(plan @ backward[step + 1], plan.sum(axis=1), 1.0)
        backward[step] = np.exp(later_fractions[step] * log_growth) * expected
    return (forward * backward).T


def compute_rewards(steps: list[RelaxedStep]) -> np.ndarray:
    """Return rewards for the first and last groups whose sum predicts the cost of a path.

    Without them, the solver saves cost by shrinking expensive lineages and by delaying every
    transition. A detour that only sampling noise requires carries little of a lineage's mass, so it
    stays expensive.
    """
    first, last = np.zeros((2, len(steps[0].log_growth)))
    forward = [(plan.T, costs.sum(axis=0), plan.sum(axis=0)) for _, plan, costs in steps]
    backward = [(plan, costs.sum(axis=1), plan.sum(axis=1)) for _, plan, costs in steps[::-1]]
    for _ in range(_BACKFITTING_ITERATIONS):
        last = -first
        for plan, costs, mass in forward:
            last = divide_safely(plan @ last + costs, mass)
        first = -last
        for plan, costs, mass in backward:
            first = divide_safely(plan @ first + costs, mass)
    rewards = np.zeros((len(first), len(steps) + 1))
    rewards[:, 0], rewards[:, -1] = first - first.min(), last - last.min()
    return _REWARD_FRACTION * rewards
