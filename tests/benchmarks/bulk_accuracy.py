"""Accuracy of `time_bulk_samples` and `compare_bulk_expression`.

python tests/benchmarks/bulk_accuracy.py [--draws 50] [--tuning] [--only simulated deng speed]

Each scenario has one atlas and two pools of held-out embryos, whose cells are summed. A draw takes
samples from a pool, and applies a new per-gene bias and new sequencing noise. The constants were
chosen on `--tuning`. `--only speed` prints CPU and wall seconds, and `--only oracle` the error that
the sums allow at best.
"""

import argparse
import time
import warnings
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy.special import softmax
from scipy.stats import spearmanr

import embtime as et
from embtime._numerics.statistics import build_indicator, normalize_sum, standardize_rows
from embtime.query._course_curves import POSITIONS, fit_course_curves

#: The clock of the atlas, and the options of the simulator.
TUNING = {
    "true times": ("true", {"world": 11}),
    "waves": ("true", {"world": 12, "tree": "random", "stage_effect": 0.6, "litter_effect": 0.2}),
    "noisy": (
        "true",
        {"world": 14, "rng": 14, "tree": "balanced", "dispersion": 0.5, "embryo_effect": 0.12},
    ),
    **{
        f"noisy {tree} {seed}": (
            "true",
            {"world": seed, "rng": seed, "tree": tree, "dispersion": 0.6, "embryo_effect": 0.1},
        )
        for seed, tree in [(16, "balanced"), (17, "balanced"), (18, "random")]
    },
    "inferred": ("inferred", {"world": 15, "rng": 15, "n_embryos": 60}),
    "pooled": ("pooled", {"world": 13, "pooled_stages": [6.4, 6.7, 7.2, 7.5, 7.8, 8.2]}),
}
HELD_OUT = {
    "inferred times": ("inferred", {"world": 101, "rng": 101, "n_embryos": 72}),
    "true times, noisy": (
        "true",
        {"world": 102, "rng": 102, "tree": "balanced", "dispersion": 0.6, "embryo_effect": 0.1},
    ),
    "7 pooled stages": (
        "pooled",
        {"world": 103, "rng": 103, "pooled_stages": [6.4, 6.6, 7.0, 7.25, 7.5, 7.9, 8.2]},
    ),
}
BIAS = 0.5
TARGETS = """Targets: ratio_to_cells at most 1.25; ratio_to_best_correlated at most 0.5;
coverage 0.85 to 0.95; draws_with_findings at most 0.1; Deng Spearman at least 0.95;
1,000 samples in 2 s."""


def sum_embryos(cells):
    embryos = cells.obs["embryo"].astype("category").cat
    sums = build_indicator(embryos.codes.to_numpy(), len(embryos.categories)) @ cells.X
    return pd.DataFrame(sums.toarray(), list(embryos.categories), cells.var_names)


def read_annotations(cells):
    return cells.obs.groupby(cells.obs["embryo"].astype(str)).first()


def add_bias(counts, rng):
    folds = rng.lognormal(0, BIAS, counts.shape[1])
    return pd.DataFrame(rng.poisson(3 * counts * folds), counts.index, counts.columns)


def fit_atlas(cells, clock):
    options = {"embryo_key": "embryo", "batch_key": "litter"}
    if clock == "pooled":
        options = {"time_key": "harvest"}
    elif clock == "true":
        options["embryos"] = cells.uns["truth"]["embryos"]["true_time"].rename("time").to_frame()
    else:
        options |= {"stage_key": "stage", "size_key": "area", "span": (6.4, 8.2)}
    return et.fit(cells, cell_type_key="cell_type", n_jobs=1, **options)


def measure_times(cells, atlas, draw_count, rng):
    """Return mean absolute errors in hours, of 15 samples a call and of one alone."""
    query = et.datasets.mutants(
        cells, n_mutants=0, n_controls=200, cells_per_control=200, times=(6.5, 8.1), n_jobs=1
    )
    pool, truth = sum_embryos(query), read_annotations(query)["true_time"]
    cell_times = et.query.time_embryos(query, atlas, embryo_key="embryo", n_jobs=1)["time"]
    reference = sum_embryos(cells)
    key = "embryo_time" if "embryo_time" in cells.obs else "harvest"
    reference_times = read_annotations(cells)[key][reference.index].to_numpy(float)

    def standardize(counts):
        return standardize_rows(np.log1p(1e4 * counts.div(counts.sum(axis=1), axis=0)).to_numpy())

    rows = []
    for _ in range(draw_count):
        counts = add_bias(pool.sample(15, random_state=rng), rng)
        timed, expected = et.query.time_bulk_samples(counts, atlas), truth[counts.index]
        alone = et.query.time_bulk_samples(counts[:1], atlas).iloc[0]
        nearest = (standardize(counts) @ standardize(reference).T).argmax(axis=1)
        rows.append(
            {
                "bulk": 24 * (timed["time"] - expected).abs().mean(),
                "cells": 24 * (cell_times[counts.index] - expected).abs().mean(),
                "best_correlated": 24 * np.abs(reference_times[nearest] - expected).mean(),
                "coverage": expected.between(timed["low"], timed["high"]).mean(),
                "alone": 24 * abs(alone["time"] - expected.iloc[0]),
                "alone_coverage": alone["low"] <= expected.iloc[0] <= alone["high"],
            }
        )
    means = pd.DataFrame(rows).mean()
    means["ratio_to_cells"] = means["bulk"] / means["cells"]
    means["ratio_to_best_correlated"] = means["bulk"] / means["best_correlated"]
    return means


