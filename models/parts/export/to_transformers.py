"""The directory that transformers' `AutoModel` and `AutoProcessor` load."""

import copy
import math
import re
import string
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from tokenizers import Regex, Tokenizer, normalizers
from torch import Tensor

from harness.errors import InvalidInputError

from ..checkpoints.conversion import get_hugging_face_tensor
from ..checkpoints.layouts import HUGGING_FACE_LAYOUT, SIGLIP_LAYOUT, TOKEN_EMBEDDING
from ..checkpoints.positions import Grid
from ..checkpoints.transformers_config import TANH_GELU
from ..tower import PixelTower
from ..transformers_towers import build_dual_encoder, convert_name
from .towers import TowerExport

_POSITION_TABLE = "vision_model.embeddings.position_embedding.weight"
_SIZE_KEYS = {"width", "layers", "mlp_ratio", "norm_kwargs"}
_CLIP_VISION_KEYS = _SIZE_KEYS | {"image_size", "patch_size", "head_width"}
_CLIP_TEXT_KEYS = _SIZE_KEYS | {
    *("context_length", "vocab_size", "heads", "hf_tokenizer_name", "tokenizer_kwargs"),
}


def write_transformers(export: TowerExport, image: PixelTower, directory: Path) -> list[str]:
    """Write `export`, whose image tower is `image`, into `directory`. Return what the format loses."""
    tokenizer = _create_tokenizer(export)
    is_generic = export.settings.backbone.transformers_type
    model = (
        build_dual_encoder(export.settings)
        if is_generic
        else _build_model(export, image, tokenizer)
    )
    is_siglip = model.config.model_type == "siglip"
    layout = SIGLIP_LAYOUT if is_siglip else HUGGING_FACE_LAYOUT
    for name, tensor in model.state_dict().items():
        if is_generic:
            tensor.copy_(export.state[convert_name(name)])
            continue
        source = get_hugging_face_tensor(export.state, name, layout)
        if name == _POSITION_TABLE and image.grid:
            source = _expand_to_square(source.flatten(0, -2), image.grid)
        tensor.copy_(source.reshape(tensor.shape))
    model.save_pretrained(directory)

    if is_siglip:  # it attends to the padding, so it takes no attention mask
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids"]
    processor_class = transformers.SiglipProcessor if is_siglip else transformers.CLIPProcessor
    processor_class(_create_image_processor(export), tokenizer).save_pretrained(directory)
    limitations = export.list_limitations("floor-crop")
    pixels = export.settings.get_pixel_input()
    if {pixels.height, pixels.width} != {model.config.vision_config.image_size}:
        limitations.append(
            f"transformers stores a square grid of patch positions, and the images are "
            f"{pixels.height} x {pixels.width}. Call the model with interpolate_pos_encoding=True, "
            "which gives exactly the trial's positions."
        )
    return limitations


def _build_model(export: TowerExport, image: PixelTower, tokenizer: Any) -> Any:
    """Build the `CLIPModel` or `SiglipModel` with the architecture of `export`."""
    architecture = export.architecture
    vision, text = architecture["vision_cfg"], architecture["text_cfg"]
    is_siglip = "siglip" in vision.get("timm_model_name", "") and vision.get("timm_pool") == "map"
    is_clip = vision.keys() <= _CLIP_VISION_KEYS and text.keys() <= _CLIP_TEXT_KEYS
    if not ((is_siglip or is_clip) and export.settings.backbone.has_patch_tokens and image.grid):
        raise InvalidInputError(
            f"--format transformers holds CLIP's standard ViT or SigLIP, and {export.settings.clip} "
            "is neither. Use --format open_clip."
        )
    activation = "quick_gelu" if architecture.get("quick_gelu") else "gelu"
    text_config = _convert_transformer(text, text.get("heads", 8), 512) | {
        "hidden_act": "gelu_pytorch_tanh" if text.get("act_kwargs") == TANH_GELU else activation,
        "vocab_size": len(export.state[TOKEN_EMBEDDING]),
        "max_position_embeddings": text["context_length"],
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer("a")["input_ids"][-1],
    }
    patch_size = vision.get("patch_size") or export.settings.backbone.patch_size
    pixels = export.settings.get_pixel_input()
    geometry = {"patch_size": patch_size, "image_size": max(pixels.height, pixels.width)}
    if is_siglip:
        config = transformers.SiglipConfig(
            text_config=text_config | {"projection_size": architecture["embed_dim"]},
            vision_config=_describe_timm_trunk(image.net.trunk) | geometry,
        )
        return transformers.SiglipModel(config)
    head_count = vision["width"] // vision.get("head_width", 64)
    projection = {"projection_dim": architecture["embed_dim"]}
    vision_config = _convert_transformer(vision, head_count, 768) | {"hidden_act": activation}
    config = transformers.CLIPConfig(
        text_config=text_config | projection,
        vision_config=vision_config | geometry | projection,
        **projection,
    )
    return transformers.CLIPModel(config)


