"""Functions that write to their arguments."""

import pytest
import torch

pytestmark = pytest.mark.usually_on("sim")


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
    y.chunk(2, -1)[0].mul_(3)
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
    product = x.t().cummax(0).values
    x.masked_fill_(y > 0, 0)
    return product, x.cummax(1).values


def scatter_then_read(x, y):
    rows = torch.arange(2, device=x.device) * 3
    x.index_add_(0, rows, y[:2])
    return x.sum(0), x[1:].cummax(1).values


def scatter_to_a_copy(x, y):
    rows, shared = torch.arange(2, device=x.device), x + 1
    return shared.index_fill(0, rows, 5), shared.index_copy(0, rows + 1, y[:2]) * shared, shared


def masked(x, y):
    x[y > 0] = 3


def through_expand(x, y):
    x.div_(y * 0).expand(1, -1, -1).copy_(y)


def out_argument(x, y):
    torch.add(x, 1, out=y)
    return y.unsqueeze(0)


PROGRAMS = [whole, nothing_returned, swap, regions, through_views, shift, transpose, scatter]
PROGRAMS += [read_by_a_library_call, scatter_then_read, scatter_to_a_copy, masked, through_expand]
PROGRAMS += [out_argument]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.usually_on("cpu", "sim")
def test_writes(target, program):
    compiled = target.compile(program)
    x, y = (target.randint(-9, 9, 6, 700).float() for _ in range(2))
    target.check(program, x, y, compiled=compiled)


@pytest.mark.parametrize("program", [whole, swap, regions])
def test_writes_through_export(target, program):
    x, y = (target.randint(-9, 9, 6, 20).float() for _ in range(2))
    target.check(program, x, y, compiled=target.export(program, x, y))


@pytest.mark.parametrize("program", [whole, regions, scatter, scatter_then_read])
def test_a_write_to_a_view_spares_the_rest_of_its_base(target, program):
    base, y = target.randint(-9, 9, 45, 8).float(), target.randint(-9, 9, 6, 20).float()
    expected = base.clone()
    eager = program(expected.t()[1:7, 3:43:2], y.clone())
    ours = target.compile(program)(base.t()[1:7, 3:43:2], y)
    torch.testing.assert_close((ours, base), (eager, expected), rtol=0, atol=0)


def test_partial_and_overlapping_writes_need_no_library_call(target):
    def overlapping(written, read):
        written.sub_(read.sum())
        return read * 2

    target.check(shift, target.randn(3, 50), target.randn(2, 2), generated=True)
    base = target.randint(-9, 9, 7, 10).float()
    target.check(overlapping, base[1:6:2, 2:9:3].t(), base[2:5], generated=True)


def test_a_result_with_gaps_keeps_them(target):
    def function(x, row):
        return x.select_scatter(row, 0, 1), x.slice_scatter(x[:, :1] * 2, 1, 1, 2).sort().values

    target.check(function, target.randn(6, 11)[1::2, 2::3], target.randn(3))


def test_as_strided_counts_from_the_storage_of_each_call(target):
    def function(x):
        return x.as_strided((2, 3), (1, 2), 4) + 1, x.as_strided((2, 2), (3, 1)) + 1

    pool, compiled = target.randn(30), target.compile(function)
    for start in (0, 4, 8):
        target.check(function, pool[start : start + 12], compiled=compiled)


def test_views_of_a_base_that_is_not_an_argument(host):
    def function(written, read):
        written.add_(1)
        return read * 2

    base = host.randn(12)
    views = base.view(4, 3), base[2:]
    host.check(function, *views, compiled=host.export(function, *views))


def test_a_result_does_not_share_the_argument_that_it_was_copied_to(target):
    def function(x, rows):
        new = x.index_fill(0, rows, 1)
        x.copy_(new)
        return new[1:]

    x = target.randn(4, 3)
    result = target.compile(function)(x, target.tensor([2]))
    x.zero_()
    assert result[1].eq(1).all()


def test_a_write_through_unfold_is_refused_where_tracing_loses_elements(host):
    def function(x):
        x.unfold(0, 2, 2).add_(1)

    host.check(function, host.randn(6))
    with pytest.raises(Exception, match="writes to a view made by `unfold`"):
        host.compile(function)(host.randn(5))


def test_deterministic_algorithms_leave_unordered_scatters_to_pytorch(host):
    arguments = host.randn(4), 0, host.tensor([1, 1]), host.randn(2)
    assert not host.explain(torch.scatter_add, *arguments).library_calls
    torch.use_deterministic_algorithms(True)
    try:
        (call,) = host.explain(torch.scatter_add, *arguments).library_calls
    finally:
        torch.use_deterministic_algorithms(False)
    assert "deterministic" in call.reason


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
    assert len(report.kernels) == 1 and not report.library_calls
