"""An image's gradient is a generated convolution where it can be, and right everywhere."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from tools.accuracy import compare_runs

from torch_mlc.plan import LibraryCall

pytestmark = pytest.mark.usually_on("sim")

# The function, the filters' shape, the settings, and whether the gradient leaves the library call.
CASES = {
    "same": (F.conv2d, (8, 16, 3, 3), {"padding": 1}, True),
    "valid, uneven window": (F.conv2d, (8, 16, 2, 3), {}, True),
    "dilated": (F.conv2d, (8, 16, 3, 3), {"padding": (1, 3), "dilation": (1, 2)}, True),
    "grouped": (F.conv2d, (24, 8, 3, 3), {"padding": 1, "groups": 2}, True),
    "depthwise": (F.conv2d, (16, 1, 5, 5), {"padding": 2, "groups": 16}, True),
    "two filters a channel": (F.conv2d, (32, 1, 3, 3), {"groups": 16}, True),
    "one axis": (F.conv1d, (8, 16, 4), {"padding": 3}, True),
    "transposed": (F.conv_transpose2d, (16, 8, 4, 4), {"stride": 2, "padding": 1}, True),
    "transposed, grouped": (F.conv_transpose2d, (16, 4, 3, 3), {"groups": 2, "dilation": 2}, True),
    "strided": (F.conv2d, (8, 16, 3, 3), {"stride": (1, 2)}, False),
    "padded past the window": (F.conv2d, (8, 16, 3, 3), {"padding": 3}, False),
    "padded output": (F.conv_transpose2d, (16, 8, 3, 3), {"stride": 2, "output_padding": 1}, False),
}


def gradient(function, first, *others):
    first = first.detach().requires_grad_()
    with torch.enable_grad():
        result = function(first, *others)
    weights = torch.arange(result.numel(), device=result.device).view(result.shape) % 7 / 4 - 0.75
    return torch.autograd.grad(result, first, weights.to(result))[0].contiguous()


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_of_an_image(target, plans, case):
    convolve, shape, settings, is_taken_out = CASES[case]

    def function(x, filters):
        return convolve(x * 2, filters, **settings)

    x = target.randn(*(2, 16, 9, 7)[: len(shape)], dtype=torch.bfloat16)
    runs = (partial(gradient, run) for run in (target.compile(function), function))
    assert not compare_runs(*runs, (x, target.randn(*shape, dtype=torch.bfloat16)), {})
    called = [step.function for step in plans[-1].steps if isinstance(step, LibraryCall)]
    is_called = any("convolution_backward" in name for name in called)
    assert target.name == "cpu" or is_called != is_taken_out
