"""The sampling that large references and queries need, triggered here by small thresholds."""

import anndata
import numpy as np
import pandas as pd
import pytest
from reference.scenarios import TypeSimulator, build_reference, mark_correct, mark_unassigned
from scipy import sparse
from scipy.optimize import brentq

import embtime as et
from embtime._numerics import approximate_neighbors
from embtime.reference import _calls, _genes, _integrate, _similarity
from embtime.reference._support import compute_detection_probabilities


@pytest.fixture
def small_thresholds(monkeypatch):
    thresholds = {"_MAX_EXACT_SIZE": 300, "_CANDIDATE_COUNT": 300, "_POINTS_PER_CLUSTER": 20}
    for name, value in thresholds.items():
        monkeypatch.setattr(approximate_neighbors, name, value)
    monkeypatch.setattr(_integrate, "_MAX_PCA_CELLS", 600)
    monkeypatch.setattr(_integrate, "_MIN_PCA_CELLS_PER_BATCH", 50)
    monkeypatch.setattr(_calls, "_MAX_MARKER_CELLS", 500)


@pytest.mark.usefixtures("small_thresholds")
def test_project_is_accurate_with_subsampling():
    simulator = TypeSimulator(7)
    reference = build_reference(simulator.draw_batches(), n_genes=1000)
    query = simulator.draw_batch("q", types=range(7), n_cells=900, depth=0.1)
    result, is_novel = et.reference.project(query, reference), query.obs["cell_type"] == "type6"
    assert mark_correct(result, query)[~is_novel].mean() >= 0.97
    assert mark_unassigned(result)[is_novel].mean() >= 0.95


def test_markers_ignore_number_of_passes(atlas_cells, monkeypatch):
    reference = build_reference(atlas_cells, n_genes=200, n_pcs=5)
    expected = et.reference.markers(reference, n_genes=None)
    monkeypatch.setattr(_genes, "_VALUES_PER_PASS", reference.n_obs * 300)
    monkeypatch.setattr(_genes, "_VALUES_PER_TASK", reference.n_obs * 70)
    pd.testing.assert_frame_equal(et.reference.markers(reference, n_genes=None), expected)


def test_build_and_project_ignore_backed_storage_and_threads(atlas_cells, tmp_path, monkeypatch):
    monkeypatch.setattr("embtime._data.matrices.BLOCK_ROWS", 256)
    atlas_cells.write_h5ad(tmp_path / "cells.h5ad")
    backed = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    expected, actual = build_reference(atlas_cells, n_jobs=1), build_reference(backed, n_jobs=2)
    assert (actual.X != expected.X).nnz == 0
    np.testing.assert_array_equal(actual.obsm["X_mnn"], expected.obsm["X_mnn"])
    pd.testing.assert_frame_equal(
        et.reference.project(backed, actual, n_jobs=2).obs,
        et.reference.project(atlas_cells, expected, n_jobs=1).obs,
    )


def test_screened_similarity_is_close_and_exact_under_the_cutoff(monkeypatch):
    for name, value in {"_MIN_SCREENED_ROWS": 1, "_SCREENED_COUNT": 80}.items():
        monkeypatch.setattr(_similarity, name, value)
    rng = np.random.default_rng(0)
    means, types = rng.lognormal(0, 1, (6, 150)), np.arange(600) % 6
    counts = sparse.csr_array(rng.poisson(means[types]).astype(np.float32))
    query, reference, cutoffs = counts[:300], counts[300:], np.arange(300) % 2
    expected = _similarity.compute_similarity(query, reference)
    actual = _similarity.compute_screened_similarity(query, reference, means[types[:300]], cutoffs)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    np.testing.assert_allclose(actual[1::2], expected[1::2], atol=1e-6)


def test_detection_probabilities_solve_the_thinning_equation():
    rng = np.random.default_rng(0)
    values = rng.poisson(rng.lognormal(0, 2, (4, 200))) * np.array([[1], [0.37], [1], [0]])
    values[2] *= rng.uniform(1, 2, 200)
    actual = compute_detection_probabilities(sparse.csr_array(values), 30).toarray()
    for row, probabilities in zip(values[:3], actual, strict=False):
        rate = brentq(lambda rate, row=row: -np.expm1(-rate * row).sum() - 30, 0, 10)
        np.testing.assert_allclose(probabilities, -np.expm1(-rate * row), atol=1e-6)
    assert not actual[3].any()
