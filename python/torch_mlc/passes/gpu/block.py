"""How the threads of a GPU pass values to each other: by shuffles within a warp, through shared
memory within a block, and through each other's shared memory within a cluster of blocks."""

import math
from collections.abc import Sequence
from itertools import product

from torch_mlir import ir

from torch_mlc.indexing import Expr, as_expr, linearize
from torch_mlc.ir import builder
from torch_mlc.ir.buffers import element_bytes, stored_element
from torch_mlc.ir.schedule import WARP
from torch_mlc.ir.shared_memory import shared_buffer
from torch_mlc.passes.distribution import vectors
from torch_mlc.passes.distribution.distributor import Combine
from torch_mlc.passes.distribution.thread import Thread
from torch_mlc.plan import FULL_ALIGNMENT

# Up to so many partial results a thread, a second barrier costs more than reading them all.
_MAX_READS = 16


class Block:
    """Each exchange has shared buffers of its own, so no second barrier need protect them."""

    def __init__(self, kernel: ir.Operation, thread: Thread, cluster: int) -> None:
        self._kernel, self._thread, self._cluster = kernel, thread, cluster
        self._has_started = cluster == 1
        if cluster > 1:
            # A block may write to another only once that has started, which this announces.
            builder.create("nvvm.cluster.arrive.relaxed")

    def exchange(self, vector: ir.Value, distance: int) -> ir.Value:
        """The vector of the lane whose number differs in one bit. A shuffle moves 32 bits."""
        i32, element = builder.integer_type(32), vector.type.element_type
        bits = builder.cast("arith.bitcast", vector, builder.integer_type(element.width))
        count = vectors.length_of(vector) * max(element.width // 32, 1)
        if element.width > 32:
            words = builder.value("vector.bitcast", [bits], vectors.vector_type(count, i32))
        else:
            words = _resize(bits, i32)
        rows, columns = self._thread.layout.threads
        settings = [builder.constant(i32, n) for n in (distance, min(WARP, rows * columns))]
        mode = {"mode": ir.Attribute.parse("#gpu<shuffle_mode xor>")}
        types = [i32, builder.integer_type(1)]
        shuffles = [
            builder.create("gpu.shuffle", [vectors.element_at(words, i), *settings], types, mode)
            for i in range(count)
        ]
        moved = vectors.from_elements([shuffle.results[0] for shuffle in shuffles])
        if element.width > 32:
            moved = builder.value("vector.bitcast", [moved], bits.type)
        return builder.cast("arith.bitcast", _resize(moved, bits.type.element_type), element)

    def reduce(self, partial: list[ir.Value], combine: Combine) -> list[ir.Value]:
        """Combines the vectors of the threads that share a row, and gives each the result."""
        layout = self._thread.layout
        lanes = min(layout.threads[1], max(WARP // layout.strides[1], 1))
        warps, rows = layout.threads[1] // lanes, vectors.length_of(partial[0])
        if warps == 1:
            return self._butterfly(partial, combine, lanes)
        if layout.strides[1] > 1:
            return self._reduce_down(self._butterfly(partial, combine, lanes), combine, lanes)
        (row, column), sharing, types = self._thread.position, lanes, [v.type for v in partial]
        if self._cluster == 1:
            partial, sharing = self._deal_rows(partial, combine)
        partial = self._butterfly(partial, combine, sharing)
        buffers = [self._buffer(layout.threads[0] * warps * rows, type_) for type_ in types]
        own = column % lanes // sharing * vectors.length_of(partial[0])
        slot = (row * warps + column // lanes) * rows + own
        self._publish(partial, buffers, slot, column % sharing)
        # Each lane reads a share of the warps' results, unless they are too few to be worth it.
        readers = min(warps, lanes) if warps > 4 else 1
        parts = [
            [
                self._load(buffer, (row * warps + first + column % readers) * rows, type_)
                for buffer, type_ in zip(buffers, types, strict=True)
            ]
            for first in range(0, warps, readers)
        ]
        while len(parts) > 1:
            parts = [combine(*pair) for pair in zip(parts[::2], parts[1::2], strict=True)]
        return self._butterfly(parts[0], combine, readers)

    def _reduce_down(self, partial: list[ir.Value], combine: Combine, lanes: int) -> list[ir.Value]:
        """Across warps whose lanes hold different rows. Those lie side by side in shared memory,
        so that no two meet in a bank. If there is much to read, one thread totals each row."""
        (across, down), (row, column) = self._thread.layout.threads, self._thread.position
        types, indices = [vector.type for vector in partial], self._thread.indices
        warps, rows = down // lanes, vectors.length_of(partial[0])
        size, width = across * rows, math.gcd(rows, 4)
        pieces = [(range(n, n + width), row * width + n * across) for n in range(0, rows, width)]

        def read(buffers: list[ir.Value], start: int) -> list[ir.Value]:
            return [
                vectors.concatenate([self._load(b, start + p, t, width) for _, p in pieces])
                for b, t in zip(buffers, types, strict=True)
            ]

        def total(parts: list[list[ir.Value]]) -> list[ir.Value]:
            while len(parts) > 1:
                parts = [combine(*pair) for pair in zip(parts[::2], parts[1::2], strict=True)]
            return parts[0]

        buffers = [self._buffer(warps * size, type_) for type_ in types]
        with builder.only_if(indices.holds([column % lanes * -1][: lanes - 1])), indices.scope():
            for (span, place), (vector, buffer) in product(
                pieces, zip(partial, buffers, strict=True)
            ):
                self._store(vectors.pick(vector, span), buffer, column // lanes * size + place)
        builder.create("gpu.barrier")
        if warps * rows <= _MAX_READS or down < rows:
            return total([read(buffers, warp * size) for warp in range(warps)])
        results, own = [self._buffer(size, type_) for type_ in types], column * across + row
        with builder.only_if(indices.holds([size - 1 - own])), indices.scope():
            parts = [
                [
                    self._load(b, warp * size + own, t, 1)
                    for b, t in zip(buffers, types, strict=True)
                ]
                for warp in range(warps)
            ]
            for vector, buffer in zip(total(parts), results, strict=True):
                self._store(vector, buffer, own)
        builder.create("gpu.barrier")
        return read(results, 0)

    def redistribute(
        self, vector: ir.Value, holder: Thread, source: ir.Type, tile: ir.Type
    ) -> ir.Value:
        """This thread's part of `tile`, given its part of the same tile in `holder`'s layout."""
        rows, columns = tile.shape
        # With one more word in each row, the elements of a column lie in different banks.
        pitch = columns + max(4 // element_bytes(tile.element_type), 1)
        buffer, one = self._buffer(rows * pitch, tile), vectors.vector_type(1, tile.element_type)

        def places(thread: Thread, type_: ir.Type) -> list[Expr]:
            points = (thread.coordinates(type_, element) for element in thread.elements(type_))
            return [row * pitch + column for row, column in points]

        for position, place in enumerate(places(holder, source)):
            part = _resize(vectors.pick(vector, [position]), buffer.type.element_type)
            builder.create("vector.store", [part, buffer, holder.indices.index(place)])
        builder.create("gpu.barrier")
        wanted = places(self._thread.holder_of(tile), tile)
        return vectors.concatenate([self._load(buffer, place, one) for place in wanted])

    def stash(self, vector: ir.Value) -> ir.Value:
        """A buffer that holds the vector of every thread of this block."""
        threads = math.prod(self._thread.layout.threads) // self._cluster
        buffer = self._buffer(threads * vectors.length_of(vector), vector.type)
        for positions, place in self._pieces(vector.type):
            self._store(vectors.pick(vector, positions), buffer, place)
        return buffer

    def unstash(self, buffer: ir.Value, type_: ir.Type) -> ir.Value:
        pieces = self._pieces(type_)
        return vectors.concatenate([self._load(buffer, p, type_, len(span)) for span, p in pieces])

    def _pieces(self, vector: ir.Type) -> list[tuple[range, Expr]]:
        """Neighbouring threads keep neighbouring pieces, so that no two meet in a bank."""
        layout, length = self._thread.layout, vector.shape[0]
        threads = math.prod(layout.threads) // self._cluster
        own = linearize(self._thread.position, tuple(map(as_expr, layout.strides))) % threads
        width = math.gcd(length, FULL_ALIGNMENT // element_bytes(vector.element_type))
        return [(range(n, n + width), own * width + n * threads) for n in range(0, length, width)]

    def _deal_rows(self, partial: list[ir.Value], combine: Combine) -> tuple[list[ir.Value], int]:
        """The first steps of a warp's butterfly, in each of which a lane keeps half of its rows and
        sends the others. Also gives how many neighbouring lanes are left with the same rows."""
        lanes, column = WARP, self._thread.position[1]
        while lanes > 1 and (rows := vectors.length_of(partial[0])) % 2 == 0:
            lanes //= 2
            is_upper = self._thread.indices.holds([column // lanes % 2 - 1])
            spans = range(rows // 2), range(rows // 2, rows)
            halves = [[vectors.pick(vector, span) for span in spans] for vector in partial]
            kept = [builder.select(is_upper, high, low) for low, high in halves]
            sent = [builder.select(is_upper, low, high) for low, high in halves]
            partial = combine(kept, [self.exchange(vector, lanes) for vector in sent])
        return partial, lanes

    def _butterfly(self, partial: list[ir.Value], combine: Combine, lanes: int) -> list[ir.Value]:
        """Every lane ends with the same bits, since `combine` is commutative."""
        stride = self._thread.layout.strides[1]
        for distance in (stride << n for n in range(lanes.bit_length() - 1)):
            partial = combine(partial, [self.exchange(vector, distance) for vector in partial])
        return partial

    def _publish(
        self, partial: Sequence[ir.Value], buffers: Sequence[ir.Value], slot: Expr, lane: Expr
    ) -> None:
        """Lane `n` writes its warp's result to block `n`, so that all reads after it are local."""
        indices = self._thread.indices
        if not self._has_started:
            builder.create("nvvm.cluster.wait")
            self._has_started = True
        place = indices.index(slot)
        with builder.only_if(indices.holds([self._cluster - 1 - lane])), indices.scope():
            for vector, buffer in zip(partial, buffers, strict=True):
                operands = [_resize(vector, buffer.type.element_type), buffer, place]
                if self._cluster == 1:
                    builder.create("vector.store", operands)
                else:
                    builder.create("mlc.cluster_store", [*operands, indices.index(lane)])
        if self._cluster == 1:
            builder.create("gpu.barrier")
        else:
            builder.create("nvvm.cluster.arrive")
            builder.create("nvvm.cluster.wait")

    def _load(self, buffer: ir.Value, place: Expr, type_: ir.Type, aligned: int = 0) -> ir.Value:
        """A vector of this type, or so many `aligned` elements of its type."""
        operands = [buffer, self._thread.indices.index(place)]
        stored = vectors.vector_type(aligned or type_.shape[0], buffer.type.element_type)
        hint = _alignment(stored) if aligned else {}
        return _resize(builder.value("vector.load", operands, stored, **hint), type_.element_type)

    def _store(self, vector: ir.Value, buffer: ir.Value, place: Expr) -> None:
        """At a multiple of its length."""
        data, index = _resize(vector, buffer.type.element_type), self._thread.indices.index(place)
        builder.create("vector.store", [data, buffer, index], [], _alignment(data.type))

    def _buffer(self, size: int, like: ir.Type) -> ir.Value:
        return shared_buffer(self._kernel, size, stored_element(like.element_type))


def _alignment(vector: ir.Type) -> dict[str, ir.Attribute]:
    size = vector.shape[0] * element_bytes(vector.element_type)
    return {"alignment": builder.integer_attr(min(size, FULL_ALIGNMENT))}


def _resize(vector: ir.Value, element: ir.Type) -> ir.Value:
    have = vector.type.element_type
    if have == element:
        return vector
    name = "arith.extui" if have.width < element.width else "arith.trunci"
    return builder.cast(name, vector, element)
