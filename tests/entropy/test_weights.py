import anndata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import entr

import embtime as et
from embtime._data.counts import Counts
from embtime.entropy import _overlaps, _states, _weights
from embtime.entropy._equation import compute_sort_scores
from embtime.entropy._overlaps import map_overlaps
from embtime.entropy._states import compute_ceilings, compute_minority_states
from embtime.errors import EmbtimeWarning, InputError, LimitError


def compute_states(adata, min_mass=10, keep_rare=False):
    counts = Counts.from_anndata(adata, values="non-negative")
    return compute_minority_states(counts, min_mass=min_mass, keep_rare=keep_rare)


def score_pair(x, a, b, n, rule):
    ess, ep = compute_sort_scores(np.array([[x]], float), np.array([a]), np.array([b]), n, rule)
    return ess.item(), ep.item()


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ((27, 30, 32), (0.557088, 0.045514)),
        ((20, 30, 40), (0.094008, -0.009958)),
        ((2, 30, 40), (-0.173703, -0.024596)),
    ],
)
def test_sort_scores_match_worked_examples(table, expected):
    assert score_pair(*table, 100, "all") == pytest.approx(expected, abs=5e-7)


@given(st.floats(0.01, 0.99), st.floats(1, 49), st.floats(1, 49))
def test_rule_any_follows_the_sort_equation(fraction, first, second):
    n, (a, b) = 100, sorted([first, second])
    x, expected_overlap = fraction * a, a * b / n

    def compute_entropy(p):
        return (entr(p) + entr(1 - p)) / np.log(2)

    def compute_conditional_entropy(x):
        return a / n * compute_entropy(x / a) + (n - a) / n * compute_entropy((b - x) / (n - a))

    if x >= expected_overlap:
        ep = max(
            (compute_conditional_entropy(x) - compute_conditional_entropy(a)) / (a - x),
            compute_conditional_entropy(x) / (b - x),
        ) - compute_entropy(b / n) / (a - expected_overlap)
    else:
        ep = (
            compute_conditional_entropy(x) - compute_conditional_entropy(0)
        ) / x - compute_entropy(b / n) / expected_overlap
    ess, actual = score_pair(x, first, second, n, "any")
    assert ess == pytest.approx(
        np.sign(x - expected_overlap)
        * (1 - compute_conditional_entropy(x) / compute_entropy(b / n)),
        abs=1e-10,
    )
    assert actual == pytest.approx(ep, abs=1e-10) or x == pytest.approx(expected_overlap)


def test_weights_match_reference_implementation(golden, golden_cells):
    table = et.entropy.weights(golden_cells)
    kept_rows = table[table["kept"]]
    np.testing.assert_array_equal(np.flatnonzero(table["kept"]), golden["keep"])
    for name in ("flipped", "degree"):
        np.testing.assert_array_equal(kept_rows[name], golden[name])
    for name in ("mass", "weight", "norm_weight"):
        np.testing.assert_allclose(kept_rows[name], golden[name], rtol=0, atol=1e-9)
    assert (table.loc[~table["kept"], ["weight", "norm_weight"]] == 0).all(axis=None)


def test_pair_scores_match_reference_implementation(golden, golden_cells):
    ess, ep = (table.to_numpy() for table in et.entropy.pair_scores(golden_cells))
    sign, is_stable = np.where(golden["flipped"], -1, 1), ~golden["fragile"]
    ess = ess * np.outer(sign, sign)
    np.testing.assert_allclose(ess, golden["ess"], rtol=0, atol=1e-9)
    np.testing.assert_allclose(ep, golden["ep"], rtol=0, atol=1e-9)
    np.testing.assert_allclose(ess, golden["ess_float32"], rtol=0, atol=2e-7)
    np.testing.assert_allclose(ep[is_stable], golden["ep_float32"][is_stable], rtol=0, atol=2e-7)


