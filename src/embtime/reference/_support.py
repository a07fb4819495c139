"""Whether query cells express their label's markers as strongly as the reference's cells do.

A type that is missing from the reference lies near its closest relative, but lacks some of that
relative's markers. The score uses the genes directly, so batch correction cannot hide this.
"""

import numpy as np
from scipy import sparse

from embtime._data.matrices import replace_values, stack_blocks
from embtime._numerics.approximate_neighbors import find_approximate_neighbors
from embtime._numerics.jit import compile_kernel
from embtime._numerics.neighbors import find_neighbors
from embtime._numerics.statistics import (
    build_indicator,
    divide_safely,
    normalize_rows,
    normalize_sum,
)
from embtime.reference._align import AlignedQuery
from embtime.reference._classifiers import KnnClassifier
from embtime.reference._normalize import map_row_blocks
from embtime.reference._store import ReferenceLabels

_NEWTON_STEPS = 6  # to solve for the thinning rate
_TABLE_SIZE, _TABLE_TOLERANCE = 16, 1e-5  # multiples of a count, equal up to float32 rounding
_MIN_COMPETING_LABELS = 4  # empirical, like the following: simulations and amphioxus queries
_DETECTION_PSEUDOCOUNT = 0.01  # probability; limits the weight of rarely detected genes
_DIFFUSION_STEPS = 3  # over the query's neighbor graph
_REFERENCE_NEIGHBORS = 15  # that determine the expected marker strength
# capped, because noisy cells have the most distinct cells as neighbors
_EXPECTED_STRENGTH_RANGE = (0.3, 1.1)
_AGREEMENT_QUANTILE = 0.75  # of the query's vote agreement, which is rescaled to 1
_DEPTH_QUANTILE = 0.25  # of the detected genes per cell, to which cells are thinned
_MAX_DETECTED_FRACTION = 0.25  # of the genes, after thinning
_MIN_SPAN_FRACTION = 0.1  # of a marker axis that remains after subtracting its sampling error


def compute_detection_probabilities(counts: sparse.csr_array, n_genes: float) -> sparse.csr_array:
    """Return each gene's probability of detection if its cell were thinned to `n_genes` genes.

    Unlike logarithms, these have the same mean in deep and shallow cells of one type.
    """
    probabilities = np.empty_like(counts.data)
    _thin_rows(counts.indptr.astype(np.int64), counts.data, float(n_genes), probabilities)
    return replace_values(counts, probabilities)


@compile_kernel
def _thin_rows(
    indptr: np.ndarray, counts: np.ndarray, gene_count: float, probabilities: np.ndarray
) -> None:
    """Solve for each row's thinning rate by Newton's method. Small counts are tabulated."""
    levels = np.empty(_TABLE_SIZE + np.diff(indptr).max())
    frequencies, dropouts = np.empty(len(levels)), np.empty(len(levels))
    level_indices = np.empty(len(levels), np.uint32)
    for row in range(len(indptr) - 1):
        values = counts[indptr[row] : indptr[row + 1]]
        # A reference's counts are scaled by a factor per cell, so multiples of the least recur.
        unit, level_count = np.inf, _TABLE_SIZE
        for value in values:
            unit = value if 0 < value < unit else unit
        if unit == np.inf:
            probabilities[indptr[row] : indptr[row + 1]] = 0
            continue
        for index in range(_TABLE_SIZE):
            levels[index], frequencies[index] = index * unit, 0
        total, inverse = 0.0, 1 / unit
        for entry, value in enumerate(values):
            index = int(min(value * inverse + 0.5, _TABLE_SIZE - 1))
            if abs(levels[index] - value) > _TABLE_TOLERANCE * value:
                index, level_count = level_count, level_count + 1
                levels[index], frequencies[index] = value, 0
            frequencies[index] += 1
            level_indices[entry] = index
            total += value
        rate, detected = gene_count / total, 0.0
        for _ in range(_NEWTON_STEPS + 1):
            detected = slope = 0.0
            for index in range(level_count):
                dropouts[index] = np.exp(-rate * levels[index])
                detected += frequencies[index] * (1 - dropouts[index])
                slope += frequencies[index] * dropouts[index] * levels[index]
            rate += (gene_count - detected) / max(slope, 1e-9)
        scale = gene_count / detected
        for entry in range(len(values)):
            probabilities[indptr[row] + entry] = scale * (1 - dropouts[level_indices[entry]])


