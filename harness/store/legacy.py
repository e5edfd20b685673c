"""What the files of store format 1 lack or spell differently, and how each is read.

`fingerprint/legacy.py` recomputes the code versions of that format.
"""

from collections.abc import Sequence
from typing import Any

import safetensors.numpy

from harness.utils.hashing import compute_digest

from .directory import Directory
from .record import Phase, Record


def is_legacy(record: Record) -> bool:
    """Return whether `record` has format 1, which lists no inputs and could be overwritten."""
    return record.format == 1


def get_member_weights(record: Record, members: Sequence[Record]) -> list[str] | None:
    """Return the hashes of the weights that `record` evaluated, or None if they are unknown.

    Format 1 stored only ids, and a member could be overwritten. The hashes then come from `members`.
    """
    if not is_legacy(record) or record.member_weights:
        return record.member_weights
    is_same = [member.trial for member in members] == record.members
    is_current = all(m.state == "done" and m.finished <= record.finished for m in members)
    return [m.weights for m in members if m.weights] if is_same and is_current else None


def has_version_of_member(evaluation: Record, member: Record) -> bool:
    """Return whether `evaluation` ran with the code of `member`, whose record resolves that version."""
    return is_legacy(evaluation) and evaluation.code == member.code


def find_initial_trial(record: Record, ids: set[str]) -> str | None:
    """Return the one of `ids` whose weights initialized `record`, if any.

    A record of 0.2.0 has only `train.init_from`, which is an id prefix or a path.
    """
    if record.start or not is_legacy(record):
        return record.start if record.start in ids else None
    init_from = record.config.get("train.init_from") or ""
    return next(
        (t for t in ids if init_from and (t.startswith(init_from) or f"/{t}/" in init_from)), None
    )


def are_unhashed_queries_valid(content: bytes) -> bool:
    """Return whether per-query results can be parsed. A record of 0.2.0 has no hash of them."""
    try:
        return bool(safetensors.numpy.load(content))
    except safetensors.SafetensorError:
        return False


def upgrade_checkpoint_header(header: Any) -> dict[str, Any]:
    """Return `header` as a mapping, with its epochs' time as that of the steps if it has no phases.

    That of 0.2.0 is only the learning curve, without a checksum.
    """
    header = {"curve": header} if isinstance(header, list) else header
    step_seconds = sum(point["seconds"] for point in header["curve"])
    return {"phase_seconds": {Phase.STEPS: step_seconds}} | header


def get_loaded_files(sources: Directory, version: str) -> dict[str, str]:
    """Return the files that runs of `version` were listed as loading, with their digests."""
    directory = sources / version / "loaded"
    entries = directory.read_all([name for name in directory.list_names() if name.endswith(".txt")])
    lines = (entry.decode(errors="replace").partition(" ") for entry in entries if entry)
    return {path: file_digest for file_digest, _, path in lines}


def read_loaded_files(sources: Directory, version: str) -> dict[str, bytes | None]:
    """Return the content of `get_loaded_files`, with None for a file that was too large."""
    directory = sources / version / "loaded"
    return {
        path: directory.read(compute_digest(path)) for path in get_loaded_files(sources, version)
    }
