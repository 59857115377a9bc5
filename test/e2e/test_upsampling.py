"""Upsampling by a whole factor is a view. Any other is a look-up."""

import pytest
import torch
import torch.nn.functional as F

import torch_mlc

aten = torch.ops.aten


def index_by(*numbers):
    return lambda x: aten._unsafe_index(x, [None, None, torch.tensor(numbers, device=x.device)])


CASES = {
    "double": (lambda x: F.interpolate(x, scale_factor=2), True),
    "two factors": (lambda x: F.interpolate(x, (9, 5), mode="nearest-exact"), True),
    "one axis": (lambda x: F.interpolate(x[0], scale_factor=7), True),
    "a half more": (lambda x: F.interpolate(x, scale_factor=(2, 1.5)), False),
    "a whole size by another step": (lambda x: F.interpolate(x, scale_factor=(2, 3.19)), False),
    "smaller": (lambda x: F.interpolate(x, (3, 2)), False),
    "in turns": (index_by(0, 1, 2, 0, 1, 2), False),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.usually_on("cpu")
def test_it_matches_eager(target, name):
    x = target.randn(2, 6, 3, 5).to(memory_format=torch.channels_last)
    target.check(lambda x: CASES[name][0](x) + 1, x, generated=True)


@pytest.mark.parametrize("name", CASES)
def test_only_whole_factors_need_no_look_up(name):
    function, is_view = CASES[name]
    compiled = torch_mlc.compile(function, (torch.empty(2, 6, 3, 5),), target="sm_90")
    assert ("tensor.extract" not in compiled.ir("linalg")) == is_view
