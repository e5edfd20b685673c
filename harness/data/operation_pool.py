"""TBPS-CLIP's pool of image operations, applied to a whole batch.

Every operation is computed for every image, and is the identity for images that did not sample it.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.model.rng import draw_uniform

JITTER, ROTATION, CROP, GREY, FLIP, ERASING = range(6)
_ERASING_ATTEMPTS = 10
ERASING_DRAW_COUNT = 2 + 2 * _ERASING_ATTEMPTS


def apply_random_operations(images: Tensor, keys: Tensor, count: int) -> Tensor:
    """Apply `count` operations, sampled with replacement, to each of `images` [B, 3, H, W]."""
    for index in range(count):
        draws = draw_uniform(keys, f"operation {index}", 2 + ERASING_DRAW_COUNT)
        images = apply_operation(images, (6 * draws[:, 0]).long(), draws[:, 1:])
    return images


def apply_operation(images: Tensor, operation: Tensor, draws: Tensor) -> Tensor:
    """Apply `operation` [B] to `images`, with the uniform numbers `draws` [B, 5 or more].

    The first draw decides whether the operation is applied, and the others are its parameters.
    """
    gate = draws[:, 0]
    images = _jitter_colours(images, operation == JITTER, (operation == GREY) & (gate < 0.1), draws)
    images = _apply_affine(images, operation, (operation == FLIP) & (gate < 0.5), draws)
    return _erase_rectangles(images, (operation == ERASING) & (gate < 0.5), draws)


def _to_greyscale(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, 1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


def _jitter_colours(images: Tensor, jittered: Tensor, greyed: Tensor, draws: Tensor) -> Tensor:
    """Jitter brightness, contrast and saturation by up to 10%. Greyscale is a saturation of 0."""
    factors = torch.where(jittered[:, None], 0.9 + 0.2 * draws[:, 1:4], 1.0)
    brightness, contrast, saturation = factors[:, :, None, None, None].unbind(1)
    saturation = saturation.masked_fill(greyed[:, None, None, None], 0)
    images = (images * brightness).clamp(0, 1)
    images = _to_greyscale(images).mean((2, 3), keepdim=True).lerp(images, contrast).clamp(0, 1)
    return _to_greyscale(images).lerp(images, saturation).clamp(0, 1)


def _apply_affine(images: Tensor, operation: Tensor, flipped: Tensor, draws: Tensor) -> Tensor:
    """Rotate by up to 15 degrees, crop to 90-100% of the area, or flip, in one resampling."""
    height, width = images.shape[2:]
    rotated = operation == ROTATION
    angle = torch.where(rotated, math.radians(15) * (2 * draws[:, 1] - 1), 0.0)
    area = torch.where(operation == CROP, 0.9 + 0.1 * draws[:, 1], 1.0)
    crop_width = area ** draws[:, 2]  # any aspect ratio at which the crop fits
    crop_height = area / crop_width
    x_scale = torch.where(flipped, -crop_width, crop_width)
    x_row = [
        x_scale * angle.cos(),
        -angle.sin() * height / width,
        (1 - crop_width) * (2 * draws[:, 3] - 1),
    ]
    y_row = [
        angle.sin() * width / height,
        crop_height * angle.cos(),
        (1 - crop_height) * (2 * draws[:, 4] - 1),
    ]
    matrices = torch.stack([torch.stack(x_row, 1), torch.stack(y_row, 1)], 1)

    # `affine_grid` would create its coordinates on the host.
    ys = (2 * torch.arange(height, device=images.device) + 1) / height - 1
    xs = (2 * torch.arange(width, device=images.device) + 1) / width - 1
    x_coefficients, y_coefficients, shift = matrices[:, None, None].unbind(4)
    grid = x_coefficients * xs[:, None] + y_coefficients * ys[:, None, None] + shift
    resampled = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return resampled.masked_fill((grid.abs().amax(3) > 1)[:, None], 0)


def _erase_rectangles(images: Tensor, erased: Tensor, draws: Tensor) -> Tensor:
    """Fill a rectangle of 10-20% of the area with black, in the images where `erased` is true."""
    height, width = images.shape[2:]
    mask = sample_erasing_mask(height, width, (0.1, 0.2), draws[:, 1:]) & erased[:, None, None]
    return images.masked_fill(mask[:, None], 0)


def sample_erasing_mask(
    height: int, width: int, area_range: tuple[float, float], draws: Tensor
) -> Tensor:
    """Return a mask [B, height, width] of rectangles distributed as torchvision's RandomErasing.

    Each attempt samples a fraction of the area from `area_range`, and an aspect ratio. The first
    rectangle that is smaller than the image on both sides is used. If none is, the mask is empty.

    `draws` [B, 2 + 2 * attempts] are uniform numbers: the first attempt's area and aspect ratio,
    the top and left offsets, then an area and an aspect ratio for each further attempt.
    """
    area, aspect = torch.cat([draws[:, :2], draws[:, 4:]], 1).unflatten(1, (-1, 2)).unbind(2)
    min_area, max_area = area_range
    pixel_count = (min_area + (max_area - min_area) * area) * height * width
    ratio = 0.3 * (3.3 / 0.3) ** aspect
    heights = (pixel_count * ratio).sqrt().round()
    widths = (pixel_count / ratio).sqrt().round()
    fits = (heights < height) & (widths < width)
    is_first_fit = fits & (fits.cumsum(1) == 1)
    erased_height = (heights * is_first_fit).sum(1, keepdim=True)
    erased_width = (widths * is_first_fit).sum(1, keepdim=True)

    top = (draws[:, 2:3] * (height - erased_height + 1)).floor()
    left = (draws[:, 3:4] * (width - erased_width + 1)).floor()
    ys = torch.arange(height, device=draws.device)
    xs = torch.arange(width, device=draws.device)
    rows = (ys >= top) & (ys < top + erased_height)
    columns = (xs >= left) & (xs < left + erased_width)
    return rows[:, :, None] & columns[:, None, :]
