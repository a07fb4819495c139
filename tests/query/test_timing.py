import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import embtime as et
from embtime.errors import EmbtimeWarning, FormatError, InputError, MissingKeyError
from embtime.query import annotate, outside_age, time_composition, time_embryos

MESODERM = ["Early nascent mesoderm", "Late nascent mesoderm", "Rostral mesoderm", "ExE mesoderm"]


def get_true_ages(query, by="embryo"):
    return query.obs.groupby(by, observed=True)["true_age"].mean().to_numpy()


def compute_error_hours(query, atlas, **options):
    timed = time_embryos(query, atlas, embryo_key="embryo", **options)
    return 24 * np.abs(timed["time"] - get_true_ages(query)).mean()


def tabulate_types(cells):
    return pd.crosstab(cells.obs["embryo"], cells.obs["cell_type"], dropna=False)


def test_held_out_embryos_are_timed_and_covered(wild_type, timed_atlas):
    timed = time_embryos(wild_type, timed_atlas, embryo_key="embryo")
    assert list(timed.columns[:5]) == ["time", "low", "high", "n_cells", "flag"]
    assert list(timed.index) == list(wild_type.obs["embryo"].cat.categories)
    assert 24 * np.abs(timed["time"] - get_true_ages(wild_type)).mean() < 1.2
    assert (
        (timed["low"] < get_true_ages(wild_type)) & (get_true_ages(wild_type) < timed["high"])
    ).mean() >= 0.75
    assert (timed["flag"] == "").all()


@pytest.mark.parametrize("technique", [{"depth": 600}, {"platform": 1}])
def test_time_embryos_is_robust_to_depth_and_platform(cells, timed_atlas, technique):
    query = et.datasets.mutants(cells, n_mutants=0, cells_per_control=150, **technique)
    assert compute_error_hours(query, timed_atlas) < 1.5


@pytest.mark.filterwarnings("ignore::embtime.errors.EmbtimeWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"time_key": "day", "cell_type_key": "cell_type"},
        {"time_key": "day", "embryo_key": "embryo", "metacell_key": "part"},
        {"time_key": "day", "use_rep": "X_own", "batch_key": "litter"},
        {"time_key": "day", "preset": "mittnenzweig2021", "cell_type_key": "cell_type"},
    ],
)
def test_queries_accept_every_kind_of_atlas(cells, atlas, wild_type, design, options):
    subset = anndata.AnnData(cells.X, cells.obs.iloc[:, :0].copy(), cells.var.iloc[:, :0].copy())[
        ::2
    ].copy()
    annotations = cells.obs.iloc[::2]
    subset.obs = annotations[["embryo", "litter", "cell_type"]].assign(
        day=(annotations["true_time"] * 4).round() / 4, part=annotations["metacell"]
    )
    subset.obsm["X_own"] = subset.X.log1p() @ atlas.varm["loadings"]
    other = et.fit(subset, **options)
    assert compute_error_hours(wild_type, other) < 2.5
    for control in "control", None:
        arguments = design | {"control": control}
        assert np.isfinite(
            et.query.compare_composition(wild_type, other, **arguments)["pvalue"]
        ).all()
    assert (
        et.query.compare_expression(wild_type, other, **design, lineages={})["qvalue"] > 0.01
    ).all()


def test_queries_modify_neither_saved_atlas_nor_cells(wild_type, atlas, tmp_path):
    atlas.copy().write_h5ad(tmp_path / "before.h5ad")
    saved, query = anndata.read_h5ad(tmp_path / "before.h5ad"), wild_type.copy()
    saved.write_h5ad(tmp_path / "before.h5ad")
    timed = time_embryos(query, saved, embryo_key="embryo")
    et.query.compare_expression(
        query, saved, embryo_key="embryo", condition_key="genotype", control=None
    )
    pd.testing.assert_frame_equal(
        timed, time_embryos(wild_type, atlas, embryo_key="embryo", n_jobs=2)
    )
    saved.write_h5ad(tmp_path / "after.h5ad")
    assert (tmp_path / "after.h5ad").read_bytes() == (tmp_path / "before.h5ad").read_bytes()
    pd.testing.assert_frame_equal(query.obs, wild_type.obs)
    assert (query.X != wild_type.X).nnz == 0


