"""LoRA equals peft's, on every kind of layer, and computes no gradient of a frozen weight."""

import copy

import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from open_clip.transformer import ResidualAttentionBlock, TextTransformer
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from harness.errors import InvalidInputError
from harness.model.lora import LowRankUpdate, apply_lora, merge_lora_weights
from harness.model.lora_settings import LoraSettings
from harness.train.step import sum_losses
from harness_models.parts.block import Block
from harness_models.parts.checkpoints.conversion import get_hugging_face_tensor
from harness_models.parts.checkpoints.layouts import HUGGING_FACE_LAYOUT
from harness_models.parts.packing import Packing
from support.dual_encoders import plan_backbone_job, save_dual_encoder
from support.models import build_job, build_small_model, plan_model_job, resolve_model_settings

ALL_TARGETS = ["query", "key", "value", "output", "mlp"]
TOKENS = torch.arange(12).view(2, 6)


def build_bert():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=12, num_hidden_layers=2, **sizes)
    return transformers.BertModel(config, add_pooling_layer=False)


ENCODERS = {
    "bert": (build_bert, lambda encoder: encoder(TOKENS).last_hidden_state),
    "open_clip": (lambda: TextTransformer(6, 12, 16, 2, 2), lambda encoder: encoder(TOKENS)),
    "timm": (
        lambda: VisionTransformer(8, 4, embed_dim=16, depth=2, num_heads=2, num_classes=3),
        lambda encoder: encoder(torch.arange(384.0).view(2, 3, 8, 8).sin()),
    ),
    "torch": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 2),
        lambda encoder: encoder(torch.arange(192.0).view(2, 6, 16).sin()),
    ),
}


@torch.no_grad()
def randomize_updates(model):
    updates = {name: m for name, m in model.named_modules() if isinstance(m, LowRankUpdate)}
    for update in updates.values():
        update.up.normal_(std=0.2)
    return updates


@pytest.mark.parametrize("kind", ENCODERS)
@settings(max_examples=8)
@given(
    rank=st.integers(1, 5),
    alpha=st.sampled_from([None, 0.5, 7]),
    targets=st.lists(st.sampled_from(ALL_TARGETS), min_size=1),
)
def test_lora_starts_as_the_base_and_equals_its_merged_weights(kind, rank, alpha, targets):
    torch.manual_seed(0)
    build, encode = ENCODERS[kind]
    base = build().eval()
    adapted = copy.deepcopy(base)
    apply_lora(
        LoraSettings(lora_rank=rank, lora_alpha=alpha, lora_targets=targets), "text", adapted
    )
    assert_close(encode(adapted), encode(base))

    updates = randomize_updates(adapted)
    assert len(updates) == 2 * (len(set(targets)) + ("mlp" in targets))
    output = encode(adapted)
    assert not output.allclose(encode(base), atol=1e-6)
    base.load_state_dict(merge_lora_weights(adapted.state_dict()))
    assert_close(output, encode(base), rtol=1e-4, atol=1e-5)
    with torch.no_grad():  # PyTorch's own layers then read the weights in a fused kernel
        assert_close(encode(copy.deepcopy(adapted)), output, rtol=1e-4, atol=1e-5)
    output.sin().sum().backward()
    for name, parameter in adapted.named_parameters():
        assert (parameter.grad is not None) == (".lora." in name), name


def assert_same_as_peft(loss, peft_loss, factor_pairs):
    assert_close(loss, peft_loss, rtol=1e-4, atol=1e-5)
    factors, peft_factors = zip(*factor_pairs, strict=True)
    gradients = torch.autograd.grad(loss, factors)
    assert all(gradient.any() for gradient in gradients)
    assert_close(gradients, torch.autograd.grad(peft_loss, peft_factors), rtol=1e-3, atol=1e-5)


@torch.no_grad()
def copy_update_to_peft(update, layer):
    pairs = [(update.down, layer.lora_A.default.weight), (update.up, layer.lora_B.default.weight)]
    for factor, peft_factor in pairs:
        peft_factor.copy_(factor)
    return pairs


def test_packed_bert_equals_peft():
    lora = {"model.lora_rank": 3, "model.lora_alpha": 5, "model.lora_targets": ALL_TARGETS}
    built = build_small_model("cdgcn", lora)
    encoder, texts = built.model.text.eval(), built.load_batch().texts
    base = transformers.BertModel(encoder.bert.config, add_pooling_layer=False)
    base.load_state_dict(merge_lora_weights(encoder.bert.state_dict()))
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["query", "key", "value", "dense"])
    oracle = peft.inject_adapter_in_model(config, base).eval()
    pairs = []
    for name, update in randomize_updates(encoder.bert).items():
        pairs += copy_update_to_peft(update, oracle.get_submodule(name.partition(".lora.")[0]))
    assert encoder.can_pack()
    assert len(pairs) == sum(parameter.requires_grad for parameter in oracle.parameters())
    expected = encoder.fc(oracle(texts.tokens, texts.valid).last_hidden_state)
    assert_same_as_peft(
        encoder(texts)[texts.valid].sin().mean(), expected[texts.valid].sin().mean(), pairs
    )


