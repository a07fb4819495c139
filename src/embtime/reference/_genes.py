"""Genes that mark a label of the reference, or that change along its paths."""

from collections.abc import Iterable
from functools import partial, reduce
from operator import iadd

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from embtime._data.counts import Counts
from embtime._data.genes import select_gene_indices
from embtime._data.matrices import copy_as_canonical
from embtime._data.messages import check_range
from embtime._numerics.jit import compile_kernel
from embtime._numerics.parallel import limit_workers, run_tasks, split_range
from embtime._numerics.statistics import compute_qvalues, divide_safely
from embtime.errors import InputError, MissingKeyError
from embtime.reference._pseudotime import build_spline_bases
from embtime.reference._store import ReferenceLabels, read_record

_VALUES_PER_TASK = 10**7
_VALUES_PER_PASS = 21 * 10**8  # cells × genes that are transposed in one pass; 3 GB if 18% are set
_MAX_PASSES = 8
_LABEL_BITS, _MAX_GENES_PER_TASK = 20, 2**12  # with the 31 bits of a value, an int64 sort key
_MIN_DETECTIONS = 5  # cells of a path
_PEAK_GRID_POINTS = 100
_PEAK_QUANTILES = (0.01, 0.99)  # of pseudotime; a spline is unstable beyond them


