"""Loads a GPU kernel on the simulator, which works in the memory of CPU tensors."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from torch_mlc.plan import Kernel
from torch_mlc.runtime.launchers import Loaded
from torch_mlc.simulator.kernel import SimulatedKernel
from torch_mlc.simulator.numbers import Array


def load_on_simulator(kernel: Kernel, device: torch.device) -> Loaded:
    simulated = SimulatedKernel(kernel.binary)

    def launch(sizes: Sequence[int], tensors: Sequence[torch.Tensor]) -> None:
        blocks = kernel.blocks.evaluate(sizes)
        simulated.launch(blocks, kernel.threads, [*map(_memory_of, tensors)], sizes)

    return lambda sizes: partial(launch, sizes)


def _memory_of(tensor: torch.Tensor) -> Array:
    """`Tensor.numpy` has no bfloat16, and would forbid resizing the user's tensor for ever."""
    item = tensor.element_size()
    if not tensor.numel():
        return np.empty(tensor.shape, f"u{item}")
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "typestr": f"<u{item}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * item for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
