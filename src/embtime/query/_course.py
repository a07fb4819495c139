"""Time courses of samples × features, read from an atlas, an AnnData or a DataFrame."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from embtime._atlas.accessors import get_pseudobulk, get_time_unit, has_counts
from embtime._data import limits
from embtime._data.annotations import get_codes
from embtime._data.columns import get_column, parse_index
from embtime._data.composition_table import has_proportions
from embtime._data.counts import Counts
from embtime._data.messages import format_names, warn
from embtime._numerics.statistics import build_indicator, divide_safely, normalize_sum
from embtime.errors import InputError, InputTypeError, MissingKeyError
from embtime.query._atlas_view import AtlasView
from embtime.query._count_tables import parse_count_table, read_times

#: Of a dense samples × genes matrix.
_MAX_ENTRY_COUNT = 200_000_000
#: UMIs per cell assumed for an atlas of normalized expression.
_NOMINAL_CELL_DEPTH = 5000
#: Reads; the largest depth inferred for normalized values.
_MAX_INFERRED_DEPTH = 3e7
#: log2(TPM + 1) is at most 20; empirically, it is also within this multiple of its positive mean.
_MAX_LOG_VALUE, _MAX_LOG_RANGE = 25, 15


@dataclass(frozen=True)
class SampleTable:
    """Samples × features on the scale of counts."""

    counts: np.ndarray
    sample_names: pd.Index
    feature_names: pd.Index


@dataclass(frozen=True)
class CellStates:
    """The clusters of metacells of which an atlas's samples are mixtures."""

    #: States × genes, on the scale of counts.
    counts: np.ndarray
    #: Samples × states.
    cell_counts: np.ndarray
    #: The time of each sample.
    times: np.ndarray


@dataclass(frozen=True)
class TimeCourse:
    """Samples × features on the scale of counts, with each sample's time and batch."""

    counts: np.ndarray
    feature_names: pd.Index
    times: np.ndarray
    batches: np.ndarray | None = None
    time_unit: str = "unspecified"
    #: The standard error that all times share, if an atlas inferred them.
    clock_error: float = 0.0
    #: Whether the variation between samples of one age is simulated.
    is_simulated: bool = False

    @property
    def span(self) -> float:
        """The time between the first and the last sample."""
        return float(np.ptp(self.times))

    @property
    def positions(self) -> np.ndarray:
        """The times, scaled from 0 to 1."""
        return (self.times - self.times.min()) / self.span

    def convert_to_times(self, positions: np.ndarray) -> np.ndarray:
        """Invert the scaling of `positions`."""
        return self.times.min() + self.span * positions

    def select_features(self, indices: np.ndarray, parameter_name: str) -> "TimeCourse":
        """Keep these features and the samples that have any; raise unless two times remain."""
        counts = self.counts[:, indices]
        mask = counts.any(axis=1) & np.isfinite(self.times)
        if (time_count := len(np.unique(self.times[mask]))) < 2:
            raise InputError(
                f"`{parameter_name}` has samples at {time_count} distinct times, and a time course "
                "requires at least 2. Add samples of other ages."
            )
        return replace(
            self,
            counts=counts[mask],
            feature_names=self.feature_names[indices],
            times=self.times[mask],
            batches=None if self.batches is None else self.batches[mask],
        )


def read_expression_table(
    samples: AnnData | pd.DataFrame,
    parameter_name: str,
    layer: str | None = None,
    gene_symbols: str | None = None,
) -> SampleTable:
    """Read counts, or linear values such as TPM, which are rescaled to their apparent depth."""
    if not isinstance(samples, AnnData | pd.DataFrame):
        raise InputTypeError(
            f"`{parameter_name}` must be an AnnData or a DataFrame of samples × genes, not a "
            f"{type(samples).__name__}. For one sample in a Series, pass `series.to_frame().T`."
        )
    hint = f"Check that the rows of `{parameter_name}` are bulk samples, not genes or cells."
    limits.check_limit("samples", len(samples), limits.MAX_EMBRYOS, hint)
    limits.check_limit("values", samples.shape[0] * samples.shape[1], _MAX_ENTRY_COUNT, hint)
    if isinstance(samples, AnnData):
        source = Counts.from_anndata(
            samples, layer=layer, gene_symbols=gene_symbols, values="non-negative"
        )
        values, names, genes = source.take().toarray(), samples.obs_names, source.genes
    else:
        if layer is not None or gene_symbols is not None:
            raise InputError("`layer` and `gene_symbols` apply only to an AnnData. Omit them.")
        values, names = _read_values(samples, parameter_name), samples.index
        genes = pd.Index([str(name) for name in samples.columns], dtype=object)
    for noun, labels in (("sample", parse_index(names)), ("gene", genes)):
        if labels.has_duplicates:
            duplicates = format_names(labels[labels.duplicated()].unique())
            raise InputError(
                f"`{parameter_name}` repeats the {noun} names {duplicates}. Sum or rename them."
            )
    if has_proportions(values):
        values = _rescale_to_counts(values, parameter_name)
    return SampleTable(values, names, genes)


