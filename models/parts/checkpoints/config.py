"""The configuration files beside a checkpoint, which state what its tensors do not determine."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.errors import InvalidInputError, format_error

from .transformers_config import convert_model_config

HUB_CONFIG_FILE = "open_clip_config.json"
TRANSFORMERS_CONFIG_FILE = "config.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
CLIP_STATISTICS = {
    "mean": (0.48145466, 0.4578275, 0.40821073),
    "std": (0.26862954, 0.26130258, 0.27577711),
}
_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_KNOWN_STEPS = {"resize", "center_crop", "rescale", "normalize", "convert_rgb"}
_SIGLIP_PROCESSOR = {
    "size": {"height": 224, "width": 224},
    "do_center_crop": False,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_VIT_PROCESSOR = _SIGLIP_PROCESSOR | {"resample": 2}
"""Where the defaults of these image processors differ from those of CLIP's."""
_SHARED_OPTIONS = {"act_kwargs": None, "norm_kwargs": None}
_OPTION_DEFAULTS: dict[str, dict[str, Any]] = {
    "vision_cfg": {"pool_type": "tok", "final_ln_after_pool": False, "timm_pool": "avg"},
    "text_cfg": {"pool_type": "argmax", "no_causal_mask": False},
}
"""open_clip's options that change a tower's output, but none of its tensors' shapes."""


@dataclass(frozen=True)
class CheckpointConfig:
    """The architecture and preprocessing that a checkpoint's configuration files state."""

    quick_gelu: bool | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """The tower options, in the format of `get_tower_options`."""
    image_size: tuple[int, int] | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """The preprocessing under open_clip's keys. `interpolation` and `resize_mode` may be unsupported."""
    has_derived_statistics: bool = False
    """False only if the checkpoint path is a directory whose files state `mean` and `std` verbatim."""


def get_tower_options(architecture: dict[str, Any]) -> dict[str, Any]:
    """Return the options of `architecture` that affect the output but not the tensors' shapes."""
    options = {
        f"{tower}.{name}": architecture.get(tower, {}).get(name) or default
        for tower, defaults in _OPTION_DEFAULTS.items()
        for name, default in (defaults | _SHARED_OPTIONS).items()
    }
    vision = architecture.get("vision_cfg", {})
    options["vision_cfg.heads"] = vision.get("width", 768) // vision.get("head_width", 64)
    options["text_cfg.heads"] = architecture.get("text_cfg", {}).get("heads", 8)
    return options


def read_checkpoint_config(path: Path, is_hugging_face: bool) -> CheckpointConfig:
    """Read the configuration in the directory `path`, or beside the file `path`."""
    directory = path if path.is_dir() else path.parent
    with _report_malformed_config(path, directory):
        return _read_directory(directory, is_hugging_face, path.is_dir())


