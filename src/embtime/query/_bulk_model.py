"""The time of bulk samples, from curves of log expression. Arrays only.

A sample's log proportions are ``curve(t) + bias + noise``. The bias is a platform effect per gene
that all samples share. The noise has a variance per gene plus a few factors, such as the amount of
an unevenly dissected tissue.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import softmax

from embtime._numerics.statistics import (
    divide_safely,
    normalize_rows,
    normalize_sum,
    standardize_rows,
)
from embtime._time_model.folds import stratify_by_time
from embtime.query._course import CellStates, TimeCourse
from embtime.query._course_curves import (
    MEDIAN_CHI_SQUARE,
    NORMAL_QUANTILE,
    POSITION_STEP,
    POSITIONS,
    CourseCurves,
    fit_course_curves,
    interpolate_rows,
)

# The constants are empirical, from the tuning scenarios of tests/benchmarks/bulk_accuracy.py.
#: Reads, at the lower quartile of depth, that are added before the logarithm.
_PSEUDOCOUNT = 5.0
#: A fraction of the mean proportion; the least pseudocount, which bounds the weight of dropouts.
_MIN_RELATIVE_PSEUDOCOUNT = 0.01
#: Squared natural logs: the prior and the least variance of a gene between samples of one age.
_PRIOR_VARIANCE, _MIN_VARIANCE = 0.1**2, 0.03**2
_MAX_GENE_COUNT = 2000
#: The numbers of noise factors among which cross-validation selects.
_FACTOR_COUNTS = (0, 3, 8, 20)
#: In spans of the reference: the centers and the bandwidth of the windows of cell-state factors.
_WINDOW_CENTERS, _WINDOW_BANDWIDTH = np.linspace(0.05, 0.95, 7), 0.08
_STATE_FACTOR_COUNT = 30
#: Composition varies between embryos as it would by sampling this many cells.
_COMPOSITION_CELL_COUNT = 300
#: The fraction of that variance that the factors get, since the genes' own variances include it.
_STATE_FACTOR_WEIGHT = 0.25
#: The least derivative of a log proportion with its pseudocount by the log proportion.
_MIN_SENSITIVITY = 0.3
#: The prior variance, relative to a gene's, of a direction that is effectively projected out.
_FREE_VARIANCE = 1e4
_FOLD_COUNT = 8
#: The most samples that count as independent evidence on the shift of all times.
_MAX_EFFECTIVE_SAMPLE_COUNT = 10
#: The variance of a time that does not shrink with its sample's noise, relative to the typical one.
_BASE_VARIANCE_RATIO = 0.3
#: The samples, evenly spaced in time, whose median residual initializes the bias.
_INITIAL_SAMPLE_COUNT = 100
#: Standard deviations at which a gene's residual is winsorized.
_MAX_RESIDUAL = 4.0
#: Of the Student distribution of platform biases, and of the prior of a gene's variance.
_BIAS_DF, _VARIANCE_PRIOR_DF = 4, 10
_ITERATION_COUNT = 3
#: A sample with this multiple of the typical residual variance is an outlier.
MAX_RELATIVE_MISFIT = 4.0
#: Simulated replicates lack kinds of noise that barely move a time, so this fraction of the log
#: ratio of the query's noise to theirs does not widen its intervals.
_SIMULATED_NOISE_DISCOUNT = 0.7
_COVERAGE = 0.9
#: The standard error of interpolating between stages, as a fraction of the distance to the nearest.
_INTERPOLATION_ERROR = 0.2


def compute_pseudocount(*tables: np.ndarray) -> float:
    """Return the proportion to add before the logarithm, for the shallowest table of counts."""
    depth = min(np.quantile(table.sum(axis=1), 0.25) for table in tables)
    return float(max(_PSEUDOCOUNT / depth, _MIN_RELATIVE_PSEUDOCOUNT / tables[0].shape[1]))


def select_evenly(times: np.ndarray, max_count: int) -> np.ndarray:
    """Return the indices of at most `max_count` samples, at evenly spaced ranks of `times`."""
    ranks = np.linspace(0, len(times) - 1, min(len(times), max_count)).round().astype(int)
    return np.argsort(times, kind="stable")[ranks]


def fit_log_curves(course: TimeCourse, pseudocount: float) -> tuple[CourseCurves, np.ndarray]:
    """Fit curves to the log proportions; return them and each sample's relative precision."""
    proportions = normalize_sum(course.counts)
    means = proportions.mean(axis=0) + pseudocount / 10
    sampling = means / (means + pseudocount) ** 2 / np.median(course.counts.sum(axis=1))
    values, priors = np.log(proportions + pseudocount), _PRIOR_VARIANCE + sampling
    curves = fit_course_curves(values, course.positions, np.ones(len(values)), None, priors)
    misfits = (curves.residuals**2 / curves.noise_variances).mean(axis=1)
    misfits += np.median(misfits) / 2 + _MIN_VARIANCE
    weights = np.median(misfits) / misfits
    return fit_course_curves(values, course.positions, weights, course.batches, priors), weights


