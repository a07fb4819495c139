"""Large problems with gains: the generalized simplex method, from the optimum without gains."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from embtime._numerics.normalization import scale_rows
from embtime._numerics.statistics import divide_safely
from embtime.flow._penalty import Penalty
from embtime.flow._problem import FlowProblem, FlowSolution, replace_masses
from embtime.flow._solvers.entries import locate_entries
from embtime.flow._solvers.generalized_simplex import GainArcs, build_basis, pivot_with_gains
from embtime.flow._solvers.network import FlowNetwork, Optimum, build_node_network
from embtime.flow._solvers.pricing import mark_cheapest_arcs

_DUAL_TOLERANCE = 1e-7  # in mean costs of a transition
_PRICE_RESOLUTION = 2.0**30  # integer steps in that cost
# These affect only the speed; empirical.
_ARC_COUNT = 6  # transitions listed in a round for each source, and for each target
_WINDOW = 0.5  # largest reduced cost of a listed transition, in mean costs


def divide_out_gains(problem: FlowProblem, solution: FlowSolution) -> FlowProblem:
    """Return a problem without gains whose optimum is near that of `problem` once they are applied.

    Each node's penalty is narrowed by the mean gain of the paths to it in `solution`.
    """
    factors, penalty = np.ones(problem.mass.shape), problem.node_penalty
    for step, flow in enumerate(solution.flows):
        arriving = (factors[:, step] * problem.gains[:, step]) @ flow
        factors[:, step + 1] = divide_safely(arriving, flow.sum(axis=0), 1.0)
    widths = penalty.widths / np.where(factors > 0, factors, 1)[..., None]
    return replace_masses(problem, penalty=Penalty(widths, penalty.slopes), gain=None)


def optimize_with_gains(problem: FlowProblem, start: Optimum) -> Optimum | None:
    """Return the optimum, from that of a similar problem without gains.

    Returns ``None`` if the problem needs a general solver: a gain is zero, a node's capacity or
    `least_total` is binding, or the pivots do not end.
    """
    node_network = build_node_network(problem)
    network, flow = _apply_gains(node_network, start.solution)
    if not problem.gains.all() or not np.isfinite(flow).all():
        return None
    arcs, listed = _build_arcs(network, flow), [network.transitions]
    mean_cost = np.abs(network.cost[len(node_network.cost) :]).mean() or 1.0
    potentials, scale = network.map_potentials(start.potentials), _PRICE_RESOLUTION / mean_cost
    tree, is_first_round = build_basis(arcs, potentials), True
    prices = np.rint(network.map_potentials(start.potentials) * scale).astype(np.int64)
    while True:  # the basis refers to arcs by index, so new ones are appended
        raised, window = prices.copy(), int(_WINDOW * _PRICE_RESOLUTION)
        added = []
        for step, previous in enumerate(zip(*listed, strict=True)):
            is_selected = mark_cheapest_arcs(network, step, raised, scale, window, _ARC_COUNT)
            is_selected[np.concatenate(previous)] = False
            added.append(np.flatnonzero(is_selected))
        is_priced = (raised - prices).max() <= 2 * _DUAL_TOLERANCE * _PRICE_RESOLUTION
        if not is_first_round and (is_priced or not any(map(len, added))):
            break
        network = node_network.add_transitions(added)
        new_arcs = _build_arcs(network, np.zeros(len(network.cost)))
        pairs = zip(arcs, new_arcs, strict=True)
        arcs = GainArcs(*(np.append(old, new[len(node_network.cost) :]) for old, new in pairs))
        listed.append(added)
        if not pivot_with_gains(tree, arcs, potentials, _DUAL_TOLERANCE * mean_cost):
            return None
        prices, is_first_round = np.rint(potentials * scale).astype(np.int64), False

    solution = _read_solution(node_network, listed, arcs.flow)
    if solution.fitted.sum(axis=0).min() < min(problem.least_total, problem.total) * (1 - 1e-9):
        return None
    return Optimum(solution, potentials[network.vertices])


def _apply_gains(node_network: FlowNetwork, start: FlowSolution) -> tuple[FlowNetwork, np.ndarray]:
    """Propagate the first group's mass with the gains and the transition probabilities of `start`.

    Returns the transitions in use and the flow on each arc, which is NaN if a node overflows.
    """
    problem, fitted = node_network.problem, start.fitted.copy()
    transitions, flows = [], []
    for step, (cost, flow) in enumerate(zip(problem.costs, start.flows, strict=True)):
        leaving = fitted[:, step] * problem.gains[:, step]
        scaled = scale_rows(flow, divide_safely(leaving, flow.sum(axis=1)))
        fitted[:, step + 1] = scaled.sum(axis=0)
        transitions.append(locate_entries(flow, cost))
        flows.append(scaled.data)
    widths = problem.node_penalty.widths
    fitted[fitted > widths.sum(axis=2)] = np.nan
    starts = np.cumsum(np.insert(widths, 0, 0, axis=2)[..., :-1], axis=2)
    filled = (fitted[..., None] - starts).clip(0, widths)
    node_flows = filled.transpose(1, 0, 2)[widths.transpose(1, 0, 2) > 0]
    return node_network.add_transitions(transitions), np.concatenate([node_flows, *flows])


def _build_arcs(network: FlowNetwork, flow: np.ndarray) -> GainArcs:
    ends = (network.tail.astype(np.uint32), network.head.astype(np.uint32))
    return GainArcs(*ends, network.capacity, network.cost, network.gain, flow)


def _read_solution(
    node_network: FlowNetwork, listed: Sequence[Sequence[np.ndarray]], flow: np.ndarray
) -> FlowSolution:
    """Sort the flows, which are in the order of the rounds that `listed` their arcs, by step."""
    sizes = [len(node_network.cost), *(len(indices) for steps in listed for indices in steps)]
    node_flows, *parts = np.split(flow, np.cumsum(sizes)[:-1])
    transitions, flows = [], [node_flows]
    for step, indices in enumerate(map(np.concatenate, zip(*listed, strict=True))):
        order = np.argsort(indices)
        transitions.append(indices[order])
        flows.append(np.concatenate(parts[step :: len(listed[0])])[order])
    arc_flows = np.concatenate(flows)
    arc_flows[arc_flows < 1e-14 * node_network.problem.total] = 0  # rounding errors
    solution = node_network.add_transitions(transitions).read_solution(arc_flows, "optimal")
    return replace(solution, problem=None)
