"""Time `manifold.build` followed by `flow.fit`, on two cores, each case in a process of its own.

    python tests/benchmarks/speed_flows.py

Peak memory is the whole process's.
The gap is the proven distance from the optimum, over the cost of the moves.
"""

import anndata
import numpy as np
import pandas as pd
from scenarios import CACHE, compute_digest, load_scenario
from timing import REFERENCE_DATA, get_peak_gb, run_in_new_process, time_call

import embtime as et
from embtime._atlas.accessors import get_flows
from embtime._data.files import write_h5ad_atomically
from embtime._numerics.neighbors import find_neighbors

LARGE = {"n_embryos": 500, "n_cells": 300_000, "n_genes": 400, "depth": 1500}
AMPHIOXUS = REFERENCE_DATA / "amphioxus_ma2022.h5ad"


def partition_cells(cells, n_metacells):
    """A quick partition of a set size: two rounds on 25 components of the switching genes."""
    roots = np.sqrt(cells[:, cells.var["informative"]].X.astype(np.float32).toarray())
    roots /= np.linalg.norm(roots, axis=1, keepdims=True)
    roots -= roots.mean(axis=0)
    points = roots @ np.linalg.eigh(roots.T @ roots)[1][:, -25:]
    centroids = np.random.default_rng(0).choice(points, n_metacells, replace=False)
    for _ in range(2):
        label = find_neighbors(points, centroids, 1)[0][:, 0]
        centroids = pd.DataFrame(points).groupby(label).mean().to_numpy()
    return pd.Categorical(label.astype(str))


def build_partitioned(cells, n_metacells):
    cells.obs["partition"] = partition_cells(cells, n_metacells)
    keys = {"embryo_key": "embryo", "time_key": "true_group", "metacell_key": "partition"}
    return et.metacells.build(cells, **keys)


def build_paper_atlas():
    return build_partitioned(load_scenario("paper", 0), 460)


def build_large_atlas():
    cells = et.datasets.gastrulation(**LARGE, cells_per_embryo=(200, 1500))
    time = cells.obs["true_time"]
    cells.obs["true_group"] = time.groupby(pd.qcut(time, 25, labels=False)).transform("mean")
    return build_partitioned(cells, 5000)


def build_amphioxus_atlas():
    return et.metacells.build(anndata.read_h5ad(AMPHIOXUS), time_key="stage")


def get_cached_path(build):
    path = CACHE / "atlases" / f"{build.__name__}-{compute_digest(LARGE, et.__version__)}.h5ad"
    if not path.exists():
        atlas = build()
        et.ordering.set_times(atlas)
        write_h5ad_atomically(atlas, path)
    return path


def time_flows(name, path, repeats, solver=None):
    def fit(atlas):
        et.manifold.build(atlas, n_jobs=2)
        et.flow.fit(atlas, solver=solver, n_jobs=2)

    fit(et.fit(et.datasets.gastrulation(n_cells=1500, n_embryos=12), time_key="harvest"))  # warm
    atlas = anndata.read_h5ad(path)
    run = time_call(lambda: fit(atlas), repeats)
    peak = get_peak_gb()
    transport_cost = sum(
        flow.multiply(atlas.obsp["manifold_costs"]).sum() for flow in get_flows(atlas)
    )
    gap = atlas.uns["flow"]["gap"] / transport_cost
    size = "{:,} × {}".format(*atlas.obsm["fitted"].shape)
    print_row(name, size, run.wall, run.cpu, peak, "" if np.isnan(gap) else f"{gap:.0e}")


def print_row(name, size, wall, cpu, peak, gap):
    print(f"| {name} | {size} | {wall:.3g} | {cpu:.3g} | {peak:.2f} | {gap} |", flush=True)


if __name__ == "__main__":
    print("| Manifold and flows | Metacells × groups | Wall (s) | CPU (s) | Peak (GB) | Gap |")
    print("|---|---|---|---|---|---|")
    path = run_in_new_process(get_cached_path, build_paper_atlas)
    run_in_new_process(time_flows, "Simulated, the paper's size", path, 3)
    run_in_new_process(time_flows, '… with `solver="ortools"`', path, 3, "ortools")
    if AMPHIOXUS.exists():
        run_in_new_process(
            time_flows, "Amphioxus", run_in_new_process(get_cached_path, build_amphioxus_atlas), 3
        )
    run_in_new_process(
        time_flows, "Simulated, large", run_in_new_process(get_cached_path, build_large_atlas), 1
    )
