"""A flow problem as a list of arcs, which the built-in solvers take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from embtime.flow._problem import FlowProblem, FlowSolution
from embtime.flow._solvers.entries import locate_entries

SOURCE, SINK = 0, 1
MASS_UNITS = 990_000_000  # of mass in the total, for solvers that take integers


@dataclass(frozen=True, eq=False)
class Optimum:
    """A problem's optimum before regularization. It is a warm start for similar problems."""

    solution: FlowSolution
    #: (Entry, exit) × groups × metacells, in units of cost.
    potentials: np.ndarray


@dataclass(frozen=True)
class FlowNetwork:
    """Arcs between numbered vertices. Each node is two vertices, joined by its penalty's arcs.

    The arcs of the penalties and the loss pools come first, and then each step's transitions.
    """

    problem: FlowProblem
    vertex_count: int
    #: Groups × metacells: the vertices of each node, or −1 if it can carry nothing.
    entry: np.ndarray
    exit: np.ndarray
    tail: np.ndarray
    head: np.ndarray
    capacity: np.ndarray
    cost: np.ndarray
    #: The index range of each kind of arc, and the (metacells, groups) of those arcs.
    arc_ranges: dict[str, tuple[slice, tuple[np.ndarray, np.ndarray]]]
    #: Each step's transition arcs, as indices into the stored values of its cost matrix.
    transitions: Sequence[np.ndarray] = ()

    @property
    def vertices(self) -> np.ndarray:
        """(Entry, exit) × groups × metacells."""
        return np.array([self.entry, self.exit])

    @property
    def gain(self) -> np.ndarray:
        """The mass that each arc delivers, per unit that enters it."""
        gain, (arcs, nodes) = np.ones(len(self.cost)), self.arc_ranges["nodes"]
        gain[arcs] = np.column_stack([self.problem.gains, np.ones(len(self.problem.mass))])[nodes]
        return gain

    def map_potentials(self, by_node: np.ndarray) -> np.ndarray:
        """Convert values in the shape of `vertices` to one per vertex; a loss pool's is zero."""
        potentials, vertices = np.zeros(self.vertex_count), self.vertices
        potentials[vertices[vertices >= 0]] = np.broadcast_to(by_node, vertices.shape)[
            vertices >= 0
        ]
        return potentials

    def add_transitions(self, transitions: Sequence[np.ndarray]) -> "FlowNetwork":
        """Return a copy with these transition arcs; this network must have none."""
        tails, heads, costs = [self.tail], [self.head], [self.cost]
        for step, (cost, indices) in enumerate(zip(self.problem.costs, transitions, strict=True)):
            tails.append(np.repeat(self.exit[step], np.diff(indices.searchsorted(cost.indptr))))
            heads.append(self.entry[step + 1][cost.indices[indices]])
            costs.append(cost.data[indices])
        tail, head, arc_costs = map(np.concatenate, (tails, heads, costs))
        capacity = np.append(self.capacity, np.full(len(tail) - len(self.tail), np.inf))
        return replace(
            self, tail=tail, head=head, capacity=capacity, cost=arc_costs, transitions=transitions
        )

    def split_by_step(self, values: np.ndarray) -> list[np.ndarray]:
        """Split a value per arc into those of the penalties and pools, and those of each step."""
        sizes = np.array([len(indices) for indices in self.transitions])
        return np.split(values, len(values) - np.cumsum(sizes[::-1])[::-1])

    def round_capacities(self) -> Iterator[np.ndarray]:
        """Yield capacities in `MASS_UNITS`: rounded, then rounded up if that was infeasible."""
        units = np.minimum(self.capacity / self.problem.total, 1) * MASS_UNITS
        for round_values in (np.rint, np.ceil):
            yield round_values(units).astype(np.int64)

    def map_solution(
        self, solution: FlowSolution, capacity: np.ndarray
    ) -> tuple["FlowNetwork", np.ndarray]:
        """Add the transitions that another problem's solution uses; return the flow on each arc.

        Flows and `capacity` are in `MASS_UNITS`. What this problem does not allow is dropped, which
        leaves vertices unbalanced.
        """
        problem, (arcs, nodes) = self.problem, self.arc_ranges["nodes"]
        unit, is_open = solution.fitted[:, 0].sum() / MASS_UNITS, problem.is_open
        # A node's arcs are consecutive, and are filled in order.
        starts = np.cumsum(capacity[arcs]) - capacity[arcs]
        is_first = np.diff(np.ravel_multi_index(nodes, problem.mass.shape), prepend=-1) != 0
        starts -= np.maximum.accumulate(starts * is_first)
        transitions, flows = [], [np.zeros(len(capacity))]
        flows[0][arcs] = (solution.fitted[nodes] / unit - starts).clip(0, capacity[arcs])
        for kind, pooled, offset in (("lost", solution.lost, 0), ("gained", solution.gained, 1)):
            arcs, (metacells, groups) = self.arc_ranges[kind]
            if pooled is not None:
                flows[0][arcs] = (pooled[metacells, groups - offset] / unit).clip(0, capacity[arcs])
        for step, (cost, flow) in enumerate(zip(problem.costs, solution.flows, strict=True)):
            indices = locate_entries(flow, cost)
            is_allowed = (indices >= 0) & np.repeat(is_open[:, step], np.diff(flow.indptr))
            is_allowed &= is_open[flow.indices, step + 1]
            transitions.append(indices[is_allowed])
            flows.append(flow.data[is_allowed] / unit)
        return self.add_transitions(transitions), np.rint(np.concatenate(flows)).astype(np.int64)

    def read_solution(self, arc_flows: np.ndarray, status: str) -> FlowSolution:
        """Convert the flow on each arc to a solution."""
        by_node = {kind: np.zeros(self.problem.mass.shape) for kind in self.arc_ranges}
        for kind, (arcs, nodes) in self.arc_ranges.items():
            np.add.at(by_node[kind], nodes, arc_flows[arcs])
        flows = []
        steps = zip(
            self.problem.costs, self.transitions, self.split_by_step(arc_flows)[1:], strict=True
        )
        for cost, indices, mass in steps:
            used = indices[mass > 0]
            parts = (mass[mass > 0], cost.indices[used], used.searchsorted(cost.indptr))
            flows.append(sparse.csr_array(parts, cost.shape))
        return FlowSolution(
            flows,
            by_node["nodes"],
            lost=by_node["lost"][:, :-1],
            gained=by_node["gained"][:, 1:],
            status=status,
            problem=self.problem,
        )


