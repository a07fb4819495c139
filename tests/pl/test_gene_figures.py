"""Figures of fates and their genes, on an atlas whose flows and expression are constructed.

One metacell per type carries flow. The root sends 30% of its mass to `_x` and 20% to `$x$` in
the second step, and the rest to `$x$` in the last.
"""

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgba
from scipy import sparse

import embtime as et
from embtime._atlas.colors import MISSING_COLOR

ROOT, FIRST, SECOND = "Node/Notochord", "_x", "$x$"
LOW, HIGH = 2.0**-10 - 1e-5, 2.0**-6 - 1e-5  # log2 expression of −10 and −6


@pytest.fixture(scope="module")
def known(small):
    atlas = small.copy()
    rows = atlas.obs_names.get_indexer(["m00", "m27", "m17"])
    steps = np.zeros((4, 3, 3))
    steps[0, 0, 0] = 1
    steps[1, 0] = 0.5, 0.3, 0.2
    steps[2] = steps[3] = np.diag([0.5, 0.3, 0.2])
    steps[3, 0] = 0, 0, 0.5
    embedding = sparse.csr_array(np.eye(atlas.n_obs)[:, rows])
    for step, flows in enumerate(steps):
        atlas.obsp[f"flow_{step}"] = embedding @ sparse.csr_array(flows) @ embedding.T
    atlas.obsm["fitted"] = embedding @ np.vstack([steps.sum(axis=2), steps[-1].sum(axis=0)]).T
    # "g1" marks `_x` and "g2" marks `$x$`; every other gene is constant.
    atlas.X = np.full(atlas.shape, LOW)
    for gene, name in (("g1", FIRST), ("g2", SECOND)):
        atlas.X[atlas.obs["cell_type"] == name, atlas.var_names.get_loc(gene)] = HIGH
    atlas.uns["cell_type_colors"] = ["green", "blue", "red"]
    return atlas


def get_texts(labels):
    return [label.get_text().replace("\\", "") for label in labels]


def get_band(ax, index, time):
    """Return the lower and upper limit of the band `index` at `time`."""
    x, y = ax.collections[index].get_paths()[0].vertices.T
    return y[x == time].min(), y[x == time].max()


def test_commitment_stacks_first_exits(known):
    ax = et.pl.commitment(known, ROOT)
    bars = {container[0].get_gid(): container for container in ax.containers}
    assert list(bars[FIRST].datavalues) == pytest.approx([0.3, 0.3, 0, 0])
    assert list(bars[SECOND].datavalues) == pytest.approx([0.7, 0.7, 1, 1])
    assert sorted(bars[name][0].get_y() for name in (FIRST, SECOND))[0] == pytest.approx(0)
    assert bars[FIRST][0].get_facecolor() == to_rgba("red")
    assert set(get_texts(ax.get_legend().get_texts())) == {FIRST, SECOND}


def test_commitment_omits_groups_in_which_the_set_has_vanished(known):
    atlas = known.copy()
    atlas.obsm["fitted"][atlas.obs_names.get_loc("m00"), 3] = 0.001
    assert len(et.pl.commitment(atlas, ROOT).containers[0]) == 3


def test_gene_trends_draws_lineages_in_type_colors(known, get_artist):
    ax = et.pl.gene_trends(known, [FIRST, SECOND], "g1")
    assert get_artist(ax, FIRST).get_ydata() == pytest.approx([-10, -10, -6, -6, -6])
    assert get_artist(ax, SECOND).get_ydata() == pytest.approx([-10] * 5)
    assert [to_rgba(line.get_color()) for line in ax.lines] == [to_rgba("red"), to_rgba("blue")]
    last = et.propagation.compute_gene_trends(known, FIRST, "g1").iloc[-1]
    assert get_band(ax, 0, 4) == pytest.approx(np.log2([1e-5 + last["low"], 1e-5 + last["high"]]))
    assert not et.pl.gene_trends(known, FIRST, "g1", band=None).collections


def test_factor_kinetics_shades_standard_deviation(known):
    ax = et.pl.factor_kinetics(known, "g2")
    # Of the paths to `$x$`, 2/7 have arrived in groups 2 and 3.
    mean, deviation = LOW + 2 / 7 * (HIGH - LOW), (HIGH - LOW) * np.sqrt(2 * 5) / 7
    expected = np.log2(1e-5 + np.array([LOW, LOW, mean, mean, HIGH]))
    assert ax.lines[0].get_ydata() == pytest.approx(expected)
    assert get_band(ax, 0, 2)[1] == pytest.approx(np.log2(1e-5 + mean + deviation))
    assert get_band(ax, 0, 0) == pytest.approx((-10, -10))


