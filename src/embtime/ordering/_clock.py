"""The clock, which maps positions to times, and the embryo table that results from it."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from embtime._atlas.overrides import Overrides
from embtime._data.messages import warn
from embtime._time_model.grid import GRID, build_gaussian_posteriors
from embtime.errors import InputError
from embtime.ordering._covariates import Covariate, measure_agreement, read_covariates
from embtime.ordering._groups import group_by_borders, group_embryos
from embtime.ordering._initialization import compute_ranks
from embtime.ordering._refinement import fit_robust_curve

_MIN_VALUE_COUNT = 3
# Empirical, from simulations.
#: Relative to the mean slope, so that time increases strictly with position.
_MIN_RELATIVE_SLOPE = 0.1
#: The curve must explain this fraction of the variance of log size, with the residuals
#: winsorized at this quantile. Sizes in two similar units fail this test.
_MIN_SIZE_EXPLAINED, _WINSORIZED_QUANTILE = 0.6, 0.9
#: The distinct stages, and the fraction of embryos with a stage, that refine a clock of sizes.
_MIN_STAGE_COUNT, _MIN_STAGED_FRACTION = 5, 0.7
#: The degrees of freedom of a covariate's curve, beyond those of a line.
_CURVATURE_DF = 2

_LEADING_COLUMNS = ["rank", "time", "low", "high", "time_group", "n_cells", "rank_low", "rank_high"]
_POSITION_COLUMNS = {"time": "position", "low": "position_low", "high": "position_high"}


@dataclass(frozen=True)
class Clock:
    """An increasing map from position to time."""

    #: The time at each grid point.
    grid_times: np.ndarray
    #: ``"size"``, ``"harvest"``, ``"size and harvest"`` or ``"order"``.
    source: str

    def compute_times(self, position: np.ndarray) -> np.ndarray:
        """Interpolate within the grid, and extrapolate at the mean slope."""
        slope = np.ptp(self.grid_times) / np.ptp(GRID)
        excess = position - np.clip(position, GRID[0], GRID[-1])
        return np.interp(position, GRID, self.grid_times) + slope * excess


@dataclass(frozen=True)
class TimedEmbryos:
    """An embryo table sorted by rank, and the meaning of its times."""

    table: pd.DataFrame
    clock_source: str
    #: The times have a unit, rather than running from 0 to 1.
    is_absolute: bool


def calibrate_clock(
    position: np.ndarray, embryos: pd.DataFrame, rejected_covariates: Collection[str]
) -> Clock:
    """Follow log size, which is linear in time, or else harvest time; harvest sets the scale."""
    covariates = read_covariates(embryos)
    curves = {
        name: curve
        for name, covariate in covariates.items()
        if name != "stage"
        and name not in rejected_covariates
        and (curve := _fit_increasing_curve(name, covariate, position)) is not None
    }
    if not curves:
        return Clock(GRID, "order")
    if "size" in curves and "stage" in covariates and "stage" not in rejected_covariates:
        curves["size"] = _pool_with_stage(
            curves["size"], covariates["size"].values, covariates["stage"].values, position
        )
    curve = next(iter(curves.values()))
    if len(curves) == 2:
        sizes, times = (np.interp(position, GRID, curves[name]) for name in ("size", "harvest"))
        curve = times.mean() + (curve - sizes.mean()) * times.std() / sizes.std()
    return Clock(curve, " and ".join(curves))


def _fit_increasing_curve(
    name: str, covariate: Covariate, position: np.ndarray
) -> np.ndarray | None:
    """Return a covariate's curve on the grid, or warn and return ``None`` if it is no clock."""
    from scipy.optimize import isotonic_regression

    is_valid = ~np.isnan(covariate.values)
    values = covariate.values[is_valid]
    agreement = measure_agreement(name, covariate, compute_ranks(position), None)
    if len(values) < _MIN_VALUE_COUNT or np.ptp(values) == 0:
        problem = f"needs at least {_MIN_VALUE_COUNT} values that are not all equal"
    elif covariate.has_mixed_units:
        problem = "seems to be in mixed units"
    elif agreement.problem is not None or agreement.correlation <= 0:
        problem = "does not increase along the order of the embryos"
    else:
        time_weights = build_gaussian_posteriors(position[is_valid], 0)
        curve = isotonic_regression(fit_robust_curve(values, time_weights)[0]).x
        fitted = np.interp(position[is_valid], GRID, curve)
        residuals = np.abs(values - fitted)
        noise = np.mean(np.minimum(residuals, np.quantile(residuals, _WINSORIZED_QUANTILE)) ** 2)
        min_explained = _MIN_SIZE_EXPLAINED if name == "size" else 1e-6
        if fitted.var() > min_explained * (fitted.var() + noise):
            return _enforce_min_slope(curve, position)
        problem = "varies too much between embryos of similar age"
    warn(f"`{name}` {problem}, so it does not set the clock.")
    return None


