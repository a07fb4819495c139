"""Genes that predict a fate among cells of the same type and time group."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import linalg, special
from scipy.sparse import csgraph

from embtime._atlas.accessors import get_flows, get_group_times, get_metacell_labels
from embtime._atlas.expression import (
    EXPRESSION_FLOOR,
    compute_weighted_means,
    get_expression,
    get_gene_index,
    require_genes,
)
from embtime._atlas.selection import (
    Selection,
    read_node_cell_counts,
    resolve_group_range,
    resolve_groupby,
    select_metacells,
)
from embtime._data.messages import warn
from embtime._numerics import markov_chain
from embtime._numerics.statistics import build_indicator, compute_qvalues, divide_safely
from embtime.errors import InputError

# Empirical: set on `datasets.simulate_priming` and checked on amphioxus.
#: A stratum is undecided if its rarer outcome has this fraction of that of the most undecided one.
_MIN_RELATIVE_MINORITY = 0.2
#: The effective number of cells that a metacell must have in the undecided strata.
_MIN_CELL_COUNT = 3.0
_MIN_RESIDUAL_DF = 3
_MIN_DETECTION_RATE = 0.25
#: A fraction of the gene's mean, which keeps the logarithm of low counts nearly symmetric.
_RELATIVE_PSEUDOCOUNT = 0.25
#: Degrees of freedom of the prior on a gene's residual variance, from genes of a similar level.
_PRIOR_DF = 4
_TREND_WINDOW = 101  # genes
#: The fraction of the two outcomes' difference that the null hypothesis allows in undecided cells.
_LEAKAGE = 0.05
#: The mean fraction of their effect that the genes below `_CANDIDATE_QVALUE` must retain between
#: the two outcomes.
_MIN_RETAINED_EFFECT = 0.15
_CANDIDATE_QVALUE = 0.2
_ONSET_LOG2_FOLD = 0.5
#: A type is a source of another if its net flow is this fraction of all the mass that enters it.
_MIN_SOURCE_FRACTION = 0.2
#: A set of metacells occurs in a time group if it has this fraction of its peak number of cells.
_MIN_PEAK_FRACTION = 0.1


@dataclass(frozen=True)
class _Design:
    """A weighted regression over the compared metacells."""

    metacells: np.ndarray
    #: The number of cells in the compared strata, and in all.
    weights: np.ndarray
    sizes: np.ndarray
    #: The fate probability, less the mean of the metacell's strata.
    predictor: np.ndarray
    covariates: np.ndarray

    def compute_basis(self) -> np.ndarray:
        """Return an orthonormal basis of the weighted covariates."""
        weighted = np.sqrt(self.weights)[:, None] * self.covariates
        return linalg.orth(weighted) if len(weighted) else np.zeros((0, 0))

    def is_testable(self) -> bool:
        """Return whether a slope can be estimated, with `_MIN_RESIDUAL_DF` to spare."""
        basis, predictor = self.compute_basis(), np.sqrt(self.weights) * self.predictor
        residual = predictor - basis @ (basis.T @ predictor)
        return bool(len(basis) - basis.shape[1] > _MIN_RESIDUAL_DF and residual @ residual > 1e-9)


def find_drivers(
    atlas: AnnData,
    fate: Selection,
    *,
    against: Selection | None = None,
    within: Selection | None = None,
    groupby: str | None = "cell_type",
    start: int | None = None,
    stop: int | None = None,
    start_time: float | str | None = None,
    stop_time: float | str | None = None,
) -> pd.DataFrame:
    r"""Find the genes that predict a fate among undecided cells of the same type and time.

    The log expression :math:`y_m` of each undecided metacell is regressed on its fate probability
    :math:`p_{mt}`, centered within each stratum of type × time group:

    .. math:: y_m = \beta \, \overline{p_{mt} - \bar p_{\text{type}, t}} + f_\text{type}(t_m) + e_m,

    where the outer mean is over the metacell's cells and :math:`f` is a trend in its mean time. The
    strata remove mature markers and genes that only follow time, which dominate a plain correlation
    with fate probability. Metacells are the replicates of a moderated t-test.

    Flows are fitted to expression, so noise in a marker of the outcome is itself weakly associated
    with fate. The null hypothesis therefore allows 5% of the gene's difference between the two
    outcomes. Without priming, the flows may instead follow an unrelated program: if the significant
    genes as a whole do not differ between the outcomes, all q-values are 1, with a warning.
    A driver predicts a fate; it need not cause it.

    A study may not sample the decision: the progenitors are too few to test, or are confined to one
    time group that several others follow. By default, the two outcomes are then compared with each
    other at equal times, in the earlier half of the groups in which both occur.

    Parameters
    ----------
    atlas
        A fitted atlas.
    fate
        Names of types or metacells, or a mask. A path has this fate once it reaches them.
    against
        The alternative outcome. By default, ending in any other type than the current one.
    within
        The metacells to compare; by default the types from which `fate` and `against` descend. If
        it includes those two, they form one stratum, and outcomes are read in the group `stop`.
    groupby
        The column of ``atlas.obs`` that contains the types.
    start, stop, start_time, stop_time
        The first group that is compared, and the last in which outcomes count.

    Returns
    -------
    A row per gene, most significant first: ``effect`` (:math:`\beta`, the log2 fold change from
    probability 0 to 1), ``pvalue``, ``qvalue`` (Benjamini-Hochberg), and ``onset``: the time from
    which the two outcomes' lineages differ by at least 0.5 in log2, or NaN if they never do.
    ``compared`` is ``"progenitors"`` or ``"outcomes"``, for the whole table. A gene that is
    detected in under a quarter of the metacells is not tested, and has a p-value of 1. If the
    outcomes also have too few metacells for a test, all p-values are NaN, with a warning.

    Raises
    ------
    InputError
        If too few metacells of `within` are undecided, or if `start` is not before `stop`.

    Examples
    --------
    >>> drivers = et.propagation.find_drivers(atlas, "Fate A", against="Fate B")
    >>> drivers.query("qvalue < 0.1 and effect > 0")
    """
    flows, groupby = get_flows(atlas), resolve_groupby(atlas, groupby)
    require_genes(atlas, "find_drivers")
    first, last = resolve_group_range(atlas, start, stop, start_time, stop_time)
    if first >= last:
        raise InputError(
            f"`start` is group {first} and `stop` is group {last}, which leaves too few groups for "
            "an outcome. Select a later `stop`."
        )
    types = np.zeros(atlas.n_obs, int)
    if groupby is not None:
        types += get_metacell_labels(atlas, groupby).codes
    is_fate = select_metacells(atlas, fate, groupby)
    is_against = None if against is None else select_metacells(atlas, against, groupby)
    if is_against is not None and (is_fate & is_against).any():
        raise InputError(
            f"`fate` and `against` share {(is_fate & is_against).sum()} metacells. "
            "Select disjoint sets."
        )
    is_decided = is_fate if is_against is None else is_fate | is_against
    is_outcome = np.array([is_fate, ~is_fate if is_against is None else is_against])
    if within is None:
        is_candidate = _find_progenitors(flows[first:last], types, is_fate, is_decided)
    else:
        is_candidate = select_metacells(atlas, within, groupby)
    is_absorbing = is_decided & ~is_candidate
    probabilities, persistence = _compute_outcome_probabilities(
        flows[first:last], is_fate, is_against, is_absorbing, types
    )
    cell_counts = read_node_cell_counts(atlas)[:, first : last + 1]
    strata = np.where(is_decided & is_candidate, types.max() + 1, types)
    probability, weights = _weigh_undecided_cells(
        probabilities[0],
        probabilities[1] - persistence,
        cell_counts * is_candidate[:, None],
        strata,
    )
    design = _build_design(atlas, probability, weights, strata)
    if within is not None and not design.is_testable():
        raise InputError(
            f"The {len(design.metacells)} metacells of `within` that are undecided between `fate` "
            "and `against` are too few, or have equal fate probabilities. Widen or omit `within`."
        )
    uses_outcomes = False
    if within is None and not (design.is_testable() and _is_decision_sampled(weights)):
        outcome_design = _build_outcome_design(atlas, is_outcome, cell_counts)
        if outcome_design.is_testable() or not design.is_testable():
            design, uses_outcomes = outcome_design, True

    expression, lineage_cells = get_expression(atlas), cell_counts * probabilities
    if within is None:  # excludes the small flows from unrelated types
        lineage_cells *= (is_outcome | is_candidate)[..., None]
    # Each outcome's cells: all that have reached it, and those of its lineage in the last group.
    outcome_cells = lineage_cells[..., -1] + lineage_cells.sum(axis=-1) * is_absorbing
    outcome_levels = np.nan_to_num(compute_weighted_means(expression, outcome_cells.T))
    table = _test_genes(
        expression[design.metacells], design, outcome_levels[:, 0] - outcome_levels[:, 1]
    ).set_axis(get_gene_index(atlas))
    if not uses_outcomes and _is_unrelated_to_outcomes(table, outcome_levels):
        table["qvalue"] = 1.0
        warn(
            "The genes that follow the fate probability do not differ between `fate` and "
            "`against`, so the flows probably follow an unrelated program. All q-values are 1."
        )
    fate_levels, other_levels = (
        compute_weighted_means(expression, cells) for cells in lineage_cells
    )
    table["onset"] = _find_onsets(
        fate_levels, other_levels, get_group_times(atlas)[first : last + 1]
    )
    includes_outcomes = is_decided[design.metacells].any()
    table["compared"] = "outcomes" if includes_outcomes else "progenitors"
    return table.iloc[np.lexsort([-table["effect"].abs(), table["pvalue"]])]


def _find_progenitors(
    flows: markov_chain.Flows, types: np.ndarray, is_fate: np.ndarray, is_decided: np.ndarray
) -> np.ndarray:
    """Mark the metacells of the types from which the outcomes descend, directly or not.

    Misassigned cells cause small flows in both directions between unrelated types. Those cancel in
    the net flow, or are a small part of what enters a type.
    """
    classes = np.where(is_decided, np.where(is_fate, 0, 1), types + 2)
    indicator = build_indicator(classes, types.max() + 3)
    steps = [(indicator @ flow @ indicator.T).toarray() for flow in flows]
    transitions = np.sum(steps, axis=0)
    entering_mass = steps[0].sum(axis=1) + transitions.sum(axis=0) - transitions.diagonal()
    is_source = transitions - transitions.T > _MIN_SOURCE_FRACTION * entering_mass
    distances = csgraph.dijkstra(is_source.T, indices=[0, 1], min_only=True)
    return np.isfinite(distances)[classes] & ~is_decided


def _compute_outcome_probabilities(
    flows: markov_chain.Flows,
    is_fate: np.ndarray,
    is_against: np.ndarray | None,
    is_absorbing: np.ndarray,
    types: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (fate, alternative) × metacells × groups probabilities.

    Also return the part of the alternative that is no decision: remaining in the current type.
    """
    others = is_against
    if others is None:
        others = build_indicator(np.where(is_fate, -1, types), types.max() + 1).T.toarray()
    outcomes = np.column_stack([is_fate, others]).astype(float)
    tables = [outcomes]
    for flow in reversed(flows):
        table = markov_chain.average_over_descendants([flow], tables[-1])[0]
        tables.append(np.where(is_absorbing[:, None], outcomes, table))
    stacked = np.stack(tables[::-1], axis=-1)
    persistence = np.zeros(stacked[:, 0].shape)
    if is_against is None and others.any(axis=0).sum() > 1:
        persistence = stacked[np.arange(len(types)), 1 + types]
    return np.stack([stacked[:, 0], stacked[:, 1:].sum(axis=1)]), persistence


