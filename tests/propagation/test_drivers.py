import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import embtime as et
from embtime import propagation
from embtime.errors import EmbtimeWarning, InputError
from embtime.propagation._drivers import _find_progenitors


@pytest.fixture(scope="module")
def primed():
    cells = et.datasets.simulate_priming(n_cells=4000, n_genes=500, priming=1.3)
    return cells, et.fit(cells, time_key="time", cell_type_key="cell_type")


def test_simulate_priming_separates_gene_roles(primed):
    cells = primed[0]
    progenitors = cells[(cells.obs["cell_type"] == "Progenitor") & (cells.obs["time"] > 1)]
    means = progenitors.to_df().groupby(progenitors.obs["true_fate"], observed=True).mean()
    folds = np.log2(means.loc["Fate A"] / means.loc["Fate B"]) * cells.var["true_sign"]
    folds = folds.groupby(cells.var["true_role"], observed=True).mean()
    assert folds["primed"] > 1
    assert abs(folds["marker"]) < 0.1


@pytest.mark.parametrize("against", ["Fate B", None])
def test_find_drivers_recovers_primed_genes(primed, against):
    cells, atlas = primed
    table = propagation.find_drivers(atlas, "Fate A", against=against).join(cells.var)
    assert table["pvalue"].is_monotonic_increasing
    assert (table["compared"] == "progenitors").all()
    is_primed, is_significant = table["true_role"] == "primed", table["qvalue"] < 0.05
    assert is_significant[is_primed].mean() > 0.8
    assert is_primed[is_significant].mean() > 0.8
    assert (np.sign(table["effect"]) == table["true_sign"])[is_primed].all()
    onsets = table.groupby("true_role", observed=True)["onset"].median()
    assert 0.5 < onsets["primed"] < 1.75 < onsets["marker"] < 3.5
    assert table["onset"][table["true_role"] == "constant"].isna().mean() > 0.7


def test_find_drivers_is_antisymmetric_and_accepts_times(primed):
    atlas = primed[1]
    table = propagation.find_drivers(atlas, "Fate A", against="Fate B", start=1, stop=4)
    swapped = propagation.find_drivers(
        atlas, "Fate B", against="Fate A", start_time=0.8, stop_time=3.2
    )
    assert_allclose(swapped["effect"][table.index], -table["effect"], atol=1e-6)
    assert_allclose(swapped["qvalue"][table.index], table["qvalue"], atol=1e-6)


def test_find_drivers_within_the_outcomes_includes_markers(primed):
    cells, atlas = primed
    table = propagation.find_drivers(atlas, "Fate A", against="Fate B", within=["Fate A", "Fate B"])
    assert (table["qvalue"] < 0.1)[cells.var["true_role"] == "marker"].mean() > 0.5


def test_find_drivers_compares_outcomes_if_the_decision_is_not_sampled(primed):
    cells = primed[0]
    cells = cells[(cells.obs["time"] == 0) | (cells.obs["cell_type"] != "Progenitor")].copy()
    atlas = et.fit(cells, time_key="time", cell_type_key="cell_type")
    table = propagation.find_drivers(atlas, "Fate A", against="Fate B").join(cells.var)
    assert (table["compared"] == "outcomes").all()
    is_significant, is_different = table["qvalue"] < 0.05, table["true_sign"] != 0
    assert is_significant[table["true_role"] == "primed"].mean() > 0.8
    assert is_different[is_significant].mean() > 0.9
    assert (np.sign(table["effect"]) == table["true_sign"])[is_significant & is_different].all()
    explicit = propagation.find_drivers(atlas, "Fate A", against="Fate B", within="Progenitor")
    assert (explicit["compared"] == "progenitors").all()


def test_find_drivers_returns_effects_without_pvalues_for_few_metacells(primed):
    cells = primed[0].copy()
    atlas = et.fit(cells, time_key="time", cell_type_key="cell_type", metacell_key="cell_type")
    with pytest.warns(EmbtimeWarning, match="too few for a test"):
        table = propagation.find_drivers(atlas, "Fate A", against="Fate B").join(cells.var)
    assert table["pvalue"].isna().all()
    assert (np.sign(table["effect"]) == table["true_sign"]).head(50).all()


def test_find_drivers_tests_no_gene_for_a_root_without_alternative(primed):
    with pytest.warns(EmbtimeWarning, match="No gene is tested"):
        table = propagation.find_drivers(primed[1], "Progenitor", stop=1)
    assert table["qvalue"].isna().all()
    assert (table["effect"] == 0).all()


def test_find_progenitors_ignores_reciprocal_and_minor_flows():
    # The root feeds the fate through an intermediate; the last type exchanges mass with the fate.
    first_flow = sparse.coo_array(([8, 4], ([0, 3], [1, 3])), shape=(4, 4))
    second_flow = sparse.coo_array(([8, 3, 1], ([1, 3, 3], [2, 3, 2])), shape=(4, 4))
    third_flow = sparse.coo_array(([6, 3, 3], ([2, 2, 3], [2, 3, 2])), shape=(4, 4))
    is_fate = np.arange(4) == 2
    flows = [first_flow, second_flow, third_flow]
    is_progenitor = _find_progenitors(flows, np.arange(4), is_fate, is_fate)
    assert is_progenitor.tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"against": "Fate A"}, "disjoint"),
        ({"within": ["M1", "M2"]}, "too few"),
        ({"stop": 0}, "too few"),
    ],
)
def test_find_drivers_raises_on_invalid_selection(primed, options, message):
    with pytest.raises(InputError, match=message):
        propagation.find_drivers(primed[1], "Fate A", **options)


def test_compute_gene_trends_matches_kinetics_and_separates_lineages(primed):
    cells, atlas = primed
    genes = cells.var.query("true_role == 'primed' and true_sign == 1").index[:3]
    trends = propagation.compute_gene_trends(atlas, ["Fate A", "Fate B"], genes)
    trends = trends.set_index(["lineage", "time_group", "gene"]).sort_index()
    trace = propagation.trace(atlas, "Fate A", group=-1)
    expected = propagation.kinetics(atlas, trace, genes)
    assert_allclose(trends.loc["Fate A", "mean"].unstack(0).loc[genes], expected, rtol=1e-4)
    levels = atlas[:, genes[0]].X.ravel()
    variance = np.cov(levels, aweights=trace.mass[3], ddof=0)
    assert trends.loc[("Fate A", 3, genes[0]), "sd"] == pytest.approx(variance**0.5, rel=1e-4)
    assert trends.eval("low < mean < high").all()
    assert (trends.xs(("Fate A", 3))["low"] > trends.xs(("Fate B", 3))["high"]).all()
    assert (trends.xs(("Fate A", 0))["low"] < trends.xs(("Fate B", 0))["high"]).all()


def test_find_drivers_withholds_genes_that_are_equal_in_the_outcomes(primed):
    atlas = primed[1].copy()
    is_committed = (atlas.obs["cell_type"] != "Progenitor").to_numpy()
    atlas.X[is_committed] = atlas.X[is_committed].mean(axis=0)
    with pytest.warns(EmbtimeWarning, match="unrelated program"):
        table = propagation.find_drivers(atlas, "Fate A", against="Fate B")
    assert table["pvalue"].min() < 1e-6
    assert (table["qvalue"] == 1).all()
