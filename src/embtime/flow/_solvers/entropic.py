"""Entropic regularization of each step's flow, with the fitted masses fixed.

A linear program's optimum is a vertex: of two equally good routes it takes one, and sampling noise
decides which. The flow that minimizes cost plus `spread` times negative entropy is unique, and
varies smoothly with the input.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from embtime._numerics.jit import compile_kernel
from embtime._numerics.parallel import run_tasks
from embtime.errors import SolverError
from embtime.flow._problem import FlowProblem, FlowSolution
from embtime.flow._solvers.entries import locate_entries

_COARSE_TOLERANCE, _FINAL_TOLERANCE = 1e-4, 1e-10  # marginal error, over the step's mass
_MIN_ARC_FRACTION = 2e-3  # of both the source's and the target's flow; less is dropped
_MAX_ITERATIONS = 300
_ABSORPTION_INTERVAL = 10  # Newton iterations; keeps the scalings within double precision
_MAX_HALVING_COUNT = 20  # of one Newton step
_MAX_STEP_SIZE = 8.0  # of a potential, in one Newton iteration
_FORCING_TERM = 0.03  # the fraction of the marginal error that a Newton step may leave


def spread_flows(problem: FlowProblem, solution: FlowSolution) -> FlowSolution:
    """Apply the problem's `spread` to a solution, as the built-in solvers do.

    Each step's F minimizes Σ cost · F + spread · Σ F log F with its row and column sums fixed, so
    that F[i, j] = u[i] · exp(−cost[i, j] / spread) · v[j].

    Parameters
    ----------
    problem
        Supplies the costs and the `spread`; with a spread of zero nothing changes.
    solution
        Supplies the mass that leaves and reaches each node, which stays as it is.
    """
    return regularize_flows(problem, solution, np.zeros(problem.mass.T.shape))


def regularize_flows(
    problem: FlowProblem, solution: FlowSolution, potentials: np.ndarray
) -> FlowSolution:
    """Apply the problem's `spread`, from initial groups × metacells potentials of the targets."""
    if problem.spread == 0:
        return solution
    steps = list(zip(solution.flows, problem.costs, potentials[1:], strict=True))
    flows = run_tasks(lambda step: _regularize_step(*step, problem.spread), steps)
    return replace(solution, flows=list(flows))


def _regularize_step(
    flow: sparse.csr_array, cost: sparse.csr_array, initial: np.ndarray, spread: float
) -> sparse.csr_array:
    leaving, arriving = flow.sum(axis=1), flow.sum(axis=0)
    rows, columns = np.flatnonzero(leaving), np.flatnonzero(arriving)
    if not len(rows):
        return flow
    total = leaving.sum()
    supply, demand = leaving[rows] / total, arriving[columns] / total
    is_active = np.repeat(leaving > 0, np.diff(cost.indptr)) & (arriving > 0).take(cost.indices)
    entries = np.flatnonzero(is_active)
    indptr = np.append(entries.searchsorted(cost.indptr[rows]), len(entries))
    column = (np.cumsum(arriving > 0) - 1).take(cost.indices.take(entries))
    log_kernel = cost.data.take(entries) / -spread
    potentials = np.log(demand) + initial[columns] / spread
    plan, potentials = _scale_matrix(
        indptr, column, log_kernel, supply, demand, potentials, _COARSE_TOLERANCE
    )

    # The optimal arcs stay, so that dropping negligible ones cannot make the step infeasible.
    is_optimal, row = np.zeros(cost.nnz + 1, bool), np.repeat(np.arange(len(rows)), np.diff(indptr))
    is_optimal[locate_entries(flow, cost)[flow.data > 0]] = True
    is_optimal = is_optimal.take(entries)
    kept = np.flatnonzero(
        is_optimal | (plan >= _MIN_ARC_FRACTION * np.minimum(supply[row], demand[column]))
    )
    kept = kept[_mark_usable_arcs(row[kept], len(rows) + column[kept], is_optimal[kept])]
    arcs = (kept.searchsorted(indptr), column[kept], log_kernel[kept])
    plan = _scale_matrix(*arcs, supply, demand, potentials, _FINAL_TOLERANCE)[0] * total
    entries = entries[kept]
    layout = (cost.indices[entries], entries.searchsorted(cost.indptr).astype(cost.indptr.dtype))
    return sparse.csr_array((plan, *layout), flow.shape)


