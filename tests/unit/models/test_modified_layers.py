"""Every layer of every built-in model works under hooks, wrappers and parametrizations."""

import copy
import json
from functools import partial
from pathlib import Path

import numpy as np
import open_clip
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

from harness.data.text.tokenizers import get_tokenizer
from harness.errors import InvalidInputError
from harness.model.module import Texts
from harness.model.spec import DataInfo, Vocabulary
from harness.registry import Registry
from harness.train.fast_path.blocks import CompiledBlocks
from harness.train.fast_path.capture import find_host_transfers
from harness.train.step import sum_losses
from harness.train.weights import Weights
from harness_models.parts.packing import Packing
from support import hub
from support.models import build_small_model, resolve_model_settings

TOLERANCES = {"rtol": 1e-4, "atol": 1e-4}
CASES = [(name, {}) for name in Registry().models.list_names()]
CASES.append(("rde", {"model.batch_statistics": True}))
parametrize_models = pytest.mark.parametrize(("name", "settings"), CASES)


class Wrapper(nn.Module):
    """Forwards attributes, as PEFT's wrappers do, so it would hide a read of `weight`."""

    def __init__(self, wrapped):
        super().__init__()
        self.wrapped = wrapped
        self.train(wrapped.training)
        self.call_count = 0

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("wrapped"), name)

    def forward(self, *args, **kwargs):
        self.call_count += 1
        return self.wrapped(*args, **kwargs)


