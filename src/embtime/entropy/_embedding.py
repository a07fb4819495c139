"""Embedding cells by the selected genes, and mapping query cells onto that embedding."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from embtime._data.columns import get_column, parse_labels
from embtime._data.counts import Counts
from embtime._data.genes import GeneMap, match_gene_names, select_gene_indices
from embtime._data.matrices import copy_as_canonical
from embtime._data.messages import check_range, format_names, warn
from embtime._numerics.neighbors import find_neighbors
from embtime._numerics.parallel import limit_workers
from embtime._numerics.random import Rng, derive_rng, parse_seed
from embtime._numerics.statistics import standardize_rows
from embtime._numerics.umap import fit_umap, project_onto_umap
from embtime._numerics.voting import compute_label_votes
from embtime.entropy._selection import COORDINATE_COLUMNS, renumber_by_size
from embtime.errors import InputError, InputTypeError, LimitError

_MAX_PROFILE_ENTRIES = 5 * 10**8  # 2 GB of float32
_MAX_WARD_CELLS = 4000  # the time of Ward linkage on correlation rows is cubic in this
_MIN_CELLS = 10
_MIN_GENES = 3  # two genes always correlate at ±1
_MIN_QUERY_OVERLAP = 0.5  # fraction of the embedding's genes


@dataclass(frozen=True, eq=False)
class Embedding:
    """Cells in two dimensions, with the profiles that project other cells onto them.

    Attributes
    ----------
    cells
        A row per cell: ``umap1``, ``umap2`` and ``cluster``.
    genes
        The genes that the cells were compared by.
    log
        Whether they were compared by log(1 + value).
    profiles
        Cells × genes, centered and scaled to length one, so that products are correlations.
    """

    cells: pd.DataFrame = field(repr=False)
    genes: pd.Index
    log: bool
    profiles: np.ndarray = field(repr=False)


def embed(
    adata: AnnData,
    genes: Iterable[str] | pd.DataFrame,
    *,
    log: bool = True,
    n_neighbors: int = 50,
    min_dist: float = 0.1,
    n_clusters: int = 30,
    layer: str | None = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
    rng: Rng = 0,
) -> Embedding:
    """Embed and cluster cells by their correlation over `genes` (Radley et al. 2024).

    There is no scaling of genes, PCA, smoothing or batch correction. Clusters come from
    Ward linkage on the rows of the correlation-distance matrix. Beyond 4,000 cells, that many
    are clustered and each other cell joins the one that it correlates with best. Beyond 12,000,
    that many are embedded, and the others are projected as by :func:`map_query`.

    Parameters
    ----------
    adata
        Cells × genes, non-negative and not log-transformed.
    genes
        Gene names, or the table of :func:`select_genes`.
    log
        Correlate log(1 + value), in queries too. The paper takes no logarithm, but in UMI counts
        a few abundant genes then decide every correlation.
    n_neighbors, min_dist
        UMAP's parameters.
    n_clusters
        The number of clusters of cells, numbered from the largest.
    layer, gene_symbols, n_jobs
        As in :func:`weights`.
    rng
        Seed or generator.

    Returns
    -------
    The embedding, whose table ``cells`` is indexed like ``adata.obs``. `adata` is not modified.
    """
    counts = Counts.from_anndata(
        adata, layer=layer, gene_symbols=gene_symbols, values="non-negative"
    )
    if counts.n_cells < _MIN_CELLS:
        raise InputError(f"{counts.n_cells} cells cannot be embedded. Pass {_MIN_CELLS} or more.")
    check_range("n_neighbors", n_neighbors, 2)
    check_range("min_dist", min_dist, 0, 1)
    check_range("n_clusters", n_clusters, 1, min(counts.n_cells, _MAX_WARD_CELLS))
    if isinstance(genes, pd.DataFrame):
        genes = genes.index[get_column(genes, "selected", "genes", table_name="genes")]
    gene_indices = select_gene_indices(counts.genes, genes, "genes", min_count=_MIN_GENES)
    seed = parse_seed(rng)
    with limit_workers(n_jobs):
        profiles = _read_profiles(
            counts, gene_indices, np.arange(len(gene_indices)), len(gene_indices), log
        )
        if (is_constant := ~_find_variable_rows(profiles)).any():
            raise InputError(
                f"{_describe_constant_cells(adata, is_constant)} Exclude them, or pass more genes."
            )
        cluster = cluster_ward(profiles, n_clusters, derive_rng(seed, "ward"))
        coordinates = fit_umap(
            profiles, derive_rng(seed, "umap"), n_neighbors=n_neighbors, min_dist=min_dist
        )
    cells = pd.DataFrame(coordinates, adata.obs_names.copy(), COORDINATE_COLUMNS)
    cells["cluster"] = parse_labels(pd.Series(cluster))
    return Embedding(cells, counts.genes[gene_indices], log, profiles)


def map_query(
    query: AnnData,
    embedding: Embedding,
    labels: pd.Series | None = None,
    *,
    n_neighbors: int = 20,
    gene_map: GeneMap | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Project cells onto an embedding, and label them by a k-nearest-neighbor vote in it.

    Parameters
    ----------
    query
        Cells × genes, non-negative and not log-transformed, with at least half of the embedding's
        genes. Missing genes add nothing to a correlation.
    embedding
        The result of :func:`embed`.
    labels
        A label for each embedded cell, matched by name, such as ``adata.obs["cell_type"]``; by
        default its cluster. Cells with a missing label do not vote.
    n_neighbors
        The number of neighbors that vote.
    gene_map
        Query gene name → name in the embedding, such as for orthologs.
    layer, gene_symbols, n_jobs
        As in :func:`weights`.

    Returns
    -------
    A row per query cell: ``umap1``, ``umap2``, ``label`` and ``confidence`` (its fraction of the
    votes). All are missing for a cell in which the genes do not vary. `query` is not modified.
    """
    from scipy.spatial import KDTree

    if not isinstance(embedding, Embedding):
        raise InputTypeError("`embedding` must be the result of `embtime.entropy.embed`.")
    check_range("n_neighbors", n_neighbors, 1)
    reference_labels = _align_labels(embedding.cells, labels)
    counts = Counts.from_anndata(
        query, layer=layer, gene_symbols=gene_symbols, values="non-negative"
    )
    gene_match = match_gene_names(
        counts.genes, embedding.genes, gene_map=gene_map, min_overlap=_MIN_QUERY_OVERLAP
    )
    if gene_match.overlap < 1:
        warn(
            f"The query has {len(gene_match.query)} of the embedding's {gene_match.n_reference} "
            "genes."
        )
    with limit_workers(n_jobs):
        profiles = _read_profiles(
            counts, gene_match.query, gene_match.reference, gene_match.n_reference, embedding.log
        )
        is_variable = _find_variable_rows(profiles)
        if not is_variable.any():
            raise InputError(
                f"{_describe_constant_cells(query, ~is_variable)} Check `layer` and the gene names."
            )
        if not is_variable.all():
            warn(
                f"{_describe_constant_cells(query, ~is_variable)} Their coordinates and labels are "
                "missing."
            )
            profiles = profiles[is_variable]
        reference_coordinates = embedding.cells[COORDINATE_COLUMNS].to_numpy(float)
        coordinates = project_onto_umap(
            profiles, embedding.profiles, reference_coordinates, coarse=True
        )
        labeled_indices = np.flatnonzero(reference_labels.codes >= 0)
        neighbor_indices = labeled_indices[
            KDTree(reference_coordinates[labeled_indices]).query(
                coordinates, range(1, min(n_neighbors, len(labeled_indices)) + 1)
            )[1]
        ]
    predicted_codes, confidence = _predict_labels(
        reference_labels.codes[neighbor_indices], len(reference_labels.categories)
    )
    table = pd.DataFrame(coordinates, np.flatnonzero(is_variable), COORDINATE_COLUMNS)
    table["label"] = pd.Categorical.from_codes(predicted_codes, dtype=reference_labels.dtype)
    table["confidence"] = confidence
    return table.reindex(range(len(is_variable))).set_axis(query.obs_names.copy())