def _compute_factors(rows: np.ndarray, variances: np.ndarray, count: int) -> np.ndarray:
    """Return the leading components of ``rows.T @ rows``, with genes scaled by `variances`."""
    scaled = rows / np.sqrt(variances)
    return np.asarray(np.linalg.eigh(scaled @ scaled.T)[1][:, ::-1][:, :count].T @ rows)


@dataclass(frozen=True)
class _Covariance:
    """The matrix ``diag(variances) + factors.T @ factors`` over genes."""

    variances: np.ndarray
    factors: np.ndarray

    @cached_property
    def _correction(self) -> np.ndarray:
        scaled = self.factors / self.variances
        cholesky = np.linalg.cholesky(np.eye(len(scaled)) + scaled @ self.factors.T)
        return np.asarray(np.linalg.inv(cholesky) @ scaled)

    def solve(self, rows: np.ndarray) -> np.ndarray:
        """Multiply rows × genes by the inverse, with the Woodbury identity."""
        return rows / self.variances - (rows @ self._correction.T) @ self._correction

    def compute_distances(self, rows: np.ndarray, curves: np.ndarray) -> np.ndarray:
        """Return the rows × grid squared Mahalanobis distances."""
        center = curves.mean(axis=0)
        rows, curves = rows - center, curves - center
        row_scores, curve_scores = rows @ self._correction.T, curves @ self._correction.T
        precisions = 1 / self.variances
        row_norms = rows**2 @ precisions - (row_scores**2).sum(axis=1)
        curve_norms = curves**2 @ precisions - (curve_scores**2).sum(axis=1)
        products = rows @ (curves * precisions).T - row_scores @ curve_scores.T
        return np.asarray(row_norms[:, None] - 2 * products + curve_norms).clip(0)


@dataclass(frozen=True)
class _GeneModel:
    """Grid × genes curves, and the noise around them."""

    curves: np.ndarray
    variances: np.ndarray
    #: The leading principal components of the residuals, scaled by their standard deviations.
    factors: np.ndarray

    @classmethod
    def from_course(cls, fit: CourseCurves, weights: np.ndarray) -> "_GeneModel":
        variances = fit.noise_variances + _MIN_VARIANCE
        residuals = fit.residuals * np.sqrt(weights / len(weights))[:, None]
        residuals -= (residuals @ normalize_sum(1 / variances))[:, None]
        factors = _compute_factors(residuals, variances, max(_FACTOR_COUNTS))
        return cls(fit.means, variances, factors)

    def build_covariance(self, factor_count: int, state_factors: np.ndarray) -> _Covariance:
        """Return the noise covariance, in which a sample's size factor is free."""
        size_factor = np.full(len(self.variances), np.sqrt(_FREE_VARIANCE * _PRIOR_VARIANCE))
        factors = np.vstack([size_factor, state_factors, self.factors[:factor_count]])
        return _Covariance(self.variances, factors)