def test_gene_flow_joins_metacells_to_main_sources(known, get_artist):
    times = known.obs["mean_time"]
    segments = get_artist(et.pl.gene_flow(known, "g1"), "edges").get_segments()
    expected = [[(times["m00"], -10), (times[m], y)] for m, y in (("m17", -10), ("m27", -6))]
    assert np.array(segments) == pytest.approx(np.array(expected))
    ax = et.pl.gene_flow(known, "g1", within=[ROOT, FIRST])
    assert np.array(get_artist(ax, "edges").get_segments()) == pytest.approx(np.array(expected[1:]))
    assert get_texts(ax.get_legend().get_texts()) == [ROOT, FIRST]


def test_transition_genes_selects_each_transitions_gene(known):
    ax = et.pl.transition_genes(known)
    assert np.array(ax.images[0].get_array()) == pytest.approx(4 * np.eye(2))
    pairs = zip(get_texts(ax.get_yticklabels()), get_texts(ax.get_xticklabels()), strict=True)
    assert dict(pairs) == {"g1": f"{ROOT} → {FIRST}", "g2": f"{ROOT} → {SECOND}"}


def test_factor_figures_recover_an_exact_pair(small, get_artist):
    atlas = small.copy()
    first, second, third = np.random.default_rng(0).uniform(-10, -6, (3, atlas.n_obs))
    atlas.X = np.full(atlas.shape, LOW)
    atlas.X[:, 2:6] = 2 ** np.column_stack([first, second, third, first + second + 8]) - 3e-5
    table = et.propagation.factor_regression(atlas, ["g0", "g1", "g2"], min_range=1, n_jobs=1)
    r2 = np.corrcoef([first + second, first, second, third])[0, 1:].max() ** 2
    ax = et.pl.factor_regression(table)
    assert list(get_artist(ax, "genes").get_offsets()[0]) == pytest.approx([r2, 1])
    assert get_texts(ax.texts) == ["g3"]
    control = get_artist(et.pl.factor_regression(table, kind="control"), "genes").get_offsets()
    assert list(control[0]) == pytest.approx([table["control_gain"].item(), 1 - r2])

    ax = et.pl.factor_model(atlas, "g3", ["g0", "g1"])
    fitted, observed = np.array(get_artist(ax, "metacells").get_offsets()).T
    assert observed == pytest.approx(first + second + 8)
    assert fitted == pytest.approx(observed)
    assert ax.get_title("right") == "R² = 1.00"


def test_flow_correlation_boxes_cover_independent_blocks(small, get_artist):
    atlas, blocks = small.copy(), np.arange(12) % 3
    weights = np.random.default_rng(0).uniform(1, 2, (12, 12))
    for step in range(4):
        atlas.obsp[f"flow_{step}"] = sparse.csr_array(weights * (blocks == blocks[:, None]))
    ax = et.pl.flow_correlation(atlas, et.propagation.flow_clusters(atlas, n_clusters=3))
    in_box = np.zeros((12, 12), bool)
    for path in get_artist(ax, "clusters").get_paths():
        box = slice(round(path.vertices.min() + 0.5), round(path.vertices.max() + 0.5))
        in_box[box, box] = True
    assert in_box.sum() == 3 * 4**2
    np.testing.assert_array_equal(ax.images[0].get_array() >= 0, in_box)


def test_drivers_draws_most_significant_genes_of_each_sign(small, get_artist):
    table = pd.DataFrame(
        {
            "effect": [1, 3, 9, -2, -1, 0],
            "pvalue": [1e-9, 1e-5, 0.01, 1e-4, 0.5, 1],
            "qvalue": [1e-8, 1e-4, 0.02, 1e-3, 0.6, 1],
            "onset": [0, 4, 1, np.nan, 2, np.nan],
        },
        list("abcdef"),
    )
    ax = et.pl.drivers(small, table, n_genes=2)
    assert get_texts(ax.get_yticklabels()) == ["b", "a", "e", "d"]
    points = get_artist(ax, "genes")
    assert list(points.get_offsets()[:, 0]) == [3, 1, -1, -2]
    expected = [to_rgba(color) for color in ("#fde725", "#440154", "white", MISSING_COLOR)]
    assert points.get_facecolors() == pytest.approx(np.array(expected), abs=0.01)
    assert ax.get_title("right") == "4 of 6 genes at q < 0.1"
    ax = et.pl.drivers(small, table.assign(pvalue=np.nan, qvalue=np.nan, compared="outcomes"))
    assert ax.get_title("right") == "Too few metacells for a test"
    assert "between outcomes" in ax.get_xlabel()
