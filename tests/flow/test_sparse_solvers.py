"""Cost scaling lists few arcs, and regularization drops some; neither may change the result."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from embtime.errors import InfeasibleError, InputError, SolverError
from embtime.flow import FlowProblem, _solve, division_gains, solve
from embtime.flow._solvers import cost_scaling, entropic


def build_drifting_problem(seed, n=60, group_count=5, **options):
    """Mass that drifts across a plane, with far more allowed transitions than the solver lists."""
    rng = np.random.default_rng(seed)
    points = rng.random((n, 2))
    positions = np.linspace(0, 1, group_count)
    cells = rng.poisson(30 * np.exp(-((points[:, :1] - positions) ** 2) * rng.uniform(2, 20)))
    squared = ((points[:, None] - points) ** 2).sum(axis=2)
    cost = sparse.csr_array(np.where(squared < 0.5, 1 + 40 * squared, 0))
    return FlowProblem(cells / cells.sum(axis=0), cost, **options)


@pytest.mark.parametrize("arc_count", [1, 8])
@given(
    seed=st.integers(0, 10_000),
    penalty=st.sampled_from(["graded", "published", "release2021"]),
    loss=st.sampled_from([None, np.full(60, 0.05)]),
)
def test_scaling_reaches_the_optimum_with_few_listed_arcs(arc_count, seed, penalty, loss):
    problem = build_drifting_problem(seed, penalty=penalty, loss=loss)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cost_scaling, "_INITIAL_ARC_RANGE", (arc_count, arc_count))
        patch.setattr(cost_scaling, "_LATER_ARC_COUNT", arc_count)
        patch.setattr(_solve, "_MAX_LIBRARY_NODES", 0)
        solution = solve(problem)
    optimum = solve(problem, solver="highs").objective
    assert solution.solver == "scaling"
    assert solution.objective == pytest.approx(optimum, rel=1e-7)
    assert solution.objective - solution.gap <= optimum + 1e-9
    assert solution.gap < 1e-5 * abs(optimum)


@given(
    seed=st.integers(0, 10_000),
    penalty=st.sampled_from(["graded", "published", "release2021"]),
    loss=st.sampled_from([None, np.full(60, 0.05)]),
)
def test_warm_start_reaches_the_optimum_of_another_problem(seed, penalty, loss):
    original, rng = (
        build_drifting_problem(seed, penalty=penalty, loss=loss),
        np.random.default_rng(seed),
    )
    solver = _solve.build_warm_start_solver(original, "scaling")
    mass = rng.poisson(200 * original.mass) + (rng.random(original.mass.shape) < 0.05)
    cost = original.cost.copy()
    cost.data *= np.where(rng.random(cost.nnz) < 0.05, np.inf, rng.uniform(0.8, 1.2, cost.nnz))
    problem = replace(original, mass=mass / mass.sum(axis=0), cost=cost, total=0.9)
    solution = solve(problem, solver=solver)
    assert solution.solver == "scaling"
    assert solution.objective == pytest.approx(solve(problem, solver="ortools").objective, rel=1e-7)
    assert solution.gap < 1e-5 * abs(solution.objective)
    expected = solve(original, solver="scaling").fitted
    np.testing.assert_array_equal(solve(original, solver=solver).fitted, expected)


def test_warm_start_raises_on_infeasible_problem():
    problem = build_drifting_problem(0, penalty="release2021")
    with pytest.raises(InfeasibleError):
        solve(
            replace(problem, total=1.5), solver=_solve.build_warm_start_solver(problem, "scaling")
        )


@given(
    seed=st.integers(0, 10_000),
    penalty=st.sampled_from(["graded", "published"]),
    rate_count=st.sampled_from([1, 3, 60]),
)
def test_scaling_reaches_the_optimum_with_gains(seed, penalty, rate_count):
    problem, rng = build_drifting_problem(seed, penalty=penalty), np.random.default_rng(seed)
    rates = rng.choice(rng.uniform(0, 0.5, rate_count), 60)
    gain = division_gains(problem.mass, rates, np.arange(5))
    problem = replace(problem, gain=gain, least_total=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(cost_scaling, "highs")  # the fallback must not be needed
        solution = solve(problem, solver="scaling")
    assert solution.objective == pytest.approx(solve(problem, solver="highs").objective, rel=1e-8)


def test_scaling_respects_a_binding_least_total():
    problem = build_drifting_problem(0, gain=np.linspace(0.7, 1.1, 60), least_total=0.99)
    assert solve(replace(problem, least_total=0), solver="scaling").fitted[:, -1].sum() < 0.9
    expected = solve(problem, solver="highs").objective
    assert solve(problem, solver="scaling").objective == pytest.approx(expected)


def test_ortools_raises_on_gains():
    with pytest.raises(InputError, match="highs"):
        solve(build_drifting_problem(0, gain=np.ones(60)), solver="ortools")


def test_scaling_matches_ortools_on_many_groups():
    problem = build_drifting_problem(0, n=150, group_count=14, penalty="graded")
    actual, expected = solve(problem, solver="scaling"), solve(problem, solver="ortools")
    assert actual.objective == pytest.approx(expected.objective, abs=1e-5)
    assert np.abs(actual.fitted - expected.fitted).sum(axis=0).max() < 1e-3


def test_scaling_finds_the_only_path_at_the_highest_cost():
    n = 200
    mass = np.full((n, 3), 1 / n)
    cheap, last = np.ones((n, n)), np.zeros((n, n))
    cheap[:, -1], last[-1, 0] = 1e4, 1
    problem = FlowProblem(mass, [sparse.csr_array(cheap), sparse.csr_array(last)])
    problem = replace(problem, penalty="release2021")
    assert solve(problem, solver="scaling").flows[0][:, [-1]].sum() == pytest.approx(0.99)
    with pytest.raises(InfeasibleError):
        solve(replace(problem, total=1.5), solver="scaling")


@pytest.mark.parametrize("solver", ["scaling", "ortools"])
def test_min_cost_flow_solvers_raise_on_extreme_costs(solver):
    problem = build_drifting_problem(0)
    cost = problem.cost.copy()
    cost.data[0] = 1e18
    with pytest.raises(SolverError, match="too far for integers"):
        solve(replace(problem, cost=cost), solver=solver)


@pytest.mark.parametrize("solver", ["scaling", "ortools"])
@pytest.mark.parametrize("spread", [0.5, 2.0])
def test_spread_matches_sinkhorn_scaling(solver, spread, monkeypatch):
    monkeypatch.setattr(entropic, "_MIN_ARC_FRACTION", 0)
    problem = build_drifting_problem(1, n=30, group_count=3, penalty="graded", spread=spread)
    solution, cost = solve(problem, solver=solver), problem.cost.toarray()
    for step, flow in enumerate(solution.flows):
        supply, demand = solution.fitted[:, step : step + 2].T
        plan = np.where(cost > 0, np.exp(-cost / spread), 0)
        for _ in range(5000):
            plan *= (supply / plan.sum(axis=1).clip(1e-300))[:, None]
            plan *= demand / plan.sum(axis=0).clip(1e-300)
        np.testing.assert_allclose(flow.toarray(), plan, atol=1e-8)


def test_spread_leaves_infeasible_arcs_empty():
    cost = sparse.csr_array(np.array([[1.0, 1.0], [0.0, 1.0]]))
    problem = FlowProblem(np.full((2, 2), 0.5), cost, total=1, spread=1.0)
    np.testing.assert_array_equal(solve(problem).flows[0].toarray(), np.eye(2) / 2)
