"""Settings of every model whose encoders may be pretrained."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from harness.model.lora_settings import LoraSettings
from harness.settings import Before, Count, Patterns

_SIZE_SETTINGS = ("encoder_width", "encoder_layers", "encoder_heads", "patch_size")


class EncoderSettings(LoraSettings):
    never_decisive = frozenset({"ignored_tensors"})

    pretrained: bool = True
    """Start CLIP or BERT from pretrained weights."""
    encoder_width: Count | None = None
    """Without pretraining: the encoders' width, instead of the architecture's default."""
    encoder_layers: Count | None = None
    """Without pretraining: the encoders' depth."""
    encoder_heads: Count | None = None
    """Without pretraining: the encoders' attention heads."""
    vocabulary: Literal["full", "compact"] = "full"
    """Without pretraining, `compact` keeps only the tokens of the training captions."""
    context_length: Annotated[int, Field(ge=3, le=512)] = 77
    """The maximum number of tokens in a caption, including its start and end tokens."""
    ignored_tensors: Annotated[Patterns | None, Before(None)] = None
    """Patterns of a checkpoint's encoder tensors that the model lacks, to skip without an error."""

    def _list_size_overrides(self) -> list[str]:
        """Return the names of the settings that override the architecture's sizes."""
        changed = [name for name in _SIZE_SETTINGS if getattr(self, name, None)]
        return [*changed, "vocabulary"] if self.vocabulary == "compact" else changed

    def _allows_size_overrides(self) -> bool:
        return not self.pretrained

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        if self.pretrained and self.vocabulary == "compact":
            raise ValueError("model.vocabulary: compact needs model.pretrained: false")
        if (resized := self._list_size_overrides()) and not self._allows_size_overrides():
            raise ValueError(f"model.{resized[0]} needs model.pretrained: false")
        if (self.encoder_width is None) != (self.encoder_heads is None):
            raise ValueError("model.encoder_width and model.encoder_heads must be set together")
        if self.encoder_width and self.encoder_heads and self.encoder_width % self.encoder_heads:
            raise ValueError(
                f"model.encoder_width ({self.encoder_width}) must be divisible by "
                f"model.encoder_heads ({self.encoder_heads})"
            )
        return self
