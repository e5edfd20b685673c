"""Baselines that are not presets of DEAAN or CDGCN."""
