"""Stored models in use: retrieval and export."""
