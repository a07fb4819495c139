"""The flow problem and its solution, on arrays."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from embtime._atlas.growth import parse_floats
from embtime._data import limits
from embtime._data.limits import check_limit
from embtime._data.messages import check_choice
from embtime._numerics.parallel import run_tasks
from embtime.errors import InputError, InputTypeError
from embtime.flow._displacement import add_displacement_costs, validate_coordinates
from embtime.flow._penalty import PENALTY_NAMES, Penalty, build_penalty


@dataclass(frozen=True, eq=False, repr=False)
class FlowProblem:
    """Move mass through metacells over time, at the least cost.

    The unknowns are the mass f[i, t] through each node, and flows F[t][i, j] ≥ 0 from (i, t) to
    (j, t + 1). After Mittnenzweig et al. 2021, Cell 184:2825, and without growth::

        minimize    Σ costs[t][i, j] · F[t][i, j] + Σ penalty(f[i, t])
        subject to  Σ_j F[t][i, j] = f[i, t],  Σ_i F[t][i, j] = f[j, t + 1],  Σ_i f[i, 0] = total

    Change a problem with :func:`dataclasses.replace`.

    Parameters
    ----------
    mass
        Metacells × groups: the observed fraction of each group's cells.
    cost
        A sparse metacells × metacells matrix, sources in rows, or one per step. A pair that is
        absent or infinite is forbidden; a stored zero is free.
    tolerance
        How far f may deviate from the mass, as a fraction of it: one number, one per metacell, or
        one per node.
    total
        The mass that enters the first group.
    penalty
        ``"published"`` has slope ∓1 within the tolerance and ∓1000 beyond. ``"release2021"`` is
        its form in the authors' 2021 code. ``"graded"`` approximates a parabola in log f, with the
        tolerance as its standard deviation. A :class:`Penalty` is used as it is, without
        `tolerance` or `rewards`.
    loss
        Loss constants, per metacell or per metacell and step. A node may send that fraction of its
        mass to a pool, which feeds the next group in proportion to its masses.
    gain
        The factor by which mass grows on leaving a node, metacells × steps. The problem is then a
        general linear program.
    least_total
        With `gain`, the least mass that each group carries.
    spread
        The entropic regularization weight, in units of cost. If positive, the optimal masses are
        kept, and each step's flow between them minimizes its cost plus `spread` × Σ F log F.
    scale
        Metacells × groups: the factor that turns `mass` back into observed fractions, where growth
        was divided out of it. Solvers ignore it; :func:`store` applies it.
    coordinates, displacement_weights, displacement_scale
        Metacells × groups × dimensions, a weight w per step, and a scale s. If `cost` is one
        matrix, step t adds s · log(1 + w[t] · d²) to it, where d is the distance from node (i, t)
        to (j, t + 1). :attr:`costs` has the sums.
    rewards
        Metacells × groups: subtracted from the slopes of the ``"graded"`` penalty. An atlas's
        offset the cost of whole paths, which would otherwise shrink the lineages that change most.
    labels, times
        Names of the metacells and of the groups, for messages.

    Examples
    --------
    >>> from embtime.flow import solve
    >>> problem = FlowProblem([[1, 0.25], [0, 0.75]], sparse.csr_array([[1, 2], [0, 1]]), total=1)
    >>> solve(problem).flows[0].toarray()[0].round(2).tolist()
    [0.25, 0.75]
    """

    mass: np.ndarray
    cost: Any
    _: KW_ONLY
    tolerance: float | np.ndarray = 0.25
    total: float = 0.99
    penalty: str | Penalty = "published"
    loss: np.ndarray | None = None
    gain: np.ndarray | None = None
    least_total: float = 0.95
    spread: float = 0.0
    scale: np.ndarray | None = None
    coordinates: np.ndarray | None = None
    displacement_weights: np.ndarray | None = None
    displacement_scale: float = 36.0
    rewards: np.ndarray | None = None
    labels: Sequence[str] | None = None
    times: Sequence[str] | None = None

    def __post_init__(self) -> None:
        shape = parse_floats("mass", self.mass).shape
        if len(shape) != 2 or shape[1] < 2:
            raise InputError(
                f"`mass` has shape {shape}. Pass metacells × groups; two groups are needed."
            )
        metacell_count, group_count = shape
        check_limit("metacells", metacell_count, limits.MAX_METACELLS, "Use larger metacells.")
        check_limit("time groups", group_count, limits.MAX_TIME_GROUPS, "Merge groups.")
        validated: dict[str, Any] = {
            "mass": _validate_non_negative("mass", self.mass, [shape]),
            "cost": _validate_cost(self.cost, metacell_count, group_count - 1),
            "spread": _validate_non_negative("spread", self.spread, [()]),
            "displacement_scale": _validate_non_negative(
                "displacement_scale", self.displacement_scale, [()]
            ),
            "tolerance": _validate_non_negative(
                "tolerance", self.tolerance, [(), (metacell_count,), shape]
            ),
        }
        per_step = [(metacell_count,), (metacell_count, group_count - 1)]
        optional = {"loss": per_step, "gain": per_step, "scale": [shape], "rewards": [shape]}
        for name, shapes in optional.items():
            if getattr(self, name) is not None:
                validated[name] = _validate_non_negative(name, getattr(self, name), shapes)
        if self.coordinates is not None:
            validated["coordinates"] = validate_coordinates(self.coordinates, shape)
            validated["displacement_weights"] = _validate_non_negative(
                "displacement_weights", self.displacement_weights, [(group_count - 1,)]
            )
        for name, value in validated.items():
            is_number = isinstance(value, np.ndarray) and value.ndim == 0
            object.__setattr__(self, name, float(value) if is_number else value)
        if not 0 < self.total < np.inf:
            raise InputError(f"`total={self.total}` must be a positive number, such as 0.99.")
        if self.loss is not None and self.gain is not None:
            raise InputError("`loss` and `gain` are two forms of growth. Pass one.")
        if not isinstance(self.penalty, Penalty):
            check_choice("penalty", self.penalty, PENALTY_NAMES)
        elif self.penalty.widths.shape[:2] != shape:
            raise InputError(
                f"The penalty does not fit a mass of shape {shape}. Pass one per node."
            )
        sizes = (np.diff(cost.indptr) for cost in self._base_costs)
        arc_count = sum(int(size[self.is_open[:, step]].sum()) for step, size in enumerate(sizes))
        check_limit(
            "arcs", arc_count, limits.MAX_ARCS, "Forbid high-cost pairs, or use fewer metacells."
        )

    def __repr__(self) -> str:
        return f"FlowProblem({self.mass.shape[0]} metacells × {self.mass.shape[1]} groups)"

    @property
    def n_steps(self) -> int:
        """The number of steps between groups."""
        return self.mass.shape[1] - 1

    @cached_property
    def costs(self) -> tuple[sparse.csr_array, ...]:
        """The cost matrix of each step, with the displacement of the pairs that can carry mass."""
        points, weights = self.coordinates, self.displacement_weights
        if points is None or weights is None or isinstance(self.cost, tuple):
            return self._base_costs

        def compute_step(step: int) -> sparse.csr_array:
            groups = slice(step, step + 2)
            return add_displacement_costs(
                self.cost,
                points[:, groups],
                weights[step],
                self.displacement_scale,
                self.is_open[:, groups],
            )

        return tuple(run_tasks(compute_step, range(self.n_steps)))

    @property
    def _base_costs(self) -> tuple[sparse.csr_array, ...]:
        return self.cost if isinstance(self.cost, tuple) else (self.cost,) * self.n_steps

    @cached_property
    def node_penalty(self) -> Penalty:
        """The penalty as widths and slopes, in whichever form it was passed."""
        if isinstance(self.penalty, Penalty):
            return self.penalty
        penalty = build_penalty(
            self.penalty, self.mass, _broadcast_columns(self.tolerance, self.mass.shape)
        )
        if self.rewards is None or self.penalty != "graded":
            return penalty
        return Penalty(penalty.widths, penalty.slopes - self.rewards[..., None])

    @cached_property
    def is_open(self) -> np.ndarray:
        """Metacells × groups: the nodes that may carry mass."""
        if isinstance(self.penalty, Penalty):
            return np.asarray(self.penalty.widths.any(axis=2))
        return self.mass > 0

    @property
    def gains(self) -> np.ndarray:
        """Metacells × steps: mass leaving a node over mass entering it."""
        return _broadcast_columns(1.0 if self.gain is None else self.gain, self.mass[:, 1:].shape)

    @property
    def pool_limits(self) -> tuple[np.ndarray, np.ndarray]:
        """Metacells × steps: the maximum that each node may send to its step's pool, and draw."""
        before, after = self.mass[:, :-1], self.mass[:, 1:]
        max_lost = (
            _broadcast_columns(0.0 if self.loss is None else self.loss, before.shape) * before
        )
        return max_lost, after * max_lost.sum(axis=0)


