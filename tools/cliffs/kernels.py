"""Compiles a program, and finds each of its kernels and how near it comes to the card's limits."""

import copy
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any
from unittest import mock

import torch
from tools.cliffs.programs import Program, draw
from torch.profiler import ProfilerActivity, profile

from torch_mlc import compiler, pipeline
from torch_mlc.analysis.kernel.anchors import find_anchors
from torch_mlc.analysis.kernel.fused_kernel import FusedKernel
from torch_mlc.ir.context import mlir_context
from torch_mlc.ir.module import ORDER, fused_kernels, symbol_name
from torch_mlc.ir.schedule import schedule_of
from torch_mlc.jit.specialization import Specialization
from torch_mlc.measure.profiling import Roofs, measure_roofs, step_seconds
from torch_mlc.passes.scheduling.kernel_costs import usage_cycles
from torch_mlc.passes.scheduling.kernel_usage import SECTOR, usage_of
from torch_mlc.passes.scheduling.roofline import work_of
from torch_mlc.plan import Launch
from torch_mlc.runtime.executable import Executable
from torch_mlc.runtime.tensors import TensorLayout
from torch_mlc.targets.description import DEFAULT_GPU, Target

LARGE_BYTES = 16 << 20
_LANES_OF_AN_SM = 128
_MAX_WASTE, _MIN_BUSY_SHARE, _MAX_ERROR = 4, 0.5, 0.1

Graph = tuple[Specialization, list[Any]]


@dataclass(frozen=True)
class Finding:
    """`share` is the time at the roofline over the kernel's own: measured, or else estimated."""

    seed: int
    kernel: str
    moved: int
    share: float
    fault: str
    schedule: str


def graphs_of(program: Program, device: torch.device) -> list[Graph]:
    """The forward and any backward graph, each with its arguments. On a CPU they are compiled for a
    GPU, and do not run."""
    found: list[Graph] = []

    def executable(graph: Specialization) -> Any:
        def run(arguments: list[Any]) -> list[Any]:
            found.append((graph, [*arguments]))
            if device.type == "cuda":
                return Executable(graph.plan, graph.device).program().run(arguments)
            specs: dict[int, Any] = dict(enumerate(graph.plan.arguments))
            specs |= {slot: spec for step in graph.plan.steps for slot, spec in step.outputs}
            results = (specs[slot] for slot in graph.plan.results)
            return [spec and TensorLayout.of(spec, ()).empty(device) for spec in results]

        return run

    torch.compiler.reset()
    options: dict[str, Any] = {} if device.type == "cuda" else {"target": DEFAULT_GPU}
    model = torch.compile(program.layers.to(device), backend="mlc", options=options, dynamic=False)
    with (
        mock.patch.object(Specialization, "executable", property(executable)),
        torch.set_grad_enabled(program.trains),
    ):
        results = _step(program, model, x := program.input(device))
        if device.type == "cuda":
            check_results(program, x, results)
    return found


def _step(program: Program, model: Any, x: torch.Tensor) -> list[torch.Tensor]:
    """The result, and in training the input's gradient."""
    result = model(x)
    if not program.trains:
        return [result]
    generator = torch.Generator(x.device).manual_seed(0)
    incoming = torch.empty(result.shape, device=x.device).normal_(generator=generator).to(result)
    inputs = [x, *program.layers.parameters()]
    return [result, torch.autograd.grad(result, inputs, incoming, allow_unused=True)[0]]


def check_results(program: Program, x: torch.Tensor, found: list[torch.Tensor]) -> None:
    """For gross faults alone: `tools.fuzz` judges accuracy, but its sizes are small."""
    eager = _step(program, program.layers, x)
    if max(map(_distance, found, eager)) <= _MAX_ERROR:
        return
    # Eager rounds more often, and some of its channels-last gradients are wrong.
    wide = x.detach().double().contiguous().requires_grad_(program.trains)
    exact = _step(program, copy.deepcopy(program.layers).double(), wide)
    for ours, theirs, right in zip(found, eager, exact, strict=True):
        errors = _distance(ours, right), _distance(theirs, right)
        if errors[0] > max(_MAX_ERROR, errors[1]):
            raise AssertionError("a result is {:.0%} off, and eager's {:.0%}".format(*errors))


