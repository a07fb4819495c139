"""Sparse entropic transport between the cells of two time groups, on arrays.

The dense plan is ``u[i] v[j] (z[A, B] + floor) exp(-|x[i] - y[j]|²)``, where cell i is in
node A and cell j in node B. Iterative proportional fitting sets z so that the blocks of its term
approach the flows, and u and v so that the marginals approach the cells' masses.

That plan is never formed. Each cell samples a fixed number of partners, and each sampled entry is
divided by its inclusion probability: an unbiased (Horvitz-Thompson) estimate of the dense kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from embtime._numerics.jit import compile_kernel
from embtime._numerics.parallel import run_tasks, split_range
from embtime._numerics.statistics import build_indicator, divide_safely

#: Expected partners that each cell samples, at most. Bounds the memory per cell.
SAMPLE_COUNT = 32
#: Squared distances to node centroids are scaled by this in the sampling distribution, which must
#: be wider than the kernel because a node's cells scatter around its centroid (empirical).
_PROPOSAL_SCALE = 0.25
#: Weight of the independent coupling, which lets a misassigned cell leave its node's flows.
_FLOOR = 0.005
#: At a strictness of 0, the exponent of the prior and of the unbalanced Sinkhorn updates. This and
#: the floor are empirical, on one amphioxus sample, the gonad and the dentate gyrus.
_MIN_EXPONENT = 0.5
_ITERATION_COUNT = 20
#: Exponents are clipped to this magnitude, so that scaling factors stay finite.
_MAX_COST = 150.0
#: The lower bound on a poorly connected cell's weight (empirical, on one amphioxus sample).
_MIN_PATH_WEIGHT = 0.01
_ENTRIES_PER_TASK = 2**19


@dataclass(frozen=True)
class Population:
    """The cells on one side of a step, partitioned into non-empty nodes."""

    #: Cells × dimensions, scaled so that a squared distance is a cost.
    coordinates: np.ndarray
    nodes: np.ndarray
    mass: np.ndarray

    @cached_property
    def node_sizes(self) -> np.ndarray:
        """The number of cells in each node."""
        return np.bincount(self.nodes)

    @cached_property
    def node_mass(self) -> np.ndarray:
        """The total mass of each node."""
        return np.bincount(self.nodes, self.mass)

    @cached_property
    def centroids(self) -> np.ndarray:
        """The mean coordinates of each node."""
        sums = build_indicator(self.nodes, len(self.node_sizes)) @ self.coordinates
        return (sums / self.node_sizes[:, None]).astype(np.float32)


def refine_flows(
    source: Population,
    target: Population,
    flows: np.ndarray,
    is_allowed: np.ndarray,
    strictness: float,
    rng: np.random.Generator,
) -> sparse.csr_array:
    """Return a source cells × target cells plan that refines the nodes × nodes `flows`.

    `flows` sums to one, like each side's mass. Pairs of nodes outside `is_allowed` get no entry.
    At a `strictness` of 1 the flows and the masses are constraints. At 0 the flows are only a
    prior, and the masses are enforced by a Kullback-Leibler penalty.
    """
    # A constraint on a block cancels its mean cost, so the sampling must not penalize it either.
    offsets = strictness * compute_squared_distances(source.centroids, target.centroids)
    enrichment = divide_safely(flows * is_allowed, np.outer(flows.sum(axis=1), flows.sum(axis=0)))
    exponent = _MIN_EXPONENT + strictness * (1 - _MIN_EXPONENT)
    enrichment **= exponent
    with np.errstate(divide="ignore"):
        node_logits = np.logaddexp(
            np.log(enrichment) + _PROPOSAL_SCALE * offsets, np.log(_FLOOR * is_allowed)
        )
    plan = sample_pairs(source, target, node_logits, rng)
    rows, columns = expand_row_indices(plan), plan.indices
    blocks = source.nodes[rows] * flows.shape[1] + target.nodes[columns]
    costs = _compute_pair_distances(source.coordinates, target.coordinates, rows, columns)
    weights = plan.data * source.mass[rows] * target.mass[columns]
    log_kernel = np.clip(offsets.ravel()[blocks] - costs, -_MAX_COST, _MAX_COST)
    flow_kernel = weights * enrichment.ravel()[blocks] * np.exp(log_kernel)
    floor_kernel = weights * _FLOOR * np.exp(-np.minimum(costs, _MAX_COST))
    plan.data = flow_kernel + floor_kernel
    sampled_blocks, blocks = np.unique(blocks, return_inverse=True)
    block_flows = flows.ravel()[sampled_blocks]
    source_scale, target_scale = np.ones(len(source.mass)), np.ones(len(target.mass))
    for _ in range(_ITERATION_COUNT):
        if strictness > 0:
            scaled = flow_kernel * source_scale[rows] * target_scale[columns]
            factors = divide_safely(block_flows, np.bincount(blocks, scaled)) ** strictness
            plan.data = flow_kernel * factors[blocks] + floor_kernel
        source_scale = divide_safely(source.mass, plan @ target_scale) ** exponent
        target_scale = divide_safely(target.mass, source_scale @ plan) ** exponent
    plan.data *= source_scale[rows] * target_scale[columns]
    return plan


def suppress_dead_ends(plans: Sequence[sparse.csr_array], exponents: Sequence[float]) -> None:
    """Downweight, in place, targets with few descendants and sources with few ancestors.

    An unbalanced plan gives an atypical cell little mass, but normalizing its row restores that
    mass. Over several steps, a lineage would drain through such cells into another. `exponents`
    is 0 for a balanced plan, which stays as it is. Every plan keeps its total.
    """
    target_weights = _compute_path_weights(plans, exponents)
    source_weights = _compute_path_weights([plan.T for plan in plans[::-1]], exponents[::-1])[::-1]
    for plan, rows, columns in zip(plans, source_weights, target_weights, strict=True):
        total = plan.data.sum()
        plan.data *= np.repeat(rows, np.diff(plan.indptr)) * columns[plan.indices]
        plan.data *= divide_safely(total, plan.data.sum())


def _compute_path_weights(
    plans: Sequence[sparse.csr_array], exponents: Sequence[float]
) -> list[np.ndarray]:
    """Return, for each plan's targets, their relative mass of final descendants, at most 1."""
    weights, descendants = [], np.ones(plans[-1].shape[1] if plans else 0)
    for plan, exponent in zip(plans[::-1], exponents[::-1], strict=True):
        weights.append(descendants**exponent)
        mass = plan @ descendants
        relative = divide_safely(mass * np.count_nonzero(mass), mass.sum()) ** exponent
        # An empty row is a lineage that was not sampled, which says nothing against the cell.
        descendants = np.where(mass > 0, relative.clip(_MIN_PATH_WEIGHT, 1), 1)
    return weights[::-1]


