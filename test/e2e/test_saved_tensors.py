"""Small saved tensors travel as one, and a large one may be finished in place."""

import copy
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from torch_mlc.frontend.training import memory


def normed_layers(count):
    """Their statistics have sizes that need padding."""
    widths = [3 + n % 3 for n in range(count + 1)]
    pairs = pairwise(widths)
    layers = [(nn.Linear(a, b, bias=False), nn.BatchNorm1d(b), nn.Tanh()) for a, b in pairs]
    return nn.Sequential(*(layer for each in layers for layer in each))


def saved_and_gradients(model, x):
    saved = []
    with saved_tensors_hooks(lambda t: (saved.append(t), t)[1], lambda t: t), torch.enable_grad():
        loss = model(x).sin().sum()
    return saved, torch.autograd.grad(loss, [*model.parameters()])


@pytest.mark.usually_on("sim")
@pytest.mark.parametrize(("count", "is_packed"), [(8, True), (2, False)])
def test_many_small_tensors_are_saved_as_one(target, count, is_packed):
    model, x = target.module(normed_layers(count)).train(), target.randn(2048, 3)
    twin = copy.deepcopy(model)
    saved, found = saved_and_gradients(target.compile(model), x)
    torch.testing.assert_close(found, saved_and_gradients(twin, x)[1], rtol=1e-3, atol=1e-2)
    statistics = [t for t in saved if t.numel() <= 5 and not isinstance(t, nn.Parameter)]
    assert len(statistics) == (0 if is_packed and target.name != "cpu" else 2 * count)


@pytest.mark.usually_on("sim")
def test_a_library_gets_the_right_view_of_a_packed_tensor(target):
    class Sorted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.cumsum(0))
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0][1:].sort(1).values[0]

    def gradients(function):
        with torch.enable_grad():
            return torch.autograd.grad(function(*xs), xs)

    def function(*xs):
        return sum(Sorted.apply(x @ x).sum() for x in xs)

    xs = [target.randint(-3, 4, 4, 4).float().requires_grad_() for _ in range(16)]
    torch.testing.assert_close(gradients(target.compile(function)), gradients(function))


@pytest.mark.usually_on("sim")
def test_a_write_to_a_small_parameter_is_still_noticed(target):
    model = target.module(normed_layers(8)).train()
    with torch.enable_grad():
        loss = target.compile(model)(target.randn(64, 3)).sum()
    with torch.no_grad():
        model[1].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.usually_on("cpu")
def test_a_donated_tensor_is_overwritten_only_once_nobody_else_has_it(target, plans, monkeypatch):
    monkeypatch.setattr(memory, "PARTIAL_SUM", "tensor_meta")  # Every saved tensor has this.
    x = target.randn(1 << 20, 8).requires_grad_()

    def function(x):
        return torch.cumsum(x.detach(), 1).add(x).sin().sum()

    with torch.enable_grad():
        loss, (expected,) = target.compile(function)(x), torch.autograd.grad(function(x), x)
    close = partial(torch.testing.assert_close, expected=expected, atol=1e-4, rtol=0)
    addresses = {t.data_ptr() for t in loss.grad_fn.saved_tensors}
    for retains in (True, True, False):
        (found,) = torch.autograd.grad(loss, x, retain_graph=retains)
        close(found)
        assert plans[-1].donated and (found.data_ptr() in addresses) != retains
