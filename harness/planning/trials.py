"""Construction of trials from resolved settings, each with its id and its job."""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from harness.data.dataset import Dataset
from harness.errors import InvalidInputError
from harness.fingerprint.code.version import get_class_code
from harness.fingerprint.downloads import DownloadTracker
from harness.fingerprint.ids import (
    assign_trial_id,
    compute_data_key,
    compute_evaluation_keys,
    compute_model_id,
)
from harness.fingerprint.matching import CurrentCode, MatchKind, TrainingInputs
from harness.fingerprint.provenance import LeakDetector
from harness.fingerprint.settings import get_pipeline_version
from harness.store.record import (
    SEARCH_TRIAL_KIND,
    ProtocolName,
    Record,
    SourceDescription,
    SplitProvenance,
    TrialKind,
)
from harness.store.store import Store
from harness.suite.expand import Expansion
from harness.suite.rows import DatasetReference, Row, StoredRow
from harness.train.job import InitialWeights, Job
from harness.utils.hashing import compute_digest
from harness.versions import PIPELINE_VERSION

from .fixed_weights import has_fixed_weights
from .initial_weights import InitialWeightsResolver
from .pinning import DataPin, DataPinner, DataUsage


@dataclass(frozen=True)
class Trial:
    record: Record
    """The stored record, with this suite's labels. A new trial has only the labels."""
    row: Row | StoredRow
    job: Job | None
    """None if the data is missing, and for a stored result that the suite only refers to."""
    training: TrainingInputs | None = None
    """None for a trial that only evaluates."""
    is_in_tables: bool = True
    """False for a model that is trained only to be evaluated by another trial."""
    match_kind: MatchKind = MatchKind.SAME
    planned_record: Record | None = None
    """The record as planned from the suite alone, if `record` is a stored one."""
    outdated_record: Record | None = None
    """An unused result of the same experiment from older code."""
    is_data_ambiguous: bool = False
    """Whether the data is missing and no stored dataset is a certain match."""
    current_code: CurrentCode | None = None
    """The model's code. None for a stored result that the suite only refers to."""
    members: tuple[Record, ...] = ()
    """The results whose weights it evaluates."""
    parent: Trial | None = None
    """The trial of another variant whose weights it starts from."""

    @property
    def waits_for(self) -> list[Record]:
        """The unfinished trials whose weights it needs. With a parent among them, its id is provisional."""
        records = (*self.members, *([self.parent.record] if self.parent else ()))
        return [] if self.record.state == "done" else [r for r in records if r.state != "done"]

    def with_id(self, trial_id: str) -> Trial:
        record = self.record.copy_with(trial=trial_id)
        return replace(self, record=record, job=self.job and replace(self.job, record=record))

    def get_changed_inputs(self) -> str:
        """Return the paths of the inputs that changed since `outdated_record` ran, for a message."""
        if not (self.outdated_record and self.current_code):
            return ""
        keys = self.current_code.snapshot.get_changed_keys(self.outdated_record.inputs)
        return ", ".join(key.partition(":")[2] for key in keys)

    @property
    def is_outdated(self) -> bool:
        return self.match_kind is MatchKind.OLDER

    @property
    def swept_values(self) -> dict[str, Any]:
        """The row's swept values. A trial that only trains omits `test.*`, which does not affect it."""
        swept = self.row.swept_values
        return {k: v for k, v in swept.items() if self.is_in_tables or not k.startswith("test.")}

    @property
    def is_result_missing(self) -> bool:
        """Whether it stands for a stored result that the suite names and the store lacks."""
        return isinstance(self.row, StoredRow) and self.record.state == "new"

    @property
    def is_data_missing(self) -> bool:
        return self.job is None and isinstance(self.row, Row)


