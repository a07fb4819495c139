"""Filling the template, and writing the page."""

from collections.abc import Iterable
from pathlib import Path

from anndata import AnnData
from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from embtime import flow
from embtime._atlas.accessors import get_metacell_labels, get_solver_summary
from embtime._atlas.schema import check_atlas
from embtime._atlas.selection import resolve_groupby
from embtime._data.files import PathLike, replace_atomically
from embtime._data.messages import check_range
from embtime._data.names import parse_names
from embtime._numerics.parallel import limit_workers
from embtime.errors import InputError
from embtime.report._checks import list_findings, summarize_findings
from embtime.report._explorer import describe_atlas
from embtime.report._figures import draw_figures
from embtime.report._genes import pack_genes
from embtime.report._tables import build_tables, count_totals
from embtime.report._traces import list_drivers, pack_intervals
from embtime.robustness import Replicas


def write(
    atlas: AnnData,
    path: PathLike,
    *,
    groupby: str | None = "cell_type",
    title: str = "Timed atlas",
    genes: Iterable[str] | None = None,
    gene_megabytes: float = 7.5,
    intervals: bool | Replicas = True,
    n_jobs: int | None = None,
) -> Path:
    """Write an atlas's explorer: one HTML file that needs no server and no network.

    The page traces metacells and types backward and forward, draws genes on the flows, and shows
    the fit's diagnostics, the embryo table and the figures of Mittnenzweig et al. 2021.

    Parameters
    ----------
    atlas
        A fitted atlas. It is not changed.
    path
        The file to write, ending in ``.html``. An earlier one is replaced atomically.
    groupby
        The column of ``atlas.obs`` that contains the types. An atlas without types needs none.
    title
        The page's heading.
    genes
        Genes that the page must contain even if not all fit.
    gene_megabytes
        The budget for expression. The default fits 460 metacells × 12,000 genes. Above it,
        the page keeps `genes`, the markers, the features and then the most variable genes.
    intervals
        ``True`` gives the traces of types intervals of the flow model's uncertainty, which takes
        14 more solves. Replicas from :func:`embtime.robustness.leave_one_out` add the sampling
        error, with no further solve. ``False`` omits intervals.
    n_jobs
        Cores to use for those solves, and for the driver genes.

    Returns
    -------
    The path of the page.
    """
    check_atlas(atlas)
    check_range("gene_megabytes", gene_megabytes, 0)
    path = Path(path)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{str(path)!r} is not the name of a web page. End `path` in .html.")
    groupby = resolve_groupby(atlas, groupby)
    types = None if groupby is None else get_metacell_labels(atlas, groupby)
    packed_genes = pack_genes(atlas, types, parse_names(genes), gene_megabytes)
    diagnostics = flow.diagnostics(atlas)
    findings, tables = list_findings(atlas, diagnostics), build_tables(atlas, diagnostics)
    data = describe_atlas(atlas, groupby) | {
        "genes": packed_genes,
        "tables": {name: table.to_dict() for name, table in tables.items()},
        "intervals": None,
        "drivers": None,
    }
    replicas = intervals if isinstance(intervals, Replicas) else None
    # A user's solver is not stored, so without replicas its model cannot be solved again.
    can_solve = not get_solver_summary(atlas).solver.startswith("external")
    with limit_workers(n_jobs):
        if types is not None and (replicas is not None or (intervals and can_solve)):
            data["intervals"] = pack_intervals(atlas, types, replicas)
        if types is not None and groupby is not None and atlas.n_vars:
            data["drivers"] = list_drivers(atlas, groupby, types)
    templates = Environment(
        loader=PackageLoader("embtime.report", "assets"),
        autoescape=lambda name: name is not None and name.endswith(".jinja"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("report.html.jinja").render(
        title=title,
        has_types=types is not None,
        gene_count=atlas.n_vars,
        stored_gene_count=packed_genes["storedCount"],
        has_sampling_error=replicas is not None,
        totals=count_totals(atlas, types),
        verdict=summarize_findings(findings),
        findings=findings,
        tables=tables,
        figures=draw_figures(atlas, groupby),
        data=data,
        plotly=get_plotlyjs(),
    )
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
    return path
