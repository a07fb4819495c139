"""The time stage: from the cells, or again from the statistics that an atlas stores."""

from functools import partial

import numpy as np
import pandas as pd

from embtime._atlas.config import FitConfig
from embtime._atlas.metacells import Metacells
from embtime._atlas.times import EmbryoOrder, OrderingStatistics, TimeAssignment
from embtime._data import limits
from embtime._data.annotations import get_codes
from embtime._data.dataset import Dataset
from embtime._data.names import parse_name_set
from embtime._data.remote import call_on_worker
from embtime._embedding.cells import CellEmbedding
from embtime._numerics.random import derive_rng
from embtime.errors import InputError
from embtime.ordering._clock import build_embryo_table, get_time_unit
from embtime.ordering._knn_order import compute_similarity
from embtime.ordering._known_times import group_known_times
from embtime.ordering._order import add_unordered_embryos, check_orderable, order_embryos
from embtime.ordering._statistics import build_cell_features, compute_statistics


def check_time_input(dataset: Dataset, config: FitConfig) -> None:
    """Raise, without reading the counts, if `assign_times` cannot use the annotations."""
    annotations, overrides = dataset.annotations, config.overrides
    if "time" in annotations.cells:
        group_known_times(annotations.cells, annotations.times, annotations.embryos, overrides)
    elif overrides.embryos is None:
        embryos = require_embryos(annotations.embryos)
        check_orderable(embryos, overrides.first)
        hint = "Order a table of their cell types with `et.ordering.rank_composition`."
        limits.check_limit(
            "embryos to order by their cells", len(embryos), limits.MAX_EMBRYOS_BY_CELLS, hint
        )


def assign_times(dataset: Dataset, embedding: CellEmbedding, config: FitConfig) -> TimeAssignment:
    """Order, time and group the embryos, or group the known times."""
    annotations = dataset.annotations
    order = None
    if "time" not in annotations.cells and config.overrides.embryos is None:
        order = infer_order(dataset, embedding, config)
    return _group_samples(annotations.cells, annotations.times, annotations.embryos, order, config)


def infer_order(dataset: Dataset, embedding: CellEmbedding, config: FitConfig) -> EmbryoOrder:
    """Order the embryos by their cells."""
    embryos = require_embryos(dataset.annotations.embryos)
    statistics = compute_statistics(dataset, embedding, config)
    return call_on_worker(partial(_order_by_statistics, statistics, embryos, config))


def reassign_times(
    metacells: Metacells, order: EmbryoOrder | None, config: FitConfig, *, reorder: bool
) -> TimeAssignment:
    """Do what `assign_times` does, from stored values. `reorder` infers `order` again."""
    embryos = metacells.embryo_covariates
    if reorder and order is not None and config.overrides.embryos is None:
        order = _order_by_statistics(order.statistics, require_embryos(embryos), config)
    return _group_samples(metacells.pools.table, metacells.known_times, embryos, order, config)


def require_embryos(embryos: pd.DataFrame | None) -> pd.DataFrame:
    """Return the table of embryo covariates, or raise if there is no `embryo_key`."""
    if embryos is None:
        raise InputError("Pass `embryo_key` to order embryos, or `time_key` for known times.")
    return embryos


def _order_by_statistics(
    statistics: OrderingStatistics, embryos: pd.DataFrame, config: FitConfig
) -> EmbryoOrder:
    settings, overrides = config.preset.ordering, config.overrides
    excluded = parse_name_set(overrides.order_exclude)
    if not settings.refine and list(excluded) != list(statistics.excluded_types):
        raise InputError(
            "The k-NN order needs the cells to exclude other types. Run `et.fit` again."
        )
    features, has_cells = build_cell_features(
        statistics, excluded, derive_rng(config.seed, "views")
    )
    positions, rejected = order_embryos(features, embryos[has_cells], config)
    return EmbryoOrder(statistics, add_unordered_embryos(positions, embryos.index), rejected)


def _group_samples(
    table: pd.DataFrame,
    known_times: np.ndarray | None,
    embryos: pd.DataFrame | None,
    order: EmbryoOrder | None,
    config: FitConfig,
) -> TimeAssignment:
    """Group the samples of a table of cells or pools."""
    overrides = config.overrides
    if "time" in table:
        return group_known_times(table, known_times, embryos, overrides)
    positions = overrides.embryos
    rejected: tuple[str, ...] = ()
    if positions is None and order is not None:
        positions, rejected = order.positions, order.rejected_covariates
    if positions is None or embryos is None:
        raise InputError(
            "The atlas has no times. Pass `embryos=et.ordering.rank_embryos(cells, …)`, or build "
            "it with `time_key`."
        )
    timed = build_embryo_table(positions, embryos, overrides, rejected)
    groups = timed.table["time_group"]
    group_times = timed.table["time"][groups >= 0].groupby(groups).median().to_numpy()
    similarity = None
    if order is not None:
        rows = embryos.index.get_indexer(timed.table.index)
        similarity = compute_similarity(
            order.statistics.edges[np.ix_(rows, rows)],
            np.arange(len(rows)),
            get_codes(timed.table["batch"]) if "batch" in timed.table else None,
            config.preset.ordering.batch_window,
        ).astype(np.float32)
    return TimeAssignment(
        sample_column="embryo",
        sample_groups=groups.reindex(embryos.index).to_numpy(),
        group_labels=_format_times(group_times),
        group_times=group_times,
        time_unit=get_time_unit(overrides, is_absolute=timed.is_absolute),
        clock=timed.clock_source,
        embryos=timed.table,
        order=order,
        similarity=similarity,
    )


def _format_times(times: np.ndarray) -> tuple[str, ...]:
    """Format increasing times with one digit more than is needed to distinguish them."""
    digits = int(np.clip(np.ceil(-np.log10(max(np.diff(times).min(), 1e-9))) + 1, 0, 9))
    return tuple(f"{time + 0.0:.{digits}f}" for time in times.round(digits))
