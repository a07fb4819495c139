"""Lateral genes, which vary between cells but are unrelated to their fate.

The cell-cycle lists are those of Mittnenzweig et al. 2021, Cell 184:2825. Letter case is ignored,
so they also match most human and zebrafish orthologs.
"""

import re

import numpy as np
import pandas as pd

from embtime._data.genes import find_gene_indices

MITOSIS_GENES = (
    *("Mki67", "Cenpf", "Top2a", "Smc4", "Ube2c", "Ccnb1", "Cdk1", "Arl6ip1", "Ankrd11", "Hmmr"),
    *("Cenpa", "Tpx2", "Aurka", "Kif4", "Kif2c", "Bub1b", "Ccna2", "Kif23", "Kif20a", "Sgol2"),
    *("Smc2", "Kif11", "Cdca2", "Incenp", "Cenpe"),
)
REPLICATION_GENES = (
    *("Pcna", "Rrm2", "Mcm5", "Mcm6", "Mcm4", "Ung", "Mcm7", "Mcm2", "Uhrf1", "Orc6", "Tipin"),
)
FEMALE_GENES = ("Xist",)
MALE_GENES = ("Ddx3y", "Eif2s3y", "Kdm5d", "Uty")

# Ribosomal proteins (but not the kinases Rps6k), gene models, mitochondrial genes and histones.
_LATERAL_FAMILIES = re.compile(r"(.*;)?(rp[ls](?!6k)[\dpa]|gm\d|mt-|hist\dh)", re.IGNORECASE)


def find_present_genes(genes: pd.Index, names: tuple[str, ...]) -> np.ndarray:
    """Return the indices of those of `names` that the data has."""
    indices = find_gene_indices(genes, names)
    return np.unique(indices[indices >= 0])


def mark_lateral_genes(genes: pd.Index) -> np.ndarray:
    """Mark the genes that are lateral by name."""
    is_lateral = np.array([_LATERAL_FAMILIES.match(gene) is not None for gene in genes.tolist()])
    is_lateral[
        find_present_genes(genes, (*MITOSIS_GENES, *REPLICATION_GENES, *FEMALE_GENES, *MALE_GENES))
    ] = True
    return is_lateral
