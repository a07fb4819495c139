"""Jackknife samples of an atlas ("replicas"), and its flows under alternative models."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal, TypeAlias, TypeVar

import joblib
import numpy as np
import pandas as pd
from anndata import AnnData

from embtime import flow
from embtime._atlas.accessors import get_cell_count_table
from embtime._atlas.expression import get_gene_index
from embtime._atlas.flows import FlowResult
from embtime._atlas.views import attach_expression, subset_expression
from embtime._data.genes import select_gene_indices
from embtime._data.messages import check_range, format_names, warn
from embtime._numerics.parallel import limit_workers, split_range
from embtime._numerics.random import Rng, parse_seed
from embtime.errors import InfeasibleError, InputError
from embtime.robustness._alternatives import Alternative, plan_alternatives
from embtime.robustness._model import ReplicaModel, run_fits
from embtime.robustness._omissions import Omission, parse_omission, plan_jackknife
from embtime.robustness._rebuild import AtlasRebuilder
from embtime.robustness._statistics import Statistic, parse_statistic

Uncertainty: TypeAlias = Literal["both", "sampling", "model"]
Task = TypeVar("Task", bound=Omission | Alternative)
Result = TypeVar("Result")

_MIN_BATCH_COUNT = 16  # for load balancing and a useful progress bar
# Solves × metacells × groups, above which processes repay their start-up; empirical. Threads share
# the GIL for about half of a solve.
_MAX_THREADED_NODES = 200_000


@dataclass(frozen=True)
class _Fit:
    omission: Omission
    flows: FlowResult
    #: With `cells`: the rebuilt atlas, and the expression of the original metacells.
    rebuilt: AnnData | None = None
    expression: np.ndarray | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Replicas(Mapping[str, AnnData]):
    """The result of :func:`leave_one_out`: a jackknife sample of the atlas for each omission.

    Replicas share memory with the atlas, so copy one before modifying it.
    """

    #: The original atlas; if the metacells were rebuilt, with only the selected genes.
    atlas: AnnData
    #: A row per replica: its ``time_group``, and whether ``"embryos"`` or ``"cells"`` were
    #: ``resampled`` there.
    design: pd.DataFrame
    #: Whether the metacells were rebuilt.
    is_rebuilt: bool
    _model: ReplicaModel
    _fits: dict[str, _Fit]
    _alternatives: dict[Alternative, FlowResult]

    def __repr__(self) -> str:
        form = "rebuilt" if self.is_rebuilt else "fixed"
        return f"Replicas({len(self)}, resampling {self.resampled}, with {form} metacells)"

    def __len__(self) -> int:
        return len(self._fits)

    def __iter__(self) -> Iterator[str]:
        return iter(self._fits)

    def __getitem__(self, name: str) -> AnnData:
        rebuilt = self._fits[name].rebuilt
        return self.on_same_metacells(name) if rebuilt is None else rebuilt

    @property
    def resampled(self) -> str:
        """``"embryos"``, ``"cells"``, or ``"embryos and cells"``."""
        return " and ".join(sorted(set(self.design["resampled"]), reverse=True))

    def on_same_metacells(self, name: str) -> AnnData:
        """Return a replica on the original metacells and manifold, even if they were rebuilt."""
        fit = self._fits[name]
        atlas = self._model.assemble_atlas(self.atlas, fit.flows, fit.omission)
        if fit.expression is None:
            return atlas
        return attach_expression(atlas, AnnData(fit.expression, var=atlas.var))

    def table(
        self,
        statistic: Statistic = "transitions",
        *,
        groupby: str | None = "cell_type",
        start: int | None = None,
        stop: int | None = None,
        start_time: float | str | None = None,
        stop_time: float | str | None = None,
    ) -> pd.DataFrame:
        """Compute a statistic in each replica, to find the embryos on which a result depends.

        The options are those of :func:`intervals`. The table has a row per value of the statistic
        and a column per replica.
        """
        time_range = (start, stop, start_time, stop_time)
        function = parse_statistic(self.atlas, statistic, groupby, *time_range)
        labels = function.evaluate(self.atlas).index
        values = [function.evaluate_aligned(replica, labels) for replica in self.values()]
        return pd.DataFrame(np.column_stack(values), labels, self.design.index)


def replica(
    atlas: AnnData,
    omit: str | Iterable[str] = (),
    *,
    cells: AnnData | None = None,
    solver: str | flow.Solver | None = None,
    n_jobs: int | None = None,
) -> AnnData:
    """Refit an atlas without some embryos, with the ranks and the time groups fixed.

    Parameters
    ----------
    atlas
        A fitted atlas; it is not modified.
    omit
        Names of embryos. With none, the result has the atlas's flows.
    cells, solver, n_jobs
        As in :func:`leave_one_out`.
    """
    model = ReplicaModel.from_anndata(atlas, solver, with_conditions=True)
    omission = parse_omission(get_cell_count_table(atlas), omit)
    with limit_workers(n_jobs):
        if cells is None:
            return model.assemble_atlas(atlas, model.solve_without(omission), omission).copy()
        rebuilder = AtlasRebuilder.from_anndata(atlas, cells, model, np.arange(atlas.n_vars))
        return rebuilder.rebuild_without(omission).copy()


def leave_one_out(
    atlas: AnnData,
    *,
    cells: AnnData | None = None,
    genes: Iterable[str] | None = None,
    per_group: int | None = None,
    solver: str | flow.Solver | None = None,
    n_jobs: int | None = None,
    client: Any = None,
    rng: Rng = 0,
) -> Replicas:
    """Refit the atlas without each embryo in turn, with the ranks and the time groups fixed.

    This is the jackknife of Mittnenzweig et al. 2021, Cell 184:2825. The atlas's overrides apply
    to every replica. Where a group has one embryo, or there are no embryos, a tenth of its cells
    is omitted at a time. The alternative models that :func:`intervals` needs are solved too.

    Parameters
    ----------
    atlas
        A fitted atlas; it is not modified.
    cells
        Without them, only masses and flows are recomputed. With the cells that the atlas was
        fitted to, each replica also has new metacells, from the same feature genes, and a new
        manifold. Each metacell takes the name and annotations of the best-correlated original,
        which is ``obs["original"]``; a second one is named like ``"M7.2"``.
    genes
        With `cells`, the genes whose expression the replicas store; by default the features.
    per_group
        The maximum number of replicas per time group. Several embryos are then omitted at a time.
    solver
        As in :func:`embtime.flow.solve`; required if the atlas was solved by a custom solver.
    n_jobs, client
        The number of cores, or a ``dask.distributed.Client``. Neither affects results.
    rng
        The seed of the folds of cells and of the model perturbations.

    Returns
    -------
    The replicas. Pass them to :func:`intervals`, once for each statistic.
    """
    if per_group is not None:
        check_range("per_group", per_group, 2)
    if genes is not None and cells is None:
        raise InputError("`genes` needs `cells`; otherwise replicas keep the atlas's expression.")
    model = ReplicaModel.from_anndata(atlas, solver, with_conditions=True)
    rebuilder = None
    if cells is not None:
        gene_indices = np.flatnonzero(atlas.var["feature"])
        if genes is not None:
            gene_indices = select_gene_indices(get_gene_index(atlas), genes, "genes")
        rebuilder = AtlasRebuilder.from_anndata(atlas, cells, model, gene_indices)
        atlas = subset_expression(atlas, gene_indices)
    return fit_replicas(
        atlas,
        model,
        rebuilder=rebuilder,
        per_group=per_group,
        n_jobs=n_jobs,
        client=client,
        rng=rng,
    )


def fit_replicas(
    atlas: AnnData,
    model: ReplicaModel,
    *,
    rebuilder: AtlasRebuilder | None = None,
    per_group: int | None = None,
    uncertainty: Uncertainty = "both",
    n_jobs: int | None,
    client: Any,
    rng: Rng,
) -> Replicas:
    """Solve the jackknife samples and the alternative models that `uncertainty` needs."""
    seed, cell_count_table = parse_seed(rng), get_cell_count_table(atlas)
    omissions = [] if uncertainty == "model" else plan_jackknife(cell_count_table, per_group, seed)
    alternatives = [] if uncertainty == "sampling" else plan_alternatives(seed)
    use_threads = rebuilder is None and not callable(model.solver)  # it may not be thread-safe
    use_threads &= (len(omissions) + len(alternatives)) * model.mass.size <= _MAX_THREADED_NODES
    run = partial(run_fits, n_jobs=n_jobs, client=client, use_threads=use_threads)
    # A local process is sent the model and the counts with each task, and a cluster once.
    batch_size = 1
    if not use_threads and client is None:
        batch_count = max(_MIN_BATCH_COUNT, 2 * joblib.effective_n_jobs(n_jobs or 1))
        batch_size = max(len(omissions) // batch_count, 1)
    batches = [omissions[rows] for rows in split_range(len(omissions), batch_size)]
    fit_batch = partial(_fit_omissions, model.add_warm_start() if omissions else model, rebuilder)
    results = chain.from_iterable(run(fit_batch, batches, "Replicas"))
    fits = _remove_failures(dict(zip(omissions, results, strict=True)), "without")
    solutions = run(partial(_fit_alternative, model), alternatives, "Models")
    design = pd.DataFrame(
        {
            "time_group": [omission.group for omission in fits],
            "resampled": ["cells" if omission.n_folds else "embryos" for omission in fits],
        },
        pd.Index([omission.name for omission in fits], dtype=object, name="omitted"),
    )
    single_embryo_groups = sorted({omission.group for omission in fits if omission.n_folds})
    if single_embryo_groups and "embryo" in cell_count_table:
        warn(
            f"The time groups {single_embryo_groups} have one embryo each, so their cells were "
            "resampled. Differences between embryos are not measured there."
        )
    return Replicas(
        attach_expression(atlas, atlas),  # a shallow copy, unaffected by later edits of `atlas`
        design,
        rebuilder is not None,
        model,
        {omission.name: fit for omission, fit in fits.items()},
        _remove_failures(dict(zip(alternatives, solutions, strict=True)), "under"),
    )


def iterate_alternatives(replicas: Replicas) -> Iterator[tuple[Alternative, AnnData]]:
    """Yield each alternative model, and the atlas with its flows."""
    for alternative, flows in replicas._alternatives.items():
        yield alternative, replicas._model.assemble_atlas(replicas.atlas, flows, Omission())


def _fit_omissions(
    model: ReplicaModel, rebuilder: AtlasRebuilder | None, omissions: Sequence[Omission]
) -> list[_Fit | InfeasibleError]:
    results: list[_Fit | InfeasibleError] = []
    for omission in omissions:
        try:
            rebuilt = expression = None
            if rebuilder is not None:
                atlas = rebuilder.rebuild_without(omission)
                rebuilt = subset_expression(atlas, rebuilder.gene_indices)
                expression = rebuilder.compute_expression_without(omission)
            results.append(_Fit(omission, model.solve_without(omission), rebuilt, expression))
        except InfeasibleError as error:
            results.append(error)
    return results


def _fit_alternative(model: ReplicaModel, alternative: Alternative) -> FlowResult | InfeasibleError:
    try:
        return model.solve_alternative(alternative)
    except InfeasibleError as error:
        return error


def _remove_failures(
    results: Mapping[Task, Result | InfeasibleError], preposition: str
) -> dict[Task, Result]:
    """Drop infeasible fits with a warning; raise if they are the majority."""
    successes = {
        task: result for task, result in results.items() if not isinstance(result, InfeasibleError)
    }
    if failures := [task for task in results if task not in successes]:
        names = format_names(task.name for task in failures)
        message = f"No flow exists {preposition} {names}. {results[failures[0]]}"
        if len(failures) > len(successes):
            raise InfeasibleError(message)
        warn(f"{message} These fits are excluded, so the intervals may be too narrow.")
    return successes
