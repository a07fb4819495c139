"""Reading the cells with their sheets and gene lists, and joining a cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique

from embtime import io
from embtime._data.columns import read_labels
from embtime._data.messages import format_names, import_extra, warn
from embtime.cli._console import print_status
from embtime.errors import InputError, MissingKeyError

_MAX_LOADED_BYTES = 250e6


@dataclass(frozen=True)
class InputReader:
    """The options that control how files are read."""

    make_genes_unique: bool = False
    backed: bool | None = None
    genome: str | None = None
    rows: Literal["genes", "cells"] | None = None
    experiments: tuple[str, ...] | None = None
    cell_sheet: Path | None = None
    embryo_sheet: Path | None = None
    worksheet: str | None = None
    gene_column: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        """Remove these options from a command's `options`."""
        return cls(**{f.name: options.pop(f.name) for f in fields(cls) if f.name in options})

    def read_cells(
        self,
        path: Path,
        embryo_key: str | None,
        gene_symbols: str | None,
        max_loaded_bytes: float | None = None,
    ) -> AnnData:
        """Read the cells, and add the sheets' columns. The file is not changed."""
        if self.embryo_sheet and embryo_key is None:
            raise InputError("`embryo_sheet` is joined by embryo. Pass `embryo_key` too.")
        sheet = self.embryo_sheet and self.read_embryos(
            self.embryo_sheet, embryo_key, self.worksheet
        )
        print_status(f"Reading {path}")
        is_large = _get_byte_size(path) > (max_loaded_bytes or _MAX_LOADED_BYTES)
        backed = is_large if self.backed is None else self.backed
        # A cluster's workers open the file too, from another directory.
        cells = io.read_cells(path.absolute(), backed=backed)
        if self.cell_sheet:
            self._join_cell_sheet(cells, self.cell_sheet)
        elif cells.obs.columns.empty:
            raise InputError(
                f"{str(path)!r} has no annotations of its cells. Pass each barcode's embryo or "
                "time in a table, with `cell_sheet`."
            )
        if sheet is not None and embryo_key is not None:
            io.join_embryo_sheet(cells, sheet, embryo_key=embryo_key)
        if self.make_genes_unique:
            _make_genes_unique(cells, gene_symbols)
        return cells

    def read_embryos(
        self, path: Path, key: str | None, worksheet: str | None = None
    ) -> pd.DataFrame:
        """Read a table whose embryos are in the column `key`, or else in the usual one."""
        options: Any = {"worksheet": worksheet, "decimal": self.decimal, "encoding": self.encoding}
        try:
            return io.read_embryo_sheet(path, embryo_key=key, **options)
        except MissingKeyError:
            return io.read_embryo_sheet(path, **options)

    def read_genes(self, path: Path) -> list[str]:
        """Read a list of genes."""
        return io.read_gene_list(path, column=self.gene_column, encoding=self.encoding)

    def _join_cell_sheet(self, cells: AnnData, path: Path) -> None:
        sheet = io.read_cell_sheet(path, encoding=self.encoding, decimal=self.decimal)
        io.join_cell_sheet(cells, sheet)


def order_stages(cells: AnnData, key: str, parameter_name: str, order: str) -> None:
    """Turn a column into ordered categories, from a comma-separated `order`."""
    stages = list(dict.fromkeys(name.strip() for name in order.split(",")))
    labels = read_labels(cells.obs, key, parameter_name, allow_missing=True)
    if unlisted := [name for name in labels.categories if name not in stages]:
        raise InputError(
            f"`stage_order` lacks {format_names(unlisted, 30)} of {key!r}. List them all."
        )
    cells.obs[key] = labels.set_categories(stages, ordered=True)


@contextmanager
def connect_to_cluster(address: str | None) -> Iterator[Any]:
    """Yield a client of the Dask scheduler at `address`, or ``None`` without one."""
    if address is None:
        yield None
        return
    hint = "Check that it runs, and pass `scheduler` as tcp://HOST:PORT."
    if not address.strip():  # Dask would start a cluster of its own
        raise InputError(f"The scheduler's address is empty. {hint}")
    distributed = import_extra("distributed", "dask")
    print_status(f"Connecting to {address}")
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address!r} ({error}). {hint}") from error
    with client:
        if not client.nthreads():
            warn("The cluster has no workers yet. Work starts when one joins.")
        yield client


def _get_byte_size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]))


def _make_genes_unique(cells: AnnData, gene_symbols: str | None) -> None:
    for table in [cells.var] if cells.raw is None else [cells.var, cells.raw.var]:
        table.index = make_index_unique(table.index)
        if gene_symbols in table:
            symbols = table[gene_symbols].astype(object)
            names = symbols.where(symbols.notna() & (symbols != ""), table.index)
            table[gene_symbols] = make_index_unique(pd.Index(names.map(str)))
