"""A Markov chain of cell types over the atlas's time groups, and perturbations of it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from anndata import AnnData

from embtime._atlas.accessors import get_flows, get_group_times
from embtime._numerics.statistics import build_indicator, divide_safely, normalize_sum

#: The destinations of the cells that no longer make a transition, other than one sibling type.
#: Arrested cells keep the source's label and make no other transition, so they leave the chain.
RENORMALIZED, ALL_SIBLINGS, DEATH, ARREST = -1, -2, -3, -4

# The constants are empirical, from the tuning scenarios.
#: A transition is tested if it supplies this fraction of the target's net inflow, and that of the
#: target's largest mass. Smaller flows are treated as label noise, and change with the others.
_MIN_INFLOW_FRACTION = 0.25
_MIN_MASS_FRACTION = 0.05
#: The fraction of the final mass that may descend from a type whose survival is tested.
_MAX_ROOT_FRACTION = 0.5
#: Bounds of a type's growth per step, relative to the embryo.
_GROWTH_BOUNDS = (0.5, 2.0)
#: Cumulative fractions of a transition's mass between which its onset is considered.
_ONSET_QUANTILES = (0.1, 0.95)


@dataclass(frozen=True)
class Perturbation:
    """A change of one transition by each of some log folds, from one step on."""

    #: The index of the transition.
    transition: int
    #: A type code, or `RENORMALIZED`, `ALL_SIBLINGS`, `DEATH` or `ARREST`.
    destination: int
    #: The fractional index of the first step that is changed. At 0, the cells that exist at the
    #: start are changed too.
    onset: float
    log_folds: np.ndarray
    #: The fraction of the target's lost cells that are still labeled as the target.
    residual_fraction: float = 0.0


@dataclass(frozen=True)
class TypeChain:
    """Transition probabilities, growth and initial mass, with a leading axis of variants."""

    #: Variants × steps × sources × targets. Rows sum to less than one where cells die.
    probabilities: np.ndarray
    #: Variants × types.
    initial_mass: np.ndarray
    #: Steps × types.
    growth: np.ndarray

    def compute_mass(self) -> np.ndarray:
        """Return the variants × groups × types mass."""
        mass = [self.initial_mass]
        for step, growth in enumerate(self.growth):
            mass.append((mass[-1][:, None] @ self.probabilities[:, step])[:, 0] * growth)
        return np.stack(mass, axis=1)


@dataclass(frozen=True)
class TransitionModel:
    """The wild type's chain, and the transitions that can be tested."""

    times: np.ndarray
    #: Steps × sources × targets: net flows between different types.
    flows: np.ndarray
    wild_type: TypeChain

    @classmethod
    def from_atlas(
        cls, atlas: AnnData, type_codes: np.ndarray, type_count: int
    ) -> "TransitionModel":
        """Sum the atlas's flows by type, and cancel flows in opposite directions."""
        indicator = build_indicator(type_codes, type_count)
        flows = np.array([(indicator @ flow @ indicator.T).toarray() for flow in get_flows(atlas)])
        mass, totals = (indicator @ atlas.obsm["fitted"]).T, flows.sum(axis=0)
        net_flows = flows * divide_safely(np.maximum(totals - totals.T, 0), totals)
        probabilities = divide_safely(net_flows, flows.sum(axis=2, keepdims=True))
        probabilities += np.eye(type_count) * (1 - probabilities.sum(axis=2, keepdims=True))
        pushed = np.einsum("ks,kst->kt", mass[:-1], probabilities)
        growth = divide_safely(mass[1:], pushed, 1.0).clip(*_GROWTH_BOUNDS)
        chain = TypeChain(probabilities[None], mass[:1], growth)
        return cls(get_group_times(atlas), net_flows, chain)

    @cached_property
    def mass(self) -> np.ndarray:
        """Groups × types, in the wild type."""
        return self.wild_type.compute_mass()[0]

    @cached_property
    def is_major(self) -> np.ndarray:
        """Sources × targets: the transitions that are tested."""
        totals = self.flows.sum(axis=0)
        is_largest = totals == totals.max(axis=0)
        is_major = is_largest | (normalize_sum(totals, axis=0) >= _MIN_INFLOW_FRACTION)
        is_major &= totals > _MIN_MASS_FRACTION * self.mass.max(axis=0)
        # A flow from an ancestor of another source has only skipped that source within a step.
        is_ancestor = _sum_path_weights(is_major.astype(float)) > np.eye(len(totals))
        is_direct = is_major & ~(is_ancestor @ is_major)
        return np.where(is_direct.any(axis=0), is_direct, is_major & is_largest)

    @cached_property
    def transitions(self) -> np.ndarray:
        """Rows of (source, target). A type without a source has one to itself: its survival."""
        # The survival of the ancestor of most cells is confounded with the size of the embryo.
        is_minor_root = ~self.is_major.any(axis=0) & (
            self.ancestry @ normalize_sum(self.mass[-1]) < _MAX_ROOT_FRACTION
        )
        return np.argwhere(self.is_major | np.diag(is_minor_root))

    @cached_property
    def origin_fractions(self) -> np.ndarray:
        """Sources × targets: the fraction of a target's major inflow from each source."""
        return normalize_sum(self.flows.sum(axis=0) * self.is_major, axis=0)

    @cached_property
    def ancestry(self) -> np.ndarray:
        """Ancestors × descendants: the fraction of a type's lineages that pass through another."""
        return np.minimum(_sum_path_weights(self.origin_fractions), 1)

    def list_destinations(self, transition: int) -> list[int]:
        """Return the possible destinations of the cells that do not make a transition."""
        source, target = self.transitions[transition]
        if source == target:
            return [DEATH]
        siblings = [int(code) for code in np.flatnonzero(self.is_major[source]) if code != target]
        return [RENORMALIZED, DEATH, ARREST, *siblings, *[ALL_SIBLINGS] * (len(siblings) > 1)]

    def find_active_steps(self, transition: int) -> range:
        """Return the steps in which a transition carries most of its mass."""
        source, target = self.transitions[transition]
        lineage = self.ancestry[target]
        flows = np.append(self.mass[0] @ lineage, (1 - lineage) @ self.flows @ lineage)
        first, last = np.searchsorted(normalize_sum(flows).cumsum(), _ONSET_QUANTILES) - 1
        return range(1) if source == target else range(max(first, 0), max(last, 0) + 1)

    def apply(self, chain: TypeChain, change: Perturbation) -> TypeChain:
        """Return one variant of a single-variant `chain` for each of the change's log folds.

        A step can be longer than the life of a type, so flows that skip the source or the target
        on their way into the target's lineage are changed as well.
        """
        (source, target), factors = self.transitions[change.transition], np.exp(change.log_folds)
        probabilities = chain.probabilities.repeat(len(factors), axis=0)
        initial_mass = chain.initial_mass.repeat(len(factors), axis=0)
        fraction = 1.0 if source == target else self.origin_fractions[source, target]
        lineage, identity = self.ancestry[target], np.eye(len(self.is_major))
        receivers = identity[source if change.destination < 0 else change.destination]
        if change.destination == ALL_SIBLINGS:
            receivers = self.flows[:, source].sum(axis=0) * self.is_major[source] * (1 - lineage)
        if change.onset == 0:
            lost = np.outer(fraction * (1 - factors), lineage) * initial_mass
            initial_mass -= lost
            if change.destination not in (DEATH, ARREST):
                initial_mass += np.outer(lost.sum(axis=1), normalize_sum(receivers))
        chain = TypeChain(probabilities, np.maximum(initial_mass, 0), chain.growth)
        if source == target:
            return chain
        row_weights = np.where(self.is_major[:, target], identity[source], fraction) * (1 - lineage)
        first_step = int(change.onset)
        steps = probabilities[:, first_step:]
        exposures = np.minimum(np.arange(first_step, len(chain.growth)) + 1 - change.onset, 1)
        totals = steps.sum(axis=3, keepdims=True)
        steps *= 1 + np.outer(factors - 1, exposures)[..., None, None] * np.outer(
            row_weights, lineage
        )
        if change.destination not in (DEATH, ARREST):
            # Cells are diverted only to a type that exists. Others follow the source's other cells.
            available = receivers * (self.mass[first_step + 1 :] > 0)
            is_diverted = available.any(axis=1, keepdims=True) & (
                change.destination != RENORMALIZED
            )
            others = steps[:, :, source] * (1 - lineage) + 1e-9 * identity[source]
            destinations = normalize_sum(np.where(is_diverted, available, others))
            freed = totals - steps.sum(axis=3, keepdims=True)
            steps += np.maximum(freed, 0) * destinations[:, :, None]
            steps *= divide_safely(totals, totals - np.minimum(freed, 0), 1.0)
        return chain


def _sum_path_weights(adjacency: np.ndarray) -> np.ndarray:
    """Sum the products of edge weights over all paths, up to as many edges as there are nodes."""
    power = total = np.eye(len(adjacency))
    for _ in range(len(adjacency)):
        power = power @ adjacency
        total = total + power
    return total
