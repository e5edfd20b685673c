"""The directory layout of a store, and access to its records."""

import copy
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import StrEnum
from pathlib import Path

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter, ValidationError

from harness.errors import InvalidInputError, format_error, format_list
from harness.utils.hashing import compute_digest
from harness.versions import STORE_FORMAT

from . import integrity
from .directory import Directory
from .record import SEARCH_TRIAL_KIND, Epoch, Record, RecordPatch
from .source_archive import SourceArchive

RECORD_FILE = "record.json"
CURVE_FILE = "curve.json"
QUERIES_FILE = "queries.safetensors"
WEIGHTS_FILE = "weights.safetensors"
SEARCH_COLLECTION = "probes"
CHECKPOINT_FILE = "checkpoint.safetensors"
INPUTS_FILE = "inputs.json"
LOG_FILE = "log.txt"
PROFILE_FILE = "profile.json"
TRACKERS_DIRECTORY = "trackers"
_MARKER_FILE = "store.json"
_CURVE_ADAPTER = TypeAdapter(list[Epoch])
_VERIFY_BATCH_SIZE = 64


class WeightsProblem(StrEnum):
    GONE = "gone"
    DAMAGED = "damaged"


class Store:
    def __init__(self, location: str | Path) -> None:
        self.root = Directory.from_location(location)
        with self._translate_errors():
            marker = self.root.read(_MARKER_FILE)
            self.exists = marker is not None or bool(self.list_ids())
            with suppress(ValueError, AttributeError):  # every record also states its format
                integrity.require_supported_format(
                    json.loads(marker or "{}").get("format"), self.root.uri
                )

    @property
    def sources(self) -> SourceArchive:
        return SourceArchive(self.root)

    @property
    def patches(self) -> Directory:
        return self.root / "addenda"

    @property
    def tensorboard(self) -> Directory:
        return self.root / "tensorboard"

    def with_fence(self, fence: Callable[[], None] | None) -> Store:
        """Return this store with `fence` called before each write. See `DirectoryLock.fence`."""
        fenced_store = copy.copy(self)
        fenced_store.root = replace(self.root, fence=fence)
        return fenced_store

    def get_tensorboard_runs(self, record: Record) -> list[str]:
        return [name for name in self.tensorboard.list_names() if name.endswith(record.trial)]

    def create(self) -> None:
        """Create the store if necessary, and verify that it is writable."""
        with self._translate_errors():
            self.root.write(_MARKER_FILE, json.dumps({"format": STORE_FORMAT}))
        self.exists = True

    def get_directory(self, record: Record) -> Directory:
        return self.root / _get_collection(record) / record.trial

    def list_ids(self, collection: str = "trials") -> list[str]:
        return [name for name in (self.root / collection).list_names() if not name.startswith(".")]

    def get_records(
        self, ids: Iterable[str], collection: str = "trials", verify_results: bool = True
    ) -> dict[str, Record]:
        """Return the existing records of `ids` in `collection`, by id.

        A damaged trial is returned as failed. Per-query results are read only if `verify_results`.
        """
        trial_ids = list(dict.fromkeys(ids))
        directory = self.root / collection
        with self._translate_errors():
            contents = directory.read_all([f"{trial_id}/{RECORD_FILE}" for trial_id in trial_ids])
            records = {
                trial_id: integrity.deserialize_record(trial_id, content, self.root.uri)
                for trial_id, content in zip(trial_ids, contents, strict=True)
                if content is not None
            }
            if verify_results and collection == "trials":
                self._verify_results(trial_ids, records)
            return self._apply_patches(records)

    def _verify_results(self, trial_ids: list[str], records: dict[str, Record]) -> None:
        """Mark the trials with a missing record or invalid per-query results as damaged in `records`."""
        finished_ids = [t for t in trial_ids if t not in records or records[t].state == "done"]
        for start in range(0, len(finished_ids), _VERIFY_BATCH_SIZE):
            batch_ids = finished_ids[start : start + _VERIFY_BATCH_SIZE]
            results = (self.root / "trials").read_all(
                [f"{trial_id}/{QUERIES_FILE}" for trial_id in batch_ids]
            )
            for trial_id, queries in zip(batch_ids, results, strict=True):
                if trial_id in records:
                    records[trial_id] = integrity.verify_query_results(records[trial_id], queries)
                elif queries is not None:
                    records[trial_id] = integrity.create_placeholder_record(
                        trial_id, "its record is missing"
                    )

    def _apply_patches(self, records: dict[str, Record]) -> dict[str, Record]:
        names = self.patches.list_names() if records else []
        trial_ids = [
            trial_id for name in names if (trial_id := name.removesuffix(".json")) in records
        ]
        contents = self.patches.read_all([f"{trial_id}.json" for trial_id in trial_ids])
        for trial_id, content in zip(trial_ids, contents, strict=True):
            records[trial_id] = _parse_patch(content).apply_to(records[trial_id])
        return records

    def add_patch(self, trial_id: str, patch: RecordPatch) -> None:
        """Merge `patch` into the patch file of `trial_id`. The record file is not modified."""
        merged_patch = _parse_patch(self.patches.read(f"{trial_id}.json")).merge_with(patch)
        self.patches.write(f"{trial_id}.json", merged_patch.model_dump_json(indent=1))

    def list_records(self, verify_results: bool = True) -> list[Record]:
        with self._translate_errors():
            return list(self.get_records(self.list_ids(), verify_results=verify_results).values())

    def find_record(self, prefix: str) -> Record:
        """Return the one trial whose id starts with `prefix`, or raise `InvalidInputError`.

        A prefix keeps naming a trial's first result after numbered ones have been added.
        """
        names = [name for name in self.list_ids() if prefix and name.startswith(prefix)]
        names = [name for name in names if name.rpartition("-")[0] not in names]
        records = self.get_records([prefix] if prefix in names else names)
        if len(records) > 1:
            raise InvalidInputError(f"Several trials start with {prefix}:{format_list([*records])}")
        if not records:
            raise InvalidInputError(
                f"No trial {prefix} in {self.root.uri}. `harness results` lists them."
            )
        return next(iter(records.values()))

    def find_finished_record(self, prefix: str) -> Record:
        """Return `find_record(prefix)`. Raise `InvalidInputError` if it is damaged or unfinished."""
        record = self.find_record(prefix)
        if record.damaged:
            raise InvalidInputError(f"The trial {record.trial} cannot be used. {record.error}")
        if record.state != "done":
            raise InvalidInputError(f"The trial {record.trial} is {record.state}, not done.")
        return record

    def reload_record(self, record: Record) -> Record | None:
        return self.get_records([record.trial], _get_collection(record)).get(record.trial)

    def save_record(self, record: Record) -> None:
        self.get_directory(record).write(RECORD_FILE, integrity.serialize_record(record))

    def load_curve(self, record: Record) -> list[Epoch]:
        """Return the learning curve of `record`, or [] if it is damaged. No result depends on it."""
        try:
            return _CURVE_ADAPTER.validate_json(self.get_directory(record).read(CURVE_FILE) or "[]")
        except ValidationError:
            return []

    def save_curve(self, record: Record, curve: list[Epoch]) -> None:
        self.get_directory(record).write(CURVE_FILE, _CURVE_ADAPTER.dump_json(curve))

    def load_queries(self, record: Record) -> dict[str, np.ndarray]:
        content = self.get_directory(record).read(QUERIES_FILE)
        if content is None:
            raise InvalidInputError(
                f"{self.get_directory(record).get_path(QUERIES_FILE)} is missing from the store."
            )
        return safetensors.numpy.load(content)

    def save_queries(self, record: Record, queries: dict[str, np.ndarray]) -> Record:
        """Store the per-query results `queries`, and return `record` with their hash."""
        content = safetensors.numpy.save(queries)
        self.get_directory(record).write(QUERIES_FILE, content)
        return record.copy_with(queries=integrity.compute_bytes_digest(content))

    def check_weights(self, record: Record, download: bool = False) -> WeightsProblem | None:
        """Return the problem with the weights file of `record`, or None if it is valid.

        A local file's hash is cached. On S3, only the size is compared unless `download`.
        """
        directory = self.get_directory(record)
        size = directory.get_size(WEIGHTS_FILE)
        if size is None:
            return WeightsProblem.GONE
        if directory.is_local or download:
            with directory.open_for_reading(WEIGHTS_FILE) as path:
                actual_digest = directory.hash_file(path)
            return None if actual_digest == record.weights else WeightsProblem.DAMAGED
        return None if record.cost and size == record.cost.weights_bytes else WeightsProblem.DAMAGED

    def find_successor(self, record: Record) -> Record | None:
        """Return the finished result that was meant to restore `record` but gave different weights."""
        ids = (name for name in self.list_ids() if name.startswith(f"{record.base_id}-"))
        results = (result for result in self.get_records(ids).values() if result.state == "done")
        return next((result for result in results if result.supersedes == record.trial), None)

    def load_image_hashes(self, fingerprint: str) -> np.ndarray | None:
        """Return the content hashes of the images of the split `fingerprint`, or None if unavailable."""
        content = (self.root / "seen").read(f"{fingerprint}.safetensors")
        try:
            return safetensors.numpy.load(content)["images"] if content else None
        except safetensors.SafetensorError:
            return None

    def save_image_hashes(self, fingerprint: str, hashes: np.ndarray) -> None:
        content = safetensors.numpy.save({"images": hashes})
        name = f"{fingerprint}.safetensors"
        if (self.root / "seen").get_size(name) != len(content):
            (self.root / "seen").write(name, content)

    def load_download_digests(self) -> dict[str, str]:
        """Return, for each hub name, the hash of its content when a trial first used it."""
        directory = self.root / "downloads"
        contents = directory.read_all(
            [name for name in directory.list_names() if not name.startswith(".")]
        )
        entries = (content.decode().partition(" ") for content in contents if content)
        return {name: file_digest for file_digest, _, name in entries}

    def save_download_digest(self, name: str, file_digest: str) -> None:
        (self.root / "downloads").write(compute_digest(name), f"{file_digest} {name}")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Re-raise a storage error within the block as `InvalidInputError`."""
        try:
            yield
        except InvalidInputError:
            raise
        except (
            Exception
        ) as error:  # S3 clients raise many exception types with no common base class
            raise InvalidInputError(
                f"Cannot use the store {self.root.uri}: {format_error(error)}"
            ) from error


def _get_collection(record: Record) -> str:
    return SEARCH_COLLECTION if record.kind == SEARCH_TRIAL_KIND else "trials"


def _parse_patch(content: bytes | None) -> RecordPatch:
    try:
        return RecordPatch.model_validate_json(content or "{}")
    except ValidationError:  # the result then counts as outdated again, which `plan` reports
        return RecordPatch()
