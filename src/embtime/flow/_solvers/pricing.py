"""Pricing: finding the transition arcs that could improve a flow, without listing all of them."""

import numpy as np

from embtime._numerics.jit import compile_kernel
from embtime.flow._solvers.entries import get_layout
from embtime.flow._solvers.network import FlowNetwork
from embtime.flow._solvers.push_relabel import INFINITE


def mark_cheapest_arcs(
    network: FlowNetwork,
    step: int,
    potentials: np.ndarray,
    scale: float,
    max_reduced_cost: int,
    arc_count: int,
) -> np.ndarray:
    """Mark the `arc_count` arcs of least reduced cost of each source and of each target.

    The sources' potentials are first raised until no reduced cost is negative.
    """
    cost, targets = network.problem.costs[step], network.entry[step + 1]
    sources = np.flatnonzero(network.exit[step] >= 0)
    target_potentials = np.where(targets >= 0, potentials[targets], -INFINITE)
    source_potentials = potentials[network.exit[step, sources]]
    min_costs = np.full((len(targets) + len(sources), arc_count), max_reduced_cost + 1)
    arc_indices = np.full(min_costs.shape, cost.nnz)
    node_potentials = (source_potentials, target_potentials)
    _rank_arcs(
        *get_layout(cost), cost.data, scale, sources, *node_potentials, min_costs, arc_indices
    )
    potentials[network.exit[step, sources]] = source_potentials
    is_selected = np.zeros(cost.nnz + 1, bool)
    is_selected[arc_indices] = True
    return is_selected[:-1]


@compile_kernel
def _rank_arcs(
    indptr: np.ndarray,
    columns: np.ndarray,
    costs: np.ndarray,
    scale: float,
    sources: np.ndarray,
    potentials: np.ndarray,
    target_potentials: np.ndarray,
    min_costs: np.ndarray,
    arc_indices: np.ndarray,
) -> None:
    """Keep a sorted row of the best arcs for each target, and then for each source."""
    last, max_reduced_cost = min_costs.shape[1] - 1, min_costs[0, 0] - 1
    for source in range(len(sources)):
        arcs = range(indptr[sources[source]], indptr[sources[source] + 1])
        potential = potentials[source]
        for arc in arcs:
            lower_bound = target_potentials[columns[arc]] - np.int64(np.rint(costs[arc] * scale))
            potential = lower_bound if lower_bound > potential else potential
        potentials[source] = potential
        for arc in arcs:
            reduced = (
                np.int64(np.rint(costs[arc] * scale)) + potential - target_potentials[columns[arc]]
            )
            if reduced > max_reduced_cost:
                continue
            for row in (np.int64(columns[arc]), len(target_potentials) + source):
                if reduced < min_costs[row, last]:
                    slot = last
                    while slot and min_costs[row, slot - 1] > reduced:
                        min_costs[row, slot], arc_indices[row, slot] = (
                            min_costs[row, slot - 1],
                            arc_indices[row, slot - 1],
                        )
                        slot -= 1
                    min_costs[row, slot], arc_indices[row, slot] = reduced, arc
