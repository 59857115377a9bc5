"""A compiled graph's first variant as plain data, and the graph that is made of that again."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_mlc.frontend.fx.matmul_ops import TF32_READERS
from torch_mlc.indexing import Expr
from torch_mlc.jit.compiled_graph import CompiledGraph, Signature
from torch_mlc.jit.shapes.assumptions import Assumptions
from torch_mlc.jit.shapes.size_classes import SizeClasses
from torch_mlc.jit.shapes.traced_sizes import Place, TracedSize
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
    sizes: list[tuple[str, tuple[Any, ...]]]
    key: tuple[Any, ...]
    assumptions: tuple[Any, ...]
    work: Expr
    classes: list[tuple[int, bytes, Plan]]
    """For each amount of the `work`, the `torch` level and the plan."""
    extras: list[Any]


def keep_first_variant(graph: CompiledGraph, keep: _Keeper) -> None:
    """Once it has been compiled, and if it can be written."""
    graph.on_first_variant = partial(_write, graph.signature, keep)


def _write(signature: Signature, keep: _Keeper, variant: Variant) -> None:
    # A capture forbids reading a constant, and timing a matmul.
    if signature.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return
    own, classes = variant.specializations, variant.classes
    extras = [*map(write_constant, own[0].extras)]
    sizes = [(size.name, (*size.place,)) for size in signature.sizes if size.place]
    calls = (step for each in own for step in each.plan.steps if isinstance(step, LibraryCall))
    needs_front_end = any(call.function.startswith("mlc.") for call in calls)
    if all(extras) and len(sizes) == len(signature.sizes) and not needs_front_end:
        readers = [*map(TF32_READERS.index, signature.flag_readers)]
        call = str(signature.device), [*signature.is_buffer], readers, sizes, (*variant.key,)
        plans = [(n, each.source, each.plan) for n, each in zip(classes.amounts, own, strict=True)]
        keep((*_Stored(*call, variant.assumptions.written(), classes.work, plans, extras),))


def restored_graph(
    data: tuple[Any, ...],
    examples: Sequence[Any],
    options: Options,
    traced: Callable[[], CompiledGraph],
) -> CompiledGraph:
    """A call that the stored variant does not serve is compiled from the `traced` graph."""
    stored = _Stored(*data)
    readers = [TF32_READERS[number] for number in stored.flag_readers]
    named = ((name, Place(*place).reader()) for name, place in stored.sizes)
    sizes = [TracedSize(name, name, read, 0, 0, read(examples), False) for name, read in named]
    signature = Signature(torch.device(stored.device), stored.is_buffer, readers, sizes)
    return CompiledGraph(signature, _StoredBuilder(stored, sizes, options, traced))


class _StoredBuilder:
    def __init__(
        self,
        stored: _Stored,
        sizes: Sequence[TracedSize],
        options: Options,
        traced: Callable[[], CompiledGraph],
    ) -> None:
        self._stored, self._options, self._traced = stored, options, traced
        self._assumptions = Assumptions.read(sizes, stored.assumptions)

    def build(
        self,
        arguments: Sequence[Any],
        request: Request,
        other: Target | None = None,
        following: Following | None = None,
    ) -> Variant:
        assert other is None, "saving traces the model anew"
        stored, device = self._stored, torch.device(self._stored.device)
        if request.key != stored.key or self._assumptions.objection(request.values):
            return self._traced().builder.build(arguments, request)
        target = choose_target(self._options.target, device)
        extras = [*map(read_constant, stored.extras)]
        own = [Specialization(s, extras, p, target, device, {}, None) for _, s, p in stored.classes]
        classes = SizeClasses([], [], (), target.is_gpu)
        classes.work, classes.amounts = stored.work, [amount for amount, _, _ in stored.classes]
        return Variant(SpecializationKey(*stored.key), self._assumptions, classes, own)
