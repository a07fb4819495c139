"""The cells of a fitted atlas, and the denoising of each time group's coordinates."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from embtime._atlas.accessors import get_metacell_labels, get_metadata
from embtime._atlas.cells import get_group_codes, get_metacell_codes
from embtime._atlas.config import read_config
from embtime._atlas.flows import build_transition_mask
from embtime._atlas.metacells import read_metacells
from embtime._data.columns import parse_labels, recode_labels
from embtime._embedding.cells import read_fitted_dataset, recompute_coordinates
from embtime._numerics.neighbors import find_neighbors
from embtime._numerics.normalization import equalize_radii
from embtime._numerics.statistics import count_pairs, divide_safely, normalize_sum

# Empirical: on one amphioxus sample, the gonad and the dentate gyrus.
_NEIGHBOR_COUNT = 15
#: The weight of a cell's own position, against at most 1 for each neighbor.
_SELF_WEIGHT = 3.0
#: The kernel's squared width, relative to the median squared distance to the last neighbor.
_BANDWIDTH = 0.6
#: A cell's offset from the center of its group is divided by this power of its length.
_RADIAL_EXPONENT = 0.9
#: The mass of an outlier, relative to a member of its nearest metacell.
_OUTLIER_WEIGHT = 0.01
#: Neighbors are searched within parts of a group of about this many cells, so that time is linear.
_MAX_PART_SIZE = 4000


@dataclass(frozen=True)
class FittedCells:
    """The cells of an atlas, with one row per cell of the user's AnnData. Code −1 is missing."""

    coordinates: np.ndarray
    groups: np.ndarray
    #: Missing for outliers, and for cells to which the flows assign no mass.
    metacells: np.ndarray
    clones: np.ndarray
    #: False for a cell of another condition than the atlas's.
    is_included: np.ndarray
    #: Indices into `is_allowed`; all are missing if the fit has no priors.
    types: np.ndarray
    #: Source types × target types. The last row and column, for missing types, are all true.
    is_allowed: np.ndarray


@dataclass(frozen=True)
class CellGroup:
    """The included cells of one time group, partitioned into nodes by metacell and type."""

    #: Their rows in `FittedCells`, and their positions among all `size` cells of the group.
    rows: np.ndarray
    positions: np.ndarray
    size: int
    coordinates: np.ndarray
    #: The row-stochastic matrix that averages each cell with its neighbors.
    graph: sparse.csr_array
    weights: np.ndarray
    #: An outlier is in the metacell of its nearest neighbor.
    nodes: np.ndarray
    node_metacells: np.ndarray
    node_types: np.ndarray

    @property
    def typicality(self) -> np.ndarray:
        """Each cell's total weight in the averages, whose mean is one."""
        return self.graph.sum(axis=0)

    def denoise_coordinates(self, flow_mass: np.ndarray) -> np.ndarray:
        """Center the cells, equalize their radii, and average each with its neighbors.

        Centering removes the stage shift that all lineages share. The cells' mean is biased by
        capture, and the mean under `flow_mass` by errors in the flows; the center is their average.
        """
        center = (normalize_sum(flow_mass) + normalize_sum(self.weights)) / 2 @ self.coordinates
        offsets = equalize_radii(self.coordinates - center, _RADIAL_EXPONENT)
        return (self.graph @ offsets).astype(np.float32)


def read_fitted_cells(atlas: AnnData, cells: AnnData) -> FittedCells:
    """Match `cells` to `atlas`, and recompute their embedding from the counts."""
    metacells, groups = get_metacell_codes(cells, atlas), get_group_codes(cells, atlas)
    dataset = read_fitted_dataset(cells, atlas)
    mask, annotations = dataset.cell_mask, dataset.annotations.cells
    embedding = recompute_coordinates(dataset, atlas)
    coordinates = np.zeros((cells.n_obs, embedding.shape[1]), np.float32)
    coordinates[mask] = embedding
    (clones, types), is_included = np.full((2, cells.n_obs), -1), mask.copy()
    if dataset.clones is not None:
        clones[mask] = dataset.clones.codes
    if (condition := get_metadata(atlas).condition) is not None:
        is_included[mask] = annotations["condition"] == condition
    is_allowed = np.ones((1, 1), bool)
    priors = build_transition_mask(read_metacells(atlas), read_config(atlas).overrides)
    if priors is not None:
        is_allowed = np.pad(priors.to_numpy(), (0, 1), constant_values=True)
        labels = recode_labels(get_metacell_labels(atlas, "cell_type"), priors.index)
        types = label_cells(atlas, cells, "cell_type", labels, metacells)
    has_mass = np.asarray(atlas.obsm["fitted"])[metacells, groups] > 0
    groups, metacells = np.where(mask, groups, -1), np.where(has_mass, metacells, -1)
    return FittedCells(coordinates, groups, metacells, clones, is_included, types, is_allowed)


