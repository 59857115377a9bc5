"""`torch.cond`, the loops, and the other ops that hold graphs."""

import pytest
import torch
from torch._higher_order_ops import hints_wrapper, scan
from torch._higher_order_ops import map as map_rows
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

import torch_mlc

pytestmark = pytest.mark.usually_on("cpu")


def branching(x, w):
    def taken(x):
        return (x @ w).sin() + 1, x.sum(0)

    return torch.cond(x.sum() > 0, taken, lambda x: (x * 3, w[0].exp()), (x + 1,))[0] - 1


def test_each_branch_with_its_gradients(target):
    w = target.randn(4, 4).requires_grad_()
    for compiled in target.compile(branching), target.export(branching, target.randn(3, 4), w):
        for shift in (2, -2, 2):
            x = (target.randn(3, 4) + shift).requires_grad_()
            ours, theirs = compiled(x, w), branching(x, w)
            assert_close(ours, theirs)
            gradients = (
                torch.autograd.grad(y.square().sum(), (x, w), materialize_grads=True)
                for y in (ours, theirs)
            )
            assert_close(*gradients)


def test_the_report_has_the_branches(target):
    report = target.explain(branching, target.randn(3, 4), target.randn(4, 4))
    (call,) = report.library_calls
    assert call.op == "higher_order.cond"
    (_, taken), (name, other) = call.graphs
    assert any("aten.sin" in kernel.torch_ops for kernel in taken.kernels)
    assert other.kernels and not other.library_calls
    assert f"{name}: {len(other.kernels)} kernel" in str(report)


def test_nested_branches_and_changing_sizes(target):
    def function(x):
        def inner(x):
            return torch.cond(x.shape[0] > 4, torch.sin, lambda x: x * x.shape[0], (x,))

        return torch.cond(x.sum() > 0, inner, lambda x: -x, (x,))

    compiled = target.compile(function, dynamic=True)
    for rows, shift in (3, 2), (6, 2), (5, -2):
        x = target.randn(rows, 2) + shift
        assert_close(compiled(x), x.neg() if shift < 0 else x.sin() if rows > 4 else x * rows)


def test_a_loop_of_any_length(target):
    def function(x, limit):
        def body(count, x):
            return count + 1, (x * 1.5).T.contiguous()

        start = limit.new_zeros(()), x
        return torch.while_loop(lambda count, _: count < limit, body, start)[1] + 1

    x = target.randn(3, 3)
    exported = torch_mlc.compile(function, (x, target.tensor(0)), verify=True, **target.options)
    for compiled in target.compile(function), exported:
        for count in (0, 1, 4):
            assert_close(
                compiled(x, target.tensor(count)), (x.T if count % 2 else x) * 1.5**count + 1
            )
    (call,) = target.explain(function, x, target.tensor(0)).library_calls
    assert call.op == "higher_order.while_loop" and len(call.graphs) == 2


def test_scan_and_map(target):
    def function(x):
        _, sums = scan(lambda total, row: (total + row, total + row), torch.zeros_like(x[0]), x)
        return map_rows(lambda row: row.softmax(0), sums)

    x = target.randn(5, 3)  # Not every row is aligned.
    assert_close(target.compile(function)(x), x.cumsum(0).softmax(1))


def test_a_region_is_compiled_once_for_all_its_uses(target):
    @torch.compiler.nested_compile_region
    def layer(x, w):
        return (x * w).tanh()

    def function(x, w):
        return layer(layer(x, w), w).sum()

    arguments = [target.randn(9).requires_grad_() for _ in range(2)]
    found = torch.autograd.grad(target.compile(function)(*arguments), arguments)
    assert_close(found, torch.autograd.grad(function(*arguments), arguments))


def test_another_higher_order_op_is_left_to_pytorch(target):
    def function(x):
        return hints_wrapper(lambda x: x.sin() * 2, (x,), {}, hints={}) + 1

    x = target.randn(9)
    assert_close(target.compile(function)(x), x.sin() * 2 + 1)
    call = target.explain(function, x).library_calls[-1]
    assert call.op == "higher_order.hints_wrapper" and "PyTorch runs it" in call.reason


def test_flex_attention_is_written_out(target):
    def function(q):
        return flex_attention(q, q, q * 2, lambda score, *_: score * 0) + 1

    q = target.randn(1, 2, 16, 16)
    compiled = target.compile(function, generated=True)
    assert_close(compiled(q), 2 * q.mean(2, keepdim=True).expand_as(q) + 1)
