"""All uses of private APIs of PyTorch, DeepSpeed and open_clip. Each is covered by a test."""

from typing import Any, Literal

import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

__all__ = [
    "TorchDispatchMode",
    "build_open_clip_tower",
    "guard_module_hooks",
    "has_hooks",
    "link_zero_state",
    "skip_shared_memory_operator",
    "tree_flatten",
    "tree_map_only",
    "tree_unflatten",
    "use_default_process_group",
]


def guard_module_hooks() -> None:
    """Stop `torch.compile` from reusing the code of a layer without hooks for one with hooks."""
    from torch._dynamo import config

    config.skip_nnmodule_hook_guards = False


def has_hooks(module: nn.Module) -> bool:
    """Return whether a forward or backward hook is registered on `module` itself."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def skip_shared_memory_operator(deepspeed: Any) -> None:
    """Disable DeepSpeed's shared-memory operator, whose build takes 35 s and needs a compiler.

    A CPU run would build it at first use. The compatibility table is set through `vars`, because
    reading the attribute makes DeepSpeed test compilers for two seconds.
    """
    vars(deepspeed.ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False


def use_default_process_group(deepspeed: Any) -> None:
    """Make DeepSpeed reduce in the default process group. Its own clone has PyTorch's timeout."""
    deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD


def link_zero_state(zero_optimizer: Any) -> None:
    """Let DeepSpeed's `safe_get` and `safe_set` functions see the optimizer's state.

    DeepSpeed does this itself only after the first group's first step, when the other groups have
    no state yet, and never again.
    """
    zero_optimizer._lazy_init_hp_params_optimizer_state()


def build_open_clip_tower(side: Literal["vision", "text"], architecture: dict[str, Any]) -> Any:
    """Build one tower with random weights. open_clip's public functions build only full models."""
    from open_clip import model

    build = model._build_vision_tower if side == "vision" else model._build_text_tower
    config = architecture[f"{side}_cfg"]
    return build(architecture["embed_dim"], config, architecture.get("quick_gelu", False))
