"""A PyTorch compiler, written in Python on MLIR.

    torch.compile(model, backend="mlc")
    torch_mlc.compile(model, example_args)
    print(torch_mlc.explain(model, example_args))

The API is imported on first use, so that the passes and `mlc-opt` can run without torch, and
`load` without the compiler.
"""

import importlib
from typing import TYPE_CHECKING, Any

from torch_mlc.errors import CompileError, LoadError

if TYPE_CHECKING:
    from torch_mlc.api import compile, counters, explain, recompiles
    from torch_mlc.saved.loaded_model import load

__all__ = ["CompileError", "LoadError", "compile", "counters", "explain", "load", "recompiles"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        module = "saved.loaded_model" if name == "load" else "api"
        return getattr(importlib.import_module(f"torch_mlc.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
