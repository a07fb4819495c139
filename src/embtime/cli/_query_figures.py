"""The figures of ``embtime query``."""

from collections.abc import Callable
from functools import partial
from io import BytesIO
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from embtime.pl import query as plots
from embtime.query import Trends

_DPI = 150
#: With more conditions, composition is drawn as a heatmap.
_MAX_CONDITIONS_IN_FOREST_PLOT = 3

Plot = Callable[..., Axes]


def render_figure(name: str, *inputs: Any) -> bytes:
    """Return the PNG image of the figure `name`."""
    mpl.use("agg")
    plots_by_name: dict[str, Plot] = {
        "cells": plots.confidence,
        "times": _draw_times,
        "delay": plots.effects,
        "composition": _draw_composition,
        "transitions": _draw_transitions,
        "expression": plots.effects,
        "chromosomes": plots.chromosomes,
        "composition_over_time": partial(_draw_panels, plots.composition),
        "expression_over_time": partial(_draw_panels, plots.expression),
    }
    figure, image = plots_by_name[name](*inputs).figure.figure, BytesIO()
    figure.savefig(image, format="png", dpi=_DPI)
    plt.close(figure)
    return image.getvalue()


def _draw_composition(table: pd.DataFrame) -> Axes:
    is_screen = table["condition"].nunique() > _MAX_CONDITIONS_IN_FOREST_PLOT
    return plots.heatmap(table) if is_screen else plots.effects(table)


def _draw_transitions(table: pd.DataFrame, atlas: AnnData) -> Axes:
    """Draw the condition with the strongest finding."""
    return plots.transitions(
        table, atlas, condition=table.sort_values("pvalue")["condition"].iloc[0]
    )


def _draw_times(table: pd.DataFrame, control: str | None) -> Axes:
    """Draw chimeras against their hosts, and other embryos in rows."""
    if control is None:
        return plots.times(table)
    embryos, is_host = table.index.get_level_values(0), table.index.get_level_values(1) == control
    are_chimeras = embryos[~is_host].isin(embryos[is_host]).all()
    return plots.times(table, control=control if are_chimeras else None)


def _draw_panels(plot: Plot, trends: Trends, names: list[str], control: str | None) -> Axes:
    """Draw one panel per name in two columns, with one legend."""
    row_count, column_count = (len(names) + 1) // 2, min(2, len(names))
    figure = plt.figure(figsize=(10, 2.8 * row_count), layout="constrained")
    control = control if control in set(trends.embryos["condition"]) else None
    for index, name in enumerate(names, 1):
        ax = plot(
            trends, name, control=control, ax=figure.add_subplot(row_count, column_count, index)
        )
        ax.spines[["top", "right"]].set_visible(False)
        if index != column_count and (legend := ax.get_legend()):
            legend.remove()
    return ax
