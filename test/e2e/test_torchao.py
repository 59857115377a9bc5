"""torchao's float8 training, whose tensor subclasses trace to casts and `_scaled_mm`."""

import copy

import pytest
import torch
from torch import nn

from torch_mlc.plan import Launch


def step(model, parameters, x, incoming):
    result = model(x := x.detach().requires_grad_())
    return result, *torch.autograd.grad(result, [x, *parameters], incoming)


@pytest.mark.usually_on("sim")
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_a_float8_step_is_generated_and_as_accurate_as_eagers(target, plans, recipe):
    float8 = pytest.importorskip("torchao.float8")
    layers = nn.Linear(64, 128, bias=False), nn.GELU(), nn.Linear(128, 64)
    model = target.module(nn.Sequential(*layers), torch.bfloat16)
    wide, (x, incoming) = copy.deepcopy(model).double(), target.randn(2, 96, 64).bfloat16()
    exact = step(wide, wide.parameters(), x.double(), incoming.double())
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    float8.convert_to_float8_training(model, config=config)
    ours = step(target.compile(model, generated=True), model.parameters(), x, incoming)
    eager = step(model, model.parameters(), x, incoming)
    for got, theirs, wanted in zip(ours, eager, exact, strict=True):
        assert (got - wanted).norm() <= 1.1 * (theirs - wanted).norm()
    names = [s.kernel.name for plan in plans for s in plan.steps if isinstance(s, Launch)]
    assert sum(name.startswith("matmul") for name in names) == 6 * (target.name != "cpu")
