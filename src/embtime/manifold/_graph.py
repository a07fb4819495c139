"""The default graph: nearest neighbors, plus the edges that the time course requires."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from embtime._atlas.settings import ManifoldSettings
from embtime._numerics.neighbors import find_neighbors
from embtime._numerics.statistics import build_indicator, divide_safely, normalize_sum
from embtime.manifold._geometry import NodeGeometry

MIN_EDGE_LENGTH = 1e-9  # added to every length, since a sparse matrix drops zeros

# All empirical, on one amphioxus sample and the tuning simulations.
_METACELLS_PER_NEIGHBOR = 8  # limits the degree of a small graph
_LINK_COUNT = 2  # edges from a state that ends or begins to the adjacent group
_MIN_PRESENT_FRACTION = 0.15  # of a metacell's largest fraction of any group
_MAX_LINK_STRETCH = 2.5  # a forward link's length over that of its target's best link
_MIN_ARRIVAL_FRACTION = 0.1  # of a component's largest fraction of any group
_MAX_BRIDGE_RATIO = 0.68  # a bridge's length over the median distance to other states
_MAX_SISTER_RATIO = 0.4  # the same, to a state that appears with it
_MAX_RARE_FRACTION = 0.02  # of a group; a rarer component is always bridged ...
_MIN_MAJOR_FRACTION = 0.5  # ... and so are all that arrive together with this fraction
_MAX_RECIPIENT_FRACTION = 0.35  # of its first group, for a component that others may supply
_MIN_RECIPIENT_GAIN = 0.6  # natural log of its gain in fraction, less two standard errors
_MIN_TREND_CORRELATION = 0.85  # between its fraction and the group index
_MIN_DONOR_LEAD = 0.1  # of the course, by which a donor's mean time precedes the recipient's
_SUPPLY_EDGE_COUNT = 8

_Pairs = tuple[np.ndarray, np.ndarray]


def build_timed_graph(
    geometry: NodeGeometry, embedding: np.ndarray, is_late: np.ndarray, settings: ManifoldSettings
) -> sparse.csr_array:
    """Return symmetric edge lengths, in the units of `embedding` but without the shared shift.

    Gaps are judged in `embedding`, the uncorrected centroids: where all cells cross a gap at once,
    the shift moves the largest branch onto its origin and makes the others look unrelated.
    """
    points, fractions = geometry.centroids, geometry.fractions
    k = int(np.clip(len(points) // _METACELLS_PER_NEIGHBOR, 1, settings.n_neighbors))
    neighbors, distances = find_neighbors(points, points, k + 1)
    edges = select_edges(neighbors[:, 1:], distances[:, 1:], settings.max_stretch, offset=1.0)
    component = connected_components(edges, directed=False)[1]
    tissue, bridges = _bridge_components(component, embedding, fractions, is_late)
    links = np.array(_link_adjacent_groups(points, fractions))
    supplies = _find_supply_edges(tissue, geometry, is_late)
    links = links[:, tissue[links[0]] == tissue[links[1]]]
    pairs = np.hstack([np.array(edges.nonzero()), bridges, links, supplies])
    first, second = np.unique(np.sort(pairs[:, pairs[0] != pairs[1]], axis=0), axis=1)
    lengths = geometry.spacing * np.linalg.norm(points[first] - points[second], axis=1)
    graph = sparse.csr_array((lengths + MIN_EDGE_LENGTH, (first, second)), edges.shape)
    return graph + graph.T


def select_edges(
    neighbors: np.ndarray, distances: np.ndarray, max_stretch: float, *, offset: float
) -> sparse.csr_array:
    """Join neighbors within `max_stretch` times each one's distance to its second neighbor.

    An edge's length is `offset` plus the distance.
    """
    count, k = neighbors.shape
    max_distance = max_stretch * distances[:, min(1, k - 1)]
    is_edge = (distances <= max_distance[:, None]) & (distances <= max_distance[neighbors])
    entries = (offset + distances[is_edge], (np.nonzero(is_edge)[0], neighbors[is_edge]))
    edges = sparse.csr_array(entries, shape=(count, count))
    return edges.maximum(edges.T)


def mark_orphans(
    lengths: sparse.csr_array, fractions: np.ndarray, is_late: np.ndarray
) -> np.ndarray:
    """Mark the metacells of components that appear during the course and are not declared late."""
    count, component = connected_components(lengths, directed=False)
    arrivals = [_find_arrival(component == index, fractions, is_late) for index in range(count)]
    return (np.array(arrivals) > 0)[component]


def _find_arrival(members: np.ndarray, fractions: np.ndarray, is_late: np.ndarray) -> int:
    """Return the group in which `members` appear, or 0 if they need no origin."""
    totals = fractions[members].sum(axis=0)
    is_declared = fractions[members & is_late].sum() > totals.sum() / 2
    return 0 if is_declared else int(np.argmax(totals > _MIN_ARRIVAL_FRACTION * totals.max()))


def _link_adjacent_groups(points: np.ndarray, fractions: np.ndarray) -> _Pairs:
    """Pair each state that begins or ends at a step with the nearest on the step's other side.

    A state that ends is not linked to a target with a much nearer source, so that a lineage that
    is missing from a sample is not joined to an unrelated one.
    """
    is_present = fractions > _MIN_PRESENT_FRACTION * fractions.max(axis=1, keepdims=True)
    is_present |= (fractions > 0) & ~is_present.any(axis=0)
    pairs = []
    for step in range(fractions.shape[1] - 1):
        sources, targets = (np.flatnonzero(is_present[:, group]) for group in (step, step + 1))
        backward, backward_lengths = find_neighbors(points[targets], points[sources], _LINK_COUNT)
        forward, forward_lengths = find_neighbors(points[sources], points[targets], _LINK_COUNT)
        max_length = _MAX_LINK_STRETCH * np.maximum(backward_lengths[forward, 0], 1)
        row, rank = np.nonzero(
            ~is_present[sources, step + 1, None] & (forward_lengths < max_length)
        )
        pairs.append((sources[row], targets[forward[row, rank]]))
        is_new = ~is_present[targets, step]
        pairs.append(
            (np.repeat(targets[is_new], backward.shape[1]), sources[backward[is_new].ravel()])
        )
    first, second = map(np.concatenate, zip(*pairs, strict=True))
    return first, second


def _bridge_components(
    component: np.ndarray, points: np.ndarray, fractions: np.ndarray, is_late: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merge components across gaps in the sampling; return each metacell's tissue and the bridges.

    A component that appears or vanishes is joined to the nearest state before or after it, unless
    it is hardly nearer to that state than to any other: then it was first sampled midway, or
    dissected away.
    """
    tissue, bridges, count = component.copy(), [], component.max() + 1
    indicator = build_indicator(component, count)
    for course in (fractions, fractions[:, ::-1]):
        first_groups = (indicator @ course > 0).argmax(axis=1)
        arrivals = [_find_arrival(component == index, course, is_late) for index in range(count)]
        is_arriving = np.array(arrivals)[component, None] == np.arange(course.shape[1])
        is_gap = (course * is_arriving).sum(axis=0) >= _MIN_MAJOR_FRACTION
        for index in np.argsort(-first_groups, kind="stable"):
            member = np.argmax(component == index)
            while bridge := _find_bridge(tissue == tissue[member], points, course, is_late, is_gap):
                tissue[tissue == tissue[bridge[0]]] = tissue[bridge[1]]
                bridges.append(bridge)
    return tissue, np.array(bridges, int).reshape(-1, 2).T


