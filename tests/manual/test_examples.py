"""Every Python example in the README and the manual runs.

The blocks of a page run in order, in one namespace and an empty working directory. The namespace
starts with `et`, and with copies of the shared `cells` and `atlas` fixtures. If a page's examples
need files or other variables, `pages/<page>.py` (with `_` for `-`) defines
`prepare_page(namespace, request)`, which creates them; `request.getfixturevalue` reaches any
fixture. To keep the examples short and the suite quick, `et.datasets.gastrulation()` with no
arguments returns the shared simulation, which is smaller than the default, and the call of `et.fit`
that made the shared atlas returns a copy of it.
"""

import re
import runpy
from pathlib import Path

import pytest
from conftest import FIT_OPTIONS

import embtime as et

ROOT = Path(__file__).parents[2]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [
    path
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if PYTHON_BLOCK.search(path.read_text(encoding="utf-8"))
]


@pytest.fixture
def reuse_fixtures(cells, atlas, monkeypatch):
    simulate, fit = et.datasets.gastrulation, et.fit

    def simulate_or_copy(**options):
        return simulate(**options) if options else cells.copy()

    def fit_or_copy(data, **options):
        is_shared = options == FIT_OPTIONS and data.shape == cells.shape
        return atlas.copy() if is_shared and data.obs.equals(cells.obs) else fit(data, **options)

    monkeypatch.setattr(et.datasets, "gastrulation", simulate_or_copy)
    monkeypatch.setattr(et, "fit", fit_or_copy)


@pytest.mark.usefixtures("reuse_fixtures")
@pytest.mark.filterwarnings("ignore::embtime.errors.EmbtimeWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_page_examples_run(page, cells, atlas, request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__", "et": et, "cells": cells.copy(), "atlas": atlas.copy()}
    setup_path = Path(__file__).parent / "pages" / f"{page.stem.replace('-', '_')}.py"
    if setup_path.exists():
        runpy.run_path(str(setup_path))["prepare_page"](namespace, request)
    text = page.read_text(encoding="utf-8")
    for block in PYTHON_BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # tracebacks show the page's line
        exec(compile(padding + block[1], str(page), "exec"), namespace)
