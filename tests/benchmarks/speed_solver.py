"""Time the calls that solve or propagate flows many times, on two cores, against their targets.

    python tests/benchmarks/speed_solver.py [--cases replicas report] [--source OTHER_CHECKOUT/src]

Each study is fitted and timed in a process of its own, which uses only the public interface.
`--source` selects the version of embtime in it, such as an earlier release.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import anndata
import numpy as np
from timing import time_call

import embtime as et

RATE_RANGE = (2.3, 3.5)  # divisions per day, over the cell types


def prepare_replicas(atlas):
    return partial(et.robustness.leave_one_out, atlas, n_jobs=2)


def prepare_report(atlas):
    def write_report():
        with tempfile.TemporaryDirectory() as directory:
            et.report.write(atlas, Path(directory) / "report.html")

    return write_report


def prepare_division(atlas):
    types = sorted(set(atlas.obs["cell_type"]))
    rates = dict(zip(types, np.random.default_rng(0).uniform(*RATE_RANGE, len(types)), strict=True))
    return lambda: et.flow.fit(atlas, growth=et.flow.DivisionRates(rates), n_jobs=2)


def prepare_factors(atlas):
    factors = et.propagation.variable_factors(atlas, atlas.uns["factors"])
    return partial(et.propagation.factor_kinetics, atlas, factors)


#: Key: the row's name, the study, the target in seconds, the number of runs, and the call.
CASES = {
    "replicas": ("`leave_one_out`, 153 embryos", "34,000", 15, 1, prepare_replicas),
    "report": ("`report.write`", "34,000", 4, 2, prepare_report),
    "factors": ("`factor_kinetics`", "340,000", 0.5, 2, prepare_factors),
    "division": ("`flow.fit` with division rates", "340,000", 10, 1, prepare_division),
}


def time_cases(path, options, cases):
    warnings.simplefilter("ignore")
    cells = anndata.read_h5ad(path, backed="r")
    atlas = et.fit(cells, **options, time_unit="days", n_jobs=2)
    atlas.uns["factors"] = list(cells.var_names[cells.var["tf"]])
    size = "{:,} × {}".format(*atlas.obsm["fitted"].shape)
    for case in cases:
        name, _, target, repeats, prepare = CASES[case]
        run = time_call(prepare(atlas), repeats)
        print(f"| {name} | {size} | {run.wall:.3g} | {target} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--source", default=str(Path(et.__file__).parents[1]))
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        time_cases(*arguments.worker)
        return
    import studies  # it imports private modules, which the worker's version may lack

    print("| Work | Metacells × groups | Wall (s) | Target (s) |\n|---|---|---|---|", flush=True)
    for study in dict.fromkeys(CASES[case][1] for case in arguments.cases):
        cases = [case for case in arguments.cases if CASES[case][1] == study]
        task = (str(studies.get_path(study)), studies.load_study(study, backed=True)[1], cases)
        command = [sys.executable, __file__, "--worker", json.dumps(task)]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": arguments.source}, check=True)


if __name__ == "__main__":
    main()
