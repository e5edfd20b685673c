"""Low-rank adaptation (Hu et al., 2022) of transformer layers, in place.

A frozen weight W acts as `W + (alpha / rank) B A`, and keeps its key in the state dict. Calling the
layer computes `x W^T + (alpha / rank) (x A^T) B^T`, whose backward pass forms no gradient of W's
shape. Reading the weight gives the sum, so code that bypasses the call is also correct.
"""

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.errors import InvalidInputError

from .lora_settings import LoraSettings, LoraTarget, LoraTower
from .original_names import StateDict

_QKV: tuple[LoraTarget, ...] = ("query", "key", "value")
_TARGETS_BY_LAYER_NAME: dict[str, tuple[LoraTarget, ...]] = {
    "qkv": _QKV,
    "query|q|q_proj|q_lin": ("query",),
    "key|k|k_proj|k_lin": ("key",),
    "value|v|v_proj|v_lin": ("value",),
    r"o|o_proj|out_proj|out_lin|\w*attn\.proj(ection)?|\w*attention\.output\.dense": ("output",),
    r"mlp\.\w+|(intermediate|output)\.dense|(fc|lin|linear)[12]|wi(_[01])?|wo": ("mlp",),
}
"""The linear layers of open_clip, timm, transformers and PyTorch. The first match applies."""
_UPDATE_KEY = re.compile(r"(?P<layer>.+)\.lora\.(?P<target>\w+)\.(down|up|scale)")
_IS_BASE = "_is_lora_base"


class LowRankUpdate(nn.Module):
    """`scale * up @ down`, with A as `down` [rank, input width] and B as `up` [output width, rank]."""

    scale: Tensor

    def __init__(
        self, output_width: int, input_width: int, settings: LoraSettings, seed: int
    ) -> None:
        super().__init__()
        rank = settings.lora_rank
        bound = input_width**-0.5
        # A separate generator leaves the initial values of all other layers as without LoRA.
        generator = torch.Generator().manual_seed(seed)
        down = torch.empty(rank, input_width).uniform_(-bound, bound, generator=generator)
        self.down = nn.Parameter(down)
        self.up = nn.Parameter(torch.zeros(output_width, rank))
        self.register_buffer("scale", torch.tensor((settings.lora_alpha or rank) / rank))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(self.scale * F.linear(x, self.down), self.up)


def _add_update(weight: Tensor, target: str, down: Tensor, up: Tensor, scale: Tensor) -> Tensor:
    """Return `weight` plus `scale * up @ down`, in the rows of `target` if it stacks Q, K and V."""
    with torch.autocast(weight.device.type, enabled=False):
        update = scale * up @ down
    start = 0 if len(up) == len(weight) else len(up) * _QKV.index(target)
    return weight + F.pad(update, (0, 0, start, len(weight) - start - len(up)))


