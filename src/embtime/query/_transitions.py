"""The test of transitions: which branch is blocked or diverted, and from when."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import stdtr, stdtrit

from embtime import flow
from embtime._atlas.accessors import get_metadata, get_time_unit
from embtime._atlas.schema import check_atlas
from embtime._data.annotations import get_codes
from embtime._data.flags import join_flags
from embtime._data.genes import GeneMap
from embtime._data.messages import check_range
from embtime._numerics.parallel import limit_workers
from embtime._numerics.statistics import build_indicator, divide_safely
from embtime.errors import InputError
from embtime.query._atlas_view import AtlasView
from embtime.query._composition import count_mapped_types, find_never_made
from embtime.query._count_model import CellCounts
from embtime.query._count_tables import select_types
from embtime.query._design import (
    TOO_FEW_REPLICATES,
    Contrast,
    Design,
    check_unique_embryos,
    read_design,
)
from embtime.query._glm import INTERVAL_QUANTILE, compute_deviance
from embtime.query._inputs import Names, Samples
from embtime.query._mapping import QueryMapping, check_no_mapping, resolve_mapping
from embtime.query._maturity import Maturity, MaturityShift, predict_maturity_shift
from embtime.query._transition_model import (
    ALL_SIBLINGS,
    ARREST,
    DEATH,
    RENORMALIZED,
    Perturbation,
    TransitionModel,
    TypeChain,
)

# The constants are empirical, from the tuning scenarios.
#: Natural logs. The first stands for a complete block.
_SCREENING_LOG_FOLDS = np.array([-7, -3, -2, -1.4, -0.9, -0.5, -0.25, 0, 0.25, 0.5, 0.9, 1.4, 2.5])
_PROFILE_LOG_FOLDS = np.unique([*np.linspace(-7, -2, 11), *np.linspace(-2, 3, 51).round(1)])
#: Deviances that an explanation must gain: for a later onset; for residual cells; for an increase.
_LATE_ONSET_PENALTY, _RESIDUAL_PENALTY, _INCREASE_PENALTY = 0.5, 3.0, 3.0
#: Deviance, times the fraction of a transition that is unchanged. Variation between litters
#: resembles a weak change from the start more than a complete one from a late onset.
_PARTIAL_CHANGE_PENALTY = 6.0
#: Steps between the onsets that are searched.
_ONSET_RESOLUTION = 0.5
#: Mechanisms within this deviance of the best one are all reported.
_MECHANISM_TOLERANCE = 4.0
#: The Bonferroni-corrected p-value below which a transition is added to the model.
_SELECTION_LEVEL = 0.05
_MAX_SELECTED_COUNT = 6
#: Transitions whose onset is searched in each round, after screening at the first and median.
_REFINED_COUNT = 6
_MAX_AGE_BIN_COUNT = 4
#: A proportion of the embryo; predicted gains of rarer types are additive.
_MASS_PSEUDOCOUNT = 0.01
#: The fraction of a lost type's cells that remain through mislabeling.
_MISLABELED_FRACTION = 0.02
#: Fractions of the cells arrested just before a transition that are labeled as its target.
_RESIDUAL_FRACTIONS = (0.0, 0.15, 0.4)
#: The relative error of a predicted log fold, which counts once a transition is selected.
_PREDICTION_ERROR = 0.5
#: A loss is inherited if upstream changes predict less than this fraction of the target.
_MAX_INHERITED_RATIO = 0.5


def compare_transitions(
    query: AnnData | None,
    atlas: AnnData,
    *,
    embryo_key: str,
    condition_key: str,
    control: str | None,
    batch_key: str | None = None,
    covariates: Names = None,
    mapping: QueryMapping | None = None,
    exclude_types: Names = None,
    exclude_genes: Names = None,
    min_cells: int = 20,
    gene_map: GeneMap | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    r"""Test which transitions between types a condition changes, and from when.

    A type that is lost only because its progenitor is lost is flagged, and is not a finding.

    Parameters
    ----------
    query, atlas
        Raw counts of new cells; the result of :func:`embtime.fit`. If the atlas was fitted with
        `condition_key`, the flows of `control` are the wild type, and ``query=None`` tests the
        atlas's other conditions against them.
    embryo_key, condition_key, control, batch_key, covariates, exclude_types
        As in :func:`compare_composition`.
    mapping, exclude_genes, min_cells, gene_map, layer, gene_symbols, n_jobs
        As in :func:`time_embryos`.

    Returns
    -------
    A row per condition × transition, strongest first: ``condition``, ``source``, ``target``, the
    ``log2_fold`` of the transition probability with its 90% interval ``low`` to ``high``,
    ``pvalue``, ``qvalue``, ``onset``, ``onset_group``, ``mechanism``, ``n_embryos``,
    ``n_controls`` and ``flag``. ``onset`` is the time of the group from which the transition is
    changed; ``log2_fold`` is conditional on it. For the transitions that were selected,
    ``mechanism`` lists all that fit the data among ``"blocked"``, ``"diverted to …"``, ``"death"``,
    ``"accelerated"`` and ``"expansion"``. A type without a source has a row with
    ``source == target``, for its survival.

    Notes
    -----
    The atlas's flows give a Markov chain of types with transition matrices :math:`P_k` and growth
    :math:`g_k`. From the onset on, one entry of :math:`P_k` is multiplied by :math:`e^\theta`, and
    the other cells stay, go to a sibling or die. The mass is propagated as

    .. math::

        m_{k+1}(\theta) = g_k \odot \big(m_k(\theta)\,P_k(\theta)\big),

    and :math:`m(\theta) / m(0)` at each embryo's age multiplies the expected counts of
    :func:`compare_cell_counts`. A late onset removes only the latest arrivals, so the likelihood
    also includes the mean maturity of each type's remaining cells. Transitions are selected one
    at a time by the likelihood ratio, and each is tested given those selected before it.

    Examples
    --------
    >>> design = {"embryo_key": "embryo", "condition_key": "genotype", "control": "host"}
    >>> et.query.compare_transitions(chimeras, atlas, **design).query("qvalue < 0.05")
    """
    check_atlas(atlas)
    check_range("min_cells", min_cells, 1)
    condition = _find_atlas_condition(atlas, control)
    view, parts = AtlasView(atlas, condition), []
    names = view.types.categories
    type_mask = select_types(names, None, exclude_types, view.valid_type_names)
    with limit_workers(n_jobs):
        if query is None:
            check_no_mapping(mapping, "`query=None`")
            keys = {
                "embryo_key": embryo_key,
                "condition_key": condition_key,
                "batch_key": batch_key,
            }
            design, counts = _read_atlas_samples(
                view, keys, condition, covariates, type_mask, min_cells
            )
        else:
            samples, design = read_design(
                query, atlas, embryo_key, condition_key, control, batch_key, covariates=covariates
            )
            _, mapping = resolve_mapping(
                query, atlas, mapping, exclude_genes, gene_map, layer, gene_symbols
            )
            mapping = mapping if condition is None else replace(mapping, _view=view)
            types = mapping.cell_types
            check_unique_embryos(query, types, embryo_key, batch_key)
            counts = count_mapped_types(mapping, samples, types, type_mask, min_cells, control)
        wild_type = atlas if condition is None else flow.of_condition(atlas, condition)
        model = TransitionModel.from_atlas(wild_type, view.types.codes, len(names))
        for contrast in design.iter_contrasts(counts.is_usable):
            is_eligible = ~find_never_made(view, counts, contrast)
            data = _BinnedCounts.from_contrast(model, counts, contrast, type_mask, is_eligible)
            rows = _test_transitions(model, data, names, contrast.merge_flags(counts.flags))
            if not contrast.is_replicated:
                rows[["low", "high", "pvalue"]] = np.nan
                rows["flag"] = (f"{TOO_FEW_REPLICATES}; " + rows["flag"]).str.removesuffix("; ")
            rows.insert(0, "condition", contrast.condition)
            rows.insert(len(rows.columns) - 1, "n_embryos", len(contrast.treated_samples))
            rows.insert(len(rows.columns) - 1, "n_controls", len(contrast.control_samples))
            parts.append(rows)
    table = design.join_rows(parts, None if mapping is None else mapping.gene_overlap)
    table.attrs["time_unit"] = get_time_unit(atlas)
    return table


def _find_atlas_condition(atlas: AnnData, control: str | None) -> str | None:
    """Return `control` if it is one of the conditions that the atlas was fitted with."""
    metadata = get_metadata(atlas)
    if metadata.keys.condition_key is None or metadata.condition is not None:
        return None
    return str(control) if str(control) in set(AtlasView(atlas).rows["condition"]) else None


def _read_atlas_samples(
    control_view: AtlasView,
    keys: dict[str, str | None],
    control: str | None,
    covariates: Names,
    type_mask: np.ndarray,
    min_cells: int,
) -> tuple[Design, CellCounts]:
    """Treat the atlas's embryos as a query of its control condition."""
    fitted_keys = get_metadata(control_view.atlas).keys
    for name, key in keys.items():
        if key is not None and key != getattr(fitted_keys, name):
            raise InputError(
                f"With `query=None`, the atlas must have been fitted with `{name}={key!r}`, but it "
                f"has {getattr(fitted_keys, name)!r}. Pass the cells as `query`."
            )
    if control is None or covariates is not None:
        raise InputError(
            "With `query=None`, `control` must be one of the atlas's conditions, and `covariates` "
            "are not available. Correct `control`, or pass the cells as `query`."
        )
    view, estimator = AtlasView(control_view.atlas), control_view.time_estimator
    samples = Samples.from_obs(view.rows, "embryo", ["condition"], "condition_key")
    first_rows = np.unique(samples.cell_codes, return_index=True)[1]
    design = Design.from_labels(
        get_codes(samples.table["embryo"]),
        samples.table["by_0"].array,
        str(keys["condition_key"]),
        control,
        None if keys["batch_key"] is None else get_codes(view.rows["batch"])[first_rows],
    )
    states = (view.count_cells(samples.cell_codes, len(samples)) @ view.state_indicator.T).toarray()
    state_labels = estimator.type_indicator[:, type_mask]
    counts = CellCounts.from_counts(
        view.types.categories[type_mask], states @ state_labels, min_cells
    )
    counts = replace(counts, dispersion=estimator.type_dispersion[type_mask])
    estimates = estimator.estimate_times(states, type_mask, design.conditions)
    return design, counts.match_ages(estimator, estimates, state_labels)


