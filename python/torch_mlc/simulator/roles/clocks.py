"""Vector clocks: what each thread knows to have happened.

An *agent* is anything in a cluster that accesses memory in an order of its own:

| agent                        | its time                  | a thread learns it           |
| a thread                     | ticks when others may see | at any kind of barrier       |
| a thread's `mlc.copy_async`s | the thread's              | at an mbarrier               |
| a warp's wgmmas              | 1 + groups committed      | by waiting for the group     |
| an mbarrier, and its boxes   | 1 + phases ended          | by waiting for the phase     |

A clock has a time for each agent. An access happened before a thread's next one if the thread's
clock has reached the time that the agent had then.
"""

import numpy as np

from torch_mlc.indexing import ceil_div
from torch_mlc.simulator.numbers import Array
from torch_mlc.simulator.threads import WARP, Threads

SEEN, FENCED = 0, 1
"""A clock's two planes. Boxes and wgmmas use another path to memory (the async proxy), and follow
an ordinary read or write only if a `fence.proxy.async` lies between, in the block whose memory it
is. `FENCED` is `SEEN` as of such fences."""


class Clocks:
    """`table[thread, plane, agent]`. Planes and agents that a kernel does not need are left out."""

    def __init__(self, threads: Threads, barriers: int, *, copies: bool, fences: bool) -> None:
        self._threads, self._barriers = threads, barriers
        self._per_cluster = threads.per_block * threads.cluster_size
        self._warps = ceil_div(threads.per_block, WARP)
        self.first_copier = self._per_cluster if copies else 0
        self.first_warp = self.first_copier + self._per_cluster
        self.first_barrier = self.first_warp + self._warps * threads.cluster_size
        agents = self.first_barrier + barriers * threads.cluster_size
        self.table = np.zeros((threads.count, 1 + fences, agents), np.int32)
        self.own = threads.rank * threads.per_block + threads.thread_id
        self.warp = self.first_warp + threads.rank * self._warps + threads.thread_id // WARP
        self.tick(np.arange(threads.count))
        self._has_fenced_barriers = np.zeros(threads.count, bool)
        self._cluster_arrivals = np.zeros_like(self.table[:: self._per_cluster])
        # Each thread's time at its last arrival in the cluster, and at the last that was awaited.
        self._arrived, self.met_cluster = np.zeros((2, threads.count), np.int32)

    def now(self, who: Array) -> Array:
        return self.table[who, SEEN, self.own[who]]

    def tick(self, who: Array) -> None:
        self.table[who, SEEN, self.own[who]] += 1

    def learn(self, who: Array, clocks: Array) -> None:
        self.table[who] = np.maximum(self.table[who], clocks)

    def joined(self, who: Array, size: int) -> Array:
        """What is known to any of each `size` threads in a row."""
        return self.table[who].reshape(-1, size, *self.table.shape[1:]).max(axis=1)

    def synchronize(self, who: Array, size: int) -> None:
        self.table[who.reshape(-1, size)] = self.joined(who, size)[:, None]
        self.tick(who)

    def fence_proxy(self, who: Array) -> None:
        ranks = np.arange(self.first_warp) % self._per_cluster // self._threads.per_block
        seen, fenced = (self.table[who, plane, : self.first_warp] for plane in (SEEN, FENCED))
        is_local = ranks == self._threads.rank[who, None]
        self.table[who, FENCED, : self.first_warp] = np.where(is_local, seen, fenced)
        self.tick(who)

    def fence_barriers(self, who: Array) -> None:
        self._has_fenced_barriers[who] = True

    def arrive_in_cluster(self, who: Array, *, releases: bool) -> None:
        """Even a relaxed arrival publishes new mbarriers, after a fence for that purpose."""
        told = self.table[who]
        if not releases:
            told[..., : self.first_barrier] = 0
            told = np.minimum(told, self._has_fenced_barriers[who, None, None])
        by_cluster = told.reshape(-1, self._per_cluster, *told.shape[1:]).max(axis=1)
        self._cluster_arrivals[who[:: self._per_cluster] // self._per_cluster] = by_cluster
        self._arrived[who] = self.now(who)
        self.tick(who)

    def wait_for_cluster(self, who: Array) -> None:
        self.learn(who, self._cluster_arrivals[who // self._per_cluster])
        self.met_cluster[who] = self._arrived[who]

    def of_barrier(self, block: Array | int, number: Array | int) -> Array:
        rank = np.asarray(block) % self._threads.cluster_size
        return self.first_barrier + rank * self._barriers + number

    def describe(self, agent: int, kind: str, near: int) -> str:
        """Names an access by an agent in the cluster of thread `near`."""
        threads = self._threads
        first = threads.block_id[near] - threads.rank[near]
        if agent >= self.first_barrier:
            return f"the copy_box to block {first + (agent - self.first_barrier) // self._barriers}"
        if agent >= self.first_warp:
            rank, warp = divmod(agent - self.first_warp, self._warps)
            return f"the wgmma of block {first + rank}, warp {warp}"
        rank, thread = divmod(agent % self._per_cluster, threads.per_block)
        what = "copy_async" if agent >= self._per_cluster else kind
        return f"the {what} by block {first + rank}, thread {thread}"
