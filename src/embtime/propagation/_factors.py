"""Transcription factors that vary, their kinetics, and the genes that they explain."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from embtime._atlas.accessors import get_flows
from embtime._atlas.expression import get_expression, get_gene_index
from embtime._atlas.schema import check_atlas
from embtime._atlas.selection import Selection, select_metacells
from embtime._data.genes import select_gene_indices
from embtime._data.limits import check_limit
from embtime._numerics.normalization import scale_rows
from embtime._numerics.parallel import limit_workers, run_tasks, split_range
from embtime._numerics.random import Rng, derive_rng, parse_seed
from embtime._numerics.statistics import divide_safely, standardize_rows
from embtime.errors import InputError

#: Names of genes, or a boolean Series by gene.
Genes: TypeAlias = str | Iterable[str] | pd.Series

_FACTOR_PSEUDOCOUNT = 3e-5  # fraction of UMIs (Mittnenzweig et al. 2021)
_TOP_RANGE_FRACTION = 0.2  # of a gene's log range (Mittnenzweig et al. 2021)
_BLOCK_SIZE = 64  # factors whose paths are propagated together, within the CPU cache
_MIN_METACELL_COUNT = 5  # leaves two residual degrees of freedom for a pair of factors
_MAX_FACTOR_COUNT = 2000  # the search over pairs is quadratic
_COLLINEARITY_TOLERANCE = 1e-9  # 1 - r² between two factors, below which the second adds nothing


def variable_factors(
    atlas: AnnData,
    factors: Genes,
    *,
    within: Selection | None = None,
    groupby: str | None = "cell_type",
    min_level: float = -12.0,
    min_range: float = 2.0,
) -> pd.DataFrame:
    """Find the transcription factors that vary over a set of metacells.

    Levels are log2(3e-5 + expression), as in Mittnenzweig et al. 2021, Cell 184:2825.

    Parameters
    ----------
    atlas
        An atlas.
    factors
        The organism's transcription factors: their names, or a boolean Series by gene.
    within
        Names of types or metacells, or a mask; by default all.
    groupby
        The column of ``atlas.obs`` that contains the types.
    min_level, min_range
        The thresholds that a factor's maximum level and its range must exceed.

    Returns
    -------
    A row per variable factor, widest range first: ``log2_min``, ``log2_max``, ``log2_range`` and
    its ``peak_metacell``.
    """
    metacell_mask, factor_indices = (
        _select_within(atlas, within, groupby),
        _parse_genes(atlas, factors, "factors"),
    )
    levels = _compute_log_levels(get_expression(atlas, factor_indices)[metacell_mask])
    table = pd.DataFrame(
        {
            "log2_min": levels.min(axis=1),
            "log2_max": levels.max(axis=1),
            "log2_range": np.ptp(levels, axis=1),
            "peak_metacell": atlas.obs_names[metacell_mask][levels.argmax(axis=1)],
        },
        get_gene_index(atlas)[factor_indices],
    )
    table = table[(table["log2_max"] > min_level) & (table["log2_range"] > min_range)]
    return table.sort_values("log2_range", ascending=False, kind="stable")


def expressing(
    atlas: AnnData, gene: str, *, within: Selection | None = None, groupby: str | None = "cell_type"
) -> pd.Series:
    """Mark the metacells in the top fifth of a gene's log range, as a mask for :func:`trace`.

    Parameters
    ----------
    atlas, within, groupby
        As in :func:`variable_factors`.
    gene
        The gene name.
    """
    metacell_mask = _select_within(atlas, within, groupby)
    is_high = _mark_top_of_range(
        get_expression(atlas, _parse_genes(atlas, [gene], "gene")), metacell_mask
    )
    return pd.Series(is_high[0], atlas.obs_names.rename("metacell"), name=gene)


def factor_kinetics(
    atlas: AnnData,
    factors: Genes,
    *,
    within: Selection | None = None,
    groupby: str | None = "cell_type",
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Compute each factor's kinetics along the paths through the metacells that express it.

    Each row is the factor's :func:`kinetics` along its own trace, through :func:`expressing`.

    Parameters
    ----------
    atlas, within, groupby
        As in :func:`variable_factors`.
    factors
        Factor names, such as the index of :func:`variable_factors`.
    n_jobs
        The number of cores.

    Returns
    -------
    Factors × groups, on the scale of ``atlas.X``; NaN where no path passes.
    """
    flows, fitted = get_flows(atlas), np.asarray(atlas.obsm["fitted"])
    metacell_mask, factor_indices = (
        _select_within(atlas, within, groupby),
        _parse_genes(atlas, factors, "factors"),
    )
    values = get_expression(atlas, factor_indices)
    is_high = _mark_top_of_range(values, metacell_mask).T
    nodes = [np.flatnonzero(mass) for mass in fitted.T]
    steps = [flow[nodes[step]][:, nodes[step + 1]] for step, flow in enumerate(flows)]
    forward, backward = list(map(_normalize_rows, steps)), [_normalize_rows(s.T) for s in steps]

    def compute_block(columns: slice) -> np.ndarray:
        masks = [is_high[rows, columns] for rows in nodes]
        seeds = [mask * fitted[nodes[group], group, None] for group, mask in enumerate(masks)]
        sums = [
            (np.einsum("ij,ij->j", mass, values[rows, columns]), mass.sum(axis=0))
            for rows, mass in zip(
                nodes, _compute_path_masses(forward, backward, seeds, masks), strict=True
            )
        ]
        weighted_sums, totals = np.transpose(sums, (1, 2, 0))
        return divide_safely(weighted_sums, totals, np.nan)

    with limit_workers(n_jobs):
        blocks = list(run_tasks(compute_block, split_range(len(factor_indices), _BLOCK_SIZE)))
    groups = pd.RangeIndex(fitted.shape[1], name="time_group")
    return pd.DataFrame(np.vstack(blocks), get_gene_index(atlas)[factor_indices], groups)


