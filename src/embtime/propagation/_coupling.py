"""Couplings between the cells of consecutive time groups, which refine the metacell flows."""

from functools import partial
from itertools import pairwise

import numpy as np
from anndata import AnnData
from scipy import sparse

from embtime._atlas.accessors import get_flows
from embtime._atlas.config import read_config
from embtime._numerics.neighbors import find_neighbors
from embtime._numerics.parallel import limit_workers, run_tasks
from embtime._numerics.random import Rng, derive_rng, parse_seed
from embtime._numerics.statistics import build_indicator, divide_safely, normalize_sum
from embtime.flow import estimate_differentiation, estimate_stationarity
from embtime.propagation._cell_groups import CellGroup, FittedCells, build_group, read_fitted_cells
from embtime.propagation._clones import calibrate_plan
from embtime.propagation._transport import (
    Population,
    compute_squared_distances,
    refine_flows,
    suppress_dead_ends,
)

# Empirical: on one amphioxus sample and on the simulator's tuning scenarios, respectively.
#: The entropic regularization at a strictness of 0 and of 1, as a fraction of the mean squared
#: distance between the two groups.
_EPSILON_RANGE = (0.025, 0.1)
#: A step is fully strict if this fraction of its mass is in tissues that differentiate.
_STRICT_FRACTION = 0.5
#: The regularization of a stationary step (empirical, on one blood culture).
_STATIONARY_EPSILON = 1.0
#: A metacell without cells in a group is a placeholder for an unsampled lineage if its fitted mass
#: is below this.
_PLACEHOLDER_MASS = 1e-5
#: Without constraints, a node is coupled in spite of a placeholder if a node of the other group is
#: within this fraction of the mean squared distance.
_MAX_MATCH_DISTANCE = 0.5
_MAX_CONCURRENT_STEPS = 4  # each has work arrays of several times the size of its result
_MIN_NODE_MASS = 1e-12  # keeps logarithms finite


def couple_cells(
    atlas: AnnData, cells: AnnData, *, n_jobs: int | None = None, rng: Rng = 0
) -> list[sparse.csr_array]:
    r"""Couple the cells of each time group to those of the next.

    The coupling refines the atlas's flows :math:`F` by entropic optimal transport. For a cell
    :math:`i` in metacell :math:`A` and a cell :math:`j` in metacell :math:`B`,

    .. math:: W_{ij} = u_i v_j (z_{AB} + f) \exp(-\lVert x_i - x_j \rVert^2 / \varepsilon).

    The coordinates :math:`x` are the fit's embedding, centered and denoised within each group. The
    floor :math:`f` lets a misassigned cell leave its metacell's lineage. Where the fit found
    differentiation, :math:`z` makes each block sum to :math:`F_{AB}`, and :math:`u` and :math:`v`
    give the cells of a metacell equal mass. Where it attributed changes of proportion to growth or
    capture bias, :math:`z` is the square root of the enrichment of :math:`F` over independence,
    and the transport is unbalanced, unless the two groups occupy the same metacells. A cell that
    is then poorly connected in one step also has less mass in the adjacent ones. Each cell
    samples at most 32 partners on each side, so memory is linear in cells.

    The fit's `terminal_types` and `allowed_transitions` apply to the cells' own types. With its
    `clone_key`, the coupling is calibrated on held-out clones.

    Parameters
    ----------
    atlas
        A fitted atlas.
    cells
        The cells that it was fitted to, with the same counts; in memory or backed. They are not
        modified.
    n_jobs, rng
        The number of cores; the seed for sampling partners.

    Returns
    -------
    One sparse matrix per step: the cells of group k × the cells of group k + 1, each in the order
    of `cells`. It sums to the mass of that step's flows. Normalize rows for descendants, and
    columns for ancestors. Outliers have a coupling, with little mass. The row of a cell whose
    lineage was not sampled in the next group is empty, and likewise a column.

    Examples
    --------
    >>> couplings = et.propagation.couple_cells(atlas, cells)
    >>> sources = cells.obs_names[cells.obs["time_group"] == 0]
    >>> targets = cells.obs_names[cells.obs["time_group"] == 1]
    >>> targets[couplings[0][[0]].argmax()]  # the most probable descendant of sources[0]
    """
    step_count, seed = len(get_flows(atlas)), parse_seed(rng)
    with limit_workers(n_jobs):
        return compute_couplings(atlas, read_fitted_cells(atlas, cells), 0, step_count, seed)


