"""The quantities that queries derive from an atlas, computed on first use."""

from functools import cached_property

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.cluster.hierarchy import fcluster, ward

from embtime._atlas.accessors import (
    get_cell_count_table,
    get_embryo_table,
    get_group_times,
    get_metacell_labels,
    get_metadata,
    get_types_without_metacell,
    require_counts,
)
from embtime._atlas.schema import check_atlas
from embtime._data.annotations import get_codes
from embtime._numerics.clusters import cluster_kmeans, compute_centroids
from embtime._numerics.random import derive_rng
from embtime._numerics.statistics import build_indicator, divide_safely, normalize_sum
from embtime.query._classifier import smooth_profiles
from embtime.query._glm import estimate_robust_variance
from embtime.query._time_estimator import TimeEstimator

# The constants are empirical, from the tuning scenarios of tests/benchmarks/query_accuracy.py.
#: The target size of a state, subject to the bounds on the number of states.
_CELLS_PER_STATE = 70
_MIN_STATE_COUNT, _MAX_STATE_COUNT = 20, 200
#: The k-means clusters that replace missing cell types.
_METACELLS_PER_CLUSTER = 8
_MAX_CLUSTER_COUNT = 20
#: Of the curve of size on rank, including the errors at its ends that `span` propagates.
_CLOCK_DEGREES_OF_FREEDOM = 4.5
#: Standard deviations at which the residuals of that curve are winsorized.
_MAX_CLOCK_RESIDUAL = 3
#: Cells; the pseudocount of a metacell's type among the labels of its cells.
_TYPE_PSEUDOCOUNT = 0.01


def check_atlas_counts(atlas: AnnData) -> None:
    """Raise unless the atlas stores the UMIs to which a query's cells are compared."""
    require_counts(atlas, "et.query")


