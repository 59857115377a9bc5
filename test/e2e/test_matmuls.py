"""Generated matmuls. Cases marked `slow` run on a GPU, or with --every-target."""

import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32

slow = partial(pytest.param, marks=pytest.mark.usually_on())
on_sim = partial(pytest.param, marks=pytest.mark.usually_on("sim"))
on_cpu = partial(pytest.param, marks=pytest.mark.usually_on("cpu"))


def randn(target, *shapes, dtype=BF16):
    return [target.randn(*shape, dtype=dtype) for shape in shapes]


def laid(matrix, is_transposed):
    """The same elements, with either of the last two axes contiguous."""
    return matrix.mT.contiguous().mT if is_transposed else matrix


def expect_kernels(target, found, on_gpu):
    """Only a GPU has matrix kernels, whose fusion these counts are about."""
    assert target.name == "cpu" or found == on_gpu


_QUICK = {(BF16, False, True), (F16, True, False), (F32, False, False)}


@pytest.mark.parametrize(
    ("dtype", "left", "right"),
    [
        on_sim(*case) if case in _QUICK else slow(*case)
        for case in itertools.product((BF16, F16, F32), (False, True), (False, True))
    ],
    ids=str,
)
def test_every_transposition(target, dtype, left, right):
    a, b = randn(target, (72, 80), (80, 40), dtype=dtype)
    target.check_generated(torch.mm, laid(a, left), laid(b, right))


@pytest.mark.parametrize(
    "dtype", [torch.float64, slow(torch.int64), on_cpu(torch.int8), slow(torch.uint8)], ids=str
)
def test_other_dtypes(target, dtype):
    if target.name == "cuda" and not dtype.is_floating_point:
        pytest.skip("eager multiplies no integer matrices on a GPU")
    bias, a, b = (target.randint(0, 100, *shape, dtype=dtype) for shape in [(5,), (9, 33), (33, 5)])
    target.check_generated(partial(torch.addmm, alpha=3, beta=2), bias, a, b)


@pytest.mark.parametrize("dtype", [on_sim(BF16), slow(F32)], ids=str)
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (67, 35, 21),
        slow(17, 1, 40),
        slow(129, 136, 72),
        slow(130, 257, 65),
        slow(300, 9, 7),
        slow(9, 1001, 64),
        slow(197, 264, 200),
    ],
)
def test_ragged_sizes(target, m, n, k, dtype):
    a, b = randn(target, (m, k), (k, n), dtype=dtype)
    target.check_generated(lambda a, b, c: (a @ b, a.neg() @ c), a, b, laid(b, True))


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(4096, 2304, 768), (1576, 1000, 3072), (128, 50257, 64)])
@pytest.mark.usually_on()
def test_more_tiles_than_blocks(target, m, n, k, dtype):
    if target.name != "cuda":
        pytest.skip("it takes too long without a GPU")
    target.check_generated(F.linear, *randn(target, (m, k), (n, k), (n,), dtype=dtype))


@pytest.mark.parametrize("is_transposed", [True, slow(False)])
@pytest.mark.parametrize(
    "m", [on_sim(1), slow(2), slow(3), slow(4), on_sim(5), slow(6), slow(7), slow(8)]
)
def test_few_rows(target, m, is_transposed):
    bias, a, b = randn(target, (72,), (m, 136), (136, 72))
    target.check_generated(torch.addmm, bias, a, laid(b, is_transposed))


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("k", [1, 2, 7, 8, 16, 63, 64, 65, 1000, 4096, 16384])
@pytest.mark.parametrize("m", [1, 24])
@pytest.mark.usually_on()
def test_accuracy_at_every_depth(target, m, k, dtype):
    target.check_generated(F.linear, *randn(target, (m, k), (72, k), dtype=dtype))


@pytest.mark.parametrize(("k", "dtype"), [on_sim(1, F16), on_sim(1032, F32)], ids=str)
def test_accuracy_at_some_depths(target, k, dtype):
    target.check_generated(F.linear, *randn(target, (16, k), (16, k), dtype=dtype))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        on_sim((3, 20, 24), (3, 24, 16)),
        slow((2, 1, 20, 24), (3, 24, 16)),
        slow((3, 20, 24), (24, 16)),
        slow((20, 24), (3, 24, 16)),
        slow((1, 70, 64), (1, 64, 72)),
        slow((5, 33, 7), (5, 7, 9)),
        slow((4, 1, 64), (4, 64, 40)),
        slow((24,), (3, 24, 16)),
        on_cpu((20, 24), (24,)),
        on_cpu((100,), (100,)),
    ],
    ids=str,
)
def test_batches_and_vectors(target, left, right):
    target.check_generated(torch.matmul, *randn(target, left, right))


