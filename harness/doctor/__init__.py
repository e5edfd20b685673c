"""Checks of a machine's readiness and speed. They need no Ray, polars, spaCy or download."""
