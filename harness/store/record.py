"""The stored data of a trial. Every field that is added later needs a default."""

from collections.abc import Iterator
from datetime import UTC, datetime
from enum import StrEnum
from itertools import count
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from harness.versions import PIPELINE_VERSION, STORE_FORMAT

TrialKind = Literal["trained", "evaluated", "ensemble", "imported", "probe"]
"""`evaluated` is a trained model on other data, under another protocol or with `test.*` settings."""
SEARCH_TRIAL_KIND: TrialKind = "probe"
"""The stored kind of a search trial, which uses no test data and keeps no weights."""

TrialState = Literal["new", "partial", "failed", "done"]
Protocol = Literal["full", "five-fold", "eccv", "cxc"]
ProtocolName = Literal[Protocol, "5k"]
"""A protocol as written in a suite or on the command line."""
DIRECTIONS = ("t2i", "i2t")
METRICS = ("R@1", "R@5", "R@10", "mAP", "mINP")
"""The metrics that every stored result has. Newer results have more."""
TRUNCATED_CAPTIONS_NOTE = "captions cut"
SKIPPED_IMAGES_NOTE = "unusable images skipped"
PINNED_NOTE = "pinned"
NO_GRADIENT_NOTE = "parameters without gradient"
COLLAPSED_NOTE = "collapsed: all pairs came to get nearly the same score"
_MIN_WAIT_SECONDS = 5
_MIN_WAIT_FRACTION = 0.1

Metrics = dict[str, Any]
"""`{"t2i": {"R@1": ...}, "i2t": {...}, "rSum": ...}`, in percent."""

Inputs = dict[str, str]
"""The traced inputs of a run, as a mapping from `KIND:PATH` to digest.

The kinds are `file` for content, `glob` for the names that match a pattern, and `exists`. A
relative path starts at the plug-in's import root.
"""
ABSENT = "absent"


def get_project_files(inputs: Inputs) -> dict[str, str]:
    """Return the digests of the existing files in `inputs` that have a relative path, by path."""
    entries = ((*key.split(":", 1), value) for key, value in inputs.items() if value != ABSENT)
    return {path: value for kind, path, value in entries if kind == "file" and path[0] != "/"}


def have_conflict(first: Inputs, second: Inputs) -> bool:
    """Return whether `first` and `second` have different digests for some input."""
    return any(second.get(key, value) != value for key, value in first.items())


def generate_result_ids(base_id: str) -> Iterator[str]:
    """Yield the ids of successive results of one trial: `base_id`, `base_id-2`, and so on."""
    yield base_id
    yield from (f"{base_id}-{number}" for number in count(2))


def get_wait_fraction(wait_seconds: float, total_seconds: float) -> float:
    """Return the fraction of `total_seconds` spent waiting for data, or 0 if it is negligible."""
    is_reported = wait_seconds > max(_MIN_WAIT_SECONDS, _MIN_WAIT_FRACTION * total_seconds)
    return wait_seconds / total_seconds if is_reported else 0.0


def get_timestamp() -> str:
    """Return the current UTC time in the one stored format. Timestamps are compared as strings."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())


class Target(_FrozenModel):
    """The evaluation data. Results are ranked together only if the last four fields agree."""

    name: str
    root: str
    origin: str
    people: bool = False
    benchmark: str | None = None
    """Set if the split has the size of the official release."""
    split: str = "test"
    protocol: Protocol = "full"
    annotations: str = ""
    images: str | None = None
    """The images' fingerprint. None for imported scores if only the annotations were available."""


class Phase(StrEnum):
    """A part of a trial's time. Each value names a field of `Cost`."""

    STARTUP = "startup_seconds"
    COMPILATION = "compilation_seconds"
    DATA_WAIT = "data_wait_seconds"
    STEPS = "step_seconds"
    VALIDATION = "validation_seconds"
    CHECKPOINTS = "checkpoint_seconds"
    TEST = "test_seconds"


class Cost(_FrozenModel):
    seconds: float
    """The sum of the phases, which are None in results that predate them."""
    first_step_seconds: float | None = None
    gpu_hours: float = 0.0
    peak_memory_bytes: int = 0
    parameters: int = 0
    trained_parameters: int | None = None
    weights_bytes: int = 0
    startup_seconds: float | None = None
    compilation_seconds: float | None = None
    data_wait_seconds: float | None = None
    step_seconds: float | None = None
    validation_seconds: float | None = None
    checkpoint_seconds: float | None = None
    test_seconds: float | None = None
    pairs_per_second: float | None = None
    """The training throughput of all workers, during steps and waits for data."""
    flop_utilization: float | None = None
    """The model FLOP utilization of that throughput, from 0 to 1."""