def test_genes_are_matched_by_name_or_map(wild_type, atlas):
    expected = time_embryos(wild_type, atlas, embryo_key="embryo")
    other = wild_type[:, ::-1].copy()
    other.layers["raw"], other.X = other.X.toarray().astype(np.float32), other.X * 0.5
    other.var["symbol"] = other.var_names
    other.var_names = [f"ENS{n}" for n in range(other.n_vars)]
    for options in {"gene_symbols": "symbol"}, {"gene_map": other.var["symbol"]}:
        timed = time_embryos(other, atlas, embryo_key="embryo", layer="raw", **options)
        pd.testing.assert_frame_equal(timed, expected)
    with pytest.raises(InputError, match="gene_map"):
        time_embryos(other, atlas, embryo_key="embryo", layer="raw")
    with pytest.raises(InputError, match="fractional"):
        time_embryos(other, atlas, embryo_key="embryo", gene_symbols="symbol")
    with pytest.warns(EmbtimeWarning, match="feature genes"):
        half = time_embryos(wild_type[:, ::2], atlas, embryo_key="embryo")
    assert 0.4 < half.attrs["gene_overlap"] < 0.6
    np.testing.assert_allclose(half["time"], expected["time"], atol=0.1)


def test_time_embryos_ignores_excluded_genes(wild_type, atlas):
    genes = atlas.var_names[atlas.var["feature"]][:15]
    changed = wild_type.copy()
    changed.X = sparse.csr_matrix(
        changed.X.multiply(np.where(wild_type.var_names.isin(genes), 50, 1))
    )
    tables = [
        time_embryos(q, atlas, embryo_key="embryo", exclude_genes=genes)
        for q in (wild_type, changed)
    ]
    pd.testing.assert_frame_equal(*tables)


def test_time_embryos_excludes_a_lost_lineage(cells, timed_atlas):
    query = et.datasets.mutants(cells, n_controls=0, blocked="Definitive ectoderm")
    timed = time_embryos(query, timed_atlas, embryo_key="embryo")
    assert timed["types_left_out"].str.contains("Definitive ectoderm").all()
    assert abs(24 * (timed["time"] - get_true_ages(query)).mean()) < 1


def test_lineages_are_timed_separately(cells, timed_atlas, design):
    query = et.datasets.mutants(
        cells, chimeras=True, delay=0.3, delayed_lineage="Early nascent mesoderm"
    )
    types = timed_atlas.obs["cell_type"].cat.categories
    lineages = {"mesoderm": MESODERM, "ectoderm": types[types.str.contains("ectoderm|neural|Epi")]}
    timed = time_embryos(
        query, timed_atlas, embryo_key="embryo", groupby="genotype", lineages=lineages
    )
    assert timed.index.names == ["embryo", "genotype", "lineage"]
    delay = et.query.compare_time(query, timed_atlas, **design, lineages=lineages)
    delay = delay.set_index("cell_type")["delay"]
    assert delay["mesoderm"] == pytest.approx(0.3, abs=0.1)
    assert delay["ectoderm"] == pytest.approx(0, abs=0.06)


def test_time_embryos_flags_edge_and_small_samples(cells, wild_type, timed_atlas):
    old = et.datasets.mutants(cells, n_mutants=0, n_controls=2, times=(8.5, 8.6))
    assert time_embryos(old, timed_atlas, embryo_key="embryo")["flag"].str.contains("edge").all()
    few = time_embryos(wild_type[110:], timed_atlas, embryo_key="embryo").iloc[0]
    assert (few["flag"], few["n_cells"]) == ("few cells", 10)
    assert few[["time", "low", "high"]].isna().all()


def test_annotate_returns_calibrated_labels(wild_type, atlas):
    query = wild_type.copy()
    counts = query.X.toarray()
    counts[0] = 0
    counts[1:41, -30:] += 15  # a state that the atlas lacks
    query.X = counts
    labels = annotate(query, atlas)
    assert labels.iloc[0][["metacell", "cell_type"]].isna().all()
    assert labels["unmatched"][:41].all()
    assert labels["unmatched"][41:].mean() < 0.04
    is_correct = labels["cell_type"].astype(str) == query.obs["cell_type"].astype(str)
    assert is_correct.mean() > 0.8
    assert labels["confidence"].mean() == pytest.approx(is_correct.mean(), abs=0.06)
    assert labels["confidence"][is_correct].mean() > labels["confidence"][~is_correct].mean() + 0.1
    assert "unmatched" in time_embryos(query, atlas, embryo_key="embryo")["flag"].iloc[0]


def test_a_type_that_the_atlas_lacks_is_unmatched(cells, wild_type):
    lacking = cells[cells.obs["cell_type"] != "Rostral neural plate"]
    lacking = anndata.AnnData(
        lacking.X, lacking.obs[["cell_type", "harvest"]].copy(), cells.var[[]]
    )
    labels = annotate(wild_type, et.fit(lacking, time_key="harvest", cell_type_key="cell_type"))
    new = wild_type.obs["cell_type"] == "Rostral neural plate"
    assert labels["unmatched"][new].mean() > 0.5
    assert labels["unmatched"][~new].mean() < 0.03


