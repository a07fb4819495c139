"""Time the core beside Metacell-2 and moscot, as Markdown tables. Run nothing else meanwhile.

    python tests/benchmarks/speed.py [--parts stages peers published large dask small]

Each study is timed in a process of its own, so that first calls and peak memory mean what they say.
The serial fraction is the calling thread's part of the CPU time, and needs two cores or more.
The parts `large` and `dask` need 25 GB of disk, in EMBTIME_BENCH_CACHE.
"""

import argparse
import subprocess
import sys
import time

import measures
import numpy as np
import pandas as pd
import peers
import studies
from timing import get_peak_gb, record_stored_rows, run_in_new_process, time_call

import embtime as et

BESIDE_PEERS = ["600", "34,000", *studies.REAL]


def print_row(*entries):
    texts = [entry if isinstance(entry, str) else f"{entry:.3g}" for entry in entries]
    print(f"| {' | '.join(texts)} |", flush=True)


def print_table_header(*columns):
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)


def run_study_in_new_process(function, *arguments):
    if arguments and arguments[0] in studies.SIMULATED:
        studies.get_path(arguments[0])  # simulating must not count towards the peak
    return run_in_new_process(function, *arguments)


def time_stages(name, repeats):
    """Return the warm timings, and print them with the first call's."""
    cells, options = studies.load_study(name)
    first = time_call(lambda: et.fit(cells, **options))
    atlas, memory = first.result, get_peak_gb()
    keys = {key: options[key] for key in ("embryo_key", "time_key", "batch_key") if key in options}
    stages = {
        "`fit`": lambda: et.fit(cells, **options),
        "`metacells.build`": lambda: et.metacells.build(cells, **keys),
        "`manifold.build` + `flow.fit`": lambda: (et.manifold.build(atlas), et.flow.fit(atlas)),
    }
    if "embryo_key" in options:
        stages["`ordering.rank_embryos`"] = lambda: et.ordering.rank_embryos(cells, **options)
    shape = f"{name}: {atlas.n_obs} metacells × {len(atlas.uns['time_groups'])} groups"
    results = {}
    for stage, call in stages.items():
        warm = time_call(call, repeats)
        cold = (first.wall, memory) if stage == "`fit`" else ("", "")
        first_column = shape if stage == "`fit`" else ""
        print_row(first_column, stage, warm.wall, warm.cpu, warm.serial_cpu / warm.cpu, *cold)
        results[stage] = np.array([warm.wall, warm.cpu, memory])
    return results


def time_all_stages(names):
    warm_columns = ("Warm (s)", "Warm CPU (s)", "Serial fraction")
    print_table_header("Cells", "Work", *warm_columns, "First call (s)", "Peak memory (GB)")
    return {
        name: run_study_in_new_process(time_stages, name, 1 if name == "340,000" else 3)
        for name in names
    }


def time_peers(embtime_timings, names):
    embtime_timings = embtime_timings or time_all_stages(names)
    print_table_header(
        "Cells", "Peer", "Warm (s)", "Warm CPU (s)", "Peak (GB)", "Against", "× wall", "× CPU"
    )
    for name in names:
        cells = studies.load_with_groups(name)
        results = (
            peers.measure_usage("metacells", cells, {}),
            peers.measure_usage("moscot", cells, peers.GRIDS["moscot"][0], time_key="group"),
        )
        first, second = (np.array([r["wall"], r["cpu"], r["peak_gb"]]) for r in results)
        for peer, peer_timings, stage in (
            ("Metacell-2", first, "`metacells.build`"),
            ("moscot", second, "`manifold.build` + `flow.fit`"),
            ("both", [*(first + second)[:2], max(first[2], second[2])], "`fit`"),
        ):
            print_row(
                name, peer, *peer_timings, stage, *(peer_timings / embtime_timings[name][stage])[:2]
            )


