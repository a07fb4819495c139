"""The page in headless Chromium and Firefox, used with the mouse and the keyboard."""

import base64
import shutil
import subprocess
import xml.etree.ElementTree as ET

import numpy as np
import pandas as pd
import pytest

pytest.importorskip("selenium")

from conftest import FIT_OPTIONS
from matplotlib.image import imread
from report.browser import WINDOW_SIZE, open_page, run_script
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.print_page_options import PrintOptions
from selenium.webdriver.support.ui import Select, WebDriverWait

import embtime as et
from embtime.report import _genes

MARKUP_NAMES = [
    "Node/Notochord",
    "<b>x</b>",
    "</script>",
    "<!--<script>",
    "a &amp; b<br>c",
    "$x^2$ %{y} {{ z }}",
    "<img src=x onerror=\"document.title='ran'\">",
    "β  cells",
]
TITLE = "</title><i>Mouse</i> & co"


@pytest.fixture(scope="module")
def markup_atlas(cells):
    """An atlas in which some types, genes, embryos and stages are named with markup."""
    cells = cells.copy()
    for key in ("cell_type", "embryo", "stage"):
        by_frequency = list(cells.obs[key].value_counts().index)
        names = dict(
            zip(by_frequency, [*MARKUP_NAMES, *map(str, range(len(by_frequency)))], strict=False)
        )
        cells.obs[key] = cells.obs[key].cat.rename_categories(names)
    cells.var_names = [*MARKUP_NAMES, "Hmmr;IHABP", *cells.var_names[len(MARKUP_NAMES) + 1 :]]
    return et.fit(cells, **FIT_OPTIONS | {"time_unit": "<i>days</i>"})


@pytest.fixture(scope="module")
def report_path(markup_atlas, tmp_path_factory):
    return et.report.write(
        markup_atlas,
        tmp_path_factory.mktemp("report") / "report.html",
        title=TITLE,
        intervals=False,
    )


@pytest.fixture(autouse=True)
def _assert_no_errors_or_requests(driver):
    yield
    if driver.name == "chrome":  # geckodriver has no log
        assert driver.get_log("browser") == []
    assert driver.execute_script("return performance.getEntriesByType('resource')") == []


@pytest.fixture
def page(driver, report_path):
    if driver.current_url.partition("#")[0] != report_path.as_uri():
        open_page(driver, report_path)
    run_script(driver, "scrollTo(0, 0); location.hash = ''; await explorer.readFragment()")
    return driver


def find_element(page, selector):
    return page.find_element("css selector", selector)


def get_texts(page, selector):
    script = "return Array.from(document.querySelectorAll(arguments[0]), (e) => e.textContent)"
    return page.execute_script(script, selector)


def wait_until(page, condition):
    return WebDriverWait(page, 30, 0.05).until(lambda _: condition())


def click_type(page, name):
    page.find_elements("css selector", "#types button")[
        get_texts(page, "#types button").index(name)
    ].click()


def type_gene(page, text):
    find_element(page, "#gene").clear()
    find_element(page, "#gene").send_keys(text)


def hover_over_node(page, atlas, metacell, group):
    script = """
        const { geometry: { x, y }, frame } = explorer.network;
        const { left, top } = frame.getBoundingClientRect();
        return [left + x[arguments[1]], top + y[arguments[0]]].map(Math.round)"""
    actions = ActionChains(page, duration=0)
    location = run_script(page, script, atlas.obs_names.get_loc(metacell), group)
    actions.w3c_actions.pointer_action.move_to_location(*location)
    actions.perform()
    wait_until(page, lambda: get_texts(page, "#network .hovertext"))


def assert_trace_equals_library(page, atlas, name, group):
    backward, forward = (
        et.propagation.pull(atlas, name, stop=group),
        et.propagation.push(atlas, name, start=group),
    )
    expected = pd.concat([backward.iloc[:, :-1], forward], axis=1)
    shown = run_script(page, "return explorer.trace.mass.map((mass) => [...mass])")
    np.testing.assert_allclose(np.transpose(shown), expected, atol=1e-6)
    return expected


