"""The backbones of open_clip and transformers, read without importing them, which takes seconds."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.errors import InvalidInputError, suggest_name
from harness.model.hub import HubFileNotFoundError, fetch_hub_file, find_cached_hub_file
from harness.model.spec import HUB_PREFIX, OPEN_CLIP_PREFIX
from harness.model.tensor_files import find_weights_files
from harness.utils.cache import get_or_build_entry
from harness.utils.hashing import compute_content_digest

from .checkpoints.config import (
    HUB_CONFIG_FILE,
    PROCESSOR_FILES,
    TRANSFORMERS_CONFIG_FILE,
    read_backbone_config,
)

_TRANSFORMERS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_HUB_WEIGHTS_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
_STANDARD_VISION_KEYS = {"image_size", "layers", "width", "head_width", "patch_size", "mlp_ratio"}
_STANDARD_TEXT_KEYS = {"context_length", "vocab_size", "width", "heads", "layers"}
_TIMM_TRANSFORMER_PREFIXES = ("vit_", "vitamin_", "eva", "naflexvit_")


@dataclass(frozen=True)
class HubWeights:
    """The location of pretrained weights on the Hugging Face hub, and their preprocessing."""

    repository: str
    """A repository's name, or the absolute path of a directory with the same layout."""
    files: tuple[str, ...]
    """Candidate file names. The first that the repository has is used."""
    preprocessing: dict[str, Any]
    """The preprocessing, under open_clip's keys: `mean`, `std`, `interpolation`, `resize_mode`."""
    quick_gelu: bool = False

    @property
    def is_local(self) -> bool:
        return Path(self.repository).is_absolute()

    def fetch(self, setting: str) -> Path:
        """Return the weights' file or directory, after downloading it. Errors name `setting`."""
        if self.is_local:
            paths = (Path(self.repository, file) for file in self.files)
            path = next(filter(Path.is_file, paths), Path(self.repository))
            find_weights_files(Path(self.repository))  # refuses one with an adapter or no weights
        else:
            path = fetch_hub_file(self.repository, self.files, setting)
        shards = _list_shards(path)
        for shard in () if self.is_local else shards:
            fetch_hub_file(self.repository, shard, setting)
        return path.parent if shards else path

    def find_cached_files(self) -> dict[str, Path | None]:
        """Return the entries of `ModelSettings.hub_copies`. A directory's content is in the id."""
        if self.is_local:
            return {}
        path = find_cached_hub_file(self.repository, self.files)
        return {self.repository: path} | {
            f"{self.repository}/{shard}": find_cached_hub_file(self.repository, [shard])
            for shard in (_list_shards(path) if path else ())
        }


def _list_shards(path: Path) -> list[str]:
    """Return the files that `path` lists, if it is the index of a sharded checkpoint."""
    if not path.name.endswith(".index.json"):
        return []
    return sorted(set(json.loads(path.read_bytes())["weight_map"].values()))


@dataclass(frozen=True)
class Backbone:
    """An architecture: its name, and its model configuration in open_clip's format."""

    name: str
    config: dict[str, Any]
    repository_weights: HubWeights | None = None
    """The weights in the repository or the directory, if `name` is one."""
    config_file: Path | None = None
    """The local copy of that repository's or directory's model configuration."""

    @property
    def is_from_transformers(self) -> bool:
        return self.config_file is not None and self.config_file.name == TRANSFORMERS_CONFIG_FILE

    @property
    def transformers_type(self) -> str | None:
        """The `model_type` of a model that runs as transformers' modules."""
        return self.config.get("transformers_type")

    @property
    def directory(self) -> Path | None:
        return self.config_file.parent if self.config_file else None

    @property
    def vision(self) -> dict[str, Any]:
        return self.config["vision_cfg"]

    @property
    def text(self) -> dict[str, Any]:
        return self.config["text_cfg"]

    @property
    def quick_gelu(self) -> bool:
        return bool(self.config.get("quick_gelu"))

    @property
    def has_standard_vision(self) -> bool:
        """Whether the image tower is CLIP's standard ViT, which `ImageTower` optimizes."""
        return set(self.vision) <= _STANDARD_VISION_KEYS and self.has_patch_tokens

    @property
    def has_standard_text(self) -> bool:
        return set(self.text) <= _STANDARD_TEXT_KEYS and not self.transformers_type

    @property
    def is_standard(self) -> bool:
        return self.has_standard_vision and self.has_standard_text

    @property
    def has_patch_tokens(self) -> bool:
        if name := self.vision.get("timm_model_name"):
            return name.startswith(_TIMM_TRANSFORMER_PREFIXES)
        is_resnet = isinstance(self.vision.get("layers"), list)
        return not (is_resnet or self.transformers_type)

    @property
    def patch_size(self) -> int | None:
        """The patch size, or None if the tower accepts any image size or does not state one."""
        match = re.search(r"patch(\d+)", self.vision.get("timm_model_name") or "")
        if not match:
            return self.vision.get("patch_size")
        return (self.vision.get("timm_model_kwargs") or {}).get("patch_size", int(match[1]))

    @property
    def image_size(self) -> tuple[int, int]:
        size = self.vision.get("image_size", 224)
        return (size, size) if isinstance(size, int) else tuple(size)

    @property
    def text_positions(self) -> int:
        return self.text.get("context_length", 77)

    @property
    def tokenizer(self) -> str:
        weights = self.repository_weights
        if weights and self.is_from_transformers:
            return weights.repository
        if not (repository := self.text.get("hf_tokenizer_name")):
            return "clip"
        options = self.text.get("tokenizer_kwargs", {}) | {"repository": repository}
        if weights and weights.is_local:  # the digest is part of the prepared captions' cache key
            digest = compute_content_digest(Path(weights.repository))
            options |= {"repository": weights.repository, "digest": digest}
        if mode := self.text.get("tokenizer_mode"):
            options["tokenizer_mode"] = mode
        return OPEN_CLIP_PREFIX + json.dumps(options, sort_keys=True)

    @property
    def tags(self) -> dict[str, HubWeights]:
        return {} if self.repository_weights else _load_pretrained_tags(self.name)

    def find_cached_config_files(self) -> dict[str, Path | None]:
        """Return the entries of `ModelSettings.hub_copies` for a repository's configuration."""
        weights = self.repository_weights
        if not (weights and self.config_file) or weights.is_local:
            return {}
        files = {f"{weights.repository}/{self.config_file.name}": self.config_file}
        if not self.is_from_transformers:
            return {**files}
        processor_file = find_cached_hub_file(weights.repository, PROCESSOR_FILES)
        return {**files, f"{weights.repository}/{PROCESSOR_FILES[0]}": processor_file}


