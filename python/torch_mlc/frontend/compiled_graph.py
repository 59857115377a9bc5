"""One ATen graph as a callable, compiled for the sizes, alignments and TF32 flags it meets."""

import math
import operator
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from typing import Any

import torch
from torch import fx

from torch_mlc.driver.build import plan_for, text_at
from torch_mlc.driver.jobs import Schedules
from torch_mlc.errors import CompileError
from torch_mlc.frontend.autotuning import autotune
from torch_mlc.frontend.host_scalars import HostScalar
from torch_mlc.frontend.importer import import_graph
from torch_mlc.frontend.metadata import (
    Metadata,
    graph_device,
    is_plain_tensor,
    size_readers,
    traced_value,
)
from torch_mlc.frontend.preparation import prepared
from torch_mlc.frontend.problems import tf32_readers
from torch_mlc.frontend.products import Products
from torch_mlc.frontend.verification import run_verified
from torch_mlc.library_functions import serves_random_kernels
from torch_mlc.options import Options
from torch_mlc.plan import FULL_ALIGNMENT, LibraryCall, Plan
from torch_mlc.runtime.executable import Executable, Shortcut
from torch_mlc.targets.description import Target, find_target

# Autograd compiles backward graphs on its own threads, and the MLIR bindings keep global state.
_COMPILING = threading.RLock()
# The thread that holds it does not exist in a forked child.
os.register_at_fork(after_in_child=_COMPILING._at_fork_reinit)  # type: ignore[attr-defined]

_address = torch.Tensor.data_ptr
_captured_by_user: dict[int, list[Any]] = {}


@dataclass(frozen=True)
class Specialization:
    """A graph compiled for fixed sizes. `source` is its `torch` level, as bytecode."""

    source: bytes
    extras: list[Any]
    plan: Plan
    target: Target
    device: torch.device
    schedules: Schedules
    verified_against: fx.GraphModule | None

    def ir(self, level: str) -> str:
        return text_at(self.source, self.target, level, self.schedules)

    @cached_property
    def executable(self) -> Callable[[list[Any]], list[Any]]:
        if self.target.is_gpu and not self.target.simulated and self.device.type != "cuda":
            advice = "move them to the GPU"
            if not torch.cuda.is_available():
                advice = "torch finds no CUDA driver or no GPU on this machine"
            raise RuntimeError(
                f"code compiled for {self.target.name} cannot run on CPU tensors: {advice}"
            )
        executable = Executable(self.plan, self.device)
        if self.verified_against is None:
            return executable
        return partial(run_verified, self.verified_against, executable)

    @cached_property
    def has_host_scalars(self) -> bool:
        return any(isinstance(extra, HostScalar) for extra in self.extras)

    @cached_property
    def shortcut(self) -> Shortcut | None:
        return self.executable.shortcut() if isinstance(self.executable, Executable) else None


