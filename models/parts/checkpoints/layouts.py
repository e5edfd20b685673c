"""The layouts of third-party CLIP checkpoints, detected from their tensor names."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.errors import InvalidInputError
from harness.model.tensor_files import read_shapes

from ..backbones import Backbone, load_builtin_configs
from .config import CheckpointConfig, read_checkpoint_config

IMAGENET_STATISTICS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
IMAGE_POSITIONS = "image.net.positional_embedding"
TEXT_POSITIONS = "text.net.positional_embedding"
SECOND_TEXT_POSITIONS = "text.net.positional_embedding_res"
TOKEN_EMBEDDING = "text.net.token_embedding.weight"
TOWER_PREFIXES = ("image.net.", "text.net.")

_STANDARD_TOWER_TENSOR = re.compile(
    r"(image|text)\.net\.(class_embedding|positional_embedding|proj|text_projection|attn_mask"
    r"|(conv1|token_embedding)\.weight|(embeddings\.)?position_ids|ln_(pre|post|final)\.(weight|bias)"
    r"|transformer\.resblocks\.\d+\."
    r"(attn\.in_proj_|(ln_[12]|attn\.(q|k|v|out)_proj|mlp\.c_(fc|proj))\.)(weight|bias))"
)

_TOP_LEVEL_TEXT_NAMES = "token_embedding|positional_embedding|transformer|ln_final|text_projection"
_OPEN_CLIP_RENAMES = {
    r"^visual\.": "image.net.",
    r"^text\.(?!net\.)": "text.net.",
    rf"^({_TOP_LEVEL_TEXT_NAMES})\b": r"text.net.\1",
    r"^positional_embedding_": "text.net.positional_embedding_",
}
_HUGGING_FACE_RENAMES = {
    r"^vision_model\.": "image.net.",
    r"^text_model\.": "text.net.",
    r"^visual_projection(\.weight$|\b)": "image.net.proj",
    r"^text_projection(\.weight$|\b)": "text.net.text_projection",
    r"embeddings\.position_embedding\.weight": "positional_embedding",
    r"embeddings\.patch_embedding": "conv1",
    r"embeddings\.(class|token)_": r"\1_",
    "pre_layrnorm": "ln_pre",
    "post_layernorm": "ln_post",
    "final_layer_norm": "ln_final",
    r"encoder\.layers": "transformer.resblocks",
    r"layer_norm(\d)": r"ln_\1",
    "self_attn": "attn",
    "fc1": "c_fc",
    "fc2": "c_proj",
}
_TRUNK = r"^(image\.net\.trunk\..*)"
_SIGLIP_RENAMES = {
    r"^vision_model\.embeddings\.patch_embedding": "image.net.trunk.patch_embed.proj",
    r"^vision_model\.embeddings\.position_embedding\.weight": "image.net.trunk.pos_embed",
    r"^vision_model\.encoder\.layers": "image.net.trunk.blocks",
    r"^vision_model\.post_layernorm": "image.net.trunk.norm",
    r"^vision_model\.head\.probe": "image.net.trunk.attn_pool.latent",
    r"^vision_model\.head(\.attention)?": "image.net.trunk.attn_pool",
    rf"{_TRUNK}layer_?norm": r"\1norm",
    rf"{_TRUNK}out_proj": r"\1proj",
    r"^text_model\.head": "text.net.text_projection",
    **{name: new_name for name, new_name in _HUGGING_FACE_RENAMES.items() if "fc" not in name},
    r"^(text\..*)fc1": r"\1c_fc",
    r"^(text\..*)fc2": r"\1c_proj",
}


@dataclass(frozen=True)
class Layout:
    """A checkpoint format: its tensor names, and the conventions of the code that writes it."""

    title: str
    renames: dict[str, str]
    """Regular expression substitutions that, applied in order, give the towers' tensor names."""
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """The preprocessing that the release trains with, under open_clip's keys."""
    quick_gelu: bool | None = None
    mask_row: int | None = None
    """The id of the token that the release uses as [MASK]."""
    keeps_punctuation: bool = True
    aspect_ratio: int | None = None
    """The height of its release's images divided by their width."""
    prefix: str = ""
    """The prefix that a wrapper, such as a Lightning module, has added to the names."""

    def convert_name(self, name: str) -> str:
        if not name.startswith(self.prefix):
            return name
        name = name.removeprefix(self.prefix)
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name


