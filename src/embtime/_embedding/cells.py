"""The space in which cells are compared. Metacells and the order of embryos share it."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
from anndata import AnnData
from scipy import sparse

from embtime._atlas.accessors import get_cell_count_table, get_metadata
from embtime._atlas.config import FitConfig, read_config
from embtime._atlas.metacells import Projection, read_projection
from embtime._atlas.settings import MetacellSettings
from embtime._data import limits
from embtime._data.columns import recode_labels
from embtime._data.counts import Counts
from embtime._data.dataset import Dataset, InputOptions
from embtime._data.embryo_names import check_embryo_names
from embtime._data.genes import select_gene_indices
from embtime._data.limits import check_limit
from embtime._embedding.components import apply_projection, fit_components
from embtime._embedding.debris import find_debris, find_uninformative_barcodes
from embtime._embedding.downsampling import choose_downsampling_depth, downsample_counts
from embtime._embedding.features import (
    MIN_FEATURE_COUNT,
    require_min_features,
    select_adaptive_features,
    select_entropy_features,
    select_fixed_features,
)
from embtime._embedding.graph import (
    balanced_knn,
    choose_neighbor_count,
    compute_default_size,
    correlation_points,
)
from embtime._embedding.lateral_genes import mark_lateral_genes
from embtime._numerics.random import derive_rng
from embtime.errors import EmbtimeWarning, InputError

_MIN_CELL_COUNT = 10


@dataclass(frozen=True, eq=False)
class CellEmbedding:
    """The cells as points, before any batch correction."""

    coordinates: np.ndarray
    feature_indices: np.ndarray
    #: Counts of which only the feature genes may be used, for cheap repeated passes.
    feature_counts: Counts
    #: Barcodes that are not cells: empty ones, and debris if the settings exclude it.
    is_debris: np.ndarray
    #: ``None`` for the user's embedding, and for the published correlation space.
    projection: Projection | None = None
    #: The published method's graph of all cells, which serves both metacells and ordering.
    graph: sparse.csr_array | None = None


def compute_embedding(dataset: Dataset, config: FitConfig) -> CellEmbedding:
    """Select the feature genes, and embed the cells."""
    counts, settings = dataset.counts, config.preset.metacells
    if counts.n_cells < _MIN_CELL_COUNT:
        raise InputError(f"There are {counts.n_cells} cells. Pass at least {_MIN_CELL_COUNT}.")
    is_eligible, features = _read_user_genes(dataset)
    needs_downsampling = settings.space == "correlation" or settings.features == "fixed"
    if needs_downsampling:
        _check_downsampling(counts)
    if not counts.totals.any():
        raise InputError(f"{counts.name} is all zeros. Pass raw counts, or name their `layer`.")

    samples = dataset.annotations.compute_sample_codes()
    detects_debris = settings.exclude_debris and not needs_downsampling and counts.scale == "counts"
    # Scaled to the target depth, a few UMIs would dominate the variance.
    is_training = ~find_uninformative_barcodes(counts.totals, samples) if detects_debris else None
    downsampled = None
    if needs_downsampling:
        depth = choose_downsampling_depth(counts.totals)
        downsampled = downsample_counts(counts, depth, config.seed)
    if features is None:
        training = counts if is_training is None else counts.subset(is_training)
        features = _select_features(training, downsampled, is_eligible, settings, config.seed)

    uses_components = dataset.user_coordinates is None and settings.space != "correlation"
    feature_counts = counts.cache_genes(features) if uses_components else counts
    projection = None
    if dataset.user_coordinates is not None:
        coordinates = _center_coordinates(dataset.user_coordinates)
    elif downsampled is not None and settings.space == "correlation":
        coordinates = correlation_points(downsampled[:, features].astype(np.float32))
    else:
        coordinates, projection = fit_components(
            feature_counts, features, settings.n_components, config.seed, is_training
        )
    _check_reused_names(dataset, coordinates)
    is_debris = counts.totals == 0
    if detects_debris:
        rng = derive_rng(config.seed, "debris")
        is_debris = find_debris(feature_counts, features, coordinates, samples, rng)
    graph = _build_full_graph(dataset, coordinates, settings)
    return CellEmbedding(coordinates, features, feature_counts, is_debris, projection, graph)


def read_fitted_dataset(cells: AnnData, atlas: AnnData) -> Dataset:
    """Read the cells as they were read when `atlas` was fitted, with its features."""
    metadata = get_metadata(atlas)
    keys = replace(metadata.keys, stage_key=None, size_key=None, harvest_key=None)  # not needed
    if keys.cell_type_key not in cells.obs:
        keys = replace(keys, cell_type_key=None)
    options = InputOptions(
        keys=keys,
        metacell_key=metadata.metacell_column if metadata.has_user_partition else None,
        clone_key=metadata.clone_key,
        layer=metadata.layer,
        gene_symbols=metadata.gene_symbols,
        use_rep=metadata.use_rep,
        normalized=metadata.is_normalized,
        key_added=metadata.key_added,
    )
    features = atlas.var_names[atlas.var["feature"].to_numpy()]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EmbtimeWarning)  # the fit has reported dropped cells
        dataset = Dataset.from_anndata(cells, options, features=features, missing="drop")
    if not np.array_equal(dataset.counts.genes, atlas.var_names):
        raise InputError("The cells and the atlas have other genes. Pass both as they were fitted.")
    return dataset


def recompute_coordinates(dataset: Dataset, atlas: AnnData) -> np.ndarray:
    """Return the batch-corrected coordinates of the cells of `read_fitted_dataset`."""
    if (projection := read_projection(atlas)) is None:
        if dataset.user_coordinates is not None:
            return _center_coordinates(dataset.user_coordinates)
        config, features = read_config(atlas), np.flatnonzero(atlas.var["feature"])
        n_components = config.preset.metacells.n_components
        return fit_components(dataset.counts, features, n_components, config.seed)[0]
    coordinates = apply_projection(projection, dataset.counts)
    if projection.batch_shifts is not None:
        fitted_batches = get_cell_count_table(atlas)["batch"].cat.categories
        batches = recode_labels(dataset.annotations.cells["batch"].array, fitted_batches)
        coordinates -= projection.batch_shifts[batches.codes]
    return coordinates


def _read_user_genes(dataset: Dataset) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the mask of genes that may be features, and the features if they are determined."""
    genes = dataset.counts.genes
    is_eligible = np.ones(len(genes), bool)
    if genes.empty and not dataset.feature_genes:  # the cells have only an embedding
        return is_eligible, np.empty(0, np.int64)
    if dataset.excluded_genes is not None:
        is_eligible[select_gene_indices(genes, dataset.excluded_genes, "exclude_genes")] = False
    if dataset.feature_genes is None:
        return is_eligible, None
    requested = select_gene_indices(genes, dataset.feature_genes, "features", MIN_FEATURE_COUNT)
    is_requested = np.isin(np.arange(len(genes)), requested)
    return is_eligible, require_min_features(is_requested & is_eligible)


