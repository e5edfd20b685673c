"""Device selection, and precision settings that mean the same on every device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from harness.errors import TrialError, format_error

from .machine import get_processor
from .private_apis import TorchDispatchMode

CPU = torch.device("cpu")
_aten = torch.ops.aten
_MATMUL_OPS = {
    _aten.mm.default,
    _aten.addmm.default,
    _aten.bmm.default,
    _aten.baddbmm.default,
    _aten.convolution.default,
    _aten.convolution_backward.default,
}


def is_gpu(device: torch.device) -> bool:
    """Return whether `device` is a GPU. Every GPU/CPU branch calls this, so tests can patch it."""
    return device.type == "cuda"


def get_default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else CPU


def select_gpu(index: int) -> torch.device:
    """Make GPU `index` the current device. Raise `TrialError` if it is unusable: no CPU fallback."""
    device = torch.device("cuda", index)
    try:
        torch.cuda.set_device(device)
        run_test_kernels(device)
    except Exception as error:
        raise TrialError(
            f"PyTorch {torch.__version__} cannot use the GPU ({format_error(error)}). See `harness doctor`."
        ) from error
    return device


def run_test_kernels(device: torch.device) -> None:
    """Raise an exception if `device` cannot compute, as after a CUDA error in this process."""
    ones = torch.ones(64, 64, device=device)
    if (ones @ ones).sum().item() != 64**3:
        raise RuntimeError("a test matrix multiplication returned an incorrect result")


def is_device_usable(device: torch.device) -> bool:
    try:
        run_test_kernels(device)
    except Exception:
        return False
    return True


def autocast(device: torch.device, precision: str) -> torch.autocast:
    # A CUDA graph would replay cached casts of weights that have since changed.
    return torch.autocast(device.type, torch.bfloat16, precision == "bf16", cache_enabled=False)


@contextmanager
def use_precision(device: torch.device, precision: str) -> Iterator[None]:
    """Configure the kernels for `precision`. Unlike `autocast`, this also covers backward passes."""
    is_emulated = precision == "bf16" and not is_gpu(device) and not get_processor().has_bf16
    previous_allow_tf32 = torch.backends.cudnn.allow_tf32
    # By default cuDNN's "fp32" convolutions and recurrences keep only 10 bits.
    torch.backends.cudnn.allow_tf32 = precision != "fp32"
    try:
        with _Bf16MatmulEmulation() if is_emulated else nullcontext():
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = previous_allow_tf32


class _Bf16MatmulEmulation(TorchDispatchMode):
    """Emulates bf16 hardware: products are accumulated in fp32 and then rounded to bf16.

    On a processor without bf16 instructions, PyTorch's native kernels are up to 100 times slower.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _MATMUL_OPS or args[0].dtype != torch.bfloat16:
            return func(*args, **(kwargs or {}))
        result = func(*map(_cast_to_fp32, args), **(kwargs or {}))
        if isinstance(result, Tensor):
            return result.bfloat16()
        return tuple(None if part is None else part.bfloat16() for part in result)


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return a copy of `array` on `device`, without waiting for the kernels that are queued there."""
    if device.type != "cuda":
        return torch.tensor(array, device=device)
    return torch.tensor(array).pin_memory().to(device, non_blocking=True)


def move_to_device[M: nn.Module](model: M, device: torch.device) -> M:
    """Move `model` to `device`.

    On a GPU, recurrent layers are excluded from autocast, which would run them in fp16.
    """
    for layer in model.modules() if is_gpu(device) else ():
        if isinstance(layer, nn.RNNBase):
            layer.forward = partial(_forward_without_autocast, device, layer.forward)
    return model.to(device)


def _forward_without_autocast(
    device: torch.device, forward: Callable[..., Any], input: Any, hx: Any = None
) -> Any:
    state = tuple(map(_cast_to_fp32, hx)) if isinstance(hx, tuple) else _cast_to_fp32(hx)
    with torch.autocast(device.type, enabled=False):
        return forward(_cast_to_fp32(input), state)


def _cast_to_fp32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor | PackedSequence) else value
