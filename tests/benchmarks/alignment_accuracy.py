"""Accuracy of `align_times` and `find_heterochrony` on simulated count tables and on ZSCAPE.

python tests/benchmarks/alignment_accuracy.py [--draws 50] [--tuning] [--only warp lag ...]

The constants were chosen on `--tuning`, which has other seeds and settings. `--only speed` prints
CPU and wall seconds.
"""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax
from scipy.stats import chi2, ncx2

import embtime as et
from embtime.errors import NoTimeSignalError

sys.path.insert(0, str(Path(__file__).parents[1] / "query"))
from count_courses import simulate_pair

TUNING = {
    "default": {},
    "noisy": {
        "feature_count": 35,
        "noise": 0.45,
        "depth": 200,
        "jitter": 0.025,
        "outlier_fraction": 0.07,
        "abundance_bias": 0.45,
    },
    "stages": {"stage_count": 8, "embryo_count": 40, "overlap": (-0.3, 0.8)},
}
HELD_OUT = {
    "30 types, 80 embryos": {"feature_count": 30, "embryo_count": 80, "overlap": (-0.25, 0.85)},
    "overdispersed, outliers": {
        "feature_count": 40,
        "noise": 0.5,
        "depth": 250,
        "jitter": 0.03,
        "outlier_fraction": 0.08,
        "abundance_bias": 0.5,
        "overlap": (0.2, 1.3),
    },
    "10 uneven stages, 15 types": {
        "feature_count": 15,
        "stage_count": 10,
        "depth": 1000,
        "overlap": (0.3, 1.15),
        "abundance_bias": 0.0,
    },
}

TARGETS = {
    "warp": "error at most half of dtw_error; coverage 0.85 to 0.95",
    "lag": "found at least 0.9; null_findings at most 0.1",
    "unrelated": "NoTimeSignalError in every draw",
}


def run_plain_dtw(query, reference, query_time, reference_time):
    """Return the match of each query time by closed-end DTW of square-root proportions."""
    shared = query.columns.intersection(reference.columns)
    first, second = (
        np.sqrt(table[shared].div(table[shared].sum(axis=1), axis=0)).groupby(times).mean()
        for table, times in ((query, query_time), (reference, reference_time))
    )
    costs = np.linalg.norm(first.to_numpy()[:, None] - second.to_numpy(), axis=2)
    totals = np.full((len(first) + 1, len(second) + 1), np.inf)
    totals[0, 0] = 0
    for row, column in np.ndindex(costs.shape):
        previous = min(totals[row, column], totals[row, column + 1], totals[row + 1, column])
        totals[row + 1, column + 1] = costs[row, column] + previous
    cell, path = costs.shape, []
    while cell != (0, 0):
        path.append((first.index[cell[0] - 1], second.index[cell[1] - 1]))
        row, column = cell
        cell = min([(row - 1, column - 1), (row - 1, column), (row, column - 1)], key=totals.item)
    return pd.DataFrame(path).groupby(0)[1].mean().to_numpy()


def measure_warp(seeds, options):
    """Errors are in percent of the reference's span, at the query times within it."""
    rows = []
    for seed in seeds:
        arguments, compute_truth, _ = simulate_pair(seed, **options)
        try:
            table = et.query.align_times(**arguments)
        except NoTimeSignalError:
            rows.append({"refused": 1})
            continue
        truth = compute_truth(table["query_time"])
        is_inside = (truth >= 6) & (truth <= 8)
        rows.append(
            {
                "error": 50 * (table["reference_time"] - truth).abs()[is_inside].mean(),
                "dtw_error": 50 * np.abs(run_plain_dtw(**arguments) - truth)[is_inside].mean(),
                "coverage": ((table["low"] <= truth) & (truth <= table["high"]))[is_inside].mean(),
                "missing": table["reference_time"][is_inside].isna().mean(),
                "refused": 0,
            }
        )
    return pd.DataFrame(rows).mean()


def measure_lag(seeds, options):
    """One of five lineages is shifted by a tenth of the span, in either direction, or none is."""
    rows = []
    for seed in seeds:
        row = {"oracle_found": compute_oracle_power(seed, options)}
        for lag in (0.1 * (-1) ** seed, 0):
            arguments, _, organism = simulate_pair(seed, **options, lag=lag)
            shared = set(arguments["query"])
            lineages = {k: v for k, v in organism.lineages.items() if shared.intersection(v)}
            try:
                table = et.query.find_heterochrony(**arguments, lineages=lineages)
            except NoTimeSignalError:
                row["found" if lag else "null_findings"] = 0
                continue
            found = table[table["qvalue"] < 0.05].set_index("name")["lag"]
            if lag:
                row["found"] = found.get("L0", 0) * lag > 0
                row["others_found"] = len(found.drop("L0", errors="ignore")) > 0
            else:
                row["null_findings"] = len(found) > 0
        rows.append(row)
    return pd.DataFrame(rows).astype(float).mean()


