from functools import partial

import pytest
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from support.models import assert_same_gradients, build_small_model


def count_flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("capacity", [None, 240, 10_000])
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_pooled_features_equal_those_of_the_full_towers(capacity, lora_rank):
    built = build_small_model("clip", {"model.encoder_layers": 2, "model.lora_rank": lora_rank})
    model, batch = built.model, built.load_batch()
    texts = batch.texts._replace(capacity=capacity)
    assert texts.lengths.sum() <= 240
    actual = [model.encode_images(batch.images)["global"], model.encode_texts(texts)["global"]]
    expected = [model.image(batch.images).pooled, model.text(texts).pooled]
    assert_close(actual, expected)
    assert_same_gradients(model, *({"loss": (a * b).sum()} for a, b in (actual, expected)))


def test_other_tokens_are_skipped_after_the_last_attention():
    built = build_small_model("clip")
    model, batch = built.model, built.load_batch()
    for encode, tower, inputs in (
        (model.encode_images, model.image, batch.images),
        (model.encode_texts, model.text, batch.texts),
    ):
        assert count_flops(partial(encode, inputs)) < 0.7 * count_flops(partial(tower, inputs))


@pytest.mark.parametrize("name", ["transformer.resblocks.0.mlp.c_fc", "ln_post"])
def test_hooked_layer_receives_every_token(name):
    built = build_small_model("clip")
    images, row_counts = built.load_batch().images, []
    layer = built.model.image.net.get_submodule(name)
    layer.register_forward_pre_hook(lambda _, inputs: row_counts.append(len(inputs[0])))
    built.model.encode_images(images)
    assert row_counts == [built.model.image.embed(images).shape[:2].numel()]
