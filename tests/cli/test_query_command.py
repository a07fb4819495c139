from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

import embtime as et
from embtime._data.files import write_h5ad_atomically
from embtime.cli import _query_rendering
from embtime.errors import EmbtimeWarning

DESIGN = {"embryo_key": "embryo", "condition_key": "genotype", "control": "control"}
TESTED = "--embryo-key embryo --condition-key genotype --control control"


@pytest.fixture(scope="module")
def mutants(cells):
    sizes = {"cells_per_mutant": 120, "cells_per_control": 120, "n_mutants": 4}
    return et.datasets.mutants(cells, chimeras=True, delay=0.25, shifted_genes=10, **sizes)


@pytest.fixture
def query(embtime, mutants, atlas):
    """Save the mutants, and the atlas in the directory that the results go to."""
    write_h5ad_atomically(mutants, "mutants.h5ad")
    et.io.write_atlas(atlas, "out/atlas.h5ad")
    return "query mutants.h5ad --atlas out/atlas.h5ad --out out"


def list_outputs():
    return {path.name for path in Path("out").iterdir()}


def test_query_writes_library_tables_and_removes_stale_files(
    embtime, run_failing, query, mutants, atlas
):
    saved = Path("out/atlas.h5ad").read_bytes()
    embtime(query, TESTED, "--chromosome-key chromosome")
    for name, test in [
        ("delay", et.query.compare_time),
        ("composition", et.query.compare_composition),
        ("transitions", et.query.compare_transitions),
        ("expression", et.query.compare_expression),
        ("chromosomes", et.query.compare_chromosomes),
    ]:
        table = pd.read_csv(f"out/query_{name}.csv")
        np.testing.assert_allclose(table["pvalue"], test(mutants, atlas, **DESIGN)["pvalue"])
    times = pd.read_csv("out/query_times.csv", index_col=["embryo", "genotype"])
    expected = et.query.time_embryos(mutants, atlas, embryo_key="embryo", groupby="genotype")
    pd.testing.assert_series_equal(times["time"], expected["time"], check_index_type=False)
    figures = list(Path("out").glob("*.png"))
    assert len(figures) == 9
    assert all(imread(path).std() > 0 for path in figures)

    assert "--overwrite" in run_failing(query, "--embryo-key embryo")
    embtime(query, "--embryo-key embryo --overwrite")
    assert {Path(name).stem for name in list_outputs()} == {"atlas", "query_cells", "query_times"}
    assert Path("out/atlas.h5ad").read_bytes() == saved


def test_figure_worker_returns_the_images_and_errors_of_serial_rendering(monkeypatch, tmp_path):
    monkeypatch.setattr(_query_rendering, "_MIN_PARALLEL_BYTES", 0)
    labels = pd.DataFrame({"cell_type": ["A", "B"], "confidence": [0.5, 1], "unmatched": False})
    genes = pd.DataFrame(columns=["condition", "cell_type", "gene", "low", "high", "qvalue"])
    images = []
    for n_jobs in 1, 2:
        with _query_rendering.open_figure_queue(Path(__file__), n_jobs) as figures:
            assert (figures.executor is None) == (n_jobs == 1)
            figures.add_figure("cells", labels)
            figures.add_figure("expression", genes)
            with pytest.warns(EmbtimeWarning, match="query_expression.png is not drawn"):
                figures.save_figures(tmp_path)
        images.append(imread(tmp_path / "query_cells.png"))
    np.testing.assert_array_equal(*images)


def test_query_accepts_gene_map_and_lineages(embtime, run_failing, query, mutants, atlas):
    renamed = mutants.copy()
    renamed.var_names = "ENS" + mutants.var_names
    write_h5ad_atomically(renamed, "mutants.h5ad")
    assert "--gene-map" in run_failing(query, "--embryo-key embryo")
    pd.DataFrame({"atlas": mutants.var_names, "query": renamed.var_names}).to_csv(
        "map.csv", index=False
    )
    embtime(query, "--embryo-key embryo --gene-map map.csv --lineages early Epiblast")
    labels = pd.read_csv("out/query_cells.csv", index_col="cell")
    assert list(labels["cell_type"]) == list(et.query.annotate(mutants, atlas)["cell_type"])
    assert set(pd.read_csv("out/query_times.csv")["lineage"]) == {"all", "early"}


def test_without_an_atlas_the_users_labels_are_compared(embtime, query):
    printed = embtime("query mutants.h5ad --out out", TESTED).stderr
    assert "Delay is not tested" in printed
    assert {name for name in list_outputs() if name.endswith("csv")} == {
        "query_composition.csv",
        "query_expression.csv",
    }


@pytest.mark.filterwarnings("default::embtime.errors.EmbtimeWarning")
def test_query_writes_tables_if_a_figure_is_empty(embtime, query):
    printed = embtime(query, "--embryo-key embryo --min-cells 5000").stderr
    assert "Warning: query_times.png is not drawn" in printed
    assert set(pd.read_csv("out/query_times.csv")["flag"]) == {"few cells"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "Pass --embryo-key"),
        ("--embryo-key embryo --control control", "Pass --condition-key"),
        ("--embryo-key embryo --condition-key genotype --control wt", "--control wt is not in"),
        ("--embryo-key embryo --atlas mutants.h5ad", "not an atlas"),
        ("--embryo-key embryo --exclude-types Liver", "--exclude-types names 'Liver'"),
    ],
)
def test_query_reports_invalid_input_and_writes_nothing(run_failing, query, options, message):
    assert message in run_failing(query, options)
    assert list_outputs() == {"atlas.h5ad"}


def test_query_accepts_a_count_table(embtime, run_failing):
    index = pd.MultiIndex.from_product([["wt", "ko"], [18, 24], range(4)])
    samples = index.to_frame(index=False, name=["line", "hpf", "litter"]).rename(index="e{}".format)
    mean = 100 * np.exp(np.outer(samples["hpf"] - 21, np.linspace(-0.1, 0.1, 6)))
    counts = pd.DataFrame(np.random.default_rng(0).poisson(mean), samples.index, list("ABCDEF"))
    samples.join(counts).to_csv("screen.csv", index_label="embryo")
    command = "query screen.csv --out out --condition-key line --control wt --time-key hpf"
    assert "--layer has no effect" in run_failing(command, "--layer counts")
    embtime(command, "--batch-key litter --by-time")
    design = {"condition_key": "line", "control": "wt", "time_key": "hpf", "batch_key": "litter"}
    for name, compare in [
        ("composition", et.query.compare_cell_counts),
        ("delay", et.query.compare_time_from_counts),
    ]:
        expected = compare(counts, samples, **design, by_time=True)["pvalue"]
        np.testing.assert_allclose(pd.read_csv(f"out/query_{name}.csv")["pvalue"], expected)
        assert f"query_{name}.png" in list_outputs()
