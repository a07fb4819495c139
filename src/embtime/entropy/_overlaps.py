"""Overlaps of all pairs of genes: the sum over cells of the smaller of two values.

The computation is blocked like a matrix product. A panel of genes is made dense over a tile of
cells that fits in the processor's cache. The non-zero entries of every other gene are then compared
with the whole panel in vector instructions, so one loop serves sparse and dense data. Scaled
counts are exact multiples of a small fraction, so most panels are compared as narrow integers, of
which a vector holds up to eight times as many.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from embtime._numerics.jit import compile_kernel
from embtime._numerics.parallel import run_tasks, split_range
from embtime.entropy._states import MinorityStates, scale_value

Result = TypeVar("Result")
_PANEL_GENES = 128  # with _TILE_CELLS, a dense panel of 512 KiB; integer panels are twice as wide
_TILE_CELLS = 512
_CACHE_LINE_BYTES = 64
_MAX_BUFFERED_VALUES = 8 * 10**7  # 1 GB, at 13 bytes per value


class _Encoding(NamedTuple):
    """A type for scaled values times `scale`, which holds the sum of four, and one for a tile's."""

    dtype: type
    sum_dtype: type
    scale: int


#: Narrowest first. An integer type is exact for counts whose ceiling divides its scale.
_ENCODINGS = (
    _Encoding(np.uint8, np.uint16, 60),
    _Encoding(np.uint16, np.uint32, 15_120),
    _Encoding(np.float64, np.float64, 1),
)


class _Tiles(NamedTuple):
    """The minority states in a block of cells, by tile of cells and then by gene."""

    bounds: np.ndarray
    cells: np.ndarray
    values: dict[_Encoding, np.ndarray]


def order_genes(states: MinorityStates) -> np.ndarray:
    """Return the order of the genes in which `map_overlaps` is fastest.

    A pair needs the wider encoding of the two, and costs as much as its first gene has non-zeros.
    """
    return np.lexsort((states.n_stored, _select_encodings(states)))


def _select_encodings(states: MinorityStates) -> np.ndarray:
    """Return the index of each gene's narrowest exact encoding."""
    is_exact = [states.is_integer & (e.scale % states.ceiling == 0) for e in _ENCODINGS[:-1]]
    return np.asarray(np.argmax([*is_exact, np.ones(len(states.genes), bool)], axis=0))


def _list_panels(states: MinorityStates) -> list[tuple[slice, _Encoding]]:
    """Split the genes into panels, each with an encoding that suits it and all earlier genes."""
    indices, panels, start = np.maximum.accumulate(_select_encodings(states)), [], 0
    while start < len(indices):
        width = _PANEL_GENES * (1 if indices[start] == len(_ENCODINGS) - 1 else 2)
        stop = min(start + width, len(indices))
        panels.append((slice(start, stop), _ENCODINGS[indices[stop - 1]]))
        start = stop
    return panels


