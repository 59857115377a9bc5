"""`torch.library` ops and `autograd.Function`s in a graph."""

import pytest
import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.library import custom_op
from torch.testing import assert_close

import torch_mlc

pytestmark = pytest.mark.usually_on("cpu")

seen = []


@pytest.fixture(autouse=True)
def nothing_seen():
    seen.clear()


@pytest.fixture(params=["v1", "v2"])
def either_wrapper(request):
    """AOTAutograd has two ways to wrap an op that mutates."""
    with torch._inductor.config.patch(enable_auto_functionalized_v2=request.param == "v2"):
        yield


@custom_op("mlc_user::accumulate", mutates_args=["total"])
def accumulate(total: Tensor, x: Tensor) -> Tensor:
    seen.append(total.data_ptr())
    total.mul_(2).add_(x)
    return total.sum() + x


@custom_op("mlc_user::bump", mutates_args=["tensors", "extra"])
def bump(tensors: list[Tensor], extra: Tensor | None, by: float) -> None:
    for tensor in tensors if extra is None else [*tensors, extra]:
        tensor.add_(by)


@custom_op("mlc_user::swap", mutates_args=["first", "second", "spare"])
def swap(first: Tensor, second: Tensor, spare: Tensor | None) -> tuple[Tensor, Tensor]:
    old = first.clone(), second.clone()
    first.copy_(old[1])
    second.copy_(old[0])
    return old


@custom_op("mlc_user::powers", mutates_args=())
def powers(x: Tensor, scale: Tensor | None, count: int) -> list[Tensor]:
    return [x ** (n + 2) * (1 if scale is None else scale) for n in range(count)]


@custom_op("mlc_user::positives", mutates_args=())
def positives(x: Tensor) -> tuple[Tensor, int]:
    return x[x > 0], int((x < 0).sum())


@positives.register_fake
def _(x):
    context = torch.library.get_ctx()
    return x.new_empty(context.new_dynamic_size()), context.new_dynamic_size()


@custom_op("mlc_user::note", mutates_args=())
def note(x: Tensor, label: str) -> None:
    seen.append((label, x.sum().item()))


@custom_op("mlc_user::draw", mutates_args=())
def draw(x: Tensor) -> tuple[Tensor, Tensor]:
    seen.append("drawn")
    return x + len(seen), x - len(seen)


@custom_op("mlc_user::cube", mutates_args=())
def cube(x: Tensor) -> Tensor:
    return (x**3).T.contiguous().T  # Not as its fake says.


@custom_op("mlc_user::jitter", mutates_args=())
def jitter(x: Tensor) -> Tensor:
    return x + torch.rand_like(x)


def strides_op(name, *tags):
    @custom_op(f"mlc_user::{name}", mutates_args=(), tags=tags)
    def op(x: Tensor) -> Tensor:
        seen.append(x.stride())
        return x.clone(memory_format=torch.contiguous_format)

    op.register_fake(lambda x: x.new_empty(x.shape))
    return op


any_strides = strides_op("any_strides")
contiguous_only = strides_op("contiguous_only", torch.Tag.needs_contiguous_strides)