class AtlasView:
    """An atlas's types, profiles and samples: its embryos, or else its time groups × batches.

    With a `condition`, only the cells of that condition define the wild type.
    """

    def __init__(self, atlas: AnnData, condition: str | None = None) -> None:
        check_atlas(atlas, "times")
        self.atlas = atlas
        self.embedding = np.asarray(atlas.obsm["embedding"], float)
        self.sizes = atlas.obs["n_cells"].to_numpy(float)
        table = get_cell_count_table(atlas)
        table = table[(table["time_group"] >= 0) & table["metacell"].notna()]
        #: The rows of the atlas's cell count table that have a time and a metacell.
        self.rows = table if condition is None else table[table["condition"] == condition]
        self.row_metacells = atlas.obs_names.get_indexer(self.rows["metacell"].astype(object))
        # Types and times are copied now, so that later edits of the atlas can be detected.
        self.types = self._read_types()
        #: The time of each of `rows`.
        self.row_times = self._read_row_times()

    @cached_property
    def depths(self) -> np.ndarray:
        """The mean UMIs per cell of each metacell."""
        return self.atlas.obs["mean_umis"].to_numpy(float)

    def _read_types(self) -> pd.Categorical:
        """Return each metacell's type; an atlas without types gets numbered clusters."""
        if "cell_type" in self.atlas.obs:
            return get_metacell_labels(self.atlas, "cell_type").copy()
        count = int(np.clip(len(self.sizes) // _METACELLS_PER_CLUSTER, 2, _MAX_CLUSTER_COUNT))
        codes = cluster_kmeans(self.embedding, count, derive_rng(0, "clusters"), weights=self.sizes)
        names = [f"cluster {code + 1}" for code in range(codes.max() + 1)]
        return pd.Categorical.from_codes(codes, pd.Index(names, dtype=object))

    @property
    def valid_type_names(self) -> list[str]:
        """The metacells' types, and those that only single cells have."""
        return [*self.types.categories, *get_types_without_metacell(self.atlas)]

    @cached_property
    def states(self) -> np.ndarray:
        """Each metacell's state: a Ward cluster within its type, large enough to fit a curve."""
        cell_count = self.sizes.sum()
        target_size = max(_CELLS_PER_STATE, cell_count / _MAX_STATE_COUNT)
        target_size = min(target_size, cell_count / _MIN_STATE_COUNT)
        states = np.full(len(self.sizes), -1)
        for code in range(len(self.types.categories)):
            members = np.flatnonzero(self.types.codes == code)
            count = int(np.clip(round(self.sizes[members].sum() / target_size), 1, len(members)))
            labels = 1 if count == 1 else fcluster(ward(self.embedding[members]), count, "maxclust")
            states[members] = states.max() + labels
        return states

    @cached_property
    def state_indicator(self) -> sparse.csr_array:
        """States × metacells."""
        return build_indicator(self.states, self.states.max() + 1)

    def _read_row_times(self) -> np.ndarray:
        if "embryo" in self.rows:
            times = get_embryo_table(self.atlas)["time"]
            return times.reindex(self.rows["embryo"].astype(object)).to_numpy(float)
        return get_group_times(self.atlas)[self.rows["time_group"].to_numpy()]

    @cached_property
    def time_estimator(self) -> TimeEstimator:
        """The model of the wild type's composition over time."""
        rows, state_count = self.rows, self.states.max() + 1
        keys = ["embryo"] if "embryo" in rows else [k for k in ("time_group", "batch") if k in rows]
        sample_codes = rows.groupby(keys, observed=True).ngroup().to_numpy()
        first_rows = np.unique(sample_codes, return_index=True)[1]
        state_types = np.zeros(state_count, int)
        state_types[self.states] = self.types.codes
        return TimeEstimator(
            (self.count_cells(sample_codes, len(first_rows)) @ self.state_indicator.T).toarray(),
            self.row_times[first_rows],
            get_codes(rows["batch"])[first_rows] if "batch" in rows else None,
            compute_centroids(self.embedding, self.states, state_count, self.sizes),
            state_types,
        )

    def has_same_annotations(self, other: "AtlasView") -> bool:
        """Return whether two views of the same metacells agree in their types and times."""
        return self.types.equals(other.types) and np.array_equal(self.row_times, other.row_times)

    def count_cells(self, row_codes: np.ndarray, group_count: int) -> sparse.csr_array:
        """Return groups × metacells cell counts, given the group of each of `rows`, or −1."""
        is_valid = row_codes >= 0
        cell_counts = self.rows["n_cells"].to_numpy(float)[is_valid]
        indices = (row_codes[is_valid], self.row_metacells[is_valid])
        return sparse.csr_array((cell_counts, indices), shape=(group_count, len(self.sizes)))

    def count_labels(self, type_names: pd.Index) -> sparse.csr_array:
        """Return types × metacells counts of the labels that the atlas's cells had."""
        codes = type_names.get_indexer(self.rows["cell_type"].astype(object))
        return self.count_cells(codes, len(type_names))

    @cached_property
    def metacell_times(self) -> np.ndarray:
        """The mean time of each metacell's cells."""
        cell_counts, size = self.rows["n_cells"].to_numpy(float), len(self.sizes)
        sums = np.bincount(self.row_metacells, cell_counts * self.row_times, size)
        totals = np.bincount(self.row_metacells, cell_counts, size)
        return divide_safely(sums, totals, self.row_times.mean())

    @cached_property
    def type_probabilities(self) -> np.ndarray:
        """Metacells × types: the label proportions of its cells, unless it was relabeled."""
        names, codes = self.types.categories, self.types.codes
        probabilities = np.eye(len(names))[codes]
        if "cell_type" in self.rows and "cell_type" in self.atlas.obs:
            counts = self.count_labels(names).T.toarray()
            is_unchanged = counts[np.arange(len(codes)), codes] >= np.maximum(counts.max(axis=1), 1)
            smoothed = normalize_sum(counts + _TYPE_PSEUDOCOUNT * probabilities)
            probabilities[is_unchanged] = smoothed[is_unchanged]
        return probabilities

    def get_umis(self, gene_indices: np.ndarray) -> np.ndarray:
        """Return the metacells × genes summed UMIs."""
        counts = self.atlas.layers["counts"]
        counts = counts.toarray() if sparse.issparse(counts) else np.asarray(counts)
        return counts.take(gene_indices, axis=1).astype(float)

    def compute_profiles(self, gene_indices: np.ndarray) -> np.ndarray:
        """Return each metacell's smoothed UMI proportions among the selected genes."""
        return smooth_profiles(self.get_umis(gene_indices), self.embedding)

    def estimate_clock_error(self) -> float:
        """Return the standard error shared by all times, if sizes or harvest times set them."""
        source = get_metadata(self.atlas).clock.split()[0]
        if source not in ("size", "harvest"):
            return 0.0
        embryos = get_embryo_table(self.atlas).dropna(subset=["time", source])
        values = embryos[source].to_numpy(float)
        if source == "size":
            embryos, values = embryos[values > 0], np.log(values[values > 0])
        line = np.polyfit(embryos["time"], values, 1)
        residuals = values - np.polyval(line, embryos["time"])
        bound = _MAX_CLOCK_RESIDUAL * np.sqrt(estimate_robust_variance(residuals))
        variance = np.var(np.clip(residuals - np.median(residuals), -bound, bound)) / line[0] ** 2
        replicate_count = len(embryos)
        if source == "harvest" and "batch" in embryos:
            replicate_count = max(embryos["batch"].nunique(), len(set(values)))
        return float(np.sqrt(_CLOCK_DEGREES_OF_FREEDOM * variance / replicate_count))
