"""An end-to-end test is written once. Through `target`, it runs on each of cpu, sim and cuda."""

from dataclasses import dataclass, replace

import pytest
import torch
from tools.accuracy import compare_runs
from torch import nn

import torch_mlc
from torch_mlc.jit import variant_builder
from torch_mlc.jit.compiled_graph import CompiledGraph
from torch_mlc.report import report_of
from torch_mlc.runtime import devices
from torch_mlc.targets.description import find_target


@dataclass(frozen=True)
class Target:
    """Compiles for one target, and makes tensors on its device."""

    name: str

    @property
    def device(self):
        return torch.device("cuda" if self.name == "cuda" else "cpu")

    @property
    def options(self):
        return {"target": "sim"} if self.name == "sim" else {}

    def compile(self, function, *, generated=False, **settings):
        """Through `torch.compile`, as one graph. If `generated`, a library call is an error."""
        options = self.options | {"library_calls": not generated}
        settings = {"fullgraph": True, "dynamic": False} | settings
        return torch.compile(function, backend="mlc", options=options, **settings)

    def export(self, function, *args, **kwargs):
        """Through `torch_mlc.compile`."""
        return torch_mlc.compile(function, args, kwargs, **self.options)

    def explain(self, function, *args, **kwargs):
        return torch_mlc.explain(function, args, kwargs, **self.options)

    def check(self, function, *args, compiled=None, generated=False, **kwargs):
        """Asserts that one call matches eager, in its result and in all that it mutates."""
        __tracebackhide__ = True
        if compiled is None:
            compiled = self.compile(function, generated=generated)
        with torch.no_grad():
            if problem := compare_runs(compiled, function, args, kwargs):
                pytest.fail(problem)

    def check_generated(self, function, *args, **options):
        """Like `check`, with no library call allowed. Returns how many kernels are launched."""
        __tracebackhide__ = True
        compiled = torch_mlc.compile(function, args, library_calls=False, **self.options | options)
        self.check(function, *args, compiled=compiled)
        return len(report_of(compiled.inference.plan).kernels)

    def randn(self, *shape, dtype=torch.float32):
        """The same numbers on every device."""
        return torch.randn(shape).to(self.device, dtype)

    def randint(self, low, high, *shape, dtype=torch.int64):
        return torch.randint(low, high, shape).to(self.device, dtype)

    def tensor(self, values, dtype=None):
        return torch.as_tensor(values, dtype=dtype).to(self.device)

    def module(self, module, dtype=torch.float32) -> nn.Module:
        return module.to(self.device, dtype).eval()


@pytest.fixture(params=["cpu", "sim", "cuda"])
def target(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch finds no CUDA GPU")
    return Target(request.param)


@pytest.fixture
def untuned_gpu(monkeypatch):
    """A GPU on which matmuls, convolutions and attention are all library calls."""

    def untuned(*arguments):
        target = find_target(*arguments)
        return replace(target, has_tuned_matmuls=False, costs=replace(target.costs, mma_macs=0))

    monkeypatch.setattr(devices, "find_target", untuned)
    monkeypatch.setattr(variant_builder, "_times_matmuls", lambda *_: False)


def _collected(monkeypatch, pick):
    found, compile_variant = [], CompiledGraph._compile

    def noted(*arguments):
        variant = compile_variant(*arguments)
        found.append(pick(variant))
        return variant

    monkeypatch.setattr(CompiledGraph, "_compile", torch.compiler.disable(noted))
    return found


@pytest.fixture
def launches(monkeypatch):
    """The streams on which graphs have been launched."""
    from torch_mlc.runtime.cuda.graph import CudaGraph

    seen, launch = [], CudaGraph.launch
    monkeypatch.setattr(CudaGraph, "launch", lambda g, s: (seen.append(s), launch(g, s)))
    return seen


@pytest.fixture
def variants(monkeypatch):
    """Collects what each compile gives, whether the cache had it or not."""
    return _collected(monkeypatch, lambda variant: variant)


@pytest.fixture
def plans(monkeypatch):
    """Collects the plan of each graph that is compiled, whether forward, backward or neither."""
    return _collected(monkeypatch, lambda variant: variant.specializations[0].plan)


@pytest.fixture
def host():
    """For tests of what comes before code generation, which is the same for every target."""
    return Target("cpu")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    # Past its limit, Dynamo would run eager without a word, and the test would compare nothing.
    limits = torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True)
    with limits, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()  # Many workers share the card.
