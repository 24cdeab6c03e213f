"""Figures and tables, made from plain data."""
