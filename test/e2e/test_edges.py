"""The ends of the GPU's ranges."""

import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA GPU")


def compiled(function):
    return torch.compile(function, backend="mlc", options={"library_calls": False}, dynamic=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 3 + 1,
        lambda x: x.amax(1),
        lambda x: x.amin(0),
        lambda x: x.sum(dtype=torch.uint8),
        lambda x: x.t().contiguous(),
        lambda x: x[torch.tensor([0, 65599, -2], device=x.device)],
        lambda x: x.flatten()[2**31 - 5 : 2**31 + 5] + 1,
    ],
    ids=["pointwise", "rows", "columns", "whole", "transpose", "gather", "slice"],
)
def test_cuda_tensors_of_more_than_2_31_elements(function):
    """There are also more rows than a grid's y or z could count."""
    x = torch.randint(1, 200, (65600, 32771), dtype=torch.uint8, device="cuda")
    x[-1, -1], x[-1, 0] = 255, 0
    assert x.numel() > 2**31
    assert torch.equal(compiled(function)(x), function(x))
    del x
    torch.cuda.empty_cache()


@pytest.mark.parametrize("access", ["x[i]", "x.index_put((i,), x[:2] + 1)"])
def test_a_cuda_index_out_of_range_asserts_on_the_device(access):
    """An assertion ends the CUDA context, as in eager, so this takes a process of its own."""
    program = f"""
import torch
x, i = torch.ones(4, 8, device="cuda"), torch.tensor([1, 3], device="cuda")
run = torch.compile(lambda x, i: {access}, backend="mlc", options={{"library_calls": False}})
print("first", run(x, i).sum().item(), flush=True)
print("second", run(x, i + 1).sum().item())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "first" in result.stdout and "second" not in result.stdout
    assert "device-side assert" in result.stderr
    assert "index out of range" in result.stdout + result.stderr