@cache
def get_backbone(name: str) -> Backbone:
    """Return the backbone `name`. Raise `ValueError`, for pydantic, if it is unknown or unsupported."""
    if name in load_builtin_configs():
        backbone = Backbone(name, load_builtin_configs()[name])
    elif "/" in name or name.startswith(HUB_PREFIX):
        config_file = _fetch_config_file(name)
        config, preprocessing = read_backbone_config(config_file)
        files = _HUB_WEIGHTS_FILES if config_file.name == HUB_CONFIG_FILE else _TRANSFORMERS_FILES
        weights = HubWeights(name.removeprefix(HUB_PREFIX), files, preprocessing)
        backbone = Backbone(name, config, weights, config_file)
    else:
        raise ValueError(
            f"model.clip: unknown model {name}. {suggest_name(name, load_builtin_configs())[:200]}"
        )
    config = backbone.config
    if not {"vision_cfg", "text_cfg"} <= config.keys() or "genlip_cfg" in config:
        raise ValueError(f"model.clip: {name} is not a pair of an image and a text encoder")
    if config["text_cfg"].get("tokenizer_type"):
        raise ValueError(f"model.clip: the tiktoken tokenizer of {name} is not supported")
    return backbone


def _fetch_config_file(name: str) -> Path:
    """Return the model configuration in the directory or repository `name`.

    Where there are two, `hf-hub:` selects open_clip's, and any other name transformers'.
    """
    files = [TRANSFORMERS_CONFIG_FILE, HUB_CONFIG_FILE]
    if Path(name).is_absolute():
        paths = [path for file in files if (path := Path(name, file)).is_file()]
        if not paths:
            raise InvalidInputError(
                f"model.clip: {name} is not a directory with {' or '.join(files)}. If the "
                "directory has moved, restore it. Give a checkpoint file as model.clip_weights."
            )
        return paths[0]
    repository = name.removeprefix(HUB_PREFIX)
    preferred_file, other_file = files if repository == name else reversed(files)
    try:
        path = fetch_hub_file(repository, preferred_file, "model.clip")
    except HubFileNotFoundError as error:
        try:
            path = fetch_hub_file(repository, other_file, "model.clip")
        except HubFileNotFoundError:
            raise error from None
    if path.name == TRANSFORMERS_CONFIG_FILE:
        with suppress(HubFileNotFoundError):  # `read_backbone_config` reports it
            fetch_hub_file(repository, PROCESSOR_FILES, "model.clip")
    return path


@cache
def load_builtin_configs() -> dict[str, dict[str, Any]]:
    """Return the model configurations that open_clip ships, by name."""
    package = find_spec("open_clip")
    assert package and package.origin
    files = sorted(Path(package.origin).with_name("model_configs").glob("*.json"))
    return {file.stem: json.loads(file.read_bytes()) for file in files}


@cache
def _load_pretrained_tags(name: str) -> dict[str, HubWeights]:
    """Return the pretrained weights of the model `name`, by open_clip's tag."""

    def write_tags(directory: Path) -> None:
        from open_clip import pretrained

        configs: dict[str, dict[str, Any]] = {}
        for model, tag in pretrained.list_pretrained():
            configs.setdefault(model, {})[tag] = pretrained.get_pretrained_cfg(model, tag)
        (directory / "tags.json").write_text(json.dumps(configs))

    directory = get_or_build_entry("open_clip", version("open_clip_torch"), write_tags)
    tags = {}
    for tag, tag_config in json.loads((directory / "tags.json").read_text()).get(name, {}).items():
        repository, _, file = tag_config["hf_hub"].rpartition("/")
        files = (file,) if file else _HUB_WEIGHTS_FILES
        tags[tag] = HubWeights(repository, files, tag_config, bool(tag_config.get("quick_gelu")))
    return tags