def _check_downsampling(counts: Counts) -> None:
    if counts.constraint.kind != "counts":
        raise InputError(
            "The published method downsamples UMIs, so it needs raw counts. With "
            "`normalized=True`, or an embedding without `X`, use the default preset."
        )
    hint = "Use the default preset, which scales to millions."
    check_limit("cells", counts.n_cells, limits.MAX_CELLS_IN_FULL_GRAPH, hint)


def _check_reused_names(dataset: Dataset, coordinates: np.ndarray) -> None:
    """Raise if different embryos share a name across batches or conditions."""
    cells, keys = dataset.annotations.cells, dataset.options.keys
    for column, key in (("batch", keys.batch_key), ("condition", keys.condition_key)):
        if keys.embryo_key is not None and key is not None:
            check_embryo_names(
                coordinates,
                cells["embryo"].array,
                cells[column].array,
                keys.embryo_key,
                key,
                remove_group_shift=column == "condition",
            )


def _center_coordinates(coordinates: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(coordinates - coordinates.mean(axis=0), np.float32)


def _select_features(
    counts: Counts,
    downsampled: sparse.csr_array | None,
    is_eligible: np.ndarray,
    settings: MetacellSettings,
    seed: int,
) -> np.ndarray:
    if settings.drop_lateral:
        is_eligible = is_eligible & ~mark_lateral_genes(counts.genes)
    if settings.feature_score == "entropy":
        if counts.has_negatives:
            raise InputError(
                f'`feature_score="entropy"` needs non-negative values, and {counts.name} has '
                'negative ones. Use `feature_score="dispersion"`.'
            )
        return select_entropy_features(counts, is_eligible, derive_rng(seed, "entropy"))
    if downsampled is not None and settings.features == "fixed":
        is_deep_enough = counts.totals >= choose_downsampling_depth(counts.totals)
        return select_fixed_features(downsampled[is_deep_enough], is_eligible)
    return select_adaptive_features(counts, is_eligible, seed)


def _build_full_graph(
    dataset: Dataset, coordinates: np.ndarray, settings: MetacellSettings
) -> sparse.csr_array | None:
    is_unused = dataset.user_partition is not None and dataset.options.keys.time_key is not None
    if settings.space != "correlation" or is_unused:
        return None
    size = settings.size or compute_default_size(len(coordinates), dataset.median_depth)
    k = choose_neighbor_count(settings, len(coordinates), size)
    return balanced_knn(coordinates, k, rank_window=settings.rank_window)
