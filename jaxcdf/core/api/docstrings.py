"""What makes a function public: its shared docstring text, and its keywords."""

import functools
import inspect
import re
import textwrap
import typing
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array

from jaxcdf.core.numerics.compilation import pin_numerics
from jaxcdf.core.validation import suggest_choice

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Documented = TypeVar("Documented")


class KeywordError(TypeError, ValueError):
    """A TypeError, as Python would raise, and a ValueError, as other bad arguments do."""


def _expand_signature(function: Callable[..., object]) -> inspect.Signature:
    """Shared keywords are declared once, in a TypedDict of `Annotated[type, default]`."""
    signature, parameters = inspect.signature(function), []
    for parameter in signature.parameters.values():
        if parameter.kind is not parameter.VAR_KEYWORD:
            parameters.append(parameter)
            continue
        for name, hint in typing.get_args(parameter.annotation)[0].__annotations__.items():
            annotation, default = typing.get_args(hint)
            kind = parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, kind, default=default, annotation=annotation))
    return signature.replace(parameters=parameters)


def public(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Show shared keywords in the signature, check them, and pin JAX's settings in the call."""
    signature = _expand_signature(function)
    keywords = [name for name in signature.parameters if name not in ("self", "cls")]

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        for name in kwargs:
            if name not in keywords:
                hint = suggest_choice(name, keywords)
                raise KeywordError(f"{function.__name__}() has no keyword {name!r}. {hint}")
        with pin_numerics():
            return function(*args, **kwargs)

    vars(call)["__signature__"] = signature
    return call


def fill_docstring(entries: Mapping[str, str], subject: Documented) -> Documented:
    """Replace each line of its docstring such as `{x, y}` by those `entries`."""

    def replace_line(line: re.Match[str]) -> str:
        texts = (inspect.cleandoc(entries[name]) for name in line[2].split(", "))
        return textwrap.indent("\n".join(texts), line[1])

    if subject.__doc__:
        subject.__doc__ = re.sub(r"^( *)\{([\w, ]+)\}$", replace_line, subject.__doc__, flags=re.M)
    return subject


CORE_DOCS = {
    "x": """
        x : array of shape (n,) or (n, columns)
            The covariates.""",
    "y": """
        y : array of shape (n,)
            The responses.""",
    "h": """
        h : float, array of shape (columns,), or None
            The bandwidth. One number serves every column, and None cross-validates it where it is
            needed. The estimators "auto" and "preadjusted" need none.""",
    "at": """
        at : array
            The points to estimate at. For a matrix x, its last axis runs over the columns, and
            does not count in the shape of the result.""",
    "t": """
        t : array
            The thresholds.""",
    "q": """
        q : array
            The probabilities of the quantiles, between 0 and 1.""",
    "fitted": """
        fitted : ConditionalDistribution
            The result of `fit`.""",
    "hypothesis": """
        hypothesis : str or Family
            The null. "no_effect" is that the distribution of y does not depend on the column, and
            "linear" that its mean is linear in it. "increasing" is that no quantile falls along
            it, and "decreasing" that none rises. A `Family` is that one of its members holds.""",
    "test_resamples": """
        resamples : int
            The number of resamples. The least possible p-value is 1 / (resamples + 1).""",
    "contrast_claim": """
        level : float
            The confidence level.
        simultaneous : {"all", "none"}
            Whether each band holds for all the t or q given at once, or for one.""",
    "key": """
        key : jax.Array
            A key from `jax.random.key`.""",
    "pairs": """
        at, t : array, optional
            Points and responses, which broadcast against each other. Without them, each row of the
            sample is scored by a fit that leaves it out.""",
    "target": """
        t, q : array, optional
            Give thresholds t for the CDF, levels q for quantiles, or neither for the mean.""",
    "raw": """
        raw : bool
            True for the paper's equation (2), which may fall or leave [0, 1]. False for its running
            maximum within [0, 1], which is a proper CDF.""",
    "y_bandwidth": """
        y_bandwidth : float, optional
            The standard deviation of a normal kernel that spreads each response. It makes the
            result smooth in everything.""",
    "horizon": """
        horizon : float, optional
            Take the mean of min(Y, horizon). Censored rows need it.""",
    "trim": """
        trim : float
            The fraction of the rows at each end of x that the criterion does not score.""",
    "x_unit": """
        x_unit : float, optional
            The length s in log(s / h). The paper has 1. If it is not given, s is half the range of
            x, and the logarithm is at least 1.""",
    "y_range": """
        y_range : (float, float), optional
            The range of y in the band for the mean. By default it is that of the sample.""",
    "kernel": """
        kernel : str or callable
            "epanechnikov", "biweight", "triweight", "triangular", "tricube", "uniform",
            "gaussian", or a function of u.""",
    "options": """
        degree : {0, 1, 2}
            The degree of the local polynomial.
        kernel : str or callable
            A name in `KERNELS`, or a function of u.
        sample_weight : array of shape (n,), optional
            Sampling weights. A row of weight zero is absent.
        neighbours : int, optional
            Widen each window until it holds this many rows.
        estimator : str or Estimator
            "local_polynomial" (the paper's), "adjusted_nw", "auto" or "preadjusted".
        kinds : tuple of str, optional
            "continuous", "unordered" or "ordered" for each column. By default all are continuous.
        cluster : array of shape (n,), optional
            Labels. Rows with the same label may be dependent.
        serial : bool
            Whether the rows are in time order and their noise may persist.
        event : array of shape (n,), optional
            False where y is censored on the right.
        bounds : (float or None, float or None), optional
            The limits of y for the default estimator, with None for no limit at that end.
        discrete : bool, optional
            Whether the default estimator describes the recorded values of y, or a continuous
            variable that was rounded to them. Both options are inferred unless given.
        period : float or sequence, optional
            The period of a circular x. For a matrix it has an entry for each column, which is None
            if that column is not circular.""",
    "band": """
        Edges
            The `estimate`, `lower` and `upper`, each of shape at.shape plus that of t or q, and a
            `status` for each point.""",
    "paper": """
        Muller-Gueudin, Ferrigno and Maumy-Bertrand, *Certainty bands for the conditional cumulative
        distribution function and applications*.""",
    "sample": """
        >>> import numpy as np
        >>> from jaxcdf import core
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(0, 3, 200)
        >>> y = np.sin(2 * x) + rng.normal(0, 0.5, 200)""",
}


with_core_docs = functools.partial(fill_docstring, CORE_DOCS)


def _to_jax(leaf: Any) -> Array:
    """`jnp.asarray` would compile a program for each new shape."""
    return leaf if isinstance(leaf, Array) else jax.device_put(leaf)


def core_function(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a public function that returns JAX arrays, even where NumPy computed them."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return jax.tree.map(_to_jax, function(*args, **kwargs))

    return public(with_core_docs(call))