def get_series(page, chart):
    return dict(run_script(page, f"return {chart}.data.map(({{ name, y }}) => [name, y])"))


def read_canvas(page, canvas):
    return run_script(page, "return document.getElementById(arguments[0]).toDataURL()", canvas)


def test_clicking_a_type_traces_it_as_the_library_does(page, markup_atlas):
    blank = read_canvas(page, "traced-flows")
    mass = (
        pd.DataFrame(markup_atlas.obsm["fitted"])
        .groupby(markup_atlas.obs["cell_type"].to_numpy())
        .sum()
    )
    for name in MARKUP_NAMES[:3]:
        click_type(page, name)
        assert get_texts(page, "#trace-title") == [name]
        assert_trace_equals_library(page, markup_atlas, name, int(mass.loc[name].idxmax()))
    assert read_canvas(page, "traced-flows") != blank

    click_type(page, MARKUP_NAMES[0])
    group = int(np.flatnonzero(mass.loc[MARKUP_NAMES[0]])[1])
    Select(find_element(page, "#group")).select_by_index(group)
    expected = assert_trace_equals_library(page, markup_atlas, MARKUP_NAMES[0], group)
    fractions = expected[markup_atlas.obs["cell_type"] == MARKUP_NAMES[0]].sum()
    np.testing.assert_allclose(
        get_series(page, "composition")[MARKUP_NAMES[0]], fractions, atol=1e-6
    )
    find_element(page, "#clear").click()
    assert read_canvas(page, "traced-flows") == blank


def test_clicking_a_dot_traces_its_metacell_and_its_hover_is_as_typed(page, markup_atlas):
    mass = (
        markup_atlas.obsm["fitted"]
        * (markup_atlas.obs["cell_type"] == "<b>x</b>").to_numpy()[:, None]
    )
    row, group = map(int, np.unravel_index(mass.argmax(), mass.shape))
    metacell = markup_atlas.obs_names[row]
    hover_over_node(page, markup_atlas, metacell, group)
    assert get_texts(page, "#network .hovertext tspan.line")[0] == f"{metacell} · <b>x</b>"
    ActionChains(page).click().perform()
    wait_until(page, lambda: get_texts(page, "#trace-title") == [f"{metacell} · <b>x</b>"])
    assert_trace_equals_library(page, markup_atlas, metacell, group)


def test_a_label_of_the_network_can_be_clicked(page):
    label = get_texts(page, "#network .annotation-text").index(MARKUP_NAMES[0])
    location = page.find_elements("css selector", "#network .annotation")[label]
    ActionChains(page, duration=0).click(location).perform()
    wait_until(page, lambda: get_texts(page, "#trace-title") == [MARKUP_NAMES[0]])


def test_typing_a_gene_colors_the_network_and_draws_its_kinetics(page, markup_atlas):
    by_type = read_canvas(page, "all-flows")
    click_type(page, MARKUP_NAMES[1])
    expected = assert_trace_equals_library(
        page, markup_atlas, MARKUP_NAMES[1], run_script(page, "return explorer.selection.group")
    )
    for typed, gene in [("</script>", "</script>"), ("ihabp", "Hmmr;IHABP")]:
        type_gene(page, typed)
        wait_until(
            page, lambda gene=gene: get_texts(page, "#scale-name") == [f"{gene}, per 10,000 UMIs"]
        )
        values = 1e4 * markup_atlas[:, gene].X.toarray().ravel()
        drawn = get_series(page, "kinetics")["Along the trace"]
        np.testing.assert_allclose(
            drawn, values @ expected / expected.sum(), atol=0.004 * values.max()
        )
    assert read_canvas(page, "all-flows") != by_type
    type_gene(page, "<u>no")
    wait_until(page, lambda: get_texts(page, "#gene-message") == ["No gene is named <u>no."])
    assert read_canvas(page, "all-flows") == by_type


def test_names_appear_as_typed(page):
    assert page.title == TITLE
    assert get_texts(page, "h1") == [TITLE]
    for location in ("#types button", "#embryos-table td:first-child", "#network .annotation-text"):
        assert set(MARKUP_NAMES) <= set(get_texts(page, location)), location
    assert set(MARKUP_NAMES) <= set(get_texts(page, "#timing .legendtext"))
    assert get_texts(page, "#network .xtitle") == ["Time (<i>days</i>)"]
    assert get_texts(page, "main b, main i, main img:not([alt])") == []


