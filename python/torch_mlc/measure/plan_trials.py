"""Checks and times whole plans that differ in which matmuls and attention are generated.

They write only to copies of the arguments. Any other library call is the same in all, and might
draw random numbers, assert or have effects, so a copy of made-up numbers stands in for it.
"""

import logging
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_mlc.aten_facts import ATTENTION, MATMULS, WIDE_MM
from torch_mlc.measure.kernel_trials import time_in_turns
from torch_mlc.plan import FULL_ALIGNMENT, LibraryCall, Plan
from torch_mlc.runtime.executable import Executable
from torch_mlc.runtime.program import BoundStep, Maker, Program
from torch_mlc.runtime.tensors import TensorLayout
from torch_mlc.torch_private.cuda import sleep
from torch_mlc.torch_private.modes import without_autocast

_ROUNDS, _FEWEST_ROUNDS, _ENOUGH_SECONDS = 15, 3, 0.5
# One problem of many is a small share of a plan's time.
_MIN_GAIN, _MIN_SECONDS = 0.002, 2e-7
# About 0.3 ms, in which the host queues a graph, so that its launch is not timed.
_HEAD_START_CYCLES = 500_000
# Plans round at different places, and a deep model adds those errors up.
_TOLERANCE, _APPROXIMATE_TOLERANCE = 1e-3, 4e-2
_MAX_COMPARED = 1 << 20

_LOG = logging.getLogger("torch_mlc.autotune")

_Samples = dict[Hashable, Tensor]


class PlanTrials:
    def __init__(
        self, device: torch.device, arguments: Sequence[Any], is_approximate: bool
    ) -> None:
        """`is_approximate` if any matmul is in half precision or TF32."""
        self._device, self._on_gpu = device, device.type == "cuda"
        self._scratch = _Scratch(device, arguments)
        self._tolerance = _APPROXIMATE_TOLERANCE if is_approximate else _TOLERANCE

    def faster_plans(self, reference: Plan, plans: Mapping[str, Plan]) -> list[str] | None:
        on_device = torch.cuda.device(self._device) if self._on_gpu else nullcontext()
        with on_device, torch.no_grad(), without_autocast():
            try:
                runs = self._right_ones(reference, plans)
                times = self._time(list(runs.values())) if runs else []
            except RuntimeError as error:  # Above all, for want of memory.
                _LOG.info("plans cannot be compared: %s", error)
                return None
        labels = list(runs)
        for label, samples in zip(labels, times, strict=True):
            _LOG.info("the plan: %9.1f us with %s", 1e6 * statistics.median(samples), label)
        return [labels[number] for number in clear_gains(times)] + labels[:1]

    def _right_ones(self, reference: Plan, plans: Mapping[str, Plan]) -> dict[str, "_Rehearsal"]:
        expected, runs = _Rehearsal(reference, self._scratch).first_run(), {}
        for label, plan in plans.items():
            run = _Rehearsal(plan, self._scratch)
            found = run.first_run()
            agree = (_agree(found[key], expected[key], self._tolerance) for key in expected)
            if plan is reference or (found.keys() == expected.keys() and all(agree)):
                runs[label] = run
            else:
                _LOG.info("the plan: gives another result with %s", label)
        return runs

    def _time(self, runs: Sequence["_Rehearsal"]) -> list[list[float]]:
        if not self._on_gpu:
            return time_in_turns([run.run for run in runs], _ROUNDS)
        from torch_mlc.runtime.cuda.capture import CAPTURING, MemoryPool, has_pools, recorder_for

        head_start = partial(sleep, _HEAD_START_CYCLES)
        if not has_pools():
            return time_in_turns([run.run for run in runs], _ROUNDS, head_start)
        stream = torch.cuda.current_stream().cuda_stream
        recorder, pool = recorder_for(self._device, stream), MemoryPool(self._device.index)
        launches: list[Callable[[], object]] = []
        with CAPTURING:
            recorder.reserve_workspaces()
            # The graphs run one after another and keep nothing, so they can share their memory.
            for run in runs:
                with recorder.capture(pool) as graph:
                    run.run()
                launches.append(partial(graph.launch, stream))
        # The first launch uploads the graph.
        seconds = sum(first for (first,) in time_in_turns(launches, 1, head_start))
        rounds = min(max(int(_ENOUGH_SECONDS / seconds), _FEWEST_ROUNDS), _ROUNDS)
        return time_in_turns(launches, rounds, head_start)


def clear_gains(times: Sequence[Sequence[float]]) -> list[int]:
    """The positions of those that beat the first in most rounds, and by enough, fastest first.
    Comparing within a round cancels the drift of the clock."""
    gains = {}
    for number, samples in enumerate(times[1:], 1):
        differences = [first - own for first, own in zip(times[0], samples, strict=True)]
        low, usual, _ = statistics.quantiles(differences)
        if low > 0 and usual > max(_MIN_GAIN * statistics.median(times[0]), _MIN_SECONDS):
            gains[number] = usual
    return sorted(gains, key=lambda number: -gains[number])


