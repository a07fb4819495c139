"""Draw the images of the README and of the page on figures.

``python docs/figures/make.py [NAME ...]`` draws every set of images, or the named ones. The real
data are read from ``../shared/data``, as in the tests. ``accuracy.png`` is drawn by its benchmark.
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from PIL import Image

import embtime as et

DATA_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "data"


def save_figure(figure: Figure, name: str, dpi: int) -> None:
    """Write a figure beside this script, with a 256-color palette to reduce its size."""
    path = Path(__file__).with_name(f"{name}.png")
    figure.savefig(path, dpi=dpi)
    image = Image.open(path).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1)
    image.save(path, optimize=True)


def create_panels(mosaic: str, size: tuple[float, float]) -> tuple[Figure, dict]:
    """Create a figure with a panel per letter of `mosaic`, and a subfigure per ``;`` row."""
    figure, rows, panels = plt.figure(figsize=size, layout="constrained"), mosaic.split(";"), {}
    for subfigure, row in zip(figure.subfigures(len(rows), squeeze=False).flat, rows, strict=True):
        panels |= subfigure.subplot_mosaic(row)
    for letter, ax in panels.items():
        ax.set_title(letter, loc="left", weight="bold")
        ax.spines[["top", "right"]].set_visible(False)
    return figure, panels


def draw_simulation() -> None:
    """Draw the images of simulated mouse embryos."""
    cells = et.datasets.gastrulation()
    atlas = et.fit(
        cells,
        embryo_key="embryo",
        stage_key="stage",
        batch_key="litter",
        size_key="area",
        cell_type_key="cell_type",
        span=(6.5, 8.1),
        time_unit="days",
    )
    save_figure(et.pl.veins(atlas).figure, "veins", 120)
    save_figure(et.pl.network(atlas).figure, "network", 80)

    heart = et.propagation.trace(atlas, "Cardiomyocytes")
    figure, panels = create_panels("aab", (13, 6))
    et.pl.network(atlas, trace=heart, ax=panels["a"])
    et.pl.kinetics(atlas, heart, n_genes=36, ax=panels["b"])
    save_figure(figure, "trace", 80)

    figure, panels = create_panels("ab", (10, 3.8))
    et.pl.similarity(atlas, ax=panels["a"])
    et.pl.timing(atlas, "size", color="batch", ax=panels["b"])
    save_figure(figure, "embryos", 100)

    figure, panels = create_panels("ab;cd", (13, 8))
    factors = ["T", "Tbx6", "Tal1", "Foxc2", "Mesp1"]
    regression = et.propagation.factor_regression(atlas, factors)
    et.pl.commitment(atlas, "Primitive streak", ax=panels["a"])
    et.pl.gene_flow(atlas, "T", ax=panels["b"])
    et.pl.factor_regression(regression, ax=panels["c"])
    et.pl.flow_correlation(atlas, groupby=None, ax=panels["d"])
    save_figure(figure, "genes", 80)


def draw_amphioxus() -> None:
    """Draw notochord against mesoderm in the cells of Ma et al. 2022, Cell Reports."""
    cells = et.io.read_cells(DATA_DIRECTORY / "amphioxus_ma2022.h5ad")
    atlas = et.fit(cells, time_key="stage", cell_type_key="cell_type")
    et.propagation.fates(atlas, cells=cells)
    lineages = ["Notochord", "Mesoderm"]
    drivers = et.propagation.find_drivers(atlas, "Notochord", against="Mesoderm")

    figure, panels = create_panels("ab;cd;efg", (12.5, 12))
    et.pl.manifold(atlas, ax=panels["a"])
    et.pl.veins(atlas, ax=panels["b"])
    et.pl.manifold(atlas, "time_group", cells=cells, ax=panels["c"])
    et.pl.fates(cells, atlas=atlas, ax=panels["d"])
    et.pl.drivers(atlas, drivers, ax=panels["e"])
    for letter, condition in (("f", "effect > 0"), ("g", "effect < 0")):
        gene = drivers.query(condition).index[0]
        et.pl.gene_trends(atlas, lineages, gene, ax=panels[letter])
    save_figure(figure, "amphioxus", 90)


def draw_preimplantation() -> None:
    """Draw the mouse embryos of Deng et al. 2014, Science."""
    cells = et.io.read_cells(DATA_DIRECTORY / "mouse_deng2014.h5ad")
    atlas = et.fit(
        cells,
        layer="rpkm",
        normalized=True,
        embryo_key="embryo",
        stage_key="stage",
        cell_type_key="stage",
    )
    trace = et.propagation.trace(atlas, "lateblast")
    figure, panels = create_panels("ab;cd", (11, 7.5))
    et.pl.timing(atlas, "stage", ax=panels["a"])
    et.pl.manifold(atlas, cells=cells, ax=panels["b"])
    et.pl.kinetics(atlas, trace, n_genes=24, ax=panels["c"])
    et.pl.gene_trends(atlas, "lateblast", "Zbed3", ax=panels["d"])
    save_figure(figure, "preimplantation", 90)


DRAWERS = {
    "simulation": draw_simulation,
    "amphioxus": draw_amphioxus,
    "preimplantation": draw_preimplantation,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or DRAWERS:
        DRAWERS[name]()