@pytest.mark.parametrize("chart", ["kinetics", "timing", "mass"])
def test_hovers_show_names_as_typed(page, chart):
    script = """
        await explorer.searchGene("Hmmr");
        const chart = document.getElementById(arguments[0]);
        const shown = [];
        for (const start of arguments[1]) {
          const isMatch = ({ y }) => (text, i) => text.startsWith(start) && y[i] !== null;
          const curveNumber = chart.data.findIndex((series) => series.text?.some(isMatch(series)));
          const series = chart.data[curveNumber];
          const pointNumber = series.text.findIndex(isMatch(series));
          Plotly.Fx.hover(chart, [{ curveNumber, pointNumber }]);
          await new Promise((done) => setTimeout(done, 70));
          shown.push(chart.querySelector(".hovertext").textContent);
        }
        return shown"""
    starts = [
        name.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        for name in MARKUP_NAMES
    ]
    for name, shown in zip(MARKUP_NAMES, run_script(page, script, chart, starts), strict=True):
        assert shown.startswith(name)


def test_a_band_names_its_type_as_typed(page):
    click_type(page, "<b>x</b>")
    script = """
        const area = composition.querySelector(".nsewdrag");
        const { left, top, width, height } = area.getBoundingClientRect();
        const { times } = explorer.atlas.groups;
        const across = (times[explorer.selection.group] - times[0]) / (times.at(-1) - times[0]);
        return [left + 3 + across * (width - 6), top + height / 2].map(Math.round)"""
    actions = ActionChains(page, duration=0)
    actions.w3c_actions.pointer_action.move_to_location(*run_script(page, script))
    actions.perform()
    assert wait_until(page, lambda: get_texts(page, "#composition .hovertext"))[0].startswith(
        "<b>x</b>: up to 100%"
    )


def test_the_embryo_table_sorts_and_filters(page, markup_atlas):
    embryos = markup_atlas.uns["embryos"]
    assert get_texts(page, "#embryos-table td:first-child") == list(embryos.index)
    column = get_texts(page, "#embryos-table th").index("n_cells") + 1
    find_element(page, f"#embryos-table th:nth-child({column})").click()
    assert list(map(int, get_texts(page, f"#embryos-table td:nth-child({column})"))) == sorted(
        embryos["n_cells"]
    )
    find_element(page, "#embryo-filter").send_keys(embryos.index.max())
    assert embryos.index.max() in get_texts(page, "#embryos-table tr:not([hidden]) td:first-child")
    assert get_texts(page, "#embryos-table tr[hidden]")


def test_figures_load_and_zooming_moves_the_dots(page):
    widths = run_script(page, "return [...document.images].map((image) => image.naturalWidth)")
    assert len(widths) == 3
    assert min(widths) > 300
    script = """
        const before = explorer.network.geometry.rowHeight;
        await Plotly.relayout("network", { "yaxis.range": [20, 0] });
        const zoomed = explorer.network.geometry.rowHeight;
        document.querySelector("#network .modebar-btn").click();
        return [before, zoomed]"""
    before, zoomed = run_script(page, script)
    assert zoomed > 2 * before
    wait_until(
        page,
        lambda: (
            run_script(page, "return explorer.network.geometry.rowHeight") == pytest.approx(before)
        ),
    )


def test_the_dots_follow_the_axis_when_the_window_changes(page):
    script = """
        const tick = network.querySelector(".xtick:last-child text").getBoundingClientRect();
        const { geometry: { x }, frame } = explorer.network;
        const { left } = frame.getBoundingClientRect();
        return [left + x.at(-1), tick.left + tick.width / 2]"""
    size = page.get_window_size()
    wide = run_script(page, script)[0]
    for width, expected in [(1100, False), (size["width"], True)]:
        page.set_window_size(width, size["height"])
        wait_until(
            page, lambda expected=expected: (run_script(page, script)[0] == wide) == expected
        )
        dot, tick = run_script(page, script)
        assert dot == pytest.approx(tick, abs=1.5)


