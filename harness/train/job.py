"""The description of a trial that a worker receives, and the progress that it reports."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.data.source import PinnedData
from harness.evaluation.settings import EvaluationSettings
from harness.fingerprint.code.snapshot_importer import collect_inputs, load_class
from harness.fingerprint.code.version import ClassCode
from harness.model.spec import ModelSettings, Needs
from harness.settings import AugmentSettings, TrainSettings
from harness.store.record import Inputs, Record, SplitProvenance
from harness.store.store import Store


@dataclass(frozen=True)
class InitialWeights:
    """The weights that training starts from."""

    source: Record | Path
    digest: str
    provenance: list[SplitProvenance]
    code: ClassCode | None = None
    """The code of their model, which loads the pretrained weights that they omit."""

    @property
    def trial_id(self) -> str | None:
        return self.source.trial if isinstance(self.source, Record) else None

    @property
    def name(self) -> str:
        return self.source.trial if isinstance(self.source, Record) else self.source.name


@dataclass(frozen=True)
class Job:
    """Everything that a worker needs to run the trial of `record`."""

    record: Record
    code: ClassCode
    model: dict[str, Any]
    train: TrainSettings
    augment: AugmentSettings
    data: PinnedData
    initial_weights: InitialWeights | None = None
    reused_record: Record | None = None
    """A trial of the same trained model, whose weights only need to be tested."""
    excluded_levels: tuple[str, ...] = ()
    """Fast-path levels that crashed or hung the process of an earlier attempt."""
    downloads: dict[str, str] = field(default_factory=dict)
    """The expected digests of the hub's files, if they were known at planning time."""
    test: EvaluationSettings = field(default_factory=EvaluationSettings)
    source_data: PinnedData | None = None
    """With `test.*` settings: the model's validation split, and its training split for a query bank."""

    def load_settings(self) -> ModelSettings:
        return load_class(self.code).model_validate(self.model)

    def get_needs(self) -> Needs:
        return self.test.get_model_needs(self.load_settings())

    def collect_inputs(self, store: Store) -> Inputs:
        """Return what the model's code has used so far, apart from files that are in its id."""
        values = (self.model[name] for name in self.load_settings().file_names())
        files = [Path(value) for value in values if value and Path(value).is_absolute()]
        return collect_inputs(self.code, [Path(store.root.uri), *files])

    @property
    def is_training(self) -> bool:
        return not (self.record.members or self.reused_record) and self.train.epochs > 0


@dataclass(frozen=True)
class Progress:
    epochs: float
    """Completed epochs, including the fraction of the current one."""
    score: float | None = None
    """The validation metric, reported once at the end of each epoch."""
    fallback_level: str | None = None
    """The current fast-path level, if it is not the fastest one."""
    step: int = 0
    """Optimizer steps taken, over all epochs."""
    total_steps: int = 0
    losses: dict[str, float] | None = None
    """The mean of each loss over recent steps. On a GPU the values lag by one report."""
    parameters_without_gradient: tuple[str, ...] = ()
    """Cumulative over all finished epochs, since a sweep does not receive every `Progress`."""
    data_wait_fraction: float = 0.0
    """The fraction of this epoch spent waiting for data, if it is not negligible."""
