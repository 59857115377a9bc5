"""The backend behind `torch.compile(model, backend="mlc")`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import fx

from torch_mlc.errors import CompileError, OverlapError
from torch_mlc.jit.bincounts import trace_bincounts
from torch_mlc.jit.dynamo_fixes import fix_dynamo
from torch_mlc.jit.functionalized import callable_of
from torch_mlc.jit.guards import tighten_guards
from torch_mlc.jit.list_arguments import compile_with_lists_unpacked
from torch_mlc.jit.own_backends import register_backend
from torch_mlc.jit.recurrent_layers import trace_recurrent_layers
from torch_mlc.jit.warm.start import traced_or_cached
from torch_mlc.options import Options, parse_options
from torch_mlc.torch_private.tracing import TracingContext

fix_dynamo()  # `torch.compile` imports a backend before it traces anything.
trace_recurrent_layers()
trace_bincounts()


def mlc_backend(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Traces now, and generates code at the first call, when sizes and alignments are known."""
    chosen = parse_options(options, mode)
    if any(isinstance(item, list) for item in example_inputs):  # From compiled autograd.
        backend = partial(mlc_backend, mode=mode, options=options)
        return compile_with_lists_unpacked(gm, example_inputs, backend)
    tighten_guards()
    _keep_traced_strides_between_buckets()
    try:
        program = traced_or_cached(gm, example_inputs, chosen)
    except OverlapError as error:
        _leave_to_pytorch(str(error), chosen)
        return gm

    def in_pytorch(*arguments: Any) -> Any:
        reason = "a mutated argument overlaps the others differently than when it was traced"
        _leave_to_pytorch(reason, chosen)
        return gm(*arguments)

    return callable_of(program, example_inputs, in_pytorch)


register_backend(mlc_backend)


def _keep_traced_strides_between_buckets() -> None:
    """Under DDP, Dynamo cuts a graph at the buckets of gradients. It tells AOTAutograd to answer
    each part's first call with fake tensors, from which it would learn a backend's strides. Ours
    are eager's, so it need not make that call, and the first one is the user's."""
    if (context := TracingContext.try_get()) and context.fakify_first_call:
        context.fakify_first_call, context.ddp_optimizer_ctx = False, None


def _leave_to_pytorch(reason: str, options: Options) -> None:
    if not options.library_calls:
        raise CompileError(f"library_calls=False, but {reason}, so PyTorch would have to run it")
    warnings.warn(f"torch-mlc leaves a graph to PyTorch: {reason}", stacklevel=1)
