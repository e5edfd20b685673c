"""The towers of a transformers dual encoder that open_clip has no architecture for."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.model.module import Texts
from harness.model.original_names import StateDict
from harness.model.spec import Vocabulary
from harness.model.tensor_files import read_shapes

from .packing import Packing
from .settings import ClipSettings
from .tower import PixelTower, Tower, TowerOutput

TOWER_MODULES = {
    "vision_model": "image.net.model",
    "visual_projection": "image.net.projection",
    "text_model": "text.net.model",
    "text_projection": "text.net.projection",
}
"""The path in a `ClipModel` of each module of the dual encoder."""


def build_dual_encoder(settings: ClipSettings) -> Any:
    """Build the dual encoder `settings.clip` with random weights in fp32."""
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.from_pretrained(settings.backbone.directory, trust_remote_code=False)
    return AutoModel.from_config(config, trust_remote_code=False).float()


def convert_name(name: str) -> str:
    """Return the name in a `ClipModel` of the dual encoder's tensor `name`."""
    module, separator, suffix = name.partition(".")
    return TOWER_MODULES.get(module, module) + separator + suffix


def read_dual_encoder_state(path: Path) -> StateDict:
    """Read the weights at `path` through transformers, which renames those of its earlier releases."""
    from transformers import AutoModel

    read_shapes(path)  # raises an error for a file that holds Python objects
    model, report = AutoModel.from_pretrained(
        path if path.is_dir() else path.parent,
        trust_remote_code=False,
        weights_only=True,
        output_loading_info=True,
    )
    missing_names = set(report["missing_keys"])
    # The caller refuses a tower's tensor that the model lacks, by its name.
    state = model.state_dict() | dict.fromkeys(report["unexpected_keys"], torch.empty(0))
    return {convert_name(name): state[name] for name in state if name not in missing_names}


def _list_repeated_layers(net: nn.Module) -> list[nn.Module]:
    stacks = (module for module in net.modules() if isinstance(module, nn.ModuleList))
    return list(next(stacks, ()))


class TransformersImageTower(PixelTower):
    def __init__(self, settings: ClipSettings) -> None:
        super().__init__(settings)
        encoder = build_dual_encoder(settings)
        self.net = nn.ModuleDict(
            {"model": encoder.vision_model, "projection": encoder.visual_projection}
        )
        self.grid = None
        pixels = settings.get_pixel_input()
        is_resized = (pixels.height, pixels.width) != settings.backbone.image_size
        self.options = {"interpolate_pos_encoding": True} if is_resized else {}

    def blocks(self) -> Iterable[nn.Module]:
        return _list_repeated_layers(self.net)

    def forward(self, images: Tensor) -> TowerOutput:
        output = self.net.model(pixel_values=self.normalize_pixels(images), **self.options)
        return TowerOutput.from_pooled(self.net.projection(output.pooler_output))


class TransformersTextTower(Tower):
    def __init__(self, settings: ClipSettings, vocabulary: Vocabulary) -> None:
        super().__init__()
        encoder = build_dual_encoder(settings)
        self.net = nn.ModuleDict(
            {"model": encoder.text_model, "projection": encoder.text_projection}
        )
        self.model_type = settings.backbone.transformers_type
        self.start_offset = 0 if vocabulary.has_start else 1
        # A [MASK] that was appended to the vocabulary has no embedding.
        self.token_count = encoder.config.text_config.vocab_size
        self.unknown_id = min(vocabulary.unknown, self.token_count - 1)

    def blocks(self) -> Iterable[nn.Module]:
        return _list_repeated_layers(self.net)

    def forward(self, texts: Texts) -> TowerOutput:
        tokens = texts.tokens.masked_fill(texts.tokens >= self.token_count, self.unknown_id)
        # transformers would inspect a [B, L] mask on the host, which a CUDA graph cannot capture.
        bias = Packing(texts.valid[:, self.start_offset :], None).get_padding_bias()
        output = self.net.model(
            input_ids=tokens[:, self.start_offset :],
            attention_mask=None if self.model_type == "metaclip_2" else bias,  # that one is causal
        )
        is_unpooled = self.model_type == "chinese_clip"
        pooled = output.last_hidden_state[:, 0] if is_unpooled else output.pooler_output
        return TowerOutput.from_pooled(self.net.projection(pooled))
