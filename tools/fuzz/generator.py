"""Makes the program that belongs to a seed."""

import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from . import arithmetic, attention, flex, language_models, large, movement, products, vectors
from .draft import Draft
from .gradients import Gradients
from .program import Program, Statement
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
    movement.upsampling: 1,
    movement.gather: 6,
    movement.scatter: 6,
    movement.write: 8,
    movement.aliased_argument: 2,
}


# What a program is about, and of how many in a hundred. The first has a little of everything.
KINDS = {
    "any": 60,
    "flex": 1,
    "trained-flex": 3,
    "gradients": 14,
    "autocast": 5,
    "trained-attention": 4,
    "views": 3,
    "saving": 5,
    "state": 5,
    "products": 0,
    "attention": 0,
    "column-sums": 0,
    "runs": 0,
    "biased-scores": 0,
    "stencil": 0,
    "upsampling": 0,
    "low-precision": 0,
    "block-scales": 0,
    "packed-weights": 0,
    "experts": 0,
    "routing": 0,
    "rotated-batch": 0,
    "split-attention": 0,
    "trained-split-attention": 0,
    "long-product": 0,
    "split-product": 0,
    "casts": 0,
    "trained-convolution": 0,
    "loss": 0,
}
_TRAINED = (
    "gradients",
    "autocast",
    "trained-attention",
    "trained-split-attention",
    "trained-flex",
    "trained-convolution",
    "loss",
)
_SPLIT = ("split-attention", "trained-split-attention")
# At the fuzzer's sizes, or on a CPU, these might be left to the library.
_GENERATED = ("block-scales", "runs", "packed-weights", "rotated-batch", *_SPLIT)
_OPENINGS: dict[str, Callable[[Draft], None]] = {
    **dict.fromkeys(_SPLIT, partial(attention.attention, may_split=True)),
    "attention": attention.attention,
    "trained-attention": attention.attention,
    "flex": flex.flex_attention,
    "trained-flex": flex.flex_attention,
    "autocast": products.matmul,
    "column-sums": products.column_sums,
    "runs": products.runs,
    "biased-scores": products.biased_scores,
    "stencil": products.stencil,
    "low-precision": products.low_precision,
    "block-scales": products.block_scales,
    "packed-weights": language_models.packed_weights,
    "experts": language_models.experts,
    "routing": language_models.routing,
    "rotated-batch": language_models.rotated_batch,
    "upsampling": movement.upsampling,
    "long-product": large.long_product,
    "split-product": large.split_product,
    "casts": large.casts,
    "trained-convolution": products.first_convolution,
    "loss": products.linear_loss,
    "views": movement.view_chain,
}


def kind_of(seed: int) -> str:
    return random.Random(f"kind {seed}").choices(list(KINDS), list(KINDS.values()))[0]


def generate(
    seed: int, devices: Sequence[str] = ("cpu",), kind: str = "any", is_dynamic: bool = False
) -> tuple[Program, dict[str, Reference | Gradients]]:
    """The first usable program of the seed's sequence, and what it should give on each device."""
    rng = random.Random(seed)
    while True:
        program = draw(rng, kind, is_dynamic)
        is_generated = program.has_product and program.generates_products
        if kind in ("products", "attention", "column-sums", "biased-scores") and not is_generated:
            continue
        with suppress(Unusable):
            if is_dynamic:
                program = with_resizings(program, rng)
            if kind in _TRAINED:
                has_autocast = kind == "autocast" or (
                    kind == "trained-flex" and rng.random() < 0.15
                )
                program = _for_training(program, rng, has_autocast)
                program = replace(program, generates_products=kind in _GENERATED)
            if kind == "saving":
                program = replace(program, is_saved=True, through_dynamo=False)
            return program, {device: reference_for(program, device) for device in set(devices)}


def reference_for(program: Program, device: str) -> Reference | Gradients:
    return (Gradients if program.differentiated else Reference)(program, device)


def _for_training(program: Program, rng: random.Random, has_autocast: bool) -> Program:
    """Some of the outputs are left out of the loss, and some lines out of autocast."""
    used = tuple(rng.sample(program.outputs, rng.randint(1, len(program.outputs))))
    spares = [s.name for s in program.body if not s.is_in_place and s.name not in program.outputs]
    outputs = (*program.outputs, *rng.sample(spares, min(len(spares), rng.randint(0, 1))))
    if rng.random() < 0.3:  # A gradient of zeros for this result would turn into NaN.
        steep = Statement("steep", f"({rng.choice(program.inputs).name} * 0.0).sqrt()")
        program, outputs = replace(program, body=(*program.body, steep)), (*outputs, steep.name)
    program = replace(program, outputs=outputs, differentiated=used)
    if not has_autocast:
        return program
    share = rng.choice((0, 0.3, 1))
    islands = frozenset(s.name for s in program.body if rng.random() < share)
    return replace(program, autocast=rng.choice((torch.bfloat16, torch.float16)), islands=islands)


def draw(rng: random.Random, kind: str = "any", is_dynamic: bool = False) -> Program:
    draft, length = Draft(rng, is_dynamic, kind in _TRAINED), rng.randint(2, 8)
    draft.new(draft.shape(), draft.main_dtype)
    while kind in _OPENINGS and not draft.body:
        with draft.attempt():
            _OPENINGS[kind](draft)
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
        through_dynamo=draft.chance(0.5 if draft.is_trained else 0.15),
        schedule_seed=rng.randrange(1000) if draft.chance(0.25) else None,
    ).pruned()
    generates = program.has_product and (kind in _GENERATED or draft.chance(0.8))
    is_large = kind in ("biased-scores", "runs", *_SPLIT) or draft.chance(
        0.5 if draft.is_trained else 0.2
    )
    # Any other product would be rounded.
    others = replace(program, body=tuple(draft.body[1:]))
    rounds = kind == "low-precision" and not others.has_product
    return replace(
        program, generates_products=generates, is_taken_as_large=is_large, allows_tf32=rounds
    )
