"""Compact copies of blocks, which replace repeated passes over a large matrix."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from threading import Lock

import numpy as np
from scipy import sparse

from embtime._data.matrices import assemble_csr, copy_as_canonical
from embtime._data.storage import Loader

_MAX_MEMORY_BYTES = 2**28  # of one cache; later blocks are written to a temporary file


@dataclass(frozen=True, eq=False)
class CompactBlock:
    """A loader of CSR rows that it holds in the smallest dtypes."""

    parts: tuple[np.ndarray, ...]
    width: int

    @classmethod
    def from_columns(
        cls, columns: np.ndarray, is_integer: bool, block: sparse.csr_array
    ) -> "CompactBlock":
        """Copy the entries in `columns`, which keep their indices."""
        selected = copy_as_canonical(block, columns)
        data, width = selected.data, block.shape[1]
        dtype = np.min_scalar_type(int(data.max(initial=0))) if is_integer else block.dtype
        indices = columns.astype(np.min_scalar_type(width)).take(selected.indices)
        return cls((data.astype(dtype), indices, selected.indptr), width)

    @property
    def nbytes(self) -> int:
        """The size in memory, which Dask also reads."""
        return sum(part.nbytes for part in self.parts)

    def __call__(self) -> sparse.csr_array:
        return assemble_csr(self.parts, self.width)


def store_blocks(blocks: Iterable[CompactBlock]) -> list[Loader]:
    """Return a loader for each block, holding at most `_MAX_MEMORY_BYTES` in memory."""
    loaders: list[Loader] = []
    byte_count, spill_file = 0, None
    for block in blocks:
        byte_count += block.nbytes
        if byte_count <= _MAX_MEMORY_BYTES:
            loaders.append(block)
        else:
            spill_file = spill_file or _SpillFile()
            loaders.append(spill_file.append_block(block))
    return loaders


class _SpillFile:
    """An unnamed temporary file, which is deleted when its loaders are garbage-collected."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append_block(self, block: CompactBlock) -> Loader:
        offset = self._file.tell()
        pickle.dump(block, self._file, pickle.HIGHEST_PROTOCOL)
        return partial(self._read_block, offset)

    def _read_block(self, offset: int) -> sparse.csr_array:
        with self._lock:
            self._file.seek(offset)
            return pickle.load(self._file)()
