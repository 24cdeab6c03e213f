"""The command line, and the files that it reads and writes."""

from .commands import app

__all__ = ["app"]
