"""Loading rows of a matrix from any storage: memory, an h5ad file, zarr or Dask."""

import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from anndata.abc import CSCDataset, CSRDataset
from scipy import sparse

from embtime._data import matrices
from embtime._data.matrices import assemble_csr, slice_csr_parts, view_as_csr
from embtime._data.validation import check_indices
from embtime._numerics.parallel import split_range
from embtime.errors import InputTypeError

_ENTRIES_PER_PANEL = 2**24  # stored entries of a CSC file that are transposed at once
_MAX_SELECTED_FRACTION = 0.1  # of a span in HDF5; fewer rows are read one by one. Empirical.
_MIN_DIRECT_READ_LENGTH = 2**14  # entries; shorter reads are faster by indexing. Empirical.
_CSR_KEYS = ("data", "indices", "indptr")

#: Returns consecutive rows, dense or CSR, in any dtype.
Loader = Callable[[], Any]


def create_span_loaders(matrix: Any, name: str) -> list[tuple[slice, Loader]]:
    """Split the rows into spans of whole blocks, each with a small, picklable loader."""
    if not hasattr(matrix, "dtype") or matrix.dtype.kind not in "biuf":
        raise InputTypeError(f"{name} is not a matrix of numbers. Pass raw counts, cells × genes.")
    if hasattr(matrix, "dask"):
        return _create_dask_loaders(matrix)
    blocks, width = split_range(matrix.shape[0], matrices.BLOCK_ROWS), matrix.shape[1]
    if isinstance(matrix, CSCDataset):
        panels = _transpose_to_temporary_file(matrix, name)
        return [(rows, _PanelRows(panels, rows)) for rows in blocks]
    if sparse.issparse(matrix):
        matrix = _convert_to_csr(matrix, name)
        parts = (matrix.data, matrix.indices, matrix.indptr)
        return [(r, partial(assemble_csr, slice_csr_parts(parts, r), width)) for r in blocks]
    if isinstance(matrix, np.ndarray):
        return [(rows, partial(np.asarray, matrix[rows])) for rows in blocks]
    node = matrix.group if isinstance(matrix, CSRDataset) else matrix
    return [(rows, _StoredRows(node, rows, width)) for rows in blocks]


def narrow_loader(load_span: Loader, selection: np.ndarray) -> Loader | None:
    """Return a loader of only these rows of a span, if that is faster than loading the span."""
    if not isinstance(load_span, _StoredRows) or not isinstance(load_span.node, h5py.HLObject):
        return None
    is_sparse = len(selection) < _MAX_SELECTED_FRACTION * (
        load_span.rows.stop - load_span.rows.start
    )
    return replace(load_span, selection=selection) if is_sparse else None


def _convert_to_csr(matrix: Any, name: str) -> Any:
    if matrix.format != "csc":
        return matrix.tocsr()
    return _transpose((matrix.data, matrix.indices, matrix.indptr), matrix.shape[0], name)


def _transpose(csc_parts: tuple[np.ndarray, ...], row_count: int, name: str) -> sparse.csr_array:
    transposed = view_as_csr(assemble_csr(csc_parts, row_count))
    check_indices(transposed, name)
    return transposed.T.tocsr()


@dataclass(frozen=True, eq=False)
class _StoredRows:
    """Rows of an array, or of a CSR group, in HDF5 or zarr."""

    node: Any
    rows: slice
    width: int
    #: Increasing indices within `rows`; ``None`` reads all.
    selection: np.ndarray | None = None

    def __call__(self) -> Any:
        if hasattr(self.node, "dtype"):
            is_complete = self.selection is None
            return self.node[self.rows if is_complete else self.rows.start + self.selection]
        parts = tuple(_open_vector(self.node, key) for key in _CSR_KEYS)
        if self.selection is None:
            return assemble_csr(slice_csr_parts(parts, self.rows), self.width)
        offsets = parts[2][self.rows.start : self.rows.stop + 1].astype(np.int64)
        starts, stops = offsets[self.selection], offsets[self.selection + 1]
        entries = list(map(slice, starts.tolist(), stops.tolist()))
        arrays = [np.concatenate([part[span] for span in entries]) for part in parts[:2]]
        return assemble_csr((*arrays, np.append(0, np.cumsum(stops - starts))), self.width)

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self.node, h5py.HLObject):
            return _StoredRows, (self.node, self.rows, self.width)
        # An open file cannot be pickled, so a worker opens it by name.
        path = Path(self.node.file.filename).resolve()
        return partial, (
            _read_hdf5_rows,
            path,
            self.node.name,
            self.rows,
            self.width,
            self.selection,
        )


