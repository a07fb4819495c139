"""The balanced k-nearest-neighbor graph of Baran et al. 2019, Genome Biology 20:206."""

import numpy as np
from scipy import sparse

from embtime._atlas.settings import MetacellSettings
from embtime._data.messages import check_range
from embtime._numerics.jit import compile_kernel
from embtime._numerics.neighbors import find_neighbors
from embtime._numerics.statistics import standardize_rows
from embtime.errors import InputError

# Values of the published method.
_COUNT_MULTIPLIER = 7  # in log2(1 + 7 · count)
_MAX_RANK_PRODUCT_FACTOR = 10  # times k²
_INCOMING_PER_OUTGOING = 3

# The default metacell size is `_SIZE_FACTOR` · √cells at `_REFERENCE_DEPTH`, and falls with a
# power of any greater depth. Empirical; the 2021 atlas has 73 cells per metacell at 33,700 cells.
# Larger metacells of shallower cells would mix lineages.
_SIZE_FACTOR = 0.4
_REFERENCE_DEPTH = 4000  # UMIs
_DEPTH_RATIO_RANGE, _DEPTH_EXPONENT = (0.5, 1), 0.25
_MIN_DEFAULT_SIZE = 8  # cells, unless that leaves fewer than `_MIN_METACELL_COUNT` metacells
_MIN_METACELL_COUNT = 4
_MIN_CELLS_PER_NEIGHBOR = 5  # K is at most the number of cells divided by this

_NO_EDGE = np.iinfo(np.int64).max


def correlation_points(counts: np.ndarray | sparse.sparray) -> np.ndarray:
    """Embed cells so that distance ranks them by Pearson's r on ``log2(1 + 7 · count)``.

    The squared Euclidean distance between two cells is 2 − 2r.

    Parameters
    ----------
    counts
        Cells × feature genes, downsampled. The result is float32 only if this is.
    """
    dense = counts.toarray() if sparse.issparse(counts) else np.asarray(counts)  # type: ignore[union-attr]
    dense = dense.astype(np.result_type(dense.dtype, np.float32))
    rows = standardize_rows(np.log2(1 + _COUNT_MULTIPLIER * dense))
    # A constant cell gets a separate axis; at the origin it would be near to every cell.
    return np.column_stack([rows, ~rows.any(axis=1)])


def balanced_knn(points: np.ndarray, k: int, *, rank_window: int = 10) -> sparse.csr_array:
    r"""Connect each point to at most `k` others by the product of their mutual ranks.

    Let :math:`r_{ij}` be the rank of :math:`j` among the neighbors of :math:`i`. An edge has the
    score :math:`s_{ij} = r_{ij} r_{ji}`, and is dropped if :math:`s_{ij} > 10 k^2`. Each point
    keeps its :math:`3k` lowest-scoring incoming edges, and then its :math:`k` lowest-scoring
    outgoing ones. The method is that of Baran et al. 2019, Genome Biology 20:206.

    Parameters
    ----------
    points
        Points × dimensions, compared by Euclidean distance.
    k
        The largest number of outgoing edges of a point.
    rank_window
        Ranks are defined among the ``rank_window · k`` nearest points.

    Returns
    -------
    Weights from rows to columns. A point's outgoing edge of rank q = 0, 1, … has weight 1 − q/k.

    Examples
    --------
    >>> balanced_knn(np.array([[0.0], [1.0], [3.0]]), k=2).toarray()
    array([[0. , 1. , 0.5],
           [1. , 0. , 0.5],
           [0.5, 1. , 0. ]])
    """
    check_range("k", k, 1)
    check_range("rank_window", rank_window, 1)
    points = np.asarray(points)
    if points.ndim != 2 or not len(points) or not np.isfinite(points).all():
        raise InputError("`points` must be a dense, finite array of points × dimensions.")
    neighbors = find_neighbors(points, points, rank_window * k)[0]
    _move_self_first(neighbors)
    count, width = neighbors.shape
    ranks = np.tile(np.arange(1, width + 1, dtype=np.int32), count)
    indptr = np.arange(count + 1) * width
    reverse = sparse.csr_array((ranks, neighbors.ravel(), indptr), (count, count)).tocsc()
    # A key packs the score with a point's index, so that sorting breaks ties to the lower index.
    keys = np.full(neighbors.shape, _NO_EDGE)
    indptr, sources = reverse.indptr.astype(np.int64), reverse.indices.astype(np.int32, copy=False)
    max_score = _MAX_RANK_PRODUCT_FACTOR * k * k
    _compute_edge_keys(neighbors, indptr, sources, reverse.data, max_score, keys)
    keys.sort(axis=1)
    max_incoming_keys = keys[:, min(_INCOMING_PER_OUTGOING * k, width) - 1].copy()
    targets = np.full((count, k), -1, np.int32)
    _select_outgoing_edges(keys, max_incoming_keys, targets)
    rows, ranks = np.nonzero(targets >= 0)
    return sparse.csr_array((1 - ranks / k, (rows, targets[rows, ranks])), shape=(count, count))


def compute_default_size(n_cells: int, depth: float | None) -> int:
    """Return the cells per metacell: more with more cells, and fewer for deep cells, if known."""
    depth_ratio = 1 if depth is None else _REFERENCE_DEPTH / max(depth, 1)
    depth_factor = np.clip(depth_ratio, *_DEPTH_RATIO_RANGE) ** _DEPTH_EXPONENT
    min_size = min(_MIN_DEFAULT_SIZE, n_cells // _MIN_METACELL_COUNT)
    return max(min_size, round(_SIZE_FACTOR * np.sqrt(n_cells) * depth_factor))


def choose_neighbor_count(settings: MetacellSettings, n_cells: int, size: float) -> int:
    """Return K: the user's, or that which yields groups of `size`; never most of the cells."""
    k = settings.n_neighbors or round(size)
    return int(max(2, min(k, n_cells // _MIN_CELLS_PER_NEIGHBOR)))


def _move_self_first(neighbors: np.ndarray) -> None:
    """Make each point its own first neighbor, which an identical point may have displaced."""
    for point in np.flatnonzero(neighbors[:, 0] != np.arange(len(neighbors))):
        row = neighbors[point]
        row[:] = [point, *row[row != point]][: len(row)]


@compile_kernel
def _compute_edge_keys(
    neighbors: np.ndarray,
    reverse_indptr: np.ndarray,
    sources: np.ndarray,
    ranks: np.ndarray,
    max_score: int,
    keys: np.ndarray,
) -> None:
    count = len(neighbors)
    reverse_ranks = np.zeros(count, np.int64)
    for point in range(count):
        for entry in range(reverse_indptr[point], reverse_indptr[point + 1]):
            reverse_ranks[sources[entry]] = ranks[entry]
        for column in range(1, neighbors.shape[1]):
            neighbor = neighbors[point, column]
            score = (column + 1) * reverse_ranks[neighbor]
            if 0 < score <= max_score:
                keys[point, column] = score * count + neighbor
        for entry in range(reverse_indptr[point], reverse_indptr[point + 1]):
            reverse_ranks[sources[entry]] = 0


@compile_kernel
def _select_outgoing_edges(
    keys: np.ndarray, max_incoming_keys: np.ndarray, targets: np.ndarray
) -> None:
    count = len(keys)
    for point in range(count):
        edge_count = 0
        for key in keys[point]:
            if key == _NO_EDGE or edge_count == targets.shape[1]:
                break
            neighbor = key % count
            if key - neighbor + point <= max_incoming_keys[neighbor]:
                targets[point, edge_count] = neighbor
                edge_count += 1
