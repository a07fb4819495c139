"""The flow problem that the masses, the manifold and the configuration define."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from embtime._atlas.config import FitConfig
from embtime._atlas.flows import Manifold, build_transition_mask
from embtime._atlas.growth import GrowthModel
from embtime._atlas.metacells import Metacells
from embtime._atlas.times import TimeAssignment, group_cell_counts
from embtime.errors import InputError
from embtime.flow._clones import count_clone_cells, estimate_clone_enrichment
from embtime.flow._displacement import (
    DISPLACEMENT_SCALE,
    compute_displacement_weights,
    estimate_stationarity,
)
from embtime.flow._division import compute_gains
from embtime.flow._growth import (
    hold_tissues_constant,
    label_late_tissues,
    label_tissues,
    relax_problem,
    remove_growth,
)
from embtime.flow._priors import restrict_costs
from embtime.flow._problem import FlowProblem
from embtime.flow._tolerance import estimate_tolerances
from embtime.flow._turnover import estimate_turnover
from embtime.manifold import NodeGeometry, compute_node_geometry

# Both empirical, on one amphioxus sample and the tuning simulations.
_DEFAULT_SPREAD = 1.25  # in units of cost
_THRESHOLD_FACTORS = {"growth": 2.8, "differentiation": 0.4}  # of `turnover_threshold`


def build_flow_problem(
    metacells: Metacells, times: TimeAssignment, manifold: Manifold, config: FitConfig
) -> FlowProblem:
    """Return the model's problem, before the user's ``problem_changes``."""
    settings, geometry = config.preset.flow, compute_node_geometry(metacells, times)
    cost, observed = build_shared_costs(metacells, geometry, manifold, config), geometry.fractions
    tissue, threshold = label_tissues(cost), settings.turnover_threshold
    turnover = estimate_turnover(geometry, tissue, group_cell_counts(metacells, times))
    scores = turnover.score_differentiation(threshold)[tissue]
    coordinates = weights = None
    if config.preset.manifold.method == "timed":
        differentiation = observed.mean(axis=1) @ scores
        coordinates = geometry.coordinates
        stationarity = estimate_stationarity(metacells.centroids, observed)
        weights = compute_displacement_weights(coordinates, observed, differentiation, stationarity)
    problem = FlowProblem(
        observed,
        cost,
        tolerance=_get_tolerances(metacells, times, config),
        total=settings.total,
        spread=_DEFAULT_SPREAD if settings.spread is None else settings.spread,
        penalty=settings.penalty,
        coordinates=coordinates,
        displacement_weights=weights,
        displacement_scale=DISPLACEMENT_SCALE,
        labels=format_state_names(metacells),
        times=times.group_labels,
    )
    if (clone_counts := count_clone_cells(metacells, times)) is not None:
        plans = [step.plan for step in relax_problem(problem, tissue, turnover, threshold)[1]]
        cost = cost.copy()
        cost.data -= estimate_clone_enrichment(cost, plans, clone_counts, geometry.centroids)
        problem = replace(problem, cost=cost)
    if get_growth_model(config).form != "estimate":
        return _apply_user_growth(problem, metacells, times, manifold, config)
    return remove_growth(problem, tissue, turnover, threshold)


def build_shared_costs(
    metacells: Metacells, geometry: NodeGeometry, manifold: Manifold, config: FitConfig
) -> sparse.csr_array:
    """Return the manifold's costs without the transitions that the user's priors forbid."""
    mask = build_transition_mask(metacells, config.overrides)
    if mask is None:
        return manifold.costs
    return restrict_costs(manifold.costs, mask, metacells.types, geometry)


def build_alternative_configs(config: FitConfig) -> dict[str, FitConfig]:
    """Return the configurations that favor growth, and that favor differentiation."""
    threshold = config.preset.flow.turnover_threshold
    return {
        name: replace(
            config, preset=config.preset.replace(flow={"turnover_threshold": factor * threshold})
        )
        for name, factor in _THRESHOLD_FACTORS.items()
    }


def get_growth_model(config: FitConfig) -> GrowthModel:
    """Return the user's model of growth, or else the preset's."""
    is_estimated = config.preset.flow.estimate_growth
    return config.overrides.growth or GrowthModel("estimate" if is_estimated else "none")


def format_state_names(metacells: Metacells) -> tuple[str, ...]:
    """Name each metacell, with its type if it has one."""
    if "cell_type" not in metacells.obs:
        return tuple(metacells.names)
    return tuple(map("{} ({})".format, metacells.names, metacells.types))


def _get_tolerances(
    metacells: Metacells, times: TimeAssignment, config: FitConfig
) -> float | np.ndarray:
    """Return the user's tolerances, completed by the preset's."""
    tolerance: float | np.ndarray | None = config.preset.flow.tolerance
    if tolerance is None:
        tolerance = estimate_tolerances(group_cell_counts(metacells, times), times.group_count)
    if config.overrides.tolerance is None:
        return tolerance
    values = metacells.broadcast_values(config.overrides.tolerance, "tolerance", np.nan)[:, None]
    shape = (len(values), times.group_count)
    return np.broadcast_to(np.where(np.isnan(values), tolerance, values), shape)


def _apply_user_growth(
    problem: FlowProblem,
    metacells: Metacells,
    times: TimeAssignment,
    manifold: Manifold,
    config: FitConfig,
) -> FlowProblem:
    growth, late_types = get_growth_model(config), config.overrides.late_types
    if late_types is not None:
        is_late = metacells.mark_members(late_types, "late_types")
        tissue = label_late_tissues(manifold.edge_lengths, problem.mass, is_late)
        mass, scale = hold_tissues_constant(problem.mass, tissue)
        problem = replace(problem, mass=mass, scale=scale)
    if growth.form == "loss":
        loss = metacells.broadcast_values(growth.values, "growth", 0.0)
        if not ((loss >= 0) & (loss <= 1)).all():
            raise InputError("Loss constants are fractions of mass. Pass values from 0 to 1.")
        return replace(problem, loss=loss)
    if growth.form == "rates":
        return replace(problem, gain=compute_gains(metacells, times, growth, problem.mass))
    return problem
