"""The stratified jackknife and the margins of confidence intervals, on arrays.

Arrays of values are samples × statistics, with NaN where a sample lacks a statistic.
"""

from typing import NamedTuple

import numpy as np

from embtime._numerics.statistics import divide_safely


class VarianceComponent(NamedTuple):
    """An estimate of variance for each statistic."""

    variance: np.ndarray
    degrees_of_freedom: np.ndarray


def estimate_variance(values: np.ndarray) -> VarianceComponent:
    """Return the sample variance of the finite values in each column."""
    is_finite = np.isfinite(values)
    counts = is_finite.sum(axis=0)
    # Subtracting one of the values makes the variance of equal values exactly zero.
    reference = np.take_along_axis(values, is_finite.argmax(axis=0)[None], axis=0)
    with np.errstate(invalid="ignore"):
        shifted = np.where(is_finite, values - reference, 0)
    deviations = is_finite * (shifted - divide_safely(shifted.sum(axis=0), counts))
    degrees = np.maximum(counts - 1, 0)
    return VarianceComponent(divide_safely((deviations**2).sum(axis=0), degrees), degrees)


def estimate_jackknife_variances(values: np.ndarray, strata: np.ndarray) -> list[VarianceComponent]:
    """Return each stratum's component. Each sample omits one unit of its stratum."""
    samples = (estimate_variance(values[strata == stratum]) for stratum in np.unique(strata))
    return [
        VarianceComponent(variance * degrees**2 / (degrees + 1), degrees)
        for variance, degrees in samples
    ]


def compute_t_margins(
    components: list[VarianceComponent], level: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the standard error of a sum of components, and the half-width of its t interval.

    The degrees of freedom are Satterthwaite's. Both results are NaN where no component has any.
    """
    from scipy.special import stdtrit

    variances, degrees = map(np.array, zip(*components, strict=True))
    total = variances.sum(axis=0)
    inverse_degrees = divide_safely(divide_safely(variances, total) ** 2, degrees).sum(axis=0)
    standard_error = np.where(degrees.any(axis=0), np.sqrt(total), np.nan)
    quantile = stdtrit(divide_safely(1.0, inverse_degrees, 1.0), (1 + level) / 2)
    return standard_error, standard_error * quantile


def compute_split_normal_margins(deviations: np.ndarray, level: float) -> np.ndarray:
    """Return the margins below and above zero, as two rows, from each side's semivariance.

    Each is averaged with the overall variance. Perturbations that all move a value one way, as by
    blurring the flows, show that the estimate's own errors may have moved it that way too.
    """
    from scipy.special import ndtri

    is_finite = np.isfinite(deviations)
    finite = np.where(is_finite, deviations, 0)
    squares = np.array([np.minimum(finite, 0), np.maximum(finite, 0)]) ** 2
    variances = divide_safely(2 * squares.sum(axis=1), is_finite.sum(axis=0))
    return ndtri((1 + level) / 2) * np.sqrt((variances + variances.mean(axis=0)) / 2)


def compute_range_margins(deviations: np.ndarray) -> np.ndarray:
    """Return the largest finite deviations below zero and above it, as two non-negative rows."""
    finite = np.where(np.isfinite(deviations), deviations, 0)
    return np.array([-finite.min(axis=0, initial=0), finite.max(axis=0, initial=0)])


def compute_wilson_margins(proportion: np.ndarray, trials: np.ndarray, level: float) -> np.ndarray:
    """Return the distances from a proportion to the bounds of its Wilson interval, as two rows."""
    from scipy.special import ndtri

    weight = ndtri((1 + level) / 2) ** 2 / trials
    shift = weight * (0.5 - proportion)
    half_width = np.sqrt(weight * np.maximum(proportion * (1 - proportion), 0) + weight**2 / 4)
    return np.array([half_width - shift, half_width + shift]) / (1 + weight)
