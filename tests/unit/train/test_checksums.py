"""The checksums that verify regenerated weights keep the values that stores already hold."""

import pytest
import torch

from harness.train.weights import compute_checksums


@pytest.mark.parametrize("shape", [(), (0,), (7, 3), (1 << 17,), (701, 600)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_checksums_equal_their_definition(shape, dtype):
    tensor = (9 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(dtype)
    values = tensor.flatten().double()
    weighted_sum = values @ torch.arange(len(values)).double().cos()
    expected = float(weighted_sum), float(values.norm())
    assert compute_checksums({"x": tensor})["x"] == pytest.approx(expected, rel=1e-9, abs=1e-6)


def test_checksums_ignore_non_finite_values():
    tensor = torch.tensor([2.0, torch.inf, -torch.inf, torch.nan])
    assert compute_checksums({"mask": tensor}) == {"mask": (2.0, 2.0)}