@dataclass(frozen=True, eq=False, repr=False)
class FlowSolution:
    """Flows that solve a problem. A solver needs to set only `flows` and `fitted`.

    Parameters
    ----------
    flows
        One sparse matrix per step, sources in rows.
    fitted
        Metacells × groups: the mass through each node.
    objective
        The value of the objective; :func:`solve` computes it.
    lost, gained
        Metacells × steps: mass sent to each step's loss pool, and drawn from it.
    status
        What the solver claims.
    gap
        If the solver proves one: the duality gap of the objective, before any `spread`.
    problem, solver, residual
        Set by :func:`solve`: the problem, the solver's name, and the largest imbalance at a node.
    """

    flows: Sequence[sparse.csr_array]
    fitted: np.ndarray
    objective: float = np.nan
    _: KW_ONLY
    lost: np.ndarray | None = None
    gained: np.ndarray | None = None
    status: str = "feasible"
    gap: float = np.nan
    problem: FlowProblem | None = None
    solver: str = "external"
    residual: float = np.nan

    def __repr__(self) -> str:
        return f"FlowSolution({self.status}, objective {self.objective:.6g}, by {self.solver})"


Solver: TypeAlias = Callable[[FlowProblem], FlowSolution]


def replace_masses(problem: FlowProblem, **fields: Any) -> FlowProblem:
    """Replace fields that do not enter the costs; reuse those if the same nodes stay open."""
    changed = replace(problem, **fields)
    if np.array_equal(changed.is_open, problem.is_open):
        vars(changed)["costs"] = problem.costs
    return changed


