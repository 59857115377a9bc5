"""Gives a captured graph its plan straight from the cache, and keeps the plans of new graphs."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_mlc.driver.build import load_entry, start_early, store_entry
from torch_mlc.frontend.fx.matmul_ops import TF32_READERS
from torch_mlc.frontend.workarounds.aliasing import SharedStorage
from torch_mlc.jit.compiled_graph import CompiledGraph, Signature
from torch_mlc.jit.functionalized import Functionalized
from torch_mlc.jit.shapes.assumptions import Assumptions
from torch_mlc.jit.shapes.size_classes import SizeClasses
from torch_mlc.jit.specialization import (
    Builder,
    Following,
    Request,
    Specialization,
    SpecializationKey,
    Variant,
)
from torch_mlc.jit.warm.constants import read_constant, write_constant
from torch_mlc.jit.warm.graph_key import graph_key
from torch_mlc.options import Options
from torch_mlc.plan import LibraryCall, Plan
from torch_mlc.runtime.devices import choose_target
from torch_mlc.targets.description import Target
from torch_mlc.torch_private.dynamo import tracing_outside_dynamo


class _Entry(NamedTuple):
    """A graph's first variant, with what it takes to call it."""

    device: str
    is_buffer: list[bool]
    flag_readers: list[int]
    mutated: tuple[int, ...]
    counted: list[int]
    key: tuple[Any, ...]
    source: bytes
    extras: list[Any]
    plan: Plan


def traced_or_cached(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options
) -> Functionalized:
    """As `functionalize`. The cache has graphs of fixed sizes that take no gradient."""
    is_plain = not (options.autotune or options.verify or os.environ.get("MLC_DUMP_DIR"))
    key = graph_key(module, inputs, options) if is_plain else None
    if key and (found := load_entry(key)):
        entry = _Entry(*found)
        if not SharedStorage(inputs, entry.mutated).overlapping(inputs):
            return _restored(entry, module, options)
    program = traced(module, inputs, options)
    if key and program.is_bare:
        details = program.forward.signature, program.mutated, program.counted
        program.forward.on_first_variant = partial(_store, key, *details)
    return program


def traced(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Functionalized:
    start_early()
    from torch_mlc.jit.aot import functionalize  # Importing it is much of a warm start's time.

    return functionalize(module, inputs, options)


def _store(
    key: str,
    signature: Signature,
    mutated: tuple[int, ...],
    counted: Sequence[int],
    variant: Variant,
) -> None:
    (only,) = variant.specializations
    # A capture forbids reading a constant, and timing a matmul.
    if signature.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return
    extras = [*map(write_constant, only.extras)]
    calls = (step.function for step in only.plan.steps if isinstance(step, LibraryCall))
    if all(extras) and not any(name.startswith("mlc.") for name in calls):
        readers = [*map(TF32_READERS.index, signature.flag_readers)]
        call = str(signature.device), [*signature.is_buffer], readers, mutated, [*counted]
        store_entry(key, (*_Entry(*call, (*variant.key,), only.source, extras, only.plan),))


def _restored(entry: _Entry, module: fx.GraphModule, options: Options) -> Functionalized:
    readers = [TF32_READERS[number] for number in entry.flag_readers]
    signature = Signature(torch.device(entry.device), entry.is_buffer, readers, [])
    forward = CompiledGraph(signature, _StoredBuilder(entry, module, options))
    facts = {"keeps_arguments": True, "is_bare": True, "is_cached": True}
    run: Callable[..., Any] = lambda *arguments: forward([*arguments])  # noqa: E731
    return Functionalized(run, forward, (), entry.mutated, counted=entry.counted, **facts)


class _StoredBuilder:
    """It traces the graph after all for a call of other alignments or flags. Dynamo's guards have
    just passed then, so torch's other settings are as when the graph was captured."""

    def __init__(self, entry: _Entry, module: fx.GraphModule, options: Options) -> None:
        self._entry, self._module, self._options = entry, module, options
        self._traced: Builder | None = None

    def build(
        self,
        arguments: Sequence[Any],
        request: Request,
        other: Target | None = None,
        following: Following | None = None,
    ) -> Variant:
        assert other is None, "saving traces the model anew"
        if request.key == self._entry.key:
            return self._stored
        if self._traced is None:
            with tracing_outside_dynamo(arguments) as examples:
                self._traced = traced(self._module, examples, self._options).forward.builder
        return self._traced.build(arguments, request)

    @cached_property
    def _stored(self) -> Variant:
        entry, device = self._entry, torch.device(self._entry.device)
        target, extras = (
            choose_target(self._options.target, device),
            map(read_constant, entry.extras),
        )
        only = Specialization(entry.source, [*extras], entry.plan, target, device, {}, None)
        classes = SizeClasses([], [], (), target.is_gpu)
        return Variant(SpecializationKey(*entry.key), Assumptions([], ()), classes, [only])
