"""The flow part of the accuracy benchmark.

Generators yield (data, seed, method, measure, value).
"""

from functools import partial

import couplings
import courses
import measures
import numpy as np
import pandas as pd
import peers
import scenarios

import embtime as et

LINEAGE, BRIER = "Lineage error", "Lineage error, Brier version"
LONG_RANGE = "Lineage error between each group and the last"
CLONES = "Half Brier score of clones"
FINAL, STEP = "Fate error at the last group", "Fate error one step ahead"
INTERPOLATION = "Interpolation error of a held-out stage, relative to the independent coupling"
BY_METACELL, BY_CELL = "embtime, by metacell", "embtime, by cell"

CLONE_FOLD_COUNT = 3
INTERPOLATION_COMPONENT_COUNT = 10  # later components are mostly noise, which any midpoint shrinks


def fit_couplings(cells, **options):
    """Return embtime's couplings by method."""
    cells = cells.copy()
    atlas = et.fit(cells, **options)
    return atlas, {
        BY_METACELL: couplings.expand_metacell_flows(atlas, cells),
        BY_CELL: et.propagation.couple_cells(atlas, cells),
    }


def score_course_coupling(cells, coupling):
    if "clone" in cells.obs:
        return {CLONES: couplings.compute_clone_errors(coupling, cells).mean()}
    errors = couplings.compute_lineage_errors(coupling, cells)
    scores = dict(zip((LINEAGE, BRIER), errors, strict=True))
    if len(coupling) > 1:
        scores[LONG_RANGE] = couplings.compute_long_range_error(coupling, cells)
    return scores


def label_scores(data, seed, method, scores):
    return ((data, seed, method, measure, value) for measure, value in scores.items())


def score_courses(seeds, cache, n_jobs):
    """No method is passed the labels. The peers are deterministic, so they have one seed."""
    for name in courses.COURSES:
        cells = courses.load_course(name)
        score = partial(score_course_coupling, cells)
        independent = couplings.build_independent_coupling(cells.obs["time"])
        yield from label_scores(name, 0, "independent", score(independent))
        yield from cache.score_couplings(name, 0, cells, "time", score, ["knn", "wot", "moscot"])
        for seed in seeds:
            options = {"time_key": "time", "rng": seed, "n_jobs": n_jobs}
            for method, coupling in fit_couplings(cells, **options)[1].items():
                yield from label_scores(name, seed, method, score(coupling))
            if "clone" in cells.obs:
                for method, error in cross_validate_clones(cells, options).items():
                    yield name, seed, f"{method}, with barcodes", CLONES, error


def cross_validate_clones(cells, options):
    """Score each fold of the clones in a fit that has the barcodes of the other folds only."""
    codes, names = pd.factorize(cells.obs["clone"])
    clone_folds = np.random.default_rng(options["rng"]).permutation(len(names)) % CLONE_FOLD_COUNT
    folds, errors = pd.Series(clone_folds[codes], cells.obs_names), {}
    for fold in range(CLONE_FOLD_COUNT):
        training = cells.copy()
        training.obs["clone"] = cells.obs["clone"].where(folds != fold)
        for method, coupling in fit_couplings(training, clone_key="clone", **options)[1].items():
            cell_errors = couplings.compute_clone_errors(coupling, cells)
            errors.setdefault(method, []).extend(cell_errors[folds[cell_errors.index] == fold])
    return {method: np.mean(values) for method, values in errors.items()}


def score_transitions(scorer, transitions):
    return {
        FINAL: scorer.score_final_fates(transitions),
        STEP: scorer.score_single_steps(transitions),
    }


def score_simulated_coupling(scorer, cells, coupling):
    return score_transitions(scorer, partial(couplings.tabulate_transitions, coupling, cells))


def score_scenarios(names, seeds, cache, n_jobs):
    """Every method is passed the true time groups, and none the clone barcodes."""
    for name in names:
        for seed in seeds:
            cells = scenarios.load_scenario(name, seed)
            scorer = measures.FateScorer(cells)
            score = partial(score_simulated_coupling, scorer, cells)
            yield name, seed, "true steps, chained", FINAL, scorer.score_true_chain()
            yield from cache.score_couplings(
                name, seed, cells, "true_group", score, ["wot", "moscot"]
            )
            atlas, results = fit_couplings(cells, **scenarios.get_fit_options(name), n_jobs=n_jobs)
            scores = score_transitions(scorer, measures.bind_transitions(atlas))
            yield from label_scores(name, seed, BY_METACELL, scores)
            yield from label_scores(name, seed, BY_CELL, score(results[BY_CELL]))


def score_interpolation(seeds, cache, n_jobs):
    """Couple every second stage of amphioxus B, and predict the stages between them."""
    import scanpy as sc

    cells = courses.load_course("amphioxus_b")
    data = cells.copy()
    sc.pp.normalize_total(data)
    sc.pp.log1p(data)
    sc.pp.highly_variable_genes(data, n_top_genes=peers.MAX_FEATURE_COUNT, subset=True)
    sc.pp.pca(data, n_comps=INTERPOLATION_COMPONENT_COUNT)
    stages = [data.obsm["X_pca"][rows] for rows in couplings.split_by_time(cells.obs["time"])]
    course = cells[cells.obs["time"] % 2 == 0].copy()

    def compute_errors(coupling):
        return [
            measures.compute_interpolation_error(step, *stages[2 * index : 2 * index + 3])
            for index, step in enumerate(coupling)
        ]

    baseline = compute_errors(couplings.build_independent_coupling(course.obs["time"]))

    def score(coupling):
        return {INTERPOLATION: np.divide(compute_errors(coupling), baseline).mean()}

    name = "amphioxus_b, alternate stages"
    yield from cache.score_couplings(name, 0, course, "time", score, ["wot", "moscot"])
    for seed in seeds:
        results = fit_couplings(course, time_key="time", rng=seed, n_jobs=n_jobs)[1]
        for method, coupling in results.items():
            yield from label_scores(name, seed, method, score(coupling))
