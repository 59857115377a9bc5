"""Generated convolutions. Cases marked `slow` run on a GPU, or with --every-target."""

import math
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_mlc
from torch_mlc.report import report_of

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32

slow = partial(pytest.param, marks=pytest.mark.usually_on())
on_sim = partial(pytest.param, marks=pytest.mark.usually_on("sim"))

# The shapes of the input and the filters, and the settings.
KINDS = {
    "first layer": ((2, 3, 13, 12), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "grouped": ((2, 12, 7, 6), (16, 6, 3, 2), {"groups": 2, "dilation": (2, 1), "padding": 1}),
    "depthwise": ((2, 8, 7, 9), (16, 1, 3, 3), {"groups": 8, "stride": (2, 1), "padding": 1}),
    "large depthwise": ((1, 8, 9, 8), (8, 1, 7, 7), {"groups": 8, "padding": 3}),
    "1-d": ((3, 8, 21), (9, 8, 4), {"stride": 3, "padding": 2, "dilation": 2}),
    "3-d": ((1, 8, 4, 5, 6), (8, 8, 2, 3, 3), {"stride": (1, 2, 1), "padding": (0, 1, 1)}),
    "3 x 3": ((2, 64, 9, 10), (72, 64, 3, 3), {"padding": 1}),
    "no padding": ((2, 16, 9, 10), (24, 16, 3, 3), {}),
    "1 x 1": ((2, 32, 7, 7), (40, 32, 1, 1), {}),
    "strided 1 x 1": ((3, 32, 7, 7), (40, 32, 1, 1), {"stride": 2}),
    "padded 1 x 1": ((1, 8, 5, 5), (8, 8, 1, 1), {"padding": 2}),
    "few channels, 3-d": ((1, 2, 5, 6, 9), (8, 2, 3, 3, 5), {"stride": 2, "padding": (1, 0, 2)}),
    "few channels in groups": (
        (2, 6, 9, 9),
        (8, 3, 3, 3),
        {"groups": 2, "stride": 2, "dilation": 2},
    ),
    "waveform": ((2, 1, 90), (8, 1, 10), {"stride": 5, "padding": 3}),
    "patches": ((2, 3, 32, 32), (24, 3, 8, 8), {"stride": 8}),
    "one pixel": ((1, 16, 3, 3), (24, 16, 3, 3), {}),
    "one channel": ((2, 1, 9, 9), (1, 1, 5, 5), {"padding": 2}),
    "odd channels": ((2, 21, 6, 7), (13, 21, 3, 1), {"padding": (1, 0)}),
    "same": ((1, 8, 6, 7), (8, 8, 2, 4), {"padding": "same"}),
    "no batch": ((8, 6, 7), (8, 8, 3, 3), {}),
    "many groups": ((1, 64, 6, 6), (64, 8, 3, 3), {"groups": 8, "padding": 1}),
    "depthwise 1-d": ((2, 10, 33), (10, 1, 4), {"groups": 10, "padding": 3, "dilation": 2}),
    "depthwise 3-d": ((1, 4, 4, 5, 6), (4, 1, 3, 3, 3), {"groups": 4, "padding": 1}),
}


def convolve(x, weight, bias=None, **settings):
    return (F.conv1d, F.conv2d, F.conv3d)[weight.ndim - 3](x, weight, bias, **settings)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("dtype", "lay"),
    [(BF16, torch.clone), slow(F16, channels_last), slow(F32, channels_last)],
    ids=["bf16", "f16 channels last", "f32 channels last"],
)
@pytest.mark.parametrize(
    "kind", [on_sim(kind) if n < 6 else slow(kind) for n, kind in enumerate(KINDS)]
)
def test_every_kind(target, kind, dtype, lay):
    image, filters, settings = KINDS[kind]
    x, weight, bias = (target.randn(*shape, dtype=dtype) for shape in (image, filters, filters[:1]))
    target.check_generated(partial(convolve, **settings), lay(x), lay(weight), bias)


@pytest.mark.usually_on("cpu")
def test_float64_and_an_empty_batch(target):
    def function(x, w):
        return F.conv2d(x, w, padding=1), F.conv2d(x[:0], w)

    shapes = (2, 3, 5, 6), (4, 3, 3, 3)
    target.check_generated(function, *(target.randn(*s, dtype=torch.float64) for s in shapes))


