"""The solver of large problems: cost scaling and the network simplex method, with arc generation.

Two rounds of cost-scaling push-relabel bring the flow near the optimum; a warm start replaces
them. The simplex method then makes it optimal on the listed arcs. Between rounds, every allowed
transition is priced directly from the cost matrices. The rounds end when no arc, listed or not,
violates the potentials, which proves the flow optimal for all arcs.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from embtime._numerics.parallel import run_tasks
from embtime.errors import InfeasibleError
from embtime.flow._problem import FlowProblem, FlowSolution
from embtime.flow._solvers.backends import highs
from embtime.flow._solvers.entropic import regularize_flows
from embtime.flow._solvers.feasibility import (
    check_cost_range,
    explain_infeasibility,
)
from embtime.flow._solvers.gains import divide_out_gains, optimize_with_gains
from embtime.flow._solvers.network import (
    MASS_UNITS,
    SINK,
    SOURCE,
    FlowNetwork,
    Optimum,
    build_node_network,
)
from embtime.flow._solvers.pricing import mark_cheapest_arcs
from embtime.flow._solvers.push_relabel import INFINITE, ArcList, refine_flow
from embtime.flow._solvers.simplex import pivot_to_optimum

_COST_BITS = 24  # bits of the median cost

# These affect only the speed; empirical.
_NODES_PER_INITIAL_ARC = 12  # the first round lists an arc of each node per 12 nodes of a group ...
_INITIAL_ARC_RANGE = (32, 64)  # ... within these bounds ...
_MAX_MEAN_VIOLATION = 1.25  # ... or twice as many while the sources' violation exceeds this, in ε
_LATER_ARC_COUNT = 6  # listed for each source, and for each target
_STRIDE = 3  # bits by which ε falls in a round, from the median cost
_SCALING_WINDOW, _PIVOT_WINDOW = 0.5, 0.1  # largest reduced cost of a listed arc, in median costs
_MEDIAN_SAMPLE_SIZE = 10_000  # transition costs


def scaling(problem: FlowProblem) -> FlowSolution:
    """Solve a problem as a min-cost flow, with a proven ``gap`` to the optimum.

    With gains, that flow starts the generalized network simplex method, which reports no gap. The
    problem is passed to :func:`highs` if `least_total` or a node's capacity is binding.
    """
    return solve_from(problem, None)


def solve_from(problem: FlowProblem, start: Optimum | None) -> FlowSolution:
    """Solve a problem as `scaling` does, from the optimum of one of the same shape, if any."""
    optimum: Optimum | None = None
    if problem.gain is None:
        optimum = find_optimum(problem, start)
    else:
        with suppress(InfeasibleError):  # the gains may make it feasible
            start = find_optimum(problem, start)
            start = find_optimum(divide_out_gains(problem, start.solution), start)
            optimum = optimize_with_gains(problem, start)
    if optimum is None:
        return highs(problem)
    return regularize_flows(problem, optimum.solution, optimum.potentials[0])


def find_optimum(problem: FlowProblem, start: Optimum | None = None) -> Optimum:
    """Return the optimal flows and potentials, without gains and regularization."""
    node_network = build_node_network(problem)
    scale, median_cost = _choose_cost_scale(node_network)
    for capacity in node_network.round_capacities():
        state = _ScalingState(node_network, capacity, scale, median_cost)
        if start is not None:
            state.load_optimum(start)
            if state.pivot_flow():
                return state.read_optimum()
        if state.find_coarse_flow() and state.pivot_flow():
            return state.read_optimum()
    raise explain_infeasibility(problem)


def _choose_cost_scale(node_network: FlowNetwork) -> tuple[float, float]:
    """Return the power of two that makes costs integers, and the scaled median transition cost."""
    transitions = np.hstack(
        list({id(cost): cost.data for cost in node_network.problem.costs}.values())
    )
    magnitudes = [
        np.abs(costs[costs != 0]) for costs in (node_network.cost, transitions) if costs.any()
    ]
    magnitudes = magnitudes or [np.ones(1)]
    medians = [np.median(each[:: len(each) // _MEDIAN_SAMPLE_SIZE + 1]) for each in magnitudes]
    max_cost = max(map(np.max, magnitudes))
    # A potential is a sum of costs along a path.
    max_scale = 2.0**58 / (node_network.vertex_count * max_cost)
    check_cost_range(min(medians), max_cost, max_scale)
    scale = 2 ** np.floor(np.log2(min(2**_COST_BITS / min(medians), max_scale)))
    return scale, medians[-1] * scale


@dataclass
class _ScalingState:
    """An integer flow on a subset of the transitions, with potentials for all vertices."""

    #: The network without transitions, and its arcs' capacities.
    node_network: FlowNetwork
    capacity: np.ndarray
    scale: float
    median_cost: float

    def __post_init__(self) -> None:
        self.supply = np.zeros(self.node_network.vertex_count, np.int64)
        self.supply[[SOURCE, SINK]] = MASS_UNITS, -MASS_UNITS
        self.potentials: np.ndarray = np.zeros_like(self.supply)
        self.max_shift = max(int(np.log2(self.median_cost)) - _STRIDE, 0)

    def find_coarse_flow(self) -> bool:
        """Find an ε-optimal flow by cost scaling; return whether any flow exists."""
        costs, window = self.node_network.problem.costs, int(_SCALING_WINDOW * self.median_cost)
        node_count = (self.node_network.entry >= 0).sum(axis=1).mean()
        arc_count = int(np.clip(node_count / _NODES_PER_INITIAL_ARC, *_INITIAL_ARC_RANGE))
        max_arc_count = max(np.diff(cost.indptr).max() for cost in costs)
        while True:
            if self._find_feasible_flow(arc_count):
                raised = self._select_arcs(window, _LATER_ARC_COUNT, drop_unused=True)
                mean_violation = 2 * (raised - self.potentials).mean()  # half are sources
                is_near = mean_violation < _MAX_MEAN_VIOLATION * 2**self.max_shift
                if is_near or arc_count >= max_arc_count:
                    break
            elif arc_count >= max_arc_count:
                return False
            arc_count *= 2
        self.potentials, arcs = raised, self._build_arcs()
        listed = np.flatnonzero(self._mark_candidates(arcs, window))
        shift = max(self.max_shift - _STRIDE, 0)
        # The present flow is one way to balance the listed arcs, so this cannot fail.
        self.flow[listed] = refine_flow(
            arcs.select_arcs(listed), np.zeros_like(self.supply), self.potentials, shift
        )
        return True

    def load_optimum(self, start: Optimum) -> None:
        """Take the potentials of `start`, and as much of its flow as this problem allows."""
        self._set_potentials(start.potentials)
        self.network, self.flow = self.node_network.map_solution(start.solution, self.capacity)

    def pivot_flow(self) -> bool:
        """Make the flow optimal by the simplex method; return whether it is then balanced.

        Arcs leave the list only in the first round, and a violation always adds one, so the rounds
        must end.
        """
        window = int(_PIVOT_WINDOW * self.median_cost)
        self._select_arcs(window, _LATER_ARC_COUNT, drop_unused=True)
        arcs, node_arcs = self._build_arcs(), slice(len(self.capacity))
        artificial, is_listed = self._build_artificial_arcs(arcs), np.zeros(node_arcs.stop, bool)
        while True:
            is_candidate = self._mark_candidates(arcs, window)
            is_listed = is_candidate[node_arcs] = is_listed | is_candidate[node_arcs]
            listed = np.flatnonzero(is_candidate)
            subset = arcs.select_arcs(listed).append_arcs(artificial)
            pivot_to_optimum(subset, self.potentials)
            self.flow[listed], artificial.flow[:] = np.split(subset.flow, [len(listed)])
            raised = self._select_arcs(window, _LATER_ARC_COUNT, drop_unused=False)
            arcs = self._build_arcs()
            reduced = arcs.compute_reduced_costs(self.potentials)
            if (raised == self.potentials).all() and not _mark_violations(arcs, reduced).any():
                return not artificial.flow.any()

    def read_optimum(self) -> Optimum:
        """Return the flows, with their duality gap in the unrounded problem, and the potentials."""
        node_network, problem = self.node_network, self.node_network.problem
        potentials, arc_flows = self.potentials / self.scale, self.flow * problem.total / MASS_UNITS
        solution = self.network.read_solution(arc_flows, "optimal")
        transitions = slice(len(node_network.cost), None)
        cost = (
            problem.node_penalty(solution.fitted).sum()
            + self.network.cost[transitions] @ arc_flows[transitions]
        )
        reduced = node_network.cost + potentials[node_network.tail] - potentials[node_network.head]
        bound = np.minimum(reduced, 0) @ np.minimum(node_network.capacity, problem.total)
        rounding = problem.n_steps / (2 * self.scale)  # bounds a transition's negative reduced cost
        bound += problem.total * (potentials[SINK] - potentials[SOURCE] - rounding)
        solution = replace(solution, gap=max(float(cost - bound), 0.0), problem=None)
        return Optimum(solution, potentials[node_network.vertices])

    def _find_feasible_flow(self, arc_count: int) -> bool:
        """Run the first round on the `arc_count` cheapest arcs of each node; return its success."""
        costs = self.node_network.problem.costs
        min_path_costs = np.cumsum([0, *(cost.data.min() if cost.nnz else 0 for cost in costs)])
        self.network = self.node_network.add_transitions([np.zeros(0, int)] * len(costs))
        self.flow = np.zeros_like(self.capacity)
        self._set_potentials(min_path_costs[:, None])
        self.potentials = self._select_arcs(INFINITE // 2, arc_count, drop_unused=True)
        flow = refine_flow(self._build_arcs(), self.supply, self.potentials, self.max_shift)
        if flow is not None:
            self.flow = flow
        return flow is not None

    def _set_potentials(self, by_node: np.ndarray) -> None:
        self.potentials = (self.node_network.map_potentials(by_node) * self.scale).astype(np.int64)

    def _select_arcs(self, window: int, arc_count: int, *, drop_unused: bool) -> np.ndarray:
        """List the arcs of least reduced cost beside those in use.

        Returns potentials with each source's raised until none of its arcs is violated.
        """
        node_flows, *arc_flows = self.network.split_by_step(self.flow)
        raised = self.potentials.copy()

        def select_step_arcs(step: int) -> tuple[np.ndarray, np.ndarray]:
            previous, is_used = self.network.transitions[step], arc_flows[step] > 0
            selected = mark_cheapest_arcs(self.network, step, raised, self.scale, window, arc_count)
            selected[previous[is_used] if drop_unused else previous] = True
            transitions = np.flatnonzero(selected)
            flow = np.zeros(len(transitions), np.int64)
            flow[transitions.searchsorted(previous[is_used])] = arc_flows[step][is_used]
            return transitions, flow

        transitions, flows = zip(*run_tasks(select_step_arcs, range(len(arc_flows))), strict=True)
        self.network = self.node_network.add_transitions(transitions)
        self.flow = np.concatenate([node_flows, *flows])
        return raised

    def _build_arcs(self) -> ArcList:
        """Return the listed arcs in integers. No transition arc can be saturated."""
        network = self.network
        capacity = np.append(
            self.capacity, np.full(len(network.cost) - len(self.capacity), MASS_UNITS + 1)
        )
        cost = np.rint(network.cost * self.scale).astype(np.int64)
        return ArcList(network.tail, network.head, capacity, cost, self.flow)

    def _build_artificial_arcs(self, arcs: ArcList) -> ArcList:
        """Return saturated arcs that carry each imbalance to or from the source, at a high cost."""
        excess = self.supply.copy()
        np.add.at(excess, arcs.head, arcs.flow)
        np.subtract.at(excess, arcs.tail, arcs.flow)
        excess[SOURCE] = 0
        vertices = np.flatnonzero(excess).astype(np.int32)
        tail, head = (np.where(sign * excess[vertices] > 0, vertices, SOURCE) for sign in (1, -1))
        cost = np.full(len(vertices), 2 * np.ptp(self.potentials) + np.abs(arcs.cost).max())
        return ArcList(tail, head, np.abs(excess[vertices]), cost, np.abs(excess[vertices]))

    def _mark_candidates(self, arcs: ArcList, window: int) -> np.ndarray:
        """Mark all transitions, and the other arcs that are violated or within `window` of that."""
        reduced = arcs.compute_reduced_costs(self.potentials)
        is_candidate = (np.abs(reduced) <= window) | _mark_violations(arcs, reduced)
        is_candidate[len(self.capacity) :] = True
        return is_candidate


def _mark_violations(arcs: ArcList, reduced: np.ndarray) -> np.ndarray:
    return ((reduced < 0) & (arcs.flow < arcs.capacity)) | ((reduced > 0) & (arcs.flow > 0))
