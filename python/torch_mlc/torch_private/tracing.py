"""Fake tensors, AOTAutograd and the higher-order ops."""

from collections.abc import Callable
from operator import methodcaller
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch._aot_autograd.schemas import PlainTensorMeta
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition, must_recompute
from torch._guards import ChainedSource, CompileContext, TracingContext, detect_fake_mode
from torch._higher_order_ops.auto_functionalize import (
    auto_functionalized,
    auto_functionalized_dense,
    auto_functionalized_v2,
    auto_functionalized_v2_dense,
    get_mutable_args,
)
from torch._higher_order_ops.effects import with_effects
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.triton_kernel_wrap import (
    kernel_side_table,
    maybe_unpack_tma_stable_metadata,
    triton_kernel_wrapper_functional,
)
from torch._inductor import config as compile_config
from torch._subclasses.fake_tensor import (
    FakeTensor,
    SymNumberMemoDescriptor,
    unset_fake_temporarily,
)
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing as without_recording
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
from torch.utils._python_dispatch import _get_current_dispatch_mode as get_current_dispatch_mode

__all__ = [
    "ChainedSource",
    "CompileContext",
    "FakeTensor",
    "PlainAOTInput",
    "PlainTensorMeta",
    "SymNumberMemoDescriptor",
    "TorchDispatchMode",
    "TracingContext",
    "aot_config",
    "aot_module_simplified",
    "auto_functionalized",
    "auto_functionalized_dense",
    "auto_functionalized_v2",
    "auto_functionalized_v2_dense",
    "compile_config",
    "detect_fake_mode",
    "disable_current_modes",
    "enable_python_dispatcher",
    "get_current_dispatch_mode",
    "get_mutable_args",
    "kernel_side_table",
    "maybe_unpack_tma_stable_metadata",
    "min_cut_rematerialization_partition",
    "must_recompute",
    "no_python_dispatcher",
    "scan_op",
    "triton_kernel_wrapper_functional",
    "unset_fake_temporarily",
    "with_effects",
    "without_recording",
]

next_sequence_number = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
current_autograd_node = torch._C._current_autograd_node

sequence_number: Callable[[Any], int] = methodcaller("_sequence_nr")


def is_compiled_backward(node: Any) -> bool:
    """Whether a node of autograd's graph is AOTAutograd's."""
    return hasattr(getattr(node, "_forward_cls", None), "_aot_id")


def takes_a_list(function: Any) -> Any:
    """Tells AOTAutograd to pass one list, which the function may empty to free its tensors."""
    function._boxed_call = True
    return function
