"""Time the propagation functions and the jackknife.

    python tests/benchmarks/speed_propagation.py
    python tests/benchmarks/speed_propagation.py 1,000,000

The atlas has the paper's size; speed_solver.py times its 153 replicas. The target is 50 ms for a
trace or a transition table. The baselines are the same table from dense
matrices, and one `et.refit`. With the name of a study, `couple_cells` is timed against `fit`, both
from disk; its target is to be no slower.
"""

import sys
import warnings
from functools import partial, reduce

import numpy as np
from scenarios import load_scenario
from studies import load_study
from timing import get_peak_gb, print_header, print_timing, time_call

import embtime as et
from embtime import propagation, robustness
from embtime._atlas.accessors import get_flows, get_metacell_labels
from embtime._numerics.statistics import normalize_sum


def compute_dense_transitions(atlas):
    first, *later = (flow.toarray() for flow in get_flows(atlas))
    types = get_metacell_labels(atlas, "cell_type")
    indicator = np.eye(len(types.categories))[types.codes]
    return indicator.T @ reduce(np.matmul, map(normalize_sum, later), first) @ indicator


def time_propagation(atlas, factors):
    final = propagation.transitions(atlas).sum().idxmax()
    trace = propagation.trace(atlas, final, group=-1)
    via = trace.composition.iloc[:, len(trace.times) // 2].idxmax()
    variable = propagation.variable_factors(atlas, factors)
    calls = {
        "transitions": (),
        "fates": (),
        "trace": (final,),
        "pull": (final,),
        "regimes": (final, via),
        "retention_times": (),
        "commitment": (via,),
        "kinetics": (trace,),
        "time_spread": (),
        "flow_clusters": (),
        "cluster_markers": (),
        "transition_genes": (),
        "factor_kinetics": (variable,),
        "factor_regression": (variable,),
        "flow_graph": (),
        "find_drivers": (final,),
        "compute_gene_trends": (final, variable.index),
    }
    print_timing(
        "Baseline: transitions from dense matrices", partial(compute_dense_transitions, atlas), 3
    )
    print_timing(
        "`transitions` between metacells", partial(propagation.transitions, atlas, None), 3
    )
    for name, arguments in calls.items():
        print_timing(f"`{name}`", partial(getattr(propagation, name), atlas, *arguments), 3)


def time_robustness(atlas):
    print_timing("Baseline: one `refit`", partial(et.refit, atlas))
    print_timing("One replica", partial(robustness.replica, atlas, atlas.uns["embryos"].index[0]))
    replicas = robustness.leave_one_out(atlas, per_group=2)
    print_timing(
        "`intervals`, from two replicas per group", partial(robustness.intervals, replicas)
    )


def time_couplings(study_name):
    cells, options = load_study(study_name, backed=True)
    fit = time_call(partial(et.fit, cells, **options))
    print(f"`fit`: {fit.wall:.3g} s, peak memory {get_peak_gb():.2g} GB")
    coupling = time_call(partial(propagation.couple_cells, fit.result, cells))
    print(f"`couple_cells`: {coupling.wall:.3g} s, peak memory {get_peak_gb():.2g} GB")


def fit_paper_scenario():
    cells = load_scenario("paper", 0)
    keys = {"stage_key": "stage", "batch_key": "litter", "size_key": "area"}
    return et.fit(cells, embryo_key="embryo", cell_type_key="cell_type", **keys), cells.var["tf"]


if __name__ == "__main__":
    warnings.simplefilter("ignore", et.errors.EmbtimeWarning)
    if len(sys.argv) > 1:
        time_couplings(sys.argv[1])
        sys.exit()
    atlas, factors = fit_paper_scenario()
    print(f"{atlas.n_obs} metacells × {len(atlas.uns['time_groups'])} groups\n")
    print_header()
    time_propagation(atlas, factors)
    time_robustness(atlas)
