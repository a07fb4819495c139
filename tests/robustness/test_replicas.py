import pickle
from dataclasses import replace

import anndata
import numpy as np
import pytest
from numpy.testing import assert_allclose

import embtime as et
from embtime import robustness
from embtime._atlas.accessors import get_flows
from embtime.errors import EmbtimeWarning, FormatError, InfeasibleError, InputError, MissingKeyError
from embtime.robustness._model import ReplicaModel


def assert_same_flows(first, second, atol=1e-8):
    assert list(first.obs_names) == list(second.obs_names)
    for flow, expected in zip(get_flows(first), get_flows(second), strict=True):
        assert_allclose(flow.toarray(), expected.toarray(), atol=atol)


def solve_with_highs(problem):
    return et.flow.highs(problem)


def store_changes(atlas, solver=None, **changes):
    atlas = atlas.copy()
    et.flow.store(atlas, et.flow.solve(replace(et.flow.problem(atlas), **changes), solver=solver))
    return atlas


def change_costs(atlas):
    costs = [cost.copy() for cost in et.flow.problem(atlas).costs]
    for step, cost in enumerate(costs):
        cost.data = cost.data * np.random.default_rng(step).uniform(0.2, 5, cost.nnz)
    return store_changes(atlas, cost=costs, total=0.9)


def set_user_penalty(atlas):
    mass = et.flow.problem(atlas).mass
    widths = np.stack([mass, np.where(mass > 0, np.inf, 0)], axis=2)
    return store_changes(atlas, penalty=et.flow.Penalty(widths, np.array([-50, 50])))


def get_frequent_type(atlas, rank=0):
    return atlas.obs["cell_type"].value_counts().index[rank]


def rename_type(atlas):
    name = get_frequent_type(atlas)
    atlas = et.refit(atlas, tolerance={name: 0.9}, growth=et.flow.LossConstants({name: 0.2}))
    atlas.obs["cell_type"] = atlas.obs["cell_type"].cat.rename_categories({name: "Node/Notochord"})
    return atlas


def reassign_types(atlas):
    atlas = et.refit(atlas, tolerance={get_frequent_type(atlas): 0.9})
    atlas.obs["cell_type"] = np.roll(atlas.obs["cell_type"].to_numpy(), 3)
    return atlas


OVERRIDES = {
    "none": lambda atlas: atlas,
    "tolerance": lambda atlas: et.refit(
        atlas, tolerance={get_frequent_type(atlas): 0.9, "M2": 0.01}
    ),
    "loss": lambda atlas: et.refit(
        atlas, growth=et.flow.LossConstants({get_frequent_type(atlas): 0.2})
    ),
    "rates": lambda atlas: et.refit(
        atlas, growth=et.flow.DivisionRates({get_frequent_type(atlas): 3})
    ),
    "edges": lambda atlas: et.refit(
        atlas,
        add_edges=[("M0", "M9")],
        remove_edges=[(get_frequent_type(atlas), get_frequent_type(atlas, 1))],
    ),
    "costs": change_costs,
    "mass": lambda atlas: store_changes(atlas, mass=et.flow.problem(atlas).mass ** 0.9),
    "penalty": set_user_penalty,
    "renamed": rename_type,
    "reassigned": reassign_types,
}


@pytest.mark.parametrize("override", OVERRIDES)
def test_replica_without_omission_reproduces_the_atlas(study, override, tmp_path):
    cells, atlas = study
    OVERRIDES[override](atlas).copy().write_h5ad(tmp_path / "atlas.h5ad")
    atlas = anndata.read_h5ad(tmp_path / "atlas.h5ad")
    for replica in (robustness.replica(atlas), robustness.replica(atlas, cells=cells)):
        assert_same_flows(replica, atlas)
        assert list(replica.obs["cell_type"]) == list(atlas.obs["cell_type"])
        assert_allclose(replica.X, atlas.X)


@pytest.mark.parametrize("override", ["edges", "costs", "penalty", "renamed"])
def test_overrides_apply_to_other_masses_and_metacells(study, override, tmp_path):
    cells, atlas = study[0], OVERRIDES[override](study[1])
    embryo = atlas.uns["embryos"]["n_cells"].idxmax()
    for rebuild_cells in (None, cells):
        replica = robustness.replica(atlas, embryo, cells=rebuild_cells)
        assert et.flow.problem(replica).total == et.flow.problem(atlas).total
        assert not np.array_equal(replica.obsm["fitted"], atlas.obsm["fitted"])
        assert et.flow.diagnostics(replica).groups["misfit"].max() < 0.4
        replica.write_h5ad(tmp_path / "replica.h5ad")
        if override == "edges":
            types = replica.obs["cell_type"].to_numpy()
            first, second = (types == get_frequent_type(atlas, k) for k in (0, 1))
            assert replica.obsp["manifold_distances"][first][:, second].nnz <= 1


def test_leave_one_out_requires_the_custom_solver(study):
    atlas = store_changes(study[1], solver=solve_with_highs)
    with pytest.raises(InputError, match="your own solver"):
        robustness.leave_one_out(atlas, n_jobs=1)
    assert_same_flows(robustness.replica(atlas, solver=solve_with_highs), atlas)


