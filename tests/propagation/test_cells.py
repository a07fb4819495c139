import anndata
import numpy as np
import pandas as pd
import pytest
from conftest import FIT_OPTIONS
from numpy.testing import assert_allclose
from scipy import sparse

import embtime as et
from embtime import propagation
from embtime._atlas.accessors import get_flows
from embtime._numerics.statistics import normalize_sum
from embtime.errors import EmbtimeWarning, FormatError
from embtime.propagation._coupling import _choose_regularization
from embtime.propagation._transport import suppress_dead_ends


def encode_types(cells, group, types):
    labels = cells.obs["cell_type"][cells.obs["time_group"] == group]
    return (labels.to_numpy(object)[:, None] == np.asarray(types, object)).astype(float)


def test_couple_cells_is_sparse_and_sums_to_the_flows(cells, atlas):
    couplings = propagation.couple_cells(atlas, cells)
    sizes = cells.obs["time_group"].value_counts()
    types = atlas.obs["cell_type"].cat.categories
    for step, (coupling, flow) in enumerate(zip(couplings, get_flows(atlas), strict=True)):
        assert coupling.shape == (sizes[step], sizes[step + 1])
        assert coupling.nnz <= 33 * sum(coupling.shape)
        assert coupling.data.min() >= 0
        assert coupling.sum() == pytest.approx(flow.sum())
        rows, columns = (
            cells.obs["metacell"][cells.obs["time_group"] == group] for group in (step, step + 1)
        )
        source, target = (
            pd.get_dummies(atlas.obs["cell_type"]).reindex(index, fill_value=False).to_numpy(float)
            for index in (rows, columns)
        )
        expected = propagation.transitions(atlas, start=step, stop=step + 1).loc[types, types]
        assert np.abs(source.T @ coupling @ target - expected.to_numpy()).sum() / 2 < 0.1


def test_couple_cells_ignores_n_jobs_and_storage(tiny_cells, tiny_atlas, tmp_path):
    tiny_cells.write_h5ad(tmp_path / "cells.h5ad")
    backed = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    expected = propagation.couple_cells(tiny_atlas, tiny_cells, n_jobs=1)
    actual = propagation.couple_cells(tiny_atlas, backed, n_jobs=2)
    backed.file.close()
    for first, second in zip(expected, actual, strict=True):
        assert (first != second).nnz == 0


def test_couple_cells_raises_on_other_cells(tiny_cells, tiny_atlas):
    with pytest.raises(FormatError, match="other cells"):
        propagation.couple_cells(tiny_atlas, tiny_cells[:-50])


def test_couple_cells_couples_outliers_with_little_mass(tiny, tiny_cells):
    is_outlier = np.arange(tiny.n_obs) % 10 == 0
    tiny.obs["partition"] = tiny_cells.obs["metacell"].mask(is_outlier)
    atlas = et.fit(tiny, metacell_key="partition", **FIT_OPTIONS)
    row_mass = propagation.couple_cells(atlas, tiny)[0].sum(axis=1)
    is_outlier = is_outlier[tiny.obs["time_group"] == 0]
    assert 0 < np.median(row_mass[is_outlier]) < 0.1 * np.median(row_mass[~is_outlier])


def test_couple_cells_restricts_to_the_atlas_condition(tiny):
    tiny.obs["genotype"] = np.where(np.arange(tiny.n_obs) % 2, "mutant", "control")
    atlas = et.fit(tiny, condition_key="genotype", **FIT_OPTIONS)
    coupling = propagation.couple_cells(et.flow.of_condition(atlas, "mutant"), tiny)[0]
    is_mutant = (tiny.obs["genotype"] == "mutant")[tiny.obs["time_group"] == 0].to_numpy()
    assert not coupling.sum(axis=1)[~is_mutant].any()
    assert (coupling.sum(axis=1)[is_mutant] > 0).mean() > 0.9


def test_fates_and_ancestors_of_cells_use_the_couplings(tiny_cells, tiny_atlas):
    coupling = propagation.couple_cells(tiny_atlas, tiny_cells)[1].toarray()
    for function, matrix, group, labeled_group in [
        (propagation.fates, coupling, 1, 2),
        (propagation.ancestors, coupling.T, 2, 1),
    ]:
        table = function(tiny_atlas, start=1, stop=2, cells=tiny_cells)
        is_reported = tiny_cells.obs["time_group"] == group
        assert table[~is_reported].isna().all(axis=None)
        labeled = tiny_cells.obs[tiny_cells.obs["time_group"] == labeled_group]
        indicator = encode_types(tiny_cells, labeled_group, table.columns)
        fallback = pd.get_dummies(tiny_atlas.obs["cell_type"]).reindex(
            labeled["metacell"], fill_value=False
        )
        indicator = np.where(indicator.any(axis=1, keepdims=True), indicator, fallback)
        is_valid = table[is_reported].notna().all(axis=1).to_numpy()
        assert is_valid.mean() > 0.9
        assert_allclose(table[is_reported][is_valid], normalize_sum(matrix @ indicator)[is_valid])


def test_fates_of_cells_follow_edited_types_and_round_trip(tiny_cells, tiny_atlas, tmp_path):
    tiny_atlas.obs["cell_type"] = pd.Categorical(
        np.where(np.arange(tiny_atlas.n_obs) % 2, "a/b", "c")
    )
    tiny_atlas.uns["cell_type_colors"] = ["red", "blue"]
    table = propagation.fates(tiny_atlas, cells=tiny_cells)
    last = tiny_cells.obs[tiny_cells.obs["time_group"] == tiny_cells.obs["time_group"].max()]
    last = last[last["metacell"].notna()]
    assert list(last["fates"]) == list(tiny_atlas.obs["cell_type"][last["metacell"]])
    tiny_cells.write_h5ad(tmp_path / "cells.h5ad")
    loaded = anndata.read_h5ad(tmp_path / "cells.h5ad")
    assert list(loaded.obsm["fates"].columns) == ["a_b", "c"]
    assert list(loaded.uns["fates_labels"]) == list(table.columns) == ["a/b", "c"]
    assert list(loaded.uns["fates_colors"]) == ["red", "blue"]
    assert_allclose(loaded.obsm["fates"], table)


