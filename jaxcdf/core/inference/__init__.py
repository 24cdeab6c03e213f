"""Hypothesis tests and adjusted contrasts, as functions of a fitted pipeline."""
