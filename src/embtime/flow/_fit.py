"""The flow stage."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from embtime._atlas.accessors import SolverSummary
from embtime._atlas.config import FitConfig
from embtime._atlas.flows import FlowResult, Manifold
from embtime._atlas.metacells import Metacells
from embtime._atlas.times import TimeAssignment, count_node_cells, select_condition
from embtime._data.messages import warn
from embtime._numerics.normalization import scale_rows
from embtime._numerics.statistics import divide_safely
from embtime.errors import InfeasibleError, InputError
from embtime.flow._model import build_flow_problem, get_growth_model
from embtime.flow._problem import FlowProblem, Solver
from embtime.flow._serialization import apply_problem_changes, serialize_problem
from embtime.flow._solve import SOLVERS, choose_default_solver, solve

_MIN_RETAINED_FRACTION = 2.0**-4  # per step; bounds the growth reported for a vanishing tissue


def fit_flows(
    metacells: Metacells,
    times: TimeAssignment,
    manifold: Manifold,
    config: FitConfig,
    solver: str | Solver | None = None,
    *,
    with_conditions: bool = True,
    transform_problem: Callable[[FlowProblem], FlowProblem] | None = None,
    problem: FlowProblem | None = None,
) -> FlowResult:
    """Solve the flows of the configured cells, and those of each condition among them.

    `transform_problem` is applied to each problem, after the user's changes. `problem` is that of
    all configured cells, if it has been built.
    """
    solver = solver or _get_stored_solver(config)
    metacells, times = select_condition(metacells, times, config.condition)

    def solve_model(
        metacells: Metacells, times: TimeAssignment, problem: FlowProblem | None = None
    ) -> FlowResult:
        if problem is None:
            problem = build_flow_problem(metacells, times, manifold, config)
            problem = apply_problem_changes(problem, config.overrides.problem_changes)
        if transform_problem is not None:
            problem = transform_problem(problem)
        return summarize_solution(solve(problem, solver=solver), metacells, times, config)

    result, table = solve_model(metacells, times, problem), metacells.pools.table
    names = table["condition"].unique().sort_values() if "condition" in table else []
    conditions = {}
    for name in names if with_conditions and len(names) > 1 else []:
        selected = select_condition(metacells, times, name)
        if selected[1].group_count < 2:
            warn(f"The condition {name!r} has cells in one time group at most, so it has no flows.")
            continue
        try:
            conditions[name] = solve_model(*selected)
        except InfeasibleError as error:
            warn(f"The condition {name!r} has no flows of its own. {error}")
    return replace(result, conditions=conditions)


def summarize_solution(
    solution: Any, metacells: Metacells, times: TimeAssignment, config: FitConfig
) -> FlowResult:
    """Express a validated solution in observed fractions."""
    problem = solution.problem
    scale = np.ones(problem.mass.shape) if problem.scale is None else problem.scale
    fitted = solution.fitted * scale
    steps = list(enumerate(solution.flows))
    arriving = np.column_stack([flow @ scale[:, step + 1] for step, flow in steps])
    leaving = fitted[:, :-1]
    retained = divide_safely(
        arriving, leaving * _compute_dilution(metacells, times, config, scale), 1.0
    )
    log_change = np.log2(np.maximum(retained, _MIN_RETAINED_FRACTION))
    return FlowResult(
        flows=tuple(_scale_flow(flow, scale[:, step]) for step, flow in steps),
        fitted=fitted,
        growth=divide_safely(
            (log_change * leaving).sum(axis=1), leaving @ np.diff(times.group_times)
        ),
        lost=solution.lost * scale[:, :-1],
        gained=solution.gained * scale[:, 1:],
        summary=SolverSummary(
            solution.solver, solution.status, solution.objective, solution.residual, solution.gap
        ),
        problem=serialize_problem(problem),
        solver_override=None
        if solution.solver == choose_default_solver(problem)
        else solution.solver,
    )


def _scale_flow(flow: sparse.csr_array, row_factors: np.ndarray) -> sparse.csr_array:
    scaled = scale_rows(flow, row_factors).copy()
    scaled.eliminate_zeros()
    return scaled


def _compute_dilution(
    metacells: Metacells, times: TimeAssignment, config: FitConfig, scale: np.ndarray
) -> np.ndarray | float:
    """Return the factor per step by which late types displace the others, which is not growth."""
    if get_growth_model(config).form == "estimate" or config.overrides.late_types is None:
        return 1.0
    is_late = metacells.mark_members(config.overrides.late_types, "late_types")
    largest = (count_node_cells(metacells, times).sum(axis=1) * ~is_late).argmax()
    return divide_safely(scale[largest, 1:], scale[largest, :-1], 1.0)


def _get_stored_solver(config: FitConfig) -> str | None:
    name = config.overrides.solver
    if name is not None and name not in SOLVERS:
        raise InputError(
            f"This atlas was solved by your own solver ({name}). Pass it again as `solver`, or "
            'choose a built-in one with `solver="ortools"`.'
        )
    return name
