"""Messages and progress bars. They go to standard error, so standard output has only results."""

import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO


class _PipeSafeStream:
    """A stream that discards its output once the reader, such as `head`, has closed the pipe."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            return self.stream.write(text)
        except BrokenPipeError:
            self._redirect_to_devnull()
            return len(text)

    def flush(self) -> None:
        try:
            self.stream.flush()
        except BrokenPipeError:
            self._redirect_to_devnull()

    def _redirect_to_devnull(self) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())


def ignore_broken_pipes() -> None:
    """Wrap standard output and standard error, so that a closed pipe does not end a sweep."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is getattr(sys, f"__{name}__") and stream and not stream.isatty():
            setattr(sys, name, _PipeSafeStream(stream))


def print_message(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, pluralized: "1 trial", "2 trials"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def track_progress[T](
    items: Iterable[T], description: str, total: int, item_size: int = 1
) -> Iterator[T]:
    """Yield `items` with a progress bar on a terminal, or after one log line otherwise.

    Each item stands for `item_size` of the `total`.
    """
    if not sys.stderr.isatty():
        print_message(f"{description} ({total:,})")
        yield from items
        return
    from rich import progress
    from rich.console import Console
    from rich.markup import escape

    item_count = -(-total // item_size)
    yield from progress.track(
        items, escape(description), item_count, console=Console(stderr=True), transient=True
    )


def format_bytes(byte_count: float) -> str:
    if byte_count < 1e9:
        return f"{max(1, round(byte_count / 1e6)) if byte_count else 0} MB"
    return f"{byte_count / 1e9:,.1f} GB"


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
