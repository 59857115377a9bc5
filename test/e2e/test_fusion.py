"""How many kernels a function becomes, and what is left to PyTorch's libraries."""

import ctypes

import pytest
import torch
import torch.nn.functional as F

import torch_mlc

pytestmark = pytest.mark.usually_on("sim")


def softmax(x, y, w):
    return (x * 0.125 + y).softmax(-1)


def written_out_softmax(x, y, w):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def layer_norm(x, y, w):
    return F.layer_norm(x, w.shape, w, w)


def written_out_layer_norm(x, y, w):
    deviation = x - x.mean(-1, keepdim=True)
    return deviation / (x.var(-1, keepdim=True, correction=0) + 1e-5).sqrt() * w


def residual_layer_norm(x, y, w):
    total = x + y
    return total, F.layer_norm(total, w.shape, w)


def rms_norm(x, y, w):
    return F.rms_norm(x, w.shape, w, 1e-6)


def written_out_rms_norm(x, y, w):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def bias_gelu_residual(x, y, w):
    return F.gelu(x + w) + y


def diamond(x, y, w):
    top = (x * y).tanh()
    return top.sin() * top.exp() + top


def several_results(x, y, w):
    shared = x * w
    return shared + y, shared.relu(), shared > y


def gated_halves(x, y, w):
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def rotary(x, y, w):
    first, second = x.chunk(2, -1)
    return (x * w.cos() + torch.cat([-second, first], -1) * w.sin()).transpose(0, 1).contiguous()


ONE_KERNEL = [softmax, written_out_softmax, layer_norm, written_out_layer_norm, residual_layer_norm]
ONE_KERNEL += [rms_norm, written_out_rms_norm, bias_gelu_residual, diamond, gated_halves, rotary]


def steps(target, function, *arguments):
    """Checks the result, then gives the number of kernels and the names of the library calls."""
    target.check(function, *arguments)
    report = target.explain(function, *arguments)
    return len(report.kernels), [call.op.split(".")[1] for call in report.library_calls]


@pytest.mark.parametrize("program", ONE_KERNEL)
def test_one_kernel(target, program):
    arguments = [target.randn(*shape, dtype=torch.bfloat16) for shape in [(3, 5, 96)] * 2 + [(96,)]]
    assert steps(target, program, *arguments) == (1, [])


def test_one_kernel_with_several_results(target):
    arguments = target.randn(15, 96), target.randn(15, 96), target.randn(96)
    assert steps(target, several_results, *arguments) == (1, [])


def test_embeddings_join_their_normalization(target):
    def function(tokens, words, places):
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return F.layer_norm(F.embedding(tokens, words) + places[positions], (48,))

    arguments = target.randint(0, 50, 2, 7), target.randn(50, 48), target.randn(16, 48)
    assert steps(target, function, *arguments) == (1, [])


def test_a_value_is_stored_once(host):
    """Though both a library call and a later kernel read it."""

    def function(x, w):
        hidden = x.relu()
        return hidden @ w + hidden

    plan = host.export(function, host.randn(4, 8), host.randn(8, 8)).inference.plan
    assert [len(step.outputs) for step in plan.steps] == [1, 1, 1]


def test_views_cost_no_kernel(target):
    def function(x, w):
        return (x.flatten(0, 1)[2:] @ w.t()).view(2, 5, 4).permute(2, 0, 1)

    assert steps(target, function, target.randn(3, 4, 8), target.randn(4, 8)) == (0, ["mm"])


def test_library_calls_run_in_order_between_kernels(target):
    def function(x, w):
        values, order = ((x * 2) @ w).cummin(1)
        return (values + order).cummax(0).values - 1

    x, w = (target.randint(-4, 5, 8, 8).float() for _ in range(2))
    assert steps(target, function, x, w) == (3, ["mm", "cummin", "cummax"])


