"""The genes behind a fate: drivers, trends along lineages, and changes along the flows."""

from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from embtime import propagation
from embtime._atlas.accessors import get_metacell_labels
from embtime._atlas.colors import get_type_colors
from embtime._atlas.layout import order_types
from embtime._atlas.schema import check_atlas
from embtime._atlas.selection import Selection, resolve_groupby, select_metacells
from embtime._data.messages import check_choice, check_range
from embtime.errors import InputError
from embtime.pl._accessors import (
    check_table,
    compute_log_expression,
    read_gene,
    read_genes,
    read_trace_mass,
    require_types,
)
from embtime.pl._axes import EXPRESSION_LABEL, set_name_ticks, set_note, set_time_axis
from embtime.pl._colors import draw_legend, map_times, scatter_metacells, set_gene_title
from embtime.pl._heatmaps import compute_heatmap_height, draw_color_strip, draw_fold_heatmap
from embtime.pl._style import build_palette, get_axes
from embtime.propagation import Trace


def drivers(
    atlas: AnnData,
    table: pd.DataFrame,
    *,
    n_genes: int = 10,
    max_qvalue: float = 0.1,
    ax: Axes | None = None,
) -> Axes:
    """Draw the effects of the most significant drivers of a fate, colored by their onset.

    Genes on the right predict the fate, and genes on the left its alternative. A gray point has
    no onset, and an open point is not significant.

    Parameters
    ----------
    atlas
        The atlas on which `table` was computed.
    table
        A result of :func:`embtime.propagation.find_drivers`, or some of its rows.
    n_genes
        The number of genes on each side.
    max_qvalue
        The q-value below which a gene is significant.
    ax
        Axes to draw on; by default those of a new figure.

    Examples
    --------
    >>> et.pl.drivers(atlas, et.propagation.find_drivers(atlas, "Fate A", against="Fate B"))
    """
    check_atlas(atlas)
    check_table(table, ["effect", "pvalue", "qvalue", "onset"], "propagation.find_drivers")
    check_range("n_genes", n_genes, 1)
    check_range("max_qvalue", max_qvalue, 0, 1)
    ranked = table[table["effect"].abs() > 0].sort_values("pvalue", kind="stable")
    top = ranked.groupby(ranked["effect"].to_numpy() > 0).head(n_genes)
    if top.empty:
        raise InputError("`table` has no gene with an `effect`. Select other rows.")
    top = top.sort_values("effect", ascending=False)
    rows, is_significant = np.arange(len(top)), (top["qvalue"] < max_qvalue).to_numpy()

    ax = get_axes(ax, (5.2, compute_heatmap_height(len(top)) + 0.6))
    colors = map_times(ax, atlas, top["onset"].to_numpy(float), "Onset")
    ax.axvline(0, color="0.7", lw=0.8, zorder=0)
    ax.hlines(rows, 0, top["effect"], "0.75", lw=1, zorder=1)
    faces = np.where(is_significant[:, None], colors, 1.0)
    ax.scatter(top["effect"], rows, 30, faces, edgecolors=list(colors), zorder=2, gid="genes")
    compares_outcomes = "compared" in table and (table["compared"] == "outcomes").all()
    label = "Fold change between outcomes" if compares_outcomes else "Effect on expression"
    ax.set(ylim=(len(top) - 0.3, -0.7), xlabel=f"{label} (log2)")
    set_name_ticks(ax, "y", rows, top.index, italic=True)
    significant_count = (table["qvalue"] < max_qvalue).sum()
    note = f"{significant_count:,} of {len(table):,} genes at q < {max_qvalue:g}"
    set_note(ax, note if table["qvalue"].notna().any() else "Too few metacells for a test")
    return ax


