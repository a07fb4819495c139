"""The convex min-cost flow of mass through metacells over time."""

from embtime._atlas.growth import DivisionRates, LossConstants
from embtime._atlas.settings import FlowSettings
from embtime.flow._api import diagnostics, fit, of_condition, problem, store
from embtime.flow._api import estimate_differentiation as estimate_differentiation
from embtime.flow._diagnostics import Diagnostics
from embtime.flow._diagnostics import warn_of_unmatched as warn_of_unmatched
from embtime.flow._displacement import estimate_stationarity as estimate_stationarity
from embtime.flow._division import division_gains
from embtime.flow._fit import fit_flows as fit_flows
from embtime.flow._model import build_alternative_configs as build_alternative_configs
from embtime.flow._model import build_flow_problem as build_flow_problem
from embtime.flow._penalty import Penalty
from embtime.flow._problem import FlowProblem, FlowSolution, Solver
from embtime.flow._serialization import find_problem_changes as find_problem_changes
from embtime.flow._solve import build_warm_start_solver as build_warm_start_solver
from embtime.flow._solve import check_solver as check_solver
from embtime.flow._solve import solve
from embtime.flow._solvers.backends import highs, ortools
from embtime.flow._solvers.cost_scaling import scaling
from embtime.flow._solvers.entropic import spread_flows

__all__ = [
    "Diagnostics",
    "DivisionRates",
    "FlowProblem",
    "FlowSettings",
    "FlowSolution",
    "LossConstants",
    "Penalty",
    "Solver",
    "diagnostics",
    "division_gains",
    "fit",
    "highs",
    "of_condition",
    "ortools",
    "problem",
    "scaling",
    "solve",
    "spread_flows",
    "store",
]
