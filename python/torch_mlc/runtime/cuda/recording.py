"""A program recorded as CUDA graphs, with the steps that cannot be captured between them.

A graph holds addresses, so each slot is either fixed or moving. Weights and intermediates are
fixed. The caller's inputs move, and so do results, which are new memory at every call. A kernel
that touches a moving slot is pointed at it before each launch. A library call cannot be, so it
works on a copy if the tensor is small, and otherwise runs outside the graphs.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch

from torch_mlc.capture_rules import (
    MAX_COPIED_BYTES,
    most_copied_bytes,
    note_need_of_host,
    reasons_not_captured,
)
from torch_mlc.plan import Alias, Launch, LibraryCall
from torch_mlc.runtime.addresses import ARENA
from torch_mlc.runtime.cuda.capture import MemoryPool, Recorder
from torch_mlc.runtime.cuda.graph import CopyNode, CudaGraph
from torch_mlc.runtime.dispatch.gpu import GpuKernel, KernelNodes, Node
from torch_mlc.runtime.program import Arena, BoundStep, Maker, Program, Slots
from torch_mlc.runtime.written_spans import WrittenSpans

# Pointing this many kernels at a tensor takes the host far longer than the GPU takes to copy it.
_MANY_READERS = 8

_address = torch.Tensor.data_ptr


@dataclass
class _MovingCopy:
    node: CopyNode
    slot: int
    address: int = 0


@dataclass
class _Segment:
    """Runs in the order of its fields."""

    makers: list[Maker] = field(default_factory=list)
    copies: list[_MovingCopy] = field(default_factory=list)
    roots: dict[int, int] = field(default_factory=dict)
    """The moving slots that kernels touch, each with its number among them."""
    kernels: KernelNodes | None = None
    graph: CudaGraph | None = None
    pool: MemoryPool | None = None
    """The memory of the library calls in the graph, if it has any."""
    outside: BoundStep | None = None
    dead: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Recording:
    segments: list[_Segment]
    spare_slots: Slots
    results: Sequence[int]
    released: Sequence[int]
    written: WrittenSpans

    def replay(self, arguments: Sequence[Any], stream: int) -> list[Any]:
        slots = [*arguments, *self.spare_slots]
        for slot in self.released:
            arguments[slot] = None  # type: ignore[index]
        for segment in self.segments:
            for maker in segment.makers:
                slots[maker.slot] = maker.make(slots)
            if graph := segment.graph:
                for copy in segment.copies:
                    if (address := slots[copy.slot].data_ptr()) != copy.address:
                        copy.node.point_at(address)
                        copy.address = address
                if segment.kernels:
                    tensors = map(slots.__getitem__, segment.roots)
                    segment.kernels.point_at(graph.executable, map(_address, tensors))
                graph.launch(stream)
                if segment.pool:
                    segment.pool.note_use(stream)
            if segment.outside and segment.outside.perform:
                segment.outside.perform(slots)
            for slot in segment.dead:
                slots[slot] = None
        return [slots[slot] for slot in self.results]


def record(
    program: Program,
    arguments: Sequence[Any],
    moving: Collection[int],
    arena: Arena,
    recorder: Recorder,
    pool: MemoryPool,
) -> Recording:
    """Runs nothing, so a failure has no effect. `moving` lists the arguments that move."""
    while True:
        slots = [*arguments, *program.spare_slots[:-1], arena]
        try:
            with ExitStack() as capture:
                return _Builder(program, slots, set(moving), recorder, pool, capture).build()
        except _NeedsHost as found:
            note_need_of_host(program.plan, *found.args)


class _NeedsHost(Exception):
    """Holds the library call that spoilt a capture, or that a replay would not repeat."""


class _Builder:
    def __init__(
        self,
        program: Program,
        slots: Slots,
        moving: set[int],
        recorder: Recorder,
        pool: MemoryPool,
        capture: ExitStack,
    ) -> None:
        self.program, self.slots, self.moving = program, slots, moving
        self.recorder, self.pool, self.capture = recorder, pool, capture
        self.segments = [_Segment()]
        self.kept: Slots = [None] * (len(slots) - 1) + [slots[ARENA]]
        self.argument_count = len(program.plan.arguments)
        # Those that a replay makes only if a library or the caller needs them. A kept view of a
        # fixed argument would keep a dropped weight alive, and a kernel needs only an address.
        self.views: dict[int, Maker] = {}
        self.copied, self._results = set[int](), {*program.plan.results}
        self._packs = {slot for slot, _ in program.plan.packs}
        # The open graph's library calls, each with the number of nodes up to its end.
        self.calls: list[tuple[int, LibraryCall]] = []
        self.moving_kernels: list[Node] = []

    def build(self) -> Recording:
        refused, written = reasons_not_captured(self.program.plan), self._written_spans()
        self._fix_widely_read_inputs()
        for maker in self.program.pack_makers:
            self._make(maker)
        for number, bound in enumerate(self.program.steps):
            for maker in bound.makers:
                is_view = isinstance(bound.step, Alias) or self._is_packed(maker.slot)
                if is_view and self._is_in_moving_result(maker.slot):
                    self.moving.add(maker.slot)
                    self.views[maker.slot] = maker
                else:
                    self._make(maker)
            segment = self.segments[-1]
            if isinstance(bound.step, Launch):
                self._launch(bound.step)
            elif isinstance(bound.step, LibraryCall) and (
                number in refused or not self._capture_call(bound, bound.step)
            ):
                self._call_outside(bound)
            for slot in bound.dead:
                self.slots[slot] = None
            segment.dead += self.moving.intersection(bound.dead)
        self._close_graph()
        self._expose(self.program.plan.results)
        segments = [s for s in self.segments if s.makers or s.graph or s.outside]
        plan = self.program.plan
        spare_slots = self.kept[self.argument_count :]
        return Recording(segments, spare_slots, plan.results, plan.released, written)

    def _written_spans(self) -> WrittenSpans:
        plan, layouts = self.program.plan, self.program.layouts
        lengths = {slot: layouts[slot].bytes for slot, spec in enumerate(plan.arguments) if spec}
        fixed = {slot: _address(self.slots[slot]) for slot in lengths.keys() - self.moving}
        return WrittenSpans(lengths, fixed, plan.written)

    def _fix_widely_read_inputs(self) -> None:
        """A small input that many kernels read, such as a mask, is copied to a fixed place."""
        program, plan = self.program, self.program.plan
        launches = (step for step in plan.steps if isinstance(step, Launch))
        roots = ({program.address_of(slot)[0] for slot in step.operands} for step in launches)
        readers = Counter(chain.from_iterable(roots))
        for slot in sorted(self.moving - {*plan.written, *plan.released}):
            if (
                readers[slot] >= _MANY_READERS
                and 0 < program.layouts[slot].bytes <= MAX_COPIED_BYTES
            ):
                self._graph()
                self.segments[-1].pool = self.pool
                self.slots[slot] = program.layouts[slot].empty(program.device)
                self._copy(slot, inward=True)
                self.moving.remove(slot)

    def _graph(self) -> CudaGraph:
        segment = self.segments[-1]
        if segment.graph is None:
            segment.graph = self.capture.enter_context(self.recorder.capture(self.pool))
        return segment.graph

    def _close_graph(self) -> None:
        if self.calls and (node := self._graph().first_node_on_host()) is not None:
            raise _NeedsHost(next((c for end, c in self.calls if node < end), self.calls[-1][1]))
        self.calls.clear()
        self.capture.close()
        if self.moving_kernels:
            self.segments[-1].kernels = KernelNodes(self.moving_kernels)
            self.moving_kernels.clear()

    def _is_in_moving_result(self, slot: int) -> bool:
        root, _ = self.program.address_of(slot)
        return root in self.moving and root in self._results

    def _is_packed(self, slot: int) -> bool:
        return self.program.address_of(slot)[0] in self._packs

    def _make(self, maker: Maker) -> None:
        if maker.source is None or maker.source in self.moving:
            self._expose([] if maker.source is None else [maker.source])
            self.moving.add(maker.slot)
            self.segments[-1].makers.append(maker)
            return
        self.slots[maker.slot] = maker.make(self.slots)
        if 0 <= maker.source < self.argument_count or maker.source in self.views:
            self.views[maker.slot] = maker

    def _expose(self, slots: Iterable[int]) -> None:
        """Gives a replay the tensors of these slots."""
        for slot in slots:
            if (view := self.views.get(slot)) and view.source is not None:
                self._expose([view.source])
                self.segments[-1].makers.append(view)
            elif slot >= self.argument_count and slot not in self.moving:
                self.kept[slot] = self.slots[slot]

    def _launch(self, step: Launch) -> None:
        kernel = self.program.launchers[step.kernel.name]
        buffers = [*step.operands, *dict(step.outputs)]
        assert isinstance(kernel, GpuKernel)
        if not kernel.blocks:
            return
        graph, roots = self._graph(), self.segments[-1].roots

        def argument(slot: int) -> tuple[int, int]:
            if slot not in self.moving:
                return 0, self.slots[slot].data_ptr()
            root, offset = self.program.address_of(slot) if slot in self.views else (slot, 0)
            return roots.setdefault(root, len(roots) + 1), offset

        arguments = [*map(argument, buffers)]
        kernel.launch([0 if root else address for root, address in arguments], graph.stream)
        if not self.moving.isdisjoint(buffers):
            arguments += [(0, size) for size in self.program.sizes]
            self.moving_kernels.append(Node(graph.last_node(), kernel, arguments))
            if self.program.plan.written:
                self.copied.clear()

    def _capture_call(self, bound: BoundStep, step: LibraryCall) -> bool:
        program, made = self.program, {maker.slot for maker in bound.makers}
        inputs = [slot for slot in step.operands if slot in self.moving]
        outputs = [
            s for s, spec in step.outputs if spec and s not in made and s not in program.places
        ]
        packed = [*filter(self._is_packed, made)]
        sizes = [program.layouts[slot].bytes for slot in (*inputs, *outputs, *packed)]
        if not all(0 < size <= most_copied_bytes(step) for size in sizes):
            return False
        if step.mutates and step.operands[0] in self.moving:
            return False
        self._graph()
        self.segments[-1].pool = self.pool
        self._expose(inputs)
        for slot in inputs:
            if slot not in self.copied:
                self.copied.add(slot)
                self.slots[slot] = program.layouts[slot].empty(program.device)
                self._copy(slot, inward=True)
        for slot in packed:
            self.slots[slot] = program.layouts[slot].empty(program.device)
        assert bound.perform
        try:
            bound.perform(self.slots)
            self.calls.append((self._graph().node_count(), step))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            raise _NeedsHost(step) from None
        for slot in outputs:
            self._make(program.maker(slot))
        self._expose(packed)
        for slot in (*outputs, *packed):
            self._copy(slot, inward=False)
        return True

    def _copy(self, slot: int, *, inward: bool) -> None:
        """Between the moving tensor of a slot and the fixed one that stands for it."""
        layout = self.program.layouts[slot]
        # The driver wants a valid address, even for the end that is given later.
        ends = [self.slots[slot], layout.empty(self.program.device)]
        destination, source = (end.data_ptr() for end in (ends if inward else ends[::-1]))
        node = CopyNode(self._graph(), destination, source, layout.bytes, inward=inward)
        self.segments[-1].copies.append(_MovingCopy(node, slot))

    def _call_outside(self, bound: BoundStep) -> None:
        self._close_graph()
        self.copied.clear()
        made = [maker.slot for maker in bound.makers]
        self._expose([*bound.step.operands, *made])
        self.moving.update(slot for slot, _ in bound.step.outputs if slot not in made)
        self.segments[-1].outside = bound
        self.segments.append(_Segment())
