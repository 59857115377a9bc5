"""A backend of PyTorch's tracing alone. What goes wrong under it is out of the compiler's reach."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd


def _with_traced_strides(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """A compiler knows only the strides that tracing predicts, which are not always eager's."""
    outputs: Any = module.graph.output_node().args[0]
    traced = [node.meta["val"] for node in outputs]

    def run(*arguments: Any) -> list[torch.Tensor]:
        return [
            real
            if real.stride() == fake.stride()
            else real.new_empty_strided(fake.shape, fake.stride()).copy_(real)
            for real, fake in zip(module(*arguments), traced, strict=True)
        ]

    return run


tracing_backend = aot_autograd(
    fw_compiler=_with_traced_strides, keep_inference_input_mutations=True
)