IRRA_LAYOUT = Layout(
    "IRRA's layout",
    {r"^base_model\.": "", **_OPEN_CLIP_RENAMES},
    {"interpolation": "bilinear", "resize_mode": "squash"},
    quick_gelu=True,
    mask_row=49405,
    aspect_ratio=3,
)
TBPS_CLIP_LAYOUT = Layout(
    "TBPS-CLIP's layout",
    {r"^encode_text\.": "text.", **_OPEN_CLIP_RENAMES},
    {"interpolation": "bicubic", "resize_mode": "squash", **IMAGENET_STATISTICS},
    quick_gelu=True,
    keeps_punctuation=False,
    aspect_ratio=1,
)
HUGGING_FACE_LAYOUT = Layout("Hugging Face's layout", _HUGGING_FACE_RENAMES, aspect_ratio=1)
SIGLIP_LAYOUT = replace(HUGGING_FACE_LAYOUT, renames=_SIGLIP_RENAMES)
LONG_CLIP_LAYOUT = Layout("Long-CLIP's layout", _OPEN_CLIP_RENAMES, quick_gelu=True, aspect_ratio=1)
OPEN_CLIP_LAYOUT = Layout("open_clip's layout", _OPEN_CLIP_RENAMES)
_LAYOUT_BY_MARKER = {
    "base_model.visual.": IRRA_LAYOUT,
    "encode_text.": TBPS_CLIP_LAYOUT,
    "vision_model.head.probe": SIGLIP_LAYOUT,
    "vision_model.": HUGGING_FACE_LAYOUT,
    "positional_embedding_res": LONG_CLIP_LAYOUT,
    "visual.": OPEN_CLIP_LAYOUT,
}


def detect_layout(names: Collection[str]) -> Layout | None:
    """Return the layout of the tensor `names`, or None for the harness's own or non-CLIP weights.

    Raise `InvalidInputError` if they belong to several models.
    """
    for marker, layout in _LAYOUT_BY_MARKER.items():
        if any(name.startswith(marker) for name in names):
            return layout
    if any(name.startswith(("image.", "text.")) for name in names):
        return None
    for marker, layout in _LAYOUT_BY_MARKER.items():
        prefixes = sorted(
            {name.partition(f".{marker}")[0] for name in names if f".{marker}" in name}
        )
        if len(prefixes) > 1:
            raise InvalidInputError(
                f"The checkpoint holds several models, under {' and '.join(prefixes)}. "
                "Save the state dict of the one to load as a separate file."
            )
        if prefixes:
            return replace(layout, prefix=f"{prefixes[0]}.")
    return None