class InferenceCost(_FrozenModel):
    """The inference cost of a trained model. A FLOP is one multiplication or one addition."""

    parameters: int
    """The number of parameters that encoding and scoring read."""
    image_flops: int
    caption_flops: int
    rerank_flops: int = 0
    """The FLOPs of re-ranking one caption's top `test.rerank` images."""
    caption_tokens: int
    """The length of the caption that was measured, which is the test split's median."""
    image_embedding: int
    """The number of values stored per encoded image."""
    caption_embedding: int
    query_seconds: float
    """The time to encode one caption and retrieve its top images from an encoded gallery."""
    gallery: int
    hardware: str


class SplitProvenance(_FrozenModel):
    """A split that a model's weights were trained or selected on."""

    dataset: str
    split: str
    images: str
    """The fingerprint under which the store keeps the hashes of its images."""
    pairs: int
    benchmark: str | None = None
    """Set if the split has the size of the official release."""
    annotations: str = ""
    """The fingerprint of its captions, if it is known."""
    weight: float = 1.0
    joins_previous: bool = False
    """Whether it was trained on together with the preceding training split, and not before it."""


class SourceDescription(_FrozenModel):
    """An entry of `train_on`."""

    name: str
    root: str
    weight: float
    settings: dict[str, Any]
    """The `data.*` settings that differ from their defaults."""


class Acceptance(_FrozenModel):
    """A declaration that a stored result is also valid for these settings and this code."""

    settings: str
    code: str
    pipeline: int
    when: str
    by_user: bool
    """False if the code is unchanged, and only its version or the model's name differs."""
    inputs: Inputs | None = None
    """The inputs' digests at the time of acceptance. None in store format 1."""

    @property
    def key(self) -> tuple[str, str, int]:
        return self.settings, self.code, self.pipeline


class Record(_FrozenModel):
    format: int = STORE_FORMAT
    trial: str
    kind: TrialKind = "trained"
    state: TrialState = "new"

    # Labels from the suite that first ran the trial.
    variant: str
    model: str
    dataset: str
    trained_on: str | None = None
    seed: int = 0
    config: dict[str, Any] = {}
    train_on: list[SourceDescription] = []
    test_settings: dict[str, Any] | None = None
    """The `data.*` settings of the test dataset, if `config` has those of another dataset."""

    # The base id is a hash of the next four and the seed.
    settings: str = ""
    data: str = ""
    code: str = ""
    pipeline: int = PIPELINE_VERSION

    inputs: Inputs = {}
    """The result is reused only while these inputs are unchanged."""
    supersedes: str | None = None
    """The result whose lost weights this run was meant to restore, but did not reproduce."""
    duplicate_of: str | None = None
    """The result that this store already had when this one was merged in."""
    merge_time: float = 0.0
    """When a duplicate was merged in, in seconds since the epoch. An earlier one is preferred."""

    model_id: str = ""
    """The id of the trained model, which excludes the test split and the protocol."""
    family: str = ""
    start: str | None = None
    """The trial that provided the initial weights."""
    downloads: dict[str, str] = {}
    """The hash of each hub file that provided initial weights."""
    revisions: dict[str, str] = {}
    """The commit of each dataset from the hub."""
    saw: list[SplitProvenance] | None = None
    """The provenance: this trial's training data, then that of its initial weights. None if unknown."""
    leaked: int = 0
    """The number of test images that occur in the splits of `saw`."""
    unchecked: list[str] = []
    """Training datasets whose image hashes are missing, so that `leaked` may be too low."""
    members: list[str] = []
    """The trained trials whose weights an `evaluated` or `ensemble` trial evaluates."""
    member_seeds: list[int] = []
    member_weights: list[str] = []
    """The hashes of the weights that were evaluated. Read it with `legacy.get_member_weights`."""
    retest_of: str | None = None
    """The earlier trial that it repeats, for a metric or a cost that was not measured then."""
    fixed_weights: bool = False
    """It trains nothing and scores with no random weights, so its seed has no effect."""
    target: Target
    notes: list[str] = []
    loading_notes: list[str] = []
    """The subset of `notes` about the loading of the initial weights."""

    metrics: dict[str, Metrics] = {}
    """Under `test`, `val`, `last_epoch` (on the test split), and on request `best_test_epoch`.

    With `test.rerank`, `first_stage` has the test metrics before re-ranking.
    """
    epoch: int | None = None
    selection: str = ""
    """How the epoch was selected."""
    weights: str | None = None
    """The hash of the weights file."""
    queries: str | None = None
    """The hash of the per-query results."""
    cost: Cost | None = None
    inference: InferenceCost | None = None
    environment: dict[str, str] = {}
    finished: str = ""
    error: str | None = None

    # Set when the record is read, and not stored in it.
    accepted: list[Acceptance] = []
    damaged: bool = False

    def copy_with(self, **changes: Any) -> Record:
        """Return a copy with `changes` applied, without validation."""
        return self.model_copy(update=changes)

    @property
    def base_id(self) -> str:
        """The id that all results of this trial share."""
        return self.trial.partition("-")[0]

    @property
    def precedence(self) -> tuple[bool, float, str]:
        """A sort key. Of several results of one trial, tables use the one with the largest key."""
        return self.state == "done", -self.merge_time, self.finished

    @property
    def version(self) -> str:
        return f"{self.code[:7]}.{self.pipeline}"

    @property
    def training_splits(self) -> list[SplitProvenance]:
        return [provenance for provenance in self.saw or [] if provenance.split == "train"]

    def get_latest_inputs(self) -> Inputs:
        """Return the inputs of the latest acceptance, or else those of the run."""
        return (self.accepted[-1].inputs if self.accepted else None) or self.inputs

    def get_section(self, section: str) -> dict[str, Any]:
        """Return the settings in `config` under `section`, without that prefix."""
        prefix = f"{section}."
        return {k.removeprefix(prefix): v for k, v in self.config.items() if k.startswith(prefix)}

    def get_test_settings(self) -> dict[str, Any]:
        """Return the `data.*` settings of the dataset that `target` names."""
        return self.get_section("data") if self.test_settings is None else self.test_settings

    @property
    def fingerprints(self) -> set[str]:
        """The image fingerprints of the training, validation and test splits."""
        return {provenance.images for provenance in self.saw or []} | {self.target.images or ""}


