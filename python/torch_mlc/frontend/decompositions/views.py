"""Ops that only rearrange elements. Each is one index map, whether eager copies or not."""

from collections.abc import Sequence
from itertools import accumulate

from torch_mlc.frontend.decompositions.registry import axis_of, decomposes
from torch_mlc.frontend.fx.metadata import Layout
from torch_mlc.frontend.fx.sizes import position_in, slice_of
from torch_mlc.frontend.tensors.tensor import Tensor
from torch_mlc.indexing import Expr, Index, as_expr


@decomposes("alias alias_copy detach detach_copy clone lift_fresh lift_fresh_copy")
def identity(out: Layout, x: Tensor) -> Tensor:
    return x


@decomposes(
    "view.default view_copy.default _unsafe_view _reshape_alias "
    "squeeze squeeze_copy unsqueeze unsqueeze_copy"
)
def reshape(out: Layout, x: Tensor, *arguments: object) -> Tensor:
    return x.reshape(out.shape)


@decomposes("expand expand_copy")
def expand(out: Layout, x: Tensor, size: object, implicit: bool) -> Tensor:
    return x.expand(out.shape)


@decomposes("permute permute_copy")
def permute(out: Layout, x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.permute([axis_of(dim, x.rank) for dim in dims])


@decomposes("t t_copy transpose.int transpose_copy.int")
def transpose(out: Layout, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    swapped = {
        axis_of(a, x.rank): axis_of(b, x.rank) for a, b in ((first, second), (second, first))
    }
    return x.permute([swapped.get(axis, axis) for axis in range(x.rank)])


@decomposes("slice.Tensor slice_copy.Tensor")
def slice_axis(
    out: Layout, x: Tensor, dim: int, start: int | None, end: int | None, step: int
) -> Tensor:
    axis = axis_of(dim, x.rank)
    first, _ = slice_of(x.shape[axis], start, None, step)
    return x.narrow(axis, first, out.shape[axis], step)


@decomposes("narrow_copy")
def narrow(out: Layout, x: Tensor, dim: int, start: int, length: int) -> Tensor:
    axis = axis_of(dim, x.rank)
    return x.narrow(axis, position_in(x.shape[axis], start), length)


@decomposes("select.int select_copy.int")
def select(out: Layout, x: Tensor, dim: int, index: int) -> Tensor:
    axis = axis_of(dim, x.rank)
    position = as_expr(position_in(x.shape[axis], index))
    return x.view(out.shape, lambda i: (*i[:axis], position, *i[axis:]))


@decomposes("unbind.int unbind_copy.int")
def unbind(out: Layout, x: Tensor, dim: int) -> list[Tensor]:
    return [select(out, x, dim, index) for index in range(x.shape[dim])]


@decomposes("split_with_sizes split_with_sizes_copy unsafe_split_with_sizes")
def split_with_sizes(out: Layout, x: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    pieces = zip(accumulate(sizes, initial=0), sizes, strict=False)
    return [x.narrow(axis_of(dim, x.rank), start, size) for start, size in pieces]


@decomposes("split.Tensor split_copy.Tensor unsafe_split.Tensor")
def split(out: Layout, x: Tensor, size: int, dim: int) -> list[Tensor]:
    whole = 0
    while x.shape[dim] > (whole + 1) * size:
        whole += 1
    return split_with_sizes(out, x, [*[size] * whole, x.shape[dim] - whole * size], dim)


@decomposes("diagonal.default diagonal_copy")
def diagonal(out: Layout, x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    starts = {axis_of(dim1, x.rank): max(-offset, 0), axis_of(dim2, x.rank): max(offset, 0)}

    def index(i: Index) -> list[Expr]:
        others = iter(i)
        return [i[-1] + starts[axis] if axis in starts else next(others) for axis in range(x.rank)]

    return x.view(out.shape, index)


@decomposes("unfold unfold_copy")
def unfold(out: Layout, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.shape:
        return x.reshape(out.shape)
    axis = axis_of(dim, x.rank)
    return x.view(out.shape, lambda i: (*i[:axis], i[axis] * step + i[-1], *i[axis + 1 : -1]))


@decomposes("im2col")
def im2col(out: Layout, x: Tensor, *settings: Sequence[int]) -> Tensor:
    """`settings` are the window's size, dilation, padding and stride."""
    axes = [*zip(*(list(pair) * 2 for pair in settings), strict=False)][:2]
    windows = [
        (size + 2 * pad - gap * (taps - 1) - 1) // stride + 1
        for size, (taps, gap, pad, stride) in zip(x.shape[-2:], axes, strict=True)
    ]

    def index(i: Index) -> Index:
        pairs = zip(i[-4:-2], i[-2:], axes, strict=True)
        return (*i[:-4], *(at * step + tap * gap - pad for tap, at, (_, gap, pad, step) in pairs))

    shape = [*x.shape[:-2], *(taps for taps, *_ in axes), *windows]
    return x.view(shape, index, padded=any(pad for _, _, pad, _ in axes)).reshape(out.shape)


@decomposes("flip prims.rev")
def flip(out: Layout, x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = {axis_of(dim, x.rank) for dim in dims}
    return x.view(
        x.shape, lambda i: [n - 1 - i[a] if a in axes else i[a] for a, n in enumerate(x.shape)]
    )


@decomposes("repeat")
def repeat(out: Layout, x: Tensor, repeats: Sequence[int]) -> Tensor:
    new = len(out.shape) - x.rank
    return x.view(out.shape, lambda i: [i[new + axis] % n for axis, n in enumerate(x.shape)])


@decomposes("mlc.repeated_index")
def repeated_index(out: Layout, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    counts = [1] * x.rank
    for axis in (axis for axis, index in enumerate(indices) if index is not None):
        counts[axis] = out.shape[axis] // x.shape[axis]
    return x.view(out.shape, lambda i: [at // n for at, n in zip(i, counts, strict=True)])


@decomposes("roll")
def roll(out: Layout, x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    if not dims or not x.shape:
        return roll(out, x.reshape([x.numel]), shifts, [0]).reshape(x.shape)
    back = [0] * x.rank
    for shift, dim in zip(shifts, dims, strict=True):
        back[dim] -= shift
    return x.view(x.shape, lambda i: [(i[a] + back[a] % n) % n for a, n in enumerate(x.shape)])


@decomposes("pixel_shuffle")
def pixel_shuffle(out: Layout, x: Tensor, factor: int) -> Tensor:
    def index(i: Index) -> Index:
        *batch, channel, row, column = i
        source = (channel * factor + row % factor) * factor + column % factor
        return (*batch, source, row // factor, column // factor)

    return x.view(out.shape, index)


@decomposes("pixel_unshuffle")
def pixel_unshuffle(out: Layout, x: Tensor, factor: int) -> Tensor:
    def index(i: Index) -> Index:
        *batch, channel, row, column = i
        inner = row * factor + channel // factor % factor, column * factor + channel % factor
        return (*batch, channel // factor**2, *inner)

    return x.view(out.shape, index)


@decomposes("channel_shuffle")
def channel_shuffle(out: Layout, x: Tensor, groups: int) -> Tensor:
    channels = x.shape[1]
    return x.along(1, channels, lambda i: i % groups * (channels // groups) + i // groups)