class Lora(nn.Module):
    """A LoRA wrapper that forwards no attributes of `base` and defines a separate `bias`."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Parameter(torch.zeros(2, base.out_features))
        self.bias = nn.Parameter(torch.zeros(base.out_features))

    def forward(self, x):
        return self.base(x) + self.down(x) @ self.up + self.bias


class Shift(nn.Module):
    def forward(self, weight):
        return weight + 0.01


def build_case(name, settings):
    """Return the model and a function that computes its losses, or its scores if it has none."""
    built = build_small_model(name, settings)
    model, batch = built.model, built.load_batch()

    def compute():
        torch.manual_seed(0)
        if Registry().models[name].trains:
            return sum_losses(model.losses(batch))
        return model.score(model.encode_texts(batch.texts), model.encode_images(batch.images)).sum()

    for layer in model.modules():  # fused and unfused attention sample dropout differently
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    return model, compute


def list_callable_layers(model):
    """Return the layers of `model` by path, except containers and dropout fused into a kernel."""
    return {
        path: layer
        for path, layer in model.named_modules()
        if type(layer).forward is not nn.Module.forward
        and not path.endswith(("attn_drop", "attention.self.dropout"))
    }


def add_lora(module):
    for path, layer in list(module.named_modules()):
        if isinstance(layer, nn.Linear):
            module.set_submodule(path, Lora(layer))


def wrap_all_layers(model):
    for path in reversed(list_callable_layers(model)):
        model.set_submodule(path, Wrapper(model.get_submodule(path)))


def apply_weight_norm(model):
    for layer in list(model.modules()):
        if isinstance(layer, nn.Linear | nn.Embedding):
            parametrizations.weight_norm(layer, dim=None)


@pytest.mark.slow
@parametrize_models
@torch.no_grad()
def test_each_layer_is_called_when_it_alone_is_hooked_or_wrapped(name, settings):
    model, compute = build_case(name, settings)
    expected = compute()
    for path, layer in list_callable_layers(model).items():
        calls = []
        with layer.register_forward_hook(lambda *arguments, calls=calls: calls.append(arguments)):
            assert_close(compute(), expected, **TOLERANCES)
        wrapper = Wrapper(layer)
        model.set_submodule(path, wrapper)
        assert_close(compute(), expected, **TOLERANCES)
        model.set_submodule(path, layer)
        assert len(calls) == wrapper.call_count > 0, path


@parametrize_models
@pytest.mark.slow
def test_lora_on_every_linear_layer_gets_gradients_without_host_transfers(name, settings):
    model, compute = build_case(name, settings)
    expected = compute()
    add_lora(model)
    assert_close(compute(), expected, **TOLERANCES)
    assert find_host_transfers(lambda: compute().backward()) == []
    adapters = {path: layer for path, layer in model.named_modules() if isinstance(layer, Lora)}
    assert adapters and [path for path, layer in adapters.items() if not layer.up.grad.any()] == []


@parametrize_models
@torch.no_grad()
@pytest.mark.slow
def test_parametrizing_every_parameter_equals_changing_its_value(name, settings):
    changed, compute_expected = build_case(name, settings)
    for parameter in changed.parameters():
        parameter += 0.01
    model, compute = build_case(name, settings)
    for layer in list(model.modules()):
        for attribute, _ in list(layer.named_parameters(recurse=False)):
            parametrize.register_parametrization(layer, attribute, Shift())
    assert_close(compute(), compute_expected(), **TOLERANCES)


@pytest.mark.parametrize(
    "register",
    ["register_forward_pre_hook", "register_full_backward_hook", "register_full_backward_pre_hook"],
)
def test_other_kinds_of_hook_disable_the_fused_path_too(register):
    model, compute = build_case("clip", {})
    calls = []
    getattr(next(iter(model.blocks())).mlp.c_fc, register)(lambda *_: calls.append(register))
    compute().backward()
    assert calls == [register]


def test_unmodified_block_takes_the_fused_path_and_a_replaced_forward_does_not():
    model, _ = build_case("clip", {})
    block, x = next(iter(model.blocks())), torch.randn(6, 32)
    packing = Packing(torch.ones(2, 3, dtype=torch.bool), None)
    called = []
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: called.append(layer)):
        expected = block(x, packing)
    assert block.ln_1 in called and block.attn not in called and block.mlp not in called
    block.mlp.gelu.forward = torch.relu
    assert not block(x, packing).allclose(expected)


@torch.no_grad()
def test_saliency_and_attention_maps_follow_a_hook_on_the_attention():
    built = build_small_model("deaan")
    model, batch = built.model.eval(), built.load_batch(np.array([3]))
    reference = copy.deepcopy(model)
    for block, reference_block in zip(model.blocks(), reference.blocks(), strict=True):
        block.attn.register_forward_pre_hook(lambda _, inputs: tuple(3 * x for x in inputs))
        reference_block.attn.in_proj_weight *= 3
    valid = batch.texts.valid
    assert_close(model.image(batch.images), reference.image(batch.images), **TOLERANCES)
    assert_close(
        model.text(batch.texts).saliency[valid], reference.text(batch.texts).saliency[valid]
    )
    maps, expected = (variant.explain(batch.images, batch.texts) for variant in (model, reference))
    assert_close(maps["attention"][2].values, expected["attention"][2].values, **TOLERANCES)


@pytest.mark.parametrize("kind", ["siglip", "eva", "coca"])
@torch.no_grad()
def test_other_backbone_towers_are_called_through_forward(kind, monkeypatch, tmp_path):
    hub.use_cache(monkeypatch, tmp_path / "hub")
    name, _ = hub.publish(kind, f"tests/hooked-{kind}")
    settings = resolve_model_settings("rde", {"model.clip": name, "model.image_size": [32, 32]})
    model = settings.build(
        DataInfo(get_tokenizer(settings.needs().tokenizer).get_vocabulary(), [1])
    )
    model.image.net.register_forward_hook(lambda layer, inputs, output: torch.ones_like(output))
    assert (model.image(torch.rand(2, 3, 32, 32)).pooled == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("hooked_layer", ["1.mlp.c_fc", "1.ln_2", "2.attn"])
def test_compiled_block_with_a_hook_does_not_reuse_the_code_of_one_without(
    monkeypatch, hooked_layer
):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    model, compute = build_case("clip", {"model.encoder_layers": 3})
    model.image.net.transformer.resblocks.get_submodule(hooked_layer).register_forward_hook(
        lambda layer, inputs, output: 5 * output
    )
    expected = compute()
    CompiledBlocks(model).is_enabled = True
    assert_close(compute(), expected, **TOLERANCES)


def build_pretrained_clip(name="clip"):
    if not Path("weights.pt").exists():
        vision = {"image_size": 16, "layers": 2, "width": 16, "head_width": 8, "patch_size": 8}
        clip = open_clip.CLIP(16, vision, {"width": 16, "heads": 2, "layers": 2})
        torch.save(
            {k: v + 0.1 * torch.randn_like(v) for k, v in clip.state_dict().items()}, "weights.pt"
        )
    sizes = {"encoder_width": 16, "encoder_layers": 2, "encoder_heads": 2, "patch_size": 8}
    overrides = sizes | {"clip": "ViT-B-16-quickgelu", "clip_weights": "weights.pt"}
    overrides |= {"image_size": [32, 16], "weights_image_size": [16, 16]}
    settings = resolve_model_settings(
        name, {f"model.{key}": value for key, value in overrides.items()}
    )
    torch.manual_seed(0)
    return settings.build(DataInfo(get_tokenizer("clip").get_vocabulary(), [1]))


def build_region_model(text_encoder):
    """Build CHAN for `text_encoder`, writing BERT and GloVe files to the working directory."""
    from transformers import BertConfig, BertForMaskedLM

    vocabulary = Vocabulary(list("abcdefgh"), 0, 1, 2, 3)
    if not Path("bert").exists():
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        BertForMaskedLM(BertConfig(vocab_size=8, hidden_size=8, **sizes)).save_pretrained("bert")
        Path("glove.txt").write_text("e 1 2 3\nf 4 5 6\n")
    files = {"bert": str(Path("bert").absolute()), "glove": str(Path("glove.txt").absolute())}
    settings = Registry().models["chan"](
        text_encoder=text_encoder, word_width=3, joint_width=8, **files
    )
    torch.manual_seed(0)
    return settings.build(DataInfo(vocabulary, [1], 4))


def encode_inputs(model):
    torch.manual_seed(0)
    images = torch.rand(2, 3, 32, 16) if hasattr(model.settings, "clip") else torch.rand(2, 3, 4)
    texts = Texts(torch.tensor([[0, 4, 5, 1]] * 2), torch.tensor([4, 4]))
    return model.eval().encode_images(images), model.encode_texts(texts)


@pytest.mark.parametrize("modify", [add_lora, wrap_all_layers, apply_weight_norm])
@pytest.mark.parametrize(
    "build_model",
    [
        build_pretrained_clip,
        partial(build_region_model, "bert"),
        partial(build_region_model, "bigru"),
    ],
    ids=["clip", "bert", "glove"],
)
def test_pretrained_weights_load_into_modified_layers(build_model, modify):
    reference, model = build_model(), build_model()
    reference.load_pretrained()
    modify(model)
    model.load_pretrained()
    assert_close(encode_inputs(model), encode_inputs(reference), **TOLERANCES)
    assert len(list(model.blocks())) == len(list(reference.blocks()))
    rates = [
        {variant.rate_scale(k) for k, _ in variant.named_parameters()}
        for variant in (model, reference)
    ]
    assert rates[0] == rates[1]


def test_init_from_loads_unwrapped_and_wrapped_weights_into_wrapped_layers():
    parent, child, grandchild = (build_pretrained_clip("rde") for _ in range(3))
    for parameter in parent.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    add_lora(child)
    Weights(parent.state_dict(), {"image_size": [32, 16]}).initialize_model(child, "parent")
    assert_close(encode_inputs(child), encode_inputs(parent), **TOLERANCES)

    for parameter in child.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    weights = Weights(child.state_dict(), {"image_size": [32, 16]})
    add_lora(grandchild)
    assert len(weights.initialize_model(grandchild, "child")) == 1
    assert_close(grandchild.state_dict(), child.state_dict())
    with pytest.raises(InvalidInputError, match=r"no layer for, such as image\.net\..*out_proj"):
        weights.initialize_model(parent, "child")


def test_copy_of_a_tower_elsewhere_in_the_model_is_not_loaded():
    model = build_pretrained_clip()
    model.teacher = copy.deepcopy(model.image)
    expected = copy.deepcopy(model.teacher.state_dict())
    model.load_pretrained()
    assert_close(model.teacher.state_dict(), expected)
    assert not model.image.net.proj.equal(model.teacher.net.proj)


def test_removed_layer_is_allowed_and_a_replaced_one_is_rejected():
    model = build_pretrained_clip()
    del model.image.net.transformer.resblocks[1]
    assert model.load_pretrained()[1] == "unused starting weights: image (12 tensors)"
    model.image.net.conv1 = nn.Sequential(nn.Conv2d(3, 16, 8, 8))
    with pytest.raises(
        InvalidInputError, match=r"conv1\.weight, which the model has replaced with .*conv1\.0"
    ):
        model.load_pretrained()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("extra", r"no layer for, such as text\.bert\.encoder\.layer\.0\.adapter\.weight"),
        ("missing", r"lacks 1 of BERT's tensors, such as text\.bert\.embeddings\.LayerNorm\.bias"),
        ("model_type", "has model_type roberta"),
    ],
)
def test_bert_weights_that_do_not_fit_are_rejected(change, message):
    model = build_region_model("bert")
    state = safetensors.torch.load(Path("bert/model.safetensors").read_bytes())
    config = json.loads(Path("bert/config.json").read_text())
    if change == "extra":
        state["bert.encoder.layer.0.adapter.weight"] = torch.ones(2)
    elif change == "missing":
        state = {k: v for k, v in state.items() if "embeddings.LayerNorm.b" not in k}
    else:
        config["model_type"] = "roberta"
    safetensors.torch.save_file(state, "bert/model.safetensors")
    Path("bert/config.json").write_text(json.dumps(config))
    with pytest.raises(InvalidInputError, match=message):
        model.load_pretrained()
