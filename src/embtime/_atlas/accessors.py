"""Read access to an atlas, so that no other package needs its ``uns`` keys.

Tables are returned without a copy: treat them as read-only.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from embtime._atlas.schema import check_atlas
from embtime._data.annotations import ColumnKeys
from embtime._data.columns import read_labels
from embtime.errors import InputError, MissingKeyError


@dataclass(frozen=True)
class AtlasMetadata:
    """How an atlas was built, and from which input."""

    keys: ColumnKeys
    seed: int
    #: Library name → version.
    versions: dict[str, str]
    #: What calibrated the times, such as ``"size"`` or ``"given"``; empty before the time stage.
    clock: str
    layer: str | None
    gene_symbols: str | None
    use_rep: str | None
    clone_key: str | None
    #: The input was expression that is not counts.
    is_normalized: bool
    key_added: str
    #: The column of the cells' ``obs`` that names their metacells.
    metacell_column: str
    outlier_count: int
    dropped_cell_count: int
    has_user_partition: bool
    #: Set if the atlas is restricted to one condition.
    condition: str | None


@dataclass(frozen=True)
class SolverSummary:
    """What the solver reported for the stored flows."""

    solver: str
    status: str
    objective: float
    residual: float
    gap: float

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "SolverSummary":
        """Read ``uns["flow"]``."""
        return cls(
            solver=str(stored["solver"]),
            status=str(stored["status"]),
            objective=float(stored["objective"]),
            residual=float(stored["residual"]),
            gap=float(stored["gap"]),
        )


def get_metadata(atlas: AnnData) -> AtlasMetadata:
    """Return the record of how the atlas was built."""
    record = atlas.uns["embtime"]
    return AtlasMetadata(
        keys=ColumnKeys(**record["keys"]),
        seed=int(record["seed"]),
        versions=dict(record["versions"]),
        clock=str(record.get("clock", "")),
        layer=record.get("layer"),
        gene_symbols=record.get("gene_symbols"),
        use_rep=record.get("use_rep"),
        clone_key=record.get("clone_key"),
        is_normalized=bool(record.get("normalized", False)),
        key_added=str(record["key_added"]),
        metacell_column=str(record["metacell_column"]),
        outlier_count=int(record["n_outliers"]),
        dropped_cell_count=int(record["n_dropped"]),
        has_user_partition=bool(record["own_metacells"]),
        condition=record.get("condition"),
    )


def get_cell_count_table(atlas: AnnData) -> pd.DataFrame:
    """Return the long table of ``n_cells`` by metacell, time group and annotation."""
    return atlas.uns["census"]


def get_time_groups(atlas: AnnData) -> pd.DataFrame:
    """Return one row per time group: ``label``, ``time``, ``n_cells`` and ``confounded``."""
    return atlas.uns["time_groups"]


def get_group_times(atlas: AnnData) -> np.ndarray:
    """Return the time of each group."""
    return get_time_groups(atlas)["time"].to_numpy(float)


def get_time_unit(atlas: AnnData) -> str:
    """Return the unit of the times: the user's, ``"unspecified"`` or ``"relative"``."""
    return str(atlas.uns["embtime"]["time_unit"])


def has_embryos(atlas: AnnData) -> bool:
    """Return whether the atlas has a table of timed embryos."""
    return "embryos" in atlas.uns


def get_embryo_table(atlas: AnnData) -> pd.DataFrame:
    """Return one row per embryo, sorted by rank."""
    return atlas.uns["embryos"]


def get_embryo_covariates(atlas: AnnData) -> pd.DataFrame:
    """Return each embryo's annotations, in the order of the ``embryo`` categories."""
    return atlas.uns["embryo_covariates"]


def get_embryo_similarity(atlas: AnnData) -> np.ndarray | None:
    """Return the embryos × embryos similarity in rank order, if embtime ordered them."""
    similarity = atlas.uns.get("embryo_similarity")
    return None if similarity is None else np.asarray(similarity)


def has_counts(atlas: AnnData) -> bool:
    """Return whether the atlas was fitted to counts."""
    return "counts" in atlas.layers


def require_counts(atlas: AnnData, function_name: str) -> None:
    """Raise unless the atlas was fitted to counts, which `function_name` needs."""
    if not has_counts(atlas):
        raise InputError(
            f"`{function_name}` needs an atlas of raw counts, and this one was fitted to "
            "normalized expression or to an embedding alone. Fit it to the raw counts."
        )


def get_pseudobulk(atlas: AnnData) -> tuple[pd.DataFrame, sparse.csr_array] | None:
    """Return the embryo × condition × type groups and their summed counts, if stored."""
    stored = atlas.uns.get("pseudobulk")
    return None if stored is None else (stored["groups"], sparse.csr_array(stored["counts"]))


def get_types_without_metacell(atlas: AnnData) -> list[str]:
    """Return the cell types that are the most frequent type of no metacell."""
    return list(atlas.uns.get("types_without_metacell", ()))


def has_flows(atlas: AnnData) -> bool:
    """Return whether the flow stage has been run."""
    return "flow" in atlas.uns


def get_flows(atlas: AnnData) -> list[sparse.csr_array]:
    """Return each step's flows, sources in rows."""
    check_atlas(atlas)
    steps = range(len(get_time_groups(atlas)) - 1)
    return [sparse.csr_array(atlas.obsp[f"flow_{step}"]) for step in steps]


def get_solver_summary(atlas: AnnData) -> SolverSummary:
    """Return the solver's name, status and figures."""
    return SolverSummary.from_dict(atlas.uns["flow"])


def get_metacell_labels(atlas: AnnData, groupby: str | None) -> pd.Categorical:
    """Label the metacells by a column of ``obs``, or each by its name if `groupby` is ``None``."""
    return label_metacells(atlas.obs, groupby)


def label_metacells(obs: pd.DataFrame, groupby: str | None) -> pd.Categorical:
    """Do what `get_metacell_labels` does, on the table ``obs`` alone."""
    if groupby is None:
        return pd.Categorical(obs.index, categories=pd.Index(obs.index, dtype=object))
    if groupby == "cell_type" and groupby not in obs:
        raise MissingKeyError(
            "The atlas has no column 'cell_type'. Fit with `cell_type_key`, or set `groupby` to a "
            "column of `atlas.obs`, such as the clusters of `et.propagation.flow_clusters`."
        )
    labels = read_labels(obs, groupby, "groupby", allow_missing=True)
    if labels.isna().any():  # their mass must not vanish from tables
        labels = labels.set_categories(labels.categories.union(["unlabelled"], sort=False))
        labels = labels.fillna("unlabelled")
    return labels


def get_category_colors(adata: AnnData, key: str) -> list[Any]:
    """Return the colors of the categories of ``obs[key]`` as scanpy stores them, or none."""
    return list(adata.uns.get(f"{key}_colors", ()))


def set_category_colors(adata: AnnData, key: str, colors: Iterable[Any] | None) -> None:
    """Store one color per category of ``obs[key]``; ``None`` removes them."""
    if colors is None:
        adata.uns.pop(f"{key}_colors", None)
    else:
        adata.uns[f"{key}_colors"] = np.array(list(colors), object)


def get_outcome_labels(cells: AnnData, key: str) -> list[str]:
    """Return the exact type name of each column of the cells' fate table ``obsm[key]``."""
    return [str(name) for name in cells.uns.get(f"{key}_labels", cells.obsm[key].columns)]
