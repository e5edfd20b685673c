"""The settings of a fine-tuned dual encoder, and TBPS-CLIP as a preset of it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from harness.data.dataset import Dataset
from harness.errors import suggest_name
from harness.model.spec import DataInfo
from harness.settings import Before, Positive, TrainSettings, UnitInterval, Weight

from ..parts.settings import IRRA_OPTIMIZER, PERSON_SEARCH_RECIPE, ClipSettings

if TYPE_CHECKING:
    from harness.model.module import Model

LossName = Literal[
    "infonce", "sdm", "identity", "triplet", "tal", "n-itc", "r-itc", "c-itc", "sigmoid"
]
_LOSSES_WITH_TEMPERATURE = {"infonce", "sdm", "tal", "n-itc", "r-itc"}
_CLIP_INITIAL_TEMPERATURE = 0.07
_MIN_WARMUP_STEPS = 100  # TBPS-CLIP's shortest warm-up, on ICFG-PEDES, has 108


def _normalize_loss_weights(losses: Any) -> Any:
    """Convert `losses` to a dict of nonzero weights in canonical order and spelling.

    A name, or each name in a list, gets a weight of 1.
    """
    if isinstance(losses, str | list):
        losses = dict.fromkeys(map(str, [losses] if isinstance(losses, str) else losses), 1)
    if not isinstance(losses, dict):
        return losses
    weights = {str(name).lower().replace("_", "-"): weight for name, weight in losses.items()}
    for name in weights.keys() - get_args(LossName):
        raise ValueError(f"Unknown loss {name}. {suggest_name(name, get_args(LossName))}")
    nonzero_weights = {
        name: weights[name] for name in get_args(LossName) if weights.get(name, 0) != 0
    }
    if not nonzero_weights:
        raise ValueError("Name at least one loss, with a weight above 0")
    return nonzero_weights


LossWeights = Annotated[
    dict[LossName, Weight],
    BeforeValidator(
        _normalize_loss_weights, json_schema_input_type=dict[str, Weight] | list[str] | str
    ),
]


class FineTunedSettings(ClipSettings):
    """A fine-tuned dual encoder, with the losses that the suite names."""

    name = "clip"
    uses_tokens = False

    losses: LossWeights = {"infonce": 1.0}
    """Weights by name: infonce, sdm, identity, triplet, tal, n-itc, r-itc, c-itc, sigmoid."""
    temperature: Positive = Field(0.02, title="Temperature τ")
    """Divides the cosines in the contrastive losses."""
    temperature_rule: Literal["fixed", "learned", "pretrained"] = "fixed"
    """Fixed, learned, or learned starting from the backbone's value. A learned one stays above 0.01."""
    margin: Positive = 0.2
    """The hinge loss's margin."""
    tal_margin: Positive = 0.1
    """The margin of the triplet alignment loss."""
    soft_labels: UnitInterval = 0.5
    """The weight of the model's own prediction in N-ITC's target, reached after the first epoch."""
    text_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The attention dropout of CLIP's standard text tower."""
    patch_dropout: Annotated[float, Field(ge=0, lt=1), Before(0.0)] = 0.0
    """The fraction of each image's patches that training leaves out. Tests use all of them."""
    train_patches: bool = True
    """If false, the image tower's patch embedding is frozen."""
    decayed: Literal["all", "all but biases", "matrices"] = "all"
    """The parameters that train.weight_decay applies to."""
    new_lr_scale: Positive = 5.0
    """The factor on train.lr for the modules that are not CLIP's."""
    bias_lr_scale: Positive = 1.0
    """The factor on train.lr for the biases of CLIP, and of the interaction encoder if any."""

    @model_validator(mode="after")
    def _validate_patch_dropout(self) -> Self:
        if self.patch_dropout and not self.backbone.has_standard_vision:
            raise ValueError(f"model.patch_dropout applies only to a standard ViT, not {self.clip}")
        return self

    @classmethod
    def recipe(cls, dataset: Dataset) -> dict[str, Any]:
        """Return IRRA's baseline recipe for person datasets, and CUSA's for scene datasets."""
        if dataset.people:
            overrides = {"model.decayed": "all but biases", "model.bias_lr_scale": 2}
            return (
                PERSON_SEARCH_RECIPE
                | IRRA_OPTIMIZER
                | overrides
                | {"model.resize_filter": "bilinear"}
            )
        return {
            "model.clip": "ViT-B-32-quickgelu",
            "model.image_size": None,
            "model.temperature": 0.05,
            "model.temperature_rule": "learned",
            "train.epochs": 30 if dataset.name.startswith("coco") else 40,
            "train.batch_size": 128,
            "train.optimizer": "adamw",
            "train.lr": 1e-5,
            "train.cosine_to": 0.1,
            "train.weight_decay": 1e-4,
            "train.select_by": "rSum",
        }

    def implied_defaults(self, init_from: Path | None) -> dict[str, Any]:
        """Without pretraining, there is no patch embedding to freeze and no temperature to load."""
        implied = super().implied_defaults(init_from)
        if not self.pretrained:
            implied["model.train_patches"] = True
            if self.temperature_rule == "pretrained":
                implied["model.temperature"] = _CLIP_INITIAL_TEMPERATURE
        return implied

    @property
    def has_temperature(self) -> bool:
        return not _LOSSES_WITH_TEMPERATURE.isdisjoint(self.losses)

    def idle(self) -> set[str]:
        setting_by_loss = {
            "triplet": "margin",
            "tal": "tal_margin",
            "n-itc": "soft_labels",
            "identity": "new_lr_scale",
        }
        names = super().idle() | {
            name for loss, name in setting_by_loss.items() if loss not in self.losses
        }
        if not self.backbone.has_standard_text:
            names.add("text_dropout")
        if self.lora_rank:
            names.add("train_patches")
        return names if self.has_temperature else names | {"temperature", "temperature_rule"}

    def has_fixed_weights(self) -> bool:
        return self.pretrained

    def build(self, data: DataInfo) -> Model:
        from .clip import FineTuned

        return FineTuned(self, data)


