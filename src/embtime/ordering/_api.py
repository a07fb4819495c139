"""The time stage on an atlas: its embryo table, time groups and observed masses."""

from collections.abc import Iterable, Sequence

import pandas as pd
from anndata import AnnData

from embtime._atlas.config import read_config, write_config
from embtime._atlas.metacells import read_metacells
from embtime._atlas.overrides import parse_overrides
from embtime._atlas.times import read_known_embryos, read_order, write_times
from embtime._numerics.parallel import limit_workers
from embtime.ordering._assign import reassign_times
from embtime.ordering._diagnostics import warn_about_time_groups


def set_times(
    atlas: AnnData,
    *,
    embryos: pd.DataFrame | pd.Series | None = None,
    span: tuple[float, float] | None = None,
    time_unit: str | None = None,
    n_groups: int | None = None,
    group_borders: Sequence[int] | None = None,
    first: str | None = None,
    order_exclude: Iterable[str] | None = None,
    n_jobs: int | None = None,
) -> None:
    """Assign an atlas's time groups, and each metacell's observed mass in them.

    The options are those of :func:`embtime.fit`. They are stored in the atlas, and apply until
    they are replaced.

    Parameters
    ----------
    atlas
        Gains ``uns["embryos"]``, ``uns["time_groups"]``, ``obsm["observed"]`` and
        ``obs["mean_time"]``, and loses its manifold and flows.
    embryos
        Times or ranks by embryo, such as :func:`rank_embryos` returns. Needed if the atlas has
        neither known times nor an inferred order.
    span, time_unit, n_groups, group_borders
        The times of the first and last groups; their unit; how to group the embryos.
    first, order_exclude
        Order the embryos again, with another early embryo or other types excluded.
    n_jobs
        Cores to use.
    """
    metacells = read_metacells(atlas)
    overrides = parse_overrides(
        embryos=embryos,
        known_embryos=read_known_embryos(atlas, metacells),
        span=span,
        time_unit=time_unit,
        n_groups=n_groups,
        group_borders=group_borders,
        first=first,
        order_exclude=order_exclude,
    )
    config = read_config(atlas).merge_overrides(overrides)
    with limit_workers(n_jobs):
        times = reassign_times(
            metacells, read_order(atlas), config, reorder=overrides.changes_order
        )
    write_times(atlas, metacells, times, config.condition)
    write_config(atlas, config)
    warn_about_time_groups(atlas)
