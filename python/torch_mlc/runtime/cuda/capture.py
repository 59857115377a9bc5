"""Capturing torch's library calls: the stream that they are queued on, and the memory they get."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from cuda.bindings import driver

from torch_mlc.runtime.cuda.driver import (
    check,
    create_stream,
    outside_capture,
    primary_context,
    release_with,
)
from torch_mlc.runtime.cuda.graph import CudaGraph
from torch_mlc.torch_private import cuda as private
from torch_mlc.torch_private.cuda import (
    begin_allocating_to_pool,
    end_allocating_to_pool,
    release_pool,
    synchronizing_under,
)

CAPTURING = threading.RLock()
"""Held while anything is recorded."""

_UNTIMED = int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)


def has_pools() -> bool:
    """Only torch's own caching allocator has, and without them nothing is recorded."""
    is_caching = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"
    return is_caching and torch.cuda.get_allocator_backend() == "native"


class MemoryPool:
    """A part of torch's allocator whose freed blocks go to no one else, since graphs use them."""

    def __init__(self, device_index: int) -> None:
        self._name = device_index, torch.cuda.graph_pool_handle()
        # Each beginning counts as one use of the pool. This one keeps it alive.
        begin_allocating_to_pool(*self._name)
        end_allocating_to_pool(*self._name)
        context = primary_context(device_index)
        with outside_capture(context):
            self._last_use = check(driver.cuEventCreate(_UNTIMED), "creating an event")
        release_with(self, context, _release_pool, self._name, self._last_use)

    @contextmanager
    def active(self) -> Iterator[None]:
        begin_allocating_to_pool(*self._name)
        try:
            yield
        finally:
            end_allocating_to_pool(*self._name)
            release_pool(*self._name)

    def note_use(self, stream: int) -> None:
        """The memory stays until all that is queued on the stream so far has run."""
        check(driver.cuEventRecord(self._last_use, stream), "recording an event")


def _release_pool(name: Any, last_use: Any) -> None:
    """Before it unmaps an expandable segment, torch waits only for the stream that allocated it:
    the recorder's, on which nothing ever runs."""
    driver.cuEventSynchronize(last_use)
    driver.cuEventDestroy(last_use)
    release_pool(*name)


class Recorder:
    """Records the graphs that will be launched on one stream, on a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.ExternalStream(create_stream(device.index), device)
        self._workspaces = MemoryPool(device.index)
        self._announcer = torch.cuda.ExternalStream(create_stream(device.index), device)

    @contextmanager
    def capture(self, pool: MemoryPool) -> Iterator[CudaGraph]:
        with (
            synchronizing_under(CAPTURING),
            self._announcement() if private.MUST_ANNOUNCE_CAPTURES else nullcontext(),
            torch.cuda.stream(self._stream),
            pool.active(),
        ):
            graph = CudaGraph(self._stream.cuda_stream, self._device.index)
            try:
                yield graph
            except BaseException:
                graph.abandon()
                raise
            graph.finish()

    @contextmanager
    def _announcement(self) -> Iterator[None]:
        """The allocator asks whether a stream captures only while a capture of torch's own is open,
        and otherwise may free memory or query events. So an idle one runs beside ours. Ours cannot
        be torch's, whose state a call that spoils the capture would leave half undone."""
        idle = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.stream(self._announcer):
            idle.capture_begin(capture_error_mode="relaxed")
            private.sleep(0)  # Torch warns of an empty graph.
        try:
            yield
        finally:
            with torch.cuda.stream(self._announcer):
                idle.capture_end()

    def reserve_workspaces(self) -> None:
        """Torch may keep cuBLAS workspaces for each stream, and drop them at any time. Graphs
        go on using them, so they are made here, in a pool that is never released."""
        if not private.keeps_cublas_workspaces():
            return
        square, out = torch.empty(2, 16, 16, dtype=torch.float16, device=self._device)
        with self.capture(self._workspaces):
            torch.mm(square, square, out=out)
            torch.addmm(square[0], square, square, out=out)


@functools.cache
def recorder_for(device: torch.device, stream: int) -> Recorder:
    """Graphs that share a recorder share its workspaces, so they must run one after another."""
    return Recorder(device)
