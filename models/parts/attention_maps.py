"""Attention maps for figures. Training uses a fused kernel that never materializes them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from harness.model.module import Texts

from .mlm import MaskedLanguageModel


class ExplicitAttention(TorchFunctionMode):
    """Computes every attention through its weights [B, heads, Q, K], and collects them.

    The layers are called as usual, so their hooks and wrappers apply. It is for eval mode.
    """

    def __init__(self) -> None:
        super().__init__()
        self.weights: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        queries, keys, values, *options = args
        # With the identity matrix as values, the kernel returns its weights.
        identity = torch.eye(keys.shape[-2], dtype=values.dtype, device=values.device)
        identity = identity.expand(*values.shape[:-2], -1, -1)
        self.weights.append(func(queries, keys, identity, *options, **(kwargs or {})))
        return self.weights[-1] @ values


def compute_attention_map(
    attention: nn.Module, queries: Tensor, keys: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the weights [B, heads, Q, K] of `attention`, and its output computed from them."""
    keys = keys.expand(len(queries), -1, -1)
    with ExplicitAttention() as explicit:
        output = attention(queries, keys, keys, attn_mask=None if bias is None else bias[:, None])
    return explicit.weights[0], output


@torch.enable_grad()
def compute_grad_cam(
    mlm: MaskedLanguageModel, text: nn.Module, patches: Tensor, texts: Texts, bias: Tensor | None
) -> Tensor:
    """Return the [L, patches] Grad-CAM of the cross-attention for one caption.

    Row i shows the patches that contribute to predicting token i when it is masked.
    """
    tokens = texts.tokens[0]
    positions = torch.arange(len(tokens), device=tokens.device)
    masked = Texts(
        tokens.where(positions[:, None] != positions, mlm.mask_token),
        texts.lengths.expand(len(tokens)),
    )
    words = mlm.text_norm(text(masked).tokens)
    weights, x = compute_attention_map(mlm.cross_attention, words, mlm.image_norm(patches))
    logits = mlm.predict(mlm.refine(x, masked, bias), positions[:, None])[:, 0]
    (gradient,) = torch.autograd.grad(logits.log_softmax(1)[positions, tokens].sum(), weights)
    return (weights * gradient.clamp(min=0)).mean(1)[positions, positions, 1:].detach()
