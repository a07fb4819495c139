"""The effects that the comparisons find."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from embtime._data.messages import check_choice, check_range
from embtime._data.names import parse_names
from embtime._numerics.statistics import normalize_rows
from embtime.errors import InputError
from embtime.pl._style import build_palette, escape_label, get_axes
from embtime.pl.query._utils import (
    LINE_COLOR,
    add_legend,
    check_table,
    compute_dodge,
    draw_markers,
    format_unit,
)
from embtime.query import ALL_TYPES

_TRISOMY_FOLD = np.log2(1.5)
#: Infinite bounds are drawn to this multiple of the largest finite value, with an arrowhead.
_INFINITE_BOUND_SCALE = 1.15
_NONSIGNIFICANT_OPACITY = 0.35
#: Inches.
_HEATMAP_CELL_SIZE = 0.17
_MAX_CURVE_COUNT = 8


def effects(
    table: pd.DataFrame,
    *,
    cell_type: str = ALL_TYPES,
    n_top: int = 30,
    level: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Draw the effects of a comparison, with their 90% intervals. Findings are filled.

    Parameters
    ----------
    table
        The result of ``et.query.compare_time``, ``compare_composition`` or ``compare_expression``.
    cell_type
        For genes, the type to show.
    n_top
        The maximum number of rows; those with the smallest p-values are drawn.
    level
        The q-value below which an effect is a finding.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    check_table(table, ["condition", "cell_type", "low", "high", "qvalue"], "compare_composition")
    unit = format_unit(table.attrs.get("time_unit"))
    name, effect = "cell_type", "delay" if "delay" in table else "log2_fold"
    table = _select_pooled_rows(table)
    if "delay" in table and table["cell_type"].nunique() == 1 < table["condition"].nunique():
        table, name = table.assign(name=table["condition"], condition=""), "name"
    if "gene" in table:
        check_choice("cell_type", cell_type, table["cell_type"].unique())
        table, name = table[table["cell_type"] == cell_type], "gene"
    ranked = table.assign(order=-table[effect].abs()).sort_values(["pvalue", "order"])
    table = table[table[name].isin(ranked[name].unique()[:n_top])]
    order = table.groupby(name, observed=True)[effect].mean().sort_values(ascending=False).index
    ax = get_axes(ax, (6, max(2.0, 1.0 + 0.22 * len(order))))
    ax.axvline(0, color=LINE_COLOR, linewidth=1)
    for rows, y, color, condition in _dodge_conditions(_clip_bounds(table, effect), name, order):
        ax.hlines(y, rows["low"], rows["high"], color=color, linewidth=1.2)
        for bound, marker in ("low", "<"), ("high", ">"):
            is_open = rows[f"is_{bound}_infinite"].to_numpy()
            ax.plot(rows[bound][is_open], y[is_open], marker, color=color, markersize=4)
        draw_markers(ax, rows[effect], y, color, rows["qvalue"] < level, condition)
    flags = table.get("flag", pd.Series("", table.index)).fillna("")
    global_names = set(table[name][flags.str.contains("ambient or global")])
    untested = table["qvalue"].isna().groupby(table[name], observed=True).all()
    labels = [
        escape_label(label)
        + " (not tested)" * bool(untested[label])
        + " (ambient or global)" * (label in global_names)
        for label in order
    ]
    ax.set_yticks(range(len(order)), labels, fontsize="small")
    ax.set_ylim(-0.7, len(order) - 0.3)
    quantity = f"Delay{unit}" if effect == "delay" else "log₂ fold change"
    ax.set_xlabel(f"{quantity}; filled: q < {level:g}")
    return add_legend(ax)


def chromosomes(table: pd.DataFrame, *, level: float = 0.05, ax: Axes | None = None) -> Axes:
    """Draw each chromosome's expression against the control's. Findings are filled.

    Parameters
    ----------
    table
        The result of ``et.query.compare_chromosomes``.
    level
        The q-value below which an effect is a finding.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    check_table(table, ["condition", "chromosome", "log2_fold", "qvalue"], "compare_chromosomes")
    names = table["chromosome"].unique()
    order = pd.Index(sorted(names, key=lambda name: (not name[-1].isdigit(), len(name), name)))
    ax = get_axes(ax, (7, 3.2))
    ax.axhline(0, color=LINE_COLOR, linewidth=1)
    ax.axhline(_TRISOMY_FOLD, color=LINE_COLOR, linewidth=0.8, linestyle=":", label="trisomy")
    for rows, x, color, condition in _dodge_conditions(table, "chromosome", order):
        ax.vlines(x, rows["low"], rows["high"], color=color, linewidth=1.2)
        draw_markers(ax, x, rows["log2_fold"], color, rows["qvalue"] < level, condition)
    is_long = max(map(len, order)) > 2
    ax.set_xticks(
        range(len(order)), map(escape_label, order), rotation=90 * is_long, fontsize="small"
    )
    ax.set(xlabel=f"Chromosome; filled: q < {level:g}", ylabel="log₂ fold change")
    return add_legend(ax)


