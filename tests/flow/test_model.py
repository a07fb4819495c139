"""The default flow model on small courses with known transitions."""

from dataclasses import replace

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from benchmarks import measures, scenarios
from scipy import sparse

import embtime as et
from embtime._atlas.config import read_config
from embtime.errors import InputError, MissingKeyError

pytestmark = pytest.mark.filterwarnings("ignore::embtime.errors.EmbtimeWarning")

DIMENSION_COUNT = 12
CELLS_PER_GROUP = 400


def build_course(positions, types, seed=0):
    """Return cells scattered around `positions`, one array per group, as an embedding alone."""
    points = np.vstack(positions)
    points = points + np.random.default_rng(seed).normal(size=points.shape)
    times = np.repeat(np.arange(len(positions)), [len(group) for group in positions])
    obs = pd.DataFrame({"time": times, "cell_type": np.concatenate(types)})
    return AnnData(obs=obs.rename(index=str), obsm={"points": points})


def build_lineages(fractions, separation, shift=0.0, seed=0):
    """Return equidistant states P, A and B with these fractions, which all move by `shift`."""
    rng, axes = np.random.default_rng(seed), np.eye(DIMENSION_COUNT)
    codes = [rng.choice(3, CELLS_PER_GROUP, p=row / np.sum(row)) for row in fractions]
    positions = [separation * axes[c] + shift * axes[3 + t] for t, c in enumerate(codes)]
    return build_course(positions, [np.array(list("PAB"))[c] for c in codes], seed)


def build_branching(sample_progress, group_count=6):
    """Return P → A or B; `sample_progress` returns values from 0 to 2, with the fork at 1."""
    rng, axes, positions, types = np.random.default_rng(0), 12 * np.eye(DIMENSION_COUNT), [], []
    for time in np.linspace(0, 1, group_count):
        progress, branch = sample_progress(time, rng), rng.integers(2, size=CELLS_PER_GROUP)
        trunk, tip = np.minimum(progress, 1)[:, None], np.maximum(progress - 1, 0)[:, None]
        positions.append(trunk * axes[2] + tip * axes[branch])
        types.append(np.where(progress < 1, "P", np.array(["A", "B"])[branch]))
    return build_course(positions, types)


def fit_course(cells, **options):
    keys = {"time_key": "time", "cell_type_key": "cell_type", "use_rep": "points"}
    return et.fit(cells.copy(), **keys, **options, n_jobs=1)


def compute_forward(atlas, **options):
    return et.propagation.transitions(atlas, normalize="forward", **options)


def compute_true_retention(cells):
    fractions = (cells.obs["cell_type"] == "P").groupby(cells.obs["time"]).mean()
    return fractions.iloc[-1] / fractions.iloc[0]


@pytest.fixture(scope="module")
def discrete_cells():
    return build_lineages([[1 - x, x / 2, x / 2] for x in np.linspace(0.15, 0.9, 6)], 15)


@pytest.fixture(scope="module")
def discrete_atlas(discrete_cells):
    return fit_course(discrete_cells)


def test_steady_gain_of_discrete_states_is_differentiation(discrete_cells, discrete_atlas):
    forward = compute_forward(discrete_atlas)
    assert forward.loc["P", "P"] == pytest.approx(compute_true_retention(discrete_cells), abs=0.05)
    assert min(forward.loc["A", "A"], forward.loc["B", "B"]) > 0.97


@pytest.mark.parametrize("transit_time", [0.02, 0.2])
def test_asynchronous_differentiation_is_not_delayed(transit_time):
    def sample_progress(time, rng):
        onset = rng.uniform(-0.1, 1.15, CELLS_PER_GROUP) - transit_time / 2
        return np.clip(2 * (time - onset) / transit_time, 0, 2)

    cells = build_branching(sample_progress)
    retention = compute_forward(fit_course(cells)).loc["P", "P"]
    assert retention == pytest.approx(compute_true_retention(cells), abs=0.1)


def test_diagnostics_list_transitions_that_only_proportions_support(discrete_atlas):
    report = et.flow.diagnostics(discrete_atlas)
    pairs = report.ambiguous_transitions[["source", "target"]].to_numpy().tolist()
    assert sorted(pairs) == [["P", "A"], ["P", "B"]]
    assert report.components["differentiation"].tolist() == [1]


def test_alternative_configs_span_growth_and_differentiation(discrete_atlas):
    configs = et.flow.build_alternative_configs(read_config(discrete_atlas))
    retention = {
        name: compute_forward(et.refit(discrete_atlas, preset=config.preset)).loc["P", "P"]
        for name, config in configs.items()
    }
    assert retention["growth"] > 0.9
    assert retention["differentiation"] < 0.2


