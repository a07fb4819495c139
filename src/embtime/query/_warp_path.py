"""A first match of the query's bins to the reference's curves, by dynamic time warping."""

import numpy as np

from embtime._numerics.statistics import normalize_sum
from embtime.query._course_curves import POSITIONS, interpolate_rows
from embtime.query._course_pair import CoursePair

# The constants are empirical, from the tuning scenarios of tests/benchmarks/alignment_accuracy.py.
#: Squared natural log: the prior variance of a feature's constant difference between the courses.
INITIAL_BIAS_VARIANCE = 0.4**2
#: A bin is unmatched unless its cost is within this fraction from matched to arbitrary positions.
_UNMATCHED_COST = 0.3
#: In spans of the reference: how far the path may leave it.
_MAX_EXTRAPOLATION = 0.03


def find_initial_positions(pair: CoursePair) -> tuple[np.ndarray, np.ndarray]:
    """Return the reference position of each query bin, and which bins are matched.

    A monotone path with open ends alternates with the features' biases along it.
    """
    query, fit = pair.query, pair.reference.fit
    bin_count, feature_count = query.bin_values.shape
    sensitivities = _compute_sensitivities(pair)
    is_inside = np.abs(POSITIONS - 0.5) <= 0.5 + _MAX_EXTRAPOLATION
    curves, biases = fit.means[is_inside], np.zeros(feature_count)
    variances = query.bin_variances.mean(axis=0) + fit.variances[is_inside].mean(axis=0)
    weights = 1 / (variances + INITIAL_BIAS_VARIANCE)
    for _ in range(3):
        costs = _compute_costs(query.bin_values - sensitivities * biases, curves, weights)
        path = find_monotone_path(costs, np.inf)[0]
        matched_cost = np.quantile(costs[np.arange(bin_count), path], 0.2)
        threshold = matched_cost + _UNMATCHED_COST * max(np.median(costs) - matched_cost, 0)
        open_path, is_matched = find_monotone_path(costs, max(threshold, 2 * matched_cost))
        is_matched &= (open_path > 0) & (open_path < len(curves) - 1)
        if is_matched.sum() < 2:
            open_path, is_matched = path, np.ones(bin_count, bool)
        positions = POSITIONS[is_inside][open_path]
        biases, residuals, _ = fit_biases(pair, positions, is_matched, INITIAL_BIAS_VARIANCE)
        weights = 1 / (variances + (residuals**2).mean(axis=0))
    return positions, is_matched


def fit_biases(
    pair: CoursePair, positions: np.ndarray, is_matched: np.ndarray, bias_variance: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each feature's bias, and the matched bins × features residuals and their weights."""
    query, fit, positions = pair.query, pair.reference.fit, positions[is_matched]
    weights = 1 / (query.bin_variances[is_matched] + interpolate_rows(fit.variances, positions))
    differences = query.bin_values[is_matched] - interpolate_rows(fit.means, positions)
    sensitivities = _compute_sensitivities(pair)[is_matched]
    scores, precisions = weights * sensitivities * differences, weights * sensitivities**2
    biases = np.zeros(differences.shape[1])
    for _ in range(3):
        sizes = (scores.sum(axis=1) - precisions @ biases) / (precisions.sum(axis=1) + 1)
        biases = scores.sum(axis=0) - sizes @ precisions
        biases /= precisions.sum(axis=0) + 1 / bias_variance
    return biases, differences - sensitivities * (biases + sizes[:, None]), weights


def _compute_sensitivities(pair: CoursePair) -> np.ndarray:
    """Return the derivative of the query's values by the log of the proportion."""
    return np.asarray(1 - pair.pseudocount * np.exp(-pair.query.bin_values)).clip(0, 1)


def _compute_costs(values: np.ndarray, curves: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the bins × positions weighted squared distances, with each row's mean removed."""
    values, curves = (x - (x @ normalize_sum(weights))[:, None] for x in (values, curves))
    return (values**2 @ weights)[:, None] - 2 * (values * weights) @ curves.T + curves**2 @ weights


def find_monotone_path(costs: np.ndarray, unmatched_cost: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the non-decreasing columns of least total cost, and which rows are matched.

    Rows at either end may stay unmatched, at `unmatched_cost` each.
    """
    totals = np.pad(costs, ((0, 0), (1, 1)), constant_values=unmatched_cost)
    for row in range(1, len(totals)):
        totals[row] += np.minimum.accumulate(totals[row - 1])
    path, end = np.empty(len(totals), int), totals.shape[1]
    for row in reversed(range(len(totals))):
        path[row] = totals[row, :end].argmin()
        end = path[row] + 1
    return (path - 1).clip(0, costs.shape[1] - 1), (path > 0) & (path <= costs.shape[1])
