"""How the expression of the atlas's embryos differs from that of their metacells."""

from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from embtime._atlas.accessors import get_pseudobulk
from embtime._numerics.statistics import build_indicator, divide_safely, normalize_sum
from embtime._time_model.composition import estimate_overdispersion
from embtime.query._atlas_view import AtlasView

#: UMIs added to every gene of a profile.
PROFILE_PSEUDOCOUNT = 0.01

#: Embryos from which dispersions are estimated; bounds the time.
_MAX_EMBRYO_COUNT = 300
#: The dispersion between embryos if the atlas has none. Empirical.
_DEFAULT_DISPERSION = 0.02
#: The prior precision of a gene's log fold over the atlas's whole time range. Empirical.
_SLOPE_PRIOR_PRECISION = 4


class WildTypeExpression:
    """Each gene's trend with age within metacells, and its dispersion between embryos."""

    def __init__(self, view: AtlasView, gene_indices: np.ndarray) -> None:
        self.view, self.gene_indices = view, gene_indices
        self.profiles = normalize_sum(view.get_umis(gene_indices) + PROFILE_PSEUDOCOUNT)
        stored = get_pseudobulk(view.atlas)
        # Subsetting an atlas's genes does not subset its pseudobulk counts.
        is_valid = stored is not None and stored[1].shape[1] == view.atlas.n_vars
        self.pseudobulk = stored if is_valid else None

    @cached_property
    def slopes(self) -> np.ndarray:
        """Each gene's derivative of log expression by time, within metacells."""
        if self.pseudobulk is None:
            return np.zeros(len(self.gene_indices))
        keys = [key for key in ("embryo", "cell_type") if key in self.pseudobulk[0]]
        pools, umis, times = self._pool_cells(*self.pseudobulk, keys)
        lags = times - divide_safely(umis @ self.view.metacell_times, umis.sum(axis=1))
        score = (lags @ pools @ self.pseudobulk[1])[self.gene_indices] - lags @ umis @ self.profiles
        return score / (
            lags**2 @ umis @ self.profiles + _SLOPE_PRIOR_PRECISION * np.ptp(times) ** 2
        )

    @cached_property
    def dispersion(self) -> np.ndarray:
        """Each gene's squared coefficient of variation between embryos."""
        dispersion = np.full(len(self.gene_indices), _DEFAULT_DISPERSION)
        if self.pseudobulk is not None:
            pools, umis, times = self._pool_cells(*self.pseudobulk, ["embryo"])
            rows = slice(None, None, -(-len(times) // _MAX_EMBRYO_COUNT))
            expected = umis[rows] @ self.profiles
            observed = (pools[rows] @ self.pseudobulk[1]).toarray()
            residuals = observed.take(self.gene_indices, axis=1) - expected
            for _ in range(3):
                dispersion = estimate_overdispersion(residuals, expected, dispersion)
        return dispersion

    def _pool_cells(
        self, groups: pd.DataFrame, counts: sparse.csr_array, keys: list[str]
    ) -> tuple[sparse.csr_array, sparse.csr_array, np.ndarray]:
        """Pool cells by `keys`; return a pools × groups indicator, UMIs by metacell, and times."""
        view = self.view
        labels = pd.concat([view.rows[keys], groups[keys]]).astype(object).fillna("")
        codes = labels.groupby(keys).ngroup().to_numpy()
        (row_codes, group_codes), size = np.split(codes, [len(view.rows)]), codes.max() + 1
        pools, first_rows = np.unique(row_codes, return_index=True)
        indicator = build_indicator(group_codes, size)[pools]
        totals = indicator @ (counts @ np.bincount(self.gene_indices, minlength=counts.shape[1]))
        umis = view.count_cells(row_codes, size)[pools].multiply(view.depths)
        umis = umis.multiply(divide_safely(totals, umis.sum(axis=1))[:, None])
        return indicator, sparse.csr_array(umis), view.row_times[first_rows]
