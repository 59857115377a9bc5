"""Lines that move data: views, concatenation, padding, gathers, scatters and in-place writes."""

import math

from .draft import ANY, FLOATS, Draft
from .program import Freedom, storage_of


def view(draft: Draft) -> None:
    draft.add(_view_of(draft, draft.pick()))


def view_chain(draft: Draft) -> None:
    """Reshapes and transposes that do not cancel, so that the index grows with each."""
    rng = draft.rng
    factors = [*rng.choices((2, 3, 3, 5, 7), k=3), *rng.choices((7, 16, 32, 56), k=2)]
    name = draft.new([math.prod(factors)], rng.choice(ANY), is_plain=True)
    rows = rng.sample(factors, rng.choice((1, 1, 2, 3)))
    for _ in range(rng.randint(1, 2)):
        steps = (rows[step % len(rows)] for step in range(rng.randint(4, 9)))
        name = draft.add(name + "".join(f".reshape({count}, -1).t()" for count in steps))
        name = draft.add(name + rng.choice((".flip(0)", ".roll(1, 1)", ".clone()", ".double()")))


def aliased_argument(draft: Draft) -> None:
    name = draft.rng.choice(draft.inputs).name
    window = "".join(_slice(draft, name) for _ in range(draft.rng.randint(1, 2)))
    draft.argument(name + window)


