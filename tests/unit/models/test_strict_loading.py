"""Checkpoint tensors are loaded or rejected by name. Missing options are inferred or required."""

import json
from pathlib import Path

import numpy as np
import open_clip
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image
from torch.testing import assert_close

from harness.data.text.tokenizers import get_tokenizer
from harness.errors import InvalidInputError
from harness.fingerprint.settings import get_effective_values
from harness.model.spec import DataInfo
from harness.train.weights import Weights
from support.models import encode_pretrained, resolve_model_settings

CAPTIONS = ["A woman in a red coat, carrying a bag!", "striped " * 25 + "dog"]
SIZES = {
    "model.encoder_width": 16,
    "model.encoder_layers": 1,
    "model.encoder_heads": 2,
    "model.patch_size": 8,
}
VISION = {"image_size": 32, "layers": 1, "width": 16, "head_width": 8, "patch_size": 8}
TEXT = {"width": 16, "heads": 2, "layers": 1}
QUICK_GELU = {"clip": "ViT-B-16-quickgelu"}
ADAPTER = "visual.transformer.resblocks.0.adapter.down.weight"
TOLERANCES = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def image():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 96, 3), np.uint8))
    image.save("image.png")
    with torch.no_grad():
        yield image


def build_open_clip(image_size=32, quick_gelu=True):
    torch.manual_seed(0)
    return open_clip.CLIP(16, VISION | {"image_size": image_size}, TEXT, quick_gelu).eval()


def save_hugging_face_clip(directory="model", **tower_options):
    from transformers import CLIPConfig, CLIPModel

    tower = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2} | tower_options
    vision = tower | {"image_size": 32, "patch_size": 8}
    torch.manual_seed(0)
    clip = CLIPModel(CLIPConfig(text_config=tower, vision_config=vision, projection_dim=16))
    clip.save_pretrained(directory)
    return clip.eval()


def resolve_settings(path, model="clip-zero-shot", **settings):
    settings = {"clip_weights": path, "image_size": [32, 32]} | settings
    return resolve_model_settings(
        model, SIZES | {f"model.{name}": value for name, value in settings.items()}
    )


def build_model(settings):
    return settings.build(DataInfo(get_tokenizer("clip").get_vocabulary(), [1] * 3))


def encode_inputs(settings):
    return encode_pretrained(settings, Path("image.png"), CAPTIONS)


def assert_equals_open_clip(settings, clip, image, **preprocessing):
    transform = open_clip.image_transform(
        clip.visual.image_size, False, resize_mode="squash", **preprocessing
    )
    expected = (
        clip.encode_image(transform(image)[None]),
        clip.encode_text(open_clip.tokenize(CAPTIONS)),
    )
    assert_close(encode_inputs(settings), expected, **TOLERANCES)


def test_long_clips_second_position_table_is_loaded_and_changes_the_id(image):
    clip = build_open_clip()
    state = clip.state_dict()
    first_table, second_table = torch.randn(2, 77, 16)
    first_table[:20], second_table[20:] = state["positional_embedding"].split([20, 57])
    tables = {"positional_embedding": first_table, "positional_embedding_res": second_table}
    torch.save(state | tables, "longclip.pt")
    settings = resolve_settings("longclip.pt")
    assert_equals_open_clip(settings, clip, image)
    assert get_effective_values(settings)["first_table_positions"] == 20


def test_extra_tower_tensor_is_rejected_by_name_unless_it_is_ignored(image):
    clip = build_open_clip()
    torch.save(clip.state_dict() | {ADAPTER: torch.ones(2, 16)}, "adapted.pt")
    message = r"such as image\.net\.transformer\.resblocks\.0\.adapter\.down\.weight"
    with pytest.raises(
        InvalidInputError, match=message
    ):  # raised during planning, so no stored result is reused
        resolve_settings("adapted.pt", **QUICK_GELU)
    settings = resolve_settings("adapted.pt", **QUICK_GELU, ignored_tensors=[])
    with pytest.raises(InvalidInputError, match=f"model.clip_weights has .*{message}"):
        build_model(settings).load_pretrained()
    with pytest.raises(InvalidInputError, match=f"train.init_from has .*{message}"):
        Weights.read_file(Path("adapted.pt")).initialize_model(build_model(settings), "adapted.pt")

    settings = resolve_settings("adapted.pt", **QUICK_GELU, ignored_tensors="*.adapter")
    assert_equals_open_clip(settings, clip, image)
    assert build_model(settings).load_pretrained()[1].startswith("unused starting weights: image")


def test_only_heads_usable_in_evaluation_are_noted_as_unused():
    towers = {f"base_model.{name}": value for name, value in build_open_clip().state_dict().items()}
    heads = {"classifier.weight": torch.ones(3, 16), "mlm_head.dense.bias": torch.ones(16)}
    torch.save(towers | heads, "irra.pth")
    torch.save(towers | heads | {"fusion.weight": torch.ones(1)}, "other.pth")
    (note,) = build_model(resolve_settings("irra.pth", "irra")).load_pretrained()
    assert note.startswith("starting weights:") and "classifier.weight" in note
    notes = build_model(resolve_settings("other.pth", "irra")).load_pretrained()
    assert notes[1:] == ["unused starting weights: fusion.weight"]


