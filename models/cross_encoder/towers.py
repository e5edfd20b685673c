"""A ViT, and a BERT that can attend to its tokens. Both are assembled from transformers' BLIP."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BlipTextConfig, BlipVisionConfig
from transformers.models.blip import modeling_blip, modeling_blip_text

from harness.model.module import Features, Texts
from harness.model.spec import Vocabulary

from ..parts.checkpoints.config import CLIP_STATISTICS
from ..parts.packing import Packing
from .captions import get_valid_mask
from .settings import BlipSettings

_EMBEDDING_STD = 0.02


def _attend(query: Tensor, key: Tensor, value: Tensor, heads: int, dropout: float = 0.0) -> Tensor:
    """Apply fused multi-head attention from `query` [B, L, d] to `key` and `value` [B, N, d]."""
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout).transpose(1, 2).flatten(2)


def _embed_first_token(projection: nn.Module, tokens: Tensor) -> Tensor:
    """Return the unit-length fp32 projection [B, e] of the first of `tokens` [B, N, d]."""
    return F.normalize(projection(tokens[:, 0]).float(), dim=1)


class PatchAttention(modeling_blip.BlipAttention):
    """`BlipAttention`, without storing the [N, N] attention weights."""

    def __init__(self, config: BlipVisionConfig) -> None:
        super().__init__(config)
        del self.dropout

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, None]:
        query, key, value = self.qkv(hidden_states).chunk(3, dim=2)
        return self.projection(_attend(query, key, value, self.num_heads)), None


class ImageTower(nn.Module):
    """`BlipVisionModel` on any grid of patches. CLIP's ViT adds a layer norm before the layers."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: BlipSettings) -> None:
        super().__init__()
        config = BlipVisionConfig(**settings.get_vision_config())
        self.width = config.hidden_size
        rows, columns = (side // config.patch_size for side in settings.image_size)
        self.grid = (rows, columns)
        for name, values in CLIP_STATISTICS.items():
            self.register_buffer(name, torch.tensor(values))
        self.embeddings = modeling_blip.BlipVisionEmbeddings(config)
        self.embeddings.position_embedding.data = torch.empty(1, 1 + rows * columns, self.width)
        for table in self.embeddings.parameters(recurse=False):
            nn.init.normal_(table, std=_EMBEDDING_STD)
        self.pre_layernorm = (
            nn.LayerNorm(self.width, config.layer_norm_eps)
            if settings.starts_from_clip
            else nn.Identity()
        )
        self.layers = nn.ModuleList(
            modeling_blip.BlipEncoderLayer(config) for _ in range(config.num_hidden_layers)
        )
        for layer in self.layers:
            layer.self_attn = PatchAttention(config)
        self.post_layernorm = nn.LayerNorm(self.width, config.layer_norm_eps)
        self.projection = nn.Linear(self.width, settings.embedding_width)

    def forward(self, images: Tensor) -> Features:
        """Return the embeddings `global` [B, e] and the `tokens` [B, 1 + patches, d]."""
        pixels = (images - self.mean[:, None, None]) / self.std[:, None, None]
        x = self.pre_layernorm(self.embeddings(pixels))
        for layer in self.layers:
            x = layer(x)
        tokens = self.post_layernorm(x)
        return {"global": _embed_first_token(self.projection, tokens), "tokens": tokens}


class TextAttention(nn.Module):
    """`BlipTextAttention` on packed tokens, under the same tensor names."""

    def __init__(self, config: BlipTextConfig, source_width: int) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.num_attention_heads
        self.dropout_rate = config.attention_probs_dropout_prob
        input_widths = {"query": width, "key": source_width, "value": source_width}
        self.self = nn.ModuleDict({k: nn.Linear(size, width) for k, size in input_widths.items()})
        self.output = modeling_blip_text.BlipTextSelfOutput(config)

    def forward(self, x: Tensor, packing: Packing, image_tokens: Tensor | None = None) -> Tensor:
        """Attend from `x` [T, d] to the same caption, or to `image_tokens` [I, N, d] if given.

        Each image has an equal share of consecutive captions. Their tokens form one sequence of
        queries, so its keys and values are projected once. The direct form repeats the image for
        each caption.
        """
        source = x if image_tokens is None else image_tokens
        query = self.self["query"](x)
        key, value = self.self["key"](source), self.self["value"](source)
        dropout = self.dropout_rate if self.training else 0.0
        if image_tokens is None:
            qkv = torch.stack([query, key, value], 1).unflatten(2, (self.heads, -1))
            attended = packing.attend(qkv, packing.get_padding_bias(), dropout=dropout)
        elif len(image_tokens) == 1:  # no padding is needed to tell the images' queries apart
            attended = _attend(query[None], key, value, self.heads, dropout)[0]
        else:
            padded = packing.unpack(query)
            queries = padded.view(len(image_tokens), -1, padded.shape[2])
            attended = _attend(queries, key, value, self.heads, dropout)
            attended = packing.pack(attended.reshape_as(padded))
        return self.output(attended, x)


class TextLayer(nn.Module):
    """`BlipTextLayer`: self-attention, cross-attention if there is an image, and an MLP."""

    def __init__(self, config: BlipTextConfig, image_width: int | None) -> None:
        super().__init__()
        self.attention = TextAttention(config, config.hidden_size)
        if image_width:
            self.crossattention = TextAttention(config, image_width)
        self.intermediate = modeling_blip_text.BlipTextIntermediate(config)
        self.output = modeling_blip_text.BlipTextOutput(config)

    def forward(self, x: Tensor, packing: Packing, image_tokens: Tensor | None = None) -> Tensor:
        x = self.attention(x, packing)
        if image_tokens is not None:
            x = self.crossattention(x, packing, image_tokens)
        return self.output(self.intermediate(x), x)


class TextTower(nn.Module):
    """BERT, with cross-attention in the layers from `fusion_start` on.

    BLIP runs all layers twice: without the image for the embedding, and with it for matching.
    ALBEF takes the embedding from the lower half, and continues with the image in the upper half.
    """

    def __init__(self, settings: BlipSettings, vocabulary: Vocabulary, image_width: int) -> None:
        super().__init__()
        pieces = list(vocabulary.pieces)
        self.fusion_token = vocabulary.start
        if settings.fusion == "all":
            pieces += [piece for piece in ("[DEC]", "[ENC]") if piece not in pieces]
            self.fusion_token = pieces.index("[ENC]") if settings.enc_token else vocabulary.start
        self.config = config = BlipTextConfig(
            **settings.get_text_config(),
            vocab_size=len(pieces),
            hidden_dropout_prob=settings.bert_dropout,
            attention_probs_dropout_prob=settings.bert_dropout,
            **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "sep_token_id")),
        )
        self.fusion_start = 0 if settings.fusion == "all" else config.num_hidden_layers // 2
        self.embeddings = modeling_blip_text.BlipTextEmbeddings(config)
        for table in (self.embeddings.word_embeddings, self.embeddings.position_embeddings):
            nn.init.normal_(table.weight, std=_EMBEDDING_STD)
        self.layers = nn.ModuleList(
            TextLayer(config, image_width if index >= self.fusion_start else None)
            for index in range(config.num_hidden_layers)
        )
        self.projection = nn.Linear(config.hidden_size, settings.embedding_width)

    def forward(self, texts: Texts) -> Features:
        """Return the embeddings `global` [B, e], and the `states` and `lengths` that `fuse` takes."""
        states = self.compute_fusion_input(texts)
        encoded = states if self.fusion_start else self._encode(texts, len(self.layers))
        embeddings = _embed_first_token(self.projection, encoded)
        return {"global": embeddings, "states": states, "lengths": texts.lengths}

    def compute_fusion_input(self, texts: Texts) -> Tensor:
        """Return the [B, L, d] input of the first layer that attends to the image."""
        tokens = F.pad(texts.tokens[:, 1:], (1, 0), value=self.fusion_token)
        return self._encode(texts._replace(tokens=tokens), self.fusion_start)

    def _encode(self, texts: Texts, layer_count: int) -> Tensor:
        packing = Packing.of(texts.valid, texts.capacity)
        x = packing.pack(self.embeddings(texts.tokens))
        for layer in self.layers[:layer_count]:
            x = layer(x, packing)
        return packing.unpack(x)

    def fuse(
        self, states: Tensor, lengths: Tensor, image_tokens: Tensor, capacity: int | None
    ) -> Tensor:
        """Return the `states` [I * G, L, d] after attending to `image_tokens` [I, N, d].

        Each image has G consecutive captions. `capacity` is as in `Texts`.
        """
        packing = Packing.of(get_valid_mask(lengths, states.shape[1]), capacity)
        x = packing.pack(states)
        for layer in self.layers[self.fusion_start :]:
            x = layer(x, packing, image_tokens)
        return packing.unpack(x)


def build_mlm_head(text: TextTower) -> nn.Module:
    """Build BERT's head for masked language modelling, tied to the word embeddings of `text`."""
    decoder = nn.Linear(text.config.hidden_size, text.config.vocab_size)
    decoder.weight = text.embeddings.word_embeddings.weight
    nn.init.zeros_(decoder.bias)
    return nn.Sequential(modeling_blip_text.BlipTextPredictionHeadTransform(text.config), decoder)
