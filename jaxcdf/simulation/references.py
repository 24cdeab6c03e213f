"""Custom objects in a config, which holds only text: "module:name", or a similar placeholder."""

import importlib
import itertools
import os
import sys
from pathlib import Path
from typing import Any

from jaxcdf.core.bands.base import BandMethod
from jaxcdf.core.estimators.base import Estimator
from jaxcdf.core.smoothing.kernels import Kernel
from jaxcdf.core.user_functions import get_function_name

_OBJECT_MODULE = "<object>"  # in place of a module, for what was passed in Python


def is_reference(value: object) -> bool:
    return isinstance(value, str) and ":" in value


def is_python_object(reference: str) -> bool:
    return reference.startswith(f"{_OBJECT_MODULE}:")


def get_label(value: object) -> str:
    return str(value).split(":", 1)[-1]


class References:
    def __init__(self, directory: Path) -> None:
        self._directory = directory  # searched first
        self._objects: dict[str, Any] = {}
        self.has_methods = False  # whether anything but a model has been looked for

    def to(self, value: Any) -> Any:
        """Text for an object, under its own name if that is free. A plain value stays."""
        if isinstance(value, list | tuple):
            return [self.to(item) for item in value]
        if not callable(value) and not isinstance(value, Estimator | BandMethod | Kernel):
            return value
        name = getattr(value, "name", None)
        name = name if isinstance(name, str) else get_function_name(value)
        names = itertools.chain([name], (f"{name} {k}" for k in itertools.count(2)))
        texts = (f"{_OBJECT_MODULE}:{choice}" for choice in names)
        return next(text for text in texts if self._objects.setdefault(text, value) is value)

    def find(self, key: str, value: Any) -> Any:
        """What a reference stands for. Any other value stays."""
        if not is_reference(value):
            return value
        self.has_methods |= key != "model"
        if value in self._objects:
            return self._objects[value]
        module, attribute = value.split(":", 1)
        search_paths = [str(self._directory), os.getcwd()]
        sys.path[:0] = search_paths
        try:
            return getattr(importlib.import_module(module), attribute)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"{key} {value!r} cannot be loaded: {error}") from error
        finally:
            for path in search_paths:  # restoring a snapshot would race with other threads
                sys.path.remove(path)
