"""The user's cells: writing results beside their columns, and pairing them with an atlas."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData, ImplicitModificationWarning

from embtime._atlas.accessors import get_cell_count_table, get_metadata
from embtime._atlas.metacells import Metacells
from embtime._atlas.overrides import KnownEmbryos
from embtime._atlas.schema import check_atlas, hash_names
from embtime._atlas.times import TimeAssignment
from embtime._data.annotations import get_codes
from embtime._data.columns import (
    get_column,
    parse_labels,
    parse_times,
    read_partition,
    recode_labels,
)
from embtime._data.counts import check_anndata, load_table
from embtime._data.dataset import Dataset, InputOptions
from embtime._data.genes import get_gene_table, is_raw_layer
from embtime._data.messages import format_names
from embtime.errors import FormatError, InputError, InputTypeError

#: An attribute of an AnnData, and a key in it.
Slot = tuple[str, str]

_SAMPLE_ROW_COUNT = 100  # values recorded per column, to detect that the user replaced it


def check_slots_available(cells: AnnData, slots: Iterable[Slot], prefix: str) -> None:
    """Raise if one of `slots` exists, and embtime did not write it."""
    _check_slots(cells, slots, prefix, list_written_slots(cells))


def _check_slots(
    cells: AnnData, slots: Iterable[Slot], prefix: str, written_slots: set[tuple[str, str, str]]
) -> None:
    if not isinstance(prefix, str):
        raise InputTypeError('`key_added` must be text, such as "et_".')
    if "/" in prefix:
        raise InputError(f"`key_added={prefix!r}` could not be saved. Remove the slash.")
    written = {(attribute, key) for attribute, key, _ in written_slots}
    occupied = [
        f"{attribute}[{prefix + key}]"
        for attribute, key in slots
        if prefix + key in getattr(cells, attribute) and (attribute, prefix + key) not in written
    ]
    if occupied:
        raise InputError(
            f"The cells already have {format_names(occupied)}, with values that embtime did not "
            'write. Set `key_added` to a prefix for its names, such as "et_", or rename yours.'
        )


def write_cell_results(
    cells: AnnData,
    results: Mapping[Slot, Any],
    prefix: str,
    *,
    replace_all: bool = False,
    keep: Iterable[str | None] = (),
) -> None:
    """Write results. `replace_all` first drops the earlier ones of this prefix, except `keep`."""
    written = list_written_slots(cells)
    _check_slots(cells, results, prefix, written)
    stale = {row for row in written if replace_all and row[2] == prefix and row[1] not in keep}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ImplicitModificationWarning)
        if cells.is_view:
            cells.obs = cells.obs.copy()  # detaches the view, so that its parent is unchanged
        for attribute, key, _ in stale:
            if key in getattr(cells, attribute):
                del getattr(cells, attribute)[key]
        for (attribute, key), value in results.items():
            getattr(cells, attribute)[prefix + key] = value
    written = written - stale | {(attribute, prefix + key, prefix) for attribute, key in results}
    samples = [row for slot in sorted(written) for row in _sample_column(cells, *slot[:2])]
    cells.uns["embtime"] = {
        **cells.uns.get("embtime", {}),
        "written": pd.DataFrame(sorted(written), None, ["attribute", "key", "prefix"], object),
        "samples": pd.DataFrame(samples, None, ["attribute", "key", "row", "value"], object),
    }


def list_written_slots(cells: AnnData) -> set[tuple[str, str, str]]:
    """Return (attribute, key, prefix) of each slot that embtime wrote and that is unchanged."""
    record = cells.uns.get("embtime", {})
    if "written" not in record:
        return set()
    written, samples = (load_table(record.get(name)) for name in ("written", "samples"))
    rows = written[["attribute", "key", "prefix"]].itertuples(index=False, name=None)
    return {row for row in rows if _is_unchanged(cells, row[0], row[1], samples)}


def list_fit_slots(options: InputOptions, *, with_times: bool) -> list[Slot]:
    """Return the slots of the cells that a fit writes; a column that is an input is not one."""
    columns = [] if options.metacell_key == f"{options.key_added}metacell" else ["metacell"]
    if with_times and options.keys.time_key != f"{options.key_added}time_group":
        columns.append("time_group")
    if with_times and options.keys.time_key is None:
        columns += ["embryo_rank", "embryo_time"]
    return [("var", "feature"), *(("obs", column) for column in columns)]


def write_fit_results(
    cells: AnnData, dataset: Dataset, metacells: Metacells, times: TimeAssignment | None = None
) -> None:
    """Replace embtime's results on the cells."""
    options = dataset.options
    is_feature = metacells.get_profiles().genes["feature"].to_numpy()
    if is_raw_layer(cells, options.layer) or not len(is_feature):  # `var` has other genes
        feature_names = get_gene_table(cells, options.layer).index[np.flatnonzero(is_feature)]
        is_feature = cells.var_names.isin(feature_names)
    values = {"metacell": expand_assignment(dataset, metacells), "feature": is_feature}
    if times is not None:
        values |= _build_time_columns(dataset, times)
    slots = list_fit_slots(options, with_times=times is not None)
    write_cell_results(
        cells,
        {slot: values[slot[1]] for slot in slots},
        options.key_added,
        replace_all=True,
        keep=[options.metacell_key, options.keys.time_key],
    )


