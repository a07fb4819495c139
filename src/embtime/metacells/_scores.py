"""Gene set scores: cell cycle, sex, and the modules that correlate with lateral genes."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from embtime._data.columns import read_labels
from embtime._data.counts import Counts
from embtime._data.genes import find_gene_indices, select_gene_indices
from embtime._data.messages import check_range
from embtime._embedding import lateral_genes as lateral
from embtime._embedding.components import compute_covariance
from embtime._embedding.features import select_adaptive_features
from embtime._numerics.jit import compile_kernel
from embtime._numerics.parallel import limit_workers
from embtime._numerics.statistics import divide_safely
from embtime.errors import MissingKeyError

_BUILTIN_GENE_SETS = {
    "m_score": lateral.MITOSIS_GENES,
    "s_score": lateral.REPLICATION_GENES,
    "xist": lateral.FEMALE_GENES,
    "y_genes": lateral.MALE_GENES,
}
# All thresholds are empirical.
_NON_CYCLING_THRESHOLD = 0.4  # mean of a cell's two scores, each relative to its mean
_MIN_SEX_UMIS = 3  # of an embryo, in the gene set that decides
_MIN_SEX_RATIO = 3  # between the relative levels of the two gene sets
_MIN_SEX_LEVEL = 0.1  # relative to the level in the embryos that express the set


@dataclass(frozen=True)
class GeneSets:
    """Named sets of genes, in each of which a cell's values are summed."""

    names: list[str]
    #: The indices of all their genes, and those genes × sets.
    genes: np.ndarray
    indicator: np.ndarray

    @classmethod
    def from_indices(cls, gene_sets: dict[str, np.ndarray]) -> "GeneSets":
        """Convert the indices of each set's genes."""
        genes = np.unique(np.concatenate([np.empty(0, np.int64), *gene_sets.values()]))
        rows = np.array([np.isin(genes, indices) for indices in gene_sets.values()], float)
        return cls(list(gene_sets), genes, rows.reshape(len(gene_sets), len(genes)).T)

    def sum_cells(self, counts: Counts) -> pd.DataFrame:
        """Return cells × sets."""
        if not self.names:
            return pd.DataFrame(index=pd.RangeIndex(counts.n_cells))
        return self.stack_sums(list(counts.map(self.sum_block, copy=False)))

    def sum_block(self, block: sparse.csr_array) -> np.ndarray:
        """Return the block's rows × sets."""
        values = np.zeros((block.shape[0], len(self.genes)))
        if self.names:
            column_map = np.full(block.shape[1], -1, np.int32)
            column_map[self.genes] = np.arange(len(self.genes))
            _extract_columns(block.indptr, block.indices, block.data, column_map, values)
        return values @ self.indicator

    def stack_sums(self, block_sums: list[np.ndarray]) -> pd.DataFrame:
        """Combine the results of `sum_block`."""
        return pd.DataFrame(np.concatenate(block_sums), columns=self.names)


