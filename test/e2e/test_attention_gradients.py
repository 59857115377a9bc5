"""Attention's backward pass is generated, for each spelling, and saves no tensor of scores."""

import time
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from tools.accuracy import compare_runs
from torch.nn.attention import flex_attention as flex_module
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import torch_mlc
from torch_mlc.frontend.fx.attention_ops import SCORES, SOFTMAX_WITH_STATISTICS
from torch_mlc.plan import Launch

pytestmark = pytest.mark.usually_on("sim")

INF = torch.inf
sdpa = F.scaled_dot_product_attention


def distances(q, k):
    rows, keys = (torch.arange(x.shape[-2], device=x.device) for x in (q, k))
    return rows[:, None] - keys


def causal(q, k, v):
    return sdpa(q, k, v, is_causal=True)


def padded(q, k, v):
    shown = k[..., :1, :, :1].detach().mT > -0.5
    return sdpa(q, k, v, (shown & (distances(q, k) >= 0)).contiguous())


def hidden_by_the_least_float(q, k, v):
    """The first rows see no key, and so all alike."""
    bias = torch.where(distances(q, k) >= 3, 0, torch.finfo(torch.bfloat16).min).to(q.dtype)
    return (q @ k.mT / 8 + bias).softmax(-1) @ v


def with_a_bias(q, k, v):
    return sdpa(q, k, v, distances(q, k).abs().to(q.dtype) / -16, scale=0.2)


def capped_window(q, k, v):
    scores, gap = 4 * torch.tanh(q @ k.mT / 8 / 4), distances(q, k)
    return scores.masked_fill((gap < 0) | (gap >= 40), -INF).softmax(-1) @ v


def softmax_in_f32(q, k, v):
    weights = torch.softmax(
        (q * 0.125) @ k.mT, -1, dtype=torch.promote_types(q.dtype, torch.float32)
    )
    return F.dropout(weights.to(v.dtype), 0.0) @ v


def checkpointed(q, k, v):
    return checkpoint(lambda *x: causal(*x) * 2, q, k, v, use_reentrant=False)


def checkpointed_and_written_out(q, k, v):
    return checkpoint(capped_window, q, k, v, use_reentrant=False)


SPELLINGS = [sdpa, causal, padded, hidden_by_the_least_float, with_a_bias, capped_window]
SPELLINGS += [softmax_in_f32, checkpointed, checkpointed_and_written_out]


def gradients(function, *arguments):
    arguments = [x.detach().requires_grad_() for x in arguments]
    with torch.enable_grad():
        result = function(*arguments)
    weights = torch.arange(result.numel(), device=result.device).view_as(result) % 7 / 4 - 0.75
    found = torch.autograd.grad(result, arguments, weights.to(result))
    # The layouts of eager's gradients differ between its own kernels.
    return result.detach(), [gradient.contiguous() for gradient in found]


def check(target, function, *arguments, reference=None, **settings):
    __tracebackhide__ = True
    compiled = target.compile(function, generated=True, **settings)
    runs = partial(gradients, compiled), partial(gradients, reference or function)
    assert not compare_runs(*runs, arguments, {})


def operands(target, rows=80, keys=80, head=32, heads=(2, 2), dtype=torch.bfloat16):
    shapes = (rows, heads[0]), (keys, heads[1]), (keys, heads[1])
    return [target.randn(1, n, count, head, dtype=dtype).transpose(1, 2) for n, count in shapes]


def kernels(plan, kind):
    return sum(isinstance(s, Launch) and s.kernel.name.startswith(kind) for s in plan.steps)


def largest(plans):
    specs = (spec for plan in plans for step in plan.steps for _, spec in step.outputs)
    return max(spec.bytes.hint for spec in specs if spec)


@pytest.mark.parametrize("function", SPELLINGS, ids=lambda function: function.__name__)
def test_spellings(target, plans, function):
    q, k, v = operands(target, 136, 136, head=16)
    check(target, function, q, k, v)
    assert [kernels(plan, "chained_matmul") for plan in plans] == [0, 2]
    assert kernels(plans[0], "attention") == 1
    assert largest(plans) < 2 * 136 * 136 * q.itemsize


@pytest.mark.parametrize(
    ("rows", "keys", "head", "dtype"),
    [
        (200, 70, 64, torch.float16),
        (33, 150, 128, torch.bfloat16),
        (130, 130, 80, torch.float16),
        (9, 5, 12, torch.bfloat16),
    ],
    ids=str,
)
def test_sizes(target, rows, keys, head, dtype):
    check(target, causal, *operands(target, rows, keys, head, dtype=dtype))


@pytest.mark.parametrize("heads", [1, 2])
def test_grouped_queries(target, heads):
    function = partial(sdpa, is_causal=True, enable_gqa=True)
    check(target, lambda *x: function(*x), *operands(target, heads=(4, heads)))


def test_values_of_another_width(target):
    q, k, _ = operands(target)
    check(target, sdpa, q, k, target.randn(1, 2, 80, 48, dtype=torch.bfloat16))


