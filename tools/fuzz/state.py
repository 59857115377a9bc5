"""A model that is changed between calls, through both APIs, beside a twin that runs in eager."""

import random
import textwrap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F  # noqa: F401
from torch.nn.utils import parametrize, prune  # noqa: F401

import torch_mlc

from .check import DEVICES

_MODEL = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(4, 4, bias={bias}), nn.BatchNorm1d(4)
        self.activation, self.extras = nn.LeakyReLU(0.1), nn.ModuleList()
        self.table, self.calls, self.log = dict(mean=torch.ones(4)), 0, []

    def forward(self, x, **others):
        x = self.activation(self.norm(self.first(x))) * settings['scale']
        for layer in self.extras:
            x = x + layer(x)
        {effect}
        return torch.cat([x, *others.values()])

settings = dict(scale=2.0)
model = Model().to(device).eval()
model.table['mean'] = model.table['mean'].to(device)
keywords = dict(b=torch.zeros(1, 4, device=device), a=torch.ones(1, 4, device=device))
"""
_EFFECTS = (
    "pass",
    "self.calls += 1; x = x * self.calls",
    "x = x - self.table['mean'].mul_(0.5)",
    "self.table['mean'] = self.table['mean'] + x.detach().mean(0)",
    "self.log.append(x.detach().sum())",
    "x = x * 3 if torch.is_grad_enabled() else x",
)
_CHANGES = (
    "model.activation.negative_slope = 0.7",
    "model.activation = nn.Tanh()",
    "model.activation.forward = torch.sin",
    "Model.forward = lambda self, x, old=Model.forward, **others: -old(self, x, **others)",
    "model.extras.append(nn.Linear(4, 4).to(device))",
    "model.first.bias = None",
    "model.first.bias = nn.Parameter(torch.ones(4, device=device))",
    "model.first.weight.data.mul_(2)",
    "model.norm.bias.data = torch.rand(8, device=device)[::2]",
    "model.first.weight.data = model.first.weight.data.t()",
    "prune.l1_unstructured(model.norm, 'bias', 0.5)",
    "parametrize.register_parametrization(model.norm, 'running_mean', nn.Sigmoid())",
    "model.requires_grad_(False)",
    "model.requires_grad_(True)",
    "model.train()",
    "model.eval()",
    "hook = model.norm.register_forward_hook(lambda module, given, result: result + 1)",
    "hook = model.first.register_forward_pre_hook(lambda module, given: given[0] * 2)",
    "hook = model.register_forward_hook(lambda module, given, result: result.flip(0))",
    "'hook' in globals() and hook.remove()",
    "settings['scale'] = -0.5",
    "settings = dict(scale=4.0)",
    "keywords = dict(reversed(keywords.items()))",
    "has_gradients = not has_gradients",
)


def failure(seed: int, targets: Sequence[str], shrinks: bool) -> str | None:
    """A report, if some call differs from the twin's."""
    rng = random.Random(seed)
    source = _MODEL.format(bias=rng.random() < 0.5, effect=rng.choice(_EFFECTS))
    changes, is_direct = rng.sample(_CHANGES, rng.randint(2, 4)), rng.random() < 0.6
    for target in targets:
        if (problem := _play(source, changes, is_direct, target)) is None:
            continue
        for dropped in list(changes) if shrinks else ():
            fewer = [change for change in changes if change != dropped]
            if found := _play(source, fewer, is_direct, target):
                changes, problem = fewer, found
        way = "torch_mlc.compile" if is_direct else "torch.compile"
        lines = [
            f"# Seed {seed} fails on {target}",
            source.strip(),
            f"# Through {way}, called after each of:",
        ]
        return "\n".join([*lines, *changes, textwrap.indent(problem[:600], "# "), ""])
    return None


def _play(source: str, changes: Sequence[str], is_direct: bool, target: str) -> str | None:
    device = DEVICES[target]
    options: dict[str, Any] = {"target": "sim"} if target == "sim" else {}
    ours, twin = ({**globals(), "device": device, "has_gradients": False} for _ in range(2))
    del ours["__name__"], twin["__name__"]  # Dynamo would look for the globals in that module.

    def in_both(lines: str) -> None:
        for scope in (ours, twin):
            torch.manual_seed(0)
            exec(lines, scope)

    in_both(source)
    torch.compiler.reset()
    x = torch.linspace(-2, 3, 20, device=device).view(5, 4).sin()
    try:
        compiled: Any = torch.compile(ours["model"], backend="mlc", options=options, fullgraph=True)
        if is_direct:
            compiled = torch_mlc.compile(ours["model"], (x,), ours["keywords"], **options)
        with torch._dynamo.config.patch(recompile_limit=64):
            for change in ("", *changes):
                in_both(change)
                for _ in range(2):
                    found, wanted = _call(compiled, ours, x), _call(twin["model"], twin, x)
                    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _call(function: Any, scope: dict[str, Any], x: Tensor) -> dict[str, Any]:
    """The result, the gradients, and all that the model keeps."""
    model: nn.Module = scope["model"]
    model.zero_grad()
    with torch.set_grad_enabled(scope["has_gradients"]):
        result = function(x, **scope["keywords"])
    if result.requires_grad:
        result.sin().sum().backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    kept = [model.state_dict(), model.table, model.calls, model.log]
    return {"result": result, "gradients": gradients, "kept": kept}
