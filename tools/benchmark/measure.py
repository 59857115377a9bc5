"""Compiles one workload with each backend, checks the results, then times them in turns."""

import itertools
import random
import re
import statistics
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .accuracy import Reference
from .public_models import PUBLIC_MODELS
from .table import Row
from .turns import Turn
from .workloads import WORKLOADS, Arguments, Scale, Workload

# The arguments of torch.compile. `eager` and `mlc-direct` (torch_mlc.compile) do without it.
_TORCH_COMPILE: dict[str, dict[str, Any]] = {
    "dynamo-only": {"backend": "eager"},
    "trace-only": {"backend": "aot_eager"},
    "inductor": {},
    "reduce-overhead": {"mode": "reduce-overhead"},
    "max-autotune": {"mode": "max-autotune"},
    "max-autotune-no-cudagraphs": {"mode": "max-autotune-no-cudagraphs"},
    "mlc": {"backend": "mlc"},
    "mlc-autotune": {"backend": "mlc", "mode": "max-autotune"},
}
BACKENDS = ("eager", *_TORCH_COMPILE, "mlc-direct")

_TURNS = 15
_SECONDS_A_TURN = 0.04


def copy_bytes_per_second(device: str, scale: Scale) -> float:
    source, destination = torch.randn(2, 1 << scale.pick(28, 25, 20), device=device)
    return 2 * source.nbytes / min(_time(destination.copy_, [(source,)], 10) for _ in range(3))


@torch.no_grad()
def measure(
    name: str, backends: Sequence[str], device: str, scale: Scale, turn: Turn | None = None
) -> list[Row]:
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device(device):
        workload = (WORKLOADS | PUBLIC_MODELS)[name](scale)
        # With two sets, no backend gains from seeing the same addresses in every call.
        inputs = [workload.make_arguments(), workload.make_arguments()]
    torch.set_grad_enabled(workload.trains)
    reference = Reference(workload.program, inputs[1], workload.trains)
    card = torch.cuda.get_device_name() if device == "cuda" else _processor()
    setup = card, str(torch.__version__), scale.value
    rows = [Row(*setup, name, backend) for backend in backends]
    ready = []
    for row in rows:
        try:
            ready.append((row, _prepare(row, workload, inputs, reference)))
        except Exception as error:  # One backend's failure must not cost the others' figures.
            traceback.print_exc(limit=-4)
            row.failure = f"{type(error).__name__}: {error}".splitlines()[0]
    ours = [row for row, _ in ready if row.backend.startswith("mlc")]
    if ours and not workload.trains:  # A report is of inference.
        import torch_mlc

        report = torch_mlc.explain(workload.program, inputs[0])
        for row in ours:
            row.kernels, row.library_calls = len(report.kernels), len(report.library_calls)
    moved = workload.weight_bytes + sum(x.nbytes for x in inputs[0])
    moved += workload.program(*inputs[0]).nbytes
    with turn.take() if turn else nullcontext():
        copy_rate = copy_bytes_per_second(device, scale)
        times = time_in_turns([run for _, run in ready], inputs)
    for (row, _), seconds in zip(ready, times, strict=True):
        row.microseconds = seconds * 1e6
        if workload.memory_bound:
            row.percent_of_copy = 100 * moved / seconds / copy_rate
    return rows


def _processor() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    kind = torch.backends.cpu.get_cpu_capability()
    return f"{model[1] if model else 'CPU'} ({kind}), {torch.get_num_threads()} threads"


def _prepare(
    row: Row, workload: Workload, inputs: list[Arguments], reference: Reference
) -> Callable[..., Tensor]:
    run = compile_with(row.backend, workload.program, inputs[0], whole=not workload.trains)
    first = reference.judge(run)
    _time(workload.step(run), inputs, 8)
    # By now a call may take another path, such as a graph replay.
    row.error, row.matches = first.error, first.matches and reference.judge(run).matches
    return workload.step(run)


def time_in_turns(
    runs: Sequence[Callable[..., Tensor]], inputs: Sequence[Arguments]
) -> list[float]:
    """Taking turns spreads any drift of the clocks over all backends. The order is shuffled,
    because a backend that follows a hungry one finds the card slowed down."""
    usual = [min(_time(run, inputs, 6) for _ in range(2)) for run in runs]
    fewest = 10 if inputs[0][0].is_cuda else 4
    calls = [min(max(int(_SECONDS_A_TURN / seconds), fewest), 2000) for seconds in usual]
    times: list[list[float]] = [[] for _ in runs]
    chance = random.Random(0)
    for _ in range(_TURNS):
        for number in chance.sample(range(len(runs)), len(runs)):
            times[number].append(_time(runs[number], inputs, calls[number]))
    return list(map(statistics.median, times))


def _time(run: Callable[..., Tensor], inputs: Sequence[Arguments], calls: int) -> float:
    """Wall-clock seconds a call, back to back, so host overhead counts too."""
    wait = torch.cuda.synchronize if inputs[0][0].is_cuda else lambda: None
    wait()
    start = time.perf_counter()
    for arguments in itertools.islice(itertools.cycle(inputs), calls):
        run(*arguments)
    wait()
    return (time.perf_counter() - start) / calls


def compile_with(
    backend: str, program: Callable[..., Tensor], arguments: Arguments, whole: bool = True
) -> Callable[..., Tensor]:
    """Unless it is to be `whole`, Dynamo may break the graph, as it does at a model's loss."""
    if backend == "eager":
        return program
    if backend == "mlc-direct":
        import torch_mlc

        return torch_mlc.compile(program, arguments)
    # Without `fullgraph`, Dynamo could fall back to eager under this backend's name.
    return torch.compile(program, fullgraph=whole, **_TORCH_COMPILE[backend])
