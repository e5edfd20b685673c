"""The `model.lora_*` settings. Planning reads them without importing PyTorch."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field

from harness.errors import suggest_name
from harness.settings import Before, Positive

from .spec import ModelSettings

LoraTarget = Literal["query", "key", "value", "output", "mlp"]
LoraTower = Literal["image", "text"]


def _create_selection_validator(option_type: Any) -> BeforeValidator:
    """Return a validator that accepts one or several options, and sorts them canonically."""
    options = get_args(option_type)

    def normalize_selection(selection: Any) -> Any:
        names = [selection] if isinstance(selection, str) else selection
        if not isinstance(names, list | tuple) or not names:
            raise ValueError(f"Name at least one of {', '.join(options)}")
        names = [str(name).lower() for name in names]
        for name in names:
            if name not in options:
                raise ValueError(f"Unknown name {name}. {suggest_name(name, options)}")
        return tuple(option for option in options if option in names)

    return BeforeValidator(
        normalize_selection, json_schema_input_type=option_type | list[option_type]
    )


class LoraSettings(ModelSettings):
    """The settings of a model that passes its towers to `harness.model.lora.apply_lora`."""

    lora_rank: Annotated[int, Field(ge=0, le=4096, title="LoRA rank"), Before(0)] = 0
    """Freeze the towers, and train updates of this rank to their weights. 0 disables LoRA."""
    lora_alpha: Annotated[Positive | None, Field(title="LoRA α"), Before(None)] = None
    """The updates are multiplied by lora_alpha / lora_rank. By default it equals the rank."""
    lora_targets: Annotated[
        tuple[LoraTarget, ...], _create_selection_validator(LoraTarget), Before(["query", "value"])
    ] = ("query", "value")
    """The weights of each block that get an update: query, key, value, output and mlp."""
    lora_towers: Annotated[
        tuple[LoraTower, ...], _create_selection_validator(LoraTower), Before(["image", "text"])
    ] = ("image", "text")
    """The towers that get updates: image and text. The other one is frozen."""

    def get_idle_lora_names(self) -> set[str]:
        return set() if self.lora_rank else {"lora_alpha", "lora_targets", "lora_towers"}

    def idle(self) -> set[str]:
        return super().idle() | self.get_idle_lora_names()
