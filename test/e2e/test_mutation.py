"""Functions that write to their arguments."""

import pytest
import torch


def whole(x, y):
    before = x * 2
    x.add_(y).relu_()
    return before, x.sum(1)


def nothing_returned(x, y):
    y.copy_(x)
    x.zero_()


def swap(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)
    return kept


def regions(x, y):
    x[1] = y[0]
    x[2:, 5::3] *= 2
    y[:, -1].fill_(7)
    return x.t()


def through_views(x, y):
    x.t()[3:9].mul_(y.t()[:6])
    x.diagonal().zero_()
    y.view(-1)[::7] = 1
    return x + y


def shift(x, y):
    x[:, 1:] = x[:, :-1].clone()
    y.copy_(y.flip(0, 1))


def transpose(x, y):
    corner = x[:, :6]
    corner.copy_(corner.t().clone())
    y.sub_(y.amax(0))


def scatter(x, y):
    rows = torch.arange(2, device=x.device) * -3 - 1
    x[rows] = y[:2]
    y.index_copy_(0, rows + 5, x[:2] * 2)
    return x.sum(0)


def read_by_a_library_call(x, y):
    product = x.t().cumsum(0)
    x.masked_fill_(y > 0, 0)
    return product, x.cumsum(1)


def out_argument(x, y):
    torch.add(x, 1, out=y)
    return y.unsqueeze(0)


PROGRAMS = [whole, nothing_returned, swap, regions, through_views, shift, transpose, scatter]
PROGRAMS += [read_by_a_library_call, out_argument]


@pytest.mark.parametrize("program", PROGRAMS)
def test_writes(target, program):
    compiled = target.compile(program)
    x, y = (target.randint(-9, 9, 6, 700).float() for _ in range(2))
    target.check(program, x, y, compiled=compiled)


@pytest.mark.parametrize("program", [whole, swap, regions])
def test_writes_through_export(target, program):
    x, y = (target.randint(-9, 9, 6, 20).float() for _ in range(2))
    target.check(program, x, y, compiled=target.export(program, x, y))


@pytest.mark.parametrize("program", [whole, regions, scatter])
def test_a_write_to_a_view_spares_the_rest_of_its_base(target, program):
    base, y = target.randint(-9, 9, 45, 8).float(), target.randint(-9, 9, 6, 20).float()
    expected = base.clone()
    program(expected.t()[1:7, 3:43:2], y.clone())
    target.compile(program)(base.t()[1:7, 3:43:2], y)
    assert torch.equal(base, expected)


@pytest.mark.parametrize("way", ["dynamo", "export"])
def test_overlapping_arguments_see_each_others_writes(target, way):
    def function(written, read):
        before = read + 1
        written.mul_(3)
        return before, read - 1

    pool, left, right = target.randn(30), target.randn(10), target.randn(10)
    compiled = target.compile(function) if way == "dynamo" else target.export(function, left, right)
    calls = [(left, right), (pool[:10], pool[4:14]), (pool[8:18], pool[1:11]), (left, left)]
    for written, read in (*calls, (pool[:10], pool[20:]), (left, right)):
        target.check(function, written, read, compiled=compiled)


def test_a_write_counts_as_a_new_version(target):
    """Autograd relies on it, to refuse a gradient whose saved tensor has changed."""
    weight, x = target.randn(5).requires_grad_(), target.randn(5)
    loss = (weight * x).sum()
    target.compile(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_one_row_of_a_cache_is_written_without_the_others(target):
    def by_slice(cache, row):
        cache[5] = row * 2

    def by_index(cache, row, position):
        cache.index_copy_(0, position, row[None])

    cache, row = target.randn(1000, 16), target.randn(16)
    compiled = target.export(by_slice, cache, row)
    target.check(by_slice, cache, row, compiled=compiled)
    assert "1000" not in compiled.ir("fused").split("@main")[0]
    report = target.explain(by_index, cache, row, target.tensor([5]))
    assert not report.kernels
    assert [call.op for call in report.library_calls] == ["aten.index_copy_.default"]
