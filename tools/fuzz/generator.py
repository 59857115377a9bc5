"""Makes the program that belongs to a seed."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from . import arithmetic, attention, movement, products, vectors
from .draft import Draft
from .program import Program
from .reference import Reference, Unusable
from .resizing import with_resizings

_WEIGHTS = {
    arithmetic.pointwise: 32,
    arithmetic.reduction: 22,
    arithmetic.scan_or_pool: 8,
    arithmetic.cast: 6,
    arithmetic.library_call: 2,
    products.matmul: 4,
    products.convolution: 2,
    vectors.projections: 1,
    attention.attention: 2,
    movement.view: 20,
    movement.concatenation: 5,
    movement.padding: 4,
    movement.gather: 6,
    movement.scatter: 6,
    movement.write: 8,
    movement.aliased_argument: 2,
}


def generate(
    seed: int, devices: Sequence[str] = ("cpu",), only: str | None = None, is_dynamic: bool = False
) -> tuple[Program, dict[str, Reference]]:
    """The first usable program of the seed's sequence, and what it should give on each device.
    With `only`, it has generated `"products"`, or starts with generated `"attention"`."""
    rng = random.Random(seed)
    while True:
        program = draw(rng, only == "attention", is_dynamic)
        if only and not (program.has_product and program.generates_products):
            continue
        with suppress(Unusable):
            if is_dynamic:
                program = with_resizings(program, rng)
            return program, {device: Reference(program, device) for device in set(devices)}


def draw(rng: random.Random, attends: bool = False, is_dynamic: bool = False) -> Program:
    draft, length = Draft(rng, is_dynamic), rng.randint(2, 8)
    draft.new(draft.shape(), draft.main_dtype)
    while attends and not draft.body:
        with draft.attempt():
            attention.attention(draft)
    while len(draft.body) < length:
        (extend,) = rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
        with draft.attempt():
            extend(draft)
    used = {name for statement in draft.body for name in statement.operands}
    results = [s.name for s in draft.body if not s.is_in_place]
    outputs = [name for name in results if name not in used or draft.chance(0.1)]
    program = Program(
        tuple(draft.inputs),
        tuple(draft.body),
        tuple(outputs[-3:] or [draft.body[-1].name]),
        through_dynamo=draft.chance(0.15),
        schedule_seed=rng.randrange(1000) if draft.chance(0.25) else None,
    ).pruned()
    return replace(program, generates_products=program.has_product and draft.chance(0.8))
