"""Conversion of third-party CLIP state dicts to a model's tensor names and shapes."""

import math
import re

import torch
from torch import Tensor

from harness.errors import InvalidInputError

from ..settings import UNKNOWN_GRID_MESSAGE, ClipSettings
from .layouts import (
    HUGGING_FACE_LAYOUT,
    IMAGE_POSITIONS,
    SECOND_TEXT_POSITIONS,
    TEXT_POSITIONS,
    TOKEN_EMBEDDING,
    TOWER_PREFIXES,
    Layout,
    find_grid,
    infer_default_grid,
)
from .positions import Grid, resample_grid, resize_text_positions

StateDict = dict[str, Tensor]
_GRID_TABLES = (
    IMAGE_POSITIONS,
    "image.net.attnpool.positional_embedding",
    "image.net.trunk.pos_embed",
)
_VOCABULARY_TABLES = (TOKEN_EMBEDDING, "mlm.head.3.weight", "mlm.head.3.bias")
# The token embeddings of Hugging Face text models.
EMBEDDING_SUFFIXES = ("word_embeddings.weight", "shared.weight", "embed_tokens.weight")
_SEPARATE_QKV = re.compile(r"(?P<layer>.*\.)(?P<letter>[qkv])_proj\.(?P<kind>weight|bias)")
_TRANSPOSED_PROJECTIONS = ("image.net.proj", "text.net.text_projection")
_POOLING = "image.net.trunk.attn_pool."


def rename_tensors(
    source_state: StateDict, model_state: StateDict, layout: Layout, head_prefixes: dict[str, str]
) -> StateDict:
    """Rename the tensors of `source_state` from `layout` to the names in `model_state`.

    `head_prefixes` maps the prefixes of heads. A head that the model lacks keeps its name.
    """
    state = {}
    for name, tensor in source_state.items():
        short_name = name.removeprefix(layout.prefix)
        head = next((prefix for prefix in head_prefixes if short_name.startswith(prefix)), None)
        new_name = (
            head_prefixes[head] + short_name.removeprefix(head)
            if head
            else layout.convert_name(name)
        )
        is_renamed = new_name in model_state or new_name.startswith(TOWER_PREFIXES)
        state[new_name if is_renamed else short_name] = tensor
    # `position_ids` is only an `arange`, which older versions of transformers saved.
    state = {
        name: tensor
        for name, tensor in state.items()
        if not (name.startswith(TOWER_PREFIXES) and name.endswith("position_ids"))
    }
    return (
        _convert_hugging_face_tensors(state) if layout.title == HUGGING_FACE_LAYOUT.title else state
    )