def heatmap(
    table: pd.DataFrame,
    *,
    n_top: int = 50,
    level: float = 0.05,
    max_fold: float = 3.0,
    ax: Axes | None = None,
) -> Axes:
    """Draw a screen's folds as conditions × types, both clustered. Findings have a dot.

    Parameters
    ----------
    table
        The result of ``et.query.compare_cell_counts`` or ``compare_composition``.
    n_top
        The maximum number of types; those with the smallest p-values are drawn.
    level
        The q-value below which an effect is a finding. Other effects are paler.
    max_fold
        The log2 fold at the ends of the color scale.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    check_table(table, ["condition", "cell_type", "log2_fold", "share"], "compare_cell_counts")
    check_range("n_top", n_top, 1)
    check_range("max_fold", max_fold, 0.01)
    table = _select_pooled_rows(table)
    table = table[
        table["cell_type"].isin(table.sort_values("pvalue")["cell_type"].unique()[:n_top])
    ]
    folds, qvalues = (
        table.pivot(index="condition", columns="cell_type", values=column)
        for column in ("log2_fold", "qvalue")
    )
    is_finding = (qvalues < level).to_numpy()
    opacity = np.where(is_finding, 1, _NONSIGNIFICANT_OPACITY)
    values = np.nan_to_num(folds.clip(-max_fold, max_fold).to_numpy(float)) * opacity
    rows, columns = _order_by_similarity(values), _order_by_similarity(values.T)
    # Types are rows, since their names are long.
    folds, grid = folds.iloc[rows, columns].T, np.ix_(rows, columns)
    label_sizes = [0.065 * max(len(str(name)) for name in names) for names in folds.axes]
    size = (
        _HEATMAP_CELL_SIZE * max(len(rows), 6) + label_sizes[0] + 1.4,
        _HEATMAP_CELL_SIZE * max(len(columns), 10) + label_sizes[1] + 0.6,
    )
    ax = get_axes(ax, size)
    image = ax.imshow(
        folds.to_numpy(float),
        cmap="RdBu_r",
        vmin=-max_fold,
        vmax=max_fold,
        alpha=opacity[grid].T,
        aspect="auto",
        interpolation="nearest",
    )
    x, y = np.nonzero(is_finding[grid])
    ax.scatter(x, y, s=7, c="black", edgecolors="white", linewidths=0.4)
    ax.set_xticks(range(len(rows)), map(escape_label, folds.columns), rotation=90, fontsize=8)
    ax.set_yticks(range(len(columns)), map(escape_label, folds.index), fontsize=8)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    label = f"log₂ fold change; dot: q < {level:g}"
    ax.figure.colorbar(image, ax=ax, label=label, extend="both", shrink=min(1, 3.5 / size[1]))
    return ax


def effects_over_time(
    table: pd.DataFrame,
    cell_type: str = ALL_TYPES,
    *,
    conditions: str | Iterable[str] | None = None,
    level: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Draw one type's fold, or one lineage's delay, at each age. Findings are filled.

    Parameters
    ----------
    table
        The result of a comparison of composition or time with ``by_time=True``.
    cell_type
        The type, or for delays the lineage.
    conditions
        The conditions to draw; by default up to eight, with the smallest p-values.
    level
        The q-value below which an effect is a finding.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    check_table(table, ["condition", "cell_type", "time"], "compare_cell_counts(…, by_time=True)")
    check_choice("cell_type", cell_type, table["cell_type"].unique())
    unit, effect = (
        format_unit(table.attrs.get("time_unit")),
        "delay" if "delay" in table else "log2_fold",
    )
    table = table[(table["cell_type"] == cell_type) & table["time"].notna()]
    available = table.sort_values("pvalue")["condition"].unique()
    colors = build_palette(parse_names(conditions) or sorted(available[:_MAX_CURVE_COUNT]))
    for condition in colors:
        check_choice("conditions", condition, available)
    table = _clip_bounds(table[table["condition"].isin(colors)].sort_values("time"), effect)
    ages = table["time"].unique()
    spacing = np.diff(ages).min() if len(ages) > 1 else 1
    ax = get_axes(ax, (6, 3.6))
    ax.axhline(0, color=LINE_COLOR, linewidth=1)
    for index, (condition, color) in enumerate(colors.items()):
        rows = table[table["condition"] == condition]
        x = rows["time"] + spacing * compute_dodge(index, len(colors)) / 2
        ax.plot(x, rows[effect], color=color, linewidth=1)
        ax.vlines(x, rows["low"], rows["high"], color=color, linewidth=1)
        for bound, marker in ("low", "v"), ("high", "^"):
            is_open = rows[f"is_{bound}_infinite"]
            ax.plot(x[is_open], rows[bound][is_open], marker, color=color, markersize=4)
        draw_markers(ax, x, rows[effect], color, rows["qvalue"] < level, condition)
    ax.set_xticks(ages, [f"{age:.3g}" for age in ages])
    quantity = f"Delay{unit}" if effect == "delay" else "log₂ fold change"
    ax.set(xlabel=f"Nominal age{unit}; filled: q < {level:g}", ylabel=quantity)
    ax.set_title("" if cell_type == ALL_TYPES else escape_label(cell_type))
    return add_legend(ax)


def _select_pooled_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows of single ages, unless the table has no others."""
    is_pooled = table.get("time", pd.Series(np.nan, table.index)).isna()
    if "time" in table and not is_pooled.any() and table["time"].nunique() > 1:
        raise InputError("The table has several ages and no pooled rows. Select one `time`.")
    return table[is_pooled] if is_pooled.any() else table


