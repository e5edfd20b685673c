"""Temporary changes to environment variables."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def override_environment(values: dict[str, str]) -> Iterator[None]:
    """Set the environment variables in `values`, and restore the previous values on exit."""
    previous_values = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name)
            else:
                os.environ[name] = value