def _convert_hugging_face_tensors(source_state: StateDict) -> StateDict:
    """Regroup the query, key and value weights, and transpose the output projections."""
    state = dict(source_state)
    for name in source_state:
        if (match := _SEPARATE_QKV.fullmatch(name)) and match["letter"] == "q":
            qkv_names = [f"{match['layer']}{letter}_proj.{match['kind']}" for letter in "qkv"]
            if all(key in source_state for key in qkv_names):
                state[_get_stacked_name(match)] = torch.cat([state.pop(key) for key in qkv_names])
        elif name.startswith(f"{_POOLING}in_proj_"):
            tensor = state.pop(name)
            kind = name.rpartition("_")[2]
            state[f"{_POOLING}q.{kind}"] = tensor[: len(tensor) // 3]
            state[f"{_POOLING}kv.{kind}"] = tensor[len(tensor) // 3 :]
        elif name in _TRANSPOSED_PROJECTIONS:
            state[name] = state[name].T
    return state


def get_hugging_face_tensor(state: StateDict, hugging_face_name: str, layout: Layout) -> Tensor:
    """Return a transformers model's tensor from the towers' `state`. It inverts `rename_tensors`."""
    name = layout.convert_name(hugging_face_name)
    if match := _SEPARATE_QKV.fullmatch(name):
        return state[_get_stacked_name(match)].chunk(3)["qkv".index(match["letter"])]
    if name.startswith(f"{_POOLING}in_proj_"):
        kind = name.rpartition("_")[2]
        return torch.cat([state[f"{_POOLING}q.{kind}"], state[f"{_POOLING}kv.{kind}"]])
    return state[name].T if name in _TRANSPOSED_PROJECTIONS else state[name]


def _get_stacked_name(match: re.Match[str]) -> str:
    """Return timm's or open_clip's name of the tensor that stacks a `_SEPARATE_QKV` tensor."""
    stem = "qkv." if match["layer"].startswith("image.net.trunk.") else "in_proj_"
    return match["layer"] + stem + match["kind"]


def merge_text_positions(source_state: StateDict, first_table_positions: int) -> StateDict:
    """Merge Long-CLIP's two position tables, using the second from `first_table_positions` on."""
    state = dict(source_state)
    second_table = state.pop(SECOND_TEXT_POSITIONS)[first_table_positions:]
    state[TEXT_POSITIONS] = torch.cat([state[TEXT_POSITIONS][:first_table_positions], second_table])
    return state


def resize_tensors(
    source_state: StateDict,
    model_state: StateDict,
    grid: Grid | None,
    settings: ClipSettings,
    trained_image_size: tuple[int, int] | None,
    layout: Layout | None,
) -> StateDict:
    """Resize the position and vocabulary tables of `source_state` to the shapes in `model_state`.

    `grid` is the model's patch grid, and `trained_image_size` the weights' image size if known. Any
    other tensor of a different shape is returned unchanged.
    """
    state = dict(source_state)
    mask_row = layout.mask_row if layout else None
    for name in state.keys() & model_state.keys():
        tensor = state[name]
        target = model_state[name]
        if name in _GRID_TABLES and grid and tensor.shape[-1] == target.shape[-1]:
            state[name] = _resample_image_positions(
                name, tensor, target, grid, settings, trained_image_size, layout
            )
        elif name == TEXT_POSITIONS:
            state[name] = resize_text_positions(tensor, len(target), settings.kept_positions)
        elif _is_missing_mask_row(name, tensor, target):
            mask = target[-1:] if mask_row is None else tensor[mask_row : mask_row + 1]
            state[name] = torch.cat([tensor.float(), mask.float()])
    return state


def _is_missing_mask_row(name: str, tensor: Tensor, target: Tensor) -> bool:
    is_vocabulary_table = name in _VOCABULARY_TABLES or name.endswith(EMBEDDING_SUFFIXES)
    return is_vocabulary_table and (len(tensor) + 1, *tensor.shape[1:]) == target.shape


def _resample_image_positions(
    name: str,
    tensor: Tensor,
    target: Tensor,
    grid: Grid,
    settings: ClipSettings,
    trained_image_size: tuple[int, int] | None,
    layout: Layout | None,
) -> Tensor:
    """Infer the patch grid of the position table `tensor`, and resample it to `grid`."""
    table = tensor.flatten(0, -2)
    patch_count = len(table) - (target.shape[-2] - grid[0] * grid[1])
    pixels = settings.get_pixel_input()

    def get_grid(size: tuple[int, int]) -> Grid:
        return size[0] * grid[0] // pixels.height, size[1] * grid[1] // pixels.width

    native_grid = get_grid(settings.backbone.image_size)
    source_grid: Grid | None
    if trained_image_size:
        source_grid = get_grid(trained_image_size)
        if math.prod(source_grid) != patch_count:
            raise InvalidInputError(
                f"The weights have positions for {patch_count} patches, but the image size "
                f"{list(trained_image_size)} has {math.prod(source_grid)}. Set "
                "model.weights_image_size to the size that they were trained at."
            )
    elif settings.get_hub_weights() and math.prod(native_grid) == patch_count:
        source_grid = native_grid
    elif layout and name == IMAGE_POSITIONS and settings.image_size:
        # `ClipSettings.implied_defaults` has set or required weights_image_size for any other grid.
        source_grid = infer_default_grid(patch_count) or find_grid(patch_count, None, grid)
    else:
        source_grid = find_grid(patch_count, layout, grid, native_grid)
    if source_grid is None:
        raise InvalidInputError(UNKNOWN_GRID_MESSAGE.format(patch_count=patch_count))
    return resample_grid(table, source_grid, grid, settings.resize_filter).reshape(target.shape)