def test_pair_scores_of_complement_is_minus_one(golden_cells):
    ess = et.entropy.pair_scores(golden_cells, ["binary_g1", "complement_of_binary_g1"]).ess
    np.testing.assert_allclose(ess, [[1, -1], [-1, 1]], atol=1e-12)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_matrix, sparse.csc_array])
@pytest.mark.parametrize("panel", [7, 128])
def test_scores_ignore_layout_block_size_and_cell_order(
    golden, golden_cells, layout, panel, monkeypatch
):
    monkeypatch.setattr(_overlaps, "_PANEL_GENES", panel)
    monkeypatch.setattr("embtime._data.matrices.BLOCK_ROWS", 64)
    shuffled = golden_cells[np.random.default_rng(panel).permutation(300)].copy()
    shuffled.X = layout(shuffled.X)
    ess, ep = (table.to_numpy() for table in et.entropy.pair_scores(shuffled))
    is_stable = ~golden["fragile"]
    np.testing.assert_allclose(abs(ess), abs(golden["ess"]), rtol=0, atol=1e-9)
    np.testing.assert_allclose(ep[is_stable], golden["ep"][is_stable], rtol=0, atol=1e-9)
    weight = et.entropy.weights(shuffled).query("kept")["weight"]
    np.testing.assert_allclose(weight, golden["weight"], rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", ["counts_low", "counts_high"])
def test_informative_genes_rank_first(reference_data, name):
    from sklearn.metrics import roc_auc_score

    data = np.load(reference_data / "cesfw_selection.npz")
    table = et.entropy.weights(AnnData(data[name]))
    assert roc_auc_score(data["informative"], table["norm_weight"]) >= 0.99


@given(st.integers(3, 1200), st.integers(0, 99), st.booleans())
def test_states_and_overlaps_match_dense_calculation(n_cells, seed, keep_rare):
    rng = np.random.default_rng(seed)
    values = rng.poisson(np.geomspace(0.005, 50, 12), (n_cells, 12)) * rng.uniform(
        1, 2, (n_cells, 12)
    )
    values[:, 0] = np.arange(n_cells)
    ceiling = np.percentile(values, 97.5, axis=0)
    ceiling = np.where((ceiling == 0) & keep_rare, values.max(axis=0), ceiling)
    scaled = np.minimum(values, ceiling) / np.where(ceiling > 0, ceiling, 1)
    gene_indices = np.flatnonzero(
        (scaled.sum(axis=0) >= 0.5) & (scaled.sum(axis=0) < n_cells - 0.5)
    )
    minority = np.where(scaled.sum(axis=0) >= n_cells / 2, 1 - scaled, scaled)[:, gene_indices].T

    states = compute_states(AnnData(values), 0.5, keep_rare)
    np.testing.assert_array_equal(states.genes, gene_indices)
    np.testing.assert_allclose(states.sum_by(np.arange(n_cells)).T, minority, atol=1e-12)
    (overlaps,) = map_overlaps(states, lambda _, actual: actual)
    expected = np.minimum(minority[:, None], minority).sum(axis=2)
    np.testing.assert_allclose(overlaps, expected, atol=1e-9)


def test_integer_encodings_give_exact_overlaps(monkeypatch):
    monkeypatch.setattr(_overlaps, "_PANEL_GENES", 2)
    ceilings = np.repeat([1, 3, 60, 7, 16, 11, 2], 4)
    values = np.random.default_rng(0).integers(0, ceilings + 1, (1100, 28)).astype(float)
    values[:540] = ceilings  # a full tile of maxima, which must not overflow
    values[540:, ::2] = 0
    values[-1, -4:] = 0.3
    states = compute_states(AnnData(values), 0.5, False)
    states = states.subset_genes(_overlaps.order_genes(states))
    assert {encoding for _, encoding in _overlaps._list_panels(states)} == {*_overlaps._ENCODINGS}
    minority = states.sum_by(np.arange(1100)).T
    expected = np.minimum(minority[:, None], minority).sum(axis=2)
    for panel, overlaps in map_overlaps(states, lambda *result: result):
        np.testing.assert_allclose(overlaps, expected[: panel.stop, panel], rtol=1e-12)


@pytest.mark.parametrize("is_integer", [True, False])
def test_ceilings_are_percentiles_over_many_blocks(is_integer, monkeypatch):
    monkeypatch.setattr("embtime._data.matrices.BLOCK_ROWS", 16)
    rng = np.random.default_rng(0)
    values = rng.poisson(np.geomspace(0.005, 50, 20), (900, 20)) * (
        is_integer or rng.random((900, 20))
    )
    values[:, 0] = np.arange(900)  # each cell displaces an earlier one
    genes = np.array([7, 0, 19, 3, 12, 15])
    actual = compute_ceilings(
        Counts.from_anndata(AnnData(values), values="non-negative"), genes, False
    )
    np.testing.assert_allclose(actual, np.percentile(values[:, genes], 97.5, axis=0))


def test_weights_ignore_buffer_size(cells, monkeypatch):
    monkeypatch.setattr("embtime._data.matrices.BLOCK_ROWS", 32)
    monkeypatch.setattr(_overlaps, "_PANEL_GENES", 16)
    expected = et.entropy.weights(cells)
    monkeypatch.setattr(_overlaps, "_MAX_BUFFERED_VALUES", 1)
    assert cells.X.nnz > 0.75 * cells.n_vars**2  # otherwise one buffer would contain all cells
    pd.testing.assert_frame_equal(et.entropy.weights(cells), expected, check_exact=True)


def test_weights_ignore_threads_and_backed_storage(cells, tmp_path):
    cells.write_h5ad(tmp_path / "cells.h5ad")
    backed = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    before = cells.X.copy()
    expected = et.entropy.weights(cells, n_jobs=1)
    pd.testing.assert_frame_equal(et.entropy.weights(backed, n_jobs=2), expected, check_exact=True)
    assert (before != cells.X).nnz == 0


def test_weights_skip_excluded_genes(cells):
    table = et.entropy.weights(cells, exclude_genes=cells.var_names[:10])
    pd.testing.assert_frame_equal(table.iloc[10:], et.entropy.weights(cells[:, 10:]))
    assert not table["kept"].iloc[:10].any()


def test_weight_of_gene_without_edges_is_zero(cells):
    table = et.entropy.weights(cells[:, :1])
    assert table.iloc[0][["kept", "degree", "weight", "norm_weight"]].tolist() == [True, 0, 0, 0]


def test_pair_scores_warn_about_filtered_genes(golden_cells):
    with pytest.warns(EmbtimeWarning, match="rare_5_cells"):
        ess, _ = et.entropy.pair_scores(golden_cells, ["noise_0", "rare_5_cells"])
    assert ess.index.tolist() == ["noise_0"]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (-np.eye(30), {}, "negative"),
        (np.full((30, 2), np.nan), {}, "non-finite"),
        (np.eye(20), {}, "`min_mass` below 10"),
        (np.ones((30, 2)), {}, "No gene"),
        (np.eye(30), {"ep_rule": "some"}, "ep_rule"),
        (np.eye(30), {"min_mass": -1}, "min_mass"),
        (np.ones((30, 1)), {"exclude_genes": ["0"]}, "every gene"),
    ],
)
def test_weights_raise_on_invalid_input(values, options, message):
    with pytest.raises(InputError, match=message):
        et.entropy.weights(AnnData(values), **options)


def test_weights_and_pair_scores_raise_above_limits(cells, monkeypatch):
    with pytest.raises(LimitError, match="10,000 genes"):
        et.entropy.pair_scores(AnnData(sparse.csr_matrix((30, 10_001))))
    monkeypatch.setattr(_weights, "_MAX_WEIGHTED_GENES", 100)
    with pytest.raises(LimitError, match="can be weighted"):
        et.entropy.weights(cells)
    monkeypatch.setattr(_states, "_MAX_MATRIX_ENTRIES", 100)
    with pytest.raises(LimitError, match="sample"):
        et.entropy.weights(cells)
