"""Remembers why a function was compiled again."""

import inspect
import logging
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType
from typing import Any

from torch import nn

from torch_mlc.frontend.fx.origins import TORCH_DIRECTORY
from torch_mlc.report import RecompileReport
from torch_mlc.torch_private.dynamo import (
    InstructionTranslator,
    get_metrics_context,
    metrics_of,
    tls,
)
from torch_mlc.torch_private.tracing import CompileContext, TracingContext

_LOG = logging.getLogger("torch_mlc.recompiles")

RECOMPILES: deque[RecompileReport] = deque(maxlen=1000)
_last_noted: list[object] = [None]


_is_noting = ContextVar("is_noting", default=True)


def name_of(function: Any) -> str:
    """Of a module, a function or its code."""
    own = inspect.unwrap(getattr(function, "forward", function))
    code = getattr(own, "__code__", own)
    if not isinstance(code, CodeType):
        return getattr(own, "__name__", "a graph")
    is_module = isinstance(function, nn.Module)
    name = f"{type(function).__name__}.forward" if is_module else code.co_qualname
    return f"{name} at {code.co_filename}:{code.co_firstlineno}"


@contextmanager
def unnoted() -> Iterator[None]:
    """For compiles that are not the model's own doing."""
    token = _is_noting.set(False)
    try:
        yield
    finally:
        _is_noting.reset(token)


def _traced_module() -> nn.Module | None:
    """The one whose call Dynamo is tracing, through whatever decorators and wrappers."""
    if getattr(tls, "current_tx", None) is None:
        return None
    frame = InstructionTranslator.current_tx().output.root_tx
    scope, code = frame.f_locals, frame.f_code
    args = scope.get("args")
    for item in (scope.get("fn"), scope.get("self"), *(args[:1] if type(args) is tuple else ())):
        if isinstance(module := getattr(item, "__self__", item), nn.Module):
            is_called = _is_wrapper(code) and item is scope.get("fn") and not _is_other_method(item)
            if is_called or getattr(module.forward, "__code__", None) is code:
                return module
    return None


def _is_other_method(item: Any) -> bool:
    return inspect.ismethod(item) and not re.search("forward|call", item.__name__)


def _is_wrapper(code: CodeType) -> bool:
    return code.co_filename.startswith(TORCH_DIRECTORY) and code.co_name != "forward"


def note(function: str, cause: str) -> None:
    if _is_noting.get():
        RECOMPILES.append(RecompileReport(function, cause.strip()))
        _LOG.info("%s", RECOMPILES[-1])


def traced_function() -> str:
    """The function that is being traced. If Dynamo has traced it before, notes the reason."""
    context, trace = TracingContext.try_get(), CompileContext.current_compile_id()
    # One of torch's own modules is traced through some wrappers.
    code = min(context.traced_code if context else (), key=_is_wrapper, default=None)
    function = name_of(code if (module := _traced_module()) is None else module)
    metrics = get_metrics_context()
    cause = metrics_of(metrics).get("recompile_reason") if metrics.in_progress() else None
    # One trace can give several graphs.
    if cause and "BACKEND_MATCH" not in cause and trace is not None and trace is not _last_noted[0]:
        _last_noted[0] = trace
        note(function, re.sub(r"^\S*\d: |\s+#.*", "", cause.partition("\n")[0]))
    return function
