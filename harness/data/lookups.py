"""File system lookups whose arguments are known only after a dataset's annotations are parsed.

An example is the search for the directory that contains a table's images. The annotation cache
repeats the lookups of a dataset instead of parsing it, and reuses its corpus if their results are
unchanged.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, cast

Lookup = tuple[Callable[..., Any], tuple[Hashable, ...]]
"""A function that is decorated with `track_lookup`, and its arguments."""

_results: ContextVar[dict[Lookup, Any]] = ContextVar("lookup results")


def track_lookup[F: Callable[..., Any]](function: F) -> F:
    """Make `collect_lookups` record the calls of `function`.

    Its arguments must be positional, hashable and picklable, and `repr` must identify its result.
    """

    @wraps(function)
    def run_lookup(*arguments: Hashable) -> Any:
        results = _results.get({})
        if (run_lookup, arguments) not in results:
            results[run_lookup, arguments] = function(*arguments)
        return results[run_lookup, arguments]

    return cast(F, run_lookup)


@contextmanager
def collect_lookups(results: dict[Lookup, Any]) -> Iterator[None]:
    """Within the block, answer each lookup from `results`, or run it and add it to them."""
    token = _results.set(results)
    try:
        yield
    finally:
        _results.reset(token)
