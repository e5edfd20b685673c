"""Execution of one trial. On prepared data it needs neither Ray, spaCy nor polars."""
