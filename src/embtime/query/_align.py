"""Equivalent ages of two time courses."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from embtime._data.flags import join_flags
from embtime._data.genes import GeneMap, match_gene_names
from embtime._data.messages import check_choice, check_range, format_names
from embtime._data.names import parse_name_set
from embtime._numerics.parallel import limit_workers
from embtime._numerics.random import Rng, derive_rng, parse_seed
from embtime._numerics.statistics import build_indicator
from embtime.errors import InputError, MissingKeyError
from embtime.query._bulk_model import compute_pseudocount, fit_log_curves
from embtime.query._course import TimeCourse, is_atlas, read_gene_course, read_type_course
from embtime.query._course_curves import NORMAL_QUANTILE
from embtime.query._course_pair import CoursePair
from embtime.query._inputs import Names, build_type_mask
from embtime.query._warp import KNOTS, Warp
from embtime.query._warp_path import find_initial_positions
from embtime.query._warp_significance import check_alignment

Course: TypeAlias = AnnData | pd.DataFrame
Features: TypeAlias = Literal["auto", "types", "genes"]

MIN_BOOTSTRAP_COUNT, MAX_BOOTSTRAP_COUNT = 20, 10_000

_MIN_TYPE_COUNT, _MIN_GENE_COUNT = 3, 20
#: The warp uses this many of the genes that change in both courses. Empirical.
_WARP_GENE_COUNT = 400
#: In spans of the reference; times that map farther outside it have no equivalent.
_MAX_EXTRAPOLATION = 0.1
#: Times that map farther outside it are flagged, however wide their band.
_MAX_UNFLAGGED_EXTRAPOLATION = 0.02
#: In spans of the reference: times this near its ends may be beyond them, which adds an error that
#: grows to the second value; and the least standard error of the warp. Empirical.
_END_ZONE, _END_ERROR, _MIN_ERROR = 0.15, 0.025, 0.007
#: With at most this many matched stages, the age of each has a standard error of this fraction of
#: their spacing. From three stages of ZSCAPE's experiment GAP14, aligned to its other stages.
_MAX_CONFOUNDED_STAGE_COUNT, _COLLECTION_ERROR = 4, 0.18


def align_times(
    query: Course,
    reference: Course,
    *,
    query_time: pd.Series | str | None = None,
    reference_time: pd.Series | str | None = None,
    features: Features = "auto",
    type_map: Mapping[str, str] | None = None,
    exclude_types: Names = None,
    gene_map: GeneMap | None = None,
    n_bootstraps: int = 200,
    rng: Rng = 0,
) -> pd.DataFrame:
    r"""Find the equivalent ages of two time courses, and their relative tempo.

    The courses may be two species, strains or temperatures, or an embryo model and the embryo.
    They may overlap in part, and have different units of time.

    Parameters
    ----------
    query, reference
        Each an atlas, or a DataFrame of embryos × cell types with counts or proportions. With
        ``features="genes"``, a table is a bulk time course of samples × genes.
    query_time, reference_time
        The times of a table's rows, as a Series with its index. An atlas has its own.
    features
        Compare the proportions of shared ``"types"``, or the whole-embryo expression of shared
        ``"genes"``. ``"auto"`` is types, unless both sides are atlases with under three in common.
    type_map
        New names for types, applied to both sides. Types with one name are summed.
    exclude_types
        Types to ignore, such as a tissue that was dissected unevenly.
    gene_map
        The reference's name for each gene of the query, such as its ortholog.
    n_bootstraps
        The number of bootstrap replicates for the band.
    rng
        Seed or generator.

    Returns
    -------
    A row per distinct query time: ``query_time``, the equivalent ``reference_time``, its pointwise
    90% band ``low`` to ``high``, and ``tempo``, the reference time that passes per unit of query
    time, with ``tempo_low`` and ``tempo_high``. ``flag`` is ``"outside reference"`` for a time
    beyond the reference's range; far beyond it, the values are NaN. It is
    ``"near reference end"`` where the band crosses an end, so the true age may be beyond it.
    ``attrs`` has the shared ``features``, the ``explained`` fraction of the query's change, and the
    ``pvalue``.

    Raises
    ------
    NoTimeSignalError
        If permuted times or features do as well, or the warp explains under 30% of the
        query's change.

    Notes
    -----
    The count of feature :math:`k` in the query at time :math:`t` is negative binomial, with

    .. math::

        \log \mu_k(t) = g_k(w(t)) + b_k + d_k(t) + c(t),

    where the Gaussian process :math:`g_k` also fits the reference, :math:`b_k` is a constant
    difference in abundance, :math:`d_k` a small smooth one, and :math:`c` a size factor. The warp
    :math:`w` starts from dynamic time warping with open ends, and is refined with Student weights
    and a penalty on :math:`\int w''(t)^2\,dt`, selected by marginal likelihood. The band is a
    bootstrap of the linearized model, in which features covary as in the embryos' residuals.

    Examples
    --------
    >>> alignment = et.query.align_times(rabbit_atlas, mouse_atlas)
    >>> et.pl.query.warp(alignment)
    """
    check_range("n_bootstraps", n_bootstraps, MIN_BOOTSTRAP_COUNT, MAX_BOOTSTRAP_COUNT)
    seed, sources = parse_seed(rng), CourseSources(query, reference, query_time, reference_time)
    with limit_workers(1):
        _, pair = sources.read_warp_pair(features, type_map, exclude_types, gene_map)
        warp = Warp(pair, *find_initial_positions(pair))
        explained, pvalue = check_alignment(warp, derive_rng(seed, "alignment null"))
        generator = derive_rng(seed, "alignment bootstrap")
        errors = warp.draw_errors(n_bootstraps, generator)
        errors += _draw_collection_errors(warp, n_bootstraps, generator)
        table = _tabulate_warp(warp, errors)
    table.attrs = {
        "query_unit": pair.query.course.time_unit,
        "reference_unit": pair.reference.course.time_unit,
        "features": list(pair.feature_names),
        "explained": explained,
        "pvalue": pvalue,
    }
    return table


def _draw_collection_errors(warp: Warp, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw, at `KNOTS`, the age errors of collections that are too few to estimate them."""
    times = warp.pair.query.bin_positions[warp.is_matched]
    if len(times) > _MAX_CONFOUNDED_STAGE_COUNT:
        return np.zeros((count, len(KNOTS)))
    gap = np.ptp(warp.smooth_bin_positions[warp.is_matched]) / (len(times) - 1)
    weights = np.array([np.interp(KNOTS, times, row) for row in np.eye(len(times))])
    return np.asarray(rng.normal(0, _COLLECTION_ERROR * gap, (count, len(times))) @ weights)


