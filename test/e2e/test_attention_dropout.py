"""Dropout is part of attention's kernels, and both passes drop the same weights."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from tools.accuracy import compare_runs
from torch.utils.checkpoint import checkpoint

import torch_mlc
from torch_mlc.frontend.fx.attention_ops import dropout_threshold
from torch_mlc.frontend.fx.random_ops import odd_words
from torch_mlc.plan import Launch, LibraryCall

pytestmark = pytest.mark.usually_on("sim")

ROWS, KEYS, DROPOUT = 150, 96, 0.25


def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=DROPOUT)


def written_out(q, k, v):
    return F.dropout((q @ k.mT / 4).softmax(-1), DROPOUT) @ v


def dropped_in_f32(q, k, v):
    return F.dropout((q @ k.mT / 4).softmax(-1, dtype=torch.float32), DROPOUT).to(v.dtype) @ v


def with_heads_in_the_batch(q, k, v):
    return F.dropout((q @ k.mT / 4).softmax(-1).flatten(0, 1), DROPOUT).unflatten(0, (1, 2)) @ v


def checkpointed(q, k, v):
    return checkpoint(fused, q, k, v, use_reentrant=False)


def checkpointed_and_written_out(q, k, v):
    return checkpoint(written_out, q, k, v, use_reentrant=False)


def operands(target, rows=ROWS, keys=KEYS):
    shapes = (rows, 16), (keys, 16), (keys, keys)
    return [target.randn(1, 2, *shape, dtype=torch.bfloat16) for shape in shapes]


def step(function, *arguments, seed=7):
    torch.manual_seed(seed)
    arguments = [x.detach().requires_grad_() for x in arguments]
    with torch.enable_grad():
        result = function(*arguments)
    weights = torch.arange(result.numel(), device=result.device).view_as(result) % 7 / 4 - 0.75
    found = torch.autograd.grad(result, arguments, weights.to(result))
    return result.detach().contiguous(), [gradient.contiguous() for gradient in found]


def mask_of(compiled, q, k, v, *rest, seed=7):
    """With the identity for values, the result is the weights."""
    identity = torch.eye(v.shape[-1], device=v.device).to(v).repeat(*v.shape[:2], 1, 1)
    return step(compiled, q, k, identity, *rest, seed=seed)[0] != 0


def check(compiled, *arguments):
    def reference(q, k, v, bias=0):
        return ((q @ k.mT / 4 + bias).softmax(-1) * kept / (1 - DROPOUT)) @ v

    kept = mask_of(compiled, *arguments)
    assert abs(kept.float().mean() - (1 - DROPOUT)) < 0.02
    assert not compare_runs(partial(step, compiled), partial(step, reference), arguments)


def kernels(plan, kind):
    return sum(isinstance(s, Launch) and s.kernel.name.startswith(kind) for s in plan.steps)


SPELLINGS = [fused, written_out, dropped_in_f32, with_heads_in_the_batch]
SPELLINGS += [checkpointed, checkpointed_and_written_out]


@pytest.mark.parametrize("function", SPELLINGS, ids=lambda function: function.__name__)
def test_spellings(target, plans, function):
    check(target.compile(function, generated=True), *operands(target))
    if target.name != "cpu":
        assert (kernels(plans[0], "attention"), kernels(plans[1], "chained_matmul")) == (1, 3)


@pytest.mark.parametrize("function", [fused, written_out], ids=lambda function: function.__name__)
def test_no_mask_is_stored(plans, function):
    arguments = [torch.empty(8, 12, 1024, 64).bfloat16().requires_grad_() for _ in range(3)]
    torch_mlc.explain(function, arguments, backward=True, target="sm_90")
    specs = (spec for plan in plans for each in plan.steps for _, spec in each.outputs if spec)
    assert max(spec.bytes.hint for spec in specs) == arguments[0].nbytes
    assert (kernels(plans[0], "attention"), kernels(plans[1], "chained_matmul")) == (1, 2)


def test_a_bias_gets_its_gradient(target):
    def function(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias, DROPOUT)

    bias = target.randn(2, ROWS, KEYS, dtype=torch.bfloat16)
    check(target.compile(function, generated=True), *operands(target), bias)


@pytest.mark.parametrize("function", [fused, written_out], ids=lambda function: function.__name__)
def test_lengths_that_change(target, plans, function):
    compiled = target.compile(function, generated=True, dynamic=None)
    for rows in (141, 175, 150):
        check(compiled, *operands(target, rows))
    assert len(plans) == 4


def test_each_call_and_each_head_draws_anew(target):
    compiled, arguments = target.compile(fused, generated=True), operands(target)
    first, second = (mask_of(compiled, *arguments, seed=seed) for seed in (1, 2))
    for left, right in ((first, second), first[0].unbind()):
        assert abs((left == right).float().mean() - (DROPOUT**2 + (1 - DROPOUT) ** 2)) < 0.02


def test_a_mask_looks_independent():
    """Independent rows have correlations of about 1 / 64. Two rows have a greater one where the
    ratio of their words is that of two small numbers, which is so for a few pairs in 8 million."""
    seeds = torch.tensor([0x1234_5678_9ABC])
    rows, keys = (odd_words(seeds, 0, [4096], [0], which) for which in (0, 1))
    signs = (rows[:, None] * keys < dropout_threshold(0.5)).float() * 2 - 1
    assert abs(signs.mean()) < 4 / 4096
    assert abs((signs * signs.T).mean()) < 6 / 4096
    for lines in (signs, signs.T):
        correlations = (lines @ lines.T / 4096).fill_diagonal_(0)
        assert abs(correlations.std() * 64 - 1) < 0.01
        assert (correlations.abs() > 6.5 / 64).triu().sum() < 8


def test_eagers_own_numbers_can_be_asked_for(target, plans):
    with torch._inductor.config.patch(fallback_random=True):
        arguments = operands(target)
        found = step(target.compile(fused), *arguments)
    assert any(isinstance(each, LibraryCall) for each in plans[0].steps)
    assert torch.equal(mask := found[0] != 0, step(fused, *arguments)[0] != 0) and mask.any()


def by_a_mask(q, k, v, mask):
    return (2 * (mask * (q @ k.mT / 4).softmax(-1))) @ v


def by_the_weights(q, k, v, mask):
    weights = (q @ k.mT / 4).softmax(-1)
    return (weights * (weights >= 0)) @ v


def by_the_scores(q, k, v, mask):
    scores = q @ k.mT / 4
    return (scores.softmax(-1) * (scores.amax(-1, keepdim=True) > -9)) @ v


def by_two_masks(q, k, v, mask):
    return ((q @ k.mT / 4).softmax(-1) * mask * mask.flip(-1)) @ v


def by_a_huge_factor(q, k, v, mask):
    return ((q @ k.mT / 16).softmax(-1) * mask * 512 * 256) @ (v / 64)


def by_bytes(q, k, v, mask):
    return ((q @ k.mT / 4).softmax(-1) * (mask.to(torch.uint8) * 3)) @ v


@pytest.mark.parametrize(
    "function",
    [by_a_mask, by_the_weights, by_the_scores, by_two_masks, by_a_huge_factor, by_bytes],
    ids=lambda function: function.__name__,
)
def test_only_a_mask_of_its_own_is_fused(target, plans, function):
    arguments = [x.half() for x in operands(target)]
    target.check(function, *arguments, target.randn(2, 1, KEYS) > 0, generated=True)
    assert kernels(plans[0], "attention") == (function is by_a_mask and target.name != "cpu")
