"""The layout of the manifold, and single cells and their fates on it."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgba, to_rgba_array
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist, pdist

import embtime as et
from embtime._atlas.colors import MISSING_COLOR, get_category_palette
from embtime.errors import FormatError, InputError, MissingKeyError
from embtime.pl._graph_layout import compute_affinities, compute_layout, select_edges


def build_path(node_count):
    return sparse.diags_array([np.ones(node_count - 1)] * 2, offsets=[1, -1])


def compute_purity(points, labels):
    """Return the fraction of each point's five nearest neighbors that have its label."""
    neighbors = KDTree(points).query(points, 6)[1][:, 1:]
    return (labels[neighbors] == labels[:, None]).mean()


def test_layout_unrolls_paths_and_separates_components():
    lengths = sparse.csr_array(sparse.block_diag([build_path(150), build_path(150), [[0]]]))
    lengths.eliminate_zeros()
    points = compute_layout(compute_affinities(lengths))
    assert np.corrcoef(pdist(points[:150]), pdist(np.arange(150)[:, None]))[0, 1] > 0.8
    assert pdist(points[:150])[pdist(np.arange(150)[:, None]) >= 30].min() > 3
    assert cdist(points[:150], points[150:]).min() > 3


@pytest.mark.parametrize("stage_count", [10, 40])  # the second samples its repulsion
def test_layout_separates_lineages_that_only_flows_distinguish(stage_count):
    """Each stage is a clique across four lineages, and the flows stay within a lineage."""
    rng = np.random.default_rng(0)
    stages, lineages, _ = np.indices((stage_count, 4, 5)).reshape(3, -1)
    lag, is_same_lineage = stages - stages[:, None], lineages == lineages[:, None]
    lengths = np.triu((lag == 0) | (lag == 1) & is_same_lineage, 1) * rng.uniform(1, 2, lag.shape)
    lengths = sparse.csr_array(lengths + lengths.T)
    is_flow = (lag == 1) & is_same_lineage
    flows = [sparse.csr_array(1.0 * (is_flow & (stages == k))) for k in range(1, stage_count)]
    points = compute_layout(compute_affinities(lengths, flows))
    assert compute_purity(points, lineages) > 0.75
    assert compute_purity(compute_layout(compute_affinities(lengths)), lineages) < 0.5
    assert pdist(points).min() > 0.5


def test_select_edges_preserves_connectivity():
    clique = np.ones((6, 6)) - np.eye(6)
    lengths = sparse.block_diag([clique, clique]).toarray()
    lengths[0, 6] = lengths[6, 0] = 10
    lengths = sparse.csr_array(lengths)
    affinities = compute_affinities(lengths)
    assert len(select_edges(lengths, affinities, None)) == 31
    edges = select_edges(lengths, affinities, 1)
    assert len(edges) < 20
    assert lengths[edges[:, 0], edges[:, 1]].all()
    graph = sparse.coo_array((np.ones(len(edges)), tuple(edges.T)), (12, 12))
    assert connected_components(graph)[0] == 1


@pytest.mark.filterwarnings("ignore:No metacell is mostly")
def test_manifold_separates_amphioxus_lineages(reference_data, get_artist):
    cells = ad.read_h5ad(reference_data / "amphioxus_ma2022.h5ad")[::3].copy()
    atlas = et.fit(cells, time_key="stage", cell_type_key="cell_type", n_jobs=1)
    nodes = get_artist(et.pl.manifold(atlas), "nodes")
    types = np.unique(nodes.get_facecolors(), axis=0, return_inverse=True)[1].ravel()
    assert compute_purity(np.array(nodes.get_offsets()), types) > 0.75


def test_manifold_draws_cells_around_their_metacells(small, small_cells, get_artist):
    atlas = small.copy()
    atlas.obsm["X_line"] = np.column_stack([np.arange(12.0), np.zeros(12)])
    small_cells.obs["row"] = atlas.obs_names.get_indexer(small_cells.obs["state"])
    points = get_artist(et.pl.manifold(atlas, "row", basis="line", cells=small_cells), "cells")
    colors = np.unique(points.get_facecolors(), axis=0, return_inverse=True)[1].ravel()
    x = pd.Series(np.array(points.get_offsets())[:, 0]).groupby(colors).agg(["mean", "size"])
    x = x.sort_values("mean")
    assert x["mean"].to_numpy() == pytest.approx(np.arange(12), abs=0.2)
    assert list(x["size"]) == list(atlas.obs["n_cells"])