def factor_regression(
    atlas: AnnData,
    factors: Genes,
    *,
    within: Selection | None = None,
    groupby: str | None = "cell_type",
    min_range: float = 3.0,
    n_jobs: int | None = None,
    rng: Rng = 0,
) -> pd.DataFrame:
    """Regress each variable gene on the best single factor and on the best pair.

    Levels are regressed across metacells (Mittnenzweig et al. 2021). A fit shows co-variation,
    not regulation.

    Parameters
    ----------
    atlas, within, groupby
        As in :func:`variable_factors`.
    factors
        The candidates, such as the index of :func:`variable_factors`.
    min_range
        The minimum log2 range of a target gene; 3 is eightfold.
    n_jobs, rng
        The number of cores; the seed of the control.

    Returns
    -------
    A row per gene: the best ``factor`` and its ``r2``; the best pair, ``first`` and ``second``,
    with ``r2_pair``; and ``r2_control``, of the best factor with the best of the factors shuffled
    across metacells. A pair is convincing where its ``gain`` over one factor is well above the
    ``control_gain``.
    """
    metacell_mask, factor_indices = (
        _select_within(atlas, within, groupby),
        _parse_genes(atlas, factors, "factors", 2),
    )
    check_limit(
        "factors", len(factor_indices), _MAX_FACTOR_COUNT, "Pass the result of `variable_factors`."
    )
    if metacell_mask.sum() < _MIN_METACELL_COUNT:
        raise InputError(
            f"`within` selects {metacell_mask.sum()} metacells, which two factors fit by chance. "
            f"Select at least {_MIN_METACELL_COUNT}."
        )
    values, names = get_expression(atlas)[metacell_mask], get_gene_index(atlas)
    extremes = _compute_log_levels(np.array([values.min(axis=0), values.max(axis=0)]))
    targets = np.setdiff1d(np.flatnonzero(np.ptp(extremes, axis=1) >= min_range), factor_indices)
    factor_levels, target_levels = (
        standardize_rows(_compute_log_levels(values[:, factor_indices])),
        standardize_rows(_compute_log_levels(values[:, targets])),
    )
    shuffled = derive_rng(parse_seed(rng), "shuffled factors").permuted(factor_levels, axis=1)
    with limit_workers(n_jobs):
        correlations, gene_rows = target_levels @ factor_levels.T, np.arange(len(target_levels))
        single = np.abs(correlations).argmax(axis=1)
        first, second, r2_pair = _find_best_pairs(correlations, factor_levels @ factor_levels.T)
        control = _compute_pair_r2(
            correlations[gene_rows, single, None],
            target_levels @ shuffled.T,
            (factor_levels @ shuffled.T)[single],
        )
    r2, r2_control = correlations[gene_rows, single] ** 2, control.max(axis=1)
    return pd.DataFrame(
        {
            "factor": names[factor_indices[single]],
            "r2": r2,
            "first": names[factor_indices[first]],
            "second": names[factor_indices[second]],
            "r2_pair": r2_pair,
            "r2_control": r2_control,
            "gain": r2_pair - r2,
            "control_gain": r2_control - r2,
        },
        names[targets],
    )