def test_the_result_may_be_written_to(target):
    q, k, _ = operands(target)
    v = target.randn(1, 2, 80, 48, dtype=torch.bfloat16)
    check(target, lambda *x: sdpa(*x).mul_(3), q, k, v, reference=lambda *x: sdpa(*x) * 3)


def test_the_result_is_saved_once(plans):
    def function(q, k, v, w):
        return sdpa(q, k, v).transpose(1, 2).flatten(2) @ w

    q, k, v = torch.empty(3, 2, 256, 4, 64, dtype=torch.bfloat16).transpose(2, 3).unbind()
    arguments = [x.requires_grad_() for x in (q, k, v, q.new_empty(256, 8))]
    torch_mlc.explain(function, arguments, backward=True, target="sm_90")
    specs = [spec for s in plans[0].steps if isinstance(s, Launch) for _, spec in s.outputs]
    assert sum(spec.bytes.hint >= q.nbytes for spec in specs) == 1


def test_a_bias_gets_its_gradient(target):
    bias = target.randn(2, 80, 80, dtype=torch.bfloat16)
    check(target, lambda *x: sdpa(*x), *operands(target), bias)


def test_lengths_that_change(target, plans):
    compiled = target.compile(causal, generated=True, dynamic=None)
    for length in (41, 75, 150):
        arguments = operands(target, length, length)
        assert not compare_runs(
            partial(gradients, compiled), partial(gradients, causal), arguments, {}
        )
    assert [kernels(plan, "chained_matmul") for plan in plans] == [0, 2] * 2


def test_gradients_repeat_bit_for_bit(target):
    compiled, arguments = target.compile(causal), operands(target, 200, 200)
    first, second = (gradients(compiled, *arguments)[1] for _ in range(2))
    assert all(map(torch.equal, first, second))


def weights_returned(q, k, v):
    weights = (q @ k.mT / 8).softmax(-1)
    return torch.cat([weights @ v, weights], -1)


def weights_of_a_column(q, k, v):
    return (q @ k.mT / 8).softmax(-2) @ v


def weights_transposed(q, k, v):
    return (q @ k.mT / 8).softmax(-1).mT @ v


def scores_used_again(q, k, v):
    scores = q @ k.mT / 8
    return scores.softmax(-1) @ v + scores.mean(-1, keepdim=True)


def scores_transposed(q, k, v):
    scores = q @ k.mT / 8
    return (scores + scores.mT).softmax(-1) @ v


def scores_only_where_hidden(q, k, v):
    gap = distances(q, k)
    return (q @ k.mT).where(gap < 0, -1.0).tanh().where(gap >= 0, -INF).softmax(-1) @ v


def weights_squared(q, k, v):
    return (q @ k.mT / 8).softmax(-1).square() @ v


@pytest.mark.parametrize(
    "function",
    [
        weights_returned,
        weights_of_a_column,
        weights_transposed,
        scores_used_again,
        scores_transposed,
        scores_only_where_hidden,
        weights_squared,
    ],
    ids=lambda function: function.__name__,
)
def test_near_misses(target, function):
    check(target, function, *operands(target, 48, 48))


@pytest.fixture
def flex_anywhere(monkeypatch):
    """PyTorch refuses gradients of its op for CPU tensors, before any backend sees it."""
    monkeypatch.setattr(flex_module, "_validate_device", lambda *_: None)


def statistics(forward):
    specs = dict(output for step in forward.steps for output in step.outputs)
    return sum(slot in specs and specs[slot].dtype == "float32" for slot in forward.results)


def capped(cap, hidden):
    """The first rows see no key."""
    return lambda scores, gap: (cap * (scores / cap).tanh()).masked_fill(
        gap < 3 * (hidden > -INF), hidden
    )


SCORE_FUNCTIONS = {
    "capped": (capped(30, -INF), 1),
    "capped and hidden by a small number": (capped(4, -100), 1),
    "capped and hidden by a huge number": (capped(4, -1e9), 2),
    "with a huge cap": (capped(1e4, -INF), 2),
    "shifted after the cap": (lambda scores, gap: scores.tanh() + 2**20 * (gap[:, :1] < 3), 2),
    "plain": (lambda scores, gap: scores, 2),
}


@pytest.mark.parametrize("name", SCORE_FUNCTIONS)
def test_a_row_saves_one_number_only_if_its_logits_are_bounded(target, plans, name):
    def function(q, k, v):
        return score_function(q @ k.mT / 4, distances(q, k)).softmax(-1) @ v

    score_function, count = SCORE_FUNCTIONS[name]
    check(target, function, *operands(target, head=16))
    assert target.name == "cpu" or statistics(plans[0]) == count


