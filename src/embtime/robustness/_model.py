"""An atlas's flow model without its genes, to be solved on other cells or assumptions."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final, TypeVar

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from embtime import flow
from embtime._atlas.assembly import write_stages
from embtime._atlas.config import FitConfig, read_config
from embtime._atlas.flows import FlowResult, Manifold, read_condition_flows, read_manifold
from embtime._atlas.growth import GrowthModel
from embtime._atlas.metacells import Metacells, read_metacells
from embtime._atlas.schema import check_atlas, copy_without_expression
from embtime._atlas.times import TimeAssignment, group_cell_counts, read_times, select_condition
from embtime._atlas.views import attach_expression
from embtime._numerics.parallel import limit_workers, run_tasks
from embtime._numerics.statistics import divide_safely
from embtime.errors import EmbtimeWarning, MissingKeyError
from embtime.robustness._alternatives import Alternative, Hypothesis
from embtime.robustness._omissions import Omission

Task = TypeVar("Task")
Result = TypeVar("Result")

_PER_STEP_KEYS = ("displacement_weights",)  # arrays of a stored problem without a metacell axis


@dataclass(frozen=True, eq=False)
class ReplicaModel:
    """The inputs that a worker needs to solve an atlas's flows again."""

    #: Without genes.
    metacells: Metacells
    times: TimeAssignment
    manifold: Manifold
    #: Its overrides lead to exactly the problem that the atlas solved.
    config: FitConfig
    #: The masses of that problem, before any changes by the user.
    mass: np.ndarray
    #: That problem, with the changes.
    problem: flow.FlowProblem
    solver: str | flow.Solver | None
    with_conditions: bool
    #: The solved problem differs from the model's although the user changed nothing, as in format
    #: 1. Those differences describe all cells together, and do not apply to a condition.
    has_implicit_changes: bool

    @classmethod
    def from_anndata(
        cls, atlas: AnnData, solver: str | flow.Solver | None, *, with_conditions: bool
    ) -> "ReplicaModel":
        """Capture a fitted atlas's model, even if its annotation has changed since."""
        check_atlas(atlas)
        flow.check_solver(solver)
        config, manifold = read_config(atlas), read_manifold(atlas)
        metacells, times = select_condition(
            replace(read_metacells(atlas), profiles=None),
            replace(read_times(atlas), order=None, similarity=None),
            config.condition,
        )
        config = _resolve_type_names(config, metacells)
        problem = flow.build_flow_problem(metacells, times, manifold, config)
        solved = flow.problem(atlas)
        changes = flow.find_problem_changes(problem, solved)
        is_implicit = changes is not None and config.overrides.problem_changes is None
        config = config.replace_overrides(problem_changes=changes)
        with_conditions = with_conditions and bool(read_condition_flows(atlas))
        return cls(
            metacells,
            times,
            manifold,
            config,
            problem.mass,
            solved,
            solver,
            with_conditions,
            is_implicit,
        )

    def add_warm_start(self) -> "ReplicaModel":
        """Return a model whose solver starts from the atlas's optimum, if it can."""
        solver = self.solver or self.config.overrides.solver
        warm_solver = flow.build_warm_start_solver(self.problem, solver)
        return self if warm_solver is solver else replace(self, solver=warm_solver)

    def count_samples(self) -> float:
        """Return the harmonic mean of the groups' embryo counts; a pooled stage is one sample."""
        table = group_cell_counts(self.metacells, self.times)
        if "embryo" not in table:
            return 1.0
        counts = table[table["time_group"] >= 0].groupby("time_group")["embryo"].nunique()
        return float(1 / (1 / counts.clip(lower=1)).mean())

    def omit_cells(self, omission: Omission) -> Metacells:
        """Return the metacells with the cells that remain."""
        table = group_cell_counts(self.metacells, self.times)
        return self.metacells.replace_cell_counts(omission.count_remaining(table))

    def solve_without(self, omission: Omission) -> FlowResult:
        """Solve the flows of the cells that remain, on the same metacells and manifold."""
        metacells = self.omit_cells(omission)
        config = self.adapt_config(metacells, self.manifold, self.config, slice(None))
        return self.solve_flows(metacells, self.manifold, config)

    def solve_alternative(self, alternative: Alternative) -> FlowResult:
        """Solve the flows of all cells under an alternative model."""
        if isinstance(alternative, Hypothesis):
            config = flow.build_alternative_configs(self.config)[alternative.name]
            return self.solve_flows(self.metacells, self.manifold, config)
        transform = partial(
            alternative.transform_problem,
            centroids=self.metacells.centroids,
            sample_count=self.count_samples(),
        )
        return self.solve_flows(self.metacells, self.manifold, self.config, transform, self.problem)

    def adapt_config(
        self, metacells: Metacells, manifold: Manifold, config: FitConfig, rows: np.ndarray | slice
    ) -> FitConfig:
        """Adapt the overrides to `metacells`, which correspond to the originals at `rows`."""
        overrides = config.overrides
        growth, changes = overrides.growth, _select_rows(overrides.problem_changes, rows)
        config = config.replace_overrides(
            tolerance=_select_rows(overrides.tolerance, rows),
            growth=growth and replace(growth, values=_select_rows(growth.values, rows)),
            problem_changes=changes,
        )
        if changes is None or not isinstance(changes.get("penalty"), Mapping):
            return config
        # A user's penalty replaces the masses, so it is scaled as they are.
        mass = flow.build_flow_problem(metacells, self.times, manifold, config).mass
        factor = divide_safely(mass, self.mass[rows], 1.0)[..., None]
        widths = np.where(factor > 0, changes["penalty"]["widths"], 0) * factor
        penalty = changes["penalty"] | {"widths": widths}
        return config.replace_overrides(problem_changes=changes | {"penalty": penalty})

    def solve_flows(
        self,
        metacells: Metacells,
        manifold: Manifold,
        config: FitConfig,
        transform_problem: Callable[[flow.FlowProblem], flow.FlowProblem] | None = None,
        problem: flow.FlowProblem | None = None,
    ) -> FlowResult:
        """Run the flow stage; `problem` is that of all cells, if it is known."""
        fit_flows = partial(
            flow.fit_flows,
            metacells,
            self.times,
            manifold,
            solver=self.solver,
            transform_problem=transform_problem,
            problem=problem,
        )
        with suppress_warnings():
            if not (self.with_conditions and self.has_implicit_changes):
                return fit_flows(config, with_conditions=self.with_conditions)
            conditions = fit_flows(config.replace_overrides(problem_changes=None)).conditions
            return replace(fit_flows(config, with_conditions=False), conditions=conditions)

    def assemble_atlas(self, atlas: AnnData, flows: FlowResult, omission: Omission) -> AnnData:
        """Return the result of a solve as an atlas that shares the genes of `atlas`."""
        replica, metacells = copy_without_expression(atlas), self.omit_cells(omission)
        config = self.adapt_config(metacells, self.manifold, self.config, slice(None))
        write_stages(replica, metacells, self.times, self.manifold, flows, config)
        return attach_expression(replica, atlas)