def test_attention_stays_whole(target, untuned_gpu):
    def function(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=0.3)

    arguments = [target.randn(2, 3, 9, 16, dtype=torch.bfloat16) for _ in range(3)]
    assert steps(target, function, *arguments) == (0, ["scaled_dot_product_attention"])


@torch.library.custom_op("mlc_test::split_sign", mutates_args=["count"])
def split_sign(x: torch.Tensor, count: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    count += 1
    return x.clamp(min=0), x.clamp(max=0)


split_sign.register_fake(lambda x, count: (torch.empty_like(x), torch.empty_like(x)))


def test_a_custom_op_that_mutates(target):
    def function(x, count):
        positive, negative = split_sign(x * count, count)
        return positive - negative * count

    target.check(function, target.randn(4, 9), target.randn(9))


def test_an_op_that_has_only_a_side_effect_still_runs(target, capfd):
    def function(x):
        torch.ops.aten._print("in between")
        return x + 1

    x = target.randn(3)
    assert torch.equal(target.compile(function)(x), x + 1)
    ctypes.CDLL(None).fflush(None)
    assert "in between" in capfd.readouterr().out


def test_control_flow_ops(target):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 3, (x + 1,)) - 1

    compiled = target.compile(function)
    for shift in (5, -5):
        target.check(function, target.randn(9) + shift, compiled=compiled)


def test_repeated_layers_share_their_kernel(target):
    def function(x, weights):
        for w in weights:
            x = F.gelu(x @ w).log_softmax(-1)
        return x

    report = target.explain(function, target.randn(4, 8), [target.randn(8, 8) for _ in range(5)])
    assert len(report.kernels) == 5
    assert len({kernel.name for kernel in report.kernels}) == 1


@pytest.mark.usually_on("sim")
def test_a_product_takes_in_one_norm_at_most(target):
    def twice(x, w):
        return F.linear(F.linear(F.rms_norm(x, (32,)), w), w)

    def looked_up(tokens, w):
        return F.linear(F.rms_norm(w[tokens], (32,)), w)

    x, w = (target.randn(rows, 32, dtype=torch.bfloat16) for rows in (5, 32))
    kernels = [target.check_generated(twice, x, w)]
    kernels.append(target.check_generated(looked_up, target.randint(0, 32, 5), w))
    if target.name != "cpu":  # An index must be checked, so its kernel stays apart.
        assert kernels == [2, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.usually_on("sim")
def test_pooling_takes_in_a_relu(target, dtype):
    x = target.randn(2, 3, 8, 10, dtype=dtype)
    assert target.check_generated(lambda x: F.max_pool2d(x.relu(), 3, 2, 1) + 1, x) == 1


def test_a_large_product_leaves_a_gather_to_another_kernel():
    def function(x, w, bias, tokens):
        return F.linear(x, w, bias) + w[tokens]

    x, w, bias = (torch.zeros(s, dtype=torch.bfloat16) for s in ((1024, 1024), (1024, 1024), 1024))
    arguments = x, w, bias, torch.zeros(1024, dtype=torch.int64)
    product, rest = torch_mlc.compile(function, arguments, target="sm_90").inference.plan.steps
    assert product.outputs[0][1].dtype == "bfloat16"
    reason = "checking an index would slow a large matmul down"
    assert rest.refusals == (f"{product.kernel.name}: {reason}",)


@pytest.mark.parametrize(("rows", "kernels"), [(64, 1), (16384, 2)])
def test_a_long_epilogue_stays_apart_where_a_thread_has_many_results(rows, kernels):
    def function(x, w):
        y = x @ w
        return y.sin() * y.cos()

    arguments = tuple(torch.zeros(n, 512, dtype=torch.bfloat16) for n in (rows, 512))
    matmul, *rest = torch_mlc.compile(function, arguments, target="sm_90").inference.plan.steps
    assert matmul.outputs[0][1].dtype == "bfloat16"
    refusal = f"{matmul.kernel.name}: the epilogue would be too long"
    assert [step.refusals for step in rest] == [(refusal,)] * (kernels - 1)
