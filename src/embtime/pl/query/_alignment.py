"""The warp between two time courses, and the lineages and genes that depart from it."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import FuncFormatter

from embtime._data.messages import check_choice, check_range
from embtime.errors import InputError
from embtime.pl._style import escape_label, get_axes
from embtime.pl.query._utils import BAND_COLOR, LINE_COLOR, check_table, draw_markers, format_unit

_LEAD_COLOR, _LAG_COLOR = "#2166ac", "#b2182b"
_MAX_QVALUE = 0.05
#: log2; the color scale of tempo spans this much on each side of its median.
_TEMPO_RANGE = 1.0


def warp(alignment: pd.DataFrame, *, identity: bool = False, ax: Axes | None = None) -> Axes:
    """Draw the equivalent ages of two courses with their 90% band, colored by relative tempo.

    Parameters
    ----------
    alignment
        The result of ``et.query.align_times``. Flagged times are hollow.
    identity
        Whether to draw the line of equal times, for courses on one clock.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    columns = ["query_time", "reference_time", "low", "high", "tempo", "flag"]
    check_table(alignment, columns, "align_times")
    table = alignment.dropna(subset="reference_time")
    if table.empty:
        raise InputError("No row of `alignment` has a `reference_time`. Pass the whole table.")
    ax, x, y = get_axes(ax, (5.5, 4.2)), table["query_time"], table["reference_time"]
    ax.fill_between(x, table["low"], table["high"], color=BAND_COLOR, linewidth=0)
    if identity:
        ax.plot(x, x, color=LINE_COLOR, linestyle="--", linewidth=1, label="Equal times")
        ax.legend(frameon=False, fontsize="small")
    ax.plot(x, y, color="black", linewidth=1)
    log_tempo = np.log2(table["tempo"].clip(lower=np.finfo(float).tiny))
    center = log_tempo.median()
    scale = ScalarMappable(Normalize(center - _TEMPO_RANGE, center + _TEMPO_RANGE), "viridis")
    colors = np.asarray(scale.to_rgba(log_tempo.to_numpy()))
    faces = np.where((table["flag"].fillna("") == "").to_numpy()[:, None], colors, 1.0)
    ax.scatter(x, y, s=20, facecolors=faces, edgecolors=colors.tolist(), zorder=3)
    ax.figure.colorbar(
        scale,
        ax=ax,
        label="Tempo (reference time per query time)",
        shrink=0.8,
        ticks=center + _TEMPO_RANGE * np.linspace(-1, 1, 5),
        format=FuncFormatter(lambda value, _: f"{2**value:.2g}"),
    )
    ax.set_xlabel(f"Query time{format_unit(alignment.attrs.get('query_unit'))}")
    ax.set_ylabel(f"Reference time{format_unit(alignment.attrs.get('reference_unit'))}")
    return ax


def heterochrony(
    lags: pd.DataFrame, *, kind: str | None = None, max_rows: int = 25, ax: Axes | None = None
) -> Axes:
    """Draw the lags of lineages or genes behind the warp, with their 90% intervals.

    Parameters
    ----------
    lags
        The result of ``et.query.find_heterochrony``. Rows with a q-value below 0.05 are colored,
        and flagged rows are hollow.
    kind
        ``"lineage"`` or ``"gene"``; by default, that of the first row.
    max_rows
        The number of rows with the strongest evidence to draw.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    columns = ["kind", "name", "lag", "low", "high", "pvalue", "qvalue", "flag"]
    check_table(lags, columns, "find_heterochrony")
    check_range("max_rows", max_rows, 1)
    table = lags.dropna(subset="lag")
    if table.empty:
        raise InputError("No row of `lags` has a lag, since none changes in the reference.")
    kind = table["kind"].iloc[0] if kind is None else kind
    check_choice("kind", kind, table["kind"].unique())
    table = table[table["kind"] == kind].nsmallest(max_rows, "pvalue").sort_values("lag")
    ax, rows = get_axes(ax, (6, max(1.2 + 0.22 * len(table), 2.2))), np.arange(len(table))
    colors = np.where(table["lag"] > 0, _LAG_COLOR, _LEAD_COLOR)
    colors = np.where(table["qvalue"] < _MAX_QVALUE, colors, LINE_COLOR)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.hlines(rows, table["low"], table["high"], colors=list(colors), linewidth=1.2)
    for color in np.unique(colors):
        members = table[colors == color]
        is_filled = members["flag"].fillna("") == ""
        draw_markers(ax, members["lag"], rows[colors == color], color, is_filled, "")
    ax.set_yticks(rows, map(escape_label, table["name"]))
    ax.set_ylim(-0.6, len(rows) - 0.4)
    ax.set_xlabel(f"Lag in the query{format_unit(lags.attrs.get('time_unit'))}")
    return ax
