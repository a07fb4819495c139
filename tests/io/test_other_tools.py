import sys

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import embtime as et
from embtime._data.files import write_h5ad_atomically
from embtime.errors import EmbtimeWarning, InputError, MissingExtraError

INDEX = "Amp.Batch.ID\tSeq.Batch.ID\tBatch.Set.ID\tEmpty.Wells\n01\t007\ta\tB1\n02\t8\ta\t\n"
PLATE = "W1\tW2\nSept2\t1e+05\t2\nNA\t0\t0\nERCC-00002\t5\t6\nHmmr;IHABP\t0\t3\n"


def test_read_mars_seq_joins_tables_by_name(write_text, tmp_path):
    write_text(PLATE, "01.txt")
    write_text('gene\t"W3"\r\nHmmr;IHABP\t4\r\n"NA"\t7\r\nSept2\t0\r\nERCC-00002\t1\r\n', "02.txt")
    wells = write_text("Well_ID,well_coordinates,Embryo\nW3,B1,1.1\nW9,A1,x\nW2,B01,\nW1,A1,1.10\n")
    cells = et.io.read_mars_seq(tmp_path, write_text(INDEX, "index.tsv"), wells=wells)
    assert list(cells.obs_names) == ["W1", "W2", "W3"]
    counts = cells[:, ["Sept2", "NA", "Hmmr;IHABP"]].X.toarray()
    np.testing.assert_array_equal(counts, [[100_000, 0, 0], [2, 0, 3], [0, 7, 4]])
    assert cells.n_vars == 3
    assert list(cells.obs["spike_count"]) == [5, 6, 1]
    assert list(cells.obs["seq_batch_id"]) == ["007", "007", "8"]
    assert list(cells.obs["embryo"].dropna()) == ["1.10", "1.1"]
    assert list(cells.obs["empty"]) == [False, True, False]
    write_h5ad_atomically(cells, tmp_path / "cells.h5ad")


def test_read_mars_seq_matches_genes_by_name(write_text, tmp_path):
    write_text("W1\tW2\nA\t1\t2\nB\t3\t0\n", "P1.txt")
    write_text("W3\tW4\nC\t5\t0\nB\t6\t7\nA\t0\t8\n", "P2.txt")
    index = write_text("Amp.Batch.ID,Seq.Batch.ID,Batch.Set.ID\nP1,s,b\nP2,s,b\n", "index.csv")
    with pytest.warns(et.errors.EmbtimeWarning, match="differ in 1 genes"):
        cells = et.io.read_mars_seq(tmp_path, index)
    assert list(cells.var_names) == ["A", "B", "C"]
    assert cells.X.toarray().tolist() == [[1, 3, 0], [2, 0, 0], [0, 6, 5], [8, 7, 0]]
    assert cells.X.has_sorted_indices


def test_read_mars_seq_qualifies_repeated_well_names(write_text, tmp_path):
    write_text(PLATE, "01.txt")
    write_text(PLATE.replace("NA", "T"), "02.txt")
    wells = write_text("well,Amp.Batch.ID,embryo\nW1,02,c\nW1,01,a\nW2,01,b\n")
    with pytest.warns(EmbtimeWarning) as caught:
        cells = et.io.read_mars_seq(tmp_path, write_text(INDEX, "index.tsv"), wells=wells)
    assert "differ in 2 genes" in str(caught[0].message)
    assert "lacks 1 wells" in str(caught[1].message)
    assert cells.obs["embryo"].dropna().to_dict() == {"01.W1": "a", "01.W2": "b", "02.W1": "c"}


