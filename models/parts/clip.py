"""CLIP's standard image and text towers, on packed tokens."""

from typing import Any, NamedTuple

import torch
from open_clip.transformer import (
    Attention,
    LayerNorm,
    QuickGELU,
    TextTransformer,
    VisionTransformer,
)
from torch import Tensor, nn

from harness.model.lora import LoraLinear
from harness.model.module import Texts
from harness.model.spec import Vocabulary
from harness.utils.private_apis import has_hooks

from .attention_recorder import AttentionRecorder
from .block import Block, can_fuse_attention
from .fusion import is_unmodified
from .packing import Packing
from .settings import ClipSettings
from .tower import PixelTower, Tower, TowerOutput, gather_tokens

_TOKENWISE_LAYERS = (LayerNorm, nn.Sequential, nn.Linear, LoraLinear, nn.GELU, QuickGELU)


class TransformerSizes(NamedTuple):
    width: int
    layers: int
    heads: int


def get_joint_width(settings: ClipSettings) -> int:
    """Return the width of the joint embedding space."""
    return settings.encoder_width or settings.backbone.config["embed_dim"]


def get_text_sizes(settings: ClipSettings) -> TransformerSizes:
    text = settings.backbone.text
    default_sizes = TransformerSizes(
        text.get("width", 512), text.get("layers", 12), text.get("heads", 8)
    )
    return _override_sizes(settings, default_sizes)


def _override_sizes(settings: ClipSettings, default_sizes: TransformerSizes) -> TransformerSizes:
    """Return `default_sizes`, overridden by the `model.encoder_*` settings."""
    overrides = settings.encoder_width, settings.encoder_layers, settings.encoder_heads
    return TransformerSizes(
        *(size or default for size, default in zip(overrides, default_sizes, strict=True))
    )


def _get_activation_class(settings: ClipSettings) -> type[nn.Module]:
    return QuickGELU if settings.backbone.quick_gelu else nn.GELU


@torch.no_grad()
def attention_row(block: nn.Module, x: Tensor, place: Tensor, key_mask: Tensor | None) -> Tensor:
    """Return the [B, N] attention weights of the tokens at index `place` [B], averaged over heads.

    `x` [B, N, width] is the input of `block`. The direct form is that row of `softmax(Q @ K.T *
    scale)`. Folding the query into the key weights avoids computing K. The key bias shifts all of a
    row's logits equally, so the softmax cancels it.
    """
    attention: Attention = block.attn
    x = block.ln_1(x)  # type: ignore[operator]
    query_weight, key_weight, _ = attention.in_proj_weight.chunk(3)
    query = (
        gather_tokens(x, place[:, None])[:, 0] @ query_weight.T + attention.in_proj_bias.chunk(3)[0]
    )
    head_shape = (attention.num_heads, -1)
    folded_query = torch.einsum(
        "bhe,hed->bhd", query.unflatten(1, head_shape), key_weight.unflatten(0, head_shape)
    )
    logits = (folded_query @ x.mT).float() * attention.scale
    if key_mask is not None:
        logits = logits.masked_fill(~key_mask[:, None], -torch.inf)
    return logits.softmax(-1).mean(1)


def _can_fold_query(block: Any) -> bool:
    """Return whether `attention_row` gives the attention that calling `block` computes."""
    # Not `is_unmodified`: the harness replaces a block's `forward` to compile or checkpoint it.
    return (
        type(block).forward is Block.forward
        and not has_hooks(block)
        and is_unmodified(block.ln_1, LayerNorm)
        and can_fuse_attention(block.attn)
    )


