"""The stored form of a flow problem, and of the changes that a user made to one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from embtime._numerics.statistics import divide_safely
from embtime.errors import InputError
from embtime.flow._penalty import Penalty
from embtime.flow._problem import FlowProblem

#: The stored keys but ``mass``. Each is a public field of `FlowProblem`.
_KEYS = (
    "cost",
    "tolerance",
    "total",
    "penalty",
    "loss",
    "gain",
    "least_total",
    "spread",
    "scale",
    "coordinates",
    "displacement_weights",
    "displacement_scale",
    "rewards",
)


def serialize_problem(problem: FlowProblem) -> dict[str, Any]:
    """Return what h5ad can store of a problem. The atlas has its labels."""
    stored = {key: getattr(problem, key) for key in ("mass", *_KEYS)}
    if isinstance(problem.cost, tuple):
        stored["cost"] = {str(step): cost for step, cost in enumerate(problem.cost)}
    if isinstance(penalty := problem.penalty, Penalty):
        stored["penalty"] = {"widths": penalty.widths, "slopes": penalty.slopes.copy()}
    return stored


def deserialize_problem(stored: Mapping[str, Any]) -> FlowProblem:
    """Invert `serialize_problem`."""
    return FlowProblem(**{key: _deserialize_field(key, value) for key, value in stored.items()})


def find_problem_changes(model: FlowProblem, solved: FlowProblem) -> dict[str, Any] | None:
    """Return the fields in which `solved` differs from `model`, serialized."""
    before, after = serialize_problem(model), serialize_problem(solved)
    changes = {key: after[key] for key in _KEYS if not _are_equal(before[key], after[key])}
    if not _are_equal(model.mass, solved.mass):  # as a factor, so that it applies to a replica too
        factor = divide_safely(solved.mass, model.mass, 1.0)
        changes["mass"] = {"factor": factor, "added": solved.mass * (model.mass == 0)}
    return changes | {"n_groups": model.n_steps + 1} if changes else None


def apply_problem_changes(model: FlowProblem, stored: Mapping[str, Any] | None) -> FlowProblem:
    """Apply the result of `find_problem_changes` to a problem."""
    if stored is None:
        return model
    changes = {key: _deserialize_field(key, stored[key]) for key in _KEYS if key in stored}
    is_per_group = not {"mass", "displacement_weights"}.isdisjoint(stored) or any(
        isinstance(value, tuple | Penalty) or (isinstance(value, np.ndarray) and value.ndim >= 2)
        for value in changes.values()
    )
    if is_per_group and stored["n_groups"] != model.n_steps + 1:
        raise InputError(
            f"The atlas stores your changes to a flow problem of {stored['n_groups']} groups, and "
            f"now has {model.n_steps + 1}. Keep the groups, or refit with `forget='problem'`."
        )
    if "mass" in stored:
        changes["mass"] = model.mass * stored["mass"]["factor"] + stored["mass"]["added"]
    return replace(model, **changes)


def _deserialize_field(key: str, value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    if key == "penalty":
        return Penalty(value["widths"], value["slopes"])
    return tuple(value[str(step)] for step in range(len(value)))


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) != isinstance(second, Mapping):
        return False
    if isinstance(first, Mapping):
        return first.keys() == second.keys() and all(_are_equal(first[k], second[k]) for k in first)
    if sparse.issparse(first):
        return first.nnz == second.nnz and (first != second).nnz == 0
    return bool(np.array_equal(first, second))