def compute_couplings(
    atlas: AnnData, cells: FittedCells, first: int, last: int, seed: int
) -> list[sparse.csr_array]:
    """Return the couplings of the steps from the group `first` to the group `last`."""
    flows, fitted = get_flows(atlas), np.asarray(atlas.obsm["fitted"])
    embedding, differentiation = np.asarray(atlas.obsm["embedding"]), _score_differentiation(atlas)
    stationarity = estimate_stationarity(embedding, np.asarray(atlas.obsm["observed"]))
    scores = differentiation @ normalize_sum(fitted[:, :-1], axis=0)
    regularizations = list(map(_choose_regularization, stationarity, scores))
    groups = list(run_tasks(partial(build_group, cells), range(first, last + 1)))

    def couple_step(task: tuple[int, tuple[CellGroup, CellGroup]]) -> sparse.csr_array:
        step, (source, target) = task
        coupling = sparse.csr_array((source.size, target.size))
        if not (len(source.rows) and len(target.rows)):
            return coupling
        node_flows, has_partners = _map_flows(
            flows[step], source, target, embedding, fitted[:, step : step + 2]
        )
        strictness, epsilon = regularizations[step]
        node_flows = divide_safely(node_flows, node_flows.sum())
        sides = _build_populations(source, target, node_flows, strictness, epsilon)
        costs = compute_squared_distances(sides[0].centroids, sides[1].centroids)
        is_close = costs < (1 - strictness) * _MAX_MATCH_DISTANCE / epsilon
        is_allowed = np.outer(
            has_partners[0] | is_close.any(axis=1), has_partners[1] | is_close.any(axis=0)
        )
        is_allowed &= cells.is_allowed[np.ix_(source.node_types, target.node_types)]
        if not is_allowed.any():
            return coupling
        rng = derive_rng(seed, "cell couplings", step)
        plan = refine_flows(*sides, node_flows, is_allowed, strictness, rng)
        clones = cells.clones[source.rows], cells.clones[target.rows]
        entries = calibrate_plan(plan, *sides, clones, is_allowed, rng).tocoo()
        indices = source.positions[entries.row], target.positions[entries.col]
        values = entries.data * (flows[step].sum() / entries.data.sum())
        return sparse.csr_array((values, indices), coupling.shape)

    steps = list(enumerate(pairwise(groups), first))
    couplings = list(
        run_tasks(couple_step, steps, label="Coupling cells", max_pending=_MAX_CONCURRENT_STEPS)
    )
    suppress_dead_ends(couplings, [1 - strictness for strictness, _ in regularizations[first:last]])
    return couplings


def _score_differentiation(atlas: AnnData) -> np.ndarray:
    """Return each metacell's evidence for differentiation, which is 1 in a user-defined model."""
    overrides = read_config(atlas).overrides
    edits = (overrides.problem_changes, overrides.add_edges, overrides.remove_edges)
    scores = estimate_differentiation(atlas) if all(edit is None for edit in edits) else None
    return np.ones(atlas.n_obs) if scores is None else scores


def _choose_regularization(stationarity: float, differentiation: float) -> tuple[float, float]:
    """Return a step's strictness and epsilon.

    In a stationary step, matching nearest cells would assert persistence without evidence. Such a
    step keeps to the flows, with a wide kernel.
    """
    strict = min(1.0, differentiation / _STRICT_FRACTION)
    stationary = (1 - strict) * stationarity
    weights = [1 - strict - stationary, strict, stationary]
    epsilon = np.exp(np.log([*_EPSILON_RANGE, _STATIONARY_EPSILON]) @ weights)
    return float(min(1.0, strict + stationary)), float(epsilon)


def _map_flows(
    flow: sparse.csr_array,
    source: CellGroup,
    target: CellGroup,
    embedding: np.ndarray,
    fitted: np.ndarray,
) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Return the flows between the two groups' nodes, and which nodes have sampled partners."""
    source_map = _map_metacells(source, embedding, fitted[:, 0])
    target_map = _map_metacells(target, embedding, fitted[:, 1])
    flows = (source_map @ flow @ target_map.T).toarray()
    # A node has partners unless most of its flow is with placeholders.
    has_descendants = flows.sum(axis=1) > source_map @ flow.sum(axis=1) / 2
    has_ancestors = flows.sum(axis=0) > target_map @ flow.sum(axis=0) / 2
    return flows, (has_descendants, has_ancestors)


def _map_metacells(group: CellGroup, embedding: np.ndarray, fitted: np.ndarray) -> sparse.csr_array:
    """Return the nodes × metacells fractions by which flow is divided among a group's nodes.

    A metacell without cells in the group passes its flow to the nearest one with cells, unless it
    is a placeholder.
    """
    sampled, codes = np.unique(group.node_metacells, return_inverse=True)
    nearest = find_neighbors(embedding, embedding[sampled], 1)[0][:, 0]
    nearest[fitted < _PLACEHOLDER_MASS] = -1
    nearest[sampled] = np.arange(len(sampled))
    sizes = np.bincount(group.nodes, group.weights)
    fractions = sparse.diags_array(sizes / np.bincount(codes, sizes)[codes])
    return fractions @ build_indicator(nearest, len(sampled))[codes]


def _build_populations(
    source: CellGroup, target: CellGroup, flows: np.ndarray, strictness: float, epsilon: float
) -> tuple[Population, Population]:
    """Return both sides of a step, with coordinates in units of the regularization."""
    coordinates, masses = [], []
    for group, node_mass in (source, flows.sum(axis=1)), (target, flows.sum(axis=0)):
        node_mass = np.maximum(node_mass, _MIN_NODE_MASS) / np.bincount(group.nodes, group.weights)
        flow_mass = group.weights * node_mass[group.nodes]
        coordinates.append(group.denoise_coordinates(flow_mass))
        # Without constraints, a cell that is typical of its neighbors is the better partner.
        free_mass = group.weights * group.typicality
        masses.append(normalize_sum(flow_mass**strictness * free_mass ** (1 - strictness)))
    variance = sum(points.var(axis=0).sum() for points in coordinates)
    scale = float(divide_safely(1.0, np.sqrt(epsilon * variance)))
    return (
        Population(scale * coordinates[0], source.nodes, masses[0]),
        Population(scale * coordinates[1], target.nodes, masses[1]),
    )
