"""Settings shared by the models on CLIP's towers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from harness.errors import InvalidInputError, suggest_name
from harness.model.spec import Needs, Pixels
from harness.model.tensor_files import describe_unexpected_tensors
from harness.settings import Before, Count, MayBeFile, Positive

from .backbones import Backbone, HubWeights, get_backbone, load_builtin_configs
from .checkpoints.config import CLIP_STATISTICS, get_tower_options
from .checkpoints.layouts import (
    IMAGENET_STATISTICS,
    SECOND_TEXT_POSITIONS,
    TEXT_POSITIONS,
    CheckpointFile,
    find_grid,
    infer_default_grid,
)
from .encoder_settings import EncoderSettings

_CLIP_POSITIONS = 77
_LONG_CLIP_FIRST_TABLE_POSITIONS = 20
SideLength = Annotated[int, Field(ge=1, le=4096)]
UNKNOWN_GRID_MESSAGE = (
    "The weights have positions for {patch_count} patches, and do not state their rows and columns. "
    "Set model.weights_image_size to the image size that they were trained at."
)

PERSON_SEARCH_RECIPE = {
    "train.epochs": 60,
    "train.batch_size": 64,
    "train.lr": 1e-5,
    "train.warmup_epochs": 5,
    "augment.flip": 0.5,
    "augment.pad": 10,
    "augment.erase": 0.5,
}
"""IRRA's recipe, which most later person search methods use."""
IRRA_OPTIMIZER = {"train.weight_decay": 4e-5, "train.epsilon": 1e-3}


@dataclass(frozen=True, repr=False)
class RequiredSetting:
    """An implied default that fails validation with `reason`, so the suite has to give a value."""

    reason: str

    def __repr__(self) -> str:
        return "required"


def _get_statistics(preprocessing: dict[str, Any], key: str) -> tuple[float, ...]:
    """Return the `mean` or the `std` in `preprocessing`. open_clip's default is CLIP's."""
    return tuple(preprocessing.get(key, CLIP_STATISTICS[key]))


