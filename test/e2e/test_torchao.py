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
    if recipe == "rowwise" and target.name != "cuda" and torch.__version__ < "2.12":
        pytest.skip("this eager has no scales by row on a CPU")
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


@pytest.mark.usually_on("sim")
@pytest.mark.parametrize("kind", ["int8", "fp8", "int4"])
def test_quantized_weights_are_unpacked_in_registers(target, kind):
    ao = pytest.importorskip("torchao.quantization")
    configs = {
        "int8": ao.Int8WeightOnlyConfig,
        "fp8": ao.Float8WeightOnlyConfig,
        "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, granularity=ao.PerGroup(32)),
    }
    model = target.module(nn.Sequential(nn.Linear(256, 64)), torch.bfloat16)
    ao.quantize_(model, configs[kind]())
    x = target.randn(3, 256, dtype=torch.bfloat16)
    with torch.no_grad():
        compiled = target.export(model, x)
        torch.testing.assert_close(compiled(x), model(x), rtol=0.016, atol=0.004)
    assert "mlc.unpack" in compiled.ir("fused") or target.name == "cpu"
