"""The BiLSTM and RAN text backbones of Table 3. The paper names them and describes neither."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.model.module import Texts

from ..parts.clip import TransformerSizes
from ..parts.pooling import softmax_over_tokens
from ..parts.recurrent import BidirectionalRnn
from ..parts.tower import TowerOutput


class AttentionPooling(nn.Module):
    """Pools tokens into the global feature. The pooling weights serve as the tokens' saliency."""

    def __init__(self, width: int, output_width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.logit = nn.Sequential(
            nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1, bias=False)
        )
        self.project = nn.Linear(width, output_width)

    def forward(self, x: Tensor, valid: Tensor) -> TowerOutput:
        x = self.norm(x)
        weights = softmax_over_tokens(self.logit(x), valid)
        tokens = self.project(x)
        return TowerOutput((weights * tokens).sum(1), tokens, weights[:, :, 0].detach())


class BiLstm(nn.Module):
    """A one-layer bidirectional LSTM with attention pooling."""

    def __init__(self, vocabulary_size: int, width: int, output_width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.lstm = BidirectionalRnn(nn.LSTM, width, width)
        self.pooling = AttentionPooling(2 * width, output_width)

    def forward(self, texts: Texts) -> TowerOutput:
        states = self.lstm(self.embedding(texts.tokens), texts.lengths)
        return self.pooling(torch.cat(states, 2), texts.valid)


def apply_rotary_embedding(x: Tensor) -> Tensor:
    """Apply the rotary position embedding to `x` [B, heads, N, e]. An odd last channel is unchanged."""
    half = x.shape[-1] // 2
    frequencies = 1e4 ** (-torch.arange(half, device=x.device) / max(half, 1))
    angles = torch.arange(x.shape[-2], device=x.device)[:, None] * frequencies
    first_half = x[..., :half]
    second_half = x[..., half : 2 * half]
    cos = angles.cos()
    sin = angles.sin()
    return torch.cat(
        [
            first_half * cos - second_half * sin,
            first_half * sin + second_half * cos,
            x[..., 2 * half :],
        ],
        -1,
    ).to(x.dtype)


class RanLayer(nn.Module):
    """Self-attention within windows, with a memory vector carried from each to the next."""

    def __init__(self, width: int, heads: int, window: int) -> None:
        super().__init__()
        self.heads = heads
        self.window = window
        self.first_memory = nn.Parameter(0.02 * torch.randn(width))
        self.norm = nn.LayerNorm(width)
        self.memory_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.gate = nn.Linear(2 * width, width)
        self.review_query = nn.Linear(width, width)
        self.review_memory = nn.Linear(width, 2 * width)

    def _attend_within_window(self, x: Tensor, valid: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(
            apply_rotary_embedding(q), apply_rotary_embedding(k), v, valid[:, None, None]
        )
        update = self.out(attended.transpose(1, 2).flatten(2))
        return x + self.gate(torch.cat([x, update], 2)).sigmoid() * update

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        memory = self.first_memory.expand(len(x), 1, -1)
        memories = []
        outputs = []
        for tokens, window_valid in zip(
            x.split(self.window, 1), valid.split(self.window, 1), strict=True
        ):
            y = self._attend_within_window(
                torch.cat([memory, tokens], 1), F.pad(window_valid, (1, 0), value=True)
            )
            memory = self.memory_norm(y[:, :1])
            memories.append(memory)
            outputs.append(y[:, 1:])
        y = torch.cat(outputs, 1)
        # Memory review: every token attends over the memories of its caption's non-empty windows.
        keys, values = self.review_memory(torch.cat(memories, 1)).chunk(2, 2)
        logits = self.review_query(y) @ keys.mT / keys.shape[2] ** 0.5
        return (
            y + logits.masked_fill(~valid[:, None, :: self.window], -torch.inf).softmax(2) @ values
        )


class Ran(nn.Module):
    """The Recurrent Attention Network (Li et al., 2023)."""

    def __init__(
        self, vocabulary_size: int, sizes: TransformerSizes, window: int, output_width: int
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, sizes.width)
        self.layers = nn.ModuleList(
            RanLayer(sizes.width, sizes.heads, window) for _ in range(sizes.layers)
        )
        self.pooling = AttentionPooling(sizes.width, output_width)

    def forward(self, texts: Texts) -> TowerOutput:
        x = self.embedding(texts.tokens)
        valid = texts.valid
        for layer in self.layers:
            x = layer(x, valid)
        return self.pooling(x, valid)
