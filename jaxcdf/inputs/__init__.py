"""Users' columns, and the scales that turn them into floats and back."""