def markers(
    reference: AnnData, *, n_genes: int | None = 50, n_jobs: int | None = None
) -> pd.DataFrame:
    """Find the genes that are higher in each label than in all other labeled cells.

    The test is Wilcoxon's rank sum, two-sided and corrected for ties, on normalized expression.
    Cells are its replicates and batches are ignored, so use the p-values for ranking.

    Parameters
    ----------
    reference
        The result of :func:`build`.
    n_genes
        The maximum number of genes to list for each label, or ``None`` for all that are higher in
        it.
    n_jobs
        The number of cores. Results do not depend on it.

    Returns
    -------
    A row for each label and gene, best first: ``label``, ``gene``, ``score`` (z), ``log2_fold``
    (the difference in mean log2 expression), ``detected`` and ``detected_elsewhere`` (fractions of
    cells), ``pvalue``, and ``qvalue`` (Benjamini–Hochberg, over all genes within the label).
    """
    from scipy.special import ndtr

    labels = ReferenceLabels.from_reference(reference)
    if n_genes is not None:
        check_range("n_genes", n_genes, 1)
    source = Counts.from_anndata(reference, values="non-negative").subset(labels.codes >= 0)
    n_inside, n_cells = labels.sizes[:, None], source.n_cells
    with limit_workers(n_jobs):
        ranks, squares, levels, detections = _sum_by_label(source, labels.codes[labels.codes >= 0])

    def compute_means(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return sums / n_inside, (sums.sum(axis=0) - sums) / (n_cells - n_inside)

    mean_rank = ranks.sum(axis=0) / n_cells
    variance = np.maximum(squares.sum(axis=0) / n_cells - mean_rank**2, 0)
    standard_error = np.sqrt(variance * (n_cells - n_inside) / (n_inside * (n_cells - 1)))
    scores = divide_safely(compute_means(ranks)[0] - mean_rank, standard_error)
    pvalues = 2 * ndtr(-np.abs(scores))
    detected, elsewhere = compute_means(detections)
    statistics = {
        "score": scores,
        "log2_fold": np.subtract(*compute_means(levels)),
        "detected": detected,
        "detected_elsewhere": elsewhere,
        "pvalue": pvalues,
        "qvalue": np.array([compute_qvalues(row) for row in pvalues]),
    }
    tables = []
    for code, label in enumerate(labels.names):
        gene_order = np.argsort(-scores[code], kind="stable")[: (scores[code] > 0).sum()][:n_genes]
        values = {name: matrix[code, gene_order] for name, matrix in statistics.items()}
        tables.append(pd.DataFrame({"label": label, "gene": source.genes[gene_order], **values}))
    return pd.concat(tables, ignore_index=True)


def _sum_by_label(source: Counts, codes: np.ndarray) -> np.ndarray:
    """Sum ranks, their squares, expression and detections: 4 × labels × genes."""
    task_size = int(np.clip(_VALUES_PER_TASK // source.n_cells, 1, _MAX_GENES_PER_TASK))

    def sum_genes(blocks: list[tuple[np.ndarray, np.ndarray]], genes: slice) -> np.ndarray:
        keys = np.concatenate([k[bounds[genes.start] : bounds[genes.stop]] for bounds, k in blocks])
        keys.sort()
        values = (keys >> _LABEL_BITS & 0x7FFFFFFF).astype(np.int32).view(np.float32)
        sums = np.zeros((genes.stop - genes.start, label_count, 4))
        sizes = sum(np.diff(bounds[genes.start : genes.stop + 1]) for bounds, _ in blocks)
        _add_ranks(keys, values, np.asarray(sizes, np.int64), source.n_cells, sums)
        return sums

    # Ranking needs the values by gene, and only one range of genes is transposed at a time.
    label_count = int(codes.max()) + 1
    sums: list[np.ndarray] = []
    pass_count = min(-(-source.n_cells * source.n_genes // _VALUES_PER_PASS), _MAX_PASSES)
    for genes in split_range(source.n_genes, -(-source.n_genes // pass_count)):
        blocks = list(source.map(partial(_build_sort_keys, genes, task_size), codes, copy=False))
        tasks = split_range(genes.stop - genes.start, task_size)
        sums.extend(run_tasks(partial(sum_genes, blocks), tasks, label="Ranking cells"))
        blocks.clear()
    return np.concatenate(sums).T


def _build_sort_keys(
    genes: slice, task_size: int, block: sparse.csr_array, codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each gene's offset, and keys that sort by gene within a task, value and label."""
    values = copy_as_canonical(block, np.arange(genes.start, genes.stop), np.float32).tocsc()
    # The bits of positive floats sort as the floats do.
    keys = values.data.view(np.int32).astype(np.int64) << _LABEL_BITS
    keys |= codes.astype(np.int64)[values.indices]
    gene_keys = np.arange(values.shape[1]) % task_size << 31 + _LABEL_BITS
    keys |= np.repeat(gene_keys, np.diff(values.indptr))
    return values.indptr, keys


@compile_kernel
def _add_ranks(
    keys: np.ndarray, values: np.ndarray, sizes: np.ndarray, cell_count: int, sums: np.ndarray
) -> None:
    """Add sorted entries to genes × labels × 4 `sums`. Ranks are relative to that of the zeros."""
    first = 0
    for gene, size in enumerate(sizes):
        stop, offset = first + size, (cell_count - size) / 2 - first
        while first < stop:
            last = first + 1
            while last < stop and values[last] == values[first]:
                last += 1
            rank = offset + (first + last) / 2
            for entry in range(first, last):
                label = keys[entry] & (1 << _LABEL_BITS) - 1
                sums[gene, label, 0] += rank
                sums[gene, label, 1] += rank**2
                sums[gene, label, 2] += values[entry]
                sums[gene, label, 3] += 1
            first = last


def dynamic_genes(
    reference: AnnData,
    *,
    genes: Iterable[str] | None = None,
    df: int = 5,
    n_groups: int = 4,
    alpha: float = 0.05,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Test genes for a change along each path of :func:`pseudotime`, and group them by their peak.

    Each gene detected in five of a path's cells is fitted by a cubic spline with Gaussian errors,
    which an F test compares with a constant. Pseudotime comes from the same cells, so the p-values
    are optimistic.

    Parameters
    ----------
    reference
        A reference with a pseudotime.
    genes
        The genes to test, such as transcription factors. By default, all.
    df
        The spline's degrees of freedom, besides the constant.
    n_groups
        The number of equal spans of pseudotime into which peaks are grouped.
    alpha
        The adjusted p-value below which a gene gets a group.
    n_jobs
        The number of cores. Results do not depend on it.

    Returns
    -------
    A row for each path and gene, best first: ``path``, ``gene``, ``r_squared``, ``pvalue``,
    ``adjusted_pvalue`` (Holm, within the path), ``peak`` (a pseudotime), and ``group`` (from 0,
    and missing for genes that do not change).

    Notes
    -----
    For :math:`n` cells, :math:`F = (R^2 / df) / ((1 - R^2) / (n - df - 1))`.

    Examples
    --------
    >>> table = et.reference.dynamic_genes(reference)
    >>> table.groupby("path").head(10)
    """
    path_names = read_record(reference).path_names
    if not path_names:
        raise MissingKeyError("This reference has no paths. Run `et.reference.pseudotime` first.")
    check_range("df", df, 3, 50)
    check_range("n_groups", n_groups, 1)
    check_range("alpha", alpha, 0, 1)
    source = Counts.from_anndata(reference, values="non-negative")
    gene_indices = (
        np.arange(source.n_genes)
        if genes is None
        else select_gene_indices(source.genes, genes, "genes")
    )

    tables = []
    for path, times in zip(path_names, reference.obsm["paths"].T, strict=True):
        cells, times = source.subset(np.isfinite(times)), times[np.isfinite(times)]
        if len(times) <= df + 1:
            raise InputError(f"Path {path!r} has only {len(times)} cells. Decrease `df`.")
        with limit_workers(n_jobs):
            table = _test_splines(cells, gene_indices, times, df)
        peak_group = np.minimum(table["peak"] / times.max() * n_groups, n_groups - 1).astype(int)
        table["group"] = peak_group.astype("Int64").where(table["adjusted_pvalue"] < alpha)
        table.insert(0, "path", path)
        tables.append(table.sort_values("r_squared", ascending=False, kind="stable"))
    return pd.concat(tables, ignore_index=True)


def _test_splines(cells: Counts, genes: np.ndarray, times: np.ndarray, df: int) -> pd.DataFrame:
    from scipy.special import betainc

    start, stop = np.quantile(times, _PEAK_QUANTILES)
    grid = np.linspace(start, stop, _PEAK_GRID_POINTS)
    cell_basis, grid_basis = build_spline_bases(times, grid, df)
    n_cells, n_terms = cell_basis.shape
    parts = cells.fold(
        _add_spline_block, (cells.n_genes, 3 + n_terms), np.ascontiguousarray(cell_basis)
    )
    sums = reduce(iadd, parts)
    genes = genes[sums[genes, 0] >= _MIN_DETECTIONS]
    constant, coefficients = sums[genes, 1] ** 2 / n_cells, sums[genes, 3:]
    total = sums[genes, 2] - constant
    explained = np.clip(divide_safely((coefficients**2).sum(axis=1) - constant, total), 0, 1)
    pvalues = betainc((n_cells - n_terms) / 2, (n_terms - 1) / 2, 1 - explained)
    return pd.DataFrame(
        {
            "gene": cells.genes[genes],
            "r_squared": explained,
            "pvalue": pvalues,
            "adjusted_pvalue": _adjust_by_holm(pvalues),
            "peak": grid[(coefficients @ grid_basis.T).argmax(axis=1)],
        }
    )


def _add_spline_block(sums: np.ndarray, block: sparse.csr_array, bases: np.ndarray) -> None:
    _add_basis_products(block.indptr, block.indices, block.data, bases, sums)


@compile_kernel
def _add_basis_products(
    indptr: np.ndarray, genes: np.ndarray, data: np.ndarray, bases: np.ndarray, sums: np.ndarray
) -> None:
    """Add, for each gene, its detections, values, squares, and products with the bases."""
    for cell in range(len(bases)):
        for entry in range(np.uint32(indptr[cell]), np.uint32(indptr[cell + 1])):
            gene, value = np.uint32(genes[entry]), np.float64(data[entry])
            sums[gene, 0] += value > 0
            sums[gene, 1] += value
            sums[gene, 2] += value * value
            for term in range(bases.shape[1]):
                sums[gene, 3 + term] += value * bases[cell, term]


def _adjust_by_holm(pvalues: np.ndarray) -> np.ndarray:
    order = np.argsort(pvalues)
    adjusted = np.empty_like(pvalues)
    adjusted[order] = np.maximum.accumulate(pvalues[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)
