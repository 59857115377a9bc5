"""Streams, the allocator's pools and cuDNN's dispatch."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

_SYNCHRONIZERS = ("_cuda_synchronize", "_accelerator_synchronizeDevice")


def _native(name: str) -> Any:
    return getattr(torch._C, name, None)  # A build for the CPU has none of them.


current_stream = _native("_cuda_getCurrentRawStream")
current_device = _native("_cuda_getDevice")
is_capturing = _native("_cuda_isCurrentStreamCapturing")
begin_allocating_to_pool = _native("_cuda_beginAllocateCurrentThreadToPool")
end_allocating_to_pool = _native("_cuda_endAllocateToPool")
release_pool = _native("_cuda_releasePool")
sleep = torch.cuda._sleep
convolution_backend = torch._C._select_conv_backend
convolution_memory_format = torch._C._conv_determine_backend_memory_format

MUST_ANNOUNCE_CAPTURES = torch.__version__ >= "2.13"
"""Before, the allocator took any use of a pool for a capture."""


def keeps_cublas_workspaces() -> bool:
    """One for each stream. Otherwise each op allocates its own, from whichever pool is active."""
    return torch.__version__ < "2.15" or os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") == "1"


@contextmanager
def synchronizing_under(lock: AbstractContextManager[Any]) -> Iterator[None]:
    """Meanwhile, `torch.cuda.synchronize` takes the lock first.

    CUDA fails a thread that synchronizes the device while any stream captures, in every capture
    mode. Only a capture can record a library call, and torch has no hook before it synchronizes.
    """

    def deferred(synchronize: Callable[..., None]) -> Callable[..., None]:
        def wait(*arguments: Any) -> None:
            with lock:
                synchronize(*arguments)

        return wait

    originals = {name: getattr(torch._C, name) for name in _SYNCHRONIZERS}
    vars(torch._C).update({name: deferred(function) for name, function in originals.items()})
    try:
        yield
    finally:
        vars(torch._C).update(originals)
