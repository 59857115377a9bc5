"""The strategies that only a CPU has, at the sizes that bring them in."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import torch_mlc
from torch_mlc.plan import LibraryCall
from torch_mlc.runtime import devices
from torch_mlc.targets.description import find_target

LINEAR = "mkldnn._linear_pointwise.default"
needs_onednn = pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason="this build of torch lacks oneDNN"
)


def checked(host, function, *arguments, **options):
    compiled = torch_mlc.compile(function, arguments, **options)
    host.check(function, *arguments, compiled=compiled)
    return compiled


def calls_of(compiled):
    return [step.function for step in compiled.inference.plan.steps if type(step) is LibraryCall]


def test_a_result_that_bypasses_the_cache_is_whole(host):
    def function(x, y):
        y.mul_(x[1:])  # An argument may have any alignment, and is in the cache already.
        return x[1:] + y

    x, y = torch.randn(2_500_002), torch.randn(2_500_002)[1:]
    code = checked(host, function, x, y).ir("vector")
    assert code.count("nontemporal") == 1 and "memref.prefetch" in code


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool], ids=str)
def test_ragged_transposes_take_no_gather(host, dtype):
    x, y = (host.randint(0, 99, *shape).to(dtype) for shape in ((75, 133), (133, 75)))
    assert "gather" not in checked(host, lambda x, y: x * y.T, x, y).ir("vector")


def test_odd_rows_are_read_as_vectors(host):
    x, scale = torch.randn(2, 5, 7, 37), torch.randn(5, 1, 1)
    for function in (lambda x, y: F.pad(x * y, (1, 2)), lambda x, y: x[..., ::3] + y):
        code = checked(host, function, x, scale).ir("vector")
        assert "maskedload" in code and "vector.gather" not in code


def test_long_sums_down_columns_stay_accurate(host):
    checked(host, lambda x: (x.sum(0), x[:, :5].mean(0), x.cumsum(0)), torch.rand(9001, 33) + 1)


@needs_onednn
@pytest.mark.parametrize("slows_mkl", [False, True])
def test_products_go_to_the_faster_library(host, monkeypatch, slows_mkl):
    def function(x, weight, bias):
        faster = F.linear(x, weight, bias), x @ weight[:256].contiguous()
        return faster, x[:2] @ weight.T, torch.addmm(bias, x, weight.T, beta=2), x.T @ x

    target = replace(find_target("cpu"), is_amd=True, slows_mkl=slows_mkl)
    monkeypatch.setattr(devices, "find_target", lambda name: target)
    arguments = torch.randn(65, 256), torch.randn(300, 256), torch.randn(300)
    assert calls_of(checked(host, function, *arguments)).count(LINEAR) == 2 * slows_mkl
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        assert LINEAR not in calls_of(torch_mlc.compile(function, arguments))


@pytest.mark.parametrize("is_amd", [False, True])
def test_a_flat_product_is_transposed(host, monkeypatch, is_amd):
    def function(x, weight, bias):
        turned = F.linear(x, weight, bias), F.layer_norm(F.linear(x[1:], weight[3:]), (298,))
        deep = F.linear(x.repeat(1, 2), weight.repeat(1, 2))
        return turned, deep, F.linear(x, weight[:200]), x @ weight.T.contiguous()

    target = replace(find_target("cpu"), is_amd=is_amd, slows_mkl=False)
    monkeypatch.setattr(devices, "find_target", lambda name: target)
    compiled = checked(host, function, *map(torch.randn, ((53, 520), (301, 520), (301,))))
    calls = [step for step in compiled.inference.plan.steps if type(step) is LibraryCall]
    assert sum("transposed matmul" in call.reason for call in calls) == 2 * is_amd


def test_deep_sums_keep_eagers_accuracy(host):
    def function(x, weight, image, filters):
        return F.linear(x, weight), F.conv2d(image, filters), F.conv2d(image, filters[..., :1, :1])

    shapes = (128, 3072), (768, 3072), (1, 1024, 14, 14), (64, 1024, 3, 3)
    checked(host, function, *map(torch.randn, shapes))
    checked(host, F.linear, torch.randn(8, 16384), torch.randn(256, 16384))


@needs_onednn
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("changes", [False, True], ids=["fixed", "symbolic"])
def test_a_window_of_one_is_a_product(host, layout, changes):
    def function(x, weight, bias):
        return F.conv2d(x[1:], weight, bias, stride=(2, 3)).relu(), F.conv2d(x[1:], weight)

    x = torch.randn(4, 128, 27, 31).contiguous(memory_format=layout)
    weight, bias = torch.randn(96, 128, 1, 1), torch.randn(96)
    shapes = ({0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}, None, None)
    compiled = checked(host, function, x, weight, bias, dynamic_shapes=shapes if changes else None)
    assert calls_of(compiled) == [LINEAR] * 2
    if changes:
        other = torch.randn(3, 128, 8, 31).contiguous(memory_format=layout)
        host.check(function, other, weight, bias, compiled=compiled)


def test_a_function_of_a_row_is_computed_once(host):
    def function(x):
        return F.layer_norm(F.gelu(x), x.shape[1:]).softmax(1)

    for columns, exponentials in ((1001, 1), (140_001, 2)):  # The second is too long for the stack.
        tiled = checked(host, function, torch.randn(17, columns)).ir("tiled")
        assert tiled.count("math.exp") == exponentials
        assert (tiled.count("math.erf") == 1) == (exponentials == 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.flip(1),
        lambda x: F.pad(x.repeat_interleave(2, 1), (3, 2)),
        lambda x: torch.stack([x[:, 1::2], -x[:, ::2]], 2),
        lambda x: F.embedding(torch.arange(9).square() % 23, x),
    ],
)
def test_elements_that_lie_close_are_not_gathered(host, function):
    assert "vector.gather" not in checked(host, function, torch.randn(23, 128)).ir("vector")


@pytest.mark.parametrize("step", [2, 3])
def test_every_vector_has_a_length_that_llvm_gets_right(host, step):
    code = checked(host, lambda x: x[:, ::step] + 1, torch.randn(23, 601)).ir("vector")
    assert {int(length).bit_count() for length in re.findall(r"vector<(\d+)x", code)} == {1}


@pytest.mark.parametrize("width", [5, 11, 49])
def test_vectors_that_span_the_ends_of_rows(host, width):
    checked(host, lambda x: (x.softmax(1), x.roll(3, 2)), torch.randn(7, 6, width))


@pytest.mark.parametrize("width", [1, 64, 100])
def test_scatters_of_whole_rows(host, width):
    def function(x, index, rows):
        return x.index_add(0, index, rows), x.index_copy(0, index[:3], rows[:3])

    index = torch.tensor([4, 0, 5, 4, 4, 1, 2])
    checked(host, function, torch.randn(6, width), index, torch.randn(7, width))
