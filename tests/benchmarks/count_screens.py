"""Measure the functions for count tables on ZSCAPE and on simulated screens.

    python tests/benchmarks/count_screens.py [--draws 50] [case ...]

The baseline of the simulations is a beta-binomial regression of each type on nominal age and
genotype, with a likelihood-ratio test.
"""

import time
from functools import partial

import numpy as np
import pandas as pd
from query_accuracy import format_means, iter_draws, run_cases
from scipy import optimize, special, stats
from sklearn.neighbors import KNeighborsRegressor
from timing import REFERENCE_DATA

import embtime as et

DESIGN = {"condition_key": "gene_target", "time_key": "timepoint", "batch_key": "batch"}
PHENOTYPES = {
    "noto": {"notochord": -1},
    "tbx16": {
        "red blood cell": -1,
        "mature fast muscle": -1,
        "mesodermal progenitor cells (contains PSM)": 1,
    },
    "smo": {"mature slow muscle": -1, "motor neuron": -1},
}
AGES = (18, 24, 30, 36, 42)


def read_zscape(name):
    table = pd.read_csv(REFERENCE_DATA / f"zebrafish_zscape_{name}.csv.gz", index_col=0)
    return table.iloc[:, 3:], table.iloc[:, :3]


def measure_timing(_, by_experiment):
    counts, samples = read_zscape("reference")
    times, roots = samples["timepoint"], np.sqrt(counts.div(counts.sum(axis=1), axis=0))
    folds = np.random.default_rng(1).permutation(len(counts)) % 10
    parts = []
    for _, test in counts.groupby(samples["experiment"] if by_experiment else folds):
        train, truth = counts.drop(test.index), times[test.index]
        estimate = partial(et.query.time_composition, test, train, times, min_cells=1)
        timed = estimate()
        neighbors = KNeighborsRegressor(5).fit(roots.loc[train.index], times[train.index])
        columns = {
            "error": timed["time"] - truth,
            'error with "harvest"': estimate(estimate="harvest")["time"] - truth,
            "error of 5-NN": neighbors.predict(roots.loc[test.index]) - truth,
            "coverage": truth.between(timed["low"], timed["high"]).astype(float),
        }
        parts.append(pd.DataFrame(columns).abs())
    return ", ".join(f"{name} {mean:.2f}" for name, mean in pd.concat(parts).mean().items())


def measure_missing_ages(_):
    """Time real embryos of ages that the reference lacks, as delayed embryos would be."""
    counts, samples = read_zscape("reference")
    times = samples["timepoint"]
    is_test = times.isin([22, 28, 34, 42])
    timed = et.query.time_composition(counts[is_test], counts[~is_test], times, min_cells=1)
    roots = np.sqrt(counts.div(counts.sum(axis=1), axis=0))
    neighbors = KNeighborsRegressor(5).fit(roots[~is_test], times[~is_test])
    errors = {"error": timed["time"], "error of 5-NN": neighbors.predict(roots[is_test])}
    return ", ".join(f"{k} {np.abs(v - times[is_test]).mean():.2f}" for k, v in errors.items())


def measure_phenotypes(_):
    counts, samples = read_zscape("perturbed")
    tables = {
        control: et.query.compare_cell_counts(counts, samples, control=control, **DESIGN).set_index(
            ["condition", "cell_type"]
        )
        for control in ("ctrl-inj", "ctrl-noto", "ctrl-mafba")
    }
    table = tables["ctrl-inj"]
    texts = [
        f"{gene} {name} {table.log2_fold[gene, name]:+.1f} (q {table.qvalue[gene, name]:.0e})"
        for gene, names in PHENOTYPES.items()
        for name in names
    ]
    for gene in "noto", "tbx16", "mafba":
        stable = tables.get(f"ctrl-{gene}", table).loc[f"{gene}-mut"]
        pair = table.loc[gene].join(stable, rsuffix="_stable", how="inner")
        pair = pair[pair[["qvalue", "qvalue_stable"]].min(axis=1) < 0.05]
        agreement = (pair["log2_fold"] * pair["log2_fold_stable"] > 0).mean()
        correlation = pair["log2_fold"].corr(pair["log2_fold_stable"])
        texts.append(
            f"{gene}-mut: {len(pair)} types, same sign {agreement:.0%}, r {correlation:.2f}"
        )
    return "; ".join(texts)


def measure_control_splits(arguments):
    counts, samples = read_zscape("perturbed")
    samples, rows = samples[samples["gene_target"] == "ctrl-inj"], []
    tests = {
        "composition": et.query.compare_cell_counts,
        "delay": et.query.compare_time_from_counts,
    }
    for _, rng in iter_draws(arguments):
        halves = samples.sample(frac=1, random_state=rng).groupby(["batch", "timepoint"]).cumcount()
        inputs = counts.loc[samples.index], samples.assign(gene_target=halves % 2)
        rows.append(
            {k: has_finding(test(*inputs, control=0, **DESIGN)) for k, test in tests.items()}
        )
    return "draws with a finding: " + format_means(rows)


