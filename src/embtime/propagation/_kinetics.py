"""Gene expression along a trace."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from anndata import AnnData

from embtime._atlas.accessors import get_group_times, has_counts
from embtime._atlas.expression import (
    EXPRESSION_FLOOR,
    compute_weighted_means,
    get_expression,
    get_gene_index,
    require_genes,
)
from embtime._atlas.schema import check_atlas
from embtime._atlas.selection import read_node_cell_counts, select_metacells
from embtime._data.genes import select_gene_indices
from embtime._data.limits import check_limit
from embtime._data.messages import check_range
from embtime._data.names import parse_names
from embtime._numerics.statistics import (
    build_indicator,
    divide_safely,
    normalize_sum,
    standardize_rows,
)
from embtime.errors import InputError
from embtime.propagation._traces import Trace, get_trace_mass
from embtime.propagation._traces import trace as compute_trace

#: Fraction of UMIs (empirical). Below this peak, a gene's range is mostly sampling noise.
_MIN_PEAK_EXPRESSION = 5e-5
_MAX_CLUSTERED_GENE_COUNT = 5000  # bounds the quadratic memory of Ward's method
_MIN_PEAK_FRACTION = 0.1  # of its peak mass, at which a type counts as present (empirical)
_INTERVAL_Z = 1.645  # the normal quantile of a 90% interval
#: A gene's squared coefficient of variation between the cells of a metacell, beyond Poisson noise
#: (empirical: the atlas does not store it).
_CELL_DISPERSION = 0.5


def kinetics(
    atlas: AnnData,
    trace: Trace | pd.DataFrame,
    genes: str | Iterable[str] | None = None,
    *,
    n_genes: int = 50,
) -> pd.DataFrame:
    r"""Average each gene's expression under a trace's distribution in each time group.

    With :math:`p_{mt}` the trace's mass and :math:`e_{mg}` the expression of metacell :math:`m`,
    the result is :math:`\sum_m p_{mt} e_{mg} / \sum_m p_{mt}` (Mittnenzweig et al. 2021,
    Cell 184:2825).

    Parameters
    ----------
    atlas
        A fitted atlas.
    trace
        A result of :func:`trace`, :func:`push` or :func:`pull`.
    genes
        Gene names. By default the genes with the largest fold change along the trace, in the
        order of :func:`kinetic_clusters`.
    n_genes
        The number of genes, if `genes` is ``None``.

    Returns
    -------
    Genes × groups, on the scale of ``atlas.X``; NaN in a group that the trace does not reach.
    """
    check_atlas(atlas)
    require_genes(atlas, "kinetics")
    check_range("n_genes", n_genes, 1)
    mass = get_trace_mass(atlas, trace)
    names = get_gene_index(atlas)
    if genes is not None:
        gene_indices = select_gene_indices(names, genes, "genes")
        levels = compute_weighted_means(get_expression(atlas, gene_indices), mass.to_numpy())
        return pd.DataFrame(levels, names[gene_indices], mass.columns)
    levels = compute_weighted_means(get_expression(atlas), mass.to_numpy())
    maxima, minima = np.nanmax(levels, axis=1), np.nanmin(levels, axis=1)
    gene_indices = np.lexsort(
        [(EXPRESSION_FLOOR + minima) / (EXPRESSION_FLOOR + maxima), maxima < _MIN_PEAK_EXPRESSION]
    )[:n_genes]
    table = pd.DataFrame(levels[gene_indices], names[gene_indices], mass.columns)
    return table.loc[kinetic_clusters(table).index]


def compute_gene_trends(
    atlas: AnnData,
    lineages: str | Iterable[str] | Mapping[str, Trace | pd.DataFrame],
    genes: str | Iterable[str],
    *,
    groupby: str | None = "cell_type",
    group: int | None = None,
    group_time: float | str | None = None,
) -> pd.DataFrame:
    r"""Compute the :func:`kinetics` of genes along several lineages, with 90% intervals.

    With :math:`p_m` the lineage's distribution in a group, :math:`n_m` the cells of metacell
    :math:`m` in that group and :math:`v_m` the sampling variance of its expression :math:`e_m`, the
    variance of the mean :math:`\bar e` is :math:`\sum_m p_m^2 (v_m + (e_m - \bar e)^2 / n_m)`.
    A metacell pools cells of several groups, so the square of the trend's slope times the offset of
    the metacells' mean time from the group's is added.
    The interval is normal on the square-root scale. It is conditional on the flows; for their
    uncertainty, pass :func:`kinetics` to :func:`embtime.robustness.intervals`.

    Parameters
    ----------
    atlas
        A fitted atlas.
    lineages
        Names of types, each of which is traced; or a mapping from names to results of
        :func:`trace`, :func:`push` or :func:`pull`.
    genes
        Gene names.
    groupby, group, group_time
        Passed to :func:`trace` for each type. By default a type is traced from the last group in
        which it has a tenth of its peak mass.

    Returns
    -------
    A row per ``lineage``, ``gene`` and ``time_group`` in which the lineage has mass: ``time``,
    ``mean``, ``low``, ``high``, and the standard deviation ``sd`` over the traced metacells, all on
    the scale of ``atlas.X``.

    Examples
    --------
    >>> et.propagation.compute_gene_trends(atlas, ["Cardiomyocytes", "Gut"], ["T", "Foxa2"])
    """
    check_atlas(atlas)
    require_genes(atlas, "compute_gene_trends")
    if not isinstance(lineages, Mapping):
        lineages = {
            name: _trace_type(atlas, name, groupby, group, group_time)
            for name in parse_names(lineages)
        }
    if not lineages:
        raise InputError("`lineages` is empty. Pass at least one type or trace.")
    gene_indices = select_gene_indices(get_gene_index(atlas), genes, "genes")
    expression = get_expression(atlas, gene_indices).astype(float)
    variances = _CELL_DISPERSION * expression**2 / atlas.obs[["n_cells"]].to_numpy()
    if has_counts(atlas):
        variances += divide_safely(expression, atlas.obs[["umis"]].to_numpy())
    cell_counts, tables = np.maximum(read_node_cell_counts(atlas), 1), []
    for name, trace in lineages.items():
        mass = get_trace_mass(atlas, trace)
        mass = mass.loc[:, mass.any()]
        groups, weights = mass.columns.to_numpy(), normalize_sum(mass.to_numpy(), axis=0)
        means = expression.T @ weights
        errors = np.sqrt(
            variances.T @ weights**2
            + _sum_squared_deviations(expression, means, weights**2 / cell_counts[:, groups])
            + _estimate_pooling_errors(atlas, means, weights, groups) ** 2
        )
        half_widths = _INTERVAL_Z * divide_safely(errors, 2 * np.sqrt(means))
        columns = {
            "time": np.broadcast_to(get_group_times(atlas)[groups], means.shape),
            "mean": means,
            "low": np.maximum(np.sqrt(means) - half_widths, 0) ** 2,
            "high": (np.sqrt(means) + half_widths) ** 2,
            "sd": np.sqrt(_sum_squared_deviations(expression, means, weights)),
        }
        index = pd.MultiIndex.from_product(
            [[name], get_gene_index(atlas)[gene_indices], groups],
            names=["lineage", "gene", "time_group"],
        )
        tables.append(pd.DataFrame({key: values.ravel() for key, values in columns.items()}, index))
    return pd.concat(tables).reset_index()


def _trace_type(
    atlas: AnnData,
    name: str,
    groupby: str | None,
    group: int | None,
    group_time: float | str | None,
) -> Trace:
    if group is None and group_time is None:
        # A trace through all groups would include the paths that later leave the type.
        mass = select_metacells(atlas, name, groupby) @ np.asarray(atlas.obsm["fitted"])
        group = int(np.flatnonzero(mass >= _MIN_PEAK_FRACTION * mass.max())[-1])
    return compute_trace(atlas, name, groupby=groupby, group=group, group_time=group_time)


def _estimate_pooling_errors(
    atlas: AnnData, means: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Return each trend's slope times the offset of its metacells' mean time, as genes × groups."""
    if len(groups) < 2:
        return np.zeros(means.shape)
    times = get_group_times(atlas)[groups]
    offsets = np.nan_to_num(atlas.obs["mean_time"].to_numpy(float)) @ weights - times
    levels = EXPRESSION_FLOOR + means  # a linear slope would overstate the foot of a steep rise
    return levels * np.gradient(np.log(levels), times, axis=1) * offsets


