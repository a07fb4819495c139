"""Timing new embryos from their cells."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.special import ndtri

from embtime._atlas.accessors import get_time_unit
from embtime._data.counts import Counts
from embtime._data.flags import join_flags
from embtime._data.genes import GeneMap
from embtime._data.messages import check_range
from embtime._data.names import parse_names
from embtime._numerics.parallel import limit_workers, split_range
from embtime._numerics.random import Rng
from embtime._numerics.statistics import build_indicator, divide_safely, normalize_sum
from embtime.query._design import FEW_CELLS, Flags
from embtime.query._glm import INTERVAL_QUANTILE
from embtime.query._inputs import Lineages, Names, Samples, build_lineage_masks, select_cells
from embtime.query._knn import JointGraph, check_method
from embtime.query._mapping import QueryMapping, hash_values, resolve_mapping
from embtime.query._time_estimator import StateCandidates, TimeEstimates

#: Standard errors from the center to a bound of a 90% interval.
INTERVAL_Z = float(ndtri(INTERVAL_QUANTILE))

#: The fraction of unmatched cells above which a sample is flagged.
_MAX_UNMATCHED_FRACTION = 0.1
#: Rows of a dense intermediate; bounds the memory.
_BLOCK_SIZE = 4000
#: A fraction of the atlas's time range; several times the error in the tuning scenarios.
_MAX_LITTER_ERROR = 0.05


@dataclass(frozen=True)
class SampleTimes:
    """The estimates within one set of types, with each sample's cell count and flags."""

    estimates: TimeEstimates
    cell_counts: np.ndarray
    has_few_cells: np.ndarray
    #: All flags but that of `has_few_cells`.
    flags: Flags

    @classmethod
    def from_estimates(
        cls, estimates: TimeEstimates, cell_counts: np.ndarray, min_cells: int
    ) -> "SampleTimes":
        """Flag the samples that are too small, or at an end of the reference."""
        check_range("min_cells", min_cells, 1)
        is_small = cell_counts < min_cells
        flags = {"edge of atlas": estimates.is_at_edge & ~is_small}
        return cls(estimates, cell_counts.round().astype(int), is_small, flags)

    def build_table(
        self, standard_errors: np.ndarray, type_names: pd.Index, type_mask: np.ndarray
    ) -> pd.DataFrame:
        """Tabulate the times. Samples with few cells get none."""
        is_excluded = (type_mask & ~self.estimates.is_type_used).T & ~self.has_few_cells
        return _build_time_table(
            self.estimates.times,
            np.hypot(standard_errors, self.estimates.group_errors),
            self.cell_counts,
            {FEW_CELLS: self.has_few_cells, **self.flags},
            join_flags(dict(zip(type_names, is_excluded, strict=True))),
        )


def time_embryos(
    query: AnnData,
    atlas: AnnData,
    *,
    embryo_key: str,
    groupby: str | Sequence[str] | None = None,
    lineages: Lineages = None,
    mapping: QueryMapping | None = None,
    exclude_types: Names = None,
    exclude_genes: Names = None,
    min_cells: int = 20,
    gene_map: GeneMap | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    method: str = "likelihood",
    atlas_cells: AnnData | None = None,
    atlas_layer: str | None = None,
    n_jobs: int | None = None,
    rng: Rng = 0,
) -> pd.DataFrame:
    r"""Estimate the time of each embryo, or of each group of its cells, on the atlas's clock.

    Parameters
    ----------
    query, atlas
        Raw counts of new cells; the result of :func:`embtime.fit`. Neither is modified.
    embryo_key, groupby
        Each cell's embryo; columns, such as the genotype, whose groups are timed separately.
    lineages
        Named lists of the atlas's types. Each is timed separately, in addition to ``"all"``.
    mapping
        The result of :func:`map_cells` for this query and atlas, to avoid computing it again.
    exclude_types, exclude_genes
        Types and genes to exclude from both the query and the atlas.
    min_cells
        Groups with fewer cells get no time.
    gene_map
        The atlas's name for each of the query's genes, such as orthologs.
    layer, gene_symbols
        The layer with the query's counts, or ``"raw"``; the column of ``var`` with its gene names.
    method, atlas_cells, atlas_layer
        ``"knn"`` is the method of Mittnenzweig et al. 2021, Cell 184:2825. It returns no interval,
        and requires the cells that the atlas was fitted to, with the layer of their counts.
    n_jobs, rng
        The number of threads; the seed of the downsampling in ``"knn"``.

    Returns
    -------
    A row per embryo (× group × lineage), with that index: ``time`` with its 90% interval ``low``
    to ``high``, ``n_cells``, ``flag``, and ``types_left_out``, the types excluded as changed.
    ``attrs["gene_overlap"]`` is the fraction of the atlas's feature genes that the query has.

    Raises
    ------
    InputError
        If the query has under a quarter of the atlas's feature genes.

    Notes
    -----
    The time is the posterior mean of

    .. math::

        \log p(t) = \ell_\text{within}(t) + \ell_\text{between}(t + b).

    The first term, of the expression states within each type, does not depend on how abundant the
    types are. The second is of the types' proportions. Both omit types that are depleted or
    enriched. :math:`b` is the bias of the second in a group with such types, estimated from the
    difference of the two. See :doc:`/query`.

    Examples
    --------
    >>> et.query.time_embryos(chimeras, atlas, embryo_key="embryo", groupby="genotype")
    """
    check_method(method, atlas_cells, mapping)
    check_range("min_cells", min_cells, 1)
    group_keys, parts = parse_names(groupby), []
    with limit_workers(n_jobs):
        if atlas_cells is None:
            _, mapping = resolve_mapping(
                query, atlas, mapping, exclude_genes, gene_map, layer, gene_symbols
            )
            view, overlap = mapping._view, mapping.gene_overlap
        else:
            counts = Counts.from_anndata(query, layer=layer, gene_symbols=gene_symbols)
            graph = JointGraph.from_cells(
                counts, atlas, atlas_cells, atlas_layer, exclude_genes, gene_map, rng
            )
            view, overlap = graph.view, graph.gene_overlap
        samples = Samples.from_obs(query.obs, embryo_key, group_keys, "groupby")
        type_names = view.types.categories
        masks = build_lineage_masks(type_names, lineages, exclude_types, view.valid_type_names)
        if mapping is None:
            for type_mask in masks.values():
                times, cell_counts, is_at_edge = graph.estimate_times(samples, type_mask)
                flags = {FEW_CELLS: cell_counts < min_cells, "edge of atlas": is_at_edge}
                no_types = np.full(len(times), "", object)
                parts.append(_build_time_table(times, np.nan * times, cell_counts, flags, no_types))
        else:
            dispersion = mapping._wild_type.dispersion
            for type_mask in masks.values():
                timed = estimate_sample_times(mapping, samples, type_mask, min_cells)
                litter_error = _estimate_litter_error(mapping, samples, timed.estimates, dispersion)
                errors = np.hypot(timed.estimates.standard_errors, litter_error)
                errors = np.hypot(errors, view.estimate_clock_error())
                parts.append(timed.build_table(errors, type_names, type_mask))

    rows = np.tile(np.arange(len(samples)), len(masks))
    levels = [values.astype(object) for _, values in samples.table.iloc[rows, :-1].items()]
    level_names = ["embryo", *group_keys]
    if lineages is not None:
        levels.append(np.repeat(list(masks), len(samples)))
        level_names.append("lineage")
    index = pd.MultiIndex.from_arrays(levels, names=level_names)
    table = pd.concat(parts).set_axis(index if len(levels) > 1 else index.get_level_values(0))
    table = table.iloc[np.argsort(rows, kind="stable")]
    table.attrs = {"gene_overlap": overlap, "time_unit": get_time_unit(atlas)}
    return table


