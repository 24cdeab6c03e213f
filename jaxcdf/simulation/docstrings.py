"""The text that the docstrings of models and results share."""

import functools

from jaxcdf.core.api.docstrings import fill_docstring

_DOC_ENTRIES = {
    "name": """
        name : str
            The model's label in tables and figures.""",
    "design": """
        design : callable
            `design(key, n)` draws x with `jax.random`.""",
    "truth": """
        cdf, mean : callable, optional
            The exact `cdf(x, t)` and `mean(x)`, for one point x and a vector of t. Each is needed
            only if an experiment has that target.""",
    "options": """
        density : callable, optional
            The density of X, for the normalisation of the paper's theorem.
        x : tuple
            The points to study where the config names none.
        cluster : callable, optional
            `cluster(key, n)` gives the rows' labels, from the same key as the sample.
        serial : bool
            Whether the rows are in time order, and their noise may persist.
        censoring : callable, optional
            `censoring(key, x)` gives the time at which each row is lost.
        horizon : float, optional
            If it is set, the model's mean is that of min(Y, horizon).""",
    "value": """
        value : str
            A column of `coverage`, such as "coverage", "width" or a measure of your own.""",
    "results": """
        >>> import jaxcdf
        >>> config = {"model": "sine", "n": 50, "x": [0.0], "bandwidth": [0.2, 0.4]}
        >>> results = jaxcdf.simulate(config, replicates=20, bands=["certainty"], quiet=True)""",
}
with_simulation_docs = functools.partial(fill_docstring, _DOC_ENTRIES)