def test_activation_is_required_if_checkpoint_does_not_specify_it(image):
    clip = build_open_clip(quick_gelu=False)
    torch.save({"epoch": 1, "state_dict": clip.state_dict()}, "epoch_1.pt")
    with pytest.raises(
        InvalidInputError, match=r"model\.clip is required\. epoch_1\.pt does not state"
    ):
        resolve_settings("epoch_1.pt")
    with pytest.raises(InvalidInputError, match=r"model\.clip is required"):
        resolve_model_settings("clip", {"train.init_from": "epoch_1.pt"})
    assert_equals_open_clip(resolve_settings("epoch_1.pt", clip="ViT-B-16"), clip, image)


def test_statistics_are_required_where_an_architectures_published_weights_disagree():
    torch.save(build_open_clip().state_dict(), "epoch_1.pt")
    with pytest.raises(
        InvalidInputError, match=r"model\.pixel_mean is required.*\[0\.5, 0\.5, 0\.5\]"
    ):
        resolve_settings("epoch_1.pt", clip="ViT-L-14")
    statistics = {"pixel_mean": [0.5] * 3, "pixel_std": [0.25] * 3}
    model = build_model(resolve_settings("epoch_1.pt", clip="ViT-L-14", **statistics))
    model.load_pretrained()
    assert model.image.std.tolist() == [0.25] * 3


@pytest.mark.parametrize("path", ["model", "model/open_clip_model.safetensors"])
def test_configuration_beside_the_weights_is_read(image, path):
    clip = build_open_clip(quick_gelu=False)
    preprocessing = {"mean": (0.5, 0.4, 0.3), "std": (0.2, 0.3, 0.4), "interpolation": "bilinear"}
    config = {
        "model_cfg": {"embed_dim": 16, "vision_cfg": VISION, "text_cfg": TEXT},
        "preprocess_cfg": preprocessing | {"resize_mode": "squash"},
    }
    Path("model").mkdir()
    Path("model/open_clip_config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(clip.state_dict(), "model/open_clip_model.safetensors")
    settings = resolve_settings(path, image_size=None)
    assert_equals_open_clip(settings, clip, image, **preprocessing)
    # A directory's hash covers its configuration, and a file's does not.
    assert ("pixel_mean" in get_effective_values(settings)) == (path != "model")


def test_malformed_configuration_is_rejected():
    torch.save(build_open_clip().state_dict(), "weights.pt")
    Path("open_clip_config.json").write_text("{")
    with pytest.raises(InvalidInputError, match=r"configuration of .*weights\.pt .* is malformed"):
        resolve_settings("weights.pt")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_attention_heads": 4}, r"vision_cfg\.heads 4, and this model has 2"),
        ({"layer_norm_eps": 0.01}, r"norm_kwargs \{'eps': 0\.01\}"),
        ({"hidden_act": "relu"}, "hidden_act is relu"),
    ],
)
def test_option_not_inferable_from_tensors_is_validated(options, message):
    save_hugging_face_clip(**options)
    with pytest.raises(InvalidInputError, match=message):
        resolve_settings("model").fetch()


@pytest.mark.parametrize("setting", ["model.clip_weights", "train.init_from"])
def test_stored_weights_are_rejected_under_another_activation(setting):
    torch.save(build_open_clip().state_dict(), "weights.pt")
    settings = resolve_settings("weights.pt", clip="ViT-B-16")
    info = DataInfo(get_tokenizer("clip").get_vocabulary(), [1])
    weights = Weights(build_model(settings).state_dict(), settings.model_dump(mode="json"), info)
    weights.write(Path("stored.safetensors"))
    model = build_model(resolve_settings("stored.safetensors"))
    with pytest.raises(
        InvalidInputError, match="the stored ViT-B-16 was not trained with QuickGELU"
    ):
        model.load_pretrained() if setting == "model.clip_weights" else weights.initialize_model(
            model, ""
        )


SQUARE = {"height": 32, "width": 32}


@pytest.mark.parametrize(
    ("options", "changed_setting"),
    [
        ({}, None),
        ({"image_mean": [0.5] * 3, "image_std": [0.25] * 3}, None),
        ({"size": SQUARE, "do_center_crop": False}, "image_fit"),
        ({"size": SQUARE}, "image_fit"),
        ({"do_normalize": False}, "pixel_mean"),
        ({"rescale_factor": 1 / 127.5}, "pixel_std"),
        ({"do_rescale": False}, "pixel_std"),
    ],
)
def test_hugging_face_preprocessing_equals_its_image_processor(image, options, changed_setting):
    from transformers import CLIPImageProcessorPil

    clip = save_hugging_face_clip()
    processor = CLIPImageProcessorPil(
        **{"size": {"shortest_edge": 32}, "crop_size": SQUARE} | options
    )
    processor.save_pretrained("model")
    expected = clip(open_clip.tokenize(CAPTIONS), **processor([image], return_tensors="pt"))
    settings = resolve_settings("model", image_size=None)
    assert_close(F.normalize(encode_inputs(settings)[0]), expected.image_embeds, **TOLERANCES)
    hashed_settings = get_effective_values(settings).keys() & {
        "image_fit",
        "pixel_mean",
        "pixel_std",
    }
    assert changed_setting in hashed_settings if changed_setting else not hashed_settings