def run_fits(
    function: Callable[[Task], Result],
    tasks: Sequence[Task],
    label: str,
    n_jobs: int | None,
    client: Any,
    *,
    use_threads: bool = False,
) -> list[Result]:
    """Run fits on a cluster, or else on local processes or threads."""
    with limit_workers(n_jobs, client), suppress_warnings():
        on: Final = "cluster or threads" if use_threads else "cluster or processes"
        return list(run_tasks(function, tasks, label=label, on=on))


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Suppress the warnings that the original fit has already issued."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EmbtimeWarning)
        yield


def _resolve_type_names(config: FitConfig, metacells: Metacells) -> FitConfig:
    """Convert tolerances and growth that are set by type to arrays.

    If a type has since been renamed, the option is dropped; the solved problem's values remain.
    """

    def broadcast_values(values: pd.DataFrame, default: float) -> np.ndarray | None:
        try:
            return metacells.broadcast_values(values, "overrides", default)
        except MissingKeyError:
            return None

    tolerance, growth = config.overrides.tolerance, config.overrides.growth
    if isinstance(tolerance, pd.DataFrame):
        tolerance = broadcast_values(tolerance, np.nan)
    if growth is not None and isinstance(growth.values, pd.DataFrame):
        values = broadcast_values(growth.values, growth.default_rate or 0.0)
        growth = GrowthModel("none") if values is None else replace(growth, values=values)
    return config.replace_overrides(tolerance=tolerance, growth=growth)


def _select_rows(stored: Any, rows: np.ndarray | slice) -> Any:
    """Index everything in `stored` that has a row per metacell."""
    if isinstance(rows, slice):
        return stored
    if isinstance(stored, Mapping):
        return {
            key: value if key in _PER_STEP_KEYS else _select_rows(value, rows)
            for key, value in stored.items()
        }
    if sparse.issparse(stored):
        return sparse.csr_array(stored)[rows][:, rows]
    return stored[rows] if np.ndim(stored) else stored
