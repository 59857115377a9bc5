"""Settles what a plan leaves open until its symbolic sizes are known."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch_mlc.indexing import Expr, round_up
from torch_mlc.plan import ARENA_ALIGNMENT, FULL_ALIGNMENT, Launch, LibraryCall, Place, Plan
from torch_mlc.runtime.tensors import TensorLayout


def with_kernels_chosen(plan: Plan, sizes: Sequence[int]) -> Plan:
    launches = [step for step in plan.steps if isinstance(step, Launch)]
    chosen = {
        name: min((kernel, *kernel.alternatives), key=lambda each: each.cost.evaluate(sizes))
        for name, kernel in {step.kernel.name: step.kernel for step in launches}.items()
        if kernel.alternatives
    }
    steps = (
        replace(step, kernel=chosen[step.kernel.name])
        if isinstance(step, Launch) and step.kernel.name in chosen
        else step
        for step in plan.steps
    )
    return replace(plan, steps=tuple(steps)) if chosen else plan


def with_regions_placed(plan: Plan, layouts: Mapping[int, TensorLayout]) -> Plan:
    """The regions follow the arena's tensors of fixed sizes."""
    lengths: dict[int, int] = {}
    for place in plan.places:
        if place.region is not None:
            lengths[place.region] = max(lengths.get(place.region, 0), layouts[place.slot].bytes)
    if not lengths:
        return plan
    starts, end = {}, plan.arena_bytes
    for region, length in lengths.items():
        starts[region] = round_up(end, ARENA_ALIGNMENT)
        end = starts[region] + length
    places = [p if p.region is None else Place(p.slot, starts[p.region]) for p in plan.places]
    return replace(plan, places=tuple(places), arena_bytes=round_up(end, FULL_ALIGNMENT))


def with_sizes_given(call: LibraryCall, sizes: Sequence[int]) -> LibraryCall:
    def given(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: given(part) for key, part in item.items()}
        if isinstance(item, list):
            return [*map(given, item)]
        return item.evaluate(sizes) if isinstance(item, Expr) else item

    return replace(call, arguments=given(call.arguments), keywords=given(call.keywords))
