"""Generated attention: one kernel in any spelling, which never stores its scores."""

import math

import pytest
import torch
import torch.nn.functional as F

import torch_mlc
from torch_mlc.report import report_of

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
sdpa = F.scaled_dot_product_attention

pytestmark = pytest.mark.usually_on("sim")


def heads(target, batch, count, rows, keys, size, dtype=BF16, key_count=None, width=None):
    shapes = (count, rows, size), *((key_count or count, keys, n) for n in (size, width or size))
    return [target.randn(batch, *shape, dtype=dtype) for shape in shapes]


def kernels_of(target, function, *arguments, **options):
    """Checks the result, and gives the kind of each kernel."""
    compiled = torch_mlc.compile(function, arguments, **target.options | options)
    target.check(function, *arguments, compiled=compiled)
    report = report_of(compiled.inference.plan)
    return [k.name.split("_")[0] for k in report.kernels] + [c.op for c in report.library_calls]


def assert_fused(target, function, *arguments, then=()):
    kinds = kernels_of(target, function, *arguments, library_calls=False)
    assert target.name == "cpu" or kinds == ["attention", *then]


def gaps(q, k):
    rows, keys = (torch.arange(x.shape[-2], device=x.device) for x in (q, k))
    return rows[:, None] - keys


def by_hand(q, k, v):
    scores = q @ k.mT * 0.2
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True) @ v


def flattened(q, k, v):
    bias = q.new_full((q.shape[2], k.shape[2]), -math.inf).triu(1)
    scores = torch.baddbmm(bias, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.2)
    return scores.softmax(-1).bmm(v.flatten(0, 1))


def capped_in_a_window(q, k, v):
    scores, gap = 3 * torch.tanh(q @ k.mT / 32**0.5 / 3), gaps(q, k)
    return scores.masked_fill((gap < 0) | (gap >= 20), -math.inf).softmax(-1) @ v


def near(q, k, v):
    return sdpa(q, k, v, gaps(q, k).abs() < 9)


def far(q, k, v):
    return sdpa(q, k, v, gaps(q, k).abs() >= 9)


def alibi(q, k, v):
    slopes = 0.25 * torch.arange(1, q.shape[1] + 1, device=q.device)
    scores = (q @ k.mT).float() / 5 - slopes[:, None, None] * gaps(q, k).abs()
    return scores.softmax(-1).to(v.dtype) @ v


def least_float(q, k, v):
    visible = q.new_ones(q.shape[2], k.shape[2]).tril()
    scores = q @ k.mT / 5 + (1 - visible) * torch.finfo(q.dtype).min
    return F.dropout(scores.softmax(-1, dtype=F32).to(v.dtype), training=False) @ v


