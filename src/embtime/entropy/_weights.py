"""Scores of all pairs of genes, reduced to gene weights or collected in matrices."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd
from anndata import AnnData

from embtime._data.counts import Counts
from embtime._data.genes import select_gene_indices
from embtime._data.messages import format_names, warn
from embtime._numerics.parallel import limit_workers
from embtime._numerics.statistics import divide_safely
from embtime.entropy._equation import EpRule, check_ep_rule, compute_sort_scores
from embtime.entropy._overlaps import map_overlaps, order_genes
from embtime.entropy._states import DEFAULT_MIN_MASS, MinorityStates, compute_minority_states
from embtime.errors import InputError, LimitError

MAX_MATRIX_GENES = 10_000  # 800 MB per matrix
_MAX_WEIGHTED_GENES = 100_000
Result = TypeVar("Result")


class PairScores(NamedTuple):
    """Two symmetric tables: genes × genes, or cell states × cell states."""

    #: Entropy sort score, from −1 to 1. Positive where two genes are high in the same cells.
    ess: pd.DataFrame
    #: Error potential. A pair with a positive value is an edge.
    ep: pd.DataFrame


def weights(
    adata: AnnData,
    *,
    exclude_genes: Iterable[str] | None = None,
    min_mass: float = DEFAULT_MIN_MASS,
    keep_rare: bool = False,
    ep_rule: EpRule = "all",
    layer: str | None = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    r"""Weight each gene by how tightly it belongs to a small co-expressed group.

    This is continuous entropy sort feature weighting (Radley et al. 2024, Development 151,
    dev202832). Choose features by descending ``norm_weight``.

    Parameters
    ----------
    adata
        Cells × genes, non-negative and not log-transformed. Depth is not normalized.
    exclude_genes
        Genes to exclude, such as those from :func:`batch_genes`.
    min_mass
        A gene must be on, and off, in this many cells, counted in scaled expression.
    keep_rare
        Scale a gene by its maximum where its 97.5th percentile is zero. Otherwise genes detected
        in under 2.5% of the cells drop out.
    ep_rule
        Whether ``"all"`` or ``"any"`` of a pair's error terms must be positive for an edge.
    layer, gene_symbols
        The layer that contains expression, and the column of ``var`` that contains gene names.
    n_jobs
        The number of cores; the result does not depend on it.

    Returns
    -------
    A row for every gene of `adata`, in its order: ``weight`` (mean absolute ESS of the gene's
    edges, weighted by EP), ``norm_weight`` (that divided by ``degree``, the number of edges),
    ``mass``, ``flipped`` and ``kept``. Genes that are not kept, or have no edge, have weight zero.
    `adata` is not modified.

    Notes
    -----
    With ESS and EP as in :func:`pair_scores`, and :math:`E_i = \{j : \mathrm{EP}_{ij} > 0\}` the
    edges of gene :math:`i`,

    .. math:: w_i = \frac{\sum_{j \in E_i} \mathrm{EP}_{ij} |\mathrm{ESS}_{ij}|}
        {\sum_{j \in E_i} \mathrm{EP}_{ij}},

    and ``norm_weight`` is :math:`w_i / |E_i|`.

    Examples
    --------
    >>> features = et.entropy.weights(cells)["norm_weight"].nlargest(1000).index
    """
    check_ep_rule(ep_rule)
    counts = Counts.from_anndata(
        adata, layer=layer, gene_symbols=gene_symbols, values="non-negative"
    )
    genes = find_included_genes(counts, exclude_genes)
    with limit_workers(n_jobs):
        states = compute_minority_states(counts, genes, min_mass=min_mass, keep_rare=keep_rare)
        return build_weight_table(states, counts.genes, ep_rule)


def pair_scores(
    adata: AnnData,
    genes: Iterable[str] | None = None,
    *,
    min_mass: float = DEFAULT_MIN_MASS,
    keep_rare: bool = False,
    ep_rule: EpRule = "all",
    layer: str | None = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
) -> PairScores:
    r"""Score every pair of `genes` by entropy sorting (Radley et al. 2024).

    Parameters
    ----------
    adata
        Cells × genes, non-negative and not log-transformed.
    genes
        At most 10,000 genes; by default all.
    min_mass, keep_rare, ep_rule, layer, gene_symbols, n_jobs
        As in :func:`weights`.

    Returns
    -------
    The tables ``ess`` and ``ep``, over the genes that pass the filter. The sign of ESS refers to
    expression, whereas the authors' refers to minority states.

    Notes
    -----
    Each gene is scaled to [0, 1], and replaced by its complement if its mean is at least ½. Let
    :math:`a \le b` be the means of two such minority states, :math:`x` the mean of their
    elementwise minimum, and :math:`h` the binary entropy. Then

    .. math::

        H(x) = a\,h\!\left(\frac{x}{a}\right) + (1 - a)\,h\!\left(\frac{b - x}{1 - a}\right),
        \qquad \mathrm{ESS} = \operatorname{sign}(x - ab) \left(1 - \frac{H(x)}{h(b)}\right).

    EP is the excess entropy per mismatched cell, minus that under independence. For :math:`n` cells
    and :math:`x < ab`, it is :math:`((H(x) - H(0)) / x - h(b) / ab) / n`.

    Examples
    --------
    >>> ess, ep = et.entropy.pair_scores(cells, ["T", "Mixl1", "Sox2"])
    """
    check_ep_rule(ep_rule)
    counts = Counts.from_anndata(
        adata, layer=layer, gene_symbols=gene_symbols, values="non-negative"
    )
    gene_indices = (
        np.arange(counts.n_genes)
        if genes is None
        else select_gene_indices(counts.genes, genes, "genes")
    )
    if len(gene_indices) > MAX_MATRIX_GENES:
        raise LimitError(
            f"Tables of pairs take at most {MAX_MATRIX_GENES:,} genes, not {len(gene_indices):,}. "
            "Set `genes` to the top genes of `embtime.entropy.weights`."
        )
    with limit_workers(n_jobs):
        states = compute_minority_states(
            counts, gene_indices, min_mass=min_mass, keep_rare=keep_rare
        )
        ess, ep = compute_score_matrices(states, ep_rule)
    if genes is not None and len(filtered_indices := np.setdiff1d(gene_indices, states.genes)):
        warn(
            "These genes are too rare or too uniform for `min_mass`: "
            f"{format_names(counts.genes[filtered_indices])}."
        )
    sign = np.where(states.flipped, -1, 1)
    ess *= sign
    ess *= sign[:, None]
    names = counts.genes[states.genes].rename("gene")
    return PairScores(*(pd.DataFrame(scores, names, names, copy=False) for scores in (ess, ep)))


def find_included_genes(counts: Counts, exclude_genes: Iterable[str] | None) -> np.ndarray | None:
    """Return the indices of the genes that are not excluded, or ``None`` if none is excluded."""
    names = [exclude_genes] if isinstance(exclude_genes, str) else exclude_genes
    if names is None or not (names := list(names)):
        return None
    excluded = select_gene_indices(counts.genes, names, "exclude_genes")
    if len(excluded) == counts.n_genes:
        raise InputError("`exclude_genes` names every gene. Exclude fewer genes.")
    return np.setdiff1d(np.arange(counts.n_genes), excluded)


def build_weight_table(states: MinorityStates, names: pd.Index, ep_rule: EpRule) -> pd.DataFrame:
    """Return the table of `weights`, with zeros for the `names` that are not in `states`."""
    if len(states.genes) > _MAX_WEIGHTED_GENES:
        raise LimitError(
            f"{len(states.genes):,} genes pass the filter, and at most {_MAX_WEIGHTED_GENES:,} "
            "can be weighted. Check that genes are the columns, or increase `min_mass`."
        )
    weight, degree = _compute_gene_weights(states, ep_rule)
    columns = {
        "weight": weight,
        "norm_weight": divide_safely(weight, degree),
        "degree": degree,
        "mass": states.mass,
        "flipped": states.flipped,
        "kept": np.ones(len(weight), bool),
    }
    table = pd.DataFrame(index=names.rename("gene"))
    for name, values in columns.items():
        padded = np.zeros(len(names), values.dtype)
        padded[states.genes] = values
        table[name] = padded
    return table


def _compute_gene_weights(states: MinorityStates, ep_rule: EpRule) -> tuple[np.ndarray, np.ndarray]:
    """Return each gene's weight and degree, a panel of genes at a time."""
    sums = np.zeros((3, len(states.mass)))
    for rows, columns, (by_row, by_column) in _score_panels(states, ep_rule, _sum_edges):
        sums[:, rows] += by_row
        sums[:, columns] += by_column
    weighted_ess, potential, degree = sums
    return divide_safely(weighted_ess, potential), degree.astype(np.int64)


