"""Counts on disk, in Dask and on a cluster give exactly the result of counts in memory."""

import os
from functools import partial

import numpy as np
import pytest
from benchmarks.timing import record_stored_rows
from conftest import FIT_OPTIONS
from pipeline.storage import STORAGES
from pipeline.studies import PUBLISHED, assert_same, ignore_embtime_warnings

import embtime as et
from embtime._data.counts import Counts
from embtime._data.storage import create_span_loaders
from embtime._numerics.neighbors import find_neighbors
from embtime._numerics.parallel import limit_workers
from embtime.errors import EmbtimeWarning, InputError

pytestmark = [ignore_embtime_warnings, pytest.mark.usefixtures("small_blocks")]


@pytest.mark.parametrize("storage", ["backed", "lazy element", "lazy file", "dask sparse"])
def test_stored_counts_returns_the_same_fit_and_can_be_fitted_again(tiny, tmp_path, storage):
    expected = et.fit(tiny, **FIT_OPTIONS)
    stored = STORAGES[storage](tiny.copy(), tmp_path)
    assert_same(et.fit(stored, **FIT_OPTIONS), expected)
    assert_same(stored.obs["metacell"], tiny.obs["metacell"])


@pytest.mark.parametrize("storage", ["backed", "backed dense"])
def test_fit_reads_a_large_file_four_times_and_a_sample(tiny, tmp_path, monkeypatch, storage):
    sample_size = tiny.n_obs // 12
    monkeypatch.setattr("embtime._embedding.features._MAX_SAMPLE_SIZE", sample_size)
    monkeypatch.setattr("embtime._data.storage._MAX_SELECTED_FRACTION", 0.5)
    expected = et.fit(tiny, **FIT_OPTIONS)
    monkeypatch.setattr("embtime._data.block_cache._MAX_MEMORY_BYTES", 20_000)
    stored = STORAGES[storage](tiny.copy(), tmp_path)
    with record_stored_rows() as row_counts:
        assert_same(et.fit(stored, n_jobs=2, **FIT_OPTIONS), expected)
    outlier_count = stored.obs["metacell"].isna().sum()
    assert 0 <= sum(row_counts) - 4 * tiny.n_obs - sample_size <= outlier_count


@pytest.mark.parametrize(
    ("storage", "preset"),
    [("backed", "default"), ("zarr", "default"), ("lazy element", PUBLISHED)],
    ids=["backed", "zarr", "lazy and published"],
)
def test_cluster_returns_the_serial_fit(tiny, tmp_path, client, monkeypatch, storage, preset):
    monkeypatch.setattr("embtime._data.counts.BLOCK_ROWS", 400)
    monkeypatch.setattr("embtime._data.matrices.BLOCK_ROWS", 400)
    stored = STORAGES[storage](tiny.copy(), tmp_path)
    expected = et.fit(tiny, preset=preset, n_jobs=1, **FIT_OPTIONS)
    for loader in ("_StoredRows", "_DaskRows"):  # so only workers can read counts
        monkeypatch.setattr(f"embtime._data.storage.{loader}.__call__", None)
    assert_same(et.fit(stored, preset=preset, client=client, **FIT_OPTIONS), expected)


@pytest.mark.parametrize("on_workers", [False, True])
def test_persisted_array_is_read_from_its_cluster(tiny, client, on_workers):
    cells = STORAGES["dask dense"](tiny, None)
    cells.X = client.persist(cells.X)
    with limit_workers(2, client if on_workers else None):
        np.testing.assert_array_equal(
            Counts.from_anndata(cells).totals, tiny.X.toarray().sum(axis=1)
        )


def test_error_on_a_worker_arrives_as_it_is(tiny, client):
    tiny.X = tiny.X / 3
    with pytest.raises(InputError, match="fractional"):
        et.metacells.build(tiny, client=client)


def test_warning_on_a_worker_is_repeated_on_the_driver(tiny, client):
    with pytest.warns(EmbtimeWarning, match="direction of time is undetermined"):
        et.ordering.rank_embryos(tiny, embryo_key="embryo", client=client)


def test_cluster_finds_the_neighbors_that_threads_find(client, monkeypatch):
    monkeypatch.setattr("embtime._numerics.neighbors._MIN_DISTANCES_ON_CLUSTER", 0)
    points = np.random.default_rng(0).normal(size=(9000, 5)).astype(np.float32)
    with limit_workers(2, client):
        indices, distances = find_neighbors(points, points[:300], 4)
    np.testing.assert_equal((indices, distances), find_neighbors(points, points[:300], 4))


def test_fit_survives_a_worker_that_is_killed_midway(tiny, tmp_path, client, monkeypatch):
    fuse, driver = tmp_path / "fuse", os.getpid()

    def kill_worker_once(load):
        if os.getpid() != driver and not fuse.exists():
            fuse.touch()
            os._exit(1)
        return load()

    def create_faulty_loaders(matrix, name):
        spans = create_span_loaders(matrix, name)
        spans[7] = spans[7][0], partial(kill_worker_once, spans[7][1])
        return spans

    expected = et.fit(tiny, **FIT_OPTIONS)
    monkeypatch.setattr("embtime._data.counts.create_span_loaders", create_faulty_loaders)
    assert_same(et.fit(tiny, client=client, **FIT_OPTIONS), expected)
    assert fuse.exists()
    client.wait_for_workers(2)
