"""Rows of odd width start at every alignment, so weights are slid to meet each row's tile."""

import re

import pytest
import torch
import torch.nn.functional as F
from tools.accuracy import compare_runs

import torch_mlc
from torch_mlc import compiler
from torch_mlc.runtime.executable import Executable
from torch_mlc.targets.description import find_target

BF16, F32 = torch.bfloat16, torch.float32


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def biased_softmax(x, weight, bias):
    return (x + bias).softmax(-1) * weight


def with_schedule(target, function, arguments, schedule):
    """The compiled function, with the schedule of its one kernel replaced."""
    name = "sim" if target.name == "sim" else "sm_{}{}".format(*torch.cuda.get_device_capability())
    fused = torch_mlc.compile(function, arguments, target=name).ir("fused")
    edited, count = re.subn("(?<=#mlc.schedule<)[^>]*", schedule, fused)
    assert count == 1
    run = Executable(compiler.compile_plan(edited, find_target(name)), target.device)
    return lambda *values: run(values)[0]


@pytest.fixture
def gpu(target):
    if target.name == "cpu":
        pytest.skip("a CPU's accesses need no alignment")
    return target


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "schedule"),
    [
        (BF16, BF16, "[1, 256], [1, 32], [1, 8]"),
        (BF16, BF16, "[8, 64], [4, 8], [1, 8]"),
        (BF16, BF16, "[1, 256], [1, 64], [1, 2]"),
        (BF16, F32, "[1, 256], [1, 32], [1, 8]"),
        (BF16, torch.int8, "[1, 256], [1, 32], [1, 8]"),
        (F32, torch.float64, "[1, 128], [1, 32], [1, 4]"),
        (F32, torch.bool, "[2, 256], [2, 32], [1, 4]"),
    ],
    ids=str,
)
def test_each_shift_of_each_operand(gpu, dtype, weight_dtype, schedule):
    """Small integers add up exactly. The simulator faults on a read outside a buffer."""

    def function(x, whole, long, short):
        weights = whole.double() + long[5:256].double() + F.pad(short, (3, 6)).double()
        return x.amax(-1, keepdim=True) + x * weights.to(x.dtype)

    weights = [gpu.randint(0, 20, size).to(weight_dtype) for size in (251, 300, 242)]
    arguments = gpu.randint(-3, 4, 19, 251).to(dtype), *weights
    result = with_schedule(gpu, function, arguments, schedule)(*arguments)
    torch.testing.assert_close(result, function(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "width", "dtype"),
    [(layer_norm, 3001, F32), (layer_norm, 100003, BF16), (biased_softmax, 30001, F32)],
)
def test_only_the_ends_of_a_row_are_read_by_elements(function, width, dtype):
    arguments = [torch.empty(shape, dtype=dtype) for shape in ((1000, width), width, width)]
    compiled = torch_mlc.compile(function, arguments, target="sm_90")
    gpu_level = compiled.ir("gpu")
    assert "scf.for" not in gpu_level
    loads = re.findall(rf"vector.load .* memref<{width}x\w+>, vector<(\d+)x", gpu_level)
    assert sum(int(size) for size in loads if size != "1") > 2 * loads.count("1")


@pytest.mark.parametrize(
    ("function", "rows", "width", "dtype"),
    [
        (layer_norm, 44, 50257, BF16),
        (layer_norm, 31, 70001, BF16),
        (biased_softmax, 17, 130001, F32),
    ],
)
def test_rows_kept_in_shared_memory_and_registers(gpu, function, rows, width, dtype):
    arguments = [gpu.randn(*shape, dtype=dtype) for shape in ((rows, width), (width,), (width,))]
    assert compare_runs(gpu.compile(function, generated=True), function, arguments) is None


@pytest.mark.usually_on("sim")
def test_an_index_that_wraps_within_a_shifted_tile(gpu):
    def function(x, y, weight):
        return ((x * weight).view(8, 3) + y).softmax(-1)

    arguments = [gpu.randn(*shape, dtype=BF16) for shape in ((3, 8), (8, 3), (8,))]
    compiled = with_schedule(gpu, function, arguments, "[8, 16], [8, 2], [1, 8]")
    gpu.check(function, *arguments, compiled=compiled)
