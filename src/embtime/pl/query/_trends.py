"""Composition and expression over time, and the confidence of the cells' labels."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from embtime._data.messages import format_names
from embtime.errors import InputTypeError, MissingKeyError
from embtime.pl._style import escape_label, get_axes
from embtime.pl.query._utils import (
    BAND_COLOR,
    LINE_COLOR,
    add_legend,
    assign_condition_colors,
    check_table,
    draw_markers,
    format_unit,
)
from embtime.query import Trends


def composition(
    trends: Trends, cell_type: str, *, control: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a type's proportion in each embryo at its time, over the wild type's band.

    Parameters
    ----------
    trends
        The result of ``et.query.trends``.
    cell_type
        One of the atlas's types.
    control
        A condition to draw in black, so that the others keep the colors of :func:`effects`.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    ax = _draw_over_band(trends, "cell_type", cell_type, control, ax)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set_ylabel("Fraction of cells")
    return ax


def expression(
    trends: Trends, gene: str, *, control: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a gene's expression in each embryo at its time, over the wild type's band.

    Parameters
    ----------
    trends
        The result of ``et.query.trends``.
    gene
        One of the `genes` that were passed to it.
    control
        A condition to draw in black, so that the others keep the colors of :func:`effects`.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    ax = _draw_over_band(trends, "gene", gene, control, ax)
    ax.set_ylabel("UMIs per 10,000")
    return ax


def _draw_over_band(
    trends: Trends, kind: str, name: str, control: str | None, ax: Axes | None
) -> Axes:
    if not isinstance(trends, Trends):
        raise InputTypeError("Pass the result of `et.query.trends`.")
    band, points = (table[table["kind"] == kind] for table in (trends.wild_type, trends.embryos))
    if name not in set(band["name"]):
        raise MissingKeyError(
            f"The trends contain no {name!r}, only {format_names(band['name'].unique(), 30)}. "
            "Genes must be named in `et.query.trends(…, genes=…)`."
        )
    band, points = (table[table["name"] == name] for table in (band, points))
    colors = assign_condition_colors(points["condition"].unique(), control)
    ax = get_axes(ax, (6, 3.6))
    ax.fill_between(
        band["time"],
        band["low"],
        band["high"],
        color=BAND_COLOR,
        linewidth=0,
        label="wild type, 90%",
    )
    ax.plot(band["time"], band["value"], color=LINE_COLOR, linewidth=1)
    for condition, color in colors.items():
        rows = points[points["condition"] == condition]
        ax.hlines(rows["value"], rows["low"], rows["high"], color=color, linewidth=1)
        draw_markers(ax, rows["time"], rows["value"], color, np.ones(len(rows), bool), condition)
    ax.set(xlabel=f"Time{format_unit(trends.time_unit)}", title=escape_label(name))
    return add_legend(ax)


def confidence(labels: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw the number of cells of each type, by the confidence of their labels.

    Parameters
    ----------
    labels
        The result of ``et.query.annotate``.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    check_table(labels, ["cell_type", "confidence", "unmatched"], "annotate")
    sizes = labels["cell_type"].value_counts(ascending=True)
    order, is_matched, score = sizes.index[sizes > 0], ~labels["unmatched"], labels["confidence"]
    ax, left = get_axes(ax, (7, max(2.0, 1.0 + 0.22 * len(order)))), np.zeros(len(order))
    for name, color, cells in [
        ("confidence ≥ 0.9", "#1f5f9e", is_matched & (score >= 0.9)),
        ("0.6 to 0.9", "#7fb0d8", is_matched & (score >= 0.6) & (score < 0.9)),
        ("below 0.6", "#d5d5d5", is_matched & (score < 0.6)),
        ("unmatched", "#d6452c", ~is_matched),
    ]:
        width = labels["cell_type"][cells].value_counts().reindex(order, fill_value=0).to_numpy()
        ax.barh(range(len(order)), width, left=left, color=color, label=name)
        left = left + width
    ax.set_yticks(range(len(order)), map(escape_label, order), fontsize="small")
    ax.set(xlabel="Cells", xlim=(0, 1.03 * left.max(initial=1)), ymargin=0.01)
    return add_legend(ax)
