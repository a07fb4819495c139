"""Alternative flow models that the data cannot reject. They measure the model's uncertainty.

The constants are empirical: they give about 90% coverage on the tuning scenarios of
``tests/benchmarks/interval_coverage.py``.
"""

from copy import copy
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from scipy import sparse

from embtime._numerics.random import derive_rng
from embtime._numerics.statistics import divide_safely
from embtime.flow import FlowProblem, Penalty

_PERTURBATION_COUNT = 12
_CAPTURE_LOG_STD = 0.7  # of the factor on each node's mass, in one sample
_COST_LOG_STD = 0.4  # of the factor on each arc's cost
_MAX_SPREAD_FACTOR = 16.0  # on the entropic weight; factors are evenly spaced in log from 1
_CORRELATION_LENGTH = 0.45  # of the root mean square distance between metacells
_COST_RANK = 4  # source fields × target fields in a cost perturbation
_FOURIER_FEATURE_COUNT = 64  # frequencies that approximate a Gaussian process


@dataclass(frozen=True)
class Hypothesis:
    """An explanation of changes in proportions: a key of `flow.build_alternative_configs`."""

    name: str


@dataclass(frozen=True)
class Perturbation:
    """Random errors in masses and costs, smooth over the embedding, and more diffuse flows."""

    seed: int
    index: int

    @property
    def name(self) -> str:
        """The name for messages."""
        return f"perturbation {self.index}"

    def transform_problem(
        self, problem: FlowProblem, centroids: np.ndarray, sample_count: float
    ) -> FlowProblem:
        """Return `problem` with perturbed costs, and with a capture bias per metacell and group.

        The bias is the mean of that in the `sample_count` independent samples of a group.
        """
        rng = derive_rng(self.seed, "perturbation", self.index)
        fields = draw_smooth_fields(centroids, 2 * _COST_RANK + problem.n_steps + 1, rng)
        source, target, capture = np.split(fields, [_COST_RANK, 2 * _COST_RANK], axis=1)
        source = source * _COST_LOG_STD / np.sqrt(_COST_RANK)
        costs = tuple(_scale_costs(cost, source, target) for cost in problem.costs)
        spread = problem.spread * _MAX_SPREAD_FACTOR ** (self.index / (_PERTURBATION_COUNT - 1))
        problem = replace(problem, cost=costs, spread=spread)
        return _apply_capture_bias(
            problem, np.exp(_CAPTURE_LOG_STD / np.sqrt(sample_count) * capture)
        )


Alternative: TypeAlias = Hypothesis | Perturbation


def plan_alternatives(seed: int) -> list[Alternative]:
    """Return both hypotheses, and the random perturbations."""
    perturbations = [Perturbation(seed, index) for index in range(_PERTURBATION_COUNT)]
    return [Hypothesis("growth"), Hypothesis("differentiation"), *perturbations]


def draw_smooth_fields(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return points × `count` draws of a Gaussian process with unit variance.

    The kernel is squared exponential, approximated by random Fourier features in linear time.
    """
    points = np.asarray(points, float)
    length = _CORRELATION_LENGTH * np.sqrt(2 * points.var(axis=0).sum())
    frequencies = rng.standard_normal((points.shape[1], _FOURIER_FEATURE_COUNT))
    phases = divide_safely(points @ frequencies, length)
    features = np.hstack([np.cos(phases), np.sin(phases)]) / np.sqrt(_FOURIER_FEATURE_COUNT)
    return features @ rng.standard_normal((features.shape[1], count))


def _scale_costs(
    cost: sparse.csr_array, source: np.ndarray, target: np.ndarray
) -> sparse.csr_array:
    """Multiply the cost of each arc (i, j) by exp(source[i] · target[j])."""
    sizes, scaled = np.diff(cost.indptr), copy(cost)
    exponents = np.einsum("ik,ik->i", source.repeat(sizes, 0), target.take(cost.indices, 0))
    scaled.data = cost.data * np.exp(exponents)
    return scaled


def _apply_capture_bias(problem: FlowProblem, factors: np.ndarray) -> FlowProblem:
    """Multiply the masses by `factors`, with each group's total and the observed masses fixed."""
    totals = (factors * problem.mass).sum(axis=0)
    factors = factors * divide_safely(problem.mass.sum(axis=0), totals, 1.0)
    penalty = problem.penalty
    if isinstance(penalty, Penalty):  # a user's penalty takes the place of the masses
        penalty = Penalty(penalty.widths * factors[..., None], penalty.slopes)
    scale = (1.0 if problem.scale is None else problem.scale) / factors
    return replace(problem, mass=problem.mass * factors, scale=scale, penalty=penalty)
