"""The coverage of the 90% intervals of `et.robustness` on simulations, as a Markdown table.

    python tests/benchmarks/interval_coverage.py [--seeds 101 102] [--tuning] [--full-size]

The standard scenarios are reduced to 6,000 cells and at most 48 embryos unless `--full-size` is
passed. Pooled scenarios are fitted without embryos. Each time group has three replicas. The target
is 85% to 95% for every statistic.
"""

import argparse
import warnings
from functools import partial

import measures
import numpy as np
import pandas as pd
import scenarios
from scipy import sparse

import embtime as et
from embtime._numerics.markov_chain import track_cohorts
from embtime._numerics.parallel import limit_workers, run_tasks
from embtime._numerics.statistics import divide_safely

MIN_TYPE_CELL_COUNT, MIN_METACELL_CELL_COUNT = 20, 10  # in the source of a scored value
MIN_PROBABILITY = 0.05  # nearly all smaller values are 0 in both truth and estimate

NEXT, LAST = "Transitions to the next group", "Transitions to the last group"
FATES, ANCESTORS = "Fates", "User-defined: ancestors of the last group"
RETENTION = "Retention times, as fractions of the span"


def load_cells(name, seed, full_size):
    if full_size or name not in scenarios.TUNING | scenarios.REPORTING:
        return scenarios.load_scenario(name, seed)
    options = scenarios.SCENARIOS[name]
    size = {"n_cells": 6000, "n_genes": 1000, "cells_per_embryo": (20, 600)}
    size["n_embryos"] = min(48, options["n_embryos"])
    cells = et.datasets.gastrulation(**options | size, rng=seed, n_jobs=1)
    cells.obs["true_group"] = scenarios.assign_true_groups(cells)
    return cells


def compute_true_retention(steps, times):
    mass = np.column_stack([*(step.sum(axis=1) for step in steps), steps[-1].sum()])
    flows = [sparse.csr_array(step) for step in steps]
    retained, entering = track_cohorts(flows, mass, np.arange(len(mass)))
    retention = divide_safely(np.trapezoid(retained, times), entering.sum(axis=1))
    return pd.Series(retention, steps[0].index)


def compute_true_tables(cells, times):
    """Return the true table of each (statistic, start group), with only the scored rows."""
    scorer, tables = measures.FateScorer(cells), {}
    groups, last = [group for _, group in cells.obs.groupby("time_group")], scorer.last

    def normalize_rows(flows, obs):
        counts = obs["cell_type"].value_counts()
        forward = flows.div(flows.sum(axis=1), axis=0).fillna(0)
        return forward, forward.loc[counts.index[counts >= MIN_TYPE_CELL_COUNT]]

    for start in range(0, last, 2):
        obs, flows = groups[start], scorer.get_true_flows(start, last)
        tables[NEXT, start] = normalize_rows(scorer.get_true_flows(start, start + 1), obs)[1]
        tables[ANCESTORS, start] = normalize_rows(flows.T, groups[last])[1]
        forward, scored = normalize_rows(flows, obs)
        if start + 1 < last:
            tables[LAST, start] = scored
        # A metacell's true fate is the mean over its cells' types.
        counts = pd.crosstab(obs["metacell"].astype(object), obs["cell_type"].astype(object))
        counts = counts[counts.sum(axis=1) >= MIN_METACELL_CELL_COUNT]
        tables[FATES, start] = counts.div(counts.sum(axis=1), axis=0) @ forward.loc[counts.columns]
    steps = [scorer.get_true_flows(start, start + 1) for start in range(last)]
    counts = cells.obs["cell_type"].value_counts()
    retention = compute_true_retention(steps, times)[counts.index[counts >= MIN_TYPE_CELL_COUNT]]
    return tables | {(RETENTION, 0): retention.to_frame("retention") / np.ptp(times)}