@pytest.mark.parametrize("shift", [0, 8])
def test_capture_bias_between_adjacent_lineages_causes_no_transitions(shift):
    fractions = [[4, 3, 3], [2, 5, 3], [5, 2, 3], [3, 3, 4], [5, 3, 2], [1.5, 5.5, 3]]
    atlas = fit_course(build_lineages(fractions, separation=4, shift=shift))
    for step in range(5):
        assert np.diag(compute_forward(atlas, start=step, stop=step + 1)).min() > 0.85
    problem = et.flow.problem(atlas)
    np.testing.assert_allclose(problem.mass * problem.scale, atlas.obsm["observed"], atol=1e-6)


def test_shallow_replicated_embryos_are_read_as_differentiating():
    cells = et.datasets.gastrulation(n_embryos=30, n_cells=2500, n_genes=600, depth=350)
    atlas = et.fit(cells, embryo_key="embryo", stage_key="stage", n_groups=5, n_jobs=1)
    assert (et.flow.diagnostics(atlas).components["differentiation"] == 1).all()


def test_terminal_type_missing_from_the_last_sample_becomes_no_other():
    cells = build_branching(
        lambda time, rng: np.clip(rng.normal(0.2 + 1.7 * time, 0.15, CELLS_PER_GROUP), 0, 2)
    )
    cells = cells[(cells.obs["time"] < 5) | (cells.obs["cell_type"] != "A")]
    assert compute_forward(fit_course(cells), start=4, stop=5).loc["A", "B"] < 0.05


def test_amphioxus_epidermis_does_not_become_endoderm(reference_data):
    cells = et.io.read_cells(reference_data / "amphioxus_ma2022.h5ad")
    cells = cells[cells.obs["stage"] >= "G6"][::4].copy()
    keys = {"time_key": "stage", "batch_key": "primer", "cell_type_key": "cell_type"}
    forward = compute_forward(et.fit(cells, **keys, n_jobs=1), start=3, stop=4)
    assert forward.loc["Epithelial ectoderm", "Endoderm"] < 0.1


def test_amphioxus_epidermis_remains_epidermis_over_six_steps(reference_data):
    cells = et.io.read_cells(reference_data / "amphioxus_ma2022.h5ad")
    atlas = et.fit(cells, time_key="stage", cell_type_key="cell_type", n_jobs=1)
    name = "Epithelial ectoderm"
    assert compute_forward(atlas, start=2, stop=8).loc[name, name] > 0.6
    et.propagation.fates(atlas, cells=cells, n_jobs=1)
    is_early = (cells.obs["cell_type"] == name) & (cells.obs["stage"] == "G4")
    assert (cells.obs.loc[is_early, "fates"] == name).mean() > 0.8


def test_step_costs_add_the_displacement_of_occupied_nodes(discrete_atlas):
    problem = et.flow.problem(discrete_atlas)
    base = problem.cost.toarray()
    for step, cost in enumerate(problem.costs):
        sources, targets = problem.coordinates[:, step], problem.coordinates[:, step + 1]
        squared = ((sources[:, None] - targets) ** 2).sum(axis=2)
        is_used = np.outer(*problem.is_open.T[step : step + 2]) & (base != 0)
        expected = base + is_used * 150 * np.log1p(problem.displacement_weights[step] * squared)
        np.testing.assert_allclose(cost.toarray(), expected, rtol=1e-5)
    per_step = replace(problem, cost=list(problem.costs))
    assert (per_step.costs[1] != problem.costs[1]).nnz == 0


def test_rewards_change_only_the_graded_penalty():
    mass, cost, rewards = np.full((2, 2), 0.5), sparse.eye_array(2), np.array([[0, 3], [0, 0]])
    for name, expected in (("graded", rewards), ("published", 0 * rewards)):
        problem = et.flow.FlowProblem(mass, cost, penalty=name)
        rewarded = replace(problem, rewards=rewards)
        difference = problem.node_penalty(mass) - rewarded.node_penalty(mass)
        np.testing.assert_allclose(difference, expected * mass, atol=1e-9)


@pytest.mark.parametrize(
    "priors",
    [
        {"terminal_types": ["P", "A", "B"]},
        {"allowed_transitions": []},
        {"allowed_transitions": nx.DiGraph([("A", "B")])},
    ],
)
def test_priors_forbid_transitions_and_are_stored(discrete_atlas, priors):
    atlas = et.refit(et.refit(discrete_atlas, **priors))
    assert compute_forward(atlas).loc["P", "P"] == pytest.approx(1)
    assert et.flow.diagnostics(atlas).groups["unmatched"].max() == 0


