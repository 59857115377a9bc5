"""Keeps the peak memory of a training step down."""

from dataclasses import replace

from torch import fx

from torch_mlc.capture_rules import MAX_COPIED_BYTES
from torch_mlc.plan import LibraryCall, Place, Plan
from torch_mlc.runtime.addresses import Addresses

# A pass with more is recorded in segments, whose graphs hold none of its memory.
_MAX_ARENA = 64 << 20


def for_forward(plan: Plan) -> Plan:
    """An arena is held for a whole call, and by CUDA graphs between calls too, so those of all the
    graphs of a step would add to its saved activations. A large one is given up for torch's
    allocator, through which the graphs share their memory."""
    return plan if _arena_bytes(plan) <= _MAX_ARENA else _without_arena(plan)


def _without_arena(plan: Plan) -> Plan:
    places = tuple(Place(place.slot, over=place.over) for place in plan.places)
    return replace(plan, places=places, arena_bytes=0, may_replay=False)


def for_backward(graph: fx.Graph, plan: Plan) -> Plan:
    """Also frees each saved activation and incoming gradient after its last use."""
    released = tuple(
        slot
        for slot, node in enumerate(graph.find_nodes(op="placeholder"))
        if not node.name.startswith("primals") and slot not in plan.written
    )
    plan = replace(for_forward(plan), released=released)
    return _without_arena(plan) if _has_call_between_graphs(plan) else plan


def _has_call_between_graphs(plan: Plan) -> bool:
    """A graph of the whole plan leaves out a library call that reads a large saved activation, as
    that moves. A segment takes it in."""
    addresses = Addresses(plan)
    return any(
        addresses.of[slot].root in plan.released and spec.bytes.hint > MAX_COPIED_BYTES
        for step in plan.steps
        if isinstance(step, LibraryCall)
        for slot in step.operands
        if (spec := addresses.specs[slot])
    )


def _arena_bytes(plan: Plan) -> int:
    """With the regions for tensors of symbolic sizes, at size hints of those."""
    specs = {slot: spec for step in plan.steps for slot, spec in step.outputs if spec}
    regions: dict[int, int] = {}
    for place in plan.places:
        if place.region is not None:
            size = specs[place.slot].bytes.hint
            regions[place.region] = max(regions.get(place.region, 0), size)
    return plan.arena_bytes + sum(regions.values())
