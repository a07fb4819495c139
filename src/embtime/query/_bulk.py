"""The time of bulk RNA-seq samples."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from anndata import AnnData

from embtime._data.flags import join_flags
from embtime._data.genes import GeneMap, match_gene_names, select_gene_indices
from embtime._data.messages import format_names
from embtime._data.names import parse_name_set
from embtime._numerics.parallel import limit_workers
from embtime._numerics.random import derive_rng
from embtime._numerics.statistics import normalize_sum
from embtime.errors import InputError, NoTimeSignalError
from embtime.query._bulk_model import (
    MAX_RELATIVE_MISFIT,
    BulkClock,
    compute_pseudocount,
    select_evenly,
)
from embtime.query._course import (
    AtlasSamples,
    SampleTable,
    TimeCourse,
    read_expression_table,
    read_gene_course,
)
from embtime.query._course_curves import NORMAL_QUANTILE, interpolate_rows
from embtime.query._inputs import Names

_MIN_GENE_COUNT = 20
_MIN_REFERENCE_SAMPLE_COUNT = 4
#: Larger references are subsampled evenly in time, which bounds the run time.
_MAX_REFERENCE_SAMPLE_COUNT = 400

# The constants are empirical, from the tuning scenarios of tests/benchmarks/bulk_accuracy.py.
#: Samples with fewer reads in the shared genes get no time, and samples below the second a flag.
_MIN_READ_COUNT, _MIN_UNFLAGGED_READ_COUNT = 100, 5000
#: A sample that correlates less with its point of the curves is flagged.
_MIN_CORRELATION = 0.3
#: The reference has no time signal if its held-out times correlate less with the true ones.
_MIN_HELD_OUT_CORRELATION = 0.4
#: In spans of the reference; a sample farther outside it is flagged, whatever its interval.
_MAX_EXTRAPOLATION = 0.05
#: Pooled stages get about this many simulated replicates in all.
_SIMULATED_REPLICATE_COUNT = 48
#: Natural logs: the standard deviations of a type's and a state's proportion, and a gene's level.
_TYPE_NOISE, _STATE_NOISE, _GENE_NOISE = 0.2, 0.3, 0.15


@dataclass(frozen=True)
class TimedSamples:
    """Bulk samples on the genes that they share with a reference, and their times."""

    table: pd.DataFrame
    #: The samples that have a time.
    is_timed: np.ndarray
    #: Timed samples × shared genes.
    counts: np.ndarray
    #: The query's names of the shared genes.
    genes: pd.Index
    positions: np.ndarray
    clock: BulkClock


def time_bulk_samples(
    samples: AnnData | pd.DataFrame,
    atlas: AnnData | pd.DataFrame,
    *,
    reference_time: pd.Series | str | None = None,
    gene_map: GeneMap | None = None,
    exclude_genes: Names = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
) -> pd.DataFrame:
    r"""Estimate the developmental time of bulk RNA-seq samples of whole embryos.

    Parameters
    ----------
    samples
        Samples × genes: counts, or linear values such as TPM. The samples of one call share a
        platform bias, so pass each platform separately.
    atlas
        An atlas of single embryos or pooled stages; or, with `reference_time`, a bulk time course
        of samples × genes.
    reference_time
        The times of a bulk time course: a Series indexed by sample, or a column of its ``obs``.
    gene_map
        The reference's name for each gene of `samples`, such as its ortholog.
    exclude_genes
        Genes to ignore, by their names in `samples`.
    layer, gene_symbols
        The layer of `samples` and the column of its ``var``, if not ``X`` and the index.

    Returns
    -------
    A row per sample: ``time``, its 90% interval ``low`` to ``high``, ``correlation`` with the
    reference at that time, and ``flag``: ``"outside reference"``, ``"poor fit"`` or
    ``"few reads"``. A sample of under 100 reads has no time.

    Raises
    ------
    NoTimeSignalError
        If the reference cannot time its own held-out samples.

    Notes
    -----
    The log proportions of sample :math:`s` are

    .. math::

        y_s = \mu(t_s) + b + c_s \mathbf 1 + \varepsilon_s, \qquad
        \varepsilon_s \sim N(0, D + F^\top F),

    where :math:`\mu` are Gaussian process curves of the reference's pseudobulks, :math:`b` is a
    heavy-tailed bias per gene, and :math:`F` are the leading components of the reference's
    residuals. ``time`` is the posterior mean of :math:`t_s`. The rank of :math:`F` and the width
    of the intervals are set by cross-validation on the reference.

    Examples
    --------
    >>> timed = et.query.time_bulk_samples(tpm, atlas)
    >>> et.pl.query.bulk_times(timed, groups=annotations["genotype"])
    """
    table = read_expression_table(samples, "samples", layer, gene_symbols)
    return estimate_bulk_times(table, atlas, reference_time, gene_map, exclude_genes).table


def compute_bulk_residuals(
    samples: AnnData | pd.DataFrame,
    atlas: AnnData | pd.DataFrame,
    *,
    reference_time: pd.Series | str | None = None,
    gene_map: GeneMap | None = None,
    exclude_genes: Names = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
) -> pd.DataFrame:
    """Compute each gene's log2 ratio to the reference at the sample's estimated time.

    Parameters
    ----------
    samples, atlas, reference_time, gene_map, exclude_genes, layer, gene_symbols
        As in :func:`time_bulk_samples`.

    Returns
    -------
    Samples × shared genes, with a median of zero in each row. The ratios include the platform
    bias: subtract the mean of control samples to remove it.
    """
    table = read_expression_table(samples, "samples", layer, gene_symbols)
    timed = estimate_bulk_times(table, atlas, reference_time, gene_map, exclude_genes)
    ratios = np.log(normalize_sum(timed.counts) + timed.clock.pseudocount)
    ratios -= interpolate_rows(timed.clock.fit.means, timed.positions)
    ratios -= np.median(ratios, axis=1, keepdims=True)
    residuals = pd.DataFrame(ratios / np.log(2), table.sample_names[timed.is_timed], timed.genes)
    return residuals.reindex(table.sample_names)


def estimate_bulk_times(
    samples: SampleTable,
    atlas: AnnData | pd.DataFrame,
    reference_time: pd.Series | str | None,
    gene_map: GeneMap | None,
    exclude_genes: Names,
) -> TimedSamples:
    """Fit the reference's clock on the shared genes, and time the samples."""
    course, atlas_samples = _read_reference(atlas, reference_time)
    query_indices, reference_indices = _match_genes(samples, course, gene_map, exclude_genes)
    course = _limit_samples(course.select_features(reference_indices, "atlas"))
    states = None if atlas_samples is None else atlas_samples.sum_states(reference_indices)
    counts = samples.counts[:, query_indices]
    depths = counts.sum(axis=1)
    if not (is_timed := depths >= _MIN_READ_COUNT).any():
        raise InputError(
            f"No row of `samples` has {_MIN_READ_COUNT} reads in the {len(query_indices)} genes "
            "that it shares with `atlas`. Pass counts or TPM, not logarithms."
        )
    counts = counts if is_timed.all() else counts[is_timed]
    with limit_workers(1):
        clock = BulkClock(course, compute_pseudocount(course.counts, counts), states)
        if clock.held_out_correlation < _MIN_HELD_OUT_CORRELATION:
            raise NoTimeSignalError(
                f"The {len(query_indices)} shared genes do not predict the times of the samples "
                "of `atlas` itself. Check its times, and `gene_map`."
            )
        estimates = clock.estimate_positions(counts)
    positions = estimates.positions
    half_widths = np.hypot(
        estimates.half_widths, NORMAL_QUANTILE * course.clock_error / course.span
    )
    flags = {
        "outside reference": np.abs(positions - 0.5)
        > 0.5 + half_widths.clip(0, _MAX_EXTRAPOLATION),
        "poor fit": (estimates.misfits > MAX_RELATIVE_MISFIT)
        | (estimates.correlations < _MIN_CORRELATION),
        "few reads": depths[is_timed] < _MIN_UNFLAGGED_READ_COUNT,
    }
    columns = {
        "time": course.convert_to_times(positions),
        "low": course.convert_to_times(positions - half_widths),
        "high": course.convert_to_times(positions + half_widths),
        "correlation": estimates.correlations,
        "flag": join_flags(flags),
    }
    table = pd.DataFrame(columns, samples.sample_names[is_timed]).reindex(samples.sample_names)
    table["flag"] = table["flag"].fillna("few reads")
    table.attrs = {"time_unit": course.time_unit, "n_genes": len(query_indices)}
    genes = samples.feature_names[query_indices]
    return TimedSamples(table, is_timed, counts, genes, positions, clock)


