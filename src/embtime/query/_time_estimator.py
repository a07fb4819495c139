"""Estimating the times of samples from their state counts, excluding the types that changed."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import expit

from embtime._numerics.statistics import build_indicator, divide_safely, normalize_sum
from embtime._time_model.composition import (
    CompositionModel,
    StateTree,
    estimate_overdispersion,
    fit_curves,
)
from embtime._time_model.folds import Folds, stratify_by_time
from embtime._time_model.grid import (
    GRID,
    build_gaussian_posteriors,
    compute_moments,
    normalize_log_likelihood,
)
from embtime.query._glm import compute_deviance, estimate_size_factors

# The constants are empirical, from the tuning scenarios and ZSCAPE.
_FOLD_COUNT = 8
#: Reference embryos on which intervals are calibrated; with too few, the default is used.
_MIN_CALIBRATION_SIZE, _MAX_CALIBRATION_SIZE = 10, 240
#: A factor on the posterior variance, and an added variance in squared grid units.
_DEFAULT_CALIBRATION = (1.5, 0.02**2)
_CALIBRATION_FACTORS = np.geomspace(0.6, 30, 40)
_CALIBRATION_OFFSETS = np.geomspace(1e-3, 0.2, 40) ** 2
#: Natural log; the prior standard deviation of that factor.
_CALIBRATION_PRIOR_STD = 0.7
#: Of the Student-t distribution of held-out errors.
_ERROR_DEGREES_OF_FREEDOM = 7
#: Rounds of excluding changed types and estimating the times again.
_ROUND_COUNT = 4
#: The least ratio of a state's prior in a sample to its overall proportion.
_MIN_PRIOR_RATIO = 0.01
#: Grid units; positions this close to an end are flagged.
_EDGE_WIDTH = 0.02
#: A type is excluded above these deviances, computed with these added dispersions.
_MAX_SAMPLE_DEVIANCE, _SAMPLE_MODEL_DISPERSION = 12.0, 0.05
_MAX_GROUP_DEVIANCE, _GROUP_MODEL_DISPERSION = 7.0, 0.03
#: If the excluded types had more than this fraction of the cells, enriched types are retained.
_MAX_EXCLUDED_FRACTION = 0.7
_MIN_TYPE_DISPERSION = 0.01
#: Grid units: the prior standard deviation of the bias that a changed composition causes, that of
#: the difference of the two clocks in wild type, and the width of the window of linearization.
_BIAS_STD, _CLOCK_MISMATCH_STD, _LINEARIZATION_STD = 0.03, 0.02, 0.15
#: The increase of the first with the fraction of a group's cells that were lost or gained.
_BIAS_PER_CHANGED_FRACTION = 0.6
#: The deviance of a type in a group, above which its cells count toward that fraction.
_MIN_CHANGED_DEVIANCE = 15.0
#: The prior log odds of such a bias, in a group with and without changed types.
_CHANGED_BIAS_LOG_ODDS, _UNCHANGED_BIAS_LOG_ODDS = 0.5, -4.0
#: The variance of that difference that all samples share, relative to that of one sample.
_SHARED_VARIANCE_FRACTION = 1.0
_MIN_PRECISION = 1e-3
#: Grid units; a wider posterior does not determine a time. A flat one has 0.35.
_MAX_POSITION_STD = 0.15
#: The least fraction of the information that remains when cells' states are uncertain.
_MIN_INFORMATION_FRACTION = 0.2


@dataclass(frozen=True)
class TimeEstimates:
    """Each sample's time, and what it is based on."""

    times: np.ndarray
    #: On the reference's clock.
    standard_errors: np.ndarray
    #: The standard error that the samples of a group share, in addition.
    group_errors: np.ndarray
    #: Samples × grid.
    posterior: np.ndarray
    #: Samples × types.
    is_type_used: np.ndarray
    is_at_edge: np.ndarray
    #: Cells × candidates: the derivative of a sample's time by each log-likelihood.
    time_gradient: np.ndarray
    #: Samples × states: the counts on which the times are based.
    state_counts: np.ndarray