def _tabulate_warp(warp: Warp, errors: np.ndarray) -> pd.DataFrame:
    query, reference = warp.pair.query.course, warp.pair.reference.course
    times = np.unique(query.times)

    def interpolate(values: np.ndarray) -> np.ndarray:
        return np.interp(times, query.convert_to_times(KNOTS), values)

    depths = (np.abs(warp.positions - 0.5) - 0.5 + _END_ZONE).clip(0) / _END_ZONE
    variances = errors.var(axis=0) + (_END_ERROR * depths) ** 2 + _MIN_ERROR**2
    positions, half_widths = interpolate(warp.positions), interpolate(np.sqrt(variances))
    half_widths *= NORMAL_QUANTILE
    scale = reference.span / query.span
    tempo = scale * interpolate(np.gradient(warp.positions, KNOTS))
    tempo_errors = scale * interpolate(np.gradient(errors, KNOTS, axis=1).std(axis=0))
    table = pd.DataFrame(
        {
            "query_time": times,
            "reference_time": reference.convert_to_times(positions),
            "low": reference.convert_to_times(positions - half_widths),
            "high": reference.convert_to_times(positions + half_widths),
            "tempo": tempo,
            "tempo_low": (tempo - NORMAL_QUANTILE * tempo_errors).clip(0),
            "tempo_high": tempo + NORMAL_QUANTILE * tempo_errors,
        }
    )
    excess = np.abs(positions - 0.5) - 0.5
    table.loc[excess > _MAX_EXTRAPOLATION, "reference_time":] = np.nan
    is_outside = excess > np.minimum(half_widths, _MAX_UNFLAGGED_EXTRAPOLATION)
    is_near_end = ~is_outside & (excess + half_widths > 0)
    return table.assign(
        flag=join_flags({"outside reference": is_outside, "near reference end": is_near_end})
    )


