"""Reference implementations of the loop, augmentation and ranking in the field's released code."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms

from harness.data.loader import Loader
from harness.model.benchmark import Benchmark
from harness.train.step import sum_losses
from harness.utils import devices
from harness.utils.machine import get_cpu_count

from .workload import Workload

_LOADER_PROCESSES = 8  # as in IRRA's release


class PilImages(torch.utils.data.Dataset[Tensor]):
    """Augments one image at a time, on the host."""

    def __init__(self, pixels: np.ndarray, length: int) -> None:
        self.pixels = pixels
        self.length = length
        self.transform = transforms.Compose(
            [
                transforms.RandomHorizontalFlip(),
                transforms.Pad(10),
                transforms.RandomCrop(pixels.shape[1:3]),
                transforms.ToTensor(),
                transforms.RandomErasing(scale=(0.02, 0.4)),
            ]
        )

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Tensor:
        return self.transform(Image.fromarray(self.pixels[index % len(self.pixels)]))


def get_reference_precision(benchmark: Benchmark, precision: str) -> str:
    return precision if benchmark.plain_has_autocast else "fp32"


def iter_reference_steps(
    benchmark: Benchmark, workload: Workload, device: torch.device
) -> Iterator[float]:
    assert benchmark.plain_losses
    model = workload.model.to(device).train()
    augmenter = workload.augmenter.to(device)
    model.start_epoch(1)
    optimizer = torch.optim.Adam(model.parameters(), workload.train.lr)
    precision = get_reference_precision(benchmark, workload.train.precision)
    image_batches = (
        _iter_image_batches(workload, device) if workload.split.images.ndim == 4 else None
    )
    for raw, _ in Loader(workload.split, workload.info.vocabulary, device).iter_epoch(
        workload.sample_batches(), 0, 0
    ):
        if image_batches:
            batch = augmenter(raw | {"images": raw["images"][:, :1, :1]}, None)
            batch = replace(batch, images=next(image_batches).to(device))
        else:
            batch = augmenter(raw, None)
        with devices.use_precision(device, precision):
            with devices.autocast(device, precision):
                loss = sum_losses(benchmark.plain_losses(model, batch))
            optimizer.zero_grad()
            loss.backward()
        optimizer.step()
        yield loss.item()


def _iter_image_batches(workload: Workload, device: torch.device) -> Iterator[Tensor]:
    batch_size = workload.train.batch_size
    dataset = PilImages(np.asarray(workload.split.images), batch_size * 1000)
    if not devices.is_gpu(device):
        return iter(torch.utils.data.DataLoader(dataset, batch_size))
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_size,
        num_workers=min(_LOADER_PROCESSES, get_cpu_count()),
        multiprocessing_context="fork",
    )
    return iter(loader)


def rank_by_full_sort(
    scores: np.ndarray, queries: np.ndarray, gallery: np.ndarray
) -> dict[str, Tensor]:
    """Return each query's rank and AP by sorting all of `scores` [queries, gallery]."""
    order = torch.from_numpy(scores).argsort(dim=1, descending=True)
    matches = torch.from_numpy(gallery)[order] == torch.from_numpy(queries)[:, None]
    precision = matches.cumsum(1) / torch.arange(1, len(gallery) + 1)
    return {
        "rank": matches.byte().argmax(1) + 1,
        "ap": (precision * matches).sum(1) / matches.sum(1),
    }
