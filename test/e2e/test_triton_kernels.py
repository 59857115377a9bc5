"""Users' Triton kernels in a graph. Without a GPU, Triton's interpreter runs them."""

from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

pytestmark = pytest.mark.usually_on("cpu")


@pytest.fixture(autouse=True)
def launches(target, monkeypatch):
    """The arguments of each launch. Dynamo and its analysis of a kernel's writes take only real
    kernels, for a real GPU, so the interpreter is put in as late as can be."""
    found, launch = [], JITFunction.run

    def run(kernel, *arguments, **keywords):
        found.append(arguments)
        if target.name == "cuda":
            return launch(kernel, *arguments, **keywords)
        return InterpretedFunction(kernel.fn).run(*arguments, **keywords)

    monkeypatch.setattr(JITFunction, "run", run)
    if target.name != "cuda":
        driver = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr("torch.utils._triton.has_triton", lambda **_: True)
    return found


@triton.jit
def add_kernel(x, y, out, count, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + at, mask=at < count) + scale * tl.load(y + at, mask=at < count)
    tl.store(out + at, total, mask=at < count)


@triton.jit
def double_kernel(x, stride, BLOCK: tl.constexpr):
    at = x + tl.arange(0, BLOCK) * stride
    tl.store(at, 2 * tl.load(at))


@triton.jit
def tile_kernel(source, destination):
    destination.store([0, 0], source.load([0, 0]) + 1)


def add(x, y, kernel=add_kernel, **block):
    out, count = torch.empty_like(x), x.numel()
    kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, y, out, count, 0.5, **block)
    return out


def test_a_kernel_between_generated_ones(target, launches):
    compiled = target.compile(lambda x, y: add(x.sin(), y, BLOCK=16) * 2, dynamic=True)
    for count in (40, 7, 40, 40, 40):
        x, y = target.randn(count), target.randn(count)
        assert_close(compiled(x, y), 2 * x.sin() + y)
        assert launches.pop()[1].data_ptr() == y.data_ptr() and not launches


def test_an_argument_is_written_where_it_lies(target, launches):
    def function(x):
        double_kernel[(1,)](x, 1, BLOCK=8)
        return x + 1

    x = target.randn(9)
    target.check(function, x)
    target.compile(function)(x)
    assert launches[-1][0].data_ptr() == x.data_ptr()


def test_writes_to_views_and_to_values_that_are_still_needed(target):
    def function(x):
        inner = x.exp()
        before = inner + 1
        double_kernel[(1,)](inner, 1, BLOCK=4)
        double_kernel[(1,)](x[:, 1], x.stride(0), BLOCK=4)
        return inner * before

    target.check(function, target.randn(4, 3))


def test_an_autotuned_kernel_gets_the_grid_of_its_configuration(target, launches):
    def time_once(run, quantiles):
        run()
        return [len(launches) % 2] * 3  # The second wins.

    configs = [triton.Config({"BLOCK": size}) for size in (32, 8)]
    tuned = triton.autotune(configs, key=["count"], do_bench=time_once)(add_kernel)
    compiled = target.compile(lambda x, y: add(x, y, tuned) + 1)
    for _ in range(2):
        x, y = target.randn(50), target.randn(50)
        assert_close(compiled(x, y), x + 0.5 * y + 1)
    assert tuned.best_config.kwargs == {"BLOCK": 8} and len(launches) == 4


def test_tensor_descriptors(target, monkeypatch):
    if target.name == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("the GPU has no TMA")
    monkeypatch.setattr("torch.utils._triton.has_triton_tensor_descriptor_host_tma", lambda: True)

    def function(x):
        out = torch.empty_like(x)
        tile_kernel[(1,)](*[TensorDescriptor.from_tensor(t, [8, 8]) for t in (x * 2, out)])
        return out

    x = target.randn(8, 8)
    assert_close(target.compile(function)(x), x * 2 + 1)


guessing = triton.heuristics({"BLOCK": lambda given: 8 if given["count"] < 64 else 64})(add_kernel)


class Add(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return add(x, x, BLOCK=8, num_warps=2)

    @staticmethod
    def backward(context, gradient):
        return add(gradient, context.saved_tensors[0], guessing)


def test_kernels_in_both_passes_of_an_autograd_function(target):
    def function(x):
        return Add.apply(x.sin()).square().sum()

    x = target.randn(20).requires_grad_()
    found = torch.autograd.grad(target.compile(function)(x), x)
    assert_close(found, torch.autograd.grad(function(x), x))


@torch.library.triton_op("mlc_user::triton_add", mutates_args=())
def triton_add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return add(x.cos(), y, torch.library.wrap_triton(add_kernel), BLOCK=16)


triton_add.register_autograd(lambda _, gradient: (triton_add(gradient, gradient), gradient))


def test_a_triton_op_is_opened_up(target):
    def function(x, y):
        return triton_add(x.sin(), y).square().sum()

    arguments = [target.randn(20).requires_grad_() for _ in range(2)]
    expected = torch.autograd.grad(function(*arguments), arguments)
    for compiled in target.compile(function), target.export(function, *arguments):
        assert_close(torch.autograd.grad(compiled(*arguments), arguments), expected)
    report = target.explain(function, *arguments)
    assert report.kernels[0].torch_ops == ("aten.sin", "aten.cos")
    assert report.library_calls[-1].op == "triton.add_kernel" and len(report.kernels) == 2