class ClipSettings(EncoderSettings):
    uses_tokens: ClassVar[bool] = True
    """Whether the model reads the towers' token features, which only a transformer has."""

    clip: Annotated[str, MayBeFile] = "ViT-B-16-quickgelu"
    """An open_clip model, or the repository or directory of an open_clip or a transformers model."""
    clip_weights: Annotated[str, MayBeFile] = "openai"
    """One of open_clip's pretrained tags, or a checkpoint's file or directory."""
    image_size: tuple[SideLength, SideLength] | None = (384, 128)
    """Height and width to resize to. With null: the size that the weights were trained at."""
    image_fit: Annotated[Literal["crop", "stretch"], Before("crop")] = "crop"
    """How images are resized when image_size is null. By default as the weights were trained."""
    resize_filter: Annotated[Literal["bicubic", "bilinear"], Before("bicubic")] = "bicubic"
    """The filter for images and the position grid. A checkpoint's known filter is the default."""
    normalization: Annotated[Literal["own", "imagenet"], Before("own")] = "own"
    """The mean and standard deviation of the pixels: the weights' own, or ImageNet's."""
    pixel_mean: Annotated[tuple[float, float, float] | None, Before(None)] = None
    """The mean, for pixels from 0 to 1, that a checkpoint was trained with. By default it is read."""
    pixel_std: Annotated[tuple[Positive, Positive, Positive] | None, Before(None)] = None
    """The standard deviation that goes with model.pixel_mean."""
    punctuation: Annotated[bool, Before(True)] = True
    """If false, CLIP's tokenizer removes . ! " ( ) * # : ; ~ from the captions."""
    weights_image_size: Annotated[tuple[SideLength, SideLength] | None, Before(None)] = None
    """The image size that a checkpoint was trained at, if its files do not state it."""
    kept_positions: Annotated[int, Field(ge=0), Before(20)] = 20
    """When context_length exceeds the weights' positions, all but this many are stretched."""
    first_table_positions: Annotated[int | None, Field(ge=0), Before(None)] = None
    """For a checkpoint with Long-CLIP's two text position tables: the positions that the first gives."""
    patch_size: Count | None = None
    """Without pretraining: the side of an image patch."""

    @property
    def backbone(self) -> Backbone:
        return get_backbone(self.clip)

    @property
    def _has_file(self) -> bool:
        return Path(self.clip_weights).is_absolute()

    def _allows_size_overrides(self) -> bool:
        return not self.pretrained or self._has_file

    @field_validator("*", mode="before")
    @classmethod
    def _reject_required(cls, value: Any) -> Any:
        if isinstance(value, RequiredSetting):
            raise ValueError(value.reason)
        return value

    @model_validator(mode="after")
    def _validate_architecture(self) -> Self:
        if self.uses_tokens and not self.backbone.has_patch_tokens:
            reason = (
                "gives only global features"
                if self.backbone.transformers_type
                else "is not a vision transformer"
            )
            raise ValueError(
                f"model.clip: {self.name} needs the features of image patches, and {self.clip} "
                f"{reason}. Only clip and clip-zero-shot support it"
            )
        if self.backbone.transformers_type and self._has_file:
            raise ValueError(
                f"model.clip_weights does not apply to {self.clip}, a model of type "
                f"{self.backbone.transformers_type}. Name the weights' directory as model.clip"
            )
        if (resized := self._list_size_overrides()) and not self.backbone.is_standard:
            raise ValueError(f"model.{resized[0]} applies only to a standard ViT, not {self.clip}")
        is_transformer = self.backbone.has_patch_tokens or self.backbone.transformers_type
        if self.lora_rank and "image" in self.lora_towers and not is_transformer:
            raise ValueError(
                f"model.lora_rank is {self.lora_rank}, but the image tower of {self.clip} is not "
                "a transformer. Set model.lora_towers to text, which freezes the image tower"
            )
        uses_openai_weights = self.pretrained and self.clip_weights == "openai"
        if uses_openai_weights and f"{self.clip}-quickgelu" in load_builtin_configs():
            raise ValueError(
                f"model.clip: OpenAI's weights need {self.clip}-quickgelu. For other weights, "
                "including those of train.init_from, set model.clip_weights"
            )
        patch_size = self.patch_size or self.backbone.patch_size
        if patch_size and self.image_size and any(side % patch_size for side in self.image_size):
            raise ValueError(
                f"model.image_size {list(self.image_size)} must be a multiple of the patch size, "
                f"{patch_size}"
            )
        return self

    def implied_defaults(self, init_from: Path | None) -> dict[str, Any]:
        implied: dict[str, Any] = {}
        initial_checkpoint = CheckpointFile.from_path(init_from) if init_from else None
        if self.pretrained and initial_checkpoint:
            implied["clip_weights"] = str(init_from)
        elif self.pretrained and not self.backbone.is_standard and len(self.backbone.tags) == 1:
            (implied["clip_weights"],) = self.backbone.tags
        checkpoint = initial_checkpoint or self.read_checkpoint_file()
        if checkpoint:
            implied |= self._infer_architecture(checkpoint)
            implied |= self._infer_grid(checkpoint)
        positions = self.backbone.text_positions
        if checkpoint and TEXT_POSITIONS in checkpoint.shapes:
            positions = checkpoint.shapes[TEXT_POSITIONS][0]
        if positions != _CLIP_POSITIONS:
            implied["context_length"] = positions
        preprocessing = self.get_preprocessing(
            initial_checkpoint.preprocessing if initial_checkpoint else {}
        )
        implied |= self._infer_resizing(preprocessing, checkpoint is not None)
        if checkpoint and self.normalization == "own":
            implied |= self._infer_statistics(checkpoint)
        if checkpoint and not checkpoint.layout.keeps_punctuation:
            implied["punctuation"] = False
        return {f"model.{name}": value for name, value in implied.items()}

    def _infer_architecture(self, checkpoint: CheckpointFile) -> dict[str, Any]:
        implied: dict[str, Any] = {}
        suffix = "-quickgelu" if checkpoint.quick_gelu else ""
        variant = self.clip.removesuffix("-quickgelu") + suffix
        if checkpoint.quick_gelu is None:
            implied["clip"] = RequiredSetting(
                f"{checkpoint.path.name} does not state its architecture and activation, and no "
                "configuration is beside it. Name the model that was trained: ViT-B-16, for "
                "example, has GELU, and ViT-B-16-quickgelu, as OpenAI's weights, QuickGELU"
            )
        elif (
            not checkpoint.matches_backbone(self.backbone)
            and not self._list_size_overrides()
            and (name := checkpoint.infer_architecture())
        ):
            implied["clip"] = name
        elif (
            checkpoint.quick_gelu != self.backbone.quick_gelu and variant in load_builtin_configs()
        ):
            implied["clip"] = variant
        if SECOND_TEXT_POSITIONS in checkpoint.shapes:
            implied["first_table_positions"] = _LONG_CLIP_FIRST_TABLE_POSITIONS
        if (
            self.backbone.is_standard
            and checkpoint.patch_size
            and (extra := checkpoint.get_extra_tower_tensors())
        ):
            implied["ignored_tensors"] = RequiredSetting(
                f"{checkpoint.path.name} has {describe_unexpected_tensors(extra)}\n"
                "For a subclass that has these layers, set model.ignored_tensors to []"
            )
        return implied

    def _infer_grid(self, checkpoint: CheckpointFile) -> dict[str, Any]:
        patch_size, patch_count = checkpoint.patch_size, checkpoint.patch_count
        native_size = self.backbone.image_size
        if not (patch_size and patch_count):
            stated_size = checkpoint.config.image_size
            return {} if stated_size in (None, native_size) else {"weights_image_size": stated_size}

        def get_grid(size: tuple[int, int] | None) -> tuple[int, int] | None:
            return (size[0] // patch_size, size[1] // patch_size) if size else None

        grid = get_grid(checkpoint.config.image_size)
        if not grid or grid[0] * grid[1] != patch_count:
            grid = find_grid(
                patch_count, checkpoint.layout, get_grid(self.image_size), get_grid(native_size)
            )
        if grid is None:
            return {
                "weights_image_size": RequiredSetting(
                    UNKNOWN_GRID_MESSAGE.format(patch_count=patch_count)
                )
            }
        size = (grid[0] * patch_size, grid[1] * patch_size)
        # The setting is part of the id, so it stays unset for the grid that is expected anyway.
        if self.image_size:
            is_expected = grid == (infer_default_grid(patch_count) or get_grid(self.image_size))
        else:
            is_expected = size == native_size
        return {} if is_expected else {"weights_image_size": size}

    def _infer_resizing(self, preprocessing: dict[str, Any], has_file: bool) -> dict[str, Any]:
        implied: dict[str, Any] = {}
        mode = preprocessing.get("resize_mode", "shortest")
        if mode == "squash":
            implied["image_fit"] = "stretch"
        elif mode != "shortest" and not self.image_size:
            implied["image_fit"] = RequiredSetting(
                f"The weights' resizing ({mode}) is not supported. Choose crop or stretch"
            )
        # A hub model's bicubic is only open_clip's default, so a method's recipe overrides it.
        resample = preprocessing.get("interpolation")
        if resample == "bilinear" or (has_file and resample == "bicubic"):
            implied["resize_filter"] = resample
        elif resample not in (None, "bicubic", "random"):  # open_clip tests `random` as bicubic
            implied["resize_filter"] = RequiredSetting(
                f"The weights' filter ({resample}) is not supported. Choose bicubic or bilinear"
            )
        return implied

    def _infer_statistics(self, checkpoint: CheckpointFile) -> dict[str, Any]:
        """Return `pixel_mean` and `pixel_std` where the id would not otherwise determine them."""
        implied: dict[str, Any] = {}
        hub = self.backbone.repository_weights
        published = [hub] if hub else list(self.backbone.tags.values())
        for key, default in CLIP_STATISTICS.items():
            candidates = {_get_statistics(weights.preprocessing, key) for weights in published}
            if key in checkpoint.config.preprocessing:
                value = _get_statistics(checkpoint.preprocessing, key)
                expected = {default} if self.backbone.is_standard else candidates
                if checkpoint.config.has_derived_statistics and {value} != expected:
                    implied[f"pixel_{key}"] = value
            elif key in checkpoint.preprocessing or checkpoint.layout.quick_gelu:
                continue  # the layout's release determines it
            elif len(candidates) > 1:
                implied[f"pixel_{key}"] = RequiredSetting(
                    f"{checkpoint.path.name} does not state it, and the published weights of "
                    f"{self.clip} use {' or '.join(str(list(values)) for values in sorted(candidates))}"
                )
            elif self.backbone.is_standard and candidates - {default}:
                (implied[f"pixel_{key}"],) = candidates
        return implied

    def get_pixel_input(self) -> Pixels:
        if self.image_size:
            return Pixels(*self.image_size, "stretch", self.resize_filter)
        size = self.weights_image_size or self.backbone.image_size
        if self.image_fit == "crop" and self.backbone.is_from_transformers:
            return Pixels(*size, "floor-crop", self.resize_filter)
        return Pixels(*size, self.image_fit, self.resize_filter)

    def needs(self) -> Needs:
        tokenizer = self.backbone.tokenizer
        if tokenizer == "clip" and not self.punctuation:
            tokenizer = "clip-unpunctuated"
        return Needs(
            self.get_pixel_input(), tokenizer, self.context_length, self.vocabulary == "compact"
        )

    def idle(self) -> set[str]:
        names = self.get_idle_lora_names()
        if not self.pretrained or (self.backbone.repository_weights and not self._has_file):
            names.add("clip_weights")
        if self.image_size:
            names.add("image_fit")
        if self.backbone.tokenizer != "clip":
            names.add("punctuation")
        if self.normalization == "imagenet":
            names |= {"pixel_mean", "pixel_std"}
        return names

    def get_hub_weights(self) -> HubWeights | None:
        """Return the hub weights, or None without pretraining, for a local file or an unknown tag."""
        if not self.pretrained or self._has_file:
            return None
        tag = self.clip_weights.lower().replace("-", "_")
        return self.backbone.repository_weights or self.backbone.tags.get(tag)

    def read_checkpoint_file(self) -> CheckpointFile | None:
        has_file = self.pretrained and self._has_file
        return CheckpointFile.from_path(Path(self.clip_weights)) if has_file else None

    def get_preprocessing(self, initial_preprocessing: dict[str, Any]) -> dict[str, Any]:
        """Return the preprocessing that the weights were trained with, under open_clip's keys.

        `initial_preprocessing`, that of `train.init_from`, overrides that of `model.clip_weights`.
        """
        hub = self.get_hub_weights()
        checkpoint = self.read_checkpoint_file()
        # Assume that the checkpoint was fine-tuned from the hub weights.
        if checkpoint and (self.backbone.repository_weights or not self.backbone.is_standard):
            hub = self.backbone.repository_weights or next(iter(self.backbone.tags.values()), None)
        return (
            (hub.preprocessing if hub else {})
            | (checkpoint.preprocessing if checkpoint else {})
            | initial_preprocessing
            | self.get_stated_statistics()
        )

    def get_stated_statistics(self) -> dict[str, Any]:
        """Return the pixels' `mean` and `std`, where these settings override the weights'."""
        if self.normalization == "imagenet":
            return IMAGENET_STATISTICS
        stated = {"mean": self.pixel_mean, "std": self.pixel_std}
        return {key: values for key, values in stated.items() if values}

    def hub_copies(self) -> dict[str, Path | None]:
        hub = self.get_hub_weights()
        return (hub.find_cached_files() if hub else {}) | self.backbone.find_cached_config_files()

    def fetch(self) -> None:
        if self.pretrained:
            self.fetch_weights()

    def fetch_weights(self) -> Path:
        """Return the pretrained weights' file or directory, after checking their architecture.

        Weights on the hub are downloaded if they are not cached.
        """
        hub = self.get_hub_weights()
        checkpoint = self.read_checkpoint_file()
        if checkpoint:
            self.require_architecture(
                str(checkpoint.path), checkpoint.quick_gelu, checkpoint.config.options
            )
        elif hub and hub.quick_gelu and not self.backbone.repository_weights:
            self.require_architecture(self.clip_weights, True, {})
        if hub:
            return hub.fetch(
                "model.clip" if self.backbone.is_from_transformers else "model.clip_weights"
            )
        if not self._has_file:
            raise InvalidInputError(
                f"model.clip_weights: {self.clip_weights} is neither an existing file nor a tag of "
                f"{self.clip}. "
                f"{suggest_name(self.clip_weights, self.backbone.tags)}"
            )
        return Path(self.clip_weights)

    def get_tower_options(self) -> dict[str, Any]:
        """Return the options that affect the towers' output but not their tensors' shapes."""
        options = get_tower_options(self.backbone.config)
        heads = dict.fromkeys(("vision_cfg.heads", "text_cfg.heads"), self.encoder_heads)
        return options | heads if self.encoder_heads else options

    def require_architecture(
        self, source: str, quick_gelu: bool | None, options: dict[str, Any]
    ) -> None:
        """Raise if the weights of `source` were trained with another activation or other `options`."""
        if quick_gelu and not self.backbone.quick_gelu:
            raise InvalidInputError(
                f"model.clip: the weights {source} need QuickGELU, which {self.clip} lacks. "
                "Name the model that ends in -quickgelu."
            )
        if quick_gelu is False and self.backbone.quick_gelu:
            raise InvalidInputError(
                f"model.clip: {source} was not trained with QuickGELU, which {self.clip} has. "
                "Name the model without -quickgelu."
            )
        for name, value in self.get_tower_options().items():
            if options.get(name, value) != value:
                raise InvalidInputError(
                    f"model.clip: {source} was trained with {name} {options[name]}, and this model "
                    f"has {value}. Name its architecture as model.clip, with model.encoder_heads "
                    "if it was resized."
                )


class PersonSearchSettings(ClipSettings):
    """The settings shared by IRRA and the models that build on it."""

    temperature: Positive = Field(0.02, title="Temperature τ")
    """Divides the cosines in the contrastive losses."""
    interaction_layers: Count = 4
    """Self-attention blocks after the cross-attention, for masked language modelling."""
    interaction_init: Annotated[Literal["pytorch", "clip"], Before("pytorch")] = "pytorch"
    """Initialise those layers and the MLM head with PyTorch's defaults, or like CLIP's text tower."""
    mask_rate: Annotated[float, Field(gt=0, le=1)] = 0.15
    """The fraction of a caption's tokens that is predicted; at least one token is."""
    new_lr_scale: Positive = 100.0
    """The factor on train.lr for the modules that are not CLIP's."""

    @classmethod
    def recipe(cls, dataset: object) -> dict[str, Any]:
        return dict(PERSON_SEARCH_RECIPE)