def _mark_usable_arcs(tail: np.ndarray, head: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """Mark the arcs on a cycle with the used ones, reversed. No other can carry flow.

    The others would vanish only as potentials grow without bound.
    """
    tails, heads = np.append(tail, head[is_used]), np.append(head, tail[is_used])
    order, size = np.argsort(tails, kind="stable"), head.max() + 1
    layout = (heads[order], tails[order].searchsorted(np.arange(size + 1)))
    graph = sparse.csr_array((np.ones(len(tails)), *layout), (size, size))
    component = connected_components(graph, connection="strong")[1]
    return component[tail] == component[head]


def _scale_matrix(
    indptr: np.ndarray,
    columns: np.ndarray,
    log_kernel: np.ndarray,
    supply: np.ndarray,
    demand: np.ndarray,
    potentials: np.ndarray,
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Find column potentials by damped Newton steps, since Sinkhorn's stall on a branching graph.

    Each row divides its supply in proportion to exp(`log_kernel` + potentials). Returns that plan,
    as a value for each stored entry, and the potentials at which it meets the demand.
    """
    layout, sizes = (indptr.astype(np.uint32), columns.astype(np.uint32)), np.diff(indptr)
    # Changes are kept apart from `potentials`, whose magnitude would absorb the last in rounding.
    log_plan = log_kernel + potentials.take(columns)
    for _ in range(_MAX_ITERATIONS // _ABSORPTION_INTERVAL):
        log_plan -= np.repeat(np.maximum.reduceat(log_plan, indptr[:-1]), sizes)
        plan, changes = np.exp(log_plan), np.zeros(len(demand))
        work_arrays = (np.empty(len(supply)), np.empty((8, len(demand))))
        marginal_error = _run_newton_steps(
            *layout, plan, supply, demand, tolerance, changes, *work_arrays
        )
        potentials = potentials + changes
        if marginal_error < tolerance:
            return plan, potentials
        log_plan += changes.take(columns)
    raise SolverError(
        f"Entropic regularization did not converge in {_MAX_ITERATIONS} Newton iterations "
        f"(marginal error {marginal_error:.2g}, tolerance {tolerance:.2g}). "
        "Increase `spread`, or set `spread=0` to disable regularization."
    )


@compile_kernel
def _run_newton_steps(
    indptr: np.ndarray,
    columns: np.ndarray,
    plan: np.ndarray,
    supply: np.ndarray,
    demand: np.ndarray,
    tolerance: float,
    changes: np.ndarray,
    row_sums: np.ndarray,
    work_arrays: np.ndarray,
) -> float:
    """Scale `plan` in place, add its columns' log factors to `changes`, and return its error."""
    arriving, diagonal, preconditioner = work_arrays[0], work_arrays[1], work_arrays[2]
    deficit, step, factors = work_arrays[3], work_arrays[4], work_arrays[5]
    step[:], marginal_error = 0.0, np.inf
    for iteration in range(_ABSORPTION_INTERVAL + 1):
        for _ in range(_MAX_HALVING_COUNT):  # until the dual objective does not fall
            gain = 0.0
            for j in range(len(demand)):
                factors[j] = np.exp(step[j])
                gain += demand[j] * step[j]
            for i in range(len(supply)):
                row_sum = 0.0
                for entry in range(indptr[i], indptr[i + 1]):
                    row_sum += plan[entry] * factors[columns[entry]]
                row_sums[i] = row_sum
                gain -= supply[i] * np.log(row_sum / supply[i])
            if iteration == 0 or gain >= -1e-13:
                break
            for j in range(len(demand)):
                step[j] /= 2

        arriving[:], preconditioner[:], marginal_error = 0.0, 0.0, 0.0
        for i in range(len(supply)):
            row_factor, inverse_supply = supply[i] / row_sums[i], 1 / supply[i]
            for entry in range(indptr[i], indptr[i + 1]):
                plan[entry] = value = plan[entry] * row_factor * factors[columns[entry]]
                arriving[columns[entry]] += value
                preconditioner[columns[entry]] += value * (1 - value * inverse_supply)
        for j in range(len(demand)):
            changes[j] += np.log(factors[j])
            deficit[j], step[j] = demand[j] - arriving[j], 0.0
            damping = abs(deficit[j]) / _MAX_STEP_SIZE + 1e-12 * demand[j]
            diagonal[j] = arriving[j] + damping
            preconditioner[j] = 1 / (abs(preconditioner[j]) + damping)
            marginal_error += abs(deficit[j])
        if marginal_error < tolerance or iteration == _ABSORPTION_INTERVAL:
            break
        cg_tolerance = max(_FORCING_TERM * marginal_error, tolerance / 4)
        hessian = (indptr, columns, plan, supply, diagonal, preconditioner)
        _solve_newton_system(*hessian, deficit, cg_tolerance, step, work_arrays[6], work_arrays[7])
    return marginal_error


@compile_kernel
def _solve_newton_system(
    indptr: np.ndarray,
    columns: np.ndarray,
    plan: np.ndarray,
    supply: np.ndarray,
    diagonal: np.ndarray,
    preconditioner: np.ndarray,
    residual: np.ndarray,
    cg_tolerance: float,
    solution: np.ndarray,
    direction: np.ndarray,
    product: np.ndarray,
) -> None:
    """Solve (diag(`diagonal`) − Pᵀ diag(1 / `supply`) P) x = `residual` by conjugate gradients."""
    n, rho, direction[:] = len(residual), np.inf, 0.0
    for _ in range(4 * n + 20):
        previous_rho, rho, residual_norm = rho, 0.0, 0.0
        for j in range(n):
            rho += preconditioner[j] * residual[j] * residual[j]
            residual_norm += abs(residual[j])
        if residual_norm < cg_tolerance:
            return
        for j in range(n):
            direction[j] = preconditioner[j] * residual[j] + rho / previous_rho * direction[j]
            product[j] = diagonal[j] * direction[j]
        for i in range(len(indptr) - 1):
            row_product = 0.0
            for entry in range(indptr[i], indptr[i + 1]):
                row_product += plan[entry] * direction[columns[entry]]
            row_product /= supply[i]
            for entry in range(indptr[i], indptr[i + 1]):
                product[columns[entry]] -= plan[entry] * row_product
        curvature = 0.0
        for j in range(n):
            curvature += direction[j] * product[j]
        if not curvature > 0:
            return
        for j in range(n):
            solution[j] += rho / curvature * direction[j]
            residual[j] -= rho / curvature * product[j]
