"""Divides a plan with no arena into segments, each of which can be one CUDA graph.

A graph allocates nothing. So what a segment writes comes from torch's allocator before it runs, and
what it reads is freed after it. Only small temporaries and a library's own are the graph's.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from torch_mlc.runtime.batches import Batch, Call, Outline
from torch_mlc.runtime.library import has_out_variant
from torch_mlc.runtime.program import Program, Slots

# Torch keeps tensors up to this size apart, in blocks that anything the user keeps will shift.
_SMALL_BYTES = 1 << 20

Stage = Batch | Call


@dataclass(frozen=True)
class Segment:
    allocators: list[tuple[int, Callable[[], torch.Tensor]]]
    reused: dict[int, int]
    """Slots that get the tensor of an earlier one, which is dead by the time they are written."""
    roots: list[int]
    """The slots whose memory it uses, once those are allocated."""
    work: list[tuple[Callable[[Slots], None], list[int]]]
    dead: list[int]
    is_capturable: bool
    has_calls: bool

    def allocate(self, slots: Slots) -> None:
        for slot, allocate in self.allocators:
            slots[slot] = allocate()
        for slot, earlier in self.reused.items():
            slots[slot] = slots[earlier]

    def perform(self, slots: Slots) -> None:
        """It leaves nothing allocated, so later addresses are the same with or without a graph."""
        for perform, dead in self.work:
            perform(slots)
            for slot in dead:
                slots[slot] = None


def segments_of(program: Program, refused: Collection[int]) -> list[Segment]:
    """`refused` has the `id` of each library call that cannot be captured."""
    used = {*program.plan.results, *(s for step in program.plan.steps for s in step.operands)}

    def is_capturable(stage: Stage) -> bool:
        if isinstance(stage, Batch):
            return True
        gives_objects = any(not spec and slot in used for slot, spec in stage.step.outputs)
        return not (id(stage.step) in refused or stage.step.mutates or gives_objects)

    segments = []
    for group in _groups(program.loaded.outline, is_capturable):
        if isinstance(call := group[0], Call) and not is_capturable(call):
            segments.append(Segment([], {}, [], [(program.call(call), [])], call.dead, False, True))
        else:
            segments.append(_capturable(program, group))
    return segments


def _groups(outline: Outline, is_capturable: Callable[[Stage], bool]) -> Iterator[list[Stage]]:
    group: list[Stage] = []
    in_use = 0
    for stage in outline.stages:
        # What a library gives is copied if it outlives the segment, so its user comes along.
        is_waiting = bool(group) and _gives_own_memory(group[-1])
        is_full = in_use + stage.added_bytes > outline.peak_bytes and not is_waiting
        if group and (is_full or not is_capturable(stage) or not is_capturable(group[-1])):
            yield group
            group = []
        in_use = (in_use if group else stage.bytes_before) + stage.added_bytes
        group.append(stage)
    if group:
        yield group


def _gives_own_memory(stage: Stage) -> bool:
    return isinstance(stage, Call) and not has_out_variant(stage.step)


def _capturable(program: Program, stages: Sequence[Stage]) -> Segment:
    dead = {slot for stage in stages for slot in stage.dead}
    made = {slot: stage for stage in stages for slot in stage.allocated if slot in program.layouts}
    own = {
        slot
        for slot in dead & made.keys()
        if program.layouts[slot].bytes <= _SMALL_BYTES or _gives_own_memory(made[slot])
    }
    given = [slot for slot in made if slot not in own]
    used = {root: None for stage in stages for root in stage.roots if root in program.layouts}
    work = [
        (_performer(program, stage, own), [slot for slot in stage.dead if slot in own])
        for stage in stages
    ]
    reused = _reused(program, given)
    allocators = [(slot, program.allocator(slot)) for slot in given if slot not in reused]
    has_calls = any(isinstance(stage, Call) for stage in stages)
    roots = [root for root in used if root not in own and root not in reused]
    return Segment(allocators, reused, roots, work, sorted(dead - own), True, has_calls)


def _reused(program: Program, given: Sequence[int]) -> dict[int, int]:
    """Of tensors that nothing outside the plan sees. `given` is in the order of their writing."""
    lifetimes, reused = program.loaded.outline.lifetimes, {}
    results = {program.address_of(slot)[0] for slot in program.plan.results}
    latest: dict[object, list[int]] = defaultdict(list)
    for slot in (slot for slot in given if slot in program.places and slot not in results):
        alike = latest[program.loaded.addresses.specs[slot]]
        if dead := [old for old in alike if lifetimes[old].stop <= lifetimes[slot].start]:
            reused[slot] = dead[-1]
            alike.remove(dead[-1])
        alike.append(slot)
    return reused


def _performer(program: Program, stage: Stage, own: Collection[int]) -> Callable[[Slots], None]:
    if isinstance(stage, Batch):
        return program.batch(stage, [slot for slot in stage.allocated if slot in own])
    given = [slot for slot in stage.allocated if slot in program.layouts and slot not in own]
    if given and has_out_variant(stage.step):
        return program.call(stage, out=True)
    return partial(_call_and_copy, program.call(stage), given)


def _call_and_copy(call: Callable[[Slots], None], given: Sequence[int], slots: Slots) -> None:
    targets = [slots[slot] for slot in given]
    call(slots)
    for slot, target in zip(given, targets, strict=True):
        slots[slot] = target.copy_(slots[slot])
