import gc
import os
from pathlib import Path

import matplotlib as mpl
import pytest
from hypothesis import settings

import embtime as et

mpl.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# The default `n_jobs` is 1, since worker processes start slower than these inputs are processed.
# Tests of parallel code pass `n_jobs` explicitly.
os.environ["LOKY_MAX_CPU_COUNT"] = "1"
gc.set_threshold(50_000)  # at the default of 700, collection takes a twentieth of the run

REFERENCE_DATA = Path(__file__).parents[2] / "shared" / "data"

# umap-learn compiles its kernels in every process that uses it. These are parts of test IDs.
UMAP_TESTS = ("entropy/test_workflow", "reference/test_umap", "[entropy]", "[reference-projection]")


def pytest_collection_modifyitems(items):
    """Put the tests that use umap-learn first, so that xdist sends them all to one process."""
    items.sort(key=lambda item: not any(part in item.nodeid for part in UMAP_TESTS))


@pytest.fixture(scope="session")
def reference_data():
    """The directory of real data and reference results, which is not part of the repository."""
    if not REFERENCE_DATA.is_dir():
        pytest.skip("the reference data directory ../shared/data is absent")
    return REFERENCE_DATA


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


FIT_OPTIONS = {
    "embryo_key": "embryo",
    "stage_key": "stage",
    "batch_key": "litter",
    "size_key": "area",
    "cell_type_key": "cell_type",
    "span": (6.5, 8.1),
    "time_unit": "days",
}


@pytest.fixture(scope="session")
def _fitted():
    cells = et.datasets.gastrulation(n_embryos=36, n_cells=4000, n_genes=800, rare_share=0.005)
    return cells, et.fit(cells, **FIT_OPTIONS)


@pytest.fixture(scope="session")
def cells(_fitted):
    """A small simulation, as `fit` left it. Copy it before changing it."""
    return _fitted[0]


@pytest.fixture(scope="session")
def atlas(_fitted):
    """The default fit of `cells`. Copy it before changing it."""
    return _fitted[1]


@pytest.fixture(scope="session")
def _tiny():
    size = {"n_embryos": 24, "n_cells": 900, "n_genes": 300, "cells_per_embryo": (25, 60)}
    return et.datasets.gastrulation(**size, rare_share=0, litter_size=3)


@pytest.fixture
def tiny(_tiny):
    """A fresh copy of a simulation that fits in a fraction of a second."""
    return _tiny.copy()


@pytest.fixture(scope="session")
def _tiny_fit(_tiny):
    fitted = _tiny.copy()
    return fitted, et.fit(fitted, **FIT_OPTIONS)


@pytest.fixture
def tiny_cells(_tiny_fit):
    """A fresh copy of `tiny`, as `fit` left it."""
    return _tiny_fit[0].copy()


@pytest.fixture
def tiny_atlas(_tiny_fit):
    """A fresh copy of the default fit of `tiny`."""
    return _tiny_fit[1].copy()


@pytest.fixture
def small_blocks(monkeypatch):
    """Read counts in blocks of 64 rows, so that a tiny study has many."""
    for module in ("counts", "matrices"):
        monkeypatch.setattr(f"embtime._data.{module}.BLOCK_ROWS", 64)


@pytest.fixture(scope="session")
def client():
    """One local Dask cluster of two worker processes, which listens on loopback only."""
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client
