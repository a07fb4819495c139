"""Measure the tests of transitions, composition and delay on simulated mutants.

Each scenario has one default atlas and one pool of wild-type embryos. A draw samples embryos from
the pool, and turns some into mutants by replacing the cells of one lineage.

    python tests/benchmarks/mutant_screens.py [--tuning] [--draws 50] [--cache DIR] [case ...]
"""

from functools import partial

import networkx as nx
import numpy as np
import pandas as pd
from query_accuracy import DESIGN, format_means, iter_draws, load_cached, load_study, run_cases

import embtime as et

EMBRYO_COUNT, CELL_COUNT = 6, 300
LATE_AGES, DELAY = (7.4, 8.0), 0.25
#: The fraction of the mutants' cells that a change from the start replaces at least, on average.
MIN_LARGE_EFFECT = 0.03


def load_pool(index, arguments):
    def simulate():
        options = {"n_controls": 60, "cells_per_control": 2 * CELL_COUNT, "litter_size": 2}
        times = (LATE_AGES[0] - DELAY, LATE_AGES[1])
        cells = load_study(index, False, arguments)[0]
        return et.datasets.mutants(cells, n_mutants=0, times=times, **options, rng=index)

    return load_cached(f"pool_{index}", simulate, arguments)


def choose_transition(tree, pool, mechanism, rng):
    """Return a source, a target with 3% or more of the cells in its lineage, and a sibling.

    A diversion to the sibling increases its lineage at least 1.5-fold.
    """
    fractions = pool.obs["cell_type"].value_counts(normalize=True)

    def compute_fraction(name):
        return fractions.reindex([name, *nx.descendants(tree, name)]).sum()

    choices = [
        (source, target, sibling)
        for source, target in tree.edges
        for sibling in (tree[source] if mechanism == "diverted" else [None])
        if sibling != target
        and tree.in_degree(target) == 1
        and 0.03 < compute_fraction(target) < 0.4
        and (sibling is None or 0.03 < compute_fraction(sibling) < 2 * compute_fraction(target))
    ]
    return choices[rng.integers(len(choices))]


def mutate(obs, tree, transition, mechanism, onset, rng, rows):
    """Replace the cells that made the transition after `onset`; return rows of the pool."""
    source, target, sibling = transition
    types, progress = obs["cell_type"].to_numpy(), obs["true_progress"].to_numpy()
    entry_times = obs["true_time"].to_numpy() - progress + tree.nodes[target]["start"]
    is_lost = np.isin(types, [target, *nx.descendants(tree, target)]) & (entry_times > onset)
    in_embryo = obs["embryo"].to_numpy() == obs["embryo"].iloc[rows[0]]
    # Blocked cells are arrested shortly before the transition.
    donors = (types == source) & (progress < tree.nodes[target]["start"])
    donors &= progress >= np.median(progress[donors]) if donors.any() else False
    donors = donors if donors.any() else types == source
    if mechanism == "diverted":
        in_sibling = in_embryo & np.isin(types, [sibling, *nx.descendants(tree, sibling)])
        donors = in_sibling if in_sibling.any() else donors
    return np.append(rows[~is_lost[rows]], rng.choice(np.flatnonzero(donors), is_lost[rows].sum()))


def draw_query(pool, rng, *, chimeras=False, delay=0.0, edit=None):
    embryos = pool.obs.groupby("embryo", observed=True)
    times, rows = embryos["true_time"].first(), embryos.indices
    controls = rng.choice(times.index[times.between(*LATE_AGES)], EMBRYO_COUNT, replace=False)
    others = times.index[(times + delay).between(*LATE_AGES)].difference(controls)
    mutants = controls if chimeras else rng.choice(others, EMBRYO_COUNT, replace=False)
    shuffled = {name: rng.permutation(rows[name]) for name in sorted({*controls, *mutants})}
    parts = [shuffled[name][:CELL_COUNT] for name in controls]
    originals = [shuffled[name][CELL_COUNT:] for name in mutants]
    edited = [(edit or np.asarray)(original) for original in originals]
    obs = pd.DataFrame(
        {
            "embryo": np.repeat([*controls, *mutants], CELL_COUNT),
            "genotype": np.repeat(["control", "mutant"], EMBRYO_COUNT * CELL_COUNT),
        }
    )
    query = type(pool)(pool.X[np.concatenate(parts + edited)], obs.rename(index=str), pool.var[[]])
    query.uns["replaced_fraction"] = np.mean(
        [~np.isin(original, rows) for original, rows in zip(originals, edited, strict=True)]
    )
    return query


