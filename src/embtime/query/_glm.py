"""Regression of many features at once on a condition, with blocks and covariates."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import stdtr, stdtrit, xlogy

from embtime._numerics.jit import compile_kernel
from embtime._numerics.statistics import build_indicator, divide_safely

#: The upper quantile of a two-sided 90% interval.
INTERVAL_QUANTILE = 0.95
#: Converts a median absolute deviation to the standard deviation of a normal distribution.
_MAD_TO_STD = 1.4826

# The statistical constants are empirical, from null simulations (tests/query/test_glm.py).
#: Degrees of freedom credited to a dispersion, or a variance, that is known in advance.
_PRIOR_DISPERSION_DF = 12.0
_PRIOR_VARIANCE_DF = 4.0
#: Features; with fewer, their excess dispersion is not pooled.
MIN_POOLED_FEATURE_COUNT = 8
_MAX_DISPERSION = 10.0
#: Inverse squared natural logs. The first keeps a fold finite if one side has no counts.
_EFFECT_RIDGE = 1 / 3.0**2
_COVARIATE_RIDGE = 1e-3
#: Squared natural log; the least variance of random blocks of counts.
_MIN_BLOCK_VARIANCE = 0.02
#: Deviance; below it the likelihood ratio is imprecise, and the Wald variance is used.
_MIN_LIKELIHOOD_RATIO = 0.5
#: Natural logs: the largest Fisher scoring step, and the step at convergence.
_MAX_STEP, _STEP_TOLERANCE = 1.0, 0.02
#: Counts; smaller means do not delay convergence.
_NEGLIGIBLE_MEAN = 0.01
_MAX_SCORING_ITERATIONS = 30
_DISPERSION_ITERATIONS = 4
_PROFILE_ITERATIONS = 4
_VARIANCE_ITERATIONS = 12
_TINY = 1e-12


@dataclass(frozen=True)
class Effect:
    """Each feature's difference from the control, with its variance and degrees of freedom."""

    estimate: np.ndarray
    variance: np.ndarray
    df: np.ndarray
    #: 2 × features: the variances that reproduce the bounds of an asymmetric interval.
    bound_variances: np.ndarray | None = None

    def add_variance(self, variance: np.ndarray | float) -> "Effect":
        """Add a systematic error, which all replicates share and therefore cannot reveal."""
        bounds = None if self.bound_variances is None else self.bound_variances + variance
        return Effect(self.estimate, self.variance + variance, self.df, bounds)

    @property
    def pvalue(self) -> np.ndarray:
        """Two-sided, from Student's t distribution."""
        return 2 * stdtr(self.df, -np.abs(self.estimate) / np.sqrt(self.variance))

    @property
    def interval(self) -> np.ndarray:
        """2 × features: the bounds of the 90% interval."""
        variances = self.variance if self.bound_variances is None else self.bound_variances
        half_widths = stdtrit(self.df, INTERVAL_QUANTILE) * np.sqrt(variances)
        return self.estimate + np.array([[-1], [1]]) * half_widths


