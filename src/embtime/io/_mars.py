"""MARS-seq plates: one genes × wells table of UMIs per plate, an index, and a table of wells."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from embtime._data.messages import format_names, warn
from embtime._numerics.parallel import limit_workers, run_tasks
from embtime.errors import InputError, MissingKeyError
from embtime.io._obs import add_columns
from embtime.io._paths import PathLike, require_path
from embtime.io._sheets import EMBRYO_HEADERS
from embtime.io._tables import normalize_header, normalize_text, read_table
from embtime.io._text_matrix import check_unique_names, read_text_matrix

_PLATE_COLUMN = "amp_batch_id"
# The index's headers, by the column names of R's `metacell`.
_INDEX_HEADERS = {
    _PLATE_COLUMN: "Amp.Batch.ID",
    "seq_batch_id": "Seq.Batch.ID",
    "batch_set_id": "Batch.Set.ID",
}
_WELL_HEADERS = ("Well_ID", "cell", "cell_id", "cell_name", "well", "well_name")
# Empirical. Parsing holds the GIL, but processes take one or two seconds to start.
_MAX_THREADED_PLATE_COUNT = 12


def read_mars_seq(
    path: PathLike,
    index: PathLike,
    *,
    wells: PathLike | None = None,
    encoding: str = "utf-8-sig",
    n_jobs: int | None = None,
) -> AnnData:
    """Read MARS-seq plates, with the annotations of their index and of their table of wells.

    Parameters
    ----------
    path
        The directory with ``<Amp.Batch.ID>.txt`` or ``.txt.gz`` for each plate.
    index
        A table with one row per plate: ``Amp.Batch.ID``, ``Seq.Batch.ID``, ``Batch.Set.ID`` and any
        other columns.
    wells
        A table with one row per well, named in ``Well_ID`` or ``cell``, and any other columns, such
        as ``embryo``. If plates share well names, it needs ``Amp.Batch.ID`` too.
    encoding
        The encoding of the text files.
    n_jobs
        The number of cores to use.

    Returns
    -------
    Wells × genes, without the ``ERCC-`` spike-ins. No well is excluded. ``obs`` has both tables'
    columns, ``amp_batch_id``, ``seq_batch_id``, ``batch_set_id``, ``umis`` and ``spike_count``, and
    ``empty`` if the index has ``Empty.Wells`` and the wells have ``well_coordinates``.
    """
    directory, plate_table = require_path(path), _read_index(index, encoding)
    well_table = None if wells is None else _read_wells(wells, encoding)
    plate_paths = _find_plate_paths(directory, plate_table.index)
    with limit_workers(n_jobs):
        use_threads = len(plate_paths) <= _MAX_THREADED_PLATE_COUNT
        backend: Any = "threads" if use_threads else "cluster or processes"
        read_plate = partial(_read_plate, encoding)
        plates = run_tasks(read_plate, plate_paths, label="Reading plates", on=backend)
        cells, names, well_counts = _concatenate_plates(plates, plate_paths)
    plate_rows = plate_table.iloc[np.repeat(range(len(plate_paths)), well_counts)]
    qualified_names = pd.Index(map("{}.{}".format, plate_rows.index, names), dtype=object)
    cells.obs_names = names if names.is_unique else qualified_names
    obs = add_columns(cells.obs, plate_rows, "the index")
    if well_table is not None:
        well_rows = _align_wells(well_table, cells.obs_names, qualified_names)
        obs = add_columns(obs, well_rows, "the table of wells")
    cells.obs = _mark_empty_wells(obs)
    return cells


def _read_index(path: PathLike, encoding: str) -> pd.DataFrame:
    table = read_table(path, [_INDEX_HEADERS[_PLATE_COLUMN]], encoding=encoding)
    hint = f"An index of plates needs {', '.join(_INDEX_HEADERS.values())}."
    headers = {name: table.require_header(header, hint) for name, header in _INDEX_HEADERS.items()}
    plates = table.parse_names(headers[_PLATE_COLUMN], "plate")
    ids = {name: table.parse_text(header) for name, header in headers.items()}
    other_columns = table.to_frame(plates, exclude=headers.values())
    return pd.DataFrame(ids | {_PLATE_COLUMN: plates}, plates).join(other_columns)


def _read_wells(path: PathLike, encoding: str) -> pd.DataFrame:
    """Read one row per well, indexed by its name, or by ``plate.well`` if names are repeated."""
    table = read_table(path, _WELL_HEADERS, encoding=encoding)
    key, plate_header = table.find_header([*_WELL_HEADERS, ""]), table.find_header([_PLATE_COLUMN])
    if key is None:
        raise MissingKeyError(
            f"{table.source} has no column that names the wells. Call it 'Well_ID' or 'cell'."
        )
    wells = table.columns[key]
    if plate_header is not None and len(set(wells)) < len(wells):
        pairs = zip(table.columns[plate_header], wells, strict=True)
        table.columns[key] = [well and f"{plate}.{well}" for plate, well in pairs]
    headers = {_PLATE_COLUMN: plate_header, "embryo": table.find_header(EMBRYO_HEADERS)}
    ids = {name: table.parse_text(header) for name, header in headers.items() if header is not None}
    index = table.parse_names(key, "well")
    other_columns = table.to_frame(index, exclude=[key, *filter(None, headers.values())])
    return pd.DataFrame(ids, index).join(other_columns)


def _find_plate_paths(directory: Path, plates: pd.Index) -> list[Path]:
    paths = {normalize_text(path.name): path for path in directory.glob("*")}
    matches = {name: paths.get(f"{name}.txt", paths.get(f"{name}.txt.gz")) for name in plates}
    if missing := [f"{name}.txt" for name, path in matches.items() if path is None]:
        raise InputError(
            f"{str(directory)!r} lacks {format_names(missing)}. Add them, or remove them from the "
            "index."
        )
    return list(filter(None, matches.values()))


def _read_plate(encoding: str, path: Path) -> AnnData:
    matrix = read_text_matrix(path, encoding, np.int32)
    genes, wells = matrix.row_names, matrix.column_names
    check_unique_names(genes, path)
    check_unique_names(wells, path)
    is_spike_in = genes.str.startswith("ERCC-")
    counts = matrix.values[~is_spike_in]
    totals = {"umis": counts.sum(axis=0), "spike_count": matrix.values[is_spike_in].sum(axis=0)}
    var = pd.DataFrame(index=genes[~is_spike_in])
    return AnnData(sparse.csr_matrix(counts.T), pd.DataFrame(totals, wells), var)


def _concatenate_plates(
    plates: Iterable[AnnData], paths: list[Path]
) -> tuple[AnnData, pd.Index, list[int]]:
    """Return the wells × all genes, the wells' names, and the number of wells of each plate.

    Each plate is appended to arrays that grow in place, so that no count is stored twice.
    """
    data, indices = np.empty(0, np.int32), np.empty(0, np.int32)
    genes, row_sizes, has_warned = pd.Index([], dtype=object), [], False
    tables: list[pd.DataFrame] = []
    for plate, path in zip(plates, paths, strict=True):
        counts = plate.X
        if not tables:
            genes = plate.var_names
        elif not plate.var_names.equals(genes):
            differing = plate.var_names.symmetric_difference(genes)
            if len(differing) and not has_warned:
                has_warned = True
                warn(
                    f"{path.name!r} and {paths[0].name!r} differ in {len(differing)} genes "
                    f"({format_names(differing)}). A gene that a plate lacks has the count 0 "
                    "there, which may resemble a batch effect."
                )
            genes = genes.union(plate.var_names, sort=False)
            parts = counts.data, genes.get_indexer(plate.var_names)[counts.indices], counts.indptr
            counts = sparse.csr_matrix(parts, (plate.n_obs, len(genes))).sorted_indices()
        for buffer, values in (data, counts.data), (indices, counts.indices):
            buffer.resize(len(buffer) + len(values), refcheck=False)
            buffer[len(buffer) - len(values) :] = values
        tables.append(plate.obs)
        row_sizes.append(np.diff(counts.indptr))
    obs, offsets = pd.concat(tables), np.concatenate([[0], *row_sizes]).cumsum()
    matrix = sparse.csr_matrix((data, indices, offsets), (len(obs), len(genes)))
    cells = AnnData(
        matrix, obs.set_axis(np.arange(len(obs)).astype(str)), pd.DataFrame(index=genes)
    )
    return cells, pd.Index(obs.index, dtype=object), [len(table) for table in tables]


def _align_wells(wells: pd.DataFrame, names: pd.Index, qualified_names: pd.Index) -> pd.DataFrame:
    rows = np.maximum(wells.index.get_indexer(names), wells.index.get_indexer(qualified_names))
    if (rows < 0).all():
        raise InputError(
            f"The table names none of the plates' wells: it has {format_names(wells.index, 3)}, "
            f"and they have {format_names(names, 3)}. Correct the names."
        )
    if len(missing := names[rows < 0]):
        warn(
            f"The table of wells lacks {len(missing)} wells, which get missing values: "
            f"{format_names(missing)}."
        )
    return wells.reset_index(drop=True).reindex(rows)


def _mark_empty_wells(obs: pd.DataFrame) -> pd.DataFrame:
    headers = {normalize_header(name): name for name in obs}
    if "empty" in obs or not {"emptywells", "wellcoordinates"} <= set(headers):
        return obs
    coordinates = obs[headers["wellcoordinates"]].astype(str)
    coordinates = coordinates.str.replace(r"(?<=\D)0+", "", regex=True)  # B01 is B1
    empty_wells = obs[headers["emptywells"]].astype(object).fillna("")
    empty_wells = empty_wells.str.replace(r"(?<=[A-Z])0+", "", regex=True).str.findall(r"\w+")
    pairs = zip(coordinates, empty_wells, strict=True)
    return obs.assign(empty=[coordinate in listed for coordinate, listed in pairs])
