"""Captures a whole function as one graph, with `torch.export`."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import fx, nn
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from torch_mlc.errors import CompileError, NotOneGraph
from torch_mlc.frontend.distributed_export import exporting_collectives, refuse_process_groups
from torch_mlc.frontend.dynamic_shapes import Dims, ShapeGuards, for_export
from torch_mlc.frontend.functionalize import Functionalized, functionalize
from torch_mlc.frontend.merged_arguments import OverlapError
from torch_mlc.frontend.metadata import SYMBOLIC
from torch_mlc.frontend.origins import TORCH_DIRECTORY
from torch_mlc.options import Options

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_USE_DYNAMO = "use torch.compile(model, backend='mlc')"
_CONSTANTS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device)


@dataclass(frozen=True)
class Exported:
    """`program` takes `constants` and then the function's tensors."""

    program: Functionalized
    constants: list[Any]
    rebuild: Callable[[Sequence[Any]], Any]
    """Makes the function's result of the program's."""
    guards: ShapeGuards
    result_count: int


def export(
    function: Callable[..., Any],
    tensors: Sequence[torch.Tensor],
    options: Options,
    dims: Mapping[int, Dims],
) -> Exported:
    """Traces a function whose arguments are distinct tensors. Some have `dims` that change."""
    flat = _Flattened(function)
    changing = tuple(for_export(dims.get(n, {}), tensor) for n, tensor in enumerate(tensors))
    shapes = (changing,) if any(changing) else None
    try:
        with exporting_collectives():
            exported = torch.export.export(
                flat, tuple(tensors), dynamic_shapes=shapes, strict=False
            )
    except GuardOnDataDependentSymNode as error:
        message = f"the model branches on a tensor's value, so it is not one graph; {_USE_DYNAMO}"
        raise NotOneGraph(message) from error
    module = exported.graph_module
    refuse_process_groups(module.graph)
    # These restate the dtypes and devices that were traced, which are checked at each call.
    check = torch.ops.aten._assert_tensor_metadata.default
    for node in module.graph.find_nodes(op="call_function", target=check):
        module.graph.erase_node(node)
    # The graph is traced again with symbols of its own, which these would be mistaken for.
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
            node.meta.pop("unbacked_bindings", None)
    module.recompile()

    lifted = [spec.target for spec in exported.graph_signature.input_specs if spec.target]
    constants = [flat.original(exported.constants[name]) for name in lifted]
    # Export's own fake tensors have the symbols, and their mode knows what was assumed of those.
    traced = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    symbolic = {n: traced[len(constants) + n] for n, own in enumerate(changing) if own}
    mode = next((t.fake_mode for t in symbolic.values()), FakeTensorMode(shape_env=ShapeEnv()))
    inputs = [
        symbolic[n].detach().requires_grad_(tensor.requires_grad)
        if n in symbolic
        else mode.from_tensor(tensor, static_shapes=True)
        for n, tensor in enumerate((*constants, *tensors), -len(constants))
    ]
    count = len(pytree.tree_leaves(module.graph.output_node().args))
    guards = ShapeGuards(mode, {n: inputs[len(constants) + n] for n in dims}, tensors)
    try:
        with tracing(TracingContext(mode)):
            program = functionalize(module, inputs, options)
            return Exported(program, constants, flat.rebuild, guards, count)
    except OverlapError as error:
        raise CompileError(f"{error}; pass a copy, or {_USE_DYNAMO}") from None


class _Flattened(nn.Module):
    """What `torch.export` sees: tensors in, and a flat tuple out."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.rebuild: Callable[[Sequence[Any]], Any] = lambda results: seen["rebuild"](results)
        # Export undoes what tracing does to a module's attributes, so findings live in a closure.
        seen: dict[str, Any] = {}

        def trace(*tensors: torch.Tensor) -> tuple[Any, ...]:
            with fx.traceback.preserve_node_meta(), _SourceLines():
                layouts = list(map(_shape_and_strides, tensors))
                result = function(*tensors)
            if layouts != list(map(_shape_and_strides, tensors)):
                message = "the model changes an argument's shape or strides in place"
                raise NotOneGraph(f"{message}, which a graph cannot; {_USE_DYNAMO}")
            outputs, seen["rebuild"] = _flatten_result(result)
            seen["captured"] = _captured_parameters(outputs)
            return outputs

        def original(constant: Any) -> Any:
            """Export detaches a parameter that it finds outside the arguments."""
            same = (p for p in seen["captured"] if p.is_set_to(constant))
            return next(same, constant)

        self.trace, self.original = trace, original

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        return self.trace(*tensors)


def _shape_and_strides(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.layout == torch.strided and tensor.stride()


def _flatten_result(result: Any) -> tuple[tuple[Any, ...], Callable[[Sequence[Any]], Any]]:
    if isinstance(result, torch.Tensor):
        return (result,), lambda outputs: outputs[0]
    leaves, structure = pytree.tree_flatten(result)
    computed = [i for i, leaf in enumerate(leaves) if isinstance(leaf, (torch.Tensor, *SYMBOLIC))]
    template = [None if i in computed else leaf for i, leaf in enumerate(leaves)]
    for leaf in template:
        if not isinstance(leaf, _CONSTANTS):
            raise NotOneGraph(
                f"the model returns a {type(leaf).__name__}, which a graph cannot; return tensors "
                f"and containers of them, or {_USE_DYNAMO}"
            )

    def rebuild(outputs: Sequence[Any]) -> Any:
        filled = template.copy()
        for position, output in zip(computed, outputs, strict=True):
            filled[position] = output
        return pytree.tree_unflatten(filled, structure)

    return tuple(leaves[i] for i in computed), rebuild


def _captured_parameters(outputs: Sequence[Any]) -> list[torch.Tensor]:
    """The real tensors that the outputs' gradients would reach."""
    pending = [output.grad_fn for output in outputs if isinstance(output, torch.Tensor)]
    seen, found = set(), []
    while pending:
        step = pending.pop()
        if step is None or step in seen:
            continue
        seen.add(step)
        is_custom = isinstance(step, torch.autograd.function.BackwardCFunction)
        if is_custom and not _belongs_to_an_op(step):
            raise CompileError(
                f"torch.export would lose the custom gradient {step.name()}; {_USE_DYNAMO}"
            )
        leaf = getattr(step, "variable", None)
        if leaf is not None and not isinstance(leaf, FakeTensor):
            found.append(leaf)
        pending += [following for following, _ in step.next_functions]
    return found


def _belongs_to_an_op(step: Any) -> bool:
    """The backward of a custom or higher-order op is registered with the op, and so survives."""
    is_higher_order = step._forward_cls.__module__.startswith("torch._higher_order_ops.")
    return is_higher_order or step.name().startswith("GeneratedBackwardFor")


class _SourceLines(TorchFunctionMode):
    """Records the user's line for each op. Export alone notes only methods named `forward`."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        # `torch.cond` has Dynamo trace its branches, and with them this method.
        is_traced = torch.compiler.is_dynamo_compiling()
        frame: FrameType | None = None if is_traced else inspect.currentframe()
        while frame and frame.f_code.co_filename.startswith((TORCH_DIRECTORY, _PACKAGE)):
            frame = frame.f_back
        if frame:
            line = f'File "{frame.f_code.co_filename}", line {frame.f_lineno}, in model\n'
            fx.traceback.set_stack_trace([line])
        return func(*args, **(kwargs or {}))