class _Scratch:
    """The tensors that all the plans start from."""

    def __init__(self, device: torch.device, originals: Sequence[Any]) -> None:
        self.device = device
        self._originals: dict[int | None, Any] = dict(enumerate(originals))
        self._tensors: dict[tuple[int | None, TensorLayout], Tensor] = {}

    def tensor(self, layout: TensorLayout, argument: int | None = None) -> Tensor:
        """That argument if there is one, and otherwise made-up numbers."""
        if (argument, layout) not in self._tensors:
            original: Any = self._originals.get(argument)
            is_at_hand = isinstance(original, Tensor) and original.device == self.device
            if not is_at_hand or not layout.describes(original):
                original = _copy(self._made_up(layout), layout)
            self._tensors[argument, layout] = original.as_strided(layout.shape, layout.strides)
        return self._tensors[argument, layout]

    def _made_up(self, layout: TensorLayout) -> Tensor:
        count = layout.bytes // layout.dtype.itemsize
        flat = torch.zeros(count, dtype=layout.dtype, device=self.device)
        if flat.is_floating_point():
            flat.normal_(generator=torch.Generator(self.device).manual_seed(0))
        return flat.as_strided(layout.shape, layout.strides)


def _copy(tensor: Tensor, layout: TensorLayout) -> Tensor:
    """With the same strides, and as misaligned, since that changes what a library does."""
    count, start = layout.bytes // tensor.itemsize, int(layout.alignment < FULL_ALIGNMENT)
    flat = torch.empty(start + count, dtype=tensor.dtype, device=tensor.device)[start:]
    return flat.copy_(tensor.as_strided([count], [1])).as_strided(layout.shape, layout.strides)


class _Sampler:
    def __init__(self) -> None:
        self.samples: _Samples | None = {}
        """None once no more are wanted."""

    def take(self, name: Hashable, values: Sequence[Any]) -> None:
        if self.samples is None:
            return
        for position, value in enumerate(values):
            # An integer, such as an argmax, may differ by a near tie.
            if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
                step = value.numel() // _MAX_COMPARED | 1
                self.samples[name, position] = value.flatten()[::step].clone()


class _Rehearsal:
    """A plan whose only library calls are matmuls and attention."""

    def __init__(self, plan: Plan, scratch: _Scratch) -> None:
        self._program = program = Executable(plan, scratch.device).program()
        self._arguments: list[Any] = [
            scratch.tensor(program.layouts[slot], slot) if spec else None
            for slot, spec in enumerate(plan.arguments)
        ]
        for slot in plan.written:
            self._arguments[slot] = _copy(self._arguments[slot], program.layouts[slot])
        self._sampler = _Sampler()
        calls: Counter[Hashable] = Counter()
        for number, bound in enumerate(program.steps):
            step = bound.step
            if isinstance(step, LibraryCall) and not _is_matmul(step, program):
                name = step.function, step.sources
                calls[name] += 1
                take = partial(self._sampler.take, (name, calls[name]))
                program.steps[number] = _stand_in(bound, program, scratch, take)

    def run(self) -> list[Any]:
        return self._program.run_steps(self._arguments)

    def first_run(self) -> _Samples:
        """Samples its results, and the operands of the calls that it omits."""
        written = [self._arguments[slot] for slot in self._program.plan.written]
        self._sampler.take("results", [*self.run(), *written])
        samples, self._sampler.samples = self._sampler.samples, None
        return samples or {}


def _is_matmul(call: LibraryCall, program: Program) -> bool:
    is_chosen = call.function in MATMULS or call.function in (ATTENTION, WIDE_MM)
    return is_chosen and program.layouts.keys() >= set(call.operands)


def _stand_in(
    bound: BoundStep, program: Program, scratch: _Scratch, take: Callable[[Sequence[Any]], None]
) -> BoundStep:
    def maker(slot: int) -> Maker:
        layout = program.layouts[slot]
        made_up = scratch.tensor(layout)
        return Maker(slot, lambda _: _copy(made_up, layout), None)

    makers = [maker(slot) for slot, spec in bound.step.outputs if spec]
    operands = bound.step.operands
    return replace(bound, makers=makers, perform=lambda slots: take([slots[i] for i in operands]))


def _agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """On the whole, and more loosely at each element."""
    if found.shape != expected.shape:
        return False
    found, expected = found.double(), expected.double()
    is_known = expected.isfinite()
    error, size = (each.where(is_known, 0) for each in (found - expected, expected))
    is_near = error.norm() <= tolerance * size.norm()
    return bool(is_near and error.abs().max() <= 4 * tolerance * size.abs().max())
