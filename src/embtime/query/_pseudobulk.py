"""Summed UMIs of samples, and their expectation for wild-type cells in the same states."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from anndata import AnnData
from scipy import sparse

from embtime._data.counts import Counts
from embtime._data.genes import GeneMap, select_gene_indices
from embtime._data.messages import check_range
from embtime._data.names import parse_name_set
from embtime._numerics.jit import compile_kernel
from embtime._numerics.parallel import run_tasks
from embtime._numerics.statistics import build_indicator, divide_safely, normalize_sum
from embtime.query._design import Contrast, Design, Flags
from embtime.query._inputs import (
    ALL_TYPES,
    Lineages,
    Names,
    Samples,
    build_lineage_masks,
    read_cell_types,
    select_cells,
)
from embtime.query._mapping import QueryMapping, check_no_mapping, resolve_mapping
from embtime.query._timing import estimate_sample_times
from embtime.query._wild_type_expression import PROFILE_PSEUDOCOUNT, WildTypeExpression

Result = TypeVar("Result")

#: Expected UMIs on each side, below which a gene is not tested.
MIN_UMI_COUNT = 10

#: Entries of the sums of one pass over the counts; bounds the memory.
_MAX_SUMS_PER_PASS = 2**24
#: Types that are tested at once; bounds the memory.
_MAX_CONCURRENT_MASK_COUNT = 4
#: Smaller probabilities of a cell's metacells are dropped; bounds the time.
_MIN_STATE_PROBABILITY = 0.01
# The other constants are empirical, from the tuning scenarios.
_MIN_CELLS_PER_TYPE = 5
#: The dispersion between cells: its prior mean, the prior's weight in UMI pairs, its minimum.
_PRIOR_CELL_DISPERSION, _PRIOR_PAIR_COUNT, _MIN_CELL_DISPERSION = 0.3, 2, 0.05
#: Natural log; the largest correction of a gene for a sample's age.
_MAX_AGE_CORRECTION = 2
#: Size factors assume this dispersion between embryos, and discount residuals past this z-score.
_SIZE_FACTOR_DISPERSION, _SIZE_FACTOR_MAX_Z = 0.03, 3


@dataclass(frozen=True)
class Pseudobulk:
    """Samples × genes sums over one set of cells, for the samples that have enough of them."""

    sample_indices: np.ndarray
    observed: np.ndarray
    expected: np.ndarray
    #: The dispersion of each sum that follows from the variation between its cells.
    dispersion: np.ndarray

    def pool_replicates(self, contrast: Contrast) -> tuple[np.ndarray, ...]:
        """Return the replicates' observed and expected UMIs and dispersions, and each gene's level.

        Expectations are scaled robustly, so that a few large changes do not shift other genes.
        """
        members = contrast.members[:, self.sample_indices]
        if members.nnz == members.shape[0]:
            observed, expected, dispersion = (
                values[members.indices]
                for values in (self.observed, self.expected, self.dispersion)
            )
        else:
            observed, expected = members @ self.observed, members @ self.expected
            dispersion = members @ (self.dispersion * self.expected**2) / expected**2
        levels = (observed.sum(axis=0) + 0.5) / (expected.sum(axis=0) + 0.5)
        gene_factors = levels if contrast.has_controls else np.ones(len(levels))
        expected *= _estimate_robust_factors(observed, expected, dispersion, gene_factors)[:, None]
        return observed, expected, dispersion, levels

    def compute_expected_log_ratio(self, contrast: Contrast) -> np.ndarray:
        """Return the log of the condition's mean expected proportions, less the control's."""
        is_member = np.array(
            [
                np.isin(self.sample_indices, side)
                for side in (contrast.treated_samples, contrast.control_samples)
            ]
        )
        means = normalize_sum(is_member) / self.expected.sum(axis=1) @ self.expected
        return np.log(means[0] / means[1])


@compile_kernel
def _estimate_robust_factors(
    observed: np.ndarray, expected: np.ndarray, dispersion: np.ndarray, gene_factors: np.ndarray
) -> np.ndarray:
    """Return each row's size factor, after two rounds of discounting large residuals."""
    factors, weights = np.ones(len(observed)), np.empty(len(gene_factors))
    for row in range(len(observed)):
        for _ in range(2):
            factor = factors[row]
            for gene in range(len(weights)):
                mean = expected[row, gene] * gene_factors[gene] * factor
                scale = _SIZE_FACTOR_MAX_Z**2 * (mean + 1)
                inflation = 1 + (_SIZE_FACTOR_DISPERSION + dispersion[row, gene]) * mean
                weights[gene] = scale / (inflation * scale + (observed[row, gene] - mean) ** 2)
            observed_sum = expected_sum = 0.0
            for gene in range(len(weights)):
                observed_sum += weights[gene] * observed[row, gene]
                expected_sum += weights[gene] * expected[row, gene] * gene_factors[gene]
            factors[row] = observed_sum / expected_sum
    return factors


