"""A plan, loaded on a device."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from torch_mlc.errors import CompileError
from torch_mlc.indexing import symbol
from torch_mlc.plan import Alias, Constant, Launch, LibraryCall, Plan, Step
from torch_mlc.runtime import launchers
from torch_mlc.runtime.library import bind_library_call
from torch_mlc.runtime.tensors import TensorLayout
from torch_mlc.targets.description import find_target

Sizes = tuple[int, ...]
_Action = Callable[[list[Any]], None]


class Executable:
    """Safe to call from several threads: a call's values live in its own list of slots."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        load = _loader(plan.target, device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.plan, self.device = plan, device
        kernels = {step.kernel.name: step.kernel for step in plan.steps if isinstance(step, Launch)}
        loaded = {name: load(kernel, device) for name, kernel in kernels.items()}
        self._program_for = lru_cache(maxsize=64)(partial(_Program, plan, device, loaded))
        self._size_sources = [_dimension_of(plan, position) for position in range(plan.size_count)]

    def check(self, arguments: Sequence[Any]) -> None:
        """Raises an error that names the first argument which the plan cannot take."""
        if len(arguments) != len(self.plan.arguments):
            raise TypeError(f"expected {len(self.plan.arguments)} arguments, got {len(arguments)}")
        tensors = [(i, spec, arguments[i]) for i, spec in enumerate(self.plan.arguments) if spec]
        for position, spec, tensor in tensors:
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"argument {position}: expected a tensor, got {type(tensor)}")
            for what, want, have in (
                ("dtype", spec.dtype, str(tensor.dtype).removeprefix("torch.")),
                ("device", self.device, tensor.device),
                ("rank", len(spec.shape), tensor.ndim),
            ):
                if want != have:
                    raise ValueError(f"argument {position}: expected {what} {want}, got {have}")
        sizes = self._sizes(arguments)
        for position, spec, tensor in tensors:
            shape, given = TensorLayout.of(spec, sizes).shape, tuple(tensor.shape)
            if shape != given:
                raise ValueError(f"argument {position}: expected shape {shape}, got {given}")

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        program = self._program_for(self._sizes(arguments))
        if self.device.type == "cuda" and torch.cuda.current_device() != self.device.index:
            with torch.cuda.device(self.device):
                return program.run(arguments)
        return program.run(arguments)

    def _sizes(self, arguments: Sequence[Any]) -> Sizes:
        return tuple([arguments[position].shape[axis] for position, axis in self._size_sources])


def _loader(name: str, device: torch.device) -> Callable[..., launchers.Launcher]:
    target = find_target(name)
    if not target.is_gpu:
        load, kind = launchers.load_on_cpu, "cpu"
    elif target.simulated:
        from torch_mlc.runtime.simulated import load_on_simulator

        load, kind = load_on_simulator, "cpu"
    elif torch.cuda.is_available():
        load, kind = launchers.load_on_gpu, "cuda"
    else:
        raise CompileError(f"the target {name} needs an NVIDIA GPU and driver, and there is none")
    if device.type != kind:
        raise CompileError(f"the target {name} runs on {kind} tensors, but these are on {device}")
    return load


def _dimension_of(plan: Plan, size: int) -> tuple[int, int]:
    shapes = ((position, spec.shape) for position, spec in enumerate(plan.arguments) if spec)
    return next((i, shape.index(symbol(size))) for i, shape in shapes if symbol(size) in shape)


class _Program:
    """The plan's steps for one value of its symbolic sizes, with all that can be worked out."""

    def __init__(
        self, plan: Plan, device: torch.device, loaded: dict[str, launchers.Launcher], sizes: Sizes
    ) -> None:
        self.plan, self.device, self.loaded, self.sizes = plan, device, loaded, sizes
        # A library call takes a tensor as it comes, so only the others need conforming.
        self.read_directly = {
            slot
            for step in plan.steps
            if not isinstance(step, LibraryCall)
            for slot in step.operands
        }
        self.arguments = [
            (slot, TensorLayout.of(spec, sizes).conform, f"argument {slot}")
            for slot, spec in enumerate(plan.arguments)
            if spec and slot in self.read_directly
        ]
        last_use = {
            slot: number
            for number, step in enumerate(plan.steps)
            for slot in (*step.operands, *(slot for slot, _ in step.outputs))
        }
        self.actions: list[tuple[_Action, list[int]]] = [(self._bind(s), []) for s in plan.steps]
        for slot in last_use.keys() - {*plan.results, *plan.written}:
            self.actions[last_use[slot]][1].append(slot)
        self.spare_slots = [None] * sum(len(step.outputs) for step in plan.steps)

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        slots = [*arguments, *self.spare_slots]
        for slot, conform, what in self.arguments:
            slots[slot] = conform(slots[slot], what)
        for action, dead in self.actions:
            action(slots)
            for slot in dead:
                slots[slot] = None
        for slot in self.plan.written:
            if slots[slot].data_ptr() != arguments[slot].data_ptr():
                arguments[slot].copy_(slots[slot])
        return [slots[slot] for slot in self.plan.results]

    def _bind(self, step: Step) -> _Action:
        match step:
            case Launch():
                return self._launch(step)
            case LibraryCall():
                return self._library_call(step)
            case Alias():
                return self._alias(step)
            case Constant():
                return self._constant(step)

    def _launch(self, step: Launch) -> _Action:
        launch, blocks = self.loaded[step.kernel.name], step.kernel.blocks.evaluate(self.sizes)
        outputs = [(slot, TensorLayout.of(spec, self.sizes)) for slot, spec in step.outputs]
        buffers = [*step.operands, *(slot for slot, _ in outputs)]
        device, sizes, allocate = self.device, self.sizes, torch.empty_strided

        def action(slots: list[Any]) -> None:
            for slot, out in outputs:
                slots[slot] = allocate(out.shape, out.strides, dtype=out.dtype, device=device)
            launch(blocks, [slots[slot] for slot in buffers], sizes)

        return action

    def _library_call(self, step: LibraryCall) -> _Action:
        call, operands = bind_library_call(step, self.device), step.operands
        what, targets = f"the result of {step.function}", [slot for slot, _ in step.outputs]
        checked = [
            (i, TensorLayout.of(spec, self.sizes).conform) for i, spec in step.outputs if spec
        ]

        def action(slots: list[Any]) -> None:
            for slot, value in zip(targets, call(*[slots[i] for i in operands]), strict=True):
                slots[slot] = value
            # Tracing only predicts the strides that a library will choose.
            for slot, conform in checked:
                slots[slot] = conform(slots[slot], what)

        return action

    def _alias(self, step: Alias) -> _Action:
        (source,), ((slot, spec),) = step.operands, step.outputs
        out, offset = TensorLayout.of(spec, self.sizes), step.offset.evaluate(self.sizes)

        def action(slots: list[Any]) -> None:
            base = slots[source]
            slots[slot] = base.as_strided(out.shape, out.strides, base.storage_offset() + offset)

        return action

    def _constant(self, step: Constant) -> _Action:
        ((slot, spec),) = step.outputs
        out = TensorLayout.of(spec, self.sizes)
        data = torch.empty(out.shape, dtype=out.dtype, device=self.device)
        if step.data:
            data.copy_(torch.frombuffer(bytearray(step.data), dtype=out.dtype).view(out.shape))

        def action(slots: list[Any]) -> None:
            slots[slot] = data

        return action
