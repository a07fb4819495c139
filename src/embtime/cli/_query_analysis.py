"""Running the analyses of ``embtime query``."""

import inspect
from collections.abc import Callable
from typing import Any

import pandas as pd
from anndata import AnnData

import embtime as et
from embtime._atlas.accessors import has_flows
from embtime._atlas.schema import copy_without_expression
from embtime._data.columns import parse_labels
from embtime.cli._console import print_status
from embtime.cli._query_rendering import FigureQueue
from embtime.query import ALL_TYPES

#: Types, and genes, that are drawn over time.
_MAX_TREND_COUNT = 6
#: The q-value below which a row is counted in the summary.
_SIGNIFICANCE_LEVEL = 0.05

Options = dict[str, Any]
Analysis = Callable[..., Any]


def analyze_cells(
    cells: AnnData, atlas: AnnData | None, options: Options, figures: FigureQueue
) -> dict[str, pd.DataFrame]:
    """Run every analysis of cells that `options` allows; return the tables by file name."""
    options = {"control": None, "groupby": options.get("condition_key"), **options}
    inputs, tables = (cells, atlas), {}
    if atlas is not None:
        print_status(f"Mapping {cells.n_obs:,} cells to the atlas")
        options["mapping"] = mapping = _call(et.query.map_cells, inputs, options)
        print_status(f"The query has {mapping.gene_overlap:.0%} of the atlas's feature genes")
        tables["times"] = _call(et.query.time_embryos, inputs, options)
        tables["cells"] = _call(et.query.annotate, inputs, options).rename_axis("cell")
        figures.add_figure("times", tables["times"], options["control"])
        figures.add_figure("cells", tables["cells"])
    tables |= _run_tests(_select_tests(atlas, options), inputs, options, figures)
    if atlas is not None and "expression" in tables:
        options["genes"] = _select_top_names(tables["expression"], "gene")
        trends = _call(et.query.trends, inputs, options)
        for name, kind in ("composition", "cell_type"), ("expression", "gene"):
            available = trends.wild_type["name"][trends.wild_type["kind"] == kind]
            if names := _select_top_names(tables[name][tables[name][kind].isin(available)], kind):
                figures.add_figure(f"{name}_over_time", trends, names, options["control"])
    return tables


def analyze_counts(
    counts: pd.DataFrame, samples: pd.DataFrame, options: Options, figures: FigureQueue
) -> dict[str, pd.DataFrame]:
    """Test composition, and delay if the controls have several ages."""
    tests: dict[str, Analysis] = {"composition": et.query.compare_cell_counts}
    ages = samples[options["time_key"]] if "time_key" in options else pd.Series(0, samples.index)
    is_control = parse_labels(samples[options["condition_key"]]) == options["control"]
    if ages[is_control].nunique() > 1:
        tests["delay"] = et.query.compare_time_from_counts
    else:
        print_status("Delay is not tested: that requires --time-key, and controls of two ages")
    return _run_tests(tests, (counts, samples), options, figures)


def _select_top_names(table: pd.DataFrame, column: str) -> list[str]:
    """Return the types or genes with the smallest p-values, and then the largest effects."""
    ranked = table.assign(order=-table["log2_fold"].abs()).sort_values(["pvalue", "order"])
    return list(ranked[column].unique()[:_MAX_TREND_COUNT])


def _call(analysis: Analysis, inputs: tuple[Any, ...], options: Options) -> Any:
    parameters = inspect.signature(analysis).parameters
    return analysis(*inputs, **{key: value for key, value in options.items() if key in parameters})


def _run_tests(
    tests: dict[str, Analysis], inputs: tuple[Any, ...], options: Options, figures: FigureQueue
) -> dict[str, pd.DataFrame]:
    tables = {}
    for name, test in tests.items():
        tables[name] = table = _call(test, inputs, options)
        if name == "transitions":
            figures.add_figure(name, table, copy_without_expression(inputs[1]))
        else:
            is_gene_table = name == "expression"
            figures.add_figure(
                name, table[table["cell_type"] == ALL_TYPES] if is_gene_table else table
            )
        qvalues = tables[name]["qvalue"]
        print_status(
            f"{name.capitalize()}: {(qvalues < _SIGNIFICANCE_LEVEL).sum():,} of "
            f"{qvalues.count():,} tests have q < {_SIGNIFICANCE_LEVEL}"
        )
    return tables


def _select_tests(atlas: AnnData | None, options: Options) -> dict[str, Analysis]:
    if "condition_key" not in options:
        return {}
    tests: dict[str, Analysis] = {}
    if atlas is None and "time_key" not in options:
        print_status("Delay is not tested: that requires --atlas or --time-key")
    elif options["control"] is None and "harvest_key" not in options:
        print_status("Delay is not tested: that requires --control or --harvest-key")
    else:
        tests["delay"] = et.query.compare_time
    tests["composition"] = et.query.compare_composition
    if atlas is not None and has_flows(atlas):
        tests["transitions"] = et.query.compare_transitions
    tests["expression"] = et.query.compare_expression
    if "chromosome_key" in options:
        tests["chromosomes"] = et.query.compare_chromosomes
    return tests