@dataclass(frozen=True)
class StateCandidates:
    """Each cell's sample, and its candidate states with their probabilities."""

    samples: np.ndarray
    states: np.ndarray
    weights: np.ndarray

    def count_states(self, prior_ratios: np.ndarray) -> np.ndarray:
        """Return expected samples × states counts, with priors scaled by `prior_ratios`."""
        indices = self.samples[:, None] * prior_ratios.shape[1] + self.states
        weights = normalize_sum(self.weights * prior_ratios.ravel()[indices])
        counts = np.bincount(indices.ravel(), weights.ravel(), prior_ratios.size)
        return counts.reshape(prior_ratios.shape)

    def compute_sensitivity(
        self, prior_ratios: np.ndarray, slopes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's observed / complete information, and the time gradient.

        `slopes` are the samples × states derivatives of the log proportions by time.
        """
        indices = (self.samples[:, None], self.states)
        weights, slopes = normalize_sum(self.weights * prior_ratios[indices]), slopes[indices]
        scores = (weights * slopes).sum(axis=1)
        cell_counts, score_sums, observed, complete = (
            np.bincount(self.samples, values, len(prior_ratios))
            for values in (
                weights.sum(axis=1),
                scores,
                scores**2,
                (weights * slopes**2).sum(axis=1),
            )
        )
        centering = divide_safely(score_sums**2, cell_counts)
        fraction = divide_safely(observed - centering, complete - centering, 1.0)
        fraction = fraction.clip(_MIN_INFORMATION_FRACTION, 1)
        information = (fraction * (complete - centering))[self.samples, None]
        return fraction, divide_safely(weights * (slopes - scores[:, None]), information)


class TimeEstimator:
    """The wild type's composition curves, with errors calibrated by cross-validation.

    Parameters
    ----------
    counts, times, batches
        The reference: embryos × states counts, and each embryo's time and batch code.
    profiles, state_types
        States × features, by which states are arranged in a tree; the type of each state.
    """

    def __init__(
        self,
        counts: np.ndarray,
        times: np.ndarray,
        batches: np.ndarray | None,
        profiles: np.ndarray,
        state_types: np.ndarray,
    ) -> None:
        self.counts, self.times, self.state_types = counts, times, state_types
        #: States × types.
        self.type_indicator = build_indicator(state_types, state_types.max() + 1).T.toarray()
        self.grid_times = _build_grid_times(times)
        self.time_weights = build_gaussian_posteriors(np.interp(times, self.grid_times, GRID), 0)
        separation = 2 * np.linalg.norm(np.ptp(profiles, axis=0)) + 1  # a type's states merge first
        tree = StateTree.from_profiles(np.hstack([profiles, separation * self.type_indicator]))
        self.folds = _assign_folds(times, batches)
        fit = fit_curves(counts, self.time_weights, tree, self.folds)
        self.model, self.fold_models = fit.model, fit.fold_models
        is_within = ((tree.parent_mask.T @ self.type_indicator) > 0).sum(axis=1) == 1
        self.between_type_model = _select_splits(self.model, ~is_within)
        self.within_type_model = _select_splits(self.model, is_within) if is_within.any() else None
        #: Grid × types.
        self.type_proportions = self.model.proportions @ self.type_indicator

    @cached_property
    def type_dispersion(self) -> np.ndarray:
        """The squared coefficient of variation of each type between embryos of one age."""
        expected = self.time_weights @ self.type_proportions
        for fold, model in enumerate(self.fold_models):
            is_test = self.folds.test_fold == fold
            expected[is_test] = self.time_weights[is_test] @ model.proportions @ self.type_indicator
        observed = self.counts @ self.type_indicator
        dispersion = np.full(expected.shape[1], _SAMPLE_MODEL_DISPERSION)
        for _ in range(_ROUND_COUNT):
            mean = expected * estimate_size_factors(observed, expected, dispersion)[:, None]
            dispersion = estimate_overdispersion(observed - mean, mean, dispersion)
        return np.maximum(dispersion, _MIN_TYPE_DISPERSION)

    @cached_property
    def calibration(self) -> tuple[float, float]:
        """A factor on the posterior variance, and a variance to add, in squared grid units."""
        is_selected = np.zeros(len(self.times), bool)
        is_selected[np.argsort(self.times)[:: -(-len(self.times) // _MAX_CALIBRATION_SIZE)]] = True
        is_selected &= self.folds.test_fold >= 0
        if is_selected.sum() < _MIN_CALIBRATION_SIZE:
            return _DEFAULT_CALIBRATION
        scores = np.zeros(self.time_weights.shape)
        for fold, model in enumerate(self.fold_models):
            is_test = is_selected & (self.folds.test_fold == fold)
            scores[is_test] = model.compute_log_likelihood(self.counts[is_test])
        positions, variances = compute_moments(normalize_log_likelihood(scores[is_selected]))
        squared_errors = (positions - self.time_weights[is_selected] @ GRID) ** 2
        factors, offsets = np.meshgrid(_CALIBRATION_FACTORS, _CALIBRATION_OFFSETS)
        totals, df = factors[..., None] * variances + offsets[..., None], _ERROR_DEGREES_OF_FREEDOM
        losses = np.log(totals) + (df + 2) * np.log1p(squared_errors / (df * totals))
        loss = losses.sum(axis=2) + (np.log(factors) / _CALIBRATION_PRIOR_STD) ** 2
        weights = normalize_log_likelihood(-loss.reshape(1, -1) / 2)[0]
        return float(weights @ factors.ravel()), float(weights @ offsets.ravel())

    def estimate_times(
        self, cells: np.ndarray | StateCandidates, type_mask: np.ndarray, groups: np.ndarray
    ) -> TimeEstimates:
        """Estimate times within `type_mask`, from candidates or from samples × states counts.

        Types that are depleted or enriched, in a sample or across its group, are excluded.
        """
        overall = normalize_sum(self.counts.sum(axis=0) + 0.5)
        prior_ratios = np.ones((len(groups), len(overall)))
        counts = cells.count_states(prior_ratios) if isinstance(cells, StateCandidates) else cells
        observed = counts @ self.type_indicator * type_mask
        group_totals = build_indicator(groups, groups.max() + 1) @ observed
        # Absent types are excluded at first, so that the loss of a late fate is not read as youth.
        is_used = type_mask & (group_totals >= 0.5)[groups]
        changed_fractions = np.zeros(groups.max() + 1)
        posterior, _ = self._combine_clocks(counts, is_used, groups, changed_fractions)
        for _ in range(_ROUND_COUNT):
            is_changed, changed_fractions = self._find_changed_types(
                observed, posterior, type_mask, groups
            )
            is_used = type_mask & ~is_changed
            if isinstance(cells, StateCandidates):
                # A prior for the sample's time keeps ambiguous cells from pulling toward the mean.
                prior_ratios = posterior @ self.model.proportions / overall + _MIN_PRIOR_RATIO
                counts = cells.count_states(prior_ratios)
            posterior, group_variances = self._combine_clocks(
                counts, is_used, groups, changed_fractions
            )
            # Without a clock among the remaining types, no type can be judged as changed.
            is_undetermined = compute_moments(posterior)[1] > _MAX_POSITION_STD**2
            if is_undetermined.any():
                is_used[is_undetermined] = type_mask
                log_likelihood = self.model.compute_log_likelihood(
                    counts[is_undetermined], is_used[is_undetermined][:, self.state_types]
                )
                posterior[is_undetermined] = normalize_log_likelihood(log_likelihood)
        positions, variances = compute_moments(posterior)
        time_gradient = np.zeros(0)
        if isinstance(cells, StateCandidates):
            slopes = np.gradient(np.log(self.model.proportions), self.grid_times, axis=0)
            information_fraction, time_gradient = cells.compute_sensitivity(
                prior_ratios * is_used[:, self.state_types], posterior @ slopes
            )
            variances /= information_fraction
        factor, offset = self.calibration
        time_scales = posterior @ np.gradient(self.grid_times, GRID)
        return TimeEstimates(
            np.interp(positions, GRID, self.grid_times),
            np.sqrt(factor * variances + offset) * time_scales,
            np.sqrt(group_variances) * time_scales,
            posterior,
            is_used,
            (positions < _EDGE_WIDTH) | (positions > 1 - _EDGE_WIDTH),
            time_gradient,
            counts,
        )

    def _combine_clocks(
        self,
        counts: np.ndarray,
        is_used: np.ndarray,
        groups: np.ndarray,
        changed_fractions: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior, and the variance of a position's error that its group shares.

        A changed composition can bias the splits between types, but not those within them. Each
        group's bias is estimated from the difference of the two, with a spike-and-slab prior.
        """
        state_mask = is_used[:, self.state_types]
        between = self.between_type_model.compute_log_likelihood(counts, state_mask)
        if self.within_type_model is None:
            return normalize_log_likelihood(between), np.zeros(len(groups))
        within = self.within_type_model.compute_log_likelihood(counts, state_mask)
        positions, variances = compute_moments(normalize_log_likelihood(between))
        # The likelihood within types is linearized at the other's position, since it may be flat.
        window = -((GRID - positions[:, None]) ** 2) / (2 * _LINEARIZATION_STD**2)
        (centers, widths), (means, spreads) = (
            compute_moments(normalize_log_likelihood(values))
            for values in (window, window + within)
        )
        precisions = np.maximum(1 / spreads - 1 / widths, _MIN_PRECISION)
        weights = 1 / (variances + 1 / precisions)
        differences = (positions - centers) - (means - centers) / (spreads * precisions)
        totals = np.bincount(groups, weights) + _MIN_PRECISION
        difference = np.bincount(groups, weights * differences) / totals
        noise = self.calibration[0] / totals
        is_intact = changed_fractions == 0
        # Groups without changed types show how the clocks differ in this experiment's wild type.
        prior_variance = _CLOCK_MISMATCH_STD**2 + _SHARED_VARIANCE_FRACTION / np.median(weights)
        mismatch_variance = 1 / ((is_intact / noise).sum() + 1 / prior_variance)
        difference -= mismatch_variance * (is_intact * difference / noise).sum()
        noise += mismatch_variance
        bias_variance = (_BIAS_STD + _BIAS_PER_CHANGED_FRACTION * changed_fractions) ** 2
        shrinkage = bias_variance / (bias_variance + noise)
        log_odds = np.where(is_intact, _UNCHANGED_BIAS_LOG_ODDS, _CHANGED_BIAS_LOG_ODDS)
        log_odds += (np.log1p(-shrinkage) + shrinkage * difference**2 / noise) / 2
        probability = expit(log_odds)
        bias = (probability * shrinkage * difference)[groups]
        shifted = np.array(
            [np.interp(GRID + shift, GRID, row) for shift, row in zip(bias, between, strict=True)]
        )
        # The error of the bias that is due to the samples' noise within types.
        influence = 1 / (1 + variances * precisions)
        group_variances = (probability * shrinkage * noise)[groups] * influence**2
        return normalize_log_likelihood(within + shifted), group_variances

    def _find_changed_types(
        self, observed: np.ndarray, posterior: np.ndarray, type_mask: np.ndarray, groups: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Mark the changed samples × types, and return each group's fraction of changed cells."""
        expected = posterior @ self.type_proportions * type_mask + 1e-9
        expected *= _compute_median_ratio(observed, expected)[:, None]
        dispersion = self.type_dispersion
        deviance = compute_deviance(observed, expected, dispersion + _SAMPLE_MODEL_DISPERSION)
        indicator = build_indicator(groups, groups.max() + 1)
        totals = indicator @ expected
        dispersion = dispersion * divide_safely(indicator @ expected**2, totals**2)
        totals *= _compute_median_ratio(indicator @ observed, totals + 1e-9)[:, None]
        pooled = compute_deviance(
            indicator @ observed, totals, dispersion + _GROUP_MODEL_DISPERSION
        )
        is_changed = (deviance > _MAX_SAMPLE_DEVIANCE) | (pooled > _MAX_GROUP_DEVIANCE)[groups]
        excluded_fraction = (normalize_sum(observed) * is_changed).sum(axis=1, keepdims=True)
        is_changed &= ~((excluded_fraction > _MAX_EXCLUDED_FRACTION) & (observed > expected))
        changes = np.abs(indicator @ observed - totals) * (pooled > _MIN_CHANGED_DEVIANCE)
        # The loss of a tissue that predates the reference implies no gain elsewhere.
        is_derived = normalize_sum(totals) > 2 * self.type_proportions[np.searchsorted(GRID, 0)]
        changes *= is_derived | (indicator @ observed > totals)
        return is_changed, divide_safely(changes.sum(axis=1), totals.sum(axis=1))


def _select_splits(model: CompositionModel, is_selected: np.ndarray) -> CompositionModel:
    tree = StateTree(model.tree.left_mask[:, is_selected], model.tree.parent_mask[:, is_selected])
    return replace(model, tree=tree, overdispersion=model.overdispersion[is_selected])


def _build_grid_times(times: np.ndarray) -> np.ndarray:
    """Map the grid to times, with more resolution where the reference's times are dense."""
    levels = np.linspace(0, 1, 5)
    knots = np.quantile(np.unique(times), levels)
    positions = (levels + (knots - knots[0]) / np.ptp(knots)) / 2
    grid_times = np.interp(GRID, positions, knots)
    for end, inner, is_beyond in (0, 1, GRID < 0), (-1, -2, GRID > 1):
        slope = (knots[end] - knots[inner]) / (positions[end] - positions[inner])
        grid_times[is_beyond] += slope * (GRID[is_beyond] - positions[end])
    return grid_times


def _compute_median_ratio(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return each row's weighted median of observed / expected; lost types have no weight."""
    ratios = observed / expected
    order = ratios.argsort(axis=1)
    scaled = normalize_sum(expected) * observed.sum(axis=1, keepdims=True)
    weights = normalize_sum(np.sqrt(observed * np.minimum(observed, scaled)))
    cumulative = np.take_along_axis(weights, order, 1).cumsum(axis=1)
    medians = np.take_along_axis(order, (cumulative >= 0.5).argmax(axis=1)[:, None], 1)
    return np.maximum(np.take_along_axis(ratios, medians, 1)[:, 0], 1e-6)


def _assign_folds(times: np.ndarray, batches: np.ndarray | None) -> Folds:
    """Hold out whole batches if there are enough, otherwise embryos; none in a small reference."""
    if len(times) < _MIN_CALIBRATION_SIZE:
        return Folds.from_labels(np.full(len(times), -1))
    has_many_batches = batches is not None and len(np.unique(batches)) >= _FOLD_COUNT
    units = batches if has_many_batches else None
    return Folds.from_labels(stratify_by_time(times, _FOLD_COUNT, units))
