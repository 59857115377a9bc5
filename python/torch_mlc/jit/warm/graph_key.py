"""A digest of all that tracing a captured graph depends on.

Dynamo's graph can call Python that it has not looked into, and which may have been edited since an
entry was stored. So only a graph that is wholly made of torch's own functions has a key.
"""

import hashlib
import os
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch_mlc.frontend.fx.metadata import SYMBOLIC, is_plain_tensor
from torch_mlc.frontend.fx.origins import module_path, source_line
from torch_mlc.jit.warm.constants import write_constant
from torch_mlc.jit.warm.size_guards import SizeGuards, examples_of
from torch_mlc.options import Options
from torch_mlc.runtime.devices import choose_target
from torch_mlc.torch_private import flags
from torch_mlc.torch_private.modes import is_in_dual_level, is_under_functorch
from torch_mlc.torch_private.ops import OpOverload, OpOverloadPacket, native_nn, python_kernels
from torch_mlc.torch_private.tensors import has_symbolic_sizes, pytree
from torch_mlc.torch_private.tracing import aot_config, compile_config

_LITERALS = (type(None), bool, int, float, complex, str, types.EllipsisType)
_LITERALS += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]
_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_NATIVE_MODULES = ("torch", "_operator", "math", "builtins")
# Their functions only check their arguments and call ATen.
_THIN_FILES = ("nn/functional", "functional", "_tensor", "_jit_internal", "amp/autocast_mode")
_THIN_PATHS = {torch.__file__.replace("__init__", name) for name in _THIN_FILES}
_NAMESPACES = (torch, torch.Tensor, torch.nn.functional, torch.functional, native_nn)
# Tracing does not run a device's own kernels, and takes only shapes from those for `meta`.
# A graph with a `vmap` has no key anyway, and the first one in a process registers kernels.
_UNTRACED_KERNELS = ("Meta", "CPU", "CUDA", "MPS", "XPU", "FuncTorchBatched")
# Torch 2.16 registers these itself.
_TORCHS_KERNELS = {
    f"aten/to_dense/{key}" for key in ("PythonTLSSnapshot", "FuncTorchDynamicLayerFrontMode")
}


class _Opaque(Exception):
    """Something may change what tracing gives, and leave no mark on the graph."""


def graph_key(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> str | None:
    try:
        devices = _devices(module.graph)
        parts = [
            options,
            *_nodes(module),
            *map(_argument, inputs, examples_of(module)),
            SizeGuards(module).text(),
            *_functions(module.graph),
            *_settings(),
            *(_machine(device, options) for device in devices),
        ]
    except _Opaque:
        return None
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _devices(graph: fx.Graph) -> list[torch.device]:
    """Tracing rewrites a graph's symbolic floats and the sizes that depend on data."""
    values = pytree.tree_leaves([node.meta.get("example_value") for node in graph.nodes])
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    symbolic: list[Any] = [each for each in values if isinstance(each, SYMBOLIC)]
    symbolic += filter(has_symbolic_sizes, tensors)
    if any(isinstance(each, torch.SymFloat) or free_unbacked_symbols(each) for each in symbolic):
        raise _Opaque
    return sorted({tensor.device for tensor in tensors}, key=str)


def _nodes(module: fx.GraphModule) -> Iterator[Any]:
    def literal(item: Any) -> Any:
        if type(item) not in _LITERALS and not isinstance(item, fx.Node):
            raise _Opaque
        return item

    if any(module.children()):  # Such as hooks on saved tensors, which tracing would inline.
        raise _Opaque
    for node in module.graph.nodes:
        target: Any = node.target
        if node.op == "get_attr" and not (target := write_constant(getattr(module, target, None))):
            raise _Opaque
        call = fx.node.map_aggregate((node.args, node.kwargs), literal)
        place = source_line(node), module_path(node), node.meta.get("tensor_dict")
        yield node.name, node.op, _function(target) if callable(target) else target, call, place


def _argument(tensor: Any, example: Any) -> Any:
    if isinstance(example, torch.SymInt):
        return example
    if not is_plain_tensor(tensor) or not isinstance(example, torch.Tensor):
        raise _Opaque
    sized = example if has_symbolic_sizes(example) else tensor
    layout = tensor.dtype, tensor.device, sized.shape, sized.stride(), sized.storage_offset()
    return type(tensor), layout, tensor.requires_grad, tensor.is_inference()


def _function(function: Any) -> Any:
    if function in (torch.Size, slice, int, bool):
        return function
    if isinstance(function, OpOverload | OpOverloadPacket):
        if str(function).startswith(("aten.", "mlc.")):
            return str(function)
    elif isinstance(function, _NATIVE):
        owner = getattr(function, "__objclass__", function).__module__ or ""
        if owner.partition(".")[0] in _NATIVE_MODULES:
            return owner, function.__qualname__
    elif isinstance(function, types.FunctionType) and function.__code__.co_filename in _THIN_PATHS:
        return function.__code__.co_filename, function.__code__.co_firstlineno, function.__name__
    raise _Opaque


def _functions(graph: fx.Graph) -> Iterator[Any]:
    """Those that the graph's functions and methods may call by name, as anyone can replace one."""
    targets = dict.fromkeys(node.target for node in graph.nodes if node.op.startswith("call_"))
    pending: list[Any] = [*targets]
    seen = {*targets}
    while pending:
        found = [each for each in _reached_from(pending.pop()) if each not in seen]
        yield from (each if isinstance(each, str) else _function(each) for each in found)
        seen.update(found)
        pending += found


def _reached_from(item: Any) -> Iterable[Any]:
    if isinstance(item, str):
        named = (vars(namespace).get(item) for namespace in _NAMESPACES)
        return [each for each in named if callable(each) and not isinstance(each, type)]
    if not isinstance(item, types.FunctionType):
        return ()
    cells = (cell.cell_contents for cell in item.__closure__ or ())
    names = (name for name in item.__code__.co_names if "torch_function" not in name)
    return [*names, *filter(callable, cells)]


def _settings() -> Iterator[Any]:
    foreign = python_kernels() - _TORCHS_KERNELS
    kernels = (name.split("/") for name in foreign if name.startswith("aten/"))
    is_overridden = any(key not in _UNTRACED_KERNELS for *_, key in kernels)
    if is_overridden or is_under_functorch() or is_in_dual_level():
        raise _Opaque
    yield torch.__version__, torch.version.git_version, os.stat(torch.__file__).st_mtime_ns
    yield [read() for read in flags.READ_BY_TRACING]
    yield torch.is_inference_mode_enabled(), torch.backends.mha.get_fastpath_enabled()
    yield torch.backends.opt_einsum.enabled, torch.backends.opt_einsum.strategy
    yield compile_config.fallback_random
    settings = sorted(aot_config.get_config_copy().items())
    yield [(name, value) for name, value in settings if type(value) in _LITERALS]
    yield sorted(
        each for each in os.environ.items() if each[0].startswith(("TORCH_CUDNN", "MLC_LINE_INFO"))
    )


def _machine(device: torch.device, options: Options) -> Any:
    if device.type != "cuda":
        return device, choose_target(options.target, device)
    card = torch.cuda.get_device_name(device), torch.backends.cudnn.version()
    return device, card, choose_target(options.target, device)
