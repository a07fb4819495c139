"""Summarizing a partition of cells: profiles, annotations and cell pools."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from embtime._atlas.metacells import CellPools, GeneProfiles, Metacells
from embtime._atlas.settings import MetacellSettings
from embtime._data import limits
from embtime._data.annotations import Annotations, find_most_frequent, get_codes
from embtime._data.cell_counts import count_distinct_rows
from embtime._data.counts import Counts
from embtime._data.dataset import Dataset
from embtime._data.limits import check_limit
from embtime._data.messages import format_names, warn
from embtime._embedding.cells import CellEmbedding
from embtime._numerics.clusters import compute_centroids
from embtime._numerics.parallel import run_tasks, split_range
from embtime._numerics.statistics import build_indicator, count_pairs, divide_safely
from embtime.metacells._scores import classify_sex, score_cell_cycle
from embtime.metacells._sums import CellSums

_ROWS_PER_TASK = 16  # metacells; their temporary arrays fit in the CPU cache
_MAX_LOG_MEAN = 40  # keeps the exponential of an extreme z-score finite in float32


def check_atlas_size(metacell_count: int, gene_count: int) -> None:
    """Raise if an atlas of this shape exceeds the limits."""
    hint = "Check `metacell_key`, or raise the metacells' `size`."
    check_limit("metacells", metacell_count, limits.MAX_METACELLS, hint)
    hint = "Remove genes that are never detected, or use fewer metacells."
    check_limit("metacells × genes", metacell_count * gene_count, limits.MAX_PROFILE_ENTRIES, hint)


def summarize_metacells(
    dataset: Dataset,
    embedding: CellEmbedding,
    assignment: pd.Categorical,
    sums: CellSums,
    settings: MetacellSettings,
) -> Metacells:
    """Summarize each metacell of `assignment`. `sums` are their summed values."""
    counts, annotations = dataset.counts, dataset.annotations
    names = pd.Index(assignment.categories, dtype=object)
    labels, count = assignment.codes.astype(np.int64), len(names)
    sizes = np.bincount(labels[labels >= 0])
    obs = pd.DataFrame({"n_cells": sizes}, names)
    is_feature = np.isin(np.arange(counts.n_genes), embedding.feature_indices)
    profiles = GeneProfiles(
        expression=_compute_expression(counts, sizes, sums).astype(np.float32, copy=False),
        genes=pd.DataFrame({"feature": is_feature}, counts.genes.rename(None)),
        projection=embedding.projection,
    )
    if counts.scale == "counts":
        totals = sums.values.sum(axis=1, dtype=np.int64)
        obs = obs.assign(umis=totals, mean_umis=totals / sizes)
        profiles = replace(profiles, counts=sums.values, pseudobulk=sums.pseudobulk)
    types_without_metacell, covariates = [], annotations.embryos
    if "cell_type" in annotations.cells:
        types_without_metacell = _add_types(obs, annotations.cells["cell_type"], labels)
    if sums.gene_sets is not None:
        covariates = _add_scores(obs, sums.gene_sets, counts.totals, annotations, labels)
    return Metacells(
        obs=obs,
        centroids=compute_centroids(embedding.coordinates, labels, count),
        pools=_pool_cells(dataset, embedding, assignment, settings),
        known_times=annotations.times,
        embryo_covariates=covariates,
        types_without_metacell=tuple(types_without_metacell),
        profiles=profiles,
        cell_assignment=assignment,
    )


def _compute_expression(counts: Counts, sizes: np.ndarray, sums: CellSums) -> np.ndarray:
    """Return each metacell's regularized geometric mean, as approximate fractions of its total."""
    if sums.logs is None:
        log_means = np.minimum(
            sums.values / sizes[:, None] * np.log(counts.log_base), _MAX_LOG_MEAN
        )
        means = np.exp(log_means) if counts.has_negatives else np.expm1(log_means)
        # The cells are already normalized, so all metacells get the same divisor.
        return divide_safely(means, np.median(means.sum(axis=1)))
    expression = np.empty(sums.logs.shape, np.float32)

    def convert_rows(rows: slice, logs: np.ndarray = sums.logs) -> None:
        factors = divide_safely(sizes[rows], sums.values[rows].sum(axis=1))
        expression[rows] = np.expm1(logs[rows] / sizes[rows, None]) * factors[:, None]

    list(run_tasks(convert_rows, split_range(len(sizes), _ROWS_PER_TASK)))
    return expression


def _pool_cells(
    dataset: Dataset,
    embedding: CellEmbedding,
    assignment: pd.Categorical,
    settings: MetacellSettings,
) -> CellPools:
    cells = dataset.annotations.cells
    table, pool = count_distinct_rows(cells.assign(metacell=assignment)[["metacell", *cells]])
    centroids = variances = clone_counts = None
    if settings.space != "correlation":  # that space has a dimension per feature gene
        centroids = compute_centroids(embedding.coordinates, pool, len(table))
        residuals = embedding.coordinates - centroids[pool]
        squares = np.bincount(pool, np.einsum("ij,ij->i", residuals, residuals))
        variances = (squares / table["n_cells"].to_numpy()).astype(np.float32)
    if (clones := dataset.clones) is not None:
        clone_indicator = build_indicator(clones.codes, len(clones.categories))
        clone_counts = sparse.csr_array(build_indicator(pool, len(table)) @ clone_indicator.T)
    return CellPools(table, centroids, variances, clone_counts)


def _add_types(obs: pd.DataFrame, types: pd.Series, labels: np.ndarray) -> list[str]:
    """Add ``cell_type`` and ``purity``, and return the types that name no metacell."""
    table = count_pairs(labels, get_codes(types), (len(obs), max(1, len(types.cat.categories))))
    obs["cell_type"] = find_most_frequent(types, labels, len(obs)).remove_unused_categories()
    obs["purity"] = divide_safely(table.max(axis=1), table.sum(axis=1), np.nan)
    missing = list(types.cat.categories.difference(obs["cell_type"].cat.categories))
    if missing:
        warn(
            f"No metacell is mostly of the type {format_names(missing)}, so flows will not show "
            "it. Lower the metacells' `size`, or pass a partition with `metacell_key`."
        )
    return missing


def _add_scores(
    obs: pd.DataFrame,
    set_sums: pd.DataFrame,
    totals: np.ndarray,
    annotations: Annotations,
    labels: np.ndarray,
) -> pd.DataFrame | None:
    """Add the cell-cycle scores, and return the embryos' covariates with their sex."""
    embryos = annotations.embryos
    if {"m_score", "s_score"} <= set(set_sums):
        cycle = score_cell_cycle(set_sums, totals)
        obs[list(cycle)] = compute_centroids(cycle.to_numpy(float), labels, len(obs))
    if embryos is None or not {"xist", "y_genes"} <= set(set_sums):
        return embryos
    return embryos.join(classify_sex(set_sums, totals, annotations.cells["embryo"].array))
