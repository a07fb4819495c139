"""One round of cost scaling, after Goldberg 1997, Journal of Algorithms 22:1.

Each vertex has a potential, and an arc's *reduced cost* is its cost plus its tail's potential minus
its head's. A flow is ε-optimal if no residual arc has a reduced cost below −ε.
All numbers are integers, and ε is 2 to the power `shift`. The kernels allocate nothing and call
nothing, which keeps their compilation short.
"""

from typing import NamedTuple

import numpy as np

from embtime._numerics.jit import compile_kernel

INFINITE = 2**62
_MAX_PATH_LENGTH = 4  # arcs that one push may cross


class ArcList(NamedTuple):
    """A network, and a flow on it."""

    tail: np.ndarray
    head: np.ndarray
    capacity: np.ndarray
    cost: np.ndarray
    flow: np.ndarray

    def select_arcs(self, indices: np.ndarray) -> "ArcList":
        """Return a subset of the arcs."""
        return ArcList(*(values[indices] for values in self))

    def append_arcs(self, other: "ArcList") -> "ArcList":
        """Return these arcs followed by those of `other`."""
        return ArcList(*map(np.concatenate, zip(self, other, strict=True)))

    def compute_reduced_costs(self, potentials: np.ndarray) -> np.ndarray:
        """Return each arc's cost plus its tail's potential minus its head's."""
        return self.cost + potentials.take(self.tail) - potentials.take(self.head)


class ResidualGraph(NamedTuple):
    """Every arc and its reverse, sorted by the vertex that they leave."""

    first: np.ndarray
    head: np.ndarray
    reverse: np.ndarray
    cost: np.ndarray
    residual_capacity: np.ndarray
    capacity: np.ndarray


def refine_flow(
    arcs: ArcList, excess: np.ndarray, potentials: np.ndarray, shift: int
) -> np.ndarray | None:
    """Return an ε-optimal flow that also routes `excess`, or ``None``; `potentials` are updated."""
    tail, head, capacity, _, flow = arcs
    n, reduced = len(potentials), arcs.compute_reduced_costs(potentials)
    start = np.where(reduced == 0, flow, capacity * (reduced < 0))
    excess, size = excess.copy(), 2 * len(tail)
    np.add.at(excess, head, start - flow)
    np.subtract.at(excess, tail, start - flow)
    degree = np.bincount(tail, minlength=n) + np.bincount(head, minlength=n)
    first = np.append(0, degree.cumsum()).astype(np.uint32)
    vertices, capacities = np.empty((2, size), np.uint32), np.empty((2, size), np.int32)
    graph = ResidualGraph(
        first, vertices[0], vertices[1], np.empty(size, np.int64), capacities[0], capacities[1]
    )
    backward = np.empty(len(tail), np.uint32)
    _fill_residual_graph(graph, first.copy(), arcs._replace(flow=start), backward)

    lists = (*np.empty((2, n), np.int64), *np.empty((2, size + n), np.int32))
    queue, path = np.empty(n + 1, np.uint32), np.empty(_MAX_PATH_LENGTH, np.uint32)
    while excess.any():
        if not _update_potentials(graph, excess, potentials, shift, *lists):
            return None
        _discharge_excess(
            graph, excess, potentials, 1 << shift, first.copy(), excess > 0, queue, path
        )
    return graph.residual_capacity[backward].astype(np.int64)


@compile_kernel
def _fill_residual_graph(
    graph: ResidualGraph, next_slot: np.ndarray, arcs: ArcList, backward: np.ndarray
) -> None:
    tail, head, capacity, cost, flow = arcs
    for arc in range(len(tail)):
        out, back = next_slot[tail[arc]], next_slot[head[arc]]
        next_slot[tail[arc]] += 1
        next_slot[head[arc]] += 1
        graph.head[out], graph.head[back] = head[arc], tail[arc]
        graph.reverse[out], graph.reverse[back] = back, out
        graph.cost[out], graph.cost[back] = cost[arc], -cost[arc]
        graph.residual_capacity[out], graph.residual_capacity[back] = (
            capacity[arc] - flow[arc],
            flow[arc],
        )
        graph.capacity[out] = graph.capacity[back] = capacity[arc]
        backward[arc] = back


