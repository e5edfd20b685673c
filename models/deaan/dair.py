"""DAIR's dependency mask (Eq. 4)."""

import math

from torch import Tensor

from harness.model.spec import NO_PATH_DISTANCE


def dependency_mask(distances: Tensor, sigma: float) -> Tensor:
    """Return G of Eq. 4 from Eq. 3's tree `distances` [B, L, L]. It is 0 where no path exists."""
    gaussian = (-distances.float().square() / (2 * sigma**2)).exp() / (
        sigma * math.sqrt(2 * math.pi)
    )
    return gaussian.masked_fill(distances == NO_PATH_DISTANCE, 0)
