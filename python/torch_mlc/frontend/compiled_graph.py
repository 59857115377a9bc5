"""One ATen graph as a callable, compiled for the alignments, flags and sizes that it meets."""

import math
import operator
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_mlc.driver.build import plans_for
from torch_mlc.errors import CompileError
from torch_mlc.frontend.assumptions import Assumptions
from torch_mlc.frontend.autotuning import autotune
from torch_mlc.frontend.importer import Imported, import_graph
from torch_mlc.frontend.metadata import (
    Metadata,
    graph_device,
    is_plain_tensor,
    traced_value,
)
from torch_mlc.frontend.preparation import prepared
from torch_mlc.frontend.problems import tf32_readers
from torch_mlc.frontend.products import Products
from torch_mlc.frontend.recompiles import note, traced_function
from torch_mlc.frontend.size_classes import SizeClasses
from torch_mlc.frontend.sizes import NotFixed
from torch_mlc.frontend.specialization import Specialization, Variant
from torch_mlc.frontend.traced_sizes import TracedSize, traced_sizes, traced_volumes
from torch_mlc.indexing import as_expr
from torch_mlc.library_functions import serves_random_kernels
from torch_mlc.options import Options
from torch_mlc.plan import FULL_ALIGNMENT, LibraryCall, Plan
from torch_mlc.runtime.executable import Shortcut
from torch_mlc.targets.description import Target, find_target

# Autograd compiles backward graphs on its own threads, and the MLIR bindings keep global state.
_COMPILING = threading.RLock()
# The thread that holds it does not exist in a forked child.
os.register_at_fork(after_in_child=_COMPILING._at_fork_reinit)  # type: ignore[attr-defined]

_MOST_REMEMBERED = 4096

_address = torch.Tensor.data_ptr
_captured_by_user: dict[int, list[Any]] = {}


class _Circumstances(NamedTuple):
    misaligned: tuple[int, ...]
    flags: tuple[bool, ...]

    def change_from(self, earlier: "_Circumstances") -> str:
        if self.flags != earlier.flags:
            return "the flags that allow TF32 have changed"
        changed = min({*self.misaligned} ^ {*earlier.misaligned})
        state = "no longer" if changed in self.misaligned else "now"
        return f"argument {changed} of its graph is {state} aligned to {FULL_ALIGNMENT} bytes"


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
        self.function, self._sizes = traced_function(), traced_sizes(module.graph)
        self._volumes = traced_volumes(module.graph) if self._sizes else []
        traced = map(traced_value, module.graph.find_nodes(op="placeholder"))
        self._is_buffer = [is_plain_tensor(t) and t.device == self._device for t in traced]
        is_for_gpu = self._device.type == "cuda" or options.target not in (None, "cpu")
        self._flag_readers = tf32_readers(module.graph) if is_for_gpu else []
        self._variants: list[Variant] = []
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
            extras = chosen.filled_extras(arguments)
        elif shortcut := chosen.shortcut:
            self._recent = self._for_calls_like(arguments, shortcut), extras
        values = arguments + extras
        arguments.clear()
        return chosen.executable(values)

    def _for_calls_like(self, arguments: Sequence[Any], shortcut: Shortcut) -> Shortcut:
        """It checks addresses and strides by itself, but neither sizes nor flags."""
        # Holding `self` would make a cycle, which keeps GPU memory.
        readers = [size.read for size in self._sizes]
        sizes, flag_readers = [read(arguments) for read in readers], self._flag_readers
        flags = [*map(operator.call, flag_readers)]

        def guarded(values: Sequence[Any]) -> list[Any] | None:
            is_alike = [read(values) for read in readers] == sizes
            is_alike = is_alike and [*map(operator.call, flag_readers)] == flags
            return shortcut(values) if is_alike else None

        return guarded if sizes or flags else shortcut

    def keep_if_captured(self, constants: list[Any]) -> None:
        """A CUDA graph of the user's reads them at any later time, even once we are dropped."""
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            _captured_by_user[id(constants)] = constants

    def specialize(self, arguments: Sequence[Any]) -> Specialization:
        """With no arguments, for those that the graph was traced with."""
        values = tuple([s.read(arguments) if arguments else s.example for s in self._sizes])
        misaligned: tuple[int, ...] = ()
        if math.gcd(*map(_address, compress(arguments, self._is_buffer))) % FULL_ALIGNMENT:
            buffers = compress(enumerate(arguments), self._is_buffer)
            misaligned = tuple(i for i, tensor in buffers if _address(tensor) % FULL_ALIGNMENT)
        now = _Circumstances(misaligned, tuple(map(operator.call, self._flag_readers)))
        if (found := self._specializations.get((values, now))) is not None:
            return found
        if (found := self._existing(values, now)) is None:
            with _COMPILING:
                if (found := self._existing(values, now)) is None:
                    self._variants.append(self._compile(arguments, values, now))
                    found = self._existing(values, now)
        assert found is not None
        if len(self._specializations) >= _MOST_REMEMBERED:
            self._specializations = {}
        self._specializations[values, now] = found
        return found

    def _existing(self, values: Sequence[int], now: _Circumstances) -> Specialization | None:
        alike = (variant for variant in self._variants if variant.circumstances == now)
        return next(filter(None, (variant.for_values(values) for variant in alike)), None)

    def _compile(
        self, arguments: Sequence[Any], values: Sequence[int], now: _Circumstances
    ) -> Variant:
        alike = [variant for variant in self._variants if variant.circumstances == now]
        if alike:
            note(self.function, str(alike[-1].assumptions.objection(values)))
        elif self._variants:
            note(self.function, now.change_from(self._variants[-1].circumstances))
        # Sizes that have outgrown their bounds are likely to go on.
        growth, fixed = 4 * 8 ** len(alike), set[TracedSize]()
        twins: dict[TracedSize, TracedSize] = {}
        target = _choose_target(self._options.target, self._device)
        products = partial(Products, target, self._options.library_calls)
        while True:  # Importing shows what else must be assumed.
            assumptions = Assumptions(self._sizes, values, self._volumes, fixed, twins, growth)
            classes, import_with = self._importer(assumptions, now, target)
            try:
                imported = import_with(products())
            except NotFixed as need:
                fixed |= assumptions.traced_in(need.size)
                continue
            if not assumptions.twins():
                break
            twins |= assumptions.twins()
        if self._options.autotune and _can_time(target, self._device):
            imported, built = autotune(import_with, products(), self._device, arguments, classes)
        else:
            built = [(plan, {}) for plan in plans_for(imported.sources, target)]
        if not self._options.library_calls:
            _forbid_library_calls(built[0][0])
        reference = self._module if self._options.verify else None
        specializations = [
            Specialization(
                source, imported.extras, self._adjust(plan), target, self._device, own, reference
            )
            for source, (plan, own) in zip(imported.sources, built, strict=True)
        ]
        return Variant(now, assumptions, classes, specializations)

    def _importer(
        self, assumptions: Assumptions, now: _Circumstances, target: Target
    ) -> tuple[SizeClasses, Callable[[Products], Imported]]:
        metadata, symbols = Metadata(self._device, assumptions.sizes), assumptions.symbols
        volumes = [as_expr(metadata.evaluate(volume) or 0) for volume in self._volumes]
        classes = SizeClasses(symbols, volumes, assumptions.widths(), target.is_gpu)
        given = self._module, metadata, now.misaligned
        return classes, partial(import_graph, *given, symbols=symbols, classes=classes.symbols())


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
