"""Measure `find_drivers` and the intervals of `compute_gene_trends` on simulated priming.

    python tests/benchmarks/drivers.py [number of draws, by default 6]

Precision is the fraction of primed genes among as many top genes as there are primed genes. The
baseline ranks genes by the correlation of log expression with fate probability over all cells, as
CellRank and moscot do. The seeds start at 100; the constants were set on seeds 0 and 1.
"""

import sys
import warnings

import numpy as np
import pandas as pd

import embtime as et
from embtime._numerics.statistics import standardize_rows

SCENARIOS = {
    "default": {},
    "no priming": {"priming": 0},
    "weak": {"priming": 0.6},
    "strong": {"priming": 1.5},
    "3,000 shallow cells": {"n_cells": 3000, "n_times": 5, "depth": 700},
}
NOMINAL_FDR = 0.1
SAMPLE_COUNT = 6


def fit_atlas(cells):
    return et.fit(cells, time_key="time", cell_type_key="cell_type", n_jobs=1)


def correlate_with_fate(cells, atlas):
    """Return each gene's absolute correlation with the fate probability, up to a factor."""
    probability = et.propagation.fates(atlas, cells=cells, n_jobs=1)["Fate A"].dropna()
    counts = cells[probability.index].X.toarray()
    totals = counts.sum(axis=1, keepdims=True)
    levels = standardize_rows(np.log1p(counts * (np.median(totals) / totals)).T)
    return pd.Series(
        np.abs(levels @ (probability - probability.mean()).to_numpy()), cells.var_names
    )


def score_drivers(options, seed):
    cells = et.datasets.simulate_priming(**options, rng=seed)
    atlas = fit_atlas(cells)
    is_primed = (cells.var["true_role"] == "primed") & (options.get("priming", 1) > 0)
    table = et.propagation.find_drivers(atlas, "Fate A", against="Fate B")
    discoveries = is_primed[table.index[table["qvalue"] < NOMINAL_FDR]]
    baseline = correlate_with_fate(cells, atlas).nlargest(is_primed.sum())
    return {
        "precision": is_primed[table.index[: is_primed.sum()]].mean(),
        "baseline precision": is_primed[baseline.index].mean(),
        "recall": discoveries.sum() / max(is_primed.sum(), 1),
        "false discovery rate": (~discoveries).sum() / max(len(discoveries), 1),
    }


def measure_trend_coverage():
    """Return how often an interval covers the mean trend of other, disjoint samples of cells."""
    cells = et.datasets.simulate_priming(n_cells=4000 * SAMPLE_COUNT, n_genes=500, rng=100)
    trends = pd.concat(
        et.propagation.compute_gene_trends(
            fit_atlas(cells[index::SAMPLE_COUNT].copy()), ["Fate A", "Fate B"], cells.var_names
        )
        for index in range(SAMPLE_COUNT)
    )
    means = trends.groupby(["lineage", "gene", "time_group"])["mean"].transform("mean")
    # The mean includes the sample itself, which shrinks the deviation by this factor.
    expected = trends["mean"] + (means - trends["mean"]) / np.sqrt(1 - 1 / SAMPLE_COUNT)
    is_covered = (trends["low"] <= expected) & (expected <= trends["high"])
    return is_covered.groupby(cells.var["true_role"][trends["gene"]].to_numpy()).mean()


if __name__ == "__main__":
    warnings.simplefilter("ignore", et.errors.EmbtimeWarning)
    seeds = range(100, 100 + (int(sys.argv[1]) if len(sys.argv) > 1 else 6))
    scores = {
        name: pd.DataFrame([score_drivers(options, seed) for seed in seeds]).mean()
        for name, options in SCENARIOS.items()
    }
    table = pd.DataFrame(scores).T
    print(table.round(3).to_string())
    precision, baseline = table[["precision", "baseline precision"]].mean()
    print(f"\nMean precision: {precision / baseline:.2f} times the baseline's; the target is 2")
    worst_rate = table["false discovery rate"].max()
    print(f"Highest false discovery rate: {worst_rate:.3f}; the target is {1.5 * NOMINAL_FDR:.2f}")
    print(f"\nCoverage of 90% trend intervals\n{measure_trend_coverage().round(3).to_string()}")