def _open_vector(group: Any, key: str) -> Any:
    """Open an array of a CSR group. Uncompressed HDF5 is read twice as fast as by default."""
    if not isinstance(group, h5py.Group) or group[key].id.get_create_plist().get_nfilters():
        return group[key]
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_chunk_cache(0, 0, 1.0)  # the cache would copy whole chunks once more
    return _Hdf5Vector(h5py.Dataset(h5py.h5d.open(group.id, key.encode(), access), readonly=True))


@dataclass(frozen=True)
class _Hdf5Vector:
    dataset: h5py.Dataset

    def __getitem__(self, entries: slice) -> np.ndarray:
        length = len(range(*entries.indices(len(self.dataset))))
        if length < _MIN_DIRECT_READ_LENGTH:
            return self.dataset[entries]
        values = np.empty(length, self.dataset.dtype)
        self.dataset.read_direct(values, entries)  # indexing would first fill `values` with zeros
        return values


def _read_hdf5_rows(path: Path, key: str, *fields: Any) -> Any:
    with h5py.File(path, "r") as file:
        return _StoredRows(file[key], *fields)()


def _transpose_to_temporary_file(matrix: CSCDataset, name: str) -> list[sparse.csr_array]:
    """Convert a CSC file to memory-mapped CSR panels of columns, holding one panel at a time.

    Reading a block of rows from the file itself would scan all of it. The temporary file has no
    name, and is deleted when the panels are garbage-collected.
    """
    layouts = []
    with tempfile.TemporaryFile() as file:
        for panel in _read_panels(matrix, name):
            layout = []
            for array in (panel.data, panel.indices, panel.indptr):
                layout.append((array.dtype, len(array), file.tell()))
                file.write(array.data)
                file.write(bytes(-file.tell() % 8))  # aligns the next array
            layouts.append((layout, panel.shape[1]))
        file.flush()
        buffer = np.memmap(file, mode="r")
    return [
        assemble_csr(tuple(np.frombuffer(buffer, *array) for array in layout), width)
        for layout, width in layouts
    ]


def _read_panels(matrix: CSCDataset, name: str) -> Iterator[sparse.csr_array]:
    parts = tuple(matrix.group[key] for key in _CSR_KEYS)
    panel_of_column = np.asarray(parts[2][:-1], np.int64) // _ENTRIES_PER_PANEL
    starts = np.unique(panel_of_column, return_index=True)[1].tolist()
    for start, stop in pairwise([*starts, matrix.shape[1]]):
        yield _transpose(slice_csr_parts(parts, slice(start, stop)), matrix.shape[0], name)


@dataclass(frozen=True, eq=False)
class _PanelRows:
    """Rows of a matrix that is stored as CSR panels of columns."""

    panels: list[sparse.csr_array]
    rows: slice

    def __call__(self) -> sparse.csr_array:
        return sparse.hstack([panel[self.rows] for panel in self.panels], format="csr")

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker cannot open the temporary file, so it receives the rows.
        return partial, (view_as_csr, self())


def _create_dask_loaders(array: Any) -> list[tuple[slice, Loader]]:
    """Make spans as tall as the chunks; otherwise each block would recompute its whole chunk."""
    import dask

    # A persisted array is on its cluster; any other is computed where it is needed.
    distributed = sys.modules.get("distributed")
    futures = distributed.futures_of(array) if distributed else []
    scheduler = futures[0].client if futures else "synchronous"
    blocks_per_span = math.ceil(max(array.chunks[0]) / matrices.BLOCK_ROWS)
    spans = split_range(array.shape[0], blocks_per_span * matrices.BLOCK_ROWS)
    return [(rows, _DaskRows(dask.optimize(array[rows])[0], scheduler)) for rows in spans]


@dataclass(frozen=True, eq=False)
class _DaskRows:
    array: Any
    scheduler: Any

    def __call__(self) -> Any:
        span = self.array.compute(scheduler=self.scheduler)
        return _convert_to_csr(span, "The Dask array") if sparse.issparse(span) else span

    def __reduce__(self) -> tuple[Any, ...]:
        # A client cannot be pickled, and a worker has its own.
        return _DaskRows, (self.array, self.scheduler if isinstance(self.scheduler, str) else None)