@pytest.mark.usually_on()
def test_heads_that_lie_side_by_side(target):
    def scores(q, k):
        q, k = (each.unflatten(-1, (2, 16)).transpose(1, 2) for each in (q, k))
        return q @ k.mT * 0.25

    target.check_generated(scores, *randn(target, (2, 19, 32), (2, 24, 32)))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        on_sim(torch.addmm, [(20, 1), (20, 24), (24, 16)]),
        slow(torch.baddbmm, [(16,), (3, 20, 24), (3, 24, 16)]),
        on_sim(torch.addbmm, [(20, 16), (3, 20, 24), (3, 24, 16)]),
        on_cpu(torch.addmv, [(), (20, 24), (24,)]),
    ],
)
def test_alpha_and_beta(target, function, shapes):
    def both(bias, nans, a, b):
        return function(bias, a, b, alpha=0.5, beta=-3), function(nans, a, b, beta=0)

    bias, a, b = randn(target, *shapes)
    target.check_generated(both, bias, bias * math.nan, a, b)


@pytest.mark.usually_on("sim")
def test_the_bias_is_added_before_rounding(target):
    a, b = (target.tensor([[256, 1] + [0] * 14] * 16, BF16), target.tensor([[1] * 16] * 16, BF16))
    result = target.compile(F.linear, generated=True)(a, b, target.tensor([-256] * 16, BF16))
    assert result.eq(1).all()


def test_empty_operands_and_results(target):
    def function(bias, a, b, batch):
        sums = torch.addmm(bias, a, b, beta=2), torch.addbmm(bias, batch.mT, batch)
        return a @ b, b @ a.new_ones(4, 3), a[0] @ a[1], sums

    target.check_generated(function, *randn(target, (4,), (3, 0), (0, 4), (0, 5, 4)))


@pytest.mark.parametrize(
    "cut",
    [
        on_sim(lambda x: x.flatten()[1 : 1 + 40 * 48].view(40, 48), id="start"),
        slow(lambda x: x[:40, :48], id="pitch"),
        slow(lambda x: x[:40, 1:97:2], id="step"),
        slow(lambda x: x[:48, 3:43].T, id="transposed"),
        slow(lambda x: x[:1, :48].expand(40, 48), id="expanded"),
    ],
)
@pytest.mark.parametrize("dtype", [BF16, slow(F32)], ids=str)
def test_misaligned_operands(target, cut, dtype):
    a, b = randn(target, (50, 99), (50, 99), dtype=dtype)
    target.check_generated(F.linear, cut(a), cut(b))
    target.check_generated(lambda a, b: F.linear(cut(a), cut(b)), a, b)


@pytest.mark.parametrize("is_transposed", [slow(False), True])
@pytest.mark.parametrize(("k", "dtype"), [on_sim(24, BF16), slow(21, F16), slow(20, F32)], ids=str)
def test_nan_and_infinity_stay_in_their_rows_and_columns(target, k, dtype, is_transposed):
    """The operands lie among NaNs too, which a tile that is not masked would take in."""
    a, b = (torch.full((48, 48), math.nan, dtype=dtype, device=target.device) for _ in range(2))
    a, b = a[:19, :k], (b.T if is_transposed else b)[:k, :21]
    a.copy_(target.randn(19, k)), b.copy_(target.randn(k, 21))
    a[3, -1], a[-1, 0], b[-1, 5], b[2, -1] = math.inf, math.nan, -math.inf, math.nan
    target.check_generated(torch.mm, a, b)


@pytest.mark.usually_on("sim")
def test_a_prologue_does_not_fill_the_padding(target):
    """What lies beyond the depth is zero only before these functions are applied."""
    a, b = (each.abs() + 1 for each in randn(target, (20, 24), (24, 16)))
    target.check_generated(lambda a, b: a.reciprocal() @ b.log(), a, b)


EPILOGUES = {
    "gelu and residual": lambda y, r: F.gelu(y) + r,
    "permuted store": lambda y, r: y.view(2, 20, 3, 16).permute(0, 2, 1, 3).contiguous(),
    "relu": lambda y, r: y.relu(),
    "cast": lambda y, r: y.float() * 3,
    "transposed store": lambda y, r: y.T.contiguous(),
    "two results": lambda y, r: (y, y.sigmoid()),
    "mask": lambda y, r: (y * r[:, :1]).tril(),
    "update in place": lambda y, r: r.add_(y),
}


@pytest.mark.parametrize(
    "name", [on_sim(name) if n < 2 else slow(name) for n, name in enumerate(EPILOGUES)]
)
def test_epilogues(target, name):
    def function(x, w, bias, residual):
        return EPILOGUES[name](F.linear(x, w, bias), residual)

    arguments = randn(target, (40, 64), (48, 64), (48,), (40, 48))
    expect_kernels(target, target.check_generated(function, *arguments), 1)


