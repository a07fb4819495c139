from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from query.count_courses import Organism
from scipy import sparse
from scipy.stats import spearmanr

import embtime as et
from embtime.errors import InputError, InputTypeError, MissingKeyError, NoTimeSignalError
from embtime.query._bulk_model import _Covariance
from embtime.query._course_curves import (
    _SIGNAL_TO_NOISE_RATIOS,
    _build_kernel_basis,
    fit_course_curves,
    interpolate_rows,
)

ORGANISM = Organism.from_seed(3, feature_count=300, constant_fraction=0.6)
BIAS = np.random.default_rng(0).lognormal(0, 0.6, 300)


def sequence_samples(ages, seed=1, folds=BIAS):
    rng = np.random.default_rng(seed)
    return ORGANISM.sample_counts(ages, rng, depth=2e5, jitter=0.005, folds=folds)


def sum_embryos(cells):
    return cells.to_df().groupby(cells.obs["embryo"].astype(str).to_numpy()).sum()


@pytest.fixture(scope="module")
def course():
    ages = np.linspace(0, 1, 30) ** 1.4
    counts = sequence_samples(ages, seed=0, folds=1.0)
    return {"atlas": counts, "reference_time": pd.Series(ages, counts.index)}


def test_curves_equal_dense_gaussian_process_regression():
    rng = np.random.default_rng(0)
    positions, weights, batches = rng.random(20), rng.uniform(0.5, 2, 20), np.arange(20) % 4
    values = np.sin(5 * positions)[:, None] + rng.normal(0, 0.1, (20, 6))
    values += rng.normal(0, 0.2, (4, 6))[batches]
    ratio_prior = np.eye(len(_SIGNAL_TO_NOISE_RATIOS))[:, [12]]
    arguments = values, positions, weights, batches, np.full(6, 0.01)
    full_fit = replace(fit_course_curves(*arguments), ratio_prior=ratio_prior)
    fit = fit_course_curves(*arguments, full_fit)
    basis = _build_kernel_basis() * np.sqrt(_SIGNAL_TO_NOISE_RATIOS[12])
    design = interpolate_rows(basis, positions)
    noise = np.diag(1 / weights) + fit.batch_variance * (batches[:, None] == batches)
    expected = (basis @ design.T + 1e8) @ np.linalg.solve(design @ design.T + 1e8 + noise, values)
    assert fit.batch_variance > 0
    np.testing.assert_allclose(fit.means, expected, atol=1e-4)


def test_distances_equal_those_of_the_dense_inverse():
    rng = np.random.default_rng(0)
    variances, factors = rng.uniform(1, 2, 8), rng.normal(size=(3, 8))
    rows, curves = rng.normal(size=(4, 8)), rng.normal(size=(5, 8))
    differences, inverse = (
        rows[:, None] - curves,
        np.linalg.inv(np.diag(variances) + factors.T @ factors),
    )
    expected = (differences @ inverse * differences).sum(axis=2)
    np.testing.assert_allclose(
        _Covariance(variances, factors).compute_distances(rows, curves), expected
    )


@pytest.mark.parametrize("ages", [np.linspace(0.05, 0.95, 20), np.array([0.6])])
def test_times_are_recovered_despite_platform_bias(course, ages):
    timed = et.query.time_bulk_samples(sequence_samples(ages), **course)
    assert np.abs(timed["time"] - ages).mean() < 0.02
    assert ((timed["low"] <= ages) & (ages <= timed["high"])).mean() >= 0.8
    assert (timed["high"] - timed["low"]).max() < 0.15
    assert (timed["flag"] == "").all()


def test_input_formats_give_the_same_times(course):
    counts = sequence_samples([0.2, 0.5, 0.8])
    expected = et.query.time_bulk_samples(counts, **course)
    adata = AnnData(
        obs=counts[[]], var=pd.DataFrame({"symbol": counts.columns}, map(str, range(300)))
    )
    adata.layers["reads"] = sparse.csr_matrix(counts.to_numpy())
    from_layer = et.query.time_bulk_samples(adata, **course, layer="reads", gene_symbols="symbol")
    pd.testing.assert_frame_equal(from_layer, expected)
    gene_map = dict(zip("ortholog " + counts.columns, counts.columns, strict=True))
    renamed = counts.add_prefix("ortholog ").iloc[:, ::-1]
    pd.testing.assert_frame_equal(
        et.query.time_bulk_samples(renamed, **course, gene_map=gene_map), expected
    )
    tpm = 1e6 * counts.div(counts.sum(axis=1), axis=0)
    np.testing.assert_allclose(
        et.query.time_bulk_samples(tpm, **course)["time"], expected["time"], atol=0.01
    )


def test_bad_samples_are_flagged_and_do_not_move_the_others(course):
    ages = np.array([*np.linspace(0.1, 0.9, 8), 0.5, 0.5, 1.3])
    counts = sequence_samples(ages)
    counts.iloc[8] = np.random.default_rng(0).permutation(counts.iloc[8])
    counts.iloc[9] = 0
    timed = et.query.time_bulk_samples(counts, **course)
    assert np.abs(timed["time"] - ages)[:8].max() < 0.04
    assert "poor fit" in timed["flag"].iloc[8]
    assert timed["flag"].iloc[9] == "few reads"
    assert np.isnan(timed["time"].iloc[9])
    assert "outside reference" in timed["flag"].iloc[10]


