"""The norm that a step is clipped by."""

import pytest
import torch

from common.freezing.gradients import squared_norm


def test_a_large_gradient_on_the_host_has_the_norm_that_a_gpu_would_find():
    """As one sum in fp32, the squares of a matrix of an 8B model came out 1% short."""
    values = torch.randn(1 << 20, generator=torch.Generator().manual_seed(0))
    assert squared_norm([values.repeat(56, 1)]) == pytest.approx(56 * float(values.double().square().sum()), rel=1e-3)
