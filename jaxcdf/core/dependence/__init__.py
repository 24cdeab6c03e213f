"""Dependence between rows that share a cluster or are close in time."""
