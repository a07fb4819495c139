"""Truncated eigendecomposition of a covariance matrix."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import qr

_OVERSAMPLING = 15  # extra basis vectors, which speed up convergence; empirical


def compute_leading_axes(
    multiply: Callable[[np.ndarray], np.ndarray],
    size: int,
    n: int,
    n_rounds: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `n` largest eigenvalues, and eigenvectors in columns, by subspace iteration.

    `multiply` applies the covariance to many columns at once. Lanczos iteration takes one at a
    time, and spends most of them on separating noise components; a full decomposition is slower.
    """
    basis = rng.standard_normal((size, min(size, n + _OVERSAMPLING)))
    for _ in range(n_rounds):
        basis = qr(multiply(multiply(basis)), mode="economic", check_finite=False)[0]
    values, rotation = np.linalg.eigh(basis.T @ multiply(basis))
    return values[::-1][:n], basis @ rotation[:, ::-1][:, :n]
