"""Archiving of a model's source and side files in the store, and diffs between two versions."""

import difflib
from collections.abc import Iterator, Mapping

from harness.store.record import Inputs, get_project_files
from harness.store.store import Store

from .inputs import InputSnapshot
from .version import ClassCode

FileContents = Mapping[str, bytes | None]
"""Content by path. None stands for a file that is too large to be archived."""


def archive_code(code: ClassCode, inputs: Inputs, snapshot: InputSnapshot, store: Store) -> None:
    """Store the source of `code`, and each small file of `inputs` that is unchanged in `snapshot`."""
    store.sources.save_version(code.version, code.get_source_files(), code.main_path)
    for path, file_digest in get_project_files(inputs).items():
        file = snapshot.get_file(path)
        if file.digest == file_digest and file.content is not None:
            store.sources.save_input(file_digest, file.content)


def diff_files(before: FileContents, after: FileContents, names: tuple[str, str]) -> Iterator[str]:
    """Yield the lines of a unified diff, with each side's paths under its entry in `names`."""
    for path in sorted(before.keys() | after.keys()):
        old = before.get(path, b"")
        new = after.get(path, b"")
        if old is None or new is None or old == new:
            continue
        try:
            lines = old.decode().splitlines(), new.decode().splitlines()
        except UnicodeDecodeError:
            continue
        yield from difflib.unified_diff(
            *lines, f"{names[0]}/{path}", f"{names[1]}/{path}", lineterm=""
        )


def diff_inputs(before: Inputs, after: Inputs) -> Iterator[str]:
    """Yield a line for each input that both have, with different digests."""
    subjects = {"file": "The file", "glob": "The list of files", "exists": "The existence of"}
    for key in sorted(before.keys() & after.keys()):
        kind, _, path = key.partition(":")
        if before[key] != after[key]:
            yield f"{subjects[kind]} {path} has changed: {before[key]}, now {after[key]}."
