"""Kernels that are launched on a CUDA stream, or are nodes of a CUDA graph."""

import ctypes
import functools
from array import array
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_int32, c_int64, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple, NoReturn

from torch_mlc.plan import Kernel, persistent_blocks
from torch_mlc.runtime.cuda.cards import card_of
from torch_mlc.runtime.cuda.driver import CudaError, CudaFunction, raise_error, take_context
from torch_mlc.runtime.cuda.tensor_maps import TensorMapDescription, describe
from torch_mlc.runtime.dispatch.commands import (
    NO_ROOTS,
    Commands,
    NativeKernel,
    command,
    entry_point,
    failure,
    roots_packer,
)
from torch_mlc.torch_private.cuda import current_stream

_MAX_BLOCKS = 2**31 - 1
_IN_ENCODING = 1 << 31  # A bit of a status.
_DRIVER_FUNCTIONS = (
    "cuLaunchKernelEx",
    "cuTensorMapEncodeTiled",
    "cuGraphExecKernelNodeSetParams_v2",
)
# A `CUlaunchAttribute` of 72 bytes that allows programmatic dependent launch.
_OVERLAP = (c_uint64 * 9)(6, 1)
# No argument has this value, so a node that holds it is always updated.
_UNKNOWN = -(2**63)


class _Description(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("extents", c_uint32 * 7),
        ("attribute_count", c_int32),
        ("attributes", c_void_p),
        ("map_count", c_int64),
        ("maps", ctypes.POINTER(TensorMapDescription)),
    )


class GpuKernel(NativeKernel):
    def __init__(self, kernel: Kernel, function: CudaFunction, sizes: Sequence[int]) -> None:
        self.kernel, self.function, self.blocks = kernel, function, kernel.blocks.evaluate(sizes)
        if self.blocks > _MAX_BLOCKS:
            raise CudaError(f"{kernel.name} needs {self.blocks} blocks, more than a grid can have")
        maps = [describe(tensor, sizes) for tensor in kernel.tensor_maps]
        description = _Description(
            int(function.handle),
            (self.blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes),
            kernel.overlaps,
            ctypes.addressof(_OVERLAP),
            len(maps),
            (TensorMapDescription * len(maps))(*maps),
        )
        super().__init__(description, sizes)
        self._extents = description.extents
        if kernel.persistent:
            self.fit_to(card_of(function.device_index).processors)

    def fit_to(self, processors: int) -> None:
        """Before any launch. A persistent kernel gets a block for each of so many SMs."""
        if step := self.kernel.persistent:
            self.blocks = self._extents[0] = persistent_blocks(processors, step)

    def launch(self, addresses: Sequence[int], stream: int) -> None:
        self.run(self.alone(addresses), NO_ROOTS, stream)

    def run(self, commands: Commands, roots: bytes, stream: int | None = None) -> None:
        """By default, on torch's current stream."""
        if stream is None:
            stream = current_stream(self.function.device_index)
        run, driver = _run_on_gpu()
        if result := run(commands.address, commands.count, roots, driver, stream, None):
            # A new thread has no context until its first CUDA runtime call. Asking only after a
            # failure keeps the question out of every other launch.
            if not take_context(self.function.context):
                _raise_failure(commands, result, "launching")
            self.run(commands.from_number(failure(result)[0]), roots, stream)


class Node(NamedTuple):
    handle: Any
    kernel: GpuKernel
    arguments: Sequence[tuple[int, int]]


class KernelNodes:
    """The kernels of a graph whose buffers may move. Those buffers are the roots."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        words = (word for node in nodes for word in command(node.kernel.address, node.arguments))
        self._commands = Commands(words, [node.kernel for node in nodes])
        self._pack = roots_packer(max(root for node in nodes for root, _ in node.arguments))
        self._unset = array("q")
        for node in nodes:
            self._unset.extend([int(node.handle), *[_UNKNOWN] * len(node.arguments)])
        self._nodes, self._instance = self._unset, None

    def point_at(self, instance: Any, addresses: Iterable[int]) -> None:
        """Affects later launches of that instance of the graph, and none that is already queued."""
        if instance is not self._instance:
            self._nodes, self._instance = self._unset[:], instance
        (run, driver), commands, roots = _run_on_gpu(), self._commands, self._pack(*addresses)
        nodes, _ = self._nodes.buffer_info()
        if result := run(commands.address, commands.count, roots, driver, int(instance), nodes):
            self._instance = None
            _raise_failure(commands, result, "updating")


def _raise_failure(commands: Commands, result: int, action: str) -> NoReturn:
    number, status = failure(result)
    failed = commands.kernels[number]
    assert isinstance(failed, GpuKernel)
    name, threads = failed.kernel.name, failed.kernel.threads
    if status & _IN_ENCODING:
        raise_error(status - _IN_ENCODING, f"encoding a tensor map of {name}")
    raise_error(status, f"{action} {name} with {failed.blocks} blocks of {threads} threads")


@functools.cache
def _run_on_gpu() -> tuple[Callable[..., int], Any]:
    """The loop, and its table of the driver's functions."""
    library = ctypes.CDLL("libcuda.so.1")
    table = [ctypes.cast(getattr(library, name), c_void_p) for name in _DRIVER_FUNCTIONS]
    return entry_point("run_on_gpu", 6), (c_void_p * len(table))(*table)
