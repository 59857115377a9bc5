"""Programs that would make one index, or one kernel, grow without bound."""

import pytest
import torch
import torch.nn.functional as F

from torch_mlc.report import report_of


def shuffled(x, step):
    return x.reshape([(6, 35), (10, 21), (14, 15)][step % 3]).t()


def repeated(step, count):
    def function(x):
        for number in range(count):
            x = step(x, number)
        return x + 1

    return function


# One step, how often it is taken, and the elements that it takes.
CHAINS = {
    "whose divisors multiply": (lambda x, _: x.reshape(3, -1).t(), 7, 3 * 224 * 224),
    "whose length doubles": (shuffled, 30, 210),
    "between pointwise ops": (lambda x, n: shuffled(x, n) + 1, 24, 210),
    "that branch": (lambda x, n: shuffled(x, n).flatten() ^ x.roll(n + 1), 12, 210),
    "that leave the tensor": (lambda x, _: F.pad(x, (31, 31))[::3], 50, 31),
}


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.usually_on("cpu")
def test_views(target, name):
    step, count, size = CHAINS[name]
    x = torch.arange(size, dtype=torch.int32, device=target.device)
    assert target.check_generated(repeated(step, count), x) <= count


def test_views_of_a_symbolic_size(host):
    function = repeated(lambda x, _: x.reshape(3, -1).t(), 9)
    compiled = host.compile(lambda x: function(x.repeat(3)), dynamic=True)
    for size in (50_176, 77):
        x = torch.arange(size)
        assert torch.equal(compiled(x), function(x.repeat(3)))


@pytest.mark.usually_on("sim")
def test_views_around_products(target):
    def function(x, w):
        for number in range(20):
            x = shuffled(x, number)
        scores = x.reshape(14, 15) @ w
        for _ in range(12):
            scores = scores.reshape(7, 32).t()
        return scores.reshape(14, 16).softmax(-1) @ w.T

    target.check_generated(function, target.randn(210), target.randn(15, 16))


def largest_kernel(compiled):
    return max(len(kernel.splitlines()) for kernel in compiled.ir("fused").split("func.func")[2:])


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda n: repeated(lambda x, _: (x * 0.99).tanh(), n), lambda n: [torch.randn(64)]),
        (lambda n: lambda *x: torch.cat(x), lambda n: [*torch.randn(n, 3, 2).clone()]),
    ],
    ids=["pointwise", "cat"],
)
def test_kernels_stop_growing(host, function, arguments):
    sizes = []
    for count in (96, 288):
        compiled = host.export(function(count), *(given := arguments(count)))
        host.check(function(count), *given, compiled=compiled)
        assert len(report_of(compiled.inference.plan).kernels) <= count // 16
        sizes.append(largest_kernel(compiled))
    assert sizes[1] <= 1.1 * sizes[0]
