"""CUDA graphs for a large training pass, which hold none of its activations between calls.

Its tensors come from torch's allocator at every call. In a loop that gives the same addresses again
and again, so each segment is recorded for the addresses that recur, and is launched for any others.
"""

import operator
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import torch

from torch_mlc.capture_rules import reasons_not_captured
from torch_mlc.runtime.arguments import Conformer
from torch_mlc.runtime.cuda.capture import CAPTURING, MemoryPool, recorder_for
from torch_mlc.runtime.cuda.graph import CudaGraph
from torch_mlc.runtime.program import Program, Slots
from torch_mlc.runtime.segments import Segment, segments_of

_MAX_GRAPHS = 8
# Recording costs about as much as this many replays save.
_RECORDING_COST = 16
# Addresses that never settled may do so later, so a miss earns a little credit too.
_CREDIT_FOR_A_MISS = 1 / 16

_address = torch.Tensor.data_ptr

# Nothing in a pool outlives its graph's launch, so all the graphs of a stream can share one.
_pools: "weakref.WeakValueDictionary[Hashable, MemoryPool]" = weakref.WeakValueDictionary()


class SegmentGraphs:
    def __init__(self, program: Program, settings: Sequence[Callable[[], Hashable]]) -> None:
        self._program, self._settings, self.lock = program, settings, threading.Lock()

    def run(self, arguments: Sequence[Any], stream: int) -> list[Any]:
        """The caller holds `lock`."""
        program, (conform, caches) = self._program, self._prepared
        slots = program.start(arguments)
        conform(slots)
        # Libraries set themselves up once in each thread, which they cannot do during a capture.
        context = stream, threading.get_ident(), *map(operator.call, self._settings)
        pool = None
        try:
            for cache in caches:
                segment = cache.segment
                segment.allocate(slots)
                if found := cache.find(slots, context, stream):
                    graph, pool = found
                    graph.launch(stream)
                else:
                    segment.perform(slots)
                for slot in segment.dead:
                    slots[slot] = None
        finally:
            if pool:
                pool.note_use(stream)
        return program.finish(arguments, slots)

    @cached_property
    def _prepared(self) -> tuple[Conformer, list["_Cache"]]:
        program, plan = self._program, self._program.plan
        refused = {id(plan.steps[number]) for number in reasons_not_captured(plan)}
        segments = segments_of(program, refused)
        # A recorded call has its operands' strides in it too.
        arguments = {root for s in segments for root in s.roots if root < len(plan.arguments)}
        conform = Conformer(sorted(arguments - {*program.loaded.conformed}), program.layouts)
        return conform, [_Cache(segment, program.device) for segment in segments]


class _Cache:
    """One segment's graphs. Addresses are recorded when they are seen for the second time."""

    def __init__(self, segment: Segment, device: torch.device) -> None:
        self.segment, self._device, self._is_capturable = segment, device, segment.is_capturable
        self._graphs: OrderedDict[Hashable, tuple[CudaGraph, MemoryPool]] = OrderedDict()
        self._seen: OrderedDict[Hashable, None] = OrderedDict()
        self._credit: float = _MAX_GRAPHS * _RECORDING_COST

    def find(
        self, slots: Slots, context: Hashable, stream: int
    ) -> tuple[CudaGraph, MemoryPool] | None:
        if not self._is_capturable:
            return None
        key = context, *map(_address, map(slots.__getitem__, self.segment.roots))
        found = self._graphs.get(key)
        earned = 1 if found else _CREDIT_FOR_A_MISS
        self._credit = min(self._credit + earned, _MAX_GRAPHS * _RECORDING_COST)
        if found:
            self._graphs.move_to_end(key)
        elif key not in self._seen:
            _remember(self._seen, key, None)
        elif self._credit >= _RECORDING_COST and (found := self._record(slots, stream)):
            self._credit -= _RECORDING_COST
            _remember(self._graphs, key, found)
        return found

    def _record(self, slots: Slots, stream: int) -> tuple[CudaGraph, MemoryPool] | None:
        """Runs nothing, so after a failure the segment can still be launched."""
        device = self._device
        with CAPTURING, torch.no_grad():
            recorder = recorder_for(device, stream)
            if (pool := _pools.get((device, stream))) is None:
                pool = _pools[device, stream] = MemoryPool(device.index)
            try:
                if self.segment.has_calls:
                    recorder.reserve_workspaces()
                with recorder.capture(pool) as graph:
                    self.segment.perform(slots.copy())
                    self._is_capturable = graph.first_node_on_host() is None
            except RuntimeError:  # A call waits for the GPU, or the pool cannot grow.
                self._is_capturable = False
        return (graph, pool) if self._is_capturable else None


def _remember(table: OrderedDict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(table) >= _MAX_GRAPHS:
        table.popitem(last=False)
    table[key] = value
