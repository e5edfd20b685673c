"""Reloading of the split that a stored trial was tested on."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.data.corpus import FeatureRows, Split
from harness.data.dataset import DEGRADATION_DEFAULTS
from harness.data.source import DataSource
from harness.errors import InvalidInputError, MissingDataError
from harness.evaluation.judgments import digest_annotations, read_judgments
from harness.evaluation.protocols import iter_galleries
from harness.registry import Registry
from harness.store.record import Record, Target
from harness.suite.config import parse_section
from harness.suite.loader import parse_data_assignments


@dataclass(frozen=True)
class TestedSplit:
    source: DataSource
    target: Target

    @classmethod
    def from_record(
        cls, record: Record, registry: Registry, root: Path | None, assignments: Sequence[str]
    ) -> TestedSplit:
        """Find the annotations that `record` was tested on, under `root` or else the stored root.

        An older record has only the `data.*` settings of its training data, which may be another
        dataset, so the defaults are tried too. `assignments` override both.
        """
        target = record.target
        if target.name not in registry.datasets:
            raise InvalidInputError(
                f"The dataset {target.name} is not installed. Pass its file with --plugin."
            )
        dataset_class = registry.datasets[target.name]
        overrides = parse_section(
            dataset_class, "data", parse_data_assignments(dataset_class, assignments)
        )
        stored_settings = {
            name: value
            for name, value in record.get_test_settings().items()
            if name in dataset_class.names() and f"data.{name}" not in DEGRADATION_DEFAULTS
        }
        directory = (root or Path(target.root)).absolute()
        problem = f"The {target.split} split of {target.name} at {directory} has different captions or ids."
        for settings in (stored_settings, {}):
            dataset = dataset_class.model_validate(
                settings | overrides.model_dump(exclude_unset=True)
            )
            source = DataSource(dataset, directory)
            try:
                if digest_annotations(source, target.split, target.protocol) == target.annotations:
                    return cls(source, target)
            except MissingDataError:
                problem = f"There is no {target.split} split of {target.name} at {directory}."
            except InvalidInputError as error:
                problem = str(error)
        raise InvalidInputError(
            f"The annotations that {record.trial} was tested on were not found. {problem} "
            "Pass their directory with --root, and any required data.* settings with --set."
        )

    @property
    def split(self) -> Split:
        return self.source.get_split(self.target.split)

    def get_query_captions(self) -> np.ndarray:
        """Return the caption index of each stored query, in query order."""
        split = self.split
        target = self.target
        if judgments := read_judgments(self.source, target.split, target.protocol):
            return judgments["t2i"].evaluated_queries
        folds = iter_galleries(len(split.images), split.caption_images, target.protocol)
        return np.concatenate([captions for captions, _ in folds])

    def get_image_names(self) -> list[str]:
        """Return each image's path relative to the dataset, or its index if there are only features."""
        images = self.split.images
        paths = images.image_paths if isinstance(images, FeatureRows) else images
        if paths is None:
            return [f"image {index}" for index in range(len(images))]
        root = self.source.root
        directory = root.parent if root.is_file() else root
        if not paths[0].is_relative_to(directory):  # generated, or under data.images
            directory = Path(os.path.commonpath([path.parent for path in paths]))
        return [str(path).removeprefix(f"{directory}/") for path in paths]
