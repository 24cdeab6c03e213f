"""The tables of an experiment, accumulated from its records one chunk at a time."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from jaxcdf.core.bands.base import Target
from jaxcdf.core.validation import check_choice, suggest_choice

from .execution import Records
from .scenarios import Scenario

Row: TypeAlias = dict[str, Any]
_BAND_COLUMNS = "coverage", "mc_se", "covered", "width", "width_se", "unbounded"
# A few numbers each, whose quantiles are reported.
_UNAGGREGATED = "bandwidth", "supremum", "statistic/"
# How many values of one scenario stay in memory, without a store to read them from and with one.
_MAX_VALUES, _MAX_VALUES_WITH_STORE = 50_000_000, 2_000_000


def find_varying_settings(table: pd.DataFrame) -> list[str]:
    """The settings that differ between a table's rows."""
    names = list(table)
    end = next(k for k, name in enumerate(names) if name in ("simultaneous", "column", "statistic"))
    return [name for name in names[:end] if table[name].nunique(dropna=False) > 1]


def find_distinguishing_settings(table: pd.DataFrame, settings: list[str]) -> list[str]:
    """Return the further settings that distinguish rows which agree in `settings`."""
    names: list[str] = []
    for name in [*find_varying_settings(table), "simultaneous"]:
        if table.groupby(settings + names, dropna=False)[name].nunique(dropna=False).max() > 1:
            names.append(name)
    return names


def get_error_column(name: str) -> str:
    """The column that has a metric's Monte Carlo error."""
    return "mc_se" if name == "coverage" else f"{name}_se"


def _average_finite(values: np.ndarray) -> np.ndarray:
    finite_mask = np.isfinite(values)
    with np.errstate(invalid="ignore"):
        return np.where(finite_mask, values, 0).sum(axis=-1) / finite_mask.sum(axis=-1)


def _round(value: float, digits: int = 9) -> float:
    """Keep significant digits. The last ones vary with how a device vectorises the work."""
    return float(f"{value:.{digits}g}")


class _Moments:
    """Of each entry's finite values. An average over entries has at most their average error."""

    def __init__(self) -> None:
        self.sums: Any = 0  # of the powers from 0 to 4
        self.infinite_count: Any = 0

    def add(self, values: np.ndarray) -> None:
        terms, finite_mask = np.empty((5, *values.shape)), np.isfinite(values)
        terms[0], terms[1:] = finite_mask, np.where(finite_mask, values, 0)
        with np.errstate(over="ignore", invalid="ignore"):
            terms[1:] = np.cumprod(terms[1:], axis=0)
            terms[:, 0] += self.sums
            # Sequentially, so that the rounding does not depend on where the chunks end.
            self.sums = np.add.accumulate(terms, axis=1)[:, -1].copy()
        self.infinite_count += np.isinf(values).sum(axis=0)

    def summarize(self, index: int | slice = slice(None)) -> tuple[float, ...]:
        """Return the mean and its Monte Carlo error, and then the variance and its error."""
        sums = np.reshape(self.sums[:, index], (5, -1)) if np.ndim(self.sums) else np.zeros((5, 1))
        sums = sums[:, sums[0] > 0]
        if not sums.size:
            return (np.nan,) * 4
        with np.errstate(all="ignore"):
            count, (mean, second, third, fourth) = sums[0], sums[1:] / sums[0]
            fourth = fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4
            second = np.maximum(second - mean**2, 0)
            variance = second * count / (count - 1)
            errors = np.sqrt([variance / count, np.maximum(fourth - second**2, 0) / (count - 1)])
        mean_error, variance_error = (_round(error, 4) for error in errors.mean(axis=1))
        overall = _round(sums[1].sum() / count.sum())
        return overall, mean_error, _round(variance.mean(), 6), variance_error


class _BandLabels(NamedTuple):
    prefix: str  # of its records
    labels: Row
    scope: str | None  # `simultaneous`, at each x
    joint_scope: str | None


def _label_band(scenario: Scenario, target: Target, index: int) -> _BandLabels:
    band, columns = scenario.bands[index], scenario.variants.band_columns
    labels = scenario.labels | {"target": target.value, "method": band.variant.label}
    labels |= {column: band.options.get(name) for name, column in columns.items()}
    labels |= {k: band.options.get(k, band.each.option(k)) for k in ("level", "resamples")}
    scope, joint_scope = (method.option("simultaneous") for method in (band.each, band.joint))
    labels["simultaneous"] = scope if band.each == band.joint else None
    return _BandLabels(f"{target}/{index}/", labels, scope, joint_scope)