def _broadcast_columns(values: float | np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    values = np.asarray(values, float)
    return np.broadcast_to(values[:, None] if values.ndim == 1 else values, shape)


def _validate_non_negative(name: str, values: Any, shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
    array = parse_floats(name, values)
    if array.shape not in shapes:
        raise InputError(f"`{name}` has shape {array.shape}. Pass one of the shapes {shapes}.")
    if not (np.isfinite(array) & (array >= 0)).all():
        raise InputError(f"`{name}` has negative or non-finite values. Pass values of 0 or more.")
    array.flags.writeable = False
    return array


def _validate_cost(cost: Any, metacell_count: int, n_steps: int) -> Any:
    if isinstance(cost, list | tuple):
        if len(cost) != n_steps:
            raise InputError(f"There are {len(cost)} cost matrices. Pass one, or {n_steps}.")
        return tuple(_validate_cost(step, metacell_count, 0) for step in cost)
    if not sparse.issparse(cost):
        raise InputTypeError(
            "`cost` must be sparse, so that forbidden pairs are absent. Where zeros mean "
            "forbidden, convert it with `scipy.sparse.csr_array(cost)`."
        )
    if cost.shape != (metacell_count, metacell_count):
        raise InputError(
            f"`cost` has shape {cost.shape}. Pass one of shape {(metacell_count, metacell_count)}."
        )
    if cost.format == "csr" and cost.has_canonical_format and np.isfinite(cost.data).all():
        return sparse.csr_array(cost, dtype=float, copy=True)
    pairs = sparse.coo_array(cost, dtype=float)
    if not (pairs.data > -np.inf).all():
        raise InputError("`cost` has NaN or −∞. Omit a forbidden pair, or set it to +∞.")
    is_allowed = np.isfinite(pairs.data)
    return sparse.csr_array(
        (pairs.data[is_allowed], (pairs.row[is_allowed], pairs.col[is_allowed])),
        (metacell_count, metacell_count),
    )