SPELLINGS = {
    "function": lambda q, k, v: sdpa(q, k, v, is_causal=True, scale=0.3),
    "einsum": lambda q, k, v: torch.einsum(
        "bhjd,bhij->bihd", v, torch.einsum("bhjd,bhid->bhij", k, q).mul(0.2).softmax(-1)
    ),
    "transposed": lambda q, k, v: v.mT @ (k @ q.mT / -5).softmax(-2),
    "logarithm": lambda q, k, v: (q @ k.mT / 5).log_softmax(-1).exp() @ v,
    "widened": lambda q, k, v: (q.float() @ k.float().mT / 5).softmax(-1).to(v.dtype) @ v,
    "gated": lambda q, k, v: (sdpa(q * 0.5, k, v) * q.sigmoid()).transpose(1, 2).flatten(2),
    **{
        f.__name__: f
        for f in (by_hand, flattened, capped_in_a_window, near, far, alibi, least_float)
    },
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_any_spelling_is_one_kernel(target, name):
    assert_fused(target, SPELLINGS[name], *heads(target, 2, 2, 50, 72, 32))


@pytest.mark.parametrize("has_bias", [False, True])
def test_scaled_queries_and_keys_are_not_stored(target, has_bias):
    def function(packed, bias):
        q, k, v = packed.permute(2, 0, 3, 1, 4)
        scores = (q * 0.3) @ (k / 1.7).mT
        return (scores + bias if has_bias else scores).softmax(-1) @ v

    packed, bias = (target.randn(*n, dtype=BF16) for n in [(1, 600, 3, 1, 32), (600, 600)])
    assert_fused(target, function, packed, bias, then=["reduce"])  # It joins the keys' parts.


@pytest.mark.parametrize(("dtype", "name"), [(F16, "capped_in_a_window"), (F32, "flattened")])
def test_written_out_attention_is_generated_by_default(target, dtype, name):
    kinds = kernels_of(target, SPELLINGS[name], *heads(target, 1, 2, 40, 40, 32, dtype))
    assert target.name == "cpu" or kinds == ["attention"]


@pytest.mark.parametrize(
    ("rows", "keys", "size", "width"),
    [
        (1, 2, 8, 8),
        (130, 129, 80, 80),
        (65, 70, 256, 256),
        (33, 47, 20, 13),
        (20, 40, 16, 264),
        (70, 70, 512, 512),
        (16, 100, 576, 512),
        (9, 33, 300, 40),
    ],
)
def test_sizes(target, rows, keys, size, width):
    arguments = heads(target, 1, 2, rows, keys, size, F16, width=width)
    then = ["pointwise"] * (rows == 1)  # It drops the row that was added.
    assert_fused(target, lambda *x: sdpa(*x).contiguous(), *arguments, then=then)


@pytest.mark.parametrize("shape", [(2, 1, 1, 45), (1, 4, 37, 45)], ids=["padding", "whole"])
@pytest.mark.parametrize("dtype", [torch.bool, BF16], ids=str)
def test_masks_of_data_with_grouped_queries(target, shape, dtype):
    mask = (target.randn(*shape) + 1).relu().to(dtype)
    mask[..., 0] = 1

    def function(q, k, v, mask):
        return sdpa(q, k, v, mask, enable_gqa=True).contiguous()

    assert_fused(target, function, *heads(target, 2, 4, 37, 45, 16, key_count=2), mask)


@pytest.mark.parametrize(("keys", "group"), [(512, 4), (301, 1)])
def test_a_short_query_is_split_over_the_cache(target, keys, group):
    def function(q, k, v, position):
        visible = torch.arange(keys, device=q.device) <= position
        return sdpa(q, k[:, :, :keys], v[:, :, :keys], visible[None], enable_gqa=True)

    q, k, v = heads(target, 1, 2 * group, 1, keys + 60, 64, key_count=2)
    k[:, :, keys:] = v[:, :, keys:] = math.nan
    assert_fused(target, function, q, k, v, target.tensor([200]), then=["reduce"])


@pytest.mark.parametrize("rows", [2, 20], ids=["split", "whole"])
@pytest.mark.parametrize("hidden", [None, -math.inf, torch.finfo(BF16).min], ids=str)
def test_a_row_that_is_all_hidden_gives_what_its_spelling_gives(target, rows, hidden):
    def function(q, k, v):
        visible = gaps(q, k) > 0
        if hidden is None:
            return sdpa(q, k, v, visible)
        return (q @ k.mT).masked_fill(~visible, hidden).softmax(-1) @ v

    q, k, v = heads(target, 1, 1, rows, 320 if rows == 2 else 70, 16)
    compiled = torch_mlc.compile(function, (q, k, v), library_calls=False, **target.options)
    target.check(function, q, k, v, compiled=compiled)
    wanted = {None: torch.zeros_like(v), -math.inf: v * math.nan}.get(hidden, v).mean(2)
    torch.testing.assert_close(
        compiled(q, k, v)[:, :, 0], wanted, equal_nan=True, atol=4e-3, rtol=0
    )


def test_huge_and_special_scores(target):
    q, k, v = heads(target, 1, 1, 20, 150, 16)
    q[0, 0, 0] *= 1e15
    q[0, 0, 1, 0], q[0, 0, 2, 0] = math.nan, math.inf
    assert_fused(target, lambda q, k, v: (q @ k.mT * 0.25).softmax(-1) @ v, q, k, v)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_logits_that_rise_at_every_rate(target, dtype):
    """Rows' shifts stay, move now and then or at every step, and pass from small to huge."""
    q, k, v = heads(target, 1, 1, 512, 512, 16, dtype)
    q[..., 0] = target.tensor([0, 0.25, 1, 2, 4, 16, 128, 1024]).repeat(64) * q[..., 1].sign()
    k[..., 0] = torch.arange(512, device=target.device) // 32 / 2 - 4
    assert_fused(target, lambda *qkv: sdpa(*qkv, is_causal=True), q, k, v, then=["reduce"])


def test_blocks_that_a_window_rules_out_are_not_read(target):
    if target.name == "cpu":
        pytest.skip("the CPU computes every score")
    q, k, v = heads(target, 1, 1, 256, 256, 32)
    compiled = torch_mlc.compile(capped_in_a_window, (q, k, v), **target.options)
    wanted = compiled(q, k, v)
    for poisoned, rows in ((slice(128, None), slice(128)), (slice(32), slice(192, None))):
        spoilt = v.clone()
        spoilt[:, :, poisoned] = math.nan
        assert torch.equal(compiled(q, k, spoilt)[:, :, rows], wanted[:, :, rows])


def test_weights_that_are_returned_are_stored(target):
    def function(q, k, v):
        weights = (q @ k.mT / 4).softmax(-1)
        return weights @ v, weights

    assert "attention" not in kernels_of(target, function, *heads(target, 1, 2, 20, 20, 16))


def test_a_bias_that_is_looked_up_is_stored_first(target):
    def function(q, k, v, table):
        return (q @ k.mT / 4 + table[gaps(q, k).abs()]).softmax(-1) @ v

    arguments = *heads(target, 1, 2, 20, 20, 16), target.randn(20, dtype=BF16)
    kinds = kernels_of(target, function, *arguments)
    assert target.name == "cpu" or kinds == ["pointwise", "attention"]


def test_memory_is_linear_in_the_length():
    arguments = [torch.empty(1, 8, 16384, 64, dtype=BF16) for _ in range(3)]
    report = torch_mlc.explain(capped_in_a_window, arguments, target="sm_90")
    assert (len(report.kernels), len(report.library_calls)) == (1, 0)


def test_a_window_on_both_sides_is_skipped_by_position(target):
    q, k, v = heads(target, 1, 1, 16, 250, 16)
    compiled = torch_mlc.compile(near, (q, k, v), library_calls=False, **target.options)
    expected = compiled(q, k, v)
    v[:, :, 128:] = math.nan
    assert target.name == "cpu" or torch.equal(compiled(q, k, v), expected)


def test_a_causal_mask_with_padding_is_not_stored(target):
    def function(q, k, v, is_token):
        visible = (gaps(q, k) >= 0) & is_token[:, None, None]
        return sdpa(sdpa(q, k, v, visible), k, v, visible).contiguous()

    is_token = target.randn(2, 40) > -1
    is_token[:, 0] = True
    assert_fused(target, function, *heads(target, 2, 2, 40, 40, 16), is_token, then=["attention"])