def test_image_processor_inside_a_processor_configuration_is_read():
    save_hugging_face_clip()
    processor = {"size": SQUARE, "do_center_crop": False, "image_mean": [0.5] * 3}
    Path("model/processor_config.json").write_text(json.dumps({"image_processor": processor}))
    settings = resolve_settings("model", image_size=None)
    assert (settings.image_fit, settings.pixel_mean) == ("stretch", (0.5, 0.5, 0.5))


@pytest.mark.parametrize(
    ("options", "message", "remedy"),
    [
        ({"size": 40}, r"model\.image_fit is required.*'shortest_edge': 40", {"image_fit": "crop"}),
        ({"do_resize": False}, r"model\.image_fit is required", {"image_fit": "crop"}),
        ({"do_center_crop": False}, r"model\.image_fit is required", {"image_fit": "stretch"}),
        (
            {"resample": 1},
            r"model\.resize_filter is required.*lanczos",
            {"resize_filter": "bicubic"},
        ),
        ({"do_pad": True}, "sets do_pad, which is not supported", {}),
    ],
)
def test_unsupported_preprocessing_is_rejected(options, message, remedy):
    save_hugging_face_clip()
    processor = {"size": 32, "crop_size": 32} | options
    Path("model/preprocessor_config.json").write_text(json.dumps(processor))
    with pytest.raises(InvalidInputError, match=message):
        resolve_settings("model", image_size=None)
    if remedy:
        assert resolve_settings("model", image_size=None, **remedy).get_pixel_input().height == 32


@pytest.mark.parametrize("prefix", ["", "base_model."])
def test_table_that_fits_the_suites_grid_is_not_resampled(prefix):
    clip = build_open_clip((128, 72))  # 16 x 9 patches, as many as 12 x 12
    torch.save({prefix + name: value for name, value in clip.state_dict().items()}, "weights.pt")
    settings = resolve_settings("weights.pt", **QUICK_GELU, image_size=[128, 72])
    model = build_model(settings)
    model.load_pretrained()
    assert model.image.net.positional_embedding.equal(clip.visual.positional_embedding)
    assert get_effective_values(settings)["weights_image_size"] == [128, 72]
    with pytest.raises(
        InvalidInputError, match=r"model\.weights_image_size is required.*144 patches"
    ):
        resolve_settings("weights.pt", **QUICK_GELU, image_size=[48, 16])


def test_grid_is_required_where_the_suite_and_the_release_suggest_different_ones():
    state = build_open_clip((48, 16)).state_dict()
    torch.save({f"base_model.{name}": value for name, value in state.items()}, "irra.pth")
    with pytest.raises(InvalidInputError, match=r"model\.weights_image_size is required"):
        resolve_settings("irra.pth", image_size=[32, 24])
    wrong_size = resolve_settings("irra.pth", weights_image_size=[32, 32])
    with pytest.raises(
        InvalidInputError, match=r"12 patches, but the image size \[32, 32\] has 16"
    ):
        build_model(wrong_size).load_pretrained()


def test_unmerged_lora_checkpoint_is_rejected_with_the_remedy():
    state = save_hugging_face_clip().state_dict()
    layer = "vision_model.encoder.layers.0.self_attn.q_proj"
    for kind in ("weight", "bias"):
        state[f"{layer}.base_layer.{kind}"] = state.pop(f"{layer}.{kind}")
    state[f"{layer}.lora_A.default.weight"] = torch.ones(2, 16)
    state[f"{layer}.lora_B.default.weight"] = torch.ones(16, 2)
    state = {f"base_model.model.{name}": value for name, value in state.items()}
    safetensors.torch.save_file(state, "model/model.safetensors")
    for settings in ({}, {"ignored_tensors": []}):
        with pytest.raises(InvalidInputError, match=r"(?s)merge_and_unload.*q_proj\.lora_A"):
            build_model(resolve_settings("model", **settings)).load_pretrained()

    save_hugging_face_clip("with_adapter")
    Path("with_adapter/adapter_config.json").write_text("{}")
    with pytest.raises(InvalidInputError, match=r"holds a PEFT adapter.*merge_and_unload"):
        resolve_settings("with_adapter")


def test_prefix_of_a_wrapping_module_is_removed_unless_there_are_several(image):
    clip = build_open_clip()
    state = {f"model.{name}": value for name, value in clip.state_dict().items()}
    torch.save({"state_dict": state, "epoch": 3}, "last.ckpt")
    assert_equals_open_clip(resolve_settings("last.ckpt", **QUICK_GELU), clip, image)

    torch.save(state | {f"ema.{name}": value for name, value in state.items()}, "both.ckpt")
    with pytest.raises(
        InvalidInputError, match=r"several models, under ema\.model and model\. Save"
    ):
        resolve_settings("both.ckpt", **QUICK_GELU)
