"""On a GPU, a large half-precision product of unaligned width runs as two aligned ones."""

import pytest
import torch
import torch.nn.functional as F

import torch_mlc


@pytest.mark.parametrize("has_bias", [False, True])
def test_an_unaligned_product(target, has_bias):
    shapes = [(256, 1024), (4101, 1024), (4101,)][: 2 + has_bias]
    arguments = [target.randint(-1, 2, *shape, dtype=torch.bfloat16) for shape in shapes]
    compiled = target.export(F.linear, *arguments)
    assert len(target.explain(F.linear, *arguments).library_calls) == 1 + (target.name != "cpu")
    target.check(F.linear, *arguments, compiled=compiled)


@pytest.mark.parametrize(
    ("rows", "columns", "dtype"),
    [(256, 4104, torch.bfloat16), (1, 50257, torch.bfloat16), (256, 4101, torch.float32)],
)
def test_other_products_stay_whole(rows, columns, dtype):
    arguments = [torch.empty(size, 1024, dtype=dtype) for size in (rows, columns)]
    assert len(torch_mlc.explain(F.linear, arguments, target="sm_90").library_calls) == 1
