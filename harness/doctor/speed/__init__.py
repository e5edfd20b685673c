"""`harness doctor --speed`: each model's fast path against its reference, on random data."""
