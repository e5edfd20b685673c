"""The base class of all settings, and the `train.*` and `augment.*` sections."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

UnitInterval = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]


def _wrap_string_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Patterns = Annotated[
    tuple[str, ...], BeforeValidator(_wrap_string_in_list, json_schema_input_type=str | list[str])
]


class MayBeFile:
    """Marks a string setting that holds either a name or a path.

    A path is relative to the suite file that sets it, and the file's content enters the trial id.
    """


@dataclass(frozen=True)
class Before:
    """Marks a setting that was added later. `value` reproduces the earlier behaviour.

    At that value the setting is excluded from the trial id. Stored weights whose settings lack it
    get that value.
    """

    value: Any


class Settings(BaseModel):
    """Immutable settings that reject unknown names. `harness show` prints each field's docstring."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        allow_inf_nan=False,
        validate_default=True,
        use_attribute_docstrings=True,
        serialize_by_alias=True,
        protected_namespaces=(),
    )

    never_decisive: ClassVar[frozenset[str]] = frozenset()
    """Settings that never affect the result, whatever the other settings are."""

    @field_validator("*", mode="before")
    @classmethod
    def _coerce_field_input(cls, value: Any, info: ValidationInfo) -> Any:
        """Reject a boolean for a number, and match `Literal` options case-insensitively."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and annotation in (int, float):
            raise ValueError("should be a number")
        if isinstance(value, str) and get_origin(annotation) is Literal:
            return {str(option).lower(): option for option in get_args(annotation)}.get(
                value.lower(), value
            )
        return value

    @classmethod
    def named_fields(cls) -> dict[str, FieldInfo]:
        """Return the fields by their names in a suite, where `lambda_` is `lambda`."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @classmethod
    def names(cls) -> list[str]:
        return list(cls.named_fields())

    @classmethod
    def file_names(cls) -> list[str]:
        """Return the names of the settings that are marked `MayBeFile`."""
        return [name for name, field in cls.named_fields().items() if MayBeFile in field.metadata]

    def idle(self) -> set[str]:
        """Return the settings that cannot affect the result, given the others. The id omits them."""
        return set(self.never_decisive)

    @classmethod
    def values_before(cls) -> dict[str, Any]:
        """Return the `Before` value of each setting that has one."""
        return {
            name: marker.value
            for name, field in cls.named_fields().items()
            for marker in field.metadata
            if isinstance(marker, Before)
        }

    @classmethod
    def from_stored(cls, values: dict[str, Any]) -> Self:
        """Validate `values` that earlier code stored.

        A setting that was added since takes its `Before` value, and a removed one is ignored.
        """
        known_values = {name: values[name] for name in cls.names() if name in values}
        return cls.model_validate(cls.values_before() | known_values)

    def changed_names(self) -> set[str]:
        """Return the names of the settings that differ from their field's default."""
        return {
            field.alias or name
            for name, field in type(self).model_fields.items()
            if getattr(self, name) != field.get_default(call_default_factory=True)
        }


