"""Expression matrices in delimited text, converted to sparse form in blocks of rows.

anndata's text reader is not used: it takes a header of numbered cells for data, splits quoted
names, and stores the whole matrix densely.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique
from scipy import sparse

from embtime._data.matrices import compress_dense
from embtime._data.messages import format_names
from embtime.errors import InputError
from embtime.io._paths import open_text, wrap_read_errors
from embtime.io._tables import is_total_label, normalize_header, normalize_text, parse_number

_BLOCK_ENTRY_COUNT = 2**20  # dense values in memory at once
_GENE_HEADER = re.compile(r"genes?(?:id|name|symbol)?s?|(?:hgnc|mgi)?symbols?|ensembl(?:gene)?id")
_CELL_HEADER = re.compile(r"(?:cell|barcode|cellbarcode|sample|well)(?:id|name)?s?")
_GENE_LENGTH_HEADERS = ("length", "genelength", "effectivelength")
_QUOTED_NAME = re.compile(r'\s*"((?:[^"]|"")*)"\s*?')
_THOUSANDS_POINT = re.compile(r"(?<![\d.])[1-9]\d{0,2}\.\d{3}(?![\de])")
_LAYOUT_HINT = "Use one header line, and then one line per row: its name, followed by its values."


@dataclass(frozen=True)
class TextMatrix:
    """A matrix with the names of its rows and columns, as in the file."""

    values: sparse.csr_array
    row_names: pd.Index
    column_names: pd.Index


def read_text_cells(path: Path, rows: str | None) -> AnnData:
    """Read a text matrix as cells × genes. `rows` is what its rows are, if the user set it."""
    with open_text(path, "utf-8-sig") as file:
        corner = normalize_header(_read_header(file)[0][0])
    if rows is None and not _GENE_HEADER.fullmatch(corner):
        raise InputError(
            f"{path.name!r} does not indicate whether its rows are genes or cells. Set "
            '`rows="genes"` or `rows="cells"`.'
        )
    matrix = read_text_matrix(path, "utf-8-sig", np.float32)
    if rows == "cells":
        values, cell_names, genes = matrix.values, matrix.row_names, matrix.column_names
    else:
        values, cell_names, genes = matrix.values.T, matrix.column_names, matrix.row_names
    check_unique_names(cell_names, path)
    if lengths := [name for name in cell_names if normalize_header(name) in _GENE_LENGTH_HEADERS]:
        raise InputError(f"{path.name!r} has {lengths[0]!r} among its cells. Delete it.")
    var = pd.DataFrame(index=make_index_unique(genes))
    return AnnData(sparse.csr_matrix(values), pd.DataFrame(index=cell_names), var)


def read_text_matrix(path: Path, encoding: str, dtype: type) -> TextMatrix:
    """Read a matrix whose header may lack the first field, as R writes it.

    With an integer `dtype`, the values must be counts.
    """
    with wrap_read_errors(path, "a matrix", _LAYOUT_HINT), open_text(path, encoding) as file:
        header, separator = _read_header(file)
        blocks = list(_read_blocks(file, path, separator, len(header), dtype))
    if not blocks:
        raise InputError(f"{path.name!r} has no rows of values. {_LAYOUT_HINT}")
    values = sparse.vstack([block for _, block in blocks], format="csr")
    row_names = pd.Index([name for names, _ in blocks for name in names], dtype=object)
    column_names = pd.Index(header[-values.shape[1] :], dtype=object)
    if len(header) - values.shape[1] not in (0, 1) or "" in column_names:
        raise InputError(
            f"{path.name!r} has {values.shape[1]} columns of values, and its first line does not "
            f"name as many. {_LAYOUT_HINT}"
        )
    if "" in row_names:
        raise InputError(f"{path.name!r} has a row without a name. {_LAYOUT_HINT}")
    for name in (row_names[0], row_names[-1], column_names[0], column_names[-1]):
        if is_total_label(name):
            raise InputError(f"{path.name!r} has a row or column of totals, {name!r}. Delete it.")
    if len(header) > values.shape[1]:
        _check_names_present(path, header, row_names)
    return TextMatrix(values, row_names, column_names)


def check_unique_names(names: pd.Index, path: Path) -> None:
    """Raise if a name of the file's rows or columns is repeated."""
    if names.has_duplicates:
        repeated = format_names(names[names.duplicated()].unique())
        raise InputError(f"{path.name!r} has {repeated} more than once. Rename or merge them.")


