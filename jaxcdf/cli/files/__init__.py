"""Reading tables from files as people save them."""

from .reader import ReadOptions, read_table

__all__ = ["ReadOptions", "read_table"]
