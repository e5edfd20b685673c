"""The checks that a node passes before it trains, and the filling of its caches."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from harness.data.prepare import PreparedDataset
from harness.data.source import DataSource
from harness.data.validation import check_dataset
from harness.doctor.checklists import Requirements, run_quick_checks
from harness.errors import InvalidInputError, format_list
from harness.model.tensor_files import read_shapes
from harness.planning.space import (
    Caller,
    estimate_store_bytes,
    estimate_weights_bytes,
    get_size_key,
)
from harness.store.locks import acquire_lock, is_locked
from harness.store.record import Record
from harness.store.store import Store
from harness.train.job import Job
from harness.utils.cache import require_disk_space
from harness.utils.console import print_message
from harness.versions import PIPELINE_VERSION
from harness.worker.calls import IsolatedCaller
from harness.worker.fork_client import NO_GPU_VARIABLES


@dataclass(frozen=True)
class Preparation:
    notes: list[str]
    weights_bytes: dict[str, int]
    """The size of the weights for each key from `get_size_key`."""

    def report_and_check_space(self, jobs: list[Job], concurrency: int, store: Store) -> None:
        """Print the notes, and raise an error if a local `store` lacks the space for `jobs`."""
        for note in self.notes:
            print_message(note)
        if store.root.is_local:
            training_jobs = [job for job in jobs if not job.record.members]
            sizes = [self.weights_bytes.get(get_size_key(job), 0) for job in training_jobs]
            required_bytes = estimate_store_bytes(sizes, concurrency)
            require_disk_space(
                Path(store.root.uri), required_bytes, "this sweep (see `harness prune`)"
            )


def select_representative_jobs(jobs: list[Job]) -> list[Job]:
    """Return a small subset of `jobs` that covers all of their requirements."""
    jobs_by_requirements = {}
    for job in jobs:
        settings = job.load_settings()
        files = [job.model[name] for name in settings.file_names()]
        jobs_by_requirements[
            get_size_key(job),
            job.record.data,
            job.get_needs(),
            repr([files, job.train.init_from]),
        ] = job
    return list(jobs_by_requirements.values())


def check_data(sources: Iterable[DataSource], jobs: list[Job]) -> None:
    for source in sources:
        settings = source.dataset.model_dump()
        used_data = [
            data
            for job in jobs
            for data in (*job.data.parts, *(job.source_data.parts if job.source_data else ()))
            if (data.root, data.settings) == (source.root, settings)
        ]
        splits = [
            name for name in source.split_names if any(name in data.splits for data in used_data)
        ]
        findings = check_dataset(source, splits)
        findings.raise_for_faults(source.dataset.name)
        for warning in findings.warnings if splits else []:
            print_message(f"{source.dataset.name}: {warning}")


def _describe_successor(record: Record, store: Store) -> str:
    successor = store.find_successor(record)
    if successor is None:
        return ""
    return f", and training it again gave other weights. Set train.init_from to {successor.trial}"


def require_weights(store: Store, jobs: list[Job], retrained_ids: set[str]) -> None:
    """Raise InvalidInputError if the initial weights of one of `jobs` are missing or corrupt.

    Trials in `retrained_ids` are exempt, since this sweep retrains them first.
    """
    sources = [job.initial_weights.source for job in jobs if job.initial_weights]
    source_records = [source for source in sources if isinstance(source, Record)]
    required_records = {r.trial: r for r in source_records if r.state == "done"}
    problems = [
        f"{record.trial} ({record.variant} on {record.dataset}): its weights are {problem}"
        + _describe_successor(record, store)
        for record in required_records.values()
        if record.trial not in retrained_ids and (problem := store.check_weights(record))
    ]
    if problems:
        raise InvalidInputError(
            "This suite starts from trials of another. `harness run --restore-weights` of that "
            f"suite trains them again:{format_list(problems)}"
        )


def prepare_shared_data(jobs: list[Job]) -> None:
    """Tokenize and parse the data of `jobs` once, so that a cluster's nodes only copy the result."""
    for job in select_representative_jobs(jobs):
        for data in filter(None, (job.data, job.source_data)):
            PreparedDataset(data, job.get_needs(), may_decode=False)


