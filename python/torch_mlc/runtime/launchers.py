"""Loads a kernel for a device, as a function of its grid, its tensors and the symbolic sizes."""

import copy
import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_mlc.plan import FAULT_BITS, Kernel

Launcher = Callable[[int, Sequence[torch.Tensor], Sequence[int]], None]


class GpuLauncher:
    def __init__(self, kernel: Kernel, device: torch.device) -> None:
        from torch_mlc.runtime.cuda_driver import CudaKernel  # A CPU user need not load this.

        self.kernel, self._index = CudaKernel(kernel, device.index), device.index

    def for_sizes(self, sizes: Sequence[int]) -> "GpuLauncher":
        bound = copy.copy(self)
        bound.kernel = self.kernel.for_sizes(sizes)
        return bound

    def __call__(self, blocks: int, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        self.kernel.launch(blocks, stream, [*map(_address, tensors), *sizes])


def _link_with_llvm(object_code: bytes, symbol: str) -> Any:
    from torch_mlc.runtime.host_code import HostCode  # A GPU user need not load the JIT linker.

    return HostCode(object_code, symbol)


def load_on_cpu(
    kernel: Kernel, device: torch.device, link: Callable[[bytes, str], Any] = _link_with_llvm
) -> Launcher:
    code = link(kernel.binary, kernel.name)

    def launch(blocks: int, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
        status = ctypes.c_int32()
        arguments = [*map(_address, tensors), *sizes, ctypes.addressof(status), 0, blocks]
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(code.address)
        with torch._C._profiler._RecordFunctionFast(kernel.name):
            function(*arguments)
        if status.value & FAULT_BITS["index"]:
            raise IndexError("index out of range")
        if status.value & FAULT_BITS["division"]:
            raise RuntimeError("ZeroDivisionError")  # As eager raises it.

    return launch


_address = torch.Tensor.data_ptr
