"""Programs that PyTorch's own tracing gets wrong, or leaves in a form that no other op has."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops.scan import scan

pytestmark = pytest.mark.usually_on("cpu")


def gradients(function, *arguments, pick=lambda result: result):
    arguments = [x.detach().clone().requires_grad_(x.requires_grad) for x in arguments]
    pick(function(*arguments)).sum().backward()
    return [x.grad for x in arguments]


def check_gradients(compiled, function, *arguments, **settings):
    ours, eager = (gradients(f, *arguments, **settings) for f in (compiled, function))
    torch.testing.assert_close(ours, eager)


def test_python_numbers_under_function_transforms(target):
    def function(x):
        return (
            torch.vmap(lambda row: (row[2] * 2, row.sum() / 3 + 0.5, row[0] > 1))(x),
            torch.func.jacrev(lambda a: torch.stack((a[0] * 2, a[1] * a[2])))(x[0]),
        )

    x = target.randn(4, 3)
    target.check(function, x, generated=True)
    doubled = torch.vmap(lambda element: element * 2)
    check_gradients(target.compile(doubled), doubled, x[0].requires_grad_())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.usually_on("sim")
def test_inputs_at_the_rounding_of_a_bound(target, dtype):
    """In both dtypes, one of these bounds is rounded up and another down."""

    def function(x):
        results = []
        for row, bound in zip(x.unbind(), (0.3, 0.7, 0.1, 1.1), strict=True):
            a, b, c, d, e, f = row.unbind()
            results += [F.hardtanh(a, -bound, bound), F.threshold(b, bound, 5.0)]
            results += [F.softshrink(c, bound), F.hardshrink(d, bound), e.clamp(-bound, bound)]
            results += [f * (f >= bound)]
        return torch.stack(results)

    bounds = target.tensor([0.3, 0.7, 0.1, 1.1], dtype)[:, None, None]
    # Whole vectors: in the tail of a row, some of eager's CPU kernels compare otherwise.
    x = (bounds * target.tensor([1, -1] * 32, dtype)).repeat(1, 6, 1).requires_grad_()
    compiled = target.compile(function)
    # A result on the wrong side is off by a bound or more. `softshrink` is continuous.
    torch.testing.assert_close(compiled(x), function(x), rtol=0, atol=torch.finfo(dtype).eps)
    check_gradients(compiled, function, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.float().clamp(max=1e39),
        lambda x: x.masked_fill(x > 0, -1e9),
        lambda x: x.to(torch.int8).add(1, alpha=300),
    ],
)
def test_a_number_that_the_dtype_cannot_hold_is_refused(host, function):
    for run in (function, host.compile(function)):
        with pytest.raises(RuntimeError, match="overflow"):
            run(torch.ones(3).half())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ x.half(),
        lambda x: x.bfloat16() @ x.half(),
        lambda x: x.long() @ x,
        lambda x: x @ x[0].half(),
        lambda x: F.linear(x, x, x[0].half()),
    ],
)
def test_a_matmul_of_mixed_dtypes_is_refused(host, function):
    for run in (function, host.compile(function)):
        with pytest.raises(RuntimeError, match=r"same dtype|expected scalar type"):
            run(torch.ones(8, 8))


def test_an_alpha_that_changes_after_a_number(target):
    def function(x, alpha):
        return torch.add(2, x, alpha=alpha), torch.sub(1.5, x, alpha=-alpha)

    x, compiled = target.randn(5), target.compile(function, dynamic=None)
    for alpha in (0.5, 0.25, 3.0):
        target.check(function, x, alpha, compiled=compiled)


def test_an_op_on_lists_sees_its_earlier_items_updated(host):
    def function(a, b, c):
        torch._foreach_add_([a, b, c], [c, a, b[:1]], alpha=2)
        torch._foreach_mul_([a, a], 3.0)
        torch._foreach_addcmul_([b, c], [a, b], [a, b], [0.5, 2.0])
        torch._foreach_copy_([a, b], [b, a])

    host.check(function, *(host.randn(4) for _ in range(3)))


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("width", [6, 90])
@pytest.mark.usually_on("cpu")
def test_a_scale_factor_that_keeps_or_doubles_a_size(target, mode, width):
    def function(x):
        factors = [(1.1, 2.0), (2.1, 1.0), 1.01]
        return [F.interpolate(x, None, factor, mode) for factor in factors]

    target.check(function, target.randn(2, 3, 5, width))


@pytest.mark.usually_on("cpu")
def test_an_infinity_along_an_axis_that_keeps_its_size(target):
    def function(x):
        return [F.interpolate(x, size, mode="bilinear") for size in ((5, 9), (5, 6))]

    x = target.randn(1, 2, 5, 6)
    x[0, 0, 2, 3] = torch.inf
    target.check(function, x)


def test_a_sample_has_the_dtype_of_its_mean(target):
    mean, deviation = target.randn(8, dtype=torch.float16), target.randn(8).abs()
    sample = target.compile(lambda m, d: torch.normal(m, d) * 2)(mean, deviation)
    assert sample.dtype == torch.normal(mean, deviation).dtype


def test_deterministic_mode_fills_empty_tensors(target):
    def function(x):
        return torch.empty_like(x), x.new_empty(3, dtype=torch.int16), x.new_empty(2, dtype=bool)

    torch.use_deterministic_algorithms(True)
    try:
        target.check(function, target.randn(4))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("budget", [0.0, 0.05])
@pytest.mark.parametrize(
    "function",
    [lambda x: F.dropout(x, 0.5) * 1, lambda x: x * (torch.empty_like(x).exponential_() > 1)],
    ids=["generated", "library"],
)
def test_no_memory_budget_draws_a_mask_again(target, budget, function):
    x = torch.ones(16, 64, device=target.device, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        result = target.compile(function)(x)
    result.sum().backward()
    assert torch.equal(x.grad, result) and 0 < result.count_nonzero() < x.numel()


@pytest.mark.parametrize("budget", [0.0, 1.0])
def test_a_buffer_that_the_graph_rebinds_is_not_read_again(target, budget):
    def function(x, level):
        result = (x / (level + 1)).sin()
        level.data = level + x.detach().abs().mean(0)
        return result

    arguments = target.randn(8, 4).requires_grad_(), target.randn(4).abs()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        check_gradients(target.compile(function), function, *arguments)


def test_nor_is_one_that_changes_between_the_passes(target):
    def step(forward):
        def run(x, level):
            result = forward(x, level)
            level.data.add_(1)
            return result

        return run

    def function(x, level):
        return (x / (level + 1)).sin()

    arguments = target.randn(8, 4).requires_grad_(), target.randn(8, 4).abs()
    check_gradients(step(target.compile(function)), step(function), *arguments)


def test_a_region_without_autocast_has_its_gradients_in_float32(target):
    def function(x, w):
        with torch.autocast(x.device.type, enabled=False):
            return x @ w * 1e5

    def under_autocast(inner):
        return torch.autocast(target.device.type, torch.float16)(inner)

    x, w = (target.randint(-4, 5, 8, 8).float().requires_grad_() for _ in range(2))
    check_gradients(under_autocast(target.compile(function)), under_autocast(function), x, w)


class Both(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2, x * 3

    @staticmethod
    def backward(context, first, second):
        return first + second.exp() + torch.ones_like(second)


UNUSED = {
    "infinite slope": lambda x, w: (x * 2, x.sqrt() * w),
    "other half": lambda x, w: (x.chunk(2)[0].sin(), x.chunk(2)[1].log() * w[0]),
    "view": lambda x, w: ((x * w).T, (x.sqrt() + w)[1:], (x.sqrt() * 2).sum()),
    "product": lambda x, w: (x.sum(), F.layer_norm(x.sqrt() @ w.diag(), (4,))),
    "function": lambda x, w: Both.apply(x * w),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", UNUSED)
def test_a_result_that_the_loss_ignores_adds_no_gradient(target, name, dynamic):
    function, x, w = UNUSED[name], target.randn(6, 4).relu(), target.randn(4)
    compiled, arguments = target.compile(function, dynamic=dynamic), (x, w)
    arguments = [each.requires_grad_() for each in arguments]
    check_gradients(compiled, function, *arguments, pick=lambda results: results[0])
    positive = (x + 1, w)
    check_gradients(compiled, function, *positive, pick=lambda r: r[0].sum() + r[1].sum())


def test_nor_does_it_across_a_graph_break(host):
    def function(x):
        root = x.sqrt()
        torch._dynamo.graph_break()
        return x * 2, root + 1

    compiled, x = host.compile(function, fullgraph=False), torch.zeros(3, requires_grad=True)
    check_gradients(compiled, function, x, pick=lambda results: results[0])


def test_an_unused_result_costs_the_backward_pass_nothing(host, plans):
    x, w = (host.randn(8, 8).requires_grad_() for _ in range(2))
    host.compile(lambda x, w: (x * 2, x @ w))(x, w)[0].sum().backward()
    assert len(plans[1].steps) == 1 and w.grad is None


def test_a_function_that_is_given_one_tensor_twice(host):
    class Sum(torch.autograd.Function):
        forward = staticmethod(lambda context, a, b: a + b)
        backward = staticmethod(lambda context, gradient: (gradient * 2, gradient * 3))

    compiled = host.compile(lambda x: Sum.apply(x, x), fullgraph=False)
    assert gradients(compiled, torch.ones(2, requires_grad=True))[0].tolist() == [5, 5]


def test_a_scan_passes_gradients_through_a_carry_that_starts_as_a_constant(host):
    def function(xs):
        return scan(lambda h, x: (h * 0.5 + x, h + x), torch.zeros(1), xs)[0]

    (found,) = gradients(host.compile(function), torch.ones(3, 1, requires_grad=True))
    assert found.flatten().tolist() == [0.25, 0.5, 1]


def test_the_gradient_of_nearest_interpolation_counts_the_pixels_taken(host):
    x = torch.arange(3.0).view(1, 1, 3).requires_grad_()
    result = host.compile(lambda x: F.interpolate(x, scale_factor=2.25))(x)
    result.sum().backward()
    assert torch.equal(result, F.interpolate(x, scale_factor=2.25))
    assert x.grad.flatten().tolist() == result.long().flatten().bincount().tolist()


OVERLAPPING = {
    "windows": lambda y: y.unfold(0, 3, 1),
    "patches": lambda y: y.unfold(0, 2, 1).unfold(1, 3, 2).flip(0).unfold(0, 2, 1),
    "strided": lambda y: y.as_strided((4, 4), (3, 1)),
    "transposed": lambda y: y.view(7, 5).unfold(0, 2, 1).transpose(0, 1),
    "expanded": lambda y: y.expand(2, 5, 7),
}


@pytest.mark.parametrize("name", OVERLAPPING)
def test_each_element_of_an_overlapping_result_has_its_own_gradient(host, name):
    def function(x):
        return OVERLAPPING[name](x.sin())

    x = host.randn(5, 7).requires_grad_()
    incoming = host.randn(*function(x).shape)
    found, expected = (
        torch.autograd.grad(f(x), x, incoming) for f in (host.compile(function), function)
    )
    torch.testing.assert_close(found, expected)
