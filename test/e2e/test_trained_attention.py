"""Attention that needs gradients means what it says, however it is spelt."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.usually_on("cpu")

INF = torch.inf


def masked_softmax(q, k, v, hidden):
    return torch.masked.softmax(q @ k.mT, -1, mask=~hidden.expand(2, 2, 8, 8)) @ v


def added_in_place(q, k, v, hidden):
    out = (q @ k.mT).softmax(-1) @ v
    out += q
    return out.reshape(2, 8, 2, 16).view(-1)


def weights_twice(q, k, v, hidden):
    weights = (q @ k.mT / 4).softmax(-1)
    return weights @ weights


def empty_rows_dropped(q, k, v, hidden):
    hidden = hidden | (torch.arange(8, device=q.device)[:, None] < 2)
    out = (q @ k.mT).masked_fill(hidden, -INF).softmax(-1) @ v.detach()
    return out.masked_fill(hidden.all(-1, keepdim=True), 0)


def mask_of_queries(q, k, v, hidden):
    return (q @ k.mT).masked_fill(hidden[:, :1] & False, -INF).softmax(-1) @ v


def hidden_keys_hold_nan(q, k, v, hidden):
    k = k.detach().masked_fill(hidden[:, None], torch.nan)
    return (q.detach() @ k.mT).masked_fill(hidden, -INF).softmax(-1) @ v


def bias_through_data(q, k, v, hidden):
    bias = q.new_zeros(8, 8)
    bias.data.masked_fill_(hidden, -INF)
    return F.scaled_dot_product_attention(q, k, v, bias)


def causal_with_negative_scale(q, k, v, hidden):
    visible = torch.ones(8, 8, dtype=torch.bool, device=q.device).tril()
    return F.scaled_dot_product_attention(q, k, v, visible, scale=-0.1)


SPELLINGS = (masked_softmax, added_in_place, weights_twice, empty_rows_dropped, mask_of_queries)


def results_and_gradients(function, *arguments):
    result = function(*arguments)
    weights = torch.linspace(-1, 1, result.numel(), device=result.device).view_as(result)
    trained = [x for x in arguments if x.requires_grad]
    return result, torch.autograd.grad(result, trained, weights.to(result), allow_unused=True)


def check(target, function, hidden=None, tolerance=1e-4):
    q, k, v = (target.randn(2, 2, 8, 16).requires_grad_() for _ in range(3))
    hidden = (target.randn(8, 8) > 0).fill_diagonal_(False) if hidden is None else hidden
    ours, eager = (
        results_and_gradients(f, q, k, v, hidden) for f in (target.compile(function), function)
    )
    torch.testing.assert_close(ours, eager, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("function", [*SPELLINGS, bias_through_data, causal_with_negative_scale])
def test_spellings(target, function):
    check(target, function)


def test_a_negative_scale_keeps_its_mask_in_inference_too(target):
    target.check(causal_with_negative_scale, *target.randn(3, 2, 2, 8, 16), None)


def test_what_a_hidden_key_holds_does_not_reach_the_result(target):
    check(target, hidden_keys_hold_nan, target.tensor([False] * 5 + [True] * 3))


@pytest.mark.usually_on("sim")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nor_does_it_in_a_generated_kernel(target, dtype):
    def function(q, k, v, hidden):
        later = torch.ones(40, 40, dtype=torch.bool, device=q.device).triu(1)
        by_data = (q @ k.mT).masked_fill(hidden, -INF).softmax(-1) @ v
        by_position = torch.where(later, -INF, q @ k.mT / 4).softmax(-1) @ v
        return by_data, by_position[..., :30, :]

    q, k, v = (target.randn(1, 2, 40, 32, dtype=dtype) for _ in range(3))
    k[..., 30:35, :], k[..., 35:, :] = torch.nan, INF
    target.check_generated(function, q, k, v, torch.arange(40, device=target.device) >= 30)


def test_scores_may_leave_an_autocast_region(target):
    def function(q, k, v, hidden):
        with torch.autocast(q.device.type, torch.bfloat16):
            scores = q @ k.mT / 4
        return scores.float().softmax(-1) @ v

    check(target, function, tolerance=0.03)


def test_a_chosen_kernel_has_no_bearing_on_what_is_written_out(target):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        check(target, added_in_place)
