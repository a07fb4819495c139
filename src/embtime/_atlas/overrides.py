"""The options that a user sets for the stages after the metacells: parsing, merging, storage."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from embtime._atlas.growth import (
    Growth,
    GrowthModel,
    MetacellValues,
    PerMetacell,
    parse_growth,
    parse_metacell_values,
)
from embtime._atlas.schema import drop_none_values
from embtime._data import limits
from embtime._data.embryo_times import parse_embryo_times
from embtime._data.messages import check_choice, format_names
from embtime._data.names import parse_name_set, parse_names
from embtime.errors import InputError, InputTypeError

if TYPE_CHECKING:
    import networkx as nx

Edges: TypeAlias = Iterable[tuple[str, str]]
Transitions: TypeAlias = "Edges | nx.Graph"

#: An empty list for one of these removes the stored value.
_REMOVED_IF_EMPTY = ("add_edges", "remove_edges", "late_types", "terminal_types")
#: The fields of a flow problem that each option determines.
_PROBLEM_FIELDS = {"growth": ("loss", "gain"), "tolerance": ("tolerance",)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Overrides:
    """Parsed options of `embtime.fit`; ``None`` means not set.

    Each field names its key in ``uns["embtime"]["overrides"]``, which `forget` also takes.
    """

    #: The user's times or order, as `parse_embryo_times` returns them.
    embryos: pd.DataFrame | None = field(default=None, metadata={"key": "embryos"})
    first: str | None = field(default=None, metadata={"key": "first"})
    order_exclude: np.ndarray | None = field(default=None, metadata={"key": "order_exclude"})
    span: np.ndarray | None = field(default=None, metadata={"key": "span"})
    time_unit: str | None = field(default=None, metadata={"key": "time_unit"})
    n_groups: int | None = field(default=None, metadata={"key": "n_groups"})
    group_borders: np.ndarray | None = field(default=None, metadata={"key": "group_borders"})

    #: Pairs of names, with shape (n, 2).
    add_edges: np.ndarray | None = field(default=None, metadata={"key": "add_edges"})
    remove_edges: np.ndarray | None = field(default=None, metadata={"key": "remove_edges"})
    late_types: np.ndarray | None = field(default=None, metadata={"key": "late_types"})

    terminal_types: np.ndarray | None = field(default=None, metadata={"key": "terminal_types"})
    #: (source, target) pairs. With no pair, every type can only persist.
    allowed_transitions: np.ndarray | None = field(
        default=None, metadata={"key": "allowed_transitions"}
    )
    growth: GrowthModel | None = field(default=None, metadata={"key": "growth"})
    tolerance: MetacellValues | None = field(default=None, metadata={"key": "tolerance"})
    #: The fields of the flow problem that the user replaced, serialized, and its ``n_groups``.
    problem_changes: Mapping[str, Any] | None = field(default=None, metadata={"key": "problem"})
    #: The name of the solver, unless it is the default one.
    solver: str | None = field(default=None, metadata={"key": "solver"})

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form."""
        stored = {key: getattr(self, name) for key, name in _FIELD_NAMES.items()}
        return drop_none_values(stored | {"growth": self.growth and self.growth.to_dict()})

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Overrides":
        """Read the stored form."""
        values = {_FIELD_NAMES[key]: value for key, value in stored.items()}
        if "growth" in stored:
            values["growth"] = GrowthModel.from_dict(stored["growth"])
        return cls(**values)

    def remove_keys(self, keys: Iterable[str]) -> "Overrides":
        """Return a copy without the options that the parameter `forget` names."""
        names = parse_names(keys)
        for key in names:
            check_choice("forget", key, self.to_dict())
        return replace(self, **{_FIELD_NAMES[key]: None for key in names})

    @property
    def changes_order(self) -> bool:
        """Whether an option is set on which the inferred order of the embryos depends."""
        return self.first is not None or self.order_exclude is not None


_FIELD_NAMES = {entry.metadata["key"]: entry.name for entry in fields(Overrides)}


class KnownEmbryos(NamedTuple):
    """What the option `embryos` is checked against."""

    #: The embryos that it must cover.
    names: pd.Index
    #: An earlier table, of which it may be an edited copy.
    previous: pd.DataFrame | None


