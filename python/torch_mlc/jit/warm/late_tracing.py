"""Traces a graph that came from the cache after all, as it would have been when it was captured."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx

from torch_mlc.driver.build import start_early
from torch_mlc.jit.autocast_state import AutocastState
from torch_mlc.jit.functionalized import Functionalized
from torch_mlc.jit.warm.size_guards import examples_of
from torch_mlc.options import Options
from torch_mlc.torch_private import flags
from torch_mlc.torch_private.dynamo import tracing_outside_dynamo
from torch_mlc.torch_private.tracing import aot_config


def traced(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Functionalized:
    start_early()
    from torch_mlc.jit.aot import functionalize  # Importing it is much of a warm start's time.

    return functionalize(module, inputs, options)


class LateTrace:
    """It may be called in a backward pass, outside the modes that the forward pass ran in."""

    def __init__(
        self, module: fx.GraphModule, shape_env: Any, options: Options, digest: str
    ) -> None:
        self._module, self._options, self._digest = module, options, digest
        self._examples = examples_of(module), shape_env
        self._flags = [read() for read, _ in flags.SHAPING_GRAPHS]
        self._autocast = AutocastState()
        self._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self._config = aot_config.get_config_copy()
        self._program: Functionalized | None = None

    def __call__(self) -> Functionalized:
        if self._program is None:
            with self._as_captured(), tracing_outside_dynamo(*self._examples) as examples:
                self._program = traced(self._module, examples, self._options)
        if self._program.digest != self._digest:  # The two passes would disagree on what is saved.
            raise RuntimeError(
                "a graph from torch-mlc's cache now traces differently, so PyTorch has been "
                "changed since its first call. Make such changes before that call"
            )
        return self._program

    @contextmanager
    def _as_captured(self) -> Iterator[None]:
        with ExitStack() as stack:
            for (read, write), value in zip(flags.SHAPING_GRAPHS, self._flags, strict=True):
                if (now := read()) != value:
                    stack.callback(write, now)
                    write(value)
            stack.enter_context(self._autocast.restored())
            stack.enter_context(torch.inference_mode(self._modes[0]))
            stack.enter_context(torch.set_grad_enabled(self._modes[1]))
            present = aot_config.get_config_copy()
            changed = {name: old for name, old in self._config.items() if present[name] != old}
            stack.enter_context(aot_config.patch(changed))
            yield
