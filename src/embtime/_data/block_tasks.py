"""The tasks of a pass over a matrix: loading some blocks, and applying a function to each."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from embtime._data.matrices import view_as_csr
from embtime._data.storage import Loader
from embtime._numerics.parallel import DependentTask

Result = TypeVar("Result")
#: Converts loaded rows to a block.
Reader = Callable[[Any], sparse.csr_array]
#: The shape and dtype of a table.
Layout = tuple[tuple[int, ...], Any]


class Block(NamedTuple):
    """The selected cells of at most `BLOCK_ROWS` consecutive rows."""

    load_span: Loader
    #: The block's rows within the span.
    rows: slice | np.ndarray
    row_count: int
    per_cell: list[np.ndarray]


def create_task(blocks: list[Block]) -> DependentTask:
    """Separate the loaders, which may be futures, from the rows to take from each."""
    spans = [list(span_blocks) for _, span_blocks in groupby(blocks, attrgetter("load_span"))]
    selections = [[(block.rows, block.per_cell) for block in span] for span in spans]
    return DependentTask(selections, [span[0].load_span for span in spans])


def apply_to_blocks(
    function: Callable[..., Result], read: Reader, task: DependentTask
) -> list[Result]:
    """Return ``function(block, *per_cell)`` for each block of the task."""
    results = []
    for selections, load_span in zip(*task, strict=True):
        span = load_span()
        if sparse.issparse(span):  # SciPy can index only some dtypes
            span = view_as_csr(span)
        for rows, per_cell in selections:
            is_whole_span = isinstance(rows, slice) and rows == slice(0, span.shape[0])
            results.append(function(read(span if is_whole_span else span[rows]), *per_cell))
    return results


def sum_blocks(
    add: Callable[..., None], shape: tuple[int, ...], read: Reader, task: DependentTask
) -> np.ndarray:
    """Return one array, filled by ``add(sums, block, *per_cell)``."""
    sums = np.zeros(shape)
    apply_to_blocks(partial(add, sums), read, task)
    return sums


def fill_tables(
    add: Callable[..., Result], layouts: Sequence[Layout], read: Reader, task: DependentTask
) -> tuple[list[np.ndarray], list[Result]]:
    """Return new tables, filled by ``add(tables, block, *per_cell)``, and its results."""
    tables = [np.zeros(*layout) for layout in layouts]
    return tables, apply_to_blocks(partial(add, tables), read, task)


def apply_to_block(function: Callable[..., Result], read: Reader, task: DependentTask) -> Result:
    """Return the result for the only block of the task."""
    return apply_to_blocks(function, read, task)[0]