def read_backbone_config(file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the architecture and the preprocessing that open_clip's or transformers' `file` states."""
    directory = file.parent
    with _report_malformed_config(file, directory):
        config = _read_json(file)
        if file.name == HUB_CONFIG_FILE:
            return config.get("model_cfg", {}), config.get("preprocess_cfg", {})
        architecture = convert_model_config({"model_type": None} | config, file)
        if not (processor := _read_image_processor(directory)):
            raise InvalidInputError(
                f"model.clip: {directory} has no image processor. Save the model's processor there "
                "with `save_pretrained`."
            )
        kind = processor.get("image_processor_type") or processor.get("feature_extractor_type", "")
        is_siglip = kind.startswith("Siglip") or (not kind and config["model_type"] == "siglip")
        defaults = _SIGLIP_PROCESSOR if is_siglip else _VIT_PROCESSOR if kind[:3] == "ViT" else {}
        if defaults and isinstance(processor.get("size"), int):  # a square, not the shortest side
            processor["size"] = dict.fromkeys(("height", "width"), processor["size"])
        size = _convert_size(architecture["vision_cfg"]["image_size"])
        return architecture, _convert_processor(defaults | processor, size, directory)


@contextmanager
def _report_malformed_config(path: Path, directory: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError) as error:
        raise InvalidInputError(
            f"The configuration of {path} in {directory} is malformed ({format_error(error)}). "
            "Download or save it again."
        ) from error


def _read_json(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _read_image_processor(directory: Path) -> dict[str, Any]:
    image_processor, processor = (_read_json(directory / name) for name in PROCESSOR_FILES)
    return processor.get("image_processor", image_processor)


def _read_directory(
    directory: Path, is_hugging_face: bool, is_checkpoint_directory: bool
) -> CheckpointConfig:
    open_clip_config = _read_json(directory / HUB_CONFIG_FILE)
    architecture = open_clip_config.get("model_cfg")
    # Another library's files beside a single checkpoint file may describe another model.
    model_config, preprocessor_config, processor = {}, {}, {}
    if is_hugging_face or is_checkpoint_directory:
        model_config = _read_json(directory / TRANSFORMERS_CONFIG_FILE)
        preprocessor_config = _read_json(directory / PROCESSOR_FILES[0])
        processor = _read_image_processor(directory)
    if "vision_config" in model_config and (is_hugging_face or not architecture):
        if (model_type := model_config.get("model_type", "clip")) != "clip":
            raise InvalidInputError(
                f"{directory} has model_type {model_type}, and only a CLIPModel is read as a "
                f"checkpoint. Name it as the backbone instead: `model.clip: {directory}`."
            )
        architecture = convert_model_config(model_config, directory / TRANSFORMERS_CONFIG_FILE)
    size = _convert_size((architecture or {}).get("vision_cfg", {}).get("image_size"))
    preprocessing = _convert_processor(processor, size, directory) if processor else {}
    is_derived = any(
        preprocessing[key] != _convert_channels(preprocessor_config.get(f"image_{key}", default))
        for key, default in CLIP_STATISTICS.items()
        if processor
    )
    preprocessing |= {k: v for k, v in open_clip_config.get("preprocess_cfg", {}).items() if v}
    return CheckpointConfig(
        bool(architecture.get("quick_gelu")) if architecture else None,
        get_tower_options(architecture) if architecture else {},
        size,
        preprocessing,
        is_derived or not is_checkpoint_directory,
    )


def _convert_processor(
    processor: dict[str, Any], model_size: tuple[int, int] | None, directory: Path
) -> dict[str, Any]:
    """Return a `CLIPImageProcessor`'s configuration under open_clip's names."""
    steps = {
        key.removeprefix("do_"): is_enabled
        for key, is_enabled in processor.items()
        if key.startswith("do_")
    }
    steps = dict.fromkeys(_KNOWN_STEPS, True) | steps
    if unsupported := sorted(
        step for step, is_enabled in steps.items() if is_enabled and step not in _KNOWN_STEPS
    ):
        raise InvalidInputError(
            f"The image processor in {directory} sets do_{unsupported[0]}, which is not supported. "
            "To evaluate without that step, remove it from the configuration."
        )
    # Pixels arrive divided by 255, so any other rescale factor is folded into the statistics.
    factor = 255 * processor.get("rescale_factor", 1 / 255) if steps["rescale"] else 255
    preprocessing: dict[str, Any] = {
        "interpolation": _PILLOW_FILTERS[processor.get("resample", 3)],
        "resize_mode": _get_resize_mode(processor, steps, model_size),
    }
    for key, identity_value in (("mean", 0), ("std", 1)):
        statistics = processor.get(f"image_{key}", CLIP_STATISTICS[key])
        values = _convert_channels(statistics if steps["normalize"] else identity_value)
        preprocessing[key] = tuple(value / factor for value in values)
    return preprocessing


def _get_resize_mode(
    processor: dict[str, Any], steps: dict[str, bool], model_size: tuple[int, int] | None
) -> str:
    """Return open_clip's name of the geometry, or else a description for an error message."""
    size = processor.get("size") if steps["resize"] else None
    if steps["resize"] and not isinstance(size, dict):
        size = {"shortest_edge": size or 224}
    size = {key: side for key, side in (size or {}).items() if side}
    crop_size = _convert_size(processor.get("crop_size", 224)) if steps["center_crop"] else None
    output_size = model_size or crop_size
    if size.keys() == {"height", "width"}:
        if {crop_size, output_size} <= {None, _convert_size(size)}:
            return "squash"
    elif crop_size and crop_size == output_size == _convert_size(size.get("shortest_edge")):
        return "shortest"
    return f"size {size or None} and crop_size {crop_size}"


def _convert_size(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    if isinstance(size, dict):
        return size["height"], size["width"]
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


def _convert_channels(values: Any) -> tuple[float, ...]:
    return (values,) * 3 if isinstance(values, int | float) else tuple(values)
