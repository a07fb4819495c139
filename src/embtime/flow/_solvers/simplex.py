"""The primal network simplex method, from any feasible flow.

The basis is a spanning tree whose arcs have a reduced cost of zero. An arc outside it may carry any
flow within its bounds. The tree is strongly feasible (every vertex can send flow to the root),
which prevents cycling. All numbers are integers.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from embtime._numerics.jit import compile_kernel
from embtime.flow._solvers.push_relabel import ArcList

Index: TypeAlias = int | np.int64

_BLOCK_SIZE = 128  # arcs priced per pivot, of which the most violated enters; affects only speed


class Tree(NamedTuple):
    """A value per vertex, or −1. Here the last vertex is an artificial root, without arcs."""

    parent: np.ndarray
    #: The arc to the parent.
    arc: np.ndarray
    #: The children of a vertex are a doubly linked list.
    first_child: np.ndarray
    next_sibling: np.ndarray
    previous_sibling: np.ndarray
    subtree_size: np.ndarray


def pivot_to_optimum(arcs: ArcList, potentials: np.ndarray) -> None:
    """Make ``arcs.flow`` and `potentials` optimal in place, with the same excess at each vertex.

    The nearer both are to the optimum, the fewer pivots are needed.
    """
    tail, head, capacity, cost, flow = arcs
    interior = np.flatnonzero((flow > 0) & (flow < capacity))
    reduced = cost[interior] + potentials[tail[interior]] - potentials[head[interior]]
    candidates = interior[np.argsort(np.abs(reduced), kind="stable")]
    tree = Tree(*np.full((len(Tree._fields), len(potentials) + 1), -1, np.int32))
    extended, queue = np.append(potentials, 0), np.empty(len(potentials) + 1, np.int32)
    _build_tree(tree, arcs, candidates, extended, queue)
    _run_pivots(tree, arcs, extended, queue)
    potentials[:] = extended[:-1] - extended[0]


@compile_kernel
def _build_tree(
    tree: Tree, arcs: ArcList, candidates: np.ndarray, potentials: np.ndarray, queue: np.ndarray
) -> None:
    """Add each candidate that closes no cycle, and attach the components to the root."""
    parent, root = tree.parent, len(potentials) - 1
    for vertex in range(root + 1):
        tree.subtree_size[vertex] = 1
    for vertex in range(root):
        set_parent(tree, vertex, root, -1)
    tree.subtree_size[root] = root + 1
    for arc in candidates:
        tail_top, head_top = tail, head = arcs.tail[arc], arcs.head[arc]
        while parent[tail_top] != root:
            tail_top = parent[tail_top]
        while parent[head_top] != root:
            head_top = parent[head_top]
        if tail_top != head_top:
            reduced = arcs.cost[arc] + potentials[tail] - potentials[head]
            if tree.subtree_size[tail_top] < tree.subtree_size[head_top]:
                _move_subtree(tree, tail_top, tail, head, arc, root, -reduced, potentials, queue)
            else:
                _move_subtree(tree, head_top, head, tail, arc, root, reduced, potentials, queue)


@compile_kernel
def _run_pivots(tree: Tree, arcs: ArcList, potentials: np.ndarray, queue: np.ndarray) -> None:
    """Pivot until a pass over all arcs finds no violation."""
    tail, head, capacity, cost, flow = arcs
    parent, subtree_size = tree.parent, tree.subtree_size
    start, remaining_count = 0, len(tail)
    while remaining_count > 0:
        entering, max_violation, stop = np.int64(-1), 0, min(start + _BLOCK_SIZE, len(tail))
        for arc in range(np.uint64(start), np.uint64(stop)):
            reduced = (
                cost[arc] + potentials[np.uint32(tail[arc])] - potentials[np.uint32(head[arc])]
            )
            violation = max(-reduced * (flow[arc] < capacity[arc]), reduced * (flow[arc] > 0))
            if violation > max_violation:
                entering, max_violation = np.int64(arc), violation
        remaining_count -= stop - start
        start = stop if stop < len(tail) else 0
        if entering < 0:
            continue
        remaining_count = len(tail)

        # Flow goes down the tree from `apex` to `origin`, over the arc, and up from `target`.
        origin, target, direction = tail[entering], head[entering], 1
        amount = capacity[entering] - flow[entering]
        if cost[entering] + potentials[origin] > potentials[target]:
            origin, target, direction, amount = target, origin, -1, flow[entering]
        down, up, down_limit, up_limit, down_top, up_top = origin, target, amount, amount, -1, -1
        while down != up:
            if subtree_size[down] < subtree_size[up]:
                arc = tree.arc[down]
                residual = 0  # nothing leaves the root
                if arc >= 0:
                    residual = flow[arc] if tail[arc] == down else capacity[arc] - flow[arc]
                if residual < down_limit:
                    down_limit, down_top = residual, down
                down = parent[down]
            else:
                arc = tree.arc[up]
                if arc >= 0:
                    residual = flow[arc] if head[arc] == up else capacity[arc] - flow[arc]
                    if residual <= up_limit:  # the last blocking arc of the cycle leaves
                        up_limit, up_top = residual, up
                up = parent[up]
        apex, amount = up, min(down_limit, up_limit)
        if amount:
            flow[entering] += direction * amount
            for end, change in ((origin, -amount), (target, amount)):
                vertex = end
                while vertex != apex:
                    arc = tree.arc[vertex]
                    flow[arc] += change if tail[arc] == vertex else -change
                    vertex = parent[vertex]
        if up_top >= 0 and up_limit == amount:
            top, inner, outer, shift = up_top, target, origin, -max_violation
        elif down_top >= 0:
            top, inner, outer, shift = down_top, origin, target, max_violation
        else:
            continue
        _move_subtree(tree, top, inner, outer, entering, apex, shift, potentials, queue)


@compile_kernel
def _move_subtree(
    tree: Tree,
    top: int,
    inner: int,
    outer: int,
    arc: Index,
    apex: int,
    shift: int,
    potentials: np.ndarray,
    queue: np.ndarray,
) -> None:
    """Cut off the subtree of `top`, and attach its vertex `inner` to `outer` by `arc`.

    Its potentials rise by `shift` relative to the others. `apex` is an ancestor of both positions.
    """
    parent, subtree_size = tree.parent, tree.subtree_size
    size, vertex = subtree_size[top], parent[top]
    while vertex != apex:
        subtree_size[vertex] -= size
        vertex = parent[vertex]
    vertex = outer
    while vertex != apex:
        subtree_size[vertex] += size
        vertex = parent[vertex]
    vertex, new_parent, detached_size = inner, outer, 0
    while new_parent != top:  # reverse the path from `inner` to `top`
        old_parent, old_arc, old_size = parent[vertex], tree.arc[vertex], subtree_size[vertex]
        set_parent(tree, vertex, new_parent, arc)
        subtree_size[vertex] = size - detached_size
        vertex, new_parent, arc, detached_size = old_parent, vertex, old_arc, old_size

    queue[0], front, back = inner, 0, 1
    if 2 * size > len(potentials):  # the complement is smaller
        queue[0], shift = len(potentials) - 1, -shift
    while front < back:
        index = np.uint32(queue[np.uint32(front)])
        potentials[index] += shift
        child, front = tree.first_child[index], front + 1
        while child >= 0:
            queue[np.uint32(back)] = child
            back += child != inner
            child = tree.next_sibling[np.uint32(child)]


@compile_kernel
def set_parent(tree: Tree, vertex: Index, parent: Index, arc: Index) -> None:
    """Move `vertex` from the children of its parent, if any, to those of `parent`."""
    previous, following = tree.previous_sibling[vertex], tree.next_sibling[vertex]
    if previous >= 0:
        tree.next_sibling[previous] = following
    elif tree.parent[vertex] >= 0:
        tree.first_child[tree.parent[vertex]] = following
    if following >= 0:
        tree.previous_sibling[following] = previous
    following = tree.first_child[parent]
    if following >= 0:
        tree.previous_sibling[following] = vertex
    tree.previous_sibling[vertex], tree.next_sibling[vertex] = -1, following
    tree.first_child[parent], tree.parent[vertex], tree.arc[vertex] = vertex, parent, arc
