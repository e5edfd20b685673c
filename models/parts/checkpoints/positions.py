"""Interpolation of position embeddings to another number of patches or tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

Grid = tuple[int, int]


def resample_grid(
    table: Tensor, source_grid: Grid, target_grid: Grid, resize_filter: str
) -> Tensor:
    """Resample the position `table` [rows, width] from `source_grid` to `target_grid`.

    Rows before the grid's, such as the class token's, are unchanged. Bicubic is antialiased, as in
    open_clip and timm. Bilinear is not, as in IRRA and RDE.
    """
    if source_grid == target_grid:
        return table
    prefix_rows, patches = table.split(
        [len(table) - source_grid[0] * source_grid[1], source_grid[0] * source_grid[1]]
    )
    feature_map = patches.float().T.reshape(1, -1, *source_grid)
    feature_map = F.interpolate(
        feature_map, target_grid, mode=resize_filter, antialias=resize_filter == "bicubic"
    )
    return torch.cat([prefix_rows.float(), feature_map[0].flatten(1).T])


def resize_text_positions(table: Tensor, position_count: int, kept_positions: int) -> Tensor:
    """Resize the position `table` to [position_count, width].

    A shorter result is truncated. A longer one keeps `kept_positions` rows and interpolates the
    rest.
    """
    if position_count <= len(table):
        return table[:position_count]
    kept_positions = min(kept_positions, len(table) - 2)
    remaining_rows = table[kept_positions:].float().T[None]
    stretched = F.interpolate(
        remaining_rows, position_count - kept_positions, mode="linear", align_corners=True
    )
    return torch.cat([table[:kept_positions].float(), stretched[0].T])
