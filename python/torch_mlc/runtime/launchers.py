"""Loads a kernel on a device. Given the symbolic sizes, that gives a function of its tensors."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch

from torch_mlc.plan import Kernel
from torch_mlc.runtime.cpu.elf import ObjectCode
from torch_mlc.runtime.dispatch.cpu import CpuKernel
from torch_mlc.targets.description import find_target

Launcher = Callable[[Sequence[torch.Tensor]], None]
Loaded = Callable[[Sequence[int]], Launcher]
Loader = Callable[[Kernel, torch.device], Loaded]


def load_on_gpu(kernel: Kernel, device: torch.device) -> Loaded:
    # A CPU user need not load the CUDA bindings.
    from torch_mlc.runtime.cuda.driver import CudaFunction
    from torch_mlc.runtime.dispatch.gpu import GpuKernel

    return partial(GpuKernel, kernel, CudaFunction(kernel, device.index))


@cache
def compiled_builtins() -> ObjectCode:
    from torch_mlc.targets.host import builtins_object  # It loads LLVM, and few kernels need it.

    return ObjectCode(builtins_object(find_target("cpu")))


def load_on_cpu(
    kernel: Kernel, device: torch.device, builtins: Callable[[], ObjectCode] = compiled_builtins
) -> Loaded:
    return partial(CpuKernel, kernel, ObjectCode(kernel.binary, kernel.name, builtins))
