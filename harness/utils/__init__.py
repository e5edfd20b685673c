"""Utilities that know nothing of trials."""
