"""What a reader must know before trusting an atlas: findings, and a verdict on each aspect."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum

import pandas as pd
from anndata import AnnData

from embtime._atlas.accessors import (
    get_cell_count_table,
    get_embryo_table,
    get_metadata,
    get_solver_summary,
    get_time_groups,
    get_time_unit,
    get_types_without_metacell,
    has_embryos,
)
from embtime.flow import Diagnostics

_MAX_NAME_COUNT = 12
# Fractions above which a finding is a caution, and a problem. They are conventions, not tests.
_EXCLUDED_FRACTION_LIMITS = (0.05, 0.25)  # of the cells, or of a group's mass
_MISFIT_LIMITS = (0.25, 0.5)  # total variation
_RANK_INTERVAL_LIMITS = (0.25, 0.6)  # of all ranks

_ORDER, _METACELLS, _FLOWS = "Order and times", "Metacells", "Flows"


class Severity(IntEnum):
    """How far a finding limits what can be concluded."""

    OK = 0
    CAUTION = 1
    PROBLEM = 2


_FLAGS = {
    "few cells": (Severity.CAUTION, "They have few cells, so their times are uncertain."),
    "misfit": (
        Severity.CAUTION,
        "They fit no time well, and may be damaged, mixed or abnormal.",
    ),
    "batch alone": (
        Severity.CAUTION,
        "No other batch covers their time, so a batch effect may have moved them.",
    ),
    "no time axis": (
        Severity.PROBLEM,
        "The embryos do not lie along one axis. The order is a guess, and so are the flows.",
    ),
    "direction undetermined": (
        Severity.PROBLEM,
        "Nothing sets the direction of time. The order may be reversed, and origins may be fates.",
    ),
    "no cells to order by": (Severity.CAUTION, "They have no time, and are not in the flows."),
}
_OVERALL_VERDICTS = {
    Severity.OK: "No check found a reason to distrust this atlas.",
    Severity.CAUTION: "This atlas is usable, with the cautions named here.",
    Severity.PROBLEM: "Do not rely on this atlas until the problems named here are resolved.",
}


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    aspect: str
    topic: str
    text: str
    severity: Severity = Severity.OK


@dataclass(frozen=True)
class Verdict:
    """The worst severity overall, and the worst findings on each aspect."""

    severity: Severity
    text: str
    aspects: dict[str, tuple[Severity, list[str]]]


def list_findings(atlas: AnnData, diagnostics: Diagnostics) -> list[Finding]:
    """Run every check, and return the findings, the most severe first."""
    findings = [
        *_check_times(atlas),
        *_check_embryos(atlas),
        *_check_cells(atlas),
        *_check_flows(atlas, diagnostics),
    ]
    return sorted(findings, key=lambda finding: -finding.severity)


def summarize_findings(findings: list[Finding]) -> Verdict:
    """Return the verdict. The flows are no more reliable than an order that has a problem."""
    aspects = {}
    for aspect in (_ORDER, _METACELLS, _FLOWS):
        relevant = [finding for finding in findings if finding.aspect == aspect]
        severity = max(finding.severity for finding in relevant)
        topics = [f.topic for f in relevant if f.severity == severity != Severity.OK]
        aspects[aspect] = (severity, topics)
    if aspects[_ORDER][0] == Severity.PROBLEM:
        aspects[_FLOWS] = (Severity.PROBLEM, ["They depend on the order"])
    severity = max(severity for severity, _ in aspects.values())
    return Verdict(severity, _OVERALL_VERDICTS[severity], aspects)


def _join_names(names: Iterable[object]) -> str:
    """List names as they were typed, with no quotes or escapes."""
    names = list(names)
    suffix = f" and {len(names) - _MAX_NAME_COUNT} more" if len(names) > _MAX_NAME_COUNT else ""
    return ", ".join(map(str, names[:_MAX_NAME_COUNT])) + suffix


def _grade_value(value: float, limits: tuple[float, float]) -> Severity:
    return Severity(sum(value > limit for limit in limits))


def _check_times(atlas: AnnData) -> Iterator[Finding]:
    clock, groups = get_metadata(atlas).clock, get_time_groups(atlas)
    text = {"given": "Times were supplied.", "order": "Times follow the embryos' order alone."}.get(
        clock, f"The clock was set by the embryos' {clock.replace('harvest', 'harvest time')}."
    )
    if get_time_unit(atlas) == "relative":
        text += " Time is relative, so rates and durations have no unit."
    yield Finding(_ORDER, "Clock", text)
    labels = list(groups["label"])
    steps = [f"{labels[k]} → {labels[k + 1]}" for k in groups.index[groups["confounded"]]]
    if steps:
        text = f"No batch spans {_join_names(steps)}. A change there may be a batch effect."
        yield Finding(_FLOWS, "Batch and time are confounded", text, Severity.CAUTION)
    elif "batch" in get_cell_count_table(atlas):
        yield Finding(_FLOWS, "Batches", "A batch spans every step between time groups.")
    else:
        yield Finding(_FLOWS, "Batches", "None were supplied, so no batch effect was removed.")


def _check_embryos(atlas: AnnData) -> Iterator[Finding]:
    if not has_embryos(atlas):
        return
    table = get_embryo_table(atlas)
    flags = table["flag"].astype(object).fillna("").str.split("; ").explode()
    flags = flags[flags != ""]
    for flag, embryos in flags.groupby(flags, observed=True):
        severity, meaning = _FLAGS.get(str(flag), (Severity.CAUTION, ""))
        names = "all" if len(embryos) == len(table) else _join_names(embryos.index)
        yield Finding(_ORDER, f"Embryos flagged: {flag}", f"{meaning} Embryos: {names}.", severity)
    if flags.empty:
        yield Finding(_ORDER, "Embryos", "None is flagged.")
    width = (table["rank_high"] - table["rank_low"]).median() / table["rank"].count()
    if pd.notna(width):
        text = f"The median embryo's 90% interval spans {width:.0%} of the ranks."
        yield Finding(
            _ORDER, "Precision of the order", text, _grade_value(width, _RANK_INTERVAL_LIMITS)
        )


def _check_cells(atlas: AnnData) -> Iterator[Finding]:
    metadata = get_metadata(atlas)
    fraction = metadata.outlier_count / (metadata.outlier_count + atlas.obs["n_cells"].sum())
    text = f"Cells that are in no metacell: {metadata.outlier_count:,} ({fraction:.1%})."
    yield Finding(_METACELLS, "Outliers", text, _grade_value(fraction, _EXCLUDED_FRACTION_LIMITS))
    if metadata.dropped_cell_count:
        text = f"{metadata.dropped_cell_count:,} lack an annotation, and are not in the fit."
        yield Finding(_METACELLS, "Dropped cells", text, Severity.CAUTION)
    if types := get_types_without_metacell(atlas):
        text = f"The most frequent type of no metacell, so not in the flows: {_join_names(types)}."
        yield Finding(_METACELLS, "Types without a metacell", text, Severity.CAUTION)


def _check_flows(atlas: AnnData, diagnostics: Diagnostics) -> Iterator[Finding]:
    solver, groups = get_solver_summary(atlas), diagnostics.groups
    text = f"Its status is {solver.status}; mass is conserved to {solver.residual:.0e}."
    yield Finding(_FLOWS, "Solver", text, Severity(solver.status != "optimal"))
    worst = groups.loc[groups["misfit"].idxmax()]
    text = f"Fitted and observed fractions differ by at most {worst.misfit:.1%}, at {worst.label}."
    severity = _grade_value(worst.misfit, _MISFIT_LIMITS)
    yield Finding(_FLOWS, "Fit to the observed mass", text, severity)
    worst = groups.loc[groups["unmatched"].idxmax()]
    if worst.unmatched > 0:
        text = f"Up to {worst.unmatched:.1%} of a group's cells carry no flow, at {worst.label}."
        severity = _grade_value(worst.unmatched, _EXCLUDED_FRACTION_LIMITS)
        yield Finding(_FLOWS, "Unmatched mass", text, severity)
    if not has_embryos(atlas):
        text = (
            "Each time is one pooled sample, so uneven capture of a lineage cannot be measured, "
            "and may appear as a transition. Check each trace's intervals."
        )
        yield Finding(_FLOWS, "No replicate embryos", text, Severity.CAUTION)
    if len(ambiguous := diagnostics.ambiguous_transitions):
        pairs = map("{} → {}".format, ambiguous["source"], ambiguous["target"])
        text = f"Only a change of proportion supports {_join_names(pairs)}. It may be growth."
        yield Finding(_FLOWS, "Transitions or growth", text, Severity.CAUTION)
    if len(components := diagnostics.components) > 1:
        text = (
            f"No flow passes between its {len(components)} components. That is right for tissues "
            "that never mix, and wrong for one lineage with a gap."
        )
        if "cell_type" in components:
            text += f" Their most frequent types: {_join_names(components['cell_type'])}."
        yield Finding(_FLOWS, "Disconnected manifold", text, Severity.CAUTION)
    else:
        yield Finding(_FLOWS, "Manifold", "All metacells are connected.")
