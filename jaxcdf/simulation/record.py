"""The record of an experiment, and whether a stored one is part of a requested one."""

import itertools
import json
import platform
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import jax
import msgspec

from jaxcdf import __version__
from jaxcdf.core.numerics.device import get_devices

from .config import SWEPT, Config, canonicalize_config, list_sweeps
from .fingerprints import (
    compute_fingerprint,
    match_fingerprints,
    match_format_1_fingerprint,
    match_signatures,
)
from .references import get_label
from .results import Record
from .scenarios import Scenario
from .variants import as_list

FORMAT_VERSION = 3


def _get_model_name(scenario: Scenario, params: Iterable[str]) -> str:
    return ", ".join([scenario.model.name, *(f"{k} = {scenario.labels[k]}" for k in params)])


def make_record(config: Config, scenarios: list[Scenario], signatures: list[list[float]]) -> Record:
    settings = msgspec.to_builtins(config)
    settings |= {key: as_list(settings[key]) for key in SWEPT}
    environment = {
        "jaxcdf": __version__,
        **{package: version(package) for package in ("jax", "jaxlib", "numpy")},
        "python": platform.python_version(),
        "device": get_devices()[0].device_kind,
        "devices": len(get_devices()),
        "processes": jax.process_count(),
        "dtype": config.dtype,
    }
    by_model = {_get_model_name(scenario, config.params): scenario for scenario in scenarios}
    models = {name: compute_fingerprint(scenario) for name, scenario in by_model.items()}
    methods: Any = [scenario.plan.estimator for scenario in scenarios]
    methods += [band.each for band in scenarios[0].bands]
    versions = {method.name: method.version for method in methods}
    estimators, bands = scenarios[0].variants.estimators.values(), scenarios[0].bands
    options = {
        "estimators": [{"name": variant.name, "fields": variant.options} for variant in estimators],
        "bands": [{"name": band.variant.name, "options": band.variant.options} for band in bands],
    }
    record = {"format_version": FORMAT_VERSION, "config": settings, "options": options}
    record |= {"models": models, "methods": versions, "witnesses": signatures}
    return json.loads(json.dumps(record | {"environments": [environment]}))


def read_config(record: Record) -> dict[str, Any]:
    return canonicalize_config(msgspec.convert(record["config"], Config))


def describe_outdated_methods(stored: Record, current: Record) -> str:
    """In words, the methods that have changed since. Format 1 held the first version of each."""
    old = stored.get("methods", dict.fromkeys(current["methods"], 1))
    return ", ".join(
        f"version {old[name]} of {name!r} (this jaxcdf has version {new})"
        for name, new in current["methods"].items()
        if old.get(name, new) != new
    )


def list_config_differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Return the keys that differ, other than by further values of a swept setting."""
    old_sweeps, new_sweeps = list_sweeps(old), list_sweeps(new)
    if list(old_sweeps) != list(new_sweeps):
        return ["params"]
    keys = [key for key, values in old_sweeps.items() if not set(values) <= set(new_sweeps[key])]
    return keys + [key for key in new if key not in (*SWEPT, "params") and old[key] != new[key]]


def match_scenarios(old: dict[str, Any], new: dict[str, Any]) -> list[int]:
    """Return the index among the new config's scenarios of each of the old one's."""
    old_keys, new_keys = (itertools.product(*list_sweeps(config).values()) for config in (old, new))
    indices = {key: index for index, key in enumerate(new_keys)}
    return [indices[key] for key in old_keys]


def _list_options(record: Record) -> dict[str, object]:
    """A record of release 0.2.0 or earlier has none."""
    if (options := record.get("options")) is None:
        return {}
    pairs = zip(record["config"]["estimator"], options["estimators"], strict=True)
    fields = {get_label(reference): estimator["fields"] for reference, estimator in pairs}
    return fields | {"": [band["options"] for band in options["bands"]]}


def list_code_differences(
    stored: Record, current: Record, scenarios: list[Scenario], indices: list[int]
) -> list[str]:
    """Describe the first kind of difference. `indices` are those of the stored scenarios."""
    dtype, step = current["config"]["dtype"], len(indices) // len(stored["models"])

    def is_same_model(fingerprint: Any, scenario: Scenario) -> bool:
        if stored["format_version"] == 1:
            return match_format_1_fingerprint(fingerprint, scenario, dtype)
        name = _get_model_name(scenario, current["config"]["params"])
        return match_fingerprints(fingerprint, current["models"][name], dtype)

    models = zip(stored["models"].items(), indices[step - 1 :: step], strict=True)
    if names := [name for (name, values), k in models if not is_same_model(values, scenarios[k])]:
        return [f"the definition of model {name!r}" for name in names]
    signatures = zip(
        stored.get("witnesses", []), indices if current["witnesses"] else [], strict=False
    )
    is_same_code = all(
        match_signatures(old, current["witnesses"][k], dtype) for old, k in signatures
    )
    if not is_same_code and not describe_outdated_methods(stored, current):
        return ["the definition of a band, rule, kernel, estimator, measure or statistic"]
    options = _list_options(current)
    is_same_options = all(options[key] == value for key, value in _list_options(stored).items())
    return [] if is_same_options else ["the fields of an estimator or a band"]
