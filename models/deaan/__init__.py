"""DEAAN: dependency-aware entity-attribute alignment, for text-based person search."""