def _clip_bounds(table: pd.DataFrame, effect_column: str) -> pd.DataFrame:
    """Replace infinite bounds by the edge of the plot, and mark them."""
    values = table[["low", "high", effect_column]].to_numpy(float)
    finite = _INFINITE_BOUND_SCALE * values[np.isfinite(values)]
    return table.assign(
        is_low_infinite=np.isinf(table["low"]),
        is_high_infinite=np.isinf(table["high"]),
        low=table["low"].replace(-np.inf, finite.min(initial=0)),
        high=table["high"].replace(np.inf, finite.max(initial=0)),
    )


def _order_by_similarity(values: np.ndarray) -> np.ndarray:
    from scipy.cluster.hierarchy import leaves_list, linkage

    if len(values) < 3:
        return np.arange(len(values))
    return leaves_list(linkage(normalize_rows(values), "average", optimal_ordering=True))


def _dodge_conditions(
    table: pd.DataFrame, name_column: str, order: pd.Index
) -> Iterator[tuple[pd.DataFrame, np.ndarray, str, str]]:
    """Yield each condition's rows, their offset coordinates, its color and its name."""
    colors = build_palette(table["condition"].unique())
    for index, (condition, color) in enumerate(colors.items()):
        rows = table[table["condition"].astype(str) == condition]
        offset = compute_dodge(index, len(colors))
        yield rows, order.get_indexer(rows[name_column]) + offset, color, condition
