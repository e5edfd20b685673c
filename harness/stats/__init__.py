"""Variance estimates, simultaneous intervals and sequential stopping."""
