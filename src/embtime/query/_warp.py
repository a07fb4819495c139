"""A joint count model of two courses, with a smooth map between their times. Arrays only.

Feature k of bin j is negative binomial, with the log mean ``size[j] + curve[k](u[j])``. In the
reference, ``u`` is the bin's time plus jitter. In the query it is ``warp(time) + jitter - lag[k]``,
and the feature also has a constant bias and a smooth discrepancy. The coefficients of one feature
are *local*; the warp, jitters, sizes and lags are *shared*. Each Gauss-Newton step eliminates the
local coefficients, so that the shared ones carry the uncertainty of the curves.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from scipy import sparse
from scipy.optimize import isotonic_regression
from scipy.special import xlogy

from embtime._numerics.statistics import divide_safely
from embtime.query._course_curves import POSITIONS, interpolate_rows
from embtime.query._course_pair import MIN_VARIANCE, CoursePair
from embtime.query._warp_path import INITIAL_BIAS_VARIANCE

# The constants are empirical, from the tuning scenarios of tests/benchmarks/alignment_accuracy.py.
#: The basis functions of a curve, of a discrepancy, and of the warp beside its line.
_CURVE_TERM_COUNT, _DISCREPANCY_TERM_COUNT, _WARP_TERM_COUNT = 14, 3, 10
#: In spans of the reference.
_LENGTH_SCALE = 0.9
#: The fraction of the pair's pseudocount that is added to all proportions, as a background.
_BACKGROUND = 0.05
#: Squared natural logs: the initial variances of a curve and a discrepancy; the least of a bias.
_INITIAL_CURVE_VARIANCE, _INITIAL_DISCREPANCY, _MIN_BIAS_VARIANCE = 16.0, 0.05**2, 0.05**2
#: Squared natural log; the least variance of a discrepancy.
_MIN_DISCREPANCY = 0.015**2
#: The prior variance of coefficients that are effectively free.
_FREE_VARIANCE = 100.0
#: Of the Student distributions of residuals, jitters, biases, discrepancies and amplitudes.
_STUDENT_DF = 4
#: The deviance of an entry, and the mean deviance of a bin, above which it loses weight.
_MAX_DEVIANCE, _MAX_BIN_DEVIANCE = 3.0, 1.4
#: In spans of the reference: the initial and the least standard deviation of a sample's jitter.
_INITIAL_JITTER, _MIN_JITTER = 0.03, 0.003
#: The standard deviation for a reference sample. If estimated, it would straighten the curves.
_REFERENCE_JITTER = 0.015
#: The weight of the log determinant in the objective. At 0, the warp stretches to flatten the
#: curves; at 1, it contracts toward the times where they are best known.
_DETERMINANT_WEIGHT = 0.5
#: Candidate standard deviations of the change of the warp's slope over the query.
_ROUGHNESSES = np.geomspace(0.15, 5, 12)
#: Log marginal likelihood; the roughest prior within it is used, to keep the bias small.
_EVIDENCE_TOLERANCE = 0.5
#: In spans of the reference: bins that map farther outside it are not used.
_MAX_EXTRAPOLATION = 0.1
#: In spans of the reference: the largest change of a position in one step, and the largest lag.
_MAX_STEP, MAX_LAG = 0.08, 0.3
#: The largest working residual, in natural logs.
_MAX_RESIDUAL = 3.0
_CURVE_ITERATION_COUNT, _ITERATION_COUNT = 3, 10
#: The bootstrap replicates that are in memory at once.
_BLOCK_SIZE = 50
#: The query positions at which the warp is evaluated.
KNOTS = np.linspace(0, 1, 101)

#: The columns of the local coefficients, after the intercept.
_CURVE = slice(1, 1 + _CURVE_TERM_COUNT)
_BIAS = _CURVE.stop
_DISCREPANCY = slice(_BIAS + 1, _BIAS + 1 + _DISCREPANCY_TERM_COUNT)
#: The warp's coefficients lead the shared ones.
_WARP = slice(0, 2 + _WARP_TERM_COUNT)


def build_warp_basis(positions: np.ndarray) -> np.ndarray:
    """Return a line, and the sines whose standard normal weights give white second derivatives."""
    frequencies = np.pi * np.arange(1, _WARP_TERM_COUNT + 1)
    sines = np.sqrt(2) * np.sin(np.outer(positions, frequencies)) / frequencies**2
    return np.column_stack([np.ones(len(positions)), positions, sines])


@cache
def _build_curve_basis() -> np.ndarray:
    """Return the grid × terms square root of a Matérn 5/2 kernel, whose slopes are smooth."""
    distances = np.sqrt(5) * np.abs(POSITIONS - POSITIONS[:, None]) / _LENGTH_SCALE
    values, vectors = np.linalg.eigh((1 + distances + distances**2 / 3) * np.exp(-distances))
    return np.asarray(vectors[:, -_CURVE_TERM_COUNT:] * np.sqrt(values[-_CURVE_TERM_COUNT:]))


def _compute_warp_variances(roughness: float) -> np.ndarray:
    return np.array([_FREE_VARIANCE] * 2 + [roughness**2] * _WARP_TERM_COUNT)


@dataclass(frozen=True)
class LocalModel:
    """Each feature's linear model of its working responses; arrays start with features × bins."""

    design: np.ndarray
    weights: np.ndarray
    #: Features × terms.
    prior_variances: np.ndarray
    responses: np.ndarray
    #: The derivatives of the log means by the positions.
    slopes: np.ndarray
    #: The derivatives of the curves' terms by the positions.
    derivatives: np.ndarray

    @cached_property
    def covariance_roots(self) -> np.ndarray:
        """Features × terms × terms: ``root @ root.T`` is the posterior covariance."""
        precisions = (self.design * self.weights[..., None]).swapaxes(1, 2) @ self.design
        terms = np.arange(precisions.shape[1])
        precisions[:, terms, terms] += 1 / self.prior_variances
        return np.linalg.inv(np.linalg.cholesky(precisions)).swapaxes(1, 2)

    @cached_property
    def factors(self) -> np.ndarray:
        """A feature's marginal precision is ``diag(weights) - factors @ factors.T``."""
        return np.asarray(self.weights[..., None] * (self.design @ self.covariance_roots))

    def solve(self, values: np.ndarray) -> np.ndarray:
        """Multiply features × bins × columns by each feature's marginal precision."""
        projected = self.factors @ (self.factors.swapaxes(1, 2) @ values)
        return np.asarray(self.weights[..., None] * values - projected)

    def fit_coefficients(self, responses: np.ndarray) -> np.ndarray:
        """Return the features × terms posterior means."""
        scores = self.factors.swapaxes(1, 2) @ responses[..., None]
        return np.asarray((self.covariance_roots @ scores)[..., 0])

    @property
    def determinant_gradients(self) -> np.ndarray:
        """The derivatives, by the positions, of half the log determinant of the precision."""
        return np.einsum(
            "kjm,kjm->kj", self.derivatives @ self.covariance_roots[:, _CURVE], self.factors
        )

    @cached_property
    def information(self) -> np.ndarray:
        """Of the bins' positions, followed by their sizes."""
        weights, slopes = self.weights, self.slopes
        cross = np.diag((weights * slopes).sum(axis=0))
        diagonals = np.diag((weights * slopes**2).sum(axis=0)), np.diag(weights.sum(axis=0))
        factors = self.factors.swapaxes(1, 2)
        stacked = np.concatenate([factors * slopes[:, None], factors], axis=2)
        stacked = stacked.reshape(-1, stacked.shape[2])
        return np.asarray(
            np.block([[diagonals[0], cross], [cross, diagonals[1]]]) - stacked.T @ stacked
        )