@dataclass(frozen=True)
class Regressors:
    """The explanatory variables of the replicates."""

    is_treated: np.ndarray
    #: Each replicate's block, or ``None`` if the expected values are themselves the control.
    blocks: np.ndarray | None
    #: Replicates × nuisance variables, of full rank together with any fixed blocks.
    covariates: np.ndarray
    #: Blocks are random effects, so that a block with one condition also contributes.
    has_random_blocks: bool = False

    @cached_property
    def matrix(self) -> np.ndarray:
        """The covariates, followed by the indicator of the condition."""
        return np.column_stack([self.covariates, self.is_treated]).astype(float)

    @cached_property
    def block_indicator(self) -> sparse.csr_array:
        """Blocks × replicates."""
        codes = np.full(len(self.is_treated), -1) if self.blocks is None else self.blocks
        return build_indicator(codes, codes.max() + 1)

    @cached_property
    def distinct_rows(self) -> tuple["Regressors", np.ndarray]:
        """The distinct rows of the design, and the index of each replicate's row."""
        columns = self.matrix if self.blocks is None else np.c_[self.matrix, self.blocks]
        _, first, codes = np.unique(columns, axis=0, return_index=True, return_inverse=True)
        blocks = None if self.blocks is None else self.blocks[first]
        rows = Regressors(self.is_treated[first], blocks, self.covariates[first])
        return rows, codes.ravel()

    @cached_property
    def row_indicator(self) -> sparse.csr_array:
        """Distinct rows × replicates."""
        codes = self.distinct_rows[1]
        return build_indicator(codes, codes.max() + 1)

    def expand_blocks(self, block_values: np.ndarray) -> np.ndarray | float:
        """Broadcast blocks × features values to the replicates."""
        return 0.0 if self.blocks is None else block_values[self.blocks]

    def compute_df(
        self, weights: np.ndarray, block_precision: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each feature's effective degrees of freedom: of the blocks, and residual."""
        replicate_count, column_count = self.matrix.shape
        block_count = self.block_indicator.shape[0]
        block_df = np.full(weights.shape[1], float(block_count))
        if self.has_random_blocks:
            totals = self.block_indicator @ weights
            block_df = (totals / (totals + block_precision)).sum(axis=0)
            block_df *= max(block_count - column_count + 1, 1) / block_count
        return block_df, np.maximum(replicate_count - column_count - block_df, 0)


def estimate_robust_variance(values: np.ndarray) -> float:
    """Estimate a variance from the median absolute deviation."""
    return float((_MAD_TO_STD * np.median(np.abs(values - np.median(values)))) ** 2)


def compute_deviance(
    observed: np.ndarray, mean: np.ndarray, dispersion: np.ndarray | float
) -> np.ndarray:
    """Return the negative binomial deviance of each count."""
    mean, shape = np.maximum(mean, _TINY), 1 / dispersion
    gamma_term = (observed + shape) * np.log((observed + shape) / (mean + shape))
    return 2 * np.maximum(xlogy(observed, observed / mean) - gamma_term, 0)


def estimate_size_factors(
    observed: np.ndarray, expected: np.ndarray, dispersion: np.ndarray
) -> np.ndarray:
    """Return the negative binomial estimate of the factor that scales each row of `expected`."""
    factors = divide_safely(observed.sum(axis=1), expected.sum(axis=1))
    for _ in range(3):
        weights = 1 / (1 + dispersion * expected * factors[:, None])
        factors = divide_safely((weights * observed).sum(axis=1), (weights * expected).sum(axis=1))
    return factors


def _solve_newton_step(
    regressors: Regressors,
    matrix: np.ndarray,
    weights: np.ndarray,
    gradients: tuple[np.ndarray, np.ndarray],
    ridge: np.ndarray,
    block_precision: np.ndarray | float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Solve the mixed model equations of all features, eliminating the diagonal block part.

    Returns the steps of the coefficients and of the blocks, and the coefficients' variances.
    """
    indicator, (gradient, block_gradient) = regressors.block_indicator, gradients
    block_weights = indicator @ weights + block_precision + _TINY
    column_count, feature_count = gradient.shape
    cross = np.empty((column_count, *block_weights.shape))
    for column in range(column_count):
        cross[column] = indicator @ (weights * matrix[:, column, None])
    block_means = cross / block_weights
    products = (matrix[:, :, None] * matrix[:, None]).reshape(len(matrix), -1)
    hessian = (weights.T @ products).reshape(feature_count, column_count, column_count)
    hessian += np.diag(ridge) - np.einsum("ibf,jbf->fij", cross, block_means)
    covariance = 1 / hessian if column_count == 1 else np.linalg.inv(hessian)
    gradient = gradient - (block_means * block_gradient).sum(axis=1)
    step = np.einsum("fij,jf->if", covariance, gradient)
    block_step = block_gradient / block_weights - (block_means * step[:, None]).sum(axis=0)
    return step, block_step, np.einsum("fii->if", covariance)


@compile_kernel
def _sum_scores(
    observed: np.ndarray,
    mean: np.ndarray,
    dispersion: np.ndarray,
    codes: np.ndarray,
    factors: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Sum the score and the information of ``log(mean * factors[codes])`` by `codes`."""
    scores, weights = np.zeros(factors.shape), np.zeros(factors.shape)
    for replicate in range(len(codes)):
        code = codes[replicate]
        for feature in range(mean.shape[1]):
            value = mean[replicate, feature] * factors[code, feature]
            damping = 1 / (1 + dispersion[replicate, feature] * value)
            scores[code, feature] += (observed[replicate, feature] - value) * damping
            weights[code, feature] += value * damping
    return scores, weights


@compile_kernel
def _sum_pearson_terms(
    observed: np.ndarray, mean: np.ndarray, dispersion: np.ndarray, excess: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each feature's Pearson χ², its derivative by −`excess`, and its summed precisions."""
    pearson, slope = np.zeros(len(excess)), np.zeros(len(excess))
    precisions = np.zeros(len(excess))
    for replicate in range(len(mean)):
        for feature in range(len(excess)):
            value = mean[replicate, feature]
            total_dispersion = dispersion[replicate, feature] + excess[feature]
            # The offset of 1 discounts tiny means, so that one mislabeled cell cannot mask a loss.
            precision = 1 / (value + total_dispersion * value * value + 1)
            square = (observed[replicate, feature] - value) ** 2 * precision
            pearson[feature] += square
            slope[feature] += square * value * value * precision
            precisions[feature] += precision
    return pearson, slope, precisions


@dataclass(frozen=True)
class CountFit:
    """A negative binomial regression of replicates × features counts."""

    observed: np.ndarray
    regressors: Regressors
    dispersion: np.ndarray
    #: The inverse variance of random blocks; 0 for fixed blocks.
    block_precision: np.ndarray | float
    mean: np.ndarray
    #: Columns of the regressors' matrix × features. The last row is the effect.
    coefficients: np.ndarray
    block_effects: np.ndarray
    wald_variance: np.ndarray
    df: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        """The Fisher information of each log mean."""
        return self.mean / (1 + self.dispersion * self.mean)

    @property
    def control_mean(self) -> np.ndarray:
        """The fitted means without the effect."""
        return self.mean * np.exp(-np.outer(self.regressors.is_treated, self.coefficients[-1]))

    @cached_property
    def deviance(self) -> np.ndarray:
        """Each feature's deviance, with the penalty of random blocks."""
        penalty = self.block_precision * (self.block_effects**2).sum(axis=0)
        return compute_deviance(self.observed, self.mean, self.dispersion).sum(axis=0) + penalty

    def maximize(self, fixed_effect: np.ndarray | None = None) -> "CountFit":
        """Run Fisher scoring from this fit, optionally with the effect held at `fixed_effect`."""
        # Replicates with equal regressors share a factor, so each iteration reads them only once.
        regressors, codes = self.regressors.distinct_rows
        indicator = regressors.block_indicator
        coefficients, block_effects = self.coefficients.copy(), self.block_effects
        ridge = np.append(np.full(len(coefficients) - 1, _COVARIATE_RIDGE), _EFFECT_RIDGE)
        factors = np.ones((len(regressors.is_treated), self.mean.shape[1]))
        if fixed_effect is not None:
            factors[regressors.is_treated] = np.exp(fixed_effect - coefficients[-1])
            coefficients[-1], ridge = fixed_effect, ridge[:-1]
        if regressors.blocks is not None and not self.regressors.has_random_blocks:
            rows = self.regressors.row_indicator
            observed = self.regressors.block_indicator @ self.observed
            levels = divide_safely(observed, indicator @ (rows @ self.mean * factors))
            factors *= regressors.expand_blocks(levels)
        matrix, free = regressors.matrix[:, : len(ridge)], coefficients[: len(ridge)]
        for _ in range(_MAX_SCORING_ITERATIONS):
            scores, weights = _sum_scores(self.observed, self.mean, self.dispersion, codes, factors)
            gradients = (
                matrix.T @ scores - ridge[:, None] * free,
                indicator @ scores - self.block_precision * block_effects,
            )
            step, block_step, variances = _solve_newton_step(
                regressors, matrix, weights, gradients, ridge, self.block_precision
            )
            scale = _MAX_STEP / np.abs(step).max(axis=0, initial=_MAX_STEP)
            step, block_step = step * scale, (block_step * scale).clip(-_MAX_STEP, _MAX_STEP)
            free += step
            block_effects = block_effects + block_step
            change = matrix @ step + regressors.expand_blocks(block_step)
            factors *= np.exp(change)
            if np.abs(change * (weights > _NEGLIGIBLE_MEAN)).max(initial=0) < _STEP_TOLERANCE:
                break
        mean = factors[codes]
        mean *= self.mean
        return replace(
            self,
            mean=mean,
            coefficients=coefficients,
            block_effects=block_effects,
            wald_variance=variances[-1] if fixed_effect is None else self.wald_variance,
        )

    def test_effect(self) -> Effect:
        """Return the effect, with the variance that its likelihood ratio implies."""
        estimate = self.coefficients[-1]
        null, shape = self.maximize(np.zeros(len(estimate))), 1 / self.dispersion
        # The difference of the deviances, without the terms that cancel.
        log_ratio = np.log((self.mean + _TINY) / (null.mean + _TINY))
        gamma_log_ratio = np.log((self.mean + shape) / (null.mean + shape))
        ratio = 2 * np.einsum("rf,rf->f", self.observed, log_ratio - gamma_log_ratio)
        ratio -= 2 * np.einsum("rf,rf->f", shape, gamma_log_ratio)
        ratio += self.block_precision * (null.block_effects**2 - self.block_effects**2).sum(axis=0)
        implied = estimate**2 / np.maximum(ratio, _MIN_LIKELIHOOD_RATIO)
        variance = np.where(ratio > _MIN_LIKELIHOOD_RATIO, implied, self.wald_variance)
        return Effect(estimate, np.maximum(variance, _TINY), self.df)

    def compute_bound_variances(self) -> np.ndarray:
        """Return `Effect.bound_variances` of the profile likelihood interval.

        If one side has no counts, the likelihood is monotonic and the bound is infinite.
        """
        estimate, is_treated = self.coefficients[-1], self.regressors.is_treated
        quantile = stdtrit(self.df, INTERVAL_QUANTILE)
        sides = {-1: is_treated, 1: ~is_treated}
        is_empty = {
            sign: ~self.observed[side].any(axis=0) & side.any() for sign, side in sides.items()
        }
        # The ridge stops short of the infimum of the deviance, at which the empty side's mean is 0.
        minimum = self.deviance - sum(
            2 * self.mean[side].sum(axis=0) * is_empty[sign] for sign, side in sides.items()
        )
        variances = []
        for sign in sides:
            distance, fit = np.minimum(quantile * np.sqrt(self.wald_variance), 2 * _MAX_STEP), self
            for _ in range(_PROFILE_ITERATIONS):  # Newton's method on the root of the deviance
                fit = fit.maximize(estimate + sign * distance)
                root = np.sqrt(np.maximum(fit.deviance - minimum, _TINY))
                scores = (self.observed - fit.mean) / (1 + self.dispersion * fit.mean)
                slope = np.maximum(-sign * (is_treated @ scores) / root, _TINY)
                distance += np.clip((quantile - root) / slope, -distance / 2, 2 * _MAX_STEP)
            variances.append(np.where(is_empty[sign], np.inf, (distance / quantile) ** 2))
        return np.array(variances)


def fit_counts(
    observed: np.ndarray, expected: np.ndarray, min_dispersion: np.ndarray, regressors: Regressors
) -> CountFit:
    """Fit ``log mean = log expected + block + covariates + effect · treated``.

    The dispersion of a feature exceeds `min_dispersion` where its replicates differ by more.
    """
    observed, expected = (np.ascontiguousarray(values, float) for values in (observed, expected))
    dispersion, zeros = np.full(observed.shape, min_dispersion, float), np.zeros(observed.shape[1])
    block_precision: np.ndarray | float = 0.0
    if regressors.has_random_blocks:
        min_block_variance = np.maximum(np.median(dispersion, axis=0) / 2, _MIN_BLOCK_VARIANCE)
        block_precision = 1 / (4 * min_block_variance)
    fit = CountFit(
        observed,
        regressors,
        dispersion,
        block_precision=block_precision,
        mean=expected,
        coefficients=np.zeros((regressors.matrix.shape[1], len(zeros))),
        block_effects=np.zeros((regressors.block_indicator.shape[0], len(zeros))),
        wald_variance=zeros,
        df=zeros,
    ).maximize()
    for _ in range(2 * regressors.has_random_blocks):
        block_df = regressors.compute_df(fit.weights, fit.block_precision)[0]
        variance = (fit.block_effects**2).sum(axis=0) / np.maximum(block_df, 1)
        fit = replace(fit, block_precision=1 / np.maximum(variance, min_block_variance)).maximize()
    weights = fit.weights if regressors.has_random_blocks else fit.mean  # only its shape is used
    df = regressors.compute_df(weights, fit.block_precision)[1]
    excess, inflation = _estimate_excess_dispersion(observed, fit.mean, dispersion, df)
    if len(excess) >= MIN_POOLED_FEATURE_COUNT:
        # If most features vary more than expected, the others vary less only by chance.
        totals = fit.mean.sum(axis=0)
        dispersion = dispersion + np.median(excess[totals >= np.median(totals)])
        excess, inflation = _estimate_excess_dispersion(observed, fit.mean, dispersion, df)
    df = df + _PRIOR_DISPERSION_DF / inflation
    return replace(fit, dispersion=dispersion + excess, df=df).maximize()


def _estimate_excess_dispersion(
    observed: np.ndarray, mean: np.ndarray, dispersion: np.ndarray, df: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the increment of each feature's dispersion, and its initial Pearson χ² / df."""
    excess, inflation = np.zeros(observed.shape[1]), np.ones(observed.shape[1])
    for iteration in range(_DISPERSION_ITERATIONS if df.any() else 0):
        pearson, slope, precisions = _sum_pearson_terms(observed, mean, dispersion, excess)
        target = df * (1 - precisions / len(mean)) + 0.5
        if iteration == 0:
            inflation = np.maximum(pearson / target, 1)
        excess = np.clip(
            excess + pearson * (pearson / target - 1) / (slope + 1), 0, _MAX_DISPERSION
        )
    return excess, inflation


def fit_means(values: np.ndarray, min_variance: np.ndarray, regressors: Regressors) -> Effect:
    """Fit ``value = block + covariates + effect · treated`` to replicates × features `values`.

    The residual variance in excess of `min_variance` is estimated by moments, and added to it.
    """
    matrix, indicator = regressors.matrix, regressors.block_indicator
    excess, ridge = np.zeros(values.shape[1]), np.zeros(matrix.shape[1])
    block_precision: np.ndarray | float = 0.0
    if regressors.has_random_blocks:
        block_precision = 1 / (values.var(axis=0) + min_variance.mean(axis=0))
    for _ in range(_VARIANCE_ITERATIONS):
        weights = 1 / (min_variance + excess)
        gradients = (matrix.T @ (weights * values), indicator @ (weights * values))
        coefficients, block_effects, variances = _solve_newton_step(
            regressors, matrix, weights, gradients, ridge, block_precision
        )
        residuals = values - matrix @ coefficients - regressors.expand_blocks(block_effects)
        squares, (block_df, df) = (
            weights * residuals**2,
            regressors.compute_df(weights, block_precision),
        )
        pearson, slope = squares.sum(axis=0), (weights * squares).sum(axis=0)
        update = divide_safely(pearson * (divide_safely(pearson, df, 1.0) - 1), slope)
        excess = np.maximum(excess + update, 0)
        if regressors.has_random_blocks:
            block_variance = (block_effects**2).sum(axis=0) / np.maximum(block_df, 1)
            # Few blocks often give an estimate of 0, which would overstate the precision.
            block_precision = 1 / np.maximum(
                block_variance, (min_variance + excess).mean(axis=0) / 2
            )
    known_fraction = (min_variance / (min_variance + excess)).mean(axis=0)
    return Effect(coefficients[-1], variances[-1], df + _PRIOR_VARIANCE_DF * known_fraction**2)
