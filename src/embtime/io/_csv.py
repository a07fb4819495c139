"""CSV output whose labels a spreadsheet does not evaluate."""

import csv
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from embtime._data.files import PathLike, replace_atomically
from embtime.errors import InputTypeError
from embtime.io._tables import escape_formula


def write_csv(
    table: pd.DataFrame | pd.Series, path: PathLike, *, index: bool | None = None
) -> None:
    """Write a table atomically, so that its labels stay text in a spreadsheet.

    Text that starts with ``=``, ``+``, ``-`` or ``@`` gets a leading apostrophe, which embtime's
    readers remove. Numbers are written at full precision, and missing values are empty.

    Parameters
    ----------
    table
        The table.
    path
        The file, which is replaced if it exists.
    index
        Whether to write the row labels; by default, unless they are an unnamed ``RangeIndex``.
    """
    if not isinstance(table, pd.DataFrame | pd.Series):
        raise InputTypeError(f"Expected a DataFrame or Series, not {type(table).__name__}.")
    escaped = pd.DataFrame(table).copy()
    if index is None:
        index = not isinstance(escaped.index, pd.RangeIndex) or escaped.index.name is not None
    for position, (_, values) in enumerate(list(escaped.items())):
        if not pd.api.types.is_numeric_dtype(values):
            escaped.isetitem(position, _escape_column(values))
    escaped.index, escaped.columns = _escape_index(escaped.index), _escape_index(escaped.columns)
    text = escaped.to_csv(index=index, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    with replace_atomically(Path(path).expanduser()) as temporary_path:
        # Excel decodes UTF-8 only after a byte order mark.
        temporary_path.write_bytes(text.encode("utf-8" if text.isascii() else "utf-8-sig"))


def _escape_value(value: object) -> object:
    return escape_formula(value) if isinstance(value, str) else value


def _escape_column(values: pd.Series) -> np.ndarray:
    """Escape each distinct label once."""
    labels = values.to_numpy(object)
    escape = cache(escape_formula)
    escaped = (escape(label) if isinstance(label, str) else label for label in labels)
    return np.fromiter(escaped, object, len(labels))


def _escape_index(index: pd.Index) -> pd.Index:
    escaped = index
    if not pd.api.types.is_numeric_dtype(index):
        escaped = index.map(
            lambda label: (
                tuple(map(_escape_value, label))
                if isinstance(label, tuple)
                else _escape_value(label)
            )
        )
    return escaped.set_names([_escape_value(name) for name in index.names])