def _distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    if (found.isnan() & expected.isfinite()).any():
        return math.inf
    gap, size = (
        y.detach().float().nan_to_num(0, 0, 0).norm() for y in (found - expected, expected)
    )
    return float(gap / size) if gap else 0.0


def findings_of(
    program: Program,
    device: torch.device,
    roofs: Roofs | None = None,
    alone: AbstractContextManager[Any] = nullcontext(),  # noqa: B008
) -> list[Finding]:
    """Those of the large kernels. With `roofs` they are timed, while the card is held `alone`."""
    findings = []
    for graph, arguments in graphs_of(program, device):
        seconds: dict[str, float] = {}
        if roofs:
            with alone:
                seconds = _kernel_seconds(Executable(graph.plan, graph.device), arguments)
        with mlir_context():
            module = compiler.parse(graph.source)
            pipeline.lower(module, graph.target, "fused")
            for function in fused_kernels(module):
                kernel, name = FusedKernel(function), symbol_name(function)
                judged = _judge(kernel, graph.target, roofs, seconds.get(name, 0))
                findings += [Finding(program.seed, name, *each) for each in judged]
    return findings


def _kernel_seconds(executable: Executable, arguments: list[Any]) -> dict[str, float]:
    """By the profiler. The gap between two events also holds a launch, which takes as long as a
    kernel of 16 MB. The events still keep one kernel from overlapping the next."""
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        gaps = step_seconds(executable, arguments.copy)
    times = defaultdict(list)
    for event in recorded.events():
        times[event.name].append(event.device_time / 1e6)
    # Now and then it misses a kernel in every round, which then has to pay for its launch.
    steps = zip(executable.plan.steps, gaps, strict=True)
    launches = {step.kernel.name: gap for step, gap in steps if isinstance(step, Launch)}
    return {name: statistics.median(times[name] or [gap]) for name, gap in launches.items()}


def _judge(
    kernel: FusedKernel, target: Target, roofs: Roofs | None, seconds: float
) -> Iterator[tuple[int, float, str, str]]:
    anchors = find_anchors(kernel.function, kernel.shapes, lambda op: ORDER in op.attributes)
    moved, operations = work_of(kernel, anchors, ())
    if moved < LARGE_BYTES:
        return
    if kernel.matmuls:
        if roofs:
            floors = moved / roofs.bytes_per_second, operations / roofs.operations_per_second
            yield moved, max(floors) / seconds, "", "a matmul"
        return
    summary, schedule = kernel.summary, schedule_of(kernel.function)
    usage, points = usage_of(summary, schedule, target), (summary.rows * summary.columns).hint
    arithmetic = points * summary.instructions / (_LANES_OF_AN_SM * target.processors)
    share = max(moved / target.costs.memory_bytes, arithmetic) / usage_cycles(usage, target)
    about = f"{[summary.rows, summary.columns]} {summary.jam or ''} {schedule}"
    if roofs:
        about += f", estimated at {share:.0%}"
        share = max(moved / roofs.bytes_per_second, arithmetic / _clock()) / seconds
    large = (p for p in summary.patterns if p.streams or len(p.shifts) > 1)
    wanted = sum(points * p.itemsize * len(p.shifts) * p.passes for p in large)
    traffic = usage.blocks * (usage.sectors + usage.stored_sectors + usage.atomics) * SECTOR
    faults = {
        "uncoalesced": traffic > _MAX_WASTE * max(wanted, moved),
        "leaves most of the card idle": usage.blocks < _MIN_BUSY_SHARE * target.processors,
    }
    fault = ", ".join(name for name, holds in faults.items() if holds)
    yield moved, share, fault, about


def _clock() -> float:
    return 1000 * torch.cuda.get_device_properties().clock_rate


def judge_seed(seed: int, alone: AbstractContextManager[Any]) -> list[Finding]:
    """On the GPU, if there is one."""
    if not torch.cuda.is_available():
        return findings_of(draw(seed), torch.device("cpu"))
    _start_profiler()
    with alone:
        roofs = _roofs()
    return findings_of(draw(seed), torch.device("cuda"), roofs, alone)


@cache
def _roofs() -> Roofs:
    return measure_roofs(torch.device("cuda"))


@cache
def _start_profiler() -> None:
    """Its first use is slow, and must not keep the others waiting."""
    with profile(activities=[ProfilerActivity.CUDA]):
        torch.cuda.synchronize()
