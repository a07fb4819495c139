"""Which nodes can carry flow, and why a problem has no solution."""

import numpy as np
from scipy import sparse

from embtime._data.messages import format_names
from embtime.errors import InfeasibleError, InputError, SolverError
from embtime.flow._problem import FlowProblem

_HINT = (
    "Add edges between the states (`add_edges`), allow more transitions, use fewer time groups, "
    "or use the default preset, which bridges gaps and estimates growth."
)


def mark_allowed_pairs(cost: sparse.csr_array) -> sparse.csr_array:
    """Mark every stored pair with a one, the free ones included."""
    return sparse.csr_array((np.ones(cost.nnz), cost.indices, cost.indptr), cost.shape)


def _mark_reached_nodes(problem: FlowProblem) -> np.ndarray:
    """Mark the nodes that flow can reach from the first group."""
    (max_lost, max_gained), is_reached = problem.pool_limits, problem.is_open.copy()
    for step, cost in enumerate(problem.costs):
        is_source = is_reached[:, step]
        is_target = max_gained[:, step] * (is_source @ max_lost[:, step]) > 0
        is_target.put(cost.indices[np.repeat(is_source, np.diff(cost.indptr))], True)
        is_reached[:, step + 1] &= is_target
    return is_reached


def _mark_reaching_nodes(problem: FlowProblem) -> np.ndarray:
    """Mark the nodes from which flow can reach the last group."""
    (max_lost, max_gained), reaches_end = problem.pool_limits, problem.is_open.copy()
    for step in reversed(range(problem.n_steps)):
        is_allowed, is_target = mark_allowed_pairs(problem.costs[step]), reaches_end[:, step + 1]
        reaches_end[:, step] &= (
            is_allowed @ is_target + max_lost[:, step] * (is_target @ max_gained[:, step]) > 0
        )
    return reaches_end


def check_path_exists(problem: FlowProblem) -> None:
    """Raise unless some path runs from the first group to the last."""
    if not _mark_reached_nodes(problem)[:, -1].any():
        raise explain_infeasibility(problem)


def check_no_gains(problem: FlowProblem) -> None:
    """Raise unless the problem is a min-cost flow."""
    if problem.gain is not None:
        raise InputError(
            'OR-Tools cannot solve a problem with gains. Use `solver="scaling"` or "highs".'
        )


def check_cost_range(median_cost: float, max_cost: float, max_scale: float) -> None:
    """Raise if the median cost keeps too few digits when all are scaled to integers."""
    if max_scale * median_cost < 1e3:
        raise SolverError(
            f"Costs range from about {median_cost:.3g} to {max_cost:.3g}, too far for integers. "
            'Omit forbidden pairs instead of raising their cost, or use `solver="highs"`.'
        )


def explain_infeasibility(problem: FlowProblem) -> InfeasibleError:
    """Explain, by states and times, why no flow exists."""
    is_reached, reaches_end = _mark_reached_nodes(problem), _mark_reaching_nodes(problem)
    times = list(map(str, range(problem.n_steps + 1) if problem.times is None else problem.times))
    widths = problem.node_penalty.widths.sum(axis=2)

    def format_states(group: int, mask: np.ndarray) -> str:
        order = np.argsort(-problem.mass[:, group], kind="stable")
        order = order[mask[order]]
        return format_names(order if problem.labels is None else np.asarray(problem.labels)[order])

    if not widths.any(axis=0).all():
        empty = np.array(times)[~widths.any(axis=0)]
        return InfeasibleError(
            f"No state has mass at time {format_names(empty)}. Remove or merge it."
        )
    if not is_reached[:, -1].any():
        cut = int(np.argmin(is_reached.any(axis=0)))
        sources = format_states(cut - 1, is_reached[:, cut - 1])
        return InfeasibleError(
            f"No flow is possible from time {times[cut - 1]} to time {times[cut]}: no allowed "
            f"transition leads from the states {sources} to the states "
            f"{format_states(cut, widths[:, cut] > 0)}. {_HINT}"
        )
    is_usable = is_reached & reaches_end
    capacities = np.where(is_usable, widths, 0).sum(axis=0)
    group = int(capacities.argmin())
    is_blocked = (problem.mass[:, group] > 0) & ~is_usable[:, group]
    if capacities[group] < problem.total and is_blocked.any():
        return InfeasibleError(
            f"At time {times[group]} only {capacities[group]:.3g} of the total {problem.total:.3g} "
            f"can pass: the states {format_states(group, is_blocked)} lie on no path through all "
            f"times. {_HINT}"
        )
    return InfeasibleError(
        f"The total {problem.total:.3g} cannot pass within the penalty's widths and the gains. The "
        f"bottleneck is time {times[group]}, with the states "
        f"{format_states(group, is_usable[:, group])}. Widen the penalty, or lower `total` or "
        "`least_total`."
    )