class MetricAccumulator:
    """A scenario's totals, and its single replicates as far as memory allows. It can be pickled."""

    def __init__(
        self, scenario: Scenario, read_stored: Callable[[], Iterable[Records]] | None
    ) -> None:
        pairs = itertools.product(scenario.plan.targets, range(len(scenario.bands)))
        self._bands = [_label_band(scenario, *pair) for pair in pairs]
        self._labels, self._truth = scenario.labels, scenario.truth
        self._measures, self._statistics = list(scenario.measures), list(scenario.statistics)
        self._has_bands = scenario.has_bands
        points = np.asarray(scenario.truth.points).astype(str)
        self._points = [float(point[0]) if len(point) == 1 else " ".join(point) for point in points]
        self._read_stored = read_stored
        self._capacity = _MAX_VALUES_WITH_STORE if read_stored else _MAX_VALUES
        self._chunks: list[Records] = []
        self._counts: dict[str, Any] = collections.defaultdict(int)
        self._moments: dict[str, _Moments] = collections.defaultdict(_Moments)
        self._messages: dict[str, str] = {}
        self.unaggregated: dict[str, list[np.ndarray]] = {}
        self.count = 0

    def add(self, records: Records) -> None:
        self.count += len(records["bandwidth"])
        for name, values in records.items():
            if name.startswith(_UNAGGREGATED):
                self.unaggregated.setdefault(name, []).append(values)
            elif values.dtype.kind == "U":
                first = next(filter(None, values.tolist()), "")
                self._messages[name] = self._messages.get(name) or first
            elif values.dtype != bool:
                self._moments[name].add(values[:, None] if values.ndim == 1 else values)
            else:
                self._counts[name] += values.sum(axis=0)
                if name.endswith("failed"):
                    self._counts[f"{name}_anywhere"] += values.any(axis=1).sum()
        self._chunks.append({k: v for k, v in records.items() if not k.endswith("pointwise")})
        self._capacity -= sum(values.size for values in self._chunks[-1].values())
        if self._capacity < 0:
            self._chunks.clear()

    def _summarize_coverage(self, covered_count: np.ndarray) -> Row:
        coverage = covered_count / self.count
        return {"coverage": coverage, "mc_se": np.sqrt(coverage * (1 - coverage) / self.count)}

    def _summarize_band(self, prefix: str, point: int | None) -> Row:
        """Summarise one point, or with None all points jointly."""
        index, joint = slice(None) if point is None else point, "joint_" * (point is None)
        counts, widths = self._counts, self._moments[f"{prefix}{joint}width"]
        width, error = widths.summarize(index), self._moments[f"{prefix}error"].summarize(index)
        failures = counts[f"{prefix}failed_anywhere"] if joint else counts[f"{prefix}failed"][index]
        covered = counts[f"{prefix}joint_covered"] if joint else counts[f"{prefix}covered"][index]
        row = self._summarize_coverage(covered) | {
            "width": width[0],
            "unbounded": np.mean(widths.infinite_count[index]) / self.count,
            "ise": error[0],
            "failures": failures,
            "replicates": self.count,
            "width_se": width[1],
            "ise_se": error[1],
        }
        names = "bias", "bias_se", "variance", "variance_se"
        row |= zip(names, self._moments[f"{prefix}deviation"].summarize(index), strict=True)
        for name in self._measures:
            moments = self._moments[f"{prefix}measure/{name}"] if joint else _Moments()
            row[name], row[f"{name}_se"] = moments.summarize()[:2]
        message = self._messages.get(f"{prefix}message") if joint or failures else None
        return self._select_columns(row | {"message": message})

    def _select_columns(self, row: Row) -> Row:
        return {k: v for k, v in row.items() if self._has_bands or k not in _BAND_COLUMNS}

    def iterate_coverage_rows(self) -> Iterator[Row]:
        for prefix, labels, scope, joint_scope in self._bands:
            for index, x in [*enumerate(self._points), (None, None)]:
                columns = {"simultaneous": joint_scope if x is None else scope, "x": x}
                yield labels | columns | self._summarize_band(prefix, index)

    def iterate_pointwise_rows(self) -> Iterator[Row]:
        axes = {
            "cdf": ("t", self._truth.t),
            "quantile": ("q", self._truth.q),
            "mean": ("t", [np.nan]),
        }
        for prefix, labels, _, _ in self._bands if self._has_bands else ():
            name, values = axes[labels["target"]]
            counts = self._counts[f"{prefix}pointwise"].ravel()
            for (x, value), count in zip(
                itertools.product(self._points, values), counts, strict=True
            ):
                columns = {"x": x, "t": np.nan, "q": np.nan} | {name: value}
                yield labels | columns | self._summarize_coverage(count)

    def iterate_distribution_rows(self, name: str, key: str, labels: Iterable) -> Iterator[Row]:
        """Summarise each column of an unaggregated record over the replicates."""
        columns = np.concatenate(self.unaggregated.get(name, [np.empty((0, 0))])).T
        for label, values in zip(labels, np.atleast_2d(columns), strict=False):
            finite = values[np.isfinite(values)]
            finite = finite if len(finite) else np.array([np.nan])
            quantiles = np.quantile(finite, [0.05, 0.5, 0.95])
            statistics = map(_round, [finite.mean(), finite.std(), *quantiles])
            row = dict(zip(("mean", "sd", "q05", "median", "q95"), statistics, strict=True))
            row |= {"infinite": np.isinf(values).sum(), "failures": np.isnan(values).sum()}
            yield self._labels | {key: label} | row

    def iterate_statistic_rows(self) -> Iterator[Row]:
        for name in self._statistics:
            (row,) = self.iterate_distribution_rows(f"statistic/{name}", "statistic", [name])
            yield row | {"message": self._messages.get(f"message/{name}")}

    def _make_columns(self, records: Records, prefix: str) -> dict[str, np.ndarray]:
        """Each broadcasts to the shape (replicates, points and then the joint row)."""
        shared = {"h": records["bandwidth"][:, :1]}
        shared |= {name: records[f"statistic/{name}"][:, None] for name in self._statistics}
        if not prefix:
            return shared
        fields = {k.removeprefix(prefix): v for k, v in records.items() if k.startswith(prefix)}
        bias = _average_finite(fields.get("deviation", np.nan * fields["error"][..., None]))
        columns = {
            "covered": np.c_[fields["covered"], fields["joint_covered"]],
            "width": np.c_[fields["width"], fields["joint_width"].mean(axis=1)],
            "ise": np.c_[fields["error"], _average_finite(fields["error"])],
            "bias": np.c_[bias, _average_finite(bias)],
            "failed": np.c_[fields["failed"], fields["failed"].any(axis=1)],
        }
        measures = {
            name: np.c_[np.nan * bias, fields[f"measure/{name}"]] for name in self._measures
        }
        return self._select_columns(columns | shared | measures)

    def iterate_replicate_frames(self) -> Iterator[pd.DataFrame]:
        """Without a band, a replicate has only its joint row."""
        chunks = self._chunks or list(self._read_stored() if self._read_stored else ())
        if not chunks:
            raise ValueError("There were too many replicates to keep in memory. Pass out=.")
        x = pd.Series([*(self._points if self._has_bands else ()), np.nan]).to_numpy()
        unlabelled = self._labels | dict.fromkeys(("level", "resamples", "simultaneous"))
        for prefix, labels, _, _ in self._bands or [_BandLabels("", unlabelled, None, None)]:
            parts = [self._make_columns(records, prefix) for records in chunks]
            columns = {k: np.concatenate([p[k][:, -len(x) :] for p in parts]) for k in parts[0]}
            shape = len(columns["h"]), len(x)
            columns = {"x": x, "replicate": np.arange(shape[0])[:, None]} | columns
            columns = {name: np.broadcast_to(v, shape).ravel() for name, v in columns.items()}
            yield pd.DataFrame(labels | columns).astype({"level": float, "resamples": "Int64"})