class PackedTransformer(nn.Module):
    """The blocks of open_clip's `transformer`, under the same names."""

    def __init__(self, transformer: Any, causal: bool) -> None:
        super().__init__()
        self.causal = causal
        self.resblocks = nn.ModuleList(map(Block, transformer.resblocks))

    def forward(self, x: Tensor, packing: Packing, global_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the states [N, width] and the last block's attention of `global_indices` [B]."""
        *earlier_blocks, last_block = self.resblocks
        for block in earlier_blocks:
            x = block(x, packing, causal=self.causal)
        key_mask = packing.valid if self.causal else None
        if _can_fold_query(last_block):
            saliency = attention_row(last_block, packing.unpack(x), global_indices, key_mask)
            return last_block(x, packing, causal=self.causal), saliency
        length = packing.valid.shape[1]
        with AttentionRecorder(length) as recorder:
            x = last_block(x, packing, causal=self.causal)
        is_global = torch.arange(length, device=x.device) == global_indices[:, None]
        return x, recorder.compute_saliency(is_global, key_mask)

    def forward_pooled(self, x: Tensor, packing: Packing, global_indices: Tensor) -> Tensor:
        """Return the states [B, width] of the tokens `global_indices` [B] alone."""
        *earlier_blocks, last_block = self.resblocks
        for block in earlier_blocks:
            x = block(x, packing, causal=self.causal)
        return last_block(x, packing, causal=self.causal, rows=packing.get_rows(global_indices))


class PackedVisionTransformer(VisionTransformer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.transformer: Any = PackedTransformer(self.transformer, causal=False)

    def embed(self, pixels: Tensor) -> Tensor:
        x = self.conv1(pixels).flatten(2).mT
        x = torch.cat([self.class_embedding.expand(len(x), 1, -1), x], 1)
        return self.ln_pre(self.patch_dropout(x + self.positional_embedding))

    def forward(self, pixels: Tensor, pooled_only: bool = False) -> TowerOutput:
        """Encode normalized `pixels` [B, 3, H, W] (DEAAN's Eq. 1). Token 0 is [CLS].

        The direct form is open_clip's `VisionTransformer.forward`, with every token projected.
        """
        x = self.embed(pixels)
        packing = Packing(x.new_ones(x.shape[:2], dtype=torch.bool), None)
        class_indices = x.new_zeros(len(x), dtype=torch.long)
        if pooled_only:
            x = self.transformer.forward_pooled(packing.pack(x), packing, class_indices)
            return TowerOutput.from_pooled(self.ln_post(x) @ self.proj)
        x, saliency = self.transformer(packing.pack(x), packing, class_indices)
        tokens = packing.unpack(self.ln_post(x) @ self.proj)
        return TowerOutput(tokens[:, 0], tokens, saliency)


class PackedTextTransformer(TextTransformer):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.transformer: Any = PackedTransformer(self.transformer, causal=True)

    def forward(self, texts: Texts, pooled_only: bool = False) -> TowerOutput:
        """Encode `texts` (DEAAN's Eq. 2), skipping the padding.

        The direct form is open_clip's `TextTransformer.forward` on padded captions, with every
        token projected. [EOS] is the global token: under causal attention [SOS] attends to no word.
        """
        length = texts.tokens.shape[1]
        end_indices = texts.lengths - 1
        packing = Packing.of(texts.valid, texts.capacity)
        x = packing.pack(self.token_embedding(texts.tokens) + self.positional_embedding[:length])
        if pooled_only:
            x = self.transformer.forward_pooled(x, packing, end_indices)
            return TowerOutput.from_pooled(self.ln_final(x) @ self.text_projection)
        x, saliency = self.transformer(x, packing, end_indices)
        tokens = packing.unpack(self.ln_final(x) @ self.text_projection)
        return TowerOutput(gather_tokens(tokens, end_indices[:, None])[:, 0], tokens, saliency)


class ImageTower(PixelTower):
    """CLIP's standard ViT, with pixel normalization."""

    def __init__(self, settings: ClipSettings) -> None:
        super().__init__(settings)
        config = settings.backbone.vision
        pixels = settings.get_pixel_input()
        heads = config["width"] // config.get("head_width", 64)
        self.net = PackedVisionTransformer(
            (pixels.height, pixels.width),
            settings.patch_size or config["patch_size"],
            *_override_sizes(settings, TransformerSizes(config["width"], config["layers"], heads)),
            mlp_ratio=config.get("mlp_ratio", 4.0),
            output_dim=get_joint_width(settings),
            act_layer=_get_activation_class(settings),
        )
        self.grid = self.net.grid_size

    def embed(self, images: Tensor) -> Tensor:
        return self.net.embed(self.normalize_pixels(images))

    def forward(self, images: Tensor) -> TowerOutput:
        return self.net(self.normalize_pixels(images))


class TextTower(Tower):
    """CLIP's standard causal text transformer."""

    def __init__(self, settings: ClipSettings, vocabulary: Vocabulary) -> None:
        super().__init__()
        token_count = len(vocabulary)
        if settings.backbone.is_from_transformers and settings.vocabulary == "full":
            token_count = max(token_count, settings.backbone.text["vocab_size"])
        self.net = PackedTextTransformer(
            context_length=settings.context_length,
            vocab_size=token_count,
            output_dim=get_joint_width(settings),
            act_layer=_get_activation_class(settings),
            **get_text_sizes(settings)._asdict(),
        )

    def forward(self, texts: Texts) -> TowerOutput:
        return self.net(texts)


def _can_skip_tokens(tower: Any) -> bool:
    """Return whether no user code could see the other tokens after the last attention of `tower`."""
    if not (is_unmodified(tower, ImageTower) or is_unmodified(tower, TextTower)):
        return False
    net = tower.net
    is_image = isinstance(tower, ImageTower)
    if not (
        is_unmodified(net, PackedVisionTransformer if is_image else PackedTextTransformer)
        and is_unmodified(net.transformer, PackedTransformer)
        and _can_fold_query(block := net.transformer.resblocks[-1])
    ):
        return False
    layers = [block.ln_2, *block.mlp.modules(), net.ln_post if is_image else net.ln_final]
    return all(
        any(is_unmodified(layer, layer_type) for layer_type in _TOKENWISE_LAYERS)
        for layer in layers
    )


def encode_pooled(tower: Any, inputs: Tensor | Texts) -> Tensor:
    """Return the global features [B, d] of `inputs`. The direct form is `tower(inputs).pooled`.

    An unmodified standard tower runs its last MLP and its projection on the global token alone.
    """
    if not _can_skip_tokens(tower):
        return tower(inputs).pooled
    net_inputs = tower.normalize_pixels(inputs) if isinstance(inputs, Tensor) else inputs
    return tower.net(net_inputs, pooled_only=True).pooled
