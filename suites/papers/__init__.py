"""The suites of the papers' tables."""
