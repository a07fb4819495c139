"""The test of expression: genes that differ between cells of the same state and age."""

from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData

from embtime._data.genes import GeneMap
from embtime._data.messages import check_choice
from embtime._numerics.parallel import limit_workers
from embtime._numerics.statistics import divide_safely
from embtime.query._design import Contrast, Flags, check_unique_embryos, read_design
from embtime.query._glm import Effect, estimate_robust_variance, fit_counts
from embtime.query._inputs import ALL_TYPES, Lineages, Names
from embtime.query._mapping import QueryMapping
from embtime.query._pseudobulk import MIN_UMI_COUNT, Pseudobulk, QueryExpression
from embtime.query._published import apply_expression_rule

# The constants are empirical, from the tuning scenarios and the Tal1 chimeras.
#: The least dispersion between replicates: within embryos, and between embryos without an atlas.
_MIN_DISPERSION, _MIN_UNPAIRED_DISPERSION = 2e-3, 0.01
#: Natural log; the least systematic error of a fold.
_MIN_STANDARD_ERROR = 0.04
#: The relative error of the correction for state and time.
_MATCHING_ERROR = 0.25
#: Systematic shifts are estimated on this fraction of the genes, and on at least this many.
_PRECISE_GENE_FRACTION, _MIN_PRECISE_GENE_COUNT = 0.3, 50
_SYSTEMATIC_VARIANCE_FACTOR = 1.3
#: log2; a larger difference between the controls and the atlas is flagged.
_MAX_CONTROL_SHIFT = 0.7
#: A change is global if this fraction of the types has at least half of it, and half a log2 unit.
_MIN_GLOBAL_TYPE_FRACTION, _MIN_GLOBAL_FOLD = 0.8, 0.5


