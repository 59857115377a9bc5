"""A PyTorch compiler, written in Python on MLIR.

    torch.compile(model, backend="mlc")
    torch_mlc.compile(model, example_args)
    print(torch_mlc.explain(model, example_args))

The API is imported on first use, so that the passes and `mlc-opt` can run without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from torch_mlc.errors import CompileError

if TYPE_CHECKING:
    from torch_mlc.api import compile, counters, explain, recompiles

__all__ = ["CompileError", "compile", "counters", "explain", "recompiles"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module("torch_mlc.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
