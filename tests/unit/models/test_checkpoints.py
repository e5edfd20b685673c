"""Loading of third-party checkpoint layouts, generated from small models."""

import argparse
import json
import sys
import types
import zipfile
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
from harness.model.spec import DataInfo, Pixels
from harness.model.tensor_files import read_state_dict
from harness.train.execute import execute_job
from harness.train.weights import Weights
from harness_models.parts.checkpoints.layouts import IRRA_LAYOUT, CheckpointFile
from harness_models.parts.checkpoints.positions import resample_grid, resize_text_positions
from support import suites
from support.models import CPU, encode_pretrained, resolve_model_settings

CAPTIONS = ["A woman in a red coat, carrying a bag!", "dog"]
SIZES = {
    "model.encoder_width": 16,
    "model.encoder_layers": 1,
    "model.encoder_heads": 2,
    "model.patch_size": 8,
}
QUICK_GELU = {"model.clip": "ViT-B-16-quickgelu"}
TOLERANCES = {"rtol": 1e-4, "atol": 1e-4}


def build_small_clip(size):
    torch.manual_seed(0)
    vision = {"image_size": size, "layers": 1, "width": 16, "head_width": 8, "patch_size": 8}
    text = {"width": 16, "heads": 2, "layers": 1}
    return open_clip.CLIP(16, vision, text, quick_gelu=True).half().float().eval()


@pytest.fixture
def picture():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (71, 43, 3), np.uint8))
    image.save("p.png")
    return image


@torch.no_grad()
def assert_embeds_as(settings, clip, picture, captions=CAPTIONS, **preprocessing):
    preprocess = open_clip.image_transform(clip.visual.image_size, False, **preprocessing)
    image, texts = encode_pretrained(settings, Path("p.png"), CAPTIONS)
    assert_close(image, clip.encode_image(preprocess(picture)[None]), **TOLERANCES)
    assert_close(texts, clip.encode_text(open_clip.tokenize(captions)), **TOLERANCES)


def resolve_zero_shot(path, **settings):
    overrides = SIZES | {"model.clip_weights": str(path), "model.image_size": None} | settings
    return resolve_model_settings("clip-zero-shot", overrides)


def save_as_irra(clip, heads=None, path="best.pth"):
    state = {f"base_model.{k}": v for k, v in clip.state_dict().items() if k != "logit_scale"}
    state = {f"module.{k}": v.half() for k, v in (state | (heads or {})).items()}
    optimizer = torch.optim.Adam(clip.parameters()).state_dict()
    scheduler = {"milestones": (20, 50), "_last_lr": [np.float64(1e-5)]}
    torch.save({"model": state, "optimizer": optimizer, "scheduler": scheduler, "epoch": 9}, path)
    return path


def test_irra_layout_loads_weights_image_size_and_resize_filter(picture):
    clip = build_small_clip((48, 16))
    settings = resolve_zero_shot(save_as_irra(clip))
    assert settings.needs().images == Pixels(48, 16, "stretch", "bilinear")
    assert_embeds_as(settings, clip, picture, interpolation="bilinear", resize_mode="squash")
    assert (
        resolve_zero_shot("best.pth", **{"model.resize_filter": "bicubic"}).resize_filter
        == "bicubic"
    )


def test_tbps_clip_layout_sets_normalization_and_text_cleaning(picture, monkeypatch):
    clip = build_small_clip(32)
    towers = {
        k if k.startswith(("visual", "logit")) else f"encode_text.{k}": v
        for k, v in clip.state_dict().items()
    }
    module = types.ModuleType("easydict")
    module.EasyDict = type("EasyDict", (dict,), {"__module__": "easydict"})
    config = module.EasyDict(lr=1e-4, inner=module.EasyDict(a=1))
    config.lr = 1e-4
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "easydict", module)
        torch.save({"model": towers, "optimizer": {}, "config": config}, "checkpoint_best.pth")
    imagenet = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    cleaned = [caption.replace("!", " ") for caption in CAPTIONS]
    settings = resolve_zero_shot("checkpoint_best.pth")
    assert_embeds_as(settings, clip, picture, cleaned, resize_mode="squash", **imagenet)


