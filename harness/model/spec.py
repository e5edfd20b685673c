"""A model's settings and input requirements. Planning reads them without importing PyTorch."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from harness.errors import InvalidInputError
from harness.settings import Settings, TrainSettings
from harness.versions import PIPELINE_VERSION

if TYPE_CHECKING:
    from harness.data.dataset import Dataset

    from .module import Model

NO_PATH_DISTANCE = 255
"""The distance between tokens that no dependency path joins."""

OPEN_CLIP_PREFIX = "open_clip:"
"""The prefix of a Hugging Face tokenizer that open_clip configures. Its options follow as JSON."""

HUB_PREFIX = "hf-hub:"
"""open_clip's prefix of a repository on the Hugging Face hub."""

_PRESET_MEMBERS = {"name", "recipe", "check_training"}


@dataclass(frozen=True)
class Pixels:
    """Image input as [B, 3, height, width] pixels from 0 to 1."""

    height: int
    width: int
    fit: Literal["stretch", "crop", "floor-crop"] = "stretch"
    """Resize to the shape, or resize the shorter side and take the center crop. The crop's offset
    is rounded as in open_clip, or with `floor-crop` rounded down as in transformers."""
    resample: Literal["bicubic", "bilinear"] = "bicubic"
    """The resampling filter."""


@dataclass(frozen=True)
class Regions:
    """Image input as region features, [B, regions, DataInfo.region_width]."""


@dataclass(frozen=True)
class Needs:
    """The inputs that a model requires."""

    images: Pixels | Regions
    tokenizer: str = "words"
    """`clip`, `words`, or the name or directory of a Hugging Face tokenizer."""
    context_length: int = 77
    """The maximum number of tokens in a caption, including its start and end tokens."""
    compact_vocabulary: bool | None = None
    """Keep only the tokens of the training captions, under new ids. By default only for `words`,
    which has no other vocabulary."""
    parses: bool = False
    """Whether `Texts.distances` is filled from a dependency parse."""
    columns: tuple[str, ...] = ()
    """Numeric columns of the training data, such as attributes, to provide in `Batch.columns`."""

    @property
    def renumbers_tokens(self) -> bool:
        is_compact = self.compact_vocabulary
        return self.tokenizer == "words" if is_compact is None else is_compact


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer's tokens and special ids. A token's id is its index in `pieces`."""

    pieces: list[str]
    start: int
    end: int
    mask: int
    unknown: int
    padding: int | None = None
    """The id of the padding token, if the tokenizer has a separate one."""
    has_start: bool = True
    """False if the tokenizer has no start token. Position 0 then holds a placeholder."""

    def __len__(self) -> int:
        return len(self.pieces)

    def ordinary(self) -> list[int]:
        """Return the ids of all tokens but the special ones."""
        special_ids = {self.start, self.end, self.mask, self.unknown, self.padding}
        return [index for index in range(len(self)) if index not in special_ids]


@dataclass(frozen=True)
class DataInfo:
    """The properties of the training data that `build` receives. They are saved with the weights."""

    vocabulary: Vocabulary
    identity_pairs: list[int]
    """The number of training pairs of each identity, indexed by `Batch.identities`."""
    region_width: int = 0


class ModelSettings(Settings):
    """The `model.*` settings. Registering this class registers the model.

    A subclass that only changes defaults is a preset: its trials are those of the class that
    defines `build`, so it shares its results with the equivalent explicit settings.
    """

    name: ClassVar[str]
    trains: ClassVar[bool] = True
    """False for a model that is only evaluated, whatever `train.*` says."""

    @classmethod
    def recipe(cls, dataset: Dataset) -> dict[str, Any]:
        """Return defaults for any setting, which may depend on `dataset`."""
        return {}

    @classmethod
    def defaults(cls, dataset: Dataset) -> dict[str, Any]:
        """Return `recipe(dataset)` without the inherited values of fields that a subclass redeclares."""
        recipe = dict(cls.recipe(dataset))
        for name, field in cls.model_fields.items():
            key = f"model.{field.alias or name}"
            if key in recipe:
                owner: Any = next(
                    base for base in cls.__mro__ if name in inspect.get_annotations(base)
                )
                get_base_recipe = getattr(super(owner, cls), "recipe", None)
                base_recipe = get_base_recipe(dataset) if get_base_recipe else {}
                if key in base_recipe and base_recipe[key] == recipe[key]:
                    del recipe[key]
        return recipe

    def implied_defaults(self, init_from: Path | None) -> dict[str, Any]:
        """Return the `model.*` defaults that follow from other settings or from the `init_from` file.

        They override the recipe. The method is called again with them applied, until they converge.
        """
        return {}

    def needs(self) -> Needs:
        """Return the inputs that the model requires."""
        raise InvalidInputError(f"{type(self).__name__} must define needs().")

    def build(self, data: DataInfo) -> Model:
        """Build the network with random weights."""
        raise InvalidInputError(f"{type(self).__name__} must define build().")

    def fetch(self) -> None:
        """Download what the model will load. Called on every node before any trial starts."""

    def hub_copies(self) -> dict[str, Path | None]:
        """Map each download that affects results to its cached path, or to None if not cached."""
        return {}

    def get_pipeline_version(self) -> int:
        """Return the last pipeline version in which a release changed training with these settings.

        Results of an earlier version are older results. Their evaluations stay valid.
        """
        return PIPELINE_VERSION

    def has_fixed_weights(self) -> bool:
        """Return whether, without training, scoring reads only loaded weights and no random ones.

        Such a model is evaluated under one seed. A subclass that overrides `build` does not
        inherit the answer, since it may add layers.
        """
        return False

    def notes(self) -> list[str]:
        """Return the notes that reports print beside this model's results."""
        return []

    def check_training(self, train: TrainSettings, steps_per_epoch: int) -> list[str]:
        """Return warnings about `train`, which `plan` and `run` print before training starts."""
        return []

    @classmethod
    def family(cls) -> type[ModelSettings]:
        """Return the nearest class in the hierarchy that changes behavior, not just defaults."""
        parent: Any = cls.__mro__[1]
        members = {name for name in vars(cls) if not name.startswith(("__", "_abc", "model_"))}
        is_preset = issubclass(parent, ModelSettings) and members <= _PRESET_MEMBERS
        if is_preset and len(cls.__bases__) == 1 and cls.names() == parent.names():
            return parent.family()
        return cls