def label_cells(
    atlas: AnnData,
    cells: AnnData,
    groupby: str | None,
    labels: pd.Categorical,
    metacells: np.ndarray,
) -> np.ndarray:
    """Return each cell's code among the metacells' `labels`, or −1.

    A cell has its own type if `labels` are still the majority votes of the cells' types, and
    otherwise the label of its metacell.
    """
    codes = np.append(labels.codes, -1)[metacells]
    key = get_metadata(atlas).keys.cell_type_key
    if groupby != "cell_type" or key not in cells.obs:
        return codes
    cell_codes = recode_labels(parse_labels(cells.obs[key]), labels.categories).codes
    votes = count_pairs(metacells, cell_codes, (atlas.n_obs, len(labels.categories)))
    is_majority = votes[np.arange(atlas.n_obs), labels.codes] == votes.max(axis=1)
    return np.where(cell_codes >= 0, cell_codes, codes) if is_majority.all() else codes


def build_group(cells: FittedCells, group: int) -> CellGroup:
    """Select the cells of a time group, and build their neighbor graph and their nodes."""
    all_rows = np.flatnonzero(cells.groups == group)
    is_included = cells.is_included[all_rows]
    has_members = (cells.metacells[all_rows[is_included]] >= 0).any()
    positions = np.flatnonzero(is_included & has_members).astype(np.int32)
    rows = all_rows[positions]
    coordinates, metacells = cells.coordinates[rows], cells.metacells[rows]
    is_member, graph = metacells >= 0, sparse.csr_array((0, 0))
    if has_members:
        graph, nearest = _build_graph(coordinates, metacells)
        metacells = np.where(is_member, metacells, metacells[nearest])
    type_count = len(cells.is_allowed)
    keys, nodes = np.unique(
        metacells * type_count + cells.types[rows] % type_count, return_inverse=True
    )
    weights = np.where(is_member, 1.0, _OUTLIER_WEIGHT)
    return CellGroup(
        rows,
        positions,
        len(all_rows),
        coordinates,
        graph,
        weights,
        nodes,
        *np.divmod(keys, type_count),
    )


def _build_graph(
    coordinates: np.ndarray, metacells: np.ndarray
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the matrix that averages each cell with its nearest members, and the nearest one."""
    is_member, cell_count = metacells >= 0, len(metacells)
    offsets = coordinates - coordinates[is_member].mean(axis=0)
    points = equalize_radii(offsets, _RADIAL_EXPONENT).astype(np.float32)
    neighbor_count = min(_NEIGHBOR_COUNT + 1, is_member.sum())
    neighbors, distances = (
        np.zeros((cell_count, neighbor_count), int),
        np.zeros((cell_count, neighbor_count)),
    )
    # Interleaving the cells in the order of their metacells makes every part a stratified sample.
    order, part_count = np.argsort(metacells, kind="stable"), 1 + is_member.sum() // _MAX_PART_SIZE
    for part in range(part_count):
        rows = order[part::part_count]
        members = rows[is_member[rows]]
        indices, distances[rows] = find_neighbors(points[rows], points[members], neighbor_count)
        neighbors[rows] = members[indices]
    # The bandwidth is the group's, so that a rare type is not pulled toward distant neighbors.
    weights = np.exp(-(divide_safely(distances, np.median(distances[:, -1])) ** 2) / _BANDWIDTH)
    # A member is also its own first neighbor, with a weight of one.
    weights = normalize_sum(np.column_stack([weights, np.full(cell_count, _SELF_WEIGHT - 1)]))
    columns = np.column_stack([neighbors, np.arange(cell_count)])
    indptr = np.arange(cell_count + 1) * columns.shape[1]
    graph = sparse.csr_array((weights.ravel(), columns.ravel(), indptr), (cell_count, cell_count))
    return graph, neighbors[:, 0]