def compute_statistics(true_tables, atlas):
    """Return an atlas's values in the order of `true_tables`; a type that it lacks has zeros.

    The built-in statistics call the same functions, and have the same intervals. One statistic
    for all assembles each replica once.
    """
    transitions, values = partial(et.propagation.transitions, atlas), []
    span = np.ptp(atlas.uns["time_groups"]["time"])
    for (statistic, start), truth in true_tables.items():
        if statistic == RETENTION:
            table = et.propagation.retention_times(atlas)[["retention"]] / span
        elif statistic == FATES:
            table = et.propagation.fates(atlas, start=start)
        elif statistic == ANCESTORS:
            table = transitions(start=start, normalize="backward").T
        else:
            stop = start + 1 if statistic == NEXT else None
            table = transitions(start=start, stop=stop, normalize="forward")
        array = np.pad(table.to_numpy(float), (0, 1))  # index −1 reads the padding
        if statistic != RETENTION:
            array[~array.any(axis=1)] = np.nan  # the source has no mass in this replica
        rows, columns = map(pd.Index.get_indexer, table.axes, truth.axes)
        values.append(array[np.ix_(rows, columns)].ravel())
    return np.concatenate(values)


def score_study(arguments, study):
    """Return the intervals of one draw of a scenario, beside the ground truth."""
    warnings.simplefilter("ignore", et.errors.EmbtimeWarning)
    name, seed = study
    cells = load_cells(name, seed, arguments.full_size)
    atlas = et.fit(cells, **scenarios.get_fit_options(name))
    true_tables = compute_true_tables(cells, atlas.uns["time_groups"]["time"].to_numpy())
    replicas = et.robustness.leave_one_out(
        atlas, cells=cells if arguments.rebuild else None, per_group=arguments.per_group
    )
    kind = "standard" if name in scenarios.TUNING | scenarios.REPORTING else "hard, with embryos"
    columns = {
        "truth": np.concatenate([table.to_numpy().ravel() for table in true_tables.values()]),
        "statistic": [key[0] for key, table in true_tables.items() for _ in range(table.size)],
        "scenario": name,
        "kind": "hard, pooled" if scenarios.is_pooled(name) else kind,
    }
    statistic, tables = partial(compute_statistics, true_tables), []
    for uncertainty in arguments.uncertainty:
        table = et.robustness.intervals(replicas, statistic, bounds=(0, 1), uncertainty=uncertainty)
        table.loc[table["estimate"].isna(), ["estimate", "low", "high"]] = 0  # scored as [0, 0]
        table = table.assign(**columns, uncertainty=uncertainty)
        is_large = np.maximum(table["estimate"], table["truth"]) >= MIN_PROBABILITY
        tables.append(table[is_large | (table["statistic"] == RETENTION)])
    return pd.concat(tables)


def print_table(values):
    values = values.assign(
        covered=values.eval("low - 1e-9 <= truth <= high + 1e-9"),
        width=values["high"] - values["low"],
        error=(values["estimate"] - values["truth"]).abs(),
    )
    print("| Statistic | Scenarios | Values | Coverage | By scenario | Mean width | Mean error |")
    print("|---|---|---|---|---|---|---|")
    values = pd.concat([values, values.assign(kind="all")])
    for (statistic, kind), rows in values.groupby(["statistic", "kind"]):
        by_scenario = rows.groupby("scenario")["covered"].mean()
        print(
            f"| {statistic} | {kind} | {len(rows)} | {rows['covered'].mean():.0%} | "
            f"{by_scenario.min():.0%}–{by_scenario.max():.0%} | {rows['width'].mean():.2f} | "
            f"{rows['error'].mean():.3f} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--uncertainty", nargs="+", default=["both"])
    parser.add_argument("--per-group", type=int, default=3)
    parser.add_argument("--n-jobs", type=int)
    for flag in ("--rebuild", "--full-size", "--tuning"):
        parser.add_argument(flag, action="store_true")
    arguments = parser.parse_args()
    standard = scenarios.TUNING if arguments.tuning else scenarios.REPORTING
    hard = scenarios.HARD_TUNING if arguments.tuning else scenarios.HARD_REPORTING
    studies = [(name, seed) for name in standard | hard for seed in arguments.seeds]
    with limit_workers(arguments.n_jobs):
        tables = run_tasks(partial(score_study, arguments), studies, on="cluster or processes")
        values = pd.concat(tables, ignore_index=True)
    for uncertainty, rows in values.groupby("uncertainty"):
        print(f"\n**uncertainty={uncertainty!r}**\n")
        print_table(rows)


if __name__ == "__main__":
    main()
