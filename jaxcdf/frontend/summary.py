"""A fit in plain words."""

import numpy as np

from jaxcdf.core.bands.posterior.fit_posterior import MIN_DEGREES_OF_FREEDOM
from jaxcdf.core.cross_validation.tuning import Tuning
from jaxcdf.core.dependence.design_effects import MEAN, SIZE, Dependence
from jaxcdf.core.numerics.backend import use_numpy
from jaxcdf.core.pipeline import Pipeline
from jaxcdf.core.results import Status
from jaxcdf.core.sample import Sample
from jaxcdf.inputs.scales import Continuous
from jaxcdf.output.tables import format_value

from .cross_validation import BOUNDARY_MESSAGES
from .dataset import Dataset

_MAX_LISTED_COLUMNS = 12


def _describe_dependence(sample: Sample, dependence: Dependence) -> dict[str, str]:
    with use_numpy():
        effect = dependence.compute_effects(sample, sample.weight[None])[0, :SIZE].max()
    cost = f"{effect:.1f} rows count as one" if effect > 1.05 else "that costs no precision"
    text = f"rows have a correlation of about {dependence.correlations[MEAN, 0]:.2f}, and {cost}"
    if dependence.degrees_of_freedom < MIN_DEGREES_OF_FREEDOM:
        text = "rows may be so alike that no band has a bound"
    if sample.marks.cluster is None:
        return {"serial": f"noise that persists in time is allowed for; nearby {text}"}
    count = len(np.unique(sample.marks.cluster[: sample.n]))
    return {"clusters": f"{count:,}, within which {text}"}


def _describe_censoring(data: Dataset, horizon: float | None) -> dict[str, str]:
    if not data.is_censored:
        return {}
    count = data.censored_mask.sum()
    max_y = format_value(data.y_axis.decode(data.get_rows()[1][-1]))
    return {
        "censored": f"{count:,} rows ({count / data.n:.0%}); nothing is known past {max_y}",
        "mean": f"restricted to {format_value(horizon)}, unless another horizon is given",
    }


def _describe_bandwidth(data: Dataset, tuning: Tuning) -> dict[str, str]:
    widths = map(format_value, np.atleast_1d(data.covariates.decode_bandwidths(tuning.smoother.h)))
    pairs = zip(data.covariates.names, widths, strict=True)
    lines = {"bandwidth": ", ".join(f"{name} {h}" for name, h in pairs)}
    if tuning.form.neighbours is not None:
        lines["bandwidth"] += f", widened to hold {tuning.form.neighbours} rows"
    if selection := tuning.selection:
        marks, scheme = data.sample.marks, "leave-one-out"
        if marks.group is not None:
            scheme = f"leaving out each {'stretch of time' if marks.cluster is None else 'cluster'}"
        boundary = BOUNDARY_MESSAGES.get(Status(int(selection.status)), "")
        lines["criterion"] = f"{selection.score:.6g} by {scheme}. {boundary}"
    return lines


def _describe_columns(data: Dataset, pipeline: Pipeline) -> dict[str, str]:
    lines, names, gains = {}, data.covariates.names, pipeline.fitted.column_gains
    if (missing := data.sample.marks.missing) is not None:
        count = missing[: data.n].any(axis=1).sum()
        lines["missing"] = f"{count:,} rows lack a covariate, which counts as a value of its own"
    for axis in data.covariates.axes:
        if isinstance(axis, Continuous) and axis.period:
            text = f"{axis.period / 86400:g} days" if axis.is_temporal else f"{axis.period:g}"
            lines["period"] = ", ".join(filter(None, [lines.get("period"), f"{axis.name} {text}"]))
    if gains is not None and len(names) > 1:
        ranked = np.argsort(-gains, kind="stable")[:_MAX_LISTED_COLUMNS]
        listing = ", ".join(f"{names[k]} {max(gains[k], 0):.2f}" for k in ranked)
        lines["columns"] = (
            f"by their gain in held-out log score: {_append_remainder(listing, len(names))}"
        )
    return lines


def _append_remainder(listing: str, count: int) -> str:
    return listing + f" and {count - _MAX_LISTED_COLUMNS} more" * (count > _MAX_LISTED_COLUMNS)


def summarize_fit(
    data: Dataset, pipeline: Pipeline, uses_bandwidth: bool, horizon: float | None
) -> str:
    tuning = pipeline.tuning
    lines = {
        "rows": f"{data.n:,} used, {data.dropped:,} dropped for a missing value",
        "estimator": pipeline.estimator.name,
    }
    for key, text in pipeline.fitted.describe().items():
        lines[key] = f"{lines[key]}, {text}" if key in lines else text
    if zero_weight_count := len(data.used_mask) - data.n - data.dropped:
        lines["rows"] += f", {zero_weight_count:,} of weight zero"
    if (dependence := tuning.dependence) is not None:
        lines.pop("ties in x", None)  # which would say the same
        lines |= _describe_dependence(data.sample, dependence)
    lines |= _describe_columns(data, pipeline)
    lines |= _describe_censoring(data, horizon)
    lines |= _describe_bandwidth(data, tuning) if uses_bandwidth else {}
    names = data.covariates.names
    listing = _append_remainder(", ".join(names[:_MAX_LISTED_COLUMNS]), len(names))
    title = f"Distribution of {data.y_axis.name} given {listing}"
    return "\n".join([title, *(f"  {key:<10} {text}".rstrip() for key, text in lines.items())])