def test_packed_clip_equals_peft():
    directory = save_dual_encoder("clip")
    lora = {"model.lora_rank": 3, "model.lora_alpha": 5, "model.lora_targets": ALL_TARGETS}
    built = build_job(plan_backbone_job(directory, **lora))
    model, batch = built.model.eval(), built.load_batch(np.arange(4))
    model.load_pretrained()
    layers = {"query": "q_proj", "key": "k_proj", "value": "v_proj"}
    targets = [*layers.values(), "out_proj", "fc1", "fc2"]
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets)
    oracle = peft.inject_adapter_in_model(config, transformers.AutoModel.from_pretrained(directory))
    updates, pairs = randomize_updates(model), []
    for name, layer in oracle.named_modules():
        if name.endswith(tuple(targets)):
            path, _, leaf = HUGGING_FACE_LAYOUT.convert_name(name).rpartition(".")
            target = next((key for key, value in layers.items() if value == leaf), None)
            prefix = f"{path}.lora.{target}" if target else f"{path}.{leaf}.lora."
            (key,) = (key for key in updates if key.startswith(prefix))
            pairs += copy_update_to_peft(updates.pop(key), layer)
    assert not updates
    pixels = model.image.normalize_pixels(batch.images)
    expected = oracle(batch.texts.tokens, pixels, batch.texts.valid)
    images, texts = model.encode_batch(batch)
    scores = model.score(texts, images)
    peft_scores = expected.text_embeds @ expected.image_embeds.T
    assert_same_as_peft(scores.exp().sum(), peft_scores.exp().sum(), pairs)

    merged = merge_lora_weights(model.state_dict())
    for name, layer in oracle.named_modules():
        if name.endswith(tuple(targets)):
            layer.merge()
            weight = get_hugging_face_tensor(merged, f"{name}.weight", HUGGING_FACE_LAYOUT)
            assert_close(weight, layer.weight.data)


class ProductShapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.mm.default:
            self.shapes.add(tuple(sorted(result.shape)))
        return result


@pytest.mark.parametrize("kind", ["clip", "siglip", "vision-text-dual-encoder"])
@pytest.mark.parametrize("rank", [0, 2])
def test_backward_pass_forms_a_matrix_of_a_weights_shape_only_without_lora(kind, rank):
    lora = {"model.lora_rank": rank, "model.lora_targets": ALL_TARGETS}
    built = build_job(plan_backbone_job(save_dual_encoder(kind), **lora))
    loss = sum_losses(built.model.losses(built.load_batch(np.arange(5))))
    with ProductShapes() as products:
        loss.backward()
    weight_shapes = {(24, 24), (24, 72), (24, 96), (24, 58)}
    assert weight_shapes.isdisjoint(products.shapes) == bool(rank)


def test_blocks_with_lora_share_one_compiled_graph():
    blocks = nn.ModuleList(Block(ResidualAttentionBlock(8, 2)) for _ in range(3))
    apply_lora(LoraSettings(lora_rank=2, lora_targets=ALL_TARGETS), "image", blocks)
    randomize_updates(blocks)
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    x, packing = torch.randn(6, 8), Packing(torch.ones(2, 3, dtype=torch.bool), None)
    for block in blocks:
        compiled = torch.compile(block.forward, backend=record_graph, fullgraph=True)
        assert_close(compiled(x, packing), block(x, packing))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("name", "towers", "frozen_prefixes", "adapted_prefixes"),
    [
        ("deaan", ["image", "text"], ("image.net.", "text.net."), {"image", "text"}),
        ("irra", ["image"], ("image.net.", "text.net."), {"image"}),
        ("tbps-clip", ["text"], ("image.net.", "text.net."), {"text"}),
        ("rde", ["image", "text"], ("image.net.", "text.net."), {"image", "text"}),
        ("deaan-bilstm", ["image", "text"], ("image.net.",), {"image"}),
        ("chan", ["image", "text"], ("text.bert.",), {"text"}),
    ],
)
def test_towers_are_frozen_and_heads_train_from_the_same_values(
    name, towers, frozen_prefixes, adapted_prefixes
):
    model = build_small_model(name, {"model.lora_rank": 2, "model.lora_towers": towers}).model
    for key, parameter in model.named_parameters():
        assert parameter.requires_grad == (".lora." in key or not key.startswith(frozen_prefixes))
    state = model.state_dict()
    assert {key.partition(".")[0] for key in state if ".lora." in key} == adapted_prefixes
    assert_close(merge_lora_weights(state), dict(build_small_model(name).model.state_dict()))


def test_custom_layer_names_are_required_and_accepted():
    def build_encoder():
        return nn.ModuleList([nn.ModuleDict({"to_q": nn.Linear(4, 4)})])

    lora = LoraSettings(lora_rank=1, lora_targets="query")
    with pytest.raises(InvalidInputError, match=r"lora_targets has query.*layer_names"):
        apply_lora(lora, "text", build_encoder())
    encoder = build_encoder()
    apply_lora(lora, "text", encoder, {"to_q": "query"})
    assert "0.to_q.lora.query.down" in encoder.state_dict()


def test_only_effective_lora_settings_change_the_trial_id():
    def plan_id(**lora):
        overrides = {f"model.lora_{name}": value for name, value in lora.items()}
        return plan_model_job("clip", overrides)[0].record.trial

    assert plan_id() == plan_id(alpha=3, targets="mlp", towers="text")
    assert plan_id(rank=2) == plan_id(rank=2, targets=["Value", "query", "value"])
    changes = ({}, {"rank": 3}, {"alpha": 3}, {"targets": "key"}, {"towers": "text"})
    assert len({plan_id(), *(plan_id(**{"rank": 2} | change) for change in changes)}) == 6


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.lora_targets": ["querry"]}, r"model\.lora_targets is.*Did you mean query"),
        ({"model.lora_towers": []}, "Name at least one of image, text"),
        ({"model.lora_rank": -1}, r"model\.lora_rank is -1"),
        ({"model.clip": "RN50-quickgelu"}, r"Set model\.lora_towers to text"),
    ],
)
def test_invalid_lora_settings_are_rejected_with_the_remedy(overrides, message):
    with pytest.raises(InvalidInputError, match=message):
        resolve_model_settings("clip", {"model.lora_rank": 2} | overrides)