def cell_cycle(
    cells: AnnData,
    *,
    m_genes: Iterable[str] | None = None,
    s_genes: Iterable[str] | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Score each cell for mitosis and replication.

    Parameters
    ----------
    cells
        Raw counts.
    m_genes, s_genes
        The genes of each phase; by default those of Mittnenzweig et al. 2021.
    layer, gene_symbols
        The layer that contains the counts; the column of ``var`` that contains the gene names.
    n_jobs
        The number of cores.

    Returns
    -------
    A row per cell: ``m_score`` and ``s_score``, the fractions of its UMIs in each set, and
    ``non_cycling``, which is true where the two average under 40% of their means over all cells.
    """
    counts = Counts.from_anndata(cells, layer=layer, gene_symbols=gene_symbols)
    gene_sets = {
        "m_score": _resolve_gene_set(counts, m_genes, "m_genes", "m_score"),
        "s_score": _resolve_gene_set(counts, s_genes, "s_genes", "s_score"),
    }
    with limit_workers(n_jobs):
        scores = score_cell_cycle(GeneSets.from_indices(gene_sets).sum_cells(counts), counts.totals)
    return scores.set_axis(cells.obs_names)


def sex(
    cells: AnnData,
    *,
    embryo_key: str,
    female_genes: Iterable[str] | None = None,
    male_genes: Iterable[str] | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Infer each embryo's sex.

    Parameters
    ----------
    cells
        Raw counts.
    embryo_key
        The column of ``obs`` that names each cell's embryo.
    female_genes, male_genes
        By default Xist, and four genes of the Y chromosome.
    layer, gene_symbols
        The layer that contains the counts; the column of ``var`` that contains the gene names.
    n_jobs
        The number of cores.

    Returns
    -------
    A row per embryo: the UMI fractions ``xist`` and ``y_genes``, and ``sex``, which is
    ``"unclear"`` where there are too few UMIs or both sets are expressed.
    """
    counts = Counts.from_anndata(cells, layer=layer, gene_symbols=gene_symbols)
    embryos = read_labels(cells.obs, embryo_key, "embryo_key")
    gene_sets = {
        "xist": _resolve_gene_set(counts, female_genes, "female_genes", "xist"),
        "y_genes": _resolve_gene_set(counts, male_genes, "male_genes", "y_genes"),
    }
    with limit_workers(n_jobs):
        set_sums = GeneSets.from_indices(gene_sets).sum_cells(counts)
        return classify_sex(set_sums, counts.totals, embryos)


def lateral_modules(
    cells: AnnData,
    lateral_genes: Iterable[str] | None = None,
    *,
    min_correlation: float = 0.1,
    layer: str | None = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Find the modules of variable genes that correlate with known lateral genes.

    Genes are clustered by average linkage on 1 − r, where r is the Pearson correlation of
    log-normalized counts, and the tree is cut at ``1 − min_correlation / 2``.

    Parameters
    ----------
    cells
        Raw counts.
    lateral_genes
        A few genes of each program to exclude; by default the built-in cell-cycle genes.
    min_correlation
        The lowest mean correlation of a gene with the known genes of its module.
    layer, gene_symbols
        The layer that contains the counts; the column of ``var`` that contains the gene names.
    n_jobs
        The number of cores.

    Returns
    -------
    A row per gene: its ``module``, named after a known gene, its ``correlation`` with the known
    genes in it, and whether it was ``given``. Review it, then pass its index as `exclude_genes`.
    """
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform

    check_range("min_correlation", min_correlation, 0, 1)
    counts = Counts.from_anndata(cells, layer=layer, gene_symbols=gene_symbols)
    known_genes = _resolve_gene_set(counts, lateral_genes, "lateral_genes", "m_score", "s_score")
    with limit_workers(n_jobs):
        features = select_adaptive_features(counts, np.ones(counts.n_genes, bool))
        genes = np.union1d(features, known_genes)
        covariance = compute_covariance(counts, genes, float(np.median(counts.totals)))[1]
    std = np.sqrt(np.maximum(np.diag(covariance), 0))
    correlation = divide_safely(covariance, np.outer(std, std))
    tree = linkage(squareform(np.maximum(1 - correlation, 0), checks=False), "average")
    modules = fcluster(tree, 1 - min_correlation / 2, "distance")
    is_known = np.isin(genes, known_genes)
    is_anchor = (modules[:, None] == modules) & is_known
    means = divide_safely((correlation * is_anchor).sum(axis=1), is_anchor.sum(axis=1))
    names = counts.genes[genes]
    table = pd.DataFrame(
        {"module": names[is_anchor.argmax(axis=1)], "correlation": means, "given": is_known},
        index=names.rename("gene"),
    )
    table = table[is_known | (is_anchor.any(axis=1) & (means >= min_correlation))]
    return table.sort_values(["module", "correlation"], ascending=[True, False])


def find_builtin_gene_sets(genes: pd.Index) -> GeneSets:
    """Return every built-in gene set of which the data has a gene."""
    set_names = np.repeat(list(_BUILTIN_GENE_SETS), list(map(len, _BUILTIN_GENE_SETS.values())))
    indices = find_gene_indices(genes, chain(*_BUILTIN_GENE_SETS.values()))
    set_names, indices = set_names[indices >= 0], indices[indices >= 0]
    gene_sets = {str(name): indices[set_names == name] for name in pd.unique(set_names)}
    return GeneSets.from_indices(gene_sets)


def score_cell_cycle(set_sums: pd.DataFrame, totals: np.ndarray) -> pd.DataFrame:
    """Convert UMIs in M and S genes to fractions, and mark the cells that are low in both."""
    table = set_sums[["m_score", "s_score"]].div(np.where(totals > 0, totals, 1), axis=0)
    relative_scores = divide_safely(table.to_numpy(), table.mean().to_numpy())
    return table.assign(non_cycling=relative_scores.mean(axis=1) < _NON_CYCLING_THRESHOLD)


def classify_sex(
    set_sums: pd.DataFrame, totals: np.ndarray, embryos: pd.Categorical
) -> pd.DataFrame:
    """Classify each embryo's sex by its pooled UMIs of Xist and of Y genes."""
    columns = ["xist", "y_genes"]
    cells = set_sums.reindex(columns=columns, fill_value=0).assign(total=totals)
    pooled = cells.groupby(embryos, observed=False).sum()
    table = pooled[columns].div(pooled["total"].clip(lower=1), axis=0)
    # Each fraction is relative to its level in the embryos that express the set. The floor keeps
    # background from being taken for that level where all embryos have one sex.
    baseline = divide_safely((table**2).sum().to_numpy(), table.sum().to_numpy())
    levels = divide_safely(table.to_numpy(), np.maximum(baseline, _MIN_SEX_LEVEL * baseline.max()))
    is_female, is_male = (
        (pooled[columns].to_numpy() >= _MIN_SEX_UMIS)
        & (levels > _MIN_SEX_RATIO * levels[:, ::-1])
        & (levels > _MIN_SEX_LEVEL)
    ).T
    labels = np.select([is_female, is_male], ["female", "male"], "unclear")
    table["sex"] = pd.Categorical(labels, categories=["female", "male", "unclear"])
    return table.set_axis(pd.Index(embryos.categories, dtype=object, name="embryo"))


def _resolve_gene_set(
    counts: Counts, user_genes: Iterable[str] | None, parameter_name: str, *default_sets: str
) -> np.ndarray:
    if user_genes is not None:
        return select_gene_indices(counts.genes, user_genes, parameter_name)
    names = tuple(chain(*(_BUILTIN_GENE_SETS[name] for name in default_sets)))
    if not len(indices := lateral.find_present_genes(counts.genes, names)):
        raise MissingKeyError(
            f"The data has none of the built-in mouse genes for `{parameter_name}`. Set it, or "
            "name a column of symbols with `gene_symbols`."
        )
    return indices


@compile_kernel
def _extract_columns(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    column_map: np.ndarray,
    values: np.ndarray,
) -> None:
    for row in range(len(values)):
        for entry in range(np.uint32(indptr[row]), np.uint32(indptr[row + 1])):
            column = column_map[np.uint32(indices[entry])]
            if column >= 0:
                values[row, column] = data[entry]
