"""Lines that call `flex_attention`. Its functions take a score `s`, a batch `b`, a head `h`, a row
`i` and a key `j`."""

import torch

from .attention import heads_of
from .draft import Draft
from .logits import near_the_bound
from .program import Freedom
from .reference import Unusable

_DTYPES = (torch.bfloat16,) * 3 + (torch.float16,) * 3 + (torch.float32,)
_LENGTHS = (1, 2, 7, 16, 17, 33, 64, 65, 100, 128, 129, 200, 257)
_HEADS = (3, 8, 16, 16, 32, 32, 40, 64, 64, 128, 256, 320)
_MAX_MATMULS = 1 << 22


def flex_attention(draft: Draft) -> None:
    rng, dtype = draft.rng, draft.rng.choice(_DTYPES)
    batch, heads, group = rng.randint(1, 2), rng.randint(1, 3), rng.choice((1, 1, 2, 4))
    rows, head = rng.choice(_LENGTHS), rng.choice(_HEADS)
    keys = rows if draft.chance(0.5) else rng.choice(_LENGTHS[2:])
    width = head if draft.chance(0.8) else rng.choice(_HEADS)
    if batch * heads * group * max(rows, 16) * keys * (head + width) > _MAX_MATMULS:
        raise Unusable("it would take too long to simulate")
    shape, is_masked = [batch, heads * group, rows, keys], draft.chance(0.7)
    # Only under a `BlockMask` may the batch share its keys.
    owners = 1 if is_masked and draft.chance(0.15) else batch
    arguments = [
        heads_of(draft, sizes, dtype, is_plain=True)
        for sizes in ([*shape[:3], head], [owners, heads, keys, head], [owners, heads, keys, width])
    ]
    if draft.chance(0.85):
        arguments.append(f"score_mod=lambda s, b, h, i, j: {_logit(draft, shape, dtype)}")
    if is_masked:
        arguments.append(f"mask_mod=lambda b, h, i, j: {_shown(draft, shape)}")
    if is_masked and draft.chance(0.2):
        arguments.append("finds_blocks=True")
    if draft.chance(0.4):
        arguments.append(f"scale={rng.choice((0.3, -0.1, 1.0, 0.01, 0.0))}")
    if draft.chance(0.5):
        arguments.append(f"then=lambda out, lse: {_with_lse(draft, shape[1], dtype)}")
    draft.add(f"flex({', '.join(arguments)})", Freedom.WEIGHTS)


def _logit(draft: Draft, shape: list[int], dtype: torch.dtype) -> str:
    rng, (_, heads, rows, keys) = draft.rng, shape
    dtype = rng.choice((dtype, torch.float32))
    match rng.randrange(12):
        case 0:
            cap = rng.choice((2, 30, 50))
            return f"{cap} * torch.tanh(s / {cap})"
        case 1:
            slopes = draft.new([heads], dtype, is_plain=True)
            slope = rng.choice((f"{slopes}[h].float() / 16", "torch.exp2(-1.0 - h)"))
            return f"s - {slope} * {rng.choice(('(i - j)', '(i - j).abs()'))}"
        case 2 | 3:
            axes = sorted(rng.sample(range(4), rng.randint(1, 4)))
            bias = draft.new([shape[axis] for axis in axes], dtype, is_plain=True)
            return f"s {rng.choice('++*')} {bias}[{', '.join('bhij'[axis] for axis in axes)}]"
        case 4:  # A negative index counts from the end.
            table = draft.new([heads, rows + keys], dtype, is_plain=True)
            return f"s + {table}[h][i - j + {rng.choice((0, keys))}]"
        case 5:
            offset = rng.choice((200, 300, -4096, 2**14))
            return f"s + {offset}{rng.choice(('', ' * (i % 2)', ' * (j % 2)'))}"
        case 6:  # The scores alone count as bounded, whatever their factor.
            hidden = rng.choice(("-torch.inf", "-torch.inf", "-200", "-1e4", "-1e9", "-3e38"))
            factor = rng.choice(("", "", " * 4", " / 0.5"))
            return f"torch.where({_shown(draft, shape)}, s{factor}, {hidden})"
        case 7:
            return f"s + torch.where({_shown(draft, shape)}, 0, -torch.inf)"
    return near_the_bound(rng, "s", f"({_shown(draft, shape, hides_rows=draft.chance(0.8))})")


def _shown(draft: Draft, shape: list[int], hides_rows: bool = False) -> str:
    rng, (batch, heads, rows, keys) = draft.rng, shape
    shift, span = rng.choice((0, 0, keys - rows, -3, 70)), rng.choice((1, 5, 64, 100))
    match rng.randrange(8):
        case 0 | 1:
            shown = f"i + {shift} >= j"
        case 2:
            shown = rng.choice((f"(i >= j) & (i - j < {span})", f"(i - j).abs() <= {span}"))
        case 3 | 4:
            marks = draft.new_indices([batch, max(rows, keys)], rng.choice((3, 20, 60)))
            ids = draft.add(f"({marks} == 0).cumsum(1)") if draft.chance(0.8) else marks
            shown = f"({ids}[b, i] == {ids}[b, j]){' & (i >= j)' * draft.chance(0.5)}"
        case 5:
            lengths = draft.new_indices([batch], keys + 1)
            shown = rng.choice((f"j < {lengths}[b]", f"(j < {lengths}[b]) | (i >= j)"))
        case 6:
            shown = f"(i >= j) & (i - j < {span} * h)"
        case _:
            shown = f"{draft.new([heads, rows, keys], torch.bool, is_plain=True)}[h, i, j]"
    if hides_rows or draft.chance(0.2):
        return f"({shown}) & ({rng.choice(('i > 2', 'i % 3 > 0', f'i < {rows // 2}'))})"
    return shown


def _with_lse(draft: Draft, heads: int, dtype: torch.dtype) -> str:
    """The LSE of a row that sees nothing is -inf, and a loss must be finite."""
    match draft.rng.randrange(4):
        case 0:
            return "lse.clamp(min=-9)" if draft.is_trained else "lse"
        case 1:
            sinks = draft.new([heads, 1, 1], dtype, is_plain=True)
            return f"out * (lse - {sinks}).sigmoid().to(out.dtype)"
    return "out + lse.clamp(-9, 9).to(out.dtype)"
