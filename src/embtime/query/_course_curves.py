"""Smooth curves of many features over time, each with its own degree of smoothing.

Each feature is a Gaussian process with a Matérn 3/2 kernel and a free mean. The features share one
eigenbasis, in which the marginal likelihood of any signal-to-noise ratio is a sum of scalars.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import softmax

from embtime._numerics.statistics import build_indicator, normalize_sum

#: Positions in time. A course spans 0 to 1, and its curves are extrapolated into the margins.
POSITIONS = np.linspace(-0.15, 1.15, 157)
POSITION_STEP = float(POSITIONS[1] - POSITIONS[0])
#: The 95% quantile of the standard normal distribution, and the median of its square.
NORMAL_QUANTILE, MEDIAN_CHI_SQUARE = 1.645, 0.455

# The constants are empirical, from the tuning scenarios of tests/benchmarks/bulk_accuracy.py.
#: In spans of the course. It is long, so that curves do not revert to the mean between stages.
_LENGTH_SCALE = 1.0
_BASIS_SIZE = 32
_SIGNAL_TO_NOISE_RATIOS = np.geomspace(0.03, 3e5, 22)
#: The candidate variances of a batch effect, relative to the variance of a sample.
_BATCH_VARIANCES = (0.0, 0.1, 0.3, 1.0, 3.0)
#: The most features whose likelihood selects among them.
_MAX_SELECTION_FEATURE_COUNT = 2000
#: The weight, in samples, of a feature's prior noise variance.
_PRIOR_DF = 3
#: The largest leverage for which a residual is rescaled.
_MAX_LEVERAGE = 0.8
_EM_ITERATION_COUNT = 20


def interpolate_rows(curves: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Interpolate grid × features `curves` at `positions`, which are clipped to the grid."""
    indices = np.clip((positions - POSITIONS[0]) / POSITION_STEP, 0, len(POSITIONS) - 1)
    lower = np.minimum(indices.astype(int), len(POSITIONS) - 2)
    rows = curves[lower]
    steps = curves[lower + 1]
    steps -= rows
    steps *= (indices - lower)[..., None]
    rows += steps
    return np.asarray(rows)


@dataclass(frozen=True)
class CourseCurves:
    """The posterior of each feature's curve."""

    #: Grid × features: the posterior mean.
    means: np.ndarray
    #: Samples × features, rescaled for their leverage.
    residuals: np.ndarray
    #: Each feature's noise variance in a sample of unit weight, batch effect included.
    noise_variances: np.ndarray
    #: Each feature's log Bayes factor against a constant.
    evidence: np.ndarray
    #: The median residual degrees of freedom of a feature.
    residual_df: float
    #: Grid × basis.
    basis: np.ndarray
    #: Basis × features: the posterior variance of the coefficients.
    coefficient_variances: np.ndarray
    #: Basis × features: the posterior variance over the noise variance within a batch.
    gains: np.ndarray
    #: The weight of each sample in the mean.
    mean_weights: np.ndarray
    #: The prior weight of each signal-to-noise ratio.
    ratio_prior: np.ndarray
    #: The variance of a batch effect, relative to that of a sample within its batch.
    batch_variance: float

    @property
    def variances(self) -> np.ndarray:
        """Grid × features: the posterior variance."""
        mean_variances = self.noise_variances * (self.mean_weights**2).sum()
        return self.basis**2 @ self.coefficient_variances + mean_variances

    @property
    def unshrunk_variances(self) -> np.ndarray:
        """Basis × features: `coefficient_variances`, but at least those of a typical feature.

        A feature that is smoothed to a constant would otherwise be certain to have no trend.
        """
        typical_gains = np.quantile(self.gains, 0.75, axis=1, keepdims=True)
        return self.coefficient_variances * np.maximum(typical_gains / self.gains, 1)


