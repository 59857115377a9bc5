"""Checks and times the candidates for one kernel, on inputs of our own making."""

import logging
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from torch_mlc.measure.accuracy import size_hint
from torch_mlc.plan import Kernel, TensorSpec
from torch_mlc.runtime import launchers

_ROUNDS = 11
# A candidate must save this much of the default's time, and as many seconds.
_MIN_GAIN, _MIN_SECONDS = 0.02, 2e-7
# Candidates differ only in the order of their sums.
_TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
# Several times any L2 cache. Reading it also keeps the GPU busy while we queue the next launch.
_FLUSH_BYTES = 512 << 20

_LOG = logging.getLogger("torch_mlc.autotune")

_Run = Callable[[], object]


class Trials:
    def __init__(self, device: torch.device, sizes: Sequence[int] = ()) -> None:
        self._device, self._on_gpu, self._sizes = device, device.type == "cuda", sizes
        self.card = torch.cuda.get_device_name(device) if self._on_gpu else "cpu"

    def judge(
        self,
        kernels: Mapping[str, Kernel],
        buffers: tuple[TensorSpec, ...],
        stored: tuple[int, ...],
        is_matmul: bool = False,
    ) -> str | None:
        """The label of the best kernel, or None for want of memory. The first is the default."""
        if (times := self.times(kernels, buffers, stored, is_matmul)) is None:
            return None
        for label, samples in times.items():
            microseconds = 1e6 * statistics.median(samples)
            _LOG.info("%s: %9.1f us with %s", kernels[label].name, microseconds, label)
        return list(times)[clear_winner([*times.values()])]

    def times(
        self,
        kernels: Mapping[str, Kernel],
        buffers: tuple[TensorSpec, ...],
        stored: tuple[int, ...],
        is_matmul: bool = False,
    ) -> dict[str, list[float]] | None:
        """Several for each kernel that gives the first one's result."""
        with torch.cuda.device(self._device) if self._on_gpu else nullcontext():
            try:
                inputs = _Buffers(buffers, stored, self._device, is_matmul, self._sizes)
                runs = self._right_ones(kernels, inputs)
                return dict(zip(runs, self._time(list(runs.values())), strict=True))
            except torch.OutOfMemoryError:
                return None

    def _right_ones(self, kernels: Mapping[str, Kernel], buffers: "_Buffers") -> dict[str, _Run]:
        load = launchers.load_on_gpu if self._on_gpu else launchers.load_on_cpu
        runs: dict[str, _Run] = {}
        expected: list[Tensor] = []
        for label, kernel in kernels.items():
            buffers.reset()
            try:
                run = partial(load(kernel, self._device)(self._sizes), buffers.tensors)
                run()
            except RuntimeError as error:  # Such as too many registers for its threads.
                if not runs:
                    raise
                _LOG.info("%s: cannot be launched with %s: %s", kernel.name, label, error)
                continue
            if not runs:
                expected = [tensor.clone() for tensor in buffers.stored]
            if not runs or all(map(_agree, buffers.stored, expected)):
                runs[label] = run
            else:
                _LOG.info("%s: gives another result with %s", kernel.name, label)
        return runs

    def _time(self, runs: Sequence[_Run]) -> list[list[float]]:
        if not self._on_gpu:
            return time_in_turns(runs, _ROUNDS)
        flush = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.float32, device=self._device)
        # Writing would leave dirty lines, for the kernel to write back.
        return time_in_turns(runs, _ROUNDS, flush.sum)


def time_in_turns(
    runs: Sequence[_Run], rounds: int, on_gpu: _Run | None = None
) -> list[list[float]]:
    """Seconds, for each run and round. Runs alternate, so that a drift affects all alike.
    `on_gpu` queues the work that keeps a GPU busy before each."""
    order = [*runs] * rounds
    seconds = _time_on_gpu(order, on_gpu) if on_gpu else [*map(_time_on_cpu, order)]
    return [seconds[number :: len(runs)] for number in range(len(runs))]


def clear_winner(times: Sequence[Sequence[float]]) -> int:
    """The position of the fastest, if most of its times beat most of the first's. Otherwise 0."""
    quartiles = [statistics.quantiles(samples) for samples in times]
    best = min(range(len(times)), key=lambda number: quartiles[number][1])
    (low, usual, _), (_, median, high) = quartiles[0], quartiles[best]
    return best if high < low and usual - median > max(_MIN_GAIN * usual, _MIN_SECONDS) else 0


def _time_on_cpu(run: _Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _time_on_gpu(runs: Sequence[_Run], before: _Run) -> list[float]:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in runs]
    for run, (start, end) in zip(runs, events, strict=True):
        before()
        start.record()
        run()
        end.record()
    events[-1][1].synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in events]


class _Buffers:
    """Flat memory for each of a kernel's tensors, filled without touching torch's generators."""

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        stored: Sequence[int],
        device: torch.device,
        is_matmul: bool,
        sizes: Sequence[int],
    ) -> None:
        self._generator, self._stored = torch.Generator(device), stored
        self._is_factor = [is_matmul and sum(n != 1 for n in s.shape) > 1 for s in specs]
        self.tensors = [
            torch.empty(spec.span.evaluate(sizes), dtype=getattr(torch, spec.dtype), device=device)
            for spec in specs
        ]
        self.stored = [self.tensors[number] for number in stored]
        self._fill(range(len(specs)), seed=0)

    def reset(self) -> None:
        """Restores what is updated in place, and shows up an element that a kernel leaves out."""
        self._fill(self._stored, seed=1)

    def _fill(self, numbers: Sequence[int], seed: int) -> None:
        self._generator.manual_seed(seed)
        for number in numbers:
            tensor = self.tensors[number]
            if (
                tensor.is_floating_point() and tensor.itemsize == 1
            ):  # These codes are of normal numbers.
                tensor.view(torch.uint8).random_(0x30, 0x40, generator=self._generator)
            elif tensor.is_floating_point() and self._is_factor[number]:
                # Long sums of positive products are all alike, which would hide a misplaced one.
                # These have so few bits that their sums are exact in f32, in any order.
                tensor.random_(-32, 33, generator=self._generator).div_(128)
            elif tensor.is_floating_point():
                # Positive, so that roots exist and sums do not cancel.
                tensor.uniform_(0.5, 1.5, generator=self._generator)
            else:
                tensor.random_(0, 2 if tensor.dtype == torch.bool else 8, generator=self._generator)


def _agree(found: Tensor, expected: Tensor) -> bool:
    if found.dtype not in _TOLERANCES:
        return torch.equal(found.view(torch.uint8), expected.view(torch.uint8))
    tolerance, sample = _TOLERANCES[found.dtype], expected[:: expected.numel() // 4096 | 1]
    return torch.allclose(found, expected, tolerance, tolerance * size_hint(sample), True)
