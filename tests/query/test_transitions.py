from dataclasses import replace

import anndata
import numpy as np
import pytest

import embtime as et
from embtime.errors import InputError
from embtime.query import compare_transitions
from embtime.query._maturity import _RESIDENCE_CORRELATION, predict_maturity_shift
from embtime.query._transition_model import (
    ALL_SIBLINGS,
    DEATH,
    RENORMALIZED,
    Perturbation,
    TransitionModel,
    TypeChain,
)

BRANCH_DESIGN = {"embryo_key": "embryo", "condition_key": "genotype", "control": "control"}


def simulate_branches(times, cell_count, genotype, onset=np.inf):
    """S becomes A or B, and A later becomes C. From `onset` on, cells bound for A become B."""
    rng = np.random.default_rng([cell_count, int(genotype == "control")])
    time = np.repeat(times, cell_count)
    exit_time, is_a = rng.uniform(0, 1.1, len(time)), rng.random(len(time)) < 0.5
    is_a &= exit_time < onset
    codes = np.where(exit_time > time, 0, np.where(is_a, 1 + 2 * (time > exit_time + 0.4), 2))
    genes, progress = np.arange(300), ((time - exit_time) / 0.15 + 0.3).clip(0, 1)
    late_progress = ((time - exit_time - 0.4) / 0.15 + 0.3).clip(0, 1) * is_a
    markers = [1 - progress, progress * is_a - late_progress, progress * ~is_a, late_progress]
    mean = 6 ** np.column_stack([*markers, *np.zeros((6, len(time)))]).repeat(30, axis=1)
    mean *= np.where((genes >= 200) & (genes < 270), 1 + 2 * time[:, None], 1)
    cells = anndata.AnnData(rng.poisson(2000 * mean / mean.sum(axis=1, keepdims=True)))
    cells.obs_names = genotype + cells.obs_names
    cells.obs["embryo"] = np.repeat([f"{genotype}{i}" for i in range(len(times))], cell_count)
    cells.obs["cell_type"], cells.obs["genotype"] = np.array(list("SABC"))[codes], genotype
    cells.obs["time"] = time
    return cells


def fit_branches(cells, **options):
    times = cells.obs.groupby("embryo")[["time"]].first()
    keys = {"embryo_key": "embryo", "cell_type_key": "cell_type"}
    return et.fit(cells, **keys, embryos=times, n_groups=6, **options)


@pytest.fixture(scope="module")
def branch_atlas():
    return fit_branches(simulate_branches(np.linspace(0, 1, 24), 100, "control"))


def simulate_query(times, onset):
    parts = [simulate_branches(times, 400, "control"), simulate_branches(times, 400, "ko", onset)]
    return anndata.concat(parts)


def test_fate_switch_is_no_delay_and_has_a_loss_and_a_gain(branch_atlas):
    query = simulate_query(np.linspace(0.5, 0.56, 6), 0)
    delay = et.query.compare_time(query, branch_atlas, **BRANCH_DESIGN).iloc[0]
    assert abs(delay["delay"]) < 0.04
    assert delay["pvalue"] > 0.05
    table = et.query.compare_composition(query, branch_atlas, **BRANCH_DESIGN).set_index(
        "cell_type"
    )
    np.testing.assert_allclose(table.loc[["S", "B"], "log2_fold"], [0, 1], atol=0.25)
    assert list(table["qvalue"][["S", "A", "B"]] < 0.05) == [False, True, True]
    assert table.loc["A", "high"] < -3


def test_compare_transitions_finds_the_diversion_and_flags_the_inherited_loss(branch_atlas):
    query = simulate_query(np.linspace(0.6, 0.9, 6), 0)
    table = compare_transitions(query, branch_atlas, **BRANCH_DESIGN)
    first = table.iloc[0]
    assert (first["source"], first["target"], first["low"]) == ("S", "A", -np.inf)
    assert first["onset_group"] == 0
    assert first["mechanism"].startswith("diverted to B")
    assert (table["qvalue"] < 0.05).sum() == 1
    assert list(table["target"][table["flag"].str.contains("inherited loss")]) == ["C"]
    ax = et.pl.query.transitions(table, branch_atlas)
    assert "C (inherited loss)" in [label.get_text() for label in ax.get_yticklabels()]
    assert any(text.get_text().startswith("diverted to B") for text in ax.texts)


def test_compare_transitions_estimates_a_late_onset(branch_atlas):
    query = simulate_query(np.linspace(0.3, 0.95, 8), 0.45)
    first = compare_transitions(query, branch_atlas, **BRANCH_DESIGN).iloc[0]
    assert (first["source"], first["target"]) == ("S", "A")
    assert first["onset"] == pytest.approx(0.45, abs=0.2)


def test_predict_maturity_shift_matches_a_truncated_normal_sample():
    maturity = np.sort(np.random.default_rng(0).standard_normal(200_000))
    weights = np.where(np.arange(len(maturity)) < 0.3 * len(maturity), [[0], [0.5], [1]], 1)
    shifts = predict_maturity_shift(np.ones((1, 1)), weights.mean(axis=1)[:, None, None])
    expected = _RESIDENCE_CORRELATION * (weights @ maturity) / weights.sum(axis=1)
    np.testing.assert_allclose(shifts[:, 0], expected, atol=0.01)


def test_compare_transitions_tests_the_conditions_of_an_atlas(branch_atlas):
    times = np.linspace(0, 1, 12)
    parts = [simulate_branches(times, 120, "control"), simulate_branches(times, 120, "ko", 0)]
    atlas = fit_branches(anndata.concat(parts), condition_key="genotype")
    first = compare_transitions(None, atlas, **BRANCH_DESIGN).iloc[0]
    assert (first["condition"], first["source"], first["target"]) == ("ko", "S", "A")
    assert first["qvalue"] < 1e-3
    with pytest.raises(InputError, match="condition_key"):
        compare_transitions(None, branch_atlas, **BRANCH_DESIGN)


def test_compare_transitions_finds_nothing_in_a_pure_delay(delayed, timed_atlas, design):
    assert (compare_transitions(delayed, timed_atlas, **design)["qvalue"] > 0.05).all()


@pytest.mark.parametrize(
    ("destination", "expected"),
    [
        (DEATH, [0.4, 0.1, 0.3, 0.1]),
        (RENORMALIZED, [0.45, 0.1, 0.3375, 0.1125]),
        (2, [0.4, 0.1, 0.4, 0.1]),
        (ALL_SIBLINGS, [0.4, 0.1, 0.375, 0.125]),
    ],
)
def test_apply_moves_the_freed_mass_to_its_destination(destination, expected):
    probabilities = np.eye(4)
    probabilities[0] = [0.4, 0.2, 0.3, 0.1]
    chain = TypeChain(probabilities[None, None], np.eye(4)[:1], np.ones((1, 4)))
    model = TransitionModel(np.arange(2), (probabilities * (1 - np.eye(4)))[None], chain)
    change = Perturbation(0, destination, 0, np.log([0.5, 1]))
    mass = model.apply(chain, change).compute_mass()[:, 1]
    np.testing.assert_allclose(mass, [expected, probabilities[0]], atol=1e-6)
    late = model.apply(chain, replace(change, onset=0.5, log_folds=np.array([-np.inf])))
    np.testing.assert_allclose(late.compute_mass()[0, 1], expected, atol=1e-6)
    increased = model.apply(chain, replace(change, destination=RENORMALIZED, log_folds=np.log([4])))
    np.testing.assert_allclose(increased.compute_mass()[0, 1], [0.25, 0.5, 0.1875, 0.0625])