def gene_trends(
    atlas: AnnData,
    lineages: str | Iterable[str] | Mapping[str, Trace | pd.DataFrame],
    gene: str,
    *,
    groupby: str | None = "cell_type",
    band: Literal["interval", "sd"] | None = "interval",
    group: int | None = None,
    group_time: float | str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a gene's expression along several lineages, with 90% intervals, in the types' colors.

    Parameters
    ----------
    atlas, lineages, groupby, group, group_time
        As in :func:`embtime.propagation.compute_gene_trends`: names of types to trace, or traces
        by name. A lineage that is named after a type has its color.
    gene
        The gene.
    band
        ``"interval"`` shades the 90% interval of the mean, given the flows. ``"sd"`` shades one
        standard deviation over the traced metacells. ``None`` shades nothing.
    ax
        Axes to draw on; by default those of a new figure.

    Examples
    --------
    >>> et.pl.gene_trends(atlas, ["Cardiomyocytes", "Gut"], "T")
    """
    check_atlas(atlas)
    check_choice("band", band, ["interval", "sd", None])
    gene_name = str(read_gene(atlas, gene).name)
    if isinstance(lineages, Mapping):
        lineages = {name: read_trace_mass(atlas, trace) for name, trace in lineages.items()}
    trends = propagation.compute_gene_trends(
        atlas, lineages, gene_name, groupby=groupby, group=group, group_time=group_time
    )
    if band == "sd":
        trends["low"] = (trends["mean"] - trends["sd"]).clip(lower=0)
        trends["high"] = trends["mean"] + trends["sd"]
    names = trends["lineage"].astype(str)
    palette = _build_lineage_palette(atlas, resolve_groupby(atlas, groupby), names.unique())
    ax = get_axes(ax, (6.4, 3.8))
    for name, color in palette.items():
        rows = trends[names == name]
        mean, low, high = compute_log_expression(rows[["mean", "low", "high"]].to_numpy().T)
        if band is not None:
            ax.fill_between(rows["time"], low, high, color=color, alpha=0.22, lw=0)
        ax.plot(rows["time"], mean, "o-", color=color, lw=1.8, ms=3, gid=name)
    ax.set_ylabel(EXPRESSION_LABEL)
    set_time_axis(ax, atlas)
    set_gene_title(ax, gene_name)
    draw_legend(ax, palette)
    return ax


def gene_flow(
    atlas: AnnData,
    gene: str,
    *,
    within: Selection | None = None,
    groupby: str | None = "cell_type",
    ax: Axes | None = None,
) -> Axes:
    """Draw each metacell's expression against its mean time, with an edge to its main source.

    This is Figure 4D of Mittnenzweig et al. 2021, Cell 184:2825. The sources are those of
    :func:`embtime.propagation.find_main_sources`.

    Parameters
    ----------
    atlas
        A fitted atlas.
    gene
        The gene.
    within
        The metacells to draw: names of types or metacells, or a mask; by default all. An edge is
        drawn if both its ends are.
    groupby
        The column of ``atlas.obs`` that contains the types.
    ax
        Axes to draw on; by default those of a new figure.
    """
    sources = propagation.find_main_sources(atlas)
    levels = compute_log_expression(read_gene(atlas, gene))
    mask = np.ones(atlas.n_obs, bool)
    if within is not None:
        mask = select_metacells(atlas, within, groupby)
    points = np.column_stack([sources["mean_time"], levels])
    source_rows = atlas.obs_names.get_indexer(sources["source"].astype(object))
    has_edge = mask & (source_rows >= 0) & mask[source_rows]
    ax = scatter_metacells(atlas, points[mask, 0], points[mask, 1], groupby, ax, mask)
    segments = list(np.stack([points[source_rows], points], axis=1)[has_edge])
    ax.add_collection(LineCollection(segments, colors="0.7", lw=0.5, zorder=1, gid="edges"))
    ax.set_ylabel(EXPRESSION_LABEL)
    set_time_axis(ax, atlas)
    set_gene_title(ax, levels.name)
    return ax


def transition_genes(
    atlas: AnnData,
    genes: str | Iterable[str] | None = None,
    *,
    groupby: str = "cell_type",
    n_genes: int = 3,
    ax: Axes | None = None,
) -> Axes:
    """Draw a heatmap of log2 fold changes, of genes × transitions between types.

    This is Figure 5A of Mittnenzweig et al. 2021, Cell 184:2825, from
    :func:`embtime.propagation.compute_transition_folds`. Each type is paired with its main source.

    Parameters
    ----------
    atlas
        A fitted atlas.
    genes
        The rows, in order. By default the genes of :func:`embtime.propagation.transition_genes`
        that rise most in each transition, its unique genes first.
    groupby
        The column of ``atlas.obs`` that contains the types.
    n_genes
        The number of genes per transition, if `genes` is ``None``.
    ax
        Axes to draw on; by default those of a new figure.
    """
    labels = require_types(atlas, groupby)
    check_range("n_genes", n_genes, 1)
    if genes is not None:
        genes = read_genes(atlas, genes, "genes").columns
    folds = propagation.compute_transition_folds(atlas, groupby)
    if not folds.shape[1]:
        raise InputError(f"No flow joins two types of `groupby={groupby!r}`. Use finer types.")
    type_order = pd.Index(order_types(atlas, groupby), dtype=object)
    folds = folds.iloc[:, type_order.get_indexer(folds.columns.get_level_values(1)).argsort()]
    if genes is None:
        changes = propagation.transition_genes(atlas, groupby).query("log2_fold > 0")
        changes = changes.assign(rank=type_order.get_indexer(changes["target"]))
        changes = changes.sort_values(["rank", "unique"], ascending=[True, False], kind="stable")
        genes = changes.groupby("rank").head(n_genes)["gene"].unique()
        if changes.empty:
            raise InputError("No gene rises twofold in any transition. Pass `genes`.")
    folds = folds.loc[list(genes)]
    width = float(np.clip(3 + 0.2 * folds.shape[1], 4.5, 13))
    ax = get_axes(ax, (width, compute_heatmap_height(len(folds)) + 2.4))
    draw_fold_heatmap(ax, folds, "log2 fold change")
    target_codes = labels.categories.get_indexer(folds.columns.get_level_values(1))
    draw_color_strip(ax, get_type_colors(atlas, groupby)[target_codes])
    names = [f"{source} → {target}" for source, target in folds.columns]
    set_name_ticks(ax, "x", np.arange(len(names)), names)
    return ax


def _build_lineage_palette(
    atlas: AnnData, groupby: str | None, names: Iterable[str]
) -> dict[str, np.ndarray | str]:
    """Map each lineage to the color of the type of its name, or else to one that follows theirs."""
    type_colors = {}
    if groupby is not None:
        types = get_metacell_labels(atlas, groupby).categories
        type_colors = dict(zip(types, get_type_colors(atlas, groupby), strict=True))
    names = list(names)
    has_types = any(name in type_colors for name in names)
    other_colors = build_palette(dict.fromkeys([*type_colors, *names]) if has_types else names)
    return {name: type_colors.get(name, other_colors[name]) for name in names}
