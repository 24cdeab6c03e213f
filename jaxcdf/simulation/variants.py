"""The estimators and bands of a config: one variant for each combination of options."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from jaxcdf.core.bands.base import BandMethod, Request
from jaxcdf.core.bands.custom import as_method
from jaxcdf.core.bands.paper import MAX_RESAMPLES
from jaxcdf.core.estimators.base import Estimator
from jaxcdf.core.pipeline import Pipeline
from jaxcdf.core.results import Edges, enclose_estimate
from jaxcdf.core.user_functions import HostFunction, accepts_keyword, get_function_name
from jaxcdf.core.validation import check_choice

from .references import References, get_label, is_python_object, is_reference

OptionValue = bool | int | float | str


class Variant(NamedTuple):
    """An estimator or a band with one value of each of its options."""

    name: str
    label: str  # the name, followed by any options that distinguish it from others of that name
    options: dict[str, OptionValue]


def _encode_object(value: object) -> Any:
    if callable(value):
        return get_function_name(value)
    array = np.asarray(value)
    return array.tolist() if array.dtype.kind in "biufU" else type(value).__name__


def to_option_value(value: object) -> OptionValue:
    """Return a scalar for a table cell, which is the same in every process."""
    builtin = msgspec.to_builtins(value, enc_hook=_encode_object, order="deterministic")
    return builtin if isinstance(builtin, OptionValue) else str(builtin)


def read_fields(method: object) -> dict[str, OptionValue]:
    """Return the fields of an estimator or a band method, or the keywords of a partial function."""
    fields: Mapping[str, object] = {}
    if isinstance(method, functools.partial):
        fields = method.keywords
    elif isinstance(method, Estimator | BandMethod):
        fields = vars(method)
    return {
        name: to_option_value(value)
        for name, value in fields.items()
        if value is not None and not name.startswith("_")
    }


def _get_definition(method: object) -> object:
    if isinstance(method, functools.partial):
        return method.func
    return type(method) if isinstance(method, Estimator | BandMethod) else method


def assign_names(methods: Mapping[str, object]) -> dict[str, str]:
    """Map each reference to a name. Objects that differ only in their fields share the first's."""
    names = {reference: get_label(reference) for reference in methods}
    objects = {key: method for key, method in methods.items() if is_python_object(key)}
    for reference, method in objects.items():
        siblings = {
            key: read_fields(other)
            for key, other in objects.items()
            if _get_definition(other) is _get_definition(method)
        }
        if list(siblings.values()).count(siblings[reference]) == 1:
            names[reference] = get_label(next(iter(siblings)))
    return names


def make_variant(
    name: str, options: dict[str, OptionValue], siblings: Sequence[dict[str, OptionValue]]
) -> Variant:
    """`siblings` has the options of each variant that the other columns cannot tell from this."""
    differences = [
        f"{key}={value}"
        for key, value in options.items()
        if any(sibling.get(key) != value for sibling in siblings)
    ]
    return Variant(name, f"{name} ({', '.join(differences)})" if differences else name, options)


def make_estimator_variants(estimators: Mapping[str, object]) -> dict[str, Variant]:
    """Map each estimator's reference to its variant."""
    names = assign_names(estimators)
    fields = {reference: read_fields(estimator) for reference, estimator in estimators.items()}
    return {
        reference: make_variant(
            name, fields[reference], [fields[key] for key in names if names[key] == name]
        )
        for reference, name in names.items()
    }


def assign_columns(
    option_names: Iterable[str], prefix: str, reserved: Collection[str]
) -> dict[str, str]:
    """Map each option to its result column, which has `prefix` if the plain name is reserved."""
    return {name: f"{prefix}_{name}" if name in reserved else name for name in option_names}


Resamples = Annotated[int, msgspec.Meta(ge=1, le=MAX_RESAMPLES)]
Length = Annotated[float, msgspec.Meta(gt=0)]
_IN_COLUMNS = "level", "resamples", "simultaneous"  # the tables show these options anyway


class BandConfig(msgspec.Struct, frozen=True):
    method: str = "calibrated"
    name: str | None = None
    level: float | list[float] | None = None
    simultaneous: str | None = None
    resamples: Resamples | list[Resamples] | None = None
    x_unit: Length | list[Length] | None = None
    y_range: tuple[float, float] | None = None
    options: dict[str, Any] = {}  # further ones, of a user's method


class BandVariant(NamedTuple):
    """One band of a config: as it is evaluated at each x, and at all of them jointly."""

    each: BandMethod
    joint: BandMethod
    variant: Variant  # without the options that every table has as columns
    options: dict[str, OptionValue]  # all that were set


def as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list) else [value]


