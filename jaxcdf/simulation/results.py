"""An experiment's results, as tables in memory and as files."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from jaxcdf.core.numerics.compilation import pin_settings
from jaxcdf.core.validation import MAX_COLUMNS, check_choice, check_integer
from jaxcdf.output.tables import stage_files, write_csv

from .docstrings import with_simulation_docs
from .latex import format_long_table, format_pivot_table
from .replicate import redraw_rows
from .scenarios import Scenario
from .tables import MetricAccumulator, Row, compute_paired_differences, find_varying_settings

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Record = dict[str, Any]  # the contents of record.json
_TABLES = ("coverage", "pointwise", "bandwidths", "supremum", "statistics")
_FIGURES = ("coverage", "pointwise", "supremum", "sample", "bands")
OUTPUTS = (*(f"{t}.csv" for t in _TABLES), *(f"{f}.png" for f in _FIGURES), "coverage.tex")


@with_simulation_docs
@dataclasses.dataclass(frozen=True, eq=False)
class Results:
    """The tables of an experiment, as `simulate` returns them.

    Attributes
    ----------
    coverage : pandas.DataFrame
        Coverage over all t (or q) at each x, and over all x jointly where x is empty, with widths
        and errors. Without a band it has the errors alone.
    pointwise : pandas.DataFrame
        Coverage at each t or q.
    bandwidths, supremum, statistics : pandas.DataFrame
        Their distributions over the replicates.
    record : dict
        The config, and the versions that ran it.
    note : str
        It is set if the replicates are those of other versions of the methods.

    Examples
    --------
    {results}
    >>> results.coverage.dropna(subset="x")[["bandwidth", "coverage"]]
      bandwidth  coverage
    0       0.2       0.3
    2       0.4       0.0
    """

    coverage: pd.DataFrame
    pointwise: pd.DataFrame
    bandwidths: pd.DataFrame
    supremum: pd.DataFrame
    statistics: pd.DataFrame
    record: Record
    note: str
    _accumulators: list[MetricAccumulator]
    _scenarios: list[Scenario]
    _option_columns: list[str]
    _names_by_label: dict[str, dict[str, str]]  # for the columns "estimator" and "method"

    def _drop_options(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.drop(columns=self._option_columns, errors="ignore")

    def _arrange_by(self, table: pd.DataFrame, settings: Sequence[str]) -> pd.DataFrame:
        """Show each option once: in its column if `settings` has an option, else in the labels."""
        if set(settings).isdisjoint(self._option_columns):
            return self._drop_options(table)
        return table.assign(**{k: table[k].map(names) for k, names in self._names_by_label.items()})

    def __repr__(self) -> str:
        tables = [self.supremum] * self.coverage.empty + [self.statistics.dropna(axis=1, how="all")]
        texts = (t.to_string(index=False, float_format="{:.3f}".format) for t in tables if len(t))
        return "\n".join(filter(None, [self._format_coverage(), *texts, self.note]))

    def _format_coverage(self) -> str:
        if self.coverage.empty:
            return ""
        columns = find_varying_settings(self._drop_options(self.coverage))
        figures = ["coverage", "mc_se", "width"] if "coverage" in self.coverage else ["ise", "bias"]
        columns += ["x", *figures, "failures"]
        columns += self.record["config"].get("measures", {})
        table = self.coverage[columns].astype(object).fillna({"x": "joint"}).fillna("")
        failing = self.coverage.dropna(subset="message").drop_duplicates(["method", "message"])
        reasons = (f"{row.method}: {row.message}" for row in failing.itertuples())
        text = table.to_string(index=False, max_rows=60, float_format="{:.3f}".format)
        return "\n".join([text, *reasons])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scenarios": []}  # whose functions may not pickle

    @functools.cached_property
    def replicates(self) -> pd.DataFrame:
        """A row for each replicate of each row of `coverage`.

        Its columns include `covered`, `width`, `ise`, `bias`, `failed`, the bandwidth `h`, your
        measures and your statistics. Without a band it has only the joint rows.
        """
        frames = [frame for one in self._accumulators for frame in one.iterate_replicate_frames()]
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()

    @with_simulation_docs
    def sample(self, replicate: int, **settings: object) -> pd.DataFrame:
        """Draw one replicate's rows again.

        Parameters
        ----------
        replicate : int
            Its number, from zero.
        **settings
            The model, `n` and parameters to choose, where the experiment had several.

        Returns
        -------
        pandas.DataFrame
            With the columns x and y, and any `cluster` and `event`.

        Examples
        --------
        {results}
        >>> results.sample(0).shape
        (50, 2)
        """
        scenarios, config = self._scenarios, self.record["config"]
        if not scenarios:
            raise ValueError("Results that were pickled have lost their models")
        for name, value in settings.items():
            check_choice("setting", name, self._scenarios[0].labels)
            scenarios = [scenario for scenario in scenarios if scenario.labels[name] == value]
        if len({(scenario.model, scenario.n) for scenario in scenarios}) != 1:
            names = ", ".join(["model", "n", *config.get("params", {})])
            raise ValueError(f"Choose one value that was run of each of {names}, as keywords")
        with pin_settings(config["dtype"] == "float64"):
            index = check_integer("replicate", replicate, 0)
            x, y, marks = redraw_rows(scenarios[0], config["seed"], index)
        columns = {"x": x} if x.ndim == 1 else {f"x{k + 1}": column for k, column in enumerate(x.T)}
        optional = {"cluster": marks.cluster, "event": marks.event}
        return pd.DataFrame(
            columns | {"y": y} | {k: v for k, v in optional.items() if v is not None}
        )

    @with_simulation_docs
    def paired(self, first: object, second: object, by: str = "method") -> pd.DataFrame:
        """Compare two values of a setting on the same samples.

        Parameters
        ----------
        first, second : object
            The two values, such as the names of two bands.
        by : str
            The setting that they are values of.

        Returns
        -------
        pandas.DataFrame
            The figures of the first less those of the second, with the errors of the pairing.

        Examples
        --------
        {results}
        >>> results.paired("0.2", "0.4", by="bandwidth").coverage.round(2).tolist()
        [0.3, 0.3]
        """
        frame = self._arrange_by(self.replicates, [by])
        return compute_paired_differences(frame, first, second, by)

    def _select_rows(self, values: list[str], settings: list[str]) -> pd.DataFrame:
        """Return the joint rows, or all rows if x is among the settings."""
        names = list(self.coverage)
        for name in values:
            check_choice("value", name, names[names.index("x") + 1 : -1])
        for name in settings:
            check_choice("setting", name, names[: names.index("x") + 1])
        table = self._arrange_by(self.coverage, settings)
        return table if "x" in settings else table[table.x.isna()]

    @with_simulation_docs
    def to_latex(
        self,
        rows: str | Sequence[str] | None = None,
        columns: str | Sequence[str] | None = None,
        value: str | Sequence[str] = "coverage",
        digits: int | None = None,
    ) -> str:
        r"""A table for a paper, with Monte Carlo errors in brackets.

        Parameters
        ----------
        rows, columns : str or list of str, optional
            The settings to arrange the values by, outermost first. Without them the whole coverage
            table is given. The joint figures are shown unless one of them is "x".
        value : str or list of str
            Columns of `coverage`, such as "coverage", "width" or a measure of your own.
        digits : int, optional
            The number of decimals.

        Returns
        -------
        str
            A LaTeX table.

        Examples
        --------
        {results}
        >>> print(results.to_latex("bandwidth", "method").splitlines()[0])
        \begin{tabular}{lr}
        """
        if rows is None and columns is None:
            return format_long_table(self._drop_options(self.coverage), digits)
        row_names, column_names, values = (
            [names] if isinstance(names, str) else list(() if names is None else names)
            for names in (rows, columns, value)
        )
        settings = [*row_names, *column_names]
        if not (row_names and column_names and values) or len(set(settings)) < len(settings):
            raise ValueError(
                "rows, columns and value must each have an entry, and all settings must be "
                f"different; got rows={rows!r}, columns={columns!r}, value={value!r}"
            )
        table = self._select_rows(values, settings)
        return format_pivot_table(table, row_names, column_names, values, digits)

    @with_simulation_docs
    def plot(self, against: str, value: str = "coverage", ax: "Axes | None" = None) -> "Axes":
        """Draw a value and two Monte Carlo errors against a setting, with a line for the others.

        Parameters
        ----------
        against : str
            The setting. The joint figures are shown unless it is "x".
        {value}
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is made.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.

        Examples
        --------
        {results}
        >>> results.plot("bandwidth").get_ylabel()
        'coverage, ± 2 s.e.'
        """
        from .figures import plot_against

        table = self._select_rows([value], [against])
        return plot_against(ax, table[table[against].notna()], against, value)

    @with_simulation_docs
    def figures(self) -> dict[str, "Figure"]:
        """The figures that a run writes to its directory.

        Returns
        -------
        dict of matplotlib.figure.Figure
            "coverage", "pointwise" and "supremum", as far as they apply.

        Examples
        --------
        {results}
        >>> list(results.figures())
        ['coverage', 'pointwise']
        """
        from .figures import make_result_figures

        tables = self.coverage, self.pointwise, self.supremum
        return make_result_figures(*map(self._drop_options, tables))

    def write(self, directory: Path, more_figures: dict[str, "Figure"]) -> None:
        """Write the tables and figures, or if any fails, none.

        :meta private:
        """
        with stage_files(directory) as scratch:
            for name in _TABLES:
                if not getattr(self, name).empty:
                    write_csv(getattr(self, name), scratch / f"{name}.csv")
            if not self.coverage.empty:
                (scratch / "coverage.tex").write_text(self.to_latex(), encoding="utf-8")
            for name, figure in (self.figures() | more_figures).items():
                figure.savefig(scratch / f"{name}.png", dpi=120)


def make_results(
    scenarios: list[Scenario], accumulators: list[MetricAccumulator], record: Record, note: str
) -> Results:
    variants, started = scenarios[0].variants, [one for one in accumulators if one.count]

    def make_table(iterate_rows: Callable[..., Iterable[Row]], *args: Any) -> pd.DataFrame:
        table = pd.DataFrame([row for one in started for row in iterate_rows(one, *args)])
        return table.astype({"resamples": "Int64"}) if "resamples" in table else table

    summarize = MetricAccumulator.iterate_distribution_rows
    return Results(
        make_table(MetricAccumulator.iterate_coverage_rows),
        make_table(MetricAccumulator.iterate_pointwise_rows),
        make_table(summarize, "bandwidth", "column", range(MAX_COLUMNS)),
        make_table(summarize, "supremum", "statistic", ("theorem", "proposition")),
        make_table(MetricAccumulator.iterate_statistic_rows),
        record,
        note,
        started,
        [scenario for scenario, one in zip(scenarios, accumulators, strict=True) if one.count],
        [*variants.estimator_columns.values(), *variants.band_columns.values()],
        {
            "estimator": {variant.label: variant.name for variant in variants.estimators.values()},
            "method": {band.variant.label: band.variant.name for band in variants.bands},
        },
    )