@compile_kernel
def _update_potentials(
    graph: ResidualGraph,
    excess: np.ndarray,
    potentials: np.ndarray,
    shift: int,
    distance: np.ndarray,
    buckets: np.ndarray,
    members: np.ndarray,
    links: np.ndarray,
) -> bool:
    """Lower each potential by its distance from a deficit, in ε; fail if an excess reaches none.

    This is Dijkstra's search, with a linked list for each distance from `base` to `base` + n.
    """
    first, head, _, cost, residual_capacity, capacity = graph
    n, pending_count, base, level = len(potentials), 0, 0, 0
    for vertex in range(n):
        distance[vertex] = 0 if excess[vertex] < 0 else INFINITE
        pending_count += excess[vertex] > 0
    while pending_count > 0 and base < INFINITE:
        item_count, level = 0, base
        for vertex in range(n):
            buckets[vertex] = -1
        for vertex in range(n):
            if distance[vertex] >= base and distance[vertex] < base + n:
                members[item_count], links[item_count] = vertex, buckets[distance[vertex] - base]
                buckets[distance[vertex] - base] = item_count
                item_count += 1
        while pending_count > 0 and level < base + n:
            item = buckets[level - base]
            if item < 0:
                level += 1
                continue
            buckets[level - base] = links[item]
            nearest = members[item]
            if distance[nearest] != level:
                continue
            pending_count -= excess[nearest] > 0
            potential = potentials[nearest]
            for arc in range(first[nearest], first[nearest + 1]):
                other = head[arc]
                if residual_capacity[arc] < capacity[arc]:
                    length = level + 1 + ((potentials[other] - cost[arc] - potential) >> shift)
                    if length < distance[other]:
                        distance[other] = length
                        if length < base + n:
                            members[item_count], links[item_count] = other, buckets[length - base]
                            buckets[length - base] = item_count
                            item_count += 1
        base = INFINITE
        for vertex in range(n):
            if distance[vertex] >= level and distance[vertex] < base:
                base = distance[vertex]
    for vertex in range(n):
        potentials[vertex] -= (distance[vertex] if distance[vertex] < level else level) << shift
    return pending_count == 0


@compile_kernel
def _discharge_excess(
    graph: ResidualGraph,
    excess: np.ndarray,
    potentials: np.ndarray,
    epsilon: int,
    current: np.ndarray,
    is_queued: np.ndarray,
    queue: np.ndarray,
    path: np.ndarray,
) -> None:
    """Push excess along arcs of negative reduced cost, for at most one relabel per vertex."""
    first, head, reverse, cost, residual_capacity, _ = graph
    front, back, remaining_relabels = 0, 0, len(potentials)
    for vertex in range(len(potentials)):
        if is_queued[vertex]:
            queue[back] = vertex
            back += 1
    while front != back and remaining_relabels > 0:
        tip = origin = queue[front]
        if not excess[origin]:
            is_queued[origin] = False
            front = front + 1 if front + 1 < len(queue) else 0
            continue
        depth = 0
        while depth < len(path) and excess[tip] >= 0 and remaining_relabels > 0:
            potential, min_reduced = potentials[tip], INFINITE
            for arc in range(current[tip], first[tip + 1]):
                reduced = (
                    cost[arc] + potential - potentials[head[arc]]
                    if residual_capacity[arc]
                    else INFINITE
                )
                min_reduced = reduced if reduced < min_reduced else min_reduced
                if min_reduced < 0:
                    current[tip] = path[depth] = arc
                    tip, depth = head[arc], depth + 1
                    break
            if min_reduced < 0:
                continue
            for arc in range(first[tip], current[tip]):
                reduced = (
                    cost[arc] + potential - potentials[head[arc]]
                    if residual_capacity[arc]
                    else INFINITE
                )
                min_reduced = reduced if reduced < min_reduced else min_reduced
            relabeled = tip
            if depth:
                depth -= 1
                reverse_arc = reverse[path[depth]]
                tip = head[reverse_arc]
                reduced = cost[reverse_arc] + potential - potentials[tip]
                min_reduced = reduced if reduced < min_reduced else min_reduced
            if min_reduced == INFINITE:
                return
            potentials[relabeled], current[relabeled] = (
                potential - min_reduced - epsilon,
                first[relabeled],
            )
            remaining_relabels -= 1
        tip = origin
        for position in range(depth + 1):
            next_vertex = tip
            if position < depth:
                step = path[position]
                next_vertex, pushed = (
                    head[step],
                    excess[tip]
                    if excess[tip] < residual_capacity[step]
                    else residual_capacity[step],
                )
                residual_capacity[step] -= pushed
                residual_capacity[reverse[step]] += pushed
                excess[tip] -= pushed
                excess[next_vertex] += pushed
            if excess[tip] > 0 and not is_queued[tip]:
                queue[back], is_queued[tip] = tip, True
                back = back + 1 if back + 1 < len(queue) else 0
            tip = next_vertex
