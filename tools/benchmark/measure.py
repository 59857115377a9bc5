"""Compiles one workload with each backend, checks the results, then times them in turns."""

import itertools
import statistics
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .accuracy import Reference
from .table import Row
from .workloads import WORKLOADS, Arguments, Workload

# The arguments of torch.compile. `eager` and `mlc-direct` (torch_mlc.compile) do without it.
_TORCH_COMPILE: dict[str, dict[str, Any]] = {
    "trace-only": {"backend": "aot_eager"},
    "inductor": {},
    "reduce-overhead": {"mode": "reduce-overhead"},
    "max-autotune": {"mode": "max-autotune"},
    "max-autotune-no-cudagraphs": {"mode": "max-autotune-no-cudagraphs"},
    "mlc": {"backend": "mlc"},
    "mlc-autotune": {"backend": "mlc", "mode": "max-autotune"},
}
BACKENDS = ("eager", *_TORCH_COMPILE, "mlc-direct")

_TURNS = 7
_SECONDS_A_TURN = 0.04


class Bench:
    def __init__(self, device: str, *, small: bool) -> None:
        self._device = device
        self._small = small
        self.card = torch.cuda.get_device_name() if device == "cuda" else "CPU"
        source, destination = torch.ones(2, 1 << (20 if small else 28), device=device)
        seconds = min(self._time(destination.copy_, [(source,)], 10) for _ in range(3))
        self.copy_bytes_per_second = 2 * source.nbytes / seconds

    @torch.no_grad()
    def measure(self, name: str, backends: Sequence[str]) -> list[Row]:
        torch.compiler.reset()
        torch.manual_seed(0)
        with torch.device(self._device):
            workload = WORKLOADS[name](self._small)
            # With two sets, no backend gains from seeing the same addresses in every call.
            inputs = [workload.make_arguments(), workload.make_arguments()]
        reference = Reference(workload.program, inputs[1])

        scale = "small" if self._small else "full"
        rows = [Row(self.card, str(torch.__version__), scale, name, each) for each in backends]
        ready = []
        for row in rows:
            try:
                run = self._prepare(row, workload, inputs, reference)
                self._time(run, inputs, 4)  # CUDA graphs are recorded on the second or third call.
                calls = int(_SECONDS_A_TURN / self._time(run, inputs, 4))
                ready.append((row, run, min(max(calls, 6), 2000)))
            except Exception as error:  # One backend's failure must not cost the others' figures.
                traceback.print_exc(limit=-4)
                row.failure = f"{type(error).__name__}: {error}".splitlines()[0]

        if ours := [row for row, _, _ in ready if row.backend.startswith("mlc")]:
            import torch_mlc

            report = torch_mlc.explain(workload.program, inputs[0])
            for row in ours:
                row.kernels, row.library_calls = len(report.kernels), len(report.library_calls)

        # Taking turns spreads any drift of the clocks over all backends.
        turns = [[self._time(run, inputs, calls) for _, run, calls in ready] for _ in range(_TURNS)]
        moved = workload.weight_bytes + sum(x.nbytes for x in inputs[0])
        moved += workload.program(*inputs[0]).nbytes
        for (row, _, _), times in zip(ready, zip(*turns, strict=True), strict=True):
            seconds = statistics.median(times)
            row.microseconds = seconds * 1e6
            if workload.memory_bound:
                row.percent_of_copy = 100 * moved / seconds / self.copy_bytes_per_second
        return rows

    def _prepare(
        self, row: Row, workload: Workload, inputs: list[Arguments], reference: Reference
    ) -> Callable[..., Tensor]:
        """Compile, and fill in all of `row` but its speed."""
        start = time.perf_counter()
        run = compile_with(row.backend, workload.program, inputs[0])
        first = reference.judge(lambda *arguments: self._first_call(row, run, arguments, start))
        row.error, row.matches = first.error, first.matches
        for _ in range(2):  # Later calls can take another path, such as a graph replay.
            row.matches &= reference.judge(run).matches
        return run

    def _first_call(
        self, row: Row, run: Callable[..., Tensor], arguments: Arguments, start: float
    ) -> Tensor:
        result = run(*arguments)
        self._wait()
        row.first_call_seconds = time.perf_counter() - start
        return result

    def _time(self, run: Callable[..., Tensor], inputs: Sequence[Arguments], calls: int) -> float:
        """Wall-clock seconds a call, back to back, so host overhead counts too."""
        self._wait()
        start = time.perf_counter()
        for arguments in itertools.islice(itertools.cycle(inputs), calls):
            run(*arguments)
        self._wait()
        return (time.perf_counter() - start) / calls

    def _wait(self) -> None:
        if self._device == "cuda":
            torch.cuda.synchronize()


def compile_with(
    backend: str, program: Callable[..., Tensor], arguments: Arguments
) -> Callable[..., Tensor]:
    if backend == "eager":
        return program
    if backend == "mlc-direct":
        import torch_mlc

        return torch_mlc.compile(program, arguments)
    # Without `fullgraph`, Dynamo could fall back to eager under this backend's name.
    return torch.compile(program, fullgraph=True, **_TORCH_COMPILE[backend])
