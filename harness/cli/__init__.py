"""The `harness` command. Each command imports heavy libraries lazily, for a fast start-up."""

import errno
import gc
import io
import os
import re
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from harness.errors import InvalidInputError, TrialError
from harness.utils.console import ignore_broken_pipes, print_message
from harness.utils.memory import prepare_to_exit

from . import (
    accept,
    catalogue,
    compare,
    data,
    delete,
    doctor,
    explain,
    export,
    failures,
    init,
    merge,
    node,
    plan,
    prune,
    query,
    report,
    results,
    run,
    score,
    submit,
)

_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_SPACE_MESSAGE = re.compile(
    "|".join([*map(os.strerror, _NO_SPACE_ERRNOS), r"\d+ requested and \d+ written"])
)

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
command: Callable[..., None]
for command in (
    run.run,
    plan.plan,
    results.results,
    report.report,
    compare.compare,
    failures.failures,
    score.score,
    query.query,
    explain.explain,
):
    app.command()(command)
app.add_typer(data.app, name="data")
app.command("list")(catalogue.list_everything)
for command in (
    catalogue.show,
    catalogue.schema,
    init.init,
    doctor.doctor,
    accept.accept,
    export.export,
    merge.merge,
    prune.prune,
    delete.delete,
):
    app.command()(command)
for command in (submit.submit, node.node):
    app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(
        command
    )


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"harness {version('retrieval-harness')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """A benchmark harness for image-text retrieval: one YAML suite in, a paper's tables out."""


def _describe_io_error(error: Exception) -> str | None:
    """Return a message if `error` is a failure of the file system, and None otherwise.

    A failed `write` has no file name, and safetensors and NumPy raise errors without an errno.
    """
    filename = error.filename if isinstance(error, OSError) else None
    if reason := _NO_SPACE_MESSAGE.search(str(error)):
        return (
            f"{filename or 'A file'} could not be written: {reason[0]}. Free some space or "
            "choose another location, then run the command again."
        )
    if isinstance(error, OSError) and filename is not None:
        return f"{filename}: {error.strerror}."
    return None


def _discard_unwritten_output() -> None:
    """Redirect stdout to the null device if it cannot be flushed.

    Python would otherwise report the failure a second time at exit.
    """
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _interrupt_once(*_: object) -> None:
    """Handle the first SIGTERM as Ctrl-C. Slurm sends two, and the second must not skip checkpoints."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise KeyboardInterrupt


def main() -> None:
    gc.set_threshold(100_000)  # imports and large stores make many objects and little garbage
    if isinstance(sys.stdout, io.TextIOWrapper):  # a non-UTF-8 terminal cannot encode "✓"
        sys.stdout.reconfigure(errors="replace")
    ignore_broken_pipes()
    signal.signal(signal.SIGTERM, _interrupt_once)
    try:
        try:
            app(prog_name="harness")
        finally:
            sys.stdout.flush()  # a redirected stdout may be on a full disk
    except (InvalidInputError, TrialError) as error:
        print_message(f"Error: {error}")
        sys.exit(2)
    except Exception as error:
        if (message := _describe_io_error(error)) is None:
            raise
        print_message(f"Error: {message}")
        _discard_unwritten_output()
        sys.exit(2)
    finally:
        prepare_to_exit()
