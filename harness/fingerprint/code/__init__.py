"""A model's code: its version, its traced inputs, and the copy that workers import."""
