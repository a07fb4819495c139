"""Time every public function on each study. Run nothing else meanwhile.

    python tests/benchmarks/speed_functions.py [--studies 600 amphioxus] [--only query. pl.]

It prints a Markdown row as each call ends: the wall seconds of the first call of a process, imports
included; the wall and CPU seconds of a later call, unless the first took 15 s; and the memory that
the call adds. A summary follows: the slowest calls relative to `fit`, and those that grow more than
12-fold from 34,000 to 340,000 cells.

With `--keep DIRECTORY`, a later run reuses each finished row, so it resumes an interrupted run or
adds a study. Delete the directory when the source changes.
"""

import argparse
import os
import re
import tempfile
import warnings
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import studies
from bench import Benchmark, preload_library
from calls import BASELINES, CALLS, EXCLUDED
from scenarios import CACHE

STUDIES = ["600", "34,000", "340,000", *studies.REAL]
MAX_GROWTH = 12  # for ten times the cells
MIN_GROWTH_SECONDS = 0.5  # at 340,000 cells; the ratio of shorter times is mostly noise
SLOWEST_COUNT = 15


def print_row(*fields):
    print(f"| {' | '.join(fields)} |", flush=True)


def print_heading(title, *columns):
    print(f"\n## {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def format_name(name):
    return name if name in BASELINES else re.sub(r"^\S+", r"`\g<0>`", name)


def format_number(value):
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 9.95 else f"{round(value, 3):.2g}"


def time_study(benchmark, study, names):
    """Print a row per call, and return its wall seconds by name, NaN where it failed."""
    print_heading(study, "Call", "First (s)", "Warm (s)", "CPU (s)", "Added memory (GB)")
    seconds = {}
    for name in names:
        if name.startswith(EXCLUDED.get(study, ())):
            continue
        try:
            measurement = benchmark.measure_call(name)
        except ChildProcessError as error:
            print_row(format_name(name), f"failed (exit code {error})", "", "", "")
            seconds[name] = float("nan")
        else:
            print_row(format_name(name), *map(format_number, asdict(measurement).values()))
            seconds[name] = measurement.warm or measurement.first
    return pd.Series(seconds, dtype=float)


def print_slowest_calls(study, seconds):
    slower_count = (seconds > seconds["fit"]).sum()
    title = f"{study}: {slower_count} of {len(seconds)} calls are slower than `fit`"
    print_heading(title, "Call", "Seconds", "Relative to `fit`")
    for name, value in seconds.nlargest(SLOWEST_COUNT).items():
        print_row(format_name(name), format_number(value), format_number(value / seconds["fit"]))


def print_growth(small, large):
    table = pd.DataFrame({"small": small, "large": large, "growth": large / small})
    table = table[(table["growth"] > MAX_GROWTH) & (table["large"] >= MIN_GROWTH_SECONDS)]
    title = f"{len(table)} calls grow more than {MAX_GROWTH}-fold"
    print_heading(title, "Call", "34,000 cells (s)", "340,000 cells (s)", "Ratio")
    for name, row in table.sort_values("growth", ascending=False).iterrows():
        print_row(format_name(name), *map(format_number, row))


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=STUDIES)
    parser.add_argument("--only", nargs="+", default=[""], help="prefixes of names")
    parser.add_argument("--timeout", type=int, default=900, help="seconds for a function")
    parser.add_argument("--keep", type=Path, help="a directory in which to keep results for reuse")
    parser.add_argument(
        "--quick", action="store_true", help="load the library first, and make each call once"
    )
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    os.environ["MPLBACKEND"] = "Agg"
    warnings.simplefilter("ignore")
    if arguments.quick:
        preload_library()
    prefixes = ("fit", *arguments.only)  # the summary is relative to `fit`
    names = [name for name in BASELINES | CALLS if name.startswith(prefixes)]
    if "io.to_cellrank" in names and not find_spec("cellrank"):
        print("io.to_cellrank is skipped, since CellRank is not installed.")
        names.remove("io.to_cellrank")
    results = {}
    for study in arguments.studies:
        with tempfile.TemporaryDirectory(dir=CACHE) as temporary_directory:
            directory = (arguments.keep or Path(temporary_directory)) / study
            directory.mkdir(parents=True, exist_ok=True)
            benchmark = Benchmark(study, directory, arguments.timeout, repeat=not arguments.quick)
            results[study] = time_study(benchmark, study, names)
            del benchmark  # frees its cells before the next study is read
    for study, seconds in results.items():
        print_slowest_calls(study, seconds)
    if {"34,000", "340,000"} <= set(results):
        print_growth(results["34,000"], results["340,000"])
    failures = pd.concat(results).loc[pd.isna].index.tolist()
    if failures:
        raise SystemExit(f"These calls failed: {failures}")


if __name__ == "__main__":
    main()
