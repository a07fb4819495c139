import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import embtime as et
from embtime import robustness
from embtime._atlas.config import read_config
from embtime.errors import EmbtimeWarning, InputError, InputTypeError
from embtime.robustness._alternatives import Perturbation, draw_smooth_fields
from embtime.robustness._model import ReplicaModel
from embtime.robustness._variance import (
    compute_split_normal_margins,
    compute_t_margins,
    estimate_jackknife_variances,
)


def test_jackknife_of_a_difference_of_means_equals_welchs_interval():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=4), 3 * rng.normal(size=7)
    values = [np.delete(a, i).mean() - b.mean() for i in range(4)]
    values += [a.mean() - np.delete(b, i).mean() for i in range(7)]
    _, half_width = compute_t_margins(
        estimate_jackknife_variances(np.array(values)[:, None], np.repeat([0, 1], [4, 7])), 0.9
    )
    welch = stats.ttest_ind(a, b, equal_var=False).confidence_interval(0.9)
    assert_allclose(half_width, (welch.high - welch.low) / 2)


def test_one_sided_deviations_give_margins_on_both_sides():
    margins = compute_split_normal_margins(np.array([[2.0, 2.0], [2.0, -2.0]]), 0.9)
    assert_allclose(margins, 2 * 1.644854 * np.sqrt([[0.5, 1], [1.5, 1]]), rtol=1e-6)


def test_value_missing_from_replicas_has_no_standard_error():
    values = np.array([[1, np.nan, 2], [1, 5, np.nan], [1, np.nan, 4]])
    error, _ = compute_t_margins(estimate_jackknife_variances(values, np.zeros(3)), 0.9)
    assert_allclose(error, [0, np.nan, 1])


def test_user_statistic_matches_the_t_interval(study, replicas):
    def compute_mean_size(atlas):
        census = atlas.uns["census"]
        return (
            census["n_cells"][census["time_group"] == 1].sum()
            / census["embryo"][census["time_group"] == 1].nunique()
        )

    sizes = study[1].uns["embryos"].query("time_group == 1")["n_cells"]
    row = robustness.intervals(replicas, compute_mean_size).iloc[0]
    assert_allclose(row[["estimate", "se"]].astype(float), [sizes.mean(), sizes.sem()])
    expected = stats.t.interval(0.9, 2, sizes.mean(), sizes.sem())
    assert_allclose(row[["low", "high"]].astype(float), expected)


@pytest.mark.parametrize(
    ("statistic", "labels"),
    [
        ("transitions", ["source", "target"]),
        ("flows", ["source", "target"]),
        ("fates", ["metacell", "fate"]),
        ("retention_times", ["cell_type"]),
    ],
)
def test_built_in_statistics_contain_their_estimates(replicas, statistic, labels):
    table = robustness.intervals(replicas, statistic).dropna()
    assert list(table.index.names) == labels
    assert (table["low"] >= 0).all()
    assert table.eval("low <= estimate + 1e-12 and estimate <= high + 1e-12").all()
    assert table["se"].max() > 0


def test_unused_transition_has_the_wilson_interval(study, replicas):
    table = robustness.intervals(replicas, start=1, stop=2, uncertainty="sampling")
    (source, _), row = next(table[table["se"] == 0].query("estimate == 0").iterrows())
    obs = study[0].obs.dropna(subset="metacell").query("time_group == 1")
    n = (study[1].obs["cell_type"][obs["metacell"]] == source).sum()
    expected = stats.binomtest(0, int(n)).proportion_ci(0.9, "wilson")
    assert_allclose(row[["low", "high"]].astype(float), expected, atol=1e-12)


def test_intervals_span_both_hypotheses(study, replicas):
    atlas, table = study[1], robustness.intervals(replicas, "flows")
    config = read_config(atlas)
    for name, alternative in et.flow.build_alternative_configs(config).items():
        refit = et.refit(atlas, preset=alternative.preset)
        expected = et.propagation.transitions(refit, stepwise=True).to_numpy().ravel()
        assert_allclose(table[f"if_{name}"], expected, atol=1e-9)
        assert table.eval(f"low - 1e-12 <= if_{name} <= high + 1e-12").all()
    assert (table["if_growth"] - table["if_differentiation"]).abs().max() > 0.01