def prepare_machine(jobs: list[Job], call: Caller) -> Preparation:
    """Fill this machine's caches. Models are built through `call`, since they may crash."""
    notes: dict[str, None] = {}
    sizes = {}
    for job in jobs:
        settings = job.load_settings()
        data = PreparedDataset(job.data, job.get_needs())
        if job.source_data:
            PreparedDataset(job.source_data, job.get_needs())
        # A renumbered vocabulary comes with stored weights, which only the trial reads.
        is_vocabulary_deferred = settings.needs().renumbers_tokens and (
            job.record.members or job.initial_weights
        )
        vocabulary = None if is_vocabulary_deferred else data.get_info().vocabulary
        notes |= {f"{job.record.dataset}: {note}.": None for note in data.collect_notes(vocabulary)}
        if not job.record.members:
            settings.fetch()
            sizes[get_size_key(job)] = estimate_weights_bytes(job, call)
        if job.initial_weights and isinstance(job.initial_weights.source, Path):
            read_shapes(job.initial_weights.source)  # raises an error if the file cannot be read
    return Preparation(list(notes), sizes)


_VERSION_MATCHED_PACKAGES = (
    "retrieval-harness",
    "torch",
    "deepspeed",
    "open_clip_torch",
    "transformers",
)


def _get_versions() -> dict[str, str]:
    versions = {
        name: metadata.version(name).partition("+")[0] for name in _VERSION_MATCHED_PACKAGES
    }
    return versions | {"pipeline": str(PIPELINE_VERSION)}


@dataclass(frozen=True)
class NodeReport:
    devices: str
    warnings: list[str]
    preparation: Preparation

    def print_summary(self, node_name: str) -> None:
        print_message(f"Training on {node_name}: {self.devices}.")
        for line in self.warnings:
            print_message(f"  {line}")


@dataclass(frozen=True)
class NodeInspection:
    jobs: list[Job]
    """A small subset of the sweep's jobs that covers all of their requirements."""
    store: Store
    requirements: Requirements
    stall_seconds: float
    versions: dict[str, str] = field(default_factory=_get_versions)

    def inspect_local_machine(self, call: Caller | None = None) -> NodeReport:
        """Check this machine and fill its caches. `call` runs model code, by default in a subprocess."""
        devices, checks = run_quick_checks(self.store, self.requirements)
        if problems := [check.detail for check in checks if not check.ok]:
            raise InvalidInputError(" ".join(problems))
        variables = {} if self.requirements.needs_gpus else NO_GPU_VARIABLES
        with closing(IsolatedCaller(self.stall_seconds, variables)) as isolated:
            preparation = prepare_machine(self.jobs, call or isolated)
        return NodeReport(
            devices, [check.detail for check in checks if check.is_warning], preparation
        )

    def inspect_remote_node(self, marker_id: str) -> NodeReport:
        """Verify this node's versions and that it sees the marker `marker_id`, then inspect it."""
        for name, version in _get_versions().items():
            if version != self.versions[name]:
                raise InvalidInputError(
                    f"it has {name} {version}, and this machine has {self.versions[name]}."
                )
        root = self.store.root
        directory = root / "checks" / marker_id
        if directory.read("mark") is None:
            raise InvalidInputError(
                f"it cannot see the store {root.uri}. Use a shared directory or S3."
            )
        if root.is_local and not is_locked(directory):
            raise InvalidInputError(
                f"it does not see this machine's locks in {root.uri}, so two nodes could train "
                "one trial. Mount it without Lustre's `localflock` and NFS's `nolock` or "
                "`local_lock`, or use S3."
            )
        return self.inspect_local_machine()


@contextmanager
def create_store_marker(store: Store) -> Iterator[str]:
    """Create a file and a lock in `store` that every node must see, and yield their id."""
    marker_id = uuid.uuid4().hex
    directory = store.root / "checks" / marker_id
    with ExitStack() as exit_stack:
        directory.write("mark", "")
        if directory.is_local:
            exit_stack.callback(directory.remove_all)
            exit_stack.enter_context(acquire_lock(directory))
        else:
            exit_stack.callback(directory.remove, "mark")
        yield marker_id
