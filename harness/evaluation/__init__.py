"""Evaluation: retrieval metrics from a model or from a score matrix."""