def _find_bridge(
    members: np.ndarray,
    points: np.ndarray,
    fractions: np.ndarray,
    is_late: np.ndarray,
    is_gap: np.ndarray,
) -> tuple[int, int] | None:
    """Return the edge from a component that appears during the course to its probable origin.

    `is_gap` marks the groups that consist mostly of new components.
    """
    totals, arrival = fractions[members].sum(axis=0), _find_arrival(members, fractions, is_late)
    earlier = np.flatnonzero(~members & ~is_late & fractions[:, :arrival].any(axis=1))
    if not len(earlier):
        return None
    earliest = np.flatnonzero(members & fractions[:, : arrival + 1].any(axis=1))

    def find_shortest_edge(candidates: np.ndarray) -> tuple[tuple[int, int], float]:
        nearest, lengths = find_neighbors(points[earliest], points[candidates], 1)
        best = int(lengths.argmin())
        distances = np.linalg.norm(points[~members] - points[earliest[best]], axis=1)
        ratio = divide_safely(lengths[best, 0], np.median(distances), np.inf)
        return (int(earliest[best]), int(candidates[nearest[best, 0]])), float(ratio)

    edge, ratio = find_shortest_edge(earlier)
    # A rare type may lie far from its origin, and most of an embryo must have an origin.
    is_major = is_gap[arrival] or totals[arrival] >= _MIN_MAJOR_FRACTION
    if ratio < _MAX_BRIDGE_RATIO or is_major or totals.max() < _MAX_RARE_FRACTION:
        return edge
    # Sister lineages that form within one step are nearer to each other than to their origin.
    present = np.flatnonzero(~members & ~is_late & fractions[:, : arrival + 1].any(axis=1))
    edge, ratio = find_shortest_edge(present)
    return edge if ratio < _MAX_SISTER_RATIO else None


