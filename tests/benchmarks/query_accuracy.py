"""Measure the timing, annotation and tests of `et.query` on simulated cells.

Defaults are tuned on `TUNING` alone. Draws cycle through the atlases of the scenarios, and every
case has its own seeds.

    python tests/benchmarks/query_accuracy.py [--tuning] [--draws 50] [--cache DIR] [case ...]
"""

# ruff: noqa: C408  (options read best as keywords)

import argparse
import pickle
import time
import warnings
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import embtime as et
from embtime._numerics.parallel import limit_workers

SMALL = dict(n_genes=800, depth=2000)
TUNING = [
    dict(n_embryos=60, n_cells=7000, world=21),
    dict(tree="balanced", n_types=15, n_embryos=90, n_cells=7000, litter_effect=0.2,
         composition_noise=0.3, asynchrony=0.15, world=22),
    dict(tree="ladder", n_types=14, n_embryos=36, n_cells=6000, speed=2.0, litter_size=4,
         uneven_share=0.3, dissection=1.0, world=23),
]  # fmt: skip
REPORTING = [
    dict(n_embryos=80, n_cells=8000, expanding=True, composition_noise=0.2, world=31),
    dict(tree="random", n_types=18, n_embryos=100, n_cells=8000, speed=1.5, litter_effect=0.18,
         dissection=0.6, n_batches=3, batch_effect=0.1, world=32),
    dict(tree="star", n_types=13, n_embryos=50, n_cells=7000, asynchrony=0.12, uneven_share=0.25,
         dissection=1.1, composition_noise=0.25, litter_size=5, world=33),
    dict(tree="balanced", n_types=21, n_embryos=70, n_cells=8000, speed=0.8, converging=True,
         embryo_effect=0.1, litter_effect=0.08, world=34),
    dict(tree="ladder", n_types=10, n_embryos=60, n_cells=7000, drift=0.5, dispersion=0.4,
         time_weights=(2, 1, 3), world=35),
]  # fmt: skip

UNEVEN_TYPE = "ExE visceral endoderm"
DESIGN = dict(embryo_key="embryo", condition_key="genotype", control="control")
TESTS = {
    "time": et.query.compare_time,
    "composition": et.query.compare_composition,
    "expression": et.query.compare_expression,
}
CACHE = {}


def load_cached(name, compute, arguments):
    """Compute a value once per process, or once per `--cache` directory."""
    if name not in CACHE:
        path = arguments.cache and arguments.cache / f"{name}_{arguments.tuning}.pickle"
        CACHE[name] = pickle.loads(path.read_bytes()) if path and path.exists() else compute()
        if path and not path.exists():
            path.write_bytes(pickle.dumps(CACHE[name]))
    return CACHE[name]


def load_study(index, has_true_times, arguments):
    """Return a study's cells and atlas. The default fit is passed only the true span of time."""

    def fit_study():
        scenarios = TUNING if arguments.tuning else REPORTING
        cells = et.datasets.gastrulation(**SMALL | scenarios[index % len(scenarios)], rng=index)
        truth = cells.uns["truth"]["embryos"]["true_time"]
        keys = dict(embryo_key="embryo", batch_key="litter", cell_type_key="cell_type")
        if has_true_times:
            return cells, et.fit(cells, **keys, embryos=truth.rename("time").to_frame())
        atlas = et.fit(cells, **keys, stage_key="stage", size_key="area", span=(6.5, 8.1))
        ends = truth.groupby(atlas.uns["embryos"]["time_group"]).median().iloc[[0, -1]]
        return cells, et.refit(atlas, span=tuple(ends))

    return load_cached(f"study_{index}_{has_true_times}", fit_study, arguments)


def iter_draws(arguments):
    """Yield the index of each draw's study, and its generator."""
    study_count = arguments.atlases * len(TUNING if arguments.tuning else REPORTING)
    first_seed = zlib.crc32(repr([arguments.case, arguments.tuning]).encode())
    for draw in range(arguments.draws):
        yield draw % study_count, np.random.default_rng(first_seed + draw)


def iter_queries(arguments, has_true_times=False, **options):
    """Yield an atlas's cells, the atlas and a query. An option may be a function of the draw."""
    for index, rng in iter_draws(arguments):
        cells, atlas = load_study(index, has_true_times, arguments)
        values = {k: v(cells, rng) if callable(v) else v for k, v in options.items()}
        yield cells, atlas, et.datasets.mutants(cells, **values, rng=rng)


def compute_errors(query, timed):
    truth = query.obs.groupby("embryo", observed=True)["true_age"].mean().to_numpy()
    is_covered = (timed["low"] <= truth) & (truth <= timed["high"])
    return pd.DataFrame({"hours": 24 * (timed["time"] - truth), "covered": is_covered})


def format_errors(hours):
    return f"mean {hours.abs().mean():.2f} h, median {hours.abs().median():.2f} h"


def format_means(rows):
    return ", ".join(f"{name} {mean:.1%}" for name, mean in pd.DataFrame(rows).mean().items())


def select_findings(table):
    return table[table["qvalue"] < 0.05]


