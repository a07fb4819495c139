"""How `speed_functions.py` calls each public function on a study.

Each entry takes a `Benchmark` and returns the arguments. `study[name]` is another entry's result;
list that entry first, or it is computed twice. What follows a space in a name distinguishes two
calls of one function.
"""

from functools import partial
from itertools import pairwise

import exports
import numpy as np
import pandas as pd

import embtime as et
from embtime._numerics.statistics import build_indicator


def pack_arguments(*arguments, **options):
    return arguments, options


def call_on_atlas(prefix, *names):
    return {f"{prefix}.{name}": lambda study: pack_arguments(study.atlas) for name in names}


def call_on_result(source, *names):
    return dict.fromkeys(names, lambda study: pack_arguments(study[source]))


def get_last_types(study):
    return study["propagation.transitions"].sum().nlargest(2).index


def get_midway_type(study):
    composition = study["propagation.trace"].composition
    return composition.iloc[:, composition.shape[1] // 2].idxmax()


def count_types(study):
    return pd.crosstab(study.cells.obs["embryo"], study.cells.obs["cell_type"])


def get_by_embryo(study, key):
    return study.cells.obs.groupby("embryo", observed=True)[key].first()


def get_expression(study):
    return np.asarray(study.atlas[:, study.atlas.var["feature"]].X)


def get_feature_counts(study):
    return study.cells.X[:, study.cells.var["feature"].to_numpy()].astype(np.float32)


def fit_conditions(study):
    keys = {"time_key": "time_group", "metacell_key": "metacell", "key_added": "split_"}
    return et.fit(study.cells, **keys, condition_key="condition", missing="drop")


def add_pseudotime(study):
    reference = study["reference.build"]
    et.reference.pseudotime(reference, root=get_first_type(study))
    return reference


def get_first_type(study):
    return study["propagation.transitions"].sum(axis=1).idxmax()


def draw_phases(study):
    embryos = study.cells.obs["embryo"].cat.categories
    return pd.Series(np.random.default_rng(0).random(len(embryos)), embryos)


def pack_pooled(study, n_genes, **options):
    return pack_arguments(
        study["clock.pool"], time_key="phase", genes=study.genes[:n_genes], **options
    )


def pack_triplet(study):
    classes = study["lineage.gene_classes"]
    return pack_arguments(study["lineage.triplets"], classes, classes.iloc[0][["a", "b", "c"]])


def get_module(study, position):
    return study["lineage.modules"].states.columns[position]


def pack_query(study, **options):
    return pack_arguments(study.cells, study.atlas, embryo_key="embryo", **options)


def pack_screen(study, **options):
    samples = get_by_embryo(study, ["condition", "time_group"]).fillna({"time_group": 0})
    design = {"condition_key": "condition", "control": "control", "time_key": "time_group"}
    return pack_arguments(count_types(study), samples, **design, **options)


def sum_embryos(study):
    embryos = study.cells.obs["embryo"].cat
    sums = build_indicator(embryos.codes.to_numpy(), len(embryos.categories)) @ study.cells.X
    return pd.DataFrame(sums.toarray(), embryos.categories, study.cells.var_names)


def pack_bulk(study, **options):
    return pack_arguments(study.get_cached(sum_embryos), study.atlas, **options)


def pack_fate_cells(study):
    et.propagation.fates(study.atlas, cells=study.cells)
    return pack_arguments(study.cells, atlas=study.atlas)


def pack_drivers(study):
    fate, other = get_last_types(study)
    return pack_arguments(study.atlas, fate, against=other)


CORE = {
    "fit": lambda study: pack_arguments(study.cells, **study.options),
    "refit": lambda study: pack_arguments(study.atlas),
    "metacells.build": lambda study: pack_arguments(
        study.cells, embryo_key="embryo", batch_key="litter"
    ),
    "metacells.cell_cycle": lambda study: pack_arguments(
        study.cells, m_genes=study.genes[:25], s_genes=study.genes[25:36]
    ),
    "metacells.sex": lambda study: pack_arguments(
        study.cells, embryo_key="embryo", female_genes=study.genes[:1], male_genes=study.genes[1:5]
    ),
    "metacells.lateral_modules": lambda study: pack_arguments(study.cells, study.genes[:10]),
    "metacells.correlation_points": lambda study: pack_arguments(get_feature_counts(study)),
    "metacells.balanced_knn": lambda study: pack_arguments(
        study["metacells.correlation_points"], 100
    ),
    "metacells.cover": lambda study: pack_arguments(study["metacells.balanced_knn"], 20),
    "ordering.rank_embryos": lambda study: pack_arguments(
        study.cells, embryo_key="embryo", stage_key="stage", cell_type_key="cell_type"
    ),
    "ordering.rank_composition": lambda study: pack_arguments(
        count_types(study), stage=get_by_embryo(study, "stage")
    ),
    "ordering.set_times": lambda study: pack_arguments(study.atlas),
    **call_on_atlas("manifold", "build"),
    "manifold.logistic_distances": lambda study: pack_arguments(get_expression(study)),
    "manifold.published_graph": lambda study: pack_arguments(get_expression(study)),
    **call_on_result("manifold.published_graph", "manifold.published_costs"),
    **call_on_atlas("flow", "fit", "problem", "diagnostics"),
    **call_on_result("flow.problem", "flow.solve", "flow.ortools", "flow.scaling", "flow.highs"),
    "flow.spread_flows": lambda study: pack_arguments(study["flow.problem"], study["flow.solve"]),
    "flow.store": lambda study: pack_arguments(study.atlas, study["flow.solve"]),
    "flow.division_gains": lambda study: pack_arguments(
        study.atlas.obsm["observed"],
        np.ones(study.atlas.n_obs),
        study.atlas.uns["time_groups"]["time"],
    ),
    "flow.of_condition": lambda study: pack_arguments(study.get_cached(fit_conditions), "control"),
}

PROPAGATION = {
    **call_on_atlas(
        "propagation",
        *("transitions", "fates", "ancestors", "retention_times", "time_spread", "flow_clusters"),
        *("cluster_markers", "transition_genes", "flow_graph", "manifold_graph"),
    ),
    "propagation.trace": lambda study: pack_arguments(
        study.atlas, get_last_types(study)[0], group=-1
    ),
    "propagation.push": lambda study: pack_arguments(study.atlas, get_first_type(study)),
    "propagation.pull": lambda study: pack_arguments(study.atlas, get_last_types(study)[0]),
    "propagation.regimes": lambda study: pack_arguments(
        study.atlas, get_last_types(study)[0], get_midway_type(study)
    ),
    "propagation.commitment": lambda study: pack_arguments(study.atlas, get_midway_type(study)),
    "propagation.expressing": lambda study: pack_arguments(study.atlas, study.genes[0]),
    "propagation.kinetics": lambda study: pack_arguments(study.atlas, study["propagation.trace"]),
    **call_on_result("propagation.kinetics", "propagation.kinetic_clusters"),
    "propagation.name_clusters": lambda study: pack_arguments(
        study.atlas, study["propagation.flow_clusters"], {}, overwrite=True
    ),
    **dict.fromkeys(
        [f"propagation.{name}" for name in ("variable_factors", "factor_kinetics")],
        lambda study: pack_arguments(study.atlas, study.genes),
    ),
    "propagation.factor_regression": lambda study: pack_arguments(study.atlas, study.genes[:60]),
    **call_on_atlas(
        "propagation", "find_main_sources", "compute_transition_folds", "compute_flow_correlation"
    ),
    "propagation.couple_cells": lambda study: pack_arguments(study.atlas, study.cells),
    "propagation.find_drivers": pack_drivers,
    "propagation.compute_gene_trends": lambda study: pack_arguments(
        study.atlas, get_last_types(study), study.genes[:2]
    ),
    "propagation.fit_factor_model": lambda study: pack_arguments(
        study.atlas, study.genes[0], study.genes[1:3]
    ),
}

ROBUSTNESS = {
    "robustness.replica": lambda study: pack_arguments(
        study.atlas, study.atlas.uns["embryos"].index[-1]
    ),
    "robustness.leave_one_out": lambda study: pack_arguments(study.atlas, per_group=2),
    **call_on_result("robustness.leave_one_out", "robustness.intervals"),
    **call_on_atlas("robustness", "sweep"),
}

QUERY = {
    **dict.fromkeys(["query.time_bulk_samples", "query.compute_bulk_residuals"], pack_bulk),
    "query.compare_bulk_expression": lambda study: pack_bulk(
        study,
        annotations=get_by_embryo(study, ["condition"]),
        condition_key="condition",
        control="control",
    ),
    **dict.fromkeys(
        ["query.align_times", "query.find_heterochrony"],
        lambda study: pack_arguments(study.atlas, study.atlas),
    ),
    "query.map_cells": lambda study: pack_arguments(study.cells, study.atlas),
    "query.compare_transitions": partial(pack_query, condition_key="condition", control="control"),
    "query.compare_cell_counts": partial(pack_screen, by_time=True),
    "query.compare_time_from_counts": pack_screen,
    "query.find_neighbor_ranks": lambda study: pack_query(
        study, atlas_cells=study.cells, condition_key="condition"
    ),
    "query.annotate": lambda study: pack_arguments(study.cells, study.atlas),
    "query.time_embryos": pack_query,
    "query.time_embryos (published k-NN)": lambda study: pack_query(
        study, method="knn", atlas_cells=study.cells
    ),
    "query.outside_age": pack_query,
    "query.trends": lambda study: pack_query(
        study, condition_key="condition", genes=study.genes[:3]
    ),
    **dict.fromkeys(
        [f"query.compare_{name}" for name in ("time", "composition", "expression", "chromosomes")],
        partial(pack_query, condition_key="condition", control="control"),
    ),
    "query.time_composition": lambda study: pack_arguments(
        count_types(study), count_types(study), study.atlas.uns["embryos"]["time"]
    ),
}

REFERENCE = {
    "reference.build": lambda study: pack_arguments(
        study.cells, label_key="common_type", batch_key="condition"
    ),
    "reference.project": lambda study: pack_arguments(study.cells, study["reference.build"]),
    **call_on_result("reference.build", "reference.markers"),
    "reference.pseudotime": lambda study: pack_arguments(
        study["reference.build"], root=get_first_type(study)
    ),
    "reference.dynamic_genes": lambda study: pack_arguments(study.get_cached(add_pseudotime)),
    "reference.save": lambda study: pack_arguments(
        study["reference.build"], study.directory / "reference.h5ad"
    ),
    "reference.load": lambda study: pack_arguments(
        study.get_written_path("reference.save", "reference.h5ad")
    ),
    "reference.summarize_projection": lambda study: pack_arguments(
        study.cells, study["reference.build"], study["reference.project"], sample_key="condition"
    ),
}

ENTROPY = {
    "entropy.score_cooccurrence": lambda study: pack_arguments(
        study.cells, "cell_type", embryo_key="embryo"
    ),
    "entropy.weights": lambda study: pack_arguments(study.cells),
    "entropy.select_genes": lambda study: pack_arguments(study.cells, n_top=2000, layout=True),
    "entropy.pair_scores": lambda study: pack_arguments(study.cells, study.genes),
    "entropy.batch_genes": lambda study: pack_arguments(study.cells, "litter"),
    "entropy.markers": lambda study: pack_arguments(study.cells, "cell_type"),
    "entropy.staging_genes": lambda study: pack_arguments(
        study.cells, "cell_type", dict.fromkeys([get_first_type(study), *get_last_types(study)])
    ),
    "entropy.embed": lambda study: pack_arguments(study.cells, study.genes),
    "entropy.map_query": lambda study: pack_arguments(study.cells, study["entropy.embed"]),
}

LINEAGE = {
    "lineage.score_discreteness": lambda study: pack_arguments(
        study.cells, "cell_type", groups=get_first_type(study), values="counts"
    ),
    **dict.fromkeys(
        ["lineage.triplets", "lineage.tree"],
        lambda study: pack_arguments(study.cells, "common_type", genes=study.genes),
    ),
    "lineage.iterate": lambda study: pack_arguments(study.cells, genes=study.genes),
    **call_on_result("lineage.triplets", "lineage.gene_classes", "lineage.edge_genes"),
    "lineage.compare_flows": lambda study: pack_arguments(
        study["lineage.triplets"], et.propagation.transitions(study.atlas, stepwise=True)
    ),
    **call_on_result("lineage.triplets", "lineage.modules"),
    **call_on_result("lineage.modules", "lineage.network"),
    **call_on_result("lineage.network", "lineage.couplings"),
    "lineage.response": lambda study: pack_arguments(
        study["lineage.network"], get_module(study, 0)
    ),
    "lineage.perturb": lambda study: pack_arguments(
        study["lineage.network"], off=get_module(study, 0)
    ),
    "lineage.score_triplet_cells": lambda study: pack_arguments(
        study.cells, "cell_type", *pack_triplet(study)[0][1:], values="counts"
    ),
}

CLOCK = {
    "clock.pool": lambda study: pack_arguments(
        study.cells, embryo_key="embryo", phase=draw_phases(study)
    ),
    "clock.cyclic_genes": lambda study: pack_arguments(study["clock.pool"], time_key="phase"),
    "clock.peaks": partial(pack_pooled, n_genes=50, max_qvalue=1),
    "clock.deconvolve": partial(pack_pooled, n_genes=50),
    "clock.refine_times": partial(pack_pooled, n_genes=6),
    **call_on_result("clock.peaks", "clock.order"),
    **dict.fromkeys(
        ["clock.band_times", "clock.even_times", "clock.fit_wave"],
        lambda study: pack_arguments(0.05 + 0.9 * draw_phases(study) ** 0.7),
    ),
    "clock.score_causal_order": lambda study: pack_arguments(
        study["clock.peaks"], list(pairwise(study["clock.peaks"]["gene"].unique()))
    ),
}

DATASETS = {
    "datasets.simulate_priming": lambda _: pack_arguments(),
    "datasets.gastrulation": lambda study: pack_arguments(**study.simulation),
    **dict.fromkeys(
        ["datasets.mutants", "datasets.gastruloids", "datasets.true_tree"],
        lambda study: pack_arguments(study.cells),
    ),
    "datasets.true_flows": lambda study: pack_arguments(study.cells, 7.0, 8.0),
}

FILES = {
    "io.read_cell_sheet": lambda study: pack_arguments(
        exports.write_csv(study, study.cells.obs[["embryo"]].rename_axis("barcode"))
    ),
    "io.join_cell_sheet": lambda study: pack_arguments(
        study.cells, study["io.read_cell_sheet"], key_added="sheet_"
    ),
    "io.write_atlas": lambda study: pack_arguments(study.atlas, study.directory / "atlas.h5ad"),
    "io.read_atlas": lambda study: pack_arguments(
        study.get_written_path("io.write_atlas", "atlas.h5ad")
    ),
    "io.read_cells": lambda study: pack_arguments(study.path, backed=True),
    "io.read_metacell2": lambda study: pack_arguments(study.get_cached(exports.write_metacell2)),
    "io.read_mars_seq": lambda study: pack_arguments(*study.get_cached(exports.write_plates)),
    "io.read_r_cells": lambda study: pack_arguments(study.get_cached(exports.write_r_database)),
    "io.read_r_atlas": lambda study: pack_arguments(
        study.get_cached(exports.write_r_database), time_key="age_group"
    ),
    "io.write_csv": lambda study: pack_arguments(study.cells.obs, study.directory / "cells.csv"),
    "io.read_embryo_sheet": lambda study: pack_arguments(
        exports.write_csv(study, get_by_embryo(study, ["stage", "litter"]))
    ),
    "io.join_embryo_sheet": lambda study: pack_arguments(
        study.cells, study["io.read_embryo_sheet"], key_added="sheet_"
    ),
    "io.read_composition": lambda study: pack_arguments(
        exports.write_csv(study, count_types(study))
    ),
    "io.read_gene_list": lambda study: pack_arguments(
        exports.write_csv(study, study.cells.var[[]].rename_axis("gene"))
    ),
    "io.read_gene_map": lambda study: pack_arguments(
        exports.write_csv(study, study.cells.var_names.to_series().str.upper())
    ),
    **call_on_atlas("io", "couplings", "to_cellrank"),
    "io.write_mcview": lambda study: pack_arguments(study.atlas, study.directory / "mcview.h5ad"),
    "report.write": lambda study: pack_arguments(study.atlas, study.directory / "report.html"),
}

FIGURES = {
    **call_on_result("query.time_bulk_samples", "pl.query.bulk_times"),
    **call_on_result("query.align_times", "pl.query.warp"),
    **call_on_result("query.find_heterochrony", "pl.query.heterochrony"),
    **call_on_atlas("pl", "transition_genes", "flow_correlation"),
    "pl.fates": pack_fate_cells,
    "pl.drivers": lambda study: pack_arguments(study.atlas, study["propagation.find_drivers"]),
    "pl.gene_trends": lambda study: pack_arguments(
        study.atlas, get_last_types(study), study.genes[0]
    ),
    **dict.fromkeys(
        ["pl.gene_flow", "pl.factor_kinetics"],
        lambda study: pack_arguments(study.atlas, study.genes[0]),
    ),
    "pl.commitment": lambda study: pack_arguments(study.atlas, get_midway_type(study)),
    "pl.factor_model": lambda study: pack_arguments(study.atlas, study.genes[0], study.genes[1:3]),
    **call_on_result("propagation.factor_regression", "pl.factor_regression"),
    "pl.query.transitions": lambda study: pack_arguments(
        study["query.compare_transitions"], study.atlas
    ),
    **call_on_result("query.compare_cell_counts", "pl.query.heatmap"),
    "pl.query.effects_over_time": lambda study: pack_arguments(
        study["query.compare_cell_counts"], get_last_types(study)[0]
    ),
    "pl.query.rank_curves": lambda study: pack_arguments(
        study["query.find_neighbor_ranks"], study["query.find_neighbor_ranks"]["embryo"].iloc[0]
    ),
    "pl.entropy.cooccurrence": lambda study: pack_arguments(
        study["entropy.score_cooccurrence"].ess
    ),
    **call_on_result("lineage.score_triplet_cells", "pl.lineage.triplet_cells"),
    **call_on_atlas(
        "pl",
        *("similarity", "timing", "composition", "manifold", "manifold_by_group", "network"),
        *("veins", "time_spread", "markers"),
    ),
    "pl.network (with a trace)": lambda study: pack_arguments(
        study.atlas, trace=study["propagation.trace"]
    ),
    "pl.kinetics": lambda study: pack_arguments(study.atlas, study["propagation.trace"]),
    "pl.trace_composition": lambda study: pack_arguments(study.atlas, study["propagation.trace"]),
    "pl.kinetic_lines": lambda study: pack_arguments(
        study.atlas, study["propagation.trace"], study.genes[:2]
    ),
    "pl.gene_in_type": lambda study: pack_arguments(
        study.atlas, study.genes[0], get_last_types(study)
    ),
    "pl.gene_pair": lambda study: pack_arguments(study.atlas, *study.genes[:2]),
    "pl.fate_bias": lambda study: pack_arguments(study.atlas, *get_last_types(study)),
    **call_on_result("metacells.cell_cycle", "pl.cell_cycle"),
    **call_on_result("metacells.sex", "pl.sex"),
    **call_on_result("robustness.intervals", "pl.intervals"),
    **call_on_result("robustness.sweep", "pl.sweep"),
    "pl.query.ages": lambda study: pack_arguments(
        study["query.outside_age"], study.atlas.uns["embryos"]
    ),
    **call_on_result("query.compare_chromosomes", "pl.query.chromosomes"),
    "pl.query.composition": lambda study: pack_arguments(
        study["query.trends"], get_last_types(study)[0]
    ),
    **call_on_result("query.annotate", "pl.query.confidence"),
    **call_on_result("query.compare_composition", "pl.query.effects"),
    "pl.query.expression": lambda study: pack_arguments(study["query.trends"], study.genes[0]),
    **call_on_result("query.time_embryos", "pl.query.times"),
    **dict.fromkeys(
        ["pl.reference.embedding", "pl.reference.calls"],
        lambda study: pack_arguments(study["reference.build"], study["reference.project"]),
    ),
    **call_on_result("entropy.weights", "pl.entropy.weights"),
    **call_on_result("entropy.select_genes", "pl.entropy.gene_clusters"),
    **call_on_result("entropy.embed", "pl.entropy.embedding"),
    **call_on_result("entropy.markers", "pl.entropy.markers"),
    **call_on_result("lineage.tree", "pl.lineage.tree"),
    **call_on_result("lineage.compare_flows", "pl.lineage.agreement"),
    "pl.lineage.triplet": pack_triplet,
    **call_on_result("lineage.modules", "pl.lineage.modules"),
    **call_on_result("lineage.couplings", "pl.lineage.couplings"),
    "pl.lineage.response": lambda study: pack_arguments(
        study["lineage.response"], get_module(study, 1)
    ),
    **call_on_result("lineage.perturb", "pl.lineage.outcomes"),
    "pl.clock.profile": lambda study: pack_arguments(study["clock.deconvolve"], study.genes[0]),
    **call_on_result("clock.deconvolve", "pl.clock.profiles"),
    **call_on_result("clock.peaks", "pl.clock.timeline"),
}

CALLS = {
    **CORE, **PROPAGATION, **ROBUSTNESS, **QUERY, **REFERENCE, **ENTROPY, **LINEAGE, **CLOCK,
    **DATASETS, **FILES, **FIGURES,
}  # fmt: skip

# Amphioxus has no truth to simulate from, and known times. R's file of 340,000 cells would fill
# the memory, and the published steps that compare all cells are not meant for so many.
EXCLUDED = {
    "amphioxus": ("datasets.", "pl.similarity"),
    "340,000": (
        *("io.read_r_", "metacells.correlation_points", "metacells.balanced_knn"),
        *(
            "metacells.cover",
            "query.time_embryos (published",
            "query.find_neighbor_ranks",
            "pl.query.rank_curves",
        ),
    ),
}


def draw_empty_figure(study):
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


BASELINES = {
    "Baseline: SciPy sums the counts by gene": lambda study: study.cells.X.sum(axis=0),
    "Baseline: an empty figure": draw_empty_figure,
}
