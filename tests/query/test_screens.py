import numpy as np
import pandas as pd
import pytest

import embtime as et
from embtime.errors import EmbtimeWarning, InputError, MissingKeyError
from embtime.query import (
    _table_calibration,
    compare_cell_counts,
    compare_time_from_counts,
    time_composition,
)

DESIGN = {"condition_key": "genotype", "control": "wt", "time_key": "hours"}
ZSCAPE_DESIGN = {"condition_key": "gene_target", "time_key": "timepoint", "batch_key": "batch"}


def get_row(table, condition, cell_type):
    return table.set_index(["condition", "cell_type"]).loc[condition, cell_type]


def test_compare_cell_counts_separates_delay_from_loss(screen):
    table = compare_cell_counts(*screen, **DESIGN, batch_key="batch")
    findings = table[table["qvalue"] < 0.01]
    assert set(zip(findings["condition"], findings["cell_type"], strict=True)) == {
        ("lost", "t0"),
        ("late loss", "t1"),
    }
    assert get_row(table, "lost", "t0")["low"] == -np.inf
    delays = compare_time_from_counts(*screen, **DESIGN, batch_key="batch").set_index("condition")
    np.testing.assert_allclose(
        delays["delay"][["delayed", "lost", "late loss"]], [2, 0, 0], atol=0.5
    )
    assert list(delays.index[delays["qvalue"] < 0.05]) == ["delayed"]


def test_by_time_adds_a_row_per_age(screen):
    table = compare_cell_counts(*screen, **DESIGN, by_time=True)
    rows = table.query("condition == 'late loss' and cell_type == 't1'").dropna(subset="time")
    assert list(rows["time"]) == [18, 24, 30, 36]
    np.testing.assert_allclose(rows["log2_fold"], [0, 0, -2, -2], atol=0.6)
    pooled = table[table["time"].isna()].drop(columns="time")
    pd.testing.assert_frame_equal(pooled, compare_cell_counts(*screen, **DESIGN))
    ax = et.pl.query.effects_over_time(table, "t1", conditions="late loss")
    np.testing.assert_allclose(ax.lines[1].get_ydata(), rows["log2_fold"])
    ax = et.pl.query.heatmap(table, n_top=10)
    assert ax.images[0].get_array().shape == (10, 3)
    assert np.isfinite(et.pl.query.effects(table).get_xlim()).all()


def test_compare_cell_counts_equals_compare_composition(wild_type, design):
    obs = wild_type.obs
    samples = obs.groupby("embryo", observed=True)[["genotype", "litter", "harvest"]].first()
    counts = pd.crosstab(obs["embryo"], obs["cell_type"])
    options = {"condition_key": "genotype", "control": "control", "batch_key": "litter"}
    actual = compare_cell_counts(counts, samples[::-1], **options, time_key="harvest")
    expected = et.query.compare_composition(
        wild_type, None, **design, batch_key="litter", harvest_key="harvest"
    )
    pd.testing.assert_frame_equal(actual, expected)


def test_covariates_remove_a_confounded_effect(screen):
    counts, samples = (table[screen[1]["genotype"].isin(["wt", "lost"])].copy() for table in screen)
    is_male = np.arange(len(samples)) % 6 < np.where(samples["genotype"] == "wt", 1, 5)
    samples["sex"] = np.where(is_male, "male", "female")
    counts["t5"] *= np.where(is_male, 3, 1)
    assert get_row(compare_cell_counts(counts, samples, **DESIGN), "lost", "t5")["log2_fold"] > 0.6
    adjusted = compare_cell_counts(counts, samples, **DESIGN, covariates="sex")
    assert get_row(adjusted, "lost", "t5")["log2_fold"] == pytest.approx(0, abs=0.25)
    with pytest.raises(InputError, match="confounded"):
        compare_cell_counts(counts, samples.assign(x=samples["genotype"]), **DESIGN, covariates="x")


def test_partly_paired_and_partly_blocked_designs_use_every_sample(screen):
    counts, samples = (table[screen[1]["genotype"].isin(["wt", "lost"])] for table in screen)
    paired = samples.assign(embryo=[*range(24), *range(3), *range(24, 45)])
    blocked = samples.assign(batch=[0, 1, 2] * 8 + [0, 1, 3] * 8)
    for annotations, key in (paired, {"embryo_key": "embryo"}), (blocked, {"batch_key": "batch"}):
        table = compare_cell_counts(counts, annotations, **DESIGN, **key)
        assert (table[["n_embryos", "n_controls"]] == 24).all(axis=None)
        assert list(table["cell_type"][table["qvalue"] < 0.05]) == ["t0"]


