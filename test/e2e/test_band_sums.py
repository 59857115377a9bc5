"""A matmul's epilogue sums its columns: for batch norms' statistics and biases' gradients."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from tools.accuracy import compare_runs

import torch_mlc
from torch_mlc.compiler import ir_at
from torch_mlc.targets.description import find_target

pytestmark = pytest.mark.usually_on("sim")

BF16, F16 = torch.bfloat16, torch.float16


def bands_in(function, *arguments):
    compiled = torch_mlc.compile(function, arguments, target="sm_90", library_calls=False)
    return ir_at(compiled.ir("linalg"), find_target("sm_90"), "fused").count('"mlc.band_sums"')


def sums(x, w):
    y = (x @ w).relu()
    return y, y.sum(0)


def moments(x, w):
    y = x @ w
    return y, *torch.var_mean(y.float(), 0)


def weighted(x, w):
    y = x @ w
    return (y * x[:, :1]).sum(0, keepdim=True), y


def by_heads(x, w):
    y = (x.view(4, -1, x.shape[1]) @ w).unflatten(-1, (2, -1)).permute(2, 0, 1, 3)
    return y * 2, y.mean((1, 2))


@pytest.mark.parametrize(
    ("function", "rows", "columns", "dtype", "count"),
    [
        (sums, 8256, 256, BF16, 1),
        (moments, 2112, 1000, BF16, 2),
        (moments, 87424, 24, BF16, 2),
        (moments, 8192, 256, F16, 1),
        (weighted, 1024, 2056, BF16, 1),
        (by_heads, 26240, 80, F16, 1),
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_it_matches_eager(target, function, rows, columns, dtype, count):
    x, w = target.randn(rows, 16, dtype=dtype), target.randn(16, columns, dtype=dtype) / 4
    target.check(function, x, w, generated=True)
    assert bands_in(function, x.cpu(), w.cpu()) == count


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_a_variance_beside_a_large_mean(target, dtype):
    def function(x, w, bias):
        y = torch.addmm(bias, x, w)
        return y, torch.var(y.float(), 0)

    x, w = target.randn(8192, 16, dtype=dtype), target.randn(16, 256, dtype=dtype) / 4
    w[:, 0] = 0
    bias = target.tensor(torch.linspace(1000, -1000, 256), dtype)
    y, found = target.compile(function, generated=True)(x, w, bias)
    # Rounding `y` has itself added a twelfth of its spacing's square.
    rounding = (bias.double() * torch.finfo(dtype).eps).square() / 12
    assert found[0] == 0
    assert ((found - y.double().var(0)).abs() <= rounding + 1e-5 * found).all()


def of_each_row(x, w):
    return (x @ w).sum(1)


def of_each_half(x, w):
    return (x @ w).view(2, 4096, -1).sum(1)


def of_the_transpose(x, w):
    return (x @ w).view(256, 8192).sum(1)


def of_all_rows_but_one(x, w):
    return (x[1:] @ w).sum(0)


def of_the_first_rows(x, w):
    y = torch.cat([x, x]) @ w
    return y, y[:8192].sum(0)


def the_greatest(x, w):
    return (x @ w).amax(0)


def after_a_later_sum(x, w):
    y = x @ w
    return (y * y.mean(1, keepdim=True)).sum(0)


def of_a_result_and_its_mirror(x, w):
    y = x @ w
    return (y * y.flip(0)).sum(0)


@pytest.mark.parametrize(
    "function",
    [
        *(of_each_row, of_each_half, of_the_transpose, of_all_rows_but_one, of_the_first_rows),
        *(the_greatest, after_a_later_sum, of_a_result_and_its_mirror),
    ],
    ids=lambda function: function.__name__,
)
def test_near_misses(target, function):
    x, w = target.randn(8192, 16, dtype=BF16), target.randn(16, 256, dtype=BF16) / 4
    target.check(function, x, w, generated=True)
    assert not bands_in(function, x.cpu(), w.cpu())


def test_training(target, plans):
    def function(x, first, scale, second, bias):
        y = F.batch_norm(F.conv2d(x, first), None, None, scale, bias, training=True)
        return F.conv2d(y.tanh(), second)

    def step(run, x, *weights):
        weights = [each.detach().requires_grad_() for each in weights]
        with torch.enable_grad():
            result = run(x, *weights)
        found = torch.autograd.grad(result, weights, x.to(result))
        return result.detach().contiguous(), [each.contiguous() for each in found]

    shapes = (8, 16, 32, 32), (256, 16, 1, 1), (256,), (16, 256, 1, 1), (256,)
    arguments = [target.randn(*shape, dtype=BF16) / 2 for shape in shapes]
    runs = partial(step, target.compile(function, generated=True)), partial(step, function)
    assert not compare_runs(*runs, arguments)
    for plan in plans if target.name != "cpu" else ():
        kernels = (each for each in plan.steps if hasattr(each, "kernel"))
        matmuls = (each for each in kernels if each.kernel.name.startswith("matmul"))
        bands = [s for each in matmuls for _, s in each.outputs if s.shape == (128, 256)]
        assert len(bands) == 2