def _find_supply_edges(
    tissue: np.ndarray, geometry: NodeGeometry, is_late: np.ndarray
) -> np.ndarray:
    """Join each minor tissue whose fraction rises steadily to the nearest earlier states.

    A tissue can divide far more slowly than the rest of an embryo, but hardly faster. A steady
    gain therefore indicates differentiation whose intermediates were not sampled. Later tissues
    are joined first, so that a transient state is tested together with its products.
    """
    fractions, points = geometry.fractions, geometry.centroids
    indicator = build_indicator(tissue, tissue.max() + 1)
    mean_times = normalize_sum(indicator @ fractions) @ np.linspace(0, 1, fractions.shape[1])
    pairs, merged = [np.zeros((2, 0), int)], tissue.copy()
    for index in np.argsort(-mean_times, kind="stable"):
        is_earlier = mean_times < mean_times[index] - _MIN_DONOR_LEAD
        recipients = np.flatnonzero((tissue == index) & ~is_late)
        donors, members = np.flatnonzero(is_earlier[tissue] & ~is_late), merged == index
        totals = (fractions[members].sum(axis=0), geometry.cell_counts[members].sum(axis=0))
        if len(recipients) and len(donors) and _gains_steadily(*totals):
            nearest, lengths = find_neighbors(points[recipients], points[donors], 1)
            shortest = np.argsort(lengths[:, 0], kind="stable")[:_SUPPLY_EDGE_COUNT]
            pairs.append(np.array([recipients[shortest], donors[nearest[shortest, 0]]]))
            merged[members] = tissue[pairs[-1][1, 0]]
    return np.hstack(pairs)


def _gains_steadily(fractions: np.ndarray, cell_counts: np.ndarray) -> bool:
    """Test a tissue's fractions from its first sampled group on."""
    first = int(np.argmax(fractions > 0))
    if not 0 < fractions[first] < min(_MAX_RECIPIENT_FRACTION, fractions[-1]):
        return False
    standard_error = np.sqrt(1 / cell_counts[first] + 1 / cell_counts[-1])
    gain = np.log(fractions[-1] / fractions[first]) - 2 * standard_error
    correlation = np.corrcoef(fractions[first:], np.arange(len(fractions) - first))[0, 1]
    return bool(gain > _MIN_RECIPIENT_GAIN and correlation > _MIN_TREND_CORRELATION)
