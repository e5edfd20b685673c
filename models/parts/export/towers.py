"""The tensors, tokenizer and preprocessing of a model's towers, as both export formats need them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from harness.data.text.tokenizers import get_tokenizer
from harness.model.lora import merge_lora_weights
from harness.model.original_names import StateDict, get_unwrapped_state
from harness.model.spec import Vocabulary
from harness.model.tensor_files import read_state_dict

from ..checkpoints.layouts import TOKEN_EMBEDDING
from ..clip import get_joint_width, get_text_sizes
from ..settings import ClipSettings

_INITIAL_TEMPERATURE = 0.07
CROP_LIMITATION = (
    "open_clip rounds the offset of a center crop to the nearest even pixel, and transformers rounds "
    "it down. For about a quarter of the aspect ratios, the export's crop is therefore one pixel off "
    "the trial's, and that image's scores may differ by more than 1e-4."
)


@dataclass(frozen=True)
class TowerExport:
    model: nn.Module
    settings: ClipSettings
    vocabulary: Vocabulary

    @cached_property
    def tokenizer(self) -> Any:
        return get_tokenizer(self.settings.needs().tokenizer)

    @cached_property
    def architecture(self) -> dict[str, Any]:
        """open_clip's model configuration, at the sizes that the settings give the towers."""
        settings = self.settings
        backbone = settings.backbone
        pixels = settings.get_pixel_input()
        size = pixels.height if pixels.height == pixels.width else [pixels.height, pixels.width]
        vision: dict[str, Any] = backbone.vision | {"image_size": size}
        text = backbone.text | {"context_length": settings.context_length}
        if backbone.is_standard:
            overrides = {
                "width": settings.encoder_width,
                "layers": settings.encoder_layers,
                "patch_size": settings.patch_size,
                "head_width": (settings.encoder_width or 0) // (settings.encoder_heads or 1),
            }
            vision |= {name: value for name, value in overrides.items() if value}
            text |= get_text_sizes(settings)._asdict()
        elif "timm_model_name" in vision and backbone.has_patch_tokens:
            vision["timm_model_kwargs"] = vision.get("timm_model_kwargs", {}) | {"img_size": size}
        towers = {"embed_dim": get_joint_width(settings), "vision_cfg": vision, "text_cfg": text}
        return backbone.config | towers

    @cached_property
    def state(self) -> StateDict:
        """The model's tensors, with LoRA merged and a token embedding for the tokenizer's own ids."""
        state = merge_lora_weights(get_unwrapped_state(self.model))
        if TOKEN_EMBEDDING in state:
            table = state[TOKEN_EMBEDDING]
            if self.settings.vocabulary == "compact":
                table = table[self._map_token_ids()]
            # This drops the [MASK] that was appended to the tokenizer's vocabulary.
            state[TOKEN_EMBEDDING] = table[: self.settings.backbone.text.get("vocab_size", 49408)]
        return state | self._get_logit_parameters(state)

    def _map_token_ids(self) -> list[int]:
        """Return the id in the compact vocabulary of each of the tokenizer's tokens."""
        compact = self.vocabulary
        full = self.tokenizer.get_vocabulary()
        id_by_piece = {piece: index for index, piece in enumerate(compact.pieces)}
        token_ids = [id_by_piece.get(piece, compact.unknown) for piece in full.pieces]
        token_ids[full.start] = compact.start
        token_ids[full.end] = compact.end
        return token_ids

    def _get_logit_parameters(self, state: StateDict) -> StateDict:
        """Return the scale and bias that the model trained with, or else the pretrained ones."""
        settings = self.settings
        if "sigmoid_scale" in state:
            return {"logit_scale": state["sigmoid_scale"], "logit_bias": state["sigmoid_bias"]}
        parameters = {
            "logit_scale": torch.tensor(-math.log(_INITIAL_TEMPERATURE)),
            "logit_bias": torch.tensor(0.0),
        }
        if "logit_scale" in state:
            parameters["logit_scale"] = state["logit_scale"]
        elif temperature := getattr(settings, "temperature", None):
            parameters["logit_scale"] = torch.tensor(-math.log(temperature))
        elif settings.pretrained:
            pretrained = read_state_dict(settings.fetch_weights())
            parameters |= {name: pretrained[name] for name in parameters.keys() & pretrained.keys()}
        return parameters

    def get_statistics(self) -> dict[str, list[float]]:
        return {name: self.state[f"image.{name}"].tolist() for name in ("mean", "std")}

    def list_limitations(self, library_crop: str) -> list[str]:
        """Return what the preprocessing of a library, which crops as `library_crop`, cannot do."""
        limitations = []
        if self.settings.get_pixel_input().fit not in ("stretch", library_crop):
            limitations.append(CROP_LIMITATION)
        if self.settings.needs().tokenizer == "clip-unpunctuated":
            limitations.append(
                'The tokenizer keeps the punctuation that the trial removed. Replace each of . ! " '
                "( ) * # : ; ~ in a caption with a space first."
            )
        return limitations
