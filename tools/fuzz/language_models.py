"""Lines that language models have: quantized weights, experts, and a batch that is decoded."""

import torch

from .draft import Draft
from .program import Freedom

_HALVES = (torch.bfloat16, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32)
_AFTER = ("", "", ".relu()", ".T", ".amax(1)", "[1:]")


def _levels(draft: Draft, lines: int, k: int) -> str:
    """Of 4 or 8 bits. Some only nearly are fields of their words."""
    rng = draft.rng
    if draft.chance(0.2):
        return draft.new([lines, k], rng.choice((torch.int8, torch.uint8)))
    if draft.chance(0.25):
        shifts = rng.choice(("arange(0, 32, 4", "arange(28, -1, -4", "arange(0, 24, 3"))
        words = f"({draft.new([lines, k // 8], torch.int32)} * 123456789)"
        words = draft.add(words + ".T.contiguous().T" * draft.chance(0.2))
        words = f"{words}.as_strided({words}.shape, {words}.stride())"
        shifts = draft.add(f"torch.{shifts}, device={words}.device).int()")
        if draft.chance(0.3):
            shifts = f"{shifts}.as_strided((8,), (1,))"
        return f"({words}[..., None] >> {shifts} & 15)"
    q = draft.new([lines, k // 2], rng.choice((torch.uint8, torch.uint8, torch.int8)))
    low, high = rng.choice(
        (
            *[(f"{q} & 15", f"{q} >> 4 & 15")] * 2,
            (f"{q} % 16", f"{q} // 16"),
            (f"{q} << 4 >> 4", f"{q} >> 4"),
            (f"{q} & 7", f"{q} >> 3"),
        )
    )
    pieces = ", ".join(rng.sample((low, high), 2))
    return f"torch.{rng.choice(('stack', 'stack', 'cat'))}([{pieces}], {rng.choice((-1, -1, 1))})"


def _picked(
    draft: Draft, levels: str, scales: str, x: str, sizes: tuple[int, int, int], dtype: torch.dtype
) -> None:
    """Each token picks one or two halves of the lines. The scales may follow other picks."""
    rng, (tokens, lines, k) = draft.rng, sizes
    picks = draft.add(f"{draft.new_permutation([tokens, 2], 1)}[:, :{rng.choice((1, 2))}]")
    others = rng.choice((picks, picks, f"{picks}.flip(0)", f"1 - {picks}", f"{picks}[:1]"))
    levels, scales = (f"{each}.unflatten(0, (2, {lines // 2}))" for each in (levels, scales))
    weight = rng.choice(
        (
            f"({levels}[{picks}].to({dtype}) - 8) * {scales}[{others}]",
            f"(({levels}.to({dtype}) - 8) * {scales})[{picks}]",
        )
    )
    weight = f"({weight}).reshape({tokens}, -1, {lines // 2}, {k})"
    draft.add(f"torch.einsum('tk,tpnk->tpn', {x} / 64, {weight})", Freedom.CANCELLATION)


def packed_weights(draft: Draft) -> None:
    rng, dtype = draft.rng, draft.rng.choice(_HALVES)
    tokens, lines = rng.choice((1, 1, 2, 5, 16, 17, 40, 70)), rng.choice((16, 24, 64, 72, 136))
    group = rng.choice((8, 16, 32, 32, 64, 128))
    k = group * rng.choice([n for n in (1, 3, 4, 8, 10, 16, 32) if n * group <= 1280])
    levels = f"{_levels(draft, lines, k)}.reshape({lines}, -1, {group})"
    scales, zeros = (draft.new([lines, k // group, 1], dtype, is_plain=True) for _ in "sz")
    table = draft.new([rng.choice((16, 16, 256))], dtype, is_plain=True)
    points = draft.new([lines, k // group, 1], rng.choice(_INTEGERS))
    points = rng.choice((points, f"({points} & 15)"))
    weight = rng.choice(
        (
            f"({levels}.to({dtype}) - {rng.choice((8, 7.5, 0))}) * {scales}",
            f"({levels}.int() - 8) * {scales} + {zeros}",
            f"(({levels}.float() - {zeros}) * {scales}).to({dtype})",
            f"{table}[({levels} & 15).long()] * {scales}",
            f"({levels}.to({rng.choice(_INTEGERS)}) - {points}) * {scales}",
        )
    )
    weight = draft.add(weight, Freedom.CANCELLATION)
    x = draft.new([tokens, k], dtype, is_plain=True)
    after = rng.choice(_AFTER)
    if tokens <= 5 and draft.chance(0.4):
        _picked(draft, levels, scales, x, (tokens, lines, k), dtype)
        return
    if tokens <= 5 and draft.chance(0.4):
        each = f"{weight}.view(2, {lines // 2}, -1)"
        x = f"{x}[:1].expand(2, -1)" if draft.chance(0.3) else draft.new([2, k], dtype, True)
        draft.add(f"torch.bmm({each}, {x}[..., None] / 64)[..., 0]{after}", Freedom.CANCELLATION)
        return
    draft.add(f"F.linear({x} / 64, {weight}.flatten(1)){after}", Freedom.CANCELLATION)


def _expert_weights(draft: Draft, shape: list[int]) -> str:
    if draft.chance(0.5):
        return f"({draft.new(shape, torch.bfloat16, is_plain=True)} / 8).contiguous()"
    count, lines, k = shape
    levels = f"{_levels(draft, count * lines, k)}.reshape({count}, {lines}, {k})"
    scales = draft.new([count, lines, 1], torch.bfloat16, is_plain=True)
    return f"(({levels}.bfloat16() - 8) * ({scales} / 64)).contiguous()"


def experts(draft: Draft) -> None:
    """The scores differ within each row, so that `topk` has no ties."""
    rng, dtype = draft.rng, torch.bfloat16
    tokens, count = rng.choice((1, 1, 2, 3, 9, 40, 100)), rng.choice((2, 4, 5, 16, 32))
    k, width, hidden = min(rng.choice((1, 2, 2, 4, 8)), count), *rng.choices((16, 40, 64, 256), k=2)
    x, shares = (draft.new([tokens, n], dtype, is_plain=True) for n in (width, k))
    shapes = [count, 2 * hidden, width], [count, width, hidden]
    gate_up, down = (_expert_weights(draft, each) for each in shapes)
    keys = draft.add(f"{draft.new_permutation([tokens, count], 1)}.topk({k})[1].view(-1)")
    order = draft.add(f"{keys}.argsort(stable=True)")
    if draft.chance(0.3):
        product = f"torch.bmm({{1}}[{keys}], {{0}}[..., None])[..., 0]"
        rows, back = f"{x}.repeat_interleave({k}, 0)", "{}"
    else:
        counts = rng.choice(
            (
                f"{keys}.sort()[0].float().histc({count}, 0, {count - 1})",
                f"{keys}.bincount(minlength={count})",
            )
        )
        product = f"grouped_mm({{}}, {{}}, {counts}.cumsum(0, dtype=torch.int32))"
        rows = f"{x}[{order} // {k}].contiguous()"
        back = rng.choice((f"{{}}[{order}.argsort()]", f"{{0}}.index_copy(0, {order}, {{0}})"))
    both = draft.add(product.format(rows, gate_up), Freedom.CANCELLATION)
    gated = f"(F.silu({both}[:, :{hidden}]) * {both}[:, {hidden}:])"
    results = draft.add(product.format(gated, down), Freedom.CANCELLATION)
    total = f"({back.format(results)}.view({tokens}, {k}, -1) * {shares}[..., None]).sum(1)"
    total = rng.choice((total, f"{x} + {total}", f"F.rms_norm({x} + {total}, ({width},))"))
    draft.add(total, Freedom.CANCELLATION)


def routing(draft: Draft) -> None:
    """Keys that are counted, sorted into groups and scattered back, or only nearly so."""
    rng, dtype = draft.rng, torch.bfloat16
    tokens, count, k = rng.choice((1, 2, 3, 12)), rng.choice((4, 16, 32, 64)), rng.choice((1, 2))
    rows, top = tokens * k, f"{draft.new_permutation([tokens, count], 1)}.topk({k})"
    others = (
        f"{top}[0]",
        f"({count - 1} - {top}[1])",
        f"({top}[1] // 2)",
        f"({top}[1] * 0)",
    )
    keys = draft.add(f"{rng.choice((*[f'{top}[1]'] * 4, *others))}.view(-1)")
    x, use = draft.new([rows, 16], dtype, is_plain=True), rng.randrange(3)
    if use == 0:
        shifted = rng.choice((keys, keys, f"({keys} + 3)"))
        draft.add(f"{shifted}.bincount(minlength={rng.choice((count, count + 3, count // 2))})")
    elif use == 1:
        ordered = rng.choice(("sort()[0]", "sort()[0]", "sort(descending=True)[0]", "flip(0)"))
        high = rng.choice((count - 1, count - 1, count, 2 * count))
        ends = f"{keys}.{ordered}.float().histc({count}, 0, {high}).cumsum(0, dtype=torch.int32)"
        weights = f"({draft.new([count, 16, 16], dtype, is_plain=True)} / 8).contiguous()"
        draft.add(f"grouped_mm({x}.contiguous(), {weights}, {ends})", Freedom.CANCELLATION)
    else:
        order = draft.add(f"{keys}.argsort(stable=True)")
        owners = rng.choice(
            (f"// {k}", f"// {k}", f"// {k + 1}", f"% {tokens}", f".flip(0) // {k}")
        )
        base = draft.new([tokens + draft.chance(0.2), 16], dtype, is_plain=True)
        alpha = rng.choice((1, 1, 1, 2))
        draft.add(f"{base}.index_add(0, {order}{owners}, {x}, alpha={alpha})", Freedom.CANCELLATION)


def rotated_batch(draft: Draft) -> None:
    """A matmul of few rows whose K is split, and whose result is read in several places."""
    rng, dtype = draft.rng, draft.rng.choice(_HALVES)
    rows, k = rng.choice((2, 3, 8, 20)), rng.choice((1024, 1544, 2048))
    heads, head = rng.randint(1, 3), rng.choice((8, 16, 64))
    x, w = (draft.new([n, k], dtype, is_plain=True) for n in (rows, heads * head))
    bias, cos, sin = (draft.new([n], dtype) for n in (heads * head, head, head))
    linear = f"F.linear({x} / 16, {w}, {rng.choice((bias, None))}).view({rows}, {heads}, -1)"
    y, half = draft.add(linear, Freedom.CANCELLATION), head // 2
    turned = rng.choice(
        (
            f"torch.cat([-{y}[..., {half}:], {y}[..., :{half}]], -1)",
            f"{y}.flip(-1)",
            f"{y}.roll(1, 0)",
        )
    )
    draft.add(f"{y} * {cos} + {turned} * {sin}", Freedom.CANCELLATION)
