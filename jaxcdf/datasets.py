"""Bundled data."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

ENGEL = Path(__file__).parent / "data" / "engel.csv"


def engel() -> "pd.DataFrame":
    """The income and food expenditure of 235 Belgian households, in francs a year.

    The data are from Ernst Engel's survey, and are in the public domain. `ENGEL` is the path of
    their file.

    Returns
    -------
    pandas.DataFrame
        With the columns `income` and `foodexp`.

    References
    ----------
    Koenker and Bassett (1982), *Robust tests for heteroscedasticity based on regression quantiles*.

    Examples
    --------
    >>> import jaxcdf
    >>> jaxcdf.datasets.engel().shape
    (235, 2)
    """
    import pandas as pd

    return pd.read_csv(ENGEL)
