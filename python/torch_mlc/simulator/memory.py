"""Global and shared memory, where every access is checked."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from torch_mlc.simulator.numbers import Array, poison
from torch_mlc.simulator.program import SharedBuffer
from torch_mlc.simulator.races import ATOMIC, READ, WRITE, History
from torch_mlc.simulator.threads import KernelFault, Threads


class Memory:
    """A flat buffer. `start` is each thread's first element, and `mask` has a row for each of the
    elements that follow it, which says whether the thread accesses that one."""

    is_shared = False

    def __init__(self, name: str, data: Array, size: int, address: int, *, fresh: bool) -> None:
        self.name, self.data, self.size, self.address = name, data, size, address
        self.history: History | None = None
        self._unwritten = np.ones(len(data), bool) if fresh else None
        self._gaps: Array | None = None

    def load(self, threads: Threads, start: Array, mask: Array, alignment: int) -> Array:
        elements, mask = self._access(READ, threads, start, mask, alignment)
        values = np.zeros(mask.shape, self.data.dtype)
        values[mask] = self.data[elements]
        return values

    def store(
        self, threads: Threads, start: Array, mask: Array, alignment: int, values: Array
    ) -> None:
        elements, mask = self._access(WRITE, threads, start, mask, alignment)
        self.data[elements] = np.broadcast_to(values, mask.shape)[mask]
        if self._unwritten is not None:
            self._unwritten[elements] = False

    def update(
        self, threads: Threads, start: Array, change: Callable[[Array, Array], Array]
    ) -> Array:
        """Applies `change(some threads, their old values)` atomically, and gives the old values.
        The threads that want one element take turns."""
        one = np.ones((1, 1), bool)
        elements, mask = self._access(ATOMIC, threads, start, one, self.data.itemsize)
        order = np.argsort(elements, kind="stable")
        elements, who = elements[order], np.flatnonzero(mask)[order]
        turns = np.arange(len(elements)) - np.searchsorted(elements, elements)
        old = np.zeros(threads.count, self.data.dtype)
        for now in np.split(np.argsort(turns), np.cumsum(np.bincount(turns))[:-1]):
            old[who[now]] = self.data[elements[now]]
            self.data[elements[now]] = change(who[now], old[who[now]])
        return old

    def _access(
        self, kind: str, threads: Threads, start: Array, mask: Array, alignment: int
    ) -> tuple[Array, Array]:
        mask = mask & threads.active
        lanes, who = np.nonzero(mask)
        starts = threads.spread(start)[who]
        offsets = starts + lanes

        def fault(access: int, problem: str, detail: str = "") -> KernelFault:
            what = f"{problem} {kind} of element {offsets[access]} of {self.name}{detail}"
            return threads.fault(who[access], what)

        def forbid(faulty: Array, problem: str, detail: str = "") -> None:
            if faulty.any():
                raise fault(int(faulty.argmax()), problem, detail)

        forbid(offsets.view(np.uint64) >= self.size, "out-of-bounds", f", which has {self.size}")
        addresses = self.address + starts * self.data.itemsize
        forbid(addresses & alignment - 1, "misaligned", f", which claims {alignment} bytes")
        elements = offsets + threads.local_block[who] * self.size if self.is_shared else offsets
        if kind != READ and self._gaps is not None:
            forbid(self._gaps[elements], "out-of-bounds", ", which its strides skip")
        if self.history and (race := self.history.record(kind, elements, threads, who)):
            raise fault(race[0], "racing", f": no barrier orders it with {race[1]}")
        if kind != WRITE and self._unwritten is not None:
            forbid(self._unwritten[elements], "uninitialized", ", which was never written")
        return elements, mask


class SharedMemory(Memory):
    """One `memref.global`, with a copy for each of the blocks that run together."""

    is_shared = True

    def __init__(self, name: str, buffer: SharedBuffer, blocks: int) -> None:
        size = math.prod(buffer.type.shape)
        data = np.repeat(poison(buffer.type.dtype), size * blocks)
        # The least aligned address that the declaration allows.
        super().__init__(f"shared memory @{name}", data, size, buffer.alignment, fresh=True)
        self.history = History(len(data))


class GlobalMemory(Memory):
    """A tensor's memory, from its first element to its last."""

    def __init__(self, name: str, tensor: Array, dtype: np.dtype[Any], *, fresh: bool) -> None:
        if tensor.itemsize != dtype.itemsize:
            raise TypeError(f"{name} has elements of {tensor.itemsize} bytes, but is {dtype}")
        self._shape, self._steps = tensor.shape, [n // tensor.itemsize for n in tensor.strides]
        last = sum((n - 1) * step for n, step in zip(self._shape, self._steps, strict=True))
        size = last + 1 if tensor.size else 0
        data = as_strided(tensor, (size,), (tensor.itemsize,)).view(dtype)
        super().__init__(name, data, size, tensor.ctypes.data, fresh=fresh)

    def watch(self) -> None:
        """Turns on the checks that are only worth their cost if the memory may be written."""
        self.history, gaps = History(self.size), np.ones(self.size, bool)
        as_strided(gaps, self._shape, self._steps)[...] = False
        self._gaps = gaps if gaps.any() else None

    def check_filled(self, kernel: str) -> None:
        if self._unwritten is None:
            return
        missing = as_strided(self._unwritten, self._shape, self._steps)
        if missing.any():
            first = [int(i) for i in np.unravel_index(missing.argmax(), self._shape)]
            raise KernelFault(
                f"{kernel}: no thread wrote element {first} of {self.name}, an output "
                f"({missing.sum()} of {missing.size} are unwritten)"
            )

    def overlaps(self, other: "GlobalMemory") -> bool:
        return np.may_share_memory(self.data, other.data)

    def check_distinct(self, other: "GlobalMemory", kernel: str) -> None:
        """LLVM is told that what a kernel writes through one argument, it reaches by no other."""
        if np.isin(self._bytes(WRITE, ATOMIC), other._bytes(READ, WRITE, ATOMIC)).any():
            raise KernelFault(f"{kernel}: writes through {self.name} what it uses as {other.name}")

    def _bytes(self, *kinds: str) -> Array:
        elements = np.flatnonzero(self.history.touched(*kinds) if self.history else [])
        return self.address + elements[:, None] * self.data.itemsize + np.arange(self.data.itemsize)
