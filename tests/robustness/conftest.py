import pytest

import embtime as et


@pytest.fixture(scope="package")
def study():
    """Twelve embryos in four groups, small enough to be solved many times."""
    cells = et.datasets.gastrulation(
        tree="balanced", n_types=5, n_embryos=12, n_cells=1200, n_genes=300, rare_share=0
    )
    cells.obs["true_group"] = cells.obs["true_time"].rank(method="dense").sub(1) // 3
    cells.obs["half"] = (cells.obs["true_time"].rank(method="first") % 2).astype(int)
    atlas = et.fit(
        cells,
        embryo_key="embryo",
        embryos=cells.uns["truth"]["embryos"]["true_time"],
        group_borders=[3, 6, 9],
        batch_key="litter",
        cell_type_key="cell_type",
        time_unit="days",
    )
    return cells, atlas


@pytest.fixture(scope="package")
def replicas(study):
    return et.robustness.leave_one_out(study[1], n_jobs=1)
