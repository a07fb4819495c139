"""What the page shows beside the trace of a type: its intervals, and its driver genes."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from embtime import propagation, robustness
from embtime._atlas.accessors import get_flows
from embtime._numerics.markov_chain import push_forward, reverse_flows
from embtime._numerics.parallel import run_tasks
from embtime._numerics.statistics import build_indicator, normalize_sum
from embtime.errors import EmbtimeWarning, InputError
from embtime.report._explorer import pack_array

_MAX_INTERVAL_COUNT = 200_000  # above this, a type has intervals only from its largest group
_BOUND_SCALE = 10_000  # a bound is stored as a multiple of 1 / _BOUND_SCALE
_MAX_DRIVER_COUNT = 12
_MAX_DRIVER_QVALUE = 0.1


def pack_intervals(
    atlas: AnnData, types: pd.Categorical, replicas: robustness.Replicas | None
) -> dict[str, Any]:
    """Return the bounds of each type's fraction in each group, for each start of a trace."""
    members = build_indicator(types.codes, len(types.categories)).toarray()
    mass = members @ np.asarray(atlas.obsm["fitted"])
    is_start = mass > 0
    if is_start.sum() * mass.size > _MAX_INTERVAL_COUNT:
        is_start &= mass == mass.max(axis=1, keepdims=True)
    table = robustness.intervals(
        atlas if replicas is None else replicas,
        partial(_trace_types, members, is_start),
        bounds=(0, 1),
        uncertainty="model" if replicas is None else "both",
    )
    low, high = _BOUND_SCALE * table["low"].fillna(0), _BOUND_SCALE * table["high"].fillna(1)
    bounds = np.column_stack([np.floor(low), np.ceil(high)])  # so that they contain the estimate
    starts = (f"{type_index},{group}" for group, type_index in np.argwhere(is_start.T))
    return {
        "starts": {start: index for index, start in enumerate(starts)},
        "bounds": pack_array(bounds, "<u2"),
        "scale": _BOUND_SCALE,
    }


def list_drivers(atlas: AnnData, groupby: str, types: pd.Categorical) -> list[dict[str, Any]]:
    """Return each type's top genes as ``rows``, their ``label``, and a ``message`` if none."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EmbtimeWarning)  # the page states why a type has none
        return list(run_tasks(partial(_describe_drivers, atlas, groupby), list(types.categories)))


def _describe_drivers(atlas: AnnData, groupby: str, name: str) -> dict[str, Any]:
    untested = {"label": "Drivers", "rows": [], "message": "too few metacells for a test"}
    try:
        table = propagation.find_drivers(atlas, [name], groupby=groupby)
    except InputError:
        return untested
    if table["qvalue"].isna().all():
        return untested
    is_driver = (table["qvalue"] < _MAX_DRIVER_QVALUE) & (table["effect"] > 0)
    top = table.loc[is_driver, ["effect", "pvalue", "qvalue"]].head(_MAX_DRIVER_COUNT)
    return {
        "label": "Early markers" if table["compared"].iloc[0] == "outcomes" else "Drivers",
        "rows": top.reset_index().to_numpy().tolist(),
        "message": f"none at q < {_MAX_DRIVER_QVALUE}",
    }


def _trace_types(members: np.ndarray, is_start: np.ndarray, atlas: AnnData) -> np.ndarray:
    """Return the fractions of starts × groups × types, flattened; starts are sorted by group."""
    flows, fitted = get_flows(atlas), np.asarray(atlas.obsm["fitted"])
    groups, types = np.nonzero(is_start.T)
    seeds = normalize_sum(members[types] * fitted.T[groups]).T
    fractions = np.zeros((len(groups), fitted.shape[1], len(members)))
    fractions[np.arange(len(groups)), groups, types] = 1
    for direction, steps in ((1, flows), (-1, reverse_flows(flows))):
        mass, order = seeds.copy(), np.arange(fitted.shape[1])[::direction]
        for group, flow in zip(order[1:], steps, strict=True):
            has_started = direction * groups < direction * group
            mass[:, has_started] = moved = push_forward([flow], mass[:, has_started])[1]
            fractions[has_started, group] = (members @ moved).T
    fractions[~seeds.any(axis=0)] = np.nan  # the start has no mass in this replica
    return fractions.ravel()
