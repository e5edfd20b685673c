"""The directory that `open_clip.create_model_and_transforms("local-dir:...")` loads."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
from open_clip import CLIP, CustomTextCLIP
from torch import nn

from harness.errors import InvalidInputError

from ..checkpoints.config import HUB_CONFIG_FILE
from ..checkpoints.conversion import EMBEDDING_SUFFIXES
from ..checkpoints.layouts import OPEN_CLIP_LAYOUT
from .towers import TowerExport


def write_open_clip(export: TowerExport, directory: Path) -> list[str]:
    """Write `export` into `directory`, and return what the format loses."""
    backbone = export.settings.backbone
    if backbone.transformers_type:
        raise InvalidInputError(
            f"--format open_clip has no architecture for {backbone.name}, a model of type "
            f"{backbone.transformers_type}. Use --format transformers."
        )
    architecture = dict(export.architecture)
    if architecture.pop("multimodal_cfg", None):  # CoCa's caption decoder was never loaded
        for tower in ("vision_cfg", "text_cfg"):
            architecture[tower] = architecture[tower] | {"output_tokens": False}
    text = architecture["text_cfg"] = dict(architecture["text_cfg"])
    if backbone.tokenizer != "clip":
        # open_clip reads the tokenizer from `directory` as long as the name is not empty.
        text.setdefault("hf_tokenizer_name", re.sub(r"^/.*/", "", backbone.tokenizer))
        export.tokenizer.tokenizer.save_pretrained(directory)
    if backbone.is_from_transformers and "pool_type" not in text:
        text |= {"pool_type": "eos", "eos_id": export.tokenizer.end}
    pixels = export.settings.get_pixel_input()
    preprocessing = export.get_statistics() | {
        "interpolation": pixels.resample,
        "resize_mode": "squash" if pixels.fit == "stretch" else "shortest",
    }
    config = {"model_cfg": architecture, "preprocess_cfg": preprocessing}
    (directory / HUB_CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")

    state = _build_model(architecture).state_dict()
    for name, tensor in state.items():
        source = export.state[OPEN_CLIP_LAYOUT.convert_name(name)]
        if name.endswith(EMBEDDING_SUFFIXES):  # without the [MASK] that was appended
            source = source[: len(tensor)]
        tensor.copy_(source.reshape(tensor.shape))
    safetensors.torch.save_file(
        {name: tensor.clone() for name, tensor in state.items()},  # tied tensors are saved apart
        directory / "open_clip_model.safetensors",
    )
    return export.list_limitations("crop")


def _build_model(architecture: dict[str, Any]) -> nn.Module:
    """Build the model that open_clip loads for `architecture`, with random weights."""
    options = dict(architecture)
    options["vision_cfg"] = options["vision_cfg"] | {"timm_model_pretrained": False}
    options["text_cfg"] = options["text_cfg"] | {"hf_model_pretrained": False}
    is_custom = options.pop("custom_text", False) or "hf_model_name" in options["text_cfg"]
    return (CustomTextCLIP if is_custom else CLIP)(**options)