def test_replica_counts_the_remaining_cells(study, replicas):
    cells, atlas = study
    assert set(replicas) == set(atlas.uns["embryos"].index)
    embryo = atlas.uns["embryos"].index[4]
    remaining = cells.obs[cells.obs["embryo"] != embryo]
    counts = remaining.groupby(["metacell", "time_group"], observed=False).size().unstack()
    assert_allclose(replicas[embryo].obsm["observed"], counts / counts.sum())
    cold_start = robustness.replica(atlas, embryo)
    assert_allclose(replicas[embryo].obsm["fitted"], cold_start.obsm["fitted"], atol=1e-8)
    # An arc at the threshold of negligible flow may be dropped from one and not the other.
    assert_same_flows(replicas[embryo], cold_start, atol=1e-4)
    assert embryo not in set(replicas[embryo].uns["census"]["embryo"])
    assert np.shares_memory(replicas[embryo].X, atlas.X)


def test_replica_and_sweep_do_not_modify_their_input(study):
    before = [pickle.dumps(data) for data in study]
    robustness.replica(study[1], study[1].uns["embryos"].index[0], cells=study[0])
    robustness.sweep(study[1], {"n_groups": [3]})
    assert [pickle.dumps(data) for data in study] == before


def test_rebuilt_metacells_are_named_after_the_most_similar_original(study):
    cells, atlas = study[0], study[1].copy()
    atlas.obs["user_column"] = atlas.obs_names
    embryo = atlas.uns["embryos"].index[4]
    replica = robustness.replica(atlas, embryo, cells=cells)
    census = replica.uns["census"].dropna()
    assert replica.uns["census"]["n_cells"].sum() == (cells.obs["embryo"] != embryo).sum()
    assert list(replica.obs["user_column"]) == list(replica.obs["original"])
    metacell_types = replica.obs["cell_type"][census["metacell"]].to_numpy(object)
    assert (
        np.average(
            metacell_types == census["cell_type"].to_numpy(object), weights=census["n_cells"]
        )
        > 0.8
    )
    with pytest.raises(FormatError, match="other cells"):
        robustness.replica(atlas, cells=cells[:600])


def test_rebuilt_replicas_keep_user_metacells(study):
    cells = study[0].copy()
    atlas = et.fit(cells, embryo_key="embryo", time_key="true_group", metacell_key="metacell")
    replicas = robustness.leave_one_out(atlas, cells=cells, per_group=2, n_jobs=1)
    assert len(replicas) == 8
    for name, replica in replicas.items():
        same = replicas.on_same_metacells(name)
        assert_allclose(same[replica.obs_names].X, replica.X, rtol=1e-3, atol=1e-7)
    assert_allclose(replicas.atlas.X, atlas[:, atlas.var["feature"]].X)


def test_single_embryo_group_resamples_its_cells(study):
    atlas = et.refit(study[1], group_borders=[1, 6])
    with pytest.raises(InputError, match=r"groups \[0\] have no cell"):
        robustness.replica(atlas, atlas.uns["embryos"].index[0])
    with pytest.warns(EmbtimeWarning, match=r"\[0\] have one embryo"):
        replicas = robustness.leave_one_out(atlas, per_group=3, n_jobs=1)
    assert list(replicas.design["resampled"]) == ["cells"] * 3 + ["embryos"] * 6
    assert set(robustness.intervals(replicas)["resampled"]) == {"embryos and cells"}


def test_each_cell_is_omitted_once_without_embryos(study):
    cells = study[0].copy()
    atlas = et.fit(cells, time_key="true_group", cell_type_key="cell_type", condition_key="half")
    replicas = robustness.leave_one_out(atlas, cells=cells, per_group=2, n_jobs=1)
    totals = atlas.uns["census"].groupby("metacell", observed=False)["n_cells"].sum()
    omitted = sum(
        totals
        - replicas.on_same_metacells(name)
        .uns["census"]
        .groupby("metacell", observed=False)["n_cells"]
        .sum()
        for name in replicas
    )
    assert omitted.equals(totals)
    assert set(robustness.intervals(replicas)["resampled"]) == {"cells"}
    assert_same_flows(*(et.flow.of_condition(a, "1") for a in (atlas, robustness.replica(atlas))))
    with pytest.raises(MissingKeyError, match="not an embryo"):
        robustness.replica(atlas, "E1")


def test_infeasible_replicas_are_reported_and_excluded(study):
    atlas, calls = study[1], iter(range(100))

    def fail_once(problem):
        if next(calls) == 0:
            raise InfeasibleError("The arcs do not connect the groups.")
        return et.flow.ortools(problem)

    with pytest.warns(EmbtimeWarning, match="No flow exists without"):
        replicas = robustness.leave_one_out(atlas, solver=fail_once, n_jobs=1)
    assert set(robustness.intervals(replicas, "flows")["n_replicas"]) == {11}


def test_replica_model_excludes_the_genes(atlas):
    assert (
        len(pickle.dumps(ReplicaModel.from_anndata(atlas, None, with_conditions=True)))
        < len(pickle.dumps(atlas)) / 2
    )


def test_threads_match_the_serial_result(study):
    serial, threaded = (robustness.leave_one_out(study[1], per_group=2, n_jobs=n) for n in (1, 2))
    assert robustness.intervals(serial, "flows").equals(robustness.intervals(threaded, "flows"))


def test_processes_and_a_cluster_match_the_serial_result(study):
    distributed = pytest.importorskip("distributed")
    cells, atlas = study

    def compute_intervals(**options):
        replicas = robustness.leave_one_out(atlas, cells=cells, per_group=2, **options)
        return robustness.intervals(replicas, "flows")

    serial = compute_intervals(n_jobs=1)
    assert serial.equals(compute_intervals(n_jobs=2))
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert serial.equals(compute_intervals(client=client))
