"""From aligned cells or neighborhoods ("units") to corrected coordinates and lineage calls."""

from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from embtime._data.columns import read_labels
from embtime._numerics.random import derive_rng
from embtime._numerics.statistics import build_indicator
from embtime._numerics.umap import project_onto_umap
from embtime.reference._align import AlignedQuery
from embtime.reference._classifiers import (
    KnnClassifier,
    build_smoothing_matrix,
    compute_svm_probabilities,
)
from embtime.reference._correction import correct_by_pairs, find_pairs, mark_trusted_pairs
from embtime.reference._integrate import center_along_vectors, remove_directions
from embtime.reference._similarity import (
    compute_depth_cutoffs,
    compute_pair_correlations,
    compute_screened_similarity,
    compute_similarity,
    select_landmarks,
)
from embtime.reference._store import (
    AMBIGUOUS,
    NON_RELATED,
    UNASSIGNED_CALLS,
    ProjectionSettings,
    ReferenceLabels,
    read_record,
)
from embtime.reference._support import compute_support

CALL_COLUMNS = (
    "lineage",
    "label",
    "probability",
    "similarity",
    "cor_cutoff",
    "support",
    "supported",
)
_MIN_PROBABILITY = 0.5  # Zhao et al. 2025
_MAX_MARKER_CELLS = 50_000  # reference cells sampled for marker strength; bounds memory
_SMOOTHING_WEIGHT = 0.4  # empirical; under half, so that a unanimous vote is never overturned


def select_reference_cells(settings: ProjectionSettings, labels: ReferenceLabels) -> np.ndarray:
    """Mark the reference cells whose expression is needed: all, or a sample."""
    n_cells = len(labels.codes)
    if settings.needs_pairs or settings.cor_cutoff != "auto" or n_cells <= _MAX_MARKER_CELLS:
        return np.ones(n_cells, bool)
    cell_mask = derive_rng(settings.seed, "markers").permutation(n_cells) < _MAX_MARKER_CELLS
    cell_mask[select_landmarks(labels.codes, _MAX_MARKER_CELLS // 5)] = True  # rare labels
    return cell_mask


def call_units(
    query: AlignedQuery, reference: AnnData, labels: ReferenceLabels, settings: ProjectionSettings
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a row of calls for each unit, and its corrected coordinates."""
    merged, batch_vectors = reference.obsm["X_mnn"], read_record(reference).batch_vectors
    n_units = len(query.points)
    similarity, cutoffs = _compute_similarity_and_cutoffs(
        query, reference, labels, settings.cor_cutoff
    )
    if settings.needs_pairs:
        rng = derive_rng(settings.seed, "chunks")
        units, cells = find_pairs(
            query.unit_expression,
            query.reference_unit_expression,
            _list_batch_members(reference),
            rng,
        )

    if settings.correction == "mnn":
        correlations = compute_pair_correlations(query.counts, query.reference_counts, units, cells)
        is_trusted = mark_trusted_pairs(
            units, labels.codes[cells], correlations, cutoffs, settings.conflicts
        )
        points = correct_by_pairs(
            center_along_vectors(query.points, batch_vectors),
            merged,
            units[is_trusted],
            cells[is_trusted],
        )
    else:
        points = remove_directions(query.rescaled_points, batch_vectors, merged)

    classifier = KnnClassifier.from_labels(merged, labels)
    votes = classifier.compute_votes(points)
    smoothing = (
        sparse.eye_array(n_units, format="csr")
        if settings.is_aggregated
        else build_smoothing_matrix(query.unit_expression, derive_rng(settings.seed, "pools"))
    )
    svm_parameters = read_record(reference).svm_parameters
    if settings.classifier == "svm" and svm_parameters is not None:
        label_codes, probability = _classify_by_svm(points, reference, svm_parameters)
    else:
        label_codes, probability = _classify_by_vote(votes, smoothing, labels)
    lineage = labels.lineage_codes[label_codes]

    support = compute_support(query, label_codes, votes, smoothing, labels, classifier)
    if settings.support == "markers":
        supported = support >= settings.min_support
    else:
        partner_lineages = np.append(labels.lineage_codes, -1)[labels.codes[cells]]
        supported = np.isin(np.arange(n_units), units[partner_lineages == lineage[units]])
    is_accepted = (
        np.isin(lineage, lineage[supported]) if settings.support == "dataset" else supported
    )

    calls = labels.lineages.to_numpy()[lineage]
    # Marker support already allows for split votes, which shallow cells have even when correct.
    uses_marker_support = settings.classifier == "neighbors" and settings.support == "markers"
    calls[~is_accepted | (probability < (0 if uses_marker_support else _MIN_PROBABILITY))] = (
        AMBIGUOUS
    )
    calls[(similarity < cutoffs) | (np.diff(query.counts.indptr) == 0)] = NON_RELATED
    table = {
        "lineage": pd.Categorical(
            calls, pd.Index([*labels.lineages, *UNASSIGNED_CALLS], dtype=object)
        ),
        "label": pd.Categorical.from_codes(label_codes, labels.names),
        "probability": probability,
        "similarity": similarity,
        "cor_cutoff": cutoffs,
        "support": support,
        "supported": supported,
    }
    return pd.DataFrame(table), points


def _compute_similarity_and_cutoffs(
    query: AlignedQuery,
    reference: AnnData,
    labels: ReferenceLabels,
    cutoff: float | Literal["auto"],
) -> tuple[np.ndarray, np.ndarray]:
    reference_counts = query.reference_counts
    if cutoff == "auto":
        reference_counts = reference_counts[select_landmarks(labels.codes[query.reference_cells])]
        by_depth = read_record(reference).similarity_by_depth
        cutoffs = compute_depth_cutoffs(query.counts, by_depth)
        similarity = compute_screened_similarity(
            query.counts, reference_counts, query.rescaled_points, cutoffs
        )
        return similarity, cutoffs
    cutoffs = np.full(len(query.points), float(cutoff))
    return compute_similarity(query.counts, reference_counts), cutoffs


def _list_batch_members(reference: AnnData) -> list[np.ndarray]:
    key = read_record(reference).batch_key
    if key is None:
        return [np.arange(reference.n_obs)]
    codes = read_labels(reference.obs, key, "batch_key").codes
    return [np.flatnonzero(codes == code) for code in np.unique(codes)]


def _classify_by_vote(
    votes: np.ndarray, smoothing: sparse.csr_array, labels: ReferenceLabels
) -> tuple[np.ndarray, np.ndarray]:
    votes = (1 - _SMOOTHING_WEIGHT) * votes + _SMOOTHING_WEIGHT * (smoothing @ votes)
    by_lineage = votes @ build_indicator(labels.lineage_codes, len(labels.lineages)).T
    in_winner = labels.lineage_codes == by_lineage.argmax(axis=1)[:, None]
    return (votes * in_winner).argmax(axis=1), np.minimum(by_lineage.max(axis=1), 1)


def _classify_by_svm(
    points: np.ndarray, reference: AnnData, parameters: pd.DataFrame
) -> tuple[np.ndarray, np.ndarray]:
    embedding = reference.obsm["X_umap_svm"]
    coordinates = project_onto_umap(points, reference.obsm["X_mnn"], embedding)
    probabilities = compute_svm_probabilities(
        coordinates, embedding, parameters, reference.obsm["svm_weights"]
    )
    by_kappa = np.argsort(-parameters["kappa"].to_numpy(), kind="stable")
    return by_kappa[probabilities[:, by_kappa].argmax(axis=1)], probabilities.max(axis=1)