accumulate.register_fake(lambda total, x: torch.empty_like(x))
swap.register_fake(lambda first, second, spare: (first.clone(), second.clone()))
powers.register_fake(lambda x, scale, count: [torch.empty_like(x) for _ in range(count)])
note.register_fake(lambda x, label: None)
draw.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
jitter.register_fake(torch.empty_like)
cube.register_fake(torch.empty_like)
# Not the true gradient, so that only the registered one passes.
cube.register_autograd(
    lambda context, gradient: cube(context.saved_tensors[0]) * gradient,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
note.register_effect(EffectType.ORDERED)
draw.register_effect(EffectType.ORDERED)


def both_ways(target, function, *args):
    return target.compile(function), target.export(function, *args)


def test_lists_and_optional_tensors(target):
    def function(x, scale):
        (square,) = powers(x + 1, None, 1)
        _, third, fourth = powers(square, scale, 3)
        return third - fourth, powers(x, None, 0)

    arguments = target.randn(3, 4), target.randn(4)
    for compiled in both_ways(target, function, *arguments):
        target.check(function, *arguments, compiled=compiled)


def test_results_whose_sizes_depend_on_the_data(target):
    def function(x):
        kept, dropped = positives(x - 1)
        return kept.exp(), x * dropped

    for compiled in both_ways(target, function, target.randn(9)):
        for shift in (0, 2, -9):
            target.check(function, target.randn(9) + shift, compiled=compiled)


def test_an_argument_is_written_where_it_lies(target, either_wrapper):
    def function(cache, x):
        return accumulate(cache, x.sin()) + accumulate(cache, x) * cache

    for compiled in both_ways(target, function, target.randn(6), target.randn(6)):
        for _ in range(4):
            target.check(function, target.randn(6), target.randn(6), compiled=compiled)
        cache = target.randn(6)
        compiled(cache, target.randn(6))
        assert seen[-2:] == [cache.data_ptr()] * 2
    report = target.explain(function, target.randn(6), target.randn(6))
    assert [call.op for call in report.library_calls] == ["mlc_user.accumulate.default"] * 2
    assert len(report.kernels) == 2


def old_value_is_read_later(total, x):
    before = total * 3
    return accumulate(total, x) + before


def old_value_is_a_clone(total, x):
    twin = total.clone()
    accumulate(twin, total)
    return twin - total


def product_is_used_twice(total, x):
    product = total @ total.T
    before = product.cos()
    return accumulate(product, x[:, :3]), before, product


def views_are_written(total, x):
    inner = total.exp()
    accumulate(inner[1], x[0])
    accumulate(total[:, 1:3], x[:, :2])
    accumulate(total.T[0], x[:, 0])
    return inner


def written_before_and_after(total, x):
    total.add_(1)
    result = accumulate(total, x)
    total.mul_(x)
    return result, total[1]


def two_are_written(total, x):
    first, second = swap(total, x, None)
    return first - second * x


def lists_are_written(total, x):
    inner = x.sin()
    bump([total, inner], None, 1.5)
    bump([inner], x, 2.0)
    return inner * total


@pytest.mark.parametrize(
    "function",
    [
        *(old_value_is_read_later, old_value_is_a_clone, product_is_used_twice),
        *(views_are_written, written_before_and_after, two_are_written, lists_are_written),
    ],
)
def test_writes_harm_no_other_value(target, function, either_wrapper):
    target.check(function, target.randn(3, 4), target.randn(3, 4))


@pytest.mark.parametrize("is_read", [False, True])
def test_a_written_view_moves_with_its_argument(target, is_read):
    def function(rows, x):
        return accumulate(rows[1], rows[0] + x if is_read else x)

    compiled = target.compile(function)
    ours, x = target.randn(6, 4), target.randn(4)
    theirs = ours.clone()
    for start in (2, 0, 4):
        assert_close(compiled(ours[start : start + 2], x), function(theirs[start : start + 2], x))
        assert_close(ours, theirs)


def test_written_views_of_changing_sizes(target):
    compiled = target.compile(views_are_written, dynamic=True)
    for shape in (3, 4), (5, 7):
        arguments = target.randn(*shape), target.randn(*shape)
        target.check(views_are_written, *arguments, compiled=compiled)


def test_side_effects_happen_once_and_in_order(target):
    def function(x):
        note(x.exp(), "first")
        above, below = draw(x)
        note(x, "second")
        draw(x)
        return above * below

    x = target.tensor([0.0, 0.0])
    verified = torch_mlc.compile(function, (x,), verify=True, **target.options)
    for compiled in (*both_ways(target, function, x), verified):
        seen.clear()
        assert_close(compiled(x), x - 4)
        assert seen == [("first", 2), "drawn", ("second", 0), "drawn"]


def test_verify_follows_an_op_that_writes(target):
    def function(cache, x):
        return accumulate(cache, x.sin()) * cache

    arguments = target.randn(6), target.randn(6)
    compiled = torch_mlc.compile(function, arguments, verify=True, **target.options)
    target.check(function, *arguments, compiled=compiled)
    seen.clear()
    compiled(*arguments)
    assert len(seen) == 1


def test_verify_follows_an_op_that_draws_random_numbers(target):
    def function(x):
        return torch.poisson(jitter(x) + 50)

    x = target.randn(64)
    assert torch_mlc.compile(function, (x,), verify=True, **target.options)(x).std() > 1


def test_operands_have_eagers_strides_unless_a_tag_asks(target):
    def function(x):
        return any_strides(x.T * 2) + contiguous_only(x.T * 3)

    x = target.randn(3, 4)
    assert_close(target.compile(function)(x), x.T * 5, check_stride=False)
    assert seen == [(1, 4), (3, 1)]


def test_a_registered_gradient(target):
    def function(x):
        return (cube(x.sin()) * x).sum()

    x = target.randn(3, 4).requires_grad_()
    for compiled in both_ways(target, function, x):
        assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(function(x), x))


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(x, gate, slope):
        is_open = gate > 0
        return x * is_open, is_open

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(inputs[0], output[1])
        context.mark_non_differentiable(output[1])
        context.slope = inputs[2]

    @staticmethod
    def backward(context, gradient, _):
        x, is_open = context.saved_tensors
        return gradient * is_open, gradient * x * context.slope, None


def test_both_passes_of_an_autograd_function_are_generated(target):
    def function(x, gate):
        gated, is_open = Gate.apply(x.sin(), gate, 0.25)
        return (gated + is_open).sum()

    arguments = [target.randn(9).requires_grad_() for _ in range(2)]
    found = torch.autograd.grad(target.compile(function, generated=True)(*arguments), arguments)
    assert_close(found, torch.autograd.grad(function(*arguments), arguments))
    target.check(function, *arguments, compiled=target.export(function, *arguments))
