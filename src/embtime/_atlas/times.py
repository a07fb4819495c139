"""The result of the time stage, and its stored form."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from embtime._atlas.accessors import (
    get_embryo_similarity,
    get_embryo_table,
    get_metadata,
    get_time_unit,
    has_embryos,
)
from embtime._atlas.metacells import Metacells
from embtime._atlas.overrides import KnownEmbryos
from embtime._atlas.schema import (
    check_atlas,
    convert_to_storable,
    drop_stage_results,
    update_record,
)
from embtime._data.annotations import get_codes
from embtime._data.cell_counts import pivot_cell_counts
from embtime._data.messages import format_names
from embtime._numerics.statistics import normalize_sum
from embtime.errors import InputError


@dataclass(frozen=True, eq=False)
class OrderingStatistics:
    """A summary of the cells from which embryos can be ordered again.

    Embryos are numbered as the categories of ``pools["embryo"]``.
    """

    #: Embryos × embryos: edges of the cell graph, per cell of the target embryo.
    edges: np.ndarray
    #: The cells of one ``embryo`` in one fine ``state`` (and ``cell_type``), with ``n_cells``.
    pools: pd.DataFrame
    #: Each pool's mean in the embedding.
    means: np.ndarray
    #: The covariance of cells around their fine state's center.
    covariance: np.ndarray
    #: The types whose cells `edges` excludes.
    excluded_types: np.ndarray


@dataclass(frozen=True, eq=False)
class EmbryoOrder:
    """An inferred order, and the statistics that it was inferred from."""

    statistics: OrderingStatistics
    #: A row per embryo: its ``position`` on the time axis, with an interval and flags.
    positions: pd.DataFrame
    #: Those of stage, size and harvest time that disagree with the cells.
    rejected_covariates: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form."""
        return {
            "edges": self.statistics.edges,
            "pools": self.statistics.pools,
            "means": self.statistics.means,
            "spread": self.statistics.covariance,
            "excluded": self.statistics.excluded_types,
            "placed": self.positions,
            "rejected_covariates": np.array(self.rejected_covariates, object),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "EmbryoOrder":
        """Read the stored form."""
        keys = ("edges", "pools", "means", "spread", "excluded")
        statistics = OrderingStatistics(*(stored[key] for key in keys))
        return cls(statistics, stored["placed"], tuple(stored.get("rejected_covariates", ())))


@dataclass(frozen=True, eq=False, kw_only=True)
class TimeAssignment:
    """The time groups, and the group of each sample. A sample is an embryo or a known time."""

    sample_column: Literal["embryo", "time"]
    #: The group of each category of `sample_column`, or −1.
    sample_groups: np.ndarray
    group_labels: tuple[str, ...]
    group_times: np.ndarray
    #: The user's unit, ``"unspecified"`` or ``"relative"``.
    time_unit: str
    #: What calibrated the times.
    clock: str
    #: A row per embryo, sorted by rank.
    embryos: pd.DataFrame | None = None
    order: EmbryoOrder | None = None
    #: Embryos × embryos, in the order of `embryos`.
    similarity: np.ndarray | None = None

    @property
    def group_count(self) -> int:
        """The number of time groups."""
        return len(self.group_times)

    def get_groups(self, table: pd.DataFrame) -> np.ndarray:
        """Return the group of each row of a table of cells or pools, or −1."""
        return self.sample_groups[get_codes(table[self.sample_column])]


def group_cell_counts(metacells: Metacells, times: TimeAssignment) -> pd.DataFrame:
    """Return the table of the metacells' pools with the column ``time_group``."""
    return metacells.pools.table.assign(time_group=times.get_groups(metacells.pools.table))


def count_node_cells(metacells: Metacells, times: TimeAssignment) -> np.ndarray:
    """Return metacells × groups cell counts; raise if a group is empty."""
    counts = _pivot_by_group(metacells, times, "metacell")
    if len(empty := np.array(times.group_labels, object)[~counts.any(axis=0)]):
        raise InputError(
            f"No metacell has a cell in the time groups {format_names(empty)}. "
            "Use fewer groups, or exclude those times."
        )
    return counts


def select_condition(
    metacells: Metacells, times: TimeAssignment, condition: str | None
) -> tuple[Metacells, TimeAssignment]:
    """Restrict to the cells of `condition`, and to the groups that have any; ``None`` is all."""
    if condition is None:
        return metacells, times
    table = metacells.pools.table
    cell_counts = table["n_cells"].to_numpy() * (table["condition"] == condition).to_numpy()
    selected = metacells.replace_cell_counts(cell_counts)
    groups = pd.Index(np.flatnonzero(_pivot_by_group(selected, times, "metacell").any(axis=0)))
    embryos = times.embryos
    if embryos is not None:
        embryos = embryos.assign(time_group=groups.get_indexer(embryos["time_group"]))
    restricted = replace(
        times,
        sample_groups=groups.get_indexer(times.sample_groups),
        group_labels=tuple(times.group_labels[group] for group in groups),
        group_times=times.group_times[groups],
        embryos=embryos,
    )
    cell_counts *= restricted.get_groups(table) >= 0
    return metacells.replace_cell_counts(cell_counts), restricted


def read_known_embryos(atlas: AnnData, metacells: Metacells) -> KnownEmbryos | None:
    """Return the atlas's embryos with their current table, or ``None`` if it has no embryos."""
    if (covariates := metacells.embryo_covariates) is None:
        return None
    return KnownEmbryos(covariates.index, get_embryo_table(atlas) if has_embryos(atlas) else None)


def read_order(atlas: AnnData) -> EmbryoOrder | None:
    """Return the order that embtime inferred, if it did."""
    return EmbryoOrder.from_dict(atlas.uns["ordering"]) if "ordering" in atlas.uns else None


def read_times(atlas: AnnData) -> TimeAssignment:
    """Return an atlas's time groups, over all conditions."""
    check_atlas(atlas, "times")
    stored = atlas.uns.get("all_conditions", atlas.uns)
    table, groups = stored["census"], stored["time_groups"]
    sample_column: Literal["embryo", "time"] = "time" if "time" in table else "embryo"
    sample_groups = np.full(len(table[sample_column].cat.categories), -1)
    sample_groups[get_codes(table[sample_column])] = table["time_group"]
    return TimeAssignment(
        sample_column=sample_column,
        sample_groups=sample_groups,
        group_labels=tuple(map(str, groups["label"])),
        group_times=groups["time"].to_numpy(float),
        time_unit=get_time_unit(atlas),
        clock=get_metadata(atlas).clock,
        embryos=stored.get("embryos"),
        order=read_order(atlas),
        similarity=get_embryo_similarity(atlas),
    )


def write_times(
    atlas: AnnData, metacells: Metacells, times: TimeAssignment, condition: str | None = None
) -> None:
    """Store the time groups, and the masses of all cells or of one `condition`.

    The manifold and the flows are removed.
    """
    selected = select_condition(metacells, times, condition)
    node_cells, entries = count_node_cells(*selected), _build_entries(*selected)
    if condition is not None:  # a refit derives the shared groups and manifold from these
        entries["all_conditions"] = _build_entries(metacells, times)
    if times.order is not None:
        entries |= {"ordering": times.order.to_dict(), "embryo_similarity": times.similarity}
    drop_stage_results(atlas, "times")
    atlas.uns.update(convert_to_storable(entries))
    atlas.obsm["observed"] = observed = normalize_sum(node_cells, axis=0)
    mean_time = normalize_sum(observed) @ selected[1].group_times
    atlas.obs["mean_time"] = np.where(node_cells.any(axis=1), mean_time, np.nan)
    update_record(atlas, time_unit=times.time_unit, clock=times.clock)


def _pivot_by_group(metacells: Metacells, times: TimeAssignment, column: str) -> np.ndarray:
    table = group_cell_counts(metacells, times)
    return pivot_cell_counts(table, column, "time_group", times.group_count)


def _build_entries(metacells: Metacells, times: TimeAssignment) -> dict[str, Any]:
    table = group_cell_counts(metacells, times)
    grouped = table[table["time_group"] >= 0]
    sizes = np.bincount(grouped["time_group"], grouped["n_cells"], times.group_count)
    is_confounded = np.zeros(times.group_count, bool)
    if "batch" in table:
        is_present = _pivot_by_group(metacells, times, "batch") > 0
        has_started = is_present.cumsum(axis=1) > 0
        has_not_ended = is_present[:, ::-1].cumsum(axis=1)[:, ::-1] > 0
        is_confounded[:-1] = ~(has_started[:, :-1] & has_not_ended[:, 1:]).any(axis=0)
    groups = {
        "label": np.array(times.group_labels, object),
        "time": times.group_times,
        "n_cells": sizes.astype(int),
        "confounded": is_confounded,
    }
    entries = metacells.pools.to_dict() | {"census": table, "time_groups": pd.DataFrame(groups)}
    if times.embryos is not None and (covariates := metacells.embryo_covariates) is not None:
        derived = covariates.columns.difference(times.embryos.columns, sort=False)  # such as sex
        entries["embryos"] = times.embryos.join(covariates[derived])
    return entries
