"""Bags of any size, and sums in a fixed order."""

import re

import pytest
import torch
import torch.nn.functional as F

import torch_mlc
from torch_mlc.report import report_of


def generated(target, function, *arguments):
    compiled = torch_mlc.compile(function, arguments, **target.options)
    target.check(function, *arguments, compiled=compiled)
    assert not report_of(compiled.inference.plan).library_calls
    return compiled


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("has_last", [False, True])
def test_bags_of_any_size(target, mode, padding, has_last):
    def function(ids, table, offsets):
        settings = {"mode": mode, "padding_idx": padding, "include_last_offset": has_last}
        return F.embedding_bag(ids, table, offsets, **settings).relu() - 1

    ids, offsets = target.randint(0, 7, 41), [0, 0, 1, 2, 11, 11, 36, 41] + [41] * has_last
    ids[0] = 3
    generated(target, function, ids, target.randn(7, 24), target.tensor(offsets))


def test_weighted_bags_before_a_norm(target):
    def function(ids, table, offsets, weights):
        bags = F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights)
        return F.layer_norm(bags, (13,))

    ids, offsets = target.randint(0, 50, 90).int(), target.tensor([0, 7, 8, 60]).int()
    table, weights = (target.randn(*n, dtype=torch.bfloat16) for n in [(50, 13), (90,)])
    generated(target, function, ids, table, offsets, weights)


@pytest.mark.parametrize("target", ["cpu", "sim"], indirect=True)  # A GPU would not recover.
@pytest.mark.parametrize("offsets", [[0, 5, 3], [0, 3, 9]], ids=["falling", "beyond"])
def test_bad_offsets_are_an_error(target, offsets):
    arguments = target.randint(0, 7, 8), target.randn(7, 4), target.tensor([0, 1, 2])
    compiled = torch_mlc.compile(F.embedding_bag, arguments, **target.options)
    with pytest.raises((IndexError, RuntimeError), match="out of range"):
        compiled(*arguments[:2], target.tensor(offsets))


@pytest.mark.parametrize(("count", "rows"), [(1, 1), (100, 9), (700, 300), (9000, 3)])
def test_sums_in_a_fixed_order(target, count, rows):
    def function(x, index, values):
        return x.index_put((index,), values * 2, accumulate=True)

    index = target.randint(0, rows, count) - rows // 2
    index[count // 3 : count // 2] = 0
    arguments = target.randn(rows, 4), index, target.randn(count, 4)
    compiled = generated(target, function, *arguments)
    assert torch.equal(compiled(*arguments), compiled(*arguments))
    assert target.name == "cpu" or not re.search("atomic_(add|rmw)", compiled.ir("gpu"))


def test_indices_of_axes_that_lie_apart(target):
    def function(x, first, last, values):
        return torch.ops.aten.index_put(x, [first, None, last], values, True)

    x = target.randn(4, 3, 5)
    x[3] = -0.0
    arguments = x, target.randint(0, 3, 6, 1), target.randint(0, 5, 7), target.randn(7, 3)
    assert generated(target, function, *arguments)(*arguments)[3].signbit().all()


def test_an_embedding_has_the_same_gradient_each_time(target):
    table, ids = target.randn(40, 16).requires_grad_(), target.randint(0, 40, 4, 150)
    ids[:, 100:], incoming = 1, target.randn(4, 150, 16)
    compiled = torch.compile(F.embedding, backend="mlc", options=target.options)
    ours, again, theirs = (
        torch.autograd.grad(embed(ids, table), table, incoming)[0]
        for embed in (compiled, compiled, F.embedding)
    )
    torch.testing.assert_close(ours, theirs)
    assert torch.equal(ours, again)


def test_counts_that_change(target):
    def function(x, index, values):
        return x.index_put((index,), values, accumulate=True)

    compiled = torch.compile(function, backend="mlc", options=target.options, dynamic=True)
    for count, rows in (300, 20), (77, 31), (600, 2):
        arguments = target.randn(rows, 4), target.randint(0, rows, count), target.randn(count, 4)
        target.check(function, *arguments, compiled=compiled)