class RecordPatch(_FrozenModel):
    """Information added to a trial after its record was written."""

    accepted: list[Acceptance] = []
    saw: list[SplitProvenance] | None = None
    leaked: int = 0
    unchecked: list[str] = []

    @classmethod
    def from_provenance(cls, record: Record) -> RecordPatch:
        return cls(saw=record.saw, leaked=record.leaked, unchecked=record.unchecked)

    def merge_with(self, newer: RecordPatch) -> RecordPatch:
        """Return a patch with the acceptances of both, and the provenance of `newer` if it has any."""
        existing = [(acceptance.key, acceptance.inputs) for acceptance in self.accepted]
        added = [
            acceptance
            for acceptance in newer.accepted
            if (acceptance.key, acceptance.inputs) not in existing
        ]
        base = self if newer.saw is None else newer
        return base.model_copy(update={"accepted": self.accepted + added})

    def apply_to(self, record: Record) -> Record:
        if self.saw is not None:
            record = record.copy_with(saw=self.saw, leaked=self.leaked, unchecked=self.unchecked)
        return record.copy_with(accepted=self.accepted)


class Epoch(_FrozenModel):
    """One point of the learning curve."""

    epoch: int
    losses: dict[str, float]
    lr: float
    seconds: float
    data_wait_seconds: float = 0.0
    val: Metrics | None = None
    test: Metrics | None = None
    collapsed: bool = False
    parameters_without_gradient: list[str] = []

    def get_validation_score(self, metric_name: str) -> float:
        assert self.val is not None
        return get_metric(self.val, metric_name)


def get_metric(metrics: Metrics, name: str) -> float:
    """Return the metric `name`, such as `t2i R@1` or `rSum`. The default direction is `t2i`."""
    if name == "rSum":
        return metrics[name]
    direction, _, metric_name = name.rpartition(" ")
    return metrics[direction or "t2i"][metric_name]


def average_metrics(values: list[Any]) -> Any:
    """Return the mean of each metric that all of `values` have."""
    if isinstance(values[0], dict):
        common_keys = [key for key in values[0] if all(key in value for value in values)]
        return {key: average_metrics([value[key] for value in values]) for key in common_keys}
    return sum(values) / len(values)


def compute_mean_cost(records: list[Record], name: str) -> float | None:
    """Return the mean of the field `name` of `Cost`, over the `records` that measured it."""
    values = [getattr(record.cost, name, None) for record in records]
    measured = [value for value in values if value is not None]
    return fmean(measured) if measured else None


def flatten_metrics(metrics: Metrics) -> dict[str, float]:
    """Return `metrics` by full name. An older result lacks the metrics that were added since."""
    flat = {
        f"{direction} {name}": value
        for direction in DIRECTIONS
        for name, value in metrics[direction].items()
    }
    return flat | {"rSum": metrics["rSum"]}