class CourseSources:
    """The user's two courses, from which pairs on shared types or genes are read."""

    def __init__(
        self,
        query: Course,
        reference: Course,
        query_time: pd.Series | str | None,
        reference_time: pd.Series | str | None,
    ) -> None:
        self.arguments = [
            (query, query_time, "query", "query_time"),
            (reference, reference_time, "reference", "reference_time"),
        ]
        for source, times, source_name, time_name in self.arguments:
            if is_atlas(source) and times is not None:
                raise InputError(f"`{source_name}` is an atlas, with times. Omit `{time_name}`.")
        #: The types of either course, before and after `type_map`, once they have been read.
        self.type_names: list[str] = []
        self.are_atlases = is_atlas(query) and is_atlas(reference)
        self.are_annotated = self.are_atlases and all(
            "cell_type" in atlas.obs for atlas in (query, reference)
        )

    def read_warp_pair(
        self,
        features: Features,
        type_map: Mapping[str, str] | None,
        exclude_types: Names,
        gene_map: GeneMap | None,
    ) -> tuple[Features, CoursePair]:
        """Return the kind of features that define the warp, and the courses on them."""
        check_choice("features", features, ["auto", "types", "genes"])
        may_use_genes = features == "auto" and self.are_atlases
        if features != "genes" and (self.are_annotated or not may_use_genes):
            courses = self._read_types(type_map, exclude_types)
            shared = courses[0].feature_names.intersection(courses[1].feature_names, sort=False)
            if len(shared) >= _MIN_TYPE_COUNT:
                return "types", _pair_courses(
                    courses, [course.feature_names.get_indexer(shared) for course in courses]
                )
            if not may_use_genes or type_map is not None:
                raise InputError(
                    f"`query` and `reference` share {len(shared)} cell types, and "
                    f"{_MIN_TYPE_COUNT} are required. The query has "
                    f"{format_names(courses[0].feature_names)}; the reference has "
                    f"{format_names(courses[1].feature_names)}. Match them with `type_map`."
                )
        if type_map is not None or len(parse_name_set(exclude_types)):
            raise InputError("`type_map` and `exclude_types` do not apply to genes. Omit them.")
        return "genes", self.read_gene_pair(gene_map, _WARP_GENE_COUNT)

    def _read_types(
        self, type_map: Mapping[str, str] | None, exclude_types: Names
    ) -> list[TimeCourse]:
        courses = [read_type_course(*arguments) for arguments in self.arguments]
        renames = {
            str(old): str(new) for old, new in dict({} if type_map is None else type_map).items()
        }
        all_names = [name for course in courses for name in course.feature_names]
        if unknown := sorted(renames.keys() - set(all_names)):
            raise MissingKeyError(
                f"`type_map` names {format_names(unknown)}, which is a type of neither course. "
                f"The types are: {format_names(dict.fromkeys(all_names), 30)}."
            )
        self.type_names = all_names = [*all_names, *renames.values()]
        merged = []
        for course in courses:
            names = pd.Index([renames.get(name, name) for name in course.feature_names], object)
            is_excluded = ~course.counts.any(axis=0)
            for labels in (names, course.feature_names):
                is_excluded |= build_type_mask(labels, exclude_types, "exclude_types", all_names)
            kept_names = names[~is_excluded].unique()
            codes = np.where(is_excluded, -1, kept_names.get_indexer(names))
            counts = course.counts @ build_indicator(codes, len(kept_names)).T
            merged.append(replace(course, counts=counts, feature_names=kept_names))
        return merged

    def read_gene_pair(self, gene_map: GeneMap | None, gene_count: int) -> CoursePair:
        """Return the courses on the `gene_count` shared genes that change most clearly in both."""
        courses = [read_gene_course(*arguments) for arguments in self.arguments]
        match = match_gene_names(
            courses[0].feature_names, courses[1].feature_names, gene_map=gene_map, min_overlap=0
        )
        if len(match.query) < _MIN_GENE_COUNT:
            raise InputError(
                f"`query` and `reference` share {len(match.query)} genes, and {_MIN_GENE_COUNT} "
                f"are required. The query's look like {format_names(courses[0].feature_names[:3])}"
                f", the reference's like {format_names(courses[1].feature_names[:3])}. Pass "
                "`gene_map`."
            )
        courses = _select_features(courses, [match.query, match.reference])
        pseudocount = compute_pseudocount(*(course.counts for course in courses))
        evidence = np.minimum(*(fit_log_curves(c, pseudocount)[0].evidence for c in courses))
        selected = np.sort(np.argsort(-evidence, kind="stable")[:gene_count])
        return CoursePair(courses[0], courses[1], selected)


def _select_features(courses: list[TimeCourse], indices: list[np.ndarray]) -> list[TimeCourse]:
    sides = zip(courses, indices, ("query", "reference"), strict=True)
    return [course.select_features(columns, name) for course, columns, name in sides]


def _pair_courses(courses: list[TimeCourse], indices: list[np.ndarray]) -> CoursePair:
    query, reference = _select_features(courses, indices)
    return CoursePair(query, reference, np.arange(len(query.feature_names)))
