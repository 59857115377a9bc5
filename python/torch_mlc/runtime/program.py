"""A plan's steps, ready to run on one device for one value of its symbolic sizes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import torch

from torch_mlc.plan import FULL_ALIGNMENT, Alias, Constant, Launch, LibraryCall, Step
from torch_mlc.runtime.addresses import ARENA
from torch_mlc.runtime.arguments import Conformer
from torch_mlc.runtime.batches import Batch, Call
from torch_mlc.runtime.cpu.huge_pages import LARGE_BYTES, in_huge_pages
from torch_mlc.runtime.dispatch.commands import Commands, NativeKernel, roots_packer
from torch_mlc.runtime.library import bind_library_call, with_sizes_given
from torch_mlc.runtime.loaded_plan import LoadedPlan
from torch_mlc.torch_private.modes import is_profiling
from torch_mlc.torch_private.tensors import empty_strided_cpu, empty_strided_cuda, owns_memory_alone

Arena = dict[torch.dtype, torch.Tensor]
"""The memory of the intermediates, as a flat tensor of each dtype."""
Slots = list[Any]
"""The values of one run. The last entry is the arena."""

_address = torch.Tensor.data_ptr


@dataclass(frozen=True)
class Maker:
    """Makes the tensor of a slot: a view of what `source` holds, or with none, new memory."""

    slot: int
    make: Callable[[Slots], torch.Tensor]
    source: int | None


@dataclass
class BoundStep:
    """First the `makers` run, then `perform`, and then the `dead` slots are cleared."""

    step: Step
    makers: list[Maker]
    perform: Callable[[Slots], None] | None = None
    dead: list[int] = field(default_factory=list)

    def run(self, slots: Slots) -> None:
        _make(self.makers, slots)
        if self.perform:
            self.perform(slots)


def _make(makers: Sequence[Maker], slots: Slots) -> None:
    for maker in makers:
        slots[maker.slot] = maker.make(slots)


_Stage = tuple[Callable[[Slots], None], Sequence[int]]
"""What to do, and the slots to clear after it."""


class Program:
    """Safe to run from several threads: a run's values live in its own list of slots."""

    def __init__(self, loaded: LoadedPlan, sizes: Sequence[int]) -> None:
        self.loaded, self.sizes = loaded, sizes
        self.plan, self.device, self.places = loaded.plan, loaded.device, loaded.places
        self.launchers, self.layouts = loaded.launchers(sizes), loaded.layouts(sizes)
        self._symbols, self.arena_bytes = loaded.addresses.lay_out(sizes)
        self._conform = Conformer(loaded.conformed, self.layouts)
        self._is_native = all(isinstance(each, NativeKernel) for each in self.launchers.values())
        self._is_on_cpu = self.device.type == "cpu"
        first = len(self.plan.arguments)
        self.spare_slots: Slots = [None] * (len(loaded.addresses.of) - first + 1)
        self.pack_makers = [self.maker(slot) for slot, _ in self.plan.packs]
        for constant in loaded.constants:
            self.spare_slots[constant.outputs[0][0] - first] = self._constant(constant)

    def new_arena(self) -> Arena:
        memory = torch.empty(self.arena_bytes, dtype=torch.uint8, device=self.device)
        if memory.is_cpu:
            in_huge_pages(memory)
        return {dtype: memory.view(dtype) for dtype in self.loaded.arena_dtypes} | {
            torch.uint8: memory
        }

    def run(self, arguments: Sequence[Any], arena: Arena | None = None) -> list[Any]:
        """With no `arena`, the run has its own."""
        # The profiler is told of each CPU kernel from Python.
        if not self._is_native or (self._is_on_cpu and is_profiling()):
            return self.run_steps(arguments, arena=arena)
        slots = self.start(arguments, arena)
        for perform, dead in self._stages:
            perform(slots)
            for slot in dead:
                slots[slot] = None
        return self.finish(arguments, slots)

    def run_steps(
        self,
        arguments: Sequence[Any],
        observe: Callable[[Step, Slots], None] | None = None,
        arena: Arena | None = None,
        on_start: Callable[[], None] | None = None,
    ) -> list[Any]:
        """Launches one kernel at a time and makes every tensor, for `observe` to see."""
        steps, slots = self.steps, self.start(arguments, arena)
        if on_start:
            on_start()
        for bound in steps:
            bound.run(slots)
            if observe:
                observe(bound.step, slots)
            for slot in bound.dead:
                slots[slot] = None
        return self._results(arguments, slots)

    def run_if_aligned(self, arguments: Sequence[Any]) -> list[Any] | None:
        return self.run(arguments) if self.is_aligned(arguments) else None

    def is_aligned(self, arguments: Sequence[Any]) -> bool:
        addresses = map(_address, map(arguments.__getitem__, self.loaded.fully_aligned))
        return not math.gcd(*addresses) % FULL_ALIGNMENT

    def start(self, arguments: Sequence[Any], arena: Arena | None = None) -> Slots:
        slots = [*arguments, *self.spare_slots]
        for slot in self.plan.released:
            arguments[slot] = None  # type: ignore[index]
        for slot in self.plan.donated:
            # With the first tensor dropped, whoever still has that or a view counts as an owner.
            slots[slot] = slots[slot].detach()
            if not owns_memory_alone(slots[slot]):
                slots[slot] = slots[slot].clone()
        if self.loaded.arena_dtypes:
            slots[ARENA] = arena or self.new_arena()
        self._conform(slots)
        _make(self.pack_makers, slots)
        return slots

    def finish(self, arguments: Sequence[Any], slots: Slots) -> list[Any]:
        _make(self._result_views, slots)
        return self._results(arguments, slots)

    def _results(self, arguments: Sequence[Any], slots: Slots) -> list[Any]:
        for slot in self.plan.written:
            given, used = arguments[slot], slots[slot]
            if used is not given and used.data_ptr() != given.data_ptr():
                given.copy_(used)
        return [*map(slots.__getitem__, self.plan.results)]

    @cached_property
    def _result_views(self) -> list[Maker]:
        return self._views(self.plan.results)

    @cached_property
    def _stages(self) -> list[_Stage]:
        return [
            (self.call(s) if isinstance(s, Call) else self.batch(s, s.allocated), s.dead)
            for s in self.loaded.outline.stages
        ]

    @cached_property
    def _values(self) -> list[int]:
        kernels: dict[str, Any] = self.launchers
        return [
            kernels[value].address if isinstance(value, str) else value.evaluate(self._symbols)
            for value in self.loaded.outline.values
        ]

    def batch(self, batch: Batch, allocated: Sequence[int]) -> Callable[[Slots], None]:
        kernels: list[Any] = [*map(self.launchers.__getitem__, batch.kernels)]
        commands = Commands(map(self._values.__getitem__, batch.words), kernels)
        allocators = [(slot, self.allocator(slot)) for slot in allocated]
        run, roots, pack = kernels[0].run, [*batch.roots], roots_packer(len(batch.roots))
        in_arena = roots.index(ARENA) if ARENA in roots else None

        def perform(slots: Slots) -> None:
            for slot, allocate in allocators:
                slots[slot] = allocate()
            tensors = [*map(slots.__getitem__, roots)]
            if in_arena is not None:
                tensors[in_arena] = slots[ARENA][torch.uint8]
            run(commands, pack(*map(_address, tensors)))

        return perform

    def call(self, call: Call, *, out: bool = False) -> Callable[[Slots], None]:
        """With `out`, it writes the tensor that its result's slot already has."""
        bound = self._library_call(call.step, out=out)
        bound.makers[:0] = self._views(call.step.operands)
        addresses = self.loaded.addresses.of
        views = [maker.slot for maker in bound.makers if addresses[maker.slot].root != maker.slot]

        def perform(slots: Slots) -> None:
            bound.run(slots)
            for slot in views:
                slots[slot] = None

        return perform

    def _views(self, slots: Sequence[int]) -> list[Maker]:
        addresses = self.loaded.addresses.of
        return [self._view_of_root(s) for s in dict.fromkeys(slots) if addresses[s].root != s]

    @cached_property
    def steps(self) -> list[BoundStep]:
        steps = [*map(self._bind, self.plan.steps)]
        last_uses = {
            slot: bound
            for bound in steps
            for slot in (*bound.step.operands, *(slot for slot, _ in bound.step.outputs))
        }
        for slot in last_uses.keys() - {*self.plan.results, *self.plan.written}:
            last_uses[slot].dead.append(slot)
        return steps

    def maker(self, slot: int) -> Maker:
        """The maker of a buffer that a step writes."""
        if (place := self.places.get(slot)) and place.over is not None:
            return self._view(
                slot, place.over, (place.offset or 0) // self.layouts[slot].dtype.itemsize
            )
        if self.loaded.addresses.of[slot].root == ARENA:
            return self._view_of_root(slot)
        allocate = self.allocator(slot)
        return Maker(slot, lambda _: allocate(), None)

    def allocator(self, slot: int) -> Callable[[], torch.Tensor]:
        out = self.layouts[slot]
        # These allocate on the current device, in a third of the time that `torch.empty` takes.
        empty = empty_strided_cpu if self._is_on_cpu else empty_strided_cuda
        allocate = partial(empty, out.shape, out.strides, out.dtype)
        if self._is_on_cpu and math.prod(out.shape) * out.dtype.itemsize >= LARGE_BYTES:
            return lambda: in_huge_pages(allocate())
        return allocate

    def address_of(self, slot: int) -> tuple[int, int]:
        """The slot that owns its memory, and its offset there in bytes."""
        root, offset = self.loaded.addresses.of[slot]
        return root, offset.evaluate(self._symbols)

    def _view_of_root(self, slot: int) -> Maker:
        (root, offset), out = self.address_of(slot), self.layouts[slot]
        shape, strides, dtype = out.shape, out.strides, out.dtype
        start = offset // dtype.itemsize
        if root != ARENA:
            return self._view(slot, root, start)
        return Maker(slot, lambda s: s[ARENA][dtype].as_strided(shape, strides, start), ARENA)

    def _view(self, slot: int, source: int, offset: int) -> Maker:
        shape, strides = self.layouts[slot].shape, self.layouts[slot].strides

        def make(slots: Slots) -> torch.Tensor:
            base = slots[source]
            return base.as_strided(shape, strides, base.storage_offset() + offset)

        # Autograd would refuse a write to a result that it takes for a view.
        is_own = slot in self.places and slot in self.plan.results
        return Maker(slot, (lambda slots: make(slots).detach()) if is_own else make, source)

    def _bind(self, step: Step) -> BoundStep:
        match step:
            case Launch():
                return self._launch(step)
            case LibraryCall():
                return self._library_call(step)
            case Alias(operands=(source,), outputs=((slot, _),)):
                return BoundStep(step, [self._view(slot, source, step.offset.evaluate(self.sizes))])
            case Constant():
                return BoundStep(step, [])
        raise TypeError(f"not a step: {step}")

    def _launch(self, step: Launch) -> BoundStep:
        launch, outputs = self.launchers[step.kernel.name], [slot for slot, _ in step.outputs]
        buffers = [*step.operands, *outputs]

        def perform(slots: Slots) -> None:
            launch([*map(slots.__getitem__, buffers)])

        return BoundStep(step, [*map(self.maker, outputs)], perform)

    def _library_call(self, step: LibraryCall, *, out: bool = False) -> BoundStep:
        targets, operands = [slot for slot, _ in step.outputs], step.operands
        sized = with_sizes_given(step, self.sizes) if self.sizes else step
        is_placed = bool(targets) and self.loaded.addresses.of[targets[0]].root != targets[0]
        if is_placed or out:
            write, given = bind_library_call(sized, self.device, out=True), (*operands, targets[0])

            def fill(slots: Slots) -> None:
                write(*[slots[slot] for slot in given])

            return BoundStep(step, [self.maker(targets[0])] if is_placed else [], fill)
        call, what = bind_library_call(sized, self.device), f"the result of {step.function}"
        checked = [(slot, self.layouts[slot].conform) for slot, spec in step.outputs if spec]

        def perform(slots: Slots) -> None:
            for slot, value in zip(targets, call(*[slots[i] for i in operands]), strict=True):
                slots[slot] = value
            # Tracing only predicts the strides that a library will choose.
            for slot, conform in checked:
                slots[slot] = conform(slots[slot], what)

        if step.borrows and step.mutates:
            return BoundStep(
                step, [Maker(s, itemgetter(operands[0]), operands[0]) for s in targets], perform
            )
        return BoundStep(step, [], perform)

    def _constant(self, constant: Constant) -> torch.Tensor:
        out, data = self.layouts[constant.outputs[0][0]], constant.data
        tensor = torch.empty(out.shape, dtype=out.dtype, device=self.device)
        if data:
            tensor.copy_(torch.frombuffer(bytearray(data), dtype=out.dtype).view(out.shape))
        return tensor
