"""Image decoding and resizing."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from harness.errors import InvalidInputError
from harness.model.spec import Pixels

from .image_files import ImageFiles

MAX_PIXELS = 80_000_000


class UnusableImageError(InvalidInputError):
    """The image `name` is missing or cannot be decoded, as `reason` says."""

    def __init__(self, name: object, reason: str) -> None:
        super().__init__(name, reason)
        self.reason = reason

    def __str__(self) -> str:
        return " ".join(map(str, self.args))


def _decode_image(file: Path | io.BytesIO) -> Image.Image:
    """Decode `file` to RGB, applying its EXIF orientation and compositing transparency onto white."""
    image: Image.Image
    try:
        with Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            ImageOps.exif_transpose(image, in_place=True)
    except Image.DecompressionBombError as error:
        raise UnusableImageError(file, f"is past the limit of {MAX_PIXELS:,} pixels") from error
    except FileNotFoundError as error:
        raise UnusableImageError(file, "is missing") from error
    except UnidentifiedImageError as error:
        raise UnusableImageError(file, "cannot be decoded (unknown image format)") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise UnusableImageError(file, f"cannot be decoded ({error})") from error
    return convert_to_rgb(image)


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` in RGB, with transparency composited onto white."""
    if image.mode.startswith("I"):  # converting would clip 16-bit grey, not scale it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def open_image(path: Path) -> Image.Image:
    """Return the file `path` as an RGB image, as a viewer shows it."""
    return _decode_image(path)


def read_image(files: ImageFiles, index: int) -> Image.Image:
    """Return image `index` of `files` as `open_image` does."""
    content = files.read_bytes(index)
    if content is None:
        raise UnusableImageError(files[index], "is missing")
    try:
        return _decode_image(io.BytesIO(content))
    except UnusableImageError as error:
        raise UnusableImageError(files[index], error.reason) from error


def resize_image(image: Image.Image, shape: Pixels) -> np.ndarray:
    """Return `image` as uint8 [height, width, 3].

    `crop` rounds as open_clip's preprocessing does.
    """
    width = shape.width
    height = shape.height
    if shape.fit != "stretch":
        if image.width * height > image.height * width:
            width = int(height * image.width / image.height)
        else:
            height = int(width * image.height / image.width)
    round_offset = int if shape.fit == "floor-crop" else round
    left = round_offset((width - shape.width) / 2)
    top = round_offset((height - shape.height) / 2)
    pixels = np.asarray(image.resize((width, height), Image.Resampling[shape.resample.upper()]))
    return pixels[top : top + shape.height, left : left + shape.width]


def load_pixels(path: Path, shape: Pixels) -> np.ndarray:
    """Return the file `path` as uint8 [height, width, 3]."""
    return resize_image(open_image(path), shape)
