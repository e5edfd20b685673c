"""Conversion of a transformers dual encoder's `config.json` to open_clip's model configuration.

CLIP and SigLIP become open_clip's own architectures. Any other model runs as transformers' modules.
"""

from pathlib import Path
from typing import Any

from harness.errors import InvalidInputError

Config = dict[str, Any]
_GENERIC_POSITIONS = {
    "altclip": 514,
    "chinese_clip": 512,
    "metaclip_2": 77,
    "vision-text-dual-encoder": 512,
}
"""The model types that run as transformers' modules, with their default number of text positions."""
TANH_GELU = {"approximate": "tanh"}

_BASE_SIZE = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
}
_CLIP_DEFAULTS = _BASE_SIZE | {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "patch_size": 32}
_CLIP_TEXT_DEFAULTS = _CLIP_DEFAULTS | {
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "vocab_size": 49408,
    "max_position_embeddings": 77,
}
_SIGLIP_DEFAULTS = _BASE_SIZE | {
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
    "patch_size": 16,
    "vocab_size": 32000,
    "max_position_embeddings": 64,
}
"""transformers' defaults, which a configuration may omit. Importing them would import PyTorch."""


def convert_model_config(config: Config, path: Path) -> Config:
    """Return the architecture that `config`, the content of the file `path`, describes."""
    model_type = config.get("model_type", "clip")
    vision, text = (
        (config.get(f"{tower}_config") or {}) | (config.get(f"{tower}_config_dict") or {})
        for tower in ("vision", "text")
    )
    if model_type == "clip":
        towers = _convert_clip(_CLIP_DEFAULTS | vision, _CLIP_TEXT_DEFAULTS | text, path)
        return {"embed_dim": config.get("projection_dim", 512), **towers}
    if model_type == "siglip":
        return _convert_siglip(_SIGLIP_DEFAULTS | vision, _SIGLIP_DEFAULTS | text, path)
    if model_type in _GENERIC_POSITIONS:
        position_count = text.get("max_position_embeddings", _GENERIC_POSITIONS[model_type])
        if model_type == "altclip" or "roberta" in text.get("model_type", ""):
            position_count -= 2  # RoBERTa's positions start after its padding id
        return {
            "embed_dim": config.get("projection_dim", 768 if model_type == "altclip" else 512),
            "transformers_type": model_type,
            "vision_cfg": {"image_size": vision.get("image_size", 224)},
            "text_cfg": {"context_length": min(position_count, 512)},
        }
    remedy = (
        "This is a NaFlex model. Name one with a fixed resolution, such as "
        "google/siglip2-base-patch16-224"
        if model_type == "siglip2"
        else f"Supported: clip, siglip, {', '.join(_GENERIC_POSITIONS)}. A repository's own code "
        "is never run, so any other model needs a plug-in"
    )
    raise InvalidInputError(f"model.clip: {path} has model_type {model_type}. {remedy}.")


def _convert_clip(vision: Config, text: Config, path: Path) -> Config:
    activations = {tower["hidden_act"] for tower in (vision, text)}
    if activations not in ({"quick_gelu"}, {"gelu"}):
        raise InvalidInputError(
            f"{path}: hidden_act is {' and '.join(sorted(activations))}. Both towers must have "
            "gelu, or both quick_gelu. For another activation, write a model of your own."
        )
    return {
        "quick_gelu": activations == {"quick_gelu"},
        "vision_cfg": {
            "image_size": vision["image_size"],
            "patch_size": vision["patch_size"],
            "head_width": vision["hidden_size"] // vision["num_attention_heads"],
            **_convert_transformer(vision),
        },
        "text_cfg": _convert_text(text),
    }


def _convert_siglip(vision: Config, text: Config, path: Path) -> Config:
    activations = {tower["hidden_act"] for tower in (vision, text)}
    is_standard_vision = vision["layer_norm_eps"] == 1e-6 and vision.get("vision_use_head", True)
    if not (activations <= {"gelu", "gelu_pytorch_tanh"} and is_standard_vision):
        raise InvalidInputError(
            f"{path}: a SigLIP model must have hidden_act gelu or gelu_pytorch_tanh, and an image "
            "tower with its pooling head and layer_norm_eps 1e-6. For any other, write a plug-in."
        )
    return {
        "embed_dim": vision["hidden_size"],
        "custom_text": True,
        "init_logit_bias": -10,
        "vision_cfg": {
            "image_size": vision["image_size"],
            "timm_model_name": "vit_base_patch16_siglip_224",
            "timm_pool": "map",
            "timm_proj": "none",
            "timm_model_kwargs": {
                "img_size": vision["image_size"],
                "patch_size": vision["patch_size"],
                "embed_dim": vision["hidden_size"],
                "depth": vision["num_hidden_layers"],
                "num_heads": vision["num_attention_heads"],
                "mlp_ratio": _get_mlp_ratio(vision),
                "act_layer": "gelu" if vision["hidden_act"] == "gelu" else "gelu_tanh",
            },
        },
        "text_cfg": _convert_text(text)
        | {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"}
        | ({} if text["hidden_act"] == "gelu" else {"act_kwargs": TANH_GELU}),
    }


def _convert_text(text: Config) -> Config:
    return {
        "context_length": text["max_position_embeddings"],
        "vocab_size": text["vocab_size"],
        "heads": text["num_attention_heads"],
        **_convert_transformer(text),
    }


def _convert_transformer(tower: Config) -> Config:
    """Return the options that both towers have. One at its default would disable the packed tower."""
    options = {"width": tower["hidden_size"], "layers": tower["num_hidden_layers"]}
    if _get_mlp_ratio(tower) != 4:
        options["mlp_ratio"] = _get_mlp_ratio(tower)
    if tower["layer_norm_eps"] != 1e-5:
        options["norm_kwargs"] = {"eps": tower["layer_norm_eps"]}
    return options


def _get_mlp_ratio(tower: Config) -> float:
    """Return a ratio whose product with the width is truncated to exactly `intermediate_size`."""
    width, hidden_width = tower["hidden_size"], tower["intermediate_size"]
    return (hidden_width + (0.5 if hidden_width % width else 0)) / width
