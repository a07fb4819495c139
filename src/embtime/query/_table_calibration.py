"""Calibrating times estimated from a table against the reference embryos that resemble it."""

from dataclasses import replace

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.spatial.distance import cdist

from embtime._numerics.parallel import split_range
from embtime._numerics.statistics import build_indicator, normalize_sum
from embtime._time_model.grid import GRID
from embtime.query._time_estimator import TimeEstimates, TimeEstimator

# The constants are empirical, from ZSCAPE.
#: Reference embryos: with fewer, nothing is corrected; more are subsampled, to bound the time.
_MIN_REFERENCE_SIZE, _MAX_REFERENCE_SIZE = 100, 1500
#: Grid units; the length scale of the kernel along time.
_TIME_LENGTH_SCALE = 0.12
#: The noise variance, relative to the kernel's: a constant, and a term in 1 / cells.
_CONSTANT_NOISE, _SAMPLING_NOISE = 0.003, 1.5
#: The correction is applied if it reduces the leave-one-out error to less than this fraction.
_MAX_ERROR_RATIO = 0.85
#: The factor on the standard errors of a query from another experiment.
_NEW_EXPERIMENT_FACTOR = 1.6
#: Ratios of the query's to the reference's predictive variance, between which it is phased in.
_NOVELTY_RANGE = (1.1, 1.5)
#: The same ratios for one embryo, between which its correction falls to the least weight.
_OUTLIER_RANGE, _MIN_CORRECTION_WEIGHT = (1.5, 2.5), 0.3
#: Standard errors shrink by this power of the leave-one-out error, which is optimistic.
_ERROR_RATIO_POWER = 0.8
#: The reference embryos whose median time is an embryo's harvest time.
_NEIGHBOR_COUNT = 5
#: Bins of the reference's times, whose mean compositions span the kernel's space.
_MAX_TIME_BIN_COUNT = 20
#: Multiples of the mean variance within bins; the ridge of that covariance.
_COVARIANCE_RIDGE = 8.0
#: An embryo of this many cells has half the weight in that covariance.
_HALF_WEIGHT_CELL_COUNT = 200
_BLOCK_SIZE = 2000


def correct_times(
    estimator: TimeEstimator, counts: np.ndarray, estimates: TimeEstimates, type_mask: np.ndarray
) -> tuple[TimeEstimates, np.ndarray]:
    """Subtract the error that the curves make for similar reference embryos.

    The errors of the reference's times are a Gaussian process of time and of composition, with an
    exponential kernel on the linear discriminants of the reference's times.
    Its predictive variance also shows whether the query is from another experiment or of other
    ages than the reference, and is then corrected less.

    Also returns harvest times: within the reference's experiments, the median time of the nearest
    reference embryos, and otherwise the corrected times.
    """
    if len(estimator.times) < _MIN_REFERENCE_SIZE:
        return estimates, estimates.times
    rows = np.argsort(estimator.times)[:: -(-len(estimator.times) // _MAX_REFERENCE_SIZE)]
    reference = estimator.counts[rows]
    fitted = estimator.estimate_times(reference, type_mask, np.zeros(len(rows), int)).times
    true_positions, fitted_positions, positions = (
        np.interp(times, estimator.grid_times, GRID)
        for times in (estimator.times[rows], fitted, estimates.times)
    )
    roots, query_roots = (np.sqrt(normalize_sum(c[:, type_mask])) for c in (reference, counts))
    cell_counts = np.maximum(reference @ type_mask, 1)
    projection = _fit_discriminants(roots, estimator.times[rows], cell_counts)
    points = np.column_stack([roots @ projection, fitted_positions / _TIME_LENGTH_SCALE])
    queries = np.column_stack([query_roots @ projection, positions / _TIME_LENGTH_SCALE])
    noise = _CONSTANT_NOISE + _SAMPLING_NOISE / cell_counts
    kernel = np.exp(-cdist(points, points)) + np.diag(noise)
    precision = cho_solve(cho_factor(kernel), np.eye(len(rows)))
    errors = true_positions - fitted_positions
    weights = precision @ errors
    corrections, variances, harvests = np.zeros((3, len(counts)))
    for block in split_range(len(counts), _BLOCK_SIZE):
        similarity = np.exp(-cdist(queries[block], points))
        nearest = np.argpartition(-similarity, _NEIGHBOR_COUNT, axis=1)[:, :_NEIGHBOR_COUNT]
        harvests[block] = np.median(estimator.times[rows][nearest], axis=1)
        corrections[block] = similarity @ weights
        variances[block] = 1 - np.vecdot(similarity @ precision, similarity)
    # Sampling noise raises the variance too, so each sample is compared with embryos of its size.
    order = np.argsort(reference.sum(axis=1))
    typical = np.array(
        [
            (
                np.median(reference[part].sum(axis=1)),
                np.median((1 / precision.diagonal() - noise)[part]),
            )
            for part in np.array_split(order, 5)
        ]
    )
    variance_ratios = variances / np.interp(counts.sum(axis=1), *typical.T)
    novelty = np.interp(np.median(variance_ratios), _NOVELTY_RANGE, (0, 1))
    error_ratio = np.abs(weights / precision.diagonal()).mean() / max(np.abs(errors).mean(), 1e-9)
    # The discriminants were fitted with each left-out embryo.
    error_ratio *= (len(rows) + projection.shape[1]) / (len(rows) - projection.shape[1])
    # The correction pulls toward the reference's times, which would hide a delay between them.
    familiarity = np.interp(variance_ratios, _OUTLIER_RANGE, (1 - novelty, 0))
    corrections *= np.maximum(familiarity, _MIN_CORRECTION_WEIGHT)
    if error_ratio > _MAX_ERROR_RATIO:
        corrections, error_ratio = 0 * corrections, 1.0
    factor = np.interp(novelty, (0, 1), (error_ratio**_ERROR_RATIO_POWER, _NEW_EXPERIMENT_FACTOR))
    times = np.interp(positions + corrections, GRID, estimator.grid_times)
    corrected = replace(estimates, times=times, standard_errors=factor * estimates.standard_errors)
    return corrected, times if novelty > 0.5 else harvests


def _fit_discriminants(roots: np.ndarray, times: np.ndarray, cell_counts: np.ndarray) -> np.ndarray:
    """Return the types × discriminants projection, scaled to a mean squared distance of 1.

    It discounts the types that vary between embryos of one age, as by uneven dissection.
    """
    unique_times, codes = np.unique(times, return_inverse=True)
    bin_count = min(len(unique_times), _MAX_TIME_BIN_COUNT)
    codes = codes * bin_count // len(unique_times)
    means = build_indicator(codes, bin_count) @ roots / np.bincount(codes)[:, None]
    residuals = roots - means[codes]
    weights = normalize_sum(cell_counts / (cell_counts + _HALF_WEIGHT_CELL_COUNT))
    variances, axes = np.linalg.eigh(residuals.T * weights @ residuals)
    whitening = axes / np.sqrt(variances + _COVARIANCE_RIDGE * variances.mean() + 1e-12)
    directions = np.linalg.svd((means - means.mean(axis=0)) @ whitening, full_matrices=False)[2]
    projection = whitening @ directions[: bin_count - 1].T
    return projection / np.sqrt(max(2 * (roots @ projection).var(axis=0).sum(), 1e-9))
