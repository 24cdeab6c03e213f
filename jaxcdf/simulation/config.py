"""An experiment's settings, read from TOML or a dict and checked before any work starts."""

import itertools
import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from jaxcdf.core.bands.base import Target
from jaxcdf.core.cross_validation.criterion import DEFAULT_TRIM
from jaxcdf.core.numerics.types import Numbers
from jaxcdf.core.validation import check_choice, check_probability, check_trim
from jaxcdf.frontend.execution import MAX_ROWS

from .model import Model
from .models import BUILT_IN
from .references import References, get_label, is_reference
from .variants import BandConfig, as_list, canonicalize_bands, normalize_band_table

Source = Mapping[str, object] | str | os.PathLike[str]  # a dict, or a TOML file
Count = Annotated[int, msgspec.Meta(ge=1)]
Size = Annotated[int, msgspec.Meta(ge=3, le=MAX_ROWS)]
Value = bool | int | float | str  # of a model's parameter
SWEPT = "model", "n", "estimator", "bandwidth", "degree", "kernel", "refine"
_FUNCTION_KEYS = "measures", "statistics"  # each maps names to custom functions
DEFAULT_TARGETS = "cdf", "mean", "quantile"  # the first that every model has
RESULT_COLUMNS = {
    *SWEPT,
    *("target", "method", "level", "resamples", "simultaneous", "x", "t", "q", "h", "column"),
    *("coverage", "covered", "width", "unbounded", "ise", "bias", "variance", "failures", "failed"),
    *("replicate", "replicates", "message", "statistic"),
}


