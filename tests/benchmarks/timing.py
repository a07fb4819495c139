"""The timer and the table that every benchmark uses."""

import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

REFERENCE_DATA = Path(__file__).parents[3] / "shared" / "data"


@dataclass(frozen=True)
class Timing:
    wall: float
    cpu: float
    result: object
    #: The CPU time of the calling thread, which is idle while tasks run on other threads.
    serial_cpu: float = 0.0


def time_call(function, repeats=1):
    """Call `function` and keep the fastest of `repeats` runs."""
    runs = []
    for _ in range(repeats):
        wall, cpu, serial_cpu = time.perf_counter(), time.process_time(), time.thread_time()
        result = function()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        runs.append(Timing(wall, cpu, result, time.thread_time() - serial_cpu))
    return min(runs, key=lambda run: run.wall)


@contextmanager
def record_stored_rows():
    """Yield a list that receives the number of rows of each read from a backed matrix."""
    from embtime._data.storage import _StoredRows

    row_counts, load_rows = [], _StoredRows.__call__

    def load_and_record(loader):
        rows = load_rows(loader)
        row_counts.append(rows.shape[0])
        return rows

    with mock.patch.object(_StoredRows, "__call__", load_and_record):
        yield row_counts


def get_peak_gb():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def run_in_new_process(function, *arguments):
    """Call `function` in a new process, so that first calls and peak memory are isolated."""
    ignore_warnings = {"initializer": warnings.simplefilter, "initargs": ("ignore",)}
    with ProcessPoolExecutor(1, get_context("spawn"), **ignore_warnings) as pool:
        return pool.submit(function, *arguments).result()


def print_timing(name, function, repeats=1):
    """Print a Markdown row with the first call's seconds, and a later call's."""
    cold, warm = time_call(function), time_call(function, repeats)
    print(f"| {name} | {cold.wall:.3g} | {warm.wall:.3g} | {warm.cpu:.3g} |", flush=True)
    return warm


def print_header():
    print("| Work | First call (s) | Warm (s) | Warm CPU (s) |\n|---|---|---|---|")