def test_two_stages_without_embryos_types_or_all_genes(driver, cells, tmp_path, monkeypatch):
    stages = ["<b>early</b>", "</script>"]
    pooled = cells[::3].copy()
    late = pooled.obs["true_time"] > 7.2
    pooled.obs["when"] = pd.Categorical.from_codes(late.astype(int), stages, ordered=True)
    atlas = et.fit(pooled, time_key="when")
    monkeypatch.setattr(_genes, "_BLOCK_BYTES", 10 * atlas.n_obs)
    open_page(driver, et.report.write(atlas, tmp_path / "report.html", gene_megabytes=0.005))
    assert get_texts(driver, "#embryos, #types button, #veins-figure, #status:not(:empty)") == []
    assert get_texts(driver, "#network .xtick text") == get_texts(driver, "#group option") == stages

    metacell = atlas.obs_names[atlas.obsm["fitted"][:, 1].argmax()]
    hover_over_node(driver, atlas, metacell, 1)
    ActionChains(driver).click().perform()
    wait_until(driver, lambda: get_texts(driver, "#trace-title") == [metacell])
    assert_trace_equals_library(driver, atlas, metacell, 1)

    first, last = run_script(
        driver, "const { names } = explorer.atlas.genes; return [names[0], names.at(-1)]"
    )
    type_gene(driver, first)
    wait_until(driver, find_element(driver, "#kinetics").is_displayed)
    type_gene(driver, last)
    wait_until(driver, lambda: "but not in this page" in get_texts(driver, "#gene-message")[0])


def download_file(page, selector, directory):
    for path in directory.iterdir():
        path.unlink()
    page.execute_script("document.querySelector(arguments[0]).click()", selector)

    def find_complete_file():
        paths = list(directory.iterdir())
        is_complete = len(paths) == 1 and paths[0].suffix in (".csv", ".svg", ".png")
        return is_complete and paths[0].stat().st_size and paths[0]

    return wait_until(page, find_complete_file)


@pytest.mark.parametrize(
    ("chart", "file_name", "legend"),
    [
        ("network", "Trace-of-Node-Notochord-at-", MARKUP_NAMES),
        ("composition", "Origins-and-fates-of-Node-Notochord-at-", MARKUP_NAMES[:1]),
        ("kinetics", "Hmmr-IHABP-along-the-trace-of-Node-Notochord", ["Along the trace"]),
        ("timing", "Time-of-each-embryo", MARKUP_NAMES),
        ("mass", "Observed-and-fitted-mass", MARKUP_NAMES),
    ],
)
def test_saved_figure_has_title_and_legend(page, download_directory, chart, file_name, legend):
    click_type(page, MARKUP_NAMES[0])
    run_script(page, "await explorer.searchGene('ihabp')")
    path = download_file(page, f"[data-figure={chart}]", download_directory)
    assert path.name.startswith(file_name)
    texts = ["".join(text.itertext()) for text in ET.parse(path).findall(".//{*}text")]
    assert set(legend) <= set(texts)
    assert any(text.replace(";", " ").startswith(file_name[:5].replace("-", " ")) for text in texts)


def test_saved_tables_equal_the_library_results(page, markup_atlas, download_directory):
    def read_table(name):
        return pd.read_csv(download_file(page, f"[data-table={name}]", download_directory))

    click_type(page, MARKUP_NAMES[0])
    group = run_script(page, "await explorer.searchGene('ihabp'); return explorer.selection.group")
    trace = assert_trace_equals_library(page, markup_atlas, MARKUP_NAMES[0], group)
    expected = trace.groupby(markup_atlas.obs["cell_type"].astype(str).to_numpy()).sum()
    fractions = read_table("composition").pivot(index="type", columns="time", values="fraction")
    np.testing.assert_allclose(fractions.loc[expected.index], expected, atol=1e-6)

    values = 1e4 * markup_atlas[:, "Hmmr;IHABP"].X.toarray().ravel()
    np.testing.assert_allclose(read_table("gene")["expression"], values, atol=0.004 * values.max())
    np.testing.assert_allclose(read_table("embryos")["time"], markup_atlas.uns["embryos"]["time"])
    total_flow = sum(flow.sum() for key, flow in markup_atlas.obsp.items() if "flow" in key)
    assert read_table("network")["flow"].sum() == pytest.approx(total_flow, rel=1e-5)


