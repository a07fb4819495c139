"""The test of the dosage of whole chromosomes."""

from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData

from embtime._data.columns import get_column, parse_labels
from embtime._data.genes import GeneMap, get_gene_table
from embtime._numerics.parallel import limit_workers
from embtime._numerics.statistics import build_indicator
from embtime.errors import InputError
from embtime.query._design import Contrast, Flags, check_unique_embryos, read_design
from embtime.query._glm import Effect, fit_means
from embtime.query._inputs import Names
from embtime.query._mapping import QueryMapping
from embtime.query._pseudobulk import MIN_UMI_COUNT, Pseudobulk, QueryExpression

# The constants are empirical, from the tuning scenarios.
_MIN_GENE_COUNT = 5
#: Added to each gene's dispersion in its weight, so that no few genes dominate a chromosome.
_WEIGHT_DISPERSION = 0.1
#: Counts are capped at this multiple of their expectation, plus this many UMIs.
_MAX_FOLD, _CAP_MARGIN = 3, 5
#: Natural log; the least systematic error of a dosage.
_MIN_STANDARD_ERROR = 0.02


def compare_chromosomes(
    query: AnnData,
    atlas: AnnData | None,
    *,
    embryo_key: str,
    condition_key: str,
    control: str | None,
    chromosome_key: str = "chromosome",
    batch_key: str | None = None,
    cell_type_key: str | None = None,
    mapping: QueryMapping | None = None,
    exclude_types: Names = None,
    exclude_genes: Names = None,
    min_cells: int = 20,
    gene_map: GeneMap | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Test the typical gene of each chromosome, which detects an aneuploid cell line.

    A trisomy has a ``log2_fold`` near 0.58, and a monosomy near −1.

    Parameters
    ----------
    chromosome_key
        The column of ``query.var`` with each gene's chromosome. Values may be missing.
    query, atlas, embryo_key, condition_key, control, batch_key, cell_type_key
        As in :func:`compare_composition`.
    mapping, exclude_types, exclude_genes, min_cells, gene_map, layer, gene_symbols, n_jobs
        As in :func:`time_embryos`.

    Returns
    -------
    A row per condition × ``chromosome`` with at least five expressed genes, with the columns of
    :func:`compare_composition` up to ``flag``, and ``n_genes``.
    """
    samples, design = read_design(query, atlas, embryo_key, condition_key, control, batch_key)
    with limit_workers(n_jobs):
        expression = QueryExpression(
            query, atlas, mapping, cell_type_key, exclude_genes, gene_map, layer, gene_symbols
        )
        check_unique_embryos(query, expression.types, embryo_key, batch_key)
        genes = get_gene_table(query, layer if mapping is None else layer or mapping._layer)
        column = get_column(genes, chromosome_key, "chromosome_key", table_name="var")
        chromosomes = parse_labels(column)[expression.gene_indices]
        test = partial(_build_chromosome_rows, chromosomes, chromosome_key)
        parts = expression.map_comparisons(test, samples, design, {}, exclude_types, min_cells)
    return design.join_rows(parts, expression.gene_overlap)


def _build_chromosome_rows(
    chromosomes: pd.Categorical,
    chromosome_key: str,
    _type_name: str,
    sums: Pseudobulk,
    contrast: Contrast,
    flags: Flags,
) -> pd.DataFrame:
    gene_counts, effect = _test_dosage(sums, contrast, chromosomes)
    if gene_counts.max(initial=0) < _MIN_GENE_COUNT:
        raise InputError(
            f"No chromosome in {chromosome_key!r} has {_MIN_GENE_COUNT} expressed genes."
        )
    rows = contrast.build_rows({"chromosome": chromosomes.categories}, "log2_fold", effect, flags)
    return rows.assign(n_genes=gene_counts)[gene_counts >= _MIN_GENE_COUNT]


def _test_dosage(
    sums: Pseudobulk, contrast: Contrast, chromosomes: pd.Categorical
) -> tuple[np.ndarray, Effect]:
    """Return each chromosome's number of expressed genes, and its log dosage."""
    observed, expected, dispersion, levels = sums.pool_replicates(contrast)
    expected = expected * (levels if contrast.has_controls else 1)
    is_treated = contrast.regressors.is_treated
    is_expressed = expected[is_treated].sum(axis=0) >= MIN_UMI_COUNT
    codes = np.where(is_expressed, chromosomes.codes, -1)
    indicator = build_indicator(codes, len(chromosomes.categories)).T
    weights = 1 / (1 + (_WEIGHT_DISPERSION + dispersion) * expected)
    capped = np.minimum(observed, _MAX_FOLD * expected + _CAP_MARGIN)
    totals = (weights * expected) @ indicator + 0.5
    dosage = np.log(((weights * capped) @ indicator + 0.5) / totals)
    gene_counts = indicator.sum(axis=0).astype(int)
    if (is_tested := gene_counts >= _MIN_GENE_COUNT).any():
        dosage -= np.median(dosage[:, is_tested], axis=1, keepdims=True)
    variance = ((weights**2 * expected * (1 + dispersion * expected)) @ indicator + 0.5) / totals**2
    effect = fit_means(dosage, variance, contrast.regressors)
    # Independent changes of single genes shift their chromosome's mean by chance.
    ratios = (observed[is_treated].sum(axis=0) + 1) / (expected[is_treated].sum(axis=0) + 1)
    gene_variance = np.var(np.log(ratios[is_expressed])) if is_expressed.any() else 0.0
    if contrast.has_controls:
        gene_variance *= (len(dosage) / (~is_treated).sum()) ** 2
    variance = _MIN_STANDARD_ERROR**2 + gene_variance / np.maximum(gene_counts, 1)
    return gene_counts, effect.add_variance(variance)
