"""The cross-encoders' settings. The defaults are those of BLIP's release."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from harness.data.dataset import Dataset
from harness.errors import InvalidInputError, suggest_name
from harness.model.spec import DataInfo, Needs, Pixels
from harness.model.tensor_files import read_shapes
from harness.settings import Count, MayBeFile, Positive, UnitInterval, Weight

from ..parts.backbones import get_backbone
from ..parts.encoder_settings import EncoderSettings
from ..parts.region_settings import RegionSettings
from ..parts.settings import ClipSettings, SideLength
from .layouts import (
    RELEASE_TEXT_CONFIG,
    RELEASE_VISION_CONFIG,
    is_third_party_layout,
    read_architecture,
    read_json_beside,
)

if TYPE_CHECKING:
    from harness.model.module import Model

TEMPERATURE_RANGE = (0.001, 0.5)
TowerConfig = dict[str, Count | Positive | str]


def _inherit_field(owner: type[EncoderSettings], name: str) -> Any:
    """Return a field with the default and the description of the setting `name` of `owner`."""
    field = owner.model_fields[name]
    return Field(field.default, description=field.description)


class BlipSettings(EncoderSettings):
    """BLIP (Li et al., 2022): a dual encoder whose top candidates a cross-encoder re-ranks."""

    name = "blip"

    checkpoint: Annotated[str | None, MayBeFile] = None
    """A BlipForImageTextRetrieval directory, or a .pth of BLIP, ALBEF or RaSa. Null: CLIP and BERT."""
    clip: str = _inherit_field(ClipSettings, "clip")
    clip_weights: Annotated[str, MayBeFile] = _inherit_field(ClipSettings, "clip_weights")
    bert: Annotated[str, MayBeFile] = _inherit_field(RegionSettings, "bert")
    image_size: tuple[SideLength, SideLength] = _inherit_field(ClipSettings, "image_size")
    patch_size: Count | None = _inherit_field(ClipSettings, "patch_size")
    vision_config: TowerConfig = {}
    """The image tower's sizes, under the keys of BlipVisionConfig. A checkpoint implies them."""
    text_config: TowerConfig = {}
    """The text tower's sizes, under the keys of BlipTextConfig. A checkpoint implies them."""
    fusion: Literal["all", "upper"] = "all"
    """The text layers that attend to the image: all, as in BLIP, or the upper half, as in ALBEF."""
    enc_token: bool = True
    """With `fusion: all`, a fused caption starts with [ENC]. transformers' forward keeps [CLS]."""
    embedding_width: Count = 256
    """The width of the first stage's embeddings."""
    removed_punctuation: str = '.!"()*#:;~'
    """The punctuation marks that are removed from a caption's tokens."""
    bert_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The dropout of the text tower's states and attention weights."""
    add_cosine: bool = True
    """Add the first stage's cosine to the matching logit when re-ranking."""

    initial_temperature: Annotated[
        float, Field(ge=TEMPERATURE_RANGE[0], le=TEMPERATURE_RANGE[1])
    ] = 0.07
    """The learned temperature's first value, unless the checkpoint has one."""
    momentum: UnitInterval = 0.995
    """The fraction of the moving average that each step keeps."""
    queue_size: Annotated[int, Field(ge=0)] = 57_600
    """The number of earlier pairs that the contrastive loss compares with, beside the batch."""
    distillation: UnitInterval = Field(0.4, title="Distillation α")
    """The weight of the moving average's prediction in a target, reached after the first epoch."""
    average_flip: UnitInterval = 0.0
    """The probability that the moving average sees the mirror image of what the model sees."""
    intra_modal: bool = False
    """Also contrast images with images, and captions with captions."""
    contrast_weight: Positive = 1.0
    """The weight of the contrastive loss, beside a weight of 1 for the matching loss."""
    redraw_rate: UnitInterval = 0.0
    """The probability of redrawing a pair's caption from all captions of its identity."""
    relation_weight: Weight = 0.0
    """The weight of predicting whether the caption was redrawn."""
    masked_token_weight: Weight = 0.0
    """The weight of masked language modelling."""
    masked_token_rate: Annotated[float, Field(gt=0, le=1)] = 0.15
    """The probability of selecting a token for masked language modelling."""
    replaced_token_weight: Weight = 0.0
    """The weight of detecting the tokens that the moving average has replaced."""
    replaced_token_rate: Annotated[float, Field(gt=0, le=1)] = 0.3
    """The probability of masking a token before the moving average rewrites the caption."""
    added_lr_scale: Positive = 10.0
    """The factor on train.lr for the layers that are added to the pretrained ones."""
    decay_vectors: bool = True
    """Apply train.weight_decay to biases and layer norms too."""

    @classmethod
    def recipe(cls, dataset: Dataset) -> dict[str, Any]:
        return {
            "model.image_size": (384, 384),
            "model.context_length": 35,
            "train.epochs": 6,
            "train.batch_size": 256,
            "train.optimizer": "adamw",
            "train.lr": 1e-5,
            "train.weight_decay": 0.05,
            "train.select_by": "R@1" if dataset.people else "rSum",
            "augment.flip": 0.5,
            "test.rerank": 256 if dataset.name.startswith("coco") else 128,
        }

    @property
    def checkpoint_path(self) -> Path | None:
        return Path(self.checkpoint) if self.pretrained and self.checkpoint else None

    @property
    def starts_from_clip(self) -> bool:
        """Whether the towers start from `clip` and `bert`."""
        return self.pretrained and not self.checkpoint

    @property
    def clip_settings(self) -> ClipSettings:
        return ClipSettings(clip=self.clip, clip_weights=self.clip_weights, image_size=None)

    @property
    def bert_settings(self) -> RegionSettings:
        return RegionSettings(bert=self.bert)

    @model_validator(mode="after")
    def _validate_towers(self) -> Self:
        if self.checkpoint_path and not self.checkpoint_path.is_absolute():
            raise ValueError(
                f"model.checkpoint: there is no file or directory {self.checkpoint}. For a "
                f"repository, run `hf download {self.checkpoint} --local-dir DIRECTORY` and name "
                "that directory"
            )
        for name, known in (
            ("vision_config", RELEASE_VISION_CONFIG),
            ("text_config", RELEASE_TEXT_CONFIG),
        ):
            for key, value in getattr(self, name).items():
                if key not in known:
                    raise ValueError(f"model.{name}: unknown key {key}. {suggest_name(key, known)}")
                if type(value) is not type(known[key]):
                    raise ValueError(
                        f"model.{name}: {key} is {value!r}. Give a value like {known[key]}"
                    )
        if self.starts_from_clip and not get_backbone(self.clip).has_standard_vision:
            raise ValueError(
                f"model.clip: {self.name} needs CLIP's standard ViT, which {self.clip} does not "
                "have. Name one such as ViT-B-16-quickgelu, or set model.checkpoint"
            )
        try:
            patch_size = self.get_vision_config()["patch_size"]
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from error
        if any(side % patch_size for side in self.image_size):
            raise ValueError(
                f"model.image_size {list(self.image_size)} must be a multiple of the patch size, "
                f"{patch_size}"
            )
        return self

    @model_validator(mode="after")
    def _validate_losses(self) -> Self:
        if self.relation_weight and not self.redraw_rate:
            raise ValueError(
                f"model.relation_weight ({self.relation_weight:g}) needs redrawn captions. Set "
                "model.redraw_rate above 0, or model.relation_weight to 0"
            )
        if self.replaced_token_weight and not self.masked_token_weight:
            raise ValueError(
                f"model.replaced_token_weight ({self.replaced_token_weight:g}) needs a trained "
                "language model. Set model.masked_token_weight above 0, or both to 0"
            )
        return self

    def implied_defaults(self, init_from: Path | None) -> dict[str, Any]:
        implied: dict[str, Any] = {}
        if self.encoder_width:
            implied["embedding_width"] = self.encoder_width
        if self.pretrained and init_from and is_third_party_layout(read_shapes(init_from)):
            implied["checkpoint"] = str(init_from)
        if self.checkpoint_path:
            implied |= read_architecture(self.checkpoint_path)
        return {f"model.{name}": value for name, value in implied.items()}

    def _get_size_overrides(self) -> dict[str, int]:
        sizes = {
            "hidden_size": self.encoder_width,
            "intermediate_size": self.encoder_width and 4 * self.encoder_width,
            "num_hidden_layers": self.encoder_layers,
            "num_attention_heads": self.encoder_heads,
        }
        return {key: size for key, size in sizes.items() if size}

    def get_vision_config(self) -> dict[str, Any]:
        """Return the image tower's architecture, under the keys of `BlipVisionConfig`."""
        config = dict(RELEASE_VISION_CONFIG)
        if self.starts_from_clip:
            backbone = self.clip_settings.backbone
            width = backbone.vision["width"]
            config = {
                "hidden_size": width,
                "intermediate_size": int(width * backbone.vision.get("mlp_ratio", 4)),
                "num_hidden_layers": backbone.vision["layers"],
                "num_attention_heads": width // backbone.vision.get("head_width", 64),
                "hidden_act": "quick_gelu" if backbone.quick_gelu else "gelu",
                "layer_norm_eps": 1e-5,
                "patch_size": backbone.patch_size,
            }
        config |= self.vision_config | self._get_size_overrides()
        return config | {"patch_size": self.patch_size or config["patch_size"]}

    def get_text_config(self) -> dict[str, Any]:
        """Return the text tower's architecture, under the keys of `BlipTextConfig`."""
        config = dict(RELEASE_TEXT_CONFIG)
        if self.starts_from_clip:
            bert = read_json_beside(self.bert_settings.fetch_bert_directory(), "config.json")
            if bert.get("model_type") != "bert":
                raise InvalidInputError(
                    f"model.bert: {self.bert} has the model_type {bert.get('model_type')} in its "
                    "config.json. Name a BERT."
                )
            config = {key: bert.get(key, value) for key, value in config.items()}
        config |= self.text_config | self._get_size_overrides()
        if self.context_length > config["max_position_embeddings"]:
            raise InvalidInputError(
                f"model.context_length ({self.context_length}) exceeds the text tower's "
                f"{config['max_position_embeddings']} positions. Lower it."
            )
        if self.fusion == "upper":  # each half needs a layer
            config["num_hidden_layers"] = max(2, config["num_hidden_layers"])
        return config

    def needs(self) -> Needs:
        is_compact = self.vocabulary == "compact"
        return Needs(Pixels(*self.image_size), self.bert, self.context_length, is_compact)

    def idle(self) -> set[str]:
        is_active = {
            "checkpoint": self.pretrained,
            "clip": self.starts_from_clip,
            "clip_weights": self.starts_from_clip,
            "added_lr_scale": self.pretrained,
            "enc_token": self.fusion == "all",
            "masked_token_rate": self.masked_token_weight > 0,
            "replaced_token_rate": self.replaced_token_weight > 0,
        }
        return super().idle() | {name for name, active in is_active.items() if not active}

    def notes(self) -> list[str]:
        if not self.starts_from_clip:
            return []
        return ["from CLIP and BERT: the published figures start from BLIP's or ALBEF's weights"]

    def has_fixed_weights(self) -> bool:
        return self.checkpoint_path is not None

    def hub_copies(self) -> dict[str, Path | None]:
        if not self.starts_from_clip:
            return {}
        return self.clip_settings.hub_copies() | self.bert_settings.hub_copies()

    def fetch(self) -> None:
        if self.starts_from_clip:
            self.clip_settings.fetch()
            self.bert_settings.fetch()

    def build(self, data: DataInfo) -> Model:
        from .network import CrossEncoder

        return CrossEncoder(self, data)