def compute_support(
    query: AlignedQuery,
    label_codes: np.ndarray,
    votes: np.ndarray,
    smoothing: sparse.csr_array,
    labels: ReferenceLabels,
    classifier: KnnClassifier,
) -> np.ndarray:
    """Compare marker strength with that of similar reference cells, and discount split votes.

    Each term is first smoothed over similar query cells, because one shallow cell is noisy.
    """
    reference_codes = labels.codes[query.reference_cells]
    is_labeled = reference_codes >= 0
    competitor_weights = _weight_competitors(classifier.centroids, labels.lineage_codes)
    strength, reference_strength = _compute_marker_strengths(
        query.counts,
        label_codes,
        query.reference_counts[is_labeled],
        reference_codes[is_labeled],
        competitor_weights,
    )
    # Uncorrected neighbors are of the query's stage, at which the markers may be weak or strong.
    uncorrected = normalize_rows(query.reference_points[is_labeled])
    neighbor_indices = find_approximate_neighbors(
        normalize_rows(query.rescaled_points), uncorrected, _REFERENCE_NEIGHBORS, coarse=True
    )[0]

    to_lineages = build_indicator(labels.lineage_codes, len(labels.lineages)).T
    codes, reference_votes = classifier.compute_leave_one_out_votes()
    reference_unanimity = np.bincount(
        codes, (reference_votes @ to_lineages).max(axis=1)
    ) / np.bincount(codes)
    unanimity = (votes @ to_lineages).max(axis=1)

    terms = [
        strength,
        reference_strength[neighbor_indices].mean(axis=1),
        unanimity,
        reference_unanimity[label_codes],
    ]
    for _ in range(_DIFFUSION_STEPS):
        terms = [smoothing @ term for term in terms]
    strength, expected_strength, unanimity, expected_unanimity = terms
    agreement = divide_safely(unanimity, expected_unanimity)
    # Low depth splits the votes of all cells, so agreement is relative to the query's.
    agreement = divide_safely(agreement, np.quantile(agreement, _AGREEMENT_QUANTILE).clip(max=1))
    return (
        np.sqrt(np.minimum(agreement, 1))
        * strength
        / np.clip(expected_strength, *_EXPECTED_STRENGTH_RANGE)
    )


def _compute_marker_strengths(
    query: sparse.csr_array,
    label_codes: np.ndarray,
    reference: sparse.csr_array,
    codes: np.ndarray,
    competitor_weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Score query and reference cells from their label's competitors (0) to the label (1)."""
    detected_count = min(
        np.quantile(np.diff(counts.indptr), _DEPTH_QUANTILE) for counts in (query, reference)
    )
    n_genes = max(1.0, min(detected_count, query.shape[1] * _MAX_DETECTED_FRACTION))
    reference_detection = stack_blocks(
        map_row_blocks(lambda rows: compute_detection_probabilities(rows, n_genes), reference)
    )
    members, sizes = build_indicator(codes, len(competitor_weights)), np.bincount(codes)[:, None]
    means = (members @ reference_detection).toarray() / sizes
    errors = (
        (members @ reference_detection.multiply(reference_detection)).toarray() / sizes - means**2
    ) / (sizes - 1)

    baseline = competitor_weights @ means
    gene_weights = 1 / np.sqrt(means.mean(axis=0) + _DETECTION_PSEUDOCOUNT)
    axes = (means - baseline) * gene_weights
    origin, length = (baseline * axes).sum(axis=1), ((means - baseline) * axes).sum(axis=1)

    def project_on_axes(cells: sparse.csr_array, labels: np.ndarray) -> np.ndarray:
        weights = axes[np.repeat(labels, np.diff(cells.indptr)), cells.indices]
        return replace_values(cells, cells.data * weights).sum(axis=1) - origin[labels]

    # The sampling error of the means lengthens each axis, and new cells do not have that error.
    baseline_error = competitor_weights**2 @ errors @ gene_weights
    label_error = errors @ gene_weights
    span = np.maximum(length - baseline_error - label_error, _MIN_SPAN_FRACTION * length)
    projections = map_row_blocks(
        lambda rows, row_labels: project_on_axes(
            compute_detection_probabilities(rows, n_genes), row_labels
        ),
        query,
        label_codes,
    )
    observed = np.concatenate(projections) - baseline_error[label_codes]
    reference_strength = divide_safely(project_on_axes(reference_detection, codes), length[codes])
    return divide_safely(observed, span[label_codes]), reference_strength


def _weight_competitors(centroids: np.ndarray, lineage_codes: np.ndarray) -> np.ndarray:
    """For each label, weight equally the nearer half of the labels of other lineages."""
    n_labels = len(centroids)
    by_distance = find_neighbors(centroids, centroids, n_labels)[0]
    is_other_lineage = lineage_codes[by_distance] != lineage_codes[:, None]
    is_competitor = is_other_lineage & (
        is_other_lineage.cumsum(axis=1) <= max(_MIN_COMPETING_LABELS, n_labels // 2)
    )
    competitor_weights = np.zeros((n_labels, n_labels))
    np.put_along_axis(competitor_weights, by_distance, is_competitor, axis=1)
    return normalize_sum(competitor_weights)