def test_sampling_and_model_margins_add_in_quadrature(study, replicas):
    def compute_transitions(atlas):
        return et.propagation.transitions(atlas, start=1, stop=2).to_numpy()

    tables = {
        uncertainty: robustness.intervals(replicas, compute_transitions, uncertainty=uncertainty)
        for uncertainty in ("both", "sampling", "model")
    }
    both, sampling, model = (table["high"] - table["estimate"] for table in tables.values())
    assert_allclose(both, np.hypot(sampling, model), atol=1e-12)
    assert min(sampling.max(), model.max()) > 0.01
    direct = robustness.intervals(study[1], compute_transitions, uncertainty="model", n_jobs=1)
    assert direct.equals(tables["model"])
    assert set(direct["resampled"]) == {"nothing"}


def test_model_uncertainty_raises_coverage_in_pooled_stages():
    cells = et.datasets.gastrulation(
        tree="star",
        n_types=7,
        n_embryos=20,
        n_cells=2000,
        n_genes=400,
        pooled_stages=(6.6, 7.1, 7.6, 8.1),
        litter_spread=0.04,
        capture_bias=0.6,
        rare_share=0,
    )
    atlas = et.fit(cells, time_key="harvest", cell_type_key="cell_type", n_jobs=1)
    replicas = robustness.leave_one_out(atlas, per_group=3, n_jobs=1)
    times = [group for _, group in cells.obs.groupby("harvest")["true_time"]]
    covered = {"sampling": [], "both": []}
    for start in range(3):
        flows = et.datasets.true_flows(cells, times[start], times[start + 1])
        truth = flows.div(flows.sum(axis=1), axis=0).stack()
        for uncertainty, values in covered.items():
            options = {"start": start, "stop": start + 1, "uncertainty": uncertainty}
            table = robustness.intervals(replicas, **options).assign(truth=truth)
            values.extend(table.query("truth > 0.05").eval("low - 1e-9 <= truth <= high + 1e-9"))
    # One small draw shows the gain; tests/benchmarks/interval_coverage.py measures the coverage.
    assert np.mean(covered["both"]) > np.mean(covered["sampling"]) + 0.15


def test_smooth_fields_have_the_squared_exponential_covariance():
    points, rng = np.linspace(0, 1, 30)[:, None], np.random.default_rng(0)
    fields = np.hstack([draw_smooth_fields(points, 50, rng) for _ in range(100)])
    length = 0.45 * np.sqrt(np.mean((points - points.T) ** 2))
    assert_allclose(np.cov(fields), np.exp(-0.5 * ((points - points.T) / length) ** 2), atol=0.08)


def test_perturbations_keep_observed_masses_and_allowed_arcs(study):
    problem = et.flow.problem(study[1])
    perturbed = Perturbation(0, 3).transform_problem(problem, study[1].obsm["embedding"], 1)
    assert_allclose(perturbed.mass * perturbed.scale, problem.mass * problem.scale)
    assert_allclose(perturbed.mass.sum(axis=0), problem.mass.sum(axis=0))
    assert not np.allclose(perturbed.mass, problem.mass)
    for cost, original in zip(perturbed.costs, problem.costs, strict=True):
        assert ((cost > 0) != (original > 0)).nnz == 0
        assert not np.allclose(cost.data, original.data)


def test_capture_bias_falls_with_the_square_root_of_the_sample_count(study):
    problem, centroids = et.flow.problem(study[1]), study[1].obsm["embedding"]
    is_open, stds = problem.is_open[:, 1], []
    for sample_count in (1, 4):
        mass = Perturbation(0, 3).transform_problem(problem, centroids, sample_count).mass
        stds.append(np.log(mass[is_open, 1] / problem.mass[is_open, 1]).std())
    assert stds[0] == pytest.approx(2 * stds[1])
    assert ReplicaModel.from_anndata(study[1], None, with_conditions=False).count_samples() == 3


def test_intervals_warns_on_a_constant_statistic(replicas):
    with pytest.warns(EmbtimeWarning, match="same in every replica"):
        robustness.intervals(replicas, lambda atlas: atlas.X[0, 0])


