"""Mapping a query's cells to the metacells of an atlas."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from embtime._atlas.schema import hash_names
from embtime._data.counts import Counts
from embtime._data.genes import GeneMap
from embtime._data.matrices import copy_as_canonical
from embtime._data.messages import warn
from embtime._numerics.parallel import limit_workers
from embtime._numerics.statistics import normalize_sum, standardize_rows
from embtime.errors import InputError, InputTypeError
from embtime.query._atlas_view import AtlasView, check_atlas_counts
from embtime.query._classifier import MetacellClassifier, estimate_capture_bias
from embtime.query._inputs import Names, SharedGenes, match_genes
from embtime.query._novelty import NoveltyDetector, compute_marker_agreement, find_unmatched
from embtime.query._time_estimator import TimeEstimates
from embtime.query._wild_type_expression import WildTypeExpression

#: Cells from which the capture bias and the novelty model are estimated; bounds the time.
_MAX_SUBSAMPLE_SIZE = 4000
#: Marker agreement is 1 for matching cells and near 0 for permuted genes. Empirical.
_MIN_MARKER_AGREEMENT = 0.45
#: A few abundant genes can raise it this far by chance, so this bound applies instead if the log
#: totals of the genes correlate less than this with their expectation. Empirical.
_MAX_CHANCE_AGREEMENT, _MIN_LEVEL_CORRELATION = 0.8, 0.25


@dataclass(frozen=True, eq=False, repr=False)
class QueryMapping:
    """The result of :func:`map_cells`, which the query functions accept as `mapping`.

    Attributes
    ----------
    cell_names, metacell_names
        The rows and columns of `probabilities`.
    unmatched
        Marks the cells that are in a state that the atlas lacks.
    atlas_fingerprint
        A hash of the atlas's metacells and genes.
    """

    cell_names: pd.Index
    metacell_names: pd.Index
    unmatched: np.ndarray
    atlas_fingerprint: str
    # Cells × candidates: metacell indices, most probable first, and their probabilities.
    _candidates: np.ndarray
    _weights: np.ndarray
    # Each cell's UMIs of the shared genes.
    _totals: np.ndarray
    _genes: SharedGenes
    _classifier: MetacellClassifier
    # Metacells × shared genes, and each gene's capture bias on the query's platform.
    _profiles: np.ndarray
    _capture_bias: np.ndarray
    _query_fingerprint: str
    _layer: str | None
    _gene_symbols: str | None
    _view: AtlasView

    @cached_property
    def probabilities(self) -> sparse.csr_array:
        """Cells × metacells. A cell without counts of the feature genes has a row of zeros."""
        cell_count, width = self._candidates.shape
        indptr = np.arange(cell_count + 1) * width
        entries = (self._weights.flatten(), self._candidates.flatten(), indptr)
        return sparse.csr_array(entries, shape=(cell_count, len(self.metacell_names)))

    @cached_property
    def cell_types(self) -> pd.Categorical:
        """Each cell's most probable type, by the types that the metacells had when mapped."""
        types = self._view.types
        votes = self.probabilities @ np.eye(len(types.categories))[types.codes]
        codes = np.where(self._weights[:, 0] > 0, votes.argmax(axis=1), -1)
        return pd.Categorical.from_codes(codes, dtype=types.dtype)

    @cached_property
    def _wild_type(self) -> WildTypeExpression:
        return WildTypeExpression(self._view, self._genes.atlas_indices)

    @cached_property
    def _time_estimates(self) -> dict[str, TimeEstimates]:
        """The latest estimates by a hash of their inputs, which successive analyses share."""
        return {}

    @property
    def gene_overlap(self) -> float:
        """The fraction of the atlas's feature genes that the query has."""
        return self._genes.overlap

    def __repr__(self) -> str:
        return (
            f"QueryMapping({len(self.cell_names):,} cells × {len(self.metacell_names):,} "
            f"metacells, {self.unmatched.sum():,} unmatched, gene overlap {self.gene_overlap:.0%})"
        )


def map_cells(
    query: AnnData,
    atlas: AnnData,
    *,
    exclude_genes: Names = None,
    gene_map: GeneMap | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
) -> QueryMapping:
    r"""Compute each cell's probability of belonging to each metacell.

    This is the slowest step of every query function. Pass the result as `mapping` to run it once
    for several analyses. The atlas's types and times may change in between; its metacells and the
    query's cells may not.

    Parameters
    ----------
    query, atlas, exclude_genes, gene_map, layer, gene_symbols, n_jobs
        As in :func:`time_embryos`.

    Returns
    -------
    The mapping. It also records the gene options, which need not be passed again.

    Notes
    -----
    A cell with counts :math:`x_g` of the feature genes has, for a metacell of :math:`n_m` cells,

    .. math::

        \log P(m \mid x) = \log n_m + \sum_g x_g \Big[\log\frac{p_{mg}}{1 + c\,p_{mg}}
        - \frac{1}{c}\sum_h \log(1 + c\,p_{mh})\Big] + \text{const},

    a negative binomial quasi-likelihood. :math:`p_{mg}` is the metacell's UMI proportion times
    the gene's estimated capture bias, and :math:`c` is 0.3 times the query's median depth. The
    eight most probable metacells are retained.

    Examples
    --------
    >>> mapping = et.query.map_cells(mutants, atlas)
    >>> times = et.query.time_embryos(mutants, atlas, embryo_key="embryo", mapping=mapping)
    """
    with limit_workers(n_jobs):
        return resolve_mapping(query, atlas, None, exclude_genes, gene_map, layer, gene_symbols)[1]


