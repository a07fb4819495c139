"""Two time courses on the same features, each averaged in bins of time."""

from functools import cached_property

import numpy as np

from embtime._numerics.statistics import build_indicator, normalize_rows, normalize_sum
from embtime.query._course import TimeCourse
from embtime.query._course_curves import fit_course_curves, interpolate_rows

# The constants are empirical, from the tuning scenarios of tests/benchmarks/alignment_accuracy.py.
#: Cells or reads, at the lower quartile of depth, that are added before the logarithm.
_PSEUDOCOUNT = 3.0
_MAX_BIN_COUNT = 50
#: Squared natural logs: the prior dispersion between samples, and the least variance of a bin.
_PRIOR_DISPERSION, MIN_VARIANCE = 0.04, 0.03**2
#: The weight, in samples, of that prior; and of the common dispersion in a feature's own.
_PRIOR_DF, _COMMON_DISPERSION_DF = 2, 20
#: Squared standard deviations at which a residual is winsorized in the dispersion.
_MAX_SQUARED_RESIDUAL = 16


class BinnedCourse:
    """A course's smoothed log proportions, and the mean and noise of its samples in each bin."""

    def __init__(self, course: TimeCourse, columns: np.ndarray, pseudocount: float) -> None:
        self.course, self.pseudocount, positions = course, pseudocount, course.positions
        proportions = normalize_sum(course.counts)[:, columns]
        depths = course.counts.sum(axis=1)
        #: Samples × features.
        self.values = np.log(proportions + pseudocount)
        model = self._compute_variances(self._invert(self.values.mean(axis=0)), depths)
        weights = np.median(model.mean(axis=1)) / model.mean(axis=1)
        fit = fit_course_curves(self.values, positions, weights, None, np.median(model, axis=0))
        means = self._invert(interpolate_rows(fit.means, positions))
        model = self._compute_variances(means, depths)
        # Samples with many large residuals, such as damaged or misdated embryos, are discounted.
        misfits = (fit.residuals**2 / model).mean(axis=1) + _PRIOR_DISPERSION
        inliers = np.maximum(misfits / (2 * np.median(misfits)), 1) ** -2
        weights = inliers * np.median(model.mean(axis=1)) / model.mean(axis=1)
        self.fit = fit_course_curves(self.values, positions, weights, None, np.median(model, 0))
        means = self._invert(interpolate_rows(self.fit.means, positions))
        means *= (weights @ (proportions + pseudocount / 10) / (weights @ means)).clip(1, 2)
        dispersions = self._estimate_dispersions(proportions, means, depths, inliers)
        variances = self._compute_variances(means, depths, dispersions) / inliers[:, None]
        #: Samples × features.
        self.standardized_residuals = self.fit.residuals / np.sqrt(variances)

        codes = np.unique(positions, return_inverse=True)[1]
        if codes.max() >= _MAX_BIN_COUNT:
            codes = np.unique(np.round(positions * (_MAX_BIN_COUNT - 1)), return_inverse=True)[1]
        precisions = inliers / (variances * inliers[:, None]).mean(axis=1)
        averaging = normalize_sum(build_indicator(codes, codes.max() + 1).toarray() * precisions)
        self.bin_positions = averaging @ positions
        #: Bins × features.
        self.bin_proportions = averaging @ proportions
        #: The variance of a bin's mean, relative to that of one sample.
        self.bin_variance_ratios = averaging**2 @ (1 / inliers)
        #: The depths and bins × features dispersions of counts with the noise of the means.
        self.bin_depths = 1 / (averaging**2 @ (1 / (depths * inliers)))
        self.bin_dispersions = np.outer(self.bin_variance_ratios, dispersions)
        #: Bins × features: the variance of the mean of `values`.
        self.bin_variances = averaging**2 @ variances + MIN_VARIANCE
        self.bin_values = averaging @ self.values

    def _invert(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(np.maximum(np.exp(values) - self.pseudocount, self.pseudocount / 10))

    def _compute_variances(
        self,
        means: np.ndarray,
        depths: np.ndarray,
        dispersions: np.ndarray | float = _PRIOR_DISPERSION,
    ) -> np.ndarray:
        """Return the negative binomial variance of `values`, by the delta method."""
        variances = means / depths[:, None] + dispersions * means**2
        return np.asarray(variances / (means + self.pseudocount) ** 2)

    def _estimate_dispersions(
        self, proportions: np.ndarray, means: np.ndarray, depths: np.ndarray, inliers: np.ndarray
    ) -> np.ndarray:
        """Estimate each feature's dispersion by weighted moments, moderated toward the median."""
        df = self.fit.residual_df
        squares = (proportions / means - 1) ** 2 * len(means) / max(df, 1)
        sampling, dispersions = 1 / (means * depths[:, None]), np.array(_PRIOR_DISPERSION)
        for _ in range(4):
            variances = sampling + dispersions + MIN_VARIANCE
            weights = inliers[:, None] / variances**2
            excess = np.minimum(squares, _MAX_SQUARED_RESIDUAL * variances) - sampling
            estimates = ((weights * excess).sum(axis=0) / weights.sum(axis=0)).clip(0)
            # Samples of low count say little about the dispersion.
            dfs = df * (weights * (dispersions + MIN_VARIANCE) ** 2).mean(axis=0)
            common = np.average(estimates, weights=dfs / (dispersions + MIN_VARIANCE))
            common = (df * common + _PRIOR_DF * _PRIOR_DISPERSION) / (df + _PRIOR_DF)
            dispersions = dfs * estimates + _COMMON_DISPERSION_DF * common
            dispersions /= dfs + _COMMON_DISPERSION_DF
        return dispersions


class CoursePair:
    """The query and the reference, on these `columns` of the same features."""

    def __init__(self, query: TimeCourse, reference: TimeCourse, columns: np.ndarray) -> None:
        self.feature_names = query.feature_names[columns]
        depth = min(np.quantile(side.counts.sum(axis=1), 0.25) for side in (query, reference))
        self.pseudocount = _PSEUDOCOUNT / depth
        self.query = BinnedCourse(query, columns, self.pseudocount)
        self.reference = BinnedCourse(reference, columns, self.pseudocount)

    @cached_property
    def _noise_factors(self) -> np.ndarray:
        """A square root of the features' correlation matrix in both sides' residuals."""
        sides = (self.query, self.reference)
        factors = normalize_rows(np.vstack([side.standardized_residuals for side in sides]).T).T
        is_tall = len(factors) > factors.shape[1]
        return np.asarray(np.linalg.qr(factors, mode="r")) if is_tall else factors

    def draw_feature_noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw rows of unit variance: random combinations of the embryos' residuals."""
        return rng.standard_normal((count, len(self._noise_factors))) @ self._noise_factors
