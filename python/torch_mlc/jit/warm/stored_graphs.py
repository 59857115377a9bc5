"""A compiled graph's first variant as plain data, and the graph that is made of that again."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from torch_mlc.frontend.fx.matmul_ops import TF32_READERS
from torch_mlc.jit.compiled_graph import CompiledGraph, Signature
from torch_mlc.jit.shapes.assumptions import Assumptions
from torch_mlc.jit.shapes.size_classes import SizeClasses
from torch_mlc.jit.specialization import (
    Following,
    Request,
    Specialization,
    SpecializationKey,
    Variant,
)
from torch_mlc.jit.warm.constants import read_constant, write_constant
from torch_mlc.options import Options
from torch_mlc.plan import LibraryCall, Plan
from torch_mlc.runtime.devices import choose_target
from torch_mlc.targets.description import Target

_Keeper = Callable[[tuple[Any, ...]], None]


class _Stored(NamedTuple):
    device: str
    is_buffer: list[bool]
    flag_readers: list[int]
    key: tuple[Any, ...]
    source: bytes
    extras: list[Any]
    plan: Plan


def keep_first_variant(graph: CompiledGraph, keep: _Keeper) -> None:
    """Once it has been compiled, and if it can be written."""
    graph.on_first_variant = partial(_write, graph.signature, keep)


def _write(signature: Signature, keep: _Keeper, variant: Variant) -> None:
    # A capture forbids reading a constant, and timing a matmul.
    is_captured = signature.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if is_captured or signature.sizes:
        return
    (only,) = variant.specializations
    extras = [*map(write_constant, only.extras)]
    calls = (step.function for step in only.plan.steps if isinstance(step, LibraryCall))
    if all(extras) and not any(name.startswith("mlc.") for name in calls):
        readers = [*map(TF32_READERS.index, signature.flag_readers)]
        call = str(signature.device), [*signature.is_buffer], readers, (*variant.key,)
        keep((*_Stored(*call, only.source, extras, only.plan),))


def restored_graph(
    data: tuple[Any, ...], options: Options, traced: Callable[[], CompiledGraph]
) -> CompiledGraph:
    """A call of other alignments or flags is compiled from the `traced` graph."""
    stored = _Stored(*data)
    readers = [TF32_READERS[number] for number in stored.flag_readers]
    signature = Signature(torch.device(stored.device), stored.is_buffer, readers, [])
    return CompiledGraph(signature, _StoredBuilder(stored, options, traced))


class _StoredBuilder:
    def __init__(
        self, stored: _Stored, options: Options, traced: Callable[[], CompiledGraph]
    ) -> None:
        self._stored, self._options, self._traced = stored, options, traced

    def build(
        self,
        arguments: Sequence[Any],
        request: Request,
        other: Target | None = None,
        following: Following | None = None,
    ) -> Variant:
        assert other is None, "saving traces the model anew"
        if request.key == self._stored.key:
            return self._variant
        return self._traced().builder.build(arguments, request)

    @cached_property
    def _variant(self) -> Variant:
        stored, device = self._stored, torch.device(self._stored.device)
        target = choose_target(self._options.target, device)
        extras = [*map(read_constant, stored.extras)]
        only = Specialization(stored.source, extras, stored.plan, target, device, {}, None)
        classes = SizeClasses([], [], (), target.is_gpu)
        return Variant(SpecializationKey(*stored.key), Assumptions([], ()), classes, [only])