@pytest.mark.parametrize("change", ["log", "subset"])
def test_fates_of_cells_without_their_counts_are_those_of_metacells(tiny_cells, tiny_atlas, change):
    if change == "log":
        tiny_cells.X = sparse.csr_matrix(tiny_cells.X, dtype=np.float32).log1p()
    else:
        tiny_cells = tiny_cells[:, :50].copy()
    with pytest.warns(EmbtimeWarning, match="probabilities of its metacell"):
        table = propagation.fates(tiny_atlas, cells=tiny_cells)
    obs = tiny_cells.obs[(tiny_cells.obs["time_group"] == 1) & tiny_cells.obs["metacell"].notna()]
    expected = propagation.fates(tiny_atlas, start=1).loc[obs["metacell"]]
    assert_allclose(table.loc[obs.index], expected)


def test_couple_cells_respects_terminal_types(tiny):
    atlas = et.fit(tiny, terminal_types=["Epiblast"], **FIT_OPTIONS)
    types, groups = tiny.obs["cell_type"], tiny.obs["time_group"]
    for step, coupling in enumerate(propagation.couple_cells(atlas, tiny)):
        is_source, is_target = (
            types[groups == group].to_numpy() == "Epiblast" for group in (step, step + 1)
        )
        assert (is_source @ coupling @ ~is_target) == 0
        assert (is_source @ coupling @ is_target > 0) == (is_source.any() and is_target.any())


def simulate_persistent_lineages(cell_counts):
    """Three lineages with their own markers; `cell_counts` is times × lineages."""
    rng = np.random.default_rng(0)
    times, lineages = (
        np.repeat(index.ravel(), np.ravel(cell_counts))
        for index in np.indices(np.shape(cell_counts))
    )
    rates = np.exp(
        1.5 * rng.normal(size=(3, 200))[lineages] + 0.3 * rng.normal(size=(3, 200))[times]
    )
    obs = pd.DataFrame({"time": times, "lineage": lineages}, np.arange(len(times)).astype(str))
    return anndata.AnnData(sparse.csr_matrix(rng.poisson(rates)), obs)


def test_couple_cells_keeps_lineages_apart_under_capture_bias_and_absence():
    cells = simulate_persistent_lineages([[200, 100, 100], [50, 250, 100], [250, 150, 0]])
    couplings = propagation.couple_cells(et.fit(cells, time_key="time"), cells)
    indicators = [np.eye(3)[group] for _, group in cells.obs.groupby("time")["lineage"]]
    tables = [
        normalize_sum(indicators[step].T @ couplings[step] @ indicators[step + 1])
        for step in (0, 1)
    ]
    assert_allclose(tables, [np.eye(3), np.diag([1, 1, 0])], atol=0.01)


def test_couple_cells_uses_the_clone_key(tiny):
    tiny.obs["clone"] = tiny.obs["cell_type"].astype(str) + (np.arange(tiny.n_obs) % 20).astype(str)
    source, target = (
        tiny.obs["clone"][tiny.obs["true_time"].rank(pct=True).between(*limits)]
        for limits in [(0, 0.5), (0.5001, 1)]
    )
    tiny.obs["half"] = tiny.obs_names.isin(target.index).astype(int)
    are_sisters = source.to_numpy(object)[:, None] == target.to_numpy(object)
    fractions = []
    for clone_key in None, "clone":
        coupling = propagation.couple_cells(
            et.fit(tiny, time_key="half", clone_key=clone_key), tiny
        )[0].toarray()
        fractions.append(coupling[are_sisters].sum() / coupling.sum())
    assert fractions[1] > 3 * fractions[0]


def test_couple_cells_splits_large_groups_without_mixing_lineages(monkeypatch):
    monkeypatch.setattr("embtime.propagation._cell_groups._MAX_PART_SIZE", 100)
    cells = simulate_persistent_lineages([[200, 170, 30], [200, 170, 30]])
    coupling = propagation.couple_cells(et.fit(cells, time_key="time"), cells)[0]
    indicator = np.eye(3)[cells.obs["lineage"][:400]]
    assert_allclose(normalize_sum(coupling @ indicator), indicator, atol=0.01)


@pytest.mark.parametrize(
    ("stationarity", "differentiation", "expected"),
    [(0, 0, (0, 0.025)), (1, 0, (1, 1)), (0, 1, (1, 0.1)), (1, 1, (1, 0.1))],
)
def test_choose_regularization_widens_stationary_steps(stationarity, differentiation, expected):
    assert_allclose(_choose_regularization(stationarity, differentiation), expected)


def test_suppress_dead_ends_avoids_targets_without_descendants():
    plans = [sparse.csr_array([[0.5, 0.5]]), sparse.csr_array([[0.98, 0], [0, 0.02]])]
    balanced = [plan.copy() for plan in plans]
    suppress_dead_ends(balanced, [0, 0])
    assert_allclose(balanced[0].toarray(), [[0.5, 0.5]])
    suppress_dead_ends(plans, [1, 1])
    assert_allclose(plans[0].toarray(), np.array([[1, 0.04]]) / 1.04)
    assert_allclose(plans[1].toarray(), [[0.98, 0], [0, 0.02]])