def measure_delay(cells, atlas, draw_count, rng):
    """Compare four controls with four mutants that are 9.6 h late; then triple 30 genes too."""
    sizes = {"n_mutants": 60, "n_controls": 60, "cells_per_mutant": 250, "cells_per_control": 250}
    query = et.datasets.mutants(cells, **sizes, delay=0.4, times=(7.6, 7.9), n_jobs=1)
    pool, annotations = sum_embryos(query), read_annotations(query)
    design = {"annotations": annotations, "condition_key": "genotype", "control": "control"}
    rows = []
    for draw in range(draw_count):
        names = annotations.groupby("genotype", observed=True).sample(4, random_state=rng).index
        counts = add_bias(pool.loc[names], rng)
        table = et.query.compare_bulk_expression(counts, atlas, **design)
        row = {
            "draws_with_findings": (table["qvalue"] < 0.05).any(),
            "naive_findings": (table["naive_qvalue"] < 0.05).sum(),
        }
        if draw % 5 == 0:
            targets = table["gene"].sample(30, random_state=rng)
            counts.loc[annotations.loc[names, "genotype"] == "mutant", targets] *= 3
            planted = et.query.compare_bulk_expression(counts, atlas, **design).set_index("gene")
            row["power"] = (planted["qvalue"][targets] < 0.05).mean()
        rows.append(row)
    return pd.DataFrame(rows).mean()


def measure_oracle(cells):
    """Return the error in hours given 1,000 reference embryos at true times, and no bias.

    The estimate is generalized least squares, with the noise covariance of embryos of similar age.
    """
    sizes = {"n_mutants": 0, "n_controls": 1200, "cells_per_control": 200}
    embryos = et.datasets.mutants(cells, **sizes, times=(6.4, 8.2), n_jobs=1)
    counts = sum_embryos(embryos)
    positions = (read_annotations(embryos)["true_time"][counts.index].to_numpy() - 6.4) / 1.8
    values = np.log(normalize_sum(counts.to_numpy(float)) + 1e-4)
    fit = fit_course_curves(
        values[200:], positions[200:], np.ones(1000), None, 0 * values[0] + 1e-3
    )
    errors = []
    for center in np.linspace(0.125, 0.875, 6):
        weights = normalize_sum(np.exp(-(((positions[200:] - center) / 0.12) ** 2) / 2))
        covariance = (fit.residuals.T * weights) @ fit.residuals
        covariance += np.diag(covariance.diagonal() + 1e-4)
        rows = np.flatnonzero(np.abs(positions[:200] - center) < 0.075)
        solved = np.linalg.solve(covariance, fit.means.T)
        scores = values[rows] @ solved - (fit.means * solved.T).sum(axis=1) / 2
        errors.extend(softmax(scores, axis=1) @ POSITIONS - positions[rows])
    return 24 * 1.8 * np.abs(errors).mean()


def report_deng(directory):
    for name in ("mouse_deng2014", "mouse_deng2014_reads"):
        cells = anndata.read_h5ad(directory / f"{name}.h5ad")
        counts = cells.to_df().groupby(cells.obs["embryo"].astype(str).to_numpy()).sum()
        stages = read_annotations(cells)["stage"].cat.codes[counts.index]
        timed = pd.concat(
            et.query.time_bulk_samples(counts.loc[[row]], counts.drop(row), reference_time=stages)
            for row in counts.index
        )
        print(
            f"{name}, {len(counts)} embryos: Spearman {spearmanr(timed['time'], stages)[0]:.3f}, "
            f"coverage {stages.between(timed['low'], timed['high']).mean():.2f}"
        )


def report_speed():
    cells = et.datasets.gastrulation(n_embryos=150, n_cells=6000, n_genes=12_000, n_jobs=1)
    atlas, rng = fit_atlas(cells, "true"), np.random.default_rng(0)
    counts = sum_embryos(cells).sample(1000, replace=True, random_state=rng)
    counts = add_bias(counts.reset_index(drop=True), rng)
    cpu, wall = time.process_time(), time.perf_counter()
    et.query.time_bulk_samples(counts, atlas)
    print(
        f"1,000 samples x 12,000 genes, 150 embryos: {time.process_time() - cpu:.2f} CPU s, "
        f"{time.perf_counter() - wall:.2f} s"
    )


def main():
    parts = ["simulated", "deng", "speed"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=50)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--only", nargs="+", choices=[*parts, "oracle"], default=parts)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[3] / "shared" / "data")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", et.errors.EmbtimeWarning)
    print(TARGETS)
    scenarios = TUNING if arguments.tuning else HELD_OUT
    for name, (clock, options) in scenarios.items() if "simulated" in arguments.only else ():
        cells = et.datasets.gastrulation(n_cells=8000, n_genes=1500, n_jobs=1, **options)
        atlas, rng = fit_atlas(cells, clock), np.random.default_rng(options["world"])
        for measure in (measure_times, measure_delay):
            print(name, measure(cells, atlas, arguments.draws, rng).round(2).to_dict(), flush=True)
    for name, (clock, options) in scenarios.items() if "oracle" in arguments.only else ():
        if clock == "true":
            cells = et.datasets.gastrulation(n_cells=8000, n_genes=1500, n_jobs=1, **options)
            print(f"{name}: the oracle errs by {measure_oracle(cells):.2f} h")
    if "deng" in arguments.only and arguments.data.is_dir():
        report_deng(arguments.data)
    if "speed" in arguments.only:
        report_speed()


if __name__ == "__main__":
    main()