@pytest.mark.parametrize(
    "after",
    [
        slow(lambda y, x: y.softmax(-1), id="softmax"),
        slow(lambda y, x: y.sum(0), id="sum"),
        on_sim(lambda y, x: y + y.T, id="own transpose"),
        slow(lambda y, x: y[3:30:2, 5:].exp(), id="slice"),
        slow(lambda y, x: y.relu() @ x, id="product"),
        slow(lambda y, x: x.copy_(y), id="over its operand"),
        slow(lambda y, x: F.silu(y[:, :20]) * y[:, 20:], id="halves"),
    ],
)
def test_users_that_are_not_pointwise(target, after):
    x, w = randn(target, (40, 40), (40, 40))
    target.check_generated(lambda x, w: after(F.linear(x, w), x), x, w / 8)


@pytest.mark.parametrize("widths", [on_sim((32, 32, 32)), slow((64, 16, 16))], ids=str)
def test_query_key_and_value(target, widths):
    def function(x, *weights):
        return [F.linear(x, w, b) for w, b in zip(weights[:3], weights[3:], strict=True)]

    arguments = randn(target, (2, 20, 64), *((n, 64) for n in widths), *((n,) for n in widths))
    found = target.check_generated(function, *arguments)
    if len(set(widths)) == 1:
        expect_kernels(target, found, 1)


@pytest.mark.parametrize("m", [slow(1), on_sim(40), slow(200)])
def test_gate_and_up(target, m):
    def function(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    found = target.check_generated(function, *randn(target, (m, 64), (88, 64), (88, 64)))
    expect_kernels(target, found, 1)


@pytest.mark.usually_on("sim")
def test_weights_of_one_input_that_lie_differently(target):
    x, first, second = randn(target, (8, 16), (16, 136), (16, 136))
    target.check_generated(lambda x, a, b: x @ a + x @ b, x, first, laid(second, True))


@pytest.mark.parametrize("m", [slow(1), on_sim(16), slow(300)])
@pytest.mark.parametrize("norm", [nn.LayerNorm, slow(nn.RMSNorm)])
def test_a_norm_before(target, norm, m):
    model = nn.Sequential(norm(128), nn.Linear(128, 72), nn.GELU())
    for weight in model[0].parameters():
        nn.init.normal_(weight)
    found = target.check_generated(target.module(model, BF16), target.randn(m, 128, dtype=BF16) + 2)
    if m == 16:
        expect_kernels(target, found, 1)


@pytest.mark.parametrize("dtype", [on_cpu(F32), slow(BF16)], ids=str)
def test_an_mlp_and_its_gradients(target, dtype):
    model = target.module(nn.Sequential(nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 8)), dtype)
    compiled, x = target.compile(model, generated=True), target.randn(17, 24, dtype=dtype)
    found, wanted = (
        torch.autograd.grad(run(x).square().sum(), list(model.parameters()))
        for run in (compiled, model)
    )
    tolerance = 1e-5 if dtype == F32 else 5e-2
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)


def test_an_epilogue_that_adds_a_concatenation(target):
    def function(x, w, first, rest):
        return x @ w + torch.cat([first, rest], 1)

    shapes = (2, 40, 64), (64, 64), (2, 1, 64), (2, 39, 64)
    arguments = [target.randn(*shape, dtype=torch.bfloat16) for shape in shapes]
    target.check(function, *arguments, generated=True)


def chunked_gate(x, w, b):
    value, gate = F.linear(x, w, b).chunk(2, -1)
    return value * F.gelu(gate)


PACKED_GATES = {
    "chunks": chunked_gate,
    "glu": lambda x, w, b: F.glu(x @ w.T * b),
    "channels": lambda x, w, b: F.glu(F.conv1d(x.mT, w[..., None], b), 1),
}


@pytest.mark.parametrize("rows", [on_sim(40), on_sim(1), slow(1000)])
@pytest.mark.parametrize("name", PACKED_GATES)
def test_the_halves_of_a_packed_gate_meet_in_the_epilogue(target, name, rows):
    x, w, b = randn(target, (1, rows, 64), (96, 64), (96,))
    w = laid(w, name == "glu")
    expect_kernels(target, target.check_generated(PACKED_GATES[name], x, w / 8, b), 1)


@pytest.mark.usually_on("sim")
@pytest.mark.parametrize("shape", [(64, 64), (140, 64, 64), (3, 128, 320), (16, 32)], ids=str)
def test_one_tile_may_be_both_operands(target, shape):
    target.check_generated(lambda x: x @ x.mT, target.randn(*shape, dtype=torch.bfloat16))
