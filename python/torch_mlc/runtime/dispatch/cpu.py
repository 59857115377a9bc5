"""Kernels that run on PyTorch's CPU threads."""

import ctypes
import functools
from collections.abc import Callable, Sequence

import torch

from torch_mlc.plan import FAULT_BITS, Kernel
from torch_mlc.runtime.cpu.elf import ObjectCode
from torch_mlc.runtime.cpu.torch_library import parallel_for
from torch_mlc.runtime.dispatch.commands import Commands, NativeKernel, entry_point, failure
from torch_mlc.torch_private.modes import is_profiling, profiled

# The additions that take a core a few microseconds, which is what it costs to hand them over.
_MIN_SHARE = 400_000


class _Description(ctypes.Structure):
    _fields_ = (("code", ctypes.c_void_p), ("blocks", ctypes.c_int64), ("grain", ctypes.c_int64))


class CpuKernel(NativeKernel):
    def __init__(self, kernel: Kernel, code: ObjectCode, sizes: Sequence[int]) -> None:
        blocks, shares = kernel.blocks.evaluate(sizes), kernel.cost.evaluate(sizes) // _MIN_SHARE
        grain = -(-blocks // shares) if shares else blocks
        super().__init__(_Description(code.address, blocks, grain), sizes)
        self._name, self._code, self._pool = kernel.name, code, parallel_for()

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        if is_profiling():
            with profiled(self._name):
                return super().__call__(tensors)
        return super().__call__(tensors)

    def run(self, commands: Commands, roots: bytes) -> None:
        if result := _run_on_cpu()(commands.address, commands.count, roots, self._pool):
            number, status = failure(result)
            raise _fault(status, commands.kernels[number])


def _fault(status: int, kernel: NativeKernel) -> Exception:
    if status & FAULT_BITS["index"]:
        return IndexError("index out of range")
    if status & FAULT_BITS["division"]:
        return RuntimeError("ZeroDivisionError")  # As eager raises it.
    assert isinstance(kernel, CpuKernel)
    return RuntimeError(f"PyTorch's thread pool could not run the kernel {kernel._name}")


@functools.cache
def _run_on_cpu() -> Callable[..., int]:
    return entry_point("run_on_cpu", 4)
