"""The gradients of interpolation, pooling, `unfold` and pads, with no library call."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from test_gradients import with_gradients
from tools.accuracy import compare_runs
from torch.utils.checkpoint import checkpoint

import torch_mlc

pytestmark = pytest.mark.usually_on("cpu")


def check(target, functions, *shape, dtype=torch.float32):
    __tracebackhide__ = True

    def each(x):
        return torch.cat([function(x).flatten() for function in functions])

    x = target.randn(*shape, dtype=dtype).requires_grad_()
    compiled = target.compile(each, generated=True)
    assert not compare_runs(with_gradients(compiled), with_gradients(each), [x])


@pytest.mark.parametrize(
    ("mode", "pixels"),
    [
        *(("nearest", (7,)), ("nearest", (5, 6)), ("nearest-exact", (3, 4, 5))),
        *(("linear", (9,)), ("bilinear", (1, 7)), ("trilinear", (2, 3, 4)), ("bicubic", (4, 7))),
    ],
)
def test_interpolation(target, mode, pixels):
    settings = [{"scale_factor": 2}, {"size": 23}, {"size": 2}]
    if "nearest" not in mode:
        settings += [{"scale_factor": 2.7}, *({"size": n, "align_corners": True} for n in (1, 11))]
    check(target, [partial(F.interpolate, mode=mode, **s) for s in settings], 2, 2, *pixels)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_an_infinite_gradient_reaches_only_the_pixels_that_were_read(target, mode):
    resize = partial(F.interpolate, scale_factor=3, mode=mode)
    x, grad = target.randn(1, 1, 5, 5).requires_grad_(), target.randn(1, 1, 15, 15)
    grad[0, 0, 6, 8] = torch.inf
    found, expected = (
        torch.autograd.grad(f(x), x, grad) for f in (target.compile(resize, generated=True), resize)
    )
    torch.testing.assert_close(found, expected)


def test_a_checkpointed_interpolation_in_half_precision_is_written_in_place(target):
    def merged(x):
        return F.interpolate(x, scale_factor=2.0, mode="bilinear").mul_(3).relu_()

    check(target, [partial(checkpoint, merged, use_reentrant=False)], 2, 8, 4, 4, dtype=torch.half)


def test_doubling_takes_one_kernel(target):
    x = target.randn(2, 8, 16, 16).requires_grad_()
    resize = torch.nn.Upsample(scale_factor=2)
    report = torch_mlc.explain(resize, (x,), backward=True, **target.options)
    assert len(report.backward.steps) == len(report.backward.kernels) == 1


@pytest.mark.parametrize("is_proportional", [True, False])
def test_interpolation_of_changing_sizes(target, is_proportional):
    def resize(x):
        size = [3 * n if is_proportional else n + 3 for n in x.shape[2:]]
        return F.interpolate(x, size, mode="bilinear")

    compiled = target.compile(resize, dynamic=True, generated=is_proportional)
    for pixels in (4, 5), (7, 3):
        x = target.randn(2, 3, *pixels).requires_grad_()
        assert not compare_runs(with_gradients(compiled), with_gradients(resize), [x])


def test_transforms_see_through_interpolation(target):
    slope = torch.func.grad(lambda x: F.interpolate(x, scale_factor=2, mode="linear").sin().sum())
    target.check(slope, target.randn(1, 2, 5))


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("kind", ["avg", "max"])
def test_pools(target, kind, rank):
    pool, adaptive = (getattr(F, f"{name}{kind}_pool{rank}d") for name in ("", "adaptive_"))
    extra = {"count_include_pad": False} if kind == "avg" else {"dilation": 2}
    functions = [
        partial(pool, kernel_size=2),
        partial(pool, kernel_size=3, stride=2, padding=1, ceil_mode=True, **extra),
        partial(adaptive, output_size=(2, 3, 4)[-rank:]),
        partial(adaptive, output_size=(4, 9, 2)[-rank:]),
    ]
    check(target, functions, 1, 2, *(4, 5, 6)[-rank:])


def test_windows(target):
    functions = [
        partial(F.unfold, kernel_size=(2, 3), dilation=(2, 1), padding=(1, 2), stride=(3, 2)),
        partial(F.unfold, kernel_size=3, dilation=2, stride=2),
        lambda x: x.unfold(3, 11, 1) * 2,
        lambda x: x.unfold(2, 2, 3) * 2,
    ]
    check(target, functions, 2, 2, 7, 13)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_pads(target, mode):
    functions = [partial(F.pad, pad=pad, mode=mode) for pad in ((3, 3, 0, 2), (1, 0, 0, 0, 2, 1))]
    check(target, functions, 2, 3, 5, 4)
