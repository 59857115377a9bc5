"""Faults planted in the compiler's own kernels are reported through `target="sim"`."""

import dataclasses
import re

import pytest
import torch

import torch_mlc
from torch_mlc.plan import Launch
from torch_mlc.runtime.executable import Executable
from torch_mlc.simulator.threads import KernelFault


@pytest.fixture(scope="module")
def rows():
    return torch.randn(3, 1001, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def plan(rows):
    return torch_mlc.compile(lambda x: x.softmax(-1), (rows,), target="sim").inference.plan


def run_edited(plan, rows, pattern="", replacement="", more_blocks=0):
    (launch,) = (step for step in plan.steps if isinstance(step, Launch))
    text, count = re.subn(pattern, replacement, launch.kernel.binary.decode())
    assert count
    blocks = launch.kernel.blocks + more_blocks
    kernel = dataclasses.replace(launch.kernel, binary=text.encode(), blocks=blocks)
    steps = [dataclasses.replace(s, kernel=kernel) if s is launch else s for s in plan.steps]
    return Executable(dataclasses.replace(plan, steps=tuple(steps)), rows.device)([rows])[0]


def test_the_kernel_as_compiled_is_clean(plan, rows):
    torch.testing.assert_close(run_edited(plan, rows), rows.softmax(-1))


@pytest.mark.parametrize(
    ("edit", "report"),
    [
        ({"pattern": r"gpu\.barrier.*"}, r"block \d, thread \d+: racing read .* shared memory"),
        ({"pattern": "alignment = 4", "replacement": "alignment = 16"}, ": misaligned read"),
        ({"more_blocks": 1}, r"block 3, thread \d+: out-of-bounds read"),
        ({"more_blocks": -1}, r"no thread wrote element \[2, 0\]"),
    ],
)
def test_planted_fault(plan, rows, edit, report):
    name = next(step.kernel.name for step in plan.steps if isinstance(step, Launch))
    with pytest.raises(KernelFault, match=f"{name}.*{report}"):
        run_edited(plan, rows, **edit)


def test_arguments_can_still_be_resized():
    x = torch.ones(4, dtype=torch.bfloat16)
    assert torch_mlc.compile(torch.neg, (x,), target="sim")(x).tolist() == [-1] * 4
    assert x.resize_(4096).numel() == 4096
