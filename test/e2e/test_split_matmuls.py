"""Large matmuls of f32 run on tensor cores, and are as good as eager's for any input."""

import pytest
import torch
import torch.nn.functional as F

import torch_mlc
from torch_mlc.plan import Launch, LibraryCall

M, N, K = 520, 512, 264
LARGEST = torch.finfo(torch.float32).max


@pytest.fixture
def gpu(target):
    if target.name == "cpu":
        pytest.skip("a CPU has no tensor cores")
    return target


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.usually_on())


def kernel_names(plan):
    steps = (step for step in plan.steps if isinstance(step, Launch | LibraryCall))
    return [step.kernel.name if isinstance(step, Launch) else step.function for step in steps]


def split(gpu, function, *arguments):
    compiled = gpu.export(function, *arguments)
    names = kernel_names(compiled.inference.plan)
    assert any(name.startswith("split_matmul") for name in names), names
    assert not any(name.startswith("aten") for name in names), names
    return compiled


def error(result, exact):
    """Each row's counts alike, whatever its magnitude."""
    return ((result.double() - exact).norm(dim=-1) / exact.norm(dim=-1)).square().mean().sqrt()


def normal(*shape):
    return torch.randn(shape)


def spread(least, most):
    return lambda *shape: torch.randn(shape) * torch.randint(least, most, shape).exp2()


INPUTS = {
    "normal": (normal, normal),
    "positive": (lambda *shape: torch.rand(shape),) * 2,
    "wide range": (spread(-40, 40), spread(-40, 40)),
    "subnormal factors": (spread(-149, -126), spread(60, 80)),
    "subnormal sums": (spread(-72, -68), spread(-72, -68)),
    "factors near overflow": (lambda *shape: torch.rand(shape) * LARGEST, spread(-30, -20)),
    "sums near overflow": (spread(58, 60), spread(58, 60)),
}


@pytest.mark.parametrize("inputs", [x if x == "wide range" else slow(x) for x in INPUTS])
def test_the_error_is_within_twice_eagers(gpu, inputs):
    left, right = INPUTS[inputs]
    a, b = gpu.tensor(left(M, K)), gpu.tensor(right(K, N))
    exact = a.double() @ b.double()
    assert error(split(gpu, torch.mm, a, b)(a, b), exact) <= 2 * error(a @ b, exact)


@pytest.mark.parametrize("inputs", ["normal", "positive", "sums near overflow"])
@pytest.mark.parametrize("k", [1, 7, 64, 1001, 4096, 65_536])
def test_the_error_holds_at_any_k(target, k, inputs):
    if target.name != "cuda":
        pytest.skip("it takes too long without a GPU")
    left, right = INPUTS[inputs]
    a, b = target.tensor(left(512, k)) / 16, target.tensor(right(k, 512))
    exact = a.double() @ b.double()
    compiled = split(target, torch.mm, a, b) if k > 256 else target.export(torch.mm, a, b)
    assert error(compiled(a, b), exact) <= 2 * error(a @ b, exact)


def test_a_product_with_the_identity_is_exact(gpu):
    bits = torch.randint(-(2**31), 2**31, (M, N)).int().view(torch.float32)
    ordinary = bits.where(bits.abs() < 2.0**90, 1.5)
    identity = gpu.tensor(torch.eye(N))
    compiled = split(gpu, torch.mm, gpu.tensor(ordinary), identity)
    ordinary[:8] = bits[:8].nan_to_num(LARGEST)
    assert torch.equal(compiled(gpu.tensor(ordinary), identity).cpu(), ordinary)


@pytest.mark.usually_on()
def test_products_of_integers_are_exact(gpu):
    a, b = gpu.randint(-4000, 4000, M, K), gpu.randint(-15, 15, K, N)
    exact, arguments = a.double() @ b.double(), (a.float(), b.float())
    assert torch.equal(split(gpu, torch.mm, *arguments)(*arguments).double(), exact)


@pytest.mark.usually_on()
def test_nan_and_infinities_land_where_eagers_do(gpu):
    a, b = gpu.randn(M, K), gpu.randn(K, N)
    a[3, 5], a[70, K - 1], a[70, 0], a[M - 1, 9] = torch.inf, torch.inf, -torch.inf, torch.nan
    b[5, :8], b[100, 300], b[7, 17] = 0, -torch.inf, 1e30
    a[200, 7], a[201, 7] = 1e30, 1e8
    ours, eager = split(gpu, torch.mm, a, b)(a, b), a @ b
    assert eager.isnan().any() and eager.isposinf().any() and eager.isneginf().any()
    torch.testing.assert_close(ours, eager, rtol=1e-5, atol=1e-4, equal_nan=True)


def gated(x, scale, gate, up, down):
    normed = F.rms_norm(x, scale.shape, scale)
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        slow(lambda a, b, c: F.linear(a.T, b, c).relu(), [(257, 523), (517, 257), (517,)]),
        slow(gated, [(512, 264), (264,), (520, 264), (520, 264), (264, 520)]),
        slow(lambda a, b: a @ b.mT, [(3, 300, 256), (3, 296, 256)]),
        slow(lambda a, b: a[:, 3:1003] @ b[::2], [(260, 1024), (2000, 264)]),
        slow(torch.mm, [(256, 20_001), (20_001, 256)]),
        slow(lambda x, w: F.conv2d(x, w, padding=1).relu(), [(2, 32, 16, 16), (512, 32, 3, 3)]),
    ],
    ids=["odd sizes", "gated", "batched", "strided", "split along K", "convolution"],
)
def test_neighbours_and_views(gpu, function, shapes):
    arguments = [gpu.randn(*shape) for shape in shapes]
    gpu.check(function, *arguments, compiled=split(gpu, function, *arguments))


@pytest.mark.usually_on()
def test_both_gradients_are_split_too(gpu, plans):
    x, w, incoming = gpu.randn(512, 264), gpu.randn(520, 264), gpu.randn(512, 520)

    def gradients(function, dtype):
        leaves = [each.to(dtype).requires_grad_() for each in (x.clone(), w.clone())]
        return torch.autograd.grad(function(*leaves), leaves, incoming.to(dtype))

    runs = [gradients(f, torch.float32) for f in (gpu.compile(F.linear), F.linear)]
    for ours, eager, exact in zip(*runs, gradients(F.linear, torch.float64), strict=True):
        assert error(ours, exact) <= 2 * error(eager, exact)
    names = kernel_names(plans[-1])
    assert sum(name.startswith("split_matmul") for name in names) == 2, names


@pytest.mark.parametrize(("m", "n", "k"), [(64, 4096, 4096), (4096, 4096, 32), (256, 256, 256)])
def test_a_matmul_that_would_not_gain_is_not_split(m, n, k):
    compiled = torch_mlc.compile(torch.mm, (torch.empty(m, k), torch.empty(k, n)), target="sm_90")
    assert not any(name.startswith("split") for name in kernel_names(compiled.inference.plan))


@pytest.mark.usually_on()
def test_the_rows_may_change(gpu, variants):
    compiled, w = gpu.compile(F.linear, dynamic=None), gpu.randn(N, K)
    for rows in (600, 1031, 777):
        x = gpu.randn(rows, K)
        x[rows - 1, K - 1] = torch.inf
        gpu.check(F.linear, x, w, compiled=compiled)
    names = [name for each in variants[-1].specializations for name in kernel_names(each.plan)]
    assert any(name.startswith("split_matmul") for name in names)
