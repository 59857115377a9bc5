"""Folds the last axes of a convolution's window into its channels, which is im2col along those.

A GPU copies channels 16 bytes at a time. With 3 channels, 7 taps then take 24 places and not 56.
"""

import math
from collections.abc import Sequence

from torch_mlir import ir

from torch_mlc.analysis.convolutions import Convolution
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import ZERO, Expr, Index, as_expr, delinearize, product
from torch_mlc.ir import graph_builder
from torch_mlc.passes.matching.operand_storage import MAX_GROWTH

# Of 16-bit elements, this many make the 16 bytes.
CHANNEL_MULTIPLE = 8
# Storing an element and reading it from memory takes as long as so many reads from the L2 cache.
_STORING = 3


class Folding:
    """The first `looped` axes of the window remain. The others and a group's channels make a
    `cell`, which zeros fill up to so many `channels`. A lone group has no axis."""

    def __init__(self, found: Convolution, multiple: int) -> None:
        self._found, self.looped = found, _looped_axes(found, multiple)
        self.cell = (*found.taps[self.looped :], found.inputs)
        self.channels = _rounded_up(product(self.cell), multiple)
        self.groups = [as_expr(found.groups)] * (found.groups > 1)

    def image(self, image: ir.Value, shapes: Shapes) -> ir.Value:
        """Channels-last. It has the margins of the folded axes, and not those of the looped."""
        found, looped, rank = self._found, self.looped, len(self._found.taps)

        def in_image(i: Index) -> list[Expr]:
            (*taps, channel), spatial = delinearize(i[-1], self.cell), i[-1 - rank : -1]
            place = found.place(spatial, [*[ZERO] * looped, *taps])[looped:]
            group = i[1] if self.groups else ZERO
            return [i[0], group * found.inputs + channel, *spatial[:looped], *place]

        own, margins = shapes.of(image), [*[0] * looped, *found.padding[looped:]]
        spatial = (*own[2 : 2 + looped], *found.shape[2 + looped :])
        shape = (own[0], *self.groups, *spatial, product(self.cell))
        padded = graph_builder.pad(image, own, 2, margins, shapes.sizes)
        return self.filled(graph_builder.view(padded, shape, in_image, shapes.sizes), shapes)

    def filled(self, cells: ir.Value, shapes: Shapes) -> ir.Value:
        *outer, own = shapes.of(cells)
        if own == self.channels:
            return cells
        return graph_builder.pad_end(cells, (*outer, self.channels), shapes.sizes)

    def with_margins(self, image: ir.Value, shapes: Shapes) -> ir.Value:
        first, margins = 1 + len(self.groups), self._found.padding[: self.looped]
        return graph_builder.pad(image, shapes.of(image), first, margins, shapes.sizes)

    def place(self, pixel: Sequence[Expr], tap: Sequence[Expr]) -> list[Expr]:
        """In the image with margins, for a tap of the looped axes."""
        whole = [*tap, *[ZERO] * (len(pixel) - self.looped)]
        return [*self._found.place(pixel, whole)[: self.looped], *pixel[self.looped :]]


def _looped_axes(found: Convolution, multiple: int) -> int:
    """The choice that moves the fewest elements."""
    rank = len(found.taps)
    if found.inputs.is_multiple_of(multiple) or product((*found.taps, found.inputs)).leaves:
        return rank
    moved = {}
    for looped in range(rank, -1, -1):
        channels = _rounded_up(product((*found.taps[looped:], found.inputs)), multiple).hint
        stored = channels * math.prod(found.stride[:looped])
        if looped == rank or stored <= MAX_GROWTH * found.inputs.hint * math.prod(found.stride):
            moved[looped] = _STORING * stored + channels * product(found.taps[:looped]).hint
    return min(moved, key=moved.__getitem__)


def _rounded_up(size: Expr, multiple: int) -> Expr:
    return size if size.is_multiple_of(multiple) else size.ceil_div(multiple) * multiple