class TrainSettings(Settings):
    # `init_from` enters the trial id through the hash of the weights, not through its value.
    never_decisive = frozenset(
        {
            "micro_batch",
            "zero_stage",
            "offload",
            "activation_checkpointing",
            "capture",
            "init_from",
            "checkpoint_minutes",
            "profile",
        }
    )

    epochs: Annotated[int, Field(ge=0, le=100_000, title="Epochs")] = 30
    """Passes over the training captions. With 0 the starting weights are evaluated."""
    batch_size: Annotated[int, Field(ge=2, title="Batch size")] = 64
    """Pairs per step, summed over all ranks. An epoch's last, incomplete batch is dropped."""
    micro_batch: Count | None = None
    """The maximum pairs per forward pass on a rank. The gradient is still the full batch's."""
    steps_per_epoch: Count | None = None
    """End each epoch after at most this many steps."""
    sampler: Literal["random", "identity"] = "random"
    """Sample pairs at random, or in groups of one identity."""
    instances: Count = 4
    """Pairs in each group of the identity sampler."""
    optimizer: Literal["adam", "adamw"] = "adam"
    """Adam adds the weight decay to the gradient; AdamW decouples it."""
    lr: Positive = Field(1e-4, title="Learning rate")
    """The peak learning rate. A model may scale it for some of its parts."""
    epsilon: Positive = 1e-8
    """Added to the denominator of Adam's update."""
    beta2: Annotated[float, Field(ge=0, lt=1), Before(0.999)] = 0.999
    """The decay rate of Adam's moving average of squared gradients."""
    weight_decay: Weight = Field(0.0, title="Weight decay")
    """Weight decay. A model may exempt some of its parameters."""
    freeze: Annotated[Patterns, Before([])] = ()
    """Parameters that are not trained: names, modules, or patterns such as `text.*.bias`."""
    schedule: Literal["cosine", "step", "constant"] = "cosine"
    """How the learning rate decays after the warm-up."""
    warmup_epochs: Weight = 0.0
    """Epochs over which the learning rate rises to its peak."""
    warmup_from: Annotated[UnitInterval, Before(0.1)] = 0.1
    """The fraction of the peak learning rate at which the warm-up starts."""
    cosine_to: Annotated[UnitInterval, Before(0.0)] = 0.0
    """The fraction of the peak learning rate at which the cosine schedule ends."""
    decay_every: Count = 15
    """The step schedule divides the learning rate by ten after this many epochs."""
    clip_norm: Weight = 0.0
    """The maximum gradient norm; 0 disables clipping."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """bf16 runs the model under autocast; weights and optimizer stay in fp32."""
    select_by: Literal["R@1", "rSum"] = "R@1"
    """The validation metric that selects the epoch: text-to-image R@1, or rSum."""
    best_test_epoch: bool = False
    """Also test after every epoch, and report the best one in a column labelled as such."""
    init_from: Annotated[str | None, MayBeFile] = None
    """The initial weights: another variant, a stored trial's id, or a checkpoint file or directory."""
    checkpoint_minutes: Annotated[Weight, Before(10.0)] = 10.0
    """The time between two checkpoints. With 0, every step has one."""
    profile: Annotated[bool, Before(False)] = False
    """Write a PyTorch profiler trace of three steps to profile.json, in the trial's directory."""
    zero_stage: Literal[0, 1, 2] = 0
    """DeepSpeed's ZeRO stage: 1 shards the optimizer state over the ranks, 2 also the gradients."""
    offload: bool = False
    """Keep the optimizer's state in host memory. Needs ZeRO stage 1 or 2."""
    activation_checkpointing: bool = False
    """Recompute the model's blocks in the backward pass, to save memory."""
    capture: bool = True
    """On a GPU, compile the model's blocks and replay each step as a CUDA graph."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.offload and not self.zero_stage:
            raise ValueError("train.offload needs train.zero_stage 1 or 2")
        if self.sampler == "identity" and self.batch_size % self.instances:
            raise ValueError(
                f"train.batch_size ({self.batch_size}) must be divisible by "
                f"train.instances ({self.instances})"
            )
        return self

    def idle(self) -> set[str]:
        names = super().idle()
        if self.sampler != "identity":
            names.add("instances")
        if self.schedule != "step":
            names.add("decay_every")
        if self.schedule != "cosine":
            names.add("cosine_to")
        if not self.warmup_epochs:
            names.add("warmup_from")
        return names


class AugmentSettings(Settings):
    flip: UnitInterval = 0.0
    """The probability of flipping an image horizontally."""
    pad: Annotated[int, Field(ge=0)] = 0
    """Pad an image with this many black pixels, then randomly crop it to its original size."""
    erase: UnitInterval = 0.0
    """The probability of erasing a rectangle of 2% to 40% of an image."""
    pool: Annotated[int, Field(ge=0, le=16), Before(0)] = 0
    """Sample this many of TBPS-CLIP's operations: jitter, rotation, crop, grey, flip and erasing."""
    drop_regions: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The fraction of an image's region features that is dropped."""
    words: UnitInterval = 0.0
    """The probability of altering a word: masking, replacing or removing it."""
    masked: UnitInterval = 0.5
    """The fraction of altered words that are masked."""
    replaced: UnitInterval = 0.1
    """The fraction of altered words that are replaced at random. The rest are removed."""
    unit: Annotated[Literal["word", "token"], Before("word")] = "word"
    """Whether augment.words alters all tokens of a word together, or each token independently."""

    @model_validator(mode="after")
    def _check_word_fractions(self) -> Self:
        if self.masked + self.replaced > 1:
            raise ValueError(
                f"augment.masked ({self.masked:g}) and augment.replaced ({self.replaced:g}) "
                "must sum to at most 1"
            )
        return self

    def idle(self) -> set[str]:
        return set() if self.words else {"masked", "replaced", "unit"}
