"""The calibration of the clock from sizes and stages."""

import numpy as np
import pandas as pd
import pytest

from embtime.ordering._clock import calibrate_clock


def compute_error_ratio(stage_borders):
    """Return the clock's mean error with stages, relative to that with sizes alone."""
    rng, times, errors = np.random.default_rng(0), np.linspace(0, 1, 60), []
    for _ in range(20):
        stages = np.digitize(rng.normal(times, 0.04), stage_borders)
        embryos = pd.DataFrame(
            {
                "size": 2 ** (10 + 3 * rng.normal(times, 0.1)),
                "stage": pd.Categorical(stages, ordered=True),
            }
        )
        for rejected_covariates in (), ("stage",):
            estimates = calibrate_clock(times, embryos, rejected_covariates).compute_times(times)
            errors.append(np.abs((estimates - estimates[0]) / np.ptp(estimates) - times).mean())
    return np.mean(errors[::2]) / np.mean(errors[1::2])


@pytest.mark.parametrize(
    ("stage_borders", "max_ratio"),
    [(np.linspace(0.1, 0.9, 8), 0.8), ([0.05, 0.1, 0.15, 0.2, 0.3, 0.9], 1.25)],
    ids=["equal durations", "unequal durations"],
)
def test_stages_refine_the_size_clock_in_proportion_to_their_agreement(stage_borders, max_ratio):
    assert compute_error_ratio(stage_borders) < max_ratio
