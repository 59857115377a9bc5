"""Where layouts meet in one kernel, the cost model may store a value in another."""

import pytest
import torch
import torch.nn.functional as F

import torch_mlc
from torch_mlc.compiler import compile_plan, ir_at
from torch_mlc.jit import variant_builder
from torch_mlc.passes.fusion import layouts
from torch_mlc.targets.description import find_target


def last(x):
    return x.to(memory_format=torch.channels_last)


def upsampled(x):
    return F.interpolate(x, scale_factor=4, mode="bilinear").contiguous()


def copies_of(function, *arguments):
    linalg = torch_mlc.compile(function, arguments, target="sm_90").ir("linalg")
    return ir_at(linalg, find_target("sm_90"), "fused").count("mlc.apart")


def test_a_few_long_columns_are_split_though_they_are_read_again():
    x = last(torch.empty(3, 640, 160, 160, dtype=torch.bfloat16))
    compiled = torch_mlc.compile(lambda x: x * x.mean((2, 3), keepdim=True), (x,), target="sm_90")
    assert compiled.inference.plan.steps[0].kernel.blocks.hint >= find_target("sm_90").processors


def test_a_long_row_that_lies_crosswise_is_copied():
    def function(x, y):
        return (x - y * (x * y).mean((2, 3), keepdim=True)).contiguous()

    x = torch.empty(5, 128, 76, 76, dtype=torch.bfloat16)
    assert (copies_of(function, x, last(x)), copies_of(function, x, x.clone())) == (1, 0)


def biased(q, k, bias):
    return (q @ k.mT + bias.permute(2, 0, 1)).exp()


@pytest.mark.usually_on("sim")
def test_an_epilogues_scattered_operand_is_copied_if_each_batch_reads_it(target):
    q, k = target.randn(2, 4, 4, 256, 16, dtype=torch.bfloat16) / 2
    bias = target.randn(256, 256, 4, dtype=torch.bfloat16)
    target.check(biased, q, k, bias)
    q, k, bias = (each.cpu() for each in (q, k, bias))
    by_keys, for_one = bias.permute(2, 0, 1).contiguous().permute(1, 2, 0), bias.repeat(1, 1, 4)
    assert copies_of(biased, q, k, bias) == 1
    assert copies_of(biased, q, k, by_keys) == 0
    assert copies_of(biased, q.flatten(0, 1), k.flatten(0, 1), for_one) == 0


def test_a_kernel_that_transposes_well_is_left_alone():
    x = torch.empty(8, 64, 64, 64)
    assert copies_of(torch.add, x, last(x)) == 0


@pytest.mark.usually_on("sim")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: upsampled(y),
        lambda x, y: F.max_pool2d(y, 2).contiguous() + x[..., ::2, ::2],
        lambda x, y: (F.group_norm(z := x * y, 1) + z.softmax(1), y.add_(1)),
    ],
    ids=["gather", "result", "norms"],
)
def test_any_choice_gives_the_same_result(target, function, monkeypatch):
    """Here every change seems to pay."""
    monkeypatch.setattr(layouts, "_MIN_POINTS", 0)
    monkeypatch.setattr(layouts, "_NEAR", 0)
    monkeypatch.setattr(layouts, "TIE", -100)
    monkeypatch.setattr(  # Worker processes would not see that.
        variant_builder, "plans_for", lambda sources, t: [compile_plan(s, t) for s in sources]
    )
    x = target.randn(1, 32, 10, 12)
    arguments = x, last(target.randn(*x.shape))
    assert copies_of(function, *(each.cpu() for each in arguments))
    target.check(function, *arguments)


@pytest.mark.usually_on()
@pytest.mark.parametrize("channels", [16, 48, 80])
def test_a_transposition_takes_whole_pixels(target, channels):
    x = target.randn(7, 100, 100, channels).permute(0, 3, 1, 2)
    target.check_generated(lambda x: x.relu().contiguous(), x)
