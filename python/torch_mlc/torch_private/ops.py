"""The dispatcher's ops and their schemas."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

__all__ = ["DispatchKey", "HigherOrderOperator", "OpOverload", "OpOverloadPacket"]


def indexing_by_scalars() -> Any:
    """Meanwhile, a tensor can be indexed by a scalar that `vmap` batches."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def python_kernels() -> set[str]:
    """Those registered from Python, each as `namespace/op/dispatch key`."""
    return torch.library._impls


native_nn = torch._C._nn
resolve_overload = torch._C._jit_resolve_packet
fused_encoder_layer = torch._transformer_encoder_layer_fwd

schema_of: Callable[[Any], torch.FunctionSchema] = attrgetter("_schema")
native_function: Callable[[OpOverload], Callable[..., Any]] = attrgetter("_op")
"""Calls the op with no Python frame."""
short_name: Callable[[Any], str] = attrgetter("_opname")


INT_MM = torch.ops.aten._int_mm.default
SCALED_MM = torch.ops.aten._scaled_mm.default
SCALED_MM_V2 = torch.ops.aten._scaled_mm_v2.default

REBINDINGS = [torch.ops.aten.set_.source_Tensor]
"""What `x.data = y` is traced as."""
if hasattr(torch.ops.aten, "shallow_copy_data_"):
    REBINDINGS.append(torch.ops.aten.shallow_copy_data_.default)