def iter_mutants(arguments, mechanism, *, is_late=False, chimeras=False):
    for index, rng in iter_draws(arguments):
        cells, atlas = load_study(index, False, arguments)
        pool, tree = load_pool(index, arguments), et.datasets.true_tree(cells)
        transition = choose_transition(tree, pool, mechanism, rng)
        start = tree.nodes[transition[1]]["start"]
        onset = start if is_late else -np.inf  # at `start`, half of the lineages have passed

        edit = partial(mutate, pool.obs, tree, transition, mechanism, onset, rng)
        query = draw_query(pool, rng, chimeras=chimeras, edit=edit)
        yield cells, atlas, query, tree, transition, onset


def find_onset_group(cells, atlas, lineage, onset):
    """Return the last group before 10% of the transitions have occurred, or before `onset`."""
    obs = cells.obs
    groups = obs["embryo"].astype(object).map(atlas.uns["embryos"]["time_group"])
    fractions = obs["cell_type"].isin(lineage).groupby(groups).mean().to_numpy()
    first = np.argmax(fractions >= 0.1 * fractions.max()) - 1
    return max(first, np.searchsorted(obs["true_time"].groupby(groups).mean(), onset) - 1, 0)


def measure_transition(arguments, mechanism, is_late=False):
    rows, is_large = [], []
    for cells, atlas, query, tree, transition, onset in iter_mutants(
        arguments, mechanism, is_late=is_late
    ):
        table = et.query.compare_transitions(query, atlas, **DESIGN)
        is_large.append(query.uns["replaced_fraction"] >= MIN_LARGE_EFFECT)
        first, lineage = table.iloc[0], [transition[1], *nx.descendants(tree, transition[1])]
        true_onset = find_onset_group(cells, atlas, lineage, onset)
        rows.append(
            {
                "ranked first": (first["source"], first["target"]) == transition[:2],
                "target first": first["target"] == transition[1],
                "q < 0.05": first["qvalue"] < 0.05,
                "onset within one group": abs(first["onset_group"] - true_onset) <= 1,
                "mechanism listed": mechanism in first["mechanism"],
                "a second finding": (table["qvalue"] < 0.05).sum() > 1,
            }
        )
        if arguments.verbose and (not rows[-1]["ranked first"] or rows[-1]["a second finding"]):
            print(transition, true_onset, table.iloc[:2, [1, 2, 3, 6, 9, 10]].to_numpy().tolist())
    if not is_late:
        return format_means(rows)
    large = pd.DataFrame(rows)[is_large].iloc[:, :4]
    return (
        f"{format_means(rows)}; in the {len(large)} draws that change at least "
        f"{MIN_LARGE_EFFECT:.0%} of the cells: {format_means(large)}"
    )


def measure_null(arguments, delay):
    rows = []
    for index, rng in iter_draws(arguments):
        atlas = load_study(index, False, arguments)[1]
        query = draw_query(load_pool(index, arguments), rng, delay=delay)
        options = DESIGN | {"mapping": et.query.map_cells(query, atlas)}
        tests = {"transitions": et.query.compare_transitions, "types": et.query.compare_composition}
        row = {
            k: (test(query, atlas, **options)["qvalue"] < 0.05).any() for k, test in tests.items()
        }
        rows.append(row | {"either": any(row.values())})
    return "draws with a finding: " + format_means(rows)


def measure_fate_switch(arguments):
    rows = []
    for _, atlas, query, tree, transition, _ in iter_mutants(arguments, "diverted", chimeras=True):
        options = DESIGN | {"mapping": et.query.map_cells(query, atlas)}
        delay = et.query.compare_time(query, atlas, **options).iloc[0]
        table = et.query.compare_composition(query, atlas, **options).query("qvalue < 0.05")
        lost, gained = (
            table["cell_type"].isin([name, *nx.descendants(tree, name)]) for name in transition[1:]
        )
        rows.append(
            {
                "delay finding": delay["qvalue"] < 0.05,
                "delay under 1 h": abs(delay["delay"]) < 1 / 24,
                "loss found": (lost & (table["log2_fold"] < 0)).any(),
                "gain found": (gained & (table["log2_fold"] > 0)).any(),
            }
        )
    return format_means(rows)


CASES = {
    "blocked": lambda arguments: measure_transition(arguments, "blocked"),
    "diverted": lambda arguments: measure_transition(arguments, "diverted"),
    "blocked_late": lambda arguments: measure_transition(arguments, "blocked", is_late=True),
    "diverted_late": lambda arguments: measure_transition(arguments, "diverted", is_late=True),
    "null": lambda arguments: measure_null(arguments, 0.0),
    "delay": lambda arguments: measure_null(arguments, DELAY),
    "fate_switch": measure_fate_switch,
}
TARGETS = {
    **dict.fromkeys(
        ["blocked", "diverted", "blocked_late", "diverted_late"], "first ≥ 90%, onset ≥ 80%"
    ),
    **dict.fromkeys(["null", "delay"], "either ≤ 10%"),
    "fate_switch": "delay finding ≤ 10%; loss and gain found",
}

if __name__ == "__main__":
    run_cases(CASES, __doc__, TARGETS)