class LoraLayer(nn.Module):
    """Mixed into the class of a layer whose parameter `weight_name` has the updates in `lora`."""

    weight_name: str
    lora: Any
    """An `nn.ModuleDict` with the `LowRankUpdate` of each target."""
    lora_parts: tuple[LoraTarget, ...]
    """The targets whose rows the weight stacks, in order."""

    def get_base_weight(self) -> Any:
        return nn.Module.__getattr__(self, self.weight_name)

    def compute_merged_weight(self) -> Tensor:
        weight = self.get_base_weight()
        for target, update in self.lora.items():
            weight = _add_update(weight, target, update.down, update.up, update.scale)
        return weight

    def project(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Return `F.linear(x, self.compute_merged_weight(), bias)` without forming that weight."""
        outputs = F.linear(x, self.get_base_weight(), bias).chunk(len(self.lora_parts), -1)
        parts = [
            output + self.lora[target](x) if target in self.lora else output
            for target, output in zip(self.lora_parts, outputs, strict=True)
        ]
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


class LoraLinear(LoraLayer):
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        return self.project(x, self.bias)


class LoraAttention(LoraLayer):
    """open_clip's `Attention`, whose own `forward` reads the merged weight."""

    def forward(
        self: Any,
        x: Tensor,
        k_x: Tensor | None = None,
        v_x: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        is_self_attention = (k_x is None or k_x is x) and (v_x is None or v_x is x)
        if not is_self_attention or self.logit_scale is not None or self.head_scale is not None:
            return super().forward(x, k_x, v_x, attn_mask)
        qkv = self.project(x, self.in_proj_bias).unflatten(2, (3, self.num_heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        if attn_mask is not None and attn_mask.ndim == 3:
            attn_mask = attn_mask.unflatten(0, (len(x), self.num_heads))
        dropout = self.attn_drop.p if self.training else 0.0
        attended = F.scaled_dot_product_attention(
            self.ln_q(q), self.ln_k(k), v, attn_mask, dropout, scale=self.scale
        )
        return self.out_drop(self.out_proj(self.ln_inner(attended.transpose(1, 2).flatten(2))))


@cache
def _create_lora_class(layer_class: type[nn.Module], weight_name: str) -> type:
    """Return the LoRA subclass of `layer_class`. Blocks share it, and so share compiled code."""
    mixin = LoraLayer
    if layer_class.forward is nn.Linear.forward:
        mixin = LoraLinear
    elif (layer_class.__module__, layer_class.__name__) == ("open_clip.transformer", "Attention"):
        mixin = LoraAttention
    members = {"weight_name": weight_name, weight_name: property(LoraLayer.compute_merged_weight)}
    return type(f"Lora{layer_class.__name__}", (mixin, layer_class), members)


def apply_lora(
    settings: LoraSettings,
    tower: LoraTower,
    encoder: nn.Module,
    layer_names: Mapping[str, LoraTarget] | None = None,
    new_modules: Iterable[nn.Module] = (),
) -> None:
    """Freeze `encoder`, and add updates to its blocks if `settings.lora_towers` has `tower`.

    It does nothing if `settings.lora_rank` is 0. `layer_names` gives the target of each linear layer
    whose name is not a standard one, as in `{"to_q": "query"}`. `new_modules` are parts of `encoder`
    without pretrained weights, which are trained in full.
    """
    if not settings.lora_rank:
        return
    encoder.requires_grad_(False)
    new_layers = {layer for module in new_modules for layer in module.requires_grad_().modules()}
    vars(encoder)[_IS_BASE] = True
    if tower not in settings.lora_towers:
        return
    missing_targets = set(settings.lora_targets)
    for path, layer, weight_name, parts in list(_find_projections(encoder, layer_names or {})):
        row_count, input_width = getattr(layer, weight_name).shape
        seeds = {
            target: zlib.crc32(f"{torch.initial_seed()} {tower} {path} {target}".encode())
            for target in parts
            if target in settings.lora_targets and layer not in new_layers
        }
        if seeds:
            layer.lora = nn.ModuleDict(
                {
                    target: LowRankUpdate(row_count // len(parts), input_width, settings, seed)
                    for target, seed in seeds.items()
                }
            )
            layer.lora_parts = parts
            layer.__class__ = _create_lora_class(layer.__class__, weight_name)
            missing_targets -= seeds.keys()
    if missing_targets:
        raise InvalidInputError(
            f"model.lora_targets has {', '.join(sorted(missing_targets))}, but the blocks of the "
            f"{tower} tower have no such layer. Change model.lora_targets or model.lora_towers, or "
            "pass the layers' names to apply_lora as layer_names."
        )


def _find_projections(
    encoder: nn.Module, layer_names: Mapping[str, LoraTarget]
) -> Iterator[tuple[str, Any, str, tuple[LoraTarget, ...]]]:
    """Yield the path, the layer, the weight's name and the targets of each projection in a block.

    A block is an item of a list of modules. That excludes an attention pooling or a head.
    """
    patterns = {re.escape(name): (target,) for name, target in layer_names.items()}
    for path, layer in encoder.named_modules():
        if not any(component.isdigit() for component in path.split(".")[:-1]):
            continue
        if getattr(layer, "in_proj_weight", None) is not None:
            yield path, layer, "in_proj_weight", _QKV
        elif isinstance(layer, nn.Linear):
            for pattern, targets in (patterns | _TARGETS_BY_LAYER_NAME).items():
                if re.search(rf"\.({pattern})$", path):
                    yield path, layer, "weight", targets
                    break


def has_lora(model: nn.Module) -> bool:
    return any(isinstance(layer, LoraLayer) for layer in model.modules())


def get_lora_base_parameters(model: nn.Module) -> list[Tensor]:
    """Return the parameters of `model` that `apply_lora` froze, and that are still frozen."""
    return [
        parameter
        for encoder in model.modules()
        if _IS_BASE in vars(encoder)
        for name, parameter in encoder.named_parameters()
        if not (parameter.requires_grad or _UPDATE_KEY.fullmatch(name))
    ]


def merge_lora_weights(state: StateDict) -> StateDict:
    """Return the state dict `state` with each update added to its weight, and removed."""
    merged = dict(state)
    for key in state:
        match = _UPDATE_KEY.fullmatch(key)
        if match and key.endswith(".scale"):
            prefix = key.removesuffix("scale")
            factors = [merged.pop(prefix + name) for name in ("down", "up", "scale")]
            name = f"{match['layer']}.weight"
            name = name if name in state else f"{match['layer']}.in_proj_weight"
            merged[name] = _add_update(merged[name], match["target"], *factors)
    return merged


def adapt_lora_weights(source_state: StateDict, model_state: StateDict) -> StateDict:
    """Return `source_state`, merged unless `model_state` has the same targets, rank and scale."""

    def describe_updates(state: StateDict) -> dict[str, object]:
        return {
            key: tensor.shape or tensor.item()
            for key, tensor in state.items()
            if _UPDATE_KEY.fullmatch(key)
        }

    if describe_updates(source_state) == describe_updates(model_state):
        return source_state
    return merge_lora_weights(source_state)


def is_lora_tensor(name: str) -> bool:
    return _UPDATE_KEY.fullmatch(name) is not None