@dataclass(frozen=True)
class BulkEstimates:
    """Positions in time, from 0 to 1 over the reference."""

    positions: np.ndarray
    #: Of the 90% intervals.
    half_widths: np.ndarray
    #: Each sample's residual variance, relative to that of the other samples.
    misfits: np.ndarray
    #: The correlation over genes of each sample with its point of the curves.
    correlations: np.ndarray


class BulkClock:
    """Curves of the most dynamic genes, with intervals calibrated by cross-validation."""

    def __init__(self, course: TimeCourse, pseudocount: float, states: CellStates | None) -> None:
        self.pseudocount, self.sample_positions = pseudocount, course.positions
        self.is_simulated = course.is_simulated
        #: The curves of all genes.
        self.fit, weights = fit_log_curves(course, pseudocount)
        self.gene_indices = np.sort(np.argsort(-self.fit.evidence, kind="stable")[:_MAX_GENE_COUNT])
        values = np.log(self._compute_proportions(course.counts) + pseudocount)
        priors = self.fit.noise_variances[self.gene_indices]

        def fit_model(mask: np.ndarray) -> _GeneModel:
            batches = None if course.batches is None else course.batches[mask]
            positions = course.positions[mask]
            fit = fit_course_curves(
                values[mask], positions, weights[mask], batches, priors, self.fit
            )
            return _GeneModel.from_course(fit, weights[mask])

        self.model = fit_model(np.ones(len(values), bool))
        state_factors = np.empty((0, len(self.gene_indices)))
        if states is not None:
            state_factors = self._compute_state_factors(states)
        distances = np.empty((len(_FACTOR_COUNTS), len(values), len(POSITIONS)))
        residuals = np.empty_like(values)
        # Batches are not held out whole: most span few ages, so that would measure extrapolation.
        folds = stratify_by_time(course.times, _FOLD_COUNT)
        for fold in np.unique(folds):
            model, is_held_out = fit_model(folds != fold), folds == fold
            for index, count in enumerate(_FACTOR_COUNTS):
                covariance = model.build_covariance(count, state_factors)
                distances[index, is_held_out] = covariance.compute_distances(
                    values[is_held_out], model.curves
                )
            nearest = distances[0, is_held_out].argmin(axis=1)
            residuals[is_held_out] = _center_rows(values[is_held_out] - model.curves[nearest])
        errors = np.abs(POSITIONS[distances.argmin(axis=2)] - course.positions)
        best = int((errors @ weights).argmin())
        self.covariance = self.model.build_covariance(_FACTOR_COUNTS[best], state_factors)
        self.state_directions = normalize_rows(state_factors / np.sqrt(self.model.variances))
        self._calibrate(distances[best], residuals, course.positions)

    def _compute_proportions(self, counts: np.ndarray) -> np.ndarray:
        """Return the proportions of the clock's genes among all genes."""
        return divide_safely(
            np.ascontiguousarray(counts[:, self.gene_indices]), counts.sum(axis=1)[:, None]
        )

    def _compute_state_factors(self, states: CellStates) -> np.ndarray:
        """Return factors of the noise that variation in the proportions of cell states causes.

        The residuals of a few dozen samples are too few to estimate these directions.
        """
        profiles, variances = self._compute_proportions(states.counts), self.model.variances
        depths = divide_safely(states.counts.sum(axis=1), states.cell_counts.sum(axis=0))
        positions = (states.times - states.times.min()) / np.ptp(states.times)
        kernel = softmax(
            -(((_WINDOW_CENTERS[:, None] - positions) / _WINDOW_BANDWIDTH) ** 2) / 2, 1
        )
        windows = []
        for fractions in kernel @ normalize_sum(states.cell_counts * depths):
            means = fractions @ profiles
            rows = np.sqrt(fractions)[:, None] * (profiles - means) / (means + self.pseudocount)
            windows.append(_compute_factors(rows, variances, _STATE_FACTOR_COUNT))
        scale = 1 / np.median(states.cell_counts.sum(axis=1)) + 1 / _COMPOSITION_CELL_COUNT
        rows = np.sqrt(_STATE_FACTOR_WEIGHT * scale / len(windows)) * np.vstack(windows)
        return _compute_factors(rows, variances, _STATE_FACTOR_COUNT)

    def _measure_noise(self, distances: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Return each sample's noise along the cell-state factors, or else its least distance.

        Noise in composition moves the time; independent noise of many genes mostly cancels.
        """
        if not len(self.state_directions):
            return np.asarray(distances.min(axis=1))
        scores = residuals @ (self.state_directions / np.sqrt(self.model.variances)).T
        return np.asarray((scores**2).sum(axis=1))

    def _calibrate(
        self, distances: np.ndarray, residuals: np.ndarray, positions: np.ndarray
    ) -> None:
        """Scale the likelihood, then the intervals, to the errors of held-out samples."""
        noise_levels = self._measure_noise(distances, residuals)
        #: Of a held-out sample.
        self.typical_noise = max(float(np.median(noise_levels)), 1.0)
        scales = np.maximum(noise_levels / self.typical_noise, 1e-3)
        excess = interpolate_rows(distances.T, positions).diagonal() - distances.min(axis=1)
        self.temperature = max(float(np.median(excess / scales)) / MEDIAN_CHI_SQUARE, 1.0)
        estimates, variances = _compute_moments(distances, scales * self.temperature)
        standardized = standardize_rows(np.array([estimates, positions]))
        self.held_out_correlation = float(standardized[0] @ standardized[1])
        #: Errors that do not shrink with the noise, such as those of the reference's own times.
        self.base_variance = _BASE_VARIANCE_RATIO * float(np.median(variances))
        scores = np.abs(estimates - positions) / np.sqrt(variances + self.base_variance)
        level = min(_COVERAGE * (len(scores) + 1) / len(scores), 1)
        self.quantile = float(np.quantile(scores, level, method="hazen"))

    def estimate_positions(self, counts: np.ndarray) -> BulkEstimates:
        """Estimate the positions of samples × all genes `counts`, and their shared bias."""
        proportions = self._compute_proportions(counts)
        values = np.log(proportions + self.pseudocount)
        curves, noise = self.model.curves, self.covariance
        bias_variances = np.full(values.shape[1], np.median(noise.variances))

        def find_nearest(rows: np.ndarray) -> np.ndarray:
            marginal = replace(noise, variances=noise.variances + bias_variances)
            return np.asarray(POSITIONS[marginal.compute_distances(rows, curves).argmin(axis=1)])

        subset = values[select_evenly(find_nearest(values), _INITIAL_SAMPLE_COUNT)]
        for _ in range(_ITERATION_COUNT):
            residuals = _center_rows(subset - interpolate_rows(curves, find_nearest(subset)))
            median = np.median(residuals, axis=0)
            bias_variances = _estimate_bias_variances(median, noise.variances / len(subset))
        positions = find_nearest(values)
        residuals = _center_rows(values - interpolate_rows(curves, positions))
        weights = _weigh_samples((residuals - median) ** 2 @ (1 / noise.variances) / len(median))

        corrected, bias = values, np.zeros(len(median))
        for _ in range(_ITERATION_COUNT):
            expected, count = interpolate_rows(curves, positions), weights.sum()
            shared = _Covariance(
                bias_variances + noise.variances / count, noise.factors / np.sqrt(count)
            )
            bias = bias_variances * shared.solve(bias + weights @ (corrected - expected) / count)
            # The bias multiplies the proportions, but not the pseudocount.
            sensitivities = 1 - self.pseudocount * np.exp(-expected.mean(axis=0) - bias.clip(0) / 2)
            folds = np.exp(bias / sensitivities.clip(_MIN_SENSITIVITY))
            corrected = np.log(proportions / folds + self.pseudocount)
            residuals = _center_rows(corrected - expected)
            noise = self._update_noise(residuals, weights)
            bound = _MAX_RESIDUAL * np.outer(weights**-0.5, np.sqrt(noise.variances))
            distances = noise.compute_distances(expected + residuals.clip(-bound, bound), curves)
            scales = self._measure_noise(distances, residuals) / self.typical_noise
            if self.is_simulated:
                scales /= max(float(np.median(scales)), 1.0) ** _SIMULATED_NOISE_DISCOUNT
            # The bias absorbs one sample's worth of the noise, which the reference's replaces.
            scales += 1 / count
            positions, variances = _compute_moments(distances, scales * self.temperature)

        misfits = (residuals**2 / self.covariance.variances).mean(axis=1)
        variances = self.quantile**2 * (variances + self.base_variance)
        gaps = np.abs(positions[:, None] - np.unique(self.sample_positions)).min(axis=1)
        systematic = (_INTERPOLATION_ERROR * gaps) ** 2
        systematic += self._compute_shift_variance(positions, weights, noise, shared)
        return BulkEstimates(
            positions,
            np.sqrt(variances + NORMAL_QUANTILE**2 * systematic),
            misfits / max(float(np.median(misfits)), 1.0),
            (standardize_rows(values) * standardize_rows(expected)).sum(axis=1),
        )

    def _update_noise(self, residuals: np.ndarray, weights: np.ndarray) -> _Covariance:
        """Raise the variance of genes that vary more in the query, such as a mutation's targets."""
        prior = self.covariance
        ratios = weights @ residuals**2 / prior.variances
        ratios /= max(float(np.median(ratios)) / weights.sum(), 1.0)
        ratios = (ratios + _VARIANCE_PRIOR_DF) / (weights.sum() - 1 + _VARIANCE_PRIOR_DF)
        return replace(prior, variances=prior.variances * np.maximum(ratios, 1))

    def _compute_shift_variance(
        self, positions: np.ndarray, weights: np.ndarray, noise: _Covariance, shared: _Covariance
    ) -> float:
        """Return the variance of the shift of all positions that the bias can cause.

        `shared` is the covariance of the samples' mean residual. Samples of different ages also
        constrain the shift, since it changes each of them in another direction.
        """
        slopes = np.gradient(self.model.curves, POSITIONS, axis=0)
        grid_weights = weights @ interpolate_rows(np.eye(len(POSITIONS)), positions)
        mean = grid_weights @ slopes / weights.sum()
        total = grid_weights @ (noise.solve(slopes) * slopes).sum(axis=1)
        # Errors of the curves are shared by samples of one age, so more samples stop helping.
        between = total / weights.sum() - noise.solve(mean) @ mean
        between *= min(weights.sum(), _MAX_EFFECTIVE_SAMPLE_COUNT) / self.temperature
        return max(float(1 / (between + shared.solve(mean) @ mean) - 1 / total), 0.0)


def _compute_moments(distances: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance of each row's tempered posterior on the grid."""
    posterior = softmax(-distances / (2 * scales[:, None]), axis=1)
    means = posterior @ POSITIONS
    return means, (posterior @ POSITIONS**2 - means**2).clip(0) + POSITION_STEP**2 / 12


def _center_rows(residuals: np.ndarray) -> np.ndarray:
    return residuals - residuals.mean(axis=1, keepdims=True)


def _estimate_bias_variances(residuals: np.ndarray, noise_variances: np.ndarray) -> np.ndarray:
    """Return each gene's expected squared bias under a Student prior, given its mean residual."""
    typical = np.median(residuals**2) / MEDIAN_CHI_SQUARE - np.median(noise_variances)
    excess = np.maximum(residuals**2 - noise_variances, 0)
    return (_BIAS_DF * max(float(typical), _MIN_VARIANCE) + excess) / (_BIAS_DF + 1)


def _weigh_samples(misfits: np.ndarray) -> np.ndarray:
    """Return 1 for typical samples, and less for noisier ones."""
    typical = max(float(np.median(misfits)), 1.0)
    return 2 * typical / np.maximum(misfits, 2 * typical)
