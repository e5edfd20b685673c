"""Writing of arrays that are larger than memory."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from harness.utils.cache import require_disk_space


def write_array_blocks(
    path: Path, dtype: DTypeLike, shape: tuple[int, ...], blocks: Iterable[np.ndarray]
) -> None:
    """Write a .npy file of `shape` from consecutive `blocks` of rows, after checking the free space."""
    dtype = np.dtype(dtype)
    require_disk_space(path.parent, math.prod(shape) * dtype.itemsize, f"the array {path.name}")
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for block in blocks:
            file.write(np.ascontiguousarray(block, dtype))
