"""Keeps the peak memory of a training step down."""

from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import replace

from torch import fx

from torch_mlc.capture_rules import MAX_COPIED_BYTES
from torch_mlc.frontend.training.ops import DONATABLE, PARTIAL_SUM
from torch_mlc.frontend.training.pack_places import Outputs, with_packs
from torch_mlc.frontend.training.saved_tensors import Views
from torch_mlc.plan import Launch, LibraryCall, Place, Plan
from torch_mlc.runtime.addresses import Addresses
from torch_mlc.targets.description import find_target

# A pass with more is recorded in segments, whose graphs hold none of its memory.
_MAX_ARENA = 64 << 20
_MAX_CUTS = 2


def mark_donatable(private: Iterable[Views]) -> None:
    """Two saved views of one tensor would each be another owner of the other's memory."""
    for first, *others in (views.values() for views in private):
        first.meta[DONATABLE] = not others


def for_forward(outputs: Outputs, plan: Plan) -> Plan:
    plan = with_packs(plan, outputs)
    return _without_arena(plan) if _is_large(plan) else plan


def for_backward(graph: fx.Graph, plan: Plan) -> Plan:
    """Also frees each saved activation and incoming gradient after its last use."""
    nodes = graph.find_nodes(op="placeholder")
    released = tuple(
        slot
        for slot, node in enumerate(nodes)
        if not node.name.startswith("primals") and slot not in plan.written
    )
    plan = replace(plan, released=released)
    if not _is_large(plan) and not any(node.meta.get(PARTIAL_SUM) for node in nodes):
        return plan
    return _without_arena(plan, {slot for slot in released if nodes[slot].meta.get(DONATABLE)})


def _is_large(plan: Plan) -> bool:
    """An arena is held for a whole call, and by CUDA graphs between calls too, so those of all the
    graphs of a step would add to its saved activations."""
    return _arena_bytes(plan) > _MAX_ARENA or _cuts(plan) > _MAX_CUTS


def _without_arena(plan: Plan, donatable: Container[int] = ()) -> Plan:
    """Through torch's allocator, the graphs of a step share their memory. A large value is written
    over what its kernel reads for the last time, which may be one of the `donatable` arguments."""
    places = {p.slot: Place(p.slot) if p.is_in_arena else p for p in plan.places}
    plan = replace(plan, places=(*places.values(),), arena_bytes=0, may_replay=False)
    addresses, donated = Addresses(plan), []
    roots = {slot: address.root for slot, address in addresses.of.items()}
    last_uses = {roots[slot]: step for step in plan.steps for slot in step.operands}
    private, taken = {*places}, {roots[slot] for slot in plan.results}
    for step in (step for step in plan.steps if isinstance(step, Launch)):
        placed = {slot for slot, _ in step.outputs if roots[slot] != slot}
        reads = Counter(roots[slot] for slot in step.operands)
        overwritten = {roots[slot] for slot, _ in step.outputs}
        for result, operand in step.in_place:
            root = roots[operand]
            is_ours = (root in private or root in donatable) and root not in taken | overwritten
            is_dead = last_uses[root] is step and reads[root] == 1
            if is_ours and is_dead and addresses.fills_root(operand) and result not in placed:
                places[result] = Place(result, over=operand)
                donated += [root] * (root in donatable)
                placed.add(result)
                taken.add(root)
    return replace(plan, places=(*places.values(),), donated=tuple(donated))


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


def _arena_bytes(plan: Plan) -> int:
    """With the regions for tensors of symbolic sizes, at size hints of those."""
    specs = {slot: spec for step in plan.steps for slot, spec in step.outputs if spec}
    regions: dict[int, int] = {}
    for place in plan.places:
        if place.region is not None:
            size = specs[place.slot].bytes.hint
            regions[place.region] = max(regions.get(place.region, 0), size)
    return plan.arena_bytes + sum(regions.values())