@pytest.mark.parametrize("seed", range(5))
def test_time_embryos_warns_of_a_wrong_gene_map(wild_type, atlas, seed):
    wrong = pd.Series(
        np.random.default_rng(seed).permutation(wild_type.var_names), wild_type.var_names
    )
    with pytest.warns(EmbtimeWarning, match="resemble no state"):
        timed = time_embryos(wild_type, atlas, embryo_key="embryo", gene_map=wrong)
    assert timed["flag"].str.contains("unmatched").all()


def test_knn_method_transfers_types_and_times(wild_type, cells, atlas):
    query, options = wild_type[::2], {"method": "knn", "atlas_cells": cells}
    labels = annotate(query, atlas, **options)
    assert (labels["cell_type"].astype(str) == query.obs["cell_type"].astype(str)).mean() > 0.7
    timed = time_embryos(query, atlas, embryo_key="embryo", **options)
    assert timed["time"].isin(atlas.uns["embryos"]["time"]).all()
    assert np.corrcoef(timed["time"], get_true_ages(query))[0, 1] > 0.9
    assert timed["low"].isna().all()
    with pytest.raises(InputError, match="atlas_cells"):
        annotate(query, atlas, method="knn")
    with pytest.raises(FormatError, match="other cells"):
        annotate(query, atlas, method="knn", atlas_cells=wild_type)


def test_outside_age_correlates_with_true_age(wild_type, atlas):
    ages = outside_age(wild_type, atlas, embryo_key="embryo")
    assert np.corrcoef(ages["age"], get_true_ages(wild_type))[0, 1] > 0.95


def test_time_composition_accepts_counts_and_proportions(cells, wild_type):
    time, table = cells.uns["truth"]["embryos"]["true_time"], tabulate_types(wild_type)
    reference = tabulate_types(cells)
    table = table.reindex(columns=reference.columns, fill_value=0)
    timed = time_composition(table, reference, time)
    assert 24 * np.abs(timed["time"] - get_true_ages(wild_type)).mean() < 1.5
    for same in (
        time_composition(table.iloc[:, ::-1], reference, time[::-1]),
        time_composition(table, reference, time[reference.index].to_numpy()),
    ):
        pd.testing.assert_frame_equal(same, timed)
    by_share = time_composition(table.div(table.sum(axis=1), axis=0), reference, time)
    pd.testing.assert_frame_equal(by_share, timed)
    rounded = time_composition(table.div(table.sum(axis=1), axis=0).round(3), reference, time)
    assert 24 * np.abs(rounded["time"] - get_true_ages(wild_type)).mean() < 2
    with pytest.raises(InputError, match="two distinct times"):
        time_composition(table, reference, time * 0)
    with pytest.raises(InputError, match="names look"):
        time_composition(table.rename(columns=str.swapcase), reference, time)


@pytest.mark.filterwarnings("ignore::embtime.errors.EmbtimeWarning")
def test_deng_embryos_recover_their_times_when_types_are_stages(reference_data):
    cells = anndata.read_h5ad(reference_data / "mouse_deng2014.h5ad")
    atlas = et.fit(cells, embryo_key="embryo", stage_key="stage", cell_type_key="stage", n_groups=8)
    timed = time_embryos(cells, atlas, embryo_key="embryo", min_cells=1)
    assert (timed["time"] - atlas.uns["embryos"]["time"]).abs().mean() < 0.06
    assert (timed["high"] - timed["low"]).max() < 0.8


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"embryo_key": "animal"}, MissingKeyError, "embryo_key"),
        ({"groupby": "area"}, InputError, "no value"),
        ({"exclude_types": "Liver"}, MissingKeyError, "Liver"),
        ({"lineages": {"gut": []}}, InputError, "gut"),
        ({"lineages": ["Epiblast"]}, TypeError, "must map"),
        ({"exclude_genes": ["Nothing"]}, MissingKeyError, "exclude_genes"),
        ({"min_cells": 0}, InputError, "min_cells"),
    ],
)
def test_time_embryos_raises_on_invalid_options(wild_type, atlas, options, error, message):
    query = wild_type.copy()
    query.obs["area"] = np.nan
    with pytest.raises(error, match=message):
        time_embryos(query, atlas, **{"embryo_key": "embryo"} | options)
