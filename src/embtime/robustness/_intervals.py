"""Confidence intervals for any statistic of an atlas."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from embtime import flow
from embtime._atlas.schema import check_atlas
from embtime._data.messages import check_choice, check_range, warn
from embtime._numerics.random import Rng
from embtime._numerics.statistics import divide_safely
from embtime.errors import InputError
from embtime.robustness import _variance
from embtime.robustness._alternatives import Perturbation
from embtime.robustness._model import ReplicaModel
from embtime.robustness._replicas import (
    Replicas,
    Uncertainty,
    fit_replicas,
    iterate_alternatives,
)
from embtime.robustness._statistics import Statistic, StatisticFunction, parse_statistic


def intervals(
    atlas: AnnData | Replicas,
    statistic: Statistic = "transitions",
    *,
    groupby: str | None = "cell_type",
    start: int | None = None,
    stop: int | None = None,
    start_time: float | str | None = None,
    stop_time: float | str | None = None,
    level: float = 0.9,
    bounds: tuple[float, float] | None = None,
    uncertainty: Uncertainty = "both",
    solver: str | flow.Solver | None = None,
    n_jobs: int | None = None,
    client: Any = None,
    rng: Rng = 0,
) -> pd.DataFrame:
    r"""Compute confidence intervals that include sampling error and the flow model's uncertainty.

    The distance from the estimate :math:`\hat\theta` to each bound is

    .. math::

        m_\pm^2 = t^2 \sum_g \frac{n_g - 1}{n_g} \sum_i (\theta_{gi} - \bar\theta_g)^2
                + \frac{z^2}{K} \sum_k \left(d_{k\pm}^2 + \tfrac12 d_k^2\right) + h_\pm^2.

    The first term is a jackknife within time groups :math:`g`, over embryos (as in Mittnenzweig
    et al. 2021, Cell 184:2825) or folds of cells, with Student's quantile :math:`t`. In the second,
    :math:`z` is the normal quantile, and :math:`d_k` is the deviation from the estimate of one of
    :math:`K` solutions with random errors in the costs and in the capture of each lineage;
    :math:`d_{k\pm}` is its part on that side. The size of those errors is calibrated on
    simulations. :math:`h_\pm` reaches the values under two hypotheses: that changes of proportion
    are growth, or that they are differentiation.

    Parameters
    ----------
    atlas
        A fitted atlas, or its replicas from :func:`leave_one_out`, which serve many statistics.
    statistic
        ``"transitions"``: each type's forward probabilities from `start` to `stop`. ``"flows"``:
        the mass from type to type, summed over the steps. ``"fates"``: each metacell's.
        ``"retention_times"``: each type's. Or a function from an atlas to a number, an array, a
        mapping, a Series or a table of numbers; it runs in the calling process.
    groupby, start, stop, start_time, stop_time
        For the built-in statistics, as in :func:`embtime.propagation.transitions`.
    level
        The confidence level.
    bounds
        The minimum and maximum possible value of the statistic.
    uncertainty
        ``"sampling"`` includes only the variation between repeated studies: the jackknife and, for
        the built-in transitions, flows and fates, the Wilson margin for the cells of the source.
        ``"model"`` omits the jackknife, and so needs 14 solves for any number of embryos.
    solver, n_jobs, client, rng
        As in :func:`leave_one_out`; unused if `atlas` is a `Replicas`.

    Returns
    -------
    A row per value of the statistic, by its labels: the atlas's ``estimate``, ``low``, ``high``,
    the jackknife standard error ``se``, the ``n_replicas`` that had the value, and what was
    ``resampled``: ``"embryos"``, ``"cells"``, ``"embryos and cells"`` or ``"nothing"``. Unless
    `uncertainty` is ``"sampling"``, ``if_growth`` and ``if_differentiation`` are the values under
    the two hypotheses.

    Examples
    --------
    >>> table = et.robustness.intervals(atlas, "transitions", start_time=7.0, stop_time=7.5)
    >>> table.query("low > 0.05")  # the transitions that are supported
    """
    check_range("level", level, 0.01, 0.999)
    check_choice("uncertainty", uncertainty, ["both", "sampling", "model"])
    if bounds is not None and not (len(bounds) == 2 and bounds[0] < bounds[1]):
        raise InputError(f"`bounds={bounds}` is invalid. Pass (minimum, maximum), such as (0, 1).")
    replicas, atlas = (atlas, atlas.atlas) if isinstance(atlas, Replicas) else (None, atlas)
    check_atlas(atlas)
    function = parse_statistic(atlas, statistic, groupby, start, stop, start_time, stop_time)
    estimate = function.evaluate(atlas)  # first, so that a faulty statistic fails before any solve
    if replicas is None:
        model = ReplicaModel.from_anndata(atlas, solver, with_conditions=callable(statistic))
        replicas = fit_replicas(
            atlas, model, uncertainty=uncertainty, n_jobs=n_jobs, client=client, rng=rng
        )

    columns: dict[str, Any] = {"se": np.nan, "n_replicas": 0, "resampled": "nothing"}
    margins = np.zeros((2, len(estimate)))
    if uncertainty == "sampling" and function.source_cell_counts is not None:
        margins = _compute_counting_margins(estimate, function.source_cell_counts, level)
    for source, estimate_margins in [
        ("sampling", _estimate_sampling_margins),
        ("model", _estimate_model_margins),
    ]:
        if uncertainty in (source, "both"):
            source_margins, source_columns = estimate_margins(replicas, function, estimate, level)
            margins, columns = np.hypot(margins, source_margins), columns | source_columns
    if callable(statistic) and not (margins > 0).any():
        warn(
            "`statistic` is the same in every replica, so its intervals have no width. Replicas "
            "keep the embryos' ranks and times and, without `cells`, the metacells' expression."
        )
    minimum, maximum = bounds or function.bounds
    low = (estimate - margins[0]).clip(minimum, maximum)
    high = (estimate + margins[1]).clip(minimum, maximum)
    return pd.DataFrame({"estimate": estimate, "low": low, "high": high, **columns})


def _estimate_sampling_margins(
    replicas: Replicas, function: StatisticFunction, estimate: pd.Series, level: float
) -> tuple[np.ndarray, dict[str, Any]]:
    values = _evaluate_atlases(function, map(replicas.on_same_metacells, replicas), estimate)
    strata = replicas.design["time_group"].to_numpy()
    components = _variance.estimate_jackknife_variances(values, strata)
    if replicas.is_rebuilt:
        # The noise of partitioning cells does not scale with the omitted fraction. Inflated as a
        # jackknife, it would be counted once per embryo.
        rebuilt_values = _evaluate_atlases(function, replicas.values(), estimate)
        components.append(_variance.estimate_variance(rebuilt_values - values))
    standard_error, margins = _variance.compute_t_margins(components, level)
    counts = np.isfinite(values).sum(axis=0)
    return margins, {"se": standard_error, "n_replicas": counts, "resampled": replicas.resampled}


def _estimate_model_margins(
    replicas: Replicas, function: StatisticFunction, estimate: pd.Series, level: float
) -> tuple[np.ndarray, dict[str, Any]]:
    hypotheses, perturbed_values = {}, []
    for alternative, atlas in iterate_alternatives(replicas):
        values = function.evaluate_aligned(atlas, estimate.index)
        if isinstance(alternative, Perturbation):
            perturbed_values.append(values)
        else:
            hypotheses[f"if_{alternative.name}"] = values
    center = estimate.to_numpy()
    deviations = np.reshape(perturbed_values, (len(perturbed_values), len(center))) - center
    margins = np.hypot(
        _variance.compute_range_margins(np.array([center, *hypotheses.values()]) - center),
        _variance.compute_split_normal_margins(deviations, level),
    )
    return margins, {"if_growth": np.nan, "if_differentiation": np.nan} | hypotheses


def _compute_counting_margins(
    estimate: pd.Series, source_cell_counts: pd.Series, level: float
) -> np.ndarray:
    """Return the binomial margins of each source's targets, below and above.

    An optimal flow often sends a source to the same targets in every replica, however few cells
    the source has. Where the model perturbations are included, they vary the targets instead.
    """
    totals = estimate.groupby(level=0).transform("sum").to_numpy()
    trials = np.maximum(source_cell_counts[estimate.index.get_level_values(0)].to_numpy(), 1)
    proportions = divide_safely(estimate.to_numpy(), totals)
    return totals * _variance.compute_wilson_margins(proportions, trials, level)


def _evaluate_atlases(
    function: StatisticFunction, atlases: Iterable[AnnData], estimate: pd.Series
) -> np.ndarray:
    return np.array([function.evaluate_aligned(atlas, estimate.index) for atlas in atlases])