def _convert_transformer(
    tower: dict[str, Any], head_count: int, default_width: int
) -> dict[str, Any]:
    width = tower.get("width", default_width)
    return {
        "hidden_size": width,
        "intermediate_size": int(width * tower.get("mlp_ratio", 4)),
        "num_hidden_layers": tower.get("layers", 12),
        "num_attention_heads": head_count,
        "layer_norm_eps": (tower.get("norm_kwargs") or {}).get("eps", 1e-5),
    }


def _describe_timm_trunk(trunk: Any) -> dict[str, Any]:
    """Return the `SiglipVisionConfig` options of `trunk`, which timm's model name only implies."""
    block = trunk.blocks[0]
    return {
        "hidden_size": trunk.embed_dim,
        "intermediate_size": block.mlp.fc1.out_features,
        "num_hidden_layers": len(trunk.blocks),
        "num_attention_heads": block.attn.num_heads,
        "layer_norm_eps": block.norm1.eps,
        "hidden_act": "gelu_pytorch_tanh" if "tanh" in repr(block.mlp.act).lower() else "gelu",
    }


def _expand_to_square(table: Tensor, grid: Grid) -> Tensor:
    """Return a square position table that transformers' interpolation to `grid` turns into `table`.

    That interpolation is a matrix D with independent rows. The result is the upsampled table U,
    plus the least correction `pinv(D) (table - D U)`. Rows before the grid's are unchanged.
    """
    side = max(grid)
    if grid == (side, side):
        return table

    def get_interpolation_matrix(source: Grid, target: Grid) -> Tensor:
        basis = torch.eye(math.prod(source), dtype=torch.float64).reshape(1, -1, *source)
        return F.interpolate(basis, target, mode="bicubic")[0].flatten(1).T

    prefix_rows, patches = table.double().split([len(table) - math.prod(grid), math.prod(grid)])
    downsampling = get_interpolation_matrix((side, side), grid)
    square = get_interpolation_matrix(grid, (side, side)) @ patches
    square += downsampling.pinverse() @ (patches - downsampling @ square)
    return torch.cat([prefix_rows, square]).float()


def _create_image_processor(export: TowerExport) -> Any:
    pixels = export.settings.get_pixel_input()
    size = {"height": pixels.height, "width": pixels.width}
    is_cropped = pixels.fit != "stretch"
    if is_cropped and pixels.height != pixels.width:
        raise InvalidInputError(
            f"--format transformers cannot resize and crop to {pixels.height} x {pixels.width}, "
            "which is not square. Use --format open_clip."
        )
    statistics = export.get_statistics()
    return transformers.CLIPImageProcessorPil(
        size={"shortest_edge": pixels.height} if is_cropped else size,
        do_center_crop=is_cropped,
        crop_size=size,
        resample=Image.Resampling[pixels.resample.upper()],
        image_mean=statistics["mean"],
        image_std=statistics["std"],
    )


def _create_tokenizer(export: TowerExport) -> Any:
    backbone = export.settings.backbone
    if backbone.tokenizer == "clip":
        bpe = export.tokenizer.bpe
        names = {bpe.sot_token_id: "<|startoftext|>", bpe.eot_token_id: "<|endoftext|>"}
        tokenizer = transformers.CLIPTokenizer(
            vocab={names.get(index, piece): index for piece, index in bpe.encoder.items()},
            merges=list(bpe.bpe_ranks),
        )
    elif backbone.text.get("tokenizer_kwargs", {}).get("clean") == "canonicalize":
        tokenizer = _add_canonicalization(export.tokenizer.tokenizer)
    else:
        tokenizer = copy.deepcopy(export.tokenizer.tokenizer)
    tokenizer.model_max_length = export.settings.context_length
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    return tokenizer


def _add_canonicalization(tokenizer: Any) -> Any:
    """Return a copy of `tokenizer` that first cleans a caption as open_clip does for SigLIP."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    steps = [
        normalizers.Replace("_", " "),
        normalizers.Replace(Regex(f"[{re.escape(string.punctuation)}]"), ""),
        normalizers.Lowercase(),
        normalizers.Replace(Regex(r"\s+"), " "),
        normalizers.Strip(),
    ]
    backend.normalizer = normalizers.Sequence([*steps, *filter(None, [backend.normalizer])])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, **tokenizer.special_tokens_map
    )