def read_cells_embryos(cells: AnnData, dataset: Dataset) -> KnownEmbryos | None:
    """Return the embryos, with the ``rank`` and ``time`` that an earlier fit wrote to the cells."""
    columns = {f"{dataset.options.key_added}embryo_{name}": name for name in ("rank", "time")}
    annotations = dataset.annotations
    if annotations.embryos is None:
        return None
    names = annotations.embryos.index
    if not all(column in cells.obs for column in columns):
        return KnownEmbryos(names, None)
    table = cells.obs.loc[dataset.cell_mask, list(columns)].rename(columns=columns)
    by_embryo = table.groupby(get_codes(annotations.cells["embryo"])).first()
    return KnownEmbryos(names, by_embryo.set_axis(names))


def expand_assignment(dataset: Dataset, metacells: Metacells) -> pd.Categorical:
    """Return the metacell of each row of the user's AnnData; it is missing for a dropped cell."""
    codes = np.full(len(dataset.cell_mask), -1)
    if metacells.cell_assignment is not None:
        codes[dataset.cell_mask] = metacells.cell_assignment.codes
    return pd.Categorical.from_codes(codes, pd.Index(metacells.names, dtype=object))


def find_metacell_rows(atlas: AnnData, obs: pd.DataFrame, key: str) -> np.ndarray:
    """Return each cell's row of the atlas according to ``obs[key]``, or −1."""
    return recode_labels(read_partition(obs, key), atlas.obs_names).codes.astype(np.int64)


def compute_fingerprint(cell_names: pd.Index, rows: np.ndarray) -> str:
    """Hash the cells' names with their metacells' rows, in any order and without the outliers."""
    is_member = rows >= 0
    pairs = map("{}\t{}".format, cell_names[is_member].tolist(), rows[is_member].tolist())
    return hash_names(sorted(pairs))


def get_metacell_codes(cells: AnnData, atlas: AnnData) -> np.ndarray:
    """Return each cell's row of the atlas, or −1; raise unless it was built from these cells."""
    check_anndata(cells)
    check_atlas(atlas, "metacells")
    key = get_metadata(atlas).metacell_column
    if key in cells.obs:
        rows = find_metacell_rows(atlas, cells.obs, key)
        if compute_fingerprint(cells.obs_names, rows) == atlas.uns["embtime"]["fingerprint"]:
            return rows
    raise FormatError(
        f"The atlas was fitted to other cells, or these have since lost cells or `obs[{key!r}]`. "
        "Pass the cells as `et.fit` left them; to map new cells to an atlas, use `et.query`."
    )


def get_group_codes(cells: AnnData, atlas: AnnData) -> np.ndarray:
    """Return each cell's time group in the atlas's current grouping, or −1."""
    keys, table = get_metadata(atlas).keys, get_cell_count_table(atlas)
    if "time" in table:
        column = "time"
        labels = parse_times(get_column(cells.obs, str(keys.time_key), "time_key"), column)[0]
    else:
        column = "embryo"
        labels = parse_labels(get_column(cells.obs, str(keys.embryo_key), "embryo_key"))
    groups = table.groupby(column, observed=True)["time_group"].first()
    groups = groups.set_axis(groups.index.astype(object)).reindex(labels.categories, fill_value=-1)
    return np.append(groups.to_numpy(np.int64), -1)[labels.codes]


def _build_time_columns(dataset: Dataset, times: TimeAssignment) -> dict[str, Any]:
    """Return each cell's group, embryo rank and embryo time; they are missing if it was dropped."""
    annotations = dataset.annotations.cells
    groups = times.get_groups(annotations)
    table = pd.DataFrame({"time_group": np.where(groups >= 0, groups, np.nan)})
    if times.embryos is not None:
        embryo = annotations["embryo"]
        rows = times.embryos.reindex(embryo.cat.categories).iloc[get_codes(embryo)]
        table["embryo_rank"], table["embryo_time"] = rows[["rank", "time"]].to_numpy(float).T
    table = table.set_axis(np.flatnonzero(dataset.cell_mask)).reindex(range(len(dataset.cell_mask)))
    integer = "Int64" if table["time_group"].isna().any() else "int64"
    return {
        name: table[name].astype(float if name == "embryo_time" else integer).values
        for name in table
    }


def _sample_column(cells: AnnData, attribute: str, key: str) -> list[tuple[str, str, str, str]]:
    """Return some values of a column, which identify it even after the cells are subset."""
    if attribute not in ("obs", "var"):
        return []
    values = getattr(cells, attribute)[key]
    values = values.iloc[:: max(1, len(values) // _SAMPLE_ROW_COUNT)]
    return [(attribute, key, *pair) for pair in _convert_to_pairs(values)]


def _is_unchanged(cells: AnnData, attribute: str, key: str, samples: pd.DataFrame | None) -> bool:
    if key not in getattr(cells, attribute):
        return False
    if samples is None or attribute not in ("obs", "var"):
        return True
    values = getattr(cells, attribute)[key]
    recorded = samples[(samples["attribute"] == attribute) & (samples["key"] == key)]
    current = _convert_to_pairs(values[values.index.isin(recorded["row"])])
    # Row names may repeat, so each need only have one of its recorded values.
    matches = set(current) & set(zip(recorded["row"], recorded["value"], strict=True))
    return {row for row, _ in matches} == {row for row, _ in current}


def _convert_to_pairs(values: pd.Series) -> list[tuple[str, str]]:
    labels = np.asarray(parse_labels(values), object)
    return list(zip(map(str, values.index), map(str, labels), strict=True))
