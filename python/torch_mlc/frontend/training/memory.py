"""Keeps the peak memory of a training step down."""

from collections import Counter
from collections.abc import Container
from dataclasses import replace

from torch import fx

from torch_mlc.capture_rules import MAX_COPIED_BYTES
from torch_mlc.frontend.training.ops import PARTIAL_SUM
from torch_mlc.frontend.training.pack_places import Outputs, with_packs
from torch_mlc.plan import Launch, LibraryCall, Place, Plan
from torch_mlc.runtime.addresses import Addresses
from torch_mlc.targets.description import find_target

# A pass with more is recorded in segments, whose graphs hold none of its memory.
_MAX_ARENA = 64 << 20
_MAX_CUTS = 2


def for_forward(outputs: Outputs, plan: Plan) -> Plan:
    return _for_training(with_packs(plan, outputs))


def _for_training(plan: Plan, spare: Container[int] = ()) -> Plan:
    """An arena is held for a whole call, and by CUDA graphs between calls too, so those of all the
    graphs of a step would add to its saved activations. A large one is given up for torch's
    allocator, through which the graphs share their memory. `spare` arguments may be overwritten."""
    if _arena_bytes(plan) <= _MAX_ARENA and _cuts(plan) <= _MAX_CUTS and not spare:
        return plan
    places = tuple(Place(place.slot) if place.is_in_arena else place for place in plan.places)
    return _in_place(replace(plan, places=places, arena_bytes=0, may_replay=False), spare)


def for_backward(graph: fx.Graph, plan: Plan) -> Plan:
    """Also frees each saved activation and incoming gradient after its last use."""
    nodes = graph.find_nodes(op="placeholder")
    released = tuple(
        slot
        for slot, node in enumerate(nodes)
        if not node.name.startswith("primals") and slot not in plan.written
    )
    spare = [slot for slot in released if nodes[slot].meta.get(PARTIAL_SUM)]
    return _for_training(replace(plan, released=released), spare)


def _cuts(plan: Plan) -> int:
    """The library calls that a graph of the whole plan would leave to the host, since they use a
    large tensor that is new at every step. The graphs of segments take those in."""
    if not find_target(plan.target).is_gpu:
        return 0
    addresses = Addresses(plan)
    moving = {addresses.of[slot].root for slot in (*plan.released, *plan.results)}

    def cuts(slot: int) -> bool:
        spec, is_moving = addresses.specs[slot], addresses.of[slot].root in moving
        return is_moving and spec is not None and spec.bytes.hint > MAX_COPIED_BYTES

    calls = (step for step in plan.steps if isinstance(step, LibraryCall))
    return sum(any(map(cuts, (*call.operands, *dict(call.outputs)))) for call in calls)


def _in_place(plan: Plan, spare: Container[int]) -> Plan:
    """Writes large results over what their kernels read for the last time."""
    addresses, places, donated = Addresses(plan), [], []
    roots = {slot: address.root for slot, address in addresses.of.items()}
    last_uses = {roots[slot]: step for step in plan.steps for slot in step.operands}
    private, taken = {place.slot for place in plan.places}, {roots[s] for s in plan.results}
    for step in (step for step in plan.steps if isinstance(step, Launch)):
        placed = {slot for slot, _ in step.outputs if roots[slot] != slot}
        reads = Counter(roots[slot] for slot in step.operands)
        overwritten = {roots[slot] for slot, _ in step.outputs}
        for result, operand in step.in_place:
            root, offset = addresses.of[operand]
            is_dead = (
                last_uses[root] is step and reads[root] == 1 and root not in taken | overwritten
            )
            whole, own = addresses.specs[root], addresses.specs[result]
            fits = whole and own and whole.bytes == own.bytes and offset == 0
            if (root in private or root in spare) and is_dead and fits and result not in placed:
                places.append(Place(result, over=operand))
                donated += [root] * (root in spare)
                placed.add(result)
                taken.add(root)
    return replace(plan, places=(*plan.places, *places), donated=tuple(donated))


def _arena_bytes(plan: Plan) -> int:
    """With the regions for tensors of symbolic sizes, at size hints of those."""
    specs = {slot: spec for step in plan.steps for slot, spec in step.outputs if spec}
    regions: dict[int, int] = {}
    for place in plan.places:
        if place.region is not None:
            size = specs[place.slot].bytes.hint
            regions[place.region] = max(regions.get(place.region, 0), size)
    return plan.arena_bytes + sum(regions.values())
