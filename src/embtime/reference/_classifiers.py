"""The k-nearest-neighbor classifier and the published SVMs, which are stored as plain arrays."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from scipy import sparse

from embtime._numerics.approximate_neighbors import find_approximate_neighbors
from embtime._numerics.parallel import run_tasks, split_range
from embtime._numerics.statistics import build_indicator, normalize_rows, normalize_sum
from embtime._numerics.voting import compute_label_votes
from embtime.reference._integrate import build_neighbor_matrix, compute_principal_components
from embtime.reference._similarity import select_landmarks
from embtime.reference._store import ReferenceLabels

_VOTE_NEIGHBORS = 30  # empirical, like the following: simulations and amphioxus queries
_WHITENING_SHRINKAGE = 0.3  # fraction of the mean within-label variance
_SMOOTHING_NEIGHBORS = 10
_SMOOTHING_COMPONENTS = 20
_SMOOTHING_PCA_CELLS = 15_000
_TRANSFER_NEIGHBORS = 5
_SVM_GAMMAS = (0.1, 0.5, 1.0)  # of the radial kernel, searched by cross-validation
_SVM_COSTS = (0.1, 1.0, 10.0)
_SVM_FOLDS = 5


@dataclass(frozen=True)
class KnnClassifier:
    """Labeled cells, in a space that discounts the variation within labels."""

    whitening: np.ndarray
    points: np.ndarray
    codes: np.ndarray
    centroids: np.ndarray
    label_weights: np.ndarray

    @classmethod
    def from_labels(cls, merged: np.ndarray, labels: ReferenceLabels) -> "KnnClassifier":
        """Prepare the labeled cells among the merged reference coordinates."""
        points, codes = merged[labels.codes >= 0], labels.codes[labels.codes >= 0]
        members = build_indicator(codes, len(labels.names))
        centroids = members @ points / labels.sizes[:, None]
        variances, axes = np.linalg.eigh(np.cov((points - centroids[codes]).T))
        whitening = axes / np.sqrt(variances + _WHITENING_SHRINKAGE * variances.mean() + 1e-12)
        # Halfway between counting cells and counting labels, so rare types are not outvoted.
        label_weights = labels.sizes**-0.5
        return cls(
            whitening,
            normalize_rows(points @ whitening),
            codes,
            centroids @ whitening,
            label_weights,
        )

    def compute_votes(self, points: np.ndarray) -> np.ndarray:
        """Return each label's fraction of the vote for each point."""
        whitened = normalize_rows(points @ self.whitening)
        return self._count_votes(
            *find_approximate_neighbors(whitened, self.points, _VOTE_NEIGHBORS)
        )

    def compute_leave_one_out_votes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels of a sample of the cells, and the other cells' votes on them."""
        cells = select_landmarks(self.codes)
        neighbor_indices, distances = find_approximate_neighbors(
            self.points[cells], self.points, _VOTE_NEIGHBORS + 1
        )
        return self.codes[cells], self._count_votes(neighbor_indices[:, 1:], distances[:, 1:])

    def _count_votes(self, neighbor_indices: np.ndarray, distances: np.ndarray) -> np.ndarray:
        weights = distances[:, -1:] - distances + 1e-9
        codes = self.codes[neighbor_indices]
        return compute_label_votes(codes, len(self.centroids), weights * self.label_weights[codes])


def build_smoothing_matrix(values: sparse.csr_array, rng: np.random.Generator) -> sparse.csr_array:
    """Return weights that average each query cell with its nearest query cells.

    Neighbors are found in a PCA of the query, which separates types that the reference lacks.
    """
    points = compute_principal_components(values, _SMOOTHING_COMPONENTS, rng, _SMOOTHING_PCA_CELLS)
    points = normalize_rows(points)
    neighbor_indices, chords = find_approximate_neighbors(points, points, _SMOOTHING_NEIGHBORS)
    cosines = np.maximum(1 - chords**2 / 2, 0)
    return build_neighbor_matrix(neighbor_indices, normalize_sum(cosines), len(points))


def transfer_values(
    points: np.ndarray,
    label_codes: np.ndarray,
    merged: np.ndarray,
    codes: np.ndarray,
    values: np.ndarray,
) -> np.ndarray:
    """Average `values` over each point's five nearest cells that have its label and a value."""
    result = np.full(len(points), np.nan)
    for code in np.unique(label_codes[label_codes >= 0]):
        source_indices = np.flatnonzero((codes == code) & np.isfinite(values))
        if len(source_indices):
            neighbor_indices = find_approximate_neighbors(
                points[label_codes == code], merged[source_indices], _TRANSFER_NEIGHBORS
            )[0]
            result[label_codes == code] = values[source_indices][neighbor_indices].mean(axis=1)
    return result


def _standardize_points(points: np.ndarray, embedding: np.ndarray) -> np.ndarray:
    embedding = embedding.astype(float)
    return (points - embedding.mean(axis=0)) / embedding.std(axis=0)


def fit_svms(
    embedding: np.ndarray, codes: np.ndarray, rng: np.random.Generator
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return each label's parameters, and the cells × labels weights of the support vectors."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import cohen_kappa_score
    from sklearn.model_selection import StratifiedKFold, cross_val_predict
    from sklearn.svm import SVC

    labeled_indices = np.flatnonzero(codes >= 0)
    points = _standardize_points(embedding, embedding)[labeled_indices]
    folds = StratifiedKFold(_SVM_FOLDS, shuffle=True, random_state=int(rng.integers(2**31)))
    weights = np.zeros((len(codes), codes.max() + 1))

    def fit_label(code: int) -> dict[str, float]:
        truth = codes[labeled_indices] == code
        models = [SVC(gamma=gamma, C=cost) for gamma, cost in product(_SVM_GAMMAS, _SVM_COSTS)]
        margins = [
            cross_val_predict(model, points, truth, cv=folds, method="decision_function")
            for model in models
        ]
        kappas = [cohen_kappa_score(truth, margin > 0) for margin in margins]
        best_index = int(np.argmax(kappas))
        model = models[best_index].fit(points, truth)
        sigmoid = LogisticRegression().fit(margins[best_index][:, None], truth)
        slope = sigmoid.coef_[0, 0]
        weights[labeled_indices[model.support_], code] = slope * model.dual_coef_[0]
        offset = slope * model.intercept_[0] + sigmoid.intercept_[0]
        return {
            "gamma": model.gamma,
            "cost": model.C,
            "kappa": kappas[best_index],
            "offset": offset,
        }

    parameters = list(run_tasks(fit_label, range(weights.shape[1]), label="Training classifiers"))
    return pd.DataFrame(parameters), weights


def compute_svm_probabilities(
    points: np.ndarray, embedding: np.ndarray, parameters: pd.DataFrame, weights: np.ndarray
) -> np.ndarray:
    """Return each point's probability of each label, against all the others."""
    from scipy.spatial.distance import cdist
    from scipy.special import expit

    points = _standardize_points(points, embedding)
    cells = _standardize_points(embedding, embedding)
    logits = np.empty((len(points), len(parameters)))
    for code, gamma in enumerate(parameters["gamma"]):
        vectors = np.flatnonzero(weights[:, code])
        for rows in split_range(len(points), 1024):
            kernel = np.exp(-gamma * cdist(points[rows], cells[vectors], "sqeuclidean"))
            logits[rows, code] = kernel @ weights[vectors, code]
    return expit(logits + parameters["offset"].to_numpy())