def _read_values(table: pd.DataFrame, parameter_name: str) -> np.ndarray:
    if table.empty:
        raise InputError(f"`{parameter_name}` has shape {table.shape}. Pass samples × genes.")
    if invalid := [t for t in set(table.dtypes) if not pd.api.types.is_numeric_dtype(t)]:
        raise InputError(
            f"The columns {format_names(table.columns[table.dtypes.isin(invalid)])} of "
            f"`{parameter_name}` are not numeric. Keep only the genes."
        )
    values = table.to_numpy(float, na_value=np.nan)
    if not (is_valid := (np.isfinite(values) & (values >= 0)).all(axis=0)).all():
        raise InputError(
            f"The columns {format_names(table.columns[~is_valid])} of `{parameter_name}` have "
            "missing or negative values. Pass counts or TPM, and drop unmeasured genes."
        )
    return values


def _rescale_to_counts(values: np.ndarray, parameter_name: str) -> np.ndarray:
    """Scale each row so that its smallest positive value is one read."""
    totals = values.sum(axis=1)
    if 1 < values.max() < min(_MAX_LOG_VALUE, _MAX_LOG_RANGE * values[values > 0].mean()):
        raise InputError(
            f"`{parameter_name}` has fractional values of at most {values.max():.3g}, which look "
            "like logarithms. Pass counts, or linear values such as TPM."
        )
    depths = totals / values.min(axis=1, where=values > 0, initial=np.inf)
    return values * divide_safely(np.minimum(depths, _MAX_INFERRED_DEPTH), totals)[:, None]


def read_sample_times(
    source: AnnData | pd.DataFrame, times: pd.Series | str, parameter_name: str
) -> np.ndarray:
    """Return the time of each row of `source`, from a Series or a column of ``obs``."""
    names = parse_index(source.obs_names if isinstance(source, AnnData) else source.index)
    if isinstance(times, str) and isinstance(source, AnnData):
        times = get_column(source.obs, times, parameter_name)
    if not isinstance(times, pd.Series):
        raise InputTypeError(
            f"`{parameter_name}` must be a Series indexed like the rows of the table, not a "
            f"{type(times).__name__}."
        )
    times = select_rows(times, names, parameter_name)
    values = read_times(times, parameter_name)
    if (is_missing := ~np.isfinite(values)).any():
        warn(f"`{parameter_name}` is missing for {format_names(names[is_missing])}: not used.")
    return values


def select_rows(values: pd.Series, names: pd.Index, parameter_name: str) -> pd.Series:
    """Return the entries of `values` in the order of `names`, each of which must occur once."""
    values = values.set_axis(parse_index(values.index))
    values = values[values.index.isin(names)]
    invalid = names.difference(values.index).append(values.index[values.index.duplicated()])
    if len(invalid):
        raise MissingKeyError(
            f"`{parameter_name}` must have one entry for each sample, with the same index. "
            f"Check {format_names(invalid)}."
        )
    return values.loc[names]


def read_gene_course(
    source: AnnData | pd.DataFrame, times: pd.Series | str | None, source_name: str, time_name: str
) -> TimeCourse:
    """Read the expression of an atlas's samples or, with `times`, of a bulk time course."""
    if times is None:
        return AtlasSamples(source, source_name, time_name).sum_genes()
    table = read_expression_table(source, source_name)
    return TimeCourse(
        table.counts, table.feature_names, read_sample_times(source, times, time_name)
    )


def read_type_course(
    source: AnnData | pd.DataFrame, times: pd.Series | str | None, source_name: str, time_name: str
) -> TimeCourse:
    """Read the cell counts by type of an atlas's samples or, with `times`, of a table."""
    if times is None:
        return AtlasSamples(source, source_name, time_name).count_types()
    table = parse_count_table(source)
    return TimeCourse(table.to_numpy(), table.columns, read_sample_times(source, times, time_name))


