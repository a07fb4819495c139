"""Exact Euclidean k-nearest-neighbor search. For standardized rows, it ranks by correlation."""

import math
from functools import partial

import numpy as np

from embtime._numerics.jit import compile_kernel
from embtime._numerics.parallel import count_cluster_threads, run_tasks, split_range

# Tile sizes: distances per tile, within bounds on its query rows.
_DISTANCES_PER_TILE = 2**21
_MIN_ROWS_PER_TILE, _MAX_ROWS_PER_TILE = 128, 4096
_MIN_DISTANCES_ON_CLUSTER = 10**8  # a smaller search takes less time than its transfer; empirical
# Buckets of reference points whose minima bound the k-th distance; empirical, for speed only.
_MIN_BUCKETS_PER_NEIGHBOR = 4
_MIN_BUCKET_COUNT = 64
_PADDING_KEY = 0x7FFFFFFF << 32  # sorts last


def find_neighbors(
    query: np.ndarray, reference: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Find each query row's `k` nearest reference rows exactly, without a full distance matrix.

    Returns indices and distances, nearest first, with ties to the lower index. `k` is capped at
    the size of the reference. The arithmetic is in the reference's precision.
    """
    k = min(k, len(reference))
    reference = reference if reference.dtype == np.float32 else np.asarray(reference, np.float64)
    query = np.asarray(query, reference.dtype)
    # With one more dimension, a dot product is (squared distance − squared query norm) / 2.
    extended_reference = np.vstack([-reference.T, np.einsum("ij,ij->i", reference, reference) / 2])
    tile_size = _DISTANCES_PER_TILE // max(1, len(reference))
    tile_size = min(max(tile_size, _MIN_ROWS_PER_TILE), _MAX_ROWS_PER_TILE)
    search = partial(_search_rows, extended_reference, k, tile_size)
    is_large = len(query) * len(reference) >= _MIN_DISTANCES_ON_CLUSTER
    thread_count = count_cluster_threads() if is_large else 0
    tiles_per_task = math.ceil(len(query) / tile_size / thread_count) if thread_count else 1
    tasks = split_range(len(query), tile_size * tiles_per_task)
    results = run_tasks(
        search,
        [query[rows] for rows in tasks],
        label="Finding neighbors",
        on="cluster or threads" if is_large else "threads",
    )
    indices = np.empty((len(query), k), np.int32)
    distances = np.empty((len(query), k), reference.dtype)
    for rows, result in zip(tasks, results, strict=True):
        indices[rows], distances[rows] = result
    return indices, distances


def _search_rows(
    extended_reference: np.ndarray, k: int, tile_size: int, query: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    indices, distances = np.empty((len(query), k), np.int32), np.empty((len(query), k), query.dtype)
    for rows in split_range(len(query), tile_size):
        tile = query[rows]
        values = np.column_stack([tile, np.ones(len(tile), tile.dtype)]) @ extended_reference
        indices[rows] = columns = _find_smallest(values, k)
        smallest = np.take_along_axis(values, columns, axis=1)
        squared = 2 * smallest + np.einsum("ij,ij->i", tile, tile)[:, None]
        distances[rows] = np.sqrt(np.maximum(squared, 0))
    return indices, distances


def _find_smallest(values: np.ndarray, k: int) -> np.ndarray:
    """Return the columns of each row's `k` smallest values in order, with ties to the lower."""
    if k == 1:
        return values.argmin(axis=1)[:, None]
    # Column j is in bucket j modulo their number. The k-th smallest minimum bounds the result.
    row_count, width = values.shape
    bucket_count = min(width, max(_MIN_BUCKET_COUNT, _MIN_BUCKETS_PER_NEIGHBOR * k))
    bucket_size = width // bucket_count
    bucket_count = width // bucket_size
    buckets = values[:, : bucket_size * bucket_count].reshape(row_count, bucket_size, bucket_count)
    minima = buckets.min(axis=1)
    bounds = np.nextafter(np.partition(minima, k - 1, axis=1)[:, k - 1], np.inf)
    if values.dtype == np.float32:
        keys = np.empty((row_count, width), np.int64)
        key_count = _collect_keys(values, minima, bounds, k, keys)
        return np.sort(keys[:, :key_count], axis=1)[:, :k] & 0xFFFFFFFF
    columns = np.empty((row_count, k), np.int32)
    _select_smallest(values, bounds, columns, np.empty((row_count, k)))
    return columns


@compile_kernel
def _collect_keys(
    values: np.ndarray, minima: np.ndarray, bounds: np.ndarray, k: int, keys: np.ndarray
) -> int:
    """Pack each float32 below its row's bound with its column, into an integer that sorts alike.

    Returns the length to which all rows of `keys` are padded.
    """
    width, bucket_count = values.shape[1], minima.shape[1]
    full_width = width - width % bucket_count
    buckets, columns = np.empty(bucket_count + 1, np.uint32), np.empty(width + 1, np.uint32)
    counts = np.empty(len(values), np.int64)
    for row, bound in enumerate(bounds):
        row_values, bits = values[row], values[row].view(np.int32)
        # In both loops a rejected index is overwritten by the next, which is faster than branching.
        open_count = count = 0
        for bucket in range(bucket_count):
            buckets[np.uint32(open_count)] = bucket
            open_count += minima[row, bucket] < bound
        for offset in range(0, full_width, bucket_count):
            for index in range(open_count):
                columns[np.uint32(count)] = column = np.uint32(offset + buckets[index])
                count += row_values[column] < bound
        for remaining in range(full_width, width):
            columns[count] = remaining
            count += row_values[remaining] < bound
        for index in range(count):
            value = np.int64(bits[columns[index]])
            keys[row, index] = (value ^ (value >> 31 & 0x7FFFFFFF)) << 32 | columns[index]
        counts[row] = count
    key_count = max(k, counts.max())
    for row in range(len(counts)):
        keys[row, counts[row] : key_count] = _PADDING_KEY
    return key_count


@compile_kernel
def _select_smallest(
    values: np.ndarray, bounds: np.ndarray, indices: np.ndarray, smallest: np.ndarray
) -> None:
    """Collect each row's smallest values in a max-heap, then heapsort it."""
    k = indices.shape[1]
    for row in range(len(values)):
        heap, heap_indices, threshold = smallest[row], indices[row], bounds[row]
        heap[:] = threshold
        heap_indices[:] = 0
        for column, value in enumerate(values[row]):
            if value < threshold:
                _replace_root(heap, heap_indices, k, value, column)
                threshold = heap[0]
        for last in range(k - 1, 0, -1):
            value, column = heap[last], heap_indices[last]
            heap[last], heap_indices[last] = heap[0], heap_indices[0]
            _replace_root(heap, heap_indices, last, value, np.int64(column))


@compile_kernel
def _replace_root(
    heap: np.ndarray, indices: np.ndarray, size: int, value: float, index: int | np.int64
) -> None:
    node = 0
    while 2 * node + 1 < size:
        child = 2 * node + 1
        sibling = min(child + 1, size - 1)
        if heap[sibling] > heap[child] or (
            heap[sibling] == heap[child] and indices[sibling] > indices[child]
        ):
            child = sibling
        if heap[child] < value or (heap[child] == value and indices[child] <= index):
            break
        heap[node], indices[node] = heap[child], indices[child]
        node = child
    heap[node], indices[node] = value, index