def test_allowed_transitions_include_indirect_descendants(discrete_atlas):
    atlas = et.refit(discrete_atlas, allowed_transitions=[("P", "A"), ("A", "B")])
    forward = compute_forward(atlas, start=2, stop=3)
    assert forward.loc["P", "B"] > 0.05
    assert forward.loc["B", "B"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("priors", "error", "message"),
    [
        ({"terminal_types": "Liver"}, MissingKeyError, "`terminal_types` names 'Liver'"),
        ({"allowed_transitions": [("P", "M0")]}, MissingKeyError, "`allowed_transitions`.*'M0'"),
        ({"terminal_types": "P", "allowed_transitions": [("P", "A")]}, InputError, "Remove one"),
    ],
)
def test_refit_raises_on_invalid_priors(discrete_atlas, priors, error, message):
    with pytest.raises(error, match=message):
        et.refit(discrete_atlas, **priors)


def test_fit_raises_on_priors_without_cell_types(discrete_cells):
    with pytest.raises(InputError, match="cell_type_key"):
        et.fit(discrete_cells.copy(), time_key="time", use_rep="points", terminal_types="A")


def build_primed_course():
    """Return progenitors P0 and P1 that form F0 and F1, and are equally far from both."""
    rng, axes = np.random.default_rng(0), np.eye(DIMENSION_COUNT)
    positions, types, clones = [], [], []
    for fraction in np.linspace(0, 0.9, 5):
        clone = rng.integers(60, size=CELLS_PER_GROUP)
        is_mature = rng.random(CELLS_PER_GROUP) < fraction
        offsets = np.where(clone % 2, 2.2, -2.2)[:, None] * axes[1 + is_mature]
        positions.append(np.outer(3 * is_mature, axes[0]) + offsets)
        types.append(np.char.add(np.where(is_mature, "F", "P"), (clone % 2).astype(str)))
        clones.append(clone)
    cells = build_course(positions, types)
    cells.obs["clone"] = np.concatenate(clones).astype(str)
    return cells


def test_clones_resolve_ambiguous_fates_and_shuffled_clones_do_not():
    cells = build_primed_course()
    cells.obs["shuffled"] = np.random.default_rng(0).permutation(cells.obs["clone"])
    correct = {
        key: compute_forward(fit_course(cells, clone_key=key), start=0, stop=4).loc["P0", "F0"]
        for key in (None, "clone", "shuffled")
    }
    assert correct["clone"] > correct[None] + 0.2
    assert correct["shuffled"] == pytest.approx(correct[None], abs=0.05)


def test_clones_do_not_worsen_fates_that_expression_determines():
    options = {"n_cells": 2400, "n_genes": 600, "n_types": 7}
    cells = et.datasets.gastrulation(**scenarios.SCENARIOS["clones"] | options)
    cells.obs["true_group"] = cells.obs["harvest"]
    scorer, keys = measures.FateScorer(cells), scenarios.get_fit_options("clones")
    without_clones, with_clones = (
        scorer.score_final_fates(
            measures.bind_transitions(et.fit(cells.copy(), **keys, clone_key=key, n_jobs=1))
        )
        for key in (None, "clone")
    )
    assert with_clones < min(without_clones + 0.01, 0.125)


def test_cells_do_not_overtake_those_in_a_later_state():
    """In a conveyor of four compact states, each cell advances by one state or not at all."""
    rng, positions, types = np.random.default_rng(0), [], []
    for time in range(6):
        states = np.clip(0.5 * time + rng.uniform(-0.5, 1.5, CELLS_PER_GROUP), 0, 3).astype(int)
        positions.append(4.5 * np.tri(4, DIMENSION_COUNT)[states])
        types.append(states.astype(str))
    atlas = fit_course(build_course(positions, types))
    skipped = sum(
        np.triu(et.propagation.transitions(atlas, start=step, stop=step + 1), 2).sum()
        for step in range(5)
    )
    assert skipped / 5 < 0.02


def test_deng_blastocyst_states_have_ancestors(reference_data):
    cells = et.io.read_cells(reference_data / "mouse_deng2014.h5ad")
    keys = {"embryo_key": "embryo", "stage_key": "stage", "layer": "rpkm"}
    atlas = et.fit(cells, **keys, normalized=True, n_jobs=1)
    assert len(et.flow.diagnostics(atlas).components) == 1


def test_states_that_together_replace_a_group_all_have_ancestors():
    axes, codes = 40 * np.eye(DIMENSION_COUNT), np.arange(CELLS_PER_GROUP) % 4
    states = [np.zeros_like(codes), np.zeros_like(codes), 1 + codes, 1 + codes]
    atlas = fit_course(build_course([axes[s] for s in states], [s.astype(str) for s in states]))
    assert len(et.flow.diagnostics(atlas).components) == 1
    descendants = compute_forward(atlas, start=1, stop=2).loc["0"]
    assert descendants[list("1234")].min() > 0.15