def _slice(draft: Draft, x: str) -> str:
    axis, rng = draft.axis(x) % draft[x].ndim, draft.rng
    size = draft[x].shape[axis]
    start = rng.choice((0, 1, size // 2, rng.randint(0, size // 2)))
    stop = rng.choice(("", "", -1, rng.randint(start, size + 1)))
    return f"[{':, ' * axis}{start}:{stop}:{rng.choice((1, 1, 1, 2, 3))}]"


def _factors(draft: Draft, count: int) -> list[int]:
    """A random shape of `count` elements."""
    sizes = []
    for _ in range(draft.rng.randint(1, 3)):
        sizes.append(draft.rng.choice([n for n in range(1, 65) if count % n == 0]))
        count //= sizes[-1]
    sizes.insert(draft.rng.randint(0, len(sizes)), -1)
    return sizes


def _view_of(draft: Draft, x: str) -> str:
    rng, shape = draft.rng, list(draft[x].shape)
    if not shape or draft.chance(0.1):
        position = rng.randint(0, len(shape))
        kept = [-1] * len(shape) if draft.is_dynamic else shape
        sizes = [*kept[:position], rng.choice((1, 1, 2, 5, 8)), *kept[position:]]
        return f"{x}.unsqueeze({position}).expand({sizes})"
    axis, other = draft.axis(x), draft.axis(x)
    size = max(shape[axis], 1)
    return x + rng.choice(
        (
            *[_slice(draft, x)] * 4,
            f".transpose({axis}, {other})",
            f".permute({rng.sample(range(len(shape)), len(shape))})",
            f".permute({rng.sample(range(len(shape)), len(shape))}).contiguous()",
            f".reshape({_factors(draft, math.prod(shape))})",
            f".unflatten({axis}, {_factors(draft, size)})",
            f".flatten({axis})",
            ".flatten()",
            f".select({axis}, {rng.randrange(-size, size)})",
            ".squeeze()",
            f".diagonal({rng.randint(-2, 2)}, {axis}, {other})",
            f".unfold({axis}, {rng.randint(1, min(size, 4))}, {rng.randint(1, 3)})",
            f".chunk({rng.randint(2, 3)}, {axis})[{rng.choice((0, -1))}]",
            f".flip({axis})",
            f".roll({rng.randint(-5, 5)}, {axis})",
            f".repeat({[rng.choice((1, 1, 2, 3)) for _ in shape]})",
        )
    )


def concatenation(draft: Draft) -> None:
    x, rng = draft.pick(), draft.rng
    axis, parts, stacks = draft.axis(x), [x], draft.chance(0.25)
    for _ in range(rng.randint(1, 3)):
        shape = list(draft[x].shape)
        alike = [name for name, tensor in draft.known.items() if list(tensor.shape) == shape]
        shape[axis] = shape[axis] if stacks else draft.size()
        dtype = draft[x].dtype if draft.chance(0.9) else rng.choice(ANY)
        parts.append(rng.choice(alike) if draft.chance(0.5) else draft.new(shape, dtype))
    rng.shuffle(parts)
    draft.add(f"torch.{'stack' if stacks else 'cat'}([{', '.join(parts)}], {axis})")


def padding(draft: Draft) -> None:
    x, rng = draft.pick(), draft.rng
    count = 2 * rng.randint(1, 2)
    if draft.chance(0.3):
        mode = rng.choice(("reflect", "replicate", "circular"))
        draft.add(f"F.pad({x}, {[rng.randint(0, 2) for _ in range(count)]}, mode='{mode}')")
    else:
        widths = [rng.choice((0, 0, 1, 2, 3, 8, -1)) for _ in range(count)]
        draft.add(f"F.pad({x}, {widths}, value={rng.choice((0, 0, 1, 5))})")


def upsampling(draft: Draft) -> None:
    """By a whole factor it is a view. The others only look like one."""
    rng = draft.rng
    pixels = [rng.randint(1, 9) for _ in range(rng.randint(1, 3))]
    x = draft.new([rng.randint(1, 3), draft.size(), *pixels], rng.choice(FLOATS))
    factors = [float(rng.choice((1, 2, 2, 2, 3, 7, 1.5, 2.25, 0.5))) for _ in pixels]
    sizes = [max(int(n * factor), 1) for n, factor in zip(pixels, factors, strict=True)]
    setting = rng.choice((f"scale_factor={factors}", f"size={sizes}"))
    draft.add(f"F.interpolate({x}, {setting}, mode='{rng.choice(('nearest', 'nearest-exact'))}')")


def gather(draft: Draft) -> None:
    x, rng = draft.pick(), draft.rng
    axis, shape = draft.axis(x) % draft[x].ndim, list(draft[x].shape)
    size, few = shape[axis], [draft.size() for _ in range(rng.randint(0, 2))]
    match rng.randrange(6):
        case 0:
            draft.add(f"{x}.index_select({axis}, {draft.new_indices([draft.size()], size)})")
        case 1:
            shape[axis] = draft.size()
            draft.add(f"{x}.gather({axis}, {draft.new_indices(shape, size)})")
        case 2:
            draft.add(f"{x}[{':, ' * axis}{draft.new_indices(few or [1], size, negative=True)}]")
        case 3:
            pair = (draft.new_indices(few or [1], n, negative=True) for n in (shape[0], shape[-1]))
            draft.add(f"{x}[{', ..., '.join(pair)}]")
        case 4:
            draft.add(f"F.embedding({draft.new_indices(few, shape[0])}, {x})")
        case _:
            draft.add(f"{x}.gather({axis}, {draft.add(f'{x}.argmax({axis}, keepdim=True)')})")


def scatter(draft: Draft) -> None:
    """Only a sum may have an index twice, as otherwise either value may win."""
    x, rng = draft.pick(), draft.rng
    axis, shape = draft.axis(x) % draft[x].ndim, list(draft[x].shape)
    kind, adds = rng.choice(("scatter", "index", "put")), draft.chance(0.5)
    size, count = shape[axis], draft.size() if adds else rng.randint(0, shape[axis])
    whole, along = (shape.copy(), axis) if kind == "scatter" else ([size], 0)
    shape[axis] = count
    if adds:
        index = draft.new_indices([*whole[:along], count, *whole[along + 1 :]], size)
    else:
        index = f"{draft.new_permutation(whole, along)}.narrow({along}, 0, {count})"
    source = draft.new(shape, draft[x].dtype)
    if draft.chance(0.3):
        source = draft.add(f"{source} * 2", Freedom.ROUNDING)
    in_place = "_" if draft.chance(0.4) else ""
    if kind == "put":
        x = draft.add(f"{x}.movedim({axis}, 0)") if axis else x
        call = f"index_put{in_place}(({index},), {source}.movedim({axis}, 0), accumulate={adds})"
    else:
        name = f"{kind}_add" if adds else {"scatter": "scatter", "index": "index_copy"}[kind]
        call = f"{name}{in_place}({axis}, {index}, {source})"
    draft.add(f"{x}.{call}", Freedom.CANCELLATION if adds else Freedom.NONE)


def write(draft: Draft) -> None:
    rng = draft.rng
    target = rng.choice(draft.inputs).name if draft.chance(0.6) else draft.pick()
    for _ in range(rng.choice((0, 0, 1, 1, 2))):
        target = draft.add(_view_of(draft, target))
    dtype = draft[target].dtype
    source = draft.partner(target, ANY if dtype in FLOATS else [dtype])
    if storage_of(draft[source]) == storage_of(draft[target]):
        source = draft.add(f"{source}.clone()")
    freedom, call = rng.choice(
        (
            *[(Freedom.NONE, f"copy_({source})")] * 2,
            *[(Freedom.ROUNDING, f"{name}_({source})") for name in ("add", "add", "mul", "sub")],
            (Freedom.ROUNDING, "mul_(3)"),
            (Freedom.NONE, "fill_(2)"),
            (Freedom.NONE, "neg_()"),
            (Freedom.ZERO_SIGN, "relu_()"),
            (Freedom.NONE, f"masked_fill_({source} > 0, 1)"),
            (Freedom.NONE, "index_fill_"),
        )
    )
    if call == "index_fill_":
        axis = draft.axis(target)
        call += f"({axis}, {draft.new_indices([2], draft[target].shape[axis])}, 1)"
    draft.add(f"{target}.{call}", freedom)
