"""Backward graphs are compiled like forward ones."""

import copy

import pytest
import torch
import torch.nn.functional as F
from tools.accuracy import compare_runs
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usually_on("cpu")


def with_gradients(function):
    """The result, and the gradient of a weighted sum of it for each argument that wants one."""

    def run(*arguments):
        result = function(*arguments)
        weights = (torch.arange(result.numel(), device=result.device) % 5 - 1).view(result.shape)
        leaves = [argument for argument in arguments if argument.requires_grad]
        return result, torch.autograd.grad(result, leaves, weights.to(result.dtype))

    return run


def activations(x, y):
    return F.gelu(x) * F.silu(y) + x.relu().tanh() + F.softplus(x * y).sigmoid()


def normalizations(x, y):
    rows = F.layer_norm(x, (12,), y[0, 0, 0], y[1, 0, 0]) + F.rms_norm(x, (12,), y[0, 1, 0], 1e-3)
    return rows + F.group_norm(x, 2, y[0, :, 2, 0], y[1, :, 2, 0]) + F.layer_norm(y, (6, 12))


def views(x, y):
    return torch.cat([x[1].mT[..., ::2], y[0, :, :3].mT], -1).expand(2, -1, -1, -1) ** 2


def losses(x, y):
    labels = torch.arange(144, device=x.device).view(2, 6, 12) % 4
    return F.cross_entropy(x, labels) + F.cross_entropy(y[0, 0], labels[0, 0, :6] + 5)


def attention(x, y):
    return F.scaled_dot_product_attention(x, y, y * 2, is_causal=True)


def convolution(x, y):
    return F.avg_pool2d(F.conv2d(x, y[:, :2, :3, :3], groups=2), 2)


def look_up(x, y):
    return F.embedding(y[0, 0].argmax(0), x.view(-1, 12)) * y[1, 1, 0]


PROGRAMS = [activations, normalizations, views, losses, attention, convolution, look_up]
GENERATED = [activations, normalizations, views, losses, convolution]


@pytest.mark.parametrize("program", PROGRAMS)
def test_gradients(target, program):
    arguments = [target.randn(2, 4, 6, 12).requires_grad_() for _ in range(2)]
    compiled = target.compile(program, generated=program in GENERATED)
    assert not compare_runs(with_gradients(compiled), with_gradients(program), arguments)


def test_gradients_through_export(target):
    x, y = target.randn(5, 9).requires_grad_(), target.randn(9)
    compiled = target.export(activations, x, y)
    assert not compare_runs(with_gradients(compiled), with_gradients(activations), (x, y))


def test_a_custom_function_keeps_its_gradient(target):
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.round()

        @staticmethod
        def backward(context, gradient):
            return gradient * 3

    def function(x):
        return StraightThrough.apply(x * 2).sin()

    x = target.randn(70).requires_grad_()
    assert not compare_runs(with_gradients(target.compile(function)), with_gradients(function), [x])


@pytest.mark.parametrize("way", ["dynamo", "export"])
def test_a_model_trains_as_in_eager(target, way):
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3)
    model = target.module(nn.Sequential(*layers), torch.float64).train()
    reference = copy.deepcopy(model)
    x, labels = target.randn(8, 2, 5, 5, dtype=torch.float64), target.randint(0, 3, 8)
    compiled = target.compile(model) if way == "dynamo" else target.export(model, x)
    for run, owner in ((compiled, model), (reference, reference)):
        optimizer = torch.optim.SGD(owner.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(run(x), labels).backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-10, atol=1e-12)


def scattered_maximum(y):
    places = torch.zeros_like(y, dtype=torch.int64)
    return y.new_zeros(24, 1).scatter_reduce(1, places, y, "amax", include_self=False)


SEARCHES = {
    "amax": lambda y: y.amax(-1),
    "amin of a view": lambda y: (-y).T.amin(0),
    "max": lambda y: y.max(),
    "norm": lambda y: torch.linalg.vector_norm(y, torch.inf, -1),
    "scatter": scattered_maximum,
    "mask": lambda y: y * y * (y == y.amax(-1, True)),
    "threshold": lambda y: torch.where(y.abs() >= y.abs().amax(-1, True), y * y, 0),
}


@pytest.mark.parametrize(
    ("dtype", "is_checkpointed"), [(torch.float16, False), (torch.bfloat16, True)], ids=str
)
@pytest.mark.parametrize("name", SEARCHES)
def test_a_maximum_finds_its_element_again(target, name, dtype, is_checkpointed):
    def scaled(x):
        inner = x * 0.37  # The forward pass stores this, and so rounds it.
        return inner * 1.3, inner

    def function(x):
        y, inner = checkpoint(scaled, x, use_reentrant=False) if is_checkpointed else scaled(x)
        return SEARCHES[name](y), inner

    x = target.randn(24, 64, dtype=dtype).clamp(-1, 1)
    x[:, 7] = torch.linspace(1.5, 3.1, 24)  # No rounding makes a tie.
    found, expected = (
        torch.autograd.grad(f(x.requires_grad_())[0].sum(), x)[0].float()
        for f in (target.compile(function), function)
    )
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.02)
