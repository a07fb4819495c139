"""Declaring options, and those that several commands share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from embtime.cli._console import Option


class _UserPath(click.Path):
    """A path in which ``~`` means home, as it does to the readers, and which is never empty."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":
            self.fail("The path is empty.", param, ctx)
        return super().convert(Path(value).expanduser(), param, ctx)


SOURCE = _UserPath(exists=True, path_type=Path)
TABLE = _UserPath(exists=True, dir_okay=False, path_type=Path)
DIRECTORY = _UserPath(file_okay=False, path_type=Path)


def declare_section(title: str, *options: Option) -> list[click.Parameter]:
    """Put options under a heading of the help."""
    for member in options:
        member.section = title
    return list(options)


def drop_unset(options: dict[str, Any]) -> dict[str, Any]:
    """Drop the options that were not set, so that the library's defaults apply."""
    return {name: value for name, value in options.items() if value not in (None, ())}


def select_paths(values: Iterable[object]) -> list[Path]:
    """Return the arguments that are files or directories."""
    return [value for value in values if isinstance(value, Path)]


def declare_output_options(*extra_options: Option) -> list[click.Parameter]:
    """Declare where results go."""
    return declare_section(
        "Output",
        Option("--out", "DIR", "The directory for the results.", type=DIRECTORY, required=True),
        Option("--overwrite", None, "Replace earlier results there.", is_flag=True),
        *extra_options,
    )


def declare_input_options(*extra_options: Option) -> list[click.Parameter]:
    """Declare how the cells and their tables are read."""
    return declare_section(
        "Input",
        Option("--layer", "NAME", "The layer of raw counts, or raw for .raw; by default X."),
        Option("--gene-symbols", "COLUMN", "The column of var that holds the gene names."),
        Option("--genome", "NAME", "The genome to read from 10x output with several."),
        Option(
            "--rows",
            None,
            "What the rows of a CSV matrix are.",
            type=click.Choice(["genes", "cells"]),
        ),
        Option(
            "--experiments",
            "NAME",
            "An element of an .rds list to read. Repeatable.",
            multiple=True,
        ),
        Option("--make-genes-unique", None, "Number repeated gene names.", is_flag=True),
        Option(
            "--backed/--no-backed",
            None,
            "Leave h5ad or zarr counts on disk; by default if over 250 MB (query: 1 GB).",
            default=None,
        ),
        Option("--cell-sheet", "TABLE", "More columns, with a row per barcode.", type=TABLE),
        Option("--embryo-sheet", "TABLE", "More columns, with a row per embryo.", type=TABLE),
        *extra_options,
        Option("--worksheet", "NAME", "The embryo sheet's worksheet, if it has several."),
        Option("--gene-column", "COLUMN", "The column of genes in gene lists."),
        Option("--decimal", None, "The sheets' decimal mark.", type=click.Choice([".", ","])),
        Option("--encoding", "NAME", "The encoding of text tables; by default UTF-8."),
    )


def declare_execution_options(*, cluster: bool = True, seed: bool = True) -> list[click.Parameter]:
    """Declare the seed, and where the work runs."""
    scheduler = Option("--scheduler", "ADDRESS", "Read the counts on this Dask cluster's workers.")
    rng = Option("--rng --seed", "N", "The random seed; by default 0.", type=click.IntRange(0))
    return declare_section(
        "Execution",
        Option("--n-jobs", "N", "Cores to use; by default up to eight.", type=int),
        *[scheduler] * cluster,
        *[rng] * seed,
    )
