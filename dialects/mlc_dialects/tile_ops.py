"""Ops of a tile program, which is what one block of a kernel runs.

A tile is a static tensor, so `arith`, `math` and `linalg.reduce` work on it. In the maps below,
the dimensions are the coordinates of an element within the tile.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from torch_mlir import ir
from torch_mlir.dialects.ext import Operand, Pure, Result

from mlc_dialects.dialect import (
    CheckedOp,
    alignment_errors,
    combine_errors,
    combiner_errors,
    element_errors,
    map_errors,
)

Tile: TypeAlias = ir.RankedTensorType
Index: TypeAlias = ir.IndexType


def _tile_errors(tile: Tile, element: str | None = None) -> Iterator[str]:
    if not tile.has_static_shape or 0 in tile.shape:
        yield "expects a tile of static shape that is not empty"
    if element not in (None, str(tile.element_type)):
        yield f"expects a tile of {element}"


def _buffer_errors(buffer: ir.MemRefType, tile: Tile) -> Iterator[str]:
    if buffer.rank != 1 or not buffer.has_static_shape:
        yield "expects a flat buffer of static size"
    stored = "i8" if str(tile.element_type) == "i1" else str(tile.element_type)
    if str(buffer.element_type) != stored:
        yield f"expects a buffer of {stored}"
    yield from _tile_errors(tile)


def _access_errors(op: CheckedOp, tile: Tile) -> Iterator[str]:
    yield from _buffer_errors(op.buffer.type, tile)
    yield from alignment_errors(op.alignment)
    yield from map_errors(op, "offset", tile.rank, 1)
    yield from map_errors(op, "guards", tile.rank)


def _stash_errors(stash: ir.MemRefType, tile: Tile) -> Iterator[str]:
    yield from _tile_errors(tile)
    if (stash.shape, stash.element_type) != (tile.shape, tile.element_type):
        yield "expects a stash of the tile's shape and element type"


class BlockIdOp(CheckedOp, name="block_id", traits=[Pure]):
    """The number of this block, below `count`."""

    symbols: Sequence[Operand[Index]]
    count: ir.AffineMapAttr
    id: Result[Index]

    def errors(self) -> Iterator[str]:
        yield from map_errors(self, "count", 0, 1)


class BlockCountOp(CheckedOp, name="block_count", traits=[Pure]):
    """How many blocks the launch has: a multiple of `step`, up to `limit`."""

    step: ir.IntegerAttr
    limit: ir.IntegerAttr
    count: Result[Index]

    def errors(self) -> Iterator[str]:
        if not 1 <= self.step.value <= self.limit.value:
            yield "expects a step from 1 to the limit"


class IndexOp(CheckedOp, name="index", traits=[Pure]):
    """A tile of the values of an index expression."""

    symbols: Sequence[Operand[Index]]
    map: ir.AffineMapAttr
    tile: Result[Tile]

    def errors(self) -> Iterator[str]:
        yield from _tile_errors(self.tile.type, "i64")
        yield from map_errors(self, "map", self.tile.type.rank, 1)


class MaskOp(CheckedOp, name="mask", traits=[Pure]):
    """A tile that is true where no result of `guards` is negative."""

    symbols: Sequence[Operand[Index]]
    guards: ir.AffineMapAttr
    tile: Result[Tile]

    def errors(self) -> Iterator[str]:
        yield from _tile_errors(self.tile.type, "i1")
        yield from map_errors(self, "guards", self.tile.type.rank)


class BroadcastOp(CheckedOp, name="broadcast", traits=[Pure]):
    """Repeats a tile along its axes of size one, and along new axes at the end."""

    source: Operand[Tile]
    tile: Result[Tile]

    def errors(self) -> Iterator[str]:
        yield from element_errors(self.source, self.tile)
        yield from _tile_errors(self.tile.type)
        before, after = self.source.type.shape, self.tile.type.shape
        if len(before) > len(after) or any(
            old not in (1, new) for old, new in zip(before, after, strict=False)
        ):
            yield f"cannot broadcast {self.source.type} to {self.tile.type}"


class PhiloxOp(CheckedOp, name="philox", traits=[Pure]):
    """32 random bits: the word at `position` in the stream that `key` selects. That is word
    `position % 4` of Philox 4x32-10 for the counter `position // 4`. Like an op of `arith`, it
    takes tiles, or scalars in a `linalg.generic`. All are of i64, and the upper bits are zero."""

    key: Operand[Any]
    position: Operand[Any]
    word: Result[Any]

    def errors(self) -> Iterator[str]:
        type_ = self.word.type
        if (self.key.type, self.position.type) != (type_, type_):
            yield "expects its operands and its result to have one type"
        if isinstance(type_, ir.RankedTensorType):
            yield from _tile_errors(type_, "i64")
        elif str(type_) != "i64":
            yield "expects i64, or a tile of i64"


class LoadOp(CheckedOp, name="load"):
    """Reads `buffer[offset + displacement]` where no result of `guards` is negative, and gives
    zero elsewhere. The optional `displacement`, a tile of i64, is the part of the address that
    depends on data. `alignment` is that of the buffer, in bytes. A bool is stored as a byte.

    With the attribute `prefetch = n`, it also hints that the block `n` further on will run soon."""

    buffer: Operand[ir.MemRefType]
    displacement: Operand[Tile] | None
    symbols: Sequence[Operand[Index]]
    offset: ir.AffineMapAttr
    guards: ir.AffineMapAttr
    alignment: ir.IntegerAttr
    tile: Result[Tile]

    def errors(self) -> Iterator[str]:
        yield from _access_errors(self, self.tile.type)
        if self.displacement is not None:
            have, want = self.displacement.type, self.tile.type
            if str(have.element_type) != "i64" or have.rank != want.rank:
                yield f"expects a displacement of i64 and rank {want.rank}"
            elif any(a not in (1, b) for a, b in zip(have.shape, want.shape, strict=True)):
                yield "expects a displacement that broadcasts to the tile"


class LoadIndexOp(CheckedOp, name="load_index"):
    """Reads the i32 at `buffer[offset]` as one `index` for a whole role, such as a loop's bound.
    It is clamped to the range from zero to `limit`."""

    buffer: Operand[ir.MemRefType]
    offset: Operand[Index]
    limit: ir.IntegerAttr
    index: Result[Index]

    def errors(self) -> Iterator[str]:
        if self.buffer.type.rank != 1 or str(self.buffer.type.element_type) != "i32":
            yield "expects a flat buffer of i32"
        if not 0 <= self.limit.value < 1 << 31:
            yield "expects a limit that is not negative, and that i32 can hold"


class ThreadMaxOp(CheckedOp, name="thread_max", traits=[Pure]):
    """The greatest of the elements that this thread holds, which are from zero to `limit`. It
    differs between threads, so in a loop that it bounds they must not cooperate."""

    tile: Operand[Tile]
    limit: ir.IntegerAttr
    index: Result[Index]

    def errors(self) -> Iterator[str]:
        yield from _tile_errors(self.tile.type, "i64")
        if self.limit.value < 0:
            yield "expects a limit that is not negative"


class StoreOp(CheckedOp, name="store"):
    """Writes a tile to `buffer[offset]` where no result of `guards` is negative."""

    tile: Operand[Tile]
    buffer: Operand[ir.MemRefType]
    symbols: Sequence[Operand[Index]]
    offset: ir.AffineMapAttr
    guards: ir.AffineMapAttr
    alignment: ir.IntegerAttr

    def errors(self) -> Iterator[str]:
        yield from _access_errors(self, self.tile.type)


class StoreSumsOp(CheckedOp, name="store_sums"):
    """Adds up each 64 rows of a tile in a matmul's epilogue. It stores the sums as `mlc.store`
    would the first of those rows."""

    tile: Operand[Tile]
    buffer: Operand[ir.MemRefType]
    symbols: Sequence[Operand[Index]]
    offset: ir.AffineMapAttr
    guards: ir.AffineMapAttr
    alignment: ir.IntegerAttr

    def errors(self) -> Iterator[str]:
        tile = self.tile.type
        yield from _access_errors(self, tile)
        is_sliced = tile.rank == 2 and tile.shape[0] % 64 == 0 and tile.shape[1] in (16, 32, 64)
        if not is_sliced or str(tile.element_type) != "f32":
            yield "expects f32, a multiple of 64 rows, and 16, 32 or 64 columns"


class CheckOp(CheckedOp, name="check"):
    """Fails the launch if any element of `failed` is true. The `fault` is `"index"` for an index
    out of range, or `"division"` for an integer divided by zero."""

    failed: Operand[Tile]
    fault: ir.StringAttr

    def errors(self) -> Iterator[str]:
        yield from _tile_errors(self.failed.type, "i1")
        if self.fault.value not in ("index", "division"):
            yield f"does not know the fault '{self.fault.value}'"


class StoreAtOp(CheckedOp, name="store_at"):
    """Writes each element of a tile to `buffer[offsets]`, or with `combine = "add"` adds it there
    atomically. An element whose offset is negative is left out. The optional attribute `alignment`
    is that of the buffer, in bytes."""

    tile: Operand[Tile]
    buffer: Operand[ir.MemRefType]
    offsets: Operand[Tile]
    combine: ir.StringAttr

    def errors(self) -> Iterator[str]:
        yield from _buffer_errors(self.buffer.type, self.tile.type)
        yield from _tile_errors(self.offsets.type, "i64")
        yield from combine_errors(self.combine)
        if self.offsets.type.shape != self.tile.type.shape:
            yield "expects offsets of the tile's shape"


class PrefixOp(CheckedOp, name="prefix", traits=[Pure]):
    """Running totals along the columns of a tile, which start from the column `carry`.
    `total` is the last of them, and so the carry for the next tile of the row."""

    source: Operand[Tile]
    carry: Operand[Tile]
    combiner: ir.StringAttr
    tile: Result[Tile]
    total: Result[Tile]

    def errors(self) -> Iterator[str]:
        yield from _tile_errors(self.source.type)
        yield from element_errors(self.source, self.carry)
        yield from combiner_errors(self.combiner, self.source.type.element_type)
        if self.source.type.rank != 2 or self.carry.type.shape != [self.source.type.shape[0], 1]:
            yield "expects a tile of rank 2, and a carry of one column"
        if (self.tile.type, self.total.type) != (self.source.type, self.carry.type):
            yield "expects its results to have its operands' types"


class ConvertLayoutOp(CheckedOp, name="convert_layout", traits=[Pure]):
    """The same tile in another layout. Its elements change threads through shared memory."""

    source: Operand[Tile]
    tile: Result[Tile]

    def errors(self) -> Iterator[str]:
        yield from element_errors(self.source, self.tile)
        yield from _tile_errors(self.tile.type)
        if self.source.type.shape != self.tile.type.shape or self.tile.type.rank != 2:
            yield "expects one shape, of rank 2"


class StashOp(CheckedOp, name="stash"):
    """Puts a tile aside in shared memory, where each thread has a part of its own."""

    tile: Operand[Tile]
    stash: Result[ir.MemRefType]

    def errors(self) -> Iterator[str]:
        yield from _stash_errors(self.stash.type, self.tile.type)


class UnstashOp(CheckedOp, name="unstash"):
    """The tile that `mlc.stash` put aside. It is not pure, so that each use reads it anew."""

    stash: Operand[ir.MemRefType]
    tile: Result[Tile]

    def errors(self) -> Iterator[str]:
        yield from _stash_errors(self.stash.type, self.tile.type)