def test_intervals_are_equal_from_an_atlas_and_its_replicas(study, replicas):
    table = robustness.intervals(study[1], start=1, stop=2, n_jobs=1)
    assert table.equals(robustness.intervals(replicas, start=1, stop=2))
    direct = et.propagation.transitions(study[1], start=1, stop=2, normalize="forward").stack()
    assert_allclose(table["estimate"], direct[table.index])
    assert replicas.table(start=1, stop=2).shape == (len(table), 12)


@pytest.mark.parametrize(
    "shape", [np.array, pd.Series, pd.DataFrame, np.atleast_2d, lambda row: dict(enumerate(row))]
)
def test_intervals_accepts_any_shape_of_statistic(replicas, shape):
    table = robustness.intervals(replicas, lambda a: shape(a.obsm["fitted"][:, 0]), bounds=(0, 1))
    assert_allclose(table["estimate"], replicas.atlas.obsm["fitted"][:, 0])
    assert table["low"].min() == 0


@pytest.mark.parametrize(
    ("statistic", "options", "error"),
    [
        ("fate", {}, InputError),
        (lambda atlas: atlas.obs, {}, InputTypeError),
        (lambda atlas: None, {}, InputTypeError),
        (lambda atlas: pd.Series([1, 2], ["a", "a"]), {}, InputError),
        (lambda atlas: 1, {"start": 1}, InputError),
        (lambda atlas: 1, {"stop_time": 7.5}, InputError),
        ("retention_times", {"start_time": 7.5}, InputError),
        ("flows", {"start": 1, "start_time": 7.5}, InputError),
        ("flows", {"uncertainty": "all"}, InputError),
        ("flows", {"level": 90}, InputError),
    ],
)
def test_intervals_raises_on_invalid_options(replicas, statistic, options, error):
    with pytest.raises(error):
        robustness.intervals(replicas, statistic, **options)


@pytest.mark.parametrize("statistic", ["transitions", "flows", "fates"])
def test_times_select_the_same_groups_as_indices(study, replicas, statistic):
    groups = study[1].uns["time_groups"]
    times = {"start_time": groups["time"].iloc[1] + 0.01, "stop_time": groups["label"].iloc[2]}
    for function in (robustness.intervals, robustness.Replicas.table):
        expected = function(replicas, statistic, start=1, stop=2)
        assert function(replicas, statistic, **times).equals(expected)


def test_sweep_resolves_times_in_each_refit(study):
    times = {"start_time": 7.0, "stop_time": 7.7}
    table = robustness.sweep(study[1], {"n_groups": [3]}, n_jobs=1, **times)
    expected = et.propagation.transitions(et.refit(study[1], n_groups=3), stepwise=True, **times)
    assert_allclose(table["estimate"], expected.to_numpy().ravel())


def test_sweep_equals_refits(study):
    atlas, settings = study[1], et.PRESETS["default"]
    default = settings.manifold.diffusion_time
    parameters = {"manifold.diffusion_time": [default, 3 * default], "growth": ["none"]}
    table = robustness.sweep(atlas, parameters, n_jobs=1)
    assert list(table) == ["parameter", "value", "source", "target", "estimate", "baseline"]
    refits = {
        default: atlas,
        3 * default: et.refit(
            atlas, preset=settings.replace(manifold={"diffusion_time": 3 * default})
        ),
        "none": et.refit(atlas, growth="none"),
    }
    for value, refit in refits.items():
        expected = et.propagation.transitions(refit, stepwise=True).to_numpy().ravel()
        assert_allclose(table["estimate"][table["value"] == value], expected)


def test_default_sweep_accepts_a_user_statistic(study):
    table = robustness.sweep(study[1], statistic=lambda a: a.uns["flow"]["objective"], n_jobs=1)
    assert (table.groupby("parameter")["value"].nunique() == 2).all()
    assert table["estimate"].nunique() > 5
    spreads = table["value"][table["parameter"] == "flow.spread"]
    assert_allclose(spreads, et.flow.problem(study[1]).spread * np.array([0.5, 2]))


@pytest.mark.parametrize(
    "parameters", [{"metacells.size": [20]}, {"flow.nothing": [1]}, {"n_groups": 3}, {}]
)
def test_sweep_raises_on_invalid_parameters(study, parameters):
    with pytest.raises((InputError, InputTypeError)):
        robustness.sweep(study[1], parameters)
