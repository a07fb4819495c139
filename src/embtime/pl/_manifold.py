"""The manifold in two dimensions: metacells, their edges, and single cells around them."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from scipy import sparse
from scipy.spatial import KDTree

from embtime._atlas.accessors import (
    get_category_colors,
    get_flows,
    get_group_times,
    get_metadata,
    get_time_groups,
    has_flows,
)
from embtime._atlas.cells import get_group_codes, get_metacell_codes
from embtime._atlas.colors import MISSING_COLOR
from embtime._atlas.schema import check_atlas
from embtime._data.columns import parse_labels
from embtime._data.messages import check_range
from embtime.errors import InputError
from embtime.pl._accessors import read_coordinates
from embtime.pl._axes import get_axis_length
from embtime.pl._colors import (
    Panels,
    is_numeric_column,
    map_column_colors,
    map_metacell_colors,
    map_times,
    read_color_values,
)
from embtime.pl._graph_layout import compute_affinities, compute_layout, select_edges
from embtime.pl._style import build_palette, escape_label, get_axes, get_category_palette

#: The standard deviation of cells around their metacell, relative to the metacells' spacing.
_CELL_JITTER = 0.4
_PANEL_SIZE = 2.2  # inches


def manifold(
    atlas: AnnData,
    color: str | None = "cell_type",
    *,
    basis: str | None = None,
    cells: AnnData | None = None,
    n_edges: int | None = 3,
    ax: Axes | None = None,
) -> Axes:
    """Draw the metacells, with areas proportional to their cells, and the manifold's edges.

    With `cells`, this is Figure 1F of Mittnenzweig et al. 2021, Cell 184:2825.

    Parameters
    ----------
    atlas
        An atlas with a manifold.
    color
        A column of ``atlas.obs``, such as ``"cell_type"`` or ``"mean_time"``, or a gene. With
        `cells`, also ``"time_group"`` or a column of ``cells.obs``, which takes precedence.
    basis
        Coordinates in ``atlas.obsm``, such as ``"X_umap"``. The default is a deterministic
        force-directed layout of the manifold's edges and the flows; it does not use the types.
    cells
        The cells that the atlas was fitted to. Each is drawn at a random offset from its metacell.
    n_edges
        The number of strongest edges drawn per metacell, in addition to a spanning forest.
        ``None`` draws every edge.
    ax
        Axes to draw on; by default those of a new figure.
    """
    points, edges = _compute_graph(atlas, basis, n_edges)
    values = _read_values(atlas, cells, color)
    ax = get_axes(ax, (8, 6))
    colors = _map_colors(ax, atlas, cells, color, values)
    _draw_edges(ax, points, edges)
    if cells is None:
        cell_counts = atlas.obs["n_cells"].to_numpy(float)
        areas = _compute_node_area(ax, atlas.n_obs) * cell_counts / cell_counts.mean()
        _draw_nodes(ax, points, areas, colors)
    else:
        draw_cells(ax, _jitter_cells(atlas, cells, points), colors)
        area = _compute_node_area(ax, atlas.n_obs) / 12
        ax.scatter(points[:, 0], points[:, 1], area, "0.15", lw=0, zorder=3)
    return ax


def manifold_by_group(
    atlas: AnnData,
    color: str | None = "cell_type",
    *,
    basis: str | None = None,
    cells: AnnData | None = None,
    n_edges: int | None = 3,
    ax: Sequence[Axes] | np.ndarray | None = None,
) -> list[Axes]:
    """Draw the manifold once per time group, with areas proportional to the observed fractions.

    With `cells`, this is Figure 2A of Mittnenzweig et al. 2021, Cell 184:2825.

    Parameters
    ----------
    atlas, color, basis, cells, n_edges
        As in :func:`manifold`.
    ax
        Axes, at least one for each group; by default those of a new figure.

    Returns
    -------
    The axes of each group.
    """
    points, edges = _compute_graph(atlas, basis, n_edges)
    check_atlas(atlas, "times")
    values, labels = _read_values(atlas, cells, color), get_time_groups(atlas)["label"]
    panels = _get_panels(ax, len(labels))
    colors = _map_colors(panels if ax is None else panels[-1], atlas, cells, color, values)
    for panel, label in zip(panels, labels, strict=True):
        _draw_edges(panel, points, edges)
        panel.set_title(escape_label(label), fontsize=10)
    if cells is None:
        observed = np.asarray(atlas.obsm["observed"])
        typical_fraction = (observed**2).sum() / observed.sum()
        unit_area = 1.5 * _compute_node_area(panels[0], atlas.n_obs) / typical_fraction
        for panel, fractions in zip(panels, observed.T, strict=True):
            _draw_nodes(panel, points, unit_area * fractions, colors)
    else:
        coordinates, groups = _jitter_cells(atlas, cells, points), get_group_codes(cells, atlas)
        for group, panel in enumerate(panels):
            panel.update_datalim(coordinates[np.isfinite(coordinates[:, 0])])  # equal limits
            draw_cells(panel, coordinates[groups == group], colors[groups == group], cells.n_obs)
    return panels


def compute_cell_layout(atlas: AnnData, cells: AnnData) -> np.ndarray:
    """Return the cells' coordinates in :func:`manifold`; NaN for cells without a metacell."""
    return _jitter_cells(atlas, cells, _compute_graph(atlas, None, None)[0])