def cluster_ward(profiles: np.ndarray, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Cluster unit rows by Ward linkage on their correlations with a sample of the rows."""
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform
    from sklearn.metrics import euclidean_distances

    is_sampled = np.zeros(len(profiles), bool)
    is_sampled[rng.permutation(len(profiles))[:_MAX_WARD_CELLS]] = True
    sample = profiles[is_sampled]
    distances = squareform(euclidean_distances((sample @ sample.T).astype(float)), checks=False)
    cluster = np.empty(len(profiles), np.int64)
    cluster[is_sampled] = fcluster(linkage(distances, "ward"), n_clusters, "maxclust") - 1
    if not is_sampled.all():
        cluster[~is_sampled] = cluster[is_sampled][
            find_neighbors(profiles[~is_sampled], sample, 1)[0][:, 0]
        ]
    return renumber_by_size(cluster)


def _read_profiles(
    counts: Counts, genes: np.ndarray, columns: np.ndarray, n_genes: int, log: bool
) -> np.ndarray:
    """Read `genes` as centered unit rows, into `columns`; other columns are zero."""
    if counts.n_cells * n_genes > _MAX_PROFILE_ENTRIES:
        raise LimitError(
            f"{counts.n_cells:,} cells × {n_genes:,} genes exceeds the {_MAX_PROFILE_ENTRIES:,} "
            "values that fit in memory. Embed a sample of the cells, and map the rest in parts."
        )

    def read_block(block: Any) -> np.ndarray:
        selected = copy_as_canonical(block, genes)
        values = (selected.log1p() if log else selected).toarray()
        return standardize_rows(values - values[:, :1])  # leaves a constant row at exactly zero

    profiles = np.zeros((counts.n_cells, n_genes), np.float32)
    start = 0
    for part in counts.map(read_block, copy=False):
        profiles[start : start + len(part), columns] = part
        start += len(part)
    return profiles


def _find_variable_rows(profiles: np.ndarray) -> np.ndarray:
    return np.asarray(profiles.any(axis=1))


def _describe_constant_cells(adata: AnnData, is_constant: np.ndarray) -> str:
    return (
        f"The genes do not vary in {int(is_constant.sum())} cells "
        f"({format_names(adata.obs_names[is_constant], 3)}), so these correlate with no other cell."
    )


def _align_labels(cells: pd.DataFrame, labels: pd.Series | None) -> pd.Categorical:
    if labels is None:
        labels = cells["cluster"]
    if not isinstance(labels, pd.Series):
        raise InputTypeError('`labels` must be a Series by cell, such as `adata.obs["cell_type"]`.')
    if not labels.index.equals(cells.index):
        if labels.index.has_duplicates or not cells.index.isin(labels.index).all():
            raise InputError(
                "`labels` must name each embedded cell once. Take it from `obs` of the AnnData "
                "that was embedded, not from the query."
            )
        labels = labels.reindex(cells.index)
    parsed_labels = parse_labels(labels)
    if parsed_labels.isna().all():
        raise InputError("Every value of `labels` is missing. Label some of the embedded cells.")
    return parsed_labels


def _predict_labels(neighbor_codes: np.ndarray, label_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's most frequent code and its fraction; the nearest neighbor breaks ties."""
    votes = np.take_along_axis(
        compute_label_votes(neighbor_codes, label_count), neighbor_codes, axis=1
    )
    return neighbor_codes[np.arange(len(votes)), votes.argmax(axis=1)], votes.max(axis=1)
