"""The solvers that call libraries: OR-Tools' min-cost flow, and SciPy's HiGHS."""

from typing import Any

import numpy as np
from scipy import sparse

from embtime._numerics.statistics import build_indicator
from embtime.errors import SolverError
from embtime.flow._problem import FlowProblem, FlowSolution
from embtime.flow._solvers.entropic import spread_flows
from embtime.flow._solvers.feasibility import (
    check_cost_range,
    check_no_gains,
    explain_infeasibility,
)
from embtime.flow._solvers.network import MASS_UNITS, SINK, SOURCE, FlowNetwork, build_network

_COST_RESOLUTION = 1e6  # integer steps in the median cost
_HIGHS_INFEASIBLE = 2
_MASS_SCALE = 1e3  # HiGHS's tolerances are absolute, and fractions are small


def ortools(problem: FlowProblem) -> FlowSolution:
    """Solve a problem without gains exactly, as a min-cost flow."""
    check_no_gains(problem)
    network = build_network(problem)
    cost = _round_costs(network)
    for capacity in network.round_capacities():
        if (arc_flows := _run_ortools(network.tail, network.head, capacity, cost)) is not None:
            return spread_flows(
                problem, network.read_solution(arc_flows * problem.total / MASS_UNITS, "optimal")
            )
    raise explain_infeasibility(problem)


def _round_costs(network: FlowNetwork) -> np.ndarray:
    magnitudes = np.abs(network.cost[network.cost != 0])
    if not len(magnitudes):
        return np.zeros(len(network.cost), np.int64)
    # OR-Tools multiplies costs by the number of vertices, and sums them along paths.
    max_scale = (
        2.0**58 / (network.vertex_count * (2 * network.problem.n_steps + 4)) / magnitudes.max()
    )
    transition_costs = np.concatenate(network.split_by_step(network.cost)[1:])
    median_cost = min(np.median(magnitudes), np.abs(transition_costs).mean() or np.inf)
    if max_scale >= 1 and (network.cost == np.rint(network.cost)).all():
        return network.cost.astype(np.int64)
    check_cost_range(median_cost, magnitudes.max(), max_scale)
    return np.rint(network.cost * min(max_scale, _COST_RESOLUTION / median_cost)).astype(np.int64)


def _run_ortools(
    tail: np.ndarray, head: np.ndarray, capacity: np.ndarray, cost: np.ndarray
) -> np.ndarray | None:
    solver = _import_min_cost_flow().SimpleMinCostFlow()
    arcs = solver.add_arcs_with_capacity_and_unit_cost(tail, head, capacity, cost)
    solver.set_node_supply(SOURCE, MASS_UNITS)
    solver.set_node_supply(SINK, -MASS_UNITS)
    status = solver.solve()
    if status == solver.INFEASIBLE:
        return None
    if status != solver.OPTIMAL:  # reading flows now would crash the process
        raise SolverError(f'OR-Tools stopped with {status.name}. Try `solver="highs"`.')
    return solver.flows(arcs)


def _import_min_cost_flow() -> Any:
    try:
        from ortools.graph.python import min_cost_flow
    except ImportError as error:
        raise SolverError(
            f"OR-Tools does not load ({error}). It clashes with highspy 1.15: install another "
            'version of highspy, or use `solver="highs"`.'
        ) from error
    return min_cost_flow


def highs(problem: FlowProblem) -> FlowSolution:
    """Solve any problem, with gains or without, as a linear program."""
    from scipy.optimize import linprog

    network = build_network(problem)
    unit = problem.total / _MASS_SCALE
    (arcs, nodes), group_count = network.arc_ranges["nodes"], problem.n_steps + 1
    incidence = (
        build_indicator(network.tail, network.vertex_count)
        - build_indicator(network.head, network.vertex_count) * network.gain
    )
    supply = np.where(np.arange(network.vertex_count) == SOURCE, _MASS_SCALE, 0)
    is_constrained = np.arange(network.vertex_count) != SINK

    group = np.full(len(network.cost), -1)
    group[arcs] = nodes[1]
    min_total = 0 if problem.gain is None else min(problem.least_total, problem.total)
    result = linprog(
        network.cost,
        A_eq=sparse.csr_array(incidence)[is_constrained],
        b_eq=supply[is_constrained],
        A_ub=-build_indicator(group, group_count),
        b_ub=np.full(group_count, -min_total / unit),
        bounds=np.column_stack([np.zeros(len(network.cost)), network.capacity / unit]),
        method="highs-ds",
    )
    if result.status == _HIGHS_INFEASIBLE:
        raise explain_infeasibility(problem)
    if not result.success:
        raise SolverError(f"HiGHS failed: {result.message} Check the costs and the penalty.")
    arc_flows = np.where(result.x > 1e-11, result.x, 0) * unit
    return spread_flows(problem, network.read_solution(arc_flows, "optimal"))
