"""Adapters that run open_clip's non-standard towers unmodified."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.model.module import Texts
from harness.model.spec import Vocabulary
from harness.utils.private_apis import build_open_clip_tower

from .attention_recorder import AttentionRecorder
from .settings import ClipSettings
from .tower import PixelTower, Tower, TowerOutput


def _list_repeated_layers(net: nn.Module) -> list[nn.Module]:
    stacks = (
        module for name, module in net.named_modules() if name.endswith(_LAYER_STACK_SUFFIXES)
    )
    return [layer for stack in stacks for layer in stack.children()]


_LAYER_STACK_SUFFIXES = ("transformer.resblocks", "trunk.blocks", "encoder.layer")


@contextmanager
def _capture_outputs(module: nn.Module) -> Iterator[list[Tensor]]:
    """Collect the outputs of `module` for the duration of the context."""
    outputs: list[Tensor] = []
    with module.register_forward_hook(lambda _, inputs, output: outputs.append(output)):
        yield outputs


class WrappedImageTower(PixelTower):
    def __init__(self, settings: ClipSettings) -> None:
        super().__init__(settings)
        self.uses_tokens = settings.uses_tokens
        backbone = settings.backbone
        pixels = settings.get_pixel_input()
        size = (pixels.height, pixels.width)
        overrides = {"image_size": size, "timm_model_pretrained": False, "output_tokens": False}
        self.net = build_open_clip_tower(
            "vision", backbone.config | {"vision_cfg": backbone.vision | overrides}
        )
        self.is_timm = bool(backbone.vision.get("timm_model_name"))
        if self.is_timm:
            if size != backbone.image_size:
                self.net.set_input_size(size)
            self.grid = getattr(getattr(self.net.trunk, "patch_embed", None), "grid_size", None)
        else:
            self.grid = self.net.grid_size
        if self.grid is None and backbone.patch_size:
            self.grid = (pixels.height // backbone.patch_size, pixels.width // backbone.patch_size)
        if self.uses_tokens and getattr(self.net, "attn_pool", None):
            # CoCa's own projection fits only what its pooling has made of the patches.
            width = self.net.transformer.width
            self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, self.net.output_dim))

    def blocks(self) -> Iterable[nn.Module]:
        return _list_repeated_layers(self.net)

    def forward(self, images: Tensor) -> TowerOutput:
        images = self.normalize_pixels(images)
        if not self.uses_tokens:
            return TowerOutput.from_pooled(self.net(images))
        assert self.grid
        patch_count = self.grid[0] * self.grid[1]
        is_timm = self.is_timm
        last_layer = self.net.trunk.norm if is_timm else self.net.transformer
        with AttentionRecorder(patch_count) as recorder, _capture_outputs(last_layer) as outputs:
            pooled = self.net(images)
        states = outputs[0]
        patches = self._project_tokens(states[:, -patch_count:])
        positions = torch.arange(states.shape[1], device=states.device).expand(len(states), -1)
        pooling = self.net.trunk.global_pool if is_timm else self.net.pool_type
        saliency = recorder.compute_saliency(positions >= 0 if pooling == "avg" else positions == 0)
        tokens = torch.cat([pooled[:, None], patches], 1)
        return TowerOutput(pooled, tokens, F.pad(saliency[:, -patch_count:], (1, 0)))

    def _project_tokens(self, states: Tensor) -> Tensor:
        """Apply the layers after the blocks to each patch, as if it were the only token."""
        net = self.net
        if not self.is_timm:
            return self.project(states) if net.attn_pool else net.ln_post(states) @ net.proj
        single_patch_sequences = states.flatten(0, 1)[:, None].expand(
            -1, net.trunk.num_prefix_tokens + 1, -1
        )
        return net.head(net.trunk.forward_head(single_patch_sequences)).unflatten(
            0, states.shape[:2]
        )


class WrappedTextTower(Tower):
    """An open_clip text tower. Captions are padded as by its tokenizer, since padding may affect it."""

    def __init__(self, settings: ClipSettings, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.uses_tokens = settings.uses_tokens
        self.context_length = settings.context_length
        self.padding_id = vocabulary.padding or 0
        self.has_start = vocabulary.has_start
        backbone = settings.backbone
        overrides = {
            "context_length": self.context_length,
            "vocab_size": max(backbone.text.get("vocab_size", 0), len(vocabulary)),
            "hf_model_pretrained": False,
            "output_tokens": True,
        }
        if (
            backbone.text.get("pool_type", "argmax") == "argmax"
        ):  # [MASK] has a larger id than [EOS]
            overrides |= {"pool_type": "eos", "eos_id": vocabulary.end}
        self.net = build_open_clip_tower(
            "text", backbone.config | {"text_cfg": backbone.text | overrides}
        )
        self.is_hugging_face = bool(backbone.text.get("hf_model_name"))
        if self.is_hugging_face and self.net.vocab_size < len(vocabulary):
            self.net.transformer.resize_token_embeddings(len(vocabulary), mean_resizing=False)

    def blocks(self) -> Iterable[nn.Module]:
        return _list_repeated_layers(self.net)

    def forward(self, texts: Texts) -> TowerOutput:
        length = texts.tokens.shape[1]
        start_offset = 0 if self.has_start else 1
        tokens = texts.tokens.masked_fill(~texts.valid, self.padding_id)[:, start_offset:]
        tokens = F.pad(tokens, (0, self.context_length - tokens.shape[1]), value=self.padding_id)
        if not self.uses_tokens:
            return TowerOutput.from_pooled(self.net(tokens)[0])
        with AttentionRecorder(self.context_length) as recorder:
            pooled, states = self.net(tokens)
        states = self._project_tokens(states)
        if (
            start_offset or states.shape[1] < self.context_length
        ):  # or open_clip removed a class token
            states = torch.cat([pooled[:, None], states], 1)
        saliency = F.pad(
            self._compute_saliency(recorder, texts.lengths - start_offset), (start_offset, 0)
        )
        return TowerOutput(pooled, states[:, :length], saliency[:, :length])

    def _project_tokens(self, states: Tensor) -> Tensor:
        projection = self.net.proj if self.is_hugging_face else self.net.text_projection
        if isinstance(projection, nn.Module):
            return projection(states)
        return states if projection is None else states @ projection

    def _compute_saliency(self, recorder: AttentionRecorder, lengths: Tensor) -> Tensor:
        has_class_token = getattr(self.net, "cls_emb", None) is not None
        positions = torch.arange(self.context_length + has_class_token, device=lengths.device)
        positions = positions.expand(len(lengths), -1)
        valid = positions < lengths[:, None]
        if self.is_hugging_face:
            pools_class_token = "Cls" in type(self.net.pooler).__name__
            return recorder.compute_saliency(positions == 0 if pools_class_token else valid, valid)
        query_masks = {
            "first": positions == 0,
            "last": positions == positions[:, -1:],
            "eos": positions == lengths[:, None] - 1,
        }
        pooling = "last" if has_class_token else self.net.pool_type
        is_causal = getattr(self.net, "attn_mask", None) is not None
        return recorder.compute_saliency(
            query_masks.get(pooling, valid), valid if is_causal else None
        )