def measure_timing(arguments, with_knn=False, **options):
    default, published = [], []
    options |= dict(n_mutants=0, times=(6.6, 8.0))
    for cells, atlas, query in iter_queries(
        arguments, cells_per_control=lambda _, rng: int(rng.choice([60, 150, 300])), **options
    ):
        time_embryos = partial(et.query.time_embryos, query, atlas, embryo_key="embryo")
        default.append(compute_errors(query, time_embryos()))
        if with_knn:  # the paper excludes the unevenly dissected tissue
            timed = time_embryos(method="knn", atlas_cells=cells, exclude_types=UNEVEN_TYPE)
            published.append(compute_errors(query, timed))
    table = pd.concat(default)
    text = f"{format_errors(table['hours'])}, {table['covered'].mean():.0%} covered"
    if not with_knn:
        return text
    hours = pd.concat(published)["hours"]
    ratio = table["hours"].abs().mean() / hours.abs().mean()
    return f"{text}; k-NN: {format_errors(hours)}; ratio {ratio:.2f}"


def measure_clock(arguments):
    """Measure the error that an exact position on the atlas's clock would still have."""
    hours = []
    for index in {index for index, _ in iter_draws(arguments)}:
        cells, atlas = load_study(index, False, arguments)
        times = atlas.uns["embryos"]["time"].dropna()
        truth = cells.uns["truth"]["embryos"]["true_time"][times.index]
        bias = np.polynomial.Polynomial.fit(truth, times - truth, 5)
        hours.extend(24 * bias(np.linspace(6.6, 8.0, 50)))
    return format_errors(pd.Series(hours))


def measure_labels(arguments):
    rows = []
    options = dict(n_mutants=0, times=(6.6, 8.0), cells_per_control=100)
    for _, atlas, query in iter_queries(arguments, **options):
        labels = et.query.annotate(query, atlas)
        is_correct = labels["cell_type"].astype(str) == query.obs["cell_type"].astype(str)
        rows.append(labels[["confidence", "unmatched"]].assign(correct=is_correct).mean())
    return format_means(rows)


def measure_findings(arguments, design=DESIGN, tests=tuple(TESTS), **options):
    rows, errors = [], []
    options = dict(cells_per_mutant=200, cells_per_control=200) | options
    for _, atlas, query in iter_queries(arguments, **options):
        mapping = et.query.map_cells(query, atlas)
        tables = {name: TESTS[name](query, atlas, **design, mapping=mapping) for name in tests}
        rows.append({name: len(select_findings(table)) > 0 for name, table in tables.items()})
        if "delay" in options:
            errors.append(24 * (tables["time"]["delay"].item() - options["delay"]))
    text = f"draws with a finding: {format_means(rows)}"
    return f"{text}; error of the delay: {format_errors(pd.Series(errors))}" if errors else text


def measure_expression(arguments):
    rows = []
    options = dict(shifted_genes=20, shift=1.0, trisomy="8", cells_per_mutant=150)
    for _, atlas, query in iter_queries(arguments, **options):
        folds = query.var["true_log2_fold"]
        genes = set(select_findings(et.query.compare_expression(query, atlas, **DESIGN))["gene"])
        shifted = set(query.uns["truth"]["mutation"]["shifted_genes"])
        shifted &= set(folds.index[folds.abs() >= 1])
        chromosomes = select_findings(et.query.compare_chromosomes(query, atlas, **DESIGN))
        rows.append(
            {
                "twofold genes found": len(genes & shifted) / len(shifted),
                "false discoveries": (folds[list(genes)] == 0).sum() / max(len(genes), 1),
                "only the trisomy found": list(chromosomes["chromosome"]) == ["8"],
            }
        )
    return format_means(rows)


def run_cases(cases, description, targets=None):
    """Parse the command line, and print a row for each selected case."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}")
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--verbose", action="store_true")
    parser.add_argument("--draws", type=int, default=50)
    parser.add_argument("--atlases", type=int, default=1, help="per scenario")
    parser.add_argument("--cache", type=Path, help="a directory for simulations and atlases")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", et.errors.EmbtimeWarning)
    print("| Case | Result | Target | CPU (s) |\n|---|---|---|---|")
    with limit_workers(1):
        for case in arguments.cases or cases:
            arguments.case, start = case, time.process_time()
            row = f"| {case} | {cases[case](arguments)} | {(targets or {}).get(case, '')} |"
            print(f"{row} {time.process_time() - start:.0f} |", flush=True)


CASES = {
    "held_out": partial(measure_timing, with_knn=True),
    "true_clock": partial(measure_timing, with_knn=True, has_true_times=True),
    "clock": measure_clock,
    "shallow": partial(measure_timing, depth=500),
    "platform": partial(measure_timing, platform=1),
    "labels": measure_labels,
    "null": measure_findings,
    "null_unequal": partial(measure_findings, cells_per_mutant=40, cells_per_control=800),
    "null_paired": partial(measure_findings, chimeras=True),
    "null_absent": partial(measure_findings, chimeras=True, absent=UNEVEN_TYPE),
    "null_atlas": partial(
        measure_findings,
        design=DESIGN | {"control": None},
        tests=("composition", "expression"),
        n_controls=0,
    ),
    "delay": partial(measure_findings, chimeras=True, delay=0.25),
    "shifted": measure_expression,
}

if __name__ == "__main__":
    run_cases(CASES, __doc__, {"held_out": "ratio ≤ 0.5; 85-95% covered"})
