"""On a GPU, convolutions run channels-last, and the caller still gets eager's layout."""

import pytest
import torch
import torch.nn.functional as F

from torch_mlc.plan import Launch, LibraryCall


def block(x, wide, narrow, bias):
    hidden = F.max_pool2d(F.conv2d(x, wide, bias, padding=1).relu(), 3, 2, 1)
    return (F.conv2d(F.conv2d(hidden, narrow), narrow) + hidden).relu()


def operands(target, dtype, *shapes):
    """Small integers, whose sums are exact in any order."""
    return [target.randint(-1, 2, *shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_no_layout_changes_between_convolutions(target, dtype, untuned_gpu):
    arguments = operands(target, dtype, (2, 3, 9, 10), (8, 3, 3, 3), (8, 8, 1, 1), (8,))
    compiled = target.export(block, *arguments)
    target.check(block, *arguments, compiled=compiled)
    arguments[1].neg_()
    target.check(block, *arguments, compiled=compiled)

    steps = compiled.inference.plan.steps
    calls = [step for step in steps if isinstance(step, LibraryCall)]
    assert [call.function for call in calls] == ["aten.convolution.default"] * 3
    is_channels_last = target.name != "cpu" or dtype == torch.float32
    assert [call.outputs[0][1].strides[1] == 1 for call in calls] == [is_channels_last] * 3
    # One for the input and one for the filters; then the activation, the pool and the residual.
    assert sum(isinstance(step, Launch) for step in steps) <= 5
    assert calls[2].operands[0] == calls[1].outputs[0][0]
    in_arena = {place.slot for place in compiled.inference.plan.places if place.offset is not None}
    assert [call.outputs[0][0] in in_arena for call in calls] == [target.name != "cpu"] * 3


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_every_kind_of_user_gets_eagers_layout(target, layout):
    def function(x, w, bias):
        y = F.conv2d(x, w, stride=2)
        pixel = F.conv2d(y[..., :1, :1], w[..., 1:2, 1:2], bias)
        others = F.conv2d(y, w[:, :2], bias, groups=2), F.conv_transpose2d(y, w)
        return y, y[1:, 1], y.sort(1).values, pixel, others, F.conv2d(x[0, :1], w[:1, :1], bias[:1])

    x, w, bias = operands(target, torch.float32, (2, 4, 9, 11), (4, 4, 3, 3), (4,))
    target.check(function, x.to(memory_format=layout), w, bias)


@pytest.mark.parametrize("cudnn", [True, False])
def test_results_in_the_arena_with_axes_of_size_one(target, cudnn):
    def function(x, w):
        one_channel = F.conv2d(x, w[:1], None, (2,), (1,), (1,))
        one_row = F.conv2d(one_channel, w[:, :1], None, (1, 2), (0, 2), (1, 2))
        return F.conv2d(one_row, w[..., :1, :]) + 1

    x, w = operands(target, torch.float32, (2, 4, 5, 9), (4, 4, 3, 3))
    with torch.backends.cudnn.flags(enabled=cudnn, allow_tf32=False):
        target.check(function, x, w)


def test_a_written_argument_is_read_first(target):
    def function(x, w):
        x.add_(F.conv2d(x, w))
        return F.conv2d(x, w)

    x, w = operands(target, torch.float32, (2, 4, 3, 5), (4, 4, 1, 1))
    target.check(function, x.to(memory_format=torch.channels_last), w)
    target.check(function, x, w)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_one_axis_is_channels_last_too(target, is_transposed, untuned_gpu):
    def function(x, w, bias):
        convolve = F.conv_transpose1d if is_transposed else F.conv1d
        return convolve(convolve(x, w, bias, 2, 1).relu(), w, dilation=2)

    arguments = operands(target, torch.float16, (2, 4, 21), (4, 4, 3), (4,))
    compiled = target.export(function, *arguments)
    target.check(function, *arguments, compiled=compiled)
    calls = [step for step in compiled.inference.plan.steps if isinstance(step, LibraryCall)]
    assert [call.outputs[0][1].strides[1] == 1 for call in calls] == [target.name != "cpu"] * 2
