"""The core's public functions, which take plain arrays."""
