"""The tensor names and architectures of third-party checkpoints, read without importing PyTorch."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from harness.errors import InvalidInputError
from harness.model.tensor_files import read_shapes

RELEASE_TEXT_CONFIG: dict[str, Any] = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "max_position_embeddings": 512,
}
"""BERT-base, under the keys of transformers' `BlipTextConfig`."""
RELEASE_VISION_CONFIG: dict[str, Any] = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
    "patch_size": 16,
}
"""The ViT-B/16 of BLIP and ALBEF, under the keys of transformers' `BlipVisionConfig`."""
# transformers has other defaults than the releases for a key that config.json omits.
_TRANSFORMERS_DEFAULTS = {
    "vision_config": RELEASE_VISION_CONFIG | {"layer_norm_eps": 1e-5},
    "text_config": RELEASE_TEXT_CONFIG | {"num_attention_heads": 8},
}
_RELEASE_HEAD_WIDTH = 64

IMAGE_POSITIONS = "image.embeddings.position_embedding"
CLASS_EMBEDDING = "image.embeddings.class_embedding"
PATCH_EMBEDDING = "image.embeddings.patch_embedding"
TEXT_POSITIONS = "text.embeddings.position_embeddings.weight"
WORD_EMBEDDINGS = "text.embeddings.word_embeddings.weight"

_RENAMING_RULES = {
    # The image towers of the releases, of transformers, and of the harness's CLIP.
    r"^(visual_encoder|vision_model|image\.net)\.": "image.",
    r"^image\.(blocks|encoder\.layers|transformer\.resblocks)\.": "image.layers.",
    r"^image\.(cls_token|class_embedding)$": CLASS_EMBEDDING,
    r"^image\.(pos_embed|positional_embedding)$": IMAGE_POSITIONS,
    r"^image\.(patch_embed\.proj|conv1)\b": PATCH_EMBEDDING,
    r"^image\.ln_pre\.": "image.pre_layernorm.",
    r"^image\.(norm|ln_post)\.": "image.post_layernorm.",
    r"^(image\.layers\.\d+)\.(?:norm|ln_)([12])\.": r"\1.layer_norm\2.",
    r"^(image\.layers\.\d+)\.attn\.(qkv\.|in_proj_)": r"\1.self_attn.qkv.",
    r"^(image\.layers\.\d+)\.attn\.(out_)?proj\.": r"\1.self_attn.projection.",
    r"^(image\.layers\.\d+)\.mlp\.c_fc\.": r"\1.mlp.fc1.",
    r"^(image\.layers\.\d+)\.mlp\.c_proj\.": r"\1.mlp.fc2.",
    r"^vision_proj\.": "image.projection.",
    # The text towers and the heads.
    r"^text_encoder\.cls\.predictions\.bias$": "mlm_head.1.bias",
    r"^text_encoder\.cls\.predictions\.transform\.": "mlm_head.0.",
    r"^text_encoder\.(bert\.)?": "text.",
    r"^text\.encoder\.layer\.": "text.layers.",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
    r"^text_proj\.": "text.projection.",
    r"^itm_head\.": "matching_head.",
    r"^prd_head\.": "relation_head.",
    r"^mrtd_head\.": "replaced_token_head.",
    r"^temp$": "temperature",
}
# An `arange`, copies of tied tensors, and BERT's layers for next-sentence prediction.
_REDUNDANT_NAMES = re.compile(r"^text\.(embeddings\.position_ids$|cls\.|pooler\.)")


def convert_names[T](tensors: dict[str, T]) -> dict[str, T]:
    """Return `tensors` under the model's names. One that the model lacks keeps its name."""
    converted = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _RENAMING_RULES.items():
            name = re.sub(pattern, replacement, name)
        if not _REDUNDANT_NAMES.match(name):
            converted[name] = tensor
    return converted


def is_third_party_layout(names: Collection[str]) -> bool:
    """Return whether `names` are those of `BlipForImageTextRetrieval` or of a release."""
    return any(name.startswith("text_encoder.") for name in names)


def read_architecture(path: Path) -> dict[str, Any]:
    """Return the `model.*` settings that the checkpoint at `path` determines."""
    stored_shapes = read_shapes(path)
    shapes = convert_names(stored_shapes)
    for name in (
        *(f"{PATCH_EMBEDDING}.weight", "image.layers.0.mlp.fc1.weight", TEXT_POSITIONS),
        *("text.layers.0.intermediate.dense.weight", "text.projection.weight"),
    ):
        if name not in shapes or not is_third_party_layout(stored_shapes):
            raise InvalidInputError(
                f"model.checkpoint: {path} has no tensor for {name}. Name a directory of "
                "BlipForImageTextRetrieval, or a .pth file of BLIP, ALBEF or RaSa. A trial's "
                "weights go under train.init_from, and CLIP's under model.clip_weights."
            )
    has_full_fusion = "text.layers.0.crossattention.self.query.weight" in shapes
    settings: dict[str, Any] = {
        "fusion": "all" if has_full_fusion else "upper",
        "embedding_width": shapes["text.projection.weight"][0],
    }
    if not any(name.startswith("vision_model.") for name in stored_shapes):
        return settings | {
            "vision_config": _infer_sizes(shapes, "image", "mlp.fc1")
            | {"patch_size": shapes[f"{PATCH_EMBEDDING}.weight"][-1]},
            "text_config": _infer_sizes(shapes, "text", "intermediate.dense")
            | {"max_position_embeddings": shapes[TEXT_POSITIONS][0]},
        }
    config = read_json_beside(path, "config.json")
    if config.get("model_type") != "blip":
        raise InvalidInputError(
            f"model.checkpoint: {path} has transformers' tensor names, but no config.json with "
            "the model_type blip. Name the directory that `save_pretrained` wrote."
        )
    for section, defaults in _TRANSFORMERS_DEFAULTS.items():
        stated = config.get(section) or {}
        settings[section] = {key: stated.get(key, value) for key, value in defaults.items()}
    if any((path / name).is_file() for name in ("tokenizer.json", "vocab.txt")):
        settings["bert"] = str(path)
    return settings


def _infer_sizes(shapes: dict[str, list[int]], tower: str, mlp_layer: str) -> dict[str, Any]:
    """Return the sizes of a release's `tower`, given the name of the first layer of its MLPs."""
    hidden_width, width = shapes[f"{tower}.layers.0.{mlp_layer}.weight"]
    layers = {name.split(".")[2] for name in shapes if name.startswith(f"{tower}.layers.")}
    return {
        "hidden_size": width,
        "intermediate_size": hidden_width,
        "num_hidden_layers": len(layers),
        "num_attention_heads": max(1, width // _RELEASE_HEAD_WIDTH),
    }


def read_json_beside(path: Path, name: str) -> dict[str, Any]:
    """Return the file `name` in the directory `path` or beside the file `path`, or else {}."""
    file = (path if path.is_dir() else path.parent) / name
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise InvalidInputError(f"{file} is not a JSON object ({error}). Restore it.") from error
