"""Has Dynamo repeat a model's printing, warnings and logging after its graph, and not break there.

Dynamo can do so by itself, but not for a `Logger`, and it loses the keywords and every call that
the outermost function does not make.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import config, variables
from torch._dynamo.variables.functions import FunctoolsPartialVariable
from torch._dynamo.variables.misc import DebuggingVariable, LoggingLoggerVariable

from torch_mlc.errors import NotOneGraph

_LEVELS = ("debug", "info", "warning", "error", "critical")
_FUNCTIONS = {print, warnings.warn, *(getattr(logging, level) for level in _LEVELS)}


@contextmanager
def printing_later() -> Iterator[None]:
    """Dynamo's lock must be held."""
    shown: list[tuple[torch.Tensor, int]] = []
    refuse = LoggingLoggerVariable.call_method

    def defer(function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        def note(item: Any) -> None:
            tensor = item.as_proxy().node.meta["example_value"] if item.is_tensor() else None
            if tensor is not None and not tensor.is_inference():
                shown.append((tensor, tensor._version))

        for item in (*args, *kwargs.values()):
            variables.VariableTracker.visit(note, item.realize())
        bound = FunctoolsPartialVariable(function, [], kwargs) if kwargs else function
        tx.output.root_tx.debug_locals.append((bound, list(args)))
        return variables.ConstantVariable.create(None)

    def log(logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if not name.startswith(_LEVELS):
            return refuse(logger, tx, name, args, kwargs)
        return defer(variables.GetAttrVariable(logger, name), tx, args, kwargs)

    with (
        config.patch(reorderable_logging_functions=_FUNCTIONS),
        patch.object(DebuggingVariable, "call_function", defer),
        patch.object(LoggingLoggerVariable, "call_method", log),
    ):
        yield
    if any(tensor._version != version for tensor, version in shown):
        raise NotOneGraph("the model prints a tensor and then writes to it: print a clone")
