"""The memory that CUDA graphs hold, and when they give it back."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from replays import (
    MARKS,
    about_pools,
    close,
    inference,  # noqa: F401
    memory,
    replayed,
    stack,
    warmed,
)
from torch import nn

import torch_mlc

pytestmark = MARKS


@about_pools
def test_the_allocator_is_told_of_a_capture_even_of_one_that_is_spoilt(launches, monkeypatch):
    def model(x):
        return second(torch.histc(first(x), 64)[None] / 64)

    monkeypatch.setattr("torch_mlc.torch_private.cuda.MUST_ANNOUNCE_CAPTURES", True)
    ended, end = [], torch.cuda.CUDAGraph.capture_end
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", lambda g: ended.append(end(g)))
    first, second, x = stack(), stack(), torch.randn(64, 64)
    compiled = warmed(model, x)
    assert torch.equal(compiled(x), torch_mlc.compile(model, (x,))(x))
    assert replayed(launches, 2) and len(ended) > 2
    held, spare = memory()[1], torch.randn(1 << 26)
    del spare
    assert memory()[1] == held


@about_pools
def test_graphs_outlive_the_users_memory_pool(launches):
    def model(x, w):
        return F.conv2d(x.relu(), w, groups=2).relu().amax((2, 3))

    x, w, pool = torch.randn(32, 64, 64, 64), torch.randn(64, 32, 1, 1), torch.cuda.MemPool()
    compiled = torch_mlc.compile(model, (x, w))
    with torch.cuda.use_mem_pool(pool):
        for _ in range(3):
            compiled(x, w)
    del pool
    memory()
    launches.clear()
    bystanders = [torch.zeros_like(x) for _ in range(4)]
    close(compiled(x, w), model(x, w))
    assert replayed(launches)
    assert not any(tensor.any() for tensor in bystanders)


@pytest.mark.parametrize("groups", [1, 2], ids=["in_the_arena", "allocated_by_the_library"])
def test_peak_memory_is_that_of_the_values_alive_together(launches, groups):
    """The slack is less than one more tensor, let alone a second set for the graphs."""

    def model(x, w):
        x = x.relu()
        for _ in range(4):
            x = (F.conv2d(F.conv2d(x, w, groups=groups).relu(), w, groups=groups) + x).relu()
        return x.amax((2, 3))

    x = torch.randn(64, 128, 64, 64, dtype=torch.float16).to(memory_format=torch.channels_last)
    w = torch.randn(128, 128 // groups, 1, 1, dtype=torch.float16) / 16
    inputs = [x, x, x + 1, x, x + 2, x + 3, x]  # It stays put, and then moves.
    expected = [model(given, w) for given in inputs]
    warmed(stack(), torch.randn(8, 64))  # Makes the workspaces, which all graphs share.
    compiled = torch_mlc.compile(model, (x, w))
    allocated, reserved = memory()
    torch.cuda.reset_peak_memory_stats()
    launches.clear()
    for given, want in zip(inputs, expected, strict=True):
        torch.testing.assert_close(compiled(given, w), want, rtol=0.02, atol=0.02)
    assert replayed(launches)
    # A block's input, and the two ends of a convolution. The arena lasts for the whole run, so the
    # first input is one more where the others are not in it.
    bound = (3.5 if groups == 1 else 4.5) * x.nbytes
    assert torch.cuda.max_memory_allocated() - allocated < bound
    assert torch.cuda.max_memory_reserved() - reserved < bound


def test_calls_leak_nothing():
    model, x = stack(), torch.randn(8, 64)
    compiled = warmed(model, x)
    before = memory()
    for _ in range(10_000):
        compiled(x)
    assert memory() == before


def test_memory_is_freed_with_the_compiled_object():
    model = nn.Sequential(nn.ReLU(), nn.Conv2d(8, 8, 1), nn.GELU(), nn.Linear(64, 64), nn.Tanh())
    x = torch.randn(32, 8, 64, 64)
    warmed(model, x)
    before = memory()
    for _ in range(50):
        warmed(model, x)
    assert memory() == before


def test_out_of_memory_is_torchs_error_and_the_next_call_works():
    model, x = stack(), torch.randn(1 << 18, 64)
    compiled = torch_mlc.compile(model, (x,))
    _, reserved = memory()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((reserved + x.nbytes // 2) / total)
    fillers = []
    try:
        with contextlib.suppress(torch.OutOfMemoryError):  # A segment in use may have room left.
            while True:
                fillers.append(torch.empty_like(x))
        for _ in range(3):
            with pytest.raises(torch.OutOfMemoryError):
                compiled(x)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    for _ in range(3):
        close(compiled(x), model(x))