@pytest.mark.parametrize("kind", [on_sim("first layer"), slow("grouped"), slow("depthwise")])
def test_nan_and_infinity_reach_only_their_windows(target, kind):
    """The zeros that fill up the channels must not stand for a neighbour's elements."""
    image, filters, settings = KINDS[kind]
    x, weight = target.randn(*image, dtype=BF16), target.randn(*filters, dtype=BF16)
    x[0, 0, 0, -1], x[1, -1, -1, 0] = math.nan, math.inf
    function = partial(convolve, **settings)
    found = target.compile(function, generated=True)(channels_last(x), weight)
    # A library may transform whole tiles, and spread a NaN further than the definition does.
    exact = function(x.cpu().double(), weight.cpu().double())
    torch.testing.assert_close(found.cpu(), exact.to(BF16), equal_nan=True, atol=1e-3, rtol=2e-2)


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.convolution = nn.Conv2d(channels, channels, 3, padding=1)
        self.norm = nn.BatchNorm2d(channels)
        for tensor in (*self.norm.parameters(), self.norm.running_mean, self.norm.running_var):
            nn.init.uniform_(tensor, 0.5, 1.5)

    def forward(self, x):
        return (self.norm(self.convolution(x)) + x).relu()


@pytest.mark.usually_on("sim")
def test_batch_norm_residual_and_relu_are_fused(target):
    model = target.module(Residual(16), BF16).to(memory_format=torch.channels_last)
    kernels = target.check_generated(model, channels_last(target.randn(2, 16, 6, 7, dtype=BF16)))
    assert target.name == "cpu" or kernels == 1


@pytest.mark.parametrize(("lay", "copies"), [(torch.clone, 0), (channels_last, 1)])
def test_depthwise_is_one_kernel_that_reuses_its_window(lay, copies):
    """The filters are first copied into the image's layout."""
    x, weight = lay(torch.empty(8, 64, 56, 56, dtype=BF16)), torch.empty(64, 1, 7, 7, dtype=BF16)
    function = partial(F.conv2d, padding=3, groups=64)
    compiled = torch_mlc.compile(function, (x, weight), target="sm_90", library_calls=False)
    ptx, steps = compiled.ir("ptx"), compiled.inference.plan.steps[:-1]
    assert [step.outputs[0][1].span for step in steps] == [weight.numel()] * copies
    assert 2 * ptx.count("ld.global") < ptx.count("fma.")


@pytest.mark.parametrize(
    ("sizes", "side"),
    [
        pytest.param({"embedding_size": 8, "hidden_sizes": [32], "depths": [2]}, 16, id="small"),
        pytest.param({}, 224, id="50"),
    ],
)
@pytest.mark.usually_on()
def test_resnet(target, sizes, side):
    if side > 16 and target.name != "cuda":
        pytest.skip("it takes too long without a GPU")
    model_class = pytest.importorskip("transformers").ResNetForImageClassification
    model = model_class(model_class.config_class(num_labels=100, return_dict=False, **sizes))
    target.check_generated(target.module(model, BF16), target.randn(2, 3, side, side, dtype=BF16))


@pytest.mark.parametrize("outputs", [16, 24])
@pytest.mark.usually_on("sim")
def test_what_follows_a_grouped_convolution_is_its_epilogue(target, outputs):
    def function(x, w, scale, last):
        y = F.conv2d(x, w, padding=1, groups=3) * scale[:, None, None]
        return F.conv2d(F.silu(y).relu(), last)

    shapes = (2, 48, 9, 7), (3 * outputs, 16, 3, 3), (3 * outputs,), (16, 3 * outputs, 1, 1)
    x, w, scale, last = (target.randn(*shape, dtype=torch.bfloat16) for shape in shapes)
    x, w = (each.contiguous(memory_format=torch.channels_last) for each in (x, w / 8))
    compiled = torch_mlc.compile(function, (x, w, scale, last), **target.options)
    target.check(function, x, w, scale, last, compiled=compiled)
    names = [kernel.name for kernel in report_of(compiled.inference.plan).kernels]
    assert target.name == "cpu" or names[0].startswith("matmul_convolution_silu_relu")


@pytest.mark.usually_on("sim")
@pytest.mark.parametrize(("length", "vector"), [(72, 8), (36, 4), (70, 2), (49, 1)])
def test_an_epilogue_goes_down_the_columns_of_a_plain_layout(target, length, vector):
    def function(x, w):
        return x + F.conv1d(x, w).relu()

    x, w = (target.randint(-2, 3, *n, dtype=torch.bfloat16) for n in ((9, 40, length), (40, 40, 1)))
    target.check(function, x, w, generated=True)
    compiled = torch_mlc.compile(function, (x.cpu(), w.cpu()), target="sm_90", library_calls=False)
    code = compiled.ir("gpu").split("gpu.module @matmul")[1].split("gpu.module")[0]
    assert set(re.findall(r"vector.store .*xbf16>, vector<(\d+)xbf16>", code)) == {str(vector)}