def draw_cells(
    ax: Axes, coordinates: np.ndarray, colors: np.ndarray, total_count: int | None = None
) -> None:
    """Draw cells in a fixed random order, at a size that suits `total_count` of them."""
    order = np.random.default_rng(0).permutation(len(coordinates))
    order = order[np.isfinite(coordinates[order]).all(axis=1)]
    side = _get_side_length(ax)
    area = np.clip(0.6 * side**2 / (total_count or len(coordinates)), 0.8, 30)
    x, y = coordinates[order].T
    ax.scatter(x, y, area, colors[order], lw=0, zorder=2, rasterized=True, gid="cells")
    ax.set_aspect("equal", adjustable="datalim")
    ax.set(xticks=[], yticks=[], frame_on=False)


def _compute_graph(
    atlas: AnnData, basis: str | None, n_edges: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the metacells' coordinates, and the two endpoints of each edge to draw."""
    check_atlas(atlas, "manifold")
    if n_edges is not None:
        check_range("n_edges", n_edges, 0)
    lengths = sparse.csr_array(atlas.obsp["manifold_distances"], dtype=float)
    lengths = sparse.csr_array(lengths.maximum(lengths.T))
    lengths.eliminate_zeros()
    affinities = compute_affinities(lengths, get_flows(atlas) if has_flows(atlas) else ())
    if basis is None:
        points = compute_layout(affinities)
    else:
        points = read_coordinates(atlas, basis, "atlas")
    return points, select_edges(lengths, affinities, n_edges)


def _jitter_cells(atlas: AnnData, cells: AnnData, points: np.ndarray) -> np.ndarray:
    metacells = get_metacell_codes(cells, atlas)
    spacing = np.median(KDTree(points).query(points, 2)[0][:, 1])
    offsets = np.random.default_rng(0).normal(0, _CELL_JITTER * spacing, (cells.n_obs, 2))
    return np.where(metacells[:, None] >= 0, points[metacells] + offsets, np.nan)


def _read_values(atlas: AnnData, cells: AnnData | None, color: str | None) -> pd.Series | None:
    """Return the values that `color` names: one per cell if `cells` has them, else per metacell."""
    if cells is None:
        return read_color_values(atlas, color)
    get_metacell_codes(cells, atlas)  # raises on other cells, before a figure is opened
    if color == "time_group":
        times = np.append(get_group_times(atlas), np.nan)
        return pd.Series(times[get_group_codes(cells, atlas)], cells.obs_names)
    key = _find_cell_column(atlas, cells, color)
    return read_color_values(atlas, color) if key is None else cells.obs[key]


def _find_cell_column(atlas: AnnData, cells: AnnData, color: str | None) -> str | None:
    key = get_metadata(atlas).keys.cell_type_key if color == "cell_type" else color
    return key if isinstance(key, str) and key in cells.obs else None


def _map_colors(
    ax: Panels, atlas: AnnData, cells: AnnData | None, color: str | None, values: pd.Series | None
) -> np.ndarray:
    """Map a result of `_read_values` to an RGBA row per cell, or without `cells` per metacell."""
    if cells is None:
        return map_metacell_colors(ax, atlas, values)
    if values is not None and color == "time_group":
        return map_times(ax, atlas, values.to_numpy())
    if (key := _find_cell_column(atlas, cells, color)) is None:
        return map_metacell_colors(ax, atlas, values)[get_metacell_codes(cells, atlas)]
    column = cells.obs[key]
    if is_numeric_column(column):
        return map_column_colors(ax, column)
    # A type has its color in the atlas; one without a metacell has a color that no other has.
    is_type = color not in atlas.obs and key == get_metadata(atlas).keys.cell_type_key
    atlas_key = "cell_type" if is_type else str(color)
    atlas_palette = get_category_palette(atlas, atlas_key) if atlas_key in atlas.obs else {}
    palette = build_palette(dict.fromkeys([*atlas_palette, *parse_labels(column).categories]))
    if get_category_colors(cells, key):
        palette |= get_category_palette(cells, key)
    return map_column_colors(ax, column.rename(""), palette | atlas_palette)


def _get_panels(ax: Sequence[Axes] | np.ndarray | None, panel_count: int) -> list[Axes]:
    if ax is not None:
        panels = list(np.ravel(np.asarray(ax, object)))
        if len(panels) < panel_count:
            raise InputError(
                f"`ax` has {len(panels)} axes. Pass one for each of the {panel_count} groups."
            )
        return panels[:panel_count]
    column_count = min(panel_count, int(np.ceil((1.6 * panel_count) ** 0.5)))
    row_count = -(-panel_count // column_count)
    size = (_PANEL_SIZE * (column_count + 1), max(_PANEL_SIZE * row_count, 4))
    figure = plt.figure(figsize=size, layout="constrained")
    return [
        figure.add_subplot(row_count, column_count, index + 1, xticks=[], yticks=[])
        for index in range(panel_count)
    ]


def _get_side_length(ax: Axes) -> float:
    """Return the shorter side of the axes in points, allowing for a legend beside them."""
    return min(0.75 * get_axis_length(ax, "x"), get_axis_length(ax, "y"))


def _compute_node_area(ax: Axes, metacell_count: int) -> float:
    """Return the area of an average metacell, in square points."""
    side = _get_side_length(ax)
    return 0.1 * side**2 / max(metacell_count, 80)


def _draw_edges(ax: Axes, points: np.ndarray, edges: np.ndarray) -> None:
    # One line with NaN breaks renders far faster than a path per edge.
    vertices = np.concatenate([points[edges], np.full((len(edges), 1, 2), np.nan)], axis=1)
    width = np.clip(get_axis_length(ax, "y") / 30 / len(points) ** 0.5, 0.3, 1)
    ax.plot(*vertices.reshape(-1, 2).T, color=MISSING_COLOR, lw=width, zorder=1, gid="edges")
    ax.set_aspect("equal", adjustable="datalim")
    ax.set(xticks=[], yticks=[], frame_on=False)


def _draw_nodes(ax: Axes, points: np.ndarray, areas: np.ndarray, colors: np.ndarray) -> None:
    order = np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)]
    x, y = points[order].T
    nodes = ax.scatter(x, y, areas[order], colors[order], edgecolors="0.2", zorder=2)
    nodes.set(linewidth=0.05 * areas[order] ** 0.5, gid="nodes")
