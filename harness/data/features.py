"""Region features for any image dataset: a pretrained CNN's last feature map on a 6 x 6 grid."""

from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F

from harness.errors import InvalidInputError, format_error
from harness.model.spec import Pixels
from harness.utils.console import track_progress
from harness.utils.devices import get_default_device, use_precision
from harness.utils.tasks import map_in_threads

from .adapters.grid import MANIFEST, Manifest, ManifestSplit
from .arrays import write_array_blocks
from .image_files import ImageFiles
from .image_sources import CompressedImages
from .loader import to_model_input
from .source import DataSource
from .validation import check_dataset

GRID_SIZE = 6
_BATCH_SIZE = 32


def _load_backbone(backbone: str) -> Any:
    try:
        return timm.create_model(backbone, pretrained=True, num_classes=0).eval()
    except Exception as error:
        raise InvalidInputError(
            f"Cannot load {backbone} ({format_error(error)}). Name a timm model; with a network, "
            f"`hf download timm/{backbone}` fetches it."
        ) from error


@torch.inference_mode()
def extract_grid_features(
    source: DataSource, output_directory: Path, backbone: str, size: int
) -> None:
    """Write the features of `source` to `output_directory` as a `grid-features` dataset.

    The manifest is written last, so an incomplete directory is never read.
    """
    name = source.dataset.name
    if source.dataset.provides != "pixels":
        raise InvalidInputError(f"{name} holds region features already; name a dataset of images.")
    if (output_directory / MANIFEST).exists():
        raise InvalidInputError(
            f"{output_directory} already holds features. Remove it or name another directory."
        )
    check_dataset(source, list(source.corpus.splits)).raise_for_faults(name)
    device = get_default_device()
    network = _load_backbone(backbone).to(device)
    config = timm.data.resolve_model_data_config(network)
    mean, std = (torch.tensor(config[key], device=device)[:, None, None] for key in ("mean", "std"))

    def iter_features(files: ImageFiles, title: str) -> Iterator[np.ndarray]:
        decode_image = CompressedImages(files, Pixels(size, size)).decode_image
        progress = track_progress(
            map_in_threads(decode_image, range(len(files))), title, len(files)
        )
        for batch in batched(progress, _BATCH_SIZE, strict=False):
            images = to_model_input(torch.from_numpy(np.stack(batch)).to(device))
            with use_precision(device, "fp32"):
                feature_maps = network.forward_features((images - mean) / std)
            yield F.adaptive_avg_pool2d(feature_maps, GRID_SIZE).flatten(2).mT.cpu().numpy()

    output_directory.mkdir(parents=True, exist_ok=True)
    splits = {}
    for split_name in source.split_names:
        split = source.get_split(split_name)
        if skipped_images := source.get_image_index(split_name).get_skipped_images(split_name):
            split = split.select_images(~np.isin(np.arange(len(split.images)), skipped_images))
        files = split.images
        assert isinstance(files, ImageFiles)
        shape = (len(files), GRID_SIZE * GRID_SIZE, network.num_features)
        blocks = iter_features(files, f"Extracting {name} {split_name}")
        write_array_blocks(output_directory / f"{split_name}.npy", np.float16, shape, blocks)
        splits[split_name] = ManifestSplit(
            pictures=[*files],
            identities=split.identities.tolist(),
            identity_names=split.identity_names.tolist() if split.identity_names else None,
            captions=split.captions.tolist(),
            caption_images=split.caption_images.tolist(),
        )
    manifest = Manifest(dataset=name, backbone=backbone, size=size, splits=splits)
    (output_directory / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")