def sample_pairs(
    source: Population, target: Population, node_logits: np.ndarray, rng: np.random.Generator
) -> sparse.csr_array:
    """Sample pairs of cells from both sides, and return their inverse inclusion probabilities.

    A cell selects a node of the other side in proportion to that node's mass, the exponential of
    `node_logits`, and a Gaussian of its distance to the node's centroid.
    """
    forward_logits = (node_logits + np.log(target.node_mass)).astype(np.float32)
    backward_logits = (node_logits.T + np.log(source.node_mass)).astype(np.float32, order="C")
    forward_pairs, forward_offsets = _sample_partners(source, target, forward_logits, rng)
    backward_pairs, backward_offsets = _sample_partners(target, source, backward_logits, rng)
    pairs = forward_pairs + backward_pairs.T
    rows, columns = expand_row_indices(pairs), pairs.indices
    forward = _compute_inclusion_probability(
        source, target, forward_logits, forward_offsets, rows, columns
    )
    backward = _compute_inclusion_probability(
        target, source, backward_logits, backward_offsets, columns, rows
    )
    probability = forward + backward * (1 - forward)
    return sparse.csr_array((1 / probability, columns, pairs.indptr), pairs.shape)


def expand_row_indices(matrix: sparse.csr_array) -> np.ndarray:
    """Return the row of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))


def compute_squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the squared Euclidean distances between all rows of `first` and of `second`."""
    distances = first @ (-2 * second.T)
    distances += np.einsum("ij,ij->i", first, first)[:, None]
    distances += np.einsum("ij,ij->i", second, second)
    return distances


