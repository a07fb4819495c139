"""Couplings between the cells of consecutive time groups, and their errors against ground truth.

A coupling is a list with one non-negative matrix or `LinearOperator` per step, whose rows are the
cells of one group and whose columns are those of the next, in the order of `obs`.
"""

from functools import reduce
from itertools import pairwise
from operator import matmul

import networkx as nx
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator

from embtime._atlas.accessors import get_flows
from embtime._numerics.statistics import divide_safely, normalize_sum

# Mass added in proportion to the labels' frequencies, for cells coupled to no labeled cell.
PSEUDOMASS = 1e-9


def split_by_time(time):
    """Return the row indices of each distinct time, in increasing order of time."""
    codes = pd.factorize(time, sort=True)[0]
    return [np.flatnonzero(codes == code) for code in range(codes.max() + 1)]


def build_independent_coupling(time):
    columns = [aslinearoperator(np.ones((len(rows), 1))) for rows in split_by_time(time)]
    return [source @ target.T for source, target in pairwise(columns)]


def expand_metacell_flows(atlas, cells):
    """Divide each metacell's flow evenly among its cells. Outliers have no flow."""
    codes = atlas.obs_names.get_indexer(cells.obs["metacell"])
    weights = []
    for rows in split_by_time(cells.obs["time_group"]):
        is_member = codes[rows, None] == np.arange(atlas.n_obs)
        weights.append(aslinearoperator(sparse.csr_array(normalize_sum(1.0 * is_member, axis=0))))
    return [
        source @ aslinearoperator(flow) @ target.T
        for flow, (source, target) in zip(get_flows(atlas), pairwise(weights), strict=True)
    ]


def predict_labels(step, target_labels):
    """Return each source cell's distribution over `target_labels` (cells × labels, one-hot).

    A cell without flow is assigned the independent coupling, so dropping cells gains nothing.
    """
    row_sums = step @ np.ones((len(target_labels), 1))
    probability = divide_safely(step @ target_labels, row_sums)
    return normalize_sum(probability + PSEUDOMASS * target_labels.mean(axis=0))


def compute_lineage_errors(coupling, cells):
    """Return the lineage error and its Brier version.

    A label may persist or become any descendant in `uns["transitions"]`. A cell's error is the
    probability e = Σ p_j of the forbidden labels j, and its Brier error is (e² + Σ p_j²) / 2. Cells
    are scored if the other group has an allowed label. Errors are averaged over cells, then over
    steps, then over the two directions.
    """
    score = _bind_direction_scores(cells, split_by_time(cells.obs["time"]))
    errors = [score(step, step.T, index) for index, step in enumerate(coupling)]
    return tuple(np.nanmean(errors, axis=0).mean(axis=0))


def _bind_direction_scores(cells, groups):
    """Return a function that scores both directions between `groups[index]` and the next group."""
    one_hot = pd.get_dummies(cells.obs["label"], dtype=float)
    graph = nx.DiGraph([edge.split(">") for edge in cells.uns["transitions"]])
    graph.add_nodes_from(one_hot.columns)
    closure = nx.transitive_closure(graph, reflexive=True)
    reachable = nx.to_numpy_array(closure, list(one_hot.columns))
    labels = [one_hot.to_numpy()[rows] for rows in groups]

    def score_direction(step, source, target, is_reachable):
        is_allowed = source @ is_reachable > 0
        is_scored = is_allowed[:, target.any(axis=0)].any(axis=1)
        if not is_scored.any():
            return np.nan, np.nan
        forbidden = np.where(is_allowed, 0, predict_labels(step, target))[is_scored]
        error = forbidden.sum(axis=1)
        return error.mean(), np.mean(error**2 + np.square(forbidden).sum(axis=1)) / 2

    return lambda forward, backward, index: [
        score_direction(forward, labels[index], labels[index + 1], reachable),
        score_direction(backward, labels[index + 1], labels[index], reachable.T),
    ]


def compute_long_range_error(coupling, cells):
    """Return the mean lineage error of chained couplings, from each earlier group to the last.

    Descendants follow row-normalized steps, and ancestors column-normalized ones, as fates do.
    """
    steps = [aslinearoperator(step) for step in coupling]
    groups, errors = split_by_time(cells.obs["time"]), []
    for start in range(len(steps) - 1):
        forward = reduce(matmul, map(_normalize_rows, steps[start:]))
        backward = reduce(matmul, (_normalize_rows(step.T) for step in steps[start:][::-1]))
        score = _bind_direction_scores(cells, [groups[start], groups[-1]])
        errors.append(score(forward, backward, 0))
    return np.nanmean(errors, axis=0).mean(axis=0)[0] if errors else np.nan


def _normalize_rows(step):
    factors = divide_safely(1.0, step @ np.ones(step.shape[1]))
    return aslinearoperator(sparse.diags_array(factors)) @ step


def compute_clone_errors(coupling, cells):
    """Return the half Brier score of each cell's predicted labels against its later sisters'.

    The Series has one value per cell whose clone was also sampled in the next group.
    """
    one_hot, clone = pd.get_dummies(cells.obs["label"], dtype=float), cells.obs["clone"].to_numpy()
    errors = []
    groups = split_by_time(cells.obs["time"])
    for step, (source, target) in zip(coupling, pairwise(groups), strict=True):
        predicted = predict_labels(step, one_hot.to_numpy()[target])
        observed = one_hot.iloc[target].groupby(clone[target]).mean().reindex(clone[source])
        score = (1 + (predicted * (predicted - 2 * observed.to_numpy())).sum(axis=1)) / 2
        errors.append(pd.Series(score, cells.obs_names[source]).dropna())
    return pd.concat(errors)


def tabulate_transitions(coupling, cells, start, stop):
    """Chain a simulation's coupling between two true groups, and sum it by cell type.

    Doublets and debris have no type, so they count only as intermediates.
    """
    one_hot = pd.get_dummies(cells.obs["cell_type"], dtype=float)
    if "true_droplet" in cells.obs:
        one_hot[cells.obs["true_droplet"] != "singlet"] = 0.0
    groups = split_by_time(cells.obs["true_group"])
    fates = one_hot.to_numpy()[groups[stop]]
    for step in coupling[stop - 1 : start : -1]:
        fates = divide_safely(step @ fates, step @ np.ones((len(fates), 1)))
    table = one_hot.to_numpy()[groups[start]].T @ (coupling[start] @ fates)
    return pd.DataFrame(table, one_hot.columns, one_hot.columns)