def compute_oracle_power(seed, options):
    """Return the power, at p < 0.01, of an efficient test that knows the simulator's model.

    It knows the noise, which embryos are misdated, and that a curve has four parameters. The warp
    has five. The standard error is the Cramér-Rao bound.
    """
    arguments, compute_truth, organism = simulate_pair(seed, **options)
    is_shared = organism.names.isin(arguments["query"].columns)
    codes, noise = organism.lineage_codes[is_shared], options.get("noise", 0.2)
    query_ages = (compute_truth(arguments["query_time"]) - 6) / 2
    query_ages = query_ages[np.abs(query_ages - 0.5) < 0.6]
    ages = np.r_[query_ages, (arguments["reference_time"] - 6) / 2]
    is_query = np.arange(len(ages)) < len(query_ages)

    def compute_logs(ages, **changes):
        fields = {name: getattr(organism, name) + step for name, step in changes.items()}
        return np.log(replace(organism, **fields).compute_means(ages[:, None]))

    logs, step = compute_logs(ages), 1e-5
    slopes = ((compute_logs(ages + step) - logs) / step)[:, is_shared]
    shifts = (compute_logs(ages - 0.1 * (-1) ** seed) - logs)[:, is_shared] / 0.1 * (codes == 0)
    shapes = [
        (compute_logs(ages, **{n: step}) - logs) / step for n in ("onsets", "offsets", "widths")
    ]
    means = options.get("depth", 400) * softmax(logs, axis=1)[:, is_shared]
    biases = max(options.get("abundance_bias", 0.3), 0.01)
    # The lag, the warp, then per feature the bias, level, onset, offset and width.
    scales = np.r_[np.inf, [3] * 5, np.repeat([biases, 0.8, 0.4, 0.5, 0.03], len(codes))]
    information, identity = np.diag(scales**-2.0), np.eye(len(codes))
    for row, age in enumerate(ages):
        warp = np.outer(slopes[row], (2 * age - 1) ** np.arange(5))
        design = is_query[row] * np.column_stack([shifts[row], warp, identity])
        design = np.hstack([design, identity, *(np.diag(s[row, is_shared]) for s in shapes)])
        covariance = np.diag(1 / means[row] + noise**2) + noise**2 / 4 * (codes[:, None] == codes)
        covariance += 100 + options.get("jitter", 0.015) ** 2 * np.outer(slopes[row], slopes[row])
        weight = 1 - is_query[row] * options.get("outlier_fraction", 0)
        information += weight * design.T @ np.linalg.solve(covariance, design)
    return ncx2.sf(chi2.isf(0.01, 1), 1, 0.1**2 / np.linalg.inv(information)[0, 0])


def measure_unrelated(seeds, options):
    """Return the fraction that raises, for another organism, shuffled or reversed times in turn."""
    rows = []
    for seed in seeds:
        arguments, other = (
            simulate_pair(seed, **options)[0],
            simulate_pair(seed + 500, **options)[0],
        )
        times = arguments["query_time"]
        name, change = [
            ("other", {key: other[key] for key in ("query", "query_time")}),
            (
                "shuffled",
                {"query_time": times.sample(frac=1, random_state=seed).set_axis(times.index)},
            ),
            ("reversed", {"query_time": -times}),
        ][seed % 3]
        try:
            et.query.align_times(**arguments | change, n_bootstraps=20)
            rows.append({name: 0})
        except NoTimeSignalError:
            rows.append({name: 1})
    return pd.DataFrame(rows).mean()


def read_zscape(directory):
    table = pd.read_csv(directory / "zebrafish_zscape_reference.csv.gz", index_col="embryo")
    counts = table.drop(columns=["timepoint", "gene_target", "experiment"])
    return counts, table["timepoint"], table["experiment"]


def report_zscape(directory):
    print("\nZSCAPE (target: the band contains the identity at most ages)")
    counts, hours, experiments = read_zscape(directory)
    is_even = np.arange(len(counts)) % 2 == 0
    masks = {name: experiments == name for name in experiments.unique()}
    masks |= {"GAP14 even": masks["GAP14"] & is_even, "GAP14 odd": masks["GAP14"] & ~is_even}
    for query, reference in [
        *[("GAP16", "GAP14"), ("GAP14", "GAP16"), ("HF4", "GAP14"), ("HF4", "GAP16")],
        *[("GAP18", "GAP16"), ("GAP13", "GAP16"), ("GAP14 even", "GAP14 odd")],
    ]:
        print(f"\n{query} on {reference}")
        try:
            table = et.query.align_times(
                counts[masks[query]],
                counts[masks[reference]],
                query_time=hours,
                reference_time=hours,
            )
        except NoTimeSignalError as error:
            print(error)
            continue
        covered = hours[masks[reference]]
        table = table[table["query_time"].between(covered.min(), covered.max())]
        is_inside = table["query_time"].between(table["low"], table["high"])
        print(f"identity in band at {is_inside.sum()} of {len(table)} ages;", end=" ")
        print(f"explained {table.attrs['explained']:.2f}")
        print(table.iloc[:, :4].round(1).T.to_string(header=False))


def report_speed():
    print("\nspeed (target: 5 s)")
    for embryo_count, feature_count in [(150, 30), (1200, 100)]:
        arguments = simulate_pair(0, embryo_count=embryo_count, feature_count=feature_count)[0]
        for function in (et.query.align_times, et.query.find_heterochrony):
            cpu, wall = time.process_time(), time.perf_counter()
            function(**arguments)
            print(
                f"{function.__name__}, {embryo_count} embryos a side, {feature_count} types: "
                f"{time.process_time() - cpu:.2f} CPU s, {time.perf_counter() - wall:.2f} s"
            )


def main():
    measures = {"warp": measure_warp, "lag": measure_lag, "unrelated": measure_unrelated}
    parts = [*measures, "zscape", "speed"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=50)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[3] / "shared" / "data")
    arguments = parser.parse_args()
    scenarios, first_seed = (TUNING, 0) if arguments.tuning else (HELD_OUT, 1000)
    seeds = range(first_seed, first_seed + arguments.draws)
    for name in filter(arguments.only.__contains__, measures):
        results = {label: measures[name](seeds, options) for label, options in scenarios.items()}
        print(f"\n{name} (target: {TARGETS[name]})")
        print(pd.DataFrame(results).T.round(2).to_string(), flush=True)
    if "zscape" in arguments.only and arguments.data.is_dir():
        report_zscape(arguments.data)
    if "speed" in arguments.only:
        report_speed()


if __name__ == "__main__":
    main()
