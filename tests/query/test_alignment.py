from itertools import combinations_with_replacement

import numpy as np
import pandas as pd
import pytest
from query.count_courses import simulate_pair

import embtime as et
from embtime.errors import InputError, InputTypeError, MissingKeyError, NoTimeSignalError
from embtime.query._warp import LocalModel
from embtime.query._warp_path import find_monotone_path

FAST = {"n_bootstraps": 30}


@pytest.fixture(scope="module")
def simulation():
    return simulate_pair(200, feature_count=40, embryo_count=100)


@pytest.fixture(scope="module")
def alignment(simulation):
    return et.query.align_times(**simulation[0], **FAST)


@pytest.fixture(scope="module")
def lags():
    arguments, _, organism = simulate_pair(200, feature_count=40, embryo_count=100, lag=0.1)
    return et.query.find_heterochrony(**arguments, lineages=organism.lineages, **FAST)


@pytest.mark.parametrize("seed", range(5))
def test_path_has_the_least_cost_of_all_monotone_paths(seed):
    costs = np.random.default_rng(seed).random((5, 4))
    padded = np.pad(costs, ((0, 0), (1, 1)), constant_values=0.4)
    paths = combinations_with_replacement(range(6), 5)
    expected = min(padded[np.arange(5), list(path)].sum() for path in paths)
    path, is_matched = find_monotone_path(costs, 0.4)
    assert np.where(is_matched, costs[np.arange(5), path], 0.4).sum() == pytest.approx(expected)


def test_planted_warp_and_tempo_are_recovered(simulation, alignment):
    compute_truth, hours = simulation[1], alignment["query_time"]
    truth = compute_truth(hours)
    inside, expected = alignment[truth < 7.9], truth[truth < 7.9]
    assert np.abs(inside["reference_time"] - expected).mean() < 0.04
    # Errors along one warp are correlated, so coverage is measured over draws, in the benchmark.
    assert (np.abs(inside["reference_time"] - expected) < inside["high"] - inside["low"]).all()
    assert (np.diff(inside["reference_time"]) >= 0).all()
    tempo = (compute_truth(hours + 0.01) - truth)[truth < 7.9] / 0.01
    assert np.median(np.abs(inside["tempo"] / tempo - 1)) < 0.2
    assert (alignment["flag"][truth > 8.25] == "outside reference").all()
    assert len(alignment.attrs["features"]) == 32


def test_result_does_not_depend_on_order_names_or_units(simulation, alignment):
    arguments = simulation[0]
    table = et.query.align_times(
        arguments["query"].add_prefix("old ").iloc[::-1, ::-1],
        arguments["reference"],
        query_time=60 * arguments["query_time"],
        reference_time=arguments["reference_time"][::-1],
        type_map={f"old {name}": name for name in arguments["query"]},
        **FAST,
    )
    np.testing.assert_allclose(table["reference_time"], alignment["reference_time"], atol=1e-6)
    np.testing.assert_allclose(60 * table["tempo"], alignment["tempo"], atol=1e-6)


def test_equal_seeds_give_equal_bands(simulation, alignment):
    pd.testing.assert_frame_equal(et.query.align_times(**simulation[0], **FAST), alignment)


def test_stages_without_replicates_get_a_band():
    arguments, compute_truth, _ = simulate_pair(
        201, embryo_count=7, stage_count=7, depth=3000, noise=0.1, overlap=(0.1, 0.9)
    )
    table = et.query.align_times(**arguments, **FAST)
    errors = np.abs(table["reference_time"] - compute_truth(table["query_time"]))
    assert errors.mean() < 0.1
    assert (errors < (table["high"] - table["low"]) / 2).mean() > 0.7


@pytest.mark.parametrize("kind", ["other organism", "shuffled", "reversed"])
def test_unrelated_courses_raise(simulation, kind):
    arguments, other = simulation[0], simulate_pair(202, feature_count=40)[0]
    times = arguments["query_time"]
    changes = {
        "other organism": {"query": other["query"], "query_time": other["query_time"]},
        "shuffled": {"query_time": times.sample(frac=1, random_state=0).set_axis(times.index)},
        "reversed": {"query_time": -times},
    }
    with pytest.raises(NoTimeSignalError):
        et.query.align_times(**arguments | changes[kind])


def test_only_the_shifted_lineage_lags(lags):
    found = lags[lags["qvalue"] < 0.05]
    assert list(found["name"]) == ["L0"]
    assert found["lag"].item() == pytest.approx(0.2, abs=0.06)


def test_a_larger_lineage_is_not_a_lag(simulation):
    arguments, _, organism = simulation
    query = arguments["query"].copy()
    query[query.columns.intersection(organism.lineages["L1"])] *= 3
    table = et.query.find_heterochrony(
        **arguments | {"query": query}, lineages=organism.lineages, **FAST
    )
    assert not (table["qvalue"] < 0.05).any()


