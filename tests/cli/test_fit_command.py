import gzip
import inspect
import socket
import subprocess
import sys
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.io

import embtime as et
from embtime._data.files import write_h5ad_atomically
from embtime.cli import _atlas_files, _inputs
from embtime.cli._fit import fit

pytestmark = pytest.mark.filterwarnings("default::embtime.errors.EmbtimeWarning")

KEYS = "--embryo-key embryo --stage-key stage --cell-type-key cell_type --n-jobs 1 --out out"
FILES = ["atlas.h5ad", "cells.csv", "embryos.csv", "report.html"]


@pytest.fixture(scope="module")
def expected(raw):
    cells = raw.copy()
    return cells, et.fit(cells, embryo_key="embryo", stage_key="stage", cell_type_key="cell_type")


@pytest.fixture
def skip_report(monkeypatch):
    monkeypatch.setattr(et.report, "write", lambda *_, **__: None)


def assert_same_fit(expected):
    atlas = et.io.read_atlas("out/atlas.h5ad")
    assert list(atlas.uns["embryos"].index) == list(expected[1].uns["embryos"].index)
    np.testing.assert_allclose(atlas.obsm["fitted"], expected[1].obsm["fitted"])


def test_help_imports_no_scientific_library():
    command = [sys.executable, "-X", "importtime", "-m", "embtime", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--embryo-key" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "pandas", "anndata", "matplotlib", "numba"}


def test_every_option_of_the_library_is_on_the_command_line():
    missing = set(inspect.signature(et.fit).parameters) - {param.name for param in fit.params}
    assert missing == {"cells", "client"}  # FILE and --scheduler


def test_demo(embtime, tiny, monkeypatch):
    """The simulation is replaced by a small one; `.ci/packaging` runs the demo at full size."""
    monkeypatch.setattr(et.datasets, "gastrulation", lambda: tiny)
    printed = embtime("demo --out out")
    assert sorted(path.name for path in Path("out").iterdir()) == FILES
    assert sorted(Path(line).name for line in printed.stdout.splitlines()) == FILES
    assert float(printed.stderr.partition("Spearman ")[2][:5]) > 0.9


def test_fit_writes_what_the_library_returns_and_leaves_the_input(embtime, raw_file, expected):
    before = raw_file.read_bytes()
    printed = embtime("fit", raw_file, KEYS).stderr
    assert raw_file.read_bytes() == before
    assert "Warning: These embryos have fewer than" in printed
    assert ".py" not in printed
    assert_same_fit(expected)
    cells, atlas = expected
    table = pd.read_csv("out/cells.csv", index_col="cell")
    assert list(table.index) == list(cells.obs_names)
    for name in ("embryo", "metacell", "time_group", "embryo_rank"):
        assert table[name].dropna().tolist() == cells.obs[name].dropna().tolist()
    table = table.dropna(subset="metacell")
    assert list(table["metacell_type"]) == list(atlas.obs["cell_type"][table["metacell"]])
    embryos = pd.read_csv("out/embryos.csv", index_col="embryo")
    np.testing.assert_allclose(embryos["time"], atlas.uns["embryos"]["time"])
    assert "<h1>cells</h1>" in Path("out/report.html").read_text("utf-8")


@pytest.mark.usefixtures("skip_report")
@pytest.mark.parametrize("name", ["cells.h5ad", "cells.zarr"])
def test_large_counts_stay_on_disk(embtime, raw, expected, monkeypatch, name):
    with anndata.settings.override(allow_write_nullable_strings=True):
        raw.write_zarr(name) if name.endswith("zarr") else raw.write_h5ad(name)
    matrices, original = [], _atlas_files.fit_atlas
    monkeypatch.setattr(
        _atlas_files, "fit_atlas", lambda c, o: matrices.append(c.X) or original(c, o)
    )
    monkeypatch.setattr(_inputs, "_MAX_LOADED_BYTES", 1000)
    embtime("fit", name, KEYS)
    assert isinstance(matrices[0], anndata.abc.CSRDataset)
    assert_same_fit(expected)


@pytest.mark.usefixtures("skip_report")
def test_10x_with_sheets_joined_by_name(embtime, run_failing, raw, expected):
    Path("10x").mkdir()
    with gzip.open("10x/matrix.mtx.gz", "wb", compresslevel=1) as file:
        scipy.io.mmwrite(file, raw.X.T)
    bare = {"sep": "\t", "header": False, "index": False}
    raw.obs_names.to_series().to_csv("10x/barcodes.tsv.gz", **bare)
    genes = {"id": raw.var_names, "name": raw.var_names, "kind": "Gene Expression"}
    pd.DataFrame(genes).to_csv("10x/features.tsv.gz", **bare)
    raw.obs[["embryo", "cell_type"]][::-1].to_csv("barcodes.csv", index_label="Barcode")
    raw.obs[["embryo", "stage"]].drop_duplicates()[::-1].to_csv("sheet.tsv", sep="\t", index=False)
    assert "--cell-sheet" in run_failing("fit 10x", KEYS)
    sheets = "fit 10x --cell-sheet barcodes.csv --embryo-sheet sheet.tsv"
    assert "--stage-order" in run_failing(sheets, KEYS)
    assert "--stage-order lacks" in run_failing(sheets, KEYS, "--stage-order PS,ES")
    embtime(sheets, KEYS, "--stage-order", ",".join(raw.obs["stage"].cat.categories))
    assert_same_fit(expected)


@pytest.mark.usefixtures("skip_report")
def test_user_times_genes_and_growth_reach_the_atlas(embtime, raw, raw_file, expected):
    times = expected[1].uns["embryos"][["rank"]].rename(columns={"rank": "time"})
    times.to_csv("times.csv")
    features = list(raw.var_names[expected[1].var["feature"]][:60])
    Path("features.txt").write_text("\n".join(features))
    embtime(
        "fit",
        raw_file,
        KEYS,
        "--embryos times.csv --features features.txt --group-borders 12,24 --time-unit h",
        "--loss-constants Epiblast=0.1 --tolerance 0.5 --seed 3",
    )
    atlas = et.io.read_atlas("out/atlas.h5ad")
    record = atlas.uns["embtime"]
    assert list(atlas.var_names[atlas.var["feature"]]) == features
    assert list(atlas.uns["embryos"]["time"]) == list(times["time"])
    assert len(atlas.uns["time_groups"]) == 3
    assert (record["time_unit"], record["seed"]) == ("h", 3)
    assert record["overrides"]["growth"]["form"] == "loss"


@pytest.mark.usefixtures("skip_report")
def test_a_stage_course_replaces_all_earlier_files_and_keeps_labels_text(embtime, raw):
    cells = raw[raw.obs["stage"].notna()].copy()
    cells.obs["cell_type"] = cells.obs["cell_type"].cat.rename_categories({"Epiblast": "=1+1"})
    cells.var_names = ["Actb", "Actb", *cells.var_names[2:]]
    write_h5ad_atomically(cells, "cells.h5ad")
    Path("out").mkdir()
    for name in ("embryos.csv", "notes.txt"):
        Path("out", name).write_text("earlier")
    line = "fit cells.h5ad --time-key stage --cell-type-key cell_type --out out --overwrite"
    assert "(--make-genes-unique)" in embtime(line, fails=True).stderr
    embtime(line, "--make-genes-unique")
    assert {path.name for path in Path("out").iterdir()} == {"atlas.h5ad", "cells.csv", "notes.txt"}
    assert "'=1+1" in set(pd.read_csv("out/cells.csv")["metacell_type"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", "Pass --embryo-key"),
        ("--embryo-key mouse", "Set --embryo-key to one of: 'embryo'"),
        ("--embryo-key embryo --layer raw", "no layer 'raw'"),
        ("--time-key stage", "--missing drop"),
        ("--embryo-key embryo --span 8 6", "--span 8.0 6.0"),
        ("--embryo-key embryo --preset best", "--preset best is unknown"),
        ("--embryo-key embryo --n-groups many", "not a valid integer"),
        ("--embryo-key embryo --n-jobs 0", "--n-jobs 0"),
        ("--embryo-key embryo --group-borders 1;2", "between commas"),
        ("--embryo-key embryo --tolerance Gut", "TYPE=NUMBER"),
        ("--embryo-key embryo --growth none --loss-constants 0", "Pass only one"),
        ("--embryo-key embryo --features absent.csv", "does not exist"),
        ("--embryo-kee embryo", "--embryo-key"),
    ],
)
def test_bad_options_take_one_line_and_write_nothing(run_failing, raw_file, options, words):
    assert words in run_failing("fit", raw_file, "--out out", options)
    assert not Path("out").exists()


def test_bad_files_take_one_line(run_failing, raw, raw_file):
    Path("cut.h5ad").write_bytes(raw_file.read_bytes()[:5000])
    assert "cannot be read as cells" in run_failing("fit cut.h5ad", KEYS)
    write_h5ad_atomically(anndata.AnnData(raw.X.log1p(), raw.obs), "logged.h5ad")
    assert "name it with --layer" in run_failing("fit logged.h5ad", KEYS)
    Path("other.csv").write_text("barcode,plate\nAAAC-1,p1\n")
    assert "names none of the cells" in run_failing("fit", raw_file, KEYS, "--cell-sheet other.csv")


@pytest.mark.usefixtures("skip_report")
def test_a_cluster_gives_the_same_fit(embtime, raw_file, expected):
    distributed = pytest.importorskip("distributed")
    loopback = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        n_workers=1, processes=False, protocol="tcp://", host="127.0.0.1", **loopback
    ) as cluster:
        embtime("fit", raw_file, KEYS, "--backed --scheduler", cluster.scheduler_address)
        assert cluster.scheduler.n_tasks > 0
    assert_same_fit(expected)


def test_a_scheduler_that_does_not_answer(run_failing, raw_file):
    dask = pytest.importorskip("dask")
    pytest.importorskip("distributed")
    with socket.socket() as silent, dask.config.set({"distributed.comm.timeouts.connect": "0.3s"}):
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        assert "No Dask scheduler" in run_failing("fit", raw_file, KEYS, "--scheduler", address)
