"""Gives a captured graph its plans straight from the cache, and keeps the plans of new graphs."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import fx

from torch_mlc.driver.build import load_entry, store_entry
from torch_mlc.frontend.workarounds.aliasing import SharedStorage
from torch_mlc.jit.backward_pass import Absent, BackwardPass
from torch_mlc.jit.compiled_graph import CompiledGraph
from torch_mlc.jit.functionalized import Functionalized
from torch_mlc.jit.warm.graph_key import graph_key
from torch_mlc.jit.warm.late_tracing import LateTrace, traced
from torch_mlc.jit.warm.size_guards import SizeGuards, concrete
from torch_mlc.jit.warm.stored_graphs import keep_first_variant, restored_graph
from torch_mlc.jit.warm.wrapper import Gradients, for_inference, for_training
from torch_mlc.options import Options


class _Entry(NamedTuple):
    """A forward graph, with the fields of `Functionalized` that it takes to call it."""

    graph: tuple[Any, ...]
    mutated: tuple[int, ...]
    counted: tuple[int, ...]
    is_bare: bool
    digest: str
    gradients: tuple[Any, ...]
    guards: str


def traced_or_cached(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options
) -> Functionalized:
    """As `functionalize`."""
    is_plain = not (options.autotune or options.verify or os.environ.get("MLC_DUMP_DIR"))
    key = graph_key(module, inputs, options) if is_plain else None
    if key is None:
        return traced(module, inputs, options)
    guards = SizeGuards(module)
    if found := load_entry(key):
        entry = _Entry(*found)
        is_apart = not SharedStorage(inputs, entry.mutated).overlapping(inputs)
        if is_apart and guards.add(entry.guards, inputs):
            late = LateTrace(module, guards.shape_env, options, entry.digest)
            return _restored(key, entry, concrete(inputs), late, options)
    program = traced(module, inputs, options)
    # AOTAutograd's wrappers also tell later graphs which sizes are symbolic.
    if program.digest and (program.is_bare or not guards.shape_env):
        calling = program.mutated, (*program.counted,), program.is_bare, program.digest
        details = *calling, (*(program.gradients or ()),), guards.text()
        keep_first_variant(program.forward, lambda graph: store_entry(key, (graph, *details)))
        for backward in program.backwards:
            backward.on_new_graph = partial(_keep_backward, key, program.digest)
    return program


def _backward_key(key: str, digest: str, absent: Absent) -> str:
    return f"{key} {digest} {sorted(absent)}"


def _keep_backward(key: str, digest: str, absent: Absent, graph: CompiledGraph) -> None:
    keep_first_variant(graph, partial(store_entry, _backward_key(key, digest, absent)))


def _restored(
    key: str, entry: _Entry, inputs: Sequence[Any], late: LateTrace, options: Options
) -> Functionalized:
    def backward_graph(absent: Absent) -> CompiledGraph:
        def traced_late() -> CompiledGraph:
            return late().backwards[0].without(absent)

        if found := load_entry(_backward_key(key, entry.digest, absent)):
            return restored_graph(found, (), options, traced_late)
        _keep_backward(key, entry.digest, absent, graph := traced_late())
        return graph

    forward = restored_graph(entry.graph, inputs, options, lambda: late().forward)
    run: Callable[..., Any] = for_inference(forward, entry.counted)
    backwards = []
    if entry.gradients:
        gradients = Gradients(*entry.gradients)
        backwards.append(BackwardPass(gradients.positions, backward_graph))
        run = for_training(forward, backwards[0], entry.counted, gradients)
    return Functionalized(
        run, forward, backwards, entry.mutated, True, entry.is_bare, entry.counted, is_cached=True
    )
