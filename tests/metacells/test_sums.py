"""The single pass over raw counts equals separate, obvious sums."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse

from embtime._data.annotations import ColumnKeys, read_annotations
from embtime._data.counts import Counts
from embtime._numerics.parallel import limit_workers
from embtime.metacells._sums import subtract_cells, sum_cells


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("max_entries", [2**27, 40], ids=["one table", "several tables"])
def test_sums_follow_their_definitions(monkeypatch, max_entries):
    monkeypatch.setattr("embtime.metacells._sums._MAX_PSEUDOBULK_ENTRIES", max_entries)
    rng = np.random.default_rng(0)
    dense = rng.poisson(rng.lognormal(0, 3, (300, 20))).astype(np.int32)
    labels, embryos = rng.integers(-1, 11, 300), rng.integers(5, size=300)
    obs = pd.DataFrame({"embryo": embryos}, np.arange(300).astype(str))
    var = pd.DataFrame(index=["Xist", "Uty", "Ddx3y", *map(str, range(17))])
    counts = Counts.from_anndata(AnnData(sparse.csr_array(dense), obs, var))
    annotations = read_annotations(obs, ColumnKeys(embryo_key="embryo"), "raise")
    is_removed = (labels >= 0) & (rng.random(300) < 0.1)

    with limit_workers(2):
        sums = sum_cells(counts, annotations, labels, 11)
        subtract_cells(sums, counts.subset(is_removed), labels[is_removed])

    members = (labels == np.arange(11)[:, None]) & ~is_removed
    np.testing.assert_array_equal(sums.values, members @ dense)
    np.testing.assert_allclose(sums.logs, members @ np.log1p(dense), rtol=1e-6)
    groups, pseudobulk = sums.pseudobulk
    expected = (embryos == groups[["embryo"]].to_numpy().astype(int)) @ dense
    np.testing.assert_array_equal(pseudobulk.toarray(), expected)
    np.testing.assert_array_equal(sums.gene_sets["xist"], dense[:, 0])
    np.testing.assert_array_equal(sums.gene_sets["y_genes"], dense[:, 1:3].sum(axis=1))