def _sample_partners(
    cells: Population, partners: Population, node_logits: np.ndarray, rng: np.random.Generator
) -> tuple[sparse.csr_array, np.ndarray]:
    """Sample each cell's partners. Also return the offsets that turn its logits into log counts."""
    cell_count = len(cells.nodes)
    partner_order = np.lexsort([rng.random(len(partners.nodes)), partners.nodes])
    node_bounds = np.append(0, np.cumsum(partners.node_sizes))
    uniforms, centroids = rng.random((cell_count, 2)), partners.centroids
    sampled = np.full((cell_count, SAMPLE_COUNT + 1), -1, np.int32)
    offsets = np.zeros(cell_count)

    def sample_rows(rows: slice) -> None:
        logits = compute_squared_distances(cells.coordinates[rows], centroids)
        logits *= -_PROPOSAL_SCALE
        logits += node_logits[cells.nodes[rows]]
        maxima = np.nan_to_num(logits.max(axis=1), neginf=0)
        logits -= maxima[:, None]
        counts = np.exp(logits, out=logits)
        scale = SAMPLE_COUNT / np.maximum(counts.sum(axis=1), 1)
        counts *= scale[:, None]
        offsets[rows] = np.log(scale) - maxima
        _sample_systematically(counts, node_bounds, partner_order, uniforms[rows], sampled[rows])

    list(run_tasks(sample_rows, split_range(cell_count, 1 + _ENTRIES_PER_TASK // len(centroids))))
    is_sampled = sampled >= 0
    indptr = np.append(0, np.cumsum(is_sampled.sum(axis=1))).astype(np.int32)
    entries = (np.ones(indptr[-1], bool), sampled[is_sampled], indptr)
    return sparse.csr_array(entries, (cell_count, len(partners.nodes))), offsets


def _compute_inclusion_probability(
    cells: Population,
    partners: Population,
    node_logits: np.ndarray,
    offsets: np.ndarray,
    cell_indices: np.ndarray,
    partner_indices: np.ndarray,
) -> np.ndarray:
    """Return the probability that `_sample_partners` selects each (cell, partner) pair."""
    nodes = partners.nodes[partner_indices]
    distances = _compute_pair_distances(cells.coordinates, partners.centroids, cell_indices, nodes)
    logits = node_logits[cells.nodes[cell_indices], nodes] - _PROPOSAL_SCALE * distances
    return np.minimum(np.exp(logits + offsets[cell_indices]) / partners.node_sizes[nodes], 1)


@compile_kernel
def _sample_systematically(
    expected_counts: np.ndarray,
    node_bounds: np.ndarray,
    partner_order: np.ndarray,
    uniforms: np.ndarray,
    sampled: np.ndarray,
) -> None:
    """Round each row's expected counts per node without bias, and draw that many distinct cells."""
    for row in range(len(expected_counts)):
        cumulative, count = uniforms[row, 0], 0
        for node in range(expected_counts.shape[1]):
            size = node_bounds[node + 1] - node_bounds[node]
            cumulative += min(expected_counts[row, node], size)
            while count + 1 <= cumulative and count < sampled.shape[1]:
                position = (int(uniforms[row, 1] * size) + count) % size
                sampled[row, count] = partner_order[node_bounds[node] + position]
                count += 1


@compile_kernel
def _compute_pair_distances(
    first: np.ndarray, second: np.ndarray, first_indices: np.ndarray, second_indices: np.ndarray
) -> np.ndarray:
    distances = np.empty(len(first_indices))
    for pair in range(len(distances)):
        x, y, total = first[first_indices[pair]], second[second_indices[pair]], np.float32(0)
        for dimension in range(len(x)):
            total += (x[dimension] - y[dimension]) ** 2
        distances[pair] = total
    return distances
