"""Named warnings, and progress bars for long work."""

import contextlib
import contextvars
import functools
import inspect
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

_PACKAGE = os.path.dirname(__file__)
# pandas and scikit-learn enter `warnings.catch_warnings`, which leaks a filter if threads overlap.
# Calls that are known to do so hold this lock.
warning_filter_lock = threading.RLock()
_suppressed: contextvars.ContextVar[tuple[type[Warning], ...]] = contextvars.ContextVar(
    "suppressed_warnings", default=()
)


class JaxcdfWarning(UserWarning):
    """The base of this package's warnings.

    Examples
    --------
    >>> import warnings
    >>> import jaxcdf
    >>> with warnings.catch_warnings(action="ignore", category=jaxcdf.JaxcdfWarning):
    ...     jaxcdf.fit([2, 1, 4, 3, 5], [1, 2, 3, 5, None]).dropped
    1
    """


class MissingDataWarning(JaxcdfWarning):
    """Rows with a missing value were dropped."""


class UnseenLevelWarning(JaxcdfWarning):
    """A query has a level that no row has, or lacks a covariate that every row has."""


class EmptyWindowWarning(JaxcdfWarning):
    """Some queries have no data near them."""


class ExtrapolationWarning(EmptyWindowWarning):
    """Some queries lie outside the range of x."""


class FollowUpWarning(EmptyWindowWarning):
    """Censoring hides some of what was asked for."""


class DuplicateRowsWarning(JaxcdfWarning):
    """More rows are exact copies of others than independent sampling explains."""


class OverlapWarning(JaxcdfWarning):
    """The groups of a contrast have few values of the other covariates in common."""


class VersionWarning(JaxcdfWarning):
    """A fit was pickled by another release."""


class BandwidthWarning(JaxcdfWarning):
    """The criterion has its minimum at an end of the search."""


class NegativeDurationWarning(JaxcdfWarning):
    """With `event`, a few values of y are negative, which a time to an event cannot be."""


@contextlib.contextmanager
def suppress_warnings(category: type[JaxcdfWarning]) -> Iterator[None]:
    """Silence `warn` in this thread. `warnings.catch_warnings` would modify process-wide state."""
    token = _suppressed.set((*_suppressed.get(), category))
    try:
        yield
    finally:
        _suppressed.reset(token)


def warn(message: str, category: type[JaxcdfWarning]) -> None:
    """Warn at the user's line, however deep in the package the cause was found."""
    if issubclass(category, _suppressed.get()):
        return
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE + os.sep):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def _is_interactive() -> bool:
    """Whether standard error is a terminal or a notebook, and not a log."""
    in_notebook = type(sys.stderr).__module__.startswith(("ipykernel", "marimo"))
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


@functools.cache
def _get_bar_class() -> type:
    from tqdm import tqdm  # deferred: the import is slow

    class Bar(tqdm):
        monitor_interval = 0  # otherwise tqdm starts a thread that outlives the call

    return Bar


def make_progress_bar(
    description: str, unit: str, total: int | None = None, quiet: bool = False, **options: Any
) -> Any:
    """A bar on standard error that appears only once the work has taken a few seconds."""
    style = {"delay": 3, "leave": False, "disable": quiet or not _is_interactive()} | options
    return _get_bar_class()(desc=description, unit=f" {unit}", total=total, **style)


@contextlib.contextmanager
def show_elapsed_time(description: str, pair_count: int) -> Iterator[None]:
    """The time elapsed in one long call to the core, which cannot report its own progress."""
    if pair_count < 10**8:
        yield
        return
    finished = threading.Event()

    def update_bar() -> None:
        with make_progress_bar(description, "", bar_format="{desc}: {elapsed}") as bar:
            while not finished.wait(1):
                bar.update()

    thread = threading.Thread(target=update_bar, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
