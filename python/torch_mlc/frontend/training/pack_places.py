"""Has a forward pass write the tensors that it saves straight into their packs.

The graph is compiled as if it returned each part. Its plan then gives those places in the packs.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any, NamedTuple

from torch import fx

from torch_mlc.frontend.training.ops import PACK
from torch_mlc.indexing import ONE, as_expr
from torch_mlc.plan import ITEMSIZES, Alias, Launch, LibraryCall, Place, Plan, Step, TensorSpec
from torch_mlc.runtime.addresses import Addresses
from torch_mlc.runtime.library import has_out_variant


class Pack(NamedTuple):
    """In elements."""

    starts: Sequence[int]
    size: int


Outputs = Sequence[Pack | None]
"""For each output of a graph, whether it is a pack."""


def with_parts_returned(module: fx.GraphModule) -> tuple[fx.GraphModule, Outputs]:
    """A copy if there are packs, as AOTAutograd counts on the outputs that it has seen."""
    if not module.graph.find_nodes(op="call_function", target=PACK):
        return module, ()
    graph, parts, packs = copy.deepcopy(module.graph), list[Any](), list[Pack | None]()
    outputs: Any = graph.output_node().args[0]
    for node in outputs:
        is_pack = getattr(node, "target", None) is PACK
        parts += node.args[0] if is_pack else [node]
        packs.append(Pack(*node.args[1:]) if is_pack else None)
    graph.output_node().args = (tuple(parts),)
    for node in graph.find_nodes(op="call_function", target=PACK):
        graph.erase_node(node)
    return fx.GraphModule(module, graph), packs


def with_packs(plan: Plan, outputs: Outputs) -> Plan:
    """A part that cannot be written in its place, as a rule none, is copied there at the end."""
    if not outputs:
        return plan
    addresses, given = Addresses(plan), iter(plan.results)
    slots = [[*islice(given, len(pack.starts) if pack else 1)] for pack in outputs]
    plain = (own[0] for own, pack in zip(slots, outputs, strict=True) if not pack)
    free = {*_placeable(plan)} - {addresses.of[slot].root for slot in plain}
    numbers, results, packs = count(len(addresses.of)), [], []
    places, copies = dict[int, Place](), list[Step]()
    for own, pack in zip(slots, outputs, strict=True):
        results.append(next(numbers) if pack else own[0])
        for part, start in zip(own, pack.starts, strict=True) if pack else ():
            root, spec = addresses.of[part].root, addresses.specs[part]
            assert spec is not None
            place = Place(root, start * ITEMSIZES[spec.dtype], over=results[-1])
            fits = root in free and addresses.fills_root(part)
            if not (fits and places.setdefault(root, place) == place):
                copies += _copy(part, results[-1], start, spec, next(numbers), next(numbers))
        if pack and spec:
            packs.append((results[-1], TensorSpec(spec.dtype, (as_expr(pack.size),), (ONE,))))
    return replace(
        plan,
        steps=(*plan.steps, *copies),
        results=tuple(results),
        places=(*plan.places, *places.values()),
        packs=tuple(packs),
    )


def _placeable(plan: Plan) -> list[int]:
    def takes_a_destination(step: Step) -> bool:
        is_filled = isinstance(step, LibraryCall) and has_out_variant(step) and not step.mutates
        return is_filled or isinstance(step, Launch)

    return [slot for step in filter(takes_a_destination, plan.steps) for slot, _ in step.outputs]


def _copy(part: int, pack: int, start: int, spec: TensorSpec, view: int, result: int) -> list[Step]:
    arguments, reason = [{"operand": 0}, {"operand": 1}], "it puts a saved tensor into its pack"
    outputs, name = ((result, spec),), "aten.copy_.default"
    call = LibraryCall(name, arguments, {}, (view, part), outputs, reason, (), True, True)
    return [Alias((pack,), ((view, spec),), as_expr(start)), call]
