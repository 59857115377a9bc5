"""What `torch.export` needs in order to trace a distributed model, and what it must not trace."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import fx, nn
from torch._export.verifier import SpecViolationError
from torch.utils import _pytree as pytree

from torch_mlc.errors import CompileError

# They communicate from hooks, which a graph of the whole model would lose.
_WRAPPERS = {
    "DistributedDataParallel": "DDP",
    "ReplicateModule": "replicate",
    "FSDPModule": "FSDP",
    "FullyShardedDataParallel": "FSDP",
}
_USE_DYNAMO = "use torch.compile(model, backend='mlc')"
_NOT_FUNCTIONAL = (
    "torch.export cannot trace this call of torch.distributed; take one from "
    f"torch.distributed._functional_collectives, or {_USE_DYNAMO}"
)


@contextmanager
def exporting_collectives() -> Iterator[None]:
    if specs := sys.modules.get("torch.distributed.tensor._dtensor_spec"):
        _register_constant(specs.DTensorSpec)
    thread = threading.get_ident()

    def refuse_wrapper(module: nn.Module, _: Any) -> None:
        for kind in type(module).__mro__:
            if kind.__name__ in _WRAPPERS and threading.get_ident() == thread:
                wrapper = _WRAPPERS[kind.__name__]
                raise CompileError(f"one graph would lose what {wrapper} sends; {_USE_DYNAMO}")

    try:
        with nn.modules.module.register_module_forward_pre_hook(refuse_wrapper):
            yield
    except SpecViolationError as error:
        if "ScriptObject" not in str(error):  # Such a collective gives a `Work`.
            raise
        raise CompileError(_NOT_FUNCTIONAL) from error


def refuse_process_groups(graph: fx.Graph) -> None:
    """Export lets a few calls through that take a group as an object, such as `barrier`."""
    if any(getattr(node.target, "namespace", None) == "c10d" for node in graph.nodes):
        raise CompileError(_NOT_FUNCTIONAL)


def _register_constant(kind: type) -> None:
    if kind not in pytree.SUPPORTED_NODES:
        pytree.register_constant(kind)