def simulate_screen(rng, *, type_count=30, genotype_count=1, delay=0.0, folds=(), switch=False):
    """Simulate 6 embryos per genotype and age. Effects are on the types numbered from 0."""
    genotypes = ["control", *(f"mutant {index}" for index in range(genotype_count))]
    index = pd.MultiIndex.from_product([genotypes, AGES, range(6)])
    samples = index.to_frame(index=False, name=["gene_target", "timepoint", "batch"])
    samples["batch"] %= 2
    is_mutant = (samples["gene_target"] != "control").to_numpy()[:, None]
    ages = samples["timepoint"].to_numpy()[:, None] + rng.normal(0, 0.7, is_mutant.shape)
    # Each type rises, falls or peaks, as a sum of two logistic steps in its log abundance.
    steps = (ages - delay * is_mutant - rng.uniform(12, 48, (2, 1, type_count))) / 4
    log_mean = (rng.normal(0, 2, (2, 1, type_count)) * (special.expit(steps) - 0.5)).sum(axis=0)
    log_mean += rng.normal(0, 0.7, type_count) + rng.normal(0, 0.2, log_mean.shape)
    mean = np.exp(log_mean + rng.normal(0, 0.2, (2, type_count))[samples["batch"]])
    mean[:, : len(folds)] *= np.where(is_mutant, folds, 1)
    if switch:
        mean[:, :2] += is_mutant * mean[:, :1] * [-1, 1]
    sizes = rng.lognormal(np.log(1500), 0.4, len(mean)).astype(int)
    counts = rng.multinomial(sizes, mean / mean.sum(axis=1, keepdims=True))
    return pd.DataFrame(counts).rename(columns=str), samples


def fit_beta_binomial(counts, samples):
    """Return each type's p-value for the genotype, given nominal age and batch."""
    design = pd.get_dummies(samples["timepoint"]).assign(batch=samples["batch"])
    design = design.assign(mutant=samples["gene_target"] != "control").to_numpy(float)
    totals = counts.sum(axis=1).to_numpy()

    def minimize(matrix, successes, start):
        def compute_loss(x):
            p, size = special.expit(matrix @ x[1:]), np.exp(x[0])
            a, b = p * size, (1 - p) * size
            loss = special.betaln(a, b) - special.betaln(a + successes, b + totals - successes)
            common = special.digamma(size) - special.digamma(size + totals)
            da = special.digamma(a + successes) - special.digamma(a) + common
            db = special.digamma(b + totals - successes) - special.digamma(b) + common
            return loss.sum(), -np.append(da @ a + db @ b, ((da - db) * a * (1 - p)) @ matrix)

        bounds = [(-15, 15)] * len(start)
        return optimize.minimize(compute_loss, start, jac=True, method="L-BFGS-B", bounds=bounds)

    ratios = []
    for successes in counts.to_numpy().T:
        level = special.logit((successes.sum() + 1) / totals.sum())
        null = minimize(design[:, :-1], successes, [5, *[level] * len(AGES), 0])
        ratios.append(2 * (null.fun - minimize(design, successes, [*null.x, 0]).fun))
    return stats.chi2.sf(np.maximum(ratios, 0), 1)


def measure_simulation(arguments, **options):
    changed_count, rows = 2 if options.get("switch") else len(options.get("folds", ())), []
    for _, rng in iter_draws(arguments):
        counts, samples = simulate_screen(rng, **options)
        table = et.query.compare_cell_counts(counts, samples, control="control", **DESIGN)
        delay = et.query.compare_time_from_counts(counts, samples, control="control", **DESIGN)
        row = {"delay finding": has_finding(delay)}
        for name, qvalues in {
            "embtime": table.set_index("cell_type")["qvalue"].reindex(counts.columns).to_numpy(),
            "beta-binomial": stats.false_discovery_control(fit_beta_binomial(counts, samples)),
        }.items():
            is_found = qvalues < 0.05
            row[f"{name}: any false finding"] = is_found[changed_count:].any()
            if changed_count:
                row[f"{name}: power"] = is_found[:changed_count].mean()
                row[f"{name}: FDR"] = is_found[changed_count:].sum() / max(is_found.sum(), 1)
        rows.append(row)
    return format_means(rows)


def measure_speed(_):
    options = {"type_count": 100, "genotype_count": 30, "folds": (0.2, 3)}
    inputs, texts = simulate_screen(np.random.default_rng(0), **options), []
    for name, compare in {
        "compare_cell_counts": et.query.compare_cell_counts,
        "by_time": partial(et.query.compare_cell_counts, by_time=True),
        "compare_time_from_counts": et.query.compare_time_from_counts,
    }.items():
        start = time.process_time()
        compare(*inputs, control="control", **DESIGN)
        texts.append(f"{name} {time.process_time() - start:.1f} CPU s")
    return ", ".join(texts)


def has_finding(table):
    return (table["qvalue"] < 0.05).any()


CASES = {
    "null": measure_simulation,
    "delay": partial(measure_simulation, delay=3),
    "effects": partial(measure_simulation, folds=(0.1, 0.5, 0.75, 1.3, 2)),
    "delay_and_effects": partial(measure_simulation, delay=3, folds=(0.1, 0.5, 0.75, 1.3, 2)),
    "switch": partial(measure_simulation, switch=True),
    "speed": measure_speed,
}
if REFERENCE_DATA.is_dir():
    CASES |= {
        "within_experiment": partial(measure_timing, by_experiment=False),
        "by_experiment": partial(measure_timing, by_experiment=True),
        "missing_ages": measure_missing_ages,
        "phenotypes": measure_phenotypes,
        "control_splits": measure_control_splits,
    }
TARGETS = {
    "speed": "5 s",
    **dict.fromkeys(["within_experiment", "by_experiment"], "error ≤ 5-NN's; coverage 0.85-0.95"),
    "phenotypes": "the known signs; stable mutants agree",
    "control_splits": "no findings beyond the nominal 5%",
}

if __name__ == "__main__":
    run_cases(CASES, __doc__, TARGETS)