def fit_course_curves(
    values: np.ndarray,
    positions: np.ndarray,
    weights: np.ndarray,
    batches: np.ndarray | None,
    prior_variances: np.ndarray,
    full_fit: CourseCurves | None = None,
) -> CourseCurves:
    """Fit a curve to each column of samples × features `values`.

    `weights` are the samples' relative precisions. `batches` are random effects, whose variance is
    selected by the marginal likelihood of the features. If the features were selected for their
    signal, pass the `full_fit` to all features, whose hyperparameters are then used.
    """
    columns = slice(None, None, 1 + values.shape[1] // _MAX_SELECTION_FEATURE_COUNT)

    def compute_likelihood(variance: float) -> float:
        whitener = _Whitener(weights, batches, variance)
        subset = _Spectrum(values[:, columns], positions, whitener, prior_variances[columns])
        return subset.total_log_likelihood

    batch_variance = 0.0
    if full_fit is not None:
        batch_variance = full_fit.batch_variance
    elif batches is not None and 1 < len(np.unique(batches)) < len(batches):
        batch_variance = max(_BATCH_VARIANCES, key=compute_likelihood)
    whitener = _Whitener(weights, batches, batch_variance)
    spectrum = _Spectrum(values, positions, whitener, prior_variances)

    likelihoods = softmax(spectrum.log_likelihoods, axis=0)
    ratio_prior = _fit_ratio_prior(likelihoods) if full_fit is None else full_fit.ratio_prior
    # The posterior median of each feature's ratio.
    best = (normalize_sum(likelihoods * ratio_prior, axis=0).cumsum(axis=0) >= 0.5).argmax(axis=0)
    ratios, eigenvalues = _SIGNAL_TO_NOISE_RATIOS[best], spectrum.eigenvalues[:, None]
    gains = ratios / (1 + ratios * eigenvalues)
    variances = spectrum.variances[best, np.arange(values.shape[1])]
    means = spectrum.mean_weights @ values + spectrum.basis @ (gains * spectrum.statistics)
    leverages = (interpolate_rows(spectrum.basis, positions) * spectrum.projection.T) @ gains
    leverages += spectrum.mean_weights[:, None]
    residuals = values - interpolate_rows(means, positions)
    return CourseCurves(
        means=means,
        residuals=residuals / np.sqrt(1 - leverages.clip(0, _MAX_LEVERAGE)),
        noise_variances=variances * (1 + spectrum.batch_variance),
        evidence=spectrum.log_likelihoods.max(axis=0) - spectrum.constant_log_likelihoods,
        residual_df=max(float(np.median((1 - leverages).sum(axis=0))), 0.0),
        basis=spectrum.basis,
        coefficient_variances=gains * variances,
        gains=gains,
        mean_weights=spectrum.mean_weights,
        ratio_prior=ratio_prior,
        batch_variance=spectrum.batch_variance,
    )


def _fit_ratio_prior(likelihoods: np.ndarray) -> np.ndarray:
    """Fit the weight of each signal-to-noise ratio to ratios × features likelihoods, by EM."""
    prior = np.ones(len(likelihoods))
    for _ in range(_EM_ITERATION_COUNT):
        prior = prior * (likelihoods @ (1 / (prior @ likelihoods))) + 1
    return prior[:, None]


@cache
def _build_kernel_basis() -> np.ndarray:
    """Return the grid × basis square root of the kernel."""
    distances = np.sqrt(3) * np.abs(POSITIONS - POSITIONS[:, None]) / _LENGTH_SCALE
    eigenvalues, eigenvectors = np.linalg.eigh((1 + distances) * np.exp(-distances))
    return eigenvectors[:, -_BASIS_SIZE:] * np.sqrt(eigenvalues[-_BASIS_SIZE:])


class _Whitener:
    """The noise covariance diag(1 / weights) + batch_variance · [same batch], and its inverse."""

    def __init__(self, weights: np.ndarray, batches: np.ndarray | None, variance: float) -> None:
        self.weights, self.batch_variance = weights[:, None], variance
        self.codes = np.zeros(len(weights), int) if batches is None else batches
        self.indicator = build_indicator(self.codes, self.codes.max() + 1)
        totals = self.indicator @ self.weights
        self.shrinkage = variance / (1 + variance * totals)
        self.log_determinant = float(np.log1p(variance * totals).sum())

    def solve(self, values: np.ndarray) -> np.ndarray:
        """Multiply samples × columns by the inverse covariance."""
        effects = self.shrinkage * (self.indicator @ (self.weights * values))
        return self.weights * (values - effects[self.codes])


class _Spectrum:
    """The data in the eigenbasis, and the marginal likelihood of ratios × features."""

    def __init__(
        self,
        values: np.ndarray,
        positions: np.ndarray,
        whitener: _Whitener,
        prior_variances: np.ndarray,
    ) -> None:
        self.batch_variance = whitener.batch_variance
        mean_precisions = whitener.solve(np.ones((len(values), 1)))[:, 0]
        self.mean_weights = mean_precisions / mean_precisions.sum()
        basis = _build_kernel_basis()
        basis = basis - self.mean_weights @ interpolate_rows(basis, positions)
        design = interpolate_rows(basis, positions)
        solved = whitener.solve(design)
        eigenvalues, rotation = np.linalg.eigh(design.T @ solved)
        self.eigenvalues, self.basis = eigenvalues.clip(0), basis @ rotation
        self.projection = (solved @ rotation).T
        centered = values - self.mean_weights @ values
        self.statistics = self.projection @ centered

        prior_squares = _PRIOR_DF * prior_variances / (1 + self.batch_variance)
        squares = (centered * whitener.solve(centered)).sum(axis=0) + prior_squares
        df = len(values) - 1 + _PRIOR_DF
        ratios = _SIGNAL_TO_NOISE_RATIOS[:, None]
        inflation = 1 + ratios * self.eigenvalues
        self.variances = (squares - (ratios / inflation) @ self.statistics**2) / df
        penalties = np.log(inflation).sum(axis=1, keepdims=True)
        self.log_likelihoods = -(df * np.log(self.variances) + penalties) / 2
        self.constant_log_likelihoods = -df * np.log(squares / df) / 2
        normalizer = whitener.log_determinant + np.log(mean_precisions.sum())
        normalizer += _PRIOR_DF * np.log1p(self.batch_variance)
        self.total_log_likelihood = float((self.log_likelihoods.max(axis=0) - normalizer / 2).sum())