@dataclass(frozen=True)
class _BinnedCounts:
    """A condition's counts and their expectation without an effect, summed in bins of age."""

    #: The codes of the types that are columns below.
    type_codes: np.ndarray
    #: Bins × types.
    observed: np.ndarray
    dispersion: np.ndarray
    #: Bins × groups × types: the expected counts, shared between the two nearest time groups.
    expected: np.ndarray
    #: Bins × groups: all cells, shared likewise.
    totals: np.ndarray
    df: float
    maturity: MaturityShift
    #: Bins × types: the arrested cells of the transitions that were selected.
    arrested: np.ndarray | float = 0.0

    @classmethod
    def from_contrast(
        cls,
        model: TransitionModel,
        counts: CellCounts,
        contrast: Contrast,
        type_mask: np.ndarray,
        is_eligible: np.ndarray,
    ) -> "_BinnedCounts":
        fit, effect = counts.fit_contrast(contrast, is_eligible)
        is_treated, members = contrast.regressors.is_treated, contrast.members
        ages = (members @ np.asarray(counts.times) / members.sum(axis=1))[is_treated]
        mean = fit.control_mean[is_treated]
        positions = np.interp(ages, model.times, np.arange(len(model.times)))
        group_weights = np.maximum(1 - np.abs(positions[:, None] - np.arange(len(model.times))), 0)
        bin_count = min(_MAX_AGE_BIN_COUNT, int(np.ptp(positions)) + 1, len(ages))
        bins = build_indicator(ages.argsort().argsort() * bin_count // len(ages), bin_count)
        dispersion = divide_safely(
            bins @ (fit.dispersion[is_treated] * mean**2), (bins @ mean) ** 2
        )
        # The errors of the control's level and of the curves are common to all bins, so each bin
        # carries them in inverse proportion to its information.
        shared = counts.estimate_systematic_variance(contrast)
        if contrast.has_controls:
            shared = shared + 1 / (fit.weights[~is_treated].sum(axis=0) + 0.5)
        information = bins @ fit.weights[is_treated] + 1e-3
        dispersion += shared * information.sum(axis=0) / information
        weights = bins.toarray()[:, :, None] * group_weights
        return cls(
            np.flatnonzero(type_mask)[is_eligible],
            (bins @ fit.observed[is_treated])[:, is_eligible],
            dispersion[:, is_eligible],
            np.einsum("bsg,st->bgt", weights, mean[:, is_eligible]),
            np.einsum("bsg,s->bg", weights, mean.sum(axis=1)),
            float(np.median(effect.df)),
            cast("Maturity", counts.maturity).estimate_shift(contrast, is_eligible),
        )

    def predict(self, model: TransitionModel, chain: TypeChain) -> np.ndarray:
        """Return the variants × bins × types expected counts, up to a size factor per bin."""
        baseline = model.mass[:, self.type_codes]
        change = chain.compute_mass()[..., self.type_codes] - baseline
        loss = (1 - _MISLABELED_FRACTION) * divide_safely(np.minimum(change, 0), baseline)
        gain = np.maximum(change, 0) / (baseline + _MASS_PSEUDOCOUNT)
        padded = self.expected + _MASS_PSEUDOCOUNT * self.totals[..., None]
        losses = np.einsum("vgt,bgt->vbt", 1 + loss, self.expected)
        return losses + np.einsum("vgt,bgt->vbt", gain, padded) + self.arrested

    def predict_change(
        self, model: TransitionModel, chain: TypeChain, baseline: np.ndarray, change: Perturbation
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the expected counts and shifts of maturity if `change` is added to `chain`.

        `baseline` is the prediction of `chain`. The first log fold must be a complete block.
        """
        predicted = self.predict(model, model.apply(chain, change))
        shifts = np.zeros_like(predicted[:, 0])
        if change.onset > 0:
            shifts = predict_maturity_shift(baseline, predicted)
        if change.destination == ARREST:
            is_source, is_target = self.type_codes == model.transitions[change.transition, :, None]
            lost = np.maximum(baseline - predicted, 0)
            mislabeled = change.residual_fraction * lost * is_target
            predicted += mislabeled + (lost - mislabeled).sum(axis=2, keepdims=True) * is_source
        return predicted, shifts

    def add_change(
        self, model: TransitionModel, chain: TypeChain, change: Perturbation
    ) -> tuple[TypeChain, "_BinnedCounts", np.ndarray]:
        """Return the chain with `change`, the data that remain to explain, and the prediction."""
        variants = replace(change, log_folds=np.append(_SCREENING_LOG_FOLDS[0], change.log_folds))
        predicted, shifts = self.predict_change(
            model, chain, self.predict(model, chain)[0], variants
        )
        chain = model.apply(chain, change)
        arrested = self.arrested + predicted[1] - self.predict(model, chain)[0]
        maturity = replace(self.maturity, estimate=self.maturity.estimate - shifts[1])
        return chain, replace(self, arrested=arrested, maturity=maturity), predicted[1]

    def compute_deviance(self, predicted: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        """Return each variant's deviance, with the size factors profiled out."""
        mean = predicted + _MISLABELED_FRACTION
        for _ in range(3):
            weights = 1 / (1 + self.dispersion * mean)
            factors = (weights * self.observed).sum(axis=2) / (weights * mean).sum(axis=2)
            mean = mean * factors[..., None]
        deviance = compute_deviance(self.observed, mean, self.dispersion).sum(axis=(1, 2))
        return deviance + self.maturity.compute_deviance(shifts)


@dataclass(frozen=True)
class _Explanation:
    """The best change of one transition, given the transitions that were already selected."""

    change: Perturbation
    #: The penalized reduction of the deviance.
    gain: float
    #: The destinations that fit about as well.
    destinations: list[int]


def _test_transitions(
    model: TransitionModel, data: _BinnedCounts, names: pd.Index, flags: dict[str, np.ndarray]
) -> pd.DataFrame:
    """Select transitions forward, and test each given those that were selected before it."""
    remaining = np.flatnonzero(np.isin(model.transitions[:, 1], data.type_codes)).tolist()
    chain, dispersion = model.wild_type, data.dispersion
    rows: list[dict[str, object]] = []
    baseline = data.predict(model, chain)[0]
    threshold = stdtrit(data.df, _SELECTION_LEVEL / 2 / max(len(remaining), 1)) ** 2
    ratios = np.ones(len(names))
    while remaining:
        screened = [_explain(model, data, chain, index, False) for index in remaining]
        screened.sort(key=lambda explanation: -explanation.gain)
        screened[:_REFINED_COUNT] = [
            _explain(model, data, chain, explanation.change.transition, True)
            for explanation in screened[:_REFINED_COUNT]
        ]
        screened.sort(key=lambda explanation: -explanation.gain)
        is_selected = screened[0].gain > threshold and len(rows) < _MAX_SELECTED_COUNT
        for explanation in screened[:1] if is_selected else screened:
            row = _describe(model, data, chain, explanation, names, is_selected)
            source, target = model.transitions[explanation.change.transition]
            is_inherited = max(ratios[source], ratios[target]) < _MAX_INHERITED_RATIO
            row_flags = {name: np.array([value]) for name, value in flags.items()}
            row["flag"] = join_flags({"inherited loss": np.array([is_inherited]), **row_flags})[0]
            rows.append(row)
        if not is_selected:
            break
        remaining.remove(screened[0].change.transition)
        chain, data, predicted = data.add_change(model, chain, screened[0].change)
        ratios[data.type_codes] = (predicted.sum(axis=0) + 0.5) / (baseline.sum(axis=0) + 0.5)
        errors = _PREDICTION_ERROR * np.log((predicted + 0.5) / (baseline + 0.5))
        # Where the lost cells went is uncertain, so the source's other descendants absorb some.
        is_relative = model.ancestry[model.transitions[screened[0].change.transition, 0]] > 0
        moved = np.maximum(baseline - predicted, 0).sum(axis=1, keepdims=True) / (baseline + 0.5)
        relative_errors = _PREDICTION_ERROR * np.log1p(moved) * is_relative[data.type_codes]
        dispersion = dispersion + relative_errors**2
        data = replace(data, dispersion=dispersion + errors**2)
    return pd.DataFrame(rows)


def _explain(
    model: TransitionModel, data: _BinnedCounts, chain: TypeChain, transition: int, is_refined: bool
) -> _Explanation:
    """Search the folds and destinations, at two onsets or, if `is_refined`, at all."""
    steps = model.find_active_steps(transition)
    onsets = np.arange(steps.start, steps.stop, _ONSET_RESOLUTION)[1:]
    onsets = np.append(0, onsets if is_refined else onsets[len(onsets) // 2])
    changes = [
        Perturbation(transition, destination, onset, _SCREENING_LOG_FOLDS, residual_fraction)
        for onset in onsets
        for destination in model.list_destinations(transition)
        for residual_fraction in _RESIDUAL_FRACTIONS
        if not residual_fraction or (onset == 0 and destination == ARREST)
    ]
    baseline = data.predict(model, chain)[0]
    predictions = [data.predict_change(model, chain, baseline, one) for one in changes]
    deviance = data.compute_deviance(*map(np.concatenate, zip(*predictions, strict=True)))
    deviance = deviance.reshape(len(changes), -1)
    gains = deviance[:, _SCREENING_LOG_FOLDS == 0] - deviance
    gains -= _INCREASE_PENALTY * (_SCREENING_LOG_FOLDS > 0)
    gains -= _PARTIAL_CHANGE_PENALTY * np.exp(-np.abs(_SCREENING_LOG_FOLDS))
    gains -= _LATE_ONSET_PENALTY * np.array([[one.onset > 0] for one in changes])
    gains -= _RESIDUAL_PENALTY * np.array([[one.residual_fraction > 0] for one in changes])
    # An increase has no freed cells, so diversion would repeat the renormalized model.
    is_diversion = np.array([one.destination not in (RENORMALIZED, DEATH) for one in changes])
    gains[:, _SCREENING_LOG_FOLDS == 0] = -np.inf
    gains[np.ix_(is_diversion, _SCREENING_LOG_FOLDS > 0)] = -np.inf
    best, fold = np.unravel_index(gains.argmax(), gains.shape)
    has_same_sign = _SCREENING_LOG_FOLDS * _SCREENING_LOG_FOLDS[fold] >= 0
    best_gains = gains[:, has_same_sign].max(axis=1)
    close = [
        i for i in np.argsort(-best_gains) if best_gains[i] > gains.max() - _MECHANISM_TOLERANCE
    ]
    return _Explanation(
        replace(changes[best], log_folds=_SCREENING_LOG_FOLDS[[fold]]),
        float(gains.max()),
        list(dict.fromkeys(changes[index].destination for index in close)),
    )


def _describe(
    model: TransitionModel,
    data: _BinnedCounts,
    chain: TypeChain,
    explanation: _Explanation,
    names: pd.Index,
    is_selected: bool,
) -> dict[str, object]:
    """Return a transition's row, with the interval of its profile likelihood."""
    change = replace(explanation.change, log_folds=_PROFILE_LOG_FOLDS)
    source, target = model.transitions[change.transition]
    baseline = data.predict(model, chain)[0]
    deviance = data.compute_deviance(*data.predict_change(model, chain, baseline, change))
    # The ridge resolves flat profiles, as of a transition whose source is lost, in favor of 0.
    estimate = _PROFILE_LOG_FOLDS[(deviance + 0.01 * _PROFILE_LOG_FOLDS**2).argmin()]
    is_inside = deviance <= deviance.min() + stdtrit(data.df, INTERVAL_QUANTILE) ** 2
    first, last = np.flatnonzero(is_inside)[[0, -1]]
    edges = np.array([-np.inf, *(_PROFILE_LOG_FOLDS[1:] + _PROFILE_LOG_FOLDS[:-1]) / 2, np.inf])
    onset = max(int(change.onset), model.find_active_steps(change.transition)[0])
    labels = {
        RENORMALIZED: "blocked" if estimate < 0 else "accelerated",
        DEATH: "death" if estimate < 0 else "expansion",
        ARREST: "blocked",
        ALL_SIBLINGS: "diverted to all siblings",
    }
    destinations = explanation.destinations
    if (
        len(data.observed) == 1
        and source != target
        and {RENORMALIZED, ARREST, DEATH} & set(destinations)
    ):
        # A single age cannot distinguish cells that never arrive from cells that arrive and die.
        destinations = list(dict.fromkeys([*destinations, RENORMALIZED, DEATH]))
    mechanisms = [labels.get(code) or f"diverted to {names[code]}" for code in destinations]
    return {
        "source": names[source],
        "target": names[target],
        "log2_fold": estimate / np.log(2),
        "low": edges[first] / np.log(2),
        "high": edges[last + 1] / np.log(2),
        "pvalue": 2 * stdtr(data.df, -np.sqrt(max(explanation.gain, 0))),
        "qvalue": np.nan,
        "onset": model.times[onset],
        "onset_group": onset,
        "mechanism": "; ".join(dict.fromkeys(mechanisms)) if is_selected else "",
    }