def map_overlaps(
    states: MinorityStates, function: Callable[[slice, np.ndarray], Result]
) -> Iterator[Result]:
    """Yield ``function(panel, overlaps)`` for each panel of genes.

    The overlaps are of every gene up to the panel's last (rows) with the panel's (columns).
    Cells are buffered up to a limit; beyond it, they are flushed into partial sums.
    """
    panels = _list_panels(states)
    partial_sums: dict[int, np.ndarray] = {}
    buffered_tiles: list[_Tiles] = []

    def add_buffered_tiles(task: tuple[slice, _Encoding]) -> np.ndarray:
        panel, encoding = task
        width = -(-(panel.stop - panel.start) // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
        if (sums := partial_sums.pop(panel.start, None)) is None:
            sums = _allocate_aligned_zeros(panel.stop, width, np.float64)
        dense = _allocate_aligned_zeros(_TILE_CELLS, width, encoding.dtype)
        tile_sums = _allocate_aligned_zeros(1, width, encoding.sum_dtype)[0]
        for bounds, cells, values in buffered_tiles:
            _add_overlaps(bounds, cells, values[encoding], panel.start, dense, tile_sums, sums)
        return sums

    buffered_count, max_buffered = 0, max(_MAX_BUFFERED_VALUES, len(states.genes) ** 2 // 2)
    encodings = {encoding for _, encoding in panels}
    build_tiles = partial(_build_tiles, *_index_by_input_gene(states), states.flipped, encodings)
    for tiles in states.counts.map(build_tiles, label="Reading cells", copy=False):
        if buffered_count > max_buffered:
            sums = list(run_tasks(add_buffered_tiles, panels))
            partial_sums.update(zip((panel.start for panel, _ in panels), sums, strict=True))
            buffered_tiles.clear()
            buffered_count = 0
        buffered_tiles.append(tiles)
        buffered_count += len(tiles.cells)

    def finish_panel(task: tuple[slice, _Encoding]) -> Result:
        panel, encoding = task
        sums = add_buffered_tiles(task)[:, : panel.stop - panel.start]
        return function(panel, sums / encoding.scale)

    return run_tasks(finish_panel, panels, label="Sorting pairs of genes")


def _index_by_input_gene(states: MinorityStates) -> tuple[np.ndarray, np.ndarray]:
    state_indices, ceiling = np.full(states.counts.n_genes, -1), np.zeros(states.counts.n_genes)
    state_indices[states.genes] = np.arange(len(states.genes))
    ceiling[states.genes] = states.ceiling
    return state_indices, ceiling


def _build_tiles(
    state_indices: np.ndarray,
    ceiling: np.ndarray,
    flipped: np.ndarray,
    encodings: set[_Encoding],
    block: sparse.csr_array,
) -> _Tiles:
    tile_rows = split_range(block.shape[0], _TILE_CELLS)
    genes = np.flatnonzero(state_indices >= 0)
    bounds = np.zeros((len(tile_rows), len(flipped) + 1), np.int64)
    for sizes, rows in zip(bounds[:, 1:], tile_rows, strict=True):
        stored_genes = block.indices[block.indptr[rows.start] : block.indptr[rows.stop]]
        sizes[state_indices[genes]] = np.bincount(stored_genes, minlength=len(state_indices))[genes]
        sizes[flipped] = rows.stop - rows.start
    bounds = bounds.cumsum().reshape(bounds.shape)
    cells, values = np.empty(bounds[-1, -1], np.uint16), np.ones(bounds[-1, -1])
    parts = block.indptr, block.indices, block.data
    _fill_tiles(*parts, state_indices, ceiling, flipped, bounds, cells, values)
    encoded = {
        e: values if e.scale == 1 else (values * e.scale + 0.5).astype(e.dtype) for e in encodings
    }
    return _Tiles(bounds, cells, encoded)


def _allocate_aligned_zeros(row_count: int, width: int, dtype: type) -> np.ndarray:
    """Start rows on cache lines, since a vector that straddles two costs two loads."""
    size = row_count * width
    buffer: np.ndarray = np.zeros(size + _CACHE_LINE_BYTES, dtype)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES // buffer.itemsize
    return buffer[start : start + size].reshape(row_count, width)


@compile_kernel
def _fill_tiles(
    indptr: np.ndarray,
    genes: np.ndarray,
    data: np.ndarray,
    state_indices: np.ndarray,
    ceiling: np.ndarray,
    flipped: np.ndarray,
    bounds: np.ndarray,
    cells: np.ndarray,
    values: np.ndarray,
) -> None:
    """Fill the tiles, whose values start at one. A flipped gene has an entry for every cell."""
    for tile in range(len(bounds)):
        first_cell, write_offsets = tile * _TILE_CELLS, bounds[tile].copy()
        n_cells = min(_TILE_CELLS, len(indptr) - 1 - first_cell)
        for state in range(len(flipped)):
            for cell in range(n_cells if flipped[state] else 0):
                cells[write_offsets[state] + cell] = cell
        for cell in range(n_cells):
            for entry in range(indptr[first_cell + cell], indptr[first_cell + cell + 1]):
                state = state_indices[genes[entry]]
                if state < 0:
                    continue
                value = scale_value(data[entry], ceiling[genes[entry]])
                if flipped[state]:
                    values[write_offsets[state] + cell] -= value
                else:
                    cells[write_offsets[state]], values[write_offsets[state]] = cell, value
                    write_offsets[state] += 1


@compile_kernel
def _add_overlaps(
    bounds: np.ndarray,
    cells: np.ndarray,
    values: np.ndarray,
    first_gene: int,
    dense: np.ndarray,
    tile_sums: np.ndarray,
    sums: np.ndarray,
) -> None:
    width, narrow = dense.shape[1], dense.dtype.type
    for tile in range(len(bounds)):
        dense[:] = 0
        for gene in range(first_gene, len(sums)):
            for entry in range(bounds[tile, gene], bounds[tile, gene + 1]):
                dense[cells[entry], gene - first_gene] = values[entry]
        for gene in range(len(sums)):
            entry, stop = bounds[tile, gene], bounds[tile, gene + 1]
            while entry + 4 <= stop:  # four cells at once share one load and store of the sums
                c0, c1, c2, c3 = cells[entry], cells[entry + 1], cells[entry + 2], cells[entry + 3]
                v0, v1 = values[entry], values[entry + 1]
                v2, v3 = values[entry + 2], values[entry + 3]
                for j in range(width):
                    tile_sums[j] += narrow(
                        (_select_minimum(v0, dense[c0, j]) + _select_minimum(v1, dense[c1, j]))
                        + (_select_minimum(v2, dense[c2, j]) + _select_minimum(v3, dense[c3, j]))
                    )
                entry += 4
            for tail_entry in range(entry, stop):
                c0, v0 = cells[tail_entry], values[tail_entry]
                for j in range(width):
                    tile_sums[j] += _select_minimum(v0, dense[c0, j])
            for j in range(width):
                sums[gene, j] += tile_sums[j]
                tile_sums[j] = 0


@compile_kernel
def _select_minimum(first: float, second: float) -> float:
    return first if first < second else second  # one instruction; `min` also handles NaN
