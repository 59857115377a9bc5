"""Notes the ops that eager runs between a model's graphs."""

import traceback
from collections.abc import Callable
from typing import Any

from torch_mlc.frontend.fx.origins import is_internal
from torch_mlc.report import LibraryCallReport, describe_tensor
from torch_mlc.runtime.library import flatten
from torch_mlc.torch_private.tracing import TorchDispatchMode

_REASON = "eager runs it outside any graph, as Dynamo has left it out"


class EagerOps(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, note: Callable[[LibraryCallReport], None]) -> None:
        super().__init__()
        self._note = note

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or else Dynamo would trace nothing under this mode."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        reads, writes = (_tensors(each) for each in ([*args, *(kwargs or {}).values()], result))
        if writes and not getattr(op, "is_view", False):
            frames = [f for f in traceback.extract_stack() if not is_internal(f.filename)]
            sources = tuple(f"{frame.filename}:{frame.lineno}" for frame in frames[-1:])
            self._note(LibraryCallReport(str(op), _REASON, sources, reads=reads, writes=writes))
        return result


def _tensors(values: Any) -> tuple[str, ...]:
    tensors = (
        each for each in flatten(values) if hasattr(each, "is_nested") and not each.is_nested
    )
    return tuple(describe_tensor(str(t.dtype).removeprefix("torch."), t.shape) for t in tensors)
