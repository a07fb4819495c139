"""Whether two courses share their dynamics, or align no better than unrelated ones."""

import numpy as np

from embtime._numerics.statistics import normalize_rows, standardize_rows
from embtime.errors import NoTimeSignalError
from embtime.query._course_curves import interpolate_rows
from embtime.query._course_pair import BinnedCourse, CoursePair
from embtime.query._warp import Warp
from embtime.query._warp_path import fit_biases

# The constants are empirical, from the tuning scenarios of tests/benchmarks/alignment_accuracy.py.
_PERMUTATION_COUNT = 199
_MAX_PVALUE, _MAX_TIME_PVALUE = 0.01, 0.02
#: Fewer samples have too few distinct orders to reach that p-value.
_MIN_PERMUTED_SAMPLE_COUNT = 9
#: The least fraction of the query's change over the matched times that the reference explains.
_MIN_EXPLAINED_FRACTION = 0.3
#: The fraction of the sampling noise that does not count as change; below 1 for stability.
_NOISE_DISCOUNT = 0.8
#: Squared natural log; wide, so that a constant difference does not count as unexplained change.
_BIAS_VARIANCE = 4.0
#: The most dynamic features, on which the permutations are run.
_MAX_FEATURE_COUNT = 150
#: The reference positions that the linear warps assign to the query's first and last time.
_WINDOW_BOUNDS = np.array(
    [-2, -1.3, -0.8, -0.4, -0.2, *np.linspace(0, 1, 9), 1.2, 1.4, 1.8, 2.3, 3]
)


def check_alignment(warp: Warp, rng: np.random.Generator) -> tuple[float, float]:
    """Return the explained fraction of change and the p-value, or raise if either is poor."""
    pair = warp.pair
    for name, side in (("query", pair.query), ("reference", pair.reference)):
        _check_time_signal(side, name, rng)
    positions = warp.bin_positions[warp.is_query]
    _, residuals, weights = fit_biases(pair, positions, warp.is_matched, _BIAS_VARIANCE)
    values = pair.query.bin_values[warp.is_matched]
    changes = values - (weights * values).sum(axis=0) / weights.sum(axis=0)
    noise = _NOISE_DISCOUNT * min(weights.size - weights.shape[1], (weights * residuals**2).sum())
    total = (weights * changes**2).sum() - noise
    explained = float(1 - ((weights * residuals**2).sum() - noise) / total) if total > 0 else 0.0
    pvalue = _compute_pvalue(pair, rng)
    # A few features have too few distinct permutations to reach a small p-value.
    max_pvalue = max(_MAX_PVALUE, 2.0 ** (2 - values.shape[1]))
    if pvalue > max_pvalue:
        raise NoTimeSignalError(
            "`query` and `reference` share no course of change: permuted features align as well "
            f"(p = {pvalue:.2g}). Check the times and the names of the features, and that the "
            "courses overlap by more than one stage."
        )
    if explained < _MIN_EXPLAINED_FRACTION:
        raise NoTimeSignalError(
            f"The best warp onto `reference` explains {max(explained, 0):.0%} of the change in "
            f"`query`, and {_MIN_EXPLAINED_FRACTION:.0%} is required. The query may span too "
            "little time, or lie between two stages of the reference. Add stages, or time each "
            "sample with `time_embryos` or `time_bulk_samples`."
        )
    return explained, pvalue


def _check_time_signal(side: BinnedCourse, name: str, rng: np.random.Generator) -> None:
    """Raise if a cubic in permuted times explains as much of the course as one in its times."""
    positions = side.course.positions
    if len(positions) < _MIN_PERMUTED_SAMPLE_COUNT:
        return
    degree = min(len(np.unique(positions)) - 1, 3)
    basis = np.linalg.qr(np.vander(positions, degree + 1, increasing=True))[0][:, 1:]
    values = standardize_rows(side.values.T)
    scores = np.array(
        [((values @ rng.permutation(basis)) ** 2).sum() for _ in range(_PERMUTATION_COUNT)]
    )
    pvalue = (1 + (scores >= ((values @ basis) ** 2).sum()).sum()) / (1 + len(scores))
    if pvalue > _MAX_TIME_PVALUE:
        raise NoTimeSignalError(
            f"`{name}` changes as much with permuted times as with its own (p = {pvalue:.2g}). "
            "Check that each time belongs to its sample."
        )


def _compute_pvalue(pair: CoursePair, rng: np.random.Generator) -> float:
    """Compare the best linear warp with those after permuting and reflecting the features.

    Unlike a permutation of times, this null keeps both courses smooth.
    """
    evidence = np.minimum(pair.query.fit.evidence, pair.reference.fit.evidence)
    features = np.argsort(-evidence, kind="stable")[:_MAX_FEATURE_COUNT]
    count, curves = len(features), pair.reference.fit.means[:, features]
    scales = np.sqrt(pair.query.bin_variances[:, features].mean(axis=0))
    columns = rng.permuted(np.tile(np.arange(count), (_PERMUTATION_COUNT + 1, 1)), axis=1)
    signs = rng.choice([-1.0, 1.0], columns.shape)
    columns[0], signs[0] = np.arange(count), 1
    best = np.full(len(columns), -np.inf)
    for index, first in enumerate(_WINDOW_BOUNDS):
        for last in _WINDOW_BOUNDS[index + 1 :]:
            positions = first + (last - first) * pair.query.bin_positions
            rows = np.abs(positions - 0.5) <= 0.51
            if rows.sum() < max(2, len(rows) / 5):
                continue
            query = _standardize_changes(pair.query.bin_values[rows][:, features] / scales)
            reference = _standardize_changes(interpolate_rows(curves, positions[rows]) / scales)
            products = query.T @ reference
            scores = (signs * products[np.arange(count), columns]).sum(axis=1)
            best = np.maximum(best, scores / np.sqrt((products**2).sum() / count + 1e-12))
    return float((best >= best[0]).mean())


def _standardize_changes(values: np.ndarray) -> np.ndarray:
    """Center bins × features, and compress the amplitudes so that no feature dominates."""
    changes = values - values.mean(axis=0)
    changes = changes / np.sqrt(1 + changes.var(axis=0))
    return normalize_rows(changes.reshape(1, -1)).reshape(changes.shape)
