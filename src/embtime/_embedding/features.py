"""Feature selection: genes that separate cell states, or that are overdispersed."""

from functools import partial, reduce
from operator import iadd

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.ndimage import median_filter

from embtime._data.counts import Counts
from embtime._embedding.components import choose_target_depth, fit_components
from embtime._numerics.clusters import cluster_kmeans
from embtime._numerics.jit import compile_kernel
from embtime._numerics.normalization import log_normalize, scale_rows
from embtime._numerics.random import derive_rng
from embtime._numerics.statistics import divide_safely
from embtime.errors import InputError

MIN_FEATURE_COUNT = 10

# Thresholds of the published method (Mittnenzweig et al. 2021), on downsampled counts.
_FIXED_MIN_LOG2_DISPERSION = 0.1  # above the trend
_FIXED_MIN_TOTAL = 50  # UMIs of a gene
_FIXED_MIN_TOP_COUNT, _FIXED_TOP_CELL_COUNT = 3, 3  # this many cells exceed this count
_FIXED_PSEUDOCOUNT = 10  # UMIs over all cells, added to the mean and the variance
_TREND_WINDOW = 101  # genes in the running median

# The adaptive method's values are empirical, from the simulated tuning scenarios and amphioxus.
_MAX_SAMPLE_SIZE = 12_000  # cells
_FEATURE_COUNT_RANGE = (300, 1500)
_INITIAL_FEATURE_COUNT = 800
_INITIAL_COMPONENT_COUNT = 25
_CELLS_PER_STATE, _MAX_STATE_COUNT = 20, 80
_MIN_DETECTED_CELLS = 3
_MIN_DETECTION_RATE = 0.004  # rarer genes rank last among the initial features
_RARE_GENE_PENALTY = 100  # exceeds the score of any gene that is not overdispersed
_OVERDISPERSION_THRESHOLD = 4.0  # robust standard deviations above the trend
_MAX_OVERDISPERSED_COUNT = 100  # genes added for their dispersion alone
_SEPARATION_THRESHOLD = 2.5  # F statistic, relative to that of similar genes
_MIN_VARIANCE = 1e-3  # floor under the logarithm of a variance
_MIN_DISPERSION_STD = 0.01  # log2
_WITHIN_VARIANCE_OFFSET = 1e-4  # keeps the F statistic of a nearly constant gene small

_MAD_TO_STD = 1.4826  # for a normal distribution


def select_fixed_features(downsampled: sparse.csr_array, is_eligible: np.ndarray) -> np.ndarray:
    """Apply the published thresholds to cells of equal depth."""
    cell_count = downsampled.shape[0]
    totals = downsampled.sum(axis=0)
    means = totals / cell_count
    variances = (downsampled.power(2).sum(axis=0) - totals * means) / max(1, cell_count - 1)
    pseudocount = _FIXED_PSEUDOCOUNT / cell_count
    dispersions = np.log2((pseudocount + variances) / (pseudocount + means))
    excess = dispersions - _compute_running_median(dispersions, totals)
    return require_min_features(
        is_eligible
        & (excess > _FIXED_MIN_LOG2_DISPERSION)
        & (totals > _FIXED_MIN_TOTAL)
        & ((downsampled > _FIXED_MIN_TOP_COUNT).sum(axis=0) >= _FIXED_TOP_CELL_COUNT)
    )


