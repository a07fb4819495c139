"""The model of cell counts that the tests of composition and of transitions share."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from embtime._numerics.clusters import compact_labels
from embtime._numerics.statistics import build_indicator, divide_safely, normalize_sum
from embtime._time_model.composition import estimate_overdispersion
from embtime.query._design import Contrast, Design, Flags
from embtime.query._glm import (
    MIN_POOLED_FEATURE_COUNT,
    CountFit,
    Effect,
    estimate_size_factors,
    fit_counts,
)
from embtime.query._maturity import Maturity
from embtime.query._time_estimator import TimeEstimates, TimeEstimator

# The constants are empirical, from the tuning scenarios and the ZSCAPE controls.
#: The dispersion between replicates where too few are available to estimate it.
_DEFAULT_DISPERSION = 0.03
_MIN_DISPERSION = 0.01
#: The fraction of the dispersion between embryos that is assumed within a chimera.
_WITHIN_EMBRYO_FRACTION = 0.3
#: With this many chimeras, their excess dispersion is estimable, and that assumption is scaled.
_MIN_PAIR_COUNT, _ESTIMABLE_FLOOR_FACTOR = 5, 1 / 3
#: Residual degrees of freedom; with fewer among the controls, all conditions are used.
_MIN_CONTROL_DF = 20
#: The relative error of the correction for age.
_MATCHING_ERROR = 0.15
#: Natural log; the error between the atlas's assignment of its own cells and that of a query.
_LABEL_ERROR = 0.2
#: The prior density, per natural log, of the fold of a changed type, relative to no change.
_CHANGED_DENSITY = 0.05
#: Natural log; the variation of the folds of unchanged types, and of their common level.
_UNCHANGED_STD = 0.05
#: The prior log odds of the level at which total cell numbers are conserved, as in a fate switch.
_CONSERVED_TOTAL_LOG_ODDS = 2.0
#: The posterior odds of no change above which a type is used for normalization.
_MIN_UNCHANGED_ODDS = 3.0
_LEVEL_GRID = np.linspace(-3, 3, 241)
_NORMALIZATION_ROUNDS = 2


@dataclass(frozen=True)
class CellCounts:
    """Observed samples × types counts, and the wild type's proportions at each sample's age."""

    type_names: pd.Index
    observed: np.ndarray
    proportions: np.ndarray
    #: The least dispersion of each type between replicates.
    dispersion: np.ndarray
    is_usable: np.ndarray
    flags: Flags = field(default_factory=dict)
    #: `proportions` from curves that each omit a fold of the reference.
    jackknife_proportions: list[np.ndarray] = field(default_factory=list)
    #: Each sample's estimated time, if ages are matched.
    times: np.ndarray | None = None
    #: Set together with `times`.
    maturity: Maturity | None = None

    def match_ages(
        self, estimator: TimeEstimator, estimates: TimeEstimates, state_labels: np.ndarray
    ) -> "CellCounts":
        """Set the proportions from `estimator`, whose states have states × types `state_labels`.

        A type that the reference lacks is constant in time.
        """
        constant = ~state_labels.any(axis=0) / len(self.type_names)
        proportions, *jackknife = (
            normalize_sum(estimates.posterior @ (model.proportions @ state_labels) + constant)
            for model in (estimator.model, *estimator.fold_models)
        )
        return replace(
            self,
            proportions=proportions,
            jackknife_proportions=jackknife,
            times=estimates.times,
            maturity=Maturity.from_states(estimator, estimates, state_labels),
        )

    @classmethod
    def from_counts(
        cls, type_names: pd.Index, observed: np.ndarray, min_cells: int
    ) -> "CellCounts":
        """Assume equal proportions at all ages, and the default dispersion."""
        proportions = np.full(observed.shape, 1 / len(type_names))
        dispersion = np.full(len(type_names), _DEFAULT_DISPERSION)
        return cls(type_names, observed, proportions, dispersion, observed.sum(axis=1) >= min_cells)

    def estimate_dispersion(self, design: Design) -> "CellCounts":
        """Estimate the dispersion between replicates of one condition, batch and age."""
        if len(np.unique(design.embryos)) < len(design.embryos):
            return self  # variation between chimeras says little about variation within them
        codes = design.strata * len(design.condition_names) + design.conditions
        for is_selected in (self.is_usable & design.is_control, self.is_usable):
            groups = compact_labels(codes[is_selected])
            if len(groups) - len(np.unique(groups)) >= _MIN_CONTROL_DF:
                break
        sizes = np.bincount(groups)[groups, None]
        if not (sizes > 1).any():
            return self
        observed, mean = self.observed[is_selected], self.proportions[is_selected]
        indicator, dispersion = build_indicator(groups, groups.max() + 1), self.dispersion
        mean = mean * observed.sum(axis=1, keepdims=True)
        correction = np.sqrt(divide_safely(sizes, sizes - 1))
        for _ in range(4):
            mean = mean * divide_safely(indicator @ observed, indicator @ mean)[groups]
            mean *= estimate_size_factors(observed, mean, dispersion)[:, None]
            residuals = (observed - mean) * correction
            dispersion = estimate_overdispersion(residuals, mean * (sizes > 1), dispersion)
        return replace(self, dispersion=np.maximum(dispersion, _MIN_DISPERSION))

    def fit_contrast(self, contrast: Contrast, is_eligible: np.ndarray) -> tuple[CountFit, Effect]:
        """Estimate each type's fold, relative to the unchanged types among `is_eligible`."""
        observed = contrast.members @ self.observed
        expected = contrast.members @ (self.proportions * self.observed.sum(axis=1, keepdims=True))
        if contrast.has_controls:
            expected = expected * (observed.sum(axis=0) + 0.5) / expected.sum(axis=0)
        totals = observed[:, is_eligible].sum(axis=1) + 0.5
        expected = expected * (totals / expected[:, is_eligible].sum(axis=1))[:, None]
        systematic_variance = self.estimate_systematic_variance(contrast)
        floor = self.dispersion
        if contrast.is_paired:
            floor = np.maximum(
                _WITHIN_EMBRYO_FRACTION * floor, np.minimum(floor, _DEFAULT_DISPERSION)
            )
            pair_count = len(contrast.treated_samples)
            if pair_count >= _MIN_PAIR_COUNT and len(floor) >= MIN_POOLED_FEATURE_COUNT:
                floor = _ESTIMABLE_FLOOR_FACTOR * floor
        fit = fit_counts(observed, expected, floor, contrast.regressors)
        for _ in range(_NORMALIZATION_ROUNDS):
            variance = fit.wald_variance + systematic_variance
            is_reference = _find_unchanged(fit.coefficients[-1], variance, is_eligible)
            mean = fit.control_mean[:, is_reference]
            dispersion = fit.dispersion[:, is_reference]
            factors = estimate_size_factors(observed[:, is_reference], mean, dispersion)
            minimum = 0.5 / np.maximum(mean.sum(axis=1), 0.5)  # half a cell
            expected = expected * np.maximum(factors, minimum)[:, None]
            fit = fit_counts(observed, expected, floor, contrast.regressors)
        return fit, fit.test_effect().add_variance(systematic_variance)

    def estimate_systematic_variance(self, contrast: Contrast) -> np.ndarray:
        """Return the variance of each log fold that is due to errors of the wild type's curves."""
        if contrast.has_controls:
            variance = (_MATCHING_ERROR * contrast.compute_log_ratio(self.proportions)) ** 2
        else:
            variance = np.full(len(self.type_names), _LABEL_ERROR**2)
        if self.jackknife_proportions:
            ratios = [contrast.compute_log_ratio(values) for values in self.jackknife_proportions]
            return variance + (len(ratios) - 1) * np.var(ratios, axis=0)
        return variance if contrast.has_controls else variance + self.dispersion

    def compute_totals(self, contrast: Contrast) -> tuple[np.ndarray, np.ndarray]:
        """Return each type's cells in the condition, and in the control or the matched atlas."""
        treated = self.observed[contrast.treated_samples]
        if contrast.has_controls:
            return treated.sum(axis=0), self.observed[contrast.control_samples].sum(axis=0)
        return treated.sum(axis=0), treated.sum(axis=1) @ self.proportions[contrast.treated_samples]

    def test_types(
        self, contrast: Contrast, labels: dict[str, float], is_never_made: np.ndarray
    ) -> pd.DataFrame:
        """Return the contrast's rows of the table of `compare_composition`."""
        fit, effect = self.fit_contrast(contrast, ~is_never_made)
        bound_variances = fit.compute_bound_variances() + self.estimate_systematic_variance(
            contrast
        )
        rows = contrast.build_rows(
            {"cell_type": self.type_names, **labels},
            "log2_fold",
            replace(effect, bound_variances=bound_variances),
            contrast.merge_flags(self.flags) | {"never made": is_never_made},
            is_untested=is_never_made,
        )
        treated, control = self.compute_totals(contrast)
        rows["share"], rows["control_share"] = normalize_sum(treated), normalize_sum(control)
        return rows[treated + control >= 1]


def _find_unchanged(
    folds: np.ndarray, variances: np.ndarray, is_eligible: np.ndarray
) -> np.ndarray:
    """Mark the types at the most probable common log fold, under a spike-and-slab prior."""
    variances = variances + _UNCHANGED_STD**2
    densities = np.exp(-((folds - _LEVEL_GRID[:, None]) ** 2) / (2 * variances))
    odds = densities * is_eligible / np.sqrt(2 * np.pi * variances) / _CHANGED_DENSITY
    prior = _CONSERVED_TOTAL_LOG_ODDS * np.exp(-(_LEVEL_GRID**2) / (2 * (2 * _UNCHANGED_STD) ** 2))
    best = odds[(np.log1p(odds).sum(axis=1) + prior).argmax()]
    return is_eligible & (best >= min(best.max(), _MIN_UNCHANGED_ODDS))