def test_saved_table_escapes_formulas(page, download_directory):
    rows = [["=1+1", -2], ["-3", None], ['a,"b"', 0.5]]
    run_script(
        page,
        "explorer.atlas.tables.groups = arguments[0]",
        {"title": "t", "columns": ["x", "y"], "rows": rows},
    )
    path = download_file(page, "[data-table=groups]", download_directory)
    assert path.read_text("utf-8-sig") == 'x,y\n\'=1+1,-2\n-3,\n"a,""b""",0.5\n'


def test_reloading_restores_the_view(page):
    state = """
        const { selection, gene, summaryGroup, network } = explorer;
        return [selection, gene?.name, summaryGroup, network.getZoom()]"""
    click_type(page, "a &amp; b<br>c")
    Select(find_element(page, "#summary-group")).select_by_index(1)
    run_script(
        page, "await explorer.searchGene('</script>'); await explorer.network.setZoom([30, 2])"
    )
    wait_until(page, lambda: "rows=" in page.current_url)
    find_element(page, 'nav a[href="#embryos"]').click()
    expected = run_script(page, state)
    assert expected[1:] == ["</script>", 1, [30, 2]]
    page.refresh()
    assert run_script(page, state) == expected


def test_fractions_list_every_type_and_sum_to_one(page, markup_atlas):
    click_type(page, MARKUP_NAMES[1])
    start = run_script(page, "return explorer.selection.group")
    trace = assert_trace_equals_library(page, markup_atlas, MARKUP_NAMES[1], start)
    for group, (_, mass) in enumerate(trace.items()):
        Select(find_element(page, "#summary-group")).select_by_index(group)
        names, percents = (get_texts(page, f"#fractions td:nth-child({k})") for k in (1, 2))
        assert set(markup_atlas.obs["cell_type"][mass > 1e-9]) <= set(names)
        total = sum(float(percent.removesuffix("%")) for percent in percents)
        assert total == pytest.approx(100, abs=0.05 * len(names))


def test_double_click_zooms_out_and_keeps_the_trace(page, markup_atlas):
    click_type(page, MARKUP_NAMES[0])
    row, group = np.unravel_index(
        markup_atlas.obsm["fitted"].argmax(), markup_atlas.obsm["fitted"].shape
    )
    zoom = """
        const row = explorer.network.rows[arguments[0]];
        await explorer.network.setZoom([row + 5, row - 5])"""
    run_script(page, zoom, int(row))
    hover_over_node(page, markup_atlas, markup_atlas.obs_names[row], int(group))
    ActionChains(page).double_click().perform()
    wait_until(page, lambda: run_script(page, "return explorer.network.getZoom()") is None)
    wait_until(page, lambda: get_texts(page, "#trace-title") == MARKUP_NAMES[:1])


def test_embryo_table_sorts_by_stage_order_and_filters_by_word(page, markup_atlas):
    embryos = markup_atlas.uns["embryos"]
    find_element(page, "#embryo-filter").clear()
    find_element(page, "#embryo-filter").send_keys("male")
    visible = get_texts(page, "#embryos-table tr:not([hidden]) td:first-child")
    assert set(visible) == set(embryos.index[embryos["sex"] == "male"])
    column = get_texts(page, "#embryos-table th").index("stage") + 1
    find_element(page, f"#embryos-table th:nth-child({column}) button").send_keys(Keys.ENTER)
    stages = get_texts(page, f"#embryos-table td:nth-child({column})")
    assert stages == list(embryos["stage"].sort_values().astype(object).fillna(""))
    page.refresh()