@pytest.mark.parametrize(
    ("plate", "cause"),
    [
        (None, r"lacks '02\.txt'"),
        (PLATE[:-3], "one value for each column"),
        (PLATE.replace("\t3", "\t0.5"), "'Hmmr;IHABP' has '0.5'"),
        (PLATE.replace("\t3", "\t#N/A"), "'Hmmr;IHABP' has '#N/A'"),
        (PLATE.replace("NA", "Sept2"), "more than once"),
        (PLATE + "Total\t1\t1\n", "totals"),
        (PLATE.replace("W1\t", ""), "name as many"),
        ("", "no rows"),
    ],
)
def test_read_mars_seq_raises_on_invalid_plate(write_text, tmp_path, plate, cause):
    write_text(PLATE, "01.txt")
    if plate is not None:
        write_text(plate, "02.txt")
    with pytest.raises(InputError, match=cause):
        et.io.read_mars_seq(tmp_path, write_text(INDEX, "index.tsv"))


def test_read_mars_seq_reads_real_index(reference_data, write_text, tmp_path):
    index = reference_data / "mars_plate_index_sample.tsv"
    expected = pd.read_csv(index, sep="\t", dtype=str)
    for plate in expected["Amp.Batch.ID"]:
        write_text(PLATE, f"{plate}.txt")
    obs = et.io.read_mars_seq(tmp_path, index).obs.iloc[::2]
    assert list(obs["seq_batch_id"]) == list(expected["Seq.Batch.ID"])
    assert list(obs["Sort.Date"]) == list(expected["Sort.Date"])


@pytest.fixture
def metacell2_path(tmp_path):
    obs = pd.DataFrame({"metacell": np.int32([10, 0, -1, 2, -2, 0])}, list("abcdef"))
    var = pd.DataFrame({"excluded_gene": [False, True, False]}, list("xyz"))
    write_h5ad_atomically(anndata.AnnData(np.ones((6, 3)), obs, var), tmp_path / "cells.h5ad")
    groups = {"grouped": [1, 2, 1], "type": ["Gut", "Node/Notochord", "Gut"]}
    groups = anndata.AnnData(np.ones((3, 2)), pd.DataFrame(groups, ["M2.07", "M0.51", "M10.33"]))
    write_h5ad_atomically(groups, tmp_path / "metacells.h5ad")
    groups.obs["grouped"] = 5
    write_h5ad_atomically(groups, tmp_path / "other.h5ad")
    return tmp_path / "cells.h5ad"


def test_read_metacell2_keeps_names_outliers_and_exclusions(metacell2_path):
    cells = et.io.read_metacell2(
        metacell2_path, metacells=metacell2_path.with_name("metacells.h5ad")
    )
    assert (list(cells.obs_names), list(cells.var_names)) == (list("abcdf"), ["x", "z"])
    names = cells.obs["mc2_metacell"].dropna().to_dict()
    assert names == {"a": "M10.33", "b": "M0.51", "d": "M2.07", "f": "M0.51"}
    assert list(cells.obs["cell_type"].dropna()) == ["Gut", "Node/Notochord"] * 2
    assert list(cells.obs["mc2_number"]) == [10, 0, -1, 2, 0]
    with pytest.raises(InputError, match="one run"):
        et.io.read_metacell2(metacell2_path, metacells=metacell2_path.with_name("other.h5ad"))


def test_read_metacell2_reads_mcview_types(metacell2_path, write_text):
    types = write_text("metacell,cell_type,color\n10,Gut,gray50\n0,Node,gold3\n2,Gut,gray50\n")
    cells = et.io.read_metacell2(metacell2_path, types=types)
    assert list(cells.obs["cell_type"].dropna()) == ["Gut", "Node"] * 2
    assert list(cells.uns["cell_type_colors"]) == ["#7f7f7f", "#cdad00"]
    types = write_text("metacell,cell_type\n10.0,(Missing)\n0.0,null\n2.0,Gut\n")
    labels = et.io.read_metacell2(metacell2_path, types=types).obs["cell_type"]
    assert labels.dropna().to_dict() == {"b": "null", "d": "Gut", "f": "null"}
    with pytest.raises(InputError, match="counts from 0"):
        et.io.read_metacell2(
            metacell2_path, types=write_text("metacell,cell_type\n11,a\n1,b\n3,c\n")
        )