class TrialFactory:
    def __init__(self, store: Store, expansion: Expansion, may_download: bool = False) -> None:
        self.store = store
        self.expansion = expansion
        self.rank_count = expansion.suite.resources.rank_count
        self.leak_detector = LeakDetector(store)
        self.pinner = DataPinner(store, self.leak_detector, may_download)
        self.weights_resolver = InitialWeightsResolver(
            store, expansion.registry, self.leak_detector
        )
        self.downloads = DownloadTracker(store)
        self._code_by_family: dict[type, CurrentCode] = {}

    def get_current_code(self, job: Job) -> CurrentCode:
        name = (job.code.module, job.code.name)
        return next(
            c for c in self._code_by_family.values() if (c.code.module, c.code.name) == name
        )

    def attach_side_files(self, job: Job) -> Job:
        """Return `job` with the side files that are known by now, as they were first read."""
        return replace(job, code=self.get_current_code(job).get_portable_code())

    def _pin_row_data(self, row: Row, usage: DataUsage) -> DataPin:
        """Pin the dataset of `row` or, under `train_on`, its sources and its first test set."""
        location = f"The variant {row.name}"
        if not row.sources:
            row.config.require_compatible_dataset(row.config.data, location)
            return self.pinner.pin_dataset(row.config.data, row.data.root, usage).with_label(
                row.data.label
            )
        test_dataset = self.expansion.get_test_dataset(row.targets[0])
        row.config.require_compatible_dataset(test_dataset, location)
        test_pin = None
        if usage.is_testing:
            test_pin = self.pinner.pin_dataset(test_dataset, row.targets[0].root, DataUsage())
            if not (usage.is_training or usage.needs_training_split):
                return test_pin
        source_pins = []
        for source, dataset in zip(row.sources, row.source_datasets, strict=True):
            row.config.require_compatible_dataset(dataset, location)
            pin = self.pinner.pin_dataset(
                dataset, source.data.root, replace(usage, is_testing=False)
            )
            source_pins.append(pin.with_label(source.data.label))
        return self.pinner.combine_pins(source_pins, [s.weight for s in row.sources], test_pin)

    def _describe_data(
        self, row: Row, choice: DatasetReference, dataset: Dataset
    ) -> dict[str, Any]:
        """Return the fields of a record of `row` that name its data. It is tested on `choice`."""
        is_trained = row.config.train.epochs > 0 or not row.sources
        is_transfer = is_trained and choice.label != row.training_label
        sources = [
            SourceDescription(
                name=source_dataset.name,
                root=self.pinner.get_root_name(source.data.root),
                weight=source.weight,
                settings=_get_changed_settings(source_dataset),
            )
            for source, source_dataset in zip(row.sources, row.source_datasets, strict=True)
        ]
        return {
            "dataset": choice.label,
            "trained_on": row.training_label if is_transfer else None,
            "train_on": sources if is_trained else [],
            "test_settings": dataset.model_dump(mode="json") if is_transfer or sources else None,
        }

    def _resolve_initial_weights(
        self, row: Row, seed: int, parent: Trial | None
    ) -> InitialWeights | None:
        if parent:
            return self.weights_resolver.resolve_parent(parent.record)
        if row.stored_parents:
            return self.weights_resolver.resolve_by_seed(row.stored_parents, seed)
        name = row.config.train.init_from
        try:
            return self.weights_resolver.resolve_weights(name) if name else None
        except InvalidInputError as error:
            if matches := get_close_matches(name or "", self.expansion.suite.variants, n=1):
                raise InvalidInputError(
                    f"{error} Did you mean the variant {matches[0]}?"
                ) from error
            raise

    def get_test_sets(self, row: Row) -> list[tuple[DatasetReference, Dataset]]:
        """Return the datasets that `row` is tested on. A training trial tests on the first."""
        row_data = [] if row.sources else [(row.data, row.config.data)]
        other_choices = (*row.targets, *self.expansion.test_on)
        return row_data + [(c, self.expansion.get_test_dataset(c)) for c in other_choices]

    def create_training_trial(
        self, row: Row, seed: int, kind: TrialKind = "trained", parent: Trial | None = None
    ) -> Trial:
        """Return the trial that trains `row` with `seed`. It has no job if the data is missing."""
        config = row.config
        usage = DataUsage(
            config.train.epochs > 0,
            config.needs.renumbers_tokens,
            is_testing=kind != SEARCH_TRIAL_KIND,
            columns=tuple(config.needs.columns),
        )
        if not (usage.is_testing or usage.is_training):
            raise InvalidInputError(f"A search needs training, and {row.name} trains for 0 epochs.")
        pin = self._pin_row_data(row, usage)
        if pin.splits and not usage.is_testing and "val" not in pin.splits:
            raise InvalidInputError(
                f"A search needs a validation split, and {row.training_label} has none. "
                "Set data.val_identities to hold out identities from its training split."
            )
        self._validate_batch_size(row, pin)
        initial_weights = self._resolve_initial_weights(row, seed, parent)
        family = config.model.family()
        if family not in self._code_by_family:
            self._code_by_family[family] = CurrentCode(get_class_code(family), self.store)
        current_code = self._code_by_family[family]
        downloads, changed_downloads = self.downloads.get_digests(config.model)
        weights_digest = initial_weights.digest if initial_weights else None
        training = TrainingInputs(
            config.get_effective_settings(
                compute_digest(weights_digest, changed_downloads)
                if changed_downloads
                else weights_digest
            ),
            current_code,
            pin.splits,
            config.needs,
        )
        has_parent_per_seed = len(row.stored_parents) > 1 or (
            bool(
                parent
                and row.parent
                and len(row.parent.seeds) > 1
                and not parent.record.fixed_weights
            )
        )
        record = Record(
            trial="",
            kind=kind,
            variant=row.name,
            model=config.model.name,
            seed=seed,
            config=config.training_values,
            settings=training.settings.compute_key(kind),
            data=pin.key,
            code=current_code.code.version,
            pipeline=get_pipeline_version(config.model, config.augment)
            if usage.is_training
            else PIPELINE_VERSION,
            family=family.name,
            start=initial_weights.trial_id if initial_weights else None,
            fixed_weights=not has_parent_per_seed
            and has_fixed_weights(config, current_code.code.version, initial_weights),
            target=pin.target,
            notes=row.notes,
            revisions=pin.revisions,
            **self._describe_data(row, *self.get_test_sets(row)[0]),
        )
        record = assign_trial_id(record)
        if not (pin.data and pin.splits):
            return Trial(record, row, None, training, current_code=current_code, parent=parent)
        record = self._attach_provenance(
            record,
            [*pin.provenance]
            + (initial_weights.provenance if initial_weights else [])
            + self.weights_resolver.get_pretraining(config.model),
        )
        record = record.copy_with(model_id=compute_model_id(record, pin.splits))
        model = config.model.model_dump(mode="json")
        job = Job(
            record,
            current_code.code,
            model,
            config.train,
            config.augment,
            pin.data,
            initial_weights,
        )
        return Trial(
            record,
            row,
            replace(job, downloads=downloads),
            training,
            current_code=current_code,
            parent=parent,
        )

    def _validate_batch_size(self, row: Row, pin: DataPin) -> None:
        train = row.config.train
        if train.epochs and train.batch_size % self.rank_count:
            raise InvalidInputError(
                f"train.batch_size is {train.batch_size}, which is not divisible by the "
                f"{self.rank_count} ranks. It is the total number of pairs over all ranks."
            )
        if (
            pin.data
            and train.epochs
            and (sample_count := pin.data.count_epoch_samples()) < train.batch_size
        ):
            raise InvalidInputError(
                f"train.batch_size is {train.batch_size}, but {row.training_label} has only "
                f"{sample_count} training pairs."
            )

    def _attach_provenance(self, record: Record, provenance: list[SplitProvenance]) -> Record:
        target = record.target
        if record.kind == SEARCH_TRIAL_KIND or not target.images:
            return record.copy_with(saw=provenance)
        leak_count = self.leak_detector.count_leaks(provenance, target.images, target.benchmark)
        return record.copy_with(
            saw=provenance,
            leaked=leak_count,
            unchecked=self.leak_detector.get_unchecked_datasets(provenance),
        )

    def _pin_training_data(self, row: Row) -> DataPin | None:
        """Pin the splits of the training dataset that the `test.*` settings of `row` need, if any."""
        config = row.config
        is_training = config.train.epochs > 0
        needs_bank = config.test.needs_bank
        if not (is_training or needs_bank):
            return None
        pin = self._pin_row_data(row, DataUsage(is_training, needs_bank))
        if pin.data is None or pin.splits is None:
            return pin
        names = [name for name in pin.splits if name == "val" or (name == "train" and needs_bank)]
        data = pin.data.select_splits(names)
        return replace(
            pin, data=data, key=compute_data_key({name: pin.splits[name] for name in names})
        )

    def create_evaluation_trial(
        self,
        members: list[Trial],
        choice: DatasetReference,
        dataset: Dataset,
        protocol: ProtocolName,
    ) -> Trial:
        """Return the trial that evaluates `members` on `dataset` under `protocol`.

        Several members form an ensemble. A single member is returned itself if its own trial
        already performs this evaluation.
        """
        first_member = members[0]
        records = [member.record for member in members]
        assert isinstance(first_member.row, Row) and first_member.current_code
        config = first_member.row.config
        config.require_compatible_dataset(dataset, "test_on")
        pin = self.pinner.pin_dataset(dataset, choice.root, DataUsage(protocol=protocol))
        is_default_evaluation = pin.target.protocol == "full" and not config.test_values
        if len(members) == 1 and choice.label == records[0].dataset and is_default_evaluation:
            return first_member
        test = config.effective_test
        training_pin = self._pin_training_data(first_member.row) if config.test_values else None
        data_keys = [pin.key, training_pin.key] if training_pin else [pin.key]
        record = Record(
            trial="",
            kind="ensemble" if len(members) > 1 else "evaluated",
            members=[record.trial for record in records],
            member_seeds=[record.seed for record in records],
            member_weights=[record.weights for record in records if record.weights],
            code=first_member.current_code.code.version,
            target=pin.target,
            notes=[*first_member.row.notes, *test.notes(), *pin.notes],
            revisions=records[0].revisions | pin.revisions,
            **self._describe_data(first_member.row, choice, dataset),
            config=records[0].config | config.test_values,
            **compute_evaluation_keys(records, data_keys, pin.target.protocol, config.test_values),
            **records[0].model_dump(
                include={"variant", "model", "seed", "family", "fixed_weights"}
            ),
        )
        record = assign_trial_id(
            record.copy_with(model_id=records[0].model_id if len(records) == 1 else "")
        )
        if records[0].saw is not None:
            record = self._attach_provenance(record, records[0].saw)
        job = None
        if first_member.job and pin.data and (training_pin is None or training_pin.data):
            job = replace(
                first_member.job,
                record=record,
                data=pin.data,
                initial_weights=None,
                reused_record=None,
            )
            job = replace(job, test=test, source_data=training_pin.data if training_pin else None)
        match_kinds = [member.match_kind for member in members]
        weakest_match = next(
            (kind for kind in (MatchKind.OLDER, MatchKind.ACCEPTED) if kind in match_kinds),
            MatchKind.SAME,
        )
        return Trial(
            record,
            first_member.row,
            job,
            match_kind=weakest_match,
            current_code=first_member.current_code,
            members=tuple(records),
        )


def _get_changed_settings(dataset: Dataset) -> dict[str, Any]:
    """Return the settings of `dataset` that affect its data and are not at their defaults.

    A path is reduced to its last component, since a copy of the suite may be elsewhere.
    """
    values = dataset.model_dump(mode="json")
    return {
        name: Path(values[name]).name if name in dataset.file_names() else values[name]
        for name in sorted(dataset.changed_names() - dataset.idle())
    }