def compute_score_matrices(
    states: MinorityStates, ep_rule: EpRule
) -> tuple[np.ndarray, np.ndarray]:
    """Return ESS and EP, genes × genes."""
    n_genes = len(states.mass)
    matrices = np.zeros((2, n_genes, n_genes))
    for rows, columns, blocks in _score_panels(states, ep_rule, lambda *blocks: blocks):
        for matrix, block in zip(matrices, blocks, strict=True):
            matrix[np.ix_(rows, columns)] = block
            matrix[np.ix_(columns, rows)] += block.T
    np.fill_diagonal(matrices[0], 1)
    return matrices[0], matrices[1]


def _score_panels(
    states: MinorityStates, ep_rule: EpRule, reduce: Callable[[np.ndarray, np.ndarray], Result]
) -> Iterator[tuple[np.ndarray, np.ndarray, Result]]:
    """Yield the genes of a block's rows and columns, and ``reduce(ess, ep)`` of the block.

    Each pair is scored in one block only; its mirror image and the diagonal are zero.
    """
    order = order_genes(states)
    mass = states.mass[order]

    def score_panel(panel: slice, overlaps: np.ndarray) -> tuple[np.ndarray, np.ndarray, Result]:
        rows = slice(panel.stop)
        ess, ep = compute_sort_scores(overlaps, mass[rows], mass[panel], states.n_cells, ep_rule)
        ess[panel], ep[panel] = np.triu(ess[panel], 1), np.triu(ep[panel], 1)
        return order[rows], order[panel], reduce(ess, ep)

    return map_overlaps(states.subset_genes(order), score_panel)


def _sum_edges(ess: np.ndarray, ep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sum EP × |ESS|, EP and one over the edges of each row, and of each column."""
    potential = np.maximum(ep, 0, out=ep)
    terms = (np.multiply(np.abs(ess, out=ess), potential, out=ess), potential, potential > 0)
    by_row, by_column = (np.array([term.sum(axis) for term in terms]) for axis in (1, 0))
    return by_row, by_column
