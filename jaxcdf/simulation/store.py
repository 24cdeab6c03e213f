"""An experiment's directory: a record of its contents, and its replicates in atomic chunks.

docs/simulations.md describes the format.
"""

import contextlib
import errno
import itertools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxcdf.output.tables import stage_files

from .record import (
    FORMAT_VERSION,
    describe_outdated_methods,
    list_code_differences,
    list_config_differences,
    match_scenarios,
    read_config,
)
from .results import OUTPUTS, Record
from .scenarios import Scenario

LEASE_SECONDS = 15.0
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def _acquire_lock(directory: Path) -> filelock.AcquireReturnProxy:
    try:
        return filelock.FileLock(directory / ".lock", fallback_to_soft=False).acquire(timeout=0)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    # A cluster's file system may lack flock. A lease expires unless its holder renews it.
    lease = filelock.SoftFileLease(directory / ".lease", lease_duration=LEASE_SECONDS)
    return lease.acquire(timeout=1.5 * LEASE_SECONDS)


def lock_directory(directory: Path) -> filelock.AcquireReturnProxy:
    """Return a context manager that holds the lock, which ends however the process does."""
    try:
        return _acquire_lock(directory)
    except filelock.Timeout:
        raise ValueError(f"Another run is using {directory}. Wait, or choose another.") from None


def _check_version(version: object, path: Path) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format version {version}, and this jaxcdf reads up to {FORMAT_VERSION}. "
            "Upgrade jaxcdf, or choose another directory."
        )


class Store:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.has_new_scenarios = False
        self._chunk_numbers: list[int] = []  # of each scenario's subdirectory

    def _assign_chunk_numbers(self, stored: Record | None, record: Record, count: int) -> None:
        """A stored scenario keeps its number, and a new one gets the next that is free."""
        indices = match_scenarios(read_config(stored), read_config(record)) if stored else []
        numbers = dict(zip(indices, (stored or {}).get("cells", itertools.count()), strict=False))
        unused = itertools.count(len(indices))
        self._chunk_numbers = [numbers[k] if k in numbers else next(unused) for k in range(count)]
        self.has_new_scenarios = len(indices) < count

    def _read_matching_record(self, record: Record, scenarios: list[Scenario]) -> Record | None:
        """Return the record of the earlier runs, after checking that they ran this experiment."""
        path, remedy = self.directory / "record.json", "Choose another directory."
        if not path.exists():
            for name in (*OUTPUTS, "chunks"):
                if (self.directory / name).exists():
                    raise ValueError(f"{self.directory} holds {name} from elsewhere. {remedy}")
            return None
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
            format_version = stored["format_version"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is not a jaxcdf record. {remedy}") from None
        _check_version(format_version, path)
        try:
            configs = read_config(stored), read_config(record)
        except (ValueError, KeyError) as error:
            raise ValueError(f"{path} has a config that this jaxcdf cannot read: {error}") from None
        if differences := list_config_differences(*configs) or list_code_differences(
            stored, record, scenarios, match_scenarios(*configs)
        ):
            raise ValueError(
                f"{self.directory} holds the results of another config, which differs in "
                f"{', '.join(differences)}. {remedy}"
            )
        return stored

    @contextlib.contextmanager
    def open(self, record: Record, scenarios: list[Scenario]) -> Iterator[Record]:
        """Hold the directory for this run, and give the record of what it will then contain.

        If that is the work of other versions of the methods, nothing may be added to it.
        """
        self._read_matching_record(record, scenarios)  # no lock is left in an unrelated directory
        self.directory.mkdir(parents=True, exist_ok=True)
        with lock_directory(self.directory):
            stored = self._read_matching_record(record, scenarios)
            self._assign_chunk_numbers(stored, record, len(scenarios))
            has_chunks = any(self.directory.glob("chunks/*/*.npz"))
            if stored and has_chunks and describe_outdated_methods(stored, record):
                yield stored
                return
            environments = stored["environments"] if stored else []
            environments += [new for new in record["environments"] if new not in environments]
            record = record | {"cells": self._chunk_numbers, "environments": environments}
            for pattern in (".partial-*", "chunks/*/.partial-*"):
                for leftover in list(self.directory.glob(pattern)):
                    shutil.rmtree(leftover)
            with stage_files(self.directory) as scratch:
                text = json.dumps(record, indent=2)
                (scratch / "record.json").write_text(text + "\n", encoding="utf-8")
            yield record

    def _get_chunk_directory(self, scenario: int) -> Path:
        return self.directory / "chunks" / f"{self._chunk_numbers[scenario]:04d}"

    def write(self, scenario: int, start: int, records: dict[str, np.ndarray]) -> None:
        arrays: dict[str, Any] = {"format_version": FORMAT_VERSION, **records}
        with stage_files(self._get_chunk_directory(scenario)) as scratch:
            np.savez(scratch / f"{start:010d}.npz", **arrays)

    def read(self, scenario: int, replicates: int) -> Iterator[dict[str, np.ndarray]]:
        """The stored chunks in order, as far as they run without a gap, up to `replicates`."""
        count, directory = 0, self._get_chunk_directory(scenario)
        while count < replicates and (path := directory / f"{count:010d}.npz").exists():
            try:
                with np.load(path) as stored:
                    records = dict(stored)
            except Exception as error:
                message = f"{path} is damaged ({error}). Delete it to compute it again."
                raise ValueError(message) from None
            _check_version(records.pop("format_version", None), path)
            yield {name: values[: replicates - count] for name, values in records.items()}
            count += len(records["bandwidth"])
