"""Lines on operands large enough for the rewrites that spare copies, and their near misses."""

import torch

from .draft import Draft
from .program import Freedom

_HALVES = (torch.bfloat16, torch.bfloat16, torch.float16)


def long_product(draft: Draft) -> None:
    """Its K may have a tail, its rows may be realigned, and its result widened by the library."""
    rng, dtype = draft.rng, draft.rng.choice(_HALVES)
    k, n = 8192 + rng.choice((0, 0, 1, 3, 7)), rng.choice((64, 512, 512, 520))
    x, w = draft.new([264, k + 8], dtype), draft.new([k, n], dtype)
    left = rng.choice((f"{x}[:, :{k}]", f"{x}[:, 3:{k + 3}]", f"{x}[:, 8:].abs()"))
    product = rng.choice(
        (
            *[f"({left} @ {w})"] * 3,
            f"torch.addmm({w}[0], {left}, {w})",
            f"({left}.T @ {w}[:264])[::16]",
            f"({w}.T @ {left}.T)",
        )
    )
    after = rng.choice(
        ("", ".float()", ".float()", ".T.float()", ".relu().float()", "[:-1].clone()")
    )
    draft.add(product + after, Freedom.CANCELLATION)


def split_product(draft: Draft) -> None:
    """Of f32, with about the least sizes that are split into bf16."""
    rng = draft.rng
    m, n, k = rng.choice((250, 520, 521)), rng.choice((512, 515)), rng.choice((56, 257, 264, 300))
    x, w = draft.new([m, k], torch.float32), draft.new([n, k], torch.float32)
    left = rng.choice((x, x, f"{x}.relu()", f"{x}.flip(0)", f"F.pad({x}, (0, 0, 2, 1))"))
    after = rng.choice(("", ".sigmoid()", f" * ({left} @ {w}.abs().T)", ".T", ".sum(0)"))
    draft.add(f"({left} @ {w}.T){after}", Freedom.CANCELLATION)


def casts(draft: Draft) -> None:
    """Of several arguments. They share a launch only if each is whole, aligned and as it lies."""
    rng, dtype = draft.rng, draft.rng.choice(_HALVES)
    for _ in range(rng.randint(2, 14)):
        x = draft.new([rng.choice((72, 2048, 3001)), rng.choice((128, 136, 171))], torch.float32)
        view = rng.choice((*[""] * 4, ".T.contiguous()", "[1:]", ".flip(0)", ".mul(2)"))
        draft.add(f"{x}{view}.to({dtype})")
