"""``embtime query``."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from embtime.cli import _options
from embtime.cli._console import Command, Option, print_status
from embtime.cli._options import SOURCE, TABLE, declare_section
from embtime.cli._outputs import OutputDirectory
from embtime.cli._query_rendering import FigureQueue, open_figure_queue
from embtime.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_TABLES = ("cells", "times", "delay", "composition", "transitions", "expression", "chromosomes")
_FIGURES = (*_TABLES, "composition_over_time", "expression_over_time")
_FILES = [f"query_{name}.csv" for name in _TABLES] + [f"query_{name}.png" for name in _FIGURES]
#: Larger files stay on disk. The analyses read the counts about 15 times, more often than `fit`.
_MAX_LOADED_BYTES = 1e9
_TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".xlsx"}
_REQUIRE_CONDITION_KEY = (
    *("control", "batch_key", "harvest_key", "time_key", "cell_type_key", "chromosome_key"),
    *("within", "covariates", "by_time"),
)
_COUNT_TABLE_OPTIONS = {
    *("embryo_key", "condition_key", "control", "batch_key", "time_key", "stage_order", "by_time"),
    *("covariates", "lineages", "within", "exclude_types", "min_cells", "n_jobs"),
    *("embryo_sheet", "worksheet", "decimal", "encoding"),
}

_PARAMS = [
    click.Argument(["file"], type=SOURCE),
    *_options.declare_output_options(),
    *declare_section(
        "Design",
        Option(
            "--atlas", "FILE", "The atlas. Without one, your own labels are compared.", type=SOURCE
        ),
        Option("--embryo-key", "COLUMN", "Each cell's embryo; in a count table, the row names."),
        Option("--condition-key", "COLUMN", "Each cell's genotype or treatment, to be tested."),
        Option("--control", "NAME", "The control condition; by default the time-matched atlas."),
        Option("--batch-key", "COLUMN", "Each cell's litter or experiment."),
        Option("--harvest-key", "COLUMN", "Each embryo's nominal age, on the atlas's clock."),
        Option("--cell-type-key", "COLUMN", "Your types, instead of the atlas's."),
        Option("--covariates", "COLUMN", "A column to adjust for. Repeatable.", multiple=True),
        Option(
            "--by-time", None, "Also test each nominal age separately.", is_flag=True, default=None
        ),
        Option("--time-key", "COLUMN", "Without an atlas: each cell's time, or each row's age."),
        Option("--stage-order", "A,B,...", "The order of named times, earliest first."),
        Option("--chromosome-key", "COLUMN", "A column of var, to test for aneuploidy."),
    ),
    *declare_section(
        "Types and genes",
        Option(
            "--lineages",
            "NAME TYPE",
            "Add a type to a lineage that is timed separately. Repeatable.",
            nargs=2,
            multiple=True,
        ),
        Option("--within", "TYPE", "Compare within these types. Repeatable.", multiple=True),
        Option("--exclude-types", "TYPE", "Exclude a type. Repeatable.", multiple=True),
        Option("--exclude-genes", "TABLE", "A list of genes to exclude.", type=TABLE),
        Option("--gene-map", "TABLE", "The atlas's name for each of your genes.", type=TABLE),
        Option("--gene-map-columns", "YOURS ATLAS", "The map's two columns.", nargs=2),
        Option("--min-cells", "N", "The minimum cells per sample; by default 20.", type=int),
    ),
    *_options.declare_input_options(),
    *_options.declare_execution_options(seed=False),
]


@click.command(cls=Command, params=_PARAMS, no_args_is_help=True)
def query(file: Path, out: Path, overwrite: bool, **options: Any) -> None:
    """Time new embryos on an atlas, and test mutants.

    FILE contains cells, in any format that `embtime fit` reads. Writes each cell's type and each
    embryo's time. With --condition-key, also tests delay, composition, transitions and expression.
    FILE may also be a CSV, TSV or xlsx table of cell counts: a row per embryo, a column per type,
    and annotations as further columns or in --embryo-sheet. All output files start with query_.

    \b
    embtime query mutants.h5ad --atlas atlas/atlas.h5ad --embryo-key embryo \\
        --condition-key genotype --control host --out mutants
    embtime query screen.csv --condition-key genotype --control wt \\
        --time-key hours --batch-key experiment --out screen
    """  # noqa: D301  (click reads the \b)
    options = _options.drop_unset(options)
    outputs = OutputDirectory(
        out, "query", _FILES, _options.select_paths([file, *options.values()]), overwrite
    )
    # A text file is an expression matrix only if a sheet annotates its cells.
    is_table = bool(_TABLE_SUFFIXES & {suffix.lower() for suffix in file.suffixes[-2:]})
    is_table &= not file.is_dir() and "cell_sheet" not in options
    _check_combination(options, is_table)
    for name, cell_type in options.pop("lineages", ()):
        options.setdefault("lineages", {}).setdefault(name, []).append(cell_type)
    with open_figure_queue(file, options.get("n_jobs")) as figures:
        from embtime import io

        tables = (_query_counts if is_table else _query_cells)(file, options, figures)
        with outputs.stage_files() as staging_directory:
            for name, table in tables.items():
                io.write_csv(table, staging_directory / f"query_{name}.csv")
            figures.save_figures(staging_directory)


def _query_cells(
    file: Path, options: dict[str, Any], figures: FigureQueue
) -> "dict[str, pd.DataFrame]":
    from embtime import io
    from embtime._numerics.parallel import limit_workers
    from embtime.cli import _inputs
    from embtime.cli._query_analysis import analyze_cells

    reader = _inputs.InputReader.from_options(options)
    atlas = io.read_atlas(options.pop("atlas")) if "atlas" in options else None
    if "exclude_genes" in options:
        options["exclude_genes"] = reader.read_genes(options["exclude_genes"])
    if "gene_map" in options:
        source, target = options.pop("gene_map_columns", (None, None))
        options["gene_map"] = io.read_gene_map(
            options["gene_map"], source=source, target=target, encoding=reader.encoding
        )
    with (
        _inputs.connect_to_cluster(options.pop("scheduler", None)) as client,
        limit_workers(options.pop("n_jobs", None), client),
    ):
        cells = reader.read_cells(
            file, options["embryo_key"], options.get("gene_symbols"), _MAX_LOADED_BYTES
        )
        if "stage_order" in options:
            _inputs.order_stages(cells, options["time_key"], "time_key", options["stage_order"])
        return analyze_cells(cells, atlas, options, figures)


def _query_counts(
    file: Path, options: dict[str, Any], figures: FigureQueue
) -> "dict[str, pd.DataFrame]":
    from anndata import AnnData

    from embtime import io
    from embtime._data.columns import get_column
    from embtime.cli import _inputs
    from embtime.cli._query_analysis import analyze_counts

    reader, embryo_key = _inputs.InputReader.from_options(options), options.pop("embryo_key", None)
    print_status(f"Reading {file}")
    samples = reader.read_embryos(reader.embryo_sheet or file, embryo_key, reader.worksheet)
    names = [name for name in ("condition_key", "time_key", "batch_key") if name in options]
    keys: list[tuple[str, str]] = [(options[name], name) for name in names]
    keys += [(key, "covariates") for key in options.get("covariates", ())]
    for key, name in keys:
        get_column(samples, key, name, table_name=(reader.embryo_sheet or file).name)
    counts = io.read_composition(
        file,
        embryo_key=embryo_key,
        exclude=[] if reader.embryo_sheet else [key for key, _ in keys],
        worksheet=None if reader.embryo_sheet else reader.worksheet,
        decimal=reader.decimal,
        encoding=reader.encoding,
    )
    if "stage_order" in options:
        annotated = AnnData(obs=samples)
        _inputs.order_stages(annotated, options["time_key"], "time_key", options["stage_order"])
        samples = annotated.obs
    return analyze_counts(counts, samples, options, figures)


def _check_combination(options: dict[str, Any], is_table: bool) -> None:
    names = {name for name, value in options.items() if value is not False}
    if is_table and (unused := sorted(names - _COUNT_TABLE_OPTIONS)):
        raise InputError(
            f"`{unused[0]}` has no effect on a table of cell counts. Omit it, or pass `cell_sheet` "
            "if the file is an expression matrix."
        )
    if not is_table and "embryo_key" not in options:
        raise InputError("Each cell's embryo is required. Pass `embryo_key`.")
    if "atlas" not in options and "control" not in options:
        raise InputError("There is nothing to compare with. Pass `atlas`, `control` or both.")
    if "atlas" in options and "time_key" in options:
        raise InputError("`atlas` and `time_key` both set the cells' times. Pass one.")
    for name, required in [
        *((name, "condition_key") for name in _REQUIRE_CONDITION_KEY),
        ("gene_map_columns", "gene_map"),
        ("gene_map", "atlas"),
        ("stage_order", "time_key"),
    ]:
        if name in options and required not in options:
            raise InputError(f"`{name}` has no effect alone. Pass `{required}` too.")