def test_ages_without_controls_are_excluded_with_a_warning(screen):
    is_kept = (screen[1]["genotype"] != "wt") | (screen[1]["hours"] < 36)
    with pytest.warns(EmbtimeWarning, match="controls span 18 to 30"):
        table = compare_cell_counts(screen[0][is_kept], screen[1], **DESIGN)
    assert (table["n_embryos"] == 18).all()


def test_table_functions_raise_on_invalid_input(screen):
    counts, samples = screen
    with pytest.raises(MissingKeyError, match="same index"):
        compare_cell_counts(counts, samples[1:], **DESIGN)
    with pytest.raises(InputError, match="annotation columns 'hours'"):
        compare_cell_counts(counts.join(samples["hours"]), samples, **DESIGN)
    with pytest.raises(InputError, match="fractional"):
        compare_cell_counts(counts / 7, samples, **DESIGN)
    with pytest.raises(InputError, match="time_key"):
        compare_cell_counts(counts, samples, **DESIGN | {"time_key": None}, by_time=True)
    with pytest.raises(InputError, match="two ages"):
        compare_time_from_counts(counts[samples["hours"] == 24], samples, **DESIGN)
    with pytest.raises(InputError, match="repeat an embryo"):
        compare_cell_counts(counts, samples, **DESIGN, embryo_key="batch")


def read_zscape(directory, name):
    table = pd.read_csv(directory / f"zebrafish_zscape_{name}.csv.gz", index_col=0)
    return table.iloc[:, 3:], table.iloc[:, :3]


def test_zscape_has_the_known_phenotypes_and_controls_have_none(reference_data):
    counts, samples = read_zscape(reference_data, "perturbed")
    table = compare_cell_counts(counts, samples, control="ctrl-inj", **ZSCAPE_DESIGN)
    for condition, cell_type, sign in [
        ("noto", "notochord", -1),
        ("noto-mut", "notochord", -1),
        ("tbx16", "red blood cell", -1),
        ("tbx16", "mature fast muscle", -1),
        ("tbx16", "mesodermal progenitor cells (contains PSM)", 1),
        ("smo", "mature slow muscle", -1),
        ("smo", "motor neuron", -1),
    ]:
        row = get_row(table, condition, cell_type)
        assert sign * row["log2_fold"] > 1.5
        assert row["qvalue"] < 1e-3
    controls = samples[samples["gene_target"] == "ctrl-inj"]
    halves = controls.assign(gene_target=np.arange(len(controls)) % 2)
    table = compare_cell_counts(counts.loc[halves.index], halves, control=0, **ZSCAPE_DESIGN)
    assert table["qvalue"].min() > 0.05


def test_zscape_experiments_are_timed_on_the_others_as_documented(reference_data):
    counts, samples = read_zscape(reference_data, "reference")
    times = samples["timepoint"]
    timed = pd.concat(
        time_composition(test, counts.drop(test.index), times, min_cells=1)
        for _, test in counts.groupby(samples["experiment"])
    ).loc[times.index]
    errors = (timed["time"] - times).abs()
    assert errors.mean() < 4.9
    assert errors.median() < 2.1
    assert 0.85 < times.between(timed["low"], timed["high"]).mean() < 0.95


def test_zscape_embryos_are_timed_within_their_experiments_as_documented(reference_data):
    counts, samples = read_zscape(reference_data, "reference")
    test, times = counts[::4], samples["timepoint"]
    for estimate, max_error in ("age", 0.95), ("harvest", 0.7):
        timed = time_composition(test, counts.drop(test.index), times, estimate=estimate)
        assert (timed["time"] - times).abs().mean() < max_error


def test_zscape_ages_that_the_reference_lacks_are_not_rounded_to_its_times(
    reference_data, monkeypatch
):
    counts, samples = read_zscape(reference_data, "reference")
    times = samples["timepoint"]
    inputs = counts[times == 28], counts[times != 28], times
    corrected = time_composition(*inputs)["time"]
    monkeypatch.setattr(_table_calibration, "_MIN_REFERENCE_SIZE", np.inf)
    assert (corrected - time_composition(*inputs)["time"]).abs().median() < 0.3