def select_adaptive_features(counts: Counts, is_eligible: np.ndarray, seed: int = 0) -> np.ndarray:
    """Cluster cells on overdispersed genes, then select the genes that separate the clusters.

    Overdispersion alone favors rare bursts in shallow data, and genes that vary by litter.
    """
    rng = derive_rng(seed, "features")
    sample = _sample_cells(counts, rng)
    dispersions, detected_counts = _score_dispersion(sample)
    is_eligible = is_eligible & np.isfinite(dispersions)
    is_overdispersed = dispersions > _OVERDISPERSION_THRESHOLD
    is_common = (detected_counts > _MIN_DETECTION_RATE * sample.n_cells) | is_overdispersed
    scores = np.where(is_common, dispersions, dispersions - _RARE_GENE_PENALTY)
    initial = _select_top_genes(scores, is_eligible, _INITIAL_FEATURE_COUNT)

    def select_separating_genes(features: np.ndarray) -> np.ndarray:
        points = fit_components(
            sample.cache_genes(features), features, _INITIAL_COMPONENT_COUNT, seed
        )[0]
        state_count = int(np.clip(len(points) // _CELLS_PER_STATE, 2, _MAX_STATE_COUNT))
        separation = _score_separation(sample, cluster_kmeans(points, state_count, rng))
        # Batch effects raise the statistic of every gene, so it is relative to similar genes.
        baseline = np.maximum(_compute_running_median(separation, detected_counts), 1)
        target_count = int((is_eligible & (separation > _SEPARATION_THRESHOLD * baseline)).sum())
        return _select_top_genes(separation / np.sqrt(baseline), is_eligible, target_count)

    features = select_separating_genes(initial)
    if counts.has_negatives:  # z-scores have equal variances, so the initial genes were arbitrary
        return select_separating_genes(features)
    # The clusters can miss a rare type, whose markers are still overdispersed.
    markers = np.setdiff1d(initial[is_overdispersed[initial]], features)
    markers = markers[np.argsort(-dispersions[markers])[:_MAX_OVERDISPERSED_COUNT]]
    return np.union1d(features, markers)


def select_entropy_features(
    counts: Counts, is_eligible: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Select as many genes as `select_adaptive_features` would, by their entropy sort weight."""
    from embtime.entropy import weights

    sample = _sample_cells(counts, rng)
    values = sample.take()
    if (depth := choose_target_depth(sample)) is not None:
        values = scale_rows(values, depth / sample.totals)
    scores = weights(AnnData(values, var=pd.DataFrame(index=counts.genes)))["norm_weight"]
    target_count = len(select_adaptive_features(sample, is_eligible))
    return _select_top_genes(scores.reindex(counts.genes).to_numpy(), is_eligible, target_count)


def require_min_features(is_feature: np.ndarray) -> np.ndarray:
    """Return the indices of the selected genes; raise if there are too few."""
    if is_feature.sum() < MIN_FEATURE_COUNT:
        raise InputError(
            f"Only {int(is_feature.sum())} genes qualify as features, and {MIN_FEATURE_COUNT} are "
            "needed. Pass more genes or cells, exclude fewer genes, use the default preset, or "
            "set `features`."
        )
    return np.flatnonzero(is_feature)


def _sample_cells(counts: Counts, rng: np.random.Generator) -> Counts:
    """Load a random sample of the non-empty cells."""
    ranks = np.argsort(np.argsort(rng.random(counts.n_cells) + (counts.totals == 0)))
    return counts.subset((ranks < _MAX_SAMPLE_SIZE) & (counts.totals > 0)).load_subset()


def _score_dispersion(counts: Counts) -> tuple[np.ndarray, np.ndarray]:
    """Return robust z-scores of each gene's log variance, among genes with a similar total.

    The variance is that of Pearson residuals, which need no downsampling, or of the values if they
    are on a log scale. Also returns the number of cells in which each gene is nonzero.
    """
    weights = np.ones(counts.n_cells) if counts.scale == "log" else 1 / counts.totals
    moments = np.sum(list(counts.fold(_add_moments, (counts.n_genes, 3), weights)), axis=0)
    totals, weighted_squares, detected_counts = moments.T
    if counts.scale == "log":
        variances = (weighted_squares - totals**2 / counts.n_cells) / counts.n_cells
    else:
        variances = divide_safely(weighted_squares, totals / totals.sum()) - totals
        variances /= counts.n_cells
    if counts.scale == "linear":  # the unit of the values is arbitrary
        variances *= choose_target_depth(counts) / np.median(counts.totals)
    is_detected = detected_counts >= _MIN_DETECTED_CELLS
    dispersions = np.log2(np.maximum(variances[is_detected], _MIN_VARIANCE))
    excess = dispersions - _compute_running_median(dispersions, totals[is_detected])
    std = _MAD_TO_STD * _compute_running_median(np.abs(excess), totals[is_detected])
    scores = np.full(counts.n_genes, -np.inf)
    scores[is_detected] = excess / np.maximum(std, _MIN_DISPERSION_STD)
    return scores, detected_counts


def _score_separation(counts: Counts, states: np.ndarray) -> np.ndarray:
    """Return each gene's F statistic between states, on log-normalized values."""
    sizes, state_count = np.bincount(states), states.max() + 1
    add = partial(_add_state_moments, choose_target_depth(counts))
    parts = counts.fold(add, (state_count + 1, counts.n_genes), counts.totals, states)
    sums, squares = np.split(reduce(iadd, parts), [state_count])
    explained = (sums**2 / sizes[:, None]).sum(axis=0)
    between = (explained - sums.sum(axis=0) ** 2 / len(states)) / max(1, state_count - 1)
    within = (squares[0] - explained) / (len(states) - state_count)
    return between / (within + _WITHIN_VARIANCE_OFFSET)


def _select_top_genes(scores: np.ndarray, is_eligible: np.ndarray, target_count: int) -> np.ndarray:
    """Return the indices of the `target_count` best eligible genes, within the count's range."""
    order = np.argsort(np.where(is_eligible, -scores, np.inf), kind="stable")
    is_top = np.zeros(len(scores), bool)
    is_top[order[: np.clip(target_count, *_FEATURE_COUNT_RANGE)]] = True
    return require_min_features(is_top & is_eligible)


def _compute_running_median(values: np.ndarray, sort_keys: np.ndarray) -> np.ndarray:
    order = np.argsort(sort_keys, kind="stable")
    ordered, trend, radius = values[order], np.empty(len(values)), _TREND_WINDOW // 2
    trend[order] = median_filter(ordered, _TREND_WINDOW)
    # Windows are truncated at the ends, which SciPy's much faster filter cannot do.
    for end in (slice(_TREND_WINDOW), slice(None, -_TREND_WINDOW - 1, -1)):
        window = pd.Series(ordered[end]).rolling(_TREND_WINDOW, center=True, min_periods=1)
        trend[order[end][:radius]] = window.median().to_numpy()[:radius]
    return trend


def _add_moments(sums: np.ndarray, block: sparse.csr_array, weights: np.ndarray) -> None:
    _accumulate_moments(block.indptr, block.indices, block.data, weights, sums)


def _add_state_moments(
    depth: float | None,
    sums: np.ndarray,
    block: sparse.csr_array,
    totals: np.ndarray,
    states: np.ndarray,
) -> None:
    if depth is not None:
        block = log_normalize(block, (depth / totals).astype(np.float32))
    values = block.data.astype(np.float32, copy=False)
    _accumulate_state_moments(block.indptr, block.indices, values, states, sums)


@compile_kernel
def _accumulate_moments(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, weights: np.ndarray, sums: np.ndarray
) -> None:
    for cell, weight in enumerate(weights):
        for entry in range(np.uint32(indptr[cell]), np.uint32(indptr[cell + 1])):
            gene, value = np.uint32(indices[entry]), np.float64(data[entry])
            sums[gene, 0] += value
            sums[gene, 1] += value * value * weight
            sums[gene, 2] += value != 0


@compile_kernel
def _accumulate_state_moments(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, states: np.ndarray, sums: np.ndarray
) -> None:
    for cell, state in enumerate(states):
        state_sums, squares = sums[state], sums[-1]
        for entry in range(np.uint32(indptr[cell]), np.uint32(indptr[cell + 1])):
            state_sums[np.uint32(indices[entry])] += data[entry]
            squares[np.uint32(indices[entry])] += data[entry] ** 2
