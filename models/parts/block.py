"""CLIP's transformer block, on packed tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from open_clip.transformer import Attention, QuickGELU, ResidualAttentionBlock
from torch import Tensor, nn

from harness.model.lora import LoraAttention, LoraLayer, LoraLinear

from .fusion import is_unmodified
from .packing import Packing

_QUICK_GELU_SCALE = 1.702


def can_fuse_attention(attention: Any) -> bool:
    """Return whether `attention` is open_clip's default attention, up to its `out_proj`."""
    return (
        (
            is_unmodified(attention, LoraAttention)
            or (is_unmodified(attention, Attention) and attention.in_proj_weight is not None)
        )
        and attention.logit_scale is None
        and attention.head_scale is None
        and is_unmodified(attention.ln_q, nn.Identity)
        and is_unmodified(attention.ln_k, nn.Identity)
        and is_unmodified(attention.ln_inner, nn.Identity)
    )


def _is_unmodified_linear(layer: nn.Module) -> bool:
    return is_unmodified(layer, nn.Linear) or is_unmodified(layer, LoraLinear)


def _project(layer: Any, weight_name: str, x: Tensor, bias: Tensor | None) -> Tensor:
    """Apply the weight `weight_name` of `layer`, with its LoRA updates if any, and `bias` to `x`."""
    if isinstance(layer, LoraLayer):
        return layer.project(x, bias)
    return F.linear(x, getattr(layer, weight_name), bias)


def _can_fuse_mlp(mlp: Any) -> bool:
    """Return whether `mlp` is exactly a linear layer, QuickGELU and a linear layer, with biases."""
    return (
        is_unmodified(mlp, nn.Sequential)
        and len(mlp) == 3
        and _is_unmodified_linear(mlp[0])
        and is_unmodified(mlp[1], QuickGELU)
        and _is_unmodified_linear(mlp[2])
        and mlp[0].bias is not None
        and mlp[2].bias is not None
    )


class Block(nn.Module):
    """The layers of open_clip's `ResidualAttentionBlock`, under the same names, on packed tokens.

    A layer that is hooked, wrapped or replaced is called as open_clip calls it.
    """

    def __init__(self, block: ResidualAttentionBlock) -> None:
        super().__init__()
        self.ln_1 = block.ln_1
        self.attn = block.attn
        self.ln_2 = block.ln_2
        self.mlp = block.mlp

    @property
    def attention_dropout(self) -> float:
        """The dropout probability of the attention weights."""
        return self.attn.attn_drop.p

    @attention_dropout.setter
    def attention_dropout(self, probability: float) -> None:
        self.attn.attn_drop.p = probability

    def forward(
        self,
        x: Tensor,
        packing: Packing,
        bias: Tensor | None = None,
        causal: bool = False,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Apply the block to `x` [N, width]. `bias` [B, heads, L, L] is added to the attention logits.

        The direct form, on padded tokens, is `x = x + attn(ln_1(x))` and then `x + mlp(ln_2(x))`.
        With `rows`, the MLP runs on only those rows, and they are returned.
        """
        x = x + self._apply_attention(self.ln_1(x), packing, bias, causal)
        if rows is not None:
            x = x.index_select(0, rows)
        if not _can_fuse_mlp(self.mlp):
            return x + self.mlp(self.ln_2(x))
        # QuickGELU(h) is SiLU(1.702 h) / 1.702. Scaling the MLP's input and output instead of h
        # reduces the elementwise passes over the hidden activations from seven per step to two.
        c_fc, _, c_proj = self.mlp
        hidden = F.silu(
            _project(
                c_fc, "weight", _QUICK_GELU_SCALE * self.ln_2(x), _QUICK_GELU_SCALE * c_fc.bias
            )
        )
        return x.add(
            _project(c_proj, "weight", hidden, _QUICK_GELU_SCALE * c_proj.bias),
            alpha=1 / _QUICK_GELU_SCALE,
        )

    def _apply_attention(
        self, x: Tensor, packing: Packing, bias: Tensor | None, causal: bool
    ) -> Tensor:
        attn = self.attn
        if can_fuse_attention(attn):
            qkv = _project(attn, "in_proj_weight", x, attn.in_proj_bias)
            dropout = attn.attn_drop.p if attn.training else 0.0
            heads = qkv.unflatten(1, (3, attn.num_heads, -1))
            return attn.out_drop(attn.out_proj(packing.attend(heads, bias, causal, dropout)))
        if causal:
            length = packing.valid.shape[1]
            causal_bias = x.new_full((length, length), -torch.inf).triu(1)
            bias = causal_bias if bias is None else bias + causal_bias
        return packing.pack(attn(packing.unpack(x), attn_mask=bias))
