"""Each new embryo's composition and expression at its time, and the wild type's at all times."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import gammaincinv

from embtime._atlas.accessors import get_time_unit
from embtime._data.counts import Counts
from embtime._data.genes import GeneMap, select_gene_indices
from embtime._data.names import parse_name_set
from embtime._numerics.parallel import limit_workers
from embtime._numerics.statistics import count_pairs, divide_safely, normalize_sum
from embtime.query._glm import INTERVAL_QUANTILE
from embtime.query._inputs import ALL_TYPES, Names, Samples, build_lineage_masks, select_cells
from embtime.query._mapping import QueryMapping, resolve_mapping
from embtime.query._timing import estimate_sample_times

#: The factor from proportions to the reported unit.
_UNIT_SCALES = {"cell_type": 1, "gene": 10_000}


class _Proportions(NamedTuple):
    """Proportions of cells or UMIs: samples × names, and the wild type's grid × names."""

    names: pd.Index
    observed: np.ndarray
    expected: np.ndarray
    #: The squared coefficient of variation of a wild-type sample, with its sampling noise.
    squared_variation: np.ndarray


@dataclass(frozen=True)
class Trends:
    """Long tables, whose ``kind`` is ``"cell_type"`` or ``"gene"``, with its ``name``."""

    #: A ``value`` for each ``embryo`` and ``condition``, at its ``time`` (``low`` to ``high``).
    embryos: pd.DataFrame
    #: The atlas's ``value`` over ``time``; 90% of wild-type samples lie from ``low`` to ``high``.
    wild_type: pd.DataFrame
    time_unit: str


def trends(
    query: AnnData,
    atlas: AnnData,
    *,
    embryo_key: str,
    condition_key: str,
    genes: Names = None,
    mapping: QueryMapping | None = None,
    exclude_types: Names = None,
    exclude_genes: Names = None,
    min_cells: int = 20,
    gene_map: GeneMap | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
) -> Trends:
    """Compute what :func:`embtime.pl.query.composition` and ``expression`` draw.

    Values are fractions of cells, and UMIs per 10,000. The wild type's band
    includes the sampling noise of a sample of the query's median size.

    Parameters
    ----------
    genes
        Genes to include, by the query's names.
    query, atlas, embryo_key, condition_key
        As in :func:`compare_composition`.
    mapping, exclude_types, exclude_genes, min_cells, gene_map, layer, gene_symbols, n_jobs
        As in :func:`time_embryos`.

    Returns
    -------
    The query's values, and the wild type's.
    """
    with limit_workers(n_jobs):
        counts, mapping = resolve_mapping(
            query, atlas, mapping, exclude_genes, gene_map, layer, gene_symbols
        )
        samples = Samples.from_obs(query.obs, embryo_key, [condition_key], "condition_key")
        view, types = mapping._view, mapping.cell_types
        estimator, names = view.time_estimator, types.categories
        mask = build_lineage_masks(names, None, exclude_types, view.valid_type_names)[ALL_TYPES]
        timed = estimate_sample_times(mapping, samples, mask, min_cells)
        sample_size = max(float(np.median(timed.cell_counts)), 1)
        cell_counts = count_pairs(samples.cell_codes, types.codes, (len(samples), len(names)))
        expected = normalize_sum(estimator.type_proportions[:, mask])
        variation = estimator.type_dispersion[mask] + 1 / (sample_size * expected + 1e-9)
        observed = normalize_sum(cell_counts[:, mask])
        results = {"cell_type": _Proportions(names[mask], observed, expected, variation)}
        if len(gene_names := parse_name_set(genes)):
            results["gene"] = _compute_gene_proportions(
                counts, mapping, samples, mask, gene_names, sample_size
            )

    embryos = timed.build_table(timed.estimates.standard_errors, names, mask)
    embryos = embryos.assign(embryo=samples.table["embryo"], condition=samples.table["by_0"])
    embryos = embryos[["embryo", "condition", "time", "low", "high"]]
    grid = pd.DataFrame({"time": estimator.grid_times})
    is_in_range = grid["time"].between(estimator.times.min(), estimator.times.max())
    query_parts, wild_type_parts = [], []
    for kind, result in results.items():
        scale, band = _UNIT_SCALES[kind], _compute_band(result.expected, result.squared_variation)
        for index, name in enumerate(result.names):
            rows = embryos.assign(kind=kind, name=name, value=scale * result.observed[:, index])
            query_parts.append(rows[~timed.has_few_cells])
            columns = {column: scale * values[:, index] for column, values in band.items()}
            wild_type_parts.append(grid.assign(kind=kind, name=name, **columns)[is_in_range])
    return Trends(
        pd.concat(query_parts, ignore_index=True),
        pd.concat(wild_type_parts, ignore_index=True),
        get_time_unit(atlas),
    )


def _compute_gene_proportions(
    counts: Counts,
    mapping: QueryMapping,
    samples: Samples,
    type_mask: np.ndarray,
    gene_names: np.ndarray,
    sample_size: float,
) -> _Proportions:
    view, genes, estimator = mapping._view, mapping._genes, mapping._view.time_estimator
    shared_names = counts.genes[genes.query_indices]
    selected = select_gene_indices(shared_names, gene_names, "genes")
    codes = np.where(select_cells(type_mask, mapping.cell_types.codes), samples.cell_codes, -1)
    umis = counts.sum_by(codes, len(samples))[:, genes.query_indices]
    state_means = divide_safely(
        view.state_indicator @ view.get_umis(genes.atlas_indices),
        (view.state_indicator @ view.sizes)[:, None],
    )
    proportions = estimator.model.proportions
    expected = normalize_sum(proportions * type_mask[estimator.state_types] @ state_means)
    expected, depth = expected[:, selected], max(float(np.median(umis.sum(axis=1))), 1)
    mixture_variance = proportions @ normalize_sum(state_means)[:, selected] ** 2 / sample_size
    variation = divide_safely(mixture_variance, expected**2) + 1 / (depth * expected + 1e-9)
    variation += mapping._wild_type.dispersion[selected]
    observed = normalize_sum(umis)[:, selected]
    return _Proportions(shared_names[selected], observed, expected, variation)


def _compute_band(mean: np.ndarray, squared_variation: np.ndarray) -> dict[str, np.ndarray]:
    """Approximate the 5% and 95% quantiles of a proportion by those of a gamma distribution."""
    shape = 1 / squared_variation
    low, high = (
        np.minimum(gammaincinv(shape, quantile) * mean / shape, 1)
        for quantile in (1 - INTERVAL_QUANTILE, INTERVAL_QUANTILE)
    )
    return {"value": mean, "low": low, "high": np.maximum(high, mean)}