def _enforce_min_slope(curve: np.ndarray, position: np.ndarray) -> np.ndarray:
    slopes = np.diff(curve)
    increasing = np.append(0, np.maximum(slopes, _MIN_RELATIVE_SLOPE * slopes.mean()).cumsum())
    return increasing + np.interp(position, GRID, curve - increasing).mean()


def _pool_with_stage(
    size_curve: np.ndarray, sizes: np.ndarray, stages: np.ndarray, position: np.ndarray
) -> np.ndarray:
    """Average the curve of log size with that of the stage index, by their precisions.

    Stages need not last equally long, so a difference of the curves beyond their noise counts as
    an error of the stage.
    """
    has_size, has_stage = ~np.isnan(sizes), ~np.isnan(stages)
    if has_stage.sum() < _MIN_STAGED_FRACTION * len(stages) or (
        len(np.unique(stages[has_stage])) < _MIN_STAGE_COUNT
    ):
        return size_curve
    time_weights = build_gaussian_posteriors(position, 0)
    size_variance = fit_robust_curve(sizes[has_size], time_weights[has_size])[1] ** 2
    stage_curve, stage_std = fit_robust_curve(stages[has_stage], time_weights[has_stage])
    fitted_sizes, fitted_stages = time_weights @ size_curve, time_weights @ stage_curve
    scale = fitted_sizes.std() / fitted_stages.std()
    difference = fitted_sizes.mean() + scale * (stage_curve - fitted_stages.mean()) - size_curve
    disagreement = np.sum((time_weights[has_size] @ difference) ** 2) / _CURVATURE_DF
    stage_variance = max(disagreement, size_variance + (scale * stage_std) ** 2)
    weight = size_variance / (size_variance + stage_variance)
    return _enforce_min_slope(size_curve + weight * difference, position)


def build_embryo_table(
    positions: pd.DataFrame,
    covariates: pd.DataFrame,
    overrides: Overrides,
    rejected_covariates: Collection[str] = (),
) -> TimedEmbryos:
    """Time, rank and group embryos that have a ``position`` or a user-supplied ``time``.

    `overrides` may set ``span``, ``n_groups`` and ``group_borders``. An embryo with no position
    comes last, with no rank or time, in group −1.
    """
    sort_column = "time" if "time" in positions else "position"
    other_columns = covariates.drop(columns=covariates.columns.intersection(positions.columns))
    table = positions.join(other_columns).sort_values(sort_column, kind="stable")
    timed = table[table[sort_column].notna()].copy()
    clock_source, is_absolute = "given", True
    if sort_column == "position":
        clock = calibrate_clock(timed["position"].to_numpy(), timed, rejected_covariates)
        clock_source, is_absolute = clock.source, "harvest" in clock.source
        for name, position_column in _POSITION_COLUMNS.items():
            timed[name] = clock.compute_times(timed.pop(position_column).to_numpy())

    if overrides.group_borders is not None:
        timed["time_group"] = group_by_borders(len(timed), overrides.group_borders)
    elif overrides.n_groups is not None or "time_group" not in timed:
        timed["time_group"] = group_embryos(
            timed["time"].to_numpy(float), timed["n_cells"].to_numpy(), overrides.n_groups
        )
    group_times = timed.groupby("time_group")["time"].median().to_numpy()
    if len(tied := np.flatnonzero(np.diff(group_times) <= 0)):
        raise InputError(
            f"The time groups {tied[0]} and {tied[0] + 1} lie at the same time. Merge them, or "
            "assign distinct times to their embryos."
        )
    span = np.array([0, 1]) if overrides.span is None and not is_absolute else overrides.span
    if span is not None:
        time_columns, scale = list(_POSITION_COLUMNS), np.ptp(span) / np.ptp(group_times)
        timed[time_columns] = span[0] + (timed[time_columns] - group_times[0]) * scale
    _add_ranks(timed)

    full_table = timed.reindex(table.index)
    unchanged = full_table.columns.intersection(table.columns)
    unchanged = unchanged.difference([*_POSITION_COLUMNS, "time_group"])
    full_table[unchanged] = table[unchanged]
    full_table["time_group"] = full_table["time_group"].fillna(-1).astype(int)
    columns = [*_LEADING_COLUMNS, *full_table.columns.difference(_LEADING_COLUMNS, sort=False)]
    return TimedEmbryos(
        full_table[columns], clock_source, is_absolute or overrides.span is not None
    )


def _add_ranks(timed: pd.DataFrame) -> None:
    """Add ``rank`` and its interval to a table that is sorted by time."""
    timed["rank"] = ranks = np.arange(1, len(timed) + 1)
    lowest = np.searchsorted(timed["time"], timed["low"]) + 1
    highest = np.searchsorted(timed["time"], timed["high"], side="right")
    timed["rank_low"] = np.where(timed["low"].isna(), np.nan, np.minimum(lowest, ranks))
    timed["rank_high"] = np.where(timed["high"].isna(), np.nan, np.maximum(highest, ranks))


def get_time_unit(overrides: Overrides, *, is_absolute: bool) -> str:
    """Return the unit that the atlas records."""
    return (overrides.time_unit or "unspecified") if is_absolute else "relative"
