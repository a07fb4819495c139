"""Validation of embryos × cell types tables, and of the per-embryo Series passed with them."""

import numpy as np
import pandas as pd

from embtime._data import limits
from embtime._data.columns import check_complete, parse_index, parse_labels
from embtime._data.messages import format_names, warn
from embtime._numerics.statistics import normalize_sum
from embtime.errors import InputError, InputTypeError, MissingKeyError

#: Cells per embryo assumed for a table of proportions; the fitted overdispersion absorbs the error.
_NOMINAL_CELL_COUNT = 1000
#: Rows and columns; in a smaller table, one can equal the sum of the others by chance.
_MIN_SIZE_FOR_MARGINS = 3


def parse_composition_table(table: pd.DataFrame) -> tuple[np.ndarray, pd.Index]:
    """Return the counts of the non-empty cell types of `table`, and its embryo names."""
    if not isinstance(table, pd.DataFrame):
        raise InputTypeError(
            "`table` must be a DataFrame with a row per embryo and a column per cell type, "
            f"not a {type(table).__name__}."
        )
    limits.check_limit("embryos", len(table), limits.MAX_EMBRYOS, "Check that rows are embryos.")
    limits.check_limit("cell types", table.shape[1], limits.MAX_STATES, "Merge types.")
    embryo_names = parse_index(table.index).rename("embryo")
    check_complete(embryo_names.isna(), "embryo")
    if embryo_names.has_duplicates:
        duplicates = format_names(embryo_names[embryo_names.duplicated()].unique())
        raise InputError(f"The table has several rows for {duplicates}. Sum or rename them.")
    is_numeric = table.dtypes.map(pd.api.types.is_numeric_dtype).to_numpy(bool)
    if not is_numeric.all():
        raise InputError(
            f"The columns {format_names(table.columns[~is_numeric])} are not numeric. "
            "Keep only the cell types."
        )
    counts = table.to_numpy(float, na_value=np.nan)
    is_valid = (np.isfinite(counts) & (counts >= 0)).all(axis=0)
    if not is_valid.all():
        raise InputError(
            f"The columns {format_names(table.columns[~is_valid])} have missing or negative "
            "entries. Write 0 where an embryo has no cell of a type."
        )
    is_observed = counts.any(axis=0)
    if is_observed.sum() < 2:
        raise InputError("The table has fewer than two cell types with cells. Add cell types.")
    _check_no_margins(counts, table)
    if has_proportions(counts):
        counts = normalize_sum(counts) * _NOMINAL_CELL_COUNT
    return counts[:, is_observed], embryo_names


def _check_no_margins(counts: np.ndarray, table: pd.DataFrame) -> None:
    if min(counts.any(axis=0).sum(), counts.any(axis=1).sum()) < _MIN_SIZE_FOR_MARGINS:
        return
    for axis_name, values, labels in (
        ("column", counts.T, table.columns),
        ("row", counts, table.index),
    ):
        is_margin = np.isclose(2 * values, values.sum(axis=0)).all(axis=1)
        if is_margin.any():
            raise InputError(
                f"The {axis_name} {format_names(labels[is_margin])} of the table is the sum of "
                f"the other {axis_name}s. Drop the totals."
            )


def has_proportions(values: np.ndarray) -> bool:
    """Return whether a table contains proportions, rather than integer counts."""
    return not np.array_equal(values, np.trunc(values))


def align_to_embryos(values: pd.Series, parameter_name: str, embryo_names: pd.Index) -> pd.Series:
    """Return the entries of `values` whose index is in `embryo_names`."""
    if not isinstance(values, pd.Series):
        raise InputTypeError(f"`{parameter_name}` must be a Series indexed by embryo.")
    values = values.set_axis(parse_index(values.index))
    values = values[values.index.isin(embryo_names)]
    if values.empty or values.index.has_duplicates:
        raise MissingKeyError(
            f"`{parameter_name}` must be indexed by embryos such as "
            f"{format_names(embryo_names[:3])}, once each."
        )
    if parameter_name == "batch":
        check_complete(parse_labels(values.reindex(embryo_names)).isna(), parameter_name)
    if len(missing := embryo_names.difference(values.index)):
        warn(f"`{parameter_name}` has no entry for {format_names(missing)}.")
    return values