def test_open_clip_training_checkpoint_loads(picture):
    clip = build_small_clip(32)
    state = {f"module._orig_mod.{k}": v for k, v in clip.state_dict().items()}
    saved = {"epoch": 3, "name": "run", "state_dict": state, "args": argparse.Namespace(lr=1)}
    torch.save(saved, "epoch_3.pt")
    settings = resolve_zero_shot("epoch_3.pt", **QUICK_GELU, **{"model.image_size": [32, 32]})
    assert_embeds_as(settings, clip, picture, resize_mode="squash")


@torch.no_grad()
def test_sharded_hugging_face_directory_loads(picture):
    from transformers import CLIPConfig, CLIPModel

    tower = {
        "hidden_size": 16,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    vision = tower | {"image_size": 32, "patch_size": 8}
    clip = CLIPModel(CLIPConfig(text_config=tower, vision_config=vision, projection_dim=16)).eval()
    for parameter in clip.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    clip.save_pretrained("folder", max_shard_size="1MB")
    Path("folder/preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3}))
    assert len(list(Path("folder").glob("*.safetensors"))) > 1
    pixels = open_clip.image_transform(32, False, (0.5,) * 3, resize_mode="squash")(picture)[None]
    expected = clip(open_clip.tokenize(CAPTIONS), pixels)
    image, texts = encode_pretrained(
        resolve_zero_shot("folder", **{"model.image_size": [32, 32]}), Path("p.png"), CAPTIONS
    )
    assert_close(F.normalize(image), expected.image_embeds, **TOLERANCES)
    assert_close(F.normalize(texts), expected.text_embeds, **TOLERANCES)

    config = json.loads(Path("folder/config.json").read_text())
    config["vision_config"]["hidden_act"] = config["text_config"]["hidden_act"] = "gelu"
    Path("folder/config.json").write_text(json.dumps(config))
    with pytest.raises(InvalidInputError, match="was not trained with QuickGELU"):
        resolve_zero_shot("folder", **QUICK_GELU, **{"model.image_fit": "crop"}).fetch()


def test_architecture_is_inferred_from_tensor_shapes():
    with torch.device("meta"):
        clip = open_clip.CLIP(**open_clip.get_model_config("ViT-B-32-quickgelu"))
    shapes = {
        IRRA_LAYOUT.convert_name(f"base_model.{k}"): list(v.shape)
        for k, v in clip.state_dict().items()
    }
    shapes["image.net.positional_embedding"] = [49, 768]
    file = CheckpointFile(Path("best.pth"), IRRA_LAYOUT, shapes)
    assert (file.infer_architecture(), file.image_size) == ("ViT-B-32-quickgelu", (384, 128))


def test_init_from_also_sets_clip_weights_and_avoids_downloads():
    settings = resolve_model_settings(
        "irra", {"train.init_from": save_as_irra(build_small_clip((48, 16)))}
    )
    assert Path(settings.clip_weights).name == "best.pth" and not settings.hub_copies()
    assert settings.resize_filter == "bilinear"


def load_initial_weights(name, path, **settings):
    overrides = {"model.image_size": [48, 16], "model.clip_weights": path, "train.init_from": path}
    settings = resolve_model_settings(name, SIZES | overrides | settings)
    model = settings.build(DataInfo(get_tokenizer("clip").get_vocabulary(), [1] * 5))
    return model, Weights.read_file(Path(path)).initialize_model(model, path)


def test_init_from_loads_irra_heads_and_reports_every_tensor():
    clip, block = build_small_clip((48, 16)), open_clip.transformer.ResidualAttentionBlock(16, 2)
    layers = {
        "classifier": torch.nn.Linear(16, 11),
        "cross_attn": torch.nn.MultiheadAttention(16, 2),
        "cross_modal_transformer.resblocks.0": block,
        **{
            name: torch.nn.LayerNorm(16)
            for name in ("ln_pre_t", "ln_pre_i", "ln_post", "mlm_head.ln")
        },
        "mlm_head.dense": torch.nn.Linear(16, 16),
        "mlm_head.fc": torch.nn.Linear(16, 49408),
    }
    heads = {
        f"{prefix}.{k}": torch.randn_like(v).half().float()
        for prefix, layer in layers.items()
        for k, v in layer.state_dict().items()
    }
    model, notes = load_initial_weights(
        "irra", save_as_irra(clip, heads), **{"model.interaction_layers": 1}
    )
    assert notes == [
        "starting weights: text (17 tensors), image (22 tensors), mlm (28 tensors) from best.pth; "
        "unused starting weights, for training only: classifier (2 tensors); "
        "not in the starting weights, for training only: classifier (2 tensors)"
    ]
    assert_close(model.mlm.image_norm.bias.data, heads["ln_pre_i.bias"])
    assert_close(model.mlm.text_norm.bias.data, heads["ln_pre_t.bias"])
    assert_close(model.mlm.head[3].weight.data[:-1], heads["mlm_head.fc.weight"])
    assert_close(model.text.net.token_embedding.weight[-1], clip.token_embedding.weight[49405])

    _, notes = load_initial_weights("rde", "best.pth")
    assert "cross_attn (4 tensors)" in notes[0]
    assert notes[1].startswith("not in the starting weights: image_selection (11 tensors)")


def test_init_from_loads_rde_heads_under_original_names():
    heads = {}
    for prefix, linear_name in (("visul_emb_layer", "fc"), ("texual_emb_layer", "linear")):
        layers = {
            "linear": torch.nn.Linear(16, 8),
            linear_name: torch.nn.Linear(16, 8),
            "mlp.layers.0": torch.nn.Linear(16, 4),
            "mlp.layers.1": torch.nn.Linear(4, 8),
            "mlp.bns.0": torch.nn.BatchNorm1d(4),
            "mlp.bns.1": torch.nn.BatchNorm1d(8),
        }
        for name, layer in layers.items():
            heads |= {
                f"{prefix}.{name}.{k}": v.half().float() for k, v in layer.state_dict().items()
            }
    path = save_as_irra(build_small_clip((48, 16)), heads)
    model, notes = load_initial_weights("rde", path, **{"model.selection_width": 8})
    (note,) = notes
    assert note.endswith("only: visul_emb_layer (7 tensors), texual_emb_layer (5 tensors)")
    assert_close(model.image_selection.linear.weight.data, heads["visul_emb_layer.fc.weight"])
    assert_close(model.text_selection.second.bias.data, heads["texual_emb_layer.mlp.layers.1.bias"])


@pytest.mark.slow
def test_report_lists_loaded_weights_after_resume(cli):
    save_as_irra(build_small_clip((48, 16)), {"classifier.weight": torch.zeros(3, 16)})
    settings = (
        SIZES
        | suites.SMALL_SPLIT_SIZES
        | {"model.image_size": [32, 32], "model.clip_weights": "best.pth"}
    )
    settings |= {"train.epochs": 2, "train.batch_size": 8, "train.steps_per_epoch": 1}
    path = suites.write_suite(model="rde", datasets="toy-pedes", settings=settings)
    plan = suites.plan_suite(path)
    plan.store.create()
    steps = execute_job(plan.trials[0].job, plan.store, CPU)
    next(progress for progress in steps if progress.epochs > 1)
    steps.close()
    cli("run", path, "--debug")
    report = Path("reports/suite/README.md").read_text().replace("\\", "")
    assert "best.pth, in IRRA's layout" in report and "classifier.weight" in report
    assert "image_selection (11 tensors)" in report


def test_missing_tensors_and_shape_mismatches_are_rejected():
    state = build_small_clip(32).state_dict()
    safetensors.torch.save_file(
        {k: v for k, v in state.items() if "ln_final" not in k}, "part.safetensors"
    )
    Image.new("RGB", (9, 9)).save("p.png")
    overrides = QUICK_GELU | {"model.weights_image_size": [32, 32]}
    with pytest.raises(
        InvalidInputError, match=r"lacks text \(2 tensors\).*text.net.ln_final.weight"
    ):
        encode_pretrained(
            resolve_zero_shot("part.safetensors", **overrides), Path("p.png"), CAPTIONS
        )
    with pytest.raises(
        InvalidInputError,
        match=r"does not fit the model: \S+ is \[77, 16\], and the model's is \[77, 32\]",
    ):
        load_initial_weights(
            "irra",
            "part.safetensors",
            **overrides,
            **{"model.encoder_width": 32, "model.pretrained": False},
        )


class UnsafePickle:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_unsafe_or_corrupt_files_are_rejected_with_cause():
    torch.save({"model": {"w": torch.zeros(99)}, "extra": UnsafePickle()}, "objects.pt")
    torch.save(
        {"w": torch.zeros(9), "extra": UnsafePickle()},
        "old.pt",
        _use_new_zipfile_serialization=False,
    )
    with zipfile.ZipFile("script.pt", "w") as archive:  # PyTorch no longer writes these
        for name in ("data.pkl", "constants.pkl", "code/__torch__.py"):
            archive.writestr(f"script/{name}", "")
    Path("cut.pth").write_bytes(Path("objects.pt").read_bytes()[:400])
    Path("page.pth").write_text("<html>Download quota exceeded</html>")
    Path("empty").mkdir()
    causes = {
        "objects.pt": "holds Python objects .*pathlib",
        "script.pt": "TorchScript",
        "old.pt": "before PyTorch 1.6",
        "cut.pth": "not a valid PyTorch file",
        "page.pth": "not a valid PyTorch file",
        "empty": "has none of model",
    }
    for name, cause in causes.items():
        with pytest.raises(InvalidInputError, match=cause):
            read_state_dict(Path(name))
    assert not Path("sprung").exists()


@pytest.mark.parametrize("resize_filter", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("old", "new"), [((6, 2), (4, 4)), ((4, 4), (8, 2)), ((3, 5), (9, 7))])
def test_resample_grid_preserves_row_and_column_axes(old, new, resize_filter):
    def get_coordinates(grid):
        return torch.cartesian_prod(*((torch.arange(n) + 0.5) / n for n in grid))

    table = resample_grid(
        torch.cat([torch.full((1, 2), 7.0), get_coordinates(old)]), old, new, resize_filter
    )
    assert table[0].tolist() == [7, 7]
    assert_close(table[1:], get_coordinates(new), rtol=0, atol=0.5 / min(old))
    rows = table[1:, 0].view(new)
    assert_close(rows, rows[:, :1].expand(new))
    assert (rows.diff(dim=0) > -1e-6).all()


def test_weights_image_size_is_required_unless_stored_with_weights():
    save_as_irra(build_small_clip((40, 16)))
    with pytest.raises(InvalidInputError, match=r"model\.weights_image_size"):
        load_initial_weights("rde", "best.pth")
    model, _ = load_initial_weights("rde", "best.pth", **{"model.weights_image_size": [40, 16]})
    table = build_small_clip((40, 16)).visual.positional_embedding.data
    expected = F.interpolate(table[1:].T.reshape(1, 16, 5, 2), (6, 2), mode="bilinear")
    assert_close(model.image.net.positional_embedding.data[1:], expected[0].flatten(1).T)

    info = DataInfo(get_tokenizer("clip").get_vocabulary(), [1])
    Weights(model.state_dict(), {"image_size": [48, 16]}, info).write(Path("own.safetensors"))
    other, _ = load_initial_weights(
        "rde", "own.safetensors", **{"model.image_size": [24, 32], "model.pretrained": False}
    )
    expected = F.interpolate(expected, (3, 4), mode="bilinear")
    assert_close(other.image.net.positional_embedding.data[1:], expected[0].flatten(1).T)


def test_text_positions_are_interpolated_beyond_first_twenty():
    table = torch.arange(77.0)[:, None]
    longer = resize_text_positions(table, 168, 20)[:, 0]
    assert_close(longer, torch.cat([torch.arange(20.0), torch.linspace(20, 76, 148)]))
    assert_close(resize_text_positions(table, 40, 20), table[:40])

    save_as_irra(build_small_clip((48, 16)))
    Image.new("RGB", (9, 9)).save("p.png")
    captions = ["dog", "red " * 100 + "coat", "red " * 100 + "bag"]
    _, default_embeddings = encode_pretrained(
        resolve_zero_shot("best.pth"), Path("p.png"), captions
    )
    _, long_embeddings = encode_pretrained(
        resolve_zero_shot("best.pth", **{"model.context_length": 168}), Path("p.png"), captions
    )
    assert_close(long_embeddings[0], default_embeddings[0])
    assert default_embeddings[1].allclose(default_embeddings[2]) and not long_embeddings[
        1
    ].allclose(long_embeddings[2])


def test_default_bicubic_filter_keeps_trial_id():
    def plan_record(**settings):
        return (
            suites.plan_suite(suites.write_small_suite(model="deaan", settings=settings))
            .trials[0]
            .record
        )

    assert plan_record().config["model.resize_filter"] == "bicubic"
    assert plan_record().trial == plan_record(**{"model.resize_filter": "bicubic"}).trial
    assert plan_record().trial != plan_record(**{"model.resize_filter": "bilinear"}).trial
