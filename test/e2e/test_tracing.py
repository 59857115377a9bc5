"""Where PyTorch's tracing alone would differ from eager."""

import math

import pytest
import torch
import torch.nn.functional as F

import torch_mlc
from torch_mlc.plan import Launch

WRITES = """
x.scatter_(1, i, y); x.scatter_add_(1, i, y); x.scatter_reduce_(1, i, y, "amax"); x.tril_()
x.index_add_(1, i[0], y); x.index_copy_(1, i[0], y); x.index_fill_(1, i[0, :2], 3); x.triu_(1)
x.masked_fill_(y > 0, 2); x.masked_scatter_(y > 0, y); x.cumsum_(1); x.cumprod_(0); x.copysign_(y)
x.addmm_(y, y.T @ y); x.addr_(y[:, 0], y[0]); x.renorm_(2, 0, 1); x.div_(y, rounding_mode="floor")
x.bernoulli_(1.0); x.xlogy_(y.abs()); x.floor_divide_(y); x.index_put_((i[0] % 4,), y[0])
"""


def arguments_of(target):
    indices = target.tensor([[2, 0, 1, 4, 3]]).repeat(4, 1)
    return target.randn(5, 4).T, target.randn(4, 5), indices


@pytest.mark.parametrize("through", ["compile", "export"])
def test_an_in_place_op_keeps_the_strides(host, through):
    lines = [line for row in WRITES.strip().splitlines() for line in row.split(";")]
    scope = {}
    body = ", ".join(f"(lambda x: {line})(x.clone()) + 1" for line in lines)
    exec(f"def function(x, y, i): return {body}", scope)
    function, arguments = scope["function"], arguments_of(host)
    compiled = host.export(function, *arguments) if through == "export" else None
    host.check(function, *arguments, compiled=compiled)


def test_what_follows_an_in_place_op_sees_those_strides(target):
    def function(x, y, i):
        flat = x.scatter_add_(1, i, y).T.view(-1) * 2
        x.contiguous().add_(1)  # A copy, so `x` stays.
        y[:, ::2].tril_().contiguous().mul_(3)
        return flat, x > 0

    target.check(function, *arguments_of(target))


@pytest.mark.parametrize("through", ["compile", "export"])
def test_copies_of_a_written_argument_with_gaps_stay_copies(target, through):
    def function(x, y):
        x.mul_(y)
        x.contiguous().add_(1)
        torch.ravel(x).add_(2)
        y.reshape_as(x).add_(3)  # A view, as is the last result.
        return x.reshape(-1), x.flatten(), x[1:].contiguous(), x.reshape(4, 3, 2)

    arguments = target.randn(4, 9)[:, :6], target.randn(4, 6)
    compiled = target.export(function, *arguments) if through == "export" else None
    target.check(function, *arguments, compiled=compiled)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_scatter_into_an_argument_with_gaps(target, dtype):
    def function(x, i, y):
        return x.index_add_(1, i, y), x.sum(0)

    x, y = target.randn(4, 6, dtype=dtype)[:, ::2], target.randn(4, 2, dtype=dtype)
    target.check(function, x, target.tensor([2, 0]), y)


def test_a_transposed_cache_is_not_copied_whole(host):
    def function(cache, position, new):
        return cache.index_copy_(1, position, new)[:, :3].sum()

    arguments = host.randn(4096, 8).T, host.tensor([1]), host.randn(8, 1)
    compiled = host.export(function, *arguments)
    host.check(function, *arguments, compiled=compiled)
    launches = [step for step in compiled.inference.plan.steps if isinstance(step, Launch)]
    assert launches and all(launch.kernel.blocks.evaluate() <= 2 for launch in launches)


def test_gradients_pass_through_such_an_op(host):
    def function(x, y, i):
        return (x * 2).scatter_add_(1, i, y).masked_fill_(y > 1, 0).square().sum()

    x, y, i = arguments_of(host)
    inputs = x.requires_grad_(), y.requires_grad_()
    found, expected = (
        torch.autograd.grad(run(*inputs, i), inputs) for run in (host.compile(function), function)
    )
    torch.testing.assert_close(found, expected)


def test_results_that_eager_makes_contiguous(host):
    def function(x):
        return F.logsigmoid(x), F.max_pool1d(x, 2, 1)

    x = host.randn(3, 4, 5).transpose(1, 2)
    host.check(function, x)
    host.check(function, x, compiled=torch_mlc.compile(function, (x,)))


@pytest.mark.parametrize("through", ["compile", "export"])
def test_interpolation_of_infinite_and_huge_values(target, through):
    def function(x):
        line = F.interpolate(x[0], scale_factor=2.0, mode="linear")
        return line, F.interpolate(x, scale_factor=2.0, mode="bilinear")

    x = target.randn(1, 2, 6, 6)
    x[0, 0, 3, 3], x[0, 1, 3, 2], x[0, 1, 3, 3] = -math.inf, 3e38, -3e38
    compiled = target.export(function, x) if through == "export" else None
    target.check(function, x, compiled=compiled)


def test_a_write_through_an_expansion_that_repeats_nothing(host):
    def function(x):
        return x.chunk(2)[1].unsqueeze(0).expand(1, -1).add_(1)

    compiled = host.compile(function, dynamic=True)
    for size in (10, 72):
        x = host.randn(size)
        x[-1] = -math.inf
        host.check(function, x, compiled=compiled)
