"""`jaxcdf.load_fit`."""

import os

from jaxcdf.diagnostics import JaxcdfWarning, suppress_warnings
from jaxcdf.storage.archive import make_damage_error, read_archive
from jaxcdf.storage.codec import decode_tree

from .docstrings import frontend_function
from .fit import Fit
from .saving import STRUCTURES


@frontend_function
def load_fit(path: str | os.PathLike[str]) -> Fit:
    """Open a fit that `Fit.save` wrote, in this release or an earlier one. It runs no code.

    Parameters
    ----------
    path : str or path
        The file.

    Returns
    -------
    Fit
        It gives the same estimates and bands. Unless the file holds the rows, a method that needs
        them raises a `ValueError`.

    Examples
    --------
    {engel}
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     fit.save(path := pathlib.Path(directory, "engel.jaxcdf"))
    ...     jaxcdf.load_fit(path).quantile(1000, [0.1, 0.9]).round(0)
    array([537., 757.])
    """
    document, arrays = read_archive(path)
    try:
        saved = decode_tree(document["contents"], arrays, STRUCTURES)
        fit = Fit(saved.data, saved.make_pipeline(), saved.summary)
        vars(fit)["horizon"] = saved.horizon
        if fit._pipeline.fitted.broadcasts:  # a query shows whether the arrays belong together
            with suppress_warnings(JaxcdfWarning):
                fit.quantile(q=0.5)
    except Exception as error:
        raise make_damage_error(path, error) from None
    return fit
