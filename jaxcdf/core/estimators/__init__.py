"""Estimators: each fits a sample, and gives the distribution at a point."""
