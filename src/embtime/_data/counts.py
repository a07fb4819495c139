"""The block reader, through which every method reads an expression matrix."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import accumulate, chain, groupby, pairwise, starmap
from operator import attrgetter, iadd
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from embtime._data.block_cache import CompactBlock, store_blocks
from embtime._data.block_tasks import (
    Block,
    Layout,
    Reader,
    apply_to_block,
    apply_to_blocks,
    create_task,
    fill_tables,
    sum_blocks,
)
from embtime._data.genes import get_gene_names, is_raw_layer
from embtime._data.matrices import (
    BLOCK_ROWS,
    add_rows,
    copy_as_canonical,
    replace_values,
    return_block,
    stack_blocks,
    view_as_csr,
)
from embtime._data.messages import format_names
from embtime._data.storage import Loader, create_span_loaders, narrow_loader
from embtime._data.validation import MatrixSummary, Scale, ValueConstraint, ValueKind
from embtime._numerics.parallel import (
    DependentTask,
    count_cluster_threads,
    persist_on_cluster,
    run_tasks,
    split_range,
)
from embtime.errors import InputError, InputTypeError, MissingKeyError

Result = TypeVar("Result")

_MAX_NATURAL_LOG = np.log1p(10_000)  # the usual target of scanpy and Seurat
_MAX_PENDING_BYTES = 2**30  # of partial sums held at once, for any number of cores
# A reduction has about `_REDUCTION_TASK_COUNT` tasks, each of which allocates one array of sums.
_REDUCTION_TASK_COUNT = 16
# A task has a block for every so many sums, up to a limit, which amortizes their allocation.
_SUMS_PER_BLOCK, _MAX_MIN_BLOCKS_PER_TASK = 2**19, 9
_MIN_LOADED_BLOCK_ROWS = 256  # on average; smaller blocks cost more to process than to merge
_TASKS_PER_CLUSTER_THREAD = 8  # in one pass; each task costs the driver milliseconds


@dataclass(frozen=True)
class Counts:
    """A cells × genes matrix whose values are validated as they are read.

    Blocks are canonical float64 ``csr_array`` objects, for any storage and dtype. With
    ``copy=False`` they are views instead, as `matrices.view_as_csr` describes.
    """

    spans: list[tuple[slice, Loader]]
    n_cells: int
    genes: pd.Index
    constraint: ValueConstraint
    #: Which rows of the underlying matrix are included; ``None`` includes all.
    cell_mask: np.ndarray | None = None
    #: The result of `load_subset`, which is processed locally even with a client.
    is_loaded: bool = False

    @classmethod
    def from_anndata(
        cls,
        adata: AnnData,
        *,
        layer: str | None = None,
        gene_symbols: str | None = None,
        values: ValueKind = "counts",
    ) -> "Counts":
        """Open ``adata.X``, a layer or ``adata.raw``, which must contain this kind of `values`.

        ``layer="raw"`` opens ``adata.raw`` if no layer has that name. `genes` are then those of
        ``adata.raw.var``, which may differ from ``adata.var``.
        """
        check_anndata(adata)
        layers = [key for key in adata.layers if key is not None]
        layers += ["raw"] if is_raw_layer(adata, "raw") else []
        if layer is not None and layer not in layers:
            raise MissingKeyError(
                f"There is no layer {layer!r}. Omit `layer` to use X, or use one of: "
                f"{format_names(layers)}."
            )
        if adata.isbacked and adata.is_view:
            raise InputError("This is a view of a backed file. Convert it with `.to_memory()`.")
        matrix, name = _get_matrix(adata, layer)
        if matrix is None:
            raise InputError(
                f"`X` is empty. Name the counts with `layer` (layers here: {format_names(layers)})."
            )
        if 0 in matrix.shape:
            raise InputError(f"{name} has shape {matrix.shape}. Pass at least one cell and gene.")
        constraint = ValueConstraint(name, values, tuple(key for key in layers if key != layer))
        genes = get_gene_names(adata, gene_symbols, layer=layer)
        return cls(create_span_loaders(matrix, name), adata.n_obs, genes, constraint)

    @classmethod
    def create_without_genes(cls, cell_count: int) -> "Counts":
        """Represent cells that have only an embedding. Each has a total of 1, so none is empty."""
        spans = create_span_loaders(sparse.csr_array((cell_count, 0)), "`X`")
        constraint = ValueConstraint("`X`", "normalized")
        counts = cls(spans, cell_count, pd.Index([], dtype=object), constraint)
        flags = {"has_duplicates": False, "has_negatives": False, "has_fractions": False}
        summary = MatrixSummary(np.ones(cell_count), "log", **flags)
        return counts._attach_summary(summary)

    @property
    def name(self) -> str:
        """The matrix's name in messages."""
        return self.constraint.name

    @property
    def n_genes(self) -> int:
        """The number of genes."""
        return len(self.genes)

    @property
    def totals(self) -> np.ndarray:
        """Each cell's sum; on a log `scale`, of absolute values."""
        return self._summary.totals

    @property
    def scale(self) -> Scale:
        """The scale of the values, which is detected if they were opened as ``"normalized"``."""
        return "counts" if self.constraint.kind == "counts" else self._summary.scale

    @property
    def has_negatives(self) -> bool:
        """Whether log-scale values are negative anywhere, as z-scores are."""
        return self.scale == "log" and self._summary.has_negatives

    @property
    def effective_depth(self) -> float:
        """The UMIs of a typical cell; estimated, for normalized values on a linear `scale`."""
        is_estimated = self.constraint.kind == "normalized"
        return self._summary.effective_depth if is_estimated else float(np.median(self.totals))

    @property
    def log_base(self) -> float:
        """The presumed base of log-scale values: e if they fit log1p(counts per 10,000), else 2."""
        is_natural = not self.has_negatives and self._summary.max_value <= _MAX_NATURAL_LOG
        return np.e if is_natural else 2.0

    def subset(self, cells: np.ndarray) -> "Counts":
        """Select cells by a boolean mask, without reading or copying any."""
        cell_mask = np.ones(self.n_cells, bool) if self.cell_mask is None else self.cell_mask.copy()
        cell_mask[cell_mask] = cells
        subset = replace(self, cell_mask=cell_mask, n_cells=int(cell_mask.sum()))
        if not self._is_validated:
            return subset
        return subset._attach_summary(self._summary._replace(totals=self.totals[cells]))

    def load_subset(self) -> "Counts":
        """Read a small subset into memory, so that repeated passes over it are cheap."""
        summary = self._summary
        blocks = list(self.map(return_block, copy=False))
        if len(blocks) * _MIN_LOADED_BLOCK_ROWS > self.n_cells:
            spans = create_span_loaders(stack_blocks(blocks), self.name)
        else:
            loaders = [partial(return_block, block) for block in blocks]
            spans = _create_spans([block.shape[0] for block in blocks], loaders)
        return replace(self, spans=spans, cell_mask=None, is_loaded=True)._attach_summary(summary)

    def cache_genes(self, genes: np.ndarray) -> "Counts":
        """Read the genes at these indices once, for repeated passes that use no others.

        The result has the same shape, blocks and `totals`, and zeros in the other genes. With a
        client it stays on the workers, so use it only within the same `limit_workers` block.
        """
        summary, blocks = self._summary, self._list_blocks(())
        compact = partial(CompactBlock.from_columns, genes, self.scale == "counts")
        if self._count_cluster_threads():
            read_block = partial(apply_to_block, compact, self._create_reader(copy=False))
            loaders = persist_on_cluster(read_block, [create_task([block]) for block in blocks])
        else:
            loaders = store_blocks(self.map(compact, label="Reading features", copy=False))
        spans = _create_spans([block.row_count for block in blocks], loaders)
        summary = summary._replace(has_duplicates=False, has_fractions=False)
        return replace(self, spans=spans, cell_mask=None)._attach_summary(summary)

    def map(
        self,
        function: Callable[..., Result],
        *per_cell: np.ndarray,
        label: str | None = None,
        copy: bool = True,
    ) -> Iterator[Result]:
        """Yield ``function(block, *its rows of each per_cell array)`` for each block in order.

        `function` may run on another thread or machine, so it must return what it computes.
        """
        return self._map_blocks(function, self._create_reader(copy), per_cell, label)

    def fold(
        self, add: Callable[..., None], shape: tuple[int, ...], *per_cell: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yield partial sums, accumulated by ``add(sums, block, *per_cell rows)`` on views."""
        blocks = self._list_blocks(per_cell)
        entry_count = math.prod(shape)
        min_size = min(math.ceil(entry_count / _SUMS_PER_BLOCK), _MAX_MIN_BLOCKS_PER_TASK)
        task_size = max(1, min_size, len(blocks) // _REDUCTION_TASK_COUNT)
        return self._run_tasks(
            partial(sum_blocks, add, shape, self._create_reader(copy=False)),
            [blocks[task] for task in split_range(len(blocks), task_size)],
            "Summing counts",
            max(2, _MAX_PENDING_BYTES // max(1, 8 * entry_count)),
        )

    def accumulate(
        self, add: Callable[..., Result], layouts: Sequence[Layout], *per_cell: np.ndarray
    ) -> tuple[list[np.ndarray], list[Result]]:
        """Return tables filled by ``add(tables, block, *per_cell rows)``, and its results.

        Unlike in `fold`, threads share the tables and blocks arrive in any order. So `add` must
        lock what it writes, and its sums must be exact.
        """
        if not (thread_count := self._count_cluster_threads()):
            tables = [np.zeros(*layout) for layout in layouts]
            add_shared = partial(add, tables)
            return tables, list(self.map(add_shared, *per_cell, label="Summing counts", copy=False))
        blocks = self._list_blocks(per_cell)
        task_size = math.ceil(len(blocks) / min(thread_count, _REDUCTION_TASK_COUNT))
        groups = [blocks[task] for task in split_range(len(blocks), task_size)]
        fill = partial(fill_tables, add, layouts, self._create_reader(copy=False))
        outputs = self._run_tasks(fill, groups, "Summing counts")
        tables, results = next(outputs)
        for parts, task_results in outputs:
            tables = list(map(iadd, tables, parts))
            results += task_results
        return tables, results

    def take(
        self, genes: np.ndarray | None = None, precision: type = np.float64
    ) -> sparse.csr_array:
        """Load all cells, for the genes at these indices."""
        read = partial(copy_as_canonical, genes=genes, precision=precision)
        return stack_blocks(list(self.map(read, copy=False)))

    def sum_by(
        self,
        codes: np.ndarray,
        n_groups: int,
        transform: Callable[[np.ndarray], np.ndarray] | None = None,
        precision: type = np.float64,
        weights: np.ndarray | None = None,
    ) -> np.ndarray:
        """Sum the cells of each group, groups × genes. Cells with a negative code are skipped.

        `transform` is first applied to the stored values, in `precision`, and must map zero to
        zero. Each cell's values are then multiplied by its weight.
        """
        shape = (n_groups, self.n_genes)
        weights = np.ones(self.n_cells) if weights is None else weights
        parts = self.fold(partial(_add_block, transform, precision), shape, codes, weights)
        return reduce(iadd, parts) if self.n_cells else np.zeros(shape)

    @cached_property
    def _summary(self) -> MatrixSummary:
        summarize = self.constraint.summarize_block
        blocks = self._map_blocks(summarize, view_as_csr, (), "Checking counts")
        return self.constraint.merge_summaries(blocks)

    @property
    def _is_validated(self) -> bool:
        return "_summary" in self.__dict__

    def _attach_summary(self, summary: MatrixSummary) -> "Counts":
        self.__dict__["_summary"] = summary
        return self

    def _create_reader(self, copy: bool) -> Reader:
        if self._is_validated or self.constraint.kind == "normalized":
            return _choose_reader(self._summary, copy)
        return partial(_validate_and_read, self.constraint, copy)

    def _map_blocks(
        self,
        function: Callable[..., Result],
        read: Reader,
        per_cell: tuple[np.ndarray, ...],
        label: str | None,
    ) -> Iterator[Result]:
        blocks = self._list_blocks(per_cell)
        if thread_count := self._count_cluster_threads():
            task_size = math.ceil(len(blocks) / (_TASKS_PER_CLUSTER_THREAD * thread_count))
            groups = [blocks[task] for task in split_range(len(blocks), max(1, task_size))]
        else:
            groups = [list(group) for _, group in groupby(blocks, attrgetter("load_span"))]
        apply = partial(apply_to_blocks, function, read)
        return chain.from_iterable(self._run_tasks(apply, groups, label))

    def _count_cluster_threads(self) -> int:
        return 0 if self.is_loaded else count_cluster_threads()

    def _run_tasks(
        self,
        function: Callable[[DependentTask], Result],
        groups: list[list[Block]],
        label: str | None,
        max_pending: int = sys.maxsize,
    ) -> Iterator[Result]:
        return run_tasks(
            function,
            list(map(create_task, groups)),
            label=label,
            on="threads" if self.is_loaded else "cluster or threads",
            max_pending=max_pending,
        )

    def _list_blocks(self, per_cell: tuple[np.ndarray, ...]) -> list[Block]:
        blocks, start = [], 0
        for span, load_span in self.spans:
            for rows in split_range(span.stop - span.start, BLOCK_ROWS):
                row_indices = np.arange(rows.start, rows.stop)
                if self.cell_mask is not None:
                    row_indices = row_indices[self.cell_mask[span][rows]]
                if not (row_count := len(row_indices)):
                    continue
                arguments = [array[start : start + row_count] for array in per_cell]
                if row_count == rows.stop - rows.start:
                    blocks.append(Block(load_span, rows, row_count, arguments))
                elif load_rows := narrow_loader(load_span, row_indices):
                    blocks.append(Block(load_rows, slice(0, row_count), row_count, arguments))
                else:
                    blocks.append(Block(load_span, row_indices, row_count, arguments))
                start += row_count
        return blocks


def check_anndata(adata: object) -> None:
    """Raise unless this is an AnnData; load its ``obs`` and ``var`` if they are lazy."""
    if not isinstance(adata, AnnData):
        raise InputTypeError(
            f"Expected an AnnData, not {type(adata).__name__}. Read files with `anndata.read_h5ad`."
        )
    for name in ("obs", "var"):
        if not isinstance(table := getattr(adata, name), pd.DataFrame):
            setattr(adata, name, load_table(table))


def has_matrix(adata: AnnData) -> bool:
    """Return whether ``adata.X`` exists and has at least one gene."""
    has_x = "X" in adata.file if adata.isbacked else adata.X is not None
    # anndata 0.12.0 writes an absent X as an HDF5 dataset without a shape.
    return has_x and adata.n_vars > 0 and adata.X.shape is not None


def load_table(table: Any) -> Any:
    """Load a table that ``anndata.experimental.read_lazy`` left on disk."""
    return table if table is None or isinstance(table, pd.DataFrame) else table.to_memory()


def _get_matrix(adata: AnnData, layer: str | None) -> tuple[Any, str]:
    if layer is None:
        return adata.X if has_matrix(adata) else None, "`X`"
    if is_raw_layer(adata, layer):
        return adata.raw.X, "`raw.X`"
    return adata.layers[layer], f"`layers[{layer!r}]`"


def _create_spans(row_counts: list[int], loaders: Sequence[Loader]) -> list[tuple[slice, Loader]]:
    return list(
        zip(starmap(slice, pairwise(accumulate(row_counts, initial=0))), loaders, strict=True)
    )


def _choose_reader(summary: MatrixSummary, copy: bool) -> Reader:
    read = copy_as_canonical if copy or summary.has_duplicates else view_as_csr
    if summary.scale == "counts" and summary.has_fractions:
        return partial(_correct_and_read, np.rint, read)
    if summary.scale == "linear" and summary.has_negatives:  # left by background subtraction
        return partial(_correct_and_read, partial(np.maximum, 0), read)
    return read


def _correct_and_read(
    correct: Callable[[np.ndarray], np.ndarray], read: Reader, rows: Any
) -> sparse.csr_array:
    block = view_as_csr(rows)
    return read(replace_values(block, correct(block.data)))


def _validate_and_read(constraint: ValueConstraint, copy: bool, rows: Any) -> sparse.csr_array:
    block = view_as_csr(rows)
    summary = constraint.merge_summaries([constraint.summarize_block(block)])
    return _choose_reader(summary, copy)(block)


def _add_block(
    transform: Any,
    precision: type,
    sums: np.ndarray,
    block: sparse.csr_array,
    codes: np.ndarray,
    weights: np.ndarray,
) -> None:
    if transform is not None:
        block = replace_values(block, transform(block.data.astype(precision)))
    add_rows(sums, block, codes, weights)
