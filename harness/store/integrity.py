"""Checksums that detect damaged records and per-query results."""

import hashlib
import json
from contextlib import suppress

from pydantic import ValidationError

from harness.errors import InvalidInputError
from harness.versions import STORE_FORMAT

from .legacy import are_unhashed_queries_valid
from .record import Record, Target

_CHECKSUM_PREFIX = b',\n "checksum": "'


def compute_bytes_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def serialize_record(record: Record) -> bytes:
    """Return `record` as JSON whose last field is a checksum of the preceding text."""
    text = record.model_dump_json(indent=1, exclude={"accepted", "damaged"}).encode()
    body = text.removesuffix(b"\n}")
    return body + _CHECKSUM_PREFIX + compute_bytes_digest(body).encode() + b'"\n}'


def require_supported_format(version: object, store_uri: str) -> None:
    """Raise `InvalidInputError` if the store format `version` is newer than `STORE_FORMAT`."""
    if isinstance(version, int) and version > STORE_FORMAT:
        raise InvalidInputError(
            f"The store {store_uri} has format {version}, from a newer harness. "
            f"This one reads up to format {STORE_FORMAT}: upgrade it."
        )


def deserialize_record(trial_id: str, content: bytes, store_uri: str) -> Record:
    """Parse `content`. Return a damaged placeholder if it is invalid or fails its checksum."""
    try:
        record = Record.model_validate_json(content)
    except ValidationError:
        with suppress(ValueError, AttributeError):
            require_supported_format(json.loads(content).get("format"), store_uri)
        return create_placeholder_record(trial_id, "its record cannot be read")
    require_supported_format(record.format, store_uri)
    body, has_checksum, checksum = content.rpartition(_CHECKSUM_PREFIX)
    if has_checksum and not checksum.startswith(compute_bytes_digest(body).encode()):
        return create_placeholder_record(trial_id, "its record does not match its checksum")
    return record


def mark_damaged(record: Record, reason: str) -> Record:
    error = f"Damaged: {reason}. `harness run` of its suite recomputes it."
    return record.copy_with(state="failed", error=error, damaged=True)


def create_placeholder_record(trial_id: str, reason: str) -> Record:
    """Return a damaged record that represents the unreadable or missing record of `trial_id`."""
    labels = dict.fromkeys(("variant", "model", "dataset"), "unknown")
    target = Target(name="unknown", root="", origin="real")
    return mark_damaged(
        Record.model_validate({"trial": trial_id, "target": target, **labels}), reason
    )


def verify_query_results(record: Record, queries: bytes | None) -> Record:
    """Return `record`, marked as damaged if the file content `queries` is missing or corrupt."""
    if queries is None:
        return mark_damaged(record, "its per-query results are missing")
    if record.queries is not None:
        is_valid = compute_bytes_digest(queries) == record.queries
    else:
        is_valid = are_unhashed_queries_valid(queries)
    return record if is_valid else mark_damaged(record, "its per-query results are corrupt")
