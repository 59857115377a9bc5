"""Finds accesses that nothing orders, whichever of them the simulator happened to run first.

Two accesses are ordered if one thread makes both, or if a barrier of their block lies between
them. So for each element it is enough to keep two of the accesses of each kind: the greatest by
(block, barriers passed, thread), and the greatest by (-block, barriers passed, -thread). If
several blocks came, these are in different blocks. Otherwise they are the first and the last
thread that came since the latest barrier.
"""

import copy

import numpy as np

from torch_mlc.simulator.numbers import Array
from torch_mlc.simulator.threads import Threads

READ, WRITE, ATOMIC = "read", "write", "atomic update"

_CONFLICTS = {READ: (WRITE, ATOMIC), WRITE: (READ, WRITE, ATOMIC), ATOMIC: (READ, WRITE)}

# A stamp packs 31 bits of block, 22 of barriers and 10 of thread, under a bit that says "in use".
_THREAD, _BARRIERS = np.uint64((1 << 10) - 1), np.uint64((1 << 22) - 1 << 10)
_BLOCK, _IN_USE = np.uint64((1 << 31) - 1 << 32), np.uint64(1 << 63)
_ORDERS = (np.uint64(0), _BLOCK | _THREAD)


class History:
    """Who has accessed each unit of a stretch of memory, as seen through one buffer. The buffer's
    first element is unit `first`, and each takes `width` units."""

    def __init__(self, units: int) -> None:
        self._units, self._first, self._width = units, 0, 1
        self._stamps: dict[str, Array] = {}

    def seen_from(self, first: int, width: int) -> "History":
        """The same records, for one of several buffers that overlap."""
        view = copy.copy(self)
        view._first, view._width = first, width
        return view

    def record(
        self, kind: str, elements: Array, threads: Threads, who: Array
    ) -> tuple[int, str] | None:
        """Notes that thread `who[i]` accesses `elements[i]`. If that is a race, gives the first
        such `i`, and a description of the other access."""
        packed = threads.block_id << 32 | threads.barriers_passed << 10 | threads.thread_id
        own = (packed.view(np.uint64) | _IN_USE)[who].repeat(self._width)
        units = (self._first + elements[:, None] * self._width + np.arange(self._width)).ravel()
        if kind not in self._stamps:
            self._stamps[kind] = np.zeros((len(_ORDERS), self._units), np.uint64)
        for kept, order in zip(self._stamps[kind], _ORDERS, strict=True):
            np.maximum.at(kept, units, own ^ order)
        for other_kind in _CONFLICTS[kind]:
            for kept, order in zip(self._stamps.get(other_kind, ()), _ORDERS, strict=False):
                other = kept[units] ^ order
                differs = other ^ own
                same_interval = (differs & _BARRIERS == 0) & (differs != 0)
                races = (other >= _IN_USE) & ((differs & _BLOCK != 0) | same_interval)
                if races.any():
                    first = int(races.argmax())
                    block, thread = int(other[first] & _BLOCK) >> 32, other[first] & _THREAD
                    return (
                        first // self._width,
                        f"the {other_kind} by block {block}, thread {thread}",
                    )
        return None
