"""The stages, called in order. `fit` and `refit` are exported at the top level."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
from anndata import AnnData

from embtime import flow
from embtime._atlas.assembly import build_atlas, write_stages
from embtime._atlas.cells import (
    check_slots_available,
    list_fit_slots,
    read_cells_embryos,
    write_fit_results,
)
from embtime._atlas.config import FitConfig, read_config
from embtime._atlas.flows import parse_transition_priors
from embtime._atlas.growth import Growth, PerMetacell
from embtime._atlas.metacells import Metacells, read_metacells
from embtime._atlas.overrides import Edges, Transitions, parse_overrides
from embtime._atlas.settings import Preset, parse_preset
from embtime._atlas.times import TimeAssignment, read_known_embryos, read_order
from embtime._data.annotations import ColumnKeys
from embtime._data.dataset import Dataset, InputOptions
from embtime._data.names import parse_names
from embtime._data.remote import call_on_worker
from embtime._embedding.cells import compute_embedding
from embtime._numerics.parallel import limit_workers
from embtime._numerics.random import Rng, parse_seed
from embtime.manifold import build_manifold, check_manifold_input
from embtime.metacells import build_metacells, check_metacell_input
from embtime.ordering import assign_times, check_time_input, reassign_times, warn_about_time_groups


def fit(
    cells: AnnData,
    *,
    embryo_key: str | None = None,
    time_key: str | None = None,
    stage_key: str | None = None,
    size_key: str | None = None,
    harvest_key: str | None = None,
    first: str | None = None,
    span: tuple[float, float] | None = None,
    time_unit: str | None = None,
    n_groups: int | None = None,
    group_borders: Sequence[int] | None = None,
    batch_key: str | None = None,
    condition_key: str | None = None,
    cell_type_key: str | None = None,
    metacell_key: str | None = None,
    clone_key: str | None = None,
    embryos: pd.DataFrame | pd.Series | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    use_rep: str | None = None,
    normalized: bool = False,
    features: Iterable[str] | None = None,
    exclude_genes: Iterable[str] | None = None,
    order_exclude: Iterable[str] | None = None,
    late_types: Iterable[str] | None = None,
    add_edges: Edges | None = None,
    remove_edges: Edges | None = None,
    terminal_types: Iterable[str] | None = None,
    allowed_transitions: "Transitions | None" = None,
    growth: Growth = "preset",
    tolerance: PerMetacell | None = None,
    missing: str = "raise",
    preset: str | Preset = "default",
    solver: str | flow.Solver | None = None,
    key_added: str = "",
    n_jobs: int | None = None,
    client: Any = None,
    rng: Rng = 0,
) -> AnnData:
    """Build a timed atlas: metacells, the order of embryos, the manifold and its flows.

    The method is that of Mittnenzweig et al. 2021, Cell 184:2825, refined.

    Parameters
    ----------
    cells
        Raw counts or `normalized` values: in memory, backed or in Dask. Gains ``obs["metacell"]``,
        ``obs["time_group"]`` and ``var["feature"]``, and ``obs["embryo_rank"]`` and
        ``obs["embryo_time"]`` where embryos were ordered. Nothing is written if the fit fails.
    embryo_key
        Each cell's embryo. Embryos are the replicates, and are ordered unless `time_key` or
        `embryos` is set.
    time_key
        Each cell's known time, as numbers or ordered categories. Its values are the groups.
    stage_key, size_key, harvest_key
        Each embryo's approximate stage, size and nominal age, which may be missing or wrong. Each
        is checked against the cells. Any one sets the direction of time; size and harvest time
        also set the clock.
    first
        An early embryo, to set the direction.
    span, time_unit
        The times of the first and last groups, and the name of their unit. Without `span`,
        harvest times or numeric known times, time is relative.
    n_groups, group_borders
        The number of time groups, or the last rank of each but the final one.
    batch_key
        Each cell's litter or experiment.
    condition_key
        Each cell's condition. Each also gets flows of its own: see
        :func:`embtime.flow.of_condition`.
    cell_type_key
        Each cell's type, which names the metacells.
    metacell_key
        Your own partition. Missing values, −1 and ``"Outliers"`` mark outliers.
    clone_key
        Each cell's clone barcode, which may be missing. Flows favor transitions within clones.
    embryos
        Your own table, indexed by embryo: ``time`` or ``rank``, and perhaps ``time_group``.
        It may be an edited copy of ``atlas.uns["embryos"]``.
    layer, gene_symbols
        The layer that contains the counts, where ``"raw"`` is ``cells.raw`` if no layer has that
        name; the column of ``var`` that contains the gene names.
    use_rep
        A corrected embedding in ``obsm``, used in place of embtime's own. With it, `cells` needs
        no ``X``.
    normalized
        The matrix is expression that is not counts: RPKM, TPM, log-normalized values or qPCR.
        Analyses that need counts then raise an error.
    features, exclude_genes
        Your own feature genes, at least ten; genes that may not be features.
    order_exclude
        Types that are excluded from the ordering only.
    late_types, add_edges, remove_edges
        Changes to the manifold: see :func:`embtime.manifold.build`.
    terminal_types
        Cell types that become no other type.
    allowed_transitions
        (source, target) pairs of cell types, or a networkx graph. A type may then only persist,
        or become a type that these transitions lead to.
    growth
        ``"estimate"`` (the default preset's choice), ``"none"`` or ``None``,
        :class:`~embtime.flow.LossConstants` or :class:`~embtime.flow.DivisionRates`.
    tolerance
        How far fitted mass may deviate from observed mass: a fraction, or fractions by type.
    missing
        For cells with no embryo, time, batch or condition: ``"raise"`` or ``"drop"``.
    preset
        ``"default"``, ``"mittnenzweig2021"``, or a changed copy of one of :data:`PRESETS`.
    solver
        See :func:`embtime.flow.solve`.
    key_added
        A prefix for the names written to `cells`.
    n_jobs
        Cores to use; by default up to eight. Results do not depend on it.
    client
        A ``dask.distributed.Client``, on whose workers most of the work then runs.
    rng
        The seed.

    Returns
    -------
    The atlas, with a row per metacell.
    """
    options = InputOptions(
        keys=ColumnKeys(
            embryo_key=embryo_key,
            time_key=time_key,
            stage_key=stage_key,
            size_key=size_key,
            harvest_key=harvest_key,
            batch_key=batch_key,
            condition_key=condition_key,
            cell_type_key=cell_type_key,
        ),
        metacell_key=metacell_key,
        clone_key=clone_key,
        layer=layer,
        gene_symbols=gene_symbols,
        use_rep=use_rep,
        normalized=normalized,
        key_added=key_added,
    )
    config = FitConfig(parse_preset(preset), parse_seed(rng))
    dataset = Dataset.from_anndata(
        cells, options, features=features, exclude_genes=exclude_genes, missing=missing
    )
    # Every check that needs no pass over the counts comes first.
    check_metacell_input(dataset, config)
    check_manifold_input(dataset, config)
    check_slots_available(cells, list_fit_slots(options, with_times=True), key_added)
    flow.check_solver(solver)
    overrides = parse_overrides(
        embryos=embryos,
        known_embryos=None if embryos is None else read_cells_embryos(cells, dataset),
        span=span,
        time_unit=time_unit,
        n_groups=n_groups,
        group_borders=group_borders,
        first=first,
        order_exclude=order_exclude,
        add_edges=add_edges,
        remove_edges=remove_edges,
        late_types=late_types,
        terminal_types=terminal_types,
        allowed_transitions=allowed_transitions,
        growth=growth,
        tolerance=tolerance,
    )
    config = config.merge_overrides(overrides)
    check_time_input(dataset, config)
    types = dataset.annotations.cells.get("cell_type")
    parse_transition_priors(None if types is None else types.cat.categories, config.overrides)

    with limit_workers(n_jobs, client):
        embedding = compute_embedding(dataset, config)
        # Times precede metacells, since batch effects are measured between cells of equal time.
        times = assign_times(dataset, embedding, config)
        metacells = build_metacells(dataset, embedding, times, config)
        atlas = build_atlas(cells, dataset, metacells, config)
        _add_flows(atlas, metacells, times, config, solver)
    warn_about_time_groups(atlas)
    write_fit_results(cells, dataset, metacells, times)
    return atlas


def refit(
    atlas: AnnData,
    *,
    embryos: pd.DataFrame | pd.Series | None = None,
    first: str | None = None,
    order_exclude: Iterable[str] | None = None,
    span: tuple[float, float] | None = None,
    time_unit: str | None = None,
    n_groups: int | None = None,
    group_borders: Sequence[int] | None = None,
    late_types: Iterable[str] | None = None,
    add_edges: Edges | None = None,
    remove_edges: Edges | None = None,
    terminal_types: Iterable[str] | None = None,
    allowed_transitions: "Transitions | None" = None,
    growth: Growth = "preset",
    tolerance: PerMetacell | None = None,
    preset: str | Preset | None = None,
    solver: str | flow.Solver | None = None,
    forget: Iterable[str] = (),
    n_jobs: int | None = None,
    rng: Rng = None,
) -> AnnData:
    """Return a new atlas on the same metacells, with the later stages redone.

    The cells are not needed. Whatever you do not change stays as it was, your earlier options
    and your annotations in ``obs`` included.

    Parameters
    ----------
    atlas
        The atlas to start from; it is not changed.
    embryos, first, order_exclude, span, time_unit, n_groups, group_borders
        The order, the clock and the groups, as in :func:`fit`.
    late_types, add_edges, remove_edges, terminal_types, allowed_transitions, growth, tolerance
        The manifold and the flows, as in :func:`fit`.
    solver
        See :func:`embtime.flow.solve`.
    preset
        Other parameters for the ordering, the manifold and the flows.
    forget
        Earlier options to remove: keys of ``atlas.uns["embtime"]["overrides"]``.
    n_jobs, rng
        Cores to use; another seed for the ordering.
    """
    metacells, previous = read_metacells(atlas), read_config(atlas)
    forgotten = parse_names(forget)
    settings = previous.preset if preset is None else parse_preset(preset)
    overrides = parse_overrides(
        embryos=embryos,
        known_embryos=read_known_embryos(atlas, metacells),
        span=span,
        time_unit=time_unit,
        n_groups=n_groups,
        group_borders=group_borders,
        first=first,
        order_exclude=order_exclude,
        add_edges=add_edges,
        remove_edges=remove_edges,
        late_types=late_types,
        terminal_types=terminal_types,
        allowed_transitions=allowed_transitions,
        growth=growth,
        tolerance=tolerance,
    )
    config = replace(
        previous,
        preset=replace(settings, metacells=previous.preset.metacells),
        seed=previous.seed if rng is None else parse_seed(rng),
        overrides=previous.overrides.remove_keys(forgotten),
    ).merge_overrides(overrides)
    reorder = (
        overrides.changes_order
        or not {"first", "order_exclude", "embryos"}.isdisjoint(forgotten)
        or settings.ordering != previous.preset.ordering
        or rng is not None
    )

    refitted = atlas.copy()
    with limit_workers(n_jobs):
        times = reassign_times(metacells, read_order(atlas), config, reorder=reorder)
        _add_flows(refitted, metacells, times, config, solver)
    if reorder or any(value is not None for value in (embryos, n_groups, group_borders)):
        warn_about_time_groups(refitted)
    return refitted


def _add_flows(
    atlas: AnnData,
    metacells: Metacells,
    times: TimeAssignment,
    config: FitConfig,
    solver: str | flow.Solver | None,
) -> None:
    manifold = build_manifold(metacells, times, config)
    without_genes = replace(metacells, profiles=None, cell_assignment=None)
    fit_flows = partial(flow.fit_flows, without_genes, times, manifold, config, solver)
    # A user's solver may have state, or be unknown to the workers.
    flows = fit_flows() if callable(solver) else call_on_worker(fit_flows)
    write_stages(atlas, metacells, times, manifold, flows, config)
    flow.warn_of_unmatched(atlas)
