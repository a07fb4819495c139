"""Lineages and genes that lead or lag behind the warp between two time courses."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy import sparse

from embtime._data.flags import join_flags
from embtime._data.genes import GeneMap
from embtime._data.messages import check_range
from embtime._numerics.parallel import limit_workers
from embtime._numerics.random import Rng, derive_rng, parse_seed
from embtime._numerics.statistics import build_indicator, compute_qvalues
from embtime.errors import InputError
from embtime.query._align import (
    MAX_BOOTSTRAP_COUNT,
    MIN_BOOTSTRAP_COUNT,
    Course,
    CourseSources,
    Features,
)
from embtime.query._course_curves import MEDIAN_CHI_SQUARE, interpolate_rows
from embtime.query._glm import Effect
from embtime.query._inputs import ALL_TYPES, Lineages, Names, build_lineage_masks
from embtime.query._warp import KNOTS, MAX_LAG, LocalModel, Warp
from embtime.query._warp_path import find_initial_positions
from embtime.query._warp_significance import check_alignment

# The constants are empirical, from the tuning scenarios of tests/benchmarks/alignment_accuracy.py.
#: In spans of the reference; the least standard error of a lag.
_MIN_STANDARD_ERROR = 0.005
_GENE_COUNT = 1000
#: A weak ridge, for sets that do not change and for sets that make up all the features.
_LAG_PRECISION = 1.0
#: A set gets a free lag in the model if that gains this much deviance.
_MIN_GAIN = 5.0
#: The rounds in which lags are freed, and the Gauss-Newton steps after each.
_ROUND_COUNT, _STEP_COUNT = 3, 3
#: The fraction of the sets that one round can free, beside the first.
_FREED_FRACTION = 0.1
#: Natural log; a smaller range of the reference's curve over the matched times defines no lag.
_MIN_CHANGE = 0.3
#: A row whose residual variance at its lag is this multiple of the typical one is flagged.
_MAX_MISFIT = 3.0
_MIN_EMPIRICAL_NULL_COUNT = 10
#: The degrees of freedom of the test.
_DF = 60


def find_heterochrony(
    query: Course,
    reference: Course,
    *,
    query_time: pd.Series | str | None = None,
    reference_time: pd.Series | str | None = None,
    lineages: Lineages = None,
    genes: bool = False,
    features: Features = "auto",
    type_map: Mapping[str, str] | None = None,
    exclude_types: Names = None,
    gene_map: GeneMap | None = None,
    n_bootstraps: int = 200,
    rng: Rng = 0,
) -> pd.DataFrame:
    r"""Find the lineages and genes that lead or lag behind the rest of the embryo.

    Parameters
    ----------
    query, reference, query_time, reference_time, features, type_map, exclude_types, gene_map
        As in :func:`align_times`.
    lineages
        Named lists of shared types, each of which gets one lag. By default, each type gets one.
    genes
        Whether to also test the 1,000 shared genes that change most clearly in both atlases. If
        the warp is fitted to genes, they are always tested.
    n_bootstraps, rng
        As in :func:`align_times`.

    Returns
    -------
    A row per lineage or gene, sorted by evidence: ``kind``, ``name``, ``lag`` with its 90% interval
    ``low`` to ``high``, ``pvalue``, ``qvalue`` (within each kind) and ``flag``. A lag is in the
    reference's unit of time, and is positive if the feature is late in the query. A row flagged
    ``"no change"`` is constant in the reference and has no lag; ``"shape differs"`` marks a row
    that no shift explains, and ``"lag at limit"`` one of 30% of the reference's span or more.

    Notes
    -----
    A set of features with the lag :math:`\delta` follows :math:`g_k(w(t) - \delta)` in the model of
    :func:`align_times`. Clearly shifted sets are fitted with their lags, so that the others do not
    appear shifted the opposite way; the others get one Gauss-Newton step from zero. Standard errors
    come from the bootstrap, which includes the uncertainty of the warp and of the curves. Among ten
    rows or more, they are widened until the median row is consistent with no lag.

    Examples
    --------
    >>> lags = et.query.find_heterochrony(rabbit_atlas, mouse_atlas, lineages=lineages)
    >>> et.pl.query.heterochrony(lags)
    """
    check_range("n_bootstraps", n_bootstraps, MIN_BOOTSTRAP_COUNT, MAX_BOOTSTRAP_COUNT)
    seed, sources = parse_seed(rng), CourseSources(query, reference, query_time, reference_time)
    with limit_workers(1):
        kind, pair = sources.read_warp_pair(features, type_map, exclude_types, gene_map)
        if kind == "genes" and lineages is not None:
            raise InputError("`lineages` requires shared types. Match them with `type_map`.")
        if kind == "types" and genes and not sources.are_atlases:
            raise InputError("`genes=True` requires two atlases, or `features='genes'`.")
        names, members = _read_lineages(pair.feature_names, lineages, sources.type_names)
        warp = Warp(pair, *find_initial_positions(pair), members)
        check_alignment(warp, derive_rng(seed, "alignment null"))
        generator, tables = derive_rng(seed, "lag bootstrap"), []
        if kind == "types":
            tables.append(_test_lags(warp, "lineage", names, n_bootstraps, generator))
        if genes or kind == "genes":
            gene_pair = sources.read_gene_pair(gene_map, _GENE_COUNT)
            names, members = _read_lineages(gene_pair.feature_names, None, [])
            times = gene_pair.query.bin_positions
            is_matched = np.interp(times, pair.query.bin_positions, warp.is_matched) > 0.5
            warp = Warp(gene_pair, np.interp(times, KNOTS, warp.positions), is_matched, members)
            tables.append(_test_lags(warp, "gene", names, n_bootstraps, generator))
    table = pd.concat(tables, ignore_index=True)
    table.attrs = {"time_unit": pair.reference.course.time_unit}
    return table


def _read_lineages(
    type_names: pd.Index, lineages: Lineages, other_names: list[str]
) -> tuple[pd.Index, sparse.csr_array]:
    """Return the lineages' names, and their lineages × shared types indicator."""
    if lineages is None:
        return type_names, build_indicator(np.arange(len(type_names)), len(type_names))
    masks = build_lineage_masks(type_names, lineages, None, other_names)
    del masks[ALL_TYPES]
    if not masks:
        raise InputError("`lineages` is empty. Name a lineage, or omit it to test each type.")
    return pd.Index(list(masks), object), sparse.csr_array(np.array(list(masks.values()), float))


