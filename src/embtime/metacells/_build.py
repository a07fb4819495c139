"""The metacell stage."""

from dataclasses import replace

import numpy as np
import pandas as pd

from embtime._atlas.config import FitConfig
from embtime._atlas.metacells import Metacells
from embtime._atlas.settings import MetacellSettings
from embtime._atlas.times import TimeAssignment
from embtime._data.dataset import Dataset
from embtime._embedding.batches import estimate_batch_shifts
from embtime._embedding.cells import CellEmbedding
from embtime._embedding.depth import (
    compute_reference_depth,
    compute_sample_depths,
    estimate_depth_bias,
)
from embtime._numerics.clusters import compact_labels
from embtime._numerics.random import derive_rng
from embtime.errors import InputError
from embtime.metacells._doublets import find_doublets
from embtime.metacells._outliers import find_outliers
from embtime.metacells._partition import partition_cells
from embtime.metacells._reassignment import reassign_cells
from embtime.metacells._summary import check_atlas_size, summarize_metacells
from embtime.metacells._sums import CellSums, subtract_cells, sum_cells


def check_metacell_input(dataset: Dataset, config: FitConfig) -> None:
    """Raise, without reading the counts, if the metacells' `size` or number is out of range."""
    counts, size = dataset.counts, config.preset.metacells.size
    if dataset.user_partition is not None:
        check_atlas_size(len(dataset.user_partition.categories), counts.n_genes)
    elif size is not None:
        max_size = counts.n_cells // 2
        if not 2 <= size <= max_size:
            raise InputError(
                f"`size={size}` cannot be met with {counts.n_cells} cells. Use 2 to {max_size}."
            )
        check_atlas_size(counts.n_cells // size, counts.n_genes)


def build_metacells(
    dataset: Dataset, embedding: CellEmbedding, times: TimeAssignment | None, config: FitConfig
) -> Metacells:
    """Partition the cells. Batch effects are removed if `times` or known times are present."""
    annotations = dataset.annotations
    time_codes = (
        annotations.get_codes("time") if times is None else times.get_groups(annotations.cells) + 1
    )
    corrected = _correct_batches(dataset, embedding, time_codes, config.seed)
    if (assignment := dataset.user_partition) is None:
        is_singlet = _find_singlets(dataset, embedding, time_codes, config)
        labels = np.full(len(is_singlet), -1)
        labels[is_singlet] = _partition_singlets(dataset, corrected, is_singlet, config)
        assignment, sums = _remove_outliers(dataset, labels, config.preset.metacells)
    else:
        sums = sum_cells(dataset.counts, annotations, assignment.codes, len(assignment.categories))
    if len(sums.values) < 2:
        raise InputError(
            f"There are {len(sums.values)} metacells, and two are needed. Use a finer partition."
        )
    check_atlas_size(*sums.values.shape)
    corrected = _correct_depth(
        dataset, embedding.coordinates, corrected, assignment.codes, sums.values
    )
    return summarize_metacells(dataset, corrected, assignment, sums, config.preset.metacells)


def _correct_batches(
    dataset: Dataset, embedding: CellEmbedding, time_codes: np.ndarray | None, seed: int
) -> CellEmbedding:
    batches, strata = dataset.annotations.get_codes("batch"), time_codes
    if embedding.projection is None or batches is None or strata is None:
        return embedding
    if (conditions := dataset.annotations.get_codes("condition")) is not None:
        strata = strata * (conditions.max() + 1) + conditions
    points = embedding.coordinates
    rng, is_cell = derive_rng(seed, "batches"), ~embedding.is_debris
    shifts = np.zeros((batches.max() + 1, points.shape[1]), points.dtype)
    estimates = estimate_batch_shifts(points[is_cell], batches[is_cell], strata[is_cell], rng)
    shifts[: len(estimates)] = estimates  # the last batches may contain only debris
    projection = replace(embedding.projection, batch_shifts=shifts)
    return replace(embedding, coordinates=points - shifts[batches], projection=projection)


def _correct_depth(
    dataset: Dataset,
    uncorrected_points: np.ndarray,
    embedding: CellEmbedding,
    labels: np.ndarray,
    sums: np.ndarray,
) -> CellEmbedding:
    if embedding.projection is None or dataset.counts.scale != "counts":
        return embedding
    is_member, coordinates = labels >= 0, embedding.coordinates.copy()
    coordinates[is_member] -= estimate_depth_bias(
        embedding.projection,
        uncorrected_points[is_member],
        labels[is_member],
        sums,
        _compute_depths(dataset.subset_cells(is_member)),
    )
    return replace(embedding, coordinates=coordinates)


def _find_singlets(
    dataset: Dataset, embedding: CellEmbedding, time_codes: np.ndarray | None, config: FitConfig
) -> np.ndarray:
    """Mark the barcodes to partition: all but debris and doublets."""
    counts, projection = embedding.feature_counts, embedding.projection
    if embedding.graph is not None:  # the published method's graph covers all barcodes
        return np.ones(counts.n_cells, bool)
    is_cell = ~embedding.is_debris
    is_singlet = is_cell.copy()
    if config.preset.metacells.exclude_doublets and projection and counts.scale == "counts":
        groups = np.zeros(counts.n_cells, np.int64) if time_codes is None else time_codes
        is_singlet[is_cell] = ~find_doublets(
            counts.subset(is_cell),
            projection,
            embedding.coordinates[is_cell],
            dataset.annotations.compute_sample_codes()[is_cell],
            groups[is_cell],
            derive_rng(config.seed, "doublets"),
        )
    return is_singlet


def _partition_singlets(
    dataset: Dataset, embedding: CellEmbedding, is_singlet: np.ndarray, config: FitConfig
) -> np.ndarray:
    singlets, settings = dataset.subset_cells(is_singlet), config.preset.metacells
    points, projection = embedding.coordinates[is_singlet], embedding.projection
    depth = singlets.median_depth
    if depth is not None and embedding.graph is None:  # shallow samples must not coarsen the others
        depth = max(depth, compute_reference_depth(_compute_depths(singlets)))
    labels = partition_cells(points, settings, depth, config.seed, embedding.graph)
    if not settings.reassign or projection is None or projection.depth is None:
        return labels
    features, batches = projection.features, singlets.annotations.get_codes("batch")
    counts = embedding.feature_counts.subset(is_singlet)
    return reassign_cells(counts, features, projection.depth, points, labels, batches)


def _compute_depths(dataset: Dataset) -> np.ndarray:
    return compute_sample_depths(dataset.counts.totals, dataset.annotations.compute_sample_codes())


def _remove_outliers(
    dataset: Dataset, labels: np.ndarray, settings: MetacellSettings
) -> tuple[pd.Categorical, CellSums]:
    """Return each cell's metacell, which is missing for an outlier, and the sums of the cells."""
    counts = dataset.counts
    labels = np.where(counts.totals > 0, labels, -1)
    sums = sum_cells(counts, dataset.annotations, labels, labels.max() + 1)
    if counts.scale == "counts":  # the threshold is calibrated on UMIs
        is_outlier = find_outliers(counts, labels, sums.values, settings)
        subtract_cells(sums, counts.subset(is_outlier), labels[is_outlier])
        labels = np.where(is_outlier, -1, labels)
    used_labels = np.unique(labels[labels >= 0])
    if len(used_labels) < len(sums.values):
        logs = None if sums.logs is None else sums.logs[used_labels]
        sums = replace(sums, values=sums.values[used_labels], logs=logs)
    names = pd.Index([f"M{number}" for number in range(len(used_labels))], dtype=object)
    return pd.Categorical.from_codes(compact_labels(labels), names), sums