@pytest.mark.parametrize("key", ["cell_type", "kind"])
def test_manifold_colors_cells_as_their_type(small, small_cells, get_artist, key):
    atlas = small.copy()
    atlas.uns["cell_type_colors"] = ["red", "green", "blue"]
    colors = get_artist(et.pl.manifold(atlas, key, cells=small_cells), "cells").get_facecolors()
    for name, color in get_category_palette(atlas, "cell_type").items():
        assert (colors == to_rgba(color)).all(axis=1).sum() == sum(small_cells.obs["kind"] == name)
    with pytest.raises(FormatError, match="other cells"):
        et.pl.manifold(small, cells=small_cells[:10])


def test_manifold_by_group_draws_each_groups_cells(small, small_cells, get_artist):
    panels = et.pl.manifold_by_group(small, "time_group", cells=small_cells)
    colors = [get_artist(panel, "cells").get_facecolors() for panel in panels]
    assert [len(group_colors) for group_colors in colors] == [400] * 5
    assert len(np.unique(np.vstack(colors), axis=0)) == 5
    assert len({tuple(panel.dataLim.bounds) for panel in panels}) == 1


@pytest.fixture
def fate_cells():
    """Four cells on a line: certain of A/B, certain of C, undecided, and an outlier."""
    fates = pd.Categorical(["A/B", "C", "C", None], ["A/B", "C"])
    cells = ad.AnnData(obs=pd.DataFrame({"fates": fates}, list("wxyz")))
    probabilities = [[1, 0], [0, 1], [0.4, 0.6], [np.nan, np.nan]]
    cells.obsm["fates"] = pd.DataFrame(probabilities, cells.obs_names, ["A_B", "C"])
    cells.obsm["X_umap"] = np.column_stack([np.arange(4), np.zeros(4)])
    cells.uns.update(fates_labels=np.array(["A/B", "C"]), fates_colors=["red", "blue"])
    return cells


def get_colors_by_x(points):
    return points.get_facecolors()[np.argsort(np.array(points.get_offsets())[:, 0])]


def test_fates_fades_type_colors_with_probability(fate_cells, get_artist):
    red, blue, gray = to_rgba_array(["red", "blue", MISSING_COLOR])
    ax = et.pl.fates(fate_cells)
    expected = np.array([red, blue, 0.6 * blue + 0.4 * gray])
    assert get_colors_by_x(get_artist(ax, "cells")) == pytest.approx(expected)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["A/B", "C"]
    single = get_artist(et.pl.fates(fate_cells, "A/B"), "cells")
    assert get_colors_by_x(single) == pytest.approx(np.array([red, gray, 0.4 * red + 0.6 * gray]))


def test_fates_preserves_colors_in_a_subset(fate_cells, get_artist):
    points = get_artist(et.pl.fates(fate_cells[1:2].copy()), "cells")
    assert points.get_facecolors() == pytest.approx(to_rgba_array("blue"))


def test_fates_raises_on_unknown_type_or_basis(fate_cells):
    with pytest.raises(InputError, match="A/B"):
        et.pl.fates(fate_cells, "D")
    with pytest.raises(MissingKeyError, match="X_umap"):
        et.pl.fates(fate_cells, basis="tsne")


def test_fates_uses_layout_and_palette_of_atlas(small, small_cells, get_artist):
    with pytest.raises(MissingKeyError, match="Pass `atlas`"):
        et.pl.fates(small_cells)
    ax = et.pl.fates(small_cells, atlas=small)
    layout = get_artist(et.pl.manifold(small, cells=small_cells), "cells").get_offsets()
    np.testing.assert_array_equal(get_artist(ax, "cells").get_offsets(), layout)
    palette, legend = get_category_palette(small, "cell_type"), ax.get_legend()
    for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=True):
        assert to_rgba(handle.get_color()) == to_rgba(palette[text.get_text().replace("\\", "")])


def test_layout_keeps_isolated_nodes_near_the_largest_component():
    lengths = sparse.csr_array(np.pad(np.ones((20, 20)) - np.eye(20), (0, 2)))
    points = compute_layout(compute_affinities(lengths))
    assert cdist(points[20:], points[:20]).min(axis=1).max() < pdist(points[:20]).max() / 2
