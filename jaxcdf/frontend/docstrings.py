"""The text that the docstrings of `fit` and its results share, and the decorators that use it."""

import functools
from collections.abc import Callable

from jaxcdf.core.api.docstrings import CORE_DOCS, Arguments, Result, fill_docstring, public

_ENTRIES = {
    "x": """
        x : array-like, frame or dict, optional
            The points to estimate at, in the units of the data. By default they are `x_grid()`.""",
    "t": """
        t : array-like, optional
            The thresholds. By default they are `t_grid()`.""",
    "q": """
        q : array-like, optional
            The probabilities of the quantiles. By default they are 0.03, 0.1, 0.25, 0.5, 0.75, 0.9
            and 0.97.""",
    "pairs": """
        x, y : array-like, optional
            Points and responses, which broadcast against each other. Without them, each input row
            is scored by a fit that leaves it out.""",
    "raw": """
        raw : bool
            True for the paper's equation (2) as it stands, whichever the estimator. That may fall
            or leave [0, 1].""",
    "horizon": """
        horizon : float, optional
            Describe min(Y, horizon) instead of Y. For censored rows it is `Fit.horizon` unless
            given.""",
    "ax": """
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is made.""",
    "axes": """
        matplotlib.axes.Axes
            The axes that were drawn on.""",
    "claim": """
        level : float, optional
            The confidence level of a calibrated band, 0.95 by default.
        simultaneous : {"all", "each_x", "none"}, optional
            Whether it holds for all x at once (the default), for one x and every t or q, or for one
            x and one t or q.""",
    "method": """
        method : str, callable or BandMethod
            "calibrated" has a confidence level. "certainty" and "envelope" are the paper's bands,
            and have none. A function is called as `method(key, x, y, h, at, t=, q=, level=)`.
        seed : int, optional
            The seed of the envelope's resamples or of a function's key, 0 by default.
        resamples : int, optional
            The number of the envelope's bootstrap samples, 100 by default.""",
    **{
        name: CORE_DOCS[name]
        for name in ("x_unit", "y_range", "paper", "hypothesis", "test_resamples", "contrast_claim")
    },
    "trial": """
        >>> import numpy as np
        >>> import jaxcdf
        >>> age, uniform, noise = np.random.default_rng(0).uniform(size=(3, 300))
        >>> treated = uniform < 0.2 + 0.6 * age
        >>> fit = jaxcdf.fit({"age": age, "treated": treated}, 2 * age + treated + noise)""",
    "engel": """
        >>> import jaxcdf
        >>> fit = jaxcdf.fit("income", "foodexp", data=jaxcdf.datasets.engel())""",
}
with_frontend_docs = functools.partial(fill_docstring, _ENTRIES)


def frontend_function(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    return public(fill_docstring(_ENTRIES, function))