def compare_expression(
    query: AnnData,
    atlas: AnnData | None,
    *,
    embryo_key: str,
    condition_key: str,
    control: str | None,
    batch_key: str | None = None,
    covariates: Names = None,
    cell_type_key: str | None = None,
    lineages: Lineages = None,
    method: str = "likelihood",
    mapping: QueryMapping | None = None,
    exclude_types: Names = None,
    exclude_genes: Names = None,
    min_cells: int = 20,
    gene_map: GeneMap | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    r"""Test each gene in each condition, over all cells and within each type.

    Each cell is compared with its metacells at its embryo's time, so a shift in state or age is
    not reported as a change of expression. Embryos are the replicates.

    Parameters
    ----------
    query, atlas, embryo_key, condition_key, control, batch_key, covariates, cell_type_key
        As in :func:`compare_composition`. With an atlas, the shared genes are tested.
    lineages
        Named lists of types, tested instead of single types. ``{}`` tests only ``"all"``.
    method
        ``"bulk"`` is the rule of Mittnenzweig et al. 2021, Cell 184:2825. Each of `lineages` is a
        set of affected types, and the remaining types are the unaffected ones.
    mapping, exclude_types, exclude_genes, min_cells, gene_map, layer, gene_symbols, n_jobs
        As in :func:`time_embryos`.

    Returns
    -------
    A row per condition × type × gene with enough UMIs, with the columns of
    :func:`compare_composition` up to ``flag``, and ``gene``. The type ``"all"`` pools all cells.
    ``control_log2_fold`` is the controls' difference from the atlas, and ``elsewhere_log2_fold``
    the gene's mean fold in the other types. A gene that changes alike in nearly all types is
    flagged ``"ambient or global"``. With ``"bulk"``, the columns are ``condition``,
    ``cell_type``, ``gene``, ``log2_fold``, ``elsewhere_log2_fold`` and ``candidate``.

    Notes
    -----
    The UMIs of gene :math:`g` in sample :math:`s` are negative binomial with mean

    .. math::

        \mu_{sg} = \sum_m u_{sm}\,p_{mg}\,
        \exp\big(b_g (t_s - \bar t_s) + \text{block}_{sg} + \beta_g\,\text{treated}_s\big),

    where :math:`u_{sm}` are the sample's UMIs in metacell :math:`m`, :math:`p_{mg}` is that
    metacell's profile, :math:`\bar t_s` the mean time of those metacells, and :math:`b_g` the
    gene's trend in the atlas. :math:`\beta_g` is tested by its likelihood ratio.

    Examples
    --------
    >>> design = {"embryo_key": "embryo", "condition_key": "genotype", "control": "host"}
    >>> et.query.compare_expression(chimeras, atlas, **design).query("qvalue < 0.05")
    """
    check_choice("method", method, ["likelihood", "bulk"])
    samples, design = read_design(
        query, atlas, embryo_key, condition_key, control, batch_key, covariates=covariates
    )
    with limit_workers(n_jobs):
        expression = QueryExpression(
            query, atlas, mapping, cell_type_key, exclude_genes, gene_map, layer, gene_symbols
        )
        check_unique_embryos(query, expression.types, embryo_key, batch_key)
        if method == "bulk":
            masks = expression.build_masks(lineages, exclude_types)
            return apply_expression_rule(expression, samples, design, masks, min_cells)
        genes, wild_type = expression.counts.genes[expression.gene_indices], expression.wild_type
        test = partial(_build_gene_rows, genes, None if wild_type is None else wild_type.dispersion)
        parts = expression.map_comparisons(
            test, samples, design, lineages, exclude_types, min_cells
        )
    table = design.join_rows([rows for rows in parts if rows is not None], expression.gene_overlap)
    _compare_across_types(table)
    return table


def _build_gene_rows(
    genes: pd.Index,
    embryo_dispersion: np.ndarray | None,
    name: str,
    sums: Pseudobulk,
    contrast: Contrast,
    flags: Flags,
) -> pd.DataFrame | None:
    """Return the rows of one type and condition. `embryo_dispersion` is that of the atlas."""
    is_tested, effect, control_shift = _test_genes(
        sums, contrast, None if contrast.is_paired else embryo_dispersion
    )
    if not is_tested.any():
        return None
    control_shift = control_shift * (np.nan if embryo_dispersion is None else 1 / np.log(2))
    flags["shifts in controls"] = control_shift * np.sign(effect.estimate) > _MAX_CONTROL_SHIFT
    labels = {"cell_type": name, "gene": genes[is_tested]}
    rows = contrast.build_rows(labels, "log2_fold", effect, flags)
    return rows.assign(control_log2_fold=control_shift)


def _test_genes(
    sums: Pseudobulk, contrast: Contrast, embryo_dispersion: np.ndarray | None
) -> tuple[np.ndarray, Effect, np.ndarray]:
    """Return which genes are tested, their effects, and the controls' log ratio to expectation."""
    observed, expected, dispersion, levels = sums.pool_replicates(contrast)
    is_treated, has_controls = contrast.regressors.is_treated, contrast.has_controls
    sides = [is_treated, ~is_treated] if has_controls else [is_treated]
    exposure = (np.array(sides, float) @ expected).min(axis=0)
    is_tested = exposure * (levels if has_controls else np.maximum(levels, 1)) >= MIN_UMI_COUNT
    if not is_tested.any():
        return is_tested, Effect(*np.zeros((3, 0))), np.zeros(0)
    observed, expected, dispersion = (
        values.compress(is_tested, axis=1) for values in (observed, expected, dispersion)
    )
    floor = _MIN_DISPERSION if contrast.is_paired else _MIN_UNPAIRED_DISPERSION
    if embryo_dispersion is not None:
        floor = np.maximum(embryo_dispersion[is_tested], _MIN_DISPERSION)
    dispersion += floor
    effect = fit_counts(observed, expected, dispersion, contrast.regressors).test_effect()

    # Small shifts of all genes are effects of the litter, the experiment or the platform.
    fraction = np.clip(_MIN_PRECISE_GENE_COUNT / is_tested.sum(), _PRECISE_GENE_FRACTION, 1)
    is_precise = effect.variance <= np.quantile(effect.variance, fraction)
    excess = estimate_robust_variance(effect.estimate[is_precise])
    excess -= np.median(effect.variance[is_precise])
    effect = effect.add_variance(
        _MIN_STANDARD_ERROR**2 + _SYSTEMATIC_VARIANCE_FACTOR * max(excess, 0)
    )
    if not has_controls:
        return is_tested, effect.add_variance(floor / 2), np.full(is_tested.sum(), np.nan)
    correction = sums.compute_expected_log_ratio(contrast)[is_tested]
    ratio = (~is_treated @ observed + 2) / (~is_treated @ expected + 2)
    return is_tested, effect.add_variance((_MATCHING_ERROR * correction) ** 2), np.log(ratio)


def _compare_across_types(table: pd.DataFrame) -> None:
    """Add each gene's mean fold in the other types, and flag changes common to nearly all."""
    is_type = (table["cell_type"] != ALL_TYPES).to_numpy()
    folds = table["log2_fold"].to_numpy()
    genes = table.groupby(["condition", "gene"], sort=False).ngroup().to_numpy()
    type_counts, sums = (np.bincount(genes, is_type * values)[genes] for values in (1, folds))
    elsewhere = divide_safely(sums - folds, type_counts - is_type, np.nan)
    table["elsewhere_log2_fold"] = np.where(is_type, elsewhere, np.nan)
    means = divide_safely(sums, type_counts)
    agrees = folds * np.sign(means) >= np.maximum(np.abs(means) / 2, _MIN_GLOBAL_FOLD)
    agrees &= (table["low"] * table["high"] > 0).to_numpy()  # the interval excludes zero
    agreeing_counts = np.bincount(genes, is_type & agrees)[genes]
    is_global = agreeing_counts >= np.maximum(_MIN_GLOBAL_TYPE_FRACTION * type_counts, 2)
    flags = table.loc[is_global, "flag"]
    table.loc[is_global, "flag"] = (flags + "; ambient or global").str.removeprefix("; ")
