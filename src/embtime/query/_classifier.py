"""Assigning cells to metacells by their counts, at any depth and on any platform."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from embtime._data.matrices import copy_as_canonical
from embtime._numerics.neighbors import find_neighbors
from embtime._numerics.statistics import build_indicator, normalize_sum
from embtime.query._glm import estimate_robust_variance

# The constants are empirical, from the tuning scenarios of tests/benchmarks/query_accuracy.py.
#: The squared coefficient of variation of a gene between the cells of one metacell.
CELL_DISPERSION = 0.3
#: Metacells retained per cell.
_CANDIDATE_COUNT = 8
#: The neighboring metacells that form the prior of a profile, and that prior's weight in UMIs.
_PRIOR_NEIGHBOR_COUNT = 8
_PRIOR_UMIS = 2.0
#: Squared natural log; the variance of a gene around its expectation on the same platform.
_MODEL_VARIANCE = 0.02
_MIN_BIAS_VARIANCE = 1e-3
#: Of the Student-t prior on the log bias. Its tail admits single outliers, such as a transgene.
_BIAS_DEGREES_OF_FREEDOM = 8
#: Genes that are not features; with fewer, the features also set the scale of the bias.
_MIN_BACKGROUND_GENE_COUNT = 50
_MAX_BIAS_ITERATIONS = 8
#: Natural log; the standard deviation of an update at convergence.
_BIAS_TOLERANCE = 0.02


def smooth_profiles(counts: np.ndarray, embedding: np.ndarray) -> np.ndarray:
    """Convert metacells × genes UMIs to proportions, shrunk toward those of the neighbors."""
    neighbors = find_neighbors(embedding, embedding, _PRIOR_NEIGHBOR_COUNT)[0]
    metacell_count, neighbor_count = neighbors.shape
    sources = build_indicator(np.repeat(np.arange(metacell_count), neighbor_count), metacell_count)
    adjacency = sources @ build_indicator(neighbors.ravel(), metacell_count).T
    prior = normalize_sum(adjacency @ counts + 0.5)
    totals = counts.sum(axis=1, keepdims=True)
    return normalize_sum((counts + _PRIOR_UMIS) / (totals + _PRIOR_UMIS / prior))


@dataclass(frozen=True)
class MetacellClassifier:
    """A negative binomial quasi-likelihood, which is linear in a cell's counts."""

    feature_indices: np.ndarray
    #: Features × metacells: the log-likelihood per UMI.
    coefficients: np.ndarray
    log_prior: np.ndarray

    @classmethod
    def from_profiles(
        cls, profiles: np.ndarray, feature_indices: np.ndarray, sizes: np.ndarray, depth: float
    ) -> "MetacellClassifier":
        """Prepare metacells × genes `profiles` for cells with `depth` UMIs of the features."""
        proportions = normalize_sum(profiles[:, feature_indices])
        damping = CELL_DISPERSION * max(depth, 1)
        saturation = np.log1p(damping * proportions)
        coefficients = np.log(proportions) - saturation
        coefficients -= saturation.sum(axis=1, keepdims=True) / damping
        coefficients -= coefficients.mean(axis=0)
        return cls(feature_indices, np.ascontiguousarray(coefficients.T, np.float32), np.log(sizes))

    def find_candidates(self, block: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
        """Return each cell's most probable metacells, best first, and their probabilities.

        The probabilities of a cell without counts of the features are zero.
        """
        features = copy_as_canonical(block, self.feature_indices, np.float32).toarray()
        scores = features @ self.coefficients
        scores += self.log_prior
        count = min(_CANDIDATE_COUNT, scores.shape[1])
        indices = np.argpartition(scores, -count, axis=1)[:, -count:]
        order = np.take_along_axis(-scores, indices, 1).argsort(1)
        indices = np.take_along_axis(indices, order, 1)
        top_scores = np.take_along_axis(scores, indices, 1).astype(float)
        weights = np.exp(top_scores - top_scores[:, :1]) * features.any(axis=1, keepdims=True)
        return indices.astype(np.int32), normalize_sum(weights)


def estimate_capture_bias(
    cells: sparse.csr_array, profiles: np.ndarray, feature_indices: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, MetacellClassifier]:
    """Return each gene's capture efficiency relative to the atlas, and the corrected classifier.

    Assignment and estimation alternate. Genes that are not features set the prior variance of the
    bias, so little is corrected on the atlas's platform, and a delay is not removed as a bias.
    """
    observed, totals = cells.sum(axis=0), cells.sum(axis=1)
    depth = float(np.median(cells[:, feature_indices].sum(axis=1)))
    is_background = np.ones(len(observed), bool)
    if len(observed) - len(feature_indices) >= _MIN_BACKGROUND_GENE_COUNT:
        is_background[feature_indices] = False
    log_bias = np.zeros(len(observed))
    classifier = MetacellClassifier.from_profiles(profiles, feature_indices, sizes, depth)
    for _ in range(_MAX_BIAS_ITERATIONS):
        indices, weights = classifier.find_candidates(cells)
        umis = np.bincount(indices.ravel(), (weights * totals[:, None]).ravel(), len(profiles))
        expected = umis / (profiles @ np.exp(log_bias)) @ profiles
        log_ratio, noise = np.log((observed + 0.5) / (expected + 0.5)), 1 / (expected + 0.5)
        is_informative = is_background & (expected >= np.median(expected[is_background]))
        log_ratio -= np.median(log_ratio[is_informative])
        excess = estimate_robust_variance(log_ratio[is_informative])
        excess = max(excess - np.median(noise[is_informative]), _MIN_BIAS_VARIANCE)
        prior_variance = _BIAS_DEGREES_OF_FREEDOM * excess + log_ratio**2
        prior_variance /= _BIAS_DEGREES_OF_FREEDOM + 1
        previous = log_bias
        log_bias = log_ratio * prior_variance / (prior_variance + noise + _MODEL_VARIANCE)
        corrected = profiles * np.exp(log_bias)
        classifier = MetacellClassifier.from_profiles(corrected, feature_indices, sizes, depth)
        if np.std((log_bias - previous)[feature_indices]) < _BIAS_TOLERANCE:
            break
    return np.exp(log_bias), classifier
