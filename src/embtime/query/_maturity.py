"""The maturity of the cells within each type, which a late block of its inflow increases."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from embtime._numerics.statistics import divide_safely
from embtime.query._design import Contrast
from embtime.query._glm import fit_means
from embtime.query._time_estimator import TimeEstimates, TimeEstimator

# The constants are empirical, from the tuning scenarios.
#: Standard deviations within a type: the least variation of its mean between replicates, and the
#: systematic error of a shift, with controls and against the atlas.
_REPLICATE_STD = 0.1
_CONTROL_ERROR, _ATLAS_ERROR = 0.05, 0.3
#: A fraction of the atlas's time range; regularizes the standard deviation within a type.
_MIN_TIME_STD = 0.02
#: The correlation between a cell's maturity and the time since it entered its type.
_RESIDENCE_CORRELATION = 0.75
#: Of the Student-t loss of a shift.
_DEGREES_OF_FREEDOM = 8


@dataclass(frozen=True)
class Maturity:
    """Samples × types sums of the cells' maturity, and their variances in wild type.

    A cell's maturity is the mean time of its state in the atlas, standardized among the wild-type
    cells of its type at its sample's time. It does not depend on the abundance of the type.
    """

    sums: np.ndarray
    variances: np.ndarray

    @classmethod
    def from_states(
        cls, estimator: TimeEstimator, estimates: TimeEstimates, state_labels: np.ndarray
    ) -> "Maturity":
        """Score the samples of `estimates`, for the types of states × types `state_labels`."""
        state_counts = estimates.state_counts
        times = (estimator.times - estimator.times.min()) / np.ptp(estimator.times)
        state_times = divide_safely(times @ estimator.counts, estimator.counts.sum(axis=0))
        proportions = estimates.posterior @ estimator.model.proportions
        means, squares = (
            divide_safely(proportions * values @ state_labels, proportions @ state_labels)
            for values in (state_times, state_times**2)
        )
        variances, cell_counts = np.maximum(squares - means**2, 0), state_counts @ state_labels
        scales = np.sqrt(variances + _MIN_TIME_STD**2)
        sums = (state_counts * state_times @ state_labels - cell_counts * means) / scales
        return cls(sums, cell_counts * variances / scales**2)

    def estimate_shift(self, contrast: Contrast, type_mask: np.ndarray) -> "MaturityShift":
        """Compare the condition with its control, in the types of `type_mask`."""
        sums, variances = (
            contrast.members @ values[:, type_mask] for values in (self.sums, self.variances)
        )
        # The offset keeps a type with one state, or without cells, finite and uninformative.
        information = variances + 1e-3
        effect = fit_means(
            sums / information, 1 / information + _REPLICATE_STD**2, contrast.regressors
        )
        error = _CONTROL_ERROR if contrast.has_controls else _ATLAS_ERROR
        return MaturityShift(effect.estimate, effect.variance + error**2)


@dataclass(frozen=True)
class MaturityShift:
    """Each type's mean maturity in a condition, less that in the control."""

    estimate: np.ndarray
    variance: np.ndarray

    def compute_deviance(self, predicted: np.ndarray) -> np.ndarray:
        """Return the deviance of each row of variants × types `predicted` shifts."""
        squares = (self.estimate - predicted) ** 2 / self.variance
        return (_DEGREES_OF_FREEDOM + 1) * np.log1p(squares / _DEGREES_OF_FREEDOM).sum(axis=1)


def predict_maturity_shift(baseline: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the variants × types shifts if only the latest arrivals of each type are lost.

    `baseline` and each variant of `predicted` are bins × types counts. The first variant is a
    complete block, which truncates the normal distribution of maturity.
    """
    lost = np.maximum(baseline - predicted, 0)
    late_fraction = divide_safely(lost[0], baseline).clip(1e-6, 1 - 1e-6)
    lost_maturity = np.exp(-(ndtri(late_fraction) ** 2) / 2) / np.sqrt(2 * np.pi) / late_fraction
    shifts = divide_safely((lost * lost_maturity).sum(axis=1), (baseline - lost).sum(axis=1))
    return _RESIDENCE_CORRELATION * shifts