def test_lagging_genes_of_bulk_courses_are_found():
    arguments, _, organism = simulate_pair(
        203, feature_count=150, embryo_count=40, depth=1e5, lag=-0.15, unshared_fraction=0
    )
    table = et.query.find_heterochrony(**arguments, features="genes", **FAST)
    found = table[table["qvalue"] < 0.05]
    is_shifted = found["name"].isin(organism.lineages["L0"])
    assert is_shifted.sum() >= 10
    assert is_shifted.mean() > 0.85
    assert (found["lag"][is_shifted] < 0).all()


@pytest.mark.parametrize("features", ["types", "genes"])
def test_atlases_of_one_organism_align_to_the_identity(timed_atlas, cells, features):
    new = et.datasets.mutants(
        cells, n_mutants=0, n_controls=24, cells_per_control=80, times=(6.7, 8)
    )
    truth = new.uns["truth"]["embryos"]["true_time"].rename("time").to_frame()
    query = et.fit(new, embryo_key="embryo", cell_type_key="cell_type", embryos=truth)
    table = et.query.align_times(query, timed_atlas, features=features, **FAST)
    assert (table["reference_time"] - table["query_time"]).abs().mean() < 0.1
    if features == "types":
        lags = et.query.find_heterochrony(query, timed_atlas, genes=True, **FAST)
        assert set(lags["kind"]) == {"lineage", "gene"}
        assert (lags["qvalue"] < 0.05).mean() < 0.01


def test_zscape_experiments_agree_within_hours(reference_data):
    table = pd.read_csv(reference_data / "zebrafish_zscape_reference.csv.gz", index_col="embryo")
    query, reference = (
        table[table["experiment"] == name].iloc[:, 3:] for name in ("GAP14", "GAP16")
    )
    hours = table["timepoint"]
    aligned = et.query.align_times(query, reference, query_time=hours, reference_time=hours, **FAST)
    assert (aligned["reference_time"] - aligned["query_time"]).abs().median() < 1.5


def test_band_of_three_zscape_stages_allows_for_their_collections(reference_data):
    table = pd.read_csv(reference_data / "zebrafish_zscape_reference.csv.gz", index_col="embryo")
    query, reference = (table[table["experiment"] == name].iloc[:, 3:] for name in ("HF4", "GAP14"))
    hours = table["timepoint"]
    aligned = et.query.align_times(query, reference, query_time=hours, reference_time=hours)
    assert aligned["query_time"].between(aligned["low"], aligned["high"]).sum() >= 2
    assert (aligned["high"] - aligned["low"]).max() < 6


def test_elimination_of_local_coefficients_equals_dense_algebra():
    rng = np.random.default_rng(0)
    design, (weights, slopes) = rng.normal(size=(3, 6, 4)), rng.uniform(0.5, 2, (2, 3, 6))
    variances = rng.uniform(0.5, 2, (3, 4))
    model = LocalModel(design, weights, variances, slopes, slopes, design)
    expected = 0
    for terms, weight, variance, slope in zip(design, weights, variances, slopes, strict=True):
        covariance = np.diag(1 / weight) + terms * variance @ terms.T
        jacobian = np.hstack([np.diag(slope), np.eye(6)])
        expected += jacobian.T @ np.linalg.solve(covariance, jacobian)
    np.testing.assert_allclose(model.information, expected, atol=1e-10)


def test_invalid_inputs_raise(simulation):
    arguments = simulation[0]
    for changes, error, message in [
        ({"query_time": None}, InputTypeError, "query_time"),
        ({"query_time": arguments["query_time"][1:]}, MissingKeyError, "'S0'"),
        ({"reference_time": 0 * arguments["reference_time"]}, InputError, "distinct times"),
        ({"query": arguments["query"].add_prefix("x")}, InputError, "type_map"),
        ({"type_map": {"typo": "F1"}}, MissingKeyError, "'typo'"),
        ({"exclude_types": "typo"}, MissingKeyError, "'typo'"),
        ({"n_bootstraps": 1}, InputError, "n_bootstraps"),
    ]:
        with pytest.raises(error, match=message):
            et.query.align_times(**arguments | changes)


def test_figures_show_the_tables(alignment, lags):
    line = et.pl.query.warp(alignment).lines[0]
    np.testing.assert_allclose(line.get_ydata(), alignment["reference_time"].dropna())
    assert et.pl.query.heterochrony(lags).get_yticklabels()[-1].get_text() == "L0"
    with pytest.raises(InputTypeError, match="align_times"):
        et.pl.query.warp(lags)
