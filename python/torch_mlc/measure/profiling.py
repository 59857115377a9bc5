"""Times each step of a plan, and measures the limits that the times are judged against."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from torch_mlc.runtime.executable import Executable
from torch_mlc.torch_private.cuda import sleep

_ROUNDS = 9
# The GPU idles for this long for each step, so that the host has queued all before the first runs.
_CYCLES_A_STEP = 200_000


class Roofs(NamedTuple):
    """What PyTorch reaches on the device in a large copy, and in a large matmul."""

    bytes_per_second: float
    operations_per_second: float


def _stamps(
    device: torch.device, work: Callable[[Callable[[], None]], Any], steps: int
) -> list[float]:
    """The seconds between the calls that `work` makes of its argument."""
    if device.type != "cuda":
        times: list[float] = []
        work(lambda: times.append(time.perf_counter()))
        return [later - earlier for earlier, later in pairwise(times)]
    with torch.cuda.device(device):
        events: list[Any] = []

        def stamp() -> None:
            events.append(torch.cuda.Event(enable_timing=True))
            events[-1].record()

        sleep(_CYCLES_A_STEP * steps)
        work(stamp)
        events[-1].synchronize()
        return [earlier.elapsed_time(later) / 1000 for earlier, later in pairwise(events)]


def step_seconds(executable: Executable, arguments: Callable[[], Sequence[Any]]) -> list[float]:
    """The median for each step. Each run takes new `arguments`, which it may write to."""
    rounds, device = [], executable.device
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        for _ in range(1 + _ROUNDS):
            values = [*arguments()]
            program = executable.program(executable.sizes(values))

            def work(
                stamp: Callable[[], None], values: Any = values, run: Any = program.run_steps
            ) -> None:
                run(values, lambda *_: stamp(), on_start=stamp)

            rounds.append(_stamps(device, work, len(program.steps)))
    return [*map(statistics.median, zip(*rounds[1:], strict=True))]


def measure_roofs(device: torch.device) -> Roofs:
    is_gpu = device.type == "cuda"
    memory = torch.zeros(2, 1 << (28 if is_gpu else 26), dtype=torch.uint8, device=device)
    side, dtype = (4096, torch.bfloat16) if is_gpu else (512, torch.float32)
    matrix = torch.linspace(-1, 1, side * side, device=device).view(side, side).to(dtype)

    def fastest(run: Callable[[], Any]) -> float:
        def work(stamp: Callable[[], None]) -> None:
            for _ in range(5):
                run()
                stamp()

        return min(_stamps(device, work, 5))

    copy, product = fastest(lambda: memory[0].copy_(memory[1])), fastest(lambda: matrix @ matrix)
    return Roofs(memory.nbytes / copy, 2 * side**3 / product)
