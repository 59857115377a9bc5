"""Training from the cache, where our own `autograd.Function` stands in for AOTAutograd's."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_mlc.jit import aot

pytestmark = pytest.mark.usually_on("cpu")


@pytest.fixture(autouse=True)
def traces(monkeypatch):
    found, functionalize = [], aot.functionalize
    monkeypatch.setattr(aot, "functionalize", lambda *a: (found.append(1), functionalize(*a))[1])
    return found


@pytest.fixture
def warm(target, traces):
    """Compiles as a second process would, after the first has taken a `step`."""

    def compile_again(model, step):
        step(target.compile(copy.deepcopy(model)))
        torch.compiler.reset()
        traces.clear()
        return target.compile(model)

    return compile_again


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.head = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)
        self.unreached = nn.Parameter(torch.ones(3))

    def forward(self, x):
        hidden = self.norm(self.first(x)).relu()
        scores = self.head(hidden)
        return hidden.square().mean(), scores.sqrt(), (scores * self.unreached).argmax(1)


def loss_of(model, x):
    model(x)[0].backward()


def both_of(model, x):
    loss, roots, _ = model(x)
    (loss + roots.nan_to_num().mT.sum(1)[0]).backward()


def state_of(model):
    return {n: p.grad for n, p in model.named_parameters()}, dict(model.named_buffers())


def assert_alike(model, reference):
    torch.testing.assert_close(state_of(model), state_of(reference), equal_nan=True)


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [(loss_of, loss_of, 0), (both_of, both_of, 0), (loss_of, both_of, 1)],
)
def test_only_a_new_set_of_gradients_is_traced(target, warm, traces, first, second, count):
    model, x = target.module(Network()).train(), target.randn(5, 8)
    reference, compiled = copy.deepcopy(model), warm(model, lambda m: first(m, x))
    for each in (reference, compiled) * 4:
        second(each, x)
    assert len(traces) == count
    assert_alike(model, reference)
    assert model.unreached.grad is None and not compiled(x)[2].requires_grad
    assert (model.head.weight.grad is None) == (second is loss_of)
    torch.compiler.reset()
    second(target.compile(model), x)
    assert len(traces) == count


def attend(q):
    return F.scaled_dot_product_attention(q, q, q), q @ q.mT


@pytest.mark.parametrize(
    "mode",
    [torch.autocast, lambda _: sdpa_kernel(SDPBackend.MATH)],
    ids=["cast", "sdpa"],
)
def test_a_late_trace_has_the_modes_of_the_forward_pass(target, warm, traces, monkeypatch, mode):
    def gradient(function, result):
        with mode(target.device.type):
            results = function(q)
        return torch.autograd.grad(results[result].sum(), q)

    q = target.randn(1, 2, 8, 8).requires_grad_()
    found = gradient(warm(attend, lambda function: gradient(function, 1)), 0)
    assert len(traces) == 1
    assert (
        not torch.is_autocast_enabled(target.device.type)
        and torch.backends.cuda.flash_sdp_enabled()
    )
    torch.compiler.reset()
    monkeypatch.setenv("MLC_CACHE_MB", "0")
    cold = gradient(target.compile(attend), 0)
    torch.testing.assert_close(found, cold, rtol=0, atol=0)


def test_a_graph_that_now_traces_otherwise_is_refused(target, warm, monkeypatch):
    def function(x):
        return F.softsign(x).sum(), x.exp()

    x = target.randn(4).requires_grad_()
    _, powers = warm(function, lambda compiled: compiled(x)[0].backward())(x)
    monkeypatch.setattr(torch.Tensor, "abs", lambda x: x.sin())
    with pytest.raises(RuntimeError, match="now traces differently"):
        powers.sum().backward()


def square(x):
    return (x @ x).tanh()[1:] * 2


@pytest.fixture
def squared(target, warm, traces):
    x = target.randn(4, 4).requires_grad_()
    yield warm(square, lambda compiled: compiled(x).sum().backward()), x.detach().requires_grad_()
    assert not traces


def test_it_can_be_differentiated_again_and_its_result_written(squared):
    compiled, x = squared
    gradient = torch.randn_like(x)[:, 1:].T
    found, expected = (function(x).mul_(3) for function in (compiled, square))
    for _ in range(2):
        gradients = (
            torch.autograd.grad(y, x, gradient, retain_graph=True) for y in (found, expected)
        )
        torch.testing.assert_close(*gradients)


def test_what_is_saved_is_checked_and_freed(squared):
    compiled, x = squared
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: (saved.append(weakref.ref(t)), t)[1], lambda t: t
    ):
        result = compiled(x)
    result.sum().backward()
    assert len(saved) > 1 and all(each() is None or each() is x for each in saved)
    result = compiled(x)
    x.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_second_derivative_is_an_error(squared):
    compiled, x = squared
    (gradient,) = torch.autograd.grad(compiled(x).sum(), x, create_graph=True)
    torch.testing.assert_close(gradient, *torch.autograd.grad(square(x).sum(), x))
    with pytest.raises(RuntimeError, match="double backward"):
        (gradient.sum() + x.sum()).backward()


def test_compiled_autograd_takes_it(squared):
    compiled, x = squared
    loss = compiled(x).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close(x.grad, *torch.autograd.grad(square(x).sum(), x))


def test_dropout_has_one_mask_for_both_passes(target, warm, traces):
    x = torch.ones(300, device=target.device, requires_grad=True)
    compiled = warm(lambda x: F.dropout(x), lambda f: torch.autograd.grad(f(x).sum(), x))
    first, second = compiled(x), compiled(x)
    assert torch.equal(first, *torch.autograd.grad(first.sum(), x)) and not torch.equal(
        first, second
    )
    assert not traces


def test_inference_under_autocast_keeps_its_region_in_f32(target, warm, traces):
    def function(x):
        with torch.autocast(x.device.type, enabled=False):
            return x @ x

    def step(function):
        with torch.autocast(x.device.type):
            return function(x)

    x = target.randn(8, 8)
    torch.testing.assert_close(step(warm(function, step)), x @ x)
    assert not traces
