"""The primal simplex method on a network with gains, from any feasible flow.

An arc delivers `gain` times the flow that enters it, so its reduced cost is its cost plus its
tail's potential minus `gain` times its head's. In the basis each vertex has one arc, to its parent.
Parents lead to a cycle whose gain is not 1, or to a root. The sink is a root that absorbs any
excess; every other root has an artificial arc without capacity.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree

from embtime._numerics.jit import compile_kernel
from embtime.flow._solvers.network import SINK
from embtime.flow._solvers.simplex import Index, Tree, set_parent

_BLOCK_FRACTION = 0.25  # arcs priced per pivot, over the vertices; affects only the speed
_MIN_PIVOT = 1e-9  # a smaller change of a basic arc, per unit on the entering one, is rounding
_MAX_PIVOTS_PER_VERTEX = 200  # guards against cycling; one or two are typical


class GainArcs(NamedTuple):
    """A network with gains, and a flow on it."""

    tail: np.ndarray
    head: np.ndarray
    capacity: np.ndarray
    cost: np.ndarray
    gain: np.ndarray
    flow: np.ndarray


def build_basis(arcs: GainArcs, potentials: np.ndarray) -> Tree:
    """Span the vertices with unsaturated arcs in use, and make `potentials` consistent with them.

    Arcs that `potentials` nearly balance are preferred. No two of them may be parallel.
    """
    tail, head, capacity, cost, _, flow = arcs
    size, interior = len(potentials), np.flatnonzero((flow > 0) & (flow < capacity))
    reduced = cost[interior] + potentials[tail[interior]] - potentials[head[interior]]
    # An extra vertex joins the components, at the sink if they contain it.
    roots = np.append(SINK, np.delete(np.arange(size), SINK))
    candidates = interior[np.argsort(np.abs(reduced), kind="stable")]
    ends = np.append(tail[candidates], roots), np.append(head[candidates], np.full(size, size))
    ranks = np.arange(1.0, len(ends[0]) + 1)
    graph = sparse.csr_array((ranks, np.array(ends, np.int32)), (size + 1, size + 1))
    forest = sparse.csr_array(minimum_spanning_tree(graph))
    parents = breadth_first_order(forest, size, directed=False)[1][:size]
    ranks = (forest + forest.T)[np.arange(size), parents].astype(int)
    tree = Tree(*np.full((len(Tree._fields), size), -1, np.int32))
    basic_arcs = np.append(candidates, np.full(size, -1))[ranks - 1]
    potentials -= potentials[SINK]
    _link_vertices(
        tree, arcs, parents.astype(int), basic_arcs, potentials, np.empty(size, np.int32)
    )
    return tree


def pivot_with_gains(tree: Tree, arcs: GainArcs, potentials: np.ndarray, tolerance: float) -> bool:
    """Pivot in place until no reduced cost is violated by over `tolerance`; return the success."""
    size = len(potentials)
    paths, changes = np.empty((2, size), np.int32), np.zeros((2, size))
    return _run_pivots(tree, arcs, potentials, tolerance, paths, changes, np.full((2, size), -1))


@compile_kernel
def _link_vertices(
    tree: Tree,
    arcs: GainArcs,
    parents: np.ndarray,
    basic_arcs: np.ndarray,
    potentials: np.ndarray,
    queue: np.ndarray,
) -> None:
    for vertex in range(len(parents)):
        if basic_arcs[vertex] >= 0:
            set_parent(tree, vertex, parents[vertex], basic_arcs[vertex])
    for vertex in range(len(parents)):
        if basic_arcs[vertex] < 0:
            _update_descendants(tree, arcs, vertex, potentials, queue)


@compile_kernel
def _run_pivots(
    tree: Tree,
    arcs: GainArcs,
    potentials: np.ndarray,
    tolerance: float,
    paths: np.ndarray,
    changes: np.ndarray,
    positions: np.ndarray,
) -> bool:
    """Pivot; the last three arrays are those of `_route_excess`, for each end of an arc."""
    tail, head, capacity, cost, gain, flow = arcs
    start, remaining_arcs, block_size = 0, len(tail), int(len(potentials) * _BLOCK_FRACTION) + 1
    remaining_pivots = _MAX_PIVOTS_PER_VERTEX * len(potentials)
    while remaining_arcs > 0 and remaining_pivots > 0:
        entering, direction, max_violation = np.int64(-1), 0.0, tolerance
        stop = min(start + block_size, len(tail))
        for i in range(np.uint64(start), np.uint64(stop)):
            reduced = cost[i] + potentials[tail[i]] - gain[i] * potentials[head[i]]
            violation = max(-reduced * (flow[i] < capacity[i]), reduced * (flow[i] > 0))
            if violation > max_violation:
                entering, direction, max_violation = np.int64(i), -np.sign(reduced), violation
        remaining_arcs -= stop - start
        start = stop if stop < len(tail) else 0
        if entering < 0:
            continue
        remaining_arcs, remaining_pivots = len(tail), remaining_pivots - 1

        ends = (np.int64(tail[entering]), np.int64(head[entering]))
        excess = direction * gain[entering]
        lengths = (
            _route_excess(tree, arcs, ends[0], -direction, paths[0], changes[0], positions[0]),
            _route_excess(tree, arcs, ends[1], excess, paths[1], changes[1], positions[1]),
        )
        amount = capacity[entering] - flow[entering] if direction > 0 else flow[entering]
        leaving, leaving_side = -1, 0
        for side in range(2):
            for vertex in paths[side, : lengths[side]]:
                arc, change = tree.arc[vertex], changes[0, vertex] + changes[1, vertex]
                if abs(change) > _MIN_PIVOT and vertex != SINK:
                    residual = 0.0
                    if arc >= 0:
                        residual = capacity[arc] - flow[arc] if change > 0 else flow[arc]
                    if residual < amount * abs(change):
                        amount, leaving, leaving_side = residual / abs(change), vertex, side
        if amount == np.inf:
            return False
        closes_cycle = leaving >= 0 and positions[1 - leaving_side, leaving] >= 0
        bounded_arc, last_change = entering, direction
        if leaving >= 0:
            bounded_arc, last_change = tree.arc[leaving], changes[0, leaving] + changes[1, leaving]
        flow[entering] += direction * amount
        for side in range(2):
            for vertex in paths[side, : lengths[side]]:
                arc, change = tree.arc[vertex], changes[0, vertex] + changes[1, vertex]
                if arc >= 0:
                    flow[arc] = min(max(flow[arc] + amount * change, 0.0), capacity[arc])
                changes[0, vertex], changes[1, vertex], positions[side, vertex] = 0.0, 0.0, -1
        if bounded_arc >= 0:
            flow[bounded_arc] = capacity[bounded_arc] if last_change > 0 else 0.0
        if leaving < 0:
            continue

        inner, new_parent, new_arc = ends[leaving_side], ends[1 - leaving_side], entering
        for vertex in paths[leaving_side]:  # reverse the path to the leaving arc
            old_arc = tree.arc[vertex]
            set_parent(tree, np.int64(vertex), new_parent, new_arc)
            new_parent, new_arc = np.int64(vertex), np.int64(old_arc)
            if vertex == leaving:
                break
        slope, offset = _relate_to_parent(tree, arcs, inner)
        ancestor = np.int64(tree.parent[inner])
        while closes_cycle and ancestor != inner:
            next_slope, next_offset = _relate_to_parent(tree, arcs, ancestor)
            slope, offset = slope * next_slope, offset + slope * next_offset
            ancestor = np.int64(tree.parent[ancestor])
        potentials[inner] = (
            offset / (1 - slope) if closes_cycle else slope * potentials[ancestor] + offset
        )
        _update_descendants(tree, arcs, inner, potentials, paths[0])
    return remaining_arcs <= 0


@compile_kernel
def _route_excess(
    tree: Tree,
    arcs: GainArcs,
    vertex: Index,
    excess: float,
    path: np.ndarray,
    changes: np.ndarray,
    positions: np.ndarray,
) -> int:
    """Pass `excess` from `vertex` to a root or into a cycle; return the length of the `path`.

    For each vertex on it, set its position and the change of flow on its basic arc.
    """
    length, cycle_gain = 0, 1.0
    while positions[vertex] < 0:
        path[length], positions[vertex], length = vertex, length, length + 1
        arc, changes[vertex] = tree.arc[vertex], excess
        if arc < 0:
            return length
        if arcs.tail[arc] == vertex:
            excess *= arcs.gain[arc]
        else:
            excess /= arcs.gain[arc]
            changes[vertex] = -excess
        vertex = tree.parent[vertex]
    cycle = path[positions[vertex] : length]
    for member in cycle:
        cycle_gain *= _relate_to_parent(tree, arcs, np.int64(member))[0]
    for member in cycle:
        changes[member] /= 1 - cycle_gain
    return length


@compile_kernel
def _relate_to_parent(tree: Tree, arcs: GainArcs, vertex: Index) -> tuple[float, float]:
    """Return the slope and the offset of a vertex's potential, as a function of its parent's."""
    arc = np.uint32(tree.arc[vertex])
    if arcs.tail[arc] == vertex:
        return arcs.gain[arc], -arcs.cost[arc]
    return 1 / arcs.gain[arc], arcs.cost[arc] / arcs.gain[arc]


@compile_kernel
def _update_descendants(
    tree: Tree, arcs: GainArcs, top: Index, potentials: np.ndarray, queue: np.ndarray
) -> None:
    queue[0], front, back = top, 0, 1
    while front < back:
        parent, front = np.uint32(queue[front]), front + 1
        child = tree.first_child[parent]
        while child >= 0:
            if child != top:
                arc, potential = np.uint32(tree.arc[child]), potentials[parent]
                if arcs.tail[arc] == child:
                    potentials[child] = arcs.gain[arc] * potential - arcs.cost[arc]
                else:
                    potentials[child] = (potential + arcs.cost[arc]) / arcs.gain[arc]
                queue[back], back = child, back + 1
            child = tree.next_sibling[child]
