"""A study in other tools' files, so that the readers can be timed."""

import sys
from pathlib import Path

import anndata
import numpy as np
import pandas as pd

WELLS = 384


def write_csv(study, table):
    table.to_csv(study.directory / "table.csv")
    return study.directory / "table.csv"


def write_metacell2(study):
    obs = pd.DataFrame({"metacell": study.cells.obs["metacell"].cat.codes})
    anndata.AnnData(study.cells.X, obs, study.cells.var[[]]).write_h5ad(
        study.directory / "metacell2.h5ad"
    )
    return study.directory / "metacell2.h5ad"


def write_plates(study):
    """As many MARS-seq plates as the cells would fill. All are links to the first."""
    directory = study.directory / "plates"
    directory.mkdir(exist_ok=True)
    study.cells[:WELLS].to_df().T.to_csv(directory / "first", sep="\t", index_label=False)
    names = [f"AB{number}" for number in range(-(-study.cells.n_obs // WELLS))]
    for name in names:
        (directory / f"{name}.txt").symlink_to("first")
    index = pd.DataFrame({"Amp.Batch.ID": names, "Seq.Batch.ID": "a", "Batch.Set.ID": "b"})
    index.to_csv(directory / "index.csv", index=False)
    return directory, directory / "index.csv"


def write_r_database(study):
    """The cells and metacells as R saves them, with a network of the atlas's masses and costs."""
    sys.path.append(str(Path(__file__).parents[1] / "io"))
    import r_database as r

    directory, empty = study.directory / "scrna_db", np.array([], object)
    directory.mkdir(exist_ok=True)
    group, mc = study.cells.obs["time_group"] + 1.0, study.cells.obs["metacell"].cat.codes + 1
    ignored = {"ignore_cells": empty, "ignore_genes": empty}
    metadata = pd.DataFrame({"age_group": group})
    r.save_object(
        directory / "mat.wt.Rda",
        "tgScMat",
        mat=r.build_matrix(study.cells),
        cell_metadata=metadata,
        **ignored,
    )
    r.save_object(
        directory / "mc.wt.Rda",
        "tgMCCov",
        mc=r.build_named_vector(mc[mc > 0].astype(int)),
        outliers=np.array(mc.index[mc == 0]),
        colors=np.array(["white"] * study.atlas.n_obs),
        color_key=pd.DataFrame({"group": ["none"], "color": ["black"]}),
    )
    lengths, cost = (
        study.atlas.obsp[f"manifold_{key}"].toarray() for key in ("distances", "costs")
    )
    mass = study.atlas.obsm["observed"]
    graph = {"mc_id": "wt", "mgraph": r.build_edge_table(lengths, "dist")}
    r.save_object(directory / "mgraph.graph.Rda", "tgMCManifGraph", **graph)
    r.save_network(
        directory / "mctnetwork.wt.Rda",
        r.build_arcs(mass, cost, 0.4, 0.0),
        mass,
        cost,
        lengths,
        group,
    )
    return directory
