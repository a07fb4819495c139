"""A study, on which each call is made in a fork of this process, with its results cached on disk.

A fork finds the cells in memory. Unless `preload_library` was called, it has yet to import the
function's package and to load compiled code.
"""

import gc
import io
import os
import pickle
import signal
import sys
from dataclasses import dataclass
from functools import cached_property
from multiprocessing import active_children, get_context
from operator import attrgetter

import numpy as np
import studies
from calls import BASELINES, CALLS
from joblib.externals.loky import get_reusable_executor
from timing import get_peak_gb, time_call

import embtime as et
from embtime._data.files import replace_atomically

MAX_REPEATED_SECONDS = 15  # being warm saves a longer call only a small fraction of its time
MAX_NOISY_SECONDS = 0.2  # a shorter call is timed as the fastest of three


@dataclass(frozen=True)
class Measurement:
    first: float
    warm: float | None
    cpu: float
    extra_gb: float


class Benchmark:
    def __init__(self, study, directory, timeout, repeat=True):
        self.directory, self.timeout, self.repeat = directory, timeout, repeat
        self.path, self.simulation = studies.get_path(study), studies.get_simulation_options(study)
        self.cells, self.options = studies.load_study(study)
        if self.simulation is None:
            self._add_simulation_columns()
        obs = self.cells.obs
        obs["condition"] = np.where(obs["embryo"].cat.codes % 2, "mutant", "control")
        sizes = obs["cell_type"].map(obs["cell_type"].value_counts()).astype(int)
        obs["common_type"] = obs["cell_type"].where(sizes >= 10).cat.remove_unused_categories()
        self.cells.obs, self.cells.var, self.cells.uns = self.get_cached(fit_study)[1:]

    def _add_simulation_columns(self):
        """Libraries stand in for embryos, and runs of genes for chromosomes."""
        obs = self.cells.obs
        obs["embryo"], obs["litter"] = obs["batch"], obs["primer"]
        self.cells.var["chromosome"] = (np.arange(self.cells.n_vars) // 1300).astype(str)
        self.options["embryo_key"] = "embryo"

    @property
    def atlas(self):
        return self.get_cached(fit_study)[0]

    @cached_property
    def genes(self):
        """Up to 500 feature genes, the most variable first."""
        features = self.atlas[:, self.atlas.var["feature"]]
        return features.var_names[np.argsort(-np.log2(features.X + 1e-5).std(axis=0))[:500]]

    def __getitem__(self, name):
        return self._load_or_compute(name, lambda: self._bind_call(name)())

    def get_cached(self, compute):
        return self._load_or_compute(compute.__name__, lambda: compute(self))

    def get_written_path(self, name, file):
        self[name]
        return self.directory / file

    def measure_call(self, name):
        return self._load_or_compute(f"{name}.measure", lambda: self._time_call(name))

    def _time_call(self, name):
        signal.alarm(self.timeout)
        imports = 0 if name in BASELINES else time_call(lambda: _get_function(name)).wall
        call, before = self._bind_call(name), get_peak_gb()
        first = time_call(call)
        extra, wall, cpu = get_peak_gb() - before, first.wall, first.cpu
        self._store_result(name, first.result)
        del first
        warm = None
        if self.repeat and wall < MAX_REPEATED_SECONDS:
            warm = time_call(call, 3 if wall < MAX_NOISY_SECONDS else 1)
        return Measurement(imports + wall, warm and warm.wall, warm.cpu if warm else cpu, extra)

    def _bind_call(self, name):
        if name in BASELINES:
            return lambda: _render_figure(BASELINES[name](self))
        arguments, options = CALLS[name](self)
        return lambda: _render_figure(_get_function(name)(*arguments, **options))

    def _load_or_compute(self, name, compute):
        def compute_in_fork():
            self._store_result(name, compute())
            if active_children():  # joblib's workers would idle for minutes
                get_reusable_executor(reuse=True).shutdown()
            os._exit(0)

        if not self._get_result_path(name).exists():
            fork = get_context("fork").Process(target=compute_in_fork)
            fork.start()
            fork.join()
            if fork.exitcode:
                raise ChildProcessError(fork.exitcode)
        with self._get_result_path(name).open("rb") as file:
            return pickle.load(file)

    def _get_result_path(self, name):
        return self.directory / f"{name}.pickle"

    def _store_result(self, name, result):
        is_cells = name.startswith(("io.", "datasets.", "reference.load")) and hasattr(result, "X")
        with replace_atomically(self._get_result_path(name)) as path, path.open("wb") as file:
            pickle.dump(None if is_cells else result, file, pickle.HIGHEST_PROTOCOL)


def preload_library():
    """Import every function, and load the fonts and the kernels of `fit`, for forks to inherit."""
    for name in CALLS:
        _get_function(name)
    cells, options = studies.load_study("600")
    _render_figure(et.pl.veins(et.fit(cells, **options, n_jobs=1)))
    gc.freeze()  # a collection in a fork would otherwise copy every page


def fit_study(study):
    return et.fit(study.cells, **study.options), study.cells.obs, study.cells.var, study.cells.uns


def _get_function(name):
    return attrgetter(name.split()[0])(et)


def _render_figure(result):
    """Render a figure to PNG, so that its time is complete."""
    axes = result[0] if isinstance(result, list | np.ndarray) and len(result) else result
    if not hasattr(axes, "get_figure"):
        return result
    axes.figure.savefig(io.BytesIO(), format="png", dpi=100)
    return sys.modules["matplotlib.pyplot"].close("all")
