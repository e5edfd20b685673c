"""The base class of dataset adapters."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from harness.errors import InvalidInputError, MissingDataError
from harness.settings import Before, MayBeFile, Settings, UnitInterval

if TYPE_CHECKING:
    from .corpus import Corpus

Origin = Literal["real", "generated", "grid features"]
DEGRADATION_DEFAULTS = {
    "data.noise": 0.0,
    "data.noise_index": None,
    "data.train_share": 1.0,
    "data.sample_count": None,
}
"""The settings that degrade the training split, each with the value that disables it."""


def get_degradation_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of `settings` that degrade the training split."""
    return {
        key: settings[key]
        for key, default in DEGRADATION_DEFAULTS.items()
        if settings.get(key, default) != default
    }


class Dataset(Settings):
    """The `data.*` settings, and a reader. Registering this class registers the dataset."""

    name: ClassVar[str]
    provides: ClassVar[Literal["pixels", "regions"]] = "pixels"
    origin: ClassVar[Origin] = "real"
    benchmark: ClassVar[str | None] = None
    """The benchmark name under which published results are listed."""
    obtain: ClassVar[str] = ""
    """Instructions for obtaining a copy, shown if the dataset is missing."""
    folders: ClassVar[tuple[str, ...]] = ()
    """Common names of the dataset's directory, in addition to `name`."""
    official: ClassVar[dict[str, tuple[int, int, int]]] = {}
    """The image, caption and identity counts of each split in the official release."""

    val_identities: Annotated[int, Field(ge=0)] = 0
    """The number of identities to hold out of the training split for validation."""
    parser: Annotated[str | None, MayBeFile] = None
    """An installed spaCy pipeline or its directory. By default en_core_web_sm 3.8.0 is downloaded."""
    noise: Annotated[UnitInterval, Before(0.0), Field(title="Noise rate")] = 0.0
    """The fraction of the training captions that are shuffled among themselves."""
    noise_index: Annotated[str | None, MayBeFile, Before(None), Field(title="Noise file")] = None
    """A .npy file in RDE's format: training pair i gets the caption of the pair whose index is in
    row i.
    """
    train_share: Annotated[float, Field(gt=0, le=1, title="Training share"), Before(1.0)] = 1.0
    """The fraction of identities to train on. A smaller fraction is a subset of a larger one."""
    sample_count: Annotated[int | None, Field(ge=2, title="Training images"), Before(None)] = None
    """The number of images to train on, with all their captions. A smaller count is a subset of a
    larger one.
    """
    draw_seed: Annotated[int, Field(ge=0, lt=2**32), Before(0)] = 0
    """The seed of data.noise, data.train_share and data.sample_count."""
    extra_captions: Annotated[str | None, MayBeFile, Before(None)] = None
    """A table of rewritten training captions, with the columns image and caption."""
    extra_caption_probability: Annotated[UnitInterval, Before(0.5)] = 0.5
    """The probability that a training pair uses one of its rewritten captions in an epoch."""

    @model_validator(mode="after")
    def _validate_noise(self) -> Self:
        if self.noise and self.noise_index:
            raise ValueError("give data.noise or data.noise_index, not both")
        if self.extra_captions and (self.noise or self.noise_index):
            raise ValueError(
                "data.extra_captions would give correct captions to the pairs that data.noise or "
                "data.noise_index shuffles. Use only one of them"
            )
        return self

    def degradations(self) -> dict[str, str]:
        """Return a description of each active degradation of the training split, by setting name."""
        notes = {}
        if self.train_share < 1:
            notes["data.train_share"] = f"{100 * self.train_share:g}% of the training identities"
        if self.sample_count:
            notes["data.sample_count"] = f"a sample of {self.sample_count:,} training images"
        if self.noise:
            notes["data.noise"] = f"{100 * self.noise:g}% of the training captions shuffled"
        if self.noise_index:
            name = Path(self.noise_index).name
            notes["data.noise_index"] = f"training captions shuffled: by {name}"
        return notes

    def get_training_notes(self) -> list[str]:
        """Return a note for each way in which the training split differs from the annotations."""
        notes = [*self.degradations().values()]
        if self.extra_captions:
            notes.append(
                f"rewritten captions: from {Path(self.extra_captions).name}, with probability "
                f"{self.extra_caption_probability:g}"
            )
        return notes

    @property
    def people(self) -> bool:
        """Whether the images are upright crops of one person."""
        return False

    def idle(self) -> set[str]:
        """Return the settings that do not affect which images and captions are in each split."""
        return {"parser"} if self.extra_captions else {"parser", "extra_caption_probability"}

    def read(self, root: Path) -> Corpus:
        """Read the annotations. The images need not exist."""
        raise InvalidInputError(f"{type(self).__name__} must define read().")

    def files_read(self, root: Path) -> list[Path]:
        """Return the files that `read` depends on, to enable caching of the annotations.

        Define it in the same class as `read`, and only if `read` depends on nothing but these files
        and the names in `root`. `plan` and `data check` then reread the files only after they
        change.
        """
        return []

    def find(self, root: Path, *names: str) -> Path:
        """Return the first of the files or directories `names` in `root`, ignoring case."""
        entry = find_entry(root, *names)
        if entry is None:
            raise self.missing(root / names[0])
        return entry

    def missing(self, path: Path) -> MissingDataError:
        """Return the error to raise if `path` does not exist."""
        return MissingDataError(
            f"The dataset {self.name} is missing: expected {path}. {self.obtain} "
            "Set `root:` in the suite to its directory, or --data-root to the parent directory."
        )


class UserDataset(Dataset):
    """A file format rather than one dataset, so a setting has to say what its images show."""

    person_search: bool = False
    """Whether the images are crops of people. Reports then show text-to-image R@K and mAP."""

    @property
    def people(self) -> bool:
        return self.person_search

    def idle(self) -> set[str]:
        return super().idle() | {"person_search"}


def find_entry(directory: Path, *names: str) -> Path | None:
    """Return the first of `names` in `directory`, or None.

    An exact match precedes a case-insensitive one.
    """
    entries = os.listdir(directory) if directory.is_dir() else []  # noqa: PTH208 (faster)
    exact_matches = [name for name in names if name in entries]
    caseless_matches = [
        entry for name in names for entry in sorted(e for e in entries if e.lower() == name.lower())
    ]
    return next((directory / name for name in exact_matches + caseless_matches), None)