def estimate_sample_times(
    mapping: QueryMapping, samples: Samples, type_mask: np.ndarray, min_cells: int
) -> SampleTimes:
    """Estimate each sample's time from its cells of the types in `type_mask`."""
    view, cache = mapping._view, mapping._time_estimates
    key = hash_values(np.concatenate([samples.cell_codes, samples.group_codes, type_mask]))
    if (estimates := cache.get(key)) is None:
        candidates = StateCandidates(
            samples.cell_codes, view.states[mapping._candidates], mapping._weights
        )
        estimates = view.time_estimator.estimate_times(candidates, type_mask, samples.group_codes)
        cache.clear()
        cache[key] = estimates
    is_selected = select_cells(type_mask, mapping.cell_types.codes)
    cell_counts = np.bincount(samples.cell_codes, is_selected)
    unmatched_counts = np.bincount(samples.cell_codes, is_selected & mapping.unmatched)
    timed = SampleTimes.from_estimates(estimates, cell_counts, min_cells)
    unmatched_fraction = divide_safely(unmatched_counts, cell_counts)
    timed.flags["unmatched cells"] = unmatched_fraction > _MAX_UNMATCHED_FRACTION
    return timed


def _estimate_litter_error(
    mapping: QueryMapping, samples: Samples, estimates: TimeEstimates, dispersion: np.ndarray
) -> np.ndarray:
    """Propagate independent shifts of the genes, with variance `dispersion`, to the times.

    Cross-validation cannot measure this error, since the atlas's embryos were batch-corrected.
    """
    features, candidates = mapping._genes.feature_indices, mapping._candidates
    size = len(mapping.metacell_names)
    pairs, pair_codes = np.unique(samples.cell_codes * size + candidates[:, 0], return_inverse=True)
    pair_samples, pair_metacells = np.divmod(pairs, size)
    values = (estimates.time_gradient * mapping._totals[:, None]).ravel()
    indices = (np.repeat(pair_codes, candidates.shape[1]), candidates.ravel())
    gradient = sparse.csr_array((values, indices), shape=(len(pairs), size))
    profiles = normalize_sum(mapping._profiles * mapping._capture_bias)[:, features]
    response = np.zeros((len(samples), len(features)))
    for rows in split_range(len(pairs), _BLOCK_SIZE):
        per_gene = gradient[rows] @ mapping._classifier.coefficients.T
        per_gene *= profiles[pair_metacells[rows]]
        response += build_indicator(pair_samples[rows], len(samples)) @ per_gene
    # The linearization fails where the composition hardly changes, as in a sample of one state.
    errors = np.sqrt(response**2 @ dispersion[features])
    return np.minimum(errors, _MAX_LITTER_ERROR * np.ptp(mapping._view.time_estimator.times))


def _build_time_table(
    times: np.ndarray,
    standard_errors: np.ndarray,
    cell_counts: np.ndarray,
    flags: Flags,
    excluded_types: np.ndarray,
) -> pd.DataFrame:
    times = np.where(flags[FEW_CELLS], np.nan, times)
    return pd.DataFrame(
        {
            "time": times,
            "low": times - INTERVAL_Z * standard_errors,
            "high": times + INTERVAL_Z * standard_errors,
            "n_cells": cell_counts,
            "flag": join_flags(flags),
            "types_left_out": excluded_types,
        }
    )