def test_legends_explain_every_color_and_symbol(page, markup_atlas):
    script = """
        await explorer.searchGene("Hmmr");
        const listColors = (data) => [...new Set(data.map((entry) => entry.line.color))].sort();
        const named = kinetics.data.filter((entry) => entry.showlegend);
        const marked = timing.data.filter((entry) => entry.marker.symbol);
        return [listColors(kinetics.data), listColors(named), marked.flatMap((entry) => entry.x)]"""
    drawn_colors, named_colors, marked_ranks = run_script(page, script)
    assert drawn_colors == named_colors
    embryos = markup_atlas.uns["embryos"]
    assert sorted(marked_ranks) == list(embryos["rank"][embryos["flag"] != ""].dropna())


def test_keyboard_traces_a_metacell(page):
    find_element(page, "#metacell").send_keys(Keys.ARROW_DOWN)
    first_name = get_texts(page, "#metacell option")[1]
    wait_until(page, lambda: get_texts(page, "#trace-title") == [first_name])


def test_narrow_window_clips_no_name(page):
    script = """
        const frame = document.getElementById("network-frame").getBoundingClientRect();
        const labels = [...document.querySelectorAll("#network .annotation-text")];
        const { scrollWidth, clientWidth } = document.documentElement;
        const isInside = (label) => label.getBoundingClientRect().left >= frame.left;
        const isNarrow = frame.width < 600 && scrollWidth <= clientWidth;
        return isNarrow && labels.length > 8 && labels.every(isInside)"""
    page.set_window_size(390, 800)
    try:
        wait_until(page, lambda: run_script(page, script))
    finally:
        page.set_window_size(*WINDOW_SIZE)
        page.refresh()


@pytest.mark.skipif(not shutil.which("pdftoppm"), reason="pdftoppm is not on PATH")
def test_printed_rows_are_beside_their_names(page, tmp_path):
    """A magenta name and the green bar of its rows must be printed at the same height."""
    script = """
        const label = document.querySelector("#network .annotation-text");
        const type = explorer.atlas.types.names.indexOf(label.textContent);
        Object.assign(label.style, { fill: "#ff00ff", stroke: "#ff00ff", strokeWidth: 2 });
        explorer.atlas.types.colors[type] = "#00ff00";
        explorer.network.drawTrace()"""
    run_script(page, script)
    options = PrintOptions()
    options.orientation, options.page_ranges = "landscape", ["1-2"]
    (tmp_path / "page.pdf").write_bytes(base64.b64decode(page.print_page(options)))
    page.refresh()
    subprocess.run(["pdftoppm", "-png", "-r", "100", "page.pdf", "page"], cwd=tmp_path, check=True)
    pixels = np.vstack([imread(path)[..., :3] for path in sorted(tmp_path.glob("*.png"))])
    name_row, bar_row = (
        np.nonzero(np.abs(pixels - color).max(axis=2) < 0.05)[0].mean()
        for color in ([1, 0, 1], [0, 1, 0])
    )
    assert name_row == pytest.approx(bar_row, abs=3)


def test_trace_shows_the_intervals_and_drivers_of_the_library(driver, tmp_path):
    cells = et.datasets.simulate_priming()
    atlas = et.fit(cells, time_key="time", cell_type_key="cell_type")
    open_page(driver, et.report.write(atlas, tmp_path / "report.html", n_jobs=1))
    click_type(driver, "Progenitor")
    Select(find_element(driver, "#group")).select_by_index(0)
    expected = et.robustness.intervals(
        atlas,
        lambda replica: et.propagation.transitions(replica, normalize="forward").loc["Progenitor"],
        bounds=(0, 1),
        uncertainty="model",
        n_jobs=1,
    )
    names, intervals = (get_texts(driver, f"#fractions td:nth-child({k})") for k in (1, 3))
    bounds = [list(map(float, interval.split("–"))) for interval in intervals]
    np.testing.assert_allclose(bounds, 100 * expected.loc[names, ["low", "high"]], atol=0.1)

    assert "No replicate embryos" in find_element(driver, "body").text

    click_type(driver, "Fate A")
    drivers = et.propagation.find_drivers(atlas, "Fate A").query("effect > 0")
    assert get_texts(driver, "#drivers button")[:3] == list(drivers.index[:3])