def fit_factor_model(
    atlas: AnnData,
    gene: str,
    factors: Genes,
    *,
    within: Selection | None = None,
    groupby: str | None = "cell_type",
) -> pd.DataFrame:
    """Regress one gene on the given factors across metacells, as :func:`factor_regression` does.

    This is the table of Figure 5E of Mittnenzweig et al. 2021, Cell 184:2825.

    Parameters
    ----------
    atlas, within, groupby
        As in :func:`variable_factors`.
    gene
        The target gene.
    factors
        The predictors, such as its ``first`` and ``second`` in :func:`factor_regression`.

    Returns
    -------
    A row per metacell: the ``observed`` and the ``fitted`` log2(3e-5 + expression).
    """
    metacell_mask = _select_within(atlas, within, groupby)
    indices = np.append(
        _parse_genes(atlas, [gene], "gene"), _parse_genes(atlas, factors, "factors")
    )
    observed, *predictors = _compute_log_levels(get_expression(atlas, indices)[metacell_mask])
    design = np.column_stack([np.ones(len(observed)), *predictors])
    fitted = design @ np.linalg.lstsq(design, observed)[0]
    index = atlas.obs_names[metacell_mask].rename("metacell")
    return pd.DataFrame({"observed": observed, "fitted": fitted}, index)


def _normalize_rows(flow: sparse.sparray) -> sparse.csr_array:
    rows = sparse.csr_array(flow)
    return scale_rows(rows, divide_safely(1.0, rows.sum(axis=1)))


def _compute_path_masses(
    forward: list[sparse.csr_array],
    backward: list[sparse.csr_array],
    seeds: list[np.ndarray],
    masks: list[np.ndarray],
) -> list[np.ndarray]:
    """Return each group's nodes × factors mass of the paths that `select_paths` would select.

    `forward` and `backward` are each step's transition probabilities. Arcs are not needed here, so
    all factors share each matrix product.
    """
    unvisited, masses = [np.ones(seeds[0].shape)], [seeds[0]]
    for step, (to_next, to_previous) in enumerate(zip(forward, backward, strict=True)):
        has_no_source = np.diff(to_previous.indptr)[:, None] == 0
        unvisited.append(to_previous @ (unvisited[-1] * ~masks[step]) + has_no_source)
        masses.append(to_next.T @ masses[-1] + seeds[step + 1] * unvisited[-1])
    mass_before = np.zeros(seeds[-1].shape)
    for step, to_previous in reversed(list(enumerate(backward))):
        mass_before = to_previous.T @ (mass_before + seeds[step + 1]) * ~masks[step]
        masses[step] = masses[step] + mass_before * unvisited[step]
    return masses


def _compute_pair_r2(
    first: np.ndarray, second: np.ndarray, factor_correlations: np.ndarray
) -> np.ndarray:
    """Return R² from a gene's correlation with each of two factors, and between the two."""
    residual_variance = 1 - factor_correlations**2
    return first**2 + (second - factor_correlations * first) ** 2 * divide_safely(
        1.0, residual_variance * (residual_variance > _COLLINEARITY_TOLERANCE)
    )


def _find_best_pairs(
    correlations: np.ndarray, factor_correlations: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Search all pairs, from genes × factors correlations. The better single factor is first."""

    def find_best_partner(factor: int) -> tuple[np.ndarray, np.ndarray]:
        r2 = _compute_pair_r2(
            correlations[:, [factor]],
            correlations[:, factor + 1 :],
            factor_correlations[factor, factor + 1 :],
        )
        return factor + 1 + r2.argmax(axis=1), r2.max(axis=1)

    partner, r2 = map(
        np.array,
        zip(*run_tasks(find_best_partner, range(len(factor_correlations) - 1)), strict=True),
    )
    factor, gene_rows = r2.argmax(axis=0), np.arange(len(correlations))
    best_partner = partner[factor, gene_rows]
    is_stronger = np.abs(correlations[gene_rows, factor]) >= np.abs(
        correlations[gene_rows, best_partner]
    )
    return (
        np.where(is_stronger, factor, best_partner),
        np.where(is_stronger, best_partner, factor),
        r2[factor, gene_rows],
    )


def _select_within(atlas: AnnData, within: Selection | None, groupby: str | None) -> np.ndarray:
    check_atlas(atlas, "metacells")
    return (
        np.ones(atlas.n_obs, bool) if within is None else select_metacells(atlas, within, groupby)
    )


def _parse_genes(
    atlas: AnnData, genes: Genes, parameter_name: str, min_count: int = 1
) -> np.ndarray:
    if isinstance(genes, pd.DataFrame):
        genes = genes.index
    elif isinstance(genes, pd.Series) and genes.dtype.kind == "b":
        genes = genes.index[genes]
    return select_gene_indices(get_gene_index(atlas), genes, parameter_name, min_count)


def _compute_log_levels(values: np.ndarray) -> np.ndarray:
    """Convert metacells × genes expression to genes × metacells log levels."""
    return np.log2(_FACTOR_PSEUDOCOUNT + values.T.astype(float))


def _mark_top_of_range(values: np.ndarray, metacell_mask: np.ndarray) -> np.ndarray:
    levels = _compute_log_levels(values)
    selected_levels = levels[:, metacell_mask]
    return metacell_mask & (
        levels
        >= (selected_levels.max(axis=1) - _TOP_RANGE_FRACTION * np.ptp(selected_levels, axis=1))[
            :, None
        ]
    )
