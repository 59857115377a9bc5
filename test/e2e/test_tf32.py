"""TF32 is used where torch's flags allow it, with every factor rounded to the nearest."""

import re
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torch_mlc
from torch_mlc.simulator.numbers import rounded_to_tf32


@contextmanager
def tf32(matmul=False, convolution=False):
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = matmul
    try:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=convolution):
            yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def matmul(x, w):
    return x @ w


def convolution(x, w):
    return F.conv1d(x.T[None], w.T[..., None])[0].T


@pytest.mark.parametrize(
    ("function", "flags", "name", "is_allowed"),
    [
        (matmul, {"matmul": True}, "sim", True),
        (matmul, {"convolution": True}, "sim", False),
        (convolution, {"convolution": True}, "sim", True),
        (convolution, {"matmul": True}, "sim", False),
        (lambda x, w: x @ w[:, 0], {"matmul": True}, "sim", False),
    ],
)
def test_tf32_follows_its_own_flag(function, flags, name, is_allowed):
    arguments = torch.ones(1, 8), torch.ones(8, 8)
    with tf32(**flags):
        compiled = torch_mlc.compile(function, arguments, target=name, library_calls=False)
    assert bool(re.search(r"fastmath<afn>|tf32}", compiled.ir("torch"))) == is_allowed


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(matmul, marks=pytest.mark.usually_on("sim")),
        pytest.param(convolution, marks=pytest.mark.usually_on()),
    ],
)
def test_a_changed_flag_takes_effect(target, function):
    def thrice(x, w):  # With so many kernels, a GPU replays a graph.
        return function(function(function(x, w), w), w)

    x, w = target.randn(64, 64), target.randn(64, 64) / 8
    with tf32(True, True):
        compiled = torch_mlc.compile(thrice, (x, w), library_calls=False, **target.options)
        approximate = [compiled(x, w) for _ in range(4 if target.name == "cuda" else 1)][-1]
    exact = compiled(x, w)
    torch.testing.assert_close(exact, thrice(x.double(), w.double()).float(), atol=2e-5, rtol=0)
    torch.testing.assert_close(approximate, exact, atol=2e-2, rtol=0)
    assert torch.equal(approximate, exact) == (target.name == "cpu")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.usually_on())


def nearest(x):
    return torch.from_numpy(rounded_to_tf32(np.ascontiguousarray(x.cpu().numpy()))).to(x.device)


@pytest.mark.parametrize(
    ("function", "shapes", "launches"),
    [
        (F.linear, [(300, 96), (136, 96)], 1),
        (matmul, [(300, 96), (96, 136)], 2),
        slow(lambda x, w: x.T @ w.T, [(96, 300), (136, 96)], 2),
        slow(F.linear, [(300, 99), (136, 99)], None),
        slow(lambda x, w: F.conv2d(x, w, padding=1), [(2, 32, 14, 14), (64, 32, 3, 3)], None),
        slow(lambda x, w: F.conv2d(x, w, None, 2, 3), [(2, 3, 32, 32), (64, 3, 7, 7)], None),
    ],
    ids=["along K", "a weight across K", "an input across K", "odd", "convolution", "first layer"],
)
def test_wgmma_takes_rounded_factors(target, function, shapes, launches):
    """Factors that were cut off would make each of these positive sums 0.07% too small."""
    if target.name == "cpu":
        pytest.skip("a CPU has no tensor cores")
    arguments = [target.randn(*shape).abs() for shape in shapes]
    with tf32(True, True):
        compiled = torch_mlc.compile(function, arguments, library_calls=False, **target.options)
        ours = compiled(*arguments)
    assert "mlc.warpgroup_mma" in compiled.ir("gpu")
    assert launches in (None, len(compiled.inference.plan.steps))
    expected = function(*(nearest(x).double() for x in arguments))
    assert (ours - expected).norm() < 5e-6 * expected.norm()


@pytest.mark.parametrize("is_across", [False, slow(True)], ids=["by TMA", "stored"])
def test_rounding_keeps_special_values_and_breaks_ties_as_simulated(target, is_across):
    if target.name == "cpu":
        pytest.skip("a CPU has no tensor cores")
    one, infinity = 0x3F800000, 0x7F800000
    bits = [one + 0x1000, one + 0x3000, one + 0xFFF, one + 0x1001, infinity, infinity + 1, -1]
    column = torch.tensor(bits * 64).int().view(torch.float32)
    x, w = torch.zeros(len(column), 64), torch.ones(64, 64)
    x[:, 5] = column
    x = target.tensor(x.T.contiguous()).T if is_across else target.tensor(x)
    with tf32(matmul=True):
        arguments = x, target.tensor(w)
        compiled = torch_mlc.compile(F.linear, arguments, library_calls=False, **target.options)
        ours = compiled(*arguments)
    expected = torch.from_numpy(rounded_to_tf32(column.numpy(), ties_to_even=not is_across))
    torch.testing.assert_close(ours[:, 0].cpu(), expected, rtol=0, atol=0, equal_nan=True)
