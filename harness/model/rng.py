"""Keyed random numbers, and the seeding of PyTorch's generators.

A sample gets the same numbers on any device, rank or padded length, and after a resume. They come
from an integer hash, so drawing them needs no generator state and can be part of a CUDA graph.
"""

import zlib

import torch
from torch import Tensor

_UINT32_MASK = 0xFFFFFFFF


def _hash32(x: Tensor) -> Tensor:
    """Hash 32-bit values held in int64. The multiplier has 27 bits, so nothing overflows."""
    x = ((x ^ (x >> 16)) * 0x45D9F3B) & _UINT32_MASK
    x = ((x ^ (x >> 16)) * 0x45D9F3B) & _UINT32_MASK
    return x ^ (x >> 16)


def compute_sample_keys(seed: int, epoch: int, samples: Tensor) -> Tensor:
    """Return the random key of each index in `samples`, for `seed` and `epoch`."""
    return _hash32(_hash32(samples) ^ zlib.crc32(f"{seed} {epoch}".encode()))


def draw_uniform(keys: Tensor, purpose: str, count: int) -> Tensor:
    """Return [B, count] numbers in [0, 1). A larger `count` does not change the earlier columns."""
    counters = torch.arange(count, device=keys.device) * 0x3C6EF35F + zlib.crc32(purpose.encode())
    return (
        _hash32((keys[:, None] + _hash32(counters & _UINT32_MASK)) & _UINT32_MASK) >> 8
    ) / float(1 << 24)


def draw_tokens(noise: Tensor, choices: Tensor) -> Tensor:
    """Map the uniform numbers in `noise` to token ids drawn from `choices`."""
    return choices[(noise * len(choices)).long().clamp(max=len(choices) - 1)]


def seed_torch(*parts: object) -> None:
    """Seed PyTorch from a hash of `parts`, such as the trial's seed, the epoch and the rank."""
    torch.manual_seed(zlib.crc32(repr(parts).encode()))
