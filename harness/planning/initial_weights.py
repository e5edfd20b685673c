"""Resolution of a trial's initial weights, and of the data that they were trained on."""

from collections.abc import Sequence
from pathlib import Path

from harness.errors import InvalidInputError
from harness.fingerprint.code.version import get_class_code
from harness.fingerprint.provenance import LeakDetector
from harness.model.spec import ModelSettings
from harness.registry import Registry
from harness.store.integrity import deserialize_record
from harness.store.record import Record, SplitProvenance
from harness.store.store import RECORD_FILE, WEIGHTS_FILE, Store
from harness.suite.config import WEIGHTS_SUFFIXES
from harness.train.job import InitialWeights
from harness.utils.hashing import compute_content_digest

_UNKNOWN_PROVENANCE = SplitProvenance(
    dataset="weights of unknown training data", split="train", images="", pairs=0
)


def get_weights_trial_id(path: Path, store: Store) -> str | None:
    """Return the id of the trial in `store` whose weights file is `path`, or None."""
    trials_directory = Path(store.root.uri, "trials").resolve()
    return (
        path.parent.name
        if path.name == WEIGHTS_FILE and path.parents[1] == trials_directory
        else None
    )


def _resolve_trial_directory(path: Path) -> Path:
    """Return the weights file in `path` if that is a trial's or an export's directory."""
    return path / WEIGHTS_FILE if path.is_absolute() and (path / RECORD_FILE).is_file() else path


class InitialWeightsResolver:
    def __init__(self, store: Store, registry: Registry, leak_detector: LeakDetector) -> None:
        self.store = store
        self.registry = registry
        self.leak_detector = leak_detector
        self.resolved: dict[str, InitialWeights] = {}
        self._pretraining: dict[str, list[SplitProvenance]] = {}

    def clear_cache(self) -> None:
        self.resolved.clear()
        self._pretraining.clear()

    def get_pretraining(self, model: ModelSettings) -> list[SplitProvenance]:
        """Return the training data of the local weights files that the settings in `model` name."""
        values = (getattr(model, name) for name in model.file_names() if name not in model.idle())
        paths = [value for value in values if value and Path(value).is_absolute()]
        for path in set(paths) - self._pretraining.keys():
            files = Path(path).iterdir() if Path(path).is_dir() else [Path(path)]
            self._pretraining[path] = []
            if any(file.suffix in WEIGHTS_SUFFIXES for file in files):
                record = self._find_record(Path(path))
                unknown = [_UNKNOWN_PROVENANCE.model_copy(update={"split": "pretraining"})]
                self._pretraining[path] = (
                    unknown if record is None or record.saw is None else record.saw
                )
        return [provenance for path in paths for provenance in self._pretraining[path]]

    def resolve_weights(self, name: str) -> InitialWeights:
        """Return the initial weights that `name`, a trial id prefix or an absolute path, refers to."""
        if name not in self.resolved:
            path = _resolve_trial_directory(Path(name))
            if not path.is_absolute():
                self.resolved[name] = self._load_from_store(name)
            elif trial_id := get_weights_trial_id(path, self.store):
                self.resolved[name] = self._load_from_store(trial_id)
            else:
                self.resolved[name] = self._load_from_file(path)
        return self.resolved[name]

    def resolve_parent(self, record: Record) -> InitialWeights:
        """Return the weights of the planned `record`. Until it is done, their digest is provisional."""
        is_known = record.state == "done" and record.weights
        return self._create_initial_weights(
            record, record.weights or "" if is_known else f"weights of {record.base_id}", record
        )

    def resolve_by_seed(self, trial_ids: Sequence[str], seed: int) -> InitialWeights:
        """Return the weights of the only one of `trial_ids`, or else of the one with `seed`."""
        candidates = [self.resolve_weights(trial_id) for trial_id in trial_ids]
        for weights in candidates:
            if len(candidates) == 1 or (
                isinstance(weights.source, Record) and weights.source.seed == seed
            ):
                return weights
        raise InvalidInputError(
            f"train.init_from: none of the trials {', '.join(trial_ids)} has the seed {seed}. "
            "List one for each seed, or only one."
        )

    def _load_from_store(self, name: str) -> InitialWeights:
        try:
            record = self.store.find_finished_record(name)
        except InvalidInputError as error:
            raise InvalidInputError(f"train.init_from: {name} is not a file. {error}") from error
        if not record.weights:
            raise InvalidInputError(f"train.init_from: the trial {name} has no weights of its own.")
        return self._create_initial_weights(record, record.weights, record)

    def _load_from_file(self, path: Path) -> InitialWeights:
        return self._create_initial_weights(
            path, compute_content_digest(path), self._find_record(path)
        )

    def _find_record(self, path: Path) -> Record | None:
        """Return the record of the trial that wrote the weights file or directory `path`."""
        file = _resolve_trial_directory(path)
        weights = compute_content_digest(file)
        if record := self._read_adjacent_record(file):
            if record.weights != weights:
                raise InvalidInputError(
                    f"{file} is damaged: its hash differs from that in its record."
                )
            return record
        return next(
            (r for r in self.store.list_records(verify_results=False) if r.weights == weights), None
        )

    def _read_adjacent_record(self, path: Path) -> Record | None:
        """Return the record next to the weights file `path`, in another store or an export directory."""
        if path.name != WEIGHTS_FILE or not path.with_name(RECORD_FILE).is_file():
            return None
        record = deserialize_record("", path.with_name(RECORD_FILE).read_bytes(), str(path.parent))
        if record.damaged:
            return None
        if path.parents[1].name != "trials":
            self.leak_detector.add_store(Store(path.parent))
            return record
        other_store = Store(path.parents[2])
        self.leak_detector.add_store(other_store)
        return other_store.get_records([record.trial], verify_results=False).get(
            record.trial, record
        )

    def _create_initial_weights(
        self, source: Record | Path, weights_digest: str, record: Record | None
    ) -> InitialWeights:
        code = None
        if record and record.family in self.registry.models:
            code = get_class_code(self.registry.models[record.family].family())
        provenance = [_UNKNOWN_PROVENANCE] if record is None or record.saw is None else record.saw
        return InitialWeights(source, weights_digest, provenance, code)