class Warp:
    """The joint model, fitted from the initial reference `positions` of the query's bins.

    The rows of `members` are sets of features. Those marked in `has_lag` have a free lag.
    """

    def __init__(
        self,
        pair: CoursePair,
        positions: np.ndarray,
        is_matched: np.ndarray,
        members: sparse.csr_array | None = None,
    ) -> None:
        self.pair, sides = pair, (pair.query, pair.reference)
        self.query_count, feature_count = pair.query.bin_proportions.shape
        self.depths = np.concatenate([side.bin_depths for side in sides])
        proportions = np.vstack([side.bin_proportions for side in sides]).T
        #: Features × bins, the query's first.
        self.counts = (proportions + _BACKGROUND * pair.pseudocount) * self.depths
        self.dispersions = np.vstack([side.bin_dispersions for side in sides]).T
        self.variance_ratios = np.concatenate([side.bin_variance_ratios for side in sides])
        bin_count = len(self.depths)
        self.is_query = np.arange(bin_count) < self.query_count
        self.is_used = np.concatenate([is_matched, np.ones(bin_count - len(is_matched), bool)])
        times = np.concatenate([side.bin_positions for side in sides])
        self.offsets = np.where(self.is_query, 0, times)
        orders = np.arange(_DISCREPANCY_TERM_COUNT + 1)
        #: Bins × terms: the bias, and the cosines of the discrepancy.
        self.query_terms = self.is_query[:, None] * np.cos(np.pi * np.outer(times, orders))
        self.query_terms[:, 1:] /= np.sqrt(orders[1:])
        self.basis = _build_curve_basis()

        #: Maps the warp's coefficients, the jitters and the sizes to the positions and sizes.
        self.shared_design = np.hstack(
            [np.zeros((2 * bin_count, _WARP.stop)), np.eye(2 * bin_count)]
        )
        self.shared_design[: self.query_count, _WARP] = build_warp_basis(pair.query.bin_positions)
        self.query_jitters = slice(_WARP.stop, _WARP.stop + self.query_count)
        self.shared = np.zeros(self.shared_design.shape[1])
        self.shared_variances = np.concatenate(
            [
                _compute_warp_variances(1.0),
                np.where(self.is_query, _INITIAL_JITTER, _REFERENCE_JITTER) ** 2
                * self.variance_ratios,
                np.ones(bin_count),
            ]
        )
        self._initialize_warp(positions, is_matched)

        #: Without sets to test, a feature that differs in shape is discounted instead.
        self.is_robust = members is None
        self.members = sparse.csr_array((0, feature_count)) if members is None else members
        self.lags = np.zeros(self.members.shape[0])
        self.has_lag = np.zeros(len(self.lags), bool)

        variances = [_INITIAL_CURVE_VARIANCE] * _CURVE_TERM_COUNT + [INITIAL_BIAS_VARIANCE]
        variances += [_INITIAL_DISCREPANCY] * _DISCREPANCY_TERM_COUNT
        self.local_variances = np.tile([_FREE_VARIANCE, *variances], (feature_count, 1))
        #: Squared natural log: the noise that the samples of one bin share.
        self.bin_variance = MIN_VARIANCE
        self._initialize_curves()
        for iteration in range(_ITERATION_COUNT):
            self.step()
            is_inside = np.abs(self.smooth_bin_positions - 0.5) <= 0.5 + _MAX_EXTRAPOLATION
            if iteration < _ITERATION_COUNT - 3 and is_inside.sum() >= 2:
                self.is_used[: self.query_count] = is_inside

    def _initialize_warp(self, positions: np.ndarray, is_matched: np.ndarray) -> None:
        design = self.shared_design[: self.query_count, _WARP][is_matched]
        penalty = np.diag(_INITIAL_JITTER**2 / self.shared_variances[_WARP])
        self.shared[_WARP] = np.linalg.solve(
            design.T @ design + penalty, positions[is_matched] @ design
        )

    def _initialize_curves(self) -> None:
        """Fit the local coefficients at the initial positions, starting from the log counts."""
        counts = self.counts + 0.5
        weights = self.is_used / (1 / counts + self.dispersions + _INITIAL_DISCREPANCY)
        responses = np.log(counts / self.depths)
        self.local = np.zeros_like(self.local_variances)
        model = replace(self.linearize(), weights=weights)
        self.local = model.fit_coefficients(responses)
        for _ in range(_CURVE_ITERATION_COUNT):
            model = self.linearize()
            self.local = model.fit_coefficients(model.responses)
            self._update_local_variances(model)

    @property
    def is_matched(self) -> np.ndarray:
        """The query's bins that are within the reference."""
        return self.is_used[: self.query_count]

    @property
    def bin_positions(self) -> np.ndarray:
        """The reference position of every bin, with its jitter."""
        return np.asarray(self.offsets + self.shared_design[: len(self.offsets)] @ self.shared)

    @property
    def smooth_bin_positions(self) -> np.ndarray:
        """The warp at the query's bins."""
        return np.interp(self.pair.query.bin_positions, KNOTS, self.positions)

    @property
    def positions(self) -> np.ndarray:
        """The non-decreasing reference position of each of `KNOTS`."""
        return np.asarray(isotonic_regression(build_warp_basis(KNOTS) @ self.shared[_WARP]).x)

    def _interpolate_basis(self, basis: np.ndarray) -> np.ndarray:
        """Return features × bins × terms, at each feature's lagged positions."""
        lags, indices = np.unique(self.lags @ self.members, return_inverse=True)
        return interpolate_rows(basis, self.bin_positions - np.outer(lags, self.is_query))[indices]

    def _build_design(self) -> np.ndarray:
        design = np.ones((*self.counts.shape, _DISCREPANCY.stop))
        design[..., _CURVE] = self._interpolate_basis(self.basis)
        design[..., _BIAS:] = self.query_terms
        return design

    def linearize(self) -> LocalModel:
        """Return the weighted least-squares approximation at the current coefficients."""
        design = self._build_design()
        fitted = (design @ self.local[..., None])[..., 0]
        means = self.depths * np.exp((fitted + self.shared[-len(self.depths) :]).clip(-30, 2))
        dispersions = self.dispersions + self.bin_variance
        #: Features × bins.
        self.deviances = self.is_used * _compute_deviances(self.counts, means, dispersions)
        self.noise_variances = 1 / means + dispersions
        bin_misfits = self.deviances.mean(axis=0)
        bin_misfits /= _MAX_BIN_DEVIANCE * max(float(np.median(bin_misfits[self.is_used])), 1.0)
        inflation = np.maximum((_STUDENT_DF + self.deviances) / (_STUDENT_DF + _MAX_DEVIANCE), 1)
        inflation *= np.maximum(bin_misfits, 1) ** 2
        derivatives = self._interpolate_basis(np.gradient(self.basis, POSITIONS, axis=0))
        return LocalModel(
            design,
            self.is_used / (self.noise_variances * inflation),
            self.local_variances.copy(),
            fitted + np.minimum(self.counts / means - 1, _MAX_RESIDUAL),
            (derivatives @ self.local[:, _CURVE, None])[..., 0],
            derivatives,
        )

    def compute_information(self, model: LocalModel, members: sparse.csr_array) -> np.ndarray:
        """Return the data's information on the shared coefficients, then these sets' lags."""
        derivatives = -model.slopes * self.is_query
        solved = model.solve(derivatives[..., None])[..., 0]
        cross = members @ np.hstack([solved * model.slopes, solved]) @ self.shared_design
        lags = (members.multiply((solved * derivatives).sum(axis=1)) @ members.T).toarray()
        shared = self.shared_design.T @ model.information @ self.shared_design
        return np.block([[shared, cross.T], [cross, lags]])

    def compute_scores(self, model: LocalModel, members: sparse.csr_array) -> np.ndarray:
        """Return the gradient of the log marginal likelihood by the same coefficients."""
        offsets = _DETERMINANT_WEIGHT * model.determinant_gradients[..., None]
        return self._compute_scores(model, members, model.responses[..., None], offsets)[:, 0]

    def _compute_scores(
        self,
        model: LocalModel,
        members: sparse.csr_array,
        responses: np.ndarray,
        offsets: np.ndarray | float = 0.0,
    ) -> np.ndarray:
        """Return a column of scores for each of the features × bins × columns `responses`."""
        solved = model.solve(responses)
        moved = model.slopes[..., None] * solved - offsets
        shared = self.shared_design.T @ np.vstack([moved.sum(axis=0), solved.sum(axis=0)])
        return np.vstack([shared, -(members @ moved[:, self.is_query].sum(axis=1))])

    def step(self) -> None:
        """Take a Gauss-Newton step in all coefficients, and update their prior variances."""
        model, members, count = self.linearize(), self.members[self.has_lag], len(self.shared)
        information = self.compute_information(model, members)
        current = np.concatenate([self.shared, self.lags[self.has_lag]])
        statistics = self.compute_scores(model, members)
        statistics += information @ current
        variances = np.concatenate([self.shared_variances, np.full(members.shape[0], MAX_LAG**2)])
        variances[_WARP] = _select_warp_variances(information, statistics, variances)
        covariance = np.linalg.inv(information + np.diag(1 / variances))
        steps = covariance @ statistics - current

        def compute_changes(steps: np.ndarray) -> list[np.ndarray]:
            moves, sizes = np.split(self.shared_design @ steps[:count], 2)
            return [moves - np.outer(steps[count:] @ members, self.is_query), sizes]

        largest = np.quantile(np.abs(compute_changes(steps)[0][:, self.is_used]), 0.95)
        steps *= _MAX_STEP / max(largest, _MAX_STEP)
        moves, sizes = compute_changes(steps)
        responses = model.responses - model.slopes * moves - sizes
        self.local = model.fit_coefficients(responses)
        self.shared += steps[:count]
        self.lags[self.has_lag] = (current + steps)[count:].clip(-MAX_LAG, MAX_LAG)
        self.shared_variances = variances[:count]
        self._update_jitter_variances(covariance.diagonal()[self.query_jitters])
        self._update_local_variances(model)
        self._update_bin_variance(model, responses)

    def _update_jitter_variances(self, posterior_variances: np.ndarray) -> None:
        """Estimate the query's jitter, with heavy tails for misdated samples."""
        ratios = self.variance_ratios[self.is_query]
        variances = self.shared_variances[self.query_jitters]
        squares = self.shared[self.query_jitters] ** 2 / ratios
        dfs = 1 - posterior_variances / variances
        variances[:] = ratios * _update_variances(squares, dfs, variances / ratios, _MIN_JITTER**2)

    def _update_local_variances(self, model: LocalModel) -> None:
        dfs = 1 - (model.covariance_roots**2).sum(axis=2) / model.prior_variances
        for terms, minimum, is_shared in [
            (_CURVE, MIN_VARIANCE, False),
            (slice(_BIAS, _BIAS + 1), _MIN_BIAS_VARIANCE, False),
            (_DISCREPANCY, _MIN_DISCREPANCY, not self.is_robust),
        ]:
            squares, current = (self.local[:, terms] ** 2).sum(1), model.prior_variances[:, terms]
            variances = _update_variances(squares, dfs[:, terms].sum(1), current[:, 0], minimum)
            self.local_variances[:, terms] = (
                np.median(variances) if is_shared else variances[:, None]
            )

    def _update_bin_variance(self, model: LocalModel, responses: np.ndarray) -> None:
        """Match the weighted squared residuals to their degrees of freedom."""
        weights = model.weights
        residuals = responses - (model.design @ self.local[..., None])[..., 0]
        dfs = weights - (model.factors**2).sum(axis=2)
        # Each bin's size takes one more, and its jitter about half.
        dfs *= max(1 - 1.5 / len(weights), 0.5)
        excess = (weights**2 * residuals**2 - dfs).sum() / (weights * dfs).sum()
        self.bin_variance = max(self.bin_variance + float(excess), MIN_VARIANCE)

    def draw_responses(self, model: LocalModel, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw features × bins × `count` errors, in which features covary as between embryos."""
        feature_count, bin_count, term_count = model.design.shape
        coefficients = rng.standard_normal((feature_count, term_count, count))
        correlated = self.pair.draw_feature_noise((bin_count + term_count - _BIAS) * count, rng)
        correlated = correlated.T.reshape(feature_count, -1, count)
        coefficients[:, _BIAS:] = correlated[:, bin_count:]
        coefficients *= np.sqrt(model.prior_variances)[..., None]
        scales = np.sqrt(divide_safely(1.0, model.weights))[..., None]
        return np.asarray(model.design @ coefficients + scales * correlated[:, :bin_count])

    def draw_scores(
        self, model: LocalModel, members: sparse.csr_array, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return coefficients × `count` replicates of the error of the penalized scores."""
        scores = np.hstack(
            [
                self._compute_scores(model, members, self.draw_responses(model, len(block), rng))
                for block in np.array_split(np.arange(count), -(-count // _BLOCK_SIZE))
            ]
        )
        # A draw from the prior adds the bias that smoothing causes.
        scales = self.shared_variances[:, None] ** -0.5
        scores[: len(scales)] += scales * rng.standard_normal((len(scales), count))
        return scores

    def draw_errors(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` bootstrap replicates of the warp's error at `KNOTS`."""
        model, members = self.linearize(), self.members[:0]
        precision = self.compute_information(model, members) + np.diag(1 / self.shared_variances)
        errors = np.linalg.solve(precision, self.draw_scores(model, members, count, rng))
        return np.asarray((build_warp_basis(KNOTS) @ errors[_WARP]).T)


def _compute_deviances(
    counts: np.ndarray, means: np.ndarray, dispersions: np.ndarray
) -> np.ndarray:
    """Return the negative binomial deviance of each entry."""
    ratios = np.log((1 + dispersions * counts) / (1 + dispersions * means))
    return np.asarray(2 * (xlogy(counts, counts / means) - (counts + 1 / dispersions) * ratios))


def _update_variances(
    squares: np.ndarray, dfs: np.ndarray, variances: np.ndarray, minimum: float
) -> np.ndarray:
    """Return each group's variance under a Student prior, by a fixed-point update.

    `squares` sums a group's squared coefficients, and `dfs` their effective degrees of freedom.
    """
    dfs = dfs.clip(1e-9)
    typical = max(float((squares / variances).sum() / (dfs / variances).sum()), minimum)
    return np.asarray((_STUDENT_DF * typical + squares) / (_STUDENT_DF + dfs))


def _select_warp_variances(
    information: np.ndarray, statistics: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """Select the warp's roughness by its marginal likelihood, given the other `variances`."""
    others = slice(_WARP.stop, None)
    precision = information[others, others] + np.diag(1 / variances[others])
    regression = np.linalg.solve(precision, information[others, _WARP]).T
    reduced = information[_WARP, _WARP] - regression @ information[others, _WARP]
    scores = statistics[_WARP] - regression @ statistics[others]
    candidates = np.array([_compute_warp_variances(roughness) for roughness in _ROUGHNESSES])
    precisions = reduced + np.eye(len(scores)) / candidates[:, None]
    evidence = np.linalg.inv(precisions) @ scores @ scores - np.linalg.slogdet(precisions)[1]
    evidence = (evidence - np.log(candidates).sum(axis=1)) / 2
    return np.asarray(candidates[evidence >= evidence.max() - _EVIDENCE_TOLERANCE][-1])