def _read_header(file: IO[str]) -> tuple[list[str], str]:
    """Return the fields of the first line that is not blank or a comment, and their separator."""
    lines = (line for line in file if not line.isspace() and not line.startswith("# "))
    line = next(lines, "").rstrip()
    unquoted_text = re.sub(r'"[^"]*"', "", line)
    separator = max(",;", key=unquoted_text.count)
    if "\t" in line or separator not in unquoted_text:
        separator = " " if " " in unquoted_text and "\t" not in line else "\t"
    fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True)) or [""]
    while len(fields) > 1 and not fields[-1]:  # trailing separators
        fields.pop()
    return list(map(normalize_text, fields)), separator


def _check_names_present(path: Path, header: list[str], row_names: pd.Index) -> None:
    """Raise if the first line or the first column may contain values instead of names."""
    corner = normalize_header(header[0])
    if not corner or _GENE_HEADER.fullmatch(corner) or _CELL_HEADER.fullmatch(corner):
        return
    if all(map(parse_number, header[1:])) or all(map(parse_number, row_names)):
        raise InputError(
            f"The first line or column of {path.name!r} has numbers, which may be values or names. "
            f"Add names, or replace the first field, {header[0]!r}, by 'gene' or 'cell'."
        )


def _read_blocks(
    file: IO[str], path: Path, separator: str, header_length: int, dtype: type
) -> Iterator[tuple[list[str], sparse.csr_array]]:
    """Yield the names and values of consecutive rows. Rows of zeros are not parsed."""
    padding = f"\r\n\t {separator}"
    rows = (_split_name(text, separator) for line in file if (text := line.rstrip(padding)))
    zero_row, column_count = None, 0
    while block_rows := list(islice(rows, max(1, _BLOCK_ENTRY_COUNT // header_length))):
        if zero_row is None:
            column_count = block_rows[0][1].count(separator) + 1
            zero_row = separator.join("0" * column_count)
        nonzero_indices = [index for index, row in enumerate(block_rows) if row[1] != zero_row]
        values: np.ndarray = np.zeros((len(block_rows), column_count), dtype)
        if nonzero_indices:
            nonzero_rows = [block_rows[index] for index in nonzero_indices]
            values[nonzero_indices] = _parse_rows(
                nonzero_rows, path, separator, column_count, dtype
            )
        yield [normalize_text(name) for name, _ in block_rows], compress_dense(values)


def _split_name(line: str, separator: str) -> tuple[str, str]:
    if match := _QUOTED_NAME.match(line):
        return match[1].replace('""', '"'), line[match.end() :].partition(separator)[2]
    name, _, text = line.partition(separator)
    return name, text


def _parse_rows(
    rows: list[tuple[str, str]], path: Path, separator: str, column_count: int, dtype: type
) -> np.ndarray:
    for name, text in rows:
        if not text or text.count(separator) + 1 != column_count:
            raise InputError(
                f"In {path.name!r}, the row {name[:40]!r} does not have one value for each column, "
                f"separated by {separator!r}. Check that the file is complete and has no title."
            )
        if separator == ";" and (match := _THOUSANDS_POINT.search(text)):
            raise InputError(
                f"In {path.name!r}, the row {name!r} has {match[0]!r}, whose point may separate "
                "thousands. Save the file with commas or tabs, and without thousands separators."
            )
    if (values := _parse_values([text for _, text in rows], separator, dtype)) is not None:
        return values
    name, text = next(row for row in rows if _parse_values([row[1]], separator, dtype) is None)
    field = next(
        field
        for field in text.split(separator)
        if not field.strip() or _parse_values([field], separator, dtype) is None
    )
    expected = "count" if np.issubdtype(dtype, np.integer) else "finite number"
    raise InputError(
        f"In {path.name!r}, the row {name!r} has {field!r}, which is not a {expected}. "
        "Correct it, or delete any titles, units and annotations."
    )


def _parse_values(lines: list[str], separator: str, dtype: type) -> np.ndarray | None:
    """Parse lines of numbers; return ``None`` if any value is invalid."""
    is_count, text = np.issubdtype(dtype, np.integer), "".join(lines)
    # Integers are parsed several times faster, but R writes 100000 as 1e+05.
    parsed_dtype = np.int64 if is_count and not any(c in text for c in ".eEnN") else np.float64
    try:
        values = np.loadtxt(
            lines, parsed_dtype, delimiter=separator, quotechar='"', comments=None, ndmin=2
        )
    except ValueError:
        return None
    if is_count:
        is_valid = (values >= 0) & (values <= np.iinfo(dtype).max) & (values == np.rint(values))
    else:
        is_valid = np.isfinite(values)
    return values if is_valid.all() else None