def build_network(problem: FlowProblem) -> FlowNetwork:
    """List all arcs in a fixed order, excluding nodes that can carry nothing."""
    is_open = problem.is_open.T
    transitions = [
        np.flatnonzero(
            np.repeat(is_open[step], np.diff(cost.indptr)) & is_open[step + 1][cost.indices]
        )
        for step, cost in enumerate(problem.costs)
    ]
    return build_node_network(problem).add_transitions(transitions)


def build_node_network(problem: FlowProblem) -> FlowNetwork:
    """Assign the vertices, and list the arcs of the penalties and the loss pools."""
    penalty, is_open = problem.node_penalty, problem.is_open.T
    has_entry, has_exit = is_open.copy(), is_open.copy()
    has_entry[0] = has_exit[-1] = False
    is_vertex = np.stack([has_entry, has_exit], axis=2)
    pools = 2 + np.arange(problem.n_steps)
    vertex_indices = pools[-1] + np.cumsum(is_vertex).reshape(is_vertex.shape)
    entry, exit_ = (
        np.where(is_vertex, vertex_indices, -1).astype(np.int32).transpose(2, 0, 1).copy()
    )
    entry[0, is_open[0]], exit_[-1, is_open[-1]] = SOURCE, SINK

    arcs = {}
    t, i, k = np.nonzero(penalty.widths.transpose(1, 0, 2))
    arcs["nodes"] = (
        entry[t, i],
        exit_[t, i],
        penalty.widths[i, t, k],
        penalty.slopes[i, t, k],
        i,
        t,
    )
    max_lost, max_gained = problem.pool_limits
    t, i = np.nonzero(max_lost.T * is_open[:-1])
    arcs["lost"] = (exit_[t, i], pools[t], max_lost[i, t], np.zeros(len(i)), i, t)
    t, i = np.nonzero(max_gained.T * is_open[1:])
    arcs["gained"] = (pools[t], entry[t + 1, i], max_gained[i, t], np.zeros(len(i)), i, t + 1)

    arc_ranges, start = {}, 0
    for kind, (*_, i, t) in arcs.items():
        arc_ranges[kind], start = (slice(start, start + len(i)), (i, t)), start + len(i)
    tail, head, capacity, cost, *_ = map(np.concatenate, zip(*arcs.values(), strict=True))
    ends = (tail.astype(np.int32), head.astype(np.int32))
    return FlowNetwork(
        problem, int(vertex_indices.max()) + 1, entry, exit_, *ends, capacity, cost, arc_ranges
    )