def _sum_squared_deviations(
    values: np.ndarray, means: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the weighted sum over metacells of (`values` − `means`)², as genes × groups."""
    sums = values.T**2 @ weights - 2 * means * (values.T @ weights) + means**2 * weights.sum(axis=0)
    return np.maximum(sums, 0)


def kinetic_clusters(kinetics: pd.DataFrame, *, n_clusters: int = 6) -> pd.DataFrame:
    """Cluster genes by the shape of their kinetics, and order them by peak time.

    Parameters
    ----------
    kinetics
        A result of :func:`kinetics`.
    n_clusters
        The maximum number of clusters, by Ward's method on the standardized log profiles.

    Returns
    -------
    A row per gene, earliest cluster first: ``cluster`` (from 1), ``peak_group`` and
    ``log2_range``.
    """
    from scipy.cluster.hierarchy import fcluster, ward

    check_range("n_clusters", n_clusters, 1)
    check_limit("genes to cluster", len(kinetics), _MAX_CLUSTERED_GENE_COUNT, "Pass fewer genes.")
    complete = kinetics.dropna(axis=1)
    log_levels = np.log2(EXPRESSION_FLOOR + complete.to_numpy(float))
    profiles, cluster = standardize_rows(log_levels), np.zeros(len(log_levels), int)
    if len(log_levels) > 1:
        cluster = fcluster(ward(profiles), n_clusters, "maxclust") - 1
    center = normalize_sum(np.maximum(profiles, 0) ** 2) @ np.arange(log_levels.shape[1])
    indicator = build_indicator(cluster, cluster.max() + 1)
    cluster_order = np.lexsort(
        [indicator @ center / indicator.sum(axis=1), (indicator @ profiles).argmax(axis=1)]
    )
    cluster, peak = np.argsort(cluster_order)[cluster] + 1, log_levels.argmax(axis=1)
    table = pd.DataFrame(
        {
            "cluster": cluster,
            "peak_group": complete.columns[peak],
            "log2_range": np.ptp(log_levels, axis=1),
        },
        kinetics.index,
    )
    return table.iloc[np.lexsort([center, peak, cluster])]