def test_the_saved_maximum_is_the_true_one(target, plans):
    """`flex_attention` can return it. It may be above the shift that kept the weights small."""

    def function(q, k, v):
        logits = SCORES(q, k.mT, torch.float32, False).masked_fill(distances(q, k) < 0, -INF)
        weights, *rows = SOFTMAX_WITH_STATISTICS(logits / 4, torch.float32, True)
        return weights.to(v.dtype) @ v, rows

    arguments = [x[0] for x in operands(target, 400, 400, 16)]
    _, found = target.compile(function, generated=True)(*arguments)
    torch.testing.assert_close(found, function(*arguments)[1])
    assert target.name == "cpu" or kernels(plans[0], "attention") == 1


@pytest.mark.usefixtures("flex_anywhere")
def test_flex_attention(target, plans):
    def capped(score, batch, head, row, key):
        return 4 * torch.tanh(score / 4) - slopes[head] * (row - key)

    def shown(batch, head, row, key):
        return (row >= key) & (documents[row] == documents[key]) & (row > 1)

    def function(q, k, v):
        result, lse = flex_attention(q, k, v, capped, mask, enable_gqa=True, return_lse=True)
        return result.contiguous() + lse[..., None].clamp(min=-9).to(result.dtype)

    def written_out(q, k, v):
        places = torch.arange(136, device=q.device)
        places = None, places[:4, None, None], places[:, None], places
        wide = torch.promote_types(q.dtype, torch.float32)
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        logits = capped(q.to(wide) @ k.to(wide).mT / 4, *places).where(shown(*places), -INF)
        weights = torch.ops.aten._safe_softmax(logits, -1).to(v.dtype)
        return weights @ v + logits.logsumexp(-1, keepdim=True).clamp(min=-9).to(v.dtype)

    slopes, documents = target.tensor([0.01, 0.02, 0.04, 0.0]), target.tensor(range(136)) // 50
    mask = create_block_mask(shown, None, None, 136, 136, device=target.device)
    check(target, function, *operands(target, 136, 136, 16, heads=(4, 2)), reference=written_out)
    assert [kernels(plan, "chained_matmul") for plan in plans] == [0, 2]
    assert largest(plans) < 4 * 136 * 136 * 2


@pytest.mark.usefixtures("flex_anywhere")
def test_a_table_that_a_score_mod_indexes_gets_its_gradient_with_no_library_call(target):
    def function(q, k, v, table):
        def biased(score, batch, head, row, key):
            return score + table[head, row - key]

        return flex_attention(q, k, v, biased).contiguous()

    def written_out(q, k, v, table):
        return sdpa(q, k, v, table[:, distances(q, k)]).contiguous()

    table = target.randn(2, 48, dtype=torch.bfloat16)
    check(target, function, *operands(target, 24, 24, 16), table, reference=written_out)


@pytest.mark.usually_on("cpu", "sim")
@pytest.mark.parametrize("function", [causal, padded, with_a_bias])
def test_what_has_no_kernel_is_written_out_where_no_call_is_allowed(target, function):
    check(target, function, *operands(target, 20, 20, head=8, dtype=torch.float32))


@pytest.mark.usually_on("cpu")
def test_the_gradient_drops_the_weights_that_the_result_did(target):
    """With the identity for values, the result is the weights."""
    q, k, _ = operands(target, 64, 64, dtype=torch.float32)
    v = torch.eye(64, device=target.device).repeat(1, 2, 1, 1).requires_grad_()
    weights = target.compile(lambda *x: sdpa(*x, dropout_p=0.25), generated=True)(q, k, v)
    is_kept = weights != 0
    assert abs(is_kept.float().mean() - 0.75) < 0.03
    torch.testing.assert_close(weights, sdpa(q, k, v) * is_kept / 0.75)
    torch.testing.assert_close(torch.autograd.grad(weights.sum(), v)[0][..., 0], weights.sum(-2))


def test_a_mask_whose_keys_are_not_neighbours(target):
    def function(q, k, v, bias):
        return sdpa(q, k, v, bias.permute(2, 0, 1)).transpose(1, 2).reshape(1, 80, -1)

    check(target, function, *operands(target), target.randn(80, 80, 2, dtype=torch.bfloat16))


def test_a_score_function_that_reuses_its_terms_compiles_quickly(target, plans):
    """There are 3 ** 13 paths from the weights to the scores."""

    def function(q, k, v):
        scores = q @ k.mT / 8
        for _ in range(13):
            scores = scores - scores * scores / 256
        return scores.softmax(-1) @ v

    start = time.process_time()
    check(target, function, *operands(target, head=16))
    assert time.process_time() - start < 60
    assert target.name == "cpu" or kernels(plans[1], "chained_matmul") == 2


def test_one_tile_of_a_wide_head_stores_the_statistics(target):
    """The simulator refuses a second block's write."""
    arguments = [target.randn(1, 1, 64, 192, dtype=torch.float16).requires_grad_() for _ in "qkv"]

    def attend(q, k, v):
        return (q @ k.mT / 16).softmax(-1) @ v

    exact = attend(*(x.double() for x in arguments))
    assert (target.compile(attend)(*arguments) - exact).norm() < 2**-9 * exact.norm()
