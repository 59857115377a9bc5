"""Keeps the peak memory of a training step down."""

from dataclasses import replace

from torch import fx

from torch_mlc.plan import Place, Plan

# A pass with more is recorded in segments, whose graphs hold none of its memory.
_MAX_ARENA = 64 << 20


def for_forward(plan: Plan) -> Plan:
    """An arena is held for a whole call, and by CUDA graphs between calls too, so those of all the
    graphs of a step would add to its saved activations. A large one is given up for torch's
    allocator, through which the graphs share their memory."""
    if _arena_bytes(plan) <= _MAX_ARENA:
        return plan
    places = tuple(Place(place.slot, over=place.over) for place in plan.places)
    return replace(plan, places=places, arena_bytes=0, may_replay=False)


def for_backward(graph: fx.Graph, plan: Plan) -> Plan:
    """Also frees each saved activation and incoming gradient after its last use."""
    released = tuple(
        slot
        for slot, node in enumerate(graph.find_nodes(op="placeholder"))
        if not node.name.startswith("primals") and slot not in plan.written
    )
    return replace(for_forward(plan), released=released)


def _arena_bytes(plan: Plan) -> int:
    """With the regions for tensors of symbolic sizes, at size hints of those."""
    specs = {slot: spec for step in plan.steps for slot, spec in step.outputs if spec}
    regions: dict[int, int] = {}
    for place in plan.places:
        if place.region is not None:
            size = specs[place.slot].bytes.hint
            regions[place.region] = max(regions.get(place.region, 0), size)
    return plan.arena_bytes + sum(regions.values())