def parse_overrides(
    *,
    embryos: pd.DataFrame | pd.Series | None = None,
    known_embryos: KnownEmbryos | None = None,
    first: str | None = None,
    order_exclude: Iterable[str] | None = None,
    span: tuple[float, float] | None = None,
    time_unit: str | None = None,
    n_groups: int | None = None,
    group_borders: Sequence[int] | None = None,
    add_edges: Edges | None = None,
    remove_edges: Edges | None = None,
    late_types: Iterable[str] | None = None,
    terminal_types: Iterable[str] | None = None,
    allowed_transitions: "Transitions | None" = None,
    growth: Growth = "preset",
    tolerance: PerMetacell | None = None,
) -> Overrides:
    """Validate the options of one call."""
    _check_group_options(n_groups, group_borders)
    if time_unit is not None and not isinstance(time_unit, str):
        raise InputTypeError('`time_unit` must be a name, such as "days" or "hours".')
    if embryos is not None:
        if known_embryos is None:
            raise InputError("`embryos` sets the times of embryos, so it needs `embryo_key`.")
        embryos = parse_embryo_times(embryos, *known_embryos)
    return Overrides(
        embryos=embryos,
        first=None if first is None else str(first),
        order_exclude=None if order_exclude is None else parse_name_set(order_exclude),
        span=_parse_span(span),
        time_unit=time_unit,
        n_groups=n_groups,
        group_borders=None if group_borders is None else np.array(group_borders),
        add_edges=_parse_pairs("add_edges", add_edges),
        remove_edges=_parse_pairs("remove_edges", remove_edges),
        late_types=None if late_types is None else np.array(parse_names(late_types), object),
        terminal_types=None if terminal_types is None else parse_name_set(terminal_types),
        allowed_transitions=_parse_transitions(allowed_transitions),
        growth=parse_growth(growth),
        tolerance=None if tolerance is None else parse_metacell_values("tolerance", tolerance),
    )


def merge_overrides(stored: Overrides, new: Overrides) -> Overrides:
    """Apply the options of a call to the stored ones, and drop those that would overrule them."""
    _check_effective(stored, new)
    values = drop_none_values(vars(new))
    values |= {name: None for name in _REMOVED_IF_EMPTY if len(values.get(name, [0])) == 0}
    columns = () if new.embryos is None else new.embryos.columns
    superseded = ["span"] if "time" in columns else []
    if new.n_groups is not None or new.group_borders is not None or "time_group" in columns:
        superseded += ["n_groups", "group_borders"]
    changes = dict(stored.problem_changes or {})
    for option in values.keys() & _PROBLEM_FIELDS.keys():
        for name in _PROBLEM_FIELDS[option]:
            changes.pop(name, None)
    remaining: dict[str, Any] = {
        "problem_changes": changes if changes.keys() - {"n_groups"} else None
    }
    return replace(stored, **remaining | dict.fromkeys(superseded) | values)


def _check_effective(stored: Overrides, new: Overrides) -> None:
    """Raise if a stored option would leave a new one without effect."""
    if stored.embryos is not None and new.embryos is None and new.changes_order:
        raise InputError(
            "The atlas stores your table of `embryos`, which `first` and `order_exclude` cannot "
            "change. Pass another table, or refit with `forget='embryos'`."
        )
    changes = stored.problem_changes or {}
    cost_options = [*_REMOVED_IF_EMPTY, "allowed_transitions"]
    if "cost" in changes and (names := [n for n in cost_options if getattr(new, n) is not None]):
        raise InputError(
            f"The atlas stores your own costs, so {format_names(names)} would change no flow. "
            "Change those costs, or refit with `forget='problem'`."
        )
    if new.tolerance is not None and isinstance(changes.get("penalty"), Mapping):
        raise InputError(
            "The atlas stores your own penalty, which has no `tolerance`. Change that penalty, or "
            "refit with `forget='problem'`."
        )


def _check_group_options(n_groups: int | None, group_borders: Sequence[int] | None) -> None:
    if n_groups is None:
        return
    if not isinstance(n_groups, Integral) or n_groups < 2:
        raise InputError(f"`n_groups={n_groups!r}` must be a whole number. Use two or more.")
    limits.check_limit("time groups", n_groups, limits.MAX_TIME_GROUPS, "Lower `n_groups`.")
    if group_borders is not None:
        raise InputError("`n_groups` and `group_borders` both set the groups. Pass only one.")


def _parse_span(span: tuple[float, float] | None) -> np.ndarray | None:
    if span is None:
        return None
    ends = pd.to_numeric(np.ravel(np.asarray(span, object)), errors="coerce")
    if len(ends) != 2 or not -np.inf < ends[0] < ends[1] < np.inf:
        raise InputError(f"`span={span!r}` must be two rising times, such as (6.5, 8.1).")
    return np.array(ends, float)


def _parse_pairs(parameter_name: str, edges: Edges | None) -> np.ndarray | None:
    if edges is None:
        return None
    pairs = list(edges) if isinstance(edges, Iterable) else [edges]
    for pair in pairs:
        if isinstance(pair, str) or np.shape(pair) != (2,):
            raise InputError(
                f'`{parameter_name}` must be a list of pairs, such as [("A", "B")], but contains '
                f"{pair!r}."
            )
    return np.array([list(map(str, pair)) for pair in pairs], object).reshape(-1, 2)


def _parse_transitions(transitions: Any) -> np.ndarray | None:
    if hasattr(transitions, "to_directed"):  # an edge of an undirected graph allows both directions
        transitions = transitions.to_directed().edges()
    return _parse_pairs("allowed_transitions", transitions)