def test_write_mcview_writes_fields_of_import_dataset(atlas, tmp_path):
    et.io.write_mcview(atlas, tmp_path / "metacells.h5ad")
    written = anndata.read_h5ad(tmp_path / "metacells.h5ad")
    obs = written.obs
    assert written.uns["mcview_format"] == "1.0"
    assert written.uns["metacells_algorithm"].startswith("embtime")
    assert written.uns["outliers"] == atlas.uns["embtime"]["n_outliers"]
    umis = written.X * obs[["total_umis"]].to_numpy()
    np.testing.assert_allclose(umis, atlas.layers["counts"], rtol=1e-6)
    assert list(obs["grouped"]) == list(atlas.obs["n_cells"])
    assert list(obs["type"]) == list(atlas.obs["cell_type"])
    assert (written.var[["lateral_gene", "marker_gene", "noisy_gene"]].dtypes == "bool").all()
    edges, points = written.obsp["obs_outgoing_weights"].tocoo(), obs[["x", "y"]].to_numpy()
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    assert distances[edges.row, edges.col].mean() < 0.6 * distances.mean()


@pytest.fixture(scope="module", params=["as fitted", "with dead ends"])
def flow_atlas(atlas, request):
    if request.param == "as fitted":
        return atlas
    lossy_atlas = atlas.copy()  # a third of the metacells lose all their mass in the second step
    survives = sparse.diags_array(1.0 * (np.arange(atlas.n_obs) % 3 > 0))
    lossy_atlas.obsp["flow_1"] = sparse.csr_matrix(survives @ atlas.obsp["flow_1"])
    return lossy_atlas


def check_fates(atlas, nodes, fates):
    for group, group_obs in nodes.obs.groupby("time_group", observed=True):
        expected = et.propagation.fates(atlas, start=group).dropna()
        assert list(expected.index) == list(group_obs["metacell"])
        np.testing.assert_allclose(fates.loc[group_obs.index], expected[fates.columns], atol=1e-6)


def test_couplings_reproduce_fates(flow_atlas):
    nodes, couplings = et.io.couplings(flow_atlas)
    fates = pd.get_dummies(nodes.obs["terminal_state"].dropna(), dtype=float)
    path = [fates.to_numpy()]
    for coupling in reversed(couplings.values()):
        coupling = sparse.csr_array(coupling)
        path.insert(0, coupling @ path[0] / coupling.sum(axis=1)[:, None])
    check_fates(flow_atlas, nodes, pd.DataFrame(np.vstack(path), nodes.obs_names, list(fates)))


def test_to_cellrank_reproduces_fates(flow_atlas):
    cellrank = pytest.importorskip("cellrank")
    kernel = et.io.to_cellrank(flow_atlas)
    estimator = cellrank.estimators.GPCCA(kernel)
    estimator.set_terminal_states(kernel.adata.obs["terminal_state"])
    estimator.compute_fate_probabilities(solver="direct", use_petsc=False)
    actual = estimator.fate_probabilities
    check_fates(
        flow_atlas, kernel.adata, pd.DataFrame(actual.X, kernel.adata.obs_names, actual.names)
    )


def test_read_metacell2_output_is_valid_partition(cells, tmp_path):
    numbers = pd.DataFrame({"metacell": cells.obs["metacell"].cat.codes})
    write_h5ad_atomically(anndata.AnnData(cells.X, numbers), tmp_path / "cells.h5ad")
    loaded = et.io.read_metacell2(tmp_path / "cells.h5ad")
    built = et.metacells.build(loaded, metacell_key="mc2_metacell")
    assert list(built.obs["n_cells"]) == list(cells.obs["metacell"].value_counts(sort=False))


def test_to_cellrank_names_missing_extra(atlas, monkeypatch):
    monkeypatch.setitem(sys.modules, "cellrank", None)
    with pytest.raises(MissingExtraError, match=r"\[cellrank\]"):
        et.io.to_cellrank(atlas)
