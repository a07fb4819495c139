"""Projecting a query onto a reference."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from embtime._data.columns import get_column, parse_numbers, read_labels
from embtime._data.counts import Counts
from embtime._data.genes import GeneMap
from embtime._data.known_names import parse_known_names
from embtime._data.messages import check_choice, check_range, format_names, warn
from embtime._data.names import parse_names
from embtime._numerics.parallel import limit_workers
from embtime._numerics.random import Rng, derive_rng, parse_seed
from embtime._numerics.umap import project_onto_umap
from embtime.errors import InputError, MissingKeyError
from embtime.reference._align import align_query, match_genes
from embtime.reference._calls import CALL_COLUMNS, call_units, select_reference_cells
from embtime.reference._classifiers import transfer_values
from embtime.reference._neighborhoods import (
    assign_calls_to_cells,
    average_over_neighborhoods,
    find_neighborhoods,
)
from embtime.reference._store import (
    AMBIGUOUS,
    NON_RELATED,
    UNASSIGNED_CALLS,
    ProjectionSettings,
    ReferenceLabels,
    read_record,
    write_projection_record,
)

PUBLISHED: Mapping[str, Any] = MappingProxyType(
    {
        "aggregate": "auto",
        "correction": "mnn",
        "classifier": "svm",
        "cor_cutoff": 0.5,
        "support": "dataset",
    }
)
"""The settings of Zhao et al. 2025: ``project(query, reference, **PUBLISHED)``."""
_MIN_CELLS_TO_AGGREGATE = 200  # Zhao et al. 2025
Names = str | Iterable[str]
_WARNING_FRACTION = 0.5  # of the query; more unassigned cells cause a warning


def project(
    query: AnnData,
    reference: AnnData,
    *,
    transfer: Names = (),
    support: Literal["markers", "cell", "dataset"] = "markers",
    min_support: float = 0.78,
    cor_cutoff: float | Literal["auto"] = "auto",
    classifier: Literal["neighbors", "svm"] = "neighbors",
    correction: Literal["linear", "mnn"] = "linear",
    conflicts: Sequence[tuple[Names, Names]] = (),
    aggregate: bool | Literal["auto"] = False,
    group_key: str | None = None,
    gene_map: GeneMap | None = None,
    min_overlap: float = 0.25,
    layer: str | None = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
    rng: Rng = 0,
) -> AnnData:
    r"""Project new cells onto a reference, and assign each a lineage or leave it unassigned.

    After Zhao et al. 2025, Nature Methods 22, 193–206, whose settings are in `PUBLISHED`.
    A cell's call depends on the other query cells, so project one experiment at a time.

    Parameters
    ----------
    query
        Raw counts, cells × genes. Not modified.
    reference
        The result of :func:`build`. Not modified.
    transfer
        Numeric columns of ``reference.obs`` to transfer, besides that of :func:`pseudotime`.
    support
        The evidence that a call needs. ``"markers"``: the cell and its neighbors express the
        label's markers. ``"cell"``: a mutual nearest neighbor has the lineage. ``"dataset"``: that
        is true of any cell with the same call.
    min_support
        The minimum ``support`` for ``"markers"``. Decrease it to assign more cells.
    cor_cutoff
        The minimum ``similarity`` of a related cell. ``"auto"`` is half that of reference cells,
        thinned to the query cell's depth, to other batches.
    classifier
        A vote of the nearest reference cells, or the SVMs of ``build(svm=True)``.
    correction
        ``"linear"`` corrects the attenuation of shallow cells, and removes the directions in which
        the reference's batches differed. ``"mnn"`` moves cells towards their mutual neighbors.
    conflicts
        Pairs of labels or lineages, or of lists of them. With ``correction="mnn"``, a cell with
        neighbors on both sides of a pair is excluded from the correction.
    aggregate
        Whether to sum cells into neighborhoods and call those; ``"auto"`` does from 200 cells.
    group_key
        Column of ``query.obs`` with groups, such as samples, that no neighborhood may span.
    gene_map
        Query gene names mapped to the reference's, such as orthologs.
    min_overlap
        The minimum fraction of the reference's variable genes that the query must have.
    layer, gene_symbols
        The layer of counts and the column of ``var`` with gene names, if not ``X`` and the index.
    n_jobs
        The number of cores. Results do not depend on it.
    rng
        Seed or generator.

    Returns
    -------
    An AnnData with the query's cells and no genes. In ``obs``, ``lineage`` is the call or
    ``"ambiguous"``, ``"non_related"`` or ``"nb_failed"``; ``label`` is the best label, also of
    unassigned cells; ``probability``, ``similarity``, ``cor_cutoff``, ``support`` and ``supported``
    are the evidence; and transferred columns are NaN for unassigned cells. ``obsm`` has ``"X_mnn"``
    and, if the reference does, ``"X_umap"``. ``uns["projection"]`` has the settings, the number of
    missing genes and, after aggregation, the table ``"neighborhoods"``.

    Notes
    -----
    By default, each of a cell's 30 nearest reference cells votes with the weight :math:`(d_{30} -
    d) / \sqrt{n_l}`, where :math:`d` is its distance after within-label whitening and :math:`n_l`
    the size of its label. The cell's votes are mixed with the mean of its 10 nearest query cells',
    at 0.6 to 0.4.

    Examples
    --------
    >>> projection = et.reference.project(query, reference)
    >>> projection.obs["lineage"].value_counts()
    """
    labels = ReferenceLabels.from_reference(reference)
    source = Counts.from_anndata(query, layer=layer, gene_symbols=gene_symbols)
    check_choice("support", support, ("markers", "cell", "dataset"))
    check_choice("classifier", classifier, ("neighbors", "svm"))
    check_choice("correction", correction, ("linear", "mnn"))
    check_choice("aggregate", aggregate, (False, True, "auto"))
    check_range("min_support", min_support, 0, 1)
    check_range("min_overlap", min_overlap, 0.01, 1)
    if cor_cutoff != "auto" and not (isinstance(cor_cutoff, Real) and -1 <= cor_cutoff <= 1):
        raise InputError(f'`cor_cutoff={cor_cutoff!r}` must be "auto", or from -1 to 1.')
    if classifier == "svm" and read_record(reference).svm_parameters is None:
        raise MissingKeyError("This reference has no SVMs. Build it with `svm=True`.")
    if conflicts and correction != "mnn":
        raise InputError('`conflicts` filters the pairs of `correction="mnn"`. Set that too.')
    if group_key is not None and not aggregate:
        raise InputError("`group_key` bounds neighborhoods. Set `aggregate=True` too.")
    is_aggregated = (
        source.n_cells >= _MIN_CELLS_TO_AGGREGATE if aggregate == "auto" else bool(aggregate)
    )
    groups = np.zeros(source.n_cells, int)
    if group_key is not None:
        groups = read_labels(query.obs, group_key, "group_key").codes
    conflict_codes, seed = _read_conflicts(conflicts, labels), parse_seed(rng)
    settings = ProjectionSettings(
        classifier,
        correction,
        support,
        min_support,
        cor_cutoff,
        conflict_codes,
        is_aggregated,
        seed,
    )
    transferred = _read_transfers(reference, transfer)
    gene_match, n_missing = match_genes(source, reference, gene_map, min_overlap)

    with limit_workers(n_jobs):
        units, gene_indices = source, gene_match.query
        if is_aggregated:
            counts = source.take(gene_indices)
            neighborhoods = find_neighborhoods(counts, groups, derive_rng(seed, "neighborhoods"))
            units = Counts.from_anndata(AnnData(neighborhoods.members @ counts))
            gene_indices = np.arange(len(gene_indices))
        aligned = align_query(
            units,
            gene_indices,
            gene_match.reference,
            reference,
            select_reference_cells(settings, labels),
        )
        table, points = call_units(aligned, reference, labels, settings)
        merged, coordinates = reference.obsm["X_mnn"], {"X_mnn": points}
        if "X_umap" in reference.obsm:
            coordinates["X_umap"] = project_onto_umap(
                points, merged, reference.obsm["X_umap"], coarse=True
            )
        label_codes = np.where(
            table["lineage"].isin(UNASSIGNED_CALLS), -1, table["label"].cat.codes
        )
        for key, values in transferred.items():
            table[key] = transfer_values(points, label_codes, merged, labels.codes, values)

    _warn_if_mostly_unassigned(table["lineage"], settings)
    neighborhood_table = None
    if is_aggregated:
        neighborhood_table = table.assign(
            index_cell=query.obs_names.to_numpy(object)[neighborhoods.index_cells],
            n_cells=np.diff(neighborhoods.members.indptr),
        )
        table, weights = assign_calls_to_cells(table, neighborhoods)
        coordinates = {
            key: average_over_neighborhoods(weights, values) for key, values in coordinates.items()
        }
        for key in transferred:
            table[key] = average_over_neighborhoods(weights, neighborhood_table[key].to_numpy())
    projection = AnnData(obs=table.set_axis(query.obs_names), obsm=coordinates)
    write_projection_record(projection, settings, n_missing, neighborhood_table)
    return projection


def _read_conflicts(
    conflicts: Sequence[tuple[Names, Names]], labels: ReferenceLabels
) -> list[tuple[np.ndarray, np.ndarray]]:
    def find_label_codes(side: Names) -> np.ndarray:
        names = parse_known_names(side, labels.names.union(labels.lineages), "conflicts")
        in_lineage = labels.lineages.isin(names)[labels.lineage_codes]
        return np.flatnonzero(labels.names.isin(names) | in_lineage)

    if any(isinstance(pair, str) or len(pair) != 2 for pair in conflicts):
        raise InputError('`conflicts` must be a list of pairs, such as `[("TE", "Amnion")]`.')
    return [(find_label_codes(first), find_label_codes(second)) for first, second in conflicts]


def _read_transfers(reference: AnnData, transfer: Names) -> dict[str, np.ndarray]:
    keys = parse_names(transfer)
    pseudotime_key = read_record(reference).pseudotime_key
    if pseudotime_key is not None and pseudotime_key in reference.obs:
        keys.insert(0, pseudotime_key)
    if reserved_keys := [key for key in keys if key in CALL_COLUMNS]:
        raise InputError(
            f"The result already has {format_names(reserved_keys)}. Copy that column of "
            "`reference.obs` to another name, and transfer the copy."
        )
    return {key: parse_numbers(get_column(reference.obs, key, "transfer"), key) for key in keys}


def _warn_if_mostly_unassigned(calls: pd.Series, settings: ProjectionSettings) -> None:
    unrelated, ambiguous = (calls == NON_RELATED).mean(), (calls == AMBIGUOUS).mean()
    if unrelated > _WARNING_FRACTION:
        hint = 'A fixed cutoff suits deep libraries only: try `cor_cutoff="auto"`.'
        hint = "Check the gene names and the species." if settings.cor_cutoff == "auto" else hint
        warn(f"{unrelated:.0%} of the query is unrelated to the reference. {hint}")
    elif unrelated + ambiguous > _WARNING_FRACTION:
        warn(
            f"{unrelated + ambiguous:.0%} of the query is unassigned, so the reference may lack "
            "its types or stages. The closest labels are in `obs['label']`."
        )
