"""Solving a flow problem, and validating every solver's result."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from embtime._data.messages import check_choice, warn
from embtime.errors import InfeasibleError, InputTypeError, SolverError
from embtime.flow._problem import FlowProblem, FlowSolution, Solver
from embtime.flow._solvers.backends import highs, ortools
from embtime.flow._solvers.cost_scaling import find_optimum, scaling, solve_from
from embtime.flow._solvers.entries import locate_entries
from embtime.flow._solvers.feasibility import check_path_exists
from embtime.flow._solvers.network import Optimum

SOLVERS: dict[str, Solver] = {"scaling": scaling, "ortools": ortools, "highs": highs}

_MAX_LIBRARY_NODES = 1_500  # metacells × groups; OR-Tools and HiGHS are slower, but need no JIT
_CONSERVATION_TOLERANCE = 1e-6  # of the total mass
_MAX_MASS_RATIO = 10  # the first group's mass over `total`, above which a warning is issued


def check_solver(solver: str | Solver | None) -> None:
    """Raise unless `solver` is a callable or a known name."""
    if solver is not None and not callable(solver):
        check_choice("solver", solver, SOLVERS)


def choose_default_solver(problem: FlowProblem | None) -> str:
    """Return the name of the built-in solver that suits a problem."""
    if problem is not None and problem.mass.size > _MAX_LIBRARY_NODES:
        return "scaling"
    return "ortools" if problem is None or problem.gain is None else "highs"


@dataclass(frozen=True, eq=False)
class WarmStartSolver:
    """The ``"scaling"`` solver, started from the optimum of a problem of the same shape."""

    start: Optimum

    def __call__(self, problem: FlowProblem) -> FlowSolution:
        """Solve `problem`; one of another shape, such as a condition's, is solved from scratch."""
        is_similar = problem.mass.shape == self.start.solution.fitted.shape
        return solve_from(problem, self.start if is_similar else None)


def build_warm_start_solver(
    problem: FlowProblem, solver: str | Solver | None
) -> str | Solver | None:
    """Return a faster equivalent of `solver` for problems near `problem`, or else `solver`.

    Without regularization, ties are common, and each solver breaks them in its own way.
    """
    name = choose_default_solver(problem) if solver is None else solver
    is_equivalent = name == "scaling" or (solver is None and name == "ortools" and problem.spread)
    if is_equivalent:
        with suppress(InfeasibleError):  # only gains make it feasible
            return WarmStartSolver(find_optimum(problem))
    return solver


def solve(problem: FlowProblem, *, solver: str | Solver | None = None) -> FlowSolution:
    """Solve a flow problem, and check the result.

    Parameters
    ----------
    problem
        What to solve.
    solver
        ``"ortools"``, ``"scaling"``, ``"highs"``, or any callable from a problem to a
        :class:`FlowSolution`. By default :func:`scaling` above 1,500 metacells × groups; otherwise
        OR-Tools, or HiGHS if the problem has gains.

    Returns
    -------
    Finite, non-negative, conserved flows, with their objective. Optimal flows are not unique:
    two solvers agree on the objective, and may differ on single arcs.

    Raises
    ------
    InfeasibleError
        If no flow exists; it names the states and times.
    SolverError
        If the solver fails, or its result breaks a constraint.
    """
    if not isinstance(problem, FlowProblem):
        raise InputTypeError(
            "`solve` takes a `FlowProblem`. An atlas's is `et.flow.problem(atlas)`."
        )
    check_solver(solver)
    solver = choose_default_solver(problem) if solver is None else solver
    function = SOLVERS[solver] if isinstance(solver, str) else solver
    check_path_exists(problem)
    if (observed := problem.mass[:, 0].sum()) > _MAX_MASS_RATIO * problem.total:
        warn(
            f"The first group's mass sums to {observed:.3g}, and only `total={problem.total}` "
            "flows. If `mass` holds counts, divide each group by its sum."
        )
    origin = scaling if isinstance(function, WarmStartSolver) else function
    name = getattr(origin, "__qualname__", type(origin).__qualname__)
    name = name if origin in SOLVERS.values() else f"external: {name}"
    return replace(validate_solution(problem, function(problem)), solver=name)