class CompiledGraph:
    _boxed_call = True  # Tells AOTAutograd to pass one list, which we may empty.

    def __init__(
        self,
        module: fx.GraphModule,
        options: Options,
        adjust: Callable[[Plan], Plan] = lambda plan: plan,
    ) -> None:
        module = prepared(module, partial(CompiledGraph, options=options))
        self._module, self._options, self._adjust = module, options, adjust
        self._device = graph_device(module.graph)
        self._size_readers = size_readers(module.graph)
        traced = map(traced_value, module.graph.find_nodes(op="placeholder"))
        self._is_buffer = [is_plain_tensor(t) and t.device == self._device for t in traced]
        is_for_gpu = self._device.type == "cuda" or options.target not in (None, "cpu")
        self._flag_readers = tf32_readers(module.graph) if is_for_gpu else []
        self._specializations: dict[Any, Specialization] = {}
        self._recent: tuple[Shortcut, list[Any]] | None = None

    def __call__(self, arguments: list[Any]) -> list[Any]:
        if recent := self._recent:
            count = len(arguments)
            arguments += recent[1]  # A second list would keep alive what the plan releases.
            if (results := recent[0](arguments)) is not None:
                arguments.clear()
                return results
            del arguments[count:]
        chosen = self.specialize(arguments)
        extras = chosen.extras
        if extras:
            self.keep_if_captured(extras)
        if chosen.has_host_scalars:
            extras = [x.fill(arguments) if isinstance(x, HostScalar) else x for x in extras]
        elif not self._size_readers and chosen.shortcut:
            self._recent = self._under_these_flags(chosen.shortcut), extras
        values = arguments + extras
        arguments.clear()
        return chosen.executable(values)

    def _flags(self) -> tuple[bool, ...]:
        return tuple(map(operator.call, self._flag_readers))

    def _under_these_flags(self, shortcut: Shortcut) -> Shortcut:
        if not (flags := self._flags()):
            return shortcut
        readers = self._flag_readers  # Holding `self` would make a cycle, which keeps GPU memory.

        def guarded(values: Sequence[Any]) -> list[Any] | None:
            return shortcut(values) if tuple(map(operator.call, readers)) == flags else None

        return guarded

    def keep_if_captured(self, constants: list[Any]) -> None:
        """A CUDA graph of the user's reads them at any later time, even once we are dropped."""
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            _captured_by_user[id(constants)] = constants

    def specialize(self, arguments: Sequence[Any]) -> Specialization:
        sizes: tuple[int, ...] = ()
        misaligned: tuple[int, ...] = ()
        if self._size_readers:
            sizes = tuple([read(arguments) for read in self._size_readers.values()])
        if math.gcd(*map(_address, compress(arguments, self._is_buffer))) % FULL_ALIGNMENT:
            buffers = compress(enumerate(arguments), self._is_buffer)
            misaligned = tuple(i for i, tensor in buffers if _address(tensor) % FULL_ALIGNMENT)
        key = sizes, misaligned, self._flags() if self._flag_readers else ()
        if (found := self._specializations.get(key)) is not None:
            return found
        with _COMPILING:
            if key not in self._specializations:
                self._specializations[key] = self._compile(arguments, sizes, misaligned)
        return self._specializations[key]

    def _compile(
        self, arguments: Sequence[Any], sizes: Sequence[int], misaligned: Sequence[int]
    ) -> Specialization:
        target = _choose_target(self._options.target, self._device)
        metadata = Metadata(self._device, dict(zip(self._size_readers, sizes, strict=True)))
        import_with = partial(import_graph, self._module, metadata, misaligned)
        products = Products(target, self._options.library_calls)
        if self._options.autotune and _can_time(target, self._device):
            imported, plan, schedules = autotune(import_with, products, self._device, arguments)
        else:
            imported = import_with(products)
            plan, schedules = plan_for(imported.source, target), {}
        if not self._options.library_calls:
            _forbid_library_calls(plan)
        plan = self._adjust(plan)
        reference = self._module if self._options.verify else None
        return Specialization(
            imported.source, imported.extras, plan, target, self._device, schedules, reference
        )


def _choose_target(name: str | None, device: torch.device) -> Target:
    if device.type != "cuda":
        return find_target(name or "cpu")
    major, minor = torch.cuda.get_device_capability(device)
    target = find_target(name or f"sm_{major}{minor}")
    if not target.is_gpu or target.simulated:
        raise CompileError(f"the target {name!r} runs on CPU tensors, but these are on {device}")
    return target


def _can_time(target: Target, device: torch.device) -> bool:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        reason = "a CUDA graph is being captured"
    elif device.type != "cuda" and target.is_gpu:
        reason = f"kernels for {target.name} cannot be timed on CPU tensors"
    else:
        return True
    warnings.warn(f"torch-mlc does not autotune this graph, as {reason}", stacklevel=1)
    return False


def _forbid_library_calls(plan: Plan) -> None:
    for step in plan.steps:
        if isinstance(step, LibraryCall) and not serves_random_kernels(step):
            message = f"library_calls=False, but {step.function} needs one: {step.reason}"
            raise CompileError(message, step.sources[0] if step.sources else "")
