"""The threads that run together, and the ways in which those of a block cooperate."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from torch_mlc.simulator.numbers import Array, poison

_WARP = 32


class KernelFault(RuntimeError):
    """A kernel did something whose outcome is undefined on a GPU."""


class Threads:
    """All threads of some consecutive blocks. Those that took another branch are not `active`."""

    def __init__(self, kernel: str, blocks: range, per_block: int) -> None:
        self.kernel, self.blocks, self.per_block = kernel, blocks, per_block
        self.count = len(blocks) * per_block
        self.local_block, self.thread_id = np.divmod(np.arange(self.count), per_block)
        self.block_id = self.local_block + blocks.start
        self.active = np.ones(self.count, bool)
        self.barriers_passed = np.zeros(self.count, np.int64)

    def spread(self, values: Array) -> Array:
        """The values with an entry for each thread, even where they all agree."""
        if values.shape[-1] == self.count:
            return values
        return np.broadcast_to(values, (*values.shape[:-1], self.count))

    @contextmanager
    def only(self, chosen: Array) -> Iterator[bool]:
        """Narrows the active threads, and says whether any is left."""
        outer, self.active = self.active, self.active & chosen
        yield bool(self.active.any())
        self.active = outer

    def describe(self, thread: int) -> str:
        return f"{self.kernel}, block {self.block_id[thread]}, thread {self.thread_id[thread]}"

    def fault(self, thread: int, what: str) -> KernelFault:
        return KernelFault(f"{self.describe(thread)}: {what}")

    def barrier(self) -> None:
        arrived = self.active.reshape(-1, self.per_block)
        missing = arrived.any(axis=1, keepdims=True) & ~arrived
        if missing.any():
            raise self.fault(
                int(missing.argmax()), "misses a barrier that others of its block reach"
            )
        self.barriers_passed += self.active

    def shuffle(self, mode: str, values: Array, offset: Array, width: Array) -> tuple[Array, Array]:
        """The first `width` lanes of a warp must all take part, and no other may."""
        lane, own = self.thread_id % _WARP, np.arange(self.count)
        source = {"xor": lane ^ offset, "up": lane - offset, "down": lane + offset}.get(
            mode, offset
        )
        valid = (source >= 0) & (source < width)
        warp_is_active = np.zeros(self.count, bool)
        warp_is_active[(own - lane)[self.active]] = True
        is_member = warp_is_active[own - lane] & (lane < width)
        for faulty, what in (
            (is_member & ~self.active, "is inactive in a shuffle that its warp executes"),
            (self.active & ~is_member, "executes a shuffle whose width leaves it out"),
            (
                self.active & valid & (self.thread_id - lane + source >= self.per_block),
                "shuffles from an inactive lane, beyond the end of its block",
            ),
        ):
            if faulty.any():
                raise self.fault(int(faulty.argmax()), what)
        moved = self.spread(values)[..., np.where(valid & self.active, own - lane + source, own)]
        return np.where(valid, moved, poison(values.dtype)), valid