def validate_solution(problem: FlowProblem, solution: Any) -> FlowSolution:
    """Verify a solution against its problem, and compute its objective and residual."""
    metacell_count, tolerance = len(problem.mass), _CONSERVATION_TOLERANCE * problem.total
    try:
        flows = [sparse.csr_array(step, dtype=float, copy=True) for step in solution.flows]
        fitted = np.array(solution.fitted, float)
        lost, gained = (
            np.zeros((metacell_count, problem.n_steps)) if pool is None else np.array(pool, float)
            for pool in (getattr(solution, "lost", None), getattr(solution, "gained", None))
        )
    except (AttributeError, TypeError, ValueError) as error:
        raise SolverError(
            "The solver returned no arrays as `flows` and `fitted`. Return a `FlowSolution`."
        ) from error
    shapes = [array.shape for array in (*flows, fitted, lost, gained)]
    if shapes != [
        *[(metacell_count, metacell_count)] * problem.n_steps,
        problem.mass.shape,
        *[(metacell_count, problem.n_steps)] * 2,
    ]:
        raise _build_solver_error(
            f"do not fit a problem of {metacell_count} metacells and {problem.n_steps} steps"
        )
    for values in (*(step.data for step in flows), fitted, lost, gained):
        if not np.isfinite(values).all():
            raise _build_solver_error("are not finite")
        if (values < -tolerance).any():
            raise _build_solver_error("are negative")
        np.maximum(values, 0, out=values)
    for step in flows:
        step.sum_duplicates()
        step.eliminate_zeros()

    leaving = np.column_stack([step.sum(axis=1) for step in flows]) + lost
    arriving = (
        np.column_stack([np.bincount(step.indices, step.data, metacell_count) for step in flows])
        + gained
    )
    imbalances = (
        leaving - fitted[:, :-1] * problem.gains,
        arriving - fitted[:, 1:],
        lost.sum(axis=0) - gained.sum(axis=0),
        fitted[:, 0].sum() - problem.total,
    )
    residual = max(float(np.abs(imbalance).max()) for imbalance in imbalances)
    if residual > tolerance:
        raise _build_solver_error(f"are not conserved: the largest imbalance is {residual:.3g}")
    bounds = (problem.node_penalty.widths.sum(axis=2), *problem.pool_limits)
    for values, upper_bound in zip((fitted, lost, gained), bounds, strict=True):
        if (values > upper_bound + tolerance).any():
            raise _build_solver_error("exceed what a node or a loss pool may carry")
    min_total = min(problem.least_total, problem.total)
    if problem.gain is not None and fitted.sum(axis=0).min() < min_total - tolerance:
        raise _build_solver_error("carry less than `least_total` in some group")
    objective = (
        sum(map(_compute_transport_cost, flows, problem.costs)) + problem.node_penalty(fitted).sum()
    )
    return FlowSolution(
        flows,
        fitted,
        float(objective),
        lost=lost,
        gained=gained,
        status=str(getattr(solution, "status", "feasible")),
        gap=float(getattr(solution, "gap", np.nan)),
        problem=problem,
        solver=str(getattr(solution, "solver", "external")),
        residual=residual,
    )


def _compute_transport_cost(flow: sparse.csr_array, cost: sparse.csr_array) -> float:
    indices = locate_entries(flow, cost)
    if (indices < 0).any():
        raise _build_solver_error("use a forbidden transition")
    return float((flow.data * cost.data[indices]).sum())


def _build_solver_error(violation: str) -> SolverError:
    return SolverError(f"The solver's flows {violation}. Fix the solver, or use a built-in one.")