def resolve_mapping(
    query: AnnData,
    atlas: AnnData,
    mapping: QueryMapping | None,
    exclude_genes: Names,
    gene_map: GeneMap | None,
    layer: str | None,
    gene_symbols: str | None,
) -> tuple[Counts, QueryMapping]:
    """Open the query's counts, and map them or validate the user's `mapping`."""
    if mapping is not None:
        if not isinstance(mapping, QueryMapping):
            raise InputTypeError(
                f"`mapping` must be the result of `map_cells`, not a {type(mapping).__name__}."
            )
        layer, gene_symbols = layer or mapping._layer, gene_symbols or mapping._gene_symbols
    counts = Counts.from_anndata(query, layer=layer, gene_symbols=gene_symbols)
    view = AtlasView(atlas)
    check_atlas_counts(atlas)
    if mapping is None:
        genes = match_genes(counts, atlas, gene_map, exclude_genes)
        return counts, _compute_mapping(query.obs_names, counts, view, genes, layer, gene_symbols)
    if mapping.atlas_fingerprint != _hash_atlas(view):
        raise InputError("`mapping` was computed for another atlas. Run `map_cells` again.")
    if mapping._query_fingerprint != _hash_query(query.obs_names, counts):
        raise InputError(
            "`mapping` was computed for other cells, genes or counts than those of `query`. "
            "Run `map_cells` again after subsetting or reordering."
        )
    if gene_map is not None or exclude_genes is not None:
        genes, stored = match_genes(counts, atlas, gene_map, exclude_genes), mapping._genes
        if not (
            np.array_equal(genes.query_indices, stored.query_indices)
            and np.array_equal(genes.atlas_indices, stored.atlas_indices)
        ):
            raise InputError(
                "`exclude_genes` or `gene_map` differs from that of `mapping`. Pass it to "
                "`map_cells` instead."
            )
    is_current = atlas is mapping._view.atlas and view.has_same_annotations(mapping._view)
    return counts, mapping if is_current else replace(mapping, _view=view)


def check_no_mapping(mapping: QueryMapping | None, reason: str) -> None:
    """Raise if a `mapping` was passed to a call that cannot use it."""
    if mapping is not None:
        raise InputError(f"`mapping` has no effect with {reason}. Omit it.")


def _compute_mapping(
    cell_names: pd.Index,
    counts: Counts,
    view: AtlasView,
    genes: SharedGenes,
    layer: str | None,
    gene_symbols: str | None,
) -> QueryMapping:
    profiles, features = view.compute_profiles(genes.atlas_indices), genes.feature_indices
    is_sampled = counts.totals > 0
    stride = -(-max(is_sampled.sum(), 1) // _MAX_SUBSAMPLE_SIZE)
    is_sampled[is_sampled] = np.arange(is_sampled.sum()) % stride == 0
    subsample = counts.subset(is_sampled).take(genes.query_indices) if is_sampled.any() else None
    if subsample is None or not subsample[:, features].nnz:
        raise InputError(f"{counts.name} has no counts of the atlas's feature genes.")
    bias, classifier = estimate_capture_bias(subsample, profiles, features, view.sizes)
    best = classifier.find_candidates(subsample)[0][:, 0]
    detector = NoveltyDetector.from_cells(subsample, best, normalize_sum(profiles * bias), view)
    map_block = partial(_map_block, genes.query_indices, classifier, detector)
    blocks = counts.map(map_block, label="Assigning cells", copy=False)
    candidates, weights, totals, scores = map(np.concatenate, zip(*blocks, strict=True))
    is_mapped = weights[:, 0] > 0
    unmatched = np.zeros(len(scores), bool)
    unmatched[is_mapped] = find_unmatched(scores[is_mapped])
    agreement = compute_marker_agreement(
        subsample[:, features], best, profiles[:, features], view.sizes
    )
    expected = np.bincount(best, subsample.sum(axis=1), len(profiles)) @ profiles
    levels = standardize_rows(np.log1p([subsample.sum(axis=0), expected]))
    has_unrelated_levels = levels[0] @ levels[1] < _MIN_LEVEL_CORRELATION
    if agreement < (_MAX_CHANCE_AGREEMENT if has_unrelated_levels else _MIN_MARKER_AGREEMENT):
        unmatched[:] = True
        warn(
            "Most cells of the query resemble no state of the atlas, so all are marked as "
            "unmatched. Check the tissue, the gene names and `gene_map`."
        )
    return QueryMapping(
        cell_names=cell_names,
        metacell_names=view.atlas.obs_names,
        unmatched=unmatched,
        atlas_fingerprint=_hash_atlas(view),
        _candidates=candidates,
        _weights=weights,
        _totals=totals,
        _genes=genes,
        _classifier=classifier,
        _profiles=profiles,
        _capture_bias=bias,
        _query_fingerprint=_hash_query(cell_names, counts),
        _layer=layer,
        _gene_symbols=gene_symbols,
        _view=view,
    )


def _map_block(
    gene_indices: np.ndarray,
    classifier: MetacellClassifier,
    detector: NoveltyDetector,
    block: sparse.csr_array,
) -> tuple[np.ndarray, ...]:
    block = copy_as_canonical(block, gene_indices)
    candidates, weights = classifier.find_candidates(block)
    return candidates, weights, block.sum(axis=1), detector.compute_scores(block, candidates[:, 0])


def _hash_atlas(view: AtlasView) -> str:
    atlas = view.atlas
    features = atlas.var_names[atlas.var["feature"].to_numpy(bool)]
    return hash_names([*atlas.obs_names, *atlas.var_names, *features, hash_values(view.depths)])


def _hash_query(cell_names: pd.Index, counts: Counts) -> str:
    return hash_names([hash_names(cell_names), *counts.genes, hash_values(counts.totals)])


def hash_values(values: np.ndarray) -> str:
    """Return a digest of an array's numbers."""
    return hashlib.sha256(values.astype(float).tobytes()).hexdigest()