def _read_reference(
    atlas: AnnData | pd.DataFrame, times: pd.Series | str | None
) -> tuple[TimeCourse, AtlasSamples | None]:
    if times is not None:
        return read_gene_course(atlas, times, "atlas", "reference_time"), None
    samples = AtlasSamples(atlas, "atlas", "reference_time")
    return samples.sum_genes() if samples.has_pseudobulk else _simulate_replicates(samples), samples


def _simulate_replicates(samples: AtlasSamples) -> TimeCourse:
    """Perturb mixtures of metacells, which lack the variation between real samples."""
    rng, types = derive_rng(0, "bulk replicates"), samples.view.types
    states = samples.view.states
    sample_count = samples.cell_counts.shape[0]
    replicates = []
    for _ in range(max(_SIMULATED_REPLICATE_COUNT // (2 * sample_count), 1)):
        type_noise = rng.normal(0, _TYPE_NOISE, (sample_count, len(types.categories)))
        state_noise = rng.normal(0, _STATE_NOISE, (sample_count, states.max() + 1))
        gene_noise = rng.normal(0, _GENE_NOISE, (sample_count, samples.atlas.n_vars))
        for sign in (1, -1):  # antithetic pairs leave the mean unchanged
            factors = np.exp(sign * (type_noise[:, types.codes] + state_noise[:, states]))
            course = samples.mix_metacells(samples.cell_counts.multiply(factors).tocsr())
            replicates.append(course.counts * np.exp(sign * gene_noise))
    times = np.tile(course.times, len(replicates))
    return replace(
        course, counts=np.vstack(replicates), times=times, batches=None, is_simulated=True
    )


def _match_genes(
    samples: SampleTable, course: TimeCourse, gene_map: GeneMap | None, exclude_genes: Names
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices, in the query and the reference, of the shared genes."""
    match = match_gene_names(
        samples.feature_names, course.feature_names, gene_map=gene_map, min_overlap=0
    )
    mask = np.asarray(course.counts.any(axis=0))[match.reference]
    if len(names := parse_name_set(exclude_genes)):
        excluded = select_gene_indices(samples.feature_names, names, "exclude_genes")
        mask &= ~np.isin(match.query, excluded)
    if mask.sum() < _MIN_GENE_COUNT:
        is_transposed = course.feature_names.isin(samples.sample_names).sum() >= _MIN_GENE_COUNT
        remedy = "Name a column of symbols with `gene_symbols`, or pass `gene_map`."
        raise InputError(
            f"`samples` shares {mask.sum()} genes with `atlas`, and {_MIN_GENE_COUNT} are "
            f"required. Its names look like {format_names(samples.feature_names[:3])}, the "
            f"reference's like {format_names(course.feature_names[:3])}. "
            + ("Its rows are genes: transpose it." if is_transposed else remedy)
        )
    return match.query[mask], match.reference[mask]


def _limit_samples(course: TimeCourse) -> TimeCourse:
    if (count := len(course.times)) < _MIN_REFERENCE_SAMPLE_COUNT:
        raise InputError(
            f"`atlas` has {count} timed samples, and {_MIN_REFERENCE_SAMPLE_COUNT} are required to "
            "calibrate intervals. Add samples."
        )
    rows = select_evenly(course.times, _MAX_REFERENCE_SAMPLE_COUNT)
    batches = None if course.batches is None else course.batches[rows]
    return replace(course, counts=course.counts[rows], times=course.times[rows], batches=batches)