def _weigh_undecided_cells(
    fate_probability: np.ndarray,
    alternative_probability: np.ndarray,
    cell_counts: np.ndarray,
    strata: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the probability of the fate given either outcome, and the undecided cell counts.

    Both are metacells × groups.
    """
    resolved = fate_probability + np.maximum(alternative_probability, 0)
    probability, weights = divide_safely(fate_probability, resolved), cell_counts * resolved
    weights[:, -1] = 0  # the last group has outcomes, and no predictions
    means, totals = _average_strata(probability, weights, strata)
    minority = np.minimum(means, 1 - means) * (totals >= _MIN_CELL_COUNT)
    return probability, weights * (minority > _MIN_RELATIVE_MINORITY * minority.max())


def _average_strata(
    values: np.ndarray, weights: np.ndarray, strata: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mean and the total weight of each metacell's stratum, by group."""
    indicator = build_indicator(strata, strata.max() + 1)
    totals = indicator @ weights
    return divide_safely(indicator @ (weights * values), totals)[strata], totals[strata]


def _mark_occupied_groups(cell_counts: np.ndarray) -> np.ndarray:
    """Mark the groups, on the last axis, that have `_MIN_PEAK_FRACTION` of the peak count."""
    return cell_counts > _MIN_PEAK_FRACTION * cell_counts.max(axis=-1, keepdims=True)


def _is_decision_sampled(weights: np.ndarray) -> bool:
    """Return whether undecided cells occur in several groups, or just before the last group."""
    is_occupied = _mark_occupied_groups(weights.sum(axis=0))
    return bool(is_occupied.sum() > 1 or is_occupied[-2])


def _build_outcome_design(
    atlas: AnnData, is_outcome: np.ndarray, cell_counts: np.ndarray
) -> _Design:
    """Compare two outcomes in the earlier half of their common groups, or more if a test needs."""
    fractions = divide_safely(is_outcome @ cell_counts, cell_counts.sum(axis=0))
    groups = np.flatnonzero(_mark_occupied_groups(fractions).all(axis=0))
    weights, strata = cell_counts * is_outcome.max(axis=0)[:, None], np.zeros(atlas.n_obs, int)
    for group_count in range((len(groups) + 1) // 2, len(groups) + 1):
        is_compared = np.isin(np.arange(weights.shape[1]), groups[:group_count])
        design = _build_design(atlas, is_outcome[0, :, None], weights * is_compared, strata)
        if design.is_testable():
            break
    return design


def _build_design(
    atlas: AnnData, probability: np.ndarray, weights: np.ndarray, strata: np.ndarray
) -> _Design:
    """Center the fate probabilities within type × group strata, and average them by metacell."""
    metacells = np.flatnonzero(weights.sum(axis=1) >= _MIN_CELL_COUNT)
    means, _ = _average_strata(probability, weights, strata)
    deviations = (weights * (probability - means)).sum(axis=1)[metacells]
    weights = weights.sum(axis=1)[metacells]
    type_columns = strata[metacells, None] == np.unique(strata[metacells])
    sizes, mean_times = atlas.obs[["n_cells", "mean_time"]].to_numpy(float).T
    times = (mean_times[metacells] - np.nanmean(mean_times)) / (np.nanstd(mean_times) or 1)
    covariates = np.column_stack([type_columns, type_columns * times[:, None], times**2])
    return _Design(metacells, weights, sizes[metacells], deviations / weights, covariates)


def _test_genes(
    expression: np.ndarray, design: _Design, outcome_difference: np.ndarray
) -> pd.DataFrame:
    """Test each gene of the compared metacells × genes `expression` against an interval null."""
    means = divide_safely(design.weights @ expression, design.weights.sum())
    detection_counts = np.count_nonzero(expression, axis=0)
    is_tested = detection_counts >= max(1, _MIN_DETECTION_RATE * len(expression))
    effects, pvalues = np.zeros(len(means)), np.full(len(means), np.nan)
    means = means[is_tested]
    pseudocounts = EXPRESSION_FLOOR + _RELATIVE_PSEUDOCOUNT * means
    levels = np.log2(expression[:, is_tested] + pseudocounts)
    if not design.is_testable():
        effects[is_tested] = _fit_untested_slopes(levels, design)
        return pd.DataFrame({"effect": effects, "pvalue": np.nan, "qvalue": np.nan})
    slopes, errors, df = _fit_slopes(levels, means, design)
    leakage = _LEAKAGE * np.maximum(np.sign(slopes) * outcome_difference[is_tested], 0)
    margins = np.log2(1 + leakage / (means + pseudocounts))
    tails = divide_safely(np.array([margins, -margins]) - np.abs(slopes), errors)
    effects[is_tested], pvalues[is_tested] = slopes, special.stdtr(df, tails).sum(axis=0)
    table = pd.DataFrame({"effect": effects, "pvalue": pvalues, "qvalue": compute_qvalues(pvalues)})
    return table.fillna(1.0)


def _fit_untested_slopes(levels: np.ndarray, design: _Design) -> np.ndarray:
    """Return the slopes without covariates, for a design that is too small for a test."""
    predictor = design.predictor - divide_safely(
        design.weights @ design.predictor, design.weights.sum()
    )
    squared_norm = design.weights @ predictor**2
    if squared_norm < 1e-9:
        warn(
            "No gene is tested: too few metacells precede `fate`, and it shares no time group with "
            "its alternative. The first type of a lineage has no drivers."
        )
        return np.zeros(levels.shape[1])
    warn(
        f"The {len(predictor)} metacells of `fate` and `against` are too few for a test, so the "
        "table has effects and no p-values. Fit with a lower `size` of metacells to get more."
    )
    return (design.weights * predictor) @ levels / squared_norm


def _fit_slopes(
    levels: np.ndarray, means: np.ndarray, design: _Design
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the weighted least-squares slopes, their standard errors and degrees of freedom."""
    root_weights, basis = np.sqrt(design.weights)[:, None], design.compute_basis()

    def remove_covariates(values: np.ndarray) -> np.ndarray:
        return values - basis @ (basis.T @ values)

    predictor = remove_covariates(root_weights[:, 0] * design.predictor)
    residual_df, squared_norm = len(predictor) - basis.shape[1] - 1, predictor @ predictor
    levels = remove_covariates(root_weights * levels)
    # Expression is a fraction of the total, so a few abundant drivers would shift all other genes.
    levels -= remove_covariates(np.median(levels[:, means >= np.median(means)], axis=1))[:, None]
    influence = predictor / squared_norm
    slopes = influence @ levels
    squared_residuals = (levels - np.outer(predictor, slopes)) ** 2
    # A metacell's variance falls with all of its cells, and not only with the undecided ones.
    relative_variances = design.weights / design.sizes
    variances = (1 / relative_variances) @ squared_residuals / residual_df
    order, trend = np.argsort(means, kind="stable"), np.zeros(len(means))
    window = pd.Series(variances[order]).rolling(_TREND_WINDOW, center=True, min_periods=1)
    trend[order] = window.median()
    df = residual_df + _PRIOR_DF
    variances = (residual_df * variances + _PRIOR_DF * trend) / df
    # The jackknife-like HC3 estimate guards against a slope that rests on a single metacell.
    leverage = np.minimum((basis**2).sum(axis=1) + predictor * influence, 1 - 1e-6)
    robust = (influence / (1 - leverage)) ** 2 @ squared_residuals
    return slopes, np.sqrt(np.maximum(variances * (influence**2 @ relative_variances), robust)), df


def _is_unrelated_to_outcomes(table: pd.DataFrame, outcome_levels: np.ndarray) -> bool:
    """Return whether the significant genes, on average, lose their effect in the outcomes."""
    is_candidate = (table["qvalue"] < _CANDIDATE_QVALUE).to_numpy()
    folds = np.log2(EXPRESSION_FLOOR + outcome_levels[is_candidate]) @ [1, -1]
    retained = divide_safely(folds, table["effect"].to_numpy()[is_candidate]).clip(-1, 1)
    return bool(is_candidate.any() and retained.mean() < _MIN_RETAINED_EFFECT)


def _find_onsets(
    fate_levels: np.ndarray, other_levels: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """Return the time from which each gene's two genes × groups trends differ until their peak."""
    folds = np.nan_to_num(
        np.log2((EXPRESSION_FLOOR + fate_levels) / (EXPRESSION_FLOOR + other_levels))
    )
    peaks, groups = np.abs(folds).argmax(axis=1)[:, None], np.arange(len(times))
    folds *= np.sign(np.take_along_axis(folds, peaks, axis=1))
    is_similar = (folds < _ONSET_LOG2_FOLD) & (groups <= peaks)
    onsets = (is_similar * (groups + 1)).max(axis=1)
    return np.where(onsets <= peaks[:, 0], np.append(times, np.nan)[onsets], np.nan)