class QueryExpression:
    """A query's counts, and each cell's state: its metacells, or without an atlas its type."""

    def __init__(
        self,
        query: AnnData,
        atlas: AnnData | None,
        mapping: QueryMapping | None,
        cell_type_key: str | None,
        exclude_genes: Names,
        gene_map: GeneMap | None,
        layer: str | None,
        gene_symbols: str | None,
    ) -> None:
        self.mapping: QueryMapping | None = None
        self.wild_type: WildTypeExpression | None = None
        self.gene_overlap: float | None = None
        if atlas is None:
            check_no_mapping(mapping, "`atlas=None`")
            self.counts = counts = Counts.from_anndata(
                query, layer=layer, gene_symbols=gene_symbols
            )
            self.types = read_cell_types(query, cell_type_key)
            self.gene_indices = np.arange(counts.n_genes)
            if len(names := parse_name_set(exclude_genes)):
                excluded = select_gene_indices(counts.genes, names, "exclude_genes")
                self.gene_indices = np.delete(self.gene_indices, excluded)
            type_count = len(self.types.categories)
            sums = counts.sum_by(self.types.codes, type_count)[:, self.gene_indices]
            self.profiles = normalize_sum(sums + PROFILE_PSEUDOCOUNT)
            self.states = build_indicator(self.types.codes, type_count).T.tocsr()
            self.totals = counts.totals
        else:
            self.counts, mapping = resolve_mapping(
                query, atlas, mapping, exclude_genes, gene_map, layer, gene_symbols
            )
            self.mapping, self.gene_overlap = mapping, mapping.gene_overlap
            self.types = (
                read_cell_types(query, cell_type_key) if cell_type_key else mapping.cell_types
            )
            self.gene_indices = mapping._genes.query_indices
            self.wild_type = mapping._wild_type
            self.profiles = (mapping._profiles + self.wild_type.profiles) / 2
            self.states, self.totals = _prune_probabilities(mapping.probabilities), mapping._totals

    def build_masks(self, lineages: Lineages, exclude_types: Names) -> dict[str, np.ndarray]:
        """Return the type masks of ``"all"`` and of each lineage."""
        other_names = [] if self.mapping is None else self.mapping._view.valid_type_names
        return build_lineage_masks(self.types.categories, lineages, exclude_types, other_names)

    def map_comparisons(
        self,
        test: Callable[[str, Pseudobulk, Contrast, Flags], Result],
        samples: Samples,
        design: Design,
        lineages: Lineages,
        exclude_types: Names,
        min_cells: int,
    ) -> list[Result]:
        """Apply `test` to each lineage, or else each type, × each condition with enough cells."""
        check_range("min_cells", min_cells, 1)
        masks, names = self.build_masks(lineages, exclude_types), self.types.categories
        if lineages is None:
            masks |= {name: names == name for name in names[masks[ALL_TYPES]] if name != ALL_TYPES}
        times = None
        flags: Flags = {}
        if self.mapping is not None:
            type_mask = ~self.mapping.cell_types.categories.isin(parse_name_set(exclude_types))
            timed = estimate_sample_times(self.mapping, samples, type_mask, min_cells)
            times, flags = timed.estimates.times, timed.flags
        codes = self.types.codes
        is_selected = select_cells(masks[ALL_TYPES], codes)
        is_large = np.bincount(samples.cell_codes, is_selected, len(samples)) >= min_cells
        is_present = np.isin(np.arange(len(names)), codes)
        masks = {name: mask for name, mask in masks.items() if (mask & is_present).any()}
        pair_counts = self.counts.sum_by(codes, len(names), _count_umi_pairs)[:, self.gene_indices]
        squared_profiles = self.profiles**2
        # Cached properties are computed before the threads share them.
        slopes = None if self.wild_type is None else self.wild_type.slopes

        def test_mask(task: tuple[str, np.ndarray]) -> list[Result]:
            name, sums = task
            sample_codes = np.where(select_cells(masks[name], codes), samples.cell_codes, -1)
            cells = build_indicator(sample_codes, len(samples))
            cell_counts, rows = cells.sum(axis=1), np.flatnonzero(cells @ self.totals)
            observed = sums[rows].take(self.gene_indices, axis=1)
            is_usable = is_large & (cell_counts >= min(min_cells, _MIN_CELLS_PER_TYPE))
            is_usable &= np.isin(np.arange(len(samples)), rows[observed.any(axis=1)])
            contrasts = [
                contrast
                for contrast in design.iter_contrasts(is_usable)
                if cell_counts[contrast.treated_samples].sum() >= min_cells
            ]
            if not contrasts:
                return []
            umis = sparse.csr_array(cells[rows].multiply(self.totals) @ self.states)
            expected = umis @ self.profiles
            squares = cells[rows].multiply(self.totals**2) @ self.states @ squared_profiles
            cell_dispersion = _estimate_cell_dispersion(
                observed, expected, squares, masks[name] @ pair_counts
            )
            is_retained = is_usable[rows]
            rows, umis, expected = rows[is_retained], umis[is_retained], expected[is_retained]
            dispersion = cell_dispersion * divide_safely(squares[is_retained], expected**2, 1.0)
            if self.wild_type is not None and slopes is not None and times is not None:
                metacell_times = self.wild_type.view.metacell_times
                lags = times[rows] - divide_safely(umis @ metacell_times, umis.sum(axis=1))
                shifts = np.outer(lags, slopes)
                shifts.clip(-_MAX_AGE_CORRECTION, _MAX_AGE_CORRECTION, out=shifts)
                expected *= np.exp(shifts, out=shifts)
            pseudobulk = Pseudobulk(rows, observed[is_retained], expected, dispersion)
            return [test(name, pseudobulk, one, one.merge_flags(flags)) for one in contrasts]

        return [
            result
            for tasks in self._iter_sums(samples, masks)
            for results in run_tasks(test_mask, tasks, max_pending=_MAX_CONCURRENT_MASK_COUNT)
            for result in results
        ]

    def _iter_sums(
        self, samples: Samples, masks: dict[str, np.ndarray]
    ) -> Iterator[list[tuple[str, np.ndarray]]]:
        """Yield, for each pass over the counts, disjoint masks' names and samples × genes UMIs."""
        max_mask_count = max(1, _MAX_SUMS_PER_PASS // (len(samples) * self.counts.n_genes))
        names, values = list(masks), np.array(list(masks.values()))
        while names:
            count = (values[:max_mask_count].cumsum(axis=0).max(axis=1) <= 1).sum()
            disjoint, values = values[:count], values[count:]
            type_masks = np.where(disjoint.any(axis=0), disjoint.argmax(axis=0), -1)
            cell_masks = np.append(type_masks, -1)[self.types.codes]
            codes = np.where(cell_masks >= 0, cell_masks * len(samples) + samples.cell_codes, -1)
            sums = np.split(self.counts.sum_by(codes, count * len(samples)), count)
            yield list(zip(names[:count], sums, strict=True))
            names = names[count:]


def _prune_probabilities(probabilities: sparse.csr_array) -> sparse.csr_array:
    pruned = probabilities.multiply(probabilities >= _MIN_STATE_PROBABILITY)
    return sparse.csr_array(pruned.multiply(divide_safely(1, pruned.sum(axis=1))[:, None]))


def _estimate_cell_dispersion(
    observed: np.ndarray, expected: np.ndarray, squares: np.ndarray, pair_counts: np.ndarray
) -> np.ndarray:
    """Compare each gene's UMI pairs within cells with their Poisson expectation, `squares`."""
    # A sample's level of a gene, which the mutation may change, is not cell variation.
    levels = observed + 1
    levels /= expected + 1
    poisson_pairs = np.einsum("sg,sg,sg->g", squares, levels, levels) + _PRIOR_PAIR_COUNT
    observed_pairs = pair_counts + _PRIOR_PAIR_COUNT * (1 + _PRIOR_CELL_DISPERSION)
    return np.maximum(observed_pairs / poisson_pairs - 1, _MIN_CELL_DISPERSION)


def _count_umi_pairs(counts: np.ndarray) -> np.ndarray:
    return counts * (counts - 1)