class Span(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    start: float
    stop: float
    points: Annotated[int, msgspec.Meta(ge=2, le=10_000)]


class Config(msgspec.Struct, frozen=True):
    model: str | list[str]
    n: Size | list[Size]
    replicates: Annotated[int, msgspec.Meta(ge=1, le=10**8)]
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    x: list[float | list[float]] | Span | None = None
    t: list[float] | Span | None = None
    q: list[float] = msgspec.field(default_factory=lambda: [0.25, 0.5, 0.75])
    targets: list[str] = msgspec.field(default_factory=lambda: ["cdf"])
    bands: list[BandConfig] = msgspec.field(default_factory=lambda: [BandConfig()])
    bandwidth: str | float | list[str | float] = "cv"
    estimator: str | list[str] = "local_polynomial"
    degree: int | list[int] = 1
    kernel: str | list[str] = "epanechnikov"
    refine: bool | list[bool] = False
    params: dict[str, Value | list[Value]] = {}
    measures: dict[str, str] = {}
    statistics: dict[str, str] = {}
    trim: float = DEFAULT_TRIM
    neighbours: Count | None = None
    supremum: bool = False
    dtype: str = "float64"
    chunk: Count | None = None


class Formula(NamedTuple):
    """h = factor * n^power, times the cross-validated bandwidth if `cv`."""

    factor: float
    power: float
    cv: bool

    @classmethod
    def parse(cls, rule: str | float) -> "Formula":
        number = r"\d*\.?\d+(?:e[-+]?\d+)?"
        text = str(rule).replace(" ", "")
        fields = re.fullmatch(rf"(?:({number})(?:\*(?=.)|$))?(cv|n\^(-?{number}))?", text)
        if not text or not fields or not float(fields[1] or 1) > 0:
            raise ValueError(
                f'bandwidth must be "cv", a positive number, like "1.5*cv" or "0.8*n^-0.3", or a '
                f"function; got {rule!r}"
            )
        return cls(float(fields[1] or 1), float(fields[3] or 0), fields[2] == "cv")


def expand_span(values: Span | Numbers) -> np.ndarray:
    if isinstance(values, Span):
        return np.linspace(values.start, values.stop, values.points).round(12)
    return np.asarray(values, float)


def canonicalize_config(config: Config) -> dict[str, Any]:
    """What decides the replicates, the same however it is spelt and whichever defaults it omits."""
    fields = msgspec.structs.asdict(config)
    del fields["replicates"], fields["chunk"]
    fields |= {key: list(map(get_label, as_list(fields[key]))) for key in SWEPT}
    for key in ("x", "t"):
        if fields[key] is not None:
            values = expand_span(fields[key])
            fields[key] = np.unique(values.reshape(len(values), -1), axis=0).tolist()
    rules = as_list(config.bandwidth)
    return fields | {
        "bandwidth": [
            get_label(rule) if is_reference(rule) else Formula.parse(rule) for rule in rules
        ],
        "bands": canonicalize_bands(config.bands),
        "params": [(name, as_list(values)) for name, values in config.params.items()],
        **{
            key: {k: get_label(v) for k, v in getattr(config, key).items()}
            for key in _FUNCTION_KEYS
        },
        "targets": sorted(config.targets),
        "q": sorted(config.q) if Target.QUANTILE in config.targets else None,
    }


def list_sweeps(canonical: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return the values of each swept setting, in the order in which scenarios vary them.

    Each has the count of earlier ones that are equal, as two spellings of a bandwidth are.
    """
    rest = {key: canonical[key] for key in SWEPT[1:]}
    sweeps = {"model": canonical["model"]} | dict(canonical["params"]) | rest
    return {key: [(v, vs[:k].count(v)) for k, v in enumerate(vs)] for key, vs in sweeps.items()}


def _find_model(name: str, references: References) -> Model:
    if not is_reference(name):
        return BUILT_IN[check_choice("model", name, BUILT_IN)]
    if not isinstance(model := references.find("model", name), Model):
        raise ValueError(f"model {name!r} must be a jaxcdf.Model; got {type(model).__name__}")
    return model


def _check_values(config: Config, models: list[Model]) -> None:
    sweeps = {key: getattr(config, key) for key in (*SWEPT, "q", "targets")} | config.params
    if not config.bands and not config.targets and config.statistics:
        del sweeps["targets"]
    for key, values in sweeps.items():
        if not as_list(values) or len(set(as_list(values))) < len(as_list(values)):
            raise ValueError(f"{key} must list at least one value, and none twice")
    if len({model.name for model in models}) < len(models):
        raise ValueError("model lists two models with the same name")
    names = [*config.params, *config.measures, *config.statistics]
    if duplicates := [name for name in names if name in RESULT_COLUMNS or names.count(name) > 1]:
        raise ValueError(
            f"{duplicates[0]!r} is a column of the results already. Choose another name."
        )
    for name, model in itertools.product(config.params, models):
        if not model.has_parameter(name):
            raise ValueError(
                f"params has {name!r}, but no function of model {model.name!r} takes it"
            )
    if config.measures and not config.bands:
        raise ValueError("measures are figures of a band, but bands is empty; use statistics")
    for target in config.targets:
        check_choice("targets", target, [str(kind) for kind in Target if kind is not Target.SLOPE])
    check_choice("dtype", config.dtype, ("float64", "float32"))
    check_probability("q", config.q)
    check_trim(config.trim)


def _replace_objects(raw: dict[str, Any], references: References) -> dict[str, Any]:
    """A config in plain values, with a reference in the place of each object."""
    for key in raw:
        check_choice("config key", key, Config.__struct_fields__)
    table = raw | {
        k: references.to(raw[k]) for k in ("bandwidth", "estimator", "kernel") if k in raw
    }
    if "model" in raw:
        table["model"] = [m.name if isinstance(m, Model) else m for m in as_list(raw["model"])]
    if "bands" in raw:
        table["bands"] = [normalize_band_table(band, references) for band in as_list(raw["bands"])]
    for key in _FUNCTION_KEYS:
        if not isinstance(functions := raw.get(key, {}), Mapping):
            functions = {get_label(references.to(item)): item for item in as_list(functions)}
        table[key] = {name: references.to(function) for name, function in functions.items()}

    def encode(value: object) -> Any:
        if (array := np.asarray(value)).dtype.kind not in "biufU":
            raise ValueError(f"Wrong config: {value!r} is neither a number nor text")
        return array.tolist()

    return msgspec.to_builtins(table, enc_hook=encode)


def load_config(source: Source, **overrides: object) -> tuple[Config, list[Model], References]:
    """The checked config, its models, and where to find the other objects that it names."""
    directory = Path.cwd()
    if not isinstance(source, Mapping):
        directory = Path(source).resolve().parent
        try:
            source = tomllib.loads(Path(source).read_text(encoding="utf-8-sig"))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise ValueError(f"{source} is not valid TOML in UTF-8: {error}") from None
    raw, references = dict(source) | overrides, References(directory)
    raw = {key: list(value) if isinstance(value, tuple) else value for key, value in raw.items()}
    try:
        config = msgspec.convert(json.loads(json.dumps(_replace_objects(raw, references))), Config)
    except msgspec.ValidationError as error:
        raise ValueError(f"Wrong config: {error}") from None
    models = [
        m if isinstance(m, Model) else _find_model(m, references) for m in as_list(raw["model"])
    ]
    if "targets" not in raw:
        available = [name for name in DEFAULT_TARGETS if all(getattr(m, name) for m in models)]
        if config.bands or not config.statistics:  # statistics alone need no truth
            available.append(DEFAULT_TARGETS[0])
        config = msgspec.structs.replace(config, targets=available[:1])
    _check_values(config, models)
    return config, models, references
