"""Pinning of the data that a trial uses, by content hash."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from harness.data.dataset import Dataset
from harness.data.hub_root import HubRoot, is_hub_root
from harness.data.image_files import ImageFiles
from harness.data.source import DataSource, PinnedData
from harness.errors import MissingDataError
from harness.evaluation.judgments import digest_annotations, get_judgment_notes, read_judgments
from harness.evaluation.protocols import get_stored_protocol, resolve_protocol
from harness.fingerprint.ids import SplitFingerprints, compute_data_key
from harness.fingerprint.provenance import PIXELS_SUFFIX, LeakDetector
from harness.store.record import Protocol, ProtocolName, SplitProvenance, Target
from harness.store.store import Store
from harness.utils.hashing import compute_digest


@dataclass(frozen=True)
class DataUsage:
    """How a trial uses a dataset."""

    is_training: bool = False
    needs_training_split: bool = False
    """Whether it reads the training split without training: for a vocabulary or a query bank."""
    is_testing: bool = True
    protocol: ProtocolName = "full"
    columns: tuple[str, ...] = ()
    """The numeric columns that training reads."""


@dataclass(frozen=True)
class DataPin:
    """The fingerprints of the splits that a trial uses, and its evaluation target."""

    data: PinnedData | None
    """None while the dataset is missing."""
    target: Target
    key: str
    splits: SplitFingerprints | None = None
    provenance: tuple[SplitProvenance, ...] = ()
    """The training splits, each followed by its validation split if there is one."""
    notes: tuple[str, ...] = ()
    revisions: dict[str, str] = field(default_factory=dict)
    """The commit of each dataset from the hub."""

    def with_label(self, label: str) -> DataPin:
        """Return this pin with the dataset named `label` in its provenance."""
        changes = {"dataset": label}
        return replace(
            self, provenance=tuple(p.model_copy(update=changes) for p in self.provenance)
        )


def _create_unpinned_target(source: DataSource, protocol: Protocol) -> Target:
    dataset = source.dataset
    return Target(
        name=dataset.name,
        root=str(source.root),
        origin=dataset.origin,
        people=dataset.people,
        protocol=protocol,
    )


def create_target(source: DataSource, split: str, protocol: Protocol, images: str | None) -> Target:
    benchmark = source.dataset.benchmark if split == "test" and source.is_official(split) else None
    annotations = digest_annotations(source, split, protocol)
    content = {"split": split, "annotations": annotations, "images": images}
    return _create_unpinned_target(source, protocol).model_copy(
        update=content | {"benchmark": benchmark}
    )


class DataPinner:
    """Reads and hashes each dataset once, however many trials use it."""

    def __init__(self, store: Store, leak_detector: LeakDetector, may_download: bool) -> None:
        self.store = store
        self.leak_detector = leak_detector
        self.may_download = may_download
        self.sources: dict[tuple[str, Path], DataSource] = {}
        self.missing_data_messages: dict[str, None] = {}
        self._pins: dict[tuple[str, Path, DataUsage], DataPin] = {}
        self._commits: dict[HubRoot, str] = {}

    @cached_property
    def _recorded_commits(self) -> dict[str, str]:
        return self.store.load_download_digests()

    def _locate_root(self, root: Path) -> tuple[Path, dict[str, str]]:
        """Return the local directory of `root` and, if it is on the hub, its commit by name."""
        if not is_hub_root(root):
            return root, {}
        hub_root = HubRoot.parse(root)
        if hub_root not in self._commits:
            self._commits[hub_root] = hub_root.fetch(self._recorded_commits, self.may_download)
        commit = self._commits[hub_root]
        return hub_root.get_directory(commit), {hub_root.name: commit}

    def get_root_name(self, root: Path) -> str:
        """Return the local path that a record gives for `root`, without downloading anything."""
        if not is_hub_root(root):
            return str(root)
        hub_root = HubRoot.parse(root)
        commit = self._commits.get(hub_root) or self._recorded_commits.get(hub_root.name)
        return str(hub_root.get_directory(commit or hub_root.revision))

    def save_commits(self) -> None:
        """Record the commits of the datasets from the hub, so that later runs use the same ones."""
        for hub_root, commit in self._commits.items():
            if hub_root.name not in self._recorded_commits:
                self.store.save_download_digest(hub_root.name, commit)

    def pin_dataset(self, dataset: Dataset, root: Path, usage: DataUsage) -> DataPin:
        dataset_key = _get_dataset_key(dataset)
        if (dataset_key, root, usage) not in self._pins:
            try:
                directory, revisions = self._locate_root(root)
                source = self.sources.setdefault(
                    (dataset_key, directory), DataSource(dataset, directory)
                )
                pin = replace(_create_pin(source, usage, self.leak_detector), revisions=revisions)
            except MissingDataError as error:
                self.missing_data_messages[str(error)] = None
                source = DataSource(dataset, Path(self.get_root_name(root)))
                target = _create_unpinned_target(source, get_stored_protocol(usage.protocol))
                pin = DataPin(None, target, compute_digest("missing", dataset_key, str(root)))
            self._pins[dataset_key, root, usage] = pin
        return self._pins[dataset_key, root, usage]

    def get_source(self, data: PinnedData) -> DataSource:
        return next(
            source
            for source in self.sources.values()
            if (source.root, source.dataset.name, source.dataset.model_dump())
            == (data.root, data.load_dataset().name, data.settings)
        )

    def combine_pins(
        self, sources: Sequence[DataPin], weights: Sequence[float], test: DataPin | None
    ) -> DataPin:
        """Return the pin of a trial that trains on `sources` together, and is tested on `test`.

        One source of weight 1 gives the same ids as a dataset that has all the splits itself.
        """
        main_pin = test or next((pin for pin in sources if "val" in (pin.splits or ())), sources[0])
        if not (main_pin.data and all(pin.data for pin in sources)):
            key = compute_digest([pin.key for pin in (*sources, main_pin)], weights)
            target = main_pin.target.model_copy(update={"annotations": "", "images": None})
            return DataPin(None, target, key)
        splits = dict(test.splits or {}) if test else {}
        for name in ("train", "val"):
            parts = [pin.splits[name] for pin in sources if pin.splits and name in pin.splits]
            part_weights = [*weights] if name == "train" else [1.0] * len(parts)
            if part_weights == [1.0]:
                splits[name] = parts[0]
            elif parts:
                annotations, images = zip(*parts, strict=True)
                splits[name] = compute_digest(annotations, part_weights), compute_digest(images)
        parts_data, provenance, revisions = [], [], dict(main_pin.revisions)
        for index, (pin, weight) in enumerate(zip(sources, weights, strict=True)):
            assert pin.data
            parts_data.append(replace(pin.data, weight=weight))
            changes = {"weight": weight, "joins_previous": index > 0}
            provenance += [
                p.model_copy(update=changes) if p.split == "train" else p for p in pin.provenance
            ]
            revisions |= pin.revisions
            if (
                test
                and test.data
                and (pin.target.name, pin.target.root) == (test.target.name, test.target.root)
            ):
                sources_pair = self.get_source(pin.data), self.get_source(test.data)
                for split in pin.provenance:
                    _add_shared_identities(*sources_pair, split.split, self.leak_detector)
        data = replace(main_pin.data.select_splits(["test"]), sources=tuple(parts_data))
        key = compute_data_key(splits)
        return DataPin(
            data, main_pin.target, key, splits, tuple(provenance), main_pin.notes, revisions
        )

    def hash_pixels(self, fingerprints: set[str]) -> bool:
        """Hash the pixels of the splits `fingerprints` that lack them. Return whether any were hashed."""
        has_decoded = False
        for data in (pin.data for pin in self._pins.values() if pin.data):
            for name, split in data.splits.items():
                key = f"{split.images}-{PIXELS_SUFFIX}"
                if split.images in fingerprints and self.leak_detector.get_hashes(key) is None:
                    index = self.get_source(data).get_image_index(name)
                    if isinstance(index.images, ImageFiles):
                        self.leak_detector.add_hashes(key, index.faults.pixel_digests)
                        has_decoded = True
        return has_decoded


def _get_dataset_key(dataset: Dataset) -> str:
    return dataset.name + dataset.model_dump_json()


def _add_shared_identities(
    source: DataSource, test_source: DataSource, name: str, leak_detector: LeakDetector
) -> None:
    """Register the test images whose identity has the same name in the split `name` of `source`."""

    def find_indices() -> list[int]:
        test = test_source.get_split("test")
        split_identities = set(source.get_split(name).identity_names or ())
        is_shared = np.array(
            [identity in split_identities for identity in test.identity_names or ()]
        )
        return np.flatnonzero(is_shared[test.identities]).tolist() if len(is_shared) else []

    cache_name = f"test images of {name} identities"
    indices = (
        source.get_cached(cache_name, find_indices) if source is test_source else find_indices()
    )
    test_index = test_source.get_image_index("test")
    key = f"{source.get_image_index(name).fingerprint}-{test_index.fingerprint}"
    leak_detector.add_hashes(key, test_index.digests[indices])


def _create_pin(source: DataSource, usage: DataUsage, leak_detector: LeakDetector) -> DataPin:
    split_usage = {
        "train": usage.is_training or usage.needs_training_split,
        "val": usage.is_training and "val" in source.split_names,
        "test": usage.is_testing,
    }
    names = [name for name, is_used in split_usage.items() if is_used]
    data = source.pin_splits(names)
    target_split = names[-1]
    splits = {
        name: (fingerprint.annotations, fingerprint.images)
        for name, fingerprint in data.splits.items()
    }
    protocol = resolve_protocol(usage.protocol, source)
    target = create_target(source, target_split, protocol, data.splits[target_split].images)
    splits[target_split] = (target.annotations, data.splits[target_split].images)
    if usage.is_training:
        columns = {name: source.get_column_digest(name) for name in usage.columns}
        data = replace(data, rewrites=source.get_rewrites_digest(), columns=columns)
        if data.rewrites or columns:
            rewrites = data.rewrites and (data.rewrites, source.dataset.extra_caption_probability)
            annotations, images = splits["train"]
            splits["train"] = compute_digest(annotations, rewrites, columns), images
    provenance = []
    for name, fingerprint in data.splits.items():
        if fingerprint.images not in leak_detector.image_hashes:
            leak_detector.add_hashes(fingerprint.images, source.get_image_index(name).digests)
        if usage.is_training and name != "test":
            split_provenance = SplitProvenance(
                dataset=source.dataset.name,
                split=name,
                images=fingerprint.images,
                pairs=fingerprint.counts[1],
                benchmark=source.dataset.benchmark if source.is_official(name) else None,
                annotations=splits[name][0],
            )
            provenance.append(split_provenance)
            if usage.is_testing:
                _add_shared_identities(source, source, name, leak_detector)
    read_judgments(source, target_split, protocol)  # raises if they do not match the split
    notes = get_judgment_notes(source, target_split, protocol)
    return DataPin(data, target, compute_data_key(splits), splits, tuple(provenance), tuple(notes))
