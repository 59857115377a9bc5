"""Asynchronous copies from global to shared memory: chunks by `cp.async`, and boxes by TMA."""

from typing import NamedTuple

import numpy as np

from torch_mlc.indexing import as_expr
from torch_mlc.simulator.memory import CHUNK, Memory
from torch_mlc.simulator.numbers import Array, rounded_to_tf32
from torch_mlc.simulator.program import Instruction
from torch_mlc.simulator.roles.barriers import Barriers
from torch_mlc.simulator.roles.clocks import Clocks
from torch_mlc.simulator.roles.ordered_memory import Accessors, OrderedMemory, swizzled
from torch_mlc.simulator.threads import Threads


class _TensorMap(NamedTuple):
    offset: int
    sizes: list[int]
    strides: list[int]
    box: list[int]

    def elements(self, origin: Array) -> tuple[Array, Array]:
        """Where each element of a box lies in the buffer, and whether it is inside the tensor."""
        offsets, inside = np.array(self.offset), np.array(True)
        for axis in reversed(range(len(self.box))):
            along = origin[axis] + np.arange(self.box[axis])
            offsets = offsets[..., None] + along * self.strides[axis]
            inside = inside[..., None] & (along >= 0) & (along < self.sizes[axis])
        return offsets.ravel(), inside.ravel()


class Copies:
    def __init__(self, threads: Threads, clocks: Clocks, barriers: Barriers) -> None:
        self._threads, self._clocks, self._barriers = threads, clocks, barriers
        self._last_chunk = np.zeros(threads.count, np.int32)
        self.sizes: list[int] = []

    def copy_chunk(
        self,
        op: Instruction,
        source: Memory,
        source_index: Array,
        buffer: OrderedMemory,
        index: Array,
        valid: Array,
    ) -> None:
        threads, who = self._threads, self._threads.who()
        mask = np.broadcast_to(valid, (CHUNK // source.data.itemsize, threads.count))
        values = source.load(threads, source_index, mask, CHUNK)[:, who].T
        by = Accessors.of_threads(self._clocks, who, self._clocks.first_copier)
        addresses = buffer.address_of(index, who, CHUNK, "copy_async")[:, None]
        buffer.write_chunks(addresses, by, threads.local_block[who], values)
        self._last_chunk[who] = by.time

    def copy_box(
        self,
        op: Instruction,
        source: Memory,
        buffer: OrderedMemory,
        index: Array,
        barriers: OrderedMemory,
        barrier: Array,
        *origin: Array,
    ) -> None:
        threads, who, mask = self._threads, self._threads.who(), op.attributes["multicast"]
        tensor, origins = self.check_box(op, source, *origin)
        if mask >> threads.cluster_size:
            raise threads.fault(who[0], "multicasts to a block outside its cluster")
        ranks = [np.array([r]) for r in range(mask.bit_length()) if mask >> r & 1] or [threads.rank]
        targets = [
            (
                self._barriers.find(barriers, barrier, rank),
                (threads.local_block - threads.rank + rank)[who],
            )
            for rank in ranks
        ]
        # The hardware needs only 128 bytes, but would then start in the middle of the swizzle.
        swizzle = tensor.box[0] * source.data.itemsize
        starts = buffer.address_of(index, who, 8 * swizzle, "copy_box")
        for i, thread in enumerate(who):
            offsets, inside = tensor.elements(origins[:, i])
            box = np.zeros(len(offsets), source.data.dtype)
            box[inside] = source.gather(threads, thread, offsets[inside])
            box = rounded_to_tf32(box, ties_to_even=True) if "tf32" in op.attributes else box
            addresses = starts[i] + np.arange(0, box.nbytes, CHUNK)
            addresses = swizzled(addresses, swizzle)[None]
            for counters, blocks in targets:
                time = np.array([self._barriers.expect_box(thread, counters[i])])
                one, agent = who[i, None], self._barriers.agent[counters[i], None]
                by = Accessors(one, agent, time, self._clocks.table, one, in_async_proxy=True)
                buffer.write_chunks(addresses, by, blocks[i, None], box)
                self._barriers.land_box(thread, counters[i], box.nbytes)

    def check_box(
        self, op: Instruction, source: Memory, *origin: Array
    ) -> tuple[_TensorMap, Array]:
        """Also gives the origin of each active thread, as a column."""
        threads, (offset, *axes) = self._threads, op.attributes["tensor"]
        tensor = _TensorMap(offset, *([as_expr(n).evaluate(self.sizes) for n in a] for a in axes))
        if min(tensor.sizes) < 1 or any(
            n * source.data.itemsize % CHUNK for n in tensor.strides[1:]
        ):
            what = f"the tensor map of {source.name} is empty, or its strides are not of 16 bytes"
            raise threads.fault(threads.who()[0], what)
        if (source.address + tensor.offset * source.data.itemsize) % CHUNK:
            what = f"misaligned tensor map of {source.name}: it must start at 16 bytes"
            raise threads.fault(threads.who()[0], what)
        for coordinate in origin:
            too_far = coordinate != coordinate.astype(np.int32)
            threads.forbid(threads.active & too_far, "a box's origin does not fit 32 bits")
        if origin:
            misaligned = threads.active & (origin[0] * source.data.itemsize % CHUNK != 0)
            threads.forbid(misaligned, "misaligned box: its rows must start at 16 bytes")
        return tensor, np.array([threads.spread(value)[threads.active] for value in origin])

    def exit(self, known: Array) -> None:
        landed = known[self._threads.local_block, self._clocks.first_copier + self._clocks.own]
        what = "its block exits with a copy in flight: nothing waits for this thread's copy_async"
        self._threads.forbid(landed < self._last_chunk, what)