def compute_paired_differences(
    frame: pd.DataFrame, first: object, second: object, by: str
) -> pd.DataFrame:
    settings, names = find_varying_settings(frame), list(frame)
    sides = [frame[frame[check_choice("by", by, settings)] == value] for value in (first, second)]
    for value, side in zip((first, second), sides, strict=True):
        if side.empty:
            raise ValueError(f"No {by} is {value!r}. {suggest_choice(value, frame[by].unique())}")
    # Rows are not paired on a setting that one side lacks, or that only follows from `by`.
    keys = [k for k in settings if k != by and any(side[k].nunique() > 1 for side in sides)]
    shared = [k for k in keys if all(side[k].notna().any() for side in sides)] + ["x", "replicate"]
    if any(side.duplicated([*keys, "x", "replicate"]).any() for side in sides):
        raise ValueError("Two bands have the same labels. Give each a name.")
    sides = [side.drop(columns=[k for k in keys if side[k].isna().all()]) for side in sides]
    both, groups = sides[0].merge(sides[1], on=shared, suffixes=("", " second")), [*keys, "x"]
    values = [name for name in names[names.index("replicate") + 1 :] if name not in ("failed", "h")]
    changes = pd.DataFrame({v: both[v].astype(float) - both[f"{v} second"] for v in values})
    changes = changes.where(np.isfinite(changes)).rename(columns={"covered": "coverage"})
    grouped = changes.groupby([both[k] for k in groups], dropna=False, sort=False)
    means, errors = grouped.mean(), grouped.sem().add_suffix("_se")
    order = [name for pair in zip(means, errors, strict=True) for name in pair]
    return pd.concat([means, errors], axis=1)[order].reset_index()