class AtlasSamples:
    """The samples of an atlas: its embryos, or else its time groups × batches."""

    def __init__(self, atlas: AnnData | pd.DataFrame, source_name: str, time_name: str) -> None:
        if not is_atlas(atlas):
            raise InputTypeError(
                f"`{source_name}` is a {type(atlas).__name__} that `et.fit` did not return. Pass "
                f"an atlas, or a table of samples with their times in `{time_name}`."
            )
        self.atlas, self.source_name, self.view = atlas, source_name, AtlasView(atlas)
        rows = self.view.rows
        self.has_embryos = "embryo" in rows
        keys = ["embryo"] if self.has_embryos else [k for k in ("time_group", "batch") if k in rows]
        codes = rows.groupby(keys, observed=True).ngroup().to_numpy()
        self.first_rows = np.unique(codes, return_index=True)[1]
        self.clock_error = self.view.estimate_clock_error()
        #: Samples × metacells.
        self.cell_counts = self.view.count_cells(codes, len(self.first_rows))

    def count_types(self) -> TimeCourse:
        """Count each sample's cells by the type of their metacells."""
        if "cell_type" not in self.atlas.obs:
            raise MissingKeyError(
                f"`{self.source_name}` has no `obs['cell_type']`. Annotate its metacells, or set "
                "`features='genes'`."
            )
        types = self.view.types
        counts = self.cell_counts @ build_indicator(types.codes, len(types.categories)).T
        return self._build_course(counts.toarray(), pd.Index(types.categories, dtype=object))

    def sum_genes(self) -> TimeCourse:
        """Return each embryo's stored pseudobulk, or else each sample's mixture of metacells."""
        if not self.has_pseudobulk:
            return self.mix_metacells(self.cell_counts)
        groups, counts = get_pseudobulk(self.atlas)  # type: ignore[misc]
        embryos = pd.Index(self.view.rows["embryo"].astype(object).iloc[self.first_rows])
        codes = embryos.get_indexer(groups["embryo"].astype(object))
        sums = (build_indicator(codes, len(embryos)) @ counts).toarray()
        return self._build_course(sums, pd.Index(self.atlas.var_names, dtype=object))

    @property
    def has_pseudobulk(self) -> bool:
        """Whether the atlas stores its embryos' counts, for the genes that it has now."""
        stored = get_pseudobulk(self.atlas)
        return self.has_embryos and stored is not None and stored[1].shape[1] == self.atlas.n_vars

    def mix_metacells(self, cell_counts: sparse.csr_array) -> TimeCourse:
        """Return the expression of samples with these samples × metacells cell counts."""
        names = pd.Index(self.atlas.var_names, dtype=object)
        return self._build_course(self._sum_metacells(cell_counts), names)

    def sum_states(self, gene_indices: np.ndarray) -> CellStates:
        """Return each state's expression of these genes, and its cells in each sample."""
        indicator = self.view.state_indicator
        counts = self._sum_metacells(indicator.multiply(self.view.sizes).tocsr())
        return CellStates(
            counts[:, gene_indices],
            (self.cell_counts @ indicator.T).toarray(),
            self.view.row_times[self.first_rows],
        )

    def _sum_metacells(self, cell_counts: sparse.csr_array) -> np.ndarray:
        if self.atlas.n_vars == 0:
            raise InputError(f"`{self.source_name}` has no genes. Fit it to expression values.")
        if has_counts(self.atlas):
            sums = cell_counts.multiply(1 / self.view.sizes) @ self.atlas.layers["counts"]
        else:
            sums = cell_counts @ self.atlas.X
        sums = np.asarray(sums.toarray() if sparse.issparse(sums) else sums, float)
        if not has_counts(self.atlas):
            sums = normalize_sum(sums) * _NOMINAL_CELL_DEPTH * cell_counts.sum(axis=1)[:, None]
        return sums

    def _build_course(self, counts: np.ndarray, names: pd.Index) -> TimeCourse:
        rows = self.view.rows
        batches = get_codes(rows["batch"])[self.first_rows] if "batch" in rows else None
        times = self.view.row_times[self.first_rows]
        return TimeCourse(
            counts, names, times, batches, get_time_unit(self.atlas), self.clock_error
        )


def is_atlas(source: object) -> bool:
    """Return whether `source` is an atlas, as opposed to cells or a table."""
    return isinstance(source, AnnData) and "observed" in source.obsm and "n_cells" in source.obs