class TbpsClip(FineTunedSettings):
    """TBPS-CLIP (Cao et al., 2024), simplified: N-ITC and R-ITC, with its augmentations, for 5 epochs."""

    name = "tbps-clip"

    @classmethod
    def recipe(cls, dataset: Dataset) -> dict[str, Any]:
        return {
            "model.losses": {"n-itc": 1, "r-itc": 1},
            "model.image_size": (224, 224),
            "model.normalization": "imagenet",
            "model.punctuation": False,
            "model.temperature_rule": "pretrained",
            "model.text_dropout": 0.05,
            "model.train_patches": False,
            "model.decayed": "matrices",
            "train.epochs": 5,
            "train.batch_size": 320,
            "train.optimizer": "adamw",
            "train.beta2": 0.98,
            "train.lr": 1e-4,
            "train.warmup_epochs": 1,
            "train.warmup_from": 0.01,
            "train.cosine_to": 0.05,
            "train.weight_decay": 0.02,
            "augment.pool": 2,
            "augment.words": 0.05,
            "augment.masked": 0,
            "augment.replaced": 0,
        }

    def check_training(self, train: TrainSettings, steps_per_epoch: int) -> list[str]:
        warmup_steps = round(train.warmup_epochs * steps_per_epoch)
        if train.lr < 1e-4 or (warmup_steps >= _MIN_WARMUP_STEPS and train.batch_size >= 320):
            return []
        return [
            "TBPS-CLIP's learning rate of 1e-4 assumes 212 warm-up steps at batch size 320, as on "
            f"CUHK-PEDES. With train.lr {train.lr:g}, {warmup_steps} warm-up steps and "
            f"train.batch_size {train.batch_size}, training may collapse. Lower train.lr, or raise "
            "train.warmup_epochs and train.batch_size (train.micro_batch limits the memory)."
        ]