def time_one_fit(name, backed, preset="default"):
    cells, options = studies.load_study(name, backed=backed)
    with record_stored_rows() as row_counts:
        run = time_call(lambda: et.fit(cells, **options, preset=preset))
    atlas, memory = run.result, get_peak_gb()
    cells.obs["true_group"] = cells.obs["time_group"]
    print_row(
        name,
        run.wall,
        run.cpu,
        memory,
        sum(row_counts) / cells.n_obs if backed else "",
        str(atlas.n_obs),
        measures.compute_timing_error(cells, atlas.uns["embryos"]["rank"]),
        measures.FateScorer(cells).score_final_fates(measures.bind_transitions(atlas)),
        measures.compute_purity(cells, cells.obs["metacell"]),
    )


def time_fits(title, names, *arguments):
    accuracy = ("Metacells", "Timing error (h)", "Fate error", "Purity")
    print_table_header(title, "Wall (s)", "CPU (s)", "Peak memory (GB)", "Passes", *accuracy)
    for name in names:
        run_study_in_new_process(time_one_fit, name, *arguments)


def time_cluster(name):
    """Print a fit on two threads, and on two workers. The driver's CPU includes the scheduler's."""
    from dask.distributed import Client, LocalCluster

    def time_fit(study, **arguments):
        cells, options = studies.load_study(study, backed=True)
        return time_call(lambda: et.fit(cells, **options, n_jobs=2, **arguments))

    time_fit("600")  # loads the code
    threads = time_fit(name)
    print_row("2 threads", threads.wall, threads.cpu, "", "", "")
    addresses = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **addresses) as cluster,
        Client(cluster) as client,
    ):
        time_fit("34,000", client=client)  # loads the code on both workers
        start = sum(client.run(time.process_time).values())
        run = time_fit(name, client=client)
        total_cpu = run.cpu + sum(client.run(time.process_time).values()) - start
    print_row(
        "2 workers", run.wall, total_cpu, run.cpu, run.wall / threads.wall, run.cpu / total_cpu
    )


def time_dask():
    ratios = ("× wall of threads (target 1.1)", "Driver's fraction of CPU (target 0.2)")
    print_table_header(
        "340,000 cells from disk", "Wall (s)", "CPU (s)", "Driver's CPU (s)", *ratios
    )
    run_study_in_new_process(time_cluster, "340,000")


def time_small_jobs():
    print_table_header("Work", "Wall (s)")
    size = {"n_embryos": 2000, "n_cells": 200_000, "cells_per_embryo": (30, 300)}
    obs = et.datasets.gastrulation(**size, n_genes=200, depth=50, world=41).obs
    counts = pd.crosstab(obs["embryo"], obs["cell_type"])
    annotations = obs.groupby("embryo", observed=True)[["stage", "litter"]].first()
    for call in ("first call", "warm"):
        run = time_call(
            lambda: et.ordering.rank_composition(
                counts, stage=annotations["stage"], batch=annotations["litter"]
            )
        )
        print_row(f"`rank_composition`, 2,000 embryos × {counts.shape[1]} types, {call}", run.wall)
    for code in ("import anndata", "import embtime", "import embtime; embtime.fit"):
        command = [sys.executable, "-c", code]
        print_row(f"`{code}`", time_call(lambda: subprocess.run(command, check=True), 5).wall)  # noqa: B023


def main():
    timings = {}
    parts = {
        "stages": lambda: timings.update(time_all_stages([*arguments.studies, "340,000"])),
        "peers": lambda: time_peers(timings, arguments.studies),
        "published": lambda: time_fits("Published preset", ["34,000"], False, "mittnenzweig2021"),
        "large": lambda: time_fits("Cells, from disk", ["34,000", "340,000", "1,000,000"], True),
        "dask": time_dask,
        "small": time_small_jobs,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--studies", nargs="+", choices=BESIDE_PEERS, default=BESIDE_PEERS)
    arguments = parser.parse_args()
    run_study_in_new_process(compile_kernels)
    for part in arguments.parts:
        parts[part]()


def compile_kernels():
    """Fill the cache of compiled code before anything is timed."""
    cells, options = studies.load_study("600")
    et.fit(cells, **options)


if __name__ == "__main__":
    main()