class _LagRegression:
    """Each set's lag in the linearized model, beside the free lags of the others."""

    def __init__(self, warp: Warp) -> None:
        self.model = model = warp.linearize()
        count, self.is_free = len(warp.shared), warp.has_lag.copy()
        information = warp.compute_information(model, warp.members)
        precision = information[:count, :count] + np.diag(1 / warp.shared_variances)
        self.shared_regression = np.linalg.solve(precision, information[:count, count:]).T
        reduced = information[count:, count:] - self.shared_regression @ information[:count, count:]
        reduced += np.eye(len(reduced)) * _LAG_PRECISION
        self.free_covariance = np.linalg.inv(reduced[self.is_free][:, self.is_free])
        self.free_regression = reduced[:, self.is_free] @ self.free_covariance
        precisions = reduced.diagonal() - (self.free_regression * reduced[:, self.is_free]).sum(1)
        precisions[self.is_free] = 1 / self.free_covariance.diagonal()
        #: As the model implies, if the features are independent.
        self.variances = 1 / precisions
        scores = warp.compute_scores(model, warp.members)[:, None]
        scores[:count, 0] -= warp.shared / warp.shared_variances
        self.lags = warp.lags + self.solve(scores)[:, 0]

    def solve(self, scores: np.ndarray) -> np.ndarray:
        """Convert the scores of the shared coefficients and the lags to changes of the lags."""
        count = self.shared_regression.shape[1]
        scores = scores[count:] - self.shared_regression @ scores[:count]
        changes = self.variances[:, None] * (scores - self.free_regression @ scores[self.is_free])
        changes[self.is_free] = self.free_covariance @ scores[self.is_free]
        return np.asarray(changes)


def _free_lags(warp: Warp) -> _LagRegression:
    """Give the clearly shifted sets their lags, while half the features remain without one.

    Otherwise they would drag the warp, and the other sets would appear shifted the opposite way.
    """
    regression = _LagRegression(warp)
    for _ in range(_ROUND_COUNT):
        gains = np.where(warp.has_lag, 0, regression.lags**2 / regression.variances)
        for row in np.argsort(-gains, kind="stable")[: 1 + int(_FREED_FRACTION * len(gains))]:
            has_lag = warp.has_lag | (np.arange(len(gains)) == row)
            if gains[row] > _MIN_GAIN and np.mean(has_lag @ warp.members > 0) <= 0.5:
                warp.has_lag = has_lag
        if np.array_equal(warp.has_lag, regression.is_free):
            break
        for _ in range(_STEP_COUNT):
            warp.step()
        regression = _LagRegression(warp)
    return regression


def _test_lags(
    warp: Warp, kind: str, names: pd.Index, replicate_count: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Tabulate the lags of the warp's sets of features, in the reference's unit of time."""
    regression, members, reference = _free_lags(warp), warp.members, warp.pair.reference
    errors = regression.solve(warp.draw_scores(regression.model, members, replicate_count, rng))
    lags = regression.lags.clip(-MAX_LAG, MAX_LAG)
    # The ridge leaves a set without information with the variance of its prior.
    variances = (errors**2).mean(axis=1) + _LAG_PRECISION * regression.variances**2
    curves = interpolate_rows(reference.fit.means, warp.smooth_bin_positions[warp.is_matched])
    is_constant = members @ (np.ptp(curves, axis=0) >= _MIN_CHANGE) == 0
    # Among many rows, the lag of the typical one is taken as noise (an empirical null).
    if (~is_constant).sum() >= _MIN_EMPIRICAL_NULL_COUNT:
        variances *= max(np.median((lags**2 / variances)[~is_constant]) / MEDIAN_CHI_SQUARE, 1)
    span = reference.course.span
    effect = Effect(
        np.where(is_constant, np.nan, span * lags),
        span**2 * (variances + _MIN_STANDARD_ERROR**2),
        np.full(len(lags), _DF),
    )
    misfits = members @ _compute_misfits(warp, regression.model) / members.sum(axis=1)
    flags = {
        "no change": is_constant,
        "shape differs": misfits > _MAX_MISFIT * max(np.median(misfits), 1),
        "lag at limit": (np.abs(lags) == MAX_LAG) & ~is_constant,
    }
    table = pd.DataFrame(
        {
            "kind": kind,
            "name": names,
            "lag": effect.estimate,
            "low": effect.interval[0],
            "high": effect.interval[1],
            "pvalue": effect.pvalue,
            "qvalue": compute_qvalues(effect.pvalue),
            "flag": join_flags(flags),
        }
    )
    return table.sort_values("pvalue", kind="stable")


def _compute_misfits(warp: Warp, model: LocalModel) -> np.ndarray:
    """Return each feature's penalized deviance per bin."""
    penalties = (warp.local**2 / model.prior_variances).sum(axis=1)
    return np.asarray((warp.deviances.sum(axis=1) + penalties) / warp.is_used.sum())
