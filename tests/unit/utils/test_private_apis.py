"""Detect changes to the private library APIs that harness/utils/private_apis.py depends on."""

import inspect

import open_clip
import torch

from harness.train.fast_path.capture import find_host_transfers
from harness.train.process import start_deepspeed
from harness.utils.private_apis import build_open_clip_tower, guard_module_hooks, has_hooks


def test_deepspeed_checks_compatible_ops_before_building_shared_memory_operator():
    deepspeed = start_deepspeed(torch.device("cpu"))
    from deepspeed.comm.torch import build_shm_op

    assert "__compatible_ops__" in inspect.getsource(build_shm_op)
    assert (
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] is False and build_shm_op() is None
    )


def test_zero_links_optimizer_state_once_in_optimizer_step():
    start_deepspeed(torch.device("cpu"))
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Zero

    assert "_lazy_init_hp_params_optimizer_state()" in inspect.getsource(Zero._optimizer_step)
    assert "_hp_optimizer_states_linked" in inspect.getsource(
        Zero._lazy_init_hp_params_optimizer_state
    )


def test_dispatch_mode_detects_every_kind_of_host_transfer():
    x = torch.arange(4.0)
    assert all(
        map(
            find_host_transfers,
            (lambda: x[0].item(), x.nonzero, lambda: x[x > 1], x.unique, lambda: bool(x[1])),
        )
    )
    assert find_host_transfers(lambda: x[x.long()].sum()) == []


def test_open_clip_towers_match_those_of_full_model():
    vision = {"image_size": 16, "layers": 1, "width": 16, "head_width": 8, "patch_size": 8}
    text = {"width": 16, "heads": 2, "layers": 1, "vocab_size": 9}
    architecture = {"embed_dim": 8, "vision_cfg": vision, "text_cfg": text, "quick_gelu": True}
    full_model = open_clip.CustomTextCLIP(**architecture)
    assert repr(build_open_clip_tower("vision", architecture)) == repr(full_model.visual)
    assert repr(build_open_clip_tower("text", architecture)) == repr(full_model.text)


def test_every_kind_of_module_hook_is_still_detected():
    layer = torch.nn.Identity()
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        with getattr(layer, f"register_{kind}_hook")(print):
            assert has_hooks(layer)
        assert not has_hooks(layer)


def test_compiler_config_has_hook_guard_option():
    from torch._dynamo import config

    with config.patch(skip_nnmodule_hook_guards=True):
        guard_module_hooks()
        assert not config.skip_nnmodule_hook_guards