def expand_sweeps(sweeps: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for values in itertools.product(*map(as_list, sweeps.values())):
        yield dict(zip(sweeps, values, strict=True))


def normalize_band_table(band: Any, references: References) -> Any:
    """A band as `BandConfig` reads it. A user's method may have keys of its own."""
    table = dict(band) if isinstance(band, dict) else {"method": band}
    table["method"] = references.to(table.get("method", "calibrated"))
    for key in list(table):
        if key not in BandConfig.__struct_fields__ and is_reference(table["method"]):
            table["options"] = table.get("options", {}) | {key: table.pop(key)}
        else:
            check_choice("key in bands", key, BandConfig.__struct_fields__)
    return table


def _expand_options(band: BandConfig) -> Iterator[dict[str, Any]]:
    options = msgspec.structs.asdict(band) | band.options
    values = {k: v for k, v in options.items() if v is not None}
    values = {k: v for k, v in values.items() if k not in ("method", "name", "options")}
    return expand_sweeps(values)


def _make_method(method: Any, options: dict[str, Any]) -> BandMethod:
    if not callable(method) or isinstance(method, type):
        return as_method(method, **options)
    keywords = {name: value for name, value in options.items() if name != "level"}
    if unknown := [name for name in keywords if not accepts_keyword(method, name)]:
        raise ValueError(f"{unknown[0]} is no keyword of the function that it was given for")
    if keywords and isinstance(method, HostFunction):
        method = HostFunction(functools.partial(method.function, **keywords))
    elif keywords:
        method = functools.partial(method, **keywords)
    return as_method(method, level=options.get("level"))


def _make_methods(
    band: BandConfig, method: Any, options: dict[str, Any]
) -> tuple[BandMethod, BandMethod]:
    """Return the method as it is evaluated at each x, and at all of them jointly."""
    joint = _make_method(method, options)
    has_default_scope = (
        isinstance(method, str) and joint.option("simultaneous") and not band.simultaneous
    )
    return as_method(joint, simultaneous="each_x") if has_default_scope else joint, joint


def _get_column_values(band: BandVariant) -> tuple[Any, ...]:
    """Return what the columns of every table say of it."""
    methods = band.each, band.joint
    options = (band.options.get(name, m.option(name)) for name in _IN_COLUMNS for m in methods)
    return band.variant.label, *options


@dataclasses.dataclass(frozen=True)
class NoBand(BandMethod):
    """The estimate alone, whose errors are recorded if a config lists no band."""

    name = "none"

    def edges(self, pipeline: Pipeline, request: Request) -> Edges:
        estimate = request.estimate(pipeline.fitted)
        is_censored = pipeline.sample.marks.event is not None
        return enclose_estimate(estimate, estimate, estimate, request.target.limits, is_censored)


NO_BAND = BandVariant(NoBand(), NoBand(), Variant(NoBand.name, NoBand.name, {}), {})


def make_band_variants(bands: list[BandConfig], references: References) -> tuple[BandVariant, ...]:
    methods = {band.method: references.find("method", band.method) for band in bands}
    names, expanded = assign_names(methods), []
    for band in bands:
        method, name = methods[band.method], band.name or names[band.method]
        for values in _expand_options(band):
            options = read_fields(method) | {k: to_option_value(v) for k, v in values.items()}
            extra_options = {k: v for k, v in options.items() if k not in _IN_COLUMNS}
            variant = Variant(name, name, extra_options)
            expanded.append(BandVariant(*_make_methods(band, method, values), variant, options))

    def add_label(band: BandVariant) -> BandVariant:
        siblings = [
            other.variant.options
            for other in expanded
            if _get_column_values(other) == _get_column_values(band)
        ]
        variant = make_variant(band.variant.name, band.variant.options, siblings)
        return band._replace(variant=variant)

    labelled = tuple(map(add_label, expanded))
    if len(set(map(_get_column_values, labelled))) < len(labelled):
        raise ValueError("bands lists the same band twice. If they differ, give each a name.")
    return labelled


def list_band_options(bands: tuple[BandVariant, ...]) -> list[str]:
    """Return the options that get a column. Those of built-in methods get one only if swept."""
    values: dict[str, set[OptionValue]] = {}
    for band in bands:
        for name, value in band.variant.options.items():
            values.setdefault(name, set()).add(value)
    built_in = BandConfig.__struct_fields__
    return [name for name in values if name not in built_in or len(values[name]) > 1]


def canonicalize_bands(bands: list[BandConfig]) -> list[Any]:
    """What decides their replicates. A user's method is known by its name, without loading it."""
    return [
        (get_label(band.method), options)
        if is_reference(band.method)
        else _make_methods(band, band.method, options)
        for band in bands
        for options in _expand_options(band)
    ]