def test_embryos_are_timed_on_an_atlas(timed_atlas, wild_type):
    truth = wild_type.uns["truth"]["embryos"]["true_time"]
    timed = et.query.time_bulk_samples(sum_embryos(wild_type), timed_atlas)
    assert 24 * (timed["time"] - truth).abs().mean() < 2.5
    assert timed.attrs["time_unit"] == "days"


def test_embryos_are_timed_on_pooled_stages(tiny):
    tiny.obs["day"] = (tiny.obs["true_time"] * 3).round() / 3
    timed = et.query.time_bulk_samples(sum_embryos(tiny), et.fit(tiny, time_key="day"))
    assert 24 * (timed["time"] - tiny.uns["truth"]["embryos"]["true_time"]).abs().mean() < 4


def test_held_out_deng_embryos_are_in_the_order_of_their_stages(reference_data):
    cells = et.io.read_cells(reference_data / "mouse_deng2014.h5ad")
    counts = sum_embryos(cells)
    stages = cells.obs.groupby(cells.obs["embryo"].astype(str))["stage"].first().sort_values()
    timed = pd.concat(
        et.query.time_bulk_samples(counts.loc[names], counts.drop(names), reference_time=stages)
        for names in (stages.index[fold::4] for fold in range(4))
    )
    assert spearmanr(timed["time"][stages.index], stages.cat.codes)[0] > 0.95


@pytest.fixture(scope="module")
def experiment():
    """Mutants are late by a quarter of the span, and have eight times as much of five genes."""
    counts = sequence_samples([0.68, 0.7, 0.72, 0.7, 0.44, 0.45, 0.46, 0.45])
    targets = list(counts.mean().nlargest(60).index[-5:])
    counts.loc[counts.index[4:], targets] *= 8
    annotations = pd.DataFrame(
        {"genotype": ["wt"] * 4 + ["ko"] * 4, "litter": [1, 2] * 4}, counts.index
    )
    return (
        counts,
        {"annotations": annotations, "condition_key": "genotype", "control": "wt"},
        targets,
    )


@pytest.mark.parametrize("batch_key", [None, "litter"])
def test_matched_test_separates_targets_from_delay(course, experiment, batch_key):
    counts, design, targets = experiment
    table = et.query.compare_bulk_expression(counts, **course, **design, batch_key=batch_key)
    found = table[table["qvalue"] < 0.05]
    assert set(found["gene"]) == set(targets)
    np.testing.assert_allclose(found["log2_fold"], 3, atol=0.7)
    np.testing.assert_allclose(table["delay"], 0.25, atol=0.03)
    assert (table["flag"] == "explained by age").sum() > 30


def test_one_mutant_gets_folds_without_pvalues(course, experiment):
    counts, design, _ = experiment
    table = et.query.compare_bulk_expression(counts[:5], **course, **design)
    assert table["log2_fold"].notna().all()
    assert table[["pvalue", "naive_pvalue", "low"]].isna().all(axis=None)
    assert (table["flag"] == "too few replicates").all()


def test_residuals_show_the_targets(course, experiment):
    counts, _, targets = experiment
    residuals = et.query.compute_bulk_residuals(counts, **course)
    assert set((residuals[4:].mean() - residuals[:4].mean()).nlargest(5).index) == set(targets)


def test_confounded_batches_and_missing_annotations_raise(course, experiment):
    counts, design, _ = experiment
    with pytest.raises(InputError, match="No batch has"):
        et.query.compare_bulk_expression(counts, **course, **design, batch_key="genotype")
    with pytest.raises(MissingKeyError, match="'S0'"):
        et.query.compare_bulk_expression(
            counts, **course, **design | {"annotations": design["annotations"][1:]}
        )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda counts: counts.T, InputError, "transpose"),
        (np.log1p, InputError, "logarithms"),
        (lambda counts: counts.assign(F0=np.nan), InputError, "'F0'.*missing"),
        (lambda counts: counts.assign(note="x"), InputError, "'note'.*not numeric"),
        (lambda counts: counts.add_prefix("x"), InputError, "gene_map"),
        (lambda counts: counts.iloc[[0, 0]], InputError, "repeats the sample"),
        (lambda counts: counts.iloc[0], InputTypeError, "to_frame"),
    ],
)
def test_invalid_samples_raise(course, change, error, message):
    with pytest.raises(error, match=message):
        et.query.time_bulk_samples(change(sequence_samples([0.3, 0.6])), **course)


def test_invalid_references_raise(course):
    counts, times = course["atlas"], course["reference_time"]
    with pytest.raises(InputTypeError, match="reference_time"):
        et.query.time_bulk_samples(counts, counts)
    with pytest.raises(InputError, match="1 distinct times"):
        et.query.time_bulk_samples(counts, counts, reference_time=0 * times)
    shuffled = times.sample(frac=1, random_state=0).set_axis(times.index)
    with pytest.raises(NoTimeSignalError):
        et.query.time_bulk_samples(counts, counts, reference_time=shuffled)


def test_figure_shows_each_interval(course, experiment):
    counts, design, _ = experiment
    timed = et.query.time_bulk_samples(counts, **course)
    ax = et.pl.query.bulk_times(timed, groups=design["annotations"]["genotype"], control="wt")
    assert [label.get_text() for label in ax.get_yticklabels()] == ["ko", "wt"]
    lows = [segment[0, 0] for segment in ax.collections[0].get_segments()]
    np.testing.assert_allclose(sorted(lows), sorted(timed["low"][4:]))
    assert len(et.pl.query.bulk_times(timed).get_yticklabels()) == 8