@dataclass(frozen=True)
class CheckpointFile:
    """A third-party CLIP checkpoint, described without loading its tensors."""

    path: Path
    layout: Layout
    shapes: dict[str, list[int]]
    """The tensors' shapes, under the towers' names."""
    config: CheckpointConfig = field(default_factory=CheckpointConfig)

    @classmethod
    def from_path(cls, path: Path) -> CheckpointFile | None:
        """Describe the checkpoint at `path`, or return None if it has no known layout."""
        shapes = read_shapes(path)
        layout = detect_layout(shapes)
        if layout is None:
            return None
        config = CheckpointConfig()
        if layout.quick_gelu is None or path.is_dir():  # a method's release writes no such files
            config = read_checkpoint_config(path, layout.title == HUGGING_FACE_LAYOUT.title)
        return cls(path, layout, {layout.convert_name(k): v for k, v in shapes.items()}, config)

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The layout's preprocessing, overridden by the configuration's."""
        return self.layout.preprocessing | self.config.preprocessing

    @property
    def quick_gelu(self) -> bool | None:
        """Whether it was trained with QuickGELU, or None if that is not stated."""
        configured = self.config.quick_gelu
        return self.layout.quick_gelu if configured is None else configured

    def get_extra_tower_tensors(self) -> list[str]:
        """Return the towers' tensors that a standard ViT has no layer for."""
        names = (name for name in self.shapes if name.startswith(TOWER_PREFIXES))
        return [
            name
            for name in names
            if name != SECOND_TEXT_POSITIONS and not _STANDARD_TOWER_TENSOR.fullmatch(name)
        ]

    @property
    def patch_size(self) -> int | None:
        shape = self.shapes.get("image.net.conv1.weight")
        return shape[-1] if shape and IMAGE_POSITIONS in self.shapes else None

    @property
    def patch_count(self) -> int | None:
        return self.shapes[IMAGE_POSITIONS][0] - 1 if self.patch_size else None

    @property
    def image_size(self) -> tuple[int, int] | None:
        """The size that the configuration states, or else that of `infer_default_grid`."""
        if self.config.image_size:
            return self.config.image_size
        patch_size = self.patch_size
        if patch_size and (grid := infer_default_grid(self.patch_count or 0)):
            return grid[0] * patch_size, grid[1] * patch_size
        return None

    def matches_backbone(self, backbone: Backbone) -> bool:
        """Return whether this is the standard ViT `backbone`, for any number of positions."""
        if not (backbone.is_standard and self.patch_size and TOKEN_EMBEDDING in self.shapes):
            return False
        depth = sum(
            re.match(r"image\.net\..*\.ln_1\.bias", name) is not None for name in self.shapes
        )
        actual_sizes = (
            self.shapes[IMAGE_POSITIONS][1],
            depth,
            self.patch_size,
            self.shapes[TOKEN_EMBEDDING][1],
        )
        vision = backbone.vision
        expected_sizes = (
            vision["width"],
            vision["layers"],
            vision["patch_size"],
            backbone.text["width"],
        )
        return actual_sizes == expected_sizes and self.quick_gelu in (None, backbone.quick_gelu)

    def infer_architecture(self) -> str | None:
        """Return the open_clip model that matches the tensors and the known activation, or None."""
        if self.quick_gelu is None:
            return None
        candidates = (
            Backbone(name, config)
            for name, config in load_builtin_configs().items()
            if name.startswith("ViT-")
        )
        matches = [backbone for backbone in candidates if self.matches_backbone(backbone)]
        matches.sort(
            key=lambda backbone: (backbone.image_size != self.image_size, len(backbone.name))
        )
        return matches[0].name if matches else None


def get_grid_of_ratio(patch_count: int, aspect_ratio: int) -> tuple[int, int] | None:
    """Return the grid of `patch_count` patches with `aspect_ratio` times as many rows as columns."""
    columns = math.isqrt(patch_count // aspect_ratio)
    return (aspect_ratio * columns, columns) if aspect_ratio * columns**2 == patch_count else None


def infer_default_grid(patch_count: int) -> tuple[int, int] | None:
    """Return the square or 3:1 (person search) grid of `patch_count` patches. No count has both."""
    return get_grid_of_ratio(patch_count, 1) or get_grid_of_ratio(patch_count, 3)


def find_grid(
    patch_count: int, layout: Layout | None, *known_grids: tuple[int, int] | None
) -> tuple[int, int] | None:
    """Return the grid of a table that does not state one, or None if that would be a guess.

    The candidates are `known_grids`, such as the model's, and the one of the layout's release.
    """
    ratio = layout.aspect_ratio if layout else None
    candidates = {*known_grids, get_grid_of_ratio(patch_count, ratio) if ratio else None}
    matching = [grid for grid in candidates if grid and math.prod(grid) == patch_count]
    return matching[0] if len(matching) == 1 else None
