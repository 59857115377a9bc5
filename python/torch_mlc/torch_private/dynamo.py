"""Dynamo's tracer, variables and guards. Importing these takes about a second."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch._dynamo import compiled_autograd, convert_frame, variables
from torch._dynamo import config as dynamo_config
from torch._dynamo.callback import callback_handler
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.eval_frame import TorchPatcher, innermost_backend
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException, unimplemented
from torch._dynamo.guards import GuardBuilder, get_guard_fail_reason_helper
from torch._dynamo.guards import _get_closure_vars as get_closure_vars
from torch._dynamo.hooks import Hooks
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator, tls
from torch._dynamo.utils import (
    get_metrics_context,
    get_torch_function_mode_stack,
    set_torch_function_mode_stack,
)
from torch._dynamo.variables import TensorVariable, UserDefinedObjectVariable
from torch._dynamo.variables.base import (
    AttributeMutationExisting,
    AttributeMutationNew,
    ValueMutationNew,
)
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import FunctoolsPartialVariable
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable
from torch._dynamo.variables.misc import DebuggingVariable, LoggingLoggerVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable, get_overridable_functions
from torch._dynamo.variables.torch_function import TorchFunctionModeStackVariable
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._device import _device_constructors as device_constructors

from torch_mlc.torch_private.modes import without_dispatch_modes

__all__ = [
    "AttributeMutationExisting",
    "AttributeMutationNew",
    "AutogradFunctionApplyVariable",
    "BackendCompilerFailed",
    "DebuggingVariable",
    "FunctoolsPartialVariable",
    "GlobalStateSource",
    "GuardBuilder",
    "Hooks",
    "InstructionTranslator",
    "LoggingLoggerVariable",
    "TensorVariable",
    "TorchDynamoException",
    "TorchFunctionModeStackVariable",
    "TorchInGraphFunctionVariable",
    "TorchPatcher",
    "UserDefinedObjectVariable",
    "ValueMutationNew",
    "VariableBuilder",
    "callback_handler",
    "compile_lock",
    "compiled_autograd",
    "convert_frame",
    "device_constructors",
    "dynamo_config",
    "get_closure_vars",
    "get_guard_fail_reason_helper",
    "get_metrics_context",
    "get_overridable_functions",
    "innermost_backend",
    "tls",
    "unimplemented",
    "variables",
]

error_on_graph_break = torch._dynamo.error_on_graph_break
maybe_mark_dynamic = torch._dynamo.maybe_mark_dynamic
function_handlers = TorchInGraphFunctionVariable._get_handlers
"""Gives the one table of the functions that Dynamo traces in a way of their own."""

modified_variables: Callable[[Any], list[Any]] = methodcaller("_get_modified_vars")
metrics_of: Callable[[Any], dict[str, Any]] = attrgetter("_metrics")
memo_version: Callable[[Any], int] = attrgetter("_item_memo_vc")
"""The version of a fake tensor at which its value was noted."""


def uncompiled(model: Any) -> Any:
    """What `torch.compile` wrapped, or else the model itself."""
    return getattr(model, "_orig_mod", None) or getattr(model, "_torchdynamo_orig_callable", model)


@contextmanager
def tracing_outside_dynamo(examples: Sequence[Any], shape_env: Any) -> Iterator[list[Any]]:
    """The state in which Dynamo calls a backend, and its own fake `examples` to trace with."""
    mode = FakeTensorMode(shape_env=shape_env or ShapeEnv(), allow_non_fake_inputs=True)
    stack = get_torch_function_mode_stack()
    with compile_lock, without_dispatch_modes(), tracing(TracingContext(mode)):
        set_torch_function_mode_stack([])
        try:
            yield [
                mode.from_tensor(each, static_shapes=not each._has_symbolic_sizes_strides)
                if isinstance(each, torch.Tensor)
                else each
                for each in examples
            ]
        finally:
            set_torch_function_mode_stack(stack)


@contextmanager
def without_hints() -> Iterator[None]:
    """At a call of `item`, Dynamo logs a dozen lines about its settings."""
    log, keeps = logging.getLogger("torch._dynamo.variables.tensor"), lambda _: False
    log.addFilter(keeps)
    try:
        yield
    finally:
        log.removeFilter(keeps)
